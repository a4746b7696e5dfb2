"""The weights of sparse heads: their storage format, their pruning, and the predictor that computes margins on demand.

A weight is stored as the bits of a bfloat16. Without the sign bit, these bits order like the magnitudes.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats, Labels
from codebooks.jit import compile_kernel
from tasks.heads.datatypes import FinalizationRequest, NamedArrays
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.storage.paths import StoragePath, get_local_path

MAGNITUDE_MASK = 0x7FFF
MEANS_PREFIX = "means."  # of the keys of the stored class means
# Within both limits the predictor keeps a dense copy: reading a feature's whole row is faster than searching it.
MAX_DENSE_COLUMNS = 256
MAX_DENSE_VALUES = 1 << 26
SCANNED_ENTRIES_PER_SPAN = 16  # take as long as one binary search
Bfloat16Bits = NDArray[np.uint16]


def _to_bfloat16_bits(values: Floats) -> Bfloat16Bits:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def encode_threshold(threshold: float) -> int:
    """Return the bits of the smallest magnitude to keep. Zero weights are never kept."""
    return max(1, int(_to_bfloat16_bits(np.array([threshold], np.float32))[0]))


def select_column_dtype(column_count: int) -> type[np.unsignedinteger[Any]]:
    """Return the dtype in which column indices are stored."""
    return np.uint16 if column_count <= 1 << 16 else np.uint32


class SparseWeights(NamedTuple):
    """A sparse matrix [features, columns] in feature-major order."""

    counts: NDArray[np.uint32]  # the number of entries of each feature
    columns: NDArray[np.unsignedinteger[Any]]  # ascending within a feature
    values: Bfloat16Bits
    features: Labels | None = None  # the features that `counts` describes; None means all

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, prefix: str = "") -> Self:
        """Read the output of `to_arrays`. Raise `ValueError` if it is inconsistent, as the kernels check no bounds."""
        counts, columns, values = (arrays[prefix + name] for name in ("counts", "columns", "values"))
        has_valid_dtypes = (counts.dtype.name, columns.dtype.kind, values.dtype.name) == ("uint32", "u", "uint16")
        if not (has_valid_dtypes and counts.sum() == len(columns) == len(values)):
            raise ValueError(
                f"invalid sparse weights: {prefix}counts ({counts.dtype}) sums to {counts.sum()}, with "
                f"{len(columns)} columns ({columns.dtype}) and {len(values)} values ({values.dtype})"
            )
        return cls(counts, columns, values)

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array) -> Self:
        """Convert a matrix [columns, features]."""
        by_feature = matrix.T.tocsr()
        columns = by_feature.indices.astype(select_column_dtype(matrix.shape[0]))
        return cls(np.diff(by_feature.indptr).astype(np.uint32), columns, _to_bfloat16_bits(by_feature.data))

    @classmethod
    def from_dense(cls, dense: Floats, features: Labels, columns: NDArray[Any], min_magnitude: int) -> Self:
        """Convert `dense` [features, columns], and drop the weights below `min_magnitude`."""
        counts, columns, values = _sparsify(dense.view(np.uint32), columns, min_magnitude)
        return cls(counts[counts > 0], columns, values, features[counts > 0])

    @classmethod
    def concatenate(
        cls,
        read_parts: Callable[[], Iterable["SparseWeights"]],
        feature_count: int,
        min_magnitude: int = 1,
        feature_mask: NDArray[np.bool] | None = None,
    ) -> Self:
        """Concatenate matrices by column, keeping the weights of at least `min_magnitude` within `feature_mask`.

        `read_parts` is called twice and yields the matrices in column order, so only one needs to be in memory.
        """
        all_features = np.arange(feature_count, dtype=np.int32)
        feature_mask = np.ones(feature_count, bool) if feature_mask is None else feature_mask
        counts = np.zeros(feature_count, np.uint32)

        def copy_part(part: SparseWeights, *outputs: NDArray[Any]) -> None:
            features = all_features if part.features is None else part.features
            _copy_entries(features, *part[:3], min_magnitude, feature_mask, counts, *outputs)

        for part in read_parts():
            copy_part(part, np.zeros(0, np.int64), part.columns[:0], part.values[:0])
        cursors = np.cumsum(counts, dtype=np.int64) - counts
        columns = np.empty(int(counts.sum()), part.columns.dtype)
        values = np.empty(len(columns), np.uint16)
        for part in read_parts():
            copy_part(part, cursors, columns, values)
        return cls(counts, columns, values)

    def prune(self, min_magnitude: int) -> Self:
        """Return a copy without the weights below `min_magnitude`. Requires that `features` is None."""
        return self.concatenate(lambda: [self], len(self.counts), min_magnitude)

    def to_arrays(self, prefix: str = "") -> NamedArrays:
        """Return the arrays to store."""
        return {f"{prefix}counts": self.counts, f"{prefix}columns": self.columns, f"{prefix}values": self.values}

    def compute_histogram(self) -> NDArray[np.int64]:
        """Return the number of weights of each magnitude."""
        return _count_magnitudes(self.values)


class SpanMultiplier:
    """Multiplies sparse rows by ranges of consecutive weight columns."""

    def __init__(self, weights: SparseWeights) -> None:
        self._csr = (np.append(0, np.cumsum(weights.counts, dtype=np.int64)), weights.columns, weights.values)
        self._dense = None
        feature_count = len(weights.counts)
        column_count = 16 * (int(weights.columns.max(initial=0)) // 16 + 1)  # padded to whole SIMD vectors
        self._column_count = column_count
        if column_count <= MAX_DENSE_COLUMNS and feature_count * column_count <= MAX_DENSE_VALUES:
            self._dense = np.zeros((feature_count, column_count), np.uint16)
            offsets = np.repeat(np.arange(feature_count) * column_count, weights.counts)
            self._dense.put(offsets + weights.columns, weights.values)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The weights [features, columns] as float32. Its last columns may be padding."""
        row_starts, columns, bits = self._csr
        values = (bits.astype(np.uint32) << 16).view(np.float32)
        shape = len(row_starts) - 1, self._column_count
        index_type = np.int32 if len(columns) < 2**31 else np.int64
        return sparse.csr_array((values, columns.astype(index_type), row_starts.astype(index_type)), shape)

    def add_products(self, x: sparse.csr_array, starts: Labels, out: Floats) -> Floats:
        """Add to `out` [rows, spans, width] the products with the columns from `starts` [rows, spans]; return it."""
        x_csr = (x.indptr.astype(np.int64), x.indices, x.data)
        starts = np.ascontiguousarray(starts, np.int64)
        if self._dense is None:
            _add_sparse_products(*x_csr, *self._csr, self._column_count, starts, out)
        else:
            _add_dense_products(*x_csr, self._dense, starts, out)
        return out


