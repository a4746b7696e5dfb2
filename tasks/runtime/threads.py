"""Thread utilities: prefetching maps, and pools without nested parallelism."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain

import pyarrow as pa

MAX_READER_THREADS = 4  # each holds the text of one shard
SHUTDOWN_GRACE_SECONDS = 10  # for a call that is in progress when a signal arrives


def get_reader_thread_count() -> int:
    """Return the number of threads that parse input files."""
    return min(int(pa.cpu_count()), MAX_READER_THREADS)


def prefetch_items[Item](items: Iterable[Item], prefetch_count: int) -> Iterator[Item]:
    """Yield `items`, and advance their iterator `prefetch_count` items ahead of the consumer."""
    buffer: deque[Item] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > prefetch_count:
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()


def map_with_prefetch[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int, prefetch_count: int
) -> Iterator[Output]:
    """Yield `function(item)` in order, computed in threads, at most `prefetch_count` items ahead of the consumer."""
    # Executor.map(buffersize=...) would do this, but requires Python 3.14, and GPU images have 3.12.
    with ThreadPoolExecutor(thread_count) as pool:
        yield from map(Future.result, prefetch_items((pool.submit(function, item) for item in items), prefetch_count))


def map_in_batches[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int, prefetch_count: int, batch_size: int
) -> Iterator[Output]:
    """Run `map_with_prefetch` on batches, for calls as cheap as a thread switch. `prefetch_count` counts items."""
    batches = batched(items, batch_size)
    prefetched_batches = max(1, prefetch_count // batch_size)
    outputs = map_with_prefetch(lambda batch: list(map(function, batch)), batches, thread_count, prefetched_batches)
    return chain.from_iterable(outputs)


@contextmanager
def open_single_threaded_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool in which loaded BLAS, OpenMP and torch libraries use one thread. Exit cancels pending calls."""
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController()
    torch = sys.modules.get("torch")
    torch_thread_count = torch.get_num_threads() if torch else 0

    def limit_threads() -> None:  # OpenMP's thread count is thread-local
        controller.limit(limits=1, user_api="openmp")
        if torch:
            torch.set_num_threads(1)

    pool = ThreadPoolExecutor(thread_count, initializer=limit_threads)
    try:
        with controller.limit(limits=1, user_api="blas"):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        if torch:
            torch.set_num_threads(torch_thread_count)
