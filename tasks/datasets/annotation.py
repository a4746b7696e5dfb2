"""Annotation of a table's raw columns: each row gets an id, a label, a group and a split.

This module also defines `AnnotatedDataset`, the result of annotating any input whose features need no encoder.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.arrays import Floats, Indices, find_first_true
from codebooks.errors import format_items
from tasks.datasets import labels, splits
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.long_format import count_distinct_labels, has_repeated_values, merge_repeated_rows, read_columns
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.table_files import open_table_file
from tasks.readers.base import (
    IMAGE_SUFFIXES,
    RawBatch,
    TableReader,
    decode_dictionary,
    is_list_column,
    is_scalar_column,
    is_text_column,
)
from tasks.readers.frames import FrameReader, InMemoryData, open_frame
from tasks.readers.image_archives import get_class_names
from tasks.readers.parts import PartsReader
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath

APPENDED_LABEL_COLUMN = "(label)"  # for labels that are passed separately from a data frame
# The names that pandas and R give to a row index that was saved, possibly repeatedly.
SAVED_INDEX_NAME = re.compile(r"(?i)|unnamed: 0(\.\d+)*|__index_level_\d+__|\.\.\.1")
ID_LIKE_NAME = re.compile(
    r"(?i:(^|[_ .-])(id|uuid)$|^(index|idx|level_0|row|row_?num(ber)?|(image|img|photo|picture|file)[_ ]?(name)?)$)"
    r"|[a-z](Id|ID)$"
)
ID_SAMPLE_ROWS = 2048  # A column with an id-like name is an id if this many leading values are unique.
DETACHED_SAMPLE_ROWS = 16
MIN_LONG_FORMAT_FRACTION = 0.2  # of the ids. Fewer repeated rows with different labels are more likely label noise.


@dataclass(frozen=True, kw_only=True, eq=False)
class AnnotatedDataset(ABC):
    """The rows of one split of an input, with ids, parsed labels and numeric features."""

    name: str
    schema: Schema
    has_final_schema: bool = True  # If false, only the result of `write_shards` has the width and the label type.
    held_out_splits: set[str] = field(default_factory=set)  # that the same input contains
    weights: Floats | None = None  # one per row
    groups: pa.Table | None = None  # the columns `id` and `group`, if the user named a group column

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the rows would."""
        return self._compute_fingerprint()

    @abstractmethod
    def _compute_fingerprint(self) -> str: ...

    @abstractmethod
    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield the rows in input order, about one shard at a time."""

    def write_shards(self, directory: StoragePath) -> FeatureSet:
        """Write the rows and their manifest to `directory`."""
        stored = FeatureSet.write_shards(directory, self.fingerprint, self.schema, self.iter_batches(), {})
        return stored.write_manifest()


@dataclass(frozen=True)
class TableHeader:
    """A table's normalized column names."""

    table_name: str
    names: list[str]
    training_schema: Schema | None

    @cached_property
    def training_names(self) -> frozenset[str]:
        """The feature columns of the training data."""
        return frozenset(self.training_schema.input_names if self.training_schema else ())

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _indices_by_casefold(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for name in self._indices.keys() - self.training_names:  # A feature's name matches only that feature.
            indices[name.casefold()].append(self._indices[name])
        return indices

    @property
    def delimiter_hint(self) -> str:
        """A suffix for error messages, if the names suggest that the wrong delimiter was used."""
        if len(self.names) == 1 or any(character in name for name in self.names for character in ";\t|"):
            return ". If the columns are split incorrectly, set `data.delimiter`"
        return ""

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, else of the only column that differs from it in letter case."""
        if name in self._indices:
            return self._indices[name]
        matches = self._indices_by_casefold.get(name.casefold(), [])
        return matches[0] if len(matches) == 1 else None

    def find_setting_column(self, name: str | None, setting: str, is_required: bool = False) -> int | None:
        """Return the index of the column that `setting` names. Unless `is_required`, only training needs it."""
        if name is None:
            return None
        index = self.find_column(name)
        if index is None and (is_required or not self.training_schema):
            names = format_items(self.names, 20)
            raise InputError(f"{self.table_name} has no column named {name!r} for `{setting}`. It has {names}")
        return index


@dataclass(frozen=True)
class ColumnRoles:
    """The purpose of each table column, as indices into the header."""

    labels: list[int]  # Several columns are indicators, one for each tag.
    group: int | None
    split_candidate: int | None  # Unless the user named it, only a pass over all rows can confirm it.
    is_split_explicit: bool
    ids: list[int]  # The first supplies the ids. None is a feature: in rows sorted by class, it would leak the label.
    others: list[int]  # the feature candidates
    type_overrides: dict[int | None, str]  # from `data.types`
    kept: list[int]  # those of `ReadOptions.keep_columns`, whatever their other roles
    image: int | None = None  # the images that a backbone encodes beside the feature columns

    @property
    def label(self) -> int | None:
        """The first label column."""
        return self.labels[0] if self.labels else None


class AnnotatedBatch(NamedTuple):
    """Consecutive rows of a table."""

    first_row: int
    columns: list[pa.Array]  # raw, in header order
    annotations: pa.RecordBatch  # `id`, and the nullable strings `label`, `group`, `split` and `error`


@dataclass(frozen=True, eq=False)
class AnnotatedTable:
    """A table whose columns have been assigned roles, based on its first batch."""

    reader: TableReader
    options: ReadOptions
    header: TableHeader
    roles: ColumnRoles
    sample: list[pa.Array]  # the columns of the first batch
    open_passes: list[Iterator[RawBatch]]  # the pass that read `sample`, until `iter_raw_batches` resumes it
    label_parser: labels.LabelParser = field(default_factory=labels.LabelParser)

    @property
    def name(self) -> str:
        """The table's name in error messages."""
        return self.reader.name

    @property
    def label_settings(self) -> list[object]:
        """The parameters of label parsing, for fingerprints. Single labels without declared names have none."""
        parameters = astuple(self.label_parser)
        return [*parameters, self.roles.labels] if any(parameters) else []

    @property
    def has_integer_labels(self) -> bool:
        """Whether the labels are integers, and have no names."""
        parser = self.label_parser
        if parser.indicator_names:
            return not self.options.label_columns and all(map(labels.is_integer_label, parser.indicator_names))
        if parser.class_names or self.roles.label is None:
            return False
        return labels.has_integer_type(self.sample[self.roles.label])

    @property
    def has_tags(self) -> bool:
        """Whether the labels are parsed as sets of tags."""
        return self.label_parser.has_tags

    @property
    def needs_all_annotations(self) -> bool:
        """Whether only a pass over all rows can determine the groups or the split."""
        return self.roles.group is not None or self.roles.split_candidate is not None

    def iter_batches(self) -> Iterator[AnnotatedBatch]:
        """Yield the rows of all splits, with their annotations."""
        for first_row, batch in self.iter_raw_batches():
            yield AnnotatedBatch(first_row, batch.columns, self.annotate_rows(first_row, batch))

    def iter_raw_batches(self) -> Iterator[tuple[int, RawBatch]]:
        """Yield (index of the first row, batch), for callers that run `annotate_rows` on worker threads."""
        first_row = self.reader.first_row
        for batch in self.open_passes.pop() if self.open_passes else self.reader.iter_batches():
            self._reject_other_types(first_row, batch.columns)
            yield first_row, batch
            first_row += batch.row_count

    def select_kept_columns(self, columns: list[pa.Array], first_row: int = 0) -> pa.Table:
        """Return `options.keep_columns`, given the raw columns of a batch. They have one type in all batches."""
        kept = [self._convert_to_common_type(first_row, columns, index) for index in self.roles.kept]
        return pa.table(kept, names=list(self.options.keep_columns))

    def detach_sample(self) -> "AnnotatedTable":
        """Return a small, picklable copy that keeps the column roles and types, but reads no rows."""
        reader = FrameReader(name=self.name, path=self.reader.path, header=self.reader.header, columns=[])
        sample = []
        for column in self.sample:  # A list column's first value determines its width.
            values = column.drop_null() if is_list_column(column) and column.null_count < len(column) else column
            sample.append(values.take(np.arange(DETACHED_SAMPLE_ROWS) % len(values)))
        return replace(self, reader=reader, sample=sample, open_passes=[])

    def describe_layout(self) -> list[object]:
        """Return what the first rows determine about the ids and the kept columns of all rows, for fingerprints."""
        columns = [*self.roles.ids[:1], *self.roles.kept]
        return [(self.header.names[index], str(self.sample[index].type)) for index in columns]

    def select_split(self, batches: Sequence[AnnotatedBatch]) -> splits.SplitSelection:
        """Select the split for `options.role`, given all batches. Their raw columns are not used."""
        description = f"{self.name}: column {self.header.names[self.roles.split_candidate or 0]!r}"
        annotations = [batch.annotations for batch in batches]
        return splits.resolve_column_split(description, annotations, self.options.role, self.roles.is_split_explicit)

    def select_rows(self, batch: AnnotatedBatch, selection: splits.SplitSelection) -> Indices:
        """Return the indices of the batch's rows in the selected split, and check that they have required labels."""
        annotations = batch.annotations
        rows = np.arange(len(annotations))
        if selection.split:
            rows = np.flatnonzero(pc.is_in(annotations["split"], pa.array(selection.values)))
        index = find_first_true(annotations["label"].take(rows).is_null()) if self.options.needs_labels else None
        if index is not None:
            raise self.create_cell_error(batch.first_row + rows[index], self.roles.label or 0, "is empty")
        return rows

    def annotate_rows(self, first_row: int, batch: RawBatch) -> pa.RecordBatch:
        """Return the annotations of one batch. This method is thread-safe."""
        roles = self.roles
        columns = batch.columns
        annotations = dict.fromkeys(("id", "label", "group", "split"), pa.nulls(batch.row_count, pa.string()))
        annotations["error"] = batch.get_errors()
        if roles.ids:
            annotations["id"] = decode_dictionary(self._convert_to_common_type(first_row, columns, roles.ids[0]))
        else:
            annotations["id"] = pa.arange(first_row, first_row + batch.row_count) if batch.ids is None else batch.ids
        if roles.group is not None:
            annotations["group"] = labels.parse_labels(self._get_scalar_column(columns, roles.group))
        if roles.label is None or not self.options.needs_labels:
            return pa.record_batch(annotations)
        annotations["label"] = self.label_parser.parse(self.name, self._get_label_column(columns))
        if roles.split_candidate is not None:
            column = self._get_scalar_column(columns, roles.split_candidate)
            annotations["split"] = splits.parse_split_column(column, roles.is_split_explicit)
            if roles.is_split_explicit and (row := find_first_true(annotations["split"].is_null())) is not None:
                problem = (
                    f"is not one of train, validation or test, but {column[row].as_py()!r}. If the column does not "
                    "define the split, add it to `data.ignored` or `data.types`"
                )
                raise self.create_cell_error(first_row + row, roles.split_candidate, problem)
        return pa.record_batch(annotations)

    def create_cell_error(self, row: int, column: int, problem: str) -> InputError:
        """Return an error that locates a cell, given its zero-based row and column indices."""
        return InputError(f"{self.reader.describe_row(row)}, column {self.header.names[column]!r} {problem}")

    def _convert_to_common_type(self, first_row: int, columns: list[pa.Array], index: int) -> pa.Array:
        """Cast a column to the type that it has in the other parts. Text is never converted: 007 would become 7."""
        column = columns[index]
        common_type = self.sample[index].type
        if not pa.types.is_dictionary(common_type) and index < len(self.reader.header):
            common_type = self.reader.common_types.get(self.reader.header[index], common_type)
        common_type = pa.string() if pa.types.is_null(common_type) else common_type
        if column.type == common_type:
            return column
        if column.null_count == len(column):
            return pa.nulls(len(column), common_type)
        kind = _get_type_kind(common_type)
        if kind in ("text", _get_type_kind(column.type)):
            with suppress(pa.ArrowException):
                return decode_dictionary(column).cast(common_type)
        raise self._create_type_error(first_row, index, column.type, common_type)

    def _reject_other_types(self, first_row: int, columns: list[pa.Array]) -> None:
        """Raise `InputError` if a used column has a type in this batch that is incompatible with the first batch's."""
        for index in (*self.roles.others, *self.roles.labels) if isinstance(self.reader, PartsReader) else ():
            types = (columns[index].type, self.sample[index].type)
            kinds = set() if types[0] == types[1] else set(map(_get_type_kind, types)) - {"null"}
            is_parsed = kinds in ({"text", "number"}, {"text", "time"})
            is_used = self.options.needs_labels and self.has_integer_labels if index in self.roles.labels else False
            if index in self.roles.others:
                is_used = not self.header.training_names or self.header.names[index] in self.header.training_names
            if len(kinds) > 1 and is_used and not (is_parsed and index in self.roles.others):
                raise self._create_type_error(first_row, index, *types)

    def _create_type_error(self, row: int, index: int, actual: pa.DataType, expected: pa.DataType) -> InputError:
        return self.create_cell_error(row, index, f"has the type {actual}, but {expected} in the other parts")

    def _get_label_column(self, columns: list[pa.Array]) -> pa.Array:
        first_column = columns[self.roles.labels[0]]
        is_list = len(self.roles.labels) == 1 and is_list_column(first_column)
        if is_list and not pa.types.is_nested(first_column.type.value_type):
            return first_column
        return labels.stack_label_columns([self._get_scalar_column(columns, index) for index in self.roles.labels])

    def _get_scalar_column(self, columns: list[pa.Array], index: int) -> pa.Array:
        if pa.types.is_nested(columns[index].type):
            raise InputError(f"{self.name}: column {self.header.names[index]!r} must contain one value per row")
        return columns[index]


@dataclass(frozen=True, eq=False)
class TablePartition:
    """Consecutive rows of a table, which `open_table` reads without the others. It is small and picklable."""

    path: StoragePath
    fingerprint: str  # changes with its files and its bounds
    row_count: int | None = None  # if it is known without parsing
    # These two are None if the partition is the whole table.
    table: AnnotatedTable | None = None  # the result of `detach_sample`
    reader: TableReader | None = None

    @property
    def name(self) -> str:
        """The name of the whole table in error messages."""
        return str(self.path)


def open_table(data: StoragePath | TablePartition | InMemoryData, options: ReadOptions) -> AnnotatedTable:
    """Open a table file, a directory or glob of parts, a partition or an in-memory table, and assign column roles."""
    if isinstance(data, TablePartition):
        if not (data.table and data.reader):
            return open_table(data.path, options)
        return replace(data.table, reader=data.reader, options=options)
    if not isinstance(data, InMemoryData):
        return annotate_table(open_table_file(data, options), options)
    reader = open_frame(data, options.training_schema.input_names if options.training_schema else [])
    if data.labels is None or not options.needs_labels:
        return annotate_table(reader, options)
    if options.label_columns:
        raise InputError("`data.label` names several columns, but the labels were passed separately")
    reader, label_name = _attach_labels(reader, data.labels, options.label)
    return annotate_table(reader, options, label_name)


def annotate_table(reader: TableReader, options: ReadOptions, label_name: str | None = None) -> AnnotatedTable:
    """Assign the column roles, based on the first batch. `label_name` overrides the label column of `options`."""
    batches = reader.iter_batches()
    first_batch = next(batches, None)
    if not (first_batch and first_batch.columns):
        raise InputError(f"{reader.name} has no rows")
    sample = first_batch.columns
    if first_batch.errors is not None and 0 < first_batch.errors.null_count < first_batch.row_count:
        sample = [column.filter(first_batch.errors.is_null()) for column in sample]
    names = list(map(labels.normalize_label, reader.header))
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{reader.name}: {count} columns are named {name!r}")
    header = TableHeader(reader.name, names, options.training_schema)
    label_names = options.label_columns or [label_name or options.label or "label"]
    roles = _assign_roles(header, sample, options, label_names, reader.index_names)
    table = AnnotatedTable(reader, options, header, roles, sample, [itertools.chain([first_batch], batches)])
    if roles.label is not None and options.needs_labels:
        class_names = get_class_names(reader.metadata, names[roles.label])
        label_parser = labels.LabelParser.detect(reader.name, table._get_label_column(sample), options, class_names)
        table = replace(table, label_parser=label_parser)
    return _resolve_long_format(table) if options.needs_labels and roles.ids and len(roles.labels) == 1 else table


def _get_type_kind(data_type: pa.DataType) -> str:
    types = pa.types
    if types.is_dictionary(data_type):
        return _get_type_kind(data_type.value_type)
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return "list"
    if any(is_kind(data_type) for is_kind in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)):
        return "number"
    if types.is_temporal(data_type):
        return "time"
    return "text" if data_type in (pa.string(), pa.large_string(), pa.string_view()) else str(data_type).split("<")[0]


