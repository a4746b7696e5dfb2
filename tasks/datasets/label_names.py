"""The file of `data.label_names`, which gives each label a name."""

from collections.abc import Iterable, Mapping

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets.labels import compute_class_key, is_integer_label, parse_labels, sort_classes
from tasks.datasets.options import ReadOptions
from tasks.datasets.table_files import open_table_file
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath

NAME_COLUMNS = ("label", "name")


def read_label_names(path: StoragePath, class_sizes: Mapping[str, int], integer_labels: bool) -> dict[str, str]:
    """Return the non-empty names by label. A label that is in `class_sizes` has the spelling that it has there."""
    if not path.is_file():
        raise InputError(f"`data.label_names`: {path} is not a file")
    reader = open_table_file(path, ReadOptions(label=NAME_COLUMNS[0]))
    header = [name.strip().casefold() for name in reader.header]
    if not set(NAME_COLUMNS) <= set(header):
        raise InputError(f"`data.label_names`: {path} needs the columns label and name, not {format_items(header)}")
    spellings = {compute_class_key(label): label for label in class_sizes}
    names: dict[str, str] = {}
    for batch in reader.iter_batches():
        columns = [parse_labels(batch.columns[header.index(name)]).to_pylist() for name in NAME_COLUMNS]
        for label, name in zip(*columns, strict=True):
            if not name:
                continue
            if not label or (integer_labels and not is_integer_label(compute_class_key(label))):
                problem = f"the label {label!r}, but the training labels are integers" if label else "no label"
                raise InputError(f"`data.label_names`: {path} gives the name {name!r} {problem}")
            key = compute_class_key(label)
            first_name = names.setdefault(spellings.setdefault(key, key), name)
            if first_name != name:
                raise InputError(f"`data.label_names`: {path} gives {label!r} two names, {first_name!r} and {name!r}")
    unnamed = [label for label in class_sizes if label not in names]
    if len(unnamed) == len(class_sizes):
        raise InputError(f"`data.label_names`: {path} names none of the training labels, {format_items(unnamed)}")
    if unnamed:
        logger.warning(f"{path} has no name for {len(unnamed):,} of the training labels: {format_items(unnamed)}")
    return names


def add_empty_classes(class_sizes: Mapping[str, int], labels: Iterable[str]) -> dict[str, int]:
    """Return `class_sizes` in codebook order, with a size of 0 for each of `labels` that it lacks."""
    return {label: class_sizes.get(label, 0) for label in sort_classes({*class_sizes, *labels})}


def list_class_names(names: Mapping[str, str], classes: Iterable[str]) -> list[str]:
    """Return the name of each of `classes`, or "" if it has none. Without any `names`, the list is empty."""
    return [names.get(label, "") for label in classes] if names else []
