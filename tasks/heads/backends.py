"""A common interface to NumPy and torch for linear algebra, and the products that sums over rows consist of."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from codebooks.arrays import Floats
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.executor import Device
from tasks.storage.shards import Features

BAND_ROWS = 512  # the lower triangle of a symmetric matrix is filled this many rows at a time
Array = Any  # a NumPy array or a torch tensor, depending on the backend


class ArrayBackend(NamedTuple):
    """The operations of NumPy or torch. With NumPy, a CPU does not spend seconds on importing torch."""

    xp: Any  # the library's namespace
    device: str
    from_numpy: Callable[[np.ndarray], Array]
    to_numpy: Callable[[Array], np.ndarray]
    preprocess: Callable[[Features], Array]
    eigh: Callable[[Array], tuple[Array, Array]]  # reads the lower triangle, and may overwrite it
    solve: Callable[[Array, Array], Array]  # batched; does not raise on a singular system

    def zeros(self, *shape: int) -> Array:
        """Return float32 zeros on the device."""
        return self.xp.zeros(shape, dtype=self.xp.float32, device=self.device)

    def eye(self, size: int) -> Array:
        """Return a float32 identity matrix on the device."""
        return self.xp.eye(size, dtype=self.xp.float32, device=self.device)

    def sum_by_class(self, membership: sparse.sparray, x: Array) -> tuple[Array, Array]:
        """Return the indices of the non-empty rows of `membership` [classes, rows], and their products with `x`."""
        membership = sparse.csr_array(membership, dtype=np.float32)
        classes = np.flatnonzero(np.diff(membership.indptr))
        matrix = membership[classes] if self.xp is np else self.from_numpy(membership[classes].toarray())
        return self.from_numpy(classes), matrix @ x


def use_backend(preprocessor: Preprocessor, device: Device) -> AbstractContextManager[ArrayBackend]:
    """Return the context of the torch backend on a GPU, and otherwise that of the NumPy backend."""
    return use_torch_backend(preprocessor, device.name) if device.is_gpu() else _use_numpy_backend(preprocessor)


@contextmanager
def _use_numpy_backend(preprocessor: Preprocessor) -> Iterator[ArrayBackend]:
    def solve(matrices: Array, values: Array) -> Array:
        try:
            return np.linalg.solve(matrices, values)
        except np.linalg.LinAlgError:
            return np.full_like(values, np.nan)

    # NumPy's version computes in float64 and takes twice as long.
    lower_eigh = partial(linalg.eigh, driver="evd", overwrite_a=True, check_finite=False)
    with np.errstate(all="ignore"):
        yield ArrayBackend(np, "cpu", np.asarray, np.ascontiguousarray, preprocessor.apply, lower_eigh, solve)


@contextmanager
def use_torch_backend(preprocessor: Preprocessor, device_name: str) -> Iterator[ArrayBackend]:
    """Yield the torch backend, in inference mode and with deterministic CUDA kernels."""
    import torch

    from tasks.heads.tensors import DevicePreprocessor
    from tasks.runtime.devices import resolve_device, use_deterministic_cuda

    device = resolve_device(device_name)
    with torch.inference_mode(), use_deterministic_cuda(device):
        yield ArrayBackend(
            xp=torch,
            device=device.type,
            from_numpy=partial(torch.tensor, device=device),
            to_numpy=lambda tensor: tensor.cpu().contiguous().numpy(),
            preprocess=DevicePreprocessor(preprocessor, device),
            eigh=torch.linalg.eigh,
            solve=lambda matrices, values: torch.linalg.solve_ex(matrices, values)[0],
        )


def add_lower_gram(matrix: Array, x: Array) -> None:
    """Add `x @ x.T` to the lower triangle of `matrix`, at about half the cost of the full product."""
    if isinstance(x, np.ndarray):
        # BLAS is column-major, so it updates the upper triangle of the transposed matrix in place.
        is_transposed = x.flags.c_contiguous
        linalg.blas.ssyrk(1, x.T if is_transposed else x, beta=1, c=matrix.T, trans=is_transposed, overwrite_c=True)
        return
    for start in range(0, len(x), BAND_ROWS):
        stop = start + BAND_ROWS
        band = matrix[start:stop, :stop]
        band += x[start:stop] @ x[:stop].T


def pack_lower_triangle(matrix: Floats) -> Floats:
    """Return the rows of a square matrix's lower triangle as one vector, which halves the size of a stored sum."""
    return np.asarray(linalg.lapack.strttp(matrix.T)[0])


def unpack_lower_triangle(packed: Floats) -> Floats:
    """Invert `pack_lower_triangle`. The upper triangle is zero."""
    return np.asarray(linalg.lapack.stpttr(math.isqrt(2 * len(packed)), packed)[0].T)
