"""Estimates that are made before training: whether to start Ray, the printed plan, and the dry run."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import psutil

from codebooks import Codebook, InputError
from codebooks.errors import format_items
from orchestrator.config.experiment import BASELINE_TIME_RATIO, Experiment
from orchestrator.config.sections import ComputeSettings
from orchestrator.console import escape_unprintable
from orchestrator.executors.factory import has_cluster, open_executor
from orchestrator.executors.scheduling import ACTOR_MEMORY_BYTES
from orchestrator.pipeline.design import create_draft, create_placeholder
from orchestrator.pipeline.extension import read_parent_run
from orchestrator.pipeline.preparation import InputManifest, StageCache, open_inputs
from tasks.datasets.schema import Schema
from tasks.encoders.backbone import PIXELS, RESNET50, Backbone
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.heads import ESTIMATOR_HEAD
from tasks.heads.base import NOMINAL_CORE, TRIAL_LENGTH_FACTOR, DataShape, HeadConfig, get_nominal_speed
from tasks.heads.gradient.schedule import MAX_WINDOW_VALUES
from tasks.preprocessing.vectors import may_hold_embeddings
from tasks.runtime.executor import MAX_TASK_THREADS, Executor, StageResources, has_gpu_driver
from tasks.storage.files import read_json, write_json
from tasks.storage.paths import StoragePath
from tasks.training.blocks import estimate_training_seconds, plan_head_blocks
from tasks.training.sums import count_partitions

# In seconds on one core. Ray takes about 5 s to start, and one process keeps a few cores nearly as busy as Ray does.
MAX_IN_PROCESS_SECONDS = 40
IMAGE_SECONDS = 0.04  # to encode one with a backbone
TEXT_SECONDS = 0.002
SPARSE_ROW_SECONDS = 5e-5  # to train on one
NGRAM_ROW_SECONDS = 3e-4  # A text has many more n-grams than words.
TYPICAL_VOCABULARY_SIZE = 200_000
TYPICAL_MAX_COLUMNS = 128  # of a default code
LIBRARY_BYTES = 450e6  # of a process that has imported torch and Ray
RUN_BYTES = 200e6  # of the driver's chunks and small arrays, for one run
ROW_BYTES = 300  # of the driver's labels, indices and results, for one row of one run
UNMEASURED = "unknown until `manyheads doctor` has run with this cache, device and backbone"


def estimate_shape(experiment: Experiment, manifest: InputManifest) -> DataShape:
    """Estimate the shape that the training rows will have after preprocessing."""
    schema = manifest.train.schema
    class_count = len(manifest.class_sizes)
    is_sparse = schema.sparse and experiment.head.spec.input_format.is_sparse is not False
    width = schema.width
    if schema.text_column_count:
        width = TYPICAL_VOCABULARY_SIZE if is_sparse else schema.table_width + class_count + schema.embedding_width
    view_count = max(1, len(manifest.views))
    shape = DataShape(manifest.row_count, width, view_count, schema.is_encoded, is_sparse, class_count, schema.has_tags)
    is_likely_embedding = may_hold_embeddings(schema) and (shape.has_many_classes or bool(schema.names))
    return shape._replace(is_encoded=True) if is_likely_embedding else shape


def count_row_partitions(head: HeadConfig, shape: DataShape) -> int:
    """Estimate the number of tasks among which one fit divides its rows. Only closed-form heads have several."""
    if not head.is_closed_form:
        return 1
    width = int(head.cost_model.count_working_values(shape.feature_count))
    return count_partitions(shape.row_count, width * shape.view_count, width**2 // 2)


def estimate_training_resources(experiment: Experiment, manifest: InputManifest, column_count: int) -> StageResources:
    """Estimate the resources of the first fit, which is divided by columns or by rows."""
    shape = estimate_shape(experiment, manifest)
    resources = experiment.head.spec.trainer.get_resources(column_count, manifest.train.schema.width)
    partition_count = count_row_partitions(experiment.head.configure_candidates(shape)[0], shape)
    return resources._replace(max_tasks=max(resources.max_tasks, partition_count))


def resolve_compute(
    compute: ComputeSettings, runs: Iterable[tuple[Experiment, InputManifest]]
) -> tuple[ComputeSettings, str]:
    """Set `workers` to 0 if the user requested no workers and `runs` have too little work to justify starting Ray.

    The experiments have resolved defaults. Return the settings and, if they changed, the reason for the plan.
    """
    requests_ray = compute.workers is not None or compute.columns_per_actor or has_cluster(compute)
    if requests_ray or compute.device == "cuda":
        return compute, ""
    seconds = 0.0
    counted: set[InputManifest] = set()
    has_estimator = False
    for experiment, manifest in runs:
        has_estimator |= experiment.head.name == ESTIMATOR_HEAD
        can_use_gpu = experiment.head.spec.trainer.gpu_fraction or manifest.train.schema.backbones
        if can_use_gpu and compute.device == "auto" and has_gpu_driver():
            return compute, ""
        if manifest not in counted and manifest.train.schema.backbones:
            counted.add(manifest)
            seconds += manifest.count_cache_misses() * estimate_encoding_seconds(manifest.train.schema.backbones[0])
        seconds += _estimate_core_seconds(experiment, manifest)
        if seconds > MAX_IN_PROCESS_SECONDS:
            return compute, ""
    if has_estimator:
        from joblib import cpu_count

        max_count = max(1, psutil.virtual_memory().total // ACTOR_MEMORY_BYTES)  # Each process holds all rows.
        process_count = compute.processes or min(cpu_count(), max_count)
        reason = ", with joblib processes" if process_count > 1 else ""
        return replace(compute, workers=0, processes=process_count), reason
    reason = f"about {max(1, seconds):.0f} s of work on one core does not justify starting Ray"
    return replace(compute, workers=0), f", since {reason if seconds else 'its threads use all cores'}"


def estimate_encoding_seconds(backbone: Backbone) -> float:
    """Estimate the time to encode one image or text on one core."""
    if backbone.name in (RESNET50, PIXELS):
        return IMAGE_SECONDS * max(1, backbone.estimate_flops() / Backbone().estimate_flops())
    return max(TEXT_SECONDS, backbone.estimate_flops() / NOMINAL_CORE.flops_per_second)


def _estimate_core_seconds(experiment: Experiment, manifest: InputManifest) -> float:
    """Estimate the time to train the heads and the baselines on one core. It is infinite if it is unknown."""
    shape = estimate_shape(experiment, manifest)
    if shape.is_sparse and experiment.head.spec.trainer.has_lazy_margins:
        from joblib import cpu_count

        if cpu_count() <= MAX_TASK_THREADS:  # The threads of one process use all cores, in less memory than actors.
            return 0
        row_seconds = NGRAM_ROW_SECONDS if manifest.train.schema.text_column_count else SPARSE_ROW_SECONDS
        return row_seconds * shape.row_count / MAX_TASK_THREADS
    head = experiment.head.configure_candidates(shape)[0]
    workload = head.cost_model.estimate_workload(shape)
    if head.name == ESTIMATOR_HEAD and shape.row_count * shape.feature_count <= MAX_WINDOW_VALUES:
        return 0  # joblib's processes use all cores, and start faster than actors.
    if workload is None:
        return math.inf
    splitter = experiment.data.create_splitter(manifest.row_count, bool(manifest.test), bool(manifest.validation))
    length_factor = TRIAL_LENGTH_FACTOR if head.create_next_trial(experiment.head.overrides, shape) else 1
    fit_count = 1 if head.trainer.is_single_block else (1 + splitter.folds) * length_factor
    seconds = fit_count * workload.estimate_seconds(_estimate_column_count(experiment, shape), NOMINAL_CORE)
    if experiment.baselines:
        seconds += BASELINE_TIME_RATIO * seconds if experiment.baseline_seconds is None else experiment.baseline_seconds
    return seconds


def estimate_driver_bytes(experiment: Experiment, manifest: InputManifest) -> float:
    """Estimate the memory that one run adds to the driver, which loads the model to score and publish it."""
    shape = estimate_shape(experiment, manifest)
    cost_model = experiment.head.configure_candidates(shape)[0].cost_model
    value_count = 0 if cost_model.is_pruned else cost_model.count_stored_values(shape.feature_count)
    model_bytes = 4 * value_count * _estimate_column_count(experiment, shape)
    return RUN_BYTES + ROW_BYTES * (manifest.row_count + manifest.test_row_count) + 2 * model_bytes


def _estimate_column_count(experiment: Experiment, shape: DataShape) -> int:
    default_count = shape.class_count if shape.has_tags else min(shape.class_count, TYPICAL_MAX_COLUMNS)
    return experiment.code.columns or default_count


def describe_plan(
    manifest: InputManifest, miss_count: int, codebook: Codebook, head_name: str, executor: Executor, reason: str = ""
) -> dict[str, str]:
    """Return the plan's lines by title. `miss_count` rows need extraction, and `reason` is from `resolve_compute`."""
    schema = manifest.train.schema
    classes = f"{codebook.class_count:,} {'labels (multi-label)' if schema.has_tags else 'classes'}"
    feature_count = len(schema.input_names) if schema.types or schema.embeddings else schema.width
    test_rows = f", {manifest.test_row_count:,} test rows" if manifest.test else ""
    quality = codebook.method
    if codebook.min_distance:  # The placeholder of a learned code has no distance.
        quality = f"distance {codebook.min_distance:,} of at most {codebook.upper_bound:,} ({codebook.method})"
    plan = {
        "data": f"{classes}, {feature_count:,} features, {manifest.row_count:,} rows{test_rows}",
        **_describe_column_types(schema),
        "code": f"{codebook.column_count:,} columns, {quality}",
        "heads": head_name,
        "compute": executor.describe_workers() + reason,
    }
    if schema.backbones:
        extraction = f"{miss_count:,} to extract with {' and '.join(map(str, schema.backbones))}"
        title = " and ".join(backbone.modality for backbone in schema.backbones)
        plan[title] = extraction if miss_count else "all features are stored"
    return plan


