"""Decides whether the quotation marks of a delimited file enclose cells or are text.

A CSV parser treats everything between two stray quotation marks as one cell, which silently merges rows.
"""

import mmap
import re
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.arrays import Indices
from tasks.runtime.logs import logger

QUOTING_MODES = ("auto", "standard", "none")
# The patterns match a cell after its opening quotation mark. `{end}` is the delimiter and the newline.
_ONE_LINE_BODY = r'[^"\n]*+(?:""[^"\n]*+)*+"'
_MULTILINE_BODY = r'[^"]*+(?:""[^"]*+)*+"'
_CELL_END = r"(?![^{end}])"
_CHOICE_HINT = "set `data.quoting=none` if quotation marks are text, or `data.quoting=standard` if they enclose cells"


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@dataclass
class QuotingDetector:
    """Resolves the `data.quoting` setting of one file."""

    name: str  # for error messages
    setting: str
    delimiter: str
    column_count: int
    header_text: str  # the lines before the first data row
    uses_quotes: bool | None = None  # the result, once `resolve` has run
    is_validated: bool = False  # whether the rows are known to have no ambiguous quotation mark

    def resolve(self, path: Path | None) -> None:
        """Set `uses_quotes` for the data rows in the UTF-8 file `path`. Only a TSV file needs a scan for that.

        `path` is None if the rows are known to contain no quotation mark.
        """
        if self.uses_quotes is not None:
            return
        self.uses_quotes = self.setting != "none"
        self.is_validated = True
        if path and self.uses_quotes:
            with _map_file(path) as text:
                self.is_validated = text.find(b'"') < 0
            if self._is_tsv and self.setting == "auto":
                self.validate(path)

    def validate(self, path: Path) -> None:
        """Raise `InputError` if the quoting is ambiguous. That shows only as a ragged row or a newline in a cell."""
        if not self.is_validated:
            with _map_file(path) as text:
                self.uses_quotes = self._detect_quoting(path, text)
            self.is_validated = True

    @property
    def _is_tsv(self) -> bool:
        return self.delimiter == "\t" and '"' not in self.header_text

    def find_row_ends(self, text: bytes, newlines: Indices) -> Indices | None:
        """Return those of the offsets `newlines` that are outside quoted cells, or None if that is not certain.

        `text` must start with a row and end with a newline.
        """
        if self.setting == "none" or b'"' not in text:
            return newlines
        codes = np.frombuffer(text, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        is_boundary = np.isin(np.arange(256), list(b'"\r\n' + self.delimiter.encode()))
        # Quotation marks alternately open and close a cell. An escaped one closes and reopens it.
        if len(quotes) % 2 or not (is_boundary[codes[quotes[::2] - 1]] & is_boundary[codes[quotes[1::2] + 1]]).all():
            return None
        row_ends = newlines[np.searchsorted(quotes, newlines) % 2 == 0]
        is_ambiguous = self.setting == "auto" and len(row_ends) < len(newlines) and self._is_rectangular(BytesIO(text))
        return None if is_ambiguous else row_ends

    def _detect_quoting(self, path: Path, text: mmap.mmap) -> bool:
        if self.setting == "standard":
            if (offset := self._find_mismatch(text, _MULTILINE_BODY)) is not None:
                raise self._create_quote_error(text, offset)
            return True
        if self._has_only_regular_cells(path):
            return True
        is_rectangular = self._is_rectangular(text)
        is_standard = self._find_mismatch(text, _MULTILINE_BODY + _CELL_END) is None
        if self._is_tsv and is_rectangular and not is_standard:
            return False
        # Text after a closing quotation mark is harmless, unless the cell spans lines.
        offset = self._find_mismatch(text, f"{_MULTILINE_BODY}{_CELL_END}|{_ONE_LINE_BODY}")
        if offset is not None:
            raise self._create_quote_error(text, offset)
        if is_rectangular and (offset := self._find_mismatch(text, _ONE_LINE_BODY)) is not None:
            message = f"{self._locate(text, offset)} starts a quoted cell of several lines, which may be separate rows"
            if self.column_count > 1:
                raise InputError(f"{message}: {_CHOICE_HINT}")
            if self._is_tsv:
                logger.warning(f"{message}: {_CHOICE_HINT}")
        return True

    def _has_only_regular_cells(self, path: Path) -> bool:
        """Return whether every quoted cell is well-formed and on one line. RE2 is faster here than `re`."""
        end = rf"\x{ord(self.delimiter):02x}\n"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"{end}][^{end}]*|)'
        with pa.memory_map(str(path)) as file:
            offsets = pa.array([0, file.size()], pa.int64()).buffers()[1]
            text = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, file.read_buffer()])
            return bool(pc.match_substring_regex(text, rf"\A(?:{cell}[{end}])*{cell}\z")[0].as_py())

    def _find_mismatch(self, text: mmap.mmap, cell_pattern: str) -> int | None:
        """Return the offset of the first cell that starts with a quotation mark and does not match `cell_pattern`."""
        pattern = rf'(?:[^"]*+"(?:(?<=[^{{end}}]")|{cell_pattern}))*+[^"]*+'
        match = re.compile(pattern.format(end=re.escape(self.delimiter) + r"\n").encode()).match(text)
        return match.end() if match and match.end() < len(text) else None

    def _is_rectangular(self, text: mmap.mmap | BytesIO) -> bool:
        """Return whether every line has the header's cell count if quotation marks are text."""
        delimiter = self.delimiter.encode()
        # `column_count` may include an unnamed column, which was inferred from rows that quotation marks merged.
        counts = {self.column_count - 1, self.header_text.rstrip("\n").rpartition("\n")[2].count(self.delimiter)}
        text.seek(0)
        lines = iter(text.readline, b"")
        return all(line.count(delimiter) in counts or line.isspace() for line in lines)

    def _locate(self, text: mmap.mmap, offset: int) -> str:
        line_number = self.header_text.count("\n") + text[:offset].count(b"\n") + 1
        return f"{self.name}: line {line_number}"

    def _create_quote_error(self, text: mmap.mmap, offset: int) -> InputError:
        excerpt = text[offset + 1 : offset + 41].decode(errors="ignore").partition("\n")[0]
        return InputError(
            f"{self._locate(text, offset)}: the quotation mark before {excerpt!r} is never closed at the end of a "
            "cell. If quotation marks are text, set `data.quoting=none`"
        )
