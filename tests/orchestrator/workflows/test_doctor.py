"""`manyheads doctor` in the calling process, and the time estimates that its rates enable."""

import json
import re
from pathlib import Path

import pytest
import torch

from orchestrator.cli.entry_point import main
from orchestrator.pipeline.planning import MeasuredRates, read_rates, update_rates
from orchestrator.workflows import doctor
from orchestrator.workflows.doctor import CheckError, NodeCheck, compare_features_with_cpu, compare_head_with_cpu
from tasks.encoders.backbone import Backbone
from tasks.encoders.image_network import load_image_network
from tasks.encoders.pretrained import ImageEncoder
from tasks.heads.base import get_config_class
from tasks.runtime.executor import Device
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.storage.files import StorageProbe
from tests.mock_cuda import MockGraph, mock_cuda
from tests.samples import write_images

MODEL_FLAGS = ["--head", "linear", "--backbone", "pixels"]
DOCTOR_COMMAND = ["doctor", "--workers", "0", "--json", *MODEL_FLAGS]


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(doctor, "MIN_TIMED_SECONDS", 0.001)
    monkeypatch.setattr(doctor, "MAX_TIMED_ROWS", 64)
    monkeypatch.setattr(doctor, "MAX_BLOCK_COLUMNS", 2)
    monkeypatch.setattr(doctor, "_get_driver_version", lambda: "")
    yield
    GPU_TENSOR_CACHE.clear()
    load_image_network.cache_clear()


@pytest.fixture
def run_doctor(capsys):
    """A function that returns the doctor's results by check name."""

    def run_command(*flags, expected_status=0):
        assert main([*DOCTOR_COMMAND, *flags]) == expected_status
        return {result["check"]: result for node in json.loads(capsys.readouterr().out).values() for result in node}

    return run_command


@pytest.fixture
def get_plan(capsys):
    """A function that returns the rows of a dry run's plan."""

    def run_command(*flags):
        assert main(["train", *flags, "--out", "run", "--workers", "0", "--device", "cpu", "--dry-run"]) == 0
        return dict(re.split(r" {2,}", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())

    return run_command


def store_rates(images=None, paces=None):
    update_rates(Path("cache"), False, False, MeasuredRates(images or {}, paces or {}))


@pytest.mark.slow
def test_doctor_runs_all_checks_and_writes_only_to_cache(run_doctor):
    Path("photos").mkdir()
    results = run_doctor("photos", "--out", "run", "--device", "cpu")
    assert list(results) == ["MLflow", "versions", "storage", "device", "decoding", "extraction", "linear"]
    assert {path.name for path in Path().iterdir()} <= {"photos", "cache", "local"}


@pytest.mark.slow
def test_dry_run_estimates_times_from_measured_rates(run_doctor, get_plan):
    write_images("photos", 4)
    stages = ("extraction time", "training time")
    assert all("manyheads doctor" in get_plan("photos", *MODEL_FLAGS)[stage] for stage in stages)
    run_doctor("--device", "cpu")
    assert all(get_plan("photos", *MODEL_FLAGS)[stage].startswith("about") for stage in stages)
    [identity] = read_rates(Path("cache"), on_gpu=False, on_ray=False).images_per_second
    store_rates(images={identity: 8 / 600})
    assert get_plan("photos", *MODEL_FLAGS)["extraction time"] == "about 10 min"


def test_training_estimate_is_proportional_to_epochs_and_measured_time(blobs, get_plan):
    def estimate_minutes(time_ratio, epochs):
        store_rates(paces={"mlp": time_ratio})
        return int(get_plan("train.csv", f"--set=head.epochs={epochs}")["training time"].split()[1])

    minutes = estimate_minutes(1, 10**6)
    assert minutes > 10
    assert estimate_minutes(2, 10**6) == pytest.approx(2 * minutes, abs=1)
    assert estimate_minutes(1, 2 * 10**6) == pytest.approx(2 * minutes, abs=1)


def test_training_time_is_not_estimated_for_cpu_only_heads(blobs, get_plan):
    assert get_plan("train.csv", "--head", "svm")["training time"].startswith("not estimated")


def test_invalid_rates_file_is_ignored(blobs, get_plan):
    Path("cache").mkdir()
    Path("cache/rates-process.json").write_text('{"images": 3, "paces": {"mlp": "fast"}}')
    assert "manyheads doctor" in get_plan("train.csv")["training time"]


@pytest.mark.slow
def test_failed_checks_do_not_stop_other_checks(run_doctor):
    Path("file.db").write_text("not a directory")
    results = run_doctor("missing", "--device", "cpu", "--tracking-uri", "sqlite:///file.db/runs.db", expected_status=1)
    assert {name for name, result in results.items() if not result["ok"]} == {"MLflow", "storage"}
    assert results["linear"]["ok"]


def test_doctor_rejects_cpu_only_head():
    assert main([*DOCTOR_COMMAND, "--head", "svm"]) == 2


def test_version_mismatch_fails_check():
    check = NodeCheck(doctor.get_package_versions() | {"torch": "1.0"}, StorageProbe())
    result, _ = check.run(Device("cpu")).results
    assert not result.ok
    assert re.search(r"torch 2\S+, not 1.0$", result.text)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a GPU that torch cannot use")
def test_unusable_gpu_fails_device_check(run_doctor, monkeypatch):
    monkeypatch.setattr(doctor, "_get_driver_version", lambda: "470.1")
    assert "cannot use one" in run_doctor(expected_status=1)["device"]["text"]


@pytest.mark.slow
def test_gpu_results_are_compared_with_cpu(run_doctor):
    with mock_cuda():
        results = run_doctor("--head", "mlp,kernel")
    assert "GB free" in results["device"]["text"]
    assert results["extraction on CUDA"]["ok"]
    assert results["mlp on CUDA"]["text"] == "matches the CPU, using cuda bfloat16 resident graph"
    assert set(read_rates(Path("cache"), on_gpu=True, on_ray=False).time_factors) == {"linear", "mlp", "kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(("operator_name", "message"), [("index_select", "correlate at only"), ("cat", "same weights")])
def test_corrupt_gpu_operator_fails_head_check(operator_name, message):
    def corrupt_input(operator, arguments):
        if operator.overloadpacket.__name__ == operator_name:
            tensor = arguments[0][0] if operator_name == "cat" else arguments[0]
            if tensor.ndim == 2:
                tensor.host_tensor.copy_(-tensor.host_tensor.abs())

    with mock_cuda() as gpu, pytest.raises(CheckError, match=message):
        gpu.before_kernel = corrupt_input
        compare_head_with_cpu(get_config_class("linear"), Path())


@pytest.mark.slow
def test_broken_graph_replay_fails_head_check(monkeypatch):
    monkeypatch.setattr(MockGraph, "replay", lambda graph: None)
    with mock_cuda(), pytest.raises(CheckError, match="slow path"):
        compare_head_with_cpu(get_config_class("linear"), Path())


@pytest.mark.slow
def test_corrupt_gpu_convolution_fails_extraction_check(weights):
    def corrupt_input(operator, arguments):
        if "convolution" in str(operator):
            arguments[0].host_tensor.copy_(arguments[0].host_tensor.flip(1))

    encoder = ImageEncoder(Backbone(resize=32, crop=32))
    with mock_cuda() as gpu:
        assert compare_features_with_cpu(encoder).startswith("matches the CPU")
        gpu.before_kernel = corrupt_input
        with pytest.raises(CheckError, match="cosine similarity of only"):
            compare_features_with_cpu(encoder)
