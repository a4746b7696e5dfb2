"""Features that span the public package: the audit, user-defined heads and codes, and the version."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV

import manyheads
from manyheads import CodeClassifier, InputError, load_model
from orchestrator.cli.entry_point import main
from tests.samples import train_small_model, write_blobs


@pytest.fixture(scope="module")
def audit():
    """The audit of 600 rows, of which the first 60 are mislabeled, and a copy of row 100. Also the true labels."""
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 8
    frame = pd.DataFrame(rng.normal(5 * np.eye(20)[labels]))
    frame["label"] = np.where(np.arange(600) < 60, (labels + rng.integers(1, 8, 600)) % 8, labels)
    pd.concat([frame, frame[100:101]]).to_csv("table.csv", index=False)
    assert main(["audit", "table.csv", "--out", "audit.csv"]) == 0
    return pd.read_csv("audit.csv"), labels


def test_audit_ranks_mislabeled_rows_first(audit):
    rows, _ = audit
    assert rows.score.is_monotonic_decreasing
    assert (rows.id[:60] < 60).mean() > 0.95


def test_audit_suggests_the_true_labels(audit):
    rows, labels = audit
    assert (rows.suggested[:55] == labels[rows.id[:55]]).mean() > 0.95


def test_audit_finds_duplicate_rows(audit):
    rows, _ = audit
    assert rows[["id", "duplicate_of"]].dropna().to_numpy().tolist() == [[600, 100]]


class LinearModule(torch.nn.Module):
    def __init__(self, feature_count):
        super().__init__()
        self.layer = torch.nn.Linear(feature_count, 1)

    def forward(self, x):
        return self.layer(x)


def compute_squared_loss(margins, signs):
    return (margins - signs) ** 2


@pytest.mark.slow
class TestUserDefinedModule:
    @pytest.fixture(scope="class")
    @staticmethod
    def train_module(module_directory):
        """A function that trains `LinearModule` heads into one run directory, and returns the metrics."""
        write_blobs(module_directory / "train.csv", 40, seed=1)
        settings = {"head.loss": compute_squared_loss, "head.learning_rate": 0.1}
        paths = module_directory / "train.csv", module_directory / "run"
        return lambda: train_small_model(*paths, settings, head=LinearModule, columns=4)

    def test_module_is_trained(self, train_module):
        assert train_module()["accuracy"] > 0.9

    def test_finished_run_is_not_retrained(self, train_module, module_directory):
        train_module()
        train_module()
        assert not (module_directory / "run/replaced").exists()

    def test_loading_requires_trust(self, train_module, module_directory):
        train_module()
        with pytest.raises(InputError, match="LinearModule"):
            load_model(module_directory / "run")

    def test_user_defined_loss_is_used(self, train_module, module_directory):
        train_module()
        model = load_model(module_directory / "run", trust=[f"{__name__}.LinearModule"])
        assert np.abs(model.margins(module_directory / "train.csv")).max() < 2.5  # The logistic loss gives more.


@pytest.mark.parametrize("as_array", [False, True])
def test_margins_follow_a_user_defined_codebook(as_array, blobs):
    codebook = manyheads.design(5, 9)
    train_small_model(head="ridge", code=codebook.matrix if as_array else codebook)
    assert (np.sign(load_model("run").margins("test.csv")) == np.repeat(codebook.matrix, 10, 0)).mean() > 0.99


@pytest.mark.slow
def test_grid_search_sets_head_settings(rng):
    classifier = CodeClassifier(head="linear", random_state=0, settings={"data.folds": 0}).set_params(head__epochs=3)
    search = GridSearchCV(classifier, {"head__learning_rate": [1e-9, 0.1]}, cv=2, scoring="neg_log_loss")
    labels = np.arange(120) % 3
    search.fit(rng.normal(3 * np.eye(20)[labels]), labels)
    assert search.best_estimator_.settings == {"data.folds": 0, "head.epochs": 3, "head.learning_rate": 0.1}


def test_cli_prints_the_package_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"manyheads {manyheads.__version__}\n"


@pytest.mark.parametrize("name", manyheads.__all__)
def test_exported_name_resolves(name):
    assert getattr(manyheads, name)
