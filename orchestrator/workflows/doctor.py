"""`manyheads doctor`: checks MLflow from the driver and everything else on each node, and stores the measured rates.

A node's checks cover versions, storage, the device, the agreement of GPU and CPU results, and throughput.
"""

import io
import math
import os
import platform
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from codebooks.errors import require_choice
from orchestrator.config.experiment import apply_options
from orchestrator.config.parsing import parse_settings
from orchestrator.config.sections import ComputeSettings, TrackingSettings
from orchestrator.config.value_types import NameList, PathSetting
from orchestrator.executors.factory import open_executor
from orchestrator.pipeline.planning import MeasuredRates, update_rates
from orchestrator.tracking.store import TrackingStore, get_database_path
from tasks.encoders.base import Encoder
from tasks.encoders.pretrained import ImageEncoder
from tasks.encoders.settings import ImageSettings
from tasks.heads import CUSTOM_NETWORK_HEAD, HEADS
from tasks.heads.base import DataShape, HeadConfig, get_config_class, get_nominal_speed
from tasks.heads.datatypes import StoredHeads, TrainingResult
from tasks.runtime.executor import Device, StageResources
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.runtime.logs import logger
from tasks.runtime.system_metrics import query_nvidia_smi
from tasks.storage.files import StorageProbe, remove_if_empty
from tasks.training.blocks import compute_max_block_size
from tasks.training.synthetic import generate_dataset, generate_targets, time_training

PACKAGES = ("manyheads", "torch", "torchvision", "numpy", "pyarrow", "pillow", "numba")
CLASS_COUNT = 4
FEATURE_COUNT = 512
TYPICAL_ROW_COUNT = 50_000
MAX_BLOCK_COLUMNS = 64
MIN_TIMED_ROWS = 32
MAX_TIMED_ROWS = 16_384
NOMINAL_EPOCH_SECONDS = 0.15
MIN_TIMED_SECONDS = 1
MIN_MARGIN_CORRELATION = 0.99  # between heads trained on the GPU and on the CPU
MIN_AUGMENTED_CORRELATION = 0.9  # for pixel heads, since each device draws its own augmentations
PREDICTION_TOLERANCE = 1e-3  # relative to the largest margin
MIN_FEATURE_COSINE = 0.99
DRIVER_QUERY_TIMEOUT_SECONDS = 30
JPEG_SIZE = (500, 375)  # typical of ImageNet, at about 110 kB


class CheckResult(NamedTuple):
    """The outcome of one check. The field names are the keys of `doctor --json`."""

    check: str
    ok: bool
    text: str


class CheckError(Exception):
    """A check ran and found a wrong result."""


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    """Call `check`, and report any exception as a failure, so that the remaining checks still run."""
    try:
        return CheckResult(name, True, check())
    except Exception as error:
        return CheckResult(name, False, str(error).strip().partition("\n")[0] or type(error).__name__)


class NodeReport(NamedTuple):
    """The result of a NodeCheck."""

    results: list[CheckResult]
    on_gpu: bool
    rates: MeasuredRates


@dataclass(frozen=True)
class NodeCheck:
    """The task that checks one node. Without an `encoder`, it checks only versions and storage."""

    expected_versions: Mapping[str, str]  # the driver's
    probe: StorageProbe
    encoder: Encoder | None = None
    heads: Sequence[str] = ()

    def run(self, device: Device) -> NodeReport:
        """Run the checks on `device`."""
        results = [run_check("versions", self._check_versions), run_check("storage", self._check_storage)]
        rates = MeasuredRates({}, {})
        if self.encoder is None:
            return NodeReport(results, False, rates)
        if device.name == "auto":  # a GPU that torch cannot use is a failure, not a reason to fall back to the CPU
            device = device._replace(name="cuda" if _get_driver_version() or device.is_gpu() else "cpu")
        results.append(run_check("device", partial(_describe_device, device)))
        if results[-1].ok:
            results += _check_encoder(self.encoder, device, rates)
            with tempfile.TemporaryDirectory() as directory:
                for head_name in self.heads:
                    results += _check_head(head_name, device, Path(directory), rates)
        return NodeReport(results, device.name == "cuda", rates)

    def _check_versions(self) -> str:
        actual, expected = get_package_versions(), self.expected_versions
        names = [name for name in actual if actual[name] != expected[name]]
        if mismatches := [f"{name} {actual[name]}, not {expected[name]}" for name in names]:
            raise CheckError(f"versions differ from the driver's: {'; '.join(mismatches)}")
        return ", ".join(f"{name} {number}" for name, number in actual.items())

    def _check_storage(self) -> str:
        self.probe.check_access(socket.gethostname())
        reads = [f"reads {path}" for path in self.probe.read_paths]
        return ", ".join(reads + [f"writes {path}" for path in self.probe.write_directories])


