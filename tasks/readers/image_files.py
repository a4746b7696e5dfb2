"""Listing, hashing and reading of individual image files, on a disk or on S3.

A table references a file by the columns `file` (its encoded address), `size` and `etag` (null except on S3).
"""

import errno
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from tasks.readers.base import IMAGE_SUFFIXES
from tasks.readers.image_decoding import measure_bit_depth
from tasks.runtime.threads import map_in_batches
from tasks.storage.files import compute_file_version, compute_fingerprint
from tasks.storage.paths import MAX_S3_CONNECTIONS, S3Path, S3Stat, StoragePath, parse_storage_path

FILE_REFERENCE_COLUMNS = ["file", "size", "etag"]
# `stamp` changes whenever the file does.
FILE_SCHEMA = pa.schema({"file": pa.binary(), "size": pa.int64(), "etag": pa.string(), "stamp": pa.int64()})
# `bits` is the result of `measure_bit_depth`. `problem` is the reason why the image is unreadable, or null.
DIGEST_SCHEMA = pa.schema({"digest": pa.string(), "bits": pa.int8(), "problem": pa.string()})
_SYSTEM_FILE_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_16_BIT_SUFFIX_PATTERN = r"(?i)\.(png|tiff?|pgm|jp2)$"
# Other errors may be transient, so they stop the command instead of marking the image as unreadable.
_PERMANENT_STAT_ERRORS = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_READ_THREAD_COUNT = 8
_BYTES_PER_CALL = 1 << 20  # Passing one small file to a thread costs more than reading it.

Address = str | S3Path  # Not a `Path`, because constructing one costs as much as a `stat` call.
DirectoryEntry = tuple[str, Address, bool]  # (name in the file system's encoding, address, is_directory)


class UnlabelledError(InputError):
    """The images have no labels, so they can be read only for prediction."""


def to_address(path: StoragePath) -> Address:
    """Return the absolute address of `path`."""
    return path if isinstance(path, S3Path) else str(path.absolute())


def to_path(address: Address) -> StoragePath:
    """Return the path of `address`."""
    return Path(address) if isinstance(address, str) else address


def escape_file_name(name: str) -> str:
    """Return `name` as valid Unicode, with backslash escapes for bytes that are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def is_image_name(name: str) -> bool:
    """Return whether `name` has the suffix of an image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden, or is a file that operating systems and tools generate."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def list_entries(directory: Address) -> list[DirectoryEntry]:
    """Return the entries of `directory` sorted by name, without system files."""
    entries: list[DirectoryEntry]
    if isinstance(directory, S3Path):
        entries = [(entry.name, entry, not entry.cached_stat) for entry in directory.iterdir()]
    else:
        with os.scandir(directory) as iterator:
            entries = [(entry.name, entry.path, entry.is_dir()) for entry in iterator]
    return sorted([entry for entry in entries if not is_system_file(entry[0])], key=itemgetter(0))


def list_subdirectories(directory: StoragePath) -> list[str]:
    """Return the sorted names of the subdirectories of `directory`."""
    return [name for name, _, is_directory in list_entries(to_address(directory)) if is_directory]


def walk_files(directory: Address, ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, Address]]:
    """Yield the relative path and the address of each file. Links are followed, except to `ancestors` (real paths)."""
    if isinstance(directory, S3Path):
        yield from ((name, file) for name, file in directory.walk() if not any(map(is_system_file, name.split("/"))))
        return
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for name, address, is_directory in list_entries(directory):
        if is_directory:
            yield from ((f"{name}/{path}", file) for path, file in walk_files(address, ancestors | {real_path}))
        else:
            yield name, address


def contains_images(directory: StoragePath) -> bool:
    """Return whether there is an image file anywhere below `directory`."""
    return any(is_image_name(name) for name, _ in walk_files(to_address(directory)))


