"""Scores classes through an inverted index, at a cost that depends on the postings read and not on the class count."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from codebooks.arrays import Floats, Integers, Labels
from codebooks.jit import compile_kernel

MAX_FORMS = 3  # The kernel's innermost loop has this constant length, so it is unrolled.


def retrieve_classes(
    queries: sparse.csr_array, forms: Sequence[Floats], postings: sparse.csr_array, classes: Integers, width: int = 0
) -> tuple[Integers, list[Floats]]:
    """Multiply `queries` [rows, features] by `postings` [features, classes], once for each of `forms`.

    Args:
        queries: Only its sparsity pattern is used.
        forms: Up to `MAX_FORMS` arrays that each replace `queries.data`.
        postings: The inverted index.
        classes: The distinct classes of each row to score.
        width: The classes with the best scores in the first form are appended, up to this many in total. If too few
            have a positive score, those with the lowest indices follow. It must not exceed the class count.

    Returns:
        The extended `classes`, and their scores in each form.
    """
    listed_count = classes.shape[1]
    class_count = max(postings.shape[1], int(classes.max(initial=0)) + 1, width)  # The last classes may lack postings.
    extended = np.zeros((len(classes), max(width, listed_count)), np.int64)
    extended[:, :listed_count] = classes
    values = np.zeros((queries.nnz, MAX_FORMS), np.float32)
    values.T[: len(forms)] = forms
    query_arrays = queries.indptr.astype(np.int64), queries.indices.astype(np.int64), values
    scores = _score_rows(
        *query_arrays, postings.indptr, postings.indices, postings.data, class_count, extended, listed_count
    )
    return extended, list(scores[: len(forms)])


@compile_kernel
def _score_rows(
    row_starts: Integers,
    features: Integers,
    values: Floats,
    posting_starts: Labels,
    posting_classes: Labels,
    posting_values: Floats,
    class_count: int,
    classes: Integers,
    listed_count: int,
) -> Floats:
    """Return the scores [forms, rows, width] of `classes`, whose columns from `listed_count` on are outputs."""
    row_count, width = classes.shape
    scores = np.zeros((MAX_FORMS, row_count, width), np.float32)
    sums = np.zeros((class_count, MAX_FORMS + 1), np.float32)  # The last column is 1 once a row has touched the class.
    touched = np.empty(class_count + 1, np.uint32)
    best_scores = np.empty(width, np.float32)
    for row in range(row_count):
        touched_count = np.uint64(0)  # Unsigned indices skip Numba's wraparound check.
        for entry in range(row_starts[row], row_starts[row + 1]):
            feature = features[entry]
            factors = values[entry, 0], values[entry, 1], values[entry, 2]
            for index in range(np.uint64(posting_starts[feature]), np.uint64(posting_starts[feature + 1])):
                label = np.uint32(posting_classes[index])
                value = posting_values[index]
                touched[touched_count] = label
                touched_count += np.uint64(sums[label, MAX_FORMS] == 0)
                sums[label, MAX_FORMS] = 1
                for form in range(MAX_FORMS):
                    sums[label, form] += factors[form] * value
        if listed_count < width:
            _append_best(sums, touched[:touched_count], classes[row], listed_count, best_scores)
        for slot in range(width):
            for form in range(MAX_FORMS):
                scores[form, row, slot] = sums[classes[row, slot], form]
        for label in touched[:touched_count]:
            for column in range(MAX_FORMS + 1):
                sums[label, column] = 0
    return scores


@compile_kernel
def _append_best(sums: Floats, touched: Labels, classes: Integers, listed_count: int, best_scores: Floats) -> None:
    """Fill `classes` from `listed_count` on, by insertion sort. `best_scores` is a buffer of the same length."""
    for label in classes[:listed_count]:
        sums[label, MAX_FORMS] = 0
    filled_count = listed_count
    min_score = np.float32(0)
    for label in touched:
        score = sums[label, 0] * sums[label, MAX_FORMS]
        if score > min_score:
            slot = min(filled_count, len(classes) - 1)
            filled_count = slot + 1
            while slot > listed_count and best_scores[slot - 1] < score:
                best_scores[slot] = best_scores[slot - 1]
                classes[slot] = classes[slot - 1]
                slot -= 1
            best_scores[slot] = score
            classes[slot] = label
            if filled_count == len(classes):
                min_score = best_scores[-1]
    for filler in range(len(classes)):
        if filled_count < len(classes) and filler not in classes[:filled_count]:
            classes[filled_count] = filler
            filled_count += 1
