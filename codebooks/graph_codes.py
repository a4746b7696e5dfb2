"""Codes in which a class is a path through a graph. They store no matrix, so they scale to millions of classes."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Doubles, Integers, Labels, Signs
from codebooks.codebook import MAX_MATRIX_ENTRIES, Codebook, ColumnGroup
from codebooks.errors import InputError
from codebooks.margin_scoring import Loss, Margins, Shortlist

if TYPE_CHECKING:
    from scipy import sparse

NO_DIVERGENCE = 255  # the divergence depth of two paths whose order is irrelevant
BEAM_WIDTH = 10


class GraphCodebook(Codebook):
    """A graph with numbered paths, of which class i has paths[i]. `width` is the graph's branching factor."""

    name: ClassVar[str]

    def __init__(self, paths: Labels, width: int) -> None:
        self.paths = paths.astype(np.int32)
        self.width = width
        self.method = f"{self.name}: width {width}"

    @property
    @override
    def class_count(self) -> int:
        return len(self.paths)

    @cached_property
    def path_classes(self) -> Labels:
        """The class of each path: the inverse permutation of `paths`."""
        return np.argsort(self.paths)

    @cached_property
    def matrix(self) -> Signs:  # type: ignore[override]
        """The signs [classes, columns], computed on demand. Training and decoding do not use them."""
        if self.class_count * self.column_count > MAX_MATRIX_ENTRIES:
            shape = f"{self.class_count:,} x {self.column_count:,}"
            raise InputError(f"this {self.name} is too large for a matrix: {shape}")
        return self.encode(np.arange(self.class_count))

    @override
    def permute_rows(self, rows: Labels) -> Self:
        return type(self)(self.paths[rows], self.width)

    @abstractmethod
    def compute_divergence_depths(self) -> NDArray[np.uint8]:
        """Return the depth, from 0, at which each path diverges from the previous path, or NO_DIVERGENCE."""


