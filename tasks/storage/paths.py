"""Storage paths: `pathlib.Path` on a file system and `S3Path` on S3, with local copies in a scratch directory."""

import errno
import fnmatch
import hashlib
import io
import os
import random
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple
from urllib.parse import parse_qsl, quote

from filelock import FileLock

from codebooks import InputError
from tasks.runtime.clock import Clock
from tasks.runtime.logs import logger

S3_SCHEME = "s3://"
S3_URL_OPTIONS = ("region", "endpoint_override", "scheme")
MAX_S3_CONNECTIONS = 16
RETRY_TIMEOUT_SECONDS = 300
MAX_BACKOFF_SECONDS = 5
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
ERRNO_BY_STATUS = {403: errno.EACCES, 404: errno.ENOENT, 409: errno.ESTALE, 412: errno.ESTALE}
READ_BLOCK_BYTES = 8 << 20
CACHED_BLOCK_COUNT = 4  # per open file; the Parquet reader alternates between columns


def get_user_cache_directory() -> Path:
    """Return the package's directory in the user's XDG cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "manyheads")


def get_scratch_directory() -> Path:
    """Create and return the directory for copies of S3 objects, which the user's processes on this node share."""
    if configured := os.environ.get("MANYHEADS_LOCAL"):
        Path(configured).mkdir(parents=True, exist_ok=True)
        return Path(configured).absolute()
    directory = (get_user_cache_directory() / "local").absolute()
    if _create_writable_directory(directory):
        return directory
    directory = Path(tempfile.gettempdir(), f"manyheads-{os.getuid()}")  # a container's home is often read-only
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user: set MANYHEADS_LOCAL to a directory that you own")
    return directory


