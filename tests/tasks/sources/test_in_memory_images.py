"""Images that a Python program passes as paths, bytes, PIL images or arrays."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.encoders.backbone import Backbone
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source
from tests.image_sources import encode_images, open_images, read_rows
from tests.samples import create_striped_image, write_images

LABELS = [0, 0, 1, 1]
PATH_CONVERTERS = {
    "paths": list,
    "strings": lambda paths: tuple(map(str, paths)),
    "series": lambda paths: pd.Series(map(str, paths)),
}
CONVERTERS = PATH_CONVERTERS | {
    "bytes": lambda paths: [path.read_bytes() for path in paths],
    "pil": lambda paths: [Image.open(path) for path in paths],
    "arrays": lambda paths: [np.asarray(Image.open(path)) for path in paths],
    "stacked": lambda paths: np.stack(CONVERTERS["arrays"](paths)),
    "tensor": lambda paths: torch.tensor(CONVERTERS["stacked"](paths)).permute(0, 3, 1, 2) / 255,
    "mixed": lambda paths: [paths[0], paths[1].read_bytes(), Image.open(paths[2]), str(paths[3])],
}


@pytest.fixture(scope="module")
def paths(module_directory):
    write_images(module_directory / "images", 2)
    return sorted(module_directory.glob("images/*/*"))


@pytest.fixture(scope="module")
def reference(paths, module_directory):
    """The encoded source of the directory that contains `paths`."""
    return encode_images(module_directory / "images", cache=module_directory / "cache")


def read_for_prediction(data, reference):
    return read_rows(encode_images(data, role="predict", training_schema=reference.schema))


@pytest.mark.parametrize("kind", CONVERTERS)
def test_training_rows_match_files(kind, paths, reference):
    source = encode_images((CONVERTERS[kind](paths), LABELS))
    assert source.schema.integer_labels
    assert read_rows(source).labels.to_pylist() == list(map(str, LABELS))
    np.testing.assert_array_equal(read_rows(source).features, read_rows(reference).features)


@pytest.mark.parametrize("kind", CONVERTERS)
def test_prediction_rows_match_files_and_bypass_cache(kind, paths, reference):
    rows = read_for_prediction(CONVERTERS[kind](paths), reference)
    assert rows.ids.to_pylist() == (list(map(str, paths)) if kind in PATH_CONVERTERS else [0, 1, 2, 3])
    assert not Path("cache").exists()
    np.testing.assert_array_equal(rows.features, read_rows(reference).features)


def test_evaluation_rows_keep_labels(paths, reference):
    source = encode_images((CONVERTERS["pil"](paths), LABELS), role="test", training_schema=reference.schema)
    assert read_rows(source).labels.to_pylist() == list(map(str, LABELS))


@pytest.mark.parametrize("kind", ["paths", "bytes", "pil", "arrays"])
def test_single_image_needs_no_list(kind, paths, reference):
    [image] = CONVERTERS[kind](paths[:1])
    np.testing.assert_array_equal(read_for_prediction(image, reference).features, read_rows(reference).features[:1])


@pytest.mark.parametrize("image", [b"not an image", "missing.png", None, np.full((9, 9, 3), 2.5)])
def test_prediction_names_row_of_unreadable_image(image, paths, reference):
    with pytest.raises(InputError, match=r"row 2\b.* is unreadable"):
        read_for_prediction([*paths[:2], image, *paths[2:]], reference)


def test_prediction_rejects_truncated_pil_image(paths, reference):
    with pytest.raises(InputError, match="row 0 is unreadable"):
        read_for_prediction([Image.open(io.BytesIO(paths[0].read_bytes()[:2000]))], reference)


def test_skip_unreadable_omits_rows(paths, reference):
    data = [paths[0], b"not an image", "missing.png", paths[1]]
    source = open_source(data, ReadOptions("predict", reference.schema), SourceContext(skip_unreadable=True))
    assert read_rows(source.encode(InProcessExecutor())).ids.to_pylist() == [0, 3]


def test_training_skips_unreadable_image():
    images = [create_striped_image(0, 0, (30, 90)), b"not an image", create_striped_image(1, 0)]
    source = encode_images((images, ["tall", "unreadable", "wide"]))
    assert list(source.skipped) == ["1"]
    assert read_rows(source).ids.to_pylist() == ["0", "2"]
    assert read_rows(source).labels.to_pylist() == ["tall", "wide"]


@pytest.mark.parametrize("convert", [np.asarray, list, lambda features: features[..., None, None]])
def test_backbone_features_are_not_treated_as_images(convert, rng):
    features = rng.random((3, 2048), np.float32)
    source = open_source(convert(features), ReadOptions("predict", Schema(2048, backbone=Backbone())))
    np.testing.assert_array_equal(read_rows(source).features, features)


def test_pixel_array_is_features_unless_backbone_is_specified(paths):
    assert open_source((CONVERTERS["stacked"](paths), LABELS)).schema.backbone is None


def test_model_of_plain_features_rejects_images(paths):
    with pytest.raises(InputError, match="contains images"):
        open_images(CONVERTERS["pil"](paths), role="predict", training_schema=Schema(3))
