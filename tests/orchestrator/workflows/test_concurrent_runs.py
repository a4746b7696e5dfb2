"""Configurations, trials and baselines that share a real Ray pool at the same time."""

import logging
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mlflow import MlflowClient

from orchestrator import load_model, sweep
from orchestrator.pipeline.trainer import Trainer
from orchestrator.runs import read_metrics
from tasks.runtime.logs import logger
from tests.barrier_classifier import BarrierClassifier
from tests.fault_injection import wait_until
from tests.local_cluster import connect_driver, start_local_cluster
from tests.samples import SINGLE_FIT_SETTINGS, train_small_model, write_blobs

pytestmark = pytest.mark.slow

BASELINE_SETTINGS = {"baselines": True, "baseline_seconds": 2}  # too short for a baseline that imports torch
SUCCESSFUL_RUNS = [(column_count, seed) for column_count in (4, 7) for seed in (0, 1)]


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with start_local_cluster(tmp_path_factory.mktemp("home")) as cluster:
        cluster.add_node(cpus=2)
        with connect_driver(cluster.address):
            yield


def list_statuses(client):
    return sorted(run.info.status for run in client.search_runs(["1"]))


@pytest.fixture(scope="module")
def swept(cluster, module_directory):
    """A tracked sweep with baselines, whose first two configurations fail since their code is too short."""
    write_blobs("train.csv", 40, 1)
    write_blobs("test.csv", 10, 2)
    handler = BufferingHandler(capacity=10**6)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    grid = {"code.columns": [2, 4, 7], "seed": [0, 1]}
    sweep("train.csv", grid, out="sweep", head="ridge", code="hadamard", settings=BASELINE_SETTINGS)
    logger.removeHandler(handler)
    messages = [record.getMessage() for record in handler.buffer]
    return SimpleNamespace(directory=module_directory, messages=messages, client=MlflowClient())


def train_alone(swept, column_count, seed):
    """Repeat a configuration in this process, in run/, and return its directory in the sweep."""
    options = {"head": "ridge", "code": "hadamard", "columns": column_count, "seed": seed}
    train_small_model(swept.directory / "train.csv", settings=BASELINE_SETTINGS, **options)
    return swept.directory / "sweep" / f"columns={column_count},seed={seed}"


@pytest.mark.parametrize(("column_count", "seed"), SUCCESSFUL_RUNS)
def test_predictions_equal_those_of_the_run_alone(column_count, seed, swept):
    runs = (train_alone(swept, column_count, seed), "run")
    actual, expected = (load_model(run).probabilities(swept.directory / "test.csv") for run in runs)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_baselines_equal_those_of_the_run_alone(swept):
    def read_baselines(run):
        return {name: scores | {"seconds": 0} for name, scores in read_metrics(run)["baselines"].items()}

    assert read_baselines(train_alone(swept, 7, 1)) == read_baselines(Path("run"))


def test_concurrent_runs_share_their_baseline_fits(swept):
    runs = [swept.directory / "sweep" / f"columns={column_count},seed=0" for column_count in (4, 7)]
    assert len({read_metrics(run)["baselines"]["linear_softmax"]["seconds"] for run in runs}) == 1


def test_failures_are_logged_with_their_configuration(swept):
    labels = {message.split()[0] for message in swept.messages if "failed" in message}
    assert labels == {"[columns=2,seed=0]", "[columns=2,seed=1]"}


def test_parent_and_successful_runs_finish_in_mlflow(swept):
    assert list_statuses(swept.client) == ["FINISHED"] * (1 + len(SUCCESSFUL_RUNS))


def run_barrier_sweep(party_count, settings=()):
    """Run two configurations of one task each, since two classes need a single column."""
    write_blobs("train.csv", 20, 1, labels="ab")
    Path("barrier").mkdir(exist_ok=True)
    head = BarrierClassifier(str(Path("barrier").absolute()), party_count)
    return sweep("train.csv", {"seed": [0, 1]}, out="sweep", head=head, settings=SINGLE_FIT_SETTINGS | dict(settings))


def test_tasks_of_two_configurations_overlap():
    assert len(run_barrier_sweep(2, {"tracking.enabled": False})) == 2


@pytest.fixture
def sigint_handler():
    """Make SIGINT raise KeyboardInterrupt, since a background job inherits it as ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_interrupted_sweep_is_killed_in_mlflow_and_resumes(swept, sigint_handler):
    def interrupt_running_tasks():
        wait_until(lambda: len(list(Path().glob("barrier/*"))) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    shutil.copyfile(swept.directory / "mlflow.db", "mlflow.db")  # Creating a database takes seconds.
    client = MlflowClient()
    earlier_statuses = list_statuses(client)
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt_running_tasks)
        run_barrier_sweep(3)
    assert list_statuses(client) == [*earlier_statuses, *["KILLED"] * 3]
    Path("barrier/release").touch()
    run_barrier_sweep(3)
    assert list_statuses(client) == [*earlier_statuses, *["FINISHED"] * 3]


def test_speculative_trials_leave_the_selection_unchanged(rng, monkeypatch):
    def run_trial(trainer, candidate, original=Trainer.run_trial):
        thread_ids.add(threading.get_ident())
        return original(trainer, candidate)

    def list_trials(**options):
        settings = {**SINGLE_FIT_SETTINGS, "head.hidden": 16, "budget": 100}
        trials = train_small_model((x, labels), head="mlp", settings=settings, small_mlp=False, **options)[
            "heads_tried"
        ]
        return [(trial["head"], trial["settings"], trial["accuracy"]) for trial in trials]

    x = rng.normal(size=(200, 4))
    labels = (x[:, 0] * x[:, 1] > 0).astype(int)
    thread_ids = set()
    monkeypatch.setattr("orchestrator.pipeline.model_selection.MIN_SPECULATIVE_SECONDS", 0)
    monkeypatch.setattr(Trainer, "run_trial", run_trial)
    assert list_trials(out="concurrent", workers=2) == list_trials(out="sequential")
    assert len(thread_ids) > 1
