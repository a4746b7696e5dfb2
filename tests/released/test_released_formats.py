"""Models of each input format and head, and a logged MLflow model, as store_formats.py stored them with b8f1a3f."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet

from orchestrator.config.experiment import Experiment
from orchestrator.config.parsing import parse_settings
from orchestrator.pipeline.extension import build_extension_settings
from orchestrator.pipeline.preparation import scan_inputs
from tasks.model.manifest import ModelManifest
from tests.released import store_formats

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def archive_directory(module_directory):
    with tarfile.open(Path(__file__).with_name("b8f1a3f-formats.tar.xz")) as archive:
        archive.extractall(module_directory, filter="data")
    return module_directory


@pytest.fixture(autouse=True)
def enter_archive_directory(archive_directory, isolated_environment, monkeypatch):
    monkeypatch.chdir(archive_directory)


@pytest.mark.parametrize("name", store_formats.RUNS)
def test_stored_model_predicts_as_before(name):
    actual = store_formats.predict_run(name, name)
    expected = parquet.read_table(f"{name}-predictions.parquet")
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), atol=1e-4)  # Processors round differently.


@pytest.mark.parametrize("name", ["image-list", "image-parquet", "webdataset"])
def test_stored_feature_cache_is_reused(name, tmp_path):
    assert store_formats.train_run(name, tmp_path / "run")["images_extracted"] == 0


def test_logged_mlflow_model_predicts_as_before(monkeypatch):
    import mlflow

    monkeypatch.syspath_prepend(".")  # Restores sys.path, to which MLflow adds the model's code.
    actual = mlflow.pyfunc.load_model("logged/model").predict(pd.read_csv("mixed.csv").drop(columns="label"))
    expected = parquet.read_table("trees-predictions.parquet")
    assert actual["label"].tolist() == expected["label"].to_pylist()
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-4)


def test_extended_text_run_keeps_its_ngrams(tmp_path):
    settings = build_extension_settings("ngrams", 1, tmp_path / "run", data="texts.csv")
    manifest = scan_inputs(parse_settings(Experiment, settings))
    assert manifest.train.schema.types == ModelManifest.read(Path("ngrams/model")).schema.types
