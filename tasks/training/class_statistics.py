"""Class means, principal components and linear discriminants of dense rows, computed from sums over partitions."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from safetensors import SafetensorError
from scipy import linalg

from codebooks import InputError
from codebooks.arrays import Floats, normalize_rows
from tasks.heads.backends import add_lower_gram, pack_lower_triangle, unpack_lower_triangle, use_backend
from tasks.heads.datatypes import NamedArrays
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.preprocessing.vectors import Project
from tasks.runtime.executor import Device
from tasks.storage.files import read_arrays, write_arrays
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import DatasetSubset
from tasks.training.sums import Summation, Sums, SumStore, compute_file_key, count_partitions, load_sums

PROJECTED_WIDTH = 128
MAX_PCA_ROWS = 16_384
# The remaining constants concern discriminants.
MAX_DISCRIMINANT_WIDTH = 8192  # features. The covariance matrix is quadratic in their number.
MAX_MEAN_VALUES = 1 << 28  # classes x features
MIN_COVARIANCE_ROWS = 16_384
COVARIANCE_ROWS_PER_FEATURE = 8
# SHRINKAGE * features / degrees of freedom * the mean variance is added to the diagonal of the covariance.
SHRINKAGE = 0.75
MIN_SHRINKAGE = 1e-3
MIN_RELATIVE_EIGENVALUE = 1e-6  # Smaller eigenvalues are float32 rounding error.
RANKS = (64, 128, 256, 512, 1024)  # numbers of leading directions that are compared
MAX_VALIDATION_ROWS = 2000
MAX_CHUNK_SCORES = 1 << 24  # rows x classes

Measure = Literal["cosine", "euclidean"]
MEASURES: tuple[Measure, ...] = get_args(Measure)


def plan_class_sums(rows: DatasetSubset, class_count: int, projection_seed: int | None = None) -> Summation:
    """Plan each class's `sums` of preprocessed rows, with its row `counts` and total `weights`.

    With `projection_seed`, the sums are projected at random to `PROJECTED_WIDTH` dimensions.
    """
    width = rows.preprocessor.width
    result_values = class_count * (width if projection_seed is None else PROJECTED_WIDTH)
    is_shared = count_partitions(len(rows), width, result_values) > 1
    function = partial(_sum_classes, class_count, projection_seed)
    return Summation(function, ["classes", class_count, projection_seed], rows, width, result_values, is_shared)


def compute_class_means(class_sums: NamedArrays) -> Floats:
    """Return the means [classes, width] from the total of `plan_class_sums`. That of an empty class is 0."""
    return np.asarray(class_sums["sums"] / np.maximum(class_sums["counts"], 1).astype(np.float32)[:, None])


def _plan_scatter(sample: DatasetSubset, class_sums: Sums = (), class_rows: DatasetSubset | None = None) -> Summation:
    """Plan the packed `scatter` matrix of preprocessed rows: about 0, or about the means from `class_sums`.

    `class_rows` are the rows of `class_sums`.
    """
    width = sample.preprocessor.width
    identity = ["scatter", class_rows and compute_file_key("classes", class_rows)]
    return Summation(partial(_sum_scatter, class_sums), identity, sample, width, width**2 // 2)


def append_pca(training: DatasetSubset, component_count: int, store: SumStore, directory: StoragePath) -> Preprocessor:
    """Return the rows' preprocessor followed by their leading principal components, unless `component_count` is 0.

    The projection is cached in `directory`, because an eigenvector may have the opposite sign on another machine.
    """
    preprocessor = training.preprocessor
    if not component_count:
        return preprocessor
    if component_count > preprocessor.width:
        raise InputError(f"`head.components` is {component_count:,}, but there are {preprocessor.width:,} features")
    path = directory / f"components-{component_count}-of-{preprocessor.width}.safetensors"
    with suppress(FileNotFoundError, SafetensorError):
        return preprocessor.with_step(Project(read_arrays(path)["projection"]))
    sample = training.select_rows(slice(None, None, math.ceil(len(training) / MAX_PCA_ROWS)))
    fit_pca = partial(_fit_pca, store.sum_rows(_plan_scatter(sample)), len(sample), component_count)
    step = store.call_function(fit_pca, training)
    write_arrays(path, {"projection": step.projection})
    return preprocessor.with_step(step)


def _sum_classes(class_count: int, projection_seed: int | None, rows: DatasetSubset, device: Device) -> NamedArrays:
    width = rows.preprocessor.width
    membership = rows.build_class_membership(class_count).tocsc()
    with use_backend(rows.preprocessor, device) as backend:
        projection = None
        if projection_seed is not None:
            rng = np.random.default_rng(projection_seed)
            projection = backend.from_numpy(rng.standard_normal((width, PROJECTED_WIDTH), np.float32))
        sums = backend.zeros(class_count, width if projection is None else PROJECTED_WIDTH)
        for indices, features in rows.iter_chunks():
            classes, chunk_sums = backend.sum_by_class(membership[:, indices], backend.preprocess(features))
            sums[classes] += chunk_sums if projection is None else chunk_sums @ projection
        weights = np.array(rows.compute_class_sizes(class_count))
        return {"sums": backend.to_numpy(sums), "counts": membership @ np.ones(len(rows)), "weights": weights}


def _sum_scatter(class_sums: Sums, rows: DatasetSubset, device: Device) -> NamedArrays:
    width = rows.preprocessor.width
    with use_backend(rows.preprocessor, device) as backend:
        means = backend.from_numpy(compute_class_means(load_sums(class_sums))) if class_sums else None
        scatter = backend.zeros(width, width)
        for indices, features in rows.iter_chunks():
            x = backend.preprocess(features)
            if means is not None:
                x -= means[backend.from_numpy(rows.labels[indices])]
            add_lower_gram(scatter, x.T)
        return {"scatter": pack_lower_triangle(backend.to_numpy(scatter))}


def _fit_pca(scatter: Sums, row_count: int, component_count: int) -> Project:
    covariance = unpack_lower_triangle(load_sums(scatter)["scatter"])
    covariance /= row_count
    return Project.fit_pca(covariance, component_count)


class Discriminants(NamedTuple):
    """Coordinates in which the within-class covariance is the identity, the most discriminant first."""

    center: Floats  # [features]
    projection: Floats  # [features, rank]
    means: Floats  # [classes, rank]
    log_priors: Floats  # [classes]

    def transform(self, x: Floats) -> Floats:
        """Map preprocessed rows to [rows, rank]."""
        return np.asarray((x - self.center) @ self.projection)

    def compute_score_terms(self, rank: int, measure: Measure) -> tuple[Floats, Floats]:
        """Return each class's scale and offset, which map a row's inner product with the class mean to its score."""
        square_norms = np.einsum("ij,ij->i", self.means[:, :rank], self.means[:, :rank]) + 1e-20
        if measure == "cosine":
            return square_norms**-0.5, np.zeros_like(square_norms)
        return np.ones_like(square_norms), self.log_priors - square_norms / 2

    def score_ranks(self, validation: DatasetSubset) -> dict[tuple[int, Measure], float]:
        """Return the true class's mean reciprocal rank, by the number of leading directions and by the measure."""
        ranks = sorted({min(rank, self.means.shape[1]) for rank in RANKS})
        sample = validation.sample_rows(MAX_VALIDATION_ROWS)
        points = np.concatenate([self.transform(sample.preprocessor.apply(chunk)) for _, chunk in sample.iter_chunks()])
        terms = {(rank, measure): self.compute_score_terms(rank, measure) for rank in ranks for measure in MEASURES}
        totals = dict.fromkeys(terms, 0.0)
        step = max(1, MAX_CHUNK_SCORES // len(self.means))
        for start in range(0, len(points), step):
            labels = sample.labels[start : start + step, None]
            products = np.zeros((len(labels), len(self.means)), np.float32)
            for previous, rank in itertools.pairwise([0, *ranks]):
                products += points[start : start + step, previous:rank] @ self.means[:, previous:rank].T
                for measure in MEASURES:
                    scale, offset = terms[rank, measure]
                    scores = products * scale
                    scores += offset
                    true_class_ranks = np.count_nonzero(scores >= np.take_along_axis(scores, labels, 1), axis=1)
                    totals[rank, measure] += float(np.sum(1 / true_class_ranks)) / len(points)
        return totals


def can_fit_discriminants(width: int, class_count: int) -> bool:
    """Return whether the covariance and the class means fit the memory limits."""
    return width <= MAX_DISCRIMINANT_WIDTH and width * class_count <= MAX_MEAN_VALUES


class DiscriminantSums(NamedTuple):
    """The sums that determine the discriminants, without the rows."""

    class_sums: Sums
    scatter: Sums  # of a sample of the rows, about their class means
    degrees_of_freedom: float  # of `scatter`

    @classmethod
    def from_rows(cls, training: DatasetSubset, class_count: int, sum_rows: Callable[[Summation], Sums]) -> Self:
        """Sum rows with one label each, through `sum_rows`."""
        class_sums = sum_rows(plan_class_sums(training, class_count))
        max_size = max(MIN_COVARIANCE_ROWS, COVARIANCE_ROWS_PER_FEATURE * training.preprocessor.width)
        sample = training.select_rows(np.linspace(0, len(training) - 1, min(len(training), max_size)).astype(int))
        scatter = sum_rows(_plan_scatter(sample, class_sums, training))
        return cls(class_sums, scatter, max(1.0, len(sample) * (1 - class_count / len(training))))

    def solve(self) -> Discriminants:
        """Compute the discriminants. Every class counts equally in the order of the directions."""
        class_sums = load_sums(self.class_sums)
        means = compute_class_means(class_sums)
        factor = linalg.cholesky(self._estimate_covariance(), lower=True, overwrite_a=True, check_finite=False)
        center = means.mean(0)
        means -= center
        whitened_means = linalg.solve_triangular(factor, means.T, lower=True, overwrite_b=True, check_finite=False).T
        directions = _find_principal_directions(normalize_rows(whitened_means))
        projection = linalg.solve_triangular(factor, directions, trans="T", lower=True, check_finite=False)
        log_priors = np.log(np.maximum(class_sums["weights"], 1e-30)).astype(np.float32)
        return Discriminants(center, projection, whitened_means @ directions, log_priors)

    def _estimate_covariance(self) -> Floats:
        """Return the lower triangle of the shrunk within-class covariance."""
        covariance = unpack_lower_triangle(load_sums(self.scatter)["scatter"])
        covariance /= self.degrees_of_freedom
        width = len(covariance)
        mean_variance = float(covariance.diagonal().mean())
        shrinkage = max(MIN_SHRINKAGE, SHRINKAGE * width / self.degrees_of_freedom)
        # Features have a variance of about 1, so the floor matters only if the rows of every class are all equal.
        covariance[np.diag_indices(width)] += shrinkage * max(mean_variance, math.sqrt(np.finfo(np.float32).eps))
        return covariance


def fit_discriminants(training: DatasetSubset, class_count: int) -> Discriminants:
    """Fit on rows with one label each, in the calling thread."""
    return DiscriminantSums.from_rows(training, class_count, Summation.compute_locally).solve()


def _find_principal_directions(points: Floats) -> Floats:
    """Return orthonormal directions [dimensions, rank] by descending variance. It overwrites `points`."""
    points -= points.mean(0)
    is_wide = len(points) < points.shape[1]
    gram = points @ points.T if is_wide else points.T @ points
    eigenvalues, vectors = linalg.eigh(gram, driver="evd", overwrite_a=True, check_finite=False)
    rank = max(1, np.count_nonzero(eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]))
    leading = np.ascontiguousarray(vectors[:, ::-1][:, : min(rank, len(points) - 1)])
    return normalize_rows(leading.T @ points).T if is_wide else leading