def _resolve_long_format(table: AnnotatedTable) -> AnnotatedTable:
    """Handle a table that repeats a row for each of its tags: merge the rows if tags are expected, else report them."""
    roles = table.roles
    options = table.options
    id_column = roles.ids[0]
    label = roles.labels[0]
    columns = table.sample
    if not (is_scalar_column(columns[id_column]) and is_scalar_column(columns[label])):
        return table
    # In a table that is sorted by tag, no id repeats in the first batch.
    scans_all_rows = options.label_separator and options.role == "train"
    batches = table.reader.iter_batches() if scans_all_rows else [RawBatch(columns)]
    if (options.training_schema and not table.has_tags) or not has_repeated_values(batches, id_column):
        return table
    id_name = table.header.names[id_column]
    problem = f"{table.name} has several rows with the same {id_name!r} and different labels"
    if not any(pa.types.is_nested(columns[index].type) for index in roles.others):  # Arrow cannot compare lists.
        columns = read_columns(table.reader) if options.label_separator else columns
        key_columns = [index for index in range(len(columns)) if index not in (label, *roles.ids[1:])]
        label_counts = count_distinct_labels(columns, key_columns, label)
        if options.label_separator and label_counts.max() > 1:
            parse_tags = partial(table.label_parser.parse, table.name)
            reader = merge_repeated_rows(table.reader, columns, key_columns, label, parse_tags)
            logger.warning(f"{table.name}: rows that differ only in their label are merged into {reader.row_count:,}")
            return annotate_table(reader, replace(options, label_separator=None), table.header.names[label])
        if not table.has_tags and np.mean(label_counts > 1) >= MIN_LONG_FORMAT_FRACTION:
            raise InputError(
                f"{problem}. To merge them into one row with several tags, set `data.label_separator=,`; to train on "
                f"each row, set `data.group={id_name}`"
            )
    if count_distinct_labels(columns, [id_column], label).max() > 1:
        logger.warning(
            f"{problem}, and each is one example. `data.label_separator` merges them into tags only if their other "
            "cells are equal, and are not lists"
        )
    return table


