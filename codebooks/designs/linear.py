"""Binary linear codes: BCH codes, construction X, and a search for codes with a prescribed automorphism.

A linear code of dimension k maps 2^k messages to codewords. Messages and generator columns are k-bit integers, and
the bit of message m in column c is parity(m & c). The minimum distance equals the smallest weight, or number of 1
bits, of a non-zero codeword, so no pairs of rows need to be compared.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats, Integers, Signs
from codebooks.designs.finite_fields import compute_antilog_table, compute_cyclotomic_factors, multiply_polynomials
from codebooks.designs.local_search import search_max_min_subset

MAX_TAIL_DIMENSION = 7  # of the auxiliary code in construction X
TAIL_SEARCH_RUNS = 8
TAIL_SEARCH_STEPS = 20
MAX_AUTOMORPHISM_ORDER = 255
MAX_ORBITS = 600
MAX_MISSING_COLUMNS = 10  # of a searched code, which `LinearCode.fit_length` then corrects
MAX_EXCESS_COLUMNS = 4
# Approximate seconds per operation, which convert a time budget into a deterministic amount of work.
STEP_COST = 7e-5
SWAP_COST = 2e-9
PRODUCT_COST = 3e-11
POINT_COST = 1e-7


def _compute_parities(first: Integers, second: Integers) -> NDArray[np.uint8]:
    return np.asarray(np.bitwise_count(first[:, None] & second) & 1)


def encode_messages(messages: Integers, columns: Integers) -> Signs:
    """Return the codewords [messages, columns], with +1 for bit 0 and -1 for bit 1."""
    return np.asarray(1 - 2 * _compute_parities(messages, columns).view(np.int8))


def _apply_walsh_transform(values: NDArray[Any]) -> NDArray[Any]:
    """Multiply `values`, whose length is a power of two, by Sylvester's Hadamard matrix."""
    remaining = len(values)
    while remaining > 1:  # five index bits per pass, as one matrix product
        size = min(remaining, 32)
        sylvester = encode_messages(np.arange(size), np.arange(size)).astype(values.dtype)
        values = (sylvester @ values.reshape(-1, size).T).ravel()
        remaining //= size
    return values


def shuffle_unpaired_first(pair_ids: Integers, rng: np.random.Generator) -> Integers:
    """Return a random permutation that starts with one index for each id, so a prefix avoids complementary words."""
    order = rng.permutation(len(pair_ids))
    is_repeat = np.ones(len(pair_ids), bool)
    is_repeat[np.unique(pair_ids[order], return_index=True)[1]] = False
    return order[np.argsort(is_repeat, kind="stable")]


@dataclass(frozen=True, eq=False)
class LinearCode:
    """A binary linear code, given by the columns of its generator matrix."""

    dimension: int
    columns: Integers
    name: str

    @classmethod
    def create_identity(cls, dimension: int, name: str) -> Self:
        """Return the code whose codewords are the messages themselves."""
        return cls(dimension, 1 << np.arange(dimension), name)

    @cached_property
    def weights(self) -> Floats:
        """The weight of each message's codeword, or inf for the zero message."""
        counts = np.bincount(self.columns, minlength=1 << self.dimension).astype(np.float32)
        weights: Floats = (len(self.columns) - _apply_walsh_transform(counts)) / 2
        weights[0] = np.inf
        return weights

    @cached_property
    def distance(self) -> int:
        """The minimum distance."""
        return int(self.weights.min())

    @cached_property
    def quality(self) -> tuple[int, int, bool]:
        """A sort key that prefers a large distance, then few words at that distance, then no complementary words."""
        return self.distance, -int((self.weights == self.distance).sum()), len(self.columns) not in self.weights

    def fit_length(self, length: int, rng: np.random.Generator) -> Self:
        """Return the code with columns greedily removed (puncturing) or added until it has `length` of them."""
        code = self
        while len(code.columns) != length:
            # A column's cost is low if it is 1 in the codewords of lowest weight.
            costs = _apply_walsh_transform(np.exp2(np.maximum(3 * (code.weights.min() - code.weights), -40)))
            costs += 1e-3 * rng.random(len(costs), np.float32)
            if len(code.columns) > length:
                code = replace(code, columns=np.delete(code.columns, costs[code.columns].argmax()))
            else:
                costs[0] = costs[code.columns] = np.inf
                code = replace(code, columns=np.append(code.columns, costs.argmin()))
        return code

    def sample_rows(self, count: int, rng: np.random.Generator) -> Signs:
        """Return `count` codewords. With over half of all words, they have the code's distance and valid columns."""
        messages = np.arange(1 << self.dimension)
        all_ones_message = np.flatnonzero(self.weights == len(self.columns)).sum()  # 0 if there is none
        messages = shuffle_unpaired_first(np.minimum(messages, messages ^ all_ones_message), rng)
        chunks = np.array_split(messages[:count], max(1, count * len(self.columns) >> 20))
        return np.concatenate([encode_messages(chunk, self.columns) for chunk in chunks])


