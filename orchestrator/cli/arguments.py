"""The CLI's commands and their arguments. The argument for a setting is generated from its declaration."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin, override

from orchestrator.config.options import (
    COLUMN_KEYS,
    DATA_FORMATS,
    DECODER_LIST,
    OPTIONS,
    POOL_KEYS,
    READ_KEYS,
    TRAIN_FLAGS,
)

SWEEP_AXES = ("code.name", "code.columns", "code.width", "head.name", "seed")  # In a sweep, their flags take lists.
_MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend", "type": str}
_RUN_HELP = "A run directory, its model/ directory, or an MLflow model such as models:/NAME/VERSION."
_JOB_COMMANDS = ("train", "sweep", "predict", "evaluate", "extract", "audit", "doctor")
_IMAGE_KEYS = tuple(key for key in TRAIN_FLAGS if key.startswith("images."))


class _Parser(argparse.ArgumentParser):
    """A parser that omits absent arguments from its result, and adds `flags`: each flag by the name that it sets."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter  # It does not wrap the example.
        super().__init__(argument_default=argparse.SUPPRESS, formatter_class=formatter, **options)
        self._flags = dict(TRAIN_FLAGS)
        self._groups: dict[str, Any] = {"": self}
        self.set_defaults(flags=self._flags)

    def add_flag(self, usage: str, description: str, section: str = "", **options: Any) -> None:
        """Add an argument, where `usage` is a positional `NAME`, a boolean `--flag` or `--flag METAVAR`."""
        name, _, metavar = usage.partition(" ")
        if not name.startswith("-"):
            options["metavar"] = name
            name = options.pop("dest", name.lower())
        elif metavar:
            options["metavar"] = metavar
        elif "choices" not in options:
            options.setdefault("action", "store_true")
        if section not in self._groups:
            self._groups[section] = self.add_argument_group(f"{section} options")
        action = self._groups[section].add_argument(name, help=description.replace("%", "%%"), **options)
        if name.startswith("-") and not section:
            self._flags[action.dest] = name

    def add_options(self, *keys: str, description: str = "", **overrides: Any) -> None:
        """Add the declared flags of the settings `keys`. `overrides` are arguments of `add_argument`."""
        for option in (OPTIONS[key] for key in keys):
            arguments = {"dest": option.keyword, **_get_argument_options(option.annotation), **overrides}
            section = option.key.rpartition(".")[0] if option.flag.startswith("-") else ""
            self.add_flag(option.info.usage, description or option.help, section, **arguments)
            self._flags[option.key] = option.flag
            if option.info.commands:  # Messages may name such an option by its keyword, as in `trust`.
                self._flags[option.keyword] = option.flag

    def add_set_flag(self) -> None:
        description = "Set any setting, such as head.epochs=5."
        self.add_flag("--set KEY=VALUE", description, dest="settings", type=_parse_assignment, action="append")

    def add_json_flag(self) -> None:
        self.add_flag("--json", "Print JSON instead of a table.", dest="as_json")

    @override
    def error(self, message: str) -> NoReturn:
        # argparse quotes the invalid arguments. Any text after the scheme of a URI may be a password.
        super().error(re.sub(r"(?s)://.*", "://...", message))


class _VersionAction(argparse.Action):
    """Like `action="version"`, but other commands do not pay for importing `importlib.metadata`."""

    @override
    def __call__(self, parser: argparse.ArgumentParser, *arguments: object, **keywords: object) -> None:
        from importlib.metadata import version

        print(f"manyheads {version('manyheads')}")
        parser.exit()


class _Command(NamedTuple):
    add_arguments: Callable[[_Parser], None]
    summary: str
    example: str  # The arguments after the command's name.


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = _Parser(prog="manyheads", description="Train a many-class classifier as binary heads of an output code.")
    parser.add_flag("--version", "Print the version and exit.", action=_VersionAction, nargs=0)
    _add_commands(parser, "command", _COMMANDS)
    return parser


def _add_commands(parser: _Parser, dest: str, names: Iterable[str]) -> None:
    subparsers = parser.add_subparsers(dest=dest, required=True, metavar="COMMAND")
    for name in names:
        add_arguments, summary, example = _COMMANDS[name]
        description = f"{summary}\n\nexample:\n  {parser.prog} {name} {example}"
        add_arguments(subparsers.add_parser(name, help=summary, description=description))


