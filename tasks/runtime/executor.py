"""The Task and Executor interfaces, and the executor that runs tasks in the calling process."""

import copy
import importlib
import os
import shutil
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol, Self, override, runtime_checkable

from tasks.runtime.gpu import GPU_TENSOR_CACHE, translate_device_errors
from tasks.runtime.logs import logger
from tasks.runtime.threads import open_single_threaded_pool, prefetch_items

MAX_TASK_THREADS = 8  # in one process; each may hold a copy of the rows


class Device(NamedTuple):
    """A picklable device specification that does not require torch."""

    name: str = "auto"  # "cpu", "cuda", or "auto" for CUDA where it is available
    fixed_point: bool = True  # whether a CPU may use the int16 kernels where they are faster

    def is_gpu(self) -> bool:
        """Return whether this resolves to a GPU. Torch is imported only if there may be one."""
        if self.name == "cpu" or (self.name == "auto" and "torch" not in sys.modules and not has_gpu_driver()):
            return False
        if self.name == "auto" and has_gpu_driver():
            return check_local_gpu()
        from tasks.runtime.devices import resolve_device

        return resolve_device(self.name).type == "cuda"


def check_local_gpu() -> bool:
    """Return whether torch can use the GPU that this machine appears to have. If not, log the reason once."""
    from tasks.runtime.devices import find_cuda_problem

    problem = find_cuda_problem()
    if problem and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):  # the user hid the GPUs on purpose
        _warn_once(f"using the CPU, since torch cannot use this machine's GPU through CUDA: {problem}")
    return problem is None


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def get_default_fixed_point() -> bool:
    """Return the default of `compute.fixed_point`, from MANYHEADS_FIXED_POINT."""
    return os.environ.get("MANYHEADS_FIXED_POINT", "true").lower() not in ("0", "false", "no", "off")


def has_gpu_driver() -> bool:
    """Detect a GPU driver without importing torch, which may still be unable to use it."""
    return bool(shutil.which("nvidia-smi")) or any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


class Task[Result](Protocol):
    """An immutable, picklable unit of work, which two workers may run at the same time.

    It writes only to directories that the driver has created. A dataclass may list in `shared_fields` the dotted
    paths of large values that many tasks reference, so that they are sent to each node once.
    """

    def run(self, device: Device) -> Result:
        """Compute the result on `device`."""


@runtime_checkable
class SplittableTask[Result](Protocol):
    """A task that an executor may split, to use more workers or less memory."""

    def split_in_half(self) -> Sequence[Task[Result]]:
        """Return the two tasks that replace this one, or none if it has the minimum size."""


class StageResources(NamedTuple):
    """What the tasks of a stage require of their workers."""

    max_tasks: int  # the maximum number of workers that the stage can use
    gpu_fraction: float = 1  # of one GPU, per worker; 0 if the tasks cannot use a GPU
    # Imported while the driver prepares. It may define `warm_up()` for then, and `unload()` for the end of the stage.
    preload_module: str = "torch"
    single_threaded: bool = False  # whether a task uses only one core
    thread_safe: bool = False  # whether tasks may run in threads of one process, each on one core


class NodeResult[Result](NamedTuple):
    """The outcome of a task on one node."""

    node: str
    result: Result | None
    error_message: str = ""  # set if `result` is None


class WorkerError(OSError):
    """A failure of the workers that the input did not cause."""


class Executor(Protocol):
    """Runs the tasks of one stage at a time, for one thread. Other threads share its workers through views."""

    is_remote: bool  # whether tasks run on Ray. Otherwise, concurrent views gain no speed.
    queued_seconds: float = 0  # in which this view's finished stages ran no task, since other views had the workers
    _cancellations: tuple[threading.Event, ...]  # one for each ancestor, then this executor's own

    def create_view(self) -> Self:
        """Return an executor on the same workers with its own stage, which starts as a copy of the current one."""
        view = copy.copy(self)
        view.queued_seconds = 0
        view._cancellations = (*self._cancellations, threading.Event())
        return view

    def cancel(self) -> None:
        """Make the current and later stages of this executor and its views raise CancelledError, from any thread."""
        self._cancellations[-1].set()

    def check_cancellation(self) -> None:
        """Raise CancelledError if this executor or an ancestor was cancelled."""
        if any(event.is_set() for event in self._cancellations):
            raise CancelledError

    @property
    def worker_count(self) -> int:
        """The number of tasks that can run concurrently now."""

    @property
    def idle_worker_count(self) -> int:
        """The number of remote workers, of the current stage's kind, that the tasks of all views leave unused."""
        return 0

    @property
    def partition_count(self) -> int:
        """A stage should be split into a multiple of this number of tasks."""

    @property
    def on_gpu(self) -> bool:
        """Whether the current stage runs on GPUs."""

    def prepare_stage(self, resources: StageResources, start_workers: bool = True) -> None:
        """Size the workers for the next stage. Without `start_workers`, only update the properties."""

    def release_workers(self) -> None:
        """Free the workers' resources, unless another view is running tasks."""

    def describe_workers(self) -> str:
        """Return a one-line description for the plan summary."""

    def run_tasks[Result](
        self, tasks: Sequence[Task[Result]], actor_per_task: bool = False, ordered: bool = False
    ) -> Iterator[Result]:
        """Yield the tasks' results, whose arrays may be read-only. An exception cancels the remaining tasks.

        Args:
            tasks: The tasks, which start in this order.
            actor_per_task: Give each task a new actor.
            ordered: Yield one result per task, in task order, and keep only a few in memory. Otherwise results come
                in any order, and a `SplittableTask` may be replaced by its parts.
        """

    def run_on_each_node[Result](self, task: Task[Result], fallback_task: Task[Result]) -> Iterator[NodeResult[Result]]:
        """Run `task` once on each node that can host a worker, and `fallback_task` on the others, such as a head."""


