"""Loading of ResNet-50 weights from a user's checkpoint, without executing pickled code."""

import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models import resnet50

from codebooks import InputError
from codebooks.errors import format_items
from tasks.encoders.backbone import Backbone
from tasks.runtime.torch_internals import (
    REBUILD_PARAMETER_FUNCTIONS,
    REBUILD_SUBCLASS_FUNCTION,
    REBUILD_TENSOR_FUNCTION,
)

_LAST_CONVOLUTION_KEY = "layer4.2.conv3.weight"
_BUILTIN_CORRUPTION_ERRORS = (RuntimeError, EOFError, LookupError, ValueError, TypeError, AttributeError)
_STORAGE_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


def read_resnet50(path: Path) -> tuple[Backbone, dict[str, Tensor]]:
    """Return a backbone with the checkpoint's input normalization, and the weights under torchvision's names."""
    try:
        tensors = load_file(path) if path.suffix.lower() == ".safetensors" else read_checkpoint_tensors(path)
    except (pickle.UnpicklingError, zipfile.BadZipFile, SafetensorError, *_BUILTIN_CORRUPTION_ERRORS):
        raise InputError(f"{path} is corrupt, or is not a weights file that loads without executing code") from None
    # The robustness library stores a second copy of the network under "attacker".
    keys = [key for key in tensors if key.endswith(_LAST_CONVOLUTION_KEY) and "attacker" not in key]
    prefixes = [key.removesuffix(_LAST_CONVOLUTION_KEY) for key in keys]
    if len(prefixes) != 1:
        actual = f"several, with the prefixes {format_items(prefixes)}" if prefixes else "none"
        raise InputError(f"{path} must contain the weights of one ResNet-50, but it contains {actual}")
    with torch.device("meta"):
        state = resnet50().state_dict()
    shapes = {key: tensor.shape for key, tensor in state.items() if tensor.ndim and not key.startswith("fc.")}
    weights = {key: tensors.get(prefixes[0] + key, torch.empty(0)).float() for key in shapes}
    if invalid_keys := [key for key, shape in shapes.items() if weights[key].shape != shape]:
        raise InputError(f"{path} is not a ResNet-50. Missing or misshapen tensors: {format_items(invalid_keys, 3)}")
    if extra_keys := [key for key in tensors if key.startswith(f"{prefixes[0]}layer3.6.")]:
        raise InputError(f"{path} is deeper than a ResNet-50: it contains {extra_keys[0]}")
    normalization: dict[str, Any] = {
        statistic: tuple(round(value, 6) for value in tensor.flatten().tolist())
        for statistic in ("mean", "std")
        for key, tensor in tensors.items()
        if key.endswith(f"normalizer.new_{statistic}")
    }
    return Backbone(**normalization), weights


def read_checkpoint_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a torch checkpoint by their dotted names.

    torch's restricted loader is unsuitable: it rejects the legacy format's other classes, and most containers.
    """
    with path.open("rb") as file:
        return _read_zip_checkpoint(file) if zipfile.is_zipfile(path) else _read_legacy_checkpoint(file)


class _Stub(dict[Any, Any]):
    """Replaces every other class in a checkpoint, such as a scheduler or a deque. It keeps only a mapping's items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object, **options: object) -> None: ...

    def __call__(self, *arguments: object) -> "_Stub":
        return _Stub()

    def __setstate__(self, state: object) -> None: ...

    append = extend = add = __setstate__


class _TensorView(NamedTuple):
    """The layout of a tensor, whose storage is elsewhere in the file."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StubUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and records in `storage_dtypes` each storage's dtype, if it is supported."""

    def __init__(self, file: IO[bytes], storage_dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_dtypes = storage_dtypes

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": OrderedDict,
            REBUILD_TENSOR_FUNCTION: lambda *arguments: _TensorView(*arguments[:4]),
            **dict.fromkeys(REBUILD_PARAMETER_FUNCTIONS, lambda view, *_: view),
            REBUILD_SUBCLASS_FUNCTION: lambda rebuild, subclass, arguments, state: rebuild(*arguments),
        }
        return (allowed | _STORAGE_DTYPES).get(f"{module}.{name}", _Stub)

    def persistent_load(self, persistent_id: Any) -> Any:
        kind, dtype, key, *_ = persistent_id
        if kind != "storage":
            return _Stub
        if isinstance(dtype, torch.dtype):
            self.storage_dtypes[key] = dtype
        return key


def _read_zip_checkpoint(file: IO[bytes]) -> dict[str, Tensor]:
    """Read the format of torch 1.6 and later: a directory with the pickled object tree, and a file for each storage."""
    dtypes: dict[str, torch.dtype] = {}
    with zipfile.ZipFile(file) as archive:
        root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        if (root / "byteorder").exists() and (root / "byteorder").read_text() != sys.byteorder:
            raise ValueError(f"The checkpoint's byte order is not {sys.byteorder}-endian")
        with archive.open(f"{root.at}data.pkl") as pickle_file:
            tree = _StubUnpickler(pickle_file, dtypes).load()
        storages = {key: _parse_storage(archive.read(f"{root.at}data/{key}"), dtypes[key]) for key in dtypes}
    return _build_tensors(tree, storages)


def _read_legacy_checkpoint(file: IO[bytes]) -> dict[str, Tensor]:
    """Read the torch 1.5 format of the robust ImageNet models.

    The format is three header pickles, the object tree, the storage keys, and each storage's length and values.
    """
    dtypes: dict[str, torch.dtype] = {}
    *_, tree, keys = (_StubUnpickler(file, dtypes).load() for _ in range(5))
    buffer = memoryview(file.read())
    storages = {}
    for key in keys:
        end = 8 + int.from_bytes(buffer[:8], "little") * dtypes[key].itemsize
        if end > len(buffer):
            raise EOFError
        storages[key] = _parse_storage(buffer[8:end], dtypes[key])
        buffer = buffer[end:]
    return _build_tensors(tree, storages)


def _parse_storage(content: bytes | memoryview, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)


def _build_tensors(tree: Any, storages: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested dictionaries by their dotted keys, except those that `storages` lacks."""
    if isinstance(tree, _TensorView) and tree.storage_key in storages:
        return {prefix[:-1]: storages[tree.storage_key].as_strided(tree.shape, tree.strides, tree.offset)}
    tensors: dict[str, Tensor] = {}
    for key, branch in tree.items() if isinstance(tree, dict) else ():
        tensors |= _build_tensors(branch, storages, f"{prefix}{key}.")
    return tensors
