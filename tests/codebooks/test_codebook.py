import numpy as np
import pytest

from codebooks import InputError, MatrixCodebook, design
from codebooks.codebook import drop_invalid_columns
from codebooks.margin_scoring import LOSSES


@pytest.mark.parametrize(
    ("signs", "message"),
    [
        ([[1, 1], [1, -1]], "column 1 is constant"),
        ([[1, 0], [-1, 1]], "column 2 is constant"),
        ([[1, 1], [-1, -1], [1, -1], [-1, -1]], "rows 2 and 4 are equal"),
        ([[1, 0], [0, 1], [-1, -1]], "rows 1 and 2 have opposite signs in no column"),
        ([[1, 1, -1], [-1, 1, 1], [1, -1, -1]], "columns 1 and 3 are equal or complementary"),
        ([[1, 2], [-1, 1]], "row 1, column 2 is 2"),
        ([[1, -1]], "at least 2 rows"),
    ],
)
def test_from_matrix_rejects_invalid_matrix(signs, message):
    with pytest.raises(InputError, match=message):
        MatrixCodebook.from_matrix(signs)


def test_drop_invalid_columns_keeps_first_of_equivalent_columns():
    columns = np.array([[1, 1, 1], [-1, 1, 1], [1, -1, -1], [1, 0, -1], [-1, 1, 1]], np.int8)
    assert drop_invalid_columns(columns.T).T.tolist() == [[-1, 1, 1], [1, 0, -1]]


def test_loss_values_match_definitions():
    expected = {
        "logistic": [1.3133, 0.1269],
        "exponential": [2.7183, 0.1353],
        "hinge": [2, 0],
        "squared-hinge": [4, 0],
        "squared": [4, 1],
        "hamming": [1, 0],
        "score-sum": [1, -2],
        "posterior": [0.7311, 0.1192],
    }
    assert {name: loss(np.array([-1.0, 2])).round(4).tolist() for name, loss in LOSSES.items()} == expected


@pytest.mark.parametrize("entries", [(-1, 1), (-1, 0, 1)])
@pytest.mark.parametrize("loss_name", LOSSES)
def test_scores_equal_negative_summed_loss_up_to_constant(loss_name, entries, rng):
    codebook = MatrixCodebook.from_matrix(rng.choice(entries, (25, 40)))
    margins = rng.normal(0, 3, (50, 40)).astype(np.float32)
    losses = LOSSES[loss_name](margins[:, None] * codebook.matrix).sum(2)
    differences = codebook.compute_scores(margins, LOSSES[loss_name]) + losses
    np.testing.assert_array_less(np.ptp(differences, axis=1), 1e-5 * np.abs(losses).max(1))


def test_large_margin_does_not_absorb_other_columns_under_exponential_loss():
    codebook = MatrixCodebook.from_matrix([[1, 1], [1, -1], [-1, 1]])
    assert codebook.compute_scores(np.array([[40, -0.1]], np.float32), LOSSES["exponential"]).argmax() == 1


def test_posterior_scores_of_equidistant_code_match_hirasawa_equation_9(rng):
    codebook = design(8, code="reed-muller")
    posteriors = rng.dirichlet(np.ones(8), 20)
    positive_probabilities = posteriors @ (codebook.matrix > 0)
    margins = np.log(positive_probabilities / (1 - positive_probabilities)).astype(np.float32)
    differences = codebook.compute_scores(margins, LOSSES["posterior"]) - codebook.min_distance * posteriors
    assert np.ptp(differences, axis=1).max() < 1e-5
