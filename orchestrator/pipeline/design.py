"""The design stage: create a codebook for the classes, assign its rows to them, and check that its heads will fit."""

import math
import operator
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from safetensors import SafetensorError

from codebooks import Codebook, InputError, MatrixCodebook
from codebooks.designs.adaptation import remove_added_columns
from codebooks.designs.registry import DEFAULT_CODE, LEARNED_CODE, MAX_LEARNED_CLASSES, resolve_length
from codebooks.graph_codes import TreeCodebook, TrellisCodebook, count_trellis_edges
from codebooks.margin_scoring import LOSSES
from orchestrator.config.experiment import Experiment
from orchestrator.config.sections import ONE_VS_REST, CodeSettings
from orchestrator.pipeline.extension import ParentRun
from orchestrator.pipeline.preparation import PreparedData, StageCache
from orchestrator.pipeline.trainer import Candidate
from orchestrator.runs import Stopwatch
from tasks.heads.base import DataShape, HeadConfig
from tasks.heads.sparse_sizes import choose_tree_width
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.executor import Device, Executor, InProcessExecutor, StageResources
from tasks.storage.codebook_file import compute_codebook_digest, load_codebook, save_codebook
from tasks.storage.files import compute_fingerprint, create_directory
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import DatasetSubset, Split
from tasks.training.blocks import compute_row_digest
from tasks.training.class_statistics import MAX_DISCRIMINANT_WIDTH, MAX_MEAN_VALUES, append_pca, can_fit_discriminants
from tasks.training.code_design import add_code_columns, assign_codewords, learn_codebook
from tasks.training.sums import SUMS_DIRECTORY, SumStore, count_partitions


