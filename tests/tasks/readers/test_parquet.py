"""The Parquet table reader."""

from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.datasets.table_files import open_table_file
from tests.table_inputs import read_raw_rows, write_file

TABLE = pa.table({"kind": ["a/b", None], "x": [1.5, 3], "y": [2, -4]})


def open_parquet(path):
    return open_table_file(path, ReadOptions())


def test_hive_partitions_become_a_column():
    parquet.write_to_dataset(TABLE[:1], "parts", ["kind"])
    Path("parts/_SUCCESS").touch()
    reader = open_parquet(Path("parts"))
    assert (reader.header, read_raw_rows(reader)) == (["x", "y", "kind"], [[1.5, 2, "a/b"]])


def test_null_partition_value():
    parquet.write_to_dataset(TABLE[1:], "parts", ["kind"])
    assert read_raw_rows(open_parquet(Path("parts"))) == [[3, -4, None]]


def test_small_files_share_a_batch_in_natural_order():
    Path("parts").mkdir()
    for number in (2, 10):
        parquet.write_table(pa.table({"x": [number]}), f"parts/part-{number}.parquet")
    assert [batch.columns[0].to_pylist() for batch in open_parquet(Path("parts")).iter_batches()] == [[2, 10]]


def test_files_with_different_columns_are_rejected():
    Path("parts").mkdir()
    parquet.write_table(TABLE, "parts/1.parquet")
    parquet.write_table(TABLE.drop_columns("y"), "parts/2.parquet")
    with pytest.raises(InputError, match=r"2\.parquet.*differ in the columns y"):
        read_raw_rows(open_parquet(Path("parts")))


def test_invalid_file_is_rejected():
    with pytest.raises(InputError, match=r"t\.parquet: not a readable Parquet file"):
        open_parquet(write_file("t.parquet", "a,b\n1,2\n"))
