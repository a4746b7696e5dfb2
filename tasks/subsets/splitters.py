"""Select the held-out rows: a fraction, or folds. No group is split, and every class keeps training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, override

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from tasks.datasets import duplicates
from tasks.datasets.features import FeatureSet, LabeledRows
from tasks.datasets.labels import build_tag_sets
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.storage.row_keys import create_absent_keys
from tasks.subsets.encoding_folds import group_encoding_folds
from tasks.subsets.subset import NEVER_HELD_OUT, DatasetSubset, Split


@dataclass(frozen=True, eq=False)
class Dataset:
    """The feature sets and the classes of a run, after encoding."""

    train: FeatureSet
    classes: list[str]  # of the training rows, in the order of the codebook's rows
    test: FeatureSet | None = None
    validation: FeatureSet | None = None  # user-supplied
    views: Sequence[FeatureSet] = ()  # augmented versions of `train`
    weights: Floats | None = None  # user-supplied, for each training row
    groups: Indices | None = None  # user-supplied group indices, for each training row
    validation_groups: Indices | None = None  # the same for each row of `validation`


class Splitter(Protocol):
    """Divides a dataset into training and held-out subsets."""

    @property
    def validation_fraction(self) -> float:
        """The fraction of the training rows that is held out."""

    @property
    def folds(self) -> int:
        """0 if validation rows never train, 1 if they train the final heads, or the number of folds."""

    @property
    def rounds_randomly(self) -> bool:
        """Whether the number of validation rows of each class is rounded at random."""

    def split(self, dataset: Dataset, executor: Executor) -> Split:
        """Split `dataset`, dropping held-out rows whose class is not in `dataset.classes`."""


@dataclass(frozen=True)
class StratifiedSplitter:
    """Draws validation rows from the training data, stratified by class."""

    validation_fraction: float
    seed: int
    group_equal_rows: bool = True
    folds: int = 0
    is_default: bool = False  # The user set neither `data.validation` nor `data.folds`.
    rounds_randomly: bool = False  # as in `sample_stratified_mask`

    def split(self, dataset: Dataset, executor: Executor) -> Split:
        """Split `dataset`, keeping each group and each set of duplicate rows on one side."""
        rows = _select_known_classes(dataset.train, dataset.classes, executor)
        test = {"test": _select_known_classes(dataset.test, dataset.classes, executor)} if dataset.test else {}
        duplicate_groups: Indices
        if dataset.groups is None and np.diff(np.sort(rows.row_keys)).all():  # No row has a duplicate.
            duplicate_groups, fold_count = np.arange(len(rows)), self.folds
        else:
            duplicate_groups, fold_count = self._group_duplicates(rows, test.get("test"))
        groups = _merge_groups(duplicate_groups, dataset.groups)
        training = _with_groups(replace(rows, views=dataset.views or rows.views, weights=dataset.weights), groups)
        # Equal rows of categories alone also occur in new data, so the heads must learn to use their target encoding.
        if dataset.groups is not None or dataset.train.schema.category_column_count < dataset.train.schema.width:
            training = group_encoding_folds(training)
        strata = rows.labels if rows.tags is None else np.zeros(len(rows), int)
        if fold_count > 1:
            row_folds = assign_stratified_folds(strata, groups, fold_count, self.seed)
        else:
            mask = sample_grouped_mask(strata, groups, self.validation_fraction, self.seed, self.rounds_randomly)
            row_folds = np.where(mask, 0, NEVER_HELD_OUT)
        is_held_out = row_folds != NEVER_HELD_OUT
        if not (is_held_out.any() or test):
            raise InputError(
                "no rows can be held out for scoring. Set `data.test`, or provide more than one row or group for a "
                "class. Equal rows count as one, unless you set `data.group_equal_rows=false`"
            )
        if not is_held_out.any():
            return Split(training, test)
        if fold_count:
            return Split(training, test).with_folds(row_folds)
        return Split(training.select_rows(~is_held_out), {"validation": training.select_rows(is_held_out), **test})

    def _group_duplicates(self, rows: DatasetSubset, test: DatasetSubset | None) -> tuple[Indices, int]:
        """Return a group index for each row, which duplicates share, and the value of `folds` to use."""
        if not self.group_equal_rows:
            return np.arange(len(rows)), self.folds
        groups = np.unique(rows.row_keys, return_inverse=True)[1]
        if not ((self.validation_fraction or self.folds) and duplicates.is_mostly_duplicates(groups)):
            return groups, self.folds
        recur_in_test = test and 2 * len(duplicates.find_duplicate_indices(test.row_keys, rows.row_keys)[0]) > len(test)
        has_one_row_per_class = rows.tags is None and groups.max() < rows.class_count  # Nothing could be held out.
        if recur_in_test or has_one_row_per_class or duplicates.has_conflicting_labels(groups, rows.labels):
            logger.warning("most rows repeat, but not as copies, so equal rows may be on both sides of the split")
            return np.arange(len(rows)), self.folds
        logger.warning("most rows repeat. Equal rows are held out together, so validation scores apply to new rows")
        # Unless the validation rows also train, the model would never see some of the distinct rows.
        return groups, self.folds or int(self.is_default)


class PredefinedSplitter(Splitter):
    """Uses the dataset's own validation rows."""

    validation_fraction = 0
    folds = 0
    rounds_randomly = False

    @override
    def split(self, dataset: Dataset, executor: Executor) -> Split:
        assert dataset.validation
        split = StratifiedSplitter(0, 0).split(dataset, executor)
        validation = _select_known_classes(dataset.validation, dataset.classes, executor)
        if not len(validation):
            return split
        groups: Indices = np.unique(validation.row_keys, return_inverse=True)[1]
        if duplicates.is_mostly_duplicates(groups) and duplicates.has_conflicting_labels(groups, validation.labels):
            groups = np.arange(len(validation))
        if dataset.validation_groups is not None:
            user_groups = np.unique(dataset.validation_groups[validation.row_indices], return_inverse=True)[1]
            groups = _merge_groups(groups, user_groups)
        return Split(split.training, {"validation": _with_groups(validation, groups), **split.held_out})


