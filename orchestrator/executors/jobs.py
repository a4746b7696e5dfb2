"""Submits a command to a cluster through the Ray Jobs API."""

import asyncio
import logging
import os
import shlex
import sys
import time
from typing import Any

from codebooks import InputError
from orchestrator.config.credentials import get_public_address, redact_secrets
from tasks.runtime.logs import logger

DEFAULT_DASHBOARD_ADDRESS = "http://127.0.0.1:8265"  # where `ray dashboard cluster.yaml` forwards the Jobs API


def submit_job(entrypoint: str, environment: dict[str, str], address: str | None, detach: bool) -> int:
    """Run the shell command `entrypoint` as a job, uploading no files. Return its exit status, or 0 with `detach`."""
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or DEFAULT_DASHBOARD_ADDRESS
    if not address.startswith(("http://", "https://")):
        raise InputError(f"submit takes the dashboard's address, such as {DEFAULT_DASHBOARD_ADDRESS}")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would prefer them to `address`
        os.environ.pop(name, None)
    logging.getLogger("ray").setLevel(logging.WARNING)
    try:
        client = JobSubmissionClient(address)
        job_id = client.submit_job(entrypoint=entrypoint, runtime_env={"env_vars": environment})
    except (OSError, RuntimeError, AuthenticationError) as error:
        cause = " ".join(redact_secrets(str(error), address).split())
        raise InputError(f"cannot submit to {get_public_address(address)}: {cause}") from None
    for action in ("status", "logs --follow", "stop"):
        logger.info(f"ray job {action} --address {shlex.quote(get_public_address(address))} {job_id}")
    if detach:
        print(job_id)
        return 0
    try:
        return _follow_job(client, job_id, address)
    except KeyboardInterrupt:
        logger.info("detached; the job is still running")
        return 130
    except (OSError, RuntimeError) as error:
        cause = redact_secrets(str(error), address)
        raise OSError(f"lost the connection to job {job_id}, which is still running: {cause}") from None


def _follow_job(client: Any, job_id: str, address: str) -> int:
    from aiohttp import ClientError

    async def stream_logs() -> None:
        async for lines in client.tail_job_logs(job_id):
            print(lines, end="", flush=True)

    try:
        asyncio.run(stream_logs())
    except (OSError, RuntimeError, ClientError) as error:
        logger.warning(f"log streaming failed ({redact_secrets(str(error), address)}); waiting for the job to end")
    while not (info := client.get_job_info(job_id)).status.is_terminal():
        time.sleep(1)
    if info.status == "SUCCEEDED":
        return 0
    print(f"job {job_id} {info.status.lower()}", file=sys.stderr)
    return info.driver_exit_code if (info.driver_exit_code or 0) > 0 else 1