@dataclass(frozen=True, eq=False)
class Designer:
    """Designs an experiment's codebooks.

    Each is saved in `work_directory` and read back by later attempts, since a search under a time limit may not repeat.
    """

    experiment: Experiment
    work_directory: StoragePath
    parent: ParentRun | None = None
    cache: StageCache = field(default_factory=StageCache)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    executor: Executor = field(default_factory=lambda: InProcessExecutor(Device("cpu")))
    _file_locks: dict[str, threading.Lock] = field(default_factory=dict)
    _sum_lock: threading.Lock = field(default_factory=threading.Lock)

    def plan_codebook(self, class_sizes: Mapping[str, int], shape: DataShape) -> Codebook:
        """Return the experiment's code before its rows are assigned, or a placeholder if it is designed later."""
        code = self.experiment.code
        with self.stopwatch.measure_stage("design"):
            if placeholder := create_placeholder(code, shape, self.experiment.head.spec):
                return placeholder
            if _is_searched_on_worker(code, shape):
                column_count = resolve_length(DEFAULT_CODE, shape.class_count, code.columns)
                return _create_constant_codebook(shape.class_count, column_count, "designed for distance")
            return self._get_draft(code, class_sizes, shape)

    def prefetch_draft(self, class_sizes: Mapping[str, int], shape: DataShape) -> None:
        """Run the search that `plan_codebook` left to a worker, if any. Another thread may prepare the data."""
        if self.executor.is_remote and _is_searched_on_worker(self.experiment.code, shape):
            self._get_draft(self.experiment.code, class_sizes, shape)

    def create_candidate(self, data: PreparedData, code: CodeSettings, head: HeadConfig) -> Candidate:
        """Design `code` for `head`, and give the rows of `data` the preprocessor that the head needs."""
        with self.stopwatch.measure_stage("design"):
            split = self.apply_pca(head, data.split)
            if self.parent:  # Frozen heads need the exact preprocessor that they were trained with.
                split = split.with_preprocessor(self.parent.model.read_preprocessor())
            if code.name == LEARNED_CODE:
                return self._create_learned_candidate(data.split, code, head, split)
            codebook = self._get_draft(code, data.encoded.class_sizes, DataShape.from_subset(data.split.training))
            _require_capacity(codebook, head, split.training.preprocessor.width, self.work_directory)
            if self.parent:
                return self._create_extended_candidate(self.parent, Candidate(codebook, split, head), data)
            if code.assignment == "random":
                permutation = np.random.default_rng(self.experiment.seed).permutation(codebook.class_count)
                codebook = codebook.permute_rows(permutation)
            elif code.assigns_by_similarity(codebook, head.input_format.is_pixels):
                return self._create_assigned_candidate(Candidate(codebook, split, head), code, data.encoded.class_sizes)
            return Candidate(codebook, split, head)

    def apply_pca(self, head: HeadConfig, split: Split) -> Split:
        """Return `split` projected on `head.components` principal components, or on none if that is 0."""

        def project_rows(rows: DatasetSubset, component_count: int, directory: StoragePath) -> Preprocessor:
            with self._file_locks.setdefault(str(directory), threading.Lock()):
                return append_pca(rows, component_count, self._open_store(split), directory)

        if not head.components:
            return split
        preprocessor = project_rows(split.training, head.components, self.work_directory)
        fold_preprocessors = []
        for index, fold in enumerate(split.get_fold_splits() if split.fold_preprocessors else ()):
            count = min(head.components, fold.training.preprocessor.width)
            directory = create_directory(self.work_directory / f"fold-{index}")
            fold_preprocessors.append(project_rows(fold.training, count, directory))
        return split._replace(fold_preprocessors=tuple(fold_preprocessors)).with_preprocessor(preprocessor)

    def _open_store(self, split: Split | None = None) -> SumStore:
        """Return the store for sums over rows of `split`. It uses GPUs only if the heads do."""
        gpu_fraction = math.ceil(self.experiment.head.spec.trainer.gpu_fraction)
        resources = StageResources(0, gpu_fraction, learn_codebook.__module__)
        return SumStore(self.executor, self.work_directory / SUMS_DIRECTORY, resources, split, self._sum_lock)

    def _create_assigned_candidate(
        self, draft: Candidate, code: CodeSettings, class_sizes: Mapping[str, int]
    ) -> Candidate:
        """Assign the draft's codewords by class similarity, without the validation rows that will score them."""
        _, split, head, _ = draft
        folds = split.get_fold_splits() or [split]
        assign_rows = partial(self._assign_rows, draft, code.gamma, list(class_sizes.values()))
        if len(folds) == 1:
            return Candidate(assign_rows(folds[0].training), split, head)
        return Candidate(assign_rows(split.training), split, head, lambda index: assign_rows(folds[index].training))

    def _assign_rows(
        self, draft: Candidate, gamma: float | None, class_sizes: list[int], rows: DatasetSubset
    ) -> Codebook:
        codebook, split, head, _ = draft
        key = compute_fingerprint(compute_codebook_digest(codebook), head.components, compute_row_digest(rows))
        store = self._open_store(split)
        assign = partial(assign_codewords, codebook, rows, class_sizes, gamma, self.experiment.seed, store)
        return self._load_or_create(f"assigned-{key}", assign)

    def _create_extended_candidate(self, parent: ParentRun, draft: Candidate, data: PreparedData) -> Candidate:
        """Add columns to the parent's code, without the validation rows that will score them."""
        placeholder, split, head, _ = draft
        codebook = parent.read_codebook(placeholder.column_count)
        folds = split.get_fold_splits() or [split]
        store = self._open_store(split)

        def add_columns(start: Codebook, rows: DatasetSubset) -> Codebook:
            assert isinstance(start, MatrixCodebook)
            extend = partial(add_code_columns, start, rows, placeholder.column_count, self.experiment.seed, store)
            key = compute_fingerprint(compute_codebook_digest(start), compute_row_digest(rows))
            return self._load_or_create(f"extended-{key}", extend)

        def get_fold_codebook(index: int) -> Codebook:
            """Repeat the parent's design too, because every fold influenced it."""
            rows = folds[index].training
            original: Codebook = remove_added_columns(codebook)
            if parent.metrics["code"] == LEARNED_CODE:
                fold = data.split.get_fold_splits()[index]
                is_soft = codebook.soft_matrix is not None
                learned = self._learn_codebook(self._open_store(data.split), fold, original.column_count, is_soft)
                return add_columns(learned, rows)
            code = parent.read_code_settings()
            if code.assigns_by_similarity(original, head.input_format.is_pixels):
                unassigned = original.permute_rows(np.lexsort(original.matrix.T))
                sizes = list(data.encoded.class_sizes.values())
                original = self._assign_rows(draft._replace(codebook=unassigned), code.gamma, sizes, rows)
            return add_columns(original, rows)

        if len(folds) == 1:
            return Candidate(add_columns(codebook, folds[0].training), split, head)
        return Candidate(add_columns(codebook, split.training), split, head, get_fold_codebook)

    def _get_draft(self, code: CodeSettings, class_sizes: Mapping[str, int], shape: DataShape) -> Codebook:
        width_suffix = f"-{code.width}" if code.width else ""  # A run may try several widths.
        name = f"codebook-{compute_fingerprint(list(class_sizes))}{width_suffix}"
        key = (code, tuple(class_sizes.values()), self.experiment.seed, shape)
        create: Callable[[], Codebook] = partial(create_draft, *key, self.parent)
        if _is_searched_on_worker(code, shape):
            search = partial(code.create_codebook, len(class_sizes), None, self.experiment.seed)
            create = partial(self._open_store().call_on_worker, search)
        return self._load_or_create(name, partial(self.cache.get_or_compute, key, operator.call, create))

    def _create_learned_candidate(
        self, split: Split, code: CodeSettings, head: HeadConfig, head_split: Split
    ) -> Candidate:
        """Learn the code on `split`, which has no principal components. The head trains on `head_split`."""
        _require_learnable(code, DataShape.from_subset(split.training), type(head))
        # Soft codewords help only if the decoder is fitted to the margins that they produce.
        is_soft = head.is_closed_form and self.experiment.decoder not in LOSSES and "validation" in split.held_out
        folds = split.get_fold_splits() or [split]
        learn_code = partial(self._learn_codebook, self._open_store(split))
        first = learn_code(folds[0], code.columns, is_soft)
        _require_capacity(first, head, head_split.training.preprocessor.width, self.work_directory)
        if len(folds) == 1:
            return Candidate(first, head_split, head)

        def get_fold_codebook(index: int) -> Codebook:
            return learn_code(folds[index], first.column_count, is_soft) if index else first

        final = learn_code(split.get_final_split(), first.column_count, is_soft)
        return Candidate(final, head_split, head, get_fold_codebook)

    def _learn_codebook(self, store: SumStore, split: Split, column_count: int | None, is_soft: bool) -> MatrixCodebook:
        """Learn a code from the split's training rows only, so that its validation rows can score it."""
        training = split.training
        # Linear discriminants predict the best length only for features in which classes are nearly linearly separable.
        validation = split.held_out.get("validation") if DataShape.from_subset(training).is_encoded else None
        name = f"learned-{compute_fingerprint(compute_row_digest(training), column_count)}"
        learn = partial(learn_codebook, training, validation, column_count, self.experiment.seed, store)
        codebook = self._load_or_create(name, learn)
        assert isinstance(codebook, MatrixCodebook)
        return codebook if is_soft else replace(codebook, soft_matrix=None)

    def _load_or_create(self, name: str, create_codebook: Callable[[], Codebook]) -> Codebook:
        """Return the stored codebook `name`. If there is none, one thread creates it while the others wait."""
        path = create_directory(self.work_directory) / f"{name}.safetensors"
        with self._file_locks.setdefault(name, threading.Lock()):
            with suppress(FileNotFoundError, SafetensorError):
                return load_codebook(path)
            codebook = create_codebook()
            save_codebook(codebook, path)
            return codebook


