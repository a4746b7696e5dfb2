"""The actor pool on a real Ray whose nodes join and die, and which it shares with another job."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import sleep

import pytest
import ray

from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.cluster import FairShareClient
from orchestrator.executors.factory import open_executor
from orchestrator.executors.scheduling import ResourceRequest
from orchestrator.executors.sizing import SCALE_UP_DELAY_SECONDS
from tasks.runtime.executor import WorkerError
from tests.fault_injection import wait_until
from tests.local_cluster import (
    connect_driver,
    count_worker_nodes,
    list_live_actors,
    list_worker_pids,
    start_local_cluster,
)
from tests.manual_clock import ManualClock
from tests.synthetic_tasks import FaultyTask, FunctionTask, create_resources, get_node_id

pytestmark = pytest.mark.slow

SHORT_TASK = FunctionTask(partial(sleep, 0.1))
LONG_STAGE_TASKS = 5000  # more than any test lets finish


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with start_local_cluster(tmp_path_factory.mktemp("home")) as cluster, connect_driver(cluster.address):
        yield cluster


@pytest.fixture
def cluster(head):
    """The shared head, without the previous test's nodes."""
    for node in head.worker_nodes:
        head.kill_node(node)
    wait_until(lambda: count_worker_nodes() == 0)
    return head


def test_pool_waits_for_gpu_node_until_worker_timeout(cluster, caplog):
    caplog.set_level("INFO", "manyheads")
    clock = ManualClock()
    with (
        open_executor(ComputeSettings(device="cuda", worker_timeout=30), clock=clock) as pool,
        pytest.raises(WorkerError, match="1 GPU requested, 0 CPU and 0 GPU available"),
    ):
        pool.prepare_stage(create_resources(1, gpu_fraction=1))
    assert clock.now == 31
    assert "to start a node with a GPU" in caplog.text


def test_actor_reserves_one_core_so_that_smaller_node_can_take_over(cluster, tmp_path):
    large_node = cluster.add_node(cpus=8)
    with open_executor(ComputeSettings(workers=1)) as pool, ThreadPoolExecutor(1) as thread:
        pool.prepare_stage(create_resources(10, single_threaded=True))
        stage = thread.submit(list, pool.run_tasks([FaultyTask("block", tmp_path), FunctionTask(get_node_id)]))
        try:
            wait_until((tmp_path / "triggered").exists)
            wait_until(lambda: ray.available_resources()["CPU"] == 7)
            cluster.kill_node(large_node)
            small_node = cluster.add_node(cpus=1)
        finally:
            (tmp_path / "resume").touch()
        assert stage.result() == ["retried", small_node.node_id]


def test_actor_requests_that_die_with_node_count_as_one_failure(cluster, tmp_path):
    failing_node = cluster.add_node()
    with open_executor(ComputeSettings(), clock=ManualClock()) as pool:
        pool.prepare_stage(create_resources(30))
        results = pool.run_tasks([SHORT_TASK, FaultyTask("hang", tmp_path), *[SHORT_TASK] * 28])
        next(results)
        wait_until((tmp_path / "triggered").exists)
        pool.clock.sleep(SCALE_UP_DELAY_SECONDS + 1)
        wait_until(lambda: len(pool.dispatcher.registry.actors) > 20)  # these requests are waiting on the only node
        cluster.add_node()
        cluster.kill_node(failing_node)
        assert len(list(results)) == 29


def test_result_that_is_lost_with_its_node_is_computed_again(cluster, caplog):
    failing_node = cluster.add_node()
    with open_executor(ComputeSettings(workers=1)) as pool:
        pool.prepare_stage(create_resources(2))
        results = pool.run_tasks([FunctionTask(lambda: bytes(4 << 20))] * 2, ordered=True)
        next(results)
        wait_until(lambda: pool.idle_worker_count)
        cluster.kill_node(failing_node)
        cluster.add_node()
        assert len(next(results)) == 4 << 20
    assert "before its result was fetched" in caplog.text


def test_tasks_move_to_gpu_node_that_joins(cluster):
    cluster.add_node(cpus=1)
    task = FunctionTask(lambda: sleep(0.1) or ray.get_gpu_ids())
    with open_executor(ComputeSettings(workers=2)) as pool:
        pool.prepare_stage(create_resources(2, gpu_fraction=1))
        with closing(pool.run_tasks([task] * LONG_STAGE_TASKS)) as gpu_ids:
            assert next(gpu_ids) == []
            cluster.add_node(cpus=0, gpus=1)
            assert any(gpu_ids)


def test_fair_share_scheduler_occupies_no_worker_node(cluster):
    for _ in range(2):
        cluster.add_node()
    for _ in range(4):  # A random placement would pass one repetition in three.
        client = FairShareClient()
        client.send_report(ResourceRequest("CPU", 1, held_count=0, requested_count=1), is_starved=True)
        (scheduler,) = wait_until(lambda: list_live_actors("FairShareScheduler"))
        assert scheduler["Address"]["NodeID"] == get_node_id()
        ray.kill(ray.get_actor(scheduler["Name"], "manyheads"))
        wait_until(lambda: not list_live_actors("FairShareScheduler"))


def test_second_job_gets_fair_share_and_first_job_regains_it(cluster):
    def run_second_job():
        with open_executor(ComputeSettings(workers=2, worker_timeout=120)) as pool:
            pool.prepare_stage(create_resources(2))
            return list(pool.run_tasks([SHORT_TASK] * 4))

    cluster.add_node(cpus=2)
    task = FunctionTask(lambda: sleep(0.1) or os.getpid())
    with open_executor(ComputeSettings(workers=2)) as pool, ThreadPoolExecutor(1) as thread:
        pool.prepare_stage(create_resources(2))
        with closing(pool.run_tasks([task] * LONG_STAGE_TASKS)) as pids:
            original_pids = set()
            while len(original_pids) < 2:
                original_pids.add(next(pids))
            second_job = thread.submit(run_second_job)
            while not second_job.done():
                next(pids)
            assert len(second_job.result()) == 4
            assert len(original_pids & set(list_worker_pids())) == 1  # the first job kept running on its share
            assert any(pid not in original_pids for pid in pids)
