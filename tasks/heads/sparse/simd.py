"""A Numba type for a SIMD vector of float32, with the arithmetic operators. Unlike an array, it stays in registers."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tasks.heads.sparse_sizes import LANE_COUNT

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("SimdVector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _IR_VECTOR))


def _emit_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    row_type = ir.VectorType(context.get_data_type(array_type.dtype), LANE_COUNT)
    index = context.cast(builder, arguments[1], index_type, types.intp)
    return builder.gep(builder.bitcast(array.data, row_type.as_pointer()), [index])


def _emit_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    """Return `value`, broadcast to all lanes if it is a scalar."""
    if value_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    vector = builder.insert_element(_IR_VECTOR(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, LANE_COUNT)(None))


@intrinsic  # type: ignore[untyped-decorator]
def load_row(_: Any, matrix: Any, index: Any) -> Any:
    """Return `matrix[index]` of a C-contiguous float32 or int8 matrix [rows, LANE_COUNT]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = builder.load(_emit_row_pointer(context, builder, signature, arguments), align=1)
        return row if matrix.dtype == types.float32 else builder.sitofp(row, _IR_VECTOR)

    return (_VECTOR(matrix, index), emit) if matrix.layout == "C" else None


@intrinsic  # type: ignore[untyped-decorator]
def store_row(_: Any, matrix: Any, index: Any, value: Any) -> Any:
    """Set `matrix[index]` of a C-contiguous float32 matrix [rows, LANE_COUNT]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_row_pointer(context, builder, signature, arguments), align=1)

    return (types.none(matrix, index, value), emit) if matrix.layout == "C" else None


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_item(_: Any, array: Any, index: Any) -> Any:
    """Start to load `array.flat[index]` of a contiguous array into the cache. `index` may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])  # a read of data, for all cache levels

    return types.none(array, index), emit


@intrinsic  # type: ignore[untyped-decorator]
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return _VECTOR(value), lambda context, builder, _, arguments: _emit_vector(context, builder, arguments[0], value)


@intrinsic  # type: ignore[untyped-decorator]
def has_nonzero_lane(_: Any, vector: Any) -> Any:
    """Return whether any lane differs from 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_unordered("!=", arguments[0], _IR_VECTOR(None)), ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(vector), emit


def _define_operator(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Define a binary function for two vectors, and for a vector and a scalar."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_emit_vector(context, builder, *operand) for operand in operands))

    type_callable(function)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *operand_types)(lower)


def compute_maximum(left: Any, right: Any) -> Any:
    """Return the larger value in each lane. Only a kernel can call it."""


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.le, lambda builder, *pair: builder.uitofp(builder.fcmp_ordered("<=", *pair), _IR_VECTOR))
_define_operator(compute_maximum, lambda builder, *pair: builder.select(builder.fcmp_ordered(">", *pair), *pair))
