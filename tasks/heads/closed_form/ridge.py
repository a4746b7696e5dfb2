"""Trains ridge heads, and tunes their penalty on leave-one-out margins."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from codebooks.arrays import Floats, Indices, Signs
from codebooks.margin_scoring import LOSSES
from tasks.heads.backends import Array, add_lower_gram, unpack_lower_triangle, use_backend
from tasks.heads.base import normalize_row_weights
from tasks.heads.closed_form.least_squares import CHUNK_ROWS, TrainingSamples, compute_left_out_residuals
from tasks.heads.datatypes import NamedArrays, TrainingRequest, TrainingResult
from tasks.heads.leave_one_out import select_tuning_rows, split_whole_groups
from tasks.runtime.executor import Device
from tasks.subsets.subset import DatasetSubset, Targets

# Multiples of the normal matrix's largest eigenvalue. Smaller penalties are below float32 precision.
RELATIVE_PENALTIES = 10 ** np.arange(-5.5, 0.6, 1 / 3)
LOSS_TOLERANCE = 0.02  # among penalties within this fraction of the lowest loss, the smallest is the most accurate
MARGIN_SCALES = [2 ** (step / 2) for step in range(-6, 11)]
MAX_LOSS_MARGINS = 1 << 17  # the tuning loss is computed on about this many margins
MAX_UNCHUNKED_ROWS = 10_000  # up to this count, the requested leave-one-out rows also tune the penalty
MIN_CHOLESKY_WIDTH = 2560  # features + random units
CHOLESKY_STRIDE = 3  # in RELATIVE_PENALTIES, because that solver factorizes once per penalty
POWER_ITERATIONS = 20


# Maps sample indices and their groups to a function from a penalty to the samples' weighted leave-one-out residuals.
type _PrepareResiduals = Callable[[Indices, list[Array]], Callable[[float], Array]]
# A solver's `prepare_residuals` has that type, and its `solve` maps a penalty to the coefficients [width, columns].
type _RidgeSolver = _DualSolver | _PrimalSolver | _CholeskySolver


class _Factorization(NamedTuple):
    """The solution for one penalty, whose coefficients are `root @ moments`."""

    root: Array  # R, such that R R' is the inverse of the penalized normal matrix
    moments: Array  # R' x'targets
    is_triangular: bool  # whether R is an upper triangular NumPy array


class RidgeProblem:
    """Least squares on a design matrix, of which a row is the features, the random units and a constant."""

    def __init__(self, samples: TrainingSamples, unit_count: int, seed: int) -> None:
        feature_count = samples.subset.preprocessor.width
        self.samples = samples
        self.backend = samples.backend
        self.width = feature_count + unit_count + 1
        self.intercept_scale = float(feature_count**0.5)  # a typical row norm, so that the bias is barely penalized
        self.random_layer = _draw_random_layer(feature_count, unit_count, seed)
        self._layer = [self.backend.from_numpy(array.astype(np.float32)) for array in self.random_layer.values()]

    def sum_equations(self) -> NamedArrays:
        """Return the sums of `TrainingSamples.sum_equations`."""
        return self.samples.sum_equations(self._build_design, self.width)

    def load_weighted_rows(self, sample_indices: Indices) -> tuple[Array, Array]:
        """Return the design matrix and the targets, both scaled by the square roots of the weights."""
        x, targets, weights = self.samples.load(sample_indices)
        root_weights = weights[:, None] ** 0.5
        design = self._build_design(x)
        design *= root_weights
        return design, targets * root_weights

    def _build_design(self, x: Array) -> Array:
        units = [(x @ self._layer[0].T + self._layer[1]).clip(min=0)] if self._layer else []
        return self.backend.xp.concat([x, *units, self.backend.zeros(len(x), 1) + self.intercept_scale], axis=1)


@contextmanager
def open_problem(
    subset: DatasetSubset, targets: Targets, unit_count: int, seed: int, device: Device
) -> Iterator[RidgeProblem]:
    """Yield the problem of `subset` on `device`. Its row weights must already be normalized."""
    with use_backend(subset.preprocessor, device) as backend:
        yield RidgeProblem(TrainingSamples(subset, targets, backend), unit_count, seed)


class _EigenSolver:
    """Decomposes a symmetric `matrix` once for all penalties. `right_sides` has one row for each of its rows."""

    def __init__(self, problem: RidgeProblem, matrix: Array, right_sides: Array) -> None:
        self.problem = problem
        eigenvalues, self.eigenvectors = problem.backend.eigh(matrix)
        self.eigenvalues = eigenvalues.clip(min=0)
        self.moments = self.eigenvectors.T @ right_sides
        self.largest_eigenvalue = float(eigenvalues[-1])

    def solve(self, penalty: float) -> Array:
        return self.eigenvectors @ (self.moments / (self.eigenvalues + penalty)[:, None])

    def scale_coordinates(self, coordinates: Array, penalty: float) -> tuple[Array, Array]:
        """Return `coordinates` [rows, eigenvectors] and the moments, each divided by the penalized singular values."""
        scales = (self.eigenvalues + penalty) ** -0.5
        return coordinates * scales, self.moments * scales[:, None]


class _DualSolver(_EigenSolver):
    """Decomposes the Gram matrix of the samples. Used when there are fewer samples than features."""

    def __init__(self, problem: RidgeProblem) -> None:
        self.x, targets = problem.load_weighted_rows(np.arange(problem.samples.count))
        gram = problem.backend.zeros(len(self.x), len(self.x))
        add_lower_gram(gram, self.x)
        super().__init__(problem, gram, targets)

    def prepare_residuals(self, sample_indices: Indices, groups: list[Array]) -> Callable[[float], Array]:
        backend = self.problem.backend
        coordinates = self.eigenvectors[backend.from_numpy(sample_indices)]

        def compute_residuals(penalty: float) -> Array:
            factor, moments = self.scale_coordinates(coordinates, penalty)
            return compute_left_out_residuals(backend, factor @ moments, factor, groups, is_complement=False)

        return compute_residuals

    def solve(self, penalty: float) -> Array:
        return self.x.T @ super().solve(penalty)


class _PrimalSolver(_EigenSolver):
    """Decomposes the normal matrix. Used when there are more samples than features."""

    def prepare_residuals(self, sample_indices: Indices, groups: list[Array]) -> Callable[[float], Array]:
        x, targets = self.problem.load_weighted_rows(sample_indices)
        coordinates = x @ self.eigenvectors

        def compute_residuals(penalty: float) -> Array:
            factor, moments = self.scale_coordinates(coordinates, penalty)
            residuals = targets - factor @ moments
            return compute_left_out_residuals(self.problem.backend, residuals, factor, groups, is_complement=True)

        return compute_residuals

    def factorize(self, penalty: float) -> _Factorization:
        return _Factorization(*self.scale_coordinates(self.eigenvectors, penalty), is_triangular=False)


class _CholeskySolver:
    """Factorizes the normal matrix once per penalty. On wide NumPy problems this is faster than `_PrimalSolver`."""

    def __init__(self, problem: RidgeProblem, normal: Array, moments: Array) -> None:
        self.problem = problem
        self.upper = normal.T  # in LAPACK's column-major order
        self.moments = moments
        self.factors: dict[float, _Factorization] = {}  # caches only the latest penalty
        vector = np.ones(len(self.upper), np.float32)
        for _ in range(POWER_ITERATIONS):
            vector = linalg.blas.ssymv(1, self.upper, vector / np.linalg.norm(vector))
        self.largest_eigenvalue = float(np.linalg.norm(vector))

    def prepare_residuals(self, sample_indices: Indices, groups: list[Array]) -> Callable[[float], Array]:
        return _prepare_factorized_residuals(self.problem, self.factorize, sample_indices, groups)

    def solve(self, penalty: float) -> Array:
        root, moments, _ = self.factorize(penalty)
        return root @ moments

    def factorize(self, penalty: float) -> _Factorization:
        """Invert the upper Cholesky factor. The result is NaN if `penalty` is too small."""
        if penalty not in self.factors:
            matrix = self.upper.copy("F")
            matrix[np.diag_indices(len(matrix))] += penalty
            factor, status = linalg.lapack.spotrf(matrix, overwrite_a=True)
            root = np.full_like(factor, np.nan) if status else linalg.lapack.strtri(factor, overwrite_c=True)[0]
            self.factors = {penalty: _Factorization(root, root.T @ self.moments, is_triangular=True)}
        return self.factors[penalty]


def _prepare_factorized_residuals(
    problem: RidgeProblem, factorize: Callable[[float], _Factorization], sample_indices: Indices, groups: list[Array]
) -> Callable[[float], Array]:
    x, targets = problem.load_weighted_rows(sample_indices)

    def compute_residuals(penalty: float) -> Array:
        root, moments, is_triangular = factorize(penalty)
        factor = linalg.blas.strmm(1, root, x.T, trans_a=True).T if is_triangular else x @ root
        residuals = targets - factor @ moments
        return compute_left_out_residuals(problem.backend, residuals, factor, groups, is_complement=True)

    return compute_residuals


def train_ridge(request: TrainingRequest, unit_count: int, penalty: float, balance: float) -> TrainingResult:
    """Fit all columns on the features and `unit_count` random ReLU units. A `penalty` of 0 tunes the penalty."""
    subset = normalize_row_weights(request.subset, balance)
    with open_problem(subset, request.targets, unit_count, request.seed, request.device) as problem:
        if problem.samples.count < problem.width:
            return _fit_with_leave_one_out(problem, _DualSolver(problem), penalty, request)
        sums = request.sums or problem.sum_equations()
        normal = problem.backend.from_numpy(unpack_lower_triangle(sums["normal"]))  # the lower triangle of x'x
        moments = problem.samples.compute_moments(sums)  # x'targets
        if penalty and request.leave_one_out_indices is None:
            return _fit_directly(problem, normal, moments, penalty)
        is_wide = problem.width > MIN_CHOLESKY_WIDTH and problem.backend.xp is np and not penalty
        solver = _CholeskySolver(problem, normal, moments) if is_wide else _PrimalSolver(problem, normal, moments)
        return _fit_with_leave_one_out(problem, solver, penalty, request)


def compute_left_out_margins(problem: RidgeProblem, factors: NamedArrays) -> Floats:
    """Return the leave-one-out margins of the problem's rows, from the `leave_one_out_factors` of a fit."""
    backend = problem.backend
    is_triangular = bool(factors["is_triangular"][0]) and backend.xp is np
    root = backend.from_numpy(factors["transposed_root"]).T
    factorization = _Factorization(root, backend.from_numpy(factors["moments"]), is_triangular)
    prepare_residuals = partial(_prepare_factorized_residuals, problem, lambda _: factorization)
    return _compute_chunked_margins(prepare_residuals, problem.samples, np.arange(len(problem.samples.subset)), 0)