def _create_writable_directory(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


@contextmanager
def create_scratch_file(cache: object) -> Iterator[Path]:
    """Yield a path for a temporary file. On Linux the file is unlinked, so even SIGKILL leaves no data behind.

    It is on the file system of `cache` if possible, since the temporary directory is often small or in memory.
    """
    if isinstance(cache, Path) and not os.environ.get("MANYHEADS_LOCAL") and _create_writable_directory(cache):
        directory = cache
    else:
        directory = get_scratch_directory()
    if sys.platform == "linux":
        with tempfile.TemporaryFile(dir=directory) as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory(dir=directory) as subdirectory:
            yield Path(subdirectory, "scratch")


class S3Client:
    """A boto3 client that retries throughout an outage, and raises OSError as a file system does."""

    def __init__(self, options: str, endpoint: str | None, clock: Clock = time) -> None:
        self.options = options
        self.endpoint = endpoint
        self.clock = clock
        self._fail_fast_until = -float("inf")  # the cleanup after a timeout must not wait for another one
        self._is_unsigned = False

    def send_request[Response](self, url: str, send: Callable[[Any], Response]) -> Response:
        """Return `send(boto3_client)`. It may be called again, so it must also read the response body.

        Errors name `url`. A failed precondition, such as If-Match, raises OSError with ESTALE.
        """
        from botocore import exceptions

        outage_start = None
        has_repeated_lookup = False
        while True:
            try:
                return send(self._boto_client)
            except exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                cause = error.response["Error"].get("Message") or f"HTTP {status}"
                if status == 403 and self._is_unsigned and not has_repeated_lookup:
                    vars(self).pop("_boto_client", None)  # the credential lookup may have failed only temporarily
                    has_repeated_lookup = True
                    continue
                if status not in RETRYABLE_STATUSES and error.response["Error"].get("Code") != "RequestTimeout":
                    raise OSError(ERRNO_BY_STATUS.get(status, errno.EIO), cause, url) from None
            except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
                cause = type(error).__name__  # its message contains the endpoint URL, which may contain credentials
            except exceptions.BotoCoreError as error:
                if isinstance(error, exceptions.CredentialRetrievalError) and not has_repeated_lookup:
                    has_repeated_lookup = True
                    continue
                raise OSError(errno.EINVAL, " ".join(str(error).split()), url) from None
            now = self.clock.monotonic()
            if now < self._fail_fast_until or (outage_start is not None and now - outage_start > RETRY_TIMEOUT_SECONDS):
                self._fail_fast_until = now + RETRY_TIMEOUT_SECONDS / 5
                raise OSError(f"S3 has failed for {RETRY_TIMEOUT_SECONDS} s at {url}: {cause}")
            if outage_start is None:
                logger.warning(f"S3 request for {url} failed ({cause}); retrying for up to {RETRY_TIMEOUT_SECONDS} s")
                outage_start = now
            self.clock.sleep(random.uniform(0.5, 1) * min(MAX_BACKOFF_SECONDS, 0.5 + now - outage_start))

    @cached_property
    def _boto_client(self) -> Any:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        options = dict(parse_qsl(self.options))
        endpoint = options.get("endpoint_override") or self.endpoint
        if endpoint and options.get("endpoint_override") and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        session = boto3.Session(region_name=options.get("region") or os.environ.get("AWS_REGION"))
        self._is_unsigned = session.get_credentials() is None
        config = Config(
            connect_timeout=10,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=MAX_S3_CONNECTIONS,
            request_checksum_calculation="when_required",  # many services other than AWS reject optional checksums
            signature_version=UNSIGNED if self._is_unsigned else None,  # public buckets need no credentials
        )
        return session.client("s3", endpoint_url=endpoint, config=config)


_get_s3_client = cache(S3Client)


class S3Stat(NamedTuple):
    """The metadata of an S3 object, named as in `os.stat_result`."""

    st_size: int
    st_mtime_ns: int  # has a resolution of one second, so it cannot identify a version
    etag: str  # changes with the content


def _parse_stat(size: int, metadata: dict[str, Any]) -> S3Stat:
    return S3Stat(size, int(metadata["LastModified"].timestamp()) * 10**9, metadata["ETag"])


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or prefix on S3, with the subset of `pathlib.Path`'s interface that the package uses."""

    key: str  # starts with the bucket
    options: str = ""  # a query string, such as region=eu-west-1
    cached_stat: S3Stat | None = field(default=None, compare=False)  # saves a request, and pins reads to its ETag
    immutable: bool = field(default=False, compare=False)  # whether a local copy is valid without an ETag check

    def __str__(self) -> str:
        return f"{S3_SCHEME}{self.key}?{self.options}" if self.options else f"{S3_SCHEME}{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}".rstrip("/"), self.options)

    @property
    def name(self) -> str:
        """The last component of the key."""
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The file extension, with its dot."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "S3Path":
        """The enclosing prefix. A bucket is its own parent."""
        return S3Path(self.key.rpartition("/")[0] or self.key, self.options)

    @property
    def object_arguments(self) -> dict[str, str]:
        """The keyword arguments that identify this object to boto3."""
        bucket, _, key = self.key.partition("/")
        return {"Bucket": bucket, "Key": key}

    def send_request[Response](self, send: Callable[[Any], Response]) -> Response:
        """Call `S3Client.send_request` on the client for this path's endpoint."""
        return _get_s3_client(self.options, os.environ.get("AWS_ENDPOINT_URL")).send_request(str(self), send)

    def absolute(self) -> "S3Path":
        """Return this path: S3 has neither relative paths nor links."""
        return self

    resolve = absolute

    def exists(self) -> bool:
        """Return whether this is an object or a non-empty prefix."""
        return self.is_file() or self.is_dir()

    def is_dir(self) -> bool:
        """Return whether this is a bucket or a non-empty prefix."""
        if self.cached_stat:
            return False
        with suppress(FileNotFoundError):
            return bool(self._list_page(MaxKeys=1).get("Contents")) or not self.object_arguments["Key"]
        return False

    def is_file(self) -> bool:
        """Return whether this is an object."""
        with suppress(FileNotFoundError):
            return bool(self.object_arguments["Key"] and self.stat())
        return False

    def stat(self) -> S3Stat:
        """Return the object's metadata. Raise FileNotFoundError if it does not exist."""
        if self.cached_stat:
            return self.cached_stat
        metadata = self.send_request(lambda s3: s3.head_object(**self.object_arguments))
        return _parse_stat(metadata["ContentLength"], metadata)

    def iterdir(self) -> Iterator["S3Path"]:
        """Yield the objects and prefixes directly below this prefix."""
        return (entry for entry in self._list_entries(Delimiter="/") if not entry.key.endswith("/"))

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        """Yield the entries of `iterdir` whose names match `pattern`."""
        return (entry for entry in self.iterdir() if fnmatch.fnmatchcase(entry.name, pattern))

    def walk(self) -> Iterator[tuple[str, "S3Path"]]:
        """Lazily yield (relative name, path) for every object below this prefix."""
        objects = (entry for entry in self._list_entries() if not entry.key.endswith("/"))
        return ((entry.key[len(self.key) + 1 :], entry) for entry in objects)

    def list_files(self) -> dict[str, "S3Path"]:
        """Return the result of `walk` in the order of a sorted directory traversal."""
        return dict(sorted(self.walk(), key=lambda item: item[0].split("/")))

    def read_bytes(self, **get_options: str) -> bytes:
        """Return the object's content. `get_options` are arguments of GetObject, such as Range."""
        return self._get_object(lambda body: bytes(body.read()), **get_options)

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Open the current version for range requests, without making a local copy."""
        return io.BufferedReader(_S3RangeReader(S3Path(self.key, self.options, self.stat())))

    def upload(self, source: Path) -> None:
        """Upload a file atomically, or a directory's files with the JSON manifests last."""

        def upload_file(s3: Any) -> None:
            with source.open("rb") as file:
                s3.upload_fileobj(file, **self.object_arguments)

        if source.is_file():
            self.send_request(upload_file)
            return
        for path in sorted(source.iterdir(), key=lambda path: path.suffix == ".json"):
            (self / path.name).upload(path)

    def rename(self, target: "S3Path") -> None:
        """Copy this object or prefix to `target`, in parts where an object is large, and remove the original."""
        for name, file in self._pin_objects().items():
            file._copy_object(target / name)
        self.remove()

    def remove(self) -> None:
        """Delete this object or everything below this prefix, and the local copies."""
        shutil.rmtree(self._mirror_directory, ignore_errors=True)
        if self.is_file():
            self._delete_object()
            return
        with ThreadPoolExecutor(MAX_S3_CONNECTIONS) as pool:
            list(pool.map(S3Path._delete_object, list(self._list_entries())))

    def fetch_local_copy(self) -> Path:
        """Return a copy of this object or prefix, which is downloaded once per node and version."""
        if self.immutable and (existing := next(self._mirror_directory.glob(f"@*/{self.name}"), None)):
            return existing
        files = self._pin_objects()
        version = hashlib.sha256(repr([(name, file.stat().etag) for name, file in files.items()]).encode()).hexdigest()
        copy = self._mirror_directory / f"@{version[:16]}" / self.name
        if copy.exists():
            return copy
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.parent / ".lock"):
            if not copy.exists():
                partial = copy.with_name(f".{uuid.uuid4().hex}.partial")
                try:
                    for name, file in files.items():
                        if ".." in name.split("/") or name.startswith("/"):
                            raise InputError(f"{file}: the key resolves to a path outside {self}")
                        file._download_object(partial / name)
                    partial.rename(copy)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.unlink(missing_ok=True)
        return copy

    @property
    def _mirror_directory(self) -> Path:
        service = hashlib.sha256(f"{self.options} {os.environ.get('AWS_ENDPOINT_URL')}".encode()).hexdigest()[:8]
        return Path(get_scratch_directory(), service, *(f"_{quote(part)}"[:200] for part in self.key.split("/")))

    def _pin_objects(self) -> dict[str, "S3Path"]:
        """Return the current versions of the objects below this prefix, or of this object under the name ""."""
        try:
            return {"": S3Path(self.key, self.options, self.stat())}
        except FileNotFoundError:
            if files := self.list_files():
                return files
            raise

    def _get_object[Result](self, read_body: Callable[[Any], Result], **options: str) -> Result:
        if self.cached_stat:
            options["IfMatch"] = self.cached_stat.etag
        try:
            return self.send_request(lambda s3: read_body(s3.get_object(**self.object_arguments, **options)["Body"]))
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            raise InputError(f"{self} changed while the run was reading it: run the command again") from None

    def _download_object(self, destination: Path) -> None:
        def save_body(body: Any) -> None:
            with destination.open("wb") as file:
                shutil.copyfileobj(body, file, 1 << 20)

        destination.parent.mkdir(parents=True, exist_ok=True)
        self._get_object(save_body)

    def _copy_object(self, target: "S3Path") -> None:
        self.send_request(lambda s3: s3.copy(self.object_arguments, **target.object_arguments))

    def _delete_object(self) -> None:
        self.send_request(lambda s3: s3.delete_object(**self.object_arguments))

    def _list_page(self, **options: Any) -> Any:
        bucket, key = self.object_arguments.values()
        prefix = f"{key}/" if key else ""
        return self.send_request(lambda s3: s3.list_objects_v2(Bucket=bucket, Prefix=prefix, **options))

    def _list_entries(self, **options: Any) -> Iterator["S3Path"]:
        """Yield a listing, including the empty objects with a trailing slash that other tools use as directories."""
        bucket = self.object_arguments["Bucket"]
        with suppress(FileNotFoundError):
            while True:  # boto3's paginator cannot resume after a failed page
                page = self._list_page(**options)
                for entry in page.get("CommonPrefixes", ()):
                    yield S3Path(f"{bucket}/{entry['Prefix'].rstrip('/')}", self.options)
                for entry in page.get("Contents", ()):
                    yield S3Path(f"{bucket}/{entry['Key']}", self.options, _parse_stat(entry["Size"], entry))
                if not page["IsTruncated"]:
                    return
                options["ContinuationToken"] = page["NextContinuationToken"]


