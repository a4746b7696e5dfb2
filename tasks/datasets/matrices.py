"""Datasets whose features are already a numeric matrix: arrays, SciPy matrices, .npz archives and LIBSVM files."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import find_first_true
from tasks.datasets.annotation import AnnotatedDataset
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.labels import is_integer_label, parse_array_labels, parse_libsvm_labels
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.splits import ArraySplit, resolve_array_split
from tasks.readers.base import FileSnapshot
from tasks.readers.frames import InMemoryData
from tasks.readers.libsvm import has_target_lists, iter_libsvm_batches
from tasks.readers.npz import NpzReader, open_npz_archive
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath
from tasks.storage.shards import MAX_SPARSE_INDEX, Features


@dataclass(frozen=True, kw_only=True, eq=False)
class _ArrayDataset(AnnotatedDataset):
    features: Features
    labels: pa.Array

    def _compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, _, features in self.iter_batches():
            for array in (features.indptr, features.indices, features.data) if self.schema.sparse else (features,):
                digest.update(array.data)
        digest.update(b"" if self.weights is None else self.weights.tobytes())
        return compute_fingerprint("array", digest.hexdigest(), self.labels.to_pylist(), self.schema.to_json())

    def iter_batches(self) -> Iterator[RowBatch]:
        step = self.schema.rows_per_shard
        slices = (self.features[start : start + step] for start in range(0, len(self.labels), step))
        return _annotate_slices(self.name, slices, self.labels)


@dataclass(frozen=True, kw_only=True, eq=False)
class _NpzDataset(AnnotatedDataset):
    reader: NpzReader
    snapshot: FileSnapshot
    split: ArraySplit
    labels: pa.Array
    options: ReadOptions

    def _compute_fingerprint(self) -> str:
        return compute_fingerprint("npz", self.snapshot.compute_digest(), self.split.suffix)

    def iter_batches(self) -> Iterator[RowBatch]:
        step = self.schema.rows_per_shard
        slices = self.reader.iter_slices(self.split.features_name, step, self.options.scratch_directory)
        yield from _annotate_slices(self.name, slices, self.labels)
        self.snapshot.require_unchanged()


@dataclass(frozen=True, kw_only=True, eq=False)
class _LibsvmDataset(AnnotatedDataset):
    snapshot: FileSnapshot
    options: ReadOptions

    def _compute_fingerprint(self) -> str:
        settings = [self.options.needs_labels, self.options.encoding, *(["tags"] if self.schema.has_tags else [])]
        return compute_fingerprint("libsvm", self.snapshot.compute_digest(), *settings)

    def iter_batches(self) -> Iterator[RowBatch]:
        row_count = 0
        for targets, features, line_numbers in iter_libsvm_batches(self.snapshot.path, self.options.encoding):
            labels = pa.nulls(len(targets), pa.string())
            if self.options.needs_labels:
                labels = parse_libsvm_labels(self.name, targets, line_numbers, self.schema.has_tags)
            yield RowBatch(pa.arange(row_count, row_count + len(labels)), labels, features)
            row_count += len(labels)
        self.snapshot.require_unchanged()
        if not row_count:
            raise InputError(f"{self.name} has no rows")

    def write_shards(self, directory: StoragePath) -> FeatureSet:
        """Write the rows. The stored width and label type are those of the file, whatever the training schema."""
        schema = replace(self.schema, width=1)
        stored = FeatureSet.write_shards(directory, self.fingerprint, schema, self.iter_batches(), {})
        schema = replace(stored.schema, integer_labels=all(map(is_integer_label, stored.class_sizes)))
        return replace(stored, schema=schema).write_manifest()


def open_array(data: InMemoryData, options: ReadOptions, name: str = "the array") -> AnnotatedDataset:
    """Annotate an array [rows, ...] or a SciPy matrix [rows, features]. The ids are the row numbers."""
    if sparse.issparse(data.features):
        shape = data.features.shape
        if len(shape) != 2 or not shape[0] or not 0 < shape[1] <= MAX_SPARSE_INDEX:
            raise InputError(f"{name}: features must have shape (rows, features), not {shape}")
        features = sparse.csr_array(data.features)
        schema = Schema(shape[1], sparse=True)
    else:
        features = np.asarray(data.features)
        schema = _create_dense_schema(name, features.shape, features.dtype)
    if options.needs_labels and data.labels is None:
        raise InputError(f"{name} has no labels: pass the pair (features [rows, columns], labels), or save them as y")
    schema, labels = parse_array_labels(name, schema, data.labels if options.needs_labels else None, features.shape[0])
    return _ArrayDataset(name=name, schema=schema, weights=data.weights, features=features, labels=labels)


def open_npz(path: StoragePath, options: ReadOptions) -> AnnotatedDataset:
    """Annotate an .npz archive of feature and label arrays, or of a SciPy matrix with an optional array `y`."""
    name = str(path)
    snapshot = FileSnapshot.take(path)
    reader = open_npz_archive(path)
    if "format" in reader.members:  # `scipy.sparse.save_npz` wrote the archive.
        data = InMemoryData(reader.read_sparse_matrix(), reader.read_array("y") if "y" in reader.members else None)
        return open_array(data, options, name)
    split = resolve_array_split(path, reader.members, options.role)
    shape, dtype = reader.read_header(split.features_name)
    schema = _create_dense_schema(name, shape, dtype)
    raw_labels = None
    if options.needs_labels:
        if not split.labels_name:
            raise InputError(f"{name} has no labels: add an array named y{split.suffix}")
        raw_labels = reader.read_array(split.labels_name)
    schema, labels = parse_array_labels(name, schema, raw_labels, shape[0])
    return _NpzDataset(
        name=name,
        schema=schema,
        held_out_splits=split.held_out_splits,
        reader=reader,
        snapshot=snapshot,
        split=split,
        labels=labels,
        options=options,
    )


def open_libsvm(path: StoragePath, options: ReadOptions) -> AnnotatedDataset:
    """Annotate a LIBSVM file. The format declares no width, so the file is compatible with any training schema."""
    snapshot = FileSnapshot.take(path)
    expected = options.training_schema
    has_tags = options.needs_labels and (expected.has_tags if expected else has_target_lists(path, options.encoding))
    schema = Schema(expected.width if expected else 1, sparse=True, has_tags=has_tags)
    return _LibsvmDataset(
        name=str(path), schema=schema, has_final_schema=bool(expected), snapshot=snapshot, options=options
    )


def _create_dense_schema(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Schema:
    if dtype.kind not in "biuf":
        raise InputError(f"{name}: features must be numbers, not {dtype}")
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"{name}: features must have shape (rows, features), not {shape}")
    return Schema(math.prod(shape[1:]), shape=list(shape[1:]) if len(shape) > 2 else None)


def _annotate_slices(name: str, slices: Iterable[Features], labels: pa.Array) -> Iterator[RowBatch]:
    start = 0
    for values in slices:
        stop = start + values.shape[0]
        yield RowBatch(pa.arange(start, stop), labels[start:stop], _convert_features(name, values, start))
        start = stop


@np.errstate(over="ignore")
def _convert_features(name: str, values: Features, first_row: int) -> Features:
    """Convert to the stored dtype and reject infinities. NaN is a missing value in dense rows only."""
    if sparse.issparse(values):
        features = values.astype(np.float32)
        features.sum_duplicates()
        index = find_first_true(~np.isfinite(features.data))
        if index is None:
            return features
        row = int(np.searchsorted(features.indptr, index, "right")) - 1
        column = features.indices[index]
    else:
        values = values.reshape(len(values), -1)
        # Store the narrowest float that is lossless.
        dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        features = np.array(values, np.float16 if values.dtype == np.float16 else dtype, order="C")
        index = find_first_true(np.isinf(features))
        if index is None:
            return features
        row, column = divmod(index, features.shape[1])
    raise InputError(f"{name}: X[{first_row + row}, {column}] is {values[row, column]}, which is not a finite number")
