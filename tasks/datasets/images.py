"""Annotation of images: their ids, labels, groups and splits, from directories, tables and archives."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets.annotation import AnnotatedTable, TableHeader
from tasks.datasets.cells import is_supported_column, parse_cells
from tasks.datasets.labels import (
    LabelParser,
    has_integer_type,
    normalize_label,
    parse_labels,
    serialize_labels,
    stack_label_columns,
)
from tasks.datasets.options import ReadOptions
from tasks.datasets.splits import select_archive_rows
from tasks.readers import image_archives, image_files
from tasks.readers.base import is_list_column, is_text_column
from tasks.readers.image_archives import ArchiveContents, ArchiveFormat, ParquetImages, contains_image, is_bytes_type
from tasks.readers.image_files import Address, DirectoryEntry, UnlabelledError, escape_file_name, is_image_name
from tasks.runtime.logs import logger
from tasks.storage.paths import S3_SCHEME, S3Path, StoragePath, parse_storage_path

_SAMPLE_ROWS = 100  # The number of leading rows that determine whether a column names images.
_WEBDATASET_LABEL_HINT = (
    "In a WebDataset, 001.cls contains the class of 001.jpg, or `data.label` names another extension or a key of "
    "001.json. An archive of class directories must be extracted first"
)


class ImageFiles(NamedTuple):
    """Image files, as parallel lists."""

    ids: list[str]
    labels: list[str | None]
    addresses: list[Address]


@dataclass(frozen=True)
class ImageMetadata:
    """What an input of images provides besides their ids and labels. `Source` and `Schema` describe most fields."""

    held_out_splits: set[str] = field(default_factory=set)
    groups: pa.Table | None = None
    integer_labels: bool = False
    has_tags: bool = False
    nested_classes: bool = False
    has_columns: bool = False
    image_directory: StoragePath | None = None
    kept: pa.Table | None = None  # The columns `ReadOptions.keep_columns`.
    ignored: dict[str, str] = field(default_factory=dict)  # path -> the reason why it is not an image of the input


def annotate_directory(
    root: Address, entries: list[DirectoryEntry], needs_labels: bool, nested_classes: bool = False
) -> tuple[ImageFiles, dict[str, str]]:
    """List the images at or below `entries` of `root`. An id is a relative path, and its first component is the label.

    With `nested_classes`, the directories below an entry are part of the label too.

    Returns:
        The images, and the reason why each other path was ignored.
    """
    ancestors = frozenset([os.path.realpath(root)] if isinstance(root, str) else [])
    images = ImageFiles([], [], [])
    ignored = {}
    for raw_name, address, is_directory in entries:
        name = escape_file_name(raw_name)
        previous_count = len(images.ids)
        files = list(image_files.walk_files(address, ancestors)) if is_directory else [("", address)]
        if isinstance(address, S3Path):
            files.sort(key=lambda file: file[0].split("/"))  # The same order as on a disk.
        for relative_path, file in files:
            path = f"{name}/{escape_file_name(relative_path)}" if is_directory else name
            if not is_image_name(path):
                ignored[path] = "not named as an image"
            elif needs_labels and not is_directory:
                ignored[path] = "not in a class directory"
            else:
                images.ids.append(path)
                images.addresses.append(file)
        label = normalize_label(name.partition("/")[0]) if is_directory else None
        labels = [label] * (len(images.ids) - previous_count)
        if nested_classes and is_directory:  # `name` may end with a split, as in cat/train.
            labels = [parse_path_label(f"{label}{path[len(name) :]}", True) for path in images.ids[previous_count:]]
        images.labels.extend(labels)
        if is_directory and len(images.ids) == previous_count:
            ignored[f"{name}/"] = "no images"
    return images, ignored


def parse_path_label(path: str, nested_classes: bool) -> str | None:
    """Return the first directory of a file's relative path, or with `nested_classes` all of its directories."""
    directories = path.split("/")[:-1]
    return "/".join(map(normalize_label, directories if nested_classes else directories[:1])) or None


