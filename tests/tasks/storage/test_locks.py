"""Directory locks, cache leases and storage probes on a local file system."""

import threading

import pytest

from codebooks import InputError
from tasks.storage.files import StorageProbe
from tasks.storage.locks import CACHE_LEASE_SECONDS, PRUNING_LEASE, hold_cache_lease, lock_directory, record_cache_use
from tests.manual_clock import ManualClock


def test_lock_directory_rejects_second_holder(tmp_path):
    with lock_directory(tmp_path), pytest.raises(InputError, match="another run is writing"), lock_directory(tmp_path):
        pass


def test_lock_directory_removes_empty_directory_that_it_created(tmp_path):
    with lock_directory(tmp_path / "run"):
        assert (tmp_path / "run").is_dir()
    assert not (tmp_path / "run").exists()


def test_cache_lease_leaves_no_thread_running(tmp_path):
    earlier_threads = set(threading.enumerate())
    with hold_cache_lease(tmp_path):
        [renewal_thread] = set(threading.enumerate()) - earlier_threads
    assert not renewal_thread.is_alive()


def test_record_cache_use_does_not_wait_for_other_commands(tmp_path):
    clock = ManualClock()
    with hold_cache_lease(tmp_path):
        record_cache_use(tmp_path, ["entry"], clock)
    assert clock.now == 0


def test_record_cache_use_waits_until_pruning_ends(tmp_path):
    with hold_cache_lease(tmp_path, PRUNING_LEASE) as lease:
        clock = ManualClock(on_sleep=lease.unlink)
        record_cache_use(tmp_path, ["entry"], clock)
    assert 0 < clock.now < 1


def test_record_cache_use_waits_until_abandoned_pruning_lease_expires(tmp_path):
    clock = ManualClock()
    with hold_cache_lease(tmp_path, PRUNING_LEASE) as lease:
        pass
    lease.write_text("{}")  # as a killed command leaves it
    record_cache_use(tmp_path, ["entry"], clock)
    assert CACHE_LEASE_SECONDS - 60 < clock.now < CACHE_LEASE_SECONDS + 1


def test_storage_probe_rejects_directory_without_driver_marker(tmp_path):
    with StorageProbe([], [tmp_path]).write_markers() as probe:
        probe.check_access("worker")
    with pytest.raises(InputError, match="not on shared storage"):
        probe.check_access("worker")
