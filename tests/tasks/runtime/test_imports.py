"""Optional imports of libraries, which a fresh interpreter shows."""

import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

pytestmark = pytest.mark.slow


def run_python(*statements):
    program = "\n".join(["import sys", *statements])
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()


def test_trees_import_scikit_learn_only_for_the_users_own_lightgbm():
    output = run_python(
        "import tasks.heads.trees.boosting",
        "print('sklearn' in sys.modules)",
        "import lightgbm",
        "print(*lightgbm.LGBMClassifier(verbosity=-1).fit([[0], [1]], [3, 4]).classes_)",
    )
    assert output == ["False", "3", "4"]


def test_arrow_imports_pandas_only_for_nanosecond_times():
    parquet.write_table(pa.table({"time": pa.array([1], pa.timestamp("ns"))}), "times.parquet")
    output = run_python(
        "import pyarrow as pa, pyarrow.parquet",
        "from tasks.runtime.imports import disable_arrow_pandas_support",
        "disable_arrow_pandas_support()",
        "from tasks.readers.base import normalize_column",
        "normalize_column(pa.array([1]))",
        "print('pandas' in sys.modules)",
        "times = pa.parquet.ParquetFile('times.parquet').read()['time'].chunk(0)",
        "print(normalize_column(times)[0].as_py().nanosecond)",
    )
    assert output == ["False", "1"]
