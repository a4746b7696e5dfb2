"""Benchmarks of whole commands: their time against a peer's script, their overhead and their growth with the rows."""

import itertools
import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neural_network import MLPClassifier

import manyheads
from benchmarks import generated
from benchmarks.harness import (
    format_cell,
    format_percent,
    format_settings,
    format_speedup,
    parse_result,
    print_table,
    run_function,
    run_training,
    run_training_with_memory,
    time_call,
    time_command,
    time_fastest_call,
    use_temporary_directory,
)
from codebooks.decoding.decoder import Decoder
from codebooks.margin_scoring import LOSSES, DenseMargins
from orchestrator.runs import read_settings

SWEEP_SEED_COUNT = 12
SMALL_ROW_COUNT = 300
SWEEP_GRID = {"code.columns": [16, 32, 63], "head.name": ["mlp", "linear"], "seed": [0, 1]}
SWEEP_CLASS_COUNT = 60
COMPARED_RUN_COUNT = 200
DECODER_CASES = ((2000, 40, 32), (50_000, 2000, 128))  # Rows, classes and code length.


class _Timing(NamedTuple):
    title: str
    seconds: float
    peer_seconds: float
    accuracies: str = ""


def _time_commands(train: pd.DataFrame, test: pd.DataFrame) -> Iterator[_Timing]:
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    test.drop(columns="label")[:1000].to_csv("new.csv", index=False)
    metrics = run_training("train.csv", "--test", "test.csv")
    peer = run_function("peers:train_on_csv", 1)
    accuracies = "; ".join(map(format_percent, (metrics["accuracy"], parse_result(peer))))
    yield _Timing("`train`", metrics["wall_seconds"], peer.seconds, accuracies)
    seconds = time_command("predict", metrics["directory"], "new.csv", "--out", "predictions.csv")
    yield _Timing("`predict` 1,000 rows", seconds, run_function("peers:predict_csv").seconds)
    if len(train) == SMALL_ROW_COUNT:
        seeds = ",".join(map(str, range(SWEEP_SEED_COUNT)))
        sweep = ["sweep", "train.csv", "--test", "test.csv", "--seed", seeds, "--head", metrics["head"]]
        peer_seconds = run_function("peers:train_on_csv", SWEEP_SEED_COUNT).seconds
        yield _Timing(f"`sweep` of {SWEEP_SEED_COUNT} seeds", time_command(*sweep, "--out", "all"), peer_seconds)
        seconds = time_command(*sweep, "--set", "compare_decoders=false", "--out", "one")
        yield _Timing("The same, with `compare_decoders=false`", seconds, peer_seconds)


def measure_commands(table: Path, text: Path, label: str = "label", repeats: int = 3) -> None:
    """Time `train`, `predict` and `sweep` against scikit-learn scripts that also log to a new MLflow database.

    Args:
        table: A directory with train.csv and test.csv, of numeric columns.
        text: The same, with the columns `text` and `label`.
        label: The label column of `table`.
        repeats: The number of times that the two sides alternate. The medians are reported.
    """

    def read_splits(directory: Path) -> list[pd.DataFrame]:
        return [pd.read_csv(directory / name).rename(columns={label: "label"}) for name in ("train.csv", "test.csv")]

    train, test = read_splits(table)
    cases = {"300 rows": [train[:SMALL_ROW_COUNT], test], table.name: [train, test], text.name: read_splits(text)}
    rows = []
    for name, splits in cases.items():
        rounds = []
        for _ in range(repeats):
            with use_temporary_directory():
                rounds.append(list(_time_commands(*splits)))
        for timings in zip(*rounds, strict=True):
            seconds = median(timing.seconds for timing in timings)
            peer_seconds = median(timing.peer_seconds for timing in timings)
            speedup = format_speedup(peer_seconds, seconds)
            rows.append([name, timings[0].title, seconds, peer_seconds, speedup, timings[0].accuracies])
    print_table(["Data", "Work", "Seconds", "Peer's", "Speed-up", "Top-1, %: ours; peer"], rows)


