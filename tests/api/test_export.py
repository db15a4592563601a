import numpy as np
import pandas as pd
import pytest
from policy_data import force_streaming, simulate_policies, write_table

import heldout as ho

POLICIES = simulate_policies()


def export_and_read(result, path):
    result.write_predictions(path)
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",", engine="pyarrow")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_export_writes_one_row_per_input_row(monkeypatch, tmp_path, name):
    frame = POLICIES.assign(
        cost=POLICIES.cost.round(2), x=POLICIES.x.mask((POLICIES.index < 2) | (POLICIES.index > 1496))
    )
    monkeypatch.setattr("heldout.api.export._WRITE_BUFFER_CELL_COUNT", 1000)
    force_streaming(monkeypatch)
    path = write_table(frame, tmp_path, "file")
    result = ho.compare({"a": "cost ~ x", "fold": "cost ~ age"}, path, exposure="years", cv=4)
    exported, used_mask = export_and_read(result, tmp_path / name), frame.x.notna() & (frame.years > 0)
    assert list(exported) == ["row", "actual", "fold", "a", "fold_"]
    assert exported.row.tolist() == list(range(1, 1501))
    np.testing.assert_array_equal(exported.actual, frame.cost.where(used_mask))
    np.testing.assert_array_equal(exported[["a", "fold_"]], result.predictions())
    losses = ((exported.actual - exported.a) ** 2 / frame.years).groupby(exported.fold).sum()
    np.testing.assert_allclose(losses / frame.years.groupby(exported.fold).sum(), result["a"].fold_errors)


@pytest.mark.parametrize(
    ("options", "fold_columns"),
    [({"cv": "loo"}, []), ({"test": POLICIES[:50]}, []), ({"cv": "3x2"}, ["fold 1", "fold 2"])],
)
def test_export_writes_fold_columns_only_when_defined(tmp_path, options, fold_columns):
    exported = export_and_read(ho.compare({"a": "cost ~ age"}, POLICIES, **options), tmp_path / "out.csv")
    assert list(exported) == ["row", "actual", *fold_columns, "a"]
    assert len(exported) == len(options.get("test", POLICIES))


def test_export_omits_fold_of_train_only_rows_and_keeps_fold_names(tmp_path):
    exported = export_and_read(ho.compare({"a": "cost ~ age"}, POLICIES, cv="time:day"), tmp_path / "out.csv")
    assert exported.fold.isna().equals(exported.a.isna()) and set(exported.fold.dropna()) == {1, 2, 3, 4, 5}
    exported = export_and_read(ho.compare("cost ~ age", POLICIES, cv="column:region"), tmp_path / "out.csv")
    assert exported.fold.tolist() == POLICIES.region.tolist()


@pytest.mark.parametrize(("y", "classes"), [("lapsed", [1]), ("cover", ["basic", "full", "part"])])
def test_export_includes_class_probabilities(tmp_path, y, classes):
    result = ho.compare({"a": f"{y} ~ age"}, POLICIES, loss="brier")
    exported = export_and_read(result, tmp_path / "out.parquet")
    assert exported.actual.tolist() == POLICIES[y].tolist()
    assert exported.a.tolist() == result.predictions().a.tolist()
    np.testing.assert_array_equal(
        exported[[f"a [{class_name}]" for class_name in classes]], result.predictions("probability")
    )


def test_export_escapes_spreadsheet_formulas(tmp_path):
    frame = POLICIES.assign(y=np.where(POLICIES.lapsed, "=1+1", "no"))
    exported = export_and_read(ho.compare({"=A1": "y ~ age"}, frame), tmp_path / "out.csv")
    assert "'=A1" in exported and set(exported.actual) == {"'=1+1", "no"}


@pytest.mark.parametrize(("name", "message"), [("policies.csv", "is an input"), ("out.xlsx", "the format")])
def test_export_never_overwrites_input(tmp_path, name, message):
    path = write_table(POLICIES, tmp_path, "csv")
    original_bytes = path.read_bytes()
    with pytest.raises(ho.InputError, match=message):
        ho.compare("cost ~ age", path).write_predictions(tmp_path / name)
    assert path.read_bytes() == original_bytes and list(tmp_path.iterdir()) == [path]
