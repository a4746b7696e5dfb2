"""Hamming distances between codewords, and upper bounds on a code's minimum distance.

The distance between two rows is the number of columns in which they have opposite signs.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import MAX_CHUNK_VALUES, Floats, Integers, Signs

MIN_PACKED_COMPARISONS = 1 << 35  # rows^2 x columns, above which packed bits save more time than importing Numba costs
MAX_DELSARTE_LENGTH = 2048


def generate_random_signs(class_count: int, column_count: int, rng: np.random.Generator) -> Signs:
    """Return a matrix [classes, columns] of uniformly random -1 and +1."""
    return np.asarray(rng.integers(0, 2, (class_count, column_count), np.int8) * 2 - 1)


def iter_distance_bands(matrix: Signs, max_rows: int = MAX_CHUNK_VALUES) -> Iterator[tuple[int, Floats]]:
    """Yield (start, band), where band[i, j] is the distance from row start + i to row start + j, or inf if j <= i."""
    signs = matrix.astype(np.float32)
    nonzeros = None if matrix.all() else np.abs(signs)
    step = max(1, min(max_rows, MAX_CHUNK_VALUES // len(matrix)))
    for start in range(0, len(matrix) - 1, step):
        shared_counts = matrix.shape[1] if nonzeros is None else nonzeros[start : start + step] @ nonzeros[start:].T
        band = signs[start : start + step] @ signs[start:].T
        np.subtract(shared_counts, band, out=band)
        band /= 2
        band[:, : len(band)][np.tri(len(band), dtype=bool)] = np.inf
        yield start, band


def compute_pairwise_distances(matrix: Signs) -> NDArray[np.int32]:
    """Return the distances [rows, rows] of a matrix without zeros."""
    signs = matrix.astype(np.float32)
    return np.asarray((matrix.shape[1] - signs @ signs.T) / 2, np.int32)


def count_distances(matrix: Signs) -> Integers:
    """Return the number of row pairs at each distance, from 0 to the number of columns."""
    counts = np.zeros(matrix.shape[1] + 2, np.int64)
    for _, band in iter_distance_bands(matrix):
        counts += np.bincount(np.minimum(band, len(counts) - 1).astype(np.int32).ravel(), minlength=len(counts))
    return counts[:-1]


def find_closest_pair(matrix: Signs) -> tuple[int, int, int]:
    """Return the minimum distance, and the indices of the first two rows at that distance."""
    if len(matrix) * matrix.size >= MIN_PACKED_COMPARISONS and matrix.all():
        from codebooks.kernels import find_closest_packed_pair

        return find_closest_packed_pair(matrix)
    candidates = []
    for start, band in iter_distance_bands(matrix):
        first, second = divmod(int(band.argmin()), band.shape[1])
        candidates.append((int(band[first, second]), start + first, start + second))
    return min(candidates)


def compute_min_distance(matrix: Signs) -> int:
    """Return the smallest distance between two rows."""
    return find_closest_pair(matrix)[0]


class DistanceBound(NamedTuple):
    """An upper bound on the minimum distance."""

    distance: int
    proof: str  # the name of the bound that excludes distance + 1


@cache
def compute_upper_bound(class_count: int, column_count: int, distinct_columns: bool = True) -> DistanceBound:
    """Return a proved upper bound on the minimum distance of any codebook of this size.

    Without `distinct_columns` it also holds for ternary codes, since replacing a 0 by a sign reduces no distance.
    """
    if distinct_columns:
        distance = _compute_distinct_column_bound(class_count, column_count)
    else:
        distance = min(column_count, column_count * class_count // (2 * class_count - 2))
    bound = DistanceBound(distance, "Plotkin")
    while proof := _find_violated_bound(class_count, column_count, bound.distance):
        bound = DistanceBound(bound.distance - 1, proof)
    return bound


def _compute_distinct_column_bound(class_count: int, column_count: int) -> int:
    """Return Plotkin's bound, the largest mean distance, given that few classes have few balanced columns."""
    total_distance = 0
    remaining = column_count
    for side_size in range(class_count // 2, 0, -1):
        count = remaining
        if class_count <= 64:
            count = min(count, math.comb(class_count, side_size) // (1 + (2 * side_size == class_count)))
        total_distance += count * side_size * (class_count - side_size)
        remaining -= count
        if not remaining:
            break
    return (total_distance + remaining * (class_count - 1)) // math.comb(class_count, 2)


def _find_violated_bound(word_count: int, length: int, distance: int) -> str | None:
    """Return the name of a bound by which no binary code has these parameters, or None."""
    if distance % 2:  # appending a parity bit gives a code of even distance
        length += 1
        distance += 1
    for removed_count in range(min(length, word_count.bit_length())):
        subcode_size = math.ceil(word_count / 2**removed_count)  # shortening: half of the words agree in any column
        if distance * math.comb(subcode_size, 2) > (length - removed_count) * (subcode_size**2 // 4):
            return "Plotkin"
    if word_count <= length or length > MAX_DELSARTE_LENGTH:  # the other bounds are no tighter, or too slow
        return None
    if word_count * sum(math.comb(length - 1, errors) for errors in range(distance // 2)) > 2 ** (length - 1):
        return "sphere packing"
    return "Delsarte" if compute_delsarte_bound(length, range(distance, length + 1, 2)) < word_count else None


@cache
def compute_delsarte_bound(length: int, distances: range) -> Fraction | float:
    """Return Delsarte's upper bound on the size of a binary code whose pairwise distances are all in `distances`.

    The linear program is too ill-conditioned for floating point, so this is the simplex method in exact integers.
    Constraints of high degree are omitted, which can only loosen the bound.
    """
    degree = max(1, min(length, max(8, 2600 // length), 20))
    polynomials = [_evaluate_krawtchouk(length, weight, degree) for weight in distances]
    rows = [[-values[index] for values in polynomials] + [math.comb(length, index + 1)] for index in range(degree)]
    tableau = np.array([*rows, [-1] * len(polynomials) + [1]], object)
    scale = 1
    while tableau[-1, :-1].min() < 0:
        column = tableau[-1, :-1].argmin()
        limiting_rows = np.flatnonzero(tableau[:-1, column] > 0)
        if not len(limiting_rows):
            return math.inf
        row = min(limiting_rows, key=lambda row: Fraction(tableau[row, -1], tableau[row, column]))
        previous = tableau
        tableau = (previous * previous[row, column] - np.outer(previous[:, column], previous[row])) // scale
        tableau[row] = previous[row]
        tableau[:, column] = -previous[:, column]
        tableau[row, column] = scale
        scale = previous[row, column]
    return Fraction(tableau[-1, -1], scale)


def _evaluate_krawtchouk(length: int, weight: int, degree: int) -> list[int]:
    """Return the Krawtchouk polynomials K_1(weight) to K_degree(weight)."""
    values = [1, length - 2 * weight]
    for order in range(1, degree):
        values.append((values[1] * values[-1] - (length - order + 1) * values[-2]) // (order + 1))
    return values[1:]
