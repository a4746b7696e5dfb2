"""The life cycle of one MLflow run. Its writes run in a background thread, so that training never waits for them."""

import json
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from pyarrow import csv

from orchestrator.config.parsing import flatten_tree
from orchestrator.runs import RunDirectory, open_run_directory, read_metrics, read_settings
from orchestrator.tracking.mlflow_runs import HEARTBEAT_TIMEOUT_SECONDS, MlflowRunWriter, OpenRun, RunRecord
from orchestrator.tracking.pyfunc import build_flavor
from orchestrator.tracking.sidecar import Sidecar, import_mlflow, stop_sidecar
from orchestrator.tracking.store import TrackingStore, get_system_metrics_interval
from orchestrator.tracking.watchdog import ExitWatchdog
from tasks.runtime.logs import logger, set_context_variable
from tasks.runtime.run_progress import MAX_PENDING_POINTS, RUN_PROGRESS, MetricPoint, RunProgress
from tasks.runtime.system_metrics import sample_system_metrics
from tasks.runtime.threads import SHUTDOWN_GRACE_SECONDS
from tasks.storage.paths import StoragePath, get_local_path

POLL_SECONDS = 1
LOG_INTERVAL_SECONDS = 10
RETRY_INTERVAL_SECONDS = 60  # after a failed write of the progress
OPEN_TIMEOUT_SECONDS = 60  # for a server that has not answered when the results are saved
# These numbers of metrics.json describe the data and the code, so they are logged as params.
_COUNT_KEYS = (
    *("seed", "classes", "columns", "corrects", "upper_bound", "optimal", "backbone_bytes"),
    *("rows", "training_rows", "validation_rows", "rows_in_training", "images_in_training", "images_extracted"),
    *("skipped", "unseen_features"),
)


def build_run_record(directory: StoragePath, file_names: Sequence[str]) -> RunRecord:
    """Read what is logged of the finished run in `directory`."""
    metrics = read_metrics(directory)
    counts = {key: value for key, value in metrics.items() if key in _COUNT_KEYS}
    scores = {key: value for key, value in metrics.items() if key not in (*_COUNT_KEYS, "unseen_classes")}
    params = flatten_tree(read_settings(directory)) | counts
    columns = csv.read_csv(get_local_path(directory / "columns.csv")).to_pydict()
    table = json.dumps({"columns": list(columns), "data": list(zip(*columns.values(), strict=True))})
    flavor = build_flavor(directory / "model")
    return RunRecord(directory, file_names, flatten_tree(scores), params, metrics["training_data"][:16], table, flavor)


