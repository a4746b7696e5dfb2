"""The calibration of probabilities, and what builds on it: acceptance, novelty and costs."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from orchestrator import CodeClassifier, load_model
from orchestrator.cli.entry_point import main
from tests.samples import train_small_model


def sample_clusters(rng, row_count, class_count=8, distance=3.0):
    labels = np.arange(row_count) % class_count
    return rng.normal(distance * np.eye(20)[labels]), labels


def sample_rare_class(rng, row_count):
    is_rare = rng.random(row_count) < 0.01
    return rng.normal(size=(row_count, 8)) + 0.5 * is_rare[:, None], is_rare.astype(int)


@pytest.fixture(scope="module")
def overlapping(module_directory):
    """The metrics of a run on eight overlapping classes, its ranking of the test rows, and their labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 8, 6000)
    x = rng.normal(1.5 * np.eye(8)[labels])
    labels *= 100
    np.savez("data.npz", X_train=x[:4000], y_train=labels[:4000], X_test=x[4000:], y_test=labels[4000:])
    metrics = train_small_model("data.npz", settings={"data.validation": 0.2})
    return metrics, load_model("run").predict("data.npz", top_k=8), labels[4000:]


def test_accuracy_is_that_of_the_predictions(overlapping):
    metrics, predictions, labels = overlapping
    assert 0.4 < metrics["accuracy"] < 0.7
    assert metrics["accuracy"] == np.mean(predictions["label"].to_numpy() == labels)


def test_log_loss_is_that_of_the_predictions(overlapping):
    metrics, predictions, labels = overlapping
    true_probabilities = (np.array(predictions.columns[2::2]) * (np.array(predictions.columns[1::2]) == labels)).sum(0)
    assert metrics["log_loss"] == pytest.approx(-np.log(true_probabilities).mean(), abs=1e-4)


def test_mean_probability_matches_accuracy(overlapping):
    metrics, predictions, _ = overlapping
    assert np.mean(predictions["probability"]) == pytest.approx(metrics["accuracy"], abs=0.05)


def test_calibration_needs_validation_rows(overlapping, module_directory):
    uncalibrated = train_small_model(module_directory / "data.npz", settings={"data.validation": 0})
    assert overlapping[0]["calibration_error"] < 0.06 < uncalibrated["calibration_error"]


@pytest.mark.slow
@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_balance_changes_labels_but_not_calibration(balance, rng):
    x, labels = sample_rare_class(rng, 100_000)
    training = sample_rare_class(rng, 20_000)
    train_small_model(training, head="linear", settings={"head.balance": balance})
    model = load_model("run")
    probabilities = model.probabilities(x)[:, 1]
    assert probabilities.mean() == pytest.approx(training[1].mean(), abs=0.001)
    top_rows = np.argsort(probabilities)[-300:]
    assert probabilities[top_rows].mean() == pytest.approx(labels[top_rows].mean(), abs=0.1)
    recall = model.predict(x[labels == 1])["label"].to_numpy().mean()
    assert recall > 0.6 if balance == 1 else recall < 0.4


@pytest.mark.slow
def test_class_calibration_error_detects_a_shift_in_a_rare_class(rng):
    x, labels = sample_rare_class(rng, 20_000)
    train_small_model((x, labels), head="linear")
    model = load_model("run")
    shifted = model.evaluate((x, np.where(np.arange(len(labels)) % 4, 0, labels)))  # The class is four times rarer.
    assert model.evaluate((x, labels))["class_calibration_error"] < 0.1
    assert shifted["class_calibration_error"] > 0.3
    assert shifted["calibration_error"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [20, 60])
def test_few_training_rows_give_usable_probabilities(row_count, rng):
    labels = np.arange(row_count + 2000) % 4
    x = rng.normal(2.5 * np.eye(6)[labels])
    training = x[:row_count], labels[:row_count]
    metrics = train_small_model(training, test=(x[row_count:], labels[row_count:]), small_mlp=False)
    assert metrics["accuracy"] > 0.7
    assert metrics["log_loss"] < 0.8
    assert metrics["calibration_error"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["train", "classifier"])
def test_equal_rows_with_conflicting_labels_get_class_frequencies(interface, rng):
    levels = rng.integers(3, size=3000)
    labels = np.where(rng.random(3000) < 0.7, levels, rng.integers(3, size=3000))
    if interface == "train":
        train_small_model(pd.DataFrame({"kind": np.array([*"abc"])[levels], "label": labels}), head="linear")
        probabilities = load_model("run").probabilities(pd.DataFrame({"kind": [*"abc"]}))
    else:
        probabilities = (
            CodeClassifier(head="linear", random_state=0).fit(np.eye(3)[levels], labels).predict_proba(np.eye(3))
        )
    np.testing.assert_allclose(probabilities, 0.1 + 0.7 * np.eye(3), atol=0.05)


@pytest.mark.slow
def test_accepted_labels_reach_the_requested_precision(rng):
    train_small_model(sample_clusters(rng, 3000), head="ridge", settings={"head.units": 0})
    x, labels = sample_clusters(rng, 20_000)
    predictions = load_model("run").predict(x, accept=0.97).to_pandas()
    hits = predictions.label == labels
    assert hits.mean() < 0.93
    assert hits[predictions.accepted].mean() >= 0.97
    assert predictions.accepted.mean() > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("code", ["auto", "one-vs-rest", "tree"])
def test_novelty_ranks_unknown_classes_first(code, rng):
    train_small_model(sample_clusters(rng, 800, distance=6), head="ridge", code=code)
    x, labels = sample_clusters(rng, 600, class_count=12, distance=6)
    assert roc_auc_score(labels >= 8, load_model("run").predict(x, novelty=True)["novelty"]) > 0.9


def test_costs_select_the_class_of_least_expected_cost(rng, capsys):
    x, labels = sample_clusters(rng, 600, class_count=3, distance=1)
    np.savez("data.npz", X=x, y=labels)
    train_small_model("data.npz", head="ridge")
    model = load_model("run")
    costs = np.array([[0, 1, 1], [5, 0, 1], [1, 1, 0]])
    expected = (model.probabilities(x) @ costs).argmin(1).tolist()
    assert model.predict(x)["label"].to_pylist() != expected
    assert model.predict(x, costs=costs)["label"].to_pylist() == expected
    pd.DataFrame({"true": [1], "predicted": [0], "cost": [5]}).to_csv("costs.csv", index=False)
    assert main(["predict", "run", "data.npz", "--costs", "costs.csv"]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).label.tolist() == expected
