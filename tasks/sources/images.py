"""Sources of images: directories, file lists, archives and in-memory objects."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets import splits
from tasks.datasets.features import RowBatch
from tasks.datasets.images import (
    ImageColumn,
    ImageFiles,
    ImageMetadata,
    annotate_image_list,
    detect_parquet_images,
    parse_archive_labels,
    parse_path_label,
    select_archive_images,
)
from tasks.datasets.labels import parse_array_labels
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.table_files import is_table_directory
from tasks.encoders.backbone import PIXELS, TEXT, Backbone
from tasks.encoders.base import EncodedBatch, Payload, PayloadReader
from tasks.readers import image_decoding, image_files
from tasks.readers.frames import InMemoryData
from tasks.readers.image_archives import TAR_SUFFIXES, ArchiveFormat, ParquetImages, TarImages
from tasks.readers.image_decoding import BYTES_TYPES, CHANNEL_COUNTS, PATH_TYPES, UnreadableError
from tasks.readers.image_files import UnlabelledError, escape_file_name, is_image_name, to_address
from tasks.readers.parquet import PARQUET_SUFFIXES
from tasks.readers.parts import expand_glob, is_glob, reject_transactional_table
from tasks.runtime.executor import Device
from tasks.runtime.logs import logger
from tasks.sources import image_scan
from tasks.sources.base import Source, SourceContext
from tasks.sources.encoding import (
    PayloadSource,
    PayloadTable,
    StreamingSource,
    encode_payloads,
    format_reasons,
    read_inline_payloads,
)
from tasks.storage.paths import StoragePath, parse_storage_path

_IN_MEMORY_NAME = "the images"
_DARK_UNUSED_BITS = 4  # An image that leaves this many high bits unused is nearly black.
_MAX_BRIGHT_OUTLIER_FRACTION = 0.01
_MAX_FILES_BEFORE_ARCHIVE = 1000  # A directory whose first files include no archive is not a directory of archives.
_RUN_OUTPUT_SUFFIX = "/scored.parquet"  # A run directory may be next to the archives.


class ImageScan(NamedTuple):
    """The images of an input: files, samples of archives, or payloads in memory."""

    rows: pa.Table  # `id`, `label`, `problem`, the payload reference and, if they were hashed, `digest` and `bits`
    metadata: ImageMetadata = ImageMetadata()
    archive_format: ArchiveFormat | None = None


def scan_image_path(
    path: StoragePath, options: ReadOptions, context: SourceContext, needs_digests: bool = True
) -> ImageScan | None:
    """Scan an image, an archive, or a glob or a directory of either. Return None for any other path."""
    scan_name = image_scan.get_scan_name(path, options.role) if needs_digests else None
    if is_glob(path):
        if options.training_schema and not options.training_schema.is_image:
            return None
        return _scan_glob(path, options, scan_name, context) or _scan_archives(path, options, context)
    if is_image_file(path):
        if options.needs_labels:
            raise UnlabelledError(f"{path} is a single image. Pass a directory that has one subdirectory per class")
        files = ImageFiles([escape_file_name(path.name)], [None], [to_address(path)])
        metadata = ImageMetadata(has_columns=True, image_directory=path.parent)
        return ImageScan(image_scan.scan_files(files, scan_name, context), metadata)
    scan = _scan_archives(path, options, context)
    if not scan and path.is_dir() and not is_table_directory(path):
        return _scan_directory(path, options, context, needs_digests)
    return scan


def scan_image_list(column: ImageColumn | None, context: SourceContext, needs_digests: bool = True) -> ImageScan | None:
    """Scan the files that a table's column names. Return None if there is no such column."""
    if not column or column.has_bytes:
        return None
    files, metadata = annotate_image_list(column)
    table = column.table
    scan_name = image_scan.get_scan_name(table.reader.path, table.options.role) if needs_digests else None
    return ImageScan(image_scan.scan_files(files, scan_name, context), metadata)


def is_image_file(path: StoragePath) -> bool:
    """Return whether `path` is a file that is named as an image."""
    return is_image_name(path.name) and path.is_file()


