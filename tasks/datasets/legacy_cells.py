"""Version 1 of the cell parser. The models that were trained with it need it to predict as they did."""

from collections.abc import Collection
from typing import ClassVar, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tasks.datasets.cells import (
    COMMON_REPLACEMENTS,
    ParsedCells,
    StringCells,
    cast_valid_numbers,
    normalize_digits,
    replace_patterns,
)
from tasks.datasets.date_parsing import parse_exact_timestamps
from tasks.datasets.schema import ColumnType, Schema

_REPLACEMENTS = (*COMMON_REPLACEMENTS, (r"^(-?)[$€£¥] ?(.*\d)$", r"\1\2"), (r"(\d) ?[%€]$", r"\1"))


def get_cells_type(training_schema: Schema | None) -> type[ParsedCells]:
    """Return the `cells_type` for `parse_cells` that reads cells as the training data was read."""
    return _LegacyCells if training_schema and training_schema.parser_version == 1 else ParsedCells


class _LegacyCells(ParsedCells):
    """15% is 15, few notations of amounts and dates are known, and levels that are equal as floats are merged."""

    formats_date_levels: ClassVar[bool] = False

    @override
    def parse_numbers(self, texts: pa.Array) -> NDArray[np.float64]:
        return cast_valid_numbers(replace_patterns(normalize_digits(texts, self.decimal_comma), _REPLACEMENTS))

    @override
    def parse_strings(self, strings: StringCells, column_type: ColumnType) -> NDArray[np.float64]:
        texts = strings.values
        if column_type.kind == "date":
            return parse_exact_timestamps(texts, column_type.date_format)
        if not column_type.has_words:
            return np.full(len(texts), np.nan)
        separator = r"[.' \x{a0}\x{202f}]" if self.decimal_comma else r"[,' \x{a0}\x{202f}]"
        is_grouped = pc.match_substring_regex(texts, rf"^\D*[1-9]\d?\d?({separator}\d\d\d)+(\D|$)")
        return self.parse_numbers(pc.if_else(is_grouped, pc.replace_substring_regex(texts, separator, ""), ""))

    @override
    def tolerates_malformed(self, column_type: ColumnType) -> bool:
        return True

    @override
    def compute_level_keys(self, column: int, exact_levels: Collection[str] = ()) -> NDArray[np.float64]:
        return ParsedCells(self.numbers, self.decimal_comma, self.strings).compute_level_keys(column)
