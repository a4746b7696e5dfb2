"""Numbers and dates: robust scaling, differences of collinear columns, indicators for discrete values, range checks.

An input that is annotated as `Any` is an array, or an `OnnxValue` to whose graph the transform is then added.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import MAX_CHUNK_VALUES, Doubles, Floats, Indices
from tasks.preprocessing.categories import compute_indicator_weights, select_prior_strength

Chunks = Iterable[tuple[Indices, np.ndarray]]  # (row indices, values [rows, columns])

TAIL_FRACTION = 0.005  # of a column's values at each end. They do not affect its scale.
MAX_SPAN_STDS = 10  # between the tails. It keeps a column that is rarely non-zero from dominating the others.
HEAVY_TAIL_IQRS = 8  # between the tails. A normal distribution has 4 interquartile ranges, and an exponential one 5.
MAX_LINEAR_Z = 5  # Larger z-scores grow logarithmically,
MAX_Z = 20  # up to this limit.
OUTLIER_Z = 100
MAX_MAGNITUDE = 1e300
NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)
ASINH_SCALES = np.logspace(0, -12, 25)  # where asinh turns from linear to logarithmic, as fractions of the span
MIN_ASINH_GAIN = 0.001  # in correlation with the normal scores, which a smaller scale must bring

MIN_PAIR_CORRELATION = 0.99
MAX_PAIR_COLUMNS = 256  # All pairs of columns are compared,
PAIR_SAMPLE_ROWS = 4096  # on about this many rows.
MAX_PAIR_MADS = 20  # median absolute deviations. A more distant value would determine the slope alone.
DIFFERENCE_BINS = 8

MIN_DISCRETE_VALUES = 3
MAX_DISCRETE_VALUES = 10
MAX_DISCRETE_INDICATORS = 256  # A table that needs more, such as one of pixels or counts, gets none.
MIN_ROWS_PER_VALUE = 50  # on average
DISCRETE_TOLERANCE = 1e-3  # in z-scores, so that a value matches in both float32 and float64

OUT_OF_BOX_FRACTION = 0.001  # of the training rows, at each end of a column
INLIER_FRACTION = 0.995  # of the training rows, which are within half of the distance limit
MIN_DISTANCE_LIMIT = 3  # in z-scores
INLIER_EXPONENT = 4

PERIOD_SECONDS = 86_400 * np.array([365.2425, 7, 1])  # of a year, a week and a day
DATE_WIDTH = 2 * len(PERIOD_SECONDS)


def encode_dates(seconds: Any) -> Any:
    """Return the sine and cosine [rows, DATE_WIDTH] of the phases of Unix times [rows, 1], or 0 for a missing date."""
    cycles = seconds / PERIOD_SECONDS
    angles = (2 * np.pi * (cycles - np.floor(cycles))).astype(np.float32)
    return np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))


class ColumnRanges(NamedTuple):
    """The extreme values of each column, and whether it has missing values."""

    low: Doubles
    high: Doubles
    has_missing: NDArray[np.bool]


def measure_column_ranges(chunks: Chunks) -> ColumnRanges:
    """Measure the ranges of the columns in one pass."""
    low = high = np.array(np.nan)
    has_missing = np.array(False)
    for _, chunk in chunks:
        low = np.fmin(low, np.fmin.reduce(chunk))
        high = np.fmax(high, np.fmax.reduce(chunk))
        has_missing = has_missing | np.isnan(chunk).any(0)
    return ColumnRanges(low, high, has_missing)


@dataclass(frozen=True, eq=False)
class NumberScaler:
    """Scales columns so that their units, offsets, tails and outliers do not matter.

    The output has three parts: every column, centered in float64 and scaled; an asinh transform of each heavy-tailed
    column, which resolves the bulk of its values while the linear copy resolves the extremes; and a flag for each
    column that has missing values in training. A missing value itself becomes 0.
    """

    center: Doubles  # [columns]
    factor: Doubles
    asinh_columns: Indices
    asinh_parameters: Doubles  # [4, asinh columns]: the center and the scale before asinh, then those after it
    missing_columns: Indices
    indicator_columns: Indices  # They have two values, of which the more frequent becomes 0.

    @property
    def width(self) -> int:
        """The number of output features."""
        return len(self.center) + len(self.asinh_columns) + len(self.missing_columns)

    @classmethod
    def fit(cls, sample: np.ndarray, ranges: ColumnRanges) -> Self:
        """Fit on a `sample` [rows, columns] and on the `ranges` of all training rows."""
        step = max(1, MAX_CHUNK_VALUES // 4 // len(sample))
        parts = [_fit_columns(sample[:, start : start + step]) for start in range(0, max(1, sample.shape[1]), step)]
        fitted = [np.concatenate(part, -1) for part in zip(*parts, strict=True)]
        center, scale, is_indicator, is_heavy_tailed, asinh_parameters = fitted
        # A column that is constant in the sample but not in all rows is an indicator.
        with np.errstate(over="ignore", invalid="ignore"):
            scale = np.where(scale > 0, scale, ranges.high - ranges.low)
        factor = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1 / MAX_MAGNITUDE)
        missing_columns = np.flatnonzero(ranges.has_missing)
        indicator_columns = np.flatnonzero(is_indicator & (factor > 0))
        asinh_columns = np.flatnonzero(is_heavy_tailed)
        return cls(center, factor, asinh_columns, asinh_parameters, missing_columns, indicator_columns)

    def fit_indicator_weights(self, chunks: Chunks, labels: Indices) -> Self:
        """Return a scaler that shrinks the indicator columns that are rare and uninformative in `chunks`."""
        indicators = self.indicator_columns
        if not len(indicators):
            return self
        class_sizes = np.bincount(labels)
        counts = sparse.csr_array((len(indicators), len(class_sizes)))
        for indices, chunk in chunks:
            rows, columns = np.nonzero(np.abs(chunk[:, indicators] - self.center[indicators]) > 0)
            counts += sparse.csr_array((np.ones(len(rows)), (columns, labels[indices[rows]])), counts.shape)
        factor = self.factor.copy()
        factor[indicators] *= compute_indicator_weights(counts, class_sizes)
        return replace(self, factor=factor)

    def apply(self, x: np.ndarray) -> Floats:
        """Scale `x` [rows, columns] to [rows, width]."""
        z = self._compute_z_scores(x)
        indices = np.flatnonzero(~(np.abs(z) <= MAX_LINEAR_Z))  # The negation also selects NaN.
        extremes = z.take(indices)
        compressed = np.minimum(MAX_LINEAR_Z + np.log1p(np.abs(extremes) - MAX_LINEAR_Z), MAX_Z)
        z.put(indices, np.nan_to_num(np.copysign(compressed, extremes)))
        return z

    def to_onnx(self, x: Any) -> Any:
        """Add `apply` to the graph of `x`."""
        parts = [((x - self.center) * self.factor).astype(np.float32)]
        if len(self.asinh_columns):
            parts.append(self._apply_asinh(x.take(self.asinh_columns, 1)))
        if len(self.missing_columns):
            parts.append(np.isnan(x.take(self.missing_columns, 1)).astype(np.float32))
        z = np.nan_to_num(np.hstack(parts))
        excess = np.maximum(abs(z) - MAX_LINEAR_Z, 0)
        return np.sign(z) * np.minimum(np.minimum(abs(z), MAX_LINEAR_Z) + np.log1p(excess), MAX_Z)

    def is_outlier(self, x: np.ndarray) -> NDArray[np.bool]:
        """Return whether each row has a z-score above `OUTLIER_Z`, or above its square in a heavy-tailed column."""
        z = np.abs(self._compute_z_scores(x)[:, : len(self.center)])
        z[:, self.asinh_columns] **= 1 / 2
        return np.asarray((z > OUTLIER_Z).any(1))

    def _compute_z_scores(self, x: np.ndarray) -> Floats:
        """Return [rows, width], before extreme values are compressed."""
        z = np.empty((len(x), self.width), np.float32)
        asinh_start = len(self.center)
        flag_start = asinh_start + len(self.asinh_columns)
        with np.errstate(over="ignore", invalid="ignore"):
            np.multiply(x - self.center, self.factor, out=z[:, :asinh_start], casting="same_kind")
            z[:, asinh_start:flag_start] = self._apply_asinh(x[:, self.asinh_columns])
        z[:, flag_start:] = np.isnan(x[:, self.missing_columns])
        return z

    def _apply_asinh(self, x: Any) -> Any:
        center, scale, output_center, output_scale = self.asinh_parameters
        return (np.arcsinh(((x - center) / scale).astype(np.float32)) - output_center) / output_scale


def _fit_columns(sample: np.ndarray) -> tuple[Doubles, Doubles, NDArray[np.bool], NDArray[np.bool], Doubles]:
    """Return the columns' centers, scales, indicator mask and heavy-tail mask, and the asinh parameters."""
    values = np.array(sample.T, np.float64, order="C")  # [columns, rows]
    values[np.abs(values) > MAX_MAGNITUDE] = np.nan
    values.sort()
    median = np.nan_to_num(_compute_quantiles(values, np.array([0.5]))[:, 0])
    # If most values of a column are equal, typically 0, the other values determine its scale.
    is_median = values == median[:, None]
    is_sparse = 2 * is_median.sum(1) > (~np.isnan(values)).sum(1)
    scale_values = values.copy()
    scale_values[is_sparse] = np.sort(np.where(is_median[is_sparse], np.nan, values[is_sparse]))
    probabilities = np.array([TAIL_FRACTION, 0.25, 0.75, 1 - TAIL_FRACTION])
    low, lower_quartile, upper_quartile, high = _compute_quantiles(scale_values, probabilities).T
    low = np.fmin(low, median)
    high = np.fmax(high, median)

    span = high - low
    normalized = (values.clip(low[:, None], high[:, None]) - low[:, None]) / np.where(span > 0, span, 1)[:, None]
    mean, std = _compute_mean_and_std(normalized)
    is_indicator = ~((normalized > 0) & (normalized < 1)).any(1)
    is_heavy_tailed = ~is_indicator & (span > HEAVY_TAIL_IQRS * (upper_quartile - lower_quartile))
    # Ties at the extremes widen the quartiles, as a sensor that saturates does, so distinct values are tested too.
    distinct_values = np.sort(np.where(np.diff(values, prepend=-np.inf) > 0, values, np.nan))
    distinct_quartiles = _compute_quantiles(distinct_values, np.array([0.25, 0.75]))
    has_heavy_distinct = ~is_indicator & (span > HEAVY_TAIL_IQRS * np.diff(distinct_quartiles)[:, 0])
    scale_values[has_heavy_distinct] = distinct_values[has_heavy_distinct]
    is_heavy_tailed |= has_heavy_distinct
    center = np.where(is_indicator | is_heavy_tailed, median, low + mean * span)
    scale = np.where(is_indicator | is_heavy_tailed, 1, np.maximum(std, 1 / MAX_SPAN_STDS)) * span

    probabilities = np.array([NormalDist().cdf(score) for score in NORMAL_SCORES])
    quantiles = _compute_quantiles(scale_values[is_heavy_tailed], probabilities)
    quantiles[:, 0] = low[is_heavy_tailed]
    quantiles[:, -1] = high[is_heavy_tailed]
    return center, scale, is_indicator, is_heavy_tailed, _fit_asinh(values[is_heavy_tailed], quantiles)


