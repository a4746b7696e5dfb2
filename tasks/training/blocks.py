"""Partition a code's columns into blocks, train one block, and read the files that a trained block stores."""

import hashlib
import itertools
import json
import math
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from codebooks import Codebook, InputError
from codebooks.arrays import Floats, Indices
from codebooks.margin_scoring import as_margins
from tasks.heads.base import NOMINAL_GPU, DataShape, DeviceSpeed, HeadConfig, Workload
from tasks.heads.datatypes import NamedArrays, StoredHeads, TrainingRequest, TrainingResult
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.schedule import MAX_WINDOW_VALUES
from tasks.heads.leave_one_out import select_decoder_rows
from tasks.runtime.executor import Device, Executor
from tasks.storage.files import read_arrays, write_arrays, write_atomically, write_json
from tasks.storage.paths import StoragePath, get_local_path
from tasks.subsets.subset import NEVER_HELD_OUT, DatasetSubset, SparseRowCache, Split, Targets
from tasks.training.sums import SECONDS_KEY, Sums, load_sums

TRAINING_PART = "training"
FACTORS_SUFFIX = ".factors"  # of a safetensors file of `leave_one_out_factors`
DEFERRED_PREFIX = "deferred-"  # of the manifest of a block that lacks margins
STORED_KEYS = {"start_time": "began", "end_time": "ended"}  # from `TrainedBlock` fields to JSON keys

# Limits on the weights and activations of one block. On a CPU, they and the optimizer state should fit in the cache.
CPU_BLOCK_VALUES = 1 << 21
# If the rows exceed one window, each block reads and preprocesses them in every epoch, so fewer blocks are faster.
CPU_STREAMING_BLOCK_VALUES = 1 << 23
GPU_BLOCK_VALUES = 1 << 27
# A sparse block on an actor loads its nodes' rows, so a column counts as at least half of the rows, up to this limit.
MAX_SPARSE_COLUMN_VALUES = CPU_BLOCK_VALUES // 16
DISPATCH_SECONDS = 0.005  # driver time per block, which more GPUs do not reduce
# A GPU block lasts at most the longer of these, so that a new node finds work and a failed node loses little.
MAX_GPU_BLOCK_SECONDS = 60
MAX_FIXED_COST_MULTIPLE = 10


@dataclass(frozen=True)
class TrainedBlock:
    """The manifest of the trained columns `start` to `stop`, written after their weights and margins.

    Each attempt uses unique file names, so a late attempt cannot mix its weights with another's margins.
    """

    directory: StoragePath
    start: int
    stop: int
    losses: list[float]  # per column, in the last epoch
    seconds: float  # of fitting only
    margin_seconds: float  # of predicting the held-out rows
    start_time: float  # on the actor's clock
    end_time: float
    device: str
    actor: str
    file_sizes: dict[str, int]

    @classmethod
    def find_all(cls, directory: StoragePath, prefix: str = "") -> list[Self]:
        """Return the complete, non-overlapping blocks of any size in `directory`, in column order."""
        blocks: list[Self] = []
        field_names = {key: name for name, key in STORED_KEYS.items()}
        manifests: list[StoragePath] = [*directory.glob(f"{prefix}heads-*.json")]
        for manifest in sorted(manifests, key=str):
            try:
                stored = dict(json.loads(manifest.read_bytes()))
                block = cls(directory, **{field_names.get(key, key): value for key, value in stored.items()})
                is_complete = all((directory / name).stat().st_size == size for name, size in block.file_sizes.items())
            except (ValueError, TypeError, FileNotFoundError):
                continue
            if is_complete and (not blocks or block.start >= blocks[-1].stop):
                blocks.append(block)
        return blocks

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's stored form."""
        return {STORED_KEYS.get(name, name): value for name, value in vars(self).items() if name != "directory"}

    def write_manifest(self, prefix: str = "") -> None:
        """Write the manifest, after all of the block's files."""
        write_json(self.directory / f"{prefix}{self.stem}.json", self.to_json())

    @property
    def stem(self) -> str:
        """The start of the names of the block's files, which is unique to the attempt that trained it."""
        return self.weights_file.name.removesuffix(".safetensors")

    def find_file(self, suffix: str) -> StoragePath | None:
        """Return the block's file whose name ends with `suffix`, if there is one."""
        return next((self.directory / name for name in self.file_sizes if name.endswith(suffix)), None)

    @property
    def weights_file(self) -> StoragePath:
        """The safetensors file of the block's weights."""
        return self._get_file(".safetensors")

    def read_weights(self) -> NamedArrays:
        """Read the block's weights."""
        return read_arrays(self.weights_file)

    def read_margins(self, part: str, indices: Indices | slice) -> Floats:
        """Read the margins of the rows at `indices` within a held-out part, with shape [rows, block columns]."""
        return np.array(np.load(get_local_path(self._get_file(f".{part}.npy")), mmap_mode="r")[indices])

    def _get_file(self, suffix: str) -> StoragePath:
        path = self.find_file(suffix)
        assert path is not None
        return path


