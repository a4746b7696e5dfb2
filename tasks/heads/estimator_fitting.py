"""Fits a clone of a scikit-learn classifier for each column, and stores the clones with skops."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import skops.io
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from codebooks import InputError
from codebooks.arrays import Floats, Indices
from codebooks.errors import format_items
from codebooks.margin_scoring import LOSSES
from tasks.heads.datatypes import TRUST_HINT, Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.storage.shards import Features

# Internal scikit-learn types that skops does not trust by default. None of them runs code when it is loaded.
TRUSTED_TYPE_PREFIXES = (
    "sklearn.calibration._",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.gaussian_process.",
    "sklearn.metrics._dist_metrics.",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.",
    "sklearn.tree._tree.Tree",
)
MIN_PROBABILITY = 1e-6
LOSS_SAMPLE_ROWS = 1000  # the approximate number on which the training loss is measured


class _EstimatorInput:
    """Stored features as an estimator reads them: unscaled, and with missing values imputed only if it requires it."""

    def __init__(self, preprocessor: Preprocessor, features: Features) -> None:
        table = preprocessor.table
        self.imputed = None
        if preprocessor.text or preprocessor.embeddings:
            self.x = preprocessor.apply(features)
            return
        self.x = table.apply_unscaled(features, impute=False) if table else features.astype(np.float32)
        if table and np.isnan(self.x).any():
            self.imputed = table.apply_unscaled(features, impute=True)
        if sparse.issparse(self.x):
            self.x.resize(self.x.shape[0], preprocessor.input_width)

    def apply(self, function: Callable[[Features], Any], rows: Indices | slice = slice(None)) -> Any:
        """Call `function` on `rows`, and retry with imputation: a pipeline's tags do not say whether it accepts NaN."""
        try:
            return function(self.x[rows])
        except ValueError:
            if self.imputed is None:
                raise
        return function(self.imputed[rows])


# NumPy and SciPy each have a BLAS whose idle threads spin, which makes a solver that uses both ten times slower.
@threadpool_limits.wrap(limits=1, user_api="blas")  # type: ignore[untyped-decorator]
def train_estimators(template: Any, request: TrainingRequest) -> TrainingResult:
    """Fit a clone of `template` for each column, with all rows of all views in memory."""
    subset = request.subset
    if subset.weights is not None and not has_fit_parameter(template, "sample_weight"):
        raise InputError(f"{type(template).__name__}.fit does not accept sample_weight, but the rows have weights")
    chunks = [chunk for view in subset.views for _, chunk in view.take_rows(subset.row_indices)]
    features = sparse.vstack(chunks, format="csr") if sparse.issparse(chunks[0]) else np.concatenate(chunks)
    inputs = _EstimatorInput(subset.preprocessor, features)
    labels = np.tile(subset.labels, len(subset.views))
    estimators = []
    losses = []
    for signs, seed in zip(request.targets.iter_column_signs(labels), request.column_seeds, strict=True):
        # A column has only one sign if it is a trellis edge that every path uses.
        estimator = clone(template) if signs.min() < 0 < signs.max() else DummyClassifier()
        estimator.set_params(**{key: seed % 2**31 for key, value in _get_seeds(estimator).items() if value is None})
        rows = slice(None) if signs.all() else signs != 0
        options = {} if subset.weights is None else {"sample_weight": np.resize(subset.weights, len(signs))[rows]}
        estimators.append(inputs.apply(partial(_fit, estimator, (signs[rows] > 0).astype(int), options), rows))
        sample = np.flatnonzero(signs)[:: max(1, len(signs) // LOSS_SAMPLE_ROWS)]
        margins = inputs.apply(partial(_compute_column_margins, estimator), sample)
        losses.append(float(LOSSES["logistic"](signs[sample] * margins).mean()))
    weights = {"skops": np.frombuffer(skops.io.dumps(estimators), np.uint8)}
    return TrainingResult(weights, losses, "cpu", partial(_compute_margins, subset.preprocessor, estimators))


def _fit(estimator: Any, y: Indices, options: dict[str, Any], x: Features) -> Any:
    return estimator.fit(x, y, **options)


def _get_seeds(estimator: Any) -> dict[str, Any]:
    return {key: value for key, value in estimator.get_params().items() if key.endswith("random_state")}


def load_estimator_predictor(heads: StoredHeads) -> Predictor:
    """Load the stored estimators. Raise `InputError` if they use a type that is not trusted."""
    return partial(_compute_margins, heads.preprocessor, _load_estimators(heads))


def recover_template(heads: StoredHeads) -> Any:
    """Return the unfitted estimator that `heads` were cloned from. Seeds that differ between columns become None."""
    estimators = _load_estimators(heads)
    first, *others = [estimator for estimator in estimators if not isinstance(estimator, DummyClassifier)] or estimators
    keys = [key for key, seed in _get_seeds(first).items() if any(other.get_params()[key] != seed for other in others)]
    return clone(first).set_params(**dict.fromkeys(keys))


def _load_estimators(heads: StoredHeads) -> list[Any]:
    estimators = []
    for block in heads.blocks:
        content = block["skops"].tobytes()
        types = skops.io.get_untrusted_types(data=content)
        external_types = [name for name in types if not name.startswith(TRUSTED_TYPE_PREFIXES)]
        untrusted = [name for name in external_types if name not in heads.trusted_names]
        if untrusted and "*" not in heads.trusted_names:
            raise InputError(f"the model's heads would run {format_items(untrusted)}. {TRUST_HINT}")
        estimators += skops.io.loads(content, trusted=types)
    _fill_missing_parameters(estimators)
    return estimators


def _fill_missing_parameters(value: object) -> None:
    """Recursively set the parameters that scikit-learn added after an estimator was stored to their defaults."""
    if isinstance(value, BaseEstimator):
        for name, parameter in inspect.signature(type(value)).parameters.items():
            if parameter.default is not parameter.empty and not hasattr(value, name):
                setattr(value, name, parameter.default)
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            _fill_missing_parameters(item)


def _compute_margins(preprocessor: Preprocessor, estimators: list[Any], features: Features) -> Floats:
    inputs = _EstimatorInput(preprocessor, features)
    columns = [inputs.apply(partial(_compute_column_margins, estimator)) for estimator in estimators]
    return np.stack(columns, axis=1, dtype=np.float32)


def _compute_column_margins(estimator: Any, x: Features) -> Any:
    if hasattr(estimator, "decision_function"):
        return np.nan_to_num(estimator.decision_function(x).ravel(), nan=np.nan, posinf=1e4, neginf=-1e4)
    if hasattr(estimator, "predict_proba"):
        probability = estimator.predict_proba(x)[:, -1].astype(np.float64).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return np.log(probability / (1 - probability))
    return 2.0 * estimator.predict(x) - 1
