"""The heads that train a torch module for each column."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from codebooks import InputError
from orchestrator import load_model
from tasks.heads.base import get_config_class
from tasks.heads.gradient.autograd import RandomShiftAndFlip, build_cnn
from tasks.heads.gradient.batches import CpuBatchLoader
from tasks.preprocessing.vectors import PixelShape
from tasks.runtime.logs import set_context_variable
from tasks.runtime.run_progress import EPOCH_LISTENER
from tasks.training.synthetic import generate_dataset
from tests.samples import train_small_model, write_images
from tests.tasks.heads.helpers import assert_results_close, create_config, create_request, load_predictor, read_features

SIGNS = np.int8([[1], [-1]])
SHORT_SCHEDULE = {"epochs": 3, "batch_size": 16, "optimiser": "adamw", "learning_rate": 0.001}
SHORT_SETTINGS = {f"head.{key}": value for key, value in SHORT_SCHEDULE.items()}


@pytest.fixture(scope="module")
def images(module_directory):
    return generate_dataset(module_directory, 48, (3, 8, 8), 2)


def build_linear(feature_count):
    return torch.nn.Linear(feature_count, 1)


def build_three_outputs(feature_count):
    return torch.nn.Linear(feature_count, 3)


def compute_mean_hinge_loss(margins, signs):
    return (1 - signs * margins).relu().mean()


def test_each_column_reports_each_epoch(images):
    config = create_config("cnn", images, **SHORT_SCHEDULE | {"epochs": 2})
    reports = []
    with set_context_variable(EPOCH_LISTENER, reports.append):
        result = config.trainer.train_block(create_request(images, np.tile(SIGNS, 2), range(1, 2)))
    assert [(report.columns, report.epoch) for report in reports] == [(range(1, 2), 0), (range(1, 2), 1)]
    assert reports[-1].loss == result.losses[0]


def test_resumed_training_matches_uninterrupted_training(images, monkeypatch):
    trainer = create_config("cnn", images, **SHORT_SCHEDULE).trainer
    expected = trainer.train_block(create_request(images, SIGNS))
    iter_batches = CpuBatchLoader.iter_batches
    epochs = []

    def interrupt_once(loader, epoch):
        epochs.append(epoch)
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return iter_batches(loader, epoch)

    monkeypatch.setattr(CpuBatchLoader, "iter_batches", interrupt_once)
    request = create_request(images, SIGNS)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_block(request)
    assert_results_close(trainer.train_block(request), expected, tolerance=0)
    assert epochs == [0, 1, 2, 2]


def test_cnn_reads_channels_first_and_last_identically():
    x = torch.rand(4, 3, 8, 8)
    scores = []
    for channels_first, layout in ((True, x), (False, x.permute(0, 2, 3, 1))):
        torch.manual_seed(0)
        scores.append(build_cnn(PixelShape(3, 8, 8, channels_first), 2)(layout.flatten(1)))
    torch.testing.assert_close(*scores)


def test_cnn_rejects_non_image_rows():
    subset = generate_dataset(Path(), 8, (6,), 2)
    with pytest.raises(InputError, match=r"\(6,\)"):
        create_config("cnn", subset).trainer.build_network(subset, 2)


def test_augmentation_produces_every_shift_and_flip():
    image = torch.arange(1.0, 201).view(1, 2, 10, 10)
    fill_color = torch.tensor([-1.0, -2.0])
    padded = fill_color.view(2, 1, 1).repeat(1, 18, 18)
    padded[:, 4:14, 4:14] = image
    crops = [padded[:, top : top + 10, left : left + 10] for top in range(9) for left in range(9)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops])
    torch.manual_seed(0)
    actual = RandomShiftAndFlip(fill_color)(image.repeat(2000, 1, 1, 1))
    assert set(map(tuple, actual.flatten(1).tolist())) == set(map(tuple, expected.flatten(1).tolist()))


def test_augmentation_is_disabled_in_evaluation():
    image = torch.ones(1, 2, 10, 10)
    assert RandomShiftAndFlip(torch.zeros(2)).eval()(image) is image


@pytest.mark.parametrize("loss", [None, compute_mean_hinge_loss])
def test_custom_network_learns_and_reloads_when_trusted(loss, images):
    config = create_config("network", images, build=build_linear, loss=loss, epochs=5, batch_size=16)
    result = config.trainer.train_block(create_request(images, SIGNS))
    margins = load_predictor(config, images, result, trusted_names=[f"{__name__}.build_linear"])(read_features(images))
    np.testing.assert_array_equal(np.sign(margins), SIGNS[images.labels])


def test_custom_network_rejects_multiple_outputs(images):
    config = create_config("network", images, build=build_three_outputs)
    with pytest.raises(InputError, match="one margin per row"):
        config.trainer.train_block(create_request(images, SIGNS))


@pytest.mark.parametrize("settings", [{}, {"build": lambda feature_count: None}])
def test_custom_network_requires_importable_build(settings):
    with pytest.raises(InputError, match=r"head\.build"):
        get_config_class("network").validate_settings(settings)


@pytest.mark.slow
def test_cnn_run_learns_digits_and_checks_input_shape():
    x, labels = load_digits(n_class=3, return_X_y=True)
    x = x[:150].reshape(-1, 8, 8).astype(np.uint8)
    metrics = train_small_model((x, labels[:150]), settings=SHORT_SETTINGS, head="cnn", columns=2, device="cpu")
    assert metrics["accuracy"] > 0.9
    with pytest.raises(InputError, match=r"\(4, 16\).*\(8, 8\)"):
        load_model("run").predict(x.reshape(-1, 4, 16))


@pytest.mark.slow
def test_resnet18_run_trains_from_image_files():
    write_images("train", 20)
    settings = SHORT_SETTINGS | {"head.epochs": 4, "head.batch_size": 8}
    metrics = train_small_model("train", settings=settings, head="resnet18", size=16, resize=48)
    assert load_model("run").evaluate("train")["accuracy"] == 1
    assert 44e6 < metrics["model_bytes"] < 45e6  # one network and no backbone
    assert not Path("run/unfinished").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["cnn", "resnet18"])
def test_gpu_trained_network_predicts_equally_on_cpu(name, images):
    config = create_config(name, images, epochs=10, batch_size=16, learning_rate=0.01)
    result = config.trainer.train_block(create_request(images, SIGNS, device="cuda"))
    x = read_features(images)
    margins = [load_predictor(config, images, result, device=device)(x)[:, 0] for device in ("cpu", "cuda")]
    assert result.losses[0] < 0.5
    assert np.corrcoef(margins)[0, 1] > 0.999
