"""Merging and validating a run's settings."""

from pathlib import Path

import pytest
import yaml

from codebooks import InputError
from orchestrator.config.experiment import build_experiment

OLD_CONFIG = "data: {train: train.csv}\nout: run\ncompute: {patience: 30}\n"


@pytest.fixture
def config():
    Path("config.yaml").write_text("data: {train: d.csv}\nout: r\nseed: 1\nhead: {epochs: 2, learning_rate: 1e-3}\n")
    return "config.yaml"


def test_keyword_overrides_config_file(config):
    assert build_experiment(config=config, seed=3).seed == 3


def test_none_keyword_keeps_config_value(config):
    assert build_experiment(config=config, seed=None).seed == 1


def test_dotted_setting_overrides_keyword(config):
    assert build_experiment(config=config, seed=3, settings={"seed": "4"}).seed == 4


def test_head_settings_are_merged_and_converted(config):
    head = build_experiment(config=config, head="linear", settings={"head.epochs": "7"}).head
    assert head.overrides == {"epochs": 7, "learning_rate": 0.001}


def test_stored_settings_round_trip(config):
    tree = build_experiment(config=config, head="linear", ignored="a,b", types={"c": "%b %d, %Y"}).to_dict()
    Path("stored.yaml").write_text(yaml.safe_dump(tree))
    assert build_experiment(config="stored.yaml").to_dict() == tree


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head.epoch": 3}, "unknown setting `head.epoch`"),
        ({"heads.epochs": 3}, "unknown setting `heads`"),
        ({"head.epochs": "many"}, "`head.epochs` is 'many'"),
        ({"head.epochs": 0}, "head.epochs"),
        ({"head.name": "tree"}, "'tree'"),
        ({"head.name": "linear", "head.hidden": 8}, "linear heads do not accept `head.hidden`"),
        ({"code.name": "hadamar"}, "'hadamar'"),
        ({"code.columns": 0}, "`code.columns` is 0"),
        ({"code.step": 5}, "`code.step` must be at most 4"),
        ({"compute.workers": -1}, "`compute.workers` is -1"),
        ({"compute.gpus_per_actor": 2}, "`compute.gpus_per_actor` is 2"),
        ({"data.validation": 1}, "`data.validation` must be at least 0 and below 1"),
        ({"data.folds": 1}, "`data.folds`"),
        ({"decoder": "best"}, "'best'"),
        ({"out": ["run"]}, "expected a path"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        build_experiment(settings=settings, data="train.csv", out="run")


def test_renamed_setting_is_rejected_with_its_new_name():
    Path("settings.yaml").write_text(OLD_CONFIG)
    with pytest.raises(InputError, match=r"renamed to `compute\.worker_timeout`"):
        build_experiment(config="settings.yaml")


def test_renamed_setting_of_a_stored_run_is_upgraded():
    Path("settings.yaml").write_text(OLD_CONFIG)
    Path("run.json").write_text("{}")
    assert build_experiment(config="settings.yaml").compute.worker_timeout == 30