@dataclass(frozen=True, eq=False)
class ImageColumn:
    """The column of a table that has images: their paths, file names or stems, or their bytes."""

    table: AnnotatedTable
    index: int
    image_index: "_ImageIndex | None"  # of `data.image_folder`

    @property
    def has_bytes(self) -> bool:
        """Whether the cells are the content of image files."""
        return is_bytes_type(self.table.sample[self.index].type)

    def resolve_addresses(self, names: list[str]) -> list[Address]:
        """Return the file that each cell names. Without `data.image_folder`, it is relative to the table."""
        directory = image_files.to_address(self.table.reader.path.absolute().parent)
        return [_resolve_address(name, self.image_index, directory) for name in names]

    def require_files(self, files: ImageFiles) -> None:
        """Raise `InputError` if the leading `files` are all missing, and `data.image_folder` is not set."""
        paths = map(image_files.to_path, files.addresses[:_SAMPLE_ROWS])
        if not (self.image_index or any(path.exists() for path in paths)):
            raise InputError(
                f"{self.table.name} lists {files.ids[0]}, which is not in {self.table.reader.path.absolute().parent}. "
                f"Set `data.image_folder` to the directory of the images, or add "
                f"{self.table.header.names[self.index]!r} to `data.ignored`"
            )


def find_image_column(table: AnnotatedTable) -> ImageColumn | None:
    """Return the column of images, or None if `table` has only other features or the model reads no images."""
    schema = table.options.training_schema
    if schema and not (schema.is_image or schema.image_column):
        return None
    index = _ImageIndex(table.options.image_folder) if table.options.image_folder else None
    if schema and schema.image_column:
        column = table.header.find_column(schema.image_column)
        if column is None:
            raise InputError(f"{table.name} lacks the image column {schema.image_column!r}. Its cells may be empty")
        return ImageColumn(table, column, index)
    column = _find_name_column(table, index) if index else _find_path_column(table)
    if column is None:
        column = next((c for c in (*table.roles.others, *table.roles.ids) if _has_image_bytes(table.sample[c])), None)
    if column is None:
        _reject_unlinked_ids(table)
        return None
    return ImageColumn(table, column, index)


def parse_image_cells(column: pa.Array) -> pa.Array:
    """Return the bytes of each image, or its name as a string. An empty cell becomes null."""
    if not is_bytes_type(column.type):
        return pa.array([name or None for name in _parse_names(column)], pa.string())
    cells = image_archives.get_image_bytes(column)
    return pc.if_else(pc.equal(pc.binary_length(cells), 0), None, cells)


def annotate_image_list(image_column: ImageColumn) -> tuple[ImageFiles, ImageMetadata]:
    """Return the images that a column names. Each row must name one."""
    table = image_column.table
    options = table.options
    column = image_column.index
    id_column = table.header.find_setting_column(options.id_column, "data.id_column")
    has_path_ids = id_column in (None, column)
    batches = []
    kept_tables = []
    for batch in table.iter_batches():
        batches.append(batch._replace(columns=[batch.columns[column]]))
        if options.keep_columns:
            kept_tables.append(table.select_kept_columns(batch.columns, batch.first_row))
    selection = table.select_split(batches)
    files = ImageFiles([], [], [])
    groups = []
    explicit_ids = []
    unused = [table.header.names[i] for i in table.roles.others if i not in (column, table.roles.split_candidate)]
    if unused and options.role == "train":
        _warn_about_unused_columns(table.name, unused)
    for batch_index, batch in enumerate(batches):
        rows = table.select_rows(batch, selection)
        batch_names = _parse_names(batch.columns[0])  # Arrow's `take` does not support the string views of Polars.
        names = [batch_names[row] for row in rows]
        if "" in names:
            raise table.create_cell_error(batch.first_row + rows[names.index("")], column, "is empty")
        files.ids.extend(names)
        files.labels.extend(batch.annotations["label"].take(rows).to_pylist())
        files.addresses.extend(image_column.resolve_addresses(names))
        if kept_tables:
            kept_tables[batch_index] = kept_tables[batch_index].take(rows)
        groups += batch.annotations["group"].take(rows).to_pylist()
        explicit_ids += [] if has_path_ids else _parse_names(batch.annotations["id"].take(rows))
    for name, count in Counter(files.ids).most_common(1):
        if count > 1:
            raise InputError(f"{table.name} lists {name} {count} times, but each image must have exactly one row")
    image_column.require_files(files)
    if not has_path_ids and options.needs_labels and len(set(explicit_ids)) < len(explicit_ids):
        logger.warning(f"{table.name}: `data.id_column` has repeated values, so the ids are the images' names")
        has_path_ids = True
    if not has_path_ids:
        files = files._replace(ids=explicit_ids)
    has_groups = table.roles.group is not None
    group_table = pa.table({"id": files.ids, "group": pa.array(groups, pa.string())}) if has_groups else None
    return files, ImageMetadata(
        held_out_splits=selection.held_out_splits,
        groups=group_table,
        integer_labels=table.has_integer_labels,
        has_tags=table.has_tags,
        has_columns=True,
        image_directory=(options.image_folder or table.reader.path.parent) if has_path_ids else None,
        kept=pa.concat_tables(kept_tables).combine_chunks() if kept_tables else None,
    )


