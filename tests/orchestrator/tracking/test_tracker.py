"""What MLflow shows during a run, and after its driver was killed."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

from orchestrator.config.sections import TrackingSettings
from orchestrator.tracking import tracker
from orchestrator.tracking.mlflow_runs import HEARTBEAT_TIMEOUT_SECONDS, MlflowRunWriter
from orchestrator.tracking.store import TrackingStore
from tasks.runtime import progress
from tasks.runtime.progress import ProgressBar
from tasks.runtime.run_progress import RUN_PROGRESS, enter_stage
from tests.fault_injection import wait_until
from tests.samples import CLI_PATH, train_small_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database")]

TRACKED = {"tracking.enabled": True}


@pytest.fixture
def short_intervals(monkeypatch):
    for name in ("POLL_SECONDS", "LOG_INTERVAL_SECONDS", "RETRY_INTERVAL_SECONDS"):
        monkeypatch.setattr(tracker, name, 0.05)
    monkeypatch.setattr(progress, "MIN_RECORDED_SECONDS", 0)


@pytest.fixture
def active_experiment_id(monkeypatch):
    """The id of MLflow's active experiment, which is reset afterwards."""
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    return mlflow.set_experiment("active").experiment_id


def create_tracker():
    return tracker.RunTracker(TrackingStore(TrackingSettings()), "run", "key", {})


def open_run(key, heartbeat_time):
    writer = MlflowRunWriter(TrackingStore(TrackingSettings()), key, key, {}, "test", heartbeat_time)
    return writer, writer.open_run(None, heartbeat_time).run_id


def get_run(run_id):
    return MlflowClient().get_run(run_id)


def test_stage_and_progress_are_logged_while_the_run_is_running(short_intervals):
    with create_tracker() as run_tracker, enter_stage("extract"), ProgressBar("extract", 8, "images") as bar:
        run_id = run_tracker.wait_for_run_id()
        bar.update(2)
        wait_until(lambda: get_run(run_id).data.tags.get("progress") == "extract: 2 of 8 images")
        run = get_run(run_id)
    assert run.data.tags["stage"] == "extract"
    assert run.data.metrics["progress/extract - percent"] == 25
    assert run.data.metrics["throughput/extract - images per second"] > 0


def test_points_of_a_failed_write_are_logged_after_the_store_recovers(short_intervals, caplog):
    with create_tracker() as run_tracker:
        run_id = run_tracker.wait_for_run_id()
        MlflowClient().delete_run(run_id)  # MLflow rejects writes to a deleted run.
        RUN_PROGRESS.get().record_metrics({"loss/my@head": 0.5}, 1)
        wait_until(lambda: "cannot log the progress" in caplog.text)
        time.sleep(0.3)
        MlflowClient().restore_run(run_id)
    assert get_run(run_id).data.metrics == {"loss/my_head": 0.5}
    assert caplog.text.count("cannot log the progress") == 1


@pytest.mark.parametrize("is_enabled", [False, True])
def test_system_metrics_follow_the_mlflow_setting(is_enabled, short_intervals, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", str(is_enabled))
    with create_tracker() as run_tracker:
        run_id = run_tracker.wait_for_run_id()
        wait_until(lambda: "progress" in get_run(run_id).data.tags)
    assert ("system/cpu_utilization_percentage" in get_run(run_id).data.metrics) == is_enabled


def test_unresponsive_server_does_not_delay_training(blobs, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "OPEN_TIMEOUT_SECONDS", 0)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:  # It accepts connections and never responds.
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        train_small_model(head="ridge", tracking_uri=uri, settings=TRACKED)
        messages = caplog.text
    assert "cannot log" not in messages  # The first request was still waiting.
    assert "no response in 0 s" in messages


@pytest.mark.parametrize("interface", ["command", "python"])
def test_sigkill_of_the_process_group_marks_the_run_killed(interface, blobs):
    Path("config.yaml").write_text(json.dumps({"head": {"name": "mlp", "epochs": 100_000}, "data": {"folds": 0}}))
    source = "import manyheads; manyheads.train('train.csv', out='run', config='config.yaml', workers=0)"
    commands = {
        "command": [CLI_PATH, "train", "train.csv", "--out", "run", "--config", "config.yaml", "--workers", "0"],
        "python": [sys.executable, "-c", source],
    }
    client = MlflowClient()
    experiment_id = client.create_experiment("manyheads")
    with subprocess.Popen(commands[interface], start_new_session=True) as process:
        try:
            [run] = wait_until(lambda: client.search_runs([experiment_id], "tags.stage != ''"))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: get_run(run.info.run_id).info.status != "RUNNING")
    assert get_run(run.info.run_id).info.status == "KILLED"


def test_watchdog_of_a_killed_attempt_does_not_end_the_resumed_run():
    exit_time = time.time()
    writer, run_id = open_run("key", exit_time + 1)
    writer.end_run("KILLED", exit_time)
    assert get_run(run_id).info.status == "RUNNING"


def test_next_run_ends_only_runs_whose_heartbeat_timed_out():
    writer, lost_id = open_run("lost", time.time() - HEARTBEAT_TIMEOUT_SECONDS - 1)
    _, alive_id = open_run("alive", time.time() - 60)
    foreign_id = MlflowClient().create_run(writer.store.experiment_id, start_time=1).info.run_id
    with create_tracker():
        pass
    statuses = [get_run(run_id).info.status for run_id in (lost_id, alive_id, foreign_id)]
    assert statuses == ["KILLED", "RUNNING", "RUNNING"]


def test_live_run_that_was_ended_after_a_late_heartbeat_runs_again(short_intervals, monkeypatch):
    with create_tracker() as run_tracker:
        run_id = run_tracker.wait_for_run_id()
        MlflowClient().set_terminated(run_id, "KILLED")
        monkeypatch.setattr(tracker, "HEARTBEAT_TIMEOUT_SECONDS", 0)
        wait_until(lambda: get_run(run_id).info.status == "RUNNING")
    assert get_run(run_id).info.status == "FAILED"


def test_run_is_logged_to_the_active_experiment(blobs, active_experiment_id):
    metrics = train_small_model(head="ridge", settings=TRACKED)
    assert get_run(metrics["mlflow_run_id"]).info.experiment_id == active_experiment_id


def test_named_experiment_overrides_the_active_one(active_experiment_id):
    assert TrackingStore(TrackingSettings(experiment="named")).experiment_id != active_experiment_id


def test_active_experiment_does_not_apply_to_another_store(active_experiment_id):
    Path("other.db").write_bytes(Path("mlflow.db").read_bytes())
    store = TrackingStore(TrackingSettings(uri=f"sqlite:///{Path.cwd()}/other.db"))
    assert store.experiment_id != active_experiment_id


def test_run_is_a_child_of_the_active_run_which_stays_running(blobs):
    with mlflow.start_run(experiment_id=MlflowClient().create_experiment("other")) as parent:
        child = get_run(train_small_model(head="ridge", settings=TRACKED)["mlflow_run_id"])
        parent_status = get_run(parent.info.run_id).info.status
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.info.experiment_id == parent.info.experiment_id
    assert parent_status == "RUNNING"
