"""Files that contain many images: WebDataset shards, and Parquet files with an image column."""

import gzip
import json
import math
import re
import tarfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, cast, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from tasks.readers import image_files
from tasks.readers.base import IMAGE_SUFFIXES, normalize_column
from tasks.readers.image_decoding import open_image
from tasks.readers.image_files import DIGEST_SCHEMA, FILE_REFERENCE_COLUMNS, hash_payload, is_image_name, is_system_file
from tasks.storage.paths import StoragePath

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# `offset` and `length` are in bytes for tar files. For Parquet files, `offset` is the row index.
SAMPLE_SCHEMA = pa.schema([("offset", pa.int64()), ("length", pa.int64()), *DIGEST_SCHEMA])
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TAR_ERRORS = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error)
_PARQUET_ERRORS = (pa.ArrowException, OSError)
_PARQUET_BATCH_ROWS = 64


class ArchiveContents(NamedTuple):
    """The samples of one archive."""

    samples: pa.Table  # SAMPLE_SCHEMA
    fields: dict[str, pa.Array]  # The raw `id`, `group`, `split` and image `name`, where they exist.
    label_columns: list[pa.Array]  # The raw column of each label field that exists.
    class_names: list[str]  # The names that integer labels index, if the archive declares any.


class ArchiveFormat(ABC):
    """An archive format and the fields to read. Its `repr` is the key of the cached scan."""

    @abstractmethod
    def scan_archive(self, path: StoragePath) -> ArchiveContents:
        """Read the fields of every sample, and hash its image."""

    @abstractmethod
    def _read_images(self, path: StoragePath, locations: Sequence[tuple[int, int]]) -> Iterator[bytes]:
        """Yield the images at ascending (offset, length) pairs."""

    def read_payloads(self, references: pa.Table) -> Iterator[bytes]:
        """Yield the image of each row of a table with FILE_REFERENCE_COLUMNS, `offset` and `length`."""
        rows = references.select([*FILE_REFERENCE_COLUMNS, "offset", "length"]).to_pylist()
        for archive, archive_rows in groupby(rows, itemgetter(*FILE_REFERENCE_COLUMNS)):
            locations = [(row["offset"], row["length"]) for row in archive_rows]
            yield from self._read_images(image_files.resolve_file_reference(*archive), locations)


@dataclass(frozen=True)
class TarImages(ArchiveFormat):
    """WebDataset shards: tar files in which consecutive members with the same stem form a sample.

    Each field is the extension of a member, or a key of the sample's JSON member.
    """

    labels: Sequence[str]  # If empty, `cls` or else `label`.
    group: str | None
    split: str | None

    @override
    def scan_archive(self, path: StoragePath) -> ArchiveContents:
        with _open_tar(path) as file:
            rows = list(self._iter_samples(path, file))
        fields = {key: pa.array([row[key] for row in rows], pa.string()) for key in ("name", "group", "split")}
        label_indices = range(len(self.labels) or 1)
        label_columns = [pa.array([row["labels"][index] for row in rows], pa.string()) for index in label_indices]
        return ArchiveContents(pa.Table.from_pylist(rows, SAMPLE_SCHEMA), fields, label_columns, [])

    @override
    def _read_images(self, path: StoragePath, locations: Sequence[tuple[int, int]]) -> Iterator[bytes]:
        with _open_tar(path) as file:
            for offset, length in locations:
                file.seek(offset)
                yield file.read(length)

    def _iter_samples(self, path: StoragePath, file: BinaryIO) -> Iterator[dict[str, Any]]:
        has_image_by_stem: dict[str, bool] = {}
        for stem, sample_members in groupby(_iter_tar_members(file), itemgetter(0)):
            members = {extension: (offset, content) for _, extension, offset, content in sample_members}
            images = [extension for extension in members if is_image_name(f".{extension}")]
            images = [extension for extension in images if f".{extension}" in IMAGE_SUFFIXES] or images  # Not mask.png.
            if has_image_by_stem.setdefault(stem, bool(images)) != bool(images):
                raise InputError(
                    f"{path}: the members of the sample {stem} are not consecutive, as WebDataset requires. Create "
                    "the archive with `tar --sort=name`"
                )
            labels = [_read_field(members, name) for name in self.labels]
            labels = labels or [_read_field(members, "cls") or _read_field(members, "label")]
            if not any(labels):
                _reject_dotted_key(path, stem, members, images, self.labels or ["cls", "json"])
            group, split = _read_field(members, self.group), _read_field(members, self.split)
            row: dict[str, Any] = {"name": stem, "labels": labels, "group": group, "split": split}
            if len(images) == 1:
                offset, payload = members[images[0]]
                yield row | {"offset": offset, "length": len(payload)} | hash_payload(payload)
            elif images or any(labels):
                yield row | {"problem": f"the sample contains {len(images)} images"}


