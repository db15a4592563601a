"""Protection of results from later changes to the caller's arrays: small ones are copied, large ones checksummed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from heldout.data.block import Block
from heldout.errors import InputError
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks
from heldout.parallel import map_tasks
from heldout.parallel.limits import one_blas_thread

HAS_COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
MAX_COPIED_BYTES = 50e6
_CHUNK_ROW_COUNT = 8192
_MIN_ROW_LENGTH = 1600
_MAX_MAGNITUDE = 1e140


@cache
def _get_multipliers() -> Array:
    return np.random.default_rng(0).uniform(1, 2, _CHUNK_ROW_COUNT)


def compute_checksums(values: Array) -> Array:
    """Return a randomly weighted sum for each chunk of rows, and for each column of a 2-D `values`.

    The weights make the sums depend on the order of the rows. NaN and infinity propagate, so the same pass
    over memory also validates the values: see `are_bounded`.
    """
    if values.ndim == 1:
        return _sum_chunks(values)
    slices = split_into_blocks(len(values), values.shape[1])
    return np.concatenate(list(map_tasks(lambda row_slice: _sum_matrix(values[row_slice]), slices)))


def _sum_matrix(matrix: Array) -> Array:
    """Return the flattened checksums of `matrix`. BLAS is twice as fast on long rows, so short ones are joined."""
    join_count = max(1, _MIN_ROW_LENGTH // max(matrix.shape[1], 1)) if matrix.flags.c_contiguous else 1
    split_index = len(matrix) - len(matrix) % join_count
    joined = matrix[:split_index].reshape(split_index // join_count, join_count * matrix.shape[1])
    return np.append(_sum_chunks(joined), _sum_chunks(matrix[split_index:]))


def _sum_chunks(values: Array) -> Array:
    multipliers, split_index = _get_multipliers(), len(values) - len(values) % _CHUNK_ROW_COUNT
    last_sum = (multipliers[: len(values) - split_index] @ values[split_index:])[None]
    if not split_index:
        return last_sum
    chunks = values[:split_index].reshape(-1, _CHUNK_ROW_COUNT, *values.shape[1:])
    return np.concatenate(
        [np.vecdot(chunks, multipliers) if values.ndim == 1 else multipliers @ chunks, last_sum]
    )


def are_bounded(checksums: Array) -> bool:
    """Return whether `checksums` show that all the summed values are finite and small enough to square."""
    return bool(np.abs(checksums).max(initial=0) < _MAX_MAGNITUDE)


def _compute_finite_checksums(values: Array, checksums: Array | None = None) -> Array:
    """Return `checksums`, computed if not given. A missing value would mask its chunk, so it counts as pi."""
    checksums = compute_checksums(values) if checksums is None else checksums
    if values.ndim == 1 and np.isnan(checksums).any():
        return compute_checksums(np.where(np.isnan(values), np.pi, values))
    return checksums


@dataclass(frozen=True, eq=False)
class SharedArrays:
    """Arrays that may share memory with the caller's input, each with its checksums at the time of the call."""

    checksummed: tuple[tuple[Array, Array], ...] = ()
    frame: pd.DataFrame | None = None  # a shallow copy, which makes pandas copy on the caller's next write

    def check_unchanged(self) -> None:
        """Raise `InputError` if any of the arrays was modified in place."""
        with one_blas_thread(), np.errstate(all="ignore"):
            for values, checksums in self.checksummed:
                if not np.array_equal(_compute_finite_checksums(values), checksums):
                    raise InputError(
                        "The data were changed in place after this result was computed, and they were too large "
                        "for it to keep a copy. Run compare again, and pass a copy if you will change them."
                    )


def snapshot_block(block: Block, checksums: Mapping[int, Array], data: Any) -> tuple[Block, SharedArrays]:
    """Return `block` with copies of the arrays that `data` may share or, above `MAX_COPIED_BYTES`, a guard on them.

    `checksums` holds those of every array that may be shared, by the array's `id`.
    """
    is_file = isinstance(data, str | PathLike)  # then only roles given as arrays can be shared
    arrays = [block.w, block.exposure] if is_file else [*block.columns.values(), block.matrix]
    shared = {id(array): array for array in arrays if array is not None and id(array) in checksums}
    if sum(array.nbytes for array in shared.values()) > MAX_COPIED_BYTES:
        checksummed = [
            (array, _compute_finite_checksums(array, checksums[id(array)])) for array in shared.values()
        ]
        frame = data.copy(deep=False) if isinstance(data, pd.DataFrame) else None
        return block, SharedArrays(tuple(checksummed), frame)
    copies = {array_id: array.copy(order="K") for array_id, array in shared.items()}
    columns = {key: copies.get(id(column), column) for key, column in block.columns.items()}
    return replace(block, columns=columns, matrix=copies.get(id(block.matrix), block.matrix)), SharedArrays()
