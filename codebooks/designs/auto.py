"""The code `auto`: the largest minimum distance that any construction or search in this package reaches."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from codebooks.arrays import Signs
from codebooks.designs.classic import build_exhaustive, select_valid_columns
from codebooks.designs.hadamard import ComponentCode, find_concatenations
from codebooks.designs.linear import LinearCode, apply_construction_x, iter_bch_codes, search_symmetric_codes
from codebooks.designs.local_search import ColumnLimits, measure_columns, search_sign_flips
from codebooks.designs.request import Design, DesignRequest
from codebooks.distances import compute_upper_bound, count_distances

MAX_MEASURED_CLASSES = 4096  # with more, the distance follows from the construction and not from all pairs
MAX_EXHAUSTIVE_CLASSES = 14
MAX_AUTO_COLUMNS = 4096
SEARCH_SEED = 0  # the linear code, and therefore its distance, does not depend on the user's seed
SEARCH_SECONDS = (0.8, 6.0)  # approximately, for up to 1,024 classes and for more


class _CodeQuality(NamedTuple):
    """A sort key, in which larger is better. Nearly equal or unbalanced columns waste heads, so they rank second."""

    distance: int
    column_checks_passed: int  # of two: separation and balance
    negative_closest_pairs: int
    separation: int
    negative_imbalance: int
    negative_complementary_pairs: int


def build_auto(request: DesignRequest) -> Design:
    """Compare concatenated, exhaustive and linear codes, then try to improve the best one by local search."""
    class_count, column_count, rng = request[:3]
    if class_count > MAX_MEASURED_CLASSES:
        return _build_without_measuring(request)
    bound = compute_upper_bound(class_count, column_count).distance
    options = find_concatenations(class_count, column_count, 4 if class_count * column_count < 300_000 else 1)
    designs = [_concatenate_codes(codes, request) for distance, codes in options if distance >= options[0][0] - 1]
    if class_count <= MAX_EXHAUSTIVE_CLASSES:
        designs.append(build_exhaustive(request)._replace(construction="chosen from all columns"))
    candidates = [(_measure_quality(design.matrix), design) for design in designs]
    best_distance = max((quality.distance for quality, _ in candidates), default=0)
    if best_distance < bound and column_count < min(MAX_AUTO_COLUMNS, 1 << (class_count - 1).bit_length()):
        code = _find_linear_code(class_count, column_count, best_distance)
        matrix = code.sample_rows(class_count, rng)
        candidates.append((_measure_quality(matrix), Design(matrix, code.name)))
    quality, design = max(candidates, key=lambda candidate: candidate[0])
    step_count = _compute_step_budget(class_count, column_count)
    if not step_count or quality[:3] == (bound, 2, -math.comb(class_count, 2)):  # an optimal, equidistant code
        return design
    improved = search_sign_flips(design.matrix, ColumnLimits.from_matrix(design.matrix), step_count, rng)
    if improved is not None and _measure_quality(improved)[:3] > quality[:3]:
        return Design(improved, f"{design.construction}, then local search")
    return design


def _build_without_measuring(request: DesignRequest) -> Design:
    code = _find_linear_code(request.class_count, request.column_count)
    for distance, components in find_concatenations(request.class_count, request.column_count, 1):
        if distance > code.distance:
            return _concatenate_codes(components, request)
    return Design(code.sample_rows(request.class_count, request.rng), code.name, code.distance)


def _find_linear_code(class_count: int, column_count: int, known_distance: int = 0) -> LinearCode:
    """Return the best linear code. The search stops once it, or `known_distance`, reaches the upper bound."""
    dimension = (class_count - 1).bit_length()
    rng = np.random.default_rng(SEARCH_SEED)
    bound = compute_upper_bound(1 << dimension, column_count).distance
    bch_codes = list(iter_bch_codes(dimension, column_count))
    initial_codes = [LinearCode.create_identity(dimension, "greedy linear code"), *bch_codes]
    best = max((code.fit_length(column_count, rng) for code in initial_codes), key=lambda code: code.quality)
    if max(known_distance, best.distance) >= bound:
        return best

    by_length = {len(code.columns): code for code in sorted(bch_codes, key=lambda code: code.quality)}
    for code in search_symmetric_codes(dimension, column_count, SEARCH_SECONDS[dimension > 10], rng):
        length = len(code.columns)
        if length not in by_length or code.quality > by_length[length].quality:
            by_length[length] = code
        if code.distance - max(0, length - column_count) >= bound:
            break
    for length, code in by_length.items():
        added_count = column_count - length
        deficit = best.distance - code.distance
        if added_count + 1 >= 2 * deficit:  # two added columns raise the distance by at most about 1
            gains = range(max(2, deficit + deficit % 2), added_count + 1, 2)[:2] if code.distance else []
            fitted = code.fit_length(column_count, rng)
            lengthened = filter(None, (apply_construction_x(code, column_count, gain, rng) for gain in gains))
            best = max([best, fitted, *lengthened], key=lambda code: code.quality)
    return best


def _concatenate_codes(components: list[ComponentCode], request: DesignRequest) -> Design:
    matrix = np.hstack([component.sample_rows(request.class_count, request.rng) for component in components])
    name_counts = Counter(component.name for component in components)
    construction = " + ".join(f"{count} x {name}" if count > 1 else name for name, count in name_counts.items())
    if matrix.shape[1] > request.column_count:
        construction += ", punctured"
    elif matrix.shape[1] < request.column_count:
        construction += ", lengthened"
        matrix = np.column_stack([matrix, matrix.prod(1, dtype=np.int8)])  # a parity column makes an odd distance even
    return Design(select_valid_columns(matrix, request.column_count, request.rng), construction)


def _measure_quality(matrix: Signs) -> _CodeQuality:
    counts = count_distances(matrix)
    distance = int(counts.nonzero()[0][0])
    separation, imbalance = measure_columns(matrix)
    checks_passed = (separation >= len(matrix) // 8) + (imbalance <= max(2, len(matrix) // 3))
    return _CodeQuality(distance, checks_passed, -int(counts[distance]), separation, -imbalance, -int(counts[-1]))


def _compute_step_budget(class_count: int, column_count: int) -> int:
    """Return the number of sign flips that take about 0.25 seconds, or 0 if they are too few to help."""
    entry_count = class_count * column_count
    step_count = int(0.25 / (1.5e-4 + 2e-8 * (entry_count + column_count**2) + 1e-10 * entry_count * column_count))
    return min(step_count, 10 * entry_count) if step_count >= 100 else 0
