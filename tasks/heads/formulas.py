"""The forward passes of stored `linear`, `mlp`, `ridge` and `kernel` heads, shared by NumPy, torch and ONNX.

A formula uses only operators, `clip`, `reshape`, `sum` and `exp`, so these heads predict on a CPU without torch.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from codebooks.arrays import Floats
from tasks.heads.datatypes import NamedArrays, Predictor, StoredHeads
from tasks.runtime.executor import has_gpu_driver
from tasks.storage.shards import Features

MAX_CACHED_ACTIVATIONS = 1 << 19  # per chunk of rows on NumPy, so that they fit in the CPU cache
MAX_KERNEL_DISTANCE = 60  # beyond it, exp(-distance) produces slow subnormal numbers
# An MLP on at most this many features is limited by memory in NumPy, so a compiled kernel is several times faster.
MAX_COMPILED_FEATURES = 128
MIN_COMPILED_ACTIVATIONS = 1 << 27  # NumPy computes these in the time that Numba takes to load.
ToConstant = Callable[[np.ndarray], Any]  # converts a weight array to the backend's array type
ForwardPass = Callable[[Any], Any]  # maps preprocessed rows [rows, features] to a block's margins [rows, columns]
Formula = Callable[[NamedArrays, ToConstant], ForwardPass]


def build_linear_forward(block: NamedArrays, to_constant: ToConstant) -> ForwardPass:
    """Build the forward pass of a block of linear classifiers."""
    weight = to_constant(block["weight"].T)
    bias = to_constant(block["bias"][:, 0])
    return lambda x: x @ weight + bias


def compute_linear_gain(hidden_units: int) -> float:
    """Return the fixed output weight of an MLP's linear path, which is larger where there are few hidden units."""
    return min(8, max(1, 128 / hidden_units))


def build_mlp_forward(block: NamedArrays, to_constant: ToConstant) -> ForwardPass:
    """Build the forward pass of a block of MLPs. The last hidden unit of each is its linear path, without a ReLU."""
    column_count, unit_count, feature_count = block["hidden_weight"].shape
    hidden_weight = to_constant(block["hidden_weight"].reshape(-1, feature_count))
    hidden_bias = to_constant(block["hidden_bias"].reshape(-1, 1))
    unit_minimums, unit_weights = _get_output_layer(block)
    minimums = to_constant(np.tile(unit_minimums, column_count)[:, None])
    output_weight = to_constant(unit_weights)

    def compute_margins(x: Any) -> Any:
        hidden = (hidden_weight @ x.T + hidden_bias).clip(min=minimums).reshape(column_count, unit_count, -1)
        return (output_weight @ hidden).reshape(column_count, -1).T

    return compute_margins


def _get_output_layer(block: NamedArrays) -> tuple[Floats, Floats]:
    """Return the lower bound of each hidden unit of an MLP block, and the output weights [columns, 1, units]."""
    relu_count = block["hidden_weight"].shape[1] - 1
    weights = np.pad(block["weight"], ((0, 0), (0, 0), (0, 1)), constant_values=compute_linear_gain(relu_count))
    return np.append(np.zeros(relu_count), -np.inf).astype(np.float32), weights


def _run_compiled_mlp(block: NamedArrays, x: Floats) -> Floats:
    from tasks.kernels.mlp import compute_outputs, pack_units

    minimums, weights = _get_output_layer(block)
    return compute_outputs(x, pack_units(block["hidden_weight"], block["hidden_bias"][..., 0], minimums, weights[:, 0]))


def build_ridge_forward(block: NamedArrays, to_constant: ToConstant) -> ForwardPass:
    """Build the forward pass of ridge heads, which are linear in the features and in any random ReLU units."""
    if "hidden_weight" not in block:
        return build_linear_forward(block, to_constant)
    bias = to_constant(block["bias"][:, 0])
    hidden_weight = to_constant(block["hidden_weight"].T.astype(np.float32))
    hidden_bias = to_constant(block["hidden_bias"].T.astype(np.float32))
    feature_weight, unit_weight = map(to_constant, np.split(block["weight"].T, [block["hidden_weight"].shape[1]]))
    return lambda x: x @ feature_weight + (x @ hidden_weight + hidden_bias).clip(min=0) @ unit_weight + bias


def build_kernel_forward(block: NamedArrays, to_constant: ToConstant) -> ForwardPass:
    """Build the forward pass of kernel heads. The stored centers are already multiplied by the scale."""
    scale = float(block["scale"][0])
    cross_weight = to_constant(-2 * scale * block["centres"].T)
    center_norms = to_constant((block["centres"] ** 2).sum(1))
    apply_linear = build_linear_forward(block, to_constant)

    def compute_margins(x: Any) -> Any:
        row_norms = scale**2 * (x * x).sum(1).reshape(-1, 1)
        distances = (x @ cross_weight + center_norms + row_norms).clip(0, MAX_KERNEL_DISTANCE**2) ** 0.5
        return apply_linear((distances + 1) * _exp(-distances))

    return compute_margins


def _exp(x: Any) -> Any:
    return x.exp() if hasattr(x, "exp") else np.exp(x)


def create_formula_predictor(formula: Formula, heads: StoredHeads, device: str) -> Predictor:
    """Return a predictor that evaluates `formula` with torch if `device` may be a GPU, and otherwise with NumPy."""
    activations_per_row = max(array.size // array.shape[-1] for block in heads.blocks for array in block.values())
    if device == "cuda" or (device == "auto" and has_gpu_driver() and find_spec("torch")):
        return _create_torch_predictor(formula, heads, device, activations_per_row)
    forward_passes = [formula(block, np.asarray) for block in heads.blocks]
    chunk_size = max(128, MAX_CACHED_ACTIVATIONS // activations_per_row)
    activation_count = 0  # of all calls

    def compute_margins(features: Features) -> Floats:
        nonlocal activation_count
        x = heads.preprocessor.apply(features)
        activation_count += len(x) * activations_per_row * len(heads.blocks)
        is_narrow_mlp = formula is build_mlp_forward and x.shape[1] <= MAX_COMPILED_FEATURES
        if is_narrow_mlp and activation_count >= MIN_COMPILED_ACTIVATIONS:
            x = np.ascontiguousarray(x, np.float32)
            return np.hstack([_run_compiled_mlp(block, x) for block in heads.blocks])
        chunks = [x[start : start + chunk_size] for start in range(0, len(x), chunk_size)]
        with np.errstate(over="ignore", invalid="ignore"):  # the caller reports rows with non-finite margins
            return np.hstack([np.concatenate([forward(chunk) for chunk in chunks]) for forward in forward_passes])

    return compute_margins


def _create_torch_predictor(formula: Formula, heads: StoredHeads, device: str, activations_per_row: int) -> Predictor:
    import torch

    from tasks.heads.tensors import TorchPredictor
    from tasks.runtime.devices import resolve_device

    torch_device = resolve_device(device)
    forward_passes = [formula(block, partial(torch.tensor, device=torch_device)) for block in heads.blocks]
    return TorchPredictor(forward_passes, heads.preprocessor, torch_device, activations_per_row)
