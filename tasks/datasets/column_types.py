"""Inference of a training table's column types from all its cells, and conversion of typed cells to stored rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import find_first_true
from tasks.datasets.cells import (
    MAX_EXACT_INTEGER,
    ParsedCells,
    StringCells,
    convert_to_float64,
    has_fractions,
    parse_cells,
    parse_numbers,
    remove_unit,
)
from tasks.datasets.date_parsing import (
    DATE_LIKE_PATTERN,
    convert_serials,
    find_date_formats,
    get_field_order,
    parse_timestamps,
)
from tasks.datasets.labels import count_labels
from tasks.datasets.ngram_recipes import (
    MIN_SPECIFIC_CLASSES,
    TITLE_BOOST,
    TextProfile,
    choose_recipe,
    count_equivalent_rows,
    find_title_and_body,
)
from tasks.datasets.schema import ColumnType
from tasks.runtime.logs import logger
from tasks.storage.row_keys import assign_encoding_folds, pack_levels
from tasks.storage.shards import Features

ALL_NGRAMS_TYPE = "ngrams"  # text without a recipe
LEVEL_TYPE_NAMES = ("category", "text", ALL_NGRAMS_TYPE)
TYPE_NAMES = ("number", *LEVEL_TYPE_NAMES, "date")
NUMBER_LIKE_PATTERN = r"^[-+(]?\p{Sc}? ?[-+(]?\d([\d.,'\x{2019}\x{a0}\x{202f}]| \d{3}\b)*( ?[%\p{Sc}])?\)?$"
VERSION_PATTERN = r"^\d+(\.\d+){2,}$"
# A date whose year could be any field, or a timestamp in any notation.
UNRESOLVED_DATE_PATTERN = re.compile(r"\d\d?[-/ ](\d\d?|[A-Za-z]{3})[-/ ]\d\d|.{6,30}\d:\d\d.{0,30}")
DATE_NAME = re.compile(
    r"(?i:(^|[\W_])(date|datum|fecha|datetime|timestamp|dob)($|[\W_])|_(at|on)$|日期|日付)|[a-z]Date"
)
# A suffix after a space or a fraction is a unit, as is a prefix of a fraction. 12B and "Room 12" are names.
UNIT_PATTERN = re.compile(
    r"[-\d.,]*\d(?: |(?<=\.\d)|(?<=[.,]\d\d)|(?=[^ -~]))(?P<suffix>[^\d\s.,]{1,5}\.?)"
    r"|(?P<prefix>[^\W\d]{2,3}\.? ?|[^\W\d] )-?[\d.,]+[.,]\d\d\d?"
)
# A serial number, a hash or a UUID.
ID_PATTERN = r"^([\pL_#-]{0,12}\d{3,}|[0-9a-fA-F-]{16,})$"
MIN_NUMBER_FRACTION = 0.1  # Below it, as in a column of titles, a number is just another category level.
# Free text rarely repeats, and some of it consists of phrases: several words, or a script that needs no spaces.
MIN_DISTINCT_FRACTION = 0.25
MIN_DISTINCT_TEXTS = 16
MIN_UNIQUE_FRACTION = 0.7  # Other strings, such as URLs, are text if they repeat even less.
MIN_PHRASE_FRACTION = 0.3
PHRASE_PATTERN = r"\pL\S*\s+\S*\pL|[^\x00-\x{dff}]{4}"
# A category of phrases with this many levels, each this rare, also benefits from n-grams.
MIN_PHRASE_LEVELS = 100
MAX_ROWS_PER_PHRASE_LEVEL = 25
MAX_CODE_FRACTION = 0.9  # Zero-padded integers that are more distinct than this would be useless as a category.
MAX_TEXT_DATE_FRACTION = 0.05
TEXT_SAMPLE_CELLS = 8000  # in all text columns
TEXT_SAMPLE_ROWS = 500  # from which a text column's n-gram recipe is chosen
TEXT_SAMPLE_CHARACTERS = 600  # of each of those rows
MIN_COUNTER_ROWS = 20  # for a column of consecutive integers to be a row number
TRANSPOSED_BLOCK_ROWS = 1000  # not a power of two, at which all columns would compete for the same cache sets

CellErrorHandler = Callable[[int, int, str], None]  # (row index, parsed column index, problem)


class FeatureColumn(NamedTuple):
    """A table column that is stored as features."""

    cell_index: int  # its column index in `ParsedCells`
    type: ColumnType
    width: int  # the list length in a list column, and otherwise 1


@dataclass
class _StringStatistics:
    """Running statistics of the string cells of one column."""

    cell_count: int = 0
    byte_count: int = 0
    example: str = ""
    # These seven describe the first batch that contains strings.
    sample: dict[int, str] = field(default_factory=dict)  # by row index
    level_count: int = 0
    is_mostly_distinct: bool = False
    is_nearly_unique: bool = False
    is_id: bool = False
    has_phrases: bool = False
    unit: str = ""
    number_like_count: int = 0
    number_like_example: str = ""
    formatted_count: int = 0  # of the strings that are numbers, given `unit` and thousands separators
    malformed_example: str = ""  # a number-like string that is not among them
    has_grouped_numbers: bool = False  # whether some of them have separators
    has_thousands_evidence: bool = False
    date_like_count: int = 0
    parsed_date_counts: Counter[str] = field(default_factory=Counter)  # by candidate format, the likeliest first
    unparsed_date_examples: dict[str, str] = field(default_factory=dict)  # by candidate format

    def update(self, strings: StringCells, numbers: NDArray[np.float64], decimal_comma: bool) -> None:
        counts = np.bincount(strings.codes)
        if not self.cell_count:
            self._describe_first_batch(strings)
        self.cell_count += len(strings.rows)
        self.byte_count += int(counts @ np.asarray(pc.binary_length(strings.values)))
        self._update_numbers(strings.values, counts, numbers, decimal_comma)
        is_date_like = _match_pattern(strings.values, DATE_LIKE_PATTERN)
        # Searching for a date format is slow, and some of many free texts start like a date.
        is_free_text = self.has_phrases and self.is_nearly_unique and is_date_like.mean() < MAX_TEXT_DATE_FRACTION
        if self.parsed_date_counts or (is_date_like.any() and not is_free_text):
            self._update_dates(strings, is_date_like, counts)

    def _describe_first_batch(self, strings: StringCells) -> None:
        sample = strings.values[:1000]
        self.example = sample[0].as_py()
        texts = pc.utf8_slice_codeunits(
            strings.values.take(strings.codes[:TEXT_SAMPLE_ROWS]), 0, TEXT_SAMPLE_CHARACTERS
        )
        self.sample = dict(zip(strings.rows[:TEXT_SAMPLE_ROWS].tolist(), texts.to_pylist(), strict=True))
        self.level_count = len(strings.values)
        distinct_fraction = self.level_count / len(strings.rows) if self.level_count >= MIN_DISTINCT_TEXTS else 0
        self.is_mostly_distinct = distinct_fraction >= MIN_DISTINCT_FRACTION
        self.is_nearly_unique = distinct_fraction >= MIN_UNIQUE_FRACTION
        self.has_phrases = bool(_match_pattern(sample, PHRASE_PATTERN).mean() >= MIN_PHRASE_FRACTION)
        may_be_id = distinct_fraction == 1 and re.search(r"\d{3}$|^[0-9a-fA-F-]{16}", self.example)
        if may_be_id and _match_pattern(sample, ID_PATTERN).all():  # The pattern is slow to compile.
            prefixes = pc.replace_substring_regex(sample, r"[0-9a-fA-F-]{16,}|\d", "")
            self.is_id = len(pc.unique(prefixes)) == 1
        if self.level_count >= MIN_DISTINCT_TEXTS:
            matches = filter(None, map(UNIT_PATTERN.fullmatch, sample[:MIN_DISTINCT_TEXTS].to_pylist()))
            units = {(match["prefix"] or match["suffix"]).strip() for match in matches}
            self.unit = units.pop() if len(units) == 1 else ""

    def _update_numbers(
        self, values: pa.Array, counts: np.ndarray, numbers: NDArray[np.float64], decimal_comma: bool
    ) -> None:
        values = remove_unit(values, self.unit)
        is_number_like = _match_pattern(values, NUMBER_LIKE_PATTERN)
        if not is_number_like.any():
            return
        values = values.filter(is_number_like)
        counts = counts[is_number_like]
        parsed = parse_numbers(values, decimal_comma, has_thousands=True)
        is_parsed = ~np.isnan(parsed)
        is_number_like = ~_match_pattern(values, VERSION_PATTERN) | is_parsed
        is_grouped = is_parsed & np.isnan(parse_numbers(values, decimal_comma))
        self.number_like_count += int(counts[is_number_like].sum())
        self.formatted_count += int(counts[is_parsed].sum())
        self.has_grouped_numbers |= bool(is_grouped.any())
        has_two_separators = _match_pattern(values.filter(is_grouped), r"[,.].*[,.]|'").any()
        self.has_thousands_evidence |= bool(has_two_separators or has_fractions(numbers) or has_fractions(parsed))
        if (index := find_first_true(is_number_like & ~is_parsed)) is not None:
            self.malformed_example = self.malformed_example or values[index].as_py()
        if (index := find_first_true(is_grouped)) is not None:
            self.number_like_example = self.number_like_example or values[index].as_py()

    def _update_dates(self, strings: StringCells, is_date_like: np.ndarray, counts: np.ndarray) -> None:
        if not self.parsed_date_counts:
            examples = strings.values.filter(is_date_like)[:8].to_pylist()
            matches = Counter(date_format for text in examples for date_format in find_date_formats(text))
            formats = sorted(matches, key=lambda date_format: (-matches[date_format], date_format))
            self.parsed_date_counts.update(dict.fromkeys(formats, 0))
        self.date_like_count += counts[is_date_like].sum()
        has_exact_format = False
        for date_format in self.parsed_date_counts:
            if has_exact_format:  # A format that fails on a sample cannot tie, and failing cells are slow to parse.
                dates = strings.values.filter(is_date_like)
                sample = dates[:: 1 + len(dates) // 64]
                if (index := find_first_true(np.isnan(parse_timestamps(sample, date_format)))) is not None:
                    self.unparsed_date_examples.setdefault(date_format, sample[index].as_py())
                    continue
            is_unparsed = np.isnan(strings.parse_dates(date_format))
            self.parsed_date_counts[date_format] += counts[~is_unparsed].sum()
            if (index := find_first_true(is_unparsed & is_date_like)) is not None:
                self.unparsed_date_examples.setdefault(date_format, strings.values[index].as_py())
            has_exact_format |= index is None and bool(is_date_like.any())


class ColumnTypeInferrer:
    """Accumulates statistics over all batches of a table, and then infers the type of each column."""

    def __init__(self, table_name: str, column_names: list[str], overrides: Mapping[int, str]) -> None:
        """`overrides` has the user's types, by column index: one of `TYPE_NAMES`, or a date format."""
        for override in overrides.values():
            if override not in TYPE_NAMES and "%" not in override:
                names = ", ".join(TYPE_NAMES)
                raise InputError(f"`data.types` takes {names} or a format such as %d/%m/%Y, not {override!r}")
        self.overrides = overrides
        self.reinterpreted_columns = set[int]()  # that version 1 of the parser may read differently
        self.table_name = table_name
        self.column_names = column_names
        self._row_count = 0
        self._class_names = set[str]()  # only until there are `MIN_SPECIFIC_CLASSES`
        self._labels_per_row = 1.0  # in the last batch that added to those
        self._number_counts = np.zeros(len(column_names), int)
        self._serial_columns = np.arange(len(column_names))  # whose numbers, if any, could be a spreadsheet's dates
        self._strings = defaultdict[int, _StringStatistics](_StringStatistics)
        self._list_columns = set[int]()
        self._typed_date_columns = set[int]()
        self._token_list_columns = set[int]()
        self._code_columns = set[int]()  # whose numbers are category levels
        self._spelled_number_counts = Counter[int]()
        self._counter_starts: dict[int, float] = {}  # the first value of each column that has counted up so far

    def update(self, cells: ParsedCells, labels: pa.Array) -> None:
        """Add the next batch. Only the number of distinct `labels` matters."""
        if len(self._class_names) < MIN_SPECIFIC_CLASSES and (cells.strings or self._strings):
            label_counts = count_labels(labels)
            self._class_names.update(label_counts)
            self._labels_per_row = sum(label_counts.values()) / max(1, len(labels))
        numbers = cells.numbers
        if not self._row_count:
            self._counter_starts = {i: start for i, start in enumerate(numbers[:, 0].tolist()) if start in (0, 1)}
        rows = np.arange(self._row_count, self._row_count + numbers.shape[1])
        self._counter_starts = {
            column: start for column, start in self._counter_starts.items() if (numbers[column] == rows + start).all()
        }
        self._row_count += len(rows)
        is_missing = np.isnan(numbers)
        self._number_counts += len(rows) - (is_missing.sum(1) if is_missing.any() else 0)
        for values in (numbers[:, :1], numbers):  # The first row excludes most columns cheaply.
            values = values[self._serial_columns]
            self._serial_columns = self._serial_columns[(np.isnan(convert_serials(values)) == np.isnan(values)).all(1)]
        self._list_columns |= cells.lists.keys()
        self._typed_date_columns |= cells.typed_dates
        self._token_list_columns |= cells.token_lists
        self.reinterpreted_columns |= cells.reinterpreted
        self._code_columns |= cells.typed_categories - cells.typed_dates
        for column in cells.spellings:
            number_count = int(np.count_nonzero(~is_missing[column]))
            self._spelled_number_counts[column] += number_count
            if number_count and column not in self._code_columns and _contains_codes(cells, column, number_count):
                self._code_columns.add(column)
        for column, strings in cells.strings.items():
            if "%" in (override := self.overrides.get(column, "")):
                self._strings[column].parsed_date_counts.setdefault(override, 0)
            self._strings[column].update(strings, numbers[column], cells.decimal_comma)

    @property
    def has_only_plain_numbers(self) -> bool:
        """Whether no column of a numeric type can still turn out to be empty, a row number or a spreadsheet's dates."""
        scalar_columns = set(range(len(self.column_names))) - self._list_columns
        return not self._counter_starts and scalar_columns.isdisjoint(self._serial_columns.tolist())

    def has_numbers(self, column: int) -> bool:
        """Return whether some cell of the column is a number."""
        return bool(self._number_counts[column]) and column not in self._typed_date_columns

    def has_all_spellings(self, column: int) -> bool:
        """Return whether every batch retained the spellings of the column's numbers."""
        return bool(self._spelled_number_counts[column] == self._number_counts[column])

    def is_id(self, column: int) -> bool:
        """Return whether the column consists of unique serial numbers, hashes or UUIDs."""
        return column in self._strings and self._strings[column].is_id and not self._number_counts[column]

    def is_empty(self, column: int) -> bool:
        """Return whether every cell of the column is missing."""
        return not (self._number_counts[column] or column in self._strings or column in self._list_columns)

    def is_row_number(self, column: int) -> bool:
        """Return whether the column counts the rows from 0 or 1."""
        return column in self._counter_starts and self._row_count >= MIN_COUNTER_ROWS

    def infer_types(self, columns: Iterable[int]) -> dict[int, ColumnType]:
        """Return the type of each of the feature `columns`. The text columns share one budget of n-grams."""
        types = {column: self._infer_type(column) for column in columns}
        class_count = len(self._class_names)
        text_columns = [column for column, column_type in types.items() if column_type.kind == "text"]
        profiles = {}
        for column in text_columns:
            if self.overrides.get(column) != ALL_NGRAMS_TYPE:
                strings = self._strings.get(column, _StringStatistics())
                sample = dict(islice(strings.sample.items(), TEXT_SAMPLE_CELLS // len(text_columns)))
                profiles[column] = TextProfile.from_sample(sample, strings.byte_count / self._row_count)
        title, body = find_title_and_body(profiles, class_count) or (None, None)
        row_count = count_equivalent_rows(self._row_count, self._row_count * self._labels_per_row)
        for column, profile in profiles.items():
            recipe = choose_recipe(profile, row_count, len(profiles.keys() - {title}), class_count)
            types[column] = types[column]._replace(ngrams=recipe)
            if column == body:
                types[column] = types[column]._replace(ngrams=recipe._replace(lead_boost=TITLE_BOOST), text_part="body")
            elif column == title:
                types[column] = types[column]._replace(text_part="title")
        return types

    def _infer_type(self, column: int) -> ColumnType:
        override = self.overrides.get(column)
        is_list = column in self._token_list_columns
        if override == "category":
            return ColumnType("category", is_list=is_list)
        if override in ("text", ALL_NGRAMS_TYPE) or (is_list and not override):
            return ColumnType("text", is_list=is_list)
        if column in self._strings:
            if override == "number":
                return self._infer_number_type(column)
            return self._infer_date_type(column) if override else self._infer_from_strings(column)
        is_typed_date = column in self._typed_date_columns
        is_date = override != "number" if override else DATE_NAME.search(self.column_names[column])
        if is_date and self._has_only_serials(column):
            if override:
                return ColumnType("date", has_serials=True)
            setting = f"data.types={self.column_names[column]}"
            logger.warning(
                f"{self._describe_column(column)} is read as numbers, but they may be a spreadsheet's dates: set "
                f"`{setting}=date` or `{setting}=number`"
            )
        if override not in (None, "number") and not is_typed_date:
            raise InputError(f"{self._describe_column(column)} contains numbers, not dates")
        if column in self._code_columns and not override:
            return ColumnType("category")
        return ColumnType("date" if is_typed_date and override != "number" else "number")

    def _has_only_serials(self, column: int) -> bool:
        return self.has_numbers(column) and column in self._serial_columns

    def _infer_from_strings(self, column: int) -> ColumnType:
        strings = self._strings[column]
        name = self.column_names[column]
        number_count = self._number_counts[column]
        value_count = strings.cell_count + number_count
        needs_format = strings.is_mostly_distinct and UNRESOLVED_DATE_PATTERN.fullmatch(strings.example)
        date_count = max([*strings.parsed_date_counts.values(), strings.date_like_count if needs_format else 0])
        has_serials = self._has_only_serials(column) and date_count >= MIN_NUMBER_FRACTION * value_count
        if 2 * date_count > (strings.cell_count if has_serials else value_count):
            return self._infer_date_type(column)
        is_code = column in self._code_columns
        if not is_code and strings.number_like_count and 2 * (strings.number_like_count + number_count) > value_count:
            if strings.malformed_example or (strings.has_grouped_numbers and not strings.has_thousands_evidence):
                example = strings.malformed_example or strings.number_like_example
                raise InputError(
                    f"{self._describe_column(column)} contains {example!r}. If the comma is a decimal separator, set "
                    f"`data.decimal_comma=true`; for thousands separators, `data.types={name}=number`; otherwise "
                    f"`data.types={name}=category`"
                )
            return self._infer_number_type(column)
        if not is_code and number_count >= MIN_NUMBER_FRACTION * value_count:
            return self._infer_number_type(column)
        is_only_column = len(self.column_names) == 1  # As a category, it would say nothing about a new row.
        has_many_levels = strings.level_count >= max(MIN_PHRASE_LEVELS, value_count / MAX_ROWS_PER_PHRASE_LEVEL)
        is_phrase = (strings.is_mostly_distinct or has_many_levels) and strings.has_phrases
        is_text = is_phrase or strings.is_nearly_unique or (strings.is_mostly_distinct and is_only_column)
        return ColumnType("text" if is_text and number_count < MIN_NUMBER_FRACTION * value_count else "category")

    def _infer_number_type(self, column: int) -> ColumnType:
        strings = self._strings[column]
        description = self._describe_column(column)
        number_count = self._number_counts[column] + strings.formatted_count
        if strings.number_like_count - strings.formatted_count > max(1, 0.01 * number_count) or not number_count:
            example = strings.malformed_example or strings.example
            raise InputError(f"{description} contains {example!r}, which is not a number{_suggest_separator(example)}")
        if word_count := strings.cell_count - strings.formatted_count:
            logger.warning(f"{description} contains numbers and {word_count:,} strings, such as {strings.example!r}")
        return ColumnType(
            has_words=bool(word_count),
            has_malformed=strings.number_like_count > strings.formatted_count,
            has_thousands=strings.has_grouped_numbers,
            unit=strings.unit if strings.formatted_count else "",
        )

    def _infer_date_type(self, column: int) -> ColumnType:
        strings = self._strings[column]
        description = self._describe_column(column)
        setting = f"data.types={self.column_names[column]}"
        parsed_count = max(strings.parsed_date_counts.values(), default=0)
        if not parsed_count:
            raise InputError(
                f"{description} contains {strings.example!r}: set its date format, as in `{setting}=%d/%m/%Y`, or set "
                f"`{setting}=text`"
            )
        formats = [date_format for date_format, count in strings.parsed_date_counts.items() if count == parsed_count]
        format_by_order = {get_field_order(date_format): date_format for date_format in reversed(formats)}
        if len(format_by_order) > 1 and "" not in format_by_order:
            choices = " or ".join(f"`{setting}={date_format}`" for date_format in format_by_order.values())
            raise InputError(f"{description} contains dates that could start with the day or the month: set {choices}")
        date_format = formats[0]
        has_typos_only = strings.date_like_count - parsed_count <= 0.01 * parsed_count  # such as 0000-00-00
        if not has_typos_only and self.overrides.get(column) != date_format:
            raise InputError(
                f"{description} contains {strings.unparsed_date_examples[date_format]!r}, which does not match its "
                f"other dates. To treat such cells as category levels, set `{setting}={date_format or '%Y-%m-%d'}`"
            )
        has_serials = self._has_only_serials(column)
        has_other_numbers = self.has_numbers(column) and not has_serials
        has_words = bool(parsed_count < strings.cell_count + (0 if has_serials else self._number_counts[column]))
        if has_words or has_serials:
            self.reinterpreted_columns.add(column)
        has_malformed = date_format in strings.unparsed_date_examples or has_other_numbers
        return ColumnType("date", date_format, has_words, has_malformed, has_serials=has_serials)

    def _describe_column(self, column: int) -> str:
        return f"{self.table_name}: column {self.column_names[column]!r}"


def find_exact_levels(spellings: Iterable[pa.Array], decimal_comma: bool) -> tuple[str, ...]:
    """Return the `exact_levels` that keep these spellings of numbers distinct: all but each number's shortest."""
    texts = pc.unique(pa.chunked_array(spellings, pa.string()))
    texts = texts.take(pc.sort_indices(texts))
    texts = texts.take(pc.sort_indices(pc.binary_length(texts)))
    keys = parse_cells([texts], len(texts), decimal_comma, level_columns=[0]).compute_level_keys(0)
    is_exact = np.ones(len(texts), bool)
    is_exact[np.unique(keys, return_index=True)[1]] = False
    return tuple(texts.filter(is_exact).to_pylist())


def convert_cells(
    cells: ParsedCells, columns: list[FeatureColumn], first_training_row: int | None, handle_error: CellErrorHandler
) -> Features:
    """Convert parsed cells to the stored matrix [rows, width] that `Schema` describes.

    Args:
        cells: One batch.
        columns: The columns to store, in order.
        first_training_row: The batch's offset in the table, from which the target-encoding folds are derived. None for
            data other than training data, whose rows are in no fold.
        handle_error: Called for each cell that does not match its column's type. If it returns, the value is NaN.
    """
    row_count = cells.numbers.shape[1]
    numbers: list[np.ndarray] = []
    dates: list[np.ndarray] = []
    levels: list[np.ndarray] = []
    recipes = {column.cell_index: column.type.ngrams for column in columns if column.type.kind == "text"}
    is_text_only = len(recipes) == len(columns)  # Then no level keys are needed, and float32 suffices.
    for index, column_type, width in columns:
        if column_type.kind in ("category", "text"):
            keys = np.zeros(row_count) if is_text_only else cells.compute_level_keys(index, column_type.exact_levels)
            levels.append(keys)
        elif index in cells.lists:
            numbers += list(_convert_lists(cells.lists[index], width, index, handle_error).T)
        elif index not in cells.strings and column_type == ColumnType():
            numbers.append(cells.numbers[index])
        else:
            values, is_mismatch = _convert_scalars(cells, index, column_type)
            (dates if column_type.kind == "date" else numbers).append(values)
            if column_type.has_words:
                levels.append(np.where(is_mismatch, cells.compute_level_keys(index), 0))
                is_mismatch = _mask_other_notation(cells, index, column_type, values, first_training_row is not None)
            for row in np.flatnonzero(is_mismatch).tolist():
                handle_error(row, index, _describe_mismatch(cells, row, index, column_type))
    if first_training_row is not None:
        folds = assign_encoding_folds(first_training_row, row_count)
        levels = [pack_levels(keys, folds) for keys in levels]
    dense = _stack_columns([*numbers, *dates, *levels], row_count)
    if not recipes:
        return dense
    from tasks.datasets.ngrams import count_ngrams  # It imports Numba.

    texts = {index: cells.format_as_text(index).fill_null("") for index in recipes}
    parts = {column.type.text_part: column.cell_index for column in columns}
    if "title" in parts:  # A word then has one feature, in whichever of the two columns it occurs.
        texts[parts["body"]] = pc.binary_join_element_wise(texts[parts["title"]], texts[parts["body"]], " ")
        texts[parts["title"]] = pa.nulls(row_count, pa.string())
    counts = [count_ngrams(texts[index], recipe) for index, recipe in recipes.items()]
    return sparse.hstack(
        [sparse.csr_array(dense), *counts], format="csr", dtype=np.float32 if is_text_only else np.float64
    )


def _stack_columns(columns: list[np.ndarray], row_count: int) -> NDArray[np.float64]:
    """Return `np.column_stack(columns)`, transposed in blocks that fit the CPU cache."""
    matrix = np.empty((row_count, len(columns)))
    for start in range(0, row_count, TRANSPOSED_BLOCK_ROWS):
        rows = slice(start, start + TRANSPOSED_BLOCK_ROWS)
        matrix[rows] = np.array([column[rows] for column in columns]).T
    return matrix


def _match_pattern(texts: pa.Array, pattern: str) -> NDArray[np.bool]:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _contains_codes(cells: ParsedCells, column: int, number_count: int) -> bool:
    """Return whether a column has repeating zero-padded integers, or long integers that are equal as floats."""
    numbers = cells.numbers[column]
    if column not in cells.zero_padded and np.nanmax(numbers) < MAX_EXACT_INTEGER:
        return False
    distinct_count = len(np.unique(numbers[~np.isnan(numbers)]))
    if column in cells.zero_padded and distinct_count <= max(MIN_DISTINCT_TEXTS, MAX_CODE_FRACTION * number_count):
        return True
    return distinct_count < len(cells.list_number_spellings(column)) <= MAX_CODE_FRACTION * number_count


def _convert_scalars(cells: ParsedCells, index: int, column_type: ColumnType) -> tuple[np.ndarray, NDArray[np.bool]]:
    """Return a column's numbers or timestamps, and a mask of the cells that contain something else."""
    values = cells.numbers[index].copy()
    is_present = ~np.isnan(values)
    if column_type.kind == "date" and index not in cells.typed_dates:
        values[:] = convert_serials(values) if column_type.has_serials else np.nan
    if strings := cells.strings.get(index):
        is_present[strings.rows] = True
        values[strings.rows] = cells.parse_strings(strings, column_type)[strings.codes]
    return values, is_present & np.isnan(values)


def _mask_other_notation(
    cells: ParsedCells, index: int, column_type: ColumnType, values: np.ndarray, is_training: bool
) -> NDArray[np.bool]:
    """Mask the new cells of a column with words that are numbers or dates in another notation than in training.

    As words, they would be unseen levels. If the training data had such cells too, they may be a minority.
    """
    if is_training:
        return np.zeros(len(values), bool)
    is_other = ~np.isnan(cells.numbers[index])
    is_date = column_type.kind == "date"
    if strings := cells.strings.get(index):
        texts = remove_unit(strings.values, column_type.unit)
        is_similar = _match_pattern(texts, DATE_LIKE_PATTERN if is_date else NUMBER_LIKE_PATTERN)
        is_similar &= is_date or ~_match_pattern(texts, VERSION_PATTERN)
        is_other[strings.rows] = is_similar[strings.codes]
    is_other &= np.isnan(values)
    is_tolerated = is_other.sum() <= max(MIN_DISTINCT_TEXTS, np.count_nonzero(~np.isnan(values)))
    if cells.tolerates_malformed(column_type) and is_tolerated:
        is_other[:] = False
    return np.asarray(is_other)


def _suggest_separator(text: str) -> str:
    if not re.search(r"\d[,.]\d", text):
        return ""
    return ". Set `data.decimal_comma` to whether the comma is the decimal separator"


def _describe_mismatch(cells: ParsedCells, row: int, index: int, column_type: ColumnType) -> str:
    strings = cells.strings.get(index)
    position = int(np.searchsorted(strings.rows, row)) if strings else 0
    if strings is None or row not in strings.rows[position : position + 1]:
        return f"is {cells.numbers[index, row]:g}, but the training column contains dates"
    text = strings.values[strings.codes[position]].as_py()
    if column_type.kind == "date":
        formats = " or ".join(filter(None, find_date_formats(text)))
        actual = f"{text!r}, a date as {formats}" if formats else repr(text)
        return f"is {actual}, but the training column contains dates as {column_type.date_format or '%Y-%m-%d'}"
    return f"is {text!r}, but the training column contains numbers{_suggest_separator(text)}"


def _convert_lists(lists: pa.Array, width: int, index: int, handle_error: CellErrorHandler) -> NDArray[np.float64]:
    """Return [rows, width]. A null list becomes a row of NaN."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(-1))
    for row in np.flatnonzero((lengths != width) & (lengths >= 0)).tolist():
        handle_error(row, index, f"does not contain {width} values, as the first row does")
    is_complete = lengths == width
    values = np.full((len(lists), width), np.nan)
    items = (lists if is_complete.all() else lists.filter(is_complete)).flatten()
    values[is_complete] = convert_to_float64(items).reshape(-1, width)
    return values
