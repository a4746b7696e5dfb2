"""The driver's cost: for each image, for a run of ImageNet's shape, and in an estimate of ImageNet on many GPUs."""

import heapq
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.generated import generate_imagenet_jpegs, generate_noise_jpegs, write_images
from benchmarks.harness import (
    create_subdirectory,
    format_percent,
    parse_result,
    print_table,
    run_function,
    run_process,
    time_fastest_call,
    use_temporary_directory,
)
from benchmarks.tracing import TRACE_FILE, StageTrace
from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.context import open_run_context
from orchestrator.pipeline.design import Designer
from orchestrator.pipeline.driver import run_experiment
from orchestrator.pipeline.preparation import encode_inputs
from tasks.datasets.features import FEATURES_MANIFEST, FeatureSet, RowBatch
from tasks.datasets.images import annotate_directory
from tasks.datasets.schema import Schema
from tasks.encoders.pretrained import ImageEncoder
from tasks.encoders.settings import ImageSettings
from tasks.heads.base import DataShape, get_config_class, get_nominal_speed
from tasks.readers import image_files
from tasks.storage.files import compute_fingerprint
from tasks.training.blocks import choose_gpu_block_count, compute_max_block_size, estimate_training_seconds

# The shape of ImageNet, with `mlp` heads on a distance code.
IMAGE_COUNT = 1_281_167
CLASS_COUNT = 1000
CODE_LENGTH = 256
FEATURE_COUNT = 3072
COMPONENT_COUNT = 512
# The heads are as small as they can be, because the driver's work does not depend on their size.
SHAPE_FLAGS = (
    f"--head=mlp --columns={CODE_LENGTH} --set=head.hidden=1 --set=head.epochs=1 --set=data.validation=0.1 "
    f"--set=head.components={COMPONENT_COUNT} --set=code.assignment=similarity --set=decoder=logistic "
    f"--columns-per-actor={CODE_LENGTH // 2}"  # Every block projects all rows, so more blocks would take longer.
)
CLASS_MEAN_RANK = 128
CLASS_MEAN_NORM = 4.5  # In standard deviations of the noise. Classes overlap, so no classifier is near 100 %.
SAMPLING_SECONDS = 0.2
BASELINE_IMAGE_COUNT = 2000  # The driver's cost for this many images counts as fixed.

CODE_SEARCH_STAGE = "CodeSettings.create_codebook"
GPU_COUNTS = (8, 16, 32, 64)
CORES_PER_GPU = 12  # As in cluster.yaml.
ASSUMED_UTILIZATION = 0.9
SAMPLE_IMAGE_COUNT = 1000
SAMPLE_ROW_COUNT = 20_000


def time_driver(directory: str, is_whole_run: bool) -> list[float]:
    """Return this process's CPU seconds, including Ray's threads, and the elapsed seconds."""
    settings = {"tracking.enabled": False, "head.epochs": 1}
    options = {"backbone": "pixels", "size": 32, "head": "linear", "columns": 8, "device": "cpu", "workers": 2}
    out = "whole" if is_whole_run else create_subdirectory()
    experiment = build_experiment(data=directory, out=out, settings=settings, **options)
    start_cpu_time = time.process_time()
    start_time = time.perf_counter()

    def measure_elapsed_seconds() -> list[float]:
        return [time.process_time() - start_cpu_time, time.perf_counter() - start_time]

    if is_whole_run:
        run_experiment(experiment)
        return measure_elapsed_seconds()
    with open_run_context(experiment) as run:
        designer = Designer(run.experiment, run.directory.work_directory)
        with run.open_executor(designer.plan_codebook(run.manifest.class_sizes, run.expected_shape)) as executor:
            dataset = encode_inputs(run.manifest, executor).dataset
            dataset.train.read_class_indices(dataset.classes)
            return measure_elapsed_seconds()


def measure_driver_cost(directory: Path, images: int = 200_000) -> None:
    """Measure the driver's CPU time for each additional image.

    The images have 32 x 32 pixels, which are also their 3,072 features, so that the workers finish quickly.

    Args:
        directory: Where the generated images are kept between calls.
        images: The size of the larger dataset.
    """
    cases = {"Features, empty cache": False, "Features, full cache": False, "A whole run": True, "A finished run": True}
    results = []
    for image_count in (BASELINE_IMAGE_COUNT, images):
        data = directory / str(image_count)
        if not data.exists():
            write_images(data, generate_noise_jpegs(image_count, 32), class_count=100)
        with use_temporary_directory():
            results.append([parse_result(run_function("driver:time_driver", data, flag)) for flag in cases.values()])
    rows = [
        [title, 1e6 * (large[0] - small[0]) / (images - BASELINE_IMAGE_COUNT), *small, *large]
        for title, small, large in zip(cases, *results, strict=True)
    ]
    titles = [f"{clock} s, {count:,} images" for count in (BASELINE_IMAGE_COUNT, images) for clock in ("CPU", "Wall")]
    print_table(["Work", "CPU µs an additional image", *titles], rows)


