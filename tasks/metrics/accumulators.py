"""Accumulate the scores of a classifier and of its heads, one chunk of rows at a time.

An accumulator's totals do not grow with the rows. A pickle contains them without the decoder, and can be merged into
an accumulator that has one.
"""

import time
from typing import Any, NamedTuple, Self, cast, override

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import Floats, Indices
from codebooks.decoding.decoder import Decoder, Ranking, TagDecoder, TagPrior, compute_tag_mask
from codebooks.evaluation import compute_margin_errors
from codebooks.margin_scoring import LOSSES, Margins
from tasks.metrics.average_precision import TagHistogram
from tasks.metrics.records import ClassScores, Scores
from tasks.metrics.scored_rows import CONFIDENCE_BINS, bin_probabilities, build_scored_rows, flatten_classes

TOP_K = 5
CLASS_CALIBRATION_BINS = 5
MAX_CORRELATED_COLUMNS = 64
MAX_LOG_LOSS = 36  # of one row. It clips the probability at the float64 epsilon.

TAG_CUTOFFS = (1, 3, 5)  # the k of precision@k and nDCG@k
PROPENSITY_A = 0.55  # Both constants are from Jain, Prabhu and Varma (2016).
PROPENSITY_B = 1.5
MIN_TAG_PROBABILITY = 1e-4  # The log loss also uses it for a true tag that is not on the shortlist.


class ClassCounts(NamedTuple):
    """For each class: the rows that have it, the rows for which it is predicted, and the rows with both."""

    actual: Indices
    predicted: Indices
    correct: Indices

    @classmethod
    def from_scored_rows(cls, rows: pa.Table, class_count: int) -> Self:
        """Count the first `class_count` classes in the result of an accumulator's `add_chunk`."""
        pair_keys = []  # of each (row, class)
        for name in ("labels", "predicted_labels") if "labels" in rows.column_names else ("label", "predicted"):
            row_indices, classes = flatten_classes(rows[name])
            pair_keys.append((row_indices * class_count + classes)[(classes >= 0) & (classes < class_count)])
        pair_keys.append(np.intersect1d(pair_keys[0], pair_keys[1], assume_unique=True))
        return cls(*(np.bincount(keys % class_count, minlength=class_count) for keys in pair_keys))


def compute_class_scores(classes: list[str], counts: ClassCounts) -> dict[str, ClassScores]:
    """Return the scores of the classes that occur or are predicted, by ascending F1."""
    scores = {
        name: ClassScores(
            rows=actual,
            precision=correct / predicted if predicted else None,
            recall=correct / actual if actual else None,
            f1=2 * correct / (actual + predicted),
        )
        for name, actual, predicted, correct in zip(classes, *(part.tolist() for part in counts), strict=False)
        if actual + predicted
    }
    return dict(sorted(scores.items(), key=lambda item: (item[1]["f1"], -item[1]["rows"])))


