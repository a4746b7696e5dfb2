"""The classic output codes, those of Hirasawa et al., and the random codes of Allwein, Schapire and Singer."""

from collections.abc import Callable

import numpy as np

from codebooks.arrays import Signs
from codebooks.codebook import drop_invalid_columns
from codebooks.designs.hadamard import build_simplex_code, find_hadamard_order
from codebooks.designs.linear import LinearCode, encode_messages
from codebooks.designs.local_search import search_max_min_subset
from codebooks.designs.request import Design, DesignRequest
from codebooks.distances import compute_min_distance, compute_upper_bound, generate_random_signs, iter_distance_bands
from codebooks.errors import InputError

DEFAULT_TRIES = 10_000
MAX_DEFAULT_MULTIPLICATIONS = 2e11  # limits the default number of tries for a large random code
EARLY_EXIT_ROWS = 64  # most random codes are rejected within this many rows
MAX_CLASSES_WITH_INVALID_COLUMNS = 32  # with more, a random column is very rarely constant or repeated


def build_one_vs_rest(request: DesignRequest) -> Design:
    """Return the code in which column j separates class j from all others."""
    identity = np.eye(request.class_count, request.column_count, dtype=np.int8)
    return Design(2 * identity - 1, "", min(2, request.column_count))


def build_one_vs_one(request: DesignRequest) -> Design:
    """Return the ternary code with a column for each pair of classes."""
    first, second = np.triu_indices(request.class_count, 1)
    identity = np.eye(request.class_count, dtype=np.int8)
    return Design(identity[:, first] - identity[:, second], "", 1)


def build_ordinal(request: DesignRequest) -> Design:
    """Return the code in which column j is +1 for the classes after class j."""
    return Design(2 * np.tri(request.class_count, request.column_count, -1, dtype=np.int8) - 1, "", 1)


def build_exhaustive(request: DesignRequest) -> Design:
    """Return all bipartitions of the classes or, for a shorter length, a subset found by greedy and tabu search."""
    class_count, column_count, rng = request[:3]
    candidates = encode_messages(1 << np.arange(class_count), 2 * np.arange(1, 1 << class_count - 1))
    if column_count == candidates.shape[1]:
        return Design(candidates, "")
    # The most balanced columns separate the most pairs.
    order = rng.permutation(candidates.shape[1])
    order = order[np.argsort(np.abs(candidates[:, order].sum(0)), kind="stable")]
    candidates = candidates[:, order[: max(512, 2 * column_count)]]
    first, second = np.triu_indices(class_count, 1)
    gains = (candidates[first] != candidates[second]).T.astype(np.float32)
    is_selected = np.zeros(len(gains), bool)
    distances = np.zeros(len(first), np.float32)
    for _ in range(column_count):
        best = np.where(is_selected, -1, gains @ np.exp2(distances.min() - distances)).argmax()
        is_selected[best] = True
        distances += gains[best]
    step_count = min(400, int(2e9 / (column_count * gains.size)))
    selected = np.flatnonzero(is_selected)
    if step_count:
        selected = search_max_min_subset(gains, selected[None], step_count, rng)
    matrix = candidates[:, np.sort(selected)]
    if not compute_min_distance(matrix):  # at the shortest lengths, balanced columns may not separate all classes
        index_bits = encode_messages(np.arange(class_count), 1 << np.arange((class_count - 1).bit_length()))
        matrix = select_valid_columns(np.hstack([index_bits, matrix]), column_count, rng)
    return Design(matrix, "shortened")


def build_reed_muller(request: DesignRequest) -> Design:
    """Return the first-order Reed-Muller code without complementary words and its constant column, or a subset."""
    dimension = (request.class_count - 1).bit_length()
    full_code = LinearCode(dimension, np.arange(1, 1 << dimension), "")
    is_long = 2 * request.column_count > len(full_code.columns)
    initial = full_code if is_long else LinearCode.create_identity(dimension, "")
    code = initial.fit_length(request.column_count, request.rng)
    construction = "modified" if code is full_code else "modified, punctured"
    return Design(code.sample_rows(request.class_count, request.rng), construction, code.distance)


