"""The publish stage: collect the model, the metrics, the resolved settings and the details for the run's directory."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from codebooks.designs.registry import GRAPH_CODES
from codebooks.errors import format_items
from codebooks.graph_codes import GraphCodebook
from orchestrator.config.experiment import Experiment
from orchestrator.config.sections import HeadSettings
from orchestrator.pipeline.context import RunContext
from orchestrator.pipeline.model_selection import ModelSelection
from orchestrator.pipeline.preparation import InputManifest, PreparedData, fingerprint_training_rows
from orchestrator.runs import RunResults
from tasks.datasets.duplicates import find_duplicate_indices
from tasks.datasets.label_names import list_class_names
from tasks.datasets.tables import TableDataset
from tasks.datasets.unseen import report_unseen_features
from tasks.metrics.records import RunMetrics, TrialRecords
from tasks.model.manifest import ModelManifest
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.logs import logger
from tasks.storage.files import compute_fingerprint, get_content_fingerprint
from tasks.subsets.splitters import Dataset
from tasks.subsets.subset import Split
from tasks.training.blocks import compute_row_digest, get_model_file_name
from tasks.training.evaluator import EvaluationResult


def publish_run(
    run: RunContext, data: PreparedData, selection: ModelSelection, evaluation: EvaluationResult, trials: TrialRecords
) -> None:
    """Write a trained model and its results to the run's directory."""
    experiment = run.experiment
    schema = run.manifest.train.schema
    encoded = data.encoded
    preprocessor = evaluation.split.training.preprocessor
    leaked_ids = _find_leaked_rows(evaluation.split)
    model = ModelManifest(
        directory=Path("model"),
        classes=data.classes,
        label=experiment.data.label,
        id_column=experiment.data.id_column,
        ignored=[*experiment.data.ignored, *filter(None, [experiment.data.group])],
        head=selection.head.name,
        rule=evaluation.rule,
        schema=schema,
        square_root=preprocessor.has_square_root,
        head_files=[get_model_file_name(path) for path in evaluation.head_files],
        label_separator=experiment.data.label_separator,
        decimal_comma=experiment.data.decimal_comma,
        quoting=experiment.data.quoting,
        read_fallbacks={
            name: value for name in ("delimiter", "sheet", "encoding") if (value := getattr(experiment.data, name))
        },
        names=list_class_names(run.manifest.label_names, data.classes),
    )
    metrics: RunMetrics = {
        **evaluation.scores,
        **cast(TrialRecords, {name: records for name, records in trials.items() if records or name == "baselines"}),
        **evaluation.codebook.get_summary(),
        "code": run.parent.metrics["code"] if run.parent else selection.code.kind,
        "head": selection.head.name,
        "decoder": evaluation.rule.decoder,
        "seed": experiment.seed,
        "training_rows": len(evaluation.split.training),
        "training_data": fingerprint_training_rows(experiment, data),
        "scored_data": _fingerprint_scored_rows(encoded.dataset, evaluation.split),
        "configuration": run.configuration_fingerprint,
        "unseen_classes": encoded.unseen_class_sizes,
        "unseen_features": _count_unseen_features(run.manifest, encoded.dataset, preprocessor),
        "skipped": sum(map(len, encoded.skipped.values())),
        "rows_in_training": len(leaked_ids),
        "images_in_training": len(leaked_ids) if schema.is_image else 0,
        "images_extracted": encoded.extracted_count,
        "seconds": run.stopwatch.seconds,
        "backbone_bytes": sum(backbone.download_bytes for backbone in schema.backbones),
        "model_bytes": 0,  # set once the model is written
        "mlflow_run_id": None,  # set once the run is logged
    }
    settings = _record_selections(experiment, data, selection, evaluation).to_dict()
    details = {
        **evaluation.details,
        "decoded_by": encoded.decoder_counts,
        "images": run.manifest.sources[-1].image_directory,
        "validation_images": (run.manifest.validation or run.manifest.train).image_directory,
        "images_in_training": dict(leaked_ids) if schema.is_image else {},
    }
    spellings = _find_level_spellings(run.manifest, preprocessor)
    run.directory.publish(RunResults(model, evaluation, metrics, settings, details, encoded.skipped, spellings))


def _record_selections(
    experiment: Experiment, data: PreparedData, selection: ModelSelection, evaluation: EvaluationResult
) -> Experiment:
    """Return the experiment with every selected value set explicitly, so that its settings reproduce the run."""
    codebook = evaluation.codebook
    width = codebook.width if isinstance(codebook, GraphCodebook) and selection.code.name in GRAPH_CODES else None
    uses_fraction = not data.encoded.dataset.validation and evaluation.split.folds is None
    return replace(
        experiment,
        data=replace(experiment.data, validation=data.splitter.validation_fraction if uses_fraction else None),
        code=replace(selection.code, columns=None if width else codebook.column_count, width=width),
        head=HeadSettings.from_head(selection.head),
        decoder=evaluation.rule.decoder,
    )


def _find_level_spellings(manifest: InputManifest, preprocessor: Preprocessor) -> dict[str, list[str]]:
    """Return the text of each category column's levels, which only the ONNX export needs."""
    table = preprocessor.table
    dataset = manifest.train.dataset
    has_text = manifest.train.schema.text_column_count
    if has_text or not (table and table.categories and isinstance(dataset, TableDataset)):
        return {}
    return dataset.find_level_spellings(table.level_keys)


def _fingerprint_scored_rows(dataset: Dataset, split: Split) -> str:
    """Return a fingerprint that is equal for runs that were scored on the same rows, with any backbone or head."""
    features = dataset.test or dataset.validation or dataset.train
    row_digest = compute_row_digest(split.held_out[split.scored_on])
    return compute_fingerprint(get_content_fingerprint(features.fingerprint), row_digest)


def _find_leaked_rows(split: Split) -> list[tuple[str, str]]:
    """Warn about scored rows that equal a training row, and return each one's id with that of its duplicate."""
    id_pairs: list[tuple[str, str]] = []
    folds = split.get_fold_splits() if split.scored_on == "validation" else []
    for fold in folds or [split]:
        scored = fold.held_out[split.scored_on]
        scored_indices, training_indices = find_duplicate_indices(scored.row_keys, fold.training.row_keys)
        if len(scored_indices):
            scored_ids = scored.select_rows(scored_indices).read_ids().to_pylist()
            ascending_indices, inverse = np.unique(training_indices, return_inverse=True)
            training_ids = fold.training.select_rows(ascending_indices).read_ids().take(inverse).to_pylist()
            id_pairs += zip(scored_ids, training_ids, strict=True)
    if id_pairs:
        noun = "images" if scored.features.schema.is_image else "rows"
        examples = format_items((f"{scored_id} = {training_id}" for scored_id, training_id in id_pairs), 3)
        logger.warning(f"{len(id_pairs):,} {split.scored_on} {noun} are in the training data too: {examples}")
    return id_pairs


def _count_unseen_features(manifest: InputManifest, dataset: Dataset, preprocessor: Preprocessor) -> int:
    """Warn about sparse test features that no training row has, and return their number."""
    if not (manifest.test and dataset.test and dataset.test.schema.sparse) or dataset.test.schema.text_column_count:
        return 0
    unseen = set().union(*(preprocessor.find_unseen_features(batch.features) for batch in dataset.test.iter_batches()))
    report_unseen_features(manifest.test.name, unseen)
    return len(unseen)
