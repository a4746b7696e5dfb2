"""cluster.yaml, applied by Ray's own NodeUpdater to a mock node: a directory whose stub programs log their calls."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler._private.util import hash_runtime_conf, prepare_config, validate_config
from ray.autoscaler.command_runner import CommandRunnerInterface
from ray.autoscaler.node_provider import NodeProvider

from tests.samples import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

STUB_PROGRAMS = {
    "sudo": """case "$1" in
        tee) cat >> ~/fstab;;
        mount) grep -q " $2 " ~/fstab && : > ~/mounted;;
    esac""",
    "mountpoint": "test -e ~/mounted",
    "python{}.{}".format(*sys.version_info): "mkdir -p ~/venv/bin && cp ~/for-venv/* ~/venv/bin",
    "pip": 'echo "$PWD: pip $*" >> ~/calls',
    "ray": """threads=${OMP_NUM_THREADS:-all}
        echo "ray $1 $(mountpoint && echo mounted) $RAY_AUTH_MODE $MANYHEADS_CACHE $threads" >> ~/calls""",
}


class MockNode(NodeProvider, CommandRunnerInterface):
    def __init__(self, home):
        super().__init__({}, "test")
        self.home = home
        self.tags = {}

    def install_programs(self):
        for name, script in STUB_PROGRAMS.items():
            path = self.home / ("for-venv" if name in ("pip", "ray") else "bin") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/bash\n{script}\n")
            path.chmod(0o755)
        for name in ("cat", "cp", "grep", "mkdir", "uptime"):  # no other real program is on its PATH
            (self.home / "bin" / name).symlink_to(shutil.which(name) or shutil.which("true"))
        (self.home / ".bashrc").touch()

    def boot_with_config(self, config, role):
        """Run the updater as after a boot, and return the logged calls."""
        for name in ("mounted", "calls"):
            (self.home / name).unlink(missing_ok=True)
        mounts = config["file_mounts"]
        setup_commands = config[f"{role}_setup_commands"]
        commands = ([], setup_commands, config[f"{role}_start_ray_commands"])
        hashes = hash_runtime_conf(mounts, None, setup_commands)
        arguments = (role, {}, self, {}, "test", mounts, *commands, *hashes, role == "head")
        NodeUpdater(*arguments, auth_mode=config["auth_mode"]).run()
        return (self.home / "calls").read_text()

    def run(self, cmd=None, **options):
        script = f"source ~/.bashrc; export OMP_NUM_THREADS=1 && ({cmd})"  # as Ray wraps a command for ssh
        environment = {"HOME": str(self.home), "PATH": str(self.home / "bin")}
        subprocess.run(["/bin/bash", "-c", script], env=environment, cwd=self.home, check=True)

    def run_rsync_up(self, source, target, options=None):
        shutil.copytree(source, self.home / target.removeprefix("~/"), dirs_exist_ok=True)

    def get_command_runner(self, *arguments):
        return self

    def is_terminated(self, node_id):
        return False

    def node_tags(self, node_id):
        return dict(self.tags)

    def set_node_tags(self, node_id, tags):
        self.tags |= tags


@pytest.fixture(scope="module")
def package(module_directory):
    """The directory that `make cluster` builds."""
    directory = module_directory / "dist/cluster"
    command = ["make", "--old-file=.venv/installed", f"BIN={Path(sys.executable).parent}", f"PACKAGE={directory}"]
    subprocess.run([*command, "cluster"], cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    return directory


@pytest.fixture
def config(package, module_directory, monkeypatch):
    monkeypatch.chdir(module_directory)  # the file mounts are relative
    config = prepare_config(yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    return config


def test_every_node_type_has_instance_profile(config):
    assert all("IamInstanceProfile" in kind["node_config"] for kind in config["available_node_types"].values())


def test_dashboard_listens_on_loopback(config):
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("role", ["head", "worker"])
def test_node_installs_package_once_and_mounts_storage_on_every_boot(role, config, tmp_path):
    node = MockNode(tmp_path / role)
    node.install_programs()
    for is_first_boot in (True, False):
        calls = node.boot_with_config(config, role)
        assert calls.splitlines()[-1] == "ray start mounted token /shared/cache all"
        assert ("manyheads: pip install" in calls) == is_first_boot
    assert (node.home / "manyheads/requirements.txt").exists()


def test_package_pins_installed_versions(package):
    constraints, wheel, requirements = sorted(package.iterdir())
    assert requirements.read_text().split() == ["--constraint", constraints.name, f"./{wheel.name}[timm,text]"]
    assert {f"{name}=={version(name)}" for name in ("ray", "boto3", "numpy")} <= set(constraints.read_text().split())


def test_wheel_contains_only_source_packages(package):
    with zipfile.ZipFile(next(package.glob("*.whl"))) as wheel:
        top_level_names = {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()}
    assert top_level_names == {"codebooks", "tasks", "orchestrator", "manyheads"}
