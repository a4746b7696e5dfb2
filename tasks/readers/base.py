"""The table reader interface, and the text decoding that the text formats share."""

import codecs
import io
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.errors import format_items
from tasks.runtime.imports import restore_arrow_pandas_support
from tasks.storage.files import compute_file_digest
from tasks.storage.paths import S3Stat, StoragePath, get_local_path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Not decoded, but they must be reported as unreadable images.
)
COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".zst")
TEXT_CHUNK_BYTES = 1 << 23
BATCH_VALUES = 1 << 22
MIN_BATCH_ROWS = 256
MAX_BATCH_ROWS = 1 << 16


class EmptyFileError(InputError):
    """A table file has not even a header."""


class RawBatch(NamedTuple):
    """Consecutive rows of a table, as the format stores them."""

    columns: list[pa.Array]  # in header order
    ids: pa.Array | None = None  # the default ids, unless they are the row numbers
    errors: pa.Array | None = None  # why a row could not be split into cells, or null

    @property
    def row_count(self) -> int:
        """The length of each column."""
        return len(self.columns[0] if self.errors is None else self.errors)

    def get_errors(self) -> pa.Array:
        """Return `errors`, or a null for each row."""
        return pa.nulls(self.row_count, pa.string()) if self.errors is None else self.errors


class FileSnapshot(NamedTuple):
    """The version of a file before it was first read. It ensures that rows and their digest come from equal bytes."""

    path: StoragePath
    size: int
    version: int | str  # the modification time, or the ETag
    inode: int | None  # None if it is not compared

    @classmethod
    def take(cls, path: StoragePath) -> Self:
        """Record the current version of `path`."""
        try:
            stat = path.stat()
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error})") from None
        if isinstance(stat, S3Stat):
            return cls(path, stat.st_size, stat.etag, None)
        return cls(path, stat.st_size, stat.st_mtime_ns, stat.st_ino)

    def require_unchanged(self) -> None:
        """Raise `InputError` if the file was modified or replaced. Call this after reading it."""
        current = self.take(self.path)
        if self not in (current, current._replace(inode=None)):
            raise InputError(f"{self.path} changed while it was read: run the command again")

    def compute_digest(self) -> str:
        """Return the digest of the recorded version."""
        digest = compute_file_digest(self.path)
        self.require_unchanged()
        return digest


@dataclass(frozen=True, kw_only=True, eq=False)
class TableReader(ABC):
    """A table whose header has been read."""

    name: str  # for error messages
    path: StoragePath  # Relative file references in the table start at this path's parent.
    header: list[str]
    index_names: Sequence[str] = ()  # columns that the format marks as a row index
    first_row: int = 0  # the index of its first row, if it is a partition of a table
    common_types: Mapping[str, pa.DataType] = field(default_factory=dict)  # by column, if the types of parts differ
    metadata: Mapping[bytes, bytes] = field(default_factory=dict)  # of the Arrow schema, if the format stores one
    is_free_text: bool = False  # whether the only column is known to be free text
    is_slow_to_parse: ClassVar[bool] = False  # whether loading parsed cells from disk is faster than a second pass

    @abstractmethod
    def iter_batches(self) -> Iterator[RawBatch]:
        """Yield all rows in order, in non-empty batches."""

    @abstractmethod
    def compute_digest(self) -> str:
        """Return a hash of the table's content."""

    @cached_property
    def digest(self) -> str:
        """The result of `compute_digest`."""
        return self.compute_digest()

    def has_numbers_below(self, names: Collection[str], limit: float) -> bool:
        """Return whether metadata proves that these columns keep one type, and hold lists or numbers below `limit`."""
        return False

    def describe_row(self, row: int) -> str:
        """Return the location of the row with the index `row`, for error messages."""
        return f"{self.name}: data row {row + 1}"


