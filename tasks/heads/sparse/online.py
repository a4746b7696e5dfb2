"""Trains sparse heads with online rules, on `LANE_COUNT` columns at a time.

A feature's weights in those columns are one SIMD vector and one cache line, so most nodes of a tree train in the cache.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import Floats, Labels, Signs
from codebooks.jit import compile_kernel
from tasks.heads.datatypes import TrainingRequest, TrainingResult
from tasks.heads.sparse.simd import (
    broadcast_scalar,
    compute_maximum,
    has_nonzero_lane,
    load_row,
    prefetch_item,
    store_row,
)
from tasks.heads.sparse.weights import SparseWeights, encode_threshold, select_column_dtype
from tasks.heads.sparse_sizes import LANE_COUNT
from tasks.subsets.subset import TargetGroup

AROW, PERCEPTRON, SVM = range(3)
RULES = {"arow": AROW, "perceptron": PERCEPTRON, "svm": SVM}
SIGN_BATCH_COLUMNS = 8 * LANE_COUNT  # whose signs are computed in one call
CACHE_LINE_BYTES = 64


class OnlineSettings(NamedTuple):
    """A key of `RULES`, and the head's settings of the same names."""

    rule: str
    epochs: int
    ridge: float
    bias: bool
    threshold: float
    balance: float


def warm_up() -> None:
    """Make the process's first Numba call, which takes a third of a second, while the worker is idle."""
    SparseWeights(np.zeros(0, np.uint32), np.zeros(0, np.uint16), np.zeros(0, np.uint16)).compute_histogram()


def train_online(settings: OnlineSettings, request: TrainingRequest) -> TrainingResult:
    """Train a block. Without a `row_cache`, it loads only the rows that its columns train on."""
    parts, biases, losses = zip(*_train_chunks(settings, request), strict=True)
    weights = SparseWeights.concatenate(lambda: parts, request.subset.preprocessor.width).to_arrays()
    return TrainingResult(weights | {"bias": np.concatenate(biases)}, np.concatenate(losses).tolist(), "cpu float32")


def _train_chunks(
    settings: OnlineSettings, request: TrainingRequest
) -> Iterator[tuple[SparseWeights, Floats, NDArray[Any]]]:
    """Yield the weights, biases and losses of each chunk of at most `LANE_COUNT` columns."""
    row_weights = np.maximum(request.subset.compute_row_weights(settings.balance), 1e-20)
    penalties = np.divide(settings.ridge, row_weights, dtype=np.float32)
    column_dtype = select_column_dtype(request.targets.codebook.column_count)
    min_magnitude = encode_threshold(settings.threshold)
    for group, x, features in _load_groups(request):
        row_count = len(group.row_indices)
        rows = (x.indptr.astype(np.int64), x.indices, x.data, settings.bias, group.pattern_indices)
        rng = np.random.default_rng([request.seed, len(group.pattern_labels), *group.pattern_labels[:1]])
        order = np.stack([rng.permutation(row_count).astype(np.int32) for _ in range(settings.epochs)])
        weights = _allocate_vectors(len(features) + 1)
        for columns, signs in _iter_signs(request, group):
            weights.fill(0)
            run_online_rule(RULES[settings.rule], *rows, penalties[group.row_indices], order, signs, weights)
            losses = _sum_squared_hinge_losses(*rows, signs, weights)[: len(columns)] / max(1, row_count)
            part = SparseWeights.from_dense(weights[:-1], features, np.array(columns, column_dtype), min_magnitude)
            yield part, weights[-1, : len(columns)].copy(), losses


def _load_groups(request: TrainingRequest) -> Iterator[tuple[TargetGroup, sparse.csr_array, Labels]]:
    """Yield each group, its rows with renumbered features, and the original index of each of those features."""
    groups = list(request.targets.iter_groups(request.subset))
    if request.row_cache:
        row_indices = np.arange(len(request.subset))
        rows = request.row_cache.load_rows(request.subset)
    else:
        row_indices = np.unique(np.concatenate([group.row_indices for group in groups]))
        rows = request.subset.select_rows(row_indices).load_sparse_rows()
    lookup = np.full(rows.shape[1], -1, np.int32)
    for group in groups:
        if len(group.row_indices) == len(request.subset):  # These rows have all features, and need no copy.
            yield group, rows, np.arange(rows.shape[1], dtype=np.int32)
        else:
            x = rows[np.searchsorted(row_indices, group.row_indices)]
            yield group, x, _renumber_features(x.indices, lookup)


def _iter_signs(request: TrainingRequest, group: TargetGroup) -> Iterator[tuple[range, Signs]]:
    """Yield the columns of each chunk, and their signs [patterns, LANE_COUNT], padded with zeros."""
    for batch_start in range(0, len(group.columns), SIGN_BATCH_COLUMNS):
        columns = group.columns[batch_start : batch_start + SIGN_BATCH_COLUMNS]
        signs = request.targets.get_sign_patterns(group.pattern_labels, columns)
        signs = np.pad(signs, ((0, 0), (0, -len(columns) % LANE_COUNT)))
        for start in range(0, len(columns), LANE_COUNT):
            yield columns[start : start + LANE_COUNT], np.ascontiguousarray(signs[:, start : start + LANE_COUNT])


def _allocate_vectors(count: int) -> Floats:
    """Return an uninitialized matrix [count, LANE_COUNT] whose rows are aligned with cache lines."""
    buffer = np.empty((count + 1) * LANE_COUNT, np.float32)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + count * LANE_COUNT].reshape(count, LANE_COUNT)


