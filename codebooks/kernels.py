"""Numba kernels: Hamming distances on packed bits, graph searches, and the inner loops of class assignment.

Importing Numba is slow, so the modules that `import codebooks` loads import this one inside their functions.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import MAX_THREADS, Doubles, Floats, Integers, Signs, open_thread_pool
from codebooks.jit import compile_kernel, compile_reassociating_kernel

PackedBits = NDArray[np.uint64]  # [words, rows]: transposed, so that a loop over the rows is vectorized
TILE_ROWS = 1024  # rows that are compared together, so that their words stay in a core's cache
MAX_KMEANS_ITERATIONS = 10
MIN_SWAP_GAIN = 1e-3


def pack_signs(matrix: Signs) -> PackedBits:
    """Pack the rows of a matrix without zeros into 64-bit words."""
    padded = np.pad(matrix > 0, [(0, 0), (0, -matrix.shape[1] % 64)])
    return np.ascontiguousarray(np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64).T)


@compile_kernel
def compute_packed_distances(words: PackedBits, row: int, start: int, distances: NDArray[np.uint64]) -> None:
    """Fill `distances` with the distances from `row` to the consecutive rows from `start`."""
    distances[:] = 0
    for word_index in range(len(words)):
        word = words[word_index, row]
        others = words[word_index, start : start + len(distances)]
        for index in range(len(distances)):
            # LLVM recognizes this as a population count.
            bits = word ^ others[index]
            bits -= (bits >> np.uint64(1)) & np.uint64(0x5555555555555555)
            bits = (bits & np.uint64(0x3333333333333333)) + ((bits >> np.uint64(2)) & np.uint64(0x3333333333333333))
            bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
            distances[index] += (bits * np.uint64(0x0101010101010101)) >> np.uint64(56)


@compile_kernel
def _search_tile(words: PackedBits, start: int) -> tuple[int, int, int]:
    """Return the first closest pair whose second row is in the tile at `start`, as (distance, first, second)."""
    stop = min(start + TILE_ROWS, words.shape[1])
    buffer = np.empty(TILE_ROWS, np.uint64)
    best = (64 * len(words) + 1, 0, 0)
    for row in range(stop - 1):
        first_other = max(start, row + 1)
        distances = buffer[: stop - first_other]
        compute_packed_distances(words, row, first_other, distances)
        closer_count = 0
        for index in range(len(distances)):
            closer_count += int(np.int64(distances[index]) < best[0])
        if closer_count:
            nearest = int(distances.argmin())
            best = (np.int64(distances[nearest]).item(), row, first_other + nearest)
    return best


def find_closest_packed_pair(matrix: Signs) -> tuple[int, int, int]:
    """Return the minimum distance of a matrix without zeros, and the first two rows at that distance."""
    with open_thread_pool(MAX_THREADS) as pool:
        return min(pool.map(partial(_search_tile, pack_signs(matrix)), range(0, len(matrix), TILE_ROWS)))


@compile_kernel
def compute_edge_weights(
    positive_losses: Floats, negative_losses: Floats, layer_offsets: Integers, exit_counts: Integers, weights: Doubles
) -> None:
    """Fill `weights` [edges] so that a trellis path's weight is its class's loss: W-LTLS equations (5) and (6).

    An edge's weight is its own positive loss plus the negative losses of the rest of its layer and, for an exit, of
    all later layers. Only additions are used, so that one huge loss cannot absorb the others by rounding.
    """
    later_sum = 0.0
    for layer in range(len(layer_offsets) - 2, -1, -1):
        start, stop = layer_offsets[layer], layer_offsets[layer + 1]
        first_exit = stop - (exit_counts[layer - 1] if layer else 0)
        prefix_sum = suffix_sum = 0.0
        for edge in range(start, stop):
            weights[edge] = positive_losses[edge] + prefix_sum + (later_sum if edge >= first_exit else 0.0)
            prefix_sum += negative_losses[edge]
        for edge in range(stop - 1, start - 1, -1):
            weights[edge] += suffix_sum
            suffix_sum += negative_losses[edge]
        later_sum += suffix_sum


@compile_kernel
def _merge_path_lists(
    losses: Doubles, paths: Integers, sources: Integers, steps: Doubles, offsets: Integers, count: int, target: int
) -> None:
    """Merge the sorted path lists of the `count` vertices in sources[0] into the list of the vertex `target`.

    The edge from source i adds steps[0, i] to a loss and offsets[i] to a path index. sources[1] and steps[1] are
    scratch space for each list's cursor and next loss.
    """
    vertices, cursors = sources[0], sources[1]
    next_losses = steps[1]
    for index in range(count):
        cursors[index] = 0
        next_losses[index] = losses[vertices[index], 0] + steps[0, index]
    for rank in range(losses.shape[1] - 1):  # the last entry of every list is an infinite sentinel
        best, best_loss = 0, next_losses[0]
        for index in range(1, count):
            if next_losses[index] < best_loss:
                best, best_loss = index, next_losses[index]
        losses[target, rank] = best_loss
        if not best_loss < np.inf:
            break
        paths[target, rank] = paths[vertices[best], cursors[best]] + offsets[best]
        cursors[best] += 1
        next_losses[best] = losses[vertices[best], cursors[best]] + steps[0, best]


@compile_kernel
def find_shortest_paths(
    positive_losses: Floats,
    negative_losses: Floats,
    layer_offsets: Integers,
    slice_sizes: Integers,
    exit_counts: Integers,
    radix_powers: Integers,
    path_offsets: Integers,
    length: int,
) -> tuple[Integers, Doubles]:
    """Return the indices and losses [rows, length] of the best paths in a `TrellisCodebook`, by list Viterbi."""
    width = slice_sizes[0]
    max_in_degree = max(width, exit_counts.sum())
    sink = len(slice_sizes) * width  # vertex v of slice i has the index i * width + v
    best_paths = np.empty((len(positive_losses), length), np.int64)
    best_losses = np.empty((len(positive_losses), length))
    paths = np.zeros((sink + 1, length + 1), np.int64)
    losses = np.full((sink + 1, length + 1), np.inf)
    sources = np.empty((2, max_in_degree), np.int64)
    steps = np.empty((2, max_in_degree))
    offsets = np.empty(max_in_degree, np.int64)
    weights = np.empty(layer_offsets[-1])
    for row in range(len(positive_losses)):
        compute_edge_weights(positive_losses[row], negative_losses[row], layer_offsets, exit_counts, weights)
        for vertex in range(width):
            paths[vertex, 0], losses[vertex, 0] = vertex, weights[vertex]
        for depth in range(1, len(slice_sizes)):
            for vertex in range(slice_sizes[depth]):
                for source in range(width):
                    sources[0, source] = (depth - 1) * width + source
                    offsets[source] = vertex * radix_powers[depth]
                    steps[0, source] = weights[layer_offsets[depth] + source * slice_sizes[depth] + vertex]
                _merge_path_lists(losses, paths, sources, steps, offsets, width, depth * width + vertex)
        count = 0
        for depth in range(len(slice_sizes)):
            for vertex in range(exit_counts[depth]):
                sources[0, count] = depth * width + vertex
                offsets[count] = path_offsets[depth]
                steps[0, count] = weights[layer_offsets[depth + 2] - exit_counts[depth] + vertex]
                count += 1
        _merge_path_lists(losses, paths, sources, steps, offsets, count, sink)
        for rank in range(length):
            best_paths[row, rank], best_losses[row, rank] = paths[sink, rank], losses[sink, rank]
    return best_paths, best_losses


@compile_kernel
def advance_beam(
    nodes: Integers, costs: Floats, losses: Floats, child_offsets: Integers, count: int
) -> tuple[Integers, Floats]:
    """Return the `count` lowest-cost children of `nodes` [rows, beam], and their costs, in ascending order.

    A child's cost is its parent's entry in `costs` [rows, beam] plus its own in `losses` [rows, beam, children].
    """
    for row in range(len(nodes)):
        child_count = 0
        for node in nodes[row]:
            child_count += child_offsets[node + 1] - child_offsets[node]
        count = min(count, child_count)
    best = np.empty((len(nodes), count), np.int64)
    best_costs = np.empty((len(nodes), count), np.float32)
    for row in range(len(nodes)):
        size = 0
        for index in range(nodes.shape[1]):
            first_child = child_offsets[nodes[row, index]]
            for child in range(child_offsets[nodes[row, index] + 1] - first_child):
                cost = costs[row, index] + losses[row, index, child]
                if size == count and not cost < best_costs[row, count - 1]:
                    continue
                size = min(size + 1, count)
                rank = size - 1
                while rank and cost < best_costs[row, rank - 1]:
                    best[row, rank], best_costs[row, rank] = best[row, rank - 1], best_costs[row, rank - 1]
                    rank -= 1
                best[row, rank], best_costs[row, rank] = first_child + child, cost
    return best, best_costs


@compile_kernel
def _add_to_center(center: Floats, features: NDArray[np.int32], values: Floats, scale: int) -> float:
    """Add `scale` times a sparse vector to `center`, and return the change of its squared norm."""
    change = 0.0
    for entry, feature in enumerate(features):
        step = scale * values[entry]
        change += step * (2 * center[feature] + step)
        center[feature] += step
    return change


@compile_kernel
def _split_classes(
    members: Integers, split: int, row_offsets: Integers, features: NDArray[np.int32], values: Floats, centers: Floats
) -> None:
    """Reorder `members` by balanced 2-means, into clusters that meet at `split`. `centers` [features, 2] stays 0."""
    sides = np.full(len(members), -1)  # the center that includes each member, if any
    square_norms = np.zeros(2)
    projections = np.empty(len(members), np.float32)
    new_sides = sides.copy()
    new_sides[0], new_sides[-1] = 0, 1  # the first and last class initialize the centers
    for _ in range(MAX_KMEANS_ITERATIONS):
        moved = np.flatnonzero(new_sides != sides)
        if not len(moved):
            break
        for index in moved:
            entries = slice(row_offsets[members[index]], row_offsets[members[index] + 1])
            for side, scale in ((sides[index], -1), (new_sides[index], 1)):
                if side >= 0:
                    square_norms[side] += _add_to_center(centers[:, side], features[entries], values[entries], scale)
            sides[index] = new_sides[index]
        left, right = 1 / np.sqrt(np.maximum(square_norms, 1e-6))
        for position, member in enumerate(members):
            left_product = right_product = np.float32(0)
            for entry in range(np.uint64(row_offsets[member]), np.uint64(row_offsets[member + 1])):
                left_product += values[entry] * centers[np.uint32(features[entry]), 0]
                right_product += values[entry] * centers[np.uint32(features[entry]), 1]
            projections[position] = right * right_product - left * left_product
        ranking = np.argsort(projections, kind="mergesort")
        for rank, index in enumerate(ranking):
            new_sides[index] = rank >= split
    for member in members:
        for feature in features[row_offsets[member] : row_offsets[member + 1]]:
            centers[feature, 0] = centers[feature, 1] = 0
    for rank, member in enumerate(members[ranking]):
        members[rank] = member


@compile_kernel
def bisect_classes(
    order: Integers,
    depths: NDArray[np.uint8],
    no_divergence: int,
    row_offsets: Integers,
    features: NDArray[np.int32],
    values: Floats,
    feature_count: int,
) -> None:
    """Sort the class of each path, `order`, in place by recursive balanced 2-means on class means in CSR format.

    A range of paths is split where its divergence depth is smallest, as near to its middle as possible.
    """
    centers = np.zeros((feature_count, 2), np.float32)
    stops = np.full(len(order), len(order))  # the range that begins at `start` ends at stops[start]
    start = 0
    while start < len(order):
        stop = stops[start]
        split, min_depth = start, no_divergence
        for index in range(start + 1, stop):
            is_more_central = abs(2 * index - start - stop) < abs(2 * split - start - stop)
            if depths[index] < min_depth or (depths[index] == min_depth and is_more_central):
                split, min_depth = index, depths[index]
        if stop - start < 3 or min_depth == no_divergence:
            start = stop
            continue
        _split_classes(order[start:stop], split - start, row_offsets, features, values, centers)
        stops[start], stops[split] = split, stop


@compile_reassociating_kernel
def swap_rows(rows: Floats, weighted: Floats, cosines: Floats, sizes: Doubles, sums: Doubles, max_sum: float) -> bool:
    """Apply each class's best swap of codewords in place, and return whether there was any.

    `weighted` is cosines @ rows and `sums` is sizes @ rows, both over the entire codebook, of which `rows`
    [classes, columns] is a subset. `sizes` counts each class's training rows. No swap takes |sums| above `max_sum`.
    """
    class_count, column_count = rows.shape
    has_swapped = False
    for a in range(class_count):
        best, best_gain = -1, np.float32(MIN_SWAP_GAIN)
        for b in range(class_count):
            square_distance = cosines[a, a] + cosines[b, b] - cosines[a, b] - cosines[a, b]
            gain = np.float32(0)
            for column in range(column_count):
                change = rows[b, column] - rows[a, column]
                difference = weighted[a, column] - weighted[b, column]
                gain += (difference + difference + square_distance * change) * change
            if gain > best_gain:
                peak = 0.0
                for column in range(column_count):
                    peak = max(peak, abs(sums[column] + (sizes[a] - sizes[b]) * (rows[b, column] - rows[a, column])))
                if peak <= max_sum:
                    best, best_gain = b, gain
        if best >= 0:
            has_swapped = True
            changes = rows[best] - rows[a]
            for other in range(class_count):
                for column in range(column_count):
                    weighted[other, column] += (cosines[a, other] - cosines[best, other]) * changes[column]
            for column in range(column_count):
                sums[column] += (sizes[a] - sizes[best]) * changes[column]
                rows[a, column], rows[best, column] = rows[best, column], rows[a, column]
    return has_swapped
