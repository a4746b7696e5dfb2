"""Trains `mlp` heads on few features with Numba, on a CPU and without torch.

With few features, a stacked step is limited by the memory traffic of its activations. This trainer processes one
column at a time, keeps its activations in registers, and skips the backward pass of rows with a negligible gradient.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from codebooks.arrays import Floats, Indices, Signs
from codebooks.jit import compile_kernel, compile_reassociating_kernel
from tasks.heads.datatypes import NamedArrays, TrainingRequest, TrainingResult
from tasks.heads.formulas import compute_linear_gain
from tasks.heads.gradient.definitions import GradientConfig
from tasks.heads.gradient.schedule import ADAM_BETAS, ADAM_EPSILON, LOSS_SAMPLING_STRIDE, BatchOrder
from tasks.kernels.simd import FMA_FLAGS, VectorBuilder
from tasks.runtime.run_progress import EpochReport, report_epoch

MIN_GRADIENT_FRACTION = 1 / 8  # of a batch's mean absolute gradient; rows below it skip the backward pass
MAX_SIGNED_MARGIN = np.float32(20)  # beyond it, gradients would be slow subnormal numbers
MIN_MOMENT = np.float32(1e-30)  # smaller AdamW moments are flushed to zero, for the same reason
ZERO = np.float32(0)
ONE = np.float32(1)
# A tile's accumulators occupy 12 vector registers, of the 16 that AVX2 has.
TILE_ROWS = 6
TILE_COLUMNS = 32 if binding.get_host_cpu_features().get("avx512f") else 16
_TILE_ROW_TYPE = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
Masks = NDArray[np.uint8]  # 1 where a ReLU unit is active, and otherwise 0


class _MlpState(NamedTuple):
    """Axis 1 holds the weights and the two AdamW moments. The last feature is a constant 1, for the bias."""

    hidden: Floats  # [columns, 3, features + 1, units]
    output: Floats  # [columns, 3, units]
    linear: Floats  # [columns, 3, features + 1]
    linear_gain: np.float32
    losses: Floats  # [columns, 2]: the loss sum and the row count


class _WindowSteps(NamedTuple):
    first_step: int
    batch_sizes: Indices
    learning_rates: Floats
    weight_decay: float
    min_gradient_fraction: float
    loss_stride: int  # between the rows of a batch whose loss is measured


def train_narrow_mlp(initial_weights: NamedArrays, config: GradientConfig, request: TrainingRequest) -> TrainingResult:
    """Train a block on the same batches and learning rates as the torch trainer."""
    subset = request.subset
    state = _create_state(initial_weights)
    order = BatchOrder(subset, config.batch_size, request.seed)
    step_count = config.epochs * order.steps_per_epoch
    row_weights = subset.compute_row_weights(config.balance)
    sign_table = np.ascontiguousarray(request.targets.sign_matrix.T)
    x = np.ones((order.max_window_rows, subset.preprocessor.width + 1), np.float32)
    fit_name = request.checkpoint_directory.name
    loaded_view = None
    for window in order.iter_windows(*range(config.epochs)):
        if loaded_view != window.view_index or order.window_count > 1:
            loaded_view = window.view_index
            for positions, features in subset.views[loaded_view].take_rows(subset.row_indices[window.indices]):
                x[positions, :-1] = subset.preprocessor.apply(features)
        indices = window.indices[window.permutation]
        rates = [config.compute_learning_rate(step, step_count, subset.preprocessor.width) for step in window.steps]
        steps = _WindowSteps(
            first_step=window.steps.start,
            batch_sizes=np.array(order.list_batch_sizes(len(indices))),
            learning_rates=np.array(rates, np.float32),
            weight_decay=float(config.weight_decay),
            min_gradient_fraction=float(MIN_GRADIENT_FRACTION),
            loss_stride=1 if window.epoch == config.epochs - 1 else LOSS_SAMPLING_STRIDE,
        )
        signs = sign_table.take(subset.labels[indices], 1)
        _train_window(state, x.take(window.permutation, 0), signs, row_weights[indices], steps)
        if window.steps.stop % order.steps_per_epoch == 0:
            losses = state.losses[:, 0] / state.losses[:, 1].clip(min=1)
            state.losses.fill(0)
            mean_loss = float(losses.mean())
            report_epoch(EpochReport(fit_name, request.targets.columns, window.epoch, config.epochs, mean_loss))
    unit_count = initial_weights["weight"].shape[2]
    layer = np.concatenate([state.hidden[:, 0, :, :unit_count].mT, state.linear[:, :1]], 1)
    output_weight = state.output[:, :1, :unit_count]
    weights = {"hidden_weight": layer[..., :-1], "hidden_bias": layer[..., -1:], "weight": output_weight}
    return TrainingResult({key: array.copy() for key, array in weights.items()}, losses.tolist(), "cpu float32")


def _create_state(weights: NamedArrays) -> _MlpState:
    def add_moments(array: Floats, padding: int = 0) -> Floats:
        size = array.shape[-1]
        state = np.zeros((len(array), 3, *array.shape[1:-1], size + padding), np.float32)
        state[:, 0, ..., :size] = array
        return state

    column_count, _, unit_count = weights["weight"].shape
    layer = np.concatenate([weights["hidden_weight"], weights["hidden_bias"]], 2)  # [columns, units + 1, features + 1]
    padding = -unit_count % TILE_COLUMNS  # the weights of padding units are 0 and remain 0
    return _MlpState(
        hidden=add_moments(layer[:, :-1].mT, padding),
        output=add_moments(weights["weight"][:, 0], padding),
        linear=add_moments(layer[:, -1]),
        linear_gain=np.float32(compute_linear_gain(unit_count)),
        losses=np.zeros((column_count, 2), np.float32),
    )


@compile_reassociating_kernel
def _train_window(state: _MlpState, x: Floats, signs: Signs, row_weights: Floats, steps: _WindowSteps) -> None:
    """Run each of a window's batches on each column in turn. `signs` is [columns, rows]."""
    is_active = np.empty((steps.batch_sizes[0], state.output.shape[2]), np.uint8)
    stop = 0
    for step, size in enumerate(steps.batch_sizes):
        start, stop = stop, stop + size
        batch = x[start:stop]
        transposed_batch = np.ascontiguousarray(batch.T)
        batch_weights = row_weights[start:stop]
        step_number = steps.first_step + step + 1
        learning_rate = steps.learning_rates[step]
        for column in range(len(signs)):
            hidden, output, linear = state.hidden[column], state.output[column], state.linear[column]
            batch_signs = signs[column, start:stop]
            margins = _forward_hidden(hidden[0], output[0], batch, is_active)
            for feature in range(len(transposed_batch)):
                linear_weight = state.linear_gain * linear[0, feature]
                for row in range(size):
                    margins[row] += linear_weight * transposed_batch[feature, row]
            for row in range(0, size, steps.loss_stride):
                state.losses[column, 0] += abs(batch_signs[row]) * np.logaddexp(0, -batch_signs[row] * margins[row])
                state.losses[column, 1] += abs(batch_signs[row])
            rows, grad_output = _select_gradients(margins, batch_signs, batch_weights, steps.min_gradient_fraction)
            gradients = _backward(hidden[0], output[0], batch, is_active, rows, grad_output)
            _apply_adamw(hidden.reshape(3, -1), gradients[0].ravel(), step_number, learning_rate, steps.weight_decay)
            _apply_adamw(output, gradients[1], step_number, learning_rate, steps.weight_decay)
            _apply_adamw(linear, state.linear_gain * gradients[2], step_number, learning_rate, steps.weight_decay)


