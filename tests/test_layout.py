"""The rules of docs/architecture.md that import-linter cannot express."""

import ast
import re
from collections import Counter

from tasks.heads import HEADS
from tests.samples import REPOSITORY_ROOT

SOURCES = {
    path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text()
    for package in ("codebooks", "tasks", "orchestrator")
    for path in (REPOSITORY_ROOT / package).rglob("*.py")
}


def find_compared_constants(source):
    comparisons = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare)]
    return {node.value for comparison in comparisons for node in ast.walk(comparison) if isinstance(node, ast.Constant)}


def test_only_heads_compare_with_a_head_name():
    constants = {path: find_compared_constants(source) for path, source in SOURCES.items()}
    assert any(constants.values())
    paths = [path for path, values in constants.items() if values & set(HEADS)]
    assert [path for path in paths if not path.startswith("tasks/heads/")] == []


def test_class_names_are_unique():
    counts = Counter(name for source in SOURCES.values() for name in re.findall(r"(?m)^class (\w+)", source))
    assert [name for name, count in counts.items() if count > 1] == []


def test_private_torch_names_are_in_one_module():
    pattern = r"\btorch(\.\w+)*\._[a-z]|\btorch\.ops\b|from torch[\w.]* import .*\b_[a-z]"
    paths = [path for path, source in SOURCES.items() if re.search(pattern, source)]
    assert paths == ["tasks/runtime/torch_internals.py"]
