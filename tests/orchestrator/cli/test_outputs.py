"""No command loses a user's file, for any output path and any point of interruption."""

import itertools
import json
import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from codebooks import InputError
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.storage import outputs
from tests.samples import snapshot_directory, train_small_model, write_blobs, write_images

pytestmark = pytest.mark.slow

TRAIN_FLAGS = ["--workers=0", "--head=ridge", "--code=one-vs-rest", "--folds=0", "--set=tracking.enabled=false"]
EXTRACT = ["extract", "--backbone", "pixels", "--size", "8", "--workers", "0"]
# Names that the commands write, and similar names.
FILE_NAMES = [
    *("run.json", "metrics.json", "codebook.csv", "columns.csv", "settings.yaml", "report.html", "model/notes.txt"),
    *("model/model.json", "sweep.json", "comparison.csv", "features.json", "shard-00000.arrow", "shard-00001.arrow"),
    *("shard-train.arrow", "backbone.safetensors", "views/notes.txt", "views/mirror/shard-00000.arrow", ".lock"),
    *("unfinished/draft.txt", "replaced/old.txt", "seed=0/metrics.json", "out.csv", "out.parquet", "out.png"),
]
# The arguments of each command up to its output path. Different seeds give different outputs.
ARGUMENT_BUILDERS = {
    "train": lambda data, seed: ["train", data, *TRAIN_FLAGS, "--seed", seed, "--out"],
    "sweep": lambda data, seed: ["sweep", data, *TRAIN_FLAGS, "--seed", f"0,{seed}", "--out"],
    "extend": lambda data, seed: ["extend", "base", "--columns", 1 + seed, "--workers", 0, "--out"],
    "extract": lambda data, seed: [*EXTRACT, "images", *["--flip"] * (seed % 2), "--out"],
    "predict": lambda data, seed: ["predict", "base", data, "--out"],
    "compare": lambda data, seed: ["compare", "base", "--out"],
    "report": lambda data, seed: ["report", "base", "--out"],
    "design": lambda data, seed: ["design", "--classes", 5, "--out"],
    "plot": lambda data, seed: ["design", "--classes", 5, "--plot"],
}
# The other commands write directories.
OUTPUT_FILE_NAMES = {
    "predict": "out.parquet",
    "compare": "out.csv",
    "report": "report.html",
    "design": "out.csv",
    "plot": "out.png",
}


def run_main(*arguments):
    return main([*map(str, arguments)])


def train_base_run(columns):
    train_small_model(out="base", head="ridge", columns=columns, folds=0)


def edit_base_manifest(edit):
    path = Path("base/run.json")
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def snapshot_relative(directory):
    return {path.relative_to(directory): content for path, content in snapshot_directory(directory).items()}


@pytest.fixture(autouse=True)
def inputs(blobs):
    write_images("images", 3)
    train_base_run(4)


def create_user_files(directory, rng):
    """Create tables and symlinks to tables at random unused names in `directory`, and return their paths."""
    paths = []
    for path in (directory / name for name in rng.sample(FILE_NAMES, rng.choice([1, 1, 2, 5]))):
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            target = rng.choice([path, path, Path(f"external-{rng.random()}.csv").absolute()])
            write_blobs(target, 6, rng.randrange(10**6))
            if target != path:
                path.symlink_to(target)
            paths += [path, target]
    return paths


def read_file_states(paths, out):
    """Return whether each path is a symlink, and its content unless it is a symlink that `out` names."""
    return {path: (path.is_symlink(), (path == out and path.is_symlink()) or path.read_bytes()) for path in paths}


