"""Tables and arrays: the encoders of their numeric, date and categorical columns, fitted on a bounded sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from codebooks.errors import format_items
from tasks.datasets.features import LabeledRows
from tasks.datasets.schema import Schema
from tasks.preprocessing.categories import CategoryEncoder
from tasks.preprocessing.numbers import (
    DATE_WIDTH,
    Chunks,
    ColumnDifferences,
    DiscreteValueEncoder,
    NumberScaler,
    RangeDetector,
    encode_dates,
    measure_column_ranges,
)
from tasks.preprocessing.onnx_graph import OnnxValue
from tasks.runtime.logs import logger
from tasks.storage.row_keys import LevelKeys, compute_entry_keys, unpack_levels
from tasks.storage.shards import Features

MIN_SAMPLE_ROWS = 512
MAX_NUMBER_SAMPLE_ROWS = 1 << 15  # Categories have no such limit, because rare levels need many rows.
MAX_SAMPLE_VALUES = 1 << 23
MIN_DISTINCT_FRACTION = 0.9  # of the rows. With fewer distinct rows, copies are dropped before a category is fitted.

# The keys of each encoder's arrays in a stored model, in the order of its fields.
_STORED_KEYS: dict[type, tuple[str, ...]] = {
    ColumnDifferences: ("first", "second", "slope"),
    NumberScaler: ("centre", "factor", "bent", "bends", "flagged", "indicators"),
    DiscreteValueEncoder: ("columns", "values", "weights"),
    RangeDetector: ("low", "high", "limit"),
    CategoryEncoder: ("common", "weights", "profiled", "profiles"),
}


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """Encodes stored rows, whose columns are numbers, then dates in seconds, then levels."""

    differences: ColumnDifferences
    scaler: NumberScaler  # of the numbers, the dates and the differences
    discrete_values: DiscreteValueEncoder  # of the numbers
    range_detector: RangeDetector  # of the numbers only, because later dates are expected
    date_count: int
    categories: tuple[CategoryEncoder, ...]
    depends_on_labels: bool = False  # Other labels could have given another fit. A model does not store this.

    @property
    def width(self) -> int:
        """The number of output features."""
        return self.scaler.width + len(self.discrete_values.columns) + self._date_and_category_width

    @property
    def level_keys(self) -> list[LevelKeys]:
        """For each categorical column, the levels whose encoding is not zero."""
        return [np.union1d(category.indicator_levels, category.encoded_levels) for category in self.categories]

    @classmethod
    def fit(cls, training: LabeledRows, is_required: bool = True) -> Self:
        """Fit on training rows that have one label each. Unless `is_required`, the width may be 0."""
        schema = training.features.schema
        numeric_columns = slice(schema.level_columns.start)
        sample_size = max(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // max(1, numeric_columns.stop))
        sample = training.sample_rows(min(MAX_NUMBER_SAMPLE_ROWS, sample_size))
        numbers = load_columns(sample, numeric_columns)
        differences, has_collinear_columns = ColumnDifferences.fit(numbers, sample.labels)
        numbers = differences.apply(numbers)

        def iter_chunks() -> Chunks:
            for indices, chunk in training.iter_chunks():
                yield indices, differences.apply(slice_dense_columns(chunk, numeric_columns))

        ranges = measure_column_ranges(iter_chunks())
        scaler = NumberScaler.fit(numbers, ranges)
        if scaler.is_outlier(np.array([ranges.low, ranges.high])).any():
            outliers = np.concatenate([indices[scaler.is_outlier(chunk)] for indices, chunk in iter_chunks()])
            _report_outliers(training.select_rows(outliers))
        scaler = scaler.fit_indicator_weights(iter_chunks(), training.labels)
        scaled = scaler.apply(numbers)[:, : numeric_columns.stop - schema.date_column_count]
        discrete_values = DiscreteValueEncoder.fit(scaled, sample.labels)
        categories = _fit_categories(training)
        range_detector = RangeDetector.fit(scaled)
        has_indicators = len(scaler.indicator_columns) or len(discrete_values.columns) or categories
        depends_on_labels = bool(has_collinear_columns or has_indicators)
        date_count = schema.date_column_count
        encoder = cls(differences, scaler, discrete_values, range_detector, date_count, categories, depends_on_labels)
        if is_required and not encoder.width:
            raise InputError("no column can predict the class: every column is a category with only rare levels")
        return encoder

    def apply(self, stored: np.ndarray) -> Floats:
        """Encode stored rows as [rows, width]."""
        numbers = self._scale_numbers(stored)
        if len(self.discrete_values.columns):
            numbers = np.hstack([numbers, self.discrete_values.apply(numbers)])
        return self._append_dates_and_categories(numbers, stored)

    def apply_unscaled(self, stored: np.ndarray, impute: bool) -> np.ndarray:
        """Encode dates and categories but keep the numbers. With `impute`, NaN becomes the column's center."""
        numbers = stored[:, : self._level_start].astype(np.result_type(stored, np.float32))
        if impute:
            numbers = np.where(np.isnan(numbers), self.scaler.center[: self._level_start], numbers)
        limit = float(np.finfo(np.float32).max)  # scikit-learn's trees convert their input to float32.
        return self._append_dates_and_categories(numbers.clip(-limit, limit), stored)

    def compute_inlier_weights(self, stored: np.ndarray) -> Floats:
        """Return the range detector's weight for each stored row."""
        scaled = self._scale_numbers(stored)[:, : len(self.range_detector.low)]
        return np.asarray(self.range_detector.compute_inlier_weights(scaled)[:, 0])

    def to_onnx(
        self, numbers: OnnxValue | None, categories: Sequence[tuple[OnnxValue, Mapping[str, int]]]
    ) -> tuple[OnnxValue, OnnxValue | None]:
        """Add `apply` and `compute_inlier_weights` to a graph, and return their outputs.

        `numbers` has the numbers and the dates as float64 [rows, columns], if the table has any. `categories` has, for
        each categorical column, its strings [rows] and the level key of each known string.
        """
        parts = []
        inlier_weights = None
        if numbers:
            scaled = self.scaler.to_onnx(self.differences.apply(numbers))
            parts.append(scaled)
            if len(self.discrete_values.columns):
                parts.append(self.discrete_values.apply(scaled))
            parts += [encode_dates(numbers.take([column], 1)) for column in self._date_columns]
            if number_count := len(self.range_detector.low):
                inlier_weights = self.range_detector.compute_inlier_weights(scaled.take(np.arange(number_count), 1))
        for encoder, (cells, spelling_keys) in zip(self.categories, categories, strict=True):
            if encoder.width:
                parts.append(encoder.to_onnx(cells, spelling_keys))
        return parts[0].graph.concatenate(parts), inlier_weights

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays of all encoders, by their keys in a stored model."""
        encoders: dict[str, object] = {
            "differences": self.differences,
            "numbers": self.scaler,
            "grades": self.discrete_values,
            "reach": self.range_detector,
            **{f"category{index}": encoder for index, encoder in enumerate(self.categories)},
        }
        return {
            f"{prefix}.{key}": array
            for prefix, encoder in encoders.items()
            for key, array in zip(_STORED_KEYS[type(encoder)], vars(encoder).values(), strict=True)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], schema: Schema) -> Self:
        """Invert `to_arrays`."""

        def load[Encoder](encoder_type: type[Encoder], prefix: str) -> Encoder:
            return encoder_type(*(arrays[f"{prefix}.{key}"] for key in _STORED_KEYS[encoder_type]))

        return cls(
            load(ColumnDifferences, "differences"),
            load(NumberScaler, "numbers"),
            load(DiscreteValueEncoder, "grades"),
            load(RangeDetector, "reach"),
            schema.date_column_count,
            tuple(load(CategoryEncoder, f"category{index}") for index in range(schema.category_column_count)),
        )

    @property
    def _level_start(self) -> int:
        return len(self.scaler.center) - len(self.differences.slopes)

    @property
    def _date_columns(self) -> range:
        return range(self._level_start - self.date_count, self._level_start)

    @property
    def _date_and_category_width(self) -> int:
        return DATE_WIDTH * self.date_count + sum(category.width for category in self.categories)

    def _scale_numbers(self, stored: np.ndarray) -> Floats:
        return self.scaler.apply(self.differences.apply(stored[:, : self._level_start]))

    def _append_dates_and_categories(self, numbers: np.ndarray, stored: np.ndarray) -> np.ndarray:
        if not self._date_and_category_width:
            return numbers
        start = numbers.shape[1]
        out = np.zeros((len(stored), start + self._date_and_category_width), numbers.dtype)
        out[:, :start] = numbers
        for column in self._date_columns:
            out[:, start : start + DATE_WIDTH] = encode_dates(stored[:, column, None])
            start += DATE_WIDTH
        for category, levels in zip(self.categories, stored.T[self._level_start :], strict=True):
            keys, folds = unpack_levels(levels)
            category.apply(keys, folds, out[:, start : start + category.width])
            start += category.width
        return out


def _fit_categories(training: LabeledRows) -> tuple[CategoryEncoder, ...]:
    columns = training.features.schema.level_columns
    if not columns:
        return ()
    sample = training.sample_rows(max(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(columns)))
    distinct_rows = np.sort(np.unique(sample.row_keys, return_index=True)[1])
    encoders = []
    for column, levels in zip(columns, load_columns(sample, slice(columns.start, columns.stop)).T, strict=True):
        keys, folds = unpack_levels(levels)
        # An identifier would seem to predict the class in copies of a row, so copies count once. But if the other
        # columns alone do not distinguish the rows, equal rows are not copies.
        rows: Indices | slice = slice(None)
        if len(distinct_rows) < MIN_DISTINCT_FRACTION * len(sample):
            other_keys = sample.row_keys[distinct_rows] - compute_entry_keys(np.array(column), keys[distinct_rows])
            if len(np.unique(other_keys)) >= MIN_DISTINCT_FRACTION * len(distinct_rows):
                rows = distinct_rows
        encoders.append(CategoryEncoder.fit(keys[rows], folds[rows], sample.labels[rows]))
    return tuple(encoders)


def load_columns(rows: LabeledRows, columns: slice) -> np.ndarray:
    """Return the stored `columns` of `rows` as a dense array."""
    return np.concatenate([slice_dense_columns(chunk, columns).copy() for _, chunk in rows.iter_chunks()])


def slice_dense_columns(chunk: Features, columns: slice) -> np.ndarray:
    """Return dense columns. A table with text columns is stored sparse."""
    return np.asarray(chunk[:, columns].toarray() if sparse.issparse(chunk) else chunk[:, columns])


def _report_outliers(outliers: LabeledRows) -> None:
    names = (
        f"data row {index + 1} (id {row_id})" if row_id == str(index) else f"id {row_id}"
        for index, row_id in zip(outliers.row_indices, outliers.read_ids().to_pylist(), strict=True)
    )
    logger.warning(f"outlier values are clipped in {len(outliers):,} of the rows: {format_items(names, 5)}")
