"""Cross-validation, and the selection of a head on validation rows."""

import numpy as np
import pytest
from pyarrow import parquet

from codebooks import InputError
from orchestrator import load_model
from orchestrator.runs import read_settings
from tests.samples import train_small_model


@pytest.fixture
def random_labels(rng):
    return rng.normal(size=(150, 30)), rng.integers(3, size=150)


def generate_step_function(row_count, feature_count):
    """Return rows whose class is a step function of the first feature, which suits trees."""
    x = np.random.default_rng(0).normal(size=(row_count, feature_count))
    return x, np.digitize(x[:, 0], np.linspace(-1.5, 1.5, 8)) % 3


@pytest.mark.parametrize(
    "head",
    [
        "ridge",
        "kernel",
        "mlp",
        pytest.param("trees", marks=pytest.mark.slow),
        pytest.param("svm", marks=pytest.mark.slow),
    ],
)
def test_every_row_is_scored_out_of_fold_and_then_trained_on(head, random_labels):
    metrics = train_small_model(random_labels, head=head, settings={"head.hidden": 64} if head == "mlp" else {})
    assert parquet.read_table("run/scored.parquet")["id"].to_pylist() == list(map(str, range(150)))
    assert metrics["accuracy"] < 0.45
    assert metrics["log_loss"] == pytest.approx(np.log(3), abs=0.03)
    assert metrics["training_rows"] == 150
    assert load_model("run").evaluate(random_labels)["accuracy"] > 0.55


def test_folds_report_their_mean_and_standard_deviation(random_labels):
    metrics = train_small_model(random_labels, head="ridge", folds=3)
    assert len(metrics["fold_accuracies"]) == 3
    assert metrics["fold_mean"] == pytest.approx(metrics["accuracy"])
    assert metrics["fold_spread"] == pytest.approx(np.std(metrics["fold_accuracies"], ddof=1))


def test_folds_and_validation_fraction_are_exclusive(random_labels):
    with pytest.raises(InputError, match="`folds"):
        train_small_model(random_labels, folds=3, settings={"data.validation": 0.1})


def test_larger_data_is_held_out_once_and_then_trained_on():
    metrics = train_small_model(generate_step_function(6000, 2), head="linear", settings={"head.epochs": 1})
    assert metrics["rows"] == 1200
    assert metrics["training_rows"] == 6000
    assert "fold_mean" not in metrics


@pytest.fixture(scope="module")
def auto_metrics(module_directory):
    settings = {"budget": 100, "data.validation": 0.3}
    return train_small_model(generate_step_function(1500, 20), module_directory / "auto", settings, small_mlp=False)


@pytest.mark.slow
def test_auto_selects_trees_for_a_step_function(auto_metrics):
    assert {trial["head"] for trial in auto_metrics["heads_tried"]} == {"ridge", "mlp", "trees"}
    assert auto_metrics["head"] == "trees"


@pytest.mark.slow
def test_auto_stores_the_settings_of_the_best_trial(auto_metrics, module_directory):
    best = min(auto_metrics["heads_tried"], key=lambda trial: trial["log_loss"])
    assert best["settings"].items() <= read_settings(module_directory / "auto")["head"].items()


@pytest.mark.slow
def test_trials_are_scored_on_equally_many_rows(auto_metrics):
    assert len({trial["rows"] for trial in auto_metrics["heads_tried"]}) == 1


@pytest.mark.parametrize(
    ("options", "expected_head"),
    [({"head": "kernel"}, "kernel"), ({"settings": {"head.epochs": 2}}, "mlp"), ({"settings": {"budget": 0}}, "ridge")],
)
def test_explicit_head_or_zero_budget_skips_the_trials(options, expected_head, blobs):
    metrics = train_small_model(small_mlp=False, **options)
    assert metrics["head"] == expected_head
    assert "heads_tried" not in metrics


def run_length_trials(x, labels):
    settings = {
        "head.hidden": 32,
        "head.batch_size": 1024,
        "head.learning_rate": 0.05,
        "budget": 5,
        "data.validation": 0.3,
    }
    return train_small_model((x, labels), settings=settings, head="mlp", small_mlp=False)["heads_tried"]


@pytest.mark.slow
def test_mlp_trains_longer_while_validation_loss_falls(rng):
    x = rng.uniform(-1, 1, (3000, 2))
    trials = run_length_trials(x, labels=(x * 3 // 1).sum(1) % 2)  # a checkerboard
    assert len(trials) > 2
    assert trials[-1]["accuracy"] > trials[0]["accuracy"] + 0.03


@pytest.mark.slow
def test_mlp_stops_after_a_longer_trial_without_gain(rng):
    assert len(run_length_trials(rng.uniform(-1, 1, (1000, 2)), labels=rng.integers(2, size=1000))) == 2
