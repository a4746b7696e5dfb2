import numpy as np
import pytest

from codebooks import design
from codebooks.designs.local_search import ColumnLimits, FlipState, search_sign_flips
from codebooks.distances import compute_min_distance, generate_random_signs
from tests.codebooks.column_limits import is_within_limits


@pytest.fixture(scope="module")
def searched_matrix():
    initial = design(26, 26, "dense", tries=1).matrix
    return search_sign_flips(initial, ColumnLimits(8, 17, 5, np.ones(26)), 1500, np.random.default_rng(0))


@pytest.fixture
def state(rng):
    limits = ColumnLimits(4, 6, 3, rng.integers(1, 4, 10).astype(float))
    return FlipState(generate_random_signs(10, 8, rng), limits, fixed_count=3)


@pytest.fixture
def flips(rng):
    return rng.integers(0, (10, 5), (60, 2))


def test_search_raises_distance_of_random_code(searched_matrix):
    assert compute_min_distance(searched_matrix) >= 11


def test_search_respects_column_limits(searched_matrix):
    assert is_within_limits(searched_matrix, 8, 17, 5)


def test_state_predicts_cost_after_flip(state, flips):
    for row, column in flips:
        expected = state.pair_costs.sum() / 2 + state.compute_cost_deltas()[row, column]
        state.flip_sign(row, column)
        assert state.pair_costs.sum() / 2 == pytest.approx(expected)


def test_state_predicts_violation_after_flip(state, flips):
    for row, column in flips:
        violation, deltas = state.compute_violation()
        state.flip_sign(row, column)
        assert state.compute_violation()[0] == pytest.approx(violation + deltas[row, column])


def test_state_tracks_min_distance(state, flips):
    for row, column in flips:
        state.flip_sign(row, column)
        assert state.min_distance == compute_min_distance(state.signs.astype(np.int8))
