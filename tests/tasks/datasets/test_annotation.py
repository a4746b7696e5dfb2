"""Column roles, and the annotation of table rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from codebooks import InputError
from tasks.datasets.annotation import open_table
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tests.table_inputs import open_csv_dataset, open_table_dataset, read_features, read_ids, read_labels, write_file

TEXT = "label,a,b\nx,1.5,2\ny,3,-4\n"
FEATURES = [[1.5, 2], [3, -4]]


def test_annotations_are_columns():
    path = write_file("t.csv", "id,part,patient,a,label\nr1,Train,p,1, x\nr2,val,,2,y\n")
    [batch] = open_table(Path(path), ReadOptions(group="patient")).iter_batches()
    expected = {"id": ["r1", "r2"], "label": ["x", "y"], "group": ["p", None], "split": ["Train", "val"]}
    assert batch.annotations.to_pydict() == expected | {"error": [None, None]}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TEXT.replace(",", " , "), id="padded-cells"),
        pytest.param(TEXT.replace("\n", ",\n"), id="empty-unnamed-column"),
        pytest.param(TEXT.replace("label", "Label"), id="label-case"),
        pytest.param(",label,a,b\n0,x,1.5,2\n1,y,3,-4\n", id="saved-index"),
        pytest.param("label,a,ID,b\nx,1.5,7,2\ny,3,8,-4\n", id="id-column"),
    ],
)
def test_label_and_feature_columns_are_identified(text):
    dataset = open_csv_dataset(text)
    assert (read_labels(dataset), read_features(dataset).tolist()) == (["x", "y"], FEATURES)


def test_label_text_is_never_a_missing_value_or_a_number():
    labels = ["NA", "null", "007", "7", "café", "#", "a,b"]
    assert read_labels(open_csv_dataset("label,a\n" + "".join(f'"{label}",1\n' for label in labels))) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + ",1,1\n", "data row 3, column 'label' is empty"),
        (TEXT.replace(",", " "), "data.delimiter"),
        (TEXT.replace("label", "kind"), "data.label.*kind, a, b"),
        (TEXT.replace("a,b", "a,a"), "2 columns are named 'a'"),
        (TEXT.replace("a,b", ",b"), "column 2 has no name"),
        ("label,a,b\n", "no rows"),
    ],
)
def test_invalid_table_is_rejected(text, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_labels(open_csv_dataset(text))


def test_setting_with_unknown_column_is_rejected():
    with pytest.raises(InputError, match=r"no column named 'patient' for `data\.group`"):
        open_csv_dataset(TEXT, group="patient")


@pytest.mark.parametrize(
    ("name", "options"), [("sample_id", {}), ("PassengerId", {}), ("Index", {}), ("serial", {"id_column": "serial"})]
)
def test_id_column_supplies_ids_and_is_not_a_feature(name, options):
    frame = pd.DataFrame({name: [7, 8, 9], "store_id": [1, 1, 2], "label": [0, 0, 1]})
    dataset = open_table_dataset(frame, **options)
    assert (dataset.schema.names, read_ids(dataset)) == (["store_id"], [7, 8, 9])


def test_pandas_index_supplies_ids():
    frame = pd.DataFrame({"a": [1, 2]}, index=pd.Index([7, 9], name="customer"))
    dataset = open_table_dataset((frame, ["x", "y"]))
    assert (dataset.schema.names, read_ids(dataset)) == (["a"], [7, 9])


@pytest.mark.parametrize("name", ["Unnamed: 0.1", "__index_level_1__", "anything"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_row_number_is_a_feature_only_if_typed(name, is_typed):
    rows = np.arange(30)
    frame = pd.DataFrame({name: rows + 1, "a": rows % 4, "label": rows // 15})
    names = open_table_dataset(frame, types=[f"{name}=number"] if is_typed else []).schema.names
    assert names == ([name, "a"] if is_typed else ["a"])


def test_column_equal_to_separate_labels_is_not_a_feature():
    frame = pd.DataFrame({"a": [1.5, 3], "kind": ["x", "y"]})
    assert open_table_dataset((frame, frame["kind"])).schema.names == ["a"]


@pytest.mark.parametrize("text", ["b,note,label,a\n2,hello,x,1.5\n-4,,y,3\n", TEXT.replace(",a", ",A")])
def test_training_columns_are_matched_by_name(text):
    dataset = open_csv_dataset(text, role="test", training_schema=Schema(2, ["a", "b"]))
    assert read_features(dataset).tolist() == FEATURES


@pytest.mark.parametrize("missing", ["c", "A"])
def test_missing_training_column_is_rejected(missing):
    with pytest.raises(InputError, match=f"lacks columns.*: {missing}"):
        open_csv_dataset(TEXT, role="test", training_schema=Schema(2, ["a", missing]))
