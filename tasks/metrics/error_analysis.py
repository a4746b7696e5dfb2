"""Break down the errors of one finished run."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks.arrays import Floats, Indices
from tasks.metrics.accumulators import ClassCounts
from tasks.metrics.scored_rows import CONFIDENCE_BINS, bin_probabilities, read_scored_rows
from tasks.storage.paths import StoragePath

MAX_WORST_CLASSES = 24
MAX_CONFUSIONS = 8
MAX_CONFUSION_EXAMPLES = 3
MAX_CONFIDENT_ERRORS = 6
MAX_LISTED_TAGS = 60
FREQUENCY_BOUNDS = (0, 1, 5, 20, 100, 1000)  # the minimum number of training rows of each group of tags


class TagRow(NamedTuple):
    """The scores of one tag, or the micro-averaged scores of several."""

    title: str
    size: int  # the tag's number of training rows, or the number of tags
    row_count: int
    precision: float | None
    recall: float | None
    f1: float


class TagAnalysis(NamedTuple):
    """The scores of a multi-label run's tags. Its size does not grow with their number."""

    tag_count: int  # of the tags that occur or are predicted
    by_frequency: list[TagRow]
    by_tag: list[TagRow]  # the most frequent tags, and of the others those with the most errors

    @classmethod
    def read(cls, run: StoragePath, subset: str, classes: list[str], training_sizes: Indices) -> Self | None:
        """Score the rows of `subset`. Return None if the run did not store its predicted tags."""
        rows = read_scored_rows(run, subset, ("labels", "predicted_labels"))
        if "predicted_labels" not in rows.column_names:
            return None
        counts = np.array(ClassCounts.from_scored_rows(rows, len(classes)))
        actual, predicted, correct = counts
        tags = np.flatnonzero(actual + predicted)
        tags = tags[np.argsort(-actual[tags], kind="stable")]
        error_counts = (actual + predicted - 2 * correct)[tags].astype(float)
        error_counts[: MAX_LISTED_TAGS // 2] = np.inf
        listed_tags = tags[np.sort(np.argsort(-error_counts, kind="stable")[:MAX_LISTED_TAGS])]
        by_frequency = []
        for low, high in zip(FREQUENCY_BOUNDS, (*FREQUENCY_BOUNDS[1:], np.inf), strict=True):
            members = tags[(low <= training_sizes[tags]) & (training_sizes[tags] < high)]
            title = f"{low:,} or more" if high == np.inf else f"{low} to {high - 1}" if low else "0"
            if len(members):
                by_frequency.append(_score_tags(title, len(members), *counts[:, members].sum(1).tolist()))
        by_tag = [_score_tags(classes[tag], int(training_sizes[tag]), *counts[:, tag].tolist()) for tag in listed_tags]
        return cls(len(tags), by_frequency, by_tag)


def _score_tags(title: str, size: int, actual: int, predicted: int, correct: int) -> TagRow:
    precision = correct / predicted if predicted else None
    recall = correct / actual if actual else None
    return TagRow(title, size, actual, precision, recall, 2 * correct / (actual + predicted))


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """The scored rows of one run. No method allocates an array of classes x classes."""

    classes: list[str]
    ids: pa.ChunkedArray
    labels: Indices  # -1 for a multi-label row without a known tag
    predicted: Indices
    probabilities: Floats  # of the predicted classes
    wrong_heads: Indices  # for each row, the number of heads with the wrong sign

    @classmethod
    def read(cls, run: StoragePath, subset: str, classes: list[str]) -> Self:
        """Read the rows of `subset`, which is "validation" or "test"."""
        names = ("label", "predicted", "probability", "wrong_heads")
        table = read_scored_rows(run, subset, ("id", *names))
        return cls(classes, table["id"].cast(pa.string()), *(np.asarray(table[name]) for name in names))

    @property
    def hits(self) -> NDArray[np.bool]:
        """Whether each row was classified correctly."""
        return np.asarray(self.labels == self.predicted)

    def count_corrections(self) -> tuple[int, int, int]:
        """Count the rows with a wrong head, those of them that decoding corrected, and the wrong heads in those."""
        has_error = self.wrong_heads > 0
        return int(has_error.sum()), int((has_error & self.hits).sum()), int(self.wrong_heads[self.hits].sum())

    def compute_reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean top probability, the accuracy and the row count of each non-empty confidence bin."""
        bins = bin_probabilities(self.probabilities)
        totals = np.array([np.bincount(bins, values, CONFIDENCE_BINS) for values in (self.probabilities, self.hits)])
        present_bins, row_counts = np.unique(bins, return_counts=True)
        confidences, accuracies = totals[:, present_bins] / row_counts
        return confidences, accuracies, row_counts

    def compute_precision_by_coverage(self) -> tuple[np.ndarray, np.ndarray]:
        """Return fractions of the rows, and the accuracy on each such fraction of the most confident rows."""
        correct_counts = np.cumsum(self.hits[np.argsort(-self.probabilities, kind="stable")])
        row_counts = np.unique(np.linspace(1, len(correct_counts), 201)[1:].astype(int))
        return row_counts / len(correct_counts), correct_counts[row_counts - 1] / row_counts

    def find_most_confident_errors(self) -> list[tuple[str, str, str, float]]:
        """Return (id, true class, predicted class, probability), by descending probability."""
        rows = np.flatnonzero(~self.hits & (self.labels >= 0))
        rows = rows[np.argsort(-self.probabilities[rows], kind="stable")[:MAX_CONFIDENT_ERRORS]]
        labels = [self.classes[index] for index in self.labels[rows]]
        predicted = [self.classes[index] for index in self.predicted[rows]]
        return list(zip(self.ids.take(rows).to_pylist(), labels, predicted, self.probabilities[rows], strict=True))

    def find_worst_classes(self) -> list[tuple[str, float, int]]:
        """Return (class, recall, row count), by ascending recall and then by descending row count."""
        present_classes, labels, row_counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        recalls = np.bincount(labels, self.hits) / row_counts
        return [
            (self.classes[present_classes[index]], float(recalls[index]), int(row_counts[index]))
            for index in np.lexsort((-row_counts, recalls))[:MAX_WORST_CLASSES]
            if recalls[index] < 1
        ]

    def find_confusions(self) -> list[tuple[str, str, int, list[str]]]:
        """Return (true class, predicted class, row count, ids of the most confident such rows), by descending count."""
        pair_keys = self.labels.astype(np.int64) * len(self.classes) + self.predicted
        pairs, counts = np.unique(pair_keys[~self.hits & (self.labels >= 0)], return_counts=True)
        confusions = []
        for index in np.argsort(-counts, kind="stable")[:MAX_CONFUSIONS]:
            rows = np.flatnonzero(pair_keys == pairs[index])
            ids = self.ids.take(rows[np.argsort(-self.probabilities[rows])[:MAX_CONFUSION_EXAMPLES]]).to_pylist()
            label, predicted = divmod(int(pairs[index]), len(self.classes))
            confusions.append((self.classes[label], self.classes[predicted], int(counts[index]), ids))
        return confusions
