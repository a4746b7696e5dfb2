"""Backward compatibility with the files that each release stored. store.py created the archives."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

import orchestrator
from codebooks import read_csv
from orchestrator.cli.entry_point import main
from tests.released import store
from tests.samples import read_csv_rows

# These runs need a backbone, torch or a Numba kernel.
SLOW_RUNS = ("photos", "cnn", "svm", "arow", "estimator")
RUN_NAMES = [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_RUNS else []) for name in store.RUNS]


@pytest.fixture(autouse=True, params=["0.1.0", "b8f1a3f"])
def release(request, isolated_environment):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(filter="data")
    return request.param


def assert_stored_predictions(run, data, name):
    actual = orchestrator.load_model(run, "cpu").predict(data, 2)
    expected = parquet.read_table(f"{name}.parquet")
    assert actual.select(["id", "label"]) == expected.select(["id", "label"])
    assert np.allclose(actual["probability"], expected["probability"], atol=1e-4)  # Rounding depends on the CPU.


def read_column(path, name):
    return [row[name] for row in read_csv_rows(path)]


@pytest.mark.parametrize("name", RUN_NAMES)
def test_model_reproduces_stored_predictions(name):
    assert_stored_predictions(name, store.RUNS[name][0], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", store.RUNS)
def test_retraining_keeps_a_backup_of_the_run(name):
    store.train_run(name, name, seed=1)
    [backup] = Path(name, "replaced").iterdir()
    assert_stored_predictions(backup, store.RUNS[name][0], name)


@pytest.mark.slow
def test_cached_and_extracted_features_are_reused(release):
    taps = 15 if release == "0.1.0" else None  # the default of that release
    assert store.train_run("photos", "from-cache", taps=taps)["images_extracted"] == 0
    options = {"head": "linear", "flip": True, "settings": store.NO_TRACKING, **store.COMMON_OPTIONS}
    orchestrator.train("features", out="from-features", **options)
    expected = orchestrator.load_model("from-cache").predict("images")
    assert orchestrator.load_model("from-features").predict("images") == expected


def test_model_predicts_from_extracted_features():
    assert_stored_predictions("photos", "features", "photos")


def test_codebook_csv_matches_the_model():
    assert (read_csv("code.csv").matrix == orchestrator.load_model("linear").codebook.matrix).all()


def test_compare_reproduces_the_sweep_comparison():
    assert main(["compare", "sweep", "--out", "compared.csv"]) == 0
    assert read_column("compared.csv", "accuracy") == read_column("sweep/comparison.csv", "accuracy")


def test_compare_reports_the_kind_of_each_code():
    assert main(["compare", *store.RUNS, "--out", "compared.csv"]) == 0
    assert set(read_column("compared.csv", "code")) == {"auto", "csv", "one-vs-one", "tree", "trellis"}


@pytest.mark.slow
def test_report_reads_the_sweep():
    assert main(["report", "sweep"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "estimator"])
def test_extend_keeps_the_existing_columns(name):
    column_count = orchestrator.load_model(name).codebook.column_count
    metrics = orchestrator.extend(name, 2, "extended", data="table.csv", **store.COMMON_OPTIONS)
    assert metrics["columns"] == column_count + 2
    assert read_column("extended/columns.csv", "error")[:column_count] == read_column(f"{name}/columns.csv", "error")
