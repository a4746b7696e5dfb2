"""Run a grid of configurations on one pool of workers and one set of features. On Ray, they run concurrently."""

import itertools
import re
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import psutil

from codebooks import InputError
from codebooks.designs.registry import CODES, GRAPH_CODES
from orchestrator.config.experiment import Experiment, apply_settings, build_settings_tree
from orchestrator.config.parsing import parse_settings
from orchestrator.executors.factory import LazyExecutor
from orchestrator.pipeline.concurrency import POLL_SECONDS, ThreadGroup, preview_stage
from orchestrator.pipeline.context import SweepContext
from orchestrator.pipeline.driver import run_experiment
from orchestrator.pipeline.planning import estimate_driver_bytes, resolve_compute
from orchestrator.pipeline.preparation import InputManifest, StageCache, open_inputs
from orchestrator.runs import RUN_MANIFEST_FILE, list_report_files
from orchestrator.tracking.store import TrackingStore
from orchestrator.tracking.tracker import RunTracker
from orchestrator.workflows.comparison import is_comparison_file, read_run
from orchestrator.workflows.comparison_output import Comparison
from tasks.heads import HEADS
from tasks.heads.base import get_config_class
from tasks.metrics.analysis import RunGroup, compare_runs
from tasks.model.table_output import write_tables
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger, use_log_label
from tasks.storage.files import compute_fingerprint, read_manifest, remove_path, write_json
from tasks.storage.locks import hold_cache_lease
from tasks.storage.outputs import OutputDirectory, open_output_directory, resolve_output_file
from tasks.storage.paths import StoragePath

FORMAT_VERSION = 1
SWEEP_MANIFEST_FILE = "sweep.json"
COMPARISON_FILE = "comparison.csv"
SHARED_SETTING_PREFIXES = ("out", "compute.", "tracking.")
TOLERANCE_POINTS = 1.0  # of accuracy, within which the smallest model is recommended
RUNS_PER_WORKER = 2  # While one run computes in the driver, the other has tasks for the worker.
MAX_CONCURRENT_RUNS = 64
MAX_MEMORY_FRACTION = 0.5  # of the driver's available memory, for all concurrent runs

Grid = Mapping[str, Sequence[Any]]  # the values to try, by dotted setting name


class SweepResult(NamedTuple):
    """The comparison of a sweep's runs, and its failures."""

    groups: list[RunGroup]
    failures: dict[str, str]  # the cause, by configuration name


def build_sweep_settings(grid: Grid | None = None, **options: Any) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the settings that all configurations share, and `grid` merged over the config file's grid."""
    settings = build_settings_tree(**options)
    file_grid = settings.pop("grid", {})
    if not isinstance(file_grid, dict):
        raise InputError(f"grid must map settings to values, as in `head.name: [mlp, kernel]`, but is {file_grid!r}.")
    merged = {}
    for key, values in {**file_grid, **(grid or {})}.items():
        merged[key] = list(values) if isinstance(values, list | tuple | range) else [values]
        if key.startswith(SHARED_SETTING_PREFIXES) or not merged[key]:
            raise InputError(f"{key} cannot be swept over {merged[key]}.")
    return settings, merged


def expand_grid(grid: Grid, base: Experiment) -> dict[str, dict[str, Any]]:
    """Return each configuration's settings by directory name. A code is run once for all lengths that it ignores."""
    configurations: dict[str, dict[str, Any]] = {}
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        code = settings.get("code.name", base.code.name)
        if code in GRAPH_CODES or (code in CODES and CODES[code].has_fixed_length):
            settings.pop("code.columns", None)
        if code and code not in GRAPH_CODES:
            settings.pop("code.width", None)
        label = ",".join(f"{key.removesuffix('.name').rpartition('.')[2]}={value}" for key, value in settings.items())
        name = re.sub(r"[^\w.,=+-]+", "_", label)[:120] or "default"
        if label and name != label:  # Sanitized names could collide.
            name = f"{name}-{compute_fingerprint(label)[:6]}"
        configurations[name] = settings
    return configurations