@dataclass(frozen=True)
class ParquetImages(ArchiveFormat):
    """Parquet files with embedded images, as Hugging Face's `datasets` writes them. String fields are column names."""

    image: str
    labels: Sequence[str]
    id: str | None
    group: str | None
    split: str | None
    integer_labels: bool

    @override
    def scan_archive(self, path: StoragePath) -> ArchiveContents:
        with _open_parquet(path) as file:
            schema = file.schema_arrow
            if self.image not in schema.names:
                raise InputError(f"{path} lacks the column {self.image!r}, which contains the other files' images")
            columns = {"id": self.id, "group": self.group, "split": self.split}
            columns = {field: name for field, name in columns.items() if name in schema.names}
            label_names = list(self.labels) if set(self.labels) <= set(schema.names) else []
            types = {name: schema.field(name).type for name in (*columns.values(), *label_names)}
            if len(label_names) == 1 and isinstance(types[label_names[0]], LIST_TYPES):
                types[label_names[0]] = types[label_names[0]].value_type
            columns |= {f"label {name}": name for name in label_names}
            if nested_names := [name for name, value_type in types.items() if pa.types.is_nested(value_type)]:
                raise InputError(f"{path}: column {nested_names[0]!r} must contain one value per row")
            image_type = schema.field(self.image).type
            has_names = pa.types.is_struct(image_type) and "path" in image_type.names
            rows: list[dict[str, object]] = []
            chunks: dict[str, list[pa.Array]] = {}
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=list({self.image, *columns.values()})):
                for field, name in columns.items():
                    chunks.setdefault(field, []).append(batch[name])
                if has_names:
                    chunks.setdefault("name", []).append(pc.struct_field(batch[self.image], "path").cast(pa.string()))
                for payload in get_image_bytes(batch[self.image]).to_pylist():
                    digest = {"problem": "the row contains no image"} if payload is None else hash_payload(payload)
                    rows.append({"offset": len(rows), **digest})
            fields = {field: normalize_column(pa.concat_arrays(arrays)) for field, arrays in chunks.items()}
        label_columns = [fields.pop(f"label {name}") for name in label_names if rows]
        class_names = get_class_names(schema.metadata, label_names[0]) if len(label_names) == 1 else []
        return ArchiveContents(pa.Table.from_pylist(rows, SAMPLE_SCHEMA), fields, label_columns, class_names)

    @override
    def _read_images(self, path: StoragePath, locations: Sequence[tuple[int, int]]) -> Iterator[bytes]:
        rows = np.array([offset for offset, _ in locations])
        with _open_parquet(path) as file:
            starts = np.cumsum([0, *(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))])
            row_groups = np.searchsorted(starts, rows, "right") - 1
            for row_group in np.unique(row_groups).tolist():  # The other row groups are not read.
                remaining = rows[row_groups == row_group] - starts[row_group]
                for batch in file.iter_batches(_PARQUET_BATCH_ROWS, [row_group], [self.image]):
                    yield from get_image_bytes(batch[self.image]).take(remaining[remaining < len(batch)]).to_pylist()
                    remaining = remaining[remaining >= len(batch)] - len(batch)
                    if not len(remaining):
                        break


def find_image_columns(path: StoragePath, ignored: Collection[str]) -> tuple[pa.Schema, list[str]]:
    """Return the schema of a Parquet file and the names of its image columns, except `ignored`."""
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        return schema, [field.name for field in schema if field.name not in ignored and _is_image_column(file, field)]


