"""Fixed-point products and convolutions, against torch's floating-point results."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tasks.kernels import NO_CLAMP, RELU_CLAMP
from tasks.kernels.convolutions import WinogradConvolution, create_convolution, max_pool
from tasks.kernels.products import (
    PackedMatrix,
    matmul,
    multiply_dense,
    multiply_sparse,
    prefers_sparse_kernel,
    quantize_rows,
)

pytestmark = pytest.mark.slow  # Numba compiles the kernels for several seconds.

IMAGE_SIZES = [(1, 1), (4, 8), (7, 13)]


def sample_normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def compute_relative_error(left, right):
    """Return the largest error of an entry of the product, relative to the norms of its row and column."""
    norms = left.double().norm(dim=-1, keepdim=True) * right.double().norm(dim=-2, keepdim=True)
    return ((matmul(left, right) - left.double() @ right.double()).abs() / norms).max()


def quantize_sparse_rows(row_count, depth):
    """Return quantized ReLU outputs and their scales. One row is all zeros, and one has no zeros."""
    matrix = (sample_normal(row_count, depth) - 0.5).relu().numpy()
    matrix[1:2] = 0
    matrix[2:3] = 1
    quantized = np.empty((row_count, depth), np.int16)
    scales = np.empty(row_count, np.float32)
    quantize_rows(matrix, quantized, scales)
    return quantized, scales


def create_convolution_case(image_size, kernel_size, stride):
    """Return a fixed-point convolution, an input and torch's output."""
    channel_count = 6 if kernel_size == 3 else 3
    x = sample_normal(2, *image_size, channel_count)
    weight = sample_normal(32, kernel_size, kernel_size, channel_count)
    bias = sample_normal(32)
    expected = functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride, kernel_size // 2)
    return create_convolution(weight.numpy(), bias.numpy(), stride), x.numpy(), expected.permute(0, 2, 3, 1).numpy()


@pytest.fixture
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 17), (49, 64, 16), (100, 301, 33)])
@pytest.mark.parametrize("transposed", ["neither", "left", "right", "both"])
def test_matmul_supports_any_shape_and_layout(shape, transposed):
    row_count, depth, column_count = shape
    left = sample_normal(depth, row_count).T if transposed in ("left", "both") else sample_normal(row_count, depth)
    right = sample_normal(column_count, depth).T
    assert compute_relative_error(left, right if transposed in ("right", "both") else right.contiguous()) <= 3e-4


def test_matmul_supports_batches_of_any_magnitude():
    left = sample_normal(3, 13, 40) * torch.logspace(-9, 9, 13)[:, None]
    right = sample_normal(3, 40, 7) * torch.logspace(-9, 9, 7)
    assert compute_relative_error(left, right) <= 3e-4


def test_matmul_does_not_overflow_on_parallel_vectors():
    left = torch.stack([torch.ones(5000), -torch.ones(5000), (torch.arange(5000) == 7).float(), torch.zeros(5000)])
    for right in (left.T, left.T.contiguous()):
        assert torch.allclose(matmul(left, right), left @ right, rtol=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_matmul_confines_non_finite_values_to_their_row(value):
    left = sample_normal(8, 20)
    left[2, 3] = value
    assert matmul(left, sample_normal(20, 5)).isfinite().sum(1).tolist() == [5, 5, 0, 5, 5, 5, 5, 5]


def test_matmul_is_independent_of_threads_and_other_rows(restore_thread_count):
    left, right = sample_normal(130, 70), sample_normal(70, 20)
    torch.set_num_threads(1)
    expected = torch.cat([matmul(row, right) for row in left.split(1)])
    torch.set_num_threads(3)
    assert torch.equal(matmul(left, right), expected)
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("shape", [(1, 128, 64), (50, 130, 128), (401, 700, 64)])
@pytest.mark.parametrize(("accumulate", "clamp"), [(False, NO_CLAMP), (True, RELU_CLAMP)])
def test_sparse_kernel_equals_dense_kernel(shape, accumulate, clamp):
    row_count, depth, column_count = shape
    left = quantize_sparse_rows(row_count, depth)
    right = PackedMatrix.from_rows(sample_normal(depth, column_count).numpy())
    outputs = [sample_normal(row_count, column_count).numpy() for _ in range(2)]
    for multiply, out in zip((multiply_dense, multiply_sparse), outputs, strict=True):
        multiply(*left, *right, sample_normal(column_count).numpy(), out, accumulate, clamp)
    assert np.array_equal(*outputs)


def test_sparse_kernel_is_preferred_for_sparse_rows_and_whole_panels():
    left, _ = quantize_sparse_rows(50, 130)
    assert prefers_sparse_kernel(left, 64)
    assert not prefers_sparse_kernel(left + 1, 64)
    assert not prefers_sparse_kernel(left, 48)


@pytest.mark.parametrize("image_size", IMAGE_SIZES)
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize("clamp", [NO_CLAMP, RELU_CLAMP])
def test_convolution_matches_torch(image_size, kernel_size, stride, clamp):
    convolution, x, expected = create_convolution_case(image_size, kernel_size, stride)
    assert isinstance(convolution, WinogradConvolution) == ((kernel_size, stride) == (3, 1))
    assert np.allclose(convolution(x, clamp), np.maximum(expected, clamp), atol=0.02)


@pytest.mark.parametrize("image_size", IMAGE_SIZES)
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (3, 2)])
def test_direct_convolution_adds_residual(image_size, kernel_size, stride):
    convolution, x, expected = create_convolution_case(image_size, kernel_size, stride)
    actual = convolution(x, RELU_CLAMP, np.ones(expected.shape, np.float32))
    assert np.allclose(actual, np.maximum(expected + 1, 0), atol=0.02)


@pytest.mark.parametrize("image_size", IMAGE_SIZES)
def test_max_pool_equals_torch(image_size):
    x = sample_normal(2, *image_size, 5)
    expected = functional.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    assert np.array_equal(max_pool(x.numpy()), expected)
