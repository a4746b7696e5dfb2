"""Label parsing, and the mapping from labels to classes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from codebooks import InputError
from tasks.datasets import labels
from tasks.datasets.schema import Schema
from tests.table_inputs import open_table_dataset, read_labels

INDICATORS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
TAG_LISTS = [[0, 2], [], [1]]
PARSED_TAGS = ["\x1f0\x1f2", "\x1f", "\x1f1"]


def parse_targets(targets, has_tags):
    return labels.parse_libsvm_labels("t.svm", pa.array(targets), np.arange(1, 1 + len(targets)), has_tags).to_pylist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([3.0, 2.5, np.nan]), ["3", "2.5", None]),
        (pa.array([" e\u0301 ", " ", None]), ["é", None, None]),
        (pa.array(["x", "y"]).dictionary_encode(), ["x", "y"]),
    ],
)
def test_parse_labels_normalizes_values(values, expected):
    assert labels.parse_labels(values).to_pylist() == expected


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(INDICATORS, id="matrix"),
        pytest.param(INDICATORS.tolist(), id="nested-list-matrix"),
        pytest.param(sparse.csr_array(INDICATORS), id="sparse-matrix"),
        pytest.param(pd.DataFrame(INDICATORS == 1), id="boolean-frame"),
        pytest.param(TAG_LISTS, id="lists"),
        pytest.param(list(map(set, TAG_LISTS)), id="sets"),
    ],
)
class TestInMemoryTags:
    def test_tags_of_array(self, values):
        schema, parsed = labels.parse_array_labels("the array", Schema(1), values, 3)
        assert (schema.has_tags, schema.integer_labels, parsed.to_pylist()) == (True, True, PARSED_TAGS)

    def test_tags_of_frame(self, values):
        assert read_labels(open_table_dataset((pd.DataFrame({"a": [4, 5, 6]}), values))) == PARSED_TAGS


@pytest.mark.parametrize(("column", "options"), [(TAG_LISTS, {}), (["0 | 2", None, "1|"], {"label_separator": "|"})])
def test_tags_in_table_column(column, options):
    assert read_labels(open_table_dataset(pd.DataFrame({"a": [4, 5, 6], "label": column}), **options)) == PARSED_TAGS


def test_tags_in_libsvm_targets():
    assert parse_targets(["0,+2.0", None, "1"], has_tags=True) == PARSED_TAGS


def test_libsvm_numbers_are_normalized():
    assert parse_targets(["+1", "-1.0", "cat"], has_tags=False) == ["1", "-1", "cat"]


@pytest.mark.parametrize(
    ("target", "has_tags", "message"),
    [
        (None, False, "has no label"),
        ("1,2", False, r"has several labels \(1,2\)"),
        ("3,4:1", True, "starts with '3,4:1'"),
    ],
)
def test_invalid_libsvm_target_is_located(target, has_tags, message):
    with pytest.raises(InputError, match=f"t.svm: line 2 {message}"):
        parse_targets(["1", target], has_tags)


@pytest.mark.parametrize(
    ("values", "message"),
    [([0, 1], "one label each"), ([0, np.nan, 1], "index 1 is missing"), (2 * INDICATORS, "matrix of 0 and 1")],
)
def test_invalid_array_labels_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        labels.parse_array_labels("the array", Schema(1), values, 3)


def test_class_indices_are_decoded_to_unique_names():
    decoded = labels.decode_class_indices(pa.array([0, 1, 2, -1]), ["crane", "cat", "crane"])
    assert decoded.to_pylist() == ["crane (0)", "cat", "crane (2)", None]


@pytest.mark.parametrize("expected", [["-1", "2", "10", "700"], ["10", "2", "B", "a"]])
def test_sort_classes(expected):
    assert labels.sort_classes(expected[::-1]) == expected


def test_class_takes_its_most_frequent_spelling():
    assert labels.merge_class_sizes("t.csv", {"1": 1, "1.0": 2, "007": 1, "7": 4}) == {"1.0": 3, "007": 1, "7": 4}


def test_single_class_is_rejected():
    with pytest.raises(InputError, match="only the class 'True'"):
        labels.merge_class_sizes("t.csv", {"true": 1, "True": 2})


def test_class_indices_match_any_spelling():
    indices = labels.find_class_indices(pa.array(["1.0", "a\u00a0b", "other", None]), pa.array(["a b", "1"]))
    assert indices.tolist() == [1, 0, -1, -1]


def test_unseen_tags_get_additional_columns():
    set_indices, tag_sets = labels.build_tag_sets(pa.array(PARSED_TAGS), pa.array(["0", "1"]), {})
    assert tag_sets.toarray()[set_indices].tolist() == INDICATORS.tolist()


@pytest.mark.parametrize(
    ("classes", "message"), [(["ELM", "elm"], "'ELM' and 'elm'"), (["a", "a|b", "b"], "data.label_separator=|")]
)
def test_suspicious_classes_are_reported(classes, message, caplog):
    labels.warn_about_suspicious_classes(classes, are_tags=False)
    assert message in caplog.text
