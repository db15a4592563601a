"""Validate an external test set against the training table."""

from dataclasses import replace
from typing import Any

from heldout.data.block import EXPOSURE, GROUP, RESPONSE, WEIGHT
from heldout.data.options import DataOptions
from heldout.data.snapshot import snapshot_block
from heldout.data.source_columns import SourceColumns
from heldout.data.validation.column_spec import check_row_count, describe_dropped_rows, get_observed_levels
from heldout.data.validation.extrapolation import check_extrapolation
from heldout.data.validation.prepare import PreparedData
from heldout.data.validation.response import check_response
from heldout.errors import InputError
from heldout.io.columns.column import Column
from heldout.messages import format_count, format_list


def validate_test_set(test: Any, training: PreparedData, options: DataOptions) -> PreparedData:
    """Read `test` with the encoder of `training`."""
    encoder, schema = training.encoder, training.dataset.schema
    column_spec, name = encoder.column_spec, encoder.column_spec.get_label(RESPONSE)
    if any(not isinstance(role, str) for role in options.get_roles().values()):
        raise InputError(
            "With a test set, give weights, exposure and groups as columns that both tables have."
        )
    keys = {key for key in column_spec.inputs if key[0] != "#" or key in (RESPONSE, WEIGHT, EXPOSURE, GROUP)}
    try:
        table = encoder.open_table(test)
        read_result, block = encoder.read(table, keys)
        check_row_count(read_result.row_counts, column_spec, min_rows=1)
        unseen_levels = encoder.find_unseen_levels(read_result)
        if classes := unseen_levels.get(RESPONSE):
            raise InputError(f"{name} has classes that the training data lack: {format_list(classes)}.")
        check_response(block, schema.family, name, log_response=False)
        if groups := read_result.columns.get(GROUP):
            _check_groups_disjoint(training, groups)
            block = replace(block, columns={**block.columns, GROUP: groups.values})
    except InputError as error:
        raise InputError(f"In the test set: {error}") from error
    notes = [*read_result.notes, *describe_dropped_rows(read_result.row_counts, name)]
    notes += [
        f"{column_spec.get_label(key)} has levels that the training data lack ({format_list(levels)}), "
        + ("which are imputed." if key in schema.imputed_keys else "which get the factor's average effect.")
        for key, levels in unseen_levels.items()
    ]
    notes += check_extrapolation(column_spec, training.dataset, block)
    schema = replace(schema, incomplete_keys=column_spec.find_incomplete_keys(read_result))
    block, shared_arrays = snapshot_block(block, read_result.checksums, test)
    return PreparedData(
        replace(training.dataset, schema=schema).with_block(block),
        encoder,
        read_result.row_counts,
        [f"Test set: {note}" for note in notes],
        test.index if hasattr(test, "iloc") else None,
        test,
        shared_arrays,
        SourceColumns.from_table(test, table, column_spec.select_keys(keys).inputs.values()),
    )


def _check_groups_disjoint(training: PreparedData, test_groups: Column) -> None:
    """Refuse a test set that shares a group with the training rows, since it would leak."""
    labels = (
        get_observed_levels(training.groups) if training.groups else training.dataset.schema.levels[GROUP]
    )
    training_labels = set(labels)
    if shared := [label for label in get_observed_levels(test_groups) if label in training_labels]:
        name = training.encoder.column_spec.get_label(GROUP)
        examples = format_list(shared, max_items=3)
        raise InputError(
            f"{name} has {format_count(len(shared), 'group')} that the training data also have ({examples}), "
            "so rows of one group would both train and be scored. Remove them from one table or, to predict "
            "more rows of the same groups, leave groups out."
        )
