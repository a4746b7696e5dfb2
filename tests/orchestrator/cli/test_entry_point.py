"""The CLI's imports, exit codes, messages and signal handling."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from codebooks import read_csv
from orchestrator.cli.arguments import build_parser
from orchestrator.cli.commands import COMMANDS, write_demo_digits
from orchestrator.cli.entry_point import main
from tasks.datasets.features import FeatureSet
from tests.fault_injection import wait_until
from tests.samples import (
    CLI_PATH,
    REPOSITORY_ROOT,
    read_csv_rows,
    run_cli,
    snapshot_directory,
    train_small_model,
    write_images,
)


def list_imported_modules(*arguments):
    process = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_no_heavy_library(arguments):
    assert list_imported_modules(*arguments) & {"argparse", "numpy", "pydantic", "yaml"} == {"argparse"}


@pytest.mark.slow
def test_design_imports_no_torch_ray_or_mlflow():
    assert list_imported_modules("design", "--classes", 12) & {"numpy", "torch", "ray", "mlflow"} == {"numpy"}


@pytest.mark.slow
def test_evaluate_imports_no_torch_ray_or_mlflow(blobs):
    train_small_model()
    modules = list_imported_modules("evaluate", "run", "test.csv", "--decoder", "hamming")
    assert modules & {"numpy", "pydantic", "torch", "ray", "mlflow"} == {"numpy"}


@pytest.mark.parametrize("command", [*COMMANDS, "submit sweep", "submit predict"])
def test_help_has_an_example_of_the_command_that_parses(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    [example] = re.findall(rf"\nexample:\n  manyheads ({command} .*)", capsys.readouterr().out)
    assert build_parser().parse_args(shlex.split(example)).command == command.split()[0]


def test_design_prints_json_and_writes_csv(capsys):
    assert main(["design", "--classes", "12", "--json", "--out", "code.csv"]) == 0
    assert json.loads(capsys.readouterr().out)["min_distance"] == 6
    assert len(Path("code.csv").read_text().split()) == 12


@pytest.mark.slow
def test_design_grows_a_codebook():
    design = ["design", "--classes", "8", "--code", "ip", "--solver", "highs"]
    assert main([*design, "--columns", "4", "--out", "short.csv"]) == 0
    assert main([*design, "--columns", "6", "--grow", "short.csv", "--out", "long.csv"]) == 0
    assert read_csv("long.csv").matrix[:, :4].tolist() == read_csv("short.csv").matrix.tolist()


@pytest.mark.slow
def test_design_plots_a_codebook():
    assert main(["design", "--classes", "5", "--plot", "code.png"]) == 0
    assert Path("code.png").read_bytes().startswith(b"\x89PNG")


def test_extract_reads_the_labels_of_a_table():
    write_images("images", 1)
    first, second = sorted(Path("images").glob("*/*"))
    Path("list.csv").write_text(f"photo,tags\n{first},a|b\n{second},c\n")
    flags = ["--label", "tags", "--label-separator", "|", "--backbone", "pixels", "--size", "8", "--workers", "0"]
    assert main(["extract", "list.csv", "--out", "features", *flags]) == 0
    assert len(FeatureSet.open(Path("features")).class_sizes) == 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train missing.csv --out run", "missing.csv"),
        ("train train.csv", "--out is required"),
        ("train train.csv --out run --label kind", "--label"),
        ("train train.csv --out run --code missing.csv", "missing.csv"),
        ("train train.csv --out test.csv", "is a file"),
        ("train train.csv --out run --columns 2", "at least 3"),
        ("train train.csv --out run --workers -1", "--workers is -1"),
        ("train train.csv --out run --set compute.patience=5", "compute.worker_timeout"),
        ("design --classes 9 --rho1 2", "--rho1"),
        ("design --classes 5 --columns 2", "at least 3"),
        ("extract images --out run --bits 20", "--bits"),
        ("evaluate . test.csv", "model"),
        ("predict run test.csv --out test.csv", "input"),
        ("train \x1b[2J\n.csv --out run", r"\x1b[2J\n.csv"),
    ],
)
def test_invalid_input_prints_one_line(arguments, expected, blobs, capsys):
    assert main(arguments.split(" ")) != 0
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("\n") == 1
    assert expected in output.err
    assert not Path("run").exists()


@pytest.mark.slow
def test_unreachable_ray_address_is_rejected(blobs):
    with socket.socket() as bound_socket:  # It is not listening, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        process = run_cli("train", "train.csv", "--out", "run", "--address", address, expected_status=2)
    assert "Ray cluster" in process.stderr


@pytest.mark.slow
def test_missing_backbone_weights_stop_the_run(tmp_path):
    write_images("images", 2)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    process = run_cli("train", "images", "--out", "run", expected_status=2, env=environment)
    assert "ResNet-50" in process.stderr
    assert "Traceback" not in process.stderr
    assert not Path("run/model").exists()


@pytest.mark.slow
def test_exit_reports_no_nanobind_leaks():
    pytest.importorskip("triton")
    source = "import triton; from orchestrator.cli.entry_point import run_program; run_program()"
    assert "nanobind" not in run_cli("-c", source, "cache", command=sys.executable).stderr


def restore_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs inherit SIG_IGN.


INTERRUPT_AT_IMPORT = """
import os, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r} and {condition} and not os.path.exists("interrupted"):
        open("interrupted", "w").close()
        os.killpg(0, signal.SIGINT)