def _warn_about_unused_columns(source_name: str, names: list[str], hint: str = "") -> None:
    columns = format_items(names)
    logger.warning(f"{source_name}: the images are the features, so these columns are not used: {columns}{hint}")


def detect_parquet_images(path: StoragePath, options: ReadOptions) -> ParquetImages | None:
    """Assign roles to the columns of a Parquet file with embedded images. Return None if it has no images."""
    try:
        schema, image_columns = image_archives.find_image_columns(path, options.ignored)
    except InputError:  # The table reader reports the error.
        return None
    if not image_columns or (options.types and not options.training_schema):  # Declared columns are features too.
        return None
    if len(image_columns) > 1:
        raise InputError(f"{path} has images in {format_items(image_columns)}. Add all but one to `data.ignored`")
    names = [name for name in schema.names if name not in options.ignored]
    header = TableHeader(str(path), names, options.training_schema)
    header.find_setting_column(options.id_column, "data.id_column", options.requires_id_column)
    unknown = [repr(name) for name in options.ignored if name not in schema.names]
    if unknown and not options.training_schema:
        raise InputError(f"{path} has no column named {format_items(unknown)} for `data.ignored`")

    def find_column(name: str | None, setting: str, default: str = "") -> str | None:
        index = header.find_setting_column(name, setting) if name else header.find_column(default)
        return None if index is None else names[index]

    class_columns = [name for name in names if image_archives.get_class_names(schema.metadata, name)]
    label = find_column(options.label, "data.label", "label")
    if not label and not options.label and len(class_columns) == 1:
        label = class_columns[0]
    labels = [find_column(name, "data.label") for name in options.label_columns] or [label]
    if options.needs_labels and not all(labels):
        raise UnlabelledError(f"{path} has no label column. Set `data.label` to one of {format_items(names, 20)}")
    has_indices = len(labels) == 1 and label is not None and label not in class_columns
    archive_format = ParquetImages(
        image=image_columns[0],
        labels=tuple(filter(None, labels)),
        id=find_column(options.id_column, "data.id_column", "id"),
        group=find_column(options.group, "data.group"),
        split=find_column(options.split_column, "data.split_column", "split"),
        integer_labels=has_indices and has_integer_type(pa.array([], schema.field(label).type)),
    )
    used = {archive_format.image, *labels, archive_format.id, archive_format.group, archive_format.split}
    if options.role == "train" and (unused := [name for name in names if name not in used]):
        _warn_about_unused_columns(str(path), unused, ". To train on them too, declare one's type in `data.types`")
    return archive_format


def annotate_archive(contents: ArchiveContents) -> dict[str, pa.Array]:
    """Return the nullable string columns `id`, `label`, `group` and `split`. The default id is the image's name.

    `label` is only serialized, because its format is detected over all archives.
    """
    nulls = pa.nulls(len(contents.samples), pa.string())
    columns = {"id": contents.fields.get("name", nulls), "label": nulls, "group": nulls, "split": nulls}
    for name in columns.keys() & contents.fields.keys():
        columns[name] = parse_labels(contents.fields[name])
    if contents.label_columns:
        columns["label"] = serialize_labels(stack_label_columns(contents.label_columns), contents.class_names)
    return columns


