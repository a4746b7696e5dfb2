"""A head whose fits wait for each other. Workers import this module, so it does not import MLflow."""

import os
from pathlib import Path

from sklearn.linear_model import LogisticRegression

from tests.fault_injection import wait_until


class BarrierClassifier(LogisticRegression):
    """Each process that fits it adds a file to `directory`, and then waits until that has `party_count` files."""

    def __init__(self, directory=None, party_count=0):
        super().__init__()
        self.directory = directory
        self.party_count = party_count

    def fit(self, x, y):
        Path(self.directory, str(os.getpid())).touch()
        wait_until(lambda: len(list(Path(self.directory).iterdir())) >= self.party_count)
        return super().fit(x, y)