def _scan_directory(path: StoragePath, options: ReadOptions, context: SourceContext, needs_digests: bool) -> ImageScan:
    """Scan the split for `options.role` in a directory of images, of class directories or of splits."""
    is_nested = _has_nested_classes(options, context)
    split = splits.resolve_directory_split(path, options.role, context.images.class_folders, is_nested)
    scan_name = image_scan.get_scan_name(path, options.role if split.held_out_splits else None)
    rows, ignored = image_scan.scan_directory(
        split, options.needs_labels, is_nested, scan_name if needs_digests else None, context
    )
    if not len(rows):
        location = " in class directories, such as cat/001.jpg" if options.needs_labels else ""
        raise UnlabelledError(f"{split.root} contains no images{location}")
    if options.role == "train" and not (context.images.class_folders or is_nested):
        _warn_about_nested_classes(path, rows)
    if ignored:
        logger.warning(f"{path}: {len(ignored):,} ignored: {format_reasons(ignored)}")
    metadata = ImageMetadata(
        split.held_out_splits, nested_classes=is_nested, image_directory=split.root, ignored=ignored
    )
    return ImageScan(rows, metadata)


def _scan_glob(
    path: StoragePath, options: ReadOptions, scan_name: str | None, context: SourceContext
) -> ImageScan | None:
    """Scan the matches of a glob if most are images. Ids and labels are as in the directory before the wildcard."""
    root, files = expand_glob(path)
    images = {escape_file_name(name): to_address(file) for name, file in files.items() if is_image_name(name)}
    if 2 * len(images) <= len(files):
        return None
    if ignored := {escape_file_name(name): "not named as an image" for name in files if not is_image_name(name)}:
        logger.warning(f"{path}: {len(ignored):,} ignored: {format_reasons(ignored)}")
    is_nested = _has_nested_classes(options, context)
    labels = [parse_path_label(name, is_nested) for name in images]
    if options.needs_labels and None in labels:
        name = list(images)[labels.index(None)]
        raise UnlabelledError(f"{path}: {name} has no label. Match the class directories too, as in photos/*/*.jpg")
    rows = image_scan.scan_files(ImageFiles(list(images), labels, list(images.values())), scan_name, context)
    return ImageScan(rows, ImageMetadata(nested_classes=is_nested, image_directory=root))


def _scan_archives(path: StoragePath, options: ReadOptions, context: SourceContext) -> ImageScan | None:
    """Scan a file, directory or glob of WebDataset shards or Parquet files with images. Return None for other input."""
    if options.image_folder and not options.training_schema:  # The input is a table that lists images.
        return None
    files = {path.name: path}
    if is_glob(path):
        _, files = expand_glob(path)
    elif path.is_dir():
        files = _find_archives(path)
    archive_format: ArchiveFormat | None = None
    if names := [name for name in files if name.lower().endswith(TAR_SUFFIXES)]:
        has_column_options = options.id_column or options.ignored or options.types
        if options.requires_id_column or (has_column_options and not options.training_schema):
            raise InputError(f"{path}: tar files take no `data.id_column`, `data.ignored` or `data.types`")
        archive_format = TarImages(
            tuple(options.label_columns or filter(None, [options.label])), options.group, options.split_column
        )
    elif not options.training_schema or options.training_schema.is_image:
        names = [name for name in files if name.lower().endswith(PARQUET_SUFFIXES)]
        archive_format = detect_parquet_images(files[splits.find_training_file(names)], options) if names else None
    if not archive_format:
        return None

    if path.is_dir():
        reject_transactional_table(path)
    file_splits = splits.resolve_archive_splits(path, names) if options.needs_labels else {}
    names = splits.select_archives(names, file_splits, options.role)
    tables = image_scan.scan_archives(path, [files[name] for name in names], archive_format, context)
    if file_splits:
        tables = [
            table.drop_columns("split").append_column("split", pa.repeat(file_splits[name], len(table)))
            for name, table in zip(names, tables, strict=True)
        ]
    rows, has_tags = parse_archive_labels(path, pa.concat_tables(tables).combine_chunks(), options)
    rows, held_out_splits = select_archive_images(path, rows, archive_format, options)
    metadata = ImageMetadata(
        held_out_splits=held_out_splits,
        groups=rows.select(["id", "group"]) if options.group else None,
        integer_labels=isinstance(archive_format, ParquetImages) and archive_format.integer_labels,
        has_tags=has_tags,
        has_columns=True,
    )
    return ImageScan(rows.drop_columns(["group", "split"]), metadata, archive_format)


