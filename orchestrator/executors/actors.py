"""The worker actor, the driver's registry of a pool's actors, and the watchdog that detects stalled ones."""

import gc
import importlib
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.executors.scheduling import MIN_STRAGGLER_SECONDS, ActorShape, QueuedTask, TaskQueue
from tasks.runtime.clock import Clock
from tasks.runtime.executor import Device, Task, run_task
from tasks.runtime.logs import logger, set_context_variable
from tasks.runtime.run_progress import EPOCH_LISTENER, EpochReport
from tasks.runtime.system_metrics import sample_system_metrics
from tasks.storage.files import StorageProbe


class ProcessInfo(NamedTuple):
    """The location and identity of an actor's process."""

    node_id: str
    host: str
    pid: int
    create_time: float  # detects a reused pid


class WorkerReports(NamedTuple):
    """What an actor reports to the driver, during a task and at its end."""

    epochs: list[EpochReport]
    system_metrics: dict[str, float]


class Worker:
    """The Ray actor that runs tasks."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        # Ray lowers its workers' priority. On a loaded machine, spinning threads then starve each other.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        gc.set_threshold(200_000)  # torch imports faster with fewer collections
        self._module_name = ""
        self._thread_count = 0
        self._scanned_module_count = 0
        self._thread_pools: Any = None
        self._core_count = 0
        self._epochs: list[EpochReport] = []  # of the current task
        self._collected_count = 0

    def get_process_info(self) -> ProcessInfo:
        """Return this actor's process. The call also serves as a health check."""
        node_id = ray.get_runtime_context().get_node_id()
        return ProcessInfo(node_id, socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def preload_libraries(self, module_name: str, probe: StorageProbe) -> None:
        """Check access to storage, and import what the first task would otherwise wait for."""
        probe.check_access(socket.gethostname())
        if ray.get_gpu_ids():
            importlib.import_module("torch")
        module = importlib.import_module(module_name)
        if hasattr(module, "warm_up"):
            module.warm_up()
        self._scan_thread_pools()
        gc.freeze()  # Ray triggers collections in all workers, which would each traverse the libraries' objects

    @ray.method(num_returns=2)
    def run_task[Result](
        self, task: Task[Result], device: Device, module_name: str, thread_count: int, **shared_values: object
    ) -> tuple[WorkerReports, Result]:
        """Restore the task's shared fields, and run it on `thread_count` threads.

        The first value signals completion, so that the driver need not fetch a large result to detect a failure. It
        repeats the collected epochs, whose call may complete later than this one.
        """
        previous_module = sys.modules.get(self._module_name)
        if module_name != self._module_name and previous_module and hasattr(previous_module, "unload"):
            previous_module.unload()  # a backbone must not occupy GPU memory that the heads need
        if (module_name, thread_count) != (self._module_name, self._thread_count):
            importlib.import_module(module_name)  # thread limits apply only to loaded libraries
            self._scan_thread_pools()
            limit = min(thread_count, self._core_count)  # a node may declare more cores than its quota
            self._thread_pools.limit(limits=limit)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(limit)
            self._module_name = module_name
            self._thread_count = thread_count
        for path, value in shared_values.items():
            task = _replace_field(task, path, value)
        self._epochs = []
        self._collected_count = 0
        with set_context_variable(EPOCH_LISTENER, self._epochs.append):
            result = run_task(task, device)
        return WorkerReports(self._epochs, {}), result

    @ray.method(concurrency_group="reports")
    def collect_reports(self, with_system_metrics: bool, driver_host: str) -> WorkerReports:
        """Return the epochs since the last call. It runs in a second thread, concurrently with the task."""
        epochs = self._epochs[self._collected_count :]
        self._collected_count += len(epochs)
        return WorkerReports(epochs, sample_system_metrics(driver_host) if with_system_metrics else {})

    def _scan_thread_pools(self) -> None:
        """Find the loaded BLAS and OpenMP libraries. It takes longer than a dispatch, so it runs only after imports."""
        from joblib import cpu_count
        from threadpoolctl import ThreadpoolController

        if len(sys.modules) != self._scanned_module_count:
            self._thread_pools = ThreadpoolController()
            self._core_count = cpu_count()
            self._scanned_module_count = len(sys.modules)


RemoteWorker: Any = ray.remote(concurrency_groups={"reports": 1})(Worker)  # type: ignore[call-overload]


class SharedValueStore:
    """Puts the `shared_fields` of a stage's tasks in Ray's object store once, from which each node fetches them."""

    def __init__(self) -> None:
        self._stored: dict[int, tuple[object, Any]] = {}  # id -> (the value, so that the id is not reused; ObjectRef)

    def extract_shared_fields(self, task: Task[Any]) -> tuple[Task[Any], dict[str, Any]]:
        """Return `task` with its shared fields set to None, and an ObjectRef for each of them."""
        references = {}
        for path in getattr(task, "shared_fields", ()):
            value = attrgetter(path)(task)
            if id(value) not in self._stored:
                self._stored[id(value)] = (value, ray.put(value))
            references[path] = self._stored[id(value)][1]
        for path in references:
            task = _replace_field(task, path, None)
        return task, references


def _replace_field(instance: Any, path: str, value: object) -> Any:
    """Apply `dataclasses.replace` along a dotted path."""
    name, _, remainder = path.partition(".")
    field_value = _replace_field(getattr(instance, name), remainder, value) if remainder else value
    return replace(instance, **{name: field_value})


class ActorState(Enum):
    """The life cycle of an actor."""

    REQUESTED = auto()  # not yet placed on a node; this demand makes an autoscaler add one
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()


@dataclass(eq=False)
class Actor:
    """The driver's record of one worker. Times are those of the pool's clock."""

    handle: Any
    shape: ActorShape
    module_name: str  # of the stage that it was started for or last worked for
    state_start_time: float
    state: ActorState = ActorState.REQUESTED
    process: ProcessInfo | None = None
    entry: QueuedTask | None = None  # the task that it is running
    call: Future[Any] = field(default_factory=Future)  # the latest; an actor has one call at a time
    result: Any = None  # the ObjectRef of its task's result
    last_inspection: float = 0  # by the watchdog, in seconds from the start of the task
    stall_start_time: float | None = None
    report_call: Future[WorkerReports] | None = None  # the latest
    report_time: float = 0

    def __str__(self) -> str:
        return f"{self.process.host}:{self.process.pid}" if self.process else "without a node"

    @property
    def node_id(self) -> str:
        """Empty until the actor is placed."""
        return self.process.node_id if self.process else ""


class ActorRegistry:
    """Creates, calls and kills a pool's actors, and tracks their states. Ray's threads call `on_response`."""

    def __init__(
        self, environment: dict[str, str], probe: StorageProbe, clock: Clock, on_response: Callable[[Actor], None]
    ) -> None:
        self.environment = environment
        self.probe = probe
        self.clock = clock
        self.on_response = on_response
        self.actors: list[Actor] = []  # oldest first
        self.open_calls: set[Future[Any]] = set()  # including those of killed actors

    def select_actors(self, state: ActorState) -> list[Actor]:
        """Return the actors in `state`, oldest first."""
        return [actor for actor in self.actors if actor.state is state]

    def request_actor(self, shape: ActorShape, module_name: str) -> None:
        """Create an actor, which preloads `module_name` once it is placed."""
        # With SPREAD, each of a few actors can use the unreserved cores of its own node.
        handle = RemoteWorker.options(**shape.to_ray_options(), scheduling_strategy="SPREAD").remote(self.environment)
        actor = Actor(handle, shape, module_name, self.clock.monotonic())
        self.actors.append(actor)
        self._watch_call(actor, handle.get_process_info.remote(), ActorState.REQUESTED)

    def assign_task(self, actor: Actor, entry: QueuedTask, module_name: str, completion: Any, result: Any) -> None:
        """Record that `actor` is running `entry`. `completion` and `result` are the ObjectRefs of the call."""
        actor.module_name = module_name
        actor.result = result
        self._watch_call(actor, completion, ActorState.BUSY, entry)

    def check_idle_actors(self) -> None:
        """Withhold idle actors until they answer, so that one on a dead node does not cost a task an attempt."""
        for actor in self.select_actors(ActorState.IDLE):
            self._watch_call(actor, actor.handle.get_process_info.remote(), ActorState.LOADING)

    def request_reports(self, actor: Actor, with_system_metrics: bool) -> Future[WorkerReports]:
        """Ask a busy actor for its reports, without waiting."""
        reference = actor.handle.collect_reports.remote(with_system_metrics, socket.gethostname())
        call: Future[WorkerReports] = reference.future()
        actor.report_call = call
        actor.report_time = self.clock.monotonic()
        self.open_calls.add(call)
        call.add_done_callback(self.open_calls.discard)
        return call

    def kill_actor(self, actor: Actor) -> None:
        """Kill and forget `actor`. The caller requeues its task."""
        ray.kill(actor.handle)
        self._set_state(actor, ActorState.IDLE)
        self.actors.remove(actor)

    def receive_response(self, actor: Actor) -> Any:
        """Advance the actor's state and return the ObjectRef of its task's result, or raise its call's exception."""
        result, actor.result = actor.result, None
        if result is not None and actor.call.exception():
            ray.get(result)  # raises the same exception; Ray would log it if it were never read
        response = actor.call.result()
        if actor.state is ActorState.REQUESTED:
            actor.process = response
            call = actor.handle.preload_libraries.remote(actor.module_name, self.probe)
            self._watch_call(actor, call, ActorState.LOADING)
        else:
            self._set_state(actor, ActorState.IDLE)
        return result

    def _watch_call(self, actor: Actor, call: Any, state: ActorState, entry: QueuedTask | None = None) -> None:
        self._set_state(actor, state, entry)
        actor.call = call.future()
        self.open_calls.add(actor.call)
        actor.call.add_done_callback(self.open_calls.discard)
        actor.call.add_done_callback(lambda _: self.on_response(actor))

    def _set_state(self, actor: Actor, state: ActorState, entry: QueuedTask | None = None) -> None:
        if actor.entry:
            actor.entry.replica_count -= 1
        if entry:
            entry.replica_count += 1
        actor.entry = entry
        actor.state = state
        actor.state_start_time = self.clock.monotonic()
        actor.last_inspection = 0
        actor.stall_start_time = None


CPU_SAMPLE_SECONDS = 3
FIRST_INSPECTION_SECONDS = 60  # while no task has finished, so that nothing suggests a fault
MAX_INSPECTION_INTERVAL_SECONDS = 120
MIN_ACTIVE_CPU_PERCENT = 5  # Ray's own threads use about 1 % in a blocked actor

ProcessStatus = Literal["active", "blocked", "frozen"]


def inspect_processes(infos: list[ProcessInfo], sample_seconds: float = CPU_SAMPLE_SECONDS) -> dict[int, ProcessStatus]:
    """Return the status of local processes by pid. Kill frozen ones, so that Ray frees their slots and reports them."""
    was_stopped = {}
    for info in infos:
        with suppress(psutil.Error):
            process = psutil.Process(info.pid)
            if abs(process.create_time() - info.create_time) < 1:
                process.cpu_percent()  # starts the sample
                was_stopped[process] = process.status() == psutil.STATUS_STOPPED
    time.sleep(sample_seconds)
    statuses: dict[int, ProcessStatus] = {}
    for process in was_stopped:
        with suppress(psutil.Error):
            if was_stopped[process] and process.status() == psutil.STATUS_STOPPED:
                statuses[process.pid] = "frozen"
                process.kill()
            else:  # an estimator with n_jobs computes in child processes
                is_active = bool(process.children()) or process.cpu_percent() > MIN_ACTIVE_CPU_PERCENT
                statuses[process.pid] = "active" if is_active else "blocked"
    return statuses


_remote_inspect: Any = ray.remote(num_cpus=0, max_retries=0)(inspect_processes)


class Watchdog:
    """Sets `stall_start_time` on the actors of one stage that use no CPU."""

    def __init__(self, queue: TaskQueue, clock: Clock = time) -> None:
        self.queue = queue
        self.clock = clock
        self._inspections: dict[Any, list[tuple[Actor, float]]] = {}  # remote call -> (actor, its task's start time)

    def monitor_actors(self, busy_actors: list[Actor]) -> None:
        """Apply the results of completed inspections, and start those that are due. It does not block."""
        for call in ray.wait(list(self._inspections), timeout=0)[0] if self._inspections else ():
            inspected = self._inspections.pop(call)
            actors = [actor for actor, start_time in inspected if actor.state_start_time == start_time]
            with suppress(RayError):  # Ray itself reports a dead node
                self.record_statuses(actors, ray.get(call))
        for node_id, actors in self.schedule_inspections(busy_actors).items():
            strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
            call = _remote_inspect.options(scheduling_strategy=strategy).remote([actor.process for actor in actors])
            self._inspections[call] = [(actor, actor.state_start_time) for actor in actors]

    def schedule_inspections(self, busy_actors: list[Actor]) -> dict[str, list[Actor]]:
        """Return the actors to inspect now, by node. The interval between an actor's inspections doubles.

        An inspection starts a process on the node, so it is limited to stragglers once some task has finished.
        """
        actors_by_node = defaultdict(list)
        min_interval = MIN_STRAGGLER_SECONDS if self.queue.durations else FIRST_INSPECTION_SECONDS
        for actor in busy_actors:
            elapsed = self.clock.monotonic() - actor.state_start_time
            interval = min(max(actor.last_inspection, min_interval), MAX_INSPECTION_INTERVAL_SECONDS)
            if actor.entry is None or elapsed < actor.last_inspection + interval:
                continue
            if not self.queue.durations or self.queue.is_straggler(actor.entry, actor.state_start_time):
                actor.last_inspection = elapsed
                actors_by_node[actor.node_id].append(actor)
        return actors_by_node

    def record_statuses(self, actors: list[Actor], statuses: dict[int, ProcessStatus]) -> None:
        """Start or clear each actor's stall, from the result of `inspect_processes`."""
        for actor in actors:
            status = statuses.get(actor.process.pid) if actor.process else None
            if status == "active":
                actor.stall_start_time = None
            elif status and actor.stall_start_time is None:
                actor.stall_start_time = self.clock.monotonic()
                elapsed = actor.stall_start_time - actor.state_start_time
                logger.warning(f"actor {actor} is {status} and uses no CPU, {elapsed:.0f} s into its task")
