"""Tables in long format, which repeat a row once for each of its tags."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from codebooks import InputError
from codebooks.arrays import Indices
from tasks.datasets.labels import parse_labels, split_tags
from tasks.readers.base import RawBatch, TableReader, decode_dictionary, is_scalar_column
from tasks.readers.frames import FrameReader, convert_to_arrow


def count_distinct_labels(columns: list[pa.Array], key_columns: Sequence[int], label_column: int) -> Indices:
    """Return the number of distinct labels in each group of rows that are equal in `key_columns`."""
    groups = _group_rows(columns, key_columns, label=parse_labels(columns[label_column]))
    return np.asarray(groups.aggregate([("label", "count_distinct")])["label_count_distinct"])


def has_repeated_values(batches: Iterable[RawBatch], column: int) -> bool:
    """Return whether two rows have the same value in `column`."""
    chunks = [decode_dictionary(batch.columns[column]) for batch in batches]
    has_one_type = all(chunk.type == chunks[0].type for chunk in chunks)
    values = pa.chunked_array(chunks if has_one_type else [chunk.cast(pa.string()) for chunk in chunks])
    return not values.null_count and len(values.unique()) < len(values)


def read_columns(reader: TableReader) -> list[pa.Array]:
    """Read a whole table into memory."""
    names = list(map(str, range(len(reader.header))))
    tables = [pa.table(batch.columns, names) for batch in reader.iter_batches()]
    try:
        return list(map(convert_to_arrow, pa.concat_tables(tables, promote_options="permissive").columns))
    except pa.ArrowException as error:
        raise InputError(f"{reader.name}: rows cannot be merged, as the types of its parts differ ({error})") from None


def merge_repeated_rows(
    reader: TableReader,
    columns: list[pa.Array],
    key_columns: Sequence[int],
    label_column: int,
    parse_tags: Callable[[pa.Array], pa.Array],
) -> FrameReader:
    """Return the `columns` of `reader` with one row for each distinct value of `key_columns`. Its label is a list."""
    tag_rows, tags = split_tags(parse_tags(columns[label_column]))
    row_count = len(columns[0])
    # Every row is listed once without a tag, so that a row that has none is not lost.
    rows = np.append(np.arange(row_count), tag_rows)
    tags = pa.concat_arrays([pa.nulls(row_count, tags.type), tags])
    keys = [columns[index].take(rows) for index in key_columns if is_scalar_column(columns[index])]
    groups = _group_rows(keys, range(len(keys)), row=pa.array(rows), label=tags)
    merged = groups.aggregate([("row", "min"), ("label", "list")]).sort_by("row_min")
    columns = [column.take(merged["row_min"].combine_chunks()) for column in columns]
    columns[label_column] = merged["label_list"].combine_chunks()
    return FrameReader(
        name=reader.name,
        path=reader.path,
        header=reader.header,
        index_names=reader.index_names,
        columns=columns,
    )


def _group_rows(columns: list[pa.Array], key_columns: Sequence[int], **values: pa.Array) -> pa.TableGroupBy:
    keys = {str(index): decode_dictionary(columns[index]) for index in key_columns if is_scalar_column(columns[index])}
    return pa.table(keys | values).group_by(list(keys), use_threads=False)
