"""Opens the executor that the compute settings select, at once or on first use. Ray is imported only if needed."""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from orchestrator.config.sections import ComputeSettings
from tasks.runtime.clock import Clock
from tasks.runtime.executor import Device, Executor, InProcessExecutor, has_gpu_driver
from tasks.storage.files import StorageProbe, remove_if_empty
from tasks.storage.paths import StoragePath

RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set inside a Ray job


def has_cluster(settings: ComputeSettings) -> bool:
    """Return whether a cluster is available through an address, a Ray job, or the caller's own connection."""
    return bool(settings.address) or RAY_JOB_VARIABLE in os.environ or _is_connected()


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _preload_libraries(settings: ComputeSettings, preload: Callable[[], None]) -> None:
    preload()
    if settings.device == "auto" and has_gpu_driver():
        importlib.import_module("torch")  # The pool checks that it can use the GPU.


@contextmanager
def open_executor(
    settings: ComputeSettings,
    probe: StorageProbe = StorageProbe(),
    preload: Callable[[], None] = lambda: None,
    clock: Clock = time,
) -> Iterator[Executor]:
    """Yield an executor, and release its workers afterwards.

    Each actor on a cluster checks the paths in `probe` before it takes a task. `preload` runs in a thread while a
    private Ray starts.
    """
    with ExitStack() as stack:
        if settings.workers == 0:
            device = Device(settings.device, settings.fixed_point)
            executor: Executor = InProcessExecutor(device, settings.processes or 1)
            stack.callback(executor.release_workers)
        else:
            os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Ray reads it on import
            # Tasks up to this size are sent inline. Through the object store, an extraction task costs twice the CPU.
            os.environ.setdefault("RAY_max_direct_call_object_size", str(1 << 20))
            from orchestrator.executors.dispatcher import Dispatcher
            from orchestrator.executors.pool import ActorPool
            from orchestrator.executors.session import join_ray_cluster

            address = "auto" if settings.address is None and RAY_JOB_VARIABLE in os.environ else settings.address
            if address in (None, "local") and not _is_connected():
                from orchestrator.executors.private_ray import start_private_ray

                session = stack.enter_context(start_private_ray(partial(_preload_libraries, settings, preload)))
                probe = StorageProbe()
            else:
                session = stack.enter_context(join_ray_cluster(str(address)))
                probe = stack.enter_context(probe.write_markers())
            executor = ActorPool(stack.enter_context(closing(Dispatcher(settings, session, probe, clock))))
        yield executor


class LazyExecutor(ExitStack):
    """A context manager that owns an executor once `start` is called. `preload` runs while Ray starts."""

    def __init__(self, compute: ComputeSettings, preload: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.compute = compute
        self.preload = preload
        self.executor: Executor | None = None
        self._start_lock = threading.Lock()

    def start(self, inputs: Iterable[object], output_directory: StoragePath | None = None) -> Executor:
        """Return the executor, and start it on the first call.

        Each actor checks that it can access the cache, and the first call's `output_directory` and `inputs` paths.
        """
        with self._start_lock:
            if self.executor is None:
                read_paths = [path.absolute() for path in inputs if isinstance(path, StoragePath)]
                write_paths = [self.compute.cache.absolute()]
                if output_directory:
                    if not output_directory.exists():  # The probe creates it.
                        self.callback(remove_if_empty, output_directory)
                    write_paths.append(output_directory.absolute())
                probe = StorageProbe(read_paths, write_paths)
                self.executor = self.enter_context(open_executor(self.compute, probe, self.preload))
            return self.executor
