"""Batched JPEG decoding and resizing on a GPU, concurrent with the forward pass of the previous batch.

One resize call per image would take longer than the network. Resizing is linear, so each image is multiplied by one
filter matrix per axis, and a batch of images of any sizes takes two batched products. The result matches Pillow's.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, override

import numpy as np
import torch
from PIL import ExifTags
from torch import Tensor

from tasks.encoders.backbone import Backbone
from tasks.encoders.base import CPU_DECODER, EncodedBatch, Encoder, HostPipeline, Payload
from tasks.encoders.image_network import ImageNetwork
from tasks.encoders.transforms import CropPlan, ImageSize, plan_crop
from tasks.readers.image_decoding import open_image
from tasks.runtime.gpu import translate_device_errors
from tasks.runtime.logs import logger

_GPU_DECODER = "gpu"
_MAX_IMAGE_PIXELS = 1 << 24  # The GPU stores a whole batch at full resolution.
_MAX_GROUP_PIXELS = 1 << 26  # The padded size of the images that are resized together.
# The decoders differ in rounding and chroma upsampling. A wrong rotation, crop or channel order far exceeds the limits.
_MAX_MEAN_DIFFERENCE = 4
_MIN_COSINE_SIMILARITY = 0.98
_VALIDATION_IMAGE_COUNT = 32
# EXIF orientation -> (transpose, then flip horizontally, then flip vertically)
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class _AxisSampling(NamedTuple):
    """The positions of the output pixels along one axis of the stored image, in that image's pixels."""

    size: int
    start: int  # `start` and `stop` bound the source box.
    stop: int
    first_centre: float
    step: float  # Negative if the axis is flipped.


class _Geometry(NamedTuple):
    vertical: _AxisSampling
    horizontal: _AxisSampling
    is_transposed: bool


class _Jpeg(NamedTuple):
    payload: bytes
    geometry: _Geometry


