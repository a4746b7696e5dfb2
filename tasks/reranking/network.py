"""The reranker's scoring function: a linear term plus one hidden layer, which all classes share."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats, limit_blas_threads

HIDDEN_UNITS = 32
STEP_COUNT = 700
BATCH_ROWS = 32
MAX_BATCH_CANDIDATES = 2560  # limits the rows of a batch if each has many labels
LEARNING_RATE = 0.02
PENALTY = 5  # on the squared weights, in nats over all rows
MIN_INPUT_STD = 0.2  # An input that barely varies in the validation rows may still shift with the final heads.
MOMENT_DECAYS = (0.9, 0.99)  # of Adam


class Network(NamedTuple):
    """Maps a candidate's inputs, of which the first is the constant 1, to its logit. The fields are stored keys."""

    hidden_weights: Floats  # [inputs, units]
    output_weights: Floats  # [units]
    linear_weights: Floats  # [inputs]

    @classmethod
    def fit(cls, inputs: Floats, is_true: NDArray[np.bool], weights: Floats, has_tags: bool, seed: int) -> Self:
        """Minimize the log loss by Adam, on `inputs` [rows, candidates, inputs] with `weights` [rows, candidates].

        With `has_tags`, each candidate is a binary problem. Otherwise a row is a softmax over its candidates of
        non-zero weight, and over one entry of logit 0 for all other classes.
        """
        rng = np.random.default_rng(seed)
        row_count, candidate_count, input_count = inputs.shape
        batch_size = min(BATCH_ROWS, math.ceil(MAX_BATCH_CANDIDATES / candidate_count))
        transform = _compute_standardization(inputs.reshape(-1, input_count))
        standardized = inputs @ transform
        hidden_weights = rng.normal(0, input_count**-0.5, (input_count, HIDDEN_UNITS)).astype(np.float32)
        network = cls(hidden_weights, np.zeros(HIDDEN_UNITS, np.float32), np.zeros(input_count, np.float32))
        network.linear_weights[0] = -4 if has_tags else -2  # most candidates are false
        moments = [np.zeros((2, *array.shape), np.float32) for array in network]
        for step in range(1, STEP_COUNT + 1):
            rows = rng.integers(row_count, size=batch_size)
            gradients = network._compute_gradients(standardized[rows], is_true[rows], weights[rows], has_tags)
            rate = LEARNING_RATE * min(1, 2 * (1 - step / STEP_COUNT))
            rate *= (1 - MOMENT_DECAYS[1] ** step) ** 0.5 / (1 - MOMENT_DECAYS[0] ** step)
            for array, gradient, (mean, square) in zip(network, gradients, moments, strict=True):
                if array is not network.linear_weights:
                    gradient += PENALTY / row_count * array
                mean += (1 - MOMENT_DECAYS[0]) * (gradient - mean)
                square += (1 - MOMENT_DECAYS[1]) * (gradient**2 - square)
                array -= rate * mean / (np.sqrt(square) + 1e-6)
        return cls(transform @ network.hidden_weights, network.output_weights, transform @ network.linear_weights)

    @classmethod
    def average(cls, networks: Sequence[Self]) -> Self:
        """Return the network whose logits are the mean of those of `networks`."""
        hidden, output, linear = zip(*networks, strict=True)
        return cls(np.hstack(hidden), np.hstack(output) / len(networks), np.mean(linear, 0))

    def compute_logits(self, inputs: Floats) -> Floats:
        """Map `inputs` [rows, candidates, inputs] to logits [rows, candidates]."""
        with limit_blas_threads():  # Threads would only slow such narrow products.
            return self._run_forward(inputs)[1]

    def _run_forward(self, inputs: Floats) -> tuple[Floats, Floats]:
        flat = inputs.reshape(-1, inputs.shape[2])
        hidden = np.maximum(flat @ self.hidden_weights, 0)
        return hidden, (hidden @ self.output_weights + flat @ self.linear_weights).reshape(inputs.shape[:2])

    def _compute_gradients(
        self, inputs: Floats, is_true: NDArray[np.bool], weights: Floats, has_tags: bool
    ) -> tuple[Floats, Floats, Floats]:
        hidden, logits = self._run_forward(inputs)
        odds = np.exp(logits.clip(-30, 30)) * (weights > 0)
        probabilities = odds / (1 + (odds if has_tags else odds.sum(1, keepdims=True)))
        errors = ((probabilities - is_true) * weights).ravel() / len(inputs)
        flat = inputs.reshape(len(errors), -1)
        return flat.T @ ((hidden > 0) * errors[:, None]) * self.output_weights, errors @ hidden, errors @ flat


def _compute_standardization(inputs: Floats) -> Floats:
    """Return the matrix that standardizes `inputs` [entries, inputs], and keeps their constant first column."""
    scales = 1 / np.maximum(inputs.std(0, dtype=np.float64), MIN_INPUT_STD)
    transform = np.diag(scales)
    transform[0] = -inputs.mean(0, dtype=np.float64) * scales
    transform[0, 0] = 1
    return transform.astype(np.float32)
