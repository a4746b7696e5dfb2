"""The shell command that `manyheads submit` sends to a cluster."""

import shlex
from pathlib import Path

import pytest

from codebooks import InputError
from orchestrator.cli.arguments import build_parser
from orchestrator.cli.submission import build_job


def build_arguments(command, **options):
    return shlex.split(build_job(command, options)[0].partition("; ")[2])


def test_config_file_is_expanded_with_absolute_paths():
    Path("config.yaml").write_text("data: {train: train.csv, ignored: [a, b]}\nout: run\n")
    arguments = build_arguments("train", config="config.yaml", dry_run=True)
    assert {"--dry-run", f"--set=data.train={Path.cwd()}/train.csv", "--set=data.ignored=a,b"} <= set(arguments)


def test_sweep_grid_is_forwarded():
    assert "--grid=seed=0,1" in build_arguments("sweep", data="train.csv", out="sweep", grid={"seed": ["0", "1"]})


def test_doctor_flags_are_forwarded(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    arguments = build_arguments("doctor", data="images", heads=["mlp"], as_json=True, size=32)
    assert arguments == ["manyheads", "doctor", f"{Path.cwd()}/images", "--head=mlp", "--size=32", "--json"]


@pytest.mark.parametrize(
    "template",
    [
        "predict {0}run {0}data/*.csv --out {0}a.b/ --keep-column=x --keep-column=y --no-decimal-comma --workers 2",
        "predict {0}run s3://bucket/data --out s3://bucket/a.b/?region=eu-west-1 --costs {0}costs.csv --novelty",
        "evaluate {0}run {0}list.csv --images {0}photos --label a --by-class --json --cache {0}cache",
        "extract {0}photos --out {0}features --flip --size 32",
        "audit {0}train.csv --out {0}audit.csv --set head.epochs=3 --head mlp",
    ],
)
def test_job_parses_as_the_command_with_absolute_paths(template, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    options = vars(build_parser().parse_args(["submit", *template.format("").split()]))
    options = {key: dict(value) if key == "settings" else value for key, value in options.items()}
    job = build_arguments(options["job"], **{key: options[key] for key in options.keys() - {"command", "job", "flags"}})
    assert build_parser().parse_args(job[1:]) == build_parser().parse_args(template.format(f"{Path.cwd()}/").split())


@pytest.mark.parametrize("command", ["train", "doctor"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tracking_uri": "mysql://me:hunter2@db"}, "contains credentials"),
        ({"address": "head:6379"}, "submit --address"),
    ],
)
def test_option_that_a_job_must_not_contain_is_rejected(command, options, message):
    with pytest.raises(InputError, match=message):
        build_arguments(command, data="train.csv", out="run", **options)
