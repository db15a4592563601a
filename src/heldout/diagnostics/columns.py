"""Choose the columns by which actual is compared with expected, and bin each in the data's own units."""

from typing import NamedTuple

import numpy as np

from heldout.data.dataset import Dataset
from heldout.diagnostics.binning import Binning, LevelBinning, RangeBinning
from heldout.diagnostics.run import ComparisonRun, cache_diagnostic, sample_rows
from heldout.formula.parser import Name
from heldout.models.kinds.fixed import FixedPredictions
from heldout.numerics import Array

_EDGE_SAMPLE_SIZE = 20_000


class BinnedColumns(NamedTuple):
    dataset: Dataset  # the scored rows, with the columns that no model reads
    binnings: list[Binning]
    predictor_names: set[str]  # the binnings' labels that some candidate uses
    best_names: set[str]  # those that the best uses
    unread_names: list[str]  # columns that no candidate uses, and that could not be read


@cache_diagnostic
def bin_columns(run: ComparisonRun) -> BinnedColumns:
    """Bin every column but the response and the roles. A predictor such as log(x) is binned by x, if available."""
    prepared = run.test_data
    if len(prepared.dataset.schema.classes) > 2:
        return BinnedColumns(run.evaluation.dataset, [], set(), set(), [])
    role_inputs = (
        input_ for key, input_ in prepared.encoder.column_spec.inputs.items() if key.startswith("#")
    )
    offsets = (offset for group in run.setup.candidate_groups for offset in group.dataset.formula.offsets)
    fitted_groups = (
        group for group in run.setup.candidate_groups if not isinstance(group.model, FixedPredictions)
    )
    fitted_keys = {key for group in fitted_groups for key in group.dataset.formula.inputs}
    predictors = {key: predictor for key, predictor in run.predictors.items() if key in fitted_keys}
    used_names = {name for predictor in predictors.values() for name in predictor.names}
    role_names = {
        name for input_ in (*role_inputs, *offsets, *run.predictors.values()) for name in input_.names
    } - used_names
    names = [name for name in prepared.source_columns.names if name not in role_names]
    dataset, keys = prepared.source_columns.attach(run.evaluation.dataset, prepared.encoder, names)
    unread_names = [name for name in names if name not in keys and name not in used_names]
    ((best_index, _),) = run.get_fit_indices(run.leaders[:1])
    best_inputs = [
        variable.input for variable in run.evaluation.candidate_groups[best_index].dataset.formula.variables
    ]
    best_names = {name for input_ in best_inputs for name in (input_.label, *input_.names)}
    for key, predictor in predictors.items():
        is_plain = isinstance(predictor.expression, Name) and not predictor.breaks
        if is_plain or not keys.keys() >= set(predictor.names):
            keys[predictor.label] = key
            used_names.add(predictor.label)
    schema, sample, row_count = dataset.schema, sample_rows(dataset, _EDGE_SAMPLE_SIZE), dataset.row_count
    binnings: list[Binning] = [
        LevelBinning(key, name, schema.levels[key])
        if key in schema.levels
        else RangeBinning.from_sample(key, name, sample[key], row_count, is_date=key in schema.date_keys)
        for name, key in keys.items()
        if name in used_names
        or key in schema.date_keys
        or not _is_identifier(sample[key], schema.levels.get(key), row_count)
    ]
    return BinnedColumns(dataset, binnings, used_names, best_names, unread_names)


def _is_identifier(sample: Array, levels: tuple[str, ...] | None, row_count: int) -> bool:
    """Return whether most rows have their own label, or all have their own integer from a dense range."""
    if levels is not None:
        return 2 * len(levels) > row_count
    return len(np.unique(sample)) == len(sample) and not (sample % 1).any() and np.ptp(sample) < 2 * row_count
