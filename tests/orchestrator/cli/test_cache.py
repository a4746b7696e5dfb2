"""The `manyheads cache` command."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.cli.entry_point import main
from tasks.runtime.executor import InProcessExecutor
from tasks.storage.locks import (
    LEASE_DIRECTORY,
    PRUNING_LEASE,
    create_work_directory,
    hold_cache_lease,
    record_cache_use,
)
from tests.fault_injection import wait_until
from tests.samples import snapshot_directory, train_small_model, write_images

FINGERPRINT = "0123456789abcdef" * 2


@pytest.fixture
def run_cache(capsys):
    """A function that runs `manyheads cache --json` with more flags, and returns the parsed output."""

    def run_command(*flags):
        capsys.readouterr()
        assert main(["cache", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


def train_on_images(directory):
    """Train a new run on `directory`, which is created with 8 images, and return the number of cache misses."""
    if not Path(directory).exists():
        write_images(directory, 4, sum(directory.encode()) * 10)
    out = f"run-{len(list(Path().glob('run-*')))}"
    return train_small_model(directory, out, backbone="pixels", size=16, head="ridge")["images_extracted"]


def age_cache(days, cache="cache"):
    for path in snapshot_directory(cache):
        os.utime(path, (path.stat().st_atime, path.stat().st_mtime - days * 86_400))


def test_missing_cache_is_not_created(run_cache):
    assert run_cache("--max-size", "0")["bytes"] == 0
    assert not Path("cache").exists()


@pytest.mark.slow
def test_usage_accounts_for_every_byte(run_cache, blobs):
    train_on_images("photos")
    train_small_model(head="ridge")
    usage = run_cache()
    assert usage["bytes"] == sum(map(len, snapshot_directory("cache").values()))
    assert usage["other_bytes"] == 0
    assert usage["kinds"]["data sets"]["items"] == 2
    assert usage["kinds"]["image features"]["bytes"] > 8 * 2 * 3 * 16**2


def test_table_is_printed_without_modifying_the_cache(capsys):
    train_on_images("photos")
    files = snapshot_directory("cache")
    assert main(["cache"]) == 0
    assert "image features" in capsys.readouterr().out
    assert snapshot_directory("cache") == files


def test_items_within_the_age_limit_are_kept(run_cache):
    train_on_images("photos")
    age_cache(10)
    assert run_cache("--older-than", "11")["removed"]["items"] == 0


@pytest.mark.parametrize("flag", ["--older-than", "--max-size"])
def test_least_recently_used_items_are_pruned_first(flag, run_cache):
    train_on_images("reused")
    train_on_images("stale")
    age_cache(10)
    train_on_images("reused")
    max_bytes = int(0.7 * run_cache()["bytes"])
    usage = run_cache(flag, "9" if flag == "--older-than" else f"{max_bytes / 1000}kB")
    assert usage["bytes"] <= max_bytes
    assert train_on_images("reused") == 0
    assert train_on_images("stale") == 8


def test_pruning_keeps_files_that_it_did_not_write(run_cache):
    train_on_images("photos")
    assert main(["extract", "photos", "--backbone", "pixels", "--size", "16", "--out", "cache/exported"]) == 0
    [dataset_directory] = Path("cache/features-v2").iterdir()
    [encoder_directory] = Path("cache/images-v1").iterdir()
    user_paths = [Path("cache/notes.txt"), Path(f"cache/{FINGERPRINT}.arrow")]
    user_paths += [dataset_directory / "shard-train.arrow", encoder_directory / "user.arrow"]
    Path("external").mkdir()
    for path in (*user_paths, Path("external/features.json")):
        path.write_text("user")
    Path("cache/features-v2", FINGERPRINT).symlink_to(Path("external").absolute())
    exported_files = snapshot_directory("cache/exported")
    usage = run_cache("--max-size", "0")
    assert set(snapshot_directory("cache")) == {*user_paths, *exported_files}
    assert Path("external/features.json").exists()
    assert usage["bytes"] == 0
    assert usage["other_bytes"] == 16 + sum(map(len, exported_files.values()))


def test_pruning_keeps_only_the_items_of_a_running_command(run_cache, monkeypatch):
    train_on_images("used")
    train_on_images("unused")
    age_cache(10)
    write_images("used", 1)
    run_tasks = InProcessExecutor.run_tasks
    in_use_counts = []

    def prune_before_each_task(executor, tasks, *arguments, **options):
        for task in tasks:
            in_use_counts.append(run_cache("--max-size", "0")["in_use"]["items"])
            yield from run_tasks(executor, [task])

    with monkeypatch.context() as patch:
        patch.setattr(InProcessExecutor, "run_tasks", prune_before_each_task)
        assert train_on_images("used") == 2
    assert len(in_use_counts) > 1
    assert min(in_use_counts) > 0
    assert train_on_images("used") == 0
    assert train_on_images("unused") == 8


def test_lease_of_a_killed_command_expires(run_cache):
    train_on_images("photos")
    lease_path = Path("cache", LEASE_DIRECTORY, f"running-{FINGERPRINT}.json")
    lease_path.write_text('{"since": 0}')
    assert run_cache("--max-size", "0")["removed"]["items"] == 0
    age_cache(1)
    assert run_cache("--max-size", "0")["bytes"] == 0
    assert not lease_path.exists()


def test_work_directory_is_kept_while_in_use_and_removed_afterwards(run_cache):
    with create_work_directory(Path("cache")) as directory:
        run_cache("--max-size", "0")
        assert directory.exists()
    assert not directory.exists()


def test_work_directory_of_a_killed_command_is_pruned(run_cache):
    with create_work_directory(Path("cache")) as directory:
        (directory / "first/fold").mkdir(parents=True)
        shutil.copytree("cache", "killed")
    age_cache(1, "killed")
    run_cache("--cache", "killed", "--max-size", "0")
    assert not Path("killed", directory.name).exists()


def test_cache_lookup_waits_for_pruning(caplog):
    caplog.set_level("INFO", "manyheads")
    with ThreadPoolExecutor(1) as thread:
        with hold_cache_lease(Path("cache"), PRUNING_LEASE):
            future = thread.submit(record_cache_use, Path("cache"), ["entry"])
            wait_until(lambda: "`manyheads cache`" in caplog.text)
            assert not future.done()
        future.result(timeout=30)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--max-size", "20"),
        ("--max-size", "lots"),
        ("--older-than", "-1"),
        ("--older-than", "nan"),
        ("--cache", "none"),
    ],
)
def test_invalid_flag_removes_nothing(flag, value, capsys):
    record_cache_use(Path("cache"), ["entry"])
    files = snapshot_directory("cache")
    assert main(["cache", flag, value]) == 2
    assert value in capsys.readouterr().err
    assert snapshot_directory("cache") == files
