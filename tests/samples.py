"""Small synthetic inputs, and helpers that run the product on them."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import orchestrator
from tasks.datasets.options import ReadOptions
from tasks.preprocessing.preprocessor import fit_preprocessor
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter

CLI_PATH = str(Path(sys.executable).with_name("manyheads"))
REPOSITORY_ROOT = Path(__file__).parent.parent
SMALL_MLP_SETTINGS = {"head.hidden": 16, "head.epochs": 15, "head.learning_rate": 0.03}
SMALL_MLP_FLAGS = [flag for key, value in SMALL_MLP_SETTINGS.items() for flag in ("--set", f"{key}={value}")]
SINGLE_FIT_SETTINGS = {"data.folds": 0}


def write_blobs(path, rows_per_class, seed, labels="abcde", axis_labels="abcde"):
    """Write a CSV file with a Gaussian cluster for each of `labels`, on the axis that it has in `axis_labels`."""
    rng = np.random.default_rng(seed)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["label", *(f"f{axis}" for axis in range(6))])
        for label in labels:
            for point in rng.normal(8 * np.eye(6)[list(axis_labels).index(label)], 1, (rows_per_class, 6)):
                writer.writerow([label, *point.round(3)])


def create_striped_image(class_index, seed, size=(64, 48)):
    """Return noisy stripes, which are horizontal for class 0 and vertical for class 1."""
    stripes = np.indices(size[::-1])[class_index] // 6 % 2 * 150
    noise = np.random.default_rng([class_index, seed]).integers(0, 100, (*stripes.shape, 3))
    return Image.fromarray((stripes[..., None] + noise).astype(np.uint8))


def write_images(directory, count, first_seed=0):
    """Write `count` striped images to each of the class directories across/ and down/, with seeds from `first`."""
    for class_index, name in enumerate(("across", "down")):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for seed in range(first_seed, first_seed + count):
            create_striped_image(class_index, seed).save(Path(directory, name, f"{seed}.png"))


def train_small_model(data="train.csv", out="run", settings=(), small_mlp=True, **options):
    """Train a model, by default in this process and without tracking, and return its metrics."""
    defaults = SMALL_MLP_SETTINGS if small_mlp and options.get("head", "mlp") == "mlp" else {}
    settings = {**defaults, "tracking.enabled": False, **dict(settings)}
    return orchestrator.train(data, out=out, settings=settings, **{"workers": 0, **options})


def run_cli(*arguments, expected_status=0, command=CLI_PATH, **options):
    """Run the command line in a subprocess, and assert its exit status."""
    process = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def load_dataset(data, classes=None, **read_options):
    """Store `data` in the cache, and return it as the training data of a `Dataset`."""
    features = open_source(data, ReadOptions(**read_options)).feature_set
    return Dataset(features, list(classes or sorted(features.class_sizes)))


def load_split(data, classes=None, as_pixels=False, **read_options):
    """Return a preprocessed split of `data`, in which 20 % of the rows are validation rows."""
    split = StratifiedSplitter(0.2, 0).split(load_dataset(data, classes, **read_options), InProcessExecutor())
    return split.with_preprocessor(fit_preprocessor(split.training, InProcessExecutor(), as_pixels, as_sparse=True))
