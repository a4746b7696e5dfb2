"""Benchmarks of sparse features and extreme class counts."""

import resource
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from scipy import sparse

import manyheads
from benchmarks.harness import (
    format_percent,
    parse_result,
    print_table,
    run_function,
    run_training,
    run_training_with_memory,
    time_call,
    use_temporary_directory,
)
from benchmarks.peers import LABEL_TREES
from codebooks.decoding.decoder import Decoder

DEFAULT_RUNS = ("", "--width 10", "--width 20 --set head.rescore=true --set head.megabytes=6.6")
REPEAT_COUNT = 3


def _measure_run(flags: str, train: Path, test: Path) -> list[Any]:
    from benchmarks.inputs import write_shards

    durations = []
    for _ in range(REPEAT_COUNT):
        with use_temporary_directory():
            metrics = run_training(train, "--test", test, *shlex.split(flags))
            durations.append(metrics["wall_seconds"])
            model = manyheads.load_model(metrics["directory"])
            features = sparse.vstack([batch.features for batch in write_shards(test).iter_batches()]).tocsr()
            features.resize(features.shape[0], model.schema.width)
            prediction_seconds = min(time_call(model.predict, features)[1] for _ in range(REPEAT_COUNT))
    stages = f"{metrics['seconds']['design']:.1f} + {metrics['seconds']['train']:.1f}"
    results = [format_percent(metrics["accuracy"]), stages, prediction_seconds, metrics["model_bytes"] / 1e6]
    return [flags or "defaults", *results, median(durations)]


def _measure_peer(name: str, python: str, train: Path, test: Path) -> list[Any]:
    usages = []
    for prediction_count in (REPEAT_COUNT, *[1] * REPEAT_COUNT):
        with use_temporary_directory():
            usages.append(run_function("peers:train_label_tree", name, train, test, prediction_count, python=python))
    accuracy, training_seconds, prediction_seconds, model_bytes = parse_result(usages[0])
    results = [format_percent(accuracy), training_seconds, prediction_seconds, model_bytes / 1e6]
    return [name, *results, median(usage.seconds for usage in usages[1:])]


def measure_sparse(train: Path, test: Path, peers: str | None = None, run: Sequence[str] = DEFAULT_RUNS) -> None:
    """Compare with PECOS and napkinXC on LIBSVM files. Each whole process logs to a new MLflow database.

    Args:
        train: The training data.
        test: The test data.
        peers: The absolute path of a Python interpreter with libpecos, napkinxc and mlflow. They need NumPy 1.
        run: The flags of one run, as in --run='--width 10'. It may be repeated.
    """
    rows = [_measure_run(flags, train, test) for flags in run]
    if peers:
        rows += [_measure_peer(name, peers, train, test) for name in LABEL_TREES]
    print_table(["Run", "Top-1, %", "Clustering + training, s", "Predicting, s", "MB", "From file to scores, s"], rows)


def write_word_features(data: Path, out: Path) -> None:
    """Convert multi-label texts to the LIBSVM files of sublinear tf-idf words that the benchmark `sparse` reads.

    Args:
        data: A directory with train.csv and test.csv, with the columns `text` and `labels`.
        out: The output directory.
    """
    import pandas as pd
    from sklearn.datasets import dump_svmlight_file
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import MultiLabelBinarizer

    frames = {split: pd.read_csv(data / f"{split}.csv") for split in ("train", "test")}
    vectorizer = TfidfVectorizer(sublinear_tf=True).fit(frames["train"]["text"])
    binarizer = MultiLabelBinarizer(sparse_output=True).fit(pd.concat(frames.values())["labels"].str.split("|"))
    out.mkdir(parents=True, exist_ok=True)
    for split, frame in frames.items():
        features = vectorizer.transform(frame["text"]).astype("float32")
        targets = binarizer.transform(frame["labels"].str.split("|"))
        dump_svmlight_file(features, targets, str(out / f"{split}.svm"), multilabel=True)


def measure_extreme() -> None:
    """Measure trellis decoding at up to a million classes, and training on generated rows of LSHTC1's shape."""
    rng = np.random.default_rng(0)
    rows = []
    for class_count, width in ((10**3, 10), (10**6, 10), (10**3, 31), (10**6, 31)):
        trellis = manyheads.design(class_count, code="trellis", width=width)
        margins = rng.normal(2 * trellis.encode(rng.integers(0, class_count, 2000))).astype(np.float32)
        decoder = Decoder(trellis, "exponential")
        row_seconds = min(time_call(decoder.rank_classes, margins)[1] for _ in range(REPEAT_COUNT)) / len(margins)
        edge_count = trellis.column_count
        rows.append([class_count, width, edge_count, 1e6 * row_seconds, 1e9 * row_seconds / edge_count])
    print_table(["Classes", "Width", "Edges", "µs a row", "ns an edge"], rows)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB\n")

    from benchmarks import generated  # After the measurement of memory, since it imports scikit-learn.

    path = generated.write_data(generated.generate_lshtc1_shape(), "data.npz")
    rows = []
    for flags in (["--width", 20], []):
        metrics = run_training_with_memory(path, *flags)
        sizes = [metrics["driver_megabytes"], metrics["actor_megabytes"], metrics["model_bytes"] / 1e6]
        times = [metrics["seconds"]["train"], metrics["wall_seconds"]]
        rows.append([metrics["method"], metrics["columns"], *sizes, *times, format_percent(metrics["accuracy"])])
    size_titles = ["Driver, MB", "Actor, MB", "Model, MB"]
    print_table(["Code", "Columns", *size_titles, "Training, s", "Command, s", "Top-1, %"], rows)
