"""The `Source` interface, and the sources whose features need no encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import override

import numpy as np
import pyarrow as pa
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats
from codebooks.errors import format_items
from tasks.datasets.annotation import AnnotatedDataset
from tasks.datasets.features import FORMAT_VERSION, FeatureSet, RowBatch
from tasks.datasets.schema import Schema
from tasks.datasets.tables import TableDataset
from tasks.datasets.text_shards import write_text_shards
from tasks.datasets.unseen import report_unseen_features
from tasks.encoders.backbone import Backbone
from tasks.encoders.settings import ImageSettings
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.runtime.executor import Executor
from tasks.storage.files import create_directory, derive_fingerprint, get_default_cache_directory
from tasks.storage.locks import record_cache_use
from tasks.storage.paths import StoragePath

VIEWS_DIRECTORY = "views"  # In a directory of extracted features.
_MAX_DENSE_WIDTH = 16_384


@dataclass(frozen=True)
class SourceContext:
    """The cache, the encoder settings and the workers that sources use.

    Attributes:
        cache: The cache directory.
        backbone: Encodes images or text, unless the training schema has a backbone.
        images: The `images` settings.
        skip_unreadable: Whether a model omits an unreadable in-memory image instead of raising an error.
        start_executor: Starts the workers that scan large image inputs. A model leaves it unset: it scans in its own
            process, and encodes in-memory images and text without the cache.
        executor_required: Whether a later stage starts the workers regardless of the scan.
        has_workers: Whether the user requested workers or a cluster. They then hash the text of a large table.
        text_backbone: Embeds a table's text columns beside their n-grams. `backbone` then encodes images.
    """

    cache: StoragePath = field(default_factory=get_default_cache_directory)
    backbone: Backbone = field(default_factory=Backbone)
    images: ImageSettings = field(default_factory=ImageSettings)
    skip_unreadable: bool = False
    start_executor: Callable[[], Executor] | None = None
    executor_required: bool = False
    has_workers: bool = False
    text_backbone: Backbone | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    """An opened and validated input. `encode` returns a `RowSource`, which provides its features."""

    name: str
    schema: Schema
    context: SourceContext
    dataset: AnnotatedDataset | None = None  # Set if the source yields the rows of a dataset unchanged.
    table: TableDataset | None = None  # Set if the features are computed from its feature columns.
    held_out_splits: set[str] = field(default_factory=set)  # "test" and "validation", if the input contains them.
    weights: Floats | None = None  # The user's weight of each row.
    groups: pa.Table | None = None  # The columns `id` and `group`, if the user named a group column.
    skipped: Mapping[str, str] = field(default_factory=dict)  # id -> the reason why it has no row
    image_directory: str | None = None  # The directory to which the ids are relative, if they are image paths.
    has_columns: bool = False  # Whether the input has named columns, even if the schema has no names.
    worker_paths: Sequence[StoragePath] = ()  # The paths outside the cache that workers must be able to read.

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the rows would."""
        return self._compute_fingerprint()

    @abstractmethod
    def _compute_fingerprint(self) -> str: ...

    @property
    @abstractmethod
    def class_sizes(self) -> dict[str, int]:
        """The row count of each label."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows, including any that `encode` will find unreadable."""

    @abstractmethod
    def count_cache_misses(self, view: str = CENTRE_VIEW) -> int:
        """Return the number of payloads that `encode` would have to encode for `view`."""

    @abstractmethod
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> "RowSource":
        """Compute the features that are missing from the cache, and return the rows of the augmentation `view`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class RowSource(Source):
    """A source whose features are available."""

    encoded_count: int = 0  # The number of payloads that were encoded to create this source.
    decoder_counts: Mapping[str, int] = field(default_factory=dict)  # `encoded_count` by image decoder.
    unreadable: pa.Table | None = None  # The ascending input `index`, the `id` and the `error` of each omitted image.

    @abstractmethod
    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield the rows in input order, about one shard at a time."""

    @property
    @override
    def class_sizes(self) -> dict[str, int]:
        return self.feature_set.class_sizes

    @property
    @override
    def row_count(self) -> int:
        return sum(self.feature_set.shard_sizes)

    @override
    def count_cache_misses(self, view: str = CENTRE_VIEW) -> int:
        self._select_view(view)  # Rejects an unavailable view before any work starts.
        return 0

    @override
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> "RowSource":
        return self._select_view(view)

    @cached_property
    def feature_set(self) -> FeatureSet:
        """The rows as shards, which are written to the cache on first access."""
        name = f"features-v{FORMAT_VERSION}/{self.fingerprint}"
        record_cache_use(self.context.cache, [name])
        return self._load_or_write_features(create_directory(self.context.cache / name))

    def write_features(self, directory: StoragePath) -> FeatureSet:
        """Write a self-contained copy of the rows to `directory`."""
        start_executor = self.context.start_executor if self.context.has_workers else None
        if start_executor and isinstance(self.dataset, TableDataset):
            return write_text_shards(self.dataset, directory, start_executor) or self.dataset.write_shards(directory)
        if self.dataset:
            return self.dataset.write_shards(directory)
        batches = self.iter_batches()
        return FeatureSet.write_shards(directory, self.fingerprint, self.schema, batches, self.skipped).write_manifest()

    def _load_or_write_features(self, directory: StoragePath) -> FeatureSet:
        try:
            return FeatureSet.open(directory)
        except (FileNotFoundError, InputError):
            return self.write_features(directory)

    def _select_view(self, view: str) -> "RowSource":
        if view != CENTRE_VIEW:
            raise InputError(f"`images.views` and `images.flip` require images, but {self.name} contains none")
        return self


