"""Resolve an MLflow model URI to a local model directory."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.options import TrackingOptions
from tasks.storage.paths import PathLike

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REGISTRY_PREFIX = "models:/"
_RUN_PREFIX = "runs:/"


def is_model_uri(path: object) -> bool:
    """Return whether `path` has the form models:/NAME/VERSION, models:/NAME@ALIAS or runs:/RUN_ID/model."""
    return isinstance(path, str) and path.startswith((_REGISTRY_PREFIX, _RUN_PREFIX)) and "://" not in path


def resolve_model_path(path: PathLike, tracking_uri: str | None = None) -> PathLike:
    """Return the directory of a model URI, or any other `path` unchanged.

    Remote artifacts are downloaded to a directory that lasts until exit, because a model reads its backbone lazily.
    """
    if not is_model_uri(path):
        return path
    from orchestrator.tracking.store import TrackingStore, is_local_uri

    store = TrackingStore(TrackingOptions(uri=tracking_uri))
    with store.translate_errors(f"cannot load {path} from {store}"):
        uri = _resolve_artifact_uri(store.client, str(path))
        if is_local_uri(uri):
            return store.fetch_artifact(uri)
        directory = tempfile.mkdtemp(prefix="manyheads-model-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        return store.fetch_artifact(uri, Path(directory))


def _resolve_artifact_uri(client: "MlflowClient", uri: str) -> str:
    """Return the location of a model's files. MLflow's own resolution of models:/ reads the process-wide store."""
    if uri.startswith(_RUN_PREFIX):
        run_id, _, path = uri.removeprefix(_RUN_PREFIX).partition("/")
        return f"{client.get_run(run_id).info.artifact_uri}/{path}"
    if not uri.startswith(_REGISTRY_PREFIX):
        return uri
    name, _, version = uri.removeprefix(_REGISTRY_PREFIX).partition("/")
    if not version and "@" not in name:
        return str(client.get_logged_model(name).artifact_location)
    if not version:
        name, alias = name.rsplit("@", 1)
        version = client.get_model_version_by_alias(name, alias).version
    elif not version.isdigit():
        version = _find_latest_version(client, name, version)
    return _resolve_artifact_uri(client, client.get_model_version_download_uri(name, version))


def _find_latest_version(client: "MlflowClient", name: str, stage: str) -> str:
    """Return the highest version in `stage`, which is `latest` for any stage."""
    candidates = client.get_registered_model(name).latest_versions or []
    versions = [int(item.version) for item in candidates if stage.lower() in ("latest", item.current_stage.lower())]
    if not versions:
        raise ValueError(f"the model {name!r} has no version {stage!r}")
    return str(max(versions))
