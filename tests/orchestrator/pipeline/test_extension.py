"""Adding columns to a finished run."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from codebooks import InputError
from orchestrator import extend, load_model
from orchestrator.cli.entry_point import main
from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.extension import read_parent_run
from orchestrator.runs import read_metrics
from tests.samples import SINGLE_FIT_SETTINGS, read_csv_rows, train_small_model


class CustomClassifier(LogisticRegression):
    """A class that a stored model may run only if the user trusts it."""


@pytest.fixture(
    scope="module",
    params=["kernel", pytest.param("linear", marks=pytest.mark.slow), pytest.param("svm", marks=pytest.mark.slow)],
)
def runs(request, tmp_path_factory):
    """A directory with data.npz, the run `parent` of 4 columns, and its extension `child` of 10."""
    directory = tmp_path_factory.mktemp("extension")
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 12, 800)
    x = rng.normal(2.5 * np.eye(12)[labels])
    np.savez(directory / "data.npz", X_train=x[:500], y_train=labels[:500], X_test=x[500:], y_test=labels[500:])
    with chdir(directory):  # The extension must find a relative path from another working directory.
        train_small_model("data.npz", "parent", {"data.validation": 0.3}, head=request.param, columns=4)
    extend(directory / "parent", 6, directory / "child", workers=0)
    return directory


def test_extension_keeps_the_parent_columns(runs):
    expected = load_model(runs / "parent").codebook.matrix
    np.testing.assert_array_equal(load_model(runs / "child").codebook.matrix[:, :4], expected)


def test_extension_trains_only_the_new_columns(runs):
    assert [row["device"] == "kept" for row in read_csv_rows(runs / "child/columns.csv")] == [True] * 4 + [False] * 6


def test_kept_heads_have_their_earlier_errors(runs):
    expected = [row["error"] for row in read_csv_rows(runs / "parent/columns.csv")]
    assert [row["error"] for row in read_csv_rows(runs / "child/columns.csv")][:4] == expected


def test_extension_raises_accuracy(runs):
    assert read_metrics(runs / "child")["accuracy"] > read_metrics(runs / "parent")["accuracy"]


def test_extended_model_reproduces_its_test_accuracy(runs):
    assert (
        load_model(runs / "child").evaluate(runs / "data.npz")["accuracy"] == read_metrics(runs / "child")["accuracy"]
    )


def test_extension_rejects_different_training_rows(runs):
    with np.load(runs / "data.npz") as arrays:
        np.savez("changed.npz", **{name: array[1:] for name, array in arrays.items()})
    with pytest.raises(InputError, match="training rows or the head differ"):
        extend(runs / "parent", 6, "changed", data="changed.npz", workers=0)


@pytest.mark.parametrize("head", ["ridge", "mlp"])
def test_extended_run_is_scored_out_of_fold(head, rng):
    random_labels = (rng.normal(size=(120, 60)), rng.integers(6, size=120))
    train_small_model(random_labels, head=head, columns=5)
    metrics = extend("run", 4, "extended", data=random_labels, workers=0)
    assert metrics["rows"] == 120
    assert metrics["accuracy"] < 0.3


def test_second_extension_finds_the_assignment_of_the_first_run(blobs):
    settings = {"code.assignment": "random", "head.units": 0, **SINGLE_FIT_SETTINGS}
    train_small_model(head="ridge", columns=4, settings=settings)
    extend("run", 2, "extended", workers=0)
    parent = read_parent_run(build_experiment(data="train.csv", out="second", settings={"code.extend": "extended"}))
    assert parent.read_code_settings().assignment == "random"


@pytest.mark.slow
def test_extension_clones_a_scikit_learn_head(blobs):
    train_small_model(head=ExtraTreesClassifier(3, max_depth=4), columns=4, settings=SINGLE_FIT_SETTINGS)
    assert main(["extend", "run", "--columns", "3", "--out", "extended", "--workers", "0"]) == 0
    assert "ExtraTreesClassifier(max_depth=4, n_estimators=3)" in Path("extended/settings.yaml").read_text()
    assert load_model("extended").evaluate("test.csv")["accuracy"] > 0.9


@pytest.mark.slow
def test_extension_runs_a_custom_head_only_if_it_is_trusted(blobs):
    class_name = f"{CustomClassifier.__module__}.CustomClassifier"
    train_small_model(head=CustomClassifier(), columns=4, settings=SINGLE_FIT_SETTINGS)
    with pytest.raises(InputError, match=re.escape(class_name)):
        extend("run", 2, "extended", workers=0)
    assert extend("run", 2, "extended", workers=0, trust=[class_name])["columns"] == 6
