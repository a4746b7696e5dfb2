"""Retrieval through an inverted index, compared with a dense product."""

import numpy as np
import pytest
from scipy import sparse

from tasks.reranking.retrieval import retrieve_classes


@pytest.fixture
def matrices(rng):
    queries = sparse.random_array((20, 30), density=0.3, format="csr", dtype=np.float32, rng=rng)
    return queries, sparse.random_array((30, 40), density=0.3, format="csr", dtype=np.float32, rng=rng)


def test_scores_equal_the_product(matrices):
    queries, postings = matrices
    forms = queries, queries.sign(), -queries
    classes, scores = retrieve_classes(queries, [form.data for form in forms], postings, np.tile([7, 3], (20, 1)), 6)
    expected = [np.take_along_axis((form @ postings).toarray(), classes, 1) for form in forms]
    np.testing.assert_allclose(scores, expected, rtol=1e-5)


def test_best_unlisted_classes_are_appended_in_order(matrices):
    queries, postings = matrices
    products = (queries @ postings).toarray()
    products[:, [7, 3]] = -1
    classes, _ = retrieve_classes(queries, [queries.data], postings, np.tile([7, 3], (20, 1)), 6)
    np.testing.assert_array_equal(classes[:, 2:], np.argsort(-products, axis=1)[:, :4])


def test_row_without_matches_gets_distinct_classes(matrices):
    _, postings = matrices
    queries = sparse.csr_array((1, 30), dtype=np.float32)
    classes, _ = retrieve_classes(queries, [queries.data], postings, np.array([[1, 3]]), 5)
    assert classes.tolist() == [[1, 3, 0, 2, 4]]