def _describe_column_types(schema: Schema) -> dict[str, str]:
    names_by_title = defaultdict(list, {"as image": [schema.image_column]} if schema.image_column else {})
    for name in schema.names or ():
        names_by_title["as text" if schema.reads_text else f"as {schema.get_column_type(name)}"].append(name)
    return {title: escape_unprintable(format_items(names, 40)) for title, names in names_by_title.items()}


class MeasuredRates(NamedTuple):
    """The speed of one worker, as `manyheads doctor` measured it and stored it in the cache."""

    images_per_second: dict[str, float]  # by encoder identity
    time_factors: dict[str, float]  # measured seconds per second of the nominal device, by head name


RATE_KEYS = ("images", "paces")  # the stored names of those fields


def read_rates(cache: StoragePath, on_gpu: bool, on_ray: bool) -> MeasuredRates:
    """Read the positive rates stored for this kind of worker. A missing or invalid file gives none."""
    with suppress(FileNotFoundError, InputError, KeyError, TypeError, AttributeError):
        stored = read_json(_get_rates_file(cache, on_gpu, on_ray))
        return MeasuredRates(*({name: rate for name, rate in stored[key].items() if rate > 0} for key in RATE_KEYS))
    return MeasuredRates({}, {})


def update_rates(cache: StoragePath, on_gpu: bool, on_ray: bool, rates: MeasuredRates) -> None:
    """Merge `rates` into those stored for this kind of worker."""
    stored = read_rates(cache, on_gpu, on_ray)
    merged = {key: old | new for key, old, new in zip(RATE_KEYS, stored, rates, strict=True)}
    write_json(_get_rates_file(cache, on_gpu, on_ray), merged)


