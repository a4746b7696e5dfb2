import itertools
import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import average_precision_score

from codebooks import design
from codebooks.decoding.decoder import Decoder, TagDecoder, TagPrior
from codebooks.margin_scoring import DenseMargins
from tasks.metrics import average_precision
from tasks.metrics.average_precision import TagHistogram
from tasks.metrics.decision_rule import create_accumulator

CLASS_COUNT = 12
ROW_COUNT = 60


@cache
def create_decoder(kind):
    codebook = (
        design(CLASS_COUNT, code="trellis", width=2) if kind == "trellis" else design(CLASS_COUNT, code="hadamard")
    )
    if kind == "tags":
        return TagDecoder(codebook, "logistic", (), False, TagPrior(range(1, CLASS_COUNT + 1), 40))
    return Decoder(codebook)


def generate_rows(decoder, rng, row_count=ROW_COUNT):
    labels = rng.integers(CLASS_COUNT, size=row_count)
    margins = DenseMargins(rng.normal(decoder.codebook.encode(labels), 2).astype(np.float32))
    if isinstance(decoder, TagDecoder):  # with two unseen tags
        return margins, sparse.csr_array(rng.random((row_count, CLASS_COUNT + 2)) < 0.2, dtype=np.float32)
    return margins, labels


def accumulate_rows(decoder, margins, truth):
    accumulator = create_accumulator(decoder)
    if len(margins):
        accumulator.add_chunk(margins, truth)
    return accumulator


@pytest.mark.parametrize("kind", ["matrix", pytest.param("trellis", marks=pytest.mark.slow), "tags"])
@settings(max_examples=25, deadline=None)
@given(seed=st.integers(0, 1000), bounds=st.lists(st.integers(0, ROW_COUNT), max_size=4))
def test_merged_pickles_have_the_scores_of_one_pass(kind, seed, bounds):
    decoder = create_decoder(kind)
    margins, truth = generate_rows(decoder, np.random.default_rng(seed))
    expected = accumulate_rows(decoder, margins, truth)
    merged = create_accumulator(decoder)
    for start, stop in itertools.pairwise([0, *sorted(bounds), ROW_COUNT]):
        merged.merge(pickle.loads(pickle.dumps(accumulate_rows(decoder, margins[start:stop], truth[start:stop]))))
    assert merged.compute_scores() == pytest.approx(expected.compute_scores(), rel=1e-4)
    np.testing.assert_array_equal(merged.get_class_counts(), expected.get_class_counts())
    np.testing.assert_allclose(merged.compute_error_correlation(), expected.compute_error_correlation())
    for name, values in expected.compute_column_scores().items():
        assert merged.compute_column_scores()[name] == pytest.approx(values)


def test_merge_renumbers_unseen_tags(rng):
    decoder = create_decoder("tags")
    margins, tags = generate_rows(decoder, rng)
    tag_indices = np.r_[:CLASS_COUNT, CLASS_COUNT + 1, CLASS_COUNT]
    merged = accumulate_rows(decoder, margins[:20], tags[:20])
    merged.merge(accumulate_rows(decoder, margins[20:], tags[20:][:, tag_indices]), tag_indices)
    np.testing.assert_array_equal(merged.get_class_counts().actual, tags.sum(0))


@pytest.mark.parametrize("kind", ["matrix", "tags"])
def test_pickle_does_not_grow_with_the_rows(kind, rng, monkeypatch):
    monkeypatch.setattr(average_precision, "MAX_BINS", 6000)
    decoder = create_decoder(kind)
    small, large = (accumulate_rows(decoder, *generate_rows(decoder, rng, count)) for count in (1000, 10_000))
    assert len(pickle.dumps(large)) < 2 * len(pickle.dumps(small))


def test_coarsened_histogram_is_accurate_and_independent_of_partitions(rng, monkeypatch):
    monkeypatch.setattr(average_precision, "MAX_BINS", 5000)
    probabilities = rng.random((6000, 3), np.float32)
    hits = rng.random(probabilities.shape) < probabilities
    tags = np.broadcast_to(np.arange(3), hits.shape)

    def compute_score(partition_count):
        merged = TagHistogram()
        for rows in np.array_split(np.arange(len(hits)), partition_count):
            histogram = TagHistogram()
            histogram.add(tags[rows], probabilities[rows], hits[rows])
            merged.merge(histogram)
        return merged.compute_mean_average_precision(hits.sum(0), len(hits))

    assert compute_score(1) == pytest.approx(average_precision_score(hits, probabilities), abs=1e-3)
    assert compute_score(7) == compute_score(1)
