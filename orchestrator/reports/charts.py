"""The charts of a report. Each `plot_*` function draws one on the `axes` that it receives."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from codebooks.file_formats import NEGATIVE_COLOR, POSITIVE_COLOR
from tasks.metrics.analysis import ComparisonRow
from tasks.metrics.error_analysis import ErrorAnalysis

_MAX_ACTORS = 64
_MAX_LEGEND_SERIES = 10
_MAX_BARS = 256
_REFERENCE_LINE: dict[str, Any] = {"color": "#555555", "linewidth": 1}
_BASELINE_STYLES = ("--", "-.", ":", (0, (1, 4)), (0, (8, 3)))


def encode_figure(figure: Figure) -> str:
    """Return `figure` as a PNG data URI."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_charts(*plots: Callable[[Axes], None], height: float = 3.8) -> str:
    """Draw `plots` side by side, `height` inches high, and return a PNG data URI."""
    figure = Figure(figsize=(11, height), layout="constrained")
    for plot, axes in zip(plots, figure.subplots(1, len(plots), squeeze=False)[0], strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        plot(axes)
    return encode_figure(figure)


def plot_accuracy(x_key: str, rows: Sequence[ComparisonRow], baselines: Mapping[str, float], axes: Axes) -> None:
    """Plot accuracy against `x_key`, which is `columns` or `model_bytes`, with one series per code and head."""
    scale, x_label, x_name = (1e-6, "model size, MB", "size") if x_key == "model_bytes" else (1, "columns", "length")
    points_by_series = defaultdict(list)
    for row in rows:
        point = (row[x_key] * scale, row["accuracy"], row["accuracy"] - row["accuracy_low"])
        points_by_series[f"{row['code']}, {row['head']}"].append(point)
    for index, (name, points) in enumerate(points_by_series.items()):
        label = name if index < _MAX_LEGEND_SERIES else None
        x, y, y_error = np.transpose(sorted(points))
        axes.errorbar(x, y, y_error, fmt="o-", markersize=4, elinewidth=0.6, label=label)
    for (name, accuracy), style in zip(baselines.items(), _BASELINE_STYLES, strict=False):
        axes.axhline(accuracy, linestyle=style, label=name.replace("_", " "), **_REFERENCE_LINE)
    axes.set(title=f"Accuracy against {x_name}", xlabel=x_label)
    if max(row[x_key] for row in rows) >= 4 * min(row[x_key] for row in rows):  # A shorter range may have no tick.
        axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter="{x:,.7g}", minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(fontsize=8, frameon=False)


def plot_column_errors(errors: Sequence[float], axes: Axes) -> None:
    """Plot each head's error rate, averaged over adjacent columns if there are many."""
    edges = np.unique(np.linspace(0, len(errors), _MAX_BARS + 1).astype(int))
    axes.stairs(np.add.reduceat(errors, edges[:-1]) / np.diff(edges), edges + 0.5, fill=True, color=NEGATIVE_COLOR)
    suffix = ", averaged over adjacent columns" if len(errors) > _MAX_BARS else ""
    axes.set(title=f"Error rate per head{suffix}", xlabel="column")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def plot_error_correlation(matrix: Sequence[Sequence[float]], column_count: int, axes: Axes) -> None:
    """Plot the correlation `matrix` of the errors of the first heads, out of `column_count`."""
    extent = (0.5, len(matrix) + 0.5, len(matrix) + 0.5, 0.5)
    axes.figure.colorbar(axes.imshow(matrix, "RdBu_r", vmin=-1, vmax=1, interpolation="nearest", extent=extent))
    suffix = f", first {len(matrix)} columns" if len(matrix) < column_count else ""
    axes.set(title=f"Correlation of head errors{suffix}", xlabel="column", ylabel="column")


def plot_corrections(analysis: ErrorAnalysis, correctable_count: int, axes: Axes) -> None:
    """Plot a histogram of head errors per row, with a line at the number that the code always corrects."""
    max_count = int(analysis.wrong_heads.max())
    bin_width = math.ceil((max_count + 1) / 60)
    bins = np.arange(-0.5, max_count + bin_width + 0.5, bin_width).tolist()
    counts = [analysis.wrong_heads[analysis.hits], analysis.wrong_heads[~analysis.hits]]
    labels = ["classified correctly", "misclassified"]
    axes.hist(counts, bins, stacked=True, log=True, color=[NEGATIVE_COLOR, POSITIVE_COLOR], label=labels)
    label = f"guaranteed correction: {correctable_count}"
    axes.axvline(correctable_count + 0.5, linestyle="--", label=label, **_REFERENCE_LINE)
    axes.set(title="Head errors per row", xlabel="head errors", ylabel="rows", ylim=(0.5, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize=8, frameon=False)


def plot_coverage(analysis: ErrorAnalysis, axes: Axes) -> None:
    """Plot the precision of the most confident rows against their fraction of all rows."""
    axes.plot(*analysis.compute_precision_by_coverage(), color=NEGATIVE_COLOR)
    axes.set(title="Precision against coverage", xlabel="fraction of rows, most confident first", ylabel="precision")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def plot_calibration(analysis: ErrorAnalysis, axes: Axes) -> None:
    """Plot a reliability diagram."""
    confidence, accuracy, row_counts = analysis.compute_reliability()
    axes.plot([0, 1], [0, 1], linestyle="--", **_REFERENCE_LINE)
    axes.plot(confidence, accuracy, color=NEGATIVE_COLOR, linewidth=1)
    axes.scatter(confidence, accuracy, 8 + 300 * row_counts / row_counts.sum(), NEGATIVE_COLOR)
    axes.set(title="Calibration (area shows the row count)", xlabel="top probability", ylabel="accuracy")


def plot_timeline(blocks: Sequence[Mapping[str, Any]], axes: Axes) -> None:
    """Plot when each actor trained each of the `blocks` in details.json."""
    start_time = min(block["began"] for block in blocks)
    spans_by_actor = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block["began"]):
        spans_by_actor[block["actor"]].append((block["began"] - start_time, block["ended"] - block["began"]))
    actors = list(spans_by_actor)[:_MAX_ACTORS]
    for index, actor in enumerate(actors):
        axes.broken_barh(spans_by_actor[actor], (index + 0.6, 0.8), facecolors=(NEGATIVE_COLOR, "#4a6f9f"))
    suffix = f", first {len(actors)} of {len(spans_by_actor):,} actors" if len(actors) < len(spans_by_actor) else ""
    axes.set(title=f"Training of blocks{suffix}", xlabel="seconds", ylabel="actor", ylim=(len(actors) + 0.6, 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
