"""The description of a dataset's features."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, PIXELS, TEXT, Backbone
from tasks.storage.paths import StoragePath

SHARD_VALUES = 1 << 22
NGRAM_BITS = 22  # size of an n-gram hash
TEXT_WIDTH = 2 << NGRAM_BITS  # features per text column: word hashes, then character hashes
MAX_TEXT_COLUMNS = 128
# Version 1 reads 15% as 15, and knows fewer notations of amounts and dates. A model keeps its training data's version.
PARSER_VERSION = 2


class NgramRecipe(NamedTuple):
    """Which n-grams a text column is converted to, besides its words. The field names are stored keys."""

    lead_words: int = 0  # the number of words, at the start of a text, that get character n-grams and unordered pairs
    min_characters: int = 0  # in a character n-gram
    max_characters: int = 0
    pair_distance: int = 0  # 1 adds all pairs of adjacent words; more also adds unordered pairs up to this distance
    stem_length: int = 0  # Words are truncated to this many characters, unless it is 0.
    lead_boost: float = 0  # added to the term frequency of an n-gram at the first word; it decays with the position


class ColumnType(NamedTuple):
    """How a table column is parsed."""

    kind: Literal["number", "date", "category", "text"] = "number"
    date_format: str = ""  # for strptime; a date whose fields are unambiguous is always accepted
    has_words: bool = False  # whether a number or date column also contains strings, which are category levels
    has_malformed: bool = False  # whether some of those strings resemble a number or a date
    has_thousands: bool = False  # whether 1,200 is known to have a thousands separator
    is_list: bool = False  # whether the cells of a text or category column are lists of tokens
    unit: str = ""  # a prefix or suffix of the numbers, such as USD or kg
    exact_levels: tuple[str, ...] = ()  # spellings that are distinct levels although they equal another as numbers
    has_serials: bool = False  # whether the numbers of a date column are the day counts of spreadsheets
    ngrams: NgramRecipe | None = None  # of a text column. None selects all n-grams, as in released models.
    text_part: Literal["", "title", "body"] = ""  # The n-grams of a "body" column start with the "title" column's text.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ColumnType":
        """Deserialize the result of `to_json`."""
        recipe = NgramRecipe(**fields["ngrams"]) if "ngrams" in fields else None
        return cls(**fields)._replace(exact_levels=tuple(fields.get("exact_levels", ())), ngrams=recipe)

    def to_json(self) -> dict[str, Any]:
        """Serialize the type. Unset fields after `has_words` are omitted, which keeps older fingerprints valid."""
        fields = self._asdict() | {"ngrams": self.ngrams and self.ngrams._asdict()}
        return {key: value for key, value in fields.items() if value or key in ("date_format", "has_words")}

    @property
    def has_levels(self) -> bool:
        """Whether the column is stored with category keys."""
        return self.kind in ("category", "text") or self.has_words

    def __str__(self) -> str:
        kind = f"date {self.date_format}" if self.date_format else self.kind
        return f"{kind} or word" if self.has_words else kind


class EmbeddedColumns(NamedTuple):
    """A table's image column, or its text columns, and the backbone that embeds them."""

    names: list[str]
    backbone: Backbone


