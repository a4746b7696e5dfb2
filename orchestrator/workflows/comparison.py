"""Compare finished runs by their stored results, or any models by scoring them on the same data."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from codebooks import InputError
from codebooks.errors import format_items
from orchestrator.config.parsing import flatten_tree
from orchestrator.config.sections import TrackingSettings
from orchestrator.runs import METRICS_FILE, RUN_MANIFEST_FILE, read_metrics, read_settings
from orchestrator.tracking.mlflow_runs import fetch_finished_runs
from orchestrator.tracking.registry import is_model_uri, resolve_model_path
from orchestrator.tracking.store import TrackingStore
from orchestrator.workflows.batch import BatchJob
from orchestrator.workflows.comparison_output import Comparison
from tasks.datasets.options import ReadOptions
from tasks.metrics.analysis import ScoredRun, compare_runs
from tasks.metrics.changes import ModelPredictions, compare_classes, find_flipped_rows
from tasks.metrics.scored_rows import (
    SCORED_ROWS_FILE,
    append_class_names,
    compute_hits,
    fingerprint_scored_rows,
    read_scored_rows,
    sort_by_id,
)
from tasks.model.manifest import MODEL_MANIFEST, ModelManifest
from tasks.model.row_excerpts import read_row_excerpts
from tasks.model.table_output import read_column_names
from tasks.readers.parts import iter_dataset_files
from tasks.storage.files import compute_fingerprint
from tasks.storage.migrations import add_backbone_bytes
from tasks.storage.outputs import OutputPredicate
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path

# Prefixes of the settings that either do not affect a model, or may differ between the seeds of one configuration.
_OMITTED_SETTINGS = (
    *("out", "seed", "baseline", "compare_decoders", "compute.", "tracking."),
    *("data.test", "data.split_seed", "code.assignment", "images.gpu_decoding"),
)
_MODEL_METRICS = ("code", "seed", "configuration", "min_distance", "upper_bound", "seconds", "predict_microseconds")


class _TestedModel(NamedTuple):
    run: ScoredRun
    predictions: ModelPredictions
    label_names: dict[str, str]
    read_options: ReadOptions


def compare_models(
    runs: Sequence[PathLike] = (),
    test: Any = None,
    within: float = 1.0,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    **options: Any,
) -> Comparison:
    """Compare `runs`, or the runs of the MLflow `experiment`, as `manyheads compare` does.

    Args:
        runs: Directories of runs or sweeps. With `test`, also models' directories and MLflow model URIs.
        test: Labeled data on which every model is scored, and compared with the first.
        within: The points of validation accuracy that the smallest model may lose.
        tracking_uri: The MLflow store of `experiment`, or of the model URIs.
        experiment: The name of an MLflow experiment.
        **options: The keywords of `evaluate` with which `test` is scored.
    """
    if not within >= 0:
        raise InputError(f"`within` must be at least 0, but is {within}")
    if test is not None:
        if experiment or not runs:
            raise InputError("`test` needs the directories or the URIs of models, and no `tracking.experiment`")
        return _compare_on_test(runs, test, tracking_uri, options)
    if names := [f"`{name}`" for name, value in options.items() if value is not None]:
        raise InputError(f"{format_items(names)} can only be used with `test`")
    if not runs:
        scored_runs = _read_tracked_runs(TrackingStore(TrackingSettings(uri=tracking_uri, experiment=experiment)))
    elif tracking_uri or experiment:
        raise InputError("pass either run directories or `tracking.uri` and `tracking.experiment`, not both")
    else:
        directories = [path for run in runs for path in list_run_directories(parse_storage_path(run))]
        scored_runs = [read_run(name, path) for name, path in _name_directories(directories).items()]
    return Comparison(compare_runs(scored_runs, within / 100), within)


def list_run_directories(directory: StoragePath) -> list[StoragePath]:
    """Return `directory` if it is a finished run, else the finished runs directly inside it."""
    if (directory / RUN_MANIFEST_FILE).is_file():
        return [directory]
    children: list[StoragePath] = [*directory.iterdir()] if directory.is_dir() else []
    runs = [child for child in sorted(children, key=str) if (child / RUN_MANIFEST_FILE).is_file()]
    if runs:
        return runs
    if is_model_uri(str(directory)) or (directory / MODEL_MANIFEST).is_file():
        raise InputError(f"{directory} is a model without its run's results. It can only be compared with `test`")
    raise InputError(f"{directory} holds no finished run.")


def read_run(name: str, directory: StoragePath) -> ScoredRun:
    """Read a run's metrics and settings, and which of its scored rows were classified correctly."""
    metrics: dict[str, Any] = {
        **add_backbone_bytes(read_metrics(directory), partial(_read_backbone_bytes, directory / "model"))
    }
    if "validation_rows" not in metrics:
        metrics["validation_rows"] = len(read_scored_rows(directory, "validation", ()))
    rows = read_scored_rows(directory, metrics["scored_on"], ("id", "label", "labels", "label_name", "predicted"))
    if "label_name" not in rows.column_names:
        rows = append_class_names(rows, ModelManifest.read(directory / "model").classes)
    rows = sort_by_id(rows)
    metrics["unseen_rows"] = 0 if "labels" in rows.column_names else sum(metrics["unseen_classes"].values())
    metrics["scored_data"] = compute_fingerprint(metrics["scored_on"], fingerprint_scored_rows(rows))
    return ScoredRun(name, metrics, compute_hits(rows), _read_model_settings(directory, metrics["classes"]))