@compile_kernel
def _forward_hidden(hidden: Floats, output: Floats, x: Floats, is_active: Masks) -> Floats:
    """Return the margins of the rows `x` without the linear path, and fill `is_active` [rows, units]."""
    margins = np.empty(len(x), np.float32)
    for first_row in range(0, len(x), TILE_ROWS):
        _forward_rows((x, hidden, output, is_active, margins, first_row))
    return margins


@compile_reassociating_kernel
def _select_gradients(
    margins: Floats, signs: Signs, row_weights: Floats, min_fraction: float
) -> tuple[Indices, Floats]:
    """Return the rows whose gradient is not negligible, and the mean logistic loss's gradient at their margins."""
    gradient = np.empty_like(margins)
    total = ZERO
    for row in range(len(margins)):
        sign = np.float32(signs[row])
        denominator = np.float32(-len(margins)) * (ONE + np.exp(min(sign * margins[row], MAX_SIGNED_MARGIN)))
        gradient[row] = sign * row_weights[row] / denominator
        total += abs(gradient[row])
    rows = np.empty(len(margins), np.int64)
    threshold = min_fraction * total / len(margins)
    count = 0
    for row in range(len(margins)):
        rows[count] = row
        gradient[count] = gradient[row]
        count += abs(gradient[row]) > threshold  # branchless, because the branch would be unpredictable
    return rows[:count], gradient[:count]


