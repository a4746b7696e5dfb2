"""The training loop and its optimizer. On a GPU, each step replays a CUDA graph that was validated first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from tasks.heads.gradient.batches import CpuBatchLoader, GpuBatchLoader, TrainingBatch
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.schedule import ADAM_BETAS, ADAM_EPSILON, SGD_MOMENTUM, BatchOrder
from tasks.heads.tensors import PADDING_LABEL
from tasks.runtime.devices import select_training_dtype
from tasks.runtime.logs import logger
from tasks.runtime.torch_internals import apply_fused_adamw
from tasks.subsets.subset import DatasetSubset

WARMUP_STEPS = 2  # lets cuBLAS and cuDNN do the initialization that cannot be captured
VALIDATION_RATES = (0.002, 0.01)  # distinct, so that a graph which reuses one rate or one batch fails validation
# Relative to the norm of a tensor's update. Padding changes rounding, which Adam amplifies for near-zero gradients.
VALIDATION_TOLERANCE = 0.2
RateFunction = Callable[[int], float]  # maps a step's index to its learning rate
StepRunner = Callable[[Sequence[int], Sequence[float]], None]  # runs the leading slots, given sizes and learning rates


class FusedOptimizer:
    """AdamW or SGD with preallocated state at fixed addresses, as a CUDA graph requires.

    It calls the fused kernels directly, because the first use of a torch optimizer class imports the compiler.
    """

    def __init__(self, weights: list[Tensor], config: GradientConfig) -> None:
        self.weights = weights
        self._config = config
        self._first_moments = [torch.zeros_like(tensor) for tensor in weights]
        self._second_moments = [] if config.uses_sgd else [torch.zeros_like(tensor) for tensor in weights]
        self._step_count = weights[0].new_zeros(())

    def get_state(self) -> list[Tensor]:
        """Return every tensor that `step` modifies."""
        return [*self.weights, *self._first_moments, *self._second_moments, self._step_count]

    def step(self, gradients: list[Tensor], learning_rate: float | Tensor) -> None:
        """Update the weights in place."""
        weight_decay = self._config.weight_decay
        if self._config.uses_sgd:
            options: dict[str, Any] = {"lr": learning_rate, "momentum": SGD_MOMENTUM, "weight_decay": weight_decay}
            options |= {"dampening": 0, "nesterov": False, "maximize": False, "fused": True}
            sgd(self.weights, gradients, [*self._first_moments], **options)
        else:
            self._step_count += 1
            state = (self._first_moments, self._second_moments, self._step_count)
            apply_fused_adamw(self.weights, gradients, *state, learning_rate, weight_decay, ADAM_BETAS, ADAM_EPSILON)


class Learner(Protocol):
    """A model with its optimizer: one network, or a block of stacked heads."""

    is_padded: bool  # whether it takes batches of aligned shape, whose extra rows have `PADDING_LABEL`

    def begin_epoch(self, epoch: int) -> None:
        """Reset the per-epoch state."""

    def step(self, batch: TrainingBatch, learning_rate: float | Tensor) -> None:
        """Train on one batch. Must not synchronize with the GPU, and may modify only `get_state()`, in place."""

    def get_state(self) -> list[Tensor]:
        """Return every tensor that `step` modifies."""

    def get_results(self) -> list[Tensor]:
        """Return the weights without padding, followed by the accumulated losses."""


class TrainingLoop[LearnerType: Learner]:
    """Trains `learner` on the same batches and learning rates on every device.

    On a GPU, the learner from `create_padded_learner` replaces the attribute `learner` if its CUDA graphs are valid.
    """

    def __init__(
        self,
        learner: LearnerType,
        config: GradientConfig,
        device: torch.device,
        create_padded_learner: Callable[[], LearnerType] | None = None,
    ) -> None:
        self.learner = learner
        self._config = config
        self._device = device
        self._create_padded_learner = create_padded_learner
        self._data_path = ""  # on a GPU, "resident" or "streamed"
        self._step_path = ""  # on a GPU, "graph" or "eager (reason)"

    def describe_device(self) -> str:
        """Return the device type, the precision and, on a GPU, the code paths that were used."""
        dtype = str(select_training_dtype(self._device)).removeprefix("torch.")
        return f"{self._device.type} {dtype} {self._data_path} {self._step_path}".strip()

    def run_epochs(self, subset: DatasetSubset, parent: DatasetSubset, seed: int, start: int = 0) -> Iterator[int]:
        """Train from the epoch `start`, and yield each completed epoch. `GpuBatchLoader` explains `parent`."""
        epochs = range(start, self._config.epochs)
        step_count = epochs.stop * BatchOrder(subset, self._config.batch_size, seed).steps_per_epoch
        width = subset.preprocessor.width
        compute_rate = partial(self._config.compute_learning_rate, step_count=step_count, feature_count=width)
        if self._device.type == "cuda":
            loader = GpuBatchLoader(subset, parent, self._config, seed, self._device)
            return self._run_on_gpu(loader, epochs, compute_rate)
        return self._run_on_cpu(CpuBatchLoader(subset, self._config, seed), epochs, compute_rate)

    def _run_on_cpu(self, loader: CpuBatchLoader, epochs: range, compute_rate: RateFunction) -> Iterator[int]:
        steps_per_epoch = loader.order.steps_per_epoch
        for epoch in epochs:
            self.learner.begin_epoch(epoch)
            for step, batch in enumerate(loader.iter_batches(epoch), epoch * steps_per_epoch):
                self.learner.step(batch, compute_rate(step))
            yield epoch

    def _run_on_gpu(self, loader: GpuBatchLoader, epochs: range, compute_rate: RateFunction) -> Iterator[int]:
        steps_per_epoch = loader.order.steps_per_epoch
        run_steps = None
        for window in loader.iter_windows(epochs):
            run_steps = run_steps or self._select_step_runner(loader)
            self._data_path = "streamed" if loader.has_streamed else "resident"
            if window.steps.start % steps_per_epoch == 0:
                self.learner.begin_epoch(window.epoch)
            rates = [compute_rate(step) for step in window.steps]
            run_steps(loader.order.list_batch_sizes(len(window.indices)), rates)
            if window.steps.stop % steps_per_epoch == 0:
                yield window.epoch

    def _select_step_runner(self, loader: GpuBatchLoader) -> StepRunner:
        graphs = _capture_and_validate_graphs(self.learner, self._create_padded_learner, loader)
        if isinstance(graphs, str):
            logger.warning(f"training continues without a CUDA graph: {graphs}")
            self._step_path = f"eager ({graphs})"
            return partial(_run_eager_steps, self.learner, loader)
        self.learner = cast(LearnerType, graphs.learner)
        self._step_path = "graph"
        return graphs.run_steps


class _StepGraphs:
    """A CUDA graph per batch size. Each selects its batch and rate on the device, so a step is one host call."""

    def __init__(self, learner: Learner, loader: GpuBatchLoader) -> None:
        self.learner = learner
        self.loader = loader
        self.rates = torch.zeros(max(loader.order.steps_per_window, len(VALIDATION_RATES)), device=loader.device)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=loader.device)
        pool = torch.cuda.graph_pool_handle()  # no intermediate tensor outlives a step, so the graphs can share memory
        with _restore_state_on_exit(learner):
            self.graphs = {size: self._capture_graph(size, pool) for size in loader.order.distinct_batch_sizes}

    def run_steps(self, sizes: Sequence[int], rates: Sequence[float]) -> None:
        self.rates[: len(rates)].copy_(torch.tensor(rates, dtype=torch.float32).pin_memory(), non_blocking=True)
        self.cursor.zero_()
        for size in sizes:
            self.graphs[size].replay()

    def _capture_graph(self, size: int, pool: object) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        main_stream = torch.cuda.current_stream()
        # The mode is thread_local because the reader thread pins memory during the capture.
        capture = torch.cuda.graph(graph, pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        capture_stream = capture.capture_stream
        assert capture_stream is not None
        capture_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(capture_stream):  # also restores the main stream after a failed capture
                for _ in range(WARMUP_STEPS):
                    self._run_step(size)
                    self.cursor.zero_()
                with capture:
                    self._run_step(size)
        finally:
            main_stream.wait_stream(capture_stream)
        return graph

    def _run_step(self, size: int) -> None:
        slot = self.cursor % self.loader.order.steps_per_window
        batch = TrainingBatch(*(tensor.index_select(0, slot)[0] for tensor in self.loader.slots))
        if not self.learner.is_padded:
            batch = self.loader.strip_padding(batch, size)
        elif size < len(batch.labels):
            batch.labels[size:].fill_(PADDING_LABEL)
            batch.weights.mul_(len(batch.labels) / size)  # the loss is a mean over the unpadded rows
        self.learner.step(batch, self.rates.index_select(0, self.cursor)[0])
        self.cursor.add_(1)


def _run_eager_steps(learner: Learner, loader: GpuBatchLoader, sizes: Sequence[int], rates: Sequence[float]) -> None:
    for step, (size, rate) in enumerate(zip(sizes, rates, strict=True)):
        batch = TrainingBatch(*(tensor[step % loader.order.steps_per_window] for tensor in loader.slots))
        learner.step(loader.strip_padding(batch, size), rate)


def _capture_and_validate_graphs(
    learner: Learner, create_padded_learner: Callable[[], Learner] | None, loader: GpuBatchLoader
) -> _StepGraphs | str:
    """Return graphs whose updates match the eager step's on the loaded window, or the reason why there are none."""
    sizes = (loader.order.distinct_batch_sizes[0], loader.order.distinct_batch_sizes[-1])
    expected_updates = _measure_updates(learner, partial(_run_eager_steps, learner, loader), sizes)
    try:
        graphs = _StepGraphs(create_padded_learner() if create_padded_learner else learner, loader)
        pairs = zip(_measure_updates(graphs.learner, graphs.run_steps, sizes), expected_updates, strict=True)
        matches = [(actual - expected).norm() <= VALIDATION_TOLERANCE * expected.norm() for actual, expected in pairs]
        return graphs if torch.stack(matches).all() else "the graph differed from the eager step"
    except Exception as error:  # if the GPU itself failed, the next eager step raises the error
        return "the graph failed: " + (str(error).strip().partition("\n")[0] or type(error).__name__)


def _measure_updates(learner: Learner, run_steps: StepRunner, sizes: Sequence[int]) -> list[Tensor]:
    """Return the change that the validation steps make to each of the learner's results, and undo the steps."""
    with _restore_state_on_exit(learner):
        initial_values = [tensor.to(torch.float32, copy=True) for tensor in learner.get_results()]
        run_steps(sizes, VALIDATION_RATES)
        pairs = zip(initial_values, learner.get_results(), strict=True)
        return [initial.neg_().add_(final) for initial, final in pairs]


@contextmanager
def _restore_state_on_exit(learner: Learner) -> Iterator[None]:
    """Restore the learner's state and the random number generators on exit."""
    saved_state = [tensor.clone() for tensor in learner.get_state()]
    try:
        with torch.random.fork_rng([saved_state[0].device]):
            yield
    finally:
        for tensor, saved in zip(learner.get_state(), saved_state, strict=True):
            tensor.copy_(saved)
