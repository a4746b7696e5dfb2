"""Vision models from transformers, compared with that library's own processors and models."""

import io
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from codebooks import InputError
from tasks.encoders.pretrained import ImageEncoder
from tasks.encoders.settings import ImageSettings
from tasks.runtime.executor import Device
from tests.image_archives import generate_samples
from tests.tiny_models import write_vision_model

pytestmark = pytest.mark.slow

PAYLOADS = [payload for _, _, payload in generate_samples(1)]


def import_backbone(size=None):
    return ImageSettings("vision", size=size).resolve_backbone(Path("cache"))


def encode_images(backbone):
    batch = ImageEncoder(backbone).encode(PAYLOADS, Device("cpu", False))
    return torch.tensor(batch.features).float()


def compute_token_features(model, pixels):
    states = [model.layernorm(state) for state in model(pixels, output_hidden_states=True).hidden_states[-4:]]
    return torch.cat([*(state[:, 0] for state in states), states[-1][:, 1:].mean(1)], 1)


@pytest.mark.parametrize(
    ("model_type", "compute_features"),
    [
        ("dinov2", compute_token_features),
        ("vit", lambda model, pixels: compute_token_features(model.vit, pixels)),
        ("clip", lambda model, pixels: model.vision_model(pixels).pooler_output),
        ("resnet", lambda model, pixels: model(pixels).pooler_output.flatten(1)),
    ],
)
def test_imported_model_matches_the_library_without_its_directory(model_type, compute_features, monkeypatch):
    monkeypatch.setattr("tasks.runtime.devices.has_bfloat16", lambda device: False)
    model, processor = write_vision_model(model_type=model_type)
    pixels = processor([Image.open(io.BytesIO(payload)) for payload in PAYLOADS], return_tensors="pt").pixel_values
    backbone = import_backbone()
    shutil.rmtree("vision")
    assert torch.cosine_similarity(encode_images(backbone), compute_features(model, pixels)).min() > 0.9995


def test_transformer_takes_another_size():
    write_vision_model(model_type="vit")
    assert encode_images(import_backbone(size=48)).shape == (len(PAYLOADS), 80)


@pytest.mark.parametrize("model_type", ["dinov2", "clip"])
def test_estimated_flops_include_attention(model_type):
    write_vision_model(model_type=model_type)
    backbone = import_backbone(size=128)
    # Per token, each of 5 layers has two products with the 256 tokens of width 16, and products with its weights.
    attention_flops = 5 * 2 * (2 * 256 * 16)
    weight_flops = 2 * backbone.fetch_weights_file().stat().st_size / 4
    assert backbone.estimate_flops() == pytest.approx(256 * (attention_flops + weight_flops))


def test_model_with_random_masking_is_rejected():
    write_vision_model(model_type="vit_mae")
    with pytest.raises(InputError, match="not deterministic"):
        import_backbone()


def test_checkpoint_with_missing_weights_is_rejected():
    write_vision_model()
    weights = {key: tensor.clone() for key, tensor in load_file("vision/model.safetensors").items()}
    del weights["layernorm.bias"]
    save_file(weights, "vision/model.safetensors")
    with pytest.raises(InputError, match=r"lacks the weights .*layernorm\.bias"):
        import_backbone()
