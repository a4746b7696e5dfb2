"""Returns freed memory to the operating system."""

import ctypes
import sys

import pyarrow as pa


def release_free_memory() -> None:
    """Release the free pages that Arrow's and glibc's allocators retain, which a large new array could not reuse."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # musl has none
        trim_heap(0)
