"""Select the head, its training length, the kind of code and a trellis's width, by trials on validation rows.

Trials are limited by a budget of estimated seconds on one core, not by the clock, so that the selection is the same on
every machine and for any number of workers. Workers that would be idle run likely trials ahead of their turn, but a
trial's result counts only if the sequential search reaches it.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from codebooks.designs.registry import LEARNED_CODE, MAX_COLUMNS
from codebooks.graph_codes import count_trellis_edges
from orchestrator.config.sections import CodeSettings
from orchestrator.pipeline.concurrency import ThreadGroup, preview_stage, wait_for_futures
from orchestrator.pipeline.design import Designer, compute_column_capacity, has_code_choice
from orchestrator.pipeline.planning import count_row_partitions
from orchestrator.pipeline.preparation import PreparedData
from orchestrator.pipeline.trainer import TRIAL_ROWS, Trainer
from orchestrator.runs import Stopwatch
from tasks.heads.base import NOMINAL_CORE, DataShape, HeadConfig
from tasks.metrics.records import HeadTrial, WidthScores
from tasks.runtime.executor import Executor
from tasks.runtime.logs import logger
from tasks.training.evaluator import EvaluationResult

MIN_BUDGET_SECONDS = 30
BUDGET_MULTIPLE = 2.5  # of the first head's trial, if that exceeds MIN_BUDGET_SECONDS
MIN_RELATIVE_GAIN = 0.05  # in log loss, for a longer trial to be followed by another
MIN_TOTAL_GAIN = 5  # the same, summed over the rows; on few rows, a smaller gain is noise
MAX_LONGER_TRIALS = 3
MIN_SPECULATIVE_SECONDS = 3  # of a trial, since cancelling it restarts its workers, which takes about as long
NEGLIGIBLE_LOG_LOSS = 0.02  # ends the trials
# The cost of designing a second code: a search with a time limit, and a step that is linear in the class count.
MAX_SEARCH_SECONDS = 12
SEARCH_SECONDS_PER_CLASS = 1e-2
DESIGN_SECONDS_PER_CLASS = 5e-4
TRELLIS_WIDTHS = (2, 5, 10, 20, 40, 80, 160)
MIN_WIDTH_GAIN = 0.05  # the fraction by which a wider trellis must lower the summed loss of its columns


class ModelSelection(NamedTuple):
    """The selected head and code."""

    head: HeadConfig
    code: CodeSettings
    trials: list[HeadTrial]  # empty if there was no alternative
    tried_heads: Sequence[HeadConfig] = ()  # one for each trial

    @property
    def searches_width(self) -> bool:
        """Whether the code is a trellis whose width `train_model` has yet to select."""
        return self.code.name == "trellis" and not self.code.width


class _Trial(NamedTuple):
    head: HeadConfig
    code: CodeSettings


class _FinishedTrial(NamedTuple):
    head: HeadConfig
    code: CodeSettings
    scores: HeadTrial
    estimated_seconds: float
    is_eligible: bool


@dataclass(eq=False)
class _TrialRunner:
    """Runs the trials that fit in `budget`, and tracks the best one."""

    designer: Designer
    trainer: Trainer
    data: PreparedData
    shape: DataShape
    first_code: CodeSettings  # whose design is not charged to the budget
    column_count: int
    fold_count: int
    threads: ThreadGroup
    budget: float = 0
    finished: list[_FinishedTrial] = field(default_factory=list)
    speculative: list[tuple[_Trial, Future[HeadTrial]]] = field(default_factory=list)  # A head may be unhashable.

    @property
    def best(self) -> _FinishedTrial:
        return min((trial for trial in self.finished if trial.is_eligible), key=lambda trial: trial.scores["log_loss"])

    def estimate_seconds(self, head: HeadConfig, code: CodeSettings | None = None) -> float:
        workload = head.cost_model.estimate_workload(self.shape)
        seconds = self._count_fits(head) * workload.estimate_seconds(self.column_count, NOMINAL_CORE) if workload else 0
        if code in (None, self.first_code, *(trial.code for trial in self.finished)):
            return seconds
        search_seconds = min(MAX_SEARCH_SECONDS, SEARCH_SECONDS_PER_CLASS * self.shape.class_count)
        return search_seconds + DESIGN_SECONDS_PER_CLASS * self.shape.class_count + seconds

    def try_candidate(self, trial: _Trial, next_trials: Sequence[_Trial], min_accuracy: float = 0) -> None:
        """Run `trial`, unless it exceeds the budget or nothing is left to gain. The first trial always runs.

        `next_trials` are likely to follow it, in this order.
        """
        head, code = trial
        seconds = self.estimate_seconds(head, code)
        spare_seconds = self.budget - (sum(finished.estimated_seconds for finished in self.finished) + seconds)
        if self.finished and (spare_seconds < 0 or self.best.scores["log_loss"] <= NEGLIGIBLE_LOG_LOSS):
            return
        self._start_speculative_trials(trial, next_trials, spare_seconds)
        if future := self._find_future(trial):
            with self.trainer.stopwatch.measure_stage("train"):
                wait_for_futures([future])
            scores = future.result()
        else:
            scores = self.trainer.run_trial(self.designer.create_candidate(self.data, code, head))
        self.finished.append(_FinishedTrial(head, code, scores, seconds, scores["accuracy"] >= min_accuracy))
        logger.info(
            f"{head.describe_trial()}, code {code.kind}, decoder {scores['decoder']}: "
            f"accuracy {scores['accuracy']:.2%}, log loss {scores['log_loss']:.3f}"
        )

    def try_longer_training(self) -> None:
        """Train the best head for longer, while that lowers its log loss enough."""
        for index in range(MAX_LONGER_TRIALS):
            previous = self.best
            longer_trials = self.list_longer_trials(previous.head, previous.code)
            if not longer_trials:
                return
            is_last = index == MAX_LONGER_TRIALS - 1
            self.try_candidate(longer_trials[0], [] if is_last else self.list_longer_trials(*longer_trials[0]))
            log_loss = previous.scores["log_loss"]
            min_gain = max(MIN_RELATIVE_GAIN * log_loss, MIN_TOTAL_GAIN / self.finished[0].scores["rows"])
            if log_loss - self.best.scores["log_loss"] < min_gain:
                return

    def list_longer_trials(self, head: HeadConfig, code: CodeSettings) -> list[_Trial]:
        """Return the trial that trains `head` for longer, if there is one."""
        longer_head = head.create_next_trial(self.trainer.experiment.head.overrides, self.shape)
        return [_Trial(longer_head, code)] if longer_head else []

    def _start_speculative_trials(self, current: _Trial, next_trials: Sequence[_Trial], spare_seconds: float) -> None:
        """Start those of `next_trials` that fit in `spare_seconds`, if there are idle workers for all their tasks."""
        idle_count = preview_stage(self.threads.executor, current.head.trainer.gpu_fraction).idle_worker_count
        if not self._find_future(current):
            idle_count -= self._count_tasks(current.head)
        for trial in next_trials:
            seconds = self.estimate_seconds(*trial)
            if seconds > spare_seconds:
                continue
            spare_seconds -= seconds
            task_count = self._count_tasks(trial.head)
            if seconds >= MIN_SPECULATIVE_SECONDS and task_count <= idle_count and not self._find_future(trial):
                idle_count -= task_count
                self.speculative.append((trial, self.threads.start_thread(partial(self._run_in_thread, trial))))

    def _run_in_thread(self, trial: _Trial, executor: Executor) -> HeadTrial:
        designer = replace(self.designer, executor=executor, stopwatch=Stopwatch())
        trainer = replace(self.trainer, executor=executor, stopwatch=Stopwatch())
        return trainer.run_trial(designer.create_candidate(self.data, trial.code, trial.head))

    def _find_future(self, trial: _Trial) -> Future[HeadTrial] | None:
        return next((future for other, future in self.speculative if other == trial), None)

    def _count_fits(self, head: HeadConfig) -> int:
        return self.fold_count if self.trainer.needs_fold_fits(self.data.split, head) else 1

    def _count_tasks(self, head: HeadConfig) -> int:
        """Return the number of workers that a trial of `head` can occupy."""
        resources = head.trainer.get_resources(self.column_count, self.shape.feature_count)
        return self._count_fits(head) * resources.max_tasks * count_row_partitions(head, self.shape)


def select_model(designer: Designer, trainer: Trainer, data: PreparedData) -> ModelSelection:
    """Try each head briefly, then the best one with the other kind of code, then the best one for longer."""
    experiment = trainer.experiment
    shape = DataShape.from_subset(data.split.training)
    column_count = designer.plan_codebook(data.encoded.class_sizes, shape).column_count
    first_head, *other_heads = experiment.head.configure_candidates(shape)
    first_code, *other_codes = _list_codes(experiment.code, shape, first_head)
    if "validation" not in data.split.held_out:
        return ModelSelection(first_head, first_code, [])

    fold_count = len(data.split.limit_folds(TRIAL_ROWS).get_fold_splits())
    threads = ThreadGroup(trainer.executor)
    runner = _TrialRunner(designer, trainer, data, shape, first_code, column_count, fold_count, threads)
    first_seconds = runner.estimate_seconds(first_head)
    default_budget = max(MIN_BUDGET_SECONDS, BUDGET_MULTIPLE * first_seconds)
    default_budget += sum(runner.estimate_seconds(head) for head in other_heads if head.is_closed_form)
    runner.budget = default_budget if experiment.budget is None else experiment.budget
    longer_head = first_head.create_next_trial(experiment.head.overrides, shape)
    alternative_seconds = [runner.estimate_seconds(head) for head in (*other_heads, longer_head) if head]
    alternative_seconds += [runner.estimate_seconds(first_head, code) for code in other_codes]
    if not any(first_seconds + seconds <= runner.budget for seconds in alternative_seconds):
        return ModelSelection(first_head, first_code, [])

    logger.info(
        f"Selecting the head and the code on validation rows, with a budget of {runner.budget:,.0f} s on one core"
    )
    with threads:
        trials = [_Trial(head, _list_codes(experiment.code, shape, head)[0]) for head in (first_head, *other_heads)]
        for index, trial in enumerate(trials):
            runner.try_candidate(trial, trials[index + 1 :] if other_heads else runner.list_longer_trials(*trial))
        best = runner.best
        for code in _list_codes(experiment.code, shape, best.head)[1:]:
            longer_trials = runner.list_longer_trials(best.head, best.code)
            runner.try_candidate(_Trial(best.head, code), longer_trials, min_accuracy=best.scores["accuracy"])
        runner.try_longer_training()
    scores = [finished.scores for finished in runner.finished]
    return ModelSelection(runner.best.head, runner.best.code, scores, [finished.head for finished in runner.finished])


def _list_codes(code: CodeSettings, shape: DataShape, head: HeadConfig) -> list[CodeSettings]:
    """Return the codes to try with `head`, the most promising first."""
    if not has_code_choice(code, shape, type(head)):
        return [code]
    codes = [replace(code, name=LEARNED_CODE), replace(code, assignment="similarity")]
    if not (shape.is_encoded and (shape.has_many_classes or head.is_closed_form)):
        codes.reverse()
    # A head that takes hours, or whose cost is unknown, is trained only once.
    return codes if head.uses_folds(head.get_settings()) and head.cost_model.estimate_workload(shape) else codes[:1]


def train_model(
    designer: Designer, trainer: Trainer, data: PreparedData, selection: ModelSelection
) -> tuple[EvaluationResult, dict[str, WidthScores]]:
    """Train and evaluate the selected model. Return it with the scores of the trellis widths that were tried.

    A trellis without `code.width` is widened while the training-error bound falls (Evron et al., E.3), or, under a
    model size budget, while the validation accuracy rises.
    """
    head, code = selection.head, selection.code
    if not selection.searches_width:
        return trainer.fit_model(designer.create_candidate(data, code, head)), {}
    class_count = len(data.classes)
    capacity, _ = compute_column_capacity(head, data.split.training.preprocessor.width, trainer.work_directory)
    best = None
    trials: dict[str, WidthScores] = {}
    for width in TRELLIS_WIDTHS:
        # A trellis that is wider than the square root of the class count has more edges than there are classes.
        if best and (width**2 > class_count or count_trellis_edges(class_count, width) > min(capacity, MAX_COLUMNS)):
            break
        result = trainer.fit_model(designer.create_candidate(data, replace(code, width=width), head))
        loss = result.scores["mean_binary_loss"]
        trials[str(width)] = {"mean_binary_loss": loss, "validation_accuracy": result.scores.get("validation_accuracy")}
        logger.info(f"width {width}: mean binary loss {loss:.4f}")
        if best and not _is_better_width(result, best, head):
            break
        best = result
    assert best is not None
    return best, trials


def _is_better_width(wider: EvaluationResult, best: EvaluationResult, head: HeadConfig) -> bool:
    if head.cost_model.has_size_budget and "validation_accuracy" in best.scores:
        return wider.scores["validation_accuracy"] > best.scores["validation_accuracy"]
    return bool(sum(wider.column_table["train_loss"]) < (1 - MIN_WIDTH_GAIN) * sum(best.column_table["train_loss"]))
