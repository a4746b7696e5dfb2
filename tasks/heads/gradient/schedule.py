"""The optimizer constants and the batch order. Both are independent of the device and of the block."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from codebooks.arrays import Indices
from tasks.subsets.subset import DatasetSubset

SGD_MOMENTUM = 0.9
# Before the last epoch, a CPU estimates the loss on one in this many rows or batches.
LOSS_SAMPLING_STRIDE = 32
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
MAX_WINDOW_VALUES = 1 << 25  # feature values in memory at once; a constant, because it determines the batch order
RUNS_PER_WINDOW = 2048


class RowWindow(NamedTuple):
    """Rows that are in memory together. They are split into batches whose sizes differ by at most one."""

    epoch: int
    steps: range  # counted from the start of training
    view_index: int
    indices: Indices  # into the subset, ascending
    permutation: Indices  # the order in which the positions in `indices` are batched


class BatchOrder:
    """The order of the batches, which depends only on the data's size, the batch size, the seed and the epoch.

    If the data exceeds one window, each window draws short runs of consecutive rows from all shards.
    """

    def __init__(self, subset: DatasetSubset, batch_size: int, seed: int) -> None:
        self.row_count = len(subset)
        self.view_count = len(subset.views)
        self.seed = seed
        self.window_count = math.ceil(self.row_count / max(MAX_WINDOW_VALUES // subset.preprocessor.width, batch_size))
        self.max_window_rows = math.ceil(self.row_count / self.window_count)
        self.steps_per_window = math.ceil(self.row_count // self.window_count / batch_size)
        self.steps_per_epoch = self.window_count * self.steps_per_window

    @property
    def distinct_batch_sizes(self) -> list[int]:
        """The one or two batch sizes that occur, in descending order."""
        window_sizes = (self.max_window_rows, self.row_count // self.window_count)
        return sorted({size for row_count in window_sizes for size in self.list_batch_sizes(row_count)}, reverse=True)

    def list_batch_sizes(self, window_rows: int) -> list[int]:
        """Return the size of each batch in a window of `window_rows` rows."""
        size, remainder = divmod(window_rows, self.steps_per_window)
        return [size + 1] * remainder + [size] * (self.steps_per_window - remainder)

    def iter_windows(self, *epochs: int) -> Iterator[RowWindow]:
        """Yield the windows of `epochs`. Consecutive epochs cycle through the views."""
        run_length = math.ceil(self.max_window_rows / RUNS_PER_WINDOW)
        for epoch in epochs:
            rng = np.random.default_rng([self.seed, epoch])
            run_starts = rng.permutation(np.arange(0, self.row_count, run_length))
            order = (run_starts[:, None] + np.arange(run_length)).ravel()
            for window_index, indices in enumerate(np.array_split(order[order < self.row_count], self.window_count)):
                first_step = epoch * self.steps_per_epoch + window_index * self.steps_per_window
                steps = range(first_step, first_step + self.steps_per_window)
                yield RowWindow(epoch, steps, epoch % self.view_count, np.sort(indices), rng.permutation(len(indices)))
