"""The LIBSVM reader."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from codebooks import InputError
from tasks.readers.libsvm import iter_libsvm_batches, looks_like_libsvm
from tests.table_inputs import write_file

TEXT = "1 0:1.5 2:-2\n-1\n7 1:0.25\n"
ROWS = [{0: 1.5, 2: -2}, {}, {1: 0.25}]


def read_file(path):
    """Return the targets, and each row as {index: value}."""
    batches = list(iter_libsvm_batches(Path(path)))
    targets = [target for batch in batches for target in batch.targets.to_pylist()]
    return targets, [row for batch in batches for row in convert_to_dicts(batch.features)]


def convert_to_dicts(matrix):
    rows = zip(np.split(matrix.indices, matrix.indptr[1:-1]), np.split(matrix.data, matrix.indptr[1:-1]), strict=True)
    return [dict(zip(indices.tolist(), values.tolist(), strict=True)) for indices, values in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.svm", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("cr.txt", TEXT.replace("\n", "\r").strip()),
        ("header", "# comment\n\n3 3 3\n" + TEXT + "\n\n"),
        ("irregular.libsvm", "1 qid:4 2:-2.\t0:+1.5 # note 5:1\n -1  \n7 1:.025e1\n"),
        ("compressed.svm.gz", gzip.compress(TEXT.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
class TestFormatVariants:
    def test_rows_are_parsed(self, name, content):
        assert read_file(write_file(name, content)) == (["1", "-1", "7"], ROWS)

    def test_format_is_recognized(self, name, content):
        assert looks_like_libsvm(write_file(name, content))


def test_table_is_not_recognized():
    assert not looks_like_libsvm(write_file("t.txt", "label a b\nx 1.5 2.5\ny 3.5 4.5\n"))


def test_targets_are_raw_and_optional():
    assert read_file(write_file("t.svm", "0:1\n+1,2.0 1:1\nqid:3 1:1\n"))[0] == [None, "+1,2.0", None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0:1 2", "contains '2'"),
        ("1 0:1,5", "contains '0:1,5'"),
        ("1 -3:1", "contains '-3:1'"),
        ("1 0:nan", "contains '0:nan'"),
        ("1 0:1e60", "has a value at index 0 that is too large"),
        ("1 4:1 0:1 4:2", "has the index 4 twice"),
        ("1 9999999999:1", "has the index 9999999999, above the limit"),
    ],
)
def test_malformed_line_is_reported_by_number(line, message, monkeypatch):
    monkeypatch.setattr("tasks.readers.base.TEXT_CHUNK_BYTES", 16)
    with pytest.raises(InputError, match=f"t.svm: line 6 {message}"):
        read_file(write_file("t.svm", f"{TEXT}\n# comment\n{line}\n{TEXT}"))


def test_scikit_learn_round_trip_in_several_batches(rng, monkeypatch):
    monkeypatch.setattr("tasks.readers.base.TEXT_CHUNK_BYTES", 300)
    matrix = sparse.random_array((60, 500), density=0.01, format="csr", dtype=np.float32, rng=rng)
    targets = rng.integers(-3, 9, 60)
    dump_svmlight_file(matrix.toarray(), targets, "t.svm", comment="a comment")
    assert read_file("t.svm") == (list(map(str, targets)), convert_to_dicts(matrix))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, len(TEXT) - 1), st.sampled_from("0123456789:.-e ,#\n\x00é"), max_size=2))
def test_corrupted_text_is_parsed_literally_or_rejected(replacements):
    text = "".join(replacements.get(index, character) for index, character in enumerate(TEXT))
    try:
        targets, rows = read_file(write_file("t.svm", text))
    except InputError:
        return
    lines = filter(None, (line.split(" #")[0].split() for line in text.split("\n") if line.strip()[:1] != "#"))
    pairs = (tokens[target is not None :] for tokens, target in zip(lines, targets, strict=True))
    expected = [{int(pair.split(":")[0]): np.float32(pair.split(":")[1]) for pair in row} for row in pairs]
    assert rows == expected
