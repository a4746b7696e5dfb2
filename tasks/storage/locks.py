"""Exclusive locks on output directories, and shared leases that protect a cache from concurrent pruning.

A command records its use of a cache entry, waits for any pruning to end, and then looks the entry up. Pruning takes
its lease and then reads the records. So one of the two always sees the other. Expiry follows the storage's clock.
"""

import errno
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from codebooks import InputError
from tasks.runtime.clock import Clock
from tasks.runtime.logs import logger
from tasks.runtime.threads import SHUTDOWN_GRACE_SECONDS
from tasks.storage.files import compute_fingerprint, read_json, remove_if_empty, remove_path, write_json
from tasks.storage.paths import S3Path, StoragePath

LOCK_FILE_NAME = ".manyheads.lock"
LOCK_LEASE_SECONDS = 30  # without a renewal, after which another command may take a lock on S3
LOCKED_MESSAGE = "another run is writing to {directory}: wait for it, or choose another `out`"
USAGE_DIRECTORY = "usage-v1/uses"
LEASE_DIRECTORY = "usage-v1/leases"
WORK_DIRECTORY_PREFIX = "work-"
RUNNING_LEASE = "running"
PRUNING_LEASE = "pruning"
CACHE_RENEWAL_SECONDS = 20
CACHE_LEASE_SECONDS = 300  # without a renewal, after which the cache lease of a killed command expires

LockCheck = Callable[[], None]  # raises InputError unless the lock is still held


def lock_directory(directory: StoragePath) -> AbstractContextManager[LockCheck]:
    """Hold an exclusive lock on `directory` inside the block. Raise InputError if another command holds it."""
    return _hold_s3_lease(directory) if isinstance(directory, S3Path) else _hold_file_lock(directory)


