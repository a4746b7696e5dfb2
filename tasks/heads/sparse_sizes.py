"""The default size of a tree over sparse rows, which the sparse heads and the design stage share."""

import numpy as np

from tasks.heads.base import DataShape

MAX_SMALL_CLASS_COUNT = 128
# A tree also has one level, which is the most accurate, within both of these limits.
MAX_FLAT_CLASS_COUNT = 512
MAX_FLAT_WORK = 1 << 23  # rows x classes
# A row trains all children of a node for each of its labels, so the default width is inverse to the labels per row.
TREE_WIDTH_LIMITS = (32, 256)
TREE_COLUMNS_PER_ROW = 1024
LANE_COUNT = 16  # columns that train together, as one SIMD vector


def choose_tree_width(shape: DataShape, label_count: int) -> int:
    """Return the default width of a tree on sparse rows that have `label_count` labels in total."""
    if has_flat_tree(shape):
        return shape.class_count
    return int(np.clip(TREE_COLUMNS_PER_ROW * shape.row_count / label_count, *TREE_WIDTH_LIMITS))


def has_flat_tree(shape: DataShape) -> bool:
    """Return whether the default tree has one level."""
    is_cheap = shape.class_count <= MAX_FLAT_CLASS_COUNT and shape.row_count * shape.class_count <= MAX_FLAT_WORK
    return is_cheap or shape.class_count <= MAX_SMALL_CLASS_COUNT
