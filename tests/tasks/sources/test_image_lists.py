"""Tables that list image files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from codebooks import InputError
from tests.image_sources import encode_images, open_images, read_rows
from tests.samples import create_striped_image

DIRECTORY = Path("train_images")
NAME_COLUMNS = [("image", "{}"), ("id", "{}"), ("number", "{}"), ("name", "{}.png")]


@pytest.fixture
def frame():
    """The stems and the labels of the images in DIRECTORY."""
    DIRECTORY.mkdir()
    for index in range(8):
        create_striped_image(index // 4, index).save(DIRECTORY / f"{1000 + index}.png")
    return pd.DataFrame({"image": range(1000, 1008), "label": ["across"] * 4 + ["down"] * 4})


def write_list(frame, pattern="{}", column="image"):
    frame.assign(image=frame.image.map(pattern.format)).rename(columns={"image": column}).to_csv(
        "list.csv", index=False
    )
    return "list.csv"


def read_directory_features():
    return read_rows(encode_images(DIRECTORY, role="predict")).features


@pytest.mark.parametrize(("column", "pattern"), NAME_COLUMNS)
def test_bare_names_require_image_folder(column, pattern, frame):
    with pytest.raises(InputError, match=r"data\.image_folder"):
        open_images(write_list(frame, pattern, column))


@pytest.mark.parametrize(("column", "pattern"), NAME_COLUMNS)
def test_bare_names_resolve_in_image_folder(column, pattern, frame):
    rows = read_rows(encode_images(write_list(frame, pattern, column), image_folder=DIRECTORY))
    assert rows.ids[0].as_py() == pattern.format(1000)
    assert rows.labels.to_pylist() == list(frame.label)
    np.testing.assert_array_equal(rows.features, read_directory_features())


def test_windows_paths_resolve_relative_to_table(frame):
    rows = read_rows(encode_images(write_list(frame.assign(note="x"), "train_images\\{}.png")))
    assert rows.ids[0].as_py() == "train_images\\1000.png"
    np.testing.assert_array_equal(rows.features, read_directory_features())


def test_missing_file_is_skipped(frame):
    (DIRECTORY / "1001.png").unlink()
    assert "No such file" in open_images(write_list(frame, "train_images/{}.png")).skipped["train_images/1001.png"]


def test_second_path_column_is_rejected(frame):
    path = write_list(frame.assign(mask=frame.image.map("masks/{}.png".format)), "train_images/{}.png", "File")
    with pytest.raises(InputError, match=r"all name images.*data\.ignored"):
        open_images(path)
    assert open_images(path, ignored=["mask"]).schema.is_image


def test_ambiguous_stem_is_rejected(frame):
    create_striped_image(0, 0).save(DIRECTORY / "1000.bmp")
    with pytest.raises(InputError, match=r"1000 is ambiguous.*1000\.bmp, 1000\.png"):
        open_images(write_list(frame), image_folder=DIRECTORY)


def test_duplicate_path_is_rejected(frame):
    with pytest.raises(InputError, match=r"1000\.png 2 times"):
        open_images(write_list(pd.concat([frame, frame[:1]]), "train_images/{}.png"))


def test_split_column_selects_rows_and_groups(frame):
    path = write_list(frame.assign(split=["train", "test"] * 4, patient=[*"aabbccdd"]))
    source = open_images(path, image_folder=DIRECTORY, group="patient")
    assert source.held_out_splits == {"test"}
    assert source.groups.to_pydict() == {"id": ["1000", "1002", "1004", "1006"], "group": [*"abcd"]}


def test_headerless_list_keeps_first_row(frame):
    frame.assign(image=frame.image.map("train_images/{}.png".format)).to_csv(
        "list.txt", sep=" ", index=False, header=False
    )
    assert open_images("list.txt", delimiter=" ").row_count == 8


def test_headerless_path_list_is_read_for_prediction(frame):
    paths = list(frame.image.map("train_images/{}.png".format))
    Path("paths.txt").write_text("\n".join(paths))
    schema = open_images(DIRECTORY, role="predict").schema
    assert read_rows(encode_images("paths.txt", role="predict", training_schema=schema)).ids.to_pylist() == paths


def test_headerless_stem_list_is_rejected(frame):
    frame.image.to_csv("stems.txt", index=False, header=False)
    schema = open_images(DIRECTORY, role="predict").schema
    with pytest.raises(InputError, match=r"starts with the image 1000\. Add a header"):
        open_images("stems.txt", role="predict", training_schema=schema, image_folder=DIRECTORY)