def create_draft(
    code: CodeSettings, class_sizes: tuple[int, ...], seed: int, shape: DataShape, parent: ParentRun | None
) -> Codebook:
    """Design a code from the class sizes alone, before its rows are assigned. An extension gets a placeholder."""
    if parent:
        column_count = code.columns or 0
        method = f"{parent.read_codebook(column_count).method}, with added columns"
        return _create_constant_codebook(len(class_sizes), column_count, method)
    if shape.has_tags and code.name == ONE_VS_REST:  # A tree of depth 1 is the same code, without a matrix.
        return TreeCodebook(np.arange(len(class_sizes)), len(class_sizes))
    if code.name == TreeCodebook.name and shape.is_sparse and not (code.width or code.columns):
        code = replace(code, width=choose_tree_width(shape, sum(class_sizes)))
    return code.create_codebook(len(class_sizes), list(class_sizes), seed)


def create_placeholder(code: CodeSettings, shape: DataShape, head_class: type[HeadConfig]) -> Codebook | None:
    """Return a codebook of the expected size for the plan if the code may be learned, else None."""
    if code.name == LEARNED_CODE:
        _require_learnable(code, shape, head_class)
    elif not has_code_choice(code, shape, head_class):
        return None
    column_count = min(resolve_length(DEFAULT_CODE, shape.class_count, code.columns), shape.class_count - 1)
    method = "learned from the data" + ("" if code.name == LEARNED_CODE else " or designed for distance")
    if shape.is_encoded and not code.columns:
        method += "; validation may select another length"
    return _create_constant_codebook(shape.class_count, column_count, method)


