import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from policy_data import force_streaming
from saved_models import simulate_table

import heldout as ho
from heldout.cli import main
from heldout.io.partitioned import parquet, text

pytestmark = pytest.mark.filterwarnings("ignore:.*never saw", "ignore:.*far from")
FORMULA, POISSON = "claims ~ ns(age, 3) + zone + x", ["--family", "poisson", "--exposure", "years"]
TABLE = simulate_table(1500)[["age", "zone", "x", "years", "claims", "grade"]]
TABLE.insert(0, "policy", [f"{index:06}" for index in range(len(TABLE))])
RENEWALS = TABLE.drop(columns="claims")
RENEWALS.loc[[3, 900, 1400], "zone"] = "new"
RENEWALS.loc[[5, 1200], "x"] = np.nan
RENEWALS.loc[7, "years"] = np.nan
RENEWALS.loc[[20, 1300, 1301], "age"] = [85, 90, 900]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("book.csv", index=False)


@pytest.fixture(params=["loaded", "streamed"])
def is_streamed(request, monkeypatch):
    """Whether reads must go through partitions, which is checked after the test."""
    partitions = []
    if request.param == "streamed":
        force_streaming(monkeypatch)
        monkeypatch.setattr("heldout.data.streaming.sequential.MAX_LOADED_TEXT_BYTES", 1)
        monkeypatch.setattr("heldout.data.streaming.sequential.check_available_memory", pytest.fail)
    for kind in (parquet.ParquetPartition, text.TextPartition):
        monkeypatch.setattr(
            kind,
            "iter_batches",
            lambda *args, read=kind.iter_batches: partitions.append(args[0]) or read(*args),
        )
    yield request.param == "streamed"
    assert (len(partitions) > 1) == (request.param == "streamed")


def fit(*arguments):
    assert main(["fit", *arguments, "--save-model", "model.json"]) == 0
    return ho.load_model("model.json")


def predict(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", "model.json", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_every_row_is_written_in_order_and_counted(suffix, is_streamed, capsys):
    RENEWALS.to_csv("new.csv", index=False)
    RENEWALS.to_parquet("new.parquet", row_group_size=400)
    expected = fit("book.csv", FORMULA, *POISSON).predict(RENEWALS)
    summary = predict(
        capsys,
        f"new.{suffix}",
        "--output",
        f"out.{suffix}",
        "--keep-columns",
        "policy",
        "--keep-columns",
        "zone",
    )
    output = (
        pd.read_csv("out.csv", dtype={"policy": str}) if suffix == "csv" else pd.read_parquet("out.parquet")
    )
    assert list(output) == ["policy", "zone", "prediction"]
    assert output[["policy", "zone"]].values.tolist() == RENEWALS[["policy", "zone"]].values.tolist()
    np.testing.assert_allclose(output.prediction, expected, rtol=1e-12)
    assert (summary["rows"], summary["rows_predicted"]) == (1500, 1497)
    notes = " ".join(summary["notes"])
    assert all(part in notes for part in ("empty in 3 rows", "x is missing in 2", "years is missing in 1"))
    assert "zone has a new level, which the model never saw, in 3 rows (new)" in notes
    assert "age is outside the training range, 18 to 79, in 3 rows" in notes and "far outside in 1:" in notes


def test_ambiguous_cells_follow_the_training_file(is_streamed, capsys):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(6000) % 300, "D")
    training = pd.DataFrame({"start": days, "value": np.arange(6000) % 7 / 4, "y": np.arange(6000) % 11})
    training.to_csv("training.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    model = fit("training.csv", "y ~ start + value")
    with Path("new.tsv").open("w") as file:
        file.write("start\tvalue\n" + "02/03/2024\t1,250\n" * 6000)
    predict(capsys, "new.tsv", "--output", "out.parquet")
    expected = model.predict({"start": [pd.Timestamp("2024-03-02")], "value": [1.25]})
    np.testing.assert_array_equal(pd.read_parquet("out.parquet").prediction, expected.repeat(6000))


def test_layout_options_of_the_training_file_drop_no_row(capsys):
    fit("book.csv", "claims ~ age", "--footer", "2", "--factors", "policy")
    assert predict(capsys, "book.csv", "--output", "out.csv")["rows"] == 1500
    TABLE[["age"]].to_csv("ages.csv", index=False)
    assert predict(capsys, "ages.csv", "--output", "out.csv")["rows_predicted"] == 1500


def test_irregular_large_file_is_loaded_instead(monkeypatch, capsys):
    fit("book.csv", FORMULA, *POISSON)
    force_streaming(monkeypatch)
    monkeypatch.setattr("heldout.data.streaming.sequential.MAX_LOADED_TEXT_BYTES", 1)
    monkeypatch.setattr(text, "_PROBE_BYTES", 2000)
    table = RENEWALS.assign(policy=RENEWALS.policy.mask(RENEWALS.index == 1000, "two\nlines"))
    table.to_csv("new.csv", index=False)
    assert predict(capsys, "new.csv", "--output", "out.parquet", "--keep-columns", "policy")["rows"] == 1500
    assert pd.read_parquet("out.parquet").policy.tolist() == table.policy.tolist()


def test_kept_columns_keep_their_cells_and_types(capsys):
    fit("book.csv", "claims ~ 1")
    pd.DataFrame({"id": pd.array([2**62 + 1, None], "Int64"), "code": ["NA", "1e5"]}).to_parquet(
        "new.parquet"
    )
    predict(
        capsys, "new.parquet", "--output", "out.parquet", "--keep-columns", "id", "--keep-columns", "code"
    )
    assert pq.read_table("out.parquet", columns=["id", "code"]).to_pydict() == {
        "id": [2**62 + 1, None],
        "code": ["NA", "1e5"],
    }
    pd.DataFrame({"id": ["007", "010", "A1"], "age": [20, 30, 40]}).to_excel("new.xlsx", index=False)
    predict(capsys, "new.xlsx", "--output", "out.parquet", "--keep-columns", "id")
    assert pd.read_parquet("out.parquet").id.tolist() == ["007", "010", "A1"]


def test_classes_rates_and_a_constant_exposure(capsys):
    model = fit("book.csv", "grade ~ x")
    predict(capsys, "book.csv", "--output", "out.parquet")
    assert pd.read_parquet("out.parquet").prediction.tolist() == model.predict(TABLE).tolist()
    predict(capsys, "book.csv", "--output", "out.parquet", "--kind", "probability")
    assert list(pd.read_parquet("out.parquet")) == [f"prediction [{name}]" for name in ("high", "low", "mid")]
    rates = fit("book.csv", FORMULA, *POISSON).predict(TABLE, "rate")
    predict(capsys, "book.csv", "--output", "out.parquet", "--exposure", "0.5")
    np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, rates / 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (RENEWALS.drop(columns="zone"), [], "no column named zone"),
        (RENEWALS.drop(columns="years"), [], "Totals need each new row's exposure"),
        (RENEWALS, ["--keep-columns", "polcy"], "Did you mean policy?"),
        (RENEWALS, ["--kind", "probability"], "'response' or 'rate'"),
        (RENEWALS.assign(prediction=1), ["--keep-columns", "prediction"], "cannot take prediction"),
        (
            RENEWALS.assign(x=RENEWALS.x.mask(RENEWALS.index == 1233, np.inf)),
            [],
            "x is infinite or beyond 1e150 in row 1234",
        ),
    ],
)
def test_failure_leaves_the_output_as_it_was(table, options, message, monkeypatch, tmp_path, capsys):
    fit("book.csv", FORMULA, *POISSON)
    force_streaming(monkeypatch)
    table.to_parquet("new.parquet", row_group_size=400)
    (output := tmp_path / "out.csv").write_text("earlier")
    assert main(["predict", "model.json", "new.parquet", "--output", "out.csv", *options]) == 2
    assert message in capsys.readouterr().err
    assert output.read_text() == "earlier"


