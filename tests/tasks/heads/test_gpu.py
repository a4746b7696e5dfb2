"""The CUDA code paths of training and prediction, on the mock GPU."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestrator
from codebooks import design
from tasks.heads.gradient import batches, schedule
from tasks.heads.gradient.autograd import TrainingCheckpoint
from tasks.heads.stacked import definitions, narrow
from tasks.preprocessing.vectors import Project
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.runtime.gpu import GPU_TENSOR_CACHE, MAX_RESIDENT_FRACTION
from tasks.training.blocks import BlockTask
from tests.mock_cuda import MockGraph, mock_cuda
from tests.samples import load_split, read_csv_rows, train_small_model
from tests.tasks.heads.helpers import assert_results_close, create_config, create_request, load_predictor, read_features

SIGNS = design(4, 3, "hadamard").matrix * np.int8([[1], [1], [0], [1]])  # every column omits one class
HEAD_SETTINGS = {"mlp": {"hidden": 20}, "paper": {"epochs": 1}, "resnet18": {"epochs": 1, "batch_size": 70}}
TOTAL_ROWS = 205
TRAINING_ROWS = 164
FEATURE_COUNT = 36
ALIGNED_FEATURE_COUNT = 40


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def comparable_devices(monkeypatch):
    """Make the CPU take the same steps as a float32 GPU, and clear the GPU cache afterwards."""
    monkeypatch.setattr(
        "tasks.runtime.devices.has_bfloat16", lambda device: device.type == "cuda" and torch.cuda.is_bf16_supported()
    )
    monkeypatch.setattr(narrow, "MIN_GRADIENT_FRACTION", 0)
    yield
    GPU_TENSOR_CACHE.clear()


def write_split(path, seed):
    labels = np.arange(TOTAL_ROWS) % 4
    np.savez(path, X=np.random.default_rng(seed).normal(np.eye(FEATURE_COUNT)[labels] * 4).reshape(-1, 6, 6), y=labels)
    return load_split(path, "0123")


@pytest.fixture(scope="module")
def split(module_directory):
    return write_split(module_directory / "data.npz", seed=0)


@pytest.fixture(scope="module")
def subset(split):
    return split.training


@pytest.fixture(scope="module")
def other_features(module_directory):
    return write_split(module_directory / "other.npz", seed=1).training.features


def create_small_config(name, subset, **settings):
    defaults = {"epochs": 2, "batch_size": 30, "learning_rate": 0.01} | HEAD_SETTINGS.get(name, {})
    return create_config(name, subset, **defaults | settings)


def train_head(name, subset, device="cuda", columns=range(1), directory=None, **settings):
    request = create_request(subset, SIGNS, columns, device, directory=directory)
    return create_small_config(name, subset, **settings).trainer.train_block(request)


def count_uploaded_rows(gpu):
    """Count the feature rows that were uploaded asynchronously, from pinned memory."""
    shapes = [call.shapes[0] for call in gpu.calls if call.kind == "upload" and not call.is_blocking]
    return sum(shape[0] for shape in shapes if shape[1:] == (FEATURE_COUNT,))


def count_blocking_calls(gpu):
    return sum(call.is_blocking for call in gpu.calls)


@pytest.mark.parametrize(("data_path", "free_bytes"), [("resident", 1 << 30), ("streamed", 1000)])
@pytest.mark.parametrize(
    ("name", "column_count", "batch_size"),
    [("mlp", 2, 15), ("linear", 2, 15), mark_slow("paper", 1, 30), mark_slow("cnn", 1, 15)],
)
def test_graph_training_matches_cpu(name, column_count, batch_size, data_path, free_bytes, subset, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_WINDOW_VALUES", 60 * FEATURE_COUNT)
    monkeypatch.setattr(batches, "MAX_UPLOAD_VALUES", 25 * ALIGNED_FEATURE_COUNT)
    expected = train_head(name, subset, "cpu", range(column_count), batch_size=batch_size)
    with mock_cuda(bfloat16=False, free_bytes=free_bytes):
        actual = train_head(name, subset, "cuda", range(column_count), batch_size=batch_size)
    assert actual.device == f"cuda float32 {data_path} graph"
    assert_results_close(actual, expected)


@pytest.mark.slow
def test_resnet18_graph_matches_cpu_augmentation_and_batch_norm(subset):
    expected = train_head("resnet18", subset, "cpu")
    with mock_cuda(bfloat16=False) as gpu:
        actual = train_head("resnet18", subset)
    assert actual.device == "cuda float32 resident graph"
    assert len(gpu.graphs) == 2
    assert_results_close(actual, expected, 1e-3)


class TestStackedGraphs:
    @pytest.fixture(scope="class", params=[("mlp", 54), ("linear", 37), mark_slow(("paper", 78))], ids=str)
    @staticmethod
    def traces(request, subset):
        """The mock GPUs after one epoch and after two, and the limit on a graph's kernel count."""
        name, max_kernel_count = request.param
        gpus = []
        for epochs in (1, 2):
            with mock_cuda(bfloat16=name != "paper") as gpu:  # emulated bfloat16 is too slow for the large network
                train_head(name, subset, epochs=epochs)
            GPU_TENSOR_CACHE.clear()
            gpus.append(gpu)
        return *gpus, max_kernel_count

    def test_epoch_is_one_replay_per_step(self, traces):
        one_epoch, two_epochs, _ = traces
        kinds = ("replay", "upload", "kernel", "sync")
        added_calls = {kind: two_epochs.count_calls(kind) - one_epoch.count_calls(kind) for kind in kinds}
        # An epoch also uploads its batch order and rates, gathers one window, and zeroes three counters.
        assert added_calls == {"replay": 6, "upload": 2, "kernel": 6, "sync": 0}

    def test_epoch_does_not_block_host(self, traces):
        assert count_blocking_calls(traces[1]) == count_blocking_calls(traces[0])

    def test_graphs_contain_only_kernels(self, traces):
        assert {call.kind for graph in traces[1].graphs for call in graph} == {"kernel"}

    def test_kernel_count_is_bounded(self, traces):
        assert max(map(len, traces[1].graphs)) <= traces[2]

    def test_matrix_products_are_aligned(self, traces):
        products = [call for graph in traces[1].graphs for call in graph if call.name in ("mm", "bmm")]
        assert {size % 8 for call in products for shape in call.shapes for size in shape if size != 1} == {0}


