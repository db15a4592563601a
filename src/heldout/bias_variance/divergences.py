"""Divergences for bias-variance decomposition: how to average predictions, and their loss in excess of noise.

With excess loss e, truth f and average prediction m, bias² is e(f, m) and the variance is mean(e(f, ŷ)) −
e(f, m). For squared error and deviance this is the mean divergence of ŷ from m. For the error rate it is
Domingos's net variance, which is negative where m is the wrong class.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from heldout.data.dataset import Schema
from heldout.errors import InputError
from heldout.families import x_log_ratio
from heldout.losses import predict_class
from heldout.numerics import Array


@dataclass(frozen=True)
class SquaredDivergence:
    """Squared error, for which predictions are averaged directly."""

    schema: Schema

    @property
    def is_multiclass(self) -> bool:
        """Whether a prediction has a probability for each class."""
        return self.schema.family.name == "multinomial"

    def to_coordinates(self, predictions: Array) -> Array:
        """Transform `predictions` to the scale on which they are averaged."""
        return predictions

    def to_prediction(self, coordinates: Array) -> Array:
        """Transform averaged `coordinates` back to a prediction."""
        return coordinates

    def compute_excess_loss(self, truth: Array, predictions: Array) -> Array:
        """Compute the expected loss of `predictions` minus that of `truth`."""
        squares = np.square(predictions - truth)
        return squares.sum(axis=-1) if self.is_multiclass else squares


class DevianceDivergence(SquaredDivergence):
    """Deviance, for which predictions are averaged on the canonical link scale, whatever the model's link."""

    def to_coordinates(self, predictions: Array) -> Array:
        power = self.schema.family.power
        if self.is_multiclass or power == 1:
            return np.log(predictions)
        return special.logit(predictions) if power is None else predictions ** (1 - power)

    def to_prediction(self, coordinates: Array) -> Array:
        power = self.schema.family.power
        if power is None:
            return special.softmax(coordinates, axis=-1) if self.is_multiclass else special.expit(coordinates)
        return np.exp(coordinates) if power == 1 else coordinates ** (1 / (1 - power))

    def compute_excess_loss(self, truth: Array, predictions: Array) -> Array:
        if self.is_multiclass:
            deviance = 2 * x_log_ratio(truth, predictions).sum(axis=-1)
        else:
            deviance = self.schema.family.deviance(truth, predictions)
        return deviance / 2 if self.schema.loss.name == "log-loss" else deviance


class ZeroOneDivergence(SquaredDivergence):
    """Zero-one loss, for which the average prediction is the majority vote."""

    def to_coordinates(self, predictions: Array) -> Array:
        if self.is_multiclass:
            return np.eye(predictions.shape[-1])[predict_class(predictions, None)]
        return predict_class(predictions, self.schema.threshold).astype(float)

    def to_prediction(self, coordinates: Array) -> Array:
        return coordinates if self.is_multiclass else coordinates.round()

    def compute_excess_loss(self, truth: Array, predictions: Array) -> Array:
        if self.is_multiclass:
            return truth.max(axis=-1) - (truth * self.to_coordinates(predictions)).sum(axis=-1)
        return self.schema.loss(truth, predictions) - np.minimum(truth, 1 - truth)


def resolve_divergence(schema: Schema) -> SquaredDivergence:
    """Return the divergence for the loss of `schema`, or raise InputError if it has no decomposition."""
    classes_by_loss = {
        "mse": SquaredDivergence,
        "brier": SquaredDivergence,
        "error-rate": ZeroOneDivergence,
        "log-loss": DevianceDivergence,
    }
    classes_by_loss["deviance"] = SquaredDivergence if schema.family.power == 0 else DevianceDivergence
    if schema.metric or not schema.loss.built_in or schema.loss.name not in classes_by_loss:
        raise InputError(
            f"The loss {(schema.metric or schema.loss).name} has no bias and variance that add up to it. "
            "Use mse, deviance, error-rate, log-loss or brier."
        )
    return classes_by_loss[schema.loss.name](schema)
