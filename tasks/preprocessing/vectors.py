"""Dense vectors whose features share one unit, such as embeddings and pixels: their detection and their transforms."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.arrays import Doubles, Floats
from codebooks.designs.registry import MAX_DEFAULT_COLUMNS
from tasks.datasets.features import LabeledRows, sample_indices
from tasks.datasets.schema import Schema
from tasks.preprocessing.numbers import measure_column_ranges
from tasks.storage.shards import Features

LOOKUP_CHUNK_VALUES = 1 << 15  # Their 64-bit indices fit the CPU cache.
MAX_CHANNELS = 4
MIN_IMAGE_SIDE = 5

MIN_EMBEDDING_WIDTH = 64
MIN_POOLED_WIDTH = 512  # of a convolutional network's non-negative features
SAMPLE_ROWS = 2048
SAMPLE_COLUMNS = 256
MIN_DISTINCT_VALUES = 1000  # in the sample. Pixels and counts have fewer.
MAX_RANGE_RATIO = 30  # between a column's range and the median range, in either direction
MAX_OFFSET = 1000  # median ranges from 0, up to which float32 is precise enough
MIN_RANGE = 1e-12
MAX_RANGE = 1e12
MIN_REDUNDANCY = 0.5  # the sum of a column's squared correlations with the others, minus its expectation for noise


class PixelShape(NamedTuple):
    """The layout of an image that is flattened to a row of features."""

    channels: int
    height: int
    width: int
    channels_first: bool


def infer_pixel_shape(schema: Schema) -> PixelShape:
    """Return the image layout of the rows. A row without a stored shape must be a square grayscale image."""
    side = math.isqrt(schema.width)
    shape = schema.shape or ([side, side] if side**2 == schema.width and not schema.backbone else [schema.width])
    match shape:
        case [height, width] if min(height, width) >= MIN_IMAGE_SIDE:
            return PixelShape(1, height, width, False)
        case [height, width, channels] if channels <= MAX_CHANNELS and min(height, width) >= MIN_IMAGE_SIDE:
            return PixelShape(channels, height, width, False)
        case [channels, height, width] if channels <= MAX_CHANNELS and min(height, width) >= MIN_IMAGE_SIDE:
            return PixelShape(channels, height, width, True)
    raise InputError(
        f"this head reads pixels, but rows of shape {tuple(shape)} are not images of at least {MIN_IMAGE_SIDE} x "
        f"{MIN_IMAGE_SIDE}. Pass a directory of images, or an array of a shape such as (rows, height, width, channels)"
    )


@dataclass(frozen=True, eq=False)
class PreprocessingStep(ABC):
    """A transform of dense rows. Its fields are arrays, which a model stores under the fields' names."""

    @abstractmethod
    def apply(self, x: Features) -> Features:
        """Transform float32 rows, possibly in place: an array, an `OnnxValue`, or with tensor fields a tensor."""


@dataclass(frozen=True, eq=False)
class SquareRoot(PreprocessingStep):
    """Compresses the long tails of pooled ReLU outputs."""

    @override
    def apply(self, x: Features) -> Features:
        return x.clip(min=0) ** 0.5

    def apply_to_float16(self, x: NDArray[np.float16]) -> Floats:
        """Apply the step by a lookup table, which is faster than NumPy's conversion from float16 alone."""
        roots = np.empty(x.shape, np.float32)
        chunk_size = max(1, LOOKUP_CHUNK_VALUES // x.shape[1])
        for start in range(0, len(x), chunk_size):
            rows = slice(start, start + chunk_size)
            _tabulate_square_roots().take(x[rows].view(np.uint16), out=roots[rows], mode="wrap")
        return roots


@cache
def _tabulate_square_roots() -> Floats:
    """Return `SquareRoot` of every float16, indexed by its bits."""
    with np.errstate(invalid="ignore"):
        return np.asarray(SquareRoot().apply(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)))


