"""A BERT encoder without padding, which is faster than sentence-transformers and does not import it."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tasks.encoders.backbone import Backbone
from tasks.encoders.hub import import_optional

# These two files are stored among the weights, as uint8 tensors.
TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "settings.json"
_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 1 << 16}  # On a CPU, the activations should fit in the cache.
_MAX_CHARACTERS_PER_TOKEN = 64  # Before tokenization, a text is truncated to this multiple of the token limit.
# The linear layers of a transformer layer. The weights in one tuple are concatenated into one product.
_LINEAR_LAYERS = (
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    ("attention.output.dense",),
    ("intermediate.dense",),
    ("output.dense",),
)


class BertNetwork:
    """Texts are sorted by length and concatenated, and those of equal length share attention calls.

    Only the products run in `dtype`. Sums and normalization in bfloat16 would cost too much precision.
    """

    batch_size = 4096
    prompt = ""

    def __init__(self, backbone: Backbone, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype):
        self.backbone = backbone
        self.device = device
        self.dtype = dtype
        self.settings = json.loads(weights[SETTINGS_FILE].numpy().tobytes())
        truncation = {"max_length": backbone.crop, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
        self.tokenizer_config = json.loads(weights[TOKENIZER_FILE].numpy().tobytes())
        self.tokenizer_config |= {"padding": None, "truncation": truncation}
        tokenizers = import_optional("tokenizers", "text", str(backbone))
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self.tokenizer_config))
        # tokenizers has no `compile` before version 1, and transformers pins those versions.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.weights = {key: tensor.to(device).float() for key, tensor in weights.items() if tensor.is_floating_point()}
        layer_count = len({match[1] for key in weights if (match := re.match(r"encoder\.layer\.(\d+)", key))})
        self.layers = {
            prefix: [self._build_linear(prefix, names) for names in _LINEAR_LAYERS]
            for prefix in (f"encoder.layer.{index}." for index in range(layer_count))
        }

    @torch.inference_mode()
    def __call__(self, texts: NDArray[np.object_], /) -> NDArray[np.float16]:
        """Map strings [texts] to features [texts, width]."""
        tokens = self.tokenize_texts(texts)
        order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        batch_indices = np.cumsum([len(tokens[row]) for row in order]) // _TOKENS_PER_BATCH[self.device.type]
        features = np.empty((len(tokens), self.backbone.width), np.float16)
        for rows in np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1):
            features[rows] = self._embed_sequences([tokens[row] for row in rows]).half().cpu().numpy()
        return features

    def tokenize_texts(self, texts: Iterable[str]) -> list[list[int]]:
        """Return the token ids of each text, up to the model's limit."""
        truncated = [text[: _MAX_CHARACTERS_PER_TOKEN * self.backbone.crop] for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch(truncated)]

    def embed_padded(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Return the vectors of padded token sequences [texts, tokens]."""
        attention_mask = mask[:, None, None] > 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        x = self._apply_layers(token_ids, positions, lambda x: self._apply_attention(x, attention_mask))
        weights = mask if self.backbone.pooling == "mean" else mask * (positions == 0)
        pooled = (x * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
        return functional.normalize(pooled) if self.settings["unit"] else pooled

    def serialize_tokenizer(self) -> str:
        """Return the JSON of the tokenizer that produces the input of `embed_padded`."""
        padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": ""}
        return json.dumps(self.tokenizer_config | {"padding": padding})

    def _embed_sequences(self, sequences: list[list[int]]) -> Tensor:
        """Return the embeddings of token sequences that are sorted by length."""
        shapes = [(len(list(group)), length) for length, group in itertools.groupby(map(len, sequences))]
        sizes = [text_count * length for text_count, length in shapes]
        token_ids = torch.tensor([token for tokens in sequences for token in tokens], device=self.device)
        positions = torch.tensor([index for tokens in sequences for index in range(len(tokens))], device=self.device)

        def split_groups(x: Tensor) -> list[Tensor]:
            return [group.unflatten(0, shape) for group, shape in zip(x.split(sizes), shapes, strict=True)]

        def attend(x: Tensor) -> Tensor:
            return torch.cat([self._apply_attention(group).flatten(0, 1) for group in split_groups(x)])

        outputs = split_groups(self._apply_layers(token_ids, positions, attend))
        pooled = torch.cat([group.mean(1) if self.backbone.pooling == "mean" else group[:, 0] for group in outputs])
        return functional.normalize(pooled) if self.settings["unit"] else pooled

    def _apply_layers(self, token_ids: Tensor, positions: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        word, position, token_type = (
            self.weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        x = self._apply_layer_norm(word[token_ids] + position[positions] + token_type[0], "embeddings.")
        for prefix, (query_key_value, project, expand, reduce) in self.layers.items():
            x = self._apply_layer_norm(x + project(attend(query_key_value(x))), f"{prefix}attention.output.")
            x = self._apply_layer_norm(x + reduce(functional.gelu(expand(x))), f"{prefix}output.")
        return x

    def _apply_attention(self, projections: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map [texts, tokens, 3 * width] to [texts, tokens, width]."""
        heads = projections.view(*projections.shape[:2], 3, self.settings["heads"], -1)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)

    def _apply_layer_norm(self, x: Tensor, prefix: str) -> Tensor:
        weight, bias = (self.weights[f"{prefix}LayerNorm.{name}"] for name in ("weight", "bias"))
        return functional.layer_norm(x, weight.shape, weight, bias, self.settings["epsilon"])

    def _build_linear(self, prefix: str, names: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        weight = torch.cat([self.weights.pop(f"{prefix}{name}.weight") for name in names])
        bias = torch.cat([self.weights.pop(f"{prefix}{name}.bias") for name in names])
        if self.dtype != torch.int16:
            weight = weight.to(self.dtype)
            bias = bias.to(self.dtype)
            return lambda x: functional.linear(x.to(self.dtype), weight, bias)
        from tasks.kernels.products import matmul

        return lambda x: matmul(x, weight.T).add_(bias)
