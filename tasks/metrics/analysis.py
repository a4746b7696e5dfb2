"""Compare finished runs on the rows that they share. Runs that differ only in their seeds form one configuration."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.errors import format_items

Z_95 = 1.96
_SEED_IN_NAME = re.compile(r"\b(split_)?seed=\d+,|,?\b(split_)?seed=\d+")
_RUN_ID_IN_NAME = re.compile(r" \([0-9a-f]{6}\)$")  # of a run from MLflow

ComparisonRow = dict[str, Any]


class ScoredRun(NamedTuple):
    """A model with its results on some rows."""

    name: str
    metrics: Mapping[str, Any]  # as in metrics.json. A model without its run has only some keys.
    hits: NDArray[np.bool]  # for each row, in an order that all runs with the same `scored_data` share
    settings: Mapping[str, Any]  # those that may explain a difference, by dotted name


class RunGroup(NamedTuple):
    """Runs that were scored on the same rows: the reference of all differences, and then by descending accuracy."""

    scored_on: str
    scored_data: str
    row_count: int
    runs: list[ComparisonRow]
    configurations: list[ComparisonRow]  # with the means over their seeds


def compare_runs(runs: Sequence[ScoredRun], within: float, is_first_reference: bool = False) -> list[RunGroup]:
    """Group runs by their scored rows, largest group first.

    Args:
        runs: The runs.
        within: The loss of validation accuracy, as a fraction, that is tolerated in the smallest configuration.
        is_first_reference: Whether differences are from the first run, instead of from the most accurate one.
    """
    groups = defaultdict(list)
    replicates = defaultdict(list)  # A run with another `split_seed` is in another group.
    for run in sorted(runs, key=lambda run: (run.metrics.get("seed", 0), run.name)):
        groups[run.metrics["scored_data"]].append(run)
        replicates[run.metrics["configuration"]].append(run.metrics)
    pooled = {key: _pool_replicates(metrics) for key, metrics in replicates.items()}
    reference = runs[0] if is_first_reference else None
    largest_first = sorted(groups.values(), key=len, reverse=True)
    return [_summarize_group(group, pooled, within, reference) for group in largest_first]


def compute_wilson_interval(fraction: float, row_count: int) -> tuple[float, float]:
    """Return the 95 % Wilson score interval of a proportion."""
    center = fraction + Z_95**2 / (2 * row_count)
    half_width = Z_95 * math.sqrt(fraction * (1 - fraction) / row_count + Z_95**2 / (4 * row_count**2))
    scale = 1 + Z_95**2 / row_count
    return max(0, (center - half_width) / scale), min(1, (center + half_width) / scale)


def compute_paired_difference(hits: np.ndarray, other_hits: np.ndarray) -> tuple[float, float]:
    """Return the difference between two accuracies on the same rows, and the half-width of its 95 % interval."""
    differences = np.subtract(hits, other_hits, dtype=float)
    return float(differences.mean()), float(Z_95 * differences.std() / math.sqrt(len(differences)))


def _summarize_group(
    runs: list[ScoredRun], pooled: dict[str, ComparisonRow], within: float, reference: ScoredRun | None
) -> RunGroup:
    runs_by_key = defaultdict(list)
    for run in runs:
        runs_by_key[run.metrics["configuration"]].append(run)
    hits = {key: np.mean([run.hits for run in seeds], axis=0) for key, seeds in runs_by_key.items()}
    reference_key = reference and reference.metrics["configuration"]
    keys = sorted(hits, key=lambda key: (key != reference_key, -hits[key].mean(), runs_by_key[key][0].name))
    configurations = {}
    for key, name in zip(keys, _name_configurations([runs_by_key[key] for key in keys]), strict=True):
        rows = [_summarize_run(run, run.hits) for run in runs_by_key[key]]
        means = {column: _pool_values([row[column] for row in rows]) for column in rows[0]}
        labels = {"configuration": name, "runs": [run.name for run in runs_by_key[key]]}
        configurations[key] = means | _compare_hits(hits[key], hits[keys[0]]) | pooled[key] | labels
    smallest = _find_smallest(list(configurations.values()), within)

    ranked = sorted(runs, key=lambda run: (run is not reference, -run.hits.mean(), run.name))
    rows = []
    for run in ranked:
        key = run.metrics["configuration"]
        configurations[key]["smallest"] = configurations[key] is smallest
        labels = {column: configurations[key][column] for column in ("configuration", "smallest")}
        rows.append(_summarize_run(run, ranked[0].hits) | pooled[key] | labels)
    metrics = runs[0].metrics
    return RunGroup(metrics["scored_on"], metrics["scored_data"], len(runs[0].hits), rows, [*configurations.values()])


def _find_smallest(configurations: list[ComparisonRow], within: float) -> ComparisonRow | None:
    """Return the smallest configuration whose mean validation accuracy is within the tolerance of the best."""
    key = "mean_validation_accuracy"
    validated = [row for row in configurations if row[key] is not None]
    min_accuracy = max((row[key] for row in validated), default=0) - within - 1e-12
    eligible = [row for row in validated if row[key] >= min_accuracy]
    return min(eligible, key=lambda row: (row["model_bytes"], -row[key]), default=None)


def _pool_replicates(replicates: list[Mapping[str, Any]]) -> ComparisonRow:
    """Average runs that differ only in their seeds. The spread includes folds, if the folds are the scored rows."""
    replicates = list({(run.get("seed"), run["scored_data"]): run for run in replicates}.values())  # without copies
    accuracies = [
        accuracy
        for run in replicates
        for accuracy in (run["scored_on"] == "validation" and run.get("fold_accuracies")) or [run["accuracy"]]
    ]
    return {
        "seeds": len(replicates),
        "mean_accuracy": _pool_values([run["accuracy"] for run in replicates]),
        "accuracy_spread": float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None,
        "mean_validation_accuracy": _pool_values([run.get("validation_accuracy") for run in replicates]),
    }


def _pool_values(values: list[Any]) -> Any:
    """Return the mean of numbers, or the distinct texts. None is skipped, and is the result if all values are None."""
    values = [value for value in values if value is not None]
    if not values:
        return None
    return "/".join(dict.fromkeys(values)) if isinstance(values[0], str) else float(np.mean(values))


def _name_configurations(configurations: list[list[ScoredRun]]) -> list[str]:
    """Return the name of each configuration's runs without the seed, and the other settings in which it differs."""
    settings = [_format_settings(runs) for runs in configurations]
    names = []
    for runs, values in zip(configurations, settings, strict=True):
        run_names = (_RUN_ID_IN_NAME.sub("", run.name) if len(runs) > 1 else run.name for run in runs)
        name = format_items(dict.fromkeys(_SEED_IN_NAME.sub("", run_name) or "default" for run_name in run_names), 2)
        same_head = [other for other in settings if other.get("head.name") == values.get("head.name")]
        assignments = []
        for key, value in values.items():
            is_head_setting = key.startswith("head.") and key != "head.name"  # Each head has its own defaults.
            distinct_values = {other[key] for other in (same_head if is_head_setting else settings) if key in other}
            has_distinct_base_names = len(set(map(posixpath.basename, distinct_values))) == len(distinct_values)
            keyword = key.removesuffix(".name").rpartition(".")[2]
            if value and len(distinct_values) > 1 and not re.search(rf"\b{re.escape(keyword)}=", name):
                assignments.append(f"{keyword}={posixpath.basename(value) if has_distinct_base_names else value}")
        names.append(f"{name}: {' '.join(assignments)}" if assignments else name)
    return names


