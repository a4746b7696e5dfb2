"""Log runs and sweeps to MLflow, and read them back.

Results are logged from files that are already on disk, so an outage loses nothing. The sidecar imports this module, so
it must not import NumPy or the pipeline.
"""

import json
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from orchestrator.tracking.store import TrackingStore, is_local_uri
from tasks.runtime.run_progress import MetricPoint
from tasks.storage.paths import StoragePath, get_local_path

HEARTBEAT_TIMEOUT_SECONDS = 900
_HEARTBEAT_TAG = "manyheads.heartbeat"
_KEY_TAG = "manyheads.key"
_COLUMN_TABLE = "columns.json"
# These settings may differ between attempts at one run. MLflow's params are immutable, so they are logged as tags.
_MUTABLE_PREFIXES = ("out", "compute.", "tracking.", "data.train", "data.test", "code.extend", "grid.")


class ModelFlavor(NamedTuple):
    """What makes a model/ directory an MLflow model."""

    mlmodel: dict[str, Any]  # The keys of the MLmodel file that do not depend on the MLflow run.
    files: dict[str, bytes]  # The other files, by relative path.

    def write(self, directory: Path, run_id: str) -> None:
        """Write MLmodel and the other files to `directory`."""
        from mlflow.models import Model

        (directory / "MLmodel").write_text(yaml.safe_dump(Model("model", run_id).to_dict() | self.mlmodel), "utf-8")
        for name, content in self.files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content)


class RunRecord(NamedTuple):
    """What is logged of a finished run. The driver builds it from the run's files."""

    directory: StoragePath
    file_names: Sequence[str]  # The artifacts, relative to `directory`.
    metrics: dict[str, Any]  # By dotted key. Values that are not numbers are ignored.
    params: dict[str, Any]  # By dotted key.
    data_digest: str
    column_table: str  # As JSON.
    flavor: ModelFlavor


class OpenRun(NamedTuple):
    """The state of an MLflow run when it was opened."""

    run_id: str
    experiment_id: str
    start_time: int  # The timestamp of every result, so that MLflow deduplicates values from an earlier attempt.
    is_logged: bool


