"""The preparation of a run's rows, and the cache of the stages that a sweep's runs share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.preparation import StageCache, open_inputs, prepare_data
from tasks.runtime.executor import InProcessExecutor


def test_fold_without_a_usable_feature_shares_the_preprocessor():
    Path("train.csv").write_text("label,colour\n" + "a,red\n" * 2 + "b,blue\n" * 2)
    settings = {"data.folds": 2, "data.group_equal_rows": False}
    experiment, manifest = open_inputs(build_experiment(data="train.csv", out="run", settings=settings), StageCache())
    split = prepare_data(experiment, manifest, InProcessExecutor(), StageCache()).split
    assert split.fold_preprocessors == (split.training.preprocessor,) * 2


def test_concurrent_calls_share_one_result():
    cache = StageCache()

    def create_slowly():
        threading.Event().wait(0.05)
        return object()

    with ThreadPoolExecutor(4) as threads:
        results = set(threads.map(lambda _: cache.get_or_compute("key", create_slowly), range(4)))
    assert len(results) == 1


def test_different_keys_are_computed_concurrently():
    cache = StageCache()
    barrier = threading.Barrier(2, timeout=10)
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(lambda key: cache.get_or_compute(key, barrier.wait), "ab")) == {0, 1}


def test_exception_is_not_cached():
    cache = StageCache()
    with pytest.raises(ValueError, match="invalid literal"):
        cache.get_or_compute("key", int, "x")
    assert cache.get_or_compute("key", int, "1") == 1
