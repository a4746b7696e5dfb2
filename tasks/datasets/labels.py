"""Label parsing for every input format, and the mapping from labels to classes.

A parsed label is a string, and a missing label is null. A row with several labels (tags) is also one string, in which
`TAG_PREFIX` precedes each tag.
"""

import ast
import itertools
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Indices, find_first_true
from codebooks.errors import format_items
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.readers.base import decode_dictionary, is_list_column, is_text_column, map_distinct_values, map_list_values
from tasks.readers.frames import convert_to_arrow
from tasks.runtime.logs import logger

TAG_PREFIX = "\x1f"  # It counts as whitespace, so no parsed single label starts with it.
COMMON_TAG_SEPARATORS = "|;,"
INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+")
INDICATOR_VALUES = {"0": False, "1": True, "false": False, "true": True}  # by `compute_class_key`
QUOTED_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# A list, tuple or set of strings, as Python, JSON and NumPy write it. NumPy writes no commas.
STRING_LIST = re.compile(rf"[\[({{]\s*(?:{QUOTED_STRING}[,\s]*)+[\])}}]")


def normalize_label(text: str) -> str:
    """Strip whitespace and compose accents, which macOS stores separately from their letters."""
    return unicodedata.normalize("NFC", text.strip())


def parse_labels(values: pa.Array) -> pa.Array:
    """Convert one value per row to normalized strings. Both 3 and 3.0 become "3"; NaN and blank text become null."""
    values = decode_dictionary(values)
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
        values = pc.if_else(pc.is_nan(values), None, values)
    if not pa.types.is_integer(values.type):
        values = values.cast(pa.string())
    return map_distinct_values(values, lambda value: normalize_label(str(value)) or None, pa.string())


def parse_tag_lists(lists: pa.Array) -> pa.Array:
    """Convert a list of values per row to one string per row. A null list is empty, and blank values are dropped."""
    tags = pc.replace_substring(parse_labels(pc.list_flatten(lists)), TAG_PREFIX, " ")
    tag_rows = np.asarray(pc.list_parent_indices(lists))[np.asarray(tags.is_valid())]
    offsets = np.searchsorted(tag_rows, np.arange(len(lists) + 1)).astype(np.int32)
    joined = pc.binary_join(pa.ListArray.from_arrays(offsets, tags.drop_null()), TAG_PREFIX)
    return pc.binary_join_element_wise("", joined, TAG_PREFIX)


