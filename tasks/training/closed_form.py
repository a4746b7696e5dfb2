"""Train closed-form heads by partitions of rows: sum the normal equations, solve them once, and compute the margins."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from codebooks.arrays import Indices
from codebooks.margin_scoring import as_margins
from tasks.heads.base import ClosedFormTrainer, can_sum_by_class, normalize_row_weights
from tasks.heads.datatypes import NamedArrays, StoredHeads
from tasks.heads.leave_one_out import split_whole_groups
from tasks.runtime.executor import Device
from tasks.storage.codebook_file import compute_codebook_digest
from tasks.storage.files import read_arrays, remove_path, write_atomically
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import DatasetSubset
from tasks.training.blocks import DEFERRED_PREFIX, FACTORS_SUFFIX, TRAINING_PART, BlockTask, TrainedBlock
from tasks.training.sums import (
    MIN_STORED_FLOPS,
    SECONDS_KEY,
    CallTask,
    RowFileTask,
    RowFunction,
    Summation,
    SumStore,
    compute_file_key,
    count_partitions,
)


class _MarginFile(NamedTuple):
    """The margins of one partition."""

    path: StoragePath
    positions: Indices  # of its rows within the part


def add_sums(tasks: Sequence[BlockTask], store: SumStore) -> list[BlockTask]:
    """Sum the normal equations of all tasks in one stage, and return the tasks with the files that they solve.

    A task whose rows are a single partition, and which shares no sums, is left to sum them itself.
    """
    summations: dict[BlockTask, Summation] = {}
    basis_tasks: dict[BlockTask, RowFileTask] = {}
    for task in tasks:
        trainer = _get_trainer(task)
        rows = normalize_row_weights(task.split.training, task.head.balance)
        width = trainer.get_design_width(rows)
        row_values = width * len(rows.views)
        result_values = width**2 // 2
        if not width or (task.frozen and not task.leave_one_out_part):
            continue
        # Row weights are normalized for each fit, so weighted sums do not add up over folds.
        is_shared = store.has_shared_folds and rows.weights is None and not trainer.has_basis
        is_shared &= len(rows) * row_values * width >= MIN_STORED_FLOPS
        if not is_shared and count_partitions(len(rows), row_values, result_values) == 1:
            continue
        identity = [task.head.name, trainer.get_design_settings(), task.seed]
        basis_file = None
        if trainer.has_basis:
            basis_file = store.directory / f"{compute_file_key(identity, rows)}-basis.safetensors"
            basis_tasks[task] = RowFileTask(partial(trainer.create_basis, task.seed), rows, basis_file)
        if not can_sum_by_class(task.targets, width):
            identity.append(compute_codebook_digest(task.targets.codebook))
        function = partial(_call_with_arrays, partial(trainer.sum_equations, task.targets, task.seed), basis_file)
        summations[task] = Summation(function, identity, rows, row_values, result_values, is_shared)
    if basis_tasks:
        with store.lock:
            store.write_missing_files(list({task.path: task for task in basis_tasks.values()}.values()), "centers")
    sums = dict(zip(summations, store.store_sums(list(summations.values())), strict=True))
    basis_files = {task: basis_task.path for task, basis_task in basis_tasks.items()}
    return [replace(task, sums=sums.get(task, ()), basis_file=basis_files.get(task)) for task in tasks]


def run_blocks(tasks: Sequence[BlockTask], store: SumStore) -> Iterator[TrainedBlock]:
    """Solve each task's equations, compute the margins of large parts by partitions, and yield the complete blocks."""
    tasks = [replace(task, defers_margins=_has_partitioned_margins(task)) for task in tasks]
    deferred = {task.directory.name: task for task in tasks if task.defers_margins}
    solved = {
        name: block
        for name, task in deferred.items()
        for block in TrainedBlock.find_all(task.directory, DEFERRED_PREFIX)
    }
    for block in store.run_tasks([task for task in tasks if task.directory.name not in solved]):
        if block.directory.name in deferred:
            solved[block.directory.name] = block
        else:
            yield block

    margin_tasks = []
    join_tasks = []
    for name, block in solved.items():
        files: dict[str, list[_MarginFile]] = {}
        for part, function, rows, positions in _list_margin_partitions(deferred[name], block):
            path = store.directory / f"{block.stem}.{part}-{positions[0]}-{len(positions)}.safetensors"
            margin_tasks.append(RowFileTask(function, rows, path))
            files.setdefault(part, []).append(_MarginFile(path, positions))
        join_tasks.append(CallTask(partial(_join_margins, block, files)))
    store.write_missing_files(margin_tasks, "margins")
    yield from store.run_tasks(join_tasks)
    for margin_task in margin_tasks:
        remove_path(margin_task.path)


