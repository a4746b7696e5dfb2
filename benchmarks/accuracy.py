"""Benchmarks of prediction quality: accuracy, many classes, extended codes, novelty and the label audit."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.multiclass import OutputCodeClassifier
from sklearn.preprocessing import StandardScaler

import manyheads
from benchmarks.harness import (
    format_percent,
    format_speedup,
    parse_result,
    print_table,
    run_function,
    run_training,
    time_call,
    time_command,
)
from tasks.datasets.features import FeatureSet
from tasks.datasets.options import ReadOptions
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source

UNTRACKED = {"tracking.enabled": False}
UNKNOWN_CLASS_COUNT = 21
NOVELTY_SEED_COUNT = 5
FLIPPED_FRACTION = 0.1
SCORE_BINS = (0.5, 0.8, 0.95, 1)


def _read_dense(path: Path, label: str | None, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    source = open_source(path, ReadOptions(label=label), SourceContext(cache=cache))
    batches = list(source.encode(InProcessExecutor()).iter_batches())
    features = np.concatenate([batch.features for batch in batches], dtype=np.float32)
    return features, np.concatenate([batch.labels.to_pylist() for batch in batches])


def measure_accuracy(
    train: Path,
    test: Path,
    label: str | None = None,
    cache: Path = Path("cache"),
    run: Sequence[str] = ("--baselines",),
    peer: bool = False,
) -> None:
    """Measure the test accuracy of several runs on one dataset.

    Args:
        train: The training data.
        test: The test data.
        label: The label column of a table.
        cache: A feature cache to keep between calls.
        run: The flags of one run, as in --run='--head kernel'. It may be repeated.
        peer: Also fit scikit-learn's logistic regression and output code on the same features.
    """
    shared_flags = [train, "--test", test, "--cache", cache, *(["--label", label] if label else [])]
    runs = [run_training(*shared_flags, *shlex.split(flags)) for flags in run]
    rows = []
    for flags, metrics in zip(run, runs, strict=True):
        scores = [format_percent(metrics["accuracy"]), format_percent(metrics["validation_accuracy"])]
        times = [metrics["fit_seconds"], metrics["seconds"]["train"], metrics["wall_seconds"]]
        rows.append([flags or "defaults", *scores, *times, metrics["columns"], metrics["calibration_error"]])
        for name, baseline in metrics.get("baselines", {}).items():
            scores = [format_percent(baseline["accuracy"]), format_percent(baseline["validation_accuracy"])]
            rows.append([f"{name} {baseline['settings']}", *scores, baseline["seconds"]])
    if peer:
        features, labels = _read_dense(train, label, cache)
        test_features, test_labels = _read_dense(test, label, cache)
        scaler = StandardScaler().fit(features)
        logistic = LogisticRegression(max_iter=1000)
        code_size = (runs[0]["columns"] + 0.5) / runs[0]["classes"]
        for model in (logistic, OutputCodeClassifier(logistic, code_size=code_size, random_state=0, n_jobs=-1)):
            _, seconds = time_call(model.fit, scaler.transform(features), labels)
            accuracy = model.score(scaler.transform(test_features), test_labels)
            rows.append([type(model).__name__, format_percent(accuracy), None, seconds])
    time_titles = ["Fit, actor-s", "Train stage, s", "Command, s"]
    print_table(["Run", "Top-1, %", "Validation, %", *time_titles, "Columns", "Calibration error"], rows)


def compare_with_lda(train: Path, test: Path, columns: Sequence[int] = ()) -> None:
    """Compare `train` with a scikit-learn script that fits LDA, as whole processes.

    Args:
        train: Training features from `manyheads extract`.
        test: Test features from `manyheads extract`.
        columns: Code lengths to run besides the default.
    """
    peer = run_function("peers:fit_lda", train, test)
    rows = [["scikit-learn's LDA", None, None, format_percent(parse_result(peer)), *peer[1:], None]]
    for flags in ([], *([f"--columns={code_length}"] for code_length in columns)):
        metrics = run_training(train, "--test", test, *flags)
        scores = [metrics["columns"], metrics["min_distance"], format_percent(metrics["accuracy"])]
        speedup = format_speedup(peer.seconds, metrics["wall_seconds"])
        rows.append([" ".join(flags) or "defaults", *scores, *metrics["usage"][1:], speedup])
    print_table(["Run", "Columns", "Distance", "Top-1, %", "Seconds", "CPU seconds", "GB", "Speed-up"], rows)


def measure_many_classes(classes: Sequence[int] = (10_000, 100_000)) -> None:
    """Measure `train` on generated embeddings with each number of `classes`, and compare its accuracy with LDA's."""
    rows = []
    for class_count in classes:
        # Separate processes keep this one small: a child's peak memory starts at its parent's size.
        run_function("generated:write_embeddings", "data.npz", class_count)
        lda_accuracy = parse_result(run_function("peers:fit_chunked_lda", "data.npz"))
        metrics = run_training("data.npz")
        accuracies = map(format_percent, (metrics["accuracy"], lda_accuracy))
        rows.append([class_count, metrics["columns"], *accuracies, *metrics["usage"][1:]])
    print_table(["Classes", "Columns", "Top-1, %", "LDA's", "Seconds", "CPU seconds", "GB"], rows)


