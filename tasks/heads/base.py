"""The three objects that define a head type: its config, its trainer and its cost model.

The driver imports them, so their modules import no heavy library. A trainer imports its numeric code on first use.
"""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self, cast, get_type_hints, overload

import numpy as np
from numpy.typing import NDArray

from codebooks import Codebook, InputError
from codebooks.decoding.decoder import AUTO_DECODER
from codebooks.designs.registry import DEFAULT_CODE, MAX_DEFAULT_COLUMNS
from codebooks.errors import require_choice
from tasks.heads import HEADS
from tasks.heads.datatypes import (
    FinalizationRequest,
    FinalizationResult,
    NamedArrays,
    Predictor,
    StoredHeads,
    TrainingRequest,
    TrainingResult,
)
from tasks.heads.formulas import create_formula_predictor
from tasks.runtime.executor import Device, StageResources
from tasks.subsets.subset import DatasetSubset, TagTargets, Targets


class DeviceSpeed(NamedTuple):
    """The overheads and throughput of a device."""

    block_seconds: float  # overhead per block: weight initialization, graph capture and file output
    step_seconds: float  # overhead per training step
    flops_per_second: float  # in matrix products
    bandwidth: float  # bytes per second


# Round figures for an A100-class GPU and for one CPU core, not measurements. Only their ratios affect block sizes,
# and `manyheads doctor` measures a real device's slowdown relative to them.
NOMINAL_GPU = DeviceSpeed(block_seconds=0.5, step_seconds=1e-4, flops_per_second=150e12, bandwidth=1.5e12)
NOMINAL_CORE = DeviceSpeed(block_seconds=0.02, step_seconds=1.5e-4, flops_per_second=70e9, bandwidth=50e9)


def get_nominal_speed(on_gpu: bool, slowdown: float = 1) -> DeviceSpeed:
    """Return the speed of a nominal device whose training steps take `slowdown` times as long."""
    block_seconds, step_seconds, flops_per_second, bandwidth = NOMINAL_GPU if on_gpu else NOMINAL_CORE
    return DeviceSpeed(block_seconds, step_seconds * slowdown, flops_per_second / slowdown, bandwidth / slowdown)


class Workload(NamedTuple):
    """The total work of training one block."""

    step_count: int
    column_flops: float  # per column
    column_bytes: float  # memory traffic per column
    shared_flops: float = 0  # per block, independent of its column count

    def estimate_fixed_seconds(self, speed: DeviceSpeed) -> float:
        """Estimate the time that does not depend on the block's column count."""
        overhead_seconds = speed.block_seconds + self.step_count * speed.step_seconds
        return overhead_seconds + self.shared_flops / speed.flops_per_second

    def estimate_column_seconds(self, speed: DeviceSpeed) -> float:
        """Estimate the time that each column adds."""
        return self.column_flops / speed.flops_per_second + self.column_bytes / speed.bandwidth

    def estimate_seconds(self, column_count: int, speed: DeviceSpeed) -> float:
        """Estimate the total time of a block of `column_count` columns."""
        return self.estimate_fixed_seconds(speed) + column_count * self.estimate_column_seconds(speed)


MIN_WIDE_FEATURES = 256  # data with fewer features is treated as a plain table
TRIAL_LENGTH_FACTOR = 3  # the ratio between the training work of consecutive trials
MAX_CLASS_SUM_VALUES = 1 << 24  # classes x width, up to which normal equations are independent of the code
_ALLOWS_ZERO = "allows zero"  # numeric settings without this annotation must be positive
NonNegativeInt = Annotated[int, _ALLOWS_ZERO]
NonNegativeFloat = Annotated[float, _ALLOWS_ZERO]
SettingValues = Mapping[str, Any]  # keyed by name within the `head` section


