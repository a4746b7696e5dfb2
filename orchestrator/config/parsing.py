"""Convert plain values to typed settings with pydantic, which is imported only when a value is converted."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from codebooks.errors import InputError, find_nearest_name
from orchestrator.config.options import OPTIONS
from tasks.heads import HEADS

if TYPE_CHECKING:
    from tasks.storage.paths import StoragePath

RENAMED_SETTINGS = {"compute.patience": "compute.worker_timeout"}


def parse_settings[Settings](settings_type: type[Settings], value: object, *key_parts: str) -> Settings:
    """Convert `value`, a nested dict or a single value, to `settings_type`, a dataclass or the type of one setting.

    `key_parts` is the key of `value` in the whole tree. The `InputError` has one clause for each invalid setting.
    """
    from pydantic import ValidationError

    try:
        settings: Settings = _create_adapter(cast(Hashable, settings_type)).validate_python([value])[0]
    except ValidationError as error:
        raise InputError("; ".join(_describe_error(details, key_parts) for details in error.errors())) from None
    return settings


def list_setting_keys() -> list[str]:
    """Return the dotted key of every setting, including those of all heads."""
    from tasks.heads.base import get_config_class

    return [*OPTIONS, *(f"head.{key}" for name in HEADS for key in get_config_class(name).get_setting_types())]


def describe_unknown_setting(key: str) -> str:
    """Return the error message for `key`, which suggests the nearest setting if one is similar."""
    nearest = find_nearest_name(key, list_setting_keys())
    return f"unknown setting `{key}`" + (f": did you mean {nearest}?" if nearest else "")


def flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dicts by their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= flatten_tree(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return leaves


def is_in_ray_working_directory(path: "StoragePath") -> bool:
    """Return whether `path` is in a Ray job's working directory, which is a temporary copy."""
    return isinstance(path, Path) and "runtime_resources" in path.absolute().parts


@cache
def _create_adapter(settings_type: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # TypeAdapter rejects `config` for a dataclass, but applies it to a dataclass inside a tuple.
    return TypeAdapter(tuple[settings_type], config=ConfigDict(extra="forbid", coerce_numbers_to_str=True))


def _describe_error(details: Mapping[str, Any], key_parts: Sequence[str]) -> str:
    key = ".".join(map(str, [*key_parts, *details["loc"][1:]]))
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    if key in RENAMED_SETTINGS:
        return f"`{key}` was renamed to `{RENAMED_SETTINGS[key]}`"
    if key == "grid":
        return "the settings have a grid, which only `sweep` runs"
    if details["type"] == "unexpected_keyword_argument":
        return describe_unknown_setting(key)
    if details["type"] == "missing":
        return f"`{'data.train' if key == 'data' else key}` is required"
    if "://" in str(details["input"]):  # A URI may contain a password.
        return f"`{key}`: {details['msg'].lower()}"
    return f"`{key}` is {details['input']!r}: {details['msg'].lower()}"
