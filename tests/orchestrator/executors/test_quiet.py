"""A default run on a private Ray, observed from outside: it listens only on loopback and contacts no other host."""

import ipaddress
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.samples import CLI_PATH, SMALL_MLP_FLAGS, write_images

pytestmark = pytest.mark.slow


class Observation(NamedTuple):
    processes: set
    sockets: set  # (local address, remote address)
    audit_lines: list
    home: Path


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def observation(weights, module_directory):
    write_images("images", 5)
    for name in ("audit", "home"):
        Path(name).mkdir()
    shutil.copy(Path(__file__).with_name("network_audit.py"), "audit/sitecustomize.py")
    # Libraries disable telemetry under CI and pytest, so the run must inherit neither their variables nor the tests'.
    environment = {name: os.environ[name] for name in ("PATH", "MANYHEADS_CACHE")} | {
        "HOME": str(module_directory / "home"),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "PYTHONPATH": str(module_directory / "audit"),
        "NETWORK_AUDIT_LOG": str(module_directory / "audit.log"),
    }
    command = [CLI_PATH, "train", "images", "--out", "run", "--workers", "2", *SMALL_MLP_FLAGS]
    driver = subprocess.Popen(command, env=environment)
    processes = set()
    sockets = set()
    deadline = time.monotonic() + 400
    try:
        while driver.poll() is None and time.monotonic() < deadline:
            with suppress(psutil.Error):
                processes |= {psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)}
            pids = {process.pid for process in processes}
            sockets |= {(socket.laddr, socket.raddr) for socket in psutil.net_connections() if socket.pid in pids}
            time.sleep(0.2)
    finally:
        driver.terminate()
    assert driver.wait() == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["images_extracted"] == 10
    assert metrics["mlflow_run_id"]
    return Observation(processes, sockets, Path("audit.log").read_text().splitlines(), module_directory / "home")


def test_all_sockets_are_on_loopback(observation):
    assert sum(not remote for _, remote in observation.sockets) >= 3  # Ray's listening sockets were observed
    addresses = [address for pair in observation.sockets for address in pair if address]
    assert [address for address in addresses if not is_loopback(address.ip)] == []


def test_no_process_attempts_to_contact_external_host(observation):
    assert any("dashboard.py" in line for line in observation.audit_lines)  # it would query the metadata addresses
    assert [line for line in observation.audit_lines if line.startswith("external")] == []


def test_ray_writes_nothing_to_home(observation):
    assert list(observation.home.glob("*ray*")) == []  # the pattern also matches .ray


def test_no_process_outlives_driver(observation):
    _, alive = psutil.wait_procs(observation.processes, timeout=15)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
