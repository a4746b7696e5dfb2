"""Training runs on a real Ray of two nodes: after a fault, the predictions are unchanged and few fits are repeated."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from mlflow import MlflowClient

from codebooks import InputError
from orchestrator import load_model
from tests.fault_injection import FaultyClassifier, read_fit_log, schedule_fault, wait_until
from tests.local_cluster import connect_to_two_gpu_nodes, list_worker_pids
from tests.samples import SINGLE_FIT_SETTINGS, read_csv_rows, train_small_model, write_images

pytestmark = pytest.mark.slow

COLUMN_COUNT = 8
BLOCK_SIZE = 2  # one actor gets four blocks


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with connect_to_two_gpu_nodes(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def disable_straggler_detection(monkeypatch):
    """On a loaded machine, replicas of slow tasks would add fits."""
    for module in ("scheduling", "actors"):
        monkeypatch.setattr(f"orchestrator.executors.{module}.MIN_STRAGGLER_SECONDS", math.inf)


@pytest.fixture
def expected_predictions(blobs, tmp_path):
    schedule_fault(tmp_path, "", 0)
    train_faulty_head(out="reference", workers=0)
    return predict_test_rows("reference")


def train_faulty_head(settings=SINGLE_FIT_SETTINGS, workers=1, **options):
    head = FaultyClassifier(str(Path.cwd()))
    return train_small_model(head=head, columns=COLUMN_COUNT, settings=settings, workers=workers, **options)


def predict_test_rows(run="run"):
    return load_model(run, trust=["tests.fault_injection.FaultyClassifier"]).predict("test.csv", 5)


def count_repeated_fits():
    return len(read_fit_log(Path())) - COLUMN_COUNT


@pytest.mark.parametrize(("fault", "warning"), [("crash", "an actor died"), ("out_of_memory", "the block is halved")])
def test_only_failed_block_is_retrained(fault, warning, expected_predictions, tmp_path, caplog):
    schedule_fault(tmp_path, fault, fit_index=3)
    train_faulty_head()
    assert warning in caplog.text
    assert predict_test_rows() == expected_predictions
    assert count_repeated_fits() < BLOCK_SIZE


def test_run_resumes_after_killed_driver_and_truncated_files(cluster, expected_predictions, tmp_path):
    schedule_fault(tmp_path, "hang", fit_index=5)
    program = (
        "from tests.samples import *; from tests.fault_injection import *; "
        f"train_small_model(head=FaultyClassifier({str(tmp_path)!r}), columns={COLUMN_COUNT}, "
        f"settings=SINGLE_FIT_SETTINGS, workers=1, address={cluster.address!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as driver:
        try:
            wait_until(lambda: (tmp_path / "triggered").exists() or driver.poll() is not None)
            assert driver.poll() is None
        finally:
            driver.kill()
    wait_until(lambda: not list_worker_pids())
    for pattern in ("run/unfinished/*/*/heads-*.safetensors", "cache/features-v*/*/shard-*"):
        path = min(tmp_path.glob(pattern))
        path.write_bytes(path.read_bytes()[:-9])
    train_faulty_head()
    assert predict_test_rows() == expected_predictions
    assert count_repeated_fits() < 2 * BLOCK_SIZE  # the truncated block, and part of the interrupted one


def test_run_resumes_after_full_disk(expected_predictions, tmp_path):
    schedule_fault(tmp_path, "full_disk", fit_index=5)
    with pytest.raises(OSError, match=r"cannot write .*heads-.*resumes"):
        train_faulty_head()
    train_faulty_head(workers=0)
    assert predict_test_rows() == expected_predictions
    assert count_repeated_fits() <= BLOCK_SIZE


def test_exception_in_head_fails_run_immediately(blobs, tmp_path):
    schedule_fault(tmp_path, "exception", fit_index=2)
    with pytest.raises(ZeroDivisionError):
        train_faulty_head(settings=SINGLE_FIT_SETTINGS | {"tracking.enabled": True})
    assert len(read_fit_log(tmp_path)) == 2
    assert [run.info.status for run in MlflowClient().search_runs(["1"])] == ["FAILED"]


def test_extraction_survives_killed_actor_and_concurrent_run_on_same_cache(weights, caplog):
    write_images("images", 200)
    options = {"data": "images", "size": 32, "head": "ridge", "device": "cpu", "settings": SINGLE_FIT_SETTINGS}
    train_small_model(out="reference", cache="other-cache", **options)

    def kill_actors_and_train():
        wait_until(lambda: list(Path("cache").glob("images-v1/*/*.arrow")))
        for pid in list_worker_pids():
            psutil.Process(pid).kill()
        return train_small_model(out="concurrent", **options)

    with ThreadPoolExecutor(1) as thread:
        concurrent_run = thread.submit(kill_actors_and_train)
        train_small_model(workers=1, **options)
    assert "an actor died" in caplog.text
    assert concurrent_run.result()["images_extracted"] < 400
    expected = load_model("reference").predict("images")
    for run in ("run", "concurrent"):
        actual = load_model(run).predict("images")
        assert actual["label"] == expected["label"]
        assert np.allclose(actual["probability"], expected["probability"], atol=0.01)


def test_actor_per_column_gives_same_model(blobs):
    options = {"columns": 3, "device": "cpu", "settings": SINGLE_FIT_SETTINGS}
    train_small_model(out="reference", **options)
    train_small_model(workers=None, columns_per_actor=1, **options)
    assert len({row["actor"] for row in read_csv_rows("run/columns.csv")}) == 3
    expected, actual = (load_model(run).predict("test.csv") for run in ("reference", "run"))
    assert actual["label"] == expected["label"]
    assert np.allclose(actual["probability"], expected["probability"], atol=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a GPU that Ray counts and torch cannot use")
def test_unusable_gpu_fails_run(blobs):
    with pytest.raises(InputError, match=r"cannot use one on .*(driver|CUDA).*device=.cpu"):
        train_small_model(workers=1)
    assert not Path("run/model").exists()


def test_directory_visible_only_to_driver_is_rejected_before_training(blobs, tmp_path):
    schedule_fault(tmp_path, "", 0)
    with pytest.raises(InputError, match="cannot access /proc/self/cwd/private: it is not on shared storage"):
        train_faulty_head(cache="/proc/self/cwd/private")
    assert read_fit_log(tmp_path) == []
