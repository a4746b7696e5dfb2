import itertools
import math

import numpy as np
import pytest

from codebooks import MatrixCodebook, distances
from codebooks.distances import compute_delsarte_bound, compute_upper_bound, find_closest_pair, generate_random_signs
from codebooks.kernels import find_closest_packed_pair
from tests.codebooks.best_known import BEST_KNOWN


@pytest.fixture(params=[(-1, 1), (-1, 0, 1)], ids=["binary", "ternary"])
def signs(request, rng):
    return rng.choice(request.param, (30, 60))


def list_distances(signs):
    return [(first * second < 0).sum() for first, second in itertools.combinations(signs, 2)]


def test_min_distance_over_several_bands_equals_brute_force(signs, monkeypatch):
    monkeypatch.setattr(distances, "MAX_CHUNK_VALUES", 100)
    assert distances.compute_min_distance(signs) == min(list_distances(signs))


def test_mean_distance_equals_brute_force(signs):
    assert MatrixCodebook.from_matrix(signs).mean_distance == pytest.approx(np.mean(list_distances(signs)))


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "column_count"), [(2, 3), (1025, 64), (2100, 130)])
def test_packed_bits_and_products_find_same_closest_pair(row_count, column_count, rng):
    matrix = generate_random_signs(row_count, column_count, rng)
    assert find_closest_packed_pair(matrix) == find_closest_pair(matrix)


@pytest.mark.parametrize(("class_count", "column_count", "expected"), [(*row[:2], row[3]) for row in BEST_KNOWN])
def test_upper_bound_matches_published_table(class_count, column_count, expected):
    assert compute_upper_bound(class_count, column_count).distance == expected


@pytest.mark.parametrize(("length", "distance", "word_count"), [(8, 4, 16), (16, 6, 256), (24, 8, 4096), (14, 6, 64)])
def test_delsarte_bound_is_tight_for_known_optimal_codes(length, distance, word_count):
    assert math.floor(compute_delsarte_bound(length, range(distance, length + 1, 2))) == word_count
