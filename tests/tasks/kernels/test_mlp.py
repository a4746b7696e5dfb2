"""The compiled forward pass of narrow MLP heads."""

import numpy as np
import pytest

from tasks.heads import formulas
from tasks.heads.datatypes import StoredHeads
from tasks.preprocessing.preprocessor import Preprocessor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("row_count", "unit_count"), [(3, 1), (64, 5), (71, 16)])
def test_compiled_margins_equal_the_formula(row_count, unit_count, rng, monkeypatch):
    shapes = {
        "hidden_weight": (3, unit_count + 1, 7),
        "hidden_bias": (3, unit_count + 1, 1),
        "weight": (3, 1, unit_count),
    }
    blocks = [{name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()} for _ in range(2)]
    heads = StoredHeads(blocks, None, Preprocessor(7), ())
    predict = formulas.create_formula_predictor(formulas.build_mlp_forward, heads, "cpu")
    x = rng.normal(size=(row_count, 7))
    x[1, 2] = np.nan
    expected = predict(x)
    monkeypatch.setattr(formulas, "MIN_COMPILED_ACTIVATIONS", 0)
    np.testing.assert_allclose(predict(x), expected, atol=1e-4)
