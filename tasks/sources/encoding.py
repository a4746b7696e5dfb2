"""The encode stage, which turns image or text payloads into feature rows through an `Encoder`."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.labels import count_labels
from tasks.datasets.schema import Schema
from tasks.datasets.tables import TableDataset
from tasks.encoders.backbone import Backbone
from tasks.encoders.base import EncodedBatch, Encoder, Payload, PayloadReader
from tasks.encoders.cache import DigestKeys, count_cache_misses, fill_cache
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.runtime.executor import Device, Executor, InProcessExecutor
from tasks.runtime.logs import logger
from tasks.sources.base import RowSource, Source, SourceContext, wrap_dataset
from tasks.storage.files import compute_fingerprint, derive_fingerprint
from tasks.storage.locks import hold_cache_lease, record_cache_use
from tasks.storage.paths import StoragePath
from tasks.storage.shards import RowReferences, combine_into_batch

# An input is rejected if its unreadable rows exceed both limits.
_MAX_UNREADABLE_COUNT = 2
_MAX_UNREADABLE_FRACTION = 0.1
_JSON_BATCH_ROWS = 4096  # Their text fits the CPU cache.

FallibleReader = Callable[[pa.Table], Iterator[Payload]]


@dataclass(frozen=True, eq=False)
class PayloadTable:
    """The input of the encode stage: one row for each image or text that is not known to be unreadable."""

    name: str
    rows: pa.Table  # `id`, `label`, `digest`, and the payload reference: the columns that `read_payloads` requires.
    read_payloads: PayloadReader
    listed_count: int  # The row count before unreadable rows were dropped.
    skipped: dict[str, str] = field(default_factory=dict)  # id -> reason
    unreadable: pa.Table | None = None  # As `RowSource.unreadable`.

    @cached_property
    def content_fingerprint(self) -> str:
        """A hash of the ids, the labels and the payloads."""
        return _fingerprint_rows(self.rows.select(["id", "label", "digest"]))

    @cached_property
    def digest_keys(self) -> DigestKeys:
        """The rows' keys in the feature cache."""
        return DigestKeys.from_digests(self.rows["digest"])

    def compute_encoded_fingerprint(self, encoder: Encoder) -> str:
        """Return a hash of the feature rows that `encoder` produces."""
        return derive_fingerprint(self.content_fingerprint, encoder.backbone.identity, encoder.view)

    def drop_unreadable(self, problems: pa.ChunkedArray) -> Self:
        """Drop and report the rows whose entry in `problems` is not null. Raise `InputError` if there are too many."""
        if problems.null_count == len(problems) > 0:
            return self
        ids = self.rows["id"].filter(problems.is_valid())
        reasons = dict(zip(ids.to_pylist(), problems.drop_null().to_pylist(), strict=True))
        rows = self.rows.filter(problems.is_null())
        dropped_count = self.listed_count - len(rows)
        if not len(rows) or dropped_count > max(_MAX_UNREADABLE_COUNT, _MAX_UNREADABLE_FRACTION * self.listed_count):
            counts = f"{dropped_count:,} of {self.listed_count:,}"
            raise InputError(f"{self.name}: {counts} images are unreadable: {format_reasons(reasons)}")
        logger.warning(f"{self.name}: {len(reasons):,} skipped as unreadable: {format_reasons(reasons)}")
        previous = [self.unreadable] if self.unreadable else []
        indices = np.delete(
            np.arange(self.listed_count), self.unreadable["index"].to_numpy() if self.unreadable else []
        )
        dropped = pa.table(
            {"index": indices[np.asarray(problems.is_valid())], "id": ids, "error": problems.drop_null()}
        )
        unreadable = pa.concat_tables([*previous, dropped]).sort_by("index")
        return replace(self, rows=rows, skipped=self.skipped | reasons, unreadable=unreadable)


