"""The frozen, validated settings of one run, merged from a config file, keywords and dotted overrides."""

import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from pydantic import PlainValidator

from codebooks import Codebook, InputError, MatrixCodebook, write_csv
from codebooks.decoding.decoder import AUTO_DECODER, DECODERS, DEFAULT_DECODER
from codebooks.decoding.fitted import FITTED_DECODER
from codebooks.designs.registry import DEFAULT_CODE
from codebooks.errors import format_items, require_choice
from orchestrator.config.credentials import REDACTED, get_public_address
from orchestrator.config.options import KEYS_BY_KEYWORD, OPTIONS, RunOptions
from orchestrator.config.parsing import parse_settings
from orchestrator.config.sections import (
    ONE_VS_REST,
    CodeSettings,
    ComputeSettings,
    DataSettings,
    HeadSettings,
    TrackingSettings,
)
from tasks.datasets.schema import Schema
from tasks.encoders.settings import ImageSettings, is_weights_file
from tasks.heads import CUSTOM_NETWORK_HEAD, DEFAULT_SPARSE_HEAD, DEFAULT_TRELLIS_HEAD, ESTIMATOR_HEAD
from tasks.heads.base import MIN_WIDE_FEATURES
from tasks.preprocessing.categories import MAX_ENCODING_WIDTH
from tasks.storage.files import compute_fingerprint, create_directory, get_default_cache_directory, write_atomically
from tasks.storage.migrations import upgrade_settings
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path

BASELINE_TIME_RATIO = 2  # The default `baseline_seconds`, divided by the estimated time of the heads.
_MAX_DENSE_TAG_FEATURES = 2048  # Up to this many sparse features, dense heads are more accurate on multi-label data.
_MODEL_FILES = ("modules.json", "config.json")  # of sentence-transformers and transformers model directories
_MAX_DENSE_EMBEDDING_CLASSES = 2000  # for text with a sentence model
_MAX_COLUMNS_BESIDE_TEXT = 4  # for sparse heads, if a target encoding of the text could not keep the classes apart
_TAG_DECODERS = ("logistic", "exponential", "squared-hinge")


