"""The bit depth that all 16-bit images of an input share."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.image_sources import IMAGE_SIDE, encode_images, open_images, read_rows

DIM_PATH = "data/dim/0.tif"


def write_uniform_image(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((IMAGE_SIDE, IMAGE_SIDE), value, np.uint16)).save(path)


def read_brightness(data="data", **options):
    return read_rows(encode_images(data, **options)).features[:, 0].tolist()


@pytest.fixture(autouse=True)
def training_schema(isolated_environment):
    """The schema of the directory `data`, which has two white images and a dim one at 12 bits."""
    for path, value in {"data/bright/0.tif": 4095, "data/bright/1.tif": 4095, DIM_PATH: 514}.items():
        write_uniform_image(path, value)
    return open_images("data").schema


def test_brightest_image_determines_depth_of_all():
    assert read_brightness() == [255, 255, 32]


@pytest.mark.parametrize(
    "convert",
    [
        str,
        lambda path: Path(path).parent,
        lambda path: [path],
        lambda path: [Path(path).read_bytes()],
        Image.open,
        lambda path: [np.asarray(Image.open(path))],
    ],
)
def test_prediction_uses_training_depth(convert, training_schema, caplog):
    assert read_brightness(convert(DIM_PATH), role="predict", training_schema=training_schema) == [32]
    assert "clipped" not in caplog.text


def test_image_above_training_depth_is_clipped_with_warning(training_schema, caplog):
    write_uniform_image("deeper.tif", 40_000)
    assert read_brightness("deeper.tif", role="predict", training_schema=training_schema) == [255]
    assert "exceed the 12 bits" in caplog.text
    assert "deeper.tif" in caplog.text


def test_one_outlier_does_not_determine_depth(caplog):
    write_uniform_image("data/dim/white.tif", 65535)
    assert read_brightness() == [255, 255, 32, 255]
    assert "clipped to white: dim/white.tif" in caplog.text


def test_images_that_darken_most_others_are_reported(caplog):
    for index in range(2):
        write_uniform_image(f"data/dim/white{index}.tif", 65535)
    assert read_brightness() == [16, 16, 2, 255, 255]
    assert "because of dim/white0.tif" in caplog.text
    assert "images.bits=12" in caplog.text


def test_bits_setting_overrides_detected_depth():
    write_uniform_image("data/dim/white.tif", 65535)
    assert read_brightness(bits=16) == [16, 16, 2, 255]
