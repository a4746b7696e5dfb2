"""Single-threaded fixed-point convolutions, and max pooling, on arrays of shape [images, height, width, channels]."""

import math
from typing import NamedTuple

import numpy as np

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel
from tasks.kernels import NO_CLAMP
from tasks.kernels.products import (
    LANE_COUNT,
    Int16s,
    PackedMatrix,
    allocate_aligned,
    multiply_dense,
    multiply_sparse,
    prefers_sparse_kernel,
    quantize_rows,
)

OUTPUT_TILE = 4
INPUT_TILE = 6
INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity; they amplify rounding less than 0, ±1 and ±2


def _build_vandermonde(column_count: int) -> np.ndarray:
    return np.vstack([np.vander(INTERPOLATION_POINTS, column_count, increasing=True), np.eye(column_count)[-1]])


KERNEL_TRANSFORM = np.ascontiguousarray(_build_vandermonde(3), np.float32)
INPUT_TRANSFORM = np.ascontiguousarray(np.linalg.inv(_build_vandermonde(INPUT_TILE)).T, np.float32)
OUTPUT_TRANSFORM = np.ascontiguousarray(_build_vandermonde(OUTPUT_TILE).T, np.float32)


def create_convolution(weight: Floats, bias: Floats, stride: int) -> "DirectConvolution | WinogradConvolution":
    """Quantize `weight`, of shape [outputs, size, size, inputs] with outputs a multiple of 16. Padding is size // 2."""
    if weight.shape[1] == 3 and stride == 1:
        taps = weight.transpose(1, 2, 3, 0).reshape(9, -1)
        transformed = ((row @ taps).reshape(-1, len(bias)) for row in np.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM))
        return WinogradConvolution([PackedMatrix.from_rows(matrix) for matrix in transformed], bias)
    return DirectConvolution(PackedMatrix.from_columns(weight.reshape(len(weight), -1)), bias, weight.shape[1], stride)


class DirectConvolution(NamedTuple):
    """A convolution as one product, in which each row is the input patch of an output pixel."""

    weight: PackedMatrix
    bias: Floats
    kernel_size: int
    stride: int

    def __call__(self, x: Floats, clamp: np.float32, residual: Floats | None = None) -> Floats:
        """Return max(clamp, convolution + residual), overwriting `residual`."""
        shape = (len(x), *(math.ceil(size / self.stride) for size in x.shape[1:3]))
        patches = np.empty((*shape, 2 * self.weight.panels.shape[1]), np.int16)
        scales = np.empty(shape, np.float32)
        _quantize_patches(x, self.kernel_size, self.stride, patches, scales)
        out = allocate_aligned(*shape, len(self.bias)) if residual is None else residual
        left = patches.reshape(scales.size, -1)
        multiply = multiply_sparse if prefers_sparse_kernel(left, len(self.bias)) else multiply_dense
        multiply(left, scales.ravel(), *self.weight, self.bias, out.reshape(len(left), -1), residual is not None, clamp)
        return out


