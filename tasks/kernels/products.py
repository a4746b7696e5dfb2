"""Fixed-point matrix products: quantization, a dense and a sparse int16 kernel, and `matmul` for torch tensors.

The inner dimension is called depth. Two adjacent int16 values along it form a pair, which is loaded as one int32.
"""

import math
from typing import Any, NamedTuple, Self

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel, compile_parallel_kernel, compile_reassociating_kernel
from tasks.kernels import NO_CLAMP
from tasks.kernels.simd import FMA_FLAGS, VectorBuilder

Int16s = NDArray[np.int16]

LANE_COUNT = 8
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
PAIR_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANE_COUNT)

QUANTIZED_NORM = np.float32(32_700)  # below 2^15 by more than the rounding error of a float32 sum
MIN_SQUARED_NORM = np.float32(1e-30)
PANEL_WIDTH = 16
TILE_ROWS = 6  # the twelve accumulators of a tile stay in registers
BAND_ROWS = 8 * TILE_ROWS  # a band and a panel stay in cache together
# In the sparse kernel, SPARSE_BLOCK_PAIRS pairs of SPARSE_WIDTH columns stay in the L1 cache for a band of rows.
SPARSE_WIDTH = 4 * PANEL_WIDTH
SPARSE_BLOCK_PAIRS = 64
SPARSE_BAND_ROWS = 196
MAX_SPARSE_DENSITY = 0.77  # the fraction of nonzero pairs above which the dense kernel is faster


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two float32 CPU matrices, or two batches of them. The result's rows may be padded in memory.

    A result row depends neither on the other rows nor on the thread count.
    """
    if left.ndim == 3:
        products = [matmul(*pair) for pair in zip(left, right, strict=True)]
        return products[0][None] if len(products) == 1 else torch.stack(products)
    if left.stride(1) > left.stride(0) and left.numel() > right.numel():  # transpose the smaller operand instead
        return matmul(right.T.contiguous(), left.T).T
    is_column_major = right.stride(1) > right.stride(0)
    packed = PackedMatrix.from_columns(right.T.numpy()) if is_column_major else PackedMatrix.from_rows(right.numpy())
    out = torch.empty(len(left), len(packed.scales))
    operands = (left.contiguous().numpy(), *packed, out.numpy())
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        _quantize_and_multiply(*operands)
    else:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
        _multiply_in_parallel(*operands, thread_count)
        if torch.get_num_threads() != thread_count:  # Numba's first parallel call resets OpenMP's thread count
            torch.set_num_threads(thread_count)
    return out[:, : right.shape[1]]


@compile_kernel
def _quantize_and_multiply(left: Floats, panels: Int16s, column_scales: Floats, out: Floats) -> None:
    quantized = np.empty((BAND_ROWS, 2 * panels.shape[1]), np.int16)
    scales = np.empty(BAND_ROWS, np.float32)
    zero_bias = np.zeros(len(column_scales), np.float32)
    for start in range(0, len(left), BAND_ROWS):
        band = left[start : start + BAND_ROWS]
        quantize_rows(band, quantized, scales)
        multiply_dense(quantized[: len(band)], scales, panels, column_scales, zero_bias, out[start:], False, NO_CLAMP)


@compile_parallel_kernel
def _multiply_in_parallel(left: Floats, panels: Int16s, column_scales: Floats, out: Floats, chunk_count: int) -> None:
    for chunk in numba.prange(chunk_count):
        start, stop = len(left) * chunk // chunk_count, len(left) * (chunk + 1) // chunk_count
        _quantize_and_multiply(left[start:stop], panels, column_scales, out[start:stop])


class PackedMatrix(NamedTuple):
    """A quantized right operand, in panels of 16 columns whose pairs are interleaved."""

    panels: Int16s  # [columns / 16, depth / 2, 32]
    scales: Floats  # [columns], padded like the panels

    @classmethod
    def from_columns(cls, columns: Floats) -> Self:
        """Pack a transposed matrix of shape [columns, depth]."""
        panel_count = math.ceil(len(columns) / PANEL_WIDTH)
        pair_count = math.ceil(columns.shape[1] / 2)
        quantized = np.zeros((panel_count * PANEL_WIDTH, 2 * pair_count), np.int16)
        scales = np.zeros(len(quantized), np.float32)
        quantize_rows(np.ascontiguousarray(columns), quantized, scales)
        panels = allocate_aligned(panel_count, pair_count, PANEL_WIDTH).view(np.int32)
        _interleave_pairs(quantized.view(np.int32), panels)
        return cls(panels.view(np.int16), scales)

    @classmethod
    def from_rows(cls, matrix: Floats) -> Self:
        """Pack a matrix of shape [depth, columns]."""
        return cls(*_quantize_columns(np.ascontiguousarray(matrix)))


def allocate_aligned(*shape: int) -> Floats:
    """Return an uninitialized float32 array that starts on a cache line, which NumPy does not guarantee."""
    buffer = np.empty(math.prod(shape) + 16, np.float32)
    return buffer[-buffer.ctypes.data // 4 % 16 :][: math.prod(shape)].reshape(shape)


@compile_reassociating_kernel
def quantize_rows(matrix: Floats, quantized: Int16s, scales: Floats) -> None:
    """Fill `scales` and `quantized`, whose rows may have one element of padding."""
    row_count, depth = matrix.shape
    for row in range(row_count):  # three loops, so that no row stalls on its square root
        squared_norm = MIN_SQUARED_NORM
        for index in range(depth):
            squared_norm += matrix[row, index] * matrix[row, index]
        scales[row] = squared_norm
    for row in range(row_count):
        scales[row] = np.sqrt(scales[row]) / QUANTIZED_NORM
    for row in range(row_count):
        factor = np.float32(1) / scales[row]
        quantized[row, -1] = 0
        for index in range(depth):
            quantized[row, index] = np.int32(np.rint(matrix[row, index] * factor))


@compile_kernel
def _interleave_pairs(pairs: np.ndarray, panels: np.ndarray) -> None:
    for panel in range(len(panels)):
        columns = pairs[panel * PANEL_WIDTH : (panel + 1) * PANEL_WIDTH]
        for pair in range(pairs.shape[1]):
            for column in range(PANEL_WIDTH):
                panels[panel, pair, column] = columns[column, pair]


@compile_kernel
def _quantize_columns(matrix: Floats) -> tuple[Int16s, Floats]:
    depth, column_count = matrix.shape
    panel_count = (column_count + PANEL_WIDTH - 1) // PANEL_WIDTH
    scales = np.full(panel_count * PANEL_WIDTH, MIN_SQUARED_NORM)
    for row in range(depth):
        for column in range(column_count):
            scales[column] += matrix[row, column] * matrix[row, column]
    factors = np.empty_like(scales)
    for column in range(len(scales)):
        scales[column] = np.sqrt(scales[column]) / QUANTIZED_NORM
        factors[column] = np.float32(1) / scales[column]
    pairs = np.zeros(len(scales), np.int32)
    panels = np.empty((panel_count, (depth + 1) // 2, PANEL_WIDTH), np.int32)
    for pair in range(panels.shape[1]):
        low_row, high_row = matrix[2 * pair], matrix[min(2 * pair + 1, depth - 1)]
        has_high = np.float32(2 * pair + 1 < depth)
        for column in range(column_count):
            low = np.int32(np.rint(low_row[column] * factors[column]))
            pairs[column] = low & 0xFFFF | np.int32(np.rint(high_row[column] * factors[column] * has_high)) << 16
        for panel in range(panel_count):
            for column in range(PANEL_WIDTH):
                panels[panel, pair, column] = pairs[panel * PANEL_WIDTH + column]
    return panels.view(np.int16), scales


class _ProductBuilder(VectorBuilder):
    lane_count = LANE_COUNT

    def accumulate_products(self, accumulators: list[Any], pair: Any, columns: list[Any]) -> None:
        """Add a row's pair times each column's pair. With AVX2, LLVM emits two instructions per accumulator."""
        builder = self.builder
        wide_type = ir.VectorType(ir.IntType(32), 2 * LANE_COUNT)
        pairs = builder.sext(builder.bitcast(self.broadcast_scalar(pair), PAIR_VECTOR), wide_type)
        for accumulator, column in zip(accumulators, columns, strict=True):
            products = builder.mul(pairs, builder.sext(column, wide_type))
            masks = (INT32_VECTOR(list(range(parity, 2 * LANE_COUNT, 2))) for parity in (0, 1))
            pair_sums = builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks))
            builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)

    def store_outputs(self, epilogue: list[Any], accumulators: list[Any], row: Any, first_column: Any) -> None:
        """Emit out = max(clamp, accumulators * scales + bias + accumulate * out) for one row. NaN propagates."""
        builder = self.builder
        row_scales, column_scales, bias, out, accumulate, clamp = epilogue
        row_scale = self.broadcast_scalar(self.load(FLOAT_VECTOR.element, row_scales, row))
        lower_bound = self.broadcast_scalar(clamp)
        with builder.if_else(accumulate) as branches:
            for branch, adds_out in zip(branches, (True, False), strict=True):
                with branch:
                    for index, accumulator in enumerate(accumulators):
                        column = self.add_constant(first_column, index * LANE_COUNT)
                        scale = self.load(FLOAT_VECTOR, column_scales, column)
                        offset = self.load(FLOAT_VECTOR, bias, column)
                        if adds_out:
                            offset = builder.fadd(offset, self.load(FLOAT_VECTOR, out, row, column))
                        value = builder.fmul(builder.sitofp(builder.load(accumulator), FLOAT_VECTOR), row_scale)
                        value = builder.fadd(builder.fmul(value, scale, flags=FMA_FLAGS), offset, flags=FMA_FLAGS)
                        value = builder.select(builder.fcmp_ordered(">", lower_bound, value), lower_bound, value)
                        self.store(value, out, row, column)


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    simd = _ProductBuilder(context, builder, signature, arguments)
    left, panel, first_row, first_column, *epilogue = simd.operands
    rows = [simd.add_constant(first_row, offset) for offset in range(TILE_ROWS)]
    last_row = simd.add_constant(simd.get_dimension(left, 0), -1)
    in_bounds = [builder.icmp_signed("<=", row, last_row) for row in rows]
    rows = [builder.select(is_valid, row, last_row) for is_valid, row in zip(in_bounds, rows, strict=True)]
    offsets = range(0, PANEL_WIDTH, LANE_COUNT)
    accumulators = [[cgutils.alloca_once_value(builder, INT32_VECTOR(None)) for _ in offsets] for _ in rows]
    with cgutils.for_range(builder, simd.get_dimension(panel, 0)) as loop:
        columns = [simd.load(PAIR_VECTOR, panel, loop.index, 2 * offset) for offset in offsets]
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            pair = simd.load(INT32_VECTOR.element, left, row, builder.add(loop.index, loop.index))
            simd.accumulate_products(row_accumulators, pair, columns)
    for is_valid, row, row_accumulators in zip(in_bounds, rows, accumulators, strict=True):
        with builder.if_then(is_valid, likely=True):
            simd.store_outputs(epilogue, row_accumulators, row, first_column)


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_tile(context: Any, operands: Any) -> Any:
    return numba.types.void(operands), _emit_tile


@compile_kernel
def multiply_dense(
    left: Int16s,
    row_scales: Floats,
    panels: Int16s,
    column_scales: Floats,
    bias: Floats,
    out: Floats,
    accumulate: bool,
    clamp: np.float32,
) -> None:
    """Set out = max(clamp, left @ right + bias + accumulate * out), with `right` given as a PackedMatrix's fields."""
    for band_start in range(0, len(left), BAND_ROWS):
        for index in range(len(panels)):
            panel = panels[index]
            column = index * PANEL_WIDTH
            for row in range(band_start, min(band_start + BAND_ROWS, len(left)), TILE_ROWS):
                _multiply_tile((left, panel, row, column, row_scales, column_scales, bias, out, accumulate, clamp))


