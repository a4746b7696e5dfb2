"""Ridge and kernel heads, against scikit-learn and against explicit refits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from codebooks import InputError, design
from orchestrator import load_model
from tasks.heads import backends, base
from tasks.heads.closed_form import kernel, ridge
from tasks.training.synthetic import generate_dataset
from tests.samples import train_small_model
from tests.tasks.heads.helpers import assert_results_close, create_config, create_request, load_predictor, read_features

SIGNS = design(4, 3, "hadamard").matrix
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def fit_head(name, subset, indices=None, **settings):
    """Return the training result and a predictor."""
    config = create_config(name, subset, **settings)
    result = config.trainer.train_block(create_request(subset, SIGNS, leave_one_out_indices=indices))
    return result, load_predictor(config, subset, result)


@pytest.fixture
def subset():
    return generate_dataset(Path(), 90, (8,), 4)


@pytest.mark.parametrize(
    ("name", "feature_count", "settings", "tolerance"),
    [
        ("ridge", 8, {"units": 0, "ridge": 3.0}, 1e-3),
        ("ridge", 200, {"units": 0, "ridge": 30.0}, 1e-3),
        ("ridge", 8, {"units": 20, "ridge": 3.0}, 1e-3),
        ("kernel", 8, {}, 0.05),  # its bias and bandwidth depend on all rows
    ],
)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_leave_one_out_margins_match_refit_without_group(name, feature_count, settings, tolerance, is_grouped, rng):
    groups = rng.integers(30, size=90) if is_grouped else np.arange(90)
    subset = replace(generate_dataset(Path(), 90, (feature_count,), 4), groups=groups if is_grouped else None)
    indices = np.flatnonzero(groups % 10 == 3)
    margins = fit_head(name, subset, indices, **settings)[0].leave_one_out_margins
    for group in set(groups[indices]):
        _, predict = fit_head(name, subset.select_rows(groups != group), **settings)
        expected = predict(read_features(subset)[groups == group])
        np.testing.assert_allclose(margins[groups[indices] == group], expected, atol=tolerance)


def test_leave_one_out_excludes_all_views_of_row():
    subset = generate_dataset(Path(), 40, (100,), 4)
    two_views = replace(subset, views=[subset.features] * 2)
    actual, _ = fit_head("ridge", two_views, np.arange(40), units=0, ridge=20.0)
    expected, _ = fit_head("ridge", subset, np.arange(40), units=0, ridge=10.0)
    np.testing.assert_allclose(actual.leave_one_out_margins, expected.leave_one_out_margins, atol=1e-3)


def test_chunked_leave_one_out_matches_unchunked(subset, rng, monkeypatch):
    subset = replace(subset, groups=rng.integers(30, size=90))
    expected, _ = fit_head("ridge", subset, np.arange(90), units=0, ridge=3.0)
    monkeypatch.setattr(ridge, "MAX_UNCHUNKED_ROWS", 0)
    monkeypatch.setattr(ridge, "CHUNK_ROWS", 16)
    actual, _ = fit_head("ridge", subset, np.arange(90), units=0, ridge=3.0)
    np.testing.assert_allclose(actual.leave_one_out_margins, expected.leave_one_out_margins, atol=1e-4)


def test_cholesky_solver_matches_eigendecomposition(subset, monkeypatch):
    monkeypatch.setattr(ridge, "MIN_CHOLESKY_WIDTH", 0)
    actual, _ = fit_head("ridge", subset, np.arange(90), units=20)
    expected, _ = fit_head("ridge", subset, np.arange(90), units=20, ridge=float(actual.weights["ridge"][0]))
    assert_results_close(actual, expected, 1e-3)


@pytest.mark.parametrize(("name", "settings"), [("ridge", {"units": 20, "ridge": 3.0}), ("kernel", {"centres": 30})])
def test_sums_by_column_match_sums_by_class(name, settings, subset, monkeypatch):
    subset = subset.select_rows((subset.labels > 0) | (np.arange(90) < 30))
    config = create_config(name, subset, balance=0.5, **settings)
    request = create_request(subset, SIGNS, columns=range(1, 3))
    expected = config.trainer.train_block(request)
    monkeypatch.setattr(base, "MAX_CLASS_SUM_VALUES", 0)
    assert_results_close(config.trainer.train_block(request), expected, 1e-2)


def test_direct_fit_reports_the_mean_squared_error(subset):
    result, predict = fit_head("ridge", subset, units=0, ridge=3.0)
    expected = np.square(predict(read_features(subset)) - SIGNS[subset.labels]).mean(0)
    np.testing.assert_allclose(result.losses, expected, atol=1e-4)


@pytest.mark.parametrize("feature_count", [8, 200])
def test_ridge_matches_sklearn(feature_count):
    subset = generate_dataset(Path(), 90, (feature_count,), 4)
    _, predict = fit_head("ridge", subset, units=0, ridge=5.0)
    x = np.hstack([subset.preprocessor.apply(read_features(subset)), np.full((90, 1), feature_count**0.5)])
    expected = Ridge(5.0, fit_intercept=False).fit(x, SIGNS[subset.labels]).predict(x)
    np.testing.assert_allclose(predict(read_features(subset)), expected, atol=1e-3)


def test_ridge_on_embeddings_is_tried_with_and_without_random_units():
    shape = base.DataShape(2250, 96, is_encoded=True, class_count=150)
    second_trial = base.get_config_class("ridge").create_first_trial(shape).create_next_trial({}, shape)
    assert second_trial.units == 0
    assert second_trial.create_next_trial({}, shape) is None


def test_dual_ridge_stores_no_training_rows():
    result, _ = fit_head("ridge", generate_dataset(Path(), 90, (200,), 4), units=0, ridge=5.0)
    assert [key for key, array in result.weights.items() if 90 in array.shape] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("center_count", [200, 90], ids=["exact", "nystrom"])
def test_kernel_matches_sklearn(center_count, device, monkeypatch):
    monkeypatch.setattr(kernel, "BAND_ROWS", 32)
    monkeypatch.setattr(backends, "BAND_ROWS", 32)
    dataset = generate_dataset(Path(), 300, (6,), 4)
    is_training = (dataset.labels == 0) | (np.arange(300) < 160)  # unbalanced classes
    subset = dataset.select_rows(is_training)
    config = create_config("kernel", subset, ridge=0.1, balance=0.5, centres=center_count)
    result = config.trainer.train_block(create_request(subset, SIGNS, device=device))

    points = subset.preprocessor.apply(read_features(dataset)) * result.weights["scale"]
    weights = subset.compute_row_weights(0.5)
    targets = SIGNS[subset.labels]
    bias = np.average(targets, 0, weights)
    is_exact = center_count >= len(subset)
    if is_exact:
        gram = Matern(3**0.5)(points, points[is_training])
    else:
        points = Nystroem(Matern(3**0.5), n_components=center_count).fit(result.weights["centres"]).transform(points)
        gram = points @ points[is_training].T
    expected = (
        KernelRidge(0.1, kernel="precomputed").fit(gram[is_training], targets - bias, weights).predict(gram) + bias
    )
    expected_losses = np.average(np.square(expected[is_training] - targets), 0, None if is_exact else weights)

    margins = load_predictor(config, subset, result, device=device)(read_features(dataset))
    np.testing.assert_allclose(margins, expected, atol=0.02)
    assert result.losses == pytest.approx(expected_losses, rel=0.02)


def test_kernel_rejects_centers_that_exceed_memory():
    with pytest.raises(InputError, match=r"head\.centres=\d+"):
        kernel._check_memory(10**7, 1, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("code", ["auto", "one-vs-one"])
def test_kernel_run_ignores_columns_per_actor(code, blobs):
    train_small_model(head="kernel", code=code, columns_per_actor=1)
    model = load_model("run")
    assert len(model.manifest.head_files) == 1
    assert model.evaluate("test.csv")["accuracy"] > 0.95
