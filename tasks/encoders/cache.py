"""The content-addressed feature cache: looks up payloads by digest, and encodes those that are missing.

The index from digests to the rows of one encoder's shards consists of a few segments, sorted by key, which are
memory-mapped and searched by bisection. Each task adds a segment, and lookups merge the small ones.
"""

import binascii
import hashlib
import math
import os
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from codebooks import InputError
from codebooks.arrays import Indices
from tasks.encoders.backbone import TEXT
from tasks.encoders.base import Encoder, PayloadReader
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.runtime.executor import Device, Executor
from tasks.runtime.progress import ProgressBar
from tasks.runtime.threads import map_in_batches
from tasks.storage.files import compute_fingerprint, create_directory, remove_path
from tasks.storage.locks import hold_cache_lease, record_cache_use
from tasks.storage.paths import MAX_S3_CONNECTIONS, S3Path, StoragePath
from tasks.storage.shards import combine_into_batch, mark_immutable, read_shard, slice_evenly, write_batch, write_shard

INDEX_DIRECTORY = "index-v1"  # In an encoder's cache directory.
MAX_SEGMENT_COUNT = 8
_ENTRY_SCHEMA = pa.schema(
    {"high": pa.uint64(), "low": pa.uint64(), "shard": pa.dictionary(pa.int32(), pa.string()), "row": pa.int32()}
)

_Segments = dict[StoragePath, pa.RecordBatch]


class DigestKeys(NamedTuple):
    """The distinct digests of some rows as index keys, sorted so that a search touches each memory page once."""

    high: NDArray[np.uint64]
    low: NDArray[np.uint64]
    first_rows: Indices  # For each key, the first row that has it.
    key_indices: Indices  # For each row.

    @classmethod
    def from_digests(cls, digests: pa.ChunkedArray) -> "DigestKeys":
        """Parse one hexadecimal digest for each row."""
        keys = np.concatenate([_parse_keys(chunk) for chunk in digests.chunks if len(chunk)])
        order = np.argsort(keys[:, 0])
        high, low = keys.take(order, axis=0).T
        is_first = np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1]))
        key_indices = np.empty_like(order)
        key_indices[order] = np.cumsum(is_first) - 1
        return cls(high[is_first], low[is_first], np.minimum.reduceat(order, np.flatnonzero(is_first)), key_indices)


def _match_entries(segment: pa.RecordBatch, keys: DigestKeys) -> tuple[Indices, pa.RecordBatch]:
    """Return the index in `keys`, the `shard` and the `row` of every match. A shard may no longer exist."""
    segment_keys = segment["high"].to_numpy()
    starts = np.searchsorted(segment_keys, keys.high)
    counts = np.searchsorted(segment_keys, keys.high, "right") - starts
    key_indices = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(key_indices)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
    is_match = segment["low"].to_numpy()[rows] == keys.low[key_indices]
    return key_indices[is_match], segment.select(["shard", "row"]).take(rows[is_match])


def remove_shard_entries(directory: StoragePath, shard_names: Collection[str]) -> None:
    """Remove the entries of deleted shards."""
    segments, corrupt_paths = _read_segments(directory)
    names = pa.array(list(shard_names), pa.string())
    entries = [pa.table(segment.filter(pc.invert(pc.is_in(segment["shard"], names)))) for segment in segments.values()]
    if any(map(len, entries)) and not corrupt_paths:
        write_batch(_create_segment_path(directory), _sort_entries(entries))
    for path in (*segments, *corrupt_paths):
        remove_path(path)


def _parse_keys(digests: pa.Array) -> NDArray[np.uint64]:
    """Return the first 128 bits of each hexadecimal digest, with shape [digests, 2]."""
    _, offsets, characters = digests.buffers()
    starts = np.frombuffer(offsets, np.int32, len(digests), 4 * digests.offset)
    digits = sliding_window_view(np.frombuffer(characters, np.uint8), 32)[starts]  # Arrow's slicing is 20x slower.
    return np.frombuffer(binascii.unhexlify(digits.tobytes()), "<u8").reshape(-1, 2)


def _create_entries(shard_name: str, digests: pa.Array) -> pa.Table:
    keys = _parse_keys(digests)
    names = pa.DictionaryArray.from_arrays(np.zeros(len(digests), np.int32), [shard_name])
    return pa.table([keys[:, 0], keys[:, 1], names, np.arange(len(keys), dtype=np.int32)], schema=_ENTRY_SCHEMA)


def _sort_entries(entries: Sequence[pa.Table]) -> pa.RecordBatch:
    batch = combine_into_batch(pa.concat_tables(entries).unify_dictionaries())
    return batch.take(np.argsort(batch["high"].to_numpy()))


def _create_segment_path(directory: StoragePath) -> StoragePath:
    return directory / INDEX_DIRECTORY / f"{uuid.uuid4().hex}.arrow"


