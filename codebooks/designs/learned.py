"""Design a code from an embedding of the classes, so that its columns are learnable and its rows are far apart.

1. Reduce the embedding to one dimension per column, keeping similar classes similar and the closest ones apart.
2. Rotate the result toward its signs, by iterative quantization (Gong and Lazebnik, 2011).
3. Flip the least certain signs of rows that are still close.
"""

from dataclasses import replace

import numpy as np

from codebooks.arrays import MAX_THREADS, Floats, Indices, Integers, Signs, normalize_rows, open_thread_pool
from codebooks.codebook import MatrixCodebook, drop_invalid_columns
from codebooks.designs.registry import LEARNED_METHOD
from codebooks.errors import InputError
from codebooks.jit import compile_reassociating_kernel
from codebooks.kernels import PackedBits, compute_packed_distances, pack_signs

DIMENSIONS_PER_COLUMN = 4  # of the embedding, in which the similarity of two classes is measured
SAMPLE_CLASSES = 8192  # on which the rotation and the hyperplanes are fitted
MIN_STEPS = 8  # gradient descent is skipped if fewer steps fit in MAX_DESCENT_OPERATIONS
MAX_STEPS = 30
MAX_DESCENT_OPERATIONS = 2e12
STEP_SIZE = 0.075
MOMENTUM = 0.7
REPULSION_SHARPNESS = 8.0  # multiplies the cosine of two classes, inside a softmax over all pairs
SIMILARITY_WEIGHT = 0.5  # of learnability against distance
ROTATION_STEPS = 12
MAX_REPAIR_ROUNDS = 1000
GROUP_ROWS = 2048  # a row's neighbors are searched within its group, so the time is linear in the row count
NEIGHBOR_COUNT = 16
MAX_PASSES = 6
MAX_VISITED_SIGNS = 1 << 26  # over all passes, of which there is at least one
MAX_FLIPS = 4  # of one row in one pass
SHARPNESS = 24.0  # a pair of rows costs exp(SHARPNESS * cosine), relative to a typical nearest pair
FLIP_COST = 3.0  # of a sign whose real value has the typical magnitude


def design_from_embedding(embedding: Floats, column_count: int, seed: int = 0) -> MatrixCodebook:
    """Return a valid binary codebook whose columns are nearly linear in `embedding`.

    `embedding` [classes, dimensions] is centered, with the most discriminant dimension first. `column_count` is from
    log2(classes) to classes - 1. The codebook has a `soft_matrix` if `column_count` is at most `dimensions`.
    """
    rng = np.random.default_rng(seed)
    is_reduced = column_count <= embedding.shape[1]
    if is_reduced:
        points = _rotate_toward_signs(_reduce_dimension(embedding, column_count, rng), rng)
    else:
        points = _project_on_hyperplanes(embedding, column_count, rng)
    codebook = MatrixCodebook.from_matrix(_repair_signs(_separate_rows(points, rng), rng), LEARNED_METHOD)
    return replace(codebook, soft_matrix=_regress_signs(points, codebook.matrix)) if is_reduced else codebook


def _sample_rows(matrix: Floats, count: int, rng: np.random.Generator) -> Floats:
    return matrix if len(matrix) <= count else matrix[rng.choice(len(matrix), count, replace=False)]


def _reduce_dimension(embedding: Floats, dimension: int, rng: np.random.Generator) -> Floats:
    """Return unit rows [classes, dimension], starting from the leading dimensions of the embedding.

    Gradient descent repels each row from its nearest neighbors, and attracts it to the rows of similar classes.
    """
    points = normalize_rows(embedding[:, :dimension])
    step_operations = dimension * len(points) * (4 * min(len(points), GROUP_ROWS) + 16 * dimension)
    step_count = min(MAX_STEPS, int(MAX_DESCENT_OPERATIONS / step_operations))
    if dimension == embedding.shape[1] or step_count < MIN_STEPS:
        return points
    reference = normalize_rows(embedding[:, : DIMENSIONS_PER_COLUMN * dimension])
    attraction = SIMILARITY_WEIGHT * len(points) / max(1.0, float(np.square(reference.T @ points).sum()))
    velocity = np.zeros_like(points)
    for step in range(step_count):
        direction = reference @ (attraction * (reference.T @ points))
        for rows in _group_similar_rows(points, rng):
            direction[rows] -= _average_neighbors(points[rows])
        direction -= points * (direction * points).sum(1, keepdims=True)  # tangent to the unit sphere
        velocity = MOMENTUM * velocity + direction * (len(points) ** 0.5 / max(float(np.linalg.norm(direction)), 1e-12))
        points = normalize_rows(points + STEP_SIZE * (1 - step / step_count) * velocity)
    return points


def _average_neighbors(points: Floats) -> Floats:
    """Return the gradient of a soft maximum of the cosines between unit rows, times the row count."""
    weights = (REPULSION_SHARPNESS * points) @ points.T
    np.exp(weights, out=weights)
    np.fill_diagonal(weights, 0)
    return np.asarray(weights @ points * (2 * len(points) / weights.sum()))


def _rotate_toward_signs(points: Floats, rng: np.random.Generator) -> Floats:
    sample = _sample_rows(points, SAMPLE_CLASSES, rng)
    rotation = np.linalg.qr(rng.standard_normal((points.shape[1],) * 2, np.float32))[0]
    for _ in range(ROTATION_STEPS):
        left, _, right = np.linalg.svd(sample.T @ np.sign(sample @ rotation))
        rotation = left @ right
    return np.asarray(points @ rotation)


