"""The description of a backbone: its network, its preprocessing parameters and the location of its weights."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from codebooks import InputError
from tasks.storage.paths import StoragePath, get_local_path

RESNET50 = "resnet50"
PIXELS = "pixels"
TEXT = "text"
TRANSFORMERS = "transformers"
LIBRARY_POOLING = "library"  # The pooling of a text backbone that sentence-transformers runs.
LARGE_NATIVE_SIZE = 512
UNLIMITED_TOKENS = 2**31  # The `crop` of a text backbone that reads texts of any length.
BACKBONE_WEIGHTS_FILE = "backbone.safetensors"  # Stored next to a manifest, except for the default weights.
RESNET50_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # (inner channels, bottleneck units)
_UNIT_WIDTHS = [4 * channels for channels, unit_count in RESNET50_STAGES for _ in range(unit_count)]
LAST_LAYER_TAPS = (len(_UNIT_WIDTHS) - 1,)

_DEFAULT_REPOSITORY = "timm/resnet50.tv_in1k"  # torchvision's IMAGENET1K_V1 weights
_DEFAULT_REVISION = "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"
_DEFAULT_SOURCE = f"{_DEFAULT_REPOSITORY}@{_DEFAULT_REVISION}"
_DEFAULT_WEIGHTS_BYTES = 102_469_840
_TYPICAL_TOKEN_COUNT = 16
_SERVING_PACKAGES = {
    RESNET50: ("torch", "torchvision", "huggingface_hub"),
    PIXELS: ("torch",),
    "timm": ("torch", "torchvision", "timm"),
    TRANSFORMERS: ("torch", "torchvision", "transformers"),
    TEXT: ("torch", "tokenizers"),
}
# JSON omits these values, so that fingerprints that predate the fields stay valid.
_OMITTED_DEFAULTS = {"bits": 16, "taps": LAST_LAYER_TAPS, "pooling": "mean"}


@dataclass(frozen=True)
class Backbone:
    """A pretrained network and the preprocessing of its input."""

    name: str = RESNET50  # Or PIXELS (no network), "timm/ARCHITECTURE", "transformers/REPOSITORY" or "text/REPOSITORY".
    source: str = _DEFAULT_SOURCE  # Identifies the weights, and the fields from `interpolation` to `std`.
    width: int = 2048
    resize: int = 256  # The length of the shorter side, or of both sides with `squash`.
    crop: int = 224  # For text, the maximum token count.
    interpolation: str = "bilinear"
    squash: bool = False
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    directory: StoragePath = field(default=Path(), compare=False)  # Contains BACKBONE_WEIGHTS_FILE.
    bits: int = 16  # The effective bit depth of 16-bit image files.
    taps: tuple[int, ...] = LAST_LAYER_TAPS  # The ResNet-50 units whose outputs are pooled, ascending.
    pooling: str = "mean"  # Or "centre", which gives the highest weight to the centre of the image.

    @classmethod
    def from_json(cls, metadata: dict[str, Any], directory: StoragePath) -> Self:
        """Parse the output of `to_json`. Custom weights are expected in `directory`."""
        values: dict[str, Any] = {
            "std" if key == "deviation" else key: tuple(value) if isinstance(value, list) else value
            for key, value in metadata.items()
        }
        return cls(**values, directory=directory.absolute())

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which is also an input of fingerprints."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}
        return {
            "deviation" if name == "std" else name: value
            for name, value in values.items()
            if value != _OMITTED_DEFAULTS.get(name)
        }

    def with_taps(self, taps: Iterable[int], pooling: str) -> Self:
        """Return a copy whose features are the pooled outputs of the ResNet-50 units `taps`."""
        taps = tuple(sorted(set(taps)))
        return replace(self, taps=taps, pooling=pooling, width=sum(_UNIT_WIDTHS[tap] for tap in taps))

    @property
    def tap_widths(self) -> list[int]:
        """The feature count of each tap, in concatenation order."""
        return [_UNIT_WIDTHS[tap] for tap in self.taps] if self.name == RESNET50 else [self.width]

    @property
    def modality(self) -> str:
        """The input type: "text" or "images"."""
        return TEXT if self.name.startswith(f"{TEXT}/") else "images"

    @property
    def serving_packages(self) -> tuple[str, ...]:
        """The distributions that the forward pass imports."""
        libraries = ("transformers", "sentence-transformers") if self.pooling == LIBRARY_POOLING else ()
        return *_SERVING_PACKAGES[self.name.partition("/")[0]], *libraries

    @property
    def identity(self) -> str:
        """The cache key. Any change to the output of `load_pixels` requires a new `pixels` version."""
        depth = f" bits={self.bits}" if self.bits < 16 else ""
        taps = "" if self._is_last_layer else f" taps={self.taps} pooling={self.pooling}"
        return f"{self.source} resize={self.resize} crop={self.crop} pixels=v1{depth}{taps}"

    @property
    def has_custom_weights(self) -> bool:
        """Whether the backbone has weights other than the default ResNet-50 weights."""
        return self.source not in (_DEFAULT_SOURCE, PIXELS)

    @property
    def download_bytes(self) -> int:
        """The size of the weights that a model requires but does not contain."""
        return _DEFAULT_WEIGHTS_BYTES if self.source == _DEFAULT_SOURCE else 0

    @property
    def _is_last_layer(self) -> bool:
        return (self.taps, self.pooling) == (LAST_LAYER_TAPS, "mean")

    def __str__(self) -> str:
        if self.modality == TEXT:
            return self.name.removeprefix(f"{TEXT}/")
        weights = f" with weights {self.source[:8]}" if self.name == RESNET50 and self.has_custom_weights else ""
        depth = f" of {self.bits} bits" if self.bits < 16 else ""
        taps = "" if self._is_last_layer else f", taps {','.join(map(str, self.taps))} with {self.pooling} pooling"
        name = self.name.removeprefix(f"{TRANSFORMERS}/")
        return f"{name}{weights} at {self.crop} of {self.resize} pixels{depth}{taps}"

    def estimate_flops(self) -> float:
        """Estimate the operations of one forward pass from the size of the weights file, without loading torch.

        Each weight is applied at every position: a token, a patch, or about 16 x 16 pixels of a convolutional network.
        A vision transformer's attention adds a term that is quadratic in the number of patches.
        """
        if self.name == PIXELS:
            return 0
        weight_bytes = _DEFAULT_WEIGHTS_BYTES
        if self.has_custom_weights:
            with suppress(FileNotFoundError):  # `require_weights` reports that.
                weight_bytes = (self.directory / BACKBONE_WEIGHTS_FILE).stat().st_size
        flops_per_position = 2 * weight_bytes / 4
        if self.modality == TEXT:
            return flops_per_position * _TYPICAL_TOKEN_COUNT
        if self.name.startswith(f"{TRANSFORMERS}/") and (config := self._read_vision_transformer_config()):
            position_count: float = (self.crop / config["patch_size"]) ** 2
            attention_flops: float = 4 * position_count * config["hidden_size"] * config["num_hidden_layers"]
            return (flops_per_position + attention_flops) * position_count
        patch = re.search(r"patch(\d\d)", self.name) or re.search(r"vit.*patch(\d)", self.name)
        position_count = (self.crop / (int(patch[1]) if patch else 16)) ** 2
        attention_factor = 1 + position_count / (6 * self.width) if patch else 1
        return flops_per_position * position_count * attention_factor

    def _read_vision_transformer_config(self) -> dict[str, Any] | None:
        """Return the stored config.json of a transformers model, if it has global attention over square patches."""
        with suppress(FileNotFoundError, SafetensorError), safe_open(self.fetch_weights_file(), "numpy") as file:
            config: dict[str, Any] = json.loads(file.get_tensor("config.json").tobytes())
            keys = ("patch_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
            return config if all(isinstance(config.get(key), int) for key in keys) else None
        return None

    def fetch_weights_file(self) -> Path:
        """Return the local path of the weights, downloading them if necessary."""
        path = self.directory / BACKBONE_WEIGHTS_FILE
        if self.has_custom_weights or (self.directory != Path() and path.exists()):
            return get_local_path(path)
        return _fetch_default_weights()

    def require_weights(self) -> None:
        """Fetch the weights, or raise `InputError` if they are unavailable."""
        if self.name != PIXELS and not self.fetch_weights_file().exists():
            raise InputError(f"The backbone weights file {self.fetch_weights_file()} is missing")


def create_download_error(description: str, error: Exception) -> InputError:
    """Return the error for a failed download of the files `description` from the Hugging Face hub."""
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return InputError(
        f"The pretrained {description} are not in the Hugging Face cache and could not be downloaded: {cause} "
        "Without network access, set HF_HOME to a copy of a cache that contains them."
    )


def _fetch_default_weights() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # hf_hub_download sends telemetry to the hub even if the file is cached.
    cached_path = try_to_load_from_cache(_DEFAULT_REPOSITORY, "model.safetensors", revision=_DEFAULT_REVISION)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(_DEFAULT_REPOSITORY, "model.safetensors", revision=_DEFAULT_REVISION, token=False))
    except Exception as error:
        raise create_download_error(f"ResNet-50 weights ({_DEFAULT_REPOSITORY} on huggingface.co)", error) from None