def _attach_labels(reader: FrameReader, values: Any, label_setting: str | None) -> tuple[FrameReader, str]:
    """Return a reader with `values` as a column, and its name. An equal column is reused, or it would leak them."""
    label_column = labels.convert_label_array(reader.name, values, reader.row_count)
    for name in (str(getattr(values, "name", "")), label_setting, "label"):
        if name is not None and name in reader.header:
            column = reader.columns[reader.header.index(name)]
            if pa.types.is_nested(column.type) or pa.types.is_nested(label_column.type):
                is_equal = column.to_pylist() == label_column.to_pylist()
            else:
                is_equal = labels.parse_labels(column) == labels.parse_labels(label_column)
            if is_equal:
                return reader, name or label_setting or "label"
    header = [*reader.header, APPENDED_LABEL_COLUMN]
    return replace(reader, header=header, columns=[*reader.columns, label_column]), APPENDED_LABEL_COLUMN


def _assign_roles(
    header: TableHeader,
    sample: list[pa.Array],
    options: ReadOptions,
    label_names: Sequence[str],
    index_names: Sequence[str],
) -> ColumnRoles:
    label_indices = []
    for name in label_names:
        if (index := header.find_column(name)) is not None:
            label_indices.append(index)
        elif options.needs_labels:
            raise InputError(
                f"{header.table_name} has no column named {name!r}: set `data.label` to the label column. "
                f"Its columns are {format_items(header.names, 20)}{header.delimiter_hint}"
            )
    group = header.find_setting_column(options.group, "data.group")
    overrides = (override.rpartition("=") for override in options.types)
    type_overrides = {header.find_setting_column(name, "data.types"): kind for name, _, kind in overrides}
    ignored = {header.find_setting_column(name, "data.ignored") for name in options.ignored}
    # A spreadsheet may add columns that have neither a name nor values.
    used = [index for index, name in enumerate(header.names) if name or sample[index].null_count < len(sample[index])]
    for index in used:
        if index > 0 and not header.names[index]:
            raise InputError(f"{header.table_name}: column {index + 1} has no name in the header")
    split = header.find_setting_column(options.split_column, "data.split_column")
    excluded = ignored | {*label_indices, group, split}
    remaining = [index for index in used if index not in excluded]
    # Columns that the user or the training data declared as features get no other role.
    untyped = [i for i in remaining if i not in type_overrides and header.names[i] not in header.training_names]
    explicit_id = header.find_setting_column(options.id_column, "data.id_column", options.requires_id_column)
    ids = _find_id_columns(header, sample, untyped, explicit_id, index_names)
    if split is None and (named_split := header.find_column("split")) in untyped:
        split = named_split if _contains_unknown_splits(sample[named_split or 0]) else None
    detected_splits = (index for index in untyped if index not in ids and _contains_only_splits(sample[index]))
    return ColumnRoles(
        labels=label_indices,
        group=group,
        split_candidate=next(detected_splits, None) if split is None else split,
        is_split_explicit=split is not None,
        ids=ids,
        others=[index for index in remaining if index not in ids],
        type_overrides=type_overrides,
        kept=[header.find_setting_column(name, "keep_columns", True) or 0 for name in options.keep_columns],
    )


