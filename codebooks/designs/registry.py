"""The registry of code families with their length limits, and `design`, which validates a request and builds it."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from codebooks.arrays import Labels, limit_blas_threads
from codebooks.codebook import MAX_MATRIX_ENTRIES, Codebook, MatrixCodebook
from codebooks.designs import classic
from codebooks.designs.auto import MAX_AUTO_COLUMNS, build_auto
from codebooks.designs.hadamard import find_hadamard_order
from codebooks.designs.integer_programs import build_ip, build_ip1, build_ip3
from codebooks.designs.request import Design, DesignRequest
from codebooks.errors import InputError, name_keywords, require_choice
from codebooks.graph_codes import GraphCodebook, TreeCodebook, TrellisCodebook, count_trellis_edges
from codebooks.options import DesignOptions

DEFAULT_CODE = "auto"
LEARNED_CODE = "learned"  # requires training data, so `design` cannot build it
LEARNED_METHOD = f"{LEARNED_CODE}: discriminant embedding, quantized and separated"
MAX_LEARNED_CLASSES = 1 << 18  # its distance is measured over all pairs of rows
MAX_DEFAULT_COLUMNS = 256
MAX_CLASSES = 1 << 22
MAX_COLUMNS = 1 << 16
DEFAULT_TRELLIS_WIDTH = 10
DEFAULT_TREE_WIDTH = 128
PROGRAM_OPTIONS = ("rho1", "rho2", "gamma", "solver", "time_limit", "grow")
_KEYWORDS = {  # of `design`, by setting
    "code.name": "code",
    "code.columns": "columns",
    "code.grow": "start",
    **{f"code.{option.name}": option.name for option in fields(DesignOptions)},
}


class CodeSpec(NamedTuple):
    """A family of matrix codes. The lengths are functions of the class count."""

    build: Callable[[DesignRequest], Design]
    natural_length: Callable[[int], int]
    max_length: Callable[[int], int] = lambda _: MAX_COLUMNS
    max_classes: int = 20_000  # all pairs of rows are measured
    options: tuple[str, ...] = ()
    is_ternary: bool = False
    has_fixed_length: bool = False


def _compute_default_length(class_count: int) -> int:
    return min(find_hadamard_order(min(class_count, 2 * MAX_DEFAULT_COLUMNS)) - 1, MAX_DEFAULT_COLUMNS)


def _compute_simplex_length(class_count: int) -> int:
    return (1 << (class_count - 1).bit_length()) - 1


CODES: dict[str, CodeSpec] = {
    "auto": CodeSpec(build_auto, _compute_default_length, lambda _: MAX_AUTO_COLUMNS, MAX_CLASSES),
    "ip": CodeSpec(build_ip, _compute_default_length, lambda _: 2048, 5000, (*PROGRAM_OPTIONS, "step")),
    "ip1": CodeSpec(build_ip1, _compute_default_length, options=PROGRAM_OPTIONS),
    "ip3": CodeSpec(build_ip3, _compute_default_length, options=PROGRAM_OPTIONS),
    "hadamard": CodeSpec(classic.build_hadamard, lambda k: find_hadamard_order(k) - 1),
    "reed-muller": CodeSpec(classic.build_reed_muller, _compute_simplex_length, _compute_simplex_length, MAX_CLASSES),
    "exhaustive": CodeSpec(classic.build_exhaustive, lambda k: 2 ** (k - 1) - 1, max_classes=16),
    "dense": CodeSpec(classic.build_dense_random, lambda k: math.ceil(10 * math.log2(k)), options=("tries",)),
    "sparse": CodeSpec(
        classic.build_sparse_random, lambda k: math.ceil(15 * math.log2(k)), options=("tries",), is_ternary=True
    ),
    "one-vs-rest": CodeSpec(classic.build_one_vs_rest, lambda k: k if k > 2 else 1, has_fixed_length=True),
    "one-vs-one": CodeSpec(
        classic.build_one_vs_one, lambda k: math.comb(k, 2), max_classes=362, is_ternary=True, has_fixed_length=True
    ),
    "ordinal": CodeSpec(classic.build_ordinal, lambda k: k - 1, has_fixed_length=True),
}
GRAPH_CODES: dict[str, Callable[[Labels, int], GraphCodebook]] = {"trellis": TrellisCodebook, "tree": TreeCodebook}
CODE_NAMES = (*CODES, *GRAPH_CODES)


@name_keywords(_KEYWORDS)
def design(
    classes: int,
    columns: int | None = None,
    code: str = DEFAULT_CODE,
    seed: int = 0,
    *,
    class_sizes: ArrayLike | None = None,
    start: Codebook | None = None,
    **options: Any,
) -> Codebook:
    """Design a valid codebook. Equal arguments give equal results, unless a solver reaches its time limit.

    Args:
        classes: The number of classes.
        columns: The code length, or None for the code's natural length.
        code: The kind of code: auto, ip, ip1, ip3, hadamard, reed-muller, exhaustive, dense, sparse, one-vs-rest,
            one-vs-one, ordinal, trellis or tree.
        seed: The random seed.
        class_sizes: The number of rows in each class, by which ip, ip1 and ip3 balance their columns.
        start: A codebook whose columns ip, ip1 and ip3 keep. `columns` is then the new total.
        **options: Options that only some codes accept, such as `solver`, `tries` and `width`.

    Returns:
        The codebook, whose `min_distance` is exact.

    Raises:
        InputError: If the code does not support the size or an option, or no code satisfies the options.

    Examples:
        >>> manyheads.design(100, 32).min_distance
        14
    """
    require_choice("code", code, CODE_NAMES)
    design_options = DesignOptions(**options)
    for option in sorted([*design_options.get_specified_options(), *(["grow"] if start else [])]):
        supporting = [name for name in CODE_NAMES if option in (CODES[name].options if name in CODES else ["width"])]
        if code not in supporting:
            raise InputError(f"`code.{option}` is for the codes {', '.join(supporting)}, not {code}")
    if seed < 0:
        raise InputError(f"`seed` must be at least 0, not {seed}")
    classes = int(classes)
    if classes < 2:
        raise InputError(f"a code needs at least 2 classes, not {classes}")
    rng = np.random.default_rng(seed)
    if code in GRAPH_CODES:
        return _design_graph_code(code, classes, columns, design_options.width, rng)
    columns = resolve_length(code, classes, None if columns is None else int(columns))
    if start and (start.class_count != classes or start.column_count >= columns or not start.matrix.all()):
        raise InputError(
            f"the codebook to grow is {start.class_count} x {start.column_count}: it needs {classes} rows, fewer than "
            f"{columns} columns, and no 0"
        )
    sizes = np.ones(classes) if class_sizes is None else np.asarray(class_sizes, np.float64)
    if sizes.shape != (classes,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError(f"`class_sizes` must be {classes:,} numbers above 0")
    fixed_columns = start.matrix if start else np.empty((classes, 0), np.int8)
    request = DesignRequest(classes, columns, rng, design_options, sizes, fixed_columns)
    with limit_blas_threads():  # the searches multiply small matrices, which is slower on several threads
        matrix, construction, distance, solver = CODES[code].build(request)
    method = f"{code}: {construction}" if construction else code
    codebook = MatrixCodebook(matrix, distance, method) if distance else MatrixCodebook.from_matrix(matrix, method)
    return replace(codebook, solver=solver)


def _design_graph_code(
    code: str, class_count: int, length: int | None, width: int | None, rng: np.random.Generator
) -> GraphCodebook:
    """Return a trellis or a tree whose paths are assigned to the classes at random."""
    if class_count > MAX_CLASSES:
        raise InputError(f"the code {code} supports at most {MAX_CLASSES:,} classes, not {class_count:,}")
    trellis_width = min(DEFAULT_TRELLIS_WIDTH, max(2, math.isqrt(class_count)))
    width = min(width or (DEFAULT_TREE_WIDTH if code == "tree" else trellis_width), class_count)
    if code == "trellis" and count_trellis_edges(class_count, width) > MAX_COLUMNS:
        widths = range(min(width, MAX_COLUMNS), 1, -1)
        max_width = next(value for value in widths if count_trellis_edges(class_count, value) <= MAX_COLUMNS)
        raise InputError(f"width {width:,} gives over {MAX_COLUMNS:,} columns: use `code.width={max_width}` or less")
    codebook = GRAPH_CODES[code](rng.permutation(class_count), width)
    if length not in (None, codebook.column_count):
        raise InputError(f"this {code} has {codebook.column_count:,} columns, not {length:,}: `code.width` sets them")
    return codebook


def resolve_length(code: str, class_count: int, length: int | None) -> int:
    """Return the natural length of a code in `CODES` if `length` is None. Otherwise validate and return `length`."""
    spec = CODES[code]
    if class_count > spec.max_classes:
        hint = "" if class_count > MAX_CLASSES else f": use `code.name={DEFAULT_CODE}`"
        raise InputError(f"the code {code} supports at most {spec.max_classes:,} classes, not {class_count:,}{hint}")
    min_length = (class_count - 1).bit_length()
    max_length = _compute_max_length(spec, class_count)
    natural_length = min(spec.natural_length(class_count), max_length)
    if length is None:
        return natural_length
    if length < min_length:
        raise InputError(f"{class_count:,} classes need at least {min_length} columns, not {length}")
    if spec.has_fixed_length and length != natural_length:
        raise InputError(f"{code} for {class_count:,} classes has {natural_length:,} columns, not {length:,}")
    if length > max_length:
        raise InputError(f"{code} for {class_count:,} classes has at most {max_length:,} columns, not {length:,}")
    return length


def clamp_length(code: str, class_count: int, length: int) -> int:
    """Return the length nearest to `length` within the limits of a matrix code or a learned code."""
    require_choice("code", code, [*CODES, LEARNED_CODE])
    if code == LEARNED_CODE:
        return clamp_length(DEFAULT_CODE, class_count, min(length, class_count - 1))
    return max((class_count - 1).bit_length(), min(length, _compute_max_length(CODES[code], class_count)))


def _compute_max_length(spec: CodeSpec, class_count: int) -> int:
    exponent = min(class_count, 32)  # with more classes, the number of distinct columns exceeds every other limit
    distinct_count = (3**exponent + 1) // 2 - 2**exponent if spec.is_ternary else 2 ** (exponent - 1) - 1
    return min(distinct_count, MAX_COLUMNS, MAX_MATRIX_ENTRIES // class_count, spec.max_length(class_count))