def stream_image_file(path: StoragePath, context: SourceContext) -> Source:
    """Open a single image as a model's input."""
    return _StreamingImageSource(
        name=_IN_MEMORY_NAME,
        schema=_create_image_schema(context.backbone),
        context=context,
        images=[path],
        ids=pa.array([escape_file_name(path.name)]),
        labels=pa.nulls(1, pa.string()),
    )


def open_in_memory_images(data: InMemoryData, options: ReadOptions, context: SourceContext) -> Source | None:
    """Open paths, bytes, PIL images or pixel arrays. Return None if `data` is not images."""
    images = _detect_images(data.features, options, context)
    if images is None:
        return None
    if options.needs_labels and (data.labels is None or data.weights is not None):
        raise InputError("Images require labels and do not support row weights. Pass the pair (images, labels)")
    name = _IN_MEMORY_NAME
    raw_labels = data.labels if options.needs_labels else None
    schema, labels = parse_array_labels(name, _create_image_schema(context.backbone), raw_labels, len(images))
    are_paths = all(isinstance(image, PATH_TYPES) for image in images)
    ids = pa.array([escape_file_name(str(path)) for path in images] if are_paths else np.arange(len(images)))
    if options.training_schema and not context.start_executor:
        return _StreamingImageSource(name=name, schema=schema, context=context, images=images, ids=ids, labels=labels)
    metadata = ImageMetadata(integer_labels=schema.integer_labels, has_tags=schema.has_tags)
    if are_paths:
        files = ImageFiles(ids.to_pylist(), labels.to_pylist(), [to_address(parse_storage_path(p)) for p in images])
        rows = image_scan.scan_files(files, image_scan.get_scan_name(Path(name), options.role), context)
        metadata = replace(metadata, has_columns=True, image_directory=Path())
    else:
        row_schema = image_files.DIGEST_SCHEMA.append(pa.field("payload", pa.large_binary()))
        rows = pa.Table.from_pylist(list(map(_hash_image, images)), row_schema)
        rows = rows.append_column("id", ids.cast(pa.string())).append_column("label", labels)
    return create_image_source(name, ImageScan(rows, metadata), options, context)


def encode_model_images(
    payloads: Iterable[Payload], backbone: Backbone, context: SourceContext, device: Device
) -> tuple[EncodedBatch, list[int]]:
    """Encode a model's input without the cache. Also return the result of `measure_bit_depth` for each payload."""
    bit_depths = []

    def measure_payload(payload: Payload) -> Payload:
        bit_depths.append(0 if isinstance(payload, OSError) else image_decoding.measure_bit_depth(payload))
        return payload

    return encode_payloads(backbone, map(measure_payload, payloads), device, context.images.gpu_decoding), bit_depths


def warn_about_bit_depths(name: str, ids: pa.Array, bit_depths: list[int], backbone: Backbone) -> None:
    """Warn about images that do not match the bit depth of a model's `backbone`."""
    _select_bit_depth(name, pa.table({"id": ids, "bits": bit_depths}), backbone.bits)


