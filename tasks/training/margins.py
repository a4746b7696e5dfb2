"""The margins of held-out rows, and the tasks that process them, so that the driver never holds all of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from codebooks import Codebook, MatrixCodebook
from codebooks.arrays import MAX_CHUNK_VALUES, Indices
from codebooks.decoding.decoder import Decoder, ShortlistReranker
from codebooks.decoding.fitted import MarginModel, Metric
from codebooks.margin_scoring import DenseMargins, Margins, as_margins
from tasks.datasets.features import FeatureSet, Partition, map_partitions
from tasks.datasets.schema import Schema
from tasks.heads.base import HeadConfig
from tasks.heads.datatypes import Predictor, StoredHeads
from tasks.metrics.decision_rule import DecisionRule
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.executor import Device, Executor, StageResources
from tasks.storage.files import read_arrays
from tasks.storage.paths import StoragePath
from tasks.storage.shards import slice_evenly
from tasks.subsets.subset import DatasetSubset
from tasks.training.blocks import TrainedBlock

PARTITION_VALUES = 1 << 22  # rows x scores. Held-out rows with no more than this are processed in the driver.
MAX_STORED_PARTITIONS = 128
MAX_COMPUTED_PARTITIONS = 16  # Each loads all weights.

type MarginChunk = tuple[Indices, Margins]  # row positions, and the margins of those rows


class StoredMargins(NamedTuple):
    """Margins in the files of trained blocks. A row's index is its position in `part`."""

    blocks: list[TrainedBlock]  # in column order
    part: str

    def iter_chunks(self, indices: Indices) -> Iterator[MarginChunk]:
        """Yield positions in the ascending `indices`, in order, with their margins."""
        step = max(1, MAX_CHUNK_VALUES // self.blocks[-1].stop)
        for start in range(0, len(indices), step):
            chunk = indices[start : start + step]
            values = np.concatenate([block.read_margins(self.part, chunk) for block in self.blocks], axis=1)
            yield np.arange(start, start + len(chunk)), DenseMargins(values)


@dataclass(frozen=True, eq=False)
class FinalizedHeads:
    """All heads of a fit in one file, which each process loads when it needs them."""

    head: HeadConfig
    weights_file: StoragePath
    schema: Schema
    preprocessor: Preprocessor

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}

    @cached_property
    def predictor(self) -> Predictor:
        """The function from stored features to margins."""
        stored = StoredHeads([read_arrays(self.weights_file)], self.schema, self.preprocessor)
        return self.head.trainer.load_predictor(stored, "cpu")


