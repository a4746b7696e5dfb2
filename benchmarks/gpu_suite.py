"""Run every GPU test and benchmark within a time limit, from a checkout that need not be installed.

Each part is a process of its own, so one that fails or exceeds its timeout does not stop the others. Every line of
output is appended to the report as it is printed. Without a GPU, the same parts run on the CPU.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import REPOSITORY_ROOT

TERMINATION_SECONDS = 5  # Between SIGTERM, on which a private Ray shuts down, and SIGKILL.


class Part(NamedTuple):
    """One process of the suite."""

    name: str
    weight: float  # Its fraction of the time limit, relative to the other parts.
    arguments: Sequence[str]  # Of the Python interpreter.
    required_module: str = "torch"


def _list_parts(scale: float) -> list[Part]:
    """Return the parts in order of priority."""

    def create_part(name: str, weight: float, required_module: str = "torch") -> Part:
        return Part(name, weight, ["-m", "benchmarks", f"gpu-{name}", "--scale", str(scale)], required_module)

    return [
        Part("tests", 3, ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_real_gpu.py"]),
        create_part("stages", 1),
        create_part("decoders", 1.5),
        Part("constants", 0.5, ["-m", "benchmarks", "gpu-constants"]),
        create_part("heads", 2.5),
        create_part("actors", 2.5, "ray"),
        create_part("train", 2, "ray"),
    ]


def _create_environment(metadata_directory: Path) -> dict[str, str]:
    """Return an environment in which the checkout can be imported, and has the package metadata that a run reads."""
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    distribution = metadata_directory / f"manyheads-{version}.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text(f"Metadata-Version: 2.1\nName: manyheads\nVersion: {version}\n")
    paths = [str(REPOSITORY_ROOT), str(metadata_directory), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}


def _run_part(part: Part, timeout: float, environment: dict[str, str], write_line: Callable[[str], None]) -> str:
    """Run one part for at most `timeout` seconds, and return its status."""
    if find_spec(part.required_module) is None:
        return f"skipped: {part.required_module} is not installed"
    process = subprocess.Popen(
        [sys.executable, *part.arguments],
        cwd=REPOSITORY_ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def copy_output() -> None:
        for line in process.stdout:
            write_line(line.rstrip())

    reader = threading.Thread(target=copy_output, daemon=True)
    reader.start()
    try:
        return_code = process.wait(timeout)
        return f"failed with exit status {return_code}" if return_code else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        _stop_process_group(process)
        reader.join(TERMINATION_SECONDS)


def _stop_process_group(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(TERMINATION_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_parts(parts: Sequence[Part], seconds: float, report_path: Path) -> dict[str, str]:
    """Run the parts in order, and return each one's status. Time that a part leaves unused goes to the later ones."""
    deadline = time.monotonic() + seconds
    statuses = {}
    with report_path.open("a", buffering=1) as report, tempfile.TemporaryDirectory() as metadata_directory:
        environment = _create_environment(Path(metadata_directory))

        def write_line(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        for index, part in enumerate(parts):
            start_time = time.monotonic()
            timeout = (deadline - start_time) * part.weight / sum(later.weight for later in parts[index:])
            write_line(f"## {part.name}\n")
            statuses[part.name] = _run_part(part, timeout, environment, write_line)
            write_line(f"{part.name}: {statuses[part.name]}, in {time.monotonic() - start_time:.0f} s\n")
    return statuses


def run_gpu_suite(out: Path, minutes: float = 8, scale: float = 1, parts: Sequence[str] = ()) -> None:
    """Run every GPU test and benchmark within a time limit.

    Args:
        out: The report, to which the output is appended.
        minutes: The time limit of all parts together.
        scale: A multiplier of the generated rows and images. Use 0.002 on a CPU.
        parts: A subset of tests, stages, decoders, constants, heads, actors and train.
    """
    all_parts = {part.name: part for part in _list_parts(scale)}
    if unknown := set(parts) - set(all_parts):
        sys.exit(f"Unknown parts {sorted(unknown)}; expected some of {list(all_parts)}.")
    statuses = run_parts([all_parts[name] for name in parts or all_parts], 60 * minutes, out)
    sys.exit(any(not status.startswith(("passed", "skipped")) for status in statuses.values()))