sys.addaudithook(interrupt)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "in_sidecar"), [("typing", False), ("argparse", False), ("numpy", False), ("subprocess", True)]
)
def test_sigint_during_startup_prints_no_traceback(module, in_sidecar, blobs):
    hook = INTERRUPT_AT_IMPORT.format(module=module, condition=f"sys.flags.safe_path == {in_sidecar}")
    Path("sitecustomize.py").write_text(hook)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(REPOSITORY_ROOT)])}
    options = {"env": environment, "start_new_session": True, "preexec_fn": restore_sigint}
    assert "Traceback" not in run_cli("train", "train.csv", "--out", "run", expected_status=130, **options).stderr


@pytest.mark.slow
def test_sigint_marks_the_run_killed_and_the_same_command_resumes(blobs):
    settings = ["head.hidden=1024", "head.batch_size=256", "head.epochs=500", "data.folds=0"]
    arguments = ["train", "train.csv", "--out", "run", "--workers", "1", "--columns", "6"]
    arguments += [f"--set={setting}" for setting in settings]
    process = subprocess.Popen(
        [CLI_PATH, *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=restore_sigint
    )
    wait_until(lambda: list(Path().glob("run/unfinished/*/*/heads-*.json")) or process.poll() is not None, 120)
    os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole process group.
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "the same command resumes" in stderr
    assert "Traceback" not in stderr
    [interrupted_run] = MlflowClient().search_runs(["1"])
    assert interrupted_run.info.status == "KILLED"

    run_cli(*arguments)
    assert len({row["actor"] for row in read_csv_rows("run/columns.csv")}) == 2
    [resumed_run] = MlflowClient().search_runs(["1"])
    assert resumed_run.info.run_id == interrupted_run.info.run_id
    assert resumed_run.info.status == "FINISHED"


@pytest.mark.slow
def test_installed_wheel_runs_on_ray_beside_a_tasks_module(blobs, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", "wheel", REPOSITORY_ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", *Path("wheel").iterdir()], check=True)
    assert list(Path("site/orchestrator").rglob("ray_bootstrap_config.yaml"))
    assert Path("site/manyheads/py.typed").exists()
    Path("tasks.py").write_text("raise SystemExit('the wrong tasks module')")
    arguments = ["train", "train.csv", "--out", "run", "--workers", "1", "--head", "ridge", "--code", "one-vs-rest"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    process = run_cli(*arguments, command=tmp_path / "site/bin/manyheads", env=environment)
    assert "Ray actor" in process.stderr
    assert json.loads(Path("run/metrics.json").read_text())["accuracy"] > 0.95


def test_import_reports_a_shadowing_tasks_module():
    Path("tasks.py").write_text("raise SystemExit('the wrong tasks module')")
    process = run_cli("-c", "import manyheads", command=sys.executable, expected_status=1)
    assert "tasks.py shadows" in process.stderr


@pytest.mark.slow
def test_demo_splits_cover_all_digits_and_are_disjoint():
    write_demo_digits(Path("digits"))
    train_files = snapshot_directory("digits/train")
    test_files = snapshot_directory("digits/test")
    assert len({path.parent.name for path in train_files} & {path.parent.name for path in test_files}) == 10
    assert set(train_files.values()).isdisjoint(test_files.values())
