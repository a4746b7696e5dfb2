"""Resizing, cropping and augmentation of an image into the square input of a backbone."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tasks.encoders.backbone import Backbone
from tasks.readers.image_decoding import decode_image

# Any other view name selects a random crop.
CENTRE_VIEW = "centre"
MIRROR_VIEW = "mirror"
_MAX_ASPECT_RATIO = 16  # A more elongated image is cropped first, because resizing it could take gigabytes.
_MIN_RANDOM_AREA_FRACTION = 0.08
_MAX_RANDOM_ASPECT_RATIO = 4 / 3

ImageSize = tuple[int, int]  # (width, height)
_CropBox = tuple[int, int, int, int]  # (left, top, right, bottom)


class CropPlan(NamedTuple):
    """The steps that turn an upright image into a square: crop, resize, crop and mirror."""

    source_box: _CropBox
    resized_size: ImageSize
    output_box: _CropBox
    is_mirrored: bool


def load_pixels(payload: bytes, backbone: Backbone, view: str = CENTRE_VIEW) -> NDArray[np.uint8]:
    """Decode an image and return the pixels [crop, crop, 3] of `view`."""
    image = decode_image(payload, backbone.bits)
    plan = plan_crop(image.size, payload, backbone, view)
    if plan.source_box != (0, 0, *image.size):
        image = image.crop(plan.source_box)
    image = image.resize(plan.resized_size, Image.Resampling[backbone.interpolation.upper()]).crop(plan.output_box)
    return np.asarray(ImageOps.mirror(image) if plan.is_mirrored else image)


def plan_crop(size: ImageSize, payload: bytes, backbone: Backbone, view: str) -> CropPlan:
    """Plan torchvision's `Resize` and `CenterCrop`, or its `RandomResizedCrop` and flip, seeded by `payload`."""
    output_size = (backbone.crop, backbone.crop)
    if view not in (CENTRE_VIEW, MIRROR_VIEW):
        rng = np.random.default_rng([zlib.crc32(payload), *view.encode()])
        return CropPlan(_sample_box(size, rng), output_size, (0, 0, *output_size), rng.random() < 0.5)
    if backbone.squash:
        source_size = size
        resized_size = (backbone.resize, backbone.resize)
    else:
        width, height = source_size = _limit_aspect_ratio(size, _MAX_ASPECT_RATIO)
        resized_size = (int(backbone.resize * width / min(size)), int(backbone.resize * height / min(size)))
    output_box = _centre_box(resized_size, output_size)
    return CropPlan(_centre_box(size, source_size), resized_size, output_box, view == MIRROR_VIEW)


def _sample_box(size: ImageSize, rng: np.random.Generator) -> _CropBox:
    """Sample a crop box. torchvision's sampler is unsuitable, because all threads share its generator."""
    for _ in range(10):
        area = size[0] * size[1] * rng.uniform(_MIN_RANDOM_AREA_FRACTION, 1)
        aspect_ratio = _MAX_RANDOM_ASPECT_RATIO ** rng.uniform(-1, 1)
        width, height = round((area * aspect_ratio) ** 0.5), round((area / aspect_ratio) ** 0.5)
        if 0 < width <= size[0] and 0 < height <= size[1]:
            left, top = map(int, rng.integers([size[0] - width + 1, size[1] - height + 1]))
            return left, top, left + width, top + height
    return _centre_box(size, _limit_aspect_ratio(size, _MAX_RANDOM_ASPECT_RATIO))


def _limit_aspect_ratio(size: ImageSize, max_ratio: float) -> ImageSize:
    max_side = round(max_ratio * min(size))
    return min(size[0], max_side), min(size[1], max_side)


def _centre_box(size: ImageSize, box_size: ImageSize) -> _CropBox:
    left, top = round((size[0] - box_size[0]) / 2), round((size[1] - box_size[1]) / 2)
    return left, top, left + box_size[0], top + box_size[1]
