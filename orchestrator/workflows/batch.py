"""Batch prediction and evaluation: partition the input, map a model over the partitions, and reduce the results."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from codebooks import InputError
from orchestrator.config.parsing import is_in_ray_working_directory
from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.factory import LazyExecutor, has_cluster
from orchestrator.tracking.registry import resolve_model_path
from tasks.datasets.features import FEATURES_MANIFEST
from tasks.datasets.partitions import MAX_PARTITION_ROWS, partition_table
from tasks.encoders.pretrained import create_encoder
from tasks.heads.base import get_config_class
from tasks.metrics.records import EvaluationScores
from tasks.model.batch import EvaluateTask, PartitionResult, PredictTask, SharedModel, WritePartTask
from tasks.model.evaluation import EvaluationTotals
from tasks.model.input_rows import FeaturePartition, InputReader, InputSummary
from tasks.model.model import Model, OutputOptions
from tasks.model.prediction_parts import open_part_directory, summarize_part
from tasks.model.table_output import drop_empty_error_column, is_predictions_file, require_table_suffix, write_tables
from tasks.readers.image_decoding import PATH_TYPES
from tasks.readers.parts import is_glob
from tasks.runtime.executor import MAX_TASK_THREADS, Device, Executor, InProcessExecutor, StageResources, Task
from tasks.runtime.logs import collect_warnings, logger
from tasks.runtime.progress import ProgressBar
from tasks.runtime.threads import map_with_prefetch
from tasks.sources.base import RowSource, Source, SourceContext
from tasks.sources.image_partitions import partition_images
from tasks.sources.opening import is_table_path, open_source
from tasks.storage.files import compute_fingerprint
from tasks.storage.locks import create_work_directory, hold_cache_lease
from tasks.storage.outputs import resolve_output_file
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path

MAX_PARTITION_IMAGES = 4096
PARTITION_TEXT_COUNT = 2048  # for a sentence model
MAX_IN_PROCESS_PARTITIONS = 16  # without a backbone. Each takes a few seconds, and Ray takes about 5 s to start.
MAX_WARNING_COUNT = 10  # A message that names rows differs between partitions.
SUMMARY_THREAD_COUNT = 16
_OUTPUT_KEYWORDS = ("top_k", "decoder", "accept", "confidence", "novelty", "costs")


class _Partitions(NamedTuple):
    items: Sequence[Any]  # arguments of `InputReader.iter_rows`
    encoded_count: int = 0  # the images or texts that the tasks encode, or an estimate


class BatchJob(ExitStack):
    """A context manager for one prediction or evaluation.

    Attributes:
        summary: The counts of the partitions that are complete.
    """

    def __init__(self, run: PathLike, data: Any, **options: Any) -> None:
        """Validate the settings. `options` are compute settings, or keywords of `Model.predictions`."""
        super().__init__()
        self._options = {key: value for key, value in options.items() if value is not None}
        self._compute = _pop_compute_settings(self._options)
        self._path = parse_storage_path(data) if isinstance(data, PATH_TYPES) else None
        self._data = self._path.absolute() if self._path else data  # Workers have another working directory.
        self._run = resolve_model_path(run, self._options.pop("tracking_uri", None))
        names = self._options.pop("keep_columns", ())
        self._keep_columns = (names,) if isinstance(names, str) else tuple(names)
        self.summary = InputSummary(str(self._path or ""))
        self._runner = self.enter_context(_TaskRunner(self._compute, self._path, self.summary))

    @cached_property
    def model(self) -> Model:
        """The model, which is loaded on first use."""
        return Model.load(self._run, self._compute.device, self._compute.cache, self._compute.trust)

    def resolve_options(self, role: Literal["test", "predict"]) -> tuple[InputReader, OutputOptions]:
        """Return the reader of the input, and the validated options of the output."""
        read_options = {**self._options, "tolerates_bad_rows": role == "predict", "keep_columns": self._keep_columns}
        keywords = {key: read_options.pop(key) for key in _OUTPUT_KEYWORDS if key in read_options}
        return self.model.create_reader(role, read_options), self.model.resolve_output_options(**keywords)

    def iter_predictions(self) -> Iterator[pa.Table]:
        """Yield the predictions in input order. `drop_empty_error_column` determines whether they have `error`."""
        reader, options = self.resolve_options("predict")
        partitions = self._partition_input(reader)
        model = SharedModel(self.model)
        tasks = [PredictTask(model, reader, partition, options) for partition in partitions.items]
        outputs = self._runner.run_tasks(self.model, tasks, partitions.encoded_count)
        yield from drop_empty_error_column(chain.from_iterable(outputs))

    def write_predictions(self, out: PathLike) -> None:
        """Write one file, or parts if `out` ends with a slash, has no suffix or is a directory."""
        path = parse_storage_path(out)
        if is_in_ray_working_directory(path):
            raise InputError(
                f"{path} is in the job's temporary directory, which Ray deletes. Make `out` an absolute path"
            )
        if _strip_options(out).endswith(("/", os.sep)) or not path.suffix or path.is_dir():
            if self._path:
                _require_outside_input(path / "part-00000.parquet", self._path)
            self._write_parts(path)
            return
        require_table_suffix(path)
        costs = self._options.get("costs")
        is_own_output = partial(is_predictions_file, keep_columns=self._keep_columns)
        path = resolve_output_file(out, is_own_output, [self._path, costs if isinstance(costs, PATH_TYPES) else None])
        if self._path and is_table_path(self._path):
            _require_outside_input(path, self._path)
        write_tables(self.iter_predictions(), path)

    def evaluate(self, by_class: bool = False) -> EvaluationScores:
        """Score the labeled input, as `Model.evaluate` does."""
        totals = self.accumulate_totals()
        return totals.compute_scores(self.model.classes, self.summary, by_class, self.model.manifest.names)

    def accumulate_totals(self, retains_rows: bool = False) -> EvaluationTotals:
        """Return the totals of the labeled input, with each row's prediction if `retains_rows`."""
        reader, options = self.resolve_options("test")
        totals = self.model.accumulate_totals([], options)
        partitions = self._partition_input(reader)
        model = SharedModel(self.model)
        tasks = [EvaluateTask(model, reader, partition, options, retains_rows) for partition in partitions.items]
        for partition_totals in self._runner.run_tasks(self.model, tasks, partitions.encoded_count):
            totals.merge(partition_totals)
        return totals

    def _write_parts(self, out: StoragePath) -> None:
        """Write a Parquet part for each partition to the directory `out`, except those of an earlier attempt."""
        self._runner.output_directory = out
        reader, options = self.resolve_options("predict")
        partitions = self._partition_input(reader)
        part_count = len(partitions.items)
        fingerprint = self._compute_fingerprint(reader, options, partitions.items)
        with open_part_directory(out, fingerprint, part_count) as directory:
            missing = directory.find_missing_parts()
            complete = map(directory.get_part_path, sorted(set(range(part_count)) - set(missing)))
            for summary in map_with_prefetch(summarize_part, complete, SUMMARY_THREAD_COUNT, SUMMARY_THREAD_COUNT):
                self.summary.merge(summary)
            if len(missing) < part_count:
                logger.info(f"resuming: {part_count - len(missing):,} of {part_count:,} parts are complete")
            directory.begin()
            model = SharedModel(self.model)
            tasks = [
                WritePartTask(model, reader, partitions.items[index], options, directory.get_part_path(index))
                for index in missing
            ]
            encoded_count = partitions.encoded_count * len(missing) // part_count
            for name in filter(None, self._runner.run_tasks(self.model, tasks, encoded_count, ordered=False)):
                directory.add_part(name)
            self._runner.close()  # No replica of a task may write after the commit.
            directory.commit(self.summary)

    def _partition_input(self, reader: InputReader) -> _Partitions:
        with self._runner.log_distinct_warnings():
            return _Partitioner(self.model, reader, self._runner, self).partition_input(self._data)

    def _compute_fingerprint(self, reader: InputReader, options: OutputOptions, partitions: Sequence[Any]) -> str:
        """Hash everything that determines the parts. A table or images in memory cannot be resumed."""
        read_options = replace(reader.options, training_schema=None)
        settings = {key: repr(value) for key, value in vars(read_options).items() if key != "scratch_directory"}
        return compute_fingerprint(
            self.model.compute_fingerprint(),
            settings,
            options._replace(cost_matrix=None),
            np.asarray(options.cost_matrix).tolist(),
            [partition.fingerprint if partition is not self._data else uuid.uuid4().hex for partition in partitions],
        )


