"""Translation of device errors, and a cache of tensors on the GPU. Importing this module does not load torch."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

OUT_OF_MEMORY_PATTERNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
CUDA_ERROR_PATTERNS = ("CUDA error", "CUDA driver", "CUDA runtime", "NVIDIA", "cuDNN", "CUDNN_", "CUBLAS_", "cusolver")
MAX_RESIDENT_FRACTION = 0.6  # of the memory available to the process; weights and activations need the remainder


class DeviceError(OSError):
    """A failure of the GPU or its driver that the input did not cause."""


@contextmanager
def translate_device_errors() -> Iterator[None]:
    """Re-raise torch's device failures as MemoryError or DeviceError, since it uses RuntimeError for bad input too."""
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        if any(pattern in str(error) for pattern in OUT_OF_MEMORY_PATTERNS):
            raise MemoryError(first_line) from None
        if any(pattern in str(error) for pattern in CUDA_ERROR_PATTERNS):
            raise DeviceError(f"the GPU failed on {socket.gethostname()}: {first_line}") from None
        raise


class GpuTensorCache:
    """An LRU cache of tensors that stay on this process's GPU between tasks."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}  # least recently used first
        self.enabled = True

    @property
    def nbytes(self) -> int:
        """The total size of the cached tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def load_tensors(self, loaders: Mapping[str, Callable[[], "Tensor"]], bytes_per_tensor: int) -> dict[str, "Tensor"]:
        """Return as many of the tensors as fit, by key. Only keys that are not in `loaders` are evicted."""
        from tasks.runtime.devices import get_free_gpu_bytes

        capacity = MAX_RESIDENT_FRACTION * (get_free_gpu_bytes() + self.nbytes) if self.enabled else 0
        loaded = {key: self.tensors.pop(key) for key in loaders if key in self.tensors}
        free_slots = max(0, int(capacity // bytes_per_tensor) - len(loaded))
        missing = [key for key in loaders if key not in loaded][:free_slots]
        while missing and self.tensors and self.nbytes + (len(loaded) + len(missing)) * bytes_per_tensor > capacity:
            del self.tensors[next(iter(self.tensors))]
        with suppress(MemoryError), translate_device_errors():  # another process may have allocated the memory since
            for key in missing:
                loaded[key] = loaders[key]()
        self.tensors |= loaded
        return loaded

    def clear(self) -> None:
        """Evict all tensors."""
        self.tensors.clear()

    @contextmanager
    def disable_temporarily(self) -> Iterator[None]:
        """Evict all tensors, and cache none inside the block."""
        self.clear()
        self.enabled = False
        try:
            yield
        finally:
            self.enabled = True


GPU_TENSOR_CACHE = GpuTensorCache()
