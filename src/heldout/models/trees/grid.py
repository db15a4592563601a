"""The candidates of a tree model: every combination of the values of its tuning arguments."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from math import prod
from typing import Any, ClassVar, TypeAlias

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.formula.terms import check_candidate_count
from heldout.models.base import Fit, Setting, validate_tuning_values
from heldout.models.composite import JoinedFit
from heldout.models.refit import make_nan_fit
from heldout.models.skipping import SkippingModel

MAX_TREE_COUNT = 100_000
_FLEXIBILITY_SIGNS = {"trees": 1, "depth": 1, "learning_rate": 1, "min_samples_leaf": -1, "ccp_alpha": -1}

Options: TypeAlias = Mapping[str, Any]  # one value of each tuning argument


def validate_option(argument: Any, name: str, validate_value: Callable[[Any], Any]) -> Any:
    """Return `argument` as one validated value or, if it is an iterable, as a tuple of distinct ones."""
    if isinstance(argument, str) or not isinstance(argument, Iterable):
        return validate_value(argument)
    values = {}
    for count, value in enumerate(map(validate_value, argument), 1):
        check_candidate_count(count, name)
        values[type(value), value] = value  # max_features=1 and 1.0 differ
    if not values:
        raise InputError(f"{name} takes one or more values, not {argument!r}.")
    return tuple(values.values())


def validate_counts(argument: Any, name: str, *, optional: bool = False) -> Any:
    """Validate one or more integers of at least 1. If `optional`, any of them may be None."""

    def validate_count(value: Any) -> int | None:
        if optional and value is None:
            return None
        return validate_tuning_values([value], name, minimum=1, integer=True)[0]

    return validate_option(argument, name, validate_count)


def validate_tree_counts(trees: Any, model_name: str) -> tuple[int, ...]:
    """Return the values of the option `trees`, of which none may exceed MAX_TREE_COUNT."""
    tree_counts = validate_tuning_values(trees, "trees", minimum=1, integer=True)
    if max(tree_counts) > MAX_TREE_COUNT:
        raise InputError(
            f"{model_name} may have {MAX_TREE_COUNT:,} trees, not {max(tree_counts):,}. Use fewer."
        )
    return tree_counts


@dataclass(frozen=True)
class TreeGridModel(SkippingModel):
    """A model whose fields are tuning arguments. After `settle`, those that are tuples span a grid."""

    path_names: ClassVar[tuple[str, ...]]  # candidates that differ only in these are read from one fit
    joined_fit_class: ClassVar[type[JoinedFit]] = JoinedFit

    @abstractmethod
    def fit_paths(self, dataset: Dataset, paths: Sequence[Sequence[Options]]) -> list[Fit]:
        """Return a fit for each path, whose candidates differ only in `path_names`."""

    def _get_arguments(self) -> dict[str, Any]:
        names = [field.name for field in fields(self) if field.init and field.name != "formula"]
        return {name: getattr(self, name) for name in sorted(names, key=self.path_names.__contains__)}

    def _get_axes(self) -> dict[str, tuple[Any, ...]]:
        return {name: values for name, values in self._get_arguments().items() if isinstance(values, tuple)}

    def settings(self, dataset: Dataset) -> list[Setting]:
        axes = self._get_axes()
        check_candidate_count(prod(map(len, axes.values())), f"The grid of {self.get_name()}")
        ranks = {
            (name, value): _FLEXIBILITY_SIGNS[name] * rank
            for name in axes.keys() & _FLEXIBILITY_SIGNS.keys()
            for rank, value in enumerate(sorted(axes[name], key=lambda value: (value is None, value)), 1)
        }
        grid = (tuple(zip(axes, values, strict=True)) for values in product(*axes.values()))
        return [Setting(pairs, sum(ranks.get(pair, 0) for pair in pairs)) for pairs in grid]

    def fit(self, dataset: Dataset) -> Fit:
        arguments, axes = self._get_arguments(), self._get_axes()
        grid = [arguments | dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        path_length = prod(len(axes[name]) for name in self.path_names if name in axes)
        paths: dict[int, list[int]] = {}
        for candidate in range(len(grid)):
            if candidate not in self.skipped:
                paths.setdefault(candidate // path_length, []).append(candidate)
        fits = self.fit_paths(dataset, [[grid[candidate] for candidate in path] for path in paths.values()])
        if len(fits) == 1 and not self.skipped:
            return fits[0]
        locations = {
            candidate: (part, index)
            for part, path in enumerate([*paths.values(), self.skipped])
            for index, candidate in enumerate(path)
        }
        if self.skipped:
            fits.append(make_nan_fit(dataset, list(self.skipped.values())))
        return self.joined_fit_class(fits, [locations[candidate] for candidate in range(len(grid))])