@dataclass(frozen=True, kw_only=True, eq=False)
class PayloadSource(Source):
    """Images or texts that have been listed and hashed. `encode` passes them through the feature cache."""

    payloads: PayloadTable

    @override
    def _compute_fingerprint(self) -> str:
        fingerprint = self.payloads.compute_encoded_fingerprint(self._create_encoder(CENTRE_VIEW))
        if self.groups is None and not self.schema.integer_labels:
            return fingerprint
        groups = None if self.groups is None else self.groups["group"].to_numpy().tolist()
        return derive_fingerprint(fingerprint, groups, self.schema.integer_labels)

    @property
    @override
    def class_sizes(self) -> dict[str, int]:
        return count_labels(self.payloads.rows["label"])

    @property
    @override
    def row_count(self) -> int:
        return len(self.payloads.rows)

    @override
    def count_cache_misses(self, view: str = CENTRE_VIEW) -> int:
        return count_cache_misses(self.context.cache, self._create_encoder(view), self.payloads.digest_keys)

    @override
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> "CachedSource":
        encoder = self._create_encoder(view)
        references = self.payloads.rows.drop_columns(["id", "label"])
        keys = self.payloads.digest_keys
        result = fill_cache(self.context.cache, encoder, references, keys, self.payloads.read_payloads, executor)
        payloads = self.payloads.drop_unreadable(result.problems)
        return CachedSource(
            name=self.name,
            schema=self.schema,
            context=self.context,
            skipped=payloads.skipped,
            unreadable=payloads.unreadable,
            encoded_count=result.encoded_count,
            decoder_counts=result.decoder_counts,
            readable=replace(self, payloads=payloads, skipped=payloads.skipped),
            encoder=encoder,
            locations=result.locations.filter(result.problems.is_null()),
        )

    def _create_encoder(self, view: str) -> Encoder:
        assert self.schema.backbone
        return create_encoder(self.schema.backbone, view, self.context.images.gpu_decoding)


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamingSource(RowSource):
    """A model's input, which is encoded batch by batch without the cache."""

    device: Device = field(default_factory=Device)

    @override
    def _compute_fingerprint(self) -> str:
        raise InputError(f"{self.name} is in memory. To train on it, pass the pair (features, labels)")

    @override
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> RowSource:
        assert isinstance(executor, InProcessExecutor)
        return replace(self, device=executor.requested_device)._select_view(view)


def open_text_source(dataset: TableDataset, context: SourceContext) -> Source:
    """Return a source that encodes the joined text columns of `dataset`, or that yields it unchanged if it has none."""
    backbone = context.backbone
    has_training_schema = dataset.table.options.training_schema is not None
    table_schema = dataset.schema
    names = table_schema.names or []
    text_names = [name for name in names if has_training_schema or table_schema.get_column_type(name).kind == "text"]
    if not text_names:
        return wrap_dataset(dataset, context)
    if unused := [name for name in names if name not in text_names]:
        logger.warning(f"{dataset.name}: {backbone} reads only text, and ignores the columns {format_items(unused)}")
    if dataset.weights is not None:
        logger.warning(f"{dataset.name}: the row weights are not used with {backbone}")
    schema = Schema(backbone.width, text_names, backbone, table_schema.integer_labels, has_tags=table_schema.has_tags)
    if has_training_schema and not context.start_executor:
        return _StreamingTextSource(name=dataset.name, schema=schema, context=context, has_columns=True, table=dataset)
    rows = pa.concat_tables(map(pa.table, _iter_joined_texts(dataset, text_names)))
    source = create_text_source(dataset.name, rows, backbone, context)
    return replace(source, schema=schema, held_out_splits=dataset.held_out_splits, groups=dataset.groups)


def create_text_source(name: str, rows: pa.Table, backbone: Backbone, context: SourceContext) -> PayloadSource:
    """Return the source of `rows`, which have `id`, `label` and `payload`."""
    digests = [hashlib.sha256(payload).hexdigest() for payload in rows["payload"].to_pylist()]
    payloads = PayloadTable(name, rows.append_column("digest", [digests]), read_inline_payloads, len(rows))
    schema = Schema(backbone.width, backbone=backbone)
    return PayloadSource(name=name, schema=schema, context=context, has_columns=True, payloads=payloads)


def join_texts(columns: Sequence[pa.Array]) -> pa.Array:
    """Return the payload of each row for a sentence model, which is its cells joined by newlines."""
    return pc.binary_join_element_wise(*(column.fill_null("") for column in columns), "\n").cast(pa.large_binary())


def encode_payloads(
    backbone: Backbone, payloads: Iterable[Payload], device: Device, gpu_decoding: bool = True
) -> EncodedBatch:
    """Encode `payloads` without the cache."""
    backbone.require_weights()
    return create_encoder(backbone, gpu_decoding=gpu_decoding).encode(payloads, device)


def encode_texts(backbone: Backbone, texts: Sequence[str], device: Device) -> NDArray[np.float16]:
    """Return the features [texts, width] of a sentence model, without the cache."""
    return encode_payloads(backbone, map(str.encode, texts), device).features


def read_inline_payloads(references: pa.Table) -> Iterator[bytes]:
    """Yield the payloads of a table that stores them in its `payload` column."""
    return (payload.as_py() for payload in references["payload"])


