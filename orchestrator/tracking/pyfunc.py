"""Build the files that make a model/ directory an MLflow pyfunc model, which needs neither manyheads nor pickle.

The driver builds them without importing MLflow.
"""

import io
import json
import platform
import re
import zipfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

import codebooks
from orchestrator.tracking.mlflow_runs import ModelFlavor
from tasks.datasets.schema import Schema
from tasks.heads.base import get_config_class
from tasks.model.manifest import ModelManifest
from tasks.storage.files import compute_fingerprint
from tasks.storage.paths import StoragePath

_LOADER_PATH = Path(__file__).with_name("serving.py")
_PREDICTION_PACKAGES = ("codebooks", "tasks")
# The position before an absolute module name, in an import statement or at the start of a string literal.
_MODULE_REFERENCE = re.compile(r'(?<=from )(?=(?:codebooks|tasks)[\w.]* import )|(?<=")(?=(?:codebooks|tasks)\.\w)')
# Every prediction needs these. manyheads itself is not listed, because it depends on Ray and the solvers.
_BASE_PACKAGES = (
    *("mlflow", "filelock", "joblib", "numba", "numpy", "pandas", "pillow", "pyarrow", "safetensors", "scipy"),
    *("threadpoolctl", "tqdm"),
)
_PARAMS = (("top_k", "long", 1), ("accept", "double", 0.0), ("novelty", "boolean", False))  # name, type and default


def build_flavor(model_directory: StoragePath) -> ModelFlavor:
    """Return the signature, the pinned environments and the prediction code for the model in `model_directory`."""
    manifest = ModelManifest.read(model_directory)
    packages = [*_BASE_PACKAGES, *get_config_class(manifest.head).trainer.serving_packages]
    packages += [package for backbone in manifest.schema.backbones for package in backbone.serving_packages]
    requirements = [_pin_package(package) for package in dict.fromkeys(packages)]
    python_version = platform.python_version()
    python_environment = {"python": python_version, "dependencies": ["-r requirements.txt"]}
    conda_dependencies = [f"python={python_version}", "pip", {"pip": requirements}]
    conda_environment = {"channels": ["conda-forge"], "dependencies": conda_dependencies}
    package_name, archive = _build_code_archive()
    loader_module = f"{package_name}_loader"
    texts = {
        "requirements.txt": "\n".join(requirements) + "\n",
        "python_env.yaml": yaml.safe_dump(python_environment),
        "conda.yaml": yaml.safe_dump(conda_environment),
        f"code/{loader_module}.py": _relocate_imports(_LOADER_PATH.read_text("utf-8"), package_name),
    }
    files = {name: text.encode() for name, text in texts.items()} | {"code/manyheads.zip": archive}
    flavor = {
        "loader_module": loader_module,
        "code": "code",
        "python_version": python_version,
        "env": {"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
    }
    return ModelFlavor({"flavors": {"python_function": flavor}, "signature": _build_signature(manifest.schema)}, files)


@cache
def _build_code_archive() -> tuple[str, bytes]:
    """Return a package name and a zip archive with the prediction code in that package.

    The name contains a digest of the code, so it collides neither with an application's modules nor with other code.
    """
    root = Path(codebooks.__file__).parent.parent
    paths = sorted(path for package in _PREDICTION_PACKAGES for path in (root / package).rglob("*.py"))
    sources = {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}
    digest = compute_fingerprint(sources, _LOADER_PATH.read_text("utf-8"))
    package_name = f"manyheads_{digest[:12]}"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, source in {"__init__.py": "", **sources}.items():
            archive.writestr(f"{package_name}/{name}", _relocate_imports(source, package_name))
    return package_name, buffer.getvalue()


def _relocate_imports(source: str, package_name: str) -> str:
    return _MODULE_REFERENCE.sub(f"{package_name}.", source)


@cache
def _pin_package(package: str) -> str:
    installed_version = version("mlflow-skinny" if package == "mlflow" else package)  # Both distributions install it.
    return f"{package}=={installed_version.partition('+')[0]}"


def _build_signature(schema: Schema) -> dict[str, str | None]:
    """Return the `signature` of an MLmodel file. MLflow's `ModelSignature` would import pandas."""
    inputs = None  # For arrays: a tensor spec has one dtype, and MLflow would reject arrays of any other.
    if schema.is_image:
        inputs = [_build_column_spec("image", "binary")]
    elif schema.names:  # MLflow would reject integers for a double column. The model validates each cell itself.
        inputs = [_build_column_spec(name, "any") for name in schema.input_names]
    label_type = "long" if schema.integer_labels else "string"
    outputs = [_build_column_spec("label", label_type), _build_column_spec("probability", "float")]
    if schema.has_tags:
        outputs.append(_build_column_spec("labels", "array") | {"items": {"type": label_type}})
    params = [{"name": name, "type": kind, "default": default, "shape": None} for name, kind, default in _PARAMS]
    specs = {"inputs": inputs, "outputs": outputs, "params": params}
    return {key: json.dumps(value) if value else None for key, value in specs.items()}


def _build_column_spec(name: str, column_type: str) -> dict[str, Any]:
    return {"type": column_type, "name": name, "required": True}