@contextmanager
def _hold_file_lock(directory: Path) -> Iterator[LockCheck]:
    """The kernel releases the lock if its holder dies. A directory created here is removed if it stays empty."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE_NAME).acquire(timeout=0)
    except Timeout:
        raise InputError(LOCKED_MESSAGE.format(directory=directory)) from None
    with ExitStack() as stack:
        if is_new:
            stack.callback(remove_if_empty, directory)
        stack.enter_context(lock)
        stack.callback((directory / LOCK_FILE_NAME).unlink, missing_ok=True)  # filelock's waiters detect the unlink
        yield lambda: None


@contextmanager
def _hold_s3_lease(directory: S3Path) -> Iterator[LockCheck]:
    lease = S3Lease(directory)
    lease.acquire()
    try:
        with _renew_periodically(lease.renew, interval=1):
            yield lease.renew
    finally:
        lease.release()


@contextmanager
def _renew_periodically(renew: Callable[[], None], interval: float) -> Iterator[None]:
    stopped = threading.Event()

    def renew_until_stopped() -> None:
        while not stopped.wait(interval):
            with suppress(OSError, InputError):  # the command's next LockCheck reports a lost lock
                renew()

    thread = threading.Thread(target=renew_until_stopped, daemon=True)
    try:
        thread.start()
        yield
    finally:
        stopped.set()
        if thread.is_alive():  # A renewal in progress would recreate the lease after its removal.
            thread.join(SHUTDOWN_GRACE_SECONDS)


class _LeaseRecord(NamedTuple):
    owner: str
    etag: str
    age: float  # seconds since the last renewal, by the server's clock


class S3Lease:
    """An expiring lock: one object, updated by compare-and-swap, since S3 has no locks."""

    def __init__(self, directory: S3Path, duration: float = LOCK_LEASE_SECONDS, clock: Clock = time) -> None:
        self.path = directory / LOCK_FILE_NAME
        self.duration = duration
        self.clock = clock
        self._owner = uuid.uuid4().hex
        self._renewal_time = -float("inf")
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        """Take the lease once it is free or has expired. Raise InputError if its holder renews it in the meantime."""
        observed_etag = None
        while True:
            record = self._read_record()
            if record is None or record.age > self.duration:
                self._replace_record(record)
            elif record.owner == self._owner:
                return
            elif observed_etag not in (None, record.etag):
                raise InputError(LOCKED_MESSAGE.format(directory=self.path.parent))
            else:
                observed_etag = record.etag
                self.clock.sleep(1)

    def renew(self) -> None:
        """Renew the lease unless that was done recently. Raise InputError if another command has taken it."""
        with self._mutex:
            while self.clock.monotonic() - self._renewal_time > self.duration / 6:
                record = self._read_record()
                if record is None or record.owner != self._owner:
                    raise InputError(f"another run took over {self.path.parent} while this one could not reach it")
                self._replace_record(record)

    def release(self) -> None:
        """Delete the lease if this object still owns it."""
        with self._mutex, suppress(OSError):
            if (record := self._read_record()) and record.owner == self._owner:
                self.path.remove()

    def _read_record(self) -> _LeaseRecord | None:
        def get_record(s3: Any) -> _LeaseRecord:
            response = s3.get_object(**self.path.object_arguments)
            server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
            owner = response["Body"].read().decode(errors="replace").partition(" ")[0]
            return _LeaseRecord(owner, response["ETag"], (server_time - response["LastModified"]).total_seconds())

        with suppress(FileNotFoundError):
            return self.path.send_request(get_record)
        return None

    def _replace_record(self, expected: _LeaseRecord | None) -> None:
        """Write the lease if it still equals `expected`. A lost race is not an error: the caller reads it again."""
        condition = {"IfMatch": expected.etag} if expected else {"IfNoneMatch": "*"}
        body = f"{self._owner} {uuid.uuid4().hex}".encode()  # gives each renewal a new ETag
        start_time = self.clock.monotonic()
        try:
            self.path.send_request(lambda s3: s3.put_object(**self.path.object_arguments, Body=body, **condition))
            self._renewal_time = start_time
        except OSError as error:
            if not (error.errno == errno.ESTALE or (expected and error.errno == errno.ENOENT)):
                raise


@contextmanager
def hold_cache_lease(cache: StoragePath, kind: str = RUNNING_LEASE) -> Iterator[StoragePath]:
    """Yield the path of a lease. While it is held, pruning keeps all entries that are written or recorded as used."""
    lease = cache / LEASE_DIRECTORY / f"{kind}-{uuid.uuid4().hex}.json"
    try:
        with ExitStack() as stack:
            with suppress(OSError):  # a read-only cache is still usable
                write_json(lease, {})
                content = {"since": lease.stat().st_mtime_ns}
                stack.enter_context(_renew_periodically(lambda: write_json(lease, content), CACHE_RENEWAL_SECONDS))
            yield lease
    finally:
        with suppress(OSError):
            remove_path(lease)


@contextmanager
def create_work_directory[P: (Path, S3Path, StoragePath)](cache: P) -> Iterator[P]:
    """Yield a temporary directory in `cache`. If the process is killed, pruning removes it once its lease expires."""
    directory = cache / f"{WORK_DIRECTORY_PREFIX}{uuid.uuid4().hex}"
    with hold_cache_lease(cache):
        try:
            write_json(directory / ".created.json", {})  # pruning lists files, so it would miss an empty directory
            yield directory
        finally:
            remove_path(directory)


def record_cache_use(cache: StoragePath, names: Sequence[str], clock: Clock = time) -> None:
    """Record the use of entries, by their paths below `cache`, and wait for any pruning. Call it before a lookup."""
    if not names:
        return
    with suppress(OSError):
        record = cache / USAGE_DIRECTORY / f"{compute_fingerprint(sorted(names))}.json"
        write_json(record, {"names": list(names)})
        start_time = clock.monotonic()
        has_logged = False
        while _list_lease_starts(cache, PRUNING_LEASE, record, clock.monotonic() - start_time):
            if not has_logged:
                logger.info(f"waiting for `manyheads cache` to finish pruning {cache}")
            has_logged = True
            clock.sleep(0.2)


def get_earliest_lease_start(cache: StoragePath, own_lease: StoragePath) -> int | None:
    """Return when the oldest running command started to use `cache`, in nanoseconds, or None if there is none."""
    return min(_list_lease_starts(cache, RUNNING_LEASE, own_lease, 0), default=None)


def _list_lease_starts(cache: StoragePath, kind: str, reference: StoragePath, reference_age: float) -> list[int]:
    """Return the start times of unexpired leases. The file `reference` was written `reference_age` seconds ago."""
    leases: list[StoragePath] = [*(cache / LEASE_DIRECTORY).glob(f"{kind}-*.json")]
    if not leases:
        return []
    expiry_cutoff = reference.stat().st_mtime_ns + 1e9 * (reference_age - CACHE_LEASE_SECONDS)
    start_times = []
    for lease in leases:
        with suppress(FileNotFoundError, InputError):  # it has just been released
            renewal_time = lease.stat().st_mtime_ns
            if renewal_time > expiry_cutoff:
                start_times.append(read_json(cache / LEASE_DIRECTORY / lease.name).get("since", renewal_time))
    return start_times
