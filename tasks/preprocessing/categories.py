"""Categorical columns: indicators for the frequent levels, and a target encoding for all levels.

The target encoding of a level is the difference between its class distribution and that of all rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import Floats, Indices
from tasks.preprocessing.onnx_graph import ML_DOMAIN, OnnxValue
from tasks.storage.row_keys import ENCODING_FOLD_COUNT, LevelKeys

MAX_ONE_HOT_LEVELS = 32  # A column with at most this many levels has only indicators.
FREQUENT_LEVEL_ROWS = 50  # In other columns, a level needs this many rows for an indicator,
FREQUENT_LEVEL_FRACTIONS = (0.002, 0.01)  # clipped to these fractions of all rows.
MAX_ENCODING_WIDTH = 64  # With more classes, the target encoding is a random projection.
MAX_ENCODING_VALUES = 1 << 20  # for one fold of one column. The rarest levels are not encoded.
MAX_ENCODING_ENERGY = 16  # the mean squared norm of a row's encoding, where a scaled number has 1

PRIOR_STRENGTHS = np.logspace(-1, 4, 11)  # pseudo-counts of the Dirichlet prior on a level's class distribution
MIN_LOG_BAYES_FACTOR = 5  # Noise reaches it with a probability below e^-5.
RARE_INDICATOR_FRACTION = 0.2  # of the rows. Rarer indicators identify rows, so heads can memorize their labels.
UNINFORMATIVE_WEIGHT = 0.01  # It is not 0, because an indicator may interact with another column.


@dataclass(frozen=True, eq=False)
class CategoryEncoder:
    """Encodes one categorical column. A level that is not in the training rows is encoded as zeros."""

    indicator_levels: LevelKeys  # ascending
    indicator_weights: Floats
    encoded_levels: LevelKeys  # ascending
    # [1 + folds, encoded levels + 1, width]. Entry 0 is fitted on all training rows. A training row uses the entry
    # that was fitted without its own fold, because its label would otherwise leak into its features.
    target_encodings: NDArray[np.float16]

    @property
    def width(self) -> int:
        """The number of output features."""
        return len(self.indicator_levels) + int(self.target_encodings.shape[2])

    @classmethod
    def fit(cls, keys: LevelKeys, folds: Indices, labels: Indices) -> Self:
        """Fit on the level key, the encoding fold and the class index of each row."""
        levels, level_indices, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        has_many_levels = len(levels) > MAX_ONE_HOT_LEVELS
        min_size = np.clip(FREQUENT_LEVEL_ROWS / len(keys), *FREQUENT_LEVEL_FRACTIONS) * len(keys)
        is_frequent = sizes >= max(2, min_size if has_many_levels else 0)
        labels = np.unique(labels, return_inverse=True)[1]
        class_sizes = np.bincount(labels)

        def count_without_fold(fold: int) -> sparse.csr_array:
            return sparse.csr_array((mask_without_fold(folds, fold).astype(np.float32), (level_indices, labels)))

        counts = count_without_fold(0)  # [levels, classes]
        weights = compute_indicator_weights(counts[is_frequent], class_sizes)
        prior_strength = select_prior_strength(counts, class_sizes) if has_many_levels else None
        if prior_strength is None:
            return cls(levels[is_frequent], weights, levels[:0], np.zeros((1 + ENCODING_FOLD_COUNT, 1, 0), np.float16))
        class_vectors = create_class_vectors(class_sizes / len(labels))
        width = class_vectors.shape[1]
        kept = np.sort(np.argsort(-sizes, kind="stable")[: MAX_ENCODING_VALUES // width])
        encodings = np.zeros((1 + ENCODING_FOLD_COUNT, len(kept) + 1, width), np.float32)
        for fold in range(1 + ENCODING_FOLD_COUNT):
            counts = count_without_fold(fold)[kept]
            encodings[fold, :-1] = counts @ class_vectors / (counts.sum(1) + prior_strength)[:, None]
        energy = np.square(encodings[0, :-1]).sum(1) @ sizes[kept] / len(keys)
        encodings *= np.sqrt(min(width - 1, MAX_ENCODING_ENERGY) / energy)
        return cls(levels[is_frequent], weights, levels[kept], encodings.astype(np.float16))

    def apply(self, keys: LevelKeys, folds: Indices, out: Floats) -> None:
        """Write the encoding of each row to `out` [rows, width], which must be zeros."""
        indicator_count = len(self.indicator_levels)
        indices = _find_level_indices(self.indicator_levels, keys)
        rows = np.flatnonzero(indices < indicator_count)
        out[rows, indices[rows]] = self.indicator_weights[indices[rows]]
        if len(self.encoded_levels):
            out[:, indicator_count:] = self.target_encodings[folds, _find_level_indices(self.encoded_levels, keys)]

    def to_onnx(self, cells: OnnxValue, spelling_keys: Mapping[str, int]) -> OnnxValue:
        """Encode strings [rows] by a lookup table. A string that is not in `spelling_keys` gets its last row, zeros."""
        count = len(spelling_keys)
        table = np.zeros((count + 1, self.width), np.float32)
        self.apply(np.array(list(spelling_keys.values()), np.int64), np.zeros(count, np.intp), table[:-1])
        attributes: dict[str, Any] = {"keys_strings": list(spelling_keys), "values_int64s": list(range(count))}
        attributes |= {"domain": ML_DOMAIN, "default_int64": -1}
        indices = cells.graph.add_node("LabelEncoder", cells, dtype=np.int64, **attributes)
        return cells.graph.add_constant(table).take(indices, 0)


def _find_level_indices(levels: LevelKeys, keys: LevelKeys) -> Indices:
    """Return the index of each key in the ascending `levels`, or `len(levels)` if it is absent."""
    indices = np.searchsorted(levels, keys)
    return np.where(np.append(levels, -1)[indices] == keys, indices, len(levels))


def mask_without_fold(folds: Indices, fold: int) -> NDArray[np.bool]:
    """Select the rows that fit the encoding for `fold`: those of other folds, or all rows for fold 0."""
    return np.asarray((folds != fold) | (fold == 0))


def create_class_vectors(class_fractions: NDArray[np.float64]) -> Floats:
    """Return one-hot or random vectors [classes, width], centered so that their mean over the rows is 0."""
    class_count = len(class_fractions)
    if class_count <= MAX_ENCODING_WIDTH:
        vectors = np.eye(class_count)
    else:
        vectors = np.random.default_rng(0).normal(size=(class_count, MAX_ENCODING_WIDTH))
    return np.asarray(vectors - class_fractions @ vectors, np.float32)


def select_prior_strength(counts: sparse.csr_array, class_sizes: np.ndarray) -> float | None:
    """Return the most likely prior strength for `counts` [levels, classes], or None if levels are uninformative."""
    evidence = _compute_log_bayes_factors(counts, class_sizes).sum(1)
    return float(PRIOR_STRENGTHS[evidence.argmax()]) if evidence.max() > MIN_LOG_BAYES_FACTOR else None


def compute_indicator_weights(counts: sparse.csr_array, class_sizes: np.ndarray) -> Floats:
    """Return a small weight for each rare and uninformative indicator in `counts` [indicators, classes], else 1.

    Indicators that are not significant individually are tested jointly.
    """
    evidence = _compute_log_bayes_factors(counts, class_sizes)
    is_rare = counts.sum(1) < RARE_INDICATOR_FRACTION * class_sizes.sum()
    is_candidate = is_rare & (evidence.max(0) < MIN_LOG_BAYES_FACTOR)
    is_uninformative = is_candidate & (evidence[:, is_candidate].sum(1).max() < MIN_LOG_BAYES_FACTOR)
    return np.where(is_uninformative, UNINFORMATIVE_WEIGHT, 1).astype(np.float32)


def _compute_log_bayes_factors(counts: sparse.csr_array, class_sizes: np.ndarray) -> NDArray[np.float64]:
    """Return [priors, levels]: the log ratio of the Dirichlet-multinomial likelihood to the pooled multinomial one."""
    from scipy.special import gammaln  # Prediction does not need it.

    entries = counts.tocoo()
    entry_counts = entries.data.astype(np.float64)
    fractions = class_sizes[entries.col] / class_sizes.sum()
    sizes = counts.sum(1).astype(np.float64)
    evidence = np.empty((len(PRIOR_STRENGTHS), len(sizes)))
    for index, prior in enumerate(PRIOR_STRENGTHS):
        terms = gammaln(entry_counts + prior * fractions) - gammaln(prior * fractions)
        terms -= entry_counts * np.log(fractions)
        evidence[index] = np.bincount(entries.row, terms, len(sizes)) - gammaln(sizes + prior) + gammaln(prior)
    return evidence