def compute_batch_rows(row_width: int) -> int:
    """Return the row count of a batch of about `BATCH_VALUES` values."""
    return min(max(MIN_BATCH_ROWS, BATCH_VALUES // max(1, row_width)), MAX_BATCH_ROWS)


def is_text_column(column: pa.Array) -> bool:
    """Return whether `column` has one of Arrow's string types."""
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list_column(column: pa.Array) -> bool:
    """Return whether `column` has one of Arrow's list types."""
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_scalar_column(column: pa.Array) -> bool:
    """Return whether `column` has a type of single values, which Arrow can hash."""
    return not (pa.types.is_nested(column.type) or pa.types.is_null(column.type))


def get_column_width(column: pa.Array) -> int:
    """Return the length of the first list in a list column, and 1 for any other column."""
    lengths = pc.list_value_length(column).drop_null() if is_list_column(column) else []
    return max(1, lengths[0].as_py()) if len(lengths) else 1


def decode_dictionary(column: pa.Array) -> pa.Array:
    """Return the values of a dictionary-encoded column, and any other column unchanged."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def map_distinct_values(column: pa.Array, convert: Callable[[Any], object], result_type: pa.DataType) -> pa.Array:
    """Apply `convert` to each value that is not null, with one call for each distinct value."""
    encoded = column.dictionary_encode()
    return pa.array(list(map(convert, encoded.dictionary.to_pylist())), result_type).take(encoded.indices)


def map_list_values(lists: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `convert` to the flattened values of `lists`. A null list becomes empty."""
    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, convert(pc.list_flatten(lists)))


def normalize_column(column: pa.Array) -> pa.Array:
    """Replace the string views and unsigned dictionary indices of Polars, which many Arrow kernels do not support."""
    if "[ns" in str(column.type):  # A nanosecond time, possibly nested.
        restore_arrow_pandas_support()
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(column.indices.cast(pa.int32()), normalize_column(column.dictionary))
    if isinstance(column.type, pa.ListType | pa.LargeListType):
        values = normalize_column(column.values)
        if values.type != column.type.value_type:
            offsets = pa.array(column.offsets.to_numpy())  # `from_arrays` rejects a mask with sliced offsets.
            return type(column).from_arrays(offsets, values, mask=column.is_null())
    return column


def get_index_names(schema: pa.Schema) -> list[str]:
    """Return the columns in which pandas stored a frame's index."""
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", []) if name in schema.names]


def iter_text_chunks(path: StoragePath, encoding: str, byte_range: range | None = None) -> Iterator[str]:
    """Yield the chunks of `iter_utf8_chunks` as strings."""
    return map(bytes.decode, iter_utf8_chunks(path, encoding, byte_range))


def iter_utf8_chunks(path: StoragePath, encoding: str, byte_range: range | None = None) -> Iterator[bytes]:
    """Yield a text file as UTF-8 in chunks of whole lines: decompressed, without a byte-order mark, with LF endings.

    With `byte_range`, which must start a line of an uncompressed file, only the lines that overlap it are read.
    """
    try:
        with io.BufferedReader(_read_lines(path, byte_range) if byte_range else _open_decompressed(path)) as file:
            if codecs.lookup(encoding).name != "utf-8":
                with io.TextIOWrapper(file, encoding) as text_file:
                    while text := text_file.read(TEXT_CHUNK_BYTES):
                        yield (text + text_file.readline()).encode()
                return
            mark = codecs.BOM_UTF8
            while chunk := (file.read(TEXT_CHUNK_BYTES) + file.readline()).removeprefix(mark):
                mark = b""
                if not chunk.isascii():
                    chunk.decode()  # Validates it.
                yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}: set `data.encoding` to cp1252, latin-1 or utf-16") from None
    except UnicodeError:
        hint = "specify its encoding, as in `data.encoding=cp1252`"
        raise InputError(f"{path} is not {encoding.upper()} text: {hint}") from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot be read ({error})") from None


def choose_encoding(path: StoragePath, fallback: str) -> str:
    """Return "utf-8" if the file is valid UTF-8, and else `fallback`."""
    if codecs.lookup(fallback).name == "utf-8":
        return fallback
    try:
        # UTF-16 and ISO 2022 can be valid UTF-8, in which they contain NUL and ESC.
        is_utf8 = not any("\0" in chunk or "\x1b" in chunk for chunk in iter_text_chunks(path, "utf-8"))
    except InputError:
        return fallback
    return "utf-8" if is_utf8 else fallback


def _read_lines(path: StoragePath, byte_range: range) -> io.BytesIO:
    with path.open("rb") as file:
        file.seek(byte_range.start)
        return io.BytesIO(file.read(len(byte_range) - 1) + file.readline())


def _open_decompressed(path: StoragePath) -> Any:
    if path.suffix.lower() != ".zip":
        return pa.input_stream(get_local_path(path))
    with zipfile.ZipFile(get_local_path(path)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            contents = format_items(names, 3) or "no file"
            raise InputError(f"{path} must contain exactly one table, but contains {contents}: extract it")
        return archive.open(names[0])
