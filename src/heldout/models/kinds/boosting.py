"""Gradient boosting with scikit-learn's histogram trees, evaluated at several tree counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.models.adapters.features import OffsetTransform, check_feature_matrix, expand_probabilities
from heldout.models.base import Fit, FitWarning, ModelTags, validate_tuning_values
from heldout.models.baseline import MeanModel
from heldout.models.forms.composite import Form, LinkForm
from heldout.models.forms.linear import LinearForm
from heldout.models.forms.trees import StoredTree, TreesForm
from heldout.models.trees.grid import (
    Options,
    TreeGridModel,
    validate_counts,
    validate_option,
    validate_tree_counts,
)
from heldout.models.trees.level_scores import TargetEncoder, find_scored_factors
from heldout.numerics import Array
from heldout.parallel.limits import choose_thread_count, limit_openmp_threads

DEFAULT_TREE_COUNTS = (1, 2, 5, 10, 15, 20, 30, 50, 75, 100, 150, 200)
_BINNED_ROWS, _BIN_COUNT = 200_000, 255  # scikit-learn's

OVERSHOOT_WARNING = (
    "Boosting overshot in some training rows, as it does with rare large outcomes, and so its leaves were shrunk "
    "until every tree lowered the training loss."
)


@dataclass(frozen=True, eq=False)
class BoostingFit(Fit):
    """Staged predictions of fitted boosters, one candidate for each tree count."""

    encoder: TargetEncoder
    bin_edges: Mapping[int, Array]  # by column, where the boosters were given bin indices
    target: OffsetTransform
    boosters: Mapping[int, Any]  # by tree count; one shared booster, unless longer sequences overshot
    class_count: int  # 0 for a regressor

    def predict(self, block: Block) -> Array:
        x, staged_predictions = _bin_columns(self.encoder(block), self.bin_edges), {}
        for booster in dict.fromkeys(self.boosters.values()):
            staged = booster.staged_predict_proba if self.class_count else booster.staged_predict
            tree_counts = {tree_count for tree_count, other in self.boosters.items() if other is booster}
            with limit_openmp_threads(1):
                for tree_count, predictions in enumerate(staged(x), 1):
                    if tree_count in tree_counts:  # copied, since a later stage may write to the same array
                        staged_predictions[tree_count] = predictions.copy()
            # Boosting stops early once a tree no longer lowers the loss.
            staged_predictions |= dict.fromkeys(tree_counts - staged_predictions.keys(), predictions)
        stack = np.array([staged_predictions[tree_count] for tree_count in self.boosters])
        if self.class_count:
            return expand_probabilities(stack, booster.classes_.astype(np.intp), self.class_count)
        return self.target.restore_offset(stack, block)

    def export(self, candidate: int) -> Form | None:
        tree_count, booster = list(self.boosters.items())[candidate]
        intercept = booster._baseline_prediction.flatten()  # noqa: SLF001
        trees = [
            self._export_tree(nodes, output)
            for stage in _get_nodes(booster)[:tree_count]
            for output, nodes in enumerate(stage)
        ]
        offsets = self.target.offsets  # they are on the scale of the link
        eta = TreesForm(LinearForm(intercept, offsets=offsets), self.encoder.export(), trees)
        if self.class_count:
            return LinkForm("softmax" if self.class_count > 2 else "logit", eta)
        return LinkForm("log", eta) if self.target.power else eta

    def _export_tree(self, nodes: Array, output: int) -> StoredTree:
        is_split = nodes["is_leaf"] == 0
        features = nodes["feature_idx"]
        thresholds = nodes["num_threshold"].copy()
        for column, edges in self.bin_edges.items():
            is_binned = is_split & (features == column) & np.isfinite(thresholds)
            thresholds[is_binned] = np.append(edges, np.inf)[thresholds[is_binned].astype(np.intp)]
        routing = nodes["missing_go_to_left"], nodes["left"], nodes["right"]
        return StoredTree.from_nodes(is_split, features, thresholds, *routing, nodes["value"], output)

    @property
    def warnings(self) -> Sequence[FitWarning]:
        regularized = any(booster.l2_regularization for booster in self.boosters.values())
        return [*self.encoder.features.warnings, *[FitWarning(OVERSHOOT_WARNING)] * regularized]


@dataclass(frozen=True, eq=False)
class _ConstantBoostingFit(Fit):
    """Predicts the mean for every candidate, when the training rows have one class or only zeros."""

    mean: Fit
    candidate_count: int

    def export(self, candidate: int) -> Form | None:
        return self.mean.export(0)

    def predict(self, block: Block) -> Array:
        return self.mean.predict(block).repeat(self.candidate_count, axis=0)


@dataclass(frozen=True)
class Boosting(TreeGridModel):
    """Gradient boosting, with the family's loss or the nearest available one.

    There is a candidate for each combination of the tuning values. A factor with more than 8 levels is target-encoded
    within each training set.

    Parameters
    ----------
    formula : str, optional
        The response and predictors. With ``(X, y)`` data, it defaults to every column.
    trees : int or iterable of int, optional
        The tree counts to compare, 1 up to 200 by default. Each candidate uses the first trees of one sequence.
    depth : int or iterable of int, optional
        The maximum depth of a tree. By default only the number of leaves is limited, to 31.
    learning_rate : float or iterable of float, default 0.1
        The factor that shrinks each tree.
    min_samples_leaf : int or iterable of int, optional
        The minimum number of training rows in a leaf. The default is 20, or a fifth of the rows if fewer.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": list(range(30)), "y": [x + x % 3 for x in range(30)]}
    >>> ho.compare(Boosting("y ~ x", trees=[1, 20]), table, cv=3).best.label
    'boosting(trees=20): y ~ x'
    """

    trees: int | Iterable[int] | None = None
    depth: int | Iterable[int | None] | None = None
    learning_rate: float | Iterable[float] = 0.1
    min_samples_leaf: int | Iterable[int] | None = None

    tags = ModelTags(accepts_streaming=False, expensive=True, accepts_missing=True)
    engine: ClassVar[str] = "boosting"
    path_names = ("trees",)

    def settle(self, dataset: Dataset) -> Self:
        check_feature_matrix(dataset, "Boosting", scored_factors=find_scored_factors(dataset))
        return replace(
            self,
            trees=validate_tree_counts(DEFAULT_TREE_COUNTS if self.trees is None else self.trees, "Boosting"),
            depth=validate_counts(self.depth, "depth", optional=True),
            learning_rate=validate_option(self.learning_rate, "learning_rate", _validate_learning_rate),
            min_samples_leaf=validate_counts(self.min_samples_leaf, "min_samples_leaf", optional=True),
        )

    def fit_paths(self, dataset: Dataset, paths: Sequence[Sequence[Options]]) -> list[Fit]:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        block = dataset.gather()
        power = dataset.schema.family.power
        target = OffsetTransform.from_dataset(dataset)
        y, w = target.remove_offset(block)
        if (power is None and (y == y[0]).all()) or (power and not y.any()):
            return [_ConstantBoostingFit(MeanModel().fit(dataset), len(path)) for path in paths]
        encoder, x = TargetEncoder.fit_transform(dataset, block, y, w)
        if encoder.features.incomplete:
            x = _fill_empty_columns(x)
        if power is None and not dataset.schema.classes:  # split proportions into two classes
            w = np.concatenate([block.weights * y, block.weights * (1 - y)])
            x, y = np.vstack([x, x]), np.repeat([1.0, 0.0], len(y))
        bin_edges = {}
        if w is not None:
            # scikit-learn does not split rows of very small weight, so scale the weights by a power of two.
            w = np.ldexp(w, 1 - np.frexp(w.mean())[1])
            x = _bin_columns(x, bin_edges := _find_bin_edges(x, w))
        class_count = max(2, len(dataset.schema.classes)) if power is None else 0

        def fit_path(path: Sequence[Options]) -> Fit:
            if power is None:
                booster = HistGradientBoostingClassifier()
            else:
                booster = HistGradientBoostingRegressor(
                    loss="squared_error" if power == 0 else "poisson" if power < 2 else "gamma"
                )
            booster.set_params(
                max_depth=path[0]["depth"],
                learning_rate=path[0]["learning_rate"],
                min_samples_leaf=path[0]["min_samples_leaf"] or min(20, max(1, len(block) // 5)),
                random_state=dataset.seed,
            )
            boosters = _fit_boosters(booster, [options["trees"] for options in path], x, y, w)
            return BoostingFit(encoder, bin_edges, target, boosters, class_count)

        with limit_openmp_threads(choose_thread_count(x.size)):
            return list(map(fit_path, paths))


def _validate_learning_rate(value: Any) -> float:
    if not (rate := validate_tuning_values([value], "learning_rate")[0]):
        raise InputError("learning_rate takes one or more numbers above 0, not 0.")
    return rate


def _get_nodes(booster: Any) -> list[list[Array]]:
    """Return the node records of each stage's trees, to which scikit-learn has no public access."""
    return [[tree.nodes for tree in stage] for stage in booster._predictors]


