"""Gupta and Amin's bound on the distance that new columns can add, from coloring the graph of closest rows.

To raise the minimum distance, new columns must give different words to the two rows of every closest pair. The words
are therefore a vertex coloring of that graph. This module imports NetworkX, which is slow to load.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import networkx as nx
import numpy as np

from codebooks.arrays import Signs
from codebooks.designs.solvers import IntegerProgram, Solver
from codebooks.distances import compute_pairwise_distances

MAX_EXACT_VERTICES = 150  # a larger graph keeps its DSATUR coloring
MAX_COLORING_NODES = 200
MAX_PARTIAL_STARTS = 4


class Coloring(NamedTuple):
    """A vertex coloring, with lower bounds on the chromatic number."""

    colors: dict[int, int]  # of each row that has an edge
    min_color_count: int  # a proved lower bound
    clique_size: int

    @property
    def color_count(self) -> int:
        """The number of colors in use."""
        return len(set(self.colors.values()))


def build_closest_pair_graph(matrix: Signs) -> nx.Graph:
    """Return the graph with an edge for each pair of rows at the minimum distance, and no isolated vertices."""
    distances = compute_pairwise_distances(matrix)
    np.fill_diagonal(distances, matrix.shape[1] + 1)
    return nx.Graph(np.argwhere(np.triu(distances == distances.min())).tolist())


def color_graph(graph: nx.Graph, new_column_count: int, solver: Solver) -> Coloring:
    """Color by the DSATUR heuristic, and then exactly if that could change the gain bound."""
    colors = _color_by_dsatur(graph)
    color_count = len(set(colors.values()))
    clique = max(itertools.islice(nx.find_cliques(graph), 20 * len(graph)), key=len)
    coloring = Coloring(colors, max(len(clique), min(color_count, 3)), len(clique))  # DSATUR is exact if bipartite
    bound = compute_gain_bound(coloring, new_column_count, solver)
    tightest_bound = compute_gain_bound(coloring._replace(min_color_count=color_count), new_column_count, solver)
    if len(graph) <= MAX_EXACT_VERTICES and bound != tightest_bound:
        return color_graph_exactly(graph, coloring, clique, solver)
    return coloring


def color_graph_exactly(graph: nx.Graph, coloring: Coloring, clique: list[int], solver: Solver) -> Coloring:
    """Solve program (14) for fewer colors than `coloring` has. Fixing the colors of `clique` breaks its symmetry."""
    if coloring.min_color_count >= coloring.color_count:
        return coloring
    program = IntegerProgram()
    palette = range(coloring.color_count - 1)
    is_used = [program.add_variable(lower=int(color < coloring.min_color_count), objective=-1) for color in palette]
    has_color = {vertex: [program.add_variable() for _ in palette] for vertex in graph}
    for variables in has_color.values():
        program.add_constraint(((variable, 1) for variable in variables), 1, 1)
    for edge, color in itertools.product(graph.edges, palette):
        program.add_constraint([*((has_color[vertex][color], 1) for vertex in edge), (is_used[color], -1)], upper=0)
    program = program.fix_variables({has_color[vertex][color]: 1 for color, vertex in enumerate(clique)})
    values, is_proved = solver.solve(program, max_nodes=MAX_COLORING_NODES)
    if values is not None:
        colors = np.unique([values[has_color[vertex]].argmax() for vertex in graph], return_inverse=True)[1]
        coloring = coloring._replace(colors=dict(zip(graph, colors.tolist(), strict=True)))
    return coloring._replace(min_color_count=coloring.color_count) if is_proved else coloring


def compute_gain_bound(coloring: Coloring, new_column_count: int, solver: Solver) -> int:
    """Return theorem 1's upper bound on the distance that `new_column_count` columns can add.

    The paper compares the chromatic number with the optimum of program (10). From four columns, that is valid only
    for a clique: the graph of words at distance 3 or more has no triangle, but it has odd cycles.
    """
    for gain in range(new_column_count, 0, -1):
        fits_clique = coloring.clique_size <= len(find_largest_code(new_column_count, gain, solver.name))
        if fits_clique and coloring.min_color_count <= _count_word_colors(new_column_count, gain):
            return gain
    return 0


def iter_partial_starts(
    coloring: Coloring, class_count: int, column_count: int, solver: Solver, rng: np.random.Generator
) -> Iterator[Signs]:
    """Yield new columns [classes, columns] that give the colors maximally distant words. Uncolored rows are 0."""
    codes = (find_largest_code(column_count, distance, solver.name) for distance in range(column_count, 0, -1))
    words = next((code for code in codes if len(code) >= coloring.color_count), None)
    if words is None:
        return
    samples = (tuple(rng.permutation(words)[: coloring.color_count]) for _ in range(4 * MAX_PARTIAL_STARTS))
    for color_words in list(dict.fromkeys(samples))[:MAX_PARTIAL_STARTS]:
        row_words = np.array(color_words)[list(coloring.colors.values()), None]
        start = np.zeros((class_count, column_count), np.int8)
        start[list(coloring.colors)] = 2 * (row_words >> np.arange(column_count) & 1) - 1
        yield start


@cache
def find_largest_code(length: int, distance: int, solver_name: str) -> list[int]:
    """Solve program (10): return a largest set of `length`-bit words with the minimum distance `distance`."""
    program = IntegerProgram()
    words = [program.add_variable(objective=1) for _ in range(1 << length)]
    for first, second in nx.complement(_build_word_graph(length, distance)).edges:
        program.add_constraint([(first, 1), (second, 1)], upper=1)
    values = Solver(solver_name).solve(program).values
    assert values is not None
    return [word for word in words if values[word] > 0.5]


@cache
def _count_word_colors(length: int, distance: int) -> int:
    """Return an upper bound on the chromatic number of any graph whose adjacent vertices have words this far apart."""
    return len(set(_color_by_dsatur(_build_word_graph(length, distance)).values()))


def _build_word_graph(length: int, distance: int) -> nx.Graph:
    graph = nx.empty_graph(1 << length)
    graph.add_edges_from((a, b) for a, b in itertools.combinations(graph, 2) if (a ^ b).bit_count() >= distance)
    return graph


def _color_by_dsatur(graph: nx.Graph) -> dict[int, int]:
    colors: dict[int, int] = {}
    for component in nx.connected_components(graph):  # NetworkX's DSATUR is quadratic in the number of vertices
        colors |= nx.greedy_color(graph.subgraph(component).copy(), "DSATUR")
    return colors