class SparsePredictor:
    """A `Predictor` for one merged block of sparse heads, with any class means for rescoring."""

    def __init__(self, block: NamedArrays, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor
        self.column_count = len(block["bias"])
        self.bias = np.pad(block["bias"].astype(np.float32), (0, self.column_count))  # a span may exceed the end
        self.weights = self._create_multiplier(block, "")
        self.means = self._create_multiplier(block, MEANS_PREFIX) if f"{MEANS_PREFIX}counts" in block else None

    def __call__(self, features: sparse.csr_array) -> "SparseMargins":
        """Return the lazy margins of stored features."""
        return SparseMargins(self, features, self.preprocessor.apply(features))

    def _create_multiplier(self, block: NamedArrays, prefix: str) -> SpanMultiplier:
        weights = SparseWeights.from_arrays(block, prefix)
        if len(weights.counts) != self.preprocessor.width:
            raise ValueError(f"{prefix}counts has {len(weights.counts)} features, expected {self.preprocessor.width}")
        return SpanMultiplier(weights)


class SparseMargins:
    """The `Margins` of the rows `stored`, or `x` once preprocessed, computed only for the columns that are read."""

    def __init__(self, predictor: SparsePredictor, stored: sparse.csr_array, x: sparse.csr_array) -> None:
        self._predictor = predictor
        self.stored = stored
        self.x = x

    def __len__(self) -> int:
        return int(self.x.shape[0])

    def __getitem__(self, rows: slice | NDArray[np.bool]) -> "SparseMargins":
        return SparseMargins(self._predictor, self.stored[rows], self.x[rows])

    @property
    def class_means(self) -> sparse.csr_array:
        """The class means [features, classes], which the heads must have stored."""
        assert self._predictor.means
        return self._predictor.means.matrix

    def to_dense(self) -> Floats:
        """Compute all margins [rows, columns]."""
        return self.get_spans(np.zeros((len(self), 1), np.int64), self._predictor.column_count)[:, 0]

    def get_spans(self, starts: Labels, width: int) -> Floats:
        """Compute the margins [rows, spans, width] of the columns from `starts` [rows, spans]."""
        biases = np.lib.stride_tricks.sliding_window_view(self._predictor.bias, width)[starts]
        return self._predictor.weights.add_products(self.x, starts, np.ascontiguousarray(biases))

    def compute_centroid_cosines(self, classes: Labels) -> Floats | None:
        """Return each row's cosine with the means of `classes` [rows, candidates], or None if none are stored."""
        if self._predictor.means is None:
            return None
        return self._predictor.means.add_products(self.x, classes, np.zeros((*classes.shape, 1), np.float32))[..., 0]


@compile_kernel
def _sparsify(bits: NDArray[np.uint32], columns: NDArray[Any], min_magnitude: int) -> tuple[Any, Any, Any]:
    counts = np.zeros(len(bits), np.uint32)
    total = 0
    for feature in range(len(bits)):
        count = 0
        for index in range(len(columns)):
            count += (bits[feature, index] + 0x8000) >> 16 & MAGNITUDE_MASK >= min_magnitude
        counts[feature] = count
        total += count
    out_columns = np.empty(total + 1, columns.dtype)
    out_values = np.empty(total + 1, np.uint16)
    cursor = 0
    for kept_feature in np.flatnonzero(counts):
        for index in range(len(columns)):  # branchless: every entry is written, and kept by advancing the cursor
            out_columns[cursor] = columns[index]
            out_values[cursor] = (bits[kept_feature, index] + 0x8000) >> 16
            cursor += out_values[cursor] & MAGNITUDE_MASK >= min_magnitude
    return counts, out_columns[:total], out_values[:total]


@compile_kernel
def _copy_entries(
    features: Labels,
    counts: NDArray[np.uint32],
    columns: NDArray[Any],
    values: Bfloat16Bits,
    min_magnitude: int,
    feature_mask: NDArray[np.bool],
    out_counts: NDArray[np.uint32],
    cursors: NDArray[np.int64],
    out_columns: NDArray[Any],
    out_values: Bfloat16Bits,
) -> None:
    """Copy the kept entries to each feature's cursor. If `cursors` is empty, only add to `out_counts`."""
    stop = 0
    for index, feature in enumerate(features):
        start, stop = stop, stop + counts[index]
        if not feature_mask[feature]:
            continue
        cursor = cursors[feature] if len(cursors) else 0
        for entry in range(start, stop):
            if values[entry] & MAGNITUDE_MASK >= min_magnitude:
                if len(cursors):
                    out_columns[cursor], out_values[cursor] = columns[entry], values[entry]
                cursor += 1
        if len(cursors):
            cursors[feature] = cursor
        else:
            out_counts[feature] += cursor


@compile_kernel
def _count_magnitudes(values: Bfloat16Bits) -> NDArray[np.int64]:
    histogram = np.zeros(MAGNITUDE_MASK + 1, np.int64)
    for value in values:
        histogram[value & MAGNITUDE_MASK] += 1
    return histogram


@compile_kernel
def _add_dense_products(
    indptr: Labels, features: Labels, x: Floats, weights: Bfloat16Bits, starts: Labels, out: Floats
) -> None:
    sums = np.empty(weights.shape[1], np.float32)
    for row in range(len(starts)):
        sums[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            feature, value = np.uint64(features[entry]), x[entry]
            for column in range(len(sums)):
                sums[column] += value * np.uint32(weights[feature, column] << 16).view(np.float32)
        for span in range(starts.shape[1]):
            for offset in range(min(out.shape[2], len(sums) - starts[row, span])):
                out[row, span, offset] += sums[np.uint64(starts[row, span] + offset)]


@compile_kernel
def _add_sparse_products(
    indptr: Labels,
    features: Labels,
    x: Floats,
    weight_indptr: Labels,
    columns: NDArray[Any],
    weights: Bfloat16Bits,
    column_count: int,
    starts: Labels,
    out: Floats,
) -> None:
    """Search a feature's entries for each span if it has many, and otherwise add all of them to `sums`."""
    sums = np.zeros(max(column_count, starts.max() + 1) + out.shape[2] if starts.size else 0, np.float32)
    lows = np.empty(starts.shape[1], np.int64)
    for row in range(len(starts)):
        for start in starts[row]:
            sums[start : start + out.shape[2]] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            begin, end = weight_indptr[features[entry]], weight_indptr[features[entry] + 1]
            value = x[entry]
            if end - begin <= SCANNED_ENTRIES_PER_SPAN * starts.shape[1]:
                for index in range(np.uint64(begin), np.uint64(end)):
                    sums[columns[index]] += value * np.uint32(weights[index] << 16).view(np.float32)
                continue
            # Branchless binary searches for the spans' first columns, interleaved so that their cache misses overlap.
            lows[:] = begin
            length = end - begin
            while length > 1:
                half = length >> 1
                for span in range(len(lows)):
                    lows[span] += half * (columns[np.uint64(lows[span] + half - 1)] < starts[row, span])
                length -= half
            for span in range(len(lows)):
                start = starts[row, span]
                low = lows[span] + (columns[np.uint64(lows[span])] < start)
                for index in range(np.uint64(low), np.uint64(end)):  # unsigned indices skip Numba's wraparound check
                    offset = np.uint64(np.int64(columns[index]) - start)
                    if offset >= np.uint64(out.shape[2]):
                        break
                    out[row, span, offset] += value * np.uint32(weights[index] << 16).view(np.float32)
        for span, start in enumerate(starts[row]):
            for column in range(out.shape[2]):
                out[row, span, column] += sums[start + column]


MEAN_EXPONENT = 0.6  # gives a class's rare features more weight than its arithmetic mean does
# The means keep their largest entries: this many in total, but at least the minimum for each class.
MAX_MEAN_ENTRIES = 1 << 22
MIN_MEAN_ENTRIES = 128
MAX_MEANS_FRACTION = 1 / 3  # of a size budget
MIN_WEIGHT_BYTES = 1000  # that a size budget must leave for weights


def merge_and_prune(
    request: FinalizationRequest, rescore: bool, megabytes: float, prune_loss: float
) -> tuple[NamedArrays, float]:
    """Return the merged block, and the magnitude below which weights were dropped, or 0.

    `rescore`, `megabytes` and `prune_loss` are the head's settings. Blocks are read one at a time.
    """
    read_blocks = partial(_read_blocks, request)
    feature_count = request.split.training.preprocessor.width
    arrays = {"bias": np.concatenate([_read_bias(path) for path in request.weight_files])}
    means = _compute_class_means(request) if rescore else None
    min_magnitude = 1
    if megabytes:
        index_bytes = 4 * feature_count * (2 if rescore else 1)
        free_bytes = int(megabytes * 1e6) - request.count_other_bytes() - arrays["bias"].nbytes - index_bytes
        if free_bytes < MIN_WEIGHT_BYTES:
            required = megabytes + (MIN_WEIGHT_BYTES - free_bytes) / 1e6
            raise InputError(
                f"`head.megabytes={megabytes:g}` is too small: metadata and indices need {required:.2f} MB"
            )
        if means:
            max_mean_entries = MAX_MEANS_FRACTION * free_bytes / (2 + means.columns.itemsize)
            means = means.prune(_find_size_threshold(means.compute_histogram(), max_mean_entries))
            free_bytes -= means.columns.nbytes + means.values.nbytes
        entry_bytes = 2 + next(read_blocks()).columns.itemsize
        histogram = np.sum([block.compute_histogram() for block in read_blocks()], 0)
        min_magnitude = _find_size_threshold(histogram, free_bytes / entry_bytes)
    if means:
        arrays |= means.to_arrays(MEANS_PREFIX)
    if prune_loss:
        min_magnitude = max(min_magnitude, _find_accuracy_threshold(request, arrays, prune_loss))
    weights = SparseWeights.concatenate(read_blocks, feature_count, min_magnitude)
    threshold = float(np.uint32(min_magnitude << 16).view(np.float32)) if min_magnitude > 1 else 0.0
    return arrays | weights.to_arrays(), threshold


def _read_blocks(request: FinalizationRequest) -> Iterator[SparseWeights]:
    return (SparseWeights.from_arrays(load_file(get_local_path(path))) for path in request.weight_files)


def _read_bias(path: StoragePath) -> NDArray[np.float32]:
    with safe_open(get_local_path(path), "numpy") as file:
        return np.asarray(file.get_tensor("bias"))


def _compute_class_means(request: FinalizationRequest) -> SparseWeights:
    class_count = request.decoder.codebook.class_count
    max_entries = max(MIN_MEAN_ENTRIES, MAX_MEAN_ENTRIES // class_count)
    means = request.split.training.compute_sparse_class_means(class_count, max_entries, MEAN_EXPONENT)
    return SparseWeights.from_csr(means)


def _find_size_threshold(histogram: NDArray[np.int64], max_entries: float) -> int:
    """Return the smallest magnitude that keeps at most `max_entries` weights."""
    return max(1, int((np.cumsum(histogram[::-1]) > max_entries).sum()))


def _find_accuracy_threshold(request: FinalizationRequest, arrays: NamedArrays, max_loss: float) -> int:
    """Bisect for the largest magnitude that costs less than `max_loss` of validation accuracy, as the paper does."""
    validation = request.split.held_out.get("validation")
    if validation is None:
        raise InputError(f"`head.prune_loss={max_loss:g}` requires validation rows, but there are none")
    preprocessor = validation.preprocessor
    x = validation.load_sparse_rows()
    occurs = np.bincount(x.indices, minlength=preprocessor.width) > 0
    weights = SparseWeights.concatenate(partial(_read_blocks, request), preprocessor.width, feature_mask=occurs)

    def measure_accuracy(min_magnitude: int) -> float:
        predictor = SparsePredictor(arrays | weights.prune(min_magnitude).to_arrays(), preprocessor)
        predicted = request.decoder.rank_classes(SparseMargins(predictor, x, x)).classes[:, 0]
        return float(np.mean(predicted == validation.labels))

    min_accuracy = measure_accuracy(1) - max_loss
    # The candidates span the magnitudes that occur, in steps of about 4 %.
    candidates = np.unique(np.flatnonzero(weights.compute_histogram()[:MAGNITUDE_MASK]) & ~7 | 1).tolist() or [1]
    first_failure = bisect.bisect(candidates, False, key=lambda magnitude: measure_accuracy(magnitude) <= min_accuracy)
    return int(candidates[max(0, first_failure - 1)])
