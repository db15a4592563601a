"""heldout bootstrap."""

import heldout as ho
from heldout.cli.options import FitOptions, JsonFlag, ReadFlags, RepeatedOption, build_kwargs
from heldout.cli.outputs import OutputOptions
from heldout.errors import InputError


def bootstrap(
    file: str,
    model: str | None = None,
    /,
    *,
    statistic: RepeatedOption = None,
    at: str | None = None,
    resamples: int = 2000,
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
        One model, such as "y ~ x + z", as compare takes it.
    statistic
        In place of a model: "median(x)", "cor(x, y)" or "sum(cost) / sum(years)". It may be repeated.
    at
        A table of rows. The model's predictions for them take the place of its coefficients.
    resamples
        The number of resamples.
    """
    if (model is None) == (not statistic):
        raise InputError(
            'Give either a model, such as "y ~ x", or a statistic, such as --statistic "mean(y)".'
        )
    outputs = outputs or OutputOptions()
    outputs.check_paths(file, at)
    result = ho.bootstrap(
        statistic or model or "", file, at=at, resamples=resamples, **build_kwargs(fitting, read)
    )
    outputs.write_all(result, as_json)
