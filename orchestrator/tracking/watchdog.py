"""A process that outlives a killed driver, to end its MLflow run. It imports nothing until then."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# The read returns when the pipe closes, which the operating system does however the driver ends.
_SOURCE = """
import sys, time
content = sys.stdin.buffer.read()
exit_time = time.time()
import pickle
pickle.loads(content)(exit_time)
"""


class ExitWatchdog:
    """Calls `callback` in another process if this one exits before `cancel`. Its argument is the time of the exit."""

    def __init__(self, callback: Callable[[float], object]) -> None:
        content = pickle.dumps(callback)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SOURCE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to the driver's process group must not reach it.
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        self._pipe.write(content)
        self._pipe.flush()

    def cancel(self) -> None:
        """Kill the process without the call."""
        self._process.kill()
        self._process.communicate()

    def trigger(self) -> None:
        """Start the call now, without waiting for it."""
        with suppress(BrokenPipeError):
            self._pipe.close()
        threading.Thread(target=self._process.wait, daemon=True).start()