class _Totals:
    """Numbers and arrays that are sums over rows, named by `_SUMS`."""

    _SUMS: tuple[str, ...] = ("row_count", "ranking_seconds", "_log_loss", "_calibration_errors")

    def __init__(self, class_count: int) -> None:
        self.row_count = 0
        self.ranking_seconds = 0.0
        self._log_loss = 0.0
        self._calibration_errors = np.zeros(CONFIDENCE_BINS)  # predicted minus observed, for each bin
        self._counts = ClassCounts(*np.zeros((3, class_count), np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("decoder", "_tag_weights")}

    def merge(self, other: Self, tag_indices: Indices | None = None) -> None:
        """Add the rows of `other`.

        Args:
            other: An accumulator for a decoder of the same kind and shape. It may be empty.
            tag_indices: The index in this accumulator of each tag of `other`, if they number unseen tags differently.
        """
        for name in self._SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        indices = np.arange(len(other._counts.actual)) if tag_indices is None else tag_indices
        self._extend_counts(int(indices.max()) + 1)
        for counts, other_counts in zip(self._counts, other._counts, strict=True):
            counts[indices[: len(other_counts)]] += other_counts

    def get_class_counts(self) -> ClassCounts:
        """Return the counts of all rows so far. A tag is predicted if it reaches its threshold."""
        return self._counts

    def _extend_counts(self, class_count: int) -> None:
        if (added_count := class_count - len(self._counts.actual)) > 0:
            self._counts = ClassCounts(*np.pad(self._counts, ((0, 0), (0, added_count))))

    def _add_counts(self, actual: Indices, predicted: Indices, correct: Indices) -> None:
        for counts, classes in zip(self._counts, (actual, predicted, correct), strict=True):
            np.add.at(counts, classes, 1)

    def _add_confidences(self, ranking: Ranking, hits: NDArray[np.bool]) -> None:
        confidences = ranking.probabilities[:, 0]
        self.row_count += len(hits)
        errors = confidences - hits[:, 0]
        self._calibration_errors += np.bincount(bin_probabilities(confidences), errors, CONFIDENCE_BINS)

    def _compute_common_scores(self, hit_count: int) -> Scores:
        return {
            "accuracy": hit_count / self.row_count,
            "log_loss": self._log_loss / self.row_count,
            "calibration_error": float(np.abs(self._calibration_errors).sum() / self.row_count),
            "rows": self.row_count,
        }


class SingleLabelAccumulator(_Totals):
    """Scores single-label rows. Between chunks, `decoder` may be replaced by one with a codebook of the same shape."""

    _SUMS = (
        *_Totals._SUMS,
        *("_top_k_hits", "_pairwise_error", "_absolute_margin", "_column_totals", "_joint_errors"),
        *("_class_calibration_errors", "_class_probabilities"),
    )

    def __init__(self, decoder: Decoder) -> None:
        class_count = decoder.codebook.class_count
        column_count = decoder.codebook.column_count
        super().__init__(class_count)
        self.decoder = decoder
        self._top_k_hits = 0
        self._pairwise_error = 0.0
        self._absolute_margin = 0.0
        self._class_calibration_errors = np.zeros((class_count, CLASS_CALIBRATION_BINS), np.float32)
        self._class_probabilities = np.zeros(class_count, np.float32)
        self._column_totals = np.zeros((3, column_count))  # rows, errors and loss
        self._joint_errors = np.zeros((min(MAX_CORRELATED_COLUMNS, column_count),) * 2)

    def add_chunk(self, margins: Margins, labels: Indices, inlier_weights: Floats | None = None) -> pa.Table:
        """Add rows with the class indices `labels`, and return them as scored rows."""
        start_time = time.perf_counter()
        ranking = self.decoder.rank_classes(margins, TOP_K, labels, inlier_weights)
        self.ranking_seconds += time.perf_counter() - start_time
        self._pairwise_error += float(compute_margin_errors(self.decoder.codebook, margins, labels).sum())
        self._add_ranking(ranking, labels)
        self._add_joint_errors(margins, labels)
        return build_scored_rows(labels, ranking, self._add_column_totals(margins, labels))

    def _add_ranking(self, ranking: Ranking, labels: Indices) -> None:
        hits = ranking.classes == labels[:, None]
        self._top_k_hits += int(hits.sum())
        self._log_loss += float(np.minimum(ranking.log_losses, MAX_LOG_LOSS).sum(dtype=np.float64))
        self._add_confidences(ranking, hits)
        self._add_counts(labels, ranking.classes[:, 0], labels[hits[:, 0]])
        # A class outside a row's top `TOP_K` counts as predicted with probability 0.
        bins = bin_probabilities(ranking.probabilities, CLASS_CALIBRATION_BINS)
        flat_errors = self._class_calibration_errors.reshape(-1)  # `np.add.at` is fast only in one dimension
        flat_bins = ranking.classes * CLASS_CALIBRATION_BINS + bins
        np.add.at(flat_errors, flat_bins.ravel(), (ranking.probabilities - hits).ravel())
        np.add.at(self._class_calibration_errors[:, 0], labels[~hits.any(1)], np.float32(-1))
        np.add.at(self._class_probabilities, ranking.classes.ravel(), ranking.probabilities.ravel())

    def _add_column_totals(self, margins: Margins, labels: Indices) -> Indices:
        """Add the columns in which a row's codeword is non-zero, and return each row's number of wrong heads."""
        starts, signs = self.decoder.codebook.get_nonzero_spans(labels)
        signed_margins = signs * margins.get_spans(starts, signs.shape[2])
        self._absolute_margin += float(np.abs(signed_margins).sum(dtype=np.float64))
        is_used = signs != 0
        is_wrong = is_used & (signed_margins <= 0)
        losses = is_used * LOSSES["logistic"](signed_margins)
        columns = (starts[..., None] + np.arange(signs.shape[2])).ravel() if starts.any() else None
        for totals, values in zip(self._column_totals, (is_used, is_wrong, losses), strict=True):
            sums = values.sum((0, 1), np.float64) if columns is None else np.bincount(columns, values.ravel())
            totals[: len(sums)] += sums[: len(totals)]
        return np.asarray(is_wrong.sum((1, 2)))

    def _add_joint_errors(self, margins: Margins, labels: Indices) -> None:
        column_count = len(self._joint_errors)
        signs = self.decoder.codebook.get_signs(labels, range(column_count))
        values = margins.get_spans(np.zeros((len(labels), 1), int), column_count)[:, 0]
        errors = ((signs != 0) & (signs * values <= 0)).astype(np.float32)
        self._joint_errors += errors.T @ errors

    def compute_scores(self) -> Scores:
        """Return the scores of all rows so far."""
        actual, _, correct = self._counts
        column_rows, column_errors, _ = self._column_totals
        is_present = actual > 0
        class_errors = np.abs(self._class_calibration_errors[is_present]).sum(1)
        class_masses = np.maximum(self._class_probabilities, actual)[is_present]
        return {
            **self._compute_common_scores(int(correct.sum())),
            "top5_accuracy": self._top_k_hits / self.row_count,
            "macro_recall": float((correct[is_present] / actual[is_present]).mean()),
            "class_calibration_error": float(np.mean(class_errors / class_masses)),
            "p_ce": self._pairwise_error / self.row_count,
            "mean_column_error": float(column_errors.sum() / column_rows.sum()),
            "mean_margin": float(self._absolute_margin / column_rows.sum()),
        }

    def compute_column_scores(self) -> dict[str, list[float]]:
        """Return the mean logistic loss and the error rate of each codebook column."""
        row_counts, errors, losses = self._column_totals
        row_counts = np.maximum(row_counts, 1)
        return {"loss": (losses / row_counts).tolist(), "error": (errors / row_counts).tolist()}

    def compute_error_correlation(self) -> list[list[float]]:
        """Return the correlation matrix of the leading columns' errors, with 0 for a column without errors."""
        joint_rates = self._joint_errors / self.row_count
        covariance = joint_rates - np.outer(joint_rates.diagonal(), joint_rates.diagonal())
        stds = np.sqrt(np.maximum(covariance.diagonal(), 1e-30))
        return cast(list[list[float]], (covariance / np.outer(stds, stds)).round(3).tolist())


class TagAccumulator(_Totals):
    """Scores multi-label rows. Tags that the model lacks have indices from its class count up."""

    _SUMS = (*_Totals._SUMS, "_cutoff_totals")

    def __init__(self, decoder: TagDecoder) -> None:
        super().__init__(decoder.codebook.class_count)
        self.decoder = decoder
        self._cutoff_totals = np.zeros((len(TAG_CUTOFFS), 4))  # the result of `_sum_cutoff_gains`
        self._histogram = TagHistogram()
        self._tag_weights = _compute_inverse_propensities(decoder.prior)

    def __getstate__(self) -> dict[str, Any]:
        self._histogram.compact()
        return super().__getstate__()

    @override
    def merge(self, other: Self, tag_indices: Indices | None = None) -> None:
        super().merge(other, tag_indices)
        self._histogram.merge(other._histogram)

    def add_chunk(self, margins: Margins, tags: sparse.csr_array, inlier_weights: Floats | None = None) -> pa.Table:
        """Add rows with the true `tags` [rows, classes], and return them as scored rows."""
        start_time = time.perf_counter()
        ranking = self.decoder.rank_classes(margins, max(TAG_CUTOFFS), inlier_weights=inlier_weights)
        self.ranking_seconds += time.perf_counter() - start_time
        hits = compute_tag_mask(tags, ranking.classes)
        tag_counts = np.diff(tags.indptr)
        is_predicted = self.decoder.apply_thresholds(ranking)
        self._extend_counts(int(tags.indices.max(initial=0)) + 1)
        self._add_counts(tags.indices, ranking.classes[is_predicted], ranking.classes[is_predicted & hits])
        self._add_confidences(ranking, hits)
        self._log_loss += _sum_tag_log_losses(ranking, hits, len(tags.indices))
        self._histogram.add(ranking.classes, ranking.probabilities, hits)
        true_tags = np.minimum(tags.indices, len(self._tag_weights) - 1)
        self._cutoff_totals += _sum_cutoff_gains(ranking.classes, hits, true_tags, tag_counts, self._tag_weights)
        # Choose `label` so that it equals `predicted` exactly if the top-ranked tag is a true one.
        first_tags = np.append(tags.indices, -1)[np.where(tag_counts, tags.indptr[:-1], -1)]
        first_tags = np.where(first_tags < self.decoder.codebook.class_count, first_tags, -1)
        labels = np.where(hits[:, 0], ranking.classes[:, 0], first_tags)
        top_k = Ranking(ranking.classes[:, :TOP_K], ranking.probabilities[:, :TOP_K], ranking.log_losses)
        tag_lists = pa.ListArray.from_arrays(tags.indptr.astype(np.int32), tags.indices.astype(np.int32))
        table = build_scored_rows(labels, top_k, np.zeros(len(labels), int)).append_column("labels", tag_lists)
        offsets = np.append(0, np.cumsum(is_predicted.sum(1))).astype(np.int32)
        predicted_lists = pa.ListArray.from_arrays(offsets, ranking.classes[is_predicted].astype(np.int32))
        table = table.append_column("predicted_labels", predicted_lists)
        is_exact = (is_predicted == hits).all(1) & (hits.sum(1) == tag_counts)
        table = table.append_column("set_probability", pa.array(compute_set_probabilities(self.decoder, ranking)))
        return table.append_column("is_exact_set", pa.array(is_exact))

    def compute_scores(self) -> Scores:
        """Return the scores of all rows so far."""
        actual, predicted, correct = self._counts
        totals = actual + predicted
        is_present = totals > 0
        scores: dict[str, Any] = {
            **self._compute_common_scores(int(self._cutoff_totals[0, 0])),
            "micro_f1": float(2 * correct.sum() / max(1, int(totals.sum()))),
            "macro_f1": float(np.sum(2 * correct[is_present] / totals[is_present]) / max(1, is_present.sum())),
            "mean_average_precision": self._histogram.compute_mean_average_precision(actual, self.row_count),
        }
        for k, sums in zip(TAG_CUTOFFS, self._cutoff_totals.tolist(), strict=True):
            hit_count, gain, hit_weight, ideal_weight = sums
            scores[f"precision_at_{k}"] = hit_count / k / self.row_count
            scores[f"ndcg_at_{k}"] = gain / self.row_count
            scores[f"propensity_scored_precision_at_{k}"] = hit_weight / max(ideal_weight, 1e-30)
        return cast(Scores, scores)

    def compute_column_scores(self) -> dict[str, list[float]]:
        """Return no scores: they are defined only for single-label rows."""
        return {}

    def compute_error_correlation(self) -> list[list[float]]:
        """Return no matrix: it is defined only for single-label rows."""
        return []


def compute_set_probabilities(decoder: TagDecoder, ranking: Ranking) -> Floats:
    """Return the probability that each row's predicted set is exactly right, if its tags are independent.

    An empty set gets 0, because it is also the prediction for a row far outside the training range.
    """
    is_predicted = decoder.apply_thresholds(ranking)
    likelihoods = np.where(is_predicted, ranking.probabilities, 1 - ranking.probabilities)
    return np.asarray(likelihoods.prod(1) * is_predicted.any(1), np.float32)


def _sum_tag_log_losses(ranking: Ranking, hits: NDArray[np.bool], true_tag_count: int) -> float:
    """Return the binary log loss, summed over tags and rows."""
    likelihoods = np.where(hits, ranking.probabilities, 1 - ranking.probabilities.astype(np.float64))
    listed = np.log(np.maximum(likelihoods, MIN_TAG_PROBABILITY)).sum()
    unlisted = (true_tag_count - hits.sum()) * np.log(MIN_TAG_PROBABILITY)
    return float(-(listed + unlisted))


def _compute_inverse_propensities(prior: TagPrior) -> np.ndarray:
    """Return the weight of each tag, followed by that of any unseen tag."""
    frequencies = np.append(prior.tag_counts, 0)
    scale = (np.log(prior.row_count) - 1) * (PROPENSITY_B + 1) ** PROPENSITY_A
    return np.asarray(1 + scale * (frequencies + PROPENSITY_B) ** -PROPENSITY_A)


def _sum_cutoff_gains(
    ranked_tags: Indices, hits: NDArray[np.bool], true_tags: Indices, tag_counts: Indices, tag_weights: np.ndarray
) -> list[tuple[float, ...]]:
    """Return the hit count, the summed nDCG, and the actual and ideal propensity scores, for each of `TAG_CUTOFFS`.

    The definitions are those of the Extreme Classification Repository.
    """
    rows = np.repeat(np.arange(len(tag_counts)), tag_counts)
    ideal_weights = tag_weights[true_tags][np.lexsort((-tag_weights[true_tags], rows))]
    ideal_ranks = np.arange(len(true_tags)) - np.repeat(np.cumsum(tag_counts) - tag_counts, tag_counts)
    discounts = 1 / np.log2(2 + np.arange(max(TAG_CUTOFFS)))
    sums: list[tuple[float, ...]] = []
    for k in TAG_CUTOFFS:
        top_hits = hits[:, :k]
        ideal_gains = np.cumsum(discounts)[tag_counts.clip(1, k) - 1]
        hit_weight = tag_weights[ranked_tags[:, :k][top_hits]].sum()
        gain = np.sum(top_hits @ discounts[: top_hits.shape[1]] / ideal_gains)
        sums.append((int(top_hits.sum()), gain, hit_weight, ideal_weights[ideal_ranks < k].sum()))
    return sums
