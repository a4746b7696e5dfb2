"""Images in Parquet files and WebDataset shards."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from codebooks import InputError
from tasks.readers.image_files import UnlabelledError
from tests.image_archives import generate_samples, write_parquet, write_tar
from tests.image_sources import encode_images, open_images, read_rows
from tests.samples import write_images

WRITERS = {"parquet": write_parquet, "tar": write_tar, "tar.gz": write_tar}
SAMPLES = list(generate_samples(5))


def write_binary_table(path="data.parquet", **overrides):
    """Write eight images as a plain binary column, without Hugging Face metadata."""
    names, labels, payloads = zip(*generate_samples(4), strict=True)
    columns = {
        "photo": payloads,
        "Kind": labels,
        "key": names,
        "patient": [*"aabbccdd"],
        "split": ["train", "test"] * 4,
    }
    parquet.write_table(pa.table(columns | overrides), path)
    return path


@pytest.fixture(params=WRITERS)
def suffix(request):
    """The suffix of the two archives in the directory `archives`, which contain SAMPLES."""
    WRITERS[request.param](f"archives/0.{request.param}", SAMPLES[:7])
    WRITERS[request.param](f"archives/1.{request.param}", SAMPLES[7:])
    return request.param


def test_archives_match_image_files_and_share_their_cache(suffix):
    write_images("files", 5)
    expected = read_rows(encode_images("files", cache="reference"))
    Path("cached/down").mkdir(parents=True)
    for index in (1, 4, 5):  # The archives are then read with gaps.
        Path(f"cached/down/{index}.png").write_bytes(SAMPLES[index][2])
    encode_images("cached")
    source = encode_images("archives")
    assert source.encoded_count == 7
    assert read_rows(source).labels == expected.labels
    np.testing.assert_array_equal(read_rows(source).features, expected.features)


def test_default_id_is_image_name(suffix):
    assert read_rows(encode_images("archives")).ids[0].as_py() == ("across0.png" if suffix == "parquet" else "across0")


def test_modified_archive_is_scanned_again(suffix):
    encode_images("archives")
    WRITERS[suffix](f"archives/1.{suffix}", [*SAMPLES[7:9], next(generate_samples(1, first=50))])
    assert encode_images("archives").encoded_count == 1


@pytest.mark.parametrize("is_at_sample_boundary", [False, True])
def test_truncated_archive_is_rejected(suffix, is_at_sample_boundary):
    path = Path(f"archives/1.{suffix}")
    content = path.read_bytes()
    boundary = content.find(b"down3.png") if suffix == "tar" else 100
    path.write_bytes(content[: boundary if is_at_sample_boundary else len(content) // 2])
    with pytest.raises(InputError, match=f"1.{suffix} is corrupt or truncated"):
        open_images("archives")


def test_duplicate_names_are_replaced_by_row_numbers():
    write_tar("archives/0.tar", SAMPLES[:1])
    write_tar("archives/1.tar", SAMPLES[:1])
    assert read_rows(encode_images("archives")).ids.to_pylist() == ["0", "1"]


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet", "photos-{}-0000.tar"])
def test_archive_names_define_splits(pattern):
    for split, count in {"train": 3, "validation": 1, "test": 2}.items():
        WRITERS[pattern.rpartition(".")[2]](f"dataset/{pattern.format(split)}", generate_samples(count, 10 * count))
    Path("dataset/README.md").write_text("A dataset")
    row_counts = [open_images("dataset", role=role).row_count for role in ("train", "validation", "test", "predict")]
    assert row_counts == [6, 2, 4, 12]


def test_validation_split_replaces_unlabelled_test_split(caplog):
    write_parquet("dataset/train-0.parquet", SAMPLES)
    write_parquet("dataset/validation-0.parquet", generate_samples(2, first=10))
    write_parquet("dataset/test-0.parquet", [(name, -1, payload) for name, _, payload in generate_samples(3, first=20)])
    assert open_images("dataset").held_out_splits == {"validation"}
    assert "test split is not used" in caplog.text
    assert open_images("dataset", role="test").row_count == 4


def test_unlabelled_archive_is_readable_only_for_prediction():
    write_parquet("data.parquet", [(name, -1, payload) for name, _, payload in SAMPLES])
    with pytest.raises(UnlabelledError):
        open_images("data.parquet")
    assert open_images("data.parquet", role="predict").row_count == len(SAMPLES)


def test_parquet_without_label_column_is_rejected():
    with pytest.raises(UnlabelledError, match=r"data\.label"):
        open_images(write_binary_table())


def test_parquet_columns_supply_ids_groups_and_splits():
    source = open_images(write_binary_table(), label="kind", id_column="key", group="patient")
    assert source.groups.to_pydict() == {"id": ["across0", "across2", "down0", "down2"], "group": [*"abcd"]}
    assert source.held_out_splits == {"test"}
    assert source.schema.integer_labels


def test_fingerprint_depends_on_groups():
    paths = [write_binary_table(), write_binary_table("regrouped.parquet", patient=[*"aaaaccdd"])]
    assert len({open_images(path, label="kind", group="patient").fingerprint for path in paths}) == 2


def test_only_class_column_is_label_and_duplicate_class_names_stay_distinct():
    write_parquet("data.parquet", generate_samples(2), ["crane", "crane"], label_column="labels")
    assert open_images("data.parquet").class_sizes == {"crane (0)": 2, "crane (1)": 2}


def test_webdataset_label_may_be_json_key():
    write_tar("data.tar", generate_samples(2), lambda index: {"json": json.dumps({"kind": index}), "txt": "a caption"})
    with pytest.raises(UnlabelledError, match=r"no labels.*data\.label"):
        open_images("data.tar")
    assert read_rows(encode_images("data.tar", label="kind")).labels.to_pylist() == ["1", "1", "0", "0"]


def test_unreadable_rows_are_skipped():
    write_parquet("data.parquet", [("empty", 0, None), *SAMPLES[:5], ("text", 0, b"not an image"), *SAMPLES[5:]])
    source = encode_images("data.parquet")
    assert set(source.skipped) == {"empty.png", "text.png"}
    assert read_rows(source).labels.to_pylist() == ["across"] * 5 + ["down"] * 5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0", "test-0", "extra-0"], r"extra-0\.parquet belongs to none"),
        (["a/train-0", "a/test-0", "b/train-0"], "several datasets, in a, b"),
    ],
)
def test_ambiguous_archive_layout_is_rejected(names, message):
    for name in names:
        write_parquet(f"dataset/{name}.parquet", SAMPLES[:1])
    with pytest.raises(InputError, match=message):
        open_images("dataset")


@pytest.mark.parametrize(("directory", "image_count"), [("images", 4), ("images/down", 2)])
def test_archive_beside_image_files_is_ignored(directory, image_count):
    write_images("images", 2)
    write_tar(f"{directory}/a-backup.tar", SAMPLES)
    assert open_images(directory, role="predict").row_count == image_count
