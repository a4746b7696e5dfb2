"""Measure the device's peak rates, in the same run as the work that is compared with them."""

from functools import cache

import numpy as np
import torch

from benchmarks.harness import time_fastest_call
from tasks.runtime.devices import resolve_device


def get_device_name() -> str:
    """Return the GPU's name, or the number of CPU cores."""
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU cores"


def synchronize_device() -> None:
    """Wait for the GPU's queued work, if there is a GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@cache
def measure_matmul_flops(dtype: torch.dtype) -> float:
    """Return the operations per second of a large matrix product: torch's, or for int16 that of `tasks.kernels`."""
    device = resolve_device("auto")
    matmul = torch.matmul
    if dtype == torch.int16:
        from tasks.kernels.products import matmul

        dtype = torch.float32
    size = 8192 if device.type == "cuda" else 2048
    left, right = (torch.randn(row_count, size, device=device, dtype=dtype) for row_count in (2 * size, size))
    return 4 * size**3 / min(time_fastest_call(lambda: matmul(left, right)[0, 0].item())[1] for _ in range(2))


@cache
def measure_core_bandwidth() -> float:
    """Return the bytes per second that one CPU core reads and writes in a large copy."""
    source, target = np.ones((2, 1 << 26), np.float32)
    return 2 * source.nbytes / min(time_fastest_call(np.copyto, target, source)[1] for _ in range(2))


def format_utilization(flops: float, dtype: torch.dtype) -> str:
    """Format `flops` as a percentage of the peak rate in `dtype`, and for int16 also of that in float32."""
    dtypes = (torch.float32, dtype) if dtype == torch.int16 else (dtype,)
    return "; ".join(f"{100 * flops / measure_matmul_flops(peak_dtype):.0f} % of {peak_dtype}" for peak_dtype in dtypes)
