"""A scikit-learn classifier that trains through `manyheads.train`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, _safe_indexing, check_consistent_length, check_random_state, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, has_fit_parameter, validate_data

from codebooks.designs.registry import clamp_length
from orchestrator.api import train
from orchestrator.config.sections import MAX_REFIT_ROWS
from tasks.datasets.duplicates import merge_duplicate_rows
from tasks.model.model import Model
from tasks.readers.frames import InMemoryData, collect_lazy_frame

_CALIBRATION_FRACTION = 0.05
_MAX_CALIBRATION_ROWS = 2000
_ARRAY_CHECKS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


class CodeClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier of binary heads and an output code. It accepts `OutputCodeClassifier`'s arguments.

    Args:
        estimator: A binary classifier to use as the head, instead of `head`.
        code_size: The number of code columns per class, instead of `columns`.
        random_state: The seed, or a `RandomState` that draws it.
        n_jobs: The number of processes for single-threaded heads.
        head: The head type, as in `train`.
        code: The output code, as in `train`.
        columns: The code length.
        settings: Any settings by dotted name. `set_params` and a grid search address `head.KEY` as `head__KEY`.
        workers: The maximum number of Ray actors. 0 does not start Ray.
        tracking_uri: The MLflow store. None does not log.
        cost: Misclassification costs, [true class, predicted class]. `predict` then minimizes the expected cost.

    Attributes:
        classes_: The class labels, in the order of the columns of `predict_proba`.
        model_: The fitted `Model`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> classifier = manyheads.CodeClassifier(head="kernel", random_state=0).fit(X, y)
        >>> classifier.predict_proba(X).shape
        (150, 3)
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        code_size: float | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        head: Any = None,
        code: Any = None,
        columns: int | None = None,
        settings: Mapping[str, Any] | None = None,
        workers: int | None = 0,
        tracking_uri: str | None = None,
        cost: Any = None,
    ) -> None:
        self.estimator = estimator
        self.code_size = code_size
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.head = head
        self.code = code
        self.columns = columns
        self.settings = settings
        self.workers = workers
        self.tracking_uri = tracking_uri
        self.cost = cost

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the heads in a temporary directory.

        Args:
            X: An array or a sparse matrix [rows, features], a data frame, or a list of texts.
            y: Labels [rows], or a multi-label indicator matrix [rows, labels].
            sample_weight: Non-negative weights [rows].

        Returns:
            The fitted estimator.
        """
        if self.estimator is not None and self.head:
            raise ValueError("`estimator` and `head` are mutually exclusive")
        if self.code_size is not None and self.columns:
            raise ValueError("`code_size` and `columns` are mutually exclusive")
        X, labels, weights = self._prepare_training_data(collect_lazy_frame(X), y, sample_weight)
        data = InMemoryData(X, labels, None if (weights == 1).all() else weights.astype(np.float32))
        with tempfile.TemporaryDirectory(dir=(self.settings or {}).get("compute.cache")) as directory:
            options = self._build_train_options(len(weights), Path(directory, "cache"))
            can_hold_out = self._is_multi_label or np.bincount(labels).max() > 1
            has_validation = can_hold_out and options["settings"].get("data.validation") != 0
            out = Path(directory, "run")
            # A run must score some rows, so without validation rows one training row serves as test data.
            train(data, test=None if has_validation else (X[:1], labels[:1]), out=out, **options)
            self.model_ = Model.load(out, options["settings"].get("compute.device", "auto"), trust=["*"])
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, they include each `head.KEY` of `settings` as `head__KEY`."""
        settings = self.settings if deep and isinstance(self.settings, Mapping) else {}  # Only `fit` validates.
        head_params = {key.replace(".", "__"): value for key, value in settings.items() if key.startswith("head.")}
        return dict(super().get_params(deep)) | head_params

    def set_params(self, **params: Any) -> Self:
        """Set the parameters. `head__KEY` sets `head.KEY` in `settings`."""
        head_settings = {key.replace("__", "."): params.pop(key) for key in list(params) if key.startswith("head__")}
        super().set_params(**params)
        if head_settings:
            self.settings = {**(self.settings or {}), **head_settings}
        return self

    @property
    def code_book_(self) -> np.ndarray:
        """The signs of the code, [classes, columns]."""
        return self.model_.codebook.matrix

    def predict(self, X: Any) -> np.ndarray:
        """Predict the labels.

        Args:
            X: Rows in the form of the training data.

        Returns:
            Labels [rows], or for multi-label data an indicator matrix [rows, labels].
        """
        X = self._validate_input(X)
        predictions = self.model_.predict(X, costs=self.cost)
        if not self._is_multi_label:
            return np.asarray(self.classes_[predictions["label"].to_numpy()])
        label_sets = predictions["labels"].combine_chunks()
        indicators = np.zeros((len(predictions), len(self.classes_)), self._label_dtype)
        indicators[np.asarray(label_sets.value_parent_indices()), np.asarray(label_sets.flatten())] = 1
        return indicators

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated probabilities.

        Args:
            X: Rows in the form of the training data.

        Returns:
            An array [rows, classes], in the order of `classes_`.
        """
        X = self._validate_input(X)
        probabilities = self.model_.probabilities(X)
        if not self._is_multi_label:
            return probabilities
        padded = np.zeros((len(probabilities), len(self.classes_)), probabilities.dtype)
        padded[:, list(map(int, self.model_.classes))] = probabilities  # The model lacks labels that had no row.
        return padded

    def margins(self, X: Any) -> np.ndarray:
        """Compute the heads' outputs.

        Args:
            X: Rows in the form of the training data.

        Returns:
            An array [rows, code columns].
        """
        X = self._validate_input(X)
        return self.model_.margins(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute a score for each class.

        Args:
            X: Rows in the form of the training data.

        Returns:
            Log probabilities [rows, classes]; log odds [rows] of the second of two classes; or log odds of each label.
        """
        probabilities = self.predict_proba(X)
        logarithms = np.log(np.maximum(probabilities, np.finfo(np.float32).smallest_subnormal))
        if self._is_multi_label:
            return np.asarray(logarithms - np.log1p(-probabilities))
        return np.asarray(logarithms[:, 1] - logarithms[:, 0] if len(self.classes_) == 2 else logarithms)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.estimator is None or get_tags(self.estimator).input_tags.sparse
        tags.input_tags.allow_nan = True
        tags.classifier_tags.multi_label = True
        return tags

    def _prepare_training_data(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, np.ndarray]:
        """Record the form of the input, and return the rows of nonzero weight, their class indices and weights."""
        self._frame_columns = list(X.columns) if hasattr(X, "columns") else None
        self._is_text = _is_text_sequence(X)
        is_matrix = y is not None and len(getattr(y, "shape", None) or np.asarray(y).shape) == 2
        self._is_multi_label = is_matrix and is_multilabel(y)
        is_array = self._frame_columns is None and not self._is_text
        if is_array:
            X, y = validate_data(self, X, y, multi_output=self._is_multi_label, **_ARRAY_CHECKS)
        else:
            X, y = validate_data(self, list(X) if self._is_text else X, y, skip_check_array=True)
            y = y if self._is_multi_label else column_or_1d(y, warn=True)
            check_consistent_length(X, y)
        check_classification_targets(y)
        y = sparse.csr_array(y) if self._is_multi_label else y
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
        indices = np.flatnonzero(weights)
        X, y, weights = _safe_indexing(X, indices), y[indices], weights[indices]
        classes, labels = (np.arange(y.shape[1]), y) if self._is_multi_label else np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` needs at least 2 classes with a weight above zero, but has {len(classes)} class")
        self.classes_: np.ndarray = classes
        self._label_dtype = y.dtype
        supports_weights = self.estimator is None or has_fit_parameter(self.estimator, "sample_weight")
        if is_array and supports_weights and not self._is_multi_label:
            return merge_duplicate_rows(X, labels, weights)
        return X, labels, weights

    def _validate_input(self, X: Any) -> Any:
        """Check that the estimator is fitted, and convert `X` to the form of the training data."""
        check_is_fitted(self)
        X = collect_lazy_frame(X)
        if self._is_text:
            return list(X)
        if self._frame_columns is None:
            return validate_data(self, X, reset=False, **_ARRAY_CHECKS)
        if hasattr(X, "columns"):  # The model matches columns by name.
            return X
        import pandas as pd

        values = validate_data(self, X, reset=False, **(_ARRAY_CHECKS | {"dtype": None}))
        return pd.DataFrame(values, columns=self._frame_columns)

    def _build_train_options(self, row_count: int, cache: Path) -> dict[str, Any]:
        columns = self.columns
        if self.code_size is not None:
            if not self.code_size > 0:
                raise ValueError(f"`code_size` must be above 0, but is {self.code_size}")
            code_name = self.code if isinstance(self.code, str) else "auto"
            columns = clamp_length(code_name, len(self.classes_), int(self.code_size * len(self.classes_)))
        state = self.random_state
        seed = int(state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31))
        settings: dict[str, Any] = {
            "compute.processes": joblib.effective_n_jobs(self.n_jobs),
            "tracking.enabled": self.tracking_uri is not None,
        }
        if (self.estimator is not None or row_count > MAX_REFIT_ROWS) and "data.folds" not in (self.settings or {}):
            # Fit once. The validation rows only calibrate, so they are few, and may duplicate training rows.
            settings["data.validation"] = min(_CALIBRATION_FRACTION, _MAX_CALIBRATION_ROWS / row_count)
            settings["data.group_equal_rows"] = False
        return {
            "head": self.head if self.estimator is None else self.estimator,
            "code": self.code,
            "columns": columns,
            "seed": seed,
            "workers": self.workers,
            "tracking_uri": self.tracking_uri,
            "settings": {**settings, **(self.settings or {}), "compute.cache": cache},
        }


def _is_text_sequence(X: Any) -> bool:
    is_flat = isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 1
    return is_flat and isinstance(next(iter(X), None), str)
