"""The GPU pipeline on mock CUDA tensors. libjpeg replaces nvJPEG, whose rounding and speed are therefore untested."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_images

from tasks.encoders.backbone import Backbone
from tasks.encoders.image_network import load_image_network
from tasks.encoders.pretrained import ImageEncoder
from tasks.runtime.executor import Device
from tests.mock_cuda import mock_cuda
from tests.samples import train_small_model

ENCODER = ImageEncoder(Backbone(resize=40, crop=32))
CUDA = Device("cuda")
PHOTO = Image.fromarray(load_sample_images().images[0])
MAX_PIXEL_ERROR = 0.6


def create_photo(seed, image_format="JPEG", mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    PHOTO.crop((9 * seed, 100, 10 * seed + 150, 200)).convert(mode).save(buffer, image_format, exif=exif, **options)
    return buffer.getvalue()


class MockJpegDecoder:
    """Decodes on the CPU, applies `distort`, and uploads the images."""

    def __init__(self):
        self.batch_sizes = []
        self.distort = lambda image: image
        self.decode_on_cpu = torchvision.io.decode_jpeg

    def __call__(self, buffers, mode, device):
        self.batch_sizes.append(len(buffers))
        images = map(self.distort, self.decode_on_cpu(buffers, mode))
        return [image.contiguous().pin_memory().to(device, non_blocking=True) for image in images]


@pytest.fixture
def decoder(monkeypatch):
    decoder = MockJpegDecoder()
    monkeypatch.setattr(torchvision.io, "decode_jpeg", decoder)
    load_image_network.cache_clear()
    yield decoder
    load_image_network.cache_clear()


@pytest.fixture
def gpu(decoder, monkeypatch):
    """A mock GPU whose network returns its normalized input pixels."""
    monkeypatch.setattr(Backbone, "fetch_weights_file", lambda backbone: None)
    monkeypatch.setattr("tasks.encoders.image_network.load_file", lambda path: {})
    monkeypatch.setattr("tasks.encoders.image_network.FloatResNet", lambda *arguments: torch.nn.Flatten())
    with mock_cuda() as gpu:
        yield gpu


def encode_payloads(payloads, encoder=ENCODER, batch_size=4):
    """Return the features, the problems and the decoder counts of all batches."""
    encoder.load_network(CUDA).batch_size = batch_size
    return encoder.encode(payloads, CUDA)


def compute_pixel_error(features, payloads, encoder=ENCODER):
    """Return the largest mean absolute difference of any image from the CPU pipeline, in 8-bit levels."""
    expected = encoder.load_network(CUDA)(np.stack([encoder.decode(payload) for payload in payloads]))
    return 255 * max(encoder.backbone.std) * np.abs(features.astype(np.float32) - expected).mean(1).max()


def raise_unsupported(image):
    raise RuntimeError("torchvision was built without nvJPEG")


def limit_batch_size(gpu, max_size):
    """Raise an out-of-memory error when the network normalizes more than `max_size` images."""

    def check_batch_size(operator, arguments):
        if operator.overloadpacket.__name__ == "sub_" and len(arguments[0]) > max_size:
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpu.before_kernel = check_batch_size


@pytest.mark.parametrize("view", ["centre", "mirror", "random-1"])
@pytest.mark.parametrize("options", [{}, {"interpolation": "bicubic", "squash": True}])
def test_gpu_pixels_match_cpu_for_every_orientation(view, options, gpu):
    encoder = ImageEncoder(Backbone(resize=40, crop=32, **options), view)
    payloads = [create_photo(orientation, orientation=orientation) for orientation in range(1, 9)]
    payloads += [create_photo(0, mode="L"), create_photo(0, progressive=True)]
    features, _, counts = encode_payloads(payloads, encoder)
    assert counts == {"gpu": 10}
    assert compute_pixel_error(features, payloads, encoder) < MAX_PIXEL_ERROR


def test_unsupported_files_fall_back_to_cpu_in_order(gpu):
    unsupported = [create_photo(1, mode="CMYK"), create_photo(2, "PNG"), create_photo(4, keep_rgb=True)]
    payloads = [create_photo(0), *unsupported[:2], create_photo(3), unsupported[2], create_photo(5)]
    features, _, counts = encode_payloads(payloads)
    assert counts == {"gpu": 3, "cpu": 3}
    assert compute_pixel_error(features, payloads) < MAX_PIXEL_ERROR


def test_unreadable_files_are_reported_by_index(gpu):
    readable = [create_photo(0), create_photo(1)]
    features, problems, _ = encode_payloads([readable[0], create_photo(7)[:-900], b"", readable[1]])
    assert [bool(problem) for problem in problems] == [False, True, True, False]
    assert "truncated" in problems[1]
    assert compute_pixel_error(features, readable) < MAX_PIXEL_ERROR


def test_rejected_batch_falls_back_to_cpu_alone(gpu):
    payloads = [create_photo(seed) for seed in range(11)]
    corrupt = create_photo(11).replace(b"\xff\xc4\x00\x1f", b"\xff\xc4\x00\x03")
    features, _, counts = encode_payloads([*payloads[:5], corrupt, *payloads[5:]])
    assert counts == {"gpu": 8, "cpu": 3}
    assert compute_pixel_error(features, payloads) < MAX_PIXEL_ERROR


@pytest.mark.parametrize("distort", [lambda image: image.flip(0), lambda image: image.flip(2), raise_unsupported])
def test_decoder_that_fails_validation_is_disabled(distort, gpu, decoder, caplog):
    decoder.distort = distort
    payloads = [create_photo(seed) for seed in range(12)]
    features, _, counts = encode_payloads(payloads)
    assert counts == {"cpu": 12}
    assert compute_pixel_error(features, payloads) == 0
    assert decoder.batch_sizes == [4]
    assert caplog.text.count("failed validation") == 1


@pytest.fixture
def mixed_batch_calls(gpu, decoder):
    """The GPU calls of three batches of two JPEG and two PNG files, after the decoder's validation."""
    encode_payloads([create_photo(0)])
    gpu.calls.clear()
    decoder.batch_sizes.clear()
    encode_payloads([create_photo(seed, "JPEG" if seed % 4 < 2 else "PNG") for seed in range(12)])
    return gpu.calls