def _format_settings(runs: list[ScoredRun]) -> dict[str, str]:
    """Return each setting as text, which is empty if it is unset. A setting that was selected may differ by seed."""
    texts = defaultdict(set)
    for run in runs:
        for key, value in run.settings.items():
            texts[key].add("" if value is None else ",".join(map(str, value if isinstance(value, list) else [value])))
    return {key: "|".join(sorted(values - {""})) for key, values in texts.items()}


def _compare_hits(hits: np.ndarray, reference_hits: np.ndarray) -> ComparisonRow:
    accuracy = float(hits.mean())
    low, high = compute_wilson_interval(accuracy, len(hits))
    difference, difference_error = compute_paired_difference(hits, reference_hits)
    intervals = {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
    return intervals | {"difference": difference, "difference_error": difference_error}


def _summarize_run(run: ScoredRun, reference_hits: NDArray[np.bool]) -> ComparisonRow:
    metrics = run.metrics
    decoders = metrics.get("decoders", {})
    ranks = {name: (row["validation_accuracy"] or 0, name == metrics["decoder"]) for name, row in decoders.items()}
    best_decoder = max(ranks, key=ranks.__getitem__, default=None)
    score_keys = ("validation_accuracy", "validation_rows", "p_ce", "precision_at_5", "micro_f1", "macro_f1")
    return {
        "run": run.name,
        **{key: metrics.get(key) for key in ("code", "columns", "head", "seed")},
        **_compare_hits(run.hits, reference_hits),
        **{key: metrics.get(key) for key in (*score_keys, "min_distance", "upper_bound")},
        "model_bytes": metrics["model_bytes"] + metrics["backbone_bytes"],
        "train_seconds": metrics.get("seconds", {}).get("train"),
        "predict_microseconds": metrics.get("predict_microseconds"),
        "best_decoder": best_decoder,
        "best_decoder_accuracy": best_decoder and decoders[best_decoder]["accuracy"],
        "best_baseline": max((scores["accuracy"] for scores in metrics.get("baselines", {}).values()), default=None),
        "unseen_rows": metrics.get("unseen_rows"),
    }
