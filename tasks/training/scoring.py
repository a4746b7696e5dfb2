"""Decode held-out rows in partitions, and merge the partitions' totals and predictions in row order."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from codebooks.arrays import Doubles, Floats
from codebooks.decoding.decoder import TagDecoder
from tasks.datasets.unseen import report_out_of_range_rows
from tasks.metrics.accumulators import MAX_LOG_LOSS, TagAccumulator
from tasks.metrics.decision_rule import Accumulator, DecisionRule, create_accumulator
from tasks.runtime.executor import Executor
from tasks.runtime.progress import ProgressBar
from tasks.subsets.subset import DatasetSubset
from tasks.training.margins import HeldOutRows

CLASSES_PER_PARTITION_ROW = 128  # A partition's totals grow with the classes, so its minimum row count does too.


class PartScores(NamedTuple):
    """The result of decoding a held-out part, or a partition of one."""

    totals: Accumulator
    table: pa.Table  # the scored rows, in order
    hit_counts: Counter[str]  # of the other decoders


def score_part(
    part: str, rows: HeldOutRows, rule: DecisionRule, executor: Executor, other_decoders: Collection[str] = ()
) -> PartScores:
    """Score the "validation" or "test" `part` with the decoder of `rule`, and count the hits of `other_decoders`."""
    decoder = rows.groups[0].build_decoder(rule)
    totals = create_accumulator(decoder)
    tables = []
    hit_counts: Counter[str] = Counter()
    inlier_weights = []
    function = partial(_score_partition, rule, other_decoders)
    min_rows = 1 + decoder.codebook.class_count // CLASSES_PER_PARTITION_ROW
    with ProgressBar("decode", len(rows.subset), f"{part} rows") as progress:
        for scores, weights in rows.map_partitions(function, executor, min_rows):
            totals.merge(scores.totals)  # type: ignore[arg-type]  # both have the type that `rule` determines
            tables.append(scores.table)
            hit_counts.update(scores.hit_counts)
            inlier_weights.append(weights)
            progress.update(len(scores.table))
    report_out_of_range_rows(f"the {part} data", inlier_weights)
    table = pa.concat_tables(tables)
    return PartScores(totals, table.add_column(1, "is_test", pa.repeat(part == "test", len(table))), hit_counts)


def _score_partition(
    rule: DecisionRule, other_decoders: Collection[str], rows: HeldOutRows
) -> tuple[PartScores, Floats | None]:
    subset = rows.subset
    inlier_weights = _compute_inlier_weights(subset)
    totals = create_accumulator(rows.groups[0].build_decoder(rule))
    hit_counts: Counter[str] = Counter()
    chunks = []
    for group in rows.groups:
        totals.decoder = group.build_decoder(rule)
        decoders = {name: group.build_decoder(rule, name) for name in other_decoders}
        for positions, margins in group.iter_chunks():
            truth = subset.get_ground_truth(positions)
            weights = None if inlier_weights is None else inlier_weights[positions]
            chunks.append(totals.add_chunk(margins, truth, weights))
            for name, decoder in decoders.items():
                hit_counts[name] += int(np.count_nonzero(decoder.predict_classes(margins) == truth))
    table = pa.concat_tables(chunks).take(np.argsort(np.concatenate([group.positions for group in rows.groups])))
    return PartScores(totals, table.add_column(0, "id", subset.read_ids()), hit_counts), inlier_weights


def _compute_inlier_weights(subset: DatasetSubset) -> Floats | None:
    if not subset.preprocessor.table:  # Only tables have range checks, so other features need not be read.
        return None
    weights = [np.asarray(subset.preprocessor.compute_inlier_weights(chunk)) for _, chunk in subset.iter_chunks()]
    return np.concatenate(weights)


def score_sample(rows: HeldOutRows, rules: Sequence[DecisionRule]) -> list[Doubles]:
    """Return only the accuracy and the log loss of `rows`, for each of `rules`."""
    return [_sum_hits_and_losses(rule, rows) / len(rows.subset) for rule in rules]


def _sum_hits_and_losses(rule: DecisionRule, rows: HeldOutRows) -> Doubles:
    totals = np.zeros(2)
    for group in rows.groups:
        decoder = group.build_decoder(rule)
        for positions, margins in group.iter_chunks():
            truth = rows.subset.get_ground_truth(positions)
            if isinstance(decoder, TagDecoder):
                accumulator = TagAccumulator(decoder)
                accumulator.add_chunk(margins, truth)
                scores = accumulator.compute_scores()
                totals += np.multiply([scores["accuracy"], scores["log_loss"]], len(positions))
            else:
                ranking = decoder.rank_classes(margins, 1, truth)
                totals += np.sum(ranking.classes[:, 0] == truth), np.minimum(ranking.log_losses, MAX_LOG_LOSS).sum()
    return totals
