"""The statistics by which runs are compared, and the identity of their rows."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from orchestrator.workflows.comparison_output import Comparison
from tasks.metrics.analysis import ScoredRun, compare_runs
from tasks.metrics.scored_rows import append_class_names, fingerprint_scored_rows, sort_by_id

BEST_HITS = np.random.default_rng(0).random(2000) < 0.8
WORSE_HITS = BEST_HITS & (np.random.default_rng(1).random(2000) < 0.9)


def create_run(name, hits, validation_accuracy=0.8, model_bytes=1, seed=0, settings=()):
    metrics = {"scored_on": "test", "scored_data": "same rows", "configuration": name, "seed": seed}
    metrics |= {"accuracy": hits.mean(), "validation_accuracy": validation_accuracy, "validation_rows": 100}
    metrics |= {"backbone_bytes": 0, "model_bytes": model_bytes, "seconds": {"train": 1}, "predict_microseconds": 1}
    return ScoredRun(f"{name},seed={seed}", metrics, hits, dict(settings))


@pytest.fixture
def group():
    runs = [
        create_run("large", BEST_HITS, 0.8, 9),
        create_run("small", WORSE_HITS, 0.795, 5),
        create_run("tiny", BEST_HITS, 0.7, 1),
    ]
    [group] = compare_runs(runs, 0.01)
    return group


def test_smallest_model_is_selected_on_validation_accuracy(group):
    assert [row["configuration"] for row in group.configurations if row["smallest"]] == ["small"]


def test_accuracy_has_a_wilson_interval(group):
    row = group.runs[-1]
    expected = stats.binomtest(int(WORSE_HITS.sum()), len(WORSE_HITS)).proportion_ci(method="wilson")
    assert (row["accuracy_low"], row["accuracy_high"]) == pytest.approx(expected, abs=1e-4)


def test_difference_has_a_paired_interval(group):
    row = group.runs[-1]
    expected = stats.ttest_rel(WORSE_HITS * 1.0, BEST_HITS * 1.0).confidence_interval()
    assert row["difference"] + np.array([-1, 1]) * row["difference_error"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def seeded_groups():
    runs = [create_run("a", BEST_HITS), create_run("a", WORSE_HITS, seed=1), create_run("b", BEST_HITS, model_bytes=2)]
    return compare_runs(runs, 0.01)


def test_difference_of_a_configuration_is_the_mean_over_its_seeds(seeded_groups):
    differences = {row["configuration"]: row["difference"] for row in seeded_groups[0].configurations}
    assert differences == pytest.approx({"b": 0, "a": (WORSE_HITS.mean() - BEST_HITS.mean()) / 2})


def test_copy_of_a_run_is_not_another_seed():
    run = create_run("a", BEST_HITS)
    assert compare_runs([run, run._replace(name="copy")], 0)[0].configurations[0]["seeds"] == 1


def test_text_recommends_a_configuration_and_names_no_seed(seeded_groups):
    text = repr(Comparison(seeded_groups, 1))
    assert "validation rows: a\n" in text
    assert "seed=" not in text


def test_configuration_shows_only_the_settings_that_differ():
    shared = {"code.columns": 8, "head.name": "mlp", "head.epochs": 5, "data.train": "/data/a.csv"}
    runs = [
        create_run("a", BEST_HITS, settings=shared | {"data.ignored": []}),
        create_run("b", BEST_HITS, settings=shared | {"data.ignored": ["x"], "data.train": "/data/b.csv"}),
        create_run("head=linear", BEST_HITS, settings=shared | {"head.name": "linear", "head.epochs": 9}),
    ]
    names = [row["configuration"] for row in compare_runs(runs, 0)[0].configurations]
    assert names == ["a: head=mlp train=a.csv", "b: head=mlp train=b.csv ignored=x", "head=linear: train=a.csv"]


@pytest.mark.parametrize("width", [60, 80, 120])
def test_text_fits_the_terminal(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    runs = [create_run(name * 150, BEST_HITS, seed=seed) for name in "ab" for seed in range(2)]
    assert max(map(len, repr(Comparison(compare_runs(runs, 0), 1)).splitlines())) <= width


def test_html_escapes_names():
    assert "<b>" not in Comparison(compare_runs([create_run("<b>", BEST_HITS)], 0), 1)._repr_html_()


def fingerprint_rows(ids, labels, classes):
    rows = append_class_names(pa.table({"id": ids, "label": labels, "predicted": labels}), classes)
    return fingerprint_scored_rows(sort_by_id(rows))


@pytest.mark.parametrize(
    ("ids", "labels", "classes", "is_same"),
    [
        (["2", "0", "1"], [0, 2, 2], ["b", "unused", "a"], True),
        ([0, 1, 3], [0, 0, 1], ["a", "b"], False),
        ([0, 1, 2], [0, 1, 1], ["a", "b"], False),
        ([0, 1, 2], [0, 0, 1], ["b", "a"], False),
    ],
)
def test_rows_are_identified_by_ids_and_labels(ids, labels, classes, is_same):
    assert (fingerprint_rows(ids, labels, classes) == fingerprint_rows([0, 1, 2], [0, 0, 1], ["a", "b"])) == is_same


@pytest.mark.parametrize(("labels", "is_same"), [([[5], [2, 5], []], True), ([[0], [0, 1], [1]], False)])
def test_tagged_rows_are_identified_whatever_the_order_of_the_tags(labels, is_same):
    first, second = (pa.table({"id": [0, 1, 2], "labels": tags}) for tags in (labels, [[0], [0, 1], []]))
    assert (fingerprint_scored_rows(first) == fingerprint_scored_rows(second)) == is_same