@dataclass(frozen=True, kw_only=True, eq=False)
class _StreamingImageSource(StreamingSource):
    """The caller matches outputs to inputs by position, so an unreadable image is an error by default."""

    images: Sequence[Any]
    ids: pa.Array
    labels: pa.Array

    def iter_batches(self) -> Iterator[RowBatch]:
        context = self.context
        is_any_readable = False
        bit_depths: list[int] = []
        for rows in batched(range(len(self.ids)), self.schema.rows_per_shard):
            payloads = map(self._read_payload, rows)
            batch, batch_bit_depths = encode_model_images(payloads, context.backbone, context, self.device)
            bit_depths += batch_bit_depths
            problems = dict(zip(rows, batch.problems, strict=True))
            for row, problem in problems.items():
                if problem and not context.skip_unreadable:
                    raise InputError(self._describe_problem(row, problem))
                if problem:
                    logger.warning(self._describe_problem(row, problem))
            if readable := [row for row in rows if not problems[row]]:
                is_any_readable = True
                yield RowBatch(self.ids.take(readable), self.labels.take(readable), batch.features)
        warn_about_bit_depths(self.name, self.ids, bit_depths, context.backbone)
        if not is_any_readable:
            raise InputError(f"{self.name}: no row is readable")

    def _read_payload(self, row: int) -> Payload:
        try:
            return image_decoding.serialize_image(self.images[row])
        except UnreadableError as error:
            if not self.context.skip_unreadable:  # Fail before the other images are encoded.
                raise InputError(self._describe_problem(row, str(error))) from None
            return OSError(0, str(error))

    def _describe_problem(self, row: int, problem: str) -> str:
        path = f", {self.images[row]}," if isinstance(self.images[row], PATH_TYPES) else ""
        return f"The image in row {row}{path} is unreadable: {problem}"


def _has_nested_classes(options: ReadOptions, context: SourceContext) -> bool:
    return context.images.nested_classes or bool(options.training_schema and options.training_schema.nested_classes)


def _warn_about_nested_classes(path: StoragePath, rows: pa.Table) -> None:
    """Warn if every image is in a subdirectory of its class directory, and there are more of those than classes."""
    if rows["id"][0].as_py().count("/") < 2:
        return
    directories = sorted({row_id.rpartition("/")[0] for row_id in rows["id"].to_pylist()})
    class_count = pc.count_distinct(rows["label"]).as_py()
    if len(directories) > class_count and all("/" in directory for directory in directories):
        logger.warning(
            f"{path}: the classes are the {class_count:,} top-level directories, not the {len(directories):,} below "
            f"them, such as {directories[0]}. To train on those, set `images.nested_classes=true`"
        )


def create_image_source(name: str, scan: ImageScan, options: ReadOptions, context: SourceContext) -> PayloadSource:
    """Return the source of a scan that has digests."""
    rows, metadata, archive_format = scan
    has_files = "file" in rows.column_names
    read_payloads: PayloadReader = image_files.read_file_payloads if has_files else read_inline_payloads
    if archive_format:
        read_payloads = archive_format.read_payloads
    payloads = PayloadTable(name, rows.drop_columns("problem"), read_payloads, len(rows), dict(metadata.ignored))
    payloads = payloads.drop_unreadable(rows["problem"])
    has_training_depth = options.training_schema and options.training_schema.backbones
    bits = _select_bit_depth(name, payloads.rows, context.backbone.bits if has_training_depth else context.images.bits)
    schema = replace(
        _create_image_schema(replace(context.backbone, bits=bits)),
        integer_labels=metadata.integer_labels,
        has_tags=metadata.has_tags,
        nested_classes=metadata.nested_classes,
    )
    return PayloadSource(
        name=name,
        schema=schema,
        context=context,
        held_out_splits=metadata.held_out_splits,
        groups=metadata.groups,
        skipped=payloads.skipped,
        image_directory=str(metadata.image_directory.absolute()) if metadata.image_directory else None,
        has_columns=metadata.has_columns,
        worker_paths=[parse_storage_path(os.fsdecode(payloads.rows["file"][0].as_py()))] if has_files else [],
        payloads=payloads,
    )


def _create_image_schema(backbone: Backbone) -> Schema:
    shape = [backbone.crop, backbone.crop, 3] if backbone.name == PIXELS else None
    return Schema(backbone.width, backbone=backbone, shape=shape)


def _select_bit_depth(name: str, rows: pa.Table, requested_bits: int | None) -> int:
    """Return the bit depth that maps to white. All 16-bit images share it, so that their brightness is comparable."""
    depths = rows["bits"].to_numpy()
    if not depths.any():
        return requested_bits or 16
    bits = requested_bits or _infer_bit_depth(depths[depths > 0])
    median_bits = int(np.median(depths[depths > 0]))
    if clipped_ids := rows["id"].filter(pc.greater(rows["bits"], bits)).to_pylist():
        logger.warning(
            f"{name}: {len(clipped_ids):,} images exceed the {bits} bits of images.bits or of the training images, "
            f"and are clipped to white: {format_items(map(str, clipped_ids))}"
        )
    elif median_bits <= bits - _DARK_UNUSED_BITS:
        cause = "images.bits or the training images" if requested_bits else rows["id"][int(depths.argmax())]
        logger.warning(
            f"{name}: most 16-bit images use {median_bits} bits and are nearly black, since white has {bits} bits "
            f"because of {cause}. To brighten them, train with the setting images.bits={median_bits}"
        )
    return bits


