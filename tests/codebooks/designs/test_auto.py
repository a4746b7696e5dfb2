import functools
import itertools

import numpy as np
import pytest

from codebooks import MatrixCodebook, design
from codebooks.designs import auto
from codebooks.designs.local_search import measure_columns
from codebooks.distances import compute_min_distance, count_distances
from tests.codebooks.best_known import BEST_KNOWN

pytestmark = pytest.mark.slow

# `benchmarks.codes` checks the other large sizes, whose searches take many seconds each.
TESTED_SIZES = [row[:3] for row in BEST_KNOWN if row[0] <= 1000 or row[:2] == (10_000, 128)]
design_once = functools.cache(design)
QUALITY_SIZES = pytest.mark.parametrize(("class_count", "length"), [(50, 100), (100, 32), (257, 64), (101, 103)])


def find_optimal_distance(class_count, length):
    columns = [[1, *signs] for signs in itertools.product([1, -1], repeat=class_count - 1)][1:]
    separates = np.array([[a != b for a, b in itertools.combinations(column, 2)] for column in columns], np.int8)
    return separates[list(itertools.combinations(range(len(columns)), length))].sum(1).min(1).max()


@pytest.mark.parametrize(("class_count", "length", "best_known"), TESTED_SIZES)
def test_auto_reaches_best_known_distance(class_count, length, best_known):
    assert compute_min_distance(design_once(class_count, length).matrix) >= best_known


@pytest.mark.parametrize(("class_count", "max_length"), [(2, 1), (3, 3), (4, 7), (5, 15), (6, 5)])
def test_small_codes_are_optimal_and_within_bound(class_count, max_length):
    for length in range((class_count - 1).bit_length(), max_length + 1):
        codebook = design(class_count, length)
        assert codebook.min_distance == find_optimal_distance(class_count, length)
        assert codebook.min_distance <= codebook.upper_bound


@pytest.mark.parametrize(("class_count", "length"), [(300, 9), (513, 40), (700, 100), (2049, 30)])
def test_proved_distance_equals_measured_distance(class_count, length, monkeypatch):
    monkeypatch.setattr(auto, "MAX_MEASURED_CLASSES", 256)
    monkeypatch.setattr(auto, "SEARCH_SECONDS", (0.1, 0.1))
    codebook = design(class_count, length)
    assert MatrixCodebook.from_matrix(codebook.matrix).min_distance == codebook.min_distance


@QUALITY_SIZES
def test_columns_are_separated(class_count, length):
    separation, _ = measure_columns(design_once(class_count, length).matrix)
    assert separation >= class_count // 5


@QUALITY_SIZES
def test_columns_are_balanced(class_count, length):
    _, imbalance = measure_columns(design_once(class_count, length).matrix)
    assert imbalance <= class_count // 3


@QUALITY_SIZES
def test_no_rows_are_complementary(class_count, length):
    assert count_distances(design_once(class_count, length).matrix)[-1] == 0
