"""The config, trainer and cost model of the `estimator` head, which wraps any scikit-learn binary classifier."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast, override

from codebooks import InputError
from tasks.heads.base import ConfigBinding, CostModel, DataShape, HeadConfig, HeadTrainer, InputFormat, SettingValues
from tasks.heads.datatypes import Predictor, StoredHeads, TrainingRequest, TrainingResult


class _EstimatorTrainer(HeadTrainer["EstimatorConfig"]):
    worker_module = "tasks.heads.estimator_fitting"
    gpu_fraction = 0
    serving_packages = ("scikit-learn", "skops")

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.estimator_fitting import train_estimators

        return cast(TrainingResult, train_estimators(self.config.estimator, request))

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        from tasks.heads.estimator_fitting import load_estimator_predictor

        return load_estimator_predictor(heads)

    @classmethod
    def recover_settings(cls, read_heads: Callable[[], StoredHeads]) -> SettingValues:
        from tasks.heads.estimator_fitting import recover_template

        return {"estimator": recover_template(read_heads())}


class _EstimatorCostModel(CostModel["EstimatorConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return 1 << 17  # Blocks of 16 columns amortize loading the rows and storing the estimators.


@dataclass(frozen=True, kw_only=True)
class EstimatorConfig(HeadConfig):
    """A scikit-learn classifier, which is cloned for each column."""

    estimator: Any

    name = "estimator"
    trainer = ConfigBinding(_EstimatorTrainer)
    cost_model = ConfigBinding(_EstimatorCostModel)
    input_format = InputFormat(is_sparse=None, is_unscaled=True)

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        return {"estimator": None}

    @classmethod
    @override
    def validate_settings(cls, overrides: SettingValues) -> None:
        estimator = overrides.get("estimator")
        has_methods = all(hasattr(estimator, method) for method in ("fit", "predict", "get_params"))
        if isinstance(estimator, type) or not has_methods:
            example = "head=LogisticRegression()"
            raise InputError(f"{estimator!r} is not a scikit-learn classifier: pass one from Python, as in {example}")

    @classmethod
    @override
    def get_identity(cls, settings: SettingValues) -> object:
        import joblib
        from sklearn.base import clone

        try:
            return str(joblib.hash(clone(settings["estimator"])))
        except pickle.PicklingError:
            message = "head.estimator contains a lambda or a local class, which cannot be stored: define it in a module"
            raise InputError(message) from None
