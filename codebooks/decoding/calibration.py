"""Calibrated probabilities from class scores, and the fitting of their parameters on held-out rows.

With the scores of all classes, the probabilities are a softmax of

    inverse_temperature * asinh(asinh_scale * score) / asinh_scale + prior_weight * log_prior

A very confident row has larger scores for all classes, so a temperature alone leaves such rows overconfident and the
others underconfident. The asinh corrects that and preserves the ranking. The prior term corrects the heads' bias from
class imbalance. With a shortlist, the probabilities are a softmax regression on `compute_shortlist_features`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.introspect import opt_func_info

from codebooks.arrays import Doubles, Floats, Integers, Labels
from codebooks.margin_scoring import Shortlist, log_softmax

MAX_EXACT_CLASSES = 256  # with more, a row is calibrated on its top classes and on a sample of the others
TOP_CLASSES = 40
SAMPLED_CLASSES = 80
EXCLUDED_LOGIT = np.float32(-1e30)
MAX_LOG_LOSS = 30  # of one row, so that a mislabelled row cannot flatten all probabilities
PRIOR_WEIGHT_PENALTY = 4  # in nats over all rows, so that a few rows of rare classes cannot make the priors dominate
MAX_TRUE_LOG = -1e-9  # of a row's probability, whose complement also enters the smoothed loss
MAX_NEWTON_STEPS = 25
MAX_STEP_LENGTH = 2  # in each coordinate, of which the first two are base-2 logarithms
MIN_STEP_GAIN = 0.01  # in nats over all rows
FINITE_DIFFERENCE = 1 / 64
MAX_COLUMN_MAJOR_CLASSES = 64  # NumPy vectorizes reductions over so few scores only in column-major order
HAS_SIMD_ARCSINH = any(
    "baseline" not in loop["current"] for loop in opt_func_info("arcsinh", "float32").get("arcsinh", {}).values()
)


def compute_logits(scores: Floats, log_priors: Floats | None, calibration: Sequence[float]) -> Floats:
    """Return the logits of `scores` [rows, classes], which may be overwritten.

    `calibration` is (inverse_temperature, asinh_scale, prior_weight).
    """
    if scores.shape[1] <= MAX_COLUMN_MAJOR_CLASSES:
        scores = np.asfortranarray(scores)
    return _compute_logits(scores, scores.mean(1, keepdims=True), log_priors, *calibration, out=scores)


def _compute_logits(
    scores: Floats,
    mean_scores: Floats,
    log_priors: Floats | None,
    inverse_temperature: float,
    asinh_scale: float = 0,
    prior_weight: float = 0,
    *,
    out: Floats | None = None,
) -> Floats:
    logits: Floats = np.subtract(scores, mean_scores if asinh_scale else scores.max(1, keepdims=True), out=out)
    if asinh_scale:
        logits *= np.float32(asinh_scale)
        logits = _compute_asinh(logits)
    logits *= np.float32(inverse_temperature / (asinh_scale or 1))
    if prior_weight and log_priors is not None:
        logits += np.float32(prior_weight) * log_priors
    return logits


def _compute_asinh(values: Floats) -> Floats:
    """Return asinh(values), which may overwrite them. `np.arcsinh` is several times slower without AVX-512."""
    if HAS_SIMD_ARCSINH:
        return np.arcsinh(values, out=values)
    result = np.abs(values)
    np.minimum(result, np.float32(1e18), out=result)
    root = result * result
    root += 1
    result += np.sqrt(root, out=root)
    return np.copysign(np.log(result, out=result), values, out=result)


class ScoreSample(NamedTuple):
    """The scores of labelled rows, for all classes or for enough of them to estimate the softmax's denominator."""

    scores: Floats  # [rows, entries]
    true_entries: Labels  # [rows]
    mean_scores: Floats  # [rows, 1], over all classes
    log_counts: Floats  # [rows, entries]: the log of the number of classes that an entry represents
    log_priors: Floats | None  # [rows, entries]

    @classmethod
    def from_scores(cls, scores: Floats, labels: Labels, log_priors: Floats | None) -> Self:
        """Sample `scores` [rows, classes]. `log_priors` [classes] is None if the classes are balanced."""
        row_count, class_count = scores.shape
        mean_scores = scores.mean(1, keepdims=True)
        if class_count <= MAX_EXACT_CLASSES:
            entry_priors = None if log_priors is None else np.broadcast_to(log_priors, scores.shape)
            return cls(scores, labels, mean_scores, np.zeros_like(scores), entry_priors)
        top = np.argpartition(scores, -TOP_CLASSES, axis=1)[:, -TOP_CLASSES:]
        sampled = np.linspace(0, class_count - 1, SAMPLED_CLASSES).astype(int)
        classes = np.hstack([top, np.broadcast_to(sampled, (row_count, SAMPLED_CLASSES)), labels[:, None]])
        log_counts = np.zeros(classes.shape, np.float32)
        is_in_top = (top[:, :, None] == sampled).any(1)
        log_counts[:, TOP_CLASSES:-1] = np.where(is_in_top, EXCLUDED_LOGIT, np.log(class_count / SAMPLED_CLASSES))
        log_counts[:, :-1][classes[:, :-1] == labels[:, None]] = EXCLUDED_LOGIT
        true_entries = np.full(row_count, classes.shape[1] - 1)
        entry_priors = None if log_priors is None else log_priors[classes]
        return cls(np.take_along_axis(scores, classes, 1), true_entries, mean_scores, log_counts, entry_priors)

    def compute_logits(self, calibration: Sequence[float]) -> Floats:
        """Return the logits [rows, entries] of one class of each entry."""
        return _compute_logits(self.scores, self.mean_scores, self.log_priors, *calibration)

    def compute_log_losses(self, calibration: Sequence[float]) -> Floats:
        """Return each row's negative log probability of its true class."""
        logits = self.compute_logits(calibration)
        logits += self.log_counts
        logits -= logits.max(1, keepdims=True)
        true_logits = logits[np.arange(len(logits)), self.true_entries]
        return np.asarray(np.log(np.exp(logits, out=logits).sum(1)) - true_logits)

    def count_hits(self, calibration: Sequence[float]) -> int:
        """Return the number of rows whose most probable class is the true one."""
        logits = self.compute_logits(calibration) + self.log_counts.clip(max=0)
        return int(np.count_nonzero(logits.argmax(1) == self.true_entries))