def get_package_versions() -> dict[str, str]:
    """Return versions without their local suffix, since a head node may have a CPU-only build of torch."""
    python = ".".join(platform.python_version_tuple()[:2])
    return {"python": python} | {name: version(name).partition("+")[0] for name in PACKAGES}


def _check_encoder(encoder: Encoder, device: Device, rates: MeasuredRates) -> Iterator[CheckResult]:
    def record_rate() -> str:
        encoder.backbone.require_weights()
        rates.images_per_second[encoder.identity] = _measure_rate(partial(_encode_files, encoder, device))
        return f"{rates.images_per_second[encoder.identity]:,.1f} images per second"

    yield run_check("decoding", lambda: f"{measure_decoding_rate(encoder):,.0f} images per second on one core")
    yield run_check("extraction", record_rate)
    if device.name == "cuda":
        yield run_check("extraction on CUDA", partial(compare_features_with_cpu, encoder))


def _check_head(name: str, device: Device, directory: Path, rates: MeasuredRates) -> Iterator[CheckResult]:
    def record_rate() -> str:
        rates.time_factors[name], description = _measure_training(get_config_class(name), device, directory)
        return description

    yield run_check(name, record_rate)
    if device.name == "cuda":
        yield run_check(f"{name} on CUDA", partial(compare_head_with_cpu, get_config_class(name), directory))


def _describe_device(device: Device) -> str:
    import torch

    from tasks.runtime.devices import resolve_device, select_training_dtype

    dtype = str(select_training_dtype(resolve_device(device.name))).removeprefix("torch.")
    if device.name == "cpu":
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}, {dtype}, threads: {torch.get_num_threads()}"
    free_gb, total_gb = (size / 1e9 for size in torch.cuda.mem_get_info())
    software = f"driver {_get_driver_version() or 'unknown'}, CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name()}, {free_gb:.0f} of {total_gb:.0f} GB free, {software}, {dtype}"


def _get_driver_version() -> str:
    """Return the NVIDIA driver's version, or an empty string if there is none."""
    return next(iter(query_nvidia_smi(["driver_version"], DRIVER_QUERY_TIMEOUT_SECONDS)), "")


def compare_head_with_cpu(config_class: type[HeadConfig], directory: Path) -> str:
    """Raise CheckError unless GPU prediction, and training from resident and streamed rows, match the CPU's.

    The synthetic data is written to `directory`. The returned text names the code path that the GPU took.
    """
    is_pixels = config_class.input_format.is_pixels
    subset = generate_dataset(directory, 150, (3, 8, 8) if is_pixels else (36,), CLASS_COUNT)
    targets = generate_targets(CLASS_COUNT, 1)
    settings = {"epochs": 3, "batch_size": 20, "learning_rate": 0.01}
    settings = {name: value for name, value in settings.items() if name in config_class.get_setting_types()}
    config = config_class.from_shape(DataShape.from_subset(subset), **settings)
    features = np.concatenate([chunk for _, chunk in subset.features.take_rows(subset.row_indices)])

    def train_head(device_name: str) -> TrainingResult:
        return time_training(config, targets, subset, Device(device_name, fixed_point=False))[0]

    def predict_margins(result: TrainingResult, device_name: str) -> np.ndarray:
        heads = StoredHeads([result.weights], subset.features.schema, subset.preprocessor)
        return np.asarray(config.trainer.load_predictor(heads, device_name)(features)).ravel()

    cpu_result = train_head("cpu")
    resident_result = train_head("cuda")
    with GPU_TENSOR_CACHE.disable_temporarily():
        streamed_result = train_head("cuda")
    expected = predict_margins(cpu_result, "cpu")
    max_error = np.abs(predict_margins(cpu_result, "cuda") - expected).max()
    if not max_error <= PREDICTION_TOLERANCE * np.abs(expected).max():  # NaN fails too
        raise CheckError(f"GPU and CPU margins differ by up to {max_error:.2g} with the same weights")
    for result in (resident_result, streamed_result):
        correlation = np.corrcoef(predict_margins(result, "cpu"), expected)[0, 1]
        if not correlation >= (MIN_AUGMENTED_CORRELATION if is_pixels else MIN_MARGIN_CORRELATION):
            raise CheckError(f"margins correlate at only {correlation:.3f} with the CPU's, after {result.device}")
        if "eager" in result.device:
            raise CheckError(f"training fell back to the slow path: {result.device}")
    return f"matches the CPU, using {resident_result.device}"


