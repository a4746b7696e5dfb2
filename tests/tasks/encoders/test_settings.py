"""Validation of the `images` settings, and the backbone that they select."""

from pathlib import Path

import pytest

from codebooks import InputError
from tasks.encoders.backbone import Backbone
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.settings import ImageSettings

CACHE = Path("cache")


@pytest.mark.parametrize(
    ("name", "value"), [("size", 4), ("resize", 9999), ("taps", "16"), ("views", -1), ("bits", 7), ("max_tokens", 7)]
)
def test_settings_reject_out_of_range_value(name, value):
    with pytest.raises(InputError, match=f"images.{name}.*{value}"):
        ImageSettings(**{name: value})


def test_default_backbone_taps_two_stages_without_cropping():
    backbone = ImageSettings(size=96).resolve_backbone(CACHE)
    assert (backbone.taps, backbone.pooling, backbone.width, backbone.resize) == ((12, 15), "centre", 3072, 96)


def test_last_layer_keeps_pretraining_crop():
    assert ImageSettings().resolve_backbone(CACHE, last_layer=True) == Backbone()


def test_max_tokens_requires_a_sentence_model():
    with pytest.raises(InputError, match="requires a sentence model"):
        ImageSettings(max_tokens=16).resolve_backbone(CACHE)


def test_taps_require_resnet50():
    with pytest.raises(InputError, match="require a ResNet-50"):
        ImageSettings("pixels", taps=12).resolve_backbone(CACHE)


@pytest.mark.slow
def test_unregistered_timm_name_is_rejected():
    with pytest.raises(InputError, match="Unknown backbone"):
        ImageSettings("hf-hub:someone/something").resolve_backbone(CACHE)


def test_backbone_json_round_trip_keeps_stored_key():
    backbone = Backbone(std=(1.0, 2.0, 3.0), bits=12).with_taps([3, 9], "centre")
    assert backbone.to_json()["deviation"] == backbone.std
    assert Backbone.from_json(backbone.to_json(), CACHE) == backbone


def test_encoder_identity_matches_released_caches():
    assert (
        create_encoder(ImageSettings().resolve_backbone(CACHE), "mirror").identity
        == "images-v1/b2d58ad38297210586c0d33dfe7173ea/mirror"
    )
