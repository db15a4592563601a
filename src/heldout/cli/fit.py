"""heldout fit."""

from functools import partial

import heldout as ho
from heldout.cli.model_outputs import ModelOutputs
from heldout.cli.options import FitOptions, JsonFlag, ReadFlags, build_kwargs
from heldout.cli.outputs import attempt_all
from heldout.cli.terminal import print_result
from heldout.typing import ThresholdLike


def fit(
    file: str,
    model: str,
    /,
    *,
    threshold: ThresholdLike | None = None,
    as_json: JsonFlag = False,
    model_outputs: ModelOutputs | None = None,
    fitting: FitOptions | None = None,
    read: ReadFlags = None,
) -> None:
    """
    Parameters
    ----------
    file
        The table, or - for standard input.
    model
        One model, such as "y ~ x + z", as compare takes it.
    threshold
        The probability above which the positive class is predicted: 0.5 unless given, or tune to learn it.
    """
    model_outputs = model_outputs or ModelOutputs()
    model_outputs.check_paths(file)
    fitted_model = ho.fit_model(model, file, threshold=threshold, **build_kwargs(fitting, read))
    attempt_all(
        [partial(print_result, fitted_model, as_json), *model_outputs.list_writers(lambda: fitted_model)]
    )
