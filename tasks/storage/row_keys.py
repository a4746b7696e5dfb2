"""Keys in stored rows: the storage format of category levels, and 64-bit hashes of whole rows.

A level is identified by an integer key. A training row also has an encoding fold, from 1 to `ENCODING_FOLD_COUNT`, so
that it can be target-encoded from the other folds alone. All other rows have fold 0. The shard format stores both in
one float, as `key + fold / 8`. No other module depends on that: they handle keys and folds as separate columns.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Indices
from tasks.storage.shards import Features

ENCODING_FOLD_COUNT = 7
_FOLD_STEP = 1 / 8
_HASH_CHUNK_VALUES = 1 << 15  # fits the CPU cache

LevelKeys = NDArray[np.int64]
RowKeys = NDArray[np.uint64]


class Levels(NamedTuple):
    """The level key and the encoding fold of each cell."""

    keys: LevelKeys
    folds: Indices


def assign_encoding_folds(first_row: int, row_count: int) -> Indices:
    """Return the encoding folds of `row_count` consecutive training rows, from a hash of their indices."""
    row_indices = np.arange(first_row, first_row + row_count, dtype=np.uint64)
    return (1 + hash_splitmix64(row_indices) % ENCODING_FOLD_COUNT).astype(np.intp)


def pack_levels(keys: np.ndarray, folds: Indices) -> NDArray[np.float64]:
    """Return the stored form of a column of level keys."""
    return np.asarray(keys + folds * _FOLD_STEP)


def unpack_levels(stored: np.ndarray) -> Levels:
    """Invert `pack_levels`. Both results have the shape of `stored`."""
    keys = stored.astype(np.int64)
    return Levels(keys, ((stored - keys) / _FOLD_STEP).astype(np.intp))


def create_absent_keys(row_count: int) -> RowKeys:
    """Return a stand-in for keys that nothing reads. Its items have zero bytes, but it can be indexed."""
    return np.empty(row_count, [])


def hash_splitmix64(bits: RowKeys) -> RowKeys:
    """Apply the SplitMix64 finalizer to each element."""
    return _mix_in_place(np.array(bits))


def _mix_in_place(bits: RowKeys) -> RowKeys:
    """Overwrite `bits` with its hashes. Allocating temporary arrays would take longer than the arithmetic."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= np.uint64(factor)
    bits ^= bits >> 31
    return bits


def compute_entry_keys(column_indices: Indices, values: np.ndarray) -> RowKeys:
    """Hash each (column index, value) pair. A zero hashes to 0, so that sparse rows may omit their zeros."""
    bits = values if values.dtype == np.uint64 else values.astype(np.float64).view(np.uint64)
    column_hashes = hash_splitmix64(np.atleast_1d(column_indices).astype(np.uint64) + 1)
    keys = _mix_in_place(bits ^ column_hashes)
    keys *= values != 0
    return keys


def compute_row_keys(x: Features, level_columns: range = range(0)) -> RowKeys:
    """Hash each stored row to the sum of its entry keys, ignoring the encoding folds in `level_columns`."""
    if not isinstance(x, np.ndarray):
        is_level = (level_columns.start <= x.indices) & (x.indices < level_columns.stop)
        entry_keys = compute_entry_keys(x.indices, np.where(is_level, np.floor(x.data), x.data))
        return np.asarray(np.diff(np.append(np.uint64(0), np.cumsum(entry_keys))[x.indptr]))
    if x.dtype == np.float16 and x.shape[1] % 4 == 0:
        x = np.ascontiguousarray(x).view(np.uint64)  # Backbone features are wide, so hash four values at a time.
    chunk_size = max(1, _HASH_CHUNK_VALUES // x.shape[1])
    keys = []
    for start in range(0, len(x), chunk_size):
        chunk = x[start : start + chunk_size]
        if level_columns:
            chunk = np.hstack([chunk[:, : level_columns.start], np.floor(chunk[:, level_columns.start :])])
        keys.append(compute_entry_keys(np.arange(x.shape[1]), chunk).sum(1))
    return np.concatenate(keys)
