"""The feature cache, its index, and the feature sets that reference its shards."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from codebooks import InputError
from tasks.encoders import cache
from tasks.encoders.backbone import Backbone
from tasks.encoders.pretrained import ImageEncoder, SentenceEncoder
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.storage.shards import read_shard
from tests.image_sources import IMAGE_SIDE, encode_images, open_images, read_rows


def write_grey_images(directory, grey_levels):
    """Write uniform images whose names sort in the given order. Every feature of an image equals its grey level."""
    Path(directory, "a").mkdir(parents=True)
    for index, level in enumerate(grey_levels):
        Image.new("L", (IMAGE_SIDE, IMAGE_SIDE), int(level)).save(f"{directory}/a/{index:03}.png")
    return directory


def list_segments():
    return list(Path("cache").glob(f"images-v1/*/{cache.INDEX_DIRECTORY}/*"))


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(ImageEncoder, "get_shard_size_range", lambda encoder, on_gpu: (5, 5))
    monkeypatch.setattr("tasks.datasets.schema.SHARD_VALUES", 16 * 3 * IMAGE_SIDE**2)


@pytest.fixture
def grey_levels(rng):
    """The grey levels of the directory `images`: unordered, with duplicates, and cached where they are below 30."""
    encode_images(write_grey_images("cached", range(30)))
    levels = rng.integers(10, 40, 50)
    write_grey_images("images", levels)
    return levels


def test_only_distinct_new_payloads_are_encoded(grey_levels):
    assert encode_images("images").encoded_count == len(set(grey_levels[grey_levels >= 30]))


def test_feature_set_stores_references_instead_of_features(grey_levels):
    directory = encode_images("images").feature_set.directory
    assert sorted(path.name for path in directory.iterdir()) == ["features.json", "rows.arrow"]
    assert "features" not in read_shard(directory / "rows.arrow").schema.names


def test_unpickled_feature_set_yields_rows_in_input_order(grey_levels):
    batches = list(pickle.loads(pickle.dumps(encode_images("images").feature_set)).iter_batches())
    assert [len(batch.ids) for batch in batches] == [16, 16, 16, 2]
    assert (np.concatenate([batch.features for batch in batches]) == grey_levels[:, None]).all()


def test_feature_set_takes_rows_in_any_order(grey_levels, rng):
    rows = rng.integers(0, 50, 70)
    indices, features = map(np.concatenate, zip(*encode_images("images").feature_set.take_rows(rows), strict=True))
    np.testing.assert_array_equal(indices, np.argsort(rows, kind="stable"))
    assert (features == grey_levels[rows[indices], None]).all()


def test_ids_and_labels_are_readable_without_cached_shards():
    feature_set = encode_images(write_grey_images("images", range(2))).feature_set
    shutil.rmtree("cache/images-v1")
    assert feature_set.read_ids().to_pylist() == ["a/000.png", "a/001.png"]
    assert feature_set.read_class_indices(["b", "a"]).tolist() == [1, 1]


def test_lookup_reads_only_matching_shards_and_few_segments(monkeypatch):
    for start in range(0, 100, 20):
        encode_images(write_grey_images(f"from-{start}", range(start, start + 20)))
    read_paths = []

    def record_read(path):
        read_paths.append(path)
        return read_shard(path)

    monkeypatch.setattr(cache, "read_shard", record_read)
    assert open_images(write_grey_images("images", [7, 3, 250])).count_cache_misses() == 1
    segment_count = sum(path.parent.name == cache.INDEX_DIRECTORY for path in read_paths)
    assert segment_count <= cache.MAX_SEGMENT_COUNT
    assert len(read_paths) - segment_count == 2


@pytest.mark.parametrize("destroy", [Path.unlink, lambda path: path.write_bytes(b"corrupt")])
def test_lost_index_is_rebuilt_from_shards(destroy):
    encode_images(write_grey_images("images", range(12)))
    for segment in list_segments():
        destroy(segment)
    source = encode_images("images")
    assert source.encoded_count == 0
    assert read_rows(source).features[:, 0].tolist() == list(range(12))
    assert len(list_segments()) == 1


def test_truncated_shard_is_encoded_again():
    encode_images(write_grey_images("images", range(2)))
    [shard] = Path("cache").glob("images-v1/*/*.arrow")
    shard.write_bytes(shard.read_bytes()[:500])
    assert encode_images("images").encoded_count == 2


def test_references_are_rewritten_when_rows_move_to_other_shards():
    assert encode_images(write_grey_images("images", range(12))).feature_set.shard_sizes == [12]
    shutil.rmtree("cache/images-v1")
    encode_images(write_grey_images("reversed", range(12)[::-1]))
    assert read_rows(encode_images("images").feature_set).features[:, 0].tolist() == list(range(12))


def test_file_modified_after_scan_is_rejected():
    source = open_images(write_grey_images("images", range(2)))
    shutil.copy("images/a/001.png", "images/a/000.png")
    with pytest.raises(InputError, match=r"000\.png changed"):
        source.encode(InProcessExecutor())


def test_each_view_has_separate_cache_entries():
    source = open_images(write_grey_images("images", range(3)))
    source.encode(InProcessExecutor()).encode(InProcessExecutor(), "mirror")
    assert [source.count_cache_misses(view) for view in ("centre", "mirror", "random-1")] == [0, 0, 3]


@pytest.mark.parametrize(
    ("payload_count", "worker_count", "task_count"), [(1_281_167, 64, 320), (40_000, 64, 128), (400, 64, 2), (1, 1, 1)]
)
def test_workers_get_equal_numbers_of_equal_tasks(payload_count, worker_count, task_count):
    executor = InProcessExecutor(Device("cpu"))
    executor.worker_count = worker_count
    bounds = cache.select_shard_bounds(SentenceEncoder(Backbone()), payload_count, executor)
    sizes = [rows.stop - rows.start for rows in bounds]
    assert len(sizes) == task_count
    assert sum(sizes) == payload_count
    assert max(sizes) - min(sizes) <= 1
