"""The reranker's network."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from tasks.reranking.network import Network


@pytest.fixture
def inputs(rng):
    inputs = rng.normal(5, 2, (1500, 4, 3)).astype(np.float32)
    inputs[..., 0] = 1
    return inputs


@pytest.mark.parametrize("has_tags", [False, True])
def test_fit_recovers_the_probabilities_of_a_nonlinear_rule(has_tags, inputs, rng):
    def compute_probabilities(logits):
        return expit(logits) if has_tags else softmax(np.pad(logits, ((0, 0), (0, 1))), 1)[:, :-1]

    expected = compute_probabilities(np.abs(inputs[..., 1] - 5) - 2)
    is_true = rng.random(expected.shape) < expected
    if not has_tags:
        is_true = np.diff(rng.random((len(inputs), 1)) < expected.cumsum(1), prepend=False)
    network = Network.fit(inputs, is_true, np.ones(is_true.shape, np.float32), has_tags, 0)
    assert np.abs(compute_probabilities(network.compute_logits(inputs)) - expected).mean() < 0.03


def test_average_has_the_mean_logits(inputs, rng):
    networks = [Network(*(rng.random(shape, np.float32) for shape in ((3, 2), 2, 3))) for _ in range(3)]
    expected = np.mean([network.compute_logits(inputs) for network in networks], 0)
    np.testing.assert_allclose(Network.average(networks).compute_logits(inputs), expected, rtol=1e-5)
