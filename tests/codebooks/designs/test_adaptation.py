import numpy as np
import pytest
from scipy import sparse

from codebooks import design
from codebooks.designs.adaptation import assign_paths_by_similarity, assign_rows_by_similarity, extend_codebook
from codebooks.distances import compute_pairwise_distances


def generate_clustered_means(class_count, rng):
    """Return each class's cluster, of 8, and its mean."""
    clusters = rng.permutation(class_count) % 8
    return clusters, (rng.normal(size=(8, 20))[clusters] + rng.normal(0, 0.2, (class_count, 20))).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [40, 600])
def test_row_assignment_only_permutes_rows(class_count, rng):
    _, means = generate_clustered_means(class_count, rng)
    codebook = design(class_count, 12, "reed-muller")
    assigned = assign_rows_by_similarity(codebook, means, np.ones(class_count), None, 0)
    assert sorted(assigned.matrix.tolist()) == sorted(codebook.matrix.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [40, 600])
def test_row_assignment_reduces_distance_between_similar_classes(class_count, rng):
    clusters, means = generate_clustered_means(class_count, rng)
    codebook = design(class_count, 12, "reed-muller")
    assigned = assign_rows_by_similarity(codebook, means, np.ones(class_count), None, 0)
    is_similar = clusters[:, None] == clusters
    before, after = (compute_pairwise_distances(code.matrix)[is_similar].mean() for code in (codebook, assigned))
    assert after < 0.85 * before


@pytest.mark.slow
def test_row_assignment_respects_gamma(rng):
    sizes = rng.integers(5, 200, 20)
    means = np.c_[sizes / 50, rng.normal(size=(20, 3))].astype(np.float32)  # similar classes have similar sizes
    codebook = design(20, 8, "ip", class_sizes=sizes, gamma=150)
    limited, unlimited = (assign_rows_by_similarity(codebook, means, sizes, gamma, 0).matrix for gamma in (150, 1e9))
    assert np.abs(sizes @ limited).max() <= 150
    assert np.abs(sizes @ unlimited).max() > 150
    assert (limited != codebook.matrix).any()


@pytest.mark.slow
@pytest.mark.parametrize("code", ["trellis", "tree"])
def test_path_assignment_gives_similar_classes_adjacent_paths(code, rng):
    clusters = rng.permutation(64) % 8
    means = np.eye(8)[clusters] + rng.uniform(0, 0.1, (64, 8))
    means = sparse.csr_array(means / np.linalg.norm(means, axis=1, keepdims=True))
    paths = assign_paths_by_similarity(design(64, code=code, width=8), means, 0).paths
    assert sorted(paths) == list(range(64))
    assert sum(np.bincount(paths[clusters == cluster] // 8).max() for cluster in range(8)) >= 56


def compute_added_columns():
    """Return 6 new columns for 40 equidistant codewords, of which class 2i has the mean of class 2i + 1."""
    means = np.eye(20, dtype=np.float32).repeat(2, 0)
    return extend_codebook(design(40, code="one-vs-rest"), means, 6, 0).matrix[:, 40:]


def test_added_columns_separate_similar_classes():
    columns = compute_added_columns()
    assert (columns[::2] != columns[1::2]).sum(1).min() >= 4


def test_added_columns_separate_nearby_codewords():
    codebook = design(16, 4)
    assert extend_codebook(codebook, np.zeros((16, 1), np.float32), 3, 0).min_distance > codebook.min_distance


def test_added_columns_are_balanced():
    assert np.abs(compute_added_columns().sum(0)).max() <= 8
