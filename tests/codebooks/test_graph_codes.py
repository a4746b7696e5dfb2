import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from codebooks import InputError, design
from codebooks.decoding.decoder import Decoder
from codebooks.distances import compute_min_distance
from codebooks.graph_codes import count_trellis_edges
from codebooks.kernels import compute_edge_weights
from codebooks.margin_scoring import LOSSES, DenseMargins

# Class count -> width -> edge count, from Evron, Moroshko and Crammer (2018).
PUBLISHED_EDGE_COUNTS = {
    105: {2: 28, 4: 46, 5: 55, 7: 73, 10: 126},
    1000: {2: 42, 3: 55, 5: 89, 10: 221, 20: 472, 30: 974},
    12294: {2: 56, 10: 338, 20: 879, 45: 2358},
}


def design_small_codes(code):
    return [design(class_count, code=code, width=width) for class_count in range(2, 41) for width in range(2, 8)]


@pytest.fixture(scope="module")
def trellises():
    return design_small_codes("trellis")


@pytest.fixture(scope="module")
def trees():
    return design_small_codes("tree")


@pytest.fixture(params=["trellises", "trees"])
def small_codes(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("class_count", "expected"), PUBLISHED_EDGE_COUNTS.items())
def test_trellis_length_matches_paper(class_count, expected):
    assert {width: design(class_count, code="trellis", width=width).column_count for width in expected} == expected


def test_count_trellis_edges_equals_code_length(trellises):
    for trellis in trellises:
        assert count_trellis_edges(trellis.class_count, trellis.width) == trellis.column_count


def test_min_distance_matches_matrix(small_codes):
    for codebook in small_codes:
        assert codebook.min_distance == compute_min_distance(codebook.matrix)


def test_min_distance_does_not_exceed_upper_bound(small_codes):
    for codebook in small_codes:
        assert codebook.min_distance <= codebook.upper_bound


def test_signs_of_column_range_match_matrix(small_codes):
    for codebook in small_codes:
        signs = codebook.get_signs(np.arange(codebook.class_count), range(1, codebook.column_count))
        assert_array_equal(signs, codebook.matrix[:, 1:])


def test_column_groups_list_classes_with_nonzero_signs(small_codes):
    for codebook in small_codes:
        groups = codebook.iter_column_groups(range(1, codebook.column_count))
        actual = [group.classes.tolist() for group in groups for _ in group.columns]
        assert actual == [np.flatnonzero(column).tolist() for column in codebook.matrix.T[1:]]


def test_nonzero_spans_reconstruct_matrix(small_codes):
    for codebook in small_codes:
        labels = np.arange(codebook.class_count)
        starts, signs = codebook.get_nonzero_spans(labels)
        matrix = np.zeros((len(labels), 2 * codebook.column_count), int)
        np.add.at(matrix, (labels[:, None, None], starts[..., None] + np.arange(signs.shape[2])), signs)
        assert_array_equal(matrix[:, : codebook.column_count], codebook.matrix)


@pytest.mark.slow
@pytest.mark.parametrize("loss_name", LOSSES)
@pytest.mark.parametrize("max_length", [1, 40])
def test_viterbi_equals_brute_force(loss_name, max_length, trellises, rng):
    loss = LOSSES[loss_name]
    for trellis in trellises:
        margins = rng.normal(0, 2, (6, trellis.column_count)).astype(np.float32)
        losses = loss(margins[:, None] * trellis.matrix).sum(2, np.float64)
        length = min(max_length, trellis.class_count)
        classes = trellis.compute_shortlist(DenseMargins(margins), loss, length).classes
        assert_allclose(np.take_along_axis(losses, classes, 1), np.sort(losses)[:, :length], 1e-5, 1e-4)


@pytest.mark.slow
def test_viterbi_lists_each_class_once_when_losses_tie(trellises, rng):
    for trellis in trellises:
        margins = DenseMargins(rng.normal(size=(1, trellis.column_count)).astype(np.float32))
        classes = trellis.compute_shortlist(margins, LOSSES["hamming"], trellis.class_count).classes
        assert sorted(classes[0]) == list(range(trellis.class_count))


@pytest.mark.slow
def test_path_weight_equals_class_loss(trellises, rng):
    """Theorem 10 of the paper."""
    loss = LOSSES["exponential"]
    for trellis in trellises:
        margins = rng.normal(size=trellis.column_count).astype(np.float32)
        weights = np.empty(trellis.column_count)
        compute_edge_weights(loss(margins), loss(-margins), trellis.layer_offsets, trellis.exit_counts, weights)
        assert_allclose((trellis.matrix > 0) @ weights, loss(trellis.matrix * margins).sum(1), 1e-5)


@pytest.mark.slow
def test_squared_loss_selects_path_with_largest_margin_sum(rng):
    trellis = design(105, code="trellis", width=2)
    margins = rng.normal(size=(300, trellis.column_count)).astype(np.float32)
    classes = trellis.compute_shortlist(DenseMargins(margins), LOSSES["squared"], 1).classes
    assert_array_equal(classes[:, 0], (margins @ (trellis.matrix > 0).T).argmax(1))


@pytest.mark.slow
def test_full_width_beam_search_equals_brute_force(trees, rng):
    for tree in trees:
        margins = rng.normal(size=(4, tree.column_count)).astype(np.float32)
        losses = LOSSES["logistic"](margins) @ (tree.matrix > 0).T
        shortlist = tree.compute_shortlist(DenseMargins(margins), LOSSES["logistic"], tree.class_count)
        assert_allclose(-shortlist.scores, np.sort(losses), atol=1e-5)
        assert_allclose(-shortlist.scores, np.take_along_axis(losses, shortlist.classes, 1), atol=1e-5)


@pytest.mark.slow
def test_million_classes_decode_in_bounded_memory(rng):
    def decode_codewords(class_count, labels):
        trellis = design(class_count, code="trellis", width=20)
        return Decoder(trellis, "exponential").rank_classes(trellis.encode(labels).astype(np.float32), 3).classes

    decode_codewords(500, np.arange(2))  # compiles the kernels outside the measurement
    labels = rng.integers(0, 10**6, 200)
    tracemalloc.start()
    classes = decode_codewords(10**6, labels)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(classes[:, 0], labels)
    assert peak_bytes < 100e6


def test_matrix_of_huge_trellis_is_rejected():
    with pytest.raises(InputError, match="too large for a matrix"):
        _ = design(10**6, code="trellis", width=20).matrix
