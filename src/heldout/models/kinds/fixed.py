"""A column of existing predictions as a candidate, such as the premium in force."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.validation.offsets import regress_on_log_exposure
from heldout.errors import InputError
from heldout.formula.parser import Call, Name, parse_expression
from heldout.formula.terms import FormulaCandidate
from heldout.messages import format_list
from heldout.models.base import CrossFit, Fit, FitWarning, ModelTags
from heldout.models.forms.composite import Form
from heldout.models.forms.linear import LinearForm
from heldout.models.resolve import ROLE_PREFIX, Expansion, FormulaContext, RoleModel
from heldout.numerics import Array
from heldout.splits import FoldAssignment

_KIND_WARNINGS = {
    "response": "The fixed predictions in {} were read as totals, but do not grow with the exposure. If they "
    "are per unit of exposure, set kind=rate.",
    "rate": "The fixed predictions in {} were read as rates, but grow in proportion to the exposure. If they "
    "are totals, set kind=response.",
}


@dataclass(frozen=True, eq=False)
class FixedFit(Fit):
    """Predicts the input `key`."""

    key: str
    divides_by_exposure: bool  # only if the exposure is an array; a column is part of the input
    fit_warnings: Sequence[FitWarning] = ()

    def predict(self, block: Block) -> Array:
        if not self.divides_by_exposure:
            return block[self.key][None].copy()
        if block.exposure is None:
            raise InputError(
                f"{self.key} holds totals, and the exposure was an array, so new rows have no rate. Give the "
                "exposure as a column name."
            )
        return (block[self.key] / block.exposure)[None]

    def export(self, candidate: int) -> Form | None:
        return None if self.divides_by_exposure else LinearForm(np.zeros(1), offsets=[self.key])

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.fit_warnings


@dataclass(frozen=True)
class FixedPredictions(RoleModel):
    """Existing predictions, scored like any other candidate. Nothing is fitted, and nothing is rescaled.

    Parameters
    ----------
    column : str
        The column of predictions, which ``.`` leaves out of every model. For two classes, it holds the
        probability of the positive one. If no other model names the response, write ``"cost ~ column"``.
    kind : {"response", "rate"}, default "response"
        Whether the column predicts each row's total, or its total per unit of exposure.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"cost": [1, 2, 3, 4], "current": [2, 2, 2, 2]}
    >>> result = ho.compare([ho.FixedPredictions("current"), "cost ~ 1"], table, cv="loo")
    >>> result.candidates[0].test_error
    1.5
    """

    column: str = field(metadata={"is_formula": True})
    kind: Literal["response", "rate"] = "response"

    tags = ModelTags(accepts_multiclass=False, smooth=True)

    def __post_init__(self) -> None:
        if not isinstance(self.column, str) or not self.column:
            raise InputError(f"column must be a column name, not of type {type(self.column).__name__}.")
        if self.kind not in ("response", "rate"):
            raise InputError(f"kind must be response or rate, not {self.kind!r}.")
        object.__setattr__(self, "formula", str(Name(self.column)) if self.needs_response else self.column)

    @property
    def needs_response(self) -> bool:
        return "~" not in self.column

    def get_name(self) -> str:
        return "fixed"

    def get_role_columns(self) -> list[str]:
        match Name(self.column) if self.needs_response else parse_expression(self.column):
            case Name(name) | Call("~", (_, Name(name))) if name != ".":
                return [name]
        raise InputError(f"Fixed predictions are one column, as in cost ~ premium, not {self.column!r}.")

    def expand_formulas(self, context: FormulaContext) -> Expansion:
        column = Name(context.resolve_name(self.get_role_columns()[0]))
        response = context.get_response() if self.needs_response else self.column.rpartition("~")[0]
        if response is None:
            raise InputError(f"No model names the response that {column} predicts. Write y ~ {column}.")
        is_total = self.kind == "response" and isinstance(context.exposure, str)
        term = f"I({column} / {Name(str(context.exposure))})" if is_total else column
        formula = context.parse(f"{response} ~ {term}")[0][0]
        if formula.log_response or formula.limit:
            raise InputError(f"Fixed predictions are not fitted, so {self.column} takes no log or cap.")
        return [(formula, [FormulaCandidate(str(self.formula), ())])]

    def settle(self, dataset: Dataset) -> Self:
        (name,), power = self.get_role_columns(), dataset.schema.family.power
        if (key := ROLE_PREFIX + name) in dataset.schema.levels:
            labels = format_list(dataset.schema.levels[key], max_items=3)
            raise InputError(
                f"{name} holds labels ({labels}). Fixed predictions are numbers or probabilities."
            )
        predict, upper_bound = self._build_fit(dataset).predict, 1 if power is None else np.inf

        def count_invalid_rows(block: Block) -> int:
            predictions = predict(block)
            return int(np.count_nonzero((predictions < 0) | (predictions > upper_bound)))

        if power != 0 and (invalid_count := dataset.reduce(count_invalid_rows)):
            raise InputError(
                f"{name} is {'outside 0 to 1' if power is None else 'negative'} in {invalid_count:,} of the "
                f"rows, which the {dataset.schema.family.name} family cannot predict. Correct or remove them."
            )
        return self

    def _build_fit(self, dataset: Dataset, warnings: Sequence[FitWarning] = ()) -> FixedFit:
        (source,) = dataset.formula.inputs.values()
        is_total = self.kind == "response" and isinstance(source.expression, Name)
        return FixedFit(source.key, is_total and dataset.source.sample().exposure is not None, warnings)

    def fit(self, dataset: Dataset) -> FixedFit:
        if dataset.source.sample().exposure is None:
            return self._build_fit(dataset)
        (name,) = self.get_role_columns()
        slope, margin = regress_on_log_exposure(dataset, [ROLE_PREFIX + name], take_log=True)
        is_other_kind = slope + margin < 0.5 if self.kind == "response" else slope - margin > 0.5
        return self._build_fit(
            dataset, [FitWarning(_KIND_WARNINGS[self.kind], name)] if is_other_kind else []
        )

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        fit = self.fit(dataset)
        fold_fits = {} if folds.by_row else dict.fromkeys(folds.test_folds, fit)
        return CrossFit(fit.predict, fit=fit, fold_fits=fold_fits)
