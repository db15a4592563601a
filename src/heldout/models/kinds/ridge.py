"""Ridge regression: one eigendecomposition serves every penalty."""

from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.penalty import PenaltyPath
from heldout.families import GAUSSIAN, LINKS, Family
from heldout.models.base import ModelTags
from heldout.models.irls.solver import resolve_model_family
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations
from heldout.models.least_squares.penalized import PenalizedPath
from heldout.models.least_squares.standardization import ColumnScaling, StandardizedProblem, scan_columns
from heldout.models.penalized import PenalizedModel
from heldout.numerics import Array
from heldout.numerics.linalg.quadratic import GramProblem, Spectrum

_MIN_TRIDIAGONAL_SIZE = 64  # for fewer columns, call overhead exceeds the cost of the eigenvectors


@dataclass(frozen=True, eq=False)
class RidgePath(PenalizedPath):
    """The ridge solution for every penalty."""

    known_spectrum: Spectrum | None  # None if the slopes were found without it
    penalties: Array

    @cached_property
    def spectrum(self) -> Spectrum:
        spectrum = self.known_spectrum or self.problem.squares.compute_spectrum(np.inf)
        assert spectrum  # `solve_path` has checked the condition number
        return spectrum

    @cached_property
    def _inverse_eigenvalues(self) -> Array:
        """The eigenvalues of A⁻¹, of shape (penalties, eigenvectors)."""
        return 1 / (self.spectrum.values + self.penalties[:, None])

    @cached_property
    def _directions(self) -> Array:
        return self.problem.scaling.unscale_slopes(self.spectrum.vectors)

    def compute_degrees_of_freedom(self, candidate: int) -> float:
        return float(self._inverse_eigenvalues[candidate] @ self.spectrum.values)

    def compute_influence(self, block: Block) -> tuple[Array, Array | float]:
        scaling, penalty_shift = self.problem.scaling, np.zeros(1)
        z = scaling.design.get_matrix(block).matvec(self._directions)
        if scaling.standardize:
            changes = scaling.compute_variance_ratios(scaling.transform(block), block.weights) - 1
            for penalty_factor, vector_factor in self._shrinkage_factors:
                penalty_shift = penalty_shift + (penalty_factor[:, None] * self.slopes) @ (
                    vector_factor @ z * changes
                )
        return np.dot(self._inverse_eigenvalues, np.square(z, out=z)), penalty_shift

    @cached_property
    def _shrinkage_factors(self) -> list[tuple[Array, Array]]:
        """A low-rank factorization of penalty·A⁻¹ over all penalties; few terms suffice, as it is smooth in
        the penalty.
        """
        left, singular_values, right = np.linalg.svd(
            self.penalties[:, None] * self._inverse_eigenvalues, full_matrices=False
        )
        terms = np.flatnonzero(singular_values > 1e-3 * singular_values.max(initial=0))
        return [(left[:, i] * singular_values[i], self.spectrum.vectors.T * right[i]) for i in terms]

    def screen_high_leverage(self, block: Block) -> Array:
        scaling = self.problem.scaling
        squares = scaling.design.get_matrix(block).compute_squared_norms()
        # Bound the norm of the centered row.
        squared_norm_bound = np.square(np.sqrt(squares) + np.linalg.norm(scaling.centers))
        return ~(
            block.weights
            * (1 / scaling.total_weight + squared_norm_bound * self._inverse_eigenvalues.max(initial=0))
            < 0.9
        )


