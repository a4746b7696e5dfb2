"""A run's directory: locking, publishing and reading its files.

A finished run stays untouched until its successor is complete, and is then kept as a backup.
"""

import csv
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from codebooks import InputError, MatrixCodebook, write_csv
from codebooks.errors import format_items
from orchestrator.config.parsing import is_in_ray_working_directory
from tasks.metrics.records import RunMetrics
from tasks.metrics.scored_rows import SCORED_ROWS_FILE, append_class_names
from tasks.model.manifest import ModelManifest
from tasks.runtime.executor import Executor
from tasks.runtime.run_progress import enter_stage
from tasks.storage import migrations, outputs
from tasks.storage.files import read_json, read_manifest, remove_if_empty, remove_path, write_json
from tasks.storage.paths import StoragePath
from tasks.training.evaluator import EvaluationResult

FORMAT_VERSION = 1
RUN_MANIFEST_FILE = "run.json"
CODEBOOK_CSV_FILE = "codebook.csv"  # absent for a trellis or a tree
METRICS_FILE = "metrics.json"
DETAILS_FILE = "details.json"
REPORT_FILE = "report.html"
RESULT_FILES = (
    "model",
    CODEBOOK_CSV_FILE,
    "columns.csv",
    SCORED_ROWS_FILE,
    DETAILS_FILE,
    "skipped.json",
    "settings.yaml",
    METRICS_FILE,
    RUN_MANIFEST_FILE,
)


class RunResults(NamedTuple):
    """The content of a run's files."""

    model: ModelManifest
    evaluation: EvaluationResult
    metrics: RunMetrics
    settings: dict[str, Any]
    details: dict[str, Any]
    skipped: dict[str, dict[str, str]]  # the cause, by input and then by row id
    level_spellings: dict[str, list[str]]


class RunDirectory:
    """A locked output directory, for the run with this `fingerprint`. Create it with `open_run_directory`."""

    def __init__(self, output: outputs.OutputDirectory, fingerprint: str, is_finished: bool) -> None:
        self.output = output
        self.path = output.path
        self.fingerprint = fingerprint
        self.is_finished = is_finished  # whether it held this run when it was opened
        self.work_directory = self.path / "unfinished" / fingerprint
        self.unlocked = threading.Event()  # set once `open_run_directory` has released the lock

    @cached_property
    def key(self) -> str:
        """The random id by which every attempt finds the same MLflow run."""
        directory = self.path if self.is_finished else self.work_directory
        if not (directory / RUN_MANIFEST_FILE).exists():
            write_json(directory / RUN_MANIFEST_FILE, self._build_manifest(uuid.uuid4().hex))
        return read_run_key(directory)

    def publish(self, results: RunResults) -> None:
        """Write the results, atomically replace any earlier run with them, and remove the work directory."""
        old_names = [name for name in _list_owned_files(self.path) if outputs.path_lexists(self.path / name)]
        with self.output.replace_files(old_names + list_report_files(self.path), keep_backup=True) as staging:
            _write_results(results, staging)
            names = [*outputs.list_files_recursively(staging), RUN_MANIFEST_FILE]
            write_json(staging / RUN_MANIFEST_FILE, {**self._build_manifest(self.key), "files": names})
        self.remove_work_directory()

    def list_files(self) -> list[str]:
        """Return the finished run's files, as paths relative to the directory."""
        names = _list_owned_files(self.path)
        self.output.require_relative_names(names)
        return [name for name in names if name != CODEBOOK_CSV_FILE or (self.path / name).exists()]

    def record_mlflow_run(self, run_id: str) -> None:
        """Store the id of the MLflow run in metrics.json."""
        metrics = {**read_metrics(self.path), "mlflow_run_id": run_id}
        self.output.check_lock()
        write_json(self.path / METRICS_FILE, metrics)

    def remove_work_directory(self) -> None:
        """Remove this run's intermediate files, but not those of another configuration."""
        if self.work_directory.is_dir():
            remove_path(self.work_directory)
            remove_if_empty(self.work_directory.parent)

    def _build_manifest(self, key: str) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint, "key": key}


@contextmanager
def open_run_directory(path: StoragePath, fingerprint: str, inputs: Sequence[object] = ()) -> Iterator[RunDirectory]:
    """Lock `path` against other drivers, and check that the run would replace neither foreign files nor `inputs`."""
    if is_in_ray_working_directory(path):
        raise InputError(f"{path} is in the job's temporary directory, which Ray deletes. Make `out` an absolute path.")
    with ExitStack() as after_unlock, outputs.open_output_directory(path) as output:
        manifest = _read_run_manifest(path) if (path / RUN_MANIFEST_FILE).exists() else {}
        existing = [name for name in RESULT_FILES if (path / name).exists()]
        is_finished = manifest.get("fingerprint") == fingerprint and {*existing, CODEBOOK_CSV_FILE} == set(RESULT_FILES)
        directory = RunDirectory(output, fingerprint, is_finished)
        after_unlock.callback(directory.unlocked.set)
        if is_finished:
            directory.remove_work_directory()
        elif existing and not manifest:
            raise InputError(f"{path} contains {format_items(existing)} but is not a run. Choose another `out`.")
        else:
            output.require_no_conflicts(RESULT_FILES, {name.partition("/")[0] for name in manifest.get("files", ())})
            _require_inputs_preserved(inputs, [path / name for name in existing])
        try:
            yield directory
        finally:  # A rejected request leaves no empty directories.
            remove_if_empty(directory.work_directory)
            remove_if_empty(directory.work_directory.parent)