class DataShape(NamedTuple):
    """The properties of the training data that determine a head's defaults and costs."""

    row_count: int
    feature_count: int
    view_count: int = 1
    is_encoded: bool = False  # the features are a backbone's output or user-supplied embeddings
    is_sparse: bool = False
    class_count: int = 0
    has_tags: bool = False

    @property
    def sample_count(self) -> int:
        """The number of (row, view) pairs."""
        return self.row_count * self.view_count

    @property
    def has_few_rows(self) -> bool:
        """Whether there are fewer than four rows per feature."""
        return self.row_count < 4 * self.feature_count

    @property
    def has_many_classes(self) -> bool:
        """Whether the default code has fewer than `class_count - 1` columns."""
        return self.class_count - 1 > MAX_DEFAULT_COLUMNS and not self.has_tags

    @classmethod
    def from_subset(cls, training: DatasetSubset) -> Self:
        """Describe the training rows after preprocessing."""
        preprocessor = training.preprocessor
        schema = training.features.schema
        is_embedding = schema.is_dense_tabular and bool(preprocessor.steps) and not preprocessor.table
        return cls(
            row_count=len(training),
            feature_count=preprocessor.width,
            view_count=len(training.views),
            is_encoded=schema.is_encoded or is_embedding,
            is_sparse=preprocessor.is_sparse,
            class_count=training.class_count,
            has_tags=training.tags is not None,
        )


class InputFormat(NamedTuple):
    """The representation in which a head reads its input."""

    is_sparse: bool | None = False  # None accepts both sparse and dense features
    image_size: int | None = None  # for a head that reads pixels, the side length to which images are resized
    uses_last_layer: bool = False  # reads the last layer of a ResNet-50 instead of the default taps
    is_unscaled: bool = False  # reads numeric features without standardization

    @property
    def is_pixels(self) -> bool:
        """Whether the head reads pixels instead of a backbone's features."""
        return self.image_size is not None


class MemoryEstimate(NamedTuple):
    """The size of the model and the memory to train one block; 0 if unknown before training."""

    model_bytes: float
    block_bytes: float


@dataclass(frozen=True)
class CostModel[Config](ABC):
    """Estimates the time and memory that a configured head needs. Sizes are counted in 4-byte values."""

    config: Config

    @abstractmethod
    def count_working_values(self, feature_count: int) -> float:
        """Return the number of weights and activations that one column adds to a block in training."""

    def count_stored_values(self, feature_count: int) -> int:
        """Return an upper bound on the stored size of one column, or 0 if it is unknown before training."""
        return 0

    def compute_column_costs(self, codebook: Codebook) -> NDArray[np.float64]:
        """Return each column's work and size, relative to a column that trains on all rows."""
        return np.ones(codebook.column_count)

    def compute_column_work(self, targets: Targets, training: DatasetSubset) -> NDArray[np.float64]:
        """Refine `compute_column_costs` for the rows of `training`. A block never starts at a column without work."""
        return self.compute_column_costs(targets.codebook)

    def estimate_workload(self, shape: DataShape) -> Workload | None:
        """Estimate the work of training one block, or return None if it is unknown before training."""
        return None

    def estimate_memory(self, shape: DataShape, codebook: Codebook, block_count: int) -> MemoryEstimate:
        """Estimate the size of the model and the memory to train one of `block_count` blocks."""
        model_bytes = self.compute_column_costs(codebook).sum() * 4 * self.count_stored_values(shape.feature_count)
        # Training holds five values per weight: the weight, its gradient, two optimizer moments and the stored copy.
        return MemoryEstimate(model_bytes, 5 * model_bytes / block_count)

    @property
    def is_pruned(self) -> bool:
        """Whether the model is pruned without ever being fully in memory."""
        return False

    @property
    def has_size_budget(self) -> bool:
        """Whether the model is pruned to a fixed size."""
        return False