def _add_demo_arguments(parser: _Parser) -> None:
    parser.add_options("out", description="Output directory. Default: runs/demo.", default="runs/demo")


def _add_design_arguments(parser: _Parser) -> None:
    parser.add_flag("--classes K", "Number of classes.", type=int, required=True)
    parser.add_flag("--class-sizes N", "Row count of each class, for ip codes. Default: 1 each.", type=float, nargs="+")
    parser.add_flag("--out CODE.csv", "Write the codebook to this file.")
    parser.add_flag("--plot FILE.png", "Plot the codebook and the distribution of its distances.")
    parser.add_options("code.name", "code.columns", "seed")
    parser.add_options("code.width", type=_parse_width)
    parser.add_options(*(key for key, option in OPTIONS.items() if "design" in option.info.commands))
    parser.add_json_flag()


def _add_extract_arguments(parser: _Parser) -> None:
    parser.add_flag("IMAGES", "Images in any layout that train accepts, or a table of texts.")
    parser.add_flag("--out FEATURES", "Output directory.", required=True)
    parser.add_options("data.label", "data.label_separator", "data.id_column")
    parser.add_options(*_IMAGE_KEYS, "images.bits", "images.class_folders", *POOL_KEYS)


def _add_cache_arguments(parser: _Parser) -> None:
    parser.add_options("compute.cache")
    parser.add_flag("--older-than DAYS", "Remove items that were last used more than DAYS ago.", type=float)
    parser.add_flag("--max-size SIZE", "Remove the least recently used items down to SIZE, such as 20GB.")
    parser.add_json_flag()


def _add_train_arguments(parser: _Parser, list_keys: tuple[str, ...] = ()) -> None:
    overrides: dict[str, dict[str, Any]] = {"data.train": {"nargs": "?"}, "code.width": {"type": _parse_width}}
    overrides |= dict.fromkeys(list_keys, _MULTIPLE_VALUES)
    for key in TRAIN_FLAGS:
        parser.add_options(key, **overrides.get(key, {}))
    parser.add_flag("--config FILE.yaml", "File of settings, which flags override.")
    parser.add_set_flag()
    parser.add_flag("--dry-run", "Print the plan, with its estimated memory and time, and exit.")


def _add_sweep_arguments(parser: _Parser) -> None:
    _add_train_arguments(parser, SWEEP_AXES)
    parser.add_flag("--grid KEY=A,B", "Sweep any other setting.", type=_parse_assignment, action="append")


def _add_submit_arguments(parser: _Parser) -> None:
    parser.add_flag("--address URL", "The Ray dashboard. Default: http://127.0.0.1:8265.", dest="dashboard")
    parser.add_flag("--detach", "Print the job's id and exit while the job runs.")
    _add_commands(parser, "job", _JOB_COMMANDS)


def _add_doctor_arguments(parser: _Parser) -> None:
    parser.add_flag("DATA", "Check that every node can read this path.", nargs="?")
    parser.add_flag("--out DIR", "Check that every node can write to this directory.")
    parser.add_flag("--head NAME", "Heads to measure. Default: all GPU heads.", dest="heads", **_MULTIPLE_VALUES)
    parser.add_options("images.backbone", "images.size", *POOL_KEYS, "tracking.uri")
    parser.add_json_flag()


def _add_compare_arguments(parser: _Parser) -> None:
    parser.add_flag("RUN", "Run, sweep or model directories, or models:/NAME/VERSION.", dest="runs", nargs="*")
    parser.add_flag("--test DATA", "Score every model on this labelled data, and compare it with the first.")
    parser.add_flag("--class-changes FILE", "With --test, write every class's change to a .csv or .parquet file.")
    parser.add_flag("--flipped-rows FILE", "With --test, write every flipped row to a .csv or .parquet file.")
    _add_read_arguments(parser, has_labels=True)
    parser.add_options("tracking.experiment", description="Compare the runs of this MLflow experiment.")
    parser.add_flag("--within POINTS", "Accuracy loss tolerated for the smallest model. Default: 1.", type=float)
    parser.add_flag("--out FILE", "Also write a .csv or .parquet file.")
    for name in ("json", "csv"):
        parser.add_flag(f"--{name}", f"Print {name.upper()}.", dest="output_format", action="store_const", const=name)


