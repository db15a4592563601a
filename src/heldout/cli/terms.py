"""heldout terms."""

from typing import Annotated

from cyclopts import Parameter

import heldout as ho
from heldout.cli.options import FitOptions, JsonFlag, ReadFlags, build_kwargs
from heldout.cli.outputs import OutputOptions
from heldout.typing import ThresholdLike


def terms(
    file: str,
    model: str,
    /,
    *,
    add: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    cv: str | None = None,
    threshold: ThresholdLike | None = None,
    as_json: JsonFlag = False,
    outputs: OutputOptions | None = None,
    fitting: FitOptions | None = None,
    read: ReadFlags = None,
) -> None:
    """
    Parameters
    ----------
    file
        The table, or - for standard input.
    model
        A model with one candidate, such as "claims ~ age + region". Each term is dropped in turn.
    add
        A term to try adding, or . for every unused column. It may be repeated.
    cv
        The split: 10 (the default), 10x5, loo, holdout:0.5, time:COL or column:COL.
    threshold
        The probability above which the positive class is predicted: 0.5 unless given, or tune to learn it.
    """
    outputs = outputs or OutputOptions()
    outputs.check_paths(file)
    result = ho.compare_terms(
        model, file, add=add or (), cv=cv, threshold=threshold, **build_kwargs(fitting, read)
    )
    outputs.write_all(result, as_json)
