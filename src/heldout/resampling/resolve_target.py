"""Resolve the first argument of `bootstrap` into a target and the rows that it uses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from heldout.bias_variance.refitting import replace_rows
from heldout.data.block import EXPOSURE, GROUP
from heldout.data.loading import load_table
from heldout.data.options import DataOptions
from heldout.data.user_tables import load_user_table
from heldout.data.validation.column_spec import (
    ColumnSpec,
    ReadResult,
    RowCounts,
    check_row_count,
    describe_dropped_rows,
)
from heldout.design.knots import get_knot_variables
from heldout.errors import InputError
from heldout.evaluation.setup import CandidateGroup, EvaluationSetup, build_setup
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.messages import format_list, format_warnings
from heldout.models.base import Fit
from heldout.models.kinds.frequency_severity import FrequencySeverity
from heldout.models.refit import fit_or_fail
from heldout.numerics import Array
from heldout.resampling.batched_fits import ResampleSolver
from heldout.resampling.model_targets import CoefficientTarget, PredictionTarget
from heldout.resampling.statistics import parse_statistic, to_numeric
from heldout.resampling.targets import BootstrapTarget, FunctionTarget, NamedStatistics, StatisticTarget
from heldout.resampling.two_part_target import TwoPartTarget


class BootstrapProblem(NamedTuple):
    """A bootstrap target with its point estimates, row counts and groups."""

    target: BootstrapTarget
    point_estimates: NamedStatistics  # on the original data
    description: str
    row_counts: RowCounts
    groups: Array | None
    notes: Sequence[str]
    setup: EvaluationSetup | None = None


def build_problem(model_or_function: Any, data: Any, new_data: Any, options: DataOptions) -> BootstrapProblem:
    """Build the bootstrap problem for a model, a function or statistic expressions."""
    is_list = isinstance(model_or_function, list | tuple) and model_or_function
    texts = model_or_function if is_list else [model_or_function]
    are_statistics = all(isinstance(text, str) and "~" not in text for text in texts)
    if not (callable(model_or_function) or are_statistics):
        return _build_model_problem(build_setup(model_or_function, data, options), new_data)
    model_options = {
        name: getattr(options, name) for name in ("family", "loss", "weights", "exposure", "positive")
    }
    if unused := [name for name, value in (model_options | {"at": new_data}).items() if value is not None]:
        raise InputError(
            f"Only a model can use {format_list(unused)}. A statistic or function holds its own weights, "
            "as in sum(w * x) / sum(w)."
        )
    if callable(model_or_function):
        return _build_function_problem(model_or_function, data, options)
    return _build_statistics_problem(texts, data, options)


def _build_function_problem(function: Any, data: Any, options: DataOptions) -> BootstrapProblem:
    table = load_user_table(data, options.read)
    is_series = getattr(table, "ndim", 2) == 1 and not isinstance(table, np.ndarray)
    read_result = _read_inputs(
        {}, np.arange(len(table)) if is_series or isinstance(table, list) else table, options
    )
    target = FunctionTarget(function, table, read_result.input_index)
    description = "a function" if target.name == "statistic" else f"the function {target.name}"
    return _assemble_problem(target, description, read_result)


def _build_statistics_problem(texts: Sequence[str], data: Any, options: DataOptions) -> BootstrapProblem:
    statistics = [parse_statistic(text) for text in dict.fromkeys(texts)]
    if len({statistic.name for statistic in statistics}) < len(statistics):
        raise InputError("Two statistics have the same label. Give each one of its own.")
    inputs = {key: column for statistic in statistics for key, column in statistic.inputs.items()}
    read_result = _read_inputs(inputs, data, options)
    columns = {key: to_numeric(read_result.columns[key], column.label) for key, column in inputs.items()}
    target = StatisticTarget(
        {statistic.name: statistic.bind(columns) for statistic in statistics}, read_result.row_counts.usable
    )
    return _assemble_problem(target, format_list(target.statistics, max_items=3), read_result)


def _read_inputs(inputs: Mapping[str, Input], data: Any, options: DataOptions) -> ReadResult:
    """Read `inputs` and any group column from `data`, dropping incomplete rows."""
    table, groups = load_table(data, options.read).columns, options.groups
    if isinstance(groups, str):
        column_spec = ColumnSpec({**inputs, GROUP: Input(Name(table.resolve_name(groups)), as_labels=True)})
    else:
        column_spec = ColumnSpec(inputs, options.get_roles())
    read_result = column_spec.read(table)
    column_spec.check_labels(table.get_labels)
    check_row_count(read_result.row_counts, column_spec)
    return read_result


def _assemble_problem(target: BootstrapTarget, description: str, read_result: ReadResult) -> BootstrapProblem:
    groups = read_result.columns[GROUP].values if GROUP in read_result.columns else None
    dropped_notes = (
        note.replace(" of every model", "") for note in describe_dropped_rows(read_result.row_counts, "")
    )
    point_estimates = target.evaluate(np.arange(read_result.row_counts.usable))
    return BootstrapProblem(
        target,
        point_estimates,
        description,
        read_result.row_counts,
        groups,
        [*read_result.notes, *dropped_notes],
    )


def _build_model_problem(setup: EvaluationSetup, new_data: Any) -> BootstrapProblem:
    """Fit the single candidate, and target its coefficients or its predictions on `new_data`."""
    if len(setup.labels) > 1:
        raise InputError(
            f"The bootstrap takes one candidate, and here are {len(setup.labels):,}. "
            "Choose one with compare, and give its setting, as in poly(x, 2) or ridge(penalty=1)."
        )
    group, block = setup.candidate_groups[0], setup.dataset.gather()
    group = replace(group, dataset=replace_rows(group.dataset, block))
    fit = fit_or_fail(group.model, group.dataset)
    if fit.failures:
        raise InputError(f"{group.labels[0]} cannot be fitted: {fit.failures[0].reason}")
    target, point_estimates, description, notes = (
        _build_coefficient_target(group, fit)
        if new_data is None
        else _build_prediction_target(group, fit, setup, new_data)
    )
    notes = [*setup.prepared.notes, *format_warnings(fit.warnings), *notes]
    return BootstrapProblem(
        target,
        point_estimates,
        f"{description} of {group.labels[0]}",
        setup.prepared.row_counts,
        block.group,
        notes,
        setup,
    )


def _build_coefficient_target(
    group: CandidateGroup, fit: Fit
) -> tuple[BootstrapTarget, NamedStatistics, str, list[str]]:
    """Return the coefficient target with its point estimates, description and notes."""
    point_estimates, dataset = fit.get_estimates(0).coefficients, group.dataset
    if not point_estimates:
        raise InputError(
            f"{group.labels[0]} has no coefficients. Bootstrap its predictions instead, with the option at."
        )
    learned_labels = [
        variable.label for variable in get_knot_variables(dataset.formula) if not variable.basis.is_penalized
    ]
    notes = [
        f"The knots of {format_list(learned_labels)} are learnt again in each resample, which changes what the "
        "coefficients mean. Predictions, from the option at, are easier to read."
    ] * bool(learned_labels)
    target = (
        TwoPartTarget.from_fit(group.model, dataset, fit)
        if isinstance(group.model, FrequencySeverity)
        else CoefficientTarget(
            group.model, dataset, fit, ResampleSolver.from_model(group.model, dataset, fit)
        )
    )
    return target, point_estimates, "the coefficients", notes


def _build_prediction_target(
    group: CandidateGroup, fit: Fit, setup: EvaluationSetup, new_data: Any
) -> tuple[BootstrapTarget, NamedStatistics, str, list[str]]:
    """Return the prediction target for `new_data` with its point estimates, description and notes."""
    encoder, classes = setup.prepared.encoder, group.dataset.schema.classes
    try:
        read_result, block = encoder.read(new_data, {*group.dataset.formula.inputs, EXPOSURE})
        check_row_count(read_result.row_counts, encoder.column_spec, min_rows=1)
    except InputError as error:
        raise InputError(f"In the rows to predict: {error}") from error
    suffixes = [f": {name}" for name in classes] if len(classes) > 2 else [""]
    names = [
        f"row {input_index + 1}{suffix}" for input_index in block.input_index.tolist() for suffix in suffixes
    ]
    notes = [f"Rows to predict: {note}" for note in describe_dropped_rows(read_result.row_counts, "")]
    unseen_notes = encoder.describe_unseen_levels(read_result)
    notes += unseen_notes
    notes.append("The intervals are for the prediction itself. A new response will scatter far more widely.")
    description = (
        "the predicted rates"
        if setup.options.exposure is not None and block.exposure is None
        else "the predictions"
    )
    if classes:
        description = "the predicted probabilities" + f" of {classes[1]}" * (len(classes) == 2)
    # A new level's average effect depends on each resample's weights, so it needs a refit.
    shortcut = None if unseen_notes else ResampleSolver.from_model(group.model, group.dataset, fit)
    target = PredictionTarget(group.model, group.dataset, fit, shortcut, block, names)
    return target, target.evaluate(np.arange(group.dataset.row_count)), description, notes
