import numpy as np
import pytest

from codebooks import InputError, MatrixCodebook, design
from codebooks.designs.registry import CODES


@pytest.fixture(scope="module", params=CODES)
def random_designs(request):
    """Pairs (keyword arguments, codebook) of one code, at random small sizes."""
    code = request.param
    rng = np.random.default_rng(0)
    designs = []
    for seed in range(3 if code.startswith("ip") else 6):
        class_count = int(
            rng.integers(*{"ip1": (4, 7), "ip3": (4, 7), "ip": (2, 20), "exhaustive": (2, 12)}.get(code, (2, 40)))
        )
        min_length = (class_count - 1).bit_length()
        max_lengths = {"ip1": min_length, "ip3": min_length, "ip": class_count - 1, "reed-muller": 2**min_length - 1}
        length = int(rng.integers(min_length, min(max_lengths.get(code, 70), 2 ** (class_count - 1) - 1) + 1))
        arguments = {"classes": class_count, "code": code, "seed": seed}
        if not CODES[code].has_fixed_length and code != "sparse":
            arguments["columns"] = length
        if "tries" in CODES[code].options:
            arguments["tries"] = 30
        designs.append((arguments, design(**arguments)))
    return designs


@pytest.mark.slow
def test_code_has_requested_shape(random_designs):
    for arguments, codebook in random_designs:
        assert codebook.matrix.shape == (arguments["classes"], arguments.get("columns", codebook.column_count))


@pytest.mark.slow
def test_code_is_valid_and_reports_measured_distance(random_designs):
    for _, codebook in random_designs:
        assert MatrixCodebook.from_matrix(codebook.matrix).min_distance == codebook.min_distance


@pytest.mark.slow
def test_distance_does_not_exceed_upper_bound(random_designs):
    for _, codebook in random_designs:
        assert codebook.min_distance <= codebook.upper_bound


@pytest.mark.slow
def test_design_is_deterministic(random_designs):
    for arguments, codebook in random_designs[:3]:
        np.testing.assert_array_equal(design(**arguments).matrix, codebook.matrix)


@pytest.mark.parametrize("code", ["auto", "ip", "hadamard", "reed-muller", "exhaustive", "dense"])
def test_four_classes_in_two_columns_get_distinct_rows(code):
    for seed in range(5):
        assert len(np.unique(design(4, 2, code, seed).matrix, axis=0)) == 4


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((5, 2), {}, "at least 3 columns"),
        ((4, 8), {}, "at most 7 columns"),
        ((1,), {}, "at least 2 classes"),
        ((5, 4, "one-vs-rest"), {}, "has 5 columns"),
        ((100, None, "exhaustive"), {}, "at most 16 classes, not 100: use `code='auto'`"),
        ((8, 8, "reed-muller"), {}, "at most 7 columns"),
        ((200, 8, "sparse"), {"tries": 5}, "increase `columns`"),
        ((50, 100, "ip1"), {}, "too large to solve: use `code='ip'`"),
        ((10**6, 4000), {}, "at most 1,073 columns"),
        ((5, 4, "nope"), {}, "unknown code 'nope'"),
        ((5,), {"seed": -1}, "`seed` must be at least 0"),
        ((5,), {"class_sizes": [1, 2]}, "`class_sizes` must be 5 numbers"),
        ((10**6, None, "trellis"), {"width": 1}, "at least 2"),
        ((10**6, None, "trellis"), {"width": 900}, r"use `width=\d+` or less"),
        ((1000, 50, "trellis"), {}, "not 50: `width`"),
        ((1000,), {"width": 4}, "`width` is for the codes trellis, tree"),
    ],
)
def test_design_rejects_infeasible_request(arguments, options, message):
    with pytest.raises(InputError, match=message):
        design(*arguments, **options)
