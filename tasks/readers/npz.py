"""NumPy .npz archives, including those that `scipy.sparse.save_npz` writes."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from codebooks import InputError
from tasks.storage.paths import StoragePath, create_scratch_file, get_local_path


@dataclass(frozen=True)
class NpzReader:
    """An .npz archive, whose arrays are addressed by name."""

    path: StoragePath
    members: dict[str, str]  # array name -> file name in the archive

    def read_header(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return an array's shape and dtype without reading its data."""
        with self._open_member(name) as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(file)
        return shape, dtype

    def read_array(self, name: str) -> NDArray[Any]:
        """Read a whole array. Object arrays are rejected, because unpickling can execute code."""
        with self._open_member(name) as file:
            try:
                return np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                raise InputError(f"{self.path}: {error}. Save {name} as numbers or with .astype(str)") from None

    def read_sparse_matrix(self) -> sparse.csr_array:
        """Read and validate the archive's sparse matrix."""
        with _open_archive(self.path):
            matrix = sparse.csr_array(sparse.load_npz(get_local_path(self.path)))
            matrix.check_format()
        return matrix

    def iter_slices(self, name: str, slice_rows: int, scratch_directory: StoragePath | None) -> Iterator[NDArray[Any]]:
        """Yield an array in slices of `slice_rows` rows.

        The array may not fit in memory, so it is extracted to disk and memory-mapped anew for each slice.
        """
        with create_scratch_file(scratch_directory) as array_path:
            with self._open_member(name) as member, array_path.open("wb") as file:
                shutil.copyfileobj(member, file, 1 << 20)
            for start in range(0, self.read_header(name)[0][0], slice_rows):
                yield np.load(array_path, mmap_mode="r")[start : start + slice_rows]

    @contextmanager
    def _open_member(self, name: str) -> Iterator[IO[bytes]]:
        with _open_archive(self.path) as archive, archive.open(self.members[name]) as file:
            yield file


def open_npz_archive(path: StoragePath) -> NpzReader:
    """List the arrays of an .npz archive."""
    with _open_archive(path) as archive:
        return NpzReader(path, {member.removesuffix(".npy"): member for member in archive.namelist()})


@contextmanager
def _open_archive(path: StoragePath) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(get_local_path(path)) as archive:
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, IndexError, KeyError, EOFError) as error:
        raise InputError(f"{path}: not a readable .npz file ({error})") from None
