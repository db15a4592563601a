"""The exact bias-variance decomposition of a linear smoother ŷ = Sy, without forming the n × n matrix S.

At row i, with truth f and noise variances v, the bias is (Sf − f)ᵢ, the variance is Σⱼ Sᵢⱼ²vⱼ, and the
expected training error is 2·Sᵢᵢvᵢ below the test error.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from heldout.bias_variance.noise import TrueDistribution
from heldout.bias_variance.refitting import ErrorComponents, replace_rows
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.families import GAUSSIAN
from heldout.models.base import Fit, Model
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations
from heldout.models.least_squares.solver import is_least_squares
from heldout.models.refit import fit_or_fail
from heldout.numerics import Array

# For each candidate and training row: Σⱼ Sᵢⱼ²vⱼ and Sᵢᵢ.
NoisePropagator: TypeAlias = Callable[[Block], tuple[Array, Array]]


def decompose_exactly(
    model: Model, dataset: Dataset, truth: TrueDistribution, point_indices: Array
) -> ErrorComponents | None:
    """Return the exact error components, or None unless `model` is a linear smoother of a Gaussian response."""
    if dataset.schema.family.power != 0 or dataset.formula.log_response:
        return None
    dataset, variances = replace_rows(dataset, dataset.gather().with_response(truth.mean)), truth.scale
    if (smoother := _fit_smoother(model, dataset, variances)) is None:
        return None
    (fit, propagate_noise), point_mask = smoother, np.isin(np.arange(dataset.row_count), point_indices)

    def decompose_block(block: Block) -> tuple[Array, Array]:
        average, (variance, diagonal) = fit.predict(block), propagate_noise(block)
        bias2, w, block_mask = np.square(average - block.y), block.weights, point_mask[block.position]
        noise = variances[block.position] * w
        sums = [bias2 @ w, variance @ w, noise.sum() - 2 * diagonal @ noise]
        return np.array(sums), np.array(
            [bias2[:, block_mask], variance[:, block_mask], average[:, block_mask]]
        )

    sums, pointwise = zip(
        *dataset.map(decompose_block, dataset.layout.column_count + 2 * len(model.settings(dataset))),
        strict=True,
    )
    means = np.sum(sums, axis=0) / dataset.total_weight
    means[2] = np.maximum(means.sum(axis=0), 0)
    return ErrorComponents("exact", means, np.concatenate(pointwise, axis=-1), fit.failures, fit.warnings)


def _fit_smoother(model: Model, dataset: Dataset, variances: Array) -> tuple[Fit, NoisePropagator] | None:
    """Return the fit and its noise propagator, or None if `model` is not a linear smoother."""
    if is_least_squares(model, dataset):
        system = _build_system(dataset)
        fit = LeastSquaresFit.solve(system)
        return fit, _make_projection_propagator(system, fit.ranks, dataset, variances)
    fit_result = fit_or_fail(model, dataset)
    if hasattr(fit_result, "propagate_noise"):
        return fit_result, partial(fit_result.propagate_noise, variances=variances)
    is_ridge = model.tags.smooth and hasattr(model, "solve_path")  # the lasso's path is not smooth
    if is_ridge and model.fitted_family(dataset) == GAUSSIAN:
        return fit_result, _make_ridge_propagator(model, dataset, variances)
    return None


def _build_system(dataset: Dataset) -> NormalEquations:
    return CrossProducts.compute_stable(dataset, Design.learn(dataset)).full_system


def _compute_noise_covariance(system: NormalEquations, dataset: Dataset, variances: Array) -> Array:
    """Compute ZᵀW·diag(v)·WZ, the covariance of the noise in the design's orthonormal basis Z."""

    def kernel(block: Block) -> Array:
        z = system.design.get_matrix(block).matvec(system.factor.directions)
        z *= block.weights * np.sqrt(variances[block.position])
        return z @ z.T

    return dataset.reduce(kernel, column_count=dataset.layout.column_count)


def _make_projection_propagator(
    system: NormalEquations, column_counts: Array, dataset: Dataset, variances: Array
) -> NoisePropagator:
    """Return the noise propagator of least squares, which projects onto the leading columns of Z."""
    weighted_variances = variances * dataset.gather().weights
    is_homoscedastic = np.ptp(weighted_variances) <= 1e-14 * weighted_variances.max()
    covariance = None if is_homoscedastic else _compute_noise_covariance(system, dataset, variances)

    def propagate_noise(block: Block) -> tuple[Array, Array]:
        x = system.design.get_matrix(block)
        leverages = system.factor.compute_leverages(x, column_counts)
        if covariance is None:
            return weighted_variances[0] * leverages, leverages * block.weights
        z = x.matvec(system.factor.directions)
        contributions = z * ((np.tril(covariance) + np.tril(covariance, -1)) @ z)  # per column, to zᵀCz
        return (np.arange(len(z)) < column_counts[:, None]) @ contributions, leverages * block.weights

    return propagate_noise


def _make_ridge_propagator(model: Model, dataset: Dataset, variances: Array) -> NoisePropagator:
    """Return the noise propagator of ridge.

    Ridge depends on y only through its coordinates in Z, so one fit per coordinate determines S.
    """
    system, block = _build_system(dataset), dataset.gather()
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_noise_covariance(system, dataset, variances))
    directions, design = eigenvectors.T @ system.factor.directions, system.design

    def get_offset(block: Block) -> Array | float:
        return 0.0 if (offset := design.compute_offset(block)) is None else offset

    responses = (design.get_matrix(block).matvec(direction) + get_offset(block) for direction in directions)
    fits = [model.fit(replace_rows(dataset, block.with_response(y))) for y in responses]

    def propagate_noise(block: Block) -> tuple[Array, Array]:
        variance, diagonal = np.zeros((2, len(model.settings(dataset)), len(block)))
        for fit, eigenvalue, z in zip(
            fits, eigenvalues, design.get_matrix(block).matvec(directions), strict=True
        ):
            smoothed = fit.predict(block) - get_offset(block)
            variance += max(eigenvalue, 0) * smoothed**2
            diagonal += smoothed * z
        return variance, diagonal * block.weights

    return propagate_noise
