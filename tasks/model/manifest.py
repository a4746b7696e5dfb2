"""A model's directory: its manifest, which can be read without loading the heads, and its other files."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from codebooks import Codebook, InputError
from codebooks.decoding.fitted import FITTED_DECODER, MarginModel
from tasks.datasets.schema import Schema
from tasks.heads.datatypes import StoredHeads
from tasks.metrics.decision_rule import DecisionRule
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.gpu import DeviceError, translate_device_errors
from tasks.storage.codebook_file import load_codebook, save_codebook
from tasks.storage.files import read_json, read_manifest, write_arrays, write_json
from tasks.storage.migrations import upgrade_preprocessor_arrays
from tasks.storage.paths import StoragePath, get_local_path

if TYPE_CHECKING:
    from tasks.reranking.reranker import Reranker

FORMAT_VERSION = 3
MODEL_MANIFEST = "model.json"
CODEBOOK_FILE = "codebook.safetensors"
PREPROCESSOR_FILE = "scaling.safetensors"
LEVELS_FILE = "levels.json"
MARGIN_MODEL_FILE = "decoder.safetensors"
RERANKER_FILE = "reranker.safetensors"
_OPTIONAL_FILES = (LEVELS_FILE, MARGIN_MODEL_FILE, RERANKER_FILE)
_LOAD_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OSError, SafetensorError, BadZipFile)


@contextmanager
def translate_load_errors(directory: StoragePath) -> Iterator[None]:
    """Convert the errors that a damaged model file can cause to `InputError`."""
    try:
        with translate_device_errors():
            yield
    except (InputError, DeviceError):
        raise
    except _LOAD_ERRORS as error:
        raise InputError(f"{directory}: damaged model ({type(error).__name__}: {str(error)[:300]})") from None


@dataclass(frozen=True, eq=False)
class ModelManifest:
    """The content of model.json. Except for `directory`, `rule` and `schema`, the fields' names are its keys."""

    directory: StoragePath
    classes: list[str]  # in the order of the codebook's rows
    label: str | Sequence[str] | None  # the label column or columns of the training table
    id_column: str | None
    ignored: list[str]
    head: str
    rule: DecisionRule
    schema: Schema
    square_root: bool  # `Preprocessor.has_square_root`
    head_files: list[str]  # in column order
    label_separator: str | None = None
    decimal_comma: bool = False
    quoting: str = "auto"
    read_fallbacks: dict[str, str] = field(default_factory=dict)  # `ReadOptions.fallbacks`
    names: Sequence[str] = ()  # of `classes`, from `data.label_names`; "" for a class without one

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the manifest of the model in `directory`."""
        content = read_manifest(directory / MODEL_MANIFEST, FORMAT_VERSION)
        with translate_load_errors(directory):
            schema = Schema.from_json(content.pop("layout"), directory)
            rule_keys = [item.name for item in fields(DecisionRule) if item.name in content]
            rule = DecisionRule(**{key: content.pop(key) for key in rule_keys})
            head_files = [Path(name).name for name in content.pop("head_files")]  # A name must not leave `directory`.
            return cls(directory, schema=schema, rule=rule, head_files=head_files, **content)

    def write(
        self,
        directory: Path,
        codebook: Codebook,
        preprocessor: Preprocessor,
        head_paths: Sequence[StoragePath],
        levels: dict[str, list[str]],
        margin_model: MarginModel | None,
        reranker: "Reranker | None" = None,
    ) -> None:
        """Write the whole model to `directory`, the manifest last. `head_paths` are copied to `head_files`."""
        if margin_model:
            write_arrays(directory / MARGIN_MODEL_FILE, margin_model.to_arrays())
        if reranker:
            write_arrays(directory / RERANKER_FILE, reranker.to_arrays())
        save_codebook(codebook, directory / CODEBOOK_FILE)
        write_arrays(directory / PREPROCESSOR_FILE, preprocessor.to_arrays())
        for name, path in zip(self.head_files, head_paths, strict=True):
            shutil.copyfile(get_local_path(path), directory / name)
        if levels:
            write_json(directory / LEVELS_FILE, levels)
        self.schema.copy_weights(directory)
        write_json(directory / MODEL_MANIFEST, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Return the content of model.json."""
        content = {key: value for key, value in vars(self).items() if key not in ("directory", "schema", "rule")}
        return {"format_version": FORMAT_VERSION, **content, **vars(self.rule), "layout": self.schema.to_json()}

    def write_self_contained_copy(self, directory: Path) -> None:
        """Copy the model to `directory` with its backbone's weights, so that the copy needs no download."""
        optional_files = [name for name in _OPTIONAL_FILES if (self.directory / name).exists()]
        for name in (MODEL_MANIFEST, CODEBOOK_FILE, PREPROCESSOR_FILE, *optional_files, *self.head_files):
            shutil.copyfile(get_local_path(self.directory / name), directory / name)
        self.schema.copy_weights(directory, includes_default=True)

    def read_codebook(self) -> Codebook:
        """Read the codebook."""
        with translate_load_errors(self.directory):
            return load_codebook(self.directory / CODEBOOK_FILE)

    def read_margin_model(self) -> MarginModel | None:
        """Read the parameters of the fitted decoder, if the model uses it."""
        if self.rule.decoder != FITTED_DECODER:
            return None
        with translate_load_errors(self.directory):
            return MarginModel.from_arrays(self._read_arrays(MARGIN_MODEL_FILE))

    def read_reranker(self) -> "Reranker | None":
        """Read the reranker, if the model has one."""
        if not self.rule.is_reranked:
            return None
        from tasks.reranking.reranker import Reranker

        with translate_load_errors(self.directory):
            return Reranker.from_arrays(self._read_arrays(RERANKER_FILE), self.schema, len(self.classes))

    def read_preprocessor(self) -> Preprocessor:
        """Read the preprocessor."""
        with translate_load_errors(self.directory):
            arrays = upgrade_preprocessor_arrays(self._read_arrays(PREPROCESSOR_FILE))
            return Preprocessor.from_arrays(arrays, self.schema, self.square_root)

    def read_levels(self) -> dict[str, list[str]]:
        """Read the spellings of each categorical column's levels. The preprocessor has only their keys."""
        path = self.directory / LEVELS_FILE
        return read_json(path) if path.exists() else {}

    def read_heads(self, trust: Sequence[str]) -> StoredHeads:
        """Read the heads' weights. `trust` lists the user-defined types that they may import."""
        with translate_load_errors(self.directory):
            blocks = [self._read_arrays(name) for name in self.head_files]
        return StoredHeads(blocks, self.schema, self.read_preprocessor(), trust)

    def _read_arrays(self, name: str) -> dict[str, NDArray[Any]]:
        return load_file(get_local_path(self.directory / name))
