"""Error-correcting output codes: design, validation and decoding.

A codebook has a row of signs for each class, its codeword, and a column for each binary task. A binary classifier,
or head, learns each column. Its real-valued output is a margin, and decoding finds the codeword that fits the margins.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from codebooks.errors import InputError

__all__ = ["Codebook", "InputError", "MatrixCodebook", "design", "draw", "read_csv", "write_csv"]
_EXPORT_MODULES = {
    **dict.fromkeys(["Codebook", "MatrixCodebook"], "codebooks.codebook"),
    **dict.fromkeys(["draw", "read_csv", "write_csv"], "codebooks.file_formats"),
    "design": "codebooks.designs.registry",
}

if TYPE_CHECKING:
    from codebooks.codebook import Codebook, MatrixCodebook
    from codebooks.designs.registry import design
    from codebooks.file_formats import draw, read_csv, write_csv
else:

    def __getattr__(name: str) -> Any:
        """Import an export on first use, so that importing `codebooks.options` does not load NumPy."""
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_EXPORT_MODULES[name]), name)
