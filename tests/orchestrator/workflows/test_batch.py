"""Batch prediction and evaluation over partitions, in this process and on workers."""

import json
import pickle
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from sklearn.datasets import dump_svmlight_file

import manyheads
from manyheads import InputError, load_model
from orchestrator.cli.entry_point import main
from orchestrator.workflows import batch
from tasks.model import table_output
from tasks.model.batch import SharedModel
from tasks.runtime.executor import Device
from tasks.storage.paths import parse_storage_path
from tests.local_cluster import connect_driver, start_local_cluster
from tests.samples import snapshot_directory, train_small_model, write_blobs, write_images

pytestmark = pytest.mark.slow

FEATURES = [f"f{axis}" for axis in range(6)]


@pytest.fixture(scope="module")
def runs(module_directory):
    """A directory with the runs `table`, `other` (on the same table), `sparse`, `tags` and `images`."""
    with chdir(module_directory):
        write_blobs("train.csv", 20, seed=1)
        write_images("photos", 6)
        frame = pd.read_csv("train.csv")
        frame.assign(label=frame.label + "|" + frame.label[::-1].to_numpy()).to_csv("tags.csv", index=False)
        train_small_model(out="table", head="ridge", folds=0)
        train_small_model(out="other", head="ridge", folds=0, columns=4)
        train_small_model(out="sparse", head="svm", folds=0)
        train_small_model("tags.csv", "tags", head="ridge", folds=0, label_separator="|")
        train_small_model("photos", "images", head="ridge", folds=0, backbone="pixels", size=8)
    return module_directory


