"""All uses of torch's private API. They are the reason that torch's version is pinned."""

import platform

import torch
from torch import Tensor

# The functions that a pickled checkpoint references.
REBUILD_TENSOR_FUNCTION = "torch._utils._rebuild_tensor_v2"
REBUILD_PARAMETER_FUNCTIONS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
REBUILD_SUBCLASS_FUNCTION = "torch._tensor._rebuild_from_type_v2"


def has_fused_convolution(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `apply_convolution_relu` supports `device` and `dtype`."""
    if device.type != "cpu" or platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def apply_convolution_relu(
    x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], stride: tuple[int, int], residual: Tensor | None
) -> Tensor:
    """Return relu(convolution + residual) from one oneDNN kernel, overwriting `residual`.

    The only public equivalent is torch.compile, which requires a C++ compiler.
    """
    operands = (x, weight, bias, padding, stride, (1, 1), 1)
    if residual is None:
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(*operands, "relu", [], "")
    else:
        result = torch.ops.mkldnn._convolution_pointwise_.binary(residual, *operands, "add", None, "relu", [], None)
    return result


def apply_fused_adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    step: Tensor,
    learning_rate: float | Tensor,
    weight_decay: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Apply one AdamW step in place. The public API calls the same kernel, but its checks dominate a small step."""
    tensors: list[list[Tensor]] = [weights, gradients, first_moments, second_moments, [], [step] * len(weights)]
    options = {"lr": learning_rate, "beta1": betas[0], "beta2": betas[1], "weight_decay": weight_decay, "eps": epsilon}
    torch._fused_adamw_(*tensors, **options, amsgrad=False, maximize=False)  # type: ignore[call-overload]
