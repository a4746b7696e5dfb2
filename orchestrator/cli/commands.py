"""The implementation of each command. Results go to standard output, and each command imports only what it needs.

No command calls `orchestrator.api`, whose functions rewrite the settings in log messages as keywords instead of flags.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import codebooks
from codebooks.errors import InputError, require_choice
from orchestrator import console
from orchestrator.cli.arguments import SWEEP_AXES
from orchestrator.config.options import OPTIONS
from orchestrator.config.parsing import parse_settings
from tasks.storage.files import get_default_cache_directory, write_atomically
from tasks.storage.outputs import resolve_output_file
from tasks.storage.paths import StoragePath, get_local_path, get_user_cache_directory, parse_storage_path

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.encoders.cache_pruning import CacheItem

_DEMO_IMAGE_COUNTS = {"train": 45, "test": 15}  # Per digit. Two CPU cores extract the 600 images in about 20 s.
_SIZE_PREFIXES = "KMGT"
_SECONDS_PER_DAY = 86_400


def write_demo_digits(directory: Path) -> None:
    """Write scikit-learn's digits as PNG files to `directory`/SPLIT/DIGIT/."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    splits = [split for split, count in _DEMO_IMAGE_COUNTS.items() for _ in range(count)]
    for digit in range(10):
        indices = np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit))
        for split, index in zip(splits, indices, strict=False):
            pixels = (255 - digits.images[index] * 255 / 16).astype(np.uint8)
            with write_atomically(directory / split / str(digit) / f"{index:04}.png") as temporary_path:
                # The padding compensates for the centre crop.
                Image.fromarray(np.pad(pixels, 2, constant_values=255)).save(temporary_path, "PNG")


def _run_demo(out: str) -> None:
    from joblib import cpu_count

    directory = get_user_cache_directory() / "demo-digits"
    write_demo_digits(directory)
    _run_train(data=directory / "train", test=directory / "test", out=out, workers=cpu_count())


def _run_design(
    out: str | None = None, plot: str | None = None, grow: str | None = None, as_json: bool = False, **options: Any
) -> None:
    from codebooks.file_formats import PLOT_FORMATS, is_codebook_csv, is_codebook_plot

    csv_path = resolve_output_file(out, is_codebook_csv, [grow]) if out else None
    plot_path = resolve_output_file(plot, is_codebook_plot, [grow, out]) if plot else None
    if plot_path:
        require_choice("plot format", plot_path.suffix.lower(), PLOT_FORMATS)
    start = codebooks.read_csv(get_local_path(parse_storage_path(grow))) if grow else None
    codebook = codebooks.design(start=start, **options)
    if csv_path:
        with write_atomically(csv_path) as temporary_path:
            codebooks.write_csv(codebook, temporary_path)
    if plot_path:
        with write_atomically(plot_path) as temporary_path:
            codebooks.draw(codebook, temporary_path, plot_path.suffix.lower()[1:])
    summary = codebook.get_summary()
    print(json.dumps(summary, indent=2) if as_json else console.format_results(summary))


def _run_extract(
    images: str,
    out: str,
    label: Sequence[str] = (),
    label_separator: str | None = None,
    id_column: str | None = None,
    **options: Any,
) -> None:
    from orchestrator.config.experiment import apply_options
    from orchestrator.config.sections import ComputeSettings
    from orchestrator.workflows.export import export_features
    from tasks.datasets.options import ReadOptions, resolve_label_setting
    from tasks.encoders.settings import ImageSettings

    tree = apply_options({}, **options)
    image_settings = parse_settings(ImageSettings, tree.get("images", {}), "images")
    compute = parse_settings(ComputeSettings, tree.get("compute", {}), "compute")
    columns = {"label_separator": label_separator, "id_column": id_column, **resolve_label_setting(label)}
    read_options = ReadOptions(requires_id_column=bool(id_column), **columns)
    paths = parse_storage_path(images), parse_storage_path(out)
    features = export_features(*paths, image_settings, compute, read_options)
    print(f"{sum(features.shard_sizes):,} rows of {len(features.class_sizes):,} classes in {out}")


def _run_cache(
    cache: str | None = None, older_than: float | None = None, max_size: str | None = None, as_json: bool = False
) -> None:
    from tasks.encoders.cache_pruning import CACHE_FILE_PATTERNS, list_cache_contents, prune_cache

    directory = parse_storage_path(cache).absolute() if cache else get_default_cache_directory()
    max_bytes = None if max_size is None else _parse_size(max_size)
    if older_than is not None and not older_than >= 0:
        raise InputError(f"`older_than` must be at least 0 days, but is {older_than}")
    if cache and not directory.is_dir():
        raise InputError(f"{cache}: no such directory")
    pruning = {}
    if (older_than, max_bytes) != (None, None) and list_cache_contents(directory).items:
        result = prune_cache(directory, None if older_than is None else older_than * _SECONDS_PER_DAY, max_bytes)
        pruning = {"removed": _summarize_items(result.removed), "in_use": _summarize_items(result.in_use)}
    items, other_bytes, _ = list_cache_contents(directory)
    items_by_kind = {kind: [item for item in items if item.kind == kind] for kind in CACHE_FILE_PATTERNS}
    kinds = {kind: _summarize_items(members) for kind, members in items_by_kind.items() if members}
    usage = {"cache": str(directory), **_summarize_items(items), "kinds": kinds, "other_bytes": other_bytes, **pruning}
    print(json.dumps(usage, indent=2) if as_json else console.format_cache_usage(usage))


