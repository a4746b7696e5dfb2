"""The totals from which a model's scores on labeled rows are computed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa

from codebooks.arrays import Floats, Indices
from codebooks.decoding.decoder import Decoder
from codebooks.margin_scoring import Margins
from tasks.datasets.labels import build_tag_sets, count_labels, find_class_indices
from tasks.datasets.unseen import report_unseen_classes
from tasks.metrics.accumulators import TOP_K, ClassCounts, SingleLabelAccumulator, TagAccumulator, compute_class_scores
from tasks.metrics.decision_rule import create_accumulator
from tasks.metrics.records import EvaluationScores, ExcludedCounts
from tasks.metrics.scored_rows import build_scored_rows, compute_hits
from tasks.model.input_rows import InputSummary

_RETAINED_COLUMNS = ("label", "predicted", "probability", "labels", "predicted_labels")


class EvaluationTotals:
    """Accumulates labeled rows. The totals of an input's partitions merge.

    Args:
        decoder: Ranks the classes.
        threshold: If set, the rows whose confidence reaches it are also counted separately.
        accepts_sets: `DecisionRule.accepts_sets`.

    Attributes:
        retained_rows: The scored rows that were added with their ids. `true_label` is the label as it was read.
    """

    def __init__(self, decoder: Decoder, threshold: float | None = None, accepts_sets: bool = False) -> None:
        self.accumulator = create_accumulator(decoder)
        self.retained_rows: list[pa.Table] = []
        self._class_sizes: Counter[str] = Counter()
        self._unseen_tags: dict[str, int] = {}  # as in `build_tag_sets`
        self._threshold = threshold
        self._accepts_sets = accepts_sets
        self._row_counts: Counter[str] = Counter()  # of "all", "accepted", and accepted and "correct" rows
        self._accepted_counts: Any = 0  # `ClassCounts` of the accepted rows, as one array

    def add_chunk(
        self,
        margins: Margins,
        labels: pa.Array,
        inlier_weights: Floats | None,
        classes: pa.Array,
        ids: pa.Array | None = None,
    ) -> None:
        """Add rows with the string `labels`, given the model's `classes`. With `ids`, also retain their predictions."""
        self._class_sizes.update(count_labels(labels))
        if isinstance(self.accumulator, TagAccumulator):
            set_indices, tag_sets = build_tag_sets(labels, classes, self._unseen_tags)
            rows = self.accumulator.add_chunk(margins, tag_sets[set_indices], inlier_weights)
        else:
            rows = self._add_single_labels(margins, find_class_indices(labels, classes), inlier_weights)
        if self._threshold is not None:
            self._add_accepted_rows(rows, self._threshold, len(classes))
        if ids is not None:
            columns = {name: rows[name] for name in _RETAINED_COLUMNS if name in rows.column_names}
            self.retained_rows.append(pa.table({"id": ids.cast(pa.string()), "true_label": labels, **columns}))

    def merge(self, other: Self) -> None:
        """Add the totals of the next partition."""
        self._class_sizes.update(other._class_sizes)
        self._row_counts.update(other._row_counts)
        self._accepted_counts += other._accepted_counts
        self.retained_rows += other.retained_rows
        accumulator = self.accumulator
        if isinstance(accumulator, TagAccumulator):
            class_count = accumulator.decoder.codebook.class_count
            offsets = [self._unseen_tags.setdefault(tag, len(self._unseen_tags)) for tag in other._unseen_tags]
            tag_indices = np.append(np.arange(class_count), class_count + np.array(offsets, int))
            accumulator.merge(cast(TagAccumulator, other.accumulator), tag_indices)
        else:
            accumulator.merge(cast(SingleLabelAccumulator, other.accumulator))

    def compute_scores(
        self, classes: list[str], summary: InputSummary, by_class: bool, names: Sequence[str] = ()
    ) -> EvaluationScores:
        """Return the scores under the keys of metrics.json, and warn about classes that are not in `classes`."""
        has_tags = isinstance(self.accumulator, TagAccumulator)
        excluded: ExcludedCounts = {
            "unseen_classes": report_unseen_classes(summary.name, self._class_sizes, classes, has_tags),
            "unseen_features": len(summary.unseen_features),
            "skipped": summary.error_count + summary.ignored_count,
        }
        scores = cast(EvaluationScores, {**self.accumulator.compute_scores(), **excluded})
        if self._threshold is not None:
            counts = self._row_counts
            scores["acceptance_threshold"] = self._threshold
            scores["coverage"] = counts["accepted"] / counts["all"]
            scores["accepted_precision"] = counts["correct"] / counts["accepted"] if counts["accepted"] else None
        if not by_class:
            return scores
        scores["by_class"] = compute_class_scores(classes, self.accumulator.get_class_counts())
        for index, label in enumerate(classes):
            class_scores = scores["by_class"].get(label)
            if class_scores and self._threshold is not None:
                actual, predicted, correct = self._accepted_counts[:, index].tolist()
                class_scores["coverage"] = actual / class_scores["rows"] if class_scores["rows"] else None
                class_scores["accepted_precision"] = correct / predicted if predicted else None
            if class_scores and names:
                class_scores["name"] = names[index]
        return scores

    def _add_single_labels(self, margins: Margins, labels: Indices, inlier_weights: Floats | None) -> pa.Table:
        """Add the rows of known classes to the accumulator, and return all rows as scored rows."""
        assert isinstance(self.accumulator, SingleLabelAccumulator)
        is_unseen = labels < 0
        tables = []
        if not is_unseen.all():
            weights = None if inlier_weights is None else inlier_weights[~is_unseen]
            tables.append(self.accumulator.add_chunk(margins[~is_unseen], labels[~is_unseen], weights))
        if not is_unseen.any():
            return tables[0]
        weights = None if inlier_weights is None else inlier_weights[is_unseen]
        ranking = self.accumulator.decoder.rank_classes(margins[is_unseen], TOP_K, inlier_weights=weights)
        tables.append(build_scored_rows(labels[is_unseen], ranking, np.zeros(is_unseen.sum(), int)))
        input_indices = np.argsort(is_unseen, kind="stable")
        return pa.concat_tables(tables, promote_options="permissive").take(np.argsort(input_indices))

    def _add_accepted_rows(self, rows: pa.Table, threshold: float, class_count: int) -> None:
        """Count the rows that `predict` accepts. One of an unseen class is an error."""
        confidences = np.asarray(rows["set_probability" if self._accepts_sets else "probability"])
        accepted = rows.filter(confidences >= threshold)
        hits = np.asarray(accepted["is_exact_set"]) if self._accepts_sets else compute_hits(accepted)
        self._row_counts.update(all=len(rows), accepted=len(accepted), correct=int(hits.sum()))
        self._accepted_counts += np.array(ClassCounts.from_scored_rows(accepted, class_count))
