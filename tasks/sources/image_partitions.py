"""Partitions of a model's image input, each of which one worker reads and encodes without the feature cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from codebooks import InputError
from tasks.datasets.annotation import open_table
from tasks.datasets.images import find_image_column
from tasks.datasets.options import ReadOptions
from tasks.datasets.tables import InputRows
from tasks.encoders.backbone import Backbone
from tasks.readers import image_files
from tasks.readers.image_archives import ParquetImages
from tasks.readers.image_files import FILE_REFERENCE_COLUMNS
from tasks.readers.parts import is_glob
from tasks.runtime.executor import Device
from tasks.sources import images
from tasks.sources.base import SourceContext
from tasks.sources.encoding import FallibleReader, read_listed_payloads
from tasks.sources.opening import is_features_directory, is_table_path
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath
from tasks.storage.shards import slice_evenly

MAX_PARTITION_ROWS = 4096
_MIN_PARTITION_ROWS = 64
_TARGET_PARTITION_COUNT = 64


@dataclass(frozen=True, eq=False)
class ImagePartition:
    """Consecutive images of an input."""

    name: str  # of the input
    backbone: Backbone
    rows: pa.Table  # `id`, `label`, `stamp`, `problem`, and the columns that `read_payloads` requires
    read_payloads: FallibleReader
    kept: pa.Table | None  # the user's own columns

    @property
    def row_count(self) -> int:
        """The number of images, including unreadable ones."""
        return len(self.rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the annotations, the kept values and the files' versions. A file that was just written has none."""
        kept = {name: repr(values) for name, values in self.kept.to_pydict().items()} if self.kept else {}
        return compute_fingerprint(self.rows.select(["id", "label", "size", "stamp", "problem"]).to_pydict(), kept)

    def read(self, context: SourceContext, device: Device) -> InputRows:
        """Read and encode the images."""
        ids, labels = (self.rows[name].combine_chunks() for name in ("id", "label"))
        payloads = read_listed_payloads(self.rows, self.read_payloads)
        batch, bit_depths = images.encode_model_images(payloads, self.backbone, context, device)
        images.warn_about_bit_depths(self.name, ids, bit_depths, self.backbone)
        errors = pa.array(batch.problems, pa.string())
        return InputRows(ids, errors, self.kept, batch.features, labels.filter(errors.is_null()))


def partition_images(
    path: StoragePath,
    options: ReadOptions,
    context: SourceContext,
    keep_columns: Sequence[str] = (),
    max_rows: int = MAX_PARTITION_ROWS,
) -> list[ImagePartition] | None:
    """List the images of an input. Return None if it is not images, or if the model does not read images.

    Args:
        path: A directory, a glob, a table of images, an archive or an image.
        options: How to read it. `training_schema` is the model's.
        context: Its workers list large directories and scan archives. Only archives are read here.
        keep_columns: Columns of a table of images, or of Parquet files with images.
        max_rows: The maximum size of a partition.
    """
    schema = options.training_schema
    if not (schema and schema.backbone and schema.is_image):
        return None
    if not (path.exists() or is_glob(path)) or is_features_directory(path):
        return None
    options = replace(options, scratch_directory=context.cache, keep_columns=keep_columns)
    scan = images.scan_image_path(path, options, context, needs_digests=False)
    if not scan and is_table_path(path):
        scan = images.scan_image_list(find_image_column(open_table(path, options)), context, needs_digests=False)
    if not scan:
        return None
    rows, metadata, archive_format = scan
    kept = metadata.kept
    if keep_columns and isinstance(archive_format, ParquetImages):
        kept = _read_archive_columns(rows, keep_columns)
    if missing := [name for name in keep_columns if kept is None or name not in kept.column_names]:
        raise InputError(f"{path} has no column named {missing[0]!r} to keep")
    read_payloads = archive_format.read_payloads if archive_format else image_files.try_read_files
    size = min(max_rows, max(_MIN_PARTITION_ROWS, math.ceil(len(rows) / _TARGET_PARTITION_COUNT)))
    partitions = []
    for part in slice_evenly(len(rows), math.ceil(len(rows) / size)):
        indices = np.arange(part.start, part.stop)  # A pickled slice would contain the whole buffers.
        kept_rows = kept.select(list(dict.fromkeys(keep_columns))).take(indices) if kept else None
        partitions.append(ImagePartition(str(path), schema.backbone, rows.take(indices), read_payloads, kept_rows))
    return partitions


def _read_archive_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return those of the columns `names` that the Parquet files have, for the scanned `rows`."""
    from pyarrow import parquet

    tables = []
    references = rows.select([*FILE_REFERENCE_COLUMNS, "offset"]).to_pylist()
    for reference, file_rows in groupby(references, itemgetter(*FILE_REFERENCE_COLUMNS)):
        with image_files.resolve_file_reference(*reference).open("rb") as file:
            tables.append(parquet.ParquetFile(file).read(list(names)).take([row["offset"] for row in file_rows]))
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
