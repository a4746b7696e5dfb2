"""Tables of parts, their partitions, kept columns and unreadable rows."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from codebooks import InputError
from tasks.datasets.annotation import open_table
from tasks.datasets.options import ReadOptions
from tasks.datasets.partitions import partition_table
from tasks.datasets.schema import ColumnType, Schema
from tasks.datasets.table_files import is_table_directory
from tasks.datasets.tables import build_table_dataset
from tasks.readers import delimited
from tests.table_inputs import open_table_dataset, read_features, read_ids, read_labels, write_file

WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=7),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def create_options(*keep_columns, **options):
    return ReadOptions("predict", Schema(1, ["x"]), keep_columns=keep_columns, tolerates_bad_rows=True, **options)


def read_rows(inputs, options):
    """Return each row of the paths or partitions `inputs` as a dict."""
    rows = []
    for data in inputs:
        for batch in build_table_dataset(open_table(pickle.loads(pickle.dumps(data)), options)).iter_input_rows():
            values = iter(batch.features[:, 0].tolist())
            kept = batch.kept.to_pylist() if batch.kept else [{}] * len(batch.ids)
            for row_id, error, cells in zip(batch.ids.to_pylist(), batch.errors.to_pylist(), kept, strict=True):
                value = None if error else next(values)
                rows.append({"id": row_id, "value": None if value != value else value, "error": error, **cells})
    return rows


def read_column(path, name, *keep_columns):
    return [row[name] for row in read_rows([Path(path)], create_options(*keep_columns))]


def write_parts(suffix, directory="parts"):
    """Write 60 rows in three Hive partitions, with Spark's other files."""
    for day in range(3):
        Path(f"{directory}/day={day}").mkdir(parents=True)
        frame = pd.DataFrame({"x": np.arange(20 * day, 20 * day + 20) + 0.5, "code": "007", "label": "a"})
        WRITERS[suffix](frame[frame.columns[:: -1 if day else 1]], f"{directory}/day={day}/part-1.{suffix}")
        Path(f"{directory}/day={day}/part-0.{suffix}").touch()
        WRITERS[suffix](frame[:0], f"{directory}/day={day}/part-2.{suffix}")
        write_file(f"{directory}/day={day}/.part-1.{suffix}.crc", "crc")
    Path(f"{directory}/_SUCCESS").touch()


