"""Best, forward and backward subset selection for least squares."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.messages import format_count
from heldout.models.base import DelegatingModel, Model, ModelTags, Setting, validate_tuning_values
from heldout.models.subsets.columns import SubsetSolver

MAX_COLUMN_COUNTS = {"best": 40, "backward": 1_000}
MAX_DEFAULT_SIZE = 50


@dataclass(frozen=True)
class Subset(DelegatingModel):
    """Least squares on the design columns that give the lowest RSS, selected inside each training fold.

    Parameters
    ----------
    formula : str, optional
        The response and the terms to select from. Each column of a factor or a basis is selected separately.
        With ``(X, y)`` data, it defaults to every column.
    size : int or iterable of int, optional
        The number of columns beside the intercept, with one candidate for each value. It defaults to every size
        from 1 up to the smallest of the column count, half the row count, and 50.
    method : {"best", "forward", "backward"}, default "best"
        ``"best"`` finds the optimal subset of up to 40 columns. ``"forward"`` adds one column at a time.
        ``"backward"`` drops one at a time, from up to 1,000 columns, and needs more rows than columns.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [0, 1, 2, 3, 4, 5], "noise": [1, 0, 0, 1, 1, 0], "y": [1, 3, 4, 7, 9, 12]}
    >>> best = ho.compare(ho.Subset("y ~ .", size=1), table, cv="loo").best
    >>> best.terms, best.selection_frequency
    (('x',), {'x': 1.0, 'noise': 0.0})
    """

    size: int | Iterable[int] | None = None
    method: Literal["best", "forward", "backward"] = "best"

    tags = ModelTags(accepts_multiclass=False)

    def fitted_family(self, dataset: Dataset) -> Family:
        return GAUSSIAN

    def settings(self, dataset: Dataset) -> list[Setting]:
        return self.get_solver(dataset).settings(dataset)

    def select_solver(self, dataset: Dataset) -> Model:
        layout = dataset.layout
        if self.method not in ("best", "forward", "backward"):
            raise InputError(f"method must be best, forward or backward, not {self.method!r}.")
        if dataset.formula.has_penalized_terms:
            raise InputError(
                "subset cannot select the columns of s(), te() or re(). Use ns(), or compare_terms."
            )
        layout.check_size(dataset.row_count, MAX_GRAM_COLUMNS)
        all_levels = {variable: np.ones(count, bool) for variable, count in layout.factors.items()}
        column_count = int(np.count_nonzero(layout.select_columns(all_levels)))
        self._check_column_count(column_count, dataset.row_count)
        default_sizes = range(1, 1 + min(column_count, max(dataset.row_count // 2, 1), MAX_DEFAULT_SIZE))
        sizes = validate_tuning_values(
            default_sizes if self.size is None else self.size, "size", integer=True
        )
        if max(sizes) > column_count:
            raise InputError(
                f"size={max(sizes)} exceeds the formula's {format_count(column_count, 'column')}. Use a smaller size."
            )
        return SubsetSolver(self.formula, sizes=sizes, method=self.method)

    def _check_column_count(self, column_count: int, row_count: int) -> None:
        if not column_count:
            raise InputError("subset needs at least one predictor. The baseline is the model with none.")
        if column_count > (limit := MAX_COLUMN_COUNTS.get(self.method, column_count)):
            raise InputError(
                f"subset with method={self.method} searches at most {limit:,} columns, and the formula has "
                f"{column_count:,}. Use method=forward, or lasso."
            )
        if self.method == "backward" and column_count + 1 >= row_count:
            raise InputError(
                f"subset with method=backward starts from all {column_count:,} columns, which fit {row_count:,} "
                "rows exactly. Use method=forward, or lasso."
            )
