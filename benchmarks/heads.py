"""Benchmarks of each kind of head against what a user would train instead."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Perceptron, RidgeCV
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import codebooks
import orchestrator
from benchmarks.generated import LabeledData, generate_dense, generate_sparse, write_data
from benchmarks.hardware import (
    format_utilization,
    get_device_name,
    measure_core_bandwidth,
    measure_matmul_flops,
    synchronize_device,
)
from benchmarks.harness import (
    create_subdirectory,
    format_cell,
    format_percent,
    format_settings,
    format_speedup,
    print_table,
    run_training,
    time_call,
    time_command,
    time_fastest_call,
)
from tasks.heads.base import DataShape, HeadConfig, get_config_class, get_nominal_speed
from tasks.heads.datatypes import TrainingRequest
from tasks.heads.gradient.definitions import GradientConfig
from tasks.preprocessing.preprocessor import fit_preprocessor
from tasks.preprocessing.vectors import infer_pixel_shape
from tasks.runtime.devices import resolve_device, select_training_dtype
from tasks.runtime.executor import Device, InProcessExecutor, StageResources
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter
from tasks.subsets.subset import DatasetSubset, Split, Targets
from tasks.training.blocks import BlockTask, plan_head_blocks
from tasks.training.class_statistics import append_pca
from tasks.training.sums import SumStore
from tasks.training.synthetic import generate_dataset, generate_targets

type Predictor = Callable[[Any], np.ndarray]


class _Problem(NamedTuple):
    """One head config, to be trained on all columns of a codebook."""

    head: HeadConfig
    subset: DatasetSubset
    codebook: codebooks.Codebook


class _Case(NamedTuple):
    row_count: int  # Of the training rows, and again of the test rows.
    row_shape: tuple[int, ...]
    class_count: int
    epochs: int | None = None
    code: str = "auto"
    trellis_width: int | None = None


class _GpuCase(NamedTuple):
    row_count: int
    row_shape: tuple[int, ...]
    code_length: int
    settings: dict[str, Any]


DENSE_CASES = (_Case(1500, (1280,), 50), _Case(20_000, (768,), 60))
SPARSE_CASES = (_Case(4000, (20_000,), 100), _Case(40_000, (100_000,), 1000))
TRELLIS_CASES = [case._replace(code="trellis", trellis_width=10) for case in SPARSE_CASES]
CASES = {
    "mlp": DENSE_CASES,
    "linear": DENSE_CASES,
    "kernel": (DENSE_CASES[0], _Case(9000, (768,), 60)),
    "paper": (_Case(500, (2048,), 4, 1), _Case(5000, (2048,), 4, 1)),
    "cnn": (_Case(500, (1, 28, 28), 4, 1), _Case(5000, (1, 28, 28), 4, 1)),
    "resnet18": (_Case(64, (3, 32, 32), 2, 1), _Case(640, (3, 32, 32), 2, 1)),
    "svm": [case._replace(code="tree") for case in SPARSE_CASES],
    "arow": TRELLIS_CASES,
    "perceptron": TRELLIS_CASES,
    "estimator": (DENSE_CASES[0], _Case(20_000, (128,), 60)),
}
GPU_CASES = {
    "mlp": _GpuCase(200_000, (512,), 256, {"epochs": 8}),
    "linear": _GpuCase(200_000, (512,), 256, {"epochs": 4}),
    "ridge": _GpuCase(20_000, (1024,), 256, {"units": 0}),
    "kernel": _GpuCase(8000, (1024,), 256, {}),
    "paper": _GpuCase(50_000, (2048,), 20, {"epochs": 3}),
    "cnn": _GpuCase(50_000, (1, 28, 28), 3, {"epochs": 3}),
    "resnet18": _GpuCase(50_000, (3, 32, 32), 3, {"epochs": 2}),
}
GPU_CLASS_COUNT = 100
WARM_UP_ROW_COUNT = 1024


def _create_eager_network(problem: _Problem) -> nn.Module:
    """Create one column's network for the peer, without the linear path of `mlp` or the augmentation of `resnet18`."""
    network = problem.head.trainer.build_network(problem.subset, 2)
    if not problem.head.input_format.is_pixels:
        return network
    layers = list(network.children())[2 if problem.head.name == "resnet18" else 1 :]
    return nn.Sequential(nn.Unflatten(1, infer_pixel_shape(problem.subset.features.schema)[:3]), *layers)


