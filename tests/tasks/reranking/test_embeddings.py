"""The nearest-neighbor index of the classes' sentence embeddings."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import normalize

from tasks.reranking.embeddings import CANDIDATE_COUNT, EmbeddingIndex
from tests.samples import load_split


@pytest.fixture
def embeddings(rng):
    return rng.normal(1, 1, (60, 8)).astype(np.float32)


def test_nearest_unlisted_classes_are_appended(embeddings):
    index = EmbeddingIndex.from_names(embeddings)
    queries = index.create_queries(sparse.csr_array(np.hstack([np.ones((3, 5)), embeddings[:3]])))
    classes = index.append_nearest(queries, np.arange(3)[:, None])
    expected = np.argsort(-normalize(embeddings[:3]) @ normalize(embeddings).T)[:, : 1 + CANDIDATE_COUNT]
    np.testing.assert_array_equal(np.sort(classes), np.sort(expected))


@pytest.mark.parametrize("listed_count", [58, 60])
def test_no_class_is_listed_twice(embeddings, listed_count):
    index = EmbeddingIndex.from_names(embeddings)
    [classes] = index.append_nearest(index.vectors[:1], np.arange(listed_count)[None])
    assert sorted(classes) == list(range(60))


def test_class_means_are_centered_and_of_training_rows(embeddings):
    training = load_split((sparse.csr_array(embeddings), np.arange(60) % 3)).training
    centered = normalize(embeddings[training.row_indices])
    centered -= centered.mean(0)
    expected = normalize([centered[training.labels == label].sum(0) for label in range(4)])
    np.testing.assert_allclose(EmbeddingIndex.fit_class_means(training, 4, 8).vectors, expected, atol=1e-4)
