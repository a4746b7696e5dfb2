"""Complete runs on rows that have an image, a title and other columns."""

import base64
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

from codebooks import InputError
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from orchestrator.tracking.pyfunc import build_flavor
from orchestrator.tracking.serving import PyfuncModel
from tests.samples import create_striped_image, train_small_model
from tests.tiny_models import write_sentence_model

pytestmark = pytest.mark.slow


def write_catalogue(name, row_count, seed):
    """Write rows of 8 classes. The image, the title and the price each determine one bit of the label."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(row_count) % 8
    photos = [f"{name}-{row}.png" for row in range(row_count)]
    for row, label in enumerate(labels):
        create_striped_image(label & 1, 1000 * seed + row).save(photos[row])
    titles = [f"a {'red apple' if label & 2 else 'blue whale'} number {rng.integers(100)}" for label in labels]
    prices = rng.normal(10 * (labels >> 2))
    pd.DataFrame({"photo": photos, "title": titles, "price": prices, "label": labels}).to_csv(name, index=False)


@pytest.fixture(scope="module")
def run(module_directory):
    """The directory of a run with both backbones, whose sentence model and cache were deleted afterwards."""
    write_catalogue("train.csv", 160, seed=0)
    write_catalogue("test.csv", 40, seed=1)
    write_sentence_model()
    flags = (
        "--backbone sentences --backbone pixels --size 8 --flip --head ridge --workers 0 --set tracking.enabled=false"
    )
    assert main(["train", "train.csv", "--test", "test.csv", "--out", "run", *flags.split()]) == 0
    shutil.rmtree("sentences")
    shutil.rmtree("cache")
    return module_directory / "run"


@pytest.fixture
def rows(run):
    """Test rows with absolute paths. The first has no image, and the second names a missing file."""
    frame = pd.read_csv(run.parent / "test.csv")[:6]
    return frame.assign(photo=[None, "missing.png", *(str(run.parent / name) for name in frame.photo[2:])])


def test_model_uses_image_title_and_price(run):
    assert load_model(run).evaluate(run.parent / "test.csv")["accuracy"] > 0.9


def test_evaluate_command_matches_model(run, capsys):
    assert main(["evaluate", str(run), str(run.parent / "test.csv"), "--workers", "0"]) == 0
    assert f"{100 * load_model(run).evaluate(run.parent / 'test.csv')['accuracy']:.1f}" in capsys.readouterr().out


def test_row_without_image_is_predicted_from_other_columns(run, rows):
    assert load_model(run).predict(rows[:1])["label"][0].as_py() in map(str, (rows.label[0] & 6, rows.label[0] | 1))


@pytest.mark.parametrize("out", ["predictions.parquet", "parts/"])
def test_batch_prediction_matches_model_and_reports_unreadable_image(out, run, rows):
    rows.to_csv("rows.csv", index=False)
    assert main(["predict", str(run), "rows.csv", "--out", out, "--workers", "0"]) == 0
    actual = pd.read_parquet(out)
    expected = load_model(run).predict(rows.drop(1))["probability"].to_pylist()
    assert actual.error.notna().tolist() == [False, True, False, False, False, False]
    assert actual.probability.dropna().tolist() == pytest.approx(expected, abs=1e-3)


def test_mlflow_model_accepts_base64_images(run, rows):
    Path("model").mkdir()
    load_model(run).manifest.write_self_contained_copy(Path("model"))
    build_flavor(Path("model")).write(Path("model"), "run")
    photos = [None, "AAAA", *(base64.b64encode(Path(path).read_bytes()).decode() for path in rows.photo[2:])]
    actual = mlflow.pyfunc.load_model("model").predict(rows.assign(photo=photos))
    expected = load_model(run).predict(rows.drop(1))["label"].to_pylist()
    assert actual.label.tolist() == [expected[0], None, *expected[1:]]


def test_mlflow_model_rejects_image_paths(run, rows):
    with pytest.raises(mlflow.MlflowException, match="'photo' must contain images as bytes or base64"):
        PyfuncModel(load_model(run)).predict(rows)


@pytest.mark.parametrize("head", ["mlp", "svm", "trees"])
def test_other_heads_train_on_grouped_rows(head, run):
    frame = pd.read_csv(run.parent / "train.csv").assign(shop=np.arange(160) // 4)
    options = {"backbone": "pixels", "size": 8, "image_folder": run.parent, "group": "shop", "head": head}
    assert train_small_model(frame, **options)["accuracy"] > 0.6


def test_two_image_backbones_are_rejected(run):
    with pytest.raises(InputError, match="one for images and one for text"):
        train_small_model(run.parent / "train.csv", backbone=["pixels", "resnet50"])
