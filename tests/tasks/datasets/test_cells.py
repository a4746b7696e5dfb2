"""Properties of cell parsing."""

import math
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.datasets.cells import MISSING_VALUE_TOKENS, parse_cells
from tasks.datasets.date_parsing import find_date_formats

FLOATS = st.floats(allow_nan=False)
WORDS = st.text("abcxyzé名", min_size=1, max_size=5)
MISSING_VALUES = st.sampled_from([None, *MISSING_VALUE_TOKENS.to_pylist()])
CELLS = st.one_of(FLOATS.map(repr), st.integers().map(str), WORDS, MISSING_VALUES)
DATETIMES = st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)).map(lambda value: value.replace(microsecond=0))


def parse_column(texts, decimal_comma=False):
    return parse_cells([pa.array(texts, pa.string())], len(texts), decimal_comma)


@given(st.lists(FLOATS, min_size=1))
def test_floats_round_trip_exactly(values):
    assert parse_column(list(map(repr, values))).numbers[0].tolist() == values


@given(st.lists(FLOATS, min_size=1))
def test_floats_round_trip_with_decimal_comma(values):
    assert parse_column([repr(value).replace(".", ",") for value in values], True).numbers[0].tolist() == values


@given(st.floats(0, 1e9).map(lambda value: round(value, 2)), st.sampled_from([" {} ", "${}", "{} €", "R$ {}", "+{}"]))
def test_units_and_padding_are_dropped(value, template):
    assert parse_column([template.format(abs(value))]).numbers[0, 0] == value


@given(
    st.integers(1, 10**11).map(lambda cents: cents / 100),
    st.sampled_from(["-{}", "({})", "{}-", "-${}", "$({})", "(₹{})", "-{} ₽", "CHF$-{}"]),
    st.sampled_from(["", ",", "'", " ", "\u202f"]),
    st.booleans(),
)
def test_negative_amounts_round_trip(value, template, separator, decimal_comma):
    text = template.format(f"{value:,.2f}".replace(",", separator))
    text = text.translate(str.maketrans(",.", ".,")) if decimal_comma else text
    assert parse_column([text], decimal_comma).numbers[0, 0] == -value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(("TRUE", 1), ("false", 0), ("-$2", -2), ("\u22123", -3), ("\uff11\uff12", 12), ("Inf", math.inf)),
        *(("15.3%", 0.153), ("$1,200", 1200), ("₹1,20,000", 120_000), ("01:02:03.5", 3723.5)),
    ],
)
def test_number_spellings(text, expected):
    assert parse_column([text]).numbers[0, 0] == expected


@pytest.mark.parametrize("text", ["10²", "1,5", "1.2.3", "12:30", "0x1F", "1,200", "1,200 €", "5-", "12 34"])
def test_other_text_is_not_a_number(text):
    assert parse_column([text]).format_as_text(0).to_pylist() == [text]


@given(MISSING_VALUES, st.lists(CELLS))
def test_missing_value_has_key_zero(token, other_cells):
    assert parse_column([token, *other_cells]).compute_level_keys(0)[0] == 0


@given(st.lists(CELLS, min_size=1, max_size=8))
def test_cell_does_not_depend_on_other_rows(texts):
    individual_keys = [parse_column([text]).compute_level_keys(0)[0] for text in texts]
    assert parse_column(texts).compute_level_keys(0).tolist() == individual_keys


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=8))
def test_column_does_not_depend_on_other_columns(rows):
    columns = [pa.array(texts, pa.string()) for texts in zip(*rows, strict=True)]
    cells = parse_cells(columns, len(rows), False)
    expected = [parse_cells([column], len(rows), False).format_as_text(0) for column in columns]
    assert [cells.format_as_text(index) for index in range(3)] == expected


@given(st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_typed_integers_equal_their_text(values):
    column = pa.array(values, pa.int64())
    numbers = parse_cells([column, column.cast(pa.string())], len(values), False).numbers
    np.testing.assert_array_equal(numbers[0], numbers[1])


@given(DATETIMES, st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p"]))
def test_dates_round_trip_in_a_detected_format(value, date_format):
    text = value.strftime(date_format)
    strings = parse_column([text]).strings[0]
    timestamps = [strings.parse_dates(candidate)[0] for candidate in find_date_formats(text)]
    assert value.replace(tzinfo=UTC).timestamp() in timestamps


@pytest.mark.parametrize("spellings", [["1", "1.0", "01", "true"], ["0", "-0.0"], ["é b", "e\u0301\u00a0b", " é  b"]])
def test_spellings_share_a_level_key(spellings):
    assert len(set(parse_column(spellings).compute_level_keys(0))) == 1
