"""What scikit-learn's scalers would learn from each training set, from one pass over the blocks."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from heldout.model_selection.solvers.blocks import Blocks, map_blocks
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import take_rows

_BLOCK_CELL_COUNT = 200_000  # small enough to stay in cache for the four reductions
# Below this ratio of SD to magnitude, rounding decides whether scikit-learn takes a column for constant.
_MIN_RELATIVE_SD = 1e-6


class ColumnStatistics(NamedTuple):
    """Unweighted statistics of the training rows, each of shape (splits, columns)."""

    mean: Array
    sd: Array
    minimum: Array
    maximum: Array

    @property
    def is_constant(self) -> Array:
        return self.minimum == self.maximum

    @property
    def is_resolved(self) -> Array:
        """Whether the column is exactly constant, or varies by much more than its rounding error."""
        varies = (self.sd > _MIN_RELATIVE_SD * np.abs(self.mean)) & (self.sd > 1e-12) & (self.sd < 1e100)
        return self.is_constant | varies

    def get_transform(self, scaler: Any) -> tuple[Array, Array]:
        """Return the `shift` and `scale` for which `scaler` would output (x - shift) / scale."""
        zeros, ones = np.zeros_like(self.mean), np.ones_like(self.mean)
        if scaler is None:
            return zeros, ones
        if type(scaler) is StandardScaler:
            scale = np.where(self.is_constant, 1, self.sd) if scaler.with_std else ones
            return self.mean if scaler.with_mean else zeros, scale
        if type(scaler) is MinMaxScaler:
            return self.minimum, np.where(self.is_constant, 1, self.maximum - self.minimum)
        magnitude = np.maximum(-self.minimum, self.maximum)
        return zeros, np.where(magnitude < 10 * np.finfo(float).eps, 1, magnitude)


def compute_column_statistics(X: Array, blocks: Blocks) -> ColumnStatistics:
    blocks = blocks.subdivide(max(_BLOCK_CELL_COUNT // X.shape[1], 256))

    def summarize_block(rows: Array) -> Array:
        columns = np.ascontiguousarray(take_rows(X, rows).T)
        minimum, maximum, mean = columns.min(axis=1), columns.max(axis=1), columns.mean(axis=1)
        columns -= mean[:, None]
        return np.array([mean, np.vecdot(columns, columns), minimum, maximum])

    summaries = np.array(map_blocks(summarize_block, blocks.row_indices, X.size))
    counts, statistics = np.array([len(rows) for rows in blocks.row_indices]), []
    for is_member in blocks.membership:
        means, squares, minima, maxima = summaries[is_member].swapaxes(0, 1)
        row_count = counts[is_member].sum()
        minimum, maximum = minima.min(axis=0), maxima.max(axis=0)
        mean = (counts[is_member] @ means / row_count).clip(minimum, maximum)
        variance = (squares.sum(axis=0) + counts[is_member] @ np.square(means - mean)) / row_count
        statistics.append([mean, np.sqrt(variance), minimum, maximum])
    return ColumnStatistics(*np.array(statistics).swapaxes(0, 1))
