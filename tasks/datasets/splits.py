"""Resolution of the train, validation and test splits, for every input format.

An input declares its splits in a table column, in the names of its files, in the names of its arrays, or in its
directory tree. A *role* is the purpose for which an input is opened: one of the three splits, or "predict".
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from codebooks import InputError
from codebooks.errors import format_items
from tasks.datasets.labels import parse_labels
from tasks.readers.base import map_distinct_values
from tasks.readers.image_files import DirectoryEntry, contains_images, list_entries, list_subdirectories, to_address
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath

SplitName = Literal["train", "validation", "test"]

# The words that denote a split in a cell or in a file or directory name, optionally with a suffix as in `trainset`.
NAME_PATTERNS: dict[SplitName, str] = {
    "train": "train|training|trainval|trn",
    "validation": "val|valid|validate|validation|validating|dev|eval|evaluation",
    "test": "test|testing|tst|holdout|heldout",
}
STANDARD_VALUES = ("train", "val", "valid", "validation", "test")
NAME_SUFFIX_PATTERN = "(?:sets?|data|dataset|split|images?|imgs?)?"
MAX_SPLIT_DIRECTORIES = 4  # Among more directories, one that is named `train` is a class.
CLASS_DIRECTORY_HINT = "If they are classes, set `images.class_folders=true`"


class SplitSelection(NamedTuple):
    """The split to read for a role."""

    split: str | None  # None if the input has no splits, and all rows are read
    held_out_splits: set[str]  # those of "validation" and "test" that have labeled rows
    values: Sequence[str] = ()  # the parsed cells of a split column that denote `split`
    has_nonstandard_values: bool = False  # whether the column has a value outside `STANDARD_VALUES`


class ArraySplit(NamedTuple):
    """The arrays of an .npz archive to read for a role."""

    suffix: str  # "_train", "_test", or "" if the archive has no splits
    features_name: str
    labels_name: str | None
    held_out_splits: set[str]


class DirectorySplit(NamedTuple):
    """The part of an image directory to read for a role."""

    root: StoragePath  # Row ids are relative to it.
    entries: list[DirectoryEntry]  # with names relative to `root`, whose first component is the class
    held_out_splits: set[str]


def detect_split(name: str) -> SplitName | None:
    """Return the split that a word of `name` denotes. This alone is no proof: `bullet_train` also matches."""
    splits = {split for word in _split_words(name) if (split := _match_word(word))}
    return splits.pop() if len(splits) == 1 else None


def detect_splits(names: Iterable[str]) -> dict[str, SplitName]:
    """Map the names that denote a split to it. `eval` is the test split if there is a validation but no test split."""
    splits = {name: split for name in names if (split := detect_split(name))}
    eval_names = [name for name in splits if any(word.startswith("eval") for word in _split_words(name))]
    if {split for name, split in splits.items() if name not in eval_names} - {"train"} == {"validation"}:
        splits.update(dict.fromkeys(eval_names, "test"))
    return splits


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(maxsize=1 << 10)
def _match_word(word: str) -> SplitName | None:
    for split, pattern in NAME_PATTERNS.items():
        if re.fullmatch(f"(?:{pattern}){NAME_SUFFIX_PATTERN}", word):
            return split
    return None


def _resolve_role(role: str, labeled_splits: Collection[str]) -> str:
    """Return the split for `role`. Without a labeled test split, the validation split is the test data."""
    return "validation" if role == "test" and "test" not in labeled_splits else role


def _select_split(role: str, labeled_splits: Collection[str], source_description: str) -> SplitSelection:
    split = _resolve_role(role, labeled_splits)
    if split not in labeled_splits:
        raise InputError(f"{source_description} has splits, but no {role} split with labels")
    return SplitSelection(split, set(labeled_splits) - {"train"})


def _find_labeled_splits(splits: pa.Array, labels: pa.Array) -> set[str]:
    return set(pc.unique(splits.filter(labels.is_valid())).to_pylist())


def parse_split_column(column: pa.Array, is_explicit: bool = False) -> pa.Array:
    """Return the cells that denote a split, and null for the others. `resolve_column_split` maps them to splits.

    Unless the column `is_explicit`, the whole cell must be the word for a split, so that `unit test` is a category.
    """
    detect = detect_split if is_explicit else lambda value: _match_word(value.lower())
    return map_distinct_values(parse_labels(column), lambda value: value if detect(value) else None, pa.string())


def resolve_column_split(
    column_description: str, batches: Sequence[pa.RecordBatch], role: str, is_explicit: bool
) -> SplitSelection:
    """Decide whether a candidate column defines splits, and select the one for `role`.

    Args:
        column_description: The table and the column, for error messages.
        batches: All rows of the table, with the parsed columns `split` and `label`.
        role: The purpose for which the table is read.
        is_explicit: Whether the user named the column. Otherwise it must contain at least two splits.
    """
    values = {value for batch in batches for value in pc.unique(batch["split"]).to_pylist()}
    splits = detect_splits(filter(None, values))
    if len(splits) < len(values) or len(set(splits.values())) < (1 if is_explicit else 2):
        return SplitSelection(None, set())
    labeled_values = {value for batch in batches for value in _find_labeled_splits(batch["split"], batch["label"])}
    selection = _select_split(role, {splits[value] for value in labeled_values}, column_description)
    return selection._replace(
        values=sorted(value for value in splits if splits[value] == selection.split),
        has_nonstandard_values=any(value.lower() not in STANDARD_VALUES for value in splits),
    )


def resolve_table_file_splits(source_name: str, file_names: Sequence[str]) -> dict[str, str]:
    """Map each file of a multi-file table to its split. The result is empty if the names define no splits."""
    # Hive partitions, such as vehicle=train/, are column values.
    plain_names = {name: "/".join(part for part in name.split("/") if "=" not in part) for name in file_names}
    return _assign_file_splits(source_name, plain_names)


def resolve_archive_splits(path: StoragePath, names: Sequence[str]) -> dict[str, str]:
    """Map each image archive below `path` to its split. The result is empty if the names define no splits."""
    splits = _assign_file_splits(str(path), {name: name for name in names})
    directories = sorted({name.rpartition("/")[0] for name, split in splits.items() if split == "train"})
    if len(directories) > 1 and not all(map(detect_split, directories)):
        raise InputError(f"{path} contains several datasets, in {format_items(directories)}: pass one of them")
    return splits


def _assign_file_splits(source_name: str, plain_names: dict[str, str]) -> dict[str, str]:
    """Map each file to the split that its entry in `plain_names` denotes, unless all denote the same."""
    splits = detect_splits(plain_names.values())
    if len({splits.get(name) for name in plain_names.values()}) < 2:
        return {}
    if file_names := [name for name, plain_name in plain_names.items() if plain_name not in splits]:
        raise InputError(
            f"{source_name} has splits, but {format_items(file_names)} belongs to none of them: move it elsewhere, or "
            "pass one file or subdirectory"
        )
    return {name: splits[plain_name] for name, plain_name in plain_names.items()}


def select_archives(names: Iterable[str], splits: dict[str, str], role: str) -> list[str]:
    """Return the archives to scan for `role`. Only training needs those of the train split."""
    return [name for name in names if role == "train" or splits.get(name) != "train"]


def find_training_file(names: Collection[str]) -> str:
    """Return a file of the train split, else the first file. Test files sort first, and may lack the label column."""
    return next((name for name in names if detect_split(name) == "train"), next(iter(names)))


def select_archive_rows(path: StoragePath, rows: pa.Table, role: str) -> tuple[pa.Table, set[str]]:
    """Filter `rows`, which have the columns `split` and `label`, by `role`. Also return the held-out splits."""
    if rows["split"].null_count == len(rows):
        return rows, set()
    values = [value or "" for value in pc.unique(rows["split"]).to_pylist()]
    splits = detect_splits(values)
    if unknown := [repr(value) for value in values if value not in splits]:
        raise InputError(
            f"{path}: the split {format_items(unknown)} is not train, validation or test: rename it, or add its "
            "column to `data.ignored`"
        )
    row_splits = pc.take(pa.array(splits.values()), pc.index_in(rows["split"], pa.array(splits)))
    labeled_splits = _find_labeled_splits(row_splits, rows["label"])
    for split in sorted(set(splits.values()) - labeled_splits) if role == "train" else ():
        logger.warning(f"{path}: the {split} split is not used, because its images have no labels")
    if len(set(splits.values())) == 1 and _resolve_role(role, labeled_splits) not in labeled_splits:
        return rows, set()  # A single split serves any role.
    selection = _select_split(role, labeled_splits, str(path))
    return rows.filter(pc.equal(row_splits, selection.split)), selection.held_out_splits


def resolve_array_split(path: StoragePath, array_names: Collection[str], role: str) -> ArraySplit:
    """Select X_train and y_train for training, X_test and y_test for other roles, or else X and y."""
    names_by_lowercase = {name.lower(): name for name in array_names}

    def find_arrays(suffix: str) -> list[str | None]:
        return [
            names_by_lowercase.get(short + suffix) or names_by_lowercase.get(long + suffix)
            for short, long in (("x", "features"), ("y", "labels"))
        ]

    role_suffix = "_train" if role == "train" else "_test"
    for suffix in (role_suffix, ""):
        features_name, labels_name = find_arrays(suffix)
        if features_name:
            has_test_split = suffix and all(find_arrays("_test"))
            return ArraySplit(suffix, features_name, labels_name, {"test"} if has_test_split else set())
    raise InputError(f"{path} has no array named X or X{role_suffix}; it has {format_items(array_names)}")


def resolve_directory_split(
    root: StoragePath, role: str, class_directories: bool = False, nested_classes: bool = False
) -> DirectorySplit:
    """Select the images for `role` in a tree of class/, split/class/ or class/split/ directories.

    All of `root` is selected for prediction, and if `class_directories` declares its subdirectories to be classes.
    With `nested_classes`, directories that have the same subdirectories are not suspected of being splits.
    """
    entries = list_entries(to_address(root))
    if role == "predict" or class_directories:
        return DirectorySplit(root, entries, set())
    directories = [name for name, _, is_directory in entries if is_directory]
    if split_paths := _find_split_directories(root, directories, role):
        selection = _select_split(role, split_paths, str(root))
        split_path = split_paths[str(selection.split)]
        return DirectorySplit(split_path, list_entries(to_address(split_path)), selection.held_out_splits)

    children = _list_nested_directories(root, directories)
    child_names = {name for names in children.values() for name in names}
    names_by_split: dict[str, str] = {split: name for name, split in detect_splits(child_names).items()}
    if len(names_by_split) == len(child_names) > 1:  # as in cat/train and cat/test
        selection = _select_split(role, names_by_split, str(root))
        entries = [
            (f"{directory}/{name}", address, is_directory)
            for directory in children
            for name, address, is_directory in list_entries(to_address(root / directory))
            if name == names_by_split[str(selection.split)] or not is_directory
        ]
        return DirectorySplit(root, entries, selection.held_out_splits)
    shared_names = sorted(child_names.intersection(*children.values()))
    if len(shared_names) > 1 and 1 < len(children) <= MAX_SPLIT_DIRECTORIES and role == "train" and not nested_classes:
        raise InputError(
            f"{root} contains {format_items(children)}, each with the subdirectories {format_items(shared_names)}. If "
            f"they are splits, pass one of them, and another as `data.test`. {CLASS_DIRECTORY_HINT}; if each "
            "subdirectory is a class of its own, `images.nested_classes=true`"
        )
    return DirectorySplit(root, entries, set())


def _find_split_directories(root: StoragePath, names: list[str], role: str) -> dict[str, StoragePath]:
    """Return the path of each split that has class directories. The result is empty if `names` are classes."""
    if not any(map(detect_split, names)):
        return {}
    if len(names) > 8 * MAX_SPLIT_DIRECTORIES and not _has_split_pair(detect_splits(names)):
        return {}
    names = [name for name in names if contains_images(root / name)]  # Runs and caches may be next to the splits.
    splits = detect_splits(names)
    paths = {name: _unwrap_directory(root / name) for name in names}
    classes = {name: list_subdirectories(path) for name, path in paths.items()}
    if not _has_split_pair(splits):
        has_classes = any(len(classes[name]) >= min(2, len(names)) for name in splits)
        has_nested_splits = any(_has_split_pair(detect_splits(classes[name])) for name in splits)
        if not has_classes or has_nested_splits or len(names) > MAX_SPLIT_DIRECTORIES:
            return {}
    other_names = [name for name in names if name not in splits]
    has_duplicate_split = len(set(splits.values())) < len(splits)
    if has_duplicate_split or (other_names and len(splits) < 2) or any(classes[name] for name in other_names):
        raise InputError(
            f"{root} contains {format_items(names)}, which look like splits, not classes: pass one of those "
            f"directories, and another as `data.test`. {CLASS_DIRECTORY_HINT}"
        )
    training_classes = {label for name, split in splits.items() if split == "train" for label in classes[name]}
    # A single subdirectory with another name, as in test/images/, is not a class.
    labeled = [name for name in splits if len(classes[name]) > 1 or training_classes.intersection(classes[name])]
    labeled = labeled or [name for name in splits if classes[name]]
    if not labeled:
        raise InputError(
            f"{root} contains {format_items(splits)}, which are splits, not classes, but have no class directories: "
            f"pass a table of the images and their labels. {CLASS_DIRECTORY_HINT}"
        )
    for name in names:
        if name not in labeled and role == "train":
            logger.warning(f"{root / name} is not used: its images are not in class directories, so have no labels")
    return {splits[name]: paths[name] for name in labeled}


def _has_split_pair(splits: dict[str, SplitName]) -> bool:
    """Return whether two names differ only in the word for their split, as `seg_train` and `seg_test` do."""
    stems = {(split, tuple(filterfalse(_match_word, _split_words(name)))) for name, split in splits.items()}
    return len({stem for _, stem in stems}) < len(stems)


def _unwrap_directory(directory: StoragePath) -> StoragePath:
    """Skip the redundant level that extracting an archive often creates, as in seg_train/seg_train/."""
    return directory / directory.name if list_subdirectories(directory) == [directory.name] else directory


def _list_nested_directories(root: StoragePath, names: list[str]) -> dict[str, list[str]]:
    """Map each of `names` that contains images to its subdirectories. Return {} as soon as one has none."""
    children = {}
    for name in names:
        if contains_images(root / name):
            children[name] = list_subdirectories(root / name)
            if not children[name]:
                return {}
    return children
