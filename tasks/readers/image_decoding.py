"""Decoding of image payloads to upright 8-bit RGB, and serialization of in-memory images to payloads.

A payload is the content of an image file, or for in-memory pixels the content of an .npy file.
"""

import io
import os
import re
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from tasks.storage.paths import S3Path, parse_storage_path

PATH_TYPES = (str, os.PathLike, S3Path)
BYTES_TYPES = (bytes, bytearray, memoryview)
CHANNEL_COUNTS = (1, 3, 4)
# An explicit list prevents Pillow from passing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_BIT_DEPTHS = (8, 10, 12, 14, 16)  # The depths that sensors store in 16-bit files.
_8_BIT_HEADER = re.compile(rb"\xff\xd8|\x89PNG.{20}[^\x10]", re.DOTALL)  # JPEG, or PNG of at most 8 bits.
_16_BIT_COLOUR_MODE = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's raw modes.


class UnreadableError(Exception):
    """A payload cannot be read or decoded. The message gives the reason."""


def open_image(payload: bytes) -> ImageFile.ImageFile:
    """Parse the header of an image file."""
    return Image.open(io.BytesIO(payload), formats=_FORMATS)


def decode_image(payload: bytes, bits: int = 16) -> Image.Image:
    """Return the upright RGB image. In 16-bit data, the value `2**bits - 1` maps to white."""
    if payload.startswith(np.lib.format.MAGIC_PREFIX):
        return _convert_to_rgb(Image.fromarray(_scale_to_uint8(np.load(io.BytesIO(payload)), bits)))
    image = open_image(payload)
    if bits < 16 and _is_16_bit_colour(image):
        return _convert_to_rgb(Image.fromarray(_scale_to_uint8(_decode_16_bit_colour(payload), bits)))
    ImageOps.exif_transpose(image, in_place=True)
    return _convert_to_rgb(image, bits)


def measure_bit_depth(payload: bytes) -> int:
    """Return the lowest sensor depth that fits the maximum value of a 16-bit image, or 0 for any other payload."""
    if _8_BIT_HEADER.match(payload):
        return 0
    with suppress(Exception):  # Pillow raises many exception types, and the encoder reports them.
        values = _read_raw_values(payload)
        if values is not None and values.dtype.kind in "iu" and values.itemsize > 1:
            max_value = (values[..., :3] if values.ndim == 3 else values).max()
            return next((bits for bits in _BIT_DEPTHS if max_value < 2**bits), 0)
    return 0


def serialize_image(image: Any) -> bytes:
    """Return the payload of a path, bytes, a PIL image or a pixel array, or raise `UnreadableError`."""
    if isinstance(image, BYTES_TYPES):
        return bytes(image)
    buffer = io.BytesIO()
    try:
        if isinstance(image, PATH_TYPES):
            return parse_storage_path(image).read_bytes()
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
            image = upright if upright.mode.startswith(("I", "F")) else _convert_to_rgb(upright)
        elif getattr(image, "ndim", 0) < 2:
            raise ValueError(f"expected a path, bytes, a PIL image or a pixel array, not {type(image).__name__}")
        np.save(buffer, _normalize_pixel_array(np.asarray(image)), allow_pickle=False)
    except (OSError, ValueError, SyntaxError) as error:  # Pillow loads pixels lazily, so decoding can fail here.
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None
    return buffer.getvalue()


def _normalize_pixel_array(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous array [height, width] or [height, width, channels]."""
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS and pixels.shape[0] in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    has_invalid_shape = pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS)
    if has_invalid_shape or pixels.dtype.kind not in "biuf":
        raise ValueError(f"{pixels.dtype} of shape {pixels.shape} is not (height, width) with 1, 3 or 4 channels")
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    elif pixels.dtype.kind in "iu" and pixels.itemsize != 2 and 0 <= pixels.min() <= pixels.max() <= 255:
        pixels = pixels.astype(np.uint8)  # Only a 16-bit dtype indicates a higher bit depth.
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _convert_to_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    """Scale to 8 bits, and composite transparent pixels over white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _scale_to_uint8(values, bits)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _read_raw_values(payload: bytes) -> NDArray[Any] | None:
    """Return the unscaled pixel values, or None if the header indicates 8 bits."""
    if payload.startswith(np.lib.format.MAGIC_PREFIX):
        return np.asarray(np.load(io.BytesIO(payload)))
    image = open_image(payload)
    if _is_16_bit_colour(image):
        return _decode_16_bit_colour(payload)
    return np.asarray(image) if image.mode.startswith("I") else None


def _scale_to_uint8(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Scale 16-bit or floating-point values, which Pillow's conversion would clip."""
    if values.dtype == np.uint8:
        return values
    limit = 1 if values.dtype.kind == "f" else 65535
    if not 0 <= values.min() <= values.max() <= limit:
        raise ValueError(f"pixel values are outside the range from 0 to {limit}, so their scale is unknown")
    white_level = min(limit, 2**bits - 1)
    return np.asarray(np.rint(np.minimum(values, white_level) * np.float32(255 / white_level)), np.uint8)


def _is_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    return any(_16_BIT_COLOUR_MODE.search(str(tile.args)) for tile in image.tile)


def _decode_16_bit_colour(payload: bytes) -> NDArray[np.uint16]:
    """Decode twice: Pillow keeps only the high byte, and with the opposite byte order it returns the low byte."""
    swapped = open_image(payload)
    swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
    high, low = (np.asarray(ImageOps.exif_transpose(image), np.uint16) for image in (open_image(payload), swapped))
    return np.asarray(high << 8 | low, np.uint16)


def _swap_byte_order(arguments: Any) -> Any:
    """Swap the byte order in a decoder's arguments, which are a raw mode or a tuple that starts with one."""
    if not isinstance(arguments, str):
        return (_swap_byte_order(arguments[0]), *arguments[1:])
    order = sys.byteorder[0].upper() if arguments.endswith("N") else arguments[-1]
    return arguments[:-1] + ("L" if order == "B" else "B")
