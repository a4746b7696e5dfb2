"""Fixtures for the tests that log to MLflow."""

import shutil

import pytest
from mlflow import MlflowClient


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """The path of an MLflow database without runs. Its migrations take seconds, so they run once."""
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def database(empty_database, tmp_path):
    """Create the test's MLflow database as a copy of `empty_database`."""
    shutil.copyfile(empty_database, tmp_path / "mlflow.db")
