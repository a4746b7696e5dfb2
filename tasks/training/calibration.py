"""Cross-fit the `fitted` decoder on held-out margins, and calibrate and select decoders on a sample of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from codebooks import MatrixCodebook
from codebooks.arrays import MAX_CHUNK_VALUES, Floats, Indices
from codebooks.decoding.calibration import CalibrationSample, ScoreSample, ShortlistSample, concatenate_samples
from codebooks.decoding.decoder import AUTO_DECODER, DEFAULT_DECODER, Decoder, TagDecoder
from codebooks.decoding.fitted import FITTED_DECODER, METRICS, MarginModel, MarginStatistics, Metric
from tasks.heads.leave_one_out import select_decoder_rows
from tasks.metrics.accumulators import MAX_LOG_LOSS
from tasks.metrics.decision_rule import DecisionRule
from tasks.runtime.executor import Executor
from tasks.subsets.subset import DatasetSubset
from tasks.training.blocks import TRAINING_PART, TrainedSplit
from tasks.training.margins import HeldOutRows, MarginGroup, StoredMargins

CROSS_FIT_FOLDS = 5
CALIBRATION_ROWS = 2000
CALIBRATION_VALUES = 1 << 16  # With few classes, calibration takes more rows, up to this many scores.
THRESHOLD_ROWS = 10_000  # replaces CALIBRATION_ROWS for multi-label data
MIN_SAMPLE_ROWS = 50
MAX_SAMPLE_VALUES = MAX_CHUNK_VALUES // 2  # rows x scores
MAX_SELECTION_VALUES = 1 << 26  # the same limit for a matrix code's candidate decoders, which are scored in chunks
MIN_SUMMED_ROWS = 8  # in a partition, for each row of its `MarginStatistics`


class CrossFit(NamedTuple):
    """The margin models that score one fit's validation rows."""

    models: Sequence[tuple[Indices, MarginModel]]  # validation row indices, and a model that was fitted without them
    statistics: MarginStatistics  # of all the fit's held-out margins


def cross_fit_decoder(fit: TrainedSplit, executor: Executor) -> CrossFit:
    """Fit the `fitted` decoder such that no validation row influences the model that scores it.

    The models use the training rows' leave-one-out margins if the fit has them, else folds of its validation rows.
    Margins from another fold's fit would leak: its heads were trained on these rows, and a decoder that whitens the
    margins can recover the rows' labels from them.
    """
    assert isinstance(fit.codebook, MatrixCodebook)
    validation = fit.split.held_out["validation"]
    if fit.has_training_margins:
        rows = _open_stored_rows(fit, "validation")
        sums = [*_sum_groups(rows, executor), *_sum_groups(_open_stored_rows(fit, TRAINING_PART), executor)]
    else:
        rows = _open_stored_rows(fit, "validation", assign_cross_fit_folds(validation, CROSS_FIT_FOLDS))
        sums = _sum_groups(rows, executor)
    models = rows.map_items(partial(_fit_without_groups, fit.codebook, sums), range(len(rows.groups)), executor)
    group_models = [(group.positions, model) for group, model in zip(rows.groups, models, strict=True)]
    return CrossFit(group_models, reduce(MarginStatistics.merge, sums))


def assign_cross_fit_folds(rows: DatasetSubset, fold_count: int) -> Indices:
    """Return a fold for each row, which the rows of a group, or equal rows, share."""
    _, group_indices = np.unique(rows.row_keys if rows.groups is None else rows.groups, return_inverse=True)
    return np.asarray(np.random.default_rng(0).permutation(group_indices.max() + 1)[group_indices] % fold_count)


def sum_margins(fits: Sequence[TrainedSplit], executor: Executor) -> MarginStatistics:
    """Sum the held-out margins of fits with one codebook: the folds' validation rows, or leave-one-out rows."""
    part = "validation" if "validation" in fits[0].split.held_out else TRAINING_PART
    return reduce(MarginStatistics.merge, (_sum_groups(_open_stored_rows(fit, part), executor)[0] for fit in fits))