@pytest.fixture
def frame(monkeypatch):
    """The 60 rows that data/ holds in three Hive partitions, each of which is a partition of the job."""
    monkeypatch.setattr(batch, "MAX_PARTITION_ROWS", 30)
    monkeypatch.setattr(batch, "MAX_PARTITION_IMAGES", 4)
    write_blobs("test.csv", 12, seed=2)
    frame = pd.read_csv("test.csv").assign(user=np.arange(60) * 7, day=np.arange(60) // 20)
    write_parts(frame)
    return frame


def write_parts(frame):
    shutil.rmtree("data", ignore_errors=True)
    frame.to_parquet("data", partition_cols=["day"], index=False)


def list_parts():
    return sorted(Path("out").glob("*.parquet"))


def assert_same_predictions(actual, expected):
    pd.testing.assert_frame_equal(actual.to_pandas()[expected.column_names], expected.to_pandas(), atol=1e-5)


def test_directory_has_a_part_for_each_partition(runs, frame):
    assert manyheads.predict(runs / "table", "data", "out/") == {"rows": 60, "errors": 0}
    assert len(list_parts()) == 3
    assert_same_predictions(parquet.read_table("out"), load_model(runs / "table").predict(frame))


ACCEPT_OPTIONS = {"accept": 0.6, "confidence": 0.5}


@pytest.mark.parametrize("run", ["table", "tags"])
def test_evaluation_scores_the_rows_that_predict_accepts(run, runs, frame):
    frame.loc[::7, "label"] = "unseen"
    frame.loc[1::7, "label"] = "a"
    if run == "tags":
        frame["label"] += "|" + frame.label[::-1].to_numpy()
    write_parts(frame)
    predictions = load_model(runs / run).predict(frame, **ACCEPT_OPTIONS).to_pandas()
    is_accepted = predictions.accepted
    actual = frame.label.str.split("|").map(set)
    predicted = predictions.labels.map(set) if run == "tags" else predictions.label.map(lambda label: {label})
    has_class, predicts_class = (sets.map(lambda labels: "a" in labels) for sets in (actual, predicted))
    scores = manyheads.evaluate(runs / run, "data", by_class=True, **ACCEPT_OPTIONS)
    assert scores["coverage"] == is_accepted.mean()
    assert scores["accepted_precision"] == (actual == predicted)[is_accepted].mean()
    assert scores["by_class"]["a"]["coverage"] == is_accepted[has_class].mean()
    assert scores["by_class"]["a"]["accepted_precision"] == has_class[is_accepted & predicts_class].mean()


def test_coverage_includes_the_parts_of_an_earlier_attempt(runs, frame, capsys):
    arguments = ["predict", str(runs / "table"), "data", "--out=out/", "--accept=0.6", "--confidence=0.5"]
    main(arguments)
    list_parts()[0].unlink()
    main(arguments)
    expected = f"{pd.read_parquet('out').accepted.sum()} of 60 accepted"
    assert capsys.readouterr().out.count(expected) == 2


def test_kept_columns_include_partition_columns(runs, frame):
    arguments = ["--keep-column", "user", "--keep-column", "day", "--out", "out.csv"]
    for _ in range(2):  # The second call replaces the file.
        assert main(["predict", str(runs / "table"), "data/day=*", *arguments]) == 0
    output = pd.read_csv("out.csv")
    assert list(output) == ["id", "user", "day", "label", "probability"]
    assert output[["user", "day"]].equals(frame[["user", "day"]])


@pytest.mark.parametrize(
    ("names", "message"), [(["Label"], "reserved"), (["user", "user"], "more than once"), (["absent"], "absent")]
)
def test_invalid_kept_column_is_rejected(names, message, runs, frame):
    with pytest.raises(InputError, match=message):
        manyheads.predict(runs / "table", "data", "out/", keep_columns=names)


@pytest.mark.parametrize("run", ["table", "sparse", "tags"])
@pytest.mark.parametrize("bad_rows", [[41], list(range(20))])
def test_unreadable_rows_have_nulls_and_an_error(run, bad_rows, runs, frame, caplog):
    write_parts(frame.assign(f0=frame.f0.astype(str).mask(frame.index.isin(bad_rows), "abc")))
    manyheads.predict(runs / run, "data", "out/", keep_columns="user")
    output = pd.read_parquet("out")
    assert len({parquet.read_schema(path) for path in list_parts()}) == 1
    assert output.user.equals(frame.user)
    assert output.index[output.error.notna()].tolist() == bad_rows
    assert output.label.dropna().tolist() == load_model(runs / run).predict(frame.drop(bad_rows))["label"].to_pylist()
    assert f"{len(bad_rows)} of 60 rows are unreadable" in caplog.text


@pytest.mark.parametrize("max_buffered_rows", [0, 100])
def test_file_has_the_error_of_a_late_row(max_buffered_rows, runs, frame, monkeypatch):
    monkeypatch.setattr(table_output, "MAX_BUFFERED_ROWS", max_buffered_rows)
    write_parts(frame.assign(f0=frame.f0.astype(str).mask(frame.index == 59, "abc")))
    manyheads.predict(runs / "table", "data", "out.csv")
    assert pd.read_csv("out.csv").error.notna().tolist() == [False] * 59 + [True]


def test_input_without_a_readable_row_is_rejected(runs, frame):
    with pytest.raises(InputError, match="no readable row"):
        manyheads.predict(runs / "table", frame.assign(f0="abc"), "out.csv")
    assert not Path("out.csv").exists()


def test_resumed_job_writes_only_missing_parts(runs, frame):
    write_parts(frame.assign(f0=frame.f0.astype(str).mask(frame.index == 3, "abc")))
    manyheads.predict(runs / "table", "data", "out/")
    expected = snapshot_directory("out")
    inode = list_parts()[0].stat().st_ino
    list_parts()[1].rename(f"out/.{'0' * 32}.partial")
    Path("out/_SUCCESS").unlink()
    assert manyheads.predict(runs / "table", "data", "out/") == {"rows": 60, "errors": 1}
    assert snapshot_directory("out") == expected
    assert list_parts()[0].stat().st_ino == inode


@pytest.mark.parametrize("change", ["model", "input", "option"])
def test_changed_job_replaces_every_part_and_no_other_file(change, runs, frame):
    manyheads.predict(runs / "table", "data", "out/")
    old_parts = list_parts()
    Path("out/_notes.txt").write_text("mine")
    if change == "input":
        write_parts(frame[:40])
    run = runs / ("other" if change == "model" else "table")
    top_k = 2 if change == "option" else 1
    manyheads.predict(run, "data", "out/", top_k=top_k)
    assert not set(old_parts) & set(list_parts())
    assert_same_predictions(parquet.read_table("out"), load_model(run).predict("data", top_k))
    assert Path("out/_notes.txt").exists()


def test_failed_replacement_keeps_the_earlier_predictions(runs, frame):
    manyheads.predict(runs / "table", "data", "out/")
    expected = parquet.read_table("out")
    write_parts(frame.assign(f0="abc"))
    with pytest.raises(InputError, match="no readable row"):
        manyheads.predict(runs / "table", "data", "out/")
    assert parquet.read_table("out") == expected


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("test.csv", "data/", "other files"),
        ("data", "data/out/", "part of the input"),
        ("data", "data/out.parquet", "part of the input"),
        ("data/**/*.parquet", "data/a/b/", "part of the input"),
        ("*/*.parquet", "out/", "input"),
    ],
)
def test_directory_with_the_users_files_is_refused(data, out, message, runs, frame):
    expected = snapshot_directory("data")
    with pytest.raises(InputError, match=message):
        manyheads.predict(runs / "table", data, out)
    assert snapshot_directory("data") == expected