def write_parquet_parts(*columns):
    Path("parts").mkdir()
    for index, part in enumerate(columns):
        parquet.write_table(pa.table({"x": [0.5], "label": [1]} | part), f"parts/{index}.parquet")


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("path", ["parts", "parts/*/part-*", "parts/day=*", "**/*-1.*"])
def test_parts_are_training_data(suffix, path):
    write_parts(suffix)
    assert read_features(open_table_dataset(path, ignored=["code"])).tolist() == [[n + 0.5, n // 20] for n in range(60)]


@pytest.mark.parametrize("suffix", WRITERS)
def test_partitions_of_a_directory_equal_the_whole(suffix):
    write_parts(suffix)
    options = create_options("code", "day")
    partitions = partition_table(Path("parts"), options, 2)
    rows = read_rows(partitions, options)
    assert len(partitions) >= 3
    assert rows == read_rows([Path("parts").absolute()], options)
    assert len({row["id"] for row in rows}) == 60
    assert [(row["code"], row["day"]) for row in rows] == [("007", str(n // 20)) for n in range(60)]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_one_large_file_is_split(suffix):
    path = Path(f"t.{suffix}")
    WRITERS[suffix](pd.DataFrame({"x": np.arange(99) + 0.5, "note": 'a "b",\nc'}), path)
    options = create_options("note")
    partitions = partition_table(path, options, 3)
    assert len(partitions) > 3
    assert read_rows(partitions, options) == [
        {"id": n, "value": n + 0.5, "error": None, "note": 'a "b",\nc'} for n in range(99)
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    lines=st.lists(
        st.sampled_from(["1,a", "", " ", ",", ",,", "2", "3,a,b", "no,a", '4,"a\n\n5"', '6,""""', ",a", '7,5" a']),
        min_size=3,
        max_size=12,
    ),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_byte_ranges_equal_the_whole_file(lines, newline):
    path = write_file("t.csv", newline.join(["x,note", "0,first", *[line for line in lines for _ in range(2)] * 5]))
    options = create_options("note")
    assert read_rows(partition_table(path, options, 1), options) == read_rows([path.absolute()], options)


def test_ambiguous_quoting_is_rejected_although_the_file_is_large():
    path = write_file("t.csv", "x,note\n" + '1,"a\n2,b"\n' * 50)
    with pytest.raises(InputError, match=r"data\.quoting"):
        read_rows(partition_table(path, create_options(), 1), create_options())


def test_error_in_a_byte_range_names_the_line_of_the_file():
    path = write_file("t.csv", "x,y\n" + "1,2\n" * 99 + "3\n")
    options = ReadOptions("predict", Schema(1, ["x"]))
    with pytest.raises(InputError, match="line 101 has 1 cells"):
        read_rows(partition_table(path, options, 1), options)


def test_first_partition_determines_the_id_column():
    Path("parts").mkdir()
    write_file("parts/0.csv", "x,user_id\n1,a\n2,a\n")
    write_file("parts/1.csv", "x,user_id\n3,b\n")
    rows = read_rows(partition_table(Path("parts"), create_options(), 1), create_options())
    assert [row["id"] for row in rows] == ["0.csv:0", "0.csv:1", "1.csv:0"]


def test_fingerprint_changes_with_its_own_file_only():
    write_parts("csv.gz")
    before = [partition.fingerprint for partition in partition_table(Path("parts"), create_options(), 1)]
    write_file("parts/day=2/part-2.csv.gz", gzip.compress(b"x,code,label\n1,2,3\n"))
    after = [partition.fingerprint for partition in partition_table(Path("parts"), create_options(), 1)]
    assert [old != new for old, new in zip(before, after, strict=True)] == [False] * (len(before) - 1) + [True]


def test_partition_of_a_changed_file_is_rejected():
    path = write_file("t.csv", "x,y\n" + "1,2\n" * 99)
    partitions = partition_table(path, create_options(), 1)
    write_file("t.csv", "x,y\n" + "3,4\n" * 100)
    with pytest.raises(InputError, match="changed"):
        read_rows(partitions, create_options())


def test_table_with_splits_stays_whole_for_evaluation():
    path = write_file("t.csv", "x,label,split\n" + "1,a,train\n2,a,test\n" * 50)
    assert len(partition_table(path, ReadOptions("test", Schema(1, ["x"])), 1)) == 1


def test_partition_directory_above_the_input_is_a_column_on_request():
    write_parts("parquet")
    assert set(read_column("parts/day=1", "day", "day")) == {"1"}
    assert "day" not in open_table_dataset("parts/day=1").schema.names


def test_partition_directory_can_be_the_label():
    for label in "ab":
        Path(f"parts/label={label}").mkdir(parents=True)
        write_file(f"parts/label={label}/part-0.csv", "x,y\n1.5,2\n")
    assert read_labels(open_table_dataset("parts")) == ["a", "b"]


def test_csv_file_names_define_splits():
    Path("parts").mkdir()
    for name in ("test", "train"):
        write_file(f"parts/{name}.csv", "x,label\n1.5,a\n")
    assert read_ids(open_table_dataset("parts")) == ["train.csv:0"]


def test_json_key_may_be_absent_from_a_part():
    Path("parts").mkdir()
    write_file("parts/part-0.json", '{"x": 1}\n')
    write_file("parts/part-1.json", '{"x": 2, "count": 3}\n')
    assert read_column("parts", "count", "count") == [None, 3]


def test_images_beside_a_csv_file_are_not_a_table():
    Path("photos/zebra").mkdir(parents=True)
    for name in ("labels.csv", "zebra/1.jpg"):
        Path("photos", name).touch()
    assert not is_table_directory(Path("photos"))


def test_glob_without_matches_is_rejected():
    with pytest.raises(InputError, match="no file matches"):
        open_table_dataset("*.csv")


def test_file_name_may_contain_wildcard_characters():
    assert read_labels(open_table_dataset(write_file("t[1].csv", "x,label\n1.5,a\n"))) == ["a"]


def test_kept_columns_keep_their_types():
    table = pa.table({"x": pa.array([1], pa.int8()), "time": pa.array([1], pa.timestamp("ns")), "pair": [{"a": b"1"}]})
    parquet.write_table(table, "t.parquet")
    [rows] = build_table_dataset(open_table(Path("t.parquet"), create_options(*table.column_names))).iter_input_rows()
    assert rows.kept.equals(table)


def test_kept_column_gets_a_type_that_fits_all_parts():
    write_parquet_parts({"size": pa.nulls(1)}, {"size": [1]}, {"size": [1.5]})
    options = create_options("size")
    tables = [open_table(partition, options) for partition in partition_table(Path("parts"), options, 1)]
    kept = pa.concat_tables(rows.kept for table in tables for rows in build_table_dataset(table).iter_input_rows())
    assert kept["size"].to_pylist() == [None, 1, 1.5]


def test_kept_text_is_never_converted_to_a_number():
    write_parquet_parts({"code": [1]}, {"code": ["007"]})
    with pytest.raises(InputError, match=r"1\.parquet.*'code' has the type string"):
        read_column("parts", "code", "code")


def test_missing_kept_column_is_rejected():
    with pytest.raises(InputError, match="no column named 'y'"):
        read_column(write_file("t.csv", "x\n1\n"), "y", "y")


@pytest.mark.parametrize("part", [{"x": [[1.0, 2.0]]}, {"x": [b"1"]}, {"label": ["cat"]}])
def test_incompatible_type_names_the_part(part):
    write_parquet_parts({}, part)
    with pytest.raises(InputError, match=r"1\.parquet.*has the type"):
        open_table_dataset("parts")


def test_numbers_may_have_other_types_in_other_parts():
    write_parquet_parts({}, {"x": [2]}, {"x": ["3"]}, {"x": pa.nulls(1)})
    assert read_column("parts", "value") == [0.5, 2, 3, None]


def test_bad_cell_names_its_part_and_row():
    write_parquet_parts({"x": ["1"]}, {"x": ["many"]})
    assert read_column("parts", "error")[1].startswith("parts/1.parquet: data row 1, column 'x' is 'many'")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "x,y\n0\n1,a\n\n \nmany,a\n3,a,b\n4,a\n5\n"),
        ("t.jsonl", '{\n{"x": 1}\n\n{"x": "many"}\n[3]\n{"x": 4}\nnull\n'),
    ],
)
def test_unreadable_rows_keep_their_positions(name, text):
    rows = read_rows([write_file(name, text)], create_options())
    assert [(row["id"], row["value"]) for row in rows] == list(enumerate([None, 1, None, None, 4, None]))
    assert [row["error"] is None for row in rows] == [False, True, False, False, True, False]


def test_ragged_rows_keep_their_positions_across_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES", 0)
    expected = [None if n % 7 == 0 or 1000 < n < 3000 else n for n in range(5000)]
    path = write_file("t.csv", "x,y\n" + "".join("ragged\n\n" if n is None else f"{n},a\n" for n in expected))
    assert read_column(path, "value") == expected


def test_error_cell_names_no_setting_key():
    [row] = read_rows([write_file("t.csv", "x;y\n1,5;a\n")], create_options())
    assert "Set the decimal-comma option" in row["error"]


def test_list_of_another_length_is_an_unreadable_row():
    parquet.write_table(pa.table({"x": [[1, 2], [3], None]}), "t.parquet")
    options = ReadOptions("predict", Schema(2, ["x"]), tolerates_bad_rows=True)
    assert read_ids(build_table_dataset(open_table(Path("t.parquet"), options))) == [0, 2]


def test_text_columns_omit_unreadable_rows():
    options = ReadOptions("predict", Schema(1, ["x"], types={"x": ColumnType("category")}), tolerates_bad_rows=True)
    dataset = build_table_dataset(open_table(write_file("t.csv", "x,y\na,1\nb\nc,3\n"), options))
    [rows] = dataset.iter_input_rows(["x"], needs_features=False)
    assert (rows.get_readable_ids().to_pylist(), rows.payloads[0].to_pylist()) == ([0, 2], ["a", "c"])