def read_listed_payloads(rows: pa.Table, read_payloads: FallibleReader) -> Iterator[Payload]:
    """Yield the payload of each of the scanned `rows`, or an error for one that has a `problem`."""
    payloads = read_payloads(rows.filter(rows["problem"].is_null()))
    return (OSError(0, problem) if problem else next(payloads) for problem in rows["problem"].to_pylist())


def format_reasons(reasons: Mapping[str, str]) -> str:
    """Format the first few entries of a mapping from ids to the reasons why they were skipped."""
    return format_items(f"{name} ({reason})" for name, reason in reasons.items())


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedSource(RowSource):
    """Rows whose features are in the feature cache. Its feature set references the cached shards."""

    readable: PayloadSource  # The input without its unreadable rows.
    encoder: Encoder
    locations: pa.Table  # The `shard` and the `row` of each readable row's features.

    @cached_property
    def _references(self) -> pa.RecordBatch:
        rows = self.readable.payloads.rows
        columns = [rows["id"], rows["label"], self.locations["shard"], self.locations["row"]]
        return combine_into_batch(pa.table(columns, names=["id", "label", "shard", "row"]))

    def _compute_fingerprint(self) -> str:
        return self.readable.payloads.compute_encoded_fingerprint(self.encoder)

    @override
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> RowSource:
        return self.readable.encode(executor, view)

    @override
    def iter_batches(self) -> Iterator[RowBatch]:
        rows = self._references
        cache = self.context.cache
        with hold_cache_lease(cache):
            shards = RowReferences(cache / self.encoder.identity, rows)
            record_cache_use(cache, [f"{self.encoder.identity}/{name}" for name in shards.shard_names.to_pylist()])
            for start in range(0, len(rows), self.schema.rows_per_shard):
                stop = min(start + self.schema.rows_per_shard, len(rows))
                features = shards.gather_features(np.arange(start, stop))
                yield RowBatch(rows["id"][start:stop], rows["label"][start:stop], features)

    def _load_or_write_features(self, directory: StoragePath) -> FeatureSet:
        with suppress(FileNotFoundError, InputError):
            stored = FeatureSet.read(directory)
            has_same_metadata = (stored.schema, stored.skipped) == (self.schema, self.skipped)
            if has_same_metadata and stored.has_references(self._references):
                return stored
        return FeatureSet.write_references(
            directory, self.fingerprint, self.schema, self.encoder.identity, self._references, self.skipped
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class _StreamingTextSource(StreamingSource):
    table: TableDataset

    def iter_batches(self) -> Iterator[RowBatch]:
        for rows in _iter_joined_texts(self.table, self.schema.names or []):
            batch = encode_payloads(self.context.backbone, rows["payload"].to_pylist(), self.device)
            yield RowBatch(rows["id"], rows["label"], batch.features)


def _fingerprint_rows(rows: pa.Table) -> str:
    """Return `compute_fingerprint` of the list of rows. Arrow writes the JSON of strings that need no escaping."""
    if any(column_type != pa.string() for column_type in rows.schema.types):
        return compute_fingerprint(list(zip(*(column.to_numpy().tolist() for column in rows.columns), strict=True)))
    digest = hashlib.sha256(b"[[")
    separator = b""
    for batch in filter(len, rows.to_batches(_JSON_BATCH_ROWS)):
        digest.update(separator)
        digest.update(_serialize_string_rows(batch))
        separator = b", "
    digest.update(b"]]")
    return digest.hexdigest()[:32]


def _serialize_string_rows(batch: pa.RecordBatch) -> bytes:
    """Return what `json.dumps` writes for the list of rows, without its outer brackets."""
    rows = pc.binary_join_element_wise(*batch.columns, '", "')
    if not rows.null_count:
        text: bytes = (
            pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), '"], ["')[0].as_buffer().to_pybytes()
        )
        codes = np.frombuffer(text, np.uint8)
        has_only_delimiting_quotes = np.count_nonzero(codes == ord('"')) == 2 * (batch.num_columns * len(batch) - 1)
        if has_only_delimiting_quotes and b"\\" not in text and ord(" ") <= codes.min() <= codes.max() <= ord("~"):
            return b'["' + text + b'"]'
    return json.dumps(list(zip(*batch.to_pydict().values(), strict=True)))[1:-1].encode()


def _iter_joined_texts(dataset: TableDataset, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield `id`, `label` and `payload`, which is the columns `names` joined by newlines."""
    for rows in dataset.iter_input_rows(names, needs_features=False):
        yield pa.record_batch(
            {"id": rows.get_readable_ids(), "label": rows.labels, "payload": join_texts(rows.payloads)}
        )
