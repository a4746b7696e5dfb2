"""Tests of the programs and the coloring bound on both solvers, at sizes within Gurobi's evaluation licence."""

import itertools

import networkx as nx
import numpy as np
import pytest

from codebooks import InputError, design
from codebooks.designs.coloring import (
    Coloring,
    build_closest_pair_graph,
    color_graph,
    color_graph_exactly,
    compute_gain_bound,
    find_largest_code,
    iter_partial_starts,
)
from codebooks.designs.integer_programs import ColumnProgram, add_columns, encode_xor_l1, encode_xor_mccormick
from codebooks.designs.local_search import ColumnLimits
from codebooks.designs.solvers import Solver, has_full_gurobi_licence
from codebooks.distances import compute_min_distance, generate_random_signs
from tests.codebooks.column_limits import is_within_limits


@pytest.fixture(scope="module", params=["highs", "gurobi"])
def solver(request):
    return Solver(request.param)


@pytest.fixture
def evaluation_licence():
    if has_full_gurobi_licence():
        pytest.skip("Gurobi has a full licence")


@pytest.fixture
def random_matrices(rng):
    return [generate_random_signs(9, column_count, rng) for column_count in range(1, 9)]


@pytest.mark.parametrize(("length", "expected"), [(3, [8, 4, 2]), (4, [16, 8, 2, 2])])
def test_program_10_sizes_match_paper(length, expected, solver):
    assert [len(find_largest_code(length, distance, solver.name)) for distance in range(1, length + 1)] == expected


@pytest.mark.parametrize(
    ("column_count", "expected"),
    [
        (1, {2: 1, 3: 0}),
        (2, {2: 2, 3: 1, 4: 1, 5: 0}),
        (3, {2: 3, 3: 2, 4: 2, 5: 1, 8: 1, 9: 0}),
        (4, {2: 4, 3: 2, 8: 2, 9: 1, 16: 1, 17: 0}),
    ],
)
def test_gain_bounds_by_clique_size_match_paper(column_count, expected, solver):
    assert {size: compute_gain_bound(Coloring({}, size, size), column_count, solver) for size in expected} == expected


def test_gain_bound_of_four_columns_on_five_cycle_is_three(solver):
    """The words 0000, 1110, 0011, 1000 and 1111 reach this gain, although the paper's bound is 2."""
    assert compute_gain_bound(color_graph(nx.cycle_graph(5), 4, solver), 4, solver) == 3


@pytest.mark.parametrize(("graph", "chromatic_number"), [(nx.mycielski_graph(4), 4), (nx.petersen_graph(), 3)])
def test_program_14_finds_minimum_coloring(graph, chromatic_number, solver):
    trivial_coloring = Coloring({vertex: vertex for vertex in graph}, 2, 2)
    coloring = color_graph_exactly(graph, trivial_coloring, list(next(iter(graph.edges))), solver)
    assert coloring.color_count == chromatic_number
    assert coloring.min_color_count == chromatic_number
    assert all(coloring.colors[first] != coloring.colors[second] for first, second in graph.edges)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_optimal_gain_does_not_exceed_theorem_1(count, solver, random_matrices):
    for existing in random_matrices:
        distance = compute_min_distance(existing)
        bound = compute_gain_bound(color_graph(build_closest_pair_graph(existing), count, solver), count, solver)
        program = ColumnProgram.build(existing, count, ColumnLimits(0, 9, 9, np.ones(9)), distance + count)
        matrix, is_proved = program.solve(solver)
        assert is_proved
        assert compute_min_distance(matrix) <= distance + bound


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_partial_starts_set_colored_rows_and_raise_distance(count, solver, random_matrices, rng):
    start_count = 0
    for existing in random_matrices:
        coloring = color_graph(build_closest_pair_graph(existing), count, solver)
        for start in iter_partial_starts(coloring, 9, count, solver, rng):
            assert set(np.flatnonzero(start.all(1))) == set(coloring.colors)
            extended = np.hstack([existing, np.where(start, start, 1)])
            assert compute_min_distance(extended) > compute_min_distance(existing)
            start_count += 1
    assert start_count > 0


