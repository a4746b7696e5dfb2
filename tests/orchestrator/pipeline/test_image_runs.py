"""Complete runs on images, for behaviour that spans several stages."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from codebooks import InputError
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.datasets.features import FeatureSet
from tests.image_archives import generate_samples, write_parquet
from tests.image_sources import PIXEL_RUN_OPTIONS
from tests.samples import train_small_model, write_images

pytestmark = pytest.mark.slow


def extract_features(data, output_directory, *flags):
    assert main(["extract", data, "--out", output_directory, "--workers", "0", *flags]) == 0
    batches = FeatureSet.open(Path(output_directory)).iter_batches()
    return np.concatenate([rows.features for rows in batches], dtype=np.float32)


@pytest.fixture
def split_directories():
    for name, count in {"Train": 6, "val": 2, "test": 3}.items():
        write_images(f"data/{name}", count, first_seed=10 * count)


def test_split_directories_supply_validation_and_test_rows(split_directories):
    metrics = train_small_model("data", **PIXEL_RUN_OPTIONS)
    assert (metrics["training_rows"], metrics["validation_rows"], metrics["rows"]) == (12, 4, 6)
    assert load_model("run").evaluate("data")["rows"] == 6
    assert len(load_model("run").predict("data")) == 22


def test_validation_split_is_scored_without_test_split(split_directories):
    shutil.rmtree("data/test")
    assert train_small_model("data", **PIXEL_RUN_OPTIONS)["rows"] == 4


def test_extract_rejects_split_directories(split_directories):
    assert main(["extract", "data", "--out", "features"]) == 2


def test_extract_accepts_unlabelled_archive():
    write_parquet("data.parquet", [(name, -1, payload) for name, _, payload in generate_samples(2)])
    assert len(extract_features("data.parquet", "features", "--backbone", "pixels")) == 4


def test_run_inside_archive_directory_is_found_again():
    write_parquet("data/train-0.parquet", generate_samples(4))
    write_parquet("data/test-0.parquet", generate_samples(2, first=10))
    metrics = train_small_model("data", "data/runs/a", **PIXEL_RUN_OPTIONS)
    assert train_small_model("data", "data/runs/a", **PIXEL_RUN_OPTIONS) == metrics


def test_in_memory_images_serve_as_training_and_test_data():
    write_images("images", 5)
    images = [Image.open(path) for path in sorted(Path("images").glob("*/*"))]
    labels = [0] * 5 + [1] * 5
    metrics = train_small_model((images, labels), test=(images[4:7], labels[4:7]), **PIXEL_RUN_OPTIONS)
    assert (metrics["rows"], metrics["accuracy"]) == (3, 1)
    assert load_model("run").predict(images)["label"].to_pylist() == labels


def test_test_images_that_duplicate_training_images_are_reported(caplog):
    write_images("train", 4)
    write_images("test", 2, first_seed=9)
    Image.open("train/down/1.png").save("test/across/copy.bmp")
    metrics = train_small_model("train", test="test", settings={"data.validation": 0}, **PIXEL_RUN_OPTIONS)
    assert metrics["images_in_training"] == 1
    assert json.loads(Path("run/details.json").read_text())["images_in_training"] == {"across/copy.bmp": "down/1.png"}
    assert "across/copy.bmp = down/1.png" in caplog.text


def test_unreadable_image_is_recorded_and_groups_stay_aligned():
    write_images("images", 10)
    paths = sorted(Path("images").glob("*/*"))
    labels = [path.parent.name for path in paths]
    frame = pd.DataFrame({"path": list(map(str, paths)), "label": labels, "patient": np.arange(20) % 5})
    frame.to_csv("list.csv", index=False)
    paths[1].write_bytes(b"corrupt")
    train_small_model("list.csv", group="patient", settings={"data.folds": 0}, **PIXEL_RUN_OPTIONS)
    assert list(json.loads(Path("run/skipped.json").read_text())["list.csv"]) == [str(paths[1])]
    assert frame.set_index("path").patient[pd.read_parquet("run/scored.parquet")["id"]].nunique() == 1


def test_each_view_is_extracted_once():
    write_images("images", 5)
    assert train_small_model("images", views=2, **PIXEL_RUN_OPTIONS)["images_extracted"] == 30
    assert train_small_model("images", "more", views=3, flip=True, **PIXEL_RUN_OPTIONS)["images_extracted"] == 20


def test_extracted_views_give_same_model_as_images():
    write_images("images", 5)
    train_small_model("images", views=2, **PIXEL_RUN_OPTIONS)
    extract_features("images", "features", "--backbone", "pixels", "--size", "16", "--views", "2")
    train_small_model("features", "from-features", views=2, head="kernel")
    assert load_model("from-features").predict("images") == load_model("run").predict("images")
    with pytest.raises(InputError, match="lacks the view mirror"):
        train_small_model("features", "flipped", flip=True)


def test_model_contains_custom_backbone_weights(weights):
    write_images("images", 4)
    state = load_file(weights)
    torch.save(state | {"bn1.bias": state["bn1.bias"] + 0.3}, "custom.pth")
    custom_features = extract_features("images", "features", "--backbone", "custom.pth", "--size", "32")
    assert not np.allclose(custom_features, extract_features("images", "default", "--size", "32"), atol=0.05)
    train_small_model("features", head="kernel")
    expected = load_model("run").predict("features")
    for directory in ("features", "cache"):
        shutil.rmtree(directory)
    Path("custom.pth").unlink()
    assert load_model("run").predict("images") == expected
    with pytest.raises(InputError, match="training used resnet50 with weights"):
        load_model("run").predict("default")
