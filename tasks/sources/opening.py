"""The entry point for every kind of input: detects the format, and composes reading, annotation and encoding."""

from dataclasses import replace
from typing import Any

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets.annotation import TablePartition, open_table
from tasks.datasets.features import FEATURES_MANIFEST
from tasks.datasets.images import find_image_column
from tasks.datasets.matrices import open_array, open_libsvm, open_npz
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.table_files import SPARK_JSON_NAME, TABLE_SUFFIXES, is_table_directory
from tasks.datasets.tables import build_table_dataset
from tasks.encoders.backbone import TEXT
from tasks.readers.frames import InMemoryData
from tasks.readers.image_decoding import PATH_TYPES
from tasks.readers.libsvm import LIBSVM_SUFFIXES, looks_like_libsvm
from tasks.readers.parts import is_glob
from tasks.sources import images
from tasks.sources.base import Source, SourceContext, convert_sparsity, open_extracted_features, wrap_dataset
from tasks.sources.combined import open_combined_source
from tasks.sources.encoding import open_text_source
from tasks.storage.paths import StoragePath, parse_storage_path


def open_source(data: Any, options: ReadOptions | None = None, context: SourceContext | None = None) -> Source:
    """Open and validate an input.

    Args:
        data: A path, a glob or a table's partition; an array, a SciPy matrix, a data frame or a list of texts
            or images; or a pair of such an in-memory object and its labels.
        options: How to read `data`. With a `training_schema`, the result is checked against it and has its sparsity.
        context: The cache, the encoder settings and the workers.
    """
    context = context or SourceContext()
    options = replace(options or ReadOptions(), scratch_directory=context.cache)
    expected = options.training_schema
    if expected and expected.backbones:
        text_backbone = expected.backbones[-1] if expected.embedded_text_names else None
        context = replace(context, backbone=expected.backbones[0], text_backbone=text_backbone)
    if isinstance(data, PATH_TYPES):
        source = _open_path(parse_storage_path(data), options, context)
    elif isinstance(data, TablePartition):
        source = _open_table(data, options, context)
    else:
        source = _open_in_memory(InMemoryData.from_object(data), options, context)
    if options.requires_id_column and not source.has_columns and not source.table:
        raise InputError(f"`data.id_column` can only be used with a table, and {source.name} is not one")
    if not expected:
        return source
    _check_schema(source.name, source.schema, expected, options.needs_labels)
    return convert_sparsity(source, expected.sparse, keeps_tags_sparse=False)


def is_features_directory(path: StoragePath) -> bool:
    """Return whether `path` is a directory that `manyheads extract` wrote."""
    return not is_glob(path) and path.is_dir() and (path / FEATURES_MANIFEST).exists()


def is_table_path(path: StoragePath) -> bool:
    """Return whether `path` is a table file, or a directory or a glob of parts, provided that it holds no images."""
    if is_glob(path):
        return True
    if path.is_dir():
        return not (path / FEATURES_MANIFEST).exists() and is_table_directory(path)
    name = path.name.lower()
    if name.endswith((".txt", ".txt.gz")):
        return path.exists() and not looks_like_libsvm(path)
    return path.exists() and (name.endswith(TABLE_SUFFIXES) or bool(SPARK_JSON_NAME.fullmatch(name)))


def _open_path(path: StoragePath, options: ReadOptions, context: SourceContext) -> Source:
    if not (is_glob(path) or path.exists()):
        raise InputError(f"{path}: no such file or directory")
    if is_features_directory(path):
        return open_extracted_features(path, context, options.needs_labels)
    if options.training_schema and not options.needs_labels and images.is_image_file(path):
        return images.stream_image_file(path, context)
    if scan := images.scan_image_path(path, options, context):
        return images.create_image_source(str(path), scan, options, context)
    if path.is_dir() or is_table_path(path):
        return _open_table(path, options, context)
    name = path.name.lower()
    if name.endswith(".npz"):
        return wrap_dataset(open_npz(path, options), context)
    if name.endswith(LIBSVM_SUFFIXES) or looks_like_libsvm(path):
        return wrap_dataset(open_libsvm(path, options), context)
    raise InputError(
        f"{path}: unknown file type. Expected a directory of images or features, .csv, .xlsx, .parquet, .jsonl, "
        ".npz or .svm"
    )


def _open_in_memory(data: InMemoryData, options: ReadOptions, context: SourceContext) -> Source:
    if source := images.open_in_memory_images(data, options, context):
        return source
    expected = options.training_schema
    if data.is_table or (expected and (expected.types or expected.reads_text or expected.embeddings)):
        return _open_table(data, options, context)
    return wrap_dataset(open_array(data, options), context)


def _open_table(
    data: StoragePath | TablePartition | InMemoryData, options: ReadOptions, context: SourceContext
) -> Source:
    table = open_table(data, options)
    weights = data.weights if isinstance(data, InMemoryData) else None
    image_column = find_image_column(table)
    expected = options.training_schema
    combines = expected.embeddings if expected else context.images.combine and (image_column or context.text_backbone)
    if combines and (source := open_combined_source(table, image_column, weights, context)):
        return source
    if scan := images.scan_image_list(image_column, context):
        return images.create_image_source(str(table.reader.path), scan, options, context)
    dataset = build_table_dataset(table, weights)
    reads_text = expected.reads_text if expected else context.backbone.modality == TEXT
    return open_text_source(dataset, context) if reads_text else wrap_dataset(dataset, context)


def _check_schema(name: str, actual: Schema, expected: Schema, needs_labels: bool) -> None:
    """Raise `InputError` unless the schema `actual` is compatible with the training schema `expected`."""
    if expected.embeddings and not actual.embeddings:
        raise InputError(f"{name} is not a table, but training had the columns {format_items(expected.input_names)}")
    if actual.backbone not in (None, expected.backbone):
        description = expected.backbone or "features that manyheads did not extract"
        raise InputError(f"{name} contains images encoded by {actual.backbone}, but training used {description}")
    actual_shape, expected_shape = (tuple(n for n in schema.shape or () if n > 1) for schema in (actual, expected))
    if actual_shape and expected_shape and actual_shape != expected_shape:
        raise InputError(f"{name} has rows of shape {actual_shape}, but training had {expected_shape}")
    if needs_labels and actual.has_tags != expected.has_tags:
        kinds = {False: "one label per row", True: "several labels per row"}
        raise InputError(f"{name} has {kinds[actual.has_tags]}, but training had {kinds[expected.has_tags]}")
    if expected.types and not actual.types:
        raise InputError(f"{name} contains only numbers, but training had a table with categories or dates")
    if actual.width != expected.width:
        raise InputError(f"{name} has {actual.width:,} features, but training had {expected.width:,}")