@pytest.mark.parametrize("command", ARGUMENT_BUILDERS)
def test_command_preserves_user_files_symlinks_and_inputs(command):
    rng = random.Random(command)
    build_arguments = ARGUMENT_BUILDERS[command]
    file_name = OUTPUT_FILE_NAMES.get(command, "")
    exit_codes = set()
    for trial in range(5 if file_name else 12):
        directory = Path(f"directory-{trial}")
        directory.mkdir()
        out = directory / file_name
        if rng.random() < 0.6:  # Start from an earlier output of the same command.
            assert run_main(*build_arguments("train.csv", 1), out) == 0
        user_paths = create_user_files(directory, rng)
        data = rng.choice([Path("train.csv"), *(path for path in user_paths if path.suffix == ".csv")])
        if trial == 0:
            out = data
        elif file_name:
            out = rng.choice([out, out, out, data, *user_paths[:1], *user_paths[-1:]])
        elif rng.random() < 0.2:
            out = rng.choice([Path("images"), Path("base/model"), data, Path()])
        if rng.random() < 0.3:
            symlink = Path(f"link-{trial}{out.suffix}")
            symlink.symlink_to(out.absolute())
            user_paths.append(symlink)
            out = symlink
        user_paths += [Path("train.csv"), *snapshot_directory("images"), *snapshot_directory("base")]
        expected = read_file_states(user_paths, out)
        exit_codes.add(run_main(*build_arguments(data, 2), out))
        assert read_file_states(user_paths, out) == expected, (trial, out)
        assert [path for path in Path().rglob(".*") if ".manyheads" in path.name or "partial" in path.name] == []
    assert exit_codes == {0, 2}


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("train", "run.json"),
        ("train", "settings.yaml"),
        ("train", "model/notes.txt"),
        ("extend", "codebook.csv"),
        ("sweep", "comparison.csv"),
        ("extract", "shard-00000.arrow"),
    ],
)
def test_directory_with_a_conflicting_user_file_is_rejected(command, file_name):
    path = Path("directory", file_name)
    path.parent.mkdir(parents=True)
    path.write_text("user")
    assert run_main(*ARGUMENT_BUILDERS[command]("train.csv", 1), "directory") == 2
    assert path.read_text() == "user"


def test_features_are_replaced_in_place_through_a_symlink_and_the_working_directory(tmp_path):
    Path("volume/lost+found").mkdir(parents=True)
    Path("link").symlink_to("volume")
    inode = Path("volume").stat().st_ino  # A mount point can be filled, but not replaced.
    assert run_main(*EXTRACT, "images", "--out", "volume", "--flip") == 0
    assert run_main(*EXTRACT, "images", "--out", "link") == 0
    with chdir("volume"):
        assert run_main(*EXTRACT, tmp_path / "images", "--out", ".") == 0
    assert sorted(path.name for path in Path("link").iterdir()) == ["features.json", "lost+found", "shard-00000.arrow"]
    assert Path("link").is_symlink()
    assert Path("volume").stat().st_ino == inode


def test_report_moves_with_a_replaced_run():
    assert run_main("report", "base") == 0
    expected = snapshot_relative("base")
    train_base_run(5)
    [backup] = Path("base/replaced").iterdir()
    assert snapshot_relative(backup) == expected
    assert not Path("base/report.html").exists()


def test_run_without_a_file_list_is_backed_up_completely():
    edit_base_manifest(lambda manifest: manifest.pop("files"))
    expected = load_model("base").predict("test.csv")
    train_base_run(5)
    [backup] = Path("base/replaced").iterdir()
    assert load_model(backup).predict("test.csv") == expected


def test_manifest_with_a_path_outside_its_directory_is_rejected():
    edit_base_manifest(lambda manifest: manifest["files"].append("../test.csv"))
    with pytest.raises(InputError, match="outside"):
        train_base_run(5)
    assert Path("test.csv").exists()


def list_current_files(directory):
    return {path for path in snapshot_relative(directory) if "replaced" not in path.parts}


def interrupt_after(monkeypatch, operation_count):
    """Raise KeyboardInterrupt in every file operation of a replacement after the first `operation_count`."""
    counter = itertools.count()

    def wrap_operation(operation):
        def run_or_interrupt(*arguments):
            if next(counter) >= operation_count:
                raise KeyboardInterrupt
            operation(*arguments)

        return run_or_interrupt

    for operation in (outputs.move_path, outputs.remove_path, outputs.write_json):
        monkeypatch.setattr(outputs, operation.__name__, wrap_operation(operation))


@pytest.mark.parametrize("command", ["train", "extract"])
def test_interrupted_replacement_is_completed_by_the_next_command(command, monkeypatch):
    arguments = ARGUMENT_BUILDERS[command]("train.csv", 2)
    assert run_main(*ARGUMENT_BUILDERS[command]("train.csv", 1), "old") == 0
    assert run_main(*arguments, "new") == 0
    for operation_count in range(100):
        out = shutil.copytree("old", Path(f"out-{operation_count}"))
        with monkeypatch.context() as patch:
            interrupt_after(patch, operation_count)
            if run_main(*arguments, out) == 0:
                break
        assert run_main(*arguments, out) == 0
        assert list_current_files(out) == list_current_files("new")
        if command == "train":
            [backup] = (out / "replaced").iterdir()
            assert snapshot_relative(backup) == snapshot_relative("old")
            assert load_model(out).predict("test.csv") == load_model("new").predict("test.csv")
    assert 6 < operation_count < 99
