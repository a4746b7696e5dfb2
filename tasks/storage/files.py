"""Fingerprints, atomic writes, JSON manifests, and a check that a worker has the driver's storage."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from codebooks import InputError
from tasks.storage.paths import (
    S3Path,
    S3Stat,
    StoragePath,
    get_local_path,
    get_scratch_directory,
    get_user_cache_directory,
    parse_storage_path,
)

TIMESTAMP_RESOLUTION_NS = 20 * 10**6
COARSE_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # of file systems that store whole seconds
INVALID_FILE_MESSAGE = "{path} is damaged, or was not written by manyheads"


def get_default_cache_directory() -> StoragePath:
    """Return MANYHEADS_CACHE, or the user's cache directory."""
    return parse_storage_path(os.environ.get("MANYHEADS_CACHE") or get_user_cache_directory()).absolute()


def compute_fingerprint(*parts: object) -> str:
    """Hash JSON-serializable values to 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def derive_fingerprint(original: str, *parts: object) -> str:
    """Return the fingerprint of the same rows in another representation. The content fingerprint is preserved."""
    return get_content_fingerprint(original) + compute_fingerprint(original, parts)[:16]


def get_content_fingerprint(fingerprint: str) -> str:
    """Return the half of `fingerprint` that all representations of the same rows share."""
    return fingerprint[:16]


def compute_file_digest(path: StoragePath) -> str:
    """Return the SHA-256 digest of a file's content."""
    with get_local_path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_version(stat: os.stat_result | S3Stat, now_ns: int) -> int | None:
    """Return a number that changes whenever the file does: a program can restore the size and mtime, but not the ctime.

    Return None if the file changed so recently that another change could get the same timestamp.
    """
    if isinstance(stat, S3Stat):
        return int(compute_fingerprint(stat.etag)[:15], 16)
    resolution = TIMESTAMP_RESOLUTION_NS if stat.st_ctime_ns % 10**9 else COARSE_TIMESTAMP_RESOLUTION_NS
    if now_ns - stat.st_ctime_ns < resolution:
        return None
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def remove_path(path: StoragePath) -> None:
    """Remove a file, link or directory tree, if it exists."""
    if isinstance(path, S3Path):
        path.remove()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(directory: StoragePath) -> None:
    """Remove an empty directory. An S3 prefix disappears with its last object."""
    if isinstance(directory, Path):
        with suppress(OSError):
            directory.rmdir()


def create_directory(directory: StoragePath) -> StoragePath:
    """Create and return `directory`. The driver must call this before it or a worker looks the directory up.

    NFS caches a failed lookup for up to a minute, which hides a directory that another node creates later.
    """
    if isinstance(directory, Path):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def move_path(source: StoragePath, target: StoragePath) -> None:
    """Move a file or directory. Both paths must be on file systems, or both on S3."""
    if isinstance(source, S3Path) and isinstance(target, S3Path):
        source.rename(target)
    else:
        create_directory(target.parent)
        shutil.move(str(source), str(target))  # a rename, unless a link leads to another file system


@contextmanager
def write_atomically(path: StoragePath) -> Iterator[Path]:
    """Yield a temporary local path for a file or directory, which becomes `path` if the block succeeds."""
    directory = get_scratch_directory() if isinstance(path, S3Path) else path.parent
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
        if isinstance(path, S3Path):
            path.upload(partial)
        else:
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.filename and not str(error.filename).startswith(str(partial)):
            raise  # it concerns another file
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {path}: {cause}. The same command resumes.") from None
    finally:
        remove_path(partial)


def write_json(path: StoragePath, content: object) -> None:
    """Write a JSON file atomically. NaN and infinity raise ValueError."""
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def write_arrays(path: StoragePath, arrays: dict[str, Any]) -> None:
    """Write NumPy arrays to a safetensors file atomically."""
    with write_atomically(path) as partial:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial)  # it ignores strides
        partial.chmod(partial.parent.stat().st_mode & 0o666)  # safetensors makes the file unreadable to other users


def read_arrays(path: StoragePath) -> dict[str, np.ndarray]:
    """Read a safetensors file."""
    return load_file(get_local_path(path))


def load_or_compute_json(path: StoragePath, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON object in `path`. If it is missing or invalid, store and return `compute()`."""
    with suppress(FileNotFoundError, InputError):
        return read_json(path)
    content = compute()
    write_json(path, content)
    return content


def read_json(path: StoragePath) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise InputError for any other content."""
    with suppress(ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
    raise InputError(INVALID_FILE_MESSAGE.format(path=path))


def read_manifest(path: StoragePath, max_version: int, required_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Return a JSON manifest without its `format_version`, which must not exceed `max_version`."""
    manifest = read_json(path)
    version = manifest.pop("format_version", None)
    if isinstance(version, int) and version > max_version:
        raise InputError(f"{path} has format {version}, newer than {max_version}: upgrade manyheads")
    if not isinstance(version, int) or any(key not in manifest for key in required_keys):
        raise InputError(INVALID_FILE_MESSAGE.format(path=path))
    return manifest


class StorageProbe(NamedTuple):
    """The paths that every worker must be able to access."""

    read_paths: Sequence[StoragePath] = ()
    write_directories: Sequence[StoragePath] = ()
    marker_name: str = ""  # the driver's file in each directory: a node may have a local directory of the same name

    @contextmanager
    def write_markers(self) -> Iterator["StorageProbe"]:
        """Put a marker file in each of `write_directories` for the block, and yield a probe that looks for it."""
        marker_name = f".seen-{uuid.uuid4().hex}"
        try:
            for directory in self.write_directories:
                write_json(directory / marker_name, {})
            yield self._replace(marker_name=marker_name)
        finally:
            for directory in self.write_directories:
                with suppress(OSError):
                    remove_path(directory / marker_name)

    def check_access(self, node: str) -> None:
        """Raise an InputError that names `node` if this process cannot access one of the paths."""
        for path in (*self.read_paths, *self.write_directories):
            try:
                if not (path / self.marker_name if path in self.write_directories else path).exists():
                    raise FileNotFoundError("it is not on shared storage")
                if path in self.write_directories:
                    test_file = path / f"{self.marker_name}-{uuid.uuid4().hex}"
                    write_json(test_file, {})
                    remove_path(test_file)
            except OSError as error:
                raise InputError(
                    f"node {node} cannot access {path}: {error}. Put the data, `compute.cache` and `out` in a "
                    "directory that all nodes share, or on s3://"
                ) from None
