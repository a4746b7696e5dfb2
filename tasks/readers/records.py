"""JSON Lines and Arrow IPC files, which are read into memory."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from codebooks import InputError
from tasks.readers.base import COMPRESSION_SUFFIXES, RawBatch, iter_text_chunks
from tasks.readers.frames import FrameReader, InMemoryData, convert_to_arrow, open_frame
from tasks.storage.paths import StoragePath, get_local_path

JSON_LINES_SUFFIXES = tuple(name + suffix for name in (".jsonl", ".ndjson") for suffix in COMPRESSION_SUFFIXES)
ARROW_SUFFIXES = (".arrow", ".feather")


@dataclass(frozen=True, kw_only=True, eq=False)
class JsonLinesReader(FrameReader):
    """The objects of a JSON Lines file. Every key is a column, which is null in the rows that lack it."""

    errors: pa.Array  # why a line is not a JSON object, or null

    @property
    def row_count(self) -> int:
        """The number of lines that are not blank."""
        return len(self.errors)

    def iter_batches(self) -> Iterator[RawBatch]:
        """Yield zero-copy slices of the columns, with the errors of their rows."""
        for start, batch in zip(itertools.count(0, self.batch_rows), super().iter_batches()):
            yield batch._replace(errors=self.errors.slice(start, self.batch_rows))


def open_json_lines(
    path: StoragePath,
    encoding: str = "utf-8",
    byte_range: range | None = None,
    first_line: int = 0,
    keep_invalid_lines: bool = False,
) -> JsonLinesReader:
    """Read one JSON object from each line.

    Args:
        path: The file, which may be compressed.
        encoding: Its text encoding.
        byte_range: The bytes to read, or None for all.
        first_line: The number of lines before `byte_range`.
        keep_invalid_lines: Whether any other line is a row of nulls with an error, instead of raising one.
    """
    # Arrow's JSON reader rejects a key whose type varies, and converts strings that resemble dates.
    cells: dict[str, list[Any]] = {}
    errors: list[str | None] = []
    chunks = iter_text_chunks(path, encoding, byte_range)
    lines = (line for chunk in chunks for line in chunk.removesuffix("\n").split("\n"))
    for line_number, line in enumerate(lines, first_line + 1):
        if not line.strip(" \t"):
            continue
        record = _parse_object(line)
        error = f"{path}: line {line_number} is not a JSON object: {line[:40]!r}" if record is None else None
        if error and not keep_invalid_lines:
            raise InputError(error)
        record = record or {}
        for key in record:
            if key not in cells:
                cells[key] = [None] * len(errors)
        for key, values in cells.items():
            values.append(record.get(key))
        errors.append(error)
    columns = list(map(convert_to_arrow, cells.values()))
    return JsonLinesReader(
        name=str(path), path=path, header=list(cells), columns=columns, errors=pa.array(errors, pa.string())
    )


def open_arrow_file(path: StoragePath) -> FrameReader:
    """Read an Arrow IPC file or stream."""
    content = get_local_path(path).read_bytes()
    open_reader = pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream
    try:
        table = open_reader(content).read_all()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Arrow file ({error})") from None
    return replace(open_frame(InMemoryData(table)), name=str(path), path=path, metadata=table.schema.metadata or {})


def _parse_object(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
