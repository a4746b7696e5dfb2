"""Estimate which labels are wrong, from out-of-fold predictions."""

import math

import numpy as np
import pyarrow as pa

from codebooks.arrays import Doubles

# Below one half, a label that is the most probable class is never more likely wrong than right.
NOISE_RATES = np.geomspace(0.0001, 0.45, 40)
EXPONENTS = np.geomspace(1, 8, 19)
MAX_FITTED_ROWS = 1 << 15  # on which the rate and the exponent are estimated
MIN_RELATIVE_WEIGHT = 1e-4
MIN_PROBABILITY = 1e-12


def estimate_mislabel_probabilities(scored_rows: pa.Table, class_count: int) -> Doubles:
    """Return the posterior probability that each scored row's label is wrong.

    A low probability for a label may mean only that the row is hard. So a label is modelled as the true class, replaced
    by a random other class at some noise rate. Calibration on noisy labels flattens the predictions, so the true class
    follows a power of them. The result is averaged over the posterior of the rate and the exponent, whose priors are
    uniform and log-uniform.
    """
    rivals = np.asarray(scored_rows["rival_probabilities"].combine_chunks().flatten()).reshape(len(scored_rows), -1)
    top_k = np.column_stack([scored_rows["probability"], rivals]).astype(np.float64)
    other_count = class_count - top_k.shape[1]
    other_probabilities = np.maximum(1 - top_k.sum(1), 0) / max(1, other_count)
    label_probabilities = np.asarray(scored_rows["label_probability"], np.float64)

    step = math.ceil(len(scored_rows) / MAX_FITTED_ROWS)

    def compute_clean_probabilities(exponent: float, rows: slice) -> Doubles:
        """Return the probability that each row's label is its true class, before the label is observed."""
        totals = (top_k[rows] ** exponent).sum(1) + other_count * other_probabilities[rows] ** exponent
        return np.asarray(np.clip(label_probabilities[rows] ** exponent / totals, MIN_PROBABILITY, 1))

    def compute_joint_probabilities(clean: Doubles, rates: Doubles) -> tuple[Doubles, Doubles]:
        """Return the probabilities [rates, rows] that the label is observed and wrong, and that it is observed."""
        wrong = np.outer(rates, 1 - clean) / (class_count - 1)
        return wrong, wrong + np.outer(1 - rates, clean)

    samples = (compute_clean_probabilities(exponent, slice(0, None, step)) for exponent in EXPONENTS)
    log_likelihoods = np.array([np.log(compute_joint_probabilities(clean, NOISE_RATES)[1]).sum(1) for clean in samples])
    weights = NOISE_RATES * np.exp(log_likelihoods - log_likelihoods.max())  # A geometric grid's cells grow in width.
    weights[weights < MIN_RELATIVE_WEIGHT * weights.max()] = 0
    scores = np.zeros(len(scored_rows))
    for index in np.flatnonzero(weights.any(1)):
        clean = compute_clean_probabilities(EXPONENTS[index], slice(None))
        is_used = weights[index] > 0
        scores += weights[index, is_used] @ np.divide(*compute_joint_probabilities(clean, NOISE_RATES[is_used]))
    return np.asarray(scores / weights.sum())
