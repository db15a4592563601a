"""Per-row losses. Each takes the responses `y` and `predictions` with a leading axis over candidates."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from heldout.errors import InputError
from heldout.families import Family
from heldout.messages import format_suggestion
from heldout.numerics import Array

CLASS_LOSSES = ("error-rate", "log-loss", "brier")
ROW_LOSSES = ("mse", "mae", "mape", "pinball", "deviance", *CLASS_LOSSES)
# The smallest probability that is scored, and the smallest rate as a fraction of the mean response.
RELATIVE_FLOOR = 1e-7
_TIE_TOLERANCE = 1e-9  # rounding error must not decide a class


@dataclass(frozen=True)
class Loss:
    """A user-defined loss, for the `loss` argument of `compare`.

    Parameters
    ----------
    name : str
        The name in tables and in the JSON.
    function : callable
        ``function(y, prediction)`` returns one number for each row, and lower is better. Both arguments are
        vectors, in rates when there is an exposure. For two classes, y is 0 or 1 and the prediction is the
        positive class's probability; for more, y is the class's index and the prediction has a column per class.

    Examples
    --------
    >>> import heldout as ho
    >>> shortfall = ho.Loss("shortfall", lambda y, prediction: (y - prediction).clip(0))
    >>> table = {"x": [0, 0, 1, 1], "y": [0, 2, 5, 7]}
    >>> round(ho.compare("y ~ x", table, loss=shortfall, cv="loo").best.test_error, 9)
    1.0
    """

    name: str
    function: Callable[[Array, Array], Array]
    built_in: ClassVar[bool] = False
    uses_classes: ClassVar[bool] = False  # it scores the predicted classes rather than their probabilities

    def __call__(self, y: Array, predictions: Array) -> Array:
        losses = [np.asarray(self.function(y, prediction), dtype=float) for prediction in predictions]
        if losses[0].shape != y.shape:
            raise InputError(f"The loss {self.name} must return one number for each row, not their average.")
        return np.stack(losses)


class _VectorizedLoss(Loss):
    """A loss whose function broadcasts over candidates."""

    built_in = True

    def __call__(self, y: Array, predictions: Array) -> Array:
        return self.function(y, predictions)


class _ErrorRate(_VectorizedLoss):
    uses_classes = True


class _Cost(_ErrorRate):
    built_in = False  # costs may be negative


def squared_error(y: Array, predictions: Array) -> Array:
    residuals = predictions - y
    return np.square(residuals, out=residuals)


def absolute_error(y: Array, predictions: Array) -> Array:
    return np.abs(predictions - y)


def absolute_percentage_error(y: Array, predictions: Array) -> Array:
    """Compute each row's absolute error as a fraction of its response."""
    if not y.all():
        raise InputError(
            "loss='mape' divides by the response, which is zero in some rows. Use mae or deviance."
        )
    return np.abs(predictions / y - 1)


def pinball(y: Array, predictions: Array, quantile: float) -> Array:
    residuals = y - predictions
    return residuals * (quantile - (residuals < 0))


def predict_class(probabilities: Array, threshold: float | None) -> Array:
    """Return whether the positive class is predicted or, if `threshold` is None, the most probable class index."""
    if threshold is None:
        return (probabilities >= probabilities.max(axis=-1, keepdims=True) - _TIE_TOLERANCE).argmax(axis=-1)
    return probabilities > threshold + _TIE_TOLERANCE * min(abs(threshold), abs(1 - threshold))


def error_rate(y: Array, predictions: Array, threshold: float | None) -> Array:
    """Compute the misclassification loss of each row."""
    predicted = predict_class(predictions, threshold)
    errors = (predicted != y).astype(float) if threshold is None else np.abs(predicted - y)
    return errors + 0 * (predictions[..., 0] if threshold is None else predictions)  # NaN stays NaN


def misclassification_cost(y: Array, predictions: Array, costs: Array, threshold: float) -> Array:
    """Look up each row's cost in `costs`, by [actual, predicted] class."""
    is_binary = len(costs) == 2
    predicted = predict_class(predictions, threshold if is_binary else None).astype(np.intp)
    return costs[y.astype(np.intp), predicted] + 0 * (predictions if is_binary else predictions[..., 0])


def make_cost_loss(costs: Array, threshold: float) -> Loss:
    return _Cost("cost", partial(misclassification_cost, costs=costs, threshold=threshold))


