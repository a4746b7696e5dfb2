"""The logged model, through MLflow's loader, registry and scoring server."""

import ast
import base64
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

from orchestrator import load_model
from orchestrator.tracking import pyfunc
from tests.fault_injection import wait_until
from tests.local_cluster import find_free_port
from tests.samples import REPOSITORY_ROOT, train_small_model, write_images

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database")]

# Predicts in an application that has its own tasks.py, with the training dependencies blocked.
ISOLATED_SCRIPT = """
import sys, mlflow, pandas, tasks
sys.modules.update(dict.fromkeys("orchestrator codebooks torch ray gurobipy highspy networkx lightgbm duckdb".split()))
print(*mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_csv("test.csv"))["label"])
assert sys.modules["tasks"].IS_APPLICATION
"""


def log_model(data="train.csv", head="ridge", **options):
    """Train a run in ./run, and return the URI of its logged model."""
    metrics = train_small_model(data, head=head, settings={"tracking.enabled": True}, **options)
    return f"runs:/{metrics['mlflow_run_id']}/model"


def predict_labels(data):
    return load_model("run").predict(data)["label"].to_pylist()


@contextmanager
def serve_model(uri):
    """Yield a function that posts a JSON body to `mlflow models serve`, and returns the predictions."""
    port = find_free_port()
    scripts = Path(sys.executable).parent
    command = [scripts / "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"PATH": f"{scripts}:{os.environ['PATH']}"}
    server = subprocess.Popen(command, env=environment, start_new_session=True)

    def post_request(body):
        assert server.poll() is None
        with suppress(ConnectionError):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("POST", "/invocations", json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    try:
        yield lambda body: wait_until(lambda: post_request(body))["predictions"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def assert_predictions_equal(records, expected_table):
    expected = expected_table.drop_columns("id").to_pandas()
    pd.testing.assert_frame_equal(pd.DataFrame(records), expected, check_dtype=False, atol=1e-4)


def test_server_of_a_registered_table_model_matches_predict(blobs):
    mlflow.register_model(log_model(), "blobs")
    frame = pd.read_csv("test.csv").round().astype(dict.fromkeys(["f0", "f1"], int))
    with serve_model("models:/blobs/1") as request_predictions:
        records = request_predictions({"dataframe_split": frame.to_dict("split"), "params": {"top_k": 2}})
    assert_predictions_equal(records, load_model("run").predict(frame, top_k=2))


def test_server_of_an_image_model_matches_predict_and_returns_nulls_for_unreadable_images():
    write_images("images", 5)
    inputs = [{"image": base64.b64encode(path.read_bytes()).decode()} for path in sorted(Path("images").glob("*/*"))]
    with serve_model(log_model("images", backbone="pixels", size=16)) as request_predictions:
        records = request_predictions({"dataframe_records": inputs})
        mixed_records = request_predictions({"dataframe_records": [{"image": "AAAA"}, inputs[0]]})
    assert_predictions_equal(records, load_model("run").predict("images"))
    assert mixed_records[0] == {"label": None, "probability": None}
    assert mixed_records[1]["label"] == "across"


def post_inputs(uri, inputs):
    """Return the predictions of the scoring server's request handler for the JSON field `inputs`."""
    model = mlflow.pyfunc.load_model(uri)
    body = json.dumps({"inputs": inputs})
    response = scoring_server.invocations(body, "application/json", model, model.metadata.get_input_schema())
    return [record["label"] for record in json.loads(response.response)["predictions"]]


def test_inputs_field_is_a_batch_of_texts():
    frame = pd.DataFrame({"text": [f"{word} number {index}" for index in range(30) for word in ("invoice", "cable")]})
    uri = log_model((frame, ["billing", "hardware"] * 30), head="svm")
    assert post_inputs(uri, ["invoice parcel", "cable"]) == ["billing", "hardware"]


def test_inputs_field_is_a_batch_of_categories():
    frame = pd.DataFrame({"kind": ["a", "b"] * 30, "size": ["s", "m", "l"] * 20})
    uri = log_model((frame, ["first", "second"] * 30))
    assert post_inputs(uri, {"kind": ["b", "a"], "size": ["s", "s"]}) == ["second", "first"]
    with pytest.raises(mlflow.MlflowException, match="differ in length"):
        post_inputs(uri, {"kind": ["b", "a"], "size": ["s"]})


def test_one_token_list_is_one_row():
    frame = pd.DataFrame({"tokens": [[word, f"n{index}"] for index in range(30) for word in ("invoice", "cable")]})
    uri = log_model((frame, ["billing", "hardware"] * 30), head="svm")
    assert post_inputs(uri, [["cable", "n1"]]) == ["hardware"]


def test_inputs_field_is_a_batch_of_base64_images():
    write_images("images", 5)
    inputs = [base64.b64encode(path.read_bytes()).decode() for path in sorted(Path("images").glob("*/*"))]
    assert post_inputs(log_model("images", backbone="pixels", size=16), inputs) == predict_labels("images")


def test_signature_is_in_the_format_that_mlflow_writes():
    frame = pd.DataFrame({"x": np.arange(60.0)})
    train_small_model((frame, np.arange(60)[:, None] % [2, 3] == 0), head="ridge")
    actual = pyfunc.build_flavor(Path("run/model")).mlmodel["signature"]
    expected = mlflow.models.ModelSignature.from_dict(actual).to_dict()
    assert list(map(json.loads, actual.values())) == list(map(json.loads, expected.values()))


def test_requirements_are_pinned_and_exclude_training_packages(blobs):
    lines = Path(mlflow.pyfunc.get_model_dependencies(log_model(head="mlp"))).read_text().splitlines()
    versions = dict(line.split("==") for line in lines)
    assert versions.keys() & {"numpy", "manyheads", "torch", "ray", "gurobipy", "highspy"} == {"numpy"}


def test_array_model_accepts_another_dtype(rng):
    features = rng.normal(size=(60, 4))
    predictions = mlflow.pyfunc.load_model(log_model((features, features.argmax(1)))).predict(
        features.astype("float32")
    )
    expected = load_model("run").predict(features)["probability"].to_pylist()
    assert predictions["probability"].tolist() == pytest.approx(expected, abs=1e-4)


def test_table_model_accepts_unprocessed_rows():
    columns = {"kind": ["a", "b", None] * 20, "on": "2020-01-13", "x": [1.5, None, 2, 7] * 15, "n": np.arange(60) ** 2}
    frame = pd.DataFrame(columns)
    model = mlflow.pyfunc.load_model(log_model((frame, np.arange(60) % 3)))
    reordered = frame[:6].assign(kind=["a", "b", None, "new", "a", "b"]).iloc[:, ::-1]
    retyped = reordered.astype({"x": np.float32}).assign(on=pd.to_datetime(reordered.on))
    for rows in (reordered, retyped, reordered[2:3], reordered[1:2]):
        assert model.predict(rows)["label"].tolist() == predict_labels(rows)


def test_multi_label_model_returns_label_sets(rng):
    features = rng.normal(size=(100, 3))
    predictions = mlflow.pyfunc.load_model(log_model((features, features > 0))).predict(np.array([[2.0, -2, 2]]))
    assert sorted(predictions["labels"][0]) == [0, 2]


@pytest.mark.parametrize("head", ["mlp", "trees"])
def test_logged_model_predicts_without_manyheads_ray_solvers_or_torch(head, blobs):
    run = mlflow.MlflowClient().get_run(log_model(head=head).split("/")[1])
    command = [sys.executable, "-c", ISOLATED_SCRIPT, f"models:/{run.outputs.model_outputs[0].model_id}"]
    Path("tasks.py").write_text("IS_APPLICATION = True")
    environment = os.environ | {"PYTHONPATH": "", "XDG_CACHE_HOME": "tasks.py"}  # Numba cannot write its cache there.
    assert subprocess.check_output(command, text=True, env=environment).split() == predict_labels("test.csv")


def test_logged_models_in_one_process_run_their_own_code(blobs, monkeypatch, request):
    first_uri = log_model()
    for package in ("codebooks", "tasks"):
        shutil.copytree(REPOSITORY_ROOT / package, Path("release", package), ignore=shutil.ignore_patterns("*.pyc"))
    with Path("release/tasks/model/model.py").open("a") as file:
        file.write("Model.release = 'next'")
    monkeypatch.setattr("codebooks.__file__", "release/codebooks/__init__.py")
    pyfunc._build_code_archive.cache_clear()
    request.addfinalizer(pyfunc._build_code_archive.cache_clear)
    models = [mlflow.pyfunc.load_model(uri)._model_impl.model for uri in (first_uri, log_model(out="next"))]
    assert [getattr(model, "release", None) for model in models] == [None, "next"]


def test_logged_code_names_no_module_outside_its_package():
    _, content = pyfunc._build_code_archive()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        nodes = [node for name in archive.namelist() for node in ast.walk(ast.parse(archive.read(name)))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in names} & {"numpy", "tasks", "codebooks", "orchestrator"} == {"numpy"}


@pytest.mark.parametrize("data", ["train.csv", "images"])
def test_loader_copy_of_an_earlier_release_works_with_the_installed_package(data, blobs):
    write_images("images", 5)
    train_small_model(data, head="ridge", backbone="pixels" if data == "images" else None)
    images = pd.DataFrame({"image": [path.read_bytes() for path in sorted(Path("images").glob("*/*"))]})
    loader = runpy.run_path(str(Path(__file__).with_name("loader_b8f1a3f.txt")))
    predictions = loader["_load_pyfunc"]("run/model").predict(images if data == "images" else pd.read_csv(data))
    assert predictions["label"].tolist() == predict_labels(data)


def test_model_that_names_the_installed_loader_module_loads(blobs):
    train_small_model(head="ridge")
    flavor = {"loader_module": "orchestrator.tracking.serving"}
    mlflow.models.Model().add_flavor("python_function", **flavor).save("run/model/MLmodel")
    predictions = mlflow.pyfunc.load_model("run/model").predict(pd.read_csv("test.csv"))
    assert predictions["label"].tolist() == predict_labels("test.csv")
