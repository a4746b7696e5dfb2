"""Tables whose image column or text columns pass through backbones, and whose other columns are features too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.arrays import Floats, find_first_true
from tasks.datasets.annotation import AnnotatedTable
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.images import ImageColumn, ImageFiles
from tasks.datasets.joined_features import JoinedFeatureSet, join_features
from tasks.datasets.labels import count_labels
from tasks.datasets.leaky_columns import find_unusable_columns
from tasks.datasets.schema import EmbeddedColumns, Schema
from tasks.datasets.tables import InputRows, TableDataset, build_table_dataset
from tasks.encoders.backbone import TEXT
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.readers import image_files
from tasks.runtime.executor import Device, Executor
from tasks.runtime.logs import logger
from tasks.sources import image_scan, images
from tasks.sources.base import RowSource, Source, SourceContext, wrap_dataset
from tasks.sources.encoding import (
    CachedSource,
    PayloadSource,
    StreamingSource,
    create_text_source,
    encode_payloads,
    join_texts,
    read_inline_payloads,
    read_listed_payloads,
)
from tasks.sources.images import ImageScan
from tasks.storage.files import derive_fingerprint
from tasks.storage.paths import StoragePath


def open_combined_source(
    table: AnnotatedTable, image_column: ImageColumn | None, weights: Floats | None, context: SourceContext
) -> Source | None:
    """Open a table for the backbones of `context`. Return None if nothing but its images are features."""
    options = table.options
    roles = table.roles
    excluded = [image_column.index] if image_column else []
    if not options.training_schema:
        columns = [column for column in roles.others if column not in (*excluded, roles.split_candidate)]
        unusable = find_unusable_columns(table, columns, bool(image_column))
        if len(unusable) == len(columns) and image_column:
            if image_column.has_bytes:
                raise InputError(
                    f"{table.name} has no feature but its images. Pass a Parquet file without `data.types`, or the "
                    "pair (images, labels)"
                )
            return None
        excluded += unusable
    id_column = table.header.find_setting_column(options.id_column, "data.id_column")
    ids = [column for column in roles.ids if column == id_column or column not in excluded]
    others = [column for column in roles.others if column not in excluded]
    roles = replace(roles, ids=ids, others=others, image=image_column.index if image_column else None)
    dataset = build_table_dataset(replace(table, roles=roles), weights)

    text_names = [name for name, column in dataset.feature_columns.items() if column.type.kind == "text"]
    embeddings = []
    if image_column:
        name = options.training_schema and options.training_schema.image_column
        embeddings.append(EmbeddedColumns([name or table.header.names[image_column.index]], context.backbone))
    if context.text_backbone and text_names:
        embeddings.append(EmbeddedColumns(text_names, context.text_backbone))
    if not embeddings:
        return wrap_dataset(dataset, context)
    schema = dataset.schema.with_embeddings(embeddings)
    if options.training_schema and not (options.needs_labels and context.start_executor):
        return StreamingTableSource(name=table.name, schema=schema, context=context, table=dataset, images=image_column)
    return _scan_payloads(dataset, schema, image_column, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class CombinedSource(Source):
    """A table with its images and texts, which have been hashed. `encode` passes them through the feature cache."""

    table_source: RowSource
    # One for each of `schema.embeddings`, or None if no row has a payload. The column `position` is a payload's row.
    parts: list[PayloadSource | None]
    labels: pa.Array

    @override
    def _compute_fingerprint(self) -> str:
        positions = [part and part.payloads.rows["position"].to_numpy().tolist() for part in self.parts]
        fingerprints = [part and part.fingerprint for part in self.parts]
        return derive_fingerprint(self.table_source.fingerprint, self.schema.width, fingerprints, positions)

    @property
    @override
    def class_sizes(self) -> dict[str, int]:
        return count_labels(self.labels)

    @property
    @override
    def row_count(self) -> int:
        return len(self.labels)

    @override
    def count_cache_misses(self, view: str = CENTRE_VIEW) -> int:
        return sum(part.count_cache_misses(view) for part in self.parts if part)

    @override
    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> RowSource:
        if not self.schema.image_column and view != CENTRE_VIEW:
            return self.table_source.encode(executor, view)  # It raises the error.
        parts = [part.encode(executor, view) if part else None for part in self.parts]
        if view == CENTRE_VIEW and any(part and part.unreadable for part in parts):
            logger.warning(f"{self.name}: the rows whose image is unreadable are used without it")
        return _EncodedTableSource(
            name=self.name,
            schema=self.schema,
            context=self.context,
            weights=self.weights,
            encoded_count=sum(part.encoded_count for part in parts if part),
            decoder_counts=parts[0].decoder_counts if parts[0] else {},
            readable=replace(self, parts=[part.readable if part else None for part in parts]),
            parts=parts,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class _EncodedTableSource(RowSource):
    readable: CombinedSource  # The input without its unreadable images.
    parts: list[CachedSource | None]

    def _compute_fingerprint(self) -> str:
        return derive_fingerprint(self.readable.fingerprint, [part and part.fingerprint for part in self.parts])

    def encode(self, executor: Executor, view: str = CENTRE_VIEW) -> RowSource:
        return self.readable.encode(executor, view)

    def _load_or_write_features(self, directory: StoragePath) -> FeatureSet:
        stored = replace(super()._load_or_write_features(directory), schema=self.schema)
        return JoinedFeatureSet(**vars(stored), table=self.readable.table_source.feature_set)

    def iter_batches(self) -> Iterator[RowBatch]:
        return self.feature_set.iter_batches()

    def write_features(self, directory: StoragePath) -> FeatureSet:
        """Write only the embeddings."""
        schema = Schema(self.schema.embedding_width)
        return FeatureSet.write_shards(
            directory, self.fingerprint, schema, self._iter_embeddings(), {}
        ).write_manifest()

    def _iter_embeddings(self) -> Iterator[RowBatch]:
        step = self.schema.rows_per_shard
        first_row = 0
        for ids, labels, _ in self.readable.table_source.feature_set.iter_batches():
            for start in range(0, len(ids), step):
                rows = range(first_row + start, first_row + min(start + step, len(ids)))
                parts = zip(self.parts, self.schema.embeddings, strict=True)
                features = np.hstack([_gather_embeddings(part, rows, item.backbone.width) for part, item in parts])
                yield RowBatch(ids[start : start + step], labels[start : start + step], features)
            first_row += len(ids)


def _gather_embeddings(part: CachedSource | None, rows: range, width: int) -> NDArray[np.float16]:
    """Return the features of the table's `rows`, with zeros for those that have no payload."""
    features = np.zeros((len(rows), width), np.float16)
    if part:
        positions = part.readable.payloads.rows["position"].to_numpy()
        indices = np.arange(*np.searchsorted(positions, [rows.start, rows.stop]))
        for offsets, chunk in part.feature_set.take_rows(indices):
            features[positions[indices[offsets]] - rows.start] = chunk
    return features


