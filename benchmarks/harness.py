"""Time calls and whole processes, measure their memory, and print Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

REPOSITORY_ROOT = Path(__file__).parents[1]
CLI_PATH = str(Path(sys.executable).with_name("manyheads"))
MAX_REPEAT_COUNT = 5
REPEAT_TIMEOUT_SECONDS = 4


class ProcessUsage(NamedTuple):
    """The output of a process, and the resources that it and its awaited children used."""

    output: str
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float  # Of the largest process. It is never below the parent's size at the fork.


@contextmanager
def use_temporary_directory() -> Iterator[None]:
    """Change to an empty working directory that has its own cache and MLflow database."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory), patch.dict(os.environ):
        os.environ["MANYHEADS_CACHE"] = f"{directory}/cache"
        # The peers do not disable telemetry themselves.
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1")
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield


def create_subdirectory() -> Path:
    """Create an empty directory in the working directory, and return its absolute path."""
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def time_call[Value](function: Callable[..., Value], *arguments: Any, **keywords: Any) -> tuple[Value, float]:
    """Call `function` once, and return its result and the elapsed seconds."""
    start_time = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start_time


def time_fastest_call[Value](function: Callable[..., Value], *arguments: Any, **keywords: Any) -> tuple[Value, float]:
    """Repeat `time_call` up to `MAX_REPEAT_COUNT` times, or until the timeout, and return the shortest time."""
    durations: list[float] = []
    while len(durations) < MAX_REPEAT_COUNT and sum(durations) < REPEAT_TIMEOUT_SECONDS:
        value, seconds = time_call(function, *arguments, **keywords)
        durations.append(seconds)
    return value, min(durations)


def run_process(*command: object) -> ProcessUsage:
    """Run a command and return its usage. If it fails, exit with its standard error."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read())
    seconds = time.perf_counter() - start_time
    peak_gigabytes = usage.ru_maxrss / (1e6 if sys.platform == "linux" else 1e9)
    return ProcessUsage(output, seconds, usage.ru_utime + usage.ru_stime, peak_gigabytes)


def run_function(name: str, *arguments: object, python: object = sys.executable) -> ProcessUsage:
    """Call `name`, given as "module:function" within this package, in a new process. Its result is printed as JSON."""
    module, function = name.split(":")
    values = [str(argument) if isinstance(argument, Path) else argument for argument in arguments]
    program = (
        f"import json, sys; sys.path.append({str(REPOSITORY_ROOT)!r}); from benchmarks.{module} import {function}; "
        f"print(json.dumps({function}(*{values!r})))"
    )
    return run_process(python, "-c", program)


def parse_result(usage: ProcessUsage) -> Any:
    """Return the result of a function that `run_function` called."""
    return json.loads(usage.output.splitlines()[-1])


def time_command(*arguments: object) -> float:
    """Run `manyheads` with `arguments`, and return the seconds of the whole process."""
    return run_process(CLI_PATH, *arguments).seconds


def format_settings(settings: Mapping[str, object]) -> list[str]:
    """Return a `--set` flag for each setting."""
    return [f"--set={key}={value}" for key, value in settings.items()]


def run_training(*arguments: object) -> dict[str, Any]:
    """Run `manyheads train`, and return its metrics with the added keys `usage`, `wall_seconds` and `directory`."""
    directory = create_subdirectory()
    usage = run_process(CLI_PATH, "train", *arguments, "--out", directory)
    metrics = json.loads((directory / "metrics.json").read_bytes())
    return metrics | {"usage": usage, "wall_seconds": usage.seconds, "directory": directory}


def run_training_with_memory(*arguments: object) -> dict[str, Any]:
    """Call `run_training`, and add the peak resident sizes `driver_megabytes` and `actor_megabytes`."""
    import psutil  # The GPU benchmarks run without it.

    peaks = {"driver_megabytes": 0, "actor_megabytes": 0}
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(run_training, *arguments)
        while not training.done():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):
                    command = process.cmdline()
                    is_actor = command[0].startswith("ray::Worker")
                    if is_actor or CLI_PATH in command:
                        key = "actor_megabytes" if is_actor else "driver_megabytes"
                        peaks[key] = max(peaks[key], _read_peak_megabytes(process.pid))
            time.sleep(0.2)
    return training.result() | peaks


def _read_peak_megabytes(process_id: int) -> int:
    kibibytes = Path(f"/proc/{process_id}/status").read_text().split("VmHWM:")[1].split()[0]
    return 1024 * int(kibibytes) // 10**6


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage with one decimal and no sign."""
    return f"{100 * fraction:.1f}"


def format_speedup(peer_seconds: float, seconds: float) -> str:
    """Format the ratio of the peer's time to ours."""
    return f"{format_cell(peer_seconds / seconds)}x"


def format_cell(value: object) -> str:
    """Format a float to two or three significant digits, an integer with separators, and None as empty."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if value >= 100 else f"{value:.{3 if value >= 10 else 2}g}"
    return str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each row is printed as soon as `rows` yields it, so that a timeout loses only one."""

    def print_row(cells: Sequence[object]) -> None:
        print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)

    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print()
