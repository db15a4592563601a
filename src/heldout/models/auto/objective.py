"""The additive objective of the automatic model, which is solved only as precisely as the data determine it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.additive.objective import AdditiveObjective
from heldout.models.irls.likelihood import LikelihoodTerms
from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedMatrix
from heldout.numerics.linalg.tabulated import Cells
from heldout.numerics.reml import REMLPoint, REMLProblem

Subclass = TypeVar("Subclass")

_MIN_GAIN, _MIN_GAIN_PER_COLUMN = 0.1, 0.002  # in 2·log restricted likelihood, for a step in the strengths
_MAX_SEARCH_COUNT = 8  # the smoothing parameters then stay fixed, so that even separated classes converge
_MIN_SAMPLED_ROWS = 50_000
_MIN_PROBABILITY = 1 / 16
_ROW_INFORMATION = 0.5  # the curvature over the dispersion that one sampled row stands for
_MAX_INFORMATION_GROWTH = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def convert_dataclass(instance: Any, subclass: type[Subclass], **values: Any) -> Subclass:
    """Return the dataclass `instance` as a `subclass`, with `values` for new or changed fields."""
    return subclass(**{field.name: getattr(instance, field.name) for field in fields(instance)} | values)


class _CoarseREMLProblem(REMLProblem):
    def compute_step(self, point: REMLPoint) -> tuple[Array, Array]:
        gradient, step = super().compute_step(point)
        return gradient, step * (-gradient @ step > max(_MIN_GAIN, _MIN_GAIN_PER_COLUMN * len(self.origin)))


@dataclass(frozen=True, eq=False, kw_only=True)
class CoarseObjective(AdditiveObjective):
    """Smoothing parameters by REML on the working model, and a Hessian from a sample of uninformative rows.

    The gradient is always exact, so sampling does not move the coefficients at given smoothing parameters.
    """

    samples_rows: bool
    search_count: int = 0

    def update_hyperparameters(self, dataset: Dataset, values: Array, derivatives: Any) -> Self:
        log_strengths = self.fixed_log_strengths
        if self.search_count < _MAX_SEARCH_COUNT:
            problem = convert_dataclass(self.build_problem(values, derivatives), _CoarseREMLProblem)
            log_strengths = problem.minimize(log_strengths)[0].log_strengths
        assert log_strengths is not None
        objective = replace(
            self.with_strengths(log_strengths),
            fixed_log_strengths=log_strengths,
            search_count=self.search_count + 1,
        )
        return AdditiveObjective.update_hyperparameters(objective, dataset, values, derivatives)

    def compute_hessian(self, block: Block, terms: LikelihoodTerms) -> BorderedMatrix:
        """Sample rows in proportion to their information, and keep the sample while it stays representative."""
        if not (self.samples_rows and self.is_scale_free and len(block) >= _MIN_SAMPLED_ROWS):
            return super().compute_hessian(block, terms)
        score, curvature = terms.score[0], terms.curvature[0, 0]
        shares = curvature * (curvature.sum() / max(score @ score, 1e-300) / _ROW_INFORMATION)
        design, probabilities, rows, sample = block.cache.get(CoarseObjective, (None,) * 4)
        if design is not self.design or (shares.clip(max=1) > _MAX_INFORMATION_GROWTH * probabilities).any():
            probabilities, x = shares.clip(_MIN_PROBABILITY, 1), self.design.get_matrix(block)
            rows = np.flatnonzero(np.arange(len(block)) * _GOLDEN_RATIO % 1 < probabilities)
            parts = [
                replace(
                    part,
                    cells=Cells(part.cells.codes[rows], part.cells.count),
                    scales=None if part.scales is None else part.scales[rows],
                )
                for part in x.parts
            ]
            sample = replace(x, parts=parts)
            block.cache[CoarseObjective] = self.design, probabilities, rows, sample
        hessian: BorderedMatrix = sample.compute_gram(curvature[rows] / probabilities[rows])
        return hessian
