"""Whole runs: their results, their reproducibility and their resumption."""

import pytest

from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.encoders.image_network import load_image_network
from tasks.training.blocks import BlockTask
from tests.samples import (
    SINGLE_FIT_SETTINGS,
    read_csv_rows,
    snapshot_directory,
    train_small_model,
    write_blobs,
    write_images,
)


@pytest.fixture(scope="module")
def run(module_directory):
    """The directory of a run on five separable classes of 40 rows, without test data."""
    write_blobs(module_directory / "train.csv", 40, 1)
    return module_directory / "run"


@pytest.fixture(scope="module")
def metrics(run):
    return train_small_model(run.with_name("train.csv"), run, code="one-vs-rest", seed=4)


def test_run_without_test_data_is_scored_on_all_rows_out_of_fold(metrics):
    assert metrics["scored_on"] == "validation"
    assert metrics["rows"] == 200
    assert metrics["training_rows"] == 200


def test_metrics_describe_the_code(metrics):
    assert [metrics[key] for key in ("classes", "columns", "min_distance")] == [5, 5, 2]


@pytest.mark.parametrize("name", ["accuracy", "top5_accuracy", "macro_recall"])
def test_separable_classes_are_learned(metrics, name):
    assert metrics[name] > 0.95


def test_model_bytes_is_the_size_of_the_model_directory(metrics, run):
    assert metrics["model_bytes"] == sum(map(len, snapshot_directory(run / "model").values()))


def test_every_stage_is_timed(metrics):
    assert [stage for stage, seconds in metrics["seconds"].items() if seconds > 0] == [
        "design",
        "extract",
        "train",
        "decode",
    ]


def test_work_directory_is_removed(metrics, run):
    assert not (run / "unfinished").exists()


def test_stored_settings_reproduce_the_run(metrics, run, blobs):
    assert main(["train", "--config", str(run / "settings.yaml"), "--out", "repeated"]) == 0
    assert load_model("repeated").predict("test.csv") == load_model(run).predict("test.csv")


def test_resumed_run_with_another_block_size_trains_only_missing_columns(blobs, monkeypatch):
    run_block = BlockTask.run
    trained_columns = []

    def record_block(task, device):
        trained_columns.extend(task.targets.columns)
        return run_block(task, device)

    def interrupt_third_block(task, device):
        if len(trained_columns) == 4:
            raise KeyboardInterrupt
        return record_block(task, device)

    monkeypatch.setattr(BlockTask, "run", interrupt_third_block)
    with pytest.raises(KeyboardInterrupt):
        train_small_model(columns=7, columns_per_actor=2, settings=SINGLE_FIT_SETTINGS)
    monkeypatch.setattr(BlockTask, "run", record_block)
    monkeypatch.setattr("codebooks.design", None)  # The first attempt's codebook must be read back.
    assert train_small_model(columns=7, settings=SINGLE_FIT_SETTINGS)["accuracy"] > 0.95
    assert sorted(trained_columns) == list(range(7))


@pytest.mark.slow
def test_fixed_point_can_be_disabled(weights, monkeypatch):
    for module in ("runtime.devices", "heads.stacked.batched"):  # as on a processor where fixed point is faster
        monkeypatch.setattr(f"tasks.{module}.prefers_fixed_point", lambda device: True)
    monkeypatch.setattr("tasks.runtime.devices.has_bfloat16", lambda device: False)
    write_images("images", 3)
    options = {"data": "images", "size": 32, "device": "cpu"}
    train_small_model(out="enabled", cache="enabled-cache", settings=SINGLE_FIT_SETTINGS, **options)
    assert read_csv_rows("enabled/columns.csv")[0]["device"] == "cpu int16"

    for name in (
        "convolutions.create_convolution",
        "products.matmul",
    ):  # Any further use of fixed point raises an error.
        monkeypatch.setattr(f"tasks.kernels.{name}", None)
    settings = {"compute.fixed_point": False, **SINGLE_FIT_SETTINGS}
    assert train_small_model(out="disabled", settings=settings, **options)["images_extracted"] == 6
    assert "float" in read_csv_rows("disabled/columns.csv")[0]["device"]

    monkeypatch.setenv("MANYHEADS_FIXED_POINT", "false")
    load_image_network.cache_clear()
    assert len(load_model("enabled", "cpu", cache="empty-cache").predict("images")) == 6
