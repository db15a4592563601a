"""Fitted scikit-learn estimators. An exception in one fails only that candidate."""

import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from heldout.data.block import POSITION, Block
from heldout.data.dataset import Schema
from heldout.errors import InputError
from heldout.models.adapters.features import OffsetTransform, expand_probabilities, make_nan_predictions
from heldout.models.adapters.frames import EncodedInput, RawInput
from heldout.models.adapters.out_of_bag import BaggedFit, Ensemble
from heldout.models.adapters.pipelines import group_by, split_steps
from heldout.models.adapters.prototypes import (
    get_estimator_name,
    has_class_weights,
    predicts_likeliest_class,
    supports_oob,
)
from heldout.models.adapters.staged_scores import bind_stages
from heldout.models.base import Failure, FitWarning, Output, Predictor
from heldout.models.refit import make_failure
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.parallel.limits import get_core_count, limit_openmp_threads

_ROWS_PER_THREAD = 2_000
_fit_lock = threading.Lock()

NO_PROBABILITIES_WARNING = (
    "{} gives classes without probabilities, so its threshold, log loss, Brier score and AUC mean little."
)
SCORES_ONLY_WARNING = (
    "{} gives classes without probabilities, so its threshold, log loss and Brier score mean little."
)


@contextmanager
def apply_sklearn_config(config: Mapping[str, Any], thread_count: int) -> Iterator[None]:
    """Apply `config` and an OpenMP limit to the current thread, since both are thread-local."""
    from sklearn import config_context

    with config_context(**config), limit_openmp_threads(thread_count):
        yield


def lock_if_needed(needs_lock: bool) -> AbstractContextManager[Any]:
    """Return the process-wide fit lock if `needs_lock`, else a null context."""
    return _fit_lock if needs_lock else nullcontext()


@dataclass(frozen=True, eq=False)
class FittedEstimator:
    estimator: Any
    class_labels: Array | None  # the estimator's label for each class; None for a regressor
    is_booster: bool

    @property
    def lacks_probabilities(self) -> bool:
        return self.class_labels is not None and not hasattr(self.estimator, "predict_proba")

    @property
    def ranks_by_decision_function(self) -> bool:
        return self.lacks_probabilities and hasattr(self.estimator, "decision_function")

    @property
    def has_custom_class_rule(self) -> bool:
        """Whether its classes may differ from those that we would choose from its probabilities."""
        if self.class_labels is None or self.lacks_probabilities:
            return False
        has_same_tie_order = (self.class_labels[:-1] < self.class_labels[1:]).all()
        return not (has_same_tie_order and predicts_likeliest_class(self.estimator))

    def predict(self, x: Any, output: Output | None = None) -> Array:
        """Return `output` where the estimator has it, and otherwise its means or probabilities."""
        if self.class_labels is None:
            return np.asarray(self.estimator.predict(x), dtype=float).reshape(np.shape(x)[0])
        class_count = len(self.class_labels)
        if output == "scores" and self.ranks_by_decision_function:
            sign = 1 if self.encode_labels(self.estimator.classes_)[-1] == 1 else -1
            return sign * np.asarray(self.estimator.decision_function(x), dtype=float).reshape(np.shape(x)[0])
        if output == "classes" or self.lacks_probabilities:
            indicators = np.eye(class_count)[self.encode_labels(self.estimator.predict(x))]
            return expand_probabilities(indicators, np.arange(class_count), class_count)
        probabilities = np.asarray(self.estimator.predict_proba(x))
        return expand_probabilities(probabilities, self.encode_labels(self.estimator.classes_), class_count)

    def encode_labels(self, labels: Array) -> Array:
        """Return the index of each of `labels` among our classes."""
        matches = np.asarray(labels).reshape(-1, 1) == self.class_labels
        if not matches.any(axis=1).all():
            raise ValueError("it predicted a class that the data do not have.")
        return matches.argmax(axis=1)

    def get_member(self, index: int) -> "FittedEstimator":
        """Return a member of a bagging ensemble, whose labels are indices into the ensemble's `classes_`."""
        member_labels = None
        if self.class_labels is not None:
            class_codes = self.encode_labels(self.estimator.classes_)
            member_labels = np.full(len(self.class_labels), -1)
            member_labels[class_codes] = np.arange(len(class_codes))
        return FittedEstimator(self.estimator.estimators_[index], member_labels, self.is_booster)


