"""Scheduling policies, independent of Ray: the task queue, actor sizes, and fair sharing of a cluster among jobs."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tasks.runtime.clock import Clock
from tasks.runtime.executor import Device, Task, WorkerError, split_task

MAX_TASK_ATTEMPTS = 4
MIN_STRAGGLER_SECONDS = 10
STRAGGLER_FACTOR = 2  # times the median duration
ACTOR_MEMORY_BYTES = 1 << 30
REPORT_EXPIRY_SECONDS = 5
STARTUP_GRACE_SECONDS = 5  # for a job's actors to start on free resources, before other jobs must release some
TIME_SLICE_SECONDS = 60  # if there are more jobs than slots
CAPACITY_WINDOW_SECONDS = 30  # for which a slot that is passing from one job to another still counts

NodeResources = dict[str, float]


@dataclass(eq=False)
class QueuedTask:
    """A task and its scheduling state."""

    task: Task[Any]
    size: float  # the number of actors that it could occupy if it were split
    failure_count: int = 0  # of actors that died or stalled while running it
    replica_count: int = 0  # of actors that are running it now
    index: int = 0  # of the task in the stage, or of the task that was split into it

    def split_into(self, tasks: Sequence[Task[Any]]) -> list["QueuedTask"]:
        """Return entries for `tasks`, which divide this entry's size and inherit its failures."""
        return [QueuedTask(task, self.size / len(tasks), self.failure_count, index=self.index) for task in tasks]


class TaskQueue:
    """The unfinished tasks of a stage.

    With `window_size`, the stage is ordered: no task is split, and none starts before the task that is `window_size`
    indices earlier has been consumed.
    """

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        max_actors: int,
        allow_splitting: bool,
        clock: Clock = time,
        window_size: int | None = None,
    ) -> None:
        self.clock = clock
        self.is_ordered = window_size is not None
        self.is_splittable = allow_splitting and not self.is_ordered and any(map(split_task, tasks))
        size = max(1, max_actors / len(tasks)) if self.is_splittable else 1
        self.pending = deque(QueuedTask(task, size, index=index) for index, task in enumerate(tasks))
        self.running: set[QueuedTask] = set()
        self.durations: deque[float] = deque(maxlen=200)  # of finished tasks, in seconds per unit of size
        self.result_count = len(tasks)  # that the stage will have, which each split increases
        self._window_size = self._window_end = window_size or len(tasks)

    @property
    def has_ready_task(self) -> bool:
        """Whether a pending task may start now."""
        return bool(self.pending) and self.pending[0].index < self._window_end

    def advance_window(self, consumed_count: int, window_size: int) -> None:
        """Let `window_size` tasks start beyond the first `consumed_count`. The window's end never moves back."""
        self._window_size = window_size
        self._window_end = max(self._window_end, consumed_count + window_size)

    def count_required_actors(self) -> int:
        """Return the number of actors that the pending tasks could occupy."""
        if self.is_splittable:
            return sum(max(1, round(entry.size)) for entry in self.pending)
        return min(len(self.pending), self._window_size)

    def pop_task(self, max_size: float) -> QueuedTask:
        """Mark the next task as running. If it was planned for a smaller cluster, split it to about `max_size`."""
        entry = self.pending.popleft()
        while self.is_splittable and entry.size > 1.5 * max(1, max_size) and (halves := split_task(entry.task)):
            entry, remainder = entry.split_into(halves)
            self.pending.appendleft(remainder)
            self.result_count += 1
        self.running.add(entry)
        return entry

    def finish_task(self, entry: QueuedTask, start_time: float) -> None:
        """Remove a running task and record its duration."""
        self.running.remove(entry)
        self.durations.append((self.clock.monotonic() - start_time) / entry.size)

    def requeue_task(self, entry: QueuedTask, replacements: Sequence[Task[Any]]) -> None:
        """Replace a running task by `replacements`, at the front of the queue."""
        self.running.remove(entry)
        self.pending.extendleft(reversed(entry.split_into(replacements)))
        self.result_count += len(replacements) - 1

    def retry_task(self, entry: QueuedTask, reason: str) -> None:
        """Requeue a task whose actor was lost, unless a replica is running. Raise WorkerError after too many tries."""
        entry.failure_count += 1
        if entry.replica_count:
            return
        if entry.failure_count >= MAX_TASK_ATTEMPTS:
            raise WorkerError(f"actors keep dying: {reason}") from None
        # The cause may be the kernel's OOM killer.
        halves = split_task(entry.task) if entry.failure_count == 2 and not self.is_ordered else []
        self.requeue_task(entry, halves or [entry.task])

    def is_straggler(self, entry: QueuedTask, start_time: float) -> bool:
        """Return whether a running task takes much longer than the finished ones, of which there must be one."""
        elapsed = self.clock.monotonic() - start_time
        if elapsed < MIN_STRAGGLER_SECONDS or not self.durations:
            return False
        return elapsed > STRAGGLER_FACTOR * entry.size * statistics.median(self.durations)


