import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from codebooks import InputError, MatrixCodebook, design
from codebooks.decoding.decoder import Decoder
from codebooks.distances import generate_random_signs
from codebooks.margin_scoring import LOSSES, DenseMargins


@pytest.mark.parametrize(("name", "expected"), [("hamming", 0), ("logistic", 1)])
def test_only_loss_decoding_weights_margins_by_magnitude(name, expected):
    codebook = MatrixCodebook(np.array([[1, 1, 1], [-1, -1, -1]], np.int8), 3, "custom")
    assert Decoder(codebook, name).rank_classes(np.array([[0.1, 0.1, -5]], np.float32)).classes.item() == expected


@pytest.mark.parametrize("code", ["hadamard", "reed-muller", "one-vs-rest", "ordinal"])
def test_each_codeword_decodes_to_its_class(code):
    for class_count in [*range(2, 21), 33, 91, 128, 300]:
        codebook = design(class_count, code=code)
        ranking = Decoder(codebook).rank_classes(codebook.matrix.astype(np.float32))
        assert_array_equal(ranking.classes[:, 0], np.arange(class_count))


@pytest.mark.parametrize("margin", [-10_000, 0])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("code", ["hadamard", pytest.param("trellis", marks=pytest.mark.slow)])
def test_extreme_margins_give_distribution_over_all_classes(code, name, margin):
    codebook = design(10, code=code)
    ranking = Decoder(codebook, name).rank_classes(np.full((1, codebook.column_count), margin, np.float32), top_k=99)
    assert sorted(ranking.classes[0]) == list(range(10))
    assert ranking.probabilities.sum() == pytest.approx(1)


def test_order_of_tied_classes_is_independent_of_top_k(rng):
    decoder = Decoder(design(60, code="hadamard"), "hamming")
    margins = rng.normal(size=(200, 59)).astype(np.float32)
    assert_array_equal(decoder.rank_classes(margins, 5).classes, decoder.rank_classes(margins, 60).classes[:, :5])


@pytest.mark.parametrize("top_k", [5, 60])
def test_probabilities_are_in_descending_order(top_k, rng):
    ranking = Decoder(design(60, code="hadamard")).rank_classes(rng.normal(size=(200, 59)).astype(np.float32), top_k)
    assert np.diff(ranking.probabilities).max() <= 0


def test_fitted_decoder_requires_margin_model():
    with pytest.raises(InputError, match="decoder=fitted"):
        Decoder(design(4), "fitted")


@pytest.mark.slow
def test_ranking_does_not_allocate_all_scores(rng):
    decoder = Decoder(MatrixCodebook(generate_random_signs(50_000, 32, rng), 1, "custom"))
    margins = rng.normal(size=(2000, 32)).astype(np.float32)  # all scores would take 400 MB
    tracemalloc.start()
    decoder.rank_classes(margins, 5)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6


@pytest.mark.parametrize("name", LOSSES)
def test_predict_classes_agrees_with_the_ranking_under_class_priors(name, rng):
    codebook = design(12, code="hadamard")
    margins = DenseMargins(rng.normal(size=(200, codebook.column_count)).astype(np.float32))
    decoder = Decoder(codebook, name, [0.3, 0.1, 0.9], class_sizes=range(1, 13), balance=0.5)
    np.testing.assert_array_equal(decoder.predict_classes(margins), decoder.rank_classes(margins, 3).classes[:, 0])


@pytest.mark.parametrize("code", ["hadamard", pytest.param("trellis", marks=pytest.mark.slow)])
def test_probabilities_of_all_classes_agree_with_the_ranking(code, rng):
    codebook = design(30, code=code)
    margins = DenseMargins(rng.normal(size=(50, codebook.column_count)).astype(np.float32))
    weights = rng.random(50, np.float32)
    decoder = Decoder(codebook, calibration=[0.3, 0.1, 0.9], class_sizes=range(1, 31), balance=0.5)
    probabilities = decoder.compute_probabilities(margins, weights)
    ranking = decoder.rank_classes(margins, 5, inlier_weights=weights)
    np.testing.assert_allclose(np.take_along_axis(probabilities, ranking.classes, 1), ranking.probabilities, rtol=1e-6)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