@dataclass(frozen=True)
class LabelParser:
    """Parses the label column of a table or of packed images. `detect` fixes its format for all batches."""

    has_tags: bool = False
    separator: str | None = None  # delimits the tags in a cell
    class_names: Sequence[str] = ()  # that integer labels index
    indicator_names: Sequence[str] = ()  # the tag at each index, if the rows are multi-hot lists

    @classmethod
    def detect(cls, source_name: str, sample: pa.Array, options: ReadOptions, class_names: Sequence[str] = ()) -> Self:
        """Return the parser for a raw label column that starts with `sample`."""
        separator = options.label_separator
        schema = options.training_schema
        sample = decode_dictionary(sample)
        if schema and schema.integer_labels:  # The training classes are the indices.
            class_names = ()
        if options.label_columns:
            if separator:
                raise InputError("`data.label_separator` has no effect if `data.label` names several columns")
            return cls(True, indicator_names=options.label_columns)
        is_list = is_list_column(sample)
        has_tags = is_list or bool(separator)
        lists = sample if is_list else None
        if is_text_column(sample) and (has_tags or not schema or schema.has_tags):
            cells = pc.unique(sample).drop_null()
            if pc.any(pc.match_substring_regex(cells, r"^\s*[\[({]")).as_py():
                lists = _deserialize_lists(cells, separator)
                has_tags = has_tags or any(map(_is_serialized_string_list, cells.to_pylist()))
        width = 0 if lists is None else _get_indicator_width(lists)
        if width and len(class_names) in (0, width):
            return cls(True, separator, indicator_names=list(class_names) or list(map(str, range(width))))
        if schema and schema.has_tags and not has_tags:
            raise InputError(
                f"{source_name} must have several labels per row: pass lists, or set `data.label_separator`"
            )
        return cls(has_tags, separator, class_names)

    def parse(self, source_name: str, column: pa.Array) -> pa.Array:
        """Return the parsed label of each row of a raw label column."""
        try:
            if not self.has_tags:
                return decode_class_indices(column, self.class_names)
            if not is_list_column(column):
                column = _deserialize_lists(decode_class_indices(column, self.class_names), self.separator)
            if self.indicator_names:
                return self._parse_indicators(source_name, column)
            return parse_tag_lists(map_list_values(column, partial(decode_class_indices, class_names=self.class_names)))
        except pa.ArrowIndexError as error:
            raise InputError(f"{source_name} declares {len(self.class_names)} class names ({error})") from None

    def _parse_indicators(self, source_name: str, lists: pa.Array) -> pa.Array:
        """Parse multi-hot lists. A row without any value has no label."""
        width = len(self.indicator_names)
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        if (row := find_first_true((lengths != 0) & (lengths != width))) is not None:
            raise InputError(f"{source_name}: the labels are lists of {width} indicators, but one has {lengths[row]}")
        values = parse_labels(pc.list_flatten(lists))
        indicators = _parse_indicator_values(values)
        is_missing = np.asarray(values.is_null()).reshape(-1, width).all(axis=1)
        is_invalid = np.asarray(indicators.is_null()) & ~is_missing.repeat(width)
        if (index := find_first_true(is_invalid)) is not None:
            raise InputError(
                f"{source_name}: the indicator {self.indicator_names[index % width]!r} of `data.label` must be 0 or 1, "
                f"not {values[index].as_py() or ''!r}"
            )
        names = pa.array(self.indicator_names).take(np.arange(len(values)) % width)
        tags = parse_tag_lists(map_list_values(lists, lambda _: pc.if_else(indicators, names, None)))
        has_label = np.zeros(len(lists), bool)
        has_label[lengths > 0] = ~is_missing
        return pc.if_else(has_label, tags, None)


def stack_label_columns(columns: Sequence[pa.Array]) -> pa.Array:
    """Return a single raw label column unchanged, and several as one list per row."""
    if len(columns) == 1:
        return columns[0]
    values = pa.concat_arrays(list(map(parse_labels, columns)))
    row_major_indices = np.arange(len(values)).reshape(len(columns), -1).T.ravel()
    return pa.FixedSizeListArray.from_arrays(values.take(row_major_indices), len(columns))


def serialize_labels(column: pa.Array, class_names: Sequence[str]) -> pa.Array:
    """Convert a raw label column to strings that `LabelParser` reads without `class_names`. A list becomes JSON."""
    if not is_list_column(column):
        return decode_class_indices(column, class_names)
    if class_names and _get_indicator_width(column) == len(class_names):
        rows = [list(itertools.compress(class_names, row or ())) for row in column.to_pylist()]
    else:
        rows = map_list_values(column, partial(decode_class_indices, class_names=class_names)).to_pylist()
    return pa.array([json.dumps([value or "" for value in row or ()]) for row in rows], pa.string())


def _parse_indicator_values(values: pa.Array) -> pa.Array:
    """Convert parsed labels to booleans, and to null where they are not in `INDICATOR_VALUES`."""
    return map_distinct_values(values, lambda value: INDICATOR_VALUES.get(compute_class_key(value)), pa.bool_())


def _get_indicator_width(lists: pa.Array) -> int:
    """Return the length that all non-empty `lists` share if they are multi-hot, and otherwise 0."""
    lengths = set(pc.unique(pc.list_value_length(lists)).to_pylist()) - {None, 0}
    if len(lengths) != 1 or lengths == {1}:
        return 0
    return 0 if _parse_indicator_values(parse_labels(pc.list_flatten(lists))).null_count else int(lengths.pop())


