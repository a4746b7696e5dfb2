"""The baselines stage. Like the heads, baselines are tuned on the validation rows and then fit all training rows.

Closed forms always run. The other baselines share a budget of estimated seconds, which determines the settings that are
tried before any of them runs. So the results do not depend on the clock, and the fits can run beside the heads'.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from codebooks import Codebook
from codebooks.errors import format_items
from orchestrator.config.experiment import BASELINE_TIME_RATIO
from orchestrator.pipeline.concurrency import ThreadGroup, preview_stage
from orchestrator.pipeline.design import Designer
from orchestrator.pipeline.model_selection import ModelSelection
from orchestrator.pipeline.preparation import PreparedData, StageCache
from orchestrator.pipeline.trainer import TRIAL_ROWS, Trainer
from tasks.heads.base import DataShape, HeadConfig, get_nominal_speed
from tasks.metrics.analysis import compute_paired_difference
from tasks.metrics.records import BaselineScores, TrialRecords
from tasks.metrics.scored_rows import compute_hits
from tasks.runtime.executor import Executor, StageResources
from tasks.runtime.logs import logger
from tasks.runtime.progress import ProgressBar
from tasks.subsets.subset import Split
from tasks.training.baselines import BaselineTask, BaselineTrial, Lda, list_baselines
from tasks.training.evaluator import EvaluationResult

TORCH_IMPORT_SECONDS = 3
RUN_OVERHEAD_SECONDS = 1  # of a run's design and decoding
UNKNOWN_FIT_SECONDS = 3  # of a head that has no cost model


class _BaselinePlan(NamedTuple):
    budget: float
    baselines: list[list[BaselineTask]]  # the variants to try, for each baseline that runs
    skipped: list[str]


@dataclass(frozen=True, eq=False)
class BaselineRunner:
    """Tunes the baselines of one run, on Ray in `threads`, and compares them with its model."""

    trainer: Trainer
    data: PreparedData
    selection: ModelSelection
    cache: StageCache
    threads: ThreadGroup

    def start_fits(self, designer: Designer) -> None:
        """Start the fits beside those of the heads, if the run has baselines and its code length is already known."""
        is_requested = self.trainer.experiment.baselines and "validation" in self.data.split.held_out
        if is_requested and self.trainer.executor.is_remote and not self.selection.searches_width:
            candidate = designer.create_candidate(self.data, self.selection.code, self.selection.head)
            self._start_threads(self._plan_baselines(candidate.codebook, candidate.split))

    def compare_baselines(self, evaluation: EvaluationResult) -> TrialRecords:
        """Run or wait for the remaining fits, and compare each baseline with `evaluation`."""
        if "validation" not in self.data.split.held_out:
            logger.warning("Skipping the baselines: there are no validation rows to tune them on.")
            return TrialRecords(baselines={})
        plan = self._plan_baselines(evaluation.codebook, evaluation.split)
        if self.trainer.executor.is_remote and self.selection.searches_width:
            self._start_threads(plan)
        self.threads.join_threads()
        scores = {}
        for variants in plan.baselines:
            tuner = self._create_tuner(variants)
            scores[variants[0].name] = tuner.score_variant(tuner.fit_best_variant(self.trainer.executor), evaluation)
        if plan.skipped:
            names = format_items(plan.skipped)
            logger.info(f"Skipped {names}, which would exceed {plan.budget:,.0f} s. Raise `baseline_seconds`.")
        return TrialRecords(baselines=scores, baselines_skipped=plan.skipped)

    def _start_threads(self, plan: _BaselinePlan) -> None:
        """Fill the tuners' caches. If a thread fails, `compare_baselines` repeats the fit and raises the error."""
        for variants in plan.baselines:
            self.threads.start_thread(self._create_tuner(variants).fit_best_variant)

    def _create_tuner(self, variants: Sequence[BaselineTask]) -> "_BaselineTuner":
        experiment = self.trainer.experiment
        # A sweep's runs with the same rows and seed share the fits of a baseline.
        key = (self.data.split.training, experiment.seed, experiment.code.extend, variants[0].key)
        trials = self.cache.get_or_compute(key, dict[str, BaselineTrial])
        lock = self.cache.get_or_compute(key, threading.Lock)
        gpu_fraction = self.selection.head.trainer.gpu_fraction if variants[0].needs_torch else 0
        return _BaselineTuner(variants, gpu_fraction, trials, lock)

    def _plan_baselines(self, codebook: Codebook, pca_split: Split) -> _BaselinePlan:
        """Give each baseline its first variant if that fits in the budget, and more within an equal share of it."""
        experiment = self.trainer.experiment
        head = self.selection.head
        view = preview_stage(self.trainer.executor, head.trainer.gpu_fraction)
        budget = experiment.baseline_seconds
        if budget is None:
            budget = BASELINE_TIME_RATIO * self._estimate_run_seconds(codebook, view.on_gpu)
        split = self.data.split
        baselines = list_baselines(head, codebook, split, pca_split, experiment.seed, self.trainer.work_directory)
        plan = _BaselinePlan(budget, [], [])
        remaining_seconds = budget
        for index, variants in enumerate(baselines):
            imports_torch = variants[0].needs_torch and not any(other[0].needs_torch for other in plan.baselines)
            estimate = partial(_estimate_cumulative_seconds, on_gpu=view.on_gpu, imports_torch=imports_torch)
            if estimate(variants[:1])[0] > remaining_seconds:
                variants = [variant.limit_hidden_units() for variant in variants]
            seconds = estimate(variants)
            if seconds[0] > remaining_seconds:
                plan.skipped.append(variants[0].name)
                continue
            variant_count = max(1, sum(total <= remaining_seconds / (len(baselines) - index) for total in seconds))
            plan.baselines.append(variants[:variant_count])
            remaining_seconds -= seconds[variant_count - 1]
        return plan

    def _estimate_run_seconds(self, codebook: Codebook, on_gpu: bool) -> float:
        """Estimate the time of the run's trials and of its model's fits, on one nominal device."""
        split = self.data.split
        shape = DataShape.from_subset(split.training)

        def estimate_head_seconds(head: HeadConfig, fold_count: int) -> float:
            workload = head.cost_model.estimate_workload(shape)
            speed = get_nominal_speed(on_gpu and bool(head.trainer.gpu_fraction))
            seconds = workload.estimate_seconds(codebook.column_count, speed) if workload else UNKNOWN_FIT_SECONDS
            return seconds * (fold_count if self.trainer.needs_fold_fits(split, head) else 1)

        trial_fold_count = len(split.limit_folds(TRIAL_ROWS).get_fold_splits())
        trial_seconds = sum(estimate_head_seconds(head, trial_fold_count) for head in self.selection.tried_heads)
        model_seconds = estimate_head_seconds(self.selection.head, 1 + len(split.get_fold_splits()))
        return RUN_OVERHEAD_SECONDS + trial_seconds + model_seconds


