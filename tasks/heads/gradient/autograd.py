"""Torch architectures, and their training with autograd: one module per column, or one softmax baseline.

A module maps preprocessed rows [rows, features] to scores [rows, outputs]. A column writes a checkpoint after each
epoch, and a resumed run ends with the same weights as an uninterrupted one.
"""

import io
import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self, cast, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from codebooks import InputError
from tasks.heads.datatypes import Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.heads.gradient.batches import TrainingBatch
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.loop import FusedOptimizer, TrainingLoop
from tasks.heads.tensors import TorchPredictor, create_sign_table, to_arrays, to_tensors
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.preprocessing.vectors import PixelShape
from tasks.runtime.devices import resolve_device, use_deterministic_cuda
from tasks.runtime.run_progress import EpochReport, report_epoch
from tasks.storage.files import write_atomically
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import DatasetSubset

ACTIVATIONS_PER_FEATURE = 64  # an estimate, which sets the chunk size in prediction
MAX_SHIFT = 4  # in pixels: the padding of the paper's RandomCrop
NetworkFactory = Callable[[], nn.Module]
RowLoss = Callable[[Tensor, Tensor], Tensor]  # maps outputs and targets to the loss of each row


class TrainingCheckpoint(NamedTuple):
    """A network's state after an epoch."""

    epoch_count: int  # completed
    loss: float  # the mean over the last epoch
    state: list[Tensor]  # in host memory


def read_checkpoint(path: StoragePath, expected_state: list[Tensor]) -> TrainingCheckpoint | None:
    """Return the checkpoint, or None if it is missing, is corrupt, or has other shapes than `expected_state`."""
    try:
        checkpoint = TrainingCheckpoint(*torch.load(io.BytesIO(path.read_bytes()), weights_only=True))
    except (OSError, RuntimeError, EOFError, TypeError, ValueError, pickle.UnpicklingError):
        return None
    shapes_match = [tensor.shape for tensor in checkpoint.state] == [tensor.shape for tensor in expected_state]
    return checkpoint if shapes_match else None


class CheckpointWriter:
    """A context manager that writes checkpoints. On exit it waits for the last write and raises any write error.

    Background writes keep a GPU busy. On a CPU, copying the state and running a thread would slow training down.
    """

    def __init__(self, in_background: bool) -> None:
        self._in_background = in_background
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._executor.shutdown()
        if error_type is None:
            self._raise_write_errors()

    def save_checkpoint(self, path: StoragePath, checkpoint: TrainingCheckpoint) -> None:
        """Write `checkpoint`. In the background, it replaces an older one whose write has not started."""
        if not self._in_background:
            _write_checkpoint(path, checkpoint)
            return
        self._raise_write_errors()
        self._futures = [future for future in self._futures if not future.cancel()]
        self._futures.append(self._executor.submit(_write_checkpoint, path, checkpoint))

    def _raise_write_errors(self) -> None:
        for future in [future for future in self._futures if future.done()]:
            self._futures.remove(future)
            future.result()


def _write_checkpoint(path: StoragePath, checkpoint: TrainingCheckpoint) -> None:
    with write_atomically(path) as file:
        torch.save(tuple(checkpoint), file)


class _NetworkTask(NamedTuple):
    build_network: NetworkFactory
    compute_loss: RowLoss  # of scores [rows, outputs] and labels
    subset: DatasetSubset
    seed: int  # for the initial weights and the augmentation
    checkpoint_path: StoragePath | None = None  # in the directory of the fit; None for a baseline
    columns: range = range(0)


class _NetworkLearner:
    is_padded = False  # padding rows would change the batch normalization statistics

    def __init__(self, task: _NetworkTask, config: GradientConfig, device: torch.device) -> None:
        torch.manual_seed(task.seed)
        self.task = task
        self.device = device
        self.network = task.build_network().to(device).to(memory_format=torch.channels_last)
        self.parameters = list(self.network.parameters())
        self.optimizer = FusedOptimizer([parameter.detach() for parameter in self.parameters], config)
        self.loss_sum = torch.zeros((), device=device)  # over the current epoch

    def begin_epoch(self, epoch: int) -> None:
        torch.manual_seed(self.task.seed + 1 + epoch)
        self.loss_sum.zero_()

    def step(self, batch: TrainingBatch, learning_rate: float | Tensor) -> None:
        uses_bfloat16 = batch.x.dtype == torch.bfloat16
        with torch.autocast(self.device.type, torch.bfloat16, enabled=uses_bfloat16, cache_enabled=False):
            losses = self.task.compute_loss(self.network(batch.x).float(), batch.labels)
        self.network.zero_grad()
        # Unlike autograd.grad, backward gives each gradient its weight's memory layout, which the fused kernels need.
        (losses * batch.weights).mean().backward()
        self.optimizer.step([cast(Tensor, parameter.grad) for parameter in self.parameters], learning_rate)
        self.loss_sum += losses.detach().sum()

    def get_state(self) -> list[Tensor]:
        return [*self.optimizer.get_state(), *self.network.buffers(), self.loss_sum]

    def get_results(self) -> list[Tensor]:
        return [*self.optimizer.weights, *self.network.buffers(), self.loss_sum]