def _run_train(dry_run: bool = False, **options: Any) -> None:
    from orchestrator.config.experiment import build_experiment
    from orchestrator.pipeline.driver import run_experiment
    from orchestrator.pipeline.planning import estimate_run

    experiment = build_experiment(**options)
    if dry_run:
        print(console.format_table(list(estimate_run(experiment).items())))
    else:
        print(console.format_run_summary(run_experiment(experiment), str(experiment.out)))


def _run_submit(job: str, dashboard: str | None = None, detach: bool = False, **options: Any) -> int:
    from orchestrator.cli.submission import build_job
    from orchestrator.executors.jobs import submit_job

    return submit_job(*build_job(job, _collect_grid(**options) if job == "sweep" else options), dashboard, detach)


def _run_doctor(as_json: bool = False, **options: Any) -> int:
    from orchestrator.workflows.doctor import build_doctor_settings, run_doctor

    results_by_node = run_doctor(build_doctor_settings(**options))
    records = {node: [result._asdict() for result in results] for node, results in results_by_node.items()}
    print(json.dumps(records, indent=2) if as_json else console.format_checks(records))
    return int(not all(result.ok for results in results_by_node.values() for result in results))


def _run_sweep(dry_run: bool = False, **options: Any) -> int:
    from orchestrator.config.experiment import Experiment, apply_settings
    from orchestrator.workflows import sweeps
    from orchestrator.workflows.comparison_output import Comparison

    tree, grid = sweeps.build_sweep_settings(**_collect_grid(**options))
    if dry_run:
        configurations = sweeps.expand_grid(grid, parse_settings(Experiment, tree))
        for settings in configurations.values():
            parse_settings(Experiment, apply_settings(tree, settings))
        print("\n".join(configurations))
        return 0
    groups, failures = sweeps.run_sweep(tree, grid)
    failure_lines = (console.format_message(f"{name} failed: {cause}") for name, cause in failures.items())
    print("\n".join([repr(Comparison(groups, sweeps.TOLERANCE_POINTS)), *failure_lines]).strip())
    return int(bool(failures))


def _run_compare(
    out: str | None = None,
    class_changes: str | None = None,
    flipped_rows: str | None = None,
    output_format: str = "text",
    **options: Any,
) -> None:
    from orchestrator.workflows.comparison import OUTPUT_PREDICATES, compare_models
    from tasks.model.table_output import format_csv, require_table_suffix, write_tables

    if (class_changes or flipped_rows) and not options.get("test"):
        raise InputError("`class_changes` and `flipped_rows` can only be used with `test`")
    paths: dict[str, StoragePath] = {}
    for name, address in {"table": out, "class_changes": class_changes, "flipped_rows": flipped_rows}.items():
        if address:
            paths[name] = resolve_output_file(address, OUTPUT_PREDICATES[name], [options.get("test"), *paths.values()])
            require_table_suffix(paths[name])
    comparison = compare_models(**options)
    for name, path in paths.items():
        if (table := getattr(comparison, name)) is None:
            raise InputError(f"`{name}` needs at least two models")
        write_tables(iter([table]), path)
    if output_format == "json":
        print(json.dumps(comparison.table.to_pylist(), indent=2))
    else:
        print(comparison if output_format == "text" else format_csv(comparison.table).rstrip("\n"))


def _run_report(run: str, out: str | None = None, **options: Any) -> None:
    from orchestrator.reports.page import create_report
    from orchestrator.runs import REPORT_FILE

    print(create_report(run, out or parse_storage_path(run) / REPORT_FILE, **options).path)


def _run_extend(run: str, out: str, **options: Any) -> None:
    from orchestrator.config.experiment import Experiment
    from orchestrator.pipeline.driver import run_experiment
    from orchestrator.pipeline.extension import build_extension_settings

    experiment = parse_settings(Experiment, build_extension_settings(run, out=out, **options))
    print(console.format_run_summary(run_experiment(experiment), out))


def _run_tradeoff(classes: Sequence[int], data: str | None = None, as_json: bool = False, **options: Any) -> None:
    from orchestrator.workflows.analysis import evaluate_tradeoff

    results = evaluate_tradeoff(data, classes, **options)
    print(json.dumps(results, indent=2) if as_json else console.format_tradeoff(results))


