"""Benchmarks on a local Ray cluster: scaling from one node to two, and recovery from killed processes."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from pyarrow import csv, parquet

from benchmarks.batch import write_table_parts
from benchmarks.generated import generate_dense, write_data, write_gaussian_classes
from benchmarks.harness import (
    CLI_PATH,
    create_subdirectory,
    format_settings,
    format_speedup,
    print_table,
    run_training,
    run_training_with_memory,
    time_command,
)
from tests.local_cluster import LocalCluster, start_local_cluster

KILL_TARGETS = ("actor", "node", "driver")
SWEEP_SEED_COUNT = 12


def _add_pinned_node(cluster: LocalCluster, core_index: int) -> object:
    """Add a node that runs on one core. Its processes inherit this process's affinity."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[core_index]})
    try:
        return cluster.add_node()
    finally:
        os.sched_setaffinity(0, cores)


def _prepare_training() -> list[object]:
    """Return a command that trains 64 `mlp` heads for 32 epochs."""
    settings = format_settings({"head.epochs": 32, "head.components": 512, "data.folds": 0})
    return ["train", write_gaussian_classes(20_000, 2048, 64), "--head=mlp", "--columns=64", *settings]


def _prepare_sweep() -> list[object]:
    """Return a command that sweeps `ridge` heads over seeds, each of which holds out other rows."""
    seeds = ",".join(map(str, range(SWEEP_SEED_COUNT)))
    return ["sweep", write_gaussian_classes(50_000, 2048, 64), "--head=ridge", f"--seed={seeds}"]


def _prepare_prediction(table: Path, label: str, row_count: int) -> list[object]:
    """Train a default model, and return a command that predicts `row_count` rows sampled from the test rows."""
    run = run_training(table / "train.csv", "--label", label)["directory"]
    parts = write_table_parts(csv.read_csv(table / "test.csv").drop_columns(label), Path("parts"), row_count)
    return ["predict", run, parts, "--id=id"]


def _time_on_one_and_two_nodes(command: list[object]) -> list[Any]:
    durations = []
    with start_local_cluster(create_subdirectory()) as cluster:
        for core_index in range(2):
            _add_pinned_node(cluster, core_index)
            # The second command must not find the first one's features or MLflow database.
            flags = [f"--out={create_subdirectory()}/", f"--cache={create_subdirectory()}"]
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{create_subdirectory()}/mlflow.db"
            durations.append(time_command(*command, *flags, f"--address={cluster.address}"))
    return [f"`{command[0]}`", *durations, format_speedup(*durations)]


def measure_scaling(
    table: Path, label: str = "label", rows: int = 10_000_000, commands: Sequence[str] = ("train", "predict", "sweep")
) -> None:
    """Time whole commands on one and on two nodes of one core each. The driver shares the machine with the nodes.

    Args:
        table: A directory with train.csv and test.csv, for `predict`. The other commands read generated rows.
        label: The label column of `table`.
        rows: The number of rows to predict.
        commands: The commands to time.
    """
    preparers = {"train": _prepare_training, "sweep": _prepare_sweep}
    preparers["predict"] = lambda: _prepare_prediction(table, label, rows)
    results = (_time_on_one_and_two_nodes(preparers[name]()) for name in commands)
    print_table(["Command", "One node, s", "Two nodes, s", "Speed-up"], results)


def _find_actor() -> psutil.Process | None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[0].startswith("ray::Worker"):
                return process
    return None


def _kill_during_command(
    cluster: LocalCluster, nodes: dict[int, object], command: list[object], target: str, delay_seconds: float
) -> int | None:
    """Return the exit code of the command, which is run again if it was killed itself. None if it ended too early."""
    arguments = [CLI_PATH, *map(str, command)]
    driver = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    time.sleep(delay_seconds)
    while target == "actor" and not _find_actor() and driver.poll() is None:
        time.sleep(0.05)
    if driver.poll() is not None:
        return driver.returncode or None
    if target == "node":
        core_index = next(iter(nodes))  # Of the older node.
        cluster.kill_node(nodes.pop(core_index))
        nodes[core_index] = _add_pinned_node(cluster, core_index)
    elif process := (driver if target == "driver" else _find_actor()):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    exit_code = driver.wait()
    return subprocess.run(arguments, capture_output=True).returncode if target == "driver" else exit_code


def _count_recoveries(command: list[object], result_path: str, count: int) -> Iterator[list[Any]]:
    """Yield a row for each kill target. `result_path` is the Parquet output, relative to the command's `--out`."""
    rng = np.random.default_rng(0)
    outcomes = {target: [] for target in KILL_TARGETS}
    with start_local_cluster(create_subdirectory()) as cluster:
        nodes = {core_index: _add_pinned_node(cluster, core_index) for core_index in range(2)}
        command = [*command, f"--address={cluster.address}"]
        for _ in range(2):  # The first run compiles the kernels.
            out = create_subdirectory()
            seconds = time_command(*command, f"--out={out}/")
        expected = parquet.read_table(out / result_path)
        while (run_index := sum(map(len, outcomes.values()))) < count:
            target = KILL_TARGETS[run_index % len(KILL_TARGETS)]
            out = create_subdirectory()
            exit_code = _kill_during_command(
                cluster, nodes, [*command, f"--out={out}/"], target, rng.uniform(0, seconds)
            )
            if exit_code is not None:
                is_finished = exit_code == 0
                outcomes[target].append(
                    (is_finished, is_finished and parquet.read_table(out / result_path) == expected)
                )
    for target, results in outcomes.items():
        yield [f"`{command[0]}`", seconds, target, len(results), *map(sum, zip(*results, strict=True))]


def measure_kills(count: int = 20, rows: int = 2_000_000) -> None:
    """Kill an actor, a node or the driver at a random time, and compare the output with an undisturbed run's.

    Args:
        count: The number of runs of `train`, and of `predict`.
        rows: The number of rows to predict.
    """
    data = write_gaussian_classes(6000, 64, 32)
    settings = format_settings({"head.epochs": 120, "tracking.enabled": False, "data.folds": 0})
    training = ["train", data, "--head=arow", "--columns=600", "--code=hadamard", *settings]
    table_path = write_data(generate_dense(6000, (16,), 26), "table.csv")
    run = run_training(table_path, "--head=mlp", "--set=budget=0")["directory"]
    parts = write_table_parts(csv.read_csv(table_path).drop_columns("label"), Path("parts"), rows)
    prediction = ["predict", run, parts, "--id=id"]
    results = chain(_count_recoveries(prediction, ".", count), _count_recoveries(training, "scored.parquet", count))
    print_table(["Command", "Undisturbed, s", "Killed", "Runs", "Finished", "Identical"], results)


def measure_many_columns() -> None:
    """Measure the peak memory of a one-vs-one code of about 10,000 columns."""
    path = write_gaussian_classes(5680, 64, 142)
    metrics = run_training_with_memory(path, "--code=one-vs-one", "--head=linear", "--set=head.epochs=10")
    row = [metrics[key] for key in ("columns", "driver_megabytes", "actor_megabytes", "wall_seconds")]
    print_table(["Columns", "Driver, MB", "Actor, MB", "Command, s"], [row])