class _S3RangeReader(io.RawIOBase):
    """A seekable stream that fetches one block per request, and caches the most recent blocks."""

    def __init__(self, path: S3Path) -> None:
        self._size = path.stat().st_size
        self._position = 0
        self._read_block = lru_cache(CACHED_BLOCK_COUNT)(
            lambda start: path.read_bytes(Range=f"bytes={start}-{start + READ_BLOCK_BYTES - 1}")
        )

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % READ_BLOCK_BYTES
        data = memoryview(self._read_block(self._position - offset))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


StoragePath = Path | S3Path
PathLike = str | os.PathLike[str] | S3Path


def parse_storage_path(address: PathLike) -> StoragePath:
    """Parse a file system path or an s3:// URL. Raise InputError for other schemes, and for URLs with credentials."""
    if isinstance(address, S3Path):
        return address
    text = os.fspath(address)
    if "://" not in text:
        return Path(text)
    if not text.startswith(S3_SCHEME):
        raise InputError(f"storage is a directory or {S3_SCHEME}BUCKET/..., not {text.partition('://')[0][:20]}://")
    key, _, options = text.removeprefix(S3_SCHEME).partition("?")
    has_credentials = "@" in options or any(character in key.partition("/")[0] for character in ":@")
    # URLs are printed and stored, so only options that are known not to be secret are allowed.
    if has_credentials or any(name not in S3_URL_OPTIONS or "@" in value for name, value in parse_qsl(options, True)):
        raise InputError(
            "an S3 URL must not contain credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
            f"Its only options are {', '.join(S3_URL_OPTIONS)}"
        )
    return S3Path(key.rstrip("/"), options)


def get_local_path(path: StoragePath) -> Path:
    """Return `path`, or a local copy if it is on S3, for libraries that require a real file."""
    return path.fetch_local_copy() if isinstance(path, S3Path) else path
