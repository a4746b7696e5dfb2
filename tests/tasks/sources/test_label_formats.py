"""Each format of labels gives the same result in tables and in packed images."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from codebooks import InputError
from tasks.datasets.labels import TAG_PREFIX, warn_about_suspicious_classes
from tasks.datasets.schema import Schema
from tests.image_archives import generate_samples, write_tar
from tests.image_sources import encode_images, open_images, read_rows
from tests.samples import write_images
from tests.table_inputs import open_csv_dataset, open_table_dataset, read_labels

TAGS = ["0", "1", "2"]
SAMPLES = list(generate_samples(4))
PAYLOADS = [payload for _, _, payload in SAMPLES]
# name -> (a function from a row's tags to its columns, the read options)
ENCODINGS = {
    "list": (lambda tags: {"label": tags}, {}),
    "separated": (lambda tags: {"label": " ".join(tags)}, {"label_separator": " "}),
    "python": (lambda tags: {"label": str(tags)}, {}),
    "python-with-separator": (lambda tags: {"label": str(tags)}, {"label_separator": ","}),
    "numpy": (lambda tags: {"label": str(np.array(tags))}, {}),
    "label-studio": (lambda tags: {"label": json.dumps({"choices": tags}) if tags[1:] else tags[0]}, {}),
    "multi-hot": (lambda tags: {"label": [int(tag in tags) for tag in TAGS]}, {}),
    "multi-hot-text": (lambda tags: {"label": str(np.isin(TAGS, tags).astype(float))}, {}),
    "indicators": (lambda tags: {tag: tag in tags for tag in TAGS}, {"label_columns": TAGS}),
}


def write_rows(container, rows, metadata=None):
    """Write `rows` with one of SAMPLES each, or with a numeric feature, and return the path."""
    if container == "tar":
        samples = [(name, index, payload) for index, (name, _, payload) in enumerate(SAMPLES)]
        write_tar("data.tar", samples, lambda index: {"json": json.dumps(rows[index])})
        return "data.tar"
    features = PAYLOADS if container == "images.parquet" else [0.5] * len(rows)
    table = pa.Table.from_pylist(rows, metadata=metadata).append_column("feature", [features])
    if container == "csv":
        table.to_pandas().to_csv("data.csv", index=False)
    else:
        parquet.write_table(table, f"data.{container}")
    return f"data.{container}"


def read_tags(source):
    assert source.schema.has_tags
    return [label.split(TAG_PREFIX)[1:] for label in read_rows(source).labels.to_pylist()]


def create_metadata(feature):
    return {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}


@pytest.mark.parametrize("container", ["csv", "parquet", "images.parquet", "tar"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_random_tags_survive_each_encoding_and_container(encoding, container):
    generator = np.random.default_rng(list(ENCODINGS).index(encoding))
    expected = [sorted(generator.choice(TAGS, 1 + index % 3, replace=False).tolist()) for index in range(len(SAMPLES))]
    encode, options = ENCODINGS[encoding]
    assert read_tags(encode_images(write_rows(container, list(map(encode, expected))), **options)) == expected


@pytest.mark.parametrize("container", ["parquet", "images.parquet"])
@pytest.mark.parametrize("lists", [[[0], [1, 2]], [[1, 0, 0], [0, 1, 1]]])
def test_class_names_apply_to_lists(container, lists):
    metadata = create_metadata({"feature": {"names": ["a", "b", "c"]}})
    path = write_rows(container, [{"label": values} for values in lists * 4], metadata)
    assert read_tags(encode_images(path)) == [["a"], ["b", "c"]] * 4


@pytest.fixture
def repository():
    """A Hugging Face repository whose test split has no labels."""
    Path("repository/data").mkdir(parents=True)
    Path("repository/README.md").touch()
    for split, indices in {"train": [0, 1], "validation": [1, 0], "test": [-1, -1]}.items():
        table = pa.table({"a": [0.5, 2], "label": indices}, metadata=create_metadata({"names": ["no", "yes"]}))
        parquet.write_table(table, f"repository/data/{split}-0.parquet")
    return "repository"


def test_table_with_class_names_is_scored_on_its_labeled_split(repository):
    assert read_rows(encode_images(repository, role="test")).labels.to_pylist() == ["yes", "no"]


def test_model_with_integer_classes_reads_indices(repository):
    schema = Schema(1, ["a"], integer_labels=True)
    dataset = open_table_dataset(f"{repository}/data/train-0.parquet", role="test", training_schema=schema)
    assert read_labels(dataset) == ["0", "1"]


def test_intervals_are_classes():
    frame = pd.DataFrame({"a": [0.5, 2], "label": ["[0, 10]", "[10, 20]"]})
    assert read_labels(open_table_dataset(frame)) == ["[0, 10]", "[10, 20]"]


def test_indicator_must_be_binary():
    with pytest.raises(InputError, match=r"'y' of `data\.label` must be 0 or 1, not '2'"):
        open_csv_dataset("a,x,y\n0.5,1,0\n1.5,0,2\n", label_columns=["x", "y"])


LONG_FORMAT = "id,a,label\n7,0.5,x\n8,2,x\n7,0.5,y;z\n"


def test_long_format_names_its_options():
    with pytest.raises(InputError, match=r"data\.label_separator.*data\.group=id"):
        open_csv_dataset(LONG_FORMAT)


def test_long_format_rows_stay_separate_in_a_group():
    assert read_labels(open_csv_dataset(LONG_FORMAT, group="id")) == ["x", "x", "y;z"]


def test_long_format_rows_are_merged_into_tags():
    labels = read_labels(open_csv_dataset(LONG_FORMAT, label_separator=";"))
    assert [label.split(TAG_PREFIX)[1:] for label in labels] == [["x", "y", "z"], ["x"]]


def test_long_format_is_merged_although_the_first_batch_has_unique_ids(monkeypatch):
    monkeypatch.setattr("tasks.readers.base.MAX_BATCH_ROWS", 2)
    frame = pd.DataFrame({"id": [7, 8, 7], "a": [0.5, 2, 0.5], "label": ["x", "x", "y"]})
    assert len(read_labels(open_table_dataset(frame, label_separator=";"))) == 2


def test_rows_with_different_lists_are_not_merged():
    frame = pd.DataFrame({"id": [7, 7], "a": [[1, 2], [3, 4]], "label": ["x", "y"]})
    assert len(read_labels(open_table_dataset(frame, label_separator=";"))) == 2


def test_repeated_id_with_other_features_is_only_reported(caplog):
    open_csv_dataset("id,a,label\n7,0.5,x\n7,1.5,y\n8,2,x\n")
    assert "same 'id' and different labels" in caplog.text


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["a", "b", "c", "a b", "b c"], True), (["red oak", "red fir", "white oak", "white fir"], False)],
)
def test_space_separated_tags_are_reported(classes, expected, caplog):
    warn_about_suspicious_classes(classes, are_tags=False)
    assert ("data.label_separator" in caplog.text) == expected


def test_webdataset_key_with_a_dot_is_rejected():
    write_tar("data.tar", [(f"camera.{name}", label, payload) for name, label, payload in SAMPLES])
    with pytest.raises(InputError, match="key ends at the first dot"):
        open_images("data.tar")


def test_webdataset_members_must_be_consecutive():
    write_tar("data.tar", SAMPLES, lambda _: {})
    Path("label").write_text("x")
    with tarfile.open("data.tar", "a") as archive:
        archive.add("label", f"{SAMPLES[0][0]}.cls")
    with pytest.raises(InputError, match="not consecutive"):
        open_images("data.tar")


@pytest.fixture
def image_list():
    """A list of 6 images with the further columns `key` and `age`."""
    write_images("photos", 3)
    paths = sorted(map(str, Path("photos").rglob("*.png")))
    pd.DataFrame({"path": paths, "key": [*"uvwxyz"], "age": "old", "label": "x"}).to_csv("list.csv", index=False)
    return paths


def test_image_list_uses_the_id_column(image_list):
    assert read_rows(encode_images("list.csv", id_column="key")).ids.to_pylist() == [*"uvwxyz"]


def test_image_list_reports_unused_columns(image_list, caplog):
    open_images("list.csv", id_column="key")
    assert "not used: age" in caplog.text


def test_unreadable_images_keep_their_input_indices(image_list):
    Path(image_list[1]).unlink()  # The scan finds this one, and the encoder the next.
    Path(image_list[4]).write_bytes(b"corrupt")
    assert encode_images("list.csv", ignored=["age", "key"]).unreadable["index"].to_pylist() == [1, 4]


@pytest.mark.parametrize("container", ["csv", "images.parquet", "tar", "list", "directory"])
def test_required_id_column_must_exist_in_prediction(container, image_list):
    path = {"list": "list.csv", "directory": "photos"}.get(container) or write_rows(container, [{"label": "x"}] * 8)
    schema = open_images(path, ignored=["key"] if container == "list" else []).schema
    with pytest.raises(InputError, match=r"`data\.id_column`"):
        open_images(path, role="predict", training_schema=schema, id_column="absent", requires_id_column=True)


@pytest.mark.parametrize("options", [{"types": ["label=text"]}, {"ignored": ["absent"]}])
def test_packed_images_reject_options_without_effect(options):
    with pytest.raises(InputError, match=r"`data\.(types|ignored)`"):
        open_images(write_rows("images.parquet", [{"label": "x"}] * 8), **options)


def test_nested_class_directories_are_reported(caplog):
    for directory, payload in zip(["pets/cat", "pets/dog", "trees/fir", "trees/oak"], PAYLOADS, strict=False):
        Path("photos", directory).mkdir(parents=True)
        Path("photos", directory, "0.png").write_bytes(payload)
    open_images("photos")
    assert "the 2 top-level directories, not the 4 below" in caplog.text
