"""A model reads new data as it read its training data, and returns one row for each input."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tasks.model.model
from orchestrator import load_model
from tests.samples import train_small_model

pytestmark = pytest.mark.slow


def test_stored_read_options_give_one_result_in_every_format(rng):
    amounts = rng.uniform(0, 4, 80).round(3)
    frame = pd.DataFrame({"größe": amounts, "label": np.where(amounts > 2, "high", "low")})
    frame.to_csv("train.csv", sep=":", decimal=",", encoding="cp1252", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    train_small_model(delimiter=":", decimal_comma=True, encoding="cp1252")
    model = load_model("run")
    for name in ("train.csv", "t.xlsx", "t.parquet", "t.jsonl"):
        np.testing.assert_allclose(model.margins(name), model.margins(frame), atol=1e-5, err_msg=name)


def test_unreadable_images_get_null_rows(rng, monkeypatch):
    for index in range(40):
        path = Path("images", "ab"[index // 20], f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(path)
    train_small_model(data="images", backbone="pixels", size=8)
    paths = sorted(Path("images").glob("*/*.png"))
    unreadable = [0, 5, 6, 39]
    for index in unreadable:
        paths[index].write_bytes(b"not an image")
    model = load_model("run")
    monkeypatch.setattr(tasks.model.model, "MAX_CHUNK_VALUES", 4 * model.codebook.column_count)
    predictions = model.predict("images")
    assert predictions["id"].to_pylist() == [path.relative_to("images").as_posix() for path in paths]
    assert np.flatnonzero(predictions["label"].is_null()).tolist() == unreadable
    assert np.flatnonzero(predictions["error"].is_valid()).tolist() == unreadable
    assert np.flatnonzero(np.isnan(model.probabilities("images")[:, 0])).tolist() == unreadable
