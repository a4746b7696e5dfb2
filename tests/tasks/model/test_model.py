"""Loading a model, predicting with it and evaluating it."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyarrow import csv

from codebooks import InputError
from codebooks.margin_scoring import LOSSES
from orchestrator import load_model
from tests.samples import SINGLE_FIT_SETTINGS, train_small_model, write_blobs


@pytest.fixture(scope="module")
def run(module_directory):
    write_blobs("train.csv", 40, seed=1)
    write_blobs("test.csv", 10, seed=2)
    train_small_model(test="test.csv")
    return module_directory / "run"


@pytest.fixture(scope="module")
def model(run):
    return load_model(run)


@pytest.fixture
def frame(blobs):
    """The test rows of `run`."""
    return pd.read_csv("test.csv")


def test_evaluate_reproduces_the_scores_of_training(run, frame):
    shutil.copytree(run / "model", "copy")
    scores = load_model("copy").evaluate(frame)
    metrics = json.loads((run / "metrics.json").read_text())
    assert scores["accuracy"] > 0.95
    assert scores.pop("unseen_classes") == {}
    assert scores == pytest.approx({key: metrics[key] for key in scores}, abs=1e-5)


@pytest.mark.parametrize("code", ["auto", "one-vs-one"])
def test_every_decoder_works_without_retraining(code, frame):
    train_small_model(code=code)
    model = load_model("run")
    scores = {name: model.evaluate(frame, decoder=name) for name in LOSSES}
    assert len({score["log_loss"] for score in scores.values()}) > 4
    if code == "one-vs-one":
        del scores["squared"]  # In a ternary code, this loss penalizes a large margin of either sign.
    assert min(score["accuracy"] for score in scores.values()) > 0.9


def test_predict_ranks_all_classes_for_a_large_top_k(model, frame):
    predictions = model.predict("test.csv", top_k=9)
    assert predictions.column_names[:5] == ["id", "label", "probability", "label_2", "probability_2"]
    assert predictions["id"].to_pylist() == list(range(len(frame)))
    probabilities = np.array(predictions.columns[2::2])
    assert np.allclose(probabilities.sum(0), 1)
    assert (np.diff(probabilities, axis=0) <= 0).all()


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda table: table.select(table.column_names[:0:-1]), id="reordered-arrow"),
        pytest.param(lambda table: table.to_pandas().iloc[:, :0:-1], id="reordered-pandas"),
        pytest.param(lambda table: np.array(table.columns[1:]).T, id="array"),
    ],
)
def test_predictions_do_not_depend_on_the_container(convert, model, blobs):
    assert model.predict(convert(csv.read_csv("test.csv")), top_k=9) == model.predict("test.csv", top_k=9)


def test_frame_with_separate_labels_is_matched_by_column_name(frame):
    x = frame.drop(columns="label")
    reordered = x[x.columns[::-1]], frame.label
    assert train_small_model((x, frame.label), test=reordered)["accuracy"] == 1
    assert load_model("run").evaluate(reordered)["accuracy"] == 1


def test_array_of_another_width_is_rejected(model):
    with pytest.raises(InputError, match="has 3 features, but training had 6"):
        model.predict(np.zeros((1, 3)))


def test_pickled_model_predicts_the_same(model, frame):
    assert pickle.loads(pickle.dumps(model)).predict(frame) == model.predict(frame)


def test_rows_in_the_training_range_are_confident(model, frame, caplog):
    assert model.predict(frame)["probability"].to_numpy().min() > 0.8
    assert "far outside" not in caplog.text


def test_rows_in_another_unit_get_low_probabilities_and_a_warning(model, frame, caplog):
    probabilities = model.probabilities(10 * frame.drop(columns="label"))
    assert np.median(probabilities.max(1)) < 0.5
    assert np.allclose(probabilities.sum(1), 1, atol=1e-5)
    assert "far outside the range of the training rows" in caplog.text


def test_scores_by_class_are_sorted_by_f1(model, frame):
    frame.loc[:4, "label"] = "b"  # half of class a
    scores = model.evaluate(frame, by_class=True)["by_class"]
    assert list(scores)[:2] == ["a", "b"]
    assert scores["a"]["precision"] == 0.5
    assert scores["b"]["recall"] == 10 / 15


@pytest.mark.parametrize("column", ["label_name", "predicted_name"])
def test_scored_rows_have_class_names(column, run, frame):
    assert pd.read_parquet(run / "scored.parquet").query("is_test")[column].tolist() == frame.label.tolist()


def test_unseen_classes_are_excluded_and_counted():
    write_blobs("train.csv", 30, 1, labels="abc")
    write_blobs("test.csv", 10, 2, labels="dcb")
    for scores in (train_small_model(test="test.csv"), load_model("run").evaluate("test.csv")):
        assert (scores["accuracy"], scores["rows"], scores["unseen_classes"]) == (1, 20, {"d": 10})


def test_evaluate_rejects_data_without_a_known_class(model, frame):
    with pytest.raises(InputError, match="shares no class"):
        model.evaluate(frame.assign(label="z"))


def test_labels_are_predicted_as_their_original_text():
    labels = ["NA", "007", "7", "café", "-1", "=1+1"]
    write_blobs("train.csv", 30, 1, labels, labels)
    train_small_model(settings=SINGLE_FIT_SETTINGS)
    assert load_model("run").predict("train.csv")["label"].to_pylist()[::30] == labels


def test_label_spellings_are_matched_across_files():
    write_blobs("train.csv", 30, 1, ["1", "2"], ["1", "2"])
    write_blobs("test.csv", 9, 2, ["1.0"], ["1.0"])
    assert train_small_model(test="test.csv", head="ridge")["rows"] == 9
    assert load_model("run").evaluate("test.csv")["rows"] == 9


@pytest.mark.parametrize(("change", "message"), [({"format_version": 99}, "upgrade"), ({"classes": ["a"]}, "damaged")])
def test_invalid_manifest_is_rejected(change, message, run):
    manifest = Path(shutil.copytree(run / "model", "copy"), "model.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=f"(?i){message}"):
        load_model("copy")


def test_truncated_head_file_is_rejected(run):
    next(Path(shutil.copytree(run / "model", "copy")).glob("heads-*")).write_bytes(b"truncated")
    with pytest.raises(InputError, match="damaged"):
        load_model("copy")
