"""Inputs that must be refused, converted or noted under default settings. The data are simulated."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

import heldout as ho
from heldout.models.base import Model

FREQUENCY = {"family": "poisson", "exposure": "years"}


@pytest.fixture
def policies():
    rng = np.random.default_rng(0)
    age, years = rng.uniform(18, 80, 300), rng.uniform(0.1, 1, 300)
    rate = np.exp(2 - age / 40)
    table = pd.DataFrame({"age": age, "years": years, "rate": rate, "tariff": rate * years})
    return table.assign(
        log_tariff=np.log(table.tariff),
        claims=rng.poisson(table.tariff),
        urban=rng.random(300) < 0.5,
        region=rng.choice(["north", "south"], 300),
        start=pd.date_range("2020-01-01", periods=300),
        policy=np.arange(300) % 50,
    )


@pytest.mark.parametrize(
    ("terms", "corrected", "family"),
    [
        ("age + offset(log(years))", "age", "poisson"),
        ("offset(log(years))", "1", "poisson"),
        ("0 + offset(log(tariff))", "0 + offset(log(tariff / years))", "poisson"),
        ("age + offset(log_tariff)", "age + offset(log_tariff - log(years))", "poisson"),
        ("offset(log(years)) + offset(log(rate))", "offset(log(rate))", "poisson"),
        ("age + offset(tariff)", "age + offset(tariff / years)", "gaussian"),
    ],
)
def test_offset_with_the_exposure_is_refused_with_a_formula_that_works(policies, terms, corrected, family):
    with pytest.raises(ho.InputError, match="twice") as error:
        ho.compare(f"claims ~ {terms}", policies, family=family, exposure="years")
    assert str(error.value).endswith(f": claims ~ {corrected}")
    assert ho.compare(f"claims ~ {corrected}", policies, family=family, exposure="years").best


def test_offset_is_checked_against_an_exposure_array(policies):
    with pytest.raises(ho.InputError, match="twice"):
        ho.compare(
            "claims ~ offset(log_tariff)", policies, family="poisson", exposure=policies.years.to_numpy()
        )


def test_constant_exposure_refuses_only_an_explicit_factor(policies):
    table = policies.assign(years=0.5)
    with pytest.raises(ho.InputError, match="twice"):
        ho.compare("claims ~ offset(log(rate * years))", table, **FREQUENCY)
    assert ho.compare("claims ~ offset(log(rate))", table, **FREQUENCY).best


def test_family_and_link_names_ignore_case(policies):
    models = [ho.GLM("claims ~ age", "POISSON", "Log"), ho.GLM("claims ~ age", "poisson")]
    result = ho.compare(models, policies)
    assert result.family == "poisson"
    assert result.candidates[0].test_error == result.candidates[1].test_error


@pytest.mark.parametrize("dtype", [int, float, str])
def test_test_set_may_not_share_groups(policies, dtype):
    training, test = policies[policies.policy < 30], policies.astype({"policy": dtype})
    with pytest.raises(ho.InputError, match=r"policy has 2 groups .*\(28 and 29\)"):
        ho.compare("claims ~ age", training, test=test[policies.policy >= 28], groups="policy")
    assert ho.compare("claims ~ age", training, test=test[policies.policy >= 30], groups="policy").best


@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.parametrize("cv", ["time:start", TimeSeriesSplit(4)])
def test_groups_may_recur_under_a_time_split(policies, cv):
    expected = ho.compare("claims ~ age", policies, cv=cv).best.test_error
    assert ho.compare("claims ~ age", policies, cv=cv, groups="policy").best.test_error == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("training_dtype", "new_dtype"), [(bool, int), (bool, float), (int, bool)])
@pytest.mark.parametrize("terms", ["urban", "C(urban)", "I(urban * age)"])
def test_booleans_and_bits_are_interchangeable(policies, terms, training_dtype, new_dtype):
    training, new_rows = (policies.astype({"urban": dtype}) for dtype in (training_dtype, new_dtype))
    best = ho.compare(f"claims ~ {terms}", training, test=new_rows).best
    assert best.test_error == pytest.approx(best.train_error)
    assert best.predict(new_rows) == pytest.approx(best.predict(training))


@pytest.mark.parametrize(
    ("terms", "column", "value"),
    [
        ("start", "start", 43901),
        ("I(start / 365)", "start", 43901),
        ("age", "age", pd.Timestamp("2020-01-01")),
        ("age", "age", "old"),
        ("urban", "urban", 2),
        ("region", "region", 1),
    ],
)
def test_column_of_another_type_is_refused(policies, terms, column, value):
    new_rows = policies.assign(**{column: value})
    with pytest.raises(ho.InputError, match=f"{column} holds"):
        ho.compare(f"claims ~ {terms}", policies).best.predict(new_rows)
    with pytest.raises(ho.InputError, match=f"test set: {column} holds"):
        ho.compare(f"claims ~ {terms}", policies, test=new_rows)


@dataclass(frozen=True)
class Delegating(Model):
    """Calls its models without `settle`, and reports the last one."""

    models: tuple = ()
    uses_shortcut: bool = True

    def fit(self, data):
        return self.models[-1].fit(data)

    def shortcut(self, dataset, folds):
        return [model.shortcut(dataset, folds) for model in self.models][-1] if self.uses_shortcut else None


@pytest.mark.parametrize("uses_shortcut", [False, True])
@pytest.mark.parametrize(
    "models",
    [
        (ho.Ridge("claims ~ age", penalty=(2.0,), family="poisson"),),
        (ho.Ridge("claims ~ age", penalty=2, family="gaussian"),),
        (ho.GLM("claims ~ age", link="sqrt"), ho.GLM("claims ~ age")),
    ],
)
def test_model_called_from_another_gives_its_own_result(policies, models, uses_shortcut):
    delegating = Delegating("claims ~ age", models, uses_shortcut)
    actual, expected = ho.compare([delegating, models[-1]], policies, family="poisson").candidates
    assert actual.test_error == pytest.approx(expected.test_error)


def test_ridge_with_a_link_is_decomposed_by_simulation(policies):
    model = ho.Ridge("claims ~ age", penalty=[0, 1], link="log")
    result = ho.decompose(model, policies.assign(claims=policies.rate), truth="rate", noise_sd=0.1, refits=50)
    assert {candidate.route for candidate in result.candidates} == {"simulated"}
    assert result.best.variance == pytest.approx(0.1**2 * 2 / 300, rel=0.4)


@pytest.mark.parametrize("base", ["(30, 60]", "(30,60]"])
def test_relevel_sets_the_base_bin(policies, base):
    best = ho.compare(f'claims ~ relevel(cut(age, c(0, 30, 60, Inf)), ref="{base}")', policies).best
    assert best.coefficients["Intercept"] == pytest.approx(
        policies.claims[policies.age.between(30, 60)].mean()
    )
    with pytest.raises(ho.InputError, match="Give the breaks"):
        ho.compare(f'claims ~ relevel(cut(age, 3), ref="{base}")', policies)


def test_errors_and_warnings_escape_control_codes(policies):
    new_rows = {"age": ["\x1b[2Jold"], "region": ["\x1b[2Jeast"]}
    with pytest.raises(ho.InputError, match=r"\\x1b\[2Jold"):
        ho.compare("claims ~ age", policies).best.predict(new_rows)
    with pytest.warns(UserWarning, match=r"\\x1b\[2Jeast"):
        ho.compare("claims ~ region", policies).best.predict(new_rows)


@pytest.mark.parametrize(
    ("phrase", "model", "options", "expected"),
    [
        ("without a family", "claims ~ age", {"exposure": "years"}, True),
        ("without a family", "claims ~ age", FREQUENCY, False),
        ("only 0 and 1", "pmin(claims, 1) ~ age", {}, True),
        ("only 0 and 1", "pmin(claims, 1) ~ age", {"family": "binomial"}, False),
        ("only 0 and 1", "pmin(claims, 2) ~ age", {}, False),
        ("end of its path", ho.Boosting("rate ~ age", trees=[1, 3]), {}, True),
        ("end of its path", ho.Boosting("claims ~ age", trees=[2, 20], learning_rate=1), {}, False),
        ("end of its path", ho.Forest("rate ~ age", trees=[1, 3]), {}, False),
    ],
)
def test_note_appears_only_when_it_applies(policies, phrase, model, options, expected):
    assert any(phrase in note for note in ho.compare(model, policies, cv=2, **options).notes) == expected


def test_rows_far_outside_the_training_range_are_reported(policies):
    best, new_rows = ho.compare("claims ~ age", policies).best, {"age": [40, 90, 500], "claims": [1, 1, 1000]}
    with pytest.warns(UserWarning, match="age is about 500 in row 3,"):
        best.predict(new_rows)
    with warnings.catch_warnings(action="error"):
        best.predict({"age": [0, 100]})
    (note,) = ho.compare("claims ~ age", policies, test=new_rows).notes
    assert "age is about 500 in row 3," in note
