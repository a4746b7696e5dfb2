"""Configuration, scheduling, tracking and the user interfaces. The names in `__all__` are the Python API."""

# The CLI cannot handle Ctrl-C before this module is imported, so it imports nothing slow, not even `typing`.
import os
from importlib import import_module
from importlib.util import find_spec

# This check precedes the first import of these packages, which would execute a user's module of the same name.
for _name in ("tasks", "codebooks"):
    _spec = find_spec(_name)
    if _spec and _spec.origin and os.path.normpath(f"{_spec.origin}/../..") != os.path.normpath(f"{__file__}/../.."):
        raise ImportError(
            f"{_spec.origin} shadows the `{_name}` package of manyheads. Rename it, or keep its directory off "
            "sys.path: run `python -P`, or exclude it from a Ray job's --working-dir."
        )

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from orchestrator.api import audit, compare, evaluate, export, extend, load_model, predict, report, sweep, train
    from orchestrator.estimator import CodeClassifier

__all__ = [
    "CodeClassifier",
    "audit",
    "compare",
    "evaluate",
    "export",
    "extend",
    "load_model",
    "predict",
    "report",
    "sweep",
    "train",
]


def __getattr__(name: str) -> "Any":
    """Import the API's names on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("orchestrator.estimator" if name == "CodeClassifier" else "orchestrator.api"), name)
