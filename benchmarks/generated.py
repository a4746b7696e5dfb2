"""Generate the benchmarks' synthetic inputs. No default of the product was chosen on them, except on embeddings."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv, parquet
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_sample_images
from sklearn.preprocessing import normalize

type LabeledData = tuple[Any, np.ndarray]

WORDS_PER_ROW = 40
IMAGENET_IMAGE_SIZES = [(500, 375), (375, 500), (500, 333), (500, 400)]
JPEG_TEMPLATE_COUNT = 64
EMBEDDING_WIDTH = 512


def generate_dense(row_count: int, row_shape: tuple[int, ...], class_count: int) -> LabeledData:
    """Generate two Gaussian clusters for each class, which overlap with those of other classes."""
    rng = np.random.default_rng([row_count, class_count])
    labels = np.arange(row_count) % class_count
    centers = rng.standard_normal((2, class_count, *row_shape), np.float32) * np.float32(5 / np.prod(row_shape) ** 0.5)
    clusters = rng.integers(0, 2, row_count)
    return centers[clusters, labels] + rng.standard_normal((row_count, *row_shape), np.float32), labels


def generate_sparse(row_count: int, feature_count: int, class_count: int) -> LabeledData:
    """Generate tf-idf rows whose words follow Zipf's law. A tenth of each row's words are specific to its class."""
    rng = np.random.default_rng([row_count, class_count])
    labels = np.arange(row_count) % class_count
    words = (feature_count ** rng.random((row_count, WORDS_PER_ROW)) - 1).astype(np.int32)
    class_words = rng.integers(0, feature_count, (class_count, 20))
    specific_count = WORDS_PER_ROW // 10
    words[:, :specific_count] = class_words[labels[:, None], rng.integers(0, 20, (row_count, specific_count))]
    features = _count_words(words, feature_count)
    features.sum_duplicates()
    features.data = np.log2(2 + features.indices, dtype=np.float32)
    return normalize(features), labels


def generate_lshtc1_shape() -> LabeledData:
    """Generate word counts of LSHTC1's shape. A fifth of each row's words are specific to its class."""
    rng = np.random.default_rng(0)
    feature_count = 1_200_000
    labels = np.arange(84_000) % 12_294
    words = (feature_count ** rng.random((len(labels), 170)) - 1).astype(np.int32)
    words[:, :34] = 97 * labels[:, None] + rng.integers(0, 97, (len(labels), 34))
    return _count_words(words, feature_count), labels


def _count_words(words: np.ndarray, feature_count: int) -> sparse.csr_array:
    offsets = np.arange(len(words) + 1, dtype=np.int32) * words.shape[1]
    return sparse.csr_array((np.ones(words.size, np.float32), words.ravel(), offsets), (len(words), feature_count))


def write_data(data: LabeledData, path: str) -> str:
    """Write `data` in the format of the suffix of `path`, and return `path`."""
    features, labels = data
    if path.endswith(".svm"):
        rounded = features.data.astype("f8").round(4)
        dump_svmlight_file(sparse.csr_array((rounded, features.indices, features.indptr)), labels, path)
    elif sparse.issparse(features):
        arrays = {"data": features.data, "indices": features.indices, "indptr": features.indptr}
        np.savez(path, format="csr", shape=features.shape, y=labels, **arrays)
    elif path.endswith(".npz"):
        np.savez(path, X=features, y=labels)
    else:
        columns = {f"f{index}": values.astype("f8").round(4) for index, values in enumerate(features.T)}
        write_table = csv.write_csv if path.endswith(".csv") else parquet.write_table
        write_table(pa.table({"label": labels, **columns}), path)
    return path


def write_gaussian_classes(row_count: int, feature_count: int, class_count: int) -> str:
    """Write one Gaussian cluster for each class in float16, and return the file's path."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    means = rng.normal(0, 2 / feature_count**0.5, (class_count, feature_count))
    return write_data((rng.normal(means[labels]).astype(np.float16), labels), "data.npz")


