"""Combines the losses that blocks report during training into a progress bar and one loss curve for each fit."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from tasks.runtime.logs import set_context_variable
from tasks.runtime.progress import ProgressBar
from tasks.runtime.run_progress import EPOCH_LISTENER, RUN_PROGRESS, EpochReport
from tasks.training.blocks import BlockTask, TrainedBlock


@dataclass
class _LossCurve:
    name: str
    key: str = ""  # of the metric; assigned with the first point
    column_count: int = 0
    # By epoch, and then by column. An epoch is removed once all columns have reported it.
    losses: defaultdict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    finished_epochs: set[int] = field(default_factory=set)


class LossMonitor:
    """Receives the losses of one training stage from any thread. Create it with `monitor_losses`."""

    def __init__(self, bar: ProgressBar, curves: dict[str, _LossCurve]) -> None:
        self._bar = bar
        self._curves = curves
        self._run = RUN_PROGRESS.get()
        self._column_count = sum(curve.column_count for curve in curves.values())
        self._column_epoch_count = 0
        self._lock = threading.Lock()

    def record_epoch(self, report: EpochReport) -> None:
        """Advance the bar, and record the mean loss of an epoch once all columns of its fit have finished it."""
        with self._lock:
            curve = self._curves.get(report.fit_name)
            if curve is None or report.epoch in curve.finished_epochs:
                return
            losses = curve.losses[report.epoch]
            new_losses = {column: report.loss for column in report.columns if column not in losses}
            if not new_losses:
                return
            losses |= new_losses
            self._column_epoch_count += len(new_losses)
            fraction = self._column_epoch_count / (self._column_count * report.epoch_count)
            self._bar.show_loss(report.loss, f"epoch {report.epoch + 1}/{report.epoch_count}, ", fraction)
            if len(losses) == curve.column_count:
                self._finish_epoch(curve, report.epoch)

    def record_block(self, block: TrainedBlock) -> None:
        """Show the final loss of a block, if its head reports no epochs."""
        if not self._column_epoch_count:
            self._bar.show_loss(fmean(block.losses))

    def _finish_epoch(self, curve: _LossCurve, epoch: int) -> None:
        curve.finished_epochs.add(epoch)
        loss = fmean(curve.losses.pop(epoch).values())
        if self._run:
            curve.key = curve.key or self._run.create_unique_key(f"loss/{curve.name}")
            self._run.record_metrics({curve.key: loss}, epoch + 1)


@contextmanager
def monitor_losses(bar: ProgressBar, tasks: Sequence[BlockTask], fold_names: Sequence[str]) -> Iterator[LossMonitor]:
    """Listen to the epochs of `tasks` in the block. `fold_names` are the directory names of the folds' fits."""
    curves: dict[str, _LossCurve] = {}
    for task in tasks:
        name = task.directory.name
        suffix = f"_fold{fold_names.index(name) + 1}" if name in fold_names else ""
        if not task.frozen:
            curves.setdefault(name, _LossCurve(task.head.name + suffix)).column_count += len(task.targets.columns)
    monitor = LossMonitor(bar, curves)
    with set_context_variable(EPOCH_LISTENER, monitor.record_epoch):
        yield monitor
