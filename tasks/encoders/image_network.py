"""The frozen forward pass of an image backbone, and the import of timm models."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from codebooks import InputError
from tasks.encoders.backbone import LARGE_NATIVE_SIZE, RESNET50, TRANSFORMERS, Backbone, create_download_error
from tasks.encoders.hub import import_optional
from tasks.encoders.resnet import FixedPointResNet, FloatResNet
from tasks.encoders.transformers_network import TransformersNetwork
from tasks.runtime.devices import select_extraction_dtype
from tasks.runtime.gpu import translate_device_errors

_DEFAULT_SIZE = 224  # replaces a transformer's native size of at least LARGE_NATIVE_SIZE, unless its name states it


class ImageNetwork:
    """A backbone's network on a device. Only ResNet-50 supports `dtype=torch.int16`; other networks use float32."""

    def __init__(
        self, backbone: Backbone, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.is_gpu_decoder_valid: bool | None = None  # None until `GpuPipeline` has validated the JPEG decoder.
        # On a CPU, the activations of a small batch fit in the cache.
        self.batch_size = 256 if device.type == "cuda" else max(4, 8 * 224**2 // backbone.crop**2)
        self.mean = 255 * torch.tensor(backbone.mean, device=device)
        self.std = 255 * torch.tensor(backbone.std, device=device)
        self.forward: Callable[[Tensor], Tensor]  # Takes normalized pixels [images, height, width, 3].
        if backbone.name != RESNET50:
            self.forward = _build_library_forward(backbone, weights, device, dtype)
        elif dtype == torch.int16:
            self.forward = FixedPointResNet(backbone, weights)
            self.batch_size *= torch.get_num_threads()  # Each thread processes separate images.
        else:
            self.forward = FloatResNet(backbone, weights, device, dtype)

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float16]:
        """Map pixels [images, height, width, 3] to features [images, width]."""
        return self.start_forward(torch.from_numpy(pixels).to(self.device))()

    @cached_property
    def decoding_stream(self) -> torch.cuda.Stream:
        """The CUDA stream for JPEG decoding."""
        return torch.cuda.Stream(self.device)

    @torch.inference_mode()
    def start_forward(self, pixels: Tensor) -> Callable[[], NDArray[np.float16]]:
        """Enqueue the forward pass, and return a function that waits for it but not for work enqueued later."""
        x = pixels.float().contiguous()
        # Normalizing whole rows lets the kernels vectorize.
        x.flatten(2).sub_(self.mean.repeat(x.shape[2])).div_(self.std.repeat(x.shape[2]))
        features = self.forward(x).flatten(1).half()
        if self.device.type != "cuda":
            return features.numpy
        pinned = torch.empty(features.shape, dtype=features.dtype, pin_memory=True)
        copy_event = torch.cuda.Event()
        pinned.copy_(features, non_blocking=True)
        copy_event.record()

        def wait_for_features() -> NDArray[np.float16]:
            copy_event.synchronize()
            return pinned.numpy().copy()  # The copy releases the pinned memory for the next batch.

        return wait_for_features


@lru_cache(1)
def load_image_network(backbone: Backbone, device: torch.device, fixed_point: bool = True) -> ImageNetwork:
    """Build the network. The result is memoized, so that a worker reuses it for every shard."""
    try:
        with translate_device_errors():
            weights = load_file(backbone.fetch_weights_file())
            return ImageNetwork(backbone, weights, device, select_extraction_dtype(device, fixed_point))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(f"{backbone.fetch_weights_file()}: corrupt weights ({str(error).splitlines()[0]})") from None


unload = load_image_network.cache_clear  # Workers call this hook at the end of the stage.


def download_timm_model(name: str, size: int | None) -> tuple[Backbone, dict[str, Tensor]]:
    """Return a timm model's backbone, with its default input size, and its weights, adapted to `size` if set."""
    timm = _import_timm(name)
    native = timm.get_pretrained_cfg(name)
    native_size = native.input_size[1] if native and native.fixed_input_size else 0
    is_reduced = not size and native_size >= LARGE_NATIVE_SIZE and str(native_size) not in name
    size = _DEFAULT_SIZE if is_reduced else size
    if size:
        try:
            with torch.inference_mode():
                _create_timm_model(name, size, pretrained=False)(torch.zeros(1, 3, size, size))
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"The backbone {name} does not support `images.size={size}`: {cause}") from None
    try:
        network = _create_timm_model(name, size, pretrained=True)
    except Exception as error:
        raise create_download_error(f"weights of {name}", error) from None
    config = timm.data.resolve_model_data_config(network)
    channel_count, crop, crop_width = config["input_size"]
    if (channel_count, crop_width) != (3, crop) or config["crop_mode"] not in ("center", "squash"):
        raise InputError(f"The input of {name} is not a square crop of an RGB image. Choose another `images.backbone`")
    crop = _DEFAULT_SIZE if is_reduced else crop
    with torch.inference_mode():
        width = network(torch.zeros(1, 3, size or crop, size or crop)).numel()
    backbone = Backbone(
        f"timm/{name}",
        width=width,
        resize=math.floor(crop / config["crop_pct"]),
        crop=crop,
        interpolation=config["interpolation"],
        squash=config["crop_mode"] == "squash",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
    return backbone, network.state_dict()


def _build_library_forward(
    backbone: Backbone, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    library, _, name = backbone.name.partition("/")
    if library == TRANSFORMERS:
        network: torch.nn.Module = TransformersNetwork(weights, name)
    else:
        network = _create_timm_model(name, backbone.crop, pretrained=False)
        network.load_state_dict(weights, assign=True)
    network.to(device).to(memory_format=torch.channels_last)

    def forward(x: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype) if dtype in (torch.float16, torch.bfloat16) else nullcontext():
            features: Tensor = network(x.permute(0, 3, 1, 2))
        return features

    return forward


def _create_timm_model(name: str, size: int | None, pretrained: bool) -> torch.nn.Module:
    """Create a frozen model. A transformer is built for one input size, and a convolutional network accepts any."""
    timm = _import_timm(name)
    config = timm.get_pretrained_cfg(name)
    is_resized = size and config and config.fixed_input_size and size != config.input_size[1]
    network: torch.nn.Module = timm.create_model(name, pretrained, num_classes=0, img_size=size if is_resized else None)
    return network.eval().requires_grad_(False)


def _import_timm(name: str) -> Any:
    """Import timm and check that `name` is registered, because timm would also accept a URL or a directory."""
    timm = import_optional("timm", "timm", name)
    if name not in timm.list_models() + timm.list_pretrained():
        raise InputError(
            f"Unknown backbone {name!r}. Set `images.backbone` to resnet50, a weights file, a timm model, or a "
            "Hugging Face model as OWNER/NAME or a directory"
        )
    return timm
