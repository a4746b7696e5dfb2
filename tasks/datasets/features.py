"""Feature sets: directories of Arrow shards with a manifest, to which every input is converted before training."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from tasks.datasets.labels import count_labels, find_class_indices
from tasks.datasets.schema import Schema
from tasks.runtime.executor import Device, Executor, StageResources
from tasks.storage import shards
from tasks.storage.files import read_manifest, write_json
from tasks.storage.paths import S3Path, StoragePath
from tasks.storage.row_keys import RowKeys
from tasks.storage.shards import Features, get_shard_features, read_shard, slice_evenly

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FORMAT_VERSION = 2
FEATURES_MANIFEST = "features.json"
REFERENCES_FILE = "rows.arrow"
MAX_TASK_VALUES = 1 << 25  # feature values in one partition, unless that would exceed the partition count
MAX_PARTITION_COUNT = 128
_ROW_ARRAYS = ("row_indices", "labels", "row_keys", "weights", "groups")


class RowBatch(NamedTuple):
    """Consecutive rows of an input. `labels` holds strings, or nulls if the input is unlabeled."""

    ids: pa.Array
    labels: pa.Array
    features: Features


@dataclass(frozen=True)
class FeatureSet:
    """A small, picklable handle to stored shards."""

    directory: StoragePath
    fingerprint: str
    schema: Schema
    shard_sizes: list[int]
    class_sizes: dict[str, int]
    skipped: dict[str, str]  # id -> the reason why it has no row
    # If set, the set stores only REFERENCES_FILE, which points to shards in this subdirectory of the cache.
    referenced_directory: str | None = None

    @classmethod
    def write_shards(
        cls,
        directory: StoragePath,
        fingerprint: str,
        schema: Schema,
        batches: Iterable[RowBatch],
        skipped: Mapping[str, str],
    ) -> Self:
        """Write one shard for each batch. The set is complete only after `write_manifest`."""
        shard_sizes: list[int] = []
        class_sizes: Counter[str] = Counter()
        for batch in batches:
            path = directory / _format_shard_name(len(shard_sizes))
            shards.write_shard(path, batch.features, id=batch.ids, label=batch.labels)
            shard_sizes.append(len(batch.ids))
            schema = replace(schema, width=max(schema.width, batch.features.shape[1]))  # A sparse batch may be wider.
            class_sizes.update(count_labels(batch.labels))
        return cls(directory, fingerprint, schema, shard_sizes, dict(class_sizes), dict(skipped))

    @classmethod
    def write_references(
        cls,
        directory: StoragePath,
        fingerprint: str,
        schema: Schema,
        referenced_directory: str,
        references: pa.RecordBatch,
        skipped: Mapping[str, str],
    ) -> Self:
        """Write a set of `references`, with the columns id, label, shard and row. It is batched as a copy would be."""
        shards.write_batch(directory / REFERENCES_FILE, references)
        step = schema.rows_per_shard
        sizes = [min(step, len(references) - start) for start in range(0, len(references), step)]
        class_sizes = count_labels(references["label"])
        stored = cls(directory, fingerprint, schema, sizes, class_sizes, dict(skipped), referenced_directory)
        return stored.write_manifest()

    def has_references(self, references: pa.RecordBatch) -> bool:
        """Return whether the set consists of exactly these references."""
        return bool(self.referenced_directory and read_shard(self.directory / REFERENCES_FILE).equals(references))

    def write_manifest(self) -> Self:
        """Write the manifest, which marks the set as complete."""
        manifest = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "shard_sizes": self.shard_sizes,
            "class_sizes": self.class_sizes,
            "skipped": self.skipped,
            **({"shards_in": self.referenced_directory} if self.referenced_directory else {}),
            "layout": self.schema.to_json(),
        }
        write_json(self.directory / FEATURES_MANIFEST, manifest)
        return self

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the manifest, without opening any shard."""
        manifest = read_manifest(directory / FEATURES_MANIFEST, FORMAT_VERSION)
        try:
            schema = Schema.from_json(manifest.pop("layout"), directory)
            return cls(directory, schema=schema, referenced_directory=manifest.pop("shards_in", None), **manifest)
        except (KeyError, TypeError):
            raise InputError(f"{directory / FEATURES_MANIFEST} is damaged") from None

    @classmethod
    def open(cls, directory: StoragePath) -> Self:
        """Read the manifest, and check the shape of every shard against it."""
        stored = cls.read(directory)
        if stored.referenced_directory:
            raise InputError(f"{directory} is part of the cache. Pass the images, or the output of manyheads extract")
        for path, size in zip(stored.paths, stored.shard_sizes, strict=True):
            if get_shard_features(read_shard(path), stored.schema.width).shape != (size, stored.schema.width):
                raise InputError(f"{path} does not match {FEATURES_MANIFEST}")
        return stored

    @property
    def paths(self) -> list[StoragePath]:
        """The files in `directory` that hold the rows."""
        shard_names = map(_format_shard_name, range(len(self.shard_sizes)))
        return list(map(self._create_path_resolver(), [REFERENCES_FILE] if self.referenced_directory else shard_names))

    def _create_path_resolver(self) -> Callable[[str], StoragePath]:
        # Listed paths carry their ETags, so one request validates all local copies.
        listed = {path.name: path for path in self.directory.iterdir()} if isinstance(self.directory, S3Path) else {}
        return lambda name: listed.get(name) or self.directory / name

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield all rows in order, one shard at a time."""
        for shard in map(read_shard, self.paths):
            if self.referenced_directory:
                for indices, features in self.take_rows(np.arange(len(shard))):
                    yield RowBatch(shard["id"].take(indices), shard["label"].take(indices), features)
            else:
                yield RowBatch(shard["id"], shard["label"], get_shard_features(shard, self.schema.width))

    def take_rows(self, row_indices: Indices) -> Iterator[tuple[Indices, Features]]:
        """Yield (indices into `row_indices`, features) for each shard. Ascending `row_indices` keep their order."""
        groups = shards.group_rows_by_shard(self.shard_sizes, row_indices)
        resolve_path = self._create_path_resolver()
        if self.referenced_directory:
            directory = self.directory.parent.parent / self.referenced_directory
            references = shards.RowReferences(directory, read_shard(resolve_path(REFERENCES_FILE)))
            for _, indices, _ in groups:
                yield indices, references.gather_features(row_indices[indices])
            return
        for shard_index, indices, shard_rows in groups:  # One shard is mapped at a time.
            path = resolve_path(_format_shard_name(shard_index))
            yield indices, get_shard_features(read_shard(path), self.schema.width)[shard_rows]

    def read_ids(self) -> pa.Array:
        """Return the ids of all rows, in the type that the input has."""
        return pa.concat_arrays([read_shard(path)["id"] for path in self.paths])

    def take_ids(self, row_indices: Indices) -> pa.Array:
        """Return the ids of `row_indices` in their order, as strings."""
        if self.referenced_directory:
            return read_shard(self.paths[0])["id"].take(row_indices).cast(pa.string())
        resolve_path = self._create_path_resolver()
        groups = shards.group_rows_by_shard(self.shard_sizes, row_indices)
        chunks = [read_shard(resolve_path(_format_shard_name(index)))["id"].take(rows) for index, _, rows in groups]
        sorted_ids = pa.chunked_array([chunk.cast(pa.string()) for chunk in chunks], pa.string()).combine_chunks()
        return sorted_ids.take(np.searchsorted(np.sort(row_indices), row_indices))

    def read_labels(self) -> pa.Array:
        """Return the labels of all rows, as strings."""
        return pa.concat_arrays([read_shard(path)["label"] for path in self.paths])

    def read_class_indices(self, classes: Sequence[str]) -> NDArray[np.int32]:
        """Return the index of each row's label in `classes`, or -1."""
        return find_class_indices(self.read_labels(), pa.array(classes, pa.string()))


