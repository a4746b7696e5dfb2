"""Adapt a codebook to data: give similar classes similar codewords, or add columns that separate similar classes."""

import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import (
    MAX_CHUNK_VALUES,
    Doubles,
    Floats,
    Signs,
    limit_blas_threads,
    list_row_slices,
    normalize_rows,
)
from codebooks.codebook import MatrixCodebook
from codebooks.designs.classic import select_valid_columns
from codebooks.graph_codes import NO_DIVERGENCE, GraphCodebook
from codebooks.margin_scoring import find_top_indices

if TYPE_CHECKING:
    from scipy import sparse

SWAP_GROUP_SIZE = 256  # swaps are searched within random groups of this many classes
MAX_SWEEPS = 12
RESTART_BUDGET = 2000  # classes x restarts
CONFUSION_DECAY = 0.5  # multiplies a pair's weight for each column that separates it
NEIGHBOR_COUNT = 16
MAX_SAMPLED_CLASSES = 4096  # whose neighbors are searched
CUT_RESTARTS = 4
EXTENSION_MARKER = ", extended by "  # precedes the number of added columns in a stored `method`


def assign_rows_by_similarity(
    codebook: MatrixCodebook, means: Floats, class_sizes: NDArray[np.number], gamma: float | None, seed: int
) -> MatrixCodebook:
    """Permute the rows to maximize the sum over class pairs of mean cosine times row product (Evron et al., 2023).

    `means` holds the mean features [classes, features]. `gamma` limits |sum of class size * sign| in a column, by
    default to a 60/40 split, and is raised to the value of the codebook's most imbalanced column.
    """
    rng = np.random.default_rng(seed)
    sizes = class_sizes.astype(np.float64)
    max_sum = max(float(np.abs(sizes @ codebook.matrix).max()), sizes.sum() / 5 if gamma is None else gamma)
    points = means - means.mean(0)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    if len(points) < points.shape[1]:  # the same inner products in fewer dimensions
        points = np.asarray(np.linalg.qr(points.T, mode="r")).T
    restart_count = min(8, max(1, RESTART_BUDGET // codebook.class_count))
    with limit_blas_threads():
        results = [_search_row_swaps(codebook.matrix, points, sizes, max_sum, rng) for _ in range(restart_count)]
        best = max(results, key=lambda rows: float(np.square(points.T @ rows).sum()))
    return replace(codebook, matrix=best.astype(np.int8))


def _search_row_swaps(
    matrix: Signs, points: Floats, sizes: Doubles, max_sum: float, rng: np.random.Generator
) -> Floats:
    from codebooks.kernels import swap_rows

    rows = matrix.astype(np.float32)
    directions = points.T @ rows  # [dimensions, columns]
    sums = sizes @ rows
    for _ in range(MAX_SWEEPS):
        has_swapped = False
        for group in np.array_split(rng.permutation(len(rows)), math.ceil(len(rows) / SWAP_GROUP_SIZE)):
            group_rows, group_points = rows[group], points[group]
            cosines = group_points @ group_points.T
            has_swapped |= swap_rows(group_rows, group_points @ directions, cosines, sizes[group], sums, max_sum)
            directions += group_points.T @ (group_rows - rows[group])
            rows[group] = group_rows
        if not has_swapped:
            break
    return rows


def assign_paths_by_similarity(codebook: GraphCodebook, means: "sparse.csr_array", seed: int) -> GraphCodebook:
    """Give similar classes adjacent paths, by recursive balanced 2-means on unit-norm `means` [classes, features]."""
    from codebooks.kernels import bisect_classes

    order = np.random.default_rng(seed).permutation(codebook.class_count)
    csr_arrays = (means.indptr.astype(np.int64), means.indices.astype(np.int32), means.data.astype(np.float32))
    bisect_classes(order, codebook.compute_divergence_depths(), NO_DIVERGENCE, *csr_arrays, means.shape[1])
    return codebook.permute_rows(codebook.path_classes[np.argsort(order)])


def extend_codebook(codebook: MatrixCodebook, means: Floats, count: int, seed: int) -> MatrixCodebook:
    """Append `count` columns that separate classes with similar `means` [classes, features] and nearby codewords.

    Each column is a large cut of the graph of those pairs.
    """
    column_count = codebook.column_count + count
    rng = np.random.default_rng(seed)
    pairs = _find_confusable_pairs(codebook.matrix, means, rng)
    columns = []
    for _ in range(count):
        weights = pairs.tocsr()
        cuts = [_search_max_cut(weights, rng) for _ in range(CUT_RESTARTS)]
        columns.append(min(cuts, key=lambda cut: float(cut @ (weights @ cut))))
        pairs.data = pairs.data * np.where(columns[-1][pairs.row] != columns[-1][pairs.col], CONFUSION_DECAY, 1)
        pairs.data /= pairs.data.max(initial=1e-300)
    matrix = select_valid_columns(np.column_stack([codebook.matrix, *columns]), column_count, rng)
    extended = MatrixCodebook.from_matrix(matrix, f"{codebook.method}{EXTENSION_MARKER}{count}")
    if codebook.soft_matrix is not None:
        extended.soft_matrix = np.hstack([codebook.soft_matrix, matrix[:, codebook.column_count :]])
    return extended


def remove_added_columns(codebook: MatrixCodebook) -> MatrixCodebook:
    """Return the signs that `codebook` had before any `extend_codebook`."""
    added_count = sum(map(int, re.findall(rf"{EXTENSION_MARKER}(\d+)", codebook.method)))
    return MatrixCodebook.from_matrix(codebook.matrix[:, : codebook.column_count - added_count])


def _find_confusable_pairs(matrix: Signs, means: Floats, rng: np.random.Generator) -> "sparse.coo_array":
    """Return symmetric weights [classes, classes] between a sample of the classes and their most confusable ones."""
    from scipy import sparse

    class_count = len(matrix)
    points = normalize_rows(means - means.mean(0))
    signs = matrix.astype(np.float32)
    sample = rng.permutation(class_count)[:MAX_SAMPLED_CLASSES]
    neighbors = np.empty((len(sample), min(NEIGHBOR_COUNT, class_count - 1)), int)
    log_weights = np.empty(neighbors.shape)
    for rows in list_row_slices(len(sample), max(1, MAX_CHUNK_VALUES // class_count)):
        classes = sample[rows]
        distances = (np.abs(signs[classes]) @ np.abs(signs).T - signs[classes] @ signs.T) / 2
        scores = points[classes] @ points.T + math.log(CONFUSION_DECAY) * distances
        scores[np.arange(len(classes)), classes] = -np.inf  # a self-loop would make the cut search cycle forever
        neighbors[rows] = find_top_indices(scores, neighbors.shape[1])
        log_weights[rows] = np.take_along_axis(scores, neighbors[rows], 1)
    weights = np.exp(log_weights - log_weights.max()).ravel()
    pairs = sparse.coo_array((weights, (sample.repeat(neighbors.shape[1]), neighbors.ravel())), (class_count,) * 2)
    return (pairs + pairs.T).tocoo()


def _search_max_cut(weights: "sparse.csr_array", rng: np.random.Generator) -> Signs:
    """Return the signs of a locally maximal cut whose imbalance is at most 60/40."""
    class_count = weights.shape[0]
    max_sum = min(class_count - 2, max(2, class_count / 5))
    signs = rng.permutation(np.arange(class_count) % 2 * 2 - 1)
    neighbor_sums = weights @ signs
    sign_sum = int(signs.sum())
    has_flipped = True
    while has_flipped:
        has_flipped = False
        for index in rng.permutation(np.flatnonzero(signs * neighbor_sums > 1e-9)):
            if signs[index] * neighbor_sums[index] > 1e-9 and abs(sign_sum - 2 * signs[index]) <= max_sum:
                entries = slice(weights.indptr[index], weights.indptr[index + 1])
                neighbor_sums[weights.indices[entries]] -= 2 * signs[index] * weights.data[entries]
                sign_sum -= 2 * signs[index]
                signs[index] *= -1
                has_flipped = True
    return np.asarray(signs, np.int8)