def _fit_boosters(
    prototype: Any, tree_counts: Sequence[int], x: Array, y: Array, w: Array | None
) -> dict[int, Any]:
    """Return, for each tree count, the booster with the smallest leaf penalty at which no tree raises the loss."""
    from sklearn.base import clone

    # With early_stopping, these options stop at the first tree that does not lower the training loss.
    prototype.set_params(max_iter=max(tree_counts), validation_fraction=None, n_iter_no_change=1, tol=0)
    if prototype.loss == "squared_error":
        return dict.fromkeys(
            tree_counts, prototype.set_params(early_stopping=False).fit(x, y, sample_weight=w)
        )
    curvature = np.average(y, weights=w) if prototype.loss == "poisson" else 1.0  # of a typical row
    boosters: dict[int, Any] = {}
    for penalty in (0, *curvature * np.logspace(0, 12, 13)):
        booster = clone(prototype).set_params(early_stopping=True, l2_regularization=penalty)
        boosters |= dict.fromkeys(tree_counts, booster.fit(x, y, sample_weight=w))
        tree_counts = [count for count in tree_counts if count >= booster.n_iter_ and _has_overshot(booster)]
        if not tree_counts:
            break
    return boosters


def _find_bin_edges(x: Array, w: Array) -> dict[int, Array]:
    """Return the weighted quantiles of each column with more than _BIN_COUNT values.

    scikit-learn 1.9 finds the same ones, but sorts the column again for each.
    """
    bin_edges, probabilities = {}, np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]
    for index, column in enumerate(x.T):
        is_present = ~np.isnan(column) & (w > 0)
        if len(np.unique(values := column[is_present])) > _BIN_COUNT:
            quantiles = np.quantile(values, probabilities, weights=w[is_present], method="inverted_cdf")
            bin_edges[index] = np.unique(quantiles)
    return bin_edges


def _bin_columns(x: Array, bin_edges: Mapping[int, Array]) -> Array:
    """Return `x` with the index of its right-closed bin in place of each value of the columns in `bin_edges`."""
    x = x.copy() if bin_edges else x
    for index, edges in bin_edges.items():
        x[:, index] = np.where(np.isnan(x[:, index]), np.nan, edges.searchsorted(x[:, index]))
    return x


def _fill_empty_columns(x: Array) -> Array:
    """Return `x` with a constant, which no tree splits on, in each column that scikit-learn could not bin.

    It bins a sample of at most _BINNED_ROWS rows, and fails if a column has no value there.
    """
    value_counts = np.count_nonzero(~np.isnan(x), axis=0)
    min_count = 1 if len(x) <= _BINNED_ROWS else 15 * len(x) / _BINNED_ROWS  # all missed with p = e^-15
    return np.where(value_counts < min_count, 0.0, x)


def _has_overshot(booster: Any) -> bool:
    """Return whether the last tree raised the training loss. A leaf's Newton step is unbounded at low curvature."""
    scores = booster.train_score_
    return not scores[-1] >= scores[-2] - 1e-6 * (scores[-2] - scores[0]) - 1e-12 * abs(scores[0])
