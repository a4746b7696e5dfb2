"""Sums over partitions of rows whose results are too large to pass through the driver, such as Gram matrices.

Each partition's sum is a file, and workers merge the files in a fixed order. The driver handles only their paths.
"""

import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from tasks.heads.datatypes import NamedArrays
from tasks.runtime.executor import Device, Executor, StageResources, Task
from tasks.runtime.progress import ProgressBar
from tasks.storage.files import compute_fingerprint, create_directory, read_arrays, remove_path, write_arrays
from tasks.storage.paths import StoragePath
from tasks.storage.shards import slice_evenly
from tasks.subsets.subset import DatasetSubset, Split

SUMS_DIRECTORY = "sums"  # in a run's work directory
FORMAT_VERSION = 1  # in the fingerprint of every file
SECONDS_KEY = "seconds"  # of the task's duration in its file
PARTITION_VALUES = 1 << 25  # that a partition's task computes,
RESULT_MULTIPLE = 8  # or this many times the values of its result if that is more, so that storing the result is cheap
MAX_PARTITION_COUNT = 64
MERGE_FAN_IN = 8  # A merge task reads this many files, and leaves at most as many for the task that uses the sum.
MAX_SHARED_FOLDS = 16
MIN_STORED_FLOPS = 1e10  # rows x width^2, from which a Gram matrix takes much longer than a task and its file

type RowFunction = Callable[[DatasetSubset, Device], NamedArrays]
type Sums = Sequence[NamedArrays | StoragePath]  # the terms of a sum, in memory or in files


class Summation(NamedTuple):
    """A function whose results add up over partitions of `rows`."""

    function: RowFunction
    identity: object  # JSON values that distinguish `function` from others
    rows: DatasetSubset
    row_values: int  # the number of values that `function` computes for each row
    result_values: int
    is_shared: bool = False  # whether to sum each fold separately, so that all fits on these folds share the sums

    def compute_locally(self) -> Sums:
        """Sum all rows on the CPU of the calling thread."""
        return [self.function(self.rows, Device("cpu"))]


def count_partitions(row_count: int, row_values: int, result_values: int = 0) -> int:
    """Return the number of tasks for `row_count` rows. `Summation` describes the other parameters."""
    count = math.ceil(row_count * row_values / max(PARTITION_VALUES, RESULT_MULTIPLE * result_values))
    return max(1, min(count, row_count, MAX_PARTITION_COUNT))


def load_sums(terms: Sums) -> NamedArrays:
    """Add the terms in order. The result may be the only term itself, so it must not be modified."""
    total: NamedArrays = {}
    for term in terms:
        arrays = term if isinstance(term, dict) else read_arrays(term)
        total = {name: total[name] + array for name, array in arrays.items()} if total else arrays
    return total


@dataclass(frozen=True, eq=False)
class RowFileTask:
    """Writes the result of `function` on `rows` to `path`."""

    function: RowFunction
    rows: DatasetSubset
    path: StoragePath

    shared_fields = ("function", "rows.features", "rows.views", "rows.preprocessor", "rows.tags")

    def run(self, device: Device) -> int:
        """Write the file, and return the row count."""
        start_time = time.perf_counter()
        arrays = self.function(self.rows, device)
        write_arrays(self.path, arrays | {SECONDS_KEY: np.array([time.perf_counter() - start_time])})
        return len(self.rows)


class CallTask[Result](NamedTuple):
    """Calls a picklable function on a worker's CPU."""

    function: Callable[[], Result]

    def run(self, device: Device) -> Result:
        """Return the function's result."""
        return self.function()


