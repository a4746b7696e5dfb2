"""Store a tiny run for each input format and head that store.py lacks, with its predictions and a logged MLflow model.

It uses only the documented interface. With the release installed and the repository on PYTHONPATH, run this in an
empty directory:  python -m tests.released.store_formats && tar -cJf VERSION-formats.tar.xz *
"""

import io
import json
import shutil
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from pyarrow import parquet
from safetensors.numpy import load_file, save_file

import manyheads

COMMON_OPTIONS = {"workers": 0, "cache": "cache", "device": "cpu"}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TRUSTED_CLASSES = ["tests.released.store_formats:LinearNetwork"]
PIXEL_OPTIONS = {"head": "ridge", "backbone": "pixels", "size": 8}
ONE_EPOCH = {"head.epochs": 1, "head.learning_rate": 1e-4, "data.folds": 0}


class LinearNetwork(torch.nn.Linear):
    def __init__(self, feature_count):
        super().__init__(feature_count, 1)


# The name of each run, its data, and its options.
RUNS = {
    "trees": ("mixed.csv", {"head": "trees", "settings": {"head.rounds": 5}}),
    "ridge": ("mixed.parquet", {"head": "ridge"}),
    "workbook": ("mixed.xlsx", {"head": "linear"}),
    "perceptron": ("arrays.npz", {"head": "perceptron"}),
    "network": ("arrays.npz", {"head": "network", "settings": {"head.build": f"{__spec__.name}:LinearNetwork"}}),
    "ngrams": ("texts.csv", {"ignored": ["tags"], "types": ["text=text"]}),
    "tags": ("texts.csv", {"label": "tags", "label_separator": "|", "ignored": ["label"], "types": ["text=text"]}),
    "sentences": ("texts.csv", {"backbone": "tiny-bert", "ignored": ["tags"]}),
    "image-list": ("images.csv", PIXEL_OPTIONS),
    "image-parquet": ("images.parquet", PIXEL_OPTIONS),
    "webdataset": ("images.tar", PIXEL_OPTIONS),
    "paper": ("binary.npz", {"head": "paper", "settings": ONE_EPOCH}),
    "resnet18": ("images.csv", {"head": "resnet18", "size": 8, "resize": 8, "settings": ONE_EPOCH}),
}
LARGE_RUNS = ("paper", "resnet18")


def train_run(name, out, **settings):
    data, options = RUNS[name]
    settings = {"tracking.enabled": False, **options.get("settings", {}), **settings}
    return manyheads.train(data, out=out, **COMMON_OPTIONS, **options | {"settings": settings})


def predict_run(name, run):
    return manyheads.load_model(run, "cpu", cache="cache", trust=TRUSTED_CLASSES).predict(RUNS[name][0], 2)


def write_tables(rng):
    labels = np.arange(90) % 3
    names = np.array(["cat", "dog", "owl"])[labels]
    table = pd.DataFrame(
        {
            "label": names,
            "weight": np.where(rng.random(90) < 0.1, np.nan, rng.lognormal(labels, 1).round(2)),
            "color": np.array(["red", "green", "blue", "gray"])[labels + rng.integers(0, 2, 90)],
            "owner": [f"owner{label}{index}" for label, index in zip(labels, rng.integers(0, 15, 90), strict=True)],
            "born": pd.to_datetime(rng.integers(0, 400, 90) + 200 * labels, unit="D"),
            "indoor": rng.random(90) < 0.3 * labels,
        }
    )
    table.to_csv("mixed.csv", index=False)
    table.to_parquet("mixed.parquet")
    table.to_excel("mixed.xlsx", index=False)
    features = rng.normal(2 * np.eye(3)[labels]).astype(np.float32)
    np.savez("arrays.npz", X=features, y=labels)
    np.savez("binary.npz", X=features, y=labels % 2)
    verbs = rng.choice(["sleeps", "eats", "runs", "hides", "waits"], 30)
    texts = [
        f"the {name} {verb} in room number {index}"
        for index, (name, verb) in enumerate(zip(names, verbs, strict=False))
    ]
    tags = [f"{name}|{verb}" for name, verb in zip(names, verbs, strict=False)]
    pd.DataFrame({"text": texts, "label": names[:30], "tags": tags}).to_csv("texts.csv", index=False)


def write_images(rng):
    labels = np.arange(12) % 2
    paths = [Path(f"{index}.png") for index in range(12)]
    with tarfile.open("images.tar", "w") as archive:
        for path, label in zip(paths, labels, strict=True):
            pixels = rng.integers(0, 100, (12, 12, 3)) + 150 * (np.indices((12, 12))[label, ..., None] % 2)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
            archive.add(path)
            member = tarfile.TarInfo(f"{path.stem}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % label))
    pd.DataFrame({"image": map(str, paths), "label": labels}).to_csv("images.csv", index=False)
    pd.DataFrame({"image": [path.read_bytes() for path in paths], "label": labels}).to_parquet("images.parquet")


def write_sentence_model():
    """Write the first layer of MiniLM, cut to 12 hidden units."""
    for name in ("tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        path = Path("tiny-bert", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(hf_hub_download(MINILM, name), path)
    config = json.loads(Path(hf_hub_download(MINILM, "config.json")).read_text())
    config |= {"hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("tiny-bert/config.json").write_text(json.dumps(config))
    weights = {
        name: values[tuple(slice(12 if size in (384, 1536) else None) for size in values.shape)].round(2).copy()
        for name, values in load_file(hf_hub_download(MINILM, "model.safetensors")).items()
        if name.startswith(("embeddings.", "encoder.layer.0."))
    }
    save_file(weights, "tiny-bert/model.safetensors")


def make_weights_compressible(run):
    """Replace the values of each large tensor with repetitions of its first 251, so that the archive stays small."""
    for path in Path(run, "model").glob("heads-*.safetensors"):
        tensors = {name: np.resize(values.ravel()[:251], values.shape) for name, values in load_file(path).items()}
        save_file(tensors, path)


def main():
    rng = np.random.default_rng(0)
    write_tables(rng)
    write_images(rng)
    write_sentence_model()
    for name in RUNS:
        train_run(name, name)
        if name in LARGE_RUNS:
            make_weights_compressible(name)
        parquet.write_table(predict_run(name, name), f"{name}-predictions.parquet")
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    metrics = train_run("trees", "tracked", **{"tracking.enabled": True, "tracking.uri": mlflow.get_tracking_uri()})
    mlflow.artifacts.download_artifacts(f"runs:/{metrics['mlflow_run_id']}/model", dst_path="logged")
    for directory in ("tracked", "mlruns"):
        shutil.rmtree(directory)
    Path("mlflow.db").unlink()


if __name__ == "__main__":
    main()
