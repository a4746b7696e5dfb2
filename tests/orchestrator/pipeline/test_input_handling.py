"""How a run uses what annotation found in its input: split directories, column types and cached shards."""

import shutil
from pathlib import Path

import pytest
from pyarrow import parquet

from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.sources.opening import open_source
from tests.samples import create_striped_image, train_small_model, write_images

PIXEL_MODEL = {"backbone": "pixels", "size": 16, "head": "kernel"}


def write_unlabeled_images(directory, kind):
    Path(directory).mkdir(parents=True)
    for seed in range(100, 104):
        create_striped_image(kind, seed).save(f"{directory}/{seed}.png")


@pytest.mark.slow
def test_class_folders_setting_overrides_split_names():
    write_unlabeled_images("data/train", 0)
    write_unlabeled_images("data/test", 1)
    train_small_model("data", settings={"images.class_folders": True}, **PIXEL_MODEL)
    assert load_model("run").classes == ["test", "train"]


@pytest.mark.slow
def test_unlabeled_test_split_is_not_scored():
    write_images("data/train", 5)
    write_unlabeled_images("data/test", 0)
    result = train_small_model("data", **PIXEL_MODEL)
    assert (result["scored_on"], result["training_rows"]) == ("validation", 10)


@pytest.mark.slow
class TestValidationSplitWithSeparateTestData:
    @pytest.fixture(autouse=True)
    def write_data(self):
        write_images("data/train", 5)
        write_images("data/val", 2, 10)
        write_images("other", 1, 20)

    def test_both_are_scored(self):
        train_small_model("data", test="other", **PIXEL_MODEL)
        scored = parquet.read_table("run/scored.parquet").to_pydict()
        assert (scored["id"][0], scored["is_test"]) == ("across/10.png", [False] * 4 + [True] * 2)

    def test_split_that_is_the_test_data_does_not_also_validate(self):
        assert train_small_model("data", test="data/val", **PIXEL_MODEL)["validation_rows"] == 10

    def test_validation_fraction_overrides_the_split_with_a_warning(self, caplog):
        train_small_model("data", test="other", settings={"data.validation": 0.2}, **PIXEL_MODEL)
        assert "validation split in data is not used" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["data", "data/train"])
def test_run_inside_its_data_directory_is_reused(directory, monkeypatch):
    write_images("data/train", 4)
    write_images("data/test", 2, 9)
    monkeypatch.chdir(directory)
    command = "train . --out runs/a --cache cache --backbone pixels --size 16 --head kernel --workers 0"
    arguments = [*command.split(), "--set", "tracking.enabled=false"]
    assert main(arguments) == 0
    shutil.copytree("runs/a", "mlruns/1/artifacts")
    write_time = Path("runs/a/scored.parquet").stat().st_mtime_ns
    assert main(arguments) == 0
    assert Path("runs/a/scored.parquet").stat().st_mtime_ns == write_time


def test_plan_lists_column_types(capsys):
    Path("t.csv").write_text("a,zip,day,label\n1.5,10,2020-01-01,x\n2.5,20,2020-01-02,y\n")
    main(["train", "t.csv", "--out=run", "--type=zip=category", "--dry-run", "--workers=0", "--device=cpu"])
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"as number a", "as category zip", "as date day"} <= lines


def test_truncated_shard_in_the_cache_is_rewritten():
    Path("t.csv").write_text("label,a,b\nx,1.5,2\ny,3,-4\n")
    [shard] = open_source("t.csv").feature_set.paths
    shard.write_bytes(shard.read_bytes()[:100])
    [batch] = open_source("t.csv").feature_set.iter_batches()
    assert batch.features.tolist() == [[1.5, 2], [3, -4]]
