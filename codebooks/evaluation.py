"""The system evaluation of Hirasawa et al. (2022): the pairwise error rate P_ce as a function of the code length."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import MAX_CHUNK_VALUES, Doubles, Floats, Labels, Signs, list_row_slices
from codebooks.codebook import Codebook, MatrixCodebook
from codebooks.designs.hadamard import find_hadamard_order
from codebooks.designs.registry import CODES, design
from codebooks.errors import InputError
from codebooks.margin_scoring import LOSSES, Margins

MAX_EXACT_CLASSES = 20_000
SAMPLED_WRONG_CLASSES = 2  # for each row, where comparing all classes is too slow
DRAW_COUNT = 4093  # of wrong classes, which rows share; a prime
CURVE_TOLERANCE = 0.1  # relative distance, beyond two standard errors, within which a point lies on a curve
GAUSSIAN_VARIANCE = 0.1

PairwiseErrors = Doubles  # [rows]: the fraction of the wrong classes whose cost is at most the true class's


def _compute_pairwise_errors(scores: NDArray[np.floating[Any]], labels: Labels) -> PairwiseErrors:
    """Apply equation (10), whose inequality is reversed in the paper, to negative costs [rows, classes]."""
    error_counts = (scores >= scores[np.arange(len(labels)), labels, None]).sum(1) - 1
    return np.asarray(error_counts / (scores.shape[1] - 1))


def compute_margin_errors(codebook: Codebook, margins: Margins, labels: Labels) -> PairwiseErrors:
    """Return each row's pairwise error under the cost (8), estimated by sampling for a graph code or a large matrix."""
    loss = LOSSES["posterior"]
    if isinstance(codebook, MatrixCodebook) and codebook.class_count <= MAX_EXACT_CLASSES:
        errors = []
        for rows in list_row_slices(len(labels), MAX_CHUNK_VALUES // codebook.class_count):
            scores = codebook.compute_scores(margins[rows].to_dense(), loss)
            errors.append(_compute_pairwise_errors(scores, labels[rows]))
        return np.concatenate(errors)

    def read_signed_margins(classes: Labels) -> Floats:
        starts, signs = codebook.get_nonzero_spans(classes)
        return np.asarray(signs * margins.get_spans(starts, signs.shape[2]))

    def compute_costs(signed_margins: Floats) -> Doubles:
        return np.asarray((loss(signed_margins) - 0.5).sum((1, 2), np.float64))

    # A row's wrong classes are drawn by a hash of its own values, so that they do not depend on its chunk.
    true_margins = read_signed_margins(labels)
    sums = true_margins.sum((1, 2)).astype(np.float32)
    sum_bits = sums.view(np.uint32) >> 14  # without the bits that rounding alters
    draws = np.random.default_rng(0).integers(1, codebook.class_count, (SAMPLED_WRONG_CLASSES, DRAW_COUNT))
    offsets = draws[:, (1000 * labels.astype(np.int64) + sum_bits) % DRAW_COUNT]
    wrong_costs = [compute_costs(read_signed_margins((labels + offset) % codebook.class_count)) for offset in offsets]
    return np.asarray(np.mean(np.array(wrong_costs) <= compute_costs(true_margins), 0))


def simulate_gaussian_errors(signs: Signs, row_count: int, seed: int) -> PairwiseErrors:
    """Return the errors on the paper's synthetic data: Gaussians around the unit vectors, and Bayes-optimal heads."""
    labels = np.arange(row_count) % len(signs)
    logits = np.random.default_rng(seed).normal(np.eye(len(signs))[labels], GAUSSIAN_VARIANCE**0.5) / GAUSSIAN_VARIANCE
    posteriors = np.exp(logits - logits.max(1, keepdims=True))
    agreements = signs.astype(np.float64) @ signs.T
    # Subtracting a constant keeps the largest posterior from absorbing the others by rounding.
    return _compute_pairwise_errors(posteriors @ (agreements - np.median(agreements)), labels)


class TradeoffPoint(NamedTuple):
    """One code's length and error. The field names are the keys of the `tradeoff` command's output."""

    classes: int
    code: str  # "exhaustive", possibly shortened, or "simplex"
    columns: int
    p_ce: float
    standard_error: float
    normalised_length: float  # n = N / (2^(M-1) - 1)
    normalised_error: float  # p_ce = P_ce / (1/2)


def design_comparison_codes(class_count: int, seed: int, max_length: int) -> list[Codebook]:
    """Return exhaustive codes from the minimum length up to `max_length`, followed by the simplex code."""
    max_classes = CODES["exhaustive"].max_classes
    if not 3 <= class_count <= max_classes:
        raise InputError(f"exhaustive codes are compared for 3 to {max_classes} classes, not {class_count}")
    min_length = (class_count - 1).bit_length()
    full_length = 2 ** (class_count - 1) - 1
    simplex_length = min(full_length, find_hadamard_order(class_count) - 1)
    lengths = {min_length, min_length + 1, (min_length + simplex_length) // 2, min(full_length, max_length)}
    lengths |= {simplex_length, 2 * simplex_length, 4 * simplex_length}
    length_limit = min(full_length, max(max_length, simplex_length))
    codes = [design(class_count, length, "exhaustive", seed) for length in sorted(lengths) if length <= length_limit]
    return [*codes, design(class_count, simplex_length, "hadamard", seed)]


def compute_tradeoff_curve(
    codes: Sequence[Codebook], compute_errors: Callable[[Codebook], PairwiseErrors]
) -> list[TradeoffPoint]:
    """Return a point for each code of `design_comparison_codes`."""
    points = []
    for code in codes:
        errors = compute_errors(code)
        name = "simplex" if code is codes[-1] else "exhaustive"
        p_ce = float(errors.mean())
        standard_error = float(errors.std() / math.sqrt(len(errors)))
        length = code.column_count / (2 ** (code.class_count - 1) - 1)
        points.append(TradeoffPoint(code.class_count, name, code.column_count, p_ce, standard_error, length, 2 * p_ce))
    return points


def evaluate_tradeoff_properties(curves: Mapping[int, Sequence[TradeoffPoint]]) -> dict[str, bool | None]:
    """Test the paper's three properties on curves by class count. A value is None if there are too few curves.

    Flexible: each curve lies below the line between its end points, and the simplex code lies on or below the curve.
    Elastic: the simplex code's point approaches the origin as the class count grows.
    Effective elastic: in addition, it moves less with each added class.
    """
    simplex_points = [curves[class_count][-1] for class_count in sorted(curves)]
    coordinates = np.array([(point.normalised_length, point.normalised_error) for point in simplex_points])
    is_elastic = _is_decreasing(np.linalg.norm(coordinates, axis=1))
    is_decelerating = _is_decreasing(np.linalg.norm(np.diff(coordinates, axis=0), axis=1) / np.diff(sorted(curves)))
    return {
        "flexible": all(map(_is_flexible, curves.values())),
        "elastic": is_elastic,
        "effective_elastic": None if is_decelerating is None else bool(is_elastic and is_decelerating),
    }


def _is_decreasing(values: Doubles) -> bool | None:
    return all(second < first for first, second in itertools.pairwise(values)) if len(values) > 1 else None


def _is_flexible(points: Sequence[TradeoffPoint]) -> bool:
    *curve, simplex_point = points
    return _is_below(simplex_point, curve) and all(_is_below(point, [curve[0], curve[-1]]) for point in curve)


def _is_below(point: TradeoffPoint, curve: Sequence[TradeoffPoint]) -> bool:
    height = np.interp(point.columns, [vertex.columns for vertex in curve], [vertex.p_ce for vertex in curve])
    return bool(point.p_ce <= (1 + CURVE_TOLERANCE) * height + 2 * point.standard_error)