def test_parts_on_s3_are_replaced(runs, frame, bucket_url):
    for run in ("table", "other"):
        manyheads.predict(runs / run, "data", f"{bucket_url}/out/")
    assert manyheads.predict(runs / "other", "data", f"{bucket_url}/out/")["rows"] == 60
    directory = parse_storage_path(f"{bucket_url}/out")
    fingerprint = json.loads((directory / "_predictions.json").read_bytes())["fingerprint"]
    expected = {"_SUCCESS", "_predictions.json", *(f"part-0000{index}-{fingerprint}.parquet" for index in range(3))}
    assert {path.name for path in directory.iterdir()} == expected


@pytest.mark.parametrize(("run", "labels"), [("table", ["x", "y", "x"]), ("tags", ["a|x", "y|b", "y|x"])])
def test_merged_scores_equal_those_of_the_whole_input(run, labels, runs, frame, caplog):
    frame.loc[[0, 25, 50], "label"] = labels
    frame.loc[[1, 26], "f0"] = 1e9
    write_parts(frame)
    scores = manyheads.evaluate(runs / run, Path("data").absolute(), by_class=True)
    messages = list(caplog.messages)
    caplog.clear()
    expected = load_model(runs / run).evaluate(Path("data").absolute(), by_class=True)
    assert sorted(messages) == sorted(caplog.messages)
    for key in ("by_class", "unseen_classes"):
        assert scores.pop(key) == expected.pop(key)
    assert scores == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_unlabeled_rows_do_not_enter_the_cache_of_training(runs, frame):
    np.savez("rows.npz", X=frame[FEATURES].to_numpy(), y=frame.label.to_numpy(str))
    manyheads.predict(runs / "table", "rows.npz", "out/")
    assert train_small_model("rows.npz", head="ridge", folds=0)["accuracy"] > 0.9


@pytest.mark.parametrize("options", [{}, {"backbone": "sentence-transformers/all-MiniLM-L6-v2", "head": "ridge"}])
def test_texts_are_predicted_with_their_kept_columns(options):
    notes = [f"{word} number {index}" for index in range(6) for word in ("red apple", "blue whale")]
    frame = pd.DataFrame({"note": notes, "label": ["fruit", "animal"] * 6})
    train_small_model(frame, small_mlp=False, folds=0, types={"note": "text"}, **options)
    frame.to_csv("notes.csv", index=False)
    output = manyheads.predict("run", "notes.csv", keep_columns="note").to_pandas()
    assert output[["note", "label"]].equals(frame)


def test_extracted_features_are_scored_like_their_images(runs):
    assert (
        main(["extract", str(runs / "photos"), "--out=features", "--backbone=pixels", "--size=8", "--workers=0"]) == 0
    )
    expected = load_model(runs / "images").evaluate(runs / "photos")["log_loss"]
    for data in ("features", runs / "photos"):
        assert manyheads.evaluate(runs / "images", data)["log_loss"] == pytest.approx(expected)


def test_worker_unpickles_a_model_once_for_each_job(runs):
    jobs = [pickle.dumps(SharedModel(load_model(runs / run))) for run in ("table", "other")]
    first, second, other = (pickle.loads(jobs[index]).load(Device("cpu")) for index in (0, 0, 1))
    assert first is second
    assert other.codebook.column_count == 4


class TestOnWorkers:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def cluster(runs, tmp_path_factory):
        home = tmp_path_factory.mktemp("home")
        with start_local_cluster(home, head_cpus=2) as cluster, connect_driver(cluster.address):
            yield

    def test_file_is_in_input_order(self, runs, frame):
        manyheads.predict(runs / "table", "data", "out.parquet")
        assert_same_predictions(parquet.read_table("out.parquet"), load_model(runs / "table").predict(frame))

    def test_scores_equal_those_of_one_process(self, runs, frame, caplog):
        actual = manyheads.evaluate(runs / "table", "data", workers=1)
        assert caplog.text.count("ignored columns") == 1
        assert actual["log_loss"] == pytest.approx(load_model(runs / "table").evaluate(frame)["log_loss"], rel=1e-5)

    def test_libsvm_file_is_predicted(self, runs, frame):
        dump_svmlight_file(frame[FEATURES], frame.day, "rows.svm")
        actual = manyheads.predict(runs / "sparse", "rows.svm", workers=1)
        assert_same_predictions(actual, load_model(runs / "sparse").predict("rows.svm"))

    def test_images_stream_to_parts(self, runs, frame):
        write_images("photos", 4, first_seed=20)
        Path("photos/down/21.png").write_bytes(b"not an image")
        assert manyheads.predict(runs / "images", "photos", "out/", workers=1) == {"rows": 8, "errors": 1}
        assert len(list_parts()) == 2
        expected = load_model(runs / "images").predict("photos").drop_columns("error")
        assert_same_predictions(pa.concat_tables(map(parquet.read_table, list_parts())), expected)
