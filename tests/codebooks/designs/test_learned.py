import numpy as np
import pytest
from scipy.spatial.distance import pdist

from codebooks import MatrixCodebook, design
from codebooks.designs.learned import design_from_embedding
from codebooks.distances import compute_min_distance

pytestmark = pytest.mark.slow


def generate_embedding(rng, class_count, dimension):
    embedding = rng.standard_normal((class_count, dimension), np.float32) * np.geomspace(3, 1, dimension, dtype="f4")
    return embedding - embedding.mean(0)


def measure_linear_error(embedding, codebook):
    """Return the fraction of the signs that least squares on the embedding mispredicts."""
    predictions = embedding @ np.linalg.lstsq(embedding, codebook.matrix)[0]
    return np.mean(np.sign(predictions) != codebook.matrix)


@pytest.mark.parametrize(
    ("class_count", "dimension", "column_count"),
    [(2, 1, 1), (4, 3, 2), (4, 3, 3), (16, 8, 4), (30, 1, 20), (100, 99, 16), (300, 5, 64), (2500, 40, 24)],
)
def test_learned_code_is_valid_and_reports_measured_distance(class_count, dimension, column_count, rng):
    codebook = design_from_embedding(generate_embedding(rng, class_count, dimension), column_count)
    assert MatrixCodebook.from_matrix(codebook.matrix).matrix.shape == (class_count, column_count)
    assert codebook.min_distance == round(pdist(codebook.matrix, "hamming").min() * column_count)


@pytest.mark.parametrize("dimension", [3, 20])
def test_equal_embeddings_get_distinct_rows(dimension):
    codebook = design_from_embedding(np.zeros((40, dimension), np.float32), 8)
    assert len(np.unique(codebook.matrix, axis=0)) == 40


def test_learned_columns_are_more_linear_than_distance_code_columns(rng):
    embedding = generate_embedding(rng, 600, 48)
    learned_error = measure_linear_error(embedding, design_from_embedding(embedding, 32))
    assert learned_error < 0.5 * measure_linear_error(embedding, design(600, 32, "reed-muller"))


def test_learned_code_has_larger_distance_than_embedding_signs(rng):
    embedding = generate_embedding(rng, 600, 48)
    baseline_distance = compute_min_distance(np.sign(embedding[:, :32]).astype(np.int8))
    assert design_from_embedding(embedding, 32).min_distance >= baseline_distance + 3