def _draw_random_layer(feature_count: int, unit_count: int, seed: int) -> NamedArrays:
    """Draw units whose total variance is comparable to that of wide features, and dominates that of narrow ones."""
    if not unit_count:
        return {}
    rng = np.random.default_rng(seed)
    scale = min(4, max(1, (2048 / feature_count) ** 0.5)) / unit_count**0.5
    weight = scale * rng.standard_normal((unit_count, feature_count), np.float32)
    bias = scale * feature_count**0.5 / 2 * rng.standard_normal(unit_count)
    return {"hidden_weight": weight.astype(np.float16), "hidden_bias": bias.astype(np.float16)}


def _fit_directly(problem: RidgeProblem, normal: Array, moments: Array, penalty: float) -> TrainingResult:
    """Solve the normal equations for one known penalty, which needs no eigendecomposition."""
    samples = problem.samples
    backend = problem.backend
    normal = normal + backend.xp.tril(normal, -1).T
    normal += penalty * backend.eye(len(normal))
    coefficients = backend.solve(normal, moments)
    residual_squares = samples.sum_target_squares() - (coefficients * (moments + penalty * coefficients)).sum(0)
    return _build_result(problem, coefficients, penalty, backend.to_numpy(residual_squares.clip(min=0) / samples.count))


def _fit_with_leave_one_out(
    problem: RidgeProblem, solver: _RidgeSolver, penalty: float, request: TrainingRequest
) -> TrainingResult:
    """Tune `penalty` if it is 0, and compute the requested leave-one-out margins, or the factors for them."""
    samples = problem.samples
    subset = samples.subset
    requested_indices = tuning_indices = request.leave_one_out_indices
    if tuning_indices is None or len(tuning_indices) > MAX_UNCHUNKED_ROWS:
        tuning_indices = select_tuning_rows(subset)
    compute_margins = _prepare_margins(solver.prepare_residuals, samples, tuning_indices)
    signs = samples.targets.get_signs(subset.labels[tuning_indices])
    # Tag signs are nearly all negative, so the squared error is the more informative loss for them.
    compute_loss = _compute_scaled_logistic_loss if subset.tags is None else _compute_squared_error
    penalty = penalty or _search_penalties(
        (RELATIVE_PENALTIES * solver.largest_eigenvalue).tolist(),
        lambda candidate: compute_loss(compute_margins(candidate), signs),
        tolerance=LOSS_TOLERANCE if subset.tags is None else 0,
        stride=CHOLESKY_STRIDE if isinstance(solver, _CholeskySolver) else 1,
    )

    margins = compute_margins(penalty)
    result = _build_result(problem, solver.solve(penalty), penalty, ((margins - signs) ** 2).mean(0))
    if requested_indices is None:
        return result
    if tuning_indices is requested_indices:
        return result._replace(leave_one_out_margins=margins)
    if request.defers_margins and not isinstance(solver, _DualSolver):
        root, moments, is_triangular = solver.factorize(penalty)
        factors = {
            "transposed_root": problem.backend.to_numpy(root.T),  # BLAS reads the root in column-major order
            "moments": problem.backend.to_numpy(moments),
            "is_triangular": np.array([is_triangular]),
        }
        return result._replace(leave_one_out_factors=factors)
    margins = _compute_chunked_margins(solver.prepare_residuals, samples, requested_indices, penalty)
    return result._replace(leave_one_out_margins=margins)


