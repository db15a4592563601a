"""Fit an `Estimator`'s candidates on one training set, sharing transformers and the members of ensembles."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.adapters.early_stopping import (
    choose_validation_rows,
    fit_with_validation,
    get_validation_fraction,
)
from heldout.models.adapters.estimator_fit import FittedEstimator, apply_sklearn_config, lock_if_needed
from heldout.models.adapters.features import OffsetTransform
from heldout.models.adapters.frames import EncodedInput, RawInput
from heldout.models.adapters.pipelines import (
    FittedPrefix,
    compute_fingerprint,
    fit_prefixes,
    group_by,
    join_steps,
    split_steps,
)
from heldout.models.adapters.prototypes import Prototype, get_weight_keyword, is_classifier
from heldout.models.adapters.stages import fit_stages, group_stages
from heldout.models.base import Failure
from heldout.models.refit import make_failure
from heldout.numerics import Array
from heldout.parallel import Workload, map_tasks
from heldout.parallel.limits import choose_thread_count

_Results: TypeAlias = dict[int, FittedEstimator | Failure]


@dataclass(frozen=True, eq=False)
class GridFitter:
    prototypes: Sequence[Prototype]
    dataset: Dataset
    block: Block  # all the rows of `dataset`
    build_input: EncodedInput | RawInput
    config: Mapping[str, Any]

    def fit_all(self, skipped: Mapping[int, Failure]) -> _Results:
        """Return each candidate's fitted estimator or failure, in order. Those in `skipped` are not fitted."""
        steps = {
            index: split_steps(prototype.estimator)
            for index, prototype in enumerate(self.prototypes)
            if index not in skipped
        }
        bare = {
            index: candidate_steps[0] for index, candidate_steps in steps.items() if len(candidate_steps) == 1
        }
        stage_keys = {index: group[0] for group in group_stages(bare) for index in group}

        def get_sharing_key(index: int) -> Hashable:
            prototype = self.prototypes[index]
            first_step = stage_keys[index] if index in bare else compute_fingerprint(steps[index][0])
            label_kind = is_classifier(prototype.estimator), prototype.needs_class_codes
            return first_step, label_kind, prototype.is_booster, self._get_validation_fraction(index)

        results = _merge_results(self._fit_group, group_by(steps, get_sharing_key))
        return dict(sorted({**results, **skipped}.items()))

    def _get_validation_fraction(self, index: int) -> float | None:
        final_step = split_steps(self.prototypes[index].estimator)[-1]
        return get_validation_fraction(final_step, len(self.block), self.block.group is not None)

    def _get_steps(self, index: int, thread_count: int) -> list[Any]:
        prototype = self.prototypes[index]
        return split_steps(prototype.estimator if thread_count > 1 else prototype.serial_estimator)

    def _fit_group(self, indices: list[int]) -> _Results:
        """Fit candidates that take the same input and labels, and share their first step."""
        first, schema, block = self.prototypes[indices[0]], self.dataset.schema, self.block
        y, weights = OffsetTransform.from_dataset(self.dataset).remove_offset(block)
        labels, validation_inputs, validation = None, [], None
        if schema.classes and is_classifier(first.estimator):
            labels = _get_class_labels(schema.class_values, y, first.needs_class_codes)
            y = labels[y.astype(np.intp)]
        if fraction := self._get_validation_fraction(indices[0]):
            unit_ids = block.input_index if block.group is None else block.group
            try:
                mask = choose_validation_rows(
                    unit_ids, block.y if schema.classes else None, fraction, self.dataset.seed
                )
            except ValueError as error:
                return dict.fromkeys(indices, make_failure(error))
            validation_inputs = [self.build_input(block.take(np.flatnonzero(mask)), first.is_booster)]
            validation = y[mask], None if weights is None else weights[mask]
            block = block.take(np.flatnonzero(~mask))
            y = y[~mask]
            weights = None if weights is None else weights[~mask]
        X = self.build_input(block, first.is_booster)
        thread_count = choose_thread_count(X.size)
        needs_lock = any(self.prototypes[i].needs_lock for i in indices)

        def fit_final(prefix: FittedPrefix, thread_count: int, index: int) -> Any:
            """Each estimator gets its own copy of the data, since some write to it."""
            from sklearn.base import clone

            estimator = clone(self._get_steps(index, thread_count)[-1])
            final_X = deepcopy(prefix.X) if len(indices) > 1 else prefix.X
            fit_params = {} if weights is None else {str(get_weight_keyword(estimator)): weights.copy()}
            if validation is None:
                estimator.fit(final_X, y.copy(), **fit_params)
            else:
                fit_with_validation(
                    estimator, final_X, y.copy(), fit_params, prefix.other_inputs[0], *validation
                )
            return estimator

        def fit_stage_group(prefix: FittedPrefix, group: list[int]) -> _Results:
            results: _Results = {}
            final_thread_count = choose_thread_count(X.size)
            with apply_sklearn_config(self.config, final_thread_count):
                finals = {index: self._get_steps(index, final_thread_count)[-1] for index in group}
                for index, final in fit_stages(finals, partial(fit_final, prefix, final_thread_count)):
                    if isinstance(final, Exception):
                        results[index] = make_failure(final)
                        continue
                    estimator = join_steps(self.prototypes[index].estimator, [*prefix.transformers, final])
                    if thread_count > 1:
                        estimator.set_params(**self.prototypes[index].single_thread_params)
                    results[index] = FittedEstimator(estimator, labels, first.is_booster)
            return results

        results: _Results = {}
        with apply_sklearn_config(self.config, thread_count), lock_if_needed(needs_lock):
            steps = {index: self._get_steps(index, thread_count) for index in indices}
            for prefix in fit_prefixes({i: steps[i][:-1] for i in indices}, X, y, validation_inputs):
                if prefix.error:
                    results |= dict.fromkeys(prefix.candidates, make_failure(prefix.error))
                    continue
                groups = group_stages({index: steps[index][-1] for index in prefix.candidates})
                results |= _merge_results(partial(fit_stage_group, prefix), groups, is_serial=needs_lock)
        return results


def _merge_results(
    fit_group: Callable[[list[int]], _Results], groups: Sequence[list[int]], *, is_serial: bool = False
) -> _Results:
    parts: Iterable[_Results] = (
        map(fit_group, groups)
        if is_serial or len(groups) == 1
        else map_tasks(fit_group, groups, workload=Workload())
    )
    return {index: result for part in parts for index, result in part.items()}


def _get_class_labels(class_values: Sequence[Any], y: Array, needs_codes: bool) -> Array:
    """Return the label that the estimator receives for each class.

    With `needs_codes`, the classes in `y` are numbered from 0, unless they are already. Absent classes get -1.
    """
    labels = np.array(class_values)
    if not needs_codes:
        return labels
    present_classes = np.unique(y).astype(np.intp)
    if set(labels[present_classes].tolist()) == set(range(len(present_classes))):
        return labels
    codes = np.full(len(labels), -1)
    codes[present_classes] = np.arange(len(present_classes))
    return codes
