"""Column type inference, and the conversion of cells to stored values."""

import json
import re
import uuid
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codebooks import InputError
from tasks.datasets.schema import ColumnType, Schema
from tasks.storage.row_keys import unpack_levels
from tests.table_inputs import open_table_dataset, read_features


def open_column(cells, **options):
    return open_table_dataset(pd.DataFrame({"c": cells, "label": "x"}), **options)


def infer_type(cells):
    return str(open_column(cells).schema.get_column_type("c"))


def read_as_trained(cells, schema, **options):
    return read_features(open_column(cells, role="predict", training_schema=schema, **options))


def read_level_keys(dataset):
    return unpack_levels(read_features(dataset)[:, 0]).keys.tolist()


def compute_timestamp(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cells", "expected_type", "expected_value"),
    [
        (["1700000001", "NA", "", "?"], "number", 1_700_000_001),
        (["$5.50", "-$2", "12%"], "number", 5.5),
        (["1,200", "3.5"], "number", 1200),
        (["1,200", "1,200,000"], "number", 1200),
        (["1 200.5", "3 000"], "number", 1200.5),
        ([f"USD {1200 + index:,.2f}" for index in range(20)], "number", 1200),
        ([f"Rs. {7.5 + index:.2f}" for index in range(20)], "number", 7.5),
        ([f"{7 + index} kg" for index in range(20)], "number", 7),
        (["05.50", "10.25"], "number", 5.5),
        (["2", "unknown", "3"], "number or word", 2),
        (["2020-02-03", "2020-02-03T04:05:06.5+01:00"], "date", compute_timestamp(2020, 2, 3)),
        (["02/03/2020", "11/19/1989"], "date %m/%d/%Y", compute_timestamp(2020, 2, 3)),
        (["02.03.2020 10:30", "19.11.1989 00:00"], "date %d.%m.%Y %H:%M", compute_timestamp(2020, 3, 2, 10, 30)),
        (["May 3, 2020", "Jun 4, 2020", "never"], "date %b %d, %Y or word", compute_timestamp(2020, 5, 3)),
    ],
)
def test_numbers_and_dates(cells, expected_type, expected_value):
    assert (infer_type(cells), read_features(open_column(cells))[0, 0]) == (expected_type, expected_value)


@pytest.mark.parametrize("cells", [["red", "blue"], ["1.2.3", "10.0.0.1"], ["12:30", "9:15"], [*"abcdefghijk", "1942"]])
def test_categories(cells):
    assert infer_type(cells) == "category"


def test_distinct_phrases_are_text():
    assert infer_type([f"phrase number {index}" for index in range(20)]) == "text"


def test_last_batch_can_determine_the_type(monkeypatch):
    monkeypatch.setattr("tasks.readers.base.MAX_BATCH_ROWS", 4)
    assert infer_type(["01/02/2020"] * 8 + ["25/02/2020"]) == "date %d/%m/%Y"


@pytest.mark.parametrize(
    ("cells", "override", "expected_value"),
    [
        (["01/02/2020", "03/04/2020"], "c=%d/%m/%Y", compute_timestamp(2020, 2, 1)),
        (["25/02/2020", "26/02/2020", "02/25/2020"], "c=%d/%m/%Y", compute_timestamp(2020, 2, 25)),
        (["01/02/2020", "03/04/2020 10:30"], "c=%d/%m/%Y", compute_timestamp(2020, 2, 1)),
        (["1,200", "300"], "c=number", 1200),
        (["1 200", "3 000"], "c=number", 1200),
    ],
)
class TestAmbiguousColumn:
    def test_error_suggests_override(self, cells, override, expected_value):
        with pytest.raises(InputError, match=re.escape(f"`data.types={override}`")):
            open_column(cells)

    def test_override_resolves_ambiguity(self, cells, override, expected_value):
        assert read_features(open_column(cells, types=[override]))[0, 0] == expected_value


def test_decimal_comma_is_not_guessed():
    with pytest.raises(InputError, match=r"'1,5'.*data\.decimal_comma"):
        open_column(["1,5", "3"])


def test_decimal_comma_rejects_decimal_point():
    with pytest.raises(InputError, match=r"'1\.500'"):
        open_column(["1.500", "3"], decimal_comma=True)


@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "10115", "10115"],
        ["01234", "10115", "K1A 0B1"],
        pd.Categorical([10115, 80331]),
        pd.Categorical(["10115", "80331"]),
        [1234567890123456780, 1234567890123456781] * 2,
    ],
)
def test_codes_are_categories(cells):
    assert infer_type(cells) == "category"


NUMBER_SPELLINGS = st.from_regex(r"(123456789012345678)?[01]{1,2}(\.[01]{1,2})?|True|1e0|\$1|a", fullmatch=True)


