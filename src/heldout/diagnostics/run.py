"""A finished comparison as a plain value, which diagnostics and reports take in place of the public result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import RESPONSE, Block
from heldout.data.dataset import Dataset
from heldout.data.validation.prepare import PreparedData
from heldout.errors import InputError
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.setup import EvaluationSetup
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.inference.verdicts import ErrorDistribution
from heldout.numerics import Array
from heldout.numerics.shuffle import derive_key, permute_indices
from heldout.parallel.limits import one_blas_thread
from heldout.results.comparison import Candidate, Ranking

Diagnostic = TypeVar("Diagnostic")

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SUBSAMPLE_STREAM = 6  # keeps subsampling independent of the splits that use the same seed


@dataclass(frozen=True, eq=False)
class RankingRun:
    """A ranking that rests on fold errors alone."""

    ranking: Ranking

    def get_distribution(self) -> ErrorDistribution:
        fold_errors = [candidate.fold_errors for candidate in self.ranking.candidates]
        return ErrorDistribution.from_fold_errors(np.array(fold_errors))

    def get_indices(self, candidates: Sequence[Candidate]) -> list[int]:
        """Return the index of each of `candidates`. The baseline's is the last."""
        return list(map((*self.ranking.candidates, self.ranking.baseline).index, candidates))

    @np.errstate(all="ignore")
    def compute_critical_values(self, candidates: Sequence[Candidate]) -> Array:
        """Return the multiple of `difference_se` above which each of `candidates` is `worse`."""
        if self.ranking.critical_value is not None:
            return np.full(len(candidates), self.ranking.critical_value)
        indices = np.array(self.get_indices(candidates))
        return self.get_distribution().compute_critical_values(indices, self.ranking.level)


@dataclass(frozen=True, eq=False)
class ComparisonRun(RankingRun):
    """A ranking with the data, fits and held-out predictions behind it."""

    setup: EvaluationSetup
    evaluation: Evaluation
    test_data: PreparedData  # the table that was scored: the input data or the test set
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def get_distribution(self) -> ErrorDistribution:
        return self.evaluation.distribution

    def get_fit_indices(self, candidates: Sequence[Candidate]) -> list[tuple[int, int]]:
        """Return the (group index, setting index) of each of `candidates`."""
        return [self.evaluation.candidate_indices[index] for index in self.get_indices(candidates)]

    @property
    def response_name(self) -> str:
        return self.test_data.encoder.column_spec.get_label(RESPONSE)

    @property
    def weight_name(self) -> str:
        options = self.setup.options
        if options.exposure is not None:
            return "exposure"
        return "rows" if options.weights is None else "weight"

    @cached_property
    def leaders(self) -> list[Candidate]:
        """The best candidate and any rival: the reference, the best of another model, or the next on its path."""
        ranking, best = self.ranking, self.ranking.best
        if best is None:
            raise InputError("No candidate has a test error, so there are no diagnostics. The notes say why.")
        rivals = sorted(
            (rival for rival in ranking.candidates if rival is not best and rival.test_error is not None),
            key=lambda rival: (rival is not ranking.reference, rival.model == best.model, rival.sort_key),
        )
        return [best, *rivals[:1]]

    @cached_property
    def predictors(self) -> dict[str, Input]:
        """All candidates' predictors by key, without those derived from columns that are predictors themselves."""
        inputs = {
            variable.key: variable.input
            for group in self.setup.candidate_groups
            for variable in group.dataset.formula.variables
        }
        plain_keys = {
            predictor.label: key
            for key, predictor in inputs.items()
            if isinstance(predictor.expression, Name) and not predictor.breaks
        }
        return {
            key: predictor
            for key, predictor in inputs.items()
            if key in plain_keys.values() or not set(predictor.names) <= plain_keys.keys()
        }


def cache_diagnostic(compute: Callable[[ComparisonRun], Diagnostic]) -> Callable[[ComparisonRun], Diagnostic]:
    """Decorate `compute` to run once per run, on one BLAS thread and without floating-point warnings."""

    @wraps(compute)
    def wrapper(run: ComparisonRun) -> Diagnostic:
        if compute not in run.cache:
            with one_blas_thread(), np.errstate(all="ignore"):
                run.cache[compute] = compute(run)
        diagnostic: Diagnostic = run.cache[compute]
        return diagnostic

    return wrapper


def make_subsample_mask(unit_indices: Array, unit_count: int, seed: int, fraction: float) -> Array:
    """Return a mask of a seeded `fraction` of the units. Smaller fractions are nested in larger ones."""
    shuffled_indices = permute_indices(unit_indices, unit_count, derive_key(seed, _SUBSAMPLE_STREAM))
    return shuffled_indices * _INVERSE_GOLDEN_RATIO % 1 < fraction


def sample_rows(dataset: Dataset, sample_size: float) -> Block:
    """Return a seeded sample of about `sample_size` rows."""
    row_count, seed, fraction = dataset.row_count, dataset.seed, sample_size / dataset.row_count
    return dataset.transform_blocks(
        lambda block: block.take(make_subsample_mask(block.position, row_count, seed, fraction))
    ).gather()