def _open_stored_rows(fit: TrainedSplit, part: str, folds: Indices | None = None) -> HeldOutRows:
    """Return the rows of `part` in one group, or in one for each value of `folds` [rows]."""
    training = fit.split.training
    subset = training.select_rows(select_decoder_rows(training)) if part == TRAINING_PART else fit.split.held_out[part]
    indices = np.arange(len(subset))
    group = MarginGroup(fit.codebook, StoredMargins(fit.blocks, part), indices, indices)
    groups = [group] if folds is None else [group.select_rows(folds == fold) for fold in np.unique(folds)]
    return HeldOutRows(subset, groups)


def _sum_groups(rows: HeldOutRows, executor: Executor) -> list[MarginStatistics]:
    codebook = rows.groups[0].codebook
    min_rows = MIN_SUMMED_ROWS * (codebook.class_count + codebook.column_count)
    partitions = rows.map_partitions(_sum_partition, executor, min_rows)
    return reduce(lambda totals, sums: list(map(MarginStatistics.merge, totals, sums)), partitions)


def _sum_partition(rows: HeldOutRows) -> list[MarginStatistics]:
    sums = []
    for group in rows.groups:
        sums.append(MarginStatistics.create_empty(group.codebook.class_count, group.codebook.column_count))
        for positions, margins in group.iter_chunks():
            sums[-1].add(margins.to_dense(), rows.subset.labels[positions])
    return sums


def _fit_without_groups(
    codebook: MatrixCodebook, sums: list[MarginStatistics], excluded_indices: Sequence[int]
) -> list[MarginModel]:
    empty = MarginStatistics.create_empty(codebook.class_count, codebook.column_count)
    totals = (reduce(MarginStatistics.merge, sums[:index] + sums[index + 1 :], empty) for index in excluded_indices)
    return [MarginModel.fit(total, codebook) for total in totals]


class _DecoderChoice(NamedTuple):
    name: str
    metric: Metric = METRICS[0]  # of the `fitted` decoder

    def build_decoder(self, group: MarginGroup, rule: DecisionRule) -> Decoder:
        return group.with_metric(self.metric).build_decoder(rule, self.name)


class _DecoderTrial(NamedTuple):
    calibration: list[float]
    log_losses: Floats
    hit_count: int


class DecoderSelection(NamedTuple):
    """The result of `Calibrator.select_decoder`."""

    rule: DecisionRule  # with the selected decoder and its calibration
    metric: Metric  # of the `fitted` decoder
    rows: HeldOutRows  # that it was calibrated on


