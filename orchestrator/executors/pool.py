"""The Ray executor: one caller's view of a pool of actors, which a dispatcher runs."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from queue import Empty
from typing import Any, override

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from codebooks import InputError
from orchestrator.executors import scheduling
from orchestrator.executors.actors import RemoteWorker, WorkerReports
from orchestrator.executors.cluster import POLL_SECONDS, NodeDemand, StageLayout, WorkerTimeout
from orchestrator.executors.dispatcher import EXIT_TIMEOUT_SECONDS, Dispatcher, FinishedTask, Stage
from orchestrator.executors.scheduling import ActorShape, TaskQueue
from orchestrator.executors.sizing import MIN_EXCESS_REQUESTS
from tasks.runtime.executor import Executor, NodeResult, StageResources, Task, check_local_gpu
from tasks.runtime.logs import logger
from tasks.runtime.run_progress import report_epoch

CANCELLATION_POLL_SECONDS = 0.25
MAX_NODE_TASK_SECONDS = 300
WINDOW_TASKS_PER_ACTOR = 4  # of an ordered stage, that have started and whose results are not yet consumed


class ActorPool(Executor):
    """Runs tasks on a pool of Ray actors that follows the size of the cluster."""

    is_remote = True

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.settings = dispatcher.settings
        self.is_private = dispatcher.is_private
        self.clock = dispatcher.clock
        self.layout = StageLayout()
        self._cancellations = (dispatcher.is_closed, threading.Event())
        self._warning_lock = threading.Lock()  # The first stage of any view acquires it for good.

    @property
    @override
    def worker_count(self) -> int:
        return max(1, min(self.layout.slot_count, self.layout.max_actors))

    @property
    @override
    def idle_worker_count(self) -> int:
        slot_count = min(self.layout.slot_count, self.settings.workers or self.layout.slot_count)
        resource = self.layout.shape.resource
        queues = [stage.queue for stage in self.dispatcher.stages[:] if stage.layout.shape.resource == resource]
        return max(0, slot_count - sum(len(queue.pending) + len(queue.running) for queue in queues))

    @property
    @override
    def partition_count(self) -> int:
        return self.worker_count if self.is_private else self.layout.partition_count

    @property
    @override
    def on_gpu(self) -> bool:
        return self.layout.shape.resource == "GPU"

    @override
    def prepare_stage(self, resources: StageResources, start_workers: bool = True) -> None:
        self.check_cancellation()
        self.layout = self._select_layout(resources)
        requested_count = self.settings.workers or 1
        slot_count = self.layout.slot_count
        if self.is_private and not slot_count:
            raise InputError(f"{requested_count} {self.layout.shape.resource} requested, 0 available on this machine")
        if not start_workers:
            return
        if self.is_private and self._warning_lock.acquire(blocking=False) and requested_count > slot_count:
            logger.warning(f"{requested_count} workers requested, {slot_count} available: using a smaller pool")
        if not slot_count:
            self._wait_for_node()
        # The actors load their libraries while the driver prepares the tasks.
        sizer = self.dispatcher.sizers[self.layout.shape.resource]
        self.dispatcher.post_call(sizer.prestart_actors, self.layout, not slot_count)

    @override
    def release_workers(self) -> None:
        self.dispatcher.run_call(self.dispatcher.release_actors)

    @override
    def describe_workers(self) -> str:
        layout = self.layout.with_cluster_state(self.dispatcher.cluster.refresh_state())
        actor_count = min(layout.max_actors, layout.slot_count)
        can_grow = not self.is_private and actor_count != layout.max_actors
        growth = f"; up to {layout.max_actors:,} if nodes join" if can_grow else ""
        return f"Ray actors: {actor_count} at a time, each on {layout.shape}{growth}"

    @override
    def run_tasks[Result](
        self, tasks: Sequence[Task[Result]], actor_per_task: bool = False, ordered: bool = False
    ) -> Iterator[Result]:
        self.check_cancellation()
        if not tasks:
            return
        allow_splitting = not (self.is_private or actor_per_task)
        window_size = self._compute_window_size(self.layout) if ordered else None
        queue = TaskQueue(tasks, self.layout.resources.max_tasks, allow_splitting, self.clock, window_size)
        stage = Stage(queue, self.layout, actor_per_task)
        try:
            self.dispatcher.post_call(self.dispatcher.add_stage, stage)
            yield from self._fetch_results(stage)
        finally:
            self.dispatcher.run_call(self.dispatcher.remove_stage, stage)
            wait(stage.killed_calls, EXIT_TIMEOUT_SECONDS)  # The caller may delete the tasks' directory next.
            self.queued_seconds += stage.queued_seconds

    @override
    def run_on_each_node[Result](self, task: Task[Result], fallback_task: Task[Result]) -> Iterator[NodeResult[Result]]:
        self.release_workers()
        timeout = min(self.settings.worker_timeout, MAX_NODE_TASK_SECONDS)
        calls = []
        with ExitStack() as stack:
            for node in (node for node in ray.nodes() if node["Alive"]):
                resources = node["Resources"]
                has_gpu = resources.get("GPU", 0) >= 1 and self.settings.device != "cpu"
                shape = ActorShape("GPU", 1) if has_gpu else ActorShape("CPU", int(resources.get("CPU", 0) >= 1))
                strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                actor_class = RemoteWorker.options(**shape.to_ray_options(), scheduling_strategy=strategy)
                handle = actor_class.remote(self.dispatcher.registry.environment)
                stack.callback(ray.kill, handle)
                thread_count = scheduling.compute_thread_count(shape, resources, 1, busy_count=1, free_cores=0)
                node_task = task if shape.amount else fallback_task
                device = shape.to_device(self.settings.fixed_point)
                call = handle.run_task.remote(node_task, device, "torch", thread_count)
                calls.append((f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})", shape.resource, call))
            deadline = self.clock.monotonic() + timeout
            for name, resource, call in calls:
                try:
                    yield NodeResult(name, ray.get(call, timeout=max(0.1, deadline - self.clock.monotonic()))[1])
                except exceptions.GetTimeoutError:
                    yield NodeResult(name, None, f"no response in {timeout:g} s: other jobs may hold every {resource}")
                except exceptions.RayError as error:
                    yield NodeResult(name, None, str(error).strip().splitlines()[-1])

    def _select_layout(self, resources: StageResources) -> StageLayout:
        settings = self.settings
        state = self.dispatcher.cluster.refresh_state()
        max_actors = max(1, min(resources.max_tasks, settings.workers or resources.max_tasks))
        may_use_gpus = bool(resources.gpu_fraction) and settings.device != "cpu"
        # Ray also counts Apple, AMD and Intel GPUs, and cards too old for torch. Only a local one can be checked.
        if may_use_gpus and settings.device == "auto" and self.is_private and state.peak_nodes["GPU"]:
            may_use_gpus = check_local_gpu()
        gpu_fraction = settings.gpus_per_actor or resources.gpu_fraction
        gpu_shape = (
            scheduling.select_gpu_shape(state.nodes.values(), gpu_fraction, max_actors) if may_use_gpus else None
        )
        return StageLayout(resources, max_actors, gpu_shape, settings.device == "cuda").with_cluster_state(state)

    def _wait_for_node(self) -> None:
        """Block until some node can host an actor. The first node decides whether the stage is planned for GPUs."""
        layout = self.layout
        logger.info(f"waiting for the cluster to start a node with a {layout.shape.resource}")
        timeout = WorkerTimeout(self.settings.worker_timeout, self.clock)
        demand = NodeDemand()
        try:
            # CPU nodes must not exhaust the cluster's node limit before GPU nodes are tried.
            actor_count = min(layout.max_actors, MIN_EXCESS_REQUESTS)
            demand.set_counts({layout.shape: 1} | {layout.gpu_shape or layout.shape: actor_count})
            while not self.layout.slot_count:
                self.check_cancellation()
                timeout.check_timer(layout.shape, self.dispatcher.cluster.state)
                self.clock.sleep(POLL_SECONDS)
                self.layout = layout.with_cluster_state(self.dispatcher.cluster.refresh_state(max_age=0))
        finally:
            demand.set_counts({})

    def _compute_window_size(self, layout: StageLayout) -> int:
        return WINDOW_TASKS_PER_ACTOR * max(1, min(layout.slot_count, self.settings.workers or layout.slot_count))

    def _fetch_results(self, stage: Stage) -> Iterator[Any]:
        """Yield the results. Each stays in the object store of its node until it is the next one."""
        queue = stage.queue
        finished_tasks: dict[int, FinishedTask] = {}  # by position in the output
        position = 0
        while position < queue.result_count:
            self.check_cancellation()
            if position not in finished_tasks:
                with suppress(Empty):
                    outcome = stage.outcomes.get(timeout=CANCELLATION_POLL_SECONDS)
                    if isinstance(outcome, BaseException):
                        raise outcome
                    if isinstance(outcome, WorkerReports):
                        _record_reports(outcome, stage)
                    else:
                        finished_tasks[outcome[0].index if queue.is_ordered else position] = outcome
                continue
            entry, reference = finished_tasks.pop(position)
            try:
                result = ray.get(reference)
            except exceptions.ObjectLostError:
                logger.warning("a node died before its result was fetched; the task is requeued")
                self.dispatcher.post_call(self.dispatcher.retry_lost_result, stage, entry)
                continue
            position += 1
            if queue.is_ordered and queue.pending:
                self.dispatcher.post_call(queue.advance_window, position, self._compute_window_size(stage.layout))
            yield result


def _record_reports(reports: WorkerReports, stage: Stage) -> None:
    for report in reports.epochs:
        report_epoch(report)
    if stage.run_progress:
        stage.run_progress.record_metrics(reports.system_metrics)
