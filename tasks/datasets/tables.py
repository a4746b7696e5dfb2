"""The dataset of an annotated table's feature columns."""

import pickle
import re
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.arrays import Floats, find_first_true
from codebooks.errors import format_items
from tasks.datasets.annotation import AnnotatedBatch, AnnotatedDataset, AnnotatedTable
from tasks.datasets.cells import (
    MAX_EXACT_INTEGER,
    NUMBER_PATTERN,
    ParsedCells,
    is_numeric_column,
    is_supported_column,
    parse_cells,
)
from tasks.datasets.column_types import (
    LEVEL_TYPE_NAMES,
    ColumnTypeInferrer,
    FeatureColumn,
    convert_cells,
    find_exact_levels,
)
from tasks.datasets.features import RowBatch
from tasks.datasets.images import parse_image_cells
from tasks.datasets.labels import count_labels
from tasks.datasets.legacy_cells import get_cells_type
from tasks.datasets.schema import MAX_TEXT_COLUMNS, PARSER_VERSION, TEXT_WIDTH, ColumnType, Schema
from tasks.datasets.splits import SplitSelection
from tasks.readers.base import RawBatch, TableReader, get_column_width
from tasks.runtime.logs import logger
from tasks.runtime.threads import get_reader_thread_count, map_with_prefetch
from tasks.storage.files import compute_fingerprint, derive_fingerprint
from tasks.storage.paths import StoragePath, create_scratch_file
from tasks.storage.shards import Features

TOTAL_LABEL = re.compile(r"((grand )?totals?|sum):?$", re.IGNORECASE)
SPOOL_MEMORY_BYTES = 1 << 28
SPOOL_DISK_BYTES = 1 << 32
MIN_BACKGROUND_HASH_BYTES = 1 << 22


class _ParsedChunk(NamedTuple):
    batch: AnnotatedBatch  # without its raw columns
    cells: ParsedCells
    kept: pa.Table | None  # the columns `ReadOptions.keep_columns`
    images: pa.Array | None  # the result of `parse_image_cells`


class InputRows(NamedTuple):
    """Consecutive rows of a table, including those that could not be read."""

    ids: pa.Array
    errors: pa.Array  # why a row could not be read, or null
    kept: pa.Table | None  # the columns `ReadOptions.keep_columns`
    features: Any  # of the rows whose error is null
    labels: pa.Array  # of the same rows
    payloads: Sequence[pa.Array] = ()  # of the same rows: the cells of the image column, and then the requested texts

    def get_readable_ids(self) -> pa.Array:
        """Return the ids of the rows of `features`."""
        return self.ids if self.errors.null_count == len(self.errors) else self.ids.filter(self.errors.is_null())

    def split(self, max_row_count: int) -> Iterator["InputRows"]:
        """Yield consecutive slices."""
        if len(self.ids) <= max_row_count:
            yield self
            return
        first_readable = 0
        for start in range(0, len(self.ids), max_row_count):
            part = slice(start, start + max_row_count)
            errors = self.errors[part]
            readable = slice(first_readable, first_readable + errors.null_count)
            kept = None if self.kept is None else self.kept[part]
            payloads = [column[readable] for column in self.payloads]
            yield InputRows(self.ids[part], errors, kept, self.features[readable], self.labels[readable], payloads)
            first_readable = readable.stop

    def reject_rows(self, messages: pa.Array) -> "InputRows":
        """Give each readable row its entry of `messages` as an error, unless that is null. `payloads` are dropped."""
        errors = pc.replace_with_mask(self.errors, self.errors.is_null(), messages)
        is_kept = np.asarray(messages.is_null())
        features = self.features if is_kept.all() else self.features[is_kept]
        return InputRows(self.ids, errors, self.kept, features, self.labels.filter(is_kept))


