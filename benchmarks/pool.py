"""The utilization of many actors under the real planner and pool, with tasks of ImageNet's size that sleep."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import codebooks
from benchmarks.driver import CLASS_COUNT, CODE_LENGTH, COMPONENT_COUNT, FEATURE_COUNT, IMAGE_COUNT
from benchmarks.harness import format_percent, print_table
from benchmarks.sleeping_tasks import HEAD_NAMES, SleepingBlockTask, SleepingShardTask
from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.actors import ActorState
from orchestrator.executors.factory import open_executor
from tasks.encoders.backbone import Backbone
from tasks.encoders.cache import select_shard_bounds
from tasks.encoders.pretrained import ImageEncoder
from tasks.heads.base import NOMINAL_GPU, DataShape, get_config_class
from tasks.preprocessing.vectors import Project
from tasks.runtime.executor import Executor, StageResources
from tasks.subsets.subset import Split, Targets
from tasks.training.blocks import plan_head_blocks
from tasks.training.synthetic import generate_dataset
from tests.local_cluster import start_local_cluster

GPUS_PER_NODE = 8
IMAGES_PER_SECOND = 4096  # On one GPU.
NETWORK_SECONDS = 4  # A real network trains for hours, which would hide every scheduling delay.
WORKER_MODULE = SleepingBlockTask.__module__  # Actors import it at their start.


def _create_shard_tasks(executor: Executor, rng: np.random.Generator) -> list[SleepingShardTask]:
    """Plan real shards, which carry the path and the digest of each of their images."""
    tasks = []
    for rows in select_shard_bounds(ImageEncoder(Backbone()), IMAGE_COUNT, executor):
        indices = range(IMAGE_COUNT)[rows]
        paths = [f"n{index % CLASS_COUNT:08}/n{index % CLASS_COUNT:08}_{index}.JPEG" for index in indices]
        digests = rng.bytes(32 * len(indices)).hex(" ", 32).split()
        seconds = len(indices) / IMAGES_PER_SECOND * rng.uniform(0.95, 1.05)
        tasks.append(SleepingShardTask(pa.record_batch({"file": paths, "digest": digests}), seconds))
    return tasks


def _create_block_tasks(head_name: str, executor: Executor, rng: np.random.Generator) -> list[SleepingBlockTask]:
    """Plan real blocks, which carry the labels of as many rows as ImageNet has."""
    sample = generate_dataset(Path.cwd(), 2, (FEATURE_COUNT,), 2)
    indices = np.arange(IMAGE_COUNT)
    subset = replace(
        sample,
        row_indices=indices,
        labels=(indices % CLASS_COUNT).astype(np.int32),
        row_keys=indices.astype(np.uint64),
        preprocessor=sample.preprocessor.with_step(Project(np.ones((FEATURE_COUNT, COMPONENT_COUNT), np.float32))),
    )
    training = subset.select_rows(indices % 10 > 0)
    validation = subset.select_rows(indices % 10 == 0)
    split = Split(training, {"validation": validation}).without_keys()  # As the trainer does.
    shape = DataShape(len(training), FEATURE_COUNT, is_encoded=True)
    codebook = codebooks.design(CLASS_COUNT, CODE_LENGTH)
    head = get_config_class(head_name).from_shape(shape)
    tasks = []
    for columns in plan_head_blocks(head, codebook, COMPONENT_COUNT, executor, row_count=shape.row_count):
        seconds = NETWORK_SECONDS
        if not head.trainer.prefers_gpu_per_column:
            seconds = head.cost_model.estimate_workload(shape).estimate_seconds(len(columns), NOMINAL_GPU)
        seconds *= rng.uniform(0.95, 1.05)
        tasks.append(SleepingBlockTask(Targets(codebook, columns), split, head, 0, Path.cwd(), seconds=seconds))
    return tasks


def measure_pool(nodes: int = 8) -> None:
    """Measure the utilization of actors under the real planner and pool, with tasks that sleep.

    Each of the `nodes` declares 8 GPUs, and takes about 2 GB of memory. A task's duration varies by up to 5 %.
    """
    rng = np.random.default_rng(0)
    actor_count = nodes * GPUS_PER_NODE
    os.environ["RAY_enable_metrics_collection"] = "0"  # noqa: SIM112 - all nodes' agents would share a few cores
    rows = []
    with start_local_cluster(Path("home").absolute()) as cluster:
        # A GPU actor imports torch at its start. The tasks do not use it, and 64 copies would take another 12 GB.
        Path("modules").mkdir()
        Path("modules/torch.py").write_text("def set_num_threads(thread_count): ...")
        os.environ["PYTHONPATH"] += f"{os.pathsep}{Path('modules').absolute()}"
        for _ in range(nodes):
            cluster.add_node(gpus=GPUS_PER_NODE)
        with open_executor(ComputeSettings(address=cluster.address)) as pool:
            pool.prepare_stage(StageResources(CODE_LENGTH, 1, WORKER_MODULE))
            stages = {"extraction": _create_shard_tasks(pool, rng)}
            stages |= {name: _create_block_tasks(name, pool, rng) for name in HEAD_NAMES}
            while len(pool.dispatcher.registry.select_actors(ActorState.IDLE)) < actor_count:
                time.sleep(1)
                pool.prepare_stage(StageResources(CODE_LENGTH, 1, WORKER_MODULE))  # Repeats failed starts.
            for name, tasks in stages.items():
                max_tasks = len(tasks) if name == "extraction" else CODE_LENGTH
                pool.prepare_stage(StageResources(max_tasks, 1, WORKER_MODULE))
                start_time = time.perf_counter()
                start_cpu_time = time.process_time()
                busy_seconds = sum(pool.run_tasks(tasks))
                seconds = time.perf_counter() - start_time
                driver_milliseconds = 1000 * (time.process_time() - start_cpu_time) / len(tasks)
                utilization = format_percent(busy_seconds / (actor_count * seconds))
                rows.append([name, len(tasks), busy_seconds / len(tasks), seconds, utilization, driver_milliseconds])
    titles = ["Tasks", "Each, s", "Stage, s", "Busy, %", "Driver, CPU ms a task"]
    print_table([f"Stage, on {actor_count} started actors", *titles], rows)
