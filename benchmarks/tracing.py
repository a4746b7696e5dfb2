"""Run a `manyheads` command, and record the CPU time of every task that it sends to its workers.

`python -m benchmarks.tracing ARGUMENTS` writes the stages to trace.json. Workers import this module, so it is light.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

TRACE_FILE = "trace.json"


class StageTrace(NamedTuple):
    """One call of `run_tasks`. Its times are those of `time.monotonic`."""

    name: str
    start_time: float
    end_time: float
    driver_cpu_seconds: float
    task_cpu_seconds: list[float]
    fit_count: int  # The number of times that all heads were trained.


@dataclass(frozen=True, eq=False)
class TimedTask:
    """Returns the result of `task` and its CPU seconds."""

    task: Any

    @property
    def shared_fields(self) -> list[str]:
        """Those of `task`."""
        return [f"task.{path}" for path in getattr(self.task, "shared_fields", ())]

    def run(self, device: Any) -> tuple[Any, float]:
        """Run `task`."""
        start_time = time.process_time()
        return self.task.run(device), time.process_time() - start_time


def _describe_task(task: Any) -> str:
    """Return the name of the function that `task` applies, or else of its class."""
    function = task.shared[0] if hasattr(task, "shared") else getattr(task, "function", task)
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__name__).lstrip("_")


def _trace_stages(executor_class: Any, stages: list[StageTrace]) -> None:
    run_tasks = executor_class.run_tasks

    def run_timed_tasks(executor: Any, tasks: Sequence[Any], *arguments: Any, **options: Any) -> Iterator[Any]:
        start_time = time.monotonic()
        start_cpu_time = time.process_time()
        durations = []
        try:
            for result, seconds in run_tasks(executor, list(map(TimedTask, tasks)), *arguments, **options):
                durations.append(seconds)
                yield result
        finally:
            if durations:
                name = _describe_task(tasks[0])
                fit_count = len({task.directory for task in tasks}) if name == "BlockTask" else 0
                cpu_seconds = time.process_time() - start_cpu_time
                stages.append(StageTrace(name, start_time, time.monotonic(), cpu_seconds, durations, fit_count))

    executor_class.run_tasks = run_timed_tasks


def run_traced_program() -> int:
    """Run the command in `sys.argv`. Ray and NumPy are imported at the same points as without tracing."""
    from orchestrator.cli import entry_point

    stages: list[StageTrace] = []
    run_command = entry_point._run_command

    def run_traced_command(**options: Any) -> int:
        from orchestrator.executors.factory import LazyExecutor

        start_executor = LazyExecutor.start

        def start_traced_executor(*arguments: Any) -> Any:
            LazyExecutor.start = start_executor
            executor = start_executor(*arguments)
            _trace_stages(type(executor), stages)
            return executor

        LazyExecutor.start = start_traced_executor
        return run_command(**options)

    entry_point._run_command = run_traced_command
    exit_code = entry_point.run_program()
    Path(TRACE_FILE).write_text(json.dumps(stages))
    return exit_code


if __name__ == "__main__":
    from benchmarks import tracing  # Tasks are then pickled by reference to this module, and not by value.

    sys.exit(tracing.run_traced_program())
