"""A direct check of Gupta and Amin's column constraints, independent of the searches' own bookkeeping."""

import itertools

import numpy as np


def is_within_limits(matrix, rho1, rho2, gamma, class_sizes=1):
    """Return whether all column distances are in [rho1, rho2], and all weighted column sums are within gamma."""
    distances = [(first != second).sum() for first, second in itertools.combinations(matrix.T, 2)]
    return rho1 <= min(distances) <= max(distances) <= rho2 and np.abs((matrix.T * class_sizes).sum(1)).max() <= gamma
