"""Convert a command's arguments to an equivalent shell command for the cluster's head node."""

import os
import shlex
from pathlib import Path
from typing import Any

from codebooks import InputError
from orchestrator.cli.arguments import format_arguments
from orchestrator.config.credentials import get_public_address
from orchestrator.config.experiment import Experiment, build_settings_tree, make_path_absolute
from orchestrator.config.options import KEYS_BY_KEYWORD, OPTIONS
from orchestrator.config.parsing import flatten_tree, parse_settings
from orchestrator.tracking.registry import is_model_uri
from orchestrator.workflows.doctor import build_doctor_settings
from orchestrator.workflows.sweeps import build_sweep_settings
from tasks.storage.paths import parse_storage_path

_FORWARDED_VARIABLES = ("MLFLOW_EXPERIMENT_NAME",)
_PATH_ARGUMENTS = ("run", "images", "costs")  # Those that are not settings.


def build_job(command: str, options: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Validate the `options` of `command`, and return the job's shell command and environment."""
    if command == "doctor":
        build_doctor_settings(**{keyword: value for keyword, value in options.items() if keyword != "as_json"})
    is_run = command in ("train", "sweep")
    arguments = _format_run_arguments(**options) if is_run else _format_flags(command, options)
    environment = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    # If the head node has the current directory too, mlflow.db is created there, as it is without a cluster.
    change_directory = f"cd {shlex.quote(str(Path.cwd()))} 2>/dev/null"
    return f"{change_directory}; {shlex.join(['manyheads', command, *arguments])}", environment


def _format_run_arguments(dry_run: bool = False, **options: Any) -> list[str]:
    """Express all settings as `--set` and `--grid`, so that the head node does not need the config file."""
    tree, grid = build_sweep_settings(**options) if "grid" in options else (build_settings_tree(**options), {})
    parse_settings(Experiment, tree)
    arguments = ["--dry-run"] if dry_run else []
    for key, value in _make_portable(flatten_tree(tree)).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else "null" if value is None else value
        arguments.append(f"--set={key}={text}")
    for key, values in grid.items():
        arguments.append(f"--grid={key}={','.join(str(make_path_absolute(key, value)) for value in values)}")
    return arguments


def _format_flags(command: str, options: dict[str, Any]) -> list[str]:
    """Express `options` as the flags that they were parsed from, with absolute paths."""
    settings = _make_portable({KEYS_BY_KEYWORD[name]: options[name] for name in options.keys() & KEYS_BY_KEYWORD})
    portable = options | {OPTIONS[key].keyword: value for key, value in settings.items()}
    for name in options.keys() & _PATH_ARGUMENTS:
        if not is_model_uri(options[name]):
            portable[name] = str(parse_storage_path(options[name]).absolute())
    location, separator, query = portable.get("out", "").partition("?")
    if options.get("out", "").partition("?")[0].endswith("/"):  # It requests a directory, whatever its suffix.
        portable["out"] = f"{location}/{separator}{query}"
    portable["settings"] = {key: make_path_absolute(key, value) for key, value in options.get("settings", {}).items()}
    return format_arguments(command, portable)


def _make_portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute, resolve the tracking URI, and reject the values that a job must not contain."""
    settings = {key: make_path_absolute(key, value) for key, value in settings.items()}
    if settings.pop("compute.address", None):
        raise InputError("a job runs on the cluster that receives it: use `manyheads submit --address URL COMMAND ...`")
    uri = settings.get("tracking.uri") or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and get_public_address(uri) != uri:
        raise InputError(
            "the tracking URI contains credentials or a query, and every user of a cluster can read a job's command. "
            "Set MLFLOW_TRACKING_URI where the head node starts, and pass `tracking.uri` without them"
        )
    return settings | {"tracking.uri": uri}
