"""Extend a finished run: add columns to its code, and keep its trained heads."""

import os
import re
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from codebooks import InputError, MatrixCodebook
from orchestrator.config.experiment import Experiment, apply_options
from orchestrator.config.sections import CodeSettings
from orchestrator.pipeline.preparation import PreparedData, fingerprint_training_rows
from orchestrator.runs import read_columns, read_metrics, read_run_key, read_settings
from tasks.datasets.column_types import ALL_NGRAMS_TYPE
from tasks.datasets.features import FEATURES_MANIFEST
from tasks.encoders.backbone import LARGE_NATIVE_SIZE
from tasks.heads.base import get_config_class
from tasks.metrics.records import RunMetrics
from tasks.model.manifest import ModelManifest
from tasks.storage.migrations import upgrade_extension_settings
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path
from tasks.training.blocks import FrozenHeads


def build_extension_settings(run: PathLike, columns: int, out: PathLike, **options: Any) -> dict[str, Any]:
    """Return the settings of the finished `run` with `columns` more columns, overridden by `options`.

    Of the run's compute settings, only the cache is inherited.
    """
    directory = parse_storage_path(run).absolute()
    if columns < 1:
        raise InputError(f"`columns` is the number of columns to add, so it must be at least 1, not {columns}.")
    if parse_storage_path(out).resolve() == directory.resolve():
        raise InputError(f"Extending never modifies {run}. Choose another `out`.")
    column_count = read_metrics(directory)["columns"] + columns
    model = ModelManifest.read(directory / "model")
    settings = read_settings(directory)
    backbone = model.schema.backbone
    data = options.get("data") or settings["data"]["train"]
    is_path = isinstance(data, str | os.PathLike | StoragePath)
    settings, options["data"] = upgrade_extension_settings(
        settings,
        options.get("data"),
        backbone_name=backbone.name if backbone else None,
        data_is_features=bool(backbone) and is_path and (parse_storage_path(data) / FEATURES_MANIFEST).exists(),
    )
    has_large_crop = backbone and backbone.name.startswith("timm/") and backbone.crop >= LARGE_NATIVE_SIZE
    if backbone and has_large_crop and settings["images"].get("backbone"):
        settings["images"] |= {"size": backbone.crop}  # Earlier releases used that size by default.
    # A text column without a recipe would get one, and with it other features.
    text_types = {name: value for name, value in (model.schema.types or {}).items() if value.kind == "text"}
    overrides = [f"{name}={ALL_NGRAMS_TYPE}" for name, value in text_types.items() if not value.ngrams]
    if overrides:
        settings["data"] = {**settings["data"], "types": [*settings["data"].get("types", ()), *overrides]}
    read_heads = partial(model.read_heads, options.get("trust") or ())
    settings |= {
        "code": {"extend": str(directory), "columns": column_count},
        "compute": {"cache": settings["compute"]["cache"]},
        "head": {**settings["head"], **get_config_class(model.head).trainer.recover_settings(read_heads)},
    }
    return apply_options(settings, out=out, **options)


class ParentRun(NamedTuple):
    """The finished run that an experiment extends."""

    directory: StoragePath
    metrics: RunMetrics
    key: str
    model: ModelManifest

    def read_codebook(self, column_count: int) -> MatrixCodebook:
        """Return the run's code, after checking that it can be extended to `column_count` columns."""
        codebook = self.model.read_codebook()
        if not isinstance(codebook, MatrixCodebook):
            kind = "multi-label" if self.model.schema.has_tags else self.metrics["code"]
            raise InputError(f"{self.directory} has a {kind} code, whose length follows from its width.")
        added_count = column_count - codebook.column_count
        if added_count < 1:
            raise InputError(f"`code.columns` must exceed the {codebook.column_count:,} columns of {self.directory}.")
        if column_count >= 2 ** (min(codebook.class_count, 32) - 1):
            raise InputError(
                f"{codebook.class_count} classes have too few distinct splits for {added_count:,} more columns"
            )
        return codebook

    def read_code_settings(self) -> CodeSettings:
        """Return the settings that assigned the codewords, which are those of the first run in a chain of extensions.

        If that run no longer exists, they are the defaults.
        """
        stored = read_settings(self.directory)["code"]
        visited = set()  # A directory may have been replaced by its own extension.
        with suppress(FileNotFoundError):
            while (run := stored.get("extend")) and run not in visited:
                visited.add(run)
                stored = read_settings(parse_storage_path(run))["code"]
        return CodeSettings(**{key: stored[key] for key in ("name", "grow", "assignment", "gamma") if key in stored})

    def read_frozen_heads(self, experiment: Experiment, data: PreparedData) -> dict[range, FrozenHeads]:
        """Return the run's heads by their columns, after checking that they were trained on the rows of `data`."""
        has_same_rows = fingerprint_training_rows(experiment, data) == self.metrics["training_data"]
        if not has_same_rows or experiment.head.name != self.model.head:
            raise InputError(f"Cannot reuse the heads of {self.directory}: the training rows or the head differ.")
        losses = [float(row["train_loss"]) for row in read_columns(self.directory)]
        frozen = {}
        for name in self.model.head_files:
            start, stop = map(int, re.findall(r"\d+", name) or (0, len(losses)))  # A name without a range has all.
            path = self.directory / "model" / name
            frozen[range(start, stop)] = FrozenHeads(path, losses[start:stop], experiment.compute.trust)
        return frozen


def read_parent_run(experiment: Experiment) -> ParentRun | None:
    """Read the run that `code.extend` names, if it is set."""
    if not experiment.code.extend:
        return None
    run = parse_storage_path(experiment.code.extend)
    return ParentRun(run, read_metrics(run), read_run_key(run), ModelManifest.read(run / "model"))
