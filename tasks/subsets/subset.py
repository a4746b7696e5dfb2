"""Labeled rows with their preprocessor, their split into training and held-out subsets, and their binary targets."""

import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks import Codebook, MatrixCodebook
from codebooks.arrays import Floats, Indices, Labels, Signs
from codebooks.graph_codes import TreeCodebook
from tasks.datasets.features import FeatureSet, LabeledRows
from tasks.preprocessing.preprocessor import Preprocessor, normalize_sparse_rows
from tasks.runtime.memory import release_free_memory
from tasks.storage.row_keys import create_absent_keys

NEVER_HELD_OUT = -1  # the fold of a row that always trains
MEAN_BATCH_ENTRIES = 1 << 21  # of the class means that are computed together, before they are pruned


@dataclass(frozen=True, eq=False)
class DatasetSubset(LabeledRows):
    """Labeled rows with the preprocessor that converts them to the heads' input."""

    preprocessor: Preprocessor
    views: Sequence[FeatureSet]  # augmented versions of `features`, or `[features]` without augmentation

    def get_ground_truth(self, indices: Indices) -> Indices | sparse.csr_array:
        """Return the class indices of the rows at `indices`, or their tags [rows, classes]."""
        return self.labels[indices] if self.tags is None else self.tags[self.labels[indices]]

    def build_class_membership(self, class_count: int) -> sparse.csr_array:
        """Return an indicator matrix [classes, rows]."""
        if self.tags is not None:
            return self.tags[self.labels].T.tocsr()
        coordinates = self.labels, np.arange(len(self))
        return sparse.csr_array((np.ones(len(self), np.float32), coordinates), (class_count, len(self)))

    def compute_class_sizes(self, class_count: int) -> list[float]:
        """Return the total row weight of each class."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        label_weights = np.bincount(self.labels, weights, class_count if self.tags is None else self.tags.shape[0])
        sizes: list[float] = (label_weights if self.tags is None else label_weights @ self.tags).tolist()
        return sizes

    def compute_row_weights(self, balance: float) -> Floats:
        """Return row weights with a mean of 1. With a `balance` of 1, all classes have the same total weight."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        weights = weights / np.maximum(np.bincount(self.labels, weights), 1e-30)[self.labels] ** balance
        return np.asarray(weights / weights.mean(), np.float32)

    def load_sparse_rows(self) -> sparse.csr_array:
        """Load all rows into memory, preprocessed."""
        release_free_memory()
        values = bytearray()  # It grows in place, whereas stacking the chunks would hold the rows twice.
        indices = bytearray()
        row_sizes = [np.zeros(1, np.int64)]
        for _, chunk in self.iter_chunks():
            x = self.preprocessor.apply(chunk)
            values += np.ascontiguousarray(x.data, np.float32).data
            indices += np.ascontiguousarray(x.indices, np.int32).data
            row_sizes.append(np.diff(x.indptr))
        indptr = np.concatenate(row_sizes).cumsum()
        indptr = indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr
        arrays = np.frombuffer(values, np.float32), np.frombuffer(indices, np.int32), indptr
        return sparse.csr_array(arrays, (len(self), self.preprocessor.width))

    def compute_sparse_class_means(
        self, class_count: int, max_entries: int = 2**31 - 1, exponent: float = 1
    ) -> sparse.csr_array:
        """Return the class means [classes, width] of sparse rows, scaled to unit length.

        Before scaling, each mean keeps its `max_entries` largest entries, whose magnitudes are raised to `exponent`.
        """
        x = self.load_sparse_rows()
        membership = self.build_class_membership(class_count).astype(np.float32)
        # With 64-bit indices, SciPy would convert those of `x` in each product.
        membership.indices, membership.indptr = sparse.safely_cast_index_arrays(membership, x.indptr.dtype)
        entry_counts = np.minimum(membership @ np.diff(x.indptr), x.shape[1])  # an upper bound for each class
        batch_starts = np.unique(np.cumsum(entry_counts) // MEAN_BATCH_ENTRIES, return_index=True)[1]
        batches = []
        for start, stop in itertools.pairwise([*batch_starts, class_count]):
            sums = membership[start:stop] @ x
            for row in np.flatnonzero(np.diff(sums.indptr) > max_entries):
                values = sums.data[sums.indptr[row] : sums.indptr[row + 1]]
                values[np.argpartition(np.abs(values), -max_entries)[:-max_entries]] = 0
            sums.eliminate_zeros()
            sums.data = np.sign(sums.data) * np.abs(sums.data) ** exponent
            batches.append(normalize_sparse_rows(sums.copy()))  # The copy frees the pruned entries.
        del x
        return sparse.vstack(batches, format="csr")


class SparseRowCache:
    """Holds the rows of the latest subset for the threads of one process. It is pickled as None."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[DatasetSubset, sparse.csr_array] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def load_rows(self, subset: DatasetSubset) -> sparse.csr_array:
        """Return `subset.load_sparse_rows()`, which the caller must not modify."""
        with self._lock:
            if subset not in self._rows:
                self._rows.clear()
                self._rows[subset] = subset.load_sparse_rows()
            return self._rows[subset]


class Split(NamedTuple):
    """Training and held-out subsets.

    With `folds`, validation rows are also training rows: each is scored by heads that were trained without its fold.
    """

    training: DatasetSubset
    held_out: dict[str, DatasetSubset]  # "validation", then "test". An empty subset is omitted.
    folds: Indices | None = None  # for each training row, a fold index or NEVER_HELD_OUT
    # For each fold, one that was fitted without it. Empty if the folds share the preprocessor of `training`.
    fold_preprocessors: tuple[Preprocessor, ...] = ()

    @property
    def scored_on(self) -> str:
        """The name of the held-out subset whose scores are reported."""
        return "test" if "test" in self.held_out else "validation"

    def with_preprocessor(self, preprocessor: Preprocessor) -> "Split":
        """Return the split with `preprocessor` in every subset. `fold_preprocessors` are kept."""
        held_out = {name: replace(subset, preprocessor=preprocessor) for name, subset in self.held_out.items()}
        return self._replace(training=replace(self.training, preprocessor=preprocessor), held_out=held_out)

    def without_keys(self) -> "Split":
        """Return the split with 32-bit indices and without row keys and groups, which only closed-form heads read."""

        def compact(subset: DatasetSubset) -> DatasetSubset:
            index_type: type[np.int32 | np.int64] = np.int32 if sum(subset.features.shard_sizes) < 2**31 else np.int64
            row_indices: Indices = subset.row_indices.astype(index_type, copy=False)
            return replace(subset, row_indices=row_indices, row_keys=create_absent_keys(len(subset)), groups=None)

        held_out = {name: compact(subset) for name, subset in self.held_out.items()}
        return self._replace(training=compact(self.training), held_out=held_out)

    def get_fold_splits(self) -> list["Split"]:
        """Return one split for each fold, which trains on the other rows and validates on the fold."""
        masks = [] if self.folds is None else [self.folds == fold for fold in range(self.folds.max() + 1)]
        select_rows = self.training.select_rows
        splits = [Split(select_rows(~mask), {"validation": select_rows(mask)}) for mask in masks]
        if not self.fold_preprocessors:
            return splits
        return [split.with_preprocessor(self.fold_preprocessors[index]) for index, split in enumerate(splits)]

    def get_final_split(self) -> "Split":
        """Return the rows on which the model's own heads train, and the subsets that are disjoint from them."""
        if self.folds is None:
            return self
        return Split(self.training, {name: subset for name, subset in self.held_out.items() if name != "validation"})

    def with_folds(self, folds: Indices) -> "Split":
        """Return the split with `folds`, whose rows become the validation subset."""
        validation = self.training.select_rows(folds != NEVER_HELD_OUT)
        others = {name: subset for name, subset in self.held_out.items() if name != "validation"}
        return self._replace(held_out={"validation": validation, **others}, folds=folds)

    def limit_folds(self, row_count: int) -> "Split":
        """Keep the fewest leading folds that hold out at least `row_count` rows."""
        if self.folds is None:
            return self
        last_fold = np.searchsorted(np.cumsum(np.bincount(self.folds[self.folds != NEVER_HELD_OUT])), row_count)
        return self.with_folds(np.where(self.folds <= last_fold, self.folds, NEVER_HELD_OUT))


class TargetGroup(NamedTuple):
    """Codebook columns that train on the same rows, and the distinct sign patterns of those rows."""

    columns: range
    row_indices: Indices  # ascending
    pattern_labels: Indices  # the argument for `Targets.get_sign_patterns`
    pattern_indices: Indices  # for each row, an index into `pattern_labels`


@dataclass(frozen=True, eq=False)
class Targets:
    """Maps labels to their signs in `columns`. A sign of 0 excludes the row from that column."""

    codebook: Codebook
    columns: range

    @property
    def label_count(self) -> int:
        """The number of distinct labels."""
        return self.codebook.class_count

    @cached_property
    def sign_matrix(self) -> Signs:
        """The signs of all labels, [labels, columns]."""
        return self.get_sign_patterns(np.arange(self.label_count), self.columns)

    def get_sign_patterns(self, labels: Labels, columns: range) -> Signs:
        """Return the signs [labels, columns] without building `sign_matrix`, which may be too large."""
        return self.codebook.get_signs(labels, columns)

    def get_signs(self, labels: Labels) -> Signs:
        """Return the signs [rows, columns] of rows with these labels."""
        return self.sign_matrix[labels]

    def get_regression_targets(self, labels: Labels) -> Floats | Signs:
        """Return the targets [rows, columns] of least-squares heads: soft codewords if there are any, else signs."""
        if not isinstance(self.codebook, MatrixCodebook):
            return self.get_signs(labels)
        return self.codebook.regression_targets[labels, self.columns.start : self.columns.stop]

    def iter_column_signs(self, labels: Labels) -> Iterator[Signs]:
        """Yield the signs [rows] of each column."""
        return (column[labels] for column in self.sign_matrix.T)

    def compute_side_weights(self, labels: Labels, weights: Floats) -> list[tuple[float, float]]:
        """Return the total weights of each column's positive rows and negative rows."""
        totals = np.bincount(labels, weights, self.label_count)
        return [(totals[column > 0].sum(), totals[column < 0].sum()) for column in self.sign_matrix.T]

    def compute_mean_signs(self, labels: Labels, weights: Floats) -> NDArray[np.float64]:
        """Return the weighted mean sign of each column. `weights` must have a mean of 1."""
        return np.asarray(np.bincount(labels, weights, self.label_count) / len(labels) @ self.sign_matrix)

    def count_column_rows(self, labels: Labels) -> NDArray[np.float64]:
        """Return the number of rows with these labels that each column of the codebook trains on."""
        sizes = np.bincount(labels, minlength=self.label_count)
        groups = list(self.codebook.iter_column_groups(range(self.codebook.column_count)))
        row_counts = np.array([sizes[classes].sum() for _, classes in groups], np.float64)
        return np.repeat(row_counts, [len(columns) for columns, _ in groups])

    def iter_groups(self, subset: DatasetSubset) -> Iterator[TargetGroup]:
        """Partition `columns` into groups that train on the same rows of `subset`."""
        membership = subset.build_class_membership(self.codebook.class_count)
        for columns, classes in self.codebook.iter_column_groups(self.columns):
            row_indices = np.sort(membership[classes].indices)
            yield TargetGroup(columns, row_indices, classes, np.searchsorted(classes, subset.labels[row_indices]))

    def derive_column_seeds(self, seed: int) -> list[int]:
        """Derive a seed from each column's signs, so that it does not depend on the column's index."""
        digests = (hashlib.sha256(f"{seed}:".encode() + column.tobytes()).digest() for column in self.sign_matrix.T)
        return [int.from_bytes(digest[:7]) for digest in digests]


@dataclass(frozen=True, eq=False)
class TagTargets(Targets):
    """Targets of multi-label rows in a tree code. A label is the index of a tag set.

    A node is active for a row if one of the row's tags is below it. The node's column trains on the rows for which
    its parent is active, and is positive for those for which the node itself is.
    """

    codebook: TreeCodebook
    active_nodes: sparse.csr_array  # [tag sets, nodes]. The root is always active.

    @property
    @override
    def label_count(self) -> int:
        return int(self.active_nodes.shape[0])

    @override
    def get_sign_patterns(self, labels: Labels, columns: range) -> Signs:
        active_nodes = self.active_nodes[labels]
        parents, parent_indices = np.unique(self.codebook.parents[columns.start : columns.stop], return_inverse=True)
        is_active = active_nodes[:, columns.start + 1 : columns.stop + 1].toarray()
        return np.asarray(2 * is_active - active_nodes[:, parents].toarray()[:, parent_indices], np.int8)

    @override
    def get_signs(self, labels: Labels) -> Signs:
        return self.get_sign_patterns(labels, self.columns)  # `sign_matrix` is too large for a block of all columns.

    @override
    def compute_mean_signs(self, labels: Labels, weights: Floats) -> NDArray[np.float64]:
        fractions = np.bincount(labels, weights, self.label_count) / len(labels) @ self.active_nodes
        columns = np.array(self.columns)
        return np.asarray(2 * fractions[columns + 1] - fractions[self.codebook.parents[columns]])

    @override
    def count_column_rows(self, labels: Labels) -> NDArray[np.float64]:
        node_sizes = np.bincount(labels, minlength=self.label_count) @ self.active_nodes
        return np.asarray(node_sizes[self.codebook.parents], np.float64)

    @override
    def iter_groups(self, subset: DatasetSubset) -> Iterator[TargetGroup]:
        node_rows = self.active_nodes[subset.labels].tocsc()
        for columns, _ in self.codebook.iter_column_groups(self.columns):
            parent = self.codebook.parents[columns.start]
            row_indices = node_rows.indices[node_rows.indptr[parent] : node_rows.indptr[parent + 1]]
            yield TargetGroup(columns, row_indices, *np.unique(subset.labels[row_indices], return_inverse=True))


def build_targets(codebook: Codebook, training: DatasetSubset) -> Targets:
    """Return the targets of the training rows in all columns of `codebook`."""
    if training.tags is None:
        return Targets(codebook, range(codebook.column_count))
    assert isinstance(codebook, TreeCodebook)
    root = sparse.csr_array(np.ones((training.tags.shape[0], 1), np.int8))
    other_nodes = sparse.csr_array((training.tags @ codebook.build_ancestor_matrix()).sign(), dtype=np.int8)
    return TagTargets(codebook, range(codebook.column_count), sparse.hstack([root, other_nodes], format="csr"))
