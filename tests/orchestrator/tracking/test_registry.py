"""Loading a model by its MLflow URI."""

from pathlib import Path

import pytest
from mlflow import MlflowClient

from manyheads import InputError, load_model
from tests.samples import train_small_model, write_blobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def registry(module_directory, empty_database):
    """The URI of a store in which the model "blobs" has one version, the id of its run, and its fingerprint."""
    (module_directory / "other.db").write_bytes(empty_database.read_bytes())
    uri = f"sqlite:///{module_directory / 'other.db'}"
    write_blobs(module_directory / "train.csv", 10, seed=1)
    paths = module_directory / "train.csv", module_directory / "run"
    run_id = train_small_model(*paths, {"tracking.enabled": True}, head="ridge", tracking_uri=uri)["mlflow_run_id"]
    client = MlflowClient(uri)
    model_id = client.get_run(run_id).outputs.model_outputs[0].model_id
    client.create_registered_model("blobs")
    client.create_model_version("blobs", f"runs:/{run_id}/model", run_id)
    with pytest.MonkeyPatch.context() as monkeypatch:  # The registry looks up a logged model in the default store.
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        client.create_model_version("blobs", f"models:/{model_id}", run_id)
    client.set_registered_model_alias("blobs", "champion", "2")
    return uri, run_id, load_model(module_directory / "run").compute_fingerprint()


@pytest.mark.parametrize(
    "model_uri",
    ["models:/blobs/1", "models:/blobs/2", "models:/blobs/latest", "models:/blobs@champion", "runs:/{}/model"],
)
def test_uri_loads_the_trained_model(model_uri, registry):
    uri, run_id, fingerprint = registry
    assert load_model(model_uri.format(run_id), tracking_uri=uri).compute_fingerprint() == fingerprint


@pytest.mark.parametrize("model_uri", ["models:/blobs/3", "models:/blobs/Production", "models:/blobs@other"])
def test_missing_version_is_an_input_error(model_uri, registry):
    with pytest.raises(InputError, match=f"cannot load {model_uri}"):
        load_model(model_uri, tracking_uri=registry[0])


def test_missing_store_is_not_created():
    with pytest.raises(InputError, match="set `tracking_uri`"):
        load_model("models:/blobs/1", tracking_uri="sqlite:///missing.db")
    assert not Path("missing.db").exists()