class GpuPipeline(HostPipeline):
    """The pipeline for CUDA. The CPU decodes other formats, unusual JPEG files, and batches that nvJPEG rejects."""

    network: ImageNetwork
    payloads_per_call = 16

    def __init__(self, encoder: Encoder, network: ImageNetwork, gpu_decoding: bool) -> None:
        super().__init__(encoder, network)
        self.gpu_decoding = gpu_decoding and encoder.backbone.interpolation in ("bilinear", "bicubic")

    @override
    def prepare_input(self, payload: Payload) -> Any:
        uses_gpu = self.gpu_decoding and self.network.is_gpu_decoder_valid is not False
        jpeg = self._parse_jpeg(payload) if uses_gpu and isinstance(payload, bytes) else None
        return jpeg or super().prepare_input(payload)

    @override
    def start_batch(self, inputs: list[Any]) -> Callable[[], EncodedBatch]:
        jpegs = [item for item in inputs if isinstance(item, _Jpeg)]
        if jpegs and self.network.is_gpu_decoder_valid is None:
            self._validate_decoder(jpegs)
        # The decoder has its own stream, so that synchronizing with it does not wait for the network.
        with torch.cuda.stream(self.network.decoding_stream):
            gpu_pixels = self.decode_jpegs(jpegs) if jpegs and self.network.is_gpu_decoder_valid else None
            if gpu_pixels is None:
                inputs = [self._decode_on_cpu(item) for item in inputs]
            readable = [item for item in inputs if not isinstance(item, str)]
            pixels = self._stack_inputs(readable, gpu_pixels)
            self.network.decoding_stream.synchronize()
        if pixels is None:
            return super().start_batch(inputs)
        pixels.record_stream(torch.cuda.current_stream())
        wait_for_features = self.network.start_forward(pixels)
        problems = [item if isinstance(item, str) else None for item in inputs]
        decoder_counts = Counter(_GPU_DECODER if isinstance(item, _Jpeg) else CPU_DECODER for item in readable)
        return lambda: EncodedBatch(wait_for_features(), problems, dict(decoder_counts))

    def decode_jpegs(self, jpegs: list[_Jpeg]) -> Tensor | None:
        """Return uint8 pixels [images, crop, crop, 3], or None if the GPU cannot decode one of `jpegs`."""
        from torchvision.io import ImageReadMode, decode_jpeg

        try:
            # torch warns that `bytes` are read-only, and torchvision that its decoder is deprecated.
            with translate_device_errors(), warnings.catch_warnings(action="ignore"):
                buffers = [torch.frombuffer(jpeg.payload, dtype=torch.uint8) for jpeg in jpegs]
                images = decode_jpeg(buffers, ImageReadMode.RGB, self.network.device)
                return _resize_images(images, [jpeg.geometry for jpeg in jpegs], self.encoder.backbone)
        except RuntimeError:
            return None

    def _parse_jpeg(self, payload: bytes) -> _Jpeg | None:
        """Return None unless the GPU can decode `payload`. nvJPEG lacks CMYK, and silently pads truncated files."""
        if not (payload.startswith(b"\xff\xd8") and payload.endswith(b"\xff\xd9")):  # The start and end markers.
            return None
        with suppress(Exception):  # Pillow raises many exception types, and the CPU decoder reports them.
            image = open_image(payload)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            is_supported = image.mode == "L" or (image.mode == "RGB" and image.info.get("adobe_transform") != 0)
            if is_supported and image.format == "JPEG" and image.width * image.height <= _MAX_IMAGE_PIXELS:
                upright_size = (image.height, image.width) if _ORIENTATIONS[orientation][0] else image.size
                plan = plan_crop(upright_size, payload, self.encoder.backbone, self.encoder.view)
                return _Jpeg(payload, _compute_geometry(upright_size, orientation, plan))
        return None

    def _decode_on_cpu(self, item: Any) -> Any:
        return super().prepare_input(item.payload) if isinstance(item, _Jpeg) else item

    def _stack_inputs(self, inputs: list[Any], gpu_pixels: Tensor | None) -> Tensor | None:
        """Return the pixels of `inputs` in order, on the GPU. The images that the CPU decoded take one upload."""
        arrays = [item for item in inputs if not isinstance(item, _Jpeg)]
        if not arrays:
            return gpu_pixels
        pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=torch.uint8, pin_memory=True)
        np.stack(arrays, out=pinned.numpy())
        cpu_pixels = pinned.to(self.network.device, non_blocking=True)
        if gpu_pixels is None:
            return cpu_pixels
        gpu_images, cpu_images = iter(gpu_pixels), iter(cpu_pixels)
        return torch.stack([next(gpu_images if isinstance(item, _Jpeg) else cpu_images) for item in inputs])

    def _validate_decoder(self, jpegs: list[_Jpeg]) -> None:
        """Compare the GPU decoder with the CPU decoder. This runs once per process."""
        decoded = {jpeg: self._decode_on_cpu(jpeg) for jpeg in jpegs[:_VALIDATION_IMAGE_COUNT]}
        readable = {jpeg: pixels for jpeg, pixels in decoded.items() if not isinstance(pixels, str)}
        if not readable:
            return
        expected = np.stack(list(readable.values()))
        actual = self.decode_jpegs(list(readable))
        failure = "it rejected files that the CPU decodes" if actual is None else None
        if actual is not None:
            difference = np.abs(actual.cpu().numpy().astype(np.int16) - expected).mean((1, 2, 3)).max()
            actual_features = torch.from_numpy(self.network.start_forward(actual)()).float()
            expected_features = torch.from_numpy(self.network(expected)).float()
            cosine = float(torch.cosine_similarity(actual_features, expected_features).min())
            if difference > _MAX_MEAN_DIFFERENCE or cosine < _MIN_COSINE_SIMILARITY:
                failure = f"the mean pixel difference is {difference:.1f}, and the cosine similarity is {cosine:.3f}"
        self.network.is_gpu_decoder_valid = failure is None
        if failure:
            logger.warning(f"Decoding images on the CPU, because the GPU's JPEG decoder failed validation: {failure}")


