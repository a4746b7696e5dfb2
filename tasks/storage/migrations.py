"""Upgrade what earlier releases stored to the current formats, on reading.

This is the only module that knows those formats, so names and defaults of earlier releases are literals here. No
function modifies a file or its own arguments. A key that a later release added with a default needs no migration.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.storage.files import compute_fingerprint

_RUN_FILES_0_1_0 = (
    "model",
    "codebook.csv",
    "columns.csv",
    "scored.parquet",
    "details.json",
    "skipped.json",
    "settings.yaml",
    "metrics.json",
    "run.json",
)
_RESNET50_TAP_0_1_0 = 15


def upgrade_run_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Add `files` to a run.json of 0.1.0. A listed file may not exist, and `model` is a directory."""
    return {"files": list(_RUN_FILES_0_1_0), **manifest}


def upgrade_run_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Add `code` and `configuration` to a metrics.json of 0.1.0."""
    upgraded = dict(metrics)
    if "code" not in metrics:
        upgraded["code"] = re.split("[:,]", metrics.get("method", ""))[0]
    if "configuration" not in metrics:
        # The timings make this fingerprint unique, so a comparison pools the run with no other.
        upgraded["configuration"] = compute_fingerprint(metrics)
    return upgraded


def add_backbone_bytes[Metrics: Mapping[str, Any]](metrics: Metrics, compute: Callable[[], int]) -> Metrics:
    """Add `backbone_bytes` to a metrics.json of 0.1.0. `compute` is called only if the key is missing."""
    if "backbone_bytes" in metrics:
        return metrics
    return {**metrics, "backbone_bytes": compute()}  # type: ignore[return-value]


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `compute.patience`, which releases up to b8f1a3f wrote to settings.yaml, to `compute.worker_timeout`."""
    compute = settings.get("compute")
    if not (isinstance(compute, Mapping) and "patience" in compute):
        return dict(settings)
    compute = dict(compute)
    compute.setdefault("worker_timeout", compute.pop("patience"))
    return {**settings, "compute": compute}


def upgrade_extension_settings(
    settings: Mapping[str, Any], data: Any, *, backbone_name: str | None, data_is_features: bool
) -> tuple[dict[str, Any], Any]:
    """Reproduce the split and the features of a released run, so that the run can be extended.

    Releases up to b8f1a3f trained on a backbone's features without a table's other columns and n-grams.
    0.1.0 did not group equal rows, tapped only the last unit of ResNet-50, and stored arrays in 32 bits.

    Args:
        settings: The run's settings.yaml.
        data: The training data that the caller passed, or None.
        backbone_name: The name of the run's backbone, if it has one.
        data_is_features: Whether the training data is a directory of extracted features.

    Returns:
        The settings and the data. Both are unchanged for a run of the current release.
    """
    upgraded = dict(settings)
    if backbone_name and "combine" not in settings["images"]:
        upgraded["images"] = {**settings["images"], "combine": False}
    if "group_equal_rows" in settings["data"]:
        return upgraded, data
    from scipy import sparse

    upgraded["data"] = {**settings["data"], "group_equal_rows": False}
    if backbone_name == "resnet50" and not data_is_features:
        upgraded["images"] = {**upgraded["images"], "taps": _RESNET50_TAP_0_1_0}
    if isinstance(data, tuple) and not sparse.issparse(data[0]):
        features = np.asarray(data[0])
        data = features if features.dtype == np.float16 else features.astype(np.float32), data[1]
    return upgraded, data


def upgrade_preprocessor_arrays(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Drop the empty `mean` and `factor` that scaling.safetensors of model version 1 holds for sparse heads."""
    return {name: array for name, array in arrays.items() if array.size or name not in ("mean", "factor")}
