"""Fixtures and settings that all tests share."""

import logging
import os

import hypothesis
import numpy as np
import pytest

from tasks.encoders.backbone import Backbone
from tasks.runtime.logs import logger
from tests.samples import write_blobs

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # The CLI sets this too, before torch is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.
# Behind a caching proxy this timeout is often set to years, and the hub's HTTP client overflows beyond 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

hypothesis.settings.register_profile(
    "deterministic",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("deterministic")


def isolate_environment(monkeypatch, directory):
    """Use `directory` as the working directory, and for the cache and the MLflow database."""
    monkeypatch.chdir(directory)
    monkeypatch.setenv("MANYHEADS_CACHE", str(directory / "cache"))
    monkeypatch.setenv("MANYHEADS_LOCAL", str(directory / "local"))
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
    for name in [name for name in os.environ if name.startswith(("RAY_ADDRESS", "MLFLOW_EXPERIMENT"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", autouse=True)
def module_directory(tmp_path_factory):
    """The isolated working directory in which module-scoped fixtures run."""
    directory = tmp_path_factory.mktemp("module")
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate_environment(monkeypatch, directory)
        yield directory


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Give each test its own working directory, cache and MLflow database."""
    isolate_environment(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def default_logger():
    """Reset the handlers and the level that an earlier call of the CLI's `main` set."""
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def weights():
    """The path of the default backbone's weights."""
    return Backbone().fetch_weights_file()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def blobs(tmp_path):
    """Write train.csv and test.csv, with five well-separated classes, to the working directory."""
    write_blobs(tmp_path / "train.csv", rows_per_class=40, seed=1)
    write_blobs(tmp_path / "test.csv", rows_per_class=10, seed=2)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """A MinIO server behind a proxy that can inject failures."""
    from tests.s3_server import start_s3_server  # The GPU tests run without boto3.

    with start_s3_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket_url(s3_server, monkeypatch):
    """The URL of an empty bucket, whose credentials are in the environment."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.is_failing = False
    return s3_server.create_bucket()
