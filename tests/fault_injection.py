"""A head that logs each fit and triggers a scheduled fault in the process that trains it, and a polling helper."""

import time
from contextlib import suppress
from pathlib import Path

from sklearn.linear_model import LogisticRegression

from tests.synthetic_tasks import FAULTS, get_node_id


class FaultyClassifier(LogisticRegression):
    """Triggers the fault that `schedule_fault` stored in `directory`, once. Each fit takes at least `seconds`."""

    def __init__(self, directory=None, seconds=0):
        super().__init__()
        self.directory = directory
        self.seconds = seconds

    def fit(self, x, y):
        directory = Path(self.directory)
        fault = ""
        if len(read_fit_log(directory)) >= int((directory / "fit_index").read_text()):
            with suppress(FileNotFoundError):  # the rename succeeds in only one process
                fault = (directory / "fault").rename(directory / "claimed_fault").read_text()
        if fault:
            (directory / "triggered").touch()
            FAULTS[fault](directory)
        with (directory / "fit_log").open("a") as file:
            file.write(f"{get_node_id()}\n")
        time.sleep(self.seconds)
        return super().fit(x, y)


def schedule_fault(directory, fault, fit_index):
    """Clear the fit log, and schedule a key of FAULTS, or "" for none, to occur after `fit_index` fits."""
    (directory / "fit_index").write_text(str(fit_index))
    (directory / "fault").write_text(fault)
    (directory / "fit_log").write_text("")


def read_fit_log(directory):
    """Return the node id of each fit."""
    return (directory / "fit_log").read_text().split()


def wait_until(condition, timeout=180):
    """Poll `condition` and return its first true value. The default timeout allows for a heavily loaded machine."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.05)
    return value
