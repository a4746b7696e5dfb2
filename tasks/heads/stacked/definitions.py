"""The configs, trainers, initial weights and cost models of the `linear`, `mlp` and `paper` heads."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, override

import numpy as np

from codebooks.arrays import Floats
from tasks.heads.base import (
    MIN_WIDE_FEATURES,
    TRIAL_LENGTH_FACTOR,
    ConfigBinding,
    DataShape,
    InputFormat,
    NonNegativeInt,
    SettingValues,
)
from tasks.heads.datatypes import NamedArrays, Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.heads.formulas import build_linear_forward, build_mlp_forward, compute_linear_gain
from tasks.heads.gradient.definitions import (
    GradientConfig,
    GradientCostModel,
    GradientTrainer,
    PublishedConfig,
    PublishedRecipe,
)
from tasks.runtime.executor import StageResources
from tasks.runtime.threads import get_reader_thread_count, map_with_prefetch
from tasks.subsets.subset import DatasetSubset

if TYPE_CHECKING:
    from torch import nn

DEFAULT_COMPONENTS = 512
MAX_PROJECTED_FEATURES = 8192
MIN_AUTO_ROWS = 1000  # on fewer rows, ridge's random units are as accurate as learned ones, and much faster
NARROW_UNITS = 128  # the default on fewer than MIN_WIDE_FEATURES features
MAX_NARROW_WARMUP_STEPS = 250
MIN_UNITS_PER_FEATURE = 4  # with fewer, an `mlp` on a table gains more from units than from epochs
MAX_SOFTMAX_UNITS = 4096
STEP_BYTES_PER_ACTIVATION = 30  # memory traffic per hidden unit and row


@dataclass(frozen=True, kw_only=True)
class _StackedConfig(GradientConfig):
    @property
    @abstractmethod
    def hidden_sizes(self) -> tuple[int, ...]:
        """The unit count of each hidden layer."""


class _StackedTrainer[Config: _StackedConfig](GradientTrainer[Config]):
    worker_module = "tasks.heads.stacked.batched"
    is_thread_safe = True

    @abstractmethod
    def initialize_column(self, feature_count: int, log_odds: float, rng: np.random.Generator) -> NamedArrays:
        """Return one column's initial weights. `log_odds` is that of its positive sign."""

    def initialize_weights(self, request: TrainingRequest) -> NamedArrays:
        """Return the block's initial weights, which depend on neither the device nor the other columns."""
        subset = request.subset
        row_weights = subset.compute_row_weights(self.config.balance)
        side_weights = request.targets.compute_side_weights(subset.labels, row_weights)

        def initialize(column: tuple[tuple[float, float], int]) -> NamedArrays:
            (positive, negative), seed = column
            log_odds = math.log((positive + 1) / (negative + 1))
            return self.initialize_column(subset.preprocessor.width, log_odds, np.random.default_rng(seed))

        columns = list(zip(side_weights, request.column_seeds, strict=True))
        thread_count = get_reader_thread_count()  # in parallel, because a GPU is idle meanwhile
        weights: NamedArrays = {}
        for index, arrays in enumerate(map_with_prefetch(initialize, columns, thread_count, thread_count)):
            weights = weights or {key: np.empty((len(columns), *arrays[key].shape), np.float32) for key in arrays}
            for key, array in arrays.items():
                weights[key][index] = array
        return weights

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.stacked.batched import train_stacked

        layer_count = len(self.config.hidden_sizes)
        # Only large products are worth quantizing.
        is_large = layer_count > 1 or (layer_count == 1 and request.subset.preprocessor.width >= MIN_WIDE_FEATURES)
        return train_stacked(self.initialize_weights, self.config, request, allow_fixed_point=is_large)

    def train_softmax(self, subset: DatasetSubset, class_count: int, seed: int, device: str) -> Predictor:
        from tasks.heads.gradient.autograd import train_softmax_network

        return train_softmax_network(self.config, subset, class_count, seed, device)

    def build_network(self, subset: DatasetSubset, output_count: int) -> "nn.Module":
        from tasks.heads.gradient.autograd import build_perceptron

        return build_perceptron([subset.preprocessor.width, *self.config.hidden_sizes, output_count])


