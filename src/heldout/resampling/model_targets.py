"""Bootstrap targets for a model's coefficients and predictions."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.design.design import Design, LevelWeights
from heldout.errors import InputError
from heldout.models.base import Fit, Model
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations
from heldout.numerics import Array
from heldout.resampling.batched_fits import ResampleSolver
from heldout.resampling.targets import BootstrapTarget, NamedStatistics, Replicates

_RANK_TOLERANCE = 1e-9  # a direction with a smaller fraction of its sum of squares is unidentified


@dataclass(frozen=True, eq=False)
class ModelTarget(BootstrapTarget):
    """Base class for targets that refit a model, in batches where `shortcut` allows."""

    model: Model
    dataset: Dataset  # in memory
    full_fit: Fit
    shortcut: ResampleSolver | None

    @abstractmethod
    def extract_statistics(
        self, shortcut: ResampleSolver, fits: Coefficients, counts: Array, names: Sequence[str]
    ) -> Array:
        """Return the statistics of the shortcut's `fits`, of shape (resamples, names)."""

    def compute_replicates(self, resamples: Iterable[Array], names: Sequence[str]) -> Replicates:
        if self.shortcut is None:
            return super().compute_replicates(resamples, names)
        # uint8 suffices: a count of 256 has probability 1e-507.
        counts = np.array([row_counts.astype(np.uint8) for row_counts in resamples])
        fits, solved_mask = self.shortcut.solve(counts)
        values = self.extract_statistics(self.shortcut, fits, counts, names)
        values[~solved_mask], errors = super().compute_replicates(counts[~solved_mask], names)
        return Replicates(values, errors)

    def refit(self, row_indices: Array) -> tuple[Fit, Dataset]:
        """Fit the model on `row_indices`, and return the fit and the resampled dataset."""
        dataset = self.dataset.with_block(self.dataset.gather().take(row_indices))
        fit = self.model.fit(dataset)
        if fit.failures:
            raise InputError(fit.failures[0].reason)
        return fit, dataset


@dataclass(frozen=True, eq=False)
class PredictionTarget(ModelTarget):
    """A model's predictions for the new rows in `block`."""

    block: Block
    names: Sequence[str]

    def evaluate(self, row_indices: Array) -> NamedStatistics:
        fit, dataset = self.refit(row_indices)
        totals = self._apply_exposure(fit.predict(self.block)[0])
        for key, seen_mask in self._seen_level_masks.items():
            # The average effect does not estimate an absent level.
            totals[seen_mask & ~np.isin(self.block[key], dataset.gather()[key])] = np.nan
        return dict(zip(self.names, totals.ravel().tolist(), strict=True))

    def extract_statistics(
        self, shortcut: ResampleSolver, fits: Coefficients, counts: Array, names: Sequence[str]
    ) -> Array:
        return self._apply_exposure(shortcut.predict(fits, counts, self.block))

    @cached_property
    def _seen_level_masks(self) -> dict[str, Array]:
        keys = (variable.key for variable in self.dataset.layout.factors if not variable.basis.is_binned)
        return {key: self.block[key] >= 0 for key in keys}

    def _apply_exposure(self, values: Array) -> Array:
        return values if self.block.exposure is None else values * self.block.exposure


@dataclass(frozen=True, eq=False)
class CoefficientTarget(ModelTarget):
    """A model's coefficients. Those that a resample cannot identify are None."""

    def evaluate(self, row_indices: Array) -> NamedStatistics:
        (fit, dataset), full_estimates = self.refit(row_indices), self.full_fit.get_estimates(0)
        statistics, block = fit.get_estimates(0).coefficients or {}, dataset.gather()
        if (classes := dataset.schema.classes) and len(np.unique(block.y)) < len(classes):
            raise InputError("a class is absent.")
        prefixes = [f"{name}: " for name in classes] if len(classes) > 2 else [""]
        if any(variable.basis.is_binned for variable in dataset.layout.factors):
            # Bin names vary with the breaks.
            pairs = zip(
                get_column_names(Design.learn(dataset, penalized=True)),
                get_column_names(self.design),
                strict=True,
            )
            full_fit_names = {
                prefix + resample_name: prefix + name for resample_name, name in pairs for prefix in prefixes
            }
            statistics = {full_fit_names[name]: value for name, value in statistics.items()}
        if full_estimates.terms is not None:  # a term that was not selected has a coefficient of zero
            statistics = {name: statistics.get(name, 0.0) for name in full_estimates.coefficients or ()}
        levels = self.design.sum_level_weights(block)
        if _get_defined_names(statistics) == _get_defined_names(full_estimates.coefficients or {}) and all(
            weights.all() for weights in levels.values()
        ):
            return statistics
        # With about as many columns as rows, the penalty identifies every coefficient.
        is_wide = full_estimates.family is None and self.dataset.row_count < 2 * dataset.layout.column_count
        undefined_names = (
            self._find_rebased_coefficients(levels)
            if is_wide or dataset.formula.has_penalized_terms
            else self._find_unidentified_coefficients(dataset)
        )
        return {**statistics, **{prefix + name: None for prefix in prefixes for name in undefined_names}}

    def extract_statistics(
        self, shortcut: ResampleSolver, fits: Coefficients, counts: Array, names: Sequence[str]
    ) -> Array:
        columns = get_column_names(fits.design)
        return fits.original_scale_values[:, 0, [columns.index(name) for name in names]]

    @cached_property
    def design(self) -> Design:
        return Design.learn(self.dataset, penalized=True)

    @cached_property
    def system(self) -> NormalEquations:
        return CrossProducts.compute_stable(self.dataset, self.design).full_system

    @cached_property
    def loadings(self) -> Array:
        """The change in each coefficient per unit step along each orthonormal direction of the design."""
        system = self.system
        return Coefficients(
            system.design, system.factor.directions, system.level_weights
        ).original_scale_values

    def _find_rebased_coefficients(self, levels: LevelWeights) -> list[str]:
        """Return the coefficients whose meaning changed because a factor's base level is absent."""
        layout, names = self.dataset.layout, get_column_names(self.design)
        rebased = [
            (term, variable)
            for term, variables in layout.contrasted_factors.items()
            for variable in variables
            if not levels[variable][0, 0]
        ]
        terms = [
            affected_term
            for term, variable in rebased
            for affected_term in (term, layout.get_marginal_term(term, variable))
        ]
        spans = [layout.spans[term] for term in terms if term]
        return names[: () in terms] + [name for span in spans for name in names[span.start : span.stop]]

    def _find_unidentified_coefficients(self, resample: Dataset) -> list[str]:
        """Return the coefficients that can change without changing the fit to `resample`.

        A refit may reuse their names with another meaning, such as a contrast with another base level.
        """
        design, directions = self.system.design, self.system.factor.directions
        eigenvalues, eigenvectors = np.linalg.eigh(
            directions @ CrossProducts.from_dataset(resample, design).full_system.gram @ directions.T
        )
        null_norms = np.linalg.norm(eigenvectors[:, eigenvalues < _RANK_TOLERANCE].T @ self.loadings, axis=0)
        unidentified_mask = null_norms > 1e-6 * np.linalg.norm(self.loadings, axis=0)
        return [
            name
            for name, is_unidentified in zip(get_column_names(design), unidentified_mask, strict=True)
            if is_unidentified
        ]


def _get_defined_names(statistics: NamedStatistics) -> list[str]:
    return [name for name, value in statistics.items() if value is not None]
