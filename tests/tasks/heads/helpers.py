"""Trains and loads single blocks, without the pipeline."""

import tempfile
from pathlib import Path

import numpy as np

from codebooks import MatrixCodebook
from tasks.heads.base import DataShape, get_config_class
from tasks.heads.datatypes import StoredHeads, TrainingRequest
from tasks.runtime.executor import Device
from tasks.subsets.subset import Targets


def create_config(name, subset, **settings):
    return get_config_class(name).from_shape(DataShape.from_subset(subset), **settings)


def create_request(subset, signs, columns=None, device="cpu", fixed_point=False, directory=None, **fields):
    """Request `columns` of the matrix `signs`. By default it has a new checkpoint directory."""
    targets = Targets(MatrixCodebook(np.ascontiguousarray(signs), 1, "test"), columns or range(signs.shape[1]))
    directory = directory or Path(tempfile.mkdtemp(dir="."))
    return TrainingRequest(targets, subset, 0, Device(device, fixed_point), directory, **fields)


def read_features(subset):
    return np.concatenate([chunk for _, chunk in subset.iter_chunks()])


def load_predictor(config, subset, *results, device="cpu", trusted_names=()):
    blocks = [result.weights for result in results]
    heads = StoredHeads(blocks, subset.features.schema, subset.preprocessor, trusted_names)
    return config.trainer.load_predictor(heads, device)


def train_and_predict(config, subset, signs, block_starts=(0,), **options):
    """Train a block from each of `block_starts`, and return the margins of the training rows."""
    blocks = map(range, block_starts, [*block_starts[1:], signs.shape[1]])
    results = [config.trainer.train_block(create_request(subset, signs, columns, **options)) for columns in blocks]
    return load_predictor(config, subset, *results)(read_features(subset))


def assert_results_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual.losses, expected.losses, atol=tolerance, rtol=0)
    for key, array in expected.weights.items():
        np.testing.assert_allclose(actual.weights[key], array, atol=tolerance, rtol=tolerance / 10, strict=True)