def _fit_eager_networks(problem: _Problem, features: np.ndarray) -> Predictor:
    """Train one network at a time on rows that are on the device, in float32 or under autocast on a GPU."""
    head, subset, codebook = problem
    device = resolve_device("auto")
    inputs = torch.tensor(features, device=device)
    batch_count = math.ceil(len(inputs) / head.batch_size)
    networks = []
    for targets in torch.tensor(codebook.matrix[subset.labels] > 0, device=device).long().T:
        network = _create_eager_network(problem).to(device)
        if head.uses_sgd:
            optimizer = torch.optim.SGD(network.parameters(), momentum=0.9, weight_decay=head.weight_decay)
        else:
            optimizer = torch.optim.AdamW(network.parameters(), weight_decay=head.weight_decay)
        for epoch in range(head.epochs):
            batches = torch.randperm(len(inputs), device=device).tensor_split(batch_count)
            for step, indices in enumerate(batches, epoch * batch_count):
                rate = head.compute_learning_rate(step, head.epochs * batch_count, inputs.shape[1])
                optimizer.param_groups[0]["lr"] = rate
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.bfloat16, enabled=inputs.is_cuda):
                    loss = nn.functional.cross_entropy(network(inputs[indices]), targets[indices])
                loss.backward()
                optimizer.step()
        networks.append(network.eval())
    synchronize_device()

    @torch.inference_mode()
    def predict(rows: np.ndarray) -> np.ndarray:
        chunks = torch.tensor(rows, device=device).split(max(64, 2**18 // rows.shape[1]))
        margins = torch.cat([torch.cat([network(chunk).diff() for network in networks], 1) for chunk in chunks])
        return (margins.cpu().numpy() @ codebook.matrix.T).argmax(1)

    return predict


def _fit_peer(problem: _Problem, features: Any) -> tuple[str, Predictor]:
    """Train the peer of the problem's head, and return its name and its predictor."""
    head, subset, codebook = problem
    match head.name:
        case "ridge" | "kernel":  # Like ours, these factorize once for all columns.
            model = RidgeCV(np.logspace(0, 6, 19)) if head.name == "ridge" else KernelRidge(head.ridge, kernel="rbf")
            model.fit(features, codebook.matrix[subset.labels].astype(np.float32))
            return type(model).__name__, lambda rows: (model.predict(rows) @ codebook.matrix.T).argmax(1)
        case "linear" | "estimator":
            code_size = (codebook.column_count + 0.5) / codebook.class_count
            model = OutputCodeClassifier(LogisticRegression(), code_size=code_size, random_state=0, n_jobs=-1)
        case "svm" | "arow":
            model = LinearSVC()
        case "perceptron":
            model = Perceptron(n_jobs=-1)
        case _:
            return "eager loop", _fit_eager_networks(problem, features)
    return type(model).__name__, model.fit(features, subset.labels).predict


def _fit_heads(problem: _Problem) -> str:
    """Train the planned blocks in this process, and return the description of their device, dtype and code path."""
    head, subset, codebook = problem
    for columns in plan_head_blocks(
        head, codebook, subset.preprocessor.width, InProcessExecutor(), row_count=len(subset)
    ):
        request = TrainingRequest(Targets(codebook, columns), subset, 0, Device(), create_subdirectory())
        result = head.trainer.train_block(request)
    return result.device


def _fit_estimators(problem: _Problem) -> str:
    """Train and store the blocks as a default run does: in one joblib process per core, like the peer."""
    head, subset, codebook = problem
    executor = InProcessExecutor(process_count=joblib.cpu_count())
    executor.prepare_stage(head.trainer.get_resources(codebook.column_count, subset.preprocessor.width))
    blocks = plan_head_blocks(head, codebook, subset.preprocessor.width, executor, row_count=len(subset))
    directory = create_subdirectory()
    tasks = [BlockTask(Targets(codebook, columns), Split(subset, {}), head, 0, directory) for columns in blocks]
    return list(executor.run_tasks(tasks))[-1].device


def _create_problem(name: str, case: _Case, data: LabeledData) -> _Problem:
    features = open_source(data).feature_set
    dataset = Dataset(features, list(map(str, range(case.class_count))), test=features)
    subset = StratifiedSplitter(0, 0).split(dataset, InProcessExecutor()).training
    config_class = get_config_class(name)
    preprocessor = fit_preprocessor(subset, InProcessExecutor(), config_class.input_format.is_pixels, as_sparse=True)
    settings = {"epochs": case.epochs} if case.epochs else {}
    if name == "estimator":
        settings["estimator"] = LogisticRegression()
    head = config_class.from_shape(DataShape.from_subset(replace(subset, preprocessor=preprocessor)), **settings)
    store = SumStore(InProcessExecutor(), create_subdirectory(), StageResources(0, gpu_fraction=0))
    preprocessor = append_pca(replace(subset, preprocessor=preprocessor), head.components, store, store.directory)
    options = {"width": case.trellis_width} if case.trellis_width else {}
    codebook = codebooks.design(case.class_count, code=case.code, **options)
    return _Problem(head, replace(subset, preprocessor=preprocessor), codebook)


def _describe_utilization(problem: _Problem, features: Any, seconds: float, device: str) -> str:
    name = problem.head.name
    row_count, feature_count = features.shape
    pass_count = problem.head.get_settings().get("epochs", 0) * problem.codebook.compute_column_costs().sum()
    if sparse.issparse(features):  # Each non-zero reads and writes a float32 of every column, in one array or two.
        byte_count = 8 * features.nnz * pass_count * (1 if name == "svm" else 2)
        return f"{100 * byte_count / seconds / measure_core_bandwidth():.0f} % of a core's bandwidth"
    if name == "estimator":
        return ""
    if name == "kernel":
        return format_utilization((row_count**2 * feature_count + row_count**3 / 3) / seconds, torch.float32)
    with FlopCounterMode(display=False) as counter:
        _create_eager_network(problem)(torch.tensor(features[:2])).sum().backward()
    row_flops = 4 * feature_count if name == "linear" else counter.get_total_flops() / 2
    return format_utilization(row_flops * row_count * pass_count / seconds, getattr(torch, device.split()[:2][-1]))


def _time_interfaces(problem: _Problem, case: _Case, data: LabeledData, out: Path) -> list[float | None]:
    """Return the seconds of the `train` command and of `manyheads.train`, which writes its run to `out`."""
    head = problem.head.get_settings().get("estimator") or problem.head.name
    test = tuple(array[:50] for array in data)
    settings = {"head.epochs": case.epochs, "code.name": case.code, "code.width": case.trellis_width}
    settings = {key: value for key, value in settings.items() if value is not None} | {"data.validation": 0}
    command_seconds = None
    if isinstance(head, str):
        flags = ["--head", head, "--test", write_data(test, "test.npz"), "--set=data.folds=0"]
        command_seconds = run_training(write_data(data, "train.npz"), *flags, *format_settings(settings))[
            "wall_seconds"
        ]
    workers = 0 if isinstance(head, str) else None  # By default, a scikit-learn head gets one process per core.
    options = {"cache": create_subdirectory(), "workers": workers, "settings": settings | {"tracking.enabled": False}}
    return [command_seconds, time_call(orchestrator.train, data, head=head, test=test, out=out, **options)[1]]


def _time_prediction(run: Path, predict_with_peer: Predictor, test: LabeledData) -> list[Any]:
    features, labels = test
    model = orchestrator.load_model(run)
    command_seconds = time_command("predict", run, write_data(test, "test.npz"), "--out", "predictions.parquet")
    table, seconds = time_fastest_call(model.predict, features)
    peer_labels, peer_seconds = time_fastest_call(predict_with_peer, features)
    latencies = [1e3 * time_fastest_call(predict, features[:1])[1] for predict in (model.predict, predict_with_peer)]
    accuracies = [np.mean(predicted == labels) for predicted in (table["label"].to_numpy(), peer_labels)]
    times = [command_seconds, seconds, peer_seconds, format_speedup(peer_seconds, seconds)]
    return [*times, "; ".join(map(format_cell, latencies)), "; ".join(map(format_percent, accuracies))]


def _measure_case(name: str, case: _Case, scale: float) -> tuple[list[Any], list[Any]]:
    """Return the table rows of training and of prediction."""
    row_count = max(round(scale * case.row_count), 2 * case.class_count)
    is_sparse = get_config_class(name).input_format.is_sparse
    if is_sparse:
        features, labels = generate_sparse(2 * row_count, *case.row_shape, case.class_count)
    else:
        features, labels = generate_dense(2 * row_count, case.row_shape, case.class_count)
    data = (features[:row_count], labels[:row_count])
    test = (features[row_count:], labels[row_count:])
    problem = _create_problem(name, case, data)

    def preprocess(rows: Any) -> Any:
        return (
            rows
            if is_sparse or problem.head.input_format.is_unscaled
            else problem.subset.preprocessor.apply(rows.reshape(len(rows), -1))
        )

    peer_features = preprocess(data[0])
    fit_heads = _fit_estimators if name == "estimator" else _fit_heads
    if case is CASES[name][0]:
        fit_heads(problem)  # Compiles the kernels, or starts the processes that the peer then reuses.
    device, seconds = time_fastest_call(fit_heads, problem)
    (peer_name, predict), peer_seconds = time_fastest_call(_fit_peer, problem, peer_features)
    run = create_subdirectory()
    title = [f"`{name}`", f"{row_count:,} x {np.prod(case.row_shape):,} x {problem.codebook.column_count:,}"]
    training = [*_time_interfaces(problem, case, data, run), seconds, peer_name, peer_seconds]
    training += [format_speedup(peer_seconds, seconds), _describe_utilization(problem, peer_features, seconds, device)]
    return title + training, title + _time_prediction(run, lambda rows: predict(preprocess(rows)), test)


def measure_heads(heads: Sequence[str] = tuple(CASES), scale: float = 1) -> None:
    """Time the training and prediction of each of `heads`, on a small and a large input that `scale` multiplies."""
    training, prediction = zip(
        *(_measure_case(name, case, scale) for name in heads for case in CASES[name]), strict=True
    )
    titles = ["Rows x features x columns", "Command, s", "Python, s"]
    fit_titles = ["Fit, s", "Peer", "Its fit, s", "Speed-up", "Utilization"]
    print_table([f"Training, on {get_device_name()}", *titles, *fit_titles], training)
    prediction_titles = ["Peer, s", "Speed-up", "One row, ms: ours; peer", "Top-1, %: ours; peer"]
    print_table(["Predicting", *titles, *prediction_titles], prediction)


def _measure_gpu_case(name: str, scale: float) -> list[Any]:
    case = GPU_CASES[name]
    row_count = max(GPU_CLASS_COUNT, round(scale * case.row_count))
    code_length = max(3, round(min(1, scale) * case.code_length))
    subset = generate_dataset(create_subdirectory(), row_count, case.row_shape, GPU_CLASS_COUNT)
    shape = DataShape.from_subset(subset)
    head = get_config_class(name).from_shape(shape, **case.settings)
    features = np.concatenate([subset.preprocessor.apply(chunk) for _, chunk in subset.iter_chunks()])
    is_network = isinstance(head, GradientConfig)
    fit_peer = _fit_eager_networks if is_network else _fit_peer

    def create_problem(column_count: int) -> _Problem:
        return _Problem(head, subset, generate_targets(GPU_CLASS_COUNT, column_count).codebook)

    warm_up_rows = subset.select_rows(subset.row_indices < WARM_UP_ROW_COUNT)
    warm_up = _Problem(replace(head, epochs=1) if is_network else head, warm_up_rows, create_problem(1).codebook)
    _fit_heads(warm_up)
    fit_peer(warm_up, features[:WARM_UP_ROW_COUNT])
    GPU_TENSOR_CACHE.clear()
    device, seconds = time_call(_fit_heads, create_problem(code_length))
    if is_network:
        one_column, three_columns = (time_call(fit_peer, create_problem(count), features)[1] for count in (1, 3))
        peer_seconds = one_column + (code_length - 1) * (three_columns - one_column) / 2
    else:
        _, peer_seconds = time_call(fit_peer, create_problem(code_length), features)
    speed = get_nominal_speed(torch.cuda.is_available())
    estimate = head.cost_model.estimate_workload(shape).estimate_seconds(code_length, speed)
    size = f"{row_count:,} x {features.shape[1]:,} x {code_length}"
    return [f"`{name}`", size, device, seconds, estimate, peer_seconds, format_speedup(peer_seconds, seconds)]


def measure_gpu_heads(heads: Sequence[str] = tuple(GPU_CASES), scale: float = 1) -> None:
    """Time each of `heads` on one GPU. It requires no Ray, MLflow or pretrained weights.

    Our time includes reading and uploading the rows, and capturing and validating each block's CUDA graphs. The peer's
    rows are already in memory. A network's peer trains one column at a time under autocast: it is timed on one column
    and on three, and extrapolated. The peers of `ridge` and `kernel` are scikit-learn's, on CPUs. `scale` multiplies
    the rows, and below 1 also the columns.
    """
    titles = ["Rows x features x columns", "Path", "Fit, s", "Cost model, s", "Peer, s", "Speed-up"]
    print_table([f"Training, on {get_device_name()}", *titles], (_measure_gpu_case(name, scale) for name in heads))


def measure_gpu_constants() -> None:
    """Measure the fields of the cost model's `DeviceSpeed`. Two fits of a tiny head separate its fixed costs."""
    device = resolve_device("auto")
    subset = generate_dataset(Path.cwd(), 4096, (512,), GPU_CLASS_COUNT)
    shape = DataShape.from_subset(subset)
    codebook = generate_targets(GPU_CLASS_COUNT, 1).codebook
    heads = [get_config_class("mlp").from_shape(shape, epochs=epochs, hidden=8) for epochs in (1, 100)]
    durations = [time_fastest_call(_fit_heads, _Problem(head, subset, codebook))[1] for head in heads]
    step_counts = [head.cost_model.estimate_workload(shape).step_count for head in heads]
    source = torch.randn(1 << 27, device=device)
    target = torch.empty_like(source)
    _, copy_seconds = time_fastest_call(lambda: (target.copy_(source), synchronize_device()))
    measured = {
        "block_seconds": durations[0],
        "step_seconds": (durations[1] - durations[0]) / (step_counts[1] - step_counts[0]),
        "flops_per_second": measure_matmul_flops(select_training_dtype(device)),
        "bandwidth": 2 * source.nbytes / copy_seconds,
    }
    nominal = get_nominal_speed(torch.cuda.is_available())._asdict()
    rows = [[f"`{name}`", f"{value:.3g}", f"{nominal[name]:.3g}"] for name, value in measured.items()]
    print_table([f"Constant, on {get_device_name()}", "Measured", "Cost model"], rows)