def prefers_sparse_kernel(left: Int16s, column_count: int) -> bool:
    """Return whether `multiply_sparse` supports these operands and is faster, from a sample of the rows."""
    if column_count % SPARSE_WIDTH or left.shape[1] < 2 * SPARSE_BLOCK_PAIRS:
        return False
    sample = left[:: 1 + len(left) // 32].view(np.int32)
    return bool(np.count_nonzero(sample) < MAX_SPARSE_DENSITY * sample.size)


def _emit_segment(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Add one row's nonzero pairs in one block, times four panels, to its partial sums. The last block writes `out`."""
    simd = _ProductBuilder(context, builder, signature, arguments)
    nonzeros, start, stop, panels, panel, partial_sums, source, target, is_last, row, *epilogue = simd.operands
    offsets = range(0, SPARSE_WIDTH, LANE_COUNT)
    initial_sums = (simd.load(INT32_VECTOR, partial_sums, source, offset) for offset in offsets)
    accumulators = [cgutils.alloca_once_value(builder, sums) for sums in initial_sums]
    with cgutils.for_range(builder, stop, start) as loop:
        depth, pair = (simd.load(INT32_VECTOR.element, nonzeros, loop.index, field) for field in (0, 1))
        depth = builder.zext(depth, row.type)
        columns = [
            simd.load(PAIR_VECTOR, panels, simd.add_constant(panel, panel_offset), depth, 2 * column)
            for panel_offset, column in (divmod(offset, PANEL_WIDTH) for offset in offsets)
        ]
        simd.accumulate_products(accumulators, pair, columns)
    with builder.if_else(is_last) as (last_block, earlier_block):
        with last_block:
            simd.store_outputs(epilogue, accumulators, row, builder.mul(panel, panel.type(PANEL_WIDTH)))
        with earlier_block:
            for offset, accumulator in zip(offsets, accumulators, strict=True):
                simd.store(builder.load(accumulator), partial_sums, target, offset)


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_segment(context: Any, operands: Any) -> Any:
    return numba.types.void(operands), _emit_segment


@compile_kernel
def _collect_nonzero_pairs(pairs: np.ndarray, nonzeros: np.ndarray, offsets: np.ndarray) -> None:
    """Fill `nonzeros` with (depth, pair), in one segment per block and row, and `offsets` with the segments' bounds."""
    count = np.uint64(0)
    segment = 0
    for block_start in range(0, pairs.shape[1], SPARSE_BLOCK_PAIRS):
        block_stop = min(block_start + SPARSE_BLOCK_PAIRS, pairs.shape[1])
        for row in range(len(pairs)):
            for depth in range(np.uint64(block_start), np.uint64(block_stop)):
                pair = pairs[row, depth]
                nonzeros[count, 0], nonzeros[count, 1] = depth, pair
                count += np.uint64(pair != 0)
            segment += 1
            offsets[segment] = count


@compile_kernel
def multiply_sparse(
    left: Int16s,
    row_scales: Floats,
    panels: Int16s,
    column_scales: Floats,
    bias: Floats,
    out: Floats,
    accumulate: bool,
    clamp: np.float32,
) -> None:
    """Compute the same bits as `multiply_dense`, skipping the zero pairs that a ReLU leaves in `left`."""
    pairs = left.view(np.int32)
    block_count = (panels.shape[1] + SPARSE_BLOCK_PAIRS - 1) // SPARSE_BLOCK_PAIRS
    nonzeros = np.empty((SPARSE_BAND_ROWS * pairs.shape[1], 2), np.int32)
    offsets = np.zeros(SPARSE_BAND_ROWS * block_count + 1, np.int64)
    partial_sums = np.zeros((SPARSE_BAND_ROWS + 1, SPARSE_WIDTH), np.int32)  # the last row stays zero
    epilogue = (row_scales, column_scales, bias, out, accumulate, clamp)
    for band_start in range(0, len(left), SPARSE_BAND_ROWS):
        row_count = min(SPARSE_BAND_ROWS, len(left) - band_start)
        _collect_nonzero_pairs(pairs[band_start : band_start + row_count], nonzeros, offsets)
        for panel in range(0, len(panels), SPARSE_WIDTH // PANEL_WIDTH):
            for block in range(block_count):
                is_last = block == block_count - 1
                for row in range(row_count):
                    segment = (nonzeros, offsets[block * row_count + row], offsets[block * row_count + row + 1])
                    sums = (partial_sums, row if block else SPARSE_BAND_ROWS, row)  # with the source and target rows
                    _multiply_segment((*segment, panels, panel, *sums, is_last, band_start + row, *epilogue))
