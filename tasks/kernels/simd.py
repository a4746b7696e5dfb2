"""An LLVM IR builder for Numba intrinsics whose accumulators must stay in vector registers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

FMA_FLAGS = ("contract",)  # allows a multiplication and an addition to become one instruction


class VectorBuilder:
    """Emits vector instructions for an intrinsic whose only argument is a tuple of scalars and arrays."""

    lane_count: int

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context = context
        self.builder = builder
        self.operands = cgutils.unpack_tuple(builder, arguments[0])
        self._types = dict(zip(self.operands, signature.args[0], strict=True))

    def get_dimension(self, array: Any, axis: int) -> Any:
        """Emit `array.shape[axis]`."""
        return self.builder.extract_value(self._unpack_array(array).shape, axis)

    def load(self, value_type: Any, array: Any, *index: Any) -> Any:
        """Emit a load of `value_type` that starts at `array[index]`."""
        return self.builder.load(self._get_pointer(value_type, array, index), align=2)

    def store(self, value: Any, array: Any, *index: Any) -> None:
        """Emit a store of `value` that starts at `array[index]`."""
        self.builder.store(value, self._get_pointer(value.type, array, index), align=4)

    def add_constant(self, value: Any, constant: int) -> Any:
        """Emit the integer sum `value + constant`."""
        return self.builder.add(value, value.type(constant))

    def broadcast_scalar(self, value: Any) -> Any:
        """Emit a vector with `value` in every lane."""
        zeros = ir.VectorType(value.type, self.lane_count)(None)
        vector = self.builder.insert_element(zeros, value, ir.IntType(32)(0))
        return self.builder.shuffle_vector(vector, zeros, ir.VectorType(ir.IntType(32), self.lane_count)(None))

    def _unpack_array(self, array: Any) -> Any:
        return self.context.make_array(self._types[array])(self.context, self.builder, array)

    def _get_pointer(self, value_type: Any, array: Any, index: tuple[Any, ...]) -> Any:
        indices = [cgutils.intp_t(item) if isinstance(item, int) else item for item in index]
        struct = self._unpack_array(array)
        pointer = cgutils.get_item_pointer(self.context, self.builder, self._types[array], struct, indices)
        return self.builder.bitcast(pointer, value_type.as_pointer())
