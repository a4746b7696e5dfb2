"""What differs between two models' predictions for the same rows: the scores of classes, and the rows that flipped."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tasks.datasets.labels import compute_class_key, count_labels, split_tags
from tasks.metrics.accumulators import ClassCounts
from tasks.metrics.scored_rows import compute_hits


class ModelPredictions(NamedTuple):
    """A model's predictions for labeled rows."""

    name: str
    classes: list[str]
    rows: pa.Table  # as in `EvaluationTotals.retained_rows`

    @property
    def has_tags(self) -> bool:
        """Whether a row may have several labels."""
        return "labels" in self.rows.column_names

    def count_true_labels(self) -> dict[str, int]:
        """Return the row count of each true label."""
        return count_labels(self.rows["true_label"].combine_chunks())

    def compute_class_scores(self, class_sizes: Counter[str]) -> dict[str, tuple[float, float]]:
        """Return the recall and the F1 of each class key in `class_sizes`. A class that the model lacks has 0."""
        _, predicted, correct = ClassCounts.from_scored_rows(self.rows, len(self.classes))
        scores = dict.fromkeys(class_sizes, (0.0, 0.0))
        for index in np.flatnonzero(correct):
            key = compute_class_key(self.classes[index])
            size = class_sizes[key]
            scores[key] = float(correct[index] / size), float(2 * correct[index] / (size + predicted[index]))
        return scores


def compare_classes(reference: ModelPredictions, model: ModelPredictions) -> list[dict[str, Any]]:
    """Return a record for each true class, from the largest loss to the largest gain in rows.

    `change` is that of the recall; or for tags, whose recall depends on their thresholds, that of the F1.
    """
    class_sizes: Counter[str] = Counter()
    for label, size in reference.count_true_labels().items():
        class_sizes[compute_class_key(label)] += size
    reference_scores = reference.compute_class_scores(class_sizes)
    records: list[dict[str, Any]] = []
    for key, (recall, f1) in model.compute_class_scores(class_sizes).items():
        reference_recall, reference_f1 = reference_scores[key]
        change = f1 - reference_f1 if model.has_tags else recall - reference_recall
        scores = {"reference_recall": reference_recall, "recall": recall, "reference_f1": reference_f1, "f1": f1}
        records.append({"run": model.name, "class": key, "rows": class_sizes[key], **scores, "change": change})
    return sorted(records, key=lambda record: (record["change"] * record["rows"], record["class"]))


def find_flipped_rows(reference: ModelPredictions, model: ModelPredictions) -> pa.Table:
    """Return the rows whose top label is right in only one model: broken ones first, then by descending probability."""
    hits = compute_hits(model.rows)
    indices = np.flatnonzero(hits != compute_hits(reference.rows))
    indices = indices[np.lexsort((-np.asarray(model.rows["probability"])[indices], hits[indices]))]
    labels = model.rows["true_label"].take(indices).combine_chunks()
    if model.has_tags:
        row_indices, tags = split_tags(labels)
        labels = pa.ListArray.from_arrays(np.searchsorted(row_indices, np.arange(len(labels) + 1)), tags)
    return pa.table(
        {
            "run": pa.repeat(model.name, len(indices)),
            "id": reference.rows["id"].take(indices),
            "change": pa.array(["broken", "fixed"]).take(hits[indices].astype(int)),
            "label": labels,
            "reference_predicted": pa.array(reference.classes).take(reference.rows["predicted"].take(indices)),
            "predicted": pa.array(model.classes).take(model.rows["predicted"].take(indices)),
            "probability": model.rows["probability"].take(indices),
        }
    )
