"""Stepwise selection of whole terms by AIC or BIC."""

from dataclasses import dataclass
from typing import Literal

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.models.base import DelegatingModel, Model
from heldout.models.irls.solver import GLMSolver, resolve_model_family
from heldout.models.least_squares.solver import LeastSquaresSolver
from heldout.models.subsets.stepwise import StepwiseSolver

MAX_TERM_COUNT = 500


@dataclass(frozen=True)
class Stepwise(DelegatingModel):
    """Least squares or a GLM on the terms that a stepwise search selects inside each training fold.

    The search starts from the intercept, and adds or drops the term that most lowers the criterion until none
    does. An interaction needs its marginal terms. This is R's ``step`` with ``direction="both"``.

    Parameters
    ----------
    formula : str, optional
        The response and up to 500 terms to select from. Offsets are always kept. With ``(X, y)`` data, it
        defaults to every column.
    criterion : {"aic", "bic"}, default "aic"
        The criterion. BIC counts the training rows.
    family, link : str, optional
        As in `GLM`. The Tweedie family has no likelihood, and is refused.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [0, 1, 2, 3, 4, 5, 6, 7], "noise": [1, 0, 0, 1, 1, 0, 0, 1], "y": [1, 2, 5, 6, 9, 10, 13, 14]}
    >>> ho.compare(ho.Stepwise("y ~ .", criterion="bic"), table, cv=4).best.terms
    ('x',)
    """

    criterion: Literal["aic", "bic"] = "aic"
    family: str | None = None
    link: str | None = None

    def fitted_family(self, dataset: Dataset) -> Family:
        return resolve_model_family(dataset, self.family, self.link)

    def select_solver(self, dataset: Dataset) -> Model:
        family, formula = self.fitted_family(dataset), dataset.formula
        if self.criterion not in ("aic", "bic"):
            raise InputError(f"criterion must be aic or bic, not {self.criterion!r}.")
        if not family.has_likelihood:
            raise InputError(
                f"stepwise needs a likelihood, and the {family.name} family has none. Use lasso, or compare_terms."
            )
        if formula.has_penalized_terms:
            raise InputError("stepwise cannot select s(), te() or re() terms. Use ns(), or compare_terms.")
        if not (formula.intercept and formula.terms):
            raise InputError("stepwise needs a formula with an intercept to start from, and a term to add.")
        if len(formula.terms) > MAX_TERM_COUNT:
            raise InputError(
                f"stepwise searches at most {MAX_TERM_COUNT} terms, and the formula has {len(formula.terms):,}. "
                "Use lasso, or subset with method=forward."
            )
        (LeastSquaresSolver() if family == GAUSSIAN else GLMSolver(family=family)).settle(dataset)
        return StepwiseSolver(self.formula, family=family, criterion=self.criterion)
