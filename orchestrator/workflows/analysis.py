"""Analyses that train heads but keep no model: the label audit, and the trade-off of code length against error."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from codebooks import Codebook, InputError, MatrixCodebook, evaluation
from codebooks.arrays import Floats, Indices
from codebooks.codebook import drop_invalid_columns
from codebooks.margin_scoring import DenseMargins
from orchestrator.config.experiment import Experiment, build_experiment
from orchestrator.config.sections import DEFAULT_FOLDS, ComputeSettings
from orchestrator.executors.factory import LazyExecutor
from orchestrator.pipeline.design import Designer
from orchestrator.pipeline.planning import resolve_compute
from orchestrator.pipeline.preparation import InputManifest, StageCache, open_inputs, prepare_data
from orchestrator.pipeline.trainer import FitRequest, Trainer
from tasks.datasets.duplicates import find_duplicate_indices
from tasks.heads import AUDIT_HEAD, AUTO_HEAD
from tasks.heads.base import DataShape
from tasks.metrics.label_noise import estimate_mislabel_probabilities
from tasks.model.table_output import read_column_names
from tasks.runtime.executor import Executor
from tasks.storage.files import create_directory
from tasks.storage.locks import create_work_directory, hold_cache_lease
from tasks.storage.paths import S3Path
from tasks.subsets.splitters import StratifiedSplitter
from tasks.subsets.subset import DatasetSubset, Split
from tasks.training.blocks import TrainedSplit
from tasks.training.margins import StoredMargins
from tasks.training.scoring import score_part
from tasks.training.tag_noise import score_tag_errors

AUDIT_COLUMNS = ["id", "label", "suggested", "score", "duplicate_of"]
MAX_AUDIT_HEAD_ROWS = 8000  # AUDIT_HEAD is the fastest closed form, but it holds all rows in memory.
AUDIT_RIDGE = 0.2  # With its default penalty, AUDIT_HEAD interpolates wrong labels, and so misjudges their neighbors.
MIN_AUDIT_SCORE = 0.5
GAUSSIAN_ROWS = 200_000


@contextmanager
def _open_workspace(command: str, compute: ComputeSettings, manifest: InputManifest) -> Iterator[tuple[Executor, Path]]:
    """Yield an executor and a temporary work directory inside the cache, where workers can access it."""
    cache = compute.cache.absolute()
    if isinstance(cache, S3Path):
        raise InputError(f"{command} requires a cache on a disk, but `compute.cache` is {cache}.")
    create_directory(cache)
    with hold_cache_lease(cache), LazyExecutor(compute) as workers, create_work_directory(cache) as directory:
        yield workers.start(manifest.worker_paths), directory


def audit_labels(data: Any, **options: Any) -> pa.Table:
    """Return the training rows that are probably mislabelled or are duplicates, in descending order of score.

    A row's score is the posterior probability that its label is wrong. For multi-label data, the result has
    a row for each wrong `label` and for each missing, `suggested` one. `options` are keywords of `train`.
    """
    requested = build_experiment(data=data, out=".", **options)
    experiment, manifest = open_inputs(requested, StageCache())
    if experiment.head.name == AUTO_HEAD:  # No trials select a head, and the other defaults follow the one used.
        head_name = AUDIT_HEAD if manifest.row_count <= MAX_AUDIT_HEAD_ROWS else experiment.head.spec.name
        requested = replace(requested, head=requested.head.with_name(head_name))
        experiment = requested.resolve_defaults(manifest.input_schema, manifest.input_class_count)
    compute, _ = resolve_compute(experiment.compute, [(experiment, manifest)])
    with _open_workspace("audit", compute, manifest) as (executor, directory):
        splitter = StratifiedSplitter(0, experiment.data.split_seed, folds=DEFAULT_FOLDS)
        prepared = prepare_data(experiment, manifest, executor, StageCache(), splitter)
        head_settings = experiment.head
        if head_settings.name == AUDIT_HEAD:
            head_settings = replace(head_settings, overrides={"ridge": AUDIT_RIDGE, **head_settings.overrides})
        head = head_settings.configure_head(DataShape.from_subset(prepared.split.training))
        candidate = Designer(experiment, directory, executor=executor).create_candidate(prepared, experiment.code, head)
        training = candidate.split.training
        validation = candidate.split.held_out["validation"]
        split = candidate.split._replace(held_out={"validation": validation})  # without any test rows
        trainer = Trainer(experiment, executor, directory, prepared.classes)
        held_out, rule = trainer.calibrate_validation_rows(candidate._replace(split=split))
        scored_indices = np.searchsorted(training.row_indices, validation.row_indices)
        _, first_indices = find_duplicate_indices(training.row_keys, training.row_keys)
        if training.tags is None:
            scored_rows = score_part("validation", held_out, rule, executor).table
            findings = _list_label_findings(training, scored_indices, scored_rows, first_indices)
        else:
            findings = _list_tag_findings(scored_indices, score_tag_errors(held_out, rule, executor), first_indices)
        return _build_audit_table(findings, training.read_ids(), pa.array(prepared.classes))


def is_audit_file(path: Path) -> bool:
    """Return whether the file has the columns of an audit table."""
    return read_column_names(path) == AUDIT_COLUMNS


class _Findings(NamedTuple):
    """The columns of an audit table as indices of training rows and of classes, in which -1 stands for null."""

    rows: Indices
    labels: Indices
    suggested: Indices
    scores: Floats
    duplicate_of: Indices


def _list_label_findings(
    rows: DatasetSubset, scored_indices: Indices, scored_rows: pa.Table, first_indices: Indices
) -> _Findings:
    # The only row of a class is never held out, so it keeps its label and a score of 0.
    scores = np.zeros(len(rows), np.float32)
    scores[scored_indices] = estimate_mislabel_probabilities(scored_rows, rows.class_count)
    suggested = np.full(len(rows), -1)
    suggested[scored_indices] = scored_rows["predicted"]
    suggested[scores <= MIN_AUDIT_SCORE] = -1
    indices = np.arange(len(rows))
    return _Findings(indices, rows.labels, suggested, scores, np.where(first_indices == indices, -1, first_indices))


def _list_tag_findings(scored_indices: Indices, pairs: pa.Table, first_indices: Indices) -> _Findings:
    """Return a finding for each result of `score_tag_errors`, followed by one without a tag for each duplicate."""
    pairs = pairs.sort_by([("row", "ascending"), ("tag", "ascending")])
    rows, tags, is_present, scores = map(np.asarray, pairs.columns)
    labels = np.where(is_present, tags, -1)
    suspects = _Findings(scored_indices[rows], labels, np.where(is_present, -1, tags), scores, np.full(len(rows), -1))
    indices = np.flatnonzero(first_indices != np.arange(len(first_indices)))
    nulls = np.full(len(indices), -1)
    duplicates = _Findings(indices, nulls, nulls, np.zeros(len(indices), np.float32), first_indices[indices])
    return _Findings._make(map(np.concatenate, zip(suspects, duplicates, strict=True)))


def _build_audit_table(findings: _Findings, ids: pa.Array, classes: pa.Array) -> pa.Table:
    listed = np.flatnonzero((findings.scores > MIN_AUDIT_SCORE) | (findings.duplicate_of >= 0))
    order = listed[np.argsort(-findings.scores[listed], kind="stable")]

    def take_names(names: pa.Array, indices: Indices) -> pa.Array:
        return names.take(pa.array(indices[order], mask=indices[order] < 0))

    labels = take_names(classes, findings.labels), take_names(classes, findings.suggested)
    columns = take_names(ids, findings.rows), *labels, findings.scores[order], take_names(ids, findings.duplicate_of)
    return pa.table(columns, AUDIT_COLUMNS)


def evaluate_tradeoff(
    data: Any, class_counts: Sequence[int], seed: int = 0, max_code_length: int = 2047, **options: Any
) -> dict[str, Any]:
    """Measure the trade-off of code length against error (Hirasawa et al.) for each class count.

    The classes are drawn from `data`, with `options` as keywords of `train`. If `data` is None, the paper's Gaussian
    model is simulated. The result holds the curves' `points` and their properties.
    """
    class_counts = sorted(set(class_counts))
    codes = {count: evaluation.design_comparison_codes(count, seed, max_code_length) for count in class_counts}
    if data is not None:
        experiment = build_experiment(**{"head": "kernel", "out": ".", **options}, data=data, seed=seed)
        curves = _measure_curves(experiment, codes)
    elif specified := [name for name, value in options.items() if value]:
        raise InputError(f"`{specified[0]}` requires data, since the Gaussian model trains no heads.")
    else:
        simulate = partial(_simulate_errors, seed)
        curves = {count: evaluation.compute_tradeoff_curve(codes[count], simulate) for count in codes}
    points = [point._asdict() for curve in curves.values() for point in curve]
    return {"points": points, **evaluation.evaluate_tradeoff_properties(curves)}


def _simulate_errors(seed: int, code: Codebook) -> evaluation.PairwiseErrors:
    return evaluation.simulate_gaussian_errors(code.matrix, GAUSSIAN_ROWS, seed)


def _measure_curves(
    experiment: Experiment, codes: Mapping[int, Sequence[Codebook]]
) -> dict[int, list[evaluation.TradeoffPoint]]:
    """For each class count, train the union of the codes' columns once, and score every code with those heads."""
    experiment, manifest = open_inputs(experiment, StageCache())
    if manifest.train.schema.has_tags:
        raise InputError(f"tradeoff requires one label per row, but {manifest.train.name} is multi-label.")
    if experiment.head.spec.trainer.has_lazy_margins:
        raise InputError(f"tradeoff requires dense heads, but `head.name` is {experiment.head.name}.")
    if max(codes) > len(manifest.class_sizes):
        raise InputError(f"{manifest.train.name} has {len(manifest.class_sizes)} classes, not {max(codes)}.")
    experiment = replace(experiment, data=replace(experiment.data, folds=0))
    class_order = np.random.default_rng(experiment.seed).permutation(len(manifest.class_sizes))
    curves = {}
    with _open_workspace("tradeoff", experiment.compute, manifest) as (executor, directory):
        prepared = prepare_data(experiment, manifest, executor, StageCache())
        for count in codes:
            split = _select_classes(prepared.split, np.sort(class_order[:count]))
            head = experiment.head.configure_head(DataShape.from_subset(split.training))
            trainer = Trainer(experiment, executor, directory / str(count), class_names=[])
            union = MatrixCodebook.from_matrix(drop_invalid_columns(np.hstack([code.matrix for code in codes[count]])))
            designer = Designer(experiment, trainer.work_directory, executor=executor)
            [fit] = trainer.train_fits(head, [], FitRequest(union, designer.apply_pca(head, split)))
            curves[count] = evaluation.compute_tradeoff_curve(codes[count], partial(_measure_errors, fit))
    return curves