def _find_id_columns(
    header: TableHeader, sample: list[pa.Array], columns: list[int], explicit: int | None, index_names: Sequence[str]
) -> list[int]:
    """Return the id columns among `columns`, in order of precedence."""
    names = header.names
    index_names = list(map(labels.normalize_label, index_names))
    ids = [index for index in columns if names[index].lower() == "id"]
    ids += [index for index in columns if names[index] in index_names or SAVED_INDEX_NAME.fullmatch(names[index])]
    if explicit is not None:
        return [explicit, *ids]
    id_like = (index for index in columns if ID_LIKE_NAME.search(names[index]) and index not in ids)
    inferred = [index for index in id_like if _has_unique_values(sample[index][:ID_SAMPLE_ROWS])]
    reported = [index for index in inferred if not str(sample[index][0].as_py()).lower().endswith(IMAGE_SUFFIXES)]
    if reported and not header.training_schema:
        inferred_names = format_items(names[index] for index in reported)
        logger.warning(f"{header.table_name}: {inferred_names} is treated as an id, not a feature")
    return [*ids, *inferred]


def _has_unique_values(column: pa.Array) -> bool:
    return is_scalar_column(column) and len(pc.unique(column)) == len(column)


def _contains_only_splits(column: pa.Array) -> bool:
    if not (is_text_column(column) or pa.types.is_dictionary(column.type)) or not str(column[0].as_py()).isalpha():
        return False
    return not splits.parse_split_column(column).null_count