def measure_extension(train: Path, test: Path, cache: Path) -> None:
    """Compare `extend` with a new code of the same length, using kernel heads, as the mean of three seeds."""

    def train_model(out: str, seed: int, code_length: int, assignment: str) -> float:
        split = {"data.validation": 0.2, "data.split_seed": seed}
        settings = UNTRACKED | split | {"code.assignment": assignment, "decoder": "logistic"}
        options = {"test": test, "cache": cache, "head": "kernel", "workers": 0, "settings": settings}
        return manyheads.train(train, out=f"{out}{seed}", columns=code_length, seed=seed, **options)["accuracy"]

    accuracies = [
        [
            train_model("short", seed, 16, "similarity"),
            manyheads.extend(f"short{seed}", 16, f"extended{seed}", workers=0)["accuracy"],
            train_model("given", seed, 32, "given"),
            train_model("similarity", seed, 32, "similarity"),
        ]
        for seed in range(3)
    ]
    means = [format_percent(mean) for mean in np.mean(accuracies, 0)]
    print_table(["16", "16 + 16", "32, in the given order", "32, by similarity"], [means])


def _list_images(directory: Path) -> pd.DataFrame:
    paths = sorted(directory.glob("*/*"))
    return pd.DataFrame({"image": map(str, paths), "label": [path.parent.name for path in paths]})


def _measure_novelty(images: pd.DataFrame, test: Path, cache: Path, seed: int) -> list[float]:
    """Train without some classes, and return the AUROC of `novelty` and of the probability for detecting them."""
    unknown = np.random.default_rng(seed).choice(images.label.unique(), UNKNOWN_CLASS_COUNT, replace=False)
    images[~images.label.isin(unknown)].to_csv("known.csv", index=False)
    manyheads.train("known.csv", out="known", cache=cache, settings=UNTRACKED)
    predictions = manyheads.load_model("known", cache=cache).predict(test, novelty=True).to_pandas()
    is_unknown = predictions.id.str.partition("/")[0].isin(unknown)
    return [roc_auc_score(is_unknown, scores) for scores in (predictions.novelty, -predictions.probability)]


def _write_flipped_features(source: Path, directory: Path, seed: int) -> pd.Series:
    """Copy extracted features with some labels replaced by random other classes, and return those rows' ids."""
    features = FeatureSet.open(source)
    classes = pa.array(features.class_sizes)
    rng = np.random.default_rng(seed)
    batches = []
    flipped_ids = []
    for batch in features.iter_batches():
        labels = np.array(pc.index_in(batch.labels, classes))
        flipped = rng.choice(len(labels), round(FLIPPED_FRACTION * len(labels)), replace=False)
        labels[flipped] = (labels[flipped] + rng.integers(1, len(classes), len(flipped))) % len(classes)
        batches.append(batch._replace(labels=classes.take(labels)))
        flipped_ids += batch.ids.take(flipped).to_pylist()
    directory.mkdir()
    FeatureSet.write_shards(directory, f"{features.fingerprint}-{seed}", features.schema, batches, {}).write_manifest()
    return pd.Series(flipped_ids)


