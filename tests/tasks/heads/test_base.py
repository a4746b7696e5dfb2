"""The registry and the config interface. A new head needs one module and one registry entry."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import orchestrator
from codebooks import InputError
from orchestrator.cli.entry_point import main
from tasks.heads import HEADS
from tasks.heads.base import DataShape, get_config_class, validate_ranges
from tests.samples import REPOSITORY_ROOT, read_csv_rows, train_small_model, write_blobs


@pytest.fixture
def toy_head(monkeypatch, blobs):
    monkeypatch.setitem(HEADS, "midpoint", "tests.toy_head:MidpointConfig")


@pytest.fixture(scope="module")
def toy_run(module_directory):
    """The directory and the metrics of a run of the toy head."""
    write_blobs(module_directory / "train.csv", rows_per_class=40, seed=1)
    write_blobs(module_directory / "test.csv", rows_per_class=10, seed=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(HEADS, "midpoint", "tests.toy_head:MidpointConfig")
        data, test, directory = (module_directory / name for name in ("train.csv", "test.csv", "run"))
        settings = {"head.gain": "2"}
        return directory, train_small_model(data, directory, settings, head="midpoint", test=test, columns=6)


@pytest.mark.parametrize("name", HEADS)
def test_registered_name_matches_config_name(name):
    assert get_config_class(name).name == name


@pytest.mark.parametrize("name", HEADS)
def test_defaults_cover_all_settings(name):
    config_class = get_config_class(name)
    assert config_class.get_defaults(DataShape(100, 10)).keys() == config_class.get_setting_types().keys()


def test_trainer_is_bound_to_its_config():
    config = get_config_class("ridge").from_shape(DataShape(100, 10), units=7)
    assert config.trainer.config is config


def test_config_class_exposes_trainer_class():
    config = get_config_class("ridge").from_shape(DataShape(100, 10))
    assert type(config).trainer is type(config.trainer)


@pytest.mark.parametrize(("key", "value"), [("epochs", 0), ("weight_decay", -1.0), ("learning_rate", math.inf)])
def test_validate_ranges_rejects_out_of_range_value(key, value):
    with pytest.raises(InputError, match=f"head.{key} must be"):
        validate_ranges({key: value}, get_config_class("mlp").get_setting_types())


@pytest.mark.slow
def test_configs_import_no_heavy_library():
    script = (
        "import sys; from tasks.heads import HEADS, base; [base.get_config_class(name) for name in HEADS];"
        "print(*{'torch', 'sklearn', 'lightgbm'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True).split() == []


@pytest.mark.usefixtures("toy_head")
class TestNewHead:
    def test_learns(self, toy_run):
        assert toy_run[1]["accuracy"] > 0.9

    def test_settings_are_parsed_and_stored(self, toy_run):
        assert yaml.safe_load((toy_run[0] / "settings.yaml").read_text())["head"] == {"name": "midpoint", "gain": 2}

    def test_stored_model_predicts(self, toy_run):
        assert orchestrator.load_model(toy_run[0]).evaluate("test.csv")["accuracy"] > 0.9

    def test_run_can_be_extended(self, toy_run):
        assert orchestrator.extend(toy_run[0], 2, "longer", workers=0)["columns"] == 8

    def test_dry_run_prints_defaults(self, capsys):
        main(["train", "train.csv", "--head", "midpoint", "--out", "run", "--workers", "0", "--dry-run"])
        assert "gain 0.16" in capsys.readouterr().out

    @pytest.mark.parametrize(("key", "message"), [("gain", "must be above 0"), ("hidden", "head.hidden")])
    def test_invalid_setting_is_rejected(self, key, message):
        with pytest.raises(InputError, match=message):
            train_small_model(head="midpoint", settings={f"head.{key}": 0})

    @pytest.mark.slow
    def test_baselines_run(self):
        assert train_small_model(head="midpoint", baselines=True)["baselines"]["lda"]["accuracy"] > 0.9

    @pytest.mark.slow
    def test_sweep_can_be_reported(self):
        options = {"head": "midpoint", "workers": 0, "settings": {"tracking.enabled": False, "data.folds": 0}}
        orchestrator.sweep("train.csv", {"head.gain": [1, 3]}, out="grid", **options)
        main(["report", "grid"])
        assert Path("grid/report.html").exists()

    @pytest.mark.slow
    def test_trains_on_ray_actors(self, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
        train_small_model(head="midpoint", workers=1, columns_per_actor=4, settings={"data.folds": 0})
        assert len({row["actor"] for row in read_csv_rows("run/columns.csv")}) == 2
