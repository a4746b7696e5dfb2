"""The config, trainer and cost model of the `trees` head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

from tasks.heads.base import (
    NOMINAL_CORE,
    TRIAL_LENGTH_FACTOR,
    ConfigBinding,
    CostModel,
    DataShape,
    HeadConfig,
    HeadTrainer,
    NonNegativeFloat,
    SettingValues,
    Workload,
)
from tasks.heads.datatypes import Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.subsets.subset import DatasetSubset

MAX_AUTO_VALUES = 1 << 28  # rows x features; each actor holds all of them
STORED_VALUES_PER_LEAF = 8  # for a leaf and one split node
# The cost of growing one tree on a nominal core.
SECONDS_PER_TREE = 1e-4
SECONDS_PER_VALUE = 2e-10  # per row, feature and tree level
SECONDS_PER_LEAF = 1e-5
SECONDS_PER_LEAF_FEATURE = 3e-7


class _TreesTrainer(HeadTrainer["TreesConfig"]):
    worker_module = "tasks.heads.trees.boosting"
    gpu_fraction = 0
    is_thread_safe = True

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.trees.boosting import train_forest

        return train_forest(self.config.get_settings(), request)

    def train_softmax(self, subset: DatasetSubset, class_count: int, seed: int, device: str) -> Predictor:
        from tasks.heads.trees.boosting import train_softmax_booster

        return train_softmax_booster(self.config.get_settings(), subset, class_count, seed)

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.trees.forest import ForestPredictor

        return ForestPredictor(heads)


class _TreesCostModel(CostModel["TreesConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return 1 << 16

    def count_stored_values(self, feature_count: int) -> int:
        return STORED_VALUES_PER_LEAF * self.config.rounds * self.config.leaves

    def estimate_workload(self, shape: DataShape) -> Workload:
        depth = math.log2(self.config.leaves + 1)
        row_seconds = SECONDS_PER_VALUE * shape.row_count * shape.view_count * (shape.feature_count + 20) * depth
        leaf_seconds = self.config.leaves * (SECONDS_PER_LEAF + SECONDS_PER_LEAF_FEATURE * shape.feature_count)
        seconds = self.config.rounds * (SECONDS_PER_TREE + row_seconds + leaf_seconds)
        return Workload(0, seconds * NOMINAL_CORE.flops_per_second, 0)


@dataclass(frozen=True, kw_only=True)
class TreesConfig(HeadConfig):
    """Gradient-boosted trees."""

    rounds: int
    leaves: int
    leaf_rows: int  # the minimum number of rows in a leaf
    learning_rate: float
    balance: NonNegativeFloat

    name = "trees"
    trainer = ConfigBinding(_TreesTrainer)
    cost_model = ConfigBinding(_TreesCostModel)

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        leaves = min(63, max(4, shape.sample_count // 400))
        leaf_rows = min(10, max(2, shape.sample_count // 500))
        return {"rounds": 60, "leaves": leaves, "leaf_rows": leaf_rows, "learning_rate": 0.1, "balance": 0.0}

    @classmethod
    @override
    def is_auto_candidate(cls, shape: DataShape) -> bool:
        return not shape.is_encoded and shape.row_count * shape.feature_count <= MAX_AUTO_VALUES

    @override
    def create_next_trial(self, overrides: SettingValues, shape: DataShape) -> Self | None:
        return None if "rounds" in overrides else replace(self, rounds=TRIAL_LENGTH_FACTOR * self.rounds)

    @override
    def describe_trial(self) -> str:
        return f"{self.name}, {self.rounds:,} rounds"

    @override
    def list_softmax_configs(self, column_count: int) -> Sequence[Self]:
        return [self, replace(self, rounds=math.ceil(self.rounds / TRIAL_LENGTH_FACTOR))]