def _deserialize_lists(cells: pa.Array, separator: str | None) -> pa.Array:
    """Convert strings to lists: by their syntax if they are serialized lists, and otherwise at `separator`."""
    deserialize = partial(_deserialize_list, separator=separator)
    return map_distinct_values(cells.cast(pa.string()), deserialize, pa.list_(pa.string()))


def _deserialize_list(cell: str, separator: str | None) -> list[str]:
    cell = cell.strip()
    if (strings := _deserialize_strings(cell)) is not None:
        return strings
    if match := re.fullmatch(r"\[([^\[\]]*)\]", cell):  # Unquoted values, as in [3, 5] and NumPy's [3 5].
        content = re.sub(r"(?<=\d)\.(?!\d)", "", match[1])  # NumPy writes 1.0 as "1.".
        if re.fullmatch(r"[-\d.\s]*", content):
            return content.split()
        return match[1].split(separator if separator and separator in content else ",")
    return cell.split(separator) if separator else [cell]


def _deserialize_strings(cell: str) -> list[str] | None:
    """Return the items of a serialized list of strings or of Label Studio's {"choices": [...]}, and otherwise None."""
    if not cell.startswith(("[", "(", "{")):
        return None
    with suppress(ValueError, KeyError):
        value = json.loads(cell)
        items = value["choices"] if isinstance(value, dict) else value
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    if STRING_LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            return list(map(ast.literal_eval, re.findall(QUOTED_STRING, cell)))
    return None


def _is_serialized_string_list(cell: str) -> bool:
    """Return whether `cell` can only be a list. A list of numbers, such as [0, 10], may be the name of an interval."""
    return _deserialize_strings(cell.strip()) is not None


def decode_class_indices(column: pa.Array, class_names: Sequence[str]) -> pa.Array:
    """Parse a label column whose integers index `class_names`, if there are any. A negative index is no label.

    Classes that share a name, such as ImageNet's two cranes, get their index as a suffix.
    """
    if class_names and pa.types.is_integer(column.type):
        counts = Counter(class_names)
        names = [f"{name} ({index})" if counts[name] > 1 else str(name) for index, name in enumerate(class_names)]
        column = pa.array(names).take(pc.if_else(pc.less(column, 0), None, column))
    return parse_labels(column)


def parse_libsvm_labels(source_name: str, targets: pa.Array, line_numbers: Indices, has_tags: bool) -> pa.Array:
    """Parse the targets of LIBSVM lines. With `has_tags`, a target is a comma-separated list and may be absent."""

    def reject_lines(is_invalid: pa.Array, problem: str) -> None:
        if (row := find_first_true(is_invalid)) is not None:
            target = (targets[row].as_py() or "")[:40]
            raise InputError(f"{source_name}: line {line_numbers[row]} {problem.format(target)}")

    def normalize_numbers(tokens: pa.Array) -> pa.Array:  # Tools write the same number as +1, 1 and 1.0.
        return pc.replace_substring_regex(tokens, r"^(?:\+|(-))?(\d+)(?:\.0*)?$", r"\1\2")

    if has_tags:
        targets = targets.fill_null("")
        reject_lines(pc.match_substring(targets, ":"), "starts with {!r}, which is not a list of labels")
        return parse_tag_lists(map_list_values(pc.split_pattern(targets, ","), normalize_numbers))
    reject_lines(targets.is_null(), "has no label")
    reject_lines(pc.match_substring(targets, ","), "has several labels ({}), but the training data has one per row")
    return parse_labels(normalize_numbers(targets))


def parse_array_labels(source_name: str, schema: Schema, labels: Any, row_count: int) -> tuple[Schema, pa.Array]:
    """Parse in-memory `labels`, which may be None. Return `schema` updated with their type, and the parsed labels."""
    if labels is None:
        return schema, pa.nulls(row_count, pa.string())
    column = convert_label_array(source_name, labels, row_count)
    schema = replace(schema, integer_labels=has_integer_type(column))
    if pa.types.is_list(column.type):
        return replace(schema, has_tags=True), parse_tag_lists(column)
    parsed = parse_labels(column)
    if parsed.null_count:
        raise InputError(f"{source_name}: the label at index {find_first_true(parsed.is_null())} is missing")
    return schema, parsed