class ComputedMargins(NamedTuple):
    """Margins that are computed on demand. A row's index is its index in `features`."""

    heads: FinalizedHeads
    features: FeatureSet
    chunk_rows: int

    def iter_chunks(self, indices: Indices) -> Iterator[MarginChunk]:
        """Yield positions in the ascending `indices`, in order, with their margins."""
        for positions, features in self.features.take_rows(indices):
            for start in range(0, len(positions), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                yield positions[rows], as_margins(self.heads.predictor(features[rows]))


class MarginGroup(NamedTuple):
    """Held-out rows that share a source of margins, a codebook and fitted models, and therefore a decoder."""

    codebook: Codebook
    source: StoredMargins | ComputedMargins
    source_indices: Indices  # ascending
    positions: Indices  # of the same rows in their `HeldOutRows`; ascending
    margin_model: MarginModel | None = None
    reranker: ShortlistReranker | None = None

    def iter_chunks(self) -> Iterator[MarginChunk]:
        """Yield `positions`, in order, with their margins."""
        if len(self.positions):
            for rows, margins in self.source.iter_chunks(self.source_indices):
                yield self.positions[rows], margins

    def select_rows(self, selection: np.ndarray | slice) -> "MarginGroup":
        """Return the rows that a mask, ascending indices or a slice selects from this group."""
        return self._replace(source_indices=self.source_indices[selection], positions=self.positions[selection])

    def build_decoder(self, rule: DecisionRule, name: str | None = None) -> Decoder:
        """Build the decoder `name`, or by default the rule's decoder, for these rows."""
        return rule.build_decoder(self.codebook, name, self.margin_model, self.reranker)

    def with_metric(self, metric: Metric) -> "MarginGroup":
        """Return a copy whose margin model, if there is one, uses `metric`."""
        return self._replace(margin_model=self.margin_model and replace(self.margin_model, metric=metric))


class HeldOutRows(NamedTuple):
    """Labeled rows, each of which has its margins in one of `groups`. The groups' codebooks have one shape."""

    subset: DatasetSubset
    groups: Sequence[MarginGroup]

    @property
    def row_values(self) -> int:
        """The number of margins or scores that decoding one row takes."""
        codebook = self.groups[0].codebook
        if isinstance(codebook, MatrixCodebook):
            return max(codebook.class_count, codebook.column_count)
        return codebook.decoded_margin_count

    @property
    def needs_workers(self) -> bool:
        """Whether decoding these rows is too much work for the driver."""
        return len(self.subset) * self.row_values > PARTITION_VALUES

    def with_metric(self, metric: Metric) -> "HeldOutRows":
        """Return a copy whose margin models use `metric`."""
        return self._replace(groups=[group.with_metric(metric) for group in self.groups])

    def sample_rows(self, step: int, row_filter: Indices | None = None) -> "HeldOutRows":
        """Return one row in every `step` of each group. The ascending `row_filter` limits their row indices."""
        groups = [group.select_rows(slice(None, None, step)) for group in self.groups]
        if row_filter is not None:  # `np.isin` would hash the whole filter.
            row_indices = self.subset.row_indices
            is_included = row_filter.take(np.searchsorted(row_filter, row_indices), mode="clip") == row_indices
            groups = [group.select_rows(is_included[group.positions]) for group in groups]
        positions = np.sort(np.concatenate([group.positions for group in groups]))
        groups = [group._replace(positions=np.searchsorted(positions, group.positions)) for group in groups]
        return HeldOutRows(self.subset.select_rows(positions), groups)

    def map_partitions[Result](
        self, function: Callable[["HeldOutRows"], Result], executor: Executor, min_rows: int = 1
    ) -> Iterator[Result]:
        """Yield the result of the picklable `function` for consecutive partitions of at least `min_rows` rows.

        The partitions depend only on the data. A single one is processed in this thread.
        """
        row_count = len(self.subset)
        max_count = MAX_STORED_PARTITIONS if self._is_stored else MAX_COMPUTED_PARTITIONS
        count = min(math.ceil(row_count * self.row_values / PARTITION_VALUES), max_count, row_count // min_rows)
        call = partial(_call_on_partition, function, self.groups)
        return map_partitions(call, self.subset, executor, self._resources, slice_evenly(row_count, max(1, count)))

    def map_items[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], executor: Executor
    ) -> list[Result]:
        """Return `function(items)`, which has one result for each item. If `needs_workers`, each item is a task."""
        if not self.needs_workers:
            return function(items)
        executor.prepare_stage(self._resources._replace(max_tasks=len(items)))
        return list(executor.run_tasks([_ItemTask(function, item) for item in items], ordered=True))

    @property
    def _is_stored(self) -> bool:
        return isinstance(self.groups[0].source, StoredMargins)

    @property
    def _resources(self) -> StageResources:
        source = self.groups[0].source
        thread_safe = isinstance(source, StoredMargins) or source.heads.head.trainer.is_thread_safe
        return StageResources(0, 0, "tasks.training.evaluator", single_threaded=True, thread_safe=thread_safe)


def _call_on_partition[Result](
    function: Callable[[HeldOutRows], Result], groups: Sequence[MarginGroup], partition: Partition[DatasetSubset]
) -> Result:
    bounds = partition.positions.start, partition.positions.stop
    selected = [group.select_rows(slice(*np.searchsorted(group.positions, bounds))) for group in groups]
    shifted = [group._replace(positions=group.positions - bounds[0]) for group in selected]
    return function(HeldOutRows(partition.rows, shifted))


@dataclass(frozen=True, eq=False)
class _ItemTask[Item, Result]:
    function: Callable[[Sequence[Item]], list[Result]]
    item: Item

    shared_fields = ("function",)

    def run(self, device: Device) -> Result:
        [result] = self.function([self.item])
        return result