def _pop_compute_settings(options: dict[str, Any]) -> ComputeSettings:
    settings = {item.name: options.pop(item.name) for item in fields(ComputeSettings) if item.name in options}
    if "cache" in settings:
        settings["cache"] = parse_storage_path(settings["cache"]).absolute()
    compute = ComputeSettings(**settings)
    if (compute.workers or 0) < 0:
        raise InputError(f"`compute.workers` must be at least 0, but is {compute.workers}")
    return compute


def _strip_options(path: PathLike) -> str:
    """Return `path` without the query of an S3 URL. In a local path, a question mark is a wildcard."""
    return str(path).partition("?")[0] if "://" in str(path) else str(path)


def _require_outside_input(file: StoragePath, input_path: StoragePath) -> None:
    """Reject an output `file` that the next attempt would read as input."""
    output, pattern = (PurePosixPath(_strip_options(path.resolve())) for path in (file, input_path))
    root, is_recursive, suffix = str(pattern).partition("/**")
    is_matched = is_glob(input_path) and any(
        item.match(root) and (not is_recursive or output.match(pattern.name) or suffix in ("", "/*"))
        for item in (output, *output.parents)
    )
    if is_matched or output.is_relative_to(pattern):
        raise InputError(f"{file} would be part of the input {input_path}: choose another `out`")


