"""Parsing of table cells, from any format, into numbers, dates, strings and missing values."""

import hashlib
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tasks.datasets.date_parsing import parse_timestamps
from tasks.datasets.labels import compute_class_key, normalize_label
from tasks.datasets.schema import ColumnType
from tasks.readers.base import decode_dictionary, is_list_column, is_text_column, map_list_values
from tasks.storage.row_keys import hash_splitmix64

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
NUMBER_PREFILTER_PATTERN = (
    r"(?i)^(-?[a-z]{1,3}\p{Sc})?\W{0,4}"
    r"([\p{Nd}.,:'\x{2019}\p{Zs}\x{ff0e}]+(e[+-]?\d+)?\W{0,3}|true|false|inf|infinity)$"
)
COMMON_REPLACEMENTS = (("^true$", "1"), ("^false$", "0"), ("\u2212", "-"))
_AMOUNT_REPLACEMENTS = (
    *COMMON_REPLACEMENTS,
    (r"\p{Zs}+", " "),
    (r"^([-+(]?) ?[a-z]{0,3}\p{Sc} ?(.*\d)", r"\1\2"),
    (r"(\d) ?\p{Sc}(\)?)$", r"\1\2"),
    (r"^\(([\d.].*)\)$|^([^-+]+\.\d+)-$", r"-\1\2"),  # the negative amounts of accounting
    (r"(\d) ?%$", r"\1e-2"),
)
_GROUP_SEPARATOR = r"[,'\x{2019} ]"
_GROUPED_PATTERN = rf"^[-+]?[1-9]\d?\d?((,\d\d)+,\d\d\d|({_GROUP_SEPARATOR}\d\d\d)+)(\.\d*)?(e-2)?$"
# 1,200 could have a decimal comma, unless it also has a decimal point, or a currency that is not written with one.
_THOUSANDS_EVIDENCE_PATTERN = r"\.|[^\P{Sc}€]"
_TIME_OF_DAY_PATTERN = r"^(?P<hour>\d\d?):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:\.\d+)?)$"
MAX_EXACT_INTEGER = 2.0**53  # From here on, a float64 does not distinguish consecutive integers.
# The tokens of pandas, so that a data frame and its CSV file agree, and those of Weka, SAS and spreadsheets.
MISSING_VALUE_TOKENS = pa.array(
    [
        *("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None", "NaT"),
        *("?", ".", "-", "\\N", "#DIV/0!", "#VALUE!"),
    ]
)
SECONDS_PER_UNIT = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
CELLS_PER_PARSE = 1 << 16  # Short text columns are parsed together: a call costs more than a few hundred cells.
MAX_SPELLING_BYTES = 256  # in a mean cell. Longer strings are not retained twice, as strings and as spellings.
LEVEL_KEY_BYTES = 6  # A float64 must represent a key and its fold exactly.


@dataclass(frozen=True, eq=False)
class StringCells:
    """The cells of a column that are neither numbers nor missing, dictionary-encoded."""

    rows: NDArray[np.intp]
    codes: NDArray[np.int32]  # for each of `rows`, an index into `values`
    values: pa.Array
    _timestamps: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def parse_dates(self, date_format: str) -> NDArray[np.float64]:
        """Return `values` as timestamps. The result is cached, because type inference and encoding both need it."""
        if date_format not in self._timestamps:
            self._timestamps[date_format] = parse_timestamps(self.values, date_format)
        return self._timestamps[date_format]


