"""Splits a table into partitions that workers read independently. Their bounds depend only on the data."""

from collections.abc import Sequence

from tasks.datasets.annotation import AnnotatedTable, TablePartition, annotate_table
from tasks.datasets.options import ReadOptions
from tasks.datasets.table_files import list_parts, open_parts, split_large_text_part
from tasks.readers.frames import FrameReader
from tasks.readers.parquet import PARQUET_SUFFIXES, ParquetReader
from tasks.readers.parts import Part
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath

MAX_PARTITION_ROWS = 1 << 18
MAX_ENCODED_ROWS = 1 << 13  # of text that a backbone encodes
# These convert other costs to rows.
VALUES_PER_ROW = 8
TEXT_BYTES_PER_ROW = 64
COMPRESSION_RATIO = 4
ROWS_PER_FILE = 256


def partition_table(
    path: StoragePath, options: ReadOptions, max_rows: int = MAX_PARTITION_ROWS, table: AnnotatedTable | None = None
) -> list[TablePartition]:
    """Return consecutive partitions of a table file, a directory or a glob, for `open_table`.

    Only footers and the first rows are parsed. A table that has splits stays whole, unless it is read for prediction.

    Args:
        path: The table.
        options: How to read it. They must have a `training_schema`.
        max_rows: The approximate size of a partition. Rows that are wide count as several.
        table: The table, if it is already open. Its columns then keep their roles.
    """
    path = path.absolute()  # A worker has another working directory.
    if options.training_schema and options.training_schema.reads_text:
        max_rows = min(max_rows, MAX_ENCODED_ROWS)
    parts = list_parts(path, options)
    whole = [TablePartition(path, _fingerprint_parts(parts))]
    if parts[0].file.path.name.lower().endswith(PARQUET_SUFFIXES):
        reader = open_parts(path, parts, options, counts_rows=True)
        assert isinstance(reader, ParquetReader)
        row_cost = max(1, reader.values_per_row / VALUES_PER_ROW)
        parts = [piece for part in reader.parts for piece in reader.split_part(part, int(max_rows / row_cost))]
        groups = _group_parts(parts, [row_cost * (part.row_count or 0) for part in parts], max_rows)
    else:
        range_bytes = max_rows * TEXT_BYTES_PER_ROW
        parts = [piece for part in parts for piece in split_large_text_part(part, options, range_bytes)]
        groups = _group_parts(parts, list(map(_estimate_text_rows, parts)), max_rows)
        if len(groups) == 1:
            return whole
        reader = open_parts(path, parts, options)
    if len(groups) == 1:
        return whole
    table = table or annotate_table(reader, options)
    has_merged_rows = isinstance(table.reader, FrameReader)
    has_other_header = table.reader.header != reader.header
    if has_merged_rows or has_other_header or (options.needs_labels and table.roles.split_candidate is not None):
        return whole
    table = table.detach_sample()
    partitions = []
    first_row = 0
    for group in groups:
        # A file's inode number may differ between the nodes that mount it.
        shared_parts = [part._replace(file=part.file._replace(inode=None)) for part in group]
        counts = [part.row_count for part in group if part.row_count is not None]
        row_count = sum(counts) if len(counts) == len(group) else None
        # Default ids of named text parts do not depend on the rows before them.
        first_row = first_row if isinstance(reader, ParquetReader) or not group[0].name else 0
        fingerprint = compute_fingerprint(_fingerprint_parts(group), first_row, table.describe_layout())
        partition_reader = reader.select_parts(shared_parts, first_row)
        partitions.append(TablePartition(path, fingerprint, row_count, table, partition_reader))
        first_row += row_count or 0
    return partitions


def _estimate_text_rows(part: Part) -> float:
    if part.span:
        return len(part.span) / TEXT_BYTES_PER_ROW
    is_compressed = part.file.path.name.lower().endswith((".gz", ".bz2", ".zst", ".zip"))
    return part.file.size * (COMPRESSION_RATIO if is_compressed else 1) / TEXT_BYTES_PER_ROW


def _group_parts(parts: Sequence[Part], costs: Sequence[float], max_cost: float) -> list[list[Part]]:
    groups: list[list[Part]] = [[]]
    total_cost = 0.0
    for part, cost in zip(parts, costs, strict=True):
        if total_cost and part.row_count != 0 and total_cost + cost > max_cost:
            groups.append([])
            total_cost = 0
        groups[-1].append(part)
        total_cost += 0 if part.row_count == 0 else cost + ROWS_PER_FILE
    return groups


def _fingerprint_parts(parts: Sequence[Part]) -> str:
    return compute_fingerprint(*((p.name, p.file.size, p.file.version, str(p.span), p.constants) for p in parts))