def _train_network(
    task: _NetworkTask, config: GradientConfig, parent: DatasetSubset, batch_seed: int, device: torch.device
) -> tuple[nn.Module, float, str]:
    """Return the network in evaluation mode, the mean loss of its last epoch, and a description of the device."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), use_deterministic_cuda(device):
        learner = _NetworkLearner(task, config, device)
        loop = TrainingLoop(learner, config, device)
        first_epoch = 0
        loss = 0.0
        if task.checkpoint_path and (checkpoint := read_checkpoint(task.checkpoint_path, learner.get_state())):
            first_epoch, loss, saved_state = checkpoint
            for tensor, saved in zip(learner.get_state(), saved_state, strict=True):
                tensor.copy_(saved)
        with CheckpointWriter(in_background=device.type == "cuda") as writer:
            for epoch in loop.run_epochs(task.subset, parent, batch_seed, first_epoch):
                state = [tensor.to("cpu", non_blocking=True) for tensor in learner.get_state() if task.checkpoint_path]
                # This is the epoch's only synchronization. It also completes the copies above.
                loss = learner.loss_sum.item() / len(task.subset)
                if not math.isfinite(loss):
                    break
                if task.checkpoint_path:
                    writer.save_checkpoint(task.checkpoint_path, TrainingCheckpoint(epoch + 1, loss, state))
                    fit_name = task.checkpoint_path.parent.name
                    report_epoch(EpochReport(fit_name, task.columns, epoch, config.epochs, loss))
    return learner.network.eval(), loss, loop.describe_device()


def train_softmax_network(
    config: GradientConfig, subset: DatasetSubset, class_count: int, seed: int, device_name: str
) -> Predictor:
    """Train one network with an output per class, and return a predictor of the class scores."""
    device = resolve_device(device_name)
    build_network = partial(config.trainer.build_network, subset, class_count)
    task = _NetworkTask(build_network, partial(functional.cross_entropy, reduction="none"), subset, seed)
    network, _, _ = _train_network(task, config, subset, seed, device)
    activations_per_row = ACTIVATIONS_PER_FEATURE * subset.features.schema.width
    return TorchPredictor([network], subset.preprocessor, device, activations_per_row)


def list_checkpoint_paths(request: TrainingRequest) -> list[StoragePath]:
    """Return the checkpoint path of each column."""
    return [request.checkpoint_directory / f"checkpoint-{seed}.pt" for seed in request.column_seeds]


def train_column_networks(
    build_network: NetworkFactory, config: GradientConfig, request: TrainingRequest, compute_loss: RowLoss
) -> TrainingResult:
    """Train one network per column, on the rows whose sign is nonzero. `compute_loss` takes scores and signs."""
    subset = request.subset
    device = resolve_device(request.device.name)
    sign_table = create_sign_table(request.targets, device)
    column_signs = request.targets.iter_column_signs(subset.labels)
    state_dicts = []
    losses = []
    columns = zip(column_signs, sign_table, request.column_seeds, list_checkpoint_paths(request), strict=True)
    for column, (signs, label_signs, seed, checkpoint_path) in enumerate(columns, request.targets.columns.start):
        compute_label_loss = partial(_compute_label_loss, compute_loss, label_signs)
        rows = subset.select_rows(signs != 0)
        task = _NetworkTask(build_network, compute_label_loss, rows, seed, checkpoint_path, range(column, column + 1))
        network, loss, description = _train_network(task, config, subset, request.seed, device)
        state_dicts.append(to_arrays({name: tensor[None] for name, tensor in network.state_dict().items()}))
        losses.append(loss)
    weights = {name: np.concatenate([state_dict[name] for state_dict in state_dicts]) for name in state_dicts[0]}
    return TrainingResult(weights, losses, description)


def _compute_label_loss(compute_loss: RowLoss, label_signs: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    return compute_loss(scores, label_signs[labels])


def compute_two_score_loss(scores: Tensor, signs: Tensor) -> Tensor:
    """Return the cross-entropy of scores [rows, 2], whose second output stands for the positive sign."""
    return functional.cross_entropy(scores, (signs > 0).long(), reduction="none")


def compute_margin_loss(custom_loss: RowLoss | None, scores: Tensor, signs: Tensor) -> Tensor:
    """Return `custom_loss(margins, signs)`, or the logistic loss, for a network with one output per row."""
    if scores.numel() != len(signs):
        raise InputError(f"the head.build network must return one margin per row, not the shape {tuple(scores.shape)}")
    if custom_loss is None:
        return functional.softplus(-signs * scores.flatten())
    return custom_loss(scores.flatten(), signs).expand_as(signs)  # a custom loss may return its mean


def load_column_networks(build_network: NetworkFactory, heads: StoredHeads, device_name: str) -> Predictor:
    """Rebuild each column's network from the stacked state dicts in `heads`."""
    device = resolve_device(device_name)
    forward_passes = []
    for block in heads.blocks:
        stacked = to_tensors(block, torch.device("cpu"))
        for tensors in zip(*stacked.values(), strict=True):
            with torch.random.fork_rng([]):
                network = build_network()
            network.load_state_dict(dict(zip(stacked, tensors, strict=True)))
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            forward_passes.append(partial(_compute_margins, network.eval().requires_grad_(False)))
    activations_per_row = ACTIVATIONS_PER_FEATURE * heads.preprocessor.width
    return TorchPredictor(forward_passes, heads.preprocessor, device, activations_per_row)


