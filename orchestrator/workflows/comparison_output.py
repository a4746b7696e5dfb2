"""The result of a comparison, which renders as text for a terminal, and as HTML for a notebook or a report."""

import html
import itertools
import re
import shutil
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.console import align_columns, escape_unprintable
from tasks.metrics.analysis import ComparisonRow, RunGroup

MAX_LISTED_CHANGES = 5  # of the classes and of the rows, in each direction
DEFAULT_WIDTH = 100  # of text that does not go to a terminal
MIN_COLUMN_WIDTH = 30  # In text, a table of configurations loses its last columns rather than wrap more narrowly.

type Cells = list[list[str]]  # a header and rows


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.2f}"


def _format_number(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def _format_distance(row: ComparisonRow) -> str:
    return "" if row["min_distance"] is None else f"{row['min_distance']:,.0f} of {row['upper_bound']:,.0f}"


def _format_accuracy(row: ComparisonRow) -> str:
    return f"{100 * row['accuracy']:.2f} ({100 * row['accuracy_low']:.1f} to {100 * row['accuracy_high']:.1f})"


def _format_difference(row: ComparisonRow) -> str:
    return f"{100 * row['difference']:+.2f} ± {100 * row['difference_error']:.2f}"


_DIFFERENCE = "from the first"
_CELL_FORMATTERS: dict[str, Callable[[ComparisonRow], str]] = {  # by descending importance
    "configuration": lambda row: row["configuration"],
    "accuracy, % (95 %)": _format_accuracy,
    _DIFFERENCE: _format_difference,
    "seeds": lambda row: str(row["seeds"]) if row["seeds"] > 1 else "",
    "std": lambda row: _format_percent(row["accuracy_spread"]),
    "all splits": lambda row: _format_percent(row["mean_accuracy"] if row["seeds"] > len(row["runs"]) else None),
    "P@5": lambda row: _format_percent(row["precision_at_5"]),
    "micro F1": lambda row: _format_percent(row["micro_f1"]),
    "MB": lambda row: _format_number(row["model_bytes"] / 1e6, 2),
    "train, s": lambda row: _format_number(row["train_seconds"], 1),
    "validation": lambda row: _format_percent(row["validation_accuracy"]),
    "macro F1": lambda row: _format_percent(row["macro_f1"]),
    "predict, µs": lambda row: _format_number(row["predict_microseconds"]),
    "distance": _format_distance,
    "best decoder": lambda row: f"{row['best_decoder'] or ''} {_format_percent(row['best_decoder_accuracy'])}".strip(),
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `manyheads.compare`. It prints as the command's output, and renders as HTML in a notebook.

    Attributes:
        groups: The runs and their configurations, for each set of scored rows.
        within: The tolerance for the smallest model, in points. It is None if the models were scored on `test`.
        class_changes: With `test`, each class's recall and F1 in the first model and in each other one.
        flipped_rows: With `test`, the rows that either the first model or another one gets right, but not both.
        label_names: The name of each label that has one.
    """

    groups: Sequence[RunGroup]
    within: float | None = None
    class_changes: pa.Table | None = None
    flipped_rows: pa.Table | None = None
    label_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def table(self) -> pa.Table:
        """One row for each run, with all figures."""
        rows = []
        for group in self.groups:
            rows += [{**row, "scored_on": group.scored_on, "scored_data": group.scored_data} for row in group.runs]
        return pa.Table.from_pylist(rows)

    def __repr__(self) -> str:
        width = shutil.get_terminal_size((DEFAULT_WIDTH, 0)).columns
        lines = []
        for block in self._iter_blocks():
            if isinstance(block, str):
                lines.append(textwrap.fill(escape_unprintable(block), width))
            else:
                lines += _wrap_table(block, width)
        return "\n".join(lines).rstrip()

    def _repr_html_(self) -> str:
        elements = []
        for block in filter(None, self._iter_blocks()):
            if isinstance(block, str):
                elements.append(f"<p>{html.escape(block)}</p>")
            else:
                rows = [_render_row(block[0], "th"), *(_render_row(row, "td") for row in block[1:])]
                elements.append(f"<table>{''.join(rows)}</table>")
        return f'<div class="comparison tex2jax_ignore mathjax_ignore">{"\n".join(elements)}</div>'

    def _iter_blocks(self) -> Iterator[str | Cells]:
        """Yield the paragraphs and the tables. An empty string separates sections."""
        for group in self.groups:
            yield f"On {group.row_count:,} {group.scored_on} rows ({group.scored_data[:8]}):"
            yield self._format_configurations(group)
            yield from self._iter_notes(group.configurations)
            yield ""
        if len(self.groups) > 1:
            yield (
                f"These {len(self.groups)} tables were scored on different rows, so they are not ranked together. "
                "To score all models on the same rows, pass test data to compare."
            )
        if self.class_changes is not None and self.flipped_rows is not None:
            yield from self._iter_changes(self.class_changes, self.flipped_rows)

    def _format_configurations(self, group: RunGroup) -> Cells:
        """Return a header and a row for each configuration, without the columns that are empty."""
        columns = []
        for title, format_cell in _CELL_FORMATTERS.items():
            cells = list(map(format_cell, group.configurations))
            if title == _DIFFERENCE:
                title = title if self.within is None else "from the best"
                cells[0] = ""
            if any(cells) and title != group.scored_on:
                columns.append([title, *cells])
        return [list(row) for row in zip(*columns, strict=True)]

    def _iter_notes(self, configurations: list[ComparisonRow]) -> Iterator[str]:
        for row in configurations:
            if row["unseen_rows"]:
                effect = "They count as its errors" if self.within is None else "Its accuracy leaves them out"
                name = _get_short_name(row, configurations)
                yield f"{name} lacks the classes of {row['unseen_rows']:,.0f} rows. {effect}."
        if baseline_accuracy := max(row["best_baseline"] or 0 for row in configurations):
            yield f"Best baseline: {_format_percent(baseline_accuracy)}"
        for row in configurations:
            if row["smallest"] and len(configurations) > 1:
                count = row["validation_rows"]
                name = _get_short_name(row, configurations)
                yield f"Smallest model within {self.within:g} points of the best on validation rows: {name}"
                yield f"That choice is based on {count:,.0f} rows, each worth {100 / count:.2g} points."

    def _iter_changes(self, class_changes: pa.Table, flipped_rows: pa.Table) -> Iterator[str | Cells]:
        """Describe the largest changes from the first model to a run of the best other configuration."""
        [group] = self.groups
        reference = group.runs[0]["run"]
        names = (name for row in (*group.configurations[1:], group.configurations[0]) for name in row["runs"])
        name = next(name for name in names if name != reference)
        is_shown = pc.field("run") == name
        broken, fixed = (flipped_rows.filter(is_shown & (pc.field("change") == kind)) for kind in ("broken", "fixed"))
        difference = _format_difference(next(row for row in group.runs if row["run"] == name))
        yield f"From {reference} to {name}: {difference} points, {len(broken):,} rows broken and {len(fixed):,} fixed."

        records = class_changes.filter(is_shown).to_pylist()
        losses = [record for record in records if record["change"] < 0]
        gains = [record for record in records if record["change"] > 0]
        key = "f1" if group.runs[0]["micro_f1"] is not None else "recall"
        cells = [["class", "rows", f"{key} before, %", "after", "change"]]
        for record in losses[:MAX_LISTED_CHANGES] + gains[-MAX_LISTED_CHANGES:]:
            scores = (_format_percent(record[column]) for column in (f"reference_{key}", key))
            change = f"{100 * record['change']:+.2f}"
            cells.append([self._format_label(record["class"]), f"{record['rows']:,}", *scores, change])
        if losses or gains:
            yield from ("", f"{len(losses):,} classes are worse and {len(gains):,} are better. The largest changes:")
            yield cells

        cells = [["change", "label", "wrong prediction", "row"]]
        for rows, wrong_column in ((broken, "predicted"), (fixed, "reference_predicted")):
            for row in rows[:MAX_LISTED_CHANGES].to_pylist():
                labels = map(self._format_label, (row["label"], row[wrong_column]))
                cells.append([row["change"], *labels, row.get("row") or row["id"]])
        if len(cells) > 1:
            yield from ("", f"The flipped rows with the highest probability in {name}:", cells)

    def _format_label(self, label: str | list[str]) -> str:
        if isinstance(label, list):
            return ", ".join(map(self._format_label, label))
        return f"{label} ({self.label_names[label]})" if label in self.label_names else label


def _get_short_name(row: ComparisonRow, configurations: list[ComparisonRow]) -> str:
    """Return a configuration's name without its settings, unless another has the same one."""
    name = row["configuration"].partition(": ")[0]
    is_unique = sum(other["configuration"].partition(": ")[0] == name for other in configurations) == 1
    return str(name if is_unique else row["configuration"])


def _render_row(cells: Sequence[str], tag: str) -> str:
    elements = (f'<{tag} style="text-align: left; padding-right: 1em">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(elements)}</tr>"


def _wrap_table(cells: Cells, width: int) -> list[str]:
    """Return lines of at most `width` characters, by wrapping the widest columns."""
    cells = [list(map(escape_unprintable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def compute_table_width(max_column_width: int) -> int:
        return sum(min(column_width, max_column_width) + 2 for column_width in widths) - 2

    while cells[0][0] == "configuration" and len(widths) > 3 and compute_table_width(MIN_COLUMN_WIDTH) > width:
        widths.pop()
    max_width = next((value for value in range(width, 1, -1) if compute_table_width(value) <= width), 1)
    lines: list[tuple[str, ...]] = []
    for row in cells:
        wrapped_cells = []
        for cell in row[: len(widths)]:
            # A sweep's names have no spaces, so they wrap after a comma.
            text = re.sub(r",(?=\w+=)", ", ", cell) if len(cell) > max_width else cell
            wrapped_cells.append(textwrap.wrap(text, max_width))
        lines += itertools.zip_longest(*wrapped_cells, fillvalue="")
    return align_columns(lines)