def _get_trainer(task: BlockTask) -> ClosedFormTrainer[Any]:
    assert isinstance(task.head.trainer, ClosedFormTrainer)
    return task.head.trainer


def _count_margin_partitions(task: BlockTask, row_count: int) -> int:
    row_values = task.head.cost_model.count_working_values(task.split.training.preprocessor.width)
    return count_partitions(row_count, int(row_values))


def _has_partitioned_margins(task: BlockTask) -> bool:
    """Return whether the task trains a whole fit, and may have to compute margins for more than one partition."""
    if task.frozen or len(task.targets.columns) < task.targets.codebook.column_count:
        return False
    subsets = [*task.split.held_out.values(), *([task.split.training] if task.with_training_margins else [])]
    return any(_count_margin_partitions(task, len(subset)) > 1 for subset in subsets)


def _list_margin_partitions(
    task: BlockTask, block: TrainedBlock
) -> Iterator[tuple[str, RowFunction, DatasetSubset, Indices]]:
    """Yield the part, the function, the rows and the positions within the part of each partition that `block` lacks."""
    trainer = _get_trainer(task)
    if factors_file := block.find_file(FACTORS_SUFFIX):
        indices = task.select_leave_one_out_rows()
        assert indices is not None
        assert task.leave_one_out_part
        training = normalize_row_weights(task.split.training, task.head.balance)
        compute_margins = partial(trainer.compute_left_out_margins, task.targets, task.seed)
        function: RowFunction = partial(_call_with_arrays, compute_margins, factors_file)
        partition_size = math.ceil(len(indices) / _count_margin_partitions(task, len(indices) * len(training.views)))
        for positions in split_whole_groups(training, indices, partition_size):
            yield task.leave_one_out_part, function, training.select_rows(indices[positions]), positions
    function = partial(_predict_margins, trainer, block)
    for part, subset in task.split.held_out.items():
        if part != task.leave_one_out_part:
            for positions in np.array_split(np.arange(len(subset)), _count_margin_partitions(task, len(subset))):
                yield part, function, subset.select_rows(positions), positions


def _call_with_arrays(
    function: Callable[[Any, DatasetSubset, Device], NamedArrays],
    path: StoragePath | None,
    rows: DatasetSubset,
    device: Device,
) -> NamedArrays:
    """Call `function` with the arrays in the file at `path`, or with None for a head without a basis."""
    return function(read_arrays(path) if path else None, rows, device)


def _predict_margins(
    trainer: ClosedFormTrainer[Any], block: TrainedBlock, rows: DatasetSubset, device: Device
) -> NamedArrays:
    heads = StoredHeads([block.read_weights()], rows.features.schema, rows.preprocessor)
    predictor = trainer.load_predictor(heads, device.name)
    return {"margins": np.concatenate([as_margins(predictor(chunk)).to_dense() for _, chunk in rows.iter_chunks()])}


def _join_margins(block: TrainedBlock, files: dict[str, list[_MarginFile]]) -> TrainedBlock:
    """Write one margin file for each part, and then the manifest that completes the block."""
    file_sizes = dict(block.file_sizes)
    seconds = block.margin_seconds
    for part, part_files in files.items():
        path = block.directory / f"{block.stem}.{part}.npy"
        shape = sum(len(file.positions) for file in part_files), block.stop - block.start
        with write_atomically(path) as temporary_path:
            margins = np.lib.format.open_memmap(temporary_path, "w+", np.float32, shape)
            for file in part_files:
                arrays = read_arrays(file.path)
                margins[file.positions] = arrays["margins"]
                seconds += 0 if part == TRAINING_PART else float(arrays[SECONDS_KEY][0])
            margins.flush()
        file_sizes[path.name] = path.stat().st_size
    block = replace(block, margin_seconds=seconds, end_time=time.time(), file_sizes=file_sizes)
    block.write_manifest()
    return block
