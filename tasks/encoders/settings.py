"""Validation of the `images` settings, and their resolution to a `Backbone`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from codebooks import InputError
from codebooks.errors import format_items
from tasks.encoders.backbone import (
    BACKBONE_WEIGHTS_FILE,
    LAST_LAYER_TAPS,
    PIXELS,
    RESNET50,
    TEXT,
    UNLIMITED_TOKENS,
    Backbone,
)
from tasks.encoders.options import ImageOptions
from tasks.encoders.transforms import CENTRE_VIEW, MIRROR_VIEW
from tasks.storage import files
from tasks.storage.locks import record_cache_use
from tasks.storage.paths import StoragePath, get_local_path, parse_storage_path

_FORMAT_VERSION = 1
_CONVERTER_VERSION = 2  # A new version converts named models again.
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
_IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MODEL_FILES = ("modules.json", *_IMAGE_PROCESSOR_FILES, "config.json")  # The first that exists selects the library.
_MIN_TOKENS = 8
_MIN_SIDE = 8
_MAX_SIDE = 2048
_DEFAULT_TAPS = (12, 15)  # The last units of the third and the fourth stage of ResNet-50.


@dataclass(frozen=True)
class ImageSettings(ImageOptions):
    """The backbone, the input size and the augmented views."""

    def __post_init__(self) -> None:
        for name in self.backbone_names:
            parse_storage_path(name)  # Rejects a URL with credentials before any message can repeat it.
        names = self.backbone_names  # The flag gives a list, but one name is stored as a string.
        object.__setattr__(self, "backbone", names if len(names) > 1 else next(iter(names), None))
        for name, side in (("size", self.size), ("resize", self.resize)):
            if side is not None and not _MIN_SIDE <= side <= _MAX_SIDE:
                raise InputError(f"`images.{name}` must be from {_MIN_SIDE} to {_MAX_SIDE}, not {side}")
        last_unit = LAST_LAYER_TAPS[0]
        if not all(tap.isdecimal() and int(tap) <= last_unit for tap in self._tap_tokens):
            raise InputError(f"`images.taps` must list units from 0 to {last_unit}, as in 12,15, not {self.taps!r}")
        if self.max_tokens is not None and self.max_tokens < _MIN_TOKENS:
            raise InputError(f"`images.max_tokens` must be at least {_MIN_TOKENS}, not {self.max_tokens}")
        if self.views < 0:
            raise InputError(f"`images.views` must be at least 0, not {self.views}")
        if self.bits is not None and not 8 <= self.bits <= 16:
            raise InputError(f"`images.bits` must be from 8 to 16, not {self.bits}")

    @property
    def backbone_names(self) -> tuple[str, ...]:
        """The values of `backbone`. A string that is not a path may separate them with commas."""
        if not isinstance(self.backbone, str):
            return tuple(self.backbone or ())
        is_path = "," in self.backbone and ("@" in self.backbone or Path(self.backbone).exists())  # @: credentials
        return (self.backbone,) if is_path else tuple(filter(None, self.backbone.split(",")))

    @property
    def view_names(self) -> list[str]:
        """The views that training cycles through. The list is empty if training uses only the centre crop."""
        return [CENTRE_VIEW, MIRROR_VIEW] * self.flip + [f"random-{number}" for number in range(1, self.views + 1)]

    @property
    def specifies_backbone(self) -> bool:
        """Whether the user set the backbone or one of its parameters."""
        return bool(self.backbone or self.size or self.resize or self._tap_tokens or self.pooling or self.max_tokens)

    @property
    def _tap_tokens(self) -> list[str]:
        return [] if self.taps is None else [token.strip() for token in str(self.taps).split(",")]

    def split_text_backbone(self, cache: StoragePath) -> tuple["ImageSettings", Backbone | None]:
        """Return the settings for images, and the sentence model that is combined with a table's other features."""
        if not self.combine:
            return self, None
        imported = {
            name: _import_backbone(name, self.size, cache)
            for name in self.backbone_names
            if name not in (RESNET50, PIXELS)
        }
        text_names = [name for name, backbone in imported.items() if backbone.modality == TEXT]
        if len(text_names) != 1:
            return self, None
        image_names = tuple(name for name in self.backbone_names if name not in text_names)
        return replace(self, backbone=image_names, max_tokens=None), self._limit_tokens(imported[text_names[0]])

    def resolve_backbone(self, cache: StoragePath, image_size: int | None = None, last_layer: bool = False) -> Backbone:
        """Return the backbone that these settings select.

        Custom weights are imported into `cache`. `image_size` is the default input size of a head that reads raw
        pixels, and `last_layer` is whether the head defaults to the features of only the last layer.
        """
        if isinstance(self.backbone, tuple):
            raise InputError(
                f"`images.backbone` has {format_items(self.backbone)}. Only training with `images.combine=true` takes "
                "two, one for images and one for text"
            )
        name = self.backbone or (PIXELS if image_size else RESNET50)
        if image_size and name != PIXELS:
            raise InputError(f"This head reads raw pixels, so it is incompatible with the backbone {name}")
        if name == PIXELS:
            crop = self.size or image_size or 32
            backbone = Backbone(PIXELS, PIXELS, 3 * crop**2, self.resize or crop, crop)
        else:
            backbone = Backbone() if name == RESNET50 else _import_backbone(name, self.size, cache)
            if backbone.name == RESNET50:
                backbone = self._apply_taps(backbone, LAST_LAYER_TAPS if last_layer else _DEFAULT_TAPS)
            crop = self.size or backbone.crop
            backbone = replace(backbone, crop=crop, resize=self.resize or backbone.resize * crop // backbone.crop)
        if backbone.name != RESNET50 and (self._tap_tokens or self.pooling):
            raise InputError(f"`images.taps` and `images.pooling` require a ResNet-50, not {name}")
        if backbone.modality == TEXT and (self.size or self.resize or self.view_names):
            raise InputError(f"{name} encodes text, so the settings for the image size and views do not apply")
        if backbone.resize < backbone.crop:
            raise InputError(f"`images.resize` must be at least the crop size {backbone.crop}, not {backbone.resize}")
        return self._limit_tokens(backbone)

    def _limit_tokens(self, backbone: Backbone) -> Backbone:
        if self.max_tokens is None:
            return backbone
        if backbone.modality != TEXT:
            raise InputError("`images.max_tokens` requires a sentence model as `images.backbone`")
        if backbone.crop in (0, UNLIMITED_TOKENS):
            raise InputError(f"`images.max_tokens` does not apply to {backbone}, which cannot truncate a text")
        if self.max_tokens > backbone.crop:
            raise InputError(f"`images.max_tokens` is {self.max_tokens}, but {backbone} allows at most {backbone.crop}")
        return replace(backbone, crop=self.max_tokens, resize=self.max_tokens)

    def _apply_taps(self, backbone: Backbone, default_taps: tuple[int, ...]) -> Backbone:
        """Set the taps. The last layer alone keeps the crop of pretraining; with other taps no border is cropped."""
        taps = tuple(map(int, self._tap_tokens)) or default_taps
        if taps == LAST_LAYER_TAPS:
            return backbone.with_taps(taps, self.pooling or "mean")
        return replace(backbone.with_taps(taps, self.pooling or "centre"), resize=backbone.crop)


def is_weights_file(backbone: str) -> bool:
    """Return whether a value of `images.backbone` is a file path, as opposed to a model name."""
    return backbone.lower().endswith(_WEIGHTS_SUFFIXES) or Path(backbone).is_file()


def is_model_directory(backbone: str) -> bool:
    """Return whether a value of `images.backbone` is the directory of a Hugging Face model."""
    return any(Path(backbone, name).is_file() for name in _MODEL_FILES)


def _import_backbone(name: str, size: int | None, cache: StoragePath) -> Backbone:
    """Convert a weights file or a hub model once into the cache, which every worker can read."""
    if is_weights_file(name):
        key = files.compute_file_digest(parse_storage_path(name))
    else:
        name = name.removeprefix("timm/").removeprefix("timm:")
        key = files.compute_fingerprint(name, size, _CONVERTER_VERSION, _list_file_versions(Path(name)))
    item_name = f"backbones-v{_FORMAT_VERSION}/{files.compute_fingerprint(key)}"
    record_cache_use(cache, [item_name])
    manifest_path = files.create_directory(cache / item_name) / "backbone.json"
    if not manifest_path.exists():
        backbone = _convert_weights(name, size, manifest_path.parent)
        files.write_json(manifest_path, {"format_version": _FORMAT_VERSION, **backbone.to_json()})
    return Backbone.from_json(files.read_manifest(manifest_path, _FORMAT_VERSION), manifest_path.parent)


def _list_file_versions(directory: Path) -> list[tuple[str, int, int, int]]:
    """Identify the files of a local model, which may have been overwritten. Other directories have none."""
    if not is_model_directory(str(directory)):
        return []
    paths = sorted(path for child in directory.resolve().glob("[!.]*") for path in (child, *child.rglob("*")))
    stats = {str(path): path.stat() for path in paths if path.is_file()}
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]


