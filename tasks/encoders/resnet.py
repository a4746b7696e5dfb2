"""ResNet-50 inference from a state dict, with batch normalization folded and activations fused."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from codebooks.arrays import Floats
from tasks.encoders.backbone import RESNET50_STAGES, Backbone
from tasks.kernels import NO_CLAMP, RELU_CLAMP
from tasks.runtime.torch_internals import apply_convolution_relu, has_fused_convolution

_EARLY_UNIT_COUNT = 7  # These units have large activations and small weights, so they run on few images at a time.
_MMAP_THRESHOLD_BYTES = 31 << 20
# (x, clamp, residual) -> max(clamp, convolution(x) + residual). It may overwrite `residual`.
_Convolution = Callable[..., Any]


class FloatResNet:
    """Maps normalized pixels [images, height, width, 3] to features [images, width] in floating point."""

    def __init__(
        self, backbone: Backbone, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.backbone = backbone
        self.dtype = dtype
        # On smooth images the terms of the stem nearly cancel, and bfloat16 would lose too much precision.
        self.stem_dtype = torch.float32 if dtype == torch.bfloat16 else dtype
        self._pooling_weights: dict[int, Tensor] = {}  # side length of a feature map -> weights on the device

        def build_convolution(weight: Tensor, bias: Tensor, stride: int) -> _Convolution:
            return _TorchConvolution(device, self.stem_dtype if weight.shape[1] == 3 else dtype, weight, bias, stride)

        self.layers = _ResNetLayers(weights, build_convolution)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the concatenated pooled outputs of the backbone's taps."""
        x = self.layers.stem(x.permute(0, 3, 1, 2).to(self.stem_dtype), RELU_CLAMP)
        x = functional.max_pool2d(x, kernel_size=3, stride=2, padding=1).to(self.dtype)
        return torch.cat([self._pool_tap(output) for output in self.layers.iter_taps(x, self.backbone.taps)], 1)

    def disable_fusion(self) -> None:
        """Use unfused convolutions, which ONNX export requires."""
        for convolution in (self.layers.stem, *(layer for unit in self.layers.units for layer in unit)):
            if isinstance(convolution, _TorchConvolution):
                convolution.is_fused = False

    def _pool_tap(self, x: Tensor) -> Tensor:
        side = int(x.shape[2])
        if side not in self._pooling_weights:
            weights = _compute_pooling_weights(self.backbone.pooling, side)
            self._pooling_weights[side] = torch.tensor(weights, device=x.device)
        return self._pooling_weights[side] @ x.permute(0, 2, 3, 1).flatten(1, 2).float()


