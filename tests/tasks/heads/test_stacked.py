"""The `linear`, `mlp` and `paper` heads, against autograd and across block sizes and precisions."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from codebooks import design
from orchestrator import load_model
from tasks.heads.base import DataShape, get_config_class
from tasks.heads.formulas import compute_linear_gain
from tasks.heads.gradient import schedule
from tasks.heads.gradient.batches import CpuBatchLoader
from tasks.heads.stacked import batched, definitions, narrow
from tasks.runtime.logs import set_context_variable
from tasks.runtime.run_progress import EPOCH_LISTENER
from tests.samples import load_split, train_small_model
from tests.tasks.heads.helpers import create_config, create_request, train_and_predict

SIGNS = design(6, 7, "hadamard").matrix


@pytest.fixture(scope="module")
def subset(module_directory):
    """480 rows that are sorted by class, with features on very different scales."""
    labels = np.repeat(np.arange(6), 100)
    x = np.random.default_rng(0).normal(4 * np.eye(10)[labels]) * np.logspace(-3, 6, 10)
    np.savez(module_directory / "data.npz", X=x, y=labels)
    return load_split(module_directory / "data.npz", "012345").training


@pytest.fixture(autouse=True)
def float32_training(monkeypatch):
    monkeypatch.setattr("tasks.runtime.devices.has_bfloat16", lambda device: False)


@pytest.fixture(params=["narrow mlp", "wide mlp", "linear"])
def config(request, subset, monkeypatch):
    """A config for each training code path."""
    config = create_config(request.param.split()[-1], subset, epochs=8, batch_size=50, learning_rate=0.02)
    if request.param == "wide mlp":
        monkeypatch.setattr(definitions, "MIN_WIDE_FEATURES", 0)
    return config


def test_each_epoch_reports_its_loss(config, subset):
    reports = []
    with set_context_variable(EPOCH_LISTENER, reports.append):
        result = config.trainer.train_block(create_request(subset, SIGNS, range(2, 5)))
    assert [(report.columns, report.epoch) for report in reports] == [(range(2, 5), epoch) for epoch in range(8)]
    assert reports[-1].loss == pytest.approx(np.mean(result.losses))
    assert reports[-2].loss == pytest.approx(reports[-1].loss, rel=0.5)  # It is estimated on a sample of the rows.


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_training_matches_autograd_with_adamw(config, subset, monkeypatch):
    monkeypatch.setattr(narrow, "MIN_GRADIENT_FRACTION", 0)
    signs = SIGNS * np.int8([[1], [1], [0], [1], [1], [1]])
    subset = subset.select_rows(np.arange(480) > 60)
    actual = config.trainer.train_block(create_request(subset, signs)).weights

    initial = config.trainer.initialize_weights(create_request(subset, signs, range(3, 4)))
    weights = {key: torch.tensor(array[0], requires_grad=True) for key, array in initial.items()}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=config.weight_decay)
    loader = CpuBatchLoader(subset, config, 0)
    batches = [batch for epoch in range(config.epochs) for batch in loader.iter_batches(epoch)]
    for step, (x, labels, row_weights) in enumerate(batches):
        if config.name == "mlp":
            hidden = weights["hidden_weight"] @ x.T + weights["hidden_bias"]
            margins = weights["weight"] @ hidden[:-1].relu() + compute_linear_gain(config.hidden) * hidden[-1]
        else:
            margins = weights["weight"] @ x.T + weights["bias"]
        targets = torch.from_numpy(signs[:, 3])[labels]
        progress = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = np.interp(progress, [0, 0.3, 1], [0, config.learning_rate, 0])
        optimizer.zero_grad()
        (functional.softplus(-targets * margins) * (targets != 0) * row_weights).mean().backward()
        optimizer.step()

    for key, tensor in weights.items():
        np.testing.assert_allclose(actual[key][3], tensor.detach(), atol=2e-3, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("fixed_point", [False, True], ids=["float32", "int16"])
def test_paper_head_matches_autograd_with_sgd(fixed_point, subset, monkeypatch):
    monkeypatch.setattr(batched, "prefers_fixed_point", lambda device: True)
    subset = subset.select_rows(np.arange(480) % 2 == 0)
    config = create_config("paper", subset, epochs=3)
    request = create_request(subset, SIGNS, range(2), fixed_point=fixed_point)
    actual = config.trainer.train_block(request).weights

    initial = {key: torch.tensor(array[1]) for key, array in config.trainer.initialize_weights(request).items()}
    network = config.trainer.build_network(subset, 2)
    for parameter, tensor in zip(network.parameters(), initial.values(), strict=True):
        parameter.data.copy_(tensor.view_as(parameter))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    for epoch in range(3):
        for x, labels, _ in CpuBatchLoader(subset, config, 0).iter_batches(epoch):
            optimizer.zero_grad()
            functional.cross_entropy(network(x), torch.tensor(SIGNS[:, 1] > 0).long()[labels]).backward()
            optimizer.step()
        scheduler.step()

    for parameter, key in zip(network.parameters(), initial, strict=True):
        update_norm = (parameter - initial[key].view_as(parameter)).norm()
        assert (parameter - torch.tensor(actual[key][1]).view_as(parameter)).norm() < 0.02 * update_norm, key


def test_paper_defaults_are_published_hyperparameters():
    config = get_config_class("paper").from_shape(DataShape(480, 10))
    assert (config.epochs, config.batch_size, config.learning_rate) == (150, 64, 0.1)


@pytest.mark.parametrize(
    ("step_count", "feature_count", "expected_step"), [(100, 10, 30), (10_000, 10, 250), (10_000, 512, 3000)]
)
def test_mlp_warmup_is_limited_only_on_few_features(step_count, feature_count, expected_step):
    config = get_config_class("mlp").from_shape(DataShape(480, feature_count))
    rates = [config.compute_learning_rate(step, step_count, feature_count) for step in range(step_count)]
    assert np.argmax(rates) == expected_step


@pytest.mark.parametrize(
    ("feature_count", "overrides", "expected_hidden"),
    [(16, {}, 128), (50, {}, 256), (50, {"hidden": 128}, 128), (300, {}, 128)],
)
def test_next_mlp_trial_triples_the_work(feature_count, overrides, expected_hidden):
    shape = DataShape(21_000, feature_count)
    first = get_config_class("mlp").create_first_trial(shape, **overrides)
    second = first.create_next_trial(overrides, shape)
    assert second.hidden == expected_hidden
    assert second.hidden * second.epochs == 3 * first.hidden * first.epochs


@pytest.mark.parametrize("window_values", [1 << 25, 1000], ids=["one window", "streamed"])
class TestWindowSizes:
    @pytest.fixture(autouse=True)
    def window_limit(self, window_values, monkeypatch):
        monkeypatch.setattr(schedule, "MAX_WINDOW_VALUES", window_values)

    def test_heads_classify_training_rows(self, config, subset):
        margins = train_and_predict(config, subset, SIGNS)
        assert ((margins @ SIGNS.T).argmax(1) == subset.labels).mean() > 0.93

    def test_margins_do_not_depend_on_blocks(self, config, subset):
        actual = train_and_predict(config, subset, SIGNS, block_starts=(0, 1, 2, 5))
        np.testing.assert_allclose(actual, train_and_predict(config, subset, SIGNS), atol=0.01)

    def test_margins_do_not_depend_on_column_order(self, config, subset):
        actual = train_and_predict(config, subset, SIGNS[:, ::-1])[:, ::-1]
        np.testing.assert_allclose(actual, train_and_predict(config, subset, SIGNS), atol=0.01)


@pytest.mark.parametrize("config", ["narrow mlp"], indirect=True)
def test_skipping_small_gradients_barely_changes_margins(config, subset, monkeypatch):
    actual = train_and_predict(config, subset, SIGNS)
    monkeypatch.setattr(narrow, "MIN_GRADIENT_FRACTION", 0)
    assert 0.995 < compute_correlation(actual, train_and_predict(config, subset, SIGNS)) < 1


@pytest.mark.parametrize("config", ["wide mlp", "linear"], indirect=True)
def test_bfloat16_approximates_float32(config, subset, monkeypatch):
    expected = train_and_predict(config, subset, SIGNS)
    monkeypatch.setattr("tasks.runtime.devices.has_bfloat16", lambda device: True)
    assert 0.995 < compute_correlation(train_and_predict(config, subset, SIGNS), expected) < 1


@pytest.mark.slow
@pytest.mark.parametrize("config", ["wide mlp"], indirect=True)
class TestFixedPoint:
    @pytest.fixture(autouse=True)
    def fixed_point_cpu(self, monkeypatch):
        monkeypatch.setattr(batched, "prefers_fixed_point", lambda device: True)

    @pytest.mark.parametrize(("fixed_point", "expected"), [(True, "cpu int16"), (False, "cpu float32")])
    def test_device_setting_selects_precision(self, fixed_point, expected, config, subset):
        assert config.trainer.train_block(create_request(subset, SIGNS, fixed_point=fixed_point)).device == expected

    def test_approximates_float32(self, config, subset):
        actual = train_and_predict(config, subset, SIGNS, fixed_point=True)
        assert 0.999 < compute_correlation(actual, train_and_predict(config, subset, SIGNS)) < 1

    def test_margins_do_not_depend_on_blocks(self, config, subset):
        predict = partial(train_and_predict, config, subset, SIGNS, fixed_point=True)
        np.testing.assert_allclose(predict(block_starts=(0, 1, 2, 5)), predict(), atol=0.01)


def test_optimizer_rounding_does_not_depend_on_column_position():
    def optimize(initial):
        adamw = get_config_class("linear").from_shape(DataShape(480, 10))
        optimizer = batched.StackedOptimizer({"bias": initial.clone()}, adamw)
        for _ in range(50):
            optimizer.step({"bias": optimizer.weights["bias"] * 0.3}, 0.1)
        return optimizer.weights["bias"]

    initial = torch.linspace(-2, 3, 40)[:, None]
    assert torch.equal(optimize(initial), torch.cat([optimize(column) for column in initial.split(1)]))


@pytest.mark.parametrize(("row_count", "depth"), [(1, 5), (7, 0), (12, 1), (17, 40)])
def test_multiply_small_writes_exactly_the_product(row_count, depth, rng):
    left = rng.random((depth, row_count), np.float32).T
    right = rng.random((depth, 2 * narrow.TILE_COLUMNS), np.float32)
    out = np.full((row_count + narrow.TILE_ROWS, right.shape[1]), np.nan, np.float32)
    expected = out.copy()
    expected[:row_count] = left @ right
    narrow.multiply_small(left, right, out)
    np.testing.assert_allclose(out, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["linear", "kernel"])
def test_balance_improves_recall_of_rare_classes(head, rng):
    training, test = (
        (rng.normal(1.5 * np.eye(3)[labels]), labels)
        for labels in (np.repeat([0, 1, 2], [2000, 40, 40]), np.arange(900) % 3)
    )
    unbalanced = train_small_model(training, "unbalanced", head=head, test=test)
    balanced = train_small_model(training, "balanced", {"head.balance": 0.5}, head=head, test=test)
    assert balanced["macro_recall"] > unbalanced["macro_recall"] + 0.02


@pytest.mark.slow
def test_components_project_onto_leading_directions(rng):
    labels = rng.integers(0, 4, 900)
    x = rng.normal(4 * np.eye(4)[labels]) @ rng.normal(size=(4, 40)) + rng.normal(0, 0.1, (900, 40))
    train_small_model((x[:600], labels[:600]), settings={"head.components": 4, "data.folds": 0})
    model = load_model("run")
    assert model.evaluate((x[600:], labels[600:]))["accuracy"] > 0.97
    assert np.cov(model.preprocessor.apply(x).T).trace() == pytest.approx(4, rel=0.1)