def measure_photos(photos: Path) -> None:
    """Time `train` on the images in train/ and test/ of `photos`, with an empty cache, against ONNX Runtime."""
    run_function("extraction:export_resnet", "network.onnx")
    metrics = run_training(photos / "train", "--test", photos / "test")
    peer = run_function("peers:train_on_photos", "network.onnx", photos / "train", photos / "test")
    speedup = format_speedup(peer.seconds, metrics["wall_seconds"])
    rows = [
        ["ONNX Runtime in float32, then logistic regression", peer.seconds, None, format_percent(parse_result(peer))],
        ["`manyheads train`", metrics["wall_seconds"], speedup, format_percent(metrics["accuracy"])],
    ]
    print_table([f"{metrics['images_extracted']:,} images", "Seconds", "Speed-up", "Top-1, %"], rows)


def _run_peer_sweep(data: generated.LabeledData, mlp_settings: dict[str, int]) -> None:
    features, labels = data
    train_count = len(labels) * 4 // 5
    mlp = MLPClassifier(
        [mlp_settings["hidden"]], batch_size=mlp_settings["batch_size"], max_iter=mlp_settings["epochs"]
    )
    with warnings.catch_warnings(action="ignore"):  # MLPClassifier warns when it reaches max_iter.
        for code_length, head, seed in itertools.product(*SWEEP_GRID.values()):
            estimator = mlp if head == "mlp" else LogisticRegression()
            code_size = (code_length + 0.5) / SWEEP_CLASS_COUNT
            model = OutputCodeClassifier(estimator, code_size=code_size, random_state=seed, n_jobs=-1)
            model.fit(features[:train_count], labels[:train_count]).score(features[train_count:], labels[train_count:])


def _time_sweep(row_count: int) -> Iterator[list[Any]]:
    data = generated.generate_dense(row_count, (512,), SWEEP_CLASS_COUNT)
    grid_flags = [f"--grid={key}={','.join(map(str, values))}" for key, values in SWEEP_GRID.items()]
    seconds = time_command("sweep", generated.write_data(data, "data.npz"), *grid_flags, "--out", "sweep")
    runs = sorted(path.parent for path in Path("sweep").glob("*/run.json"))
    stages = [json.loads((run / "metrics.json").read_bytes())["seconds"] for run in runs]
    _, peer_seconds = time_call(_run_peer_sweep, data, read_settings(runs[-1])["head"])
    yield ["`sweep`", row_count, seconds, peer_seconds, format_speedup(peer_seconds, seconds)]
    yield ["Its training and decoding", row_count, sum(stage["train"] + stage["decode"] for stage in stages)]
    options = {"out": "python", "workers": 0, "tracking_uri": f"sqlite:///{Path.cwd()}/python.db"}
    yield ["`manyheads.sweep`", row_count, time_call(manyheads.sweep, data, SWEEP_GRID, **options)[1]]
    for index in range(COMPARED_RUN_COUNT):
        shutil.copytree(runs[index % len(runs)], f"copies/{index}", ignore=shutil.ignore_patterns("model"))
    yield [f"`compare`, {COMPARED_RUN_COUNT} directories", row_count, time_command("compare", "copies")]
    yield ["`compare`, from MLflow", row_count, time_command("compare")]
    yield ["`report` on the sweep", row_count, time_command("report", "sweep")]


def measure_sweeps(scale: float = 1) -> None:
    """Time a tracked sweep of 12 configurations against an untracked loop over OutputCodeClassifier.

    The peer's heads are MLPClassifier and LogisticRegression, of the same sizes. `scale` multiplies the row counts.
    """
    rows = []
    for row_count in (1500, 30_000):
        with use_temporary_directory():
            rows += _time_sweep(max(round(scale * row_count), 5 * SWEEP_CLASS_COUNT))
    print_table(["Work", "Rows of 512 features", "Seconds", "Peer's", "Speed-up"], rows)