class TrainedSplit(NamedTuple):
    """One fit of all columns of a codebook on one split."""

    codebook: Codebook
    split: Split
    blocks: list[TrainedBlock]  # in column order

    @property
    def has_training_margins(self) -> bool:
        """Whether the blocks store leave-one-out margins of training rows."""
        return self.blocks[0].find_file(f".{TRAINING_PART}.npy") is not None


class FrozenHeads(NamedTuple):
    """A block of a finished run's heads, which an extended run reuses instead of training it."""

    weights_file: StoragePath
    losses: list[float]
    trusted_names: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class BlockTask:
    """The task that trains the columns of `targets` and writes their weights and held-out margins to `directory`.

    If `split` has folds, or `with_training_margins` is set, the head must support leave-one-out margins.
    """

    targets: Targets
    split: Split
    head: HeadConfig
    seed: int
    directory: StoragePath
    frozen: FrozenHeads | None = None
    with_training_margins: bool = False  # also store leave-one-out margins of `select_decoder_rows`, as TRAINING_PART
    row_cache: SparseRowCache | None = None
    # Set by `tasks.training.closed_form`. `TrainingRequest` describes them.
    basis_file: StoragePath | None = None
    sums: Sums = ()
    defers_margins: bool = False  # leaves the margins that the fit itself does not yield to other tasks

    shared_fields = ("split", "targets.codebook")  # 20 MB per million rows; one byte per class and column

    def run(self, device: Device) -> TrainedBlock:
        """Train the block, write its files and return its manifest."""
        columns = self.targets.columns
        stem = f"heads-{columns.start:07}-{columns.stop:07}.{uuid.uuid4().hex[:8]}"
        start_time = time.time()
        request = self._build_request(device)
        result = self._train(request)
        fit_seconds = time.time() - start_time + (float(request.sums[SECONDS_KEY][0]) if request.sums else 0)
        if not np.isfinite(result.losses).all():
            raise InputError(
                f"Training diverged in columns {columns.start + 1} to {columns.stop}. Lower `head.learning_rate`."
            )
        files = [self.directory / f"{stem}.safetensors"]
        write_arrays(files[0], result.weights)
        if result.leave_one_out_factors:
            files.append(self.directory / f"{stem}{FACTORS_SUFFIX}")
            write_arrays(files[-1], result.leave_one_out_factors)
        margin_start_time = time.time()
        if not self.head.trainer.has_lazy_margins:
            files += self._write_margins(result, device, stem)
        block = TrainedBlock(
            directory=self.directory,
            start=columns.start,
            stop=columns.stop,
            losses=result.losses,
            seconds=fit_seconds,
            margin_seconds=time.time() - margin_start_time,
            start_time=start_time,
            end_time=time.time(),
            device=result.device,
            actor=f"{socket.gethostname()}:{os.getpid()}",
            file_sizes={path.name: path.stat().st_size for path in files},
        )
        block.write_manifest(DEFERRED_PREFIX if self.defers_margins else "")
        self.head.trainer.remove_checkpoints(request)
        return block

    def split_in_half(self) -> list["BlockTask"]:
        """Return two tasks with half of the columns each, or none if the block is indivisible."""
        columns = self.targets.columns
        middle = len(columns) // 2
        if not middle or self.frozen or self.head.trainer.is_single_block:
            return []
        halves = (columns[:middle], columns[middle:])
        return [replace(self, targets=replace(self.targets, columns=half)) for half in halves]

    @property
    def leave_one_out_part(self) -> str | None:
        """The part whose margins are leave-one-out margins of training rows, if there is one."""
        if self.with_training_margins:
            return TRAINING_PART
        return None if self.split.folds is None else "validation"

    def select_leave_one_out_rows(self) -> Indices | None:
        """Return the indices of the training rows that form `leave_one_out_part`."""
        if self.with_training_margins:
            return select_decoder_rows(self.split.training)
        return None if self.split.folds is None else np.flatnonzero(self.split.folds != NEVER_HELD_OUT)

    def _build_request(self, device: Device) -> TrainingRequest:
        return TrainingRequest(
            targets=self.targets,
            subset=self.split.training,
            seed=self.seed,
            device=device,
            checkpoint_directory=self.directory,
            leave_one_out_indices=self.select_leave_one_out_rows(),
            basis=read_arrays(self.basis_file) if self.basis_file else None,
            sums=load_sums(self.sums) if self.sums else None,
            defers_margins=self.defers_margins,
            row_cache=self.row_cache,
        )

    def _train(self, request: TrainingRequest) -> TrainingResult:
        if not self.frozen:
            return self.head.trainer.train_block(request)
        margins = None
        if request.leave_one_out_indices is not None:  # A model does not store these, so they require a new fit.
            margins = self.head.trainer.train_block(request).leave_one_out_margins
        weights = read_arrays(self.frozen.weights_file)
        return TrainingResult(weights, self.frozen.losses, "kept", leave_one_out_margins=margins)

    def _write_margins(self, result: TrainingResult, device: Device, stem: str) -> Iterator[StoragePath]:
        if result.leave_one_out_margins is not None:
            path = self.directory / f"{stem}.{self.leave_one_out_part}.npy"
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, np.ascontiguousarray(result.leave_one_out_margins))
            yield path
        if self.defers_margins:
            return
        training = self.split.training
        trusted_names = self.frozen.trusted_names if self.frozen else ()
        stored = StoredHeads([result.weights], training.features.schema, training.preprocessor, trusted_names)
        predictor = result.predictor or self.head.trainer.load_predictor(stored, device.name)
        for part, subset in self.split.held_out.items():
            if part == self.leave_one_out_part:
                continue
            path = self.directory / f"{stem}.{part}.npy"
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(subset), len(self.targets.columns))}
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for _, features in subset.iter_chunks():
                    file.write(as_margins(predictor(features)).to_dense().tobytes())
            yield path


