"""CSV files and workbooks, read as text cells. Arrow parses the rows."""

import codecs
import csv
import glob
import io
import itertools
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from codebooks import InputError
from codebooks.errors import format_items, require_choice
from tasks.readers.base import (
    COMPRESSION_SUFFIXES,
    IMAGE_SUFFIXES,
    EmptyFileError,
    FileSnapshot,
    RawBatch,
    TableReader,
    iter_utf8_chunks,
)
from tasks.readers.quoting import QUOTING_MODES, QuotingDetector
from tasks.readers.workbooks import WORKBOOK_SUFFIXES, convert_sheet
from tasks.runtime.logs import logger
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath, create_scratch_file

PLAIN_SUFFIXES = (".csv", ".tsv", ".txt")
CSV_SUFFIXES = (*(name + suffix for name in PLAIN_SUFFIXES for suffix in COMPRESSION_SUFFIXES), ".zip")
DELIMITERS = (",", "\t", ";", "|")
SINGLE_COLUMN_DELIMITER = "\x1f"  # Arrow requires a delimiter, and text does not contain this control character.
FASTTEXT_PREFIX = "__label__"
# Without `comment = ''`, the sniffer would treat a row whose label starts with # as a comment.
SNIFFER_OPTIONS = """all_varchar = true, header = false, comment = '', quote = '"', escape = '"', null_padding = true"""
DUCKDB_CONFIG = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
# The sample at the start of the file in which the delimiter and the header are detected.
SAMPLE_LINES = 200
SAMPLE_CHARACTERS = 1 << 19
MAX_SNIFFED_LINE_LENGTH = 1 << 14  # The sniffer's run time grows with the column count.
MAX_TITLE_ROWS = 20  # above the header
MIN_BLOCK_BYTES = 1 << 22
BLOCK_BYTES_PER_COLUMN = 1 << 11  # Arrow's overhead for each column of a block must be amortized over many rows.


