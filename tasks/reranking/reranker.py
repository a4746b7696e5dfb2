"""Collects each row's candidate classes and the evidence for them, and scores them with a fitted network.

The candidates are the classes whose names match the row best, the decoder's best classes, and the classes with the
most similar means, in this order. Names and means are compared by their n-grams, and by any sentence embeddings. A
class without training rows is eligible only as a match of its name.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks import Codebook
from codebooks.arrays import Floats, Integers
from codebooks.graph_codes import TreeCodebook
from codebooks.margin_scoring import SHORTLIST_LENGTH, Loss, Margins
from tasks.datasets.schema import Schema
from tasks.heads.datatypes import NamedArrays
from tasks.preprocessing.preprocessor import normalize_sparse_rows
from tasks.reranking.embeddings import EmbeddingIndex
from tasks.reranking.names import NameIndex
from tasks.reranking.network import Network
from tasks.reranking.retrieval import retrieve_classes

MEAN_CANDIDATES = 20
MAX_MEAN_POSTINGS = 200_000  # that one row may read. A feature's part of them is its squared value.
INELIGIBLE_LOGIT = -30
_EMBEDDING_KEYS = ("name_embeddings", "mean_embeddings")


class SparseRowMargins(Margins, Protocol):
    """The margins of sparse heads, which keep their rows."""

    stored: sparse.csr_array
    x: sparse.csr_array  # preprocessed
    class_means: sparse.csr_array  # [features, classes]


class Candidates(NamedTuple):
    """Each row's distinct candidate classes, and the evidence for them. The arrays are [rows, candidates]."""

    classes: Integers
    learned_evidence: list[Floats]  # from the classes' training rows; higher is better
    name_evidence: list[Floats]
    row_lengths: Floats  # [rows, 1]: the number of non-zero features
    name_match_count: int  # of the first candidates


@dataclass(frozen=True, eq=False)
class Reranker:
    """A `ShortlistReranker` for sparse heads that store class means."""

    class_sizes: Floats  # in the heads' training rows
    name_index: NameIndex | None
    name_embeddings: EmbeddingIndex | None
    mean_embeddings: EmbeddingIndex | None
    network: Network | None = None  # until it is fitted

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, schema: Schema, class_count: int) -> Self:
        """Invert `to_arrays`. Raise `ValueError` unless the arrays describe `class_count` classes."""
        class_sizes = arrays["class_sizes"]
        name_index = NameIndex.from_arrays(arrays, schema) if "names.vocabulary" in arrays else None
        name_embeddings, mean_embeddings = (
            EmbeddingIndex(arrays[f"{key}.center"], arrays[f"{key}.vectors"]) if f"{key}.center" in arrays else None
            for key in _EMBEDDING_KEYS
        )
        class_arrays = [class_sizes, *(index.vectors for index in (name_embeddings, mean_embeddings) if index)]
        if name_index:
            class_arrays.append(name_index.statistics)
        if any(len(array) != class_count for array in class_arrays):
            raise ValueError(f"the reranker's arrays are not those of {class_count} classes")
        network = Network._make(arrays[key] for key in Network._fields)
        return cls(class_sizes, name_index, name_embeddings, mean_embeddings, network)

    def to_arrays(self) -> NamedArrays:
        """Return the arrays to store."""
        assert self.network
        arrays: NamedArrays = {"class_sizes": self.class_sizes, **self.network._asdict()}
        if self.name_index:
            arrays |= self.name_index.to_arrays()
        for key, index in zip(_EMBEDDING_KEYS, (self.name_embeddings, self.mean_embeddings), strict=True):
            if index:
                arrays |= {f"{key}.center": index.center, f"{key}.vectors": index.vectors}
        return arrays

    def compute_logits(self, margins: Margins, codebook: Codebook, loss: Loss, length: int) -> tuple[Integers, Floats]:
        """Return the candidates, of which `length` or more are the decoder's, and their logits."""
        assert self.network
        candidates = self.find_candidates(margins, codebook, loss, length)
        inputs, is_eligible = self.build_inputs(candidates)
        return candidates.classes, np.where(is_eligible, self.network.compute_logits(inputs), INELIGIBLE_LOGIT)

    def find_candidates(self, margins: Margins, codebook: Codebook, loss: Loss, length: int) -> Candidates:
        """Return the candidates of `compute_logits`."""
        rows = cast(SparseRowMargins, margins)
        classes = np.zeros((len(rows), 0), np.int64)
        if self.name_embeddings:
            uncentered_embeddings = self.name_embeddings.create_queries(rows.stored)
            classes = self.name_embeddings.append_nearest(uncentered_embeddings, classes)
        if self.name_index:
            name_queries = self.name_index.create_queries(rows.stored)
            classes = self.name_index.append_matches(name_queries, classes)
        name_match_count = classes.shape[1]
        listed_count = min(codebook.class_count, name_match_count + max(length, SHORTLIST_LENGTH))
        shortlist = codebook.compute_shortlist(rows, loss, min(codebook.class_count, listed_count + MEAN_CANDIDATES))
        is_listed = (shortlist.classes[:, :, None] == classes[:, None]).any(2)
        unlisted = np.argsort(is_listed, axis=1, kind="stable")[:, : listed_count - name_match_count]
        classes = np.hstack([classes, np.take_along_axis(shortlist.classes, unlisted, 1)])
        if self.mean_embeddings:
            centered_embeddings = self.mean_embeddings.create_queries(rows.stored)
            classes = self.mean_embeddings.append_nearest(centered_embeddings, classes)
        width = min(codebook.class_count, classes.shape[1] + MEAN_CANDIDATES)
        queries, forms = _create_mean_queries(rows, codebook.class_count)
        classes, similarities = retrieve_classes(queries, forms, rows.class_means, classes, width)

        ranks = _find_ranks(classes, shortlist.classes, codebook.class_count)
        scores = np.arcsinh(np.take_along_axis(shortlist.scores, ranks, 1).clip(-1e4, 1e4))
        learned_evidence = [scores, -np.log1p(ranks, dtype=np.float32), *_get_path_margins(rows, codebook, classes)]
        learned_evidence += [np.sqrt(np.maximum(values, 0)) for values in similarities]
        name_evidence = self.name_index.compute_evidence(name_queries, classes) if self.name_index else []
        if self.name_embeddings:
            name_evidence.append(self.name_embeddings.compute_cosines(uncentered_embeddings, classes))
        if self.mean_embeddings:
            learned_evidence.append(self.mean_embeddings.compute_cosines(centered_embeddings, classes))
        row_lengths = np.diff(rows.x.indptr)[:, None].astype(np.float32)
        return Candidates(classes, learned_evidence, name_evidence, row_lengths, name_match_count)

    def build_inputs(self, candidates: Candidates) -> tuple[Floats, NDArray[np.bool]]:
        """Return the network's inputs [rows, candidates, inputs], and whether each candidate is eligible."""
        sizes = self.class_sizes[candidates.classes]
        has_rows = sizes > 0
        learned = [np.where(has_rows, values, values.min(1, keepdims=True)) for values in candidates.learned_evidence]
        evidence = learned + candidates.name_evidence
        maxima = [values.max(1, keepdims=True) for values in evidence]
        relative_sizes = np.log((sizes + 1) / (self.class_sizes.mean() + 1))  # alike for the folds and the final heads
        inputs: list[NDArray[Any]] = [np.ones(1), relative_sizes, np.log1p(candidates.row_lengths), *evidence, *maxima]
        is_eligible = has_rows | (np.arange(has_rows.shape[1]) < candidates.name_match_count)
        if self.name_index:
            inputs += [~has_rows, *self.name_index.compute_class_inputs(candidates.classes, sizes)]
        return np.stack(np.broadcast_arrays(*inputs), 2, dtype=np.float32), is_eligible


