"""The `fitted` decoder, which is linear discriminant analysis on held-out margins, and novelty scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import MAX_CHUNK_VALUES, Doubles, Floats, Integers, Labels, list_row_slices, normalize_rows
from codebooks.codebook import MatrixCodebook

FITTED_DECODER = "fitted"
# How whitened margins are compared with a class mean. "weighted-cosine" weighs each direction by its signal.
Metric = Literal["cosine", "weighted-cosine", "euclidean"]
METRICS: tuple[Metric, ...] = get_args(Metric)
VARIANCE_FLOOR = 0.003  # relative to the mean variance, so that no direction is amplified without bound


@dataclass(eq=False)
class MarginStatistics:
    """Sums over held-out rows, which can be accumulated in chunks."""

    counts: Integers  # [classes]
    sums: Floats  # [classes, columns]
    products: Doubles  # [columns, columns]

    @classmethod
    def create_empty(cls, class_count: int, column_count: int) -> Self:
        """Return the statistics of zero rows."""
        sums = np.zeros((class_count, column_count), np.float32)
        return cls(np.zeros(class_count, np.int64), sums, np.zeros((column_count, column_count)))

    def add(self, margins: Floats, labels: Labels) -> None:
        """Accumulate `margins` [rows, columns] with their class indices `labels` [rows]."""
        from scipy import sparse

        if not len(labels):
            return
        classes, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        membership = sparse.csr_array((np.ones(len(labels), np.float32), (class_indices, np.arange(len(labels)))))
        self.counts[classes] += counts
        self.sums[classes] += membership @ margins
        self.products += _sum_outer_products(margins)

    def merge(self, other: Self) -> Self:
        """Return the statistics of the rows of both, without changing either."""
        return type(self)(self.counts + other.counts, self.sums + other.sums, self.products + other.products)


def _sum_outer_products(rows: Floats, weights: Floats | None = None) -> Doubles:
    """Return the sum of weight * row row'. Rows are centered first, or a large mean would cancel their variance."""
    weights = np.ones(len(rows), np.float32) if weights is None else weights
    total = weights.sum(dtype=np.float64)
    mean = (weights @ rows) / np.float32(max(total, 1))
    scaled = rows - mean
    scaled *= np.sqrt(weights)[:, None]
    remainder = np.outer((np.sqrt(weights) @ scaled).astype(np.float64), mean)
    return np.asarray(scaled.T @ scaled + remainder + remainder.T + total * np.outer(mean.astype(np.float64), mean))


