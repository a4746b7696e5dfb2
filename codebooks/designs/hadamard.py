"""Hadamard matrices, related non-linear codes of known distance, and Levenshtein's concatenation of such codes.

A Hadamard matrix of order n is an n x n matrix of signs with orthogonal rows, which are therefore n / 2 apart.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from codebooks.arrays import Integers, Signs
from codebooks.designs.finite_fields import build_jacobsthal_matrix, compute_antilog_table, factor_prime_power
from codebooks.designs.linear import shuffle_unpaired_first

ORDER_TWO_MATRIX = np.array([[1, 1], [1, -1]], np.int8)
MAX_COMPONENT_LENGTH = 8192
BALANCE_SAMPLES = 8  # random subsets of rows, of which the most balanced is used


def find_hadamard_order(min_order: int) -> int:
    """Return the smallest order, from `min_order`, that `build_hadamard_matrix` supports."""
    return next(filter(_find_construction, itertools.count(max(2, min_order))))


def build_hadamard_matrix(order: int) -> Signs:
    """Return a normalized Hadamard matrix, whose first row and first column are all +1."""
    construction = _find_construction(order)
    if construction is None:
        raise ValueError(f"no construction gives a Hadamard matrix of order {order}")
    matrix = construction()
    matrix = matrix * matrix[:1]
    return matrix * matrix[:, :1]


def build_simplex_code(order: int) -> Signs:
    """Return a code [order, order - 1] in which all rows are order / 2 apart."""
    return build_hadamard_matrix(order)[:, 1:]


@cache
def _find_construction(order: int) -> Callable[[], Signs] | None:
    if order == 2:
        return lambda: ORDER_TWO_MATRIX
    if order % 4:
        return None
    if factor_prime_power(order - 1):  # Paley I is preferred: its columns stay far apart when rows are removed
        return lambda: _build_conference_matrix(order - 1) + np.eye(order, dtype=np.int8)
    if order % 8 == 4 and factor_prime_power(order // 2 - 1):
        return lambda: _build_paley_two_matrix(order // 2 - 1)
    for factor in range(2, math.isqrt(order) + 1):
        if order % factor == 0 and _find_construction(factor) and _find_construction(order // factor):
            return lambda: np.kron(*map(build_hadamard_matrix, (factor, order // factor))).astype(np.int8)
    return None


def _build_conference_matrix(field_size: int) -> Signs:
    matrix = np.pad(build_jacobsthal_matrix(field_size), ((1, 0), (1, 0)), constant_values=1)
    matrix[1:, 0] = 1 if field_size % 4 == 1 else -1
    matrix[0, 0] = 0
    return matrix


def _build_paley_two_matrix(field_size: int) -> Signs:
    diagonal = np.kron(np.eye(field_size + 1, dtype=np.int8), np.array([[1, -1], [-1, -1]], np.int8))
    return (np.kron(_build_conference_matrix(field_size), ORDER_TWO_MATRIX) + diagonal).astype(np.int8)


def _build_biorthogonal_code(order: int) -> Signs:
    matrix = build_hadamard_matrix(order)
    return np.vstack([matrix, -matrix])


def _build_conference_code(field_size: int) -> Signs:
    """Return Sloane and Seidel's code [2 * field_size + 2, field_size]."""
    jacobsthal = build_jacobsthal_matrix(field_size)
    identity = np.eye(field_size, dtype=np.int8)
    ones = np.ones(field_size, np.int8)
    return np.vstack([identity + jacobsthal, identity - jacobsthal, ones, -ones])


def _build_kerdock_code(degree: int) -> Signs:
    """Return the Kerdock code [4^degree, 2^degree] of an even `degree`, as the Gray image of a code over Z4."""
    order = degree - 1
    period = (1 << order) - 1
    reduction = int(compute_antilog_table(2, order)[order])
    primitive = np.array([reduction >> bit & 1 for bit in range(order)] + [1])
    # Graeffe's method lifts f to Z4: h(x^2) = -f(x) f(-x) mod 4, for f of odd degree.
    lifted = -np.convolve(primitive, primitive * (-1) ** np.arange(order + 1))[::2] % 4
    sequences = np.eye(order, period, dtype=np.int64)
    for index in range(order, period):
        sequences[:, index] = -sequences[:, index - order : index] @ lifted[:-1] % 4
    words = np.zeros((1, period + 1), np.int8)
    for generator in np.vstack([np.ones(period + 1), np.pad(sequences, ((0, 0), (1, 0)))]).astype(np.int8):
        words = np.concatenate([(words + multiple * generator) & 3 for multiple in range(4)])
    gray_map = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.int8)
    return gray_map[words].reshape(len(words), -1)