def _add_report_arguments(parser: _Parser) -> None:
    parser.add_flag("RUN", "A run or sweep directory.")
    parser.add_flag("--out FILE.html", "Output file, which is also logged to MLflow. Default: RUN/report.html.")
    parser.add_flag("--data PATH", "The training table, if it has moved.")
    parser.add_flag("--test PATH", "The test table, if it has moved.")
    parser.add_options("tracking.uri")


def _add_extend_arguments(parser: _Parser) -> None:
    parser.add_flag("RUN", "A finished run's directory.")
    parser.add_flag("--columns L", "Number of code columns to add.", type=int, required=True)
    parser.add_flag("--out RUN2", "Output directory.", required=True)
    parser.add_options("compute.trust", *POOL_KEYS, "tracking.uri", "tracking.experiment")


def _add_tradeoff_arguments(parser: _Parser) -> None:
    parser.add_options("data.train", description="Training data. Default: the paper's Gaussian model.", nargs="?")
    parser.add_flag("--classes M", "Class counts. Default: 4 8 12.", type=int, nargs="+", default=[4, 8, 12])
    parser.add_flag("--longest L", "Maximum exhaustive code length. Default: 2,047.", dest="max_code_length", type=int)
    parser.add_options("head.name", description="Head type. Default: kernel.")
    parser.add_options("seed", "data.test", *COLUMN_KEYS, *POOL_KEYS)
    parser.add_set_flag()
    parser.add_json_flag()


def _add_model_arguments(parser: _Parser, data_description: str, has_labels: bool) -> None:
    parser.add_flag("RUN", _RUN_HELP)
    parser.add_flag("DATA", data_description)
    parser.add_options("decoder", description=f"Decoder: {DECODER_LIST}. Default: the model's.")
    parser.add_flag("--accept PRECISION", "Accept the subset of predictions that has this precision.", type=float)
    parser.add_flag("--confidence LEVEL", "Confidence level of that precision. Default: 0.95.", type=float)
    _add_read_arguments(parser, has_labels)


def _add_read_arguments(parser: _Parser, has_labels: bool) -> None:
    """Add the options with which a trained model is loaded and reads data."""
    if has_labels:
        parser.add_options("data.label", description="Label column of a table. Default: as in training.")
    parser.add_options(*(key for key in READ_KEYS if key != "data.decimal_comma"))
    parser.add_options("compute.trust", *POOL_KEYS, "tracking.uri")
    description = "Parse 1,5 in a CSV file as 1.5. Default: as in training."
    parser.add_options("data.decimal_comma", description=description, action=argparse.BooleanOptionalAction)


def _add_evaluate_arguments(parser: _Parser) -> None:
    _add_model_arguments(parser, f"Labelled data: {DATA_FORMATS}.", has_labels=True)
    parser.add_flag("--by-class", "Also print each class's precision, recall and F1.")
    parser.add_json_flag()


def _add_predict_arguments(parser: _Parser) -> None:
    description = "Data in any format that train accepts, a glob or one image, with or without labels."
    _add_model_arguments(parser, description, has_labels=False)
    parser.add_flag("--top-k N", "Number of labels per row. Default: 1.", type=int)
    parser.add_flag("--out PATH", "A .csv or .parquet file, or DIRECTORY/ for Parquet parts. Default: print CSV.")
    parser.add_flag("--keep-column NAME", "Copy this column to the output.", dest="keep_columns", action="append")
    parser.add_flag("--novelty", "Add a score that is high for rows of an unknown class.")
    parser.add_flag("--costs FILE.csv", "Misclassification costs, in the columns true, predicted and cost.")


def _add_export_arguments(parser: _Parser) -> None:
    parser.add_flag("RUN", _RUN_HELP)
    parser.add_flag("--out FILE.onnx", "An ONNX file, or a new directory.", required=True)
    parser.add_options("compute.trust", "tracking.uri")


