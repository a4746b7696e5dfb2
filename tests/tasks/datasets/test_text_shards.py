"""The shards of a table with text, written by partition."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tasks.datasets import text_shards
from tasks.datasets.features import FeatureSet
from tasks.runtime.executor import InProcessExecutor
from tests.table_inputs import open_table_dataset, read_ids, read_labels, write_file


@pytest.fixture
def frame(monkeypatch):
    monkeypatch.setattr(text_shards, "PARTITION_ROWS", 16)
    monkeypatch.setattr(text_shards, "MIN_PARTITION_COUNT", 3)
    rows = np.arange(120)
    texts = [f'ticket {row},\nabout "topic" {row % 7}' for row in rows]
    return pd.DataFrame({"text": texts, "price": rows % 11 + 0.5, "empty": None, "label": rows % 5})


def write_shards(dataset):
    Path("shards").mkdir()
    return text_shards.write_text_shards(dataset, Path("shards"), InProcessExecutor)


def stack_features(rows):
    return sparse.vstack([batch.features for batch in rows.iter_batches()], format="csr")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_partitions_store_the_rows_of_the_whole_table(frame, name):
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet", row_group_size=10)
    dataset = open_table_dataset(name)
    write_shards(dataset)
    stored = FeatureSet.open(Path("shards"))
    assert (stack_features(stored) != stack_features(dataset)).nnz == 0
    assert read_ids(stored) == read_ids(dataset)
    assert read_labels(stored) == read_labels(dataset)
    assert stored.class_sizes == dict.fromkeys("01234", 24)


@pytest.mark.parametrize("last_rows", [",,,\nlast words,1.5,,0\n", "all tickets,1.5,,Total\n"], ids=["blank", "total"])
def test_table_with_irregular_rows_is_left_to_the_driver(frame, last_rows):
    path = write_file("t.csv", frame.to_csv(index=False) + last_rows)
    assert write_shards(open_table_dataset(path)) is None