def wrap_dataset(dataset: AnnotatedDataset, context: SourceContext) -> RowSource:
    """Return a source that yields the rows of `dataset`."""
    source = _DatasetSource(
        name=dataset.name,
        schema=dataset.schema,
        context=context,
        dataset=dataset,
        table=dataset if isinstance(dataset, TableDataset) else None,
        held_out_splits=dataset.held_out_splits,
        weights=dataset.weights,
        groups=dataset.groups,
    )
    return source if dataset.has_final_schema else replace(source, schema=source.feature_set.schema)


def open_extracted_features(directory: StoragePath, context: SourceContext, needs_labels: bool) -> RowSource:
    """Open a directory that `manyheads extract` wrote."""
    features = FeatureSet.open(directory.absolute())
    if needs_labels and sum(features.class_sizes.values()) < sum(features.shard_sizes):
        raise InputError(f"{directory} has rows with no label, because their images were not in class directories")
    return _ExtractedSource(
        name=str(directory),
        schema=features.schema,
        context=context,
        skipped=features.skipped,
        worker_paths=[features.directory],
        features=features,
        needs_labels=needs_labels,
    )


def convert_sparsity(source: Source, as_sparse: bool, keeps_tags_sparse: bool = True) -> Source:
    """Return `source` with sparse or with dense features.

    With `keeps_tags_sparse`, sparse rows with tags stay sparse for the preprocessor, as they are usually word counts.
    """
    schema = source.schema
    if schema.sparse == as_sparse or schema.text_column_count:  # The preprocessor converts text to either format.
        return source
    if schema.is_image or schema.embeddings or not isinstance(source, RowSource):
        raise InputError(f"{source.name} contains images, but this head requires sparse features")
    if schema.types:
        raise InputError(f"{source.name} has the columns {format_items(schema.types)}, which sparse heads cannot read")
    if not as_sparse and schema.width > _MAX_DENSE_WIDTH:
        raise InputError(
            f"{source.name} has {schema.width:,} sparse features, but this head supports at most "
            f"{_MAX_DENSE_WIDTH:,}. Use `head.name=svm`, arow or perceptron"
        )
    if keeps_tags_sparse and schema.sparse and schema.has_tags:
        return source
    return _ConvertedSource(
        name=source.name,
        schema=replace(schema, sparse=as_sparse),
        context=source.context,
        table=source.table,
        held_out_splits=source.held_out_splits,
        weights=source.weights,
        groups=source.groups,
        original=source,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _DatasetSource(RowSource):
    dataset: AnnotatedDataset

    def _compute_fingerprint(self) -> str:
        return self.dataset.fingerprint

    def iter_batches(self) -> Iterator[RowBatch]:
        return self.dataset.iter_batches()


@dataclass(frozen=True, kw_only=True, eq=False)
class _ExtractedSource(RowSource):
    features: FeatureSet
    needs_labels: bool

    @property
    def feature_set(self) -> FeatureSet:
        return self.features

    def _compute_fingerprint(self) -> str:
        return self.features.fingerprint

    def iter_batches(self) -> Iterator[RowBatch]:
        return self.features.iter_batches()

    def _select_view(self, view: str) -> RowSource:
        if view == CENTRE_VIEW:
            return self
        directory = self.features.directory / VIEWS_DIRECTORY / view
        if not directory.is_dir():
            raise InputError(f"{self.name} lacks the view {view}. Extract it with `images.views` or `images.flip`")
        return open_extracted_features(directory, self.context, self.needs_labels)


@dataclass(frozen=True, kw_only=True, eq=False)
class _ConvertedSource(RowSource):
    """The rows of `original`, converted between dense and sparse."""

    original: RowSource

    def _compute_fingerprint(self) -> str:
        return derive_fingerprint(self.original.fingerprint, self.schema.sparse, self.schema.width)

    def iter_batches(self) -> Iterator[RowBatch]:
        unseen_features: set[int] = set()
        for ids, labels, features in self.original.iter_batches():
            if self.schema.sparse:
                if not np.abs(features).max() <= np.finfo(np.float32).max:
                    raise InputError(f"{self.name} has missing or very large values, which sparse heads cannot read")
                yield RowBatch(ids, labels, sparse.csr_array(features.astype(np.float32)))
                continue
            matrix = sparse.csr_array(features, copy=True)
            unseen_features.update(matrix.indices[matrix.indices >= self.schema.width].tolist())
            matrix.resize(len(ids), self.schema.width)
            for start in range(0, len(ids), self.schema.rows_per_shard):
                rows = slice(start, start + self.schema.rows_per_shard)
                yield RowBatch(ids[rows], labels[rows], matrix[rows].toarray())
        report_unseen_features(self.name, unseen_features)
