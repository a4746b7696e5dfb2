"""The scan of image inputs, which lists and hashes them in this process or on the workers, and caches the digests."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from tasks.datasets.images import ImageFiles, annotate_archive, annotate_directory
from tasks.datasets.splits import DirectorySplit
from tasks.encoders.pretrained import create_encoder
from tasks.readers import image_files
from tasks.readers.image_archives import SAMPLE_SCHEMA, ArchiveFormat
from tasks.readers.image_files import DIGEST_SCHEMA, FILE_REFERENCE_COLUMNS, FILE_SCHEMA, Address, DirectoryEntry
from tasks.runtime.executor import Device, StageResources
from tasks.sources.base import SourceContext
from tasks.storage.files import compute_file_version, compute_fingerprint
from tasks.storage.locks import record_cache_use
from tasks.storage.paths import StoragePath
from tasks.storage.shards import combine_into_batch, read_shard, write_batch

# Below these sizes, scanning in this process takes less time than starting Ray.
_MAX_LOCAL_FILES = 10_000
_MAX_LOCAL_BYTES = 256 << 20
_MAX_LOCAL_ARCHIVE_BYTES = 64 << 20  # Lower, because an archive may contain many thousands of small images.
_ACTOR_STARTUP_SECONDS = 0.5
_RAY_STARTUP_SECONDS = 4
_LISTING_PARTITION_COUNT = 64
_MIN_FILES_PER_PARTITION = 1024
_FILES_PER_HASH_TASK = 4096
_BYTES_PER_HASH_TASK = 256 << 20
# The schemas of the cached scans.
_FILE_SCAN_SCHEMA = pa.schema({"file": pa.binary(), "stamp": pa.int64(), "digest": pa.string(), "bits": pa.int8()})
_ARCHIVE_SCAN_SCHEMA = pa.schema(
    [*FILE_SCHEMA, *(pa.field(name, pa.string()) for name in ("id", "label", "group", "split")), *SAMPLE_SCHEMA]
)


class FileScan(NamedTuple):
    """The image files of an input."""

    rows: pa.Table  # `id`, `label`, FILE_SCHEMA and `problem`; after hashing, also `digest` and `bits`.
    ignored: dict[str, str]  # path -> the reason why it is not an image of the input


def get_scan_name(path: StoragePath, variant: str | None) -> str:
    """Return the name of the cache file that stores a scan of `path`."""
    return f"scans-v1/{compute_fingerprint(str(path.absolute()), variant)}.arrow"


def scan_directory(
    split: DirectorySplit, needs_labels: bool, nested_classes: bool, scan_name: str | None, context: SourceContext
) -> FileScan:
    """List the images of a directory. With a `scan_name`, also hash them."""
    root = image_files.to_address(split.root)
    step = max(1, math.ceil(len(split.entries) / _LISTING_PARTITION_COUNT))
    starts = range(0, len(split.entries), step)
    slices = (split.entries[start : start + step] for start in starts)
    partitions = [partial(_list_directory, root, entries, needs_labels, nested_classes) for entries in slices]
    return _scan_partitions(partitions, scan_name, context)


def scan_files(files: ImageFiles, scan_name: str | None, context: SourceContext) -> pa.Table:
    """Return `FileScan.rows` for individually named images. With a `scan_name`, also hash them."""
    step = max(_MIN_FILES_PER_PARTITION, math.ceil(len(files.ids) / _LISTING_PARTITION_COUNT))
    starts = range(0, len(files.ids), step)
    slices = (ImageFiles._make(column[start : start + step] for column in files) for start in starts)
    return _scan_partitions([partial(_stat_images, images, {}) for images in slices], scan_name, context).rows


def scan_archives(
    path: StoragePath, archives: Sequence[StoragePath], archive_format: ArchiveFormat, context: SourceContext
) -> list[pa.Table]:
    """Return the annotated samples of each archive of the input `path`. Only new or modified archives are read."""
    scan_name = get_scan_name(path, repr(archive_format))
    cached = _read_scan(context.cache, scan_name, _ARCHIVE_SCAN_SCHEMA)
    tables: dict[bytes, pa.Table] = {}
    start = 0
    for entry in pc.value_counts(cached["file"]).to_pylist():  # The rows of each archive are contiguous.
        tables[entry["values"]] = cached.slice(start, entry["counts"])
        start += entry["counts"]
    now_ns = time.time_ns()
    files = [os.fsencode(str(archive.absolute())) for archive in archives]
    stale: list[dict[str, Any]] = []
    for file, archive in zip(files, archives, strict=True):
        stat = archive.stat()
        stamp = compute_file_version(stat, now_ns)
        if stamp is None or file not in tables or tables[file]["stamp"][0].as_py() != stamp:
            stale.append({"file": file, "size": stat.st_size, "etag": getattr(stat, "etag", None), "stamp": stamp})
    functions = [partial(_scan_archive, archive_format, archive) for archive in stale]
    use_workers = sum(archive["size"] for archive in stale) > _MAX_LOCAL_ARCHIVE_BYTES
    try:
        for index, table in _run_functions(functions, context, use_workers):
            tables[stale[index]["file"]] = table
    finally:  # Partial results let an interrupted scan resume.
        if stale and tables:
            _write_scan(context.cache, scan_name, pa.concat_tables(tables.values()))
    return [tables[file] for file in files]


@dataclass(frozen=True)
class _IndexedTask[Result]:
    index: int
    function: Callable[[], Result]

    def run(self, device: Device) -> tuple[int, Result]:
        return self.index, self.function()


def _run_functions[Result](
    functions: Sequence[Callable[[], Result]], context: SourceContext, use_workers: bool
) -> Iterator[tuple[int, Result]]:
    """Yield (index, result) for each picklable function, in any order."""
    if not (use_workers and functions and context.start_executor):
        return ((index, function()) for index, function in enumerate(functions))
    executor = context.start_executor()
    executor.prepare_stage(StageResources(len(functions), gpu_fraction=0, preload_module=__name__))
    return executor.run_tasks([_IndexedTask(index, function) for index, function in enumerate(functions)])


def _start_gpu_actors(image_count: int, context: SourceContext) -> None:
    """Let the actors that will encode new images import their libraries while other actors hash those images."""
    if context.start_executor and context.executor_required:
        executor = context.start_executor().create_view()
        resources = create_encoder(context.backbone).get_resources(image_count)
        executor.prepare_stage(resources, start_workers=False)
        if executor.is_remote and executor.on_gpu:
            executor.prepare_stage(resources)


def _list_directory(root: Address, entries: list[DirectoryEntry], needs_labels: bool, nested_classes: bool) -> FileScan:
    return _stat_images(*annotate_directory(root, entries, needs_labels, nested_classes))


def _stat_images(images: ImageFiles, ignored: dict[str, str]) -> FileScan:
    rows = image_files.stat_files(images.addresses).append_column("id", pa.array(images.ids, pa.string()))
    return FileScan(rows.append_column("label", pa.array(images.labels, pa.string())), ignored)


def _scan_partitions(
    partitions: Sequence[Callable[[], FileScan]], scan_name: str | None, context: SourceContext
) -> FileScan:
    """List `partitions` in this process until the workers prove necessary or faster, and then hash the files."""
    is_first_scan = scan_name is not None and not (context.cache / scan_name).is_file()
    startup_seconds = _ACTOR_STARTUP_SECONDS if context.executor_required else _RAY_STARTUP_SECONDS
    start_time = time.monotonic()
    listings: list[FileScan] = []
    file_count = 0
    for list_partition in partitions:
        listings.append(list_partition())
        file_count += len(listings[-1].rows)
        scale = len(partitions) / len(listings)
        remaining_seconds = (time.monotonic() - start_time) * (scale - 1)
        if file_count * scale > _MAX_LOCAL_FILES and (is_first_scan or remaining_seconds > startup_seconds):
            break
    results = dict(_run_functions(partitions[len(listings) :], context, use_workers=True))
    listings += [results[index] for index in sorted(results)]
    listings = listings or [_stat_images(ImageFiles([], [], []), {})]
    rows = pa.concat_tables(listing.rows for listing in listings).combine_chunks()
    ignored = {path: reason for listing in listings for path, reason in listing.ignored.items()}
    return FileScan(_add_digests(rows, scan_name, context) if scan_name and len(rows) else rows, ignored)


def _add_digests(files: pa.Table, scan_name: str, context: SourceContext) -> pa.Table:
    """Add the columns `digest` and `bits`. A file is read only if its stamp differs from the cached scan's."""
    cached = _read_scan(context.cache, scan_name, _FILE_SCAN_SCHEMA)
    if not cached["file"].equals(files["file"]):
        cached = cached.take(pc.index_in(files["file"], value_set=cached["file"]))
    is_current = pc.equal(cached["stamp"], files["stamp"]).fill_null(False)
    for name in ("digest", "bits"):
        column = cached[name] if pc.all(is_current).as_py() else pc.if_else(is_current, cached[name], None)
        files = files.append_column(name, column)
    stale_rows = np.flatnonzero(pc.and_not(files["problem"].is_null(), is_current))
    if not len(stale_rows):
        return files
    stale_bytes = int(files["size"].to_numpy()[stale_rows].sum())
    task_count = math.ceil(max(len(stale_rows) / _FILES_PER_HASH_TASK, stale_bytes / _BYTES_PER_HASH_TASK))
    partitions = np.array_split(stale_rows, min(task_count, len(stale_rows)))
    functions = [partial(image_files.hash_files, files.select(FILE_REFERENCE_COLUMNS).take(p)) for p in partitions]
    use_workers = len(stale_rows) > _MAX_LOCAL_FILES or stale_bytes > _MAX_LOCAL_BYTES
    if use_workers:
        _start_gpu_actors(len(stale_rows), context)
    results: dict[int, pa.Table] = {}
    try:
        results.update(_run_functions(functions, context, use_workers))
    finally:  # Partial results let an interrupted scan resume.
        if results:
            is_hashed = np.zeros(len(files), bool)
            is_hashed[np.concatenate([partitions[index] for index in results])] = True
            digests = combine_into_batch(pa.concat_tables(results[index] for index in sorted(results)))
            for name in DIGEST_SCHEMA.names:
                column = digests[name]
                if not is_hashed.all():
                    column = pc.replace_with_mask(files[name].combine_chunks(), is_hashed, column)
                files = files.drop_columns(name).append_column(name, column)
            _write_scan(context.cache, scan_name, files.select(_FILE_SCAN_SCHEMA.names).drop_null())
    return files


