"""The options that determine how an input is read and annotated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tasks.datasets.schema import Schema
from tasks.storage.files import get_default_cache_directory
from tasks.storage.paths import StoragePath


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. The fields from `label` to `encoding` are the `data` settings of the same names."""

    role: Literal["train", "validation", "test", "predict"] = "train"  # Selects the split of an input that has splits.
    training_schema: Schema | None = None  # The schema that this input must match.
    label: str | None = None
    label_columns: Sequence[str] = ()  # Replaces `label` if `data.label` names several columns.
    label_separator: str | None = None
    id_column: str | None = None
    ignored: Sequence[str] = ()
    group: str | None = None
    split_column: str | None = None
    types: Sequence[str] = ()  # Each has the form COLUMN=TYPE.
    image_folder: StoragePath | None = None
    delimiter: str | None = None
    quoting: Literal["auto", "standard", "none"] = "auto"
    sheet: str | None = None
    decimal_comma: bool = False
    encoding: str = "utf-8"
    # The `delimiter`, `sheet` and `encoding` of a model's training data. Each applies only to a file that it fits.
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    requires_id_column: bool = False  # Whether `id_column` must exist, even if there is a `training_schema`.
    keep_columns: Sequence[str] = ()  # The columns that `TableDataset.iter_input_rows` passes through unchanged.
    tolerates_bad_rows: bool = False  # Whether an unreadable row gets an error, instead of raising it. For prediction.
    scratch_directory: StoragePath = field(default_factory=get_default_cache_directory)  # For temporary files.

    @property
    def needs_labels(self) -> bool:
        """Whether every row must have a label."""
        return self.role != "predict"


def resolve_label_setting(label: str | Sequence[str] | None) -> dict[str, Any]:
    """Return the fields `label` and `label_columns` of `ReadOptions`, given one or several column names."""
    names = tuple(dict.fromkeys([label] if isinstance(label, str) else label or ()))
    return {"label": names[0] if len(names) == 1 else None, "label_columns": names if len(names) > 1 else ()}
