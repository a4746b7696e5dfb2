"""The import and the forward pass of vision models from Hugging Face transformers."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from codebooks import InputError
from codebooks.errors import format_items
from tasks.encoders import hub
from tasks.encoders.backbone import TRANSFORMERS, Backbone

_CLASS_TOKEN_BLOCKS = 4


class TransformersNetwork(torch.nn.Module):
    """Maps normalized pixels [images, 3, height, width] to features [images, width]."""

    def __init__(self, files: Mapping[str, Tensor], name: str) -> None:
        super().__init__()
        with hub.unpack_files(files) as directory:
            self.model = _load_model(directory, name, local_files_only=True)
        parameters = inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}

    def forward(self, x: Tensor) -> Tensor:
        """Return a vision transformer's last class tokens and mean patch token, or another model's pooled output."""
        has_class_token = _has_class_token(self.model)
        output = self.model(pixel_values=x, output_hidden_states=has_class_token, **self.options)
        last: Tensor = output.last_hidden_state
        if has_class_token:
            tokens = [self.model.layernorm(state[:, 0]) for state in output.hidden_states[1:][-_CLASS_TOKEN_BLOCKS:]]
            first_patch = 1 + getattr(self.model.config, "num_register_tokens", 0)
            return torch.cat([*tokens, last[:, first_patch:].mean(1)], 1)
        if output.get("pooler_output") is not None:
            return torch.flatten(output.pooler_output, 1)
        return last.mean(1 if last.ndim == 3 else (2, 3))


def download_transformers_model(name: str, size: int | None) -> tuple[Backbone, dict[str, Tensor]]:
    """Return the backbone and the files of `name`, a repository or a directory. It must accept `size`, if set."""
    transformers = hub.import_optional("transformers", TRANSFORMERS, name)
    with hub.translate_library_errors(name):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        backbone = _read_preprocessing(processor, name)
        files = hub.pack_files(_load_model(name, name, local_files_only=False).save_pretrained)
    side = size or backbone.crop
    network = TransformersNetwork(files, name)
    with hub.translate_library_errors(f"{name} with `images.size={side}`"), torch.inference_mode():
        first, second = network(torch.linspace(-1, 1, 3 * side**2).view(1, 3, side, side).repeat(2, 1, 1, 1))
    if not torch.allclose(first, second, atol=1e-2):  # A masked autoencoder drops random patches.
        raise InputError(f"The features of {name} are not deterministic. Choose another `images.backbone`")
    return replace(backbone, width=len(first)), files


def _has_class_token(model: Any) -> bool:
    has_final_norm = isinstance(getattr(model, "layernorm", None), torch.nn.LayerNorm)
    return has_final_norm and hasattr(getattr(model, "embeddings", None), "cls_token")


def _load_model(path: str, name: str, local_files_only: bool) -> Any:
    """Load a frozen model, or the image tower of a model such as CLIP."""
    transformers = hub.import_optional("transformers", TRANSFORMERS, name)
    with hub.translate_library_errors(name):
        model, report = transformers.AutoModel.from_pretrained(
            path, local_files_only=local_files_only, output_loading_info=True, **hub.LOAD_OPTIONS, **hub.MODEL_OPTIONS
        )
    hub.require_native_architecture(model, name)
    model = getattr(model, "vision_model", model)
    if _has_class_token(model):
        model.pooler = None  # It is unused, and the checkpoint of a classifier lacks it.
    if missing_keys := sorted(set(report["missing_keys"]) & model.state_dict().keys()):
        raise InputError(f"The backbone {name} lacks the weights {format_items(missing_keys, 3)}")
    return model.eval().requires_grad_(False)


def _read_preprocessing(processor: Any, name: str) -> Backbone:
    """Return a backbone without a width. The crop and the normalization are measured, as processors' fields differ."""
    images = [Image.new("RGB", (96, 64), color) for color in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    crop = pixels.shape[-1]
    black, white, red = pixels[..., 0, 0].double()
    if pixels.shape[1:] != (3, crop, crop) or not torch.allclose(red, torch.cat([white[:1], black[1:]])):
        raise InputError(f"The input of {name} is not a square crop of an RGB image. Choose another `images.backbone`")
    shortest_edge = processor.size.get("shortest_edge")
    resize = shortest_edge or processor.size["height"]
    squash = not shortest_edge
    if crop_fraction := getattr(processor, "crop_pct", None):  # ConvNeXt's processor crops only below 384 pixels.
        squash = squash or crop >= 384
        resize = crop if crop >= 384 else int(crop / crop_fraction)
    return Backbone(
        f"{TRANSFORMERS}/{hub.shorten_model_name(name)}",
        resize=resize,
        crop=crop,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        squash=squash,
        mean=tuple((-black / (white - black)).round(decimals=6).tolist()),
        std=tuple((1 / (white - black)).round(decimals=6).tolist()),
    )
