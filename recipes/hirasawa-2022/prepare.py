"""Write the inputs of this directory's recipes to data/hirasawa/: `python prepare.py [EMNIST.npz]`.

EMNIST.npz has the arrays X_train, y_train, X_test and y_test. Its first 4, 8 and 12 classes are used.
"""

import sys
from pathlib import Path

import numpy as np

import codebooks

OUTPUT_DIRECTORY = Path("data/hirasawa")
CLASS_COUNTS = (4, 8, 12)
ROWS_PER_CLASS = 1000
VARIANCE = 0.1
MAX_COMPLEMENTS = 3  # The paper's code with 4 complements repeats columns, so it is not a valid codebook.


def write_gaussian_data(class_count: int) -> None:
    """Write the paper's artificial data, in which class i is Gaussian around the i-th unit vector."""
    labels = np.arange(class_count * ROWS_PER_CLASS) % class_count
    means = np.eye(class_count)[labels]
    train, test = np.random.default_rng(0).normal([means, means], VARIANCE**0.5)
    np.savez(OUTPUT_DIRECTORY / f"gaussian-{class_count}", X_train=train, y_train=labels, X_test=test, y_test=labels)


def write_class_subset(path: str, class_count: int) -> None:
    """Write the rows of the first `class_count` classes of the .npz file at `path`."""
    subset = {}
    with np.load(path) as arrays:
        classes = np.unique(arrays["y_train"])[:class_count]
        for split in ("train", "test"):
            is_selected = np.isin(arrays[f"y_{split}"], classes)
            subset |= {name: arrays[name][is_selected] for name in (f"X_{split}", f"y_{split}")}
    np.savez(OUTPUT_DIRECTORY / f"emnist-{class_count}", **subset)


def write_complement_code(complement_count: int) -> None:
    """Write the modified Reed-Muller code for 8 classes, with its last rows replaced by complements of its first."""
    matrix = codebooks.design(8, code="reed-muller").matrix.copy()
    matrix[8 - complement_count :] = -matrix[:complement_count][::-1]
    path = OUTPUT_DIRECTORY / f"complements-{complement_count}.csv"
    codebooks.write_csv(codebooks.MatrixCodebook.from_matrix(matrix), path)


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for count in range(MAX_COMPLEMENTS + 1):
        write_complement_code(count)
    for count in CLASS_COUNTS:
        write_gaussian_data(count)
        if len(sys.argv) > 1:
            write_class_subset(sys.argv[1], count)
