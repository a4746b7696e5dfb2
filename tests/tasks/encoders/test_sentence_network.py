"""The sentence networks, compared with sentence-transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from codebooks import InputError
from manyheads import load_model
from orchestrator.cli.entry_point import main
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, LIBRARY_POOLING, Backbone
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.sentence_network import build_sentence_network
from tasks.encoders.settings import ImageSettings
from tasks.runtime.executor import Device
from tests.mock_cuda import mock_cuda
from tests.samples import REPOSITORY_ROOT, train_small_model
from tests.tiny_models import write_sentence_model

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TEXTS = ["Where is my CARD?", "", "Überweisung 失败 🙂", "one more of these", "word " * 400]


def import_backbone(name="sentences", **settings):
    return ImageSettings(name, **settings).resolve_backbone(Path("cache"))


def encode_texts(backbone, device_name="cpu"):
    batch = create_encoder(backbone).encode(map(str.encode, TEXTS), Device(device_name, False))
    return batch.features


def compute_min_cosine(actual, expected):
    return torch.cosine_similarity(torch.tensor(actual).float(), torch.tensor(expected)).min()


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize(
    ("options", "expected_pooling"),
    [
        ({}, "mean"),
        ({"pooling": "cls"}, "first"),
        ({"pooling": "max"}, LIBRARY_POOLING),
        ({"dense": True}, LIBRARY_POOLING),
        ({"prompt": "query: "}, LIBRARY_POOLING),
        ({"model_type": "mpnet", "lower_case": True}, LIBRARY_POOLING),
    ],
)
def test_imported_model_matches_the_library_without_its_directory(options, expected_pooling):
    expected = write_sentence_model(**options).encode(TEXTS)
    backbone = import_backbone()
    shutil.rmtree("sentences")
    assert backbone.pooling == expected_pooling
    assert compute_min_cosine(encode_texts(backbone), expected) > 0.9999


def write_static_model():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    embedding = StaticEmbedding(write_sentence_model().tokenizer, embedding_dim=8)
    model = SentenceTransformer(modules=[embedding], device="cpu", use_kernels=False)
    model.save("static", create_model_card=False)
    return model


def test_static_embeddings_match_the_library():
    expected = write_static_model().encode(TEXTS)
    np.testing.assert_allclose(encode_texts(import_backbone("static")), expected, atol=0.02)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_max_tokens_matches_the_library_at_that_length(model_type):
    model = write_sentence_model(model_type=model_type)
    actual = encode_texts(import_backbone(max_tokens=10))
    assert compute_min_cosine(actual, model.encode(TEXTS)) < 0.999
    model.max_seq_length = 10
    assert compute_min_cosine(actual, model.encode(TEXTS)) > 0.9999


def test_max_tokens_changes_the_cache_key_only_below_the_model_limit():
    write_sentence_model()
    is_equal = [import_backbone(max_tokens=limit).identity == import_backbone().identity for limit in (47, 48)]
    assert is_equal == [False, True]


def test_max_tokens_applies_to_the_text_backbone_beside_an_image_backbone():
    write_sentence_model()
    settings, text_backbone = ImageSettings("pixels,sentences", max_tokens=10).split_text_backbone(Path("cache"))
    assert text_backbone.crop == 10
    assert settings.resolve_backbone(Path("cache")).crop == 32


def test_max_tokens_above_the_model_limit_is_rejected():
    write_sentence_model()
    with pytest.raises(InputError, match="is 49, but sentences allows at most 48"):
        import_backbone(max_tokens=49)


def test_max_tokens_is_rejected_for_static_embeddings():
    write_static_model()
    with pytest.raises(InputError, match="cannot truncate"):
        import_backbone("static", max_tokens=10)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_stored_model_and_its_onnx_tokenizer_keep_max_tokens(model_type, rng):
    import onnx
    from tokenizers import Tokenizer

    write_sentence_model(model_type=model_type)
    texts = [" ".join(rng.choice(list("abcdefgh"), 20)) for _ in range(30)]
    options = {"backbone": "sentences", "max_tokens": 10, "head": "ridge", "settings": {"images.combine": False}}
    train_small_model((texts, np.arange(30) % 3), **options)
    # Ten tokens are eight letters and two special tokens.
    whole, eight_letters, seven_letters = load_model("run").margins([texts[0], texts[0][:15], texts[0][:13]])
    np.testing.assert_allclose(whole, eight_letters, atol=1e-3)
    assert not np.allclose(whole, seven_letters, atol=1e-3)

    assert main(["export", "run", "--out", "model.onnx"]) == 0
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    [encoding] = Tokenizer.from_str(metadata["tokenizer"]).encode_batch(texts[:1])
    assert len(encoding.ids) == 10


def test_lower_casing_outside_the_tokenizer_file_is_applied():
    model = write_sentence_model()
    update_json("sentences/sentence_bert_config.json", do_lower_case=True)
    assert compute_min_cosine(encode_texts(import_backbone()), model.encode([text.lower() for text in TEXTS])) > 0.9999


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("bert", torch.bfloat16), ("bert", torch.int16), ("mpnet", torch.bfloat16)]
)
def test_narrow_types_match_the_library(model_type, dtype):
    expected = write_sentence_model(model_type=model_type).encode(TEXTS)
    actual = build_sentence_network(import_backbone(), CPU, dtype)(np.array(TEXTS, object))
    assert compute_min_cosine(actual, expected) > 0.999  # Random weights amplify rounding more than trained ones.


def test_changed_pooling_changes_the_cache_key():
    write_sentence_model()
    original = import_backbone()
    update_json("sentences/1_Pooling/config.json", pooling_mode="cls")
    assert import_backbone().identity != original.identity


def test_copy_of_a_model_has_the_same_cache_key():
    write_sentence_model(dense=True)
    shutil.copytree("sentences", "copy/sentences")
    assert import_backbone("copy/sentences").identity == import_backbone().identity


def test_bert_pass_does_not_import_the_libraries():
    write_sentence_model()
    import_backbone()
    program = """
