"""Writes the shards of a large table with text on the workers. Each reads, hashes and stores one partition."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa
from scipy import sparse

from tasks.datasets.annotation import TablePartition, open_table
from tasks.datasets.features import FeatureSet
from tasks.datasets.labels import count_labels
from tasks.datasets.options import ReadOptions
from tasks.datasets.partitions import MAX_PARTITION_ROWS, partition_table
from tasks.datasets.tables import TOTAL_LABEL, TableDataset, build_table_dataset
from tasks.readers.frames import FrameReader
from tasks.runtime.executor import Device, Executor, StageResources
from tasks.runtime.logs import collect_warnings
from tasks.storage.paths import StoragePath
from tasks.storage.shards import write_shard

PARTITION_ROWS = 1 << 15  # as `partition_table` counts them, which is 2 MB of text
MIN_PARTITION_COUNT = 16  # The driver's threads hash a smaller table before the workers have loaded their kernels.


@dataclass(frozen=True)
class _ShardTask:
    partition: TablePartition
    options: ReadOptions
    path: StoragePath

    def run(self, device: Device) -> tuple[int, dict[str, int]]:
        """Write the shard, and return its row count and its class sizes."""
        with collect_warnings():  # The driver has reported them.
            chunks = list(build_table_dataset(open_table(self.partition, self.options)).iter_input_rows())
        if not chunks:
            return 0, {}
        ids = pa.concat_arrays([chunk.ids for chunk in chunks])
        labels = pa.concat_arrays([chunk.labels for chunk in chunks])
        write_shard(self.path, sparse.vstack([chunk.features for chunk in chunks], format="csr"), id=ids, label=labels)
        return len(labels), count_labels(labels)


def write_text_shards(
    dataset: TableDataset, directory: StoragePath, start_executor: Callable[[], Executor]
) -> FeatureSet | None:
    """Store the same rows as `dataset.write_shards`. Return None if that should be called instead."""
    table = dataset.table
    if not dataset.schema.text_column_count or isinstance(table.reader, FrameReader):
        return None
    options = replace(table.options, training_schema=dataset.schema)
    partitions = partition_table(table.reader.path, options, PARTITION_ROWS, table)
    if len(partitions) < MIN_PARTITION_COUNT:
        return None
    shard_sizes = []
    first_row = 0
    for partition in partitions:  # A row's default id and its encoding fold depend on its index in the whole table.
        if not (partition.reader and partition.row_count and partition.reader.first_row == first_row):
            return None
        shard_sizes.append(partition.row_count)
        first_row += partition.row_count
    if max(shard_sizes) > MAX_PARTITION_ROWS:  # A Parquet row group cannot be split.
        return None

    stored = FeatureSet(directory, dataset.fingerprint, dataset.schema, shard_sizes, {}, {})
    tasks = [_ShardTask(partition, options, path) for partition, path in zip(partitions, stored.paths, strict=True)]
    executor = start_executor()
    executor.prepare_stage(StageResources(len(tasks), 0, __name__, single_threaded=True, thread_safe=True))
    row_counts = []
    class_sizes = Counter[str]()
    for row_count, shard_class_sizes in executor.run_tasks(tasks, ordered=True):
        row_counts.append(row_count)
        class_sizes.update(shard_class_sizes)
    # Skipped blank rows shift the indices of later rows, and only `dataset` can tell whether a last row is a total.
    may_have_total = any(size == 1 and TOTAL_LABEL.match(label) for label, size in class_sizes.items())
    if row_counts != shard_sizes or may_have_total:
        return None
    return replace(stored, class_sizes=dict(class_sizes)).write_manifest()