def _create_constant_codebook(class_count: int, column_count: int, method: str) -> MatrixCodebook:
    return MatrixCodebook(np.broadcast_to(np.int8(1), (class_count, column_count)), 0, method)


def _is_searched_on_worker(code: CodeSettings, shape: DataShape) -> bool:
    """Return whether the code is the default one, whose search takes seconds with many classes, in a large run."""
    is_plain = code.name == DEFAULT_CODE and not (code.grow or code.extend or code.get_specified_options())
    return is_plain and shape.has_many_classes and count_partitions(shape.row_count, shape.feature_count) > 1


def has_code_choice(code: CodeSettings, shape: DataShape, head_class: type[HeadConfig]) -> bool:
    """Return whether `auto` chooses between a learned code and one designed for distance."""
    return code.may_be_learned(shape.class_count) and _can_learn_code(shape, head_class)


def _can_learn_code(shape: DataShape, head_class: type[HeadConfig]) -> bool:
    if shape.is_sparse or shape.has_tags or head_class.trainer.has_lazy_margins or head_class.input_format.is_pixels:
        return False
    return can_fit_discriminants(shape.feature_count, shape.class_count) and shape.class_count <= MAX_LEARNED_CLASSES


def _require_learnable(code: CodeSettings, shape: DataShape, head_class: type[HeadConfig]) -> None:
    if not _can_learn_code(shape, head_class):
        raise InputError(
            f"`code.name={LEARNED_CODE}` requires a head that reads dense features, "
            f"at most {MAX_DISCRIMINANT_WIDTH:,} features, at most {MAX_LEARNED_CLASSES:,} classes, "
            f"and at most {MAX_MEAN_VALUES:,} classes x features."
        )
    if (code.columns or 0) >= shape.class_count:
        raise InputError(
            f"A learned code for {shape.class_count:,} classes has at most {shape.class_count - 1:,} columns, "
            f"but `code.columns` is {code.columns:,}."
        )


def compute_column_capacity(head: HeadConfig, feature_count: int, directory: StoragePath) -> tuple[float, str]:
    """Return the maximum number of columns whose weights fit, and a description of the limiting resource.

    The blocks and the model are on disk at the same time. The whole model is in memory, unless it is pruned first.
    """
    free_bytes = {"disk": math.inf}
    if isinstance(directory, Path):
        free_bytes["disk"] = shutil.disk_usage(directory).free / (1 if head.cost_model.is_pruned else 3)
    if not head.cost_model.is_pruned:
        free_bytes["memory"] = 0.8 * psutil.virtual_memory().total
    resource = min(free_bytes, key=free_bytes.__getitem__)
    column_bytes = 4 * head.cost_model.count_stored_values(feature_count)
    max_columns = free_bytes[resource] / column_bytes if column_bytes else math.inf
    return max_columns, f"{resource} has room for {free_bytes[resource] / 1e9:,.1f} GB"


def _require_capacity(codebook: Codebook, head: HeadConfig, feature_count: int, directory: StoragePath) -> None:
    max_columns, limit = compute_column_capacity(head, feature_count, directory)
    total_cost = head.cost_model.compute_column_costs(codebook).sum()
    if total_cost <= max_columns:
        return
    column_bytes = 4 * head.cost_model.count_stored_values(feature_count)
    if limit.startswith("disk") and max_columns < math.log2(codebook.class_count):  # No code is short enough.
        raise InputError(
            f"Disk full: the weights may take {total_cost * column_bytes / 1e6:,.1f} MB in {directory}, but the "
            f"{limit}. Free space, or set `out`."
        )
    advice = f"Use at most {int(max_columns):,} columns"
    if isinstance(codebook, TrellisCodebook):
        edge_counts = {width: count_trellis_edges(codebook.class_count, width) for width in range(2, codebook.width)}
        widths = [width for width, count in edge_counts.items() if count <= max_columns]
        advice = f"Use `code.width={widths[-1]}`" if widths else "Use `code.name=tree`"
    gigabytes = total_cost * column_bytes / 1e9
    raise InputError(
        f"The weights of {codebook.column_count:,} columns may take {gigabytes:,.1f} GB, but {limit}. {advice}."
    )
