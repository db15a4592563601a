"""Center and scale the training columns for a penalized fit, dropping constant columns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design, LevelWeights
from heldout.models.least_squares.normal_equations import NormalEquations, subtract_offset
from heldout.numerics import Array
from heldout.numerics.blocks import add_summaries
from heldout.numerics.linalg.factorization import ROUNDING_TOL, compute_r_factor
from heldout.numerics.linalg.quadratic import FactoredProblem, GramProblem

_MIN_RELATIVE_VARIANCE = 1e-5  # relative to the mean square; below it, cancellation dominates


@dataclass(frozen=True, eq=False)
class ColumnScaling:
    """The training mean and variance of each design column."""

    design: Design
    level_weights: LevelWeights
    total_weight: float
    means: Array
    variances: Array
    standardize: bool

    @staticmethod
    def from_system(system: NormalEquations, standardize: bool) -> "ColumnScaling":
        weight = float(system.gram[0, 0])
        means = system.gram[0] / weight
        variances = system.gram.diagonal() / weight - means**2
        return ColumnScaling(system.design, system.level_weights, weight, means, variances, standardize)

    @cached_property
    def _candidate_columns(self) -> Array:
        columns = self.design.layout.select_columns(self.level_weights)
        return columns[columns > 0]

    @cached_property
    def _varies(self) -> Array:
        magnitudes = np.abs(self.means)
        if self.design.shift is not None:
            magnitudes[1 : 1 + len(self.design.shift)] += np.abs(self.design.shift)
        indicator_noise = ROUNDING_TOL * self.design.layout.indicator_mask * self.means
        return self.variances > (ROUNDING_TOL * magnitudes) ** 2 + indicator_noise

    @property
    def is_accurate(self) -> bool:
        """Whether variances computed from cross-products are accurate."""
        is_accurate = (
            self.variances >= _MIN_RELATIVE_VARIANCE * self.means**2
        ) | self.design.layout.indicator_mask
        return bool(is_accurate[self._candidate_columns].all())

    @cached_property
    def _is_estimable(self) -> Array:
        return self._varies if self.design.layout.formula.intercept else self._varies | (self.means != 0)

    @cached_property
    def columns(self) -> Array:
        """The indices of the columns that get a slope."""
        return self._candidate_columns[self._is_estimable[self._candidate_columns]]

    @property
    def constant_columns(self) -> Array:
        return self._candidate_columns[~self._is_estimable[self._candidate_columns]]

    @cached_property
    def centers(self) -> Array:
        return self.means[self.columns] * self.design.layout.formula.intercept

    @cached_property
    def scales(self) -> Array:
        return np.sqrt(np.where(self._varies & self.standardize, self.variances, 1.0)[self.columns])

    def unscale_slopes(self, slopes: Array) -> Array:
        """Convert `slopes` on the centered, scaled columns to coefficients on the design."""
        values, slopes = np.zeros((len(slopes), len(self.means))), slopes / self.scales
        values[:, self.columns], values[:, 0] = slopes, -(slopes @ self.centers)
        return values

    def transform(self, block: Block) -> Array:
        """Return the centered, scaled columns, of shape (columns, rows)."""
        x = self.design.get_matrix(block).to_array().T[self.columns]
        return (x - self.centers[:, None]) / self.scales[:, None]

    def compute_variance_ratios(self, x: Array, w: Array) -> Array:
        """Return each column's squared scale without each row, divided by that with it. `x` is from `transform`."""
        if not self.standardize:
            return np.ones(x.shape)
        centered = x - ((self.means[self.columns] - self.centers) / self.scales)[:, None]
        remaining_weight = self.total_weight - w
        ratios = self.total_weight / remaining_weight * (1 - w / remaining_weight * np.square(centered))
        return np.where(self._varies[self.columns, None], ratios.clip(0), 1.0)

    def flag_singleton_rows(self, block: Block) -> Array:
        """Return a mask of rows that hold all of a level's weight, so that removal recodes the factor."""
        weight_fractions = [
            block.weights / weights[self.design.encode_factor(variable, block)]
            for variable, weights in self.level_weights.items()
        ]
        return (
            np.max([block.weights / self.total_weight, *weight_fractions], axis=0)
            > 1 - _MIN_RELATIVE_VARIANCE
        )

    def flag_influential_rows(self, block: Block) -> Array:
        """Return a mask of rows whose removal recodes a factor or greatly changes a column's scale."""
        ratios = self.compute_variance_ratios(self.transform(block), block.weights)
        return self.flag_singleton_rows(block) | (ratios.min(axis=0, initial=1) < 0.5)


