"""Tests that a non-streamable table is loaded if it fits in memory, and otherwise rejected with the reason."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from policy_data import assert_results_equal, force_streaming, is_streamed, simulate_policies, write_table

import heldout as ho
from heldout.io.options import ReadOptions
from heldout.io.partitioned import base

POLICIES = simulate_policies()
MODEL = "cost ~ x + region"
TEXT = POLICIES.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines(keepends=True)


def make_csv_with_line(line):
    return "".join([HEADER, *LINES[:700], line, *LINES[700:]])


def make_csv_with_columns(**columns):
    return POLICIES.assign(**columns).to_csv(index=False)


IS_LATE_ROW = POLICIES.index >= 600
IRREGULAR_CSVS = {
    "a total": (TEXT + "Total,,,1.5,east,,,99,,,\n", "may be a total"),
    "an empty line": (make_csv_with_line("\n"), "empty lines"),
    "an empty row": (make_csv_with_line("," * 10 + "\n"), "empty rows"),
    "two headers": (make_csv_with_line(HEADER), "names come again"),
    "a padded header": (make_csv_with_line(HEADER.replace(",", " , ").upper()), "names come again"),
    "a short row": (make_csv_with_line("1,2020-01-01,30\n"), "Expected 11 columns"),
    "a cell of two lines": (make_csv_with_line(LINES[0].rsplit(",", 1)[0] + ',"a\nb"\n'), "run over several"),
    "NA as a label": (
        make_csv_with_columns(region=np.where(IS_LATE_ROW, "NA", POLICIES.region)),
        "what 'NA' means",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", IRREGULAR_CSVS)
def test_irregular_csv_is_loaded_or_rejected(monkeypatch, tmp_path, case):
    text, reason = IRREGULAR_CSVS[case]
    (path := tmp_path / "policies.csv").write_text(text)
    expected = ho.compare(MODEL, path)
    force_streaming(monkeypatch)
    monkeypatch.setattr("heldout.io.partitioned.text._PROBE_BYTES", 5000)
    actual = ho.compare(MODEL, path)
    assert not is_streamed(actual)
    assert_results_equal(actual, expected)
    monkeypatch.setattr(base, "get_available_memory", lambda: 1000)
    with pytest.raises(ho.InputError, match=f"{reason}.*GB is free"):
        ho.compare(MODEL, path)


@pytest.mark.parametrize(
    ("text", "read_kwargs"),
    [
        (POLICIES.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"), {}),
        ("\ufeff" + POLICIES.to_csv(index=False, na_rep="n/a", quoting=1).rstrip(), {}),
        (POLICIES.to_csv(sep="\t", na_rep="-200"), {"na": -200}),
        (IRREGULAR_CSVS["NA as a label"][0], {"factors": "Region"}),
    ],
    ids=["continental", "quoted", "row names", "factors"],
)
def test_regular_csv_is_streamed(monkeypatch, tmp_path, text, read_kwargs):
    (path := tmp_path / "policies.csv").write_bytes(text.encode())
    expected = ho.compare(MODEL, path, read=ReadOptions(**read_kwargs))
    force_streaming(monkeypatch)
    actual = ho.compare(MODEL, path, read=ReadOptions(**read_kwargs))
    assert is_streamed(actual)
    assert_results_equal(actual, expected)


@pytest.mark.parametrize(
    ("column", "early_values", "late_values"),
    [
        ("x", ["1,500", "2,250"], ["1,5", "2,25"]),
        ("x", ["13/01/2020"], ["01/13/2020"]),
        ("region", ["1"], ["a"]),
    ],
)
def test_inconsistent_partition_types_raise(monkeypatch, tmp_path, column, early_values, late_values):
    frame = POLICIES.assign(
        **{column: np.where(IS_LATE_ROW, np.resize(late_values, 1500), np.resize(early_values, 1500))}
    )
    force_streaming(monkeypatch)
    monkeypatch.setattr(base, "get_available_memory", lambda: 1000)
    with pytest.raises(ho.InputError, match=f"In {column}, the parts of the table"):
        ho.compare(MODEL, write_table(frame, tmp_path, "directory", [600]))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("deep = tree(depth=2): cost ~ x", {}, "deep needs every row in memory"),
        (MODEL, {"weights": POLICIES.age.to_numpy()}, "only as columns"),
        (MODEL, {"cv": "loo", "groups": "policy"}, "split or question needs every row"),
    ],
)
def test_non_streamable_comparison_error_gives_reason(monkeypatch, tmp_path, model, options, reason):
    path = write_table(POLICIES, tmp_path, "file")
    expected = ho.compare(model, path, **options)
    force_streaming(monkeypatch)
    assert_results_equal(ho.compare(model, path, **options), expected)
    monkeypatch.setattr(base, "get_available_memory", lambda: 1000)
    with pytest.raises(ho.InputError, match=reason):
        ho.compare(model, path, **options)


@pytest.mark.parametrize("storage", ["directory", "csv"])
@pytest.mark.parametrize(("column", "value"), [("x", np.inf), ("years", -1.0), ("cost", -1.0)])
def test_invalid_value_error_gives_global_row_number(monkeypatch, tmp_path, storage, column, value):
    frame = POLICIES.copy()
    frame.loc[1299, column] = value
    force_streaming(monkeypatch)
    with pytest.raises(ho.InputError, match=f"{column}.* is .* in row 1300"):
        ho.compare("log(cost) ~ x", write_table(frame, tmp_path, storage), weights="years")


@pytest.mark.parametrize(
    "text",
    [
        "Book of policies\n\n" + TEXT,
        "".join([HEADER, ",,(years),(m),,,,,,,\n", *LINES]),
        TEXT + "\n#\n# Source: simulated\n",
    ],
    ids=["title", "units", "footer"],
)
def test_streaming_skips_lines_that_are_not_data(monkeypatch, tmp_path, text):
    (path := tmp_path / "policies.csv").write_text(text)
    expected = ho.compare(MODEL, POLICIES)
    force_streaming(monkeypatch)
    monkeypatch.setattr("heldout.io.partitioned.text._PROBE_BYTES", 5000)
    result = ho.compare(MODEL, path)
    assert is_streamed(result)
    assert result.best.test_error == pytest.approx(expected.best.test_error, rel=1e-9)
    assert "overrides this" in " ".join(result.notes)


@pytest.mark.parametrize("label", ["Total", "Yhteensä"])
def test_streaming_excludes_a_total_in_the_first_row(monkeypatch, tmp_path, label):
    rows = "".join(f"a,{index % 9},{2 * (index % 9)}\n" for index in range(1800))
    (path := tmp_path / "policies.csv").write_text(f"g,x,y\n{label},7200,14400\n{rows}", "utf-8")
    force_streaming(monkeypatch)
    monkeypatch.setattr("heldout.io.partitioned.text._PROBE_BYTES", 2000)
    assert ho.compare("y ~ 1", path).best.coefficients["Intercept"] == pytest.approx(8)


@pytest.mark.parametrize("dtype", ["float64", "float32", "Int64", "str", "category"])
def test_partitions_that_reorder_between_passes_are_refused(dtype):
    import dask.dataframe as dd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.integers(0, 2, 3000), "x": rng.integers(0, 2, 3000)}).astype(dtype)
    stable = dd.from_pandas(frame, npartitions=2)
    assert ho.compare("y ~ x", stable).best.test_error == pytest.approx(
        ho.compare("y ~ x", frame).best.test_error
    )
    with pytest.raises(ho.InputError, match="persist"):
        ho.compare(
            "y ~ x",
            stable.map_partitions(
                lambda partition: partition.iloc[rng.permutation(len(partition))], meta=stable
            ),
        )


def test_file_modified_between_passes_raises(monkeypatch, tmp_path):
    force_streaming(monkeypatch)
    result = ho.compare(MODEL, write_table(POLICIES, tmp_path, "file"))
    write_table(POLICIES[:900], tmp_path, "file")
    with pytest.raises(ho.InputError, match="changed while it was being read"):
        result.predictions()


@pytest.mark.slow
def test_small_file_does_not_import_streaming():
    script = (
        "import sys, heldout; heldout.compare('y ~ x', 'examples/curve.csv');"
        "print([name for name in sys.modules if 'streaming' in name or name in ('dask', 'psutil')])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_ambiguous_batch_does_not_reject_table(monkeypatch, tmp_path):
    days = [f"{1 + row // 60:02}/03/2020" for row in range(len(POLICIES))]
    path = write_table(POLICIES.assign(day=days), tmp_path, "file")
    expected = ho.compare(MODEL, path, cv="time:day")
    force_streaming(monkeypatch)
    assert_results_equal(ho.compare(MODEL, path, cv="time:day"), expected)
