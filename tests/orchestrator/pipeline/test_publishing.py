import numpy as np

from orchestrator.pipeline.publishing import _find_leaked_rows
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter


def test_leaked_rows_are_paired_with_their_own_duplicates(rng):
    features = rng.normal(size=(10, 3))
    labels = np.arange(10) % 2
    leaked = [7, 2, 7, 4]
    training, test = (open_source((features[rows], labels[rows])).feature_set for rows in (slice(None), leaked))
    split = StratifiedSplitter(0, 0).split(Dataset(training, ["0", "1"], test=test), InProcessExecutor())
    assert _find_leaked_rows(split) == [("0", "7"), ("1", "2"), ("2", "7"), ("3", "4")]
