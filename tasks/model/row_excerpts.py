"""Read the text or the cells of some rows from their table, for display. Neither a model nor a run stores them."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tasks.datasets.annotation import open_table
from tasks.datasets.labels import compute_class_key, count_labels
from tasks.datasets.options import ReadOptions
from tasks.datasets.tables import build_table_dataset
from tasks.readers.frames import InMemoryData
from tasks.readers.image_decoding import PATH_TYPES
from tasks.runtime.logs import collect_warnings
from tasks.sources.opening import is_table_path
from tasks.storage.paths import parse_storage_path

MAX_CELLS = 40
MAX_CELL_LENGTH = 160
MAX_EXCERPT_LENGTH = 320


def read_row_excerpts(data: Any, options: ReadOptions, labels: Mapping[str, str | None]) -> dict[str, str]:
    """Return the feature cells of some rows as one short line each, by id.

    Args:
        data: A path or an in-memory input.
        options: How to read `data`. They must have a `training_schema`.
        labels: For each requested id, a label that its row must have, or None.

    Returns:
        An empty dict unless `data` is a table that has all of these rows. After an edit, an id may be another row's.
    """
    names = options.training_schema and options.training_schema.input_names
    data = parse_storage_path(data) if isinstance(data, PATH_TYPES) else InMemoryData.from_object(data)
    is_table = data.is_table if isinstance(data, InMemoryData) else is_table_path(data)
    if not (labels and names and is_table):
        return {}
    requested_ids = pa.array(labels, pa.string())
    excerpts: dict[str, str] = {}
    with collect_warnings():  # Training or evaluation has logged them.
        table = open_table(data, options)
        selection = build_table_dataset(table).selection
        indices = {name: index for name in names[:MAX_CELLS] if (index := table.header.find_column(name)) is not None}
        for batch in table.iter_batches():
            ids = batch.annotations["id"].cast(pa.string())
            rows = pa.array(table.select_rows(batch, selection))
            for row in rows.filter(pc.is_in(ids.take(rows), requested_ids)).to_pylist():
                row_id = ids[row].as_py()
                if _has_label(batch.annotations["label"][row : row + 1], labels[row_id]):
                    cells = {name: batch.columns[index][row].as_py() for name, index in indices.items()}
                    excerpts[row_id] = "" if row_id in excerpts else _format_cells(cells)  # The id may be ambiguous.
            if len(excerpts) == len(labels):
                return excerpts
    return {}


def _has_label(row_labels: pa.Array, expected: str | None) -> bool:
    return expected is None or compute_class_key(expected) in map(compute_class_key, count_labels(row_labels))


def _format_cells(cells: dict[str, Any]) -> str:
    max_length = MAX_CELL_LENGTH if len(cells) > 1 else MAX_EXCERPT_LENGTH
    shown = {name: cell for name, cell in cells.items() if not isinstance(cell, bytes | dict | None)}  # not an image
    texts = {name: _truncate_text(str(cell), max_length) for name, cell in shown.items() if cell != ""}
    parts = [f"{name}: {text}" if len(cells) > 1 else text for name, text in texts.items()]
    return _truncate_text(" · ".join(parts), MAX_EXCERPT_LENGTH)


def _truncate_text(text: str, max_length: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"
