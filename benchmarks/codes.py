"""Benchmarks of code design: minimum distances, design time, and a proof about the integer programs' limits."""

import json

import numpy as np

from benchmarks.harness import (
    CLI_PATH,
    format_speedup,
    print_table,
    run_process,
    time_call,
    time_command,
    time_fastest_call,
)
from codebooks import design
from codebooks.distances import find_closest_pair
from tests.codebooks.best_known import BEST_KNOWN

DESIGN_CASES = (
    ("auto", 37, 48),
    ("auto", 1500, 96),
    ("ip", 12, 12),
    ("ip", 44, 30),
    ("dense", 37, 48),
    ("dense", 1500, 96),
)
RANDOM_CODE_COUNT = 1000


def _measure_sklearn_distance(class_count: int, code_length: int) -> int:
    """Return the median, over five seeds, of the minimum distance of OutputCodeClassifier's code."""
    from sklearn.dummy import DummyClassifier
    from sklearn.multiclass import OutputCodeClassifier

    distances = []
    for seed in range(5):
        peer = OutputCodeClassifier(DummyClassifier(), code_size=(code_length + 0.5) / class_count, random_state=seed)
        peer.fit(np.zeros((3 * class_count, 1)), np.arange(3 * class_count) % class_count)
        distances.append(find_closest_pair(np.where(peer.code_book_ > 0.5, 1, -1).astype(np.int8))[0])
    return int(np.median(distances))


def measure_distances() -> None:
    """Compare the minimum distances of `auto` with the best known codes, with random codes, and with `ip` on HiGHS."""
    # The commands run first, while this process is small: a child's peak memory starts at its parent's size.
    usages = [
        run_process(CLI_PATH, "design", "--classes", class_count, "--columns", code_length, "--json")
        for class_count, code_length, _, _ in BEST_KNOWN
    ]
    rows = []
    for (class_count, code_length, best_known, bound), usage in zip(BEST_KNOWN, usages, strict=True):
        distance = json.loads(usage.output)["min_distance"]
        row = [class_count, code_length, bound, best_known, distance, usage.seconds, 1e3 * usage.peak_gigabytes]
        if class_count <= 10_000:
            row.append(_measure_sklearn_distance(class_count, code_length))
        if class_count <= 1000:
            row.append(design(class_count, code_length, "dense", tries=10_000).min_distance)
        if class_count <= 100:
            codebook, seconds = time_call(design, class_count, code_length, "ip", solver="highs")
            row += [f"{codebook.min_distance} ({codebook.method})", seconds]
        rows.append(row)
    peer_titles = ["scikit-learn", "Best of 10,000", "`ip`", "s"]
    print_table(["Classes", "Columns", "Bound", "Best known", "`auto`", "s", "MB", *peer_titles], rows)


def _search_random_codes(class_count: int, code_length: int) -> int:
    """Return the largest minimum distance among `RANDOM_CODE_COUNT` random codes."""
    rng = np.random.default_rng(0)
    best_distance = 0
    for _ in range(RANDOM_CODE_COUNT):
        signs = rng.choice(np.float32([-1, 1]), (class_count, code_length))
        agreements = signs @ signs.T
        np.fill_diagonal(agreements, -code_length)
        best_distance = max(best_distance, int(code_length - agreements.max()) // 2)
    return best_distance


def measure_design() -> None:
    """Time the design of a code against choosing the best of 1,000 random codes in NumPy."""
    rows = []
    for code, class_count, code_length in DESIGN_CASES:
        options = {"tries": RANDOM_CODE_COUNT} if code == "dense" else {}
        flags = {"code": code, "classes": class_count, "columns": code_length, **options}
        command_seconds = time_command("design", *(f"--{flag}={value}" for flag, value in flags.items()))
        codebook, seconds = time_fastest_call(design, class_count, code_length, code, **options)
        peer_distance, peer_seconds = time_fastest_call(_search_random_codes, class_count, code_length)
        times = [command_seconds, seconds, peer_seconds, format_speedup(peer_seconds, seconds)]
        rows.append([f"`{code}`", class_count, code_length, *times, codebook.min_distance, peer_distance])
    time_titles = ["Command, s", "Python, s", "Peer, s", "Speed-up"]
    print_table(["Code", "Classes", "Columns", *time_titles, "Distance", "Peer's"], rows)


def _color_greedily(vertices: int, neighbors: list[int]) -> list[tuple[int, int]]:
    """Return (color, vertex) pairs for the bit set `vertices`. A clique has at most one vertex of each color."""
    coloring = []
    color = 0
    while vertices:
        color += 1
        available = vertices
        while available:
            vertex = available.bit_length() - 1
            vertices ^= 1 << vertex
            available = (available ^ 1 << vertex) & ~neighbors[vertex]
            coloring.append((color, vertex))
    return coloring


def has_compatible_columns(class_count: int, code_length: int, rho1: int, rho2: int, gamma: int) -> bool:
    """Search for a clique of `code_length` columns with imbalance up to `gamma` and distances in [`rho1`, `rho2`]."""
    columns = [mask for mask in range(1 << class_count) if abs(2 * mask.bit_count() - class_count) <= gamma]
    neighbors = [
        sum(1 << index for index, other in enumerate(columns) if rho1 <= (column ^ other).bit_count() <= rho2)
        for column in columns
    ]

    def extend_clique(candidates: int, missing_count: int, class_groups: list[int]) -> bool:
        """`class_groups` partitions the classes into bit sets that no column of the clique separates."""
        if not missing_count:
            return True
        coloring = _color_greedily(candidates, neighbors)
        if not coloring or coloring[-1][0] < missing_count:
            return False
        # Permuting a group's classes maps columns with equal counts in each group to each other: try one per orbit.
        counts = {index: tuple((columns[index] & group).bit_count() for group in class_groups) for _, index in coloring}
        orbits: dict[tuple[int, ...], int] = {}
        for index, key in counts.items():
            orbits[key] = orbits.get(key, 0) | 1 << index
        for color, index in reversed(coloring):
            if color >= missing_count and candidates >> index & 1:
                column = columns[index]
                refined = [part for group in class_groups for part in (group & column, group & ~column) if part]
                if extend_clique(candidates & neighbors[index], missing_count - 1, refined):
                    return True
                candidates &= ~orbits[counts[index]]
        return False

    return extend_clique((1 << len(columns)) - 1, code_length, [(1 << class_count) - 1])


def prove_column_limit(classes: int = 10, columns: int = 20) -> None:
    """Decide by exhaustive search whether a code of this size exists within Gupta and Amin's limits."""
    limits = {"rho1": classes // 3, "rho2": 2 * classes // 3, "gamma": max(1, 3 * classes // 10)}
    exists, seconds = time_call(has_compatible_columns, classes, columns, **limits)
    print(f"{columns} columns within {limits} {'exist' if exists else 'do not exist'} ({seconds:.0f} s)")
