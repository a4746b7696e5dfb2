"""The sections of a run's settings: validation across fields, and the defaults that depend on the data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

import codebooks
from codebooks import Codebook, InputError
from codebooks.designs.registry import (
    CODE_NAMES,
    CODES,
    DEFAULT_CODE,
    GRAPH_CODES,
    LEARNED_CODE,
    MAX_DEFAULT_COLUMNS,
    MAX_LEARNED_CLASSES,
)
from codebooks.errors import format_items, require_choice
from codebooks.graph_codes import TreeCodebook
from orchestrator.config.credentials import get_public_address
from orchestrator.config.options import CodeOptions, ComputeOptions, DataOptions, HeadOptions, TrackingOptions
from orchestrator.config.parsing import describe_unknown_setting, parse_settings
from tasks.datasets.ngram_recipes import count_equivalent_rows
from tasks.datasets.options import resolve_label_setting
from tasks.heads import AUTO_CANDIDATES, AUTO_HEAD, DEFAULT_DENSE_HEAD, HEADS
from tasks.heads.base import DataShape, HeadConfig, SettingValues, get_config_class, validate_ranges
from tasks.storage.files import compute_file_digest
from tasks.storage.paths import get_local_path, parse_storage_path
from tasks.subsets.splitters import PredefinedSplitter, Splitter, StratifiedSplitter

ONE_VS_REST = "one-vs-rest"
DEFAULT_FOLDS = 5
MAX_CROSS_VALIDATION_ROWS = 5000  # Up to this row count, the default is cross-validation.
MAX_REFIT_ROWS = 40_000  # Up to this row count, a second fit that includes the validation rows is worth its time.
_TABLE_FIELDS = ("label", "label_separator", "id_column", "ignored", "group", "split_column", "types", "image_folder")
_FORMAT_FIELDS = ("delimiter", "quoting", "sheet", "decimal_comma", "encoding")


@dataclass(frozen=True)
class DataSettings(DataOptions):
    """The data that a run reads, and how it is split."""

    def __post_init__(self) -> None:
        if not 0 <= (self.validation or 0) < 1:
            raise InputError(f"`data.validation` must be at least 0 and below 1, but is {self.validation}")
        if self.folds == 1:
            raise InputError("`data.folds` must be 0 or at least 2, but is 1")
        if self.folds and self.validation is not None:
            raise InputError("`data.folds` holds out every row in turn, so it cannot be used with `data.validation`")
        for column_type in self.types:
            if "=" not in column_type:
                raise InputError(f"`data.types` expects COLUMN=TYPE, such as zip=category, but got {column_type!r}")

    def get_read_options(self) -> dict[str, Any]:
        """Return the fields of `ReadOptions` that these settings determine."""
        options = {name: getattr(self, name) for name in _TABLE_FIELDS + _FORMAT_FIELDS}
        return options | resolve_label_setting(self.label)

    def reject_table_options(self) -> None:
        """Raise `InputError` if an option for tables is set. Call this if the training data is not a table."""
        if keys := [f"`data.{name}`" for name in _TABLE_FIELDS if getattr(self, name)]:
            raise InputError(f"{format_items(keys)} can only be used with a table, and {self.train} is not one")

    def get_fingerprint_parts(self, views: Sequence[str]) -> tuple[object, ...]:
        """Return the values, other than the rows, that affect a run's result."""
        parts = self.label, self.validation, self.split_seed, views, self.group, self.group_equal_rows, self.folds
        return (*parts, compute_file_digest(self.label_names)) if self.label_names else parts

    def create_splitter(self, row_count: int, has_test: bool, has_validation: bool, label_count: int = 0) -> Splitter:
        """Return the splitter for `row_count` training rows, given which predefined splits exist.

        `label_count`, the total of all rows, is given for heads whose time grows with it.
        """
        if has_validation:
            return PredefinedSplitter()
        create_stratified = partial(StratifiedSplitter, seed=self.split_seed, group_equal_rows=self.group_equal_rows)
        if self.folds or self.validation is not None:
            return create_stratified(self.validation or 0, folds=self.folds or 0)
        is_default = self.folds is None
        equivalent_rows = count_equivalent_rows(row_count, label_count)
        if is_default and equivalent_rows <= MAX_CROSS_VALIDATION_ROWS:
            return create_stratified(0, folds=DEFAULT_FOLDS, is_default=True)
        is_refitted = is_default and equivalent_rows <= MAX_REFIT_ROWS
        # With test data, validation rows serve only model selection and calibration, which need few rows.
        fraction = min(0.2 if is_refitted else 0.05, 2000 / row_count) if has_test else min(0.2, 10_000 / row_count)
        return create_stratified(fraction, folds=int(is_refitted), is_default=is_default)


