"""The CLI's entry point and exit codes. Everything slow is imported after Ctrl-C is handled."""

import gc
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_TRACKED_COMMANDS = ("train", "sweep", "extend", "demo")
_INTERRUPTED_EXIT_CODE = 130


def run_program() -> int:
    """Run `main` in a dedicated process, whose global state is tuned for a short run, and return the exit code."""
    try:
        return _run_program()
    except KeyboardInterrupt:  # before or after the command
        return _INTERRUPTED_EXIT_CODE


def _run_program() -> int:
    import signal
    from contextlib import nullcontext

    from orchestrator.cli.arguments import build_parser
    from orchestrator.tracking.sidecar import defer_sigint, run_sidecar

    gc.set_threshold(200_000)  # Garbage collection of the libraries' objects would take 2 s of a short run.
    # On a busy machine, threads that spin-wait starve the threads that compute.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a label's characters.
    options = vars(build_parser().parse_args())
    is_tracked = options["command"] in _TRACKED_COMMANDS and not options.get("dry_run")
    with run_sidecar() if is_tracked else nullcontext():
        with defer_sigint():  # A KeyboardInterrupt can be lost while Arrow's extension modules initialize.
            from tasks.runtime.imports import disable_arrow_pandas_support

            disable_arrow_pandas_support()
        exit_code = _run_command(**options)
    if "triton" not in sys.modules:  # Its nanobind extension reports uncollected objects as leaks.
        gc.freeze()  # This skips the garbage collections at exit.
    return exit_code


def main(arguments: "Sequence[str] | None" = None) -> int:
    """Run the command in `arguments`, or in `sys.argv`, and return the exit code."""
    from orchestrator.cli.arguments import build_parser

    return _run_command(**vars(build_parser().parse_args(arguments)))


def _run_command(command: str, flags: dict[str, str], **options: "Any") -> int:
    from codebooks.errors import InputError
    from orchestrator.cli.commands import COMMANDS
    from orchestrator.console import log_to_stderr
    from tasks.runtime.logs import logger

    log_to_stderr(flags)
    if "settings" in options:
        options["settings"] = dict(options["settings"])
    try:
        return COMMANDS[command](**options) or 0
    except InputError as error:
        logger.error(error.args[0])
        return 2
    except OSError as error:
        logger.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except MemoryError as error:
        logger.error(f"out of memory: {error}")
        return 1
    except KeyboardInterrupt:
        logger.info("interrupted; the same command resumes")
        return _INTERRUPTED_EXIT_CODE