def iter_bch_codes(dimension: int, length: int) -> Iterator[LinearCode]:
    """Yield subcodes of the extended BCH codes whose lengths are the powers of two on either side of `length`."""
    for degree in {max(3, (length - 1).bit_length() - 1), max(3, (length - 1).bit_length())}:
        bases = [
            [generator << shift for shift in range(min(dimension, size))] for generator, size in _list_bch_codes(degree)
        ]
        count = sum(len(basis) == dimension for basis in bases)  # these come first
        # The low multiples of a generator have trailing zero columns, which shortens the code.
        for basis in bases[max(0, count - 3) : count]:
            yield _extend_by_parity(basis, 1 << degree)
        if 0 < count < len(bases):
            # Most words are in the subcode of larger distance, so a few added columns raise the weight of the rest.
            yield _extend_by_parity([*bases[count], *bases[count - 1]][:dimension], 1 << degree)


def _extend_by_parity(basis: list[int], length: int) -> LinearCode:
    """Return the code spanned by the words `basis` with a parity bit appended, without zero or repeated columns."""
    words = [word << 1 | word.bit_count() & 1 for word in basis]
    columns = {sum((word >> bit & 1) << row for row, word in enumerate(words)) for bit in range(length)}
    return LinearCode(len(words), np.array(sorted(columns - {0}), np.int64), "BCH")


@cache
def _list_bch_codes(degree: int) -> list[tuple[int, int]]:
    """Return (generator polynomial, dimension) of the nested narrow-sense BCH codes of length 2^degree - 1."""
    antilogs = compute_antilog_table(2, degree)
    logs = np.argsort(np.append(0, antilogs)) - 1
    period = len(antilogs)
    coefficients = np.ones(1, np.int64)
    roots: set[int] = set()
    codes = []
    for exponent in range(1, period):
        if exponent not in roots:
            codes.append((sum(int(bit) << power for power, bit in enumerate(coefficients)), period - len(roots)))
            for root in {(exponent << shift) % period for shift in range(degree)}:
                roots.add(root)
                scaled = np.where(coefficients, antilogs[(logs[coefficients] + root) % period], 0)
                coefficients = np.append(0, coefficients) ^ np.append(scaled, 0)
    return codes


def apply_construction_x(code: LinearCode, length: int, gain: int, rng: np.random.Generator) -> LinearCode | None:
    """Lengthen `code` with columns that only add weight to the words outside a subcode of larger distance.

    Returns None if no large subcode exceeds the code's distance by `gain`, or if too few such columns exist.
    """
    basis = _find_subcode_basis(code, code.distance + gain, rng)
    if code.dimension - len(basis) > MAX_TAIL_DIMENSION:
        return None
    messages = np.arange(len(code.weights))
    # These columns are 0 on the subcode, so they are constant on each of its cosets.
    candidates = np.setdiff1d(np.flatnonzero(~_compute_parities(messages, basis).any(1)), [0, *code.columns])
    added_count = length - len(code.columns)
    if len(candidates) < added_count:
        return None
    coset_ids = messages
    for message in basis:
        coset_ids = np.minimum(coset_ids, coset_ids[messages ^ message])
    by_weight = np.argsort(code.weights)
    coset_leaders = by_weight[np.unique(coset_ids[by_weight], return_index=True)[1]]
    starts = np.argsort(rng.random((TAIL_SEARCH_RUNS, len(candidates))))[:, :added_count]
    gains = _compute_parities(candidates, coset_leaders)
    selected = search_max_min_subset(gains, starts, TAIL_SEARCH_STEPS, rng, offsets=code.weights[coset_leaders])
    return LinearCode(code.dimension, np.append(code.columns, candidates[selected]), f"{code.name}, construction X")


