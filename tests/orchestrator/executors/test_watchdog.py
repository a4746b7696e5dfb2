"""The watchdog's inspection schedule, and its classification of real processes. No Ray is started."""

import math
import signal

import psutil
import pytest

from orchestrator.executors.actors import Actor, ProcessInfo, Watchdog, inspect_processes
from orchestrator.executors.scheduling import ActorShape, TaskQueue
from tests.fault_injection import wait_until
from tests.manual_clock import ManualClock
from tests.synthetic_tasks import BlockOfColumns


@pytest.fixture
def watchdog():
    clock = ManualClock()
    return Watchdog(TaskQueue([BlockOfColumns(1)] * 2, 2, False, clock), clock)


@pytest.fixture
def actor(watchdog):
    entry = watchdog.queue.pop_task(math.inf)
    return Actor(None, ActorShape("CPU", 1), "json", 0, process=ProcessInfo("node", "host", 7, 0), entry=entry)


@pytest.fixture
def sleeping_process():
    process = psutil.Popen(["sleep", "600"])
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    yield process
    if process.poll() is None:
        process.kill()
    process.wait()


def list_inspection_times(watchdog, actor, seconds):
    times = []
    for _ in range(seconds):
        watchdog.clock.sleep(1)
        if watchdog.schedule_inspections([actor]):
            times.append(watchdog.clock.now)
    return times


def inspect_process(process, create_time=None):
    info = ProcessInfo("node", "host", process.pid, create_time or process.create_time())
    return inspect_processes([info], sample_seconds=0.2).get(process.pid)


def test_inspection_interval_doubles_up_to_two_minutes(watchdog, actor):
    assert list_inspection_times(watchdog, actor, 400) == [60, 120, 240, 360]


def test_only_stragglers_are_inspected_once_a_task_has_finished(watchdog, actor):
    watchdog.queue.finish_task(watchdog.queue.pop_task(math.inf), start_time=-50)
    assert list_inspection_times(watchdog, actor, 150) == [101]


def test_stall_starts_at_first_blocked_status(watchdog, actor):
    for _ in range(2):
        watchdog.clock.sleep(10)
        watchdog.record_statuses([actor], {7: "blocked"})
    assert actor.stall_start_time == 10


def test_active_status_clears_stall(watchdog, actor):
    for status in ("blocked", "active"):
        watchdog.record_statuses([actor], {7: status})
    assert actor.stall_start_time is None


def test_sleeping_process_is_blocked(sleeping_process):
    assert inspect_process(sleeping_process) == "blocked"


def test_busy_process_is_active():
    with psutil.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            wait_until(lambda: inspect_process(process) == "active")  # a loaded machine may starve it for a sample
        finally:
            process.kill()


def test_stopped_process_is_frozen_and_killed(sleeping_process):
    sleeping_process.suspend()
    wait_until(lambda: sleeping_process.status() == psutil.STATUS_STOPPED)
    assert inspect_process(sleeping_process) == "frozen"
    assert sleeping_process.wait(timeout=60) == -signal.SIGKILL


def test_reused_pid_is_ignored(sleeping_process):
    assert inspect_process(sleeping_process, create_time=sleeping_process.create_time() - 100) is None