def _measure_training(config_class: type[HeadConfig], device: Device, directory: Path) -> tuple[float, str]:
    """Return the ratio of the measured training time to the cost model's nominal time, and a description."""
    on_gpu = device.name == "cuda"
    has_epochs = "epochs" in config_class.get_setting_types()
    image_size = 32 if on_gpu else 16
    row_shape = (3, image_size, image_size) if config_class.input_format.is_pixels else (FEATURE_COUNT,)
    width = math.prod(row_shape)
    typical_shape = DataShape(TYPICAL_ROW_COUNT, width)
    speed = get_nominal_speed(on_gpu)

    def create_config(epochs: int) -> HeadConfig:
        return config_class.from_shape(typical_shape, **({"epochs": epochs} if has_epochs else {}))

    def estimate_seconds(epochs: int) -> float:
        workload = create_config(epochs).cost_model.estimate_workload(typical_shape._replace(row_count=row_count))
        assert workload is not None
        return workload.estimate_seconds(column_count, speed) - speed.block_seconds

    def measure_seconds(epochs: int) -> float:
        return time_training(create_config(epochs), targets, subset, device)[1]

    column_count = min(MAX_BLOCK_COLUMNS, compute_max_block_size(create_config(1), width, on_gpu))
    row_count = MIN_TIMED_ROWS
    while row_count < MAX_TIMED_ROWS and estimate_seconds(1) < NOMINAL_EPOCH_SECONDS:
        row_count *= 2
    subset = generate_dataset(directory, row_count, row_shape, CLASS_COUNT)
    targets = generate_targets(CLASS_COUNT, column_count)
    measure_seconds(1)  # the first call compiles kernels and uploads the rows
    seconds = single_epoch_seconds = measure_seconds(1)
    epochs = 1
    while has_epochs and (epochs == 1 or seconds < MIN_TIMED_SECONDS):
        epochs *= 2
        seconds = measure_seconds(epochs) - single_epoch_seconds  # excludes the fixed cost of a block
    nominal_seconds = estimate_seconds(epochs) - (estimate_seconds(1) if has_epochs else 0)
    rate = max(1, epochs - 1) * row_count / seconds
    return seconds / nominal_seconds, f"{rate:,.0f} rows per second (features: {width:,}, block size: {column_count})"


