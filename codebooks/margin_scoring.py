"""Containers for the heads' margins, the losses that compare margins with codewords, and top-k selection."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, override

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats, Integers, Labels

SHORTLIST_LENGTH = 20  # classes that get individual probabilities, where scoring all classes is too slow

Loss = Callable[[Floats], Floats]

# The argument z is a codeword's sign times the margin.
LOSSES: dict[str, Loss] = {
    "logistic": lambda z: np.maximum(-z, 0) + np.log1p(np.exp(-np.minimum(np.abs(z), 60))),  # faster than logaddexp
    "exponential": lambda z: np.exp(np.minimum(-z, 60)),
    "hinge": lambda z: np.maximum(1 - z, 0),
    "squared-hinge": lambda z: np.square(np.maximum(1 - z, 0)),
    "squared": lambda z: np.square(1 - z),
    "hamming": lambda z: (1 - np.sign(z)) / 2,
    "score-sum": np.negative,  # Gupta and Amin
    "posterior": lambda z: (1 - np.tanh(z / 2)) / 2,  # Hirasawa et al., equation (8): P(opposite sign)
}

# Closed forms of loss(-z) - loss(z), which is all that the scores of a code without zeros depend on.
_LOSS_DIFFERENCES: dict[Loss, Loss] = {
    LOSSES["logistic"]: lambda z: z,
    LOSSES["hinge"]: lambda z: z + z.clip(-1, 1),
    LOSSES["squared"]: lambda z: 4 * z,
    LOSSES["hamming"]: np.sign,
    LOSSES["score-sum"]: lambda z: 2 * z,
    LOSSES["posterior"]: lambda z: np.tanh(z / 2),
}


def compute_loss_differences(margins: Floats, loss: Loss) -> Floats:
    """Return loss(-margins) - loss(margins), which may be `margins` itself."""
    closed_form = _LOSS_DIFFERENCES.get(loss)
    return closed_form(margins) if closed_form else loss(-margins) - loss(margins)


class Margins(Protocol):
    """A matrix [rows, columns] of margins. Sparse heads compute only the entries that are requested."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | NDArray[np.bool]) -> "Margins": ...

    def to_dense(self) -> Floats:
        """Return all margins, [rows, columns]."""

    def get_spans(self, starts: Labels, width: int) -> Floats:
        """Return [rows, spans, width] margins from `starts` [rows, spans], unspecified past the last column."""

    def compute_centroid_cosines(self, classes: Labels) -> Floats | None:
        """Return each row's cosines to the centroids of `classes` [rows, candidates], if the model stores centroids."""


class DenseMargins(Margins):
    """Margins in an array [rows, columns]."""

    def __init__(self, values: Floats) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | NDArray[np.bool]) -> "DenseMargins":
        return DenseMargins(self.values[rows])

    @override
    def to_dense(self) -> Floats:
        return self.values

    @override
    def get_spans(self, starts: Labels, width: int) -> Floats:
        if starts.shape[1] == 1 and width == self.values.shape[1]:
            return self.values[:, None]
        columns = np.minimum(starts[..., None] + np.arange(width), self.values.shape[1] - 1)
        return np.asarray(self.values[np.arange(len(starts))[:, None, None], columns])

    @override
    def compute_centroid_cosines(self, classes: Labels) -> None:
        return None


def as_margins(margins: Floats | Margins) -> Margins:
    """Wrap an array in `DenseMargins`, and return other margins unchanged."""
    return DenseMargins(margins) if isinstance(margins, np.ndarray) else margins


class Shortlist(NamedTuple):
    """Each row's best classes, in descending order of score."""

    classes: Integers  # [rows, length]
    scores: Floats  # [rows, length]: the negative loss, up to a constant in each row


def find_top_indices(scores: Floats, count: int) -> Integers:
    """Return the indices [rows, count] of the highest scores, in descending order. Ties go to the lower index."""
    if count == 1:
        return np.asarray(scores.argmax(1, keepdims=True))
    if count > 32:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    remaining = scores.copy()
    indices = np.empty((len(scores), count), np.int64)
    for rank in range(count):
        indices[:, rank] = remaining.argmax(1)
        remaining[np.arange(len(remaining)), indices[:, rank]] = -np.inf
    return indices


def log_softmax[Array: (Floats, NDArray[np.float64])](logits: Array) -> Array:
    """Return the log-softmax of each row, without importing SciPy."""
    shifted: Array = logits - logits.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted
