"""Detection of the columns beside images or sentences that would reveal the label, such as a path or a class name."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks.errors import format_items
from tasks.datasets.annotation import AnnotatedTable
from tasks.datasets.cells import is_supported_column
from tasks.datasets.column_types import MIN_UNIQUE_FRACTION, NUMBER_LIKE_PATTERN, PHRASE_PATTERN
from tasks.datasets.date_parsing import DATE_LIKE_PATTERN
from tasks.readers.base import decode_dictionary
from tasks.runtime.logs import logger

_MIN_VALUE_COUNT = 8  # Fewer values may be distinct or ordered by chance.
_SAMPLE_ROWS = 1000
_FILE_NAME_PATTERN = r"\.[A-Za-z]\w{1,3}$"
_FLOAT_PATTERN = r"^-?\d*\.?\d+([eE][-+]?\d+)?$"
_INTEGER_PATTERN = r"^\d{1,18}$"


def find_unusable_columns(table: AnnotatedTable, columns: list[int], has_images: bool) -> list[int]:
    """Return those of `columns` that must not be features, and warn about them. `data.types` exempts a column.

    Without images, the text is the input itself, so phrases and a single column are exempt too.
    """
    columns = [column for column in columns if column not in table.roles.type_overrides]
    reasons = {column: "has an unsupported type" for column in columns if not is_supported_column(table.sample[column])}
    columns = [c for c in columns if c not in reasons and not pa.types.is_nested(table.sample[c].type)]
    if not has_images:
        is_only_column = len(table.roles.others) == 1
        columns = [c for c in columns if not (is_only_column or _is_prose(_format_cells(table.sample[c])))]
    chunks = defaultdict[int, list[pa.Array]](list)
    labels = []
    for batch in table.iter_batches() if columns else ():
        labels.append(batch.annotations["label"])
        for column in columns:
            chunks[column].append(_format_cells(batch.columns[column]))
    for column in columns:
        rows = pa.table({"value": pa.concat_arrays(chunks[column]), "label": pa.concat_arrays(labels)})
        if reason := _find_problem(rows):
            reasons[column] = reason
    for reason in dict.fromkeys(reasons.values()):
        names = [table.header.names[column] for column in reasons if reasons[column] == reason]
        logger.warning(
            f"{table.name}: {format_items(names)} {reason}, and is not used as a feature. To use it, declare its type, "
            f"as in `data.types={names[0]}=category`"
        )
    return list(reasons)


def _format_cells(column: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(decode_dictionary(column).cast(pa.string()))
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _matches_mostly(values: pa.Array, pattern: str) -> bool:
    matches = pc.match_substring_regex(values[:_SAMPLE_ROWS], pattern).drop_null()
    return bool(2 * matches.true_count > len(matches))


def _is_prose(values: pa.Array) -> bool:
    return _matches_mostly(values, PHRASE_PATTERN) and not _matches_mostly(values, _FILE_NAME_PATTERN)


def _find_problem(rows: pa.Table) -> str | None:
    """Return why the strings in `value` are no feature for the labels in `label`, or None."""
    if pc.count_distinct(rows["value"], mode="all").as_py() == 1:
        return "is constant"
    rows = rows.drop_null()
    values, labels = (column.combine_chunks() for column in rows.columns)
    value_count = len(values.unique())
    class_count = len(labels.unique())
    pair_count = len(rows.group_by(["value", "label"]).aggregate([]))
    if 1 < value_count == class_count == pair_count < len(rows):
        return "is another name for the label"
    if value_count < max(_MIN_VALUE_COUNT, MIN_UNIQUE_FRACTION * len(rows)):
        return None
    if value_count == len(rows) and pc.all(pc.match_substring_regex(values, _INTEGER_PATTERN)).as_py():
        order = np.argsort(values.cast(pa.int64()).to_numpy())
        run_count = 1 + np.count_nonzero(np.diff(labels.dictionary_encode().indices.to_numpy()[order]))
        is_serial = (np.diff(order) == 1).all() or 1 < run_count == class_count <= len(rows) / 2
        return "is a serial number" if is_serial else None
    is_quantity = _matches_mostly(values, f"{_FLOAT_PATTERN}|{NUMBER_LIKE_PATTERN}|{DATE_LIKE_PATTERN}")
    return None if is_quantity or _is_prose(values) else "is an id, a file name or a path"