@dataclass(frozen=True, eq=False)
class EstimatorFit(BaggedFit):
    """One fitted estimator for each grid point."""

    estimators: Mapping[int, FittedEstimator]  # by candidate, for those that could be fitted
    candidate_failures: dict[int, Failure]  # extended when prediction raises
    candidate_count: int
    build_input: EncodedInput | RawInput
    target: OffsetTransform
    schema: Schema
    config: Mapping[str, Any]
    fit_warnings: Sequence[FitWarning] = ()

    def predict(self, block: Block, output: Output | None = None) -> Array:
        predictions = make_nan_predictions(self.candidate_count, len(block), len(self.schema.classes))
        errors = {}

        def predict_slice(rows: slice) -> None:
            with apply_sklearn_config(self.config, 1):
                for candidates in group_by(self.estimators, self._get_prefix_key):
                    first = self.estimators[candidates[0]]
                    x = self.build_input(block.take(rows), first.is_booster)
                    finals = {i: split_steps(self.estimators[i].estimator)[-1] for i in candidates}
                    try:
                        for transformer in split_steps(first.estimator)[:-1]:
                            x = transformer.transform(x)
                        finals = bind_stages(finals, x)
                    except Exception as error:
                        errors.update(dict.fromkeys(candidates, make_failure(error)))
                        continue
                    for candidate, estimator in finals.items():
                        final = replace(self.estimators[candidate], estimator=estimator)
                        # Some estimators write to their input.
                        final_x = deepcopy(x) if len(finals) > 1 else x
                        try:
                            predictions[candidate, rows] = final.predict(final_x, output)
                        except Exception as error:
                            errors[candidate] = make_failure(error)

        slice_count = min(get_core_count(), 1 + len(block) // _ROWS_PER_THREAD)
        bounds = [len(block) * index // slice_count for index in range(slice_count + 1)]
        list(map_tasks(predict_slice, [slice(*pair) for pair in pairwise(bounds)]))
        if POSITION in block.columns:
            self.candidate_failures.update(errors)
        elif errors:  # new rows must not change the comparison's failures
            message = f"The estimator cannot predict these rows. {next(iter(errors.values())).reason}"
            if len(errors) == len(self.estimators):
                raise InputError(message)
            warnings.warn(message, stacklevel=2)
        return self.target.restore_offset(predictions, block)

    def _get_prefix_key(self, candidate: int) -> Hashable:
        """Candidates that share their fitted transformers also share the transformed rows."""
        fitted = self.estimators[candidate]
        return fitted.is_booster, *map(id, split_steps(fitted.estimator)[:-1])

    @property
    def outputs(self) -> Mapping[Output, Predictor]:
        outputs: dict[Output, Predictor] = {}
        for fitted in self.estimators.values():
            if fitted.has_custom_class_rule and not self.schema.has_explicit_threshold:
                outputs["classes"] = partial(self.predict, output="classes")
            if fitted.ranks_by_decision_function and len(self.schema.classes) == 2:
                outputs["scores"] = partial(self.predict, output="scores")
        return outputs

    def get_ensembles(self, block: Block) -> list[Ensemble]:
        """Return the bagged ensembles; none with groups, because row-level bags do not hold groups out."""
        bagged = {
            candidate: fitted
            for candidate, fitted in self.estimators.items()
            if supports_oob(fitted.estimator) and block.group is None
        }
        x = np.asarray(self.build_input(block) if bagged else ())

        def predict_out_of_bag(
            fitted: FittedEstimator, bags: Sequence[Array], member: int
        ) -> tuple[Array, Array]:
            row_indices = np.flatnonzero(np.bincount(bags[member], minlength=len(block)) == 0)
            if not len(row_indices):
                return row_indices, make_nan_predictions(1, 0, len(self.schema.classes))[0]
            columns = getattr(fitted.estimator, "estimators_features_", None)
            member_x = x[row_indices] if columns is None else x[row_indices][:, columns[member]]
            with apply_sklearn_config(self.config, 1):
                return row_indices, fitted.get_member(member).predict(member_x)

        return [
            Ensemble(
                {candidate: len(fitted.estimator.estimators_)},
                partial(predict_out_of_bag, fitted, fitted.estimator.estimators_samples_),
                is_weighted=self.target.remove_offset(block)[1] is not None
                or has_class_weights(fitted.estimator),
            )
            for candidate, fitted in bagged.items()
        ]

    @property
    def failures(self) -> Mapping[int, Failure]:
        return self.candidate_failures

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return [
            *self.build_input.warnings,
            *self.fit_warnings,
            *(
                FitWarning(
                    SCORES_ONLY_WARNING if fitted.ranks_by_decision_function else NO_PROBABILITIES_WARNING,
                    get_estimator_name(fitted.estimator),
                )
                for fitted in self.estimators.values()
                if fitted.lacks_probabilities
            ),
        ]