class ActorShape(NamedTuple):
    """An actor's reservation. It is minimal, so that it fits every node, including those that have not started."""

    resource: str  # "CPU" or "GPU"
    amount: float
    memory: int = 0  # bytes

    def __str__(self) -> str:
        return f"{self.amount:g} {self.resource}"

    def count_slots(self, node: NodeResources) -> int:
        """Return the number of such actors that fit on `node`."""
        count = int(node.get(self.resource, 0) / self.amount + 1e-6)
        return min(count, int(node.get("memory", 0) // self.memory)) if self.memory else count

    def to_device(self, fixed_point: bool) -> Device:
        """Never return "auto": an actor that reserves a GPU must use it, and one that reserves none sees them all."""
        return Device("cuda" if self.resource == "GPU" else "cpu", fixed_point)

    def to_ray_options(self) -> dict[str, float]:
        """Return the reservation as keyword arguments of an actor's `options`."""
        amounts = {"CPU": 0.0, "GPU": 0.0, self.resource: self.amount}
        return {"num_cpus": amounts["CPU"], "num_gpus": amounts["GPU"], "memory": self.memory}


def select_cpu_shape(nodes: Iterable[NodeResources]) -> ActorShape:
    """Reserve one core, and memory only if it is scarce: an autoscaler starts no node whose memory is undeclared."""
    hosts = [(node["CPU"], node.get("memory", math.inf)) for node in nodes if node.get("CPU", 0) >= 1]
    if all(memory >= core_count * ACTOR_MEMORY_BYTES for core_count, memory in hosts):
        return ActorShape("CPU", 1)
    return ActorShape("CPU", 1, int(min(ACTOR_MEMORY_BYTES, *(memory for _, memory in hosts))))


def select_gpu_shape(nodes: Iterable[NodeResources], gpu_fraction: float, max_actors: int) -> ActorShape:
    """Reserve `gpu_fraction` of a GPU if there are more actors than GPUs, and otherwise a whole one."""
    return ActorShape("GPU", gpu_fraction if max_actors > sum(node.get("GPU", 0) for node in nodes) else 1)


def compute_thread_count(
    shape: ActorShape, node: NodeResources, actor_count: int, busy_count: int, free_cores: float
) -> int:
    """Return the thread count of a busy actor. The pool has `actor_count` actors on `node`, `busy_count` of them busy.

    A GPU actor gets the same fraction of the cores as of the GPUs. Busy CPU actors divide the cores of the pool's
    actors and the unreserved `free_cores`, which Ray reports only for the whole cluster.
    """
    core_count = node.get("CPU", 0)
    if shape.resource == "GPU":
        return max(1, int(core_count * shape.amount / max(1, node.get("GPU", 0))))
    return max(1, int(min(core_count, actor_count + free_cores) // busy_count))


class ResourceRequest(NamedTuple):
    """The actors that a job has, and that it could use."""

    resource: str
    amount: float  # per actor
    held_count: int
    requested_count: int

    def is_below_share(self, fair_share: float) -> bool:
        """Return whether the job could use more actors, and has less than `fair_share` of the resource."""
        return self.held_count < self.requested_count and self.held_count * self.amount < fair_share - 1e-6


class _JobReport(NamedTuple):
    request: ResourceRequest
    report_time: float
    transition_time: float  # when the job last went from no actors to some, or the reverse


class FairShareScheduler:
    """Divides a cluster among jobs, where Ray would let the first job keep everything that it has reserved.

    Jobs report every second, so a new instance rebuilds the state when the job that owned the previous one ends.
    """

    def __init__(self, clock: Clock = time) -> None:
        self.clock = clock
        self._reports: dict[str, _JobReport] = {}
        self._usage_history: defaultdict[str, deque[tuple[float, float]]] = defaultdict(deque)  # (time, total held)

    def compute_limit(self, job_id: str, request: ResourceRequest) -> int | None:
        """Record `request`. Return the job's maximum actor count while another job is below its share, else None."""
        now = self.clock.monotonic()
        reports = {job: old for job, old in self._reports.items() if now - old.report_time < REPORT_EXPIRY_SECONDS}
        previous = reports.get(job_id)
        is_unchanged = previous and bool(previous.request.held_count) == bool(request.held_count)
        transition_time = previous.transition_time if previous and is_unchanged else now
        self._reports = reports | {job_id: _JobReport(request, now, transition_time)}
        rivals = [report for report in self._reports.values() if report.request.resource == request.resource]
        share = self._compute_fair_share([report.request for report in rivals], now)
        established = [report for report in rivals if now - report.transition_time > STARTUP_GRACE_SECONDS]
        starved = [report for report in established if report.request.is_below_share(share)]
        if not starved or request.is_below_share(share):
            return None
        waits = [now - max(other.transition_time, transition_time) for other in starved if not other.request.held_count]
        actor_count = round(min(share / request.amount, request.requested_count), 6)
        return math.floor(actor_count) if max(waits, default=0) > TIME_SLICE_SECONDS else math.ceil(actor_count)

    def _compute_fair_share(self, requests: Sequence[ResourceRequest], now: float) -> float:
        """Return the max-min fair share of what these jobs recently held, since other programs may hold the rest."""
        history = self._usage_history[requests[0].resource]
        history.append((now, sum(request.held_count * request.amount for request in requests)))
        while now - history[0][0] > CAPACITY_WINDOW_SECONDS:
            history.popleft()
        capacity = max(total for _, total in history)
        for satisfied_count, demand in enumerate(sorted(item.requested_count * item.amount for item in requests)):
            share = capacity / (len(requests) - satisfied_count)
            if demand > share:
                return share
            capacity -= demand
        return math.inf