@dataclass(frozen=True, eq=False)
class ParsedCells:
    """A batch of parsed columns. The dicts and the sets are keyed by column index."""

    numbers: NDArray[np.float64]  # [columns, rows]; seconds for a typed date; NaN for a string, list or missing value
    decimal_comma: bool
    strings: dict[int, StringCells] = field(default_factory=dict)
    lists: dict[int, pa.Array] = field(default_factory=dict)
    typed_dates: set[int] = field(default_factory=set)  # columns with an Arrow date or timestamp type
    typed_categories: set[int] = field(default_factory=set)  # columns with an Arrow dictionary type
    token_lists: set[int] = field(default_factory=set)  # list columns whose items were joined into one string
    zero_padded: set[int] = field(default_factory=set)  # columns of integers, of which some have leading zeros
    reinterpreted: set[int] = field(default_factory=set)  # columns that version 1 of the parser may read differently
    spellings: dict[int, pa.Array] = field(default_factory=dict)  # the unparsed cells of columns that may have levels
    formats_date_levels: ClassVar[bool] = True  # whether a typed date in a category column is its text in a CSV file

    @property
    def nbytes(self) -> int:
        """The approximate memory use."""
        string_bytes = sum(strings.values.nbytes + 12 * len(strings.rows) for strings in self.strings.values())
        array_bytes = sum(column.nbytes for column in (*self.lists.values(), *self.spellings.values()))
        return int(self.numbers.nbytes + string_bytes + array_bytes)

    def parse_numbers(self, texts: pa.Array) -> NDArray[np.float64]:
        """Return the numbers that `texts` denote in a column of any type, and NaN for the others."""
        return parse_numbers(texts, self.decimal_comma)

    def parse_strings(self, strings: StringCells, column_type: ColumnType) -> NDArray[np.float64]:
        """Return the timestamps or the numbers that `strings.values` denote in a column of this type, or NaN."""
        if column_type.kind == "date":
            return strings.parse_dates(column_type.date_format)
        return parse_numbers(
            remove_unit(strings.values, column_type.unit), self.decimal_comma, column_type.has_thousands
        )

    def tolerates_malformed(self, column_type: ColumnType) -> bool:
        """Return whether the training column may have had strings that resemble its numbers or dates."""
        return column_type.has_malformed

    def compute_level_keys(self, column: int, exact_levels: Collection[str] = ()) -> NDArray[np.float64]:
        """Hash each cell to an integral category key. A missing value is 0.

        Equal numbers, such as 1, 1.0 and true, share a key, because formats spell them differently. The exceptions are
        `exact_levels`, and integers that a float64 cannot represent.
        """
        numbers = self.numbers[column] + 0.0  # converts -0.0 to 0.0
        hashes = hash_splitmix64(numbers.view(np.uint64) + np.uint64(1))
        keys = (hashes >> 64 - 8 * LEVEL_KEY_BYTES).astype(np.float64)
        keys[np.isnan(numbers)] = 0
        if strings := self.strings.get(column):
            keys[strings.rows] = np.array([*map(_hash_level, strings.values.to_pylist())], np.float64)[strings.codes]
        is_long = np.abs(numbers) >= MAX_EXACT_INTEGER
        if column in self.spellings and (exact_levels or is_long.any()):
            texts = pc.utf8_trim_whitespace(self.spellings[column].fill_null(""))
            is_exact = is_long & np.asarray(pc.match_substring_regex(texts, r"^-?\d+$"))
            is_exact |= np.asarray(pc.is_in(texts, pa.array(exact_levels, pa.string())))
            encoded = texts.filter(is_exact).dictionary_encode()
            keys[is_exact] = np.array([*map(_hash_level, encoded.dictionary.to_pylist())])[np.asarray(encoded.indices)]
        return keys

    def list_number_spellings(self, column: int) -> pa.Array:
        """Return the distinct, trimmed spellings of the numbers in a column that has `spellings`."""
        return pc.unique(pc.utf8_trim_whitespace(self.spellings[column].filter(~np.isnan(self.numbers[column]))))

    def format_as_text(self, column: int) -> pa.Array:
        """Return each cell as a string, or null for a missing value."""
        texts = pa.array(self.numbers[column], from_pandas=True).cast(pa.string())
        if strings := self.strings.get(column):
            indices = np.arange(len(texts))
            indices[strings.rows] = len(texts) + strings.codes
            texts = pa.concat_arrays([texts, strings.values]).take(indices)
        return texts


