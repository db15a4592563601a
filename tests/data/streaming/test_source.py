"""Tests that streamed and in-memory tables give the same results."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from policy_data import assert_results_equal, force_streaming, is_streamed, simulate_policies, write_table

import heldout as ho
from heldout.io.columns.cells import PreEncodedText
from heldout.io.partitioned.parquet import ParquetPartition

POLICIES = simulate_policies()
LINEAR_FORMULAS = [
    "cost ~ x + region + C(band)",
    "cost ~ poly(age, 1..3)",
    "log(cost) ~ ns(x, 3) + cut(age, 4)",
]


@pytest.fixture
def assert_streaming_matches(monkeypatch):
    """Return a function that asserts equal streamed and in-memory comparisons, and returns the streamed one."""

    def compare_both(models, data, tolerance=1e-9, **options):
        expected = ho.compare(models, data, **options)
        force_streaming(monkeypatch, 300)
        actual = ho.compare(models, data, **options)
        assert is_streamed(actual) and not is_streamed(expected)
        assert_results_equal(actual, expected, tolerance)
        return actual

    return compare_both


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["file", "directory", "csv"])
def test_streaming_matches_memory_for_all_formats(assert_streaming_matches, tmp_path, storage):
    assert_streaming_matches(
        LINEAR_FORMULAS, write_table(POLICIES, tmp_path, storage), cv=3, weights="years", seed=3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"cv": "3x2"},
        {"cv": "loo"},
        {"cv": "holdout:0.3"},
        {"cv": "time:day"},
        {"cv": "column:band"},
        {"cv": 4, "groups": "policy"},
        {"cv": "loo", "groups": "policy"},
    ],
    ids=str,
)
def test_streaming_matches_memory_for_all_splits(assert_streaming_matches, tmp_path, options):
    assert_streaming_matches(
        ["cost ~ x + region", "cost ~ ns(age, 3)"], write_table(POLICIES, tmp_path, "file", [800]), **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "options"),
    [
        (["claims ~ x + region", "claims ~ ns(age, 3)"], {"family": "poisson", "exposure": "years"}),
        ("claims ~ x + region", {"family": "poisson", "cv": "loo"}),
        ("cost ~ x + region", {"family": "gamma", "cv": "time:day"}),
        ("lapsed ~ x + region", {"family": "binomial", "positive": 0}),
        ("cover ~ x", {}),
        (["ridge: cost ~ x + age + region", "lasso: cost ~ x + age + region"], {}),
        ("ridge: cost ~ x + age + region", {"cv": "loo"}),
        ("ridge(penalty=30): claims ~ x + region", {"family": "poisson"}),
    ],
    ids=str,
)
def test_streaming_matches_memory_for_all_models(assert_streaming_matches, tmp_path, models, options):
    assert_streaming_matches(
        models, write_table(POLICIES, tmp_path, "file", [800]), 1e-7, **{"cv": 3} | options
    )


def test_streaming_stratifies_classes_and_notes_omitted_auc(assert_streaming_matches, tmp_path):
    actual = assert_streaming_matches(
        "linear: lapsed ~ x", write_table(POLICIES, tmp_path, "directory"), loss="brier"
    )
    assert actual.best.auc is None
    assert any("AUC is left out" in note for note in actual.notes)


def test_streaming_preserves_level_order(assert_streaming_matches, tmp_path):
    order = ["south", "unused", "Centre", "east", "North"]
    frame = POLICIES.assign(region=pd.Categorical(POLICIES.region, order), old=POLICIES.index < 700)
    formula = "cost ~ region + C(band) + C(band / 4):x + old + cut(age, c(0, 9.5, 30, 100)) + I(x > 0)"
    actual = assert_streaming_matches(
        formula.replace("c(0, 9.5, 30, 100)", "breaks=c(0, 9.5, 30, 100)"),
        write_table(frame, tmp_path, "file"),
    )
    names = [name for name in actual.best.coefficients if name.startswith("region")]
    assert names == ["region[T.Centre]", "region[T.east]", "region[T.North]"]


def test_streaming_reads_hive_partitions_with_differing_schemas(assert_streaming_matches, tmp_path):
    for band, partition in POLICIES.groupby("band"):
        (tmp_path / f"band={band}").mkdir()
        partition = partition.drop(columns=["band", "x"] if band == 9 else "band")
        partition = partition.astype({"age": float}) if band == 10 else partition
        partition.to_parquet(tmp_path / f"band={band}" / "data.parquet")
    assert assert_streaming_matches("cost ~ x + age + band", tmp_path).rows_dropped >= 300


def test_streaming_supports_test_set_and_predict(assert_streaming_matches, tmp_path):
    actual = assert_streaming_matches(
        "cost ~ x + region", write_table(POLICIES, tmp_path, "file"), test=simulate_policies(200, 1)
    )
    expected = ho.compare("cost ~ x + region", POLICIES).best.predict(POLICIES[-5:])
    np.testing.assert_allclose(actual.best.predict(POLICIES[-5:]), expected, rtol=1e-9)


@pytest.mark.parametrize("partition_count", [1, 7])
def test_dask_frame_streams_without_cluster(partition_count):
    actual = ho.compare(
        LINEAR_FORMULAS[0], dd.from_pandas(POLICIES, npartitions=partition_count), groups="policy"
    )
    assert is_streamed(actual)
    assert_results_equal(actual, ho.compare(LINEAR_FORMULAS[0], POLICIES, groups="policy"))


def test_dask_frame_allows_empty_partitions():
    frame = dd.from_pandas(POLICIES, npartitions=6)
    filtered_frame = POLICIES[POLICIES.band != 10].reset_index(drop=True)
    assert_results_equal(
        ho.compare(LINEAR_FORMULAS[0], frame[frame.band != 10]),
        ho.compare(LINEAR_FORMULAS[0], filtered_frame),
    )


def test_streaming_reads_only_used_columns(monkeypatch, tmp_path):
    force_streaming(monkeypatch)
    path = write_table(POLICIES.assign(remarks=[[1, 2]] * len(POLICIES)), tmp_path, "file")
    result = ho.compare(["cost ~ age", "cost ~ band"], path)
    source = result._setup.candidate_groups[0].dataset.source
    assert set(source.loader.reader.names) == {"cost", "age", "band"}
    assert {key for key in source.gather().columns if key[0] != "#"} == {"age"}


def _write_parquet_with_nan(frame, path):
    """Write `frame` with NaN stored as a float. pandas would store null, which the footer counts."""
    pq.write_table(pa.table({name: pa.array(frame[name].to_numpy()) for name in frame}), path, 400)
    return path


def test_complete_columns_are_read_only_by_the_passes_that_use_them(
    assert_streaming_matches, monkeypatch, tmp_path
):
    requested_names, iter_batches = [], ParquetPartition.iter_batches
    monkeypatch.setattr(
        ParquetPartition,
        "iter_batches",
        lambda *args: requested_names.append(set(args[1])) or iter_batches(*args),
    )
    assert_streaming_matches("cost ~ x + age + years", write_table(POLICIES, tmp_path, "file", [1500]))
    scan, sample, fit, scores = requested_names[:4]
    assert scan == {"cost", "x"}  # x has nulls, which drop rows
    assert sample == fit == scores == {"cost", "x", "age", "years"}


@pytest.mark.parametrize(
    ("model", "other_values"),
    [
        ("cost ~ age", {}),
        ("cost ~ age", {"cost": np.nan}),
        ("glm(family=gamma): cost ~ age", {"cost": -1.0}),
        ("cost ~ age", {"years": 0.0}),
        ("cost ~ age", {"years": -1.0}),
        ("cost ~ age + log(band)", {"band": 0.0}),
        ("linear: C(lapsed) ~ age", {"lapsed": 2.0}),
    ],
    ids=str,
)
def test_nan_uncounted_by_footer_drops_its_row(assert_streaming_matches, tmp_path, model, other_values):
    frame = POLICIES[["cost", "age", "years", "band", "lapsed"]].astype(float)
    frame.loc[1234, ["age", *other_values]] = [np.nan, *other_values.values()]
    actual = assert_streaming_matches(
        model, _write_parquet_with_nan(frame, tmp_path / "policies.parquet"), 1e-7, weights="years"
    )
    assert any("age" in note and "missing" in note for note in actual.notes)


def test_infinite_value_in_complete_column_raises(monkeypatch, tmp_path):
    path = write_table(
        POLICIES.assign(age=np.where(POLICIES.index == 1299, np.inf, POLICIES.age)), tmp_path, "file"
    )
    force_streaming(monkeypatch)
    with pytest.raises(ho.InputError, match=r"age is infinite.* in row 1300"):
        ho.compare("cost ~ age", path)


def test_bootstrap_function_rejects_dask_frame_exceeding_memory(monkeypatch):
    monkeypatch.setattr("heldout.io.partitioned.base.get_available_memory", lambda: 1000)
    with pytest.raises(ho.InputError, match=r"needs every row.*GB is free"):
        ho.bootstrap(lambda table: table.cost.mean(), dd.from_pandas(POLICIES, npartitions=2))


@pytest.mark.slow
@pytest.mark.parametrize("term", ["text", "C(text)"])
@pytest.mark.parametrize(
    "values",
    [
        ["b", "a ", "a", "A", None, "?", "NA", ""],
        ["1", "2.5", "NA", "30", None],
        ["007", "12", "3"],
        ["$1,200.50", "$3", "n/a"],
        ["2020-01-31", "2021-06-01 12:00", None],
        ["31/01/2020", "01/06/2021", "?"],
        ["31/01/50", "13/06/1979"],
        ["$-", "$3.50", "#WERT!"],
        ["TRUE", "false", None],
    ],
    ids=lambda spellings: spellings[0],
)
def test_dictionary_encoded_text_is_typed_like_plain_text(
    assert_streaming_matches, monkeypatch, tmp_path, values, term
):
    frame, encoded_types, from_arrow = simulate_policies(), [], PreEncodedText.from_arrow
    frame["text"] = np.random.default_rng(0).choice(np.array(values, object), len(frame))
    frame.loc[:200, "text"] = None if None in values else values[0]  # one batch lacks the other values
    monkeypatch.setattr(
        PreEncodedText, "from_arrow", lambda column: encoded_types.append(column.type) or from_arrow(column)
    )
    assert_streaming_matches(f"cost ~ x + {term}", write_table(frame, tmp_path, "file"))
    assert encoded_types
    assert all(map(pa.types.is_dictionary, encoded_types))


@pytest.mark.parametrize("storage", ["file", "directory"])
def test_numeric_categorical_streams_as_factor(assert_streaming_matches, tmp_path, storage):
    frame = POLICIES.assign(band=pd.Categorical(POLICIES.band))
    expected = ho.compare("cost ~ x + band", frame)
    assert_results_equal(
        assert_streaming_matches("cost ~ x + band", write_table(frame, tmp_path, storage)), expected
    )


def test_streaming_reads_parquet_files_without_suffix(assert_streaming_matches, tmp_path):
    directory = write_table(POLICIES, tmp_path, "directory")
    (directory / "part.8.parquet").rename(directory / "000000_0")
    assert_results_equal(assert_streaming_matches("cost ~ x", directory), ho.compare("cost ~ x", POLICIES))
