"""Small tasks and faults for executor tests. Actors import this module, so it loads no heavy library."""

import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tasks.runtime.executor import StageResources


def create_resources(max_tasks, gpu_fraction=0, **options):
    """Return stage resources whose actors preload no heavy library."""
    return StageResources(max_tasks, gpu_fraction, preload_module="json", **options)


@dataclass(frozen=True)
class FunctionTask:
    """Returns `function()`. Pass a lambda or a nested function, so that actors need not import the test module."""

    function: Callable

    def run(self, device):
        return self.function()


@dataclass(frozen=True)
class BlockOfColumns:
    """A splittable task that returns `function(column_count)`."""

    column_count: int
    function: Callable = int

    def run(self, device):
        return self.function(self.column_count)

    def split_in_half(self):
        return [replace(self, column_count=self.column_count // 2)] * 2 if self.column_count > 1 else []


@dataclass(frozen=True)
class FaultyTask:
    """Triggers `fault` on its first attempt, which creates `directory`/triggered. Later attempts return "retried"."""

    fault: str
    directory: Path

    def run(self, device):
        if not (self.directory / "triggered").exists():
            (self.directory / "triggered").touch()
            FAULTS[self.fault](self.directory)
        return "retried"


def get_node_id():
    """Return the Ray node id of the calling process."""
    import ray

    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else "driver"


def block_until_resumed(directory):
    while not (directory / "resume").exists():
        time.sleep(0.05)


FAULTS = {
    "crash": lambda directory: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda directory: os.kill(os.getpid(), signal.SIGSTOP),
    "block": block_until_resumed,
    "hang": lambda directory: time.sleep(3600),
    "out_of_memory": lambda directory: bytearray(1 << 50),
    "exception": lambda directory: 1 / 0,
    "full_disk": lambda directory: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
}
