"""Models that can leave out some of their candidates, as racing requires."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from heldout.models.base import Failure, Model


@dataclass(frozen=True)
class SkippingModel(Model):
    """A model that does not fit the candidates in `skipped`. Its fits report their failures, and predict NaN."""

    skipped: Mapping[int, Failure] = field(default_factory=dict, init=False, repr=False, compare=False)

    def skip_candidates(self, failures: Mapping[int, Failure]) -> Self:
        """Return a copy that skips the candidates whose indices are the keys of `failures`."""
        model = copy(self)
        object.__setattr__(model, "skipped", dict(failures))
        return model
