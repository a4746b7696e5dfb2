"""The image networks, compared with torchvision and timm."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torchvision import models

from codebooks import InputError
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, Backbone
from tasks.encoders.image_network import ImageNetwork, load_image_network
from tasks.encoders.pretrained import ImageEncoder
from tasks.encoders.settings import ImageSettings
from tasks.runtime.devices import select_extraction_dtype
from tasks.runtime.executor import Device
from tests.image_archives import generate_samples

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def state(weights):
    return load_file(weights)


def create_pixels(side):
    """Return two photos, noise and a black image."""
    photos = [np.asarray(Image.fromarray(photo).resize((side, side))) for photo in load_sample_images().images]
    return np.stack([*photos, np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8), 0 * photos[0]])


@torch.no_grad()
def compute_reference_stages(state, pixels):
    """Return the outputs of the last two stages of torchvision's float32 ResNet-50."""
    network = models.resnet50().eval()
    network.load_state_dict(state)
    outputs = []
    for stage in (network.layer3, network.layer4):
        stage.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    preset = models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    network(torch.tensor((pixels / 255 - preset.mean) / preset.std).float().permute(0, 3, 1, 2))
    return outputs


def assert_matches_torchvision(state, device, dtype, side, min_cosine):
    pixels = create_pixels(side)
    actual = torch.from_numpy(ImageNetwork(Backbone(), state, device, dtype)(pixels)).float()
    expected = compute_reference_stages(state, pixels)[1].mean((2, 3))
    assert torch.allclose(actual.norm(dim=1), expected.norm(dim=1), rtol=0.02)
    assert torch.cosine_similarity(actual, expected).min() > min_cosine


@pytest.mark.parametrize(
    ("dtype", "side", "min_cosine"),
    [
        (torch.float32, 96, 0.99999),
        (torch.bfloat16, 224, 0.999),
        *((torch.int16, side, 0.9999) for side in (224, 75, 8)),
    ],
)
def test_last_layer_features_match_torchvision(state, dtype, side, min_cosine):
    assert_matches_torchvision(state, CPU, dtype, side, min_cosine)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_gpu_features_match_torchvision():
    device = torch.device("cuda")
    assert_matches_torchvision(models.resnet50().state_dict(), device, select_extraction_dtype(device), 224, 0.999)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_centre_pooling_weights_two_stages_with_sine_window(state, dtype, rng):
    pixels = rng.integers(0, 256, (2, 96, 96, 3), np.uint8)
    expected = []
    for output in compute_reference_stages(state, pixels):
        window = np.sin(np.pi * (np.arange(output.shape[2]) + 0.5) / output.shape[2])
        expected.append(output.numpy() @ window @ window / window.sum() ** 2)
    actual = ImageNetwork(Backbone().with_taps((12, 15), "centre"), state, CPU, dtype)(pixels)
    np.testing.assert_allclose(actual, np.hstack(expected), atol=0.03, rtol=0.01)


def test_fixed_point_features_are_independent_of_batch(state):
    network = ImageNetwork(Backbone(), state, CPU, torch.int16)
    pixels = create_pixels(64)
    np.testing.assert_array_equal(network(pixels), np.concatenate([network(image[None]) for image in pixels]))


@pytest.mark.parametrize("key", ["layer2.0.conv2.weight", "bn1.bias"])
def test_load_image_network_rejects_wrong_tensor_shape(state, key, tmp_path):
    save_file(state | {key: state[key][:32].clone()}, tmp_path / BACKBONE_WEIGHTS_FILE)
    with pytest.raises(InputError, match="corrupt weights"):
        load_image_network(Backbone(source=key, directory=tmp_path), CPU)


def test_timm_features_match_timm_pipeline():
    import timm

    payloads = [payload for _, _, payload in generate_samples(1)]
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.open(io.BytesIO(payload))) for payload in payloads]))
    encoder = ImageEncoder(ImageSettings("resnet18.a1_in1k").resolve_backbone(Path("cache")))
    batch = encoder.encode(payloads, Device("cpu"))
    assert torch.cosine_similarity(torch.tensor(batch.features).float(), expected).min() > 0.999


@pytest.mark.parametrize(("name", "expected_size"), [("test_vit_large_input", 224), ("test_vit_512", 512)])
def test_large_native_size_is_the_default_only_if_the_name_states_it(name, expected_size, monkeypatch):
    import timm

    config = replace(timm.get_pretrained_cfg("test_vit"), input_size=(3, 512, 512))
    create_model = timm.create_model

    def create_random_model(name, pretrained, img_size, **options):
        return create_model("test_vit", pretrained_cfg=config, img_size=img_size or 512, **options)

    monkeypatch.setattr(timm, "list_pretrained", lambda: [name])
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: config)
    monkeypatch.setattr(timm, "create_model", create_random_model)
    assert ImageSettings(name).resolve_backbone(Path("cache")).crop == expected_size


def test_transformer_separates_classes_at_custom_size():
    backbone = ImageSettings("vit_small_patch14_dinov2.lvd142m", size=56).resolve_backbone(Path("cache"))
    batch = ImageEncoder(backbone).encode([payload for _, _, payload in generate_samples(2)], Device("cpu"))
    features = torch.tensor(batch.features).float()
    nearest_neighbours = torch.cdist(features, features).argsort(1)[:, 1]
    assert nearest_neighbours.tolist() == [1, 0, 3, 2]
