"""heldout compare."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import heldout as ho
from heldout.cli.model_outputs import ModelOutputs
from heldout.cli.options import FitOptions, JsonFlag, ReadFlags, RepeatedOption, build_kwargs
from heldout.cli.outputs import OutputOptions
from heldout.errors import InputError
from heldout.io.output import TABLE_SUFFIXES, check_writable
from heldout.messages import format_list
from heldout.typing import ThresholdLike

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def compare(
    file: str,
    /,
    *models: str,
    cv: str | None = None,
    test: str | None = None,
    test_sheet: str | None = None,
    also: RepeatedOption = None,
    nested: bool = False,
    race: bool = False,
    select_by: Literal["cv", "aic", "aicc", "bic"] = "cv",
    reference: str | None = None,
    threshold: ThresholdLike | None = None,
    as_json: JsonFlag = False,
    steps: bool = False,
    importance: bool = False,
    learning_curve: bool = False,
    predictions: Path | None = None,
    keep_columns: RepeatedOption = None,
    outputs: OutputOptions | None = None,
    model_outputs: ModelOutputs | None = None,
    fitting: FitOptions | None = None,
    read: ReadFlags = None,
) -> None:
    """
    Parameters
    ----------
    file
        The table, or - for standard input.
    models
        Formulas such as "y ~ poly(x, 1..5)", each with an optional label and kind: "deep = tree(depth=8): y ~ .".
    cv
        The split: 10 (the default), 10x5, loo, holdout:0.5, oob, time:COL or column:COL.
    test
        Score on this table instead of splitting.
    test_sheet
        The sheet that holds the test set, in the workbook of --test or else, beside --sheet, in FILE.
    also
        A further split, shown beside the first. It may be repeated.
    nested
        Also estimate the test error of choosing the best.
    race
        Stop refitting a candidate once it is clearly worse, on three or more folds.
    select_by
        The criterion that selects the best.
    reference
        The label of the model that differences and verdicts are against, instead of the best.
    threshold
        The probability above which the positive class is predicted: 0.5 unless given, or tune to learn it.
    steps
        Show the working.
    importance
        Also give the permutation importance of each column in the best model.
    learning_curve
        Also give the test error against the number of training rows.
    predictions
        Write the held-out predictions to this .csv, .tsv or .parquet file.
    keep_columns
        A column to copy unchanged to --predictions, such as an identifier. It may be repeated.
    """
    outputs, model_outputs = outputs or OutputOptions(), model_outputs or ModelOutputs()
    outputs.check_paths(file, test)
    model_outputs.check_paths(file, test)
    if keep_columns and not predictions:
        raise InputError("--keep-columns says what to copy to the predictions. Add --predictions FILE.")
    if predictions:
        check_writable(predictions, filter(None, [file, test]), TABLE_SUFFIXES)
    training: Any = file
    test_set: Any = _open_sheet(test_sheet, test, file, read) if test_sheet else test
    if keep_columns and file == "-":
        training = _open_table(file, read)  # standard input cannot be read again
    elif keep_columns and test_set == "-":
        test_set = _open_table(test_set, read)
    result = ho.compare(
        list(models),
        training,
        cv=cv,
        test=test_set,
        also=also or (),
        nested=nested,
        race=race,
        select_by=select_by,
        reference=reference,
        threshold=threshold,
        **build_kwargs(fitting, read),
    )
    writers = model_outputs.list_writers(partial(_get_best_model, result))
    if predictions:
        writers.append(partial(result.write_predictions, predictions, keep_columns=keep_columns or ()))
    tables = {"importance": result.compute_importance()} if importance else {}
    tables |= {"learning_curve": result.compute_learning_curve()} if learning_curve else {}
    outputs.write_all(result, as_json, steps, writers, tables)


def _get_best_model(result: "ho.Comparison") -> "ho.FittedModel":
    if result.best is None:
        raise InputError("No model has a test error, so there is no best one to write. The notes say why.")
    return result.best.fitted_model


def _open_table(file: str, read: ReadFlags) -> Any:
    from heldout.io.table import open_table

    return open_table(file, read or ho.ReadOptions())


def _open_sheet(sheet: str, test: str | None, file: str, read: ReadFlags) -> Any:
    if Path(workbook := test or file).suffix.lower() not in _WORKBOOK_SUFFIXES:
        raise InputError(
            f"{workbook} is not a workbook ({format_list(_WORKBOOK_SUFFIXES)}). Leave out --test-sheet."
        )
    if workbook == file and (not read or read.sheet in (None, sheet)):
        raise InputError(f"With --test-sheet {sheet}, name another sheet for the training rows with --sheet.")
    return _open_table(workbook, replace(read or ho.ReadOptions(), sheet=sheet))
