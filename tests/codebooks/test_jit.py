import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys
import numpy as np
from codebooks.jit import compile_kernel

@compile_kernel
def create_range(count):
    return np.arange(count)

values = create_range(3).tolist()
print(json.dumps([values, len(create_range.stats.cache_hits), "numba.np.arraymath" in sys.modules]))
"""


@pytest.mark.slow
def test_cached_kernel_runs_without_the_compiler_registries(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    (tmp_path / "script.py").write_text(SCRIPT)
    outputs = [json.loads(subprocess.check_output([sys.executable, tmp_path / "script.py"])) for _ in range(2)]
    assert outputs == [[[0, 1, 2], 0, True], [[0, 1, 2], 1, False]]
