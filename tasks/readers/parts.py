"""Tables that consist of several files: directories as Spark, Dask and Arrow write them, and globs."""

import bisect
import fnmatch
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self
from urllib.parse import unquote

import pyarrow as pa

from codebooks import InputError
from codebooks.errors import format_items
from tasks.readers.base import FileSnapshot, RawBatch, TableReader, compute_batch_rows, get_column_width
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The directories of these formats also hold Parquet files with deleted rows, and only their logs identify them.
TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Apache Hudi"}
WILDCARD = re.compile(r"[*?[]")
MIN_MERGED_ROWS = 1 << 13  # Smaller parts share a batch, because parsing has an overhead for each batch.


class Part(NamedTuple):
    """A file of a table, or consecutive rows of that file."""

    name: str  # relative to the table's root, and "" if the table is a single file
    file: FileSnapshot
    constants: Mapping[str, str | None]  # the columns that its path defines, such as year=2020/
    span: range | None = None  # the row groups or the bytes to read, or None for the whole file
    first_row: int = 0  # in the file
    first_line: int = 0  # in a text file
    row_count: int | None = None  # if it is known without parsing


@dataclass(frozen=True, kw_only=True, eq=False)
class PartsReader(TableReader):
    """The rows of several parts. Their columns are matched by name."""

    parts: Sequence[Part]
    _part_starts: list[int] = field(default_factory=list, init=False)  # the first row of each part that was reached

    def select_parts(self, parts: Sequence[Part], first_row: int) -> Self:
        """Return a reader of `parts`, whose first row has the index `first_row` in the whole table."""
        return replace(self, parts=parts, first_row=first_row)

    def iter_batches(self) -> Iterator[RawBatch]:
        """Yield the rows of each part in turn. Consecutive small parts of equal types are merged."""
        pending: list[RawBatch] = []
        pending_types: list[pa.DataType] = []
        pending_rows = min_rows = 0
        for batch in self._iter_part_batches():
            types = [column.type for column in batch.columns]
            if pending and (types != pending_types or batch.row_count >= min_rows):
                yield _merge_batches(pending)
                pending = []
            if not pending:
                pending_types = types
                pending_rows = 0
                min_rows = min(MIN_MERGED_ROWS, compute_batch_rows(sum(map(get_column_width, batch.columns))) // 2)
            pending.append(batch)
            pending_rows += batch.row_count
            if pending_rows >= min_rows:
                yield _merge_batches(pending)
                pending = []
        if pending:
            yield _merge_batches(pending)

    def compute_digest(self) -> str:
        """Return a hash of the files' contents and relative paths."""
        digests = {part.name: part.file.compute_digest() for part in self.parts}
        digest = digests.get("") or compute_fingerprint(digests)
        spans = [(part.name, part.span.start, part.span.stop) for part in self.parts if part.span]
        return compute_fingerprint(digest, spans) if spans else digest

    def describe_row(self, row: int) -> str:
        """Return the file of a row that has been read, and the row's number in that file."""
        index = bisect.bisect_right(self._part_starts, row) - 1
        part = self.parts[index]
        return f"{part.file.path}: data row {part.first_row + row - self._part_starts[index] + 1}"

    @abstractmethod
    def _read_parts(self) -> Iterator[Iterable[tuple[list[str], RawBatch]]]:
        """Yield, for each of `parts`, its batches with their column names."""

    def _iter_part_batches(self) -> Iterator[RawBatch]:
        row = self.first_row
        for index, (part, batches) in enumerate(zip(self.parts, self._read_parts(), strict=True)):
            if index == len(self._part_starts):
                self._part_starts.append(row)
            for names, batch in batches:
                yield batch._replace(columns=self._align_columns(part, names, batch))
                row += batch.row_count
            part.file.require_unchanged()

    def _align_columns(self, part: Part, names: list[str], batch: RawBatch) -> list[pa.Array]:
        """Return the batch's columns and the part's constants, in the order of the header."""
        constants = {name: value for name, value in part.constants.items() if name not in names}
        names = [*names, *constants]
        columns = [*batch.columns, *(pa.repeat(pa.scalar(v, pa.string()), batch.row_count) for v in constants.values())]
        if names == self.header:
            return columns
        if differing := set(self.header) ^ set(names):
            differing_names = format_items(sorted(differing))
            raise InputError(f"{part.file.path} and the first file differ in the columns {differing_names}")
        columns_by_name = dict(zip(names, columns, strict=True))
        if len(columns_by_name) < len(names):
            raise InputError(f"{part.file.path} has several columns of the same name")
        return [columns_by_name[name] for name in self.header]


def unify_types(schemas: Iterable[pa.Schema]) -> dict[str, pa.DataType]:
    """Return the type of each column that can represent its values in all `schemas`, else its first type."""
    types: dict[str, pa.DataType] = {}
    previous = None
    for schema in schemas:
        for column in () if previous is not None and schema.equals(previous) else schema:
            known = pa.schema({column.name: types.setdefault(column.name, column.type)})
            with suppress(pa.ArrowException):
                unified = pa.unify_schemas([known, pa.schema([column])], promote_options="permissive")
                types[column.name] = unified.field(0).type
        previous = schema
    return types


def is_glob(path: StoragePath) -> bool:
    """Return whether `path` contains a wildcard and is not the name of a file or directory."""
    return bool(WILDCARD.search(str(path).partition("?")[0] if "://" in str(path) else str(path))) and not path.exists()


def expand_glob(pattern: StoragePath) -> tuple[StoragePath, dict[str, StoragePath]]:
    """Return the directory before the first wildcard, and the files at or below the matches, by relative path."""
    root = pattern
    components: list[str] = []
    while not components or (is_glob(root) and root.parent != root):
        components.insert(0, root.name)
        root = root.parent
    files = dict(iter_dataset_files(root, components)) if root.is_dir() else {}
    if not files:
        raise InputError(f"{pattern}: no such file or directory, and no file matches it as a glob")
    return root, files


def iter_dataset_files(
    directory: StoragePath, patterns: Sequence[str] = (), prefix: str = ""
) -> Iterator[tuple[str, StoragePath]]:
    """Yield (relative path, path) of the files below `directory` whose leading components match `patterns`."""
    for entry in list_dataset_entries(directory):
        remainders = _match_component(entry.name, patterns)
        if remainders and entry.is_dir():
            for remainder in remainders:
                yield from iter_dataset_files(entry, remainder, f"{prefix}{entry.name}/")
        elif not all(remainders):
            yield prefix + entry.name, entry


def list_dataset_entries(directory: StoragePath) -> list[StoragePath]:
    """List a directory in natural order (part 2 before part 10), without marker files such as _SUCCESS."""
    entries: list[StoragePath] = list(directory.iterdir())
    if any(entry.name in (*TRANSACTION_LOGS, "metadata") for entry in entries):
        reject_transactional_table(directory)
    entries = [entry for entry in entries if not entry.name.startswith((".", "_"))]
    return sorted(entries, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name))


