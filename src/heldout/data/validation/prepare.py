"""Validate a table and options, and build the dataset: its roles, family, classes and levels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from heldout.data.block import EXPOSURE, GROUP, RESPONSE, WEIGHT
from heldout.data.column_layout import ColumnLayout
from heldout.data.dataset import Dataset, Schema, parse_class_values
from heldout.data.encoder import Encoder
from heldout.data.loading import LoadedTable
from heldout.data.options import DataOptions
from heldout.data.snapshot import SharedArrays
from heldout.data.source_columns import SourceColumns
from heldout.data.validation.column_spec import ColumnSpec, RowCounts, check_row_count, describe_dropped_rows
from heldout.data.validation.response import order_classes, resolve_family
from heldout.data.validation.scan import TableScan, scan_in_memory
from heldout.errors import InputError
from heldout.formula.parser import Call, Name, walk
from heldout.formula.terms import Formula
from heldout.formula.variables import Input
from heldout.io.columns.column import Column
from heldout.io.partitioned.base import FileSnapshot
from heldout.losses import RELATIVE_FLOOR
from heldout.messages import format_list, format_suggestion
from heldout.metrics.resolve import resolve_objective
from heldout.splits import FOLD_PREFIX


@dataclass(frozen=True, eq=False)
class PreparedData:
    """A dataset with its encoder, row counts and notes."""

    dataset: Dataset
    encoder: Encoder
    row_counts: RowCounts
    notes: list[str]
    index: Any  # of a pandas input
    raw_input: Any  # the table or path, as the user gave it
    shared_arrays: SharedArrays
    source_columns: SourceColumns
    groups: Column | None = None  # as in `TableScan`
    file_snapshots: list[FileSnapshot] = field(init=False)  # of `raw_input`, if it is a file or a directory

    def __post_init__(self) -> None:
        files: Iterable[Path] = ()
        if isinstance(self.raw_input, str | PathLike) and self.raw_input != "-":
            path = Path(self.raw_input).expanduser()
            files = filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
        object.__setattr__(self, "file_snapshots", list(map(FileSnapshot.from_path, files)))


def validate_table(
    table: LoadedTable,
    formulas: Sequence[Formula],
    roles: Mapping[str, Any],
    options: DataOptions,
    in_memory_model: str | None = None,
) -> PreparedData:
    """Validate an in-memory or partitioned `table`, and return the rows that every formula can use.

    `roles` maps keys to column names or arrays. `in_memory_model` names a model that cannot be streamed.
    """
    column_spec, scan = _build_column_spec(formulas, table, roles, options.missing != "drop"), None
    if table.partitioned_table:
        from heldout.data.streaming.schema_scan import scan_partitioned

        if not (scan := scan_partitioned(table, column_spec, options, in_memory_model)):
            table = replace(table, columns=table.partitioned_table.load())
    scan = scan or scan_in_memory(table, column_spec, options)
    column_spec.check_labels(scan.get_labels)
    check_row_count(scan.row_counts, column_spec)
    schema = replace(
        _resolve_schema(formulas, column_spec, scan, options), has_generated_names=table.has_generated_names
    )
    dataset, shared_arrays = scan.build_dataset(schema, ColumnLayout(formulas[0], schema.levels))
    return PreparedData(
        dataset,
        _build_encoder(table, column_spec, scan, schema, options),
        scan.row_counts,
        _collect_notes(column_spec, scan, schema.imputed_keys),
        table.columns.index,
        table.raw_input,
        shared_arrays,
        SourceColumns.from_table(table.raw_input, table.columns, column_spec.inputs.values()),
        scan.groups,
    )


def _build_column_spec(
    formulas: Sequence[Formula], table: LoadedTable, roles: Mapping[str, Any], keep_missing: bool
) -> ColumnSpec:
    """Return the column spec that covers all `formulas`. With `keep_missing`, predictors may be missing."""
    responses = {formula.response.key: formula.response for formula in formulas}
    if len(responses) > 1:
        raise InputError(
            f"The models predict different responses ({format_list(input_.label for input_ in responses.values())}), "
            "so their errors cannot be compared. Give them the same one, or its plain logarithm, as in y and log(y)."
        )
    inputs = {key: input_ for formula in formulas for key, input_ in formula.inputs.items()}
    offsets = {input_.key: input_ for formula in formulas for input_ in formula.offsets}
    role_inputs = {
        key: Input(
            Name(table.columns.resolve_name(value)), as_labels=key == GROUP or key.startswith(FOLD_PREFIX)
        )
        for key, value in roles.items()
        if isinstance(value, str)
    }
    if EXPOSURE in role_inputs:
        _check_exposure_used_once(role_inputs[EXPOSURE].label, formulas[0].response)
    return ColumnSpec(
        {**inputs, RESPONSE: formulas[0].response, **role_inputs},
        {key: value for key, value in roles.items() if key not in role_inputs},
        frozenset(inputs.keys() - offsets.keys() if keep_missing else ()),
        has_log_response=any(formula.log_response for formula in formulas),
    )


def _check_exposure_used_once(exposure: str, response: Input) -> None:
    quotients = (
        node for node in walk(response.expression) if isinstance(node, Call) and node.function == "/"
    )
    if any(node.arguments[1] == Name(exposure) for node in quotients):
        raise InputError(
            f"The response {response.label} is already divided by the exposure, which would count twice. "
            f"Give the total as the response, or {exposure} as the weights."
        )


def _resolve_schema(
    formulas: Sequence[Formula], column_spec: ColumnSpec, scan: TableScan, options: DataOptions
) -> Schema:
    """Determine and validate the family, loss, classes and levels. A response with levels is categorical."""
    name, levels = column_spec.get_label(RESPONSE), dict(scan.levels)
    for key, input_ in column_spec.inputs.items():
        if input_.base is not None:
            if input_.base not in levels[key]:
                raise InputError(
                    f"{input_.label} has no level {input_.base!r}. {format_suggestion(input_.base, levels[key])}"
                )
            levels[key] = tuple(dict.fromkeys([input_.base, *levels[key]]))
    classes = order_classes(levels.get(RESPONSE, ()), options.positive, name)
    family = resolve_family(options.family, classes, name)
    if classes:
        levels[RESPONSE] = classes
        if options.exposure is not None or column_spec.has_log_response:
            raise InputError(
                f"{name} holds classes, which have no rate or logarithm. Drop the exposure or log()."
            )
    threshold = 0.5 if options.threshold is None or options.tunes_threshold else float(options.threshold)
    if (threshold != 0.5 or options.tunes_threshold) and family.name != "binomial":
        raise InputError(
            f"A threshold needs two classes, and the family here is {family.name}. Leave it out."
        )
    for variable in (variable for formula in formulas for variable in formula.variables):
        if not (variable.is_plain or variable.basis.accepts_labels) and variable.key in levels:
            raise InputError(f"{variable.label} needs numbers, but {variable.input.label} holds labels.")
    for input_ in (input_ for formula in formulas for input_ in formula.offsets if input_.key in levels):
        raise InputError(f"An offset needs numbers, but {input_.label} holds labels.")
    response_total, weight_total = scan.row_counts.response_sums or (1.0, 1.0)
    floor = 0.0 if family.power == 0 else RELATIVE_FLOOR * (response_total / weight_total or 1.0)
    loss, metric = resolve_objective(
        options.loss, family, classes, parse_class_values(classes), threshold, floor
    )
    return Schema(
        family,
        loss,
        threshold,
        classes,
        levels,
        frozenset(key for key, kind in scan.kinds.items() if kind == "date"),
        scan.incomplete_keys,
        has_explicit_threshold=options.threshold is not None and family.name == "binomial",
        floor=floor,
        metric=metric,
        imputed_keys=column_spec.optional if options.missing == "impute" else frozenset(),
        tunes_threshold=options.tunes_threshold,
    )


def _build_encoder(
    table: LoadedTable, column_spec: ColumnSpec, scan: TableScan, schema: Schema, options: DataOptions
) -> Encoder:
    """Return an encoder that reads the training table's factor columns as factors."""
    factors = (input_ for key, input_ in column_spec.inputs.items() if key in schema.levels)
    response = replace(column_spec.inputs[RESPONSE], as_labels=bool(schema.classes))
    return Encoder(
        ColumnSpec(
            {**column_spec.inputs, RESPONSE: response},
            optional=column_spec.optional,
            factor_names=frozenset(input_.label for input_ in factors if input_ == Input(Name(input_.label))),
            date_columns=frozenset(scan.row_counts.date_counts or ()),
        ),
        schema.levels,
        options.read,
        table.columns.get_conventions(),
        len(table.columns.names) - 1 if table.response else None,
        options.keeps_original_columns,
    )


def _collect_notes(column_spec: ColumnSpec, scan: TableScan, imputed_keys: frozenset[str]) -> list[str]:
    """Return the reader's notes, and those on dropped rows, constant factors and repeated roles."""
    notes = [*scan.notes, *describe_dropped_rows(scan.row_counts, column_spec.get_label(RESPONSE))]
    notes += [
        f"{column_spec.get_label(key)} is {levels[0]} in every row in use, so it predicts nothing."
        for key, levels in scan.levels.items()
        if len(levels) == 1 and key[0] != "#" and key not in scan.incomplete_keys
    ]
    if imputed := sorted({column_spec.get_label(key) for key in scan.incomplete_keys & imputed_keys}):
        notes.append(
            f"Missing values of {format_list(imputed, max_items=8)} are imputed with each training set's median or "
            "most frequent level. The standard errors of coefficients treat them as observed."
        )
    if WEIGHT in column_spec.inputs and column_spec.inputs[WEIGHT] == column_spec.inputs.get(EXPOSURE):
        notes.append(
            f"{column_spec.get_label(WEIGHT)} is both the weights and the exposure, so rows count by its square. "
            "The exposure alone already weights them."
        )
    return notes
