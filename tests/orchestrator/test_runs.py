"""Protection of a run's directory."""

from pathlib import Path

import pytest

from codebooks import InputError
from orchestrator import load_model
from orchestrator.runs import open_run_directory
from tests.samples import snapshot_directory, train_small_model


def test_finished_run_is_not_trained_again(blobs):
    first = train_small_model(head="ridge")
    assert train_small_model(head="ridge")["seconds"] == first["seconds"]


@pytest.mark.parametrize("options", [{"data": "bad.csv"}, {"test": "bad.csv"}, {"columns": 2}, {"data": "missing.csv"}])
def test_rejected_request_leaves_the_finished_run_unchanged(options, blobs):
    train_small_model(head="ridge")
    expected = snapshot_directory("run")
    Path("bad.csv").write_text("label,f0\na,1\nb,2,3\n")
    with pytest.raises(InputError):
        train_small_model(head="ridge", **options)
    assert snapshot_directory("run") == expected


def test_replaced_run_is_kept_as_a_backup(blobs):
    train_small_model(head="ridge", columns=6)
    train_small_model(head="ridge", columns=9)
    [backup] = Path("run/replaced").iterdir()
    assert load_model("run").codebook.column_count == 9
    assert load_model(backup).codebook.column_count == 6


def test_directory_with_foreign_results_is_rejected():
    Path("run/model").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run"), open_run_directory(Path("run"), "fingerprint"):
        pass


def test_locked_directory_is_rejected(blobs):
    with open_run_directory(Path("run"), "other"), pytest.raises(InputError, match="another run is writing"):
        train_small_model()
