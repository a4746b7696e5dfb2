"""The scripts that a user would write without manyheads. `harness.run_function` times each as a whole process.

Each function imports its own libraries, since the import time counts and some run in another Python environment.
"""

from __future__ import annotations

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any


def _log_pipeline(pipeline: Any, accuracy: float) -> None:
    """Log a scikit-learn pipeline to a new MLflow database, as `train` logs its model."""
    import mlflow

    mlflow.set_tracking_uri("sqlite:///peer.db")
    with mlflow.start_run():
        mlflow.log_params(pipeline[-1].get_params())
        mlflow.log_metric("accuracy", accuracy)
        mlflow.sklearn.log_model(pipeline, name="model", pip_requirements=[], serialization_format="cloudpickle")


def _create_logistic_pipeline() -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def _read_shards(directory: str) -> tuple[Any, Any]:
    """Return the float32 features and the Arrow table of a directory that `manyheads extract` wrote."""
    import pyarrow as pa

    table = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in sorted(Path(directory).glob("*.arrow")))
    return table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1).astype("f4"), table


def train_on_csv(seed_count: int) -> float:
    """Fit train.csv once for each seed, save the last pipeline, and return its accuracy on test.csv."""
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    train, test = map(pd.read_csv, ("train.csv", "test.csv"))
    labels = train.pop("label")
    test_labels = test.pop("label")
    for seed in range(seed_count):
        if "text" in train:
            words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2))
            characters = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 5))
            pipeline = make_pipeline(make_union(words, characters), LinearSVC())
        else:
            pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
        accuracy = pipeline.fit(train.get("text", train), labels).score(test.get("text", test), test_labels)
        _log_pipeline(pipeline, accuracy)
    Path("model.pickle").write_bytes(pickle.dumps(pipeline))
    return accuracy


def predict_csv() -> None:
    """Predict new.csv with the pipeline that `train_on_csv` saved."""
    import pandas as pd

    rows = pd.read_csv("new.csv")
    pipeline = pickle.loads(Path("model.pickle").read_bytes())
    pd.DataFrame({"label": pipeline.predict(rows.get("text", rows))}).to_csv("peer.csv")


def vectorize_table(path: str, job_count: int) -> None:
    """Read a CSV file with the faster of pandas' parsers, and encode it with skrub's TableVectorizer."""
    import pandas as pd
    from skrub import TableVectorizer

    TableVectorizer(n_jobs=job_count).fit_transform(pd.read_csv(path, engine="pyarrow").drop(columns="label"))


