"""Combine the candidates of several models into one path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.base import ROUTES, CrossFit, Estimates, Failure, Fit, FitWarning, Model, Setting
from heldout.models.forms.composite import Form
from heldout.models.refit import cross_validate
from heldout.numerics import Array
from heldout.splits import FoldAssignment

CandidateMap = Sequence[tuple[int, int]]  # for each candidate: (part index, index within that part)


def _join_predictions(parts: Sequence[Fit | CrossFit], candidate_map: CandidateMap, block: Block) -> Array:
    predictions = [part.predict(block) for part in parts]
    return np.array([predictions[part][i] for part, i in candidate_map])


def _join_failures(parts: Sequence[Fit | CrossFit], candidate_map: CandidateMap) -> dict[int, Failure]:
    return {
        candidate: parts[part].failures[i]
        for candidate, (part, i) in enumerate(candidate_map)
        if i in parts[part].failures
    }


@dataclass(frozen=True, eq=False)
class JoinedFit(Fit):
    """A fit whose candidates come from several fits."""

    parts: Sequence[Fit]
    candidate_map: CandidateMap

    def predict(self, block: Block) -> Array:
        return _join_predictions(self.parts, self.candidate_map, block)

    @cached_property
    def failures(self) -> Mapping[int, Failure]:
        return _join_failures(self.parts, self.candidate_map)

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return [warning for part in self.parts for warning in part.warnings]

    def export(self, candidate: int) -> Form | None:
        part, index = self.candidate_map[candidate]
        return self.parts[part].export(index)

    def get_estimates(self, candidate: int) -> Estimates:
        part, i = self.candidate_map[candidate]
        return self.parts[part].get_estimates(i)


def join_cross_fits(parts: Sequence[CrossFit], candidate_map: CandidateMap) -> CrossFit:
    """Combine `parts` into one `CrossFit`, ordered by `candidate_map`."""
    fits = [part.fit for part in parts if part.fit]
    return CrossFit(
        lambda block: _join_predictions(parts, candidate_map, block),
        max((part.route for part in parts), key=ROUTES.index),
        _join_failures(parts, candidate_map),
        [warning for part in parts for warning in part.warnings],
        JoinedFit(fits, candidate_map) if len(fits) == len(parts) else None,
    )


@dataclass(frozen=True)
class JoinedModel(Model):
    """A solver whose candidates are fitted by `parts`."""

    parts: Sequence[Model] = field(kw_only=True)
    candidate_map: CandidateMap = field(kw_only=True)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting()] * len(self.candidate_map)

    def fit(self, dataset: Dataset) -> Fit:
        return JoinedFit([part.fit(dataset) for part in self.parts], self.candidate_map)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        return join_cross_fits(
            [cross_validate(part, dataset, folds) for part in self.parts], self.candidate_map
        )
