"""Ordinary least-squares and GLM fits that also record what was selected."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from heldout.data.dataset import Dataset
from heldout.models.base import Estimates, Failure, Fit
from heldout.models.irls.fit import GLMFit
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.term_selection import TermSelection


@dataclass(frozen=True, eq=False)
class SelectedFit(Fit):
    """A mixin for a fit that reports the terms that were selected."""

    selected: TermSelection = field(kw_only=True)

    @property
    def selection(self) -> TermSelection:
        return self.selected

    def get_estimates(self, candidate: int) -> Estimates:
        return super().get_estimates(candidate)._replace(terms=self.selected.get_terms(candidate))


@dataclass(frozen=True, eq=False)
class SelectedLeastSquaresFit(SelectedFit, LeastSquaresFit):
    """A least-squares fit on the selected terms."""


@dataclass(frozen=True, eq=False)
class SubsetFit(SelectedLeastSquaresFit):
    """A least-squares fit for each size, with coefficients of zero on the columns that it did not select."""

    @property
    def failures(self) -> Mapping[int, Failure]:
        return {}  # a search skips the columns that a basis with too few distinct values makes collinear

    def get_estimates(self, candidate: int) -> Estimates:
        estimates = super().get_estimates(candidate)
        names, coefficients = ("Intercept", *(estimates.terms or ())), estimates.coefficients or {}
        return estimates._replace(
            coefficients={name: coefficients[name] for name in names if name in coefficients}
        )


@dataclass(frozen=True, eq=False)
class SelectedGLMFit(SelectedFit, GLMFit):
    """A GLM on the selected terms."""


def add_dispersion(fit: Fit, dataset: Dataset) -> Fit:
    """Return `fit`, which was made on all rows of `dataset`, with the dispersion that a GLM reports."""
    return fit.with_statistics(dataset) if isinstance(fit, GLMFit) else fit


def attach_selection(fit: LeastSquaresFit | GLMFit, selected: TermSelection) -> Fit:
    """Return a copy of `fit` that reports `selected`."""
    values = {fit_field.name: getattr(fit, fit_field.name) for fit_field in fields(fit)}
    return (SelectedGLMFit if isinstance(fit, GLMFit) else SelectedLeastSquaresFit)(
        **values, selected=selected
    )
