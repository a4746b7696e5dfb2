"""The `cnn`, `resnet18` and `network` heads, which train a separate torch module for each column."""

import inspect
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, override

import numpy as np

from codebooks import InputError
from tasks.heads.base import ConfigBinding, CostModel, DataShape, InputFormat, SettingValues
from tasks.heads.datatypes import TRUST_HINT, Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.heads.gradient.definitions import (
    GradientConfig,
    GradientCostModel,
    GradientTrainer,
    PublishedConfig,
    PublishedRecipe,
)
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.preprocessing.vectors import PixelShape, infer_pixel_shape
from tasks.storage.files import remove_path
from tasks.subsets.subset import DatasetSubset

if TYPE_CHECKING:
    from torch import nn

MAX_CIFAR_STEM_SIZE = 64  # up to this side length in pixels, `resnet18` does not downsample in its stem
BUILD_KEY = "(build)"  # among a block's weights: the qualified name of `head.build`, as UTF-8 bytes
LOSS_KEY = "(loss)"  # likewise for `head.loss`


class _NetworkTrainer[Config: GradientConfig](GradientTrainer[Config]):
    worker_module = "tasks.heads.gradient.autograd"
    prefers_gpu_per_column = True
    serving_packages = ("torch", "torchvision")

    def remove_checkpoints(self, request: TrainingRequest) -> None:
        from tasks.heads.gradient.autograd import list_checkpoint_paths

        for path in list_checkpoint_paths(request):
            remove_path(path)


class _PixelTrainer(_NetworkTrainer[PublishedConfig]):
    @staticmethod
    @abstractmethod
    def build_architecture(shape: PixelShape, preprocessor: Preprocessor, output_count: int) -> "nn.Module": ...

    def build_network(self, subset: DatasetSubset, output_count: int) -> "nn.Module":
        return self.build_architecture(infer_pixel_shape(subset.features.schema), subset.preprocessor, output_count)

    def train_softmax(self, subset: DatasetSubset, class_count: int, seed: int, device: str) -> Predictor:
        from tasks.heads.gradient.autograd import train_softmax_network

        return train_softmax_network(self.config, subset, class_count, seed, device)

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.gradient.autograd import compute_two_score_loss, train_column_networks

        build_network = partial(self.build_network, request.subset, 2)
        return train_column_networks(build_network, self.config, request, compute_two_score_loss)

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.gradient.autograd import load_column_networks

        build_network = partial(cls.build_architecture, infer_pixel_shape(heads.schema), heads.preprocessor, 2)
        return load_column_networks(build_network, heads, device)


class _CnnTrainer(_PixelTrainer):
    @staticmethod
    def build_architecture(shape: PixelShape, preprocessor: Preprocessor, output_count: int) -> "nn.Module":
        from tasks.heads.gradient.autograd import build_cnn

        return build_cnn(shape, output_count)


class _Resnet18Trainer(_PixelTrainer):
    @staticmethod
    def build_architecture(shape: PixelShape, preprocessor: Preprocessor, output_count: int) -> "nn.Module":
        from tasks.heads.gradient.autograd import build_resnet18

        return build_resnet18(shape, preprocessor, output_count, max(shape.height, shape.width) <= MAX_CIFAR_STEM_SIZE)


class _PixelCostModel(GradientCostModel[PublishedConfig]):
    parameter_count: ClassVar[int]  # at the default image size
    pixel_flops: ClassVar[float]
    pixel_bytes: ClassVar[float]

    def count_working_values(self, feature_count: int) -> float:
        return math.inf  # makes each column its own block

    def count_stored_values(self, feature_count: int) -> int:
        return self.parameter_count

    def estimate_row_cost(self, feature_count: int) -> tuple[float, float]:
        pixel_count = self.count_pixels(feature_count)
        return self.pixel_flops * pixel_count, self.pixel_bytes * pixel_count

    def count_pixels(self, feature_count: int) -> float:
        """Assume a square image, which is grayscale if `feature_count` is a perfect square and otherwise RGB."""
        return feature_count if math.isqrt(feature_count) ** 2 == feature_count else feature_count / 3


class _CnnCostModel(_PixelCostModel):
    parameter_count = 3_300_000
    pixel_flops = 110e3
    pixel_bytes = 1e3


class _Resnet18CostModel(_PixelCostModel):
    parameter_count = 11_200_000
    pixel_flops = 3.3e6
    pixel_bytes = 25e3

    def count_pixels(self, feature_count: int) -> float:
        pixel_count = super().count_pixels(feature_count)
        return pixel_count if pixel_count <= MAX_CIFAR_STEM_SIZE**2 else pixel_count / 16  # the stem has stride 4


@dataclass(frozen=True, kw_only=True)
class CnnConfig(PublishedConfig):
    """Gupta and Amin's MNIST network, trained from pixels."""

    name = "cnn"
    trainer = ConfigBinding(_CnnTrainer)
    cost_model = ConfigBinding(_CnnCostModel)
    input_format = InputFormat(image_size=28)
    recipe = PublishedRecipe(epochs=50, batch_size=128, learning_rate=0.01, weight_decay=0, milestones=(0.5,))