def _write_features(directory: Path, row_count: int, width: int) -> None:
    """Write non-negative rows that are sorted by class, as `manyheads extract` does for class directories."""
    rng = np.random.default_rng(0)
    backbone = ImageSettings().resolve_backbone(Path.cwd())
    schema = Schema(
        width, backbone=backbone if width == backbone.width else replace(backbone, name="timm/generated", width=width)
    )
    means = rng.standard_normal((CLASS_COUNT, CLASS_MEAN_RANK)) @ rng.standard_normal((CLASS_MEAN_RANK, width))
    means = np.float32(means * CLASS_MEAN_NORM / math.sqrt(CLASS_MEAN_RANK * width))
    # Each row's noise is another window of one sequence, which is 10 times faster than drawing every value.
    windows = sliding_window_view(2 + rng.standard_normal(8 * row_count + width, np.float32), width)
    offsets = 8 * rng.permutation(row_count)

    def generate_shards() -> Iterator[RowBatch]:
        for start in range(0, row_count, schema.rows_per_shard):
            rows = np.arange(start, min(row_count, start + schema.rows_per_shard))
            labels = rows * CLASS_COUNT // row_count
            values = windows[offsets[rows]]
            values += means[labels]
            names = [f"n{label:08}" for label in labels.tolist()]
            ids = [f"{name}/{name}_{row}.JPEG" for name, row in zip(names, rows.tolist(), strict=True)]
            yield RowBatch(pa.array(ids), pa.array(names), np.maximum(values, 0, out=values).astype(np.float16))

    fingerprint = compute_fingerprint(row_count, width)
    FeatureSet.write_shards(directory, fingerprint, schema, generate_shards(), {}).write_manifest()


class _CommandUsage(NamedTuple):
    start_time: float
    end_time: float
    cpu_seconds: Counter[str]  # By the role of the process.
    driver_gigabytes: float


def _run_on_cluster(arguments: Sequence[object], worker_count: int) -> _CommandUsage:
    """Run a traced `manyheads` command on a cluster that is already up, and sample the usage of all processes."""
    from tests.local_cluster import start_local_cluster  # It imports Ray, which `time_driver` must do by itself.

    with start_local_cluster(Path("home").absolute()) as cluster:
        cluster.add_node(cpus=worker_count)
        initial_seconds = {pid: seconds for pid, (_, seconds) in _sample_processes().items()}
        samples = {}
        peak_kibibytes = 0
        command = [sys.executable, "-m", "benchmarks.tracing", *map(str, arguments), f"--address={cluster.address}"]
        start_time = time.monotonic()
        with subprocess.Popen(command, stdout=sys.stderr) as driver:
            # The driver stays a zombie until the last sample, so that its total is exact.
            is_running = True
            while is_running:
                time.sleep(SAMPLING_SECONDS)
                is_running = not os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                samples |= _sample_processes(driver.pid)
                with suppress(IndexError):
                    status = Path(f"/proc/{driver.pid}/status").read_text()
                    peak_kibibytes = int(status.split("VmHWM:")[1].split()[0])
            driver_seconds = sum(psutil.Process(driver.pid).cpu_times()[:2])
        end_time = time.monotonic()
    if driver.returncode:
        sys.exit(driver.returncode)
    cpu_seconds = Counter({"driver": driver_seconds})
    for pid, (role, seconds) in samples.items():
        cpu_seconds[role] += seconds - initial_seconds.get(pid, 0)
    return _CommandUsage(start_time, end_time, cpu_seconds, 1024 * peak_kibibytes / 1e9)


def _sample_processes(driver_pid: int | None = None) -> dict[int, tuple[str, float]]:
    """Return the role and the CPU seconds of each live descendant of this process, except the driver."""
    samples = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, IndexError):
            role = "workers" if process.cmdline()[0].startswith("ray::") else "Ray"
            role = "children" if process.ppid() == driver_pid else role
            samples[process.pid] = role, sum(process.cpu_times()[:2])
    samples.pop(driver_pid, None)
    return samples


def _list_serial_seconds(stages: Sequence[StageTrace], start_time: float, end_time: float) -> list[float]:
    """Return the time without any stage before each of `stages`, which are sorted by start, and after the last."""
    gaps = []
    for stage in stages:
        gaps.append(max(0.0, stage.start_time - start_time))
        start_time = max(start_time, stage.end_time)
    return [*gaps, end_time - start_time]


