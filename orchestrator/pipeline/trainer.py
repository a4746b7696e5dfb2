"""The train and decode stages: decide which fits a candidate needs, train their blocks, and evaluate them."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from codebooks import Codebook, InputError, MatrixCodebook
from codebooks.arrays import Doubles
from codebooks.decoding.decoder import AUTO_DECODER
from codebooks.decoding.fitted import FITTED_DECODER
from codebooks.designs.registry import LEARNED_METHOD
from orchestrator.config.experiment import Experiment
from orchestrator.runs import Stopwatch
from tasks.heads.base import NOMINAL_CORE, ClosedFormTrainer, DataShape, HeadConfig
from tasks.metrics.decision_rule import DecisionRule
from tasks.metrics.records import HeadTrial
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.runtime.progress import ProgressBar
from tasks.storage.codebook_file import compute_codebook_digest
from tasks.storage.files import compute_fingerprint, create_directory
from tasks.storage.paths import StoragePath
from tasks.subsets.subset import SparseRowCache, Split, build_targets
from tasks.training import blocks, closed_form
from tasks.training.blocks import BlockTask, FrozenHeads, TrainedBlock, TrainedSplit
from tasks.training.calibration import CrossFit
from tasks.training.evaluator import EvaluationResult, Evaluator, ModelFits
from tasks.training.losses import monitor_losses
from tasks.training.margins import HeldOutRows
from tasks.training.sums import SUMS_DIRECTORY, SumStore

TRIAL_ROWS = 800  # validation rows on which candidates are compared
MAX_FITTED_COLUMNS = 2048  # The `fitted` decoder factorizes a matrix of columns x columns.
# `fitted` gains little on a full-length code, so `auto` tries it there only with this many validation rows, and only if
# the extra fit that closed-form heads need for it is estimated at no more than this many seconds.
MIN_FULL_LENGTH_ROWS = 1000
MAX_FULL_LENGTH_SECONDS = 10


class Candidate(NamedTuple):
    """A head and a code that are ready to train."""

    codebook: Codebook
    split: Split  # with the head's preprocessor
    head: HeadConfig
    # Learns, on demand, a codebook without the fold at an index. None if no validation row influenced `codebook`.
    get_fold_codebook: Callable[[int], Codebook] | None = None


class FitRequest(NamedTuple):
    """A request to train all columns of a codebook on one split."""

    codebook: Codebook
    split: Split
    with_training_margins: bool = False  # as in `BlockTask`
    parent_split: Split | None = None  # that `split` was derived from. Closed-form fits share the sums of its folds.


@dataclass(frozen=True, eq=False)
class Trainer:
    """Trains and evaluates candidates. It reuses every block that this attempt or an earlier one has trained."""

    experiment: Experiment
    executor: Executor
    work_directory: StoragePath
    class_names: list[str]
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    frozen: Mapping[range, FrozenHeads] = field(default_factory=dict)  # columns that the final fit does not train
    label_names: Sequence[str] = ()  # of `class_names`, or empty
    # Caches, keyed by the name of a fit's directory.
    _trained_blocks: dict[str, list[TrainedBlock]] = field(default_factory=dict)
    _trials: dict[str, HeadTrial] = field(default_factory=dict)
    _cross_fits: dict[str, CrossFit] = field(default_factory=dict)
    _sum_lock: threading.Lock = field(default_factory=threading.Lock)

    def run_trial(self, candidate: Candidate) -> HeadTrial:
        """Score a candidate on enough validation rows to compare it with another."""
        key = _get_fit_name(candidate.head, FitRequest(candidate.codebook, candidate.split))
        if key not in self._trials:
            self._trials[key] = self._train_and_score_trial(candidate)
        return self._trials[key]

    def fit_model(self, candidate: Candidate) -> EvaluationResult:
        """Train the candidate's folds and final heads, then calibrate and score them."""
        split = candidate.split
        decoder = str(self.experiment.decoder)
        tries_fitted = self._should_try_fitted_decoder(candidate)
        # With several folds, `fitted` may require fits that no other decoder needs, so a trial selects the decoder.
        needs_extra_fits = candidate.get_fold_codebook or not self.needs_fold_fits(split, candidate.head)
        if decoder == AUTO_DECODER and tries_fitted and needs_extra_fits and len(split.get_fold_splits()) > 1:
            decoder = self.run_trial(candidate)["decoder"]
            tries_fitted = decoder == FITTED_DECODER
        with self.stopwatch.measure_stage("train"):
            fits = self._train_model_fits(candidate, tries_fitted)
        with self.stopwatch.measure_stage("decode"):
            compare_decoders = self.experiment.compare_decoders and split.training.tags is None
            return self._create_evaluator(candidate, tries_fitted, decoder).evaluate_model(fits, compare_decoders)

    def calibrate_validation_rows(self, candidate: Candidate) -> tuple[HeldOutRows, DecisionRule]:
        """Return the held-out margins of the validation rows and their decision rule, without training final heads."""
        tries_fitted = self.experiment.decoder == FITTED_DECODER and self._should_try_fitted_decoder(candidate)
        fits = self.train_fits(candidate.head, self._list_validation_fits(candidate, candidate.split, tries_fitted))
        return self._create_evaluator(candidate, tries_fitted).calibrate_validation_rows(fits)

    def needs_fold_fits(self, split: Split, head: HeadConfig) -> bool:
        """Return whether each fold takes its own fit. It always does if the user set `data.folds`."""
        if split.folds is None:
            return False
        if split.fold_preprocessors:  # Leaving a row out would not remove its label from the other rows' features.
            return True
        return bool(self.experiment.data.folds) or not head.trainer.supports_leave_one_out(split.training)

    def train_fits(
        self, head: HeadConfig, folds: Sequence[FitRequest], final: FitRequest | None = None
    ) -> list[TrainedSplit]:
        """Train the missing blocks of all requests in one stage, and return the fits in order, `final` last."""
        requests = [(_get_fit_name(head, request), request) for request in ([*folds, final] if final else folds)]
        missing = {name: request for name, request in requests if name not in self._trained_blocks}
        if missing:
            self._train_blocks(head, missing, final)
        return [TrainedSplit(request.codebook, request.split, self._trained_blocks[name]) for name, request in requests]

    def _train_and_score_trial(self, candidate: Candidate) -> HeadTrial:
        trial_split = candidate.split.limit_folds(TRIAL_ROWS)
        tries_fitted = self._should_try_fitted_decoder(candidate)
        if self.experiment.decoder == AUTO_DECODER and _is_full_length(candidate.codebook):
            tries_fitted &= candidate.head.is_closed_form  # Other heads try it only once they are selected.
        with self.stopwatch.measure_stage("train"):
            requests = self._list_validation_fits(candidate, trial_split, tries_fitted)
            if requests[0].split is trial_split:  # A single fit suffices, and it can serve as the final fit too.
                fits = self.train_fits(candidate.head, [], requests[0]._replace(split=candidate.split))
                row_filter = trial_split.held_out["validation"].row_indices
            else:
                fits = self.train_fits(candidate.head, requests)
                candidate = candidate._replace(split=trial_split)
                row_filter = None
        with self.stopwatch.measure_stage("decode"):
            return self._create_evaluator(candidate, tries_fitted).score_trial(fits, row_filter)

    def _train_model_fits(self, candidate: Candidate, tries_fitted: bool) -> ModelFits:
        codebook, split, head, get_fold_codebook = candidate
        requests = self._list_validation_fits(candidate, split, tries_fitted)
        if requests[0].split is split:
            [final] = self.train_fits(head, [], requests[0])
            return ModelFits(final, [], [final])
        uses_leave_one_out = requests[0].with_training_margins
        with_margins = uses_leave_one_out and bool(get_fold_codebook)
        final_request = FitRequest(codebook, split.get_final_split(), with_margins, split)
        if uses_leave_one_out and not get_fold_codebook:
            # The decoder is fitted on the folds' margins, so the final heads must use the folds' tuned settings.
            folds = self.train_fits(head, requests)
            [final] = self.train_fits(head.with_tuned_settings(folds[0].blocks[0].read_weights), [], final_request)
            return ModelFits(final, folds, folds)
        if self.experiment.compute.columns_per_actor:  # Only the final fit's blocks get an actor each.
            self.train_fits(head, requests)
        *folds, final = self.train_fits(head, requests, final_request)
        if not (tries_fitted and get_fold_codebook):
            return ModelFits(final, folds, folds)
        # The folds used other codebooks, so their margins cannot fit the final heads' decoder.
        if uses_leave_one_out:
            return ModelFits(final, folds, [final])
        decoder_requests = [FitRequest(codebook, fold, parent_split=split) for fold in split.get_fold_splits()]
        return ModelFits(final, folds, self.train_fits(head, decoder_requests))

    def _list_validation_fits(self, candidate: Candidate, split: Split, tries_fitted: bool) -> list[FitRequest]:
        """Return one request for each fold of `split`, or a single one for `split` itself if that suffices."""
        codebook, _, head, get_fold_codebook = candidate
        with_margins = tries_fitted and head.trainer.supports_leave_one_out(split.training)
        if split.folds is None or not (tries_fitted or get_fold_codebook or self.needs_fold_fits(split, head)):
            return [FitRequest(codebook, split, with_margins)]
        return [
            FitRequest(get_fold_codebook(index) if get_fold_codebook else codebook, fold, with_margins, candidate.split)
            for index, fold in enumerate(split.get_fold_splits())
        ]

    def _should_try_fitted_decoder(self, candidate: Candidate) -> bool:
        """Return whether the `fitted` decoder was requested, or is worth trying for `auto`."""
        codebook, split, head, _ = candidate
        validation_count = len(split.held_out.get("validation", ()))
        is_short_matrix = isinstance(codebook, MatrixCodebook) and codebook.column_count <= MAX_FITTED_COLUMNS
        is_dense_single_label = not head.trainer.has_lazy_margins and split.training.tags is None
        is_supported = is_short_matrix and is_dense_single_label and validation_count > 0
        if self.experiment.decoder == FITTED_DECODER:
            if not is_supported:
                raise InputError(
                    f"`decoder={FITTED_DECODER}` requires validation rows, dense heads, single-label data and a matrix "
                    f"code of at most {MAX_FITTED_COLUMNS:,} columns."
                )
            return True
        if self.experiment.decoder != AUTO_DECODER or not is_supported or codebook.column_count == 1:
            return False
        if not _is_full_length(codebook):
            return True
        if validation_count < MIN_FULL_LENGTH_ROWS:
            return False
        shape = DataShape.from_subset(split.training)
        workload = head.cost_model.estimate_workload(shape)
        if not (workload and head.trainer.supports_leave_one_out(split.training)):
            return True
        budget = math.inf if self.experiment.budget is None else self.experiment.budget
        extra_seconds = workload.estimate_seconds(codebook.column_count, NOMINAL_CORE)
        return not shape.has_few_rows and extra_seconds <= min(budget, MAX_FULL_LENGTH_SECONDS)

    def _train_blocks(self, head: HeadConfig, requests: dict[str, FitRequest], final: FitRequest | None) -> None:
        codebook, split, _, parent_split = next(iter(requests.values()))  # All have the same code length and parent.
        resources = head.trainer.get_resources(codebook.column_count, split.training.preprocessor.width)
        self.executor.prepare_stage(resources._replace(max_tasks=resources.max_tasks * len(requests)))
        actor_per_task = bool(self.experiment.compute.columns_per_actor and final)
        if actor_per_task and head.trainer.is_single_block:
            logger.warning(f"{head.name} heads train as a single block, so `compute.columns_per_actor` has no effect.")
        slot_count = math.ceil(self.executor.partition_count / len(requests))
        trained = {name: TrainedBlock.find_all(create_directory(self.work_directory / name)) for name in requests}
        tasks = []
        row_cache = SparseRowCache()
        work = {}  # of each column, by the name of its fit
        for name, request in requests.items():
            fit_tasks, work[name] = self._plan_tasks(head, name, request, trained[name], slot_count, request is final)
            tasks += [replace(task, row_cache=row_cache) for task in fit_tasks]
        total_count = codebook.column_count * len(requests)
        missing_count = sum(len(task.targets.columns) for task in tasks)
        if missing_count < total_count:
            logger.info(f"resuming: {total_count - missing_count:,} of {total_count:,} columns are already trained")
        if isinstance(head.trainer, ClosedFormTrainer):
            directory = self.work_directory / SUMS_DIRECTORY
            store = SumStore(self.executor, directory, resources, parent_split, self._sum_lock)
            results = closed_form.run_blocks(closed_form.add_sums(tasks, store), store)
        else:
            results = self.executor.run_tasks(tasks, actor_per_task)
        total_work = sum(work[task.directory.name][task.targets.columns].sum() for task in tasks)
        finished_work = 0.0
        unit = "work units" if head.input_format.is_sparse else "columns"
        fold_names = [name for name, request in requests.items() if request is not final]
        with (
            ProgressBar("train" if final else f"try {head.name}", round(total_work), unit) as progress,
            monitor_losses(progress, tasks, fold_names) as losses,
        ):
            for block in results:
                losses.record_block(block)
                finished_work += work[block.directory.name][block.start : block.stop].sum()
                progress.update(min(round(finished_work), round(total_work)) - progress.n)
                trained[block.directory.name].append(block)
        for name, fit_blocks in trained.items():
            self._trained_blocks[name] = sorted(fit_blocks, key=lambda block: block.start)

    def _plan_tasks(
        self,
        head: HeadConfig,
        name: str,
        request: FitRequest,
        trained: list[TrainedBlock],
        slot_count: int,
        is_final: bool,
    ) -> tuple[list[BlockTask], Doubles]:
        """Return the tasks for the columns of one fit that `trained` does not cover, and the work of each column."""
        codebook, split, with_margins, _ = request
        frozen = self.frozen if is_final else {}
        finished = {range(block.start, block.stop) for block in trained}
        excluded = sorted(finished | set(frozen), key=lambda columns: columns.start)
        block_size = self.experiment.compute.columns_per_actor
        width = split.training.preprocessor.width
        targets = build_targets(codebook, split.training)
        work = head.cost_model.compute_column_work(targets, split.training)
        planned = blocks.plan_head_blocks(
            head, codebook, width, self.executor, block_size, excluded, len(split.training), slot_count, work
        )
        planned += [columns for columns in frozen if columns not in finished]
        directory = self.work_directory / name
        task_split = split if head.is_closed_form else split.without_keys()  # Leave-one-out margins need the groups.
        task = BlockTask(targets, task_split, head, self.experiment.seed, directory, None, with_margins)
        tasks = [
            replace(task, targets=replace(targets, columns=columns), frozen=frozen.get(columns)) for columns in planned
        ]
        return tasks, work

    def _create_evaluator(self, candidate: Candidate, tries_fitted: bool, decoder: str | None = None) -> Evaluator:
        codebook, split, head, _ = candidate
        decoder = decoder or str(self.experiment.decoder)
        arguments = (codebook, split, head, decoder, self.class_names, tries_fitted, self._cross_fits, self.executor)
        return Evaluator(*arguments, label_names=self.label_names)


def _is_full_length(codebook: Codebook) -> bool:
    """Return whether the code was designed for distance, with enough columns to treat all classes alike."""
    return codebook.column_count >= codebook.class_count - 1 and codebook.method != LEARNED_METHOD


def _get_fit_name(head: HeadConfig, request: FitRequest) -> str:
    """Return the name of the directory that holds the fit's blocks."""
    parts = [*request.split.held_out, *([blocks.TRAINING_PART] if request.with_training_margins else [])]
    head_identity = head.get_identity(head.get_settings())
    row_digest = blocks.compute_row_digest(request.split.training)
    if request.split.training.preprocessor.depends_on_labels:
        parts.append("grouped target encoding")  # Blocks that an older version left were trained on other features.
    return compute_fingerprint(compute_codebook_digest(request.codebook), head_identity, row_digest, parts)
