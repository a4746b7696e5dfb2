"""Runs whose held-out rows are decoded in tasks, compared with the same runs decoded in the driver."""

import pickle

import numpy as np
import pytest
from pyarrow import parquet
from scipy import sparse

from tasks.runtime import executor
from tasks.training import calibration, margins
from tests.samples import train_small_model

pytestmark = pytest.mark.slow

CLASS_COUNT = 8
CASES = {
    "leave-one-out margins": {"head": "ridge", "settings": {"decoder": "fitted"}},
    "cross-fitted margins": {"head": "linear", "settings": {"decoder": "fitted", "head.epochs": 2}},
    "decoder trial": {"head": "ridge", "code": "dense", "columns": 6},
    "computed margins": {"head": "svm", "code": "trellis", "width": 2, "folds": 2},
    "tags": {"head": "ridge", "folds": 2},
}


def generate_rows(case, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASS_COUNT, 300, p=np.arange(3, 3 + CLASS_COUNT) / 52)
    indicators = np.eye(CLASS_COUNT, dtype=int)[labels]
    if case == "tags":
        labels = indicators = indicators | (rng.random(indicators.shape) < 0.2)
    features = rng.normal(2 * indicators).astype(np.float32)
    return sparse.csr_array(features.clip(0)) if case == "computed margins" else features, labels


@pytest.mark.parametrize("case", CASES)
def test_tasks_reproduce_the_scores_of_the_driver(case, monkeypatch):
    options = {"data": generate_rows(case, 0), "test": generate_rows(case, 1), **CASES[case]}
    expected = train_small_model(out="driver", **options)
    task_types = set()

    def run_pickled_task(task, device):
        task_types.add(type(task).__name__)
        return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(task)).run(device)))

    monkeypatch.setattr(executor, "run_task", run_pickled_task)
    monkeypatch.setattr(margins, "PARTITION_VALUES", 200)
    monkeypatch.setattr(calibration, "MIN_SUMMED_ROWS", 1)
    actual = train_small_model(out="tasks", **options)

    assert {"_PartitionTask", "_ItemTask"} <= task_types
    for name, value in expected.items():
        if isinstance(value, float) and "seconds" not in name:
            assert actual[name] == pytest.approx(value, rel=1e-3), name
    assert actual.get("decoders") == expected.get("decoders")
    expected_rows, actual_rows = (parquet.read_table(f"{out}/scored.parquet") for out in ("driver", "tasks"))
    exact_columns = ["id", "is_test", "label", "predicted", "wrong_heads"]
    assert actual_rows.select(exact_columns) == expected_rows.select(exact_columns)
    np.testing.assert_allclose(actual_rows["probability"], expected_rows["probability"], atol=1e-3)
