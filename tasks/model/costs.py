"""Misclassification costs, for predictions that minimize the expected cost."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from codebooks import InputError
from codebooks.arrays import Floats, find_first_true
from tasks.datasets.cells import parse_numbers
from tasks.datasets.labels import find_class_indices, normalize_label
from tasks.readers.delimited import open_csv
from tasks.storage.paths import S3Path, StoragePath, parse_storage_path

MAX_CLASSES = 20_000
CSV_COLUMNS = ("true", "predicted", "cost")


def build_cost_matrix(costs: Any, classes: Sequence[str]) -> Floats:
    """Return the costs as [true class, predicted class].

    `costs` is such an array, a mapping {(true, predicted): cost}, or the path of a CSV file with `CSV_COLUMNS`. An
    unlisted error costs 1, and an unlisted correct prediction 0.
    """
    if len(classes) > MAX_CLASSES:
        raise InputError(f"`costs` supports at most {MAX_CLASSES:,} classes, but the model has {len(classes):,}")
    if isinstance(costs, str | os.PathLike | S3Path):
        costs = _read_costs(parse_storage_path(costs))
    if isinstance(costs, Mapping):
        names = pa.array([normalize_label(str(name)) for pair in costs for name in pair], pa.string())
        indices = find_class_indices(names, pa.array(classes))
        if (unknown := find_first_true(indices < 0)) is not None:
            raise InputError(f"`costs` names {names[unknown].as_py()!r}, which is not a class of the model")
        matrix = 1 - np.eye(len(classes), dtype=np.float32)
        matrix[indices[::2], indices[1::2]] = list(costs.values())
    else:
        matrix = np.asarray(costs, np.float32)
    if matrix.shape != (len(classes),) * 2 or not np.isfinite(matrix).all():
        raise InputError(f"`costs` must be {len(classes):,} x {len(classes):,} finite numbers, in the classes' order")
    return matrix


def _read_costs(path: StoragePath) -> dict[tuple[str, str], float]:
    reader = open_csv(path, header_hint=CSV_COLUMNS[0])
    header = [name.strip().casefold() for name in reader.header]
    if not set(CSV_COLUMNS) <= set(header):
        raise InputError(f"{path}: the header must be {','.join(CSV_COLUMNS)}")
    costs: dict[tuple[str, str], float] = {}
    for batch in reader.iter_batches():
        true, predicted, cells = (batch.columns[header.index(name)].fill_null("") for name in CSV_COLUMNS)
        values = parse_numbers(cells, decimal_comma=reader.delimiter == ";" and "." not in "".join(cells.to_pylist()))
        if (row := find_first_true(~np.isfinite(values))) is not None:
            raise InputError(f"{path}: the cost {cells[row].as_py()!r} is not a number")
        costs.update(zip(zip(true.to_pylist(), predicted.to_pylist(), strict=True), values.tolist(), strict=True))
    if not costs:
        raise InputError(f"{path} lists no cost")
    return costs
