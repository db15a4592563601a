"""Fit scikit-learn decision trees, for `Tree` and `Forest`."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.adapters.features import FeatureEncoder, OffsetTransform, expand_probabilities
from heldout.models.forms.composite import Form
from heldout.models.forms.linear import LinearForm
from heldout.models.forms.trees import StoredTree, TreesForm
from heldout.numerics import Array

_thread_state = threading.local()


def get_random_state(seed: int) -> np.random.RandomState:
    """Return this thread's RandomState, reseeded with `seed`. Creating one costs more than a small tree."""
    if not hasattr(_thread_state, "random"):
        _thread_state.random = np.random.RandomState()
    _thread_state.random.seed(seed)
    return _thread_state.random


def get_unit_indices(block: Block) -> Array:
    """Return each row's sampling unit: its group if there are groups, else the row itself."""
    return np.arange(len(block)) if block.group is None else np.unique(block.group, return_inverse=True)[1]


class RangeScaler(NamedTuple):
    """Shifts and scales extreme columns, as scikit-learn's trees use float32 and ignore small differences."""

    shift: Array
    scale: Array

    @staticmethod
    def from_values(values: Array, *, allow_shift: bool = True) -> "RangeScaler | None":
        """Return a scaler for `values`, or None if no column needs one."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        span = high - low
        needs_shift = (np.abs(low) > 4096 * span) & (span > 0) & allow_shift
        needs_scale = (span > 0) & ((span < 2.0**-6) | (span > 2.0**100))
        if not (needs_shift | needs_scale).any():
            return None
        return RangeScaler(
            np.where(needs_shift, low, 0.0), np.where(needs_scale, np.ldexp(1.0, np.frexp(span)[1]), 1.0)
        )

    def transform(self, values: Array) -> Array:
        return (values - self.shift) / self.scale

    def inverse_transform(self, values: Array) -> Array:
        return values * self.scale + self.shift


@dataclass(frozen=True, eq=False)
class TreeEncoder:
    """Converts a block to a tree's float32 feature matrix."""

    features: FeatureEncoder
    scaler: RangeScaler | None
    target: OffsetTransform

    def __call__(self, block: Block) -> Array:
        return self.rescale(self.features(block))

    def export(self, trees: Sequence[StoredTree]) -> Form | None:
        """Return the form that averages `trees`."""
        shift, scale = self.scaler or (None, None)
        base = LinearForm(np.zeros(trees[0].leaves.shape[1]))
        return self.target.export(
            TreesForm(base, self.features.export(), trees, True, shift, scale, single_precision=True)
        )

    def rescale(self, x: Array) -> Array:
        return (x if self.scaler is None else self.scaler.transform(x)).astype(np.float32)


class FittedTree(NamedTuple):
    """A fitted tree structure and the prediction at each node."""

    nodes: Any  # scikit-learn's Tree
    values: Array  # each node's prediction

    def export(self, is_split: Array | None = None) -> StoredTree:
        """Return the tree, or the subtree that has only the splits in the mask `is_split`."""
        nodes = self.nodes
        return StoredTree.from_nodes(
            nodes.children_left >= 0 if is_split is None else is_split,
            nodes.feature,
            nodes.threshold,
            nodes.missing_go_to_left,
            nodes.children_left,
            nodes.children_right,
            self.values,
        )

    def predict(self, x: Array) -> Array:
        return self.values[self.nodes.apply(x)]


def find_parents(nodes: Any) -> Array:
    """Return the parent index of each node. The root is its own parent."""
    parents, split_nodes = np.zeros(nodes.node_count, np.intp), np.flatnonzero(nodes.children_left >= 0)
    parents[nodes.children_left[split_nodes]] = parents[nodes.children_right[split_nodes]] = split_nodes
    return parents


@dataclass(frozen=True, eq=False)
class TreeTrainingData:
    """Training arrays, converted once for any number of trees."""

    encoder: TreeEncoder
    x: Array
    y: Array
    w: Array | None
    y_scaler: RangeScaler | None
    class_count: int
    is_count: bool  # zeros may occur, but a prediction of zero would have infinite deviance

    @staticmethod
    def from_block(dataset: Dataset, block: Block) -> "TreeTrainingData":
        features, target = FeatureEncoder.learn(dataset, block), OffsetTransform.from_dataset(dataset)
        x, (y, w) = features(block), target.remove_offset(block)
        encoder = TreeEncoder(features, RangeScaler.from_values(x), target)
        is_count = 1 <= (target.power or 0) < 2
        y_scaler = None if dataset.schema.classes else RangeScaler.from_values(y, allow_shift=not is_count)
        y = y if y_scaler is None else y_scaler.transform(y)
        return TreeTrainingData(
            encoder, encoder.rescale(x), y, w, y_scaler, len(dataset.schema.classes), is_count
        )

    @property
    def impurity_scale(self) -> float:
        """The factor that converts a tree's impurities to the units of the response."""
        return 1.0 if self.y_scaler is None else float(self.y_scaler.scale) ** (1 if self.is_count else 2)

    def fit_tree(self, seed: int, w: Array | None, depth: int | None, **options: Any) -> FittedTree:
        """Fit one tree with weights `w`, passing `options` to scikit-learn."""
        from sklearn import config_context
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

        use_poisson = self.is_count and bool((self.y if w is None else self.y * w).any())
        tree_class = DecisionTreeClassifier if self.class_count else DecisionTreeRegressor
        criterion = "gini" if self.class_count else "poisson" if use_poisson else "squared_error"
        max_depth = depth and min(depth, len(self.y))
        tree = tree_class(
            criterion=criterion, max_depth=max_depth, random_state=get_random_state(seed), **options
        )
        with config_context(
            skip_parameter_validation=True, assume_finite=not self.encoder.features.incomplete
        ):
            # Only scikit-learn's input check detects the columns with missing values.
            tree.fit(self.x, self.y, w, check_input=bool(self.encoder.features.incomplete))
        values = tree.tree_.value[:, 0]
        if self.class_count:
            return FittedTree(
                tree.tree_, expand_probabilities(values, tree.classes_.astype(np.intp), self.class_count)
            )
        values = values[:, 0]
        if use_poisson and not values.all():  # rounding error can let a split leave one side without counts
            values = np.where(values > 0, values, values[find_parents(tree.tree_)])
        return FittedTree(
            tree.tree_, values if self.y_scaler is None else self.y_scaler.inverse_transform(values)
        )
