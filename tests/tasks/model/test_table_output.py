"""The writing of result tables."""

from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from codebooks import InputError
from tasks.model.table_output import write_tables
from tests.samples import read_csv_rows

LABELS = ["NA", "007", "café", "-1", "-", "=1+1"]


def test_csv_escapes_only_formulas():
    write_tables(iter([pa.table({"label": LABELS})]), Path("out.csv"))
    assert [row["label"] for row in read_csv_rows("out.csv")] == [*LABELS[:-1], "'=1+1"]


def test_parquet_keeps_all_labels():
    write_tables(iter([pa.table({"label": LABELS})]), Path("out.parquet"))
    assert parquet.read_table("out.parquet")["label"].to_pylist() == LABELS


def test_failed_write_keeps_the_existing_file():
    def generate_tables():
        yield pa.table({"id": [1]})
        raise InputError("invalid row")

    Path("out.csv").write_text("existing")
    with pytest.raises(InputError, match="invalid row"):
        write_tables(generate_tables(), Path("out.csv"))
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.csv": "existing"}
