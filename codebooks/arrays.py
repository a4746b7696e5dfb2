"""Array type aliases, and helpers for processing arrays in chunks and threads."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Labels = NDArray[np.integer]  # class indices
Indices = NDArray[np.integer[Any]]
Signs = NDArray[np.int8]  # -1, 0 and +1

MAX_CHUNK_VALUES = 1 << 22  # rows x classes, or rows x columns, in memory at once
MAX_THREADS = 16
_THREAD_POOL_LOCK = Lock()


def normalize_rows(matrix: Floats) -> Floats:
    """Return a copy whose rows have unit norm. A row of zeros stays zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    return np.asarray(matrix / np.maximum(norms, 1e-20)[:, None])


def find_first_true(mask: ArrayLike) -> int | None:
    """Return the index of the first true element, or None."""
    mask = np.asarray(mask)
    return int(mask.argmax()) if mask.any() else None


def list_row_slices(row_count: int, chunk_rows: int) -> list[slice]:
    """Return consecutive slices of `chunk_rows` rows. There is always one, so that results can be concatenated."""
    return [slice(start, start + chunk_rows) for start in range(0, max(1, row_count), chunk_rows)]


@contextmanager
def open_thread_pool(max_threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool, with BLAS limited to one thread. A process has one such pool open at a time."""
    from joblib import cpu_count  # unlike os.cpu_count, it respects a container's CPU quota

    thread_count = min(max_threads, cpu_count())
    with _THREAD_POOL_LOCK, limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        yield pool


class _SharedBlasLimit:
    """The process-wide limit of one BLAS thread, which is restored when the last thread that holds it leaves."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._holder_count = 0
        self._limits = ExitStack()
        self._library_count = 0  # of those that are limited

    def __enter__(self) -> None:
        with self._lock:
            controller = _get_blas_controller(len(sys.modules))
            if len(controller) > self._library_count:
                self._limits.enter_context(controller.limit(limits=1))
                self._library_count = len(controller)
            self._holder_count += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._library_count = 0
                self._limits.close()


_BLAS_LIMIT = _SharedBlasLimit()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Limit BLAS to one thread in the block. Unlike with `threadpool_limits`, blocks of several threads may overlap."""
    return _BLAS_LIMIT


def get_blas_thread_count() -> int:
    """Return the lowest thread count among the loaded BLAS libraries, or MAX_THREADS if none reports one."""
    libraries = _get_blas_controller(len(sys.modules)).lib_controllers
    return min((int(library.num_threads) for library in libraries), default=MAX_THREADS)


@lru_cache(1)
def _get_blas_controller(module_count: int) -> ThreadpoolController:
    """Find the loaded libraries, which is slow. `module_count` is the cache key, since an import may load another."""
    return ThreadpoolController().select(user_api="blas")