def _build_result(problem: RidgeProblem, coefficients: Array, penalty: float, losses: np.ndarray) -> TrainingResult:
    backend = problem.backend
    coefficients[-1] *= problem.intercept_scale
    weight, bias = np.split(backend.to_numpy(coefficients), [-1])
    weights = {"weight": weight.T.copy(), "bias": bias.T.copy(), "ridge": np.array([penalty], np.float32)}
    return TrainingResult(problem.random_layer | weights, losses.tolist(), f"{backend.device} float32")


def _compute_chunked_margins(
    prepare_residuals: _PrepareResiduals, samples: TrainingSamples, indices: Indices, penalty: float
) -> Floats:
    margins = np.empty((len(indices), len(samples.targets.columns)), np.float32)
    for positions in split_whole_groups(samples.subset, indices, CHUNK_ROWS):
        margins[positions] = _prepare_margins(prepare_residuals, samples, indices[positions])(penalty)
    return margins


def _prepare_margins(
    prepare_residuals: _PrepareResiduals, samples: TrainingSamples, indices: Indices
) -> Callable[[float], Floats]:
    """Return a function from a penalty to the margins of the rows `indices`, each with its group excluded."""
    compute_residuals = prepare_residuals(*samples.group_samples(indices))
    targets = samples.targets.get_regression_targets(samples.subset.labels[indices])
    root_weights = samples.row_weights[indices, None] ** 0.5

    def compute_margins(penalty: float) -> Floats:
        residuals = samples.backend.to_numpy(compute_residuals(penalty)[: len(indices)])  # of the first view
        return np.asarray(targets - residuals / root_weights, np.float32)

    return compute_margins


