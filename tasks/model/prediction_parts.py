"""A directory of predictions, with one Parquet part for each partition of the input.

A part's name contains the fingerprint of its job, so a job resumes by writing the names that are missing. While the
parts of another job are present, new parts have hidden names, and replace them only once all are complete.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyarrow import parquet

from codebooks import InputError
from tasks.model.input_rows import InputSummary
from tasks.model.table_output import ERROR_COLUMN
from tasks.runtime.logs import logger
from tasks.storage.files import move_path, read_manifest, remove_path, write_atomically, write_json
from tasks.storage.locks import LockCheck
from tasks.storage.outputs import open_output_directory
from tasks.storage.paths import StoragePath

FORMAT_VERSION = 1
PARTS_MANIFEST = "_predictions.json"
SUCCESS_MARKER = "_SUCCESS"
_PART_NAME = re.compile(r"part-\d{5,}-[0-9a-f]{32}\.parquet")
_TEMPORARY_NAME = re.compile(rf"_{_PART_NAME.pattern}\.pending|\.[0-9a-f]{{32}}\.partial")


class PartDirectory:
    """The locked output directory of one job. It modifies only its manifest, its marker, and files named like parts."""

    def __init__(self, path: StoragePath, check_lock: LockCheck, fingerprint: str, part_count: int) -> None:
        self.path = path
        self.check_lock = check_lock
        digit_count = max(5, len(str(part_count)))  # Readers sort the names as strings.
        self._names = [f"part-{index:0{digit_count}}-{fingerprint}.parquet" for index in range(part_count)]
        self._manifest = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "part_count": part_count}
        self._existing_names = self._list_names()
        if PARTS_MANIFEST in self._existing_names:
            read_manifest(path / PARTS_MANIFEST, FORMAT_VERSION)
        # A newly formatted volume contains lost+found.
        elif any(not name.startswith(".") and name != "lost+found" for name in self._existing_names):
            raise InputError(f"{path} contains other files. Choose a new or empty directory for `out`")
        self._is_replacing = bool(set(filter(_PART_NAME.fullmatch, self._existing_names)) - set(self._names))

    def get_part_path(self, index: int) -> StoragePath:
        """Return the path at which a part is, or is to be written."""
        name = self._names[index]
        hidden_name = _format_hidden_name(name)
        is_hidden = name not in self._existing_names and (self._is_replacing or hidden_name in self._existing_names)
        return self.path / (hidden_name if is_hidden else name)

    def find_missing_parts(self) -> list[int]:
        """Return the indices of the parts that no earlier attempt has written."""
        return [
            index for index in range(len(self._names)) if self.get_part_path(index).name not in self._existing_names
        ]

    def begin(self) -> None:
        """Record that the job is incomplete, unless another job's parts are still the directory's content."""
        if self._is_replacing:
            logger.warning(f"{self.path} has predictions of another model, input or option, which will be replaced")
        else:
            remove_path(self.path / SUCCESS_MARKER)
            write_json(self.path / PARTS_MANIFEST, self._manifest)

    def add_part(self, name: str) -> None:
        """Record a part that a worker has written. A listing on NFS might not show it yet."""
        self.check_lock()
        self._existing_names.add(name)

    def commit(self, summary: InputSummary) -> None:
        """Replace another job's parts, remove what killed workers left, and mark the directory as complete."""
        self.check_lock()
        remove_path(self.path / SUCCESS_MARKER)
        for name in set(filter(_PART_NAME.fullmatch, self._list_names())) - set(self._names):
            remove_path(self.path / name)
        for name in self._names:
            if _format_hidden_name(name) in self._existing_names:
                self.check_lock()
                move_path(self.path / _format_hidden_name(name), self.path / name)
        for name in filter(_TEMPORARY_NAME.fullmatch, self._list_names()):
            remove_path(self.path / name)
        part_count = len(self._names) - len(self.find_missing_parts())  # A partition without rows has no part.
        counts = {"part_count": part_count, "rows": summary.row_count, "errors": summary.error_count}
        write_json(self.path / PARTS_MANIFEST, self._manifest | counts)
        with write_atomically(self.path / SUCCESS_MARKER) as temporary_path:
            temporary_path.touch()

    def _list_names(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()}


@contextmanager
def open_part_directory(path: StoragePath, fingerprint: str, part_count: int) -> Iterator[PartDirectory]:
    """Lock `path`, which must be new, empty or a directory of predictions, for the job that has `fingerprint`."""
    with open_output_directory(path) as directory:
        yield PartDirectory(directory.path, directory.check_lock, fingerprint, part_count)


def summarize_part(path: StoragePath) -> InputSummary:
    """Count the rows, the errors and the accepted rows of a part that an earlier attempt wrote."""
    summary = InputSummary()
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read([ERROR_COLUMN, "accepted"], use_threads=False)
    except ValueError as error:
        raise InputError(f"{path} is damaged: remove it, and the same command writes it again ({error})") from None
    summary.add_errors(table[ERROR_COLUMN])
    summary.accepted_count = count_accepted_rows(table)
    return summary


def count_accepted_rows(predictions: pa.Table) -> int:
    """Return the number of rows that `accept` marked, or 0 without that option."""
    return len(predictions["accepted"].filter(predictions["accepted"])) if "accepted" in predictions.column_names else 0


def _format_hidden_name(name: str) -> str:
    return f"_{name}.pending"
