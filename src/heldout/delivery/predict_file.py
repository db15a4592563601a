"""Predict a file of any size batch by batch, and count the rows that need attention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from textwrap import fill
from typing import Any

import numpy as np
import pyarrow as pa

from heldout import __version__
from heldout.data.streaming.sequential import consume_batches, open_sequential, read_raw_columns
from heldout.data.validation.extrapolation import flag_distant, format_values
from heldout.delivery.fitted_model import FittedModel, TablePredictions
from heldout.errors import InputError
from heldout.io.conventions import ReadConventions
from heldout.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from heldout.io.output import TABLE_SUFFIXES, check_writable, write_tables
from heldout.io.table import Table
from heldout.messages import escape_controls, format_count, format_list
from heldout.parallel.prefetch import prefetch
from heldout.typing import FilePath, PredictionKind

_MAX_EXAMPLE_COUNT = 5


@dataclass(frozen=True, repr=False)
class PredictionSummary:
    """The row counts and notes of `predict_file`."""

    rows: int
    rows_predicted: int
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "rows_predicted": self.rows_predicted,
            "notes": list(self.notes),
            "version": __version__,
        }

    def __repr__(self) -> str:
        notes = (
            fill(escape_controls(note), 80, initial_indent="- ", subsequent_indent="  ")
            for note in self.notes
        )
        return "\n".join([f"Predicted {self.rows_predicted:,} of {format_count(self.rows, 'row')}.", *notes])


@dataclass(eq=False)
class _RowTally:
    """Row counts over the batches so far. `missing` is by column name, and the other mappings by input key."""

    model: FittedModel
    total: int = 0
    predicted: int = 0
    missing: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    outside: Counter[str] = field(default_factory=Counter)
    distant: Counter[str] = field(default_factory=Counter)
    unseen_examples: dict[str, list[str]] = field(default_factory=dict)
    reader_notes: list[str] = field(default_factory=list)

    def update(self, predictions: TablePredictions, empty_count: int, exposure_name: str) -> None:
        read_result, block = predictions.read_result, predictions.block
        self.total += read_result.row_counts.total
        self.predicted += read_result.row_counts.total - empty_count
        self.missing.update(read_result.row_counts.missing)
        self.reader_notes += read_result.notes
        if predictions.exposure is not None and exposure_name not in read_result.row_counts.missing:
            self.missing[exposure_name] += int(np.isnan(predictions.exposure).sum())
        for key, levels in self.model.encoder.find_unseen_levels(read_result).items():
            self.unseen[key] += int(((block[key] < 0) & (read_result.columns[key].values >= 0)).sum())
            examples = dict.fromkeys([*self.unseen_examples.get(key, ()), *levels])
            self.unseen_examples[key] = list(examples)[: _MAX_EXAMPLE_COUNT + 1]
        for key, bounds in self.model.ranges.items():
            outside_values = block[key][flag_distant(block[key], bounds, 0)]
            self.outside[key] += len(outside_values)
            self.distant[key] += int(flag_distant(outside_values, bounds).sum())

    def build_notes(self) -> list[str]:
        get_label, notes = self.model.encoder.column_spec.get_label, list(dict.fromkeys(self.reader_notes))
        if empty_count := self.total - self.predicted:
            causes = [f"{name} is missing in {count:,}" for name, count in (+self.missing).items()]
            cause_text = format_list(causes) or "it is undefined"
            notes.append(f"The prediction is empty in {format_count(empty_count, 'row')}: {cause_text}.")
        for key, count in self.unseen.items():
            examples = self.unseen_examples[key]
            example_text = ", ".join(examples[:_MAX_EXAMPLE_COUNT]) + ", ..." * (
                len(examples) > _MAX_EXAMPLE_COUNT
            )
            notes.append(
                f"{get_label(key)} has a new level, which the model never saw, in {format_count(count, 'row')} "
                f"({example_text}). A new level is treated as an average one."
            )
        for key, count in (+self.outside).items():
            low, high = format_values(self.model.ranges[key], key in self.model.schema.date_keys)
            advice = f" It is far outside in {self.distant[key]:,}: check its units." * bool(
                self.distant[key]
            )
            notes.append(
                f"{get_label(key)} is outside the training range, {low} to {high}, in {format_count(count, 'row')}, "
                f"where the prediction is an extrapolation.{advice}"
            )
        return notes


def predict_file(
    model: FittedModel,
    path: FilePath,
    output: FilePath,
    kind: PredictionKind = "response",
    *,
    exposure: str | float | None = None,
    keep_columns: str | Sequence[str] = (),
    read: ReadOptions | None = None,
) -> PredictionSummary:
    """Write a prediction for every row of a file, in order. Parquet and plain text are streamed.

    Parameters
    ----------
    model : FittedModel
        From `load_model`, `fit_model` or a candidate's `fitted_model`.
    path : str or path
        Any file that `read_table` reads, or "-" for standard input.
    output : str or path
        A .csv, .tsv or .parquet file, which is replaced atomically. It gets `keep_columns`, then ``prediction``.
    kind : {"response", "rate", "probability"}, default "response"
        As for `FittedModel.predict`. The probabilities of more than two classes get a column each.
    exposure : str or float, optional
        A column, or one number for all rows, to replace the training table's exposure column.
    keep_columns : str or list of str, optional
        Columns to copy unchanged, such as identifiers.
    read : ReadOptions, optional
        The file's layout, and any overrides of the training table's conventions.

    Returns
    -------
    PredictionSummary
        `rows`, `rows_predicted`, and `notes` that count missing values, new levels and extrapolation.

    Examples
    --------
    >>> import heldout as ho
    >>> model = ho.load_model("tariff.json")  # doctest: +SKIP
    >>> ho.predict_file(model, "renewals.csv", "premiums.csv", keep_columns="policy")  # doctest: +SKIP
    """
    check_writable(output, [path], TABLE_SUFFIXES)
    overrides = {
        name: value for name, value in vars(read or DEFAULT_READ_OPTIONS).items() if value not in (None, ())
    }
    table = open_sequential(path, replace(model.encoder.options, **overrides))
    exposure = model.resolve_exposure(table.columns, kind, exposure)
    kept_names = list(
        map(table.columns.resolve_name, [keep_columns] if isinstance(keep_columns, str) else keep_columns)
    )
    names = [
        *map(table.columns.resolve_name, model.columns),
        *kept_names,
        *[exposure] * isinstance(exposure, str),
    ]
    conventions = model.encoder.conventions  # applied to the table once, so that all batches agree
    model = replace(model, encoder=replace(model.encoder, conventions=ReadConventions()))

    def write_batches(batches: Iterator[Table]) -> _RowTally:
        tally = _RowTally(model)

        def predict_batch(batch: Table) -> pa.Table:
            with np.errstate(all="ignore"):
                predictions = model.predict_table(batch, kind, exposure, tally.total)
            columns = _to_arrow_columns(model, predictions.values)
            if clashes := columns.keys() & kept_names:
                raise InputError(
                    f"keep_columns cannot take {format_list(clashes)}, which the output has. Rename it."
                )
            tally.update(predictions, next(iter(columns.values())).null_count, str(exposure))
            return pa.table(read_raw_columns(batch, kept_names) | columns)

        write_tables(prefetch(map(predict_batch, prefetch(batches))), output, inputs=[path])
        return tally

    tally, notes = consume_batches(table, names, conventions, write_batches)
    return PredictionSummary(tally.total, tally.predicted, (*notes, *tally.build_notes()))


def _to_arrow_columns(model: FittedModel, values: np.ndarray) -> dict[str, pa.Array]:
    if values.ndim == 2:
        names = (f"prediction [{name}]" for name in model.schema.classes)
        return {
            name: pa.array(column, from_pandas=True) for name, column in zip(names, values.T, strict=True)
        }
    arrow_type = pa.array(model.schema.class_values).type if values.dtype == object else pa.float64()
    return {"prediction": pa.array(values, arrow_type, from_pandas=True)}