def test_predict_never_overwrites_its_input(capsys):
    fit("book.csv", FORMULA, *POISSON)
    assert main(["predict", "model.json", "book.csv", "--output", "book.csv"]) == 2
    assert "is an input" in capsys.readouterr().err


def test_compare_saves_the_best_and_keeps_columns(is_streamed, monkeypatch):
    monkeypatch.setattr("heldout.api.export._WRITE_BUFFER_CELL_COUNT", 1000)
    table = RENEWALS.assign(claims=TABLE.claims)
    table.to_csv("incomplete.csv", index=False)
    outputs = ["--save-model", "model.json", "--predictions", "out.csv", "--keep-columns", "policy"]
    assert (
        main(["compare", "incomplete.csv", "a = claims ~ 1", "b = claims ~ x + zone", *POISSON, *outputs])
        == 0
    )
    assert ho.load_model("model.json").label == "b"
    output = pd.read_csv("out.csv", dtype={"policy": str})
    assert list(output)[:2] == ["policy", "row"] and output.policy.tolist() == table.policy.tolist()
    assert output.index[output.b.isna()].tolist() == [5, 7, 1200]


def test_compare_keeps_columns_of_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TABLE.to_csv(index=False).encode())))
    assert (
        main(["compare", "-", "claims ~ x", "--predictions", "out.parquet", "--keep-columns", "policy"]) == 0
    )
    assert pd.read_parquet("out.parquet").policy.tolist() == TABLE.policy.tolist()


def test_columns_are_not_kept_from_a_table_that_may_have_changed():
    result = ho.compare("claims ~ x", "book.csv")
    TABLE[::-1].to_csv("book.csv", index=False)
    with pytest.raises(ho.InputError, match="changed"):
        result.write_predictions("out.csv", keep_columns="policy")
    with pytest.raises(ho.InputError, match="needs the data as a file"):
        ho.compare("claims ~ x", TABLE).write_predictions("out.csv", keep_columns="policy")
