"""Commands whose data, cache or output is on a real MinIO server on loopback."""

import io
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow import MlflowClient

from codebooks import InputError
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.storage.paths import S3Path, get_local_path, parse_storage_path
from tests.fault_injection import FaultyClassifier, schedule_fault, wait_until
from tests.image_archives import generate_samples, write_parquet, write_tar
from tests.s3_server import PASSWORD, REQUIRES_MINIO
from tests.samples import CLI_PATH, create_striped_image, read_csv_rows, train_small_model, write_images

pytestmark = [pytest.mark.slow, REQUIRES_MINIO]

PIXEL_OPTIONS = {"backbone": "pixels", "size": 8, "head": "ridge"}


@pytest.fixture
def images(bucket_url):
    """The URL of a copy of ./images, which has 20 images and a hidden directory."""
    write_images("images", 10)
    Path("images/.hidden").mkdir()
    shutil.copy("images/down/0.png", "images/.hidden")
    parse_storage_path(f"{bucket_url}/my images").upload(Path("images"))
    return f"{bucket_url}/my images"


def test_actors_train_with_data_cache_and_output_on_s3(bucket_url, images):
    metrics = train_small_model(images, f"{bucket_url}/run", cache=f"{bucket_url}/cache", workers=1, **PIXEL_OPTIONS)
    assert metrics["images_extracted"] == 20
    assert len(list(Path("local").rglob("@*/rows.arrow"))) == 1  # one copy for the driver and the actor
    assert not Path("cache").exists()
    train_small_model("images", **PIXEL_OPTIONS)
    assert load_model(f"{bucket_url}/run").predict("images")["label"] == load_model("run").predict("images")["label"]


def test_run_on_s3_is_reused_or_moved_to_backup(bucket_url, images):
    options = {"data": images, "out": f"{bucket_url}/run", "cache": f"{bucket_url}/cache", **PIXEL_OPTIONS}
    metrics = train_small_model(**options)
    predictions = load_model(f"{bucket_url}/run").predict("images")
    assert train_small_model(**options) == metrics
    assert train_small_model(seed=1, **options)["images_extracted"] == 0
    [backup] = parse_storage_path(f"{bucket_url}/run/replaced").iterdir()
    assert load_model(backup).predict("images") == predictions


def test_features_on_s3_are_replaced_and_evaluated(bucket_url, images):
    command = [
        "extract",
        images,
        "--backbone",
        "pixels",
        "--size",
        "8",
        "--workers",
        "0",
        "--cache",
        f"{bucket_url}/cache",
    ]
    for _ in range(2):
        assert main([*command, "--out", f"{bucket_url}/features"]) == 0
    train_small_model("images", **PIXEL_OPTIONS)
    assert load_model("run").evaluate(f"{bucket_url}/features")["rows"] == 20


def test_predict_reads_overwritten_table_and_writes_to_s3(s3_server, bucket_url, blobs):
    data = f"{bucket_url}/data.csv"
    s3_server.put_object(data, Path("train.csv").read_bytes())
    assert train_small_model(data, f"{bucket_url}/run", head="ridge", cache=f"{bucket_url}/cache")["rows"] == 200
    s3_server.put_object(data, Path("test.csv").read_bytes())
    assert main(["predict", f"{bucket_url}/run", data, "--out", f"{bucket_url}/out.csv"]) == 0
    predictions = read_csv_rows(get_local_path(parse_storage_path(f"{bucket_url}/out.csv")))
    assert [row["label"] for row in predictions] == [row["label"] for row in read_csv_rows("test.csv")]


def test_missing_object_is_an_input_error(bucket_url):
    with pytest.raises(InputError, match=f"{bucket_url}/missing.csv"):
        train_small_model(f"{bucket_url}/missing.csv")


def test_only_images_with_changed_content_are_extracted_again(s3_server, bucket_url):
    def put_image(index, seed):
        buffer = io.BytesIO()
        create_striped_image(index % 2, seed).save(buffer, "BMP")  # all have the same size
        s3_server.put_object(f"{bucket_url}/images/{index % 2}/{index}.bmp", buffer.getvalue())

    for index in range(10):
        put_image(index, seed=index)
    train_small_model(f"{bucket_url}/images", **PIXEL_OPTIONS)
    put_image(0, seed=99)
    put_image(1, seed=1)
    assert train_small_model(f"{bucket_url}/images", **PIXEL_OPTIONS)["images_extracted"] == 1


@pytest.mark.parametrize(("write_archive", "suffix"), [(write_parquet, "parquet"), (write_tar, "tar")])
def test_archives_are_read_in_few_range_requests_and_only_once(write_archive, suffix, bucket_url, monkeypatch):
    write_archive(f"set/train-0.{suffix}", generate_samples(60))
    write_archive(f"set/train-1.{suffix}", generate_samples(40, 100))
    write_archive(f"set/test-0.{suffix}", generate_samples(5, 200))
    parse_storage_path(f"{bucket_url}/set").upload(Path("set"))
    get_object = S3Path._get_object
    requested_names = []

    def record_request(path, *arguments, **options):
        requested_names.append(path.name)
        return get_object(path, *arguments, **options)

    monkeypatch.setattr(S3Path, "_get_object", record_request)
    monkeypatch.setattr("tasks.storage.paths.READ_BLOCK_BYTES", 500_000)  # 80 images take two blocks
    assert train_small_model(f"{bucket_url}/set", **PIXEL_OPTIONS)["images_extracted"] == 210
    assert 4 <= requested_names.count(f"train-1.{suffix}") <= 6
    assert not list(Path("local").rglob(f"*.{suffix}"))
    requested_names.clear()
    assert train_small_model(f"{bucket_url}/set", "again", **PIXEL_OPTIONS)["images_extracted"] == 0
    assert f"train-1.{suffix}" not in requested_names
    assert train_small_model("set", "on-disk", **PIXEL_OPTIONS)["images_extracted"] == 0
    assert load_model("run").predict(f"{bucket_url}/set") == load_model("on-disk").predict("set")


