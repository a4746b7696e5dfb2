"""The config files that repeat the papers' experiments."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from codebooks import read_csv
from orchestrator.cli.entry_point import main
from orchestrator.workflows.sweeps import build_sweep_settings
from tests.samples import REPOSITORY_ROOT

RECIPE_DIRECTORY = REPOSITORY_ROOT / "recipes"
RECIPES = sorted(RECIPE_DIRECTORY.glob("*/*.yaml"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_dry_run_lists_several_configurations(recipe, capsys):
    assert main(["sweep", "--config", str(recipe), "--dry-run"]) == 0
    assert len(capsys.readouterr().out.splitlines()) > 3


def test_recipes_have_distinct_output_directories():
    assert len({build_sweep_settings(config=recipe)[0]["out"] for recipe in RECIPES}) == len(RECIPES)


@pytest.fixture
def hirasawa_inputs(monkeypatch):
    labels = np.arange(40) % 20
    np.savez("emnist.npz", X_train=np.eye(40), y_train=labels, X_test=np.eye(40), y_test=labels)
    monkeypatch.setattr("sys.argv", ["prepare.py", "emnist.npz"])
    runpy.run_path(RECIPE_DIRECTORY / "hirasawa-2022/prepare.py", run_name="__main__")
    return Path("data/hirasawa")


def test_prepared_subset_has_the_leading_classes(hirasawa_inputs):
    assert np.load(hirasawa_inputs / "emnist-4.npz")["y_test"].tolist() == [0, 1, 2, 3] * 2


def test_prepared_code_has_the_requested_complements(hirasawa_inputs):
    matrix = read_csv(hirasawa_inputs / "complements-3.csv").matrix.astype(int)
    assert (matrix @ matrix.T == -7).sum() == 2 * 3


@pytest.mark.slow
def test_simplex_code_nears_the_theoretical_pairwise_error(hirasawa_inputs):
    arguments = ["--config", str(RECIPE_DIRECTORY / "hirasawa-2022/tradeoff-4.yaml"), "--out", "grid", "--workers", "0"]
    assert main(["sweep", *arguments, "--columns", "3", "--code", "hadamard", "--set", "tracking.enabled=false"]) == 0
    [path] = Path("grid").glob("*/metrics.json")
    assert json.loads(path.read_bytes())["p_ce"] == pytest.approx(0.012674, abs=0.004)
