"""Classifiers without an output code, trained on the same features, views and split as the heads.

On multi-label data they train on a copy of each row for each of its tags, and are scored by their precision at 1.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypedDict, cast

import numpy as np

from codebooks import Codebook
from codebooks.arrays import MAX_CHUNK_VALUES, Floats, limit_blas_threads
from codebooks.margin_scoring import as_margins, log_softmax
from tasks.heads.base import NOMINAL_CORE, DataShape, DeviceSpeed, HeadConfig
from tasks.heads.datatypes import Predictor
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.stacked.definitions import LinearConfig, MlpConfig
from tasks.heads.trees.definitions import TreesConfig
from tasks.runtime.executor import Device
from tasks.storage.files import compute_fingerprint, load_or_compute_json
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import DatasetSubset, Split
from tasks.training.blocks import compute_row_digest
from tasks.training.class_statistics import (
    MEASURES,
    Measure,
    can_fit_discriminants,
    compute_class_means,
    fit_discriminants,
    plan_class_sums,
)
from tasks.training.sums import load_sums

INVERSE_TEMPERATURES = 2 ** np.arange(-1, 5, 0.25)  # relative to the standard deviation of a row's scores
MAX_LOSS_SCORES = 1 << 21  # rows x classes, on which settings are compared
STEP_SECONDS = 1e-3  # autograd overhead per step, for a network of any size
SMALL_NETWORK_UNITS = 512
LBFGS_ITERATIONS = 100
LBFGS_SECONDS_PER_SCORE = 3e-8  # per iteration, besides the matrix products
LBFGS_SECONDS_PER_WEIGHT = 1e-7
MAX_LBFGS_SECONDS = 1  # Up to this estimate, L-BFGS fits the linear softmax, since importing torch takes longer.


@dataclass(frozen=True)
class ClassMeans:
    """The nearest class mean under a distance measure."""

    measure: Measure


@dataclass(frozen=True)
class Lda:
    """Linear discriminant analysis. Without a `rank`, it chooses both settings on its split's validation rows."""

    rank: int | None = None
    measure: Measure = "euclidean"


@dataclass(frozen=True)
class LbfgsSoftmax:
    """A linear softmax that minimizes the summed log loss plus `penalty` times half the squared weights."""

    penalty: float


type BaselineClassifier = HeadConfig | ClassMeans | Lda | LbfgsSoftmax  # A head stands for its softmax form.


class BaselineTrial(TypedDict):
    """The stored result of a `BaselineTask`."""

    seconds: float  # of training
    settings: dict[str, Any]  # after tuning
    errors: dict[str, list[int]]  # by part: the feature set's indices of the misclassified rows
    losses: list[float]  # summed over a sample of the validation rows, at each of INVERSE_TEMPERATURES