@dataclass(frozen=True)
class HeadTrainer[Config](ABC):
    """Trains, finalizes and loads blocks. A subclass defines `train_block`, and `formula` or `load_predictor`."""

    config: Config

    worker_module: ClassVar[str] = "torch"  # workers import it while they wait for the first task
    gpu_fraction: ClassVar[float] = 1  # of one GPU, per actor; 0 for a CPU-only head
    is_single_block: ClassVar[bool] = False  # all columns must train together
    prefers_gpu_per_column: ClassVar[bool] = False  # given enough GPUs, each column gets one regardless of cost
    is_thread_safe: ClassVar[bool] = False  # blocks release the GIL and share no state
    has_lazy_margins: ClassVar[bool] = False  # margins are computed on demand; requires `finalize_blocks`
    formula: ClassVar[Any] = None  # a static `Formula` for the forward pass, if there is one
    serving_packages: ClassVar[Sequence[str]] = ()  # additional requirements of a served model

    @classmethod
    def get_resources(cls, column_count: int, feature_count: int) -> StageResources:
        """Return the worker resources that the training stage needs."""
        task_count = 1 if cls.is_single_block else column_count
        return StageResources(task_count, cls.gpu_fraction, cls.worker_module, not cls.gpu_fraction, cls.is_thread_safe)

    def supports_leave_one_out(self, subset: DatasetSubset) -> bool:
        """Return whether one fit on `subset` also yields each row's margins with its group excluded."""
        return False

    @abstractmethod
    def train_block(self, request: TrainingRequest) -> TrainingResult:
        """Train the heads of the requested columns."""

    def remove_checkpoints(self, request: TrainingRequest) -> None:  # noqa: B027 - most heads write none
        """Remove a block's checkpoints after the block is stored."""

    def finalize_blocks(self, request: FinalizationRequest) -> FinalizationResult | None:
        """Merge or prune all trained blocks, or return None to store them unchanged."""
        return None

    def train_softmax(self, subset: DatasetSubset, class_count: int, seed: int, device: str) -> Predictor:
        """Train the baseline with one output per class, for a config from `HeadConfig.list_softmax_configs`."""
        raise NotImplementedError(f"{type(self.config).__name__} has no softmax baseline")

    @classmethod
    def load_predictor(cls, heads: StoredHeads, device: str) -> Predictor:
        """Load stored heads on `device`: "cpu", "cuda" or "auto"."""
        assert cls.formula
        return create_formula_predictor(cls.formula, heads, device)

    @classmethod
    def recover_settings(cls, read_heads: Callable[[], StoredHeads]) -> SettingValues:
        """Recover the settings that settings.yaml cannot represent from the stored heads."""
        return {}


class ClosedFormTrainer[Config](HeadTrainer[Config]):
    """Solves normal equations for all columns at once, so its work is divided by rows instead of by columns.

    The argument `rows` of its methods is a result of `normalize_row_weights`, or a partition of one.
    """

    is_single_block = True
    has_basis: ClassVar[bool] = False  # the design matrix depends on all training rows, through `create_basis`

    @abstractmethod
    def get_design_width(self, subset: DatasetSubset) -> int:
        """Return the width of the design matrix, or 0 if the fit on `subset` does not sum normal equations."""

    @abstractmethod
    def get_design_settings(self) -> Sequence[float]:
        """Return the settings that determine the design matrix. Fits that differ only in others share their sums."""

    @abstractmethod
    def sum_equations(
        self, targets: Targets, seed: int, basis: NamedArrays | None, rows: DatasetSubset, device: Device
    ) -> NamedArrays:
        """Return the normal equations of `rows`, which add up over partitions."""

    def create_basis(self, seed: int, rows: DatasetSubset, device: Device) -> NamedArrays:
        """Return the arrays that define the design matrix of a fit on `rows`, if `has_basis` is set."""
        raise NotImplementedError

    def compute_left_out_margins(
        self, targets: Targets, seed: int, factors: NamedArrays, rows: DatasetSubset, device: Device
    ) -> NamedArrays:
        """Return the leave-one-out `margins` from a fit's `leave_one_out_factors`. `rows` must be whole groups."""
        raise NotImplementedError


def normalize_row_weights(subset: DatasetSubset, balance: float) -> DatasetSubset:
    """Return `subset` with the weights of `compute_row_weights`. Without weights or `balance`, they stay None."""
    if subset.weights is None and not balance:
        return subset
    return replace(subset, weights=subset.compute_row_weights(balance))


def can_sum_by_class(targets: Targets, width: int) -> bool:
    """Return whether normal equations hold a sum for each class, which serves every code, instead of each column."""
    return not isinstance(targets, TagTargets) and targets.label_count * width <= MAX_CLASS_SUM_VALUES


class ConfigBinding[Component]:
    """A descriptor that attaches a trainer class or a cost model class to a config class.

    On a config it returns the component constructed with that config. On the config class it returns the component
    class, whose class-level members are needed before the data determines the settings, and to load a stored model.
    """

    def __init__(self, component_class: type[Component]) -> None:
        self._component_class: Any = component_class

    @overload
    def __get__(self, config: None, owner: type) -> type[Component]: ...
    @overload
    def __get__(self, config: "HeadConfig", owner: type) -> Component: ...
    def __get__(self, config: "HeadConfig | None", owner: type) -> Any:
        return self._component_class if config is None else self._component_class(config)


