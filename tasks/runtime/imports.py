"""Keeps libraries from importing optional packages that manyheads does not use through them, which takes seconds."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache

import pyarrow as pa


class _ImportBlocker:
    """A meta path finder that hides `names` from the thread that created it, unless they are already imported."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self.thread_id = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in self.names and threading.get_ident() == self.thread_id:
            raise ModuleNotFoundError(f"{name} is hidden during this import", name=name)


@contextmanager
def _hide_packages(names: Collection[str]) -> Iterator[None]:
    blocker = _ImportBlocker(names)
    sys.meta_path = [blocker, *sys.meta_path]  # a new list, since another thread may be iterating over the old one
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]


@contextmanager
def import_private_copy(package: str, without: Collection[str]) -> Iterator[None]:
    """Let the block import `package` as if the packages `without` were not installed.

    The copy is removed from `sys.modules`, so later imports get a complete one. A thread that imports `package` during
    the block gets the copy.
    """
    is_new = package not in sys.modules
    try:
        with _hide_packages(without):
            yield
    finally:
        for name in list(sys.modules) if is_new else ():
            if name.partition(".")[0] == package:
                sys.modules.pop(name, None)


def disable_arrow_pandas_support() -> None:
    """Keep Arrow from importing pandas to test whether each array's source is a Series.

    Only a process that converts no data frame may call this. Arrow's first `to_pandas` call restores the support.
    """
    with _hide_packages(["pandas"]):
        pa.array([])


@cache
def restore_arrow_pandas_support() -> None:
    """Undo `disable_arrow_pandas_support`. Arrow converts nanosecond times to Python objects only through pandas."""
    pa.array([0]).to_pandas()
