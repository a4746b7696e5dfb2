"""Split resolution for names, table columns, files and directory trees."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codebooks import InputError
from tasks.datasets import splits
from tests.table_inputs import open_table_dataset, read_ids


def create_directories(*names):
    """Create each directory below data/ with one empty image file. Split resolution reads only file names."""
    for name in names:
        Path("data", name).mkdir(parents=True)
        Path("data", name, "0.png").touch()


def create_splits(*names):
    create_directories(*(f"{name}/{label}" for name in names for label in "ab"))


def resolve_directory(role="train", class_directories=False):
    return splits.resolve_directory_split(Path("data"), role, class_directories)


def get_entry_names(selection):
    return [name for name, _, _ in selection.entries]


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("train", ["seg_train", "Training_set", "train2017", "train_images", "TrainSet", "trainset", "GTSRB-TRAIN"]),
        ("validation", ["val2017", "dev", "eval", "Valid", "validation data"]),
        ("test", ["seg_test", "test1", "Testing", "holdout"]),
        (None, ["trainer", "contest", "valley", "device", "strain", "train_test", "2017", ""]),
    ],
)
def test_detect_split_matches_whole_words(expected, names):
    assert set(map(splits.detect_split, names)) == {expected}


def test_eval_next_to_dev_is_the_test_split():
    assert splits.detect_splits(["eval", "dev", "train"]) == {"eval": "test", "dev": "validation", "train": "train"}


@pytest.mark.parametrize(
    ("values", "role", "expected_ids"),
    [
        (["train", "Val", "test"], "train", [0]),
        (["train", "Val", "test"], "validation", [1]),
        (["train", "Val", "test"], "test", [2]),
        (["train", "Val", "test"], "predict", [0, 1, 2]),
        (["train", "dev", "train"], "test", [1]),
        (["train", "eval", "test"], "test", [2]),
        (["train", "eval", "test"], "validation", [1]),
        (["train", "eval", "dev"], "test", [1]),
        (["trn", "heldout", "TestSet"], "test", [1, 2]),
        (["train", "unit test", "test"], "train", [0, 1, 2]),
        (["train", "bus", "test"], "train", [0, 1, 2]),
        (["test", "test", "test"], "train", [0, 1, 2]),
    ],
)
def test_split_column_selects_rows(values, role, expected_ids):
    frame = pd.DataFrame({"part": values, "a": [4, 5, 6], "label": "x"})
    assert read_ids(open_table_dataset(frame, role=role)) == expected_ids


def test_unlabeled_split_is_not_held_out():
    frame = pd.DataFrame({"part": ["train", "val", "test"], "a": [4, 5, 6], "label": ["x", "x", None]})
    assert open_table_dataset(frame).held_out_splits == {"validation"}


def test_split_column_without_training_rows_is_rejected():
    with pytest.raises(InputError, match="column 'part' has splits, but no train split"):
        open_table_dataset(pd.DataFrame({"part": ["val", "test"], "a": [4, 5], "label": "x"}))


@pytest.mark.parametrize("role", ["train", "test"])
def test_parquet_file_names_select_rows(role):
    Path("parts").mkdir()
    for split in ("train", "test"):
        pd.DataFrame({"id": [f"{split} row"], "a": 1, "label": "x"}).to_parquet(f"parts/{split}-00000.parquet")
    assert read_ids(open_table_dataset("parts", role=role)) == [f"{role} row"]


def test_hive_partition_values_are_not_file_splits():
    assert splits.resolve_table_file_splits("parts", ["vehicle=train/0.parquet", "vehicle=bus/0.parquet"]) == {}


@pytest.mark.parametrize("resolve", [splits.resolve_table_file_splits, splits.resolve_archive_splits])
def test_file_without_a_split_is_rejected(resolve):
    with pytest.raises(InputError, match=r"extra-0\.parquet belongs to none"):
        resolve("data", ["train-0.parquet", "test-0.parquet", "extra-0.parquet"])


@pytest.mark.parametrize("resolve", [splits.resolve_table_file_splits, splits.resolve_archive_splits])
def test_unknown_split_next_to_train_is_rejected(resolve):
    with pytest.raises(InputError, match="ood"):
        resolve("data", ["train-0.parquet", "ood-0.parquet"])


def test_unknown_value_in_column_named_split_is_rejected():
    with pytest.raises(InputError, match="'ood'"):
        open_table_dataset(pd.DataFrame({"split": ["train", "ood"], "a": [4, 5], "label": "x"}))


@given(
    values=st.lists(st.sampled_from(["Training", "val", "dev", "eval", "evaluation", "tst", "holdout"]), min_size=1),
    role=st.sampled_from(["train", "test"]),
)
def test_tables_and_archives_select_the_same_rows(values, role):
    values = ["train", "eval", *values]
    rows = pa.table({"id": range(len(values)), "split": values, "a": [0.5] * len(values), "label": values})
    expected = splits.select_archive_rows(Path("data"), rows, role)[0]["id"].to_pylist()
    assert read_ids(open_table_dataset(rows, role=role)) == expected


def test_archives_of_several_datasets_are_rejected():
    with pytest.raises(InputError, match="several datasets, in a, b"):
        splits.resolve_archive_splits(Path("data"), ["a/train-0.tar", "a/test-0.tar", "b/train-0.tar"])


def test_archive_rows_fall_back_to_the_validation_split():
    rows = pa.table({"split": ["train", "val", "test"], "label": ["x", "y", None]})
    selected, held_out_splits = splits.select_archive_rows(Path("data"), rows, "test")
    assert (selected["label"].to_pylist(), held_out_splits) == (["y"], {"validation"})


def test_single_archive_split_serves_any_role():
    rows = pa.table({"split": ["test"], "label": ["x"]})
    assert splits.select_archive_rows(Path("data"), rows, "train") == (rows, set())


@pytest.mark.parametrize(
    ("names", "expected"), [(["X_train", "X_test", "y_test"], {"test"}), (["X_train", "X_test"], set())]
)
def test_array_test_split_requires_labels(names, expected):
    assert splits.resolve_array_split(Path("t.npz"), names, "train").held_out_splits == expected


@pytest.mark.parametrize(
    "names",
    [
        ["seg_train", "seg_test"],
        ["seg_train/seg_train", "seg_test/seg_test"],
        ["Training_set", "Test_set"],
        ["train2017", "val2017"],
        ["train_images", "test"],
        ["train", "dev"],
        ["TRAIN", "eval"],
    ],
)
def test_split_directories_are_selected_by_role(names):
    create_splits(*names)
    assert [resolve_directory(role).root for role in ("train", "test")] == [Path("data", name) for name in names]


def test_prediction_selects_all_directories():
    create_splits("train", "test")
    assert get_entry_names(resolve_directory("predict")) == ["test", "train"]


@pytest.mark.parametrize(
    ("role", "expected"), [("train", ["cat/train", "rare/train", "train/train"]), ("test", ["cat/test", "train/test"])]
)
def test_splits_inside_class_directories(role, expected):
    create_directories("cat/train", "cat/test", "train/train", "train/test", "rare/train")
    Path("data/runs").mkdir()
    assert get_entry_names(resolve_directory(role)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["train", "car"],
        ["bullet_train", "test_tube"],
        ["train/images", "car/images"],
        ["train/steam", "train/diesel", "bus", "car", "ship", "van"],
    ],
)
def test_class_named_like_a_split_is_a_class(names):
    create_directories(*names)
    assert set(get_entry_names(resolve_directory())) == {name.partition("/")[0] for name in names}


@pytest.mark.parametrize(
    "names",
    [
        ["apprentissage/a", "apprentissage/b", "essai/a", "essai/b"],
        ["train/steam", "train/diesel", "car"],
        ["train/a", "train/b", "test1/a", "test2/a"],
        ["train", "test"],
    ],
)
class TestAmbiguousLayout:
    def test_layout_is_rejected(self, names):
        create_directories(*names)
        with pytest.raises(InputError, match=r"splits.*images\.class_folders=true"):
            resolve_directory()

    def test_class_directories_setting_resolves_it(self, names):
        create_directories(*names)
        selection = resolve_directory(class_directories=True)
        assert set(get_entry_names(selection)) == {name.partition("/")[0] for name in names}


@pytest.mark.parametrize("name", ["val", "test/images", "pred/pred"])
def test_directory_without_classes_is_unused_with_a_warning(name, caplog):
    create_splits("train", "holdout" if name != "test/images" else "dev")
    create_directories(name)
    assert len(resolve_directory().held_out_splits) == 1
    assert f"data/{name.partition('/')[0]} is not used" in caplog.text
