"""Estimate which tags of multi-label rows are missing or wrong, from out-of-fold probabilities.

The model drops each true tag at one rate. It adds each other tag at a rate that is partly uniform and partly
proportional to the tag's frequency. Such errors do not depend on the features, so they show as a floor under the
error rate of the most confident predictions, which would otherwise keep falling. Those floors give the rates.
On real data a floor also has errors that recur for particular tags, and these show as its variation among the tags.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks.arrays import Doubles
from codebooks.decoding.decoder import TAG_LOGIT_RANGE, compute_tag_mask
from tasks.metrics.decision_rule import DecisionRule
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.training.margins import HeldOutRows

# The rate of additions shows only among each row's least probable tags, so all must be ranked. With more tags than
# this, only the decoder's shortlist is ranked, and only missing tags are found.
MAX_RANKED_TAGS = 1024
MIN_TAG_ROWS = 10  # Heads cannot learn a rarer tag, so its low probability is no evidence of an error.
MIN_MISSING_PROBABILITY = 0.2  # An absent tag below this cannot be more likely missing than not.
BIN_LOGITS = np.arange(TAG_LOGIT_RANGE[0], TAG_LOGIT_RANGE[1], 0.1)  # the lower edges
TOP_TAIL_FRACTION = 0.2  # of the present tags, which give the drop rate
BOTTOM_TAIL_FRACTION = 0.5  # of the ranked (row, tag) pairs, which give the rate of additions
MAX_RATE = 0.45
PRIOR_MEAN_RATE = 0.05  # of an exponential distribution
NOISE_FRACTIONS = np.linspace(0, 0.99, 100)  # of the errors in a tail
DECAY_RATES = np.geomspace(1, 8, 10)  # of its other errors, per logit. Calibration on noisy tags only lowers this to 1.
MAX_SCORE = 0.99  # The rates are estimates, so no error is certain.


class _TagEvidence(NamedTuple):
    histogram: Doubles  # [3, bins]: the ranked (row, tag) pairs, those that are present, and their tags' frequencies
    pairs: pa.Table  # the present tags and the plausible absent ones, with the columns row, tag, is_present and bin
    row_count: int


def score_tag_errors(rows: HeldOutRows, rule: DecisionRule, executor: Executor) -> pa.Table:
    """Return the present tags and the plausible absent ones, with the probability that each is wrong or missing.

    The columns are row (an index into `rows`), tag, is_present and score.
    """
    ranks_all_tags = len(rule.class_sizes) <= MAX_RANKED_TAGS
    if not ranks_all_tags:
        logger.warning(f"with over {MAX_RANKED_TAGS:,} labels, the audit lists missing labels but no wrong ones")
    histogram = np.zeros((3, len(BIN_LOGITS)))
    tables = []
    row_offset = 0
    for evidence in rows.map_partitions(partial(_collect_evidence, rule, ranks_all_tags), executor):
        histogram += evidence.histogram
        tables.append(evidence.pairs.set_column(0, "row", [np.asarray(evidence.pairs["row"]) + row_offset]))
        row_offset += evidence.row_count
    pairs = pa.concat_tables(tables)
    mean_frequency = float(np.mean(rule.class_sizes)) / rule.tagged_rows
    scores = _estimate_error_probabilities(histogram, mean_frequency, ranks_all_tags, _estimate_max_drop_rate(pairs))
    pair_scores = scores[np.asarray(pairs["is_present"], int), np.asarray(pairs["bin"])]
    return pairs.drop_columns("bin").append_column("score", [pair_scores.astype(np.float32)])


def _collect_evidence(rule: DecisionRule, ranks_all_tags: bool, rows: HeldOutRows) -> _TagEvidence:
    tag_counts = np.array(rule.class_sizes)
    bin_edges = 1 / (1 + np.exp(-BIN_LOGITS[1:]))
    histogram = np.zeros((3, len(BIN_LOGITS)))
    tables = []
    for group in rows.groups:
        decoder = group.build_decoder(rule)
        for positions, margins in group.iter_chunks():
            truth = rows.subset.get_ground_truth(positions)
            assert not isinstance(truth, np.ndarray)
            tags, probabilities, _ = decoder.rank_classes(margins, len(tag_counts) if ranks_all_tags else 1)
            bins = np.searchsorted(bin_edges, probabilities)
            is_present = compute_tag_mask(truth, tags)
            is_counted = tag_counts[tags] >= MIN_TAG_ROWS
            weights = None, is_present[is_counted], tag_counts[tags[is_counted]] / rule.tagged_rows
            histogram += [np.bincount(bins[is_counted], values, len(BIN_LOGITS)) for values in weights]
            is_candidate = is_present | (probabilities >= MIN_MISSING_PROBABILITY)
            pairs = np.nonzero(is_counted & is_candidate)
            columns = positions[pairs[0]].astype(int), tags[pairs].astype(np.int32), is_present[pairs], bins[pairs]
            tables.append(pa.table(columns, ["row", "tag", "is_present", "bin"]))
    return _TagEvidence(histogram, pa.concat_tables(tables), len(rows.subset))


def _estimate_max_drop_rate(pairs: pa.Table) -> float:
    """Return the part of the absence rate of the most probable `pairs` that all tags share.

    Each tag adds a rate of its own. If those follow an exponential distribution, their mean equals their
    standard deviation.
    """
    tags, is_present, bins = (np.asarray(pairs[name]) for name in ("tag", "is_present", "bin"))
    if not is_present.any():
        return MAX_RATE
    is_top = bins >= np.quantile(bins[is_present], 1 - TOP_TAIL_FRACTION)
    counts = np.bincount(tags[is_top])
    rate = 1 - is_present[is_top].mean()
    residuals = np.bincount(tags[is_top], ~is_present[is_top] - rate)
    sum_of_squares = (residuals**2 / np.maximum(counts, 1)).sum()
    # With equal rates, the sum is a multiple of a chi-squared variable. Only its excess over the mean plus
    # two standard deviations is significant.
    degrees_of_freedom = np.count_nonzero(counts) - 1
    chance_limit = rate * (1 - rate) * (degrees_of_freedom + 2 * np.sqrt(2 * degrees_of_freedom))
    return float(max(0, rate - np.sqrt(max(0, sum_of_squares - chance_limit) / counts.sum())))


def _estimate_error_probabilities(
    histogram: Doubles, mean_frequency: float, ranks_all_tags: bool, max_drop_rate: float
) -> Doubles:
    """Return, for each bin, the probability that an absent tag is missing and that a present one is wrong: [2, bins].

    Args:
        histogram: For each of `BIN_LOGITS`, the (row, tag) pairs, the present ones, and the sum of their frequencies.
        mean_frequency: The fraction of the rows that the average tag has.
        ranks_all_tags: Whether `histogram` has all pairs. If not, the rate of additions is taken as 0.
        max_drop_rate: The upper limit of the estimated rate at which true tags were dropped.
    """
    from scipy.optimize import isotonic_regression

    scores = np.zeros((2, len(BIN_LOGITS)))
    is_used = histogram[0] > 0
    if not histogram[1].any():
        return scores
    logits = BIN_LOGITS[is_used]
    counts, present, frequencies = histogram[:, is_used]
    is_top = np.cumsum(present) > (1 - TOP_TAIL_FRACTION) * present.sum()
    drop_rates = _estimate_noise_rates(is_top, -logits, counts, counts - present, np.ones((1, len(logits))))
    drop_rates = np.minimum(drop_rates, max_drop_rate)
    is_bottom = np.cumsum(counts) - counts < BOTTOM_TAIL_FRACTION * counts.sum()
    scales = np.linspace(np.full(len(logits), mean_frequency), frequencies / counts, 5)
    add_rates = _estimate_noise_rates(is_bottom, logits, counts, present, scales) * ranks_all_tags

    observed = isotonic_regression(present / counts, weights=counts).x
    clean = np.clip((observed - add_rates) / (1 - drop_rates - add_rates), 0, 1)  # the probability of a true tag
    missing = drop_rates * clean
    wrong = add_rates * (1 - clean)
    posteriors = missing / (missing + 1 - clean - wrong + 1e-30), wrong / (wrong + clean - missing + 1e-30)
    scores[:] = [np.interp(BIN_LOGITS, logits, posterior) for posterior in posteriors]
    return np.minimum(scores, MAX_SCORE)


def _estimate_noise_rates(
    is_tail: NDArray[np.bool], logits: Doubles, counts: Doubles, errors: Doubles, scales: Doubles
) -> Doubles:
    """Return the posterior mean of each bin's noise rate, which is a multiple of one of `scales` [choices, bins].

    The `errors` in the tail are a mixture of noise and of hard pairs, which grow exponentially with `logits`.
    """
    hard = counts[is_tail] * np.exp(np.outer(DECAY_RATES, logits[is_tail] - logits[is_tail].max()))
    hard /= hard.sum(1, keepdims=True)
    noise = (counts * scales)[:, None, is_tail]
    noise_totals = noise.sum(2)  # [choices, 1]
    fractions = NOISE_FRACTIONS[:, None, None]  # The hypotheses are [fractions, choices, decay rates].
    mixtures = fractions[..., None] * noise / noise_totals[..., None] + (1 - fractions[..., None]) * hard
    rates = fractions * errors[is_tail].sum() / noise_totals
    log_posteriors = np.log(mixtures + 1e-300) @ errors[is_tail] - rates / PRIOR_MEAN_RATE
    log_posteriors = np.where(rates < MAX_RATE, log_posteriors, -np.inf)
    weights = np.exp(log_posteriors - log_posteriors.max())
    return np.asarray(np.minimum((weights * rates).sum((0, 2)) / weights.sum() @ scales, MAX_RATE))