@pytest.mark.slow
def test_network_blocks_host_once_per_epoch(subset):
    blocking_calls = []
    for epochs in (1, 3):
        with mock_cuda(bfloat16=False) as gpu:
            train_head("cnn", subset, directory=Path(f"epochs-{epochs}"), epochs=epochs)
        blocking_calls.append(count_blocking_calls(gpu))
    assert blocking_calls[1] - blocking_calls[0] == 2
    assert TrainingCheckpoint(*torch.load(next(Path("epochs-3").iterdir()))).epoch_count == 3


@pytest.mark.slow
def test_rows_are_uploaded_once_across_blocks_and_heads(subset):
    with mock_cuda(bfloat16=False) as gpu:
        for name, column in (("mlp", 0), ("mlp", 1), ("linear", 0), ("cnn", 2)):
            actor_copy = pickle.loads(pickle.dumps(subset, protocol=5))
            train_head(name, actor_copy, columns=range(column, column + 1), epochs=1)
    assert count_uploaded_rows(gpu) == TRAINING_ROWS


@pytest.mark.slow
def test_cache_key_covers_rows_features_and_preprocessor(subset, other_features, rng):
    projections = [Project(rng.random((FEATURE_COUNT, 5), "f4")) for _ in range(2)]
    variants = [
        subset,
        *(replace(subset, preprocessor=subset.preprocessor.with_step(step)) for step in projections),
        *(subset.select_rows(np.arange(TRAINING_ROWS) % 2 == parity) for parity in (0, 1)),
        replace(subset, features=other_features, views=[other_features]),
    ]
    expected_results = [train_head("linear", variant, "cpu") for variant in variants]
    with mock_cuda(bfloat16=False):
        for variant, expected in zip(variants, expected_results, strict=True):
            assert_results_close(train_head("linear", variant), expected)


