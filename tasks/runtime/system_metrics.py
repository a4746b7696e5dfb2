"""Samples a machine's utilization under MLflow's metric names, without MLflow, which actors do not import."""

import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil

CPU_SAMPLE_SECONDS = 0.2
GPU_QUERY_TIMEOUT_SECONDS = 5
_GPU_METRIC_NAMES = {  # by the field of nvidia-smi
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}
_MEGABYTES_PER_MEBIBYTE = 2**20 / 1e6


def sample_system_metrics(driver_host: str) -> dict[str, float]:
    """Return this machine's CPU, memory, network and GPU metrics. Except on `driver_host`, the keys name the host."""
    memory = psutil.virtual_memory()
    metrics = {
        "cpu_utilization_percentage": psutil.cpu_percent(CPU_SAMPLE_SECONDS),
        "system_memory_usage_megabytes": memory.used / 1e6,
        "system_memory_usage_percentage": memory.percent,
        **_sample_gpu_metrics(),
    }
    if network := psutil.net_io_counters():
        metrics["network_receive_megabytes"] = network.bytes_recv / 1e6
        metrics["network_transmit_megabytes"] = network.bytes_sent / 1e6
    host = socket.gethostname()
    prefix = "system/" if host == driver_host else f"system/{host}/"
    return {prefix + name: value for name, value in metrics.items()}


def query_nvidia_smi(fields: Iterable[str], timeout: float) -> list[str]:
    """Return a comma-separated line of `fields` for each GPU, or no lines if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _sample_gpu_metrics() -> dict[str, float]:
    metrics = {}
    for index, line in enumerate(query_nvidia_smi(_GPU_METRIC_NAMES, GPU_QUERY_TIMEOUT_SECONDS)):
        for name, text in zip(_GPU_METRIC_NAMES.values(), line.split(","), strict=False):
            scale = _MEGABYTES_PER_MEBIBYTE if name.endswith("megabytes") else 1
            with suppress(ValueError):  # A field that the GPU does not support is "[N/A]".
                metrics[f"gpu_{index}_{name}"] = scale * float(text)
    return metrics
