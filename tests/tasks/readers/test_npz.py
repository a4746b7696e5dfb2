"""The .npz reader."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from codebooks import InputError
from tasks.readers.npz import open_npz_archive
from tests.table_inputs import write_file


def test_slices_of_compressed_fortran_array():
    array = np.asfortranarray(np.arange(10).reshape(5, 2))
    np.savez_compressed("t.npz", X=array)
    slices = open_npz_archive(Path("t.npz")).iter_slices("X", 3, None)
    assert [rows.tolist() for rows in slices] == [array[:3].tolist(), array[3:].tolist()]


def test_sparse_matrix_round_trip():
    sparse.save_npz("t.npz", sparse.coo_array([[0, 2], [3, 0]]))
    assert open_npz_archive(Path("t.npz")).read_sparse_matrix().toarray().tolist() == [[0, 2], [3, 0]]


def test_object_array_is_not_unpickled():
    np.savez("t.npz", y=np.array(["a", "b"], object))
    with pytest.raises(InputError, match="astype"):
        open_npz_archive(Path("t.npz")).read_array("y")


def test_invalid_archive_is_rejected():
    with pytest.raises(InputError, match=r"t\.npz: not a readable"):
        open_npz_archive(write_file("t.npz", "a,b\n1,2\n"))


def test_header_of_format_version_2_is_read():
    with zipfile.ZipFile("t.npz", "w") as archive, archive.open("X.npy", "w") as file:
        np.lib.format.write_array(file, np.zeros((3, 2)), version=(2, 0))
    assert open_npz_archive(Path("t.npz")).read_header("X")[0] == (3, 2)
