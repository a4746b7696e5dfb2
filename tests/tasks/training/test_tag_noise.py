"""The rate at which true tags were dropped."""

import numpy as np
import pyarrow as pa
import pytest

from tasks.training.tag_noise import _estimate_max_drop_rate


@pytest.mark.parametrize("mean_specific_rate", [0, 0.08])
def test_max_drop_rate_excludes_errors_of_particular_tags(mean_specific_rate, rng):
    tags = rng.integers(0, 400, 100_000)
    is_present = rng.random(len(tags)) > 0.1 + rng.exponential(mean_specific_rate, 400)[tags]
    pairs = pa.table({"tag": tags, "is_present": is_present, "bin": np.zeros_like(tags)})
    assert _estimate_max_drop_rate(pairs) == pytest.approx(0.1, abs=0.015)