@dataclass(frozen=True, eq=False)
class MarginModel:
    """A Gaussian for each class's margins, in coordinates where their shared covariance is the identity."""

    center: Floats  # [columns]
    whitening: Floats  # [columns, columns]
    means: Floats  # [classes, columns], whitened
    signal_weights: Floats  # [columns]: the root of each direction's fraction of between-class variance
    metric: Metric = "cosine"

    @classmethod
    def fit(cls, statistics: MarginStatistics, codebook: MatrixCodebook) -> Self:
        """Estimate the model. A class with few held-out rows, or none, gets a mean near its codeword."""
        counts = statistics.counts.astype(np.float32)
        observed_means = np.asarray(statistics.sums / np.maximum(counts, 1)[:, None], np.float32)
        means = _regress_on_codewords(observed_means, counts, codebook)
        within_scatter = statistics.products - _sum_outer_products(observed_means, counts)
        residuals = observed_means
        residuals -= means
        whitening = _fit_whitening(within_scatter, _sum_outer_products(residuals, counts), counts)

        residuals = residuals @ whitening
        # A soft codeword was computed from the class's own rows, so it is no further evidence about their mean.
        reliabilities = counts > 0 if codebook.soft_matrix is not None else _estimate_reliabilities(residuals, counts)
        residuals *= reliabilities[:, None]
        center = means.mean(0)
        means -= center
        means = means @ whitening + residuals

        between_variances, rotation = np.linalg.eigh(means.T @ means / len(means))
        between_variances = between_variances.clip(min=0)
        signal_weights = np.sqrt(between_variances / (between_variances + 1))
        return cls(center, whitening @ rotation, means @ rotation, signal_weights)

    def compute_scores(self, margins: Any) -> Any:
        """Map margins [rows, columns] to scores [rows, classes], using only operators that the ONNX exporter traces."""
        points = (margins - self.center) @ self._transform
        if self.metric == "euclidean":
            return points @ self.means.T - self._half_square_norms
        return points / np.sqrt(np.square(points).sum(1, keepdims=True) + 1e-20) @ self._directions.T

    def compute_novelty(self, margins: Floats) -> Floats:
        """Return, for each row, 1 minus the cosine to the nearest class mean."""
        points = normalize_rows((margins - self.center) @ self._transform)
        slices = list_row_slices(len(points), max(1, MAX_CHUNK_VALUES // len(self.means)))
        cosines = np.concatenate([(points[rows] @ self._directions.T).max(1) for rows in slices])
        return np.asarray(1 - cosines.clip(0, 1))

    @property
    def initial_inverse_temperature(self) -> float:
        """The value that gives the Gaussian model's posterior probabilities; approximately, for a cosine metric."""
        return 1.0 if self.metric == "euclidean" else max(1.0, 2 * float(self._half_square_norms.mean()))

    @cached_property
    def _weights(self) -> Floats:
        return self.signal_weights if self.metric == "weighted-cosine" else np.ones_like(self.signal_weights)

    @cached_property
    def _transform(self) -> Floats:
        return self.whitening * self._weights

    @cached_property
    def _directions(self) -> Floats:
        return normalize_rows(self.means * self._weights)

    @cached_property
    def _half_square_norms(self) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", self.means, self.means) / 2)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that are stored in a model's `decoder.safetensors`."""
        arrays = {"center": self.center, "whitening": self.whitening, "means": self.means}
        metric_index = np.array([METRICS.index(self.metric)], np.int32)
        return {**arrays, "signal_weights": self.signal_weights, "metric": metric_index}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Restore a model from the result of `to_arrays`."""
        metric = METRICS[int(arrays["metric"][0])]
        return cls(arrays["center"], arrays["whitening"], arrays["means"], arrays["signal_weights"], metric)


def _regress_on_codewords(observed_means: Floats, counts: Floats, codebook: MatrixCodebook) -> Floats:
    """Return the expected margins [classes, columns], by a linear regression on the codewords in each column."""
    weights = counts / max(1.0, float(counts.sum()))
    codewords = codebook.regression_targets.astype(np.float32)
    codewords -= weights @ codewords
    covariances = np.einsum("i,ij,ij->j", weights, codewords, observed_means)
    variances = np.einsum("i,ij,ij->j", weights, codewords, codewords)
    codewords *= covariances.clip(min=0) / np.maximum(variances, 1e-6)
    codewords += weights @ observed_means
    return codewords


def _estimate_reliabilities(residuals: Floats, counts: Floats) -> Floats:
    """Return the fraction of each class's whitened residual that is not sampling noise, of variance 1 / count."""
    excess = counts * np.einsum("ij,ij->i", residuals, residuals) / residuals.shape[1] - (counts > 0)
    true_variance = max(0.0, float(excess.sum()) / max(1.0, float(counts.sum())))
    return np.asarray(true_variance * counts / (true_variance * counts + 1))


def _fit_whitening(within_scatter: Doubles, residual_scatter: Doubles, counts: Floats) -> Floats:
    """Return W such that W' covariance W is the identity.

    With few rows per class, the within-class covariance is shrunk toward the covariance around the codewords.
    """
    column_count = len(within_scatter)
    row_count = max(1.0, float(counts.sum()))
    degrees_of_freedom = row_count - np.count_nonzero(counts)
    prior = (within_scatter + residual_scatter) / row_count
    covariance = (within_scatter + column_count * prior) / (degrees_of_freedom + column_count)
    variances, directions = np.linalg.eigh(covariance)
    variances = variances.clip(min=0)
    shrinkage = VARIANCE_FLOOR + column_count / row_count
    return np.asarray(directions / np.sqrt(variances + shrinkage * max(variances.mean(), 1e-12)), np.float32)


def compute_codeword_novelty(codebook: MatrixCodebook, margins: Floats) -> Floats:
    """Return, for each row of `margins`, 1 minus the cosine to the nearest centered codeword."""
    codewords = codebook.matrix.astype(np.float32)
    center = codewords.mean(0)
    codewords -= center
    codewords /= np.linalg.norm(codewords, axis=1, keepdims=True)
    center_norm = np.linalg.norm(center)
    if center_norm > 0.5 * np.sqrt(codebook.column_count):  # as in one-vs-rest, where every codeword is mostly -1
        # The center is projected out and not subtracted, because the scale of the margins is arbitrary.
        margins = margins - np.outer(margins @ center, center / center_norm**2).astype(np.float32)
    cosines = (margins @ codewords.T).max(1) / np.maximum(np.linalg.norm(margins, axis=1), 1e-30)
    return np.asarray((1 - cosines).clip(0, 1), np.float32)