@compile_kernel
def _renumber_features(indices: Labels, lookup: Labels) -> Labels:
    """Renumber `indices` in place by first occurrence, and return the original numbers. `lookup` stays all -1."""
    features = np.empty(min(len(indices), len(lookup)), np.int32)
    count = 0
    for entry, feature in enumerate(indices):
        if lookup[feature] < 0:
            lookup[feature] = count
            features[count] = feature
            count += 1
        indices[entry] = lookup[feature]
    for feature in features[:count]:
        lookup[feature] = -1
    return features[:count]


@compile_kernel
def _multiply_row(matrix: Floats, features: Labels, values: Floats, bias: np.float32) -> Any:
    """Return the product of a sparse row and `matrix`, whose last row belongs to a feature of value `bias`."""
    total = load_row(matrix, len(matrix) - 1) * bias
    for entry in range(len(features)):
        total = total + load_row(matrix, features[entry]) * values[entry]
    return total


@compile_kernel
def _add_outer_product(matrix: Floats, features: Labels, values: Floats, bias: np.float32, steps: Any) -> None:
    if not has_nonzero_lane(steps):
        return
    store_row(matrix, len(matrix) - 1, load_row(matrix, len(matrix) - 1) + steps * bias)
    for entry in range(len(features)):
        store_row(matrix, features[entry], load_row(matrix, features[entry]) + steps * values[entry])


@compile_kernel
def _update_arow_feature(
    weights: Floats, variances: Floats, feature: int, value: np.float32, steps: Any, betas: Any
) -> None:
    direction = load_row(variances, feature) * value
    store_row(weights, feature, load_row(weights, feature) + steps * direction)
    store_row(variances, feature, load_row(variances, feature) - betas * direction * direction)


@compile_kernel
def run_online_rule(
    rule: int,
    indptr: Labels,
    features: Labels,
    x: Floats,
    has_bias: bool,
    labels: Labels,
    penalties: Floats,
    order: NDArray[np.int32],
    signs: Signs,
    weights: Floats,
) -> None:
    """Train `weights` [features + 1, LANE_COUNT] in place on the CSR matrix (`indptr`, `features`, `x`).

    The last row of `weights` is the bias. `order` [epochs, rows] lists the rows to visit. `labels` index `signs`
    [labels, LANE_COUNT], and a sign of 0 skips the row for that column. A row's penalty is `head.ridge` divided by the
    row's weight.
    """
    # The state is AROW's variances, the perceptron's time-weighted updates, or the SVM's dual variables.
    state = np.full((len(labels) if rule == SVM else len(weights), LANE_COUNT), rule == AROW, np.float32)
    bias = np.float32(has_bias)
    curvatures = penalties + bias
    for index in range(len(labels)):
        for value in x[indptr[index] : indptr[index + 1]]:
            curvatures[index] += value * value
    visits = order.ravel()
    for time, row in enumerate(visits):
        if time + 4 < len(visits):  # The order is random, so the processor cannot predict which rows follow.
            prefetch_item(indptr, visits[time + 4])
            prefetch_item(labels, visits[time + 4])
            prefetch_item(penalties, visits[time + 4])
            prefetch_item(curvatures, visits[time + 4])
            prefetch_item(state, visits[time + 4] * LANE_COUNT)
            upcoming = visits[time + 2]
            for entry in range(indptr[upcoming], indptr[upcoming + 1] + LANE_COUNT - 1, LANE_COUNT):
                prefetch_item(features, entry)
                prefetch_item(x, entry)
        row_features = features[indptr[row] : indptr[row + 1]]
        values = x[indptr[row] : indptr[row + 1]]
        sign = load_row(signs, labels[row])
        margins = sign * _multiply_row(weights, row_features, values, bias)
        if rule == AROW:
            variances = load_row(state, len(state) - 1) * bias
            for entry, value in enumerate(values):
                variances = variances + load_row(state, row_features[entry]) * (value * value)
            betas = (margins <= 1) * sign * sign / (variances + penalties[row])
            steps = (1 - margins) * betas * sign
            _update_arow_feature(weights, state, len(state) - 1, bias, steps, betas)
            for entry, value in enumerate(values):
                _update_arow_feature(weights, state, row_features[entry], value, steps, betas)
        elif rule == PERCEPTRON:
            steps = (margins <= 0) * sign / penalties[row]
            _add_outer_product(weights, row_features, values, bias, steps)
            _add_outer_product(state, row_features, values, bias, steps * (time / order.size))
        else:  # dual coordinate descent on the squared hinge loss (Hsieh et al., 2008)
            duals = load_row(state, row)
            new_duals = compute_maximum(duals + (1 - margins - penalties[row] * duals) / curvatures[row], 0)
            store_row(state, row, new_duals)
            _add_outer_product(weights, row_features, values, bias, (new_duals - duals) * sign)
    if rule == PERCEPTRON:  # average the weights over time
        for feature in range(len(weights)):
            store_row(weights, feature, load_row(weights, feature) - load_row(state, feature))


@compile_kernel
def _sum_squared_hinge_losses(
    indptr: Labels, features: Labels, x: Floats, has_bias: bool, labels: Labels, signs: Signs, weights: Floats
) -> Floats:
    """Return each column's loss, summed over the rows. A sign of 0 costs 1, as it does in decoding."""
    total = broadcast_scalar(0)
    for row in range(len(labels)):
        entries = slice(indptr[row], indptr[row + 1])
        margins = _multiply_row(weights, features[entries], x[entries], np.float32(has_bias))
        hinges = compute_maximum(1 - load_row(signs, labels[row]) * margins, 0)
        total = total + hinges * hinges
    sums = np.empty((1, LANE_COUNT), np.float32)
    store_row(sums, 0, total)
    return sums.ravel()
