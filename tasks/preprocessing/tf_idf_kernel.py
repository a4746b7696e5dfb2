"""The Numba kernel of `TextEncoder`. It is a separate module, so that only text models import Numba."""

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel
from tasks.datasets.schema import NGRAM_BITS

SLOT_FACTOR = 0x9E3779B1
Int32s = NDArray[np.int32]


@compile_kernel
def _get_first_slot(ngram: int, slot_count: int) -> int:
    return (ngram * SLOT_FACTOR & 0xFFFFFFFF) * slot_count >> 32


@compile_kernel
def _find_slot(slots: Int32s, vocabulary: Int32s, ngram: int) -> int:
    """Return the slot that has the index of `ngram` in `vocabulary`, or else an empty slot, which has -1."""
    slot = _get_first_slot(ngram, len(slots))
    while slots[slot] >= 0 and vocabulary[slots[slot]] != ngram:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compile_kernel
def build_hash_table(vocabulary: Int32s, slot_count: int) -> Int32s:
    """Return an open-addressing table of the indices of `vocabulary`. `slot_count` must be a larger power of 2."""
    slots = np.full(slot_count, -1, np.int32)
    for index in range(len(vocabulary)):
        slots[_find_slot(slots, vocabulary, vocabulary[index])] = index
    return slots


@compile_kernel
def weight_ngram_counts(
    indptr: NDArray[np.int64],
    indices: Int32s,
    counts: np.ndarray,
    first_column: int,
    slots: Int32s,
    vocabulary: Int32s,
    idf: Floats,
    segment_weights: Floats,
) -> tuple[Floats, Int32s, NDArray[np.int64]]:
    """Convert a CSR matrix of n-gram counts to the (data, indices, indptr) of unit-length tf-idf rows.

    Each text column has two segments, for word and character n-grams. The norms of the non-empty segments are
    proportional to `segment_weights`.
    """
    values = np.empty(len(indices), np.float32)
    out_indices = np.empty(len(indices), np.int32)
    out_indptr = np.zeros_like(indptr)
    square_norms = np.zeros(len(segment_weights), np.float32)
    factors = np.zeros_like(square_norms)
    size = 0
    # In a loop without branches, the cache misses overlap. Most n-grams are in their first slot.
    for entry in range(len(indices)):
        out_indices[entry] = slots[_get_first_slot(indices[entry] - first_column, len(slots))]
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            ngram = indices[entry] - first_column
            index = out_indices[entry]
            if index >= 0 and vocabulary[index] != ngram:
                index = slots[_find_slot(slots, vocabulary, ngram)]
            if index >= 0:
                values[size] = counts[entry] * idf[index]
                out_indices[size] = index
                square_norms[ngram >> NGRAM_BITS] += values[size] * values[size]
                size += 1
        total = np.float32(0)
        for segment in range(len(factors)):
            total += segment_weights[segment] ** 2 * np.float32(square_norms[segment] > 0)
        for segment in range(len(factors)):
            factors[segment] = segment_weights[segment] / np.sqrt(total * square_norms[segment])
            square_norms[segment] = 0
        for entry in range(out_indptr[row], size):
            values[entry] *= factors[vocabulary[out_indices[entry]] >> NGRAM_BITS]
        out_indptr[row + 1] = size
    return values[:size], out_indices[:size], out_indptr
