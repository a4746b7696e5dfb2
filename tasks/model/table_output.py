"""Stream predictions and other result tables to CSV or Parquet."""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from csv import reader as read_csv_lines
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from codebooks import InputError
from tasks.datasets.cells import NUMBER_PATTERN
from tasks.storage.files import write_atomically
from tasks.storage.paths import StoragePath

ERROR_COLUMN = "error"
PREDICTION_HEADER = (
    r"id,label,probability(,label_name)?(,label_\d+,probability_\d+(,label_name_\d+)?)*"
    r"(,labels)?(,label_names)?(,accepted)?(,novelty)?(,error)?"
)
_OUTPUT_COLUMN = r"id|(label|probability)(_\d+)?|labels|accepted|novelty|error"
_NAME_COLUMN = r"label_name(s|_\d+)?"  # only of a model with label names
MAX_BUFFERED_ROWS = 250_000  # A longer output is streamed, before it is known whether some row has an error.


def require_distinct_names(keep_columns: Sequence[str], has_label_names: bool = False) -> None:
    """Raise `InputError` if an output would have two columns of one name. Spark and DuckDB ignore case."""
    for name, count in Counter(map(str.casefold, keep_columns)).items():
        if count > 1:
            raise InputError(f"`keep_columns` names {name!r} more than once")
    for name in keep_columns:
        if re.fullmatch(f"{_OUTPUT_COLUMN}|{_NAME_COLUMN}" if has_label_names else _OUTPUT_COLUMN, name.casefold()):
            raise InputError(
                f"`keep_columns` names {name!r}, which is reserved for an output column. Rename it in the input, or "
                "join the output to the input on `data.id_column`"
            )


def require_table_suffix(path: StoragePath) -> None:
    """Raise `InputError` unless `write_tables` supports the suffix of `path`."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{path}: the output must be a .csv or .parquet file")


def drop_empty_error_column(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield `tables`, without `ERROR_COLUMN` if it is all null and they have at most `MAX_BUFFERED_ROWS` rows."""
    buffered = []
    row_count = 0
    for table in tables:
        buffered.append(table)
        row_count += len(table)
        if row_count > MAX_BUFFERED_ROWS or table[ERROR_COLUMN].null_count < len(table):
            yield from itertools.chain(buffered, tables)
            return
    yield from (table.drop_columns(ERROR_COLUMN) for table in buffered)


def write_tables(tables: Iterator[pa.Table], path: StoragePath, is_csv: bool | None = None) -> int:
    """Write tables of one schema to `path` atomically, unless there are none, and return the row count.

    By default, the suffix of `path` determines `is_csv`.
    """
    if is_csv is None:
        require_table_suffix(path)
        is_csv = path.suffix.lower() == ".csv"
    if is_csv:
        tables = map(_escape_table, tables)
    first_table = next(tables, None)
    if first_table is None:
        return 0
    row_count = 0
    # A dictionary of ids or probabilities takes longer to build than the rest of the file, and is then discarded.
    repetitive = [name for name in first_table.column_names if not re.fullmatch(r"id|probability.*|novelty", name)]
    writer_type = csv.CSVWriter if is_csv else partial(parquet.ParquetWriter, use_dictionary=repetitive)
    with write_atomically(path) as temporary_path, writer_type(str(temporary_path), first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)
            row_count += len(table)
    return row_count


def read_column_names(path: Path) -> list[str]:
    """Return the column names of a file in the format of `write_tables`."""
    if path.suffix.lower() == ".parquet":
        return list(parquet.read_schema(path).names)
    with path.open(encoding="utf-8") as file:
        return next(read_csv_lines([file.readline(1 << 16)]), [])


def is_predictions_file(path: Path, keep_columns: Sequence[str] = ()) -> bool:
    """Return whether the file has the columns of `Model.predict`, and no others than `keep_columns`."""
    names = [name for name in read_column_names(path) if name not in keep_columns]
    return bool(re.fullmatch(PREDICTION_HEADER, ",".join(names)))


def format_csv(table: pa.Table, with_header: bool = True) -> str:
    """Return the CSV text that `write_tables` would write."""
    buffer = io.BytesIO()
    csv.write_csv(_escape_table(table), buffer, csv.WriteOptions(include_header=with_header))
    return buffer.getvalue().decode()


def _escape_table(table: pa.Table) -> pa.Table:
    return pa.table([_escape_column(column) for column in table.columns], table.column_names)


def _escape_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Encode nested cells as JSON, and prefix spreadsheet formulas with an apostrophe. Numbers and signs are kept."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_nested(cells.type):
        texts = [
            None if cell is None else json.dumps(cell, ensure_ascii=False, default=str) for cell in cells.to_pylist()
        ]
        return pa.chunked_array([texts], pa.string())
    if pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type):
        return pa.chunked_array([[None if cell is None else cell.hex() for cell in cells.to_pylist()]], pa.string())
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    escaped = pc.replace_substring_regex(cells, r"(?s)^([=+\-@\t\r].)", r"'\1")
    return pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERN), cells, escaped)
