"""The storage format of boosted trees: plain arrays, which are evaluated without LightGBM."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel
from tasks.heads.datatypes import StoredHeads

Int32s = NDArray[np.int32]
INTERLEAVED_ROWS = 16  # traverse a tree together, which hides the latency of each row's dependent loads


class BoosterTree(NamedTuple):
    """One tree in LightGBM's representation."""

    features: np.ndarray  # [splits]
    thresholds: np.ndarray  # [splits]; a row goes left if its feature is at most the threshold
    children: np.ndarray  # [splits, 2]: the index of a later split, or ~n for leaf n
    leaf_values: np.ndarray  # [splits + 1]


class Forest(NamedTuple):
    """The concatenated nodes of a block's trees. The field names are the keys of the stored arrays."""

    features: Int32s  # [nodes]
    values: Floats  # [nodes]: a split's threshold, or a leaf's output
    children: Int32s  # [nodes, 2]; a leaf is its own child
    roots: Int32s  # [trees]
    tree_counts: Int32s  # [columns]

    @classmethod
    def from_trees(cls, trees_by_column: Sequence[Sequence[BoosterTree]]) -> Self:
        """Concatenate the trees of all columns. In each tree, the splits precede the leaves."""
        trees = [tree for column_trees in trees_by_column for tree in column_trees]
        roots = np.cumsum([0, *(2 * len(tree.leaf_values) - 1 for tree in trees)])[:-1]
        features, values, children = [], [], []
        for tree, root in zip(trees, roots, strict=True):
            split_count = len(tree.features)
            leaves = np.arange(split_count, 2 * split_count + 1)
            split_children = np.where(tree.children < 0, split_count - 1 - tree.children, tree.children)
            features += [tree.features, np.zeros(len(leaves))]
            values += [_round_down_to_float32(tree.thresholds), tree.leaf_values]
            children += [root + split_children, root + np.stack([leaves, leaves], 1)]
        return cls(
            features=np.concatenate(features).astype(np.int32),
            values=np.concatenate(values).astype(np.float32),
            children=np.concatenate(children).astype(np.int32),
            roots=roots.astype(np.int32),
            tree_counts=np.array([len(column_trees) for column_trees in trees_by_column], np.int32),
        )

    def validate(self, feature_count: int) -> None:
        """Raise `ValueError` if the arrays are inconsistent, because the kernel checks no bounds."""
        node_count = len(self.values)
        shapes = (self.features.shape, self.children.shape)
        if shapes != ((node_count,), (node_count, 2)):
            raise ValueError(f"invalid forest: features and children have the shapes {shapes}, for {node_count} nodes")
        if self.tree_counts.min() < 0 or self.tree_counts.sum() != len(self.roots):
            raise ValueError(f"invalid forest: tree_counts does not partition the {len(self.roots)} roots")
        for name, limit in (("features", feature_count), ("children", node_count), ("roots", node_count)):
            indices = self._asdict()[name]
            if indices.min() < 0 or indices.max() >= limit:
                raise ValueError(f"invalid forest: {name} spans {indices.min()}..{indices.max()}, limit {limit}")
        nodes = np.arange(node_count)[:, None]
        is_valid = (self.children == nodes).all(1) | (self.children > nodes).all(1)
        if not is_valid.all():
            raise ValueError(f"invalid forest: the children of node {is_valid.argmin()} do not follow it")

    def compute_margins(self, x: Floats) -> Floats:
        """Map preprocessed rows to margins [rows, columns]."""
        out = np.zeros((len(self.tree_counts), len(x)), np.float32)
        _add_leaf_values(np.ascontiguousarray(x), *self, out)
        return out.T


class ForestPredictor:
    """A `Predictor` for the validated forests of all blocks."""

    def __init__(self, heads: StoredHeads) -> None:
        self.preprocessor = heads.preprocessor
        self.forests = [Forest(**block) for block in heads.blocks]
        for forest in self.forests:
            forest.validate(heads.preprocessor.width)

    def __call__(self, features: Floats) -> Floats:
        """Map stored features to margins [rows, columns]."""
        x = self.preprocessor.apply(features)
        return np.hstack([forest.compute_margins(x) for forest in self.forests])


def _round_down_to_float32(thresholds: np.ndarray) -> Floats:
    """Round toward negative infinity, which preserves `x <= threshold` for every float32 x."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@compile_kernel
def _add_leaf_values(
    x: Floats, features: Int32s, values: Floats, children: Int32s, roots: Int32s, tree_counts: Int32s, out: Floats
) -> None:
    nodes = np.empty(INTERLEAVED_ROWS, np.uint32)
    first_tree = 0
    for column, tree_count in enumerate(tree_counts):
        for start in range(0, len(x), INTERLEAVED_ROWS):
            lane_count = min(INTERLEAVED_ROWS, len(x) - start)
            for root in roots[first_tree : first_tree + tree_count]:
                nodes[:] = root
                has_advanced = True
                while has_advanced:
                    has_advanced = False
                    for lane in range(lane_count):
                        node = nodes[lane]
                        goes_right = x[np.uint64(start + lane), np.uint32(features[node])] > values[node]
                        nodes[lane] = children[node, np.uint32(goes_right)]
                        has_advanced |= nodes[lane] != node
                for lane in range(lane_count):
                    out[column, start + lane] += values[nodes[lane]]
        first_tree += tree_count
