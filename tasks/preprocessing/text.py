"""Text columns: tf-idf rows for sparse heads, and a target encoding of those rows for dense heads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats, Indices, open_thread_pool
from tasks.datasets.features import LabeledRows, Partition, map_partitions
from tasks.datasets.schema import NGRAM_BITS, TEXT_WIDTH, NgramRecipe, Schema
from tasks.preprocessing import categories
from tasks.runtime.executor import Executor, InProcessExecutor, StageResources
from tasks.storage.row_keys import ENCODING_FOLD_COUNT, unpack_levels

MIN_ROWS_TO_PRUNE = 1000  # With at least this many rows, an n-gram must occur in two of them.
# With many classes, the n-grams of a single row are kept if a mean row has at most this many, as a title does.
MAX_SINGLETONS_PER_ROW = 3
# In a column of `LEAD_RECIPES`, a stop word is in over this fraction of the rows, and this multiple of any class's.
MAX_ROW_FRACTION = 0.05
MAX_CLASS_RATIO = 2
CHARACTER_WEIGHT = 0.7  # the norm of a column's character n-grams, where that of its words is 1
MERGED_PART_COUNT = 8
MAX_ENCODING_ROWS = 50_000  # on which the target encoding is fitted
RIDGE_PENALTY = 1.0
RIDGE_ITERATIONS = 12
_STORED_KEYS = ("text.vocabulary", "text.idf", "text.profiles", "text.weights")

_RowCounts = tuple[NDArray[np.int32], NDArray[np.int64]]  # distinct n-grams, and the number of rows that have each


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """Encodes the hashed n-gram counts of all text columns."""

    vocabulary: NDArray[np.int32]  # ascending indices among the n-gram columns of a stored row
    idf: Floats
    # [1 + folds, vocabulary, width]: ridge classifiers, cross-fitted as a category's are. Width 0 gives tf-idf rows.
    target_encodings: NDArray[np.float16]
    segment_weights: Floats  # the relative norms of each text column's words, and of its character n-grams

    @property
    def is_sparse(self) -> bool:
        """Whether the output is the tf-idf rows themselves."""
        return not self.target_encodings.shape[2]

    @property
    def width(self) -> int:
        """The number of output features."""
        return len(self.vocabulary) if self.is_sparse else int(self.target_encodings.shape[2])

    @classmethod
    def fit_tf_idf(cls, training: LabeledRows, executor: Executor | None = None, max_size: int | None = None) -> Self:
        """Fit a sparse encoder, whose vocabulary is the `max_size` n-grams that occur in the most rows."""
        recipes = training.features.schema.ngram_recipes
        resources = StageResources(0, gpu_fraction=0, preload_module=__name__, single_threaded=True, thread_safe=True)
        partition_counts = map_partitions(_count_partition_rows, training, executor or InProcessExecutor(), resources)
        ngrams, row_counts = _merge_row_counts(partition_counts)
        has_specific_classes = any(recipe and recipe.lead_boost for recipe in recipes)
        has_few_singletons = np.count_nonzero(row_counts == 1) <= MAX_SINGLETONS_PER_ROW * len(training)
        keeps_singletons = len(training) < MIN_ROWS_TO_PRUNE or (has_specific_classes and has_few_singletons)
        is_kept = row_counts >= (1 if keeps_singletons else 2)
        has_stop_words = np.array([bool(recipe and recipe.stem_length and recipe.lead_words) for recipe in recipes])
        # An n-gram that is much more frequent than any class takes the most time and tells the least.
        max_class_size = int(np.bincount(training.labels).max())
        max_row_count = max(MAX_ROW_FRACTION * len(training), MAX_CLASS_RATIO * max_class_size, MIN_ROWS_TO_PRUNE)
        is_stop_word = has_stop_words[ngrams // TEXT_WIDTH] & (row_counts > max_row_count)
        kept = np.flatnonzero(is_kept & ~is_stop_word if (is_kept & ~is_stop_word).any() else is_kept)
        if not len(kept):
            raise InputError("no n-gram of the text columns occurs often enough. Exclude them with `data.ignored`")
        if max_size and len(kept) > max_size:
            kept = np.sort(kept[np.argsort(-row_counts[kept], kind="stable")[:max_size]])
        idf = (1 + np.log((1 + len(training)) / (1 + row_counts[kept]))).astype(np.float32)
        weights = np.array([(1, _get_character_weight(recipe)) for recipe in recipes], np.float32).ravel()
        return cls(ngrams[kept], idf, np.zeros((1 + ENCODING_FOLD_COUNT, 0, 0), np.float16), weights)

    @classmethod
    def fit_target_encoding(cls, training: LabeledRows) -> Self:
        """Fit a dense encoder on a sample of training rows that have one label each."""
        sample = training.sample_rows(MAX_ENCODING_ROWS)
        labels = np.unique(sample.labels, return_inverse=True)[1]
        class_vectors = categories.create_class_vectors(np.bincount(labels) / len(labels))
        width = class_vectors.shape[1]
        encoder = cls.fit_tf_idf(sample, max_size=categories.MAX_ENCODING_VALUES // width)
        stored = sparse.vstack([chunk for _, chunk in sample.iter_chunks()], format="csr")
        table_width = training.features.schema.table_width
        x = encoder.compute_tf_idf(stored, table_width)
        folds = get_encoding_folds(stored[:, :table_width].toarray())
        masks = [categories.mask_without_fold(folds, fold) for fold in range(1 + ENCODING_FOLD_COUNT)]
        with open_thread_pool(len(masks)) as pool:
            encodings = np.array(list(pool.map(lambda mask: _solve_ridge(x[mask], class_vectors[labels[mask]]), masks)))
        unscaled = replace(encoder, target_encodings=encodings.astype(np.float16))
        energy = max(1e-4, np.square(unscaled.apply_target_encoding(x, folds)).sum(1).mean())
        scale = np.sqrt(min(width, categories.MAX_ENCODING_ENERGY) / energy)
        return replace(encoder, target_encodings=(encodings * scale).astype(np.float16))

    def compute_tf_idf(self, stored: sparse.csr_array, first_column: int) -> sparse.csr_array:
        """Return unit-length tf-idf rows [rows, vocabulary] for stored rows whose n-grams start at `first_column`."""
        from tasks.preprocessing.tf_idf_kernel import weight_ngram_counts

        rows = stored.indptr.astype(np.int64), stored.indices.astype(np.int32, copy=False), stored.data
        arrays = weight_ngram_counts(*rows, first_column, self._slots, self.vocabulary, self.idf, self.segment_weights)
        return sparse.csr_array(arrays, (stored.shape[0], len(self.vocabulary)))

    def apply_target_encoding(self, tf_idf: sparse.csr_array, folds: Indices) -> Floats:
        """Return [rows, width], from the classifier for each row's encoding fold."""
        out = np.empty((len(folds), self.width), np.float32)
        for fold in np.unique(folds):
            rows = tf_idf[folds == fold]
            ngrams, columns = np.unique(rows.indices, return_inverse=True)
            rows = sparse.csr_array((rows.data, columns, rows.indptr), (rows.shape[0], len(ngrams)))
            out[folds == fold] = rows @ self.target_encodings[fold, ngrams].astype(np.float32)
        return out

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays, by their keys in a stored model."""
        arrays = self.vocabulary, self.idf, self.target_encodings, self.segment_weights
        return dict(zip(_STORED_KEYS, arrays, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], schema: Schema) -> Self:
        """Invert `to_arrays`. Without stored weights, all segments have the weight 1."""
        arrays = {_STORED_KEYS[-1]: np.ones(2 * schema.text_column_count, np.float32), **arrays}
        return cls(*(arrays[key] for key in _STORED_KEYS))

    @cached_property
    def _slots(self) -> NDArray[np.int32]:
        from tasks.preprocessing.tf_idf_kernel import build_hash_table

        segments = self.vocabulary >> NGRAM_BITS  # The kernel checks no bounds.
        if segments.min() < 0 or segments.max() >= len(self.segment_weights) or segments.shape != self.idf.shape:
            raise ValueError("the text vocabulary has an entry out of range, or differs in length from idf")
        return build_hash_table(self.vocabulary, 2 << len(self.vocabulary).bit_length())


def _get_character_weight(recipe: NgramRecipe | None) -> float:
    """Return less than 1 if the words include unordered pairs, or if only a text's start has character n-grams."""
    return CHARACTER_WEIGHT if recipe and recipe.pair_distance != 1 else 1


