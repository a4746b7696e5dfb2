"""Trains a block of heads as one torch program with explicit backward passes.

No operation couples two columns, and rounding should not depend on a column's position, so that the choice of blocks
does not change a head.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tasks.heads.datatypes import NamedArrays, Predictor, StoredHeads, TrainingRequest, TrainingResult
from tasks.heads.formulas import compute_linear_gain
from tasks.heads.gradient.batches import TrainingBatch
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.loop import FusedOptimizer, TrainingLoop
from tasks.heads.gradient.schedule import LOSS_SAMPLING_STRIDE
from tasks.heads.tensors import (
    NamedTensors,
    TorchPredictor,
    create_sign_table,
    crop_to_shape,
    pad_to_alignment,
    to_arrays,
    to_tensors,
)
from tasks.runtime.devices import prefers_fixed_point, resolve_device, select_training_dtype, use_deterministic_cuda
from tasks.runtime.run_progress import EpochReport, report_epoch
from tasks.subsets.subset import Targets

SIMD_LANES = 16
Matmul = Callable[[Tensor, Tensor], Tensor]  # `torch.matmul` or its fixed-point equivalent


class _StackedNetwork(Protocol):
    """A stateless architecture. The first axis of every weight is the column."""

    def pad_weights(self, weights: NamedTensors) -> NamedTensors:
        """Return a copy with aligned feature and unit counts. The added weights are 0, and remain 0 in training."""

    def forward(self, weights: NamedTensors, x: Tensor, matmul: Matmul) -> tuple[Tensor, list[Tensor]]:
        """Map x [rows, features] to margins [columns, rows] and the activations that `backward` needs."""

    def backward(
        self, weights: NamedTensors, x: Tensor, activations: list[Tensor], grad_output: Tensor, matmul: Matmul
    ) -> NamedTensors:
        """Return the weight gradients, given the margin gradients `grad_output`. May overwrite `activations`."""


class _StackedLinear:
    def pad_weights(self, weights: NamedTensors) -> NamedTensors:
        return {"weight": pad_to_alignment(weights["weight"], 1), "bias": weights["bias"].clone()}

    def forward(self, weights: NamedTensors, x: Tensor, matmul: Matmul) -> tuple[Tensor, list[Tensor]]:
        return matmul(weights["weight"], x.T) + weights["bias"], []

    def backward(
        self, weights: NamedTensors, x: Tensor, activations: list[Tensor], grad_output: Tensor, matmul: Matmul
    ) -> NamedTensors:
        return {"weight": matmul(grad_output, x), "bias": grad_output.sum(1, keepdim=True)}


class _StackedMlp:
    """The hidden units are the ReLU units, then the linear path, then any padding units, which have no output."""

    def pad_weights(self, weights: NamedTensors) -> NamedTensors:
        return {
            "hidden_weight": pad_to_alignment(weights["hidden_weight"], 1, 2),
            "hidden_bias": pad_to_alignment(weights["hidden_bias"], 1),
            "weight": weights["weight"].clone(),
        }

    def forward(self, weights: NamedTensors, x: Tensor, matmul: Matmul) -> tuple[Tensor, list[Tensor]]:
        hidden = _apply_stacked(weights["hidden_weight"], x.T, matmul).add_(weights["hidden_bias"])
        hidden[:, : weights["weight"].shape[2]].relu_()
        # In the opposite operand order, the rounding would depend on a column's position in the block.
        return (hidden.mT @ self._build_output_weight(weights))[..., 0], [hidden]

    def backward(
        self, weights: NamedTensors, x: Tensor, activations: list[Tensor], grad_output: Tensor, matmul: Matmul
    ) -> NamedTensors:
        [hidden] = activations  # [columns, units, rows]
        relu_count = weights["weight"].shape[2]
        grad_weight = (grad_output[:, None] @ hidden.mT)[..., :relu_count]
        hidden.sign_()[:, relu_count].fill_(1)  # the derivative of each unit's activation
        grad_hidden = hidden.mul_(grad_output[:, None]).mul_(self._build_output_weight(weights))
        return {
            "hidden_weight": _apply_stacked(grad_hidden, x, matmul),
            "hidden_bias": grad_hidden.sum(2, keepdim=True),
            "weight": grad_weight,
        }

    def _build_output_weight(self, weights: NamedTensors) -> Tensor:
        """Return the output weights of all hidden units, as [columns, units, 1]."""
        output = functional.pad(weights["weight"], (0, 1), value=compute_linear_gain(weights["weight"].shape[2]))
        return (pad_to_alignment(output, 2) if output.shape[2] < weights["hidden_bias"].shape[1] else output).mT


class _StackedPaper:
    """The margin is the difference of two scores, because their cross-entropy equals its logistic loss."""

    def pad_weights(self, weights: NamedTensors) -> NamedTensors:
        return {key: pad_to_alignment(weights[key], *((1, 2) if "weight" in key else (1,))) for key in weights}

    def forward(self, weights: NamedTensors, x: Tensor, matmul: Matmul) -> tuple[Tensor, list[Tensor]]:
        output = _apply_stacked(weights["weight0"], x.T, matmul).add_(weights["bias0"])
        activations = []  # each [columns, units, rows]
        for layer in range(1, len(weights) // 2):
            activations.append(output.relu_())
            output = matmul(weights[f"weight{layer}"], output).add_(weights[f"bias{layer}"])
        return output[:, 1] - output[:, 0], activations

    def backward(
        self, weights: NamedTensors, x: Tensor, activations: list[Tensor], grad_output: Tensor, matmul: Matmul
    ) -> NamedTensors:
        grad_output = torch.stack([-grad_output, grad_output], 1)
        if weights[f"bias{len(activations)}"].shape[1] > 2:
            grad_output = pad_to_alignment(grad_output, 1)
        gradients = {}
        for layer in range(len(activations), 0, -1):
            inputs = activations[layer - 1]
            gradients[f"weight{layer}"] = matmul(grad_output, inputs.mT)
            gradients[f"bias{layer}"] = grad_output.sum(2, keepdim=True)
            grad_output = matmul(weights[f"weight{layer}"].mT, grad_output).mul_(inputs.sign_())
        gradients["weight0"] = _apply_stacked(grad_output, x, matmul)
        gradients["bias0"] = grad_output.sum(2, keepdim=True)
        return gradients


def _apply_stacked(stacked: Tensor, shared: Tensor, matmul: Matmul) -> Tensor:
    """Multiply each matrix of `stacked` [columns, m, k] by `shared` [k, n], in one matrix product."""
    return matmul(stacked.flatten(0, 1), shared).unflatten(0, stacked.shape[:2])  # type: ignore[no-any-return]


_NETWORKS: dict[str, _StackedNetwork] = {"linear": _StackedLinear(), "mlp": _StackedMlp(), "paper": _StackedPaper()}


class StackedOptimizer:
    """A `FusedOptimizer` whose rounding does not depend on a column's position in the block.

    The kernels round differently after the last full SIMD vector, and training amplifies the difference. Each column
    is therefore padded to whole vectors, and `weights` holds views without the padding.
    """

    def __init__(self, weights: NamedTensors, config: GradientConfig) -> None:
        self.fused = FusedOptimizer([_pad_to_vectors(tensor) for tensor in weights.values()], config)
        self.weights = {
            key: padded[:, : tensor[0].numel()].view(tensor.shape)
            for (key, tensor), padded in zip(weights.items(), self.fused.weights, strict=True)
        }

    def step(self, gradients: NamedTensors, learning_rate: float | Tensor) -> None:
        """Update `weights` in place."""
        self.fused.step([_pad_to_vectors(gradients[key].float()) for key in self.weights], learning_rate)


def _pad_to_vectors(tensor: Tensor) -> Tensor:
    flat = tensor.flatten(1)
    padding = -flat.shape[1] % SIMD_LANES
    return functional.pad(flat, (0, padding)) if padding else flat.contiguous()


class _StackedLearner:
    def __init__(
        self, weights: NamedTensors, config: GradientConfig, targets: Targets, matmul: Matmul, is_padded: bool
    ) -> None:
        device = next(iter(weights.values())).device
        dtype = select_training_dtype(device)
        self.network = _NETWORKS[config.name]
        self.matmul = matmul
        self.is_padded = is_padded
        self.shapes = {key: tensor.shape for key, tensor in weights.items()}
        self.optimizer = StackedOptimizer(self.network.pad_weights(weights) if is_padded else weights, config)
        self.sign_table = create_sign_table(targets, device)
        # These are low-precision copies, or in float32 the optimizer's own tensors.
        self.compute_weights = {key: tensor.to(dtype) for key, tensor in self.optimizer.weights.items()}
        self.loss_sums, self.row_counts = torch.zeros(2, len(targets.columns), device=device)
        # A CUDA graph runs the same kernels in every step.
        self.first_exact_epoch = 0 if device.type == "cuda" else config.epochs - 1
        self.loss_stride = 1  # between the batches whose loss is measured
        self.step_index = 0  # in the epoch

    def begin_epoch(self, epoch: int) -> None:
        self.loss_stride = 1 if epoch >= self.first_exact_epoch else LOSS_SAMPLING_STRIDE
        self.step_index = 0
        self.loss_sums.zero_()
        self.row_counts.zero_()

    def step(self, batch: TrainingBatch, learning_rate: float | Tensor) -> None:
        margins, activations = self.network.forward(self.compute_weights, batch.x, self.matmul)
        signs = self.sign_table[:, batch.labels]  # [columns, rows]
        signed_margins = signs * margins
        if self.step_index % self.loss_stride == 0:
            is_included = signs.abs()
            self.loss_sums += (functional.softplus(-signed_margins) * is_included).sum(1)
            self.row_counts += is_included.sum(1)
        self.step_index += 1
        # The gradient of the mean logistic loss is -sign / (1 + exp(sign * margin)) / rows. This avoids sigmoid(),
        # which rounds a tensor's last elements differently, and caps the exponent to avoid slow subnormal numbers.
        denominator = signed_margins.clamp_(max=20).exp_().add_(1)
        grad_output = (signs.mul_(batch.weights) / denominator.mul_(-len(batch.weights))).to(batch.x.dtype)
        gradients = self.network.backward(self.compute_weights, batch.x, activations, grad_output, self.matmul)
        self.optimizer.step(gradients, learning_rate)
        for key, tensor in self.optimizer.weights.items():
            self.compute_weights[key].copy_(tensor)

    def get_state(self) -> list[Tensor]:
        return [*self.optimizer.fused.get_state(), *self.compute_weights.values(), self.loss_sums, self.row_counts]

    def get_results(self) -> list[Tensor]:
        weights = [crop_to_shape(tensor, self.shapes[key]) for key, tensor in self.optimizer.weights.items()]
        return [*weights, self.loss_sums, self.row_counts]


class _LossDownload:
    """An epoch's losses, which are copied from a GPU without blocking the host. On a CPU they are not copied."""

    def __init__(self, learner: _StackedLearner, epoch: int) -> None:
        self.epoch = epoch
        self._loss_sums = learner.loss_sums.to("cpu", non_blocking=True)
        self._row_counts = learner.row_counts.to("cpu", non_blocking=True)
        self._event = torch.cuda.Event() if learner.loss_sums.device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def is_complete(self) -> bool:
        return self._event is None or bool(self._event.query())

    def compute_mean_loss(self) -> float:
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return float((self._loss_sums / self._row_counts.clamp(min=1)).mean())


