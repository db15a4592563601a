"""Validate the user's true mean and noise, and align them with the rows in use."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from heldout.bias_variance.divergences import SquaredDivergence
from heldout.bias_variance.noise import (
    TrueDistribution,
    estimate_noise_from_differences,
    estimate_noise_from_replicates,
)
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.user_tables import load_user_table
from heldout.data.validation.column_spec import check_aligned, format_row_numbers
from heldout.errors import InputError
from heldout.evaluation.setup import EvaluationSetup
from heldout.messages import format_list
from heldout.models.resolve import ROLE_PREFIX
from heldout.numerics import Array

_NOISE_ESTIMATORS = ("replicates", "differences")


class NoiseEstimate(NamedTuple):
    """The irreducible error per row, with its weighted mean, Monte Carlo error and a description of its source."""

    by_row: Array
    mean: float
    se: float | None
    source: str


def resolve_truth_and_noise(
    truth: Any,
    noise_sd: Any,
    dispersion: Any,
    setup: EvaluationSetup,
    dataset: Dataset,
    divergence: SquaredDivergence,
) -> tuple[TrueDistribution | None, NoiseEstimate | None]:
    """Return the true response distribution and the noise, each None if unknown."""
    block, distribution, se = dataset.gather(), None, None
    if truth is not None:
        distribution, source = _build_true_distribution(truth, noise_sd, dispersion, setup, dataset)
        by_row, se = distribution.compute_noise(divergence, block.weights, dataset.seed)
    elif noise_sd is None:
        return None, None
    elif type(divergence) is SquaredDivergence and dataset.schema.family.power is not None:
        by_row, source = _resolve_noise_variances(noise_sd, setup, block)
    else:
        raise InputError(
            "noise_sd splits only the squared error of numbers. Leave it out, or give the truth."
        )
    return distribution, NoiseEstimate(by_row, float(np.average(by_row, weights=block.weights)), se, source)


def get_reserved_columns(truth: Any, noise_sd: Any) -> list[str]:
    """Return the columns named by `truth` and `noise_sd`, which must not be predictors."""
    names = _get_column_names(truth)
    return [*names, noise_sd] if isinstance(noise_sd, str) and noise_sd not in _NOISE_ESTIMATORS else names


def find_single_predictor(setup: EvaluationSetup) -> tuple[str, str] | None:
    """Return the key and label of the predictor if there is exactly one and it is numeric."""
    labels_by_key = {
        variable.key: variable.input.label
        for group in setup.candidate_groups
        for variable in group.dataset.formula.variables
    }
    return (
        next(iter(labels_by_key.items()))
        if len(labels_by_key) == 1 and not labels_by_key.keys() & setup.dataset.schema.levels
        else None
    )


def _resolve_noise_variances(noise_sd: Any, setup: EvaluationSetup, block: Block) -> tuple[Array, str]:
    """Return each row's noise variance σ²/w, and a description of the source of σ."""
    if not isinstance(noise_sd, str) or noise_sd not in _NOISE_ESTIMATORS:
        is_scalar = isinstance(noise_sd, Real)
        sd = (
            np.full(len(block), noise_sd, float)
            if is_scalar
            else _resolve_row_values(noise_sd, "noise_sd", setup, block)
        )
        if sd.ndim != 1 or not ((sd >= 0) & (sd < 1e150)).all():
            raise InputError("noise_sd must be finite and not negative: one number, or one for each row.")
        return sd**2 / block.weights, "given"
    if noise_sd == "replicates":
        keys = list(
            dict.fromkeys(key for group in setup.candidate_groups for key in group.dataset.formula.inputs)
        )
        variance, source = estimate_noise_from_replicates(block, keys)
    elif predictor := find_single_predictor(setup):
        if any(group.dataset.formula.offsets for group in setup.candidate_groups):
            raise InputError(
                "Differences would count an offset as noise. Take it out of the response, as in I(y - known) ~ x, "
                "or give the noise's SD."
            )
        variance = estimate_noise_from_differences(block, block[predictor[0]], setup.dataset.seed)
        source = (
            f"estimated from differences along {predictor[1]}, which count some signal too if it is steep"
        )
    else:
        raise InputError(
            "Differences need models of one numeric predictor. Give the noise's SD, or use replicates."
        )
    return variance / block.weights, source


