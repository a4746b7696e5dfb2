"""Exported models, which must give the model's own probabilities in ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
from sklearn.linear_model import LogisticRegression

from codebooks import InputError
from codebooks.margin_scoring import LOSSES
from orchestrator import export, load_model
from orchestrator.cli.entry_point import main
from tasks.encoders import backbone, image_network
from tests.samples import SINGLE_FIT_SETTINGS, create_striped_image, train_small_model, write_images
from tests.tiny_models import write_sentence_model, write_vision_model

NETWORK_SETTINGS = {"head.epochs": 1, "code.columns": 2, "head.learning_rate": 0.001}


def export_session():
    assert main(["export", "run", "--out", "model.onnx"]) == 0
    return onnxruntime.InferenceSession("model.onnx")


def assert_matches_model(session, inputs, data):
    probabilities, labels = session.run(["probabilities", "label"], inputs)
    model = load_model("run", "cpu")
    expected = model.probabilities(data)
    assert expected.max(1).min() < 0.99  # Saturated probabilities would hide a difference.
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert np.mean(labels == np.array(model.predict(data)["label"].to_pylist(), str)) > 0.95
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes


@pytest.fixture
def arrays(rng):
    labels = rng.choice(4, 200, p=[0.5, 0.3, 0.1, 0.1])
    return rng.normal(1.5 * np.eye(25)[labels]).astype(np.float32), labels


@pytest.fixture
def empty_network_cache():
    image_network.load_image_network.cache_clear()
    yield
    image_network.load_image_network.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        *((name, {}) for name in ("ridge", "kernel", "trees")),
        ("mlp", {"head.components": 5, "head.balance": 1}),
        ("ridge", {"head.units": 0, "code.name": "one-vs-one"}),
        *((name, NETWORK_SETTINGS) for name in ("paper", "cnn", "resnet18")),
        *(("linear", {"decoder": name}) for name in LOSSES),
    ],
)
def test_array_model_matches(head, settings, arrays):
    train_small_model(arrays, head=head, settings=SINGLE_FIT_SETTINGS | settings)
    x = np.vstack([arrays[0], 10 * arrays[0][:20]])
    assert_matches_model(export_session(), {"features": x}, x)


@pytest.mark.parametrize("head", ["mlp", pytest.param("trees", marks=pytest.mark.slow)])
def test_table_model_matches_for_every_column_type(head, rng):
    labels = rng.integers(3, size=900)
    start = 1.7e9 + 1e7 * rng.random(900)
    frame = pd.DataFrame(
        {
            "color": np.array(["red", "green", None])[(labels + (rng.random(900) < 0.4)) % 3],
            "town": [f"t{3 * rng.integers(20) + (label if rng.random() < 0.5 else 0)}" for label in labels],
            "zip": rng.choice([10115, 80331], 900),
            "start": start,
            "end": start + rng.normal(10 * labels, 10),
            "income": np.where(rng.random(900) < 0.1, np.nan, np.exp(3 * rng.normal(labels))),
            "rank": rng.integers(1, 6, 900),
            "day": pd.to_datetime(1.6e9 + rng.integers(10**8, size=900), unit="s").where(rng.random(900) < 0.9),
        }
    )
    train_small_model((frame, labels), head=head, types={"zip": "category"}, settings=SINGLE_FIT_SETTINGS)
    frame.loc[:9, "town"] = "unseen"
    inputs = {name: frame[name].fillna("").astype(str).to_numpy(object) for name in ("color", "town", "zip")}
    inputs |= {name: frame[name].to_numpy(float) for name in ("start", "end", "income", "rank")}
    inputs["day"] = (frame.day - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    assert_matches_model(export_session(), inputs, frame)


@pytest.mark.parametrize(
    "levels",
    [
        ["01234", "00501", "10115"],
        [" State", "Local ", " ?"],
        ["True", "False", "Maybe"],
        ["1.1", "1.10", "15%"],
        ["1234567890123456780", "1234567890123456781", "1e3"],
        [True, False],
        [1.0, 2.5, 3.0],
    ],
)
def test_levels_match_as_spelled_in_training(levels, rng):
    indices = rng.integers(len(levels), size=120)
    frame = pd.DataFrame({"code": [levels[index] for index in indices]})
    labels = np.where(rng.random(120) < 0.2, 0, indices)
    train_small_model((frame, labels), head="ridge", types={"code": "category"}, settings=SINGLE_FIT_SETTINGS)
    assert_matches_model(export_session(), {"code": frame.code.astype(str).to_numpy(object)}, frame)


def test_levels_match_with_a_decimal_comma(rng):
    frame = pd.DataFrame({"code": rng.choice(["1,5", "2,5"], 60)})
    labels = (frame.code == "1,5") & (rng.random(60) < 0.8)
    options = {"types": {"code": "category"}, "decimal_comma": True, "settings": SINGLE_FIT_SETTINGS}
    train_small_model((frame, labels.to_numpy(int)), head="ridge", **options)
    assert_matches_model(export_session(), {"code": frame.code.to_numpy(object)}, frame)


def test_column_with_the_name_of_an_output_gets_a_suffix(rng):
    frame = pd.DataFrame({"label": rng.choice(["a", "b"], 60), "label_": rng.normal(size=60)})
    train_small_model(frame.assign(genre=rng.integers(2, size=60)), label="genre", head="ridge")
    inputs = {"label__": frame["label"].to_numpy(object), "label_": frame["label_"].to_numpy()}
    assert_matches_model(export_session(), inputs, frame)


@pytest.mark.parametrize("head", ["ridge", pytest.param("trees", marks=pytest.mark.slow)])
def test_model_above_the_size_limit_is_rejected(head, arrays, monkeypatch):
    train_small_model(arrays, head=head, settings=SINGLE_FIT_SETTINGS)
    monkeypatch.setattr("tasks.preprocessing.onnx_graph.MAX_FILE_BYTES", 10_000)
    with pytest.raises(InputError, match="2 GB"):
        export("run", "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"taps": 15}, *({"backbone": name} for name in ("resnet18.a1_in1k", "pixels", "vision"))]
)
def test_image_model_matches(options, monkeypatch, empty_network_cache):
    monkeypatch.setattr(image_network, "select_extraction_dtype", lambda *_: torch.float32)
    write_images("images", 6)
    if options.get("backbone") == "vision":
        write_vision_model()
    train_small_model("images", size=48, head="ridge", **options)
    session = export_session()
    for size in ((131, 90), (30, 41)):
        # A blend of both classes has unsaturated probabilities.
        images = [
            sum(np.asarray(create_striped_image(label, seed, size)) // 2 for label in (0, 1)) for seed in range(3)
        ]
        assert_matches_model(session, {"image": np.stack(images)}, images)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pooling": "cls"}, {"model_type": "mpnet"}, {"prompt": "q: ", "dense": True}])
def test_sentence_model_matches_from_token_ids(options, rng, monkeypatch):
    monkeypatch.setattr("tasks.encoders.sentence_network.select_extraction_dtype", lambda *_: torch.float32)
    write_sentence_model(**options)
    labels = rng.integers(3, size=90)
    texts = [" ".join(rng.choice(list("abcdefgh"[label : label + 6]), rng.integers(1, 60))) for label in labels]
    frame = pd.DataFrame({"text": texts})
    settings = {"images.combine": False}
    train_small_model((frame, labels), backbone="sentences", types={"text": "text"}, head="ridge", settings=settings)
    session = export_session()
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer = tokenizers.Tokenizer.from_str(metadata["tokenizer"])
    encodings = tokenizer.encode_batch([metadata["prompt"] + text for text in texts])
    inputs = {"input_ids": [row.ids for row in encodings], "attention_mask": [row.attention_mask for row in encodings]}
    assert_matches_model(session, inputs, frame)


@pytest.mark.parametrize("label_count", [5, 150])  # Above 128 labels, only a shortlist is predicted.
def test_multi_label_model_matches(label_count, rng):
    x = rng.normal(size=(300, 8)).astype(np.float32)
    tags = (x @ rng.normal(size=(8, label_count)) + rng.normal(size=(300, label_count)) > 5).astype(int)
    train_small_model((x, tags), head="ridge", settings=SINGLE_FIT_SETTINGS)
    x = np.vstack([x, 3 * x[:20], 30 * x[:20]])
    session = export_session()
    assert_matches_model(session, {"features": x}, x)
    model = load_model("run")
    [masks] = session.run(["labels"], {"features": x})
    expected = [set(map(str, labels)) for labels in model.predict(x)["labels"].to_pylist()]
    assert [set(np.array(model.classes)[mask]) for mask in masks] == expected


def test_images_with_other_columns_are_rejected(rng):
    write_images("images", 6)
    paths = sorted(Path("images").glob("*/*.png"))
    columns = {"image": map(str, paths), "label": [path.parent.name for path in paths], "price": rng.normal(size=12)}
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    train_small_model("rows.csv", backbone="pixels", size=8, head="ridge")
    with pytest.raises(InputError, match=r"images\.combine=false"):
        export("run", "model.onnx")


@pytest.mark.slow
def test_text_column_error_names_the_flag_that_allows_export(rng, capsys):
    frame = pd.DataFrame({"title": rng.choice(["bus driver", "police officer"], 60), "salary": rng.normal(size=60)})
    train_small_model((frame, rng.integers(2, size=60)), head="ridge", types={"title": "text"})
    assert main(["export", "run", "--out", "model.onnx"]) == 2
    assert "--type title=category" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "description"),
    [
        ({"head": "svm"}, "svm heads"),
        ({"head": LogisticRegression()}, "estimator heads"),
        ({"width": 2}, "the code trellis"),
    ],
)
def test_unsupported_model_is_rejected(options, description, arrays):
    train_small_model(arrays, settings=SINGLE_FIT_SETTINGS, **options)
    with pytest.raises(InputError, match=f"does not support {description}"):
        export("run", "model.onnx")
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize("out", ["model.onnx", "run"])
def test_export_does_not_replace_other_files(out, arrays):
    train_small_model(arrays, head="ridge")
    Path("model.onnx").write_bytes(b"from another program")
    assert main(["export", "run", "--out", out]) == 2


@pytest.mark.slow
def test_exported_directory_needs_no_download(monkeypatch, empty_network_cache):
    write_images("images", 3)
    train_small_model("images", size=32, head="ridge")
    expected = load_model("run").predict(["images/down/0.png"])
    export("run", "exported")
    monkeypatch.setattr(backbone, "_fetch_default_weights", None)
    image_network.load_image_network.cache_clear()
    assert load_model("exported", cache="empty-cache").predict(["images/down/0.png"]) == expected
