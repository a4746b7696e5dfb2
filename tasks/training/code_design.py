"""The design steps that read training rows: assigning codewords by similarity, extending a code, and learning one.

Each sums class statistics over partitions of the rows, and then runs its search as one task.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from codebooks import Codebook, MatrixCodebook
from codebooks.arrays import Floats
from codebooks.designs.adaptation import assign_paths_by_similarity, assign_rows_by_similarity, extend_codebook
from codebooks.designs.registry import MAX_DEFAULT_COLUMNS
from codebooks.graph_codes import GraphCodebook
from tasks.preprocessing.preprocessor import normalize_sparse_rows
from tasks.runtime.logs import logger
from tasks.storage.shards import Features
from tasks.subsets.subset import DatasetSubset
from tasks.training.class_statistics import (
    MAX_VALIDATION_ROWS,
    MEASURES,
    PROJECTED_WIDTH,
    RANKS,
    DiscriminantSums,
    compute_class_means,
    plan_class_sums,
)
from tasks.training.sums import Sums, SumStore, load_sums

MAX_UNPROJECTED_VALUES = 1 << 24  # classes x features; larger class means are projected at random
# Sparse class means are clustered on their largest entries: this many in total, but at least the minimum for each.
MAX_CLUSTERED_ENTRIES = 1 << 21
MIN_MEAN_ENTRIES = 128
RANK_TOLERANCE = 0.002  # in mean reciprocal rank, within which a shorter code counts as equally accurate


def assign_codewords(
    codebook: Codebook, training: DatasetSubset, class_sizes: list[int], gamma: float | None, seed: int, store: SumStore
) -> Codebook:
    """Permute the codebook's rows so that classes with similar mean features get similar codewords."""
    if isinstance(codebook, GraphCodebook) and training.preprocessor.is_sparse:
        max_entries = max(MIN_MEAN_ENTRIES, MAX_CLUSTERED_ENTRIES // codebook.class_count)
        load_means: Callable[[], Features]
        load_means = partial(training.compute_sparse_class_means, codebook.class_count, max_entries)
    else:
        load_means = _prepare_dense_means(training, codebook.class_count, seed, store)
    return store.call_function(partial(_assign_by_means, codebook, load_means, class_sizes, gamma, seed), training)


def add_code_columns(
    codebook: MatrixCodebook, training: DatasetSubset, column_count: int, seed: int, store: SumStore
) -> MatrixCodebook:
    """Return `codebook` with `column_count` columns, of which the new ones separate classes with similar features."""
    load_means = _prepare_dense_means(training, codebook.class_count, seed, store)
    return store.call_function(partial(_extend_by_means, codebook, load_means, column_count, seed), training)


def learn_codebook(
    training: DatasetSubset, validation: DatasetSubset | None, column_count: int | None, seed: int, store: SumStore
) -> MatrixCodebook:
    """Design a code from the classes' discriminant embedding.

    Without `column_count`, the length is chosen on `validation`, or is the default one if that is None.
    """
    sums = DiscriminantSums.from_rows(training, training.class_count, store.sum_rows)
    sample = validation and validation.sample_rows(MAX_VALIDATION_ROWS)
    codebook, scores = store.call_function(partial(_design_from_sums, sums, sample, column_count, seed), training)
    if scores:
        results = ", ".join(f"{score:.3f} with {length:,}" for length, score in scores.items())
        logger.info(f"Choosing the code length. Mean reciprocal rank on validation rows: {results} columns")
    return codebook


def _assign_by_means(
    codebook: Codebook, load_means: Callable[[], Features], class_sizes: list[int], gamma: float | None, seed: int
) -> Codebook:
    means = load_means()
    if isinstance(codebook, MatrixCodebook):
        return assign_rows_by_similarity(codebook, means, np.array(class_sizes), gamma, seed)
    assert isinstance(codebook, GraphCodebook)
    unit_means = means if sparse.issparse(means) else normalize_sparse_rows(sparse.csr_array(means))
    return assign_paths_by_similarity(codebook, unit_means, seed)


def _extend_by_means(
    codebook: MatrixCodebook, load_means: Callable[[], Features], column_count: int, seed: int
) -> MatrixCodebook:
    return extend_codebook(codebook, load_means(), column_count - codebook.column_count, seed)


def _prepare_dense_means(training: DatasetSubset, class_count: int, seed: int, store: SumStore) -> Callable[[], Floats]:
    """Return a picklable function that loads the class means. Those of sparse rows are computed by that function."""
    width = training.preprocessor.width
    is_projected = width > PROJECTED_WIDTH and class_count * width > MAX_UNPROJECTED_VALUES
    projection_seed = seed if is_projected else None
    if training.preprocessor.is_sparse:
        return partial(_compute_sketched_means, training, class_count, projection_seed)
    return partial(_load_means, store.sum_rows(plan_class_sums(training, class_count, projection_seed)))


def _load_means(class_sums: Sums) -> Floats:
    return compute_class_means(load_sums(class_sums))


def _compute_sketched_means(training: DatasetSubset, class_count: int, projection_seed: int | None) -> Floats:
    means = training.compute_sparse_class_means(class_count)
    if projection_seed is not None:  # A count sketch: each feature goes to one random bucket, with a random sign.
        width = training.preprocessor.width
        rng = np.random.default_rng(projection_seed)
        signs = rng.choice(np.array([-1, 1], np.float32), width)
        buckets = rng.integers(0, PROJECTED_WIDTH, width)
        means = means @ sparse.csr_array((signs, buckets, np.arange(width + 1)), (width, PROJECTED_WIDTH))
    return np.asarray(means.toarray())


def _design_from_sums(
    sums: DiscriminantSums, validation: DatasetSubset | None, column_count: int | None, seed: int
) -> tuple[MatrixCodebook, dict[int, float]]:
    """Return the code, and the score of each length that was compared.

    The length is the fewest discriminants with which the nearest class mean is as accurate as with any number. Linear
    heads span approximately these directions, so this predicts the heads' accuracy without training any.
    """
    from codebooks.designs.learned import design_from_embedding

    discriminants = sums.solve()
    class_count, rank = discriminants.means.shape
    scores = {}
    if column_count is None and validation and rank >= RANKS[0]:
        by_measure = discriminants.score_ranks(validation)
        scores = {length: max(by_measure[length, measure] for measure in MEASURES) for length, _ in by_measure}
        column_count = min(length for length, score in scores.items() if score >= max(scores.values()) - RANK_TOLERANCE)
    column_count = column_count or min(MAX_DEFAULT_COLUMNS, class_count - 1)
    return design_from_embedding(discriminants.means, column_count, seed), scores