def is_comparison_file(path: Path) -> bool:
    """Return whether the file has the columns of a comparison table."""
    names = read_column_names(path)
    return names[:2] == ["run", "code"] and names[-3:] == ["smallest", "scored_on", "scored_data"]


# For each table of a `Comparison`, whether a file is an earlier output of it.
OUTPUT_PREDICATES: dict[str, OutputPredicate] = {
    "table": is_comparison_file,
    "class_changes": lambda path: read_column_names(path)[:4] == ["run", "class", "rows", "reference_recall"],
    "flipped_rows": lambda path: read_column_names(path)[:5] == ["run", "id", "change", "label", "reference_predicted"],
}


def _read_backbone_bytes(model_directory: StoragePath) -> int:
    return sum(backbone.download_bytes for backbone in ModelManifest.read(model_directory).schema.backbones)


def _read_model_settings(run: StoragePath, class_count: int) -> dict[str, Any]:
    """Return what may explain a difference from another run."""
    settings = {"classes": class_count, **flatten_tree(read_settings(run))}
    return {key: value for key, value in settings.items() if not key.startswith(_OMITTED_SETTINGS)}


def _name_directories(directories: Sequence[StoragePath]) -> dict[str, StoragePath]:
    """Name each distinct directory by its base name if those are unique, else by its path."""
    paths = {directory.resolve(): directory for directory in directories}
    has_unique_names = len({resolved.name for resolved in paths}) == len(paths)
    return {resolved.name if has_unique_names else str(path): path for resolved, path in paths.items()}


def _read_tracked_runs(store: TrackingStore) -> list[ScoredRun]:
    """Read the finished runs of the store's MLflow experiment."""
    file_names = [RUN_MANIFEST_FILE, METRICS_FILE, SCORED_ROWS_FILE, "settings.yaml", f"model/{MODEL_MANIFEST}"]
    with tempfile.TemporaryDirectory() as download_directory:
        runs = fetch_finished_runs(store, file_names, Path(download_directory))
        if not runs:
            raise InputError(f"The MLflow experiment {store.experiment!r} holds no finished run.")
        return [read_run(name, directory) for name, directory in runs]


def _compare_on_test(
    runs: Sequence[PathLike], data: Any, tracking_uri: str | None, options: dict[str, Any]
) -> Comparison:
    """Score each model on `data`, and compare it with the first."""
    directories = []
    addresses = {}  # as the user wrote them, of the models that are not in a run's directory
    for run in runs:
        path = parse_storage_path(resolve_model_path(run, tracking_uri))
        if (path / MODEL_MANIFEST).is_file():
            addresses[path] = str(run)
        directories += [path] if path in addresses else list_run_directories(path)
    paths = {addresses.get(path, name): path for name, path in _name_directories(directories).items()}
    reference, *others = models = [_score_model(name, path, data, options) for name, path in paths.items()]
    for model in others:
        if not model.predictions.rows["true_label"].equals(reference.predictions.rows["true_label"]):
            raise InputError(
                f"{reference.run.name} and {model.run.name} read different rows or labels from `test`. If they were "
                "trained on different label columns, set `data.label`"
            )
    groups = compare_runs([model.run for model in models], 0, is_first_reference=True)
    if not others:
        return Comparison(groups, None)
    changes = [record for model in others for record in compare_classes(reference.predictions, model.predictions)]
    flipped = pa.concat_tables(find_flipped_rows(reference.predictions, model.predictions) for model in others)
    flipped_ids = flipped["id"].to_pylist()
    with suppress(InputError, OSError):  # The scores do not need the cells.
        if excerpts := read_row_excerpts(data, reference.read_options, dict.fromkeys(flipped_ids)):
            flipped = flipped.append_column("row", pa.array(map(excerpts.get, flipped_ids), pa.string()))
    label_names = {label: name for model in models for label, name in model.label_names.items() if name}
    return Comparison(groups, None, pa.Table.from_pylist(changes), flipped, label_names)


def _score_model(name: str, path: StoragePath, data: Any, options: dict[str, Any]) -> _TestedModel:
    """Score all rows of `data`. Those of a class that the model lacks are errors."""
    with BatchJob(path, data, **options) as job:
        totals = job.accumulate_totals(retains_rows=True)
        read_options = job.resolve_options("test")[0].options
    model = job.model
    directory = model.manifest.directory
    predictions = ModelPredictions(name, model.classes, pa.concat_tables(totals.retained_rows))
    hits = compute_hits(predictions.rows)
    metrics: dict[str, Any] = {
        **(totals.accumulator.compute_scores() if predictions.has_tags else {}),
        "accuracy": float(hits.mean()),
        "scored_on": "test",
        "scored_data": compute_fingerprint(predictions.count_true_labels()),
        "configuration": name,
        "head": model.head,
        "columns": model.codebook.column_count,
        "model_bytes": sum(file.stat().st_size for _, file in iter_dataset_files(directory)),
        "backbone_bytes": _read_backbone_bytes(directory),
        "unseen_rows": 0 if predictions.has_tags else int((np.asarray(predictions.rows["label"]) < 0).sum()),
    }
    settings = {"classes": len(model.classes), "head.name": model.head}
    if (path / RUN_MANIFEST_FILE).is_file():
        metrics |= {key: value for key, value in read_metrics(path).items() if key in _MODEL_METRICS}
        settings = _read_model_settings(path, len(model.classes))
    label_names = dict(zip(model.classes, model.manifest.names, strict=False))
    return _TestedModel(ScoredRun(name, metrics, hits, settings), predictions, label_names, read_options)
