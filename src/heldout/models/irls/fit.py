"""A fitted GLM, with its warnings and statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.design.design import Design, LevelWeights
from heldout.messages import format_list
from heldout.models.base import Estimates, Failure, Fit, FitWarning, Predictor
from heldout.models.forms.composite import Form, LinkForm
from heldout.models.forms.export import export_coefficients
from heldout.models.irls.dispersion import compute_fit_sums, is_overdispersed
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult
from heldout.models.irls.objective import Objective
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array

ZERO_RESPONSE_WARNING = (
    "In some training rows the response is always zero in {}, so the prediction there is zero. "
    "Merge such levels with others, or use ridge."
)
MISSING_CLASS_WARNING = (
    "Separation: some training rows lack a class in {}, so its probability there is zero. "
    "Merge such levels with others, or use ridge."
)


def make_limit_warnings(design: Design, likelihood: Likelihood, direction: Array) -> list[FitWarning]:
    """Return a warning for each cell that `direction` takes to a limit, because it lacks an outcome."""
    names, indices = get_column_names(design), np.flatnonzero(direction.any(axis=0)).tolist()
    cells = ["all levels"] if 0 in indices else [names[j].replace("[T.", "[") for j in indices]
    template = MISSING_CLASS_WARNING if likelihood.infinite_bounds[1] else ZERO_RESPONSE_WARNING
    return [FitWarning(template, cell) for cell in cells]


def make_convergence_failure(solution: NewtonResult, remedy: str) -> Failure:
    columns = format_list(list_changed_columns(solution.objective, solution.last_step)) or "the intercept"
    return Failure(
        "failed",
        f"the fit did not converge, moving most in {columns}. Simplify those terms, try another link, or {remedy}.",
    )


def list_changed_columns(objective: Objective, direction: Array) -> list[str]:
    """Return the names of the columns, other than the intercept, that `direction` changes most."""
    names = get_column_names(objective.design)
    magnitudes = np.nan_to_num(np.abs(direction * objective.column_scales).max(axis=0)[1:])
    return [names[j + 1] for j in np.flatnonzero(magnitudes > 0.01 * magnitudes.max(initial=0))]


@dataclass(frozen=True, eq=False)
class GLMFit(Fit):
    """A fitted GLM. `limit_directions` holds the directions of its infinite coefficients."""

    likelihood: Likelihood
    coefficients: (
        Coefficients  # (linear predictors, columns), after an axis of candidates if there are several
    )
    limit_directions: Sequence[Coefficients]
    level_weights: LevelWeights  # includes levels with infinite effects
    columns: Array  # the columns to report
    estimated_indices: Array  # indices into the flattened coefficients
    parameter_count: float
    classes: Sequence[str]
    fit_warnings: Sequence[FitWarning]
    failure: Failure | None
    penalized: bool
    deviance: float | None = None  # set only if the fitted and scored families differ
    dispersion: float | None = None
    is_overdispersed: bool = False
    has_l1_penalty: bool = False

    def predict(self, block: Block) -> Array:
        limit_etas = [limit.predict(block, offset=False) for limit in self.limit_directions]
        eta = self.coefficients.predict(block)
        return self.likelihood.compute_mean(eta if eta.ndim == 3 else eta[None], limit_etas)

    @property
    def failures(self) -> Mapping[int, Failure]:
        return {0: self.failure} if self.failure else {}

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.fit_warnings

    @property
    def selection(self) -> TermSelection | None:
        if not self.has_l1_penalty:
            return None
        values = self.coefficients.values
        return TermSelection.from_coefficients(
            replace(self.coefficients, values=values.reshape(-1, *values.shape[-2:]))
        )

    def with_statistics(self, dataset: Dataset) -> Self:
        """Return the fit with its dispersion and its own family's deviance on the training rows, `dataset`."""
        return add_statistics(dataset, [self], self.predict)[0]

    def export(self, candidate: int) -> Form:
        eta_indices = range(self.likelihood.eta_count)
        is_softmax = self.likelihood.family.name == "multinomial"
        link: Any = "softmax" if is_softmax else self.likelihood.family.link
        limits = tuple(
            export_coefficients(limit, eta_indices, offset=False, reference_class=is_softmax)
            for limit in self.limit_directions
        )
        return LinkForm(
            link, export_coefficients(self.coefficients, eta_indices, reference_class=is_softmax), limits
        )

    def get_estimates(self, candidate: int) -> Estimates:
        if self.failure and self.failure.status == "failed":
            return Estimates()
        values, names = self.coefficients.original_scale_values, get_column_names(self.coefficients.design)
        is_estimated = np.isin(np.arange(values.size), self.estimated_indices).reshape(values.shape) | (
            values != 0
        )
        for limit in self.limit_directions:
            magnitudes = np.abs(replace(limit, level_weights=self.level_weights).original_scale_values)
            is_estimated &= magnitudes <= 1e-7 * magnitudes.max()
        prefixes = [f"{name}: " for name in self.classes[1:]] if len(values) > 1 else [""]
        coefficients = {
            prefix + names[j]: float(values[a, j]) if is_estimated[a, j] else None
            for a, prefix in enumerate(prefixes)
            for j in self.columns.tolist()
        }
        return Estimates(
            self.parameter_count,
            coefficients,
            None if self.penalized else self.likelihood.family,
            self.deviance,
            dispersion=self.dispersion,
            theta=self.likelihood.family.theta,
            is_overdispersed=self.is_overdispersed,
        )


AnyGLMFit = TypeVar("AnyGLMFit", bound=GLMFit)


def add_statistics(dataset: Dataset, fits: Sequence[AnyGLMFit], predict: Predictor) -> list[AnyGLMFit]:
    """Return `fits` with their training statistics, from one pass. `predict` gives the predictions of all."""
    families = [fit.likelihood.family for fit in fits]
    needs_deviance = families[0].name != dataset.schema.family.name and not fits[0].penalized

    def kernel(block: Block) -> Array:
        pairs = zip(families, predict(block), strict=True)
        return np.array([compute_fit_sums(block, family, mean, needs_deviance) for family, mean in pairs])

    sums = dataset.reduce(kernel, column_count=dataset.layout.numeric_column_count + 4 * len(fits))
    results = []
    for fit, (pearson_sum, null_variance, deviance) in zip(fits, sums.tolist(), strict=True):
        degrees_of_freedom = dataset.row_count * fit.likelihood.eta_count - fit.parameter_count
        dispersion = pearson_sum / degrees_of_freedom if degrees_of_freedom > 0 else None
        results.append(
            replace(
                fit,
                deviance=deviance if needs_deviance else None,
                dispersion=dispersion,
                is_overdispersed=is_overdispersed(pearson_sum, degrees_of_freedom, null_variance),
            )
        )
    return results
