"""Trains boosted trees with LightGBM. The rows are binned once for all columns of a block."""

from typing import Any

import numpy as np

from codebooks.arrays import Floats, Labels
from codebooks.margin_scoring import LOSSES
from tasks.heads.base import SettingValues
from tasks.heads.datatypes import Predictor, TrainingRequest, TrainingResult
from tasks.heads.trees.forest import BoosterTree, Forest
from tasks.runtime.imports import import_private_copy
from tasks.subsets.subset import DatasetSubset

with import_private_copy("lightgbm", without=("sklearn", "pandas")):
    import lightgbm

FIXED_PARAMETERS = {
    "feature_fraction": 0.6,
    "lambda_l2": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
    "max_bin": 63,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "use_missing": False,
}
MIN_THREADED_VALUES = 1 << 20  # rows x features; on smaller data, synchronization outweighs the gain from threads
LOSS_SAMPLE_ROWS = 1000  # the approximate number on which the training loss is measured


def train_forest(settings: SettingValues, request: TrainingRequest) -> TrainingResult:
    """Train a binary booster for each column, on the rows whose sign is nonzero."""
    x, labels, weights = _load_samples(request.subset, settings["balance"])
    binned = _bin_features(settings, x, labels)
    trees_by_column = []
    for signs, seed in zip(request.targets.iter_column_signs(labels), request.column_seeds, strict=True):
        dataset = binned if signs.all() else binned.subset(np.flatnonzero(signs).tolist()).construct()
        dataset.set_label(signs[signs != 0] > 0).set_weight(weights[signs != 0])
        # The callbacks and copies of lightgbm.train would hold the GIL for longer than a small tree takes to grow.
        booster = lightgbm.Booster(_build_parameters(settings, x, seed) | {"objective": "binary"}, dataset)
        for _ in range(settings["rounds"]):
            booster.update()
        trees_by_column.append(extract_trees(booster))
    forest = Forest.from_trees(trees_by_column)
    stride = max(1, len(x) // LOSS_SAMPLE_ROWS)
    signs = request.targets.get_signs(labels[::stride])
    loss_sums = (LOSSES["logistic"](signs * forest.compute_margins(x[::stride])) * (signs != 0)).sum(0)
    return TrainingResult(forest._asdict(), (loss_sums / np.maximum((signs != 0).sum(0), 1)).tolist(), "cpu float32")


def train_softmax_booster(settings: SettingValues, subset: DatasetSubset, class_count: int, seed: int) -> Predictor:
    """Train one multiclass booster, and return a predictor of the class scores."""
    x, labels, weights = _load_samples(subset, settings["balance"])
    parameters = _build_parameters(settings, x, seed) | {"objective": "multiclass", "num_class": class_count}
    booster = lightgbm.train(parameters, _bin_features(settings, x, labels).set_weight(weights), settings["rounds"])
    return lambda features: np.asarray(booster.predict(subset.preprocessor.apply(features), raw_score=True), np.float32)


def extract_trees(booster: lightgbm.Booster) -> list[BoosterTree]:
    """Parse the booster's text dump, which is many times faster than its JSON dump."""
    trees = []
    for text in booster.model_to_string().split("\nTree=")[1:]:
        fields = dict(line.split("=", 1) for line in text.partition("\n\n")[0].splitlines()[1:])
        features, thresholds, left, right, leaf_values = (
            np.array(fields[name].split(), np.float64)
            for name in ("split_feature", "threshold", "left_child", "right_child", "leaf_value")
        )
        trees.append(BoosterTree(features, thresholds, np.stack([left, right], 1), leaf_values))
    return trees


def _load_samples(subset: DatasetSubset, balance: float) -> tuple[Floats, Labels, Floats]:
    """Return the preprocessed features, labels and weights of every row in every view."""
    chunks = (chunk for view in subset.views for _, chunk in view.take_rows(subset.row_indices))
    x = np.concatenate([subset.preprocessor.apply(chunk) for chunk in chunks])
    view_count = len(subset.views)
    return x, np.tile(subset.labels, view_count), np.tile(subset.compute_row_weights(balance), view_count)


def _bin_features(settings: SettingValues, x: Floats, labels: Labels) -> lightgbm.Dataset:
    return lightgbm.Dataset(x, labels, params=_build_parameters(settings, x, 0), free_raw_data=False).construct()


def _build_parameters(settings: SettingValues, x: Floats, seed: int) -> dict[str, Any]:
    return {
        **FIXED_PARAMETERS,
        "num_leaves": max(2, settings["leaves"]),
        "min_data_in_leaf": settings["leaf_rows"],
        "learning_rate": settings["learning_rate"],
        "feature_fraction_seed": seed % 2**31,
        "num_threads": int(x.size < MIN_THREADED_VALUES),  # 0 uses all threads that the process is allowed
    }
