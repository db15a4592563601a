"""An additive model that chooses its own terms."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.formula.expressions import find_column_names
from heldout.formula.parser import parse_expression
from heldout.models.additive.solver import AdditiveSolver
from heldout.models.auto.predictors import find_predictors, is_plain_term
from heldout.models.auto.search import TermSearch
from heldout.models.base import Fit, Model, ModelTags
from heldout.models.irls.solver import check_glm_family, resolve_model_family


@dataclass(frozen=True)
class AutoGAM(Model):
    """An additive model whose smooths, credibility terms and interactions are chosen inside each training fold.

    Each number gets a smooth, ``s(x)``, and each factor a random effect, ``re(f)``. Where the marginal likelihood
    supports them, a number with few values also gets an effect for each value, ``re(x)``, and a pair of columns an
    interaction, ``ti(x, z)``. Constant columns and identifiers are left out with a note.

    Parameters
    ----------
    formula : str, optional
        The response and the columns to choose from, such as ``"claims ~ ."``. Offsets, and terms such as
        ``s(age, monotone="increasing")`` or ``a:b``, are fitted as written. With ``(X, y)`` data, it defaults
        to every column.
    max_interactions : int, default 15
        The most pairwise interactions to add. With 0, the model is purely additive.
    family, link : str, optional
        As in `GLM`, except that the response may have at most two classes.

    Examples
    --------
    >>> import numpy as np
    >>> import heldout as ho
    >>> x, z, noise = np.random.default_rng(0).uniform(-1, 1, (3, 500))
    >>> table = {"x": x, "z": z, "y": np.sin(3 * x) + z + 2 * x * z + noise / 5}
    >>> ho.compare(ho.AutoGAM("y ~ ."), table, cv=3).best.terms
    ('s(x)', 'z', 'ti(x, z)')
    """

    max_interactions: int = 15
    family: str | None = None
    link: str | None = None

    tags = ModelTags(accepts_multiclass=False, accepts_streaming=False, expensive=True, single_threaded=True)

    def get_name(self) -> str:
        return "auto"

    def fitted_family(self, dataset: Dataset) -> Family:
        return resolve_model_family(dataset, self.family, self.link)

    def settle(self, dataset: Dataset) -> Self:
        limit, family, formula = self.max_interactions, self.fitted_family(dataset), dataset.formula
        if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 0:
            raise InputError(f"max_interactions must be one integer of at least 0, not {limit!r}.")
        if not formula.intercept:
            raise InputError(
                "auto shrinks every effect towards the intercept. Remove the 0 or -1 from its formula."
            )
        if family != GAUSSIAN:
            check_glm_family(dataset, family)
        written_terms = tuple(term for term in formula.terms if not is_plain_term(term))
        if written_terms:
            AdditiveSolver(family=family).settle(dataset.with_formula(replace(formula, terms=written_terms)))
        return self

    def fit(self, dataset: Dataset) -> Fit:
        named_columns = find_column_names(parse_expression(self.formula)) if self.formula else ()
        dataset = dataset.transform_blocks(replace)  # a block of its own, whose caches end with this fit
        predictors, warnings = find_predictors(dataset, named_columns)
        if not np.ptp(y := dataset.gather().y) and not (
            y[0] and dataset.formula.offsets
        ):  # nothing to explain
            predictors = []
        return TermSearch(dataset, self.fitted_family(dataset), predictors, self.max_interactions).run(
            warnings
        )
