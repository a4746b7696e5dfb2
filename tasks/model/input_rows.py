"""Reads a model's input, or a partition of it, as chunks that account for every row, readable or not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.tables import InputRows, TableDataset
from tasks.datasets.unseen import report_out_of_range_rows, report_unseen_features
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.sources.base import RowSource, SourceContext
from tasks.sources.combined import StreamingTableSource
from tasks.sources.encoding import encode_payloads, join_texts
from tasks.sources.image_partitions import ImagePartition
from tasks.sources.opening import open_source
from tasks.storage.files import compute_fingerprint
from tasks.storage.shards import read_shard

NON_FINITE_MESSAGE = "has a missing or too large value"


@dataclass
class InputSummary:
    """What was noticed in an input. The summaries of its partitions merge, so that each warning is logged once."""

    name: str = ""
    may_have_errors: bool = False  # known before the first row
    row_count: int = 0
    error_count: int = 0  # of rows that could not be read
    first_error: str = ""
    ignored_count: int = 0  # of files that are not rows
    out_of_range_count: int = 0
    accepted_count: int = 0  # of predictions that reach the threshold of `accept`
    unseen_features: set[int] = field(default_factory=set)  # sparse features that training lacked

    def add_errors(self, errors: pa.Array | pa.ChunkedArray) -> None:
        """Count rows, given the error or the null of each."""
        self.row_count += len(errors)
        self.error_count += len(errors) - errors.null_count
        if self.error_count and not self.first_error:
            self.first_error = errors.drop_null()[0].as_py()

    def merge(self, other: Self) -> None:
        """Add the summary of the next partition."""
        self.name = self.name or other.name
        self.row_count += other.row_count
        self.error_count += other.error_count
        self.first_error = self.first_error or other.first_error
        self.ignored_count += other.ignored_count
        self.out_of_range_count += other.out_of_range_count
        self.accepted_count += other.accepted_count
        self.unseen_features |= other.unseen_features

    def report(self) -> None:
        """Log the warnings about rows that differ from the training rows. Raise `InputError` if none was readable."""
        if self.error_count == self.row_count:
            problem = f"no readable row: {self.first_error}" if self.row_count else "no rows"
            raise InputError(f"{self.name} has {problem}")
        report_unseen_features(self.name, self.unseen_features)
        report_out_of_range_rows(self.name, [np.zeros(self.out_of_range_count, np.float32)])


@dataclass(frozen=True, eq=False)
class FeaturePartition:
    """One shard of a feature set."""

    features: FeatureSet
    shard_index: int
    first_row: int

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the rows would."""
        return compute_fingerprint(self.features.fingerprint, self.first_row)

    def read_batch(self) -> RowBatch:
        """Read the rows."""
        rows = slice(self.first_row, self.first_row + self.features.shard_sizes[self.shard_index])
        paths = self.features.paths
        shard = (
            read_shard(paths[0])[rows] if self.features.referenced_directory else read_shard(paths[self.shard_index])
        )
        [(_, features)] = self.features.take_rows(np.arange(rows.start, rows.stop))
        return RowBatch(shard["id"], shard["label"], features)


@dataclass(frozen=True, eq=False)
class InputReader:
    """The options with which a model reads its input. `options.training_schema` is the model's schema."""

    options: ReadOptions
    context: SourceContext

    def iter_rows(self, data: Any, device: Device, summary: InputSummary) -> Iterator[InputRows]:
        """Yield the rows of `data`, which is a partition or an argument of `open_source`, and name it in `summary`."""
        if isinstance(data, FeaturePartition):
            yield _wrap_batch(data.read_batch())
            return
        if isinstance(data, ImagePartition):
            yield data.read(self.context, device)
            return
        options = self.options
        source = open_source(data, options, self.context)
        summary.name = source.name
        summary.may_have_errors = options.tolerates_bad_rows
        if isinstance(source, StreamingTableSource):
            summary.may_have_errors |= self.context.skip_unreadable
            yield from source.iter_input_rows(device)
            return
        if source.table and options.training_schema and (options.keep_columns or options.tolerates_bad_rows):
            yield from _iter_table_rows(source.table, options.training_schema, device)
            return
        if options.keep_columns:
            raise InputError(f"`keep_columns` can only be used with a table, and {source.name} is not one")
        rows = source.encode(InProcessExecutor(device))
        summary.ignored_count += len(rows.skipped) - len(rows.unreadable or ())
        summary.may_have_errors |= bool(rows.unreadable)
        yield from _iter_source_rows(rows)


def reject_non_finite_rows(rows: InputRows, is_finite: NDArray[np.bool]) -> InputRows:
    """Give an error to the readable rows for which `is_finite` is false."""
    messages = pa.array([f"the row {NON_FINITE_MESSAGE}"]).take(pa.array(np.zeros(len(is_finite), int), mask=is_finite))
    return rows.reject_rows(messages)


def _wrap_batch(batch: RowBatch) -> InputRows:
    return InputRows(batch.ids, pa.nulls(len(batch.ids), pa.string()), None, batch.features, batch.labels)


def _iter_table_rows(table: TableDataset, schema: Schema, device: Device) -> Iterator[InputRows]:
    """Yield the rows of `table`, converted to the features of the model's `schema`."""
    text_names = (schema.names or ()) if schema.reads_text else ()
    for rows in table.iter_input_rows(text_names, needs_features=not text_names):
        if schema.backbone and text_names:
            features = encode_payloads(schema.backbone, join_texts(rows.payloads).to_pylist(), device).features
            yield rows._replace(features=features)
        elif schema.sparse and not sparse.issparse(rows.features):
            finite = reject_non_finite_rows(rows, (np.abs(rows.features) <= np.finfo(np.float32).max).all(1))
            yield finite._replace(features=sparse.csr_array(finite.features.astype(np.float32)))
        else:
            yield rows


def _iter_source_rows(source: RowSource) -> Iterator[InputRows]:
    """Yield the batches of `source`, each with the unreadable rows that follow one of its rows or start the input."""
    unreadable = source.unreadable
    first_row = 0
    for rows in map(_wrap_batch, source.iter_batches()):
        if not unreadable:
            yield rows
            continue
        row_count = len(rows.ids)
        offsets = unreadable["index"].to_numpy() - np.arange(len(unreadable)) - first_row
        is_inserted = (offsets >= min(first_row, 1)) & (offsets <= row_count)
        inserted = unreadable.filter(is_inserted)
        order = np.insert(np.arange(row_count), offsets[is_inserted], row_count + np.arange(len(inserted)))
        ids = pa.concat_arrays([rows.ids, *inserted["id"].cast(rows.ids.type).chunks])
        errors = pa.concat_arrays([rows.errors, *inserted["error"].cast(pa.string()).chunks])
        yield rows._replace(ids=ids.take(order), errors=errors.take(order))
        first_row += row_count