def get_model_file_name(weights_file: StoragePath) -> str:
    """Return the name that a block's weights have in the model, without the attempt's unique suffix."""
    return f"{weights_file.name.partition('.')[0]}.safetensors"


def compute_row_digest(subset: DatasetSubset) -> str:
    """Return the SHA-256 digest of the subset's row indices."""
    return hashlib.sha256(np.ascontiguousarray(subset.row_indices, "<i8")).hexdigest()


def plan_head_blocks(
    head: HeadConfig,
    codebook: Codebook,
    feature_count: int,
    executor: Executor,
    block_size: int | None = None,
    finished: Sequence[range] = (),
    row_count: int = 100_000,
    slot_count: int | None = None,
    work: NDArray[np.float64] | None = None,
) -> list[range]:
    """Partition the untrained columns of `codebook` into blocks that suit the head and the executor.

    `feature_count` and `row_count` are the shape of the preprocessed training rows. A `block_size` in columns overrides
    the cost model. `finished` holds sorted ranges of columns to exclude. The blocks fill `slot_count` of the executor's
    slots, or by default all of them. `work` is the result of `CostModel.compute_column_work`, if the rows are known.
    """
    if head.trainer.is_single_block:
        block_size = codebook.column_count
    if block_size:
        return partition_columns(np.ones(codebook.column_count), finished, block_size)
    max_size = compute_max_block_size(head, feature_count, executor.on_gpu, row_count)
    slot_count = slot_count or executor.partition_count
    workload = head.cost_model.estimate_workload(DataShape(row_count, feature_count))
    missing_count = codebook.column_count - sum(map(len, finished))
    uses_gpu_per_column = head.trainer.prefers_gpu_per_column and missing_count <= slot_count
    if executor.on_gpu and workload and missing_count and not uses_gpu_per_column:
        slot_count = choose_gpu_block_count(workload, missing_count, max_size, slot_count)
    costs = head.cost_model.compute_column_costs(codebook) if work is None else work
    return partition_columns(costs, finished, max_size, slot_count)