def _find_subcode_basis(code: LinearCode, min_weight: int, rng: np.random.Generator) -> Integers:
    """Greedily select messages that span a subcode whose distance is at least `min_weight`."""
    messages = np.arange(len(code.weights))
    is_allowed = code.weights >= min_weight
    is_spanned = messages == 0
    basis = []
    while (is_allowed & ~is_spanned).any():
        # This autocorrelation counts the messages that remain allowed after each choice.
        scores = _apply_walsh_transform(_apply_walsh_transform(is_allowed.astype(np.float64)) ** 2)
        basis.append(np.where(is_allowed & ~is_spanned, scores + rng.random(len(messages)), -1).argmax())
        is_allowed = is_allowed & is_allowed[messages ^ basis[-1]]
        is_spanned = is_spanned | is_spanned[messages ^ basis[-1]]
    return np.array(basis, np.int64)


class _OrbitProblem(NamedTuple):
    orbit_indices: Integers  # of each non-zero column
    sizes: Integers  # of each orbit of columns
    multiplicities: Integers  # the size of each orbit of messages, whose codewords have equal weight
    gains: Integers  # [column orbits, message orbits]: the weight that the columns add to a codeword


def search_symmetric_codes(
    dimension: int, length: int, budget: float, rng: np.random.Generator
) -> Iterator[LinearCode]:
    """Yield codes of approximately `length` columns, until about `budget` seconds of work are done.

    Following Braun, Kohnert and Wassermann, the columns are a union of orbits of one invertible matrix. That divides
    the numbers of both columns and messages by its order, and covers the cyclic and quasi-cyclic codes, which include
    many of the best known.
    """
    orders = range(max(3, (1 << dimension) // MAX_ORBITS), length + MAX_EXCESS_COLUMNS + 1)

    def iter_problems() -> Iterator[_OrbitProblem]:
        nonlocal budget
        signatures = set()
        for matrix in _iter_automorphisms(dimension, orders):
            if budget <= 0:
                return
            budget -= 2 * STEP_COST + POINT_COST * 2**dimension
            _, orbit_indices, sizes = np.unique(_find_orbits(matrix), return_inverse=True, return_counts=True)
            if len(sizes) <= MAX_ORBITS and _sample_orbit_sizes(sizes, length, rng):
                budget -= 3 * STEP_COST + SWAP_COST * len(orbit_indices) * len(sizes)
                messages, multiplicities = np.unique(_find_orbits(matrix.T), return_counts=True)
                bits = _compute_parities(messages, 1 + np.argsort(orbit_indices, kind="stable"))
                gains = np.add.reduceat(bits, np.cumsum(sizes) - sizes, axis=1, dtype=np.uint8).T.astype(np.int64)
                signature = np.sort(gains**4 @ multiplicities).tobytes()  # powers of a matrix have the same orbits
                if signature not in signatures:
                    signatures.add(signature)
                    yield _OrbitProblem(orbit_indices, sizes, multiplicities, gains)

    for orbit_indices, sizes, multiplicities, gains in itertools.cycle(iter_problems()):
        budget -= STEP_COST
        for subset_sizes in _sample_orbit_sizes(sizes, length, rng):
            if budget <= 0:
                return
            run_cost = len(subset_sizes) * len(sizes) * (SWAP_COST + len(sizes) * PRODUCT_COST)
            run_count = int(np.clip(STEP_COST / run_cost, 1, len(sizes)))
            step_count = min(4 * len(subset_sizes) - 2, 8 + len(subset_sizes))
            keys = rng.random((run_count, len(sizes)))
            starts = [np.argsort(keys + (sizes != size))[:, : subset_sizes.count(size)] for size in set(subset_sizes)]
            selected = search_max_min_subset(gains, np.hstack(starts), step_count, rng, None, multiplicities, sizes)
            budget -= step_count * (STEP_COST + run_count * run_cost) + 6 * STEP_COST + POINT_COST * len(orbit_indices)
            yield LinearCode(dimension, 1 + np.flatnonzero(np.isin(orbit_indices, selected)), "searched linear code")


def _sample_orbit_sizes(sizes: Integers, length: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
    """Return multisets of `sizes` that sum to about `length`: one of full orbits, one padded with shorter orbits."""
    full_size = int(sizes.max())
    full_count = min((length + MAX_EXCESS_COLUMNS) // full_size, int((sizes == full_size).sum()))
    padded = [full_size] * max(0, min(full_count, length // full_size) - (rng.random() < 0.2))
    padded_length = length + int(rng.integers(-1, 2))
    for size in sorted(rng.permutation(sizes[sizes < full_size])[:40].tolist(), key=lambda size: -size * rng.random()):
        if sum(padded) + size <= padded_length:
            padded.append(size)
    multisets = dict.fromkeys([(full_size,) * full_count, tuple(padded)])
    return [multiset for multiset in multisets if multiset and sum(multiset) >= length - MAX_MISSING_COLUMNS]


class _CompanionBlock(NamedTuple):
    """The companion matrix of factor ** power, for an irreducible polynomial `factor` of order `period`."""

    factor: int
    degree: int
    period: int
    power: int

    def count_fixed_dimensions(self, exponent: int) -> int:
        """Return the dimension of the subspace that is fixed by this matrix raised to `exponent`."""
        return 0 if exponent % self.period else self.degree * min(self.power, exponent & -exponent)


def _iter_automorphisms(dimension: int, orders: range) -> Iterator[Integers]:
    """Yield an invertible matrix over GF(2) for each conjugacy class with an order in `orders`, in descending order.

    Matrices with a power that fixes over half of the dimensions are skipped, as they give codes of low distance.
    """
    periods: dict[int, int] = {}
    common_period = math.lcm(*((1 << degree) - 1 for degree in range(1, dimension + 1)))
    for period in range(1, min(orders.stop, MAX_AUTOMORPHISM_ORDER + 1), 2):
        for factor in compute_cyclotomic_factors(period) if common_period % period == 0 else []:
            periods.setdefault(factor, period)
    candidates = [
        _CompanionBlock(factor, factor.bit_length() - 1, period, power)
        for factor, period in periods.items()
        for power in range(1, dimension // (factor.bit_length() - 1) + 1)
    ]
    for order in reversed(range(orders.start, min(orders.stop, MAX_AUTOMORPHISM_ORDER + 1))):
        blocks = [block for block in candidates if order % (block.period << (block.power - 1).bit_length()) == 0]
        exponents = [order // divisor for divisor in range(2, order + 1) if order % divisor == 0]
        for diagonal in _iter_block_multisets(blocks[::-1], dimension):
            fixed_counts = (sum(block.count_fixed_dimensions(power) for block in diagonal) for power in exponents)
            if all(count <= dimension // 2 + 1 for count in fixed_counts):
                yield _build_block_diagonal(diagonal, dimension)


def _iter_block_multisets(blocks: list[_CompanionBlock], dimension: int) -> Iterator[list[_CompanionBlock]]:
    if not dimension:
        yield []
    for index, block in enumerate(blocks):
        remaining = dimension - block.degree * block.power
        if remaining >= 0:
            yield from ([block, *rest] for rest in _iter_block_multisets(blocks[index:], remaining))


def _build_block_diagonal(blocks: list[_CompanionBlock], dimension: int) -> Integers:
    matrix = np.zeros((dimension, dimension), np.int64)
    start = 0
    for block in blocks:
        polynomial = reduce(multiply_polynomials, [block.factor] * block.power)
        size = block.degree * block.power
        companion = matrix[start : start + size, start : start + size]
        companion[1:, :-1] = np.eye(size - 1)
        companion[:, -1] = [polynomial >> bit & 1 for bit in range(size)]
        start += size
    return matrix


def _find_orbits(matrix: Integers) -> Integers:
    """Return, for each non-zero vector, the smallest vector in its orbit under `matrix`."""
    images = np.zeros(1, np.int64)
    for column in (1 << np.arange(len(matrix))) @ matrix:
        images = np.concatenate([images, images ^ column])
    minima = np.arange(len(images))
    for _ in range(MAX_AUTOMORPHISM_ORDER.bit_length()):  # pointer doubling
        minima = np.minimum(minima, minima[images])
        images = images[images]
    return minima[1:]
