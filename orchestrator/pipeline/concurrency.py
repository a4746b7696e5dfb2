"""Threads of the driver, each of which runs its own stages on the shared workers."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any, Self

from tasks.runtime.executor import Executor, StageResources

CANCELLATION_TIMEOUT_SECONDS = 3  # for threads that are computing in the driver, where they cannot be interrupted
POLL_SECONDS = 1


def wait_for_futures(futures: Collection[Future[Any]]) -> None:
    """Block until all `futures` are done. Without a timeout, Ctrl-C is lost if a library has set SA_RESTART."""
    while wait(futures, POLL_SECONDS).not_done:
        pass


def preview_stage(executor: Executor, gpu_fraction: float = 0, max_tasks: int = 1) -> Executor:
    """Return a view whose properties describe the workers of such a stage. It starts no worker."""
    view = executor.create_view()
    view.prepare_stage(StageResources(max_tasks, gpu_fraction), start_workers=False)
    return view


class ThreadGroup:
    """A context manager for threads that use `executor`. Its exit cancels the stages of the unfinished ones."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor.create_view()  # the parent of the threads' views
        self._futures: list[Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self.executor.cancel()
        if error_type:
            wait(self._futures, CANCELLATION_TIMEOUT_SECONDS)
        else:
            self.join_threads()

    def join_threads(self) -> None:
        """Wait for all threads to end. Their exceptions stay in their futures."""
        wait_for_futures(self._futures)

    def start_thread[Result](self, function: Callable[[Executor], Result]) -> Future[Result]:
        """Call `function` with a new view of the executor, in a thread that has the caller's log label."""
        view = self.executor.create_view()
        future: Future[Result] = Future()

        def resolve_future() -> None:
            try:
                future.set_result(function(view))
            except BaseException as error:
                future.set_exception(error)

        # A ThreadPoolExecutor's thread would block the interpreter's exit after Ctrl-C.
        threading.Thread(target=copy_context().run, args=[resolve_future], daemon=True).start()
        self._futures = [future, *(other for other in self._futures if not other.done())]
        return future
