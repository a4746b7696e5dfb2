"""Render the HTML report of a run or a sweep from its files, and log it to MLflow."""

import base64
import html
import io
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from codebooks import InputError
from codebooks.file_formats import create_figure
from orchestrator.config.parsing import parse_settings
from orchestrator.config.sections import DataSettings, TrackingSettings
from orchestrator.console import build_result_rows
from orchestrator.reports import charts
from orchestrator.runs import RUN_MANIFEST_FILE, is_report_file, read_columns, read_details, read_settings
from orchestrator.tracking.mlflow_runs import attach_artifact
from orchestrator.tracking.store import TrackingStore
from orchestrator.workflows.comparison import list_run_directories, read_run
from orchestrator.workflows.comparison_output import Comparison
from orchestrator.workflows.sweeps import SWEEP_MANIFEST_FILE, TOLERANCE_POINTS, read_sweep_manifest
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.encoders.backbone import Backbone
from tasks.encoders.transforms import load_pixels
from tasks.metrics.analysis import ScoredRun, compare_runs
from tasks.metrics.error_analysis import ErrorAnalysis, TagAnalysis
from tasks.model.manifest import ModelManifest
from tasks.model.row_excerpts import read_row_excerpts
from tasks.storage.files import write_atomically
from tasks.storage.outputs import resolve_output_file
from tasks.storage.paths import PathLike, StoragePath, get_local_path, parse_storage_path

_THUMBNAIL_GEOMETRY = Backbone(resize=176, crop=176)


@dataclass(frozen=True)
class Report:
    """The result of `manyheads.report`, which renders inline in a notebook.

    Attributes:
        html: The self-contained page.
        path: The file that it was written to, if any.
    """

    html: str = field(repr=False)
    path: StoragePath | None

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 800px; border: 0"  # A frame isolates the styles of the page and the notebook.
        return f'<iframe title="manyheads report" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def create_report(
    run: PathLike, out: PathLike | None = None, tracking_uri: str | None = None, data: Any = None, test: Any = None
) -> Report:
    """Render the report of a run or a sweep. `manyheads.report` describes the arguments."""
    directory = parse_storage_path(run)
    run_directories = {path.resolve().name: path for path in list_run_directories(directory)}
    if out and parse_storage_path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`out` must be an .html file, but is {out}")
    output_path = resolve_output_file(out, is_report_file) if out else None
    is_single_run = (directory / RUN_MANIFEST_FILE).exists()
    sweep = read_sweep_manifest(directory) if (directory / SWEEP_MANIFEST_FILE).exists() else {}
    runs = {name: read_run(name, path) for name, path in run_directories.items()}
    groups = compare_runs(list(runs.values()), TOLERANCE_POINTS / 100)
    configurations = groups[0].configurations
    best = max(configurations, key=lambda row: row["mean_validation_accuracy"] or 0)
    shown_run = runs[best["runs"][0]]  # It has the lowest seed.
    shown_directory = run_directories[shown_run.name]
    baselines: dict[str, float] = {}
    for shown in (*(runs[row["run"]] for row in groups[0].runs), shown_run):  # The last takes precedence.
        baselines |= {name: scores["accuracy"] for name, scores in shown.metrics.get("baselines", {}).items()}
    plots = (partial(charts.plot_accuracy, key, configurations, baselines) for key in ("columns", "model_bytes"))
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=directory.resolve().name,
        comparison="" if is_single_run else Comparison(groups, TOLERANCE_POINTS)._repr_html_(),
        configuration=best["configuration"],
        failures=sweep.get("failures", {}),
        accuracy_chart=charts.render_charts(*plots) if baselines or not is_single_run else "",
        **_build_run_context(shown_run, shown_directory, data, test),
    )
    if not (out and output_path):
        return Report(page, None)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, "utf-8", errors="replace")
    if run_id := (sweep or (shown_run.metrics if is_single_run else {})).get("mlflow_run_id"):
        # A run directory may be untrusted, so it may select a database, but not a server that receives credentials.
        stored_uri = str(read_settings(shown_directory)["tracking"]["uri"])
        uri = tracking_uri or (stored_uri if stored_uri.startswith("sqlite:") else None)
        attach_artifact(TrackingStore(TrackingSettings(uri=uri)), run_id, get_local_path(parse_storage_path(out)))
    return Report(page, parse_storage_path(out))