@dataclass(frozen=True)
class CodeSettings(CodeOptions):
    """The code of a run, and the assignment of its codewords to classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_file and (self.grow or self.get_specified_options()):
            raise InputError(f"the code file {self.name} is used unchanged, and accepts no option but `code.columns`")
        if self.extend and self.assignment not in ("auto", "given"):
            raise InputError(f"`code.assignment={self.assignment}` is invalid: an extended run keeps its assignment")
        if self.name and not self.is_file:
            require_choice("code", self.name, [*CODE_NAMES, LEARNED_CODE, "FILE.csv"])
        if self.name == LEARNED_CODE and not self._specifies_only_length:
            raise InputError(f"the code {LEARNED_CODE} accepts no option but `code.columns`")

    @property
    def is_file(self) -> bool:
        """Whether `name` is the path of a CSV file."""
        return bool(parse_storage_path(self.name or "").suffix)

    @property
    def kind(self) -> str:
        """The code's name in metrics.json."""
        return "csv" if self.is_file else self.name or DEFAULT_CODE

    @property
    def _specifies_only_length(self) -> bool:
        return self.assignment == "auto" and not (self.grow or self.extend or self.get_specified_options())

    def may_be_learned(self, class_count: int) -> bool:
        """Return whether a learned code is a candidate for `auto`, which requires a short code for `class_count`."""
        is_short = (self.columns or MAX_DEFAULT_COLUMNS) < class_count - 1
        is_plain_auto = self.name == DEFAULT_CODE and self._specifies_only_length
        return is_plain_auto and is_short and class_count <= MAX_LEARNED_CLASSES

    def assigns_by_similarity(self, codebook: Codebook, reads_pixels: bool) -> bool:
        """Return whether similar classes get nearby codewords.

        By default they do not if each codeword belongs to a fixed class, or if all distances are about equal.
        """
        if self.assignment != "auto":
            return self.assignment == "similarity"
        if self.name in GRAPH_CODES:
            return not reads_pixels and not (isinstance(codebook, TreeCodebook) and codebook.depth == 1)
        has_fixed_order = self.is_file or self.grow or self.extend or CODES[self.name or DEFAULT_CODE].has_fixed_length
        return not (has_fixed_order or reads_pixels) and codebook.column_count < codebook.class_count - 1

    def get_fingerprint_parts(self) -> object:
        """Return the settings and the digests of the files that they name."""
        paths = [self.name if self.is_file else None, self.grow]
        return asdict(self), [compute_file_digest(parse_storage_path(path)) for path in paths if path]

    def create_codebook(self, class_count: int, class_sizes: list[int] | None, seed: int) -> Codebook:
        """Design the codebook, or read it from its file."""
        if not self.is_file:
            start = _read_codebook(self.grow) if self.grow else None
            options = {"class_sizes": class_sizes, "start": start, **self.get_specified_options()}
            return codebooks.design(class_count, self.columns, self.name or DEFAULT_CODE, seed, **options)
        codebook = _read_codebook(str(self.name))
        if codebook.class_count != class_count:
            raise InputError(f"{self.name} has {codebook.class_count} rows, but the data has {class_count} classes")
        if self.columns not in (None, codebook.column_count):
            raise InputError(f"{self.name} has {codebook.column_count} columns, but `code.columns` is {self.columns}")
        return codebook


