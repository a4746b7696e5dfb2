"""The MLflow store and experiment of a command, and the atomic creation of a SQLite database.

The sidecar imports this module, so it must not import NumPy or the pipeline.
"""

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock

from codebooks import InputError
from orchestrator.config.credentials import get_public_address, redact_secrets
from orchestrator.config.options import TrackingOptions
from orchestrator.config.parsing import is_in_ray_working_directory
from orchestrator.tracking.sidecar import Sidecar, import_mlflow, set_mlflow_environment, stop_sidecar
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE_PREFIX = "sqlite:///"
_DEFAULT_URI = "sqlite:///mlflow.db"
_RAM_DISK = "/dev/shm"
# Without this tag, MLflow's UI shows the experiment as a GenAI experiment.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class TrackingStore:
    """A lazily connected MLflow store and experiment. Its `str` is the URI without secrets.

    In a Ray job, the default database is placed beside the output directory `out`. The defaults follow the calling
    thread's MLflow state: the tracking URI, the active experiment, and the active run, which becomes `parent_run_id`.
    """

    def __init__(self, settings: TrackingOptions, out: StoragePath | None = None) -> None:
        self.enabled = settings.enabled
        self.experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "manyheads"
        self._artifact_location = settings.artifacts
        default_uri = os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT_URI
        # Stored settings and jobs contain the URI without credentials. The environment supplies them.
        self.uri = default_uri if settings.uri in (None, "", get_public_address(default_uri)) else str(settings.uri)
        if self.enabled and self.uri == _DEFAULT_URI and is_in_ray_working_directory(Path.cwd()):
            directory = out.absolute().parent if isinstance(out, Path) else Path.home()
            self.uri = _format_database_uri(directory / "mlflow.db")
            logger.info(f"tracking in {self}, because Ray deletes the job's working directory")
        self.parent_run_id: str | None = None
        self._active_experiment_id: str | None = None
        if self.uri == default_uri:  # Ids are valid only in the store that MLflow itself uses.
            self.parent_run_id, experiment_id = _get_active_ids()
            self._active_experiment_id = None if settings.experiment else experiment_id
        set_mlflow_environment()
        if not self.enabled:
            stop_sidecar()

    def __str__(self) -> str:
        return get_public_address(self.uri)

    @cached_property
    def client(self) -> "MlflowClient":
        """The client. The first access creates a missing SQLite database."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        with self._lock_database():
            if self._database_path:
                _create_database(self._database_path)
            return MlflowClient(self.uri)

    @cached_property
    def experiment_id(self) -> str:
        """The experiment's id. The first access creates a missing experiment."""
        from mlflow import MlflowException

        if self._active_experiment_id:
            return self.find_experiment_id()
        client = self.client
        location = self._artifact_location
        if location is None and self._database_path and self._database_path.parent != Path.cwd():
            location = str(self._database_path.with_name("mlruns"))  # A job's working directory may be temporary.
        with self._lock_database():
            if client.get_experiment_by_name(self.experiment) is None:
                try:
                    return client.create_experiment(self.experiment, location, _EXPERIMENT_TAGS)
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # A concurrent run has created it.
                        raise
        return self.find_experiment_id()

    def find_experiment_id(self) -> str:
        """Return the experiment's id, or raise `InputError` if the experiment is missing or deleted."""
        if self._active_experiment_id:
            self.experiment = self.client.get_experiment(self._active_experiment_id).name
        experiment = self.client.get_experiment_by_name(self.experiment)
        if experiment is None:
            raise InputError(f"{self} has no experiment named {self.experiment!r}")
        if experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"the experiment {self.experiment!r} is deleted: run `mlflow experiments restore --experiment-id "
                f"{experiment.experiment_id}` on that store, or change `tracking.experiment`"
            )
        return str(experiment.experiment_id)

    @property
    def is_local(self) -> bool:
        """Whether the store is a SQLite database."""
        return self.uri.startswith(_SQLITE_PREFIX)

    def preload_mlflow(self) -> None:
        """Import MLflow while Ray starts. Skip this for a server, whose credentials would be read from Ray's HOME."""
        if self.enabled and self.is_local and not Sidecar.current:
            import_mlflow()

    def require_database(self) -> None:
        """Raise `InputError` if the SQLite database is missing, so that a read does not create an empty one."""
        if self._database_path and not self._database_path.exists():
            raise InputError(f"{self._database_path} does not exist: set `tracking.uri`")

    def fetch_artifact(self, uri: str, directory: Path | None = None) -> Path:
        """Download the file or directory at `uri` into `directory`. A local one needs none, and is then not copied."""
        from mlflow.artifacts import download_artifacts

        destination = str(directory) if directory else None
        return Path(download_artifacts(uri.rstrip("/"), dst_path=destination, tracking_uri=self.uri))

    def call_or_warn[Result](self, warning: str | None, function: Callable[[], Result]) -> Result | None:
        """Return the result of the write `function`. If it fails, log any `warning` and return None."""
        with self.warn_on_error(warning), self.redact_log_records():
            return function()
        return None

    @contextmanager
    def translate_errors(self, message: str) -> Iterator[None]:
        """Raise `InputError` with `message` and the cause if the block, which reads the store, fails."""
        self.require_database()
        try:
            with self.redact_log_records():
                yield
        except InputError:
            raise
        except Exception as error:  # Each database driver and artifact store has its own exception types.
            raise InputError(f"{message}: {self.describe_error(error)}") from None

    @contextmanager
    def warn_on_error(self, message: str | None) -> Iterator[None]:
        """Suppress any exception in the block, and log any `message` and the cause as a warning."""
        try:
            yield
        except Exception as error:
            if message:
                logger.warning(f"{message} ({self.describe_error(error)})")

    @contextmanager
    def redact_log_records(self) -> Iterator[None]:
        """Redact the URI's secrets from what MLflow and its HTTP client log in the block, such as retries."""
        importlib.import_module("mlflow")  # The import installs MLflow's log handler.

        def redact_record(record: logging.LogRecord) -> bool:
            record.msg = redact_secrets(record.getMessage(), self.uri)
            record.args = None
            return True

        filterers = [*logging.getLogger("mlflow").handlers, logging.getLogger("urllib3.connectionpool")]
        for filterer in filterers:
            filterer.addFilter(redact_record)
        try:
            yield
        finally:
            for filterer in filterers:
                filterer.removeFilter(redact_record)

    def describe_error(self, error: Exception) -> str:
        """Return the first line of the error's message, without secrets."""
        if isinstance(error, InputError):
            return str(error)
        return redact_secrets(str(error), self.uri).strip().partition("\n")[0] or type(error).__name__

    @cached_property
    def _database_path(self) -> Path | None:
        return get_database_path(self.uri)

    def _lock_database(self) -> AbstractContextManager[object]:
        """Return a lock, because processes that create or migrate one SQLite database concurrently crash."""
        if not self._database_path:
            return nullcontext()
        self._database_path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self._database_path}.lock")


