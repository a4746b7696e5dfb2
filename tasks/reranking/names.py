"""Matches the labels' names against the stored n-grams of a row's text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from codebooks.arrays import Floats, Integers
from tasks.datasets.ngrams import count_ngrams, count_words
from tasks.datasets.schema import TEXT_WIDTH, NgramRecipe, Schema
from tasks.heads.datatypes import NamedArrays
from tasks.reranking.retrieval import retrieve_classes
from tasks.subsets.subset import DatasetSubset

MAX_POSTINGS = 1000  # An n-gram that more names have is ignored.
CANDIDATES_PER_INDEX = 10
QUALIFIER_PATTERN = r"(.) *\(.*\) *$"  # "Mercury (planet)" is matched as "Mercury".
MIN_FULL_COVERAGE = 0.99
_POSTING_KEYS = ("data", "indices", "indptr")


@dataclass(frozen=True, eq=False)
class NameIndex:
    """Inverted indices of the names. A name's coverage is the idf-weighted fraction of its n-grams that a row has."""

    schema: Schema  # of the stored rows
    vocabulary: Integers  # the ascending n-gram hashes that some name has
    # [vocabulary, classes]: for the names' words, and for their other n-grams. A class's entries sum to its coverage.
    postings: tuple[sparse.csr_array, ...]
    # [classes, 4]: the summed idf in each of `postings`, the training rows with all words of the name, and those of
    # them that have the label
    statistics: Floats

    @classmethod
    def fit(cls, names: Sequence[str], training: DatasetSubset) -> Self:
        """Index `names` [classes], in one pass over the `training` rows."""
        schema = training.features.schema
        matrices = _vectorize_names(names, _find_main_recipe(training))
        vocabulary = np.unique(np.concatenate([matrix.indices for matrix in matrices])).astype(np.int64)
        matrices = [_select_features(matrix, vocabulary) for matrix in matrices]
        word_postings, _ = _build_postings(matrices[0], np.ones(len(vocabulary)))
        membership = training.build_class_membership(len(names)).T.tocsr()
        row_counts = np.zeros(len(vocabulary))
        match_counts = np.zeros((2, len(names)))
        for positions, chunk in training.iter_chunks():
            # For so many rows, SciPy's lookup table is faster than `_select_features`.
            is_present = _binarize(_merge_text_columns(chunk, schema)[:, vocabulary])
            row_counts += is_present.sum(0)
            matches = is_present @ word_postings
            matches.data[:] = matches.data >= MIN_FULL_COVERAGE  # A comparison of the matrix would first sort it.
            matches.eliminate_zeros()
            match_counts += matches.sum(0), (matches * membership[positions]).sum(0)
        idf = np.log((len(training) + 2) / (row_counts + 1))
        postings, totals = zip(*(_build_postings(matrix, idf) for matrix in matrices), strict=True)
        statistics = np.column_stack([*totals, *match_counts]).astype(np.float32)
        return cls(schema, vocabulary, postings, statistics)

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, schema: Schema) -> Self:
        """Invert `to_arrays`. Raise `ValueError` if the postings are inconsistent, as the kernel checks no bounds."""
        vocabulary, statistics = arrays["names.vocabulary"], arrays["names.statistics"]
        shape = len(vocabulary), len(statistics)
        parts = (tuple(arrays[f"names.{index}.{key}"] for key in _POSTING_KEYS) for index in range(2))
        postings = tuple(sparse.csr_array(part, shape) for part in parts)
        for matrix in postings:
            matrix.check_format()
        return cls(schema, vocabulary, postings, statistics)

    def to_arrays(self) -> NamedArrays:
        """Return the arrays to store."""
        arrays: NamedArrays = {"names.vocabulary": self.vocabulary, "names.statistics": self.statistics}
        for index, matrix in enumerate(self.postings):
            arrays |= {f"names.{index}.{key}": getattr(matrix, key) for key in _POSTING_KEYS}
        return arrays

    def create_queries(self, stored: sparse.csr_array) -> sparse.csr_array:
        """Convert stored rows to [rows, vocabulary], the argument of `append_matches` and `compute_evidence`."""
        return _select_features(_merge_text_columns(stored, self.schema), self.vocabulary)

    def append_matches(self, queries: sparse.csr_array, classes: Integers) -> Integers:
        """Return `classes` [rows, listed], followed by the others whose names match best."""
        for postings in self._ranking_postings:
            width = min(len(self.statistics), classes.shape[1] + CANDIDATES_PER_INDEX)
            classes, _ = retrieve_classes(queries, [queries.data], postings, classes, width)
        return classes

    def compute_evidence(self, queries: sparse.csr_array, classes: Integers) -> list[Floats]:
        """Return arrays like `classes`: the coverages that are plain, weighted by stored values, and full."""
        forms = np.ones_like(queries.data), queries.data
        arrays = []
        for postings in self.postings:
            _, (coverages, weighted) = retrieve_classes(queries, forms, postings, classes)
            arrays += [coverages, np.log1p(weighted), (coverages >= MIN_FULL_COVERAGE).astype(np.float32)]
        return arrays

    def compute_class_inputs(self, classes: Integers, class_sizes: Floats) -> list[Floats]:
        """Return how specific the name of each of `classes` is, and how well it predicted the label in training."""
        word_idf, ngram_idf, match_counts, hit_counts = np.moveaxis(self.statistics[classes], 2, 0)
        hit_counts = hit_counts * (class_sizes > 0)
        precisions = _estimate_precisions(match_counts, hit_counts)
        recalls = (hit_counts + 0.5) / (class_sizes + 1)
        return [np.log1p(word_idf), np.log1p(ngram_idf), np.log1p(match_counts), np.log(precisions), recalls]

    @cached_property
    def _ranking_postings(self) -> list[sparse.csr_array]:
        """`postings`, scaled to prefer specific names, and names that were right when they matched in training."""
        precisions = _estimate_precisions(*self.statistics.T[2:])
        scales = (self.statistics.T[:2] * precisions) ** 0.25
        return [matrix @ sparse.diags_array(scale) for matrix, scale in zip(self.postings, scales, strict=True)]