def _format_shard_name(index: int) -> str:
    return f"shard-{index:05}.arrow"


@dataclass(frozen=True, eq=False)
class LabeledRows:
    """A selection of the rows of a feature set, with their annotations. Each array has one entry for each row."""

    features: FeatureSet
    row_indices: Indices  # into `features`, ascending
    labels: Indices  # class indices, or with `tags`, indices of tag sets
    _: KW_ONLY
    row_keys: RowKeys  # equal for duplicate rows
    weights: Floats | None = None  # user-supplied
    groups: Indices | None = None  # A group is held out as a whole. None if each row is its own group.
    tags: "csr_array | None" = None  # [tag sets, classes]

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def class_count(self) -> int:
        """The number of classes. It is valid for training rows, which contain every class."""
        return int(self.labels.max() + 1 if self.tags is None else self.tags.shape[1])

    def select_rows(self, selection: np.ndarray | slice) -> Self:
        """Return the rows that a mask, an ascending index array or a slice selects. A slice copies nothing."""
        return replace(self, **_select_row_arrays(self, selection))

    def get_partitions(self, max_count: int = MAX_PARTITION_COUNT, task_values: int | None = None) -> list[slice]:
        """Return consecutive slices of equal length, to within a row, which depend only on the data."""
        schema = self.features.schema
        value_count = 0 if schema.sparse else len(self) * schema.width
        count = min(math.ceil(value_count / (task_values or MAX_TASK_VALUES)), max_count, len(self))
        return slice_evenly(len(self), max(1, count))

    def sample_rows(self, max_count: int) -> Self:
        """Return a deterministic random sample of at most `max_count` rows."""
        return self.select_rows(sample_indices(len(self), max_count))

    def iter_chunks(self) -> Iterator[tuple[Indices, Features]]:
        """Yield (ascending indices into this selection, stored features) for each shard."""
        return self.features.take_rows(self.row_indices)

    def read_ids(self) -> pa.Array:
        """Return the rows' ids as strings. Only the shards that hold the rows are opened."""
        return self.features.take_ids(self.row_indices)

    def to_single_label(self) -> Self:
        """Label each multi-label row with its most frequent tag, for statistics that need one class for each row."""
        if self.tags is None:
            return self
        tag_counts = np.bincount(self.tags[self.labels].indices, minlength=self.tags.shape[1])
        most_frequent = np.asarray(self.tags.multiply(tag_counts[None]).tocsr().argmax(1)).ravel()
        return replace(self, labels=np.unique(most_frequent[self.labels], return_inverse=True)[1], tags=None)


