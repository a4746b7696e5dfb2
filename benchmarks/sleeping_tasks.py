"""Tasks that carry the payload of real ones, and sleep instead of computing. Ray's actors import this module."""

import time
from dataclasses import dataclass

import pyarrow as pa

from tasks.heads.base import get_config_class
from tasks.runtime.executor import Device
from tasks.training.blocks import BlockTask

HEAD_NAMES = ("mlp", "resnet18")


def warm_up() -> None:
    """Import the heads' configs when an actor starts. On separate nodes, the imports would not delay each other."""
    for name in HEAD_NAMES:
        get_config_class(name)


@dataclass(frozen=True)
class SleepingShardTask:
    """An extraction task for the images in `files`."""

    files: pa.RecordBatch
    seconds: float

    def run(self, device: Device) -> float:
        """Sleep, and return the seconds."""
        time.sleep(self.seconds)
        return self.seconds


@dataclass(frozen=True, eq=False)
class SleepingBlockTask(BlockTask):
    """A training task for one block of columns."""

    seconds: float = 0

    def run(self, device: Device) -> float:
        """Access the rows and the targets, sleep, and return the seconds."""
        assert len(self.split.training)
        assert self.targets.sign_matrix.size
        time.sleep(self.seconds)
        return self.seconds