@dataclass(frozen=True, eq=False)
class _SweepRunner:
    out: StoragePath
    shared_settings: dict[str, Any]
    configurations: dict[str, dict[str, Any]]
    cache: StageCache
    workers: LazyExecutor
    failures: dict[str, str] = field(default_factory=dict)

    def start_executor(self) -> Executor:
        """Return a view of the shared executor. The first call decides from all configurations whether to start Ray."""
        if self.workers.executor is None:
            self.workers.compute, reason = resolve_compute(self.workers.compute, self._scan_configurations())
            if reason:
                logger.info(f"The sweep runs in this process{reason}")
        worker_paths = [path for manifest in self.cache.manifests for path in manifest.worker_paths]
        return self.workers.start(worker_paths, self.out).create_view()

    def run_configurations(self, store: TrackingStore, tracker: RunTracker) -> dict[str, str]:
        """Run every configuration, and return the cause of each failure by name."""
        context = SweepContext(self.cache, self.start_executor, store, tracker, threading.Lock())
        names = list(self.configurations)
        for index, name in enumerate(names):
            # If all runs seem finished, the executor starts only when one of them turns out to be stale.
            if self.workers.executor and self.workers.executor.is_remote:
                self._run_concurrently(names[index:], context, self.workers.executor)
                break
            logger.info(f"configuration {index + 1} of {len(names)}: {name}")
            self._run_configuration(name, context)
        return {name: self.failures[name] for name in names if name in self.failures}

    def _run_concurrently(self, names: Sequence[str], context: SweepContext, executor: Executor) -> None:
        """Start the configurations in order, each once the workers can use it and the driver has memory for it."""
        max_bytes = MAX_MEMORY_FRACTION * psutil.virtual_memory().available
        running: dict[Future[None], float] = {}  # the estimated bytes of each run
        with ThreadGroup(executor) as threads:
            for name in names:
                run_bytes, gpu_fraction = self._estimate_resources(name, threads.executor)
                while running and (
                    len(running) >= _get_max_run_count(executor, gpu_fraction)
                    or sum(running.values()) + run_bytes > max_bytes
                ):
                    for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                        del running[future]
                        future.result()
                running[threads.start_thread(partial(self._run_labeled, name, context))] = run_bytes
            threads.join_threads()
            for future in running:
                future.result()

    def _run_labeled(self, name: str, context: SweepContext, executor: Executor) -> None:
        with use_log_label(name):
            logger.info(f"started configuration {[*self.configurations].index(name) + 1} of {len(self.configurations)}")
            self._run_configuration(name, context._replace(start_executor=executor.create_view))
            if name not in self.failures:
                logger.info("finished")

    def _run_configuration(self, name: str, context: SweepContext) -> None:
        try:
            run_experiment(self._build_experiment(name), context)
        except CancelledError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            self.failures[name] = error.args[0] if isinstance(error, InputError) else cause
            logger.warning(f"the configuration failed: {self.failures[name]}")

    def _estimate_resources(self, name: str, executor: Executor) -> tuple[float, float]:
        """Return the bytes that a configuration needs in the driver, and the fraction of a GPU in each worker."""
        with suppress(Exception):  # The error is reported when the configuration runs.
            experiment, manifest = open_inputs(self._build_experiment(name), self.cache, executor.create_view)
            return estimate_driver_bytes(experiment, manifest), experiment.head.spec.trainer.gpu_fraction
        return 0, 0

    def _build_experiment(self, name: str) -> Experiment:
        overrides = {**self.configurations[name], "out": self.out / name}
        return parse_settings(Experiment, apply_settings({"compare_decoders": True, **self.shared_settings}, overrides))

    def _scan_configurations(self) -> Iterator[tuple[Experiment, InputManifest]]:
        for name in self.configurations:
            with suppress(InputError, OSError):  # The error is reported when the configuration runs.
                yield open_inputs(self._build_experiment(name), self.cache)


def _get_max_run_count(executor: Executor, gpu_fraction: float) -> int:
    """Return the number of concurrent runs that keeps the cluster busy at its current size."""
    worker_count = preview_stage(executor, gpu_fraction, MAX_CONCURRENT_RUNS).worker_count
    return min(MAX_CONCURRENT_RUNS, RUNS_PER_WORKER * worker_count)


