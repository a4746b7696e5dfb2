"""The tasks that predict or score one partition of an input."""

import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from tasks.model.evaluation import EvaluationTotals
from tasks.model.input_rows import InputReader, InputSummary
from tasks.model.model import MarginChunk, Model, OutputOptions
from tasks.model.prediction_parts import count_accepted_rows
from tasks.model.table_output import write_tables
from tasks.runtime.executor import Device
from tasks.runtime.logs import collect_warnings
from tasks.storage.paths import StoragePath

_worker_models: dict[str, Model] = {}  # The model of this worker's latest job, by the job's key.


class SharedModel:
    """The driver's model, which a worker unpickles once. It never reads the model's directory, which may change."""

    def __init__(self, model: Model) -> None:
        self._model: Model | None = model
        self._key = uuid.uuid4().hex
        self._serialized = np.empty(0, np.uint8)

    def __getstate__(self) -> dict[str, Any]:
        # Ray passes an array to each task without a copy.
        serialized = np.frombuffer(pickle.dumps(self._model), np.uint8) if self._model else self._serialized
        return {"_model": None, "_key": self._key, "_serialized": serialized}

    def load(self, device: Device) -> Model:
        """Return the model. On a worker, its heads are on `device`."""
        if self._model:
            return self._model
        if self._key not in _worker_models:
            _worker_models.clear()
            _worker_models[self._key] = pickle.loads(self._serialized.data)
            _worker_models[self._key].device = device.name
        return _worker_models[self._key]


class PartitionResult[Output](NamedTuple):
    """The output of a task, and what the driver reports about its partition."""

    output: Output
    summary: InputSummary
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class _ModelTask[Output]:
    shared_fields: ClassVar[tuple[str, ...]] = ("model", "reader", "options")

    model: SharedModel
    reader: InputReader
    partition: Any  # an argument of `InputReader.iter_rows`
    options: OutputOptions

    def run(self, device: Device) -> PartitionResult[Output]:
        model = self.model.load(device)
        summary = InputSummary()
        with collect_warnings() as warnings:
            chunks = model.iter_margins(self.partition, self.reader, device, summary)
            output = self._process_chunks(model, chunks, summary)
        return PartitionResult(output, summary, warnings)

    def _process_chunks(self, model: Model, chunks: Iterator[MarginChunk], summary: InputSummary) -> Output:
        raise NotImplementedError

    def _iter_tables(self, model: Model, chunks: Iterator[MarginChunk], summary: InputSummary) -> Iterator[pa.Table]:
        for chunk in chunks:
            table = model.build_table(chunk, self.options)
            summary.accepted_count += count_accepted_rows(table)
            yield table


@dataclass(frozen=True, eq=False)
class PredictTask(_ModelTask[list[pa.Table]]):
    """Returns a partition's predictions."""

    def _process_chunks(self, model: Model, chunks: Iterator[MarginChunk], summary: InputSummary) -> list[pa.Table]:
        return list(self._iter_tables(model, chunks, summary))


@dataclass(frozen=True, eq=False)
class WritePartTask(_ModelTask[str | None]):
    """Writes a partition's predictions to the Parquet file `path`, and returns its name, unless it has no rows."""

    path: StoragePath

    def _process_chunks(self, model: Model, chunks: Iterator[MarginChunk], summary: InputSummary) -> str | None:
        tables = self._iter_tables(model, chunks, summary)
        return self.path.name if write_tables(tables, self.path, is_csv=False) else None


@dataclass(frozen=True, eq=False)
class EvaluateTask(_ModelTask[EvaluationTotals]):
    """Returns the totals of a partition's labeled rows."""

    retains_rows: bool

    def _process_chunks(self, model: Model, chunks: Iterator[MarginChunk], summary: InputSummary) -> EvaluationTotals:
        return model.accumulate_totals(chunks, self.options, self.retains_rows)
