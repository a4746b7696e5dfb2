"""Real multi-node Ray clusters on this machine, on loopback and with token authentication."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from huggingface_hub.constants import HF_HOME
from ray._private import state
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)
from ray.cluster_utils import Cluster

from orchestrator.executors.private_ray import use_private_environment
from orchestrator.executors.session import RAY_HOME
from tests.fault_injection import wait_until

OBJECT_STORE_BYTES = 1 << 27
FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
}


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class LocalCluster:
    """A running head, to which tests add nodes."""

    def __init__(self, cluster, dashboard_port):
        self._cluster = cluster
        self.address = cluster.address
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"

    @property
    def worker_nodes(self):
        return list(self._cluster.worker_nodes)

    def add_node(self, cpus=1, gpus=0, **options):
        return self._cluster.add_node(num_cpus=cpus, num_gpus=gpus, object_store_memory=OBJECT_STORE_BYTES, **options)

    def kill_node(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def _isolate_ray_processes(home):
    """Keep the Ray processes that start inside the block on loopback, and kill them at its end."""
    shutil.copytree(RAY_HOME, home, dirs_exist_ok=True)
    working_directory = Path.cwd()
    earlier_processes = set(psutil.Process().children(recursive=True))
    environment = {
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parent.parent),
        "RAY_AUTH_MODE": "token",
        "RAY_GRAFANA_HOST": "DISABLED",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    with (
        # A submitted job reads its cluster's address from this directory, so concurrent clusters must not share it.
        # The path is short, because it contains Ray's sockets.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_directory,
        use_private_environment(RAY_TMPDIR=ray_directory),
        patch.dict(os.environ, environment),
        chdir(working_directory),
    ):
        try:
            yield
        finally:
            for process in set(psutil.Process().children(recursive=True)) - earlier_processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def start_local_cluster(home, dashboard=False, head_cpus=0):
    """Yield a LocalCluster, which drivers that start inside the block can join."""
    dashboard_port = find_free_port()
    head_options = {
        "num_cpus": head_cpus,
        "include_dashboard": dashboard,
        "dashboard_port": dashboard_port,
        "dashboard_agent_listen_port": find_free_port(),  # Clusters of concurrent tests would share the default one.
        "object_store_memory": OBJECT_STORE_BYTES,
        "_system_config": FAST_HEALTH_CHECKS,
    }
    with ExitStack() as cleanup, _isolate_ray_processes(home):
        with chdir(home):
            cluster = Cluster(True, head_node_args=head_options, shutdown_at_exit=False)
        cleanup.callback(cluster.shutdown)
        yield LocalCluster(cluster, dashboard_port)


@contextmanager
def start_autoscaled_cluster(home, node_resources, max_nodes):
    """Yield the address of a head without cores, whose autoscaler starts nodes as local processes."""
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    provider = {
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": address,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    }
    worker_resources = node_resources | {"object_store_memory": OBJECT_STORE_BYTES}
    node_types = {
        FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": worker_resources, "node_config": {}, "max_workers": max_nodes},
    }
    config = {"cluster_name": "test", "provider": provider, "available_node_types": node_types}
    config |= {"head_node_type": FAKE_HEAD_NODE_TYPE, "max_workers": max_nodes, "idle_timeout_minutes": 0.1}
    for stage in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        config[f"{stage}_commands"] = []
    config |= {"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 1}
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    command = ["ray", "start", "--head", "--block", "--num-cpus=0", "--include-dashboard=false", f"--port={port}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += [f"--ray-client-server-port={find_free_port()}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    command += [f"--autoscaling-config={home}/cluster.json"]
    with _isolate_ray_processes(home), (home / "head.log").open("w") as log:
        (home / "cluster.json").write_text(json.dumps(config))
        # A separate process group, since Ray kills the head's whole group when the head dies.
        head = subprocess.Popen(command, cwd=home, env=os.environ | variables, stdout=log, stderr=log, process_group=0)
        wait_until(lambda: "runtime started" in (home / "head.log").read_text() or head.poll() is not None)
        assert head.poll() is None, (home / "head.log").read_text()
        yield address


@contextmanager
def connect_driver(address):
    ray.init(address=address, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


def list_live_actors(class_name):
    """Return Ray's own records of the live actors of one class."""
    actors = state.actors().values()
    return [actor for actor in actors if actor["ActorClassName"] == class_name and actor["State"] == "ALIVE"]


def list_worker_pids():
    return [actor["Pid"] for actor in list_live_actors("Worker")]


def count_worker_nodes():
    return sum(node["Alive"] for node in ray.nodes()) - 1


@contextmanager
def connect_to_two_gpu_nodes(home):
    """Yield a LocalCluster of two nodes that declare one GPU each, with this process connected as its driver."""
    with start_local_cluster(home) as cluster:
        for _ in range(2):
            cluster.add_node(gpus=1)
        with connect_driver(cluster.address):
            yield cluster
