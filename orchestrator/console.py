"""Format log records and tables of results for the terminal."""

import logging
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TextIO, override

from tqdm import tqdm

from orchestrator.config.options import TRAIN_FLAGS, replace_keys_with_flags
from tasks.runtime.logs import logger

_RESULT_FORMATS = {  # The title and the format of each result, in the order of display.
    "accuracy": ("accuracy", "{:.2%}"),
    "coverage": ("coverage", "{:.2%} of the rows accepted"),
    "accepted_precision": ("precision", "{:.2%} of the accepted rows correct"),
    "acceptance_threshold": ("acceptance threshold", "{:.4f}"),
    "precision_at_3": ("precision at 3", "{:.2%}"),
    "precision_at_5": ("precision at 5", "{:.2%}"),
    "micro_f1": ("micro F1", "{:.2%}"),
    "macro_f1": ("macro F1", "{:.2%}"),
    "mean_average_precision": ("mean average precision", "{:.2%}"),
    "top5_accuracy": ("top-5 accuracy", "{:.2%}"),
    "macro_recall": ("macro recall", "{:.2%}"),
    "log_loss": ("log loss", "{:.3f}"),
    "calibration_error": ("calibration error", "{:.3f}"),
    "class_calibration_error": ("classwise calibration error", "{:.3f}"),
    "p_ce": ("pairwise error", "{:.5f}"),
    "mean_column_error": ("mean head error", "{:.2%}"),
    "mean_binary_loss": ("mean binary loss", "{:.4f}"),
    "mean_margin": ("mean margin", "{:.2f}"),
    "training_error_bound": ("training error bound", "{:.3f}"),
    "rows": ("rows scored", "{:,}"),
    "scored_on": ("scored on", "{} rows"),
    "head": ("heads", "{}"),
    "method": ("code", "{}"),
    "classes": ("classes", "{:,}"),
    "columns": ("columns", "{:,}"),
    "min_distance": ("distance", "{:,}"),
    "corrects": ("errors corrected", "{:,}"),
    "upper_bound": ("upper bound", "{:,}"),
    "optimal": ("distance proved optimal", "{}"),
    "solver": ("solver", "{}"),
    "weights": ("stored weights", "{:,}"),
    "model_bytes": ("model bytes", "{:,}"),
    "mlflow_run_id": ("MLflow run", "{}"),
}
_SUMMARY_KEYS = ("precision_at_5", "micro_f1", "macro_f1", "macro_recall", "calibration_error")
_CLASS_SCORE_KEYS = ("precision", "recall", "f1", "coverage", "accepted_precision")


class _TerminalFormatter(logging.Formatter):
    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self._flags = flags

    @override
    def format(self, record: logging.LogRecord) -> str:
        text = format_message(record.getMessage(), self._flags)
        return text if record.levelno == logging.INFO else f"{record.levelname.lower()}: {text}"


class _TerminalHandler(logging.StreamHandler[TextIO]):
    """Writes each record on a line of its own, above any progress bars."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def log_to_stderr(flags: Mapping[str, str] = TRAIN_FLAGS) -> None:
    """Send log records to standard error, with the settings that they name shown as these `flags`."""
    tqdm.set_lock(threading.RLock())  # The default is a semaphore, for which Python starts a tracker process.
    handler = _TerminalHandler(sys.stderr) if sys.stderr.isatty() else logging.StreamHandler(sys.stderr)
    handler.setFormatter(_TerminalFormatter(flags))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def log_table(rows: Mapping[str, str]) -> None:
    """Log titles and values as two aligned columns."""
    for line in align_columns(list(rows.items())):
        logger.info(line)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name from a user's file cannot move the cursor or forge a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_message(message: str, flags: Mapping[str, str] = TRAIN_FLAGS) -> str:
    """Return `message` as one printable line that names flags instead of settings."""
    return escape_unprintable(replace_keys_with_flags(message, flags))


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return the lines of `align_columns` as one string."""
    return "\n".join(align_columns(rows))