@dataclass(frozen=True, eq=False)
class Standardize(PreprocessingStep):
    """Subtracts `mean` and multiplies by `factor`."""

    mean: Floats  # [features]
    factor: Floats

    @classmethod
    def fit_taps(cls, mean: Doubles, variance: Doubles, tap_widths: list[int]) -> Self:
        """Scale each tap's features by one factor, so that all taps have equal variance and features average 1."""
        tap_variances = np.add.reduceat(variance, np.cumsum([0, *tap_widths[:-1]]))
        return cls._from_std(mean, np.repeat(np.sqrt(tap_variances * len(tap_widths) / len(variance)), tap_widths))

    @classmethod
    def fit_channels(cls, mean: Doubles, variance: Doubles, shape: PixelShape) -> Self:
        """Standardize each pixel by the mean and the standard deviation of its channel."""
        indices = np.arange(len(mean))
        area = shape.height * shape.width
        channels = indices // area if shape.channels_first else indices % shape.channels
        channel_mean = (np.bincount(channels, mean) / area)[channels]
        channel_std = np.sqrt(np.bincount(channels, variance + (mean - channel_mean) ** 2) / area)[channels]
        return cls._from_std(channel_mean, channel_std)

    @classmethod
    def fit_unit_rows(cls, mean: Floats) -> Self:
        """Scale all features by one factor, for rows of unit length, whose total variance follows from `mean`."""
        return cls(mean, np.full_like(mean, np.sqrt(len(mean) / max(1e-6, 1 - float(mean @ mean)))))

    @classmethod
    def _from_std(cls, mean: np.ndarray, std: np.ndarray) -> Self:
        factor = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-30)
        return cls(mean.astype(np.float32), factor.astype(np.float32))

    @override
    def apply(self, x: Features) -> Features:
        x -= self.mean
        x *= self.factor
        return x


@dataclass(frozen=True, eq=False)
class Project(PreprocessingStep):
    """Multiplies by `projection`."""

    projection: Floats  # [features, components]

    @classmethod
    def fit_pca(cls, covariance: Floats, component_count: int) -> Self:
        """Project centered rows onto their leading principal components, scaled to a mean variance of 1.

        Only the lower triangle of `covariance` is read. The components are not whitened, which would reduce accuracy.
        """
        variances, directions = (part[..., ::-1][..., :component_count] for part in np.linalg.eigh(covariance))
        return cls(np.ascontiguousarray(directions / np.sqrt(np.maximum(variances.mean(), 1e-30)), np.float32))

    @override
    def apply(self, x: Features) -> Features:
        return x @ self.projection


def may_hold_embeddings(schema: Schema) -> bool:
    """Return whether the rows are those of a wide two-dimensional array, or of a table of one list column."""
    is_vector = schema.shape is None and not schema.types and len(schema.names or ()) <= 1
    return schema.is_dense_tabular and is_vector and schema.width >= MIN_EMBEDDING_WIDTH


def holds_embeddings(training: LabeledRows) -> bool:
    """Return whether the columns are continuous, complete and on one scale, so that none needs its own scaling.

    The columns of an array with few classes must also be correlated. Otherwise each may matter alone, as in a table.
    """
    schema = training.features.schema
    if not may_hold_embeddings(schema):
        return False
    columns = sample_indices(schema.width, SAMPLE_COLUMNS)
    sample = np.concatenate([chunk for _, chunk in training.sample_rows(SAMPLE_ROWS).iter_chunks()], dtype=np.float64)
    if len(np.unique(sample[:, columns])) < MIN_DISTINCT_VALUES or not _has_one_scale(training, sample):
        return False
    has_many_classes = training.class_count - 1 > MAX_DEFAULT_COLUMNS
    return bool(schema.names) or has_many_classes or _is_redundant(sample[:, columns], schema.width)


def _has_one_scale(training: LabeledRows, sample: np.ndarray) -> bool:
    low, high, has_missing = measure_column_ranges(training.iter_chunks())
    with np.errstate(over="ignore"):
        ranges = high.astype(np.float64) - low
    median_range = float(np.median(ranges))
    if has_missing.any() or not MIN_RANGE < median_range < MAX_RANGE:
        return False
    # A rarely active ReLU unit may have an arbitrarily small range. After pooling, it need not be mostly 0.
    is_pooled_relu = len(ranges) >= MIN_POOLED_WIDTH and low.min() >= 0
    is_dense = (ranges > 0) & (2 * np.count_nonzero(sample, axis=0) > len(sample))
    return bool(
        ranges.max() <= MAX_RANGE_RATIO * median_range
        and (is_pooled_relu or ranges[is_dense].min(initial=median_range) >= median_range / MAX_RANGE_RATIO)
        and np.abs(low).max() <= MAX_OFFSET * median_range
    )


def _is_redundant(sample: np.ndarray, width: int) -> bool:
    varying = sample[:, np.ptp(sample, axis=0) > 0]
    if varying.shape[1] < 2:
        return False
    correlations = np.corrcoef(varying, rowvar=False)[np.triu_indices(varying.shape[1], 1)]
    return bool(width * (np.square(correlations).mean() - 1 / (len(sample) - 1)) >= MIN_REDUNDANCY)