class _ChunkSpool:
    """Retains parsed chunks between two passes: first in memory, then on disk. Beyond its limit it retains none."""

    def __init__(self, uses_disk: bool, scratch_directory: StoragePath | None) -> None:
        self._max_memory_bytes = SPOOL_MEMORY_BYTES // 8 if uses_disk else SPOOL_MEMORY_BYTES
        self._max_bytes = self._max_memory_bytes + uses_disk * SPOOL_DISK_BYTES
        self._scratch_directory = scratch_directory
        self._total_bytes = 0
        self._memory_chunks: list[_ParsedChunk] = []
        self._path: Path | None = None
        self._exit_stack = ExitStack()
        weakref.finalize(self, self._exit_stack.close)

    @property
    def is_complete(self) -> bool:
        return self._total_bytes <= self._max_bytes

    def append(self, chunk: _ParsedChunk) -> None:
        self._total_bytes += chunk.cells.nbytes + (chunk.images.nbytes if chunk.images else 0)
        if not self.is_complete:
            self._memory_chunks.clear()
            self._exit_stack.close()
        elif self._total_bytes <= self._max_memory_bytes:
            self._memory_chunks.append(chunk)
        else:
            self._path = self._path or self._exit_stack.enter_context(create_scratch_file(self._scratch_directory))
            with self._path.open("ab") as file:
                pickle.dump(chunk, file, protocol=5)  # Protocol 5 does not copy the arrays first.

    def __iter__(self) -> Iterator[_ParsedChunk]:
        yield from self._memory_chunks
        if self._path:
            with self._path.open("rb") as file:
                while file.peek(1):
                    yield pickle.load(file)


