"""The integer programs of Gupta and Amin (2022), which maximize the minimum distance within `ColumnLimits`.

The codes `ip1` and `ip3` solve for all columns at once. The code `ip` greedily adds a few columns at a time (IP2).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from codebooks.arrays import Integers, Signs
from codebooks.designs.local_search import ColumnLimits, search_sign_flips
from codebooks.designs.request import Design, DesignRequest
from codebooks.designs.solvers import IntegerProgram, Solver
from codebooks.distances import (
    compute_delsarte_bound,
    compute_min_distance,
    compute_pairwise_distances,
    compute_upper_bound,
    generate_random_signs,
)
from codebooks.errors import InputError

GREEDY_TIME_LIMIT = 600  # seconds
JOINT_TIME_LIMIT = 60
MAX_REVISED_ENTRIES = 1000  # up to this size, local search may revise the columns of earlier greedy steps
MAX_XOR_TERMS = 50_000
MAX_STEP_NODES = 50
MAX_SOLVER_SEARCH_CLASSES = 150  # with more, the solver takes minutes to improve a completed start
MAX_COLORED_DEGREE = 24  # the mean degree above which, as after the first columns, the graph is not colored

# Adds auxiliary variables for two binary variables a and b, and returns linear terms that equal |a - b|.
XorEncoding = Callable[[IntegerProgram, int, int], list[tuple[int, float]]]
Strategy = Callable[[DesignRequest, ColumnLimits, Solver], Design | None]


def encode_xor_mccormick(program: IntegerProgram, first: int, second: int) -> list[tuple[int, float]]:
    """Return a + b - 2ab, with the product defined by McCormick's inequalities, which are exact for binary values."""
    product = program.add_variable(is_integer=False)
    program.add_constraint([(product, 1), (first, -1)], upper=0)
    program.add_constraint([(product, 1), (second, -1)], upper=0)
    program.add_constraint([(product, 1), (first, -1), (second, -1)], lower=-1)
    return [(first, 1), (second, 1), (product, -2)]


def encode_xor_l1(program: IntegerProgram, first: int, second: int) -> list[tuple[int, float]]:
    """Return |a - b|, defined by the big-M constraints (12) and (13) of the paper."""
    absolute = program.add_variable(is_integer=False)
    indicator = program.add_variable()
    program.add_constraint([(absolute, 1), (first, -1), (second, 1)], lower=0)
    program.add_constraint([(absolute, 1), (second, -1), (first, 1)], lower=0)
    program.add_constraint([(absolute, 1), (first, -1), (second, 1), (indicator, -2)], upper=0)
    program.add_constraint([(absolute, 1), (first, 1), (second, -1), (indicator, 2)], upper=2)
    return [(absolute, 1)]


@dataclass(frozen=True)
class ColumnProgram:
    """The program that appends columns to the matrix `existing`."""

    program: IntegerProgram
    existing: Signs
    bits: Integers  # [classes, new columns]: the indices of the variables, whose value 1 means the sign +1

    @classmethod
    def build(
        cls, existing: Signs, count: int, limits: ColumnLimits, bound: int, xor: XorEncoding = encode_xor_mccormick
    ) -> Self:
        """Maximize the minimum distance, up to `bound`, over `count` new columns within `limits`."""
        program = IntegerProgram()
        bits = np.array([[program.add_variable() for _ in range(count)] for _ in existing])
        min_distance = program.add_variable(0, bound, objective=1)

        def encode_distance(first: Integers, second: Integers) -> list[tuple[int, float]]:
            pairs = zip(first.tolist(), second.tolist(), strict=True)
            return [term for a, b in pairs for term in xor(program, a, b)]

        distances = compute_pairwise_distances(existing)
        for first, second in np.argwhere(np.triu(distances < bound, 1)):  # the other pairs' constraints are redundant
            terms = [*encode_distance(bits[first], bits[second]), (min_distance, -1)]
            program.add_constraint(terms, lower=-int(distances[first, second]))
        total_size = limits.class_sizes.sum()
        for variables in bits.T.tolist():
            size_terms = zip(variables, limits.class_sizes.tolist(), strict=True)
            program.add_constraint(size_terms, (total_size - limits.gamma) / 2, (total_size + limits.gamma) / 2)
            for column in existing.T:
                positive_count = int((column > 0).sum())
                terms = list(zip(variables, (-column).tolist(), strict=True))
                program.add_constraint(terms, limits.rho1 - positive_count, limits.rho2 - positive_count)
        for first, second in itertools.combinations(bits.T, 2):
            program.add_constraint(encode_distance(first, second), limits.rho1, limits.rho2)
        return cls(program, existing, bits)

    def solve(
        self, solver: Solver, start: Signs | None = None, fixed: Signs | None = None, max_nodes: int | None = None
    ) -> tuple[Signs | None, bool]:
        """Return the entire matrix or None, and whether its optimality or the infeasibility is proved.

        The last columns of `start` are a warm start, and those of `fixed` are constraints. A 0 leaves a sign free.
        """
        program = self.program.fix_variables(self._assign_bits(fixed))
        values, is_proved = solver.solve(program, self._assign_bits(start), max_nodes)
        if values is None:
            return None, is_proved
        return np.hstack([self.existing, np.where(values[self.bits] > 0.5, 1, -1).astype(np.int8)]), is_proved

    def _assign_bits(self, matrix: Signs | None) -> dict[int, float]:
        if matrix is None:
            return {}
        signs = matrix[:, -self.bits.shape[1] :]
        return dict(zip(self.bits[signs != 0].tolist(), (signs[signs != 0] > 0).tolist(), strict=True))