def test_pruning_removes_only_cache_entries(s3_server, bucket_url):
    write_images("images", 3)
    options = {"cache": f"{bucket_url}/cache", **PIXEL_OPTIONS}
    train_small_model("images", **options)
    s3_server.put_object(f"{bucket_url}/cache/images-v1/user.arrow", b"user data")
    assert main(["cache", "--cache", f"{bucket_url}/cache", "--max-size", "0"]) == 0
    assert s3_server.list_keys(bucket_url) == ["cache/images-v1/user.arrow"]
    assert train_small_model("images", "again", **options)["images_extracted"] == 6


def test_run_survives_outage_during_training(s3_server, bucket_url, blobs, tmp_path, caplog):
    options = {"cache": f"{bucket_url}/cache", "head": FaultyClassifier(str(tmp_path)), "columns": 4}
    schedule_fault(tmp_path, "block", fit_index=1)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train_small_model, out=f"{bucket_url}/run", **options)
        wait_until(lambda: Path("triggered").exists() or run.done())
        s3_server.is_failing = True
        Path("resume").touch()
        wait_until(lambda: "retrying" in caplog.text or run.done())
        s3_server.is_failing = False
        run.result()
    assert "retrying" in caplog.text
    train_small_model(out="reference", **options)
    trust = ["tests.fault_injection.FaultyClassifier"]
    actual, expected = (load_model(out, trust=trust).predict("test.csv") for out in (f"{bucket_url}/run", "reference"))
    assert actual == expected


def test_concurrent_drivers_leave_only_consistent_runs(s3_server, bucket_url, blobs):
    command = [CLI_PATH, "train", "train.csv", "--out", f"{bucket_url}/run", "--workers", "0", "--head", "ridge"]
    command += ["--set", "tracking.enabled=false", "--columns"]
    drivers = [subprocess.Popen([*command, count], stderr=subprocess.PIPE, text=True) for count in ("4", "5")]
    outputs = [driver.communicate(timeout=300)[1] for driver in drivers]
    errors = [output for output, driver in zip(outputs, drivers, strict=True) if driver.returncode]
    assert all("another run is writing" in error for error in errors)
    runs = [parse_storage_path(f"{bucket_url}/run"), *parse_storage_path(f"{bucket_url}/run/replaced").iterdir()]
    assert len(runs) == len(drivers) - len(errors)
    for run in map(get_local_path, runs):
        column_count = load_model(run).codebook.column_count
        assert len(read_csv_rows(run / "columns.csv")) == column_count
        assert json.loads((run / "metrics.json").read_text())["columns"] == column_count
        assert len((run / "codebook.csv").read_text().split()[0].split(",")) == column_count
    assert not [key for key in s3_server.list_keys(f"{bucket_url}/run") if ".manyheads" in key or "unfinished" in key]


def test_design_reads_and_writes_s3(bucket_url):
    command = ["design", "--classes", "6", "--code", "ip", "--columns"]
    assert main([*command, "4", "--out", f"{bucket_url}/short.csv"]) == 0
    assert main([*command, "6", "--grow", f"{bucket_url}/short.csv", "--plot", f"{bucket_url}/code.png"]) == 0
    assert parse_storage_path(f"{bucket_url}/code.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("s3:").exists()


def test_extract_preserves_user_objects(s3_server, bucket_url):
    write_images("images", 2)
    command = ["extract", "images", "--backbone", "pixels", "--workers", "0", "--out"]
    assert main([*command, f"{bucket_url}/features", "--flip"]) == 0
    user_keys = ["user/shard-train.arrow", "features/shard-train.arrow", "features/views/notes.txt"]
    for key in user_keys:
        s3_server.put_object(f"{bucket_url}/{key}", b"user data")
    assert main([*command, f"{bucket_url}/user"]) == 2
    assert main([*command, f"{bucket_url}/features"]) == 0
    assert set(s3_server.list_keys(bucket_url)) == {*user_keys, "features/features.json", "features/shard-00000.arrow"}


def test_tracked_run_on_s3_stores_no_credentials(bucket_url, blobs):
    metrics = train_small_model(out=f"{bucket_url}/run", settings={"tracking.enabled": True}, head="ridge")
    assert metrics["mlflow_run_id"]
    files = parse_storage_path(f"{bucket_url}/run").list_files()
    assert [name for name, file in files.items() if PASSWORD.encode() in file.read_bytes()] == []


def test_artifacts_are_logged_once_their_bucket_exists(s3_server, bucket_url, blobs):
    artifact_bucket = f"{bucket_url}-artifacts"
    settings = {"tracking.enabled": True, "tracking.artifacts": f"{artifact_bucket}/mlflow"}
    metrics = train_small_model(settings=settings, head="ridge")
    run_id = metrics["mlflow_run_id"]
    assert MlflowClient().get_run(run_id).data.metrics["accuracy"] == metrics["accuracy"]
    assert MlflowClient().get_run(run_id).info.status == "FAILED"
    s3_server.create_bucket(parse_storage_path(artifact_bucket).name)
    train_small_model(settings=settings, head="ridge")
    assert MlflowClient().get_run(run_id).info.status == "FINISHED"
    logged_model = load_model(f"{artifact_bucket}/mlflow/{run_id}/artifacts")
    assert logged_model.predict("test.csv") == load_model("run").predict("test.csv")
    assert main(["compare", "--experiment", "manyheads"]) == 0