def _get_payloads(rows: InputRows, schema: Schema) -> list[pa.Array]:
    """Return the input of each of `schema.embeddings`."""
    image_count = int(bool(schema.image_column))
    texts = rows.payloads[image_count:]
    return [*rows.payloads[:image_count], *([join_texts(texts)] if texts else [])]


def _scan_payloads(
    dataset: TableDataset, schema: Schema, image_column: ImageColumn | None, context: SourceContext
) -> CombinedSource:
    input_rows = dataset.iter_input_rows(schema.embedded_text_names, needs_features=False)
    chunks = [(rows.labels, *_get_payloads(rows, schema)) for rows in input_rows]
    labels, *columns = map(pa.concat_arrays, zip(*chunks, strict=True))
    parts: list[PayloadSource | None] = []
    embeddings = []
    for embedding, cells in zip(schema.embeddings, columns, strict=True):
        rows = pa.table({"position": pa.arange(0, len(cells)), "payload": cells}).drop_null()
        rows = rows.append_column("id", rows["position"].cast(pa.string()))
        rows = rows.append_column("label", labels.filter(cells.is_valid()))
        part = None
        if len(rows) and embedding.backbone.modality == TEXT:
            part = create_text_source(dataset.name, rows, embedding.backbone, context)
        elif len(rows) and image_column:
            part = _scan_images(dataset.table, image_column, rows, context)
        parts.append(part)
        embeddings.append(embedding._replace(backbone=(part and part.schema.backbone) or embedding.backbone))
    return CombinedSource(
        name=dataset.name,
        schema=dataset.schema.with_embeddings(embeddings),  # The scan has determined the bit depth.
        context=context,
        held_out_splits=dataset.held_out_splits,
        weights=dataset.weights,
        groups=dataset.groups,
        has_columns=True,
        worker_paths=parts[0].worker_paths if parts[0] else (),
        table_source=wrap_dataset(dataset, context),
        parts=parts,
        labels=labels,
    )


