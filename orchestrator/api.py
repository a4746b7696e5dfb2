"""The Python API. Each function imports NumPy and the pipeline only when it is called.

docs/api.md is generated from these docstrings.
"""

import functools
import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from codebooks.errors import create_keyword_error, name_keywords, replace_keys_with_keywords
from orchestrator.config.options import KEYS_BY_KEYWORD, OPTIONS, POOL_KEYS, READ_KEYS, TRAIN_FLAGS
from orchestrator.config.parsing import list_setting_keys, parse_settings
from tasks.runtime.logs import logger, set_context_variable

if TYPE_CHECKING:
    import pyarrow as pa

    from orchestrator.reports.page import Report
    from orchestrator.workflows.comparison_output import Comparison
    from tasks.metrics.records import EvaluationScores, RunMetrics
    from tasks.model.model import Model
    from tasks.storage.paths import PathLike

type Data = Any  # A path, a data frame, or a pair of features and labels.

_COMMON_KEYWORDS = {  # Keywords that are not options: their annotations and descriptions.
    "config": ("PathLike | None", "YAML file of settings, which the other keywords override."),
    "settings": ("Mapping[str, object] | None", "Any settings by dotted name, which override the other keywords."),
}
_TRAIN_KEYWORDS = (*(OPTIONS[key].keyword for key in TRAIN_FLAGS), *_COMMON_KEYWORDS)
_COMPUTE_KEYWORDS = tuple(keyword for keyword, key in KEYS_BY_KEYWORD.items() if key.startswith("compute."))
_MODEL_KEYWORDS = tuple(OPTIONS[key].keyword for key in (*READ_KEYS, "compute.trust", *POOL_KEYS, "tracking.uri"))
_CURRENT_KEYWORDS: ContextVar[Mapping[str, str]] = ContextVar("keywords")  # of the running function, by dotted key


def _describe_keyword(keyword: str) -> tuple[str, str]:
    """Return the annotation and the help text of a keyword."""
    if keyword in _COMMON_KEYWORDS:
        return _COMMON_KEYWORDS[keyword]
    option = OPTIONS[KEYS_BY_KEYWORD[keyword]]
    annotation = "PathLike" if option.info.is_path else inspect.formatannotation(option.annotation)
    return f"{option.info.accepts or annotation.removesuffix(' | None')} | None", option.help


def _list_suggestions(keywords: Collection[str]) -> dict[str, str]:
    """Return the argument to suggest for each of a function's `keywords`, for their flags, and for each setting."""
    flags = {option.flag.lstrip("-").replace("-", "_"): option.keyword for option in OPTIONS.values()}
    arguments = {key: f"settings={{{key!r}: ...}}" for key in list_setting_keys() if "settings" in keywords}
    arguments |= {flag: repr(keyword) for flag, keyword in flags.items() if keyword in keywords}
    return arguments | {keyword: repr(keyword) for keyword in keywords}


def _name_keywords_in_record(record: logging.LogRecord) -> bool:
    if keywords := _CURRENT_KEYWORDS.get(None):
        record.msg = replace_keys_with_keywords(record.getMessage(), keywords)
        record.args = None
    return True


def _accept_keywords[**P, R](keywords: Iterable[str] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Replace `**options` with `keywords` in a function's signature and docstring, and reject other keywords.

    The function's errors and log messages then name its keywords instead of the settings' dotted keys.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        docstring = function.__doc__ or ""
        parameters = [item for item in signature.parameters.values() if item.kind != item.VAR_KEYWORD]
        lines = []
        for keyword in keywords:
            annotation, description = _describe_keyword(keyword)
            if f"    {keyword}: " not in docstring:
                lines.append(f"    {keyword}: {description}")
            if keyword not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(keyword, kind, default=None, annotation=annotation))
        signature = signature.replace(parameters=parameters)
        names = signature.parameters
        keywords_by_key = dict.fromkeys(OPTIONS, "") if "settings" in names else {}
        keywords_by_key |= {key: keyword for keyword, key in KEYS_BY_KEYWORD.items() if keyword in names}

        @functools.wraps(function)
        def check_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
            if unknown := next((name for name in kwargs if name not in names), None):
                raise create_keyword_error(unknown, _list_suggestions(names))
            logger.addFilter(_name_keywords_in_record)  # The logger ignores a filter that it already has.
            with name_keywords(keywords_by_key), set_context_variable(_CURRENT_KEYWORDS, keywords_by_key):
                return function(*args, **kwargs)

        check_and_call.__dict__["__signature__"] = signature
        check_and_call.__doc__ = re.sub(r" +\*\*options: .*", lambda _: "\n".join(lines), docstring)
        return check_and_call

    return decorate


