"""The package's logger, with a label and a collector of warnings for each thread."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

logger = logging.getLogger("manyheads")
LOG_PREFIX = ContextVar("log_prefix", default="")
_WARNINGS: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def _filter_record(record: logging.LogRecord) -> bool:
    if record.levelno == logging.WARNING and (messages := _WARNINGS.get()) is not None:
        messages.append(record.getMessage())
        return False
    if prefix := LOG_PREFIX.get():
        record.msg = prefix + record.getMessage()
        record.args = None
    return True


logger.addFilter(_filter_record)


@contextmanager
def set_context_variable[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Set `variable` to `value` in the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that collects this thread's warnings, which are then not logged."""
    messages: list[str] = []
    with set_context_variable(_WARNINGS, messages):
        yield messages


def use_log_label(label: str) -> AbstractContextManager[None]:
    """Prefix this thread's log messages and progress bars with `label` in the block."""
    return set_context_variable(LOG_PREFIX, f"[{label}] ")