def _scan_images(table: AnnotatedTable, column: ImageColumn, rows: pa.Table, context: SourceContext) -> PayloadSource:
    if not pa.types.is_string(rows["payload"].type):
        hashes = [image_files.hash_payload(payload) for payload in read_inline_payloads(rows)]
        digests = pa.Table.from_pylist(hashes, image_files.DIGEST_SCHEMA)
        rows = pa.table([*rows.columns, *digests.columns], names=[*rows.column_names, *digests.column_names])
        return images.create_image_source(table.name, ImageScan(rows), table.options, context)
    names = rows["payload"].to_pylist()
    files = ImageFiles(names, rows["label"].to_pylist(), column.resolve_addresses(names))
    column.require_files(files)
    scanned = image_scan.scan_files(files, image_scan.get_scan_name(table.reader.path, table.options.role), context)
    scan = ImageScan(scanned.append_column("position", rows["position"]))
    return images.create_image_source(table.name, scan, table.options, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamingTableSource(StreamingSource):
    """A model's input table, whose images and texts are encoded without the cache."""

    table: TableDataset
    images: ImageColumn | None

    @override
    def _compute_fingerprint(self) -> str:
        return derive_fingerprint(self.table.fingerprint, self.schema.to_json())

    @override
    def iter_batches(self) -> Iterator[RowBatch]:
        for rows in self.iter_input_rows(self.device):
            yield RowBatch(rows.get_readable_ids(), rows.labels, rows.features)

    def iter_input_rows(self, device: Device) -> Iterator[InputRows]:
        """Yield every row. One that names an unreadable image gets an error, if the options tolerate bad rows."""
        for chunk in self.table.iter_input_rows(self.schema.embedded_text_names):
            for rows in chunk.split(self.schema.rows_per_shard):
                parts = [rows.features]
                errors = pa.nulls(len(rows.labels), pa.string())
                for embedding, cells in zip(self.schema.embeddings, _get_payloads(rows, self.schema), strict=True):
                    features, problems = self._encode_cells(embedding, cells, device)
                    parts.append(features)
                    errors = pc.coalesce(errors, problems)
                row = find_first_true(errors.is_valid())
                if row is not None and not (
                    self.table.table.options.tolerates_bad_rows or self.context.skip_unreadable
                ):
                    raise InputError(f"{self.name}: row {rows.get_readable_ids()[row]}: {errors[row]}")
                yield rows._replace(features=join_features(parts)).reject_rows(errors)

    def _encode_cells(
        self, embedding: EmbeddedColumns, cells: pa.Array, device: Device
    ) -> tuple[NDArray[np.float16], pa.Array]:
        """Return the features and the error of each cell. A null or unreadable cell has zeros."""
        features = np.zeros((len(cells), embedding.backbone.width), np.float16)
        errors: list[str | None] = [None] * len(cells)
        rows = np.flatnonzero(cells.is_valid())
        if len(rows):
            values = cells.drop_null().to_pylist()
            payloads = iter(values)
            is_path = pa.types.is_string(cells.type)
            if is_path and self.images:
                files = image_files.stat_files(self.images.resolve_addresses(values))
                payloads = read_listed_payloads(files, image_files.try_read_files)
            encoded, problems, _ = encode_payloads(
                embedding.backbone, payloads, device, self.context.images.gpu_decoding
            )
            features[rows[[problem is None for problem in problems]]] = encoded
            for row, value, problem in zip(rows, values, problems, strict=True):
                errors[row] = problem and f"{value if is_path else 'the image'} is unreadable: {problem}"
        return features, pa.array(errors, pa.string())
