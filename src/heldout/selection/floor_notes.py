"""The note on held-out predictions of zero, which are scored at a floor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Schema
from heldout.data.validation.column_spec import format_row_numbers
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.scoring import HeldOutPredictions
from heldout.losses import resolve_loss
from heldout.messages import format_count, format_list
from heldout.numerics import Array
from heldout.results.comparison import Candidate

_MAX_NOTE_COUNT = 3
_MAX_LISTED_ROW_COUNT = 5


class _FlooredRows(NamedTuple):
    """One candidate's rows that are scored at the floor. The fields add across blocks."""

    row_count: int
    input_indices: list[int]  # the first few of each block
    loss_total: float
    level_counts: Counter[tuple[str, int]]  # by the factor's key and the level's code


def check_floored_predictions(evaluation: Evaluation, records: Sequence[Candidate]) -> list[str]:
    """Return a note for each of the leading models that has a prediction scored at the floor."""
    if not evaluation.scores.floored_count:
        return []
    schema = evaluation.dataset.schema
    factors = {
        variable.key: variable.input.label
        for group in evaluation.candidate_groups
        for variable in group.dataset.formula.variables
        if variable.key in schema.levels
    }
    summarize = partial(_summarize_block, schema, evaluation.repeats, list(factors), len(records))
    loss_totals, floored = evaluation.dataset.reduce(
        summarize, column_count=3 * len(records) + evaluation.dataset.layout.numeric_column_count
    )
    level_sizes = evaluation.dataset.select_predictors(factors).reduce(
        partial(_count_levels, schema, list(factors))
    )
    by_model: dict[str | None, list[int]] = {}
    for index in sorted(
        floored.keys() - evaluation.failures.keys(), key=lambda index: (evaluation.errors[index], index)
    ):
        by_model.setdefault(records[index].model, []).append(index)
    notes = []
    note_count = _MAX_NOTE_COUNT if schema.loss.name == _get_loss_name(schema) else 1
    for index, *other_indices in list(by_model.values())[:note_count]:
        inputs = evaluation.candidate_groups[evaluation.candidate_indices[index][0]].dataset.formula.inputs
        model_factors = {key: name for key, name in factors.items() if key in inputs}
        notes.append(
            _describe_rows(
                records[index].label, floored[index], loss_totals[index], model_factors, level_sizes, schema
            )
            + f" Such rows occur in {format_count(len(other_indices), 'other candidate')} of that model."
            * bool(other_indices)
        )
    if other_models := list(by_model)[note_count:]:
        notes.append(
            f"Predictions of zero are also scored at that floor for {format_list(other_models, max_items=3)}."
        )
    return notes


def _summarize_block(
    schema: Schema,
    repeats: Sequence[HeldOutPredictions],
    factor_keys: Sequence[str],
    candidate_count: int,
    block: Block,
) -> tuple[Array, dict[int, _FlooredRows]]:
    """Return each candidate's total weighted loss over `repeats`, and the floored rows by candidate index."""
    loss = resolve_loss(_get_loss_name(schema), schema.family, has_classes=False, floor=schema.floor)
    totals, floored_totals = np.zeros((2, candidate_count))
    is_floored = np.zeros((candidate_count, len(block)), bool)
    for repeat in repeats:
        scored = repeat.get_scored_mask(block)
        row_indices = np.arange(len(block)) if scored is None else np.flatnonzero(scored)
        if not len(row_indices):
            continue
        scored_block = block.take(row_indices)
        predictions = repeat.predict(scored_block)
        losses = loss(scored_block.y, predictions) * scored_block.weights
        totals += losses.sum(axis=1)
        if (mask := schema.find_floored(scored_block.y, predictions)) is not None:
            floored_totals += losses.sum(axis=1, where=mask)
            is_floored[:, row_indices] |= mask
    return totals, {
        index: _FlooredRows(
            int(mask.sum()),
            block.input_index[mask][:_MAX_LISTED_ROW_COUNT].tolist(),
            floored_totals[index],
            Counter((key, code) for key in factor_keys for code in block[key][mask].tolist()),
        )
        for index, mask in enumerate(is_floored)
        if mask.any()
    }


def _count_levels(schema: Schema, factor_keys: Sequence[str], block: Block) -> dict[str, Array]:
    """Return the number of rows in each level of each factor."""
    return {
        key: np.bincount(block[key][block[key] >= 0], minlength=len(schema.levels[key]))
        for key in factor_keys
    }


def _get_loss_name(schema: Schema) -> str:
    return "deviance" if schema.loss.built_in and schema.loss.name == "deviance" else "log-loss"


def _describe_rows(
    label: str,
    floored: _FlooredRows,
    loss_total: float,
    factors: Mapping[str, str],
    level_sizes: Mapping[str, Array],
    schema: Schema,
) -> str:
    """Return the note for one candidate. `factors` maps the keys of its factors to their names."""
    # The levels with the greatest share of floored rows are the likeliest causes.
    shares = {
        f"{factors[key]} = {schema.levels[key][code]}": count / level_sizes[key][code]
        for (key, code), count in floored.level_counts.items()
        if key in factors and code >= 0
    }
    levels = sorted(shares, key=lambda level: (-shares[level], level))
    remedy = "Merge rare levels, or use" if levels else "Use"
    location = format_row_numbers(
        np.sort(floored.input_indices), floored.row_count
    ) + f"; {format_list(levels, max_items=8)}" * bool(levels)
    if schema.family.power is None:
        subject, floor = "a probability of zero for the class that occurred", "1e-7"
    else:
        subject, floor = "zero for a positive response", f"{schema.floor:.3g} (1e-7 × the mean response)"
    return (
        f"{label} predicts {subject} in {format_count(floored.row_count, 'held-out row')} ({location}). "
        f"Such a prediction is scored as {floor}, which makes {100 * floored.loss_total / loss_total:.3g}% of its "
        f"{_get_loss_name(schema).replace('-', ' ')}. {remedy} a smoother model such as ridge."
    )