def is_numeric_column(column: pa.Array) -> bool:
    """Return whether the column's type is that of numbers, booleans or nulls, or of lists of them."""
    types = pa.types
    value_type = column.type.value_type if is_list_column(column) else column.type
    predicates = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    return any(predicate(value_type) for predicate in predicates)


def is_supported_column(column: pa.Array) -> bool:
    """Return whether `parse_cells` accepts the column's type."""
    if pa.types.is_dictionary(column.type):
        return is_supported_column(column.dictionary)
    is_time = pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
    return is_time or is_text_column(column) or _is_token_list(column) or is_numeric_column(column)


def parse_cells(
    columns: list[pa.Array],
    row_count: int,
    decimal_comma: bool,
    level_columns: Collection[int] = (),
    cells_type: type[ParsedCells] = ParsedCells,
) -> ParsedCells:
    """Parse a batch of columns.

    Args:
        columns: They must satisfy `is_supported_column`.
        row_count: The length of each column.
        decimal_comma: Whether the comma is the decimal separator.
        level_columns: The indices of the columns that are known to be categories or text.
        cells_type: The result's class, which determines the version of the parser.
    """
    cells = cells_type(np.empty((len(columns), row_count)), decimal_comma)
    text_columns = {}
    for index, column in enumerate(columns):
        if column.type == pa.string():  # the fast path for wide CSV files
            text_columns[index] = column
            continue
        if pa.types.is_dictionary(column.type):
            cells.typed_categories.add(index)
        column = decode_dictionary(column)
        is_date = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
        if is_text_column(column):
            text_columns[index] = column.cast(pa.string())
        elif _is_token_list(column) or (is_list_column(column) and index in level_columns):
            text_columns[index] = _join_tokens(column)
            cells.token_lists.add(index)
        elif is_list_column(column):
            cells.numbers[index] = np.nan
            cells.lists[index] = column
        elif is_date and index in level_columns and cells.formats_date_levels:
            text_columns[index] = pc.replace_substring_regex(column.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", "")
            cells.reinterpreted.add(index)
        else:
            cells.numbers[index] = convert_to_float64(column)
            if is_date:
                cells.typed_dates.add(index)
    for indices in itertools.batched(text_columns, max(1, CELLS_PER_PARSE // row_count)):
        _parse_text_columns(pa.concat_arrays([text_columns[index] for index in indices]), indices, cells)
    has_long_numbers = (cells.numbers >= MAX_EXACT_INTEGER).any(1)
    long_columns = set(np.flatnonzero(has_long_numbers).tolist())
    for index in {*level_columns, *cells.strings, *cells.zero_padded, *cells.typed_categories, *long_columns}:
        column = text_columns[index] if index in text_columns else decode_dictionary(columns[index])
        is_long_text = column.nbytes > MAX_SPELLING_BYTES * row_count and np.isnan(cells.numbers[index]).all()
        if not (is_long_text or is_list_column(column) or pa.types.is_temporal(column.type)):
            cells.spellings[index] = column.cast(pa.string())
    cells.reinterpreted.update(long_columns)
    return cells


def convert_to_float64(column: pa.Array) -> NDArray[np.float64]:
    """Convert a numeric, boolean or temporal column. Dates, times and durations are in seconds."""
    if pa.types.is_date(column.type):
        return convert_to_float64(column.cast(pa.timestamp("s"), safe=False))
    if pa.types.is_temporal(column.type):
        ticks = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
        return convert_to_float64(ticks) * SECONDS_PER_UNIT[column.type.unit]
    return np.asarray(column.cast(pa.float64(), safe=False))


def parse_numbers(texts: pa.Array, decimal_comma: bool, has_thousands: bool = False) -> NDArray[np.float64]:
    """Parse strings as numbers, with NaN where that fails.

    A currency sign is dropped, 15% is 0.15, (5) is -5, and 00:01:30 is 90. `has_thousands` settles that 1,200 is 1200.
    """
    texts = normalize_digits(texts, decimal_comma)
    numbers = cast_valid_numbers(texts)
    is_pending = np.isnan(numbers)
    if is_pending.any():
        pending = texts.filter(is_pending)
        numbers[is_pending] = np.fmax(_parse_amounts(pending, has_thousands), _parse_times_of_day(pending))
    return numbers


def normalize_digits(texts: pa.Array, decimal_comma: bool) -> pa.Array:
    """Return `texts` in lower case, with ASCII digits and a decimal point."""
    # Only full-width forms are normalized: NFKC would turn 10² into 102.
    is_full_width = pc.match_substring_regex(texts, r"^[ -~\x{ff01}-\x{ff5e}]+$")
    texts = pc.utf8_lower(pc.if_else(is_full_width, pc.utf8_normalize(texts, "NFKC"), texts))
    for old, new in ((".", "\0"), (",", "."), ("\0", ",")) if decimal_comma else ():
        texts = pc.replace_substring(texts, old, new)
    return texts


def remove_unit(texts: pa.Array, unit: str) -> pa.Array:
    """Remove the prefix or the suffix `unit`."""
    return pc.replace_substring_regex(texts, rf"^\Q{unit}\E ?| ?\Q{unit}\E$", "") if unit else texts


def _parse_amounts(texts: pa.Array, has_thousands: bool) -> NDArray[np.float64]:
    is_unambiguous = pc.or_(pc.match_substring_regex(texts, _THOUSANDS_EVIDENCE_PATTERN), has_thousands)
    texts = replace_patterns(texts, _AMOUNT_REPLACEMENTS)
    is_grouped = pc.and_(is_unambiguous, pc.match_substring_regex(texts, _GROUPED_PATTERN))
    return cast_valid_numbers(pc.if_else(is_grouped, pc.replace_substring_regex(texts, _GROUP_SEPARATOR, ""), texts))


def _parse_times_of_day(texts: pa.Array) -> NDArray[np.float64]:
    """Return seconds, as `convert_to_float64` does for a typed time."""
    fields = pc.extract_regex(texts, _TIME_OF_DAY_PATTERN).flatten()
    hours, minutes, seconds = (np.asarray(field.cast(pa.float64())) for field in fields)
    return np.asarray(3600 * hours + 60 * minutes + seconds)


def replace_patterns(texts: pa.Array, replacements: tuple[tuple[str, str], ...]) -> pa.Array:
    """Apply each (regular expression, replacement) in turn."""
    for pattern, replacement in replacements:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def cast_valid_numbers(texts: pa.Array) -> NDArray[np.float64]:
    """Return the plain numbers among `texts`, and NaN for the others."""
    is_number = pc.match_substring_regex(texts, rf"{NUMBER_PATTERN}|^[+-]?inf(inity)?$")
    return np.array(pc.if_else(is_number, texts, None).cast(pa.float64()))


def _is_token_list(column: pa.Array) -> bool:
    return is_list_column(column) and is_text_column(decode_dictionary(column.values[:0]))


def _join_tokens(lists: pa.Array) -> pa.Array:
    tokens = map_list_values(lists, lambda values: decode_dictionary(values).cast(pa.string()).fill_null(""))
    return pc.binary_join(tokens, " ")


def _parse_text_columns(texts: pa.Array, columns: tuple[int, ...], cells: ParsedCells) -> None:
    """Parse `texts`, which is the concatenation of `columns`, into `cells`."""
    indices = np.array(columns)
    shape = (len(columns), cells.numbers.shape[1])
    numbers = None if cells.decimal_comma else _try_cast_to_float(texts)
    if numbers is None:
        encoded = texts.fill_null("").dictionary_encode()
        values = pc.utf8_trim_whitespace(encoded.dictionary)
        codes = np.asarray(encoded.indices)
        numbers = np.full(len(values), np.nan)
        # The cheap prefilter spares long columns of strings the slow replacements.
        is_candidate = np.asarray(pc.match_substring_regex(values, NUMBER_PREFILTER_PATTERN))
        candidates = values.filter(is_candidate)
        numbers[is_candidate] = cells.parse_numbers(candidates)
        is_string = np.isnan(numbers) & ~np.asarray(pc.is_in(values, MISSING_VALUE_TOKENS))
        if len(rows := np.flatnonzero(is_string[codes])):
            cells.strings.update(_split_by_column(StringCells(rows, codes[rows], values), columns, shape[1]))
        is_formatted = ~np.isnan(numbers)
        is_formatted[is_candidate] &= np.asarray(pc.match_substring_regex(candidates, r"[^\w.,+-]|,.*\.|\..*,|-$"))
        cells.reinterpreted.update(indices[is_formatted[codes].reshape(shape).any(1)].tolist())
        is_padded = _mask_zero_padded(values, numbers)[codes]
        numbers = numbers[codes]
    elif (np.abs(np.modf(numbers.reshape(shape)[:, :16])[0]) > 0).any(1).all():  # No column consists of integers.
        is_padded = np.zeros(shape, bool)
    else:
        is_padded = _mask_zero_padded(texts, numbers)
    cells.numbers[indices] = numbers.reshape(shape)
    padded_columns = indices[is_padded.reshape(shape).any(1)].tolist()
    cells.zero_padded.update(index for index in padded_columns if not has_fractions(cells.numbers[index]))


def has_fractions(numbers: NDArray[np.float64]) -> bool:
    """Return whether some finite number is not an integer."""
    return bool((np.floor(numbers) < numbers).any())


def _mask_zero_padded(texts: pa.Array, numbers: NDArray[np.float64]) -> NDArray[np.bool]:
    _, offset_buffer, data_buffer = texts.buffers()
    starts = np.frombuffer(offset_buffer, np.int32)[texts.offset : texts.offset + len(texts)]
    first_bytes = np.frombuffer(data_buffer or b" ", np.uint8).take(starts, mode="clip")  # faster than `starts_with`
    is_padded = (first_bytes == ord("0")) & (numbers >= 1)
    if len(rows := np.flatnonzero(is_padded)):
        is_padded[rows] = np.asarray(pc.utf8_is_digit(texts.take(rows)))
    return np.asarray(is_padded)


def _try_cast_to_float(texts: pa.Array) -> NDArray[np.float64] | None:
    """Cast plain numbers, or return None. A failing cast is slow in Arrow, so a sample is tried first."""
    sample = texts.take(np.arange(0, len(texts), 1 + len(texts) // 61))
    is_missing = pc.is_in(sample, MISSING_VALUE_TOKENS)
    try:
        pc.if_else(is_missing, None, sample).cast(pa.float64())
        if pc.any(is_missing).as_py():
            texts = pc.if_else(pc.is_in(texts, MISSING_VALUE_TOKENS), None, texts)
        return np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _split_by_column(strings: StringCells, columns: tuple[int, ...], row_count: int) -> dict[int, StringCells]:
    """Split the string cells of the concatenation of `columns`."""
    offsets, starts = np.unique(strings.rows // row_count, return_index=True)
    by_column = {}
    for offset, start, stop in zip(offsets.tolist(), starts, [*starts[1:], len(strings.rows)], strict=True):
        encoded = pa.array(strings.codes[start:stop]).dictionary_encode()
        rows = strings.rows[start:stop] % row_count
        values = strings.values.take(encoded.dictionary)
        by_column[columns[offset]] = StringCells(rows, np.asarray(encoded.indices), values)
    return by_column


def _hash_level(text: str) -> int:
    key = " ".join(text.split()) if text.isascii() else compute_class_key(normalize_label(text))
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=LEVEL_KEY_BYTES).digest())
