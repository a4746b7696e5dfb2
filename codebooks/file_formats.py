"""Codebooks as files: CSV with a row of -1, 0 and 1 for each class and no header, and plots."""

import csv
import gzip
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from codebooks.arrays import MAX_CHUNK_VALUES
from codebooks.codebook import Codebook, MatrixCodebook
from codebooks.distances import count_distances
from codebooks.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_ROWS = 400
MAX_PLOTTED_COLUMNS = 512
MAX_HISTOGRAM_ROWS = 4000
NEGATIVE_COLOR = "#1f3a5f"
POSITIVE_COLOR = "#e8a33d"
PLOT_FORMATS = (".png", ".svg", ".pdf")  # the formats whose metadata can store PLOT_CREATOR
PLOT_CREATOR = "manyheads design"


def read_csv(path: str | os.PathLike[str]) -> MatrixCodebook:
    """Read and validate a codebook.

    Args:
        path: A CSV file, possibly gzipped, with a row of -1, 0 and 1 for each class and no header. If it contains only
            0 and 1, then 0 is read as -1.

    Returns:
        The codebook.

    Raises:
        InputError: If the file cannot be parsed, or `MatrixCodebook.from_matrix` rejects its matrix.

    Examples:
        >>> code = codebooks.read_csv("code.csv")
    """
    try:
        with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            # No valid cell contains a delimiter, so every common delimiter can be replaced by a comma.
            text = file.read().translate(str.maketrans(";\t|\u2212", ",,,-"))
        lines = enumerate(csv.reader(text.splitlines(), skipinitialspace=True), 1)
        rows = {number: _parse_row(number, cells) for number, cells in lines if "".join(cells).strip()}
        column_count = len(next(iter(rows.values()), []))
        for line_number, row in rows.items():
            if len(row) != column_count:
                raise InputError(f"line {line_number} has {len(row)} entries, but the first row has {column_count}")
        matrix = np.array(list(rows.values()))
        return MatrixCodebook.from_matrix(2 * matrix - 1 if np.isin(matrix, (0, 1)).all() else matrix, "csv")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from None
    except (InputError, csv.Error, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: {error}") from None


def _parse_row(line_number: int, cells: list[str]) -> list[float]:
    while not cells[-1].strip():
        cells.pop()
    entries = []
    for cell in cells:
        try:
            entries.append(float(cell))
        except ValueError:
            raise InputError(f"line {line_number} contains {cell!r}: expected -1, 0 or 1, and no header") from None
    return entries


def write_csv(codebook: Codebook, path: str | os.PathLike[str]) -> None:
    """Write a codebook's matrix in the format of `read_csv`.

    Args:
        codebook: The codebook.
        path: The output file, which is gzipped if its name ends with .gz.

    Examples:
        >>> codebooks.write_csv(codebooks.design(100, 32), "code.csv")
        >>> codebooks.read_csv("code.csv").min_distance
        14
    """
    cells = np.array([b"-1,", b"0,", b"1,"])  # NumPy pads these with NUL to one length
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "wb") as file:
        for row in codebook.matrix:
            file.write(cells[row + 1].tobytes().replace(b"\0", b"")[:-1] + b"\n")


def is_codebook_csv(path: Path) -> bool:
    """Return whether the file starts like an output of `write_csv`."""
    with path.open("rb") as file:
        prefix = file.read(1 << 20)
    return b"-1" in prefix and set(prefix) <= set(b"-01,\r\n")


def draw(codebook: Codebook, path: str | os.PathLike[str], file_format: str | None = None) -> None:
    """Save a plot of a codebook's signs, and a histogram of the distances between its rows.

    Args:
        codebook: The codebook.
        path: The output file.
        file_format: Any format that Matplotlib supports, by default that of the file extension.

    Examples:
        >>> codebooks.draw(codebooks.design(100, 32), "code.png")
    """
    has_metadata = f".{file_format or Path(path).suffix[1:]}".lower() in PLOT_FORMATS
    metadata = {"Creator": PLOT_CREATOR} if has_metadata else None
    create_figure(codebook).savefig(path, format=file_format, dpi=120, metadata=metadata)


def is_codebook_plot(path: Path) -> bool:
    """Return whether the file was written by `draw`."""
    return PLOT_CREATOR.encode() in path.read_bytes()


def create_figure(codebook: Codebook) -> "Figure":
    """Plot the signs and a histogram of the row distances. A large codebook's rows and columns are truncated."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def describe_subset(row_count: int) -> str:
        return f", first {row_count:,} classes" if row_count < codebook.class_count else ""

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    heatmap, histogram = figure.subplots(1, 2)
    title = f"{codebook.class_count:,} classes, {codebook.column_count:,} columns ({codebook.method})"
    figure.suptitle(title, parse_math=False)

    labels = np.arange(min(codebook.class_count, MAX_PLOTTED_ROWS))
    signs = codebook.get_signs(labels, range(min(codebook.column_count, MAX_PLOTTED_COLUMNS)))
    extent = (0.5, signs.shape[1] + 0.5, len(signs) + 0.5, 0.5)
    colors = ListedColormap([NEGATIVE_COLOR, "#ffffff", POSITIVE_COLOR])
    heatmap.imshow(signs, colors, vmin=-1, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
    heatmap.set(title=f"Dark is -1, light is +1{describe_subset(len(signs))}", xlabel="column", ylabel="class")

    row_count = min(codebook.class_count, MAX_HISTOGRAM_ROWS, max(2, MAX_CHUNK_VALUES // codebook.column_count))
    counts = count_distances(codebook.encode(np.arange(row_count)))
    distances = np.flatnonzero(counts)
    bound = codebook.upper_bound
    label = f"minimum: {codebook.min_distance}"
    histogram.bar(distances, counts[distances], color=NEGATIVE_COLOR, log=True, label=label)
    if bound <= 2 * distances.max():
        histogram.axvline(bound, color=POSITIVE_COLOR, linestyle="--", label=f"bound: {bound}")
    histogram.set(title=f"Distances{describe_subset(row_count)}", xlabel="distance", ylabel="pairs of classes")
    histogram.set_xlim(distances.min() - 3, np.clip(bound, distances.max(), 2 * distances.max()) + 3)
    histogram.set_ylim(bottom=0.5)
    histogram.legend()
    for axis in (heatmap.xaxis, heatmap.yaxis, histogram.xaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
