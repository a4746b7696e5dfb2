"""The tf-idf encoder of text columns."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from tasks.datasets import ngram_recipes
from tasks.datasets.schema import NGRAM_BITS, Schema
from tasks.preprocessing import text
from tasks.preprocessing.text import CHARACTER_WEIGHT, TextEncoder
from tests.samples import load_split


@pytest.fixture
def frame(rng):
    texts = [" ".join(["about", *(f"word{number}" for number in row)]) for row in rng.integers(0, 400, (100, 5))]
    return pd.DataFrame({"text": texts, "label": np.arange(100) % 10})


def test_segments_are_tf_idf_rows_with_weighted_norms(frame, monkeypatch):
    monkeypatch.setattr(Schema, "rows_per_shard", 7)  # The counts of many shards are merged.
    training = load_split(frame).training
    vocabulary = training.preprocessor.text.vocabulary
    stored = sparse.vstack([chunk for _, chunk in training.iter_chunks()], format="csr")[:, 1:]
    words, characters = (stored[:, vocabulary[vocabulary >> NGRAM_BITS == segment]] for segment in (0, 1))
    words, characters = (TfidfTransformer().fit_transform(counts).toarray() for counts in (words, characters))
    expected = np.hstack([words, CHARACTER_WEIGHT * characters]) / np.hypot(1, CHARACTER_WEIGHT)
    np.testing.assert_allclose(training.load_sparse_rows().toarray(), expected, rtol=1e-4)


@pytest.mark.parametrize(("class_count", "has_stop_word"), [(10, False), (2, True)])
def test_stop_words_are_dropped_unless_a_class_is_as_frequent(frame, monkeypatch, class_count, has_stop_word):
    monkeypatch.setattr(text, "MIN_ROWS_TO_PRUNE", 10)
    monkeypatch.setattr(ngram_recipes, "FULL_RECIPES", ngram_recipes.LEAD_RECIPES)
    encoder = load_split(frame.assign(label=frame.label % class_count)).training.preprocessor.text
    assert (encoder.idf.min() == 1) == has_stop_word


@pytest.mark.parametrize(
    ("min_specific_classes", "max_singletons", "expected"), [(10, 99, True), (10, 1, False), (11, 99, False)]
)
def test_singletons_are_kept_if_they_are_few_and_classes_are_specific(
    frame, monkeypatch, min_specific_classes, max_singletons, expected
):
    monkeypatch.setattr(text, "MIN_ROWS_TO_PRUNE", 10)
    monkeypatch.setattr(text, "MAX_SINGLETONS_PER_ROW", max_singletons)
    monkeypatch.setattr(ngram_recipes, "MIN_SPECIFIC_CLASSES", min_specific_classes)
    row_counts = np.bincount(load_split(frame).training.load_sparse_rows().indices)
    assert (row_counts.min() == 1) == expected


def test_memory_does_not_grow_with_the_hash_space(frame):
    training = load_split(frame.assign(**{f"text{index}": frame.text for index in range(9)})).training
    tracemalloc.start()
    TextEncoder.fit_tf_idf(training).compute_tf_idf(next(training.iter_chunks())[1], 10)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6


def test_vocabulary_outside_the_text_columns_is_rejected(frame):
    training = load_split(frame).training
    encoder = training.preprocessor.text
    damaged = replace(encoder, vocabulary=encoder.vocabulary + (2 << NGRAM_BITS))
    with pytest.raises(ValueError, match="out of range"):
        damaged.compute_tf_idf(next(training.iter_chunks())[1], 1)