@dataclass(frozen=True, eq=False)
class Calibrator:
    """Calibrates decoders, each by one fit on a bounded sample of the validation rows."""

    validation: HeldOutRows
    rule: DecisionRule  # uncalibrated; its decoder may be `auto`
    executor: Executor
    row_filter: Indices | None = None  # restricts the validation rows to these row indices of the feature set

    def select_decoder(self) -> DecoderSelection:
        """Calibrate the rule's decoder. For `auto`, select `fitted` if it is significantly better than the default."""
        name = DEFAULT_DECODER if self.rule.decoder == AUTO_DECODER else self.rule.decoder
        rule = replace(self.rule, decoder=name)
        group = self.validation.groups[0]
        rows = self._sample_rows(
            MAX_SELECTION_VALUES if isinstance(group.codebook, MatrixCodebook) else MAX_SAMPLE_VALUES
        )
        if group.margin_model is None:
            choice = _DecoderChoice(name)
            [sample] = self.validation.map_items(partial(_create_samples, rows, rule), [choice], self.executor)
            rule = replace(rule, calibrations={name: _fit_calibration(rows, rule, choice, sample)})
            if isinstance(decoder := group.build_decoder(rule), TagDecoder):
                assert isinstance(sample, ShortlistSample)
                tags = rows.subset.get_ground_truth(np.concatenate([group.positions for group in rows.groups]))
                logits = sample.features @ np.array(decoder.calibration, np.float32)
                rule = replace(rule, thresholds=decoder.fit_thresholds(sample.classes, logits, tags))
            return DecoderSelection(rule, choice.metric, rows)
        fitted_choices = [_DecoderChoice(FITTED_DECODER, metric) for metric in METRICS]
        choices = list(dict.fromkeys([_DecoderChoice(name), *fitted_choices]))
        results = self.validation.map_items(partial(_try_decoders, rows, rule), choices, self.executor)
        trials = dict(zip(choices, results, strict=True))
        fitted = min(fitted_choices, key=lambda choice: float(trials[choice].log_losses.mean()))
        is_fitted = name == FITTED_DECODER or _is_significantly_better(trials[fitted], trials[choices[0]])
        best = fitted if is_fitted else choices[0]
        rule = replace(rule, decoder=best.name, calibrations={best.name: trials[best].calibration})
        return DecoderSelection(rule, fitted.metric, rows.with_metric(fitted.metric))

    def add_calibrations(self, rule: DecisionRule, names: Iterable[str]) -> DecisionRule:
        """Return `rule` with calibrations for further decoders, which a user may request at prediction time."""
        missing = [name for name in names if name not in rule.calibrations]
        if not missing:
            return rule
        function = partial(_calibrate_decoders, self._sample_rows(MAX_SAMPLE_VALUES), rule)
        added = dict(zip(missing, self.validation.map_items(function, missing, self.executor), strict=True))
        return replace(rule, calibrations={**rule.calibrations, **added})

    def _sample_rows(self, max_values: int) -> HeldOutRows:
        base_rows = THRESHOLD_ROWS if self.rule.tagged_rows else CALIBRATION_ROWS
        requested_rows = max(base_rows, CALIBRATION_VALUES // self.validation.groups[0].codebook.class_count)
        max_rows = min(requested_rows, max(MIN_SAMPLE_ROWS, max_values // self.validation.row_values))
        row_count = len(self.validation.subset if self.row_filter is None else self.row_filter)
        return self.validation.sample_rows(math.ceil(row_count / max_rows), self.row_filter)


def _create_samples(
    rows: HeldOutRows, rule: DecisionRule, choices: Sequence[_DecoderChoice]
) -> list[CalibrationSample]:
    """Return each decoder's sample of `rows`, which are ordered by group."""
    chunks: list[list[CalibrationSample]] = []  # by chunk, then by decoder
    for group in rows.groups:
        decoders = [choice.build_decoder(group, rule) for choice in choices]
        for positions, margins in group.iter_chunks():
            truth = rows.subset.get_ground_truth(positions)
            chunks.append([decoder.create_calibration_sample(margins, truth) for decoder in decoders])
    return [concatenate_samples(samples) for samples in zip(*chunks, strict=True)]


def _fit_calibration(
    rows: HeldOutRows, rule: DecisionRule, choice: _DecoderChoice, sample: CalibrationSample
) -> list[float]:
    weights = rows.subset.weights
    if weights is not None:
        weights = np.concatenate([weights[group.positions] for group in rows.groups])
    return choice.build_decoder(rows.groups[-1], rule).fit_calibration(sample, weights)


def _calibrate_decoders(rows: HeldOutRows, rule: DecisionRule, names: Sequence[str]) -> list[list[float]]:
    choices = [_DecoderChoice(name) for name in names]
    return list(map(partial(_fit_calibration, rows, rule), choices, _create_samples(rows, rule, choices)))


def _try_decoders(rows: HeldOutRows, rule: DecisionRule, choices: Sequence[_DecoderChoice]) -> list[_DecoderTrial]:
    trials = []
    for choice, sample in zip(choices, _create_samples(rows, rule, choices), strict=True):
        assert isinstance(sample, ScoreSample)
        calibration = _fit_calibration(rows, rule, choice, sample)
        log_losses = np.minimum(sample.compute_log_losses(calibration), MAX_LOG_LOSS)
        trials.append(_DecoderTrial(calibration, log_losses, sample.count_hits(calibration)))
    return trials


def _is_significantly_better(trial: _DecoderTrial, other: _DecoderTrial) -> bool:
    """Return whether `trial` has a log loss that is lower by over one standard error, and no lower accuracy."""
    gains = other.log_losses - trial.log_losses
    return bool(gains.mean() > gains.std() / math.sqrt(len(gains)) and trial.hit_count >= other.hit_count)
