"""A regression or classification tree, cut at several depths or pruned by cost-complexity."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.adapters.features import check_feature_matrix
from heldout.models.base import Fit, FitWarning, ModelTags, validate_tuning_values
from heldout.models.forms.composite import Form
from heldout.models.trees.fit import FittedTree, TreeEncoder, TreeTrainingData, find_parents
from heldout.models.trees.grid import Options, TreeGridModel, validate_counts
from heldout.numerics import Array

MAX_DEFAULT_DEPTH = 20
_AUTO_ALPHA_RATIOS = np.geomspace(1e-5, 0.5, 30)  # to the impurity of the root


@dataclass(frozen=True, eq=False)
class TreeFit(Fit):
    """One fitted tree. Each candidate cuts it at its depth, and then prunes it with its alpha."""

    encoder: TreeEncoder
    tree: FittedTree
    depths: Sequence[int]
    alphas: Sequence[float]  # in the units of the tree's impurities

    @cached_property
    def _splits_by_depth(self) -> list[Array]:
        nodes = self.tree.nodes
        splits = np.flatnonzero(nodes.children_left >= 0)
        depths = nodes.compute_node_depths()[splits]
        return np.split(splits[depths.argsort()], np.bincount(depths).cumsum()[1:-1])

    def _find_subtree(self, candidate: int) -> tuple[Array, Array]:
        """Return a mask of the candidate's splits, and for each node the one that predicts in its place.

        The subtree is the smallest that minimizes impurity + alpha · leaves, which weakest-link pruning also finds.
        """
        nodes, alpha = self.tree.nodes, self.alphas[candidate]
        left, right, weights = nodes.children_left, nodes.children_right, nodes.weighted_n_node_samples
        costs, is_split = nodes.impurity * weights / weights[0] + alpha, np.zeros(nodes.node_count, bool)
        levels = self._splits_by_depth[: self.depths[candidate]]
        for splits in reversed(levels):
            split_costs = costs[left[splits]] + costs[right[splits]]
            is_split[splits] = (split_costs < (1 - 1e-13) * costs[splits]) | (alpha == 0)
            costs[splits] = np.minimum(costs[splits], split_costs)
        substitutes = np.arange(nodes.node_count)
        for splits in self._splits_by_depth:
            is_split[splits] &= substitutes[splits] == splits
            pruned = splits[~is_split[splits]]
            substitutes[left[pruned]] = substitutes[right[pruned]] = substitutes[pruned]
        return is_split, substitutes

    @cached_property
    def _substitutes(self) -> Array:
        return np.array([self._find_subtree(candidate)[1] for candidate in range(len(self.depths))], np.int32)

    def _cut_paths(self, leaves: Array) -> Array:
        """Return the ancestors of `leaves` at each of `depths`. Without pruning, this is faster than subtrees."""
        nodes = self.tree.nodes
        parents, node_depths = find_parents(nodes), nodes.compute_node_depths() - 1
        leaves_by_depth = {}
        for depth in range(nodes.max_depth, min(*self.depths, nodes.max_depth) - 1, -1):
            leaves_by_depth[depth] = leaves = np.where(node_depths[leaves] > depth, parents[leaves], leaves)
        return np.array([leaves_by_depth[min(depth, nodes.max_depth)] for depth in self.depths])

    def predict(self, block: Block) -> Array:
        leaves = self.tree.nodes.apply(self.encoder(block))
        leaves = self._substitutes[:, leaves] if any(self.alphas) else self._cut_paths(leaves)
        return self.encoder.target.restore_offset(self.tree.values[leaves], block)

    def export(self, candidate: int) -> Form | None:
        return self.encoder.export([self.tree.export(self._find_subtree(candidate)[0])])

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.encoder.features.warnings


@dataclass(frozen=True)
class Tree(TreeGridModel):
    """A decision tree, with a candidate for each combination of the tuning values.

    Every `depth` and `ccp_alpha` is read from one grown tree.

    Parameters
    ----------
    formula : str, optional
        The response and predictors. With ``(X, y)`` data, it defaults to every column.
    depth : int or iterable of int, optional
        The maximum depth. The default is 1 up to 20, fewer for a small table, or no limit with `ccp_alpha`.
    min_samples_leaf : int or iterable of int, default 1
        The minimum number of training rows in a leaf.
    ccp_alpha : float, iterable of float or "auto", optional
        The cost of a leaf in cost-complexity pruning, as in scikit-learn. ``"auto"`` is 30 values, from 1e-5 to
        0.5 times the impurity of the root. The default is no pruning.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": list(range(30)), "y": [x + x % 3 for x in range(30)]}
    >>> ho.compare(Tree("y ~ x", depth=[1, 3]), table, cv=3).best.label
    'tree(depth=3): y ~ x'
    """

    depth: int | Iterable[int | None] | None = None
    min_samples_leaf: int | Iterable[int] = 1
    ccp_alpha: float | Iterable[float] | Literal["auto"] | None = None

    tags = ModelTags(accepts_streaming=False, expensive=True, single_threaded=True, accepts_missing=True)
    path_names = ("depth", "ccp_alpha")

    def settle(self, dataset: Dataset) -> Self:
        check_feature_matrix(dataset, "A tree")
        depth, alphas = validate_counts(self.depth, "depth", optional=True), self.ccp_alpha
        if alphas is None and not isinstance(depth, tuple):
            max_depth = min(MAX_DEFAULT_DEPTH, dataset.row_count.bit_length() + 1)
            depth = (depth,) if depth else tuple(range(1, max_depth + 1))
        if isinstance(alphas, str) and alphas == "auto":
            training_data = TreeTrainingData.from_block(dataset, dataset.gather())
            impurity = training_data.fit_tree(dataset.seed, training_data.w, 1).nodes.impurity[0]
            alphas = max(impurity, 0) * training_data.impurity_scale * _AUTO_ALPHA_RATIOS
        return replace(
            self,
            depth=depth,
            min_samples_leaf=validate_counts(self.min_samples_leaf, "min_samples_leaf"),
            ccp_alpha=None if alphas is None else validate_tuning_values(alphas, "ccp_alpha"),
        )

    def fit_paths(self, dataset: Dataset, paths: Sequence[Sequence[Options]]) -> list[Fit]:
        training_data = TreeTrainingData.from_block(dataset, dataset.gather())

        def fit_path(path: Sequence[Options]) -> Fit:
            depths = [options["depth"] or dataset.row_count for options in path]
            alphas = [(options["ccp_alpha"] or 0) / training_data.impurity_scale for options in path]
            tree = training_data.fit_tree(
                dataset.seed, training_data.w, max(depths), min_samples_leaf=path[0]["min_samples_leaf"]
            )
            return TreeFit(training_data.encoder, tree, depths, alphas)

        return list(map(fit_path, paths))
