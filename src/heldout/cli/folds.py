"""heldout folds."""

from collections.abc import Iterable

import heldout as ho
from heldout.cli.options import JsonFlag, RepeatedOption
from heldout.cli.outputs import OutputOptions
from heldout.errors import InputError


def folds(
    *errors: str,
    train: RepeatedOption = None,
    level: float = 0.95,
    as_json: JsonFlag = False,
    steps: bool = False,
    outputs: OutputOptions | None = None,
) -> None:
    """
    Parameters
    ----------
    errors
        Each model's errors on the same folds, in the same order: A=412,398,455 B=470,380,520.
    train
        A model's training error, as in A=380. It may be repeated.
    level
        The level of intervals and verdicts.
    steps
        Show the working.
    """
    outputs = outputs or OutputOptions()
    outputs.check_paths()
    result = ho.compare_folds(
        _parse_labeled_errors(errors), train=_parse_labeled_errors(train or ()), level=level
    )
    outputs.write_all(result, as_json, steps)


def _parse_labeled_errors(arguments: Iterable[str]) -> dict[str, list[str]]:
    errors_by_label = {}
    for argument in arguments:
        label, _, numbers = (part.strip() for part in argument.rpartition("="))
        if not label:
            raise InputError(
                f"Cannot read {argument!r}. Write a label, = and errors without spaces, as in A=412,398,455."
            )
        if label in errors_by_label:
            raise InputError(f"{label} is given twice. Give each model a label of its own.")
        errors_by_label[label] = numbers.split(",")
    return errors_by_label
