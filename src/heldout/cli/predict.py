"""heldout predict."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import heldout as ho
from heldout.cli.options import JsonFlag, ReadFlags, RepeatedOption
from heldout.cli.terminal import print_result
from heldout.io.output import check_writable


def predict(
    model_file: str,
    file: str,
    /,
    *,
    output: Path,
    kind: Literal["response", "rate", "probability"] = "response",
    keep_columns: RepeatedOption = None,
    exposure: str | None = None,
    as_json: JsonFlag = False,
    read: ReadFlags = None,
) -> None:
    """
    Parameters
    ----------
    model_file
        The file that --save-model wrote.
    file
        The rows to predict, or - for standard input.
    output
        Write the predictions to this .csv, .tsv or .parquet file.
    kind
        response gives totals or classes.
    keep_columns
        A column to copy unchanged, such as an identifier. It may be repeated.
    exposure
        A column, or one number for all rows, to replace the model's exposure column.
    """
    check_writable(output, [model_file])
    exposure_value: str | float | None = exposure
    with suppress(ValueError):
        exposure_value = None if exposure is None else float(exposure)
    model = ho.load_model(model_file)
    summary = ho.predict_file(
        model, file, output, kind, exposure=exposure_value, keep_columns=keep_columns or (), read=read
    )
    print_result(summary, as_json)
