"""The crops and augmented views of an image."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tasks.encoders.backbone import Backbone
from tasks.encoders.transforms import load_pixels, plan_crop
from tests.samples import create_striped_image

IMAGE = create_striped_image(1, 0)


def load_view(image, view="centre"):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return load_pixels(buffer.getvalue(), Backbone(), view)


@pytest.fixture(scope="module")
def random_plans():
    return [plan_crop((256, 200), b"payload", Backbone(), f"random-{number}") for number in range(1000)]


@pytest.mark.parametrize("size", [(64, 48), (301, 197), (333, 900), (1, 1), (256, 256)])
def test_centre_view_matches_torchvision(size):
    image = create_striped_image(0, 0, size)
    np.testing.assert_array_equal(load_view(image), transforms.CenterCrop(224)(transforms.Resize(256)(image)))


def test_elongated_image_is_cropped_before_resizing():
    assert (load_view(Image.new("L", (3_000_000, 1), 7)) == 7).all()


def test_mirror_view_flips_centre_view():
    np.testing.assert_array_equal(load_view(IMAGE, "mirror"), load_view(IMAGE)[:, ::-1])


def test_random_view_is_deterministic():
    np.testing.assert_array_equal(load_view(IMAGE, "random-1"), load_view(IMAGE, "random-1"))


def test_random_view_applies_its_crop_box():
    gradient = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (200, 1)))
    buffer = io.BytesIO()
    gradient.save(buffer, "BMP")
    left, _, right, _ = plan_crop(gradient.size, buffer.getvalue(), Backbone(), "random-1").source_box
    pixels = load_pixels(buffer.getvalue(), Backbone(), "random-1")
    assert (pixels.min(), pixels.max()) == (left, right - 1)


def test_random_crop_sizes_match_torchvision_distribution(random_plans):
    actual = [(bottom - top, right - left) for left, top, right, bottom in (plan.source_box for plan in random_plans)]
    torch.manual_seed(0)
    image = Image.new("L", (256, 200))
    expected = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))[2:] for _ in range(1000)]
    assert np.mean(actual, 0) == pytest.approx(np.mean(expected, 0), rel=0.05)
    assert np.std(actual, 0) == pytest.approx(np.std(expected, 0), rel=0.1)


def test_half_of_random_views_are_mirrored(random_plans):
    assert np.mean([plan.is_mirrored for plan in random_plans]) == pytest.approx(0.5, abs=0.05)