def build_result_rows(results: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the title and the formatted value of every result in a run's metrics or a codebook's summary."""
    rows = [_format_result(results, key) for key in _RESULT_FORMATS if results.get(key) is not None]
    rows[1:1] = _build_caveat_rows(results)
    rows += _build_fold_rows(results)
    for name, baseline in results.get("baselines", {}).items():
        rows.append((name.replace("_", " "), _describe_baseline(baseline, results["accuracy"])))
    if durations := results.get("seconds"):
        rows.append(("seconds", ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in durations.items())))
    return rows


def format_results(results: Mapping[str, Any]) -> str:
    """Return the table of all results."""
    return format_table(build_result_rows(results))


def format_run_summary(metrics: Mapping[str, Any], out: str) -> str:
    """Return the main metrics of the run in the directory `out`, and the commands that use it."""
    row_type = "test rows" if metrics["scored_on"] == "test" else "held-out training rows"
    title = "precision at 1" if "precision_at_1" in metrics else "accuracy"
    rows = [(title, f"{metrics['accuracy']:.2%} on {metrics['rows']:,} {row_type}"), *_build_caveat_rows(metrics)]
    rows += [_format_result(metrics, key) for key in _SUMMARY_KEYS if key in metrics]
    rows += _build_fold_rows(metrics)
    if baselines := metrics.get("baselines"):
        name, best = max(baselines.items(), key=lambda item: item[1]["accuracy"])
        rows.append(("best baseline", f"{name.replace('_', ' ')}, {_describe_baseline(best, metrics['accuracy'])}"))
    if skipped := metrics.get("baselines_skipped"):
        rows.append(("skipped at time limit", ", ".join(name.replace("_", " ") for name in skipped)))
    heads = f"{metrics['columns']:,} {metrics['head']} heads for {metrics['classes']:,} classes"
    rows.append(("model", f"{heads}, {metrics['model_bytes'] / 1e6:,.1f} MB"))
    directory = escape_unprintable(shlex.quote(out))
    rows += [("next", f"manyheads predict {directory} NEW-DATA"), ("", f"manyheads report {directory}")]
    return format_table(rows)


def format_class_scores(scores_by_class: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the table of each class's row count and scores, and its name if it has one."""
    first_scores = next(iter(scores_by_class.values()), {})
    keys = [key for key in _CLASS_SCORE_KEYS if key in first_scores]
    has_names = any("name" in scores for scores in scores_by_class.values())
    rows = [["class", "rows", *(key.replace("_", " ") for key in keys), "name" if has_names else ""]]
    for label, scores in scores_by_class.items():
        cells = ["" if scores[key] is None else f"{scores[key]:.1%}" for key in keys]
        name = escape_unprintable(scores.get("name") or "")
        rows.append([escape_unprintable(label), f"{scores['rows']:,}", *cells, name])
    return format_table(rows)


def format_tradeoff(results: Mapping[str, Any]) -> str:
    """Return the table of the `points` of a trade-off, followed by whether each of the paper's properties holds."""
    rows = [["classes", "code", "columns", "P_ce", "standard error", "n", "p_ce"]]
    for point in results["points"]:
        rows.append([f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in point.values()])
    outcomes = {True: "holds", False: "does not hold", None: "needs more class counts"}
    properties = [(name.replace("_", " "), outcomes[holds]) for name, holds in results.items() if name != "points"]
    return f"{format_table(rows)}\n\n{format_table(properties)}"


def format_checks(checks_by_node: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    """Return one table of the doctor's checks per node, followed by the number of failures."""
    lines = []
    for node, checks in checks_by_node.items():
        rows = [("", "ok" if row["ok"] else "FAILED", row["check"], format_message(row["text"])) for row in checks]
        lines += [escape_unprintable(node), *align_columns(rows), ""]
    failure_count = sum(not row["ok"] for checks in checks_by_node.values() for row in checks)
    return "\n".join([*lines, f"checks that failed: {failure_count}" if failure_count else "all checks passed"])


def format_cache_usage(usage: Mapping[str, Any]) -> str:
    """Return the output of `manyheads cache --json` as a table."""
    titles = {"removed": "removed", "in_use": "in use, not removed"}
    pruning = {title: usage[key] for key, title in titles.items() if key in usage and usage[key]["items"]}
    rows = [["", "items", "size", "last used"]]
    for title, summary in {**usage["kinds"], "total": usage, **pruning}.items():
        rows.append([title, f"{summary['items']:,}", _format_size(summary["bytes"]), summary["last_used"] or ""])
    if usage["other_bytes"]:
        rows.append(["other files, never pruned", "", _format_size(usage["other_bytes"]), ""])
    return f"{escape_unprintable(usage['cache'])}\n{format_table(rows)}"


def _format_size(byte_count: int) -> str:
    exponent = min((len(str(byte_count)) - 1) // 3, 4)
    return f"{byte_count / 1000**exponent:.1f} {'KMGT'[exponent - 1]}B" if exponent else f"{byte_count} B"


def _format_result(results: Mapping[str, Any], key: str) -> tuple[str, str]:
    title, template = _RESULT_FORMATS[key]
    return title, template.format(results[key])


def _build_fold_rows(results: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "fold_mean" not in results:
        return []
    title = f"over {len(results['fold_accuracies'])} folds"
    return [(title, f"{results['fold_mean']:.2%} ± {100 * results['fold_spread']:.2f}, on the training rows")]


def _build_caveat_rows(results: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the counts of rows that the accuracy excludes, or that inflate it."""
    rows = []
    unseen_classes = results.get("unseen_classes") or {}
    excluded_count = sum(unseen_classes.values())
    if excluded_count and "precision_at_1" not in results:
        excluded = f"{excluded_count:,} ({excluded_count / (excluded_count + results['rows']):.0%})"
        rows.append(("rows excluded", f"{excluded}, in {len(unseen_classes):,} classes absent from training"))
    if skipped_count := results.get("skipped"):
        rows.append(("files skipped", f"{skipped_count:,}"))
    if duplicate_count := results.get("rows_in_training") or results.get("images_in_training"):
        rows.append(("also in training", f"{duplicate_count:,} of the {results['rows']:,} rows scored"))
    return rows


def _describe_baseline(baseline: Mapping[str, Any], accuracy: float) -> str:
    """Return a baseline's accuracy and its difference from the output code's, with the 95 % interval if stored."""
    lead = accuracy - baseline["accuracy"]
    relation = "beats the output code" if lead < 0 else "the output code leads"
    interval = f" ± {100 * baseline['lead_error']:.2f}" if "lead_error" in baseline else ""
    return f"{baseline['accuracy']:.2%}, which {relation} by {100 * abs(lead):.2f}{interval} points"