@compile_reassociating_kernel
def _backward(
    hidden: Floats, output: Floats, x: Floats, is_active: Masks, rows: Indices, grad_output: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the gradients of the hidden layer, the output layer and the linear path, from the selected `rows`.

    A ReLU unit is linear on the rows for which it is active, so the sum of those rows determines both its gradients.
    """
    weighted_x = np.empty((len(rows), x.shape[1]), np.float32)
    masks = np.empty((len(rows), len(output)), np.float32)
    grad_linear = np.zeros(x.shape[1], np.float32)
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        grad_margin = grad_output[index]
        for feature in range(x.shape[1]):
            weighted_x[index, feature] = grad_margin * x[row, feature]
            grad_linear[feature] += grad_margin * x[row, feature]
        for unit in range(len(output)):
            masks[index, unit] = is_active[row, unit]
    active_sums = np.empty((x.shape[1], len(output)), np.float32)
    multiply_small(weighted_x.T, masks, active_sums)
    grad_hidden_layer = np.empty_like(active_sums)
    grad_output_layer = np.zeros(len(output), np.float32)
    for feature in range(x.shape[1]):
        for unit in range(len(output)):
            grad_hidden_layer[feature, unit] = active_sums[feature, unit] * output[unit]
            grad_output_layer[unit] += active_sums[feature, unit] * hidden[feature, unit]
    return grad_hidden_layer, grad_output_layer, grad_linear


@compile_reassociating_kernel
def _apply_adamw(state: Floats, gradient: Floats, step_number: int, learning_rate: float, weight_decay: float) -> None:
    """Apply torch's AdamW update, but flush the moments of inactive units to zero."""
    weights, means, squares = state[0], state[1], state[2]
    beta1, beta2 = np.float32(ADAM_BETAS[0]), np.float32(ADAM_BETAS[1])
    epsilon = np.float32(ADAM_EPSILON)
    step_size = np.float32(learning_rate / (1 - ADAM_BETAS[0] ** step_number))
    decay_factor = np.float32(1 - learning_rate * weight_decay)
    correction = np.float32(1 / (1 - ADAM_BETAS[1] ** step_number))
    for index in range(len(gradient)):
        mean = beta1 * means[index] + (ONE - beta1) * gradient[index]
        square = beta2 * squares[index] + (ONE - beta2) * gradient[index] * gradient[index]
        means[index] = mean if abs(mean) > MIN_MOMENT else ZERO
        squares[index] = square if square > MIN_MOMENT else ZERO
        weights[index] = decay_factor * weights[index] - step_size * mean / (np.sqrt(correction * square) + epsilon)


class _TileBuilder(VectorBuilder):
    lane_count = TILE_COLUMNS

    def list_rows(self, array: Any, first_row: Any) -> list[Any]:
        """Emit the row indices of a tile. Those past the end of `array` repeat its last row."""
        rows = [self.add_constant(first_row, offset) for offset in range(TILE_ROWS)]
        last_row = self.add_constant(self.get_dimension(array, 0), -1)
        return [self.builder.select(self.builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]

    def create_accumulators(self) -> list[Any]:
        """Emit a zero vector for each row of a tile."""
        return [cgutils.alloca_once_value(self.builder, _TILE_ROW_TYPE(None)) for _ in range(TILE_ROWS)]

    def add_product(self, accumulator: Any, left: Any, right: Any) -> None:
        """Emit `accumulator += left * right`."""
        product = self.builder.fmul(left, right, flags=FMA_FLAGS)
        self.builder.store(self.builder.fadd(self.builder.load(accumulator), product, flags=FMA_FLAGS), accumulator)

    def multiply_tile(self, left: Any, right: Any, rows: list[Any], first_column: Any) -> list[Any]:
        """Emit one tile of `left @ right`, as a vector for each of `rows`."""
        accumulators = self.create_accumulators()
        with cgutils.for_range(self.builder, self.get_dimension(right, 0)) as loop:
            right_row = self.load(_TILE_ROW_TYPE, right, loop.index, first_column)
            for row, accumulator in zip(rows, accumulators, strict=True):
                factor = self.broadcast_scalar(self.load(_TILE_ROW_TYPE.element, left, row, loop.index))
                self.add_product(accumulator, factor, right_row)
        return [self.builder.load(accumulator) for accumulator in accumulators]

    def sum_lanes(self, vector: Any) -> Any:
        """Emit the sum of the elements of `vector`, in any order."""
        element_type = _TILE_ROW_TYPE.element
        function_type = ir.FunctionType(element_type, [element_type, _TILE_ROW_TYPE])
        name = f"llvm.vector.reduce.fadd.v{TILE_COLUMNS}f32"
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, [element_type(0), vector], fastmath=("reassoc",))


def _emit_forward_rows(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit the LLVM IR for `TILE_ROWS` rows of `_forward_hidden`."""
    tiles = _TileBuilder(context, builder, signature, arguments)
    x, hidden, output, is_active, margins, first_row = tiles.operands
    rows = tiles.list_rows(x, first_row)
    totals = tiles.create_accumulators()
    zeros = _TILE_ROW_TYPE(None)
    unit_count = tiles.get_dimension(hidden, 1)
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), unit_count, cgutils.intp_t(TILE_COLUMNS)) as (unit, _):
        preactivations = tiles.multiply_tile(x, hidden, rows, unit)
        output_weights = tiles.load(_TILE_ROW_TYPE, output, unit)
        for row, preactivation, total in zip(rows, preactivations, totals, strict=True):
            mask = builder.fcmp_unordered(">", preactivation, zeros)  # NaN propagates.
            tiles.store(builder.zext(mask, ir.VectorType(ir.IntType(8), TILE_COLUMNS)), is_active, row, unit)
            tiles.add_product(total, builder.select(mask, preactivation, zeros), output_weights)
    for row, total in zip(rows, totals, strict=True):
        tiles.store(tiles.sum_lanes(builder.load(total)), margins, row)


@intrinsic  # type: ignore[untyped-decorator]
def _forward_rows(context: Any, operands: Any) -> Any:
    return types.void(operands), _emit_forward_rows


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit the LLVM IR for one tile of `out = left @ right`."""
    tiles = _TileBuilder(context, builder, signature, arguments)
    left, right, out, first_row, first_column = tiles.operands
    rows = tiles.list_rows(left, first_row)
    for row, product in zip(rows, tiles.multiply_tile(left, right, rows, first_column), strict=True):
        tiles.store(product, out, row, first_column)


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_tile(context: Any, operands: Any) -> Any:
    return types.void(operands), _emit_tile


@compile_kernel
def multiply_small(left: Floats, right: Floats, out: Floats) -> None:
    """Compute `out = left @ right` for matrices that are too small to amortize BLAS's packing and threads.

    `right` and `out` must be C-contiguous, and their width must be a multiple of `TILE_COLUMNS`.
    """
    for first_row in range(0, len(left), TILE_ROWS):
        for first_column in range(0, right.shape[1], TILE_COLUMNS):
            _multiply_tile((left, right, out, first_row, first_column))
