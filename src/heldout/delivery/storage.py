"""Save a fitted model as JSON, and load it without running any code."""

from __future__ import annotations

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from heldout import __version__
from heldout.data.block import EXPOSURE
from heldout.data.dataset import Schema
from heldout.data.encoder import Encoder
from heldout.data.validation.column_spec import ColumnSpec
from heldout.delivery.file_format import (
    FORMAT_NAME,
    FORMAT_VERSION,
    Header,
    InputRecord,
    ModelFile,
    ReadingRecord,
    decode_input,
    encode_expression,
    encode_number,
)
from heldout.delivery.fitted_model import FittedModel, OpaqueFit
from heldout.delivery.summary.records import ModelSummary
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.conventions import ReadConventions
from heldout.io.options import ReadOptions
from heldout.io.output import check_writable, write_atomically
from heldout.losses import resolve_loss
from heldout.models.forms.variables import require
from heldout.numerics import Array
from heldout.typing import FilePath

MAX_FILE_BYTES = 250_000_000
MODEL_SUFFIXES = (".json",)


def save_model(model: FittedModel, path: FilePath) -> None:
    """Write a fitted model to a JSON file, which this and every later release can load.

    Parameters
    ----------
    model : FittedModel
        From `fit_model`, or a candidate's `fitted_model`. It may be of any kind but `KNN` and `Estimator`.
    path : str or path
        A .json file. It is replaced atomically.

    Returns
    -------
    None

    Raises
    ------
    InputError
        If the model has no stored form or exceeds 250 MB, or `path` cannot be written.

    Examples
    --------
    >>> import heldout as ho
    >>> model = ho.fit_model("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]})
    >>> ho.save_model(model, "model.json")  # doctest: +SKIP
    """
    if not isinstance(model, FittedModel):
        raise InputError(
            f"save_model takes a FittedModel and then the path, not a {type(model).__name__}. Give "
            "result.best.fitted_model, or the result of fit_model."
        )
    check_writable(path, suffixes=MODEL_SUFFIXES)
    content = msgspec.json.encode(_build_record(model), enc_hook=_encode_array)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{model.label} would take {len(content) / 1e6:,.0f} MB, and a saved model may have "
            f"{MAX_FILE_BYTES / 1e6:,.0f} MB. Use fewer or smaller trees, or pickle the fitted model."
        )
    write_atomically(path, lambda temporary_path: temporary_path.write_bytes(content + b"\n"))


def load_model(path: FilePath) -> FittedModel:
    """Read a file that `save_model` wrote. The file is only data, so loading it runs no code.

    Parameters
    ----------
    path : str or path
        The JSON file.

    Returns
    -------
    FittedModel
        Its predictions equal those of the model that was saved, bit for bit.

    Raises
    ------
    InputError
        If the file is not a saved model, is damaged, exceeds 250 MB, or has a newer format version.

    Examples
    --------
    >>> import heldout as ho
    >>> ho.load_model("model.json").predict({"x": [4]})  # doctest: +SKIP
    array([9.])
    """
    content = _read_file(path)
    try:
        header = msgspec.json.decode(content, type=Header)
        if header.format == FORMAT_NAME and header.format_version <= FORMAT_VERSION:
            require(header.format_version > 0, "it has no format_version")
            return _build_model(msgspec.json.decode(content, type=ModelFile, dec_hook=_decode_array))
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        if FORMAT_NAME.encode() in content:
            raise InputError(
                f"{path} is damaged: {str(error).rstrip('.'):.300}. Save the model again."
            ) from error
        header = Header()
    if header.format != FORMAT_NAME:
        raise InputError(f"{path} is not a saved model. Give a file from save_model or --save-model.")
    raise InputError(
        f"{path} has format_version {header.format_version}, which is newer than the version {FORMAT_VERSION} that "
        f"heldout {__version__} reads. Upgrade heldout."
    )


def _read_file(path: FilePath) -> bytes:
    try:
        file = Path(path).expanduser()
        with file.open("rb") as stream:  # a pipe has no size, so the read is limited too
            content = None if file.stat().st_size > MAX_FILE_BYTES + 1 else stream.read(MAX_FILE_BYTES + 2)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a saved model.") from error
    if content is None or len(content) > MAX_FILE_BYTES + 1:
        raise InputError(
            f"{path} is too large: a saved model has at most {MAX_FILE_BYTES / 1e6:,.0f} MB. Give a file from "
            "save_model or --save-model."
        )
    return content.removeprefix(BOM_UTF8)


def _encode_array(values: Array) -> Any:
    if not np.isfinite(values).all():
        raise InputError("The model has a parameter that is not finite, so it cannot be saved. Simplify it.")
    return values.tolist()


