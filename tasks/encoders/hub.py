"""Hugging Face models: their files on the hub or in a directory, and their storage in a backbone's weights file."""

import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from codebooks import InputError
from tasks.encoders.backbone import create_download_error

# Neither a model's own code nor a kernel that its configuration names is downloaded or run.
LOAD_OPTIONS = {"trust_remote_code": False, "use_kernels": False}
MODEL_OPTIONS = {"dtype": torch.float32, "attn_implementation": None}
_LIBRARY_LOCK = threading.RLock()  # The logging settings are process-wide, and the runs of a sweep are threads.


def import_optional(module: str, extra: str, backbone_name: str) -> Any:
    """Import `module`, or raise an `InputError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = f"Install manyheads with the extra '{extra}', as in pip install '.[{extra}]' in its repository"
        raise InputError(f"The backbone {backbone_name} requires {module}. {remedy}") from None


def fetch_model_file(name: str, *file_names: str) -> Path:
    """Return the first of `file_names` that `name` contains, which is a directory or a repository on the hub."""
    from huggingface_hub import hf_hub_download

    error = InputError(f"{name} is not a Hugging Face model: it contains none of {', '.join(file_names)}")
    for file_name in file_names:
        if Path(name, file_name).is_file():
            return Path(name, file_name)
        try:
            if not Path(name).is_dir():
                return Path(hf_hub_download(name, file_name))
        except Exception as download_error:
            error = create_download_error(f"files of {name}", download_error)
    raise error


def shorten_model_name(name: str) -> str:
    """Return a repository's name unchanged, and a directory's without its parents."""
    return Path(name).resolve().name if Path(name).is_dir() else name


@contextmanager
def translate_library_errors(name: str) -> Iterator[None]:
    """Hide the progress bars and reports of transformers, and raise `InputError` for its many exception types."""
    from transformers.utils import logging

    _LIBRARY_LOCK.acquire()
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda create, arguments, options: create(*arguments, **options | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"The backbone {name} requires its own code, which manyheads never runs") from None
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the backbone {name}: {type(error).__name__}: {cause}") from None
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
        _LIBRARY_LOCK.release()


def require_native_architecture(model: Any, name: str) -> None:
    """Reject a model whose own class transformers has replaced with another one, which would ignore its changes."""
    own_class = getattr(model.config, "auto_map", {}).get("AutoModel", "").rpartition(".")[2]
    if own_class not in ("", type(model).__name__):
        raise InputError(f"The backbone {name} requires its own code ({own_class}), which manyheads never runs")


def pack_bytes(content: bytes) -> Tensor:
    """Return a file's content as a uint8 tensor, which a weights file can store."""
    return torch.tensor(np.frombuffer(content, np.uint8))


def pack_files(save: Callable[[str], object]) -> dict[str, Tensor]:
    """Return the files that `save` writes to a directory, by their relative paths."""
    with TemporaryDirectory() as directory:
        save(directory)
        paths = (path for path in Path(directory).rglob("*") if path.is_file())
        return {path.relative_to(directory).as_posix(): torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}


@contextmanager
def unpack_files(files: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield a temporary directory with the result of `pack_files`."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        root = Path(directory).resolve()
        for name, content in files.items():
            path = (root / name).resolve()
            if not path.is_relative_to(root):
                raise InputError(f"The backbone's weights file contains the invalid path {name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            content.numpy().tofile(path)
        yield directory