@dataclass(frozen=True)
class MlflowRunWriter:
    """Idempotent writes to the MLflow run with the tag `key`. Any process can make or repeat each of them."""

    store: TrackingStore
    name: str
    key: str
    settings: Mapping[str, Any]  # By dotted key.
    program_name: str  # Without its arguments, which may contain a secret.
    start_time: float

    def open_run(self, parent_run_id: str | None, heartbeat_time: float) -> OpenRun:
        """Create the run, or resume the run of an earlier attempt."""
        client = self.store.client
        existing_run = self._find_run(self.store.experiment_id)
        heartbeat = {_HEARTBEAT_TAG: _format_time(heartbeat_time)}
        source_tags = {"mlflow.source.name": self.program_name, "mlflow.source.type": "LOCAL"}
        initial_tags = {_KEY_TAG: self.key, "manyheads.version": version("manyheads"), **source_tags, **heartbeat}
        start_time = int(1000 * self.start_time)
        info = (existing_run or client.create_run(self.store.experiment_id, start_time, initial_tags, self.name)).info
        run = OpenRun(str(info.run_id), str(info.experiment_id), info.start_time, is_logged=info.status == "FINISHED")
        tags = {"mlflow.parentRunId": parent_run_id} if parent_run_id else {}
        if run.is_logged:
            client.log_batch(run.run_id, tags=_build_tags(tags))
            return run
        tags |= {key: value for key, value in self.settings.items() if key.startswith(_MUTABLE_PREFIXES)}
        client.log_batch(run.run_id, params=_build_params(self.settings), tags=_build_tags(tags | heartbeat))
        if existing_run:
            client.update_run(run.run_id, "RUNNING")
        return run

    def log_progress(
        self, run: OpenRun, points: Sequence[MetricPoint], tags: Mapping[str, str], heartbeat_time: float
    ) -> bool:
        """Log `points` and `tags`, and return True. The step of a time series is the second since the run's start."""
        from mlflow.entities import Metric

        metrics = []
        for key, value, timestamp, step in points:
            milliseconds = int(1000 * timestamp)
            step = max(0, milliseconds - run.start_time) // 1000 if step is None else step
            metrics.append(Metric(re.sub(r"[^\w. /-]", "_", key), value, milliseconds, step))
        all_tags = {**tags, _HEARTBEAT_TAG: _format_time(heartbeat_time)}
        self.store.client.log_batch(run.run_id, metrics, tags=_build_tags(all_tags))
        return True

    def end_run(self, status: str, exit_time: float) -> bool:
        """Set the `status` of the run and its children, where they are still running, and return True.

        A run with a heartbeat after `exit_time` belongs to a later attempt, and is left running.
        """
        self.store.require_database()
        run = self._find_run(self.store.find_experiment_id())
        if run and status == "KILLED":
            self._end_running_runs(f"tags.`mlflow.parentRunId` = '{run.info.run_id}'", status, exit_time)
        if run and _is_abandoned(run, exit_time):
            self.store.client.set_terminated(run.info.run_id, status)
        return True

    def end_abandoned_runs(self) -> None:
        """Mark the experiment's runs whose heartbeat has timed out as KILLED. Their machine may have been lost."""
        self._end_running_runs(f"tags.`{_HEARTBEAT_TAG}` != ''", "KILLED", time.time() - HEARTBEAT_TIMEOUT_SECONDS)

    def log_summary(self, run: OpenRun, metrics: Mapping[str, Any], paths: Sequence[StoragePath], status: str) -> bool:
        """Log `metrics` and the files at `paths`, end the run with `status`, and return True."""
        client = self.store.client
        client.log_batch(run.run_id, _build_metrics(metrics, run))
        for path in paths:
            client.log_artifact(run.run_id, str(get_local_path(path)))
        client.set_terminated(run.run_id, status)
        return True

    def log_results(self, run: OpenRun, record: RunRecord) -> bool:
        """Log `record`, end the run, and return True. Metrics go first, because they need no artifact store."""
        client = self.store.client
        client.log_batch(run.run_id, _build_metrics(record.metrics, run), _build_params(record.params))
        self._log_dataset(run.run_id, record)
        # These two calls replace `log_table`, which would append to an earlier attempt's table.
        client.log_text(run.run_id, record.column_table, _COLUMN_TABLE)
        client.set_tag(run.run_id, "mlflow.loggedArtifacts", json.dumps([{"path": _COLUMN_TABLE, "type": "table"}]))
        with tempfile.TemporaryDirectory() as flavor_directory:
            record.flavor.write(Path(flavor_directory), run.run_id)
            client.log_artifacts(run.run_id, flavor_directory, "model")
            for name in record.file_names:
                path = get_local_path(record.directory / name)
                client.log_artifact(run.run_id, str(path), name.rpartition("/")[0] or None)
            model_names = [name.removeprefix("model/") for name in record.file_names if name.startswith("model/")]
            self._log_model(run.run_id, flavor_directory, record.directory / "model", model_names)
        client.set_terminated(run.run_id, "FINISHED")
        return True

    def _find_run(self, experiment_id: str) -> Any:
        query = f"tags.`{_KEY_TAG}` = '{self.key}'"
        return next(iter(self.store.client.search_runs([experiment_id], query, max_results=1)), None)

    def _end_running_runs(self, query: str, status: str, exit_time: float) -> None:
        client = self.store.client
        for run in client.search_runs([self.store.experiment_id], f"{query} and attributes.status = 'RUNNING'"):
            if _is_abandoned(run, exit_time):
                client.set_terminated(run.info.run_id, status)

    def _log_dataset(self, run_id: str, record: RunRecord) -> None:
        from mlflow import MlflowException
        from mlflow.entities import Dataset, DatasetInput, InputTag

        uri = str(record.params["data.train"])
        name = uri.rstrip("/").rpartition("/")[2]
        source_type = "s3" if uri.startswith("s3://") else "local"
        profile = json.dumps({"num_rows": record.params["training_rows"]})
        dataset = Dataset(name, record.data_digest, source_type, json.dumps({"uri": uri}), None, profile)
        inputs = [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])]
        try:
            self.store.client.log_inputs(run_id, inputs)
        except MlflowException as error:
            # MLflow selects the dataset and then inserts it, so a concurrent run can violate its unique constraint,
            # which MLflow reports as BAD_REQUEST. The second call finds the row that the other run committed.
            if error.error_code != "BAD_REQUEST":
                raise
            self.store.client.log_inputs(run_id, inputs)

    def _log_model(self, run_id: str, flavor_directory: str, directory: StoragePath, names: Sequence[str]) -> None:
        """Create a logged model, which MLflow's UI lists and registers, or complete that of an earlier attempt."""
        from mlflow.entities import LoggedModelOutput

        client = self.store.client
        existing = client.search_logged_models([self.store.experiment_id], f"source_run_id = '{run_id}'")
        model = existing[0] if existing else client.create_logged_model(self.store.experiment_id, "model", run_id)
        client.log_model_artifacts(model.model_id, flavor_directory)
        for name in names:
            path = get_local_path(directory / name)
            client.log_model_artifact(model.model_id, str(path), name.rpartition("/")[0] or None)
        client.finalize_logged_model(model.model_id, "READY")
        outputs = client.get_run(run_id).outputs if existing else None
        if not (outputs and outputs.model_outputs):
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])