def _estimate_cumulative_seconds(variants: Sequence[BaselineTask], on_gpu: bool, imports_torch: bool) -> list[float]:
    """Estimate the time to tune a baseline on its first 1, 2, ... `variants`, and to score one of them."""
    first = variants[0]
    speed = get_nominal_speed(first.needs_torch and on_gpu)
    tuning_keys = {task.key for task in _list_tuning_fits([first])}
    seconds = sum(task.estimate_seconds(speed) for task in _list_scoring_fits(first) if task.key not in tuning_keys)
    seconds += imports_torch * TORCH_IMPORT_SECONDS
    totals = []
    for variant in variants:
        seconds += sum(task.estimate_seconds(speed) for task in _list_tuning_fits([variant]))
        totals.append(seconds)
    return totals


@dataclass(frozen=True, eq=False)
class _BaselineTuner:
    variants: Sequence[BaselineTask]  # of one baseline
    gpu_fraction: float
    trials: dict[str, BaselineTrial]  # by task key
    lock: threading.Lock  # held while fits for `trials` run, so that each runs once

    def fit_best_variant(self, executor: Executor) -> BaselineTask:
        """Tune the baseline, run the fits that score its best variant, and return that variant."""
        with self.lock:
            if isinstance(self.variants[0].classifier, Lda):
                best = self._tune_lda(executor)
            elif len(self.variants) > 1:
                self._run_fits(_list_tuning_fits(self.variants), executor)
                best = min(self.variants, key=self._compute_log_loss)
            else:
                best = self.variants[0]
            self._run_fits([*_list_scoring_fits(best), *_list_validation_fits(best)], executor)
            return best

    def score_variant(self, variant: BaselineTask, evaluation: EvaluationResult) -> BaselineScores:
        """Score a fitted `variant` on the same rows as `evaluation`, and compute their paired difference."""
        part = variant.split.scored_on
        scoring_fits = _list_scoring_fits(variant)
        validation_fits = _list_validation_fits(variant)
        hits = ~np.isin(variant.split.held_out[part].row_indices, self._list_errors(scoring_fits, part))
        model_hits = compute_hits(evaluation.scored_rows.filter(pc.field("is_test") == (part == "test")))
        lead, lead_error = compute_paired_difference(model_hits, hits)
        validation_count = sum(len(task.split.held_out["validation"]) for task in validation_fits)
        return BaselineScores(
            accuracy=float(hits.mean()),
            validation_accuracy=1 - len(self._list_errors(validation_fits, "validation")) / validation_count,
            lead=lead,
            lead_error=lead_error,
            settings=dict(vars(variant.classifier)),
            seconds=self.trials[scoring_fits[0].key]["seconds"],
        )

    def _tune_lda(self, executor: Executor) -> BaselineTask:
        """Compare all LDA settings in one fit, which then also serves as the selected setting's fit on that fold."""
        untuned = _list_tuning_fits(self.variants)[0]
        self._run_fits([untuned], executor)
        trial = self.trials[untuned.key]
        tuned = Lda(**trial["settings"])
        self.trials[replace(untuned, classifier=tuned).key] = trial
        return replace(self.variants[0], classifier=tuned)

    def _run_fits(self, tasks: Iterable[BaselineTask], executor: Executor) -> None:
        missing = list({task.key: task for task in tasks if task.key not in self.trials}.values())
        if not missing:
            return
        module = "torch" if missing[0].needs_torch else BaselineTask.__module__
        executor.prepare_stage(StageResources(len(missing), self.gpu_fraction, module))
        with ProgressBar(missing[0].name.replace("_", " "), len(missing), "fits") as progress:
            for key, trial in executor.run_tasks(missing):
                self.trials[key] = trial
                progress.update(1)

    def _compute_log_loss(self, variant: BaselineTask) -> float:
        """Return the log loss at the best temperature, which has a lower variance than accuracy."""
        return float(np.sum([self.trials[task.key]["losses"] for task in _list_tuning_fits([variant])], 0).min())

    def _list_errors(self, tasks: Sequence[BaselineTask], part: str) -> list[int]:
        return [row_index for task in tasks for row_index in self.trials[task.key]["errors"][part]]


def _list_tuning_fits(variants: Sequence[BaselineTask]) -> list[BaselineTask]:
    """Return the fits of one baseline's `variants`. They share each fold's object, which is sent to a node once."""
    folds = variants[0].split.limit_folds(TRIAL_ROWS).get_fold_splits()
    return [replace(variant, split=fold) for variant in variants for fold in folds] or list(variants)


def _list_scoring_fits(variant: BaselineTask) -> list[BaselineTask]:
    if variant.split.scored_on == "test":
        return [replace(variant, split=variant.split.get_final_split())]
    return [replace(variant, split=fold) for fold in variant.split.get_fold_splits()] or [variant]


def _list_validation_fits(variant: BaselineTask) -> list[BaselineTask]:
    return _list_scoring_fits(variant) if variant.split.scored_on == "validation" else _list_tuning_fits([variant])
