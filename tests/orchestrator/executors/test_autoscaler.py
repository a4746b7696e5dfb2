"""The actor pool with Ray's own autoscaler, which starts up to two nodes of one core and one declared GPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.factory import open_executor
from tests.fault_injection import wait_until
from tests.local_cluster import connect_driver, count_worker_nodes, start_autoscaled_cluster
from tests.synthetic_tasks import BlockOfColumns, FaultyTask, FunctionTask, create_resources, get_node_id

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with start_autoscaled_cluster(home, {"CPU": 1, "GPU": 1}, max_nodes=2) as address, connect_driver(address):
        yield


@pytest.fixture
def pool(cluster):
    """A pool on a cluster that has scaled down to its head, which also shows that the last pool released its nodes."""
    wait_until(lambda: count_worker_nodes() == 0)
    with open_executor(ComputeSettings(worker_timeout=180)) as pool:
        yield pool


def test_stage_starts_on_empty_cluster_and_splits_tasks_as_nodes_join(pool, tmp_path):
    def wait_for_both_nodes(column_count):
        (tmp_path / f"node-{get_node_id()}").touch()
        deadline = time.monotonic() + 180
        while len(list(tmp_path.glob("node-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return column_count

    pool.prepare_stage(create_resources(16))
    block_sizes = list(pool.run_tasks([BlockOfColumns(4, wait_for_both_nodes)] * 4))  # the plan for one node
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert sum(block_sizes) == 16
    assert min(block_sizes) == 2


def test_gpu_nodes_are_requested_and_released_while_last_task_runs(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.executors.sizing.IDLE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("orchestrator.executors.actors.Watchdog.monitor_actors", lambda *_: None)  # no replica
    pool.prepare_stage(create_resources(2, gpu_fraction=1))
    wait_until(lambda: count_worker_nodes() == 2)
    assert all(pool.run_tasks([FunctionTask(lambda: ray.get_gpu_ids())]))
    with ThreadPoolExecutor(1) as thread:
        stage = thread.submit(list, pool.run_tasks([FaultyTask("block", tmp_path)]))
        try:
            wait_until(lambda: count_worker_nodes() == 1)
        finally:
            (tmp_path / "resume").touch()
    assert stage.result() == ["retried"]