def _decode_array(_: type, values: Any) -> Array:
    array = np.array(values, float)
    require(np.isfinite(array).all(), "Expected an array of finite numbers")
    return array


def _build_record(model: FittedModel) -> ModelFile:
    if isinstance(model.form, OpaqueFit):
        raise InputError(
            f"{model.label} cannot be saved as JSON, since it predicts from its training rows or from Python objects, "
            "as KNN and Estimator do. Pickle its fitted_model, or use a tree, a forest, boosting or a linear kind."
        )
    encoder, schema = model.encoder, model.schema
    column_spec, options = encoder.column_spec, encoder.options
    conventions: Any = encoder.conventions
    return ModelFile(
        format=FORMAT_NAME,
        format_version=FORMAT_VERSION,
        heldout_version=__version__,
        label=model.label,
        response=model.response,
        family=schema.family.name,
        row_count=int(model.row_count),
        classes=schema.classes,
        threshold=float(schema.threshold),
        has_exposure=model.has_exposure,
        exposure_column=model.exposure_column,
        notes=model.notes,
        reading=ReadingRecord(
            options.decimal,  # type: ignore[arg-type]
            options.dates,  # type: ignore[arg-type]
            options.years_from,
            options.na,
            options.factors,
            conventions.decimal_marks,
            conventions.date_orders,
            tuple(sorted(column_spec.factor_names.intersection(model.columns))),
            tuple(sorted(set(model.columns).intersection(column_spec.date_columns or ()))),
            encoder.array_column_count,
        ),
        inputs={
            key: InputRecord(
                encode_expression(input_.expression),
                input_.as_labels,
                tuple(map(encode_number, input_.breaks)),
                encoder.levels.get(key, ()),
                model.ranges.get(key),
                key in schema.date_keys,
                key in column_spec.optional,
                model.fill_values.get(key),
            )
            for key, input_ in column_spec.inputs.items()
            if key != EXPOSURE
        },
        prediction=model.form,
        summary=model.summary.drop_large_covariances(),
    )


def _build_model(record: ModelFile) -> FittedModel:
    """Return the model of `record`, or raise ValueError if its parts do not fit together."""
    family, classes, reading = Family.from_name(record.family), record.classes, record.reading
    class_counts = {"binomial": (0, 2), "multinomial": range(3, len(classes) + 1)}.get(family.name, (0,))
    require(len(classes) in class_counts, f"the {family.name} family cannot have {len(classes)} classes")
    level_counts = {key: len(input_.levels) for key, input_ in record.inputs.items()}
    output_count = record.prediction.check(level_counts)
    if record.summary and record.summary.rating:
        record.summary.rating.check(level_counts)
    require(
        output_count == (len(classes) if len(classes) > 2 else 1), "the prediction does not match the classes"
    )
    inputs, levels, ranges, fill_values = {}, {}, {}, {}
    for key, input_ in record.inputs.items():
        require(not key.startswith("#"), f"{key} cannot be the key of an input")
        require(len(set(input_.levels)) == len(input_.levels), f"{key} has repeated levels")
        inputs[key] = decode_input(input_)
        if input_.fill_value is not None:
            is_valid = not input_.levels or input_.fill_value in range(len(input_.levels))
            require(is_valid, f"the fill_value of {key} is not the index of a level")
            fill_values[key] = input_.fill_value
        if input_.levels:
            levels[key] = input_.levels
        elif input_.range:
            ranges[key] = input_.range
    if record.exposure_column is not None:
        inputs[EXPOSURE] = Input(Name(record.exposure_column))
    column_spec = ColumnSpec(
        inputs,
        optional=frozenset(key for key, input_ in record.inputs.items() if input_.accepts_missing),
        factor_names=frozenset(reading.label_columns),
        date_columns=frozenset(reading.date_columns),
    )
    options = ReadOptions(
        decimal=reading.decimal,
        na=reading.na,
        dates=reading.dates,
        factors=reading.factors,
        years_from=reading.years_from,
    )
    conventions = ReadConventions(dict(reading.decimal_marks), dict(reading.date_orders))
    loss = resolve_loss(None, family, has_classes=bool(classes))
    date_keys = frozenset(key for key, input_ in record.inputs.items() if input_.is_date)
    return FittedModel(
        label=record.label,
        response=record.response,
        row_count=record.row_count,
        schema=Schema(family, loss, record.threshold, classes, levels, date_keys),
        encoder=Encoder(column_spec, levels, options, conventions, reading.array_column_count),
        form=record.prediction,
        has_exposure=record.has_exposure,
        ranges=ranges,
        fill_values=fill_values,
        notes=record.notes,
        summary=record.summary or ModelSummary(),
    )