def _with_groups(rows: DatasetSubset, groups: Indices) -> DatasetSubset:
    """Return `rows` with `groups`, or with None if each row is its own group."""
    return replace(rows, groups=groups if np.bincount(groups).max() > 1 else None)


def _select_known_classes(features: FeatureSet, classes: list[str], executor: Executor) -> DatasetSubset:
    """Return the rows whose class is in `classes`, with an identity preprocessor."""
    tags = None
    if features.schema.has_tags:
        labels, tags = build_tag_sets(features.read_labels(), pa.array(classes, pa.string()), {})
    else:
        labels = features.read_class_indices(classes)
    row_indices = np.arange(len(labels))
    unhashed = LabeledRows(features, row_indices, labels, row_keys=create_absent_keys(len(labels)))
    row_keys = duplicates.compute_stored_row_keys(unhashed, executor)
    identity = Preprocessor(features.schema.width)
    rows = DatasetSubset(features, row_indices, labels, identity, [features], row_keys=row_keys, tags=tags)
    return rows.select_rows(labels >= 0)


def _merge_groups(groups: Indices, other_groups: Indices | None) -> Indices:
    """Return the connected components of two groupings of the same rows."""
    if other_groups is None:
        return groups
    from scipy.sparse.csgraph import connected_components

    row_count = len(groups)
    edges = sparse.coo_array((np.ones(row_count), (groups, row_count + other_groups)), (2 * row_count, 2 * row_count))
    return np.asarray(connected_components(edges, directed=False)[1][groups])