def _search_penalties(
    penalties: list[float], compute_loss: Callable[[float], float], tolerance: float, stride: int
) -> float:
    """Return the smallest of the ascending `penalties` whose loss is within `tolerance` of the lowest.

    The search evaluates every `stride`-th penalty, and then those just below the best of them.
    """
    losses: dict[int, float] = {}

    def find_best(indices: range) -> int:
        losses.update({index: np.nan_to_num(compute_loss(penalties[index]), nan=np.inf) for index in indices})
        return min(index for index, loss in losses.items() if loss <= (1 + tolerance) * min(losses.values()))

    coarse_index = find_best(range(0, len(penalties), stride))
    return penalties[find_best(range(max(0, coarse_index - stride + 1), coarse_index))]


def _compute_squared_error(margins: Floats, signs: Signs) -> float:
    return float(((margins - signs) ** 2).mean())


def _compute_scaled_logistic_loss(margins: Floats, signs: Signs) -> float:
    """Return the logistic loss at the best margin scale. Squared error selects too large a penalty for accuracy."""
    signed_margins = (signs * margins).ravel()[:: max(1, margins.size // MAX_LOSS_MARGINS) | 1]
    signed_margins = signed_margins / np.sqrt((signed_margins**2).mean())

    @cache
    def compute_loss(index: int) -> float:
        return float(LOSSES["logistic"](MARGIN_SCALES[index] * signed_margins).mean())

    # The loss is convex in the scale, so a binary search finds where it starts to rise.
    indices = range(len(MARGIN_SCALES) - 1)
    return compute_loss(bisect_left(indices, True, key=lambda index: compute_loss(index + 1) >= compute_loss(index)))
