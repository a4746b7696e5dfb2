"""Datasets from arrays, .npz archives and LIBSVM files."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from codebooks import InputError
from tasks.datasets.labels import split_tags
from tasks.datasets.matrices import open_array, open_libsvm, open_npz
from tasks.datasets.options import ReadOptions
from tasks.readers.frames import InMemoryData
from tests.table_inputs import read_features, read_ids, read_labels, write_file


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float16", "float16"), ("uint8", "float32"), ("int64", "float64"), ("float64", "float64")]
)
def test_array_is_stored_in_a_lossless_dtype(dtype, expected):
    assert read_features(open_array(InMemoryData(np.ones((2, 2), dtype), [0, 1]), ReadOptions())).dtype == expected


def test_ids_continue_across_shards(monkeypatch):
    monkeypatch.setattr("tasks.datasets.schema.SHARD_VALUES", 4)
    assert read_ids(open_array(InMemoryData(np.ones((5, 2))), ReadOptions("predict"))) == [0, 1, 2, 3, 4]


def test_sparse_nan_is_located():
    dataset = open_array(InMemoryData(sparse.csr_array([[0, 0], [0, np.nan]]), [0, 1]), ReadOptions())
    with pytest.raises(InputError, match=r"X\[1, 1\] is nan"):
        read_features(dataset)


@pytest.mark.parametrize(
    ("role", "labels", "features"), [("train", ["3", "4"], [[0, 1, 2, 3], [4, 5, 6, 7]]), ("test", ["4"], [[1] * 4])]
)
def test_npz_split_is_selected_and_flattened(role, labels, features):
    np.savez("t.npz", x_train=np.arange(8).reshape(2, 2, 2), y_train=[[3.0], [4.0]], X_test=[[1] * 4], y_test=[4])
    dataset = open_npz(Path("t.npz"), ReadOptions(role))
    assert (read_labels(dataset), read_features(dataset).tolist()) == (labels, features)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": [[1, 2], [3, np.inf]], "y": [0, 1]}, r"X\[1, 1\] is inf"),
        ({"X": [["a"], ["b"]], "y": [0, 1]}, "must be numbers"),
        ({"X": [1, 2], "y": [0, 1]}, r"must have shape \(rows, features\)"),
        ({"X": [[1], [2]]}, "no labels"),
        ({"other": [1]}, "it has other"),
    ],
)
def test_invalid_npz_is_rejected(arrays, message):
    np.savez("t.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_features(open_npz(Path("t.npz"), ReadOptions()))


def test_libsvm_width_and_label_type_are_known_after_writing(tmp_path):
    schema = open_libsvm(write_file("t.svm", "1 0:1\n-1 6:1\n"), ReadOptions()).write_shards(tmp_path).schema
    assert (schema.width, schema.integer_labels) == (7, True)


def test_libsvm_prediction_ignores_targets():
    assert read_labels(open_libsvm(write_file("t.svm", "0:1 2:3\n1,2 1:1\n"), ReadOptions("predict"))) == [None, None]


@pytest.mark.parametrize("seed", range(5))
def test_multilabel_libsvm_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    lines = ["0,1 1:1"]
    for _ in range(40):
        tags = np.sort(rng.choice(50, rng.integers(0, 5), replace=False))
        indices = np.sort(rng.choice(50, rng.integers(1, 5), replace=False))
        pairs = [f"{index}:{rng.normal(0, 99):{rng.choice(['.3f', '.2e', '+.0f'])}}" for index in indices]
        separator = rng.choice([" ", "\t", "  "])
        lines.append(separator.join([",".join(map(str, tags)), *pairs]) + rng.choice(["", " ", " # a, b"]))
    path = write_file("t.svm", rng.choice(["\n", "\r\n"]).join(lines))
    features, tag_lists = load_svmlight_file("t.svm", multilabel=True, zero_based=True, dtype=np.float32)
    [batch] = open_libsvm(path, ReadOptions()).iter_batches()
    rows, tags = split_tags(batch.labels)
    expected_tags = [(row, str(int(tag))) for row, row_tags in enumerate(tag_lists) for tag in row_tags]
    assert list(zip(rows.tolist(), tags.to_pylist(), strict=True)) == expected_tags
    assert (batch.features != features).nnz == 0