def _require_inputs_preserved(inputs: Sequence[object], replaced_paths: Sequence[StoragePath]) -> None:
    replaced = {path.resolve() for path in replaced_paths}
    for path in inputs:
        if isinstance(path, StoragePath) and path.resolve() in replaced:
            raise InputError(f"{path} is the input, and this run would replace it. Choose another `out`.")


def _write_results(results: RunResults, directory: Path) -> None:
    from pyarrow import parquet

    evaluation = results.evaluation
    preprocessor = evaluation.split.training.preprocessor
    contents = (evaluation.codebook, preprocessor, evaluation.head_files, results.level_spellings)
    results.model.write(directory / "model", *contents, evaluation.margin_model, evaluation.reranker)
    scored_rows = append_class_names(evaluation.scored_rows, results.model.classes)
    parquet.write_table(scored_rows, directory / SCORED_ROWS_FILE)
    write_json(directory / DETAILS_FILE, results.details)
    if isinstance(evaluation.codebook, MatrixCodebook):
        write_csv(evaluation.codebook, directory / CODEBOOK_CSV_FILE)
    with (directory / "columns.csv").open("w", newline="") as file:
        table = evaluation.column_table
        csv.writer(file).writerows([list(table), *zip(*table.values(), strict=True)])
    write_json(directory / "skipped.json", results.skipped)
    (directory / "settings.yaml").write_text(yaml.safe_dump(results.settings, sort_keys=False), "utf-8")
    model_bytes = sum(path.stat().st_size for path in (directory / "model").rglob("*") if path.is_file())
    write_json(directory / METRICS_FILE, {**results.metrics, "model_bytes": model_bytes})


def is_report_file(path: Path) -> bool:
    """Return whether the file is an HTML report that manyheads wrote."""
    with path.open("rb") as file:
        return "· manyheads</title>".encode() in file.read(4096)


def list_report_files(directory: StoragePath) -> list[str]:
    """Return the report's name if `directory` has one, so that it is replaced with the results that it shows."""
    return [REPORT_FILE] if outputs.is_recognized_output(directory / REPORT_FILE, is_report_file) else []


def _read_run_manifest(run: StoragePath) -> dict[str, Any]:
    manifest = read_manifest(run / RUN_MANIFEST_FILE, FORMAT_VERSION, required_keys=("fingerprint", "key"))
    return migrations.upgrade_run_manifest(manifest)


def _list_owned_files(run: StoragePath) -> list[str]:
    return list(_read_run_manifest(run)["files"]) if (run / RUN_MANIFEST_FILE).exists() else []


def read_run_key(run: StoragePath) -> str:
    """Read the run's unique id, which was drawn at random on its first attempt."""
    return str(_read_run_manifest(run)["key"])


def read_metrics(run: StoragePath) -> RunMetrics:
    """Read metrics.json, or raise `InputError` if `run` is not a finished run of a supported format."""
    if not (run / RUN_MANIFEST_FILE).is_file():
        raise InputError(f"{run} is not a finished run.")
    read_manifest(run / RUN_MANIFEST_FILE, FORMAT_VERSION)
    return cast(RunMetrics, migrations.upgrade_run_metrics(read_json(run / METRICS_FILE)))


def read_details(run: StoragePath) -> dict[str, Any]:
    """Read details.json, which holds the report's data."""
    return read_json(run / DETAILS_FILE)


def read_settings(run: StoragePath) -> dict[str, Any]:
    """Read settings.yaml, which holds the run's settings with every default resolved."""
    return migrations.upgrade_settings(yaml.safe_load((run / "settings.yaml").read_bytes()))


def read_columns(run: StoragePath) -> list[dict[str, str]]:
    """Read columns.csv, which has one row for each column of the code."""
    return list(csv.DictReader((run / "columns.csv").read_bytes().decode().splitlines()))


class Stopwatch:
    """Accumulates one thread's wall time by stage, in `seconds`.

    Once `executor` is set, the time in which its tasks waited for workers that other threads held counts as "queue".
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("design", "extract", "train", "decode"), 0.0)
        self.executor: Executor | None = None

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        """Add the duration of the `with` block to the stage `name`."""
        start_time = time.perf_counter()
        earlier_queued_seconds = self._get_queued_seconds()
        with enter_stage(name):
            yield
        queued_seconds = self._get_queued_seconds() - earlier_queued_seconds
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start_time - queued_seconds
        if queued_seconds:
            self.seconds["queue"] = self.seconds.get("queue", 0) + queued_seconds

    def _get_queued_seconds(self) -> float:
        return self.executor.queued_seconds if self.executor else 0
