"""Create a release's fixtures: a tiny run for each kind of input and head, with its predictions.

It uses only documented interfaces. With that release installed, run it in an empty directory:

    python store.py && tar -cJf VERSION.tar.xz *
"""

import subprocess
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression

import orchestrator

COMMON_OPTIONS = {"workers": 0, "cache": "cache", "device": "cpu"}
NO_TRACKING = {"tracking.enabled": False}
RUNS = {  # name -> (data, training options)
    "mlp": ("table.csv", {"settings": {"head.hidden": 4, "head.components": 3}}),
    "linear": ("table.csv", {"head": "linear", "code": "code.csv", "baselines": True}),
    "kernel": ("table.csv", {"head": "kernel", "code": "one-vs-one"}),
    "estimator": ("table.csv", {"head": LogisticRegression(), "columns": 4}),
    "svm": ("text.svm", {}),
    "arow": ("text.svm", {"width": 2}),
    "photos": ("images", {"head": "linear", "size": 32, "flip": True}),
    "cnn": ("images", {"head": "cnn", "size": 8, "resize": 8, "settings": {"head.epochs": 1}}),
}


def train_run(name, out, **overrides):
    data, options = RUNS[name]
    settings = NO_TRACKING | options.get("settings", {})
    return orchestrator.train(data, out=out, **COMMON_OPTIONS | options | overrides | {"settings": settings})


def write_inputs():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 5
    rows = [f"{'abcde'[y]},{','.join(map(str, rng.normal(3 * np.eye(5)[y]).round(2)))}" for y in labels]
    Path("table.csv").write_text("\n".join(["label,v,w,x,y,z", *rows]) + "\n")
    counts = (rng.random((60, 300)) < 0.02) + np.eye(300)[299 - labels]
    dump_svmlight_file(counts, labels, "text.svm")
    for index in range(12):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 100, (12, 12, 3)) + 150 * (np.indices((12, 12))[index % 2, ..., None] % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/{index % 2}/{index}.png")


def main():
    write_inputs()
    subprocess.run(["manyheads", "design", "--classes", "5", "--columns", "6", "--out", "code.csv"], check=True)
    extract = "manyheads extract images --size 32 --flip --out features --cache cache --workers 0"
    subprocess.run(extract.split(), check=True)
    for name, (data, _) in RUNS.items():
        train_run(name, name)
        predict = f"manyheads predict {name} {data} --top-k 2 --cache cache --out {name}.parquet"
        subprocess.run(predict.split(), check=True)
    orchestrator.sweep(
        "table.csv", {"code.columns": [3, 5]}, out="sweep", head="linear", settings=NO_TRACKING, **COMMON_OPTIONS
    )


if __name__ == "__main__":
    main()
