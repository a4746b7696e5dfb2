"""Runs whose class statistics, normal equations and margins are divided into partitions of rows."""

import numpy as np
import pytest

from codebooks.designs import auto, learned
from orchestrator import load_model
from tasks.heads import backends
from tasks.heads.closed_form import ridge
from tasks.training import sums
from tests.samples import train_small_model

pytestmark = pytest.mark.slow


@pytest.fixture
def data(rng, monkeypatch):
    """Rows of 260 classes, which the patched limits divide into about 10 partitions."""
    monkeypatch.setattr(sums, "PARTITION_VALUES", 2500)
    monkeypatch.setattr(sums, "RESULT_MULTIPLE", 0)
    labels = np.arange(1560) % 260
    return rng.normal(rng.normal(size=(260, 16))[labels]).astype(np.float32), labels


def train_model(data, out, **options):
    settings = {"head.units": 0, "data.validation": 0.2, "budget": 100}
    return train_small_model(data, out, settings, head="ridge", columns=12, **options)


def test_workers_reproduce_the_model_without_linear_algebra_in_the_driver(data, monkeypatch):
    expected = train_model(data, "local")
    monkeypatch.delattr(backends, "_use_numpy_backend")
    monkeypatch.delattr(learned, "design_from_embedding")
    monkeypatch.delattr(auto, "_measure_quality")
    actual = train_model(data, "remote", workers=2, device="cpu")
    assert len(actual["heads_tried"]) == 2
    for actual_trial, expected_trial in zip(actual["heads_tried"], expected["heads_tried"], strict=True):
        assert actual_trial["log_loss"] == pytest.approx(expected_trial["log_loss"], rel=1e-3)
    np.testing.assert_allclose(load_model("remote").margins(data[0]), load_model("local").margins(data[0]), atol=1e-3)


def test_partitions_on_s3_reproduce_the_model_of_one_task(data, bucket_url, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_UNCHUNKED_ROWS", 0)
    expected = train_model(data, f"{bucket_url}/run", code="learned")
    monkeypatch.setattr(sums, "PARTITION_VALUES", 1 << 25)
    assert train_model(data, "run", code="learned")["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-2)
