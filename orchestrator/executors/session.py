"""Connects the driver to an existing Ray cluster."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from codebooks import InputError
from orchestrator.config.credentials import get_public_address, redact_secrets

# The working directory for ray.init(). Ray puts it first on the workers' import path, where a user's own tasks.py
# would shadow the `tasks` package.
RAY_HOME = Path(__file__).with_name("ray_home")
RAY_INIT_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


class RaySession(NamedTuple):
    """A connection to Ray."""

    is_private: bool  # whether this process started Ray, on this machine only
    worker_environment: dict[str, str]


@contextlib.contextmanager
def join_ray_cluster(address: str) -> Iterator[RaySession]:
    """Connect to `address` for the block. An existing connection is used instead, and stays open."""
    if ray.is_initialized():
        yield RaySession(False, {})
        return
    try:
        host, _, port = address.rpartition("//")[2].rpartition(":")
        if host:  # Ray would retry a wrong address for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        with contextlib.chdir(RAY_HOME):
            ray.init(address=address, **RAY_INIT_OPTIONS)
    except (OSError, OverflowError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = redact_secrets(str(error), address)
        raise InputError(f"cannot join the Ray cluster at {get_public_address(address)}: {cause}") from None
    try:
        yield RaySession(False, {})
    finally:
        ray.shutdown()
