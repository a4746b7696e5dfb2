"""Partitioning of a code's columns into blocks, and finding the blocks that were trained."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codebooks import InputError
from tasks.heads.base import DataShape, get_config_class
from tasks.runtime.executor import Device
from tasks.subsets.subset import Split
from tasks.training import blocks
from tasks.training.blocks import BlockTask, TrainedBlock, partition_columns, plan_head_blocks
from tasks.training.synthetic import generate_dataset, generate_targets


def create_head(name, row_count, feature_count):
    return get_config_class(name).from_shape(DataShape(row_count, feature_count))


def plan_blocks(head_name, row_count, feature_count, worker_count, on_gpu=True, column_count=127, **options):
    head = create_head(head_name, row_count, feature_count)
    codebook = generate_targets(4, column_count).codebook
    executor = SimpleNamespace(on_gpu=on_gpu, partition_count=worker_count)
    return plan_head_blocks(head, codebook, feature_count, executor, row_count=row_count, **options)


def list_columns(ranges):
    return sorted(column for columns in ranges for column in columns)


@st.composite
def draw_progress(draw):
    """Draw a code length, and sorted, disjoint ranges of its columns that are already trained."""
    column_count = draw(st.integers(1, 300))
    edges = sorted(draw(st.lists(st.integers(0, column_count), max_size=8)))
    ranges = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=False)]
    return column_count, [columns for columns in ranges if columns]


@pytest.mark.slow
@settings(max_examples=200)
@given(
    progress=draw_progress(),
    head_name=st.sampled_from(["mlp", "linear", "paper", "ridge", "kernel", "trees"]),
    row_count=st.sampled_from([50, 60_000, 1_200_000]),
    feature_count=st.integers(1, 4096),
    worker_count=st.integers(1, 600),
    on_gpu=st.booleans(),
    memory_exponent=st.integers(0, 32),
    block_size=st.none() | st.integers(1, 400),
)
def test_every_column_is_in_exactly_one_block(
    progress, head_name, row_count, feature_count, worker_count, on_gpu, memory_exponent, block_size
):
    column_count, finished = progress
    with pytest.MonkeyPatch.context() as monkeypatch:
        for limit in ("CPU_BLOCK_VALUES", "CPU_STREAMING_BLOCK_VALUES", "GPU_BLOCK_VALUES"):
            monkeypatch.setattr(blocks, limit, 1 << memory_exponent)
        planned = plan_blocks(
            head_name,
            row_count,
            feature_count,
            worker_count,
            on_gpu,
            column_count,
            block_size=block_size,
            finished=finished,
        )
    assert list_columns(planned + finished) == list(range(column_count))


@given(progress=draw_progress(), max_size=st.integers(1, 40), slot_count=st.none() | st.integers(1, 12))
def test_block_sizes_are_between_one_and_max_size(progress, max_size, slot_count):
    column_count, finished = progress
    planned = partition_columns(np.ones(column_count), finished, max_size, slot_count)
    assert all(1 <= len(block) <= max_size for block in planned)


@given(costs=st.lists(st.floats(1e-6, 1), min_size=1), max_size=st.integers(1, 40), slot_count=st.integers(1, 12))
def test_blocks_cover_columns_of_unequal_cost(costs, max_size, slot_count):
    assert list_columns(partition_columns(np.array(costs), [], max_size, slot_count)) == list(range(len(costs)))


@given(start=st.integers(0, 20), size=st.integers(2, 20))
def test_halves_of_a_block_cover_its_columns(start, size):
    targets = replace(generate_targets(4, 40), columns=range(start, start + size))
    halves = BlockTask(targets, None, create_head("linear", 100, 8), 0, None).split_in_half()
    assert list_columns(half.targets.columns for half in halves) == list(targets.columns)


def test_blocks_have_equal_costs():
    assert partition_columns(np.array([1, 1, *[0.1] * 20]), [], 500, 2) == [range(2), range(2, 22)]


@pytest.mark.parametrize(("column_count", "slot_count", "expected"), [(11, 44, [1] * 11), (103, 2, [51, 52])])
def test_columns_are_divided_evenly_among_slots(column_count, slot_count, expected):
    assert [len(block) for block in partition_columns(np.ones(column_count), [], 500, slot_count)] == expected


def test_small_workload_stays_on_one_gpu():
    assert len(plan_blocks("linear", 2000, 64, worker_count=64)) == 1


@pytest.mark.parametrize("gpu_count", [1, 8, 16])
def test_large_workload_uses_every_gpu(gpu_count):
    assert len(plan_blocks("mlp", 1_200_000, 512, gpu_count)) == gpu_count


@pytest.mark.parametrize("head_name", ["paper", "cnn", "resnet18"])
def test_paper_networks_get_one_gpu_per_column(head_name):
    assert len(plan_blocks(head_name, 100, 784, worker_count=127)) == 127


def test_resumed_paper_network_gets_one_gpu_per_missing_column():
    assert len(plan_blocks("paper", 100, 784, worker_count=27, finished=[range(100)])) == 27


def test_finished_code_has_no_blocks():
    assert plan_blocks("mlp", 2000, 64, worker_count=4, finished=[range(127)]) == []


def test_cpu_blocks_are_larger_when_rows_are_streamed():
    head = create_head("mlp", 60_000, 784)
    resident_size = blocks.compute_max_block_size(head, 784, on_gpu=False, row_count=30_000)
    assert blocks.compute_max_block_size(head, 784, on_gpu=False, row_count=60_000) > 3 * resident_size


def train_block(directory, columns, head=None):
    subset = generate_dataset(directory, 20, (4,), 4)
    targets = replace(generate_targets(4, 7), columns=columns)
    task = BlockTask(targets, Split(subset, {"test": subset}), head or create_head("ridge", 20, 4), 0, directory)
    return task.run(Device("cpu"))


def test_diverged_training_is_rejected(tmp_path):
    head = replace(create_head("mlp", 20, 4), learning_rate=1e30, hidden=8, epochs=5)
    with pytest.raises(InputError, match="diverged in columns 1 to 2"):
        train_block(tmp_path, range(2), head)


def test_find_all_reads_back_a_trained_block(tmp_path):
    block = train_block(tmp_path, range(2))
    assert TrainedBlock.find_all(tmp_path) == [block]


def test_find_all_skips_a_block_with_a_truncated_file(tmp_path):
    path = train_block(tmp_path, range(2)).weights_file
    path.write_bytes(path.read_bytes()[:-1])
    assert TrainedBlock.find_all(tmp_path) == []


def test_find_all_skips_an_overlapping_block(tmp_path):
    for columns in (range(3), range(2, 5), range(5, 7)):
        train_block(tmp_path, columns)
    assert [range(block.start, block.stop) for block in TrainedBlock.find_all(tmp_path)] == [range(3), range(5, 7)]
