"""The constraints of containers, batch nodes and shared file systems."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from huggingface_hub.constants import HF_HOME

from codebooks import InputError
from orchestrator import load_model
from orchestrator.executors.private_ray import start_private_ray
from tasks.encoders.backbone import Backbone
from tasks.encoders.image_network import load_image_network
from tasks.encoders.pretrained import ImageEncoder
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.runtime.gpu import DeviceError
from tests.fault_injection import wait_until
from tests.samples import CLI_PATH, REPOSITORY_ROOT, SINGLE_FIT_SETTINGS, run_cli, train_small_model, write_images

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--mount"]
requires_missing_driver = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="requires a CUDA build of torch without a driver"
)


def create_minimal_environment(**variables):
    return {name: os.environ[name] for name in ("PATH", "MLFLOW_TRACKING_URI")} | variables


def list_directories():
    return {path for path in Path().rglob("*") if path.is_dir()}


def test_commands_run_with_read_only_install_and_home(weights, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("requires a mount namespace")
    write_images("images", 5)
    Path("home").mkdir()
    for package in ("codebooks", "tasks", "orchestrator"):
        shutil.copytree(REPOSITORY_ROOT / package, Path("site", package), ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
        for directory in site home; do mount --bind $directory $directory; mount -o remount,bind,ro $directory; done
        {CLI_PATH} train images --size 32 --out run --cache cache --head ridge --workers 1
        {CLI_PATH} predict run images --cache cache --out predictions.csv
    """
    environment = create_minimal_environment(
        HOME=str(tmp_path / "home"),
        HF_HOME=HF_HOME,
        PYTHONPATH=str(tmp_path / "site"),
        MANYHEADS_FIXED_POINT="false",  # each process would compile those kernels; the decoder's show the same
    )
    process = run_cli(*UNSHARE[1:], "sh", "-ec", script, command=UNSHARE[0], env=environment)
    assert "10 predictions" in process.stdout
    assert "warning" not in process.stderr


def test_private_ray_runs_with_long_tmpdir_on_one_core_without_writing_to_home(blobs, tmp_path):
    temporary_directory = tmp_path / ("t" * 60)
    home = tmp_path / "home"
    for directory in (temporary_directory, home):
        directory.mkdir()
    process = run_cli(
        *["train", "train.csv", "--out", "run", "--cache", "cache", "--head", "ridge", "--address", "local"],
        env=create_minimal_environment(TMPDIR=str(temporary_directory), HOME=str(home)),
        preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}),
    )
    assert "Ray actors: 1 at a time" in process.stderr
    assert list(home.iterdir()) == []


@requires_missing_driver
def test_private_ray_uses_cpus_if_torch_cannot_use_its_gpu(blobs):
    arguments = ["train", "train.csv", "--out", "run", "--head", "ridge", "--workers", "1"]
    process = run_cli(*arguments, env=os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'})
    assert "using the CPU, since torch cannot use" in process.stderr


def test_private_ray_is_refused_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(InputError, match="on Windows"), start_private_ray(lambda: None):
        pass


@pytest.mark.parametrize("name", ["large.csv", "large.npz"])
def test_sigkill_during_read_leaves_no_copy_of_input(name, tmp_path):
    if name == "large.csv":
        Path(name).write_text("label,a,b\n" + "x,1,2\ny,3,4\n" * 3_000_000)
    else:
        np.savez(name, X=np.zeros((3_000_000, 4), np.float32), y=np.arange(3_000_000) % 2)
    Path("temporary").mkdir()
    command = [CLI_PATH, "train", name, "--out", "run", "--workers", "0"]
    with psutil.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path / "temporary")}) as process:
        try:
            wait_until(lambda: list(Path("cache").rglob("shard-*")))
            process.suspend()
            assert not list(Path("cache").rglob("features.json"))  # it is still reading
        finally:
            process.kill()
    assert [path for directory in ("local", "temporary") for path in Path(directory).rglob("*")] == []
    assert {path.name for path in Path("cache").iterdir()} == {"features-v2", "usage-v1"}


def test_tasks_create_no_directories(weights, monkeypatch):
    """On NFS, the driver might not see a directory that a worker creates."""
    run_tasks = InProcessExecutor.run_tasks
    new_directories = {}  # by task class

    def run_and_record_directories(executor, tasks, actor_per_task=False, ordered=False):
        for task in tasks:
            existing = list_directories()
            [result] = run_tasks(executor, [task])
            new_directories.setdefault(type(task), set()).update(list_directories() - existing)
            yield result

    monkeypatch.setattr(InProcessExecutor, "run_tasks", run_and_record_directories)
    write_images("images", 5)
    settings = {"head.epochs": 1, **SINGLE_FIT_SETTINGS}
    train_small_model("images", size=32, flip=True, head="linear", baselines=True, settings=settings)
    train_small_model("images", "pixels", head="cnn", settings=settings)
    assert len(new_directories) >= 3  # extraction, blocks and baselines
    assert set().union(*new_directories.values()) == set()


def test_unload_hook_of_extraction_frees_backbone(weights):
    """Actors call it before they train heads on the same GPU."""
    encoder = ImageEncoder(Backbone())
    encoder.load_network(Device("cpu", fixed_point=False))
    importlib.import_module(encoder.get_resources(1).preload_module).unload()
    assert load_image_network.cache_info().currsize == 0


@requires_missing_driver
def test_cuda_error_while_loading_backbone_is_device_error(weights):
    with pytest.raises(DeviceError, match=r"the GPU failed on .*driver"):
        load_image_network(Backbone(), torch.device("cuda"))


@requires_missing_driver
def test_cuda_error_while_loading_model_is_device_error(blobs, monkeypatch):
    train_small_model(settings=SINGLE_FIT_SETTINGS)
    monkeypatch.setattr("tasks.runtime.devices.resolve_device", torch.device)
    with pytest.raises(DeviceError, match=r"the GPU failed on .*driver"):
        load_model("run", device="cuda")
