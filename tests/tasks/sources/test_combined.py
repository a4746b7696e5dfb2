"""Tables with images, text and other columns, with a stub instead of the sentence model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from codebooks import InputError
from tasks.datasets.options import ReadOptions
from tasks.encoders.backbone import PIXELS, Backbone
from tasks.encoders.settings import ImageSettings
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source
from tests.samples import create_striped_image
from tests.tasks.sources.test_text import BACKBONE as TEXT_BACKBONE
from tests.tasks.sources.test_text import stub_network  # noqa: F401

IMAGE_BACKBONE = Backbone(PIXELS, PIXELS, 192, 8, 8)
ROW_COUNT = 12


@pytest.fixture
def frame(rng):
    """Rows that are sorted by label. The third has no image."""
    labels = np.arange(ROW_COUNT) // 6
    for row, label in enumerate(labels):
        create_striped_image(label, row).save(f"{row}.png")
    photos = [None if row == 2 else f"{row}.png" for row in range(ROW_COUNT)]
    return pd.DataFrame({"photo": photos, "price": rng.random(ROW_COUNT), "label": labels})


def encode_table(data, text_backbone=None, combine=True, **options):
    context = SourceContext(Path("cache"), IMAGE_BACKBONE, ImageSettings(combine=combine), text_backbone=text_backbone)
    return open_source(data, ReadOptions(**options), context).encode(InProcessExecutor())


def read_features(source):
    return np.vstack([rows.features for rows in source.iter_batches()])


def test_stored_row_is_table_columns_followed_by_image_features(frame):
    images = read_features(encode_table(frame.dropna()[["photo", "label"]]))
    expected = np.column_stack([frame.price, np.insert(images, 2, 0, axis=0)])
    np.testing.assert_array_equal(read_features(encode_table(frame)), expected)


def test_rows_stay_aligned_across_shards(frame, monkeypatch):
    expected = read_features(encode_table(frame))
    monkeypatch.setattr("tasks.datasets.schema.SHARD_VALUES", 5 * 193)
    features = encode_table(frame.rename(columns={"price": "cost"})).feature_set
    actual = np.vstack([chunk for _, chunk in features.take_rows(np.array([1, 4, 5, 11]))])
    assert features.shard_sizes == [5, 5, 2]
    np.testing.assert_array_equal(actual, expected[[1, 4, 5, 11]])


def test_image_bytes_equal_image_files(frame):
    contents = [Path(name).read_bytes() if isinstance(name, str) else None for name in frame.photo]
    frame.assign(photo=contents).to_parquet("rows.parquet")
    actual = read_features(encode_table("rows.parquet", types=["price=number"]))
    np.testing.assert_array_equal(actual, read_features(encode_table(frame)))


def test_other_bytes_are_not_images(frame):
    with pytest.raises(InputError, match="'photo' has the unsupported type"):
        encode_table(frame.assign(photo=b"checksum"))


def test_unreadable_training_image_counts_as_missing(frame, caplog):
    Path("0.png").write_text("not an image")
    assert np.flatnonzero(~read_features(encode_table(frame))[:, 1:].any(1)).tolist() == [0, 2]
    assert "0.png" in caplog.text


def test_changed_column_reuses_cached_images(frame):
    assert [encode_table(frame.assign(price=frame.price + offset)).encoded_count for offset in (0, 1)] == [11, 0]


def test_moved_image_changes_fingerprint(frame):
    moved = frame.assign(photo=frame.photo[[0, 2, 1, *range(3, ROW_COUNT)]].to_numpy())
    assert encode_table(moved).fingerprint != encode_table(frame).fingerprint


def test_prediction_reads_the_rows_of_training(frame):
    frame["title"] = [f"item {'x' * row}" for row in range(ROW_COUNT)]
    training = encode_table(frame, TEXT_BACKBONE, types=["title=text"])
    [expected] = training.iter_batches()
    [actual] = encode_table(frame.iloc[:, ::-1], role="predict", training_schema=training.schema).iter_batches()
    difference = sparse.coo_array(actual.features - expected.features)
    assert expected.features[:, [-1]].toarray().ravel().tolist() == [len(title.strip()) for title in frame.title]
    assert set(difference.col) == set(training.schema.level_columns)  # Only training rows have an encoding fold.


def test_prediction_rejects_unreadable_image(frame):
    schema = encode_table(frame).schema
    Path("3.png").unlink()
    with pytest.raises(InputError, match=r"row 3: 3\.png is unreadable: No such file"):
        read_features(encode_table(frame, role="predict", training_schema=schema))


def test_prediction_requires_image_column(frame):
    with pytest.raises(InputError, match="lacks the image column 'photo'"):
        encode_table(frame.drop(columns="photo"), role="predict", training_schema=encode_table(frame).schema)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([f"scans/class{row // 6}/{row}.raw" for row in range(ROW_COUNT)], "is an id, a file name or a path"),
        ([f"golden retriever {row}.txt" for row in range(ROW_COUNT)], "is an id, a file name or a path"),
        ([1000 + 3 * row for row in range(ROW_COUNT)], "is a serial number"),
        ([1000 * (row // 6) + row * 7 % 12 for row in range(ROW_COUNT)], "is a serial number"),
        (["tabby cat"] * 6 + ["golden retriever"] * 6, "is another name for the label"),
        ([7] * 6 + [3] * 6, "is another name for the label"),
    ],
)
def test_column_that_reveals_label_is_reported_and_dropped(values, reason, frame, caplog):
    assert encode_table(frame.assign(source=values)).schema.names == ["price"]
    assert f"source {reason}" in caplog.text


def test_declared_type_keeps_column_that_reveals_label(frame):
    source = encode_table(frame.assign(source=frame.label + 5), types=["source=category"])
    assert source.schema.names == ["price", "source"]


def test_images_alone_are_the_features_without_combine(frame):
    assert encode_table(frame.dropna(), combine=False).schema.is_image
