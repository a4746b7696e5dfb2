"""Logging runs to a SQLite store, in the process and through the sidecar."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event

from codebooks import InputError
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from orchestrator.config.sections import TrackingSettings
from orchestrator.tracking.mlflow_runs import MlflowRunWriter
from orchestrator.tracking.sidecar import Sidecar, run_sidecar
from orchestrator.tracking.store import TrackingStore
from orchestrator.tracking.tracker import build_run_record
from tests.fault_injection import wait_until
from tests.samples import CLI_PATH, run_cli, snapshot_directory, train_small_model, write_blobs

pytestmark = pytest.mark.slow

TRACKED = {"tracking.enabled": True}
TRAIN_ARGUMENTS = ["train", "train.csv", "--workers", "0", "--head", "ridge", "--code", "one-vs-rest", "--out", "run"]


def list_runs():
    client = MlflowClient()
    return client.search_runs([client.get_experiment_by_name("manyheads").experiment_id])


def list_statuses():
    return [run.info.status for run in list_runs()]


@pytest.fixture(scope="module")
def logged(module_directory, empty_database):
    """The store after the same training command ran twice."""
    shutil.copyfile(empty_database, module_directory / "mlflow.db")
    write_blobs("train.csv", 40, 1)
    write_blobs("test.csv", 10, 2)
    metrics = train_small_model(test="test.csv", columns=7, settings=TRACKED)
    train_small_model(test="test.csv", columns=7, settings=TRACKED)
    runs = list_runs()
    return SimpleNamespace(metrics=metrics, runs=runs, run=runs[0], client=MlflowClient())


def test_repeated_command_logs_one_finished_run(logged):
    assert [(run.info.run_id, run.info.status) for run in logged.runs] == [
        (logged.metrics["mlflow_run_id"], "FINISHED")
    ]


def test_settings_are_logged_as_params(logged):
    assert {"head.epochs": "15", "code.columns": "7", "seed": "0"}.items() <= logged.run.data.params.items()


def test_resolved_head_defaults_are_logged(logged):
    assert "head.batch_size" in logged.run.data.params


def test_compute_settings_are_logged_as_tags(logged):
    assert logged.run.data.tags["compute.workers"] == "0"


def test_dataset_and_source_are_logged(logged):
    assert logged.run.inputs.dataset_inputs[0].dataset.name == "train.csv"
    assert logged.run.data.tags["mlflow.source.name"]


def test_metrics_are_logged_by_dotted_key(logged):
    expected = {key: logged.metrics[key] for key in ("accuracy", "min_distance", "model_bytes")}
    expected["seconds.train"] = logged.metrics["seconds"]["train"]
    assert expected.items() <= logged.run.data.metrics.items()


def test_counts_are_params_and_not_metrics(logged):
    assert {"seed": "0", "columns": "7", "rows": str(logged.metrics["rows"])}.items() <= logged.run.data.params.items()
    assert not {"seed", "classes", "columns", "rows"} & set(logged.run.data.metrics)


def test_column_figures_are_a_table(logged):
    table = logged.client.load_table(logged.run.info.experiment_id, "columns.json")
    assert table["column"].tolist() == list(range(1, 8))
    assert {"train_loss", "loss", "error"} <= set(table)


def test_loss_has_one_step_per_epoch(logged):
    history = logged.client.get_metric_history(logged.run.info.run_id, "loss/mlp")
    table = logged.client.load_table(logged.run.info.experiment_id, "columns.json")
    assert [point.step for point in history] == list(range(1, 16))
    assert history[-1].value == pytest.approx(table["train_loss"].mean(), rel=1e-4)


def test_artifacts_contain_the_run(logged, module_directory):
    artifacts = Path(logged.client.download_artifacts(logged.run.info.run_id, ""))
    assert (artifacts / "codebook.csv").read_text() == (module_directory / "run/codebook.csv").read_text()
    assert load_model(artifacts).evaluate(module_directory / "test.csv")["accuracy"] == logged.metrics["accuracy"]


def test_logged_model_keeps_its_subdirectories(logged, module_directory, database):
    shutil.copytree(module_directory / "run", "run")
    Path("run/model/text").mkdir()
    Path("run/model/text/weights").touch()
    writer = MlflowRunWriter(TrackingStore(TrackingSettings()), "run", "key", {}, "test", time.time())
    run = writer.open_run(None, time.time())
    writer.log_results(run, build_run_record(Path("run"), ["model/text/weights"]))
    [model] = writer.store.client.search_logged_models([run.experiment_id])
    assert Path(model.artifact_location, "text/weights").exists()


def test_run_that_raises_is_marked_failed(blobs, database):
    with pytest.raises(InputError, match="diverged"):
        train_small_model(settings=TRACKED | {"head.learning_rate": 1e30})
    assert list_statuses() == ["FAILED"]


def test_run_is_logged_after_an_outage(blobs, database, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as bound_socket:  # It is not listening, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{bound_socket.getsockname()[1]}"
        metrics = train_small_model(head="ridge", tracking_uri=uri, settings=TRACKED)
    assert metrics["mlflow_run_id"] is None
    assert "logs it later" in caplog.text
    assert b"hunter2" not in b"".join([caplog.text.encode(), *snapshot_directory("run").values()])
    assert train_small_model(head="ridge", settings=TRACKED) == metrics | {"mlflow_run_id": list_runs()[0].info.run_id}


def test_store_limits_http_retries(monkeypatch):
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", raising=False)
    TrackingStore(TrackingSettings())
    assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "2"


# A sitecustomize module for every process of a command. It signals the process group after the nth matching statement.
SIGNAL_HOOK = """
import os
from sqlalchemy import Engine, event

