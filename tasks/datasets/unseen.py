"""Warn about classes, features and value ranges that do not occur in the training data."""

from collections.abc import Collection, Mapping, Sequence

from codebooks import InputError
from codebooks.arrays import Floats
from codebooks.errors import format_items
from tasks.datasets.labels import compute_class_key
from tasks.runtime.logs import logger


def report_unseen_classes(
    name: str, class_sizes: Mapping[str, int], classes: Collection[str], are_tags: bool = False
) -> dict[str, int]:
    """Warn about the classes of the input `name` that are not among the training `classes`, and return their sizes."""
    known_keys = set(map(compute_class_key, classes))
    unseen = {label: size for label, size in class_sizes.items() if compute_class_key(label) not in known_keys}
    if len(unseen) == len(class_sizes):
        raise InputError(
            f"{name} shares no class with the training data: it has {format_items(unseen)}, not {format_items(classes)}"
        )
    if unseen:
        effect = "tags count as false negatives, as they" if are_tags else "rows are not scored, as their classes"
        logger.warning(f"{name}: {sum(unseen.values()):,} {effect} are unseen: {format_items(unseen)}")
    return unseen


def report_out_of_range_rows(name: str, inlier_weights: Sequence[Floats | None]) -> None:
    """Warn about rows with an inlier weight below 0.5. `inlier_weights` has one entry for each chunk of rows."""
    if row_count := sum(int((chunk < 0.5).sum()) for chunk in inlier_weights if chunk is not None):
        logger.warning(
            f"{name}: {row_count:,} rows are far outside the range of the training rows, so their probabilities are "
            "low. Check their units"
        )


def report_unseen_features(name: str, feature_indices: Collection[int]) -> None:
    """Warn about sparse features that no training row has."""
    if feature_indices:
        logger.warning(f"{name}: {len(feature_indices):,} features are ignored, as they do not occur in training")