def convert_label_array(source_name: str, labels: Any, row_count: int) -> pa.Array:
    """Convert in-memory labels to a raw label column, which has a list type if rows have several labels.

    `labels` has one value per row, has one collection per row, or is a [rows, labels] matrix of 0 and 1.
    """
    dimension_count = getattr(labels, "ndim", 1)
    if sparse.issparse(labels) or (dimension_count == 2 and labels.shape[1] > 1):
        return _convert_indicator_matrix(source_name, labels, row_count)
    first = next(iter(labels), None) if dimension_count == 1 and isinstance(labels, Iterable) else None
    if isinstance(first, list | tuple | set | np.ndarray):
        return _convert_label_lists(source_name, labels, row_count)
    labels = np.asarray(labels)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise InputError(f"{source_name}: {row_count:,} rows need one label each, not shape {labels.shape}")
    return convert_to_arrow(labels.ravel().astype(labels.dtype.newbyteorder("=")))


def _convert_indicator_matrix(source_name: str, labels: Any, row_count: int) -> pa.Array:
    """Name the labels after a data frame's columns, or else after the column indices."""
    values = labels if sparse.issparse(labels) else np.asarray(labels)
    error = InputError(
        f"{source_name}: {row_count:,} rows need one label each or a matrix of 0 and 1, and got shape {labels.shape}"
    )
    if values.dtype.kind not in "biuf":
        raise error
    indicators = sparse.csr_array(values, dtype=np.float32, copy=True)
    indicators.eliminate_zeros()
    if indicators.shape[0] != row_count or (indicators.data != 1).any():
        raise error
    names = convert_to_arrow(list(getattr(labels, "columns", range(labels.shape[1]))))
    return pa.ListArray.from_arrays(indicators.indptr.astype(np.int32), names.take(indicators.indices))


def _convert_label_lists(source_name: str, labels: Any, row_count: int) -> pa.Array:
    lists = [sorted(row) if isinstance(row, set) else [] if row is None else list(row) for row in labels]
    if len(lists) != row_count:
        raise InputError(f"{source_name}: {row_count:,} rows need a list of labels each, but there are {len(lists):,}")
    values = convert_to_arrow([label for row in lists for label in row])
    lengths = set(map(len, lists))
    if lengths == {1}:  # a column vector of single labels
        return values
    if len(lengths) == 1 and set(values.to_pylist()) <= {0, 1}:
        return _convert_indicator_matrix(source_name, np.array(lists), row_count)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, lists)], dtype=np.int32), values)


def has_integer_type(column: pa.Array) -> bool:
    """Return whether a raw label column contains integers, or lists of integers."""
    return bool(pa.types.is_integer(column.type.value_type if is_list_column(column) else column.type))


def is_integer_label(label: str) -> bool:
    """Return whether `label` survives a round trip through a 64-bit integer."""
    return len(label) < 19 and label.lstrip("-").isdecimal() and str(int(label)) == label