class _TableScan(NamedTuple):
    types: dict[int, ColumnType]  # of the feature columns, by their index in `ParsedCells`
    batches: list[AnnotatedBatch]  # without raw columns; empty unless the table `needs_all_annotations`
    selection: SplitSelection
    spool: _ChunkSpool | None = None
    may_differ_from_legacy: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class TableDataset(AnnotatedDataset):
    """The selected split of a table, with typed feature columns."""

    table: AnnotatedTable
    selection: SplitSelection
    parsed_columns: list[int]  # the header index of each column of `ParsedCells`
    feature_columns: dict[str, FeatureColumn]  # by name, in the order of `schema.names`
    spool: _ChunkSpool | None
    may_differ_from_legacy: bool  # whether version 1 of the parser may yield other rows for the same column types

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield the stored rows. A final row of totals or notes raises an error after the last batch."""
        label_counts = Counter[str]()
        last_rows = None
        for rows in self.iter_input_rows():
            if len(rows.labels):
                last_rows = RowBatch(rows.get_readable_ids(), rows.labels, rows.features)
                label_counts.update(count_labels(rows.labels))
                yield last_rows
        last_label = last_rows.labels[-1].as_py() if last_rows else None
        if last_rows and last_label and label_counts[last_label] == 1:
            self._reject_footer(last_label, last_rows.features[-1:])

    def iter_input_rows(self, text_names: Sequence[str] = (), needs_features: bool = True) -> Iterator[InputRows]:
        """Yield every row of the split. The columns `text_names` are in `payloads`, as strings."""
        thread_count = get_reader_thread_count()
        convert = partial(self._convert_chunk, text_names=text_names, needs_features=needs_features)
        return chain.from_iterable(map_with_prefetch(convert, self._iter_chunks(), thread_count, thread_count))

    def find_level_spellings(self, level_keys: Sequence[np.ndarray]) -> dict[str, list[str]]:
        """Map each category column's name to the unparsed cells that hash to the requested keys.

        `level_keys` has one array for each column that has levels.
        """
        columns = {name: column for name, column in self.feature_columns.items() if column.type.has_levels}
        requested = dict(zip(columns, level_keys, strict=True))
        spellings = {name: set[str]() for name, column in columns.items() if column.type.kind == "category"}
        for _, cells, *_ in self._iter_chunks() if any(len(requested[name]) for name in spellings) else ():
            for name, found in spellings.items():
                index = columns[name].cell_index
                texts = pc.unique(cells.spellings.get(index) or cells.format_as_text(index)).drop_null()
                if len(texts) and len(requested[name]):
                    distinct = parse_cells([texts], len(texts), cells.decimal_comma, [0])
                    keys = distinct.compute_level_keys(0, columns[name].type.exact_levels)
                    found.update(texts.filter(np.isin(keys, requested[name])).to_pylist())
        return {name: sorted(values) for name, values in spellings.items()}

    def _compute_fingerprint(self) -> str:
        roles = self.table.roles
        options = self.table.options
        split = self.selection.split
        columns = [self.parsed_columns[column.cell_index] for column in self.feature_columns.values()]
        id_column = roles.ids[0] if roles.ids else None
        settings: list[object] = [roles.label, columns, id_column, options.decimal_comma, options.encoding]
        if self.schema.types or split or self.weights is not None:
            weights = None if self.weights is None else self.weights.tolist()
            split_column = roles.split_candidate if split else None
            layout = {key: value for key, value in self.schema.to_json().items() if key != "parser_version"}
            settings += [layout, split_column, split, options.role == "train", weights]
        if self.schema.has_tags:
            settings.append(options.label_separator)
        settings += self.table.label_settings
        if self.selection.has_nonstandard_values:  # Their split depends on the version of `NAME_PATTERNS`.
            settings.append(self.selection.values)
        fingerprint = compute_fingerprint("table", self.table.reader.digest, *settings)
        # Other tables keep their fingerprint, so that a run of version 1 of the parser can be extended.
        version = self.schema.parser_version
        return derive_fingerprint(fingerprint, version) if self.may_differ_from_legacy else fingerprint

    def _iter_chunks(self) -> Iterator[_ParsedChunk]:
        if self.spool:
            return iter(self.spool)
        types = {column.cell_index: column.type for column in self.feature_columns.values()}
        return _parse_chunks(self.table, self.parsed_columns, _list_level_columns(types))

    def _convert_chunk(self, chunk: _ParsedChunk, text_names: Sequence[str], needs_features: bool) -> list[InputRows]:
        """Return the chunk's rows of the selected split, in slices of one shard."""
        batch, cells, kept, images = chunk
        selected = self.table.select_rows(batch, self.selection)
        features, errors = self._convert_cells(batch, cells) if needs_features else (None, batch.annotations["error"])
        if not len(selected):
            return []
        readable = selected[np.asarray(errors.is_null())[selected]]
        payloads = [] if images is None else [images]
        payloads += [cells.format_as_text(self.feature_columns[name].cell_index) for name in text_names]
        rows = InputRows(
            ids=batch.annotations["id"].take(selected),
            errors=errors.take(selected),
            kept=None if kept is None else kept.take(selected),
            features=features if features is None or len(readable) == len(errors) else features[readable],
            labels=batch.annotations["label"].take(readable),
            payloads=[column.take(readable) for column in payloads],
        )
        return list(rows.split(self.schema.rows_per_shard)) if needs_features else [rows]

    def _convert_cells(self, batch: AnnotatedBatch, cells: ParsedCells) -> tuple[Features, pa.Array]:
        """Return the stored rows, and the error of each row."""
        options = self.table.options
        messages: dict[int, str] = {}

        def handle_error(row: int, column: int, problem: str) -> None:
            error = self.table.create_cell_error(batch.first_row + row, self.parsed_columns[column], problem)
            if not options.tolerates_bad_rows:
                raise error
            # No interface translates a setting's key in a cell of the predictions.
            messages.setdefault(row, str(error).replace("`data.decimal_comma`", "the decimal-comma option"))

        first_training_row = batch.first_row if options.role == "train" else None
        features = convert_cells(cells, list(self.feature_columns.values()), first_training_row, handle_error)
        errors = batch.annotations["error"]
        if messages:
            errors = pc.coalesce(errors, pa.array(map(messages.get, range(len(errors))), pa.string()))
        return features, errors

    def _reject_footer(self, label: str, row: Features) -> None:
        """Check the last row, given that no other row has its `label`."""
        if TOTAL_LABEL.match(label):
            raise InputError(f"{self.name}: the last row, {label!r}, is a total, not a class: delete it")
        levels = self.schema.level_columns
        if not self.schema.text_column_count and np.isnan(row[0, : levels.start]).all() and (row[0, levels] < 1).all():
            raise InputError(f"{self.name}: the last row, {label!r}, is a note, not a class: delete it")