def _infer_bit_depth(depths: NDArray[np.int8]) -> int:
    """Return the highest of `depths`. If that makes most images nearly black, disregard the brightest outliers."""
    depths = np.sort(depths)
    if len(depths) < 3 or np.median(depths) > depths[-1] - _DARK_UNUSED_BITS:
        return int(depths[-1])
    outlier_count = max(1, int(_MAX_BRIGHT_OUTLIER_FRACTION * len(depths)))
    return int(depths[-1 - outlier_count])


def _find_archives(directory: StoragePath) -> dict[str, StoragePath]:
    """Return the archives below `directory` by relative path. A directory of image files has none."""
    archives: dict[str, StoragePath] = {}
    top_level_image_count = 0
    for index, (name, address) in enumerate(image_files.walk_files(to_address(directory))):
        if ("/" in name and is_image_name(name)) or (index > _MAX_FILES_BEFORE_ARCHIVE and not archives):
            return {}
        top_level_image_count += is_image_name(name)
        if name.lower().endswith((*TAR_SUFFIXES, *PARQUET_SUFFIXES)) and not name.endswith(_RUN_OUTPUT_SUFFIX):
            archives[name] = image_files.to_path(address)
    return dict(sorted(archives.items())) if len(archives) > top_level_image_count else {}


def _detect_images(data: Any, options: ReadOptions, context: SourceContext) -> Sequence[Any] | None:
    """Return `data` as a sequence of images, or None. Ambiguous data is images only if a backbone expects them."""
    if options.training_schema:
        expects_images = options.training_schema.is_image
    else:
        expects_images = context.images.specifies_backbone and context.backbone.modality != TEXT
    if isinstance(data, (Image.Image, *BYTES_TYPES)):
        return [data]
    dimension_count = getattr(data, "ndim", 0)
    if dimension_count > 2:
        array = np.asarray(data)
        if expects_images:
            return _unstack_images(array, context.backbone)
        if not options.training_schema and array.shape[3:] == (3,) and array.dtype == np.uint8:
            logger.info("Each pixel of the array is a feature. For pretrained features, pass backbone='resnet50'")
        return None
    if isinstance(data, pa.Array | pa.ChunkedArray):
        items = data.to_pylist()
    elif isinstance(data, list | tuple) or dimension_count == 1 or (expects_images and isinstance(data, Iterator)):
        items = list(data)
    else:
        return None
    first = next(iter(items), None)
    if isinstance(first, PATH_TYPES):
        is_images = expects_images or is_image_name(str(first))
    elif getattr(first, "ndim", 0) > 1:  # Arrays of equal shape may be feature rows.
        is_images = expects_images or len({np.shape(item) for item in items}) > 1
    else:
        is_images = isinstance(first, (Image.Image, *BYTES_TYPES)) or (expects_images and items and first is None)
    return items if is_images else None


def _unstack_images(array: NDArray[Any], backbone: Backbone) -> Sequence[Any] | None:
    """Return the images of an array with more than two dimensions, or None if it contains features of `backbone`."""
    if array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS and array.shape[1:] != (backbone.width, 1):
        return [array]
    has_feature_width = array[:1].size == backbone.width
    is_features = has_feature_width and backbone.width == max(array.shape[1:])
    is_pixel_features = has_feature_width and backbone.name == PIXELS and array.dtype.kind == "f" and array.max() > 1
    return None if is_features or is_pixel_features or not array.size else list(array)


def _hash_image(image: Any) -> dict[str, object]:
    try:
        payload = image_decoding.serialize_image(image)
    except UnreadableError as error:
        return {"problem": str(error)}
    return {**image_files.hash_payload(payload), "payload": payload}