def _fit_asinh(values: Doubles, quantiles: Doubles) -> Doubles:
    """Return the asinh parameters [4, columns] that correlate each column's `quantiles` best with `NORMAL_SCORES`.

    Centered on an extreme, asinh acts as a logarithm. Centered on the median, it compresses both tails.
    """
    span = quantiles[:, -1] - quantiles[:, 0]
    best_correlation = np.full(len(quantiles), -np.inf)
    center, scale = np.zeros((2, len(quantiles)))
    for relative_scale in ASINH_SCALES:
        for origin in quantiles[:, [len(NORMAL_SCORES) // 2, 0, -1]].T:
            scores = np.arcsinh((quantiles - origin[:, None]) / (relative_scale * span[:, None]))
            correlation = scores @ NORMAL_SCORES / (scores.std(1) * NORMAL_SCORES.std() * len(NORMAL_SCORES))
            is_better = correlation > best_correlation + MIN_ASINH_GAIN
            best_correlation[is_better] = correlation[is_better]
            center[is_better] = origin[is_better]
            scale[is_better] = relative_scale * span[is_better]
    output = np.arcsinh((values.clip(quantiles[:, :1], quantiles[:, -1:]) - center[:, None]) / scale[:, None])
    mean, std = _compute_mean_and_std(output)
    output_span = np.nanmax(output, 1) - np.nanmin(output, 1)
    return np.array([center, scale, mean, np.maximum(std, output_span / MAX_SPAN_STDS)])


def _compute_quantiles(sorted_values: Doubles, probabilities: Doubles) -> Doubles:
    """Return quantiles [columns, probabilities], ignoring NaN. With five or more values, they exclude the extremes."""
    counts = (~np.isnan(sorted_values)).sum(1, keepdims=True)
    margin = counts >= 5
    indices = np.rint(probabilities * (counts - 1)).astype(int).clip(margin, np.maximum(counts - 1 - margin, 0))
    return np.take_along_axis(sorted_values, indices, 1)


def _compute_mean_and_std(values: Doubles) -> tuple[Doubles, Doubles]:
    """Reduce along axis 1, ignoring NaN."""
    is_present = ~np.isnan(values)
    counts = np.maximum(is_present.sum(1), 1)
    mean = values.sum(1, where=is_present) / counts
    return mean, np.sqrt(np.square(values - mean[:, None]).sum(1, where=is_present) / counts)


@dataclass(frozen=True, eq=False)
class ColumnDifferences:
    """Appends the differences of nearly collinear columns, such as a start and an end time, that predict the class.

    After each column is scaled by its own range, such a difference is too small for a head to learn.
    """

    first_columns: Indices
    second_columns: Indices
    slopes: Doubles  # of the second column on the first, so that their units may differ

    @classmethod
    def fit(cls, sample: np.ndarray, labels: Indices) -> tuple[Self, bool]:
        """Pair each column of `sample` with the preceding one that correlates best with it.

        Also return whether any pair was collinear, and so was tested on `labels`.
        """
        pairs: list[tuple[int, int, float]] = []
        collinear_columns: list[int] = []
        if 1 < sample.shape[1] <= MAX_PAIR_COLUMNS:
            step = max(1, len(sample) // PAIR_SAMPLE_ROWS)
            x, mads = _standardize_by_mad(sample[::step])
            labels = labels[::step]
            unexplained = np.where(np.tri(x.shape[1], k=-1), 1 - _compute_squared_correlations(x), 1)
            collinear_columns = np.flatnonzero(unexplained.min(1) < 1 - MIN_PAIR_CORRELATION**2).tolist()
            for second in collinear_columns:
                first = int(unexplained[second].argmin())
                rows = ~np.isnan(x[:, first] + x[:, second])
                slope = np.polyfit(x[rows, first], x[rows, second], 1)[0]
                if _is_informative(x[rows, second] - slope * x[rows, first], labels[rows], sample.dtype):
                    pairs.append((first, second, slope * mads[second] / mads[first]))
        first_columns, second_columns, slopes = np.reshape(pairs, (-1, 3)).T.copy()
        return cls(first_columns.astype(int), second_columns.astype(int), slopes), bool(collinear_columns)

    def apply(self, x: Any) -> Any:
        """Return [rows, columns + pairs]."""
        if not len(self.slopes):
            return x
        with np.errstate(over="ignore", invalid="ignore"):
            return np.hstack([x, x.take(self.second_columns, 1) - self.slopes * x.take(self.first_columns, 1)])


def _standardize_by_mad(sample: np.ndarray) -> tuple[Doubles, Doubles]:
    """Return the values in median absolute deviations, with NaN for outliers, and each column's deviation."""
    x = np.ma.masked_invalid(sample.astype(np.float64))
    x -= np.ma.median(x, 0)
    mads = np.ma.median(np.abs(x), 0)
    return np.ma.masked_outside(x / mads, -MAX_PAIR_MADS, MAX_PAIR_MADS).filled(np.nan), mads.filled(0)


def _compute_squared_correlations(x: Doubles) -> Doubles:
    """Return [columns, columns], each entry over the rows that have both values, or 0 if there are too few."""
    is_present = (~np.isnan(x)).astype(np.float64)
    x = np.nan_to_num(x)
    counts = is_present.T @ is_present
    sums = x.T @ is_present
    scatter = counts * (np.square(x).T @ is_present) - np.square(sums)
    is_usable = (counts >= 4 * DIFFERENCE_BINS) & (scatter * scatter.T > 1)
    return np.asarray(np.square(counts * (x.T @ x) - sums * sums.T) / np.where(is_usable, scatter * scatter.T, np.inf))


def _is_informative(difference: Doubles, labels: Indices, dtype: np.dtype) -> bool:
    """Return whether `difference` exceeds the rounding error of `dtype`, and its quantile bins predict `labels`."""
    if difference.std() < 1000 * np.finfo(dtype).eps:
        return False
    bins = np.searchsorted(np.quantile(difference, np.arange(1, DIFFERENCE_BINS) / DIFFERENCE_BINS), difference)
    counts = sparse.csr_array((np.ones(len(bins)), (bins, labels)))
    return select_prior_strength(counts, np.bincount(labels)) is not None


@dataclass(frozen=True, eq=False)
class DiscreteValueEncoder:
    """Adds an indicator for each value of a column that has few distinct values, such as a rank or a rating.

    The class may change abruptly between adjacent values, which heads learn slowly from the number alone.
    """

    columns: Indices  # [indicators]
    values: Floats  # scaled
    weights: Floats

    @classmethod
    def fit(cls, scaled: Floats, labels: Indices) -> Self:
        """Fit on a scaled sample [rows, columns]."""
        sorted_values = np.sort(scaled, 0).T
        is_distinct = np.diff(sorted_values, prepend=-np.inf) > 0
        counts = is_distinct.sum(1, keepdims=True)
        max_count = min(MAX_DISCRETE_VALUES, len(scaled) // MIN_ROWS_PER_VALUE)
        columns, indices = np.nonzero(is_distinct & (counts >= MIN_DISCRETE_VALUES) & (counts <= max_count))
        if not 0 < len(columns) <= MAX_DISCRETE_INDICATORS:
            return cls(columns[:0], *np.zeros((2, 0), np.float32))
        unweighted = cls(columns, sorted_values[columns, indices], np.ones(len(columns), np.float32))
        rows, indicators = np.nonzero(unweighted.apply(scaled))
        labels = np.unique(labels, return_inverse=True)[1]
        class_counts = sparse.csr_array((np.ones(len(rows)), (indicators, labels[rows])))
        return replace(unweighted, weights=compute_indicator_weights(class_counts, np.bincount(labels)))

    def apply(self, scaled: Any) -> Any:
        """Return the indicators [rows, indicators]."""
        return (abs(scaled.take(self.columns, 1) - self.values) < DISCRETE_TOLERANCE).astype(np.float32) * self.weights


@dataclass(frozen=True, eq=False)
class RangeDetector:
    """A bounding box of the scaled training rows. Heads extrapolate, and so are overconfident outside it."""

    low: Floats  # [columns]
    high: Floats
    limit: Floats  # [1]: the distance from the box up to which the inlier weight is 1

    @classmethod
    def fit(cls, scaled: Floats) -> Self:
        """Fit on a scaled sample [rows, columns]."""
        sorted_values = np.sort(scaled, 0)
        trim_count = int(OUT_OF_BOX_FRACTION * len(scaled))
        box = cls(sorted_values[trim_count].copy(), sorted_values[-1 - trim_count].copy(), np.zeros(1, np.float32))
        inlier_distance = np.quantile(box._compute_distances(scaled), INLIER_FRACTION)
        # With many columns every new row is outside the box, so the limit is at least the norm of a typical row.
        limit = max(MIN_DISTANCE_LIMIT, scaled.var(0).sum() ** 0.5, 2 * inlier_distance)
        return replace(box, limit=np.array([limit], np.float32))

    def compute_inlier_weights(self, scaled: Any) -> Any:
        """Return weights [rows, 1] from 0 to 1, which decay with a row's distance from the box."""
        return (self.limit / np.maximum(self._compute_distances(scaled), self.limit)) ** INLIER_EXPONENT

    def _compute_distances(self, scaled: Any) -> Any:
        return np.sqrt(np.square(scaled - scaled.clip(self.low, self.high)).sum(1, keepdims=True))
