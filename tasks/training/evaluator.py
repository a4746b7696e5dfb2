"""Combine trained blocks into one calibrated classifier, and score it on the held-out rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks import Codebook, MatrixCodebook
from codebooks.arrays import MAX_CHUNK_VALUES, Indices
from codebooks.decoding.decoder import AUTO_DECODER, DEFAULT_DECODER
from codebooks.decoding.fitted import FITTED_DECODER, MarginModel
from codebooks.graph_codes import GraphCodebook
from codebooks.margin_scoring import LOSSES
from tasks.heads.base import HeadConfig
from tasks.heads.datatypes import FinalizationRequest, PruningMetrics
from tasks.metrics import decision_rule
from tasks.metrics.decision_rule import DecisionRule, compute_acceptance_curve
from tasks.metrics.records import DecoderScores, HeadTrial, HeldOutScores, ValidationScores
from tasks.metrics.scored_rows import compute_hits
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.storage.files import write_arrays
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import NEVER_HELD_OUT, Split
from tasks.training import calibration
from tasks.training.blocks import TrainedBlock, TrainedSplit
from tasks.training.calibration import Calibrator, CrossFit
from tasks.training.margins import ComputedMargins, FinalizedHeads, HeldOutRows, MarginGroup, StoredMargins
from tasks.training.scoring import PartScores, score_part, score_sample

if TYPE_CHECKING:
    from tasks.reranking.reranker import Reranker

# Without names, a reranker gains only where the shortlist misses classes, and if it has enough rows to fit on.
# With one label a row, its top-1 gain of about 0.2 points is not worth more than doubling the prediction time.
MIN_RERANKED_CLASSES = 129
MIN_RERANKER_ROWS = 500
TIMELINE_KEYS = ("start", "stop", "actor", "began", "ended")  # of each block in details.json

type RowsByPart = dict[str, HeldOutRows]  # the keys are "validation" and "test"


class EvaluationResult(NamedTuple):
    """A trained and calibrated classifier, with its scores."""

    codebook: Codebook
    split: Split  # with the heads' preprocessor
    scores: HeldOutScores
    rule: DecisionRule
    margin_model: MarginModel | None  # if the rule's decoder is `fitted`
    column_table: dict[str, list[Any]]  # the content of columns.csv
    head_files: list[StoragePath]
    scored_rows: pa.Table
    details: dict[str, Any]  # for the report
    reranker: "Reranker | None" = None  # if the rule is reranked


class ModelFits(NamedTuple):
    """The fits that one model is built from."""

    final: TrainedSplit  # the heads that the model stores
    folds: list[TrainedSplit]  # that hold out the validation rows; empty if `final` has those rows' margins
    decoder_fits: list[TrainedSplit]  # with the final codebook; `fitted` is fitted on their held-out margins


class _FinalizedFit(NamedTuple):
    head_files: list[StoragePath]
    groups: dict[str, MarginGroup]  # by part
    metrics: PruningMetrics


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Calibrates and scores the fits of one head and one code."""

    codebook: Codebook
    split: Split
    head: HeadConfig
    decoder_name: str  # may be `auto`
    class_names: list[str]
    tries_fitted_decoder: bool
    cross_fits: dict[str, CrossFit]  # a cache that evaluators share, keyed by the name of a fit's directory
    executor: Executor
    label_names: Sequence[str] = ()  # of `class_names`, or empty

    def score_trial(self, fits: list[TrainedSplit], row_filter: Indices | None = None) -> HeadTrial:
        """Score a sample of the validation rows that `fits` hold out, optionally only those in `row_filter`."""
        validation = self._open_validation_rows(fits)
        calibrator = Calibrator(validation, self._uncalibrated_rule, self.executor, row_filter)
        rule, _, rows = calibrator.select_decoder()
        accuracy, log_loss = validation.map_items(partial(score_sample, rows), [rule], self.executor)[0].tolist()
        return HeadTrial(
            head=self.head.name,
            settings=self.head.get_settings(),
            code=self.codebook.method,
            columns=self.codebook.column_count,
            decoder=rule.decoder,
            rows=len(rows.subset),
            accuracy=accuracy,
            log_loss=log_loss,
        )

    def calibrate_validation_rows(self, fits: list[TrainedSplit]) -> tuple[HeldOutRows, DecisionRule]:
        """Return the validation rows that `fits` hold out, and the rule that is calibrated on them."""
        rows = self._open_validation_rows(fits)
        rule, metric, _ = Calibrator(rows, self._uncalibrated_rule, self.executor).select_decoder()
        return rows.with_metric(metric), rule

    def evaluate_model(self, fits: ModelFits, compare_decoders: bool) -> EvaluationResult:
        """Calibrate and score the final heads. With `compare_decoders`, also report every decoder's accuracy."""
        files, groups, pruning_metrics = self._finalize_fit(fits.final)
        rule, margin_model, held_out = self._calibrate(fits, groups)
        rule, reranker, held_out = self._add_reranker(fits, rule, held_out)
        other_decoders = [name for name in LOSSES if compare_decoders and name != rule.decoder]
        parts = {
            part: score_part(part, held_out[part], rule, self.executor, other_decoders) for part in self.split.held_out
        }
        validation_scores = ValidationScores()
        if "validation" in parts:
            validation_scores = self._summarize_validation(compute_hits(parts["validation"].table))
            rule = self._add_acceptance_curve(rule, parts["validation"].table)
        if compare_decoders:
            validation_scores["decoders"] = self._compare_decoders(parts, rule.decoder)

        accumulator = parts[self.split.scored_on].totals
        rows = pa.concat_tables(part.table for part in parts.values())
        blocks = fits.final.blocks
        all_blocks = [block for fit in (*fits.folds, fits.final) for block in fit.blocks]
        predict_seconds = sum(block.margin_seconds for block in all_blocks)
        predict_seconds += sum(part.totals.ranking_seconds for part in parts.values())
        scores: HeldOutScores = {
            **accumulator.compute_scores(),
            **pruning_metrics,
            **validation_scores,
            "scored_on": self.split.scored_on,
            "mean_binary_loss": float(np.mean(_list_losses(blocks))),
            "predict_microseconds": 1e6 * predict_seconds / len(rows),
            "fit_seconds": sum(block.seconds for block in all_blocks),
        }
        columns: dict[str, list[Any]] = {
            "column": list(range(1, self.codebook.column_count + 1)),
            "train_loss": _list_losses(blocks),
            **accumulator.compute_column_scores(),
            "actor": [block.actor for block in blocks for _ in block.losses],
            "device": [block.device for block in blocks for _ in block.losses],
        }
        timeline = [{key: stored[key] for key in TIMELINE_KEYS} for stored in map(TrainedBlock.to_json, blocks)]
        details = {"error_correlation": accumulator.compute_error_correlation(), "blocks": timeline}
        return EvaluationResult(
            self.codebook, self.split, scores, rule, margin_model, columns, files, rows, details, reranker
        )

    @cached_property
    def _uncalibrated_rule(self) -> DecisionRule:
        training = self.split.training
        rule = DecisionRule(self.decoder_name, self.head.rescore, balance=self.head.balance)
        if training.tags is not None:
            rule = replace(rule, tagged_rows=len(training))
        if training.tags is not None or isinstance(self.codebook, MatrixCodebook):
            rule = replace(rule, class_sizes=training.compute_class_sizes(self.codebook.class_count))
        return rule

    def _calibrate(
        self, fits: ModelFits, final_groups: dict[str, MarginGroup]
    ) -> tuple[DecisionRule, MarginModel | None, RowsByPart]:
        """Select and calibrate the decoder. Return its rule, its margin model and the rows to score it on."""
        rule = self._uncalibrated_rule
        parts = {part: HeldOutRows(self.split.held_out[part], [group]) for part, group in final_groups.items()}
        if "validation" not in self.split.held_out:
            return replace(rule, decoder=DEFAULT_DECODER) if rule.decoder == AUTO_DECODER else rule, None, parts
        if fits.folds or self.tries_fitted_decoder:
            parts["validation"] = self._open_validation_rows(fits.folds or [fits.final])
        calibrator = Calibrator(parts["validation"], rule, self.executor)
        rule, metric, _ = calibrator.select_decoder()
        rule = calibrator.add_calibrations(rule, () if rule.tagged_rows else LOSSES)
        if rule.decoder != FITTED_DECODER:
            return rule, None, parts
        margin_model = replace(self._fit_margin_model(fits.decoder_fits), metric=metric)
        parts["validation"] = parts["validation"].with_metric(metric)
        if "test" in parts:
            parts["test"] = parts["test"]._replace(groups=[final_groups["test"]._replace(margin_model=margin_model)])
        return rule, margin_model, parts

    def _add_reranker(
        self, fits: ModelFits, rule: DecisionRule, parts: RowsByPart
    ) -> tuple[DecisionRule, "Reranker | None", RowsByPart]:
        """Fit a reranker where it may gain. If it does, add it to `rule` and to the rows in `parts`."""
        training = self.split.training
        schema = training.features.schema
        names = self.label_names if schema.text_column_count else ()
        row_count = len(self.split.held_out.get("validation", ()))
        is_large = self.codebook.class_count >= MIN_RERANKED_CLASSES and row_count >= MIN_RERANKER_ROWS
        has_unused_embedding = bool(schema.embeddings) and not training.preprocessor.embeddings
        may_gain = bool(names) or (is_large and (training.tags is not None or has_unused_embedding))
        # It would undo `balance`, and exceed a size budget.
        is_allowed = rule.rescore and not rule.balance and not self.head.cost_model.has_size_budget
        # The validation rows of a matrix code may lack the small classes.
        if not (is_allowed and isinstance(self.codebook, GraphCodebook) and row_count and may_gain):
            if has_unused_embedding:
                logger.warning(
                    "`images.backbone` has no effect: with this many classes only the reranker reads embeddings, and "
                    f"it needs `head.rescore`, a tree or a trellis, and {MIN_RERANKER_ROWS} validation rows"
                )
            return rule, None, parts
        from tasks.training.reranking import fit_reranker

        trainings = [fit.split.training for fit in fits.folds or [fits.final]]
        result = fit_reranker(parts["validation"], trainings, training, rule, names, self.executor)
        if not result:
            return rule, None, parts
        parts = {**parts, "validation": result.validation}
        if test := parts.get("test"):
            parts["test"] = test._replace(groups=[group._replace(reranker=result.reranker) for group in test.groups])
        return result.rule, result.reranker, parts

    def _finalize_fit(self, fit: TrainedSplit) -> _FinalizedFit:
        """Run the head's step over all blocks, such as pruning, if it has one."""
        codebook, split, blocks = fit
        decoder_name = self.decoder_name if self.decoder_name in LOSSES else DEFAULT_DECODER
        decoder = self._uncalibrated_rule.build_decoder(codebook, decoder_name)
        files = [block.weights_file for block in blocks]
        request = FinalizationRequest(files, _list_losses(blocks), split, decoder, self._count_overhead_bytes)
        result = self.head.trainer.finalize_blocks(request)
        groups = {}
        for part, subset in split.held_out.items():
            positions = np.arange(len(subset))
            groups[part] = MarginGroup(codebook, StoredMargins(blocks, part), positions, positions)
        if result is None:
            return _FinalizedFit(files, groups, {})
        path = blocks[0].directory / "heads.safetensors"
        write_arrays(path, result.weights)
        heads = FinalizedHeads(self.head, path, split.training.features.schema, split.training.preprocessor)
        for part, subset in split.held_out.items():
            source = ComputedMargins(heads, subset.features, max(1, MAX_CHUNK_VALUES // codebook.decoded_margin_count))
            groups[part] = groups[part]._replace(source=source, source_indices=subset.row_indices)
        return _FinalizedFit([path], groups, result.metrics)

    def _count_overhead_bytes(self) -> int:
        """Return an upper bound on the size of the model's files other than the heads."""
        training = self.split.training
        class_count = self.codebook.class_count
        manifest_bytes = len(json.dumps([self.class_names, training.features.schema.to_json()], indent=3))
        code_bytes = class_count * (4 if isinstance(self.codebook, GraphCodebook) else self.codebook.column_count + 16)
        rule_bytes = 70 * decision_rule.ACCEPTANCE_CURVE_POINTS + (0 if training.tags is None else 26 * class_count)
        preprocessor_bytes = sum(array.nbytes + 128 for array in training.preprocessor.to_arrays().values())
        return manifest_bytes + code_bytes + rule_bytes + preprocessor_bytes + 4096

    def _open_validation_rows(self, fits: list[TrainedSplit]) -> HeldOutRows:
        """Return the validation rows, with a group for each fit or for each of a fit's margin models."""
        validation = self.split.held_out["validation"]
        groups = []
        for fit in fits:
            positions = np.searchsorted(validation.row_indices, fit.split.held_out["validation"].row_indices)
            if self.tries_fitted_decoder:
                source = StoredMargins(fit.blocks, "validation")
                for indices, model in self._get_cross_fit(fit).models:
                    groups.append(MarginGroup(fit.codebook, source, indices, positions[indices], model))
            else:
                groups.append(self._finalize_fit(fit).groups["validation"]._replace(positions=positions))
        return HeldOutRows(validation, groups)

    def _get_cross_fit(self, fit: TrainedSplit) -> CrossFit:
        key = fit.blocks[0].directory.name
        if key not in self.cross_fits:
            self.cross_fits[key] = calibration.cross_fit_decoder(fit, self.executor)
        return self.cross_fits[key]

    def _fit_margin_model(self, fits: Sequence[TrainedSplit]) -> MarginModel:
        assert isinstance(self.codebook, MatrixCodebook)
        if len(fits) == 1 and "validation" in fits[0].split.held_out:
            return MarginModel.fit(self._get_cross_fit(fits[0]).statistics, self.codebook)
        return MarginModel.fit(calibration.sum_margins(fits, self.executor), self.codebook)

    def _add_acceptance_curve(self, rule: DecisionRule, validation_rows: pa.Table) -> DecisionRule:
        has_tags = bool(rule.tagged_rows)
        probabilities = np.asarray(validation_rows["set_probability" if has_tags else "probability"])
        hits = np.asarray(validation_rows["is_exact_set"]) if has_tags else compute_hits(validation_rows)
        acceptance = compute_acceptance_curve(probabilities, hits, self.split.held_out["validation"].groups)
        return replace(rule, acceptance=acceptance, accepts_sets=has_tags)

    def _summarize_validation(self, hits: NDArray[np.bool]) -> ValidationScores:
        scores = ValidationScores(validation_accuracy=float(hits.mean()), validation_rows=len(hits))
        folds = self.split.folds
        if folds is not None and folds.max() > 0:
            folds = folds[folds != NEVER_HELD_OUT]
            accuracies = np.bincount(folds, hits) / np.bincount(folds)
            scores["fold_accuracies"] = accuracies.tolist()
            scores["fold_mean"] = float(accuracies.mean())
            scores["fold_spread"] = float(accuracies.std(ddof=1))
        return scores

    def _compare_decoders(self, parts: dict[str, PartScores], own_name: str) -> dict[str, DecoderScores]:
        accuracies = {}  # by part, then by decoder
        for part, (_, table, other_counts) in parts.items():
            hit_counts = {**other_counts, own_name: int(compute_hits(table).sum())}
            accuracies[part] = {name: count / len(table) for name, count in hit_counts.items()}
        scored = accuracies[self.split.scored_on]
        validation = accuracies.get("validation", {})
        names = dict.fromkeys([*LOSSES, own_name])
        return {name: {"accuracy": scored[name], "validation_accuracy": validation.get(name)} for name in names}


def _list_losses(blocks: list[TrainedBlock]) -> list[float]:
    return [loss for block in blocks for loss in block.losses]
