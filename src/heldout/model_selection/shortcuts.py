"""Which candidates can avoid a refit, and the order in which the routes are tried.

1. A solver fits a pipeline that it models from end to end on all splits at once.
2. Otherwise, within each split, shared transformers are fitted once. A solver then fits the steps that follow,
   or scikit-learn does, with one fit for all the sizes of an ensemble.
3. Whatever is left has nothing to share, or has raised. The caller has scikit-learn refit it, which also
   reproduces its errors and warnings.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed

from heldout.model_selection.outcomes import Outcomes, ReaderFactory
from heldout.model_selection.routes import (
    CandidateSteps,
    Inputs,
    SplitRows,
    share_within_split,
    solve_across_splits,
)
from heldout.model_selection.solvers.recognition import match_tail
from heldout.models.adapters.pipelines import compute_fingerprint, group_by, split_steps
from heldout.models.adapters.stages import group_stages
from heldout.numerics import Array

# Candidates that share a first step, in units that one solver call or one fit serves.
_WorkGroup = list[list[int]]


@dataclass(frozen=True, eq=False)
class Shortcuts:
    """The candidates that some route can speed up, with their data."""

    candidates: Mapping[int, CandidateSteps]
    inputs: Inputs

    @staticmethod
    def find(estimators: Iterable[Any], X: Any, y: Any, fit_params: Mapping[str, Any]) -> "Shortcuts | None":
        """Return None if all the unfitted `estimators` must be refitted. `X` and `y` must be indexable."""
        config = get_config()
        weights: Any = next(iter(fit_params.values()), None)
        if y is None or config["enable_metadata_routing"] or config["array_api_dispatch"]:
            return None
        if fit_params and np.shape(weights) != np.shape(y)[:1]:
            return None
        candidates = {}
        for index, estimator in enumerate(estimators):
            steps = split_steps(estimator)
            weight_key = (
                "sample_weight" if steps[0] is estimator else f"{estimator.steps[-1][0]}__sample_weight"
            )
            if fit_params.keys() <= {weight_key} and not get_tags(estimator).input_tags.pairwise:
                candidates[index] = CandidateSteps(steps, match_tail(steps))
        solved = {index for index, candidate in candidates.items() if candidate.is_solved_across_splits}
        groups = _group_work({index: candidates[index] for index in candidates if index not in solved})
        indices = sorted(solved.union(*chain.from_iterable(groups)))
        return (
            Shortcuts({index: candidates[index] for index in indices}, Inputs(X, y, weights))
            if indices
            else None
        )

    def evaluate(
        self,
        splits: Sequence[tuple[Any, Any]],
        build_reader: ReaderFactory,
        *,
        include_train: bool = False,
        n_jobs: int | None = None,
        pre_dispatch: int | str | None = "2*n_jobs",
    ) -> Outcomes:
        """Return the outcomes that a shortcut gave. The caller must refit the others."""
        pairs = [(np.asarray(train), np.asarray(test)) for train, test in splits]
        row_count = np.shape(self.inputs.y)[0]
        if not all(_are_row_indices(rows, row_count) for rows in chain.from_iterable(pairs)):
            return {}
        split_rows = [
            SplitRows(index, train, (test, train) if include_train else (test,))
            for index, (train, test) in enumerate(pairs)
        ]
        outcomes = solve_across_splits(self.candidates, self.inputs, split_rows, build_reader)
        group_work = cache(lambda indices: _group_work(self._select(indices)))
        tasks = [
            (split, group)
            for split in split_rows
            for group in group_work(
                tuple(i for i in self.candidates if (i, split.split_index) not in outcomes)
            )
        ]
        if tasks:
            worker_count = effective_n_jobs(n_jobs)
            for split_outcomes in Parallel(n_jobs=n_jobs, pre_dispatch=pre_dispatch)(
                delayed(share_within_split)(
                    self._select(chain.from_iterable(group)),
                    self.inputs,
                    split,
                    build_reader,
                    worker_count > 1,
                )
                for split, group in _balance_tasks(tasks, worker_count)
            ):
                outcomes |= split_outcomes
        return outcomes

    def _select(self, indices: Iterable[int]) -> dict[int, CandidateSteps]:
        return {index: self.candidates[index] for index in indices}


def _are_row_indices(rows: Array, row_count: int) -> bool:
    return (
        rows.ndim == 1
        and rows.dtype.kind in "iu"
        and len(rows) > 0
        and 0 <= rows.min() <= rows.max() < row_count
    )


def _group_work(candidates: Mapping[int, CandidateSteps]) -> list[_WorkGroup]:
    """Return the groups in which `share_within_split` is faster than refitting."""

    def get_prefix_key(index: int) -> Hashable:
        tail = candidates[index].split_tail
        return tail and tail.solver, compute_fingerprint(candidates[index].prefix)

    def get_first_step_key(unit_index: int) -> Hashable:
        prefix = candidates[units[unit_index][0]].prefix
        return compute_fingerprint(prefix[0]) if prefix else unit_index

    def shares_work(group: _WorkGroup) -> bool:
        tail = candidates[group[0][0]].split_tail
        return sum(map(len, group)) > 1 or bool(tail and tail.solver == "neighbors")

    units: list[list[int]] = []
    for indices in group_by(candidates, get_prefix_key):
        finals = {index: candidates[index].steps[-1] for index in indices}
        units += [indices] if candidates[indices[0]].split_tail else group_stages(finals)
    groups = (
        [units[index] for index in indices] for indices in group_by(range(len(units)), get_first_step_key)
    )
    return list(filter(shares_work, groups))


def _balance_tasks(
    tasks: Sequence[tuple[SplitRows, _WorkGroup]], worker_count: int
) -> list[tuple[SplitRows, _WorkGroup]]:
    """Divide the tasks of the last, incomplete round, so that sharing leaves no worker idle."""
    undivided_count = len(tasks) - len(tasks) % worker_count
    part_count = worker_count // max(len(tasks) - undivided_count, 1)
    parts = [
        (split, group[start::part_count])
        for split, group in tasks[undivided_count:]
        for start in range(part_count)
    ]
    return [*tasks[:undivided_count], *(part for part in parts if part[1])]