def find_floored(y: Array, predictions: Array, family: Family, floor: float) -> Array | None:
    """Return a (candidates, rows) mask of the predictions that rule out the observed `y`, or None if there is none.

    These give it a rate or probability within `floor` of zero. One that is further below zero is outside the
    family's range, and keeps its infinite loss.
    """
    if family.power == 0 or not floor:
        return None
    if family.name == "multinomial":
        mask = np.abs(predictions[..., np.arange(len(y)), y.astype(np.intp)]) < floor
        return mask if mask.any() else None
    is_binomial = family.power is None
    if predictions.min(initial=floor) >= floor and not (
        is_binomial and predictions.max(initial=0) > 1 - floor
    ):
        return None
    # A response that is itself below the floor is not ruled out by a positive prediction.
    mask = (np.abs(predictions) < floor) & (y > np.where(predictions > 0, floor, 0))
    if is_binomial:
        mask |= (np.abs(1 - predictions) < floor) & (y < 1)
    return mask if mask.any() else None


def compute_floored_deviance(y: Array, predictions: Array, family: Family, floor: float) -> Array:
    """Return the unit deviances, with each prediction that `find_floored` marks moved to `floor` or 1 - `floor`."""
    if (mask := find_floored(y, predictions, family, floor)) is None:
        return family.deviance(y, predictions)
    if family.name == "multinomial":
        return family.deviance(y, np.where(mask[..., None], floor, predictions))
    return family.deviance(y, np.where(mask, np.where(predictions < floor, floor, 1 - floor), predictions))


def log_loss(y: Array, predictions: Array, family: Family) -> Array:
    """Compute the negative log-probability of each row's response."""
    losses = compute_floored_deviance(y, predictions, family, RELATIVE_FLOOR) / 2
    if family.name == "multinomial":
        return losses
    entropy = family.deviance(y, np.full(len(y), 0.5)) / 2 - np.log(2) if (y % 1).any() else 0.0
    return losses - entropy


def brier(y: Array, predictions: Array, family: Family) -> Array:
    """Compute the Brier score of each row."""
    if family.name == "multinomial":
        return np.square(predictions - (y[:, None] == np.arange(predictions.shape[-1]))).sum(axis=-1)
    return np.square(predictions - y) + y * (1 - y)


def resolve_loss(
    loss: str | Loss | None,
    family: Family,
    *,
    has_classes: bool,
    threshold: float = 0.5,
    floor: float = 0.0,
    other_names: Sequence[str] = (),
) -> Loss:
    """Return the loss named `loss`, or the family's default. The deviance scores a prediction of zero at `floor`.

    An unknown name gets suggestions from the losses and `other_names`.
    """
    if isinstance(loss, Loss):
        return loss
    is_multinomial = family.name == "multinomial"
    functions: dict[str, Callable[[Array, Array], Array]] = {
        "deviance": partial(compute_floored_deviance, family=family, floor=floor)
    }
    if not is_multinomial:
        functions |= {"mse": squared_error, "mae": absolute_error}
    if family.power is not None:
        functions |= {"mape": absolute_percentage_error}
    else:
        functions |= {
            "error-rate": partial(error_rate, threshold=None if is_multinomial else threshold),
            "log-loss": partial(log_loss, family=family),
            "brier": partial(brier, family=family),
        }
    default_name = "error-rate" if has_classes else "mse" if family.power == 0 else "deviance"
    name = default_name if loss is None else get_loss_name(loss)
    if name.partition(":")[0] == "pinball" and family.power is not None:
        return _make_pinball_loss(name)
    if name not in functions:
        raise InputError(
            f"The {family.name} family has no loss {loss}. {format_suggestion(name, [*functions, *other_names])} "
            "In Python, Loss(name, function) makes your own."
        )
    return (_ErrorRate if name == "error-rate" else _VectorizedLoss)(name, functions[name])


def _make_pinball_loss(name: str) -> Loss:
    with suppress(ValueError):
        if 0 < (quantile := float(name.partition(":")[2])) < 1:
            return _VectorizedLoss(f"pinball:{quantile}", partial(pinball, quantile=quantile))
    raise InputError(f"loss={name!r} needs a quantile between 0 and 1, as in pinball:0.9.")


def get_loss_name(loss: object) -> str:
    """Return the normalized name of a `Loss` or string."""
    return loss.name if isinstance(loss, Loss) else str(loss).strip().lower().replace("_", "-")
