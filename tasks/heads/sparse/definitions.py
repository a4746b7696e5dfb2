"""The configs, trainer and cost model of the `svm`, `arow` and `perceptron` heads."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from codebooks import Codebook
from tasks.heads.base import (
    ConfigBinding,
    CostModel,
    DataShape,
    HeadConfig,
    HeadTrainer,
    InputFormat,
    NonNegativeFloat,
    SettingValues,
)
from tasks.heads.datatypes import (
    FinalizationRequest,
    FinalizationResult,
    Predictor,
    PruningMetrics,
    StoredHeads,
    TrainingRequest,
    TrainingResult,
)
from tasks.heads.sparse_sizes import LANE_COUNT, MAX_SMALL_CLASS_COUNT, has_flat_tree
from tasks.subsets.subset import DatasetSubset, Targets

MAX_LONG_TRAINING_WORK = 10**7  # rows x the children of a node at two levels; beyond it, the SVM takes fewer epochs


class _SparseTrainer(HeadTrainer["_SparseConfig"]):
    worker_module = "tasks.heads.sparse.online"
    gpu_fraction = 0
    is_thread_safe = True
    has_lazy_margins = True

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.sparse.online import OnlineSettings, train_online

        config = self.config
        ridge = config.get_settings().get("ridge", 1)  # the perceptron has no penalty
        settings = OnlineSettings(config.name, config.epochs, ridge, config.bias, config.threshold, config.balance)
        return train_online(settings, request)

    def finalize_blocks(self, request: FinalizationRequest) -> FinalizationResult:
        from tasks.heads.sparse.weights import merge_and_prune

        config = self.config
        weights, threshold = merge_and_prune(request, config.rescore, config.megabytes, config.prune_loss)
        metrics = PruningMetrics(weights=len(weights["values"]), weight_threshold=max(config.threshold, threshold))
        codebook = request.decoder.codebook
        if not codebook.is_ternary:  # the bound uses that the squared hinge loss of a zero margin is 1
            metrics["training_error_bound"] = sum(request.losses) / codebook.min_distance
        return FinalizationResult(weights, metrics)

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.sparse.weights import SparsePredictor

        [block] = heads.blocks  # merged by `finalize_blocks`
        return SparsePredictor(block, heads.preprocessor)


class _SparseCostModel(CostModel["_SparseConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return feature_count / 32  # a block holds only its nonzero weights, and they need not fit in cache

    def count_stored_values(self, feature_count: int) -> int:
        return 0 if self.config.threshold else feature_count

    def compute_column_costs(self, codebook: Codebook) -> NDArray[np.float64]:
        return codebook.compute_column_costs()

    def compute_column_work(self, targets: Targets, training: DatasetSubset) -> NDArray[np.float64]:
        """Assign the work of each chunk to its first column, so that no block divides a chunk."""
        groups = targets.codebook.iter_column_groups(range(targets.codebook.column_count))
        chunk_starts = [start for columns, _ in groups for start in columns[::LANE_COUNT]]
        row_counts = np.maximum(1, targets.count_column_rows(training.labels)[chunk_starts])
        return np.bincount(chunk_starts, LANE_COUNT * row_counts / len(training), targets.codebook.column_count)

    @property
    def is_pruned(self) -> bool:
        return bool(self.config.megabytes or self.config.prune_loss)

    @property
    def has_size_budget(self) -> bool:
        return bool(self.config.megabytes)


@dataclass(frozen=True, kw_only=True)
class _SparseConfig(HeadConfig):
    epochs: int
    bias: bool
    threshold: NonNegativeFloat  # weights of smaller magnitude are dropped
    rescore: bool
    balance: NonNegativeFloat
    prune_loss: NonNegativeFloat  # the validation accuracy that pruning may cost
    megabytes: NonNegativeFloat  # the size to which the model is pruned

    trainer = ConfigBinding(_SparseTrainer)
    cost_model = ConfigBinding(_SparseCostModel)
    input_format = InputFormat(is_sparse=True)
    default_code = "trellis"

    @classmethod
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        unpruned = {"threshold": 0.0, "prune_loss": 0.0, "megabytes": 0.0}
        return {"epochs": 5, "bias": False, "rescore": False, "balance": 0.0, **unpruned}

    @classmethod
    def get_default_decoder(cls, code: str) -> str:
        return "exponential" if code == "trellis" else "squared-hinge"

    @classmethod
    def uses_folds(cls, overrides: SettingValues) -> bool:
        return not overrides.get("prune_loss")  # it is measured on rows that the final heads did not train on


@dataclass(frozen=True, kw_only=True)
class PerceptronConfig(_SparseConfig):
    """The averaged perceptron."""

    name = "perceptron"


@dataclass(frozen=True, kw_only=True)
class ArowConfig(_SparseConfig):
    """Adaptive regularization of weights (AROW), with a diagonal covariance."""

    ridge: float

    name = "arow"

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        return {**super().get_defaults(shape), "ridge": 1.0}


@dataclass(frozen=True, kw_only=True)
class SvmConfig(_SparseConfig):
    """A linear SVM with the squared hinge loss."""

    ridge: float

    name = "svm"
    default_code = "tree"

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        threshold = 0.01 if has_flat_tree(shape) else 0.1  # few classes give a small model anyway
        epochs = 8 if shape.row_count * shape.class_count**0.5 <= MAX_LONG_TRAINING_WORK else 5
        defaults = {"epochs": epochs, "ridge": 0.5, "bias": True, "threshold": threshold, "rescore": True}
        return {**super().get_defaults(shape), **defaults}

    @override
    def create_next_trial(self, overrides: SettingValues, shape: DataShape) -> Self | None:
        """Try a larger penalty if there are few classes: each then has many rows, and some labels are noisy."""
        if "ridge" in overrides or shape.class_count > MAX_SMALL_CLASS_COUNT:
            return None
        return replace(self, ridge=4 * self.ridge)

    @override
    def describe_trial(self) -> str:
        return f"{self.name}, ridge {self.ridge:g}"
