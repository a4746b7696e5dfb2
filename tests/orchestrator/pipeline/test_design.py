"""The design stage: kinds of code, a user's own code, and the assignment of codewords to classes."""

from pathlib import Path

import numpy as np
import pytest

from codebooks import InputError, design
from orchestrator import load_model
from tests.samples import SINGLE_FIT_SETTINGS, train_small_model

LINEAR_RIDGE = {"head.units": 0, "decoder": "logistic", **SINGLE_FIT_SETTINGS}


def test_ternary_code_from_a_file_is_trained(blobs):
    identity = np.eye(5)
    columns = [identity[first] - identity[second] for first in range(5) for second in range(first)]
    np.savetxt("code.csv", np.array(columns).T, "%d", ",")
    metrics = train_small_model(code="code.csv", settings=SINGLE_FIT_SETTINGS)
    assert metrics["columns"] == 10
    assert metrics["accuracy"] > 0.95


def test_code_file_must_have_one_row_per_class(blobs):
    Path("code.csv").write_text("1\n-1\n")
    with pytest.raises(InputError, match=r"2 rows.*5 classes"):
        train_small_model(code="code.csv")


@pytest.mark.parametrize("code", ["sparse", "one-vs-one", "ordinal", "exhaustive"])
def test_named_code_is_trained_and_decoded(code, blobs):
    metrics = train_small_model(
        code=code, settings=SINGLE_FIT_SETTINGS | ({"code.tries": 50} if code == "sparse" else {})
    )
    assert metrics["method"].startswith(code)
    assert metrics["accuracy"] > 0.9


@pytest.mark.slow
def test_integer_program_balances_columns_by_class_size(rng):
    class_sizes = np.array([60, 50, 10, 10, 10, 10, 10, 10])
    data = (rng.normal(size=(class_sizes.sum(), 2)), np.repeat(np.arange(8), class_sizes))
    metrics = train_small_model(data, head="ridge", code="ip", columns=5, settings={"code.gamma": 30})
    assert metrics["solver"] in ("highs", "gurobi")
    assert np.abs(class_sizes @ load_model("run").codebook.matrix).max() <= 30


@pytest.fixture
def short_code_data(rng):
    """Rows of 16 classes in 4 dimensions, on which a short code's accuracy depends on its assignment."""
    labels = rng.integers(0, 16, 1000)
    return rng.normal(3 * rng.normal(size=(16, 4))[labels]), labels


def test_assignment_by_similarity_raises_accuracy(short_code_data):
    options = {"data": short_code_data, "head": "ridge", "columns": 5}
    given = train_small_model(out="given", settings=LINEAR_RIDGE | {"code.assignment": "given"}, **options)
    similar = train_small_model(settings=LINEAR_RIDGE | {"code.assignment": "similarity"}, **options)
    assert similar["accuracy"] > given["accuracy"] + 0.05


def test_given_assignment_keeps_the_row_order(short_code_data):
    train_small_model(short_code_data, settings={"code.assignment": "given", **LINEAR_RIDGE}, head="ridge", columns=5)
    np.testing.assert_array_equal(load_model("run").codebook.matrix, design(16, 5).matrix)


def test_code_from_a_file_keeps_the_row_order(short_code_data):
    expected = design(16, 5).matrix
    np.savetxt("code.csv", expected, "%d", ",")
    train_small_model(short_code_data, settings=LINEAR_RIDGE, head="ridge", code="code.csv")
    np.testing.assert_array_equal(load_model("run").codebook.matrix, expected)