def _select_row_arrays(rows: LabeledRows, selection: np.ndarray | slice) -> dict[str, Any]:
    return {name: array[selection] for name in _ROW_ARRAYS if (array := getattr(rows, name)) is not None}


def sample_indices(count: int, max_count: int) -> Indices:
    """Return at most `max_count` ascending indices below `count`, drawn with a fixed seed."""
    if count <= max_count:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, max_count, replace=False))


class Partition[Rows: LabeledRows](NamedTuple):
    """The argument of a function that `map_partitions` calls."""

    rows: Rows
    positions: slice  # of `rows` in the whole selection
    device: Device


@dataclass(frozen=True, eq=False)
class _PartitionTask[Rows: LabeledRows, Result]:
    shared: tuple[Callable[[Partition[Rows]], Result], Rows]  # the function, and a selection of no rows
    row_arrays: dict[str, Any]
    positions: slice

    shared_fields = ("shared",)

    def run(self, device: Device) -> Result:
        function, no_rows = self.shared
        return function(Partition(replace(no_rows, **self.row_arrays), self.positions, device))


def map_partitions[Rows: LabeledRows, Result](
    function: Callable[[Partition[Rows]], Result],
    rows: Rows,
    executor: Executor,
    resources: StageResources | None = None,
    partitions: Sequence[slice] | None = None,
) -> Iterator[Result]:
    """Yield the result of `function` for each partition of `rows`, in partition order.

    A single partition is processed on the CPU of the calling thread, without starting any worker.

    Args:
        function: A picklable function. It is sent to each node once, so it may reference large arrays.
        rows: The rows to partition. A task carries only its own.
        executor: Runs the tasks.
        resources: What the tasks require, apart from `max_tasks`. By default, one CPU core each.
        partitions: By default, `rows.get_partitions()`.
    """
    partitions = rows.get_partitions() if partitions is None else partitions
    if len(partitions) == 1:
        yield function(Partition(rows.select_rows(partitions[0]), partitions[0], Device("cpu")))
        return
    resources = resources or StageResources(0, gpu_fraction=0, preload_module=__name__, single_threaded=True)
    executor.prepare_stage(resources._replace(max_tasks=len(partitions)))
    shared = function, rows.select_rows(slice(0))
    tasks = [_PartitionTask(shared, _select_row_arrays(rows, positions), positions) for positions in partitions]
    yield from executor.run_tasks(tasks, ordered=True)
