"""Numba decorators. Every kernel releases the GIL, and is cached on disk where possible."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads machine code without importing Numba's typing and lowering rules, which only compilation needs.

    That import takes a sixth of a short `predict`. Numba has no public way to skip it.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # Kernels allocate their arrays through this runtime.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _compile_function[Kernel: Callable[..., Any]](kernel: Kernel, **options: Any) -> Kernel:
    dispatcher: Any = numba.njit(kernel, nogil=True, error_model="numpy", **options)
    # In a container, neither the installation nor the home directory may be writable.
    with suppress(RuntimeError, OSError):
        cache = _KernelCache(kernel)
        if ".zip" in kernel.__code__.co_filename:  # For an archive, Numba does not check that it can write its cache.
            Path(cache.cache_path).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=cache.cache_path).close()
        dispatcher._cache = cache
    return cast(Kernel, dispatcher)


def compile_kernel[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Compile `kernel`, preserving the order of its floating-point sums."""
    return _compile_function(kernel, fastmath={"contract"})


def compile_reassociating_kernel[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Compile `kernel`, allowing floating-point sums to be reordered for vectorization."""
    return _compile_function(kernel, fastmath={"contract", "reassoc"})


def compile_parallel_kernel[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Compile `kernel`, running its `numba.prange` loop on several threads."""
    return _compile_function(kernel, parallel=True)
