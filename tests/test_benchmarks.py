"""The benchmarks' entry point, the GPU suite, and small runs of the benchmarks that depend on internal APIs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS, create_parser, main
from benchmarks.gpu_suite import Part, run_parts
from tasks.runtime.gpu import GPU_TENSOR_CACHE
from tests.mock_cuda import mock_cuda
from tests.samples import REPOSITORY_ROOT

OPTIONAL_ON_GPU = ["ray", "mlflow", "pydantic", "duckdb", "psutil", "gurobipy", "highspy", "skops", "huggingface_hub"]


@pytest.mark.slow
def test_every_benchmark_has_a_description():
    assert [name for name in BENCHMARKS if not create_parser(name).description] == []


def test_documented_benchmarks_exist():
    pages = "".join(path.read_text() for path in (REPOSITORY_ROOT / "docs").glob("*.md"))
    documented = set(re.findall(r"python -m benchmarks[ .]([a-z][\w-]*)", pages))
    assert "accuracy" in documented
    assert documented <= set(BENCHMARKS)


def test_parser_converts_paths_and_repeated_options():
    options = create_parser("sparse").parse_args(["a.svm", "b.svm", "--run=--width 10", "--run=--width 20"])
    assert vars(options) == {
        "train": Path.cwd() / "a.svm",
        "test": Path.cwd() / "b.svm",
        "run": ["--width 10", "--width 20"],
    }


@pytest.mark.slow
def test_gpu_heads_benchmark_trains_on_cuda(capsys):
    with mock_cuda():
        main(["gpu-heads", "--scale", "0.0001", "--heads", "mlp"])
    GPU_TENSOR_CACHE.clear()
    assert "| 100 x 512 x 3 | cuda bfloat16 resident graph |" in capsys.readouterr().out


@pytest.mark.slow
def test_gpu_decoders_benchmark_matches_its_peer_without_optional_modules():
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_ON_GPU})); import benchmarks.heads; "
        "from benchmarks.__main__ import main; main(['gpu-decoders', '--scale', '0'])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, text=True)
    lowest_cosine = float(output.split("|")[-2])
    assert lowest_cosine > 0.99


@pytest.mark.slow
def test_gpu_suite_continues_after_a_failure_and_a_timeout():
    parts = [
        Part("failing", 4, ["-c", "print('before the failure'); raise SystemExit(3)"]),
        Part("slow", 1, ["-c", "import time; print('before the timeout'); time.sleep(600)"]),
        Part("optional", 1, ["-c", "pass"], "a_missing_module"),
        Part("last", 4, ["-c", "from importlib.metadata import version; print(version('manyheads'))"]),
    ]
    statuses = run_parts(parts, 18, Path("report.md"))
    assert [status.split()[0] for status in statuses.values()] == ["failed", "timed", "skipped:", "passed"]
    assert {"before the failure", "before the timeout"} <= set(Path("report.md").read_text().splitlines())
