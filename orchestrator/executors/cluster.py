"""The driver's view of a cluster: its nodes, the layout of a stage on them, and requests for more of them."""

import math
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.executors.scheduling import (
    ActorShape,
    FairShareScheduler,
    NodeResources,
    ResourceRequest,
    select_cpu_shape,
)
from tasks.runtime.clock import Clock
from tasks.runtime.executor import StageResources, WorkerError
from tasks.runtime.logs import logger

POLL_SECONDS = 1
WAIT_NOTICE_SECONDS = 20  # of waiting for an actor, before the wait is logged
TASKS_PER_CPU_ACTOR = 4


class ClusterState(NamedTuple):
    """A snapshot of the live nodes."""

    nodes: dict[str, NodeResources]  # by node id
    free_resources: NodeResources
    peak_nodes: dict[str, list[NodeResources]]  # by resource, the nodes at the time when there was most of it

    def count_slots(self, shape: ActorShape) -> int:
        """Return the number of actors of `shape` that fit on the nodes."""
        return sum(map(shape.count_slots, self.nodes.values()))


class ClusterMonitor:
    """A thread-safe cache of the cluster's state."""

    def __init__(self) -> None:
        self.state = ClusterState({}, {}, {"CPU": [], "GPU": []})
        self._refresh_time = -math.inf
        self._lock = threading.Lock()

    def refresh_state(self, max_age: float = POLL_SECONDS) -> ClusterState:
        """Return the state, and query the cluster first if it is at least `max_age` seconds old."""
        with self._lock:
            if time.monotonic() - self._refresh_time >= max_age:
                nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
                peak_nodes = {
                    resource: max(peak, list(nodes.values()), key=lambda group: _sum_resource(group, resource))
                    for resource, peak in self.state.peak_nodes.items()
                }
                self.state = ClusterState(nodes, ray.available_resources(), peak_nodes)
                self._refresh_time = time.monotonic()
            return self.state


def _sum_resource(nodes: list[NodeResources], resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes)


class StageLayout(NamedTuple):
    """The actors of one stage. They depend on the cluster's nodes, and never on other stages."""

    resources: StageResources = StageResources(0)
    max_actors: int = 1  # that the stage and `compute.workers` allow
    gpu_shape: ActorShape | None = None  # if the stage can use a GPU
    requires_gpu: bool = False
    shape: ActorShape = ActorShape("CPU", 1)
    slot_count: int = 0  # for actors of `shape`, on the live nodes
    peak_slot_count: int = 0

    @property
    def planned_actor_count(self) -> int:
        """The count at the cluster's peak size, so that a lost node changes neither the blocks nor their rounding."""
        return max(1, min(self.peak_slot_count, self.max_actors))

    @property
    def partition_count(self) -> int:
        """The number of tasks on a cluster, whose nodes may differ, join or die. On a GPU, each has a large cost."""
        return self.planned_actor_count * (1 if self.shape.resource == "GPU" else TASKS_PER_CPU_ACTOR)

    def with_cluster_state(self, state: ClusterState) -> Self:
        """Return the layout on the nodes of `state`. It stays on GPUs while a lost GPU node is replaced."""
        gpu_shape = self.gpu_shape if self.requires_gpu or state.peak_nodes["GPU"] else None
        shape = gpu_shape or select_cpu_shape(state.nodes.values())
        peak_slot_count = sum(map(shape.count_slots, state.peak_nodes[shape.resource]))
        return self._replace(shape=shape, slot_count=state.count_slots(shape), peak_slot_count=peak_slot_count)


class WorkerTimeout:
    """Limits the wait for an actor to `compute.worker_timeout` seconds."""

    def __init__(self, seconds: float, clock: Clock) -> None:
        self.seconds = seconds
        self.clock = clock
        self.reset_timer()

    def reset_timer(self) -> None:
        """Record that the pool is making progress."""
        self._progress_time = self.clock.monotonic()
        self._has_logged_wait = False

    def check_timer(self, shape: ActorShape, state: ClusterState) -> None:
        """Raise WorkerError if the wait for an actor of `shape` has timed out."""
        waited = self.clock.monotonic() - self._progress_time
        free = f"{state.free_resources.get('CPU', 0):g} CPU and {state.free_resources.get('GPU', 0):g} GPU"
        status = f"{shape} requested, {free} available"
        if waited > self.seconds:
            raise WorkerError(f"no actor started in {waited:.0f} s (`compute.worker_timeout`): {status}")
        if waited > WAIT_NOTICE_SECONDS and not self._has_logged_wait:
            logger.info(f"waiting for the cluster, for up to {self.seconds:g} s: {status}")
            self._has_logged_wait = True


class NodeDemand:
    """Signals demand for shapes that no live node can host. As actors, they would make Ray warn all jobs repeatedly.

    `request_resources` is unsuitable: it outlives a killed driver, and is rejected entirely if part is infeasible.
    """

    def __init__(self) -> None:
        self._counts: dict[ActorShape, int] = {}
        self._placement_groups: list[PlacementGroup] = []

    def set_counts(self, counts: dict[ActorShape, int]) -> None:
        """Replace the demand by `counts` actors of each shape."""
        if counts == self._counts:
            return
        groups = [placement_group([{shape.resource: shape.amount}]) for shape in Counter(counts).elements()]
        for group in self._placement_groups:
            remove_placement_group(group)
        self._counts = counts
        self._placement_groups = groups


_RemoteScheduler: Any = ray.remote(FairShareScheduler)
_SCHEDULER_IDENTITY = {"name": "fair-share-v1", "namespace": "manyheads"}


class FairShareClient:
    """A job's connection to the cluster's FairShareScheduler, for one resource."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._job_id = uuid.uuid4().hex
        self._scheduler: Any = None
        self._pending_call: Any = None

    def send_report(self, request: ResourceRequest, is_starved: bool) -> None:
        """Update `limit` from the previous report, and send `request` without waiting for the response.

        The scheduler is a process, so only a job that `is_starved` starts it. The others look it up.
        """
        if self._pending_call is not None:
            if not ray.wait([self._pending_call], timeout=0)[0]:
                return
            try:
                self.limit = ray.get(self._pending_call)
            except RayError:
                self.limit = self._scheduler = self._pending_call = None
        if self._scheduler is None and is_starved:
            # On a driver's node, it does not prevent a worker node from being scaled down. With `soft=True`, Ray
            # would schedule an actor that reserves no resource on a random node.
            strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            options = {"get_if_exists": True, "num_cpus": 0, "scheduling_strategy": strategy}
            self._scheduler = _RemoteScheduler.options(**_SCHEDULER_IDENTITY, **options).remote()
        elif self._scheduler is None:
            with suppress(ValueError):  # there is none
                self._scheduler = ray.get_actor(**_SCHEDULER_IDENTITY)
        if self._scheduler is not None:
            self._pending_call = self._scheduler.compute_limit.remote(self._job_id, request)