def split_tags(labels: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """Return (row indices, tags), with one entry for each tag of each row."""
    lists = pc.split_pattern(labels.combine_chunks() if isinstance(labels, pa.ChunkedArray) else labels, TAG_PREFIX)
    is_tag = np.asarray(pc.binary_length(lists.flatten())) > 0
    return np.asarray(pc.list_parent_indices(lists))[is_tag], lists.flatten().filter(is_tag)


def count_labels(labels: pa.Array) -> dict[str, int]:
    """Return the row count of each label, or of each tag."""
    labels = labels.drop_null()
    if len(labels) and labels[0].as_py().startswith(TAG_PREFIX):
        labels = split_tags(labels)[1]
    values, counts = pc.value_counts(labels).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def compute_class_key(label: str) -> str:
    """Return a key that all spellings of a class share: 1 and 1.0, True and true, and any kind of whitespace."""
    key = " ".join(INVISIBLE_CHARACTERS.sub("", label).split())
    if match := INTEGRAL_FLOAT.fullmatch(key):
        return match[1]
    return key.lower() if key.lower() in ("true", "false") else key


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort class names by value if all are numbers, and otherwise by code point."""
    classes = sorted(names)
    if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", name) for name in classes):
        classes.sort(key=float)
    return classes


def find_class_indices(labels: pa.Array, classes: pa.Array) -> NDArray[np.int32]:
    """Return each label's index in `classes`, in any spelling, or -1 for a null or unknown label."""
    indices = np.array(pc.index_in(labels, value_set=classes).fill_null(-1))
    unmatched_rows = np.flatnonzero((indices < 0) & np.asarray(labels.is_valid()))
    if len(unmatched_rows):
        index_by_key = {compute_class_key(name): index for index, name in enumerate(classes.to_pylist())}
        encoded = labels.take(unmatched_rows).dictionary_encode()
        matches = np.array([index_by_key.get(compute_class_key(name), -1) for name in encoded.dictionary.to_pylist()])
        indices[unmatched_rows] = matches[encoded.indices]
    return indices


def build_tag_sets(labels: pa.Array, classes: pa.Array, unseen: dict[str, int]) -> tuple[Indices, sparse.csr_array]:
    """Return each row's tag set index, and the indicator matrix [distinct tag sets, classes + unseen tags].

    Tags that are not in `classes` get additional columns, so that they count as false negatives. `unseen` maps them to
    their offsets, and is updated in place.
    """
    encoded = labels.dictionary_encode()
    set_indices, tags = split_tags(encoded.dictionary)
    class_indices = find_class_indices(tags, classes)
    unseen_tags = tags.filter(class_indices < 0).to_pylist()
    class_indices[class_indices < 0] = [len(classes) + unseen.setdefault(tag, len(unseen)) for tag in unseen_tags]
    shape = (len(encoded.dictionary), len(classes) + len(unseen))
    counts = sparse.csr_array((np.ones(len(set_indices), np.float32), (set_indices, class_indices)), shape)
    return np.asarray(encoded.indices), counts.sign()


def merge_class_sizes(source_name: str, label_counts: Mapping[str, int]) -> dict[str, int]:
    """Return the row count of each class in codebook order. A class takes its most frequent spelling."""
    class_sizes = {
        max(spellings, key=label_counts.__getitem__): sum(label_counts[spelling] for spelling in spellings)
        for spellings in _group_by_key(sorted(label_counts), compute_class_key)
    }
    if len(class_sizes) < 2:
        names = format_items(map(repr, class_sizes))
        raise InputError(f"{source_name} has only the class {names}; at least 2 are required")
    return {name: class_sizes[name] for name in sort_classes(class_sizes)}


def warn_about_suspicious_classes(classes: list[str], are_tags: bool) -> None:
    """Warn about classes that differ only in letter case, or that look like unsplit lists of tags."""
    case_variants = [" and ".join(map(repr, names)) for names in _group_by_key(classes, str.casefold) if len(names) > 1]
    if case_variants:
        logger.warning(f"classes that differ only in letter case are not merged: {format_items(case_variants, 3)}")
    if are_tags:
        return
    for separator in COMMON_TAG_SEPARATORS + " ":
        examples = [name for name in classes if separator in name]
        tags = [tag.strip() for name in classes for tag in name.split(separator)] if examples else []
        # Class names often share words, so a space delimits tags only if most words are classes too.
        is_delimiter = separator != " " or 2 * len(set(tags).intersection(classes)) > len(set(tags))
        is_repetitive = is_delimiter and len(tags) > 1.5 * len(set(tags))
        if is_repetitive or (separator == "," and any(map(_is_serialized_string_list, examples))):
            setting = "`data.label_separator` to ' '" if separator == " " else f"`data.label_separator={separator}`"
            logger.warning(
                f"labels such as {examples[0]!r} look like lists of tags, but each combination is treated as one "
                f"class. To split them, set {setting}"
            )
            return


def _group_by_key(names: Iterable[str], compute_key: Callable[[str], str]) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[compute_key(name)].append(name)
    return groups.values()