def _build_true_distribution(
    truth: Any, noise_sd: Any, dispersion: Any, setup: EvaluationSetup, dataset: Dataset
) -> tuple[TrueDistribution, str]:
    """Return the true response distribution, and a description of the source of its noise."""
    block, schema, family = dataset.gather(), dataset.schema, dataset.schema.family
    if family.power is not None and family.power > 2 and family.power != 3:
        raise InputError(f"Responses of the {family.name} family cannot be drawn. Leave the truth out.")
    mean, w = _validate_true_mean(_resolve_row_values(truth, "truth", setup, block), dataset), block.weights
    if noise_sd is not None and family.power != 0:
        raise InputError(
            f"In the {family.name} family the noise follows from the truth"
            f"{' and the dispersion' * family.has_dispersion}. Leave noise_sd out."
        )
    if dispersion is not None:
        if not family.has_dispersion or family.power == 0:
            raise InputError(
                "A dispersion is for the gamma, inverse-gaussian and tweedie families. Leave it out."
            )
        if not isinstance(dispersion, Real) or not 0 < float(dispersion) < np.inf:
            raise InputError(f"dispersion must be a positive number, not {dispersion!r}.")
        return TrueDistribution(schema, mean, float(dispersion) / w), "given"
    if noise_sd is not None:
        variances, source = _resolve_noise_variances(noise_sd, setup, block)
        return TrueDistribution(schema, mean, variances), source
    if family.has_dispersion:
        pearson = np.mean(w * (block.y - mean) ** 2 / family.variance(mean))
        if not pearson > 0:
            option = "noise_sd" if family.power == 0 else "dispersion"
            raise InputError(f"The response equals the truth, so it shows no noise. Give {option}.")
        source = "estimated from the response's scatter about the truth"
        return TrueDistribution(schema, mean, pearson / w), source
    if family.name == "binomial" and not schema.classes and not np.allclose(w, w.round()):
        raise InputError("Proportions are drawn from their trials, so their weights must be integers.")
    as_exposure = ", with the weights as exposure" * (family.power == 1 and setup.options.weights is not None)
    scale = np.ones(len(w)) if schema.classes else 1 / w
    return TrueDistribution(schema, mean, scale), f"that of the {family.name} family{as_exposure}"


def _get_column_names(truth: Any) -> list[str]:
    is_name_list = isinstance(truth, list | tuple) and all(isinstance(name, str) for name in truth)
    return list(truth) if is_name_list else [truth] if isinstance(truth, str) else []


def _resolve_row_values(source: Any, role: str, setup: EvaluationSetup, block: Block) -> Array:
    """Return values for the rows of `block` from column names, an array or a function of the table."""
    if names := _get_column_names(source):
        if categorical_names := [name for name in names if ROLE_PREFIX + name in setup.dataset.schema.levels]:
            raise InputError(f"{categorical_names[0]} holds labels, but {role} needs numbers.")
        return (
            block[ROLE_PREFIX + names[0]]
            if len(names) == 1
            else np.column_stack([block[ROLE_PREFIX + name] for name in names])
        )
    prepared = setup.prepared
    if callable(source):
        table = load_user_table(prepared.raw_input, setup.options.read)
        source = source(table[0] if isinstance(table, tuple) else table)
    check_aligned(source, prepared.index, role)
    try:
        values = np.asarray(source, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{role} must be a column's name, numbers, or a function that gives numbers."
        ) from error
    if values.ndim and len(values) != prepared.row_counts.total:
        raise InputError(
            f"{role} has {len(values):,} values, but the table has {prepared.row_counts.total:,} rows."
        )
    return values[block.input_index] if values.ndim else np.full(len(block), values)


def _validate_true_mean(values: Array, dataset: Dataset) -> Array:
    """Convert `values` to rates or probabilities, and check that they are in the family's range."""
    block, classes, power = dataset.gather(), dataset.schema.classes, dataset.schema.family.power
    if len(classes) > 2 and values.shape[1:] != (len(classes),):
        raise InputError(
            f"The truth needs a column of probabilities for each class, in the order {format_list(classes)}."
        )
    if len(classes) <= 2 and values.ndim != 1:
        raise InputError(
            "The truth must be one number for each row: the true mean, or the positive class's probability."
        )
    mean = values if block.exposure is None else values / block.exposure
    if mean.ndim == 2:
        valid_mask = (mean >= 0).all(axis=1) & (abs(mean.sum(axis=1) - 1) < 1e-4)
        requirement = "probabilities that add up to 1"
        mean = mean / mean.sum(axis=1, keepdims=True)
    elif power is None:
        valid_mask, requirement = (mean >= 0) & (mean <= 1), "a probability"
    elif power:
        valid_mask, requirement = (mean > 0) & (mean < 1e150), "a positive number"
    else:
        valid_mask, requirement = abs(mean) < 1e150, "a finite number"
    if not valid_mask.all():
        location = format_row_numbers(block.input_index[~valid_mask])
        raise InputError(f"The truth must be {requirement}, but is not in {location}. Correct it.")
    return mean
