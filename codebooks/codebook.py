"""The `Codebook` interface, its implementation as an explicit matrix, and the validation of matrices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypedDict, override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from codebooks.arrays import Doubles, Floats, Labels, Signs, find_first_true
from codebooks.distances import DistanceBound, compute_upper_bound, find_closest_pair
from codebooks.errors import InputError
from codebooks.margin_scoring import LOSSES, Loss, Margins, Shortlist, compute_loss_differences, find_top_indices

MAX_MATRIX_ENTRIES = 1 << 30


class ColumnGroup(NamedTuple):
    """Consecutive columns that are trained on the same classes."""

    columns: range
    classes: Labels  # ascending


class CodeSummary(TypedDict):
    """The keys that describe a codebook in `metrics.json` and `design --json`."""

    classes: int
    columns: int
    min_distance: int
    corrects: int
    upper_bound: int
    bound_proof: str
    optimal: bool
    method: str
    solver: str | None


class Codebook(ABC):
    """An output code: a codeword for each class, with a sign for each binary task.

    `design` and `read_csv` create one, `Model.codebook` is a trained model's, and `train` accepts one as `code`.

    Attributes:
        matrix: The int8 signs [classes, columns]. A 0 excludes the class from that column's task.
        min_distance: The smallest number of columns in which two rows have opposite signs.
        method: The name of the code and a description of its construction.
        solver: The integer programming solver that designed the code, or None.
        is_ternary: Whether any sign is 0.

    Examples:
        >>> code = manyheads.design(8, code="hadamard")
        >>> code.matrix.shape, code.min_distance, code.corrects, code.optimal
        ((8, 7), 4, 1, True)
    """

    matrix: Signs
    min_distance: int
    method: str
    solver: str | None = None
    is_ternary: bool

    @property
    @abstractmethod
    def class_count(self) -> int:
        """The number of classes, which are the rows of `matrix`."""

    @property
    @abstractmethod
    def column_count(self) -> int:
        """The code length, which is the number of heads."""

    @abstractmethod
    def get_signs(self, labels: Labels, columns: range) -> Signs:
        """Return the signs [rows, len(columns)] of the class indices `labels` [rows]."""

    @abstractmethod
    def permute_rows(self, rows: Labels) -> Self:
        """Return a copy in which class i has the codeword of class rows[i]."""

    @abstractmethod
    def compute_shortlist(self, margins: Margins, loss: Loss, length: int) -> Shortlist:
        """Return the `length` classes with the lowest loss for each row of `margins`."""

    @override
    def __repr__(self) -> str:
        size = f"{self.class_count:,} classes, {self.column_count:,} columns"
        return f"<Codebook: {size}, minimum distance {self.min_distance:,} ({self.method})>"

    def encode(self, labels: Labels) -> Signs:
        """Look up codewords. Unlike `matrix`, this also works for a tree or a trellis of millions of classes.

        Args:
            labels: An integer array [rows] of class indices.

        Returns:
            The int8 signs [rows, columns].

        Examples:
            >>> manyheads.design(3, code="one-vs-rest").encode(numpy.array([2, 0])).tolist()
            [[-1, -1, 1], [1, -1, -1]]
        """
        return self.get_signs(labels, range(self.column_count))

    def get_nonzero_spans(self, labels: Labels) -> tuple[Labels, Signs]:
        """Return column spans that cover each label's non-zero signs: starts [rows, spans], signs [rows, spans, n]."""
        return np.zeros((len(labels), 1), np.int64), self.encode(labels)[:, None]

    def iter_column_groups(self, columns: range) -> Iterator[ColumnGroup]:
        """Partition `columns` by the classes that they are trained on."""
        yield ColumnGroup(columns, np.arange(self.class_count))

    def compute_column_costs(self) -> Doubles:
        """Return the fraction of the classes that each column is trained on."""
        return np.ones(self.column_count)

    @property
    def decoded_margin_count(self) -> int:
        """The number of margins per row that decoding holds in memory at once."""
        return self.column_count

    @property
    def corrects(self) -> int:
        """The number of wrong heads that Hamming decoding is guaranteed to correct."""
        return (self.min_distance - 1) // 2

    @property
    def bound(self) -> DistanceBound:
        """`upper_bound` with the name of its proof."""
        return compute_upper_bound(self.class_count, self.column_count, distinct_columns=False)

    @property
    def upper_bound(self) -> int:
        """A proved upper bound on `min_distance`, for any codebook of this size."""
        return self.bound.distance

    @property
    def optimal(self) -> bool:
        """Whether `min_distance` equals `upper_bound`. False means only that optimality is not proved."""
        return self.min_distance == self.upper_bound

    def get_summary(self) -> CodeSummary:
        """Describe the codebook as `manyheads design --json` does.

        Returns:
            A dict with the keys classes, columns, min_distance, corrects, upper_bound, bound_proof, optimal, method
            and solver.

        Examples:
            >>> manyheads.design(8, code="hadamard").get_summary()["bound_proof"]
            'Plotkin'
        """
        return {
            "classes": self.class_count,
            "columns": self.column_count,
            "min_distance": self.min_distance,
            "corrects": self.corrects,
            "upper_bound": self.upper_bound,
            "bound_proof": self.bound.proof,
            "optimal": self.optimal,
            "method": self.method,
            "solver": self.solver,
        }