def run_sweep(settings: dict[str, Any], grid: Grid) -> SweepResult:
    """Run and compare the configurations of `grid`. Finished ones are skipped, and a failure does not stop the rest."""
    base = parse_settings(Experiment, settings)
    out = base.out.absolute()
    configurations = expand_grid(grid, base)
    cache = StageCache()
    if (out / RUN_MANIFEST_FILE).exists():
        raise InputError(f"{base.out} holds a single run. Choose another `out`.")
    if not any(key.startswith(("data.", "images.", "head.name")) for key in grid):
        open_inputs(base, cache)  # An error in the data is reported once, before anything is written.
    heads = [get_config_class(name) for name in grid.get("head.name", ()) if isinstance(name, str) and name in HEADS]
    if base.data.folds is None and not all(head.uses_folds({}) for head in heads):
        settings = apply_settings(settings, {"data.folds": 0})  # All configurations must be scored on the same rows.
    store = TrackingStore(base.tracking, out)
    with (
        open_output_directory(base.out) as output,
        hold_cache_lease(base.compute.cache.absolute()),
        LazyExecutor(base.compute, store.preload_mlflow) as workers,
    ):
        inputs = [base.data.train, base.data.test, *grid.get("data.train", ()), *grid.get("data.test", ())]
        manifest = _read_or_create_manifest(output, inputs)
        runner = _SweepRunner(out, settings, configurations, cache, workers)
        if not all((out / name / RUN_MANIFEST_FILE).exists() for name in configurations):
            runner.start_executor()  # MLflow is imported while Ray starts.
        params = {"grid": {key: ", ".join(map(str, values)) for key, values in grid.items()}, "out": str(out)}
        with RunTracker(store, out.name, manifest["key"], params) as tracker:
            failures = runner.run_configurations(store, tracker)
            runs = [read_run(name, out / name) for name in configurations if name not in failures]
            groups = compare_runs(runs, TOLERANCE_POINTS / 100)
            _write_comparison(output, groups)
            run_id = tracker.wait_for_run_id()
            manifest |= {"configurations": list(configurations), "failures": failures, "mlflow_run_id": run_id}
            write_json(out / SWEEP_MANIFEST_FILE, {"format_version": FORMAT_VERSION, **manifest})
            files = [path for path in (out / SWEEP_MANIFEST_FILE, out / COMPARISON_FILE) if path.exists()]
            counts = {"configurations": len(configurations), "failures": len(failures)}
            tracker.log_summary(counts, files, failed=not runs)
    return SweepResult(groups, failures)


def read_sweep_manifest(directory: StoragePath) -> dict[str, Any]:
    """Read sweep.json, which holds the sweep's key and, once it has finished, its configurations and failures."""
    return read_manifest(directory / SWEEP_MANIFEST_FILE, FORMAT_VERSION, required_keys=["key"])


def _read_or_create_manifest(output: OutputDirectory, inputs: Sequence[object]) -> dict[str, Any]:
    """Return the sweep's manifest, after checking that the sweep will replace only its own files."""
    input_paths = [path for path in inputs if isinstance(path, str | StoragePath)]
    resolve_output_file(output.path / COMPARISON_FILE, is_comparison_file, input_paths)
    if (output.path / SWEEP_MANIFEST_FILE).exists():
        return read_sweep_manifest(output.path)
    output.require_no_conflicts([SWEEP_MANIFEST_FILE, COMPARISON_FILE], old_names=[])
    manifest = {"format_version": FORMAT_VERSION, "key": uuid.uuid4().hex}
    write_json(output.path / SWEEP_MANIFEST_FILE, manifest)
    return manifest


def _write_comparison(output: OutputDirectory, groups: list[RunGroup]) -> None:
    """Write the comparison table. If its content changes, move the stale report to the backup directory."""
    path = resolve_output_file(output.path / COMPARISON_FILE, is_comparison_file)
    previous_content = path.read_bytes() if path.exists() else None
    output.check_lock()
    if groups:
        write_tables(iter([Comparison(groups).table]), path)
    elif previous_content:
        remove_path(path)
    report_files = list_report_files(output.path)
    if report_files and not (groups and path.read_bytes() == previous_content):
        with output.replace_files(report_files, keep_backup=True):
            pass
