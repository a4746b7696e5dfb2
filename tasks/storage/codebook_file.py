"""Codebooks as safetensors files, with their minimum distance and design method, which are expensive to recompute."""

import hashlib
import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from codebooks import Codebook, MatrixCodebook
from codebooks.designs.registry import GRAPH_CODES
from codebooks.graph_codes import GraphCodebook
from tasks.storage.files import write_atomically
from tasks.storage.paths import StoragePath, get_local_path

METADATA_KEY = "facts"  # part of the stored format


def save_codebook(codebook: Codebook, path: StoragePath) -> None:
    """Write `codebook` atomically."""
    with write_atomically(path) as partial:
        partial.write_bytes(_serialize_codebook(codebook))


def load_codebook(path: StoragePath) -> Codebook:
    """Read a file that `save_codebook` wrote. Raise ValueError if it describes an invalid graph code."""
    with safe_open(get_local_path(path), "numpy") as file:
        metadata = json.loads(file.metadata()[METADATA_KEY])
        if "code" not in metadata:
            is_soft = "soft_matrix" in file.keys()  # noqa: SIM118 - the file is not a mapping
            soft_matrix = file.get_tensor("soft_matrix").astype(np.float32) if is_soft else None
            return MatrixCodebook(file.get_tensor("matrix"), **metadata, soft_matrix=soft_matrix)
        paths = file.get_tensor("paths")
    if metadata["width"] < 2 or len(paths) < 2 or not np.array_equal(np.sort(paths), np.arange(len(paths))):
        raise ValueError("invalid graph code: `paths` must permute 2 or more classes, and `width` must be at least 2")
    return GRAPH_CODES[metadata["code"]](paths, metadata["width"])


def compute_codebook_digest(codebook: Codebook) -> str:
    """Return the SHA-256 digest of the file that `save_codebook` would write."""
    return hashlib.sha256(_serialize_codebook(codebook)).hexdigest()


def _serialize_codebook(codebook: Codebook) -> bytes:
    if isinstance(codebook, GraphCodebook):
        graph_metadata = json.dumps({"code": codebook.name, "width": codebook.width})
        return save({"paths": codebook.paths}, {METADATA_KEY: graph_metadata})
    arrays: dict[str, np.ndarray] = {"matrix": codebook.matrix.copy("C")}
    if isinstance(codebook, MatrixCodebook) and codebook.soft_matrix is not None:
        arrays["soft_matrix"] = codebook.soft_matrix.astype(np.float16, order="C")
    metadata = {"min_distance": codebook.min_distance, "method": codebook.method, "solver": codebook.solver}
    return save(arrays, {METADATA_KEY: json.dumps(metadata)})
