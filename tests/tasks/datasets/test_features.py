"""Partitions of stored rows, and the map over them."""

import pickle

import numpy as np
import pytest

from tasks.datasets.features import map_partitions
from tasks.runtime.executor import InProcessExecutor
from tasks.subsets.subset import Split
from tasks.training.synthetic import generate_dataset


class RecordingExecutor(InProcessExecutor):
    """Records the tasks of the last stage."""

    tasks = ()

    def run_tasks(self, tasks, **options):
        self.tasks = tasks
        return super().run_tasks(tasks, **options)


def read_partition(partition):
    return partition.positions, np.concatenate([chunk for _, chunk in partition.rows.iter_chunks()])


@pytest.fixture
def rows(tmp_path):
    return generate_dataset(tmp_path, 20_000, (4,), 3).select_rows(slice(None, None, 2))


def test_partitions_cover_the_rows_in_order(rows):
    partitions = rows.get_partitions(task_values=6000)
    positions, chunks = zip(*map_partitions(read_partition, rows, RecordingExecutor(), None, partitions), strict=True)
    assert list(positions) == partitions
    assert np.array_equal(np.concatenate(chunks), next(rows.iter_chunks())[1])


def test_partition_count_is_limited(rows):
    assert [part.stop - part.start for part in rows.get_partitions(max_count=3, task_values=1)] == [3333, 3333, 3334]


def test_single_partition_needs_no_task(rows):
    executor = RecordingExecutor()
    [(_, features)] = map_partitions(read_partition, rows, executor)
    assert len(features) == len(rows)
    assert not executor.tasks


def test_task_carries_only_its_own_rows(rows):
    executor = RecordingExecutor()
    list(map_partitions(read_partition, rows, executor, None, rows.get_partitions(max_count=10, task_values=1)))
    assert len(pickle.dumps(executor.tasks[0])) < len(pickle.dumps(rows)) / 8


def test_split_without_keys_is_smaller_and_selects_the_same_rows(rows):
    compact = Split(rows, {}).without_keys().training
    mask = rows.labels == 1
    assert len(pickle.dumps(compact)) < 0.6 * len(pickle.dumps(rows))
    assert np.array_equal(compact.select_rows(mask).row_indices, rows.row_indices[mask])


def test_ids_come_from_the_shards_of_the_rows_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.datasets.schema.SHARD_VALUES", 16)
    rows = generate_dataset(tmp_path, 12, (4,), 3)
    rows.features.paths[1].unlink()
    assert rows.select_rows(np.array([9, 1, 3, 1])).read_ids().to_pylist() == ["9", "1", "3", "1"]