def reject_transactional_table(directory: StoragePath) -> None:
    """Raise `InputError` if `directory` is a Delta Lake, Hudi or Iceberg table."""
    table_format = next((name for log, name in TRANSACTION_LOGS.items() if (directory / log).is_dir()), None)
    metadata = directory / "metadata"
    if metadata.is_dir() and any(entry.name.endswith(".metadata.json") for entry in metadata.iterdir()):
        table_format = "Apache Iceberg"
    if table_format:
        raise InputError(
            f"{directory} is a table of {table_format}, whose files may contain deleted rows: "
            "export its current rows to Parquet"
        )


def parse_partition_values(file_path: str) -> dict[str, str | None]:
    """Return the columns that the Hive partition directories of a path, such as year=2020/, define."""
    pairs = (directory.partition("=") for directory in file_path.split("/")[:-1] if "=" in directory)
    return {unquote(name): None if value == HIVE_NULL else unquote(value) for name, _, value in pairs}


def _match_component(name: str, patterns: Sequence[str]) -> list[Sequence[str]]:
    """Return the patterns that remain after `name`, once for each way to match it. `**` matches any depth."""
    if not patterns:
        return [()]
    if patterns[0] == "**":
        return [patterns, *_match_component(name, patterns[1:])] if patterns[1:] else [()]
    return [patterns[1:]] if fnmatch.fnmatchcase(name, patterns[0]) else []


def _merge_batches(batches: list[RawBatch]) -> RawBatch:
    if len(batches) == 1:
        return batches[0]
    columns = [pa.concat_arrays(arrays) for arrays in zip(*(batch.columns for batch in batches), strict=True)]
    ids = None if batches[0].ids is None else pa.concat_arrays([batch.ids for batch in batches])
    if all(batch.errors is None for batch in batches):
        return RawBatch(columns, ids)
    return RawBatch(columns, ids, pa.concat_arrays([batch.get_errors() for batch in batches]))