def measure_audit(features: Path, seed: int = 0, cleanlab: bool = False) -> None:
    """Measure `audit` on the given labels, and with a tenth of them flipped.

    Args:
        features: The output of `manyheads extract`.
        seed: The seed of the flips.
        cleanlab: Compare with cleanlab, which must be importable.
    """
    time_command("audit", features, "--out", "clean.csv")
    clean_fraction = pd.read_csv("clean.csv").suggested.count() / sum(FeatureSet.read(features).shard_sizes)
    rows = [["Given labels: suspects among all rows", f"{clean_fraction:.2%}"]]

    flipped_ids = _write_flipped_features(features, Path("flipped"), seed)
    seconds = time_command("audit", "flipped", "--out", "suspects.csv")
    suspects = pd.read_csv("suspects.csv", dtype={"id": str}).dropna(subset="suggested")
    is_flipped = suspects.id.isin(flipped_ids)
    rows.append(
        [f"{len(flipped_ids):,} flipped labels: suspects; flipped ones", f"{len(suspects)}; {is_flipped.sum()}"]
    )
    for interval, group in suspects.groupby(pd.cut(suspects.score, SCORE_BINS), observed=True):
        result = f"{len(group)}; {group.score.mean():.1%}; {is_flipped[group.index].mean():.1%}"
        rows.append([f"Scores in {interval}: suspects; mean score; flipped", result])
    rankings = {"`audit`": (suspects.id, seconds)}
    if cleanlab:
        usage = run_function("peers:rank_with_cleanlab", "flipped")
        rankings["cleanlab"] = (pd.Series(parse_result(usage)), usage.seconds)
    for name, (ids, seconds) in rankings.items():  # A list that is too short counts as wrong for the missing rows.
        precision = ids[: len(flipped_ids)].isin(flipped_ids).sum() / len(flipped_ids)
        rows.append([f"{name}: flipped labels among as many suspects", f"{precision:.1%} in {seconds:.1f} s"])
    print_table(["Work", "Result"], rows)


def measure_trust(photos: Path, cache: Path, cleanlab: bool = False, runtime: str = sys.executable) -> None:
    """Measure `--accept`, `--novelty`, `audit` and the ONNX export.

    Args:
        photos: A directory with train/ and test/, each with one subdirectory for each class.
        cache: A feature cache to keep between calls.
        cleanlab: Compare `audit` with cleanlab, which must be importable.
        runtime: A Python interpreter that has only ONNX Runtime and Pillow.
    """
    manyheads.train(photos / "train", out="all", cache=cache, settings=UNTRACKED)
    model = manyheads.load_model("all", cache=cache)
    predictions = model.predict(photos / "test", accept=0.99).to_pandas()
    is_correct = predictions.label == predictions.id.str.partition("/")[0]
    acceptance = f"{is_correct[predictions.accepted].mean():.2%}; {predictions.accepted.mean():.1%}"
    rows: list[Any] = [["`--accept 0.99`: precision; coverage", acceptance]]

    images = _list_images(photos / "train")
    areas = np.array([_measure_novelty(images, photos / "test", cache, seed) for seed in range(NOVELTY_SEED_COUNT)])
    for name, values in zip(("`novelty`", "the probability"), areas.T, strict=True):
        rows.append([f"{UNKNOWN_CLASS_COUNT} classes unknown: AUROC of {name}", ", ".join(map(format_percent, values))])

    manyheads.export("all", "model.onnx")
    least_certain = _list_images(photos / "test").image[int(predictions.probability.argmin())]
    usages = [run_function("peers:predict_with_onnx", "model.onnx", least_certain, python=runtime) for _ in range(3)]
    difference = np.abs(parse_result(usages[0]) - model.probabilities([least_certain])).max()
    rows.append(["ONNX: seconds from the process's start to one prediction", min(usage.seconds for usage in usages)])
    rows.append(["ONNX: largest difference from `predict`", f"{difference:.4f}"])
    print_table(["Work", "Result"], rows)

    time_command("extract", photos / "train", "--out", "features", "--cache", cache)
    measure_audit(Path("features"), cleanlab=cleanlab)