def _read_segments(directory: StoragePath) -> tuple[_Segments, list[StoragePath]]:
    """Return the valid segments, and the paths of the corrupt ones."""
    segments: _Segments = {}
    corrupt_paths = []
    paths: list[StoragePath] = [*(directory / INDEX_DIRECTORY).glob(f"{'[0-9a-f]' * 32}.arrow")]
    for path in paths:
        try:
            segments[path] = read_shard(mark_immutable(path))
        except InputError:
            if not (path.parent / path.name).exists():  # A concurrent command has merged this segment.
                return _read_segments(directory)
            corrupt_paths.append(path)
    return segments, corrupt_paths


def _read_or_rebuild_segments(directory: StoragePath) -> _Segments:
    """Return the segments. An index that is missing or corrupt is rebuilt from the shards."""
    segments, corrupt_paths = _read_segments(directory)
    if segments and not corrupt_paths:
        return segments
    entries = []
    for path in directory.glob("*.arrow"):
        with suppress(InputError, KeyError):  # The payloads of a corrupt shard become cache misses.
            entries.append(_create_entries(path.name, read_shard(path)["digest"]))
    return segments | _replace_segments(directory, corrupt_paths, entries)


def _merge_small_segments(directory: StoragePath, segments: _Segments) -> list[pa.RecordBatch]:
    """Merge segments, except those larger than all smaller ones combined. This limits how often an entry moves."""
    if len(segments) <= MAX_SEGMENT_COUNT:
        return list(segments.values())
    paths = sorted(segments, key=lambda path: len(segments[path]))
    large_segments = []
    while len(paths) > 2 and len(segments[paths[-1]]) > sum(len(segments[path]) for path in paths[:-1]):
        large_segments.append(segments[paths.pop()])
    merged = _replace_segments(directory, paths, [pa.table(segments[path]) for path in paths])
    return [*large_segments, *merged.values()]


def _replace_segments(directory: StoragePath, paths: Sequence[StoragePath], entries: Sequence[pa.Table]) -> _Segments:
    """Write `entries` as one segment and then delete `paths`, so that concurrent commands always find the entries."""
    segments = {_create_segment_path(directory): _sort_entries(entries)} if entries else {}
    with suppress(OSError):  # A read-only cache remains usable.
        for path, segment in segments.items():
            write_batch(path, segment)
        for path in paths:
            remove_path(path)
    return segments


_HASH_THREAD_COUNT = 4
_HASH_BATCH_SIZE = 16
_SHA256_LENGTH = 64  # A shorter digest identifies the version of an S3 object, which the reader enforces.
# Training opens every cached shard once per window, so the shards of large jobs grow to limit their count.
_TARGET_SHARD_COUNT = 256
_MAX_SHARD_SIZE = 4096
_TASKS_PER_WORKER = 4  # Several tasks balance the load of workers that differ in speed.


class CacheFillResult(NamedTuple):
    """The result of `fill_cache`."""

    locations: pa.Table  # For each input row, the `shard` and the `row` of its features.
    problems: pa.ChunkedArray  # For each input row, the reason why it has no features, or null.
    encoded_count: int  # The number of distinct payloads that were added to the cache.
    decoder_counts: dict[str, int]


def count_cache_misses(cache: StoragePath, encoder: Encoder, keys: DigestKeys) -> int:
    """Return the number of distinct digests whose features are not cached."""
    return int(_locate_features(cache, encoder, keys)["row"].null_count)


def fill_cache(
    cache: StoragePath,
    encoder: Encoder,
    references: pa.Table,
    keys: DigestKeys,
    read_payloads: PayloadReader,
    executor: Executor,
) -> CacheFillResult:
    """Encode the missing payloads. `references` has the `digest` of `keys`, and the columns for `read_payloads`."""
    problems_by_digest: dict[str, str] = {}
    decoder_counts: Counter[str] = Counter()
    with hold_cache_lease(cache):
        locations = _locate_features(cache, encoder, keys)
        misses = np.sort(keys.first_rows[np.asarray(locations["row"].is_null())])
        if len(misses):
            encoder.backbone.require_weights()
            executor.prepare_stage(encoder.get_resources(len(misses)))
            directory = cache / encoder.identity
            create_directory(directory / INDEX_DIRECTORY)
            batch = combine_into_batch(references)  # Ray serializes a batch faster than a table.
            shards = (batch.take(misses[rows]) for rows in select_shard_bounds(encoder, len(misses), executor))
            tasks = [_EncodeShardTask(shard, read_payloads, directory, encoder) for shard in shards]
            title = "extract" if encoder.view == CENTRE_VIEW else encoder.view
            unit = "texts" if encoder.backbone.modality == TEXT else "images"
            with ProgressBar(title, len(misses), unit) as progress_bar:
                for result in executor.run_tasks(tasks):
                    problems_by_digest |= result.problems_by_digest
                    decoder_counts.update(result.decoder_counts)
                    progress_bar.update(result.payload_count)
            locations = _locate_features(cache, encoder, keys)
    locations = locations.take(keys.key_indices)
    problems = pa.chunked_array([pa.nulls(len(references), pa.string())])
    if problems_by_digest:
        problem_indices = pc.index_in(references["digest"], pa.array(problems_by_digest, pa.string()))
        problems = pc.take(pa.array(problems_by_digest.values(), pa.string()), problem_indices)
    if pc.any(pc.and_(locations["row"].is_null(), problems.is_null())).as_py():
        raise InputError(f"Shards in the cache {cache} were deleted or corrupted. Run the command again")
    return CacheFillResult(locations, problems, len(misses) - len(problems_by_digest), dict(decoder_counts))