@dataclass(frozen=True, kw_only=True, eq=False)
class CsvReader(TableReader):
    """A delimited text table. Every column has the string type, and an empty cell is null."""

    snapshot: FileSnapshot
    iter_text: Callable[[], Iterator[bytes]]  # UTF-8
    utf8_path: Path | None  # set if the text is a whole, uncompressed, local UTF-8 file
    delimiter: str
    quoting: QuotingDetector
    digest_parts: list[object]  # the options that change the rows of the same bytes
    header_line_count: int  # lines before the first data row
    first_line: int  # lines before the text, if it is a byte range
    keep_blank_rows: bool
    keep_ragged_rows: bool
    scratch_directory: StoragePath | None
    is_slow_to_parse: ClassVar[bool] = True

    def iter_batches(self) -> Iterator[RawBatch]:
        """Yield the data rows. Rows without any value are either kept or reported."""
        blank_rows: list[int] = []
        row_count = 0
        for batch in self._read_rows():
            columns = batch.columns
            first_row = row_count + 1
            row_count += len(columns[0])
            if self.keep_blank_rows or not all(column.null_count for column in columns):
                yield batch
                continue
            is_filled = np.asarray(reduce(pc.or_, map(pc.is_valid, columns)))
            blank_rows += (first_row + np.flatnonzero(~is_filled)).tolist()
            if is_filled.any():
                yield RawBatch(columns if is_filled.all() else [column.filter(is_filled) for column in columns])
        if blank_rows:
            numbers = format_items(map(str, blank_rows))
            logger.warning(f"{self.path}: {len(blank_rows):,} data rows have no value, and are skipped: {numbers}")

    def compute_digest(self) -> str:
        """Return a hash of the file, and of the options that change its rows."""
        if self.quoting.uses_quotes is None:
            next(self.iter_batches(), None)
        parts = [*self.digest_parts, *([] if self.quoting.uses_quotes else ["unquoted"])]
        digest = self.snapshot.compute_digest()
        return compute_fingerprint(digest, *parts) if parts else digest

    def _read_rows(self) -> Iterator[RawBatch]:
        """Parse a UTF-8 file without quoted cells directly, and any other text from a normalized copy."""
        if self.utf8_path and not any(b'"' in chunk for chunk in self._iter_data_text()):
            with self.utf8_path.open(encoding="utf-8", newline="") as text_file:
                header_text = "".join(itertools.islice(text_file, self.header_line_count))
            self.quoting.resolve(None)
            yield from self._parse_rows(self.utf8_path, len(header_text.encode()))
            self.snapshot.require_unchanged()
            return
        with create_scratch_file(self.scratch_directory) as copy_path:
            with copy_path.open("wb") as file:
                file.writelines(self._iter_data_text())
            self.snapshot.require_unchanged()
            if copy_path.stat().st_size:
                self.quoting.resolve(copy_path)
                yield from self._parse_rows(copy_path, 0)

    def _iter_data_text(self) -> Iterator[bytes]:
        """Yield the text after the header. It ends with a newline, so a quoted cell that never ends contains one."""
        chunks = self.iter_text()
        first_rows = next(chunks, b"").split(b"\n", self.header_line_count)[self.header_line_count :]
        for chunk in filter(None, itertools.chain(first_rows, chunks)):
            yield chunk if chunk.endswith(b"\n") else chunk + b"\n"

    def _parse_rows(self, utf8_path: Path, start: int) -> Iterator[RawBatch]:
        """Parse the rows from the byte offset `start`."""
        file = pa.OSFile(str(utf8_path))  # Arrow reads ahead on a thread, and closes the file when that has ended.
        if file.size() == start:
            return
        file.seek(start)
        names = [str(index) for index in range(len(self.header))]
        ragged_rows: deque[tuple[int, Any]] = deque()  # each with the number of regular rows before it
        skipped_rows = itertools.count(1)

        def handle_ragged_row(row: Any) -> str:
            preceding_row_count = row.number - next(skipped_rows)
            if row.text.strip(f" \t{self.delimiter}"):
                ragged_rows.append((preceding_row_count, row))
            return "error" if ragged_rows and not self.keep_ragged_rows else "skip"

        block_bytes = max(MIN_BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(names))
        read_options = pyarrow.csv.ReadOptions(use_threads=False, block_size=block_bytes, column_names=names)
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if self.quoting.uses_quotes else False,
            newlines_in_values=utf8_path != self.utf8_path,  # It costs a second scan of each block.
            ignore_empty_lines=len(names) > 1,  # In a single column, an empty line is a missing value.
            invalid_row_handler=handle_ragged_row,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        try:
            with pyarrow.csv.open_csv(file, read_options, parse_options, convert_options) as batches:
                first_row = 0
                for batch in (batch for batch in batches if len(batch)):
                    columns = batch.columns
                    if not self.quoting.is_validated and (ragged_rows or any(map(_contains_newline, columns))):
                        self.quoting.validate(utf8_path)
                    yield self._insert_ragged_rows(columns, first_row, ragged_rows)
                    first_row += len(batch)
            if ragged_rows:
                self.quoting.validate(utf8_path)
                yield self._insert_ragged_rows([pa.array([], pa.string())] * len(names), first_row, ragged_rows)
        except pa.ArrowException as error:
            self.quoting.validate(utf8_path)
            if self.keep_ragged_rows or not ragged_rows:
                raise InputError(f"{self.path}: not a readable CSV file ({str(error)[:200]})") from None
            _, row = ragged_rows[0]
            line_number = _find_line_number(utf8_path, start, row.text, self.first_line + self.header_line_count)
            raise InputError(f"{self.path}: line {line_number} {self._describe_ragged_row(row)}") from None

    def _insert_ragged_rows(self, columns: list[pa.Array], first_row: int, pending: deque[tuple[int, Any]]) -> RawBatch:
        """Move the `pending` rows that belong among `columns` into them, as nulls with an error."""
        row_count = len(columns[0])
        offsets = []
        messages = []
        while self.keep_ragged_rows and pending and pending[0][0] <= first_row + row_count:
            preceding_row_count, row = pending.popleft()
            offsets.append(preceding_row_count - first_row)
            messages.append(f"{self.path}: the line {row.text[:40]!r} {self._describe_ragged_row(row)}")
        if not offsets:
            return RawBatch(columns)
        order = np.insert(np.arange(row_count), offsets, row_count + np.arange(len(offsets)))
        is_ragged = order >= row_count
        errors = pa.array(messages).take(pa.array(order - row_count, mask=~is_ragged))
        return RawBatch([column.take(pa.array(order, mask=is_ragged)) for column in columns], errors=errors)

    def _describe_ragged_row(self, row: Any) -> str:
        return (
            f"has {row.actual_columns:,} cells, but the header has {len(self.header):,}, with {self.delimiter!r} as "
            "`data.delimiter`"
        )


