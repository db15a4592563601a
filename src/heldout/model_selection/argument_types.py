"""The types of scikit-learn's arguments, for which it publishes no annotations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

from heldout.typing import ArrayLike, DataFrameLike, SupportsSplit


class SparseMatrixLike(Protocol):
    def tocsr(self) -> object: ...


MatrixLike: TypeAlias = ArrayLike | DataFrameLike | SparseMatrixLike
CrossValidator: TypeAlias = int | SupportsSplit | Iterable[tuple[ArrayLike, ArrayLike]] | None
Scorer: TypeAlias = Callable[..., float | Mapping[str, float]]
Scoring: TypeAlias = str | Scorer | Sequence[str] | Mapping[str, str | Scorer] | None
