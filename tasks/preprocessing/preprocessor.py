"""The preprocessor, a chain of transforms from stored rows to the heads' input, and its fit on the training rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Doubles, Floats, Indices
from tasks.datasets.features import LabeledRows, Partition, map_partitions
from tasks.datasets.joined_features import JoinedFeatureSet, join_features
from tasks.datasets.schema import Schema
from tasks.preprocessing import vectors
from tasks.preprocessing.embeddings import EmbeddingEncoder, sample_whole_classes, select_part_scales
from tasks.preprocessing.tables import TableEncoder, load_columns, slice_dense_columns
from tasks.preprocessing.text import TextEncoder, get_encoding_folds
from tasks.preprocessing.vectors import PreprocessingStep, Project, SquareRoot, Standardize
from tasks.runtime.executor import Executor, StageResources
from tasks.storage.shards import Features

DEFAULT_SPARSE_SCALES = np.array([0.5, 1], np.float32)  # of a table's columns and its tf-idf rows, in released models
EMBEDDING_SAMPLE_ROWS = 4096
# With more classes, a sentence embedding makes sparse heads slower and less accurate, so only the reranker reads it.
MAX_EMBEDDING_CLASSES = 2000
SIGN_SAMPLE_ROWS = 256  # If these leading rows are non-negative, the features are treated as ReLU outputs.
MOMENT_CHUNK_VALUES = 1 << 17  # Their float64 offsets fit the CPU cache.


@dataclass(frozen=True, eq=False)
class SparseVocabulary:
    """Keeps and renumbers the sparse features that occur in the training rows, and scales rows to unit length."""

    feature_indices: Indices  # ascending

    @classmethod
    def fit(cls, training: LabeledRows) -> Self:
        """Collect the features that are non-zero in some training row."""
        chunk_indices = [np.unique(chunk.indices[chunk.data != 0]) for _, chunk in training.iter_chunks()]
        feature_indices = np.unique(np.concatenate(chunk_indices))
        if not len(feature_indices):
            raise InputError("the training rows have no non-zero feature")
        return cls(feature_indices.astype(np.int32))

    def apply(self, x: sparse.csr_array) -> sparse.csr_array:
        """Return [rows, vocabulary]."""
        indices, is_known = self.find_indices(x.indices)
        indptr = np.append(0, np.cumsum(is_known))[x.indptr].astype(x.indptr.dtype)
        shape = x.shape[0], len(self.feature_indices)
        return normalize_sparse_rows(sparse.csr_array((x.data[is_known], indices[is_known], indptr), shape))

    def find_indices(self, features: Indices) -> tuple[Indices, NDArray[np.bool]]:
        """Return each feature's index in the vocabulary, and whether the vocabulary contains it."""
        size = len(self.feature_indices)
        max_feature = int(self.feature_indices[-1])
        if max_feature < 8 * len(features):  # A lookup table is then faster than binary search.
            table = np.zeros(max_feature + 1, np.int32)
            table[self.feature_indices] = np.arange(size)
            indices = table.take(features, mode="clip")
        else:
            indices = np.minimum(np.searchsorted(self.feature_indices, features), size - 1).astype(np.int32)
        return indices, self.feature_indices[indices] == features


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Applies `table`, `text` and `embeddings` side by side, or `vocabulary`, on the host, and then `steps`."""

    input_width: int  # of a stored row, without n-grams and embeddings
    steps: tuple[PreprocessingStep, ...] = ()
    table: TableEncoder | None = None
    text: TextEncoder | None = None
    vocabulary: SparseVocabulary | None = None  # With `steps`, its output is converted to dense rows.
    embeddings: tuple[EmbeddingEncoder, ...] = ()
    part_scales: Floats | None = None  # a factor for each result of `encode_parts`

    @property
    def width(self) -> int:
        """The number of output features."""
        if projections := [step.projection for step in self.steps if isinstance(step, Project)]:
            return int(projections[-1].shape[1])
        if self.vocabulary:
            return len(self.vocabulary.feature_indices)
        encoders = [encoder for encoder in (self.table, self.text, *self.embeddings) if encoder]
        return sum(encoder.width for encoder in encoders) if encoders else self.input_width

    @property
    def is_sparse(self) -> bool:
        """Whether the output is a sparse matrix."""
        return self.text.is_sparse if self.text else bool(self.vocabulary and not self.steps)

    @property
    def has_square_root(self) -> bool:
        """Whether the first step is `SquareRoot`."""
        return bool(self.steps) and isinstance(self.steps[0], SquareRoot)

    @property
    def depends_on_labels(self) -> bool:
        """Whether the output depends on the labels of the rows that it was fitted on."""
        has_target_encoding = self.text and not self.text.is_sparse
        return bool(
            has_target_encoding or self.part_scales is not None or (self.table and self.table.depends_on_labels)
        )

    def with_step(self, step: PreprocessingStep) -> Self:
        """Return the preprocessor with `step` appended."""
        return replace(self, steps=(*self.steps, step))

    def apply(self, features: Features) -> Features:
        """Convert stored rows to the heads' input [rows, width], without modifying them."""
        if self.table or self.text or self.vocabulary:
            return self.apply_in_place(self.apply_on_host(features))
        if features.dtype == np.float16 and self.has_square_root:
            return replace(self, steps=self.steps[1:]).apply_in_place(SquareRoot().apply_to_float16(features))
        return self.apply_in_place(features.astype(np.float32))

    def apply_on_host(self, features: Features) -> Features:
        """Apply the transforms that cannot run on a device. `apply_in_place` takes the result as float32."""
        if self.vocabulary:
            rows = self.vocabulary.apply(features)
            return rows.toarray() if self.steps else rows
        if not (self.table or self.text):
            return features
        parts = self.encode_parts(features)
        if len(parts) == 1:
            return parts[0]
        scales = DEFAULT_SPARSE_SCALES if self.part_scales is None and self.is_sparse else self.part_scales
        return join_features(parts if scales is None else [scale * x for scale, x in zip(scales, parts, strict=True)])

    def apply_in_place(self, x: Features) -> Features:
        """Apply `steps`, which may overwrite `x`."""
        for step in self.steps:
            x = step.apply(x)
        return x

    def compute_inlier_weights(self, features: Features) -> Floats | None:
        """Return a weight from 0 to 1 for each row of a table, which is low far outside the training range."""
        return self.table.compute_inlier_weights(self._select_table(features)) if self.table else None

    def find_unseen_features(self, features: Features) -> set[int]:
        """Return the indices of the sparse features in these stored rows that no training row has."""
        if not self.vocabulary:
            return set()
        _, is_known = self.vocabulary.find_indices(features.indices)
        return set(features.indices[~is_known].tolist())

    def convert_arrays(self, convert: Callable[[NDArray[Any]], Any]) -> Self:
        """Return the preprocessor with the arrays of `steps` converted, for example to tensors on a device."""
        steps = (replace(step, **{name: convert(array) for name, array in vars(step).items()}) for step in self.steps)
        return replace(self, steps=tuple(steps))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return all arrays, by their keys in a stored model. `has_square_root` is stored separately."""
        arrays = self.table.to_arrays() if self.table else {}
        if self.text:
            arrays |= self.text.to_arrays()
        for index, encoder in enumerate(self.embeddings):
            arrays |= {f"embedding{index}.{name}": array for name, array in vars(encoder).items()}
        if self.part_scales is not None:
            arrays["part_scales"] = self.part_scales
        for step in self.steps:
            arrays |= vars(step)
        if self.vocabulary:
            arrays["vocabulary"] = self.vocabulary.feature_indices
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], schema: Schema, has_square_root: bool) -> Self:
        """Invert `to_arrays`."""
        vocabulary = SparseVocabulary(arrays["vocabulary"]) if "vocabulary" in arrays else None
        has_table = not ("mean" in arrays or vocabulary or schema.is_text_only)
        table = TableEncoder.from_arrays(arrays, schema) if has_table else None
        text = TextEncoder.from_arrays(arrays, schema) if schema.text_column_count else None
        steps: list[PreprocessingStep] = [SquareRoot()] if has_square_root else []
        if "mean" in arrays:
            steps.append(Standardize(arrays["mean"], arrays["factor"]))
        if "projection" in arrays:
            steps.append(Project(arrays["projection"]))
        embeddings = tuple(
            EmbeddingEncoder(*(arrays[f"embedding{index}.{item.name}"] for item in fields(EmbeddingEncoder)))
            for index in range(len(schema.embeddings))
            if f"embedding{index}.mean" in arrays
        )
        return cls(schema.table_width, tuple(steps), table, text, vocabulary, embeddings, arrays.get("part_scales"))

    def encode_parts(self, features: Features) -> list[Features]:
        """Return the unweighted output of `table`, of `text` and of each of `embeddings`, of those that exist."""
        bounds = features.shape[1] - np.cumsum([0, *(encoder.width for encoder in reversed(self.embeddings))])[::-1]
        parts: list[Features] = []
        if self.table:
            encoded = self.table.apply(self._select_table(features))
            parts.append(normalize_sparse_rows(sparse.csr_array(encoded)) if self.is_sparse else encoded)
        if self.text:
            encoded = self.text.compute_tf_idf(
                features[:, : bounds[0]] if self.embeddings else features, self.input_width
            )
            if not self.is_sparse:
                encoded = self.text.apply_target_encoding(encoded, get_encoding_folds(self._select_table(features)))
            parts.append(encoded)
        for encoder, (start, stop) in zip(self.embeddings, pairwise(bounds), strict=True):
            parts.append(encoder.apply(slice_dense_columns(features, slice(start, stop))))
        return parts

    def _select_table(self, features: Features) -> np.ndarray:
        return slice_dense_columns(features, slice(self.input_width))


def normalize_sparse_rows(x: sparse.csr_array) -> sparse.csr_array:
    """Scale rows to unit length. The indices are int32 where that suffices, so that each kernel is compiled once."""
    entry_rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
    norms = np.sqrt(np.bincount(entry_rows, np.square(x.data, dtype=np.float64), x.shape[0]))
    values = (x.data / np.maximum(norms, 1e-300)[entry_rows]).astype(np.float32)
    dtype = np.int32 if x.nnz < 2**31 else np.int64
    return sparse.csr_array((values, x.indices.astype(dtype, copy=False), x.indptr.astype(dtype)), x.shape)


def fit_preprocessor(
    training: LabeledRows, executor: Executor, as_pixels: bool = False, as_sparse: bool = False, unscaled: bool = False
) -> Preprocessor:
    """Fit a preprocessor for a head's input format.

    With `as_pixels`, the head reads the rows as images. With `as_sparse`, rows that are stored sparse stay sparse.
    With `unscaled`, the head reads an array's original numbers, so embeddings are treated as a table.
    """
    schema = training.features.schema
    skips_embeddings = as_sparse and not schema.image_column and training.class_count > MAX_EMBEDDING_CLASSES
    training = training.to_single_label()
    if schema.text_column_count or schema.embeddings:
        return _fit_side_by_side(training, executor, as_sparse, skips_embeddings)
    if schema.sparse:
        preprocessor = Preprocessor(schema.width, vocabulary=SparseVocabulary.fit(training))
        if as_sparse:
            return preprocessor
        mean = sum(preprocessor.apply(chunk).sum(0) for _, chunk in training.iter_chunks()) / len(training)
        return preprocessor.with_step(Standardize.fit_unit_rows(np.asarray(mean, np.float32)))
    if schema.is_dense_tabular and not as_pixels and (unscaled or not vectors.holds_embeddings(training)):
        return Preprocessor(schema.width, table=TableEncoder.fit(training))

    preprocessor = Preprocessor(schema.width)
    if not as_pixels and next(training.features.take_rows(training.row_indices[:SIGN_SAMPLE_ROWS]))[1].min() >= 0:
        preprocessor = preprocessor.with_step(SquareRoot())
    mean, variance = _compute_moments(training, preprocessor, executor)
    if np.isnan(mean).any():
        raise InputError("this head reads pixels, but the rows have missing values")
    if as_pixels:
        return preprocessor.with_step(Standardize.fit_channels(mean, variance, vectors.infer_pixel_shape(schema)))
    tap_widths = schema.backbone.tap_widths if schema.backbone else [schema.width]
    return preprocessor.with_step(Standardize.fit_taps(mean, variance, tap_widths))


def _fit_side_by_side(
    training: LabeledRows, executor: Executor, as_sparse: bool, skips_embeddings: bool
) -> Preprocessor:
    """Fit the encoders of a table with text or embeddings, and weigh their outputs."""
    features = training.features
    schema = features.schema
    rows = replace(training, features=features.table) if isinstance(features, JoinedFeatureSet) else training
    table = None if schema.is_text_only else TableEncoder.fit(rows, is_required=False)
    text = None
    if schema.text_column_count:
        text = TextEncoder.fit_tf_idf(rows, executor) if as_sparse else TextEncoder.fit_target_encoding(rows)
    embeddings = []
    start = schema.width - schema.embedding_width
    for _, backbone in () if skips_embeddings else schema.embeddings:
        stored = load_columns(training.sample_rows(EMBEDDING_SAMPLE_ROWS), slice(start, start + backbone.width))
        embeddings.append(EmbeddingEncoder.fit(stored, backbone.tap_widths))
        start += backbone.width
    preprocessor = Preprocessor(schema.table_width, table=table, text=text, embeddings=tuple(embeddings))
    if not (embeddings or (table and preprocessor.is_sparse and any(schema.ngram_recipes))):
        return preprocessor
    sample = sample_whole_classes(training)
    chunks = [preprocessor.encode_parts(chunk) for _, chunk in sample.iter_chunks()]
    parts = [sparse.vstack(x, "csr") if sparse.issparse(x[0]) else np.vstack(x) for x in zip(*chunks, strict=True)]
    # A dense table or target encoding has few features, so heads that see more rows than the sample need less of it.
    discount = 1 if preprocessor.is_sparse else len(sample) / len(training)
    scales = select_part_scales(parts, sample, len(parts) - max(1, len(embeddings)), discount)
    # Sparse heads expect rows of unit length, and the others expect features with a mean variance of 1.
    return replace(preprocessor, part_scales=scales * (1 if preprocessor.is_sparse else preprocessor.width**0.5))


def _compute_moments(training: LabeledRows, preprocessor: Preprocessor, executor: Executor) -> tuple[Doubles, Doubles]:
    """Return the mean and the variance of each output feature of `preprocessor`."""
    # Summing offsets from the first row avoids cancellation if a mean is large.
    _, first_row = next(training.features.take_rows(training.row_indices[:1]))
    origin = preprocessor.apply(first_row)[0].astype(np.float64)
    resources = StageResources(0, gpu_fraction=0, preload_module=__name__, single_threaded=True, thread_safe=True)
    sums = map_partitions(partial(_sum_offsets, preprocessor, origin), training, executor, resources)
    mean_offset, mean_square = sum(sums, np.zeros((2, len(origin)))) / len(training)
    return origin + mean_offset, np.maximum(mean_square - mean_offset**2, 0)


def _sum_offsets(preprocessor: Preprocessor, origin: Doubles, partition: Partition[LabeledRows]) -> Doubles:
    """Return the sums [2, features] of the rows' offsets from `origin`, and of their squares."""
    sums = np.zeros((2, len(origin)))
    step = max(1, MOMENT_CHUNK_VALUES // len(origin))
    for _, features in partition.rows.iter_chunks():
        for start in range(0, len(features), step):
            offsets = preprocessor.apply(features[start : start + step]) - origin
            sums[0] += offsets.sum(0)
            sums[1] += np.einsum("ij,ij->j", offsets, offsets)
    return sums
