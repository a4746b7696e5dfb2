"""Build an ONNX graph from NumPy expressions: an `OnnxValue` records each operation on it as a node.

Prediction imports this module, so `onnx` is imported only when a graph is built.
"""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from codebooks import InputError

OPSET = 18
ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 3
IR_VERSION = 9
PRODUCER_NAME = "manyheads"
MAX_FILE_BYTES = 2**31 - 1
SIZE_LIMIT_MESSAGE = "this model exceeds the 2 GB limit of an ONNX file. Export it to a directory, or use MLflow"
UFUNC_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul", "power": "Pow"},
    **{"maximum": "Max", "minimum": "Min", "negative": "Neg", "absolute": "Abs", "sign": "Sign", "floor": "Floor"},
    **{"exp": "Exp", "log": "Log", "sqrt": "Sqrt", "tanh": "Tanh", "arcsinh": "Asinh", "sin": "Sin", "cos": "Cos"},
    **{"less": "Less", "less_equal": "LessOrEqual", "isnan": "IsNaN", "rint": "Round"},
}
Shape = Sequence[int | str]  # A string names a dynamic axis.


class OnnxGraph:
    """Collects the inputs, constants and nodes of a graph, as protobuf messages."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.constants: list[Any] = []
        self.nodes: list[Any] = []
        self._constant_bytes = 0

    def add_input(self, name: str, dtype: Any, shape: Shape) -> "OnnxValue":
        """Add a graph input."""
        self.inputs.append(_import_onnx().helper.make_tensor_value_info(name, _get_tensor_type(dtype), shape))
        return OnnxValue(self, name, dtype)

    def add_constant(self, array: Any, dtype: Any = None) -> "OnnxValue":
        """Add an initializer."""
        array = np.asarray(array, dtype)
        self._constant_bytes += array.nbytes
        if self._constant_bytes > MAX_FILE_BYTES:
            raise InputError(SIZE_LIMIT_MESSAGE)
        self.constants.append(_import_onnx().numpy_helper.from_array(array, f"/constant{len(self.constants)}"))
        return OnnxValue(self, self.constants[-1].name, array.dtype)

    def add_node(
        self, operator: str, *inputs: "OnnxValue | None", dtype: Any = None, output_count: int = 1, **attributes: Any
    ) -> "OnnxValue":
        """Add a node and return its last output, whose `dtype` defaults to the first input's. None omits an input."""
        names = [f"/{operator}{len(self.nodes)}.{index}" for index in range(output_count)]
        input_names = [value.name if value else "" for value in inputs]
        self.nodes.append(_import_onnx().helper.make_node(operator, input_names, names, **attributes))
        return OnnxValue(self, names[-1], dtype or next(value.dtype for value in inputs if value))

    def concatenate(self, values: Sequence["OnnxValue"], axis: int = 1) -> "OnnxValue":
        """Concatenate values along `axis`."""
        return self.add_node("Concat", *values, axis=axis)

    def trace_function(self, function: Callable[..., Any], examples: Sequence[tuple["OnnxValue", Any]]) -> "OnnxValue":
        """Apply a torch `function` with a float32 result to values, each paired with an example array.

        The number of rows is dynamic. So is the second axis of an integer array, which counts tokens.
        """
        import torch

        onnx = _import_onnx()
        module = torch.nn.Module()
        module.forward = function
        tensors = {f"x{index}": torch.from_numpy(array) for index, (_, array) in enumerate(examples)}
        axes = {name: [0] if tensor.is_floating_point() else [0, 1] for name, tensor in tensors.items()}
        options: dict[str, Any] = {"input_names": list(tensors), "output_names": ["y"], "dynamic_axes": axes}
        prefix = f"/traced{len(self.nodes)}/"
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), io.BytesIO() as file:
            example = tuple(tensors.values())
            try:
                # The dynamo exporter needs another package, and takes ten times as long.
                torch.onnx.export(module, example, file, opset_version=OPSET, dynamo=False, **options)  # type: ignore[arg-type]
            except RuntimeError as error:  # torch has no exception type for the limit.
                if "2GiB" in str(error):
                    raise InputError(SIZE_LIMIT_MESSAGE) from None
                cause = str(error).strip().partition("\n")[0]
                raise InputError(f"torch cannot export this network: {cause}. Serve the model through MLflow") from None
            subgraph = onnx.compose.add_prefix(onnx.load_from_string(file.getvalue()), prefix, inplace=True).graph
        for (value, _), name in zip(examples, tensors, strict=True):
            self.nodes.append(onnx.helper.make_node("Identity", [value.name], [prefix + name]))
        self.nodes += subgraph.node
        self.constants += subgraph.initializer
        return OnnxValue(self, f"{prefix}y", np.float32)

    def serialize(self, outputs: Mapping[str, tuple["OnnxValue", Shape]], metadata: dict[str, str]) -> bytes:
        """Return the content of an ONNX file with these named outputs."""
        # A traced function's weights may be nodes, and a forest is one.
        if sum(message.ByteSize() for message in (*self.constants, *self.nodes)) > 0.99 * MAX_FILE_BYTES:
            raise InputError(SIZE_LIMIT_MESSAGE)
        helper = _import_onnx().helper
        nodes = list(self.nodes)
        output_types = []
        for name, (value, shape) in outputs.items():
            nodes.append(helper.make_node("Identity", [value.name], [name]))
            output_types.append(helper.make_tensor_value_info(name, _get_tensor_type(value.dtype), shape))
        model = helper.make_model(
            helper.make_graph(nodes, PRODUCER_NAME, self.inputs, output_types, self.constants),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)],
            ir_version=IR_VERSION,
            producer_name=PRODUCER_NAME,
        )
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


