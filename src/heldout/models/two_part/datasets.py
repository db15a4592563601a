"""The datasets of the two parts: claim counts on all rows, and cost per claim on the rows with claims."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from heldout.data.block import EXPOSURE, RESPONSE, WEIGHT, Block
from heldout.data.dataset import Dataset
from heldout.data.validation.column_spec import format_row_numbers
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.expressions import evaluate_expression
from heldout.formula.parser import Expression
from heldout.formula.terms import Formula
from heldout.io.columns.column import Column
from heldout.losses import RELATIVE_FLOOR, resolve_loss
from heldout.numerics import Array


@dataclass(frozen=True)
class ClaimCounts:
    """Computes the frequency response from the role columns of a block."""

    expression: Expression
    keys: tuple[tuple[str, str], ...]  # each column's name and its key in a block

    def __call__(self, block: Block) -> Array:
        columns = {name: Column(block[key], "number") for name, key in self.keys}
        return evaluate_expression(self.expression, columns, len(block)).values.astype(float, copy=False)

    def to_frequency(self, block: Block) -> Block:
        return block.with_response(self(block) if block.exposure is None else self(block) / block.exposure)

    def to_severity(self, block: Block) -> Block:
        """Return the rows with claims. The count replaces the exposure, in the response and the weights."""
        block = block.take(self(block) > 0)
        counts = self(block)
        frequency = counts if block.exposure is None else counts / block.exposure
        columns = {RESPONSE: block.y / frequency, WEIGHT: block.weights * frequency, EXPOSURE: counts}
        return replace(block, columns={**block.columns, **columns})


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoPartFormula(Formula):
    """The cost on the terms and offsets of both parts, with each part's own formula."""

    frequency: Formula
    severity: Formula
    counts: ClaimCounts

    def build_frequency_dataset(self, dataset: Dataset) -> Dataset:
        return _build_dataset(dataset, self.frequency, "poisson", self.counts.to_frequency)

    def build_severity_dataset(self, dataset: Dataset) -> Dataset:
        return _build_dataset(dataset, self.severity, "gamma", self.counts.to_severity)

    def check_claims(self, dataset: Dataset, *, allows_zero_cost: bool) -> None:
        """Raise `InputError` unless each row's count and cost are consistent."""
        count, cost, get_counts = self.frequency.response.label, self.response.label, self.counts
        if dataset.schema.family.power is None:
            raise InputError(f"A severity is an amount, but {cost} holds classes or proportions. Use glm.")
        if (
            any(key in dataset.schema.levels for _, key in get_counts.keys)
            or self.frequency.response.as_labels
        ):
            raise InputError(
                f"A frequency needs claim counts, but {count} uses labels. Give a column of counts."
            )
        messages = (
            f"{count} is negative or not finite in {{}}. Correct or remove them.",
            f"{cost} is not zero in {{}}, where {count} is zero. Count those claims, or remove the rows.",
            f"{cost} is zero or negative in {{}}, where {count} is positive, and a severity must be positive. "
            f"Count only the claims that cost something: I({self.frequency.response.expression} * "
            f"({self.response.expression} > 0)) ~ ...",
        )

        def find_invalid_rows(block: Block) -> tuple[int, tuple[tuple[int, list[int]], ...]]:
            counts, lacks_cost = get_counts(block), block.y < 0 if allows_zero_cost else block.y <= 0
            masks = (
                ~np.isfinite(counts) | (counts < 0),
                (counts == 0) & (block.y != 0),
                (counts > 0) & lacks_cost,
            )
            invalid_rows = tuple((int(mask.sum()), block.input_index[mask][:5].tolist()) for mask in masks)
            return int(np.count_nonzero(counts)), invalid_rows

        claim_row_count, invalid_rows = dataset.select_predictors().reduce(find_invalid_rows)
        for message, (row_count, input_indices) in zip(messages, invalid_rows, strict=True):
            if row_count:
                raise InputError(
                    message.replace("{}", format_row_numbers(np.array(input_indices), row_count))
                )
        if not claim_row_count:
            raise InputError(
                f"{count} is zero in every row, so no severity can be fitted. Give rows with claims."
            )


def _build_dataset(
    dataset: Dataset, formula: Formula, family_name: str, transform: Callable[[Block], Block]
) -> Dataset:
    family = Family.from_name(family_name)
    loss = resolve_loss(None, family, has_classes=False, floor=RELATIVE_FLOOR)
    part = dataset.with_formula(formula).select_predictors(formula.inputs).transform_blocks(transform)
    return replace(part, schema=replace(dataset.schema, family=family, loss=loss, floor=RELATIVE_FLOOR))
