from dataclasses import replace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from codebooks import design
from codebooks.decoding.fitted import MarginModel, MarginStatistics


@pytest.fixture(scope="module")
def codebook():
    return design(20, 10)


def fit_model(codebook, margins, labels):
    statistics = MarginStatistics.create_empty(codebook.class_count, codebook.column_count)
    for rows in np.array_split(np.arange(len(labels)), 3):
        statistics.add(margins[rows], labels[rows])
    return replace(MarginModel.fit(statistics, codebook), metric="euclidean")


@pytest.mark.parametrize("offset", [0, 300])
def test_predictions_on_correlated_margins_match_scikit_learn_lda(offset, codebook, rng):
    labels = np.arange(8000) % 20
    mixing = np.eye(10) + 0.2 * rng.normal(size=(10, 10))
    margins = (rng.normal(codebook.matrix[labels]) @ mixing + offset).astype(np.float32)
    actual = fit_model(codebook, margins[:4000], labels[:4000]).compute_scores(margins[4000:]).argmax(1)
    expected = LinearDiscriminantAnalysis().fit(margins[:4000], labels[:4000]).predict(margins[4000:])
    assert np.mean(actual == expected) > 0.95


def test_class_without_held_out_rows_is_decoded_by_its_codeword(codebook, rng):
    labels = np.arange(600) % 15
    model = fit_model(codebook, rng.normal(2 * codebook.matrix[labels], 0.5).astype(np.float32), labels)
    assert model.compute_scores(2 * codebook.matrix[15:].astype(np.float32)).argmax(1).tolist() == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("row_count", [0, 1, 40])
def test_constant_or_missing_margins_give_finite_scores(row_count, codebook):
    model = fit_model(codebook, np.ones((row_count, 10), np.float32), np.arange(row_count) % 20)
    assert np.isfinite(model.compute_scores(np.eye(10, dtype=np.float32))).all()
