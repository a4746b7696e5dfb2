"""User-specified outputs. A command replaces only its own earlier output, and only once the new one is complete."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from codebooks import InputError
from codebooks.errors import format_items
from tasks.runtime.logs import logger
from tasks.storage.files import move_path, read_json, remove_if_empty, remove_path, write_atomically, write_json
from tasks.storage.locks import LockCheck, lock_directory
from tasks.storage.paths import PathLike, StoragePath, get_local_path, parse_storage_path

STAGING_DIRECTORY = ".manyheads-staging"
BACKUP_DIRECTORY = "replaced"
MANIFEST_NAMES = ("model.json", "features.json", "run.json", "sweep.json")

OutputPredicate = Callable[[Path], bool]  # whether a file's content is the output of a particular command


def resolve_output_file(
    address: PathLike, is_own_output: OutputPredicate, inputs: Iterable[PathLike | None] = ()
) -> StoragePath:
    """Follow links in `address`. Raise InputError if it is one of `inputs`, or has content of another origin."""
    path = parse_storage_path(address).resolve()
    if any(input_path and parse_storage_path(input_path).resolve() == path for input_path in inputs):
        raise InputError(f"{address} is the input: choose another name for the output")
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if not is_empty_file and path.exists() and not is_recognized_output(path, is_own_output):
        raise InputError(f"{address} exists, and this command did not write it: remove it, or choose another name")
    return path


def is_recognized_output(path: StoragePath, is_own_output: OutputPredicate) -> bool:
    """Return whether `path` is a file that `is_own_output` accepts without a parse error."""
    with suppress(ValueError):
        return path.is_file() and is_own_output(get_local_path(path))
    return False


def path_lexists(path: StoragePath) -> bool:
    """Return whether `path` exists, counting a dangling link."""
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def list_files_recursively(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of the files below `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


class OutputDirectory:
    """A locked directory whose files are replaced through a journal. The user's other files are never modified."""

    def __init__(self, path: StoragePath, check_lock: LockCheck) -> None:
        self.path = path
        self.check_lock = check_lock
        self._staging = path / STAGING_DIRECTORY
        self._journal_path = self._staging / "journal.json"

    @contextmanager
    def replace_files(self, old_names: Sequence[str], keep_backup: bool) -> Iterator[Path]:
        """Yield an empty local directory. If the block succeeds, its files replace those in `old_names`.

        With `keep_backup`, the old files move to a subdirectory of replaced/. Once the journal is written,
        the next command on this directory completes the replacement if this one is interrupted.
        """
        self.require_relative_names(old_names)
        staged_name = uuid.uuid4().hex
        self.check_lock()
        try:
            with write_atomically(self._staging / staged_name) as partial:
                partial.mkdir()
                yield partial
                new_names = list_files_recursively(partial)
                self.require_no_conflicts(new_names, old_names)
        except BaseException:
            remove_if_empty(self._staging)
            raise
        backup_name = f"{BACKUP_DIRECTORY}/{time.strftime('%Y%m%d-%H%M%S')}-{staged_name[:4]}"
        journal = {
            "old": _sort_manifests_last(old_names)[::-1],
            "kept": backup_name if keep_backup and old_names else None,
            "staged": staged_name,
            "new": _sort_manifests_last(new_names),
        }
        self.check_lock()
        write_json(self._journal_path, journal)
        self.replay_journal()

    def require_no_conflicts(self, new_names: Iterable[str], old_names: Iterable[str]) -> None:
        """Raise InputError if writing `new_names` would overwrite anything other than `old_names`."""
        replaceable = set(map(PurePosixPath, old_names))
        conflicts = set()
        for name in map(PurePosixPath, new_names):
            parents = name.parents[:-1]
            if replaceable.isdisjoint([name, *parents]):
                conflicts |= {parent for parent in parents if _is_non_directory(self.path / str(parent))}
                conflicts |= {name} if path_lexists(self.path / str(name)) else set()
        if conflicts:
            names = format_items(sorted(conflicts))
            raise InputError(f"{self.path} contains {names}, which manyheads did not write there: choose another `out`")

    def require_relative_names(self, names: Iterable[str]) -> None:
        """Raise InputError for names that lead outside the directory, since its manifest may be untrusted."""
        for name in map(PurePosixPath, names):
            if name.is_absolute() or ".." in name.parts or not name.parts:
                raise InputError(f"{self.path} is damaged: its manifest lists {name}, which is outside it")

    def replay_journal(self) -> None:
        """Complete a journaled replacement, whose steps are idempotent. Discard staged files that have no journal."""
        if self._journal_path.exists():
            journal = read_json(self._journal_path)
            backup_name = journal["kept"]
            names = [*journal["old"], *journal["new"], journal["staged"], backup_name or BACKUP_DIRECTORY]
            self.require_relative_names(names)
            self._remove_old_files(journal["old"], backup_name)
            write_json(self._journal_path, {**journal, "old": []})  # from here on, those names refer to new files
            for name in journal["new"]:
                self.check_lock()
                if (self._staging / journal["staged"] / name).exists():
                    move_path(self._staging / journal["staged"] / name, self.path / name)
            remove_path(self._journal_path)
            if backup_name:
                logger.warning(f"the earlier results in this directory are now in {self.path / backup_name}")
        remove_path(self._staging)

    def _remove_old_files(self, names: list[str], backup_name: str | None) -> None:
        for name in names:
            self.check_lock()
            if backup_name and path_lexists(self.path / name):
                move_path(self.path / name, self.path / backup_name / name)
            elif not backup_name and (self.path / name).is_file():
                remove_path(self.path / name)
        parents = {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            remove_if_empty(self.path / parent)


@contextmanager
def open_output_directory(path: StoragePath) -> Iterator[OutputDirectory]:
    """Lock `path` for the block, and first complete any interrupted replacement in it."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file: `out` must be a directory")
    with lock_directory(path.resolve()) as check_lock:
        directory = OutputDirectory(path.absolute(), check_lock)
        directory.replay_journal()
        yield directory


def _is_non_directory(path: StoragePath) -> bool:
    return isinstance(path, Path) and path_lexists(path) and not path.is_dir()


def _sort_manifests_last(names: Iterable[str]) -> list[str]:
    """Order the names so that no reader finds a manifest before the files that it lists."""
    return sorted(names, key=lambda name: (PurePosixPath(name).name in MANIFEST_NAMES, "/" not in name, name))
