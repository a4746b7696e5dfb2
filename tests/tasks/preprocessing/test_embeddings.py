"""The standardization of embeddings, and the weights of a row's parts."""

import numpy as np
import pytest

from tasks.datasets.features import LabeledRows
from tasks.preprocessing.embeddings import EmbeddingEncoder, sample_whole_classes, select_part_scales


def create_rows(labels, groups=None):
    return LabeledRows(None, np.arange(len(labels)), labels, row_keys=None, groups=groups)


def compute_column_energy(column, labels, rng, groups=None):
    """Return the fraction of a row's energy that `column` gets beside noisy embeddings of the labels."""
    embeddings = np.eye(labels.max() + 1, 16)[labels] + rng.normal(0, 0.5, (len(labels), 16))
    scales = select_part_scales([column, embeddings], create_rows(labels, groups), reference=1)
    return (scales[0] * column).var(0).sum()


def test_missing_rows_do_not_affect_fit_and_become_zeros(rng):
    stored = np.vstack([1 + rng.random((20, 4)), np.zeros((20, 4))])
    encoded = EmbeddingEncoder.fit(stored, [4]).apply(stored)
    assert encoded[:20].var() == pytest.approx(1, abs=1e-3)
    assert not encoded[20:].any()


def test_useless_column_gets_little_energy(rng):
    assert compute_column_energy(1000 * rng.normal(size=(300, 2)), np.arange(300) % 6, rng) < 0.002


def test_informative_column_gets_more_energy(rng):
    labels = np.arange(300) % 6
    assert compute_column_energy(0.001 * np.eye(3)[labels // 2], labels, rng) > 0.01


def test_column_that_identifies_groups_gets_little_energy(rng):
    groups = np.arange(300) // 5
    assert compute_column_energy(np.eye(60)[groups], groups % 6, rng, groups) < 0.002


def test_sample_of_many_classes_has_whole_classes():
    sizes = np.bincount(sample_whole_classes(create_rows(np.arange(16_000) % 2000)).labels)
    assert set(sizes) == {0, 8}
