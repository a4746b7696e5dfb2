"""Find and merge duplicate rows by their 64-bit keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from codebooks.arrays import Indices
from tasks.datasets.features import LabeledRows, Partition, map_partitions
from tasks.runtime.executor import Executor
from tasks.storage.row_keys import RowKeys, compute_row_keys
from tasks.storage.shards import Features

MAX_LABEL_NOISE = 0.05  # the fraction of duplicate rows whose conflicting labels still count as labeling errors


def compute_stored_row_keys(rows: LabeledRows, executor: Executor) -> RowKeys:
    """Return the key of each of `rows`, whose own `row_keys` are not read."""
    return np.concatenate(list(map_partitions(_hash_partition, rows, executor)))


def _hash_partition(partition: Partition[LabeledRows]) -> RowKeys:
    level_columns = partition.rows.features.schema.level_columns
    return np.concatenate([compute_row_keys(chunk, level_columns) for _, chunk in partition.rows.iter_chunks()])


def merge_duplicate_rows(x: Features, labels: Indices, weights: np.ndarray) -> tuple[Features, Indices, np.ndarray]:
    """Merge the copies of each row and sum their weights, so that a weight of 2 equals a repeated row."""
    if sparse.issparse(x):
        x = sparse.csr_array(x, copy=True)
        x.sum_duplicates()
    distinct_indices = np.unique(compute_row_keys(x), return_inverse=True)[1]
    if is_mostly_duplicates(distinct_indices) and has_conflicting_labels(distinct_indices, labels):
        return x, labels, weights
    pairs = np.stack([distinct_indices, labels], 1)
    _, first_indices, merged_indices = np.unique(pairs, return_index=True, return_inverse=True, axis=0)
    return x[first_indices], labels[first_indices], np.bincount(merged_indices.ravel(), weights)


def is_mostly_duplicates(distinct_indices: Indices) -> bool:
    """Return whether most rows have a duplicate, given each row's index among the distinct rows."""
    return bool(2 * (np.bincount(distinct_indices)[distinct_indices] > 1).sum() > len(distinct_indices))


def has_conflicting_labels(distinct_indices: Indices, labels: Indices) -> bool:
    """Return whether equal rows often differ in label.

    Such rows are not copies but independent observations, as in a table of a few categorical columns.
    """
    sizes = np.bincount(distinct_indices)
    majority_sizes = sparse.csr_array((np.ones(len(labels)), (distinct_indices, labels))).max(1).toarray().ravel()
    return bool((sizes - majority_sizes).sum() > MAX_LABEL_NOISE * sizes[sizes > 1].sum())


def find_duplicate_indices(keys: RowKeys, reference_keys: RowKeys) -> tuple[Indices, Indices]:
    """Return the indices of the `keys` that occur in `reference_keys`, and of their first occurrences there."""
    candidates = np.flatnonzero(pc.is_in(reference_keys, pa.array(keys)))  # A small hash table is faster to build.
    positions = pc.index_in(keys, pa.array(reference_keys[candidates]))
    return np.flatnonzero(positions.is_valid()), candidates[positions.drop_null().to_numpy()]
