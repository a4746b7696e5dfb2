"""The reader of in-memory tables."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from codebooks import InputError
from tasks.readers.frames import InMemoryData, open_frame
from tasks.sources.opening import open_source
from tests.table_inputs import read_raw_rows

FRAME = pd.DataFrame({"a": [1, 2], "b": ["p", "q"]})


def test_pair_of_numbers_is_not_features_and_labels():
    assert InMemoryData.from_object(([1.0, 2.0], [3.0, 4.0])).labels is None


@pytest.mark.parametrize(
    ("features", "expected"),
    [(FRAME, True), (["some text"], True), ([[1, "p"]], True), ([[1, 2]], False), (np.zeros((2, 2)), False)],
)
def test_is_table(features, expected):
    assert InMemoryData(features).is_table == expected


def test_pandas_index_is_a_marked_column():
    reader = open_frame(InMemoryData(FRAME.set_axis(pd.Index([7, 9], name="customer"))))
    assert (reader.index_names, read_raw_rows(reader)) == (["customer"], [[1, "p", 7], [2, "q", 9]])


def test_series_is_a_column():
    assert read_raw_rows(open_frame(InMemoryData(FRAME["a"]))) == [[1], [2]]


@pytest.mark.parametrize("row", [FRAME.iloc[1], FRAME.to_numpy()[1:], [[2, "q"]]])
def test_single_row_takes_the_expected_names(row):
    reader = open_frame(InMemoryData(row), ["a", "b"])
    assert (reader.header[:2], read_raw_rows(reader)[0][:2]) == (["a", "b"], [2, "q"])


def test_mixed_types_become_strings():
    assert read_raw_rows(open_frame(InMemoryData(pd.Series([1, "two", None])))) == [["1"], ["two"], [None]]


@pytest.mark.parametrize(("features", "message"), [([[1, "p", 3]], r"shape \(rows, 2\)"), (["text"], "is one column")])
def test_unexpected_width_is_rejected(features, message):
    with pytest.raises(InputError, match=message):
        open_frame(InMemoryData(features), ["a", "b"])


def test_unpaired_surrogate_is_replaced():
    assert read_raw_rows(open_frame(InMemoryData(["a", "b \ud83d"]))) == [["a"], ["b \ufffd"]]


def test_categories_in_the_types_of_polars():
    column = pa.DictionaryArray.from_arrays(pa.array([1, None], pa.uint32()), pa.array(["p", "q"], pa.string_view()))
    reader = open_frame(InMemoryData(pa.table({"a": pa.chunked_array([column, column])})))
    assert reader.columns[0].dictionary_decode().to_pylist() == ["q", None, "q", None]


def test_lists_of_string_views():
    column = pa.array([["p"], None, ["q", "r"]], pa.large_list(pa.string_view()))[1:]
    reader = open_frame(InMemoryData(pa.table({"a": column})))
    assert reader.columns[0] == pa.array([None, ["q", "r"]], pa.large_list(pa.large_string()))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["02", "01"])], ids=str)
def test_polars_codes_are_read_as_categories(dtype, is_lazy):
    frame = pl.DataFrame({"code": ["01", "02"] * 20, "x": range(0, 80, 2)}, schema_overrides={"code": dtype})
    source = open_source((frame.lazy() if is_lazy else frame, [0, 1] * 20))
    assert source.row_count == 40
    assert source.schema.types["code"].kind == "category"
