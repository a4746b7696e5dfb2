"""Comparisons of trained models, by their stored results and on new test data."""

import shutil
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from manyheads import InputError, load_model
from orchestrator.cli.entry_point import main
from orchestrator.workflows.comparison import compare_models
from tests.samples import read_csv_rows, train_small_model, write_blobs

pytestmark = pytest.mark.slow

OPTIONS = {"head": "ridge", "folds": 0}


@pytest.fixture(scope="module")
def directory(module_directory):
    """The runs `new`; `old`, which lacks the class e; `narrow`, which ignores two columns; and two runs on tags."""
    with chdir(module_directory):
        write_blobs("train.csv", 20, seed=1)
        write_blobs("old.csv", 20, seed=1, labels="abcd")
        write_blobs("test.csv", 10, seed=2)
        for name in ("train", "old", "test"):
            frame = pd.read_csv(f"{name}.csv")
            tags = frame.label + np.where(frame.f5 > 0, "|high", "")
            frame.assign(label=tags).to_csv(f"{name}-tags.csv", index=False)
        train_small_model(out="new", test="test.csv", **OPTIONS)
        train_small_model(out="narrow", test="test.csv", ignored=["f0", "f1"], **OPTIONS)
        train_small_model("old.csv", "old", test="test.csv", **OPTIONS)
        for name in ("train", "old"):
            train_small_model(f"{name}-tags.csv", f"{name}-tags", test="test-tags.csv", label_separator="|", **OPTIONS)
    return module_directory


@pytest.fixture(autouse=True)
def enter_directory(directory, isolated_environment, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.mark.parametrize("runs", [("new", "narrow"), ("train-tags", "old-tags")])
def test_runs_on_the_same_rows_are_ranked_together(runs):
    assert len(compare_models(runs).groups) == 1


def test_rows_that_a_stored_score_leaves_out_are_reported():
    assert "old lacks the classes of 10 rows" in repr(compare_models(["old", "new"]))


def test_rows_of_a_lacking_class_are_errors():
    rows = compare_models(["old", "new"], "test.csv").table.to_pylist()
    assert [(row["run"], row["accuracy"], row["difference"]) for row in rows] == [("old", 0.8, 0), ("new", 1, 0.2)]


def test_class_changes_show_the_added_class():
    changes = compare_models(["old", "new"], "test.csv").class_changes.to_pylist()
    assert {row["class"]: row["change"] for row in changes} == {"a": 0, "b": 0, "c": 0, "d": 0, "e": 1}


def test_flipped_rows_match_the_models_predictions():
    frame = pd.read_csv("test.csv")
    old, narrow = (load_model(run).predict(frame)["label"].to_pylist() == frame.label for run in ("old", "narrow"))
    expected = {str(row): "fixed" if narrow[row] else "broken" for row in np.flatnonzero(old != narrow)}
    flipped = compare_models(["old", "narrow"], frame).flipped_rows.to_pylist()
    assert {row["id"]: row["change"] for row in flipped} == expected


def test_flipped_row_has_its_cells():
    row = compare_models(["old", "new"], "test.csv").flipped_rows.to_pylist()[0]
    assert row["row"].startswith(f"f0: {read_csv_rows('test.csv')[int(row['id'])]['f0']} · f1: ")


def test_flipped_row_with_an_ambiguous_id_has_no_cells():
    frame = pd.read_csv("test.csv").assign(id=np.arange(50) // 2)
    assert set(compare_models(["old", "new"], frame).flipped_rows["row"].to_pylist()) == {""}


def test_tag_changes_have_the_f1_of_the_predicted_sets():
    binarizer = MultiLabelBinarizer()
    actual = binarizer.fit_transform(pd.read_csv("test-tags.csv").label.str.split("|"))
    predicted = binarizer.transform(load_model("old-tags").predict("test-tags.csv")["labels"].to_pylist())
    expected = dict(zip(binarizer.classes_, f1_score(actual, predicted, average=None), strict=True))
    changes = compare_models(["train-tags", "old-tags"], "test-tags.csv").class_changes.to_pylist()
    assert {row["class"]: row["f1"] for row in changes} == pytest.approx(expected)


def test_registered_model_is_compared_with_a_directory(tmp_path):
    from mlflow import MlflowClient

    client = MlflowClient()
    client.create_registered_model("blobs")
    client.create_model_version("blobs", str(shutil.copytree("old/model", tmp_path / "model")))
    rows = compare_models(["models:/blobs/1", "new/model"], "test.csv").table.to_pylist()
    assert [(row["run"], row["accuracy"]) for row in rows] == [("models:/blobs/1", 0.8), ("new/model", 1)]


def test_command_replaces_its_own_files(tmp_path):
    paths = [tmp_path / name for name in ("runs.csv", "classes.csv", "rows.csv")]
    flags = [f"--{flag}={path}" for flag, path in zip(("out", "class-changes", "flipped-rows"), paths, strict=True)]
    statuses = [main(["compare", "old", "new", "--test", "test.csv", *flags]) for _ in range(2)]
    assert statuses == [0, 0]
    assert [len(read_csv_rows(path)) for path in paths] == [2, 5, 10]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["new/model"], {}, "can only be compared with `test`"),
        (["new"], {"label": "f0"}, "`label` can only be used with `test`"),
        ([], {"test": "test.csv"}, "needs the directories"),
        (["new", "train-tags"], {"test": "test-tags.csv"}, "different rows or labels"),
    ],
)
def test_invalid_comparison_is_rejected(runs, options, message):
    with pytest.raises(InputError, match=message):
        compare_models(runs, **options)
