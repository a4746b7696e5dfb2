"""Requests and kills a pool's actors, to follow its stages' demand and its share of the cluster."""

import math

from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.actors import Actor, ActorRegistry, ActorState
from orchestrator.executors.cluster import POLL_SECONDS, FairShareClient, StageLayout, WorkerTimeout
from orchestrator.executors.scheduling import ResourceRequest

IDLE_TIMEOUT_SECONDS = 60  # an idle actor is kept for this long, since a later stage may use it
SCALE_UP_DELAY_SECONDS = 5  # of continuous work before more nodes are requested, which a shorter stage could not use
STARVATION_SECONDS = 5  # of waiting for a slot on a live node, after which another job probably holds it
MIN_EXCESS_REQUESTS = 128  # beyond the capacity of the live nodes; a larger cluster is asked to double


class PoolSizer:
    """Manages the actors that reserve one resource, "CPU" or "GPU". The two kinds do not compete for slots.

    It requests every actor that the stages could use, since Ray does not report what an autoscaler could start.
    """

    def __init__(self, resource: str, settings: ComputeSettings, registry: ActorRegistry, is_private: bool) -> None:
        self.resource = resource
        self.worker_limit = settings.workers
        self.registry = registry
        self.clock = registry.clock
        self.is_private = is_private
        self.layout = StageLayout()  # gives new actors their shape and their module
        self.worker_timeout = WorkerTimeout(settings.worker_timeout, self.clock)
        self._activation_time: float | None = None  # None between stages
        self._fair_share = FairShareClient()
        self._report_time = -math.inf

    @property
    def actors(self) -> list[Actor]:
        """The actors that reserve this resource, oldest first."""
        return [actor for actor in self.registry.actors if actor.shape.resource == self.resource]

    @property
    def active_seconds(self) -> float:
        """The time for which there has been a stage without interruption."""
        return 0 if self._activation_time is None else self.clock.monotonic() - self._activation_time

    @property
    def may_add_nodes(self) -> bool:
        """Whether to signal demand beyond the live nodes."""
        return not self.is_private and self.active_seconds > SCALE_UP_DELAY_SECONDS

    def prestart_actors(self, layout: StageLayout, may_add_nodes: bool) -> None:
        """Request the actors for a stage whose tasks the driver is preparing, unless other stages are running."""
        if self._activation_time is None:
            self.layout = layout
            self._request_actors(self._cap_count(layout.max_actors), may_add_nodes)

    def resize_pool(self, layout: StageLayout, demand: int) -> None:
        """Request or kill actors, where `demand` is the number that the remaining tasks could occupy."""
        if self._activation_time is None:
            self._activation_time = self.clock.monotonic()
            self.worker_timeout.reset_timer()
        self.layout = layout
        target_count = self._cap_count(demand)
        if target_count and not self.is_private:
            self._report_demand(target_count)
        self._request_actors(target_count, self.may_add_nodes)
        self._shrink_pool(target_count)

    def suspend_pool(self) -> None:
        """Withdraw the demand after the last stage. The remaining actors are kept for the next one."""
        if self._activation_time is not None:
            self._shrink_pool(0)
            self._activation_time = None

    def kill_surplus_actors(self) -> None:
        """Kill actors without a task if they have another shape or exceed this job's fair share."""
        actors = self.actors
        surplus_count = 0 if self._fair_share.limit is None else len(actors) - self._fair_share.limit
        if surplus_count > 0 or any(actor.shape != self.layout.shape for actor in actors):
            for actor in self._list_spare_actors():
                if actor.shape != self.layout.shape or surplus_count > 0:
                    self.registry.kill_actor(actor)
                    surplus_count -= 1

    def _cap_count(self, demand: int) -> int:
        slot_count = self.layout.slot_count
        return min(demand, self.worker_limit or demand, slot_count + max(MIN_EXCESS_REQUESTS, slot_count))

    def _request_actors(self, target_count: int, may_add_nodes: bool) -> None:
        self.kill_surplus_actors()
        if not may_add_nodes:
            target_count = min(target_count, self.layout.slot_count)
        if self._fair_share.limit is not None:
            target_count = min(target_count, self._fair_share.limit)
        for _ in range(target_count - len(self.actors)):
            self.registry.request_actor(self.layout.shape, self.layout.resources.preload_module)

    def _shrink_pool(self, target_count: int) -> None:
        actor_count = len(self.actors)
        for actor in () if self.is_private else self._list_spare_actors():
            needs_new_node = actor.state is ActorState.REQUESTED and actor_count > self.layout.slot_count
            idle_seconds = min(self.clock.monotonic() - actor.state_start_time, self.active_seconds)
            if actor_count > target_count and (needs_new_node or idle_seconds > IDLE_TIMEOUT_SECONDS):
                self.registry.kill_actor(actor)
                actor_count -= 1

    def _report_demand(self, target_count: int) -> None:
        now = self.clock.monotonic()
        if now - self._report_time < POLL_SECONDS:
            return
        self._report_time = now
        waits = [now - actor.state_start_time for actor in self.actors if actor.state is ActorState.REQUESTED]
        held_count = len(self.actors) - len(waits)
        is_starved = held_count < self.layout.slot_count and max(waits, default=0) > STARVATION_SECONDS
        request = ResourceRequest(self.resource, self.layout.shape.amount, held_count, target_count)
        self._fair_share.send_report(request, is_starved)

    def _list_spare_actors(self) -> list[Actor]:
        """Return the actors without a task, the cheapest to lose first."""
        spare_actors = [actor for actor in self.actors[::-1] if actor.state is not ActorState.BUSY]
        return sorted(spare_actors, key=lambda actor: actor.state.value)
