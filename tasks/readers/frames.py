"""In-memory input: pandas, Polars and Arrow tables, lists of strings, and rows of mixed cells."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats
from codebooks.errors import format_items
from tasks.readers.base import (
    RawBatch,
    TableReader,
    compute_batch_rows,
    decode_dictionary,
    get_column_width,
    get_index_names,
    normalize_column,
)

FRAME_NAME = "the table"
UNNAMED_INDEX = "__index_level_0__"


class InMemoryData:
    """The features, labels and row weights that a Python caller passed, unconverted."""

    def __init__(self, features: Any, labels: Any = None, weights: Floats | None = None) -> None:
        self.features = collect_lazy_frame(features)
        self.labels = labels
        self.weights = weights

    @classmethod
    def from_object(cls, data: Any) -> "InMemoryData":
        """Wrap features alone, or a (features, labels) pair."""
        if isinstance(data, InMemoryData):
            return data
        is_pair = isinstance(data, tuple) and len(data) == 2 and (_is_lazy_frame(data[0]) or _contains_rows(data[0]))
        return cls(*data) if is_pair else cls(data)

    def __str__(self) -> str:
        return "the array"

    @property
    def is_text(self) -> bool:
        """Whether the features are a flat sequence of strings, one per row."""
        is_flat = isinstance(self.features, list | tuple) or getattr(self.features, "ndim", 0) == 1
        return is_flat and not hasattr(self.features, "iloc") and isinstance(next(iter(self.features), None), str)

    @property
    def is_table(self) -> bool:
        """Whether the features have named columns or non-numeric cells."""
        features = self.features
        if hasattr(features, "__arrow_c_stream__") or hasattr(features, "iloc") or self.is_text:
            return True
        if isinstance(features, list | tuple):
            rows = [row for row in features[:64] if isinstance(row, list | tuple)]
            if len(set(map(len, rows))) > 1:
                raise InputError("the array's rows differ in length")
            return any(isinstance(cell, str | None) for row in rows for cell in row)
        return isinstance(features, np.ndarray) and features.dtype.kind in "OU" and features.ndim == 2


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameReader(TableReader):
    """An in-memory table, converted to Arrow columns."""

    columns: list[pa.Array]

    @property
    def row_count(self) -> int:
        """The length of each column."""
        return len(self.columns[0]) if self.columns else 0

    @cached_property
    def batch_rows(self) -> int:
        """The row count of each batch but the last."""
        return compute_batch_rows(sum(map(get_column_width, self.columns)))

    def iter_batches(self) -> Iterator[RawBatch]:
        """Yield zero-copy slices of the columns."""
        for start in range(0, self.row_count, self.batch_rows):
            yield RawBatch([column[start : start + self.batch_rows] for column in self.columns])

    def compute_digest(self) -> str:
        """Return a hash of the column names, types and values."""
        digest = hashlib.sha256()
        for batch in self.iter_batches():
            record_batch = pa.record_batch(list(map(decode_dictionary, batch.columns)), names=self.header)
            digest.update(record_batch.schema.serialize())
            digest.update(record_batch.serialize())
        return digest.hexdigest()


def open_frame(data: InMemoryData, expected_names: Sequence[str] = ()) -> FrameReader:
    """Convert `data.features` to Arrow columns. Columns without names take `expected_names`, in order."""
    features = data.features
    index_names: list[str] = []
    is_free_text = False
    if hasattr(features, "iloc"):
        header, columns, index_names = _convert_pandas(features, expected_names)
    elif hasattr(features, "__arrow_c_stream__"):
        table = pa.table(features if hasattr(features, "schema") else {"0": pa.chunked_array(features)})
        header = table.column_names
        columns = [convert_to_arrow(column) for column in table.columns]
        index_names = get_index_names(table.schema)
    elif data.is_text:
        if len(expected_names) > 1:
            raise InputError(
                f"a list of strings is one column, but the training data has {format_items(expected_names)}: "
                "pass a data frame"
            )
        header = list(expected_names) or ["text"]
        columns = [convert_to_arrow(list(features))]
        is_free_text = True
    else:
        rows = np.asarray(features, object)
        if rows.ndim != 2 or (expected_names and rows.shape[1] != len(expected_names)):
            width = f"{len(expected_names):,}" if expected_names else "features"
            raise InputError(f"the array must have shape (rows, {width}), not {rows.shape}; or pass a data frame")
        header = list(expected_names) or [str(index) for index in range(rows.shape[1])]
        columns = [convert_to_arrow(cells) for cells in rows.T]
    path = Path(FRAME_NAME)  # Its parent is the working directory, where relative file references start.
    return FrameReader(
        name=FRAME_NAME, path=path, header=header, columns=columns, index_names=index_names, is_free_text=is_free_text
    )


def convert_to_arrow(cells: Any) -> pa.Array:
    """Convert a sequence to an Arrow array. Mixed types become the strings that a CSV file would contain."""
    if isinstance(cells, pa.ChunkedArray):
        chunks = [normalize_column(chunk) for chunk in cells.chunks]
        return (pa.chunked_array(chunks) if chunks else cells).combine_chunks()
    try:
        return normalize_column(_infer_arrow_array(cells))
    except UnicodeEncodeError:
        return _infer_arrow_array([_replace_surrogates(cell) for cell in cells])


def collect_lazy_frame(data: Any) -> Any:
    """Return the data frame of a Polars `LazyFrame`, and any other object unchanged."""
    return data.collect() if _is_lazy_frame(data) else data


def _is_lazy_frame(data: Any) -> bool:
    return hasattr(type(data), "collect") and hasattr(type(data), "collect_schema")


def _replace_surrogates(cell: Any) -> Any:
    """Replace unpaired surrogates, which JSON allows and UTF-8 does not, with U+FFFD."""
    if isinstance(cell, list):
        return [_replace_surrogates(item) for item in cell]
    return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(cell, str) else cell


def _infer_arrow_array(cells: Any) -> pa.Array:
    with suppress(pa.ArrowException, TypeError, OverflowError):
        column = pa.array(cells, from_pandas=True)
        if not isinstance(getattr(column.type, "value_type", column.type), pa.BaseExtensionType):
            return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    import pandas as pd

    return pa.array([None if pd.isna(cell) is True else str(cell) for cell in cells], pa.string())


def _contains_rows(data: Any) -> bool:
    """Return whether `data` is a collection of rows, rather than a single row of numbers."""
    if hasattr(data, "__arrow_c_stream__") or sparse.issparse(data) or getattr(data, "ndim", 0) > 1:
        return True
    return isinstance(data, list | tuple | np.ndarray) and len(data) > 0 and not isinstance(data[0], Number)


def _convert_pandas(frame: Any, expected_names: Sequence[str]) -> tuple[list[str], list[pa.Array], list[str]]:
    """Return the header, the columns, and the names of the index columns."""
    if frame.ndim == 1:  # A Series is a row if its index contains the expected names, and otherwise a column.
        is_row = bool(expected_names) and set(expected_names) <= set(map(str, frame.index))
        frame = frame.to_frame(0).T if is_row else frame.to_frame()
    header = [str(name) for name in frame.columns]
    columns = [convert_to_arrow(cells) for _, cells in frame.items()]
    if type(frame.index).__name__ == "RangeIndex" and frame.index.name is None:
        return header, columns, []
    index = frame.index.get_level_values(0)
    index_name = UNNAMED_INDEX if index.name is None or str(index.name) in header else str(index.name)
    return [*header, index_name], [*columns, convert_to_arrow(index)], [index_name]