@dataclass(frozen=True, eq=False)
class BaselineTask:
    """The task that fits one setting of one baseline on one split, and scores it on the held-out rows."""

    name: str
    classifier: BaselineClassifier
    split: Split
    class_count: int
    seed: int
    directory: StoragePath

    shared_fields: ClassVar = ("split",)

    @cached_property
    def key(self) -> str:
        """The fingerprint of the baseline, its settings and its training rows."""
        kind = type(self.classifier).__name__.removesuffix("Config")
        row_digest = compute_row_digest(self.split.training)
        return compute_fingerprint(self.name, kind, vars(self.classifier), row_digest)

    @property
    def needs_torch(self) -> bool:
        """Whether the fit imports torch."""
        return isinstance(self.classifier, GradientConfig)

    def estimate_seconds(self, speed: DeviceSpeed) -> float:
        """Estimate the time of the fit. Closed forms are estimated at 0, so that they always run."""
        classifier = self.classifier
        shape = _get_training_shape(self.split.training)
        if isinstance(classifier, LbfgsSoftmax):
            return _estimate_lbfgs_seconds(shape)
        workload = classifier.cost_model.estimate_workload(shape) if isinstance(classifier, HeadConfig) else None
        if workload is None:
            return 0
        step_seconds = workload.step_count * STEP_SECONDS
        if isinstance(classifier, LinearConfig | TreesConfig):  # One output costs as much as one column.
            return step_seconds + workload.estimate_seconds(self.class_count, speed)
        output_flops = 0
        if isinstance(classifier, MlpConfig):
            output_flops = 6 * classifier.epochs * shape.row_count * classifier.hidden * self.class_count
        return step_seconds + workload.estimate_seconds(1, speed) + output_flops / speed.flops_per_second

    def limit_hidden_units(self) -> "BaselineTask":
        """Return the task with at most SMALL_NETWORK_UNITS hidden units, if it is an `mlp` network."""
        if not isinstance(self.classifier, MlpConfig):
            return self
        smaller = replace(self.classifier, hidden=min(self.classifier.hidden, SMALL_NETWORK_UNITS))
        return replace(self, classifier=smaller)

    def run(self, device: Device) -> tuple[str, BaselineTrial]:
        """Return the task's key and its result, which is reused if an earlier attempt stored it."""
        path = self.directory / f"baseline-trial-{self.key}.json"
        return self.key, cast(BaselineTrial, load_or_compute_json(path, lambda: dict(self._fit_and_score(device))))

    def _fit_and_score(self, device: Device) -> BaselineTrial:
        start_time = time.perf_counter()
        classifier = self.classifier
        if isinstance(classifier, ClassMeans):
            predictor = self._fit_class_means(classifier.measure)
        elif isinstance(classifier, Lda):
            classifier, predictor = self._fit_lda(classifier.rank, classifier.measure)
        elif isinstance(classifier, LbfgsSoftmax):
            predictor = _fit_lbfgs_softmax(self._expand_tags(self.split.training), self.class_count, classifier.penalty)
        else:
            training = self._expand_tags(self.split.training)
            predictor = classifier.trainer.train_softmax(training, self.class_count, self.seed, device.name)
        seconds = time.perf_counter() - start_time
        errors = {part: self._find_errors(predictor, subset) for part, subset in self.split.held_out.items()}
        validation = self.split.held_out.get("validation")
        losses = self._sum_losses(predictor, self._expand_tags(validation)) if validation else []
        return BaselineTrial(seconds=seconds, settings=dict(vars(classifier)), errors=errors, losses=losses)

    def _expand_tags(self, rows: DatasetSubset) -> DatasetSubset:
        """Return a single-label row for each known tag of each of `rows`. This is consistent for precision at k."""
        if rows.tags is None:
            return rows
        indices, tags = rows.tags[rows.labels][:, : self.class_count].nonzero()
        return replace(rows.select_rows(indices), labels=tags, tags=None)

    def _fit_class_means(self, measure: Measure) -> Predictor:
        training = self.split.training
        if training.preprocessor.is_sparse:
            transposed_means = training.compute_sparse_class_means(self.class_count).T.tocsr()
            return lambda features: (training.preprocessor.apply(features) @ transposed_means).toarray()
        means = compute_class_means(load_sums(plan_class_sums(training, self.class_count).compute_locally()))
        norms = np.maximum(np.linalg.norm(means, axis=1), 1e-12)

        def compute_scores(features: Any) -> Floats:
            products = training.preprocessor.apply(features) @ means.T
            return np.asarray(products / norms if measure == "cosine" else products - norms**2 / 2)

        return compute_scores

    def _fit_lda(self, rank: int | None, measure: Measure) -> tuple[Lda, Predictor]:
        training = self._expand_tags(self.split.training)
        discriminants = fit_discriminants(training, self.class_count)
        if rank is None:
            validation = self._expand_tags(self.split.held_out["validation"])
            scores = discriminants.score_ranks(validation or training)  # The validation rows may have no known tag.
            rank, measure = max(scores, key=scores.__getitem__)
        scale, offset = discriminants.compute_score_terms(rank, measure)

        def compute_scores(features: Any) -> Floats:
            points = discriminants.transform(training.preprocessor.apply(features))
            return np.asarray(points[:, :rank] @ discriminants.means[:, :rank].T * scale + offset)

        return Lda(rank, measure), compute_scores

    def _iter_scores(self, predictor: Predictor, subset: DatasetSubset) -> Iterator[Floats]:
        step = max(1, 4 * MAX_CHUNK_VALUES // self.class_count)
        for indices, features in subset.iter_chunks():
            for start in range(0, len(indices), step):
                yield as_margins(predictor(features[start : start + step])).to_dense()

    def _find_errors(self, predictor: Predictor, subset: DatasetSubset) -> list[int]:
        predicted = np.concatenate([scores.argmax(1) for scores in self._iter_scores(predictor, subset)])
        is_wrong = predicted != subset.labels if subset.tags is None else subset.tags[subset.labels, predicted] == 0
        return cast(list[int], subset.row_indices[is_wrong].tolist())

    def _sum_losses(self, predictor: Predictor, validation: DatasetSubset) -> list[float]:
        if not validation:
            return [0.0] * len(INVERSE_TEMPERATURES)
        step = math.ceil(len(validation) * self.class_count / MAX_LOSS_SCORES)
        sample = validation.select_rows(np.arange(0, len(validation), step))
        scores = np.nan_to_num(np.concatenate(list(self._iter_scores(predictor, sample))), posinf=0, neginf=0)
        std = max(float(scores.std(1).mean()), 1e-9)
        losses = [
            -log_softmax(scores * np.float32(inverse / std))[np.arange(len(scores)), sample.labels].sum()
            for inverse in INVERSE_TEMPERATURES
        ]
        return cast(list[float], np.nan_to_num(losses, nan=1e18).tolist())


def _get_training_shape(training: DatasetSubset) -> DataShape:
    """Return the shape of the result of `BaselineTask._expand_tags`."""
    shape = DataShape.from_subset(training)
    if training.tags is None:
        return shape
    return shape._replace(row_count=int(np.diff(training.tags.indptr)[training.labels].sum()), has_tags=False)


def _estimate_lbfgs_seconds(shape: DataShape) -> float:
    score_seconds = 4 * shape.feature_count / NOMINAL_CORE.flops_per_second + LBFGS_SECONDS_PER_SCORE
    class_seconds = shape.row_count * score_seconds + shape.feature_count * LBFGS_SECONDS_PER_WEIGHT
    return LBFGS_ITERATIONS * shape.class_count * class_seconds


def _fit_lbfgs_softmax(training: DatasetSubset, class_count: int, penalty: float) -> Predictor:
    from scipy.optimize import minimize

    x = np.concatenate([training.preprocessor.apply(features) for _, features in training.iter_chunks()])
    row_weights = training.compute_row_weights(0)
    true_entries = (np.arange(len(x)), training.labels)
    shape = (x.shape[1] + 1, class_count)  # The last row is the bias.

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = np.split(point.reshape(shape).astype(np.float32), [-1])
        log_probabilities = log_softmax(x @ weights + bias)
        loss = penalty * np.square(weights).sum() / 2 - row_weights @ log_probabilities[true_entries]
        errors = np.exp(log_probabilities)
        errors[true_entries] -= 1
        errors *= row_weights[:, None]
        gradient = np.vstack([x.T @ errors + penalty * weights, errors.sum(0)])
        return float(loss), gradient.ravel().astype(np.float64)

    with limit_blas_threads():  # The matrix products are too small to gain from threads.
        options = {"maxiter": LBFGS_ITERATIONS}
        result = minimize(compute_objective, np.zeros(math.prod(shape)), jac=True, method="L-BFGS-B", options=options)
    weights, bias = np.split(result.x.reshape(shape).astype(np.float32), [-1])
    return lambda features: np.asarray(training.preprocessor.apply(features) @ weights + bias)


def list_baselines(
    head: HeadConfig, codebook: Codebook, split: Split, pca_split: Split, seed: int, directory: StoragePath
) -> list[list[BaselineTask]]:
    """Return a list of tasks for each baseline, with its most promising setting first.

    Closed forms come first, then the softmax form of `head`. A baseline that uses principal components is trained on
    `pca_split`, which has the heads' preprocessor; any other is trained on `split`.
    """
    # As in a `BlockTask`, so that the payload is small and the rows that the heads left on a GPU are found.
    split = split.without_keys()
    pca_split = pca_split.without_keys()
    shape = _get_training_shape(split.training)
    variants: dict[str, Sequence[BaselineClassifier]] = {"nearest_class_mean": [ClassMeans("cosine")]}
    if not shape.is_sparse:  # On sparse rows, a softmax layer of classes x features would be too large.
        variants["nearest_class_mean"] = [ClassMeans(measure) for measure in MEASURES]
        if can_fit_discriminants(shape.feature_count, codebook.class_count):
            variants["lda"] = [Lda()]
        if softmax_configs := head.list_softmax_configs(codebook.column_count):
            variants["softmax_trees" if isinstance(head, TreesConfig) else "softmax_network"] = softmax_configs
        if shape.view_count == 1 and not head.balance and _estimate_lbfgs_seconds(shape) <= MAX_LBFGS_SECONDS:
            variants["linear_softmax"] = [LbfgsSoftmax(penalty) for penalty in (1, 0.1, 10, 100)]
        else:
            linear = LinearConfig.from_shape(shape, balance=head.balance)
            variants["linear_softmax"] = linear.create_variants((0.3, 1, 0.1), decay_factors=(1, 20))
        mlp = MlpConfig.from_shape(shape, components=0, balance=head.balance)
        variants.setdefault("softmax_network", mlp.list_softmax_configs(codebook.column_count))

    def create_task(name: str, classifier: BaselineClassifier) -> BaselineTask:
        uses_pca = isinstance(classifier, HeadConfig) and classifier.components
        return BaselineTask(name, classifier, pca_split if uses_pca else split, codebook.class_count, seed, directory)

    return [[create_task(name, classifier) for classifier in classifiers] for name, classifiers in variants.items()]
