"""Sums over partitions of rows: merging, resuming, sharing among folds, and the class statistics that use them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tasks.runtime.executor import Device, InProcessExecutor, StageResources
from tasks.subsets.subset import Split
from tasks.training import sums
from tasks.training.class_statistics import (
    DiscriminantSums,
    append_pca,
    compute_class_means,
    fit_discriminants,
    plan_class_sums,
)
from tasks.training.sums import Summation, SumStore, load_sums
from tasks.training.synthetic import generate_dataset
from tests.mock_cuda import mock_cuda
from tests.tasks.heads.helpers import read_features


@pytest.fixture
def subset():
    return generate_dataset(Path(), 200, (10,), 4)


@pytest.fixture
def small_partitions(monkeypatch):
    """Divide `subset` into 20 partitions."""
    monkeypatch.setattr(sums, "PARTITION_VALUES", 100)
    monkeypatch.setattr(sums, "RESULT_MULTIPLE", 0)


def create_store(device="cpu", split=None):
    return SumStore(InProcessExecutor(Device(device)), Path("sums"), StageResources(0), split)


class IndexSum:
    """Sums row indices and records them. It fails once it has read `max_rows`."""

    def __init__(self, max_rows=np.inf):
        self.max_rows = max_rows
        self.read_rows = []

    def __call__(self, rows, device):
        if len(self.read_rows) >= self.max_rows:
            raise KeyboardInterrupt
        self.read_rows += rows.row_indices.tolist()
        return {"total": rows.row_indices.sum(keepdims=True)}

    def compute_total(self, rows, store, is_shared=False):
        return load_sums(store.sum_rows(Summation(self, "indices", rows, 10, 1, is_shared)))["total"][0]


def test_single_partition_writes_no_file(subset):
    IndexSum().compute_total(subset, create_store())
    assert not Path("sums").exists()


def test_costly_single_partition_is_summed_by_a_remote_worker(subset, monkeypatch):
    monkeypatch.setattr(sums, "MIN_STORED_FLOPS", 200 * 10**2)
    store = create_store()
    store.executor.is_remote = True
    assert IndexSum().compute_total(subset, store) == sum(range(200))
    assert len(list(Path("sums").iterdir())) == 1


@pytest.mark.usefixtures("small_partitions")
class TestPartitionedSums:
    def test_every_row_is_summed_once(self, subset):
        assert IndexSum().compute_total(subset, create_store()) == sum(range(200))

    def test_merged_files_replace_those_of_the_partitions(self, subset):
        IndexSum().compute_total(subset, create_store())
        assert len(list(Path("sums").iterdir())) == 3

    def test_interrupted_sum_resumes_at_the_missing_partitions(self, subset):
        with pytest.raises(KeyboardInterrupt):
            IndexSum(max_rows=120).compute_total(subset, create_store())
        function = IndexSum()
        assert function.compute_total(subset, create_store()) == sum(range(200))
        assert function.read_rows == list(range(120, 200))

    def test_truncated_file_is_summed_again(self, subset):
        IndexSum().compute_total(subset, create_store())
        path = next(Path("sums").iterdir())
        path.write_bytes(path.read_bytes()[:-1])
        assert IndexSum().compute_total(subset, create_store()) == sum(range(200))

    def test_other_weights_do_not_reuse_a_sum(self, subset):
        function = IndexSum()
        for rows in (subset, replace(subset, weights=np.full(200, 2, np.float32))):
            function.compute_total(rows, create_store())
        assert len(function.read_rows) == 400

    def test_folds_and_the_final_fit_read_each_row_once(self, subset):
        split = Split(subset, {}).with_folds(np.arange(200) % 4 - 1)
        function = IndexSum()
        fits = [fold.training for fold in split.get_fold_splits()] + [subset]
        totals = [function.compute_total(rows, create_store(split=split), is_shared=True) for rows in fits]
        assert totals == [rows.row_indices.sum() for rows in fits]
        assert sorted(function.read_rows) == list(range(200))

    def test_class_means_match_numpy(self, subset):
        x = subset.preprocessor.apply(read_features(subset))
        actual = compute_class_means(load_sums(create_store().sum_rows(plan_class_sums(subset, 4))))
        np.testing.assert_allclose(actual, [x[subset.labels == label].mean(0) for label in range(4)], atol=1e-5)

    def test_discriminants_match_those_of_one_partition(self, subset):
        actual = DiscriminantSums.from_rows(subset, 4, create_store().sum_rows).solve()
        np.testing.assert_allclose(np.abs(actual.means), np.abs(fit_discriminants(subset, 4).means), atol=1e-3)

    def test_gpu_computes_the_same_discriminants(self, subset):
        with mock_cuda() as gpu:
            actual = DiscriminantSums.from_rows(subset, 4, create_store("cuda").sum_rows).solve()
        assert gpu.count_calls("kernel")
        np.testing.assert_allclose(np.abs(actual.means), np.abs(fit_discriminants(subset, 4).means), atol=1e-3)

    def test_principal_components_match_singular_vectors(self, subset):
        projection = append_pca(subset, 2, create_store(), Path()).steps[-1].projection
        expected = np.linalg.svd(subset.preprocessor.apply(read_features(subset)))[2][:2]
        np.testing.assert_allclose(
            np.abs(expected @ projection) / np.linalg.norm(projection, axis=0), np.eye(2), atol=1e-3
        )
