"""Decoding of image payloads, including 16-bit files."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tasks.readers.image_decoding import UnreadableError, decode_image, measure_bit_depth, serialize_image
from tests.samples import create_striped_image

IMAGE = create_striped_image(0, 0, (24, 24))
GREY = np.asarray(IMAGE.convert("L"))


def save_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_pixels(payload, bits=16):
    return np.asarray(decode_image(payload, bits)).astype(int)


def save_colour_png(values):
    """Return a PNG file with 16-bit colour, which Pillow cannot write."""

    def create_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", *IMAGE.size, 16, 2, 0, 0, 0))
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT", rows) + create_chunk(b"IEND", b"")


def save_colour_tiff(values, is_compressed=False):
    """Return a TIFF file with 16-bit colour, which Pillow cannot write."""
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    side = IMAGE.width
    tags = {
        256: side,
        257: side,
        258: 16,
        259: 8 if is_compressed else 1,
        262: 2,
        273: 8,
        277: 3,
        278: side,
        279: len(data),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


WRITERS_16_BIT = {
    "grey-tiff": lambda values: save_image(Image.fromarray(values[..., 0]), "TIFF"),
    "grey-png": lambda values: save_image(Image.fromarray(values[..., 0]), "PNG"),
    "grey-pgm": lambda values: save_image(Image.fromarray(values[..., 0]), "PPM"),
    "colour-png": save_colour_png,
    "colour-tiff": save_colour_tiff,
    "colour-deflate-tiff": lambda values: save_colour_tiff(values, is_compressed=True),
    "colour-array": serialize_image,
}


@pytest.mark.parametrize(
    ("image", "image_format"),
    [
        *((Image.fromarray(GREY).convert(mode), "PNG") for mode in ("RGB", "P", "RGBA", "LA")),
        (Image.fromarray(GREY).convert("CMYK"), "TIFF"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    ],
)
def test_decode_image_converts_every_mode_to_rgb(image, image_format):
    assert np.abs(decode_pixels(save_image(image, image_format)) - GREY[..., None]).max() <= 1


@pytest.mark.parametrize("writer", WRITERS_16_BIT)
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_measured_bit_depth_restores_8_bit_pixels(bits, writer):
    pixels = np.asarray(IMAGE)
    payload = WRITERS_16_BIT[writer](np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16))
    expected = pixels[..., :1] if writer.startswith("grey") else pixels
    assert np.abs(decode_pixels(payload, measure_bit_depth(payload)) - expected).max() <= 1


def test_decode_image_composites_transparency_over_white():
    assert (decode_pixels(save_image(Image.new("RGBA", (9, 9), (0, 0, 0, 0)))) == 255).all()


@pytest.mark.parametrize("convert", [bytes, lambda payload: Image.open(io.BytesIO(payload))])
def test_exif_orientation_is_applied(convert):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    payload = serialize_image(convert(save_image(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)))
    np.testing.assert_array_equal(decode_pixels(payload), IMAGE)


def test_decode_image_rejects_oversized_header():
    with pytest.raises(Image.DecompressionBombError):
        decode_image(b"P6 60000 60000 255\n")


@pytest.mark.parametrize("value", [None, "missing.png", np.zeros((9, 9, 2))])
def test_serialize_image_rejects_non_images(value):
    with pytest.raises(UnreadableError):
        serialize_image(value)