statements = []

@event.listens_for(Engine, "after_cursor_execute")
def count_statement(connection, cursor, statement, *arguments):
    if statement.strip().startswith({prefix!r}):
        statements.append(statement)
        if len(statements) == {count}:
            os.killpg(0, {signal_number})
"""


def train_until_signal(entry_point, prefix, count, signal_number, expected_status):
    Path("site").mkdir()
    hook = SIGNAL_HOOK.format(prefix=prefix, count=count, signal_number=int(signal_number))
    Path("site/sitecustomize.py").write_text(hook)
    source = (
        f"import signal, sys; from orchestrator.cli.entry_point import {entry_point}; "
        f"signal.signal(signal.SIGTERM, signal.default_int_handler); sys.exit({entry_point}())"
    )
    python_path = os.pathsep.join(filter(None, [str(Path("site").absolute()), os.environ.get("PYTHONPATH")]))
    options = {"env": os.environ | {"PYTHONPATH": python_path}, "start_new_session": True}
    run_cli("-c", source, *TRAIN_ARGUMENTS, command=sys.executable, expected_status=expected_status, **options)


def test_sigkill_during_database_creation_leaves_no_database(blobs):
    train_until_signal("run_program", "CREATE TABLE", 2, signal.SIGKILL, -signal.SIGKILL)
    assert not Path("mlflow.db").exists()
    assert main(TRAIN_ARGUMENTS) == 0
    assert list_statuses() == ["FINISHED"]


@pytest.mark.parametrize("entry_point", ["run_program", "main"], ids=["sidecar", "in_process"])
@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("CREATE TABLE", "KILLED"), ("INSERT INTO runs", "KILLED"), ("INSERT INTO datasets", "FINISHED")],
)
def test_sigterm_leaves_no_run_running(prefix, expected, entry_point, blobs, request):
    if prefix != "CREATE TABLE":
        request.getfixturevalue("database")
    train_until_signal(entry_point, prefix, 1, signal.SIGTERM, 130)
    assert list_statuses() == [expected]


@pytest.mark.parametrize("head", ["auto", "mlp"])
def test_command_on_a_small_table_imports_neither_mlflow_nor_torch(head, blobs, database):
    source = (
        "import sys; from orchestrator.cli.entry_point import run_program; "
        "run_program(); print({'mlflow', 'torch'} & {*sys.modules})"
    )
    Path("tasks.py").write_text("raise SystemExit")  # The sidecar must not import this module.
    process = run_cli("-Pc", source, "train", "train.csv", "--head", head, "--out", "run", command=sys.executable)
    assert process.stdout.endswith("set()\n")
    assert list_statuses() == ["FINISHED"]


def test_sidecar_imports_no_data_library(blobs, database):
    train_small_model(head="ridge")
    writer = MlflowRunWriter(TrackingStore(TrackingSettings()), "run", "key", {}, "test", time.time())
    with run_sidecar():
        run = Sidecar.current.run_call(partial(writer.open_run, None, time.time()))
        Sidecar.current.run_call(partial(writer.log_results, run, build_run_record(Path("run"), [])))
        modules = Sidecar.current.run_call(partial(eval, "set(__import__('sys').modules)"))
    assert list_statuses() == ["FINISHED"]
    assert modules & {"mlflow", "numpy", "pandas", "pyarrow", "scipy"} == {"mlflow"}


def test_sweep_records_the_ids_of_runs_that_finish_before_mlflow_is_loaded(blobs, database):
    run_cli("sweep", *TRAIN_ARGUMENTS[1:], "--seed", "0,1")
    children = [run.info for run in list_runs() if "mlflow.parentRunId" in run.data.tags]
    recorded_ids = [json.loads(path.read_text())["mlflow_run_id"] for path in Path("run").glob("*/metrics.json")]
    assert sorted((child.run_id, child.status) for child in children) == [
        (id_, "FINISHED") for id_ in sorted(recorded_ids)
    ]


def test_run_finishes_after_its_sidecar_dies(blobs, database):
    with subprocess.Popen([CLI_PATH, *TRAIN_ARGUMENTS], stderr=subprocess.PIPE, text=True) as process:
        wait_until(psutil.Process(process.pid).children)[0].kill()
        assert process.stderr.read().count("the same command logs later") == 1
        assert process.wait() == 0
    assert main(TRAIN_ARGUMENTS) == 0
    assert list_statuses() == ["FINISHED"]


def test_deleted_experiment_is_reported_and_can_be_restored(blobs, database, capsys):
    client = MlflowClient()
    experiment_id = client.create_experiment("manyheads")
    client.delete_experiment(experiment_id)
    assert main(TRAIN_ARGUMENTS) == 0
    assert main(["compare"]) == 2
    assert capsys.readouterr().err.count(f"`mlflow experiments restore --experiment-id {experiment_id}`") == 3
    client.restore_experiment(experiment_id)
    assert main(TRAIN_ARGUMENTS) == 0
    assert list_statuses() == ["FINISHED"]


def test_artifacts_are_stored_beside_a_database_in_another_directory(blobs, empty_database, tmp_path):
    Path("jo@example.com").mkdir()
    shutil.copyfile(empty_database, "jo@example.com/mlflow.db")
    uri = f"sqlite:///{tmp_path}/jo@example.com/mlflow.db"
    train_small_model(head="ridge", tracking_uri=uri, settings=TRACKED)
    assert uri in Path("run/settings.yaml").read_text()
    assert list(Path("jo@example.com/mlruns").rglob("model.json"))
    assert not Path("mlruns").exists()


def test_concurrent_commands_share_a_new_database(blobs):
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    directories = ["run0", "run1", "run2"]
    processes = [subprocess.Popen([CLI_PATH, *TRAIN_ARGUMENTS[:-1], out], env=environment) for out in directories]
    assert [process.wait(200) for process in processes] == [0] * 3
    run_ids = [json.loads(Path(out, "metrics.json").read_text())["mlflow_run_id"] for out in directories]
    assert sorted(run.info.run_id for run in list_runs() if run.info.status == "FINISHED") == sorted(run_ids)


def test_concurrent_inserts_of_one_dataset_both_succeed(blobs, database):
    train_small_model(head="ridge")
    store = TrackingStore(TrackingSettings())
    writers = [MlflowRunWriter(store, name, name, {}, "test", time.time()) for name in ("first", "second")]
    open_runs = [writer.open_run(None, time.time()) for writer in writers]
    record = build_run_record(Path("run"), [])
    barrier = threading.Barrier(2, timeout=60)

    def synchronize_inserts(connection, cursor, statement, *arguments):
        """Hold each transaction until both have found the dataset missing."""
        if statement.startswith("INSERT INTO datasets"):
            barrier.wait()

    event.listen(Engine, "before_cursor_execute", synchronize_inserts)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda writer, run: writer.log_results(run, record), writers, open_runs))
    finally:
        event.remove(Engine, "before_cursor_execute", synchronize_inserts)
    assert [(run.info.status, len(run.inputs.dataset_inputs)) for run in list_runs()] == [("FINISHED", 1)] * 2
