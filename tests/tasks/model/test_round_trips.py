"""Round trips of labels and models through their files."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from codebooks import InputError
from orchestrator import load_model
from tasks.datasets.labels import normalize_label
from tasks.model.table_output import write_tables
from tests.samples import read_csv_rows, train_small_model

pytestmark = pytest.mark.slow

LABEL_FRAGMENTS = [*"abZ07-+=@.,;'\" #\\/é名\t\n", "NA", "null", "e5", "\u0301"]


@pytest.mark.parametrize("seed", range(12))  # Every pair of these four heads and three codes.
def test_arbitrary_labels_survive_model_and_prediction_files(seed):
    rng = np.random.default_rng(seed)
    names = sorted({normalize_label("".join(rng.choice(LABEL_FRAGMENTS, rng.integers(1, 5)))) for _ in range(9)} - {""})
    labels = np.arange(25 * len(names)) % len(names)
    features = rng.normal(20 * np.eye(len(names))[labels])
    table = pa.table({"label": pa.array(names).take(labels), **{f"f{i}": x for i, x in enumerate(features.T)}})
    path, write_table = [("data.csv", csv.write_csv), ("data.parquet", parquet.write_table)][seed % 2]
    write_table(table, path)
    head = ["linear", "kernel", "svm", "mlp"][seed % 4]
    metrics = train_small_model(path, test=path, head=head, code=["auto", "tree", "trellis"][seed % 3], seed=seed)
    model = load_model("run")
    assert sorted(model.classes) == names
    assert model.evaluate(path)["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-4)
    write_tables(model.predictions(path), Path("predictions.csv"))
    for row, name in zip(read_csv_rows("predictions.csv"), table["label"].to_pylist(), strict=True):
        is_formula = name[0] in "=@" and len(name) > 1
        assert row["label"] in ([f"'{name}"] if is_formula else [name, f"'{name}"])


@pytest.mark.parametrize("head", ["mlp", "kernel", "svm"])
def test_load_model_rejects_corrupt_file(head, blobs, rng):
    train_small_model(head=head)
    for path in Path("run/model").iterdir():
        content = path.read_bytes()
        for corrupt_content in (b"", content[: len(content) // 2], rng.bytes(len(content))):
            path.write_bytes(corrupt_content)
            with pytest.raises(InputError, match=r"damaged|corrupt"):
                load_model("run")
        path.write_bytes(content)


@pytest.mark.parametrize("head", ["mlp", "kernel", "svm"])
def test_load_model_rejects_manifest_value_of_wrong_type(head, blobs):
    train_small_model(head=head)
    path = Path("run/model/model.json")
    manifest = json.loads(path.read_text())
    for key in ("classes", "head", "layout", "head_files", "calibrations", "decoder"):
        path.write_text(json.dumps(manifest | {key: 7}))
        with pytest.raises(InputError):
            load_model("run")