def _get_rates_file(cache: StoragePath, on_gpu: bool, on_ray: bool) -> StoragePath:
    # A CPU actor has one core, whereas a process without Ray has all of them.
    return cache / f"rates-{'gpu' if on_gpu else 'core' if on_ray else 'process'}.json"


def estimate_run(experiment: Experiment) -> dict[str, str]:
    """Do a dry run: return the plan's lines by title, with estimates of memory, disk and time. No run is written."""
    experiment, manifest = open_inputs(experiment, StageCache())
    compute, reason = resolve_compute(experiment.compute, [(experiment, manifest)])
    schema = manifest.train.schema
    head = experiment.head
    parent = read_parent_run(experiment)
    class_sizes = tuple(manifest.class_sizes.values())
    shape = estimate_shape(experiment, manifest)
    codebook = create_placeholder(experiment.code, shape, head.spec)
    codebook = codebook or create_draft(experiment.code, class_sizes, experiment.seed, shape, parent)
    miss_count = manifest.count_cache_misses()
    on_ray = compute.workers != 0
    extraction = {}
    with open_executor(compute) as executor:
        if miss_count and schema.backbones:
            encoder = create_encoder(schema.backbones[0])
            executor.prepare_stage(encoder.get_resources(miss_count), start_workers=False)
            rate = read_rates(compute.cache, executor.on_gpu, on_ray).images_per_second.get(encoder.identity)
            duration = _format_duration(miss_count / rate / executor.worker_count) if rate else UNMEASURED
            extraction["extraction time"] = duration
        resources = estimate_training_resources(experiment, manifest, codebook.column_count)
        executor.prepare_stage(resources, start_workers=False)
        plan = describe_plan(manifest, miss_count, codebook, str(head.name), executor, reason)
        rates = read_rates(compute.cache, executor.on_gpu, on_ray)
        return plan | _estimate_training(experiment, manifest, codebook, executor, rates) | extraction


