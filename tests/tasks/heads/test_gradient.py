"""The batch order and the checkpoints of gradient-trained heads."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tasks.heads.gradient import schedule
from tasks.heads.gradient.autograd import CheckpointWriter, TrainingCheckpoint, read_checkpoint
from tasks.heads.gradient.batches import CpuBatchLoader
from tasks.training.synthetic import generate_dataset
from tests.tasks.heads.helpers import create_config

STATE = [torch.ones(3)]


@pytest.fixture(scope="module")
def subset(module_directory):
    """Rows that are sorted by class, as image directories are."""
    return replace(generate_dataset(module_directory, 480, (10,), 6), labels=np.repeat(np.arange(6), 80))


def create_loader(subset):
    return CpuBatchLoader(subset, create_config("mlp", subset, batch_size=50), 0)


def list_sorted_rows(loader):
    return sorted(torch.cat([batch.x for batch in loader.iter_batches(0)]).tolist())


@pytest.fixture
def streaming_loader(subset, monkeypatch):
    """A loader whose window holds at most 110 of the 480 rows."""
    monkeypatch.setattr(schedule, "MAX_WINDOW_VALUES", 1100)
    monkeypatch.setattr(schedule, "RUNS_PER_WINDOW", 14)
    return create_loader(subset)


def test_window_respects_size_limit(streaming_loader):
    assert streaming_loader.order.max_window_rows <= 110


def test_streamed_epoch_contains_each_row_once(streaming_loader, subset, monkeypatch):
    streamed_rows = list_sorted_rows(streaming_loader)
    monkeypatch.setattr(schedule, "MAX_WINDOW_VALUES", 1 << 25)
    assert streamed_rows == list_sorted_rows(create_loader(subset))


def test_streamed_epoch_has_expected_step_count(streaming_loader):
    assert len(list(streaming_loader.iter_batches(0))) == streaming_loader.order.steps_per_epoch


def test_streamed_batches_mix_classes(streaming_loader):
    assert min(len(batch.labels.unique()) for batch in streaming_loader.iter_batches(0)) >= 4


def test_epochs_cycle_through_views(subset):
    other_view = generate_dataset(Path(), 480, (10,), 2).features
    loader = create_loader(replace(subset, views=[subset.features, other_view]))
    first, second, third = (sorted(torch.cat([x for x, *_ in loader.iter_batches(n)]).tolist()) for n in range(3))
    assert first != second
    assert first == third


def test_background_writer_skips_superseded_checkpoints(monkeypatch):
    write_started = threading.Event()
    write_released = threading.Event()
    written_epochs = []
    save = torch.save

    def save_when_released(content, file):
        write_started.set()
        assert write_released.wait(120)
        written_epochs.append(content[0])
        save(content, file)

    monkeypatch.setattr(torch, "save", save_when_released)
    with CheckpointWriter(in_background=True) as writer:
        for epoch_count in range(1, 5):
            writer.save_checkpoint(Path("last.pt"), TrainingCheckpoint(epoch_count, 0.5, STATE))
            assert write_started.wait(120)
        write_released.set()
    assert written_epochs == [1, 4]
    assert read_checkpoint(Path("last.pt"), STATE).epoch_count == 4


def test_background_writer_raises_write_error():
    Path("file").touch()
    with pytest.raises(OSError, match="file"), CheckpointWriter(in_background=True) as writer:
        writer.save_checkpoint(Path("file/last.pt"), TrainingCheckpoint(1, 0.5, STATE))


@pytest.mark.parametrize("content", [(1, 0.5, [torch.ones(4)]), (1, 0.5, {}, {}), None])
def test_read_checkpoint_ignores_incompatible_file(content):
    torch.save(content, "last.pt")
    assert read_checkpoint(Path("last.pt"), STATE) is None
