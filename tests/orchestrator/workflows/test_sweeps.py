"""Sweeps, and their comparison from directories and from MLflow."""

import csv
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from orchestrator import load_model, sweep
from orchestrator.cli.entry_point import main
from orchestrator.runs import read_metrics
from tests.conftest import isolate_environment
from tests.samples import read_csv_rows, snapshot_directory, train_small_model, write_images

UNTRACKED = {"tracking.enabled": False}
PIXEL_OPTIONS = {"workers": 0, "backbone": "pixels", "size": 8, "settings": UNTRACKED}


def capture_output(*arguments, expected_status=0):
    with redirect_stdout(io.StringIO()) as output:
        status = main([*map(str, arguments)])
    assert status == expected_status
    return output.getvalue()


@pytest.mark.slow
class TestTrackedSweep:
    """A sweep of four configurations, of which the one with 2 columns fails."""

    ARGUMENTS = (
        *("sweep", "data.npz", "--out", "sweep", "--workers", 0, "--head", "kernel"),
        *("--code", "hadamard,one-vs-rest", "--columns", "2,5,11"),
    )

    @pytest.fixture(scope="class")
    @classmethod
    def output(cls):
        rng = np.random.default_rng(0)
        labels = rng.integers(0, 12, 600)
        x = rng.normal(2.5 * np.eye(12)[labels])
        np.savez("data.npz", X_train=x[:300], y_train=labels[:300], X_test=x[300:], y_test=labels[300:])
        return capture_output(*cls.ARGUMENTS, expected_status=1)

    @pytest.fixture(autouse=True)
    def enter_sweep_directory(self, output, isolated_environment, module_directory, monkeypatch):
        isolate_environment(monkeypatch, module_directory)

    @pytest.fixture
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient()

    @pytest.fixture
    def tracked_runs(self, client):
        """The parent MLflow run, followed by its children."""
        return sorted(client.search_runs(["1"]), key=lambda run: "mlflow.parentRunId" in run.data.tags)

    @pytest.fixture
    def rows(self):
        return json.loads(capture_output("compare", "sweep", "--json"))

    def test_failure_is_reported_and_does_not_stop_the_sweep(self, output, rows):
        assert output.count("at least 4 columns") == 1
        assert len(rows) == 3

    def test_repeated_sweep_leaves_finished_runs_unchanged(self):
        expected = {path: content for path, content in snapshot_directory("sweep").items() if path.name != "sweep.json"}
        capture_output(*self.ARGUMENTS, expected_status=1)
        assert expected.items() <= snapshot_directory("sweep").items()

    def test_runs_are_children_of_one_mlflow_run(self, tracked_runs):
        parent, *children = tracked_runs
        assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 3

    def test_mlflow_has_the_accuracy_of_every_decoder(self, tracked_runs):
        assert all("decoders.hamming.accuracy" in run.data.metrics for run in tracked_runs[1:])

    def test_comparison_is_sorted_by_accuracy(self, rows, tracked_runs):
        expected = sorted((run.data.metrics["accuracy"] for run in tracked_runs[1:]), reverse=True)
        assert [row["accuracy"] for row in rows] == expected

    def test_comparison_file_has_the_same_ranking(self, rows):
        assert [row["run"] for row in read_csv_rows("sweep/comparison.csv")] == [row["run"] for row in rows]

    def test_comparison_from_mlflow_equals_that_from_directories(self, rows):
        tracked = csv.DictReader(capture_output("compare", "--experiment", "manyheads", "--csv").splitlines())
        assert [float(row["difference"]) for row in tracked] == [row["difference"] for row in rows]

    def test_reported_decoder_accuracy_matches_the_stored_model(self, rows):
        run = Path("sweep", rows[0]["run"])
        expected = load_model(run).evaluate("data.npz", decoder="hamming")["accuracy"]
        assert read_metrics(run)["decoders"]["hamming"]["accuracy"] == expected

    def test_report_lists_runs_and_failures_and_is_logged(self, rows, client, tracked_runs):
        capture_output("report", "sweep")
        page = Path("sweep/report.html").read_text()
        assert all(row["run"] in page for row in rows)
        assert "at least 4 columns" in page
        assert "report.html" in [file.path for file in client.list_artifacts(tracked_runs[0].info.run_id)]


def test_sweep_extracts_features_once():
    write_images("images", 10)
    rows = sweep("images", {"head.name": ["ridge", "kernel"], "seed": [0, 1]}, out="sweep", **PIXEL_OPTIONS)
    assert sorted(read_metrics(Path("sweep", row["run"]))["images_extracted"] for row in rows) == [0, 0, 0, 20]


def test_only_runs_scored_on_the_same_rows_are_ranked_together():
    write_images("images", 10)
    options = {"head": "ridge", "backbone": "pixels"}
    train_small_model("images", "reference", size=8, **options)
    train_small_model("images", "other size", size=12, **options)
    train_small_model("images", "other rows", {"data.validation": 0.3}, size=8, **options)
    first, second, note = capture_output("compare", "reference", "other size", "other rows").split("\n\n")
    assert "other size" in first
    assert "other rows" in second
    assert "These 2 tables" in note


@pytest.fixture
def reported_sweep():
    """Write a finished sweep with a report, on images of which one is unreadable."""
    write_images("images", 10)
    Path("images/down/corrupt.png").write_bytes(b"not an image")
    sweep("images", {"seed": [0, 1]}, out="sweep", head="kernel", **PIXEL_OPTIONS)
    capture_output("report", "sweep")


@pytest.mark.slow
def test_finished_sweep_with_an_unreadable_image_is_not_run_again(reported_sweep):
    expected = snapshot_directory("sweep")
    sweep("images", {"seed": [0, 1]}, out="sweep", head="kernel", **PIXEL_OPTIONS)
    assert snapshot_directory("sweep") == expected


@pytest.mark.slow
def test_changed_sweep_moves_its_stale_report_to_the_backup(reported_sweep):
    sweep("images", {"seed": [0, 2]}, out="sweep", head="kernel", **PIXEL_OPTIONS)
    assert [path.parts[1] for path in Path("sweep").rglob("report.html")] == ["replaced"]


@pytest.mark.parametrize(("settings", "expected"), [({}, True), ({"compare_decoders": False}, False)])
def test_sweep_compares_decoders_by_default(settings, expected, blobs):
    [row] = sweep("train.csv", {"seed": [0]}, out="sweep", head="ridge", workers=0, settings=UNTRACKED | settings)
    assert (row["best_decoder"] is not None) == expected


def test_comparison_pools_runs_that_differ_only_in_their_seeds(rng):
    data = (rng.normal(size=(150, 30)), rng.integers(3, size=150))
    grid = {"seed": [0, 1], "head.units": [4, 8]}
    rows = sweep(data, grid, out="sweep", head="ridge", workers=0, settings=UNTRACKED)
    pooled = [row for row in rows if "units=8" in row["run"]]
    assert [row["seeds"] for row in pooled] == [2, 2]
    assert [row["validation_rows"] for row in pooled] == [150, 150]
    assert pooled[0]["mean_accuracy"] == pytest.approx(np.mean([row["accuracy"] for row in pooled]))
    assert pooled[0]["accuracy_spread"] > 0
