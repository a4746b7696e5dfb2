"""Baselines, their tuning and their comparison with the output code."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from codebooks import InputError
from orchestrator import sweep
from orchestrator.console import format_results, format_run_summary
from tests.samples import SINGLE_FIT_SETTINGS, SMALL_MLP_SETTINGS, train_small_model

NO_TIME_LIMIT = {"baseline_seconds": 1000}


@pytest.fixture(scope="module")
def isotropic_run():
    """The metrics of a run whose code is too short for its 12 classes, and scikit-learn's accuracy on its data."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 12, 2400)
    x = rng.normal(2 * np.eye(12)[labels])
    settings = {"data.validation": 0.3, "decoder": "logistic", "code.assignment": "given", **NO_TIME_LIMIT}
    test = (x[1400:], labels[1400:])
    metrics = train_small_model((x[:1400], labels[:1400]), "isotropic", settings, test=test, columns=4, baselines=True)
    return metrics, LogisticRegression().fit(x[:1000], labels[:1000]).score(*test)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nearest_class_mean", "lda", "softmax_network", "linear_softmax"])
def test_baseline_is_as_accurate_as_logistic_regression(isotropic_run, name):
    metrics, expected = isotropic_run
    assert metrics["baselines"][name]["accuracy"] == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_results_name_each_baseline_that_beats_the_code(isotropic_run):
    metrics, _ = isotropic_run
    assert format_results(metrics).count("beats the output code") == 4
    assert "beats" not in format_results(metrics | {"accuracy": 1})


@pytest.mark.slow
def test_test_labels_do_not_influence_tuning(rng):
    labels = rng.integers(0, 3, 400)
    x = rng.normal(1.5 * np.eye(4)[labels])
    train = (x[:100], labels[:100])
    options = {"head": "trees", "baselines": True, "settings": {"data.validation": 0.4, **NO_TIME_LIMIT}}
    correct = train_small_model(train, "correct", test=(x[100:], labels[100:]), **options)["baselines"]
    shifted = train_small_model(train, "shifted", test=(x[100:], (labels[100:] + 1) % 3), **options)["baselines"]
    assert "softmax_trees" in correct
    for name, scores in correct.items():
        assert scores["accuracy"] > 0.5 > shifted[name]["accuracy"]
        assert scores["settings"] == shifted[name]["settings"]
        assert scores["validation_accuracy"] == shifted[name]["validation_accuracy"]


@pytest.mark.slow
def test_sweep_reuses_only_identical_baseline_fits(blobs):
    settings = {**SMALL_MLP_SETTINGS, **SINGLE_FIT_SETTINGS, **NO_TIME_LIMIT, "tracking.enabled": False}
    grid = {"code.columns": [4, 6], "seed": [0, 1]}
    sweep("train.csv", grid, out="grid", baselines=True, workers=0, settings=settings)
    first, longer, reseeded = (
        json.loads(Path("grid", name, "metrics.json").read_bytes())["baselines"]
        for name in ("columns=4,seed=0", "columns=6,seed=0", "columns=4,seed=1")
    )
    assert longer["linear_softmax"]["seconds"] == first["linear_softmax"]["seconds"]
    assert reseeded["linear_softmax"]["seconds"] != first["linear_softmax"]["seconds"]
    assert [run["softmax_network"]["settings"]["hidden"] for run in (first, longer)] == [64, 96]


@pytest.fixture(scope="module")
def correlated_run():
    """A run's metrics on unbalanced classes with correlated noise and `baseline_seconds=0`, and LDA's accuracy."""
    rng = np.random.default_rng(0)
    labels = rng.choice(6, 2000, p=[0.5, 0.2, 0.1, 0.1, 0.05, 0.05])
    x = rng.normal(1.5 * np.eye(6)[labels]) @ rng.normal(size=(6, 6))
    train = (x[:800], labels[:800])
    test = (x[800:], labels[800:])
    metrics = train_small_model(train, "correlated", {"baseline_seconds": 0}, test=test, head="ridge", baselines=True)
    return metrics, LinearDiscriminantAnalysis().fit(*train).score(*test)


def test_lda_matches_scikit_learn(correlated_run):
    metrics, expected = correlated_run
    assert metrics["baselines"]["lda"]["accuracy"] == pytest.approx(expected, abs=0.015)


def test_nearest_class_mean_ignores_correlation(correlated_run):
    metrics, lda_accuracy = correlated_run
    assert metrics["baselines"]["nearest_class_mean"]["accuracy"] < lda_accuracy - 0.05


def test_lead_has_a_paired_interval(correlated_run):
    metrics, _ = correlated_run
    lda = metrics["baselines"]["lda"]
    unpaired_error = 1.96 * (2 * lda["accuracy"] * (1 - lda["accuracy"]) / metrics["rows"]) ** 0.5
    assert lda["lead"] == pytest.approx(metrics["accuracy"] - lda["accuracy"])
    assert 0 < lda["lead_error"] < 0.7 * unpaired_error


def test_zero_time_limit_runs_only_closed_forms(correlated_run):
    metrics, _ = correlated_run
    assert list(metrics["baselines"]) == ["nearest_class_mean", "lda"]
    assert "linear softmax, softmax network" in format_run_summary(metrics, "run")


def test_baselines_require_validation_rows(blobs):
    with pytest.raises(InputError, match="validation rows"):
        train_small_model(test="test.csv", baselines=True, settings={"data.validation": 0})


@pytest.fixture(scope="module")
def tagged_run():
    """The metrics of a multi-label run in which some rows have no tag, and the best possible precision at 1."""
    x = np.random.default_rng(0).normal(size=(900, 6))
    tags = (x > 0.7).astype(int)
    settings = {"data.validation": 0.3, **NO_TIME_LIMIT}
    test = (x[500:], tags[500:])
    metrics = train_small_model((x[:500], tags[:500]), "tagged", settings, test=test, head="ridge", baselines=True)
    return metrics, tags[500:].any(1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nearest_class_mean", "lda", "softmax_network", "linear_softmax"])
def test_multi_label_baseline_nears_the_best_precision(tagged_run, name):
    metrics, best = tagged_run
    assert best - 0.06 < metrics["baselines"][name]["accuracy"] <= best


@pytest.mark.slow
def test_multi_label_lead_is_the_difference_in_precision(tagged_run):
    metrics, _ = tagged_run
    lda = metrics["baselines"]["lda"]
    assert lda["lead"] == pytest.approx(metrics["precision_at_1"] - lda["accuracy"])


@pytest.mark.parametrize("validation_labels", ["a|unseen", "unseen"])
def test_baselines_ignore_validation_tags_that_training_lacks(validation_labels, rng):
    labels = ["a", "a|b", "b"] * 10 + [validation_labels] * 6 + ["a", "b"] * 3
    splits = ["train"] * 30 + ["val"] * 6 + ["test"] * 6
    frame = pd.DataFrame(rng.normal(size=(42, 3))).assign(label=labels, split=splits)
    options = {"label_separator": "|", "split_column": "split", "head": "ridge", "baselines": True}
    assert "lda" in train_small_model(frame, settings={"baseline_seconds": 0}, **options)["baselines"]
