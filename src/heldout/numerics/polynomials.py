"""Polynomial bases that remain well conditioned up to the interpolating degree."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.numerics import Array

_MAX_SKETCH_SIZE = 512


class ValueSketch(NamedTuple):
    """Sorted distinct values with counts, compressed to a subset concentrated in the tails if there are many."""

    values: Array
    counts: Array

    @staticmethod
    def from_values(x: Array) -> "ValueSketch":
        return ValueSketch(*np.unique(x, return_counts=True)).compress()

    def merge(self, other: "ValueSketch") -> "ValueSketch":
        values, index = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        return ValueSketch(values, np.bincount(index, np.concatenate([self.counts, other.counts]))).compress()

    def compress(self) -> "ValueSketch":
        """Return a sketch of at most `_MAX_SKETCH_SIZE` values with the same total count."""
        if len(self.values) <= _MAX_SKETCH_SIZE:
            return self
        # Use geometric steps from both ends: the extreme points determine the high degrees.
        last_index = len(self.values) - 1
        strides = np.minimum(1.05 ** np.arange(_MAX_SKETCH_SIZE), last_index / _MAX_SKETCH_SIZE * 4)
        steps = np.cumsum(strides).astype(np.intp) - 1
        steps = steps[steps < last_index / 2]
        retained_indices = np.concatenate([steps, last_index - steps[::-1]])
        return ValueSketch(self.values[retained_indices], np.add.reduceat(self.counts, retained_indices))


@dataclass(frozen=True, eq=False)
class PolynomialTransform:
    """The basis v[j+1] = scales[j]·(x − centers[j])·v[j] − lag_weights[j]·v[j−1], excluding v[0] = 1.

    The columns are scaled so that every entry of `lag_weights` is 0 or 1, which saves a third of the work.
    """

    centers: Array
    lag_weights: Array
    scales: Array

    @property
    def column_count(self) -> int:
        return len(self.centers)

    @staticmethod
    def build_monomial(degree: int) -> "PolynomialTransform":
        return PolynomialTransform(np.zeros(degree), np.zeros(degree), np.ones(degree))

    @staticmethod
    def build_orthogonal(sketch: ValueSketch, degree: int, *, centered: bool) -> "PolynomialTransform":
        """Build an orthogonal basis by the Lanczos recurrence on `sketch`.

        Degrees for which there are too few distinct values give zero columns. If `centered` is false, every
        column is a multiple of x, so the span is that of x, ..., x^degree.
        """
        basis = PolynomialTransform(np.zeros(degree), np.zeros(degree), np.zeros(degree))
        x, weight = sketch.values, np.sqrt(sketch.counts / sketch.counts.sum())
        mean = float(weight**2 @ x)
        x_centered, vectors, column_norms, norm = x - mean, np.zeros((degree + 1, len(x))), [1.0], 0.0
        vectors[0] = weight
        for j in range(min(degree, len(x) - 1 if centered else int(np.count_nonzero(x)))):
            previous_vectors = vectors[0 if centered else 1 : j + 1]
            vector = (x_centered if centered or j else x) * vectors[j]
            if len(previous_vectors):
                projections = previous_vectors @ vector
                vector -= projections @ previous_vectors
                vector -= (previous_vectors @ vector) @ previous_vectors
                basis.centers[j], basis.lag_weights[j] = mean + projections[-1], len(previous_vectors) > 1
            previous_norm, norm = norm, float(vector @ vector) ** 0.5
            column_norms.append(column_norms[j - 1] * norm / previous_norm if basis.lag_weights[j] else 1.0)
            vectors[j + 1], basis.scales[j] = vector / norm, column_norms[j + 1] / column_norms[j] / norm
        return basis

    def __call__(self, x: Array) -> Array:
        """Evaluate the basis at `x`, with shape (columns, rows)."""
        columns = x - self.centers[:, None]
        columns *= self.scales[:, None]
        second_previous, previous = 1.0, columns[0]
        for column, lag_weight in zip(columns[1:], self.lag_weights[1:].tolist(), strict=True):
            column *= previous
            if lag_weight:
                column -= second_previous
            second_previous, previous = previous, column
        return columns

    def to_monomial_coefficients(self) -> Array:
        """Return the matrix whose row j holds the coefficients of column j on 1, x, ..., x^degree."""
        coefficients = np.zeros((self.column_count + 2, self.column_count + 1))
        coefficients[1, 0] = 1
        for j in range(self.column_count):
            coefficients[j + 2, 1:] = coefficients[j + 1, :-1]
            coefficients[j + 2] = (
                self.scales[j] * (coefficients[j + 2] - self.centers[j] * coefficients[j + 1])
                - self.lag_weights[j] * coefficients[j]
            )
        return coefficients[2:]
