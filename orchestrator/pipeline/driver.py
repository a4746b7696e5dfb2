"""Run one experiment from its inputs to its published model. Each stage reuses what an earlier attempt finished."""

from dataclasses import replace

from orchestrator.config.experiment import Experiment
from orchestrator.pipeline.baseline_tuning import BaselineRunner
from orchestrator.pipeline.concurrency import ThreadGroup
from orchestrator.pipeline.context import SweepContext, open_run_context
from orchestrator.pipeline.design import Designer
from orchestrator.pipeline.model_selection import select_model, train_model
from orchestrator.pipeline.preparation import prepare_data
from orchestrator.pipeline.publishing import publish_run
from orchestrator.pipeline.trainer import Trainer
from orchestrator.runs import read_metrics
from tasks.datasets.label_names import list_class_names
from tasks.metrics.records import RunMetrics, TrialRecords


def run_experiment(experiment: Experiment, sweep: SweepContext | None = None) -> RunMetrics:
    """Train, evaluate and publish a model in `experiment.out`, and return the content of its metrics.json.

    A run that is part of a `sweep` shares the sweep's workers, cached stages and parent MLflow run.
    """
    with open_run_context(experiment, sweep) as run:  # scans the inputs, resolves the defaults and locks `out`
        if run.directory.is_finished:
            run.log_finished_run()
            return read_metrics(run.directory.path)

        work_directory = run.directory.work_directory
        designer = Designer(run.experiment, work_directory, run.parent, run.cache, run.stopwatch)
        # The code comes first, so that an impossible design fails before Ray starts.
        planned_codebook = run.plan_codebook(designer)
        with run.open_executor(planned_codebook) as executor, run.create_tracker() as tracker:
            designer = replace(designer, executor=executor)
            with run.prefetch_draft(designer), ThreadGroup(executor) as baseline_threads:
                with run.stopwatch.measure_stage("extract"):
                    data = prepare_data(run.experiment, run.manifest, executor, run.cache)
                frozen = run.parent.read_frozen_heads(run.experiment, data) if run.parent else {}
                names = list_class_names(run.manifest.label_names, data.classes)
                trainer = Trainer(run.experiment, executor, work_directory, data.classes, run.stopwatch, frozen, names)

                selection = select_model(designer, trainer, data)
                baselines = BaselineRunner(trainer, data, selection, run.cache, baseline_threads)
                baselines.start_fits(designer)
                evaluation, width_trials = train_model(designer, trainer, data, selection)
                trials = TrialRecords(heads_tried=selection.trials, widths_tried=width_trials)
                if run.experiment.baselines:
                    with run.stopwatch.measure_stage("baselines"):
                        trials |= baselines.compare_baselines(evaluation)

            publish_run(run, data, selection, evaluation, trials)
            if not sweep:
                executor.release_workers()
            tracker.log_results(run.directory)
        return read_metrics(run.directory.path)
