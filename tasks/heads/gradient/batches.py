"""Loads training batches, one window of rows at a time. The CPU and GPU loaders yield the same batches."""

import hashlib
import io
import pickle
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from codebooks.arrays import Indices
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.schedule import BatchOrder, RowWindow
from tasks.heads.tensors import DevicePreprocessor, align_size
from tasks.runtime.devices import select_training_dtype
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tasks.runtime.threads import map_with_prefetch
from tasks.subsets.subset import DatasetSubset

MAX_UPLOAD_VALUES = 1 << 24  # per host-to-device copy
MAX_READER_THREADS = 8


class TrainingBatch(NamedTuple):
    """The input of one training step."""

    x: Tensor  # preprocessed features [rows, features]
    labels: Tensor  # [rows]
    weights: Tensor  # [rows]; their mean over the subset is 1


class CpuBatchLoader:
    """Yields batches from one window of preprocessed rows in host memory."""

    def __init__(self, subset: DatasetSubset, config: GradientConfig, seed: int) -> None:
        cpu = torch.device("cpu")
        self.order = BatchOrder(subset, config.batch_size, seed)
        self._subset = subset
        self._preprocess = DevicePreprocessor(subset.preprocessor, cpu)
        self._row_weights = subset.compute_row_weights(config.balance)
        self._x = torch.empty(self.order.max_window_rows, subset.preprocessor.width, dtype=select_training_dtype(cpu))
        self._loaded_view: int | None = None

    def iter_batches(self, epoch: int) -> Iterator[TrainingBatch]:
        """Yield the batches of `epoch`. A window that is already loaded is not read again."""
        for window in self.order.iter_windows(epoch):
            if self._loaded_view != window.view_index or self.order.window_count > 1:
                self._load_window(window.view_index, window.indices)
            for positions in torch.from_numpy(window.permutation).tensor_split(self.order.steps_per_window):
                x = self._x.index_select(0, positions)
                yield TrainingBatch(x, self._labels[positions], self._weights[positions])

    def _load_window(self, view_index: int, indices: Indices) -> None:
        for positions, features in self._subset.views[view_index].take_rows(self._subset.row_indices[indices]):
            self._x[positions[0] : positions[-1] + 1] = self._preprocess(features)
        self._labels = torch.from_numpy(self._subset.labels[indices]).long()
        self._weights = torch.from_numpy(self._row_weights[indices])
        self._loaded_view = view_index


class _GpuUploader:
    """Copies rows from shards to a GPU through pinned memory, preprocessed and zero-padded to an aligned width."""

    def __init__(self, subset: DatasetSubset, device: torch.device) -> None:
        self.subset = subset
        self.device = device
        self.dtype = select_training_dtype(device)
        self.preprocessor = DevicePreprocessor(subset.preprocessor, device)
        self.width = align_size(subset.preprocessor.width)
        self.thread_count = min(torch.get_num_threads(), MAX_READER_THREADS)

    def load_resident_views(self, view_indices: Iterable[int]) -> dict[int, Tensor]:
        """Return all rows of each view that fits in the GPU cache. An earlier task may have uploaded them."""
        subset = self.subset
        # Keyed by content, because each task has its own copy of these values and a sweep may change any one of them.
        digest = _compute_digest(subset.row_indices.astype(np.int64), subset.preprocessor, str(self.dtype))
        keys = {view_index: f"{subset.views[view_index].fingerprint} {digest}" for view_index in view_indices}
        loaders = {key: partial(self._upload_view, view_index) for view_index, key in keys.items()}
        tensors = GPU_TENSOR_CACHE.load_tensors(loaders, len(subset) * self.width * self.dtype.itemsize)
        return {view_index: tensors[key] for view_index, key in keys.items() if key in tensors}

    def read_chunks(self, view_index: int, row_indices: Indices) -> Iterator[Tensor]:
        """Yield stored rows in pinned chunks. This launches no GPU work, so any thread may call it."""
        chunk_size = max(1, MAX_UPLOAD_VALUES // max(self.width, self.subset.features.schema.width))
        chunks = (row_indices[start : start + chunk_size] for start in range(0, len(row_indices), chunk_size))
        return map_with_prefetch(partial(self._read_chunk, view_index), chunks, self.thread_count, self.thread_count)

    def upload_chunks(self, chunks: Iterable[Tensor], row_count: int) -> Tensor:
        """Upload and preprocess `chunks` without blocking the host."""
        x = torch.zeros(row_count, self.width, dtype=self.dtype, device=self.device)
        start = 0
        for chunk in chunks:
            preprocessed = self.preprocessor.apply_on_device(chunk.to(self.device, non_blocking=True))
            x[start : start + len(preprocessed), : preprocessed.shape[1]] = preprocessed
            start += len(preprocessed)
        return x

    def _upload_view(self, view_index: int) -> Tensor:
        return self.upload_chunks(self.read_chunks(view_index, self.subset.row_indices), len(self.subset))

    def _read_chunk(self, view_index: int, row_indices: Indices) -> Tensor:
        chunk = None
        for positions, stored in self.subset.views[view_index].take_rows(row_indices):
            features = self.preprocessor.apply_on_host(stored)
            if chunk is None:
                dtype = torch.float16 if features.dtype == np.float16 else torch.float32
                chunk = torch.empty(len(row_indices), features.shape[1], dtype=dtype, pin_memory=True)
            chunk.numpy()[positions[0] : positions[-1] + 1] = features
        assert chunk is not None
        return chunk


def _compute_digest(*values: object) -> str:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=4)  # protocol 5 also records whether an array is writable
    pickler.fast = True  # disables memoization, which would make the bytes depend on object identity
    pickler.dump(values)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