def open_csv(
    path: StoragePath,
    *,
    header_hint: str,
    is_hint_a_feature: bool = False,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quoting: str = "auto",
    sheet: str | None = None,
    decimal_comma: bool = False,
    fallbacks: Mapping[str, str] = MappingProxyType({}),
    keep_blank_rows: bool = False,
    keep_ragged_rows: bool = False,
    byte_range: range | None = None,
    first_line: int = 0,
    scratch_directory: StoragePath | None = None,
) -> CsvReader:
    """Detect the delimiter and the header of a CSV file, or of a workbook's sheet.

    Args:
        path: The file. Its suffix tells whether it is compressed or a workbook.
        header_hint: A column name that is expected in the header. It identifies the header and the delimiter.
        is_hint_a_feature: Whether `header_hint` may be the only column.
        encoding: The text encoding of a CSV file.
        delimiter: The delimiter of a CSV file, or None to detect it.
        quoting: The setting `data.quoting` of a CSV file.
        sheet: The sheet of a workbook, or None for the first visible one.
        decimal_comma: Whether a workbook's numbers are formatted with a decimal comma.
        fallbacks: A `delimiter` and a `sheet` that are preferred if the file has them.
        keep_blank_rows: Whether to yield rows in which every cell is empty.
        keep_ragged_rows: Whether a row with another cell count than the header is a row of nulls with an error.
            This requires `keep_blank_rows`.
        byte_range: The bytes to read, as `split_text_part` found them, or None for all.
        first_line: The number of lines before `byte_range`.
        scratch_directory: The preferred directory for temporary files.
    """
    require_choice("quoting", quoting, QUOTING_MODES)
    snapshot = FileSnapshot.take(path)
    digest_parts: list[object] = []
    iter_text: Callable[[], Iterator[bytes]] = partial(iter_utf8_chunks, path, encoding, byte_range)
    if path.name.lower().endswith(WORKBOOK_SUFFIXES):
        text, sheet_index = convert_sheet(path, sheet, fallbacks.get("sheet"), decimal_comma)
        iter_text = [text.encode()].__iter__
        delimiter = ","
        quoting = "standard"
        digest_parts += [sheet_index, decimal_comma] if sheet_index or decimal_comma else []
    elif delimiter:
        delimiter = _parse_delimiter(delimiter)
        digest_parts.append(delimiter)
    first_chunks = iter_utf8_chunks(path, encoding, range(8 * SAMPLE_CHARACTERS)) if byte_range else iter_text()
    lines = _take_sample_lines(next(first_chunks, b""))
    if not "".join(lines).strip():
        raise EmptyFileError(f"{path} is empty")
    if lines[0].startswith(FASTTEXT_PREFIX) and not lines[0].startswith(header_hint):
        raise InputError(f"{path} is in fastText's format: convert it to a table with the columns label and text")
    if not delimiter:
        is_tsv = ".tsv" in Path(path.name.lower()).suffixes[-2:]
        candidates = [*(["\t"] if is_tsv else []), *DELIMITERS]
        candidates[:0] = [_parse_delimiter(fallbacks["delimiter"])] if "delimiter" in fallbacks else []
        delimiter = _match_delimiter(lines, candidates, header_hint, is_hint_a_feature)
        if is_tsv and delimiter in (None, SINGLE_COLUMN_DELIMITER):
            delimiter = "\t"
        delimiter = delimiter or _sniff_delimiter(path, lines, scratch_directory)
    header, header_line_count = _find_header(_split_rows(lines, delimiter, quoting), header_hint)
    detector = QuotingDetector(str(path), quoting, delimiter, len(header), "".join(lines[:header_line_count]))
    if byte_range:  # A file is split only if its quoting is regular.
        detector = replace(detector, uses_quotes=quoting != "none", is_validated=True)
    is_plain_utf8 = path.name.lower().endswith(PLAIN_SUFFIXES) and codecs.lookup(encoding).name == "utf-8"
    return CsvReader(
        name=str(path),
        path=path,
        header=header,
        snapshot=snapshot,
        iter_text=iter_text,
        utf8_path=path if isinstance(path, Path) and is_plain_utf8 and not byte_range else None,
        delimiter=delimiter,
        quoting=detector,
        digest_parts=digest_parts,
        header_line_count=0 if byte_range and byte_range.start else header_line_count,
        first_line=first_line,
        keep_blank_rows=keep_blank_rows,
        keep_ragged_rows=keep_ragged_rows,
        scratch_directory=scratch_directory,
    )


def _contains_newline(column: pa.Array) -> bool:
    return b"\n" in bytes(column.buffers()[2] or b"")


def _take_sample_lines(text: bytes) -> list[str]:
    """Return the first lines of `text`. Where possible, they do not end inside a quoted cell."""
    lines = []
    character_count = quote_count = complete_line_count = 0
    for line in map(bytes.decode, itertools.islice(io.BytesIO(text), SAMPLE_LINES)):
        lines.append(line)
        character_count += len(line)
        quote_count += line.count('"')
        if quote_count % 2 == 0:
            complete_line_count = len(lines)
        if character_count > SAMPLE_CHARACTERS and complete_line_count > 1:
            break
    return lines[:complete_line_count] if complete_line_count > 1 else lines


