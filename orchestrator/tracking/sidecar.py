"""A second process that makes a command's MLflow calls, because importing MLflow and creating a database take seconds.

A thread would not help, because imports hold the GIL. This module imports little, so that the process starts first.
"""

import gc
import importlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # With the default, each call to an unreachable server takes minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
# MLflow imports these if they are installed, but its tracking client needs none of them, as in mlflow-skinny.
_DATA_LIBRARIES = ("numpy", "pandas", "polars", "pyarrow", "scipy")


class Sidecar:
    """The client of a sidecar process, which runs pickled functions one at a time."""

    current: ClassVar["Sidecar | None"] = None

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self._lock = threading.Lock()
        self._is_stopped = False

    def run_call[Result](self, function: Callable[[], Result]) -> Result | None:
        """Return the result of `function` from the sidecar process, or None if that process is dead."""
        assert self._process.stdin
        assert self._process.stdout
        with self._lock:
            if self._is_stopped:
                return None
            try:
                self._process.stdin.write(pickle.dumps(function))
                self._process.stdin.flush()
                result: Result = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError):
                if not self._is_stopped:
                    self._is_stopped = True
                    logger = logging.getLogger("manyheads")
                    logger.warning("the MLflow logging process died; the same command logs later")
                return None
            return result

    def stop(self) -> None:
        """Kill the process."""
        self._is_stopped = True
        self._process.kill()
        with self._lock, suppress(BrokenPipeError):
            self._process.communicate()


@contextmanager
def run_sidecar() -> Iterator[None]:
    """Start a sidecar for the trackers within the block. Without one, they call MLflow in their own process."""
    # Without -P, a user's tasks.py in the working directory would shadow the `tasks` package.
    command = [sys.executable, "-P", "-m", __name__]
    try:
        with defer_sigint():
            Sidecar.current = Sidecar(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        yield
    finally:
        stop_sidecar()


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Defer SIGINT in the block. A child inherits the mask, so Ctrl-C cannot interrupt its imports."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def stop_sidecar() -> None:
    """Stop the current sidecar, if there is one."""
    if Sidecar.current:
        Sidecar.current.stop()
        Sidecar.current = None


def set_mlflow_environment() -> None:
    """Disable MLflow's telemetry, progress output and long retries, unless the user has configured them."""
    for name, value in _MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def import_mlflow() -> None:
    """Import the slow parts of MLflow that logging a run needs."""
    set_mlflow_environment()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")


def _import_mlflow_alone() -> None:
    """Import MLflow as if `_DATA_LIBRARIES` were not installed. A plugin or an S3 path can still import them later."""
    hidden_names = [name for name in _DATA_LIBRARIES if name not in sys.modules]  # NumPy cannot be imported twice.
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    import_mlflow()
    for name in hidden_names:
        del sys.modules[name]


def _serve_calls() -> None:
    """Run pickled functions from standard input until it closes."""
    # The parent process handles signals, and may then need this process to mark its run as killed.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    gc.disable()
    gc.set_threshold(200_000)
    result_pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Output of MLflow must not corrupt the pickled results.

    from orchestrator.console import log_to_stderr

    log_to_stderr()
    _import_mlflow_alone()
    gc.freeze()  # Collections would traverse the modules' objects, and free none.
    gc.enable()
    with suppress(EOFError, BrokenPipeError):
        while True:
            function = pickle.load(sys.stdin.buffer)
            pickle.dump(function(), result_pipe)


if __name__ == "__main__":
    _serve_calls()