def _add_audit_arguments(parser: _Parser) -> None:
    parser.add_options("data.train")
    parser.add_flag("--out FILE", "Output file, .csv or .parquet. Default: print CSV.")
    parser.add_options("head.name", description="Head type. Default: kernel; for many rows, the default of train.")
    parser.add_options(*COLUMN_KEYS, *_IMAGE_KEYS, *POOL_KEYS)
    parser.add_set_flag()


_COMMANDS = {
    "demo": _Command(_add_demo_arguments, "Train and score a model on images of digits.", "--out runs/demo"),
    "design": _Command(
        _add_design_arguments,
        "Design a codebook, and bound its gap to the optimal distance.",
        "--classes 100 --columns 32 --out code.csv",
    ),
    "extract": _Command(
        _add_extract_arguments,
        "Extract a frozen backbone's features of images or texts into Arrow shards.",
        "photos --out features",
    ),
    "cache": _Command(
        _add_cache_arguments, "Show the contents of the cache, and prune it by age or size.", "--max-size 20GB"
    ),
    "train": _Command(
        _add_train_arguments,
        "Train a model and log it to MLflow. The same command resumes.",
        "train.csv --test test.csv --label kind --out runs/a",
    ),
    "submit": _Command(
        _add_submit_arguments,
        "Submit a command as a Ray job, and follow its log.",
        "train /shared/photos --out /shared/runs/a --cache /shared/cache",
    ),
    "doctor": _Command(
        _add_doctor_arguments,
        "Check each node's software, storage and GPU, and measure its speed.",
        "photos --out runs",
    ),
    "sweep": _Command(
        _add_sweep_arguments,
        "Train a grid of codes, lengths, heads and seeds, and compare the runs.",
        "train.csv --columns 16,32 --head mlp,kernel --out runs/grid",
    ),
    "compare": _Command(
        _add_compare_arguments,
        "Rank finished runs from their directories or an MLflow experiment.",
        "runs/a runs/b --test test.csv",
    ),
    "report": _Command(_add_report_arguments, "Write an HTML report on a run or a sweep.", "runs/a --out report.html"),
    "extend": _Command(
        _add_extend_arguments,
        "Add and train columns that separate the classes that a run confuses.",
        "runs/a --columns 16 --out runs/longer",
    ),
    "tradeoff": _Command(
        _add_tradeoff_arguments,
        "Evaluate code length against error, after Hirasawa et al.",
        "train.csv --classes 4 8 12",
    ),
    "evaluate": _Command(_add_evaluate_arguments, "Score a model on labelled data.", "runs/a test.csv --by-class"),
    "predict": _Command(
        _add_predict_arguments,
        "Write a model's labels and probabilities for new data.",
        "runs/a new.csv --top-k 3 --out predictions.csv",
    ),
    "export": _Command(
        _add_export_arguments,
        "Export a model as one ONNX file, or as a self-contained directory.",
        "runs/a --out model.onnx",
    ),
    "audit": _Command(
        _add_audit_arguments,
        "Rank the training rows that are probably mislabelled, and list duplicates.",
        "train.csv --label kind --out suspects.csv",
    ),
}


def format_arguments(command: str, options: Mapping[str, Any]) -> list[str]:
    """Return the arguments that the job `command` parses as `options`."""
    parser = _Parser()
    _COMMANDS[command].add_arguments(parser)
    positionals = []
    flags = []
    for action in (action for action in parser._actions if options.get(action.dest) is not None):
        value = options[action.dest]
        if not action.option_strings:
            positionals.append(str(value))
        elif isinstance(value, bool):
            flags.append(action.option_strings[0 if value else -1])
        elif isinstance(value, dict):
            flags += [f"--set={key}={'null' if item is None else item}" for key, item in value.items()]
        else:
            flags += [f"{action.option_strings[0]}={item}" for item in (value if isinstance(value, list) else [value])]
    return positionals + flags


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    """Return the arguments of `add_argument` that parse a value of this type."""
    if any(get_origin(member) is tuple for member in (annotation, *get_args(annotation))):
        return {"action": "append"}
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    value_type = (get_args(annotation) or (annotation,))[0]
    return {"type": value_type} if value_type in (int, float) else {}


def _parse_width(text: str) -> int | None:
    return None if text == "auto" else int(text)


def _parse_assignment(text: str) -> tuple[str, str | None]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, but got {text!r}")
    return key.strip(), None if value == "null" else value
