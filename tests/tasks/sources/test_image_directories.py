"""Directories of image files."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from codebooks import InputError
from tasks.readers import image_files
from tasks.runtime.executor import InProcessExecutor
from tests.image_sources import encode_images, open_images, read_rows
from tests.samples import create_striped_image, write_images


def read_features_by_id(source):
    rows = read_rows(source)
    return dict(zip(rows.ids.to_pylist(), rows.features.tolist(), strict=True))


def copy_sample_image(names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("images/down/0.png", Path("images", name))


@pytest.fixture(autouse=True)
def image_directory(isolated_environment):
    write_images("images", 2)


@pytest.fixture
def hashed_payloads(monkeypatch):
    """The payloads that scans hash. The scan's clock runs ahead, so that new files already have a stamp."""
    payloads = []
    hash_payload = image_files.hash_payload

    def record_hash(payload):
        payloads.append(payload)
        return hash_payload(payload)

    monkeypatch.setattr(image_files, "hash_payload", record_hash)
    monkeypatch.setattr(image_files, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 10**10))
    return payloads


def test_nested_and_uppercase_images_are_listed():
    copy_sample_image(["across/2.JPG", "across/a/b/3.jpg", "down/contains-png.jpg"])
    assert open_images("images").class_sizes == {"across": 4, "down": 3}


def test_nested_classes_are_paths():
    copy_sample_image(["across/a/0.png", "down/a/0.png", "down/a/b/0.png"])
    expected = {"across": 2, "across/a": 1, "down": 2, "down/a": 1, "down/a/b": 1}
    assert open_images("images", nested_classes=True).class_sizes == expected


def test_nested_classes_omit_a_split_within_the_class():
    copy_sample_image([f"../pets/{kind}/{split}/young/0.png" for kind in ("cat", "dog") for split in ("train", "test")])
    assert open_images("pets", nested_classes=True).class_sizes == {"cat/young": 1, "dog/young": 1}


def test_training_schema_keeps_nested_classes():
    copy_sample_image(["down/a/0.png"])
    schema = encode_images("images", nested_classes=True).feature_set.schema
    assert "down/a" in open_images("images", role="test", training_schema=schema).class_sizes


def test_system_files_and_link_cycles_are_ignored_silently():
    copy_sample_image([".ipynb_checkpoints/0.png", "__MACOSX/down/0.png", "down/._0.png", "down/Thumbs.db"])
    Path("images/down/cycle").symlink_to("..")
    source = open_images("images")
    assert source.class_sizes == {"across": 2, "down": 2}
    assert not source.skipped


def test_non_images_and_unlabelled_images_are_reported():
    copy_sample_image(["README.md", "unlabelled.png", "empty/notes.txt"])
    assert set(open_images("images").skipped) == {"README.md", "unlabelled.png", "empty/notes.txt", "empty/"}


@pytest.mark.parametrize("path", ["images/down", "images/down/0.png"])
def test_training_rejects_images_without_class_directories(path):
    with pytest.raises(image_files.UnlabelledError):
        open_images(path)


def test_non_utf8_file_name_is_escaped():
    shutil.move("images/down/1.png", os.fsdecode(b"images/down/caf\xe9.png"))
    assert read_rows(encode_images("images")).ids[-1].as_py() == r"down/caf\xe9.png"


def test_modified_file_is_encoded_again():
    previous = read_features_by_id(encode_images("images"))
    create_striped_image(0, 99).save("images/across/0.png")
    source = encode_images("images")
    assert source.encoded_count == 1
    assert read_features_by_id(source)["across/0.png"] != previous["across/0.png"]


def test_moved_file_reuses_cached_features():
    previous = read_features_by_id(encode_images("images"))
    Path("images/across/1.png").rename("images/down/moved.png")
    source = encode_images("images")
    assert source.encoded_count == 0
    assert source.feature_set.class_sizes == {"across": 1, "down": 3}
    assert read_features_by_id(source)["down/moved.png"] == previous["across/1.png"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty file"),
        (b"not found", "not an image"),
        (b"P6 60000 60000 255\n", "exceeds limit"),
        (None, "truncated"),
    ],
)
def test_unreadable_file_is_skipped_with_reason(content, reason):
    expected = read_features_by_id(encode_images("images", cache="reference"))
    truncated = Path("images/across/0.png").read_bytes()[:2000]
    Path("images/across/0-bad.png").write_bytes(truncated if content is None else content)
    source = encode_images("images")
    assert reason in source.skipped["across/0-bad.png"]
    assert read_features_by_id(source) == expected


def test_too_many_unreadable_files_are_rejected():
    for index in range(3):
        Path(f"images/down/empty-{index}.jpg").touch()
    with pytest.raises(InputError, match="3 of 7 images are unreadable"):
        encode_images("images")


def test_unchanged_files_are_not_hashed_again(hashed_payloads):
    fingerprint = open_images("images").fingerprint
    hashed_payloads.clear()
    assert open_images("images").fingerprint == fingerprint
    assert not hashed_payloads


def test_change_that_preserves_size_and_mtime_is_detected(hashed_payloads):
    path = Path("images/down/2.bmp")
    create_striped_image(1, 2).save(path)
    original = path.stat()
    fingerprint = open_images("images").fingerprint
    hashed_payloads.clear()
    create_striped_image(1, 99).save(path)
    while (path.stat().st_mtime_ns != original.st_mtime_ns) or (path.stat().st_ctime_ns == original.st_ctime_ns):
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert open_images("images").fingerprint != fingerprint
    assert hashed_payloads == [path.read_bytes()]


def test_file_modified_within_timestamp_resolution_is_hashed_again(hashed_payloads, monkeypatch):
    newest_ns = max(path.stat().st_ctime_ns for path in Path("images").glob("*/*"))
    monkeypatch.setattr(image_files.time, "time_ns", lambda: newest_ns)
    open_images("images")
    hashed_payloads.clear()
    open_images("images")
    assert Path("images/down/1.png").read_bytes() in hashed_payloads


def test_mirror_view_flips_features():
    source = encode_images("images")
    mirrored = source.encode(InProcessExecutor(), "mirror")
    shape = (-1, *source.schema.shape)
    np.testing.assert_array_equal(
        read_rows(mirrored).features.reshape(shape)[:, :, ::-1], read_rows(source).features.reshape(shape)
    )