class ShortlistSample(NamedTuple):
    """The shortlists of labelled rows."""

    classes: Integers  # [rows, length]
    features: Floats  # [rows, entries, inputs of the regression]
    targets: np.ndarray  # the result of `find_true_entries`, or for tags, whether each of `classes` is true


type CalibrationSample = ScoreSample | ShortlistSample


def concatenate_samples(samples: Sequence[CalibrationSample]) -> CalibrationSample:
    """Concatenate samples of one type along the rows."""
    fields = zip(*samples, strict=True)
    joined: list[Any] = [None if arrays[0] is None else np.concatenate(arrays) for arrays in fields]
    return type(samples[0])(*joined)


def fit_softmax_calibration(
    sample: ScoreSample, estimate: float, row_weights: Floats | None = None, balance: float = 0
) -> list[float]:
    """Return the `calibration` of `compute_logits` that minimizes the log loss.

    `sample` holds held-out rows, and `estimate` must be within a factor of 500 of the inverse temperature. Heads
    that were trained with `balance` lack that power of the priors, so the prior weight is shrunk toward it.
    """
    # In column-major order, NumPy vectorizes the reductions over a row's few scores.
    sample = ScoreSample._make(None if array is None else np.asfortranarray(array) for array in sample)
    scores, labels, mean_scores, _, log_priors = sample
    weights = np.ones(len(labels)) if row_weights is None else row_weights / row_weights.mean(dtype=np.float64)
    loss = _SmoothedLoss(sample, weights, smoothing=1 / (len(labels) + 2))

    def compute_grid_loss(calibration: Sequence[float]) -> float:
        return loss.compute_total(calibration) + PRIOR_WEIGHT_PENALTY * (calibration[2] - balance) ** 2

    candidates = [(estimate * 2.0**power, 0, 0.0) for power in sorted(range(-8, 9, 2), key=abs)]
    inverse_temperature, _, prior_weight = min(candidates, key=compute_grid_loss)
    if log_priors is not None:
        grid = itertools.product([inverse_temperature, inverse_temperature / 4], [0], [0.0, 0.5, 1.0])
        inverse_temperature, _, prior_weight = min(grid, key=compute_grid_loss)
    top_score = float((scores.max(1) - mean_scores[:, 0]).mean())
    # The asinh is skipped if outliers dominate the mean score. Two classes need none, and a rare one would mislead it.
    uses_asinh = scores.shape[1] > 2 and 0 < top_score < 1000 * float(np.median(scores.max(1) - np.median(scores, 1)))

    def convert_point(point: Doubles) -> list[float]:
        """Map decoupled coordinates to a calibration: point[0] scales a typical top logit, and point[1] curves it."""
        scale, curvature = (2.0 ** min(max(coordinate, -6), 6) for coordinate in point[:2].tolist())
        parameters = [inverse_temperature * scale, 0.0]
        if uses_asinh:
            parameters = [inverse_temperature * scale * curvature / math.asinh(curvature), curvature / top_score]
        return parameters + [float(coordinate) + prior_weight for coordinate in point[2:]]

    # Few rows do not determine the curvature or the prior weight, so L2 penalties keep them near the grid's values.
    # That of the prior weight is the sum of two: one around the grid's value, and one around `balance`.
    penalties = np.array([1e-6, 1 / 8, 1 + PRIOR_WEIGHT_PENALTY])
    center = np.array([0, 0, (balance - prior_weight) * PRIOR_WEIGHT_PENALTY / penalties[2]])
    dimension = 2 if log_priors is None else 3
    return convert_point(_minimize_loss(loss, convert_point, penalties[:dimension], center[:dimension]))


