"""The decision to start Ray, and the dry run."""

from pathlib import Path

import pytest
from sklearn.linear_model import LogisticRegression

from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.planning import (
    estimate_encoding_seconds,
    estimate_run,
    estimate_training_resources,
    resolve_compute,
)
from orchestrator.pipeline.preparation import StageCache, open_inputs
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, Backbone
from tasks.heads.base import NOMINAL_CORE
from tests.samples import write_images


@pytest.mark.parametrize(
    ("options", "expected_workers"),
    [
        pytest.param({}, 0, id="small workload"),
        pytest.param({"workers": 3}, 3, id="explicit workers"),
        pytest.param({"settings": {"head.epochs": 10**5}}, None, id="large workload"),
        pytest.param({"columns_per_actor": 1}, None, id="explicit block size"),
        pytest.param({"address": "local"}, None, id="explicit address"),
        pytest.param({"head": "ridge", "baselines": True}, 0, id="short baselines"),
        pytest.param(
            {"head": "ridge", "baselines": True, "settings": {"baseline_seconds": 600}}, None, id="long baselines"
        ),
    ],
)
def test_ray_starts_only_on_request_or_for_a_large_workload(options, expected_workers, blobs):
    experiment = build_experiment(data="train.csv", out="run", device="cpu", **options)
    compute, _ = resolve_compute(experiment.compute, [open_inputs(experiment, StageCache())])
    assert compute.workers == expected_workers


@pytest.mark.parametrize(("core_count", "expected_workers"), [(8, 0), (9, None)])
def test_large_sparse_run_starts_ray_only_if_threads_leave_cores_idle(core_count, expected_workers, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: core_count)
    monkeypatch.setattr("orchestrator.pipeline.planning.SPARSE_ROW_SECONDS", 1000)
    Path("train.svm").write_text("0 1:1\n1 900:1\n" * 5)
    experiment = build_experiment(data="train.svm", out="run")
    compute, _ = resolve_compute(experiment.compute, [open_inputs(experiment, StageCache())])
    assert compute.workers == expected_workers


@pytest.mark.parametrize(("max_values", "expected_workers"), [(1 << 25, 0), (1, None)])
def test_scikit_learn_heads_start_ray_only_for_large_data(max_values, expected_workers, blobs, monkeypatch):
    monkeypatch.setattr("orchestrator.pipeline.planning.MAX_WINDOW_VALUES", max_values)
    experiment = build_experiment(data="train.csv", out="run", head=LogisticRegression())
    compute, _ = resolve_compute(experiment.compute, [open_inputs(experiment, StageCache())])
    assert compute.workers == expected_workers


@pytest.mark.parametrize(("labels_per_row", "expected_folds"), [(3, 5), (20, 1), (100, 0)])
def test_many_labels_per_row_reduce_the_default_fits(labels_per_row, expected_folds):
    settings = build_experiment(data="train.csv", out="run").data
    assert settings.create_splitter(3000, False, False, 3000 * labels_per_row).folds == expected_folds


@pytest.mark.parametrize(("partition_values", "is_parallel"), [(1 << 25, False), (1, True)])
def test_ridge_plans_workers_for_its_partitions_of_rows(partition_values, is_parallel, blobs, monkeypatch):
    monkeypatch.setattr("tasks.training.sums.PARTITION_VALUES", partition_values)
    experiment = build_experiment(data="train.csv", out="run", head="ridge", settings={"head.units": 0})
    resources = estimate_training_resources(*open_inputs(experiment, StageCache()), column_count=7)
    assert (resources.max_tasks > 1) == is_parallel


def test_dry_run_describes_the_blocks_and_writes_no_run(blobs):
    experiment = build_experiment(data="train.csv", out="run", head="linear", columns=7, columns_per_actor=2, workers=0)
    assert estimate_run(experiment)["blocks"] == "4"
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "weight_count", "width", "crop", "expected_flops"),
    [
        ("timm/vit_small_patch14_dinov2.lvd142m", 22e6, 384, 518, 94e9),
        ("timm/vit_base_patch32_224", 88e6, 768, 224, 8.8e9),
        ("timm/convnext_tiny", 28e6, 768, 224, 9e9),
    ],
)
def test_encoding_time_follows_the_backbone_size(name, weight_count, width, crop, expected_flops):
    with Path(BACKBONE_WEIGHTS_FILE).open("wb") as file:
        file.truncate(int(4 * weight_count))
    seconds = estimate_encoding_seconds(Backbone(name, "source", width, crop, crop))
    assert seconds == pytest.approx(expected_flops / NOMINAL_CORE.flops_per_second, rel=0.3)


@pytest.mark.parametrize(("size", "expected_workers"), [(224, 0), (2048, None)])
def test_ray_starts_for_a_few_large_images(size, expected_workers):
    write_images("images", 12)
    experiment = build_experiment(data="images", out="run", device="cpu", head="ridge", size=size)
    compute, _ = resolve_compute(experiment.compute, [open_inputs(experiment, StageCache())])
    assert compute.workers == expected_workers
