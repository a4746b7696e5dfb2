"""The resources of one attempt at a run: its inputs, its locked directory, its workers and its MLflow run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

from codebooks import Codebook, InputError
from codebooks.decoding.decoder import AUTO_DECODER
from orchestrator.config.experiment import Experiment
from orchestrator.console import log_table
from orchestrator.executors.factory import LazyExecutor
from orchestrator.pipeline.concurrency import ThreadGroup, preview_stage
from orchestrator.pipeline.design import Designer
from orchestrator.pipeline.extension import ParentRun, read_parent_run
from orchestrator.pipeline.planning import describe_plan, estimate_shape, estimate_training_resources, resolve_compute
from orchestrator.pipeline.preparation import InputManifest, StageCache, open_inputs
from orchestrator.runs import RunDirectory, Stopwatch, open_run_directory
from orchestrator.tracking.store import TrackingStore
from orchestrator.tracking.tracker import RunTracker
from tasks.encoders.pretrained import create_encoder
from tasks.heads.base import DataShape
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.storage.files import compute_fingerprint
from tasks.storage.locks import hold_cache_lease


class SweepContext(NamedTuple):
    """The resources that a sweep shares among its runs."""

    cache: StageCache
    start_executor: Callable[[], Executor]  # returns a new view of the sweep's workers on every call
    store: TrackingStore
    tracker: RunTracker
    design_lock: threading.Lock


@dataclass(frozen=True, eq=False)
class RunContext:
    """One attempt at a run. Create it with `open_run_context`."""

    experiment: Experiment  # with its defaults resolved
    manifest: InputManifest
    parent: ParentRun | None
    directory: RunDirectory
    store: TrackingStore
    workers: LazyExecutor  # unused in a sweep
    cache: StageCache
    stopwatch: Stopwatch
    sweep: SweepContext | None

    @property
    def expected_shape(self) -> DataShape:
        """The shape of the training data, estimated before preprocessing."""
        return estimate_shape(self.experiment, self.manifest)

    @property
    def configuration_fingerprint(self) -> str:
        """The fingerprint shared by runs that differ only in their seeds."""
        unseeded = replace(self.experiment, seed=0, data=replace(self.experiment.data, split_seed=0))
        return _compute_run_fingerprint(unseeded, self.manifest, self.parent)

    def plan_codebook(self, designer: Designer) -> Codebook:
        """Return the code before its rows are assigned. A sweep's runs take turns, since a solver has a time limit."""
        with self.sweep.design_lock if self.sweep else nullcontext():
            return designer.plan_codebook(self.manifest.class_sizes, self.expected_shape)

    @contextmanager
    def open_executor(self, planned_codebook: Codebook) -> Iterator[Executor]:
        """Yield the sweep's executor, or start workers for the first stage that has work and log the plan."""
        if self.sweep:
            self.stopwatch.executor = self.sweep.start_executor()
            yield self.stopwatch.executor
            return
        head = self.experiment.head
        schema = self.manifest.train.schema
        resources = estimate_training_resources(self.experiment, self.manifest, planned_codebook.column_count)
        miss_count = self.manifest.count_cache_misses()
        if self.experiment.compute.device == "cuda" and not (resources.gpu_fraction or miss_count):
            raise InputError(f"{head.spec.name} heads run on CPUs only, so they do not support `compute.device=cuda`.")
        if miss_count and schema.backbones:
            schema.backbones[0].require_weights()  # Fail before Ray starts.
            resources = create_encoder(schema.backbones[0]).get_resources(miss_count)
        reason = ""
        if self.workers.executor is None:  # Scanning many images may have started it already.
            self.workers.compute, reason = resolve_compute(self.experiment.compute, [(self.experiment, self.manifest)])
        with self.workers:
            executor = self.workers.start(self.manifest.worker_paths, self.directory.work_directory)
            executor.prepare_stage(resources)
            log_table(describe_plan(self.manifest, miss_count, planned_codebook, str(head.name), executor, reason))
            yield executor

    @contextmanager
    def prefetch_draft(self, designer: Designer) -> Iterator[None]:
        """Run a long search for the code on a spare worker during the block. Its exit cancels an unneeded search."""

        def search_code(executor: Executor) -> None:
            replace(designer, executor=executor).prefetch_draft(self.manifest.class_sizes, self.expected_shape)

        with ThreadGroup(designer.executor) as threads:
            if preview_stage(threads.executor).idle_worker_count > 1:
                threads.start_thread(search_code)
            yield

    def create_tracker(self) -> RunTracker:
        """Return the context manager that opens this run in MLflow."""
        settings = self.experiment.to_dict()
        # MLflow params are immutable, so those that are selected on validation rows are logged with the results.
        if self.experiment.decoder == AUTO_DECODER:
            settings["decoder"] = None
        if self.experiment.code.may_be_learned(len(self.manifest.class_sizes)):
            settings["code"] |= {"name": None, "assignment": None}
        parent_tracker = self.sweep.tracker if self.sweep else None
        return RunTracker(self.store, self.directory.path.name, self.directory.key, settings, parent_tracker)

    def log_finished_run(self) -> None:
        """Log a run that an earlier attempt finished, since MLflow may have been unavailable then."""
        logger.info(f"{self.experiment.out} already holds this run")
        with self.create_tracker() as tracker:
            tracker.log_results(self.directory)


@contextmanager
def open_run_context(experiment: Experiment, sweep: SweepContext | None = None) -> Iterator[RunContext]:
    """Scan the inputs, resolve the defaults, and lock the run's directory.

    The scan comes first, because the inputs' fingerprints determine whether the directory already holds this run.
    """
    inputs = [experiment.data.train, experiment.data.test]
    cache = sweep.cache if sweep else StageCache()
    store = sweep.store if sweep else TrackingStore(experiment.tracking, experiment.out)
    stopwatch = Stopwatch()
    compute = experiment.compute
    with hold_cache_lease(compute.cache.absolute()), LazyExecutor(compute, store.preload_mlflow) as workers:
        start_executor = sweep.start_executor if sweep else partial(workers.start, inputs, experiment.out)
        with stopwatch.measure_stage("extract"):
            experiment, manifest = open_inputs(experiment, cache, start_executor)
        parent = read_parent_run(experiment)
        fingerprint = _compute_run_fingerprint(experiment, manifest, parent)
        with open_run_directory(experiment.out, fingerprint, inputs) as directory:
            yield RunContext(experiment, manifest, parent, directory, store, workers, cache, stopwatch, sweep)


def _compute_run_fingerprint(experiment: Experiment, manifest: InputManifest, parent: ParentRun | None) -> str:
    """Fingerprint everything that affects the result, which excludes the compute and tracking settings."""
    head = experiment.head
    return compute_fingerprint(
        version("manyheads"),
        [source.fingerprint for source in manifest.sources],
        experiment.data.get_fingerprint_parts(experiment.images.view_names),
        (experiment.code.get_fingerprint_parts(), parent.key if parent else None),
        (head.name, head.spec.get_identity(head.overrides), experiment.budget),
        (experiment.decoder, experiment.compare_decoders, experiment.baselines, experiment.seed),
        *([] if experiment.baseline_seconds is None else [experiment.baseline_seconds]),
    )
