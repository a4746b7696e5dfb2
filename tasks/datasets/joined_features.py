"""Rows that consist of a table's stored features and of embeddings, which are stored apart in half precision."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import override

import numpy as np
from scipy import sparse

from codebooks.arrays import Indices
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.storage.shards import Features, read_shard


@dataclass(frozen=True)
class JoinedFeatureSet(FeatureSet):
    """Its own shards hold the embeddings, which are joined to the rows of `table` on reading.

    The rows of each shard are in one shard of `table`.
    """

    table: FeatureSet = field(kw_only=True)

    @override
    def iter_batches(self) -> Iterator[RowBatch]:
        chunks = self.take_rows(np.arange(sum(self.shard_sizes)))
        for shard, (_, features) in zip(map(read_shard, self.paths), chunks, strict=True):
            yield RowBatch(shard["id"], shard["label"], features)

    @override
    def take_rows(self, row_indices: Indices) -> Iterator[tuple[Indices, Features]]:
        for indices, embeddings in super().take_rows(row_indices):
            [(_, table_rows)] = self.table.take_rows(row_indices[indices])
            yield indices, join_features([table_rows, embeddings])


def join_features(parts: list[Features]) -> Features:
    """Concatenate the columns of matrices. The result is sparse if one of them is."""
    if not any(map(sparse.issparse, parts)):
        return np.hstack(parts)
    return sparse.hstack([part if sparse.issparse(part) else _convert_to_csr(part) for part in parts], format="csr")


def _convert_to_csr(x: np.ndarray) -> sparse.csr_array:
    """Store every value, since SciPy's search for zeros takes several times as long."""
    indices = np.tile(np.arange(x.shape[1], dtype=np.int32), len(x))
    offsets = x.shape[1] * np.arange(len(x) + 1, dtype=np.int32)
    return sparse.csr_array((x.astype(np.float32).ravel(), indices, offsets), x.shape)