@_accept_keywords(_TRAIN_KEYWORDS)
def train(data: Data | None = None, **options: Any) -> "RunMetrics":
    """Train a model, write it to the run directory `out`, and log it to MLflow.

    A keyword that is None takes its value from `config`, or its default. Repeating a call resumes an interrupted run,
    or returns the metrics of a finished one.

    Args:
        data: Training data: a path, a data frame, or a pair of features and labels.
        test: Test data, in the same forms. Default: score the validation rows.
        out: The run directory. It is required, unless `config` sets it.
        **options: The other settings.

    Returns:
        The content of metrics.json, such as `accuracy`, `log_loss` and `model_bytes`.

    Examples:
        >>> metrics = manyheads.train("train.csv", test="test.csv", label="label", out="runs/a", columns=7)
        >>> metrics["scored_on"], metrics["columns"]
        ('test', 7)
    """
    from orchestrator.config.experiment import build_experiment
    from orchestrator.pipeline.driver import run_experiment

    return run_experiment(build_experiment(data=data, **options))


@_accept_keywords(_TRAIN_KEYWORDS)
def sweep(
    data: Data | None = None, grid: Mapping[str, Sequence[Any]] | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Train every combination of the settings in `grid`, each in a subdirectory of `out`.

    A configuration that fails is logged as a warning, and does not stop the others.

    Args:
        data: Training data: a path, a data frame, or a pair of features and labels.
        grid: The values to try, by dotted setting name.
        test: Test data, in the same forms. Default: score the validation rows.
        **options: The settings that all runs share.

    Returns:
        The rows of comparison.csv, one for each successful run.

    Examples:
        >>> rows = manyheads.sweep("train.csv", {"code.columns": [5, 10]}, head="ridge", out="runs/grid")
        >>> sorted(row["run"] for row in rows)
        ['columns=10', 'columns=5']
    """
    from orchestrator.workflows.comparison_output import Comparison
    from orchestrator.workflows.sweeps import build_sweep_settings, run_sweep

    result = run_sweep(*build_sweep_settings(grid, data=data, **options))
    return list(Comparison(result.groups).table.to_pylist())


@_accept_keywords(("data", "test", "baselines", "seed", *_COMPUTE_KEYWORDS, "tracking_uri", "experiment", "settings"))
def extend(run: "PathLike", columns: int, out: "PathLike", **options: Any) -> "RunMetrics":
    """Add code columns that separate the classes that a finished run confuses, and train only their heads.

    Args:
        run: The directory of a finished run, which is not modified.
        columns: The number of code columns to add.
        out: The directory of the new run.
        data: The training data of `run`, if it was in memory or has moved.
        test: The test data of `run`, likewise.
        seed: Random seed. Default: that of `run`.
        **options: The other settings.

    Returns:
        The content of the new run's metrics.json.

    Examples:
        >>> manyheads.extend("runs/a", 3, "runs/longer")["columns"]
        10
    """
    from orchestrator.config.experiment import Experiment
    from orchestrator.pipeline.driver import run_experiment
    from orchestrator.pipeline.extension import build_extension_settings

    return run_experiment(parse_settings(Experiment, build_extension_settings(run, columns, out, **options)))


@_accept_keywords(keyword for keyword in _TRAIN_KEYWORDS if keyword != "out")
def audit(data: Data, **options: Any) -> "pa.Table":
    """Find the training rows that are probably mislabelled or are duplicates, by cross-validation.

    Args:
        data: Training data: a path, a data frame, or a pair of features and labels.
        head: Head type. Default: kernel; for many rows, the default of `train`.
        **options: The other settings.

    Returns:
        The suspect rows, in descending order of `score`, which is the probability that the label is wrong.

    Examples:
        >>> manyheads.audit("train.csv").column_names
        ['id', 'label', 'suggested', 'score', 'duplicate_of']
    """
    from orchestrator.workflows.analysis import audit_labels

    return audit_labels(data, **options)


@_accept_keywords(("decoder", *_MODEL_KEYWORDS))
def predict(
    run: "PathLike",
    data: Data,
    out: "PathLike | None" = None,
    *,
    keep_columns: str | Sequence[str] = (),
    top_k: int = 1,
    accept: float | None = None,
    confidence: float = 0.95,
    novelty: bool = False,
    costs: Any = None,
    **options: Any,
) -> "pa.Table | dict[str, int]":
    """Predict data of any size, partition by partition, in this process or on Ray workers.

    A keyword that describes the format of `data` overrides any value that the model stored in training.

    Args:
        run: A model, in any form that `load_model` accepts.
        data: A file, a directory, a glob or an in-memory object.
        out: A .csv or .parquet file, or a directory that gets a Parquet file for each partition.
        keep_columns: The columns of `data` to copy to the output.
        top_k: The number of labels for each row.
        accept: Adds the column `accepted`, which marks a subset of the predictions that has this precision.
        confidence: The probability with which the guarantee of `accept` holds.
        novelty: Adds the column `novelty`, which is high for a row of an unknown class.
        costs: Misclassification costs, as in `Model.predictions`.
        **options: The other settings.

    Returns:
        The table that `Model.predict` describes. With `out`, a dict of counts instead: all `rows`, those that have
        `errors` and, with `accept`, those `accepted`.

    Examples:
        >>> manyheads.predict("runs/a", "test.csv", top_k=2).column_names
        ['id', 'label', 'probability', 'label_2', 'probability_2']
        >>> counts = manyheads.predict("runs/a", "test.csv", out="predictions.parquet")
    """
    import pyarrow as pa

    from orchestrator.workflows.batch import BatchJob

    options |= {"top_k": top_k, "accept": accept, "confidence": confidence, "novelty": novelty, "costs": costs}
    with BatchJob(run, data, keep_columns=keep_columns, **options) as job:
        if out is None:
            return pa.concat_tables(job.iter_predictions())
        job.write_predictions(out)
    counts = {"rows": job.summary.row_count, "errors": job.summary.error_count}
    return counts if accept is None else counts | {"accepted": job.summary.accepted_count}


@_accept_keywords(("label", "decoder", *_MODEL_KEYWORDS))
def evaluate(
    run: "PathLike",
    data: Data,
    *,
    by_class: bool = False,
    accept: float | None = None,
    confidence: float | None = None,
    **options: Any,
) -> "EvaluationScores":
    """Score a model on labelled data of any size, in this process or on Ray workers.

    Args:
        run: A model, in any form that `load_model` accepts.
        data: Labelled data: a path, a data frame, or a pair of features and labels.
        by_class: Adds `by_class`, which has each class's precision, recall and F1.
        accept: Adds the `coverage` and the `accepted_precision` of the rows that `predict` accepts at this precision.
        confidence: The probability with which the guarantee of `accept` holds. Default: 0.95.
        label: Label column of a table. Default: as in training.
        **options: The other settings.

    Returns:
        The scores, under the keys of metrics.json.

    Examples:
        >>> scores = manyheads.evaluate("runs/a", "test.csv", by_class=True)
        >>> recalls = {name: row["recall"] for name, row in scores["by_class"].items()}
    """
    from orchestrator.workflows.batch import BatchJob

    with BatchJob(run, data, accept=accept, confidence=confidence, **options) as job:
        return job.evaluate(by_class)


@_accept_keywords(("label", *_MODEL_KEYWORDS))
def compare(
    *runs: "PathLike | Sequence[PathLike]",
    test: Data | None = None,
    within: float = 1.0,
    experiment: str | None = None,
    **options: Any,
) -> "Comparison":
    """Rank finished runs by their stored results, or any models by scoring them on `test`.

    The keywords that read data or choose where to compute require `test`.

    Args:
        *runs: Run or sweep directories, or lists of those. With `test`, also model directories and MLflow model URIs.
        test: Labelled data on which to score every model. Default: each run's own scored rows.
        within: The points of accuracy that the recommended smallest model may lose.
        experiment: The MLflow experiment whose runs are compared if there are no `runs`.
        label: Label column of a table. Default: as in training.
        **options: The other settings.

    Returns:
        A `Comparison`, which prints as a table and renders in a notebook.

    Examples:
        >>> comparison = manyheads.compare("runs/a", "runs/longer", test="test.csv")
        >>> comparison.table.num_rows
        2
    """
    from orchestrator.workflows.comparison import compare_models

    paths: list[Any] = [path for item in runs for path in (item if isinstance(item, list | tuple) else [item])]
    return compare_models(paths, test=test, within=within, experiment=experiment, **options)


@_accept_keywords()
def report(
    run: "PathLike",
    out: "PathLike | None" = None,
    *,
    data: Data | None = None,
    test: Data | None = None,
    tracking_uri: str | None = None,
) -> "Report":
    """Render an HTML error analysis of a run or a sweep.

    A sweep's report compares its configurations, and then details the one with the highest validation accuracy.

    Args:
        run: A run or sweep directory.
        out: An .html file to write and to log to MLflow. By default nothing is written.
        data: The training table, if it was a data frame or has moved. The page shows example rows from it.
        test: The test table, likewise.
        tracking_uri: The MLflow store. Default: the run's database.

    Returns:
        A `Report`, which renders in a notebook.

    Examples:
        >>> manyheads.report("runs/a", "report.html").path.name
        'report.html'
    """
    from orchestrator.reports.page import create_report

    return create_report(run, out, tracking_uri, data, test)


@_accept_keywords()
def export(run: "PathLike", out: "PathLike", trust: Sequence[str] = (), tracking_uri: str | None = None) -> None:
    """Export a model as one ONNX file, or as a self-contained directory.

    Args:
        run: A model, in any form that `load_model` accepts.
        out: An .onnx file. Any other name becomes a model directory that includes the backbone.
        trust: Custom classes that the stored heads may load.
        tracking_uri: The MLflow store that resolves a model URI.

    Examples:
        >>> manyheads.export("runs/a", "model.onnx")
    """
    from orchestrator.workflows.export import export_model

    export_model(load_model(run, "cpu", trust=trust, tracking_uri=tracking_uri), out)


@_accept_keywords()
def load_model(
    path: "PathLike",
    device: str = "auto",
    cache: "PathLike | None" = None,
    trust: Sequence[str] = (),
    tracking_uri: str | None = None,
) -> "Model":
    """Load a model for prediction. It needs no Ray, and MLflow only to resolve a model URI.

    Args:
        path: A run directory, its model/ directory, models:/NAME/VERSION, models:/NAME@ALIAS or runs:/RUN_ID/model.
        device: auto, cpu or cuda.
        cache: The directory in which the features of images and texts are cached.
        trust: Custom classes that the stored heads may load.
        tracking_uri: The MLflow store that resolves a model URI.

    Returns:
        A `Model`.

    Examples:
        >>> model = manyheads.load_model("runs/a")
        >>> model.predict("test.csv").column_names
        ['id', 'label', 'probability']
    """
    from orchestrator.tracking.registry import resolve_model_path
    from tasks.model.model import Model

    return Model.load(resolve_model_path(path, tracking_uri), device, cache, trust)
