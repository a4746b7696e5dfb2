"""The float32 forward pass of many narrow MLPs, whose hidden activations never leave the vector registers."""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel
from tasks.kernels.simd import FMA_FLAGS, VectorBuilder

LANE_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # Numba keeps a cache for each CPU type.
TILE_ROWS = 2 * LANE_COUNT
GROUP_UNITS = 6  # The twelve accumulators of a tile and a group stay in registers.
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


def pack_units(hidden_weight: Floats, bias: Floats, minimums: Floats, output_weight: Floats) -> Floats:
    """Return [networks, groups, 3 + features, GROUP_UNITS], given [networks, units, features] and [networks, units].

    A network's output is the sum over its units of output_weight * max(minimum, hidden_weight @ x + bias).
    """
    units = np.concatenate([np.stack(np.broadcast_arrays(bias, minimums, output_weight), 2), hidden_weight], 2)
    units = np.pad(units, ((0, 0), (0, -units.shape[1] % GROUP_UNITS), (0, 0)))
    groups = units.reshape(len(units), -1, GROUP_UNITS, units.shape[2])
    return np.ascontiguousarray(groups.transpose(0, 1, 3, 2), np.float32)


class _GroupBuilder(VectorBuilder):
    lane_count = LANE_COUNT

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(left, right, flags=FMA_FLAGS), addend, flags=FMA_FLAGS)


def _emit_group(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Add the outputs of one group of units, for the rows of `tile` [features, TILE_ROWS], to `totals`."""
    simd = _GroupBuilder(context, builder, signature, arguments)
    tile, packed, network, group, totals = simd.operands
    offsets = range(0, TILE_ROWS, LANE_COUNT)

    def load_parameter(index: Any, unit: int) -> Any:
        return simd.broadcast_scalar(simd.load(_FLOAT_VECTOR.element, packed, network, group, index, unit))

    biases = [load_parameter(0, unit) for unit in range(GROUP_UNITS)]
    accumulators = [[cgutils.alloca_once_value(builder, bias) for _ in offsets] for bias in biases]
    with cgutils.for_range(builder, simd.get_dimension(tile, 0)) as loop:
        inputs = [simd.load(_FLOAT_VECTOR, tile, loop.index, offset) for offset in offsets]
        for unit, unit_accumulators in enumerate(accumulators):
            weight = load_parameter(simd.add_constant(loop.index, 3), unit)
            for values, accumulator in zip(inputs, unit_accumulators, strict=True):
                builder.store(simd.multiply_add(values, weight, builder.load(accumulator)), accumulator)
    for index, offset in enumerate(offsets):
        total = simd.load(_FLOAT_VECTOR, totals, offset)
        for unit, unit_accumulators in enumerate(accumulators):
            value = builder.load(unit_accumulators[index])
            minimum = load_parameter(1, unit)
            value = builder.select(builder.fcmp_ordered(">", minimum, value), minimum, value)  # NaN propagates.
            total = simd.multiply_add(value, load_parameter(2, unit), total)
        simd.store(total, totals, offset)


@intrinsic  # type: ignore[untyped-decorator]
def _add_group(context: Any, operands: Any) -> Any:
    return numba.types.void(operands), _emit_group


@compile_kernel
def compute_outputs(x: Floats, packed: Floats) -> Floats:
    """Return [rows, networks], given [rows, features] and the result of `pack_units`."""
    row_count, feature_count = x.shape
    outputs = np.empty((row_count, len(packed)), np.float32)
    tile = np.zeros((feature_count, TILE_ROWS), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)
    for start in range(0, row_count, TILE_ROWS):
        tile_rows = min(TILE_ROWS, row_count - start)
        for row in range(tile_rows):
            for feature in range(feature_count):
                tile[feature, row] = x[start + row, feature]
        for network in range(len(packed)):
            totals[:] = 0
            for group in range(packed.shape[1]):
                _add_group((tile, packed, network, group, totals))
            for row in range(tile_rows):
                outputs[start + row, network] = totals[row]
    return outputs
