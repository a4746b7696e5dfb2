"""Give the rows of a group one encoding fold, so that no row's target encoding contains its group's labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Indices
from tasks.datasets.features import FeatureSet
from tasks.datasets.joined_features import JoinedFeatureSet
from tasks.storage.row_keys import assign_encoding_folds, pack_levels, unpack_levels
from tasks.storage.shards import Features
from tasks.subsets.subset import DatasetSubset


@dataclass(frozen=True)
class GroupedFeatureSet(FeatureSet):
    """A feature set whose `take_rows` replaces the stored encoding folds, which depend on the row index alone."""

    encoding_folds: NDArray[np.int8] = field(kw_only=True, compare=False)  # for each stored row

    @override
    def take_rows(self, row_indices: Indices) -> Iterator[tuple[Indices, Features]]:
        columns = self.schema.level_columns
        for indices, stored in super().take_rows(row_indices):
            folds = self.encoding_folds[row_indices[indices]].astype(np.intp)
            chunk = stored.copy()
            if isinstance(chunk, np.ndarray):
                levels = chunk[:, columns.start : columns.stop]
                levels[:] = pack_levels(unpack_levels(levels).keys, folds[:, None])
            else:  # A training row's fold is positive, so all of its levels are stored entries.
                entries = np.flatnonzero((columns.start <= chunk.indices) & (chunk.indices < columns.stop))
                entry_rows = np.searchsorted(chunk.indptr, entries, side="right") - 1
                chunk.data[entries] = pack_levels(unpack_levels(chunk.data[entries]).keys, folds[entry_rows])
            yield indices, chunk


def group_encoding_folds(rows: DatasetSubset) -> DatasetSubset:
    """Return `rows` with the encoding fold of each group's first row for all rows of that group."""
    if rows.groups is None or not rows.features.schema.level_columns:
        return rows
    folds = assign_encoding_folds(0, sum(rows.features.shard_sizes)).astype(np.int8)
    _, first_rows, row_groups = np.unique(rows.groups, return_index=True, return_inverse=True)
    folds[rows.row_indices] = folds[rows.row_indices[first_rows[row_groups]]]

    def regroup(features: FeatureSet) -> FeatureSet:
        if isinstance(features, JoinedFeatureSet):
            return replace(features, table=regroup(features.table))
        return GroupedFeatureSet(**vars(features), encoding_folds=folds)

    return replace(rows, features=regroup(rows.features), views=list(map(regroup, rows.views)))