class _TaskRunner(LazyExecutor):
    """Runs a job's tasks, on Ray if that is faster, and adds what they report about the input to `summary`.

    Before the first task, the job may set `output_directory`, and the partitioner may add skipped rows to `summary`.
    """

    def __init__(self, compute: ComputeSettings, input_path: StoragePath | None, summary: InputSummary) -> None:
        super().__init__(compute)
        self.requests_ray = compute.workers != 0 and bool(compute.workers or has_cluster(compute))
        self.input_path = input_path
        self.output_directory: StoragePath | None = None
        self.summary = summary
        self._logged_warnings: set[str] = set()

    def start_executor(self, is_worth_ray: bool = True) -> Executor:
        """Return the executor. The first call decides whether it uses Ray, unless the settings do."""
        if not (self.requests_ray or is_worth_ray):
            self.compute = replace(self.compute, workers=0)
        path = self.input_path
        while path and is_glob(path):  # Workers check the directory before the first wildcard.
            path = path.parent
        return self.start([path], self.output_directory)

    def run_tasks[Output](
        self, model: Model, tasks: Sequence[Task[PartitionResult[Output]]], encoded_count: int, ordered: bool = True
    ) -> Iterator[Output]:
        """Yield the tasks' outputs, and then report on the whole input."""
        summary = self.summary
        if tasks:
            executor = self.start_executor(_is_worth_ray(model, len(tasks), encoded_count))
            executor.prepare_stage(_get_resources(model, len(tasks), encoded_count))
            if executor.is_remote:
                logger.info(executor.describe_workers())
            with ProgressBar("predict", len(tasks), "partitions") as progress:
                for output, partition_summary, warnings in executor.run_tasks(tasks, ordered=ordered):
                    summary.merge(partition_summary)
                    self._log_warnings(warnings)
                    progress.update(1)
                    yield output
        summary.report()
        if summary.error_count:
            counts = f"{summary.error_count:,} of {summary.row_count:,} rows"
            logger.warning(
                f"{summary.name}: {counts} are unreadable, and have no label. One error: {summary.first_error}"
            )

    @contextmanager
    def log_distinct_warnings(self) -> Iterator[None]:
        """Log the block's warnings at its end, and remember them, since each task may repeat them."""
        warnings: list[str] = []
        try:
            with collect_warnings() as warnings:
                yield
        finally:
            self._log_warnings(warnings)

    def _log_warnings(self, warnings: list[str]) -> None:
        for message in warnings:
            if message not in self._logged_warnings and len(self._logged_warnings) < MAX_WARNING_COUNT:
                self._logged_warnings.add(message)
                logger.warning(message)


def _is_worth_ray(model: Model, task_count: int, encoded_count: int) -> bool:
    """Return whether the work is large enough, and threads of this process cannot use all cores for it."""
    if task_count == 1:
        return False
    if model.schema.backbones and encoded_count:
        from orchestrator.pipeline.planning import MAX_IN_PROCESS_SECONDS, estimate_encoding_seconds

        return encoded_count * estimate_encoding_seconds(model.schema.backbones[0]) > MAX_IN_PROCESS_SECONDS
    if task_count <= MAX_IN_PROCESS_PARTITIONS:
        return False
    from joblib import cpu_count

    return not _is_thread_safe(model) or cpu_count() > MAX_TASK_THREADS


