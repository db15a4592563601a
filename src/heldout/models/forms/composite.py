"""The stored forms that are built from others: an inverse link, and a product."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.families import Family
from heldout.models.forms.linear import LinearForm
from heldout.models.forms.trees import TreesForm
from heldout.models.forms.variables import LevelCounts, Record, require
from heldout.models.irls.likelihood import Likelihood, SymmetricMultinomialLikelihood
from heldout.numerics import Array

LinkName: TypeAlias = Literal[
    "identity", "log", "sqrt", "inverse", "inverse-square", "logit", "probit", "cloglog", "softmax"
]


class LinkForm(Record, tag="link"):
    """The inverse of `link` at `eta`, taken to its limit along each of `limits`, where coefficients are infinite."""

    link: LinkName
    eta: "Form"
    limits: Sequence[LinearForm] = ()

    def evaluate(self, block: Block) -> Array:
        eta, limit_etas = self.eta.evaluate(block), [limit.evaluate(block) for limit in self.limits]
        if self.link == "softmax":
            likelihood = SymmetricMultinomialLikelihood(Family.from_name("multinomial"), len(eta))
            return likelihood.compute_mean(eta, limit_etas).T
        return Likelihood(Family("", self.link)).compute_mean(eta, limit_etas)[None]

    def check(self, level_counts: LevelCounts) -> int:
        output_count = self.eta.check(level_counts)
        is_valid = all(limit.check(level_counts) == output_count for limit in self.limits)
        require(is_valid and (output_count > 1) == (self.link == "softmax"), "a link has the wrong outputs")
        return output_count


class ProductForm(Record, tag="product"):
    """The product of `parts`, such as a frequency and a severity, or a prediction and its scale factor."""

    parts: "Sequence[Form]"

    def evaluate(self, block: Block) -> Array:
        return reduce(np.multiply, (part.evaluate(block) for part in self.parts))

    def check(self, level_counts: LevelCounts) -> int:
        require(
            {part.check(level_counts) for part in self.parts} == {1}, "a product needs parts of one output"
        )
        return 1


Form: TypeAlias = LinearForm | TreesForm | LinkForm | ProductForm


def multiply_forms(*parts: Form | float | None) -> Form | None:
    """Return the product of forms and numbers, or None if one of the `parts` has no form."""
    forms = [
        LinearForm(np.array([part])) if isinstance(part, float) else part
        for part in parts
        if part is not None
    ]
    return ProductForm(forms) if len(forms) == len(parts) else None
