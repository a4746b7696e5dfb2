"""Batch prediction as a whole command, against Ray Data's `map_batches` around ONNX Runtime."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import compute, csv, parquet

from benchmarks.harness import (
    CLI_PATH,
    format_percent,
    format_speedup,
    print_table,
    run_function,
    run_process,
    run_training,
    time_command,
)
from orchestrator.executors.private_ray import use_private_environment

PART_ROW_COUNT = 100_000
TRAINING_IMAGES_PER_CLASS = 4


def write_table_parts(table: pa.Table, directory: Path, row_count: int) -> Path:
    """Write `row_count` rows sampled from `table` as Parquet parts, with a unique `id` column."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for start in range(0, row_count, PART_ROW_COUNT):
        ids = np.arange(start, min(start + PART_ROW_COUNT, row_count))
        part = table.take(rng.integers(len(table), size=len(ids))).append_column("id", pa.array(ids))
        parquet.write_table(part, directory / f"part-{start:09}.parquet")
    return directory.absolute()


def _write_random_crops(sources: list[Path], directory: Path) -> Path:
    """Write a different crop of each of `sources`, so that a repeated photo is not found in the feature cache."""
    rng = np.random.default_rng(len(sources))
    for index, source in enumerate(sources):
        image = Image.open(source).convert("RGB")
        box = np.tile(image.size, 2) * (rng.uniform(0, 0.1, 4) + np.array([0, 0, 0.9, 0.9]))
        path = directory / source.parent.name / f"{index:08}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.resize(image.size, box=tuple(box)).save(path, quality=90)
    return directory.absolute()


def _read_labels(directory: Path) -> pa.ChunkedArray:
    """Return the predicted labels, in the order of their ids."""
    return parquet.read_table(directory, columns=["id", "label"]).sort_by("id")["label"].cast(pa.string())


def _compare_with_peer(run: Path, data: Path, peer_name: str, flag_sets: list[list[str]]) -> Iterator[list[Any]]:
    model_path = Path("model.onnx").absolute()
    peer_out = Path("peer").absolute()
    time_command("export", run, "--out", model_path)
    with use_private_environment():
        peer = run_function(f"peers:{peer_name}", model_path, data, peer_out)
    expected = _read_labels(peer_out)
    yield ["Ray Data and ONNX Runtime", len(expected), peer.seconds]
    for index, flags in enumerate(flag_sets):
        out = Path(f"predictions-{index}")
        usage = run_process(CLI_PATH, "predict", run, data, "--out", f"{out}/", "--cache", f"cache-{index}", *flags)
        actual = _read_labels(out)
        agreement = format_percent(compute.mean(compute.equal(actual, expected)).as_py())
        speedup = format_speedup(peer.seconds, usage.seconds)
        yield [f"`{' '.join(['predict', *flags])}`", len(actual), usage.seconds, speedup, agreement]


def _print_comparison(run: Path, data: Path, peer_name: str, flag_sets: list[list[str]]) -> None:
    header = ["Command", "Rows out", "Seconds", "Speed-up", "Same label as the peer, %"]
    print_table(header, _compare_with_peer(run, data, peer_name, flag_sets))


def measure_batch_rows(table: Path, label: str = "label", rows: int = 5_000_000) -> None:
    """Time `predict` from Parquet parts to Parquet parts, against the exported model in Ray Data.

    Args:
        table: A directory with train.csv, which trains a default model, and test.csv. Its features are numbers.
        label: The label column.
        rows: The number of rows to predict, which are sampled from test.csv.
    """
    run = run_training(table / "train.csv", "--label", label)["directory"]
    data = write_table_parts(csv.read_csv(table / "test.csv").drop_columns(label), Path("parts"), rows)
    worker_flag = f"--workers={len(os.sched_getaffinity(0))}"
    _print_comparison(run, data, "predict_rows_with_ray_data", [["--id=id"], ["--id=id", worker_flag]])


def measure_batch_photos(photos: Path, images: int = 20_000, size: int = 224) -> None:
    """Time `predict` from JPEG files and an empty cache to Parquet parts, against the exported model in Ray Data.

    Args:
        photos: A directory with train/CLASS/ and test/CLASS/. A few images of each class train the model.
        images: The number of images to predict, which are random crops of the test images.
        size: The side of the backbone's input, in pixels.
    """
    classes = sorted((photos / "train").iterdir())
    training = [path for directory in classes for path in sorted(directory.iterdir())[:TRAINING_IMAGES_PER_CLASS]]
    run = run_training(_write_random_crops(training, Path("train")), "--size", size)["directory"]
    sources = np.random.default_rng(0).choice(np.array(sorted(photos.glob("test/*/*"))), images)
    data = _write_random_crops(list(sources), Path("new"))
    _print_comparison(run, data, "predict_photos_with_ray_data", [[]])
