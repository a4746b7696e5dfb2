import itertools

import numpy as np
import pytest

from codebooks import design
from codebooks.designs.hadamard import find_hadamard_order
from codebooks.distances import count_distances


def test_hadamard_distance_is_half_of_order():
    for class_count in [*range(2, 41), 91, 100, 200, 300]:
        assert design(class_count, code="hadamard").min_distance == find_hadamard_order(class_count) // 2


@pytest.mark.parametrize("class_count", [2, 3, 4, 5, 6, 7, 9, 33])
def test_hadamard_supports_every_feasible_length(class_count):
    for length in range((class_count - 1).bit_length(), min(2 ** (class_count - 1), 80)):
        assert design(class_count, length, "hadamard", seed=length).matrix.shape == (class_count, length)


@pytest.mark.parametrize(
    ("class_count", "code", "length", "distance"),
    [(8, "reed-muller", 7, 4), (12, "hadamard", 11, 6), (5, "exhaustive", 15, 8), (10, "exhaustive", 511, 256)],
)
def test_hirasawa_codes_are_equidistant_and_optimal(class_count, code, length, distance):
    codebook = design(class_count, code=code)
    assert codebook.column_count == length
    assert np.flatnonzero(count_distances(codebook.matrix)).tolist() == [distance]
    assert codebook.optimal


def test_ordinal_column_marks_later_classes():
    assert design(3, code="ordinal").matrix.tolist() == [[-1, -1], [1, -1], [1, 1]]


def test_one_vs_one_has_column_for_each_pair():
    pairs = [(column.argmax(), column.argmin()) for column in design(5, code="one-vs-one").matrix.T]
    assert pairs == list(itertools.combinations(range(5), 2))


def test_more_tries_raise_distance_of_random_code():
    assert design(30, 40, "dense", tries=500).min_distance > design(30, 40, "dense", tries=1).min_distance


def test_half_of_sparse_code_is_zero():
    assert np.mean(design(30, code="sparse", tries=20).matrix == 0) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("class_count", range(3, 15))
def test_exhaustive_code_shortens_to_minimum_length(class_count):
    assert (
        len(np.unique(design(class_count, (class_count - 1).bit_length(), "exhaustive").matrix, axis=0)) == class_count
    )