@dataclass(frozen=True)
class Schema:
    """The layout of the stored features, against which a model validates other data.

    A table row is stored as its numbers, its dates in seconds, and its category keys. A missing value is NaN. With text
    columns the row is sparse, and the n-gram counts of each text column follow. The `embeddings` come last.
    The field names are stored keys.
    """

    width: int
    names: list[str] | None = None  # a table's feature columns
    backbone: Backbone | None = None  # the weights and preprocessing that produced the features
    integer_labels: bool = False
    shape: list[int] | None = None  # of a row before flattening
    sparse: bool = False
    types: dict[str, ColumnType] | None = None  # of the columns in `names` that are not plain numbers
    has_tags: bool = False  # whether a row may have any number of labels
    parser_version: int = PARSER_VERSION  # of the cells of a table
    nested_classes: bool = False  # whether an image's class is the whole relative path of its directory
    embeddings: tuple[EmbeddedColumns, ...] = ()  # images before text. `backbone` is then None.

    @classmethod
    def from_json(cls, fields: dict[str, Any], directory: StoragePath) -> Self:
        """Deserialize the result of `to_json`. Custom backbone weights are located in `directory`."""
        backbone = fields["backbone"] and Backbone.from_json(fields["backbone"], directory)
        types = {name: ColumnType.from_json(type_fields) for name, type_fields in fields.get("types", {}).items()}
        version = fields.get("parser_version", 1 if fields.get("names") else PARSER_VERSION)
        embeddings = tuple(
            EmbeddedColumns(item["names"], Backbone.from_json(item["backbone"], directory / modality))
            for modality, item in sorted(fields.get("embeddings", {}).items())
        )
        schema = replace(cls(**fields), backbone=backbone, embeddings=embeddings)
        return replace(schema, types=types or None, parser_version=version)

    def to_json(self) -> dict[str, Any]:
        """Serialize the schema. Fields that do not apply are omitted, which keeps older fingerprints valid."""
        fields = {**vars(self), "backbone": self.backbone and self.backbone.to_json()}
        if types := fields.pop("types"):
            fields["types"] = {name: column_type.to_json() for name, column_type in types.items()}
        fields["embeddings"] = {
            backbone.modality: {"names": names, "backbone": backbone.to_json()} for names, backbone in self.embeddings
        }
        for name in ("has_tags", "nested_classes", "embeddings"):
            if not fields[name]:
                del fields[name]
        if not self.names:
            del fields["parser_version"]
        return fields

    def with_embeddings(self, embeddings: Sequence[EmbeddedColumns]) -> Self:
        """Return the schema of these table rows followed by `embeddings`."""
        width = self.width + sum(embedding.backbone.width for embedding in embeddings)
        return replace(self, width=width, embeddings=tuple(embeddings))

    def copy_weights(self, directory: Path, includes_default: bool = False) -> None:
        """Copy the backbones' custom weights to where `from_json` expects them, or also the default ResNet-50's."""
        for backbone in self.backbones:
            if backbone.has_custom_weights or (includes_default and backbone.name != PIXELS):
                target = directory / backbone.modality if self.embeddings else directory
                target.mkdir(exist_ok=True)
                shutil.copyfile(backbone.fetch_weights_file(), target / BACKBONE_WEIGHTS_FILE)

    def get_column_type(self, name: str) -> ColumnType:
        """Return the type of the feature column `name`."""
        return (self.types or {}).get(name, ColumnType())

    @property
    def backbones(self) -> list[Backbone]:
        """All backbones that encode a row, that of the images first."""
        return [self.backbone] if self.backbone else [embedding.backbone for embedding in self.embeddings]

    @property
    def embedding_width(self) -> int:
        """The total width of `embeddings`."""
        return sum(embedding.backbone.width for embedding in self.embeddings)

    @property
    def image_column(self) -> str | None:
        """The name of the column of images among `embeddings`."""
        return next((names[0] for names, backbone in self.embeddings if backbone.modality != TEXT), None)

    @property
    def embedded_text_names(self) -> list[str]:
        """The names of the text columns among `embeddings`."""
        return next((names for names, backbone in self.embeddings if backbone.modality == TEXT), [])

    @property
    def input_names(self) -> list[str]:
        """The columns that a table must have: `image_column` and `names`."""
        return [*filter(None, [self.image_column]), *(self.names or ())]

    @property
    def date_column_count(self) -> int:
        """The number of date columns."""
        return sum(column_type.kind == "date" for column_type in (self.types or {}).values())

    @property
    def category_column_count(self) -> int:
        """The number of columns that have levels."""
        return sum(column_type.has_levels for column_type in (self.types or {}).values())

    @property
    def text_column_count(self) -> int:
        """The number of free-text columns."""
        return sum(column_type.kind == "text" for column_type in (self.types or {}).values())

    @property
    def ngram_recipes(self) -> list[NgramRecipe | None]:
        """The recipe of each text column, in the order in which a row stores their n-grams."""
        column_types = map(self.get_column_type, self.names or ())
        return [column_type.ngrams for column_type in column_types if column_type.kind == "text"]

    @property
    def is_text_only(self) -> bool:
        """Whether every feature column is free text."""
        return self.text_column_count == self.table_width

    @property
    def table_width(self) -> int:
        """The width without the n-gram counts and the embeddings."""
        return self.width - self.text_column_count * TEXT_WIDTH - self.embedding_width

    @property
    def level_columns(self) -> range:
        """The indices of the stored category keys."""
        return range(self.table_width - self.category_column_count, self.table_width)

    @property
    def is_encoded(self) -> bool:
        """Whether a pretrained network produced the features."""
        return any(backbone.name != PIXELS for backbone in self.backbones)

    @property
    def is_image(self) -> bool:
        """Whether a row represents an image. The loader in released MLflow models reads this property by name."""
        return self.backbone is not None and self.backbone.modality == "images"

    @property
    def reads_text(self) -> bool:
        """Whether a backbone encodes the text columns in `names`."""
        return self.backbone is not None and self.backbone.modality == "text"

    @property
    def is_dense_tabular(self) -> bool:
        """Whether the rows come from a dense table or array, in which each column has its own unit."""
        return not (self.backbones or self.sparse)

    @property
    def rows_per_shard(self) -> int:
        """The maximum row count of a stored shard."""
        if self.embeddings:
            return max(1, min(SHARD_VALUES // (self.table_width + self.embedding_width), 1 << 13))
        if self.sparse:
            return 1 << 13 if self.text_column_count else 1 << 16
        return min(max(1, SHARD_VALUES // max(1, self.width)), 1 << 16)