def build_table_dataset(table: AnnotatedTable, weights: Floats | None = None) -> TableDataset:
    """Determine the feature columns, their types and the split to read.

    Training data takes a full pass, because any row can determine a column's type, unless its metadata rules that out.
    Other data uses the training schema. Any data takes a pass if it has a group or split column.
    """
    training_schema = table.options.training_schema
    columns = _select_parsed_columns(table)
    names = (training_schema and training_schema.names) or [table.header.names[column] for column in columns]
    if training_schema:
        scan = _scan_with_schema(table, columns, names, training_schema)
    elif not table.needs_all_annotations and _has_only_plain_numbers(table, columns, names):
        scan = _TableScan(dict.fromkeys(range(len(columns)), ColumnType()), [], table.select_split([]))
    else:
        scan = _scan_training_table(table, columns, names)
    groups = None
    if table.roles.group is not None:
        selected = [batch.annotations.take(table.select_rows(batch, scan.selection)) for batch in scan.batches]
        groups = pa.concat_tables(pa.table(rows).select(["id", "group"]) for rows in selected)
    feature_columns = {
        names[index]: FeatureColumn(
            index, column_type, 1 if column_type.has_levels else get_column_width(table.sample[columns[index]])
        )
        for index, column_type in scan.types.items()
    }
    return TableDataset(
        name=table.name,
        schema=_create_schema(table, feature_columns),
        held_out_splits=scan.selection.held_out_splits,
        weights=weights,
        groups=groups,
        table=table,
        selection=scan.selection,
        parsed_columns=columns,
        feature_columns=feature_columns,
        spool=scan.spool,
        may_differ_from_legacy=scan.may_differ_from_legacy,
    )


def _scan_with_schema(table: AnnotatedTable, columns: list[int], names: list[str], schema: Schema) -> _TableScan:
    batches = [batch._replace(columns=[]) for batch in table.iter_batches()] if table.needs_all_annotations else []
    selection = table.select_split(batches)
    if unused := sorted(set(table.roles.others) - {*columns, *table.roles.kept, table.roles.split_candidate}):
        logger.warning(f"{table.name}: ignored columns {format_items(table.header.names[i] for i in unused)}")
    types = dict(enumerate(map(schema.get_column_type, names)))
    return _TableScan(types, batches, selection, may_differ_from_legacy=schema.parser_version > 1)


def _scan_training_table(table: AnnotatedTable, columns: list[int], names: list[str]) -> _TableScan:
    overrides = _resolve_type_overrides(table, columns)
    inferrer = ColumnTypeInferrer(table.name, names, overrides)
    level_columns = [index for index, override in overrides.items() if override in LEVEL_TYPE_NAMES]
    spool = _ChunkSpool(table.reader.is_slow_to_parse, table.options.scratch_directory)
    batches = []
    with _hash_in_background(table.reader):
        for chunk in _parse_chunks(table, columns, level_columns):
            _reject_repeated_header(table, names, chunk)
            inferrer.update(chunk.cells, chunk.batch.annotations["label"])
            spool.append(chunk)
            if table.needs_all_annotations:
                batches.append(chunk.batch)
    selection = table.select_split(batches)
    types = _infer_feature_types(table, columns, inferrer, selection)
    level_columns = _list_level_columns(types)
    numeric_levels = list(filter(inferrer.has_numbers, level_columns))
    is_spool_usable = spool.is_complete and all(map(inferrer.has_all_spellings, numeric_levels))
    if numeric_levels:
        chunks = iter(spool) if is_spool_usable else _parse_chunks(table, columns, level_columns)
        types |= _add_exact_levels({index: types[index] for index in numeric_levels}, chunks, table)
    may_differ_from_legacy = bool(inferrer.reinterpreted_columns & types.keys())
    return _TableScan(types, batches, selection, spool if is_spool_usable else None, may_differ_from_legacy)


