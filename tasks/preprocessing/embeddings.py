"""Embeddings beside a table's columns: their standardization, and the weight of each kind of feature in a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import Floats, Indices
from tasks.datasets.features import LabeledRows
from tasks.preprocessing.vectors import SquareRoot, Standardize
from tasks.storage.row_keys import hash_splitmix64
from tasks.storage.shards import Features

SAMPLE_ROWS = 2048
MIN_SAMPLE_CLASSES = 64  # The sample has at most SAMPLE_ROWS / this many rows of a class, unless classes are fewer.
# A part's fraction of a row's energy, relative to that of the first embedding. None is 0, because a head that sees
# all rows, or interactions, may find a use that the sample does not show.
RELATIVE_ENERGIES = 4.0 ** np.arange(-5, 3)
RIDGE_PENALTY = 0.1  # for rows of unit energy
MIN_GAIN = 2  # in standard errors of the held-out loss, for a part to get more than the lowest energy
MIN_GAIN_FRACTION = 0.8  # of the highest gain. More energy lets one part dominate the distances between rows.
INVERSE_TEMPERATURES = 2 ** np.arange(0, 7, 0.5, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class EmbeddingEncoder:
    """Standardizes a backbone's features. A row without an image is stored as zeros, and is encoded as the mean."""

    mean: Floats
    factor: Floats
    has_square_root: NDArray[np.bool]  # [1]

    @classmethod
    def fit(cls, sample: np.ndarray, tap_widths: list[int]) -> Self:
        """Fit on stored features [rows, width]."""
        x = (sample[sample.any(1)] if sample.any() else sample).astype(np.float32)
        has_square_root = bool(x.min() >= 0)
        x = SquareRoot().apply(x) if has_square_root else x
        step = Standardize.fit_taps(x.mean(0, np.float64), x.var(0, np.float64), tap_widths)
        return cls(step.mean, step.factor, np.array([has_square_root]))

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.mean)

    def apply(self, stored: np.ndarray) -> Floats:
        """Return [rows, width]."""
        x = stored.astype(np.float32)
        is_missing = ~x.any(1)
        x = Standardize(self.mean, self.factor).apply(SquareRoot().apply(x) if self.has_square_root[0] else x)
        x[is_missing] = 0
        return np.asarray(x)


def sample_whole_classes(training: LabeledRows) -> LabeledRows:
    """Return at most `SAMPLE_ROWS` rows. With many classes, they are of a few, so that each still has several rows."""
    rng = np.random.default_rng(0)
    sizes = np.bincount(training.labels)
    order = rng.permutation(len(training))
    order = order[np.argsort(training.labels[order], kind="stable")]
    indices_in_class = np.arange(len(training)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = order[indices_in_class < SAMPLE_ROWS // min(len(sizes), MIN_SAMPLE_CLASSES)]
    class_priorities = rng.random(len(sizes)) ** (1 / np.maximum(sizes, 1))  # weighted sampling by class size
    order = order[np.argsort(-class_priorities[training.labels[order]], kind="stable")]
    return training.select_rows(np.sort(order[:SAMPLE_ROWS]))


def select_part_scales(parts: Sequence[Features], sample: LabeledRows, reference: int, discount: float = 1) -> Floats:
    """Return a factor for each of `parts`, such that the rows of `sample` have a mean squared norm of 1.

    Each part but `reference` gets the lowest energy that gives a ridge classifier most of its gain on held-out rows.
    The energies of the parts before `reference` are then multiplied by `discount`.
    """
    grams = [_compute_centered_gram(part) for part in parts]
    part_energies = np.array([np.trace(gram) / len(gram) for gram in grams])
    part_energies[part_energies < 1e-12] = 1
    labels = np.unique(sample.labels, return_inverse=True)[1]
    groups = sample.row_indices if sample.groups is None else sample.groups
    is_first_half = hash_splitmix64(groups.astype(np.uint64)) % 2 == 0
    energies = np.full(len(parts), RELATIVE_ENERGIES[0])
    energies[reference] = 1

    def compute_losses(index: int, energy: float) -> Floats:
        energies[index] = energy
        factors = energies / energies.sum() / part_energies
        gram = sum(np.float32(factor) * gram for factor, gram in zip(factors, grams, strict=True))
        return _compute_held_out_losses(np.asarray(gram, np.float32), labels, is_first_half)

    for index in reversed(range(len(parts))):
        if index == reference:
            continue
        if not 1 < is_first_half.sum() < len(labels) - 1:
            energies[index] = 1
            continue
        losses = np.array([compute_losses(index, energy) for energy in RELATIVE_ENERGIES])
        gains = losses[0] - losses
        mean_gains = gains.mean(1)
        best = np.argmax(mean_gains >= MIN_GAIN_FRACTION * mean_gains.max())
        is_significant = mean_gains[best] > MIN_GAIN * gains[best].std() / np.sqrt(len(labels))
        energies[index] = RELATIVE_ENERGIES[best if is_significant else 0]
    energies[:reference] = np.maximum(discount * energies[:reference], RELATIVE_ENERGIES[0])
    return np.asarray(np.sqrt(energies / energies.sum() / part_energies), np.float32)


def _compute_centered_gram(x: Features) -> Floats:
    gram = x @ x.T
    gram = np.asarray(gram.toarray() if sparse.issparse(gram) else gram, np.float32)
    gram -= gram.mean(0)
    gram -= gram.mean(1, keepdims=True)
    return gram


def _compute_held_out_losses(gram: Floats, labels: Indices, is_first_half: NDArray[np.bool]) -> Floats:
    """Return each row's log loss under ridge regression on the other half, at the best temperature."""
    from scipy import linalg  # Prediction does not need it.

    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    scores = np.empty_like(targets)
    for mask in (is_first_half, ~is_first_half):
        penalized = gram[mask][:, mask] + np.diag(np.full(mask.sum(), RIDGE_PENALTY, np.float32))
        prior = targets[mask].mean(0)
        coefficients = linalg.cho_solve(linalg.cho_factor(penalized, overwrite_a=True), targets[mask] - prior)
        scores[~mask] = gram[~mask][:, mask] @ coefficients + prior
    scores -= scores.max(1, keepdims=True)
    true_scores = scores[np.arange(len(labels)), labels]
    losses = [np.log(np.exp(scale * scores).sum(1)) - scale * true_scores for scale in INVERSE_TEMPERATURES]
    return np.asarray(min(losses, key=np.mean))
