"""Mean average precision of tag probabilities, from a histogram that merges and does not grow with the rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats, Indices, Integers

MAX_BINS = 1 << 18  # beyond this, neighboring bins are joined
LEVEL_BITS = 32  # A bin's key is its tag, followed by this many bits that descend with its probability.
LEVELS_PER_LOGIT = 1 << 24  # enough to distinguish all float32 probabilities
MAX_LOGIT = 127
MAX_DROPPED_BITS = 18  # A bin then spans 1/64 in the logit.


class _Bins(NamedTuple):
    keys: Integers
    entry_counts: Integers
    hit_counts: Integers


class TagHistogram:
    """Counts shortlist entries by tag and probability.

    It is exact up to `MAX_BINS` distinct pairs. Beyond them, it has the finest resolution that fits, which does not
    depend on the order of additions and merges.
    """

    def __init__(self) -> None:
        self._parts = [_Bins(*np.zeros((3, 0), np.int64))]  # Only the first is sorted and free of repeated keys.
        self._dropped_bits = 0

    def add(self, tags: Indices, probabilities: Floats, hits: NDArray[np.bool]) -> None:
        """Add entries, given as arrays of one shape."""
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities / (1 - probabilities.astype(np.float64))).clip(-MAX_LOGIT, MAX_LOGIT)
        levels = ((MAX_LOGIT - logits) * LEVELS_PER_LOGIT).astype(np.int64)
        keys = (tags.astype(np.int64) << LEVEL_BITS | levels).ravel()
        self._append(_Bins(keys, np.ones_like(keys), hits.ravel().astype(np.int64)))

    def merge(self, other: "TagHistogram") -> None:
        """Add the entries of `other`."""
        bins = other.compact()
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self._append(bins)

    def _append(self, bins: _Bins) -> None:
        self._parts.append(bins)
        if sum(len(part.keys) for part in self._parts) > 2 * max(MAX_BINS, len(self._parts[0].keys)):
            self.compact()

    def compact(self) -> _Bins:
        """Join equal bins, and neighboring ones if there are too many. Return them in the order of their keys."""
        keys, entry_counts, hit_counts = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while True:
            keys &= -1 << self._dropped_bits
            starts = np.flatnonzero(np.diff(keys, prepend=-1))
            if len(starts) <= MAX_BINS or self._dropped_bits == MAX_DROPPED_BITS:
                break
            self._dropped_bits += 1
        counts = (np.add.reduceat(values[order], starts) for values in (entry_counts, hit_counts))
        self._parts = [_Bins(keys[starts], *counts)]
        return self._parts[0]

    def compute_mean_average_precision(self, tag_sizes: Indices, row_count: int) -> float:
        """Average over the tags that occur. A tag that is not on a row's shortlist has probability 0."""
        keys, entry_counts, hit_counts = self.compact()
        tags = keys >> LEVEL_BITS
        tag_starts = np.searchsorted(tags, tags)

        def accumulate_by_tag(counts: Integers) -> Integers:
            totals = np.cumsum(counts)
            return np.asarray(totals - (totals - counts)[tag_starts])

        precisions = accumulate_by_tag(hit_counts) / accumulate_by_tag(entry_counts)  # shared by a bin's entries
        unlisted_counts = tag_sizes - np.bincount(tags, hit_counts, len(tag_sizes))
        sums = np.bincount(tags, hit_counts * precisions, len(tag_sizes)) + unlisted_counts * tag_sizes / row_count
        occurs = tag_sizes > 0
        return float(np.sum(sums[occurs] / tag_sizes[occurs]) / max(1, int(occurs.sum())))