class _StackedCostModel[Config: _StackedConfig](GradientCostModel[Config]):
    def estimate_row_cost(self, feature_count: int) -> tuple[float, float]:
        # Each weight is used in two matrix products, and in a third unless it is in the first layer.
        product_count = 2 if len(self.config.hidden_sizes) < 2 else 2.4
        activation_bytes = STEP_BYTES_PER_ACTIVATION * (sum(self.config.hidden_sizes) + 1)
        return 2 * product_count * self.count_stored_values(feature_count), activation_bytes


class _LinearTrainer(_StackedTrainer["LinearConfig"]):
    formula = staticmethod(build_linear_forward)

    def initialize_column(self, feature_count: int, log_odds: float, rng: np.random.Generator) -> NamedArrays:
        return {"weight": np.zeros(feature_count), "bias": np.array([log_odds])}


class _LinearCostModel(_StackedCostModel["LinearConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return feature_count + 4 * self.config.batch_size

    def count_stored_values(self, feature_count: int) -> int:
        return feature_count + 2


@dataclass(frozen=True, kw_only=True)
class LinearConfig(_StackedConfig):
    """Logistic regression."""

    name = "linear"
    trainer = ConfigBinding(_LinearTrainer)
    cost_model = ConfigBinding(_LinearCostModel)

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        step_count = 1600 if shape.feature_count < MIN_WIDE_FEATURES else 500
        return _get_schedule_defaults(shape, step_count, base_rate=2)

    @property
    @override
    def hidden_sizes(self) -> tuple[int, ...]:
        return ()


class _MlpTrainer(_StackedTrainer["MlpConfig"]):
    formula = staticmethod(build_mlp_forward)

    @classmethod
    def get_resources(cls, column_count: int, feature_count: int) -> StageResources:
        resources = super().get_resources(column_count, feature_count)
        is_narrow = feature_count < MIN_WIDE_FEATURES
        return resources._replace(preload_module="tasks.heads.stacked.narrow") if is_narrow else resources

    def initialize_column(self, feature_count: int, log_odds: float, rng: np.random.Generator) -> NamedArrays:
        unit_count = self.config.hidden
        hidden_weight = _draw_uniform(feature_count, (unit_count + 1, feature_count), rng)
        hidden_bias = _draw_uniform(feature_count, (unit_count + 1, 1), rng)
        hidden_weight[-1] = 0  # the linear path
        hidden_bias[-1] = log_odds / compute_linear_gain(unit_count)
        output_weight = _draw_uniform(unit_count, (1, unit_count), rng)
        return {"hidden_weight": hidden_weight, "hidden_bias": hidden_bias, "weight": output_weight}

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        if request.subset.preprocessor.width >= MIN_WIDE_FEATURES or request.device.is_gpu():
            return super().train_block(request)
        from tasks.heads.stacked.narrow import train_narrow_mlp

        return train_narrow_mlp(self.initialize_weights(request), self.config, request)


class _MlpCostModel(_StackedCostModel["MlpConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        # Each block repeats the projection to principal components, so the estimate then favors larger blocks.
        values_per_unit = 2 * self.config.components or feature_count + 4 * self.config.batch_size
        return (self.config.hidden + 1) * values_per_unit

    def count_stored_values(self, feature_count: int) -> int:
        return (self.config.hidden + 1) * ((self.config.components or feature_count) + 2)


@dataclass(frozen=True, kw_only=True)
class MlpConfig(_StackedConfig):
    """One hidden ReLU layer, in parallel with a linear path."""

    hidden: int
    components: NonNegativeInt

    name = "mlp"
    trainer = ConfigBinding(_MlpTrainer)
    cost_model = ConfigBinding(_MlpCostModel)

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        if shape.feature_count < MIN_WIDE_FEATURES:
            schedule = _get_schedule_defaults(shape, step_count=1600, base_rate=0.6)
            return {"hidden": NARROW_UNITS, "components": 0, **schedule}
        # Few wide rows need little beyond the linear path. Many rows gain more from units than from more components.
        hidden = 16 if shape.has_few_rows else 256 if shape.row_count > 40_000 else 128
        # A backbone's low-variance directions are noise, but a table's may be the ones that separate the classes.
        is_projected = shape.is_encoded and DEFAULT_COMPONENTS < shape.feature_count <= MAX_PROJECTED_FEATURES
        components = DEFAULT_COMPONENTS if is_projected and not shape.has_few_rows else 0
        schedule = _get_schedule_defaults(shape, step_count=240, base_rate=0.6)
        return {"hidden": hidden, "components": components, **schedule}

    @property
    @override
    def hidden_sizes(self) -> tuple[int, ...]:
        return (self.hidden,)

    @override
    def get_max_warmup_steps(self, feature_count: int) -> float:
        return MAX_NARROW_WARMUP_STEPS if feature_count < MIN_WIDE_FEATURES else math.inf

    @classmethod
    @override
    def is_auto_candidate(cls, shape: DataShape) -> bool:
        return shape.row_count >= MIN_AUTO_ROWS and not ((shape.is_encoded or shape.has_tags) and shape.has_few_rows)

    @override
    def create_next_trial(self, overrides: SettingValues, shape: DataShape) -> Self | None:
        if "epochs" in overrides:
            return None
        is_table = shape.feature_count < MIN_WIDE_FEATURES and not shape.is_encoded
        has_default_units = self.hidden == NARROW_UNITS and "hidden" not in overrides
        if is_table and has_default_units and self.hidden < MIN_UNITS_PER_FEATURE * shape.feature_count:
            return replace(self, hidden=2 * self.hidden, epochs=TRIAL_LENGTH_FACTOR * self.epochs // 2)
        return replace(self, epochs=TRIAL_LENGTH_FACTOR * self.epochs)

    @override
    def describe_trial(self) -> str:
        return f"{self.name}, {self.hidden:,} units, {self.epochs:,} epochs"

    @override
    def list_softmax_configs(self, column_count: int) -> Sequence[Self]:
        total_units = min(MAX_SOFTMAX_UNITS, self.hidden * column_count)  # matches the capacity of all heads together
        return replace(self, hidden=total_units).create_variants((0.3, 0.1, 1, 0.03))


class _PaperTrainer(_StackedTrainer["PaperConfig"]):
    prefers_gpu_per_column = True
    serving_packages = ("torch",)

    def initialize_column(self, feature_count: int, log_odds: float, rng: np.random.Generator) -> NamedArrays:
        weights = {}
        for layer, (fan_in, fan_out) in enumerate(itertools.pairwise((feature_count, *self.config.hidden_sizes, 2))):
            weights[f"weight{layer}"] = _draw_uniform(fan_in, (fan_out, fan_in), rng)
            weights[f"bias{layer}"] = _draw_uniform(fan_in, (fan_out, 1), rng)
        return weights

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.stacked.batched import load_paper_heads

        return load_paper_heads(heads, device)


class _PaperCostModel(_StackedCostModel["PaperConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return self.count_stored_values(feature_count)

    def count_stored_values(self, feature_count: int) -> int:
        return sum(map(math.prod, itertools.pairwise((feature_count, *self.config.hidden_sizes))))


@dataclass(frozen=True, kw_only=True)
class PaperConfig(_StackedConfig, PublishedConfig):
    """Gupta and Amin's transfer-learning head (section 7.7.2): three hidden ReLU layers and one score per sign."""

    name = "paper"
    trainer = ConfigBinding(_PaperTrainer)
    cost_model = ConfigBinding(_PaperCostModel)
    input_format = InputFormat(uses_last_layer=True)
    recipe = PublishedRecipe(epochs=150, batch_size=64, learning_rate=0.1, weight_decay=5e-4, milestones=(1 / 3, 2 / 3))

    @property
    @override
    def hidden_sizes(self) -> tuple[int, ...]:
        return 2000, 1000, 500


def _get_schedule_defaults(shape: DataShape, step_count: int, base_rate: float) -> SettingValues:
    """Return settings for about `step_count` steps, at a learning rate that decreases with the feature count."""
    batch_size = 512 if shape.row_count > 40_000 else min(256, max(32, shape.row_count // 8))
    epochs = min(100, max(8, math.ceil(step_count / math.ceil(shape.row_count / batch_size))))
    return {
        "epochs": shape.view_count * math.ceil(epochs / shape.view_count),
        "batch_size": batch_size,
        "learning_rate": float(f"{min(0.1, base_rate / shape.feature_count**0.7):.1g}"),
        "weight_decay": 0.01 if shape.feature_count < MIN_WIDE_FEATURES else 0.05,
        "balance": 0.0,
    }


def _draw_uniform(fan_in: int, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """Draw weights from the initial distribution of `torch.nn.Linear`."""
    weights = rng.random(shape, np.float32)
    weights -= 0.5
    weights *= 2 / fan_in**0.5
    return weights