@compile_kernel
def _quantize_patches(x: Floats, kernel_size: int, stride: int, quantized: Int16s, scales: Floats) -> None:
    image_count, height, width, channel_count = x.shape
    _, out_height, out_width = scales.shape
    padding = kernel_size // 2
    line_size = kernel_size * channel_count  # of one line of a patch
    copy_size = (line_size + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT  # the next copy overwrites the excess
    lines = x.reshape(image_count, height, width * channel_count)
    strip = np.zeros((kernel_size, (width + 2 * padding) * channel_count + LANE_COUNT), np.float32)
    buffer = np.empty(out_width * kernel_size * line_size + LANE_COUNT, np.float32)
    patches = buffer[: out_width * kernel_size * line_size].reshape(out_width, -1)
    for image in range(image_count):
        for row in range(out_height):
            if kernel_size == stride == 1:
                quantize_rows(x[image, row], quantized[image, row], scales[image, row])
                continue
            _copy_padded_strip(lines[image], row * stride - padding, padding * channel_count, strip)
            for column in range(out_width):
                for line in range(kernel_size):
                    source = column * stride * channel_count
                    target = (column * kernel_size + line) * line_size
                    for start in range(0, copy_size, LANE_COUNT):
                        for lane in range(LANE_COUNT):  # unsigned indices skip the check for negative values
                            buffer[np.uint64(target + start + lane)] = strip[line, np.uint64(source + start + lane)]
            quantize_rows(patches, quantized[image, row], scales[image, row])


@compile_kernel
def _copy_padded_strip(lines: Floats, first_line: int, left_padding: int, strip: Floats) -> None:
    """Copy consecutive lines into `strip`, after its `left_padding` zeros. Lines outside the image become zeros."""
    for line in range(len(strip)):
        row = first_line + line
        target = strip[line, left_padding:]
        if 0 <= row < len(lines):
            for index in range(lines.shape[1]):
                target[index] = lines[row, index]
        else:
            target.fill(0)


class WinogradConvolution(NamedTuple):
    """A 3 x 3 convolution of stride 1 in a quarter of the multiplications: Lavin and Gray's F(4 x 4, 3 x 3)."""

    weights: list[PackedMatrix]  # one for each element of an input tile
    bias: Floats

    def __call__(self, x: Floats, clamp: np.float32, residual: None = None) -> Floats:
        """Return max(clamp, convolution)."""
        tile_count = len(x) * math.ceil(x.shape[1] / OUTPUT_TILE) * math.ceil(x.shape[2] / OUTPUT_TILE)
        quantized = np.empty((INPUT_TILE**2, tile_count, x.shape[3]), np.int16)
        scales = np.empty((INPUT_TILE**2, tile_count), np.float32)
        _transform_input(x, quantized, scales)
        products = allocate_aligned(INPUT_TILE**2, tile_count, len(self.bias))
        zero_bias = np.zeros_like(self.bias)
        for index, weight in enumerate(self.weights):
            multiply_dense(quantized[index], scales[index], *weight, zero_bias, products[index], False, NO_CLAMP)
        out = allocate_aligned(*x.shape[:3], len(self.bias))
        _transform_output(products, self.bias, clamp, out)
        return out


@compile_kernel
def _combine_rows(factors: Floats, rows: Floats, start: int, out: Floats) -> None:
    """Set out = factors @ rows[:6, start:]."""
    a, b, c, d, e, f = factors[0], factors[1], factors[2], factors[3], factors[4], factors[5]
    for index in range(len(out)):
        j = np.uint64(start + index)  # unsigned indices skip the check for negative values
        out[index] = a * rows[0, j] + b * rows[1, j] + c * rows[2, j] + d * rows[3, j] + e * rows[4, j] + f * rows[5, j]


@compile_kernel
def _transform_input(x: Floats, quantized: Int16s, scales: Floats) -> None:
    image_count, height, width, channel_count = x.shape
    tile_rows, tile_columns = (height + OUTPUT_TILE - 1) // OUTPUT_TILE, (width + OUTPUT_TILE - 1) // OUTPUT_TILE
    lines = x.reshape(image_count, height, width * channel_count)
    strip = np.zeros((INPUT_TILE, (tile_columns * OUTPUT_TILE + 2) * channel_count), np.float32)
    combined = np.empty((tile_columns * OUTPUT_TILE + 2, channel_count), np.float32)
    values = np.empty((tile_columns, channel_count), np.float32)
    for image in range(image_count):
        for row in range(tile_rows):
            _copy_padded_strip(lines[image], row * OUTPUT_TILE - 1, channel_count, strip)
            start = (image * tile_rows + row) * tile_columns
            for i in range(INPUT_TILE):
                _combine_rows(INPUT_TRANSFORM[i], strip, 0, combined.reshape(-1))
                for j in range(INPUT_TILE):
                    for column in range(tile_columns):
                        _combine_rows(INPUT_TRANSFORM[j], combined[column * OUTPUT_TILE :], 0, values[column])
                    quantize_rows(values, quantized[i * INPUT_TILE + j, start:], scales[i * INPUT_TILE + j, start:])


@compile_kernel
def _transform_output(products: Floats, bias: Floats, clamp: np.float32, out: Floats) -> None:
    image_count, height, width, channel_count = out.shape
    tile_rows, tile_columns = (height + OUTPUT_TILE - 1) // OUTPUT_TILE, (width + OUTPUT_TILE - 1) // OUTPUT_TILE
    planes = products.reshape(INPUT_TILE, INPUT_TILE, -1)
    row_size = tile_columns * channel_count
    partial = np.empty((OUTPUT_TILE, INPUT_TILE, row_size), np.float32)  # transformed along one axis
    combined = np.empty((tile_columns, channel_count), np.float32)
    for image in range(image_count):
        for row in range(tile_rows):
            start = (image * tile_rows + row) * row_size
            for i in range(INPUT_TILE):
                for j in range(OUTPUT_TILE):
                    _combine_rows(OUTPUT_TRANSFORM[j], planes[i], start, partial[j, i])
            for i in range(min(OUTPUT_TILE, height - row * OUTPUT_TILE)):
                for j in range(OUTPUT_TILE):
                    _combine_rows(OUTPUT_TRANSFORM[i], partial[j], 0, combined.reshape(-1))
                    for column in range((width - j + OUTPUT_TILE - 1) // OUTPUT_TILE):
                        y, x = row * OUTPUT_TILE + i, column * OUTPUT_TILE + j
                        for channel in range(channel_count):
                            value = combined[column, channel] + bias[channel]
                            out[image, y, x, channel] = clamp if clamp > value else value


@compile_kernel
def max_pool(x: Floats) -> Floats:
    """Apply 3 x 3 max pooling with stride 2 and padding 1."""
    image_count, height, width, channel_count = x.shape
    out = np.empty((image_count, (height + 1) // 2, (width + 1) // 2, channel_count), np.float32)
    lines = x.reshape(image_count, height, width * channel_count)
    column_maxima = np.empty((width, channel_count), np.float32)
    for image in range(image_count):
        for row in range(out.shape[1]):
            _pool_three_rows(lines[image], 2 * row, column_maxima.reshape(-1))
            for column in range(out.shape[2]):
                _pool_three_rows(column_maxima, 2 * column, out[image, row, column])
    return out


@compile_kernel
def _pool_three_rows(rows: Floats, center: int, out: Floats) -> None:
    before, middle, after = rows[max(center - 1, 0)], rows[center], rows[min(center + 1, len(rows) - 1)]
    for index in range(len(out)):
        maximum = before[index] if before[index] > middle[index] else middle[index]
        out[index] = after[index] if after[index] > maximum else maximum