def train_stacked(
    initialize_weights: Callable[[TrainingRequest], NamedArrays],
    config: GradientConfig,
    request: TrainingRequest,
    allow_fixed_point: bool,
) -> TrainingResult:
    """Train a block. With `allow_fixed_point`, products use 16-bit integers on CPUs where that is faster."""
    device = resolve_device(request.device.name)
    matmul: Matmul = torch.matmul
    if allow_fixed_point and request.device.fixed_point and prefers_fixed_point(device):
        from tasks.kernels.products import matmul
    # Inference mode is CPU-only: the first graph capture creates tensors that torch reuses in captures with autograd.
    with torch.inference_mode(device.type == "cpu"), use_deterministic_cuda(device):
        weights = to_tensors(initialize_weights(request), device)
        create_learner = partial(_StackedLearner, weights, config, request.targets, matmul)
        loop = TrainingLoop(create_learner(is_padded=False), config, device, partial(create_learner, is_padded=True))
        _run_and_report_epochs(loop, request, config.epochs)
        *tensors, loss_sums, row_counts = loop.learner.get_results()
        arrays = to_arrays(dict(zip(weights, tensors, strict=True)))
        losses = (loss_sums / row_counts.clamp(min=1)).tolist()
    return TrainingResult(arrays, losses, loop.describe_device() if matmul is torch.matmul else "cpu int16")


