"""Tabu searches that raise a code's minimum distance: over single signs, and over subsets of candidate columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Doubles, Floats, Integers, Signs
from codebooks.distances import compute_pairwise_distances

COST_BASE = 4.0  # a pair of rows costs COST_BASE ** -distance
MAX_SWAP_TENURE = 5  # steps for which a removed item cannot be added again


@dataclass(frozen=True, eq=False)
class ColumnLimits:
    """Gupta and Amin's constraints on the separation and the balance of columns."""

    rho1: int  # every two columns differ in at least this many classes
    rho2: int  # and in at most this many
    gamma: float  # the maximum of |sum of class size * sign| in a column
    class_sizes: Doubles

    @classmethod
    def from_matrix(cls, matrix: Signs) -> Self:
        """Return limits that keep the columns valid, and allow a third of the classes or what `matrix` has."""
        class_count = len(matrix)
        separation, imbalance = measure_columns(matrix)
        rho1 = max(1, min(separation, class_count // 3))
        gamma = min(class_count - 2, max(imbalance, class_count // 3))
        return cls(rho1, class_count - rho1, gamma, np.ones(class_count))

    def __str__(self) -> str:
        return f"rho1 = {self.rho1}, rho2 = {self.rho2}, gamma = {self.gamma:g}"


def measure_columns(matrix: Signs) -> tuple[int, int]:
    """Return the minimum distance from a column to another or its complement, and the maximum |column sum|."""
    distances = compute_pairwise_distances(matrix.T)[np.triu_indices(matrix.shape[1], 1)]
    separation = np.minimum(distances, len(matrix) - distances).min(initial=len(matrix) // 2)
    return int(separation), int(np.abs(matrix.sum(0, dtype=int)).max())


def search_sign_flips(
    matrix: Signs, limits: ColumnLimits, step_count: int, rng: np.random.Generator, fixed_count: int = 0
) -> Signs | None:
    """Flip single signs to maximize the minimum distance, and then to minimize the number of closest pairs.

    The first `fixed_count` columns do not change. Returns the best visited matrix within `limits`, or None.
    """
    state = FlipState(matrix, limits, fixed_count)
    tabu_until = np.zeros(state.free_signs.shape, int)
    max_tenure = 3 + min(12, tabu_until.size // 8)
    best = best_score = None
    penalty = 1.0
    for step in range(step_count + 1):
        violation, violation_deltas = state.compute_violation()
        if not violation and (best_score is None or state.compute_score() > best_score):
            best, best_score = state.signs.astype(np.int8), state.compute_score()
        # The search may violate the limits, at a penalty that grows for as long as it does.
        penalty = min(penalty * 1.5, 1e9) if violation else max(penalty / 1.1, 1.0)
        cost_deltas = state.compute_cost_deltas() / state.distance_costs[state.min_distance]
        deltas = cost_deltas + penalty * violation_deltas + 1e-3 * rng.random(tabu_until.shape)
        row, column = divmod(int(np.where(tabu_until > step, np.inf, deltas).argmin()), tabu_until.shape[1])
        tabu_until[row, column] = step + rng.integers(2, max_tenure + 1)
        state.flip_sign(row, column)
    return best


class FlipState:
    """A matrix with incrementally updated statistics, which give the effect of every possible sign flip."""

    def __init__(self, matrix: Signs, limits: ColumnLimits, fixed_count: int) -> None:
        row_count, length = matrix.shape
        self.limits = limits
        self.fixed_count = fixed_count
        self.signs = matrix.astype(np.float64)
        self.free_signs = self.signs[:, fixed_count:]  # a view
        self.distances = compute_pairwise_distances(matrix)
        np.fill_diagonal(self.distances, length + 1)
        self.pair_counts = np.bincount(self.distances.ravel(), minlength=length + 2)[:-1] // 2  # by distance
        self.min_distance = int(self.distances.min())
        self.distance_costs = np.append(COST_BASE ** np.clip(self.min_distance - np.arange(length + 1.0), -30, 30), 0)
        self.pair_costs = self.distance_costs[self.distances]
        self.row_costs = self.pair_costs.sum(1)
        self.weighted_signs = self.pair_costs @ self.free_signs  # [rows, free columns]
        self.column_distances = compute_pairwise_distances(matrix.T)[fixed_count:]  # [free columns, columns]
        self.is_other_column = ~np.eye(length, dtype=bool)[fixed_count:]
        self.column_sums = limits.class_sizes @ self.free_signs
        distances = np.arange(-1.0, row_count + 2)  # the violations are indexed by column distance + 1
        self.separation_violations = np.maximum(0, np.maximum(limits.rho1 - distances, distances - limits.rho2))

    def compute_score(self) -> tuple[int, int, float]:
        """Return the minimum distance, the negative number of closest pairs, and the negative total cost."""
        total_cost = round(float(self.pair_counts @ self.distance_costs[:-1]), 9)
        return self.min_distance, -int(self.pair_counts[self.min_distance]), -total_cost

    def compute_cost_deltas(self) -> Doubles:
        """Return each flip's change in cost. Rows with the same sign move away, and the others move closer."""
        away, closer = 1 / COST_BASE - 1, COST_BASE - 1
        row_terms = (away + closer) / 2 * self.row_costs[:, None]
        return np.asarray(row_terms + (away - closer) / 2 * self.free_signs * self.weighted_signs)

    def compute_violation(self) -> tuple[float, Doubles]:
        """Return the total violation of the limits, and its change [rows, free columns] by each flip."""
        lower, current, higher = (
            self.separation_violations[self.column_distances + offset] * self.is_other_column for offset in range(3)
        )
        deltas = ((higher + lower) / 2 - current).sum(1) + self.free_signs * (self.signs @ (higher - lower).T) / 2
        imbalance = self._compute_imbalance(self.column_sums)
        flipped_sums = self.column_sums - 2 * self.limits.class_sizes[:, None] * self.free_signs
        deltas += self._compute_imbalance(flipped_sums) - imbalance
        return float(current.sum() - current[:, self.fixed_count :].sum() / 2 + imbalance.sum()), deltas

    def _compute_imbalance(self, column_sums: Doubles) -> Doubles:
        """Return the violation of gamma, in classes of average size."""
        return np.asarray(np.maximum(0, np.abs(column_sums) - self.limits.gamma) / (2 * self.limits.class_sizes.mean()))

    def flip_sign(self, row: int, column: int) -> None:
        """Negate free_signs[row, column] and update the statistics."""
        sign = self.free_signs[row, column]
        row_deltas = (sign * self.free_signs[:, column]).astype(np.int32)
        row_deltas[row] = 0
        self.pair_counts -= np.bincount(self.distances[row], minlength=len(self.distance_costs))[:-1]
        self.distances[row] = self.distances[:, row] = self.distances[row] + row_deltas
        self.pair_counts += np.bincount(self.distances[row], minlength=len(self.distance_costs))[:-1]
        self.min_distance = int(self.pair_counts.nonzero()[0][0])

        column_deltas = (sign * self.signs[row]).astype(np.int32) * self.is_other_column[column]
        self.column_distances[column] += column_deltas
        self.column_distances[:, self.fixed_count + column] += column_deltas[self.fixed_count :]
        self.column_sums[column] -= 2 * sign * self.limits.class_sizes[row]

        costs = self.distance_costs[self.distances[row]]
        cost_deltas = costs - self.pair_costs[row]
        self.weighted_signs += cost_deltas[:, None] * self.free_signs[row]
        self.weighted_signs[:, column] -= 2 * sign * costs
        self.free_signs[row, column] = -sign
        self.pair_costs[row] = self.pair_costs[:, row] = costs
        self.weighted_signs[row] = costs @ self.free_signs
        self.row_costs += cost_deltas
        self.row_costs[row] = costs.sum()


def search_max_min_subset(
    gains: NDArray[np.number],
    starts: Integers,
    step_count: int,
    rng: np.random.Generator,
    offsets: Floats | None = None,
    multiplicities: Integers | None = None,
    sizes: NDArray[np.number] | None = None,
) -> Integers:
    """Return the item indices that maximize the smallest of many sums, by swapping one item per step.

    Args:
        gains: [items, sums]: what each item, such as a column, adds to each sum, such as a distance.
        starts: [runs, subset size]: the initial subsets. All runs advance together, by one matrix product per step.
        step_count: The number of swaps in each run.
        rng: Draws the tabu tenures.
        offsets: [sums]: the values of the sums for the empty subset.
        multiplicities: [sums]: the weight of each sum when ties are broken.
        sizes: [items]: only items of equal size are swapped.
    """
    subsets = starts.copy()
    runs = np.arange(len(starts))
    gains = gains.astype(np.float32)
    weights = np.ones(gains.shape[1], np.float32) if multiplicities is None else multiplicities.astype(np.float32)
    sizes = np.ones(len(gains), np.float32) if sizes is None else sizes.astype(np.float32)
    size_penalties = np.where(sizes[:, None] == sizes, np.float32(0), np.float32(np.inf)) if np.ptp(sizes) else None
    # A sum costs exp(-sum / 2), so a swap multiplies its cost by one factor for each of the two items.
    exponents = np.clip((gains - sizes[:, None] / 2) / 2, -25, 25)
    removal_factors = np.exp(exponents)
    addition_factors = np.ascontiguousarray(np.exp(-exponents).T)
    tabu_until = np.zeros((len(starts), len(gains)), int)
    tabu_until[runs[:, None], subsets] = step_count
    sums = gains[subsets].sum(1) + (0 if offsets is None else offsets)
    best, best_score = subsets[0].copy(), -np.inf
    for step in range(step_count):
        minima = sums.min(1, keepdims=True)
        scores = minima[:, 0] - (sums == minima) @ weights / np.float64(weights.sum() + 1)
        if scores.max() > best_score:
            best, best_score = subsets[scores.argmax()].copy(), scores.max()
        costs = np.exp(np.maximum(minima - sums, -60) / 2) * weights
        swap_costs = (removal_factors[subsets] * costs[:, None]).reshape(-1, len(weights)) @ addition_factors
        swap_costs = swap_costs.reshape(*subsets.shape, -1)  # [runs, slots, items]
        swap_costs += np.where(tabu_until > step, np.float32(np.inf), np.float32(0))[:, None]
        if size_penalties is not None:
            swap_costs += size_penalties[subsets]
        slots, added = np.divmod(swap_costs.reshape(len(runs), -1).argmin(1), len(gains))
        removed = subsets[runs, slots]
        added = np.where(np.isfinite(swap_costs[runs, slots, added]), added, removed)
        tabu_until[runs, removed] = step + 1 + rng.integers(1, MAX_SWAP_TENURE, len(runs))
        tabu_until[runs, added] = step_count
        sums += gains[added] - gains[removed]
        subsets[runs, slots] = added
    return np.asarray(best)
