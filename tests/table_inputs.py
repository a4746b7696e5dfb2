"""Helpers that open small inputs as annotated datasets, without a cache or an encoder."""

from pathlib import Path

import numpy as np
from scipy import sparse

from tasks.datasets.annotation import open_table
from tasks.datasets.options import ReadOptions
from tasks.datasets.tables import build_table_dataset
from tasks.readers.frames import InMemoryData


def write_file(name, content):
    """Write text as UTF-8, or bytes, and return the path."""
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def open_table_dataset(data, **options):
    """Open a path, a data frame or a (features, labels) pair as a table."""
    data = Path(data) if isinstance(data, str | Path) else InMemoryData.from_object(data)
    return build_table_dataset(open_table(data, ReadOptions(**options)))


def open_csv_dataset(text, **options):
    """Write `text` to t.csv and open it."""
    return open_table_dataset(write_file("t.csv", text), **options)


def read_features(dataset):
    """Return all features as one dense matrix."""
    blocks = (batch.features for batch in dataset.iter_batches())
    return np.concatenate([block.toarray() if sparse.issparse(block) else block for block in blocks])


def read_labels(dataset):
    """Return all labels as a list."""
    return [label for batch in dataset.iter_batches() for label in batch.labels.to_pylist()]


def read_ids(dataset):
    """Return all ids as a list."""
    return [row_id for batch in dataset.iter_batches() for row_id in batch.ids.to_pylist()]


def read_raw_rows(reader):
    """Return a table reader's rows as lists of Python values."""
    batches = ([column.to_pylist() for column in batch.columns] for batch in reader.iter_batches())
    return [list(row) for columns in batches for row in zip(*columns, strict=True)]