def measure_decoders(scale: float = 1) -> None:
    """Time each decoder, from margins to a class and its probability, and in `evaluate` with linear heads.

    The peer is OutputCodeClassifier's nearest codeword, which gives no probability. The last two columns therefore
    time the class alone, which is the same work. `scale` multiplies the row counts.
    """
    rows = []
    for row_count, class_count, code_length in DECODER_CASES:
        features, labels = generated.generate_dense(max(round(scale * row_count), 3 * class_count), (64,), class_count)
        path = generated.write_data((features, labels), "data.npz")
        run = run_training(path, "--head", "linear", "--columns", code_length, "--workers", 0)["directory"]
        model = manyheads.load_model(run)
        margins = np.random.default_rng(0).normal(model.codebook.encode(labels), 2).astype(np.float32)
        _, peer_seconds = time_fastest_call(pairwise_distances_argmin, margins, model.codebook.matrix.astype("f4"))
        for name in LOSSES:
            decoder = Decoder(model.codebook, name, model.manifest.rule.calibrations[name])
            _, seconds = time_fastest_call(decoder.rank_classes, margins)
            times = [time_command("evaluate", run, path, "--decoder", name), 1e3 * seconds, 1e3 * peer_seconds]
            _, class_seconds = time_fastest_call(decoder.predict_classes, DenseMargins(margins))
            class_only = [1e3 * class_seconds, format_speedup(peer_seconds, class_seconds)]
            speedup = format_speedup(peer_seconds, seconds)
            rows.append([f"`{name}`", len(labels), class_count, *times, speedup, *class_only])
    time_titles = ["`evaluate`, s", "Python, ms", "Peer, ms", "Speed-up", "Class alone, ms", "Its speed-up"]
    print_table(["Decoder", "Rows", "Classes", *time_titles], rows)


def measure_overhead() -> None:
    """Time commands that do almost no work."""

    def time_tiny_run(*flags: object) -> float:
        with use_temporary_directory():
            np.savez("tiny.npz", X=np.random.default_rng(0).normal(size=(100, 4)), y=np.arange(100) % 5)
            return run_training("tiny.npz", "--set", "head.epochs=1", *flags)["wall_seconds"]

    durations = {
        "`--help`": [time_command("--help") for _ in range(3)],
        "`train` on 100 rows, with a new MLflow database": [time_tiny_run() for _ in range(3)],
        "The same on Ray": [time_tiny_run("--workers", 2) for _ in range(3)],
    }
    rows = [[title, median(seconds), max(seconds)] for title, seconds in durations.items()]
    print_table(["Command", "Median of 3, s", "Slowest, s"], rows)


def _write_growth_input(name: str, row_count: int) -> Path | str:
    if name == "images":
        return generated.write_images(name, generated.generate_photo_crops(row_count, (64, 48)))
    if name.endswith(".svm"):
        return generated.write_data(generated.generate_sparse(row_count, 100_000, 1000), name)
    if name.endswith(".csv"):
        return generated.write_data(generated.generate_dense(row_count, (40,), 16), name)
    features, labels = generated.generate_dense(row_count, (1024,), 16)
    return generated.write_data((features.astype(np.float16), labels), name)


def measure_growth(scale: float = 1) -> None:
    """Measure each stage's time and the peak memory at ten times the rows, with fixed training settings."""
    dense = format_settings({"head.epochs": 2, "head.batch_size": 512, "head.hidden": 64, "head.components": 0})
    cases = [("data.npz", 40_000, dense), ("data.csv", 150_000, dense), ("data.svm", 50_000, [])]
    cases.append(("images", 2000, ["--size=32", *dense]))
    rows = []
    for name, row_count, flags in cases:
        measurements = []
        for multiplier in (1, 10):
            with use_temporary_directory():
                path = _write_growth_input(name, multiplier * round(scale * row_count))
                metrics = run_training_with_memory(path, "--set=data.validation=0.2", *flags)
                seconds = [metrics["seconds"][stage] for stage in ("extract", "train", "decode")]
                seconds.append(time_command("predict", metrics["directory"], path, "--out", "out.parquet"))
                measurements.append([*seconds, metrics["driver_megabytes"], metrics["actor_megabytes"]])
        pairs = [f"{format_cell(small)}; {format_cell(large)}" for small, large in zip(*measurements, strict=True)]
        rows.append([name, round(scale * row_count), *pairs])
    time_titles = ["Reading, s", "Training, s", "Decoding, s", "`predict`, s"]
    print_table(["Input", "Rows; then ten times as many", *time_titles, "Driver, MB", "Actor, MB"], rows)