def test_batch_takes_one_decoder_call_and_one_pixel_upload(mixed_batch_calls, decoder):
    upload_shapes = [call.shapes[0] for call in mixed_batch_calls if call.kind == "upload"]
    assert decoder.batch_sizes == [2, 2, 2]
    assert [shape for shape in upload_shapes if len(shape) == 4] == [(2, 32, 32, 3)] * 3


def test_decoding_overlaps_previous_forward_pass(mixed_batch_calls):
    calls = [call for call in mixed_batch_calls if call.is_blocking or call.kind == "download"]
    # For each batch the host waits for the decoder, enqueues the network, and only then waits for the previous batch.
    expected = ["synchronize", "download", *["synchronize", "download", "synchronize"] * 2, "synchronize"]
    assert [call.name if call.is_blocking else call.kind for call in calls] == expected


def test_kernel_count_is_independent_of_batch_size(gpu):
    encode_payloads([create_photo(0)])  # Validates the decoder.
    kernel_counts = set()
    for size in (2, 12):
        gpu.calls.clear()
        encode_payloads([create_photo(seed, orientation=seed % 8 + 1) for seed in range(size)], batch_size=size)
        kernel_counts.add(gpu.count_calls("kernel"))
    assert len(kernel_counts) == 1
    assert kernel_counts.pop() < 80


def test_size_groups_preserve_input_order(gpu, monkeypatch):
    monkeypatch.setattr("tasks.encoders.gpu_decoding._MAX_GROUP_PIXELS", 2 * 170**2)
    payloads = [create_photo(seed) for seed in (40, 1, 30, 2, 3)]
    assert compute_pixel_error(encode_payloads(payloads, batch_size=5).features, payloads) < MAX_PIXEL_ERROR


def test_out_of_memory_halves_batch_size(gpu, caplog):
    payloads = [create_photo(seed) for seed in range(11)]
    limit_batch_size(gpu, 3)
    features, _, counts = encode_payloads(payloads, batch_size=8)
    limit_batch_size(gpu, len(payloads))
    assert "batch size to 2" in caplog.text
    assert counts == {"gpu": 11}
    assert compute_pixel_error(features, payloads) < MAX_PIXEL_ERROR


def test_out_of_memory_for_single_image_is_raised(gpu):
    limit_batch_size(gpu, 0)
    with pytest.raises(MemoryError):
        encode_payloads([create_photo(0, "PNG"), create_photo(1, "PNG")])


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_decoding", "expected"), [(True, {"gpu": 5, "cpu": 1}), (False, {"cpu": 6})])
def test_run_records_decoder_counts(gpu_decoding, expected, weights, decoder):
    for seed in range(6):
        Path(f"images/{seed % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"images/{seed % 2}/{seed}.jpg").write_bytes(create_photo(seed, "JPEG" if seed else "PNG"))
    with mock_cuda():
        train_small_model(
            "images", size=32, head="linear", settings={"images.gpu_decoding": gpu_decoding, "head.epochs": 1}
        )
    assert json.loads(Path("run/details.json").read_text())["decoded_by"] == expected
