"""A random forest with out-of-bag predictions. Bootstrap samples are drawn here, so that they keep groups whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.models.adapters.features import check_feature_matrix
from heldout.models.adapters.out_of_bag import BaggedFit, Ensemble, cross_validate_oob
from heldout.models.base import CrossFit, Fit, FitWarning, ModelTags
from heldout.models.composite import JoinedFit
from heldout.models.forms.composite import Form
from heldout.models.trees.fit import (
    FittedTree,
    TreeEncoder,
    TreeTrainingData,
    get_random_state,
    get_unit_indices,
)
from heldout.models.trees.grid import (
    Options,
    TreeGridModel,
    validate_counts,
    validate_option,
    validate_tree_counts,
)
from heldout.numerics import Array
from heldout.parallel import Workload, map_tasks
from heldout.splits import FoldAssignment


def _validate_max_features(value: Any) -> int | float | str | None:
    if value is None or (isinstance(value, str) and value in ("sqrt", "log2")):
        return value
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= 1:
        return float(value)
    raise InputError(
        f"max_features takes a number of columns, a fraction of them, sqrt or log2, not {value!r}."
    )


def _draw_bootstrap_counts(seed: int, unit_indices: Array) -> Array:
    """Return how many times each row is drawn, matching scikit-learn's forests."""
    unit_count = int(unit_indices.max()) + 1
    draws = get_random_state(seed).randint(0, unit_count, unit_count)
    return np.bincount(draws, minlength=unit_count)[unit_indices]


@dataclass(frozen=True, eq=False)
class ForestFit(BaggedFit):
    """Fitted trees, with one candidate for each of `tree_counts`."""

    encoder: TreeEncoder
    trees: Sequence[FittedTree]
    seeds: Sequence[int]
    tree_counts: Sequence[int]

    def predict(self, block: Block) -> Array:
        x = np.ascontiguousarray(self.encoder(block))
        total, means = np.zeros(()), dict.fromkeys(self.tree_counts)
        for tree_count, tree in enumerate(self.trees, 1):
            total = total + tree.predict(x)
            if tree_count in means:
                means[tree_count] = total / tree_count
        return self.encoder.target.restore_offset(np.array(list(means.values())), block)

    def get_ensembles(self, block: Block) -> list[Ensemble]:
        x, unit_indices = np.ascontiguousarray(self.encoder(block)), get_unit_indices(block)

        def predict_member(member: int) -> tuple[Array, Array]:
            oob_indices = np.flatnonzero(_draw_bootstrap_counts(self.seeds[member], unit_indices) == 0)
            return oob_indices, self.trees[member].predict(x[oob_indices])

        return [Ensemble(dict(enumerate(self.tree_counts)), predict_member)]

    def export(self, candidate: int) -> Form | None:
        return self.encoder.export([tree.export() for tree in self.trees[: self.tree_counts[candidate]]])

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.encoder.features.warnings


class JoinedForestFit(JoinedFit, BaggedFit):
    """The forests of a grid."""

    def get_ensembles(self, block: Block) -> list[Ensemble]:
        candidates = {location: candidate for candidate, location in enumerate(self.candidate_map)}
        return [
            ensemble._replace(sizes={candidates[part, index]: size for index, size in ensemble.sizes.items()})
            for part, forest in enumerate(self.parts)
            if isinstance(forest, BaggedFit)
            for ensemble in forest.get_ensembles(block)
        ]


@dataclass(frozen=True)
class Forest(TreeGridModel):
    """A random forest: the mean of trees fitted on bootstrap samples.

    There is a candidate for each combination of the tuning values.

    Parameters
    ----------
    formula : str, optional
        The response and predictors. With ``(X, y)`` data, it defaults to every column.
    trees : int or iterable of int, optional
        The tree counts to compare, 100 by default. Each candidate uses the first trees of one forest.
    depth : int or iterable of int, optional
        The maximum depth of a tree. The default is no limit.
    min_samples_leaf : int or iterable of int, default 1
        The minimum number of training rows in a leaf.
    max_features : int, float, {"sqrt", "log2"} or iterable of these, optional
        The number or fraction of columns tried at a split. The default is all, or "sqrt" for classes.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": list(range(30)), "y": [x + x % 3 for x in range(30)]}
    >>> ho.compare(Forest("y ~ x", trees=[1, 20]), table, cv=3).best.label
    'forest(trees=20): y ~ x'
    """

    trees: int | Iterable[int] | None = None
    depth: int | Iterable[int | None] | None = None
    min_samples_leaf: int | Iterable[int] = 1
    max_features: float | Literal["sqrt", "log2"] | Iterable[float | str | None] | None = None

    tags = ModelTags(accepts_streaming=False, expensive=True, accepts_missing=True, bagged=True)
    path_names = ("trees",)
    joined_fit_class = JoinedForestFit

    def settle(self, dataset: Dataset) -> Self:
        check_feature_matrix(dataset, "A forest")
        return replace(
            self,
            trees=validate_tree_counts(100 if self.trees is None else self.trees, "A forest"),
            depth=validate_counts(self.depth, "depth", optional=True),
            min_samples_leaf=validate_counts(self.min_samples_leaf, "min_samples_leaf"),
            max_features=validate_option(self.max_features, "max_features", _validate_max_features),
        )

    def fit_paths(self, dataset: Dataset, paths: Sequence[Sequence[Options]]) -> list[Fit]:
        block = dataset.gather()
        training_data, unit_indices = TreeTrainingData.from_block(dataset, block), get_unit_indices(block)
        tree_counts = [[options["trees"] for options in path] for path in paths]
        sizes = list(map(max, tree_counts))
        seeds = get_random_state(dataset.seed).randint(np.iinfo(np.int32).max, size=max(sizes)).tolist()

        def fit_members(member: int) -> list[FittedTree | None]:
            """Fit the tree at index `member` of every forest that has one, on a shared bootstrap sample."""
            counts = _draw_bootstrap_counts(seeds[member], unit_indices)
            w = counts * (1.0 if training_data.w is None else training_data.w)
            return [
                fit_member(seeds[member], w, path[0]) if member < size else None
                for path, size in zip(paths, sizes, strict=True)
            ]

        def fit_member(seed: int, w: Array, options: Options) -> FittedTree:
            max_features = options["max_features"] or ("sqrt" if training_data.class_count else None)
            return training_data.fit_tree(
                seed,
                w,
                options["depth"],
                min_samples_leaf=options["min_samples_leaf"],
                max_features=max_features,
            )

        forests = zip(*map_tasks(fit_members, range(len(seeds)), workload=Workload()), strict=True)
        return [
            ForestFit(training_data.encoder, trees[: max(counts)], seeds, counts)
            for trees, counts in zip(forests, tree_counts, strict=True)
        ]

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        if not folds.out_of_bag:
            return None
        fit = self.fit(dataset)
        assert isinstance(fit, BaggedFit)
        return cross_validate_oob(fit, dataset, len(self.settings(dataset)))
