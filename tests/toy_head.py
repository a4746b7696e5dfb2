"""A complete minimal head. Each column's classifier bisects the means of its positive and negative rows."""

from dataclasses import dataclass

import numpy as np

from tasks.heads.base import ConfigBinding, CostModel, HeadConfig, HeadTrainer
from tasks.heads.datatypes import TrainingResult


class MidpointTrainer(HeadTrainer):
    worker_module = "numpy"
    gpu_fraction = 0

    def train_block(self, request):
        subset = request.subset
        x = np.concatenate([subset.preprocessor.apply(chunk) for _, chunk in subset.iter_chunks()])
        signs = request.targets.get_signs(subset.labels)  # [rows, columns]
        positive_means, negative_means = (mask.T @ x / mask.sum(0)[:, None] for mask in (signs > 0, signs < 0))
        weight = self.config.gain * (positive_means - negative_means)
        bias = -(weight * (positive_means + negative_means) / 2).sum(1)
        losses = np.logaddexp(0, -signs * (x @ weight.T + bias)).mean(0)
        return TrainingResult({"weight": weight.astype("f4"), "bias": bias.astype("f4")}, losses.tolist(), "cpu")

    @classmethod
    def load_predictor(cls, heads, device):
        weight, bias = (np.concatenate([block[key] for block in heads.blocks]) for key in ("weight", "bias"))
        return lambda features: heads.preprocessor.apply(features) @ weight.T + bias


class MidpointCostModel(CostModel):
    def count_working_values(self, feature_count):
        return feature_count


@dataclass(frozen=True, kw_only=True)
class MidpointConfig(HeadConfig):
    gain: float

    name = "midpoint"
    trainer = ConfigBinding(MidpointTrainer)
    cost_model = ConfigBinding(MidpointCostModel)

    @classmethod
    def get_defaults(cls, shape):
        return {"gain": 1 / shape.feature_count}