def compute_max_block_size(head: HeadConfig, feature_count: int, on_gpu: bool, row_count: int = 0) -> int:
    """Return the maximum number of columns in a block, which is at least 1."""
    is_streaming = isinstance(head, GradientConfig) and row_count * feature_count > MAX_WINDOW_VALUES
    cpu_values = CPU_STREAMING_BLOCK_VALUES if is_streaming else CPU_BLOCK_VALUES
    max_values = GPU_BLOCK_VALUES if on_gpu else cpu_values
    column_values = head.cost_model.count_working_values(feature_count)
    if head.input_format.is_sparse:
        column_values = max(column_values, min(row_count / 2, MAX_SPARSE_COLUMN_VALUES))
    return max(1, int(max_values / column_values))


def choose_gpu_block_count(workload: Workload, column_count: int, max_size: int, gpu_count: int) -> int:
    """Return the number of blocks, of at most `max_size` columns, with the lowest estimated training time.

    Every block pays the fixed cost of all steps, however few columns it has. The candidate counts do not depend on
    `gpu_count`, and no candidate's estimate grows with it, so adding GPUs never increases the estimate.
    """
    max_seconds = max(MAX_GPU_BLOCK_SECONDS, MAX_FIXED_COST_MULTIPLE * workload.estimate_fixed_seconds(NOMINAL_GPU))
    max_size = max(1, min(max_size, column_count, int(max_seconds / workload.estimate_column_seconds(NOMINAL_GPU))))
    counts = sorted({math.ceil(column_count / size) for size in range(1, max_size + 1)})
    seconds = [estimate_training_seconds(workload, column_count, count, gpu_count, NOMINAL_GPU) for count in counts]
    return counts[seconds.index(min(seconds))]


def estimate_training_seconds(
    workload: Workload, column_count: int, block_count: int, worker_count: int, speed: DeviceSpeed
) -> float:
    """Estimate the wall time of training equal blocks on identical workers."""
    block_seconds = workload.estimate_seconds(math.ceil(column_count / block_count), speed)
    return math.ceil(block_count / worker_count) * block_seconds + block_count * DISPATCH_SECONDS


def partition_columns(
    costs: NDArray[np.float64], finished: Sequence[range], max_size: int, slot_count: int | None = None
) -> list[range]:
    """Cover the columns outside the sorted `finished` ranges with contiguous blocks.

    Without `slot_count`, blocks have `max_size` columns. With it, they have about equal sums of `costs`, of about
    `max_size` at most, and their number is about a multiple of `slot_count`. With enough slots, each column is one.
    """
    edges = [0, *(edge for columns in finished for edge in (columns.start, columns.stop)), len(costs)]
    missing = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
    if slot_count is None:
        return [columns[start : start + max_size] for columns in missing for start in range(0, len(columns), max_size)]
    # The offset gives a range of columns without work a block too.
    cumulative_costs = [np.cumsum(costs[columns.start : columns.stop]) + 1e-12 for columns in missing]
    total_cost = sum(cumulative[-1] for cumulative in cumulative_costs)
    total_count = slot_count * math.ceil(total_cost / (slot_count * max_size))
    blocks: list[range] = []
    for columns, cumulative in zip(missing, cumulative_costs, strict=True):
        count = max(1, min(len(columns), math.ceil(total_count * cumulative[-1] / total_cost - 1e-9)))
        bounds = np.searchsorted(cumulative, cumulative[-1] * np.arange(count + 1) / count + 1e-6, side="right")
        blocks += [columns[start:stop] for start, stop in itertools.pairwise(np.unique([0, *bounds, len(columns)]))]
    return blocks