def is_bytes_type(column_type: pa.DataType) -> bool:
    """Return whether the type is binary, or is a struct with the binary field `bytes`, as in Hugging Face's images."""
    if pa.types.is_struct(column_type) and "bytes" in column_type.names:
        field_type = column_type.field("bytes").type
        return pa.types.is_null(field_type) or is_bytes_type(field_type)
    return column_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def get_image_bytes(column: pa.Array) -> pa.Array:
    """Return the bytes of a column for which `is_bytes_type` holds."""
    return (pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column).cast(pa.large_binary())


def contains_image(payloads: pa.Array) -> bool:
    """Return whether any of `payloads` has the header of an image."""
    for payload in payloads.drop_null():
        with suppress(OSError, ValueError, SyntaxError):
            return bool(open_image(payload.as_py()))
    return False


def get_class_names(metadata: Mapping[bytes, bytes] | None, column: str) -> list[str]:
    """Return the class names that Hugging Face's schema `metadata` declares for `column`, or for its list items."""
    feature = _get_column_metadata(metadata, column)
    return list(feature.get("feature", feature).get("names") or [])


@contextmanager
def _open_archive(path: StoragePath, corruption_errors: tuple[type[Exception], ...]) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except corruption_errors as error:
        raise InputError(f"{path} is corrupt or truncated ({error})") from None


@contextmanager
def _open_tar(path: StoragePath) -> Iterator[BinaryIO]:
    with _open_archive(path, _TAR_ERRORS) as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_gzip else file


@contextmanager
def _open_parquet(path: StoragePath) -> Iterator[Any]:
    from pyarrow import parquet

    with _open_archive(path, _PARQUET_ERRORS) as file:
        yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _iter_tar_members(file: BinaryIO) -> Iterator[tuple[str, str, int, bytes]]:
    """Yield the stem, extension, offset and content of each regular file."""
    end_offset = 0
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            end_offset = member.offset_data + tarfile.BLOCKSIZE * math.ceil(member.size / tarfile.BLOCKSIZE)
            name = image_files.escape_file_name(member.name).removeprefix("./")
            match = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]+)", name)
            if match and member.isfile() and not any(map(is_system_file, name.split("/"))):
                file.seek(member.offset_data)
                yield match[1], match[2].lower(), member.offset_data, file.read(member.size)
    file.seek(end_offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile treats a corrupt header as the end.
        raise tarfile.ReadError("the end-of-archive marker is missing")


def _reject_dotted_key(
    path: StoragePath, stem: str, extensions: Collection[str], images: list[str], label_extensions: Sequence[str]
) -> None:
    """Raise `InputError` if an image and its label share a part of their extensions, as a.1.jpg and a.1.cls do."""
    for prefix in (extension.rpartition(".")[0] for extension in images):
        if any(f"{prefix}.{extension}" in extensions for extension in label_extensions):
            raise InputError(
                f"{path}: the key {stem}.{prefix} contains a dot, but in a WebDataset a key ends at the first dot. "
                "Rename the members"
            )


def _read_field(members: dict[str, tuple[int, bytes]], name: str | None) -> str | None:
    """Return the text of the member with the extension `name`, or else of that JSON key. A list stays JSON."""
    if name is None:
        return None
    with suppress(KeyError, TypeError, ValueError):
        value = members[name][1].decode() if name in members else json.loads(members["json"][1])[name]
        if isinstance(value, list):
            return json.dumps(list(map(str, value)))
        if isinstance(value, str | int | float):
            return str(value).strip() or None
    return None


def _is_image_column(file: Any, field: pa.Field) -> bool:
    has_only_paths = pa.types.is_struct(field.type) and pa.field("bytes", pa.null()) in field.type.fields
    if has_only_paths or not is_bytes_type(field.type):
        return False
    if _get_column_metadata(file.schema_arrow.metadata, field.name).get("_type") == "Image":
        return True
    sample = next(file.iter_batches(8, columns=[field.name]), None)
    return sample is not None and contains_image(get_image_bytes(sample[field.name]))


def _get_column_metadata(metadata: Mapping[bytes, bytes] | None, column: str) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        return dict(feature[0] if isinstance(feature, list) else feature)
    return {}