def parse_archive_labels(path: StoragePath, rows: pa.Table, options: ReadOptions) -> tuple[pa.Table, bool]:
    """Parse the column `label` of the scanned `rows`. Also return whether the labels are tags."""
    cells = rows["label"].combine_chunks()
    if not options.needs_labels or cells.null_count == len(cells):
        return rows, False
    parser = LabelParser.detect(str(path), cells, options)
    labels = pc.if_else(cells.is_valid(), parser.parse(str(path), cells), None)
    return rows.set_column(rows.column_names.index("label"), "label", labels), parser.has_tags


def select_archive_images(
    path: StoragePath, rows: pa.Table, archive_format: ArchiveFormat, options: ReadOptions
) -> tuple[pa.Table, set[str]]:
    """Return the annotated `rows` of the split for `options.role` with unique ids, and the held-out splits."""
    if not len(rows):
        raise InputError(f"{path} contains no images")
    held_out_splits: set[str] = set()
    if options.needs_labels:
        if rows["label"].null_count == len(rows):
            is_parquet = isinstance(archive_format, ParquetImages)
            hint = "Set `data.label` to the label column" if is_parquet else _WEBDATASET_LABEL_HINT
            raise UnlabelledError(f"{path}: the images have no labels. {hint}")
        rows, held_out_splits = select_archive_rows(path, rows, options.role)
        problems = pc.coalesce(rows["problem"], pc.if_else(rows["label"].is_null(), "no label", None))
        rows = rows.drop_columns("problem").append_column("problem", problems)
    if pc.count_distinct(rows["id"]).as_py() < len(rows):
        if options.id_column and isinstance(archive_format, ParquetImages) and archive_format.id:
            logger.warning(f"{path}: `data.id_column` has missing or repeated values, so the ids are row numbers")
        rows = rows.drop_columns("id").append_column("id", pa.arange(0, len(rows)).cast(pa.string()))
    return rows, held_out_splits


class _ImageIndex:
    """The images below `directory`, by relative path and by file name, each with and without the suffix."""

    def __init__(self, directory: StoragePath) -> None:
        if not directory.is_dir():
            raise InputError(f"`data.image_folder` {directory}: no such directory")
        self.directory = directory

    @cached_property
    def images(self) -> dict[str, list[tuple[str, Address]]]:
        """The relative path and the address of each match, by key."""
        images = defaultdict(list)
        for raw_path, address in image_files.walk_files(image_files.to_address(self.directory)):
            if is_image_name(raw_path):
                relative_path = escape_file_name(raw_path)
                path = normalize_label(relative_path)
                name = path.rpartition("/")[2]
                match = relative_path, address
                for key in {path, path.rpartition(".")[0], name, name.rpartition(".")[0]}:
                    images[key].append(match)
        return images

    def __contains__(self, name: str) -> bool:
        return name in self.images or name.rpartition("/")[2] in self.images

    def find_address(self, name: str) -> Address:
        """Return the address of the image `name`. A missing image gets one too, and is reported as unreadable."""
        if "images" not in vars(self) and (self.directory / name).is_file():  # Each partition would walk the directory.
            return image_files.to_address(self.directory / name)
        matches = self.images.get(name) or self.images.get(name.rpartition("/")[2], [])
        if len(matches) > 1:
            matches = [match for match in matches if name in (match[0], match[0].rpartition(".")[0])] or matches
        if len(matches) > 1:
            raise InputError(
                f"{name} is ambiguous: it matches {format_items((path for path, _ in matches), 3)} in "
                f"{self.directory}. Set `data.image_folder` to a directory that contains only one of them"
            )
        return matches[0][1] if matches else image_files.to_address(self.directory / name)


def _find_name_column(table: AnnotatedTable, index: _ImageIndex) -> int:
    """Return the column that names the most images of `index`."""
    header = table.header.names
    columns = [c for c in (*table.roles.others, *table.roles.ids) if not pa.types.is_nested(table.sample[c].type)]
    columns = [column for column in columns if not is_bytes_type(table.sample[column].type)]
    names = {column: _sample_names(table.sample[column]) for column in columns}
    match_counts = {column: len({name for name in names[column] if name in index}) for column in columns}
    best_columns = [column for column in columns if match_counts[column] == max(match_counts.values()) > 0]
    if not best_columns:
        raise InputError(f"{table.name} names none of the images in {index.directory}")
    id_column = table.header.find_setting_column(table.options.id_column, "data.id_column")
    if id_column in best_columns:
        return id_column
    if len({tuple(map(index.find_address, names[column])) for column in best_columns}) > 1:
        raise InputError(
            f"{table.name}: the columns {format_items(header[column] for column in best_columns)} all name images in "
            f"{index.directory}. Set `data.id_column` to one of them"
        )
    column = best_columns[0]
    if header[column] in index and header[column] not in names[column]:
        raise InputError(f"{table.name} starts with the image {header[column]}. Add a header row above it")
    return column


