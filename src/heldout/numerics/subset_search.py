"""Forward, backward and best subset searches, each on a stack of least-squares problems at once.

A problem is a Gram matrix G and a target t, with columns scaled to at most unit length. A subset S explains
tₛᵀGₛₛ⁻¹tₛ of the sum of squares. Each search returns masks of shape (problems, sizes, columns).
"""

from typing import NamedTuple

import numpy as np

from heldout.numerics import Array

COLLINEARITY_TOL = 1e-9  # a column with less unexplained sum of squares is collinear
_TIE_TOLERANCE = 1e-10  # relative; rounding error must not decide between equivalent columns
_SINGULAR_RIDGE = 1e-8  # its bias equals the rounding error that it causes
_MAX_BATCH_CELLS = 150_000  # so that a batch of nodes stays in cache


class NodeLimitError(Exception):
    """Branch and bound reached `max_node_count`."""


def search_forward(grams: Array, targets: Array, sizes: Array) -> Array:
    """Add the column that most lowers the RSS, until none is left that is not collinear."""
    problems, step_count = np.arange(len(grams)), min(int(sizes.max()), targets.shape[1])
    factors = np.zeros((len(grams), step_count, targets.shape[1]))
    norms, residuals = grams.diagonal(axis1=1, axis2=2).copy(), targets.copy()
    entry_steps = np.full(targets.shape, np.inf)
    for step in range(step_count):
        gains = np.where(norms > COLLINEARITY_TOL, residuals**2 / norms, -1)
        max_gains = gains.max(axis=1, keepdims=True)
        pivots = (gains >= max_gains * (1 - _TIE_TOLERANCE)).argmax(axis=1)
        is_active = max_gains[:, 0] >= 0
        scales = np.where(is_active, norms[problems, pivots] ** -0.5, 0)[:, None]
        explained = (factors[problems, :step, pivots][:, None] @ factors[:, :step])[:, 0]
        factors[:, step] = (grams[problems, pivots] - explained) * scales
        residuals -= factors[:, step] * (residuals[problems, pivots, None] * scales)
        norms -= factors[:, step] ** 2
        entry_steps[problems[is_active], pivots[is_active]] = step
    return entry_steps[:, None] < sizes[:, None]


class _Nodes(NamedTuple):
    """Fits that have the same number of free columns. A column that is not free is either forced or dropped."""

    inverses: Array  # the free columns' block of G⁻¹
    slopes: Array  # of the free columns
    columns: Array  # the free columns' indices
    problems: Array
    costs: Array  # the RSS above that of all columns
    masks: Array  # the forced and free columns

    @staticmethod
    def from_problems(grams: Array, targets: Array) -> "_Nodes":
        inverses, (count, size) = np.linalg.inv(grams), targets.shape
        columns, slopes = np.tile(np.arange(size), (count, 1)), (inverses @ targets[..., None])[..., 0]
        return _Nodes(
            inverses, slopes, columns, np.arange(count), np.zeros(count), np.ones((count, size), bool)
        )

    def take(self, selection: Array | slice) -> "_Nodes":
        return _Nodes(*(array[selection] for array in self))

    def compute_drop_costs(self) -> Array:
        return self.slopes**2 / self.inverses.diagonal(axis1=1, axis2=2)

    def move_to_end(self, positions: Array) -> None:
        """Swap each node's free column at `positions` with its last."""
        rows = np.arange(len(positions))
        for array in (self.inverses, self.inverses.mT, self.slopes, self.columns):
            array[rows, positions], array[:, -1] = array[:, -1].copy(), array[rows, positions]

    def force_last(self) -> "_Nodes":
        return self._replace(
            inverses=self.inverses[:, :-1, :-1], slopes=self.slopes[:, :-1], columns=self.columns[:, :-1]
        )

    def drop_last(self) -> "_Nodes":
        row, pivot, slope = self.inverses[:, -1, :-1], self.inverses[:, -1, -1:], self.slopes[:, -1:]
        ratios, masks = row / pivot, self.masks.copy()
        masks[np.arange(len(masks)), self.columns[:, -1]] = False
        inverses = np.einsum("ni,nj->nij", ratios, row)
        np.subtract(self.inverses[:, :-1, :-1], inverses, out=inverses)
        slopes, costs = self.slopes[:, :-1] - ratios * slope, self.costs + (slope**2 / pivot)[:, 0]
        return _Nodes(inverses, slopes, self.columns[:, :-1], self.problems, costs, masks)


def search_backward(grams: Array, targets: Array, sizes: Array) -> Array:
    """Drop the column that least raises the RSS. The Gram matrices must have full rank."""
    return _eliminate(_Nodes.from_problems(grams, targets))[0][:, np.minimum(sizes, targets.shape[1])]