def _build_run_context(run: ScoredRun, directory: StoragePath, data: Any, test: Any) -> dict[str, Any]:
    """Return the template variables that describe one run."""
    metrics = run.metrics
    subset = metrics["scored_on"]
    details = read_details(directory)
    model = ModelManifest.read(directory / "model")
    analysis = ErrorAnalysis.read(directory, subset, model.classes)
    confusions = analysis.find_confusions()
    suspect_rows = ErrorAnalysis.read(directory, "validation", model.classes).find_most_confident_errors()
    confused_labels = {row_id: label for label, _, _, row_ids in confusions for row_id in row_ids}
    suspect_labels = {row_id: label for row_id, label, _, _ in suspect_rows}
    read_excerpts = partial(_read_excerpts, directory, model.schema, data, test)
    confidence_plots = [partial(plot, analysis) for plot in (charts.plot_coverage, charts.plot_calibration)]
    context = {
        "name": run.name,
        "metrics": metrics,
        "has_tags": model.schema.has_tags,
        "is_table": bool(model.schema.names),
        "label_names": dict(zip(model.classes, model.names, strict=False)),
        "result_rows": build_result_rows(metrics),
        "analysis": analysis,
        "confusions": confusions,
        "suspect_rows": suspect_rows,
        "confused_excerpts": read_excerpts(subset, confused_labels),
        "suspect_excerpts": read_excerpts("validation", suspect_labels),
        "confidence_chart": charts.render_charts(*confidence_plots),
        "timeline_chart": charts.render_charts(partial(charts.plot_timeline, details["blocks"]), height=2.6),
        "image_directory": details["images"],
        "training_image_directory": details.get("validation_images"),
        "encode_thumbnail": _encode_thumbnail,
    }
    if model.schema.has_tags:
        return context | {"tags": TagAnalysis.read(directory, subset, model.classes, np.array(model.rule.class_sizes))}
    errors = [float(row["error"]) for row in read_columns(directory)]
    plot_correlation = partial(charts.plot_error_correlation, details["error_correlation"], len(errors))
    plot_corrections = partial(charts.plot_corrections, analysis, metrics["corrects"])
    return context | {
        "codebook_chart": charts.encode_figure(create_figure(model.read_codebook())),
        "heads_chart": charts.render_charts(partial(charts.plot_column_errors, errors), plot_correlation),
        "decoding_chart": charts.render_charts(plot_corrections, height=3),
    }


def _read_excerpts(
    run: StoragePath, schema: Schema, data: Any, test: Any, subset: str, labels: dict[str, str]
) -> dict[str, str]:
    """Return the text or the cells of the rows of `subset` that have these `labels`, by id, if they can be found."""
    if not (schema.names and labels):
        return {}
    settings = parse_settings(DataSettings, read_settings(run)["data"], "data")
    is_test_table = subset == "test" and bool(settings.test or test is not None)
    source, stored_path = (test, settings.test) if is_test_table else (data, settings.train)
    # A run directory may be untrusted, so it must not select an S3 endpoint that receives credentials.
    if source is None and "://" in str(stored_path) and "?" in str(stored_path):
        return {}
    # A table's validation split may have served as the test rows, or not at all.
    for role in ("test", "validation") if subset == "test" else ("validation", "train"):
        options = ReadOptions(role, schema, **settings.get_read_options())
        with suppress(InputError, OSError):
            if excerpts := read_row_excerpts(stored_path if source is None else source, options, labels):
                return excerpts
    return {}


def _encode_thumbnail(image_directory: str | None, row_id: str) -> str | None:
    """Return a JPEG data URI, or None if the run had no image files or they have moved."""
    if not image_directory or row_id.startswith("/") or ".." in row_id.split("/"):
        return None
    with suppress(Exception):  # Pillow's decoders raise many exception types.
        pixels = load_pixels((parse_storage_path(image_directory) / row_id).read_bytes(), _THUMBNAIL_GEOMETRY)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return None