def fetch_finished_runs(store: TrackingStore, file_names: list[str], directory: Path) -> list[tuple[str, Path]]:
    """Return the name and a local artifact directory of each finished run that has a model.

    If a run's artifacts are remote, `file_names` are downloaded to a subdirectory of `directory`.
    """
    with store.translate_errors(f"cannot read {store}"):
        experiment_id = store.find_experiment_id()
        query = f"attributes.status = 'FINISHED' and metrics.model_bytes > 0 and tags.`{_KEY_TAG}` != ''"
        page = store.client.search_runs([experiment_id], query)
        runs = list(page)
        while page.token:
            page = store.client.search_runs([experiment_id], query, page_token=page.token)
            runs += page
        return [_fetch_artifacts(store, run.info, file_names, directory / run.info.run_id) for run in runs]


def attach_artifact(store: TrackingStore, run_id: str, path: Path) -> None:
    """Add the file at `path` to an existing run. A failure becomes a warning."""
    with store.warn_on_error(f"{path.name} is saved, but not logged to {store}"), store.redact_log_records():
        store.require_database()
        store.client.log_artifact(run_id, str(path))


def _fetch_artifacts(store: TrackingStore, info: Any, file_names: list[str], directory: Path) -> tuple[str, Path]:
    run_name = f"{info.run_name} ({info.run_id[:6]})"
    if is_local_uri(info.artifact_uri):
        return run_name, store.fetch_artifact(info.artifact_uri)
    for name in file_names:
        store.fetch_artifact(f"{info.artifact_uri}/{name}", (directory / name).parent)
    return run_name, directory


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")


def _is_abandoned(run: Any, exit_time: float) -> bool:
    """Return whether `run` is RUNNING, and has no heartbeat after `exit_time`."""
    return bool(run.info.status == "RUNNING" and run.data.tags.get(_HEARTBEAT_TAG, "") <= _format_time(exit_time))


def _build_tags(tags: Mapping[str, Any]) -> list[Any]:
    from mlflow.entities import RunTag

    return [RunTag(key, str(value)) for key, value in tags.items()]


def _build_params(settings: Mapping[str, Any]) -> list[Any]:
    """Convert the immutable settings. One that depends on the data is None at first, and is logged with the results."""
    from mlflow.entities import Param

    immutable = {key: value for key, value in settings.items() if not key.startswith(_MUTABLE_PREFIXES)}
    return [Param(key, str(value)) for key, value in immutable.items() if value is not None]


def _build_metrics(values: Mapping[str, Any], run: OpenRun) -> list[Any]:
    from mlflow.entities import Metric

    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    return [Metric(key, float(value), run.start_time, 0) for key, value in numbers.items()]
