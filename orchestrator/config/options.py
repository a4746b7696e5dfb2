"""The only declaration of each option of a run: its type, default, flag and help text.

The CLI's arguments, the keywords of the Python API and the reference pages are generated from `OPTIONS`.
`--help` must start fast, so this module does not import NumPy or pydantic. The subclasses in `sections` and
`experiment` add the validation and the behaviour that need them.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, NamedTuple, get_type_hints

from codebooks.errors import SETTING_REFERENCE
from codebooks.options import DesignOptions, OptionInfo, declare_option
from orchestrator.config.value_types import ColumnTypeList, DataSetting, LabelSetting, NameList, PathSetting
from tasks.encoders.options import ImageOptions
from tasks.heads import AUTO_HEAD, DEFAULT_SPARSE_HEAD, ESTIMATOR_HEAD, HEADS

# The registries of codes and decoders import NumPy. A test compares these lists with them.
CODE_LIST = (
    "auto, ip, ip1, ip3, hadamard, reed-muller, exhaustive, dense, sparse, one-vs-rest, one-vs-one, ordinal, "
    "trellis, tree"
)
DECODER_LIST = "logistic, exponential, hinge, squared-hinge, squared, hamming, score-sum, posterior, fitted"
DATA_FORMATS = "a directory of images or of extracted features, a CSV or Parquet table, an .npz file or a LIBSVM file"


def _get_default_cache_directory() -> PathSetting:
    from tasks.storage.files import get_default_cache_directory

    return get_default_cache_directory()


def _get_default_fixed_point() -> bool:
    from tasks.runtime.executor import get_default_fixed_point

    return get_default_fixed_point()


@dataclass(frozen=True)
class DataOptions:
    """The fields of the `data` section."""

    train: DataSetting = declare_option(
        f"Training data: {DATA_FORMATS}.", "DATA", MISSING, keyword="data", accepts="Data", is_path=True
    )
    test: DataSetting | None = declare_option(
        "Test data.", "--test DATA", fallback="score the validation rows", accepts="Data", is_path=True
    )
    label: LabelSetting = declare_option(
        "Label column of a table. For multi-label data, it may be several indicator columns, one for each label.",
        "--label COLUMN",
        fallback="label",
        accepts="str | Sequence[str]",
    )
    label_separator: str | None = declare_option(
        "Separator between multiple labels in one cell, such as '|'.", "--label-separator TEXT"
    )
    label_names: PathSetting | None = declare_option(
        "CSV file with the columns label and name. Names appear in predictions and reports. With text and the svm "
        "head they also rerank labels, and a label without training rows can be predicted.",
        "--label-names FILE",
        is_path=True,
    )
    id_column: str | None = declare_option("Column of row ids, which is not used as a feature.", "--id COLUMN")
    ignored: NameList = declare_option("Columns to exclude.", "--ignore COLUMN", (), accepts="str | Sequence[str]")
    group: str | None = declare_option("Column whose equal values keep rows in the same split.", "--group COLUMN")
    split_column: str | None = declare_option(
        "Column whose values assign each row to the train, validation or test split.", "--split COLUMN"
    )
    types: ColumnTypeList = declare_option(
        "Type of a column: number, category, text, ngrams (text with all n-grams), date, or a date format such as "
        "%d/%m/%Y.",
        "--type COLUMN=TYPE",
        (),
        accepts="Mapping[str, str]",
    )
    image_folder: PathSetting | None = declare_option(
        "Directory of the images that a table lists.", "--images DIR", is_path=True
    )
    delimiter: str | None = declare_option(
        "Delimiter of a CSV file, such as ';', ' ' or '\\t'.", "--delimiter CHAR", fallback="detected"
    )
    quoting: Literal["auto", "standard", "none"] = declare_option(
        "Quotation marks in a CSV file: standard if they enclose cells, none if they are text.", "--quoting", "auto"
    )
    sheet: str | None = declare_option("Sheet of a workbook.", "--sheet NAME", fallback="the first visible one")
    encoding: str = declare_option("Encoding of text files, such as cp1252 or utf-16.", "--encoding NAME", "utf-8")
    decimal_comma: bool = declare_option("Parse 1,5 in a CSV file as 1.5.", "--decimal-comma", False)
    validation: float | None = declare_option(
        "Fraction of training rows to hold out.", fallback="depends on the row count"
    )
    folds: int | None = declare_option(
        "Number of cross-validation folds; 0 fits once.", "--folds K", fallback="depends on the row count", ge=0
    )
    split_seed: int = declare_option("Seed of the validation split, independent of `seed`.", default=0, ge=0)
    group_equal_rows: bool = declare_option("Keep duplicate rows in the same split.", default=True)


@dataclass(frozen=True)
class CodeOptions(DesignOptions):
    """The fields of the `code` section."""

    name: str | None = declare_option(
        f"Output code: {CODE_LIST}. Training also accepts learned, or a CSV file.",
        "--code NAME",
        fallback="auto; tree for sparse data; trellis with a width",
        keyword="code",
        accepts="PathLike | Codebook | ArrayLike",
    )
    columns: int | None = declare_option("Code length.", "--columns L", fallback="the code's natural length", gt=0)
    grow: str | None = declare_option(
        "Codebook whose columns an ip code keeps and adds to.", "--grow CODE.csv", commands=("design",), is_path=True
    )
    extend: str | None = declare_option("Finished run whose columns and heads are reused.", is_path=True)
    assignment: Literal["auto", "similarity", "random", "given"] = declare_option(
        "Assignment of codewords to classes: auto, similarity, random or given.", default="auto"
    )


@dataclass(frozen=True)
class HeadOptions:
    """The field of the `head` section that all heads share. Each `HeadConfig` declares the others."""

    name: str | None = declare_option(
        f"Head type: {', '.join(name for name in HEADS if name != ESTIMATOR_HEAD)}.",
        "--head NAME",
        fallback=f"{AUTO_HEAD}, the best on validation rows; {DEFAULT_SPARSE_HEAD} for sparse data and text",
        keyword="head",
        accepts="str | BaseEstimator | Callable[[int], Module]",
    )


@dataclass(frozen=True)
class ComputeOptions:
    """The fields of the `compute` section. None of them changes a result beyond rounding."""

    workers: int | None = declare_option(
        "Maximum number of concurrent actors; 0 runs without Ray.",
        "--workers N",
        fallback="one per GPU, else one per core as memory allows; 0 for a small job",
        ge=0,
    )
    columns_per_actor: int | None = declare_option(
        "Start a new actor for every N code columns.", "--columns-per-actor N", fallback="actors are reused", gt=0
    )
    device: Literal["auto", "cpu", "cuda"] = declare_option(
        "Device on which to compute. auto uses a GPU if there is one.", "--device", "auto"
    )
    address: str | None = declare_option(
        "Address of a Ray cluster.", "--address HOST:PORT", fallback="the job's cluster, else a private local one"
    )
    cache: PathSetting = declare_option(
        "Cache directory.",
        "--cache DIR",
        _get_default_cache_directory,
        fallback="MANYHEADS_CACHE, else ~/.cache/manyheads",
        is_path=True,
    )
    gpus_per_actor: float | None = declare_option(
        "Fraction of a GPU per actor.", fallback="depends on the task", ge=0.05, le=1
    )
    processes: int | None = declare_option(
        "Processes for scikit-learn heads, when Ray is not used.", fallback="one per core; 1 if `workers` is 0", gt=0
    )
    # The default allows for the start of a node.
    worker_timeout: float = declare_option("Seconds to wait for an actor to start or progress.", default=900, gt=0)
    fixed_point: bool = declare_option(
        "Multiply in 16-bit integers where that is faster than in floats.",
        default=_get_default_fixed_point,
        fallback="MANYHEADS_FIXED_POINT, else true",
    )
    trust: NameList = declare_option(
        "Custom classes that the stored heads may load.",
        "--trust CLASS",
        (),
        accepts="Sequence[str]",
        commands=("extend", "evaluate", "predict", "compare", "export"),
    )


@dataclass(frozen=True)
class TrackingOptions:
    """The fields of the `tracking` section."""

    enabled: bool = declare_option("Log the run to MLflow.", default=True)
    uri: str | None = declare_option(
        "MLflow store.", "--tracking-uri URI", fallback="MLFLOW_TRACKING_URI, else ./mlflow.db", keyword="tracking_uri"
    )
    experiment: str | None = declare_option(
        "MLflow experiment.",
        "--experiment NAME",
        fallback="the active experiment, else MLFLOW_EXPERIMENT_NAME, else manyheads",
    )
    artifacts: str | None = declare_option(
        "Artifact location of a new experiment, such as s3://BUCKET/PREFIX.",
        fallback="mlruns/ beside a SQLite database, else the server's default",
    )


@dataclass(frozen=True)
class RunOptions:
    """The fields that belong to no section."""

    out: PathSetting = declare_option("Output directory.", "--out RUN", MISSING, is_path=True)
    seed: int = declare_option("Random seed of the code and the heads.", "--seed N", 0, ge=0)
    decoder: str | None = declare_option(
        f"Decoder: {DECODER_LIST}.", "--decoder NAME", fallback="chosen in training", commands=("evaluate", "predict")
    )
    compare_decoders: bool = declare_option("Score every decoder. A sweep does so by default.", default=False)
    budget: float | None = declare_option(
        "Core-seconds for selecting the head and its length.", fallback="30, or 2.5 times the first trial's time", ge=0
    )
    baselines: bool = declare_option("Also tune and score LDA, softmax and nearest class mean.", "--baselines", False)
    baseline_seconds: float | None = declare_option(
        "Budget of the baselines, in estimated seconds on one device.", fallback="twice that of the heads", ge=0
    )


class Option(NamedTuple):
    """A declared field, with the names that the interfaces derive from it."""

    key: str  # The dotted name.
    keyword: str  # The keyword in the Python API, and the `dest` of the flag.
    annotation: Any
    default: Any
    info: OptionInfo

    @property
    def flag(self) -> str:
        """The flag or positional metavar, or an empty string."""
        return self.info.usage.partition(" ")[0]

    @property
    def help(self) -> str:
        """The description, followed by the default if it is not evident."""
        is_evident = isinstance(self.default, bool) or not isinstance(self.default, str | int)
        default = self.info.fallback or ("" if is_evident else str(self.default))
        return f"{self.info.description} Default: {default}." if default else self.info.description


def _iterate_options(prefix: str, options_class: Any) -> Iterator[Option]:
    annotations = get_type_hints(options_class)
    for field in fields(options_class):
        info = field.metadata["option"]
        yield Option(prefix + field.name, info.keyword or field.name, annotations[field.name], field.default, info)


_SECTIONS = {
    "data.": DataOptions,
    "": RunOptions,
    "code.": CodeOptions,
    "head.": HeadOptions,
    "images.": ImageOptions,
    "compute.": ComputeOptions,
    "tracking.": TrackingOptions,
}
OPTIONS = {option.key: option for section in _SECTIONS.items() for option in _iterate_options(*section)}
KEYS_BY_KEYWORD = {option.keyword: key for key, option in OPTIONS.items() if option.flag}
TRAIN_FLAGS = {key: option.flag for key, option in OPTIONS.items() if option.flag and not option.info.commands}
POOL_KEYS = ("compute.workers", "compute.address", "compute.device", "compute.cache")
_RUN_DATA_KEYS = ("data.train", "data.test", "data.folds", "data.label_names")
COLUMN_KEYS = tuple(key for key in TRAIN_FLAGS if key.startswith("data.") and key not in _RUN_DATA_KEYS)
# A model stores the roles and the types of its columns, so those options are for training only.
READ_KEYS = tuple(key for key in COLUMN_KEYS if key not in ("data.label", "data.ignored", "data.group", "data.types"))


def replace_keys_with_flags(message: str, flags: Mapping[str, str] = TRAIN_FLAGS) -> str:
    """Rewrite the settings that `message` names in backticks as command-line arguments.

    `data.label` becomes `--label`, `code.width=8` becomes `--width 8`, and `head.epochs=5`, which has no flag, becomes
    `--set head.epochs=5`. Other text in backticks is not changed. `flags` holds the running command's flags, by the
    dotted name or the keyword that they set.
    """

    def format_argument(match: re.Match[str]) -> str:
        key, value = match.groups()
        if key in flags and value in (None, "true"):
            return flags[key]
        if key in flags and value != "false":
            return f"{flags[key]} {shlex.quote(value)}"
        if value is not None and (key in OPTIONS or key.startswith("head.")):
            return f"--set {shlex.quote(f'{key}={value}')}"
        return match[0]

    return SETTING_REFERENCE.sub(format_argument, message)
