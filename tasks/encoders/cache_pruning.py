"""The listing of a cache's contents, and the eviction of its least recently used items."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from codebooks import InputError
from tasks.encoders.cache import INDEX_DIRECTORY, remove_shard_entries
from tasks.storage import locks
from tasks.storage.files import read_json, remove_if_empty, remove_path
from tasks.storage.paths import S3Path, StoragePath

_KEY = "[0-9a-f]{32}"
_ENCODER_DIRECTORY = rf"images-v1/{_KEY}(?:/mirror|/random-\d+)?"
_LEASE_FILE = rf"{locks.LEASE_DIRECTORY}/(?:{locks.RUNNING_LEASE}|{locks.PRUNING_LEASE})-{_KEY}\.json"
_SHARD_KIND = "image features"
_WORK_KIND = "work directories"
_METADATA_KIND = "index and records"
# Only files that match these patterns belong to manyheads. The first group names the item, the unit of eviction.
CACHE_FILE_PATTERNS = {
    _SHARD_KIND: rf"({_ENCODER_DIRECTORY}/{_KEY}\.arrow)",
    "data sets": rf"(features-v[12]/{_KEY})/(?:features\.json|rows\.arrow|shard-\d{{5,}}\.arrow)",
    "backbones": rf"(backbones-v1/{_KEY})/backbone\.(?:json|safetensors)",
    "digests of files": rf"(scans-v1/{_KEY}\.arrow)",
    "unfinished files": rf"((?:images|features|backbones|scans|usage)-v\d/.*\.{_KEY}\.partial)",
    _WORK_KIND: rf"({locks.WORK_DIRECTORY_PREFIX}{_KEY})/.+",
    _METADATA_KIND: (
        rf"({_ENCODER_DIRECTORY}/{INDEX_DIRECTORY}/{_KEY}\.arrow|{locks.USAGE_DIRECTORY}/{_KEY}\.json|{_LEASE_FILE})"
    ),
}


@dataclass
class CacheItem:
    """A file or a directory that is used and evicted as a unit. Paths are relative to the cache."""

    name: str
    kind: str  # A key of CACHE_FILE_PATTERNS.
    files: list[str] = field(default_factory=list)
    size_bytes: int = 0
    last_used_ns: int = 0  # The time of the last write or recorded use.


class CacheContents(NamedTuple):
    """The result of `list_cache_contents`."""

    items: list[CacheItem]  # Least recently used first.
    other_bytes: int  # The size of unrecognized files, which are never removed.
    usage_records: dict[str, list[str]]  # record name -> the item names that it lists


class PruneResult(NamedTuple):
    """The result of `prune_cache`."""

    removed: list[CacheItem]
    in_use: list[CacheItem]  # Not removed, because a running command may need them.


def list_cache_contents(cache: StoragePath) -> CacheContents:
    """Group the files of `cache` into items, each with its size and its time of last use."""
    items: dict[str, CacheItem] = {}
    other_bytes = 0
    for name, size, modified_ns in _list_files(cache):
        for kind, pattern in CACHE_FILE_PATTERNS.items():
            if match := re.fullmatch(pattern, name):
                item = items.setdefault(match[1], CacheItem(match[1], kind))
                item.files.append(name)
                item.size_bytes += size
                item.last_used_ns = max(item.last_used_ns, modified_ns)
                break
        else:
            other_bytes += size
    records = {}
    for record in items.values():
        if record.kind == _METADATA_KIND and record.name.startswith(locks.USAGE_DIRECTORY):
            with suppress(FileNotFoundError, InputError):
                records[record.name] = read_json(cache / record.name).get("names", [])
                for name in items.keys() & records[record.name]:
                    items[name].last_used_ns = max(items[name].last_used_ns, record.last_used_ns)
    return CacheContents(sorted(items.values(), key=lambda item: (item.last_used_ns, item.name)), other_bytes, records)


def prune_cache(cache: StoragePath, max_seconds: float | None, max_bytes: float | None) -> PruneResult:
    """Remove the items that were not used for `max_seconds`, and then the oldest until at most `max_bytes` remain."""
    with locks.hold_cache_lease(cache, locks.PRUNING_LEASE) as lease:
        if not lease.exists():
            raise InputError(f"Cannot prune the cache {cache}, because it is not writable")
        now_ns = lease.stat().st_mtime_ns
        earliest_start_ns = locks.get_earliest_lease_start(cache, lease)
        contents = list_cache_contents(cache)
        cutoff_ns = -math.inf if max_seconds is None else now_ns - 1e9 * max_seconds
        excess_bytes = sum(item.size_bytes for item in contents.items) - (math.inf if max_bytes is None else max_bytes)
        result = PruneResult([], [])
        for item in contents.items:
            if item.kind == _METADATA_KIND or not (item.last_used_ns <= cutoff_ns or excess_bytes > 0):
                continue
            # An item that is newer than the pruning lease belongs to a command that started later.
            if item.last_used_ns > now_ns or (earliest_start_ns is not None and item.last_used_ns >= earliest_start_ns):
                result.in_use.append(item)
                continue
            for name in sorted(item.files, key=lambda name: not name.endswith(".json")):  # The manifest goes first.
                remove_path(cache / name)
            if item.kind == _WORK_KIND:
                remove_path(cache / item.name)  # It has subdirectories.
            elif item.files != [item.name]:
                remove_if_empty(cache / item.name)
            result.removed.append(item)
            excess_bytes -= item.size_bytes
        _remove_stale_metadata(cache, contents, result.removed, now_ns, is_idle=earliest_start_ns is None)
    return result


def _remove_stale_metadata(
    cache: StoragePath, contents: CacheContents, removed: Sequence[CacheItem], now_ns: int, is_idle: bool
) -> None:
    """Remove the index entries and usage records of `removed`, and the expired leases of killed commands."""
    shards_by_directory = defaultdict(list)
    for item in removed:
        if item.kind == _SHARD_KIND:
            directory, _, name = item.name.rpartition("/")
            shards_by_directory[directory].append(name)
    for directory, names in shards_by_directory.items():
        remove_shard_entries(cache / directory, names)
    remaining = {item.name for item in contents.items} - {item.name for item in removed}
    expiry_ns = now_ns - 1e9 * locks.CACHE_LEASE_SECONDS
    for item in contents.items:
        is_expired_lease = item.name.startswith(locks.LEASE_DIRECTORY) and item.last_used_ns < expiry_ns
        is_orphan = item.name in contents.usage_records and remaining.isdisjoint(contents.usage_records[item.name])
        if is_expired_lease or (is_orphan and is_idle and item.last_used_ns <= now_ns):
            remove_path(cache / item.name)


def _list_files(cache: StoragePath) -> Iterator[tuple[str, int, int]]:
    """Yield the relative path, size and modification time of each file. Symbolic links are skipped."""
    if isinstance(cache, S3Path):
        yield from ((name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in cache.walk())
        return
    for directory, _, names in os.walk(cache):
        for path in (Path(directory, name) for name in names):
            with suppress(FileNotFoundError):  # A concurrent run has renamed the file.
                if not path.is_symlink():
                    stat = path.stat()
                    yield path.relative_to(cache).as_posix(), stat.st_size, stat.st_mtime_ns