@given(st.lists(NUMBER_SPELLINGS, min_size=1, max_size=12))
def test_levels_that_differ_in_training_stay_distinct_in_prediction(cells):
    dataset = open_column(cells, types=["c=category"])
    schema = Schema.from_json(json.loads(json.dumps(dataset.schema.to_json())), Path())
    keys = [read_as_trained([cell], schema)[0, 0] for cell in cells]
    assert keys == read_level_keys(dataset)
    assert len(set(keys)) == len(set(cells))


def test_levels_stay_distinct_in_a_batch_without_strings(monkeypatch):
    monkeypatch.setattr("tasks.readers.base.MAX_BATCH_ROWS", 2)
    assert len(set(read_level_keys(open_column(["1.1", "1.10", *"ab" * 10])))) == 4


@pytest.mark.parametrize(
    ("texts", "typed"),
    [
        (["01234", "10115"], [1234.0, 10115.0]),
        (["1234567890123456780", "1234567890123456781"], [1234567890123456780, 1234567890123456781]),
        (["True", "False"], [True, False]),
        (["2020-01-02", "2021-03-04"], [date(2020, 1, 2), date(2021, 3, 4)]),
        (["2020-01-02", "2021-03-04 10:00:00"], [datetime(2020, 1, 2), datetime(2021, 3, 4, 10)]),
    ],
)
def test_typed_cells_match_the_levels_of_their_text(texts, typed):
    dataset = open_column(texts, types=["c=category"])
    assert read_as_trained(typed, dataset.schema)[:, 0].tolist() == read_level_keys(dataset)


def test_percentage_equals_its_fraction():
    assert read_as_trained(["15%"], open_column([0.15]).schema).tolist() == [[0.15]]


def test_stored_schema_without_a_parser_version_keeps_its_percent_scale():
    fields = open_column(["15%"]).schema.to_json()
    del fields["parser_version"]
    assert read_as_trained(["15%"], Schema.from_json(fields, Path())).tolist() == [[15]]


def test_parser_versions_do_not_share_cached_shards():
    schema = open_column(["15%"]).schema
    schemas = (schema, replace(schema, parser_version=1))
    assert len({open_column(["15%"], role="test", training_schema=schema).fingerprint for schema in schemas}) == 2


DATE_NOTATIONS = [
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y/%m/%d %H:%M:%S GMT%z",
    "%m/%d/%Y %I:%M:%S %p %z",
    "%d.%m.%Y, %H:%M:%S",
    "%H:%M:%S %m/%d/%Y",
    "%Y年%m月%d日 %H時%M分%S秒",
    "%a, %d %b %Y %H:%M:%S %z",
    "%a %b %d %H:%M:%S %z %Y",
    "%A, %B %d, %Y at %I:%M:%S %p",
    "%d/%b/%Y:%H:%M:%S %z",
    "%Y%m%dT%H%M%S%z",
    "%d. %m. %Y %H:%M:%S",
    "%d%b%Y:%H:%M:%S",
    "%b-%d-%Y %H:%M:%S",
    "%a %b %d %Y %H:%M:%S GMT%z (Newfoundland Standard Time)",
]


@pytest.mark.parametrize("notation", DATE_NOTATIONS)
def test_dates_round_trip(notation, rng):
    zone = timezone(timedelta(hours=-3.5)) if "%z" in notation else UTC
    seconds = rng.integers(10**8, 2 * 10**9, 30).tolist()
    cells = [datetime.fromtimestamp(value, zone).strftime(notation) for value in seconds]
    assert read_features(open_column(cells))[:, 0].tolist() == seconds


def test_dates_without_a_known_field_order_need_a_format():
    with pytest.raises(InputError, match="set its date format"):
        open_column([f"{day:02}-07-13" for day in range(1, 21)])


def test_time_of_day_is_optional():
    stored = read_features(open_column(["01/25/2020 10:30", "02/03/2020"]))
    assert stored[:, 0].tolist() == [compute_timestamp(2020, 1, 25, 10, 30), compute_timestamp(2020, 2, 3)]


@pytest.mark.parametrize(
    ("training_cells", "cell", "message"),
    [
        (["25/01/2020", "26/01/2020", "unknown"], "25.01.2020", "a date as %d.%m.%Y.*dates as %d/%m/%Y"),
        (["25/01/2020", "26/01/2020", "unknown"], "01/25/2020", "a date as %m/%d/%Y.*dates as %d/%m/%Y"),
        (["25/01/2020", "26/01/2020", "unknown"], "43855", "contains dates"),
        (["1.5", "2", "unknown"], "1.200,50", "data.decimal_comma"),
    ],
)
def test_other_notation_is_not_taken_for_a_word(training_cells, cell, message):
    with pytest.raises(InputError, match=f"column 'c'.*{message}"):
        read_as_trained([cell], open_column(training_cells).schema)


