"""S3 paths, retries and leases, against a real MinIO server on loopback."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from codebooks import InputError
from tasks.storage.locks import S3Lease, lock_directory
from tasks.storage.paths import RETRY_TIMEOUT_SECONDS, S3Client, get_local_path, parse_storage_path
from tests.fault_injection import wait_until
from tests.manual_clock import ManualClock
from tests.s3_server import PASSWORD, REQUIRES_MINIO, USER

pytestmark = [pytest.mark.slow, REQUIRES_MINIO]


@pytest.fixture
def bucket(bucket_url):
    return parse_storage_path(bucket_url)


def create_bucket_request(s3_server, bucket, clock):
    """Return a function that sends one request through a new client."""
    client = S3Client("", s3_server.environment["AWS_ENDPOINT_URL"], clock)
    return partial(client.send_request, str(bucket), lambda s3: s3.list_objects_v2(Bucket=bucket.name)["KeyCount"])


@pytest.fixture
def missing_credentials(bucket, monkeypatch):
    """Remove every source of credentials. The AWS configuration file is ./aws_config."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name not in ("AWS_REGION", "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", "aws_config")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, "missing")


def test_unsigned_client_repeats_credential_lookup_when_denied(s3_server, bucket, missing_credentials, monkeypatch):
    send_request = create_bucket_request(s3_server, bucket, ManualClock())
    with pytest.raises(PermissionError):
        send_request()
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    assert send_request() == 0


def test_failed_credential_provider_is_called_again(s3_server, bucket, missing_credentials):
    Path("keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": USER, "SecretAccessKey": PASSWORD}))
    Path("provider.sh").write_text("if mkdir called; then exit 1; fi; cat keys.json")
    Path("aws_config").write_text("[default]\ncredential_process = sh provider.sh")
    assert create_bucket_request(s3_server, bucket, ManualClock())() == 0


def test_local_copy_follows_overwrites_of_same_size(s3_server, bucket):
    for content in (b"one", b"two", b"six"):
        s3_server.put_object(bucket / "file", content)
        assert get_local_path(bucket / "file").read_bytes() == content


def test_open_file_rejects_concurrent_overwrite(s3_server, bucket):
    s3_server.put_object(bucket / "file", b"one")
    with (bucket / "file").open("rb") as file:
        s3_server.put_object(bucket / "file", b"two")
        with pytest.raises(InputError, match="changed while the run was reading it"):
            file.read()


def test_listing_spans_pages_and_skips_directory_markers(s3_server, bucket):
    names = [f"{index // 600}/{index:04}" for index in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(s3_server.put_object, [bucket / "many" / name for name in names]))
    s3_server.put_object(f"{bucket}/many/0/")  # as the AWS console creates a directory
    assert list((bucket / "many").list_files()) == names
    assert [entry.name for entry in (bucket / "many").iterdir()] == ["0", "1"]


def test_partial_prefix_and_missing_bucket_do_not_exist(s3_server, bucket):
    s3_server.put_object(bucket / "many/file")
    assert not (bucket / "man").exists()
    assert not parse_storage_path(f"{bucket}-missing/file").exists()


def test_request_is_retried_until_outage_ends(s3_server, bucket, caplog):
    def end_outage():
        s3_server.is_failing = False

    s3_server.is_failing = True
    assert create_bucket_request(s3_server, bucket, ManualClock(on_sleep=end_outage))() == 0
    assert "retrying" in caplog.text


def test_request_times_out_and_next_request_fails_fast(s3_server, bucket):
    def skip_retry_timeout():
        clock.now += RETRY_TIMEOUT_SECONDS

    clock = ManualClock(on_sleep=skip_retry_timeout)
    send_request = create_bucket_request(s3_server, bucket, clock)
    s3_server.is_failing = True
    for _ in range(2):
        with pytest.raises(OSError, match=f"S3 has failed for {RETRY_TIMEOUT_SECONDS} s"):
            send_request()
    assert RETRY_TIMEOUT_SECONDS < clock.now < 2 * RETRY_TIMEOUT_SECONDS


def test_lease_is_refused_while_holder_renews_it(bucket):
    def renew_holder():
        clock.now += holder.duration
        holder.renew()

    clock = ManualClock(on_sleep=renew_holder)
    holder = S3Lease(bucket, clock=clock)
    holder.acquire()
    with pytest.raises(InputError, match="another run is writing"):
        S3Lease(bucket, clock=clock).acquire()


def test_expired_lease_is_taken_over_and_old_holder_is_told(bucket):
    clock = ManualClock()
    old_holder = S3Lease(bucket, clock=clock)
    old_holder.acquire()
    S3Lease(bucket, duration=1).acquire()  # expiry follows the server's clock
    clock.sleep(old_holder.duration)
    with pytest.raises(InputError, match="took over"):
        old_holder.renew()
    old_holder.release()
    assert old_holder.path.exists()


def test_lock_directory_renews_lease_in_background(bucket, monkeypatch):
    clock = ManualClock()
    monkeypatch.setattr("tasks.storage.locks.S3Lease", partial(S3Lease, clock=clock))
    with lock_directory(bucket):
        [lease] = bucket.iterdir()
        clock.sleep(30)
        wait_until(lambda: (bucket / lease.name).stat().etag != lease.stat().etag)
    assert list(bucket.iterdir()) == []


def test_lock_directory_admits_one_racing_holder_at_a_time(bucket):
    barrier = threading.Barrier(4)
    holders = []

    def hold_lock(index):
        barrier.wait()
        with lock_directory(bucket):
            holders.append(index)
            time.sleep(0.2)
            assert holders == [index]
            holders.pop()

    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(hold_lock, index) for index in range(4)]]
    assert None in errors
    assert all("another run is writing" in str(error) for error in errors if error)