def _convert_weights(name: str, size: int | None, directory: StoragePath) -> Backbone:
    """Write the weights of `name` to `directory`, and return a backbone whose `source` is their fingerprint."""
    from safetensors.torch import save

    from tasks.encoders.checkpoints import read_resnet50
    from tasks.encoders.hub import fetch_model_file
    from tasks.encoders.image_network import download_timm_model
    from tasks.encoders.sentence_network import download_sentence_model
    from tasks.encoders.transformers_network import download_transformers_model

    if is_weights_file(name):
        backbone, weights = read_resnet50(get_local_path(parse_storage_path(name)))
    elif not (re.fullmatch(r"[\w.-]+/[\w.-]+", name) or Path(name).is_dir()):
        backbone, weights = download_timm_model(name, size)
    elif fetch_model_file(name, *_MODEL_FILES).name in _IMAGE_PROCESSOR_FILES:
        backbone, weights = download_transformers_model(name, size)
    else:
        backbone, weights = download_sentence_model(name)
    backbone = replace(backbone, source="", directory=directory)
    with files.write_atomically(directory / BACKBONE_WEIGHTS_FILE) as partial_path:
        partial_path.write_bytes(save({key: tensor.contiguous().clone() for key, tensor in weights.items()}))
    weights_digest = files.compute_file_digest(backbone.fetch_weights_file())
    return replace(backbone, source=files.compute_fingerprint(backbone.to_json(), weights_digest))