class HeadConfig(ABC):
    """A head's settings and input requirements.

    A subclass is a frozen dataclass whose fields are the settings in the `head` section, so an instance is a fully
    resolved head. It must define `name`, `trainer`, `cost_model` and `get_defaults`.
    """

    name: ClassVar[str]
    trainer: ClassVar[ConfigBinding[HeadTrainer[Any]]]
    cost_model: ClassVar[ConfigBinding[CostModel[Any]]]
    input_format: ClassVar[InputFormat] = InputFormat()
    default_code: ClassVar[str] = DEFAULT_CODE
    is_closed_form: ClassVar[bool] = False  # solves least squares, so it can fit a learned code's soft codewords

    # Settings that other stages read. These values apply to heads that do not declare them as fields.
    balance: float = 0  # a row's weight is its class size to the power of -balance
    components: int = 0  # the number of principal components that the head reads; 0 disables the projection
    rescore: bool = False  # whether the decoder's shortlist is rescored by class means

    @classmethod
    @abstractmethod
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        """Return the default value of every setting."""

    @classmethod
    def from_shape(cls, shape: DataShape, **overrides: Any) -> Self:
        """Create the default config for `shape`, with `overrides` applied."""
        return cls(**{**cls.get_defaults(shape), **overrides})

    def get_settings(self) -> dict[str, Any]:
        """Return the value of every setting."""
        return dict(vars(self))

    @classmethod
    def get_setting_types(cls) -> dict[str, Any]:
        """Return the annotated type of every setting."""
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in fields(cast(Any, cls))}

    @classmethod  # noqa: B027 - most heads need only the type and range checks
    def validate_settings(cls, overrides: SettingValues) -> None:
        """Raise `InputError` if the user's settings violate a constraint other than their types and ranges."""

    @classmethod
    def get_identity(cls, settings: SettingValues) -> object:
        """Return plain values that identify the head in a fingerprint."""
        return cls.name, dict(settings)

    @classmethod
    def get_default_decoder(cls, code: str) -> str:
        """Return the name of the default decoder for the code named `code`."""
        return AUTO_DECODER

    @classmethod
    def uses_folds(cls, overrides: SettingValues) -> bool:
        """Return whether the head is cross-validated by default."""
        return True

    def with_tuned_settings(self, read_weights: Callable[[], NamedArrays]) -> Self:
        """Return the config with the settings that a fit tuned for itself, so that a refit repeats them."""
        return self

    @classmethod
    def is_auto_candidate(cls, shape: DataShape) -> bool:
        """Return whether the head is likely to win model selection. A closed-form head is tried regardless."""
        return True

    @classmethod
    def create_first_trial(cls, shape: DataShape, **overrides: Any) -> Self:
        """Return the config that model selection tries first."""
        return cls.from_shape(shape, **overrides)

    def create_next_trial(self, overrides: SettingValues, shape: DataShape) -> Self | None:
        """Return the config to try next, or None if there is none or `overrides` fix the setting to vary."""
        return None

    def describe_trial(self) -> str:
        """Return the head's name and the settings that `create_next_trial` varies."""
        return self.name

    def list_softmax_configs(self, column_count: int) -> Sequence[Self]:
        """Return the configs to try for a baseline of this type with one output per class, if it has one."""
        return ()


def validate_ranges(settings: SettingValues, types: Mapping[str, Any]) -> None:
    """Raise `InputError` unless each numeric setting is finite and positive, or zero where its type allows that."""
    for key, value in settings.items():
        allows_zero = _ALLOWS_ZERO in getattr(types[key], "__metadata__", ())
        if type(value) in (int, float) and not (0 < value < math.inf or (allows_zero and value == 0)):
            raise InputError(f"head.{key} must be {'at least' if allows_zero else 'above'} 0, not {value}")


def get_config_class(name: str) -> type[HeadConfig]:
    """Import and return the config class that `HEADS` registers under `name`."""
    require_choice("head", name, HEADS)
    return cast(type[HeadConfig], pkgutil.resolve_name(HEADS[name]))
