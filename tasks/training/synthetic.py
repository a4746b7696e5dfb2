"""Synthetic data and timed training on it, for checking and measuring a device."""

import math
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from codebooks import MatrixCodebook
from tasks.datasets.features import FeatureSet, RowBatch
from tasks.datasets.schema import Schema
from tasks.heads.base import HeadConfig
from tasks.heads.datatypes import TrainingRequest, TrainingResult
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.preprocessing.vectors import Standardize
from tasks.runtime.executor import Device
from tasks.subsets.subset import DatasetSubset, Targets


def generate_dataset(directory: Path, row_count: int, shape: tuple[int, ...], class_count: int) -> DatasetSubset:
    """Write float16 rows of the given `shape`, drawn from Gaussian classes, to shards in `directory`.

    The classes also differ in mean brightness, so they stay separable when images are shifted and flipped.
    """
    width = math.prod(shape)
    rng = np.random.default_rng(0)
    schema = Schema(width, shape=list(shape) if len(shape) > 1 else None)
    labels = np.arange(row_count) % class_count
    means = rng.normal(np.linspace(-1, 1, class_count)[:, None], 0.5, (class_count, width)).astype(np.float32)

    def generate_shards() -> Iterator[RowBatch]:
        for start in range(0, row_count, schema.rows_per_shard):
            ids = np.arange(start, min(row_count, start + schema.rows_per_shard))
            values = means[labels[ids]] + rng.standard_normal((len(ids), width), np.float32)
            yield RowBatch(pa.array(ids), pa.array(labels[ids].astype(str)), values.astype(np.float16))

    name = uuid.uuid4().hex
    features = FeatureSet.write_shards(directory / name, name, schema, generate_shards(), {})
    scaling = Standardize(np.zeros(width, np.float32), np.full(width, 0.8, np.float32))
    preprocessor = Preprocessor(width, (scaling,))
    row_keys = np.arange(row_count, dtype=np.uint64)  # No two rows are equal.
    return DatasetSubset(features, np.arange(row_count), labels, preprocessor, [features], row_keys=row_keys)


def generate_targets(class_count: int, column_count: int) -> Targets:
    """Return random columns, in each of which the first class is positive and the last class is negative."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (class_count, column_count))
    signs[0] = 1
    signs[-1] = -1
    return Targets(MatrixCodebook(signs, 0, "sample"), range(column_count))


def time_training(
    head: HeadConfig, targets: Targets, subset: DatasetSubset, device: Device
) -> tuple[TrainingResult, float]:
    """Train one block without a checkpoint to resume, and return its result and the elapsed seconds.

    The result's weights are in host memory, so a GPU needs no further synchronization.
    """
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        start_time = time.perf_counter()
        result = head.trainer.train_block(TrainingRequest(targets, subset, 0, device, Path(checkpoint_directory)))
        return result, time.perf_counter() - start_time