def _has_only_plain_numbers(table: AnnotatedTable, columns: list[int], names: list[str]) -> bool:
    """Return whether the first batch and the format's metadata prove that a full pass would infer only numbers."""
    sample = [table.sample[column] for column in columns]
    has_other_types = not all(map(is_numeric_column, sample))
    if not columns or has_other_types or table.roles.type_overrides:
        return False
    if not table.reader.has_numbers_below({table.reader.header[column] for column in columns}, MAX_EXACT_INTEGER):
        return False
    inferrer = ColumnTypeInferrer(table.name, names, {})
    inferrer.update(parse_cells(sample, len(sample[0]), decimal_comma=False), pa.nulls(0))
    return inferrer.has_only_plain_numbers


@contextmanager
def _hash_in_background(reader: TableReader) -> Iterator[None]:
    """Compute the `digest` of a large local file during the block. An exception does not wait for it.

    The first batch must have been read, or `CsvReader.compute_digest` would start a concurrent pass.
    """

    def compute_digest() -> None:
        with suppress(InputError, OSError):  # The next access raises it again.
            _ = reader.digest

    path = reader.path
    if not (isinstance(path, Path) and path.is_file() and path.stat().st_size >= MIN_BACKGROUND_HASH_BYTES):
        yield
        return
    thread = threading.Thread(target=compute_digest, daemon=True)
    thread.start()
    yield
    thread.join()


def _select_parsed_columns(table: AnnotatedTable) -> list[int]:
    """Return the header indices of the training schema's columns in its order, or else of all feature candidates."""
    header = table.header
    columns = table.roles.others
    if header.training_schema and header.training_schema.names:
        matches = {name: header.find_column(name) for name in header.training_schema.names}
        if missing := [name for name, column in matches.items() if column is None]:
            raise InputError(
                f"{table.name} lacks columns that the training data has: {format_items(missing)}{header.delimiter_hint}"
            )
        columns = [column for column in matches.values() if column is not None]
    elif header.training_schema:
        names = [name for name in header.names if name]
        is_pandas_default = names == [str(index) for index in range(len(names))]
        if all(re.match(NUMBER_PATTERN, name) for name in names) and not is_pandas_default:
            raise InputError(f"{table.name} has no header: add a first line that names its columns")
    for column in columns:
        if not is_supported_column(table.sample[column]):
            raise InputError(
                f"{table.name}: column {header.names[column]!r} has the unsupported type {table.sample[column].type}: "
                "add it to `data.ignored`"
            )
    return columns


def _resolve_type_overrides(table: AnnotatedTable, columns: list[int]) -> dict[int, str]:
    """Return the declared types, keyed by index in `columns`."""
    overrides = table.roles.type_overrides
    if unused := [table.header.names[column] for column in overrides if column is not None and column not in columns]:
        logger.warning(f"{table.name}: `data.types` has no effect on {format_items(unused)}, which is not a feature")
    defaults = dict.fromkeys(range(len(columns)), "text") if table.reader.is_free_text else {}
    return defaults | {index: overrides[column] for index, column in enumerate(columns) if column in overrides}


def _list_level_columns(types: dict[int, ColumnType]) -> list[int]:
    return [index for index, column_type in types.items() if column_type.kind in ("category", "text")]


def _add_exact_levels(
    types: dict[int, ColumnType], chunks: Iterator[_ParsedChunk], table: AnnotatedTable
) -> dict[int, ColumnType]:
    """Return `types` with the `exact_levels` that keep apart cells such as 1.1 and 1.10."""
    spellings: dict[int, list[pa.Array]] = {index: [] for index in types}
    for _, cells, *_ in chunks:
        for index in types.keys() & cells.spellings.keys():
            spellings[index].append(cells.list_number_spellings(index))
    return {
        index: types[index]._replace(exact_levels=find_exact_levels(arrays, table.options.decimal_comma))
        for index, arrays in spellings.items()
        if arrays
    }