def _get_resources(model: Model, task_count: int, encoded_count: int) -> StageResources:
    if model.schema.backbones and encoded_count:
        return create_encoder(model.schema.backbones[0]).get_resources(encoded_count)._replace(max_tasks=task_count)
    return StageResources(
        task_count,
        gpu_fraction=int(model.device == "cuda" or "torch" in get_config_class(model.head).trainer.serving_packages),
        preload_module=PredictTask.__module__,
        thread_safe=task_count > 1 and _is_thread_safe(model),
    )


def _is_thread_safe(model: Model) -> bool:
    """Return whether the heads are a NumPy formula. Other heads have their own threads."""
    return get_config_class(model.head).trainer.formula is not None and not Device(model.device).is_gpu()


@dataclass(frozen=True, eq=False)
class _Partitioner:
    """Divides an input into the partitions that `runner` maps `model` over."""

    model: Model
    reader: InputReader
    runner: _TaskRunner
    exit_stack: ExitStack  # holds temporary shards and the cache's lease until the job ends

    def partition_input(self, data: Any) -> _Partitions:
        """Partition an absolute path, or data in memory."""
        schema = self.model.schema
        options = self.reader.options
        path = self.runner.input_path
        if path and schema.is_image and (partitions := self._partition_images(path, data)):
            return partitions
        is_image_evaluation = (schema.is_image or schema.image_column) and options.needs_labels
        if path and not is_image_evaluation and is_table_path(path):
            is_encoded = schema.reads_text or schema.embeddings
            max_rows = PARTITION_TEXT_COUNT if is_encoded else MAX_PARTITION_ROWS
            items = partition_table(path, options, max_rows)
            return _Partitions(items, len(items) * max_rows if is_encoded else 0)
        is_stored = bool(path and path.is_dir() and (path / FEATURES_MANIFEST).exists())
        if (is_stored or self._needs_partitions or is_image_evaluation) and (path or not schema.backbones):
            source = open_source(path or data, options, self._scan_context)
            if not source.table:
                return _Partitions(self._partition_features(source, is_stored))
        return _Partitions([data], int(bool(schema.backbones)))

    @property
    def _needs_partitions(self) -> bool:
        return self.runner.requests_ray or self.runner.output_directory is not None

    @property
    def _scan_context(self) -> SourceContext:
        return replace(self.reader.context, start_executor=self.runner.start_executor)

    def _partition_images(self, path: StoragePath, data: Any) -> _Partitions | None:
        """Return partitions that stream through the backbone, or None if the feature cache serves the input."""
        options = self.reader.options
        is_pattern = is_glob(path)
        if options.needs_labels and not is_pattern:
            return None
        if not (is_pattern or options.keep_columns or self._needs_partitions) and self._is_cached(data):
            return _Partitions([data])
        items = partition_images(path, options, self._scan_context, options.keep_columns, MAX_PARTITION_IMAGES)
        return _Partitions(items, sum(item.row_count for item in items)) if items else None

    def _is_cached(self, data: Any) -> bool:
        """Return whether the cache has the features of all images, as it does after training or evaluation on them."""
        assert self.model.schema.backbone
        if (self.reader.context.cache / create_encoder(self.model.schema.backbone).identity).is_dir():
            with suppress(InputError), collect_warnings():
                return not open_source(data, self.reader.options, self.reader.context).count_cache_misses()
        return False

    def _partition_features(self, source: Source, is_stored: bool) -> list[FeaturePartition]:
        """Return the shards of `source`. Unless it is extracted features, they are first stored in the cache."""
        if self.reader.options.keep_columns:
            raise InputError(f"`keep_columns` can only be used with a table, and {source.name} is not one")
        self.runner.summary.name = source.name
        cache = self.reader.context.cache
        if not isinstance(source, RowSource):
            self.exit_stack.enter_context(hold_cache_lease(cache))
            executor: Executor = InProcessExecutor()
            if miss_count := source.count_cache_misses():
                executor = self.runner.start_executor(_is_worth_ray(self.model, miss_count, miss_count))
            features = source.encode(executor).feature_set
        elif is_stored:
            features = source.feature_set
        else:  # Rows without labels must not become the cache entry of the same file.
            features = source.write_features(self.exit_stack.enter_context(create_work_directory(cache)))
        self.runner.summary.ignored_count = len(features.skipped)
        features = replace(features, class_sizes={}, skipped={})
        starts = accumulate(features.shard_sizes[:-1], initial=0)
        return [FeaturePartition(features, index, start) for index, start in enumerate(starts)]