def _parse_delimiter(setting: str) -> str:
    delimiter = {"\\t": "\t", "tab": "\t", "space": " "}.get(setting, setting)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise InputError(f"`data.delimiter` must be one character, such as ';', ' ' or '\\t', not {delimiter!r}")
    return delimiter


def _match_delimiter(lines: list[str], candidates: list[str], name: str, may_be_only_column: bool) -> str | None:
    """Return the candidate that splits the earliest line into the most cells, of which one is `name`."""
    for line in lines[:MAX_TITLE_ROWS]:
        rows = {delimiter: cells for delimiter in candidates for _, cells in _split_rows([line], delimiter)}
        widths = {delimiter: len(cells) for delimiter, cells in rows.items() if _contains_name(cells, name)}
        if max(widths.values(), default=0) > 1:
            return max(widths, key=widths.__getitem__)
        if widths:
            return SINGLE_COLUMN_DELIMITER if may_be_only_column else None
    return None


def _sniff_delimiter(path: StoragePath, lines: list[str], scratch_directory: StoragePath | None) -> str:
    import duckdb

    with create_scratch_file(scratch_directory) as sample_path, duckdb.connect(config=dict(DUCKDB_CONFIG)) as database:
        sample = "".join(map(_truncate_line, lines))
        sample_path.write_text(sample + '"\n' * (sample.count('"') % 2), "utf-8")  # It may end in a quoted cell.
        query = f"select Delimiter from sniff_csv(?, {SNIFFER_OPTIONS})"
        try:
            [(delimiter,)] = database.sql(query, params=[glob.escape(str(sample_path))]).fetchall()
        except duckdb.Error:
            raise InputError(f"{path}: cannot detect the delimiter: set `data.delimiter`") from None
    return str(delimiter)


def _truncate_line(line: str) -> str:
    """Shorten a long line for the sniffer, and preserve the parity of its quote count."""
    if len(line) <= MAX_SNIFFED_LINE_LENGTH:
        return line
    prefix = line[:MAX_SNIFFED_LINE_LENGTH]
    return prefix + '"' * ((line.count('"') - prefix.count('"')) % 2) + "\n"


def _split_rows(lines: list[str], delimiter: str, quoting: str = "auto") -> list[tuple[int, list[str]]]:
    """Return the non-blank rows, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL)
    rows = []
    with suppress(csv.Error):  # A cell exceeds the global `csv.field_size_limit`, so the header precedes it.
        for cells in reader:
            if "".join(cells).strip():
                rows.append((reader.line_num, cells))
    return rows


def _contains_name(cells: list[str], name: str) -> bool:
    return name.casefold() in (unicodedata.normalize("NFC", cell.strip()).casefold() for cell in cells)


def _find_header(numbered_rows: list[tuple[int, list[str]]], header_hint: str) -> tuple[list[str], int]:
    """Return the column names, and the number of lines before the first data row."""
    numbered_rows = numbered_rows or [(1, [""])]
    rows = [cells for _, cells in numbered_rows]
    header_index = _find_header_index(rows[:MAX_TITLE_ROWS], header_hint)
    line_count, names = numbered_rows[header_index]
    if names[0].strip().lower().endswith(IMAGE_SUFFIXES):  # A list of images needs no header.
        return ["image", "label", *map(str, range(3, len(names) + 1))][: len(names)], 0
    data_rows = rows[header_index + 1 : header_index + MAX_TITLE_ROWS]
    if data_rows and all(len(cells) == len(names) + 1 for cells in data_rows):
        # Either R omitted the name of its row-name column, or each row ends with a delimiter.
        names = ["", *names] if any(cells[-1].strip() for cells in data_rows) else [*names, ""]
    return names, line_count


def _find_header_index(rows: list[list[str]], header_hint: str) -> int:
    """Return the index of the first row that contains `header_hint`, else of the first that is as wide as the last."""
    for index, cells in enumerate(rows):
        if _contains_name(cells, header_hint):
            return index
    width = len(rows[-1])
    for index, cells in enumerate(rows):
        # A spreadsheet pads its title with empty cells. A saved row index is unnamed too, but it is the first column.
        if len(cells) >= width - 1 and (any(cells[1:]) or width == 1):
            return index
    return 0


def _find_line_number(path: Path, start: int, row_text: str, skipped_line_count: int) -> int | str:
    first_line = row_text.partition("\n")[0]
    with path.open(encoding="utf-8") as file:
        file.seek(start)
        lines = enumerate(file, skipped_line_count + 1)
        return next((number for number, line in lines if line.rstrip("\n") == first_line), "?")