class _SmoothedLoss(NamedTuple):
    """The weighted sum of a sample's log losses, each of which is at most `MAX_LOG_LOSS`."""

    sample: ScoreSample
    weights: Doubles
    smoothing: float  # Platt's label smoothing, or error-free rows would drive probabilities to 1

    def compute_total(self, calibration: Sequence[float]) -> float:
        true_logs = np.maximum(-self.sample.compute_log_losses(calibration), -MAX_LOG_LOSS, dtype=np.float64)
        np.minimum(true_logs, MAX_TRUE_LOG, out=true_logs)
        likelihoods = (1 - self.smoothing) * true_logs + self.smoothing * np.log(-np.expm1(true_logs))
        return -float(likelihoods @ self.weights)

    def differentiate(self, calibrations: Sequence[Sequence[float]]) -> tuple[Doubles, Doubles]:
        """Return the gradient and the Fisher information at the first of `calibrations`.

        Each other one is a step of `FINITE_DIFFERENCE` from it along one coordinate.
        """
        true_entries = self.sample.true_entries
        rows = np.arange(len(true_entries))
        logits = np.stack([self.sample.compute_logits(item).T for item in calibrations])  # [items, entries, rows]
        logits -= logits[:, true_entries, rows][:, None]
        slopes = (logits[1:] - logits[0]) / np.float32(FINITE_DIFFERENCE)
        probabilities = logits[0] + self.sample.log_counts.T
        probabilities = np.exp(probabilities - probabilities.max(0))
        probabilities /= probabilities.sum(0)
        true_probabilities = probabilities[true_entries, rows].astype(np.float64)
        is_unclipped = (true_probabilities > math.exp(-MAX_LOG_LOSS)) & (true_probabilities < 1)
        weights = self.weights * is_unclipped
        weighted_slopes = slopes * probabilities
        means = weighted_slopes.sum(1, dtype=np.float64)  # [coordinates, rows]
        gradient = means @ (weights * (1 - self.smoothing / np.maximum(1 - true_probabilities, -MAX_TRUE_LOG)))
        weighted_slopes *= weights.astype(np.float32)
        moments = weighted_slopes.reshape(len(slopes), -1) @ slopes.reshape(len(slopes), -1).T
        return gradient, moments - (means * weights) @ means.T


