"""The parsing of misclassification costs."""

from pathlib import Path

import pytest

from codebooks import InputError
from tasks.model.costs import build_cost_matrix

HEADER = "true,predicted,cost\n"


@pytest.mark.parametrize("text", ["True; Predicted; Cost\nb;a;2,5\n", "\ufefftrue,predicted,cost\r\nb,a,2.5\r\n"])
def test_cost_file_may_use_any_csv_dialect(text):
    Path("costs.csv").write_text(text, "utf-8")
    assert build_cost_matrix("costs.csv", ["a", "b"]).tolist() == [[0, 1], [2.5, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), (HEADER, "lists no cost"), (HEADER + "a,b,much", "'much' is not a"), ("a,b,1", "header must")],
)
def test_invalid_cost_file_is_rejected(text, message):
    Path("costs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        build_cost_matrix("costs.csv", ["a", "b"])


@pytest.mark.parametrize(("costs", "message"), [({(1, 7): 2}, "'7', which is not a class"), ([[0, 1]], "2 x 2")])
def test_costs_must_match_the_classes(costs, message):
    with pytest.raises(InputError, match=message):
        build_cost_matrix(costs, ["0", "1"])