def _scan_archive(archive_format: ArchiveFormat, archive: dict[str, Any]) -> pa.Table:
    """Return _ARCHIVE_SCAN_SCHEMA for `archive`, a row of FILE_SCHEMA."""
    path = image_files.resolve_file_reference(archive["file"], archive["size"], archive["etag"])
    contents = archive_format.scan_archive(path)
    file_columns = pa.Table.from_pylist([archive], FILE_SCHEMA).take(np.zeros(len(contents.samples), int)).columns
    try:
        annotations = annotate_archive(contents)
    except pa.ArrowException as error:  # For example, a class index beyond the declared class names.
        raise InputError(f"{path} has an invalid id, label, group or split value ({error})") from None
    return pa.table([*file_columns, *annotations.values(), *contents.samples.columns], schema=_ARCHIVE_SCAN_SCHEMA)


def _read_scan(cache: StoragePath, name: str, schema: pa.Schema) -> pa.Table:
    """Return a cached scan, or an empty table if it is missing or corrupt."""
    with suppress(InputError):
        batch = read_shard(cache / name)
        if batch.schema == schema:
            record_cache_use(cache, [name])
            return pa.table(batch)
    return schema.empty_table()


def _write_scan(cache: StoragePath, name: str, table: pa.Table) -> None:
    with suppress(OSError):  # A read-only cache remains usable.
        write_batch(cache / name, combine_into_batch(table))
