"""The thread that owns a pool's actors: it runs the tasks of concurrent stages, and recovers from failures."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ray import exceptions

from codebooks import InputError
from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.actors import Actor, ActorRegistry, ActorState, SharedValueStore, Watchdog, WorkerReports
from orchestrator.executors.cluster import POLL_SECONDS, ClusterMonitor, NodeDemand, StageLayout
from orchestrator.executors.scheduling import QueuedTask, TaskQueue, compute_thread_count
from orchestrator.executors.session import RaySession
from orchestrator.executors.sizing import PoolSizer
from tasks.runtime.clock import Clock
from tasks.runtime.executor import WorkerError, split_after_memory_error
from tasks.runtime.logs import logger
from tasks.runtime.run_progress import EPOCH_LISTENER, RUN_PROGRESS
from tasks.storage.files import StorageProbe

MAX_FAILED_STARTS = 10  # consecutive, while no actor is busy
STEADY_REFRESH_SECONDS = 5  # between queries of the cluster's state, while no actor starts or dies
EXIT_TIMEOUT_SECONDS = 5  # for killed actors to end
MAX_REPORT_REQUESTS = 16  # in each supervision of a stage, which bounds the driver's work on a large cluster

type FinishedTask = tuple[QueuedTask, Any]  # with the ObjectRef of its result


@dataclass(eq=False)
class Stage:
    """One call of `run_tasks`. Its caller reads `outcomes`, and the dispatcher writes all else."""

    queue: TaskQueue
    layout: StageLayout
    actor_per_task: bool
    outcomes: SimpleQueue[FinishedTask | WorkerReports | BaseException] = field(default_factory=SimpleQueue)
    shared_values: SharedValueStore = field(default_factory=SharedValueStore)
    stragglers: list[tuple[Actor, QueuedTask]] = field(default_factory=list)
    killed_calls: list[Future[Any]] = field(default_factory=list)
    queued_time: float | None = None  # set while no task runs because other stages have the actors
    queued_seconds: float = 0

    def __post_init__(self) -> None:
        self.planned_layout = self.layout
        self.watchdog = Watchdog(self.queue, self.queue.clock)
        self.run_progress = RUN_PROGRESS.get()  # of the caller's context
        self.has_epoch_listener = EPOCH_LISTENER.get() is not None

    @property
    def needs_actor(self) -> bool:
        """Whether a task or a straggler's replica could start now."""
        return self.queue.has_ready_task or bool(self.stragglers)

    def record_wait(self, is_queued: bool) -> None:
        """Update `queued_seconds`, and start or stop counting."""
        now = self.queue.clock.monotonic()
        if self.queued_time is not None:
            self.queued_seconds += now - self.queued_time
        self.queued_time = now if is_queued else None

    def forward_reports(self, call: Future[WorkerReports]) -> None:
        """Pass the reports of a completed `call` to the caller. A dead actor is handled when its task fails."""
        if not call.exception() and any(call.result()):
            self.outcomes.put(call.result())

    def pop_task(self) -> QueuedTask:
        """Return the next task. A GPU plan may leave GPUs idle on purpose, so only a changed cluster splits it."""
        layout = self.layout
        planned = self.planned_layout
        is_unchanged = (layout.shape, layout.planned_actor_count) == (planned.shape, planned.planned_actor_count)
        if is_unchanged and layout.shape.resource == "GPU":
            return self.queue.pop_task(math.inf)
        return self.queue.pop_task(layout.resources.max_tasks / layout.partition_count)


