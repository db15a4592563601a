"""heldout decompose."""

from contextlib import suppress

import heldout as ho
from heldout.cli.options import FitOptions, JsonFlag, ReadFlags, build_kwargs
from heldout.cli.outputs import OutputOptions


def decompose(
    file: str,
    /,
    *models: str,
    truth: str | None = None,
    noise_sd: str | None = None,
    dispersion: float | None = None,
    refits: int = 200,
    simulate: bool = False,
    threshold: float | None = None,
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
    models
        Formulas such as "y ~ poly(x, 1..10)", as compare takes them.
    truth
        The column that holds the response's true mean. Without it, bias² and noise are given as one sum.
    noise_sd
        The noise's standard deviation: a number, a column, or the estimate "replicates" or "differences".
    dispersion
        What stands for the noise's variance in the gamma, inverse-gaussian and tweedie families.
    refits
        The number of simulated responses or resamples, where there is no exact answer.
    simulate
        Simulate even where there is an exact answer.
    threshold
        The probability above which the positive class is predicted: 0.5 unless given.
    """
    outputs = outputs or OutputOptions()
    outputs.check_paths(file)
    noise: float | str | None = noise_sd
    with suppress(ValueError):
        noise = None if noise_sd is None else float(noise_sd)
    result = ho.decompose(
        list(models),
        file,
        truth=truth,
        noise_sd=noise,
        dispersion=dispersion,
        refits=refits,
        simulate=simulate,
        threshold=threshold,
        **build_kwargs(fitting, read),
    )
    outputs.write_all(result, as_json)
