"""Test common misuse of weights, exposure, groups, test sets and extra splits."""

import numpy as np
import polars as pl
import pytest
from contract import simulate_table

import heldout as ho

TABLE = simulate_table(200)


@pytest.mark.parametrize("to_frame", [lambda table: table, pl.from_pandas])
@pytest.mark.parametrize("role", ["weights", "exposure", "groups", "cv"])
def test_role_series_is_equivalent_to_column_name(to_frame, role):
    table = to_frame(TABLE[["claims", "x", "day"]].assign(day=TABLE.day + 1))
    by_name = {role: "column:day" if role == "cv" else "day"}
    actual, expected = (
        ho.compare("claims ~ .", table, **options).best for options in ({role: table["day"]}, by_name)
    )
    assert actual.coefficients == expected.coefficients
    assert actual.test_error == expected.test_error


@pytest.mark.parametrize("convert", [lambda unit: unit, lambda unit: unit.astype(str), lambda unit: unit / 4])
def test_groups_give_same_folds_as_series_or_array(convert):
    table = TABLE.assign(unit=convert(TABLE.unit))
    fold_errors = [
        ho.compare("y ~ x", table, groups=groups).best.fold_errors
        for groups in (table.unit, table.unit.to_numpy())
    ]
    assert fold_errors[0] == fold_errors[1]


def test_modified_series_is_not_resolved_to_column():
    actual = ho.compare("y ~ x", TABLE, weights=TABLE.w**2).best.test_error
    assert actual == ho.compare("y ~ x", TABLE, weights=TABLE.w.to_numpy() ** 2).best.test_error


@pytest.mark.parametrize("exposure", ["years", TABLE.years])
@pytest.mark.parametrize(
    "model", ["I(cost / years) ~ x", "log(cost / years) ~ x", "cost ~ x + offset(log(years))"]
)
def test_compare_rejects_double_counted_exposure(model, exposure):
    with pytest.raises(ho.InputError, match="count twice"):
        ho.compare(model, TABLE, family="gamma", exposure=exposure)


def test_same_column_as_weights_and_exposure_adds_note():
    assert "count by its square" in ho.compare("cost ~ x", TABLE, weights="years", exposure="years").notes[0]


def test_predict_rejects_unused_or_invalid_exposure():
    with pytest.raises(ho.InputError, match="fitted without an exposure"):
        ho.compare("claims ~ x + offset(log(years))", TABLE, family="poisson").best.predict(
            TABLE, exposure=10
        )
    best = ho.compare("claims ~ x", TABLE, family="poisson", exposure="years").best
    np.testing.assert_allclose(best.predict(TABLE[:2], exposure=3), 3 * best.predict(TABLE[:2], "rate"))
    for exposure in (["a", "b"], [1, 2, 3], -1, "region", [[1], [2, 3]], np.ones((2, 2))):
        with pytest.raises(ho.InputError, match="exposure"):
            best.predict(TABLE[:2], exposure=exposure)


@pytest.mark.parametrize("column", ["x", "region"])
def test_missing_values_reach_only_models_that_accept_them(column):
    incomplete = TABLE.assign(**{column: TABLE[column].mask(TABLE.index == 0)})
    with pytest.raises(ho.InputError, match=f"cannot take missing values.*{column}"):
        ho.compare("y ~ x + region", TABLE, test=incomplete, missing="keep")
    models = ["tree(depth=2): log(cost) ~ x + region", "cost ~ x + region", "knn(k=3): cost ~ x + region"]
    assert ho.compare(models[0], TABLE, test=incomplete, missing="keep").best.rows_scored == len(TABLE)
    predictions = [
        candidate.predict(incomplete)[0] for candidate in ho.compare(models, TABLE, missing="keep").candidates
    ]
    assert np.isnan(predictions).tolist() == [False, True, True]


def test_duplicate_or_rescaled_test_set_adds_note():
    def get_notes(test):
        return " ".join(ho.compare("y ~ x + region", TABLE, test=test).notes)

    assert "seems to be the training data" in get_notes(TABLE[::-1])
    assert "x is about" in get_notes(TABLE.assign(x=100 * TABLE.x))
    assert not get_notes(simulate_table(50, seed=1))


def test_extra_split_side_effects_add_notes():
    assert "The dot leaves out day" in ho.compare("y ~ .", TABLE[["y", "x", "day"]], also="time:day").notes[0]
    assert not ho.compare("y ~ x", TABLE, also="time:day").notes
    result = ho.compare("y ~ poly(day, 12)", TABLE, also="time:day")
    assert result.best.also == {"time:day": None}
    assert any(note.startswith("Under time:day, there is no test error") for note in result.notes)


def test_error_mentions_missing_values_when_most_rows_are_dropped():
    with pytest.raises(ho.InputError, match=r"197 rows were left out .* z is missing\. 10 folds need"):
        ho.compare("y ~ x + z", TABLE.assign(z=TABLE.z[:3]))


def test_difference_noise_estimator_rejects_offset():
    with pytest.raises(ho.InputError, match="count an offset as noise"):
        ho.decompose("y ~ x + offset(z)", TABLE, noise_sd="differences")
