"""Loss curves from the reports of blocks."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tasks.runtime.logs import set_context_variable
from tasks.runtime.progress import ProgressBar
from tasks.runtime.run_progress import RUN_PROGRESS, EpochReport, RunProgress, report_epoch
from tasks.training.losses import monitor_losses


@pytest.fixture
def run_progress():
    progress = RunProgress()
    with set_context_variable(RUN_PROGRESS, progress):
        yield progress


def report_epochs(reports):
    """Report (columns, epoch, loss) for a fit of four columns and two epochs, and return the bar's text."""
    targets = SimpleNamespace(columns=range(4))
    task = SimpleNamespace(directory=Path("fit"), head=SimpleNamespace(name="mlp"), targets=targets, frozen=None)
    with ProgressBar("train", 4, "columns") as bar, monitor_losses(bar, [task], []):
        for columns, epoch, loss in reports:
            report_epoch(EpochReport("fit", columns, epoch, 2, loss))
    return str(bar)


def list_points(progress):
    return [(point.key, point.step, point.value) for point in progress.points if point.step]


def test_epoch_loss_is_the_mean_over_all_columns(run_progress):
    report_epochs([(range(3), 0, 1.0), (range(3), 1, 0.5), (range(3, 4), 0, 5.0)])
    assert list_points(run_progress) == [("loss/mlp", 1, 2.0)]


def test_reports_of_a_retried_and_split_block_count_once(run_progress):
    text = report_epochs([(range(3), 0, 1.0), (range(2), 0, 1.0), (range(2, 4), 0, 1.0), (range(4), 0, 9.0)])
    assert list_points(run_progress) == [("loss/mlp", 1, 1.0)]
    assert text == "train: 2 of 4 columns, loss 1"


def test_second_fit_of_a_head_gets_its_own_curve(run_progress):
    for _ in range(2):
        report_epochs([(range(4), 0, 1.0)])
    assert [key for key, _, _ in list_points(run_progress)] == ["loss/mlp", "loss/mlp_2"]
