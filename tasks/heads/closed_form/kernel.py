"""Trains kernel heads with the Matern 3/2 kernel (1 + r) exp(-r), whose accuracy is insensitive to the bandwidth."""

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from tasks.heads.backends import BAND_ROWS, pack_lower_triangle, unpack_lower_triangle, use_torch_backend
from tasks.heads.base import normalize_row_weights
from tasks.heads.closed_form.least_squares import TrainingSamples, compute_left_out_residuals, iter_sample_chunks
from tasks.heads.datatypes import NamedArrays, TrainingRequest, TrainingResult
from tasks.heads.formulas import MAX_KERNEL_DISTANCE
from tasks.heads.tensors import to_arrays
from tasks.runtime.devices import get_free_gpu_bytes
from tasks.runtime.executor import Device
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.subsets.subset import DatasetSubset, Targets

JITTER_PER_CENTER = 1e-6  # on the diagonal of the centers' kernel matrix
NYSTROM_MATRIX_COUNT = 3  # the Cholesky factor, the normal matrix, and the packed half of each


def train_kernel_ridge(
    request: TrainingRequest, max_centers: int, bandwidth: float, penalty: float, balance: float
) -> TrainingResult:
    """Fit all columns: exactly if there are at most `max_centers` samples, and otherwise by the Nystrom method."""
    subset = normalize_row_weights(request.subset, balance)
    with use_torch_backend(subset.preprocessor, request.device.name) as backend:
        samples = TrainingSamples(subset, request.targets, backend)
        mean_signs = request.targets.compute_mean_signs(subset.labels, samples.row_weights)
        bias = backend.from_numpy(mean_signs.astype(np.float32))
        margins = None
        if samples.count <= max_centers:
            _check_memory(samples.count, matrix_count=1, device=backend.device)
            centers, targets, sample_weights = samples.load(np.arange(samples.count))
            targets -= bias
            scale = _scale_centers(centers, bandwidth)
            penalties = penalty / sample_weights
            factor = _factorize(_compute_lower_gram(centers), penalties)
            coefficients = _solve_cholesky(factor, targets)
            losses = (coefficients * penalties[:, None]).square().mean(0)
            if (indices := request.leave_one_out_indices) is not None:
                centered_margins = _compute_left_out_margins(samples, indices, factor, coefficients, targets)
                margins = backend.to_numpy(centered_margins + bias)
            weights = to_arrays({"centres": centers, "scale": torch.tensor([scale])})
        else:
            basis = request.basis or create_nystrom_basis(subset, max_centers, bandwidth, request.seed, request.device)
            sums = request.sums or sum_nystrom_equations(subset, request.targets, basis, request.device)
            coefficients, losses = _solve_nystrom(samples, basis, sums, bias, penalty)
            weights = {name: basis[name] for name in ("centres", "scale")}
        weights |= to_arrays({"weight": coefficients.T, "bias": bias[:, None]})
        return TrainingResult(weights, losses.tolist(), f"{backend.device} float32", leave_one_out_margins=margins)


def create_nystrom_basis(
    subset: DatasetSubset, center_count: int, bandwidth: float, seed: int, device: Device
) -> NamedArrays:
    """Draw the centers. Return them scaled, with the scale and the packed Cholesky factor of their kernel matrix."""
    with use_torch_backend(subset.preprocessor, device.name) as backend:
        _check_memory(center_count, NYSTROM_MATRIX_COUNT, backend.device)
        indices = np.random.default_rng(seed).choice(len(subset) * len(subset.views), center_count, replace=False)
        centers = torch.cat([x for x, _ in iter_sample_chunks(subset, np.sort(indices), backend)])
        scale = _scale_centers(centers, bandwidth)
        factor = _factorize(_compute_lower_gram(centers), JITTER_PER_CENTER * center_count)
        basis = to_arrays({"centres": centers, "scale": torch.tensor([scale])})
        return basis | {"factor": pack_lower_triangle(backend.to_numpy(factor))}


def sum_nystrom_equations(subset: DatasetSubset, targets: Targets, basis: NamedArrays, device: Device) -> NamedArrays:
    """Sum the normal equations of the kernel features, which are whitened to keep them solvable in float32."""
    with use_torch_backend(subset.preprocessor, device.name) as backend:
        centers = backend.from_numpy(basis["centres"])
        center_norms = centers.square().sum(1)
        factor = _unpack_on_device(basis["factor"], backend.device)

        def build_design(x: Tensor) -> Tensor:
            kernel_features = _compute_kernel(x * float(basis["scale"][0]), centers, center_norms)
            whitened: Tensor = solve_triangular(factor, kernel_features.T, upper=False)
            return whitened.T

        return TrainingSamples(subset, targets, backend).sum_equations(build_design, len(centers))


