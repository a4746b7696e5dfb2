"""Matching label names against stored rows."""

import numpy as np
import pandas as pd
import pytest

from tasks.datasets.options import ReadOptions
from tasks.reranking.names import NameIndex
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter

NAMES = ["Solar wind", "Mercury (planet)", "Comet", *[""] * 60]
FRAME = pd.DataFrame(
    {
        "title": ["on the solar cycle", "about mercury", "mercury in fish"],
        "notes": ["a wind from afar", "an orbit", "a poison"],
        "label": ["0", "1", "2"],
    }
)


@pytest.fixture
def training_subset():
    source = open_source(FRAME, ReadOptions(types=["title=text", "notes=text"])).encode(InProcessExecutor())
    dataset = Dataset(source.feature_set, list(map(str, range(len(NAMES)))), test=source.feature_set)
    return StratifiedSplitter(0, 0).split(dataset, InProcessExecutor()).training


def test_words_match_in_any_text_column_and_without_a_qualifier(training_subset):
    index = NameIndex.fit(NAMES, training_subset)
    [(_, stored)] = training_subset.iter_chunks()
    coverages, *_ = index.compute_evidence(index.create_queries(stored), np.tile([0, 1, 2], (3, 1)))
    np.testing.assert_allclose(coverages, [[1, 0, 0], [0, 1, 0], [0, 1, 0]], atol=1e-6)


def test_statistics_count_full_matches_and_those_with_the_label(training_subset):
    index = NameIndex.fit(NAMES, training_subset)
    assert index.statistics[:3, 2:].tolist() == [[1, 1], [2, 1], [0, 0]]
