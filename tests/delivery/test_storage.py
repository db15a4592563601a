import json
import pickle

import numpy as np
import pandas as pd
import pytest
from saved_models import KINDS, POISSON, VERSION_1, predict_numbers, simulate_new_rows, simulate_table
from sklearn.linear_model import Ridge

import heldout as ho

pytestmark = pytest.mark.filterwarnings("ignore:.*never saw", "ignore:.*far from")
TABLE, NEW_ROWS = simulate_table(), simulate_new_rows(200)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def round_trip(model, path):
    ho.save_model(model, path)
    return ho.load_model(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_loaded_model_predicts_bit_for_bit(name, path):
    model = ho.fit_model(KINDS[name][0], TABLE, **KINDS[name][1])
    loaded = round_trip(model, path)
    np.testing.assert_array_equal(predict_numbers(loaded, NEW_ROWS), predict_numbers(model, NEW_ROWS))
    np.testing.assert_array_equal(loaded.predict(NEW_ROWS), model.predict(NEW_ROWS))
    assert str(loaded) == str(model)
    assert json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)["format_version"] == 1


@pytest.mark.parametrize("name", sorted({*KINDS, *(path.stem for path in VERSION_1.glob("*.json"))}))
def test_version_1_file_still_predicts_the_same(name):
    expected = dict(map(json.loads, (VERSION_1 / "expected.jsonl").read_text().splitlines()))
    assert name in expected, "Run tests/saved_models.py to save the new kind."
    model = ho.load_model(VERSION_1 / f"{name}.json")
    np.testing.assert_allclose(predict_numbers(model, VERSION_1 / "new_rows.csv"), expected[name], rtol=1e-12)
    assert model.label in str(model).replace("\n  ", " ")


def test_loaded_winner_equals_the_candidate(path):
    best = ho.compare("claims ~ poly(x, 1..3) + zone", TABLE, cv=2, **POISSON).best
    np.testing.assert_array_equal(
        round_trip(best.fitted_model, path).predict(NEW_ROWS), best.predict(NEW_ROWS)
    )


def test_names_and_labels_may_hold_any_quote(path):
    table = pd.DataFrame({"a`b": TABLE.x, 'size in "': TABLE.zone.replace("a", '5" é'), "y": TABLE.y})
    model = ho.fit_model("""y ~ . + I(`size in "` == '5" é')""", table)
    np.testing.assert_array_equal(round_trip(model, path).predict(table), model.predict(table))


@pytest.mark.parametrize("model", [ho.KNN("y ~ x", k=3), ho.Estimator(Ridge(), "y ~ x")], ids=str)
def test_kinds_without_a_stored_form_are_refused(model, path):
    with pytest.raises(ho.InputError, match=r"cannot be saved as JSON.*Pickle"):
        ho.save_model(ho.fit_model(model, TABLE), path)
    assert not path.exists()


def test_a_candidate_is_not_a_fitted_model(path):
    with pytest.raises(ho.InputError, match=r"not a Candidate.*fitted_model"):
        ho.save_model(ho.compare("y ~ x", TABLE).best, path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (
            lambda text: text.replace(b'"format_version":1', b'"format_version":2,"new":0'),
            "version 2.*Upgrade",
        ),
        (lambda text: text.replace(b'"format_version":1,', b""), "damaged.*format_version"),
        (lambda text: text.replace(b'"log"', b'"eval"', 1), "is damaged.*eval"),
        (lambda text: text.replace(b'["a","b","c"]', b'["a","b"]'), "is damaged.*shape"),
        (lambda text: b'{"format":"heldout-model","a":' + b"[" * 100_000, "is damaged"),
        (lambda text: b"", "not a saved model"),
        (lambda text: b'{"rows": 3}', "not a saved model"),
        (lambda text: pickle.dumps({"a": 1}), "not a saved model"),
    ],
)
def test_unusable_file_gets_a_message_naming_the_cause(change, message, path):
    ho.save_model(ho.fit_model("claims ~ log(age) + zone", TABLE, **POISSON), path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ho.InputError, match=message):
        ho.load_model(path)


def test_missing_and_oversized_files_are_refused(monkeypatch, path):
    with pytest.raises(ho.InputError, match="Cannot read"):
        ho.load_model(path)
    ho.save_model(model := ho.fit_model("y ~ x", TABLE), path)
    content = path.read_bytes()
    monkeypatch.setattr("heldout.delivery.storage.MAX_FILE_BYTES", 100)
    with pytest.raises(ho.InputError, match="too large"):
        ho.load_model(path)
    with pytest.raises(ho.InputError, match="would take"):
        ho.save_model(model, path)
    assert path.read_bytes() == content


def iter_slots(value):
    """Yield every (container, key) of a JSON value."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from iter_slots(value[key])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "splines",
        "poisson",
        "separated",
        "multinomial",
        "tree-missing",
        "forest",
        "boosting-classes",
    ],
)
def test_random_damage_never_raises_another_error(name, path):
    ho.save_model(ho.fit_model(KINDS[name][0], TABLE, **KINDS[name][1]), path)
    text, rng, refused_count = path.read_text("utf-8"), np.random.default_rng(0), 0
    for _ in range(TRIAL_COUNT := 60):
        slots = list(iter_slots(record := json.loads(text)))
        container, key = slots[rng.integers(len(slots))]
        container[key] = [None, -1, 0, 0.5, 10**400, 10**6, "x", [], {}, [[1]], True][rng.integers(11)]
        if rng.uniform() < 0.3:
            del container[key]
        path.write_text(json.dumps(record))
        try:
            assert len(ho.load_model(path).predict(NEW_ROWS[:20])) == 20
        except ho.InputError:
            refused_count += 1
    assert refused_count > TRIAL_COUNT / 3
