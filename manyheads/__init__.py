"""Train a many-class classifier as many binary classifiers. The names in `__all__` are the Python API.

>>> metrics = manyheads.train("table.csv", label="kind", out="runs/a")
>>> manyheads.load_model("runs/a").predict("new.csv")
"""

from importlib import import_module

import orchestrator

TYPE_CHECKING = False  # `python -m manyheads` cannot handle Ctrl-C before this module is imported, so it must be fast.
if TYPE_CHECKING:
    from typing import Any

    from codebooks import Codebook, InputError, design
    from orchestrator.api import audit, compare, evaluate, export, extend, load_model, predict, report, sweep, train
    from orchestrator.estimator import CodeClassifier
    from tasks.model.model import Model

__all__ = [
    "CodeClassifier",
    "Codebook",
    "InputError",
    "Model",
    "audit",
    "compare",
    "design",
    "evaluate",
    "export",
    "extend",
    "load_model",
    "predict",
    "report",
    "sweep",
    "train",
]
_LAZY_MODULES = {**dict.fromkeys(orchestrator.__all__, "orchestrator"), "Model": "tasks.model.model"}


def __getattr__(name: str) -> "Any":
    """Import the API's names on first use."""
    if name == "__version__":
        return import_module("importlib.metadata").version("manyheads")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES.get(name, "codebooks")), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__, "__version__"]