class _EncodeShardResult(NamedTuple):
    payload_count: int
    problems_by_digest: dict[str, str]
    decoder_counts: dict[str, int]


@dataclass(frozen=True)
class _EncodeShardTask:
    """Encodes the payloads of `references` into one shard in `directory`."""

    references: pa.RecordBatch
    read_payloads: PayloadReader
    directory: StoragePath
    encoder: Encoder

    def run(self, device: Device) -> _EncodeShardResult:
        digests = self.references["digest"].to_pylist()
        rows = enumerate(zip(digests, self.read_payloads(pa.table(self.references)), strict=True))
        prefetch_count = _HASH_THREAD_COUNT * _HASH_BATCH_SIZE
        payloads = map_in_batches(self._verify_digest, rows, _HASH_THREAD_COUNT, prefetch_count, _HASH_BATCH_SIZE)
        features, problems, decoder_counts = self.encoder.encode(payloads, device)
        problems_by_digest = {digest: problem for digest, problem in zip(digests, problems, strict=True) if problem}
        if encoded_digests := [digest for digest in digests if digest not in problems_by_digest]:
            name = f"{compute_fingerprint(encoded_digests)}.arrow"
            column = pa.array(encoded_digests)
            # The index is written first, so that it lists every shard.
            write_batch(_create_segment_path(self.directory), _sort_entries([_create_entries(name, column)]))
            write_shard(self.directory / name, features, digest=column)
        return _EncodeShardResult(len(digests), problems_by_digest, decoder_counts)

    def _verify_digest(self, row: tuple[int, tuple[str, bytes]]) -> bytes:
        row_index, (digest, payload) = row
        if len(digest) == _SHA256_LENGTH and hashlib.sha256(payload).hexdigest() != digest:
            path = os.fsdecode(self.references["file"][row_index].as_py())
            raise InputError(f"{path} changed while the run was reading it. Run the command again")
        return payload


def _locate_features(cache: StoragePath, encoder: Encoder, keys: DigestKeys) -> pa.Table:
    """Return the `shard` and the `row` of each key's features, or nulls for a cache miss."""
    directory = cache / encoder.identity
    segments = _merge_small_segments(directory, _read_or_rebuild_segments(directory))
    matches = [_match_entries(segment, keys) for segment in segments]
    shard_columns = [entries["shard"] for _, entries in matches]
    names = sorted({name for shards in shard_columns for name in shards.unique().to_pylist()})
    record_cache_use(cache, [f"{encoder.identity}/{name}" for name in names])
    with ThreadPoolExecutor(MAX_S3_CONNECTIONS) as threads:
        paths = (directory / name for name in names)
        write_times = (threads.map if isinstance(directory, S3Path) else map)(_get_write_time, paths)
        valid_shards = sorted((time, name) for time, name in zip(write_times, names, strict=True) if time is not None)
    # The oldest shard takes precedence, so that the features of a payload never change.
    oldest_first = pa.array([name for _, name in valid_shards], pa.string())
    missing_rank = len(oldest_first)
    locations = np.full(len(keys.high), missing_rank << 32)  # The shard's rank in the high half, the row in the low.
    for (key_indices, entries), shards in zip(matches, shard_columns, strict=True):
        ranks = pc.index_in(shards.dictionary, oldest_first).fill_null(missing_rank).to_numpy().astype(np.int64)
        np.minimum.at(locations, key_indices, ranks[shards.indices.to_numpy()] << 32 | entries["row"].to_numpy())
    is_missing = locations >> 32 == missing_rank
    used_ranks = pa.array(locations >> 32, mask=is_missing).dictionary_encode()
    shards = pa.DictionaryArray.from_arrays(used_ranks.indices, oldest_first.take(used_ranks.dictionary))
    rows = pa.array(locations.astype(np.int32), mask=is_missing)
    return pa.table({"shard": shards, "row": rows})


def select_shard_bounds(encoder: Encoder, payload_count: int, executor: Executor) -> list[slice]:
    """Divide the payloads into equal tasks. If there are enough, each worker gets the same number of them."""
    min_size, max_size = encoder.get_shard_size_range(executor.on_gpu)
    max_size = max(max_size, min(payload_count // _TARGET_SHARD_COUNT, _MAX_SHARD_SIZE))
    worker_count = executor.worker_count
    min_wave_count = math.ceil(payload_count / (max_size * worker_count))
    wave_count = max(min_wave_count, min(_TASKS_PER_WORKER, payload_count // (min_size * worker_count)))
    return slice_evenly(payload_count, min(wave_count * worker_count, math.ceil(payload_count / min_size)))


def _get_write_time(shard: StoragePath) -> int | None:
    """Return the modification time, or None if the shard is missing or truncated. S3 objects are never truncated."""
    try:
        if not isinstance(shard, S3Path):
            read_shard(shard)
        return shard.stat().st_mtime_ns
    except (InputError, FileNotFoundError):
        return None