def _run_evaluate(run: str, data: str, by_class: bool = False, as_json: bool = False, **options: Any) -> None:
    from orchestrator.workflows.batch import BatchJob

    with BatchJob(run, data, **options) as job:
        scores = job.evaluate(by_class)
    print(json.dumps(scores, indent=2) if as_json else console.format_results(scores))
    if "by_class" in scores and not as_json:
        print(f"\n{console.format_class_scores(scores['by_class'])}")


def _run_predict(run: str, data: str, out: str | None = None, **options: Any) -> None:
    from orchestrator.workflows.batch import BatchJob

    with BatchJob(run, data, **options) as job:
        if out:
            job.write_predictions(out)
        else:
            _print_csv(job.iter_predictions())
    summary = job.summary
    count = summary.row_count - summary.error_count
    if out:
        errors = f"; {summary.error_count:,} more rows have an error" if summary.error_count else ""
        print(f"{count:,} predictions in {out}{errors}")
    if "accept" in options:
        coverage = f"coverage {summary.accepted_count / count:.2%}: {summary.accepted_count:,} of {count:,} accepted"
        print(coverage, file=sys.stdout if out else sys.stderr)


def _run_export(run: str, out: str, trust: Sequence[str] = (), tracking_uri: str | None = None) -> None:
    from orchestrator.tracking.registry import resolve_model_path
    from orchestrator.workflows.export import export_model
    from tasks.model.model import Model

    export_model(Model.load(resolve_model_path(run, tracking_uri), "cpu", trust=trust), out)
    print(f"exported the model to {out}")


def _run_audit(data: str, out: str | None = None, **options: Any) -> None:
    from orchestrator.workflows.analysis import MIN_AUDIT_SCORE, audit_labels, is_audit_file
    from tasks.model.table_output import write_tables

    path = resolve_output_file(out, is_audit_file, [data]) if out else None
    table = audit_labels(data, **options)
    if not path:
        _print_csv([table])
        return
    write_tables(iter([table]), path)
    suspect_count = sum((score or 0) > MIN_AUDIT_SCORE for score in table["score"].to_pylist())
    duplicate_count = len(table) - table["duplicate_of"].null_count
    print(f"{len(table):,} rows in {out}: {suspect_count:,} suspect labels, and {duplicate_count:,} duplicates")


# Each function takes the parsed arguments as keywords, and returns the exit code or None.
COMMANDS: dict[str, Callable[..., int | None]] = {
    "audit": _run_audit,
    "cache": _run_cache,
    "compare": _run_compare,
    "demo": _run_demo,
    "design": _run_design,
    "doctor": _run_doctor,
    "evaluate": _run_evaluate,
    "export": _run_export,
    "extend": _run_extend,
    "extract": _run_extract,
    "predict": _run_predict,
    "report": _run_report,
    "submit": _run_submit,
    "sweep": _run_sweep,
    "tradeoff": _run_tradeoff,
    "train": _run_train,
}


def _print_csv(tables: Iterable["pa.Table"]) -> None:
    from tasks.model.table_output import format_csv

    row_count = 0
    for table in tables:
        text = format_csv(table, with_header=not row_count).removesuffix("\n")
        print("\n".join(map(console.escape_unprintable, text.splitlines())) if sys.stdout.isatty() else text)
        row_count += len(table)


def _collect_grid(grid: Iterable[tuple[str, str]] = (), **options: Any) -> dict[str, Any]:
    """Return `options` with one `grid` of value lists, from `--grid` and from the flags that take lists."""
    axes = {key: ",".join(options.pop(OPTIONS[key].keyword)) for key in SWEEP_AXES if OPTIONS[key].keyword in options}
    axes.update(grid)
    values = {key: [value.strip() for value in str(text).split(",") if value.strip()] for key, text in axes.items()}
    return {**options, "grid": values}


def _summarize_items(items: Sequence["CacheItem"]) -> dict[str, Any]:
    last_used = datetime.fromtimestamp(max(item.last_used_ns for item in items) / 1e9) if items else None
    return {
        "items": len(items),
        "bytes": sum(item.size_bytes for item in items),
        "last_used": last_used and last_used.isoformat(" ", "minutes"),
    }


def _parse_size(text: str) -> float:
    """Return a size in bytes. Only 0 may omit its unit, because "20" read as bytes would empty the cache."""
    match = re.fullmatch(rf"(\d+\.?\d*|\.\d+) ?(?:([{_SIZE_PREFIXES}])(i?)B?|B)|0", text.strip(), re.IGNORECASE)
    if not match:
        raise InputError(f"`max_size` must be a number with a unit, such as 500MB or 20GB, but is {text!r}")
    number, prefix, binary_marker = match.groups()
    exponent = _SIZE_PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return float(number or 0) * float((1024 if binary_marker else 1000) ** exponent)
