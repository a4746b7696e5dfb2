"""Partitions of image inputs, which workers read without the cache."""

import errno
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.runtime.executor import Device
from tasks.sources.base import SourceContext
from tasks.sources.image_partitions import partition_images
from tests.image_archives import generate_samples, write_parquet, write_tar
from tests.image_sources import encode_images, read_rows
from tests.samples import write_images

FILE_NAMES = [f"{label}/{index}.png" for label in ("across", "down") for index in range(3)]


@pytest.fixture
def source():
    write_images("images", 3)
    return encode_images("images")


def list_partitions(source, path, role="predict", keep_columns=()):
    options = ReadOptions(role, source.schema)
    return partition_images(Path(path), options, SourceContext(), keep_columns, max_rows=4)


def read_partitions(partitions):
    return [pickle.loads(pickle.dumps(partition)).read(SourceContext(), Device("cpu")) for partition in partitions]


def write_list(names):
    Path("list.csv").write_text("path,shelf\n" + "".join(f"images/{name},s{i}\n" for i, name in enumerate(names)))
    return "list.csv"


def write_shards():
    samples = list(generate_samples(3))
    write_tar("0.tar", samples[:2])
    write_tar("1.tar", samples[2:])
    return "*.tar"


@pytest.mark.parametrize(
    "write_input",
    [lambda: "images", lambda: "images/*/*.png", lambda: write_list(FILE_NAMES), write_shards],
    ids=["directory", "glob", "list", "archives"],
)
def test_partitions_have_the_features_of_the_whole_input(source, write_input):
    parts = read_partitions(list_partitions(source, write_input()))
    assert [len(part.ids) for part in parts] == [3, 3]
    assert np.array_equal(np.concatenate([part.features for part in parts]), read_rows(source).features)


@pytest.mark.parametrize("path", ["images", "images/*/*.png"])
def test_class_directories_give_labels(source, path):
    parts = read_partitions(list_partitions(source, path, role="test"))
    assert [part.labels.to_pylist() for part in parts] == [["across"] * 3, ["down"] * 3]


def test_single_image_is_one_partition(source):
    [part] = read_partitions(list_partitions(source, "images/down/1.png"))
    assert part.ids.to_pylist() == ["1.png"]


def test_unreadable_images_keep_their_rows(source):
    partitions = list_partitions(source, write_list([FILE_NAMES[0], "absent.png", *FILE_NAMES[1:3]]))
    Path("images", FILE_NAMES[0]).unlink()
    Path("images", FILE_NAMES[0]).mkdir()
    Path("images", FILE_NAMES[1]).write_bytes(b"")
    [part] = read_partitions(partitions)
    assert part.errors.to_pylist() == ["Is a directory", "No such file or directory", "empty file", None]
    assert np.array_equal(part.features, read_rows(source).features[2:3])


def test_listed_file_that_a_worker_cannot_find_is_an_error(source):
    partitions = list_partitions(source, "images")
    Path("images", FILE_NAMES[0]).unlink()
    with pytest.raises(FileNotFoundError):
        read_partitions(partitions)


def test_transient_error_does_not_mark_an_image_unreadable(source, monkeypatch):
    def raise_io_error(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("tasks.readers.image_files.compute_file_version", raise_io_error)
    with pytest.raises(OSError, match="Input/output error"):
        list_partitions(source, "images")


def test_partition_without_a_readable_image(source):
    partition = list_partitions(source, write_list([*FILE_NAMES[:3], "x.png", "y.png", "z.png"]))[1]
    assert read_partitions([partition])[0].features.shape == (0, source.schema.width)


def test_list_keeps_columns(source):
    parts = read_partitions(list_partitions(source, write_list(FILE_NAMES), keep_columns=["shelf"]))
    assert parts[1].kept["shelf"].to_pylist() == ["s3", "s4", "s5"]


def test_parquet_images_keep_columns(source):
    write_parquet("images.parquet", generate_samples(3))
    table = parquet.read_table("images.parquet").append_column("shelf", pa.array(range(6)))
    parquet.write_table(table, "images.parquet")
    parts = read_partitions(list_partitions(source, "images.parquet", keep_columns=["shelf"]))
    assert parts[1].kept["shelf"].to_pylist() == [3, 4, 5]


def test_directory_has_no_column_to_keep(source):
    with pytest.raises(InputError, match="no column named 'shelf'"):
        list_partitions(source, "images", keep_columns=["shelf"])


def test_only_the_fingerprint_of_a_changed_partition_changes(source, monkeypatch):
    monkeypatch.setattr("tasks.storage.files.TIMESTAMP_RESOLUTION_NS", -(10**9))
    before = list_partitions(source, "images")
    Path("images", FILE_NAMES[-1]).write_bytes(b"changed")
    after = list_partitions(source, "images")
    assert [old.fingerprint == new.fingerprint for old, new in zip(before, after, strict=True)] == [True, False]
