"""Tables of parts on S3."""

from pathlib import Path

import pandas as pd
import pytest

from codebooks import InputError
from tasks.datasets.annotation import open_table
from tasks.datasets.options import ReadOptions
from tasks.datasets.partitions import partition_table
from tasks.datasets.schema import Schema
from tasks.datasets.tables import build_table_dataset
from tasks.storage.paths import S3Path, get_local_path, parse_storage_path
from tests.s3_server import REQUIRES_MINIO
from tests.table_inputs import read_features

pytestmark = [REQUIRES_MINIO, pytest.mark.slow]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("name", ["parts", "parts/day=*/part-*"])
def test_partitions_and_training_read_every_row(s3_server, bucket_url, suffix, name):
    for day in range(2):
        frame = pd.DataFrame({"x": range(50 * day + 2, 50 * day + 52), "label": "a"})
        content = frame.to_parquet(row_group_size=20) if suffix == "parquet" else frame.to_csv(index=False).encode()
        s3_server.put_object(f"{bucket_url}/parts/day={day}/part-0.{suffix}", content)
    s3_server.put_object(f"{bucket_url}/parts/_SUCCESS")
    path = parse_storage_path(f"{bucket_url}/{name}")
    options = ReadOptions("predict", Schema(2, ["x", "day"]))
    datasets = [build_table_dataset(open_table(partition, options)) for partition in partition_table(path, options, 1)]
    expected = [[row + 2, row // 50] for row in range(100)]
    assert len(datasets) > 2
    assert [row for dataset in datasets for row in read_features(dataset).tolist()] == expected
    assert read_features(build_table_dataset(open_table(path, ReadOptions()))).tolist() == expected


def test_failed_download_leaves_no_partial_file(s3_server, bucket_url, monkeypatch):
    monkeypatch.setenv("MANYHEADS_LOCAL", "local")
    for name in "ab":
        s3_server.put_object(f"{bucket_url}/parts/{name}", b"old")
    download_object = S3Path._download_object

    def download_and_overwrite(path, destination):
        download_object(path, destination)
        s3_server.put_object(f"{bucket_url}/parts/b", b"new")

    monkeypatch.setattr(S3Path, "_download_object", download_and_overwrite)
    with pytest.raises(InputError, match="changed"):
        get_local_path(parse_storage_path(f"{bucket_url}/parts"))
    assert not list(Path("local").rglob("*.partial"))
