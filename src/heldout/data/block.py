"""A block of encoded rows, the unit of data that models process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from heldout.numerics import Array
from heldout.numerics.grouping import invert_permutation
from heldout.numerics.linalg.matrix import take_rows

# The # prefix prevents collisions with formula keys.
RESPONSE, WEIGHT, EXPOSURE, GROUP = "#response", "#weight", "#exposure", "#group"
POSITION, UNIT_INDEX, INPUT_INDEX = "#position", "#unit_index", "#input_index"


class _LazySelection(Mapping[str, Array]):
    """The rows `index` (without duplicates) of each column, copied on access."""

    def __init__(self, columns: Mapping[str, Array], index: Array) -> None:
        self.columns, self.index, self.cache = columns, index, dict[str, Array]()

    def __getitem__(self, key: str) -> Array:
        if key in self.cache:
            return self.cache[key]
        column = self.columns[key].take(self.index, mode="clip")
        if key in (RESPONSE, WEIGHT):  # read in every pass; predictors are cached in the design matrix
            self.cache[key] = column
        return column

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def stack_columns(self, keys: Sequence[str]) -> Array:
        stacked = np.empty((len(keys), len(self.index)))
        is_permutation = len(keys) > 3 and len(self.index) == len(self.columns[INPUT_INDEX])
        inverse_index = invert_permutation(self.index) if is_permutation else None
        for key, output in zip(keys, stacked, strict=True):
            if inverse_index is None:
                self.columns[key].astype(float, copy=False).take(self.index, out=output, mode="clip")
            else:  # sequential reads use the CPU cache better than sequential writes
                output[inverse_index] = self.columns[key]
        return stacked.T


@dataclass(frozen=True, eq=False)
class Block:
    """Columns by key: numbers as floats and factors as codes. The code −1 is a level unseen in training."""

    columns: Mapping[str, Array]
    matrix: Array | None = None  # the X of (X, y), stored as one array to avoid copies
    matrix_keys: Mapping[str, int] = field(default_factory=dict)
    original: Any = None  # a DataFrame of the input's predictors with their own dtypes, by key
    cache: dict[Any, Any] = field(default_factory=dict, init=False)  # has the lifetime of the block

    def __len__(self) -> int:
        return len(self.columns.index if type(self.columns) is _LazySelection else self.columns[INPUT_INDEX])

    def __getitem__(self, key: str) -> Array:
        if self.matrix is None or key not in self.matrix_keys:
            return self.columns[key]
        return self.matrix[:, self.matrix_keys[key]].astype(float, copy=False)

    @property
    def y(self) -> Array:
        """The response: a rate if there is an exposure, 0 or 1 for two classes, and the class's index for more."""
        return self.columns[RESPONSE]

    @property
    def w(self) -> Array | None:
        """Weight times exposure, or None if all rows have equal weight."""
        return self.columns.get(WEIGHT)

    @property
    def weights(self) -> Array:
        return np.ones(len(self)) if self.w is None else self.w

    @property
    def exposure(self) -> Array | None:
        return self.columns.get(EXPOSURE)

    @property
    def group(self) -> Array | None:
        return self.columns.get(GROUP)

    @property
    def position(self) -> Array:
        """Each row's index among the usable rows. It is increasing unless the block is sorted by fold."""
        return self.columns[POSITION]

    @property
    def unit_index(self) -> Array:
        """The index of each row's sampling unit: its group, or the row itself in order of class."""
        return self.columns[UNIT_INDEX]

    @property
    def input_index(self) -> Array:
        """Each row's zero-based index in the input table."""
        return self.columns[INPUT_INDEX]

    def take(self, index: Array | slice) -> "Block":
        """Return the rows selected by a slice, a mask or an index array."""
        if isinstance(index, np.ndarray) and index.dtype == bool:
            index = np.flatnonzero(index)
        matrix = None if self.matrix is None else self.matrix[index]
        columns = {key: column[index] for key, column in self.columns.items()}
        return Block(columns, matrix, self.matrix_keys, self.original)

    def take_lazily(self, index: Array) -> "Block":
        """Like `take`, but copy columns only on access. The result references this block, so use it within one pass."""
        matrix = None if self.matrix is None else take_rows(self.matrix, index)
        return Block(_LazySelection(self.columns, index), matrix, self.matrix_keys, self.original)

    def with_response(self, y: Array) -> "Block":
        return replace(self, columns={**self.columns, RESPONSE: y})

    def with_predictors(self, values: Mapping[str, Array]) -> "Block":
        """Return a copy with new `values` for some predictors, whose original columns no longer apply."""
        matrix, original = self.matrix, self.original
        if matrix is not None and (matrix_keys := values.keys() & self.matrix_keys.keys()):
            matrix = matrix.astype(float)
            for key in matrix_keys:
                matrix[:, self.matrix_keys[key]] = values[key]
        if original is not None:
            original = original.drop(columns=list(values), errors="ignore")
        columns = {key: values.get(key, column) for key, column in self.columns.items()}
        return Block(columns, matrix, self.matrix_keys, original)

    def assign_indices(self, class_starts: Array | None, start: int = 0) -> "Block":
        """Return a copy with positions from `start` and unit indices. `class_starts` is each class's next
        unit index.
        """
        position = np.arange(start, start + len(self))
        unit_index = position if self.group is None else self.group.astype(np.intp)
        if class_starts is not None and self.group is None:
            unit_index = np.empty_like(position)
            for index, first in enumerate(class_starts.tolist()):
                members = np.flatnonzero(self.y == index)
                unit_index[members] = np.arange(first, first + len(members))
        return replace(self, columns={**self.columns, POSITION: position, UNIT_INDEX: unit_index})

    def stack_columns(self, keys: Sequence[str]) -> Array:
        """Return the columns `keys` as a (rows, keys) array. It may be the user's array, so do not write to it."""
        if self.matrix is not None and list(keys) == list(self.matrix_keys):
            matrix = self.matrix.astype(float, copy=False)
            return matrix if matrix.flags.c_contiguous else np.asfortranarray(matrix)
        if self.matrix is None and type(self.columns) is _LazySelection:
            return self.columns.stack_columns(keys)
        return np.concatenate([np.empty(0), *(self[key] for key in keys)]).reshape(len(keys), len(self)).T