def write_embeddings(path: str, class_count: int) -> None:
    """Write 10 training rows for each class, and one test row for every 10 classes.

    The class means have a decaying spectrum, and the noise has another one, in a random basis.
    """
    rng = np.random.default_rng(0)
    spectrum = np.float32(1 / np.arange(1, EMBEDDING_WIDTH + 1) ** 0.25)
    means = rng.standard_normal((class_count, EMBEDDING_WIDTH), np.float32) * spectrum
    basis = np.linalg.qr(rng.standard_normal((EMBEDDING_WIDTH, EMBEDDING_WIDTH)))[0]
    mixing = (basis * rng.permutation(np.geomspace(0.3, 3, EMBEDDING_WIDTH))[:, None]).astype(np.float32)

    def sample_rows(labels: np.ndarray) -> np.ndarray:
        chunks = np.array_split(labels, max(1, len(labels) // 10_000))
        noisy = (means[chunk] + rng.standard_normal((len(chunk), EMBEDDING_WIDTH), np.float32) for chunk in chunks)
        return np.concatenate([rows @ mixing for rows in noisy])

    labels = rng.permutation(10 * class_count) % class_count
    test_labels = rng.choice(class_count, class_count // 10, replace=False)
    np.savez(path, X_train=sample_rows(labels), y_train=labels, X_test=sample_rows(test_labels), y_test=test_labels)


def write_mixed_table(path: str, row_count: int, shop_count: int) -> None:
    """Write a CSV file of six numeric columns, a boolean, a date and three categories, one of `shop_count` levels."""
    import pandas as pd  # The GPU benchmarks run without it.

    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=row_count)
    frame = pd.DataFrame(rng.normal(labels[:, None] / 5, 1, (row_count, 4)).round(4)).add_prefix("x")
    frame["amount"] = np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(3, 2, row_count).round(2))
    frame["visits"] = rng.poisson(3, row_count)
    frame["member"] = rng.random(row_count) < 0.3
    frame["on"] = pd.to_datetime(rng.integers(1.5e9, 1.7e9, row_count), unit="s")
    for name, level_count in {"channel": 4, "region": 25, "shop": shop_count}.items():
        frame[name] = pd.Series((rng.zipf(1.3, row_count) + labels) % level_count).map(f"{name} {{}}".format)
    frame.assign(label=labels).to_csv(path, index=False)


def _encode_jpeg(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def generate_photo_crops(count: int, size: tuple[int, int] = (400, 300)) -> Iterator[bytes]:
    """Yield JPEG files of random crops of scikit-learn's two sample photos."""
    rng = np.random.default_rng(count)
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for index in range(count):
        left, top, width = rng.uniform([0, 0, 150], [300, 170, 330])
        crop = photos[index % 2].resize(size, box=(left, top, left + width, top + 0.75 * width))
        yield _encode_jpeg(crop, quality=90)


def generate_noise_jpegs(count: int, size: int) -> Iterator[bytes]:
    """Yield JPEG files of uniform noise, of `size` x `size` pixels."""
    rng = np.random.default_rng(count)
    for _ in range(count):
        yield _encode_jpeg(Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)))


def generate_imagenet_jpegs(count: int) -> list[bytes]:
    """Return JPEG files of ImageNet's size, about 110 kB each. A JPEG comment makes each file's content unique."""
    rng = np.random.default_rng(count)
    templates = []
    for index in range(min(count, JPEG_TEMPLATE_COUNT)):
        width, height = IMAGENET_IMAGE_SIZES[index % len(IMAGENET_IMAGE_SIZES)]
        smooth = Image.fromarray(rng.integers(30, 225, (9, 12, 3), np.uint8)).resize((width, height))
        pixels = (np.asarray(smooth) + rng.normal(0, 20, (height, width, 1))).clip(0, 255).astype(np.uint8)
        templates.append(_encode_jpeg(Image.fromarray(pixels), quality=90, comment="number: ########"))
    return [templates[index % len(templates)].replace(b"########", b"%08d" % index, 1) for index in range(count)]


def write_images(directory: Path | str, jpegs: Iterable[bytes], class_count: int = 8) -> Path:
    """Write the files round-robin into one subdirectory for each class, and return the absolute `directory`."""
    for index, content in enumerate(jpegs):
        path = Path(directory, str(index % class_count), f"{index:08}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return Path(directory).absolute()
