"""Selects and groups rows for leave-one-out margins.

Duplicate rows, the rows of a user-defined group, and all their views are excluded together. A *sample* is a
(row, view) pair; samples are indexed in view-major order.
"""

from collections.abc import Iterator

import numpy as np

from codebooks.arrays import Indices
from tasks.storage.row_keys import hash_splitmix64
from tasks.subsets.subset import DatasetSubset

MAX_GROUP_SAMPLES = 256  # the cost of excluding a group is cubic in its size
DECODER_ROWS_PER_CLASS = 32  # a decoder is fitted on this many rows per class,
DECODER_ROWS = 1 << 15  # or on more, up to this total
TUNING_SAMPLES = 4096  # the approximate number on which a ridge penalty is tuned


def can_exclude_groups(subset: DatasetSubset) -> bool:
    """Return whether all groups are small enough and the unaugmented view, which is scored, is a training view."""
    max_group_size = 1 if subset.groups is None else np.bincount(subset.groups).max()
    has_plain_view = subset.views[0].fingerprint == subset.features.fingerprint
    return bool(has_plain_view and max_group_size * len(subset.views) <= MAX_GROUP_SAMPLES)


def select_decoder_rows(subset: DatasetSubset) -> Indices:
    """Return the ascending indices of a pseudorandom selection of each class's rows, extended to whole groups."""
    label_bits = np.uint64(subset.class_count.bit_length())
    keys = subset.labels.astype(np.uint64) << (np.uint64(64) - label_bits) | _hash_groups(subset) >> label_bits
    order = np.argsort(keys)  # by class and then by hash, several times as fast as `np.lexsort`
    class_sizes = np.bincount(subset.labels)
    rank_in_class = np.arange(len(order)) - np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
    max_rank = max(DECODER_ROWS_PER_CLASS, DECODER_ROWS // subset.class_count)
    groups = _get_groups(subset)
    return np.flatnonzero(np.isin(groups, groups[order[rank_in_class < max_rank]]))


def select_tuning_rows(subset: DatasetSubset) -> Indices:
    """Return the ascending indices of pseudorandom whole groups with about `TUNING_SAMPLES` samples in total."""
    hashes = _hash_groups(subset)
    row_count = min(len(hashes), max(1, TUNING_SAMPLES // len(subset.views)))
    return np.flatnonzero(hashes <= np.sort(hashes)[row_count - 1])[: 4 * row_count]


def split_whole_groups(subset: DatasetSubset, indices: Indices, chunk_size: int) -> list[Indices]:
    """Partition the positions in `indices` into ascending chunks of about `chunk_size` that split no group."""
    _, first_positions, group_indices = np.unique(_get_groups(subset, indices), return_index=True, return_inverse=True)
    chunk_indices = first_positions[group_indices] // chunk_size
    order = np.argsort(chunk_indices, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunk_indices[order])) + 1)


def get_sample_indices(subset: DatasetSubset, indices: Indices) -> Indices:
    """Return the sample indices of the rows `indices` in all views."""
    return (len(subset) * np.arange(len(subset.views))[:, None] + indices).ravel()


def iter_groups_by_size(subset: DatasetSubset, indices: Indices) -> Iterator[Indices]:
    """Yield positions in `get_sample_indices(subset, indices)`, as one [groups, members] array per group size.

    A group with more than `MAX_GROUP_SAMPLES` members is split.
    """
    groups = np.tile(_get_groups(subset, indices), len(subset.views))
    order = np.argsort(groups, kind="stable")
    rank_in_group = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    starts = np.flatnonzero(rank_in_group % MAX_GROUP_SAMPLES == 0)
    sizes = np.diff(starts, append=len(order))
    for size in np.unique(sizes):
        yield order[starts[sizes == size, None] + np.arange(size)]


def _get_groups(subset: DatasetSubset, indices: Indices | None = None) -> Indices:
    indices = np.arange(len(subset)) if indices is None else indices
    return indices if subset.groups is None else subset.groups[indices]


def _hash_groups(subset: DatasetSubset) -> np.ndarray:
    return hash_splitmix64(_get_groups(subset).astype(np.uint64) + np.uint64(1))
