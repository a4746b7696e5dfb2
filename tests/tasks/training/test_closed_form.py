"""Closed-form heads that are trained by partitions of rows, against one task that reads all rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tasks.heads.closed_form import least_squares, ridge
from tasks.runtime.executor import Device, InProcessExecutor, StageResources
from tasks.storage.files import create_directory
from tasks.subsets.subset import Split
from tasks.training import closed_form, sums
from tasks.training.blocks import TRAINING_PART, BlockTask, TrainedBlock
from tasks.training.sums import SumStore
from tasks.training.synthetic import generate_dataset, generate_targets
from tests.mock_cuda import mock_cuda
from tests.tasks.heads.helpers import create_config


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(sums, "PARTITION_VALUES", 300)
    monkeypatch.setattr(sums, "RESULT_MULTIPLE", 0)
    monkeypatch.setattr(ridge, "MAX_UNCHUNKED_ROWS", 0)


@pytest.fixture
def split(rng):
    rows = replace(generate_dataset(Path(), 200, (8,), 4), groups=rng.integers(70, size=200))
    return Split(rows.select_rows(slice(150)), {"test": rows.select_rows(slice(150, None))})


def create_task(split, name="ridge", directory="fit", column_count=3, **settings):
    head = create_config(name, split.training, **({"units": 12} if name == "ridge" else {"centres": 20}) | settings)
    with_margins = name == "ridge" and split.folds is None
    return BlockTask(
        generate_targets(4, column_count), split, head, 0, create_directory(Path(directory)), None, with_margins
    )


def train_by_partitions(task, device="cpu"):
    store = SumStore(InProcessExecutor(Device(device)), Path("sums"), StageResources(0))
    [block] = closed_form.run_blocks(closed_form.add_sums([task], store), store)
    return block


def assert_matches_one_task(block, task, *parts):
    expected = replace(task, directory=Path("expected")).run(Device("cpu"))
    np.testing.assert_allclose(block.losses, expected.losses, atol=1e-3)
    for part in parts:
        np.testing.assert_allclose(
            block.read_margins(part, slice(None)), expected.read_margins(part, slice(None)), atol=5e-3
        )


@pytest.mark.parametrize("balance", [0.0, 1.0])
@pytest.mark.parametrize("min_cholesky_width", [0, 1000], ids=["cholesky", "eigenvectors"])
def test_ridge_matches_one_task(balance, min_cholesky_width, split, monkeypatch):
    monkeypatch.setattr(ridge, "MIN_CHOLESKY_WIDTH", min_cholesky_width)
    task = create_task(split, balance=balance)
    assert_matches_one_task(train_by_partitions(task), task, TRAINING_PART, "test")


def test_leave_one_out_validation_margins_match_one_task(split):
    task = create_task(split.with_folds(split.training.groups % 3 - 1))
    assert_matches_one_task(train_by_partitions(task), task, "validation", "test")


def test_augmented_views_match_one_task(split):
    views = [split.training.features, generate_dataset(Path(), 200, (8,), 5).features]
    task = create_task(split._replace(training=replace(split.training, views=views)))
    assert_matches_one_task(train_by_partitions(task), task, TRAINING_PART)


def test_nystrom_kernel_matches_one_task(split):
    task = create_task(split, "kernel", balance=0.5)
    assert_matches_one_task(train_by_partitions(task), task, "test")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "part"), [("ridge", TRAINING_PART), ("kernel", "test")])
def test_gpu_matches_one_task_on_the_cpu(name, part, split):
    task = create_task(split, name, ridge=1.0)
    with mock_cuda():
        block = train_by_partitions(task, "cuda")
    assert block.device == "cuda float32"
    assert_matches_one_task(block, task, part)


def test_another_code_and_penalty_reuse_the_sums(split, monkeypatch):
    train_by_partitions(create_task(split))
    task = create_task(split, directory="other", column_count=5, ridge=2.0)
    with monkeypatch.context() as patch:
        patch.delattr(least_squares.TrainingSamples, "sum_equations")
        block = train_by_partitions(task)
    assert_matches_one_task(block, task, "test")


def test_interrupted_margins_resume_without_another_solve(split, monkeypatch):
    task = create_task(split)
    with monkeypatch.context() as patch:
        patch.setattr(closed_form, "_predict_margins", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_by_partitions(task)
    assert TrainedBlock.find_all(task.directory) == []
    with monkeypatch.context() as patch:
        patch.delattr(ridge, "train_ridge")
        patch.delattr(ridge, "compute_left_out_margins")
        block = train_by_partitions(task)
    assert TrainedBlock.find_all(task.directory) == [block]
    assert_matches_one_task(block, task, TRAINING_PART, "test")