class TreeCodebook(GraphCodebook):
    """A balanced label tree as a ternary code, in which a node's column separates its classes from its siblings'.

    Nodes are numbered in level order from the root, 0, and node n has column n - 1. Path i ends at the i-th leaf.

    Attributes:
        child_offsets: Inner node n has the children from child_offsets[n] up to child_offsets[n + 1], about `width`.
        parents: The parent of each column's node.
        leaf_starts: The paths through node n are those from leaf_starts[n] up to leaf_stops[n].
    """

    name = "tree"
    is_ternary = True
    min_distance = 2

    def __init__(self, paths: Labels, width: int) -> None:
        super().__init__(paths, width)
        leaf_count = len(paths)
        self.depth = min(max(1, math.ceil(math.log(leaf_count, width) - 1e-9)), leaf_count.bit_length() - 1)
        sizes = [int(leaf_count ** (level / self.depth) + 1e-6) for level in range(self.depth)] + [leaf_count]
        level_starts = np.cumsum([0, *sizes])
        self.first_leaf = int(level_starts[-2])
        offsets = [level_starts[i + 1] + np.arange(sizes[i]) * sizes[i + 1] // sizes[i] for i in range(self.depth)]
        self.child_offsets = np.concatenate([*offsets, level_starts[-1:]])
        self.parents = np.repeat(np.arange(self.first_leaf), np.diff(self.child_offsets))
        self.max_child_count = int(np.diff(self.child_offsets).max())
        self.leaf_starts = np.arange(level_starts[-1]) - self.first_leaf
        self.leaf_stops = self.leaf_starts + 1
        for level in reversed(range(self.depth)):
            nodes = np.arange(level_starts[level], level_starts[level + 1])
            self.leaf_starts[nodes] = self.leaf_starts[self.child_offsets[nodes]]
            self.leaf_stops[nodes] = self.leaf_stops[self.child_offsets[nodes + 1] - 1]

    @property
    @override
    def column_count(self) -> int:
        return len(self.parents)

    @property
    @override
    def decoded_margin_count(self) -> int:
        return min(self.column_count, BEAM_WIDTH * self.max_child_count)

    @override
    def get_signs(self, labels: Labels, columns: range) -> Signs:
        leaves = self.paths[labels][:, None]

        def is_below(nodes: Labels) -> Signs:
            return np.asarray((self.leaf_starts[nodes] <= leaves) & (leaves < self.leaf_stops[nodes])).view(np.int8)

        indices = np.arange(columns.start, columns.stop)
        return np.asarray(2 * is_below(indices + 1) - is_below(self.parents[indices]), np.int8)

    @override
    def compute_column_costs(self) -> Doubles:
        return np.asarray((self.leaf_stops - self.leaf_starts)[self.parents] / self.class_count)

    @override
    def iter_column_groups(self, columns: range) -> Iterator[ColumnGroup]:
        for node in range(self.parents[columns.start], self.parents[columns.stop - 1] + 1):
            start, stop = self.child_offsets[node : node + 2] - 1
            classes = np.sort(self.path_classes[self.leaf_starts[node] : self.leaf_stops[node]])
            yield ColumnGroup(range(max(columns.start, start), min(columns.stop, stop)), classes)

    def build_ancestor_matrix(self) -> "sparse.csr_array":
        """Return a matrix [classes, columns] with a 1 for each node on a class's path."""
        from scipy import sparse

        columns = self._trace_paths(np.arange(self.class_count))[:, :-1].ravel() - 1
        row_offsets = np.arange(self.class_count + 1) * self.depth
        shape = (self.class_count, self.column_count)
        return sparse.csr_array((np.ones(len(columns), np.float32), columns, row_offsets), shape)

    def _trace_paths(self, labels: Labels) -> Labels:
        """Return the nodes [labels, depth + 1] from each label's leaf to the root."""
        nodes: list[Labels] = [self.paths[labels] + self.first_leaf]
        for _ in range(self.depth):
            nodes.append(self.parents[nodes[-1] - 1])
        return np.stack(nodes, 1)

    @override
    def get_nonzero_spans(self, labels: Labels) -> tuple[Labels, Signs]:
        nodes = self._trace_paths(labels)
        parents = nodes[:, 1:]
        siblings = self.child_offsets[parents][..., None] + np.arange(self.max_child_count)
        is_sibling = siblings < self.child_offsets[parents + 1][..., None]
        return self.child_offsets[parents] - 1, 2 * (siblings == nodes[:, :-1, None]).view(np.int8) - is_sibling

    def compute_shortlist(self, margins: Margins, loss: Loss, length: int) -> Shortlist:
        """Run a beam search. A class's loss is the sum over the +1 signs on its path; siblings are ignored."""
        from codebooks.kernels import advance_beam

        nodes = np.zeros((len(margins), 1), np.int64)
        costs = np.zeros((len(margins), 1), np.float32)
        beam_width = max(BEAM_WIDTH, math.ceil(length / np.diff(self.child_offsets).min()))
        for level in range(1, self.depth + 1):
            losses = loss(margins.get_spans(self.child_offsets[nodes] - 1, self.max_child_count))
            count = length if level == self.depth else beam_width
            nodes, costs = advance_beam(nodes, costs, losses, self.child_offsets, count)
        return Shortlist(self.path_classes[nodes - self.first_leaf].astype(np.int64), -costs)

    @override
    def compute_divergence_depths(self) -> NDArray[np.uint8]:
        depths = np.full(self.class_count, NO_DIVERGENCE, np.uint8)
        nodes = np.arange(self.first_leaf, self.column_count + 1)
        for level in reversed(range(self.depth)):
            nodes = np.unique(self.parents[nodes - 1])
            depths[self.leaf_starts[nodes]] = level
        return depths


class TrellisCodebook(GraphCodebook):
    """W-LTLS (Evron, Moroshko and Crammer, 2018): a column for each edge of a trellis, +1 for the paths that use it.

    Between a source and a sink lie slices of `width` vertices, each fully connected to the next. An exit is an edge
    to the sink. Paths are numbered by the slice that they exit from, then in base `width` by their vertices, last
    first. Columns form layers: the source's edges, then for each slice its forward edges followed by its exits.
    """

    name = "trellis"
    is_ternary = False

    def __init__(self, paths: Labels, width: int) -> None:
        super().__init__(paths, width)
        self.exit_counts, self.slice_sizes = map(np.array, _compute_slices(len(paths), width))
        self.radix_powers = width ** np.arange(len(self.slice_sizes))
        self.path_offsets = np.cumsum([0, *self.exit_counts * self.radix_powers])  # first path that exits each slice
        forward_counts = self.slice_sizes * np.append(self.slice_sizes[1:], 0)
        self.layer_offsets = np.cumsum([0, self.slice_sizes[0], *forward_counts + self.exit_counts])
        self.min_distance = 3 if (self.exit_counts[:-1] * self.exit_counts[1:]).any() else 4

    @property
    @override
    def column_count(self) -> int:
        return int(self.layer_offsets[-1])

    @override
    def get_signs(self, labels: Labels, columns: range) -> Signs:
        edges = self._trace_edges(self.paths[labels]) - columns.start
        rows, steps = np.nonzero((edges >= 0) & (edges < len(columns)))
        signs = np.full((len(labels), len(columns)), -1, np.int8)
        signs[rows, edges[rows, steps]] = 1
        return signs

    def compute_shortlist(self, margins: Margins, loss: Loss, length: int) -> Shortlist:
        """Run the list Viterbi algorithm, which is exact."""
        from codebooks.kernels import find_shortest_paths

        values = margins.to_dense()
        graph = (self.layer_offsets, self.slice_sizes, self.exit_counts, self.radix_powers, self.path_offsets)
        paths, losses = find_shortest_paths(loss(values), loss(-values), *graph, length)
        return Shortlist(self.path_classes[paths].astype(np.int64), (losses[:, :1] - losses).astype(np.float32))

    @override
    def compute_divergence_depths(self) -> NDArray[np.uint8]:
        paths = np.arange(self.class_count)
        local_indices = paths - self.path_offsets[self._find_exit_slices(paths)]
        depths = np.full(self.class_count, len(self.radix_powers), np.uint8)
        for power in self.radix_powers[1:]:
            depths -= local_indices % power == 0
        return depths

    def _find_exit_slices(self, paths: Labels) -> Labels:
        return np.searchsorted(self.path_offsets, paths, side="right") - 1

    def _trace_edges(self, paths: Labels) -> Integers:
        """Return the columns [paths, slices + 1] along each path, with -1 for the slices after its exit."""
        exit_slices = self._find_exit_slices(paths)
        vertices = (paths - self.path_offsets[exit_slices])[:, None] // self.radix_powers % self.width
        edges = self.layer_offsets[:-2] + np.pad(vertices[:, :-1], ((0, 0), (1, 0))) * self.slice_sizes + vertices
        is_reached = np.arange(len(self.slice_sizes)) <= exit_slices[:, None]
        exits = (self.layer_offsets[2:] - self.exit_counts)[exit_slices] + vertices[np.arange(len(paths)), exit_slices]
        return np.column_stack([np.where(is_reached, edges, -1), exits])


def count_trellis_edges(class_count: int, width: int) -> int:
    """Return the code length of a trellis without building it."""
    exit_counts, sizes = _compute_slices(class_count, width)
    return sum(exit_counts) + int(np.dot([1, *sizes[:-1]], sizes))


def _compute_slices(class_count: int, width: int) -> tuple[list[int], list[int]]:
    """Return the number of exits and of vertices in each slice, by the paper's algorithm 1."""
    powers = (width**exponent for exponent in range(class_count.bit_length()))
    exit_counts = [class_count // power % width for power in powers if power <= class_count]
    return exit_counts, [width] * (len(exit_counts) - 1) + exit_counts[-1:]