class FixedPointResNet:
    """The equivalent of `FloatResNet` in 16-bit integers. The features of an image do not depend on its batch."""

    def __init__(self, backbone: Backbone, weights: Mapping[str, Tensor]) -> None:
        from tasks.kernels.convolutions import create_convolution, max_pool

        def build_convolution(weight: Tensor, bias: Tensor, stride: int) -> Any:
            return create_convolution(weight.permute(0, 2, 3, 1).numpy(), bias.numpy(), stride)

        self.backbone = backbone
        self.layers = _ResNetLayers(weights, build_convolution)
        self.max_pool = max_pool
        np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)  # After freeing a block of this size, glibc reuses smaller blocks.

    def __call__(self, x: Tensor) -> Tensor:
        """Return the features, with the images divided among torch's threads."""
        partitions = np.array_split(x.numpy(), min(len(x), torch.get_num_threads()))
        with ThreadPoolExecutor(len(partitions)) as threads:
            features = list((threads.map if len(partitions) > 1 else map)(self._compute_features, partitions))
        return torch.from_numpy(np.concatenate(features))

    def _compute_features(self, x: Floats) -> Floats:
        layers, taps = self.layers, self.backbone.taps
        step = max(1, 224**2 // x[0, ..., 0].size)
        stems = (self.max_pool(layers.stem(x[start : start + step], RELU_CLAMP)) for start in range(0, len(x), step))
        unit_count = min(_EARLY_UNIT_COUNT, taps[0])
        activations = np.concatenate([layers.apply_units(stem, slice(unit_count)) for stem in stems])
        return np.hstack([self._pool_tap(output) for output in layers.iter_taps(activations, taps, unit_count)])

    def _pool_tap(self, x: Floats) -> Floats:
        weights = _compute_pooling_weights(self.backbone.pooling, x.shape[1])
        return np.asarray(np.einsum("p,ipc->ic", weights, x.reshape(len(x), len(weights), -1)))


class _ResNetLayers:
    """The ResNet-50 topology over the convolutions that `build(weight, bias, stride)` returns."""

    def __init__(self, weights: Mapping[str, Tensor], build: Callable[[Tensor, Tensor, int], _Convolution]) -> None:
        def fold_norm(name: str, norm: str, shape: tuple[int, int, int], stride: int = 1) -> _Convolution:
            output_count, input_count, side = shape
            weight = weights[f"{name}.weight"].float()
            if weight.shape != (output_count, input_count, side, side):
                raise RuntimeError(f"{name} has the unexpected shape {tuple(weight.shape)}")
            scale, bias, mean, variance = (
                weights[f"{norm}.{parameter}"].float().view(output_count)
                for parameter in ("weight", "bias", "running_mean", "running_var")
            )
            scale = scale * (variance + 1e-5).rsqrt()
            return build(weight * scale[:, None, None, None], bias - mean * scale, stride)

        self.stem = fold_norm("conv1", "bn1", (64, 3, 7), 2)
        self.units = []
        input_channels = 64
        for stage, (channels, unit_count) in enumerate(RESNET50_STAGES, 1):
            for index in range(unit_count):
                unit = f"layer{stage}.{index}"
                stride = 2 if stage > 1 and index == 0 else 1
                reduce = fold_norm(f"{unit}.conv1", f"{unit}.bn1", (channels, input_channels, 1))
                spatial = fold_norm(f"{unit}.conv2", f"{unit}.bn2", (channels, channels, 3), stride)
                expand = fold_norm(f"{unit}.conv3", f"{unit}.bn3", (4 * channels, channels, 1))
                shape = (4 * channels, input_channels, 1)
                shortcut = None if index else fold_norm(f"{unit}.downsample.0", f"{unit}.downsample.1", shape, stride)
                self.units.append((reduce, spatial, expand, shortcut))
                input_channels = 4 * channels

    def apply_units(self, x: Any, units: slice) -> Any:
        for reduce, spatial, expand, shortcut in self.units[units]:
            x = expand(spatial(reduce(x, RELU_CLAMP), RELU_CLAMP), RELU_CLAMP, shortcut(x, NO_CLAMP) if shortcut else x)
        return x

    def iter_taps(self, x: Any, taps: Sequence[int], first_unit: int = 0) -> Iterator[Any]:
        """Yield the output of each tap, given the input `x` of `first_unit`. The next unit may overwrite an output."""
        for tap in taps:
            x = self.apply_units(x, slice(first_unit, tap + 1))
            first_unit = tap + 1
            yield x


class _TorchConvolution:
    def __init__(self, device: torch.device, dtype: torch.dtype, weight: Tensor, bias: Tensor, stride: int) -> None:
        self.weight = weight.to(device, dtype, memory_format=torch.channels_last)
        self.bias = bias.to(device, dtype)
        self.stride = (stride, stride)
        self.padding = (weight.shape[2] // 2, weight.shape[2] // 2)
        self.is_fused = has_fused_convolution(device, dtype)

    def __call__(self, x: Tensor, clamp: np.float32, residual: Tensor | None = None) -> Tensor:
        if clamp == RELU_CLAMP and self.is_fused:
            return apply_convolution_relu(x, self.weight, self.bias, self.padding, self.stride, residual)
        output = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        output = output if residual is None else output.add_(residual)
        return output.relu_() if clamp == RELU_CLAMP else output


@cache
def _compute_pooling_weights(pooling: str, side: int) -> Floats:
    """Return weights [side * side] that sum to 1."""
    window = np.sin(np.pi * (np.arange(side) + 0.5) / side) if pooling == "centre" else np.ones(side)
    return np.asarray(np.outer(window, window).ravel() / window.sum() ** 2, np.float32)
