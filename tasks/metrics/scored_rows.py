"""The file scored.parquet: a run's prediction for each held-out row, which compare and report read."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from codebooks.decoding.decoder import Ranking
from tasks.datasets.labels import compute_class_key
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath, get_local_path
from tasks.storage.row_keys import hash_splitmix64

SCORED_ROWS_FILE = "scored.parquet"
CONFIDENCE_BINS = 15


def build_scored_rows(labels: Indices, ranking: Ranking, wrong_head_counts: Indices) -> pa.Table:
    """Return a chunk of scored rows, in which classes are indices in the model's order."""
    classes, probabilities, log_losses = ranking
    offsets = np.arange(len(classes) + 1, dtype=np.int32) * (classes.shape[1] - 1)
    return pa.table(
        {
            "label": labels.astype(np.int32),
            "predicted": classes[:, 0].astype(np.int32),
            "probability": probabilities[:, 0],
            "label_probability": np.exp(-log_losses) if len(log_losses) else pa.nulls(len(classes), pa.float32()),
            "rivals": pa.ListArray.from_arrays(offsets, classes[:, 1:].astype(np.int32).ravel()),
            "rival_probabilities": pa.ListArray.from_arrays(offsets, probabilities[:, 1:].ravel()),
            "wrong_heads": wrong_head_counts.astype(np.int32),
        }
    )


def append_class_names(table: pa.Table, classes: Sequence[str]) -> pa.Table:
    """Append the columns label_name and predicted_name. A negative class index becomes null."""
    names = pa.array(classes, pa.string())
    for column in ("label", "predicted"):
        indices = np.asarray(table[column])
        table = table.append_column(f"{column}_name", names.take(pa.array(indices, mask=indices < 0)))
    return table


def flatten_classes(column: pa.ChunkedArray) -> tuple[Indices, Indices]:
    """Return (row indices, class indices), given a column of one class index or of a list of them in each row."""
    if not pa.types.is_list(column.type):
        return np.arange(len(column)), np.asarray(column)
    lists = column.combine_chunks()
    return np.asarray(lists.value_parent_indices()), np.asarray(lists.flatten())


def sort_by_id(rows: pa.Table) -> pa.Table:
    """Sort scored rows by their ids, which become strings."""
    return rows.set_column(rows.column_names.index("id"), "id", rows["id"].cast(pa.large_string())).sort_by("id")


def fingerprint_scored_rows(rows: pa.Table) -> str:
    """Hash the ids and the true labels of scored rows, whatever the order of their model's classes.

    Tags that a model lacks are stored without names, so a tag is identified by the rows that have it.
    """
    has_tags = "labels" in rows.column_names
    row_indices, class_indices = flatten_classes(rows["labels" if has_tags else "label"])
    _, first_indices, class_numbers = np.unique(class_indices, return_index=True, return_inverse=True)
    first_indices = np.sort(first_indices)
    row_set_keys = np.zeros(len(first_indices), np.uint64)
    np.add.at(row_set_keys, class_numbers, hash_splitmix64(row_indices.astype(np.uint64) + 1))
    names = [] if has_tags else list(map(compute_class_key, rows["label_name"].take(first_indices).to_pylist()))
    return compute_fingerprint(rows["id"].to_pylist(), np.sort(row_set_keys).tolist(), names)


def read_scored_rows(run: StoragePath, subset: str, columns: Sequence[str]) -> pa.Table:
    """Read those of `columns` that exist, for the rows of `subset`, which is "validation" or "test"."""
    from pyarrow import parquet

    path = run / SCORED_ROWS_FILE
    try:
        table = parquet.ParquetFile(get_local_path(path)).read([*columns, "is_test"], use_threads=False)
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is missing or damaged") from None
    return table.filter(np.asarray(table["is_test"]) == (subset == "test"))


def compute_hits(rows: pa.Table) -> NDArray[np.bool]:
    """Return whether each scored row's predicted class equals its label."""
    return np.asarray(np.asarray(rows["label"]) == np.asarray(rows["predicted"]))


def bin_probabilities(probabilities: Floats, bin_count: int = CONFIDENCE_BINS) -> Indices:
    """Return the index of each probability among equal-width bins."""
    return np.minimum(probabilities * bin_count, bin_count - 1).astype(int)
