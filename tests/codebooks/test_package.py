import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("statement", "libraries"),
    [
        ("import codebooks.options", {"numpy"}),
        (
            "import codebooks.evaluation, codebooks.decoding.decoder, codebooks.designs.adaptation; codebooks.draw",
            {"numba", "scipy", "networkx", "matplotlib", "highspy", "gurobipy", "joblib"},
        ),
    ],
)
def test_import_does_not_load_heavy_libraries(statement, libraries, pytestconfig):
    command = [sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"]
    modules = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split()
    assert libraries.isdisjoint(modules)
