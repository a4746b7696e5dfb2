"""The file of label names."""

from pathlib import Path

import pytest

from codebooks import InputError
from tasks.datasets.label_names import add_empty_classes, read_label_names


def read_names(content, integer_labels=False):
    Path("names.csv").write_text(content, "utf-8")
    return read_label_names(Path("names.csv"), {"1": 5, "2": 5}, integer_labels)


def test_labels_take_the_spelling_of_the_training_data():
    assert read_names("Name;Label\n one ;1.0\n;2\nthree;3\nthree;3\n") == {"1": "one", "3": "three"}


def test_training_labels_without_a_name_are_reported(caplog):
    read_names("label,name\n1,one\n")
    assert "no name for 1 of the training labels: 2" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,title\n1,one\n", "needs the columns label and name"),
        ("label,name\n1,one\n1,uno\n", "two names"),
        ("label,name\n1,one\n,uno\n", "no label"),
        ("label,name\n1,one\nx,other\n", "the training labels are integers"),
        ("label,name\n7,seven\n", "names none of the training labels"),
    ],
)
def test_invalid_file_is_rejected(content, message):
    with pytest.raises(InputError, match=message):
        read_names(content, integer_labels=True)


def test_empty_classes_are_added_in_codebook_order():
    assert list(add_empty_classes({"1": 5, "10": 4}, ["10", "2"]).items()) == [("1", 5), ("2", 0), ("10", 4)]