def _find_path_column(table: AnnotatedTable) -> int | None:
    """Return the column of image paths. Beside numeric features, one that is named as an id is only an id."""
    roles, sample = table.roles, table.sample
    columns = [c for c in (*roles.others, *roles.ids) if c not in roles.type_overrides and _is_path_column(sample[c])]
    if not columns or table.options.training_schema:
        return columns[0] if columns else None
    names = [table.header.names[column] for column in columns]
    are_ids = all(name == table.options.id_column or name.lower().endswith("id") for name in names)
    if len(columns) > 1 and not are_ids:
        raise InputError(
            f"{table.name}: the columns {format_items(names)} all name images. Add all but one to `data.ignored`"
        )
    others = [sample[c][:_SAMPLE_ROWS] for c in roles.others if c != columns[0] and is_supported_column(sample[c])]
    cells = parse_cells(others, min(_SAMPLE_ROWS, len(sample[0])), table.options.decimal_comma)
    has_numbers = bool(cells.lists) or not np.isnan(cells.numbers).all()
    return None if are_ids and (has_numbers or len(columns) > 1) else columns[0]


def _reject_unlinked_ids(table: AnnotatedTable) -> None:
    """Raise an error if the only feature column contains the stems of images in a directory next to the table."""
    columns = [column for column in table.roles.others if column != table.roles.split_candidate]
    if table.options.training_schema or len(columns) != 1:
        return
    if columns[0] in table.roles.type_overrides or is_list_column(table.sample[columns[0]]):
        return
    stems = _parse_names(table.sample[columns[0]][:_SAMPLE_ROWS])
    if len(set(stems)) < len(stems) or not table.reader.path.exists() or any("/" in stem for stem in stems):
        return
    parent = table.reader.path.absolute().parent
    for directory in (parent, *(parent / name for name in image_files.list_subdirectories(parent))):
        for suffix in (".jpg", ".jpeg", ".png", ".tif"):
            if all((directory / (stem[:200] + suffix)).exists() for stem in stems[:5]):
                name = table.header.names[columns[0]]
                raise InputError(
                    f"{table.name}: column {name!r} names the images in {directory}. To train on the images, set "
                    f"`data.image_folder`; to train on the column, set `data.types={name}=number`"
                )


def _is_path_column(column: pa.Array) -> bool:
    """Return whether the first value is missing or an image path, and most sampled values are image paths."""
    if not is_text_column(column) or not is_image_name((column[0].as_py() or "").strip() or ".jpg"):
        return False
    names = _sample_names(column)
    return 2 * sum(map(is_image_name, names)) > len(names)


def _has_image_bytes(column: pa.Array) -> bool:
    return is_bytes_type(column.type) and contains_image(parse_image_cells(column).drop_null()[:_SAMPLE_ROWS])


def _sample_names(column: pa.Array) -> list[str]:
    """Return the leading values that are not empty."""
    chunks = (_parse_names(column[start : start + _SAMPLE_ROWS]) for start in range(0, len(column), _SAMPLE_ROWS))
    return list(islice(filter(None, chain.from_iterable(chunks)), _SAMPLE_ROWS))


def _parse_names(column: pa.Array) -> list[str]:
    """Return the values as written, without surrounding whitespace."""
    return [(name or "").strip() for name in (column if is_text_column(column) else parse_labels(column)).to_pylist()]


def _resolve_address(cell: str, index: _ImageIndex | None, table_directory: Address) -> Address:
    name = cell.replace("\\", "/").removeprefix("./")
    if index:
        return index.find_address(normalize_label(name))
    if name.startswith(S3_SCHEME):
        return image_files.to_address(parse_storage_path(name))
    if name.startswith("/"):
        return name
    return f"{table_directory}/{name}" if isinstance(table_directory, str) else table_directory / name