def _read_stages(stored: Sequence[Sequence[object]]) -> list[StageTrace]:
    return sorted(map(StageTrace._make, stored), key=lambda stage: stage.start_time)


def measure_imagenet_shape(
    directory: Path, rows: int = IMAGE_COUNT, width: int = FEATURE_COUNT, workers: int = 2, flags: str = ""
) -> None:
    """Measure `train` on generated features of ImageNet's shape, in 1,000 classes, on a cluster on this machine.

    Args:
        directory: Where the features are kept between calls, in 8 GB by default, with the last call's trace.
        rows: The row count.
        width: The feature count.
        workers: The number of cores of the cluster.
        flags: The flags of `train`, in one string. By default, those that `imagenet-estimate` assumes.
    """
    features = directory / f"{rows}x{width}"
    if not (features / FEATURES_MANIFEST).exists():
        _write_features(features, rows, width)
    flags = flags or SHAPE_FLAGS
    usage = _run_on_cluster(["train", features, "--out=run", *shlex.split(flags)], workers)
    stages = _read_stages(json.loads(Path(TRACE_FILE).read_bytes()))
    serial_seconds = _list_serial_seconds(stages, usage.start_time, usage.end_time)
    trace = {"features": features.name, "flags": flags, "serial_seconds": sum(serial_seconds), "stages": stages}
    (directory / TRACE_FILE).write_text(json.dumps(trace))

    metrics = json.loads(Path("run/metrics.json").read_bytes())
    totals = {
        "Driver, CPU s": usage.cpu_seconds["driver"],
        "Driver, peak GB": usage.driver_gigabytes,
        "Its children, CPU s": usage.cpu_seconds["children"],
        "Workers, CPU s": usage.cpu_seconds["workers"],
        "Ray's services, CPU s": usage.cpu_seconds["Ray"],
        "Command, s": usage.end_time - usage.start_time,
        **{f"{name.capitalize()}, s": seconds for name, seconds in metrics["seconds"].items()},
        "Accuracy, %": format_percent(metrics["accuracy"]),
    }
    print(f"{rows:,} rows of {width:,} features, with {flags}\n")
    print_table(list(totals), [list(totals.values())])
    table = [
        [name, gap, end_time - start_time, driver_seconds, len(durations), sum(durations), max(durations)]
        for (name, start_time, end_time, driver_seconds, durations, _), gap in zip(stages, serial_seconds, strict=False)
    ]
    titles = ["Stage", "Serial before, s", "Stage, s", "Driver, CPU s", "Tasks", "Tasks, CPU s", "Longest, CPU s"]
    print_table(titles, [*table, ["End", serial_seconds[-1], *[None] * 5]])


def _schedule_tasks(durations: Sequence[float], worker_count: int) -> float:
    """Return the time in which workers finish tasks, if each takes the next task as soon as it is idle."""
    end_times = [0.0] * worker_count
    for seconds in durations:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)


def _measure_scan_seconds() -> float:
    """Return the CPU seconds that a worker takes to list and to hash one image of ImageNet's size."""
    root = str(write_images("sample", generate_imagenet_jpegs(SAMPLE_IMAGE_COUNT)))
    image_files.hash_files(image_files.stat_files([str(next(Path(root).rglob("*.jpg")))]))  # Loads the libraries.
    start_time = time.process_time()
    images, _ = annotate_directory(root, image_files.list_entries(root), needs_labels=True)
    image_files.hash_files(image_files.stat_files(images.addresses))
    return (time.process_time() - start_time) / SAMPLE_IMAGE_COUNT


def _measure_reading_seconds(features: FeatureSet) -> float:
    """Return the seconds in which one actor copies all stored rows, as it does to move them to its GPU."""
    row_count = sum(features.shard_sizes)
    sample = np.arange(min(row_count, SAMPLE_ROW_COUNT))
    _, seconds = time_fastest_call(lambda: sum(len(rows) for _, rows in features.take_rows(sample)))
    return seconds * row_count / len(sample)


def _measure_import_seconds(module: str) -> float:
    program = f"import gc; gc.set_threshold(200_000); import ray, {module}; import os; os._exit(0)"  # As in an actor.
    return run_process(sys.executable, "-c", program).seconds