def _solve_nystrom(
    samples: TrainingSamples, basis: NamedArrays, sums: NamedArrays, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Return the coefficients and the losses."""
    device = samples.backend.device
    moments = samples.compute_moments(sums, bias)
    solution = _solve_cholesky(_factorize(_unpack_on_device(sums["normal"], device), penalty), moments)
    residual_squares = samples.sum_target_squares(bias) - (solution * (moments + penalty * solution)).sum(0)
    coefficients = solve_triangular(_unpack_on_device(basis["factor"], device).mT, solution, upper=True)
    return coefficients, residual_squares.clamp(min=0) / samples.count


def _unpack_on_device(packed: Floats, device: str) -> Tensor:
    return torch.from_numpy(unpack_lower_triangle(packed)).to(device)


def _scale_centers(centers: Tensor, bandwidth: float) -> float:
    """Divide `centers` in place by the kernel's length scale, and return the factor that was applied."""
    typical_distance = float(2 * centers.square().sum(1).mean()) ** 0.5  # between two rows, which are centered
    scale: float = 1 / (bandwidth * (typical_distance or 1))
    centers *= scale
    return scale


def _compute_left_out_margins(
    samples: TrainingSamples, indices: Indices, factor: Tensor, coefficients: Tensor, targets: Tensor
) -> Tensor:
    """Apply `compute_left_out_residuals` with M = inverse(K + penalty), for which M y is the coefficients."""
    backend = samples.backend
    sample_indices, groups = samples.group_samples(indices)
    selected = backend.from_numpy(sample_indices)
    one_hot = factor.new_zeros(len(factor), len(selected)).scatter_(0, selected[None], 1)
    inverse_rows = solve_triangular(factor, one_hot, upper=False).T
    residuals = compute_left_out_residuals(backend, coefficients[selected], inverse_rows, groups, is_complement=False)
    margins: Tensor = targets[selected] - residuals
    return margins[: len(indices)]


def _compute_lower_gram(centers: Tensor) -> Tensor:
    gram = centers.new_empty(len(centers), len(centers))
    for start in range(0, len(centers), BAND_ROWS):
        stop = start + BAND_ROWS
        gram[start:stop, :stop] = _compute_kernel(centers[start:stop], centers[:stop], centers[:stop].square().sum(1))
    return gram


def _compute_kernel(x: Tensor, centers: Tensor, center_norms: Tensor) -> Tensor:
    """Evaluate the kernel with in-place operations, which `build_kernel_forward` cannot use."""
    squared_distances = torch.addmm(center_norms, x, centers.T, alpha=-2).add_(x.square().sum(1, keepdim=True))
    distances = squared_distances.clamp_(0, MAX_KERNEL_DISTANCE**2).sqrt_()
    return distances.neg().exp_().mul_(distances.add_(1))


def _factorize(matrix: Tensor, diagonal: Tensor | float) -> Tensor:
    """Add `diagonal` to `matrix`, and overwrite its lower triangle with the Cholesky factor."""
    matrix.diagonal().add_(diagonal)
    status = torch.empty((), dtype=torch.int32, device=matrix.device)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, status))  # column-major, so LAPACK copies nothing
    if status:
        raise InputError("the kernel matrix is numerically singular: increase head.ridge or decrease head.bandwidth")
    return matrix


def _solve_cholesky(factor: Tensor, targets: Tensor) -> Tensor:
    solution: Tensor = solve_triangular(factor.mT, solve_triangular(factor, targets, upper=False), upper=True)
    return solution


def _check_memory(center_count: int, matrix_count: int, device: str) -> None:
    if device == "cuda":
        GPU_TENSOR_CACHE.clear()  # another head type may have cached its training rows
    free_bytes = get_free_gpu_bytes() if device == "cuda" else psutil.virtual_memory().available
    required_bytes = 4 * matrix_count * center_count**2
    if required_bytes > 0.9 * free_bytes:
        raise InputError(
            f"{center_count:,} kernel centers require {required_bytes / 1e9:.1f} GB, but {free_bytes / 1e9:.1f} GB "
            f"are free: set `head.centres={int((0.8 * free_bytes / (4 * NYSTROM_MATRIX_COUNT)) ** 0.5)}` or lower"
        )
