"""The in-process executor, device errors and thread utilities."""

import os
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from codebooks import InputError
from tasks.runtime.executor import Device, InProcessExecutor, WorkerError
from tasks.runtime.gpu import DeviceError, translate_device_errors
from tasks.runtime.threads import map_in_batches, map_with_prefetch
from tests.synthetic_tasks import BlockOfColumns, FunctionTask, create_resources


def run_tasks(tasks, process_count=1, ordered=False, **options):
    executor = InProcessExecutor(Device("cpu"), process_count)
    executor.prepare_stage(create_resources(len(tasks), **options))
    return list(executor.run_tasks(tasks, ordered=ordered))


@pytest.mark.parametrize("thread_safe", [False, True])
def test_executor_runs_each_task_once(thread_safe):
    assert sorted(run_tasks([BlockOfColumns(count) for count in range(10)], thread_safe=thread_safe)) == list(range(10))


def test_executor_runs_tasks_in_calling_thread_by_default():
    assert run_tasks([FunctionTask(threading.get_ident)] * 2) == [threading.get_ident()] * 2


@pytest.mark.slow
def test_executor_runs_single_threaded_tasks_in_processes():
    assert os.getpid() not in run_tasks([FunctionTask(os.getpid)] * 2, process_count=2, single_threaded=True)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_executor_propagates_task_exception(thread_safe):
    def reject_input():
        raise InputError("invalid task")

    with pytest.raises(InputError, match=r"^invalid task$"):
        run_tasks([FunctionTask(reject_input)] * 2, thread_safe=thread_safe)


def test_executor_splits_task_until_it_fits_in_memory():
    assert run_tasks([BlockOfColumns(8, lambda count: count if count <= 2 else bytearray(1 << 50))]) == [2] * 4


def test_executor_fails_if_smallest_task_is_out_of_memory():
    with pytest.raises(WorkerError, match="cannot be split further"):
        run_tasks([BlockOfColumns(4, lambda count: bytearray(1 << 50))])


def test_ordered_results_follow_task_order():
    tasks = [FunctionTask(lambda index=index: time.sleep(0.1 * (index == 0)) or index) for index in range(6)]
    assert run_tasks(tasks, ordered=True, thread_safe=True) == list(range(6))


def test_ordered_task_is_not_split():
    with pytest.raises(WorkerError, match="cannot be split further"):
        run_tasks([BlockOfColumns(2, lambda count: count == 1 or bytearray(1 << 50))], ordered=True)


def test_stage_of_view_does_not_change_its_parent():
    executor = InProcessExecutor(Device("cpu"), process_count=3)
    executor.prepare_stage(create_resources(9, single_threaded=True))
    executor.create_view().prepare_stage(create_resources(9))
    assert executor.partition_count == 3


def test_cancellation_reaches_descendants_only():
    executor = InProcessExecutor(Device("cpu"))
    view = executor.create_view()
    results = view.create_view().run_tasks([BlockOfColumns(1)] * 2)
    next(results)
    view.cancel()
    with pytest.raises(CancelledError):
        next(results)
    assert list(executor.run_tasks([BlockOfColumns(1)])) == [1]


def test_tasks_of_concurrent_views_do_not_overlap():
    events = []
    task = FunctionTask(lambda: (events.append("start"), time.sleep(0.02), events.append("end")))
    executor = InProcessExecutor(Device("cpu"))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(list, [executor.create_view().run_tasks([task]) for _ in range(3)]))
    assert events == ["start", "end"] * 3


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA out of memory", MemoryError),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", MemoryError),
        ("Found no NVIDIA driver", DeviceError),
        ("shape mismatch", RuntimeError),
    ],
)
def test_translate_device_errors_classifies_message(message, expected):
    with pytest.raises(expected, match=message), translate_device_errors():
        raise RuntimeError(message)


def test_map_with_prefetch_bounds_read_ahead():
    items = iter(range(100))
    outputs = map_with_prefetch(str, items, thread_count=2, prefetch_count=3)
    assert next(outputs) == "0"
    assert next(items) == 4


def test_map_in_batches_preserves_order():
    outputs = map_in_batches(str, range(23), thread_count=3, prefetch_count=10, batch_size=4)
    assert list(outputs) == list(map(str, range(23)))