def add_columns(
    existing: Signs, count: int, limits: ColumnLimits, solver: Solver, rng: np.random.Generator
) -> Signs | None:
    """Return `existing` with `count` more columns, or None if none are found within `limits`.

    This is one greedy step: color the closest pairs, bound the gain, start from the colors, and solve IP2.
    """
    from codebooks.designs import coloring  # imports NetworkX

    class_count, fixed_count = existing.shape

    def refine_columns(matrix: Signs | None) -> Signs | None:
        """Break ties in the distance toward few closest pairs, which keeps the later graphs sparse."""
        if matrix is None:
            matrix = np.hstack([existing, generate_random_signs(class_count, count, rng)])
        return search_sign_flips(matrix, limits, 100 + 2 * class_count * count, rng, fixed_count)

    if solver.is_timed_out:
        return refine_columns(None)
    bound = compute_min_distance(existing)
    starts = []
    graph = coloring.build_closest_pair_graph(existing) if class_count >> fixed_count <= MAX_COLORED_DEGREE else None
    if graph and 2 * graph.number_of_edges() <= MAX_COLORED_DEGREE * class_count:
        colors = coloring.color_graph(graph, count, solver)
        bound += coloring.compute_gain_bound(colors, count, solver)
        starts = list(coloring.iter_partial_starts(colors, class_count, count, solver, rng))
    program = ColumnProgram.build(existing, count, limits, bound)
    completions = (program.solve(solver, fixed=start, max_nodes=MAX_STEP_NODES)[0] for start in starts)
    best = refine_columns(next((matrix for matrix in completions if matrix is not None), None))
    # Columns that reach the bound are optimal. Any others are a warm start for the solver's own search.
    if best is None or (compute_min_distance(best) < bound and class_count <= MAX_SOLVER_SEARCH_CLASSES):
        solution, _ = program.solve(solver, start=best, max_nodes=MAX_STEP_NODES)
        if solution is not None and (best is None or compute_min_distance(solution) > compute_min_distance(best)):
            return refine_columns(solution)
    return best


def build_ip(request: DesignRequest) -> Design:
    """Add `options.step` columns at a time by IP2."""
    return _solve_with_relaxation(_solve_greedily, request, GREEDY_TIME_LIMIT)


def build_ip1(request: DesignRequest) -> Design:
    """Solve for all columns at once, with McCormick's linearization."""
    return _solve_with_relaxation(partial(_solve_jointly, encode_xor_mccormick, "McCormick"), request, JOINT_TIME_LIMIT)


def build_ip3(request: DesignRequest) -> Design:
    """Solve for all columns at once, with the L1 norm."""
    return _solve_with_relaxation(partial(_solve_jointly, encode_xor_l1, "L1 norm"), request, JOINT_TIME_LIMIT)


def _solve_with_relaxation(solve: Strategy, request: DesignRequest, default_seconds: float) -> Design:
    """Call `solve` with increasingly relaxed limits until it returns a code with distinct rows."""
    class_count, column_count = request[:2]
    options = request.options
    seconds = default_seconds if options.time_limit is None else options.time_limit
    solver = Solver.create(options.solver or "auto", seconds)
    new_count = column_count - request.fixed_columns.shape[1]
    for relaxation_count, limits in enumerate(_iter_relaxed_limits(request)):
        # The columns are themselves the words of a code of length class_count, so Delsarte's bound applies to them.
        distances = range(limits.rho1, limits.rho2 + 1)
        max_count = compute_delsarte_bound(class_count, distances) if class_count <= 256 else math.inf
        design = solve(request, limits, solver) if new_count <= max_count else None
        if design and compute_min_distance(design.matrix):
            notes = [f"limits loosened to {limits}"] if relaxation_count else []
            if solver.is_timed_out:
                notes.append("stopped by the time limit")
            return design._replace(construction=", ".join([design.construction, *notes]), solver=solver.name)
    reason = f"found no code of {column_count} columns"
    if new_count > max_count:
        reason = f"at most {int(max_count)} columns exist"
    raise InputError(
        f"{reason} for {class_count} classes within {limits}: relax these limits, change `code.columns`, "
        "or use `code.name=auto`"
    )