def build_hadamard(request: DesignRequest) -> Design:
    """Return a simplex code. A longer code repeats it with permuted rows; a much shorter one punctures Sylvester's."""
    order = find_hadamard_order(request.class_count)
    if request.column_count < 0.75 * order:
        return build_reed_muller(request)._replace(construction="Sylvester, punctured")
    simplex = build_simplex_code(order)[-request.class_count :]
    copies = [simplex, *(request.rng.permutation(simplex) for _ in range(request.column_count // (order - 1)))]
    return Design(select_valid_columns(np.hstack(copies), request.column_count, request.rng), f"order {order}")


def select_valid_columns(matrix: Signs, count: int, rng: np.random.Generator) -> Signs:
    """Return the first `count` valid columns of `matrix`, padded with random columns that are balanced if possible."""
    matrix = drop_invalid_columns(matrix)
    if matrix.shape[1] < count:
        alternating = np.arange(len(matrix), dtype=np.int8) % 2 * 2 - 1
        balanced = rng.permuted(np.tile(alternating[:, None], 4 * (count - matrix.shape[1])), axis=0)
        matrix = drop_invalid_columns(np.hstack([matrix, balanced]))
    while matrix.shape[1] < count:
        matrix = drop_invalid_columns(np.hstack([matrix, generate_random_signs(len(matrix), 4 * count, rng)]))
    return matrix[:, :count]


def build_dense_random(request: DesignRequest) -> Design:
    """Return the best of many matrices of random signs."""
    class_count, column_count, rng = request[:3]

    def sample_columns(count: int) -> Signs:
        if column_count == count <= min(24, 2 * class_count.bit_length()):  # independent rows would collide
            return encode_messages(rng.choice(1 << count, class_count, replace=False), 1 << np.arange(count))
        return generate_random_signs(class_count, count, rng)

    return _select_best_sample(request, sample_columns)


def build_sparse_random(request: DesignRequest) -> Design:
    """Return the best of many random ternary matrices, in which half of the entries are 0."""
    entries = np.array([-1, 0, 0, 1], np.int8)
    return _select_best_sample(request, lambda count: entries[request.rng.integers(0, 4, (request.class_count, count))])


def _select_best_sample(request: DesignRequest, sample_columns: Callable[[int], Signs]) -> Design:
    class_count, column_count = request[:2]
    max_default_tries = max(1, int(MAX_DEFAULT_MULTIPLICATIONS / (class_count**2 * column_count)))
    tries = request.options.tries or min(DEFAULT_TRIES, max_default_tries)
    bound = compute_upper_bound(class_count, column_count, distinct_columns=False).distance
    best, best_distance = None, 0
    for _ in range(tries):
        if best_distance == bound:
            break
        matrix = sample_columns(column_count)
        if class_count > MAX_CLASSES_WITH_INVALID_COLUMNS and not _compute_distance_above(matrix, best_distance):
            continue
        matrix = drop_invalid_columns(matrix)
        while matrix.shape[1] < column_count:
            matrix = drop_invalid_columns(np.hstack([matrix, sample_columns(4 * column_count + 1)]))[:, :column_count]
        if distance := _compute_distance_above(matrix, best_distance):
            best, best_distance = matrix, distance
    if best is None:
        raise InputError(
            f"none of {tries:,} random codes of {column_count} columns separates all {class_count:,} classes: "
            "increase `code.columns`, or use `code.name=auto`"
        )
    return Design(best, f"best of {tries:,}")


def _compute_distance_above(matrix: Signs, threshold: int) -> int:
    """Return the minimum distance, or 0 as soon as it is known to be at most `threshold`."""
    distance = matrix.shape[1]
    for _, band in iter_distance_bands(matrix, EARLY_EXIT_ROWS):
        distance = min(distance, int(band.min()))
        if distance <= threshold:
            return 0
    return int(distance)
