"""The training samples, normal equations and leave-one-out residuals that ridge and kernel heads share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from codebooks.arrays import Indices
from tasks.heads.backends import Array, ArrayBackend, add_lower_gram, pack_lower_triangle
from tasks.heads.base import can_sum_by_class
from tasks.heads.datatypes import NamedArrays
from tasks.heads.leave_one_out import get_sample_indices, iter_groups_by_size
from tasks.subsets.subset import DatasetSubset, Targets

CHUNK_ROWS = 2048


def iter_sample_chunks(
    subset: DatasetSubset, sample_indices: Indices, backend: ArrayBackend
) -> Iterator[tuple[Array, Indices]]:
    """Yield the preprocessed features of the ascending `sample_indices`, and their rows' indices in `subset`."""
    view_indices, indices = np.divmod(sample_indices, len(subset))
    for view_index, view in enumerate(subset.views):
        indices_in_view = indices[view_indices == view_index]
        for positions, features in view.take_rows(subset.row_indices[indices_in_view]):
            for start in range(0, len(positions), CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                yield backend.preprocess(features[chunk]), indices_in_view[positions[chunk]]


class TrainingSamples:
    """The (row, view) pairs of a subset, in view-major order. A class that a column omits has the target 0.

    `subset` is a result of `normalize_row_weights`, or a partition of one.
    """

    def __init__(self, subset: DatasetSubset, targets: Targets, backend: ArrayBackend) -> None:
        self.subset = subset
        self.targets = targets
        self.backend = backend
        self.count = len(subset) * len(subset.views)
        self.row_weights = np.ones(len(subset), np.float32) if subset.weights is None else subset.weights

    def load(self, sample_indices: Indices) -> tuple[Array, Array, Array]:
        """Return the preprocessed features, the targets and the weights of the ascending `sample_indices`."""
        chunks, chunk_indices = zip(*iter_sample_chunks(self.subset, sample_indices, self.backend), strict=True)
        indices = np.concatenate(chunk_indices)
        targets = self._load_targets(self.subset.labels[indices])
        return self.backend.xp.concat(chunks), targets, self.backend.from_numpy(self.row_weights[indices])

    def group_samples(self, indices: Indices) -> tuple[Indices, list[Array]]:
        """Return the sample indices of the rows `indices`, and their groups for `compute_left_out_residuals`."""
        groups = [self.backend.from_numpy(members) for members in iter_groups_by_size(self.subset, indices)]
        return get_sample_indices(self.subset, indices), groups

    def sum_equations(self, build_design: Callable[[Array], Array], width: int) -> NamedArrays:
        """Sum the weighted normal equations of all code columns. `build_design` maps features to [rows, width].

        `normal` is the packed Gram matrix. `right_sides` has the summed design rows of each class if
        `can_sum_by_class`, and otherwise their product with each column's targets and then with a constant 1.
        """
        backend = self.backend
        targets = replace(self.targets, columns=range(self.targets.codebook.column_count))
        by_class = can_sum_by_class(targets, width)
        normal = backend.zeros(width, width)
        right_sides = backend.zeros(targets.label_count if by_class else len(targets.columns) + 1, width)
        for x, indices in iter_sample_chunks(self.subset, np.arange(self.count), backend):
            labels = self.subset.labels[indices]
            root_weights = self.row_weights[indices, None] ** 0.5
            design = build_design(x)
            if self.subset.weights is not None:
                design *= backend.from_numpy(root_weights)
            add_lower_gram(normal, design.T)
            if by_class:
                coordinates = labels, np.arange(len(labels))
                membership = sparse.coo_array((root_weights[:, 0], coordinates), (targets.label_count, len(labels)))
                classes, class_sums = backend.sum_by_class(membership, design)
                right_sides[classes] += class_sums
            else:
                values = np.hstack([targets.get_regression_targets(labels) * root_weights, root_weights])
                right_sides += backend.from_numpy(values).T @ design
        return {"normal": pack_lower_triangle(backend.to_numpy(normal)), "right_sides": backend.to_numpy(right_sides)}

    def compute_moments(self, sums: NamedArrays, offsets: Array = 0) -> Array:
        """Return the product [width, columns] of the design matrix and the targets minus `offsets` [columns]."""
        right_sides = self.backend.from_numpy(sums["right_sides"])
        if can_sum_by_class(self.targets, right_sides.shape[1]):
            return right_sides.T @ (self._load_targets(np.arange(len(right_sides))) - offsets)
        columns = self.targets.columns
        return right_sides[columns.start : columns.stop].T - right_sides[-1][:, None] * offsets

    def sum_target_squares(self, offsets: Array = 0) -> Array:
        """Return each column's weighted sum of squares of the targets minus `offsets` [columns]."""
        label_weights = len(self.subset.views) * np.bincount(self.subset.labels, self.row_weights).astype(np.float32)
        total = self.backend.zeros(len(self.targets.columns))
        for start in range(0, len(label_weights), CHUNK_ROWS):
            labels = np.arange(start, min(start + CHUNK_ROWS, len(label_weights)))
            total += self.backend.from_numpy(label_weights[labels]) @ (self._load_targets(labels) - offsets) ** 2
        return total

    def _load_targets(self, labels: Indices) -> Array:
        return self.backend.from_numpy(np.asarray(self.targets.get_regression_targets(labels), np.float32))


def compute_left_out_residuals(
    backend: ArrayBackend, residuals: Array, factor: Array, groups: Sequence[Array], is_complement: bool
) -> Array:
    """Return each sample's residuals under a fit that excludes its group.

    A least-squares fit has the residuals M y for a symmetric M. Without the group g, the residuals of g are
    inverse(M[g, g]) (M y)[g].

    `residuals` [samples, columns] is M y. M is `factor @ factor.T`, or with `is_complement` the identity minus that.
    `groups` has positions in `residuals`, as one [groups, members] array per group size.
    """
    result = backend.zeros(*residuals.shape)
    for members in groups:
        is_singleton = members.shape[1] == 1  # the solve is then a division, which is much faster
        if is_singleton:
            blocks = backend.xp.einsum("ij,ij->i", factor, factor)[members, None]
        else:
            group_factors = factor[members]  # [groups, members, rank]
            blocks = group_factors @ group_factors.mT
        if is_complement:
            blocks = backend.eye(members.shape[1]) - blocks
        result[members] = residuals[members] / blocks if is_singleton else backend.solve(blocks, residuals[members])
    return result
