"""Invariants of all table formats: every row is read, with the same cells, from the bytes that are hashed."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.table_files import open_table_file
from tests.table_inputs import read_raw_rows, write_file

WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.txt": lambda frame, path: frame.to_csv(path, index=False, sep=";"),
    "t.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.arrow": lambda frame, path: frame.to_feather(path),
}
CELLS = st.none() | st.text('ab é",;|\t\n', min_size=1, max_size=6).filter(str.strip)


def open_for_prediction(name, columns, **options):
    return open_table_file(Path(name), ReadOptions("predict", Schema(len(columns), columns), **options))


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data(), width=st.integers(1, 3))
def test_every_format_yields_the_written_rows(name, data, width):
    rows = data.draw(st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1, max_size=6))
    if name == "t.xlsx":
        rows.append(["a"] * width)  # A sheet ends at its last value.
    columns = ["x", "y", "z"][:width]
    WRITERS[name](pd.DataFrame(rows, columns=columns), name)
    try:
        actual = read_raw_rows(open_for_prediction(name, columns))
    except InputError:
        actual = read_raw_rows(open_for_prediction(name, columns, quoting="standard"))
    assert actual == rows


@pytest.mark.parametrize(("name", "delimiter"), [("t.tsv", "\t"), ("t.csv", ",")])
@settings(max_examples=100, derandomize=True, deadline=None)
@given(rows=st.lists(st.lists(st.text('a "', max_size=3), min_size=2, max_size=2), min_size=1, max_size=6))
def test_unescaped_quotation_marks_lose_no_row(name, delimiter, rows):
    write_file(name, "".join(delimiter.join(row) + "\n" for row in [["x", "y"], *rows]))
    try:
        actual = read_raw_rows(open_for_prediction(name, ["x", "y"]))
    except InputError:
        actual = read_raw_rows(open_for_prediction(name, ["x", "y"], quoting="none"))
    assert len(actual) == len(rows)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_replaced_file_has_no_digest(name):
    WRITERS[name](pd.DataFrame({"x": ["old"]}), name)
    reader = open_for_prediction(name, ["x"])
    read_raw_rows(reader)
    WRITERS[name](pd.DataFrame({"x": ["new"]}), f"new-{name}")
    Path(f"new-{name}").replace(name)
    with pytest.raises(InputError, match="changed while it was read"):
        reader.compute_digest()


@pytest.mark.parametrize("training_encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("is_like_training", [True, False])
def test_training_format_applies_only_where_it_fits(training_encoding, is_like_training):
    write_file("t.csv", "x:y\né:1\n".encode(training_encoding) if is_like_training else "x,y\né,1\n")
    reader = open_for_prediction("t.csv", ["x", "y"], fallbacks={"encoding": training_encoding, "delimiter": ":"})
    assert read_raw_rows(reader) == [["é", "1"]]


def test_json_lines_with_varying_keys_and_types():
    write_file("t.jsonl", '{"x": 1}\n\n{"x": "two", "y": "2020-01-01"}\n')
    assert read_raw_rows(open_for_prediction("t.jsonl", ["x"])) == [["1", None], ["two", "2020-01-01"]]


def test_invalid_json_line_is_named():
    with pytest.raises(InputError, match="line 2 is not a JSON object"):
        open_for_prediction(write_file("t.jsonl", '{"x": 1}\n{"x"\n'), ["x"])


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_pandas_index_is_marked(name):
    WRITERS[name](pd.DataFrame({"x": [1, 2]}, pd.Index([7, 3], name="customer")), name)
    assert open_for_prediction(name, ["x"]).index_names == ["customer"]


def test_integer_categories_keep_their_type_in_parquet():
    pd.DataFrame({"x": pd.Categorical([7, 3])}).to_parquet("t.parquet")
    assert pa.types.is_dictionary(next(open_for_prediction("t.parquet", ["x"]).iter_batches()).columns[0].type)


@pytest.mark.parametrize(("log", "message"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")])
def test_transactional_table_is_rejected(log, message):
    Path("parts", log).parent.mkdir(parents=True)
    Path("parts", log).touch()
    pd.DataFrame({"x": [1]}).to_parquet("parts/0.parquet")
    with pytest.raises(InputError, match=message):
        open_for_prediction("parts", ["x"])


def test_option_of_another_format_is_reported(caplog):
    open_for_prediction(write_file("t.csv", "x\n1\n"), ["x"], sheet="first")
    assert "`data.sheet` does not apply to t.csv" in caplog.text
