"""The input and the output of every function that builds a code matrix."""

from typing import NamedTuple

import numpy as np

from codebooks.arrays import Doubles, Signs
from codebooks.options import DesignOptions


class DesignRequest(NamedTuple):
    """The validated arguments of `design`."""

    class_count: int
    column_count: int
    rng: np.random.Generator
    options: DesignOptions
    class_sizes: Doubles  # [classes]
    fixed_columns: Signs  # [classes, count]: the leading columns of the result, if a codebook is grown


class Design(NamedTuple):
    """A code matrix and its origin."""

    matrix: Signs
    construction: str  # stored in `Codebook.method`, and therefore part of a codebook's digest
    proved_distance: int | None = None  # set if the construction also proves that the matrix is valid
    solver: str | None = None