class TestMemoryForOneView:
    VIEW_BYTES = 4 * TRAINING_ROWS * ALIGNED_FEATURE_COUNT
    FREE_BYTES = int(1.5 * VIEW_BYTES / MAX_RESIDENT_FRACTION)

    def test_second_view_is_streamed(self, subset, other_features):
        two_views = replace(subset, views=[subset.features, other_features])
        expected = train_head("linear", two_views, "cpu", epochs=6)
        with mock_cuda(bfloat16=False, free_bytes=self.FREE_BYTES) as gpu:
            assert_results_close(train_head("linear", two_views, epochs=6), expected)
        assert count_uploaded_rows(gpu) == (1 + 3) * TRAINING_ROWS

    def test_unused_view_is_evicted(self, subset, other_features):
        with mock_cuda(bfloat16=False, free_bytes=self.FREE_BYTES) as gpu:
            train_head("linear", subset)
            gpu.free_bytes -= self.VIEW_BYTES
            assert "resident" in train_head("linear", replace(subset, views=[other_features])).device
        assert GPU_TENSOR_CACHE.nbytes == self.VIEW_BYTES


@pytest.mark.parametrize("name", ["mlp", mark_slow("cnn")])
@pytest.mark.parametrize(
    ("dropped_operator", "reason"),
    [
        pytest.param("", "the graph differed", id="empty graph"),
        pytest.param("fused", "the graph differed", id="no optimizer step"),
        pytest.param("remainder", "the graph differed", id="constant batch"),
        pytest.param(None, "the graph failed: CUDA error", id="capture error"),
    ],
)
def test_invalid_graph_falls_back_to_eager_steps(name, dropped_operator, reason, subset, monkeypatch, caplog):
    expected = train_head(name, subset, "cpu", epochs=1)
    record_operator = MockGraph.record_operator

    def record_with_fault(graph, operator, args, kwargs):
        if dropped_operator is None:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\ndetails")
        result = record_operator(graph, operator, args, kwargs)
        if dropped_operator in str(operator):
            graph.operations.pop()
        return result

    monkeypatch.setattr(MockGraph, "record_operator", record_with_fault)
    with mock_cuda(bfloat16=False):
        actual = train_head(name, subset, epochs=1)
    assert actual.device.startswith(f"cuda float32 resident eager ({reason}")
    assert reason in caplog.text
    assert_results_close(actual, expected)


def test_out_of_memory_splits_block_before_streaming_rows(split):
    def fail_while_rows_are_cached(operator, args):
        if GPU_TENSOR_CACHE.tensors and "fused" in str(operator):
            raise torch.OutOfMemoryError("CUDA out of memory")

    targets = create_request(split.training, SIGNS, range(2)).targets
    task = BlockTask(targets, split, create_small_config("linear", split.training), 0, Path("blocks"))
    with mock_cuda() as gpu:
        gpu.before_kernel = fail_while_rows_are_cached
        blocks = list(InProcessExecutor(Device("cuda")).run_tasks([task]))
    assert [(block.stop - block.start, block.device) for block in blocks] == [(1, "cuda bfloat16 streamed graph")] * 2


