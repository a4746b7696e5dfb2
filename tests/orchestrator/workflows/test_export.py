"""Training and predicting on images agrees with doing so on their extracted features."""

import json
from pathlib import Path

import pytest

from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tests.samples import read_csv_rows, train_small_model, write_images

PIXELS = {"backbone": "pixels", "size": 16}
PIXEL_FLAGS = ["--backbone", "pixels", "--size", "16", "--workers", "0"]


@pytest.fixture
def metrics():
    """The metrics of a run on two classes of images, and a third class whose only file is empty."""
    write_images("train", 5)
    write_images("test", 2, 50)
    Path("train/unreadable").mkdir()
    Path("train/unreadable/empty.png").touch()
    return train_small_model("train", test="test", head="ridge", **PIXELS)


def test_class_without_a_readable_image_is_dropped(metrics):
    assert metrics["classes"] == 2
    assert json.loads(Path("run/skipped.json").read_text()) == {"train": {"unreadable/empty.png": "empty file"}}


def test_second_run_reads_features_from_the_cache(metrics):
    assert metrics["images_extracted"] == 14
    assert train_small_model("train", "second", test="test", head="kernel", **PIXELS)["images_extracted"] == 0


def test_extracted_features_train_the_same_model(metrics):
    assert main(["extract", "train", "--out", "features", *PIXEL_FLAGS]) == 0
    train_small_model("features", "second", test="test", head="ridge")
    assert load_model("second").predict("test") == load_model("run").predict("test")


def test_extract_rejects_a_directory_with_other_files():
    write_images("images", 1)
    write_images("other", 1)
    assert main(["extract", "images", "--out", "other", *PIXEL_FLAGS]) == 2


def test_model_predicts_an_unlabelled_directory_with_an_empty_cache(metrics):
    assert main(["predict", "run", "test/down", "--out", "down.csv", "--cache", "empty-cache"]) == 0
    assert {row["id"]: row["label"] for row in read_csv_rows("down.csv")} == {"50.png": "down", "51.png": "down"}


def test_model_predicts_a_single_image(metrics):
    assert load_model("run").predict("test/across/50.png")["label"].to_pylist() == ["across"]