def estimate_imagenet(
    directory: Path, driver_microseconds: float, images_per_second: float = 4000, pace: float = 1
) -> None:
    """Estimate a run from image files on many GPUs. The CPUs' parts are measured here, and a GPU's rates are assumed.

    Args:
        directory: That of `imagenet-shape`, whose last run gives the row count and every stage after extraction.
        driver_microseconds: The driver's CPU time for each additional image's features, from `driver-cost`.
        images_per_second: The throughput of one GPU, from `manyheads doctor`.
        pace: The relative speed of `mlp` heads, from the doctor's rates-gpu.json.
    """
    from orchestrator.workflows.doctor import measure_decoding_rate

    trace = json.loads((directory / TRACE_FILE).read_bytes())
    stages = _read_stages(trace["stages"])
    features = FeatureSet.read(directory / trace["features"])
    image_count = sum(features.shard_sizes)
    fit_count = sum(stage.fit_count for stage in stages)
    search_seconds = sum(sum(stage.task_cpu_seconds) for stage in stages if stage.name == CODE_SEARCH_STAGE)
    later_stages = [stage for stage in stages if not stage.fit_count and stage.name != CODE_SEARCH_STAGE]
    encoder = ImageEncoder(ImageSettings().resolve_backbone(Path.cwd()))
    decoding_rate = measure_decoding_rate(encoder)
    scan_seconds = image_count * _measure_scan_seconds()
    reading_seconds = _measure_reading_seconds(features)
    cpu_startup_seconds = _measure_import_seconds("tasks.sources.image_scan")
    gpu_startup_seconds = _measure_import_seconds(encoder.get_resources(1).preload_module)
    driver_scan_seconds = driver_microseconds * image_count / 1e6
    measured = {
        "Driver alone, from features, s": trace["serial_seconds"],
        "Driver, up to the features, s": driver_scan_seconds,
        "Listing and hashing, CPU s": scan_seconds,
        "JPEG files a second on a core": decoding_rate,
        "A CPU actor's start, s": cpu_startup_seconds,
        "A GPU actor's start, s": gpu_startup_seconds,
        "An actor's reading, s": reading_seconds,
    }
    print(
        f"An estimate, not a measurement, for {image_count:,} images. The stages after extraction are those of a run "
        f"with {trace['flags']}. Assumptions:\n"
        f"- A running cluster with {CORES_PER_GPU} cores like this machine's for each GPU, and storage as fast as "
        "its page cache.\n"
        f"- A GPU extracts {images_per_second:,.0f} images a second, unless its cores decode fewer. Loading the "
        "network is not counted.\n"
        f"- Each of the run's {fit_count} fits trains {CODE_LENGTH} default `mlp` heads at the cost model's nominal "
        f"GPU speed, with a pace of {pace:g}.\n"
        f"- Actors are {ASSUMED_UTILIZATION:.0%} busy in the scan, in extraction and in training. GPU actors start "
        "during the scan, and the search for a code runs during extraction.\n"
        "- The other stages run one after another. Each task takes its measured CPU time on one core, even if it "
        "could use a GPU, and no stage is shorter than the driver's CPU time in it.\n"
    )
    print_table(list(measured), [list(measured.values())])

    shape = DataShape(round(0.9 * image_count), features.schema.width, is_encoded=True)
    head = get_config_class("mlp").from_shape(shape)
    workload = head.cost_model.estimate_workload(shape)
    max_block_size = compute_max_block_size(head, COMPONENT_COUNT, on_gpu=True)
    speed = get_nominal_speed(True, pace)
    extraction_rate = ASSUMED_UTILIZATION * min(images_per_second, CORES_PER_GPU * decoding_rate)
    rows = []
    for gpu_count in GPU_COUNTS:
        core_count = gpu_count * CORES_PER_GPU
        scanning_seconds = scan_seconds / (ASSUMED_UTILIZATION * core_count)
        block_count = choose_gpu_block_count(workload, CODE_LENGTH, max_block_size, gpu_count)
        fit_seconds = estimate_training_seconds(workload, CODE_LENGTH, block_count, gpu_count, speed)
        parts = [
            trace["serial_seconds"] + driver_scan_seconds,
            max(cpu_startup_seconds, gpu_startup_seconds - scanning_seconds),
            scanning_seconds,
            max(image_count / (gpu_count * extraction_rate), search_seconds),
            sum(
                max(stage.driver_cpu_seconds, _schedule_tasks(stage.task_cpu_seconds, core_count))
                for stage in later_stages
            ),
            fit_count * (reading_seconds + fit_seconds / ASSUMED_UTILIZATION),
        ]
        rows.append([gpu_count, *parts, sum(parts)])
    titles = ["Driver alone", "Start-up", "Scan", "Extraction", "Other CPU stages", "Training", "Estimate"]
    print_table(["GPUs", *(f"{title}, s" for title in titles)], rows)