def _eliminate(nodes: _Nodes) -> tuple[Array, Array]:
    """Return the masks and the costs of backward elimination, for every size from zero."""
    masks, costs = [nodes.masks], [nodes.costs]
    while nodes.slopes.shape[1]:
        drop_costs = nodes.compute_drop_costs()
        is_tied = drop_costs <= drop_costs.min(axis=1, keepdims=True) * (1 + _TIE_TOLERANCE)
        nodes.move_to_end(np.where(is_tied, nodes.columns, -1).argmax(axis=1))
        nodes = nodes.drop_last()
        masks.append(nodes.masks)
        costs.append(nodes.costs)
    return np.stack(masks[::-1], axis=1), np.stack(costs[::-1], axis=1)


def search_best(grams: Array, targets: Array, sizes: Array, max_node_count: int) -> Array:
    """Find the subsets with the lowest RSS by branch and bound, starting from those of backward elimination.

    A node stands for every subset of its free columns. It branches on the most important one, which its
    children force and drop, so that the nodes of a level have one shape and are processed as arrays.
    """
    column_count, sizes = targets.shape[1], np.minimum(sizes, targets.shape[1])
    is_singular = np.linalg.eigvalsh(grams)[:, 0] < COLLINEARITY_TOL
    grams = grams + _SINGULAR_RIDGE * is_singular[:, None, None] * np.eye(column_count)
    best_masks, best_costs = _eliminate(_Nodes.from_problems(grams, targets))
    best_costs[:, np.setdiff1d(np.arange(column_count + 1), sizes[sizes > 0])] = -np.inf
    stack, node_count = [_Nodes.from_problems(grams, targets)], 0
    while stack:
        nodes = stack.pop()
        if (node_count := node_count + len(nodes.costs)) > max_node_count:
            raise NodeLimitError
        children = _branch(nodes, best_masks, best_costs)
        batch_size = 1 + _MAX_BATCH_CELLS // nodes.inverses[0].size
        starts = range(0, len(children.costs), batch_size)
        stack += [children.take(slice(start, start + batch_size)) for start in starts]
    return best_masks[:, sizes]


def _branch(nodes: _Nodes, best_masks: Array, best_costs: Array) -> _Nodes:
    """Record any better subsets in `best_masks` and `best_costs`, and return the children that may hold more."""
    drop_costs, node_sizes = nodes.compute_drop_costs(), nodes.masks.sum(axis=1)
    sorted_costs = np.sort(drop_costs, axis=1)
    costs = nodes.costs + sorted_costs[:, 0]
    improved = np.flatnonzero(costs < best_costs[nodes.problems, node_sizes - 1] * (1 - _TIE_TOLERANCE))
    if len(improved):
        np.minimum.at(best_costs, (nodes.problems[improved], node_sizes[improved] - 1), costs[improved])
        improved = improved[costs[improved] == best_costs[nodes.problems[improved], node_sizes[improved] - 1]]
        masks = nodes.masks[improved]
        masks[np.arange(len(masks)), nodes.columns[improved, drop_costs[improved].argmin(axis=1)]] = False
        best_masks[nodes.problems[improved], node_sizes[improved] - 1] = masks

    # Dropping several columns costs at least the most that one of them costs alone. It also costs at least the
    # sum of those costs, each divided by 1 + its positive correlations in G⁻¹, with signs that make slopes positive.
    scales = np.copysign(nodes.inverses.diagonal(axis1=1, axis2=2) ** -0.5, nodes.slopes)[..., None]
    absolute_sums, signed_sums = np.abs(nodes.inverses) @ np.abs(scales), nodes.inverses @ scales
    additive_costs = 2 * drop_costs / (np.abs(scales) * absolute_sums + scales * signed_sums)[..., 0]
    summed_costs = np.sort(additive_costs, axis=1).cumsum(axis=1)
    target_sizes = node_sizes[:, None] - np.arange(2, drop_costs.shape[1] + 1)
    slack = best_costs[nodes.problems[:, None], target_sizes] * (1 - _TIE_TOLERANCE) - nodes.costs[:, None]
    is_open = np.maximum(sorted_costs, summed_costs)[:, 1:] < slack
    positions = drop_costs.argmax(axis=1)
    pivot_costs = np.take_along_axis(additive_costs, positions[:, None], axis=1)
    can_drop = (is_open & (np.maximum(sorted_costs[:, -1:], pivot_costs + summed_costs[:, :-1]) < slack)).any(
        axis=1
    )
    nodes.move_to_end(positions)
    children = nodes.take(can_drop).drop_last(), nodes.force_last().take(is_open[:, :-1].any(axis=1))
    return _Nodes(*map(np.concatenate, zip(*children, strict=True)))
