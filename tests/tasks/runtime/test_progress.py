"""Progress bars and system metrics."""

import logging
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tasks.runtime.logs import logger
from tasks.runtime.progress import ProgressBar
from tasks.runtime.system_metrics import sample_system_metrics


@pytest.mark.parametrize(
    ("shell", "level", "is_visible"),
    [("shell", logging.NOTSET, True), ("shell", logging.WARNING, False), (None, logging.NOTSET, False)],
)
def test_bar_shows_the_loss_in_ipython_unless_the_log_level_is_raised(shell, level, is_visible, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    logger.setLevel(level)
    with ProgressBar("train", 4, "columns") as bar:
        time.sleep(0.55)
        bar.show_loss(0.25, "epoch 1/2, ", 0.5)
    assert ("epoch 1/2, loss 0.25" in capsys.readouterr().err) == is_visible


@pytest.mark.skipif(sys.platform == "win32", reason="requires a shell script")
def test_gpu_metrics_omit_unsupported_fields(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho '97, 1000, 312.50'\necho '[N/A], 0, [N/A]'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("socket.gethostname", lambda: "node")
    assert {key: value for key, value in sample_system_metrics("head").items() if "gpu" in key} == pytest.approx(
        {
            "system/node/gpu_0_utilization_percentage": 97,
            "system/node/gpu_0_memory_usage_megabytes": 1048.576,
            "system/node/gpu_0_power_usage_watts": 312.5,
            "system/node/gpu_1_memory_usage_megabytes": 0,
        }
    )