class OnnxValue(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor in a graph, which supports arithmetic, some NumPy functions and some methods of `numpy.ndarray`."""

    def __init__(self, graph: OnnxGraph, name: str, dtype: Any) -> None:
        self.graph = graph
        self.name = name
        self.dtype = np.dtype(dtype)

    def __bool__(self) -> bool:
        return True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> "OnnxValue":
        if ufunc is np.square:
            return self.graph.add_node("Mul", self, self)
        if ufunc is np.log1p:
            return self.graph.add_node("Log", self + 1)
        dtype = bool if ufunc in (np.less, np.less_equal, np.isnan) else None
        return self.graph.add_node(UFUNC_OPERATORS[ufunc.__name__], *map(self._to_operand, inputs), dtype=dtype)

    def __array_function__(self, function: Callable[..., Any], types: Any, inputs: Any, options: Any) -> Any:
        if function is np.hstack:
            return self.graph.concatenate(*inputs)
        if function is np.nan_to_num:  # Unlike NumPy, this keeps infinities.
            is_nan = self.graph.add_node("IsNaN", self, dtype=bool)
            return self.graph.add_node("Where", is_nan, self._to_operand(0), self, dtype=self.dtype)
        return NotImplemented

    @property
    def T(self) -> "OnnxValue":
        """The transpose."""
        return self.graph.add_node("Transpose", self)

    def astype(self, dtype: Any) -> "OnnxValue":
        """Cast to `dtype`."""
        return self.graph.add_node("Cast", self, dtype=dtype, to=_get_tensor_type(dtype))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        """Limit the values to the interval from `min` to `max`."""
        clipped = self if min is None else self.graph.add_node("Max", self, self._to_operand(min))
        return clipped if max is None else self.graph.add_node("Min", clipped, self._to_operand(max))

    def reshape(self, *shape: int) -> "OnnxValue":
        """Change the shape."""
        return self.graph.add_node("Reshape", self, self.graph.add_constant(shape, np.int64))

    def sum(self, axis: int, keepdims: bool = False) -> "OnnxValue":
        """Sum along `axis`."""
        return self.graph.add_node("ReduceSum", self, self.graph.add_constant([axis], np.int64), keepdims=int(keepdims))

    def take(self, indices: Any, axis: int) -> "OnnxValue":
        """Gather `indices` along `axis`."""
        indices = indices if isinstance(indices, OnnxValue) else self.graph.add_constant(indices, np.int64)
        return self.graph.add_node("Gather", self, indices, axis=axis)

    def _to_operand(self, value: Any) -> "OnnxValue":
        """Convert a number or an array to a constant of this value's dtype."""
        return value if isinstance(value, OnnxValue) else self.graph.add_constant(value, self.dtype)


def _import_onnx() -> Any:
    import onnx

    return onnx


def _get_tensor_type(dtype: Any) -> int:
    return int(_import_onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