class StandardizedProblem(NamedTuple):
    """A least-squares problem on centered, scaled columns."""

    scaling: ColumnScaling
    squares: GramProblem | FactoredProblem
    mean: float  # of the response, less any offset; zero without an intercept
    system: NormalEquations | None = None  # the source cross-products, if any

    @staticmethod
    def from_products(system: NormalEquations, standardize: bool) -> "StandardizedProblem | None":
        """Build the problem from `system`, or return None if its cross-products are too inaccurate."""
        scaling = ColumnScaling.from_system(system, standardize)
        if not scaling.is_accurate:
            return None
        columns, centers, scales = scaling.columns, scaling.centers, scaling.scales
        gram = system.gram.take(columns, axis=0).take(columns, axis=1)
        gram -= np.outer(scaling.total_weight * centers, centers)
        gram /= np.outer(scales, scales)
        target = (system.target[columns] - centers * system.target[0]) / scales
        mean = (
            system.center + system.target[0] / scaling.total_weight
        ) * system.design.layout.formula.intercept
        return StandardizedProblem(scaling, GramProblem(gram, target), float(mean), system)

    @staticmethod
    def from_rows(dataset: Dataset, design: Design, standardize: bool) -> "StandardizedProblem":
        """Build the problem stably from merged QR factors, or from the rows themselves if the data is wide."""
        tall = not dataset.is_wide

        def kernel(block: Block) -> tuple[Array, LevelWeights]:
            table = design.get_matrix(block).to_array(subtract_offset(design, block))
            if block.w is not None:
                table *= np.sqrt(block.w)[:, None]
            return compute_r_factor(table) if tall else table, design.sum_level_weights(block)

        def merge(a: tuple[Array, LevelWeights], b: tuple[Array, LevelWeights]) -> tuple[Array, LevelWeights]:
            return compute_r_factor(a[0], b[0]) if tall else np.vstack([a[0], b[0]]), add_summaries(
                a[1], b[1]
            )

        table, level_weights = dataset.reduce(kernel, merge, design.layout.column_count)
        ones = table[:, 0]
        weight = float(ones @ ones)
        means = ones @ table / weight
        # A Householder reflection maps the ones to the first axis, leaving the centered rows in the others.
        pivot = ones[0] + np.copysign(weight**0.5, ones[0])
        centered = np.outer(ones[1:] / -pivot, table[0] + means * (pivot - ones[0]))
        centered += table[1:]
        variances = np.einsum("ij,ij->j", centered, centered) / weight
        weights_by_factor = {variable: weights[0] for variable, weights in level_weights.items()}
        scaling = ColumnScaling(design, weights_by_factor, weight, means[:-1], variances[:-1], standardize)
        intercept = design.layout.formula.intercept
        table = centered if intercept else table
        x = table.take(scaling.columns, axis=1)
        x /= scaling.scales
        return StandardizedProblem(
            scaling, FactoredProblem(x.T, table[:, -1].copy()), float(means[-1]) * intercept
        )

    def make_coefficients(self, slopes: Array) -> Coefficients:
        values = self.scaling.unscale_slopes(slopes)
        values[:, 0] += self.mean
        return Coefficients(self.scaling.design, values, self.scaling.level_weights)

    def remove_rows(self, x: Array, block: Block) -> "StandardizedProblem | None":
        """Return the problem without `block`, whose design matrix is `x`, or None if downdating is inaccurate."""
        if (system := self.system) is None:
            return None
        weighted, removed_weights = x.T * block.weights, system.design.sum_level_weights(block)
        remaining_weights = {
            variable: weights - removed_weights[variable][0]
            for variable, weights in system.level_weights.items()
        }
        if any(
            (remaining_weights[variable] < _MIN_RELATIVE_VARIANCE * weights).any()
            for variable, weights in system.level_weights.items()
        ):
            return None
        target = system.target - weighted @ (subtract_offset(system.design, block) - system.center)
        return self.with_cross_products(system.gram - weighted @ x, target, remaining_weights)

    def with_cross_products(
        self, gram: Array, target: Array, levels: LevelWeights | None = None
    ) -> "StandardizedProblem | None":
        """Return the problem for `gram` and `target`, or None if a level or nearly all of a column's variance
        is lost.
        """
        system, full_scaling = self.system, self.scaling
        if system is None or (gram.diagonal() < _MIN_RELATIVE_VARIANCE * system.gram.diagonal()).any():
            return None
        new_system = NormalEquations(
            system.design, gram, target, system.center, levels or system.level_weights
        )
        problem = StandardizedProblem.from_products(new_system, full_scaling.standardize)
        columns = full_scaling.columns
        if problem is None:
            return None
        sums_of_squares = problem.scaling.total_weight * problem.scaling.variances[columns]
        return (
            problem
            if (sums_of_squares >= _MIN_RELATIVE_VARIANCE * system.gram.diagonal()[columns]).all()
            else None
        )


def scan_columns(dataset: Dataset, design: Design, standardize: bool) -> tuple[ColumnScaling, Array]:
    """Return the scaling and each scaled column's cross-product with the response, from one cheap pass."""
    center = float(subtract_offset(design, dataset.source.sample())[0]) * design.layout.formula.intercept

    def kernel(block: Block) -> tuple[Array, Array, LevelWeights]:
        x, w = design.get_matrix(block), block.weights
        sums = x.rmatvec(np.array([w, w * (subtract_offset(design, block) - center)]))
        return sums, x.square_entries().rmatvec(w), design.sum_level_weights(block)

    (sums, target), squares, level_weights = dataset.reduce(kernel, column_count=design.dense_column_count)
    means = sums / sums[0]
    weights_by_factor = {variable: weights[0] for variable, weights in level_weights.items()}
    scaling = ColumnScaling(
        design, weights_by_factor, float(sums[0]), means, squares / sums[0] - means**2, standardize
    )
    return scaling, (target[scaling.columns] - scaling.centers * target[0]) / scaling.scales