def _project_on_hyperplanes(embedding: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return each class's signed distance to `count` random hyperplanes, each with 30 to 70 % on its + side."""
    distances = embedding @ rng.standard_normal((embedding.shape[1], count), np.float32)
    ordered = np.sort(_sample_rows(distances, SAMPLE_CLASSES, rng), axis=0)
    ranks = (rng.uniform(0.3, 0.7, count) * len(ordered)).astype(int).clip(1)
    columns = np.arange(count)
    distances -= (ordered[ranks - 1, columns] + ordered[ranks, columns]) / 2
    return normalize_rows(distances)


def _repair_signs(signs: Signs, rng: np.random.Generator) -> Signs:
    """Flip random signs of duplicate rows, and redraw constant or duplicate columns, until there are none."""
    class_count, column_count = signs.shape
    for _ in range(MAX_REPAIR_ROUNDS):
        packed = np.ascontiguousarray(np.packbits(signs > 0, axis=1))
        _, first_rows = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True)
        duplicates = np.setdiff1d(np.arange(class_count), first_rows)
        if len(duplicates):
            signs[duplicates, rng.integers(column_count, size=len(duplicates))] *= -1
            continue
        valid = drop_invalid_columns(signs)
        if valid.shape[1] == column_count:
            return signs
        signs = np.hstack([valid, rng.choice(np.array([-1, 1], np.int8), (class_count, column_count - valid.shape[1]))])
    raise InputError(f"no learned code of length {column_count} fits {class_count:,} classes: raise `code.columns`")


def _regress_signs(points: Floats, signs: Signs) -> Floats:
    """Return the affine function of `points` that is nearest to `signs`, rounded to float16's precision."""
    centered = points - points.mean(0)
    targets = signs.astype(np.float32)
    coefficients = np.linalg.lstsq(centered.T @ centered, centered.T @ targets, rcond=1e-5)[0]
    return np.asarray(centered @ coefficients + targets.mean(0)).astype(np.float16).astype(np.float32)


def _separate_rows(points: Floats, rng: np.random.Generator) -> Signs:
    """Return signs [rows, columns] near those of the unit rows `points`, with a larger distance between close rows."""
    signs = np.where(points > 0, 1, -1).astype(np.int8)

    def separate_group(rows: Indices) -> None:
        group_signs = signs[rows]
        neighbors = _find_neighbors(pack_signs(group_signs), min(NEIGHBOR_COUNT, len(rows) - 1))
        _flip_signs(group_signs, points[rows] * np.float32(FLIP_COST * points.shape[1] ** 0.5), neighbors, SHARPNESS)
        signs[rows] = group_signs

    with open_thread_pool(MAX_THREADS) as pool:
        for _ in range(min(MAX_PASSES, max(1, MAX_VISITED_SIGNS // signs.size))):
            list(pool.map(separate_group, _group_similar_rows(points, rng)))
    return signs


def _group_similar_rows(points: Floats, rng: np.random.Generator) -> list[Indices]:
    """Partition the row indices into groups of at most GROUP_ROWS, by splitting at the medians of random columns."""
    groups: list[Indices] = [np.arange(len(points))]
    while len(groups[0]) > GROUP_ROWS:
        ordered = (rows[np.argsort(points[rows, rng.integers(points.shape[1])], kind="stable")] for rows in groups)
        groups = [half for rows in ordered for half in np.array_split(rows, 2)]
    return groups


@compile_reassociating_kernel
def _find_neighbors(words: PackedBits, count: int) -> Integers:
    """Return each row's `count` nearest other rows, nearest first."""
    row_count = words.shape[1]
    neighbors = np.empty((row_count, count), np.int64)
    distances = np.empty(row_count, np.uint64)
    for row in range(row_count):
        compute_packed_distances(words, row, 0, distances)
        distances[row] = 1 << 32
        nearest = neighbors[row]
        nearest[:] = row
        for other in range(row_count):
            if distances[other] < distances[nearest[count - 1]]:
                rank = count - 1
                while rank and distances[other] < distances[nearest[rank - 1]]:
                    nearest[rank] = nearest[rank - 1]
                    rank -= 1
                nearest[rank] = other
    return neighbors


@compile_reassociating_kernel
def _compute_cosine(first: Signs, second: Signs) -> float:
    total = 0
    for column in range(len(first)):
        total += first[column] * second[column]
    return total / len(first)


@compile_reassociating_kernel
def _flip_signs(signs: Signs, preferences: Floats, neighbors: Integers, sharpness: float) -> None:
    """Flip, in place, the signs whose flip lowers the cost of a row's pairs by more than their `preferences`."""
    row_count, column_count = signs.shape
    typical_cosine = 0.0
    for row in range(row_count):
        typical_cosine += _compute_cosine(signs[row], signs[neighbors[row, 0]]) / row_count
    step = 2 * sharpness / column_count  # of an exponent, for one flip
    changes = np.empty(column_count, np.float32)
    for row in range(row_count):
        for _ in range(MAX_FLIPS):
            changes[:] = preferences[row]
            offset = 0.0
            for other in neighbors[row]:
                cost = np.exp(sharpness * (_compute_cosine(signs[row], signs[other]) - typical_cosine))
                offset += cost * (np.cosh(step) - 1) / np.sinh(step)
                for column in range(column_count):
                    changes[column] -= np.float32(cost) * signs[other, column]
            for column in range(column_count):
                changes[column] *= signs[row, column]
            best = changes.argmin()
            if changes[best] + offset >= 0:
                break
            signs[row, best] = -signs[row, best]