@pytest.mark.slow
@pytest.mark.parametrize("encode_xor", [encode_xor_mccormick, encode_xor_l1])
@pytest.mark.parametrize("fixed_count", [0, 1, 2])
def test_column_program_equals_brute_force(encode_xor, fixed_count, solver):
    sizes = np.array([3.0, 1, 1, 2, 2])
    existing = np.array([[1, 1, -1, -1, -1], [1, -1, 1, -1, -1]], np.int8).T[:, :fixed_count]
    columns = [column for column in itertools.product([-1, 1], repeat=5) if abs(sizes @ column) <= 3]
    matrices = (np.column_stack([existing, *added]) for added in itertools.combinations(columns, 4 - fixed_count))
    expected = max(compute_min_distance(matrix) for matrix in matrices if is_within_limits(matrix, 2, 3, 3, sizes))
    matrix, _ = ColumnProgram.build(existing, 4 - fixed_count, ColumnLimits(2, 3, 3, sizes), 4, encode_xor).solve(
        solver
    )
    assert compute_min_distance(matrix) == expected
    assert is_within_limits(matrix, 2, 3, 3, sizes)


@pytest.fixture(scope="module")
def greedy_steps(solver):
    """The matrices of 20 classes after each of 10 greedy steps of 2 columns."""
    rng = np.random.default_rng(0)
    matrices = [np.empty((20, 0), np.int8)]
    for _ in range(10):
        matrices.append(add_columns(matrices[-1], 2, ColumnLimits(6, 13, 4, np.ones(20)), solver, rng))
    return matrices[1:]


@pytest.mark.slow
def test_greedy_step_keeps_existing_columns(greedy_steps):
    for previous, matrix in itertools.pairwise(greedy_steps):
        np.testing.assert_array_equal(matrix[:, :-2], previous)


@pytest.mark.slow
def test_greedy_steps_respect_limits(greedy_steps):
    assert is_within_limits(greedy_steps[-1], 6, 13, 4)


@pytest.mark.slow
def test_greedy_steps_reach_large_distance(greedy_steps):
    assert compute_min_distance(greedy_steps[-1]) >= 8


@pytest.mark.slow
def test_feasible_default_limits_are_not_relaxed(solver):
    codebook = design(10, 10, "ip", solver=solver.name)
    assert codebook.min_distance == 5
    assert "loosened" not in codebook.method
    assert is_within_limits(codebook.matrix, 3, 6, 2)


@pytest.mark.slow
def test_infeasible_default_limits_are_relaxed_and_reported(solver):
    codebook = design(10, 20, "ip", solver=solver.name)
    assert codebook.min_distance == 10
    assert "loosened to rho1 = 3, rho2 = 7" in codebook.method
    assert is_within_limits(codebook.matrix, 3, 7, 2)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ip1", "ip3"])
def test_joint_program_proves_optimum(code, solver):
    codebook = design(6, 6, code, solver=solver.name)
    assert codebook.min_distance == 3
    assert "optimal within its limits" in codebook.method
    assert codebook.solver == solver.name


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ip", "ip1"])
def test_time_limit_gives_complete_code_within_limits(code):
    codebook = design(24, 24, code, time_limit=0.01)
    assert codebook.column_count == 24
    assert "time limit" in codebook.method
    assert is_within_limits(codebook.matrix, 8, 16, 4.8)


def test_default_solver_is_highs_without_full_licence(evaluation_licence):
    assert Solver.create().name == "highs"


@pytest.mark.slow
def test_evaluation_licence_size_error_suggests_highs(evaluation_licence):
    with pytest.raises(InputError, match=r"too large for Gurobi's evaluation licence.*`solver='highs'`"):
        design(20, 20, "ip1", solver="gurobi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho1": 7, "rho2": 5}, "rho1 <= rho2"),
        ({"rho1": 6, "rho2": 8}, "at most [0-9] columns"),
        ({"gamma": 0}, "at least 1"),
        ({"gamma": 5, "class_sizes": [100] + [1] * 8}, "at least 92"),
        pytest.param({"rho1": 3, "rho2": 5, "gamma": 1}, "found no code.*relax", marks=pytest.mark.slow),
        ({"solver": "cplex"}, "unknown solver"),
        ({"start": design(8, code="hadamard")}, "needs 9 rows"),
    ],
)
def test_ip_rejects_infeasible_options(options, message):
    with pytest.raises(InputError, match=message):
        design(9, 12, "ip", **options)