def _count_partition_rows(partition: Partition[LabeledRows]) -> _RowCounts:
    first_column = partition.rows.features.schema.table_width

    def count_chunk_rows(chunk: sparse.csr_array) -> _RowCounts:
        columns, row_counts = map(np.asarray, pc.value_counts(chunk.indices.astype(np.int32, copy=False)).flatten())
        return columns[columns >= first_column] - first_column, row_counts[columns >= first_column]

    return _merge_row_counts(count_chunk_rows(chunk) for _, chunk in partition.rows.iter_chunks())


def _merge_row_counts(parts: Iterable[_RowCounts]) -> _RowCounts:
    """Return the ascending n-grams of all `parts`, and their total counts. Only a few parts are in memory at a time."""
    total: _RowCounts = np.zeros(0, np.int32), np.zeros(0, np.int64)
    for batch in batched(parts, MERGED_PART_COUNT):
        ngrams, row_counts = map(np.concatenate, zip(total, *batch, strict=True))
        ngrams, indices = np.unique(ngrams, return_inverse=True)
        total = ngrams, np.bincount(indices, row_counts).astype(np.int64)
    return total


def get_encoding_folds(table: np.ndarray) -> Indices:
    """Return the encoding folds of stored rows without n-grams. In a table with text, the last column has levels."""
    return unpack_levels(table[:, -1]).folds


def _solve_ridge(x: sparse.csr_array, targets: Floats) -> Floats:
    """Solve a ridge regression for all columns of `targets` at once, by conjugate gradients."""
    residual = x.T @ targets
    weights = np.zeros_like(residual)
    direction = residual.copy()
    square_norms = np.square(residual).sum(0)
    for _ in range(RIDGE_ITERATIONS):
        product = x.T @ (x @ direction) + np.float32(RIDGE_PENALTY) * direction
        step = square_norms / np.maximum(np.einsum("fc,fc->c", direction, product), 1e-30)
        weights += step * direction
        residual -= step * product
        previous_norms = square_norms
        square_norms = np.einsum("fc,fc->c", residual, residual)
        direction = residual + square_norms / np.maximum(previous_norms, 1e-30) * direction
    return np.asarray(weights)
