"""Benchmarks of reading and encoding tables and text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    create_subdirectory,
    format_speedup,
    print_table,
    run_function,
    time_call,
    time_command,
    time_fastest_call,
)
from tasks.datasets.features import FeatureSet
from tasks.datasets.options import ReadOptions
from tasks.preprocessing.preprocessor import fit_preprocessor
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter

# `preprocess_data` is timed as a whole process, so libraries that it does not need are imported where they are used.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PART_ROWS = 50


def write_shards(data: Any) -> FeatureSet:
    """Read `data` into validated shards in an empty cache."""
    return open_source(data, ReadOptions(), SourceContext(cache=create_subdirectory())).feature_set


def preprocess_data(data: Any, as_sparse: bool = False) -> None:
    """Compute the matrix that heads train on. Unlike the peers, this also stores the rows and finds duplicates."""
    features = write_shards(data)
    dataset = Dataset(features, list(features.class_sizes))
    training = StratifiedSplitter(0.01, 0).split(dataset, InProcessExecutor()).training
    preprocessor = fit_preprocessor(training, InProcessExecutor(), as_sparse=as_sparse)
    for batch in features.iter_batches():
        preprocessor.apply(batch.features)


def measure_readers(scale: float = 1) -> None:
    """Time each reader, and a dry run of `train`, against a peer that only loads the file into memory."""
    import pandas as pd
    from sklearn.datasets import load_svmlight_file

    from benchmarks.generated import generate_dense, generate_sparse, write_data

    peers = {
        "data.csv": pd.read_csv,
        "data.parquet": pd.read_parquet,
        "data.npz": lambda path: dict(np.load(path)),
        "data.svm": load_svmlight_file,
    }
    rows = []
    for path, load_file in peers.items():
        for row_count in (round(scale * 10_000), round(scale * 1_000_000)):
            is_sparse = path.endswith(".svm")
            write_data(
                generate_sparse(row_count, 50_000, 10) if is_sparse else generate_dense(row_count, (40,), 10), path
            )
            command_seconds = time_command("train", path, "--out=run", "--dry-run", "--workers=0", "--device=cpu")
            _, seconds = time_fastest_call(write_shards, path)
            _, peer_seconds = time_fastest_call(load_file, path)
            rows.append(
                [path, row_count, command_seconds, seconds, peer_seconds, format_speedup(peer_seconds, seconds)]
            )
    print_table(["Format", "Rows of 40 values", "Command, s", "Python, s", "Peer, s", "Speed-up"], rows)


def measure_parts(part_count: int = 2000) -> None:
    """Time `train`'s reading and `predict` on small Parquet parts, and on the same rows in one file."""
    import pyarrow as pa
    from pyarrow import parquet

    import manyheads
    from benchmarks.generated import generate_dense, write_data

    table = parquet.read_table(write_data(generate_dense(PART_ROWS * part_count, (16,), 10), "whole.parquet"))
    Path("parts").mkdir()
    for index, batch in enumerate(table.combine_chunks().to_batches(PART_ROWS)):
        parquet.write_table(pa.table(batch), f"parts/part-{index}.parquet")
    manyheads.train("parts/part-?.parquet", out="run", head="ridge", workers=0, device="cpu")
    model = manyheads.load_model("run", device="cpu")
    rows = []
    for work, function in (("Reading for train", write_shards), ("predict", model.predict)):
        seconds, whole_seconds = (time_fastest_call(function, path)[1] for path in ("parts", "whole.parquet"))
        rows.append([work, part_count, seconds, whole_seconds, 1000 * seconds / part_count])
    print_table(["Work", f"Parts of {PART_ROWS} rows", "Seconds", "As one file, s", "ms a part"], rows)


def measure_tables() -> None:
    """Time a whole process from a CSV file to the training matrix, against skrub, which must be importable."""
    from benchmarks.generated import write_data, write_mixed_table

    rows = []
    for row_count, shop_count in ((10_000, 5000), (1_000_000, 12), (1_000_000, 5000)):
        write_mixed_table("table.csv", row_count, shop_count)
        _, seconds = time_fastest_call(run_function, "inputs:preprocess_data", "table.csv")
        peer_seconds = min(run_function("peers:vectorize_table", "table.csv", jobs).seconds for jobs in (1, -1))
        rows.append([row_count, max(25, shop_count), seconds, peer_seconds, format_speedup(peer_seconds, seconds)])
    print_table(["Rows", "Most levels", "manyheads, s", "skrub, s", "Speed-up"], rows)
    write_data((np.random.default_rng(0).lognormal(size=(300, 50_000)), np.arange(300) % 3), "wide.csv")
    print(f"Reading 300 rows of 50,000 columns takes {time_fastest_call(write_shards, 'wide.csv')[1]:.1f} s")


def _time_sentence_models(texts: list[str]) -> Iterator[list[Any]]:
    """Time loaded models. The peer runs in its default type, and then in bfloat16, which ours may use."""
    import torch
    from sentence_transformers import SentenceTransformer

    from tasks.encoders.pretrained import SentenceEncoder
    from tasks.encoders.settings import ImageSettings

    encoder = SentenceEncoder(ImageSettings(MINILM).resolve_backbone(create_subdirectory()))

    def encode_texts(texts: list[str]) -> np.ndarray:
        return encoder.encode(map(str.encode, texts), Device()).features

    encode_texts(texts[:64])
    actual, seconds = time_call(encode_texts, texts)
    for dtype, batch_size in ((torch.float32, 32), (torch.bfloat16, 64)):
        peer = SentenceTransformer(
            MINILM, model_kwargs={"dtype": dtype, "use_kernels": False}
        )  # Kernels are downloads.
        peer.encode(texts[:64])
        expected, peer_seconds = time_call(peer.encode, texts, batch_size=batch_size)
        name = f"sentence-transformers, {dtype}: lowest cosine {(actual * expected).sum(1).min():.4f}"
        yield [f"{len(texts):,} embeddings", seconds, name, peer_seconds, format_speedup(peer_seconds, seconds)]


def measure_text(table: Path, sentences: int = 3000) -> None:
    """Time n-grams against scikit-learn, and MiniLM against sentence-transformers, in a warm process.

    Args:
        table: A CSV file with the column `text`.
        sentences: The number of texts to embed, or 0 to skip MiniLM.
    """
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    texts = pd.read_csv(table)["text"].tolist()
    labels = np.arange(len(texts)) % 2
    preprocess_data((texts[:100], labels[:100]), as_sparse=True)  # Compiles the kernels.
    _, seconds = time_call(preprocess_data, (texts, labels), as_sparse=True)
    words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), min_df=2)
    characters = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 5), min_df=2)
    _, peer_seconds = time_call(make_union(words, characters).fit_transform, texts)
    speedup = format_speedup(peer_seconds, seconds)
    rows = [[f"N-grams of {len(texts):,} texts", seconds, "TfidfVectorizer", peer_seconds, speedup]]
    if sentences:
        rows += _time_sentence_models(texts[:sentences])
    print_table(["Work", "Seconds", "Peer", "Its seconds", "Speed-up"], rows)
