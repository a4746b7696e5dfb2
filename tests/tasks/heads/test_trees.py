"""Boosted trees and their array format."""

from pathlib import Path

import lightgbm
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from codebooks import InputError, design
from orchestrator import load_model
from tasks.heads.trees.boosting import extract_trees
from tasks.heads.trees.forest import Forest
from tasks.training.synthetic import generate_dataset
from tests.samples import train_small_model
from tests.tasks.heads.helpers import create_config, create_request, load_predictor, train_and_predict


@pytest.fixture(scope="module")
def subset(module_directory):
    return generate_dataset(module_directory, 120, (12,), 4)


@pytest.mark.parametrize("leaf_rows", [3, 1000], ids=["with splits", "single leaf"])
def test_forest_margins_match_lightgbm(leaf_rows, rng):
    x = rng.normal(size=(500, 5)).round(1).astype(np.float32)
    parameters = {"objective": "binary", "verbosity": -1, "use_missing": False, "min_data_in_leaf": leaf_rows}
    booster = lightgbm.train(parameters | {"num_threads": 1}, lightgbm.Dataset(x, x[:, 0] * x[:, 1] > 0.1), 20)
    margins = Forest.from_trees([extract_trees(booster)]).compute_margins(x)
    np.testing.assert_allclose(margins[:, 0], booster.predict(x, raw_score=True), atol=1e-5)


@pytest.mark.parametrize("code", ["auto", "one-vs-one"])
def test_trees_classify_training_rows(code, subset):
    signs = design(4, code=code).matrix
    margins = train_and_predict(create_config("trees", subset), subset, signs)
    assert ((margins @ signs.T).argmax(1) == subset.labels).mean() > 0.95


@pytest.mark.parametrize("code", ["auto", "one-vs-one"])
def test_trees_do_not_depend_on_blocks(code, subset):
    signs = design(4, code=code).matrix
    config = create_config("trees", subset, rounds=10)
    expected = train_and_predict(config, subset, signs)
    np.testing.assert_array_equal(train_and_predict(config, subset, signs, block_starts=(0, 1, 2)), expected)


@pytest.mark.parametrize(
    ("name", "value"), [("features", 10**6), ("children", 0), ("children", 10**6), ("roots", -1), ("tree_counts", 1)]
)
def test_corrupt_forest_is_rejected(name, value, subset):
    config = create_config("trees", subset, rounds=2)
    result = config.trainer.train_block(create_request(subset, design(4).matrix))
    result.weights[name].flat[0] = value
    with pytest.raises(ValueError, match=f"invalid forest: .*{name}"):
        load_predictor(config, subset, result)


@pytest.mark.slow
def test_load_model_reports_corrupt_forest(blobs):
    train_small_model(head="trees", settings={"head.rounds": 2, "data.folds": 0})
    path = next(Path("run/model").glob("heads-*"))
    arrays = load_file(path)
    arrays["roots"][0] = -1
    save_file(arrays, path)
    with pytest.raises(InputError, match="invalid forest"):
        load_model("run")
