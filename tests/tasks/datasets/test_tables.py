"""Table datasets: agreement between formats, batching, and spooling."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from codebooks import InputError
from tasks.datasets.schema import Schema
from tasks.readers.delimited import CsvReader
from tasks.readers.parquet import ParquetReader
from tasks.storage.row_keys import unpack_levels
from tests.table_inputs import open_csv_dataset, open_table_dataset, read_features, read_labels

TEXT = "label,a,b\nx,1.5,2\ny,3,-4\n"
WORDS = st.text('abé名 ,;"', max_size=4).map(lambda text: f"w{text}w")
CELL_STRATEGIES = [
    st.integers(-(10**9), 10**9),
    st.integers(-(10**9), 10**9).map(lambda value: value / 1000),  # Workbooks store fewer than 17 digits.
    st.booleans(),
    st.dates(date(1950, 1, 1), date(2100, 1, 1)),
    WORDS,
]


@st.composite
def generate_table(draw):
    """Draw an Arrow table with a label column, a complete numeric column, and nullable columns of any type."""
    row_count = draw(st.integers(2, 6))
    strategies = {"label": WORDS, "complete": CELL_STRATEGIES[1]}
    for index, cells in enumerate(draw(st.lists(st.sampled_from(CELL_STRATEGIES), min_size=1, max_size=4))):
        strategies[f"column {index}"] = cells | st.none()
    return pa.table(
        {name: draw(st.lists(cells, min_size=row_count, max_size=row_count)) for name, cells in strategies.items()}
    )


def convert_table(table, format_name):
    frame = table.to_pandas()
    path = f"t.{format_name}"
    match format_name:
        case "csv" | "tsv":
            frame.to_csv(path, sep="," if format_name == "csv" else "\t", index=False)
        case "xlsx":
            frame.to_excel(path, index=False)
        case "parquet":
            parquet.write_table(table, path)
        case "pandas":
            return frame
    return path


def summarize_dataset(data):
    dataset = open_table_dataset(data)
    return dataset.schema, read_labels(dataset), np.nan_to_num(read_features(dataset), nan=np.inf).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["csv", "tsv", "xlsx", "parquet", "pandas"])
@settings(max_examples=30)
@given(table=generate_table())
def test_formats_agree_with_arrow_table(format_name, table):
    assert summarize_dataset(convert_table(table, format_name)) == summarize_dataset(table)


@pytest.mark.parametrize("form", ["frame", "series-pair", "list-pair", "redundant-pair"])
def test_pandas_dtypes_agree_with_csv(form):
    frame = pd.DataFrame(
        {
            "nullable_boolean": pd.array([True, None, False], "boolean"),
            "nullable_integer": pd.array([1, None, 3], "Int64"),
            "mixed": [1, "two", 3.5],
            "categorical": pd.Categorical(["a", None, "b"]),
            "string": ["é", "NA", None],
            "decimal": [Decimal("1.5"), Decimal(2), None],
            "zoned": pd.to_datetime(["2020-01-01 10:00", None, "2021-05-06 00:00"]).tz_localize("CET"),
            7: [0.5, np.nan, 2],
            "label": ["x", 1, "x"],
        }
    )
    frame.to_csv("t.csv", index=False)
    features = frame.drop(columns="label")
    forms = {
        "frame": frame,
        "series-pair": (features, frame["label"]),
        "list-pair": (features, list(frame["label"])),
        "redundant-pair": (frame, frame["label"]),
    }
    assert summarize_dataset(forms[form]) == summarize_dataset("t.csv")


@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        ("Source: a survey,,\n", "'Source: a survey', is a note"),
        ("Total,4.5,-2\n", "'Total', is a total"),
        (TEXT, "data row 3 repeats the header"),
    ],
)
def test_non_data_row_is_rejected(last_lines, message):
    with pytest.raises(InputError, match=message):
        read_features(open_csv_dataset(TEXT + last_lines))


def test_numeric_header_is_rejected_as_missing():
    with pytest.raises(InputError, match="no header"):
        open_csv_dataset("1.5,2\n3,-4\n", role="predict", training_schema=Schema(2))


def test_blank_row_is_kept_for_prediction():
    dataset = open_csv_dataset("a,b\n1,2\n,\n3,4\n", role="predict", training_schema=Schema(2, ["a", "b"]))
    np.testing.assert_array_equal(read_features(dataset), [[1, 2], [np.nan, np.nan], [3, 4]])


def test_level_spellings_are_found_by_key():
    dataset = open_csv_dataset("c,label\nred  wine,x\nblue,y\nred wine,y\n")
    keys, _ = unpack_levels(read_features(dataset)[:1, 0])
    assert dataset.find_level_spellings([keys]) == {"c": ["red  wine", "red wine"]}


def test_background_hashing_keeps_the_fingerprint(monkeypatch):
    expected = open_csv_dataset(TEXT).fingerprint
    monkeypatch.setattr("tasks.datasets.tables.MIN_BACKGROUND_HASH_BYTES", 0)
    assert open_csv_dataset(TEXT).fingerprint == expected


class TestParquetStatistics:
    NUMBERS = np.arange(24) + 0.5

    @pytest.fixture(autouse=True)
    def use_small_batches(self, monkeypatch):
        monkeypatch.setattr("tasks.readers.base.MAX_BATCH_ROWS", 4)

    def write_table(self, values, path="t.parquet", **options):
        table = pa.table({"label": [*"xy"] * 12, "a": self.NUMBERS, "day": values})
        parquet.write_table(table, path, row_group_size=8, **options)

    def test_numbers_are_read_once(self, monkeypatch):
        self.write_table([[1, 2]] * 24)
        passes = []
        iter_batches = ParquetReader.iter_batches
        monkeypatch.setattr(ParquetReader, "iter_batches", lambda reader: passes.append(reader) or iter_batches(reader))
        monkeypatch.setattr("tasks.datasets.tables.SPOOL_MEMORY_BYTES", 0)
        monkeypatch.setattr("tasks.readers.parquet.MAX_SMALL_FILE_BYTES", 0)
        read_features(open_table_dataset("t.parquet"))
        assert len(passes) == 1

    @pytest.mark.parametrize("write_statistics", [True, False])
    @pytest.mark.parametrize(
        "values",
        [
            pytest.param(NUMBERS, id="numbers"),
            pytest.param([[1.0, 2.0]] * 24, id="lists"),
            pytest.param(np.arange(24), id="row-number"),
            pytest.param(np.full(24, np.nan), id="empty"),
            pytest.param([5] * 20 + [2**60, 2**60 + 1] * 2, id="late-long-integers"),
            pytest.param(["5"] * 23 + ["unknown"], id="late-word"),
        ],
    )
    def test_result_equals_that_of_a_full_pass(self, values, write_statistics, monkeypatch):
        self.write_table(values, write_statistics=write_statistics)
        expected = open_table_dataset("t.parquet").fingerprint, summarize_dataset("t.parquet")
        monkeypatch.setattr("tasks.readers.parquet.MAX_SMALL_FILE_BYTES", 0)
        assert (open_table_dataset("t.parquet").fingerprint, summarize_dataset("t.parquet")) == expected

    def test_later_part_can_determine_the_type(self, monkeypatch):
        self.write_table(self.NUMBERS, "1.parquet")
        self.write_table(["unknown"] * 24, "2.parquet")
        monkeypatch.setattr("tasks.readers.parquet.MAX_SMALL_FILE_BYTES", 0)
        assert open_table_dataset("*.parquet").schema.get_column_type("day").has_words


class TestSeveralBatches:
    TEXT = "label,a,b,c\n" + "".join(
        f"{'xy'[i % 2]},{i / 4},kind {i % 7},2020-01-{1 + i % 28:02}\n" for i in range(200)
    )

    @pytest.fixture
    def expected_features(self, monkeypatch):
        """Read the table as one batch, and then make the batches small."""
        features = read_features(open_csv_dataset(self.TEXT))
        monkeypatch.setattr("tasks.readers.delimited.MIN_BLOCK_BYTES", 1024)
        monkeypatch.setattr("tasks.readers.delimited.BLOCK_BYTES_PER_COLUMN", 0)
        return features

    @pytest.mark.usefixtures("expected_features")
    def test_error_has_row_number_in_whole_table(self):
        with pytest.raises(InputError, match="data row 201"):
            read_features(open_csv_dataset(self.TEXT + ",1,kind 1,2020-01-01\n"))

    @pytest.mark.parametrize(
        ("memory_bytes", "disk_bytes", "expected_passes"),
        [(10**6, 0, 1), (0, 10**6, 1), (4000, 10**6, 1), (4000, 4000, 2)],
    )
    def test_file_is_parsed_again_only_beyond_the_spool_limits(
        self, memory_bytes, disk_bytes, expected_passes, expected_features, monkeypatch
    ):
        passes = []
        iter_batches = CsvReader.iter_batches
        monkeypatch.setattr(CsvReader, "iter_batches", lambda reader: passes.append(reader) or iter_batches(reader))
        monkeypatch.setattr("tasks.datasets.tables.SPOOL_MEMORY_BYTES", memory_bytes)
        monkeypatch.setattr("tasks.datasets.tables.SPOOL_DISK_BYTES", disk_bytes)
        np.testing.assert_array_equal(read_features(open_csv_dataset(self.TEXT)), expected_features)
        assert len(passes) == expected_passes
