"""How a model converts margins to labels, and the probability threshold at which a label is accepted."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from codebooks import Codebook, InputError
from codebooks.arrays import Floats, Indices
from codebooks.decoding.decoder import Decoder, Ranking, ShortlistReranker, TagDecoder, TagPrior
from codebooks.decoding.fitted import MarginModel
from tasks.metrics.accumulators import SingleLabelAccumulator, TagAccumulator, compute_set_probabilities

ACCEPTANCE_CURVE_POINTS = 200
# A test sequence starts at each of these multiples of the minimum row count. The second tolerates an early error.
SEQUENCE_STARTS = (1, 3)

AcceptanceCurve = Sequence[Sequence[float]]  # (threshold, independent rows at or above it, their errors), descending
Accumulator = SingleLabelAccumulator | TagAccumulator


@dataclass(frozen=True)
class DecisionRule:
    """The parameters of a model's decoders. The fields' names are keys of model.json."""

    decoder: str  # the default
    rescore: bool
    calibrations: Mapping[str, Sequence[float]] = field(default_factory=dict)  # by decoder
    class_sizes: Sequence[float] = ()  # in the training rows, if the decoder uses class priors
    balance: float = 0
    tagged_rows: float = 0  # the number of training rows of a multi-label model, else 0
    thresholds: Sequence[float] = ()  # for each tag, the minimum probability at which it is predicted
    acceptance: AcceptanceCurve = ()  # of the validation rows
    accepts_sets: bool = False  # `acceptance` is about a row's whole set of tags, not its top label
    is_reranked: bool = False  # whether the default decoder has a reranker

    def compute_confidences(self, decoder: Decoder, ranking: Ranking) -> Floats:
        """Return the value of each row that is compared with an acceptance threshold."""
        if self.accepts_sets and isinstance(decoder, TagDecoder):
            return compute_set_probabilities(decoder, ranking)
        return ranking.probabilities[:, 0]

    def build_decoder(
        self,
        codebook: Codebook,
        name: str | None = None,
        margin_model: MarginModel | None = None,
        reranker: ShortlistReranker | None = None,
    ) -> Decoder:
        """Return the calibrated decoder `name`, or the default one, which alone uses `reranker`."""
        name = name or self.decoder
        calibration = self.calibrations.get(name, ())
        if not self.tagged_rows:
            reranker = reranker if name == self.decoder else None
            class_sizes = self.class_sizes
            return Decoder(codebook, name, calibration, self.rescore, class_sizes, self.balance, margin_model, reranker)
        if name != self.decoder:
            raise InputError(f"`decoder` is {name}, but a multi-label model has only its own decoder, {self.decoder}")
        prior = TagPrior(self.class_sizes, self.tagged_rows)
        return TagDecoder(codebook, name, calibration, self.rescore, prior, self.thresholds, reranker)


def create_accumulator(decoder: Decoder) -> Accumulator:
    """Return an empty accumulator for the single-label or multi-label `decoder`."""
    return TagAccumulator(decoder) if isinstance(decoder, TagDecoder) else SingleLabelAccumulator(decoder)


def compute_acceptance_curve(
    probabilities: Floats, hits: NDArray[np.bool], groups: Indices | None = None
) -> AcceptanceCurve:
    """Summarize held-out rows, given the probability of each prediction and whether it is correct.

    The rows of one of `groups` may all be wrong together. The counts are therefore scaled to Kish's effective sample
    size, which is the number of groups if they have equal sizes, and rounded against acceptance.
    """
    order = np.argsort(-probabilities, kind="stable")
    descending = probabilities[order]
    error_counts = np.cumsum(~hits[order])
    thresholds = np.unique(descending[np.linspace(0, len(order) - 1, ACCEPTANCE_CURVE_POINTS).astype(int)])[::-1]
    row_counts = np.searchsorted(-descending, -thresholds, side="right")
    error_counts = error_counts[row_counts - 1]
    if groups is not None:
        group_order = np.argsort(groups[order], kind="stable")
        sorted_groups = groups[order][group_order]
        ranks_in_group = np.empty(len(order), int)
        ranks_in_group[group_order] = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
        squared_sizes = np.cumsum(2 * ranks_in_group + 1)[row_counts - 1]  # summed over the groups
        error_counts = np.ceil(error_counts * row_counts / squared_sizes)
        row_counts = row_counts**2 // squared_sizes
    points = zip(thresholds, row_counts, np.minimum(error_counts, row_counts), strict=True)
    return [[float(threshold), int(row_count), int(error_count)] for threshold, row_count, error_count in points]


def find_acceptance_threshold(curve: AcceptanceCurve, precision: float, confidence: float) -> float:
    """Return the lowest probability threshold that guarantees `precision` with probability `confidence`.

    This is Learn then Test (Angelopoulos et al., 2021): thresholds are tested in descending order, each by an exact
    binomial test on the held-out rows, until a test fails.
    """
    from scipy.special import bdtr

    if not (0 < precision < 1 and 0 < confidence < 1):
        raise InputError(f"`accept` and `confidence` must be between 0 and 1, not {precision} and {confidence}")
    if not curve:
        raise InputError("`accept` needs scores of held-out rows, and this model has none. Train it again")
    significance = (1 - confidence) / len(SEQUENCE_STARTS)
    min_row_count = math.ceil(math.log(significance) / math.log(precision))

    def is_significant(point: Sequence[float]) -> bool:
        _, row_count, error_count = point
        return bool(bdtr(int(error_count), int(row_count), 1 - precision) <= significance)

    passed: list[Sequence[float]] = []
    for start in SEQUENCE_STARTS:
        passed += itertools.takewhile(is_significant, (point for point in curve if point[1] >= start * min_row_count))
    if not passed:
        raise InputError(
            f"too few rows to guarantee a precision of {precision:.1%} at {confidence:.0%} confidence: the "
            f"{min_row_count:,} most confident held-out rows must have no error, and the model had {curve[-1][1]:,} "
            f"held-out rows with {curve[-1][2]:,} errors. A group, or a set of duplicates, counts as one row. "
            "Lower `accept` or `confidence`, or train on more rows"
        )
    return float(min(point[0] for point in passed))
