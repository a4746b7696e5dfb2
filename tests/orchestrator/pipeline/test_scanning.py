"""The scan stage: its validation, its choice of held-out data, and where it lists and hashes images."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from codebooks import InputError
from orchestrator import load_model
from orchestrator.config.experiment import build_experiment
from orchestrator.executors import factory as workers
from orchestrator.pipeline.preparation import scan_inputs
from tasks.readers import image_archives, image_files
from tasks.sources import image_scan
from tests.image_archives import generate_samples, write_tar
from tests.image_sources import PIXEL_RUN_OPTIONS
from tests.local_cluster import start_local_cluster
from tests.samples import train_small_model, write_images


@pytest.fixture
def executor_starts(monkeypatch):
    """The arguments of each call that starts workers."""
    calls = []
    open_executor = workers.open_executor

    def record_start(*arguments):
        calls.append(arguments)
        return open_executor(*arguments)

    monkeypatch.setattr(workers, "open_executor", record_start)
    return calls


@pytest.mark.parametrize("options", [{"views": 2}, {"backbone": "resnet50"}, {"nested_classes": True}])
def test_image_settings_are_rejected_for_table(options, blobs):
    with pytest.raises(InputError, match="images"):
        train_small_model(**options)


@pytest.mark.slow
def test_sentence_backbone_is_rejected_without_text(rng):
    with pytest.raises(InputError, match="contains no text"):
        train_small_model((rng.random((9, 3)), np.arange(9) % 3), backbone="sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.slow
def test_large_inputs_are_scanned_by_workers(executor_starts, monkeypatch):
    write_images("images", 10)
    write_tar("test.tar", generate_samples(3, first=20))
    with monkeypatch.context() as driver:  # The workers import unpatched modules.
        driver.setattr(image_scan, "_MAX_LOCAL_FILES", 0)
        driver.setattr(image_scan, "_MAX_LOCAL_ARCHIVE_BYTES", 0)
        driver.setattr(image_files, "_read_file", None)
        driver.setattr(image_archives, "_open_tar", None)
        metrics = train_small_model("images", test="test.tar", workers=2, **PIXEL_RUN_OPTIONS)
    assert len(executor_starts) == 1
    assert (metrics["images_extracted"], metrics["rows"], metrics["accuracy"]) == (26, 6, 1)
    # A local scan with an empty cache has the same fingerprints, so it finds the finished run.
    assert train_small_model("images", test="test.tar", cache="empty", **PIXEL_RUN_OPTIONS) == metrics


@pytest.mark.slow
def test_gpu_actors_start_while_new_images_are_hashed(tmp_path, monkeypatch):
    write_images("images", 2)
    monkeypatch.setattr(image_scan, "_MAX_LOCAL_BYTES", 0)
    experiment = build_experiment(data="images", out="run")
    with start_local_cluster(tmp_path / "home") as cluster:
        cluster.add_node(gpus=1)
        with workers.open_executor(replace(experiment.compute, address=cluster.address)) as pool:
            scan_inputs(experiment, lambda: pool)
            assert sorted(actor.shape.resource for actor in pool.dispatcher.registry.actors) == ["CPU", "GPU"]


@pytest.mark.slow
def test_finished_run_is_found_without_workers(executor_starts):
    write_images("images", 3)
    metrics = train_small_model("images", **PIXEL_RUN_OPTIONS)
    executor_starts.clear()
    assert train_small_model("images", workers=2, cache="empty", **PIXEL_RUN_OPTIONS) == metrics
    assert not executor_starts


@pytest.mark.slow
def test_read_only_cache_serves_predictions(monkeypatch):
    write_images("images", 3)
    train_small_model("images", **PIXEL_RUN_OPTIONS)

    def raise_read_only(path, *arguments, **options):
        raise PermissionError(13, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", raise_read_only)  # File permissions do not restrict root.
    assert load_model("run").predict("images/down")["label"].to_pylist() == ["down"] * 3
