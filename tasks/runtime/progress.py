"""Progress bars on standard error."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

from tasks.runtime.logs import LOG_PREFIX, logger
from tasks.runtime.run_progress import RUN_PROGRESS

MIN_RECORDED_SECONDS = 1  # A shorter progress bar records no metrics.


class ProgressBar:
    """A context manager that counts work, for the terminal and for the `RunProgress` of the current context.

    The bar is visible at log level INFO, and in IPython unless a higher level was set on `logger`. If standard error is
    a file, it is redrawn only every 10 s. Under a log label, many bars are open at once. Each then disappears when it
    ends, and writes whole lines to a file.
    """

    def __init__(self, title: str, total: int | None, unit: str) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.n = 0  # the units that finished tasks have completed
        self._estimated_count = 0.0  # includes the completed part of running tasks
        self._loss: float | None = None
        self._start_time = time.monotonic()
        self._run = RUN_PROGRESS.get()
        prefix = LOG_PREFIX.get()
        is_terminal = sys.stderr.isatty()
        is_interactive = _is_in_ipython()
        interval = 0.1 if is_terminal else 0.5 if is_interactive and not prefix else 10
        writes_lines = bool(prefix) and not is_terminal
        self._bar = tqdm(
            desc=f"{prefix}{title:<8}",
            total=total,
            unit=f" {unit}",
            disable=not (logger.isEnabledFor(logging.INFO) or (is_interactive and logger.level == logging.NOTSET)),
            mininterval=interval,
            miniters=0,
            smoothing=0,
            leave=not prefix,
            delay=interval if writes_lines or is_interactive else 0,
            bar_format="{l_bar}{bar}{r_bar}\n" if writes_lines else None,
            position=None if is_terminal else 0,  # Other positions need cursor movements.
        )

    def __enter__(self) -> Self:
        if self._run:
            self._run.bars.append(self)
        return self

    def __exit__(self, *details: object) -> None:
        self._bar.close()
        if self._run:
            self._run.bars.remove(self)
            self._run.record_metrics(self.compute_metrics())

    def __str__(self) -> str:
        total = f" of {self.total:,}" if self.total else ""
        loss = "" if self._loss is None else f", loss {self._loss:.4g}"
        return f"{self.title}: {int(self._count):,}{total} {self.unit}{loss}"

    @property
    def _count(self) -> float:
        return max(self.n, self._estimated_count)

    def update(self, count: int) -> None:
        """Add `count` completed units."""
        self.n += count
        self._bar.update(int(self._count) - self._bar.n)

    def show_loss(self, loss: float, epoch_label: str = "", fraction: float = 0) -> None:
        """Show the latest `loss`. `fraction` is the completed part of `total`, including that of running tasks."""
        self._loss = loss
        self._estimated_count = fraction * (self.total or 0)
        self._bar.set_postfix_str(f"{epoch_label}loss {loss:.4g}", refresh=False)
        self.update(0)

    def compute_metrics(self) -> dict[str, float]:
        """Return the percentage, the mean throughput and the latest loss, by metric key."""
        seconds = time.monotonic() - self._start_time
        if seconds < MIN_RECORDED_SECONDS:
            return {}
        metrics = {f"throughput/{self.title} - {self.unit} per second": self._count / seconds}
        if self.total:
            metrics[f"progress/{self.title} - percent"] = 100 * self._count / self.total
        if self._loss is not None:
            metrics["loss/latest"] = self._loss
        return metrics


def _is_in_ipython() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and get_shell() is not None