def _contains_unknown_splits(column: pa.Array) -> bool:
    """Return whether `column` has a train split beside other values, such as `ood`, that would be trained on too."""
    if not is_text_column(decode_dictionary(column)) or _contains_only_splits(column):
        return False
    return "train" in splits.detect_splits(pc.unique(labels.parse_labels(column)).drop_null().to_pylist()).values()


def compute_group_indices(groups: pa.Table, feature_set: FeatureSet) -> Indices:
    """Number the groups from 0, for each stored row. A row whose `group` is null forms a group of its own."""
    names = groups["group"].combine_chunks()
    if len(names) > sum(feature_set.shard_sizes):  # Some images were unreadable.
        names = names.take(pc.index_in(feature_set.read_ids(), groups["id"].combine_chunks()))
    codes = np.asarray(names.dictionary_encode().indices.fill_null(-1))
    return np.unique(np.where(codes < 0, -1 - np.arange(len(codes)), codes), return_inverse=True)[1]


def warn_about_shared_groups(training_groups: pa.Table | None, test_groups: pa.Table | None) -> None:
    """Warn if a value of the `group` column occurs in both tables."""
    if training_groups and test_groups:
        names = pc.unique(test_groups["group"]).drop_null()
        if shared := names.filter(pc.is_in(names, pc.unique(training_groups["group"]))).to_pylist():
            logger.warning(f"{len(shared):,} groups have both training and test rows: {format_items(shared, 5)}")