def _find_ranks(classes: Integers, ranked: Integers, class_count: int) -> Integers:
    """Return the index of each of `classes` in its row of `ranked`, or the last index if it is absent."""
    offsets = class_count * np.arange(len(ranked))[:, None]
    keys = (ranked + offsets).ravel()
    order = np.argsort(keys)
    entries = order.take(np.searchsorted(keys[order], classes + offsets), mode="clip")
    return np.asarray(np.where(keys[entries] == classes + offsets, entries, -1) % ranked.shape[1])


def _get_path_margins(margins: Margins, codebook: Codebook, classes: Integers) -> list[Floats]:
    """Return, in a tree, the margins of the leaves of `classes` and of their parents, also outside the beam."""
    if not isinstance(codebook, TreeCodebook):
        return []
    columns: list[NDArray[Any]] = [codebook.paths[classes] + codebook.first_leaf - 1]
    if codebook.depth > 1:
        columns.append(codebook.parents[columns[0]] - 1)
    return np.hsplit(margins.get_spans(np.hstack(columns), 1)[..., 0], len(columns))


def _create_mean_queries(rows: SparseRowMargins, class_count: int) -> tuple[sparse.csr_array, list[Floats]]:
    """Return the rows without the features that too many class means have, and three forms of their values.

    The forms are the squares of the values, and of the features' idf among the means, both scaled to unit length, and
    the values themselves. The first two stress rare features.
    """
    x = rows.x
    posting_counts = rows.class_means.indptr[x.indices + 1] - rows.class_means.indptr[x.indices]
    is_kept = posting_counts <= MAX_MEAN_POSTINGS * np.square(x.data)
    pattern = x.indices[is_kept], np.append(0, np.cumsum(is_kept))[x.indptr]
    values = x.data[is_kept]
    idf = np.log((class_count + 2) / (posting_counts[is_kept] + 1))
    squares = (sparse.csr_array((np.copysign(weights**2, values), *pattern), x.shape) for weights in (values, idf))
    return sparse.csr_array((values, *pattern), x.shape), [*(normalize_sparse_rows(m).data for m in squares), values]
