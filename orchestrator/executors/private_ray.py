"""Starts a private Ray that listens on loopback and contacts no host. Only this module uses Ray's internals."""

import contextlib
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants, worker
from ray._private.utils import get_dashboard_dependency_error

from codebooks import InputError
from orchestrator.executors.session import RAY_HOME, RAY_INIT_OPTIONS, RaySession

AUTH_TOKEN = secrets.token_hex(32)  # one per process, since Ray caches the first token that it reads
MAX_TMPDIR_BYTES = 32  # Ray's socket paths are up to 70 bytes longer, and a socket path has at most 103 bytes
FALLBACK_TMPDIRS = ("/tmp", "/var/tmp", "/dev/shm")


@contextlib.contextmanager
def start_private_ray(preload: Callable[[], None]) -> Iterator[RaySession]:
    """Run a single-node Ray for the block. `preload` runs in a thread while Ray starts."""
    if sys.platform == "win32":  # Windows ignores HOME, on which `use_private_environment` depends
        raise InputError(
            "on Windows, a private Ray would contact cloud metadata addresses: "
            "set `compute.workers=0`, use WSL, or set `compute.address` to a Ray cluster that you started"
        )
    with _select_temporary_directory() as directory, _run_ray(preload, directory):
        yield RaySession(True, {"HOME": str(Path.home())})


@contextlib.contextmanager
def _select_temporary_directory() -> Iterator[str]:
    """Yield the directory for Ray's sockets and logs. A batch system's default often has too long a path."""
    default = str(Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute())
    if len(os.fsencode(default)) <= MAX_TMPDIR_BYTES:
        yield default
        return
    fallback = next((directory for directory in FALLBACK_TMPDIRS if os.access(directory, os.W_OK)), None)
    if fallback is None:
        raise InputError(f"set RAY_TMPDIR to a directory whose path has at most {MAX_TMPDIR_BYTES} characters")
    with tempfile.TemporaryDirectory(dir=fallback, ignore_cleanup_errors=True) as directory:
        yield directory


@contextlib.contextmanager
def _run_ray(preload: Callable[[], None], temporary_directory: str) -> Iterator[None]:
    from joblib import cpu_count  # Ray's own count ignores CPU affinity, and rounds half a core down to zero

    earlier_processes = set(psutil.Process().children(recursive=True))
    ray_processes = set()
    try:
        try:
            get_dashboard_dependency_error()  # triggers Ray's lazy imports, so that none races with `preload`
            with ThreadPoolExecutor(1) as background, use_private_environment(RAY_TMPDIR=temporary_directory):
                background.submit(preload)  # ray.init mostly waits for other processes
                ray.init(
                    address="local",
                    num_cpus=cpu_count(),
                    include_dashboard=False,
                    object_store_memory=1 << 30,
                    **RAY_INIT_OPTIONS,
                )
        finally:
            ray_processes = set(psutil.Process().children(recursive=True)) - earlier_processes
        yield
    finally:
        # A graceful shutdown takes a second, has no state to save here, and can leave Ray's agents running.
        node, worker._global_node = worker._global_node, None
        for process in list(ray_processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                ray_processes.update(process.children())
        ray.shutdown()
        if node:
            node.kill_all_processes(check_alive=False, allow_graceful=False)
        for process in ray_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def use_private_environment(**extra_variables: str) -> Iterator[None]:
    """Set the environment that keeps Ray processes started inside the block from contacting other hosts."""
    variables = {
        **extra_variables,
        # Ray's head queries three cloud metadata addresses, unless HOME contains ray_bootstrap_config.yaml.
        "HOME": str(RAY_HOME),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or AUTH_TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds Ray to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    }
    previous_values = {name: os.environ.get(name) for name in variables}
    was_multi_node, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    os.environ.update(variables)
    try:
        with contextlib.chdir(RAY_HOME):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_multi_node
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
