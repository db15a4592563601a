"""Tests of how often a streamed file is read."""

import gc
import pickle
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass

import pytest
from policy_data import assert_results_equal, force_streaming, simulate_policies, write_table

import heldout as ho
from heldout.data.streaming import column_cache
from heldout.data.streaming.batches import BatchReader
from heldout.io.partitioned.text import TextPartition
from heldout.models.baseline import MeanModel

POLICIES = simulate_policies()


@pytest.fixture
def count_calls(monkeypatch):
    """Return a function that streams a comparison, and counts the calls of a method for the least-read partition."""

    def run_comparison(owner, method_name, partition_index, *arguments, **options):
        counts, method = Counter(), getattr(owner, method_name)

        def record_call(*method_arguments):
            counts[method_arguments[partition_index]] += 1
            return method(*method_arguments)

        with monkeypatch.context() as patch:
            force_streaming(patch, 600)
            patch.setattr("heldout.io.partitioned.text.PARTITION_BYTES", 20_000)
            patch.setattr(owner, method_name, record_call)
            result = ho.compare(*arguments, **options)
        assert len(counts) > 1
        return min(counts.values()), max(counts.values()), result

    return run_comparison


@pytest.fixture
def count_passes(count_calls, tmp_path):
    path = write_table(POLICIES, tmp_path, "csv")
    return lambda models, **options: count_calls(BatchReader, "iter_tables", 1, models, path, **options)[0]


def test_least_squares_models_share_three_passes(count_passes):
    assert count_passes(["cost ~ x", "cost ~ x + region", "cost ~ age + C(band)", "cost ~ x * age"]) == 3


def test_splines_and_their_fold_knots_share_passes(count_passes):
    assert count_passes(["cost ~ ns(x, 3) + ns(age, 3) + ns(years, 3)", "cost ~ bs(x, 5)"]) <= 9


def test_glms_take_the_passes_of_the_slowest(count_passes):
    formulas = ["claims ~ x + age", "claims ~ x * age", "claims ~ x + age + C(band)"]
    slowest = max(count_passes(formula, family="poisson") for formula in formulas)
    assert count_passes(formulas, family="poisson") == slowest


@dataclass(frozen=True)
class FailingModel(MeanModel):
    def shortcut(self, dataset, folds):
        return dataset.reduce(lambda block: 1 // 0)


def test_error_in_shared_pass_fails_only_its_model(monkeypatch, tmp_path):
    force_streaming(monkeypatch, 600)
    path = write_table(POLICIES, tmp_path, "file")
    result = ho.compare({"failing": FailingModel("cost ~ x"), "line": "cost ~ x"}, path)
    assert result["failing"].status == "failed"
    assert result["line"].test_error == pytest.approx(ho.compare("cost ~ x", path).best.test_error)


def test_interrupted_pass_releases_threads(monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    force_streaming(monkeypatch, 600)
    monkeypatch.setattr("heldout.data.streaming.source.StreamedSource.compute_reductions", interrupt)
    existing_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        ho.compare(["cost ~ ns(x, 3) + ns(age, 3)", "cost ~ x"], write_table(POLICIES, tmp_path, "file"))
    for thread in set(threading.enumerate()) - existing_threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("has_free_space", [True, False])
def test_csv_is_parsed_once_if_there_is_space(count_calls, monkeypatch, tmp_path, has_free_space):
    monkeypatch.setattr(column_cache, "MIN_FREE_BYTES", 0 if has_free_space else float("inf"))
    arguments = (
        ["cost ~ band + region", "cost ~ C(band) + ns(age, 3)"],
        write_table(POLICIES, tmp_path, "csv"),
    )
    _, parse_count, result = count_calls(TextPartition, "iter_batches", 0, *arguments, groups="policy")
    assert (parse_count == 1) == has_free_space
    assert_results_equal(result, ho.compare(*arguments, groups="policy"))


def test_temporary_file_closes_with_the_result(monkeypatch, tmp_path):
    files, create_file = [], tempfile.TemporaryFile

    def record_file(**options):
        files.append(create_file(**options))
        return files[-1]

    force_streaming(monkeypatch, 600)
    monkeypatch.setattr(column_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", record_file)
    result = ho.compare("cost ~ x", write_table(POLICIES, tmp_path, "csv"))
    assert not pickle.loads(pickle.dumps(result._setup.dataset.source.loader.reader.cache)).batches
    assert [file.closed for file in files] == [False]
    del result
    gc.collect()
    assert files[0].closed
