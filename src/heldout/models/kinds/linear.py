"""Least squares: simple, multiple, polynomial and spline regression."""

from dataclasses import dataclass

from heldout.data.dataset import Dataset
from heldout.families import GAUSSIAN, Family
from heldout.models.base import DelegatingModel, Model, ModelTags
from heldout.models.least_squares.solver import LeastSquaresSolver


@dataclass(frozen=True)
class Linear(DelegatingModel):
    """Least-squares regression, which minimizes Σ w·(y − ŷ)².

    Parameters
    ----------
    formula : str, optional
        The response and terms, such as ``"y ~ poly(x, 1..5) + region"``, where a range gives one candidate for
        each degree. With ``(X, y)`` data, it defaults to every column.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 4, 7, 9]}
    >>> best = ho.compare(ho.Linear("y ~ x"), table, cv="loo").best
    >>> round(best.coefficients["x"], 6)
    2.0
    """

    tags = ModelTags(accepts_multiclass=False, fits_all_degrees=True, smooth=True)

    def fitted_family(self, dataset: Dataset) -> Family:
        return GAUSSIAN

    def select_solver(self, dataset: Dataset) -> Model:
        if dataset.formula.has_penalized_terms:
            from heldout.models.additive.solver import AdditiveSolver  # it imports IRLS, which slows start-up

            return AdditiveSolver(self.formula, family=GAUSSIAN)
        return LeastSquaresSolver(self.formula)
