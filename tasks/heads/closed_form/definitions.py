"""The configs, trainers and cost models of the `ridge` and `kernel` heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, override

from codebooks import Codebook
from tasks.heads.base import (
    ClosedFormTrainer,
    ConfigBinding,
    CostModel,
    DataShape,
    HeadConfig,
    MemoryEstimate,
    NonNegativeFloat,
    NonNegativeInt,
    SettingValues,
    Workload,
)
from tasks.heads.datatypes import NamedArrays, TrainingRequest, TrainingResult
from tasks.heads.formulas import build_kernel_forward, build_ridge_forward
from tasks.heads.leave_one_out import can_exclude_groups
from tasks.runtime.executor import Device
from tasks.subsets.subset import DatasetSubset, Targets

DEFAULT_RANDOM_UNITS = 1024
MAX_AUTO_TABLE_ROWS = 5000  # on larger tables, learned features beat random ones
MAX_FIRST_TRIAL_FLOPS = 2e11  # rows x (features + units)^2; above it, the first trial has no random units
MAX_EXACT_SAMPLES = 16_384
DEFAULT_NYSTROM_CENTERS = 10_000


class _RidgeTrainer(ClosedFormTrainer["RidgeConfig"]):
    worker_module = "tasks.heads.closed_form.ridge"
    formula = staticmethod(build_ridge_forward)

    def supports_leave_one_out(self, subset: DatasetSubset) -> bool:
        return can_exclude_groups(subset)

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.closed_form.ridge import train_ridge

        return train_ridge(request, self.config.units, self.config.ridge, self.config.balance)

    def get_design_width(self, subset: DatasetSubset) -> int:
        width = subset.preprocessor.width + self.config.units + 1
        return width if len(subset) * len(subset.views) >= width else 0

    def get_design_settings(self) -> list[float]:
        return [self.config.units]

    def sum_equations(
        self, targets: Targets, seed: int, basis: NamedArrays | None, rows: DatasetSubset, device: Device
    ) -> NamedArrays:
        from tasks.heads.closed_form.ridge import open_problem

        with open_problem(rows, targets, self.config.units, seed, device) as problem:
            return problem.sum_equations()

    def compute_left_out_margins(
        self, targets: Targets, seed: int, factors: NamedArrays, rows: DatasetSubset, device: Device
    ) -> NamedArrays:
        from tasks.heads.closed_form.ridge import compute_left_out_margins, open_problem

        with open_problem(rows, targets, self.config.units, seed, device) as problem:
            return {"margins": compute_left_out_margins(problem, factors)}


class _RidgeCostModel(CostModel["RidgeConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return feature_count + self.config.units

    def count_stored_values(self, feature_count: int) -> int:
        return feature_count + self.config.units + 1

    def estimate_workload(self, shape: DataShape) -> Workload:
        width = shape.feature_count + self.config.units
        matrix_size = min(shape.sample_count, width)
        unit_flops = 2 * shape.sample_count * shape.feature_count * self.config.units
        solver_flops = 3 * shape.sample_count * width * matrix_size + 8 * matrix_size**3
        return Workload(0, 4 * shape.sample_count * width, 0, unit_flops + solver_flops)

    def estimate_memory(self, shape: DataShape, codebook: Codebook, block_count: int) -> MemoryEstimate:
        width = shape.feature_count + self.config.units
        model_bytes = 4.0 * width * codebook.column_count + 2 * shape.feature_count * self.config.units
        return MemoryEstimate(model_bytes, model_bytes + 20 * width * min(shape.sample_count, width))


@dataclass(frozen=True, kw_only=True)
class RidgeConfig(HeadConfig):
    """Ridge regression on the signs, from the features and from random ReLU units."""

    units: NonNegativeInt  # the number of random ReLU units
    ridge: NonNegativeFloat  # the penalty; 0 tunes it by leave-one-out
    balance: NonNegativeFloat

    name = "ridge"
    trainer = ConfigBinding(_RidgeTrainer)
    cost_model = ConfigBinding(_RidgeCostModel)
    is_closed_form = True

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        units = DEFAULT_RANDOM_UNITS
        if shape.has_tags or shape.is_encoded:  # a backbone's features are wide and nearly linearly separable
            units = 0 if shape.has_few_rows else 2 * DEFAULT_RANDOM_UNITS
        return {"units": units, "ridge": 0.0, "balance": 0.0}

    @override
    def with_tuned_settings(self, read_weights: Callable[[], NamedArrays]) -> Self:
        return replace(self, ridge=float(read_weights()["ridge"][0]))

    @classmethod
    @override
    def is_auto_candidate(cls, shape: DataShape) -> bool:
        if shape.has_tags:  # each tag is a column, and only ridge trains all columns in one fit
            return True
        if shape.is_encoded:
            is_small = shape.feature_count < DEFAULT_RANDOM_UNITS and shape.row_count <= 4 * MAX_AUTO_TABLE_ROWS
            return shape.has_many_classes or shape.has_few_rows or is_small
        return shape.row_count <= MAX_AUTO_TABLE_ROWS

    @classmethod
    @override
    def create_first_trial(cls, shape: DataShape, **overrides: Any) -> Self:
        config = cls.from_shape(shape, **overrides)
        is_large = shape.row_count * (shape.feature_count + config.units) ** 2 > MAX_FIRST_TRIAL_FLOPS
        if (is_large or not cls.is_auto_candidate(shape)) and not shape.has_tags:
            return replace(config, units=0)
        return config

    @override
    def create_next_trial(self, overrides: SettingValues, shape: DataShape) -> Self | None:
        if self != self.create_first_trial(shape, **overrides):
            return None
        default = self.from_shape(shape, **overrides)
        if default != self:
            return default
        # If the classes are linearly separable, random units only add variance.
        return replace(self, units=0) if shape.is_encoded and self.units and "units" not in overrides else None

    @override
    def describe_trial(self) -> str:
        return f"{self.name}, {self.units:,} units"


class _KernelTrainer(ClosedFormTrainer["KernelConfig"]):
    worker_module = "tasks.heads.closed_form.kernel"
    has_basis = True
    formula = staticmethod(build_kernel_forward)

    def supports_leave_one_out(self, subset: DatasetSubset) -> bool:
        return self.config.centres >= len(subset) * len(subset.views) and can_exclude_groups(subset)

    def train_block(self, request: TrainingRequest) -> TrainingResult:
        from tasks.heads.closed_form.kernel import train_kernel_ridge

        config = self.config
        return train_kernel_ridge(request, config.centres, config.bandwidth, config.ridge, config.balance)

    def get_design_width(self, subset: DatasetSubset) -> int:
        return self.config.centres if self.config.centres < len(subset) * len(subset.views) else 0

    def get_design_settings(self) -> list[float]:
        return [self.config.centres, self.config.bandwidth]

    def create_basis(self, seed: int, rows: DatasetSubset, device: Device) -> NamedArrays:
        from tasks.heads.closed_form.kernel import create_nystrom_basis

        return create_nystrom_basis(rows, self.config.centres, self.config.bandwidth, seed, device)

    def sum_equations(
        self, targets: Targets, seed: int, basis: NamedArrays | None, rows: DatasetSubset, device: Device
    ) -> NamedArrays:
        from tasks.heads.closed_form.kernel import sum_nystrom_equations

        assert basis is not None
        return sum_nystrom_equations(rows, targets, basis, device)


class _KernelCostModel(CostModel["KernelConfig"]):
    def count_working_values(self, feature_count: int) -> float:
        return self.config.centres

    def estimate_workload(self, shape: DataShape) -> Workload:
        center_count = min(self.config.centres, shape.sample_count)
        cholesky_flops = center_count**3 / 3
        flops = center_count**2 * shape.feature_count + cholesky_flops
        if center_count < shape.sample_count:  # kernel features, whitening, normal equations and their factorization
            flops += 2 * shape.sample_count * center_count * (shape.feature_count + center_count) + cholesky_flops
        return Workload(0, 2 * shape.sample_count * center_count, 0, flops)

    def estimate_memory(self, shape: DataShape, codebook: Codebook, block_count: int) -> MemoryEstimate:
        center_count = min(self.config.centres, shape.sample_count)
        model_bytes = 4.0 * center_count * (shape.feature_count + codebook.column_count)
        matrix_count = 3 if center_count < shape.sample_count else 1
        return MemoryEstimate(model_bytes, model_bytes + 4 * matrix_count * center_count**2)


@dataclass(frozen=True, kw_only=True)
class KernelConfig(HeadConfig):
    """Kernel ridge regression on the signs: exact, or by the Nystrom method with fewer centers than samples."""

    centres: int
    bandwidth: float  # relative to the typical distance between two rows
    ridge: float
    balance: NonNegativeFloat

    name = "kernel"
    trainer = ConfigBinding(_KernelTrainer)
    cost_model = ConfigBinding(_KernelCostModel)
    is_closed_form = True

    @classmethod
    @override
    def get_defaults(cls, shape: DataShape) -> SettingValues:
        is_nearly_linear = shape.is_encoded and shape.has_few_rows  # a wide kernel is best on a few images
        min_ridge = shape.sample_count / 4e6  # keeps the factorization stable in float32
        return {
            "centres": shape.sample_count if shape.sample_count <= MAX_EXACT_SAMPLES else DEFAULT_NYSTROM_CENTERS,
            "bandwidth": 3.0 if is_nearly_linear else 1.0 if shape.is_encoded else 0.5,
            "ridge": float(f"{max(0.001 if is_nearly_linear else 0.01, min_ridge):.1g}"),
            "balance": 0.0,
        }