def train_on_photos(network_path: str, train_directory: str, test_directory: str) -> float:
    """Run ResNet-50 in ONNX Runtime, fit a logistic regression, and return the test accuracy.

    Each core decodes and runs its own images, which is faster than sharing the cores within a batch.
    """
    import numpy as np
    from PIL import Image

    mean = 255 * np.float32([0.485, 0.456, 0.406])
    std = 255 * np.float32([0.229, 0.224, 0.225])
    session = _load_onnx_session(network_path)

    def encode_image(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft("RGB", (256, 256))  # A large JPEG is decoded at a reduced scale.
        side = min(image.size) * 224 / 256
        left, top = ((size - side) / 2 for size in image.size)
        crop = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = ((np.asarray(crop) - mean) / std).transpose(2, 0, 1)
        return session.run(None, {"image": np.ascontiguousarray(pixels[None])})[0][0]

    def encode_directory(directory: str) -> tuple[np.ndarray, list[str]]:
        paths = sorted(Path(directory).glob("*/*"))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return np.array(list(threads.map(encode_image, paths))), [path.parent.name for path in paths]

    pipeline = _create_logistic_pipeline().fit(*encode_directory(train_directory))
    accuracy = pipeline.score(*encode_directory(test_directory))
    _log_pipeline(pipeline, accuracy)
    return accuracy


def fit_lda(train_directory: str, test_directory: str) -> float:
    """Return the test accuracy of scikit-learn's LDA on the square roots of extracted features."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    def read_data(directory: str) -> tuple[Any, Any]:
        features, table = _read_shards(directory)
        return features**0.5, table["label"].to_numpy()

    return LinearDiscriminantAnalysis().fit(*read_data(train_directory)).score(*read_data(test_directory))


def fit_chunked_lda(path: str) -> float:
    """Return the test accuracy of LDA with equal priors. scikit-learn's needs a rows x classes array in memory."""
    import numpy as np
    from scipy import sparse

    arrays = dict(np.load(path))
    features = arrays["X_train"]
    labels = arrays["y_train"]
    class_sizes = np.bincount(labels).astype(np.float32)
    means = sparse.csr_array((1 / class_sizes[labels], (labels, np.arange(len(labels))))) @ features
    covariance = (features.T @ features - (means.T * class_sizes) @ means) / (len(labels) - len(means))
    weights = np.linalg.solve(covariance, means.T)
    bias = -np.einsum("ij,ji->i", means, weights) / 2
    chunks = np.array_split(arrays["X_test"], max(1, len(arrays["X_test"]) // 200))
    predicted = np.concatenate([(chunk @ weights + bias).argmax(1) for chunk in chunks])
    return float(np.mean(predicted == arrays["y_test"]))


def rank_with_cleanlab(directory: str) -> list[str]:
    """Return the row ids of extracted features, ordered by cleanlab's label quality score."""
    import numpy as np
    from cleanlab.rank import get_label_quality_scores
    from sklearn.model_selection import cross_val_predict

    features, table = _read_shards(directory)
    labels = np.unique(table["label"].to_numpy(), return_inverse=True)[1]
    probabilities = cross_val_predict(_create_logistic_pipeline(), features, labels, cv=5, method="predict_proba")
    return table["id"].take(get_label_quality_scores(labels, probabilities).argsort()).to_pylist()


def predict_with_onnx(model_path: str, image_path: str) -> list[float]:
    """Return an exported model's class probabilities for one image."""
    import numpy as np
    import onnxruntime
    from PIL import Image

    pixels = np.asarray(Image.open(image_path).convert("RGB"))
    return onnxruntime.InferenceSession(model_path).run(["probabilities"], {"image": pixels[None]})[0][0].tolist()


@cache
def _load_onnx_session(model_path: str) -> Any:
    """Return a single-threaded session, which a Ray worker keeps between tasks."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model_path, options)


def _start_ray_data() -> Any:
    """Start Ray, and return its data module. The caller sets the environment that keeps Ray on loopback."""
    import ray

    environment = {"env_vars": {"PYTHONPATH": str(Path(__file__).parents[1])}}
    core_count = len(os.sched_getaffinity(0))
    ray.init(address="local", num_cpus=core_count, include_dashboard=False, runtime_env=environment)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data


def _predict_row_batch(batch: dict[str, Any], model_path: str) -> dict[str, Any]:
    import json

    import numpy as np

    session = _load_onnx_session(model_path)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    features = np.stack([batch[name] for name in columns], axis=1, dtype=np.float32)
    probabilities, labels = session.run(["probabilities", "label"], {"features": features})
    return {"id": batch["id"], "label": labels, "probability": probabilities.max(1)}


def predict_rows_with_ray_data(model_path: str, directory: str, out: str, batch_size: int = 512) -> None:
    """Predict Parquet parts. With a function and not a class, Ray Data fuses the model and the output into one task."""
    rows = _start_ray_data().read_parquet(directory)
    rows.map_batches(_predict_row_batch, fn_args=[model_path], batch_size=batch_size).write_parquet(out)


def _predict_photo_batch(batch: dict[str, Any], model_path: str, directory: str) -> dict[str, Any]:
    import numpy as np
    from PIL import Image

    session = _load_onnx_session(model_path)
    images = (np.asarray(Image.open(Path(directory, name)).convert("RGB")) for name in batch["item"])
    outputs = [session.run(["probabilities", "label"], {"image": image[None]}) for image in images]
    probabilities, labels = map(np.concatenate, zip(*outputs, strict=True))
    return {"id": batch["item"], "label": labels, "probability": probabilities.max(1)}


def predict_photos_with_ray_data(model_path: str, directory: str, out: str) -> None:
    """Predict the images in `directory`. Each task decodes its own files, so no pixels pass through Ray."""
    names = [str(path.relative_to(directory)) for path in Path(directory).glob("*/*")]
    files = _start_ray_data().from_items(names, override_num_blocks=16 * len(os.sched_getaffinity(0)))
    files.map_batches(_predict_photo_batch, fn_args=[model_path, directory], batch_size=None).write_parquet(out)


def _fit_pecos(features: Any, targets: Any, thread_count: int) -> tuple[float, Any]:
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel

    start_time = time.perf_counter()
    tree = Indexer.gen(LabelEmbeddingFactory.create(targets, features, method="pifa"), threads=thread_count)
    model = XLinearModel.train(features, targets, C=tree, threads=thread_count)
    seconds = time.perf_counter() - start_time
    model.save("model")
    del model
    return seconds, XLinearModel.load("model", is_predict_only=True)


def _train_pecos(features: Any, targets: Any, thread_count: int) -> tuple[float, Any]:
    seconds, predictor = _fit_pecos(features, targets, thread_count)
    return seconds, lambda rows: predictor.predict(rows, only_topk=1, threads=thread_count).indices


def _train_napkinxc(features: Any, targets: Any, thread_count: int) -> tuple[float, Any]:
    import numpy as np
    from napkinxc.models import PLT

    model = PLT("model", threads=thread_count)
    start_time = time.perf_counter()
    model.fit(features, [row.tolist() for row in np.split(targets.indices, targets.indptr[1:-1])])
    return time.perf_counter() - start_time, lambda rows: [labels[0] for labels in model.predict(rows, top_k=1)]


LABEL_TREES = {"PECOS XR-Linear": _train_pecos, "napkinXC label tree": _train_napkinxc}


def train_label_tree(name: str, train_path: str, test_path: str, prediction_count: int) -> list[float]:
    """Train one of `LABEL_TREES` with its defaults on LIBSVM files, and log it to MLflow.

    Returns:
        The accuracy, the training seconds, the fastest of `prediction_count` predictions, and the model's bytes.
    """
    import mlflow
    import numpy as np
    from sklearn.datasets import load_svmlight_files
    from sklearn.preprocessing import MultiLabelBinarizer

    data = load_svmlight_files([train_path, test_path], dtype=np.float32, multilabel=True)
    features, labels, test_features, test_labels = data
    binarizer = MultiLabelBinarizer(sparse_output=True).fit(labels)
    thread_count = len(os.sched_getaffinity(0))
    training_seconds, predict = LABEL_TREES[name](features, binarizer.transform(labels).astype("f4"), thread_count)
    durations = []
    for _ in range(prediction_count):
        start_time = time.perf_counter()
        predicted = binarizer.classes_[predict(test_features)]
        durations.append(time.perf_counter() - start_time)
    accuracy = float(np.mean([label in expected for label, expected in zip(predicted, test_labels, strict=True)]))
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    with mlflow.start_run():
        mlflow.log_param("threads", thread_count)
        mlflow.log_metric("accuracy", accuracy)
        mlflow.log_artifacts("model", "model")
    model_bytes = sum(path.stat().st_size for path in Path("model").rglob("*") if path.is_file())
    return [accuracy, training_seconds, min(durations), model_bytes]


def train_pecos_on_text(train_path: str, test_path: str, label: str, separator: str) -> list[list[str]]:
    """Train and save PECOS XR-Linear on its own tf-idf of the column `text`. Return each test row's top 5 labels."""
    import csv
    import re

    from pecos.utils.featurization.text.vectorizers import Tfidf
    from sklearn.preprocessing import MultiLabelBinarizer

    def read_rows(path: str) -> tuple[Any, ...]:
        with Path(path).open(encoding="utf-8", newline="") as file:  # PECOS splits words only at spaces.
            rows = [(" ".join(re.findall(r"\w+", row["text"].lower())), row[label]) for row in csv.DictReader(file)]
        return tuple(map(list, zip(*rows, strict=True)))

    texts, labels = read_rows(train_path)
    is_short = sum(text.count(" ") for text in texts) < 30 * len(texts)  # Word pairs pay for their time only then.
    vectorizer = Tfidf.train(texts, {"ngram_range": (1, 1 + is_short), "min_df_cnt": 2, "sublinear_tf": True})
    features = vectorizer.predict(texts)
    del texts
    binarizer = MultiLabelBinarizer(sparse_output=True)
    targets = binarizer.fit_transform(cell.split(separator) for cell in labels).astype("f4")
    _, predictor = _fit_pecos(features, targets, len(os.sched_getaffinity(0)))
    scores = predictor.predict(vectorizer.predict(read_rows(test_path)[0]), only_topk=5)
    return [binarizer.classes_[row.indices[(-row.data).argsort()]].tolist() for row in scores]