def _parse_chunks(table: AnnotatedTable, columns: list[int], level_columns: Collection[int]) -> Iterator[_ParsedChunk]:
    decimal_comma = table.options.decimal_comma
    cells_type = get_cells_type(table.options.training_schema)

    def parse_batch(numbered_batch: tuple[int, RawBatch]) -> _ParsedChunk:
        first_row, raw_batch = numbered_batch
        batch = AnnotatedBatch(first_row, [], table.annotate_rows(first_row, raw_batch))
        feature_columns = [raw_batch.columns[column] for column in columns]
        cells = parse_cells(feature_columns, raw_batch.row_count, decimal_comma, level_columns, cells_type)
        kept = table.select_kept_columns(raw_batch.columns, first_row) if table.roles.kept else None
        images = None if table.roles.image is None else parse_image_cells(raw_batch.columns[table.roles.image])
        return _ParsedChunk(batch, cells, kept, images)

    thread_count = get_reader_thread_count()
    return map_with_prefetch(parse_batch, table.iter_raw_batches(), thread_count, thread_count)


def _reject_repeated_header(table: AnnotatedTable, names: list[str], chunk: _ParsedChunk) -> None:
    """Detect the second header that concatenating two files leaves behind."""
    if table.roles.label is None:
        return
    is_header_label = pc.equal(chunk.batch.annotations["label"], table.header.names[table.roles.label])
    row = find_first_true(is_header_label.fill_null(False))
    if row is not None and any(names[i] in strings.values.to_pylist() for i, strings in chunk.cells.strings.items()):
        raise InputError(f"{table.reader.describe_row(chunk.batch.first_row + row)} repeats the header: delete it")


def _infer_feature_types(
    table: AnnotatedTable, columns: list[int], inferrer: ColumnTypeInferrer, selection: SplitSelection
) -> dict[int, ColumnType]:
    """Return the type of each feature column, keyed by its index in `columns`."""
    split_column = table.roles.split_candidate if selection.split else None
    indices = [index for index, column in enumerate(columns) if column != split_column]
    undeclared = [index for index in indices if index not in inferrer.overrides]
    counters = list(filter(inferrer.is_row_number, undeclared))
    ids = list(filter(inferrer.is_id, undeclared))
    for reason, unused in (
        ("is empty", list(filter(inferrer.is_empty, indices))),
        ("is a row number", counters if len(counters) < len(indices) else []),
        ("is an id", ids if len(counters) + len(ids) < len(indices) else []),
    ):
        if unused:
            names = format_items(inferrer.column_names[index] for index in unused)
            logger.warning(f"{table.name}: {names} {reason}, and is not used as a feature")
            indices = sorted(set(indices) - set(unused))
    if not indices:
        raise InputError(
            f"{table.name} has no feature columns. If it lists images, set `data.image_folder` to their directory"
        )
    return inferrer.infer_types(indices)


def _create_schema(table: AnnotatedTable, columns: dict[str, FeatureColumn]) -> Schema:
    training_schema = table.options.training_schema
    text_count = sum(column.type.kind == "text" for column in columns.values())
    if text_count > MAX_TEXT_COLUMNS:
        raise InputError(f"{table.name} has {text_count:,} free-text columns, but the limit is {MAX_TEXT_COLUMNS}")
    return Schema(
        width=sum(column.width + column.type.has_words for column in columns.values()) + text_count * TEXT_WIDTH,
        names=list(columns),
        integer_labels=table.has_integer_labels,
        sparse=bool(text_count),
        types={name: column.type for name, column in columns.items() if column.type != ColumnType()} or None,
        has_tags=table.has_tags,
        parser_version=training_schema.parser_version if training_schema else PARSER_VERSION,
    )
