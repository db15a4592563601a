"""Type aliases for public signatures. They are structural, so this module imports no other library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias


class SupportsArray(Protocol):
    """A NumPy array, or a pandas, polars or Arrow column."""

    def __array__(self) -> Any: ...


class DataFrameLike(Protocol):
    """A pandas, polars, Arrow or Dask table."""

    @property
    def columns(self) -> Any: ...


class SupportsFit(Protocol):
    """A heldout model, or a scikit-learn estimator or pipeline."""

    def fit(self, *args: Any, **kwargs: Any) -> object: ...


class SupportsAssignFolds(Protocol):
    """A heldout split, such as `KFold`."""

    def assign_folds(self, dataset: Any, /) -> object: ...


class SupportsSplit(Protocol):
    """A scikit-learn splitter."""

    def split(self, *args: Any, **kwargs: Any) -> Iterable[Any]: ...

    def get_n_splits(self, *args: Any, **kwargs: Any) -> int: ...


class ExecutorLike(Protocol):
    """A `concurrent.futures.Executor` or a Dask client."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...


FilePath: TypeAlias = str | PathLike[str]
ClassLabel: TypeAlias = str | float | bool
ArrayLike: TypeAlias = SupportsArray | Sequence[object]

# A path, a data frame, a dict of columns, a list of records, an array X, or a pair (X, y).
TableLike: TypeAlias = (
    FilePath
    | DataFrameLike
    | Mapping[str, ArrayLike]
    | ArrayLike
    | tuple[DataFrameLike | ArrayLike, ArrayLike]
)
# A column's name, or one value for each row.
ColumnLike: TypeAlias = str | ArrayLike
# A fold count, a string such as "10x5", a split, fold labels, or (train, test) index pairs.
SplitLike: TypeAlias = (
    int | str | SupportsAssignFolds | SupportsSplit | ArrayLike | Iterable[tuple[ArrayLike, ArrayLike]]
)
# A string in the command line's model syntax, a model, or an estimator.
ModelLike: TypeAlias = str | SupportsFit
# One model, a list of models, or a dict from label to model.
ModelsLike: TypeAlias = ModelLike | Sequence[ModelLike] | Mapping[str, ModelLike]
# A name, a `Loss`, a scikit-learn scorer, or costs by actual and predicted class.
LossLike: TypeAlias = str | Callable[..., object] | ArrayLike | Mapping[Any, Mapping[Any, float]]
ThresholdLike: TypeAlias = float | Literal["tune"]
MissingRule: TypeAlias = Literal["drop", "keep", "impute"]
PredictionKind: TypeAlias = Literal["response", "rate", "probability"]