@dataclass(eq=False, repr=False)
class MatrixCodebook(Codebook):
    """A codebook that stores its matrix. The constructor trusts its arguments; `from_matrix` validates them."""

    matrix: Signs
    min_distance: int
    method: str
    solver: str | None = None
    soft_matrix: Floats | None = None  # [classes, columns]: a learned code before quantization

    def __post_init__(self) -> None:
        self.is_ternary = not self.matrix.all()

    @classmethod
    def from_matrix(cls, signs: ArrayLike, method: str = "custom") -> Self:
        """Validate a matrix of signs, and measure its minimum distance.

        Args:
            signs: An array [classes, columns] of -1, 0 and 1.
            method: The value of the codebook's `method`.

        Returns:
            The codebook.

        Raises:
            InputError: If a column is constant or redundant, or no column separates two rows. Indices start at 1.

        Examples:
            >>> codebooks.MatrixCodebook.from_matrix([[1, 1], [1, -1], [-1, 1]]).min_distance
            1
        """
        values = np.asarray(signs)
        if values.ndim != 2 or len(values) < 2 or not values.shape[1]:
            raise InputError(f"a codebook needs at least 2 rows and 1 column, but has shape {values.shape}")
        is_invalid = (values != 1) & (values != -1) & (values != 0)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise InputError(f"row {row + 1}, column {column + 1} is {values[row, column]}, not -1, 0 or 1")
        matrix = values.astype(np.int8, order="C")
        constant_column = find_first_true(~_has_both_signs(matrix))
        if constant_column is not None:
            raise InputError(f"column {constant_column + 1} is constant: it must contain both -1 and 1")
        distance, first, second = find_closest_pair(matrix)
        if not distance:
            problem = "are equal" if (matrix[first] == matrix[second]).all() else "have opposite signs in no column"
            raise InputError(f"rows {first + 1} and {second + 1} {problem}, so no head separates their classes")
        for column, original in enumerate(_find_first_equivalent_columns(matrix)):
            if original != column:
                raise InputError(f"columns {original + 1} and {column + 1} are equal or complementary: remove one")
        return cls(matrix, distance, method)

    @property
    @override
    def class_count(self) -> int:
        return len(self.matrix)

    @property
    @override
    def column_count(self) -> int:
        return int(self.matrix.shape[1])

    @property
    @override
    def bound(self) -> DistanceBound:
        return compute_upper_bound(self.class_count, self.column_count, distinct_columns=not self.is_ternary)

    @property
    def mean_distance(self) -> float:
        """The mean distance over all pairs of rows."""
        total_distance = (self.matrix > 0).sum(0, np.float64) @ (self.matrix < 0).sum(0)
        return float(total_distance / math.comb(self.class_count, 2))

    @property
    def regression_targets(self) -> Floats | Signs:
        """The margins [classes, columns] that least-squares heads are trained to output."""
        return self.matrix if self.soft_matrix is None else self.soft_matrix

    @override
    def get_signs(self, labels: Labels, columns: range) -> Signs:
        return self.matrix[labels, columns.start : columns.stop]

    @override
    def permute_rows(self, rows: Labels) -> Self:
        soft_matrix = None if self.soft_matrix is None else self.soft_matrix[rows]
        return replace(self, matrix=self.matrix[rows], soft_matrix=soft_matrix)

    def compute_scores(self, margins: Floats, loss: Loss) -> Floats:
        """Return the negative losses [rows, classes], up to a constant in each row. A 0 sign costs loss(0)."""
        # In a difference of exponential losses, one large margin would absorb the other columns by rounding.
        if self.is_ternary or loss is LOSSES["exponential"]:
            return (loss(np.zeros(1, np.float32)) - np.hstack([loss(margins), loss(-margins)])) @ self._sign_masks
        return compute_loss_differences(margins, loss) @ self._half_signs

    @override
    def compute_shortlist(self, margins: Margins, loss: Loss, length: int) -> Shortlist:
        scores = self.compute_scores(margins.to_dense(), loss)
        classes = find_top_indices(scores, length)
        return Shortlist(classes, np.take_along_axis(scores, classes, 1))

    @cached_property
    def _half_signs(self) -> Floats:
        return np.multiply(self.matrix, 0.5, dtype=np.float32).T

    @cached_property
    def _sign_masks(self) -> Floats:
        return np.hstack([self.matrix > 0, self.matrix < 0]).astype(np.float32).T


def drop_invalid_columns(matrix: Signs) -> Signs:
    """Return `matrix` without its constant columns, and without repeats or complements of earlier columns."""
    matrix = matrix[:, _has_both_signs(matrix)]
    return matrix[:, sorted(set(_find_first_equivalent_columns(matrix)))]


def _find_first_equivalent_columns(matrix: Signs) -> list[int]:
    """Return, for each column, the index of the first column that is equal or complementary to it."""
    normalized = matrix.T * matrix[(matrix != 0).argmax(0), np.arange(matrix.shape[1])][:, None]
    first_indices: dict[bytes, int] = {}
    return [first_indices.setdefault(column.tobytes(), index) for index, column in enumerate(normalized)]


def _has_both_signs(matrix: Signs) -> NDArray[np.bool]:
    return np.asarray((matrix.max(0) > 0) & (matrix.min(0) < 0))
