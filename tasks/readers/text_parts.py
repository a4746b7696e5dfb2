"""Tables of CSV or JSON Lines parts, and the byte ranges into which a large part is split."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.arrays import Indices
from tasks.readers.base import EmptyFileError, RawBatch, TableReader
from tasks.readers.delimited import CsvReader
from tasks.readers.parts import Part, PartsReader, unify_types
from tasks.readers.quoting import QuotingDetector
from tasks.readers.records import JsonLinesReader
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath

MAX_SAMPLED_PARTS = 32  # in which the keys of JSON Lines are searched, if the required ones are known


@dataclass(frozen=True, kw_only=True, eq=False)
class TextPartsReader(PartsReader):
    """Files whose row counts are unknown until they are read. So a row's default id is FILE:ROW."""

    open_part: Callable[[Part], TableReader]
    digest_parts: Sequence[object]  # the options that change the rows of the same bytes
    is_slow_to_parse: ClassVar[bool] = True

    def compute_digest(self) -> str:
        """Return a hash of the files, and of the options that change their rows."""
        return compute_fingerprint(super().compute_digest(), *self.digest_parts)

    def _read_parts(self) -> Iterator[Iterable[tuple[list[str], RawBatch]]]:
        return map(self._read_part, self.parts)

    def _read_part(self, part: Part) -> Iterator[tuple[list[str], RawBatch]]:
        try:
            reader = self.open_part(part)
        except EmptyFileError:
            return
        first_row = part.first_row
        for batch in reader.iter_batches():
            names = reader.header
            row_count = batch.row_count
            if isinstance(reader, JsonLinesReader):  # A key is omitted where its value is null.
                columns = dict(zip(names, batch.columns, strict=True))
                names = [name for name in self.header if name in columns or name not in part.constants]
                batch = batch._replace(columns=[columns.get(name, pa.nulls(row_count)) for name in names])
            if part.name:
                row_numbers = pa.arange(first_row, first_row + row_count).cast(pa.string())
                batch = batch._replace(ids=pc.binary_join_element_wise(part.name, row_numbers, ":"))
            first_row += row_count
            yield names, batch


def open_text_parts(
    path: StoragePath,
    parts: Sequence[Part],
    open_part: Callable[[Part], TableReader],
    required_names: Collection[str],
    digest_parts: Sequence[object],
) -> TextPartsReader:
    """Read the header of the first part.

    The columns of JSON Lines are the keys of all parts, or of the leading parts that have values for `required_names`.
    """
    header: list[str] = []
    schemas: list[pa.Schema] = []
    types: dict[str, pa.DataType] = {}
    for part in parts:
        try:
            reader = open_part(part)
        except EmptyFileError:
            continue
        header += [name for name in reader.header if name not in header]
        if not isinstance(reader, JsonLinesReader):
            header = reader.header
            break
        schemas.append(pa.schema(zip(reader.header, (column.type for column in reader.columns), strict=True)))
        types = unify_types([pa.schema(types), schemas[-1]])
        pending = [name for name in required_names if types.get(name, pa.null()) == pa.null()]
        if required_names and (set(pending) <= part.constants.keys() or len(schemas) == MAX_SAMPLED_PARTS):
            break
    if not header:
        raise InputError(f"{path} has no rows")
    return TextPartsReader(
        name=str(path),
        path=path,
        header=[*header, *(name for name in parts[0].constants if name not in header)],
        common_types=types,
        parts=parts,
        open_part=open_part,
        digest_parts=digest_parts,
    )


def split_text_part(part: Part, reader: TableReader, range_bytes: int) -> list[Part]:
    """Split an uncompressed UTF-8 file between its rows, into ranges of about `range_bytes`.

    One scan of the bytes finds the newlines outside quoted cells, and counts the rows. The file stays whole if it has
    a stray quotation mark or carriage return, because only a parser can then tell where its rows end.

    Args:
        part: The whole file.
        reader: A reader of its first lines, as CSV or as JSON Lines.
        range_bytes: The minimum size of each range but the last.
    """
    quoting = reader.quoting if isinstance(reader, CsvReader) else None
    header_line_count = reader.header_line_count if isinstance(reader, CsvReader) else 0
    ranges = []
    start = row_count = line_count = 0
    with part.file.path.open("rb") as file:
        header = b"".join(file.readline() for _ in range(header_line_count))
        while block := _read_rows(file, range_bytes, quoting):
            codes = np.frombuffer(block, np.uint8)
            newlines = np.flatnonzero(codes == ord("\n"))
            row_ends = quoting.find_row_ends(block, newlines) if quoting else newlines
            if row_ends is None or _has_stray_carriage_return(header) or _has_stray_carriage_return(block):
                return [part]
            span = range(start, file.tell())
            block_rows = len(row_ends) - _count_skipped_rows(block, row_ends, quoting)
            ranges.append(part._replace(span=span, first_row=row_count, first_line=line_count, row_count=block_rows))
            line_count += len(newlines) + (0 if start else header_line_count)
            row_count += block_rows
            start = span.stop
    return ranges or [part]


def _read_rows(file: BinaryIO, min_bytes: int, quoting: QuotingDetector | None) -> bytes:
    """Read whole lines that end with a newline. A quoted cell is completed, unless that would double the size."""
    lines = [file.read(min_bytes), file.readline()]
    if quoting and quoting.setting != "none":
        quote_count = sum(line.count(b'"') for line in lines if b'"' in line)
        max_offset = file.tell() + max(min_bytes, 1 << 20)
        while quote_count % 2 and file.tell() < max_offset and (line := file.readline()):
            quote_count += line.count(b'"')
            lines.append(line)
    block = b"".join(lines)
    return block + b"\n" if block and not block.endswith(b"\n") else block


def _has_stray_carriage_return(text: bytes) -> bool:
    if b"\r" not in text:
        return False
    codes = np.frombuffer(text, np.uint8)
    return bool((codes.take(np.flatnonzero(codes == ord("\r")) + 1, mode="clip") != ord("\n")).any())


def _count_skipped_rows(block: bytes, row_ends: Indices, quoting: QuotingDetector | None) -> int:
    """Count the lines that the readers skip: those without any value, unless they have the header's cell count."""
    if quoting and quoting.column_count == 1:
        return 0
    delimiter = quoting.delimiter.encode() if quoting else b""
    filler = b" \t\r\n" + delimiter
    is_filler = np.isin(np.arange(256), list(filler))
    codes = np.frombuffer(block, np.uint8)
    row_starts = np.append(0, row_ends[:-1] + 1)
    candidates = np.flatnonzero(is_filler[codes[row_starts]] & is_filler[codes[row_ends - 1]])
    rows = (block[row_starts[index] : row_ends[index]] for index in candidates)
    blank_rows = (row for row in rows if not row.strip(filler))
    return sum(not quoting or row.count(delimiter) != quoting.column_count - 1 for row in blank_rows)