class ComponentCode(NamedTuple):
    """A code of known distance. Shortening keeps the words that agree in a column, and removes that column."""

    name: str
    length: int  # after shortening
    distance: int
    build_words: Callable[[], Signs]
    shortening_count: int = 0

    def sample_rows(self, count: int, rng: np.random.Generator) -> Signs:
        """Return `count` codewords, with balanced columns and few complementary pairs."""
        words = self.build_words()
        for _ in range(self.shortening_count):
            column = rng.integers(words.shape[1])
            majority_sign = 1 if words[:, column].sum(dtype=int) >= 0 else -1
            words = np.delete(words[words[:, column] == majority_sign], column, axis=1)
        pair_ids = np.unique(np.packbits(words * words[:, :1] > 0, axis=1), axis=0, return_inverse=True)[1]
        samples = (words[shuffle_unpaired_first(pair_ids, rng)[:count]] for _ in range(BALANCE_SAMPLES))
        return rng.permutation(min(samples, key=lambda rows: np.abs(rows.sum(0, dtype=int)).max()))


def iter_component_codes(class_count: int, column_count: int) -> Iterator[ComponentCode]:
    """Yield the codes with at least `class_count` words and at most slightly more than `column_count` columns."""
    max_length = min(MAX_COMPONENT_LENGTH, column_count + 8)
    for order in filter(_find_construction, range(2, min(max_length, 4 * class_count + 8) + 1)):
        name = f"Hadamard {order}"
        if order >= 2 * class_count:
            yield ComponentCode(f"half of {name}", order - 2, order // 2, partial(build_simplex_code, order), 1)
        elif order >= class_count:
            yield ComponentCode(name, order - 1, order // 2, partial(build_simplex_code, order))
        elif 2 * order >= class_count:
            yield ComponentCode(f"{name} with complements", order, order // 2, partial(_build_biorthogonal_code, order))
    for size in range(5, min(max_length, class_count), 4):
        if factor_prime_power(size) and 2 * size + 2 >= class_count:
            name = f"conference matrix over GF({size})"
            yield ComponentCode(name, size, size // 2, partial(_build_conference_code, size))
    for degree in (4, 6, 8):
        length = 2**degree
        distance = length // 2 - 2 ** (degree // 2 - 1)
        max_shortening = 2 * degree - (class_count - 1).bit_length()
        if max_shortening >= 0 and class_count > length and length - max_shortening <= max_length:
            name = "Nordstrom-Robinson" if degree == 4 else f"Kerdock {length}"
            for count in sorted({min(max_shortening, max(0, length - column_count)), max_shortening}):
                yield ComponentCode(name, length - count, distance, partial(_build_kerdock_code, degree), count)


def find_concatenations(class_count: int, column_count: int, max_count: int) -> list[tuple[int, list[ComponentCode]]]:
    """Return up to `max_count` pairs (distance, components), best first, with about `column_count` columns in total.

    Concatenated codes add their distances, so this is an unbounded knapsack problem, solved by dynamic programming.
    """
    components = list(iter_component_codes(class_count, column_count))
    if not components:
        return []
    lengths, distances = np.array([(component.length, component.distance) for component in components]).T
    best_distances, best_indices = np.zeros((2, column_count + 1), int)

    def compute_totals(capacity: int) -> Integers:
        """Return the best distance with each first component. Removing an excess column costs at most 1."""
        remainders = capacity - lengths
        return np.asarray(distances + np.where(remainders >= 0, best_distances[np.maximum(remainders, 0)], remainders))

    for capacity in range(1, column_count + 1):
        totals = compute_totals(capacity)
        best_indices[capacity], best_distances[capacity] = totals.argmax(), max(0, totals.max())
    by_names: dict[tuple[str, ...], tuple[int, list[ComponentCode]]] = {}
    totals = compute_totals(column_count)
    for first in np.argsort(-totals, kind="stable")[: 4 * max_count]:
        selected = [components[first]]
        capacity = column_count - components[first].length
        while capacity > 0 and best_distances[capacity]:
            selected.append(components[best_indices[capacity]])
            capacity -= selected[-1].length
        by_names.setdefault(tuple(sorted(component.name for component in selected)), (int(totals[first]), selected))
    return [(distance, selected) for distance, selected in by_names.values() if distance > 0][:max_count]
