"""The actor pool, with small tasks on a real Ray of two nodes. Each node has one core and one declared GPU.

The pool's clock is manual, so a loaded machine causes no timeouts or stragglers.
"""

import importlib
import os
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest
import ray

from codebooks import InputError
from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.factory import open_executor
from tasks.runtime.executor import StageResources, WorkerError
from tasks.runtime.logs import set_context_variable
from tasks.runtime.run_progress import EPOCH_LISTENER, RUN_PROGRESS, EpochReport, RunProgress, report_epoch
from tests.fault_injection import wait_until
from tests.local_cluster import connect_to_two_gpu_nodes, list_worker_pids
from tests.manual_clock import ManualClock
from tests.synthetic_tasks import BlockOfColumns, FaultyTask, FunctionTask, create_resources, get_node_id

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with connect_to_two_gpu_nodes(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def idle_cluster(cluster):
    """Wait until the previous test's actors have released their resources."""
    wait_until(lambda: [ray.available_resources().get(name) for name in ("CPU", "GPU")] == [2, 2])


@contextmanager
def open_pool(resources, **settings):
    with open_executor(ComputeSettings(**settings), clock=ManualClock()) as pool:
        pool.prepare_stage(resources)
        yield pool


@contextmanager
def run_in_background(pool, tasks):
    """Yield a future of the results. If the block fails, the pool is cancelled, so that its thread ends."""
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(list, pool.run_tasks(tasks))
        try:
            yield future
        except BaseException:
            pool.cancel()
            raise


def test_actor_reports_epochs_and_system_metrics_while_its_task_runs(tmp_path):
    signal_path = tmp_path / "received"
    progress = RunProgress(system_interval=1000)
    epochs = set()

    def report_two_epochs():
        report_epoch(EpochReport("fit", range(1), 0, 2, 1.0))
        wait_until(signal_path.exists)
        report_epoch(EpochReport("fit", range(1), 1, 2, 0.5))

    def receive_report(report):
        epochs.add(report.epoch)
        signal_path.touch()

    with (
        set_context_variable(EPOCH_LISTENER, receive_report),
        set_context_variable(RUN_PROGRESS, progress),
        open_executor(ComputeSettings()) as pool,
    ):
        pool.prepare_stage(create_resources(1))
        list(pool.run_tasks([FunctionTask(report_two_epochs)]))
    assert epochs == {0, 1}
    assert "system/cpu_utilization_percentage" in {point.key for point in progress.points}


def test_pool_runs_each_task_once_in_actors():
    tasks = [FunctionTask(lambda index=index: (index, os.getpid())) for index in range(10)]
    with open_pool(create_resources(10), workers=16) as pool:
        results = list(pool.run_tasks(tasks))
    assert sorted(index for index, _ in results) == list(range(10))
    assert os.getpid() not in dict(results).values()


def test_task_exception_is_reraised_and_actors_are_killed():
    def reject_input():
        raise InputError("invalid task")

    with open_pool(create_resources(1)) as pool:
        with pytest.raises(InputError, match=r"^invalid task$"):
            list(pool.run_tasks([FunctionTask(reject_input)]))
        wait_until(lambda: not list_worker_pids())


def test_module_that_only_the_driver_can_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "driver_only.py").write_text("def get_value():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    task = FunctionTask(importlib.import_module("driver_only").get_value)
    with open_pool(create_resources(1)) as pool, pytest.raises(InputError, match=r"'driver_only'.*PYTHONPATH"):
        list(pool.run_tasks([task]))


def test_short_stage_requests_no_actors_beyond_live_nodes():
    with open_pool(create_resources(10)) as pool:
        actor_counts = {len(pool.dispatcher.registry.actors) for _ in pool.run_tasks([BlockOfColumns(1)] * 10)}
    assert actor_counts == {2}


def test_ordered_results_follow_task_order(tmp_path):
    def wait_for_later_task():
        while not (tmp_path / "triggered").exists():
            time.sleep(0.05)
        return "first"

    tasks = [FunctionTask(wait_for_later_task), BlockOfColumns(2), FunctionTask((tmp_path / "triggered").touch)]
    with open_pool(create_resources(64)) as pool:
        assert list(pool.run_tasks(tasks, ordered=True)) == ["first", 2, None]


def test_ordered_stage_runs_one_window_ahead_of_paused_consumer(tmp_path):
    tasks = [FunctionTask((tmp_path / f"task-{index}").touch) for index in range(20)]
    with open_pool(create_resources(20), workers=1) as pool:
        results = pool.run_tasks(tasks, ordered=True)
        next(results)
        wait_until((tmp_path / "task-4").exists)
        list(pool.create_view().run_tasks([BlockOfColumns(1)]))  # it gets the actor only if the older stage waits
        assert len(list(tmp_path.glob("task-*"))) == 5
        assert len(list(results)) == 19


@pytest.mark.parametrize(
    ("failing_task", "expected"),
    [(FunctionTask(lambda: 1 / 0), ZeroDivisionError), (FunctionTask(index for index in ()), TypeError)],
    ids=["exception", "unpicklable"],
)
def test_failure_of_one_view_does_not_affect_another(failing_task, expected, tmp_path, caplog):
    with open_pool(create_resources(2)) as pool, run_in_background(pool, [FaultyTask("block", tmp_path)]) as future:
        wait_until((tmp_path / "triggered").exists)
        with pytest.raises(expected):
            list(pool.create_view().run_tasks([failing_task]))
        pool.release_workers()
        (tmp_path / "resume").touch()
        assert future.result(timeout=180) == ["retried"]
    assert "an actor died" not in caplog.text


def test_cancellation_kills_running_task(tmp_path):
    with (
        open_pool(create_resources(1)) as pool,
        run_in_background(pool.create_view(), [FaultyTask("hang", tmp_path)]) as future,
    ):
        wait_until((tmp_path / "triggered").exists)
        pool.cancel()
        assert isinstance(future.exception(timeout=60), CancelledError)
        wait_until(lambda: not list_worker_pids())


def test_wait_for_actor_of_another_view_is_measured_and_does_not_time_out(tmp_path):
    with (
        open_pool(create_resources(1), workers=1, worker_timeout=1) as pool,
        run_in_background(pool.create_view(), [FaultyTask("block", tmp_path)]),
    ):
        wait_until((tmp_path / "triggered").exists)
        with run_in_background(pool, [BlockOfColumns(1)]) as future:
            wait_until(lambda: any(stage.queued_time is not None for stage in pool.dispatcher.stages))
            pool.clock.sleep(3)
            wait_until(lambda: pool.dispatcher.stages[1].queued_seconds)
            (tmp_path / "resume").touch()
            assert future.result(timeout=180) == [1]
    assert pool.queued_seconds == 3


def test_actors_survive_alternating_gpu_and_cpu_stages():
    pids = []
    with open_pool(create_resources(1)) as pool:
        for gpu_fraction in (0, 1, 0, 1):
            pool.prepare_stage(create_resources(1, gpu_fraction))
            pids += pool.run_tasks([FunctionTask(os.getpid)])
    assert pids[:2] == pids[2:]


def test_shared_field_is_serialized_once():
    serialized = []

    class LargeValue:
        def __reduce__(self):
            serialized.append(self)
            return range, (5,)

    @dataclass(frozen=True)
    class ScaledSum:
        factor: int
        values: object
        shared_fields = ("values",)

        def run(self, device):
            return self.factor * sum(self.values)

    value = LargeValue()
    with open_pool(create_resources(1)) as pool:
        assert sorted(pool.run_tasks([ScaledSum(factor, value) for factor in range(4)])) == [0, 10, 20, 30]
    assert serialized == [value]


def test_task_of_crashed_actor_is_retried(tmp_path, caplog):
    with open_pool(create_resources(1)) as pool:
        assert list(pool.run_tasks([FaultyTask("crash", tmp_path)])) == ["retried"]
    assert "an actor died" in caplog.text


def test_task_is_halved_after_memory_error():
    task = BlockOfColumns(2, lambda count: count if count == 1 else bytearray(1 << 50))
    with open_pool(create_resources(1)) as pool:
        assert list(pool.run_tasks([task])) == [1, 1]


def test_actors_that_cannot_start_fail_the_stage(monkeypatch):
    monkeypatch.setattr("orchestrator.executors.dispatcher.MAX_FAILED_STARTS", 1)

    class CrashingProbe:
        def check_access(self, node):
            os._exit(1)

    with open_executor(ComputeSettings()) as pool, pytest.raises(WorkerError, match="actors keep dying"):
        pool.dispatcher.registry.probe = CrashingProbe()
        pool.prepare_stage(create_resources(1))
        list(pool.run_tasks([BlockOfColumns(1)]))


def test_straggler_is_replicated_and_slow_replica_is_killed(tmp_path, caplog):
    caplog.set_level("INFO", "manyheads")
    with open_pool(create_resources(2)) as pool:
        results = pool.run_tasks([FaultyTask("hang", tmp_path), BlockOfColumns(1)])
        assert next(results) == 1
        wait_until((tmp_path / "triggered").exists)
        pool.clock.sleep(11)
        assert list(results) == ["retried"]
        assert "is a straggler" in caplog.text
        wait_until(lambda: len(list_worker_pids()) == 1)


def test_only_actor_is_replaced_when_frozen(tmp_path):
    with (
        open_pool(create_resources(1), workers=1) as pool,
        run_in_background(pool, [FaultyTask("freeze", tmp_path)]) as future,
    ):
        wait_until((tmp_path / "triggered").exists)
        wait_until(lambda: psutil.STATUS_STOPPED in [psutil.Process(pid).status() for pid in list_worker_pids()])
        pool.clock.sleep(61)
        assert future.result(timeout=180) == ["retried"]


def test_only_actor_is_replaced_when_stalled_for_worker_timeout(tmp_path, caplog):
    with (
        open_pool(create_resources(1), workers=1, worker_timeout=100) as pool,
        run_in_background(pool, [FaultyTask("hang", tmp_path)]) as future,
    ):
        wait_until((tmp_path / "triggered").exists)
        pool.clock.sleep(61)
        wait_until(lambda: "is blocked" in caplog.text)
        assert "is replaced" not in caplog.text
        pool.clock.sleep(101)
        assert future.result(timeout=180) == ["retried"]
    assert "is replaced" in caplog.text


def test_stage_times_out_while_another_job_holds_all_cores():
    with open_pool(create_resources(2)):
        wait_until(lambda: len(list_worker_pids()) == 2 and not ray.available_resources().get("CPU"))
        with open_executor(ComputeSettings(worker_timeout=0.1)) as starved_pool:
            starved_pool.prepare_stage(create_resources(1))
            with pytest.raises(WorkerError, match="1 CPU requested, 0 CPU and 2 GPU available"):
                list(starved_pool.run_tasks([BlockOfColumns(1)]))


def test_gpu_plan_is_not_split_to_fill_idle_gpus():
    with open_pool(create_resources(8, gpu_fraction=1)) as pool:
        assert pool.worker_count == 2
        assert list(pool.run_tasks([BlockOfColumns(8)])) == [8]


def test_actors_share_gpus_only_in_stage_with_more_tasks_than_gpus():
    task = FunctionTask(lambda: ray.get_runtime_context().get_assigned_resources()["GPU"])
    with open_pool(create_resources(1, gpu_fraction=1), gpus_per_actor=0.5, workers=3) as pool:
        assert list(pool.run_tasks([task])) == [1]
        pool.prepare_stage(create_resources(8, gpu_fraction=1))
        assert pool.worker_count == 3
        assert set(pool.run_tasks([task] * 3)) == {0.5}


def test_actor_is_reused_by_next_stage_and_unloads_previous_module():
    def register_unload_hook():
        sys.modules["json"].unload = lambda: os.environ.update(UNLOADED="yes")
        return os.getpid()

    get_state = FunctionTask(lambda: (os.getpid(), "UNLOADED" in os.environ))
    with open_pool(create_resources(1)) as pool:
        [pid] = pool.run_tasks([FunctionTask(register_unload_hook)])
        assert list(pool.run_tasks([get_state])) == [(pid, False)]
        pool.prepare_stage(StageResources(1, 0, "csv"))
        assert list(pool.run_tasks([get_state])) == [(pid, True)]


def test_run_on_each_node_uses_gpu_nodes_and_reports_error_of_fallback_task(cluster):
    task = FunctionTask(lambda: (get_node_id(), len(ray.get_gpu_ids())))
    with open_executor(ComputeSettings()) as pool:
        outcomes = list(pool.run_on_each_node(task, FunctionTask(lambda: 1 / 0)))
    assert {outcome.result for outcome in outcomes} == {None, *((node.node_id, 1) for node in cluster.worker_nodes)}
    errors = [outcome.error_message for outcome in outcomes if outcome.error_message]
    assert errors == ["ZeroDivisionError: division by zero"]
