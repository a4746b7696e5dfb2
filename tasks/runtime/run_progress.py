"""The record of a run's progress, which its stages write and its tracker reads."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

MAX_PENDING_POINTS = 20_000  # While the tracking store is unreachable, older points are dropped.


class EpochReport(NamedTuple):
    """The mean training loss of some columns in one epoch. A retried or replicated task repeats its reports."""

    fit_name: str
    columns: range
    epoch: int  # from 0
    epoch_count: int
    loss: float


class MetricPoint(NamedTuple):
    """One value of a run's metric."""

    key: str
    value: float
    timestamp: float
    step: int | None  # None for a time series


class ProgressSource(Protocol):
    """A progress bar, as the tracker reads it. Its `str` describes the work that is done."""

    def compute_metrics(self) -> dict[str, float]:
        """Return the current values by metric key."""


class RunProgress:
    """The current stage of one run, and its metric points that are not logged yet. Any thread may update it.

    System metrics are sampled every `system_interval` seconds, or never if that is None.
    """

    def __init__(self, system_interval: float | None = None) -> None:
        self.system_interval = system_interval
        self.points: deque[MetricPoint] = deque(maxlen=MAX_PENDING_POINTS)
        self.stages: list[str] = []  # Those of all threads, oldest first, as are the bars.
        self.bars: list[ProgressSource] = []
        self._key_counts: Counter[str] = Counter()
        self._sample_times: dict[str, float] = {}  # by host
        self._lock = threading.Lock()

    def record_metrics(self, values: Mapping[str, float], step: int | None = None) -> None:
        """Queue `values` with the current time."""
        self.points.extend([MetricPoint(key, value, time.time(), step) for key, value in values.items()])

    def create_unique_key(self, key: str) -> str:
        """Return `key`, with a number appended from its second use on."""
        with self._lock:
            self._key_counts[key] += 1
            return key if self._key_counts[key] == 1 else f"{key}_{self._key_counts[key]}"

    def claim_system_sample(self, host: str) -> bool:
        """Return whether the caller should sample `host` now. It is true once in each `system_interval`."""
        now = time.time()
        with self._lock:
            if self.system_interval is None or now < self._sample_times.get(host, 0) + self.system_interval:
                return False
            self._sample_times[host] = now
        return True


RUN_PROGRESS: ContextVar[RunProgress | None] = ContextVar("run_progress", default=None)
EPOCH_LISTENER: ContextVar[Callable[[EpochReport], None] | None] = ContextVar("epoch_listener", default=None)


def report_epoch(report: EpochReport) -> None:
    """Pass `report` to this context's listener, if there is one. In an actor, that forwards it to the driver."""
    if listener := EPOCH_LISTENER.get():
        listener(report)


@contextmanager
def enter_stage(name: str) -> Iterator[None]:
    """Make `name` the current stage of this context's run in the block."""
    stages = run.stages if (run := RUN_PROGRESS.get()) else []
    stages.append(name)
    try:
        yield
    finally:
        stages.remove(name)