def _estimate_training(
    experiment: Experiment, manifest: InputManifest, codebook: Codebook, executor: Executor, rates: MeasuredRates
) -> dict[str, str]:
    """Estimate the first head's needs. For sparse heads the sizes are upper bounds, as if no weight were zero."""
    splitter = experiment.data.create_splitter(manifest.row_count, bool(manifest.test), bool(manifest.validation))
    held_out_count = manifest.test_row_count + round(manifest.row_count * splitter.validation_fraction)
    row_count = round(manifest.row_count * (1 - splitter.validation_fraction))
    shape = estimate_shape(experiment, manifest)._replace(row_count=row_count)
    head = experiment.head.configure_candidates(shape)[0]
    block_size = experiment.compute.columns_per_actor
    block_count = len(plan_head_blocks(head, codebook, shape.feature_count, executor, block_size, row_count=row_count))
    cache_bytes, resident_bytes = _estimate_feature_bytes(manifest, row_count, executor)
    model_bytes, block_bytes = head.cost_model.estimate_memory(shape, codebook, block_count)
    margin_bytes = 0 if head.trainer.has_lazy_margins else 4 * held_out_count * codebook.column_count
    prefix = [f"first {head.name}"] if head.name != experiment.head.name else []
    estimates = {
        "head settings": ", ".join([*prefix, *(f"{key} {value}" for key, value in head.get_settings().items())]),
        "blocks": f"{block_count:,}",
        "actor memory": _format_size(LIBRARY_BYTES + resident_bytes + block_bytes),
        "cache disk": _format_size(cache_bytes),
        "run disk": _format_size(margin_bytes + 2 * model_bytes),
        "model": _format_size(model_bytes),
        "training time": UNMEASURED,
    }
    if not model_bytes:
        estimates["actor memory"] += " plus its block's weights"
        estimates["run disk"] += " plus twice the model"
        estimates["model"] = "unknown before training"
    worker_row_count = math.ceil(row_count / min(executor.worker_count, count_row_partitions(head, shape)))
    worker_shape = shape._replace(row_count=worker_row_count)
    workload = head.cost_model.estimate_workload(worker_shape) if head.trainer.gpu_fraction else None
    if workload is None:
        estimates["training time"] = "not estimated for these heads"
    elif head.name in rates.time_factors:
        speed = get_nominal_speed(executor.on_gpu, rates.time_factors[head.name])
        seconds = estimate_training_seconds(workload, codebook.column_count, block_count, executor.worker_count, speed)
        estimates["training time"] = _format_duration(seconds)
    return estimates


def _estimate_feature_bytes(manifest: InputManifest, row_count: int, executor: Executor) -> tuple[int, int]:
    """Return the size of all stored features, and of those in an actor's memory for `row_count` training rows."""
    schema = manifest.train.schema
    if schema.sparse and not schema.embeddings:  # Measuring those would extract them.
        stored_bytes = sum(path.stat().st_size for path in manifest.train.encode(executor).feature_set.paths)
        return stored_bytes, stored_bytes
    width = schema.table_width + schema.embedding_width
    value_bytes = 2 if schema.backbones else 8 if schema.names else 4  # A backbone's features are cached in float16.
    stored_count = manifest.row_count * len({CENTRE_VIEW, *manifest.views}) + manifest.test_row_count
    return value_bytes * width * stored_count, 4 * min(MAX_WINDOW_VALUES, row_count * width)


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"about {max(1, seconds):.0f} s"
    return f"about {seconds / 60:.0f} min" if seconds < 6000 else f"about {seconds / 3600:,.1f} h"


def _format_size(byte_count: float) -> str:
    return f"about {byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"about {byte_count / 1e6:,.1f} MB"