def get_database_path(uri: str) -> Path | None:
    """Return the file of a SQLite URI, or None for any other store."""
    if not uri.startswith(_SQLITE_PREFIX):
        return None
    from sqlalchemy.engine import make_url

    name = make_url(uri).database or ":memory:"
    return None if name.startswith((":memory:", "file:")) else Path(name).resolve()


def is_local_uri(uri: str) -> bool:
    """Return whether the artifact `uri` is on this machine's file system."""
    return urlsplit(uri).scheme in ("", "file")


def get_system_metrics_interval() -> float | None:
    """Return the seconds between samples of system metrics, or None unless MLflow's own setting enables them."""
    if os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() not in ("true", "1"):
        return None
    text = os.environ.get("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL") or "10"
    try:
        return float(text)
    except ValueError:
        raise InputError(f"MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL must be in seconds, but is {text!r}") from None


def _get_active_ids() -> tuple[str | None, str | None]:
    """Return the ids of MLflow's active run and experiment. `set_experiment` and `mlflow run` set the variables."""
    if "mlflow" in sys.modules and (run := sys.modules["mlflow"].active_run()):
        return run.info.run_id, run.info.experiment_id
    return os.environ.get("MLFLOW_RUN_ID"), os.environ.get("MLFLOW_EXPERIMENT_ID")


def _format_database_uri(path: Path) -> str:
    from sqlalchemy.engine import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def _create_database(path: Path) -> None:
    """Create a missing database atomically. MLflow runs many migrations, and cannot resume an interrupted one."""
    from mlflow import MlflowClient

    if path.exists() and path.stat().st_size:
        return
    parent = _RAM_DISK if os.access(_RAM_DISK, os.W_OK) else None  # On a disk, each migration waits for fsync.
    partial_path = Path(f"{path}.partial")  # The caller holds the database's lock.
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        MlflowClient(_format_database_uri(Path(directory, "mlflow.db")))
        shutil.copyfile(Path(directory, "mlflow.db"), partial_path)
    Path(f"{path}-journal").unlink(missing_ok=True)  # SQLite would replay a deleted database's journal.
    partial_path.replace(path)