class GpuBatchLoader:
    """Gathers each window's batches into `slots`: tensors at fixed addresses, which a CUDA graph can read.

    The batches come from `subset`, but it is the rows of its superset `parent` that are cached on the GPU, so that
    columns which omit different classes share one upload.
    """

    def __init__(
        self, subset: DatasetSubset, parent: DatasetSubset, config: GradientConfig, seed: int, device: torch.device
    ) -> None:
        self.device = device
        self.order = BatchOrder(subset, config.batch_size, seed)
        self.has_streamed = False  # whether any view did not fit in the GPU cache
        self._subset = subset
        self._uploader = _GpuUploader(parent, device)
        self._parent_indices = np.searchsorted(parent.row_indices, subset.row_indices)
        self._labels = torch.tensor(subset.labels, device=device).long()
        self._weights = torch.tensor(subset.compute_row_weights(config.balance), device=device)
        # [batches, aligned batch size]. Entries beyond a batch's size repeat the window's first row.
        shape = (self.order.steps_per_window, align_size(self.order.distinct_batch_sizes[0]))
        x = torch.zeros(*shape, self._uploader.width, dtype=self._uploader.dtype, device=device)
        self.slots = TrainingBatch(x, self._labels.new_zeros(shape), self._weights.new_zeros(shape))

    def strip_padding(self, batch: TrainingBatch, size: int) -> TrainingBatch:
        """Return a view of the first `size` rows of a slot, without the padding features."""
        width = self._subset.preprocessor.width
        return TrainingBatch(batch.x[:size, :width], batch.labels[:size], batch.weights[:size])

    def iter_windows(self, epochs: range) -> Iterator[RowWindow]:
        """Yield each window once its batches are in `slots`, while a thread prepares the next."""
        resident = self._uploader.load_resident_views(sorted({epoch % self.order.view_count for epoch in epochs}))
        upload_event = torch.cuda.Event()
        stage_window = partial(self._stage_window, resident)
        for window, indices, chunks in map_with_prefetch(stage_window, self.order.iter_windows(*epochs), 1, 1):
            source = resident.get(window.view_index)
            if source is None:
                self.has_streamed = True
                upload_event.synchronize()  # of the previous window; otherwise pinned memory grows while steps are slow
                source = self._uploader.upload_chunks(chunks, len(window.indices))
                upload_event.record()
            source_indices, subset_indices = indices.to(self.device, non_blocking=True)
            torch.index_select(source, 0, source_indices, out=self.slots.x.flatten(0, 1))
            torch.index_select(self._labels, 0, subset_indices, out=self.slots.labels.flatten())
            torch.index_select(self._weights, 0, subset_indices, out=self.slots.weights.flatten())
            yield window

    def _stage_window(self, resident: dict[int, Tensor], window: RowWindow) -> tuple[RowWindow, Tensor, list[Tensor]]:
        """Return `window`, each slot row's index in the source tensor and in the subset, and any chunks to upload."""
        sizes = np.array(self.order.list_batch_sizes(len(window.indices)))
        positions = np.zeros(self.slots.labels.shape, np.int64)
        positions[np.arange(positions.shape[1]) < sizes[:, None]] = window.permutation
        subset_indices = window.indices[positions.ravel()]
        if window.view_index in resident:
            source_indices = self._parent_indices[subset_indices]
            chunks = []
        else:
            source_indices = positions.ravel()
            chunks = list(self._uploader.read_chunks(window.view_index, self._subset.row_indices[window.indices]))
        return window, torch.from_numpy(np.stack([source_indices, subset_indices])).pin_memory(), chunks