import pathlib, sys
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.settings import ImageSettings
from tasks.runtime.executor import Device
backbone = ImageSettings("sentences").resolve_backbone(pathlib.Path("cache"))
create_encoder(backbone).encode([b"text"], Device("cpu", False))
sys.exit("transformers" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[0] = {str(REPOSITORY_ROOT)!r}{program}"], check=True)


@pytest.mark.parametrize("model_type", ["bert", "custom"])
def test_model_with_its_own_code_is_rejected(model_type):
    write_sentence_model()
    Path("sentences/custom.py").write_text("open('executed', 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    update_json("sentences/config.json", model_type=model_type, auto_map=auto_map)
    with pytest.raises(InputError, match="its own code"):
        import_backbone()
    assert not Path("executed").exists()


def test_kernel_in_the_configuration_is_ignored():
    write_sentence_model()
    update_json("sentences/config.json", attn_implementation="missing/kernel")
    assert import_backbone().pooling == "mean"


def test_stored_file_outside_the_model_directory_is_rejected(tmp_path):
    save_file({str(tmp_path / "outside"): torch.ones(1, dtype=torch.uint8)}, BACKBONE_WEIGHTS_FILE)
    with pytest.raises(InputError, match="invalid path"):
        encode_texts(Backbone("text/model", "source", pooling=LIBRARY_POOLING, directory=tmp_path))


def test_directory_without_a_model_is_rejected():
    Path("empty").mkdir()
    with pytest.raises(InputError, match="not a Hugging Face model"):
        import_backbone("empty")


def test_gpu_matches_the_library_and_uploads_weights_once():
    expected = write_sentence_model().encode(TEXTS)
    backbone = import_backbone()
    with mock_cuda() as gpu:
        features = encode_texts(backbone, "cuda")
        first_upload_bytes = gpu.uploaded_bytes
        encode_texts(backbone, "cuda")
    assert compute_min_cosine(features, expected) > 0.9999
    assert gpu.uploaded_bytes < 1.1 * first_upload_bytes