def _binarize(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def _estimate_precisions(match_counts: Floats, hit_counts: Floats) -> Floats:
    return (hit_counts + 0.2) / (match_counts + 2)


def _find_main_recipe(training: DatasetSubset) -> NgramRecipe | None:
    """Return the recipe of the text column that has the most n-grams in the first rows."""
    schema = training.features.schema
    _, rows = next(training.iter_chunks())
    bounds = schema.table_width + TEXT_WIDTH * np.arange(schema.text_column_count + 1)
    return schema.ngram_recipes[int(np.histogram(rows.indices, bounds - 0.5)[0].argmax())]


def _vectorize_names(names: Sequence[str], recipe: NgramRecipe | None) -> list[sparse.csr_array]:
    """Return the names' words and their other n-grams, each as [names, TEXT_WIDTH]."""
    texts = pc.replace_substring_regex(pa.array(names, pa.string()), QUALIFIER_PATTERN, r"\1")
    words = _binarize(count_words(texts, recipe))
    return [words, (_binarize(count_ngrams(texts, recipe)) - words).maximum(0)]


def _merge_text_columns(stored: sparse.csr_array, schema: Schema) -> sparse.csr_array:
    """Return the n-gram values [rows, TEXT_WIDTH] of stored rows, summed over their text columns."""
    ngrams = stored[:, schema.table_width : schema.table_width + schema.text_column_count * TEXT_WIDTH]
    if schema.text_column_count > 1:
        shape = ngrams.shape[0], TEXT_WIDTH
        ngrams = sparse.csr_array((ngrams.data, ngrams.indices % TEXT_WIDTH, ngrams.indptr), shape)
        ngrams.sum_duplicates()
    return ngrams


def _select_features(rows: sparse.csr_array, vocabulary: Integers) -> sparse.csr_array:
    """Return the columns `vocabulary` of `rows`, without an array as wide as the hash space."""
    indices = np.searchsorted(vocabulary, rows.indices)
    is_known = np.append(vocabulary, -1)[indices] == rows.indices
    row_starts = np.append(0, np.cumsum(is_known))[rows.indptr]
    values = rows.data[is_known].astype(np.float32)
    return sparse.csr_array((values, indices[is_known], row_starts), (rows.shape[0], len(vocabulary)))


def _build_postings(ngrams: sparse.csr_array, idf: np.ndarray) -> tuple[sparse.csr_array, Floats]:
    """Return an entry of `NameIndex.postings`, and each name's summed idf."""
    is_kept = np.bincount(ngrams.indices, minlength=len(idf)) <= MAX_POSTINGS
    weighted = ngrams @ sparse.diags_array(idf * is_kept)
    totals = weighted.sum(1)
    return sparse.csr_array(weighted.T @ sparse.diags_array(1 / np.maximum(totals, 1e-9)), dtype=np.float32), totals