class Dispatcher:
    """Runs the stages of a pool. The oldest stage gets idle actors first.

    Other threads pass every method that changes its state to `post_call` or `run_call`, so it needs no lock.
    """

    def __init__(self, settings: ComputeSettings, session: RaySession, probe: StorageProbe, clock: Clock) -> None:
        self.settings = settings
        self.is_private = session.is_private
        self.clock = clock
        self.cluster = ClusterMonitor()
        self.registry = ActorRegistry(session.worker_environment, probe, clock, self._post_response)
        self.sizers = {name: PoolSizer(name, settings, self.registry, session.is_private) for name in ("CPU", "GPU")}
        self.stages: list[Stage] = []  # oldest first
        self.is_closed = threading.Event()
        self._gpu_demand = NodeDemand()
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._supervision_time = -math.inf  # when the next one is due
        self._is_steady = False  # whether no actor has started or died since the last supervision
        self._failed_start_count = 0  # since the last result
        self._failed_start_time = -math.inf
        self._thread = threading.Thread(target=self._run_loop, name="dispatcher", daemon=True)
        self._thread.start()

    def post_call(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` in the dispatcher's thread, without waiting."""
        self._calls.put(partial(function, *arguments))

    def run_call(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` in the dispatcher's thread, and wait up to EXIT_TIMEOUT_SECONDS for it."""
        is_done = threading.Event()
        self.post_call(function, *arguments)
        self.post_call(is_done.set)
        # The garbage collector may close a stage's generator in any thread.
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            is_done.wait(EXIT_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Cancel all stages, kill all actors and stop the thread."""
        self.post_call(self._shut_down)
        self._thread.join()  # After Ray's shutdown, a call from this thread would start a new Ray.
        wait(self.registry.open_calls.copy(), EXIT_TIMEOUT_SECONDS)  # No callback may run during Ray's shutdown.

    def add_stage(self, stage: Stage) -> None:
        """Start running `stage`."""
        self.stages.append(stage)
        self._supervision_time = -math.inf

    def remove_stage(self, stage: Stage, error: BaseException | None = None) -> None:
        """Kill the actors that run tasks of `stage`, and pass `error` to its caller."""
        if stage not in self.stages:
            return
        self.stages.remove(stage)
        self._supervision_time = -math.inf
        if error:
            stage.outcomes.put(error)
        for actor in self._list_busy_actors(stage):
            stage.killed_calls.append(actor.call)
            self.registry.kill_actor(actor)

    def retry_lost_result(self, stage: Stage, entry: QueuedTask) -> None:
        """Requeue a finished task whose node died before the driver fetched its result."""
        stage.queue.running.add(entry)
        self._supervision_time = -math.inf
        with self._report_errors(stage):
            stage.queue.retry_task(entry, "the node that held a result died")

    def release_actors(self) -> None:
        """Withdraw all demand for nodes and kill all actors, unless a stage is running."""
        if not self.stages:
            self._gpu_demand.set_counts({})
            for actor in self.registry.actors[::-1]:  # unplaced ones first, or they would start in the freed slots
                self.registry.kill_actor(actor)

    def _shut_down(self) -> None:
        self.is_closed.set()  # The callers of all stages raise CancelledError.
        self.stages.clear()
        self.release_actors()

    def _run_loop(self) -> None:
        while not self.is_closed.is_set():
            try:
                self._run_step()
            except BaseException as error:  # not caused by one stage
                for stage in self.stages[:]:
                    with suppress(Exception):  # Ray may also fail to kill its actors
                        self.remove_stage(stage, error)

    def _run_step(self) -> None:
        with suppress(Empty):
            self._calls.get(timeout=max(0, self._supervision_time - time.monotonic()) if self.stages else None)()
        while not (self._calls.empty() or self.is_closed.is_set()):
            self._calls.get()()
        if time.monotonic() >= self._supervision_time:
            self._supervision_time = time.monotonic() + POLL_SECONDS
            self._supervise_stages()
        self._start_tasks()

    @contextmanager
    def _report_errors(self, *stages: Stage) -> Iterator[None]:
        """Let an exception in the block fail only `stages`."""
        try:
            yield
        except Exception as error:
            for stage in stages:
                self.remove_stage(stage, error)

    def _list_busy_actors(self, stage: Stage) -> list[Actor]:
        return [actor for actor in self.registry.actors if actor.entry in stage.queue.running]

    def _supervise_stages(self) -> None:
        """Follow the cluster, find stragglers, enforce the timeouts and resize the pool."""
        if self.stages:
            self.cluster.refresh_state(STEADY_REFRESH_SECONDS if self._is_steady else POLL_SECONDS)
            self._is_steady = True
        for stage in self.stages[:]:
            stage.layout = stage.layout.with_cluster_state(self.cluster.state)
            with self._report_errors(stage):
                self._find_stragglers(stage)
                self._request_reports(stage)
        for sizer in self.sizers.values():
            self._resize_pool(sizer)
        # While CPUs run the tasks, an autoscaler may still be able to start a GPU node.
        gpu_shapes = [stage.layout.gpu_shape for stage in self.stages if stage.layout.shape.resource == "CPU"]
        self._gpu_demand.set_counts({shape: 1 for shape in gpu_shapes if shape and self.sizers["CPU"].may_add_nodes})

    def _find_stragglers(self, stage: Stage) -> None:
        """List slow or stalled actors. Kill those stalled for `worker_timeout`, which may hold the only slot."""
        busy_actors = self._list_busy_actors(stage)
        stage.watchdog.monitor_actors(busy_actors)
        stage.stragglers = []
        timeout = self.settings.worker_timeout
        for actor in busy_actors:
            entry = actor.entry
            assert entry is not None
            is_stalled = actor.stall_start_time is not None
            if actor.stall_start_time is not None and self.clock.monotonic() - actor.stall_start_time > timeout:
                reason = f"actor {actor} stalled for {timeout:g} s (`compute.worker_timeout`)"
                logger.warning(f"{reason}, so it is replaced")
                self.registry.kill_actor(actor)
                self.sizers[actor.shape.resource].worker_timeout.reset_timer()
                stage.queue.retry_task(entry, reason)
            elif entry.replica_count == 1 and (is_stalled or stage.queue.is_straggler(entry, actor.state_start_time)):
                stage.stragglers.append((actor, entry))

    def _request_reports(self, stage: Stage) -> None:
        """Poll the actors that were polled longest ago. A short task reports only with its result."""
        now = self.clock.monotonic()
        actors = [actor for actor in self._list_busy_actors(stage) if not actor.report_call or actor.report_call.done()]
        for actor in sorted(actors, key=lambda actor: actor.report_time)[:MAX_REPORT_REQUESTS]:
            assert actor.process
            is_sampled = stage.run_progress is not None and stage.run_progress.claim_system_sample(actor.process.host)
            if is_sampled or (stage.has_epoch_listener and now - actor.state_start_time >= POLL_SECONDS):
                self.registry.request_reports(actor, is_sampled).add_done_callback(stage.forward_reports)

    def _resize_pool(self, sizer: PoolSizer) -> None:
        stages = [stage for stage in self.stages if stage.layout.shape.resource == sizer.resource]
        if not stages:
            sizer.suspend_pool()
            return
        waiting_stages = [stage for stage in stages if stage.needs_actor]
        busy_count = sum(actor.state is ActorState.BUSY for actor in sizer.actors)
        demand = busy_count + sum(stage.queue.count_required_actors() + len(stage.stragglers) for stage in stages)
        sizer.resize_pool(waiting_stages[0].layout if waiting_stages else sizer.layout, demand)
        if busy_count or not waiting_stages:
            sizer.worker_timeout.reset_timer()
            return
        self._is_steady = False
        with self._report_errors(*waiting_stages):
            sizer.worker_timeout.check_timer(sizer.layout.shape, self.cluster.state)

    def _start_tasks(self) -> None:
        """Give tasks to idle actors only, so that no task waits for resources that another job holds."""
        for sizer in self.sizers.values():
            sizer.kill_surplus_actors()
        for stage in self.stages[:]:
            if stage.needs_actor:
                with self._report_errors(stage):
                    self._submit_tasks(stage, self._assign_tasks(stage))
        is_busy = any(stage.queue.running for stage in self.stages)
        for stage in self.stages:
            stage.record_wait(is_busy and stage.queue.has_ready_task and not stage.queue.running)

    def _assign_tasks(self, stage: Stage) -> dict[Actor, QueuedTask]:
        shape = stage.layout.shape
        module_name = stage.layout.resources.preload_module
        actors = self.sizers[shape.resource].actors
        idle_actors = [
            actor for actor in actors if actor.state is ActorState.IDLE and actor.shape.amount >= shape.amount
        ]
        idle_actors.sort(key=lambda actor: actor.module_name == module_name)  # a backbone may still be loaded
        assignments = {}
        while idle_actors and stage.queue.has_ready_task:
            assignments[idle_actors.pop()] = stage.pop_task()
        while idle_actors and stage.stragglers:
            straggler, entry = stage.stragglers.pop(0)
            if straggler.entry is entry:
                idle_actors.sort(key=lambda actor: actor.node_id != straggler.node_id)  # the node may be the cause
                assignments[idle_actors.pop()] = entry
                elapsed = self.clock.monotonic() - straggler.state_start_time
                logger.info(f"actor {straggler} is a straggler after {elapsed:.0f} s; an idle actor also runs its task")
        return assignments

    def _submit_tasks(self, stage: Stage, assignments: dict[Actor, QueuedTask]) -> None:
        if not assignments:
            return
        sizer = self.sizers[stage.layout.shape.resource]
        sizer.worker_timeout.reset_timer()
        state = self.cluster.state
        actors = sizer.actors
        actor_counts = Counter(actor.node_id for actor in actors)
        busy_counts = Counter(actor.node_id for actor in actors if actor.entry or actor in assignments)
        for actor, entry in assignments.items():
            node = state.nodes.get(actor.node_id, {})
            counts = (actor_counts[actor.node_id], busy_counts[actor.node_id])
            thread_count = compute_thread_count(actor.shape, node, *counts, state.free_resources.get("CPU", 0))
            device = actor.shape.to_device(self.settings.fixed_point)
            task, references = stage.shared_values.extract_shared_fields(entry.task)
            module_name = stage.layout.resources.preload_module
            calls = actor.handle.run_task.remote(task, device, module_name, thread_count, **references)
            self.registry.assign_task(actor, entry, module_name, *calls)

    def _post_response(self, actor: Actor) -> None:
        self.post_call(self._handle_response, actor)

    def _handle_response(self, actor: Actor) -> None:
        """Process the actor's completed call, and pass the result of a task to its stage."""
        if actor not in self.registry.actors:  # it was killed
            return
        entry = actor.entry
        if entry is None:
            self._handle_startup(actor)
            return
        stage = next(stage for stage in self.stages if entry in stage.queue.running)
        start_time = actor.state_start_time
        with self._report_errors(stage):
            try:
                result = self.registry.receive_response(actor)
            except exceptions.RayError as error:
                self._handle_task_failure(stage, entry, actor, error)
                return
            stage.queue.finish_task(entry, start_time)
            stage.forward_reports(actor.call)
            stage.outcomes.put((entry, result))
            self._failed_start_count = 0
            finished_actors = [other for other in self.registry.actors if other.entry is entry]  # the replicas
            for other in [*finished_actors, actor] if stage.actor_per_task else finished_actors:
                self.registry.kill_actor(other)
                self._supervision_time = -math.inf

    def _handle_task_failure(self, stage: Stage, entry: QueuedTask, actor: Actor, error: exceptions.RayError) -> None:
        """Requeue the task of a dead or out-of-memory actor. Re-raise any other exception of a task."""
        cause = self._discard_actor(actor, error)
        self._supervision_time = -math.inf
        if isinstance(cause, MemoryError | exceptions.OutOfMemoryError):
            if not entry.replica_count:
                stage.queue.requeue_task(entry, split_after_memory_error(entry.task, cause, stage.queue.is_ordered))
        elif isinstance(cause, exceptions.RayActorError):
            logger.warning(f"an actor died ({actor}); its task is requeued")
            stage.queue.retry_task(entry, str(error).strip().splitlines()[-1])
        elif isinstance(cause, exceptions.RaySystemError) and "No module named" in str(cause.client_exc):
            raise InputError(
                f"A Ray worker cannot unpickle its task: {cause.client_exc}. Install that module on every node, add "
                "its directory to PYTHONPATH, or set `compute.workers=0`"
            ) from None
        else:
            raise cause from error

    def _handle_startup(self, actor: Actor) -> None:
        """Process a response of an actor without a task. An error fails the stages that use the actor's module."""
        self._is_steady = False
        stages = [stage for stage in self.stages if stage.layout.resources.preload_module == actor.module_name]
        with self._report_errors(*stages):
            try:
                self.registry.receive_response(actor)
                if actor.node_id not in self.cluster.state.nodes:
                    self.cluster.refresh_state(max_age=0)
                    self._supervision_time = -math.inf
            except exceptions.RayError as error:
                cause = self._discard_actor(actor, error)
                if isinstance(cause, exceptions.RayActorError):
                    self._count_failed_start(str(error).strip().splitlines()[-1])
                elif not isinstance(cause, exceptions.ActorUnschedulableError):  # a cluster may reject a request
                    raise cause from error

    def _discard_actor(self, actor: Actor, error: exceptions.RayError) -> BaseException:
        """Kill an actor whose call failed with `error`, and return the cause."""
        cause: BaseException = error.cause if isinstance(error, exceptions.RayTaskError) else error
        self.registry.kill_actor(actor)
        self._is_steady = False
        if isinstance(cause, exceptions.RayActorError):
            self.registry.check_idle_actors()
        return cause

    def _count_failed_start(self, reason: str) -> None:
        # All requests that wait on a node fail when it dies, which counts as one failure.
        if self.clock.monotonic() - self._failed_start_time > POLL_SECONDS:
            self._failed_start_count += 1
            self._failed_start_time = self.clock.monotonic()
        if self._failed_start_count > MAX_FAILED_STARTS and not self.registry.select_actors(ActorState.BUSY):
            self._failed_start_count = 0
            raise WorkerError(f"actors keep dying: {reason}") from None
