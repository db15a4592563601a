"""The two routes that avoid refitting. Each gives no outcome where it raises or cannot match scikit-learn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from heldout.model_selection.outcomes import Outcomes, ReaderFactory, Recorder
from heldout.model_selection.solvers.glm import solve_glm
from heldout.model_selection.solvers.least_squares import solve_least_squares
from heldout.model_selection.solvers.linear import fit_linear
from heldout.model_selection.solvers.neighbors import fit_neighbors
from heldout.model_selection.solvers.predictions import Prediction, SplitPredictor
from heldout.model_selection.solvers.recognition import SolverName, Tail, convert_features, convert_inputs
from heldout.models.adapters.pipelines import fit_prefixes, group_by
from heldout.models.adapters.staged_scores import bind_stages
from heldout.models.adapters.stages import fit_stages, group_stages
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import take_rows
from heldout.parallel.limits import on_one_core, one_blas_thread

_SOLVERS: Mapping[SolverName, Callable[..., Iterator[tuple[int, SplitPredictor]]]] = {
    "least_squares": partial(fit_linear, solve_least_squares),
    "glm": partial(fit_linear, solve_glm),
    "neighbors": fit_neighbors,
}
_MIN_SPLIT_SOLVER_CANDIDATE_COUNT = 3  # on one split, a linear solver is no faster than fewer refits


class CandidateSteps(NamedTuple):
    steps: Sequence[Any]
    tail: Tail | None

    @property
    def is_solved_across_splits(self) -> bool:
        return bool(self.tail and self.tail.solver != "neighbors" and self.tail.step_count == len(self.steps))

    @property
    def split_tail(self) -> Tail | None:
        """The tail for a solver within one split. One that was declined across the splits is not tried again."""
        return None if self.is_solved_across_splits else self.tail

    @property
    def prefix(self) -> Sequence[Any]:
        return self.steps[: -self.split_tail.step_count if self.split_tail else -1]


class Inputs(NamedTuple):
    """The caller's own objects."""

    X: Any
    y: Any
    weights: Any

    def take(self, rows: Array) -> "Inputs":
        return Inputs(*(None if values is None else _safe_indexing(values, rows) for values in self))


class SplitRows(NamedTuple):
    split_index: int
    train: Array
    predicted: Sequence[Array]  # the test rows, then the training rows if they are scored too


def solve_across_splits(
    candidates: Mapping[int, CandidateSteps],
    inputs: Inputs,
    splits: Sequence[SplitRows],
    build_reader: ReaderFactory,
) -> Outcomes:
    """Fit the candidates that a linear solver models from end to end, on all splits at once."""
    tails = {
        index: steps.tail
        for index, steps in candidates.items()
        if steps.tail and steps.is_solved_across_splits
    }
    recorder = Recorder()
    with suppress(Exception), one_blas_thread():
        for X, split_index, predict in _run_solvers(tails, inputs, [split.train for split in splits]):
            row_sets = splits[split_index].predicted
            predictions = [predict(take_rows(X, rows)) for rows in row_sets]
            recorder.record("solver", split_index, predictions, [build_reader(rows) for rows in row_sets])
    return recorder.finish()


def share_within_split(
    candidates: Mapping[int, CandidateSteps],
    inputs: Inputs,
    split: SplitRows,
    build_reader: ReaderFactory,
    is_worker: bool,
) -> Outcomes:
    """Fit each distinct prefix once, and the steps after it by a solver or else by scikit-learn."""
    recorder = Recorder()
    with suppress(Exception), on_one_core() if is_worker else nullcontext():
        training, readers = inputs.take(split.train), [build_reader(rows) for rows in split.predicted]
        queries = [_safe_indexing(inputs.X, rows) for rows in split.predicted]
        prefixes = {index: candidate.prefix for index, candidate in candidates.items()}
        for prefix in fit_prefixes(prefixes, training.X, training.y, queries):
            if prefix.error:
                continue
            transformed = training._replace(X=prefix.X)
            with suppress(Exception), one_blas_thread():
                tails = _select_tails({index: candidates[index] for index in prefix.candidates})
                for _, _, predict in _run_solvers(tails, transformed, [np.arange(len(split.train))]):
                    predictions = [predict(convert_features(X)) for X in prefix.other_inputs]
                    recorder.record("solver", split.split_index, predictions, readers)
            suffixes = {
                index: candidates[index].steps[len(prefix.transformers) :]
                for index in prefix.candidates
                if (index, split.split_index) not in recorder.outcomes
            }
            for estimators, outputs in _fit_suffixes(suffixes, transformed, prefix.other_inputs):
                pairs = [
                    [
                        (index, Prediction(estimator, X))
                        for index, estimator in bind_stages(estimators, X).items()
                    ]
                    for X in outputs
                ]
                recorder.record("shared", split.split_index, pairs, readers)
    return recorder.finish()


def _select_tails(candidates: Mapping[int, CandidateSteps]) -> dict[int, Tail]:
    tails = {index: candidate.split_tail for index, candidate in candidates.items() if candidate.split_tail}
    is_large_group = len(tails) >= _MIN_SPLIT_SOLVER_CANDIDATE_COUNT
    return {index: tail for index, tail in tails.items() if is_large_group or tail.solver == "neighbors"}


def _run_solvers(
    tails: Mapping[int, Tail], inputs: Inputs, train_indices: Sequence[Array]
) -> Iterator[tuple[Array, int, SplitPredictor]]:
    """Yield the converted `inputs.X`, the index of a split, and a predictor for some of `tails`."""
    for group in group_by(tails, lambda index: (tails[index].solver, is_classifier(tails[index].estimator))):
        first = tails[group[0]]
        arrays = convert_inputs(first.estimator, *inputs)
        for split_index, predict in _SOLVERS[first.solver](
            {index: tails[index] for index in group}, arrays, train_indices
        ):
            yield arrays.X, split_index, predict


def _fit_suffixes(
    suffixes: Mapping[int, Sequence[Any]], training: Inputs, queries: Sequence[Any]
) -> Iterator[tuple[dict[int, Any], Sequence[Any]]]:
    """Yield the final estimators that one fit gives, by candidate, and `queries` as they take them."""

    def fit_final(X: Any, index: int) -> Any:
        X, y, weights = deepcopy(training._replace(X=X))
        estimator = clone(suffixes[index][-1])
        estimator.fit(X, y, **({} if weights is None else {"sample_weight": weights}))
        return estimator

    transformers = {index: steps[:-1] for index, steps in suffixes.items()}
    for prefix in fit_prefixes(transformers, training.X, training.y, queries):
        finals = {} if prefix.error else {index: suffixes[index][-1] for index in prefix.candidates}
        for group in group_stages(finals):
            results = fit_stages({index: finals[index] for index in group}, partial(fit_final, prefix.X))
            yield (
                {index: fitted for index, fitted in results if not isinstance(fitted, Exception)},
                prefix.other_inputs,
            )
