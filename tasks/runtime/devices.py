"""Selection of the torch device, and of the narrowest dtype that is fast on it."""

import os
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from codebooks import InputError


def resolve_device(name: str) -> torch.device:
    """Return the device for "cpu", "cuda" or "auto". Raise InputError if "cuda" is not usable."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    problem = find_cuda_problem()
    if problem and name != "auto":
        raise InputError(
            f"the task requires a GPU, and torch {torch.__version__} cannot use one on {socket.gethostname()}: "
            f"{problem} To run on CPUs, set `compute.device=cpu`"
        )
    return torch.device("cpu" if problem else "cuda")


def find_cuda_problem() -> str | None:
    """Return why torch cannot use a GPU, or None if it can. No CUDA context is created."""
    with warnings.catch_warnings(action="ignore"):  # the result repeats torch's warning
        if not torch.cuda.is_available():
            return _diagnose_cuda()
        if torch.version.hip:
            return None
        major, minor = torch.cuda.get_device_capability()
    # A card that is older than all of torch's kernels is reported as available, and fails at the first kernel.
    minimum = min(map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < minimum:
        return f"The card has compute capability {major}.{minor}, but this build of torch requires {minimum / 10}."
    return None


def _diagnose_cuda() -> str:
    """Return why CUDA is unavailable: `is_available` gives no reason, but `init` raises one."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # CPU-only builds raise AssertionError
        return " ".join(str(error).split()).rstrip(".") + "."
    return f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}."


@contextmanager
def use_deterministic_cuda(device: torch.device) -> Iterator[None]:
    """Disable TF32 and select deterministic cuDNN kernels inside the block.

    Predictions on a GPU then match those on a CPU, and resumed training matches uninterrupted training.
    """
    settings = [
        (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cudnn, "benchmark", False),
    ]
    with ExitStack() as stack:
        for backend, name, value in settings if device.type == "cuda" else ():
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


def get_free_gpu_bytes() -> int:
    """Return the free GPU memory, including torch's allocator cache, which the driver counts as used."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prefers_fixed_point(device: torch.device) -> bool:
    """Return whether the int16 kernels are faster than float32 on `device`. With AVX-512 they are not."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2" and not has_bfloat16(device)


def select_training_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 or float32. Float16 would need a gradient scale, which couples the code columns."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def select_extraction_dtype(device: torch.device, fixed_point: bool = True) -> torch.dtype:
    """Return the dtype in which backbones run. `torch.int16` selects the fixed-point kernels."""
    if fixed_point and prefers_fixed_point(device):
        return torch.int16
    return torch.float16 if device.type == "cuda" else select_training_dtype(device)
