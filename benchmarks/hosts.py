"""Benchmarks on several hosts, emulated in Linux namespaces. They require root.

Each host has its own name, address and disk, and no route to any other network.
"""

import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from huggingface_hub.constants import HF_HOME
from pyarrow import parquet

from benchmarks.harness import REPOSITORY_ROOT, format_percent, print_table, time_call
from orchestrator.executors.session import RAY_HOME
from orchestrator.runs import read_columns
from tasks.storage.paths import parse_storage_path
from tests.fault_injection import wait_until
from tests.s3_server import S3Proxy, start_s3_server

SUBNET = "10.77.0"
GATEWAY_ADDRESS = f"{SUBNET}.1"  # The address of this process on the hosts' bridge.
PARTITION_SECONDS = 30
OUTAGE_SECONDS = 60
FAULT_TRIGGERS = {"extraction": ".arrow", "training": "/heads-", "prediction": "/part-"}  # In a stage's first S3 key.
# Slurm counts four GPUs on each node. They are not real devices, so Ray detects none and the heads train on CPUs.
SLURM_CONFIG = """
ClusterName=local
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/disk/state
SlurmdSpoolDir={directory}/disk/spool
SlurmctldPidFile={directory}/disk/slurmctld.pid
SlurmdPidFile={directory}/disk/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
GresTypes=gpu
NodeName=node[1-4] CPUs={core_count} Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


def _enter_namespaces(*arguments: object) -> None:
    """Run the benchmark again in new namespaces and exit, so that it changes nothing outside and leaves no process."""
    if os.getpid() != 1:
        unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        command = [*unshare, sys.executable, "-m", "benchmarks", *map(str, arguments)]
        sys.exit(subprocess.run(command, cwd=REPOSITORY_ROOT).returncode)


def _run_shell(*commands: str) -> None:
    subprocess.run(["sh", "-ec", "\n".join(commands)], check=True)


@dataclass(eq=False)
class _Host:
    name: str
    address: str
    process_id: int  # Of an idle process that keeps the host's namespaces alive.
    environment: dict[str, str]

    def start_process(self, *command: object, **options: Any) -> "subprocess.Popen[bytes]":
        nsenter = ["nsenter", f"--target={self.process_id}", "--net", "--mount", "--uts", f"--wdns={Path.cwd()}"]
        # When a Ray node dies, Ray terminates its whole process group.
        return subprocess.Popen([*nsenter, *map(str, command)], env=self.environment, process_group=0, **options)

    def set_connected(self, is_connected: bool) -> None:
        """Attach the host to the bridge, or detach it so that its packets are dropped silently."""
        _run_shell(f"ip link set {self.name} {'master hosts' if is_connected else 'nomaster'}")


def _start_host(name: str, address: str, disk: Path) -> _Host:
    process_id = subprocess.Popen(["unshare", "--net", "--mount", "--uts", "sleep", "infinity"]).pid
    wait_until(lambda: psutil.Process(process_id).name() == "sleep")
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(disk),
        "TMPDIR": str(disk),
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_GRAFANA_HOST": "DISABLED",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    host = _Host(name, address, process_id, environment)
    _run_shell(f"ip link add {name} type veth peer name eth0 netns {process_id}", f"ip link set {name} up")
    host.set_connected(True)
    setup_script = f"""
        hostname {name}
        ip link set lo up
        ip address add {address}/24 dev eth0
        ip link set eth0 up
        mount -t tmpfs disk {disk}
        cp {RAY_HOME}/ray_bootstrap_config.yaml {disk}
        # The host has its own /tmp, in which the shared working directory keeps its path.
        mkdir -p {disk}/root/tmp {disk}/root{Path.cwd()}
        mount --rbind . {disk}/root{Path.cwd()}
        mount --rbind {disk}/root/tmp /tmp
    """
    assert host.start_process("sh", "-ec", setup_script).wait() == 0
    return host


def _start_hosts(names: Sequence[str]) -> list[_Host]:
    """Start hosts that share the working directory, except for ./disk. `_enter_namespaces` must be called first."""
    assert set(psutil.net_if_addrs()) == {"lo"}
    addresses = {name: f"{SUBNET}.{index}" for index, name in enumerate(names, 2)}
    shutil.copy("/etc/hosts", "hosts")
    with Path("hosts").open("a") as file:
        file.writelines(f"\n{address} {name}\n" for name, address in addresses.items())
    Path("disk").mkdir()
    _run_shell("mount --bind hosts /etc/hosts", "ip link set lo up")
    _run_shell("ip link add hosts address 02:00:00:00:00:01 type bridge")
    _run_shell(f"ip address add {GATEWAY_ADDRESS}/24 dev hosts", "ip link set hosts up")
    return [_start_host(name, address, Path("disk").absolute()) for name, address in addresses.items()]


def _start_ray(host: _Host, head: _Host) -> "subprocess.Popen[bytes]":
    role = ["--head", "--num-cpus=0"] if host is head else [f"--address={head.address}:6379", "--num-cpus=1"]
    flags = ["--block", f"--node-ip-address={host.address}", f"--object-store-memory={1 << 27}", *role]
    log_path = Path(f"{host.name}.log")
    with log_path.open("w") as log:
        node = host.start_process("ray", "start", *flags, stdout=log, stderr=log)
    wait_until(lambda: "runtime started" in log_path.read_text())
    return node


def _run_job(
    head: _Host, proxy: S3Proxy, command: list[str], out: str, trigger: str, inject_fault: Callable[[], None]
) -> pa.Table | None:
    """Inject the fault once a new S3 key contains `trigger`. Return the predictions, or None if the job failed."""
    bucket = out.rpartition("/")[0] + "/"
    old_keys = set(proxy.list_keys(bucket))
    with Path("job.log").open("w") as log:
        job = head.start_process("manyheads", "submit", *command, "--out", f"{out}/", stdout=log, stderr=log)
    while not any(trigger in key for key in set(proxy.list_keys(bucket)) - old_keys) and job.poll() is None:
        time.sleep(0.2)
    assert job.poll() is None, Path("job.log").read_text()
    inject_fault()
    if job.wait():
        print(Path("job.log").read_text())
        return None
    paths = sorted((path for path in parse_storage_path(out).iterdir() if path.suffix == ".parquet"), key=str)
    return pa.concat_tables(parquet.read_table(io.BytesIO(path.read_bytes())) for path in paths)


def measure_host_faults(images: Path, size: int = 224) -> None:
    """Train and predict on `images`, on three hosts that share only MinIO, through partitions and S3 errors."""
    _enter_namespaces("hosts", images, f"--size={size}")
    head, *workers = hosts = _start_hosts(["head", "worker1", "worker2"])
    with start_s3_server(Path.cwd(), GATEWAY_ADDRESS) as proxy:
        os.environ.update(proxy.environment)
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for host in hosts:
            host.environment |= proxy.environment | token
        data_bucket = proxy.create_bucket()
        run_bucket = proxy.create_bucket()
        parse_storage_path(f"{data_bucket}/images").upload(images)
        nodes = {host: _start_ray(host, head) for host in hosts}

        def inject_partition() -> None:
            workers[0].set_connected(False)
            time.sleep(PARTITION_SECONDS)
            workers[0].set_connected(True)

        def inject_outage() -> None:
            proxy.rejected_count = 0
            proxy.is_failing = True
            time.sleep(OUTAGE_SECONDS)
            proxy.is_failing = False
            assert proxy.rejected_count

        faults = {f"{PARTITION_SECONDS} s partition": inject_partition, f"{OUTAGE_SECONDS} s S3 outage": inject_outage}
        cases = [("none", stage, lambda: None) for stage in ("extraction", "prediction")]
        cases += [(name, stage, fault) for name, fault in faults.items() for stage in FAULT_TRIGGERS]
        artifacts_flag = f"--set=tracking.artifacts={data_bucket}/mlflow"
        training = ["train", f"{data_bucket}/images", f"--size={size}", artifacts_flag]
        prediction = ["predict", f"{run_bucket}/run-0", f"{data_bucket}/images"]
        rows = []
        first_results = {}  # By command.
        for index, (name, stage, fault) in enumerate(cases):
            if stage != "training":  # A fault in training reuses the previous job's cache.
                cache = f"{run_bucket}/cache-{index}"
            command = [*(prediction if stage == "prediction" else training), f"--cache={cache}"]
            out = f"{run_bucket}/run-{index}"
            actual, seconds = time_call(_run_job, head, proxy, command, out, FAULT_TRIGGERS[stage], fault)
            expected = first_results.setdefault(command[0], actual)
            is_finished = actual is not None
            lost_hosts = [host for host, node in nodes.items() if node.poll() is not None]
            rows.append([name, stage, seconds, len(lost_hosts), is_finished, is_finished and actual == expected])
            nodes |= {host: _start_ray(host, head) for host in lost_hosts}  # Ray terminates a node that it marked dead.
        print_table(["Fault", "During", "Seconds", "Nodes lost", "Finished", "Identical predictions"], rows)
        model_count = sum(key.endswith("MLmodel") for key in proxy.list_keys(f"{data_bucket}/mlflow"))
        print(f"MLflow models on S3: {model_count}")


def _configure_slurm() -> None:
    Path("slurm.conf").write_text(SLURM_CONFIG.format(directory=Path.cwd(), core_count=os.cpu_count()))
    Path("gres.conf").write_text("".join(f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero", "full", "random")))
    Path("munge.key").write_bytes(secrets.token_bytes(64))
    Path("munge.key").chmod(0o600)
    flags = [f"--{name}-file={Path.cwd()}/munge.{name}" for name in ("key", "pid", "seed")]
    flags.append(f"--socket={Path.cwd()}/munge.socket")
    subprocess.Popen(["munged", "--foreground", "--force", *flags], stderr=subprocess.DEVNULL)
    wait_until(Path("munge.socket").exists)


def measure_slurm(images: Path) -> None:
    """Run the sbatch script of docs/clusters.md on `images`, on four hosts. It requires slurm-wlm and munge."""
    _enter_namespaces("slurm", images)
    hosts = _start_hosts([f"node{index}" for index in range(1, 5)])
    page = (REPOSITORY_ROOT / "docs/clusters.md").read_text()
    [script] = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)
    Path("train.sbatch").write_text(script)
    Path("photos").symlink_to(images)
    _configure_slurm()
    with Path("slurm.log").open("w") as log:
        for host in hosts:
            host.environment["SLURM_CONF"] = str(Path("slurm.conf").absolute())
            host.start_process("sh", "-c", "mkdir disk/state disk/spool; exec slurmd -D", stdout=log, stderr=log)
        hosts[0].start_process("sh", "-c", "sleep 1; exec slurmctld -D", stdout=log, stderr=log)
    job = hosts[0].start_process("sbatch", "--wait", "--time=20", "--output=job.log", "train.sbatch")
    status, seconds = time_call(job.wait)
    if status:
        sys.exit("".join(path.read_text() for path in Path().glob("*.log")))
    accuracy = json.loads(Path("runs/first/metrics.json").read_bytes())["accuracy"]
    host_names = {column["actor"].partition(":")[0] for column in read_columns(Path("runs/first"))}
    counts = [len(list(images.glob("*/*"))), len(parquet.read_table("predictions"))]
    row = [seconds, len(host_names), format_percent(accuracy), *counts]
    print_table(["Seconds", "Hosts that trained heads", "Top-1 on validation rows, %", "Images", "Predictions"], [row])
