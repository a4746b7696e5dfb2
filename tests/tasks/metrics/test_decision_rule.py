"""Acceptance thresholds with a guaranteed precision."""

from contextlib import suppress

import numpy as np
import pytest

from codebooks import InputError
from tasks.metrics.decision_rule import compute_acceptance_curve, find_acceptance_threshold


@pytest.fixture(scope="module")
def thresholds():
    """For a precision of 0.9 at 90 % confidence, where a row of confidence c is correct with probability c^0.2."""
    rng = np.random.default_rng(0)
    samples = rng.random((300, 2000)).astype(np.float32)
    curves = [compute_acceptance_curve(sample, rng.random(2000) < sample**0.2) for sample in samples]
    return np.array([find_acceptance_threshold(curve, 0.9, 0.9) for curve in curves])


def test_guarantee_holds_at_the_stated_confidence(thresholds):
    true_precisions = (1 - thresholds**1.2) / 1.2 / (1 - thresholds)
    assert np.mean(true_precisions >= 0.9) >= 0.9


def test_thresholds_accept_most_rows(thresholds):
    assert np.mean(1 - thresholds) > 0.6


@pytest.mark.parametrize(
    ("curve", "precision", "message"),
    [([[0.5, 100, 0]], 0.999, r"too few rows .* 99\.9%"), ([], 0.9, "held-out rows"), ([], 99, "between 0 and 1")],
)
def test_unattainable_precision_is_rejected(curve, precision, message):
    with pytest.raises(InputError, match=message):
        find_acceptance_threshold(curve, precision, 0.95)


@pytest.mark.parametrize("size_choices", [[20], [1, 1, 5, 40]])
def test_guarantee_holds_if_the_rows_of_a_group_are_wrong_together(size_choices, rng):
    """The precision is 0.88 at every threshold, so any threshold violates a guarantee of 0.9."""
    violation_count = 0
    for _ in range(300):
        groups = np.repeat(np.arange(100), rng.choice(size_choices, 100))
        curve = compute_acceptance_curve(rng.random(100)[groups], (rng.random(100) < 0.88)[groups], groups)
        with suppress(InputError):
            find_acceptance_threshold(curve, 0.9, 0.95)
            violation_count += 1
    assert violation_count <= 15


def test_equal_groups_count_as_one_row_each(rng):
    probabilities = rng.random(50)
    hits = rng.random(50) < 0.8
    groups = np.repeat(np.arange(50), 5)
    actual = compute_acceptance_curve(probabilities[groups], hits[groups], groups)
    assert actual == compute_acceptance_curve(probabilities, hits)