@dataclass(frozen=True)
class Ridge(PenalizedModel):
    """Ridge regression, which minimizes the deviance plus penalty·‖β‖². The Gaussian deviance is Σ w·(y − ŷ)².

    Parameters
    ----------
    formula : str, optional
        The response and terms. With ``(X, y)`` data, it defaults to every column.
    penalty : float or iterable of float, optional
        One candidate for each value. It defaults to a path from nearly zero slopes to nearly no shrinkage.
    family : str, optional
        Any family of `GLM`. It defaults to the comparison's.
    link : str, optional
        Any link of `GLM`. It defaults to the family's.
    standardize : bool, default True
        Whether to divide each column by its weighted SD in the training rows of each fold. Coefficients are
        reported in the data's units either way, and the intercept is never penalized.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [-2, -1, 0, 1, 2], "y": [-4, -2, 0, 2, 4]}
    >>> best = ho.compare(ho.Ridge("y ~ x", penalty=10, standardize=False), table, cv="loo").best
    >>> round(best.coefficients["x"], 6)  # Σxy / (Σx² + 10)
    1.0
    """

    family: str | None = None
    link: str | None = None

    tags = ModelTags(smooth=True, thread_safe=True)

    def fitted_family(self, dataset: Dataset) -> Family:
        return resolve_model_family(dataset, self.family, self.link)

    def make_path(self, penalties: tuple[float, ...]) -> PenaltyPath:
        return PenaltyPath(penalties, self.standardize)

    def compute_default_penalties(self, dataset: Dataset, family: Family) -> Array:
        penalties = self._compute_least_squares_penalties(dataset)
        if family == GAUSSIAN:
            return penalties
        # Scale by the curvature of the deviance relative to a sum of squares.
        total = dataset.select_predictors().reduce(lambda block: block.weights @ block.y)
        link, mean = LINKS[family.link], total / dataset.total_weight
        curvature = link.mean_derivative(link.link(mean), mean) ** 2 / family.variance(mean)
        return penalties[::3] * (
            curvature if 0 < curvature < np.inf and family.name != "multinomial" else 0.25
        )

    def _compute_least_squares_penalties(self, dataset: Dataset) -> Array:
        """Return a path from a penalty that nearly zeroes every slope down to one that barely shrinks."""
        design = Design.learn(dataset, raw=True)
        system = (
            None
            if 2 * dataset.layout.column_count > dataset.row_count
            else CrossProducts.from_dataset(dataset, design).full_system
        )
        scaling = (
            ColumnScaling.from_system(system, self.standardize)
            if system
            else scan_columns(dataset, design, self.standardize)[0]
        )
        squares = scaling.total_weight * scaling.variances[scaling.columns] / scaling.scales**2
        if not len(squares := squares[squares > 0]):
            return np.ones(1)
        typical_eigenvalue = squares.sum() / dataset.row_count  # if there are as many columns as rows
        min_penalty = 1e-3 * typical_eigenvalue
        if system:
            min_penalty = squares.min() * min(
                np.clip(0.01 / dataset.row_count, 1e-6, 1e-4), 0.01 * _compute_min_eigenvalue(system)
            )
        return np.geomspace(100 * max(squares.max(), typical_eigenvalue), min_penalty, 49)

    def solve_path(self, problem: StandardizedProblem) -> PenalizedPath | None:
        penalties = self.path.compute_strengths(problem.scaling.total_weight)[1]
        squares = problem.squares
        # Only the fit on all rows, whose RSS is known, needs eigenvectors for its leverages.
        is_fold = problem.system is not None and problem.system.total_squares is None
        if is_fold and isinstance(squares, GramProblem) and len(squares.target) >= _MIN_TRIDIAGONAL_SIZE:
            slopes = squares.solve_by_tridiagonal(penalties)
            return None if slopes is None else RidgePath(problem, slopes, None, penalties)
        spectrum = squares.compute_spectrum(penalties.min())
        return spectrum and RidgePath(problem, spectrum.solve(penalties), spectrum, penalties)


def _compute_min_eigenvalue(system: NormalEquations) -> float:
    """Return the numeric columns' smallest correlation eigenvalue above rounding error, as a power of ten."""
    if (problem := StandardizedProblem.from_products(system, standardize=True)) is None:
        return 1.0
    numeric = np.flatnonzero(~system.design.layout.indicator_mask[problem.scaling.columns])
    values = np.linalg.eigvalsh(
        problem.squares.get_submatrix(numeric, numeric) / problem.scaling.total_weight
    )
    return float(10 ** np.round(np.log10(values[values > 1e-11].min(initial=1))))
