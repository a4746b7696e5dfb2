"""Compares each CUDA code path on a real GPU with the CPU. Requires no Ray, MLflow or pretrained weights."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits, load_sample_images
from torchvision.models import resnet50

from orchestrator import load_model
from orchestrator.workflows.doctor import compare_head_with_cpu
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, Backbone
from tasks.encoders.pretrained import ImageEncoder
from tasks.heads.base import get_config_class
from tasks.heads.gradient.autograd import _NetworkLearner
from tasks.runtime.executor import Device
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.training.synthetic import generate_dataset
from tests.samples import read_csv_rows, train_small_model
from tests.tasks.heads.helpers import assert_results_close, create_config, create_request

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DIGITS = load_digits()
TRAINING, TEST = ((DIGITS.images[rows], DIGITS.target[rows]) for rows in (slice(1200), slice(1200, None)))


@pytest.fixture(autouse=True)
def clear_gpu_cache():
    yield
    GPU_TENSOR_CACHE.clear()


@pytest.mark.parametrize("head", ["mlp", "linear", "paper", "cnn", "resnet18", "kernel", "ridge"])
def test_doctor_check_passes(head, tmp_path):
    assert "cuda" in compare_head_with_cpu(get_config_class(head), tmp_path)


@pytest.mark.parametrize(
    ("head", "settings", "code_path"),
    [
        ("mlp", {}, "bfloat16 resident graph"),
        ("linear", {}, "bfloat16 resident graph"),
        ("paper", {"head.epochs": 6}, "bfloat16 resident graph"),
        ("cnn", {"head.epochs": 20}, "bfloat16 resident graph"),
        ("resnet18", {"head.epochs": 12, "head.schedule": "cycle", "code.columns": 4}, "bfloat16 resident graph"),
        ("ridge", {}, "float32"),
        ("kernel", {}, "float32"),
        ("kernel", {"head.centres": 500}, "float32"),
    ],
)
def test_gpu_run_learns_digits_and_predicts_as_on_cpu(head, settings, code_path):
    metrics = train_small_model(
        TRAINING, test=TEST, head=head, settings=settings, small_mlp=False, device="cuda", baselines=head == "mlp"
    )
    # The augmentation of resnet18 mirrors these 8 x 8 digits and shifts them by up to half their size.
    assert metrics["accuracy"] > (0.5 if head == "resnet18" else 0.8)
    assert {row["device"] for row in read_csv_rows("run/columns.csv")} == {f"cuda {code_path}"}
    actual, expected = (load_model("run", device=device).predict(TEST[0]) for device in ("cuda", "cpu"))
    assert np.allclose(actual["probability"], expected["probability"], atol=1e-3)


def test_multi_label_f1_matches_cpu():
    training, test = (
        (x.reshape(len(x), -1), np.stack([y % 2, y > 4, y % 3 == 0], 1).astype(int)) for x, y in (TRAINING, TEST)
    )
    actual, expected = (
        train_small_model(training, device, test=test, head="mlp", device=device)["micro_f1"]
        for device in ("cuda", "cpu")
    )
    assert actual == pytest.approx(expected, abs=0.02)
    assert actual > 0.8


def test_block_exceeding_gpu_memory_is_split(caplog):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        metrics = train_small_model(
            TRAINING, test=TEST, head="paper", settings={"head.epochs": 6}, device="cuda", columns=31
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
    assert metrics["accuracy"] > 0.8


def test_resumed_training_matches_uninterrupted_training(tmp_path, monkeypatch):
    subset = generate_dataset(tmp_path, 600, (3, 16, 16), 4)
    signs = np.int8([[1], [1], [-1], [-1]])
    trainer = create_config("resnet18", subset, epochs=3).trainer
    expected = trainer.train_block(create_request(subset, signs, device="cuda"))
    begin_epoch = _NetworkLearner.begin_epoch

    def interrupt_third_epoch(learner, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        begin_epoch(learner, epoch)

    request = create_request(subset, signs, device="cuda")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_NetworkLearner, "begin_epoch", interrupt_third_epoch)
        trainer.train_block(request)
    assert list(request.checkpoint_directory.iterdir())
    assert_results_close(trainer.train_block(request), expected, tolerance=0)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A ResNet-50 with random weights."""
    directory = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    save_file(resnet50().state_dict(), directory / BACKBONE_WEIGHTS_FILE)
    return Backbone(source="untrained", directory=directory).with_taps((12, 15), "centre")


def create_photo(index, image_format="JPEG", mode="RGB", orientation=1, **save_options):
    """Return an encoded crop of a sample photo. Its size and content depend on `index`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(load_sample_images().images[index % 2]).crop((9 * index, 0, 300 + 20 * index, 400 - index))
    buffer = io.BytesIO()
    image.convert(mode).save(buffer, image_format, exif=exif, **save_options)
    return buffer.getvalue()


class EncodingResult(NamedTuple):
    features: torch.Tensor
    unreadable_indices: list[int]
    gpu_decoded_count: int


def encode_images(encoder, payloads, device):
    features, problems, decoder_counts = encoder.encode(payloads, Device(device, fixed_point=False))
    return EncodingResult(
        features=torch.tensor(features).float(),
        unreadable_indices=[index for index, problem in enumerate(problems) if problem],
        gpu_decoded_count=decoder_counts.get("gpu", 0),
    )


def compute_max_relative_error(actual, expected):
    return ((actual.features - expected.features).norm(dim=1) / expected.features.norm(dim=1)).max()


@pytest.mark.parametrize("view", ["centre", "random-1"])
def test_features_of_all_jpeg_variants_match_cpu(view, backbone):
    supported = [create_photo(orientation, orientation=orientation) for orientation in range(1, 9)]
    supported += [create_photo(9, mode="L"), create_photo(10, progressive=True)]
    supported += [create_photo(11, subsampling=0), create_photo(12, subsampling=1)]
    truncated = create_photo(14)[:-900]
    unsupported = [create_photo(13, mode="CMYK"), truncated, create_photo(15, "PNG"), create_photo(16, keep_rgb=True)]
    encoder = ImageEncoder(backbone, view)
    actual, expected = (encode_images(encoder, supported + unsupported, device) for device in ("cuda", "cpu"))
    assert actual.unreadable_indices == [13]
    assert actual.gpu_decoded_count == len(supported)
    assert compute_max_relative_error(actual, expected) < 0.02


def test_corrupt_jpeg_does_not_affect_other_images(backbone):
    valid = [create_photo(index) for index in range(6)]
    corrupt = create_photo(7).replace(b"\xff\xc4\x00\x1f", b"\xff\xc4\x00\x03")  # the length of a Huffman table
    encoder = ImageEncoder(backbone)
    expected = encode_images(encoder, valid, "cuda")
    actual = encode_images(encoder, [corrupt, *valid], "cuda")
    assert actual.unreadable_indices == [0]
    assert compute_max_relative_error(actual, expected) < 0.02
    assert encode_images(encoder, valid, "cuda").gpu_decoded_count == len(valid)


def test_image_run_records_gpu_decoder(backbone):
    for index in range(16):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{index % 2}/{index}.jpg").write_bytes(create_photo(index))
    train_small_model("photos", backbone=str(backbone.fetch_weights_file()), head="ridge", device="cuda")
    assert json.loads(Path("run/details.json").read_text())["decoded_by"] == {"gpu": 16}
    assert load_model("run", device="cuda").evaluate("photos")["accuracy"] == 1
