"""Generalized linear models."""

from dataclasses import dataclass

from heldout.data.dataset import Dataset
from heldout.families import GAUSSIAN, Family
from heldout.models.additive.solver import AdditiveSolver
from heldout.models.base import DelegatingModel, Model, ModelTags
from heldout.models.irls.solver import GLMSolver, resolve_model_family
from heldout.models.least_squares.solver import LeastSquaresSolver


@dataclass(frozen=True)
class GLM(DelegatingModel):
    """A generalized linear model, which minimizes the deviance Σ w·d(y, μ) with link(μ) = Xβ + offset.

    Parameters
    ----------
    formula : str, optional
        The response and terms, such as ``"claims ~ age + region"``. With ``(X, y)`` data, it defaults to
        every column.
    family : str, optional
        ``"gaussian"``, ``"binomial"``, ``"multinomial"``, ``"poisson"``, ``"negative-binomial"``, ``"gamma"``,
        ``"inverse-gaussian"`` or ``"tweedie:POWER"``. It defaults to the comparison's family, whose loss
        scores the model in either case. The negative binomial's θ is estimated in each training fold.
    link : str, optional
        ``"log"``, ``"identity"``, ``"sqrt"``, ``"inverse"``, ``"inverse-square"``, ``"logit"``, ``"probit"`` or
        ``"cloglog"``. It defaults to identity for the Gaussian family, logit for classes, and otherwise log.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"claims": [0, 2, 1, 1, 3, 5, 4, 4], "urban": [0, 0, 0, 0, 1, 1, 1, 1]}
    >>> best = ho.compare(ho.GLM("claims ~ urban", family="poisson"), table, cv="loo").best
    >>> round(best.coefficients["urban"], 4)  # log(4 / 1)
    1.3863
    """

    family: str | None = None
    link: str | None = None

    tags = ModelTags(smooth=True)

    def fitted_family(self, dataset: Dataset) -> Family:
        return resolve_model_family(dataset, self.family, self.link)

    def select_solver(self, dataset: Dataset) -> Model:
        family = self.fitted_family(dataset)
        if dataset.formula.has_penalized_terms:
            return AdditiveSolver(self.formula, family=family)
        return (
            LeastSquaresSolver(self.formula) if family == GAUSSIAN else GLMSolver(self.formula, family=family)
        )