def _compute_margins(network: nn.Module, x: Tensor) -> Tensor:
    scores: Tensor = network(x)
    return (scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores.flatten())[:, None]


def build_perceptron(layer_sizes: Sequence[int]) -> nn.Module:
    """Build linear layers with ReLUs between them. `layer_sizes` includes the input and the output."""
    layers = (layer for sizes in itertools.pairwise(layer_sizes) for layer in (nn.Linear(*sizes), nn.ReLU()))
    return nn.Sequential(*layers)[:-1]


def build_cnn(shape: PixelShape, output_count: int) -> nn.Module:
    """Build Gupta and Amin's MNIST network (section 7.7.1)."""
    # Pooling before the ReLU computes the same function with a quarter of the ReLU's work.
    return nn.Sequential(
        _UnflattenImages(shape),
        *(nn.Conv2d(shape.channels, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        build_perceptron([64 * (shape.height // 4) * (shape.width // 4), 1024, output_count]),
    )


def build_resnet18(shape: PixelShape, preprocessor: Preprocessor, output_count: int, cifar_stem: bool) -> nn.Module:
    """Build Gupta and Amin's CIFAR-10 network (section 7.7.1). With `cifar_stem`, the stem does not downsample."""
    from torchvision.models import resnet18

    network = resnet18(num_classes=output_count)
    if cifar_stem:
        network.conv1 = nn.Conv2d(shape.channels, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(shape.channels, 64, 7, stride=2, padding=3, bias=False)
    unflatten = _UnflattenImages(shape)
    black_image = unflatten(torch.from_numpy(preprocessor.apply(np.zeros((1, preprocessor.input_width)))))
    return nn.Sequential(unflatten, RandomShiftAndFlip(black_image[0, :, 0, 0]), network)


class _UnflattenImages(nn.Module):
    """Reshapes flat rows to [rows, channels, height, width], in the channels-last memory format."""

    def __init__(self, shape: PixelShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width, channels_first = self.shape
        if channels_first:
            return x.view(-1, channels, height, width).contiguous(memory_format=torch.channels_last)
        return x.view(-1, height, width, channels).permute(0, 3, 1, 2)


class RandomShiftAndFlip(nn.Module):
    """RandomCrop with padding of `fill_color` [channels], then RandomHorizontalFlip, batched on the device."""

    fill_color: Tensor

    def __init__(self, fill_color: Tensor) -> None:
        super().__init__()
        self.register_buffer("fill_color", fill_color, persistent=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        count, _, height, width = x.shape
        padded = self.fill_color.to(x.dtype).repeat(count, height + 2 * MAX_SHIFT, width + 2 * MAX_SHIFT, 1)
        padded[:, MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT] = x.permute(0, 2, 3, 1)
        top, left = torch.randint(2 * MAX_SHIFT + 1, (2, count, 1), device=x.device)
        images, rows, columns = (torch.arange(size, device=x.device) for size in (count, height, width))
        columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns, columns.flip(0))
        return padded[images[:, None, None], (top + rows)[:, :, None], (left + columns)[:, None]].permute(0, 3, 1, 2)
