"""The options that commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Group, Parameter

from heldout.io.options import ReadOptions
from heldout.typing import MissingRule

_READ_GROUP = Group(
    "Reading the file", help="Repeat `--na` or `--factors` for several values: `--na -1 --na -200`."
)
ReadFlags = Annotated[ReadOptions | None, Parameter(name="*", group=_READ_GROUP)]
RepeatedOption = Annotated[list[str] | None, Parameter(consume_multiple=False)]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print JSON instead of text.")]


@Parameter(name="*", group="Fitting")
@dataclass(frozen=True)
class FitOptions:
    """The options of every command that fits.

    Parameters
    ----------
    family
        gaussian, binomial, multinomial, poisson, gamma, inverse-gaussian or tweedie:1.5.
    loss
        mse, rmse, mae, mape, pinball:0.9, deviance, gini, error-rate, log-loss, brier, auc, average-precision,
        f1, balanced-accuracy, "cost:0,1;5,0" or a scikit-learn scorer's name. The default follows the family.
    weights
        The column of weights, for fitting and for scoring.
    exposure
        The column of exposures. The response is then a total, and errors are per unit of exposure.
    groups
        The column whose groups are never divided.
    positive
        The positive class. The default is the last in sorted order.
    missing
        Drop the rows with a missing predictor, keep them, or impute within each training fold.
    level
        The level of intervals and verdicts.
    seed
        The seed of everything random.
    cluster
        The address of a running Dask scheduler, as tcp://HOST:PORT, to spread the work over.
    """

    family: str | None = None
    loss: str | None = None
    weights: str | None = None
    exposure: str | None = None
    groups: str | None = None
    positive: str | None = None
    missing: MissingRule = "drop"
    level: float = 0.95
    seed: int = 0
    cluster: str | None = None


def build_kwargs(fitting: FitOptions | None, read: ReadOptions | None) -> dict[str, Any]:
    """Convert the options to keyword arguments of the API, connecting to the cluster if one is named."""
    kwargs = {**vars(fitting or FitOptions()), "read": read}
    if (address := kwargs.pop("cluster")) is not None:
        from heldout.parallel.connection import connect

        kwargs["executor"] = connect(address)
    return kwargs
