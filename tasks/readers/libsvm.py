"""LIBSVM text. A line is an optional target followed by index:value pairs. Feature indices are kept as written."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Indices, find_first_true
from tasks.readers.base import iter_text_chunks
from tasks.runtime.threads import get_reader_thread_count, map_with_prefetch
from tasks.storage.paths import StoragePath, get_local_path
from tasks.storage.shards import MAX_SPARSE_INDEX

LIBSVM_SUFFIXES = tuple(
    suffix + compression for suffix in (".svm", ".libsvm", ".svmlight") for compression in ("", ".gz", ".bz2")
)
HEADER_PATTERN = r"^\d+\s+\d+\s+\d+$"  # row, feature and label counts, as in the Extreme Classification Repository
PAIR_PATTERN = r"^\d{1,18}:[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class LibsvmBatch(NamedTuple):
    """Consecutive data lines of a LIBSVM file."""

    targets: pa.Array  # each line's first token as written; null if that is a pair or a qid
    features: sparse.csr_array  # float32 [lines, largest index in the batch + 1]
    line_numbers: Indices  # starting at 1


def iter_libsvm_batches(path: StoragePath, encoding: str = "utf-8") -> Iterator[LibsvmBatch]:
    """Yield a file's batches in order. Worker threads parse them."""
    thread_count = get_reader_thread_count()
    chunks = _iter_data_lines(path, encoding)
    return map_with_prefetch(lambda chunk: _parse_lines(path, *chunk), chunks, thread_count, thread_count)


def has_target_lists(path: StoragePath, encoding: str) -> bool:
    """Return whether the target of any line contains a comma."""
    chunks = (text for text in iter_text_chunks(path, encoding) if "," in text)
    return any(re.search(r"(?m)^[ \t]*[^\s#,:]*,", text) for text in chunks)


def looks_like_libsvm(path: StoragePath) -> bool:
    """Return whether the second token is an index:value pair or a qid in most of the file's first data lines."""
    with pa.input_stream(get_local_path(path)) as file:
        text = file.read(1 << 16).decode("latin-1").lstrip("\xef\xbb\xbf")
    lines = (line.split() for line in text.splitlines())
    rows = (row for row in lines if len(row) > 1 and not row[0].startswith("#") and not row[-1].isdecimal())
    tokens = [row[1] for row in itertools.islice(rows, 3)]
    return 2 * sum(bool(re.match(PAIR_PATTERN, token)) or token.startswith("qid:") for token in tokens) > len(tokens)


def _iter_data_lines(path: StoragePath, encoding: str) -> Iterator[tuple[pa.Array, Indices]]:
    """Yield (lines, line numbers), without comments, blank lines and the header."""
    line_count = 0
    expects_header = True
    for text in iter_text_chunks(path, encoding):
        lines = pa.array(text.removesuffix("\n").split("\n"), pa.string())
        if "#" in text:
            lines = pc.replace_substring_regex(lines, r"(?s)(^|\s)#.*", "")
        lines = pc.utf8_trim_whitespace(lines)
        indices = np.flatnonzero(pc.binary_length(lines))
        if expects_header and len(indices):
            expects_header = False
            if pc.match_substring_regex(lines[indices[0]], HEADER_PATTERN).as_py():
                indices = indices[1:]
        if len(indices):
            yield lines.take(indices), indices + line_count + 1
        line_count += len(lines)


def _parse_lines(path: StoragePath, lines: pa.Array, line_numbers: Indices) -> LibsvmBatch:
    def create_error(row: int, problem: str) -> InputError:
        return InputError(f"{path}: line {line_numbers[row]} {problem}")

    token_lists = pc.utf8_split_whitespace(lines)
    tokens = token_lists.flatten()
    token_rows = np.asarray(pc.list_parent_indices(token_lists))
    first_indices = np.asarray(token_lists.offsets[:-1])
    is_pair = np.array(pc.match_substring_regex(tokens, PAIR_PATTERN))
    is_valid = is_pair | np.array(pc.starts_with(tokens, "qid:"))
    targets = pc.if_else(is_valid[first_indices], None, tokens.take(first_indices))
    is_valid[first_indices] = True
    if (token := find_first_true(~is_valid)) is not None:
        raise create_error(token_rows[token], f"contains {tokens[token].as_py()[:40]!r}, which is not index:number")

    pair_rows = token_rows[is_pair]
    fields = pc.split_pattern(tokens.filter(is_pair), ":").flatten()
    indices = np.asarray(fields[::2].cast(pa.int64()))
    values = np.array(fields[1::2].cast(pa.float32()))
    if (pair := find_first_true(indices > MAX_SPARSE_INDEX)) is not None:
        raise create_error(pair_rows[pair], f"has the index {indices[pair]}, above the limit of {MAX_SPARSE_INDEX}")
    if (pair := find_first_true(~np.isfinite(values))) is not None:
        raise create_error(pair_rows[pair], f"has a value at index {indices[pair]} that is too large for float32")
    row_starts = np.searchsorted(pair_rows, np.arange(len(lines) + 1))
    shape = (len(lines), indices.max(initial=0) + 1)
    features = sparse.csr_array((values, indices.astype(np.int32), row_starts), shape)
    features.sort_indices()
    if (pair := find_first_true((np.diff(features.indices) == 0) & (np.diff(pair_rows) == 0))) is not None:
        raise create_error(pair_rows[pair], f"has the index {features.indices[pair]} twice")
    return LibsvmBatch(targets, features, line_numbers)