def assign_stratified_folds(labels: Indices, groups: Indices, fold_count: int, seed: int) -> Indices:
    """Return each row's fold, or `NEVER_HELD_OUT`. With few groups, there may be fewer than `fold_count` folds."""
    _, first_rows, row_groups = np.unique(groups, return_index=True, return_inverse=True)
    # Assign groups to folds round-robin, ordered by class.
    order = np.argsort(first_rows)[np.random.default_rng(seed).permutation(len(first_rows))]
    order = order[np.argsort(labels[first_rows[order]], kind="stable")]
    group_folds = np.empty(len(first_rows), int)
    group_folds[order] = np.arange(len(first_rows)) % fold_count
    # A class that lies in one fold would have no training rows while that fold is held out.
    class_folds = sparse.csr_array((np.ones(len(labels)), (labels, group_folds[row_groups])))
    has_one_fold = np.diff(class_folds.indptr) == 1
    group_folds[row_groups[has_one_fold[labels]]] = NEVER_HELD_OUT
    is_held_out = group_folds != NEVER_HELD_OUT
    group_folds[is_held_out] = np.unique(group_folds[is_held_out], return_inverse=True)[1]
    return group_folds[row_groups]


def sample_grouped_mask(
    labels: Indices, groups: Indices, fraction: float, seed: int, rounds_randomly: bool = False
) -> NDArray[np.bool]:
    """Select the rows of about `fraction` of the groups, stratified by class, but never all rows of a class."""
    if np.bincount(groups).max() == 1:
        return sample_stratified_mask(labels, fraction, seed, rounds_randomly)
    _, first_rows, row_groups, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    class_groups = sparse.csr_array((np.ones(len(labels)), (labels, row_groups)))
    is_required = np.zeros(len(sizes), bool)  # the only group of some class
    is_required[class_groups[np.diff(class_groups.indptr) == 1].indices] = True
    is_oversized = sizes > max(fraction * len(labels), np.median(sizes))
    order = np.argsort(first_rows)
    eligible = order[~is_oversized[order]]
    strata = np.unique(labels[first_rows[eligible]], return_inverse=True)[1]
    if 2 * (np.bincount(class_groups.indices) > 1).sum() > len(sizes):  # Most groups contain several classes.
        strata = np.zeros(len(eligible), int)
    is_selected = np.zeros(len(sizes), bool)
    is_selected[eligible] = sample_stratified_mask(strata, fraction, seed, rounds_randomly)
    is_selected &= ~is_required
    if fraction and not is_selected.any() and not is_required.all():
        is_selected[np.where(is_required, np.inf, sizes).argmin()] = True
    training_sizes = np.bincount(labels, ~is_selected[row_groups])
    for label in np.flatnonzero(training_sizes == 0):
        is_selected[row_groups[np.argmax(labels == label)]] = False
    return np.asarray(is_selected[row_groups])


def sample_stratified_mask(
    labels: Indices, fraction: float, seed: int, rounds_randomly: bool = False
) -> NDArray[np.bool]:
    """Select about `fraction` of the rows of each class, but never all of them.

    A class's count is rounded by the largest remainder method, or up with the probability of its remainder.
    """
    rng = np.random.default_rng(seed)
    sizes = np.bincount(labels)
    quotas = fraction * sizes
    counts = np.minimum(quotas.astype(int), sizes - 1)
    candidates = rng.permutation(np.flatnonzero(counts < sizes - 1))
    remainders = (quotas - counts)[candidates]
    if rounds_randomly:  # systematic sampling
        counts[candidates[np.diff(np.ceil(np.cumsum(remainders)), prepend=0) > 0]] += 1
    else:
        candidates = candidates[np.argsort(-remainders, kind="stable")]
        counts[candidates[: int(np.ceil(round(quotas.sum(), 6))) - counts.sum()]] += 1
    order = rng.permutation(len(labels))
    narrow_labels = labels.astype(np.min_scalar_type(len(sizes)))  # NumPy has a radix sort for up to 16 bits.
    order = order[np.argsort(narrow_labels[order], kind="stable")]
    indices_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    mask = np.zeros(len(labels), bool)
    mask[order] = indices_in_class < np.repeat(counts, sizes)
    return mask
