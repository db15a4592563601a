"""Permutation importance: the rise in test error when one column is permuted among each fold's held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.validation.column_spec import ColumnSpec, build_level_codes
from heldout.data.validation.prepare import PreparedData
from heldout.diagnostics.run import ComparisonRun
from heldout.errors import InputError
from heldout.evaluation.evaluate import CrossValidation, assign_folds, score_predictions
from heldout.evaluation.scoring import HeldOutPredictions
from heldout.evaluation.setup import CandidateGroup
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.inference.intervals import CV_SE_INFLATION, compute_t_quantile
from heldout.io.columns.column import Column
from heldout.messages import format_list
from heldout.models.base import Fit, Predictor, Setting
from heldout.models.refit import PrecomputedFit, combine_fold_fits, fit_or_fail
from heldout.numerics import Array
from heldout.numerics.shuffle import derive_key, permute_indices
from heldout.parallel.limits import one_blas_thread
from heldout.results.comparison import Candidate
from heldout.splits import FoldAssignment, KFold

DEFAULT_PERMUTATION_COUNT = 5
_PERMUTATION_STREAM = 7  # keeps the permutations independent of the splits that use the same seed


class Importance(NamedTuple):
    """The worsening of the test error for each column, from the largest down."""

    label: str
    columns: list[str]
    values: Array
    bounds: Array  # (columns, 2)


@dataclass(frozen=True, eq=False)
class _ColumnPermuter:
    """Permutes an original column in every input that is computed from it."""

    inputs: Mapping[str, Input]
    source_keys: Mapping[str, str]  # by name, of the columns in inputs that use several
    dataset: Dataset  # whose blocks hold those columns

    @staticmethod
    def from_inputs(inputs: Mapping[str, Input], prepared: PreparedData) -> "_ColumnPermuter":
        names = sorted(
            {name for input_ in inputs.values() if len({*input_.names}) > 1 for name in input_.names}
        )
        dataset, keys = prepared.source_columns.attach(
            prepared.dataset,
            prepared.encoder,
            [name for name in names if name in prepared.source_columns.names],
        )
        plain_keys = {name: Input(Name(name)).key for name in names}
        keys |= {name: key for name, key in plain_keys.items() if key in prepared.encoder.column_spec.inputs}
        if unread := [name for name in names if name not in keys]:
            raise InputError(
                f"Importance must recompute the terms of {format_list(unread)}, which can no longer be read alone. "
                "Add each such term to the table as a column, and compare again."
            )
        return _ColumnPermuter(inputs, keys, dataset)

    def permute(self, block: Block, name: str, order: Array) -> Block:
        return block.with_predictors(
            {
                key: block[key][order]
                if {*input_.names} == {name}
                else self._recompute(key, block, name, order)
                for key, input_ in self.inputs.items()
                if name in input_.names
            }
        )

    def _recompute(self, key: str, block: Block, permuted_name: str, order: Array) -> Array:
        schema, sources = self.dataset.schema, {}
        for name in self.inputs[key].names:
            source_key = self.source_keys[name]
            values = block[source_key][order] if name == permuted_name else block[source_key]
            sources[name, False] = (
                Column(values, "factor", schema.levels[source_key])
                if source_key in schema.levels
                else Column(values, "date" if source_key in schema.date_keys else "number")
            )
        column = ColumnSpec(self.inputs).evaluate_input(key, sources, len(block))
        return column.recode(build_level_codes(schema.levels[key])) if key in schema.levels else column.values


def compute_importance(
    run: ComparisonRun, candidate: Candidate, permutation_count: int = DEFAULT_PERMUTATION_COUNT
) -> Importance:
    """Refit `candidate` on each fold, and score it with each column permuted `permutation_count` times."""
    cache_key = compute_importance, candidate, permutation_count
    if cache_key not in run.cache:
        with one_blas_thread(), np.errstate(all="ignore"):
            run.cache[cache_key] = _compute_importance(run, candidate, permutation_count)
    importance: Importance = run.cache[cache_key]
    return importance


def _compute_importance(run: ComparisonRun, candidate: Candidate, permutation_count: int) -> Importance:
    evaluation, dataset, ((group_index, setting),) = (
        run.evaluation,
        run.setup.dataset,
        run.get_fit_indices([candidate]),
    )
    group, split = evaluation.candidate_groups[group_index], evaluation.split
    if not evaluation.repeats[0].has_fold_errors or evaluation.repeats[0].folds.out_of_bag:
        split = KFold(min(10, max(2, int(dataset.strata.sum()) // 2)))  # a single row cannot be permuted
    folds = assign_folds(dataset, split or evaluation.dataset)
    permuter = _ColumnPermuter.from_inputs(group.dataset.formula.inputs, run.test_data)
    rows = permuter.dataset.gather()
    fold_fits = [
        _fit_folds(group, assignment) if split else {0: evaluation.fits[group_index]}
        for assignment in folds.repeats
    ]

    def predict_permuted(name: str, fit: Fit, block: Block) -> Fit:
        """Return a fit whose first candidate is unpermuted, and whose others each have one permutation."""
        keys = (derive_key(dataset.seed, _PERMUTATION_STREAM, index) for index in range(permutation_count))
        orders = (permute_indices(np.arange(len(block)), len(block), key) for key in keys)
        blocks = [block, *(permuter.permute(block, name, order) for order in orders)]

        def predict_all(predict: Predictor) -> Array:
            return np.array([predict(permuted)[setting] for permuted in blocks])

        outputs = {output: predict_all(predict) for output, predict in fit.outputs.items()}
        return PrecomputedFit(block.position, predict_all(fit.predict), output_values=outputs)

    variants = replace(
        group, labels=[""] * (1 + permutation_count), settings=[Setting()] * (1 + permutation_count)
    )
    contrast = np.append(-1, np.full(permutation_count, 1 / permutation_count))
    inflation = CV_SE_INFLATION if split and evaluation.scores.covariance is None else 1
    names = list(dict.fromkeys(name for input_ in permuter.inputs.values() for name in input_.names))
    values, margins = np.zeros((2, len(names)))
    for index, name in enumerate(names):
        repeats = []
        for assignment, fits in zip(folds.repeats, fold_fits, strict=True):
            fold_ids, predict = assignment.assign(rows), partial(predict_permuted, name)
            blocks = {fold: block for fold in fits if len(block := rows.take(fold_ids == fold))}
            permuted_fits = {fold: predict(fits[fold], block) for fold, block in blocks.items()}
            repeats.append(HeldOutPredictions(assignment, [combine_fold_fits(assignment, permuted_fits)]))
        distribution = score_predictions(CrossValidation([variants], folds, repeats, [])).distribution
        variance = max(
            contrast @ part.covariance @ contrast for part in (distribution, distribution.by_row) if part
        )
        t = compute_t_quantile(run.ranking.level, distribution.degrees_of_freedom)
        values[index] = np.mean(distribution.errors[1:] - distribution.errors[0])
        margins[index] = t * inflation * np.sqrt(np.maximum(variance, 0))
    order, factor = np.argsort(-values, kind="stable"), abs(dataset.schema.scale.slope)
    bounds = np.column_stack([values - margins, values + margins])
    return Importance(
        candidate.label, [names[i] for i in order], factor * values[order], factor * bounds[order]
    )


def _fit_folds(group: CandidateGroup, folds: FoldAssignment) -> dict[int, Fit]:
    return {
        fold: fit_or_fail(group.model, group.dataset.select_training_rows(folds, fold))
        for fold in folds.test_folds
    }
