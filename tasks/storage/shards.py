"""Feature shards: uncompressed Arrow IPC files of one record batch, read through a memory map."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from codebooks import InputError
from codebooks.arrays import Indices
from tasks.storage.files import write_atomically
from tasks.storage.paths import S3Path, StoragePath, get_local_path

MAX_SPARSE_INDEX = 2**31 - 2
MAX_MAPPED_VALUES = 1 << 25  # gathered before the memory maps are closed, which bounds a process's resident memory

Features = Any  # [rows, width]: a float array, or a SciPy CSR array of float32


def write_shard(path: StoragePath, features: Features, **columns: pa.Array) -> None:
    """Write dense or sparse `features` atomically, with further `columns` of one value per row."""
    if isinstance(features, np.ndarray):
        columns["features"] = pa.FixedSizeListArray.from_arrays(pa.array(features.reshape(-1)), features.shape[1])
    else:
        offsets = features.indptr.astype(np.int64)
        columns["indices"] = pa.LargeListArray.from_arrays(offsets, features.indices.astype(np.int32, copy=False))
        columns["values"] = pa.LargeListArray.from_arrays(offsets, features.data)
    write_batch(path, pa.record_batch(columns))


def write_batch(path: StoragePath, batch: pa.RecordBatch) -> None:
    """Write any record batch atomically, in the format that `read_shard` reads."""
    with write_atomically(path) as partial, pa.ipc.new_file(str(partial), batch.schema) as writer:
        writer.write_batch(batch)


def read_shard(path: StoragePath) -> pa.RecordBatch:
    """Memory-map a shard. Raise InputError if it is missing or truncated."""
    try:
        with pa.memory_map(str(get_local_path(path))) as file:
            return pa.ipc.open_file(file).get_batch(0)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: damaged or missing shard ({error})") from None


def combine_into_batch(table: pa.Table) -> pa.RecordBatch:
    """Convert `table`, which may be empty, to exactly one record batch."""
    # `combine_chunks` copies even a single chunk.
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return pa.record_batch(columns, schema=table.schema)


def get_shard_features(shard: pa.RecordBatch, width: int) -> Features:
    """Return a read-only view of the mapped features. Only sparse shards need `width`."""
    if "features" in shard.schema.names:
        return shard["features"].flatten().to_numpy().reshape(len(shard), -1)
    from scipy.sparse import csr_array

    values, indices = (shard[name].flatten().to_numpy() for name in ("values", "indices"))
    offsets = shard["indices"].offsets.to_numpy()
    offsets = offsets.astype(np.int32) if offsets[-1] < 2**31 else offsets
    return csr_array((values, indices, offsets), (len(shard), width))


def slice_evenly(row_count: int, slice_count: int) -> list[slice]:
    """Return `slice_count` consecutive slices of `row_count` rows, whose lengths differ by at most 1."""
    return [slice(row_count * i // slice_count, row_count * (i + 1) // slice_count) for i in range(slice_count)]


def group_rows_by_shard(sizes: list[int], rows: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """Yield (shard index, positions in `rows`, row indices in that shard). `rows` counts across shards of `sizes`."""
    offsets = np.cumsum([0, *sizes])
    order = np.argsort(rows, kind="stable")
    bounds = np.searchsorted(rows[order], offsets)
    for shard_index in np.flatnonzero(np.diff(bounds)):
        positions = order[bounds[shard_index] : bounds[shard_index + 1]]
        yield int(shard_index), positions, rows[positions] - offsets[shard_index]


def mark_immutable(path: StoragePath) -> StoragePath:
    """Mark a content-addressed file, so that its local copy is used without a request to S3."""
    return replace(path, immutable=True) if isinstance(path, S3Path) else path


class RowReferences:
    """Rows whose dense features are stored in other shards, in any order.

    `rows` has the columns `shard`, a dictionary-encoded file name in `directory`, and `row`, an index in that file.
    """

    def __init__(self, directory: StoragePath, rows: pa.RecordBatch) -> None:
        self.directory = directory
        self.shard_names = rows["shard"].dictionary
        self.shard_indices = rows["shard"].indices.to_numpy()
        self.row_indices = rows["row"].to_numpy()
        self._mapped_shards: dict[int, Features] = {}
        self._gathered_count = 0

    def gather_features(self, rows: Indices) -> Features:
        """Return a copy of the features of `rows`, of shape [rows, width]."""
        if self._gathered_count > MAX_MAPPED_VALUES:
            self._mapped_shards = {}
            self._gathered_count = 0
        order = np.argsort(self.shard_indices[rows], kind="stable")
        shard_indices, starts = np.unique(self.shard_indices[rows][order], return_index=True)
        first_shard = self._map_shard(int(shard_indices[0]))
        features = np.empty((len(rows), first_shard.shape[1]), first_shard.dtype)
        for shard_index, positions in zip(shard_indices.tolist(), np.split(order, starts[1:]), strict=True):
            features[positions] = self._map_shard(shard_index)[self.row_indices[rows[positions]]]
        self._gathered_count += features.size
        return features

    def _map_shard(self, index: int) -> Features:
        if index not in self._mapped_shards:
            path = mark_immutable(self.directory / self.shard_names[index].as_py())
            self._mapped_shards[index] = get_shard_features(read_shard(path), width=0)
        return self._mapped_shards[index]