def _compute_geometry(upright_size: ImageSize, orientation: int, plan: CropPlan) -> _Geometry:
    """Map `plan`, which refers to the upright image, to the axes of the stored image."""
    is_transposed, *is_flipped = _ORIENTATIONS[orientation]
    axes = []
    for axis, size in enumerate(upright_size):
        start, stop = plan.source_box[axis], plan.source_box[axis + 2]
        step = (stop - start) / plan.resized_size[axis]
        first_centre = start + step * (plan.output_box[axis] + 0.5)
        if plan.is_mirrored and axis == 0:
            first_centre = start + step * (plan.output_box[2] - 0.5)
            step = -step
        if is_flipped[axis]:
            axes.append(_AxisSampling(size, size - stop, size - start, size - first_centre, -step))
        else:
            axes.append(_AxisSampling(size, start, stop, first_centre, step))
    horizontal, vertical = axes
    return _Geometry(horizontal, vertical, True) if is_transposed else _Geometry(vertical, horizontal, False)


def _resize_images(images: Sequence[Tensor], geometries: Sequence[_Geometry], backbone: Backbone) -> Tensor:
    """Resize uint8 images [3, height, width] to uint8 [images, crop, crop, 3]."""
    output = images[0].new_empty(len(images), backbone.crop, backbone.crop, 3)
    for group in _group_by_size(geometries):
        resized = _resize_group([images[index] for index in group], [geometries[index] for index in group], backbone)
        output[_upload_array(np.array(group), output.device)] = resized
    return output


def _group_by_size(geometries: Sequence[_Geometry]) -> Iterator[list[int]]:
    """Yield the indices of images of similar size, because each group is padded to its largest image."""
    sides = [max(geometry.vertical.size, geometry.horizontal.size) for geometry in geometries]
    group: list[int] = []
    for index in sorted(range(len(sides)), key=sides.__getitem__):
        if group and (len(group) + 1) * sides[index] ** 2 > _MAX_GROUP_PIXELS:
            yield group
            group = []
        group.append(index)
    yield group


def _resize_group(images: list[Tensor], geometries: list[_Geometry], backbone: Backbone) -> Tensor:
    axes = np.array([(*item.vertical, *item.horizontal, item.is_transposed) for item in geometries], np.float32)
    vertical, horizontal, is_transposed = _upload_array(axes, images[0].device).split(len(_AxisSampling._fields), 1)
    padded = _pad_images(images).half()  # [images, 3, height, width]
    height, width = padded.shape[2:]
    narrowed = (padded.flatten(1, 2) @ _build_filters(horizontal, width, backbone).mT).clamp_(0, 255)
    resized = _build_filters(vertical, height, backbone)[:, None] @ narrowed.unflatten(1, (3, height))
    resized = resized.round_().clamp_(0, 255).to(torch.uint8)
    return torch.where(is_transposed[..., None, None] > 0, resized.mT, resized).permute(0, 2, 3, 1)


def _pad_images(images: list[Tensor]) -> Tensor:
    """Stack images of different sizes. The padding is adjacent memory, to which the filters give zero weight."""
    heights, widths = np.array([image.shape[1:] for image in images]).T[..., None, None]  # [images, 1, 1]
    height, width = (8 * int(np.ceil(sides.max() / 8)) for sides in (heights, widths))  # For cuBLAS's fast kernels.
    value_counts = 3 * heights * widths
    rows = heights * np.arange(3)[:, None] + np.minimum(np.arange(height), heights - 1)
    row_starts = value_counts.cumsum(0) - value_counts + widths * rows  # [images, 3, height]
    values = torch.cat([*(image.flatten() for image in images), images[0].new_zeros(width)])
    return values.unfold(0, width, 1)[_upload_array(row_starts, values.device)]


def _build_filters(axes: Tensor, length: int, backbone: Backbone) -> Tensor:
    """Return float16 filters [images, crop, length] for rows of `_AxisSampling`. Downscaling widens the filter."""
    _, start, stop, first_centre, step = axes.T[..., None, None]
    pixels = torch.arange(length, device=axes.device) + 0.5
    centres = first_centre + step * torch.arange(backbone.crop, device=axes.device)[:, None]
    # Pixels outside the source box have an infinite distance.
    distances = (pixels.where((pixels > start) & (pixels < stop), torch.inf) - centres).abs_()
    distances.div_(step.abs().clamp(min=1))
    if backbone.interpolation == "bilinear":
        weights = distances.neg_().add_(1).clamp_(min=0)
    else:  # Keys's cubic kernel, with a = -0.5.
        x = distances.clamp_(max=2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    normalized: Tensor = weights.div_(weights.sum(2, keepdim=True))
    return normalized.half()


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