def test_placeholder_that_training_had_is_accepted():
    schema = open_column(["2020-01-01"] * 200 + ["0000-00-00"]).schema
    assert np.isnan(read_as_trained(["0000-00-00"], schema)[0, 0])


@pytest.mark.parametrize(
    ("cells", "override"),
    [(["red", "blue"], "number"), (["1.200,50", "3,5", "7"], "number"), (["2020 Q1", "2020 Q2"], "%d/%m/%Y")],
)
def test_declared_type_that_does_not_parse_is_rejected(cells, override):
    with pytest.raises(InputError, match="column 'c' contains"):
        open_column(cells, types=[f"c={override}"])


def test_type_of_a_column_that_is_not_a_feature_is_reported(caplog):
    open_column([1, 2], types=["label=category"])
    assert "`data.types` has no effect on label" in caplog.text.replace("'", "")


@pytest.mark.parametrize(
    "template", ["https://example.org/{}", "user{}@example.org", "src/module_{}.py", "{} West 57 Street"]
)
def test_nearly_unique_strings_are_text(template):
    frame = pd.DataFrame({"c": list(map(template.format, range(20))), "other": 1.5, "label": "x"})
    assert open_table_dataset(frame).schema.get_column_type("c").kind == "text"


@pytest.mark.parametrize("create_id", ["T{:05}".format, lambda index: str(uuid.uuid5(uuid.NAMESPACE_OID, str(index)))])
def test_unique_serial_numbers_are_reported_as_ids(create_id, caplog):
    frame = pd.DataFrame({"c": list(map(create_id, range(20))), "other": 1.5, "label": "x"})
    assert open_table_dataset(frame).schema.names == ["other"]
    assert "is an id" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "list_type", "types"),
    [
        ([["1a", "2"], None, ["3b"]], pa.list_(pa.string()), []),
        ([["1a", "2"], [], ["3b"]], pa.large_list(pa.large_string()), []),
        ([[1, 2], [], [3]], pa.list_(pa.int64()), ["c=text"]),
    ],
)
def test_token_lists_are_joined_as_text(tokens, list_type, types):
    dataset = open_table_dataset(pa.table({"c": pa.array(tokens, list_type), "label": [*"xxx"]}), types=types)
    [rows] = dataset.iter_input_rows(["c"], needs_features=False)
    assert dataset.schema.types["c"]._replace(ngrams=None) == ColumnType("text", is_list=True)
    assert rows.payloads[0].to_pylist() == [" ".join(map(str, row)) if row else None for row in tokens]


def test_unknown_override_is_rejected():
    with pytest.raises(InputError, match=r"data\.types.*'colour'"):
        open_column(["1"], types=["c=colour"])


@pytest.mark.parametrize(("valid", "invalid"), [("1", "red"), ("2020-01-01", "soon"), ("2020-01-01", "7")])
def test_cell_that_mismatches_the_training_type_is_located(valid, invalid):
    dataset = open_column([valid, invalid], role="predict", training_schema=open_column([valid]).schema)
    with pytest.raises(InputError, match=f"data row 2, column 'c' is '?{invalid}"):
        read_features(dataset)


def test_list_column_becomes_several_features():
    assert read_features(open_column([[1.5, 2], [3, -4]])).tolist() == [[1.5, 2], [3, -4]]


def test_lists_of_different_lengths_are_rejected():
    with pytest.raises(InputError, match="data row 2, column 'c' does not contain 2 values"):
        read_features(open_column([[1.0, 2.0], [3.0]]))


@pytest.mark.parametrize("cells", [[b"a", b"b"], [{"k": 1}, {"k": 2}], [[["a"]], [["b"]]]])
def test_unsupported_type_is_rejected(cells):
    with pytest.raises(InputError, match=r"column 'c' has the unsupported type.*data\.ignored"):
        open_column(cells)


def test_spreadsheet_serials_in_a_date_like_column_are_reported(caplog):
    open_table_dataset(pd.DataFrame({"order_date": [45463, 45470], "amount": [45463, 45470], "label": "x"}))
    assert re.findall(r"data\.types=(\w+)=date", caplog.text) == ["order_date"]


def test_spreadsheet_serials_can_be_declared_as_dates():
    features = read_features(open_column([45463, 45463.5], types=["c=date"]))
    assert features[:, 0].tolist() == [compute_timestamp(2024, 6, 20), compute_timestamp(2024, 6, 20, 12)]


@pytest.mark.parametrize("batch_rows", [1, 3])
def test_spreadsheet_serials_among_dates_are_dates(batch_rows, monkeypatch):
    monkeypatch.setattr("tasks.readers.base.MAX_BATCH_ROWS", batch_rows)
    features = read_features(open_column(["45463", "45464", "2024-06-22"]))
    assert features.tolist() == [[compute_timestamp(2024, 6, day)] for day in (20, 21, 22)]
