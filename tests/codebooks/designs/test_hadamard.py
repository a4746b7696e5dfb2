import numpy as np
import pytest

from codebooks.designs.hadamard import build_hadamard_matrix, find_hadamard_order, iter_component_codes
from codebooks.distances import compute_min_distance

ORDERS = {find_hadamard_order(size) for size in range(2, 301)}


def test_only_known_orders_are_unsupported():
    assert set(range(4, 201, 4)) - ORDERS == {92, 116, 156, 172, 184, 188}


def test_hadamard_matrices_are_orthogonal():
    for order in ORDERS:
        matrix = build_hadamard_matrix(order).astype(float)
        np.testing.assert_array_equal(matrix @ matrix.T, order * np.eye(order))


@pytest.mark.parametrize("class_count", [10, 26, 50, 200, 1000])
def test_component_codes_have_declared_length_and_distance(class_count, rng):
    for component in iter_component_codes(class_count, 120):
        rows = component.sample_rows(class_count, rng)
        assert rows.shape == (class_count, component.length), component.name
        assert compute_min_distance(rows) >= component.distance, component.name
