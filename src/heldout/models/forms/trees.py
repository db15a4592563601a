"""A sum of decision trees as a stored form."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.models.forms.linear import LinearForm
from heldout.models.forms.variables import Columns, LevelCounts, Record, multiply_columns, require
from heldout.numerics import Array

_MAX_FEATURE_CELL_COUNT = 2_000_000
_PATH_COUNT = 16_384  # of (tree, row) pairs that descend together, so that they fit the cache
_LEVELS_PER_PASS = 3  # removing finished paths costs as much as descending one level


class StoredTree(Record):
    """The splits of one tree, from the root, and its leaves. A negative child c is the leaf −c − 1."""

    features: Array
    thresholds: Array  # a value at or below goes left
    missing_left: Array  # 1 if a missing value goes left
    left: Array
    right: Array
    leaves: Array  # (leaves, outputs)
    first_output: int = 0  # the output that the first column of `leaves` is added to

    @staticmethod
    def from_nodes(
        is_split: Array,
        features: Array,
        thresholds: Array,
        missing_left: Array,
        left: Array,
        right: Array,
        values: Array,
        first_output: int = 0,
    ) -> "StoredTree":
        """Convert arrays by node, with the root first. Only the root and the children of `is_split` are kept."""
        left, right, is_leaf = left[is_split], right[is_split], np.zeros(len(is_split), bool)
        is_leaf[0] = is_leaf[left] = is_leaf[right] = True
        is_leaf &= ~is_split
        child_ids = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(is_leaf)).astype(np.int32)
        return StoredTree(
            features[is_split].astype(np.int32),
            np.nan_to_num(thresholds[is_split]),  # infinity only separates the missing values
            missing_left[is_split].astype(np.int8),
            child_ids[left],
            child_ids[right],
            values.reshape(len(values), -1)[is_leaf],
            first_output,
        )

    def check(self, feature_count: int, output_count: int) -> None:
        arrays = (self.features, self.thresholds, self.missing_left, self.left, self.right)
        count = self.left.size
        require({array.shape for array in arrays} == {(count,)}, "the arrays of a tree have unequal lengths")
        require(
            self.leaves.ndim == 2 and len(self.leaves) == count + 1, "a tree has the wrong number of leaves"
        )
        require(0 <= self.first_output <= output_count - self.leaves.shape[1], "a tree has too many outputs")
        require(
            ((self.features >= 0) & (self.features < feature_count)).all(), "a tree uses an unknown feature"
        )
        # Each node has one parent, which precedes it, so every path ends in a leaf.
        children = np.array([self.left, self.right])
        is_tree = not count or np.array_equal(np.sort(children, None), np.r_[-count - 1 : 0, 1:count])
        require(
            is_tree and ((children < 0) | (children > np.arange(count))).all(), "a tree has invalid children"
        )


class _StackedNodes(NamedTuple):
    """The nodes of all trees in one table: each tree's splits, then its leaves, which are their own children."""

    roots: Array
    features: Array
    thresholds: Array
    missing_right: Array
    children: Array  # the left and the right child of each node in turn

    @staticmethod
    def from_trees(trees: Sequence[StoredTree]) -> "_StackedNodes":
        roots = np.cumsum([0, *(2 * len(tree.left) + 1 for tree in trees)])
        features, thresholds = np.zeros(roots[-1], np.intp), np.zeros(roots[-1])
        missing_right, children = np.zeros(roots[-1], bool), np.arange(roots[-1]).repeat(2).reshape(-1, 2)
        for tree, root in zip(trees, roots.tolist(), strict=False):
            splits, child_ids = slice(root, root + len(tree.left)), np.column_stack([tree.left, tree.right])
            features[splits], thresholds[splits] = tree.features, tree.thresholds
            missing_right[splits] = tree.missing_left == 0
            children[splits] = np.where(child_ids < 0, splits.stop - 1 - child_ids, root + child_ids)
        return _StackedNodes(roots[:-1], features, thresholds, missing_right, children.ravel())

    def find_leaves(self, roots: Array, x: Array, has_missing: bool) -> Array:
        """Return the node that each row of `x` reaches from each of `roots`: (roots, rows)."""
        nodes, row_starts = roots.repeat(len(x)), np.tile(np.arange(len(x)) * x.shape[1], len(roots))
        leaves, path_indices = nodes.copy(), np.arange(len(nodes))
        while len(nodes):
            for _ in range(_LEVELS_PER_PASS):
                values = x.take(row_starts + self.features.take(nodes, mode="clip"), mode="clip")
                goes_right = values > self.thresholds.take(nodes, mode="clip")
                if has_missing:
                    goes_right |= np.isnan(values) & self.missing_right.take(nodes)
                nodes = self.children.take(2 * nodes + goes_right, mode="clip")
            leaves[path_indices] = nodes
            active = np.flatnonzero(self.children.take(2 * nodes, mode="clip") != nodes)
            nodes = nodes.take(active)
            row_starts = row_starts.take(active)
            path_indices = path_indices.take(active)
        return leaves.reshape(len(roots), len(x))


class TreesForm(Record, tag="trees", dict=True):
    """`base` plus the sum, or the mean, of the leaves that a row reaches in `trees`."""

    base: LinearForm
    features: Sequence[Sequence[Columns]]  # each term gives the products of its variables' columns
    trees: Sequence[StoredTree]
    average: bool = False
    shift: Array | None = None  # splits are on (feature − shift) / scale
    scale: Array | None = None
    single_precision: bool = False  # and on that value rounded to 32 bits

    @cached_property
    def _nodes(self) -> _StackedNodes:
        return _StackedNodes.from_trees(self.trees)

    def evaluate(self, block: Block) -> Array:
        feature_count = sum(len(multiply_columns(term, block.take(slice(1)))) for term in self.features)
        step = max(1, min(_PATH_COUNT, _MAX_FEATURE_CELL_COUNT // feature_count))
        return np.hstack(
            [
                self._evaluate_chunk(block.take(slice(start, start + step)))
                for start in range(0, len(block), step)
            ]
        )

    def _evaluate_chunk(self, block: Block) -> Array:
        x = np.concatenate([multiply_columns(term, block) for term in self.features]).T
        if self.shift is not None and self.scale is not None:
            x = (x - self.shift) / self.scale
        x = np.ascontiguousarray(x.astype(np.float32) if self.single_precision else x, float)
        base = self.base.evaluate(block)
        has_missing = bool(np.isnan(x).any())
        step = _PATH_COUNT // len(block)
        total = np.zeros(base.shape) if self.average else base
        for start in range(0, len(self.trees), step):
            roots = self._nodes.roots[start : start + step]
            nodes = self._nodes.find_leaves(roots, x, has_missing) - roots[:, None]
            for tree, tree_nodes in zip(self.trees[start : start + step], nodes, strict=True):
                outputs = slice(tree.first_output, tree.first_output + tree.leaves.shape[1])
                total[outputs] += tree.leaves.take(tree_nodes - len(tree.left), axis=0).T
        return total / len(self.trees) + base if self.average else total

    def check(self, level_counts: LevelCounts) -> int:
        output_count = self.base.check(level_counts)
        feature_count = sum(prod(variable.check(level_counts) for variable in term) for term in self.features)
        require(
            feature_count and all(self.features) and self.trees, "an ensemble has no features or no trees"
        )
        shapes = {None if values is None else values.shape for values in (self.shift, self.scale)}
        require(shapes in ({None}, {(feature_count,)}), "shift and scale do not match the features")
        for tree in self.trees:
            tree.check(feature_count, output_count)
        return output_count