@dataclass(frozen=True, eq=False)
class SumStore:
    """Computes sums on `executor`, and keeps them in `directory` for later fits and later attempts."""

    executor: Executor
    directory: StoragePath
    resources: StageResources  # apart from `max_tasks`
    split: Split | None = None  # whose folds divide the rows of shared summations
    lock: threading.Lock = field(default_factory=threading.Lock)  # the same for all stores in `directory`

    @property
    def has_shared_folds(self) -> bool:
        """Whether `split` has folds whose sums several fits can use."""
        split = self.split
        if not split or split.folds is None or split.fold_preprocessors:
            return False
        return bool(split.folds.max() < MAX_SHARED_FOLDS)

    def sum_rows(self, summation: Summation) -> Sums:
        """Return the terms of the sum. Few rows are summed in the calling thread, without files."""
        if not self._needs_workers(summation.rows):
            return summation.compute_locally()
        return self.store_sums([summation])[0]

    def store_sums(self, summations: Sequence[Summation]) -> list[list[StoragePath]]:
        """Return the files that add up to each sum."""
        files: list[list[StoragePath]] = []
        inputs: dict[StoragePath, list[RowFileTask]] = {}  # of each file
        for summation in summations:
            parts = self._split_by_fold(summation)
            planned = {path: tasks for part in parts for path, tasks in self._plan_files(part)}
            files.append(list(planned))
            inputs |= planned
        if inputs:
            with self.lock:
                self._write_sums(inputs)
        return files

    def write_missing_files(self, tasks: Sequence[RowFileTask], stage_name: str) -> None:
        """Run the tasks whose files do not exist yet."""
        missing_paths = self._find_missing([task.path for task in tasks])
        missing = [task for task in tasks if task.path in missing_paths]
        if missing:
            with ProgressBar(stage_name, sum(len(task.rows) for task in missing), "rows") as progress:
                for row_count in self.run_tasks(missing):
                    progress.update(row_count)

    def run_tasks[Result](self, tasks: Sequence[Task[Result]]) -> Iterator[Result]:
        """Run `tasks` as one stage, and yield their results in any order."""
        if tasks:
            self.executor.prepare_stage(self.resources._replace(max_tasks=len(tasks)))
            yield from self.executor.run_tasks(tasks)

    def call_function[Result](self, function: Callable[[], Result], rows: DatasetSubset) -> Result:
        """Run a serial step that concerns `rows`: on a worker, unless they are few."""
        return self.call_on_worker(function) if self._needs_workers(rows) else function()

    def call_on_worker[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of a picklable function."""
        [result] = self.run_tasks([CallTask(function)])
        return result

    def _needs_workers(self, rows: DatasetSubset) -> bool:
        """One partition of wide rows also needs them on Ray, where concurrent runs share the driver's cores."""
        width = rows.preprocessor.width
        is_costly = self.executor.is_remote and len(rows) * width**2 >= MIN_STORED_FLOPS
        return is_costly or count_partitions(len(rows), width) > 1

    def _split_by_fold(self, summation: Summation) -> list[Summation]:
        """Return a summation for the rows of each fold, or only `summation` if no other fit could use those."""
        if not (summation.is_shared and self.has_shared_folds):
            return [summation]
        split = self.split
        assert split
        assert split.folds is not None
        folds = split.folds[np.searchsorted(split.training.row_indices, summation.rows.row_indices)]
        return [summation._replace(rows=summation.rows.select_rows(folds == fold)) for fold in np.unique(folds)]

    def _plan_files(self, summation: Summation) -> Iterator[tuple[StoragePath, list[RowFileTask]]]:
        """Yield each file of the sum with the tasks of its partitions. A single task writes that file itself."""
        key = compute_file_key(summation.identity, summation.rows)

        def get_path(start: int, stop: int) -> StoragePath:
            return self.directory / f"{key}-{start}-{stop}.safetensors"

        row_count = len(summation.rows)
        partitions = slice_evenly(row_count, count_partitions(row_count, summation.row_values, summation.result_values))
        for group in batched(partitions, MERGE_FAN_IN if len(partitions) > MERGE_FAN_IN else 1):
            tasks = [
                RowFileTask(summation.function, summation.rows.select_rows(rows), get_path(rows.start, rows.stop))
                for rows in group
            ]
            yield get_path(group[0].start, group[-1].stop), tasks

    def _write_sums(self, inputs: dict[StoragePath, list[RowFileTask]]) -> None:
        missing_paths = self._find_missing(list(inputs))
        missing = {path: tasks for path, tasks in inputs.items() if path in missing_paths}
        self.write_missing_files([task for tasks in missing.values() for task in tasks], "sum")
        merges = [
            partial(_merge_files, [task.path for task in tasks], path) for path, tasks in missing.items() if tasks[1:]
        ]
        for merged_files in self.run_tasks(list(map(CallTask, merges))):
            for path in merged_files:
                remove_path(path)

    def _find_missing(self, paths: Sequence[StoragePath]) -> set[StoragePath]:
        if not paths:
            return set()
        # The directory is listed because NFS caches a failed lookup, which would hide the file once it is written.
        names = {path.name for path in create_directory(self.directory).iterdir()}
        return {path for path in paths if path.name not in names or _is_truncated(path)}


def compute_file_key(identity: object, rows: DatasetSubset) -> str:
    """Return the fingerprint of the result of a function with `identity` on `rows`. In a run, labels are fixed."""
    preprocessor = rows.preprocessor
    digest = hashlib.sha256()
    for array in (rows.row_indices, rows.weights, *preprocessor.to_arrays().values()):
        if array is not None:
            digest.update(array.tobytes())
    sources = [features.fingerprint for features in (rows.features, *rows.views)]
    return compute_fingerprint(FORMAT_VERSION, identity, sources, preprocessor.has_square_root, digest.hexdigest())


def _merge_files(paths: list[StoragePath], merged_path: StoragePath) -> list[StoragePath]:
    write_arrays(merged_path, load_sums(paths))
    return paths


def _is_truncated(path: StoragePath) -> bool:
    """Return whether a crash of its host cut a local file short. An S3 object is always complete."""
    try:
        if isinstance(path, Path):
            safe_open(path, "numpy")
    except SafetensorError:
        return True
    return False
