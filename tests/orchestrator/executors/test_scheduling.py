"""The scheduling policies, without Ray."""

import math

import pytest

from orchestrator.executors.scheduling import (
    ActorShape,
    FairShareScheduler,
    ResourceRequest,
    TaskQueue,
    compute_thread_count,
    select_cpu_shape,
    select_gpu_shape,
)
from tasks.runtime.executor import WorkerError
from tests.manual_clock import ManualClock
from tests.synthetic_tasks import BlockOfColumns

GB = 1 << 30
GPU_NODES = [{"CPU": 4}, {"CPU": 48, "GPU": 8}, {"CPU": 48, "GPU": 8}]


def create_queue(*column_counts, allow_splitting=True):
    tasks = [BlockOfColumns(count) for count in column_counts]
    return TaskQueue(tasks, sum(column_counts), allow_splitting, ManualClock())


def simulate_reports(scheduler, seconds, **jobs):
    """Return each job's limit after it has reported (held_count, requested_count) every second."""
    for _ in range(seconds):
        limits = {job: scheduler.compute_limit(job, ResourceRequest("CPU", 1, *counts)) for job, counts in jobs.items()}
        scheduler.clock.sleep(1)
    return limits


@pytest.fixture
def scheduler():
    return FairShareScheduler(ManualClock())


@pytest.mark.parametrize(("allow_splitting", "expected"), [(True, 16), (False, 2)])
def test_queue_requests_actors_for_splittable_tasks(allow_splitting, expected):
    assert create_queue(8, 8, allow_splitting=allow_splitting).count_required_actors() == expected


@pytest.mark.parametrize(("max_size", "expected"), [(math.inf, [8]), (6, [8]), (4, [4, 4]), (0.5, [1, 1, 2, 4])])
def test_queue_splits_task_to_max_size(max_size, expected):
    queue = create_queue(8)
    entry = queue.pop_task(max_size)
    assert [item.task.column_count for item in (entry, *queue.pending)] == expected


def test_queue_halves_task_on_second_failure_and_gives_up_on_fourth():
    queue = create_queue(4)
    attempted_sizes = []
    with pytest.raises(WorkerError, match="actors keep dying: killed"):
        while True:
            entry = queue.pop_task(math.inf)
            attempted_sizes.append(entry.task.column_count)
            queue.retry_task(entry, "killed")
    assert attempted_sizes == [4, 4, 2, 2]


def test_ordered_queue_retries_task_without_splitting_it():
    queue = TaskQueue([BlockOfColumns(4)], 4, allow_splitting=True, window_size=1)
    for _ in range(2):
        queue.retry_task(queue.pop_task(1), "killed")
    assert [entry.task.column_count for entry in queue.pending] == [4]


def test_ordered_queue_requests_actors_for_one_window():
    assert TaskQueue([BlockOfColumns(1)] * 9, 9, allow_splitting=True, window_size=4).count_required_actors() == 4


def test_queue_does_not_retry_task_with_running_replica():
    queue = create_queue(4)
    entry = queue.pop_task(math.inf)
    entry.replica_count = 1
    queue.retry_task(entry, "killed")
    assert not queue.pending


@pytest.mark.parametrize(
    ("median_seconds", "elapsed", "expected"), [(1, 9, False), (1, 11, True), (30, 59, False), (30, 61, True)]
)
def test_straggler_exceeds_ten_seconds_and_twice_the_median(median_seconds, elapsed, expected):
    queue = create_queue(2, 2)
    finished, running = queue.pop_task(math.inf), queue.pop_task(math.inf)
    queue.clock.sleep(median_seconds)
    queue.finish_task(finished, start_time=0)
    queue.clock.now = elapsed
    assert queue.is_straggler(running, start_time=0) == expected


def test_no_task_is_a_straggler_before_one_has_finished():
    queue = create_queue(2)
    queue.clock.sleep(10_000)
    assert not queue.is_straggler(queue.pop_task(math.inf), start_time=0)


@pytest.mark.parametrize(
    ("max_actors", "gpu_fraction", "slot_count", "thread_count"), [(11, 0.5, 16, 6), (103, 0.5, 32, 3), (103, 1, 16, 6)]
)
def test_actors_share_gpus_only_if_there_are_too_few(max_actors, gpu_fraction, slot_count, thread_count):
    shape = select_gpu_shape(GPU_NODES, gpu_fraction, max_actors)
    assert sum(map(shape.count_slots, GPU_NODES)) == slot_count
    assert compute_thread_count(shape, GPU_NODES[1], actor_count=1, busy_count=1, free_cores=100) == thread_count


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 2, "memory": 16 * GB}, {"CPU": 64, "memory": 8 * GB}, {"memory": GB // 8}], [2, 8, 0]),
        ([{"CPU": 4, "memory": GB // 2}], [1]),
    ],
)
def test_cpu_slots_are_limited_by_cores_and_memory(nodes, expected):
    assert list(map(select_cpu_shape(nodes).count_slots, nodes)) == expected


@pytest.mark.parametrize(
    ("core_count", "actor_count", "busy_count", "free_cores", "expected"),
    [(64, 8, 8, 56, 8), (2, 1, 1, 56, 2), (64, 2, 1, 0, 2)],
)
def test_busy_cpu_actors_divide_idle_and_unreserved_cores(core_count, actor_count, busy_count, free_cores, expected):
    shape = ActorShape("CPU", 1)
    assert compute_thread_count(shape, {"CPU": core_count}, actor_count, busy_count, free_cores) == expected


def test_new_job_limits_no_other_during_grace_period(scheduler):
    assert simulate_reports(scheduler, 3, a=(8, 99), b=(0, 99)) == {"a": None, "b": None}


@pytest.mark.parametrize(("requested_count", "expected"), [(2, 6), (99, 4)])
def test_starved_job_limits_other_to_fair_share(scheduler, requested_count, expected):
    assert simulate_reports(scheduler, 9, a=(8, 99), b=(0, requested_count)) == {"a": expected, "b": None}


def test_limit_lasts_until_released_slots_are_taken(scheduler):
    simulate_reports(scheduler, 9, a=(8, 99), b=(0, 99))
    assert simulate_reports(scheduler, 3, a=(4, 99), b=(0, 99)) == {"a": 4, "b": None}
    assert simulate_reports(scheduler, 8, a=(4, 99), b=(4, 99)) == {"a": None, "b": None}


def test_limit_ends_when_starved_job_stops_reporting(scheduler):
    simulate_reports(scheduler, 9, a=(8, 99), b=(0, 99))
    assert simulate_reports(scheduler, 6, a=(4, 99)) == {"a": None}


def test_jobs_alternate_on_single_slot(scheduler):
    assert simulate_reports(scheduler, 30, a=(1, 99), b=(0, 99)) == {"a": 1, "b": None}
    assert simulate_reports(scheduler, 40, a=(1, 99), b=(0, 99)) == {"a": 0, "b": None}
    assert simulate_reports(scheduler, 20, a=(0, 99), b=(1, 99)) == {"a": None, "b": 1}