@cache
def generate_sample_jpegs() -> list[bytes]:
    """Return four JPEG files of smooth shapes with fine noise."""
    rng = np.random.default_rng(0)
    buffers = [io.BytesIO() for _ in range(4)]
    for buffer in buffers:
        coarse = Image.fromarray(rng.integers(30, 225, (9, 12, 3), np.uint8))
        noise = rng.normal(0, 16, (*JPEG_SIZE[::-1], 1))
        pixels = np.asarray(coarse.resize(JPEG_SIZE, Image.Resampling.BICUBIC)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return [buffer.getvalue() for buffer in buffers]


def compare_features_with_cpu(encoder: Encoder) -> str:
    """Raise CheckError unless the encoder's features on the GPU match those on the CPU."""
    expected = _encode_files(encoder, Device("cpu", fixed_point=False), generate_sample_jpegs()).astype(np.float64)
    actual = _encode_files(encoder, Device("cuda"), generate_sample_jpegs()).astype(np.float64)
    cosine = ((expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)).min()
    if not cosine >= MIN_FEATURE_COSINE:
        raise CheckError(f"GPU and CPU features have a cosine similarity of only {cosine:.4f}")
    return f"matches the CPU, with cosine similarity {cosine:.4f}"


def measure_decoding_rate(encoder: Encoder) -> float:
    """Return the images per second that one core decodes."""
    return _measure_rate(lambda contents: all(len(encoder.decode(content)) for content in contents))


def _measure_rate(process_files: Callable[[list[bytes]], object]) -> float:
    contents = generate_sample_jpegs()
    process_files(contents)  # the first call loads weights and compiles kernels
    while True:
        start_time = time.perf_counter()
        process_files(contents)
        seconds = time.perf_counter() - start_time
        if seconds > MIN_TIMED_SECONDS:
            return len(contents) / seconds
        contents = contents * 2


def _encode_files(encoder: Encoder, device: Device, contents: list[bytes]) -> np.ndarray:
    return encoder.encode(contents, device).features


@dataclass(frozen=True)
class DoctorSettings:
    """What the doctor checks."""

    data: PathSetting | None = None  # every node must be able to read it
    out: PathSetting | None = None  # every node must be able to write to it
    heads: NameList = ()  # empty selects all heads that can use a GPU
    images: ImageSettings = field(default_factory=ImageSettings)
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    def __post_init__(self) -> None:
        for name in self.heads:
            require_choice("head", name, _list_gpu_heads())


def build_doctor_settings(
    data: str | None = None, out: str | None = None, heads: Sequence[str] = (), **flags: Any
) -> DoctorSettings:
    """Validate the command's arguments. `flags` is a subset of the options of `train`."""
    tree = apply_options({"data": data, "out": out, "heads": ",".join(heads) or ()}, **flags)
    return parse_settings(DoctorSettings, tree)


def run_doctor(settings: DoctorSettings) -> dict[str, list[CheckResult]]:
    """Return the check results of the driver, then of each node, and store the measured rates in the cache."""
    cache = settings.compute.cache.absolute()
    results = {"driver": [run_check("MLflow", lambda: _check_tracking(TrackingStore(settings.tracking, settings.out)))]}
    inputs, outputs = ([path.absolute()] if path else [] for path in (settings.data, settings.out))
    encoder = ImageEncoder(settings.images.resolve_backbone(cache))
    reports = []
    with ExitStack() as stack:
        if settings.out and not settings.out.exists():
            stack.callback(remove_if_empty, settings.out)
        probe = stack.enter_context(StorageProbe(inputs, [cache, *outputs]).write_markers())
        executor = stack.enter_context(open_executor(settings.compute))
        executor.prepare_stage(StageResources(1))  # on an empty cluster, this waits for the first node
        logger.info("checking each node, which takes about a minute")
        basic_check = NodeCheck(get_package_versions(), probe)
        full_check = replace(basic_check, encoder=encoder, heads=settings.heads or _list_gpu_heads())
        for node, report, error_message in executor.run_on_each_node(full_check, basic_check):
            results[node] = report.results if report else [CheckResult("actor", False, error_message)]
            if report and any(report.rates):
                reports.append(report)
    for on_gpu in {report.on_gpu for report in reports}:
        node_rates = [report.rates for report in reports if report.on_gpu == on_gpu]
        mean_rates = MeasuredRates(*map(_average_by_key, zip(*node_rates, strict=True)))
        update_rates(cache, on_gpu, settings.compute.workers != 0, mean_rates)
    return results


def _list_gpu_heads() -> list[str]:
    return [name for name in HEADS if get_config_class(name).trainer.gpu_fraction and name != CUSTOM_NETWORK_HEAD]


def _average_by_key(mappings: Sequence[dict[str, float]]) -> dict[str, float]:
    keys = {key for mapping in mappings for key in mapping}
    return {key: fmean(mapping[key] for mapping in mappings if key in mapping) for key in keys}


def _check_tracking(store: TrackingStore) -> str:
    """Check the store without creating a database, an experiment or a run."""
    if database := get_database_path(store.uri):
        existing = next(path for path in (database, *database.parents) if path.exists())
        if not os.access(existing, os.W_OK) or (existing != database and not existing.is_dir()):
            raise CheckError(f"{database} is not writable")
        if existing != database:
            return f"the first run will create {database}"
    with store.redact_log_records():
        try:
            store.client.search_experiments(max_results=1)
        except Exception as error:
            raise CheckError(f"{store}: {store.describe_error(error)}") from None
    return f"{store} is reachable"
