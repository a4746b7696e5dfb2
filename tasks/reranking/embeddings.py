"""Compares a row's sentence embedding with one vector for each class: its name's embedding, or its rows' mean."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from codebooks.arrays import MAX_CHUNK_VALUES, Floats, Integers, list_row_slices, normalize_rows
from tasks.subsets.subset import DatasetSubset

CANDIDATE_COUNT = 20
COSINE_SCALE = 5  # gives the cosines about the spread of the reranker's other inputs


class EmbeddingIndex(NamedTuple):
    """An exact nearest-neighbor index of the classes. The fields are stored keys."""

    center: Floats  # [width], which is subtracted from a row's embedding
    vectors: Floats  # [classes, width]: of unit length, or 0 for a class without a name or without rows

    @classmethod
    def from_names(cls, embeddings: Floats) -> Self:
        """Index the `embeddings` [classes, width] of the classes' names."""
        return cls(np.zeros(embeddings.shape[1], np.float32), normalize_rows(embeddings))

    @classmethod
    def fit_class_means(cls, training: DatasetSubset, class_count: int, width: int) -> Self:
        """Index the means of the classes' centered embeddings, in one pass over the `training` rows."""
        membership = training.build_class_membership(class_count).astype(np.float32).tocsc()
        sums = np.zeros((class_count, width), np.float32)
        center = np.zeros(width, np.float32)
        for positions, chunk in training.iter_chunks():
            embeddings = _read_embeddings(chunk, width)
            sums += membership[:, positions] @ embeddings
            center += embeddings.sum(0) / len(training)
        return cls(center, normalize_rows(sums - np.outer(membership.sum(1), center)))

    def create_queries(self, stored: sparse.csr_array) -> Floats:
        """Convert stored rows to the argument of `append_nearest` and `compute_cosines`."""
        return normalize_rows(_read_embeddings(stored, len(self.center)) - self.center)

    def append_nearest(self, queries: Floats, classes: Integers) -> Integers:
        """Return `classes` [rows, listed], followed by the `CANDIDATE_COUNT` nearest others, or by all if fewer."""
        count = min(CANDIDATE_COUNT, len(self.vectors) - classes.shape[1])
        nearest = np.empty((len(queries), count), np.int64)
        for rows in list_row_slices(len(queries), max(1, MAX_CHUNK_VALUES // len(self.vectors))):
            distances = -queries[rows] @ self.vectors.T
            np.put_along_axis(distances, classes[rows], np.inf, 1)
            nearest[rows] = np.argpartition(distances, count - 1)[:, :count]
        return np.hstack([classes, nearest])

    def compute_cosines(self, queries: Floats, classes: Integers) -> Floats:
        """Return the scaled cosines [rows, candidates] between the rows and their `classes`."""
        cosines = [np.vecdot(self.vectors[column], queries) for column in classes.T]
        return np.asarray(COSINE_SCALE * np.stack(cosines, 1))


def _read_embeddings(stored: sparse.csr_array, width: int) -> Floats:
    """Return the text's embeddings, which are the last columns of stored rows, at unit length."""
    return normalize_rows(stored[:, -width:].toarray().astype(np.float32))