def _minimize_loss(
    loss: _SmoothedLoss, convert_point: Callable[[Doubles], list[float]], penalties: Doubles, center: Doubles
) -> Doubles:
    """Return the point that minimizes `loss` plus L2 `penalties` around `center`, by Fisher scoring from the origin."""

    def compute_objective(point: Doubles) -> float:
        return loss.compute_total(convert_point(point)) + float(penalties @ (point - center) ** 2)

    point = np.zeros(len(center))
    objective = compute_objective(point)
    offsets = np.vstack([point, FINITE_DIFFERENCE * np.eye(len(point))])
    for _ in range(MAX_NEWTON_STEPS):
        gradient, information = loss.differentiate([convert_point(point + offset) for offset in offsets])
        gradient += 2 * penalties * (point - center)
        step = np.linalg.solve(information + np.diag(2 * penalties), gradient)
        if gradient @ step / 2 < MIN_STEP_GAIN:
            break
        step *= min(1, MAX_STEP_LENGTH / np.abs(step).max())
        for halvings in range(8):
            trial = point - step / 2**halvings
            trial_objective = compute_objective(trial)
            if trial_objective < objective:
                break
        else:
            break
        point = trial
        objective = trial_objective
    return point


def compute_shortlist_features(shortlist: Shortlist, centroid_cosines: Floats | None, class_count: int) -> Floats:
    """Return [rows, entries, 3]: the score, the centroid cosine, and an indicator of the remainder entry.

    The remainder is an extra last entry for all unlisted classes. It has the lowest score and cosine of its row.
    """
    row_count, length = shortlist.classes.shape
    features = np.zeros((row_count, length + (length < class_count), 3), np.float32)
    relative_scores = np.maximum(shortlist.scores - shortlist.scores[:, :1], -1e6)
    for index, values in enumerate((relative_scores, centroid_cosines)):
        if values is not None:
            features[:, :length, index] = values
            features[:, length:, index] = values.min(1, keepdims=True)
    features[:, length:, 2] = 1
    return features


def find_true_entries(classes: Integers, labels: Labels) -> Integers:
    """Return each label's index in its row of the shortlisted `classes`, or the index of the remainder entry."""
    is_true = classes == labels[:, None]
    return np.asarray(np.where(is_true.any(1), is_true.argmax(1), is_true.shape[1]))


def fit_shortlist_calibration(features: Floats, true_entries: Labels, prior: Sequence[float]) -> list[float]:
    """Return the weights of the shortlist features by Newton's method, with a weak L2 penalty around `prior`."""
    initial = np.array(prior)
    values = features.astype(np.float64)
    rows = np.arange(len(features))
    penalties = 2 / np.maximum(np.abs(initial), [0, 1, 3]) ** 2

    def compute_objective(weights: Doubles) -> float:
        losses = -log_softmax(values @ weights)[rows, true_entries]
        return float(np.minimum(losses, MAX_LOG_LOSS).sum() + penalties @ (weights - initial) ** 2 / 2)

    weights, objective = initial, compute_objective(initial)
    for _ in range(25):
        probabilities = np.exp(log_softmax(values @ weights))
        is_inlier = probabilities[rows, true_entries] > np.exp(-MAX_LOG_LOSS)
        centered = (values - np.einsum("ro,rof->rf", probabilities, values)[:, None])[is_inlier]
        gradient = penalties * (weights - initial) - centered[np.arange(len(centered)), true_entries[is_inlier]].sum(0)
        flat = centered.reshape(-1, 3)
        step = np.linalg.solve((flat.T * probabilities[is_inlier].ravel()) @ flat + np.diag(penalties), gradient)
        trials = (np.maximum(weights - step / 2**halvings, [initial[0] / 100, 0, -np.inf]) for halvings in range(8))
        improved = next((trial for trial in trials if compute_objective(trial) < objective - 1e-3), None)
        if improved is None:
            break
        weights, objective = improved, compute_objective(improved)
    return [float(weight) for weight in weights]
