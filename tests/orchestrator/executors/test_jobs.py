"""Job submission to a real head with a dashboard and token authentication."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from orchestrator.cli.entry_point import main
from tests.local_cluster import start_local_cluster
from tests.samples import run_cli, train_small_model

pytestmark = pytest.mark.slow

RAY_PATH = str(Path(sys.executable).with_name("ray"))
URI_WITH_PASSWORD = "postgresql://me:hunter2@127.0.0.1/runs"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A single node: several on one machine would overwrite each other's copy of a job's working directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("MLFLOW_TRACKING_URI")  # jobs would inherit it from the head
        with start_local_cluster(tmp_path_factory.mktemp("home"), dashboard=True, head_cpus=1) as cluster:
            yield cluster


@pytest.fixture
def submit(cluster):
    return lambda *arguments, **options: run_cli("submit", "--address", cluster.dashboard, *arguments, **options)


def test_submit_resolves_paths_and_streams_log(submit, blobs):
    Path("my config.yaml").write_text("head: {name: ridge}\ndata: {test: test.csv}\ntracking: {experiment: $(id) 'x'}")
    flags = ["--config", "my config.yaml", "--out", "run", "--cache", "cache", "--tracking-uri", "sqlite:///runs.db"]
    process = submit("train", "train.csv", *flags)
    assert "Ray actors: 1" in process.stdout
    assert "ray job stop" in process.stderr
    assert f"--set=data.test={Path.cwd()}/test.csv" in process.stdout  # the head may not have the config file
    assert json.loads(Path("run/metrics.json").read_text())["scored_on"] == "test"
    assert Path("runs.db").exists()
    assert "$(id) 'x'" in Path("run/settings.yaml").read_text()


@pytest.mark.parametrize("source", ["flag", "config", "environment"])
def test_submit_rejects_tracking_uri_with_password(source, cluster, blobs, monkeypatch, capsys):
    Path("config.yaml").write_text(f"tracking: {{uri: '{URI_WITH_PASSWORD}'}}")
    flags = {"flag": ["--tracking-uri", URI_WITH_PASSWORD], "config": ["--config", "config.yaml"], "environment": []}
    if source == "environment":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", URI_WITH_PASSWORD)
    assert main(["submit", "--address", cluster.dashboard, "train", "train.csv", "--out", "run", *flags[source]]) == 2
    message = capsys.readouterr().err
    assert "MLFLOW_TRACKING_URI" in message
    assert "hunter2" not in message


def test_detached_job_is_listed_without_password(cluster, submit, blobs):
    flags = ["--out", "run", "--dry-run", "--tracking-uri", "postgresql://127.0.0.1/runs"]
    environment = os.environ | {"MLFLOW_TRACKING_URI": URI_WITH_PASSWORD}
    job_id = submit("--detach", "train", "train.csv", *flags, env=environment).stdout.strip()
    listing = run_cli("job", "list", "--address", cluster.dashboard, command=RAY_PATH).stdout
    assert f"'{job_id}'" in listing
    assert "postgresql://127.0.0.1/runs" in listing
    assert "hunter2" not in listing


def test_submit_passes_sweep_grid(submit, blobs):
    flags = ["--out", "grid", "--cache", "cache", "--head", "ridge", "--set", "tracking.enabled=false"]
    submit("sweep", "train.csv", "--columns", "3,5", *flags)
    assert len(list(Path("grid").glob("*/model"))) == 2


def test_submitted_prediction_writes_parts_on_the_cluster(submit, blobs):
    train_small_model(head="ridge")
    assert "Ray actors: 1" in submit("predict", "run", "test.csv", "--out", "scores/", "--cache", "cache").stdout
    assert json.loads(Path("scores/_predictions.json").read_text())["rows"] == 50


def test_submit_returns_exit_status_of_job(submit):
    assert "missing.csv" in submit("train", "missing.csv", "--out", "run", expected_status=2).stdout


def test_submit_validates_settings_locally(cluster, capsys):
    assert main(["submit", "--address", cluster.dashboard, "train", "x.csv", "--out", "run", "--head", "nope"]) == 2
    assert "'nope'" in capsys.readouterr().err


def test_submit_reports_wrong_token(submit):
    environment = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    assert "cannot submit" in submit("train", "x.csv", "--out", "run", expected_status=2, env=environment).stderr


@pytest.fixture
def submit_with_ray(cluster, blobs, tmp_path):
    """A function that trains in a job with an uploaded working directory, which Ray deletes afterwards."""
    Path("code").mkdir()
    Path("code/notes.txt").write_text("uploaded by the user")
    command = ["job", "submit", "--address", cluster.dashboard, "--working-dir", "code", "--", "manyheads", "train"]
    command += [tmp_path / "train.csv", "--head", "ridge", "--cache", tmp_path / "cache", "--out"]
    return lambda out, **options: run_cli(*command, out, command=RAY_PATH, **options)


def test_job_rejects_output_in_temporary_working_directory(submit_with_ray):
    assert "Ray deletes" in submit_with_ray("run", expected_status=1).stdout


def test_job_with_temporary_working_directory_tracks_beside_run(submit_with_ray, tmp_path):
    assert "Ray actors: 1" in submit_with_ray(tmp_path / "runs/a").stdout
    assert Path("runs/mlflow.db").exists()
    assert list(Path("runs/mlruns").rglob("model.json"))


def test_dry_run_with_address_plans_for_cluster(cluster, blobs):
    assert (
        "Ray actors: 1" in run_cli("train", "train.csv", "--out=run", "--address", cluster.address, "--dry-run").stdout
    )
    assert not Path("run").exists()
    assert not Path("mlflow.db").exists()


def test_submitted_doctor_reports_failed_check_and_stores_rates(submit):
    flags = ["--cache", "cache", "--head", "ridge", "--backbone", "pixels", "--device", "cpu"]
    output = submit("doctor", "missing", *flags, expected_status=1).stdout
    assert re.search(f"FAILED +storage .* cannot access {Path.cwd()}/missing", output)
    assert list(json.loads(Path("cache/rates-core.json").read_text())["paces"]) == ["ridge"]