@dataclass(frozen=True, kw_only=True)
class Resnet18Config(PublishedConfig):
    """Gupta and Amin's CIFAR-10 network, trained from pixels."""

    name = "resnet18"
    trainer = ConfigBinding(_Resnet18Trainer)
    cost_model = ConfigBinding(_Resnet18CostModel)
    input_format = InputFormat(image_size=32)
    recipe = PublishedRecipe(
        epochs=200, batch_size=128, learning_rate=0.1, weight_decay=5e-4, milestones=(0.3, 0.6, 0.8), decay_factor=0.2
    )


class _CustomNetworkTrainer(_NetworkTrainer["CustomNetworkConfig"]):
    def build_network(self, subset: DatasetSubset, output_count: int) -> "nn.Module":
        network: nn.Module = _resolve_callable(self.config.build)(subset.preprocessor.width)
        return network

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.gradient.autograd import compute_margin_loss, load_column_networks, train_column_networks

        subset = request.subset
        build_network = partial(self.build_network, subset, 1)
        compute_loss = partial(compute_margin_loss, _resolve_callable(self.config.loss or None))
        result = train_column_networks(build_network, self.config, request, compute_loss)
        heads = StoredHeads([result.weights], subset.features.schema, subset.preprocessor)
        predictor = load_column_networks(build_network, heads, request.device.name)
        callables = {BUILD_KEY: self.config.build, LOSS_KEY: self.config.loss or ""}
        names = {key: np.frombuffer(_get_qualified_name(value).encode(), np.uint8) for key, value in callables.items()}
        return result._replace(weights=result.weights | names, predictor=predictor)

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.gradient.autograd import load_column_networks

        build_network = partial(_import_if_trusted(heads, BUILD_KEY), heads.preprocessor.width)
        blocks = [{key: block[key] for key in block if key not in (BUILD_KEY, LOSS_KEY)} for block in heads.blocks]
        return load_column_networks(build_network, heads._replace(blocks=blocks), device)

    @classmethod
    def recover_settings(cls, read_heads: Callable[[], StoredHeads]) -> SettingValues:
        heads = read_heads()
        return {"build": _import_if_trusted(heads, BUILD_KEY), "loss": _import_if_trusted(heads, LOSS_KEY)}


class _CustomNetworkCostModel(CostModel["CustomNetworkConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return math.inf  # makes each column its own block


@dataclass(frozen=True, kw_only=True)
class CustomNetworkConfig(GradientConfig):
    """A user-defined torch module and loss. Each is a callable, or its name as "module:name"."""

    build: Any  # maps the feature count to a module that returns one margin per row
    loss: Any  # maps margins and signs to the loss of each row; None selects the logistic loss

    name = "network"
    trainer = ConfigBinding(_CustomNetworkTrainer)
    cost_model = ConfigBinding(_CustomNetworkCostModel)

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        schedule = {"epochs": 20, "batch_size": 128, "learning_rate": 0.003, "weight_decay": 0.01}
        return {"build": None, "loss": None, "balance": 0.0, **schedule}

    @classmethod
    @override
    def validate_settings(cls, overrides: SettingValues) -> None:
        if "build" not in overrides:
            raise InputError("the network head requires `head.build=module:Class`; from Python, pass head=Class")
        for key, value in (("build", overrides["build"]), ("loss", overrides.get("loss") or "")):
            if not isinstance(value, str) and "<" in getattr(value, "__qualname__", "<"):
                raise InputError(f"head.{key}={value!r} cannot be stored: pass a module-level class or function")

    @classmethod
    @override
    def get_identity(cls, settings: SettingValues) -> object:
        """Include the source code, so that editing the network or the loss changes the fingerprint."""
        sources = {key: _get_source(settings[key]) for key in ("build", "loss") if settings.get(key)}
        return cls.name, {**settings, **sources}

    @classmethod
    @override
    def uses_folds(cls, overrides: SettingValues) -> bool:
        return False


def _get_qualified_name(value: Any) -> str:
    return value if isinstance(value, str) else f"{value.__module__}.{value.__qualname__}"


def _resolve_callable(value: Any) -> Any:
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{value} cannot be imported: {error}") from None


def _import_if_trusted(heads: StoredHeads, key: str) -> Any:
    name = heads.blocks[0][key].tobytes().decode()
    if name and not {name, "*"} & set(heads.trusted_names):
        raise InputError(f"the model's heads would run {name}. {TRUST_HINT}")
    return _resolve_callable(name) if name else None


def _get_source(value: Any) -> str:
    with suppress(OSError, TypeError):  # the source is unavailable in a notebook, for example
        return inspect.getsource(_resolve_callable(value))
    return _get_qualified_name(value)
