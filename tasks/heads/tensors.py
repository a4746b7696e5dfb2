"""Converts features, targets and weights between NumPy and torch, and predicts with torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from codebooks.arrays import Floats
from tasks.heads.datatypes import NamedArrays
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.devices import use_deterministic_cuda
from tasks.storage.shards import Features
from tasks.subsets.subset import Targets

MAX_ACTIVATIONS = {"cpu": 1 << 20, "cuda": 1 << 26}  # per chunk in prediction; on a CPU they should fit in cache
ALIGNMENT = 8  # the fast cuBLAS kernels require sizes that are multiples of this
PADDING_LABEL = -1  # marks the rows that pad a batch to an aligned size
NamedTensors = dict[str, Tensor]


class DevicePreprocessor:
    """A callable equivalent of `Preprocessor.apply` that returns a tensor on `device`."""

    def __init__(self, preprocessor: Preprocessor, device: torch.device) -> None:
        self.device = device
        self.apply_on_host = preprocessor.apply_on_host
        self._on_device = preprocessor.convert_arrays(partial(torch.tensor, device=device))

    def __call__(self, features: Features) -> Tensor:
        """Preprocess a copy of `features`, because writing to a memory-mapped shard would crash the process."""
        return self.apply_on_device(torch.tensor(self.apply_on_host(features), device=self.device))

    def apply_on_device(self, x: Tensor) -> Tensor:
        """Apply the steps that follow `apply_on_host`. May overwrite `x`."""
        preprocessed: Tensor = self._on_device.apply_in_place(x.float())
        return preprocessed


def create_sign_table(targets: Targets, device: torch.device) -> Tensor:
    """Return float32 signs [columns, labels + 1], to be indexed by label. The signs of `PADDING_LABEL` are 0."""
    signs = np.pad(targets.sign_matrix.T, ((0, 0), (0, 1)))
    return torch.from_numpy(np.ascontiguousarray(signs, np.float32)).to(device)


def align_size(size: int) -> int:
    """Round `size` up to a multiple of `ALIGNMENT`."""
    return ALIGNMENT * math.ceil(size / ALIGNMENT)


def pad_to_alignment(tensor: Tensor, *axes: int) -> Tensor:
    """Return a copy of `tensor` that is zero-padded to aligned sizes along `axes`."""
    padded = tensor.new_zeros([align_size(size) if axis in axes else size for axis, size in enumerate(tensor.shape)])
    crop_to_shape(padded, tensor.shape).copy_(tensor)
    return padded


def crop_to_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of the leading `shape` elements of `tensor`."""
    return tensor[tuple(slice(size) for size in shape)]


def to_arrays(tensors: Mapping[str, Tensor]) -> NamedArrays:
    """Convert tensors on any device to contiguous NumPy arrays."""
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: NamedArrays, device: torch.device) -> NamedTensors:
    """Convert arrays to tensors on `device`. CPU tensors share their memory with the arrays."""
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


class TorchPredictor:
    """Computes margins in float32 on every device, so that predictions do not depend on the device.

    `forward_passes` are in column order, and each maps preprocessed rows to the margins [rows, columns] of some
    columns. `activations_per_row` is the maximum over them, and determines the chunk size.
    """

    def __init__(
        self,
        forward_passes: Sequence[Callable[[Tensor], Tensor]],
        preprocessor: Preprocessor,
        device: torch.device,
        activations_per_row: int,
    ) -> None:
        self._forward_passes = forward_passes
        self._preprocess = DevicePreprocessor(preprocessor, device)
        self._chunk_size = max(256, MAX_ACTIVATIONS[device.type] // activations_per_row)

    @torch.inference_mode()
    def __call__(self, features: Features) -> Floats:
        """Map stored features to margins [rows, columns]."""
        with use_deterministic_cuda(self._preprocess.device):
            chunks = self._preprocess(features).split(self._chunk_size)
            return np.concatenate([self.forward(chunk).cpu().numpy() for chunk in chunks])

    def forward(self, x: Tensor) -> Tensor:
        """Map preprocessed rows to margins [rows, columns]."""
        return torch.cat([forward(x) for forward in self._forward_passes], 1)