@pytest.mark.slow
def test_gpu_resumes_from_cpu_checkpoint(subset, monkeypatch):
    expected = train_head("cnn", subset, "cpu")
    iter_batches = batches.CpuBatchLoader.iter_batches

    def interrupt_second_epoch(loader, epoch):
        if epoch:
            raise KeyboardInterrupt
        return iter_batches(loader, epoch)

    monkeypatch.setattr(batches.CpuBatchLoader, "iter_batches", interrupt_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train_head("cnn", subset, "cpu", directory=Path("shared"))
    with mock_cuda(bfloat16=False) as gpu:
        assert_results_close(train_head("cnn", subset, directory=Path("shared")), expected)
    assert gpu.count_calls("replay") == 2 + 5  # graph validation, and one epoch


@pytest.mark.parametrize("name", ["mlp", "kernel", mark_slow("cnn")])
def test_products_use_deterministic_float32_and_restore_flags(name, subset, monkeypatch):
    def get_flags():
        cudnn = torch.backends.cudnn
        return (
            torch.backends.cuda.matmul.fp32_precision,
            cudnn.conv.fp32_precision,
            cudnn.deterministic,
            cudnn.benchmark,
        )

    def record_flags(operator, args):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "convolution"):
            observed_flags.add(get_flags())

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    initial_flags = get_flags()
    observed_flags = set()
    config = create_config(name, subset) if name == "kernel" else create_small_config(name, subset, epochs=1)
    with mock_cuda(bfloat16=False) as gpu:
        gpu.before_kernel = record_flags
        result = config.trainer.train_block(create_request(subset, SIGNS, range(1), "cuda"))
        load_predictor(config, subset, result, device="cuda")(read_features(subset))
    assert observed_flags == {("ieee", "ieee", True, False)}
    assert get_flags() == initial_flags


@pytest.mark.parametrize("units", [20, 200], ids=["primal", "dual"])
def test_ridge_matches_cpu(units, subset):
    trainer = create_config("ridge", subset, units=units, ridge=30.0).trainer
    indices = np.arange(TRAINING_ROWS)
    expected = trainer.train_block(create_request(subset, SIGNS, leave_one_out_indices=indices))
    with mock_cuda():
        actual = trainer.train_block(create_request(subset, SIGNS, device="cuda", leave_one_out_indices=indices))
    assert_results_close(actual, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "settings", "expected_device"),
    [
        ("mlp", {"data.folds": 0}, "cuda bfloat16 resident graph"),
        ("kernel", {}, "cuda float32"),
        ("kernel", {"head.centres": 50}, "cuda float32"),
    ],
)
def test_gpu_run_records_device_and_predicts_as_on_cpu(head, settings, expected_device, blobs):
    with mock_cuda() as gpu:
        metrics = train_small_model(head=head, settings=settings, device="cuda", test="test.csv")
        model = orchestrator.load_model("run", device="cuda")
        gpu.calls.clear()
        actual = model.predict("test.csv")
    expected = orchestrator.load_model("run", device="cpu").predict("test.csv")
    assert metrics["accuracy"] == 1
    assert {row["device"] for row in read_csv_rows("run/columns.csv")} == {expected_device}
    assert gpu.count_calls("sync") == 1
    assert not GPU_TENSOR_CACHE.tensors
    np.testing.assert_allclose(actual["probability"], expected["probability"], rtol=1e-5)


@pytest.mark.slow
def test_sweep_with_baselines_uploads_rows_once(subset, module_directory, monkeypatch):
    def run_sweep(device):
        settings = {"tracking.enabled": False, "data.folds": 0, "budget": 0, "baseline_seconds": 1000}
        options = {"head": "mlp", "baselines": True, "workers": 0, "device": device, "settings": settings}
        orchestrator.sweep(module_directory / "data.npz", {"seed": [0, 1]}, out=device, **options)
        runs = [json.loads(path.read_bytes()) for path in sorted(Path(device).glob("*/metrics.json"))]
        return [scores["accuracy"] for run in runs for scores in (run, *run["baselines"].values())]

    get_defaults = definitions._get_schedule_defaults
    monkeypatch.setattr(
        definitions, "_get_schedule_defaults", lambda *args, **kwargs: get_defaults(*args, **kwargs) | {"epochs": 1}
    )
    monkeypatch.setattr("tasks.training.baselines.MAX_LBFGS_SECONDS", 0)  # trains the linear softmax with torch
    with mock_cuda(bfloat16=False) as gpu:
        accuracies = run_sweep("cuda")
    assert len(accuracies) == 10
    assert accuracies == pytest.approx(run_sweep("cpu"), abs=0.03)
    assert len(gpu.graphs) >= 2 * 11
    assert 0.7 * TOTAL_ROWS < count_uploaded_rows(gpu) < TOTAL_ROWS  # only the training rows
