"""Upgrades of stored formats. tests/released runs them on the files of each release."""

import numpy as np
import pytest

from tasks.storage import migrations

SETTINGS_0_1_0 = {"data": {"validation": 0.2}, "images": {"size": 32}}


def test_patience_is_renamed_to_worker_timeout():
    upgraded = migrations.upgrade_settings({"seed": 1, "compute": {"patience": 60, "workers": 2}})
    assert upgraded == {"seed": 1, "compute": {"worker_timeout": 60, "workers": 2}}


@pytest.mark.parametrize("settings", [{}, {"compute": None}, {"compute": {"worker_timeout": 5}}])
def test_settings_without_patience_are_unchanged(settings):
    assert migrations.upgrade_settings(settings) == settings


def test_run_manifest_keeps_its_own_file_list():
    assert migrations.upgrade_run_manifest({"files": ["a"]})["files"] == ["a"]


def test_runs_without_a_configuration_get_distinct_ones():
    first, second = (migrations.upgrade_run_metrics({"fit_seconds": seconds}) for seconds in (1.0, 1.1))
    assert first["configuration"] != second["configuration"]


@pytest.mark.parametrize(("metrics", "expected"), [({}, 7), ({"backbone_bytes": 0}, 0)])
def test_backbone_bytes_are_computed_only_if_missing(metrics, expected):
    assert migrations.add_backbone_bytes(metrics, lambda: 7)["backbone_bytes"] == expected


@pytest.mark.parametrize(
    ("backbone_name", "data_is_features", "expected_taps"),
    [("resnet50", False, 15), ("resnet50", True, None), ("pixels", False, None)],
)
def test_extension_of_0_1_0_uses_its_taps_for_images(backbone_name, data_is_features, expected_taps):
    settings, _ = migrations.upgrade_extension_settings(
        SETTINGS_0_1_0, None, backbone_name=backbone_name, data_is_features=data_is_features
    )
    assert settings["images"].get("taps") == expected_taps


@pytest.mark.parametrize(
    ("settings", "dtype", "expected_dtype"),
    [
        (SETTINGS_0_1_0, np.float64, np.float32),
        (SETTINGS_0_1_0, np.float16, np.float16),
        ({"data": {"group_equal_rows": True}}, np.float64, np.float64),
    ],
)
def test_extension_of_0_1_0_downcasts_arrays(settings, dtype, expected_dtype):
    data = np.zeros((2, 2), dtype), [0, 1]
    _, (x, _) = migrations.upgrade_extension_settings(settings, data, backbone_name=None, data_is_features=False)
    assert x.dtype == expected_dtype
