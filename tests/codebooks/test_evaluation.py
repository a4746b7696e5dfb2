import numpy as np
import pytest

from codebooks import MatrixCodebook, design
from codebooks.evaluation import (
    TradeoffPoint,
    compute_margin_errors,
    compute_tradeoff_curve,
    design_comparison_codes,
    evaluate_tradeoff_properties,
    simulate_gaussian_errors,
)
from codebooks.margin_scoring import DenseMargins

ROW_COUNT = 400_000


@pytest.mark.parametrize("class_count", [4, 8, 12])
def test_simplex_error_matches_hirasawa_table_5(class_count):
    errors = simulate_gaussian_errors(design(class_count, code="hadamard").matrix, ROW_COUNT, 0)
    assert errors.mean() == pytest.approx(0.012674, abs=4e-4)


@pytest.mark.parametrize("class_count", [4, 8, 12])
def test_simplex_and_exhaustive_codes_have_equal_errors(class_count):
    matrices = [design(class_count, code=code).matrix for code in ("hadamard", "exhaustive")]
    np.testing.assert_array_equal(*(simulate_gaussian_errors(matrix, 20_000, 0) for matrix in matrices))


@pytest.mark.slow
def test_error_grows_with_complementary_rows_as_in_hirasawa_figure_1():
    simplex = design(8, code="reed-muller").matrix
    matrices = [np.vstack([simplex[: 8 - count], -simplex[:count]]) for count in range(5)]
    errors = [simulate_gaussian_errors(matrix, ROW_COUNT, 0).mean() for matrix in matrices]
    assert errors == sorted(errors)
    assert errors == pytest.approx([0.0126, 0.0172, 0.0206, 0.0230, 0.0244], abs=2e-3)


@pytest.mark.slow
def test_gaussian_model_has_all_tradeoff_properties():
    def simulate_errors(codebook):
        return simulate_gaussian_errors(codebook.matrix, 200_000, 0)

    curves = {k: compute_tradeoff_curve(design_comparison_codes(k, 0, 63), simulate_errors) for k in (4, 8, 12)}
    assert evaluate_tradeoff_properties(curves) == {"flexible": True, "elastic": True, "effective_elastic": True}


def test_curves_with_poor_simplex_code_lack_tradeoff_properties():
    def create_curve(class_count, errors):
        points = zip((2, 3, 7, 3), errors, strict=True)  # the last point is the simplex code's
        return [TradeoffPoint(class_count, "", length, error, 0, 0.01, 2 * error) for length, error in points]

    curves = {4: create_curve(4, (0.2, 0.1, 0.1, 0.1)), 8: create_curve(8, (0.3, 0.2, 0.1, 0.3))}
    assert evaluate_tradeoff_properties(curves) == {"flexible": False, "elastic": False, "effective_elastic": None}


@pytest.mark.parametrize("code", ["trellis", "tree"])
def test_sampled_error_of_graph_code_approximates_exact_error(code, rng):
    codebook = design(30, code=code, width=4)
    labels = rng.integers(0, 30, 20_000)
    margins = DenseMargins(rng.normal(0.3 * codebook.encode(labels)).astype(np.float32))
    expected = compute_margin_errors(MatrixCodebook(codebook.matrix, 1, ""), margins, labels).mean()
    assert compute_margin_errors(codebook, margins, labels).mean() == pytest.approx(expected, rel=0.05)