def run_task[Result](task: Task[Result], device: Device) -> Result:
    """Run `task`. If it runs out of memory and cannot be split, retry it without the GPU tensor cache."""
    try:
        with translate_device_errors():
            return task.run(device)
    except MemoryError as error:
        message = str(error)
    if GPU_TENSOR_CACHE.tensors and not split_task(task):  # streaming rows is slower than a smaller block
        with GPU_TENSOR_CACHE.disable_temporarily():
            return run_task(task, device)
    raise MemoryError(message)  # outside the handler, so that no traceback references the tensors


def split_task[Result](task: Task[Result]) -> list[Task[Result]]:
    """Return the halves of `task`, or an empty list if it cannot be split."""
    return list(task.split_in_half()) if isinstance(task, SplittableTask) else []


def split_after_memory_error[Result](task: Task[Result], error: Exception, ordered: bool) -> list[Task[Result]]:
    """Return the halves of `task`. Raise WorkerError if it cannot be split, or if its stage is `ordered`."""
    halves = [] if ordered else split_task(task)
    if not halves:
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        raise WorkerError(f"out of memory in a task that cannot be split further: {message}") from None
    logger.warning("out of memory: the block is halved")
    return halves


class InProcessExecutor(Executor):
    """Runs tasks without Ray: sequentially, in threads, or in `process_count` joblib processes."""

    worker_count = partition_count = 1
    is_remote = False

    def __init__(self, device: Device = Device(), process_count: int = 1) -> None:
        self.requested_device = self.device = device
        self.process_count = process_count
        self._uses_threads = False
        self._cancellations = (threading.Event(),)
        # Views share both locks, since torch's state, the GPU cache and the thread limits are process-wide.
        self._task_lock = threading.RLock()
        self._parallelism_lock = threading.Lock()

    @property
    @override
    def on_gpu(self) -> bool:
        return self.device.is_gpu()

    @override
    def prepare_stage(self, resources: StageResources, start_workers: bool = True) -> None:
        self.check_cancellation()
        self._preload_module = resources.preload_module
        self.device = self.requested_device if resources.gpu_fraction else self.requested_device._replace(name="cpu")
        self._uses_threads = resources.thread_safe and not self.on_gpu
        if self._uses_threads:
            from joblib import cpu_count  # unlike os.cpu_count, it respects a container's CPU quota

            self.worker_count = min(int(cpu_count()), MAX_TASK_THREADS)
        else:
            self.worker_count = self.process_count if resources.single_threaded else 1
        self.partition_count = self.worker_count

    @override
    def release_workers(self) -> None:
        if self._task_lock.acquire(blocking=False):
            GPU_TENSOR_CACHE.clear()
            self._task_lock.release()

    @override
    def describe_workers(self) -> str:
        return f"this process, on the {'GPU' if self.on_gpu else 'CPU'}"

    @override
    def run_tasks[Result](
        self, tasks: Sequence[Task[Result]], actor_per_task: bool = False, ordered: bool = False
    ) -> Iterator[Result]:
        is_parallel = self.worker_count > 1 and not (self._uses_threads and (len(tasks) < 2 or actor_per_task))
        if is_parallel and self._parallelism_lock.acquire(blocking=False):  # otherwise another stage has all cores
            try:
                yield from self._run_in_threads(tasks, ordered) if self._uses_threads else self._run_in_processes(tasks)
            finally:
                self._parallelism_lock.release()
        else:
            yield from self._run_sequentially(tasks, ordered, self._task_lock)

    @override
    def run_on_each_node[Result](self, task: Task[Result], fallback_task: Task[Result]) -> Iterator[NodeResult[Result]]:
        yield NodeResult(socket.gethostname(), run_task(task, self.device))

    def _run_in_processes[Result](self, tasks: Sequence[Task[Result]]) -> Iterator[Result]:
        from joblib import Parallel, delayed

        calls = (delayed(run_task)(task, self.device) for task in tasks)
        for result in Parallel(self.worker_count, return_as="generator")(calls):
            self.check_cancellation()
            yield result

    def _run_in_threads[Result](self, tasks: Sequence[Task[Result]], ordered: bool) -> Iterator[Result]:
        """Give each task one thread: small products gain little from more, which starve each other under load."""

        def collect_results(task: Task[Result]) -> list[Result]:
            return list(self._run_sequentially([task], ordered, nullcontext()))

        importlib.import_module(self._preload_module)  # thread limits apply only to loaded libraries
        with open_single_threaded_pool(self.worker_count) as pool:
            futures = (pool.submit(copy_context().run, collect_results, task) for task in tasks)
            for future in prefetch_items(futures, self.worker_count) if ordered else as_completed(futures):
                yield from future.result()

    def _run_sequentially[Result](
        self, tasks: Sequence[Task[Result]], ordered: bool, lock: AbstractContextManager[object]
    ) -> Iterator[Result]:
        pending = deque(tasks)
        while pending:
            task = pending.popleft()
            try:
                with lock:
                    self.check_cancellation()
                    result = run_task(task, self.device)
            except MemoryError as error:
                pending.extendleft(split_after_memory_error(task, error, ordered))
            else:
                yield result
