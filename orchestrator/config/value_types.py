"""The types of options whose values need a conversion. NumPy and pydantic are imported only to convert a value."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from codebooks.errors import InputError

if TYPE_CHECKING:
    from tasks.readers.frames import InMemoryData
    from tasks.storage.paths import StoragePath


@dataclass(frozen=True)
class Converter:
    """`Annotated` metadata that acts as `pydantic.BeforeValidator`, and can be created without importing pydantic."""

    convert: Callable[[Any], object]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator

        return BeforeValidator(self.convert).__get_pydantic_core_schema__(source, handler)


def _parse_path(value: object) -> "StoragePath":
    from tasks.storage.paths import S3Path, parse_storage_path

    if not isinstance(value, str | int | os.PathLike | S3Path):
        raise InputError(f"expected a path, but got a value of type {type(value).__name__}")
    return parse_storage_path(str(value) if isinstance(value, int) else value)


def _parse_data(value: object) -> "StoragePath | InMemoryData":
    from tasks.readers.frames import InMemoryData
    from tasks.storage.paths import S3Path

    is_path = isinstance(value, str | int | os.PathLike | S3Path)
    return _parse_path(value) if is_path else InMemoryData.from_object(value)


def _parse_names(value: object) -> object:
    return tuple(filter(None, value.split(","))) if isinstance(value, str) else value


def _parse_label(value: object) -> object:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _parse_column_types(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{column}={column_type}" for column, column_type in value.items()]
    # Split only before `COLUMN=`, because a date format may contain a comma.
    return re.split(r",(?=[^,=%]+=)", value) if isinstance(value, str) else value


NameList = Annotated[tuple[str, ...], Converter(_parse_names)]
LabelSetting = Annotated[str | tuple[str, ...] | None, Converter(_parse_label)]
ColumnTypeList = Annotated[tuple[str, ...], Converter(_parse_column_types)]
if TYPE_CHECKING:
    PathSetting = StoragePath
    DataSetting = StoragePath | InMemoryData
else:
    PathSetting = Annotated[Any, Converter(_parse_path)]
    DataSetting = Annotated[Any, Converter(_parse_data)]
