"""Find the linear predictors inside a fit: one for a GLM, two for frequency times severity."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.families import GAUSSIAN, Family
from heldout.models.base import Fit, Model
from heldout.models.composite import JoinedFit
from heldout.models.irls.fit import GLMFit
from heldout.models.kinds.frequency_severity import FrequencySeverity
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.penalized import PenalizedPath
from heldout.models.two_part.datasets import TwoPartFormula
from heldout.models.two_part.fit import PART_NAMES, FrequencySeverityFit
from heldout.models.wrappers.base import ModelWrapper, WrappedFit


class FitSource(NamedTuple):
    """One candidate of a fit on `dataset`."""

    model: Model
    dataset: Dataset
    fit: Fit
    setting_index: int


class LinearPredictor(NamedTuple):
    """The candidate of a fit that has coefficients. It holds no rows, so kernels may capture it."""

    fit: Fit
    index_in_fit: int
    coefficients: Coefficients  # (linear predictors, columns)
    family: Family


@dataclass(frozen=True, eq=False)
class LinearPart:
    """A linear predictor, with the model and the rows that estimated it."""

    model: Model
    dataset: Dataset
    setting_index: int
    predictor: LinearPredictor
    prefix: str = ""  # of its coefficients' names
    scale: float = 1.0  # the smearing and excess factors, which multiply the predictions
    has_log_response: bool = False

    @property
    def is_multiplicative(self) -> bool:
        return self.predictor.family.link == ("identity" if self.has_log_response else "log")


def find_linear_parts(source: FitSource) -> list[LinearPart]:
    """Return the parts whose predictions multiply to the candidate's, or nothing if one is not linear."""
    model, dataset, fit, index = source
    if isinstance(model, ModelWrapper) and isinstance(fit, WrappedFit):
        estimates = fit.get_estimates(index)
        scale = (estimates.smearing_factor or 1.0) * (estimates.excess_factor or 1.0)
        return [
            replace(part, scale=scale, has_log_response=estimates.smearing_factor is not None)
            for part in find_linear_parts(
                FitSource(model.inner, model.transform_dataset(dataset), fit.inner, index)
            )
        ]
    if isinstance(model, FrequencySeverity) and isinstance(fit, FrequencySeverityFit):
        formula, (frequency, severity) = dataset.formula, model.get_part_models(dataset)
        assert isinstance(formula, TwoPartFormula)
        frequency_index, severity_index = divmod(index, fit.shape[1])
        sources = (
            FitSource(frequency, formula.build_frequency_dataset(dataset), fit.frequency, frequency_index),
            FitSource(severity.inner, formula.build_severity_dataset(dataset), fit.severity, severity_index),
        )
        parts = [
            replace(part, prefix=f"{name}: ")
            for name, part_source in zip(PART_NAMES, sources, strict=True)
            for part in find_linear_parts(part_source)
        ]
        return parts if len(parts) == len(sources) else []
    while isinstance(fit, JoinedFit):
        part_index, index = fit.candidate_map[index]
        fit = fit.parts[part_index]
    if isinstance(fit, GLMFit):
        return [
            LinearPart(
                model,
                dataset,
                source.setting_index,
                LinearPredictor(fit, index, fit.coefficients, fit.likelihood.family),
            )
        ]
    if isinstance(fit, LeastSquaresFit | PenalizedPath):
        values, dealiased_values = fit.coefficients.values, fit.coefficients.dealiased_values
        coefficients = replace(
            fit.coefficients,
            values=values[[index]],
            dealiased_values=None if dealiased_values is None else dealiased_values[[index]],
        )
        return [
            LinearPart(
                model, dataset, source.setting_index, LinearPredictor(fit, index, coefficients, GAUSSIAN)
            )
        ]
    return []