@dataclass(frozen=True)
class HeadSettings(HeadOptions):
    """The head's name and the settings that the user specified. The other settings are derived from the data."""

    overrides: SettingValues = field(default_factory=dict)

    @classmethod
    def parse(cls, section: object) -> Self:
        """Validate the `head` section. If it has no name, `with_name` validates it again once the head is known."""
        values = parse_settings(dict[str, Any], section, "head")
        overrides = {key: value for key, value in values.items() if value is not None}
        name = parse_settings(str, overrides.pop("name"), "head", "name") if "name" in overrides else None
        head_names = AUTO_CANDIDATES if name == AUTO_HEAD else [name] if name else []
        types = _get_common_setting_types(head_names)
        for key, value in overrides.items():
            if key not in types:
                setting_type = _find_setting_type(key)
                if name:
                    raise InputError(f"{name} heads do not accept `head.{key}`, only {format_items(types, 20)}")
                types[key] = setting_type
            overrides[key] = parse_settings(types[key], value, "head", key)
        validate_ranges(overrides, types)
        for head_name in head_names:
            get_config_class(head_name).validate_settings(overrides)
        return cls(name, overrides)

    @classmethod
    def from_head(cls, head: HeadConfig) -> Self:
        """Return settings that specify every value of `head`."""
        return cls(head.name, head.get_settings())

    @property
    def spec(self) -> type[HeadConfig]:
        """The head's config class. For `auto`, the default dense head represents all candidates."""
        return get_config_class(DEFAULT_DENSE_HEAD if self.name in (None, AUTO_HEAD) else str(self.name))

    def choose_dense_head(self) -> str:
        """Return `auto` if all its candidates accept `overrides`, else the name of the first head that does."""
        names = [
            name
            for name in (DEFAULT_DENSE_HEAD, *AUTO_CANDIDATES)
            if self.overrides.keys() <= get_config_class(name).get_setting_types().keys()
        ]
        return AUTO_HEAD if set(names) == set(AUTO_CANDIDATES) else next(iter(names), DEFAULT_DENSE_HEAD)

    def with_name(self, name: str) -> Self:
        """Return the same overrides for the head `name`, validated against it."""
        return self.parse({**self.overrides, "name": name})

    def configure_head(self, shape: DataShape) -> HeadConfig:
        """Return the head's config, with its defaults derived from `shape`."""
        return self.spec.from_shape(shape, **self.overrides)

    def configure_candidates(self, shape: DataShape) -> list[HeadConfig]:
        """Return the heads to try, the most promising first. For `auto` they always include a closed-form head."""
        if self.name != AUTO_HEAD:
            return [self.configure_head(shape)]
        config_classes = [get_config_class(name) for name in AUTO_CANDIDATES]
        candidates = [config for config in config_classes if config.is_auto_candidate(shape)]
        candidates[1:1] = [config for config in config_classes if config.is_closed_form and config not in candidates]
        return [config.create_first_trial(shape, **self.overrides) for config in candidates]

    def to_dict(self) -> dict[str, Any]:
        """Return the `head` section. `auto` is omitted, because MLflow could not change it to the selected head."""
        return dict(self.overrides) if self.name in (None, AUTO_HEAD) else {"name": self.name, **self.overrides}


@dataclass(frozen=True)
class ComputeSettings(ComputeOptions):
    """Where the work runs."""

    def __post_init__(self) -> None:
        if self.workers == 0 and self.address:
            raise InputError("`compute.workers=0` runs without Ray, so it cannot be used with `compute.address`")
        if (self.address or "").startswith(("http", "ray://")):
            raise InputError(
                "`compute.address` must be the head node's HOST:PORT. From outside the cluster, use `manyheads submit`"
            )


@dataclass(frozen=True)
class TrackingSettings(TrackingOptions):
    """Where a run is logged."""

    def __post_init__(self) -> None:
        if self.artifacts and get_public_address(self.artifacts) != self.artifacts:
            raise InputError("`tracking.artifacts` is stored in MLflow, so it must not contain credentials or a query")


def _read_codebook(path: str) -> Codebook:
    """Read a codebook from a CSV file on a disk or on S3."""
    return codebooks.read_csv(get_local_path(parse_storage_path(path)))


def _get_common_setting_types(head_names: Sequence[str]) -> dict[str, Any]:
    """Return the types of the settings that all these heads accept."""
    tables = [get_config_class(name).get_setting_types() for name in head_names]
    return {key: tables[0][key] for key in tables[0] if all(key in table for table in tables)} if tables else {}


def _find_setting_type(key: str) -> Any:
    """Return the type of `head.KEY` in the first head that accepts it."""
    for name in HEADS:
        types = get_config_class(name).get_setting_types()
        if key in types:
            return types[key]
    raise InputError(describe_unknown_setting(f"head.{key}"))
