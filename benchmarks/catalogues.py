"""Benchmarks of extreme classification from raw text, which count the CPU time and memory of all processes."""

import csv
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.harness import CLI_PATH, ProcessUsage, format_percent, print_table, use_temporary_directory

SEPARATOR = "|"
RANKED_COLUMNS = ("label", "label_2", "label_3", "label_4", "label_5")
DISCOUNTS = 1 / np.log2(2 + np.arange(len(RANKED_COLUMNS)))
USAGE_TITLES = ("Seconds", "CPU seconds", "GB")
BASE_SHAPE = {"row_count": 10_000, "label_count": 500, "word_count": 30, "column_count": 1, "row_label_count": 3}
GROWTH_SHAPES = {
    "Base": {},
    "10x the rows": {"row_count": 100_000},
    "10x the labels": {"label_count": 5000},
    "10x the words": {"word_count": 300},
    "3,000 words a row": {"row_count": 1000, "label_count": 20, "word_count": 3000, "row_label_count": 1},
    "120 text columns": {
        "row_count": 1000,
        "label_count": 20,
        "word_count": 8,
        "column_count": 120,
        "row_label_count": 1,
    },
    "100 labels a row": {"row_count": 3000, "label_count": 20_000, "word_count": 100, "row_label_count": 100},
}


def _monitor_processes(run: Callable[[], ProcessUsage]) -> ProcessUsage:
    """Call `run`, and return its usage with the CPU time and the peak resident size summed over all descendants."""
    cpu_seconds = {}
    peak_bytes = 0
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(run)
        while not future.done():
            resident_bytes = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                    resident_bytes += process.memory_info().rss
            peak_bytes = max(peak_bytes, resident_bytes)
            time.sleep(0.1)
    output, seconds, awaited_seconds, gigabytes = future.result()
    return ProcessUsage(
        output, seconds, max(awaited_seconds, sum(cpu_seconds.values())), max(gigabytes, peak_bytes / 1e9)
    )


def _run_command(*arguments: object) -> ProcessUsage:
    return _monitor_processes(partial(harness.run_process, CLI_PATH, *arguments))


def _iter_rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.DictReader(file)


def _score_rankings(rankings: list[list[str]], truths: list[set[str]], groups: list[str]) -> list[str]:
    """Return P@1, nDCG@5, and the mean over `groups` of their nDCG@5. Labels without training rows count too."""
    hits = np.zeros((len(truths), len(DISCOUNTS)))
    for row_hits, ranking, truth in zip(hits, rankings, truths, strict=True):
        row_hits[: len(ranking)] = [label in truth for label in ranking]
    gains = hits @ DISCOUNTS / [DISCOUNTS[: len(truth)].sum() for truth in truths]
    group_gains = [gains[np.equal(groups, group)].mean() for group in set(groups)]
    return [format_percent(np.mean(scores)) for scores in (hits[:, 0], gains, group_gains)]


def measure_catalogue(
    train: Path,
    test: Path,
    label: str = "label",
    peers: str = "",
    groups: Path | None = None,
    run: Sequence[str] = ("",),
) -> None:
    """Compare `train` and then `predict` with PECOS, from raw text to each test row's five best labels.

    Args:
        train: A CSV file with the columns `text` and `label`.
        test: The same for the test rows.
        label: The name of the label column. If it is `labels`, a row's labels are joined by a vertical bar.
        peers: The absolute path of a Python interpreter with libpecos.
        groups: A CSV file with the columns `id`, as in `test`, and `group`, for a mean over groups.
        run: The flags of one run, as in --run='--label-names /data/names.csv'. It may be repeated.
    """
    truths = [set(row[label].split(SEPARATOR)) for row in _iter_rows(test)]
    groups_by_id = {row["id"]: row["group"] for row in _iter_rows(groups)} if groups else {}
    row_groups = [groups_by_id[row["id"]] if groups else "" for row in _iter_rows(test)]
    label_flags = ["--label", label, *(["--label-separator", SEPARATOR] if label == "labels" else [])]

    def iter_results() -> Iterator[list[Any]]:
        for flags in run:
            with use_temporary_directory():
                training = _run_command("train", train, *label_flags, *shlex.split(flags), "--out", "run")
                prediction = _run_command("predict", "run", test, "--top-k", 5, "--out", "top.csv")
                rankings = [[row[name] for name in RANKED_COLUMNS] for row in _iter_rows(Path("top.csv"))]
            seconds, cpu_seconds, gigabytes = zip(training[1:], prediction[1:], strict=True)
            scores = _score_rankings(rankings, truths, row_groups)
            yield [flags or "defaults", *scores, sum(seconds), sum(cpu_seconds), max(gigabytes)]
        if peers:
            arguments = ("peers:train_pecos_on_text", train, test, label, SEPARATOR)
            usage = _monitor_processes(partial(harness.run_function, *arguments, python=peers))
            yield ["PECOS XR-Linear", *_score_rankings(harness.parse_result(usage), truths, row_groups), *usage[1:]]

    print_table(["Run", "P@1", "nDCG@5", "Mean of the groups' nDCG@5", *USAGE_TITLES], iter_results())


def _write_texts(row_count: int, label_count: int, word_count: int, column_count: int, row_label_count: int) -> None:
    """Write train.csv. Its words follow Zipf's law, except for a fifth, which are specific to the row's labels."""
    rng = np.random.default_rng(0)
    vocabulary = rng.integers(ord("a"), ord("z") + 1, (100_000, 7), np.uint32).view("U7").ravel()
    with Path("train.csv").open("w") as file:
        print(*(f"text_{index}" for index in range(column_count)), "labels", sep=",", file=file)
        for _ in range(row_count):
            labels = rng.choice(label_count, row_label_count, replace=False)
            shape = (column_count, word_count)
            specific_words = len(vocabulary) - 1 - 4 * rng.choice(labels, shape) - rng.integers(0, 4, shape)
            words = np.where(rng.random(shape) < 0.2, specific_words, len(vocabulary) ** rng.random(shape)).astype(int)
            print(*map(" ".join, vocabulary[words]), SEPARATOR.join(map("c{}".format, labels)), sep=",", file=file)


def measure_text_growth(scale: float = 1, shapes: Sequence[str] = tuple(GROWTH_SHAPES)) -> None:
    """Measure the default `train` on generated texts: at ten times the rows, labels or words, and on extreme shapes.

    Args:
        scale: Multiplies the numbers of rows.
        shapes: The names of the rows of the table to measure.
    """

    def measure_shape(name: str) -> list[Any]:
        shape = BASE_SHAPE | GROWTH_SHAPES[name]
        shape["row_count"] = round(scale * shape["row_count"])
        flags = ["--label-separator", SEPARATOR] if shape["row_label_count"] > 1 else []
        with use_temporary_directory():
            _write_texts(**shape)
            usage = _run_command("train", "train.csv", "--label", "labels", *flags, "--out", "run")
        return [name, *shape.values(), *usage[1:]]

    titles = ["Shape", "Rows", "Labels", "Words a cell", "Text columns", "Labels a row", *USAGE_TITLES]
    print_table(titles, map(measure_shape, shapes))
