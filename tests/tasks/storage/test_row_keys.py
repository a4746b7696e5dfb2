"""The storage format of levels, and the hashes of rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tasks.storage.row_keys import (
    ENCODING_FOLD_COUNT,
    assign_encoding_folds,
    compute_row_keys,
    pack_levels,
    unpack_levels,
)


@given(st.integers(0, 2**50 - 1), st.integers(0, ENCODING_FOLD_COUNT))
def test_unpack_levels_inverts_pack_levels(key, fold):
    keys, folds = unpack_levels(pack_levels(np.array([key]), np.array([fold])))
    assert (keys[0], folds[0]) == (key, fold)


def test_encoding_folds_do_not_depend_on_chunking():
    chunks = [assign_encoding_folds(0, 30), assign_encoding_folds(30, 70)]
    assert np.array_equal(np.concatenate(chunks), assign_encoding_folds(0, 100))


def test_training_rows_use_every_fold_except_0():
    assert set(assign_encoding_folds(0, 100)) == set(range(1, ENCODING_FOLD_COUNT + 1))


def test_dense_and_sparse_rows_have_equal_keys(rng):
    x = rng.integers(3, size=(20, 6)).astype(np.float32)
    assert np.array_equal(compute_row_keys(x), compute_row_keys(sparse.csr_array(x)))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_row_keys_depend_on_levels_but_not_on_folds(convert):
    x = np.column_stack([np.full(3, 1.5), pack_levels(np.array([9, 9, 8]), np.array([1, 2, 1]))])
    keys = compute_row_keys(convert(x), level_columns=range(1, 2))
    assert (keys == keys[0]).tolist() == [True, True, False]
