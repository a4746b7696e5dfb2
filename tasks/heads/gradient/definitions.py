"""The base classes for the configs, trainers and cost models of heads that train by gradient descent."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, override

from tasks.heads.base import (
    ConfigBinding,
    CostModel,
    DataShape,
    HeadConfig,
    HeadTrainer,
    NonNegativeFloat,
    SettingValues,
    Workload,
)
from tasks.subsets.subset import DatasetSubset

if TYPE_CHECKING:
    from torch import nn

WARMUP_FRACTION = 0.3  # of the steps
STEP_BYTES_PER_WEIGHT = 40  # memory traffic for the gradient, the optimizer state and a low-precision copy


class GradientTrainer[Config: "GradientConfig"](HeadTrainer[Config]):
    """A trainer whose architecture is also available as a torch module."""

    @abstractmethod
    def build_network(self, subset: DatasetSubset, output_count: int) -> "nn.Module":
        """Build one network that maps preprocessed rows [rows, features] to scores [rows, output_count]."""


class GradientCostModel[Config: "GradientConfig"](CostModel[Config]):
    """Derives the workload from the cost of one row."""

    @abstractmethod
    def estimate_row_cost(self, feature_count: int) -> tuple[float, float]:
        """Return the FLOPs and the activation bytes of one column's forward and backward pass on one row."""

    @override
    def estimate_workload(self, shape: DataShape) -> Workload:
        step_count = self.config.epochs * math.ceil(shape.row_count / self.config.batch_size)
        row_count = self.config.epochs * shape.row_count
        row_flops, row_bytes = self.estimate_row_cost(shape.feature_count)
        step_bytes = STEP_BYTES_PER_WEIGHT * self.count_stored_values(shape.feature_count)
        return Workload(step_count, row_count * row_flops, row_count * row_bytes + step_count * step_bytes)


@dataclass(frozen=True, kw_only=True)
class GradientConfig(HeadConfig):
    """The settings that all gradient-trained heads share."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: NonNegativeFloat
    balance: NonNegativeFloat

    trainer: ClassVar[ConfigBinding[GradientTrainer[Any]]]

    @property
    def uses_sgd(self) -> bool:
        """Whether the optimizer is SGD with momentum instead of AdamW."""
        return False

    def get_max_warmup_steps(self, feature_count: int) -> float:
        """Return the limit on the length of the warmup, for a network with `feature_count` inputs."""
        return math.inf

    def compute_learning_rate(self, step: int, step_count: int, feature_count: int) -> float:
        """Return the rate at `step`: a linear warmup to `learning_rate`, then a linear decay to 0."""
        progress = (step + 0.5) / step_count
        warmup_fraction = min(WARMUP_FRACTION, self.get_max_warmup_steps(feature_count) / step_count)
        return self.learning_rate * min(progress / warmup_fraction, (1 - progress) / (1 - warmup_fraction))

    def create_variants(self, rate_factors: Iterable[float], decay_factors: Iterable[float] = (1,)) -> list[Self]:
        """Return a config for each pair of multipliers on `learning_rate` and `weight_decay`."""
        return [
            replace(self, learning_rate=round(self.learning_rate * rate, 9), weight_decay=self.weight_decay * decay)
            for rate, decay in itertools.product(rate_factors, decay_factors)
        ]


class PublishedRecipe(NamedTuple):
    """The hyperparameters that Gupta and Amin report for one network."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    milestones: tuple[float, ...]  # the fractions of the steps at which the learning rate decays
    decay_factor: float = 0.1


@dataclass(frozen=True, kw_only=True)
class PublishedConfig(GradientConfig):
    """One of Gupta and Amin's networks, with their hyperparameters as defaults."""

    optimiser: Literal["sgd", "adamw"]
    schedule: Literal["paper", "cycle"]

    recipe: ClassVar[PublishedRecipe]

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        defaults = {key: value for key, value in cls.recipe._asdict().items() if key in cls.__dataclass_fields__}
        return {**defaults, "balance": 0.0, "optimiser": "sgd", "schedule": "paper"}

    @classmethod
    @override
    def uses_folds(cls, overrides: SettingValues) -> bool:
        return False

    @property
    @override
    def uses_sgd(self) -> bool:
        return self.optimiser == "sgd"

    @override
    def compute_learning_rate(self, step: int, step_count: int, feature_count: int) -> float:
        if self.schedule == "cycle":
            return super().compute_learning_rate(step, step_count, feature_count)
        decay_count = sum((step + 0.5) / step_count > milestone for milestone in self.recipe.milestones)
        return self.learning_rate * self.recipe.decay_factor**decay_count

    @override
    def list_softmax_configs(self, column_count: int) -> Sequence[Self]:
        return self.create_variants((1, 0.1))
