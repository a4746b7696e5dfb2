"""Finds the files of a table, selects their reader by suffix, and passes it the options that apply to its format."""

import codecs
import re
from collections.abc import Sequence
from functools import partial

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets import splits
from tasks.datasets.options import ReadOptions
from tasks.readers.base import IMAGE_SUFFIXES, FileSnapshot, TableReader, choose_encoding
from tasks.readers.delimited import CSV_SUFFIXES, open_csv
from tasks.readers.parquet import PARQUET_SUFFIXES, open_parquet
from tasks.readers.parts import (
    Part,
    PartsReader,
    expand_glob,
    is_glob,
    iter_dataset_files,
    list_dataset_entries,
    parse_partition_values,
)
from tasks.readers.records import ARROW_SUFFIXES, JSON_LINES_SUFFIXES, open_arrow_file, open_json_lines
from tasks.readers.text_parts import open_text_parts, split_text_part
from tasks.readers.workbooks import WORKBOOK_SUFFIXES
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath

TABLE_SUFFIXES = (*CSV_SUFFIXES, *WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, *JSON_LINES_SUFFIXES, *ARROW_SUFFIXES)
FILE_SPLIT_COLUMN = "(file name)"  # for splits that the names of a table's files define
DOCUMENTATION_NAME = re.compile(r"(?i).*\.md|(readme|licen[cs]e)(\.txt)?|dataset_infos?\.json")
SPARK_JSON_NAME = re.compile(r"part-.*\.json(\.gz|\.bz2|\.zst)?")  # It contains JSON Lines.
# In a directory, a .txt file is more likely a document than a table.
TEXT_PART_NAME = re.compile(rf"(?i).*\.(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.zst)?|{SPARK_JSON_NAME.pattern}")
SPLITTABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")


def open_table_file(path: StoragePath, options: ReadOptions) -> TableReader:
    """Open a table file, or a directory or a glob of parts."""
    parts = list_parts(path, options)
    name = parts[0].file.path.name.lower()
    for setting, suffixes in (("sheet", WORKBOOK_SUFFIXES), ("delimiter", CSV_SUFFIXES)):
        if getattr(options, setting) and not name.endswith(suffixes):
            logger.warning(f"`data.{setting}` does not apply to {path}")
    if parts[0].name or parts[0].constants or name.endswith(PARQUET_SUFFIXES):
        return open_parts(path, parts, options)
    return _open_part(parts[0], options)


def open_parts(
    path: StoragePath, parts: Sequence[Part], options: ReadOptions, counts_rows: bool = False
) -> PartsReader:
    """Open `parts` as the table `path`. With `counts_rows`, Parquet parts get their `row_count`."""
    if parts[0].file.path.name.lower().endswith(PARQUET_SUFFIXES):
        is_training = options.role in ("train", "validation")
        return open_parquet(path, parts, is_training, reads_all_footers=counts_rows or bool(options.keep_columns))
    digest_parts = [options.delimiter, options.quoting, options.sheet, options.fallbacks]
    return open_text_parts(
        path, parts, partial(_open_part, options=options), _list_required_names(options), digest_parts
    )


def list_parts(path: StoragePath, options: ReadOptions) -> list[Part]:
    """Return the non-empty files of a table, with the columns that their paths define."""
    is_pattern = is_glob(path)
    if is_pattern:
        root, files = expand_glob(path)
        files = _select_files(path, files, is_pattern)
    else:
        root = path
        files = _select_files(path, dict(iter_dataset_files(path)), is_pattern) if path.is_dir() else {"": path}
    snapshots = {name: FileSnapshot.take(file) for name, file in files.items()}
    snapshots = {name: snapshot for name, snapshot in snapshots.items() if snapshot.size or not name}
    if not snapshots:
        raise InputError(f"{path} has no rows")
    # A partition directory above the input adds a column only on request: it is the same for all rows.
    root_values = parse_partition_values(str(root.absolute() if "" in files else root.absolute() / "file"))
    required_names = _list_required_names(options)
    root_values = {name: value for name, value in root_values.items() if name in required_names}
    file_splits = splits.resolve_table_file_splits(str(path), list(snapshots)) if options.needs_labels else {}
    parts = []
    for name, snapshot in snapshots.items():
        split_values = {FILE_SPLIT_COLUMN: file_splits[name]} if file_splits else {}
        parts.append(Part(name, snapshot, root_values | parse_partition_values(name) | split_values))
    return parts


def split_large_text_part(part: Part, options: ReadOptions, range_bytes: int) -> list[Part]:
    """Split a CSV or JSON Lines file into ranges of about `range_bytes`, if it is uncompressed UTF-8."""
    if part.file.size < 2 * range_bytes or not part.file.path.name.lower().endswith(SPLITTABLE_SUFFIXES):
        return [part]
    if codecs.lookup(_resolve_encoding(part.file.path, options)).name not in ("utf-8", "utf-8-sig"):
        return [part]
    return split_text_part(part, _open_part(part._replace(span=range(1)), options), range_bytes)


