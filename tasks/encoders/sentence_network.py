"""The import and the forward pass of sentence-transformers models. `bert.py` has a faster pass for some of them."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from codebooks import InputError
from tasks.encoders import hub
from tasks.encoders.backbone import LIBRARY_POOLING, TEXT, UNLIMITED_TOKENS, Backbone
from tasks.encoders.bert import SETTINGS_FILE, TOKENIZER_FILE, BertNetwork
from tasks.runtime.devices import select_extraction_dtype

_CPU = torch.device("cpu")
_TEXTS_PER_BATCH = {"cpu": 16, "cuda": 128}
_BERT_POOLING_MODES = {"mean": "mean", "cls": "first"}
_PROBE_TEXTS = ["Where is my NEW card?", "", "  Überweisung 失败 🙂\n[SEP] </s>\t12,5 % ", "Two more words. " * 10]
_MIN_AUTOCAST_COSINE = 0.99997  # on the probe texts, so that other texts stay above 0.9999


class LibraryNetwork:
    """A model that sentence-transformers runs."""

    batch_size = 4096

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model.to(device).eval().requires_grad_(False)
        self.device = device
        self.prompt: str = model.prompts.get(model.default_prompt_name) or ""
        self.probe_inputs = model.preprocess(_PROBE_TEXTS, prompt=self.prompt)  # This sets the tokenizer's limits too.
        self.dtype = torch.float32
        if dtype in (torch.float16, torch.bfloat16):
            expected = self.embed_texts(_PROBE_TEXTS)
            self.dtype = dtype
            if not torch.cosine_similarity(self.embed_texts(_PROBE_TEXTS), expected).min() > _MIN_AUTOCAST_COSINE:
                self.dtype = torch.float32

    def __call__(self, texts: NDArray[np.object_], /) -> NDArray[np.float16]:
        """Map strings [texts] to features [texts, width]."""
        return self.embed_texts(texts.tolist()).half().cpu().numpy()

    def embed_texts(self, texts: list[str]) -> Tensor:
        """Return the library's vectors [texts, width], in float32."""
        # A multimodal model would open a plain string that resembles the path or the URL of an image.
        is_multimodal = set(self.model.modalities) - {"text", "message"}
        inputs = [{"text": text} for text in texts] if is_multimodal else texts
        options = {"batch_size": _TEXTS_PER_BATCH[self.device.type], "show_progress_bar": False}
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            vectors: Tensor = self.model.encode(inputs, convert_to_tensor=True, **options)
        return vectors.float()

    def embed_padded(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Return the vectors of padded token sequences [texts, tokens], which include the prompt."""
        # The values that are not tensors, such as the length of the prompt, are the same for every batch.
        constants = {key: value for key, value in self.probe_inputs.items() if not isinstance(value, Tensor)}
        outputs = self.model({**constants, "input_ids": token_ids, "attention_mask": mask})
        vectors: Tensor = outputs["sentence_embedding"][:, : self.model.truncate_dim]
        return vectors

    def serialize_tokenizer(self) -> str:
        """Return the JSON of the tokenizer that produces the input of `embed_padded`."""
        tokenizer = getattr(self.model.tokenizer, "backend_tokenizer", None)
        if tokenizer is None or self.model.modalities != ["text"]:
            raise InputError(
                "ONNX export requires a backbone that reads only token ids. Serve this model through MLflow"
            )
        return str(tokenizer.to_str())


def build_sentence_network(
    backbone: Backbone, device: torch.device, dtype: torch.dtype
) -> BertNetwork | LibraryNetwork:
    """Build the network from the backbone's weights file, without network access."""
    weights = load_file(backbone.fetch_weights_file())
    if backbone.pooling != LIBRARY_POOLING:
        return BertNetwork(backbone, weights, device, dtype)
    with hub.unpack_files(weights) as directory:
        model = _load_model(directory, str(backbone), local_files_only=True)
    if backbone.crop < _get_token_limit(model):
        model.max_seq_length = backbone.crop
    return LibraryNetwork(model, device, dtype)


@lru_cache(1)
def load_sentence_network(backbone: Backbone, device: torch.device, fixed_point: bool) -> BertNetwork | LibraryNetwork:
    """Build the network. The result is memoized, so that a worker reuses it for every shard."""
    return build_sentence_network(backbone, device, select_extraction_dtype(device, fixed_point))


unload = load_sentence_network.cache_clear  # Workers call this hook at the end of the stage.


def download_sentence_model(name: str) -> tuple[Backbone, dict[str, Tensor]]:
    """Return the backbone and the weights of `name`, a repository on huggingface.co or a directory with its files."""
    model = _load_model(name, name, local_files_only=False)
    with hub.translate_library_errors(name):
        reference = LibraryNetwork(model, _CPU, torch.float32)
        width = reference.embed_texts(_PROBE_TEXTS).shape[1]
        token_limit = _get_token_limit(model)
        backbone = Backbone(f"{TEXT}/{hub.shorten_model_name(name)}", "", width, token_limit, token_limit)
        with suppress(InputError, KeyError):  # A KeyError names a weight or a pooling mode.
            return _convert_to_bert(name, backbone, reference)
        files = hub.pack_files(lambda directory: model.save(directory, create_model_card=False))
    return replace(backbone, pooling=LIBRARY_POOLING), files


def _get_token_limit(model: Any) -> int:
    return int(min(model.max_seq_length or 0, UNLIMITED_TOKENS))  # A model without a limit reports infinity or None.


def _load_model(path: str, name: str, local_files_only: bool) -> Any:
    library = hub.import_optional("sentence_transformers", "text", name)
    with hub.translate_library_errors(name):
        model = library.SentenceTransformer(
            path, device="cpu", local_files_only=local_files_only, model_kwargs=hub.MODEL_OPTIONS, **hub.LOAD_OPTIONS
        )
    if model.transformers_model is not None:
        hub.require_native_architecture(model.transformers_model, name)
    return model


def _convert_to_bert(name: str, backbone: Backbone, reference: LibraryNetwork) -> tuple[Backbone, dict[str, Tensor]]:
    """Return the backbone and the weights for `BertNetwork`. Raise `InputError` unless it reproduces `reference`."""
    model = reference.model
    modules = [type(module).__name__ for module in model]
    is_plain = modules in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    config = model.config
    if not is_plain or config.model_type != "bert" or config.hidden_act != "gelu":
        raise InputError(f"{name} is not a BERT model with only pooling and normalization")
    settings = {"heads": config.num_attention_heads, "epsilon": config.layer_norm_eps, "unit": "Normalize" in modules}
    state = load_file(hub.fetch_model_file(name, "model.safetensors"))
    weights = {key.removeprefix("bert."): tensor for key, tensor in state.items()}
    weights[TOKENIZER_FILE] = hub.pack_bytes(hub.fetch_model_file(name, TOKENIZER_FILE).read_bytes())
    weights[SETTINGS_FILE] = hub.pack_bytes(json.dumps(settings).encode())
    backbone = replace(backbone, pooling=_BERT_POOLING_MODES[model[1].pooling_mode])
    network = BertNetwork(backbone, weights, _CPU, torch.float32)
    if backbone.width != config.hidden_size or not _has_same_tokens(network, reference):
        raise InputError(f"The library changes the tokens or the width of {name}")
    actual = torch.from_numpy(network(np.array(_PROBE_TEXTS, object))).float()
    if not torch.allclose(actual, reference.embed_texts(_PROBE_TEXTS), rtol=1e-3, atol=1e-5):
        raise InputError(f"The library computes other vectors for {name}")
    return backbone, weights


def _has_same_tokens(network: BertNetwork, reference: LibraryNetwork) -> bool:
    """Compare the tokens of every character below the surrogates, of the added tokens, and of a truncated text."""
    characters = (" ".join(map(chr, range(start, start + 64))) for start in range(0, 0xD800, 64))
    added_tokens = " ".join(reference.model.tokenizer.get_added_vocab())
    texts = [*_PROBE_TEXTS, *characters, added_tokens, " ".join(map(str, range(network.backbone.crop)))]
    inputs = reference.model.preprocess(texts, prompt=reference.prompt)
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return network.tokenize_texts(texts) == [token_ids[mask > 0].tolist() for token_ids, mask in rows]
