"""One or more Parquet files."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from codebooks import InputError
from tasks.readers.base import RawBatch, compute_batch_rows, get_index_names, normalize_column
from tasks.readers.parts import Part, PartsReader, unify_types
from tasks.runtime.threads import map_with_prefetch
from tasks.storage.paths import MAX_S3_CONNECTIONS, S3Path, StoragePath, get_local_path

PARQUET_SUFFIXES = (".parquet", ".pq")
FOOTER_REQUEST_BYTES = 1 << 16
MAX_SMALL_FILE_BYTES = 1 << 20
TEXT_BYTES_PER_VALUE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetReader(PartsReader):
    """Parquet files, or ranges of their row groups."""

    categorical_names: Sequence[str]  # Parquet restores the dictionary type only for strings.
    values_per_row: int  # counting every element of a list, and long strings as several
    uses_local_copies: bool  # of objects on S3, which pays off if they are read repeatedly

    def split_part(self, part: Part, max_rows: int) -> list[Part]:
        """Split a file between its row groups, into ranges of at most `max_rows` rows where the groups allow it."""
        if (part.row_count or 0) <= max_rows:
            return [part]
        metadata = _read_footer(part)
        ranges = [part._replace(span=range(0), row_count=0)]
        first_group = first_row = row_count = 0
        for index in range(metadata.num_row_groups):
            group_rows = metadata.row_group(index).num_rows
            if row_count and row_count + group_rows > max_rows:
                ranges.append(part)
                first_group = index
                first_row += row_count
                row_count = 0
            row_count += group_rows
            ranges[-1] = part._replace(span=range(first_group, index + 1), first_row=first_row, row_count=row_count)
        return ranges

    def has_numbers_below(self, names: Collection[str], limit: float) -> bool:
        """Check the statistics in the footers. Small files are not checked: their rows are as cheap to read."""
        if any(part.file.size <= MAX_SMALL_FILE_BYTES or part.constants.keys() & names for part in self.parts):
            return False
        first = _read_footer(self.parts[0])
        indices = [index for index, column in enumerate(first.schema) if column.path in names]
        return all(
            footer.schema.equals(first.schema) and _has_numbers_below(footer, indices, limit)
            for footer in _map_parts(_read_footer, self.parts)
        )

    def _read_parts(self) -> Iterator[Iterable[tuple[list[str], RawBatch]]]:
        return map(self._read_part, self.parts, _map_parts(self._fetch_part, self.parts))

    def _fetch_part(self, part: Part) -> Any:
        """Return an open stream. A small file is read into memory in one call."""
        path = part.file.path
        with _translate_errors(part):
            path = get_local_path(path) if self.uses_local_copies else path
            if part.file.size <= MAX_SMALL_FILE_BYTES:
                return pa.BufferReader(path.read_bytes())
            return path.open("rb") if isinstance(path, S3Path) else pa.OSFile(str(path))

    def _read_part(self, part: Part, source: Any) -> Iterator[tuple[list[str], RawBatch]]:
        from pyarrow import parquet

        is_large = part.file.size > MAX_SMALL_FILE_BYTES  # Buffers and threads would double the cost of a small file.
        options = {"buffer_size": 1 << 16 if is_large else 0, "pre_buffer": False}
        with _translate_errors(part), source, parquet.ParquetFile(source, **options) as file:
            batches = file.iter_batches(compute_batch_rows(self.values_per_row), part.span, use_threads=is_large)
            for batch in (batch for batch in batches if len(batch)):
                names = batch.schema.names
                columns = batch.columns
                for name in set(self.categorical_names).intersection(names):
                    columns[names.index(name)] = columns[names.index(name)].dictionary_encode()
                yield names, RawBatch(list(map(normalize_column, columns)))


def open_parquet(
    path: StoragePath, parts: Sequence[Part], uses_local_copies: bool, reads_all_footers: bool
) -> ParquetReader:
    """Open the files of the table `path`. The first file that has rows defines the columns.

    With `reads_all_footers`, every part gets its `row_count`, and the reader its `common_types`.
    """
    counted_parts = list(parts)
    schemas = []
    first = None
    for index, metadata in enumerate(_map_parts(_read_footer, parts)):
        part = counted_parts[index] = parts[index]._replace(row_count=metadata.num_rows)
        if metadata.num_rows and not (first and metadata.schema.equals(first[1].schema)):
            first = first or (part, metadata)
            with _translate_errors(part):
                schemas.append(metadata.schema.to_arrow_schema())
        if first and not reads_all_footers:
            break
    if not first:
        raise InputError(f"{path} has no rows")
    schema = schemas[0]
    pandas_columns = (schema.pandas_metadata or {}).get("columns", [])
    categorical = {column.get("field_name") for column in pandas_columns if column.get("pandas_type") == "categorical"}
    return ParquetReader(
        name=str(path),
        path=path,
        header=[*schema.names, *(name for name in first[0].constants if name not in schema.names)],
        index_names=get_index_names(schema),
        metadata=schema.metadata or {},
        common_types=unify_types(schemas) if len(schemas) > 1 else {},
        parts=counted_parts,
        categorical_names=[name for name in schema.names if name in categorical],
        values_per_row=_count_values_per_row(first[1]),
        uses_local_copies=uses_local_copies,
    )


def _map_parts(function: Any, parts: Sequence[Part]) -> Iterator[Any]:
    """Apply `function` to each part in order. Requests to S3 overlap."""
    if isinstance(parts[0].file.path, S3Path):
        return map_with_prefetch(function, parts, MAX_S3_CONNECTIONS, MAX_S3_CONNECTIONS)
    return map(function, parts)


def _read_footer(part: Part) -> Any:
    from pyarrow import parquet

    path = part.file.path
    with _translate_errors(part):
        if not isinstance(path, S3Path):
            with pa.OSFile(str(path)) as file:
                return parquet.read_metadata(file)
        tail = path.read_bytes(Range=f"bytes=-{FOOTER_REQUEST_BYTES}")
        footer_bytes = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and footer_bytes > len(tail):
            tail = path.read_bytes(Range=f"bytes=-{footer_bytes}")
        return parquet.read_metadata(pa.BufferReader(tail))


def _has_numbers_below(footer: Any, column_indices: list[int], limit: float) -> bool:
    for row_group in map(footer.row_group, range(footer.num_row_groups)):
        for column in map(row_group.column, column_indices):
            maximum = column.statistics.max if column.is_stats_set and column.statistics.has_min_max else None
            if not (isinstance(maximum, int | float) and maximum < limit):
                return False
    return True


def _count_values_per_row(metadata: Any) -> int:
    row_group = next(group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows)
    value_count = 0
    for column in map(row_group.column, range(row_group.num_columns)):
        text_bytes = column.total_uncompressed_size if column.physical_type == "BYTE_ARRAY" else 0
        value_count += max(column.num_values, text_bytes // TEXT_BYTES_PER_VALUE)
    return int(max(1, value_count // row_group.num_rows))


@contextmanager
def _translate_errors(part: Part) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{part.file.path}: not a readable Parquet file ({error})") from None