def _solve_greedily(request: DesignRequest, limits: ColumnLimits, solver: Solver) -> Design | None:
    class_count, column_count, rng = request[:3]
    matrix = request.fixed_columns
    step = request.options.step or 2
    while step and matrix.shape[1] < column_count:
        extended = add_columns(matrix, min(step, column_count - matrix.shape[1]), limits, solver, rng)
        if extended is None:
            step -= 1
        else:
            matrix = extended
    is_complete = matrix.shape[1] == column_count
    distance = compute_min_distance(matrix) if is_complete else 0
    # Few classes have few possible columns, so early steps can make later ones infeasible.
    is_small = class_count * column_count <= MAX_REVISED_ENTRIES
    if not distance or (is_small and distance < compute_upper_bound(class_count, column_count).distance):
        revised = _complete_by_search(matrix, request, limits)
        if revised is not None and compute_min_distance(revised) > distance:
            return Design(revised, "greedy IP2, revised by local search")
    return Design(matrix, "greedy IP2") if is_complete else None


def _solve_jointly(
    encode_xor: XorEncoding, name: str, request: DesignRequest, limits: ColumnLimits, solver: Solver
) -> Design | None:
    class_count = request.class_count
    count = request.column_count - request.fixed_columns.shape[1]
    if class_count * count * (class_count + count) // 2 > MAX_XOR_TERMS:
        raise InputError(f"a program of {class_count} x {count} signs is too large to solve: use `code.name=ip`")
    bound = compute_upper_bound(class_count, request.column_count).distance
    start = _complete_by_search(request.fixed_columns, request, limits)
    program = ColumnProgram.build(request.fixed_columns, count, limits, bound, encode_xor)
    solution, is_proved = program.solve(solver, start)
    candidates = [matrix for matrix in (solution, start) if matrix is not None]
    construction = f"{name}, optimal within its limits" if is_proved else name
    return Design(max(candidates, key=compute_min_distance), construction) if candidates else None


def _complete_by_search(matrix: Signs, request: DesignRequest, limits: ColumnLimits) -> Signs | None:
    """Pad `matrix` with random columns to the requested length, and search over all but the request's fixed columns."""
    padding = generate_random_signs(request.class_count, request.column_count - matrix.shape[1], request.rng)
    matrix = np.hstack([matrix, padding])
    return search_sign_flips(matrix, limits, min(6000, 30 * matrix.size), request.rng, request.fixed_columns.shape[1])


def _iter_relaxed_limits(request: DesignRequest) -> Iterator[ColumnLimits]:
    """Yield the paper's limits, then increasingly relaxed ones. A limit that the user set is never relaxed."""
    options = request.options
    sizes = request.class_sizes
    class_count = len(sizes)
    rho1 = options.rho1 or max(1, class_count // 3)
    rho2 = options.rho2 or 2 * class_count // 3
    gamma = max(sizes.sum() / 5, sizes.max()) if options.gamma is None else options.gamma  # a 60/40 split if possible
    if not rho1 <= rho2 < class_count:
        raise InputError(f"`code.rho1={rho1}` and `code.rho2={rho2}` must satisfy rho1 <= rho2 <= {class_count - 1}")
    min_gamma = max(2 * sizes.max() - sizes.sum(), sizes[0] * (class_count % 2) * (np.ptp(sizes) == 0))
    if gamma < min_gamma:
        raise InputError(f"`code.gamma` must be at least {min_gamma:g} for these class sizes, not {gamma:g}")
    max_gamma = sizes.sum() - 2 * sizes.min()  # a larger value would allow a constant column
    limits = ColumnLimits(rho1, rho2, min(gamma, max_gamma), sizes)
    while True:
        yield limits
        if not options.rho2 and limits.rho2 < class_count - limits.rho1:
            limits = replace(limits, rho2=class_count - limits.rho1)
        elif not options.rho1 and limits.rho1 > 1:
            rho1 = 3 * limits.rho1 // 4
            limits = replace(limits, rho1=rho1, rho2=options.rho2 or class_count - rho1)
        elif options.gamma is None and limits.gamma < max_gamma:
            limits = replace(limits, gamma=min(max_gamma, limits.gamma + sizes.sum() / 5))
        else:
            return
