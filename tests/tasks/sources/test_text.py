"""Text columns as the input of a sentence encoder, with a stub instead of the network."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.encoders.backbone import Backbone
from tasks.encoders.pretrained import SentenceEncoder
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source

BACKBONE = Backbone("text/stub", width=1)
FRAME = pd.DataFrame({"title": ["a", "bb", "a"], "body": ["x", None, "x"], "price": [1, 5, 2], "label": [0, 1, 0]})
OPTIONS = ReadOptions(types=["title=text", "body=text"])


class TextLengthNetwork:
    """A network whose only feature is the length of the text."""

    batch_size = 2

    def __call__(self, texts):
        return np.array([[len(text)] for text in texts], np.float16)


@pytest.fixture(autouse=True)
def stub_network(monkeypatch):
    monkeypatch.setattr(SentenceEncoder, "load_network", lambda encoder, device: TextLengthNetwork())
    monkeypatch.setattr(Backbone, "require_weights", lambda backbone: None)


def encode_text(data, options=OPTIONS, cache="cache"):
    return open_source(data, options, SourceContext(Path(cache), BACKBONE)).encode(InProcessExecutor())


def read_lengths(source):
    return np.concatenate([rows.features[:, 0] for rows in source.iter_batches()]).tolist()


def test_text_columns_are_joined_by_newlines():
    assert read_lengths(encode_text(FRAME)) == [len("a\nx"), len("bb\n"), len("a\nx")]


def test_schema_names_text_columns_and_other_columns_are_reported(caplog):
    assert encode_text(FRAME).schema.names == ["title", "body"]
    assert "ignores the columns price" in caplog.text


def test_each_distinct_text_is_encoded_once():
    assert [encode_text(FRAME).encoded_count for _ in range(2)] == [2, 0]


def test_prediction_bypasses_cache():
    options = replace(OPTIONS, role="predict", training_schema=encode_text((["a", "b"], [0, 1]), ReadOptions()).schema)
    assert read_lengths(encode_text(["one", "", "three"], replace(options, types=()), cache="unused")) == [3, 0, 5]
    assert not Path("unused").exists()


def test_table_without_text_has_no_backbone():
    assert encode_text(FRAME[["price", "label"]], ReadOptions()).schema.backbone is None


def test_features_that_are_not_finite_are_rejected(monkeypatch):
    monkeypatch.setattr(TextLengthNetwork, "__call__", lambda network, texts: np.full((len(texts), 1), np.inf))
    with pytest.raises(InputError, match="not finite"):
        encode_text(FRAME)