@dataclass(frozen=True, kw_only=True)
class Experiment(RunOptions):
    """All settings of one run."""

    data: DataSettings
    images: ImageSettings = field(default_factory=ImageSettings)
    code: CodeSettings = field(default_factory=CodeSettings)
    head: Annotated[HeadSettings, PlainValidator(HeadSettings.parse)] = field(default_factory=HeadSettings)
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    def __post_init__(self) -> None:
        require_choice("decoder", self.decoder or AUTO_DECODER, [AUTO_DECODER, *DECODERS])
        if self.decoder == FITTED_DECODER and self.data.validation == 0:
            raise InputError(f"`decoder={FITTED_DECODER}` needs validation rows, but `data.validation` is 0")
        if self.baseline_seconds is not None and not self.baselines:
            raise InputError("`baseline_seconds` requires `baselines=true`")
        if self.baselines and self.data.validation == 0:
            raise InputError("`baselines` needs validation rows for tuning, but `data.validation` is 0")

    def resolve_defaults(self, schema: Schema, class_count: int = 0) -> "Experiment":
        """Return a copy in which the head, the code and the decoder are named, for data with this schema."""
        code = self.code.name or ("trellis" if self.code.width else DEFAULT_CODE if self.code.columns else None)
        head = self.head
        if not head.name:
            head = head.with_name(_choose_sparse_head(schema, code, class_count) or head.choose_dense_head())
        code = self._choose_multi_label_code(head) if schema.has_tags else code or head.spec.default_code
        decoder = head.spec.get_default_decoder(code) if self.decoder in (None, AUTO_DECODER) else self.decoder
        if schema.has_tags and decoder == AUTO_DECODER:
            decoder = DEFAULT_DECODER
        data = self.data
        if data.folds is None and not head.spec.uses_folds(head.overrides):
            data = replace(data, folds=0)
        return replace(self, data=data, head=head, code=replace(self.code, name=code), decoder=decoder)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of a config file that repeats the run, with absolute paths and without secrets."""
        tree: dict[str, Any] = json.loads(json.dumps(self, default=_serialize_value))
        for section, name in (("code", "name"), ("code", "grow"), ("images", "backbone")):
            tree[section][name] = make_path_absolute(f"{section}.{name}", tree[section][name])
        for section, name in (("tracking", "uri"), ("compute", "address")):
            address = get_public_address(tree[section][name] or "")
            tree[section][name] = None if not address or address.endswith(REDACTED) else address
        return tree

    def _choose_multi_label_code(self, head: HeadSettings) -> str:
        """Return the code for multi-label data, and reject the settings that require a single label."""
        code = self.code.name or ("tree" if self.code.width or head.spec.input_format.is_sparse else ONE_VS_REST)
        if code not in (ONE_VS_REST, "tree") or (self.code.columns and not self.code.name):
            raise InputError(f"multi-label data requires `code.name={ONE_VS_REST}` or tree, and no `code.columns`")
        if head.overrides.get("balance") or head.overrides.get("prune_loss"):
            raise InputError("multi-label data does not support `head.balance` or `head.prune_loss`")
        if self.decoder not in (None, AUTO_DECODER, *_TAG_DECODERS):
            raise InputError(f"multi-label data requires a `decoder` among {format_items(_TAG_DECODERS)}")
        return code


def build_experiment(**options: Any) -> Experiment:
    """Merge and validate the arguments of `build_settings_tree`."""
    return parse_settings(Experiment, build_settings_tree(**options))


def build_settings_tree(config: PathLike | None = None, **options: Any) -> dict[str, Any]:
    """Return the nested settings of the YAML file `config`, overridden as in `apply_options`."""
    return apply_options(_read_config(parse_storage_path(config)) if config else {}, **options)


def apply_options(
    tree: Mapping[str, Any], settings: Mapping[str, object] | None = None, **keywords: object
) -> dict[str, Any]:
    """Return a copy of `tree` overridden by the API `keywords` that are not None, and then by dotted `settings`."""
    keyword_settings = {KEYS_BY_KEYWORD[keyword]: value for keyword, value in keywords.items() if value is not None}
    return apply_settings(tree, {**keyword_settings, **(settings or {})})


def apply_settings(tree: Mapping[str, Any], settings: Mapping[str, object]) -> dict[str, Any]:
    """Return a copy of `tree` in which the dotted keys of `settings` are set."""
    tree = dict(tree)
    for key, value in _normalize_settings(settings).items():
        section, separator, name = key.partition(".")
        if not separator:
            tree[key] = value
        elif isinstance(tree.get(section) or {}, dict):
            tree[section] = {**(tree.get(section) or {}), name: value}
        else:
            raise InputError(f"{section} is a section: write {section}.KEY, or indent its keys in the config file")
    return tree


def make_path_absolute(key: str, value: Any) -> Any:
    """Return the value of the setting `key`, as an absolute path if it is a path."""
    if key == "images.backbone" and isinstance(value, list):
        return [make_path_absolute(key, name) for name in value]
    is_path = key in OPTIONS and OPTIONS[key].info.is_path
    if key == "code.name":
        is_path = bool(Path(str(value)).suffix)
    elif key == "images.backbone":
        is_path = is_weights_file(str(value)) or any(Path(str(value), name).is_file() for name in _MODEL_FILES)
    return str(parse_storage_path(str(value)).absolute()) if is_path and value is not None else value


def _normalize_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """Convert the objects that the Python API accepts to the settings that they represent."""
    normalized = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
    head = settings.get("head.name")
    if hasattr(head, "forward") or inspect.isfunction(head):
        normalized |= {"head.name": CUSTOM_NETWORK_HEAD, "head.build": head}
    elif not isinstance(head, str | None):
        normalized |= {"head.name": ESTIMATOR_HEAD, "head.estimator": head}
    code = settings.get("code.name")
    if isinstance(code, Codebook | np.ndarray | list):
        normalized["code.name"] = _save_code_to_cache(code, settings.get("compute.cache"))
    if settings.get("code.width") == "auto":
        normalized["code.width"] = None
    return normalized


def _save_code_to_cache(code: Any, cache: Any) -> str:
    """Write an in-memory code to the cache and return its path, so that the run's settings can refer to it."""
    codebook = MatrixCodebook.from_matrix(code.matrix if isinstance(code, Codebook) else code)
    cache_directory = parse_storage_path(cache) if cache else get_default_cache_directory()
    directory = create_directory(cache_directory.absolute() / "codes-v1")
    path = directory / f"{compute_fingerprint(codebook.matrix.tolist())}.csv"
    with write_atomically(path) as temporary_path:
        write_csv(codebook, temporary_path)
    return str(path)


def _choose_sparse_head(schema: Schema, code: str | None, class_count: int) -> str | None:
    """Return None where dense heads are more accurate: for few sparse features, or text with other features."""
    if not schema.sparse or schema.width < MIN_WIDE_FEATURES or schema.image_column:
        return None
    if schema.embeddings and class_count <= _MAX_DENSE_EMBEDDING_CLASSES:
        return None
    other_column_count = len(schema.names or ()) - schema.text_column_count
    is_mostly_text = other_column_count <= _MAX_COLUMNS_BESIDE_TEXT and class_count > MAX_ENCODING_WIDTH
    if schema.text_column_count and not (schema.is_text_only or is_mostly_text or schema.embeddings):
        return None
    if schema.has_tags:
        return DEFAULT_SPARSE_HEAD if schema.width > _MAX_DENSE_TAG_FEATURES else None
    return DEFAULT_TRELLIS_HEAD if code == "trellis" else DEFAULT_SPARSE_HEAD


def _serialize_value(value: object) -> object:
    if isinstance(value, HeadSettings):
        return value.to_dict()
    if isinstance(value, StoragePath):
        return str(value.absolute())
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"{value.__module__}.{value.__qualname__}"
    return vars(value) if is_dataclass(value) else " ".join(str(value).split())


def _read_config(path: StoragePath) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except yaml.MarkedYAMLError as error:  # Its text quotes the line, which may contain a password.
        line_number = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}: not valid YAML (line {line_number}: {error.problem})") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())})") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a config file must be a YAML mapping, but this is a {type(tree).__name__}")
    if path.name == "settings.yaml" and (path.parent / "run.json").exists():  # An earlier release may have stored it.
        tree = upgrade_settings(tree)
    return {key: value for key, value in tree.items() if value is not None}