def stat_files(addresses: Sequence[Address]) -> pa.Table:
    """Return FILE_SCHEMA and `problem` for each address, without reading any file."""
    needs_requests = any(isinstance(address, S3Path) and not address.cached_stat for address in addresses)
    with ThreadPoolExecutor(MAX_S3_CONNECTIONS) as threads:
        stats = list((threads.map if needs_requests else map)(_stat_file, addresses, repeat(time.time_ns())))
    encoding = sys.getfilesystemencoding()  # This is `os.fsencode` without its overhead per call.
    files = [str(address).encode(encoding, "surrogateescape") for address in addresses]
    columns = [list(map(itemgetter(index), stats)) for index in range(4)]
    return pa.table([files, *columns], schema=FILE_SCHEMA.append(DIGEST_SCHEMA.field("problem")))


def hash_payload(payload: bytes) -> dict[str, object]:
    """Return a row of DIGEST_SCHEMA."""
    return {"digest": hashlib.sha256(payload).hexdigest(), "bits": measure_bit_depth(payload)}


def hash_files(files: pa.Table) -> pa.Table:
    """Return DIGEST_SCHEMA for each file. On S3 the digest derives from the ETag, so only 16-bit formats are read."""
    needs_read = pc.or_(files["etag"].is_null(), pc.match_substring_regex(files["file"], _16_BIT_SUFFIX_PATTERN))
    rows = _map_files(_hash_file, files.select(FILE_REFERENCE_COLUMNS).append_column("needs_read", needs_read))
    return pa.Table.from_pylist(list(rows), DIGEST_SCHEMA)


def read_file_payloads(files: pa.Table) -> Iterator[bytes]:
    """Yield the content of each file, in order."""
    return _map_files(_read_file, files.select(FILE_REFERENCE_COLUMNS))


def try_read_files(files: pa.Table) -> Iterator[bytes | OSError]:
    """Yield the content of each file, or the reason why it can never be read. Other errors are raised."""
    return _map_files(_try_read_file, files.select(FILE_REFERENCE_COLUMNS))


def resolve_file_reference(file: bytes, size: int, etag: str | None) -> StoragePath:
    """Return the path of a referenced file. Reading an S3 path fails if the object no longer has `etag`."""
    if etag is None:
        return Path(os.fsdecode(file))
    path = parse_storage_path(file.decode())
    assert isinstance(path, S3Path)
    return S3Path(path.key, path.options, S3Stat(size, 0, etag))


def _stat_file(address: Address, now_ns: int) -> tuple[int, str | None, int | None, str | None]:
    """Return (size, etag, stamp, problem)."""
    try:
        if isinstance(address, str):
            stat = os.stat(address)  # noqa: PTH116
            return stat.st_size, None, compute_file_version(stat, now_ns), None
        s3_stat = address.stat()
        return s3_stat.st_size, s3_stat.etag, compute_file_version(s3_stat, now_ns), None
    except OSError as error:
        if error.errno not in _PERMANENT_STAT_ERRORS:
            raise
        return 0, None, None, error.strerror


def _hash_file(file: bytes, size: int, etag: str | None, needs_read: bool) -> dict[str, object]:
    payload = _try_read_file(file, size, etag) if needs_read else b""
    if isinstance(payload, OSError):
        return {"problem": payload.strerror}
    if etag:
        return {"digest": compute_fingerprint(os.fsdecode(file), etag), "bits": measure_bit_depth(payload)}
    return hash_payload(payload)


def _try_read_file(file: bytes, size: int, etag: str | None) -> bytes | OSError:
    try:
        return _read_file(file, size, etag)
    except (PermissionError, IsADirectoryError) as error:  # A listed file that is missing may be on an unshared mount.
        return error


def _read_file(file: bytes, size: int, etag: str | None) -> bytes:
    return resolve_file_reference(file, size, etag).read_bytes()


def _map_files[Output](function: Callable[..., Output], files: pa.Table) -> Iterator[Output]:
    """Call `function` on threads, with the values of each row as keyword arguments."""
    rows = files.to_pylist()
    is_on_s3 = files["etag"].null_count < len(files)
    step = 1 if is_on_s3 else max(1, _BYTES_PER_CALL * len(rows) // (1 + sum(row["size"] for row in rows)))
    return map_in_batches(lambda row: function(**row), rows, _READ_THREAD_COUNT, _READ_THREAD_COUNT * step, step)