def is_table_directory(directory: StoragePath) -> bool:
    """Return whether `directory` is a table of parts, without walking a large tree of images."""
    if _is_parquet_directory(directory):
        return True
    has_part = False
    for index, (_, file) in enumerate(iter_dataset_files(directory)):
        has_part |= bool(TEXT_PART_NAME.fullmatch(file.name)) or file.name.lower().endswith(PARQUET_SUFFIXES)
        if file.name.lower().endswith(IMAGE_SUFFIXES) or (index > 100 and not has_part):
            return False
    return has_part


def _is_parquet_directory(directory: StoragePath) -> bool:
    def is_partition(entry: StoragePath) -> bool:
        name = entry.name.lower()
        return (
            bool("=" in name or name == "data" or splits.detect_split(name) or name.endswith(PARQUET_SUFFIXES))
            and entry.is_dir()
        )

    entries = [entry for entry in list_dataset_entries(directory) if not DOCUMENTATION_NAME.fullmatch(entry.name)]
    is_repository = len(entries) == 1 and entries[0].is_dir() and (directory / "README.md").exists()
    if is_repository or (entries and all(map(is_partition, entries))):
        return _is_parquet_directory(entries[0])
    has_parquet_file = any(entry.name.lower().endswith(PARQUET_SUFFIXES) for entry in entries)
    return has_parquet_file and not any(entry.is_dir() and not is_partition(entry) for entry in entries)


def _select_files(path: StoragePath, files: dict[str, StoragePath], is_pattern: bool) -> dict[str, StoragePath]:
    """Return the Parquet files if there are any, and else the other tables. Report the files that are left out."""
    files = {name: file for name, file in files.items() if not DOCUMENTATION_NAME.fullmatch(file.name)}
    selected = {name: file for name, file in files.items() if name.lower().endswith(PARQUET_SUFFIXES)}
    selected = selected or {
        name: file
        for name, file in files.items()
        if TEXT_PART_NAME.fullmatch(file.name) or (is_pattern and name.lower().endswith(TABLE_SUFFIXES))
    }
    if not selected:
        raise InputError(f"{path} has no Parquet, CSV or JSON Lines file, but {format_items(files, 3) or 'no file'}")
    if unread := [
        name
        for name, file in files.items()
        if name not in selected
        and (is_pattern or file.name.startswith("part-") or name.lower().endswith(TABLE_SUFFIXES))
    ]:
        logger.warning(f"{path}: {format_items(unread)} is not read, because its format is not that of the other parts")
    return selected


def _list_required_names(options: ReadOptions) -> list[str]:
    """Return the columns that the input must have. Training data has no such list."""
    if not options.training_schema:
        return list(options.keep_columns)
    label_names = (options.label_columns or [options.label or "label"]) if options.needs_labels else []
    id_names = [options.id_column] if options.id_column and options.requires_id_column else []
    return [*options.training_schema.input_names, *options.keep_columns, *label_names, *id_names]


def _resolve_encoding(path: StoragePath, options: ReadOptions) -> str:
    if "encoding" in options.fallbacks and not path.name.lower().endswith(WORKBOOK_SUFFIXES):
        return choose_encoding(path, options.fallbacks["encoding"])
    return options.encoding


def _open_part(part: Part, options: ReadOptions) -> TableReader:
    path = part.file.path
    name = path.name.lower()
    if name.endswith(ARROW_SUFFIXES):
        return open_arrow_file(path)
    encoding = "utf-8" if part.span else _resolve_encoding(path, options)
    if name.endswith(JSON_LINES_SUFFIXES) or SPARK_JSON_NAME.fullmatch(name):
        return open_json_lines(path, encoding, part.span, part.first_line, options.tolerates_bad_rows)
    training_names = (options.training_schema and options.training_schema.names) or []
    stored_names = [name for name in training_names or options.label_columns if name not in part.constants]
    return open_csv(
        path,
        header_hint=(stored_names or [options.label or "label"])[0],
        is_hint_a_feature=bool(training_names),
        encoding=encoding,
        delimiter=options.delimiter,
        quoting=options.quoting,
        sheet=options.sheet,
        decimal_comma=options.decimal_comma,
        fallbacks=options.fallbacks,
        keep_blank_rows=not options.needs_labels,  # Prediction returns one row for each input row.
        keep_ragged_rows=options.tolerates_bad_rows,
        byte_range=part.span,
        first_line=part.first_line,
        scratch_directory=options.scratch_directory,
    )