def _select_classes(split: Split, class_indices: Indices) -> Split:
    """Return the training and scored rows of the ascending `class_indices`, with labels renumbered from 0."""
    subsets = []
    for subset in (split.training, split.held_out[split.scored_on]):
        selected = subset.select_rows(np.isin(subset.labels, class_indices))
        if not len(selected):
            raise InputError(f"No {split.scored_on} row belongs to the {len(class_indices)} sampled classes.")
        subsets.append(replace(selected, labels=np.searchsorted(class_indices, selected.labels)))
    return Split(subsets[0], {split.scored_on: subsets[1]})


def _measure_errors(fit: TrainedSplit, code: Codebook) -> evaluation.PairwiseErrors:
    """Score `code` with the heads of `fit`, whose codebook contains each of its columns up to sign."""
    part = fit.split.scored_on
    labels = fit.split.held_out[part].labels
    products = code.matrix.T.astype(np.float32) @ fit.codebook.matrix  # ±class_count where two columns match
    columns = np.abs(products).argmax(1)
    signs = np.sign(products[np.arange(code.column_count), columns])
    errors = [
        evaluation.compute_margin_errors(code, DenseMargins(margins.to_dense()[:, columns] * signs), labels[indices])
        for indices, margins in StoredMargins(fit.blocks, part).iter_chunks(np.arange(len(labels)))
    ]
    return np.concatenate(errors)
