"""The base class of ridge and the lasso, which resolves the penalties and selects a solver for them."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from heldout.data.column_layout import MAX_COLUMNS, MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.design.penalty import PenaltyPath
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.models.base import DelegatingModel, Model, Setting, check_flag, validate_tuning_values
from heldout.models.composite import JoinedModel
from heldout.models.irls.penalized.path import GLMPathSolver
from heldout.models.irls.solver import GLMSolver, check_glm_family
from heldout.models.least_squares.penalized import PenalizedLeastSquaresSolver, PenalizedPath
from heldout.models.least_squares.solver import LeastSquaresSolver, check_numeric_response
from heldout.models.least_squares.standardization import StandardizedProblem
from heldout.numerics import Array

_MAX_WIDE_CELL_COUNT = 5e8


@dataclass(frozen=True)
class PenalizedModel(DelegatingModel):
    """A model with one candidate for each penalty on its slopes. The intercept is not penalized."""

    penalty: float | Iterable[float] | None = None
    standardize: bool = field(default=True, kw_only=True)

    @abstractmethod
    def compute_default_penalties(self, dataset: Dataset, family: Family) -> Array:
        """Return the penalties that are used when `penalty` is None."""

    @abstractmethod
    def make_path(self, penalties: tuple[float, ...]) -> PenaltyPath:
        """Return `penalties` with this model's definition of the penalty."""

    @abstractmethod
    def solve_path(self, problem: StandardizedProblem) -> PenalizedPath | None:
        """Solve a least-squares `problem` for every penalty, or return None if it is too inaccurate."""

    @property
    def path(self) -> PenaltyPath:
        """The penalties, which `settle` has resolved."""
        assert isinstance(self.penalty, tuple)
        return self.make_path(self.penalty)

    def settle(self, dataset: Dataset) -> Self:
        family = self.fitted_family(dataset)
        check_flag(self.standardize, "standardize")
        if family == GAUSSIAN:
            check_numeric_response(dataset)
        else:
            check_glm_family(dataset, family)
        self._check_size(dataset)
        penalties = self.penalty
        if penalties is None:  # three significant digits, so that a label states the exact penalty
            penalties = [float(f"{value:.3g}") for value in self.compute_default_penalties(dataset, family)]
        return replace(self, penalty=validate_tuning_values(penalties, "penalty")).bind_solver(dataset)

    def _check_size(self, dataset: Dataset) -> None:
        layout, row_count = dataset.layout, dataset.row_count
        if layout.column_count == 1:
            raise InputError(
                f"{self.get_name()} needs at least one predictor. The baseline is the model with none."
            )
        # The smaller of the row count and the column count bounds the size of a linear system.
        max_size = MAX_GRAM_COLUMNS // max(len(dataset.schema.classes) - 1, 1)
        is_wide = row_count < layout.column_count < _MAX_WIDE_CELL_COUNT / row_count
        if row_count > max_size and self.fitted_family(dataset) != GAUSSIAN:
            layout.check_size(row_count, max_size)
        layout.check_size(row_count, MAX_COLUMNS if is_wide else MAX_GRAM_COLUMNS)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting((("penalty", penalty),), -penalty) for penalty in self.path.penalties]

    def select_solver(self, dataset: Dataset) -> Model:
        """Return the solver. A penalty of zero goes to the unpenalized one, which may change basis for accuracy."""
        family, penalties = self.fitted_family(dataset), np.array(self.path.penalties)
        solves_zero = dataset.is_wide and (family == GAUSSIAN or not self.path.l1_ratio)
        if penalties.all() or solves_zero:
            return self.make_path_solver(family)
        parts: list[Model] = [
            LeastSquaresSolver(self.formula) if family == GAUSSIAN else GLMSolver(self.formula, family=family)
        ]
        if penalties.any():
            parts.append(
                replace(self, penalty=tuple(penalties[penalties > 0].tolist())).make_path_solver(family)
            )
        indices = (np.cumsum(penalties > 0) - 1).tolist()
        candidate_map = [(1, i) if penalty else (0, 0) for penalty, i in zip(penalties, indices, strict=True)]
        return JoinedModel(self.formula, parts=parts, candidate_map=candidate_map)

    def make_path_solver(self, family: Family) -> Model:
        if family == GAUSSIAN:
            return PenalizedLeastSquaresSolver(self.formula, path=self.path, solve_path=self.solve_path)
        return GLMPathSolver(self.formula, family=family, path=self.path)