def _run_and_report_epochs(loop: TrainingLoop[_StackedLearner], request: TrainingRequest, epoch_count: int) -> None:
    """Train, and report each epoch's loss. On a GPU, an epoch is reported once its asynchronous copy has completed."""
    fit_name = request.checkpoint_directory.name
    downloads: deque[_LossDownload] = deque()
    for epoch in loop.run_epochs(request.subset, request.subset, request.seed):
        downloads.append(_LossDownload(loop.learner, epoch))
        while downloads and (epoch == epoch_count - 1 or downloads[0].is_complete()):
            download = downloads.popleft()
            loss = download.compute_mean_loss()
            report_epoch(EpochReport(fit_name, request.targets.columns, download.epoch, epoch_count, loss))


def load_paper_heads(heads: StoredHeads, device_name: str) -> Predictor:
    """Return a predictor that runs the training forward pass of `paper` heads."""

    def compute_margins(weights: NamedTensors, x: Tensor) -> Tensor:
        return _StackedPaper().forward(weights, x, torch.matmul)[0].T

    device = resolve_device(device_name)
    activations_per_row = max(math.prod(array.shape[:-1]) for block in heads.blocks for array in block.values())
    forward_passes = [partial(compute_margins, to_tensors(block, device)) for block in heads.blocks]
    return TorchPredictor(forward_passes, heads.preprocessor, device, activations_per_row)