class _WriteQueue:
    """Runs functions one at a time, in order. A ThreadPoolExecutor would block the interpreter's exit after Ctrl-C."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], object], Future[object]] | None] = SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._run_calls, name="tracking", daemon=True).start()

    def close(self) -> None:
        """End the thread once the queued functions have run."""
        self._calls.put(None)

    def submit(self, function: Callable[[], object]) -> Future[object]:
        """Queue `function`, which runs with the caller's log label."""
        future: Future[object] = Future()
        self._calls.put((partial(copy_context().run, function), future))
        return future

    def _run_calls(self) -> None:
        for function, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class RunTracker:
    """A context manager for one MLflow run, which it never leaves RUNNING. It logs the progress made in its block.

    An interrupted run is marked KILLED, and any other run without results FAILED. A failure to log becomes a warning.
    `key` identifies the run across attempts, `tree` holds its nested settings, and `parent` is the tracker of its
    sweep. A child never waits for a write, and may be used in another thread than its parent.
    """

    def __init__(
        self, store: TrackingStore, name: str, key: str, tree: Mapping[str, Any], parent: "RunTracker | None" = None
    ) -> None:
        self._store = store
        self._parent = parent
        self._queue: _WriteQueue = parent._queue if parent else _WriteQueue()
        self._sidecar = Sidecar.current
        program_name = Path(sys.argv[0]).name or "python"
        self._writer = MlflowRunWriter(store, name, key, flatten_tree(tree), program_name, time.time())
        self._progress = RunProgress(get_system_metrics_interval() if store.enabled else None)
        self._unlogged_points: deque[MetricPoint] = deque(maxlen=MAX_PENDING_POINTS)
        self._heartbeat_time = time.time()  # of the last one that was logged
        self._run: OpenRun | None = None  # Only the queue sets it.
        self._open_future: Future[object] | None = None
        self._watchdog: ExitWatchdog | None = None
        self._exit_stack = ExitStack()
        self._is_finished = threading.Event()  # Set when no more progress will be made.
        self._has_ended = False  # Whether the write that ends the run has succeeded.
        self._has_timed_out = False
        self._has_progress_warning = False
        self._not_logged_warning = f"the results are saved, but not logged to {store}; the same command logs it later"

    def __enter__(self) -> Self:
        if not self._store.enabled:
            return self
        try:
            if not self._parent:
                self._start_queue_and_watchdog()
            self._open_future = self._queue.submit(
                partial(self._open_run, f"cannot log to {self._store}; the run continues")
            )
            self._exit_stack.enter_context(set_context_variable(RUN_PROGRESS, self._progress))
            threading.Thread(target=copy_context().run, args=[self._poll_progress], daemon=True).start()
        except BaseException as error:  # After a signal in __enter__, `with` does not call __exit__.
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._store.enabled:
            return
        self._exit_stack.close()
        try:
            if error_type and (error_type is CancelledError or not issubclass(error_type, Exception)):
                self._mark_killed()
            else:
                self._mark_failed()
        finally:
            if not self._parent:
                self._queue.close()
            if self._watchdog:  # The final status is not confirmed.
                self._watchdog.trigger()

    def wait_for_run_id(self) -> str | None:
        """Return the id of the MLflow run, or None if it cannot be opened. A failed attempt is repeated once."""
        if self._store.enabled and not (self._run or self._has_timed_out):
            future = self._queue.submit(partial(self._open_run, self._not_logged_warning))
            timeout = None if self._store.is_local else OPEN_TIMEOUT_SECONDS
            if not (self._wait_for_write(future, timeout) or self._run):
                self._has_timed_out = True
                logger.warning(f"{self._not_logged_warning} (no response in {OPEN_TIMEOUT_SECONDS} s)")
        return self._run.run_id if self._run else None

    def log_summary(self, metrics: Mapping[str, Any], paths: Sequence[StoragePath], failed: bool) -> None:
        """Log a sweep's `metrics` and files, and end the run. Call it after `wait_for_run_id`."""
        self._finish_progress("finished")
        if self._run:
            write = partial(self._writer.log_summary, self._run, metrics, paths, "FAILED" if failed else "FINISHED")
            self._queue.submit(partial(self._write_final, write))

    def log_results(self, directory: RunDirectory) -> None:
        """Record the MLflow run's id in `directory`, and log the results unless an earlier attempt did."""
        if not self._store.enabled:
            return
        record = None
        with self._store.warn_on_error(self._not_logged_warning):
            record = build_run_record(directory.path, directory.list_files())  # The sidecar may still be starting.
        with self._store.warn_on_error(self._not_logged_warning):
            if self._parent and not self._run:
                self._queue.submit(partial(self._parent._open_run, None))  # The store may have recovered.
                self._queue.submit(partial(self._open_run, self._not_logged_warning))
                self._finish_progress("finished")
                self._queue.submit(partial(self._reopen_directory, directory, record))
            elif run_id := self.wait_for_run_id():
                self._finish_progress("finished")
                directory.record_mlflow_run(run_id)
                self._queue.submit(partial(self._log_record, record))

    def _start_queue_and_watchdog(self) -> None:
        self._queue.start()
        with self._store.warn_on_error("the MLflow run will stay RUNNING if this process is killed"):
            self._watchdog = ExitWatchdog(partial(replace(self._writer, settings={}).end_run, "KILLED"))
        if self._sidecar:  # This blocks the queue until MLflow is imported, and until then the run can be cancelled.
            self._queue.submit(partial(self._sidecar.run_call, os.getpid))
        else:
            import_mlflow()  # In the queue, it could race with this thread's imports of the same libraries.

    def _cancel_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None

    def _mark_failed(self) -> None:
        """End the run as FAILED unless its results were logged, and wait for all writes."""
        try:
            self._finish_progress()
            future = self._queue.submit(partial(self._end_run, "FAILED"))
            if not (self._parent or self._has_timed_out) and self._wait_for_write(future) and future.result():
                self._cancel_watchdog()
        except KeyboardInterrupt:
            self._mark_killed()
            raise

    def _mark_killed(self) -> None:
        if not self._open_future or self._open_future.cancel():
            self._is_finished.set()
            self._cancel_watchdog()
            return
        self._finish_progress()
        future = self._queue.submit(partial(self._end_run, "KILLED"))
        if self._parent:
            return
        if wait([future], SHUTDOWN_GRACE_SECONDS).not_done:  # It is queued behind uploads or an unresponsive server.
            stop_sidecar()
        elif future.result():
            self._cancel_watchdog()

    def _wait_for_write(self, future: Future[object], timeout: float | None = None) -> bool:
        """Return whether `future` completed within `timeout` seconds. Polling lets Ctrl-C through."""
        start_time = time.monotonic()
        has_logged = False
        while wait([future], POLL_SECONDS).not_done:
            seconds = time.monotonic() - start_time
            if timeout is not None and seconds > timeout:
                return False
            if seconds > SHUTDOWN_GRACE_SECONDS and not has_logged:
                logger.info(f"waiting for {self._store}; after Ctrl-C, the same command logs the run later")
                has_logged = True
        return True

    def _poll_progress(self) -> None:
        """Sample the system and queue writes of the progress, with at most one of them outstanding."""
        future: Future[object] | None = None
        due_time = 0.0
        host = socket.gethostname()
        while not self._is_finished.wait(POLL_SECONDS):
            if self._progress.claim_system_sample(host):
                self._progress.record_metrics(sample_system_metrics(host))
            if future and future.done():
                due_time += LOG_INTERVAL_SECONDS if future.result() else RETRY_INTERVAL_SECONDS
                future = None
            if not future and time.monotonic() >= due_time:
                due_time = time.monotonic()
                future = self._queue.submit(self._log_current_progress)

    def _finish_progress(self, stage: str | None = None) -> None:
        """Queue the last write of the progress. Without a `stage`, the tags keep showing where the run stopped."""
        if not self._is_finished.is_set() and self._store.enabled:
            self._is_finished.set()
            self._queue.submit(partial(self._log_progress, {"stage": stage, "progress": stage} if stage else {}))

    # The remaining methods run in the queue.

    def _open_run(self, warning: str | None) -> None:
        if self._run or self._has_timed_out:
            return
        parent_run = self._parent._run if self._parent else None
        if self._parent and not parent_run:  # The store is unreachable.
            if warning == self._not_logged_warning:
                logger.warning(warning)
            return
        parent_run_id = parent_run.run_id if parent_run else self._store.parent_run_id
        self._run = self._write(warning, partial(self._writer.open_run, parent_run_id, time.time()))
        if self._run and not self._parent:
            # The sidecar gets a new copy of the store with each write, and would look this up again.
            self._store.experiment_id = self._run.experiment_id
            self._write(None, self._writer.end_abandoned_runs)

    def _log_current_progress(self) -> bool:
        if self._is_finished.is_set():
            return True
        self._open_run(None)
        if self._run and time.time() - self._heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
            self._write(None, partial(self._writer.open_run, None, time.time()))  # Another run may have ended this one.
        bars = self._progress.bars[:]
        for bar in bars:
            self._progress.record_metrics(bar.compute_metrics())
        tags = {"progress": "; ".join(map(str, bars))}
        if stages := self._progress.stages[:]:
            tags["stage"] = stages[-1]
        return self._log_progress(tags)

    def _log_progress(self, tags: Mapping[str, str]) -> bool:
        """Log the pending points and `tags`, and return whether that succeeded. If not, the points stay pending."""
        if not self._run or self._run.is_logged:
            return self._run is not None
        self._unlogged_points.extend(self._progress.points.popleft() for _ in range(len(self._progress.points)))
        warning = None if self._has_progress_warning else f"cannot log the progress to {self._store}; the run continues"
        if self._write(
            warning, partial(self._writer.log_progress, self._run, self._unlogged_points, tags, time.time())
        ):
            self._unlogged_points.clear()
            self._heartbeat_time = time.time()
            return True
        self._has_progress_warning = True
        return False

    def _end_run(self, status: str) -> bool:
        """Return whether the run is known not to be RUNNING any more."""
        if not self._run or self._has_ended:
            return True
        warning = f"the run's final status was not logged to {self._store}"
        return bool(self._write(warning, partial(self._writer.end_run, status, time.time())))

    def _log_record(self, record: RunRecord | None) -> None:
        if record and self._run and not self._run.is_logged:
            self._write_final(partial(self._writer.log_results, self._run, record))

    def _write_final(self, function: Callable[[], bool]) -> None:
        self._has_ended = bool(self._write(self._not_logged_warning, function))

    def _reopen_directory(self, directory: RunDirectory, record: RunRecord | None) -> None:
        """Log the results of a run that finished before its MLflow run was open."""
        if not self._run:
            return
        directory.unlocked.wait()
        with self._store.warn_on_error(self._not_logged_warning):
            with open_run_directory(directory.path, directory.fingerprint) as reopened:
                if not reopened.is_finished:  # Another command has replaced the run.
                    return
                reopened.record_mlflow_run(self._run.run_id)
            self._log_record(record)

    def _write[Result](self, warning: str | None, function: Callable[[], Result]) -> Result | None:
        """Call `function`, in the sidecar if there is one. If it fails, log any `warning` and return None."""
        call = partial(self._store.call_or_warn, warning, function)
        return self._sidecar.run_call(call) if self._sidecar else call()
