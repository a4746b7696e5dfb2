"""Parsing of dates and times from text.

A column's strptime format settles whether a date such as 01/02/2020 starts with the day or the month. Dates that need
no such decision, the time of day and the zone are parsed in any notation.
"""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

ISO_DATE_PATTERN = r"^\d{4}-\d\d?-\d\d?"
DATE_LIKE_PATTERN = (
    r"^([A-Za-z]{3,9},? |\d\d?:[\d:]+ ([AaPp][Mm] )?)?"  # a weekday or a time
    r"(\d{1,4}(st|nd|rd|th)?[-/. ](\d\d?|[A-Za-z]{3,9}),?[-/. ]|[A-Za-z]{3,9}\.? +\d\d?(st|nd|rd|th)?,? )\d{1,4}"
    r"([ T,:_]|$)|^\d{4} ?[年년]|^\d{8}T\d{4}"
    r"|^(\d{1,4}\. \d\d?\. \d{1,4}|\d\d?[A-Za-z]{3}\d{4}|[A-Za-z]{3}-\d\d?-\d{4})\b"
)
UNIX_EPOCH_SERIAL = 25_569
SERIAL_RANGE = (10_000, 73_050)  # from 1927 to 2099. A smaller number could be a year.
DAY_FORMATS = [
    *(separator.join(order) for separator in "/-." for order in (("%m", "%d", "%Y"), ("%d", "%m", "%Y"))),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y"),
    *("%d %B %Y", "%B %d, %Y"),
]
TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_TIME_PATTERN = (
    r"(?:^|,? +(?:at )?|[T:_])(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"(?:[ \x{202f}]?(?P<period>[AaPp])\.?[Mm]\.?)?(?: ?(?:Z|UTC|[A-Z]{2,4}T))?"
    r"(?: ?(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?(?: UTC)?(?: |$)"
)
_NORMALIZATIONS = (
    (r"^(\d{1,4})\. (\d\d?)\. (\d{1,4})\.?", r"\1.\2.\3"),
    (r"(Z|[+-]\d\d:?\d\d) ?[(\[].*[)\]]$", r"\1"),  # the zone's name, as Java and JavaScript append it
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일号] ?", r"\1-\2-\3 "),
    (r"(\d)[時时点시] ?(\d\d)[分분] ?(\d\d)[秒초]", r"\1:\2:\3"),
    (r"(\d)[時时点시] ?(\d\d)[分분]", r"\1:\2"),
)
_WEEKDAY_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_NUMERIC_DAY_FORMAT = re.compile(r"%[dm][-/. ]%[dm][-/. ]%[yY]")
# It has a four-digit year, which is either its first field or accompanied by a month's name.
_UNAMBIGUOUS_DAY = re.compile(r"\d{4}(\D+\d\d?\D+\d|\d{4}T)|(?=.*[A-Za-z]{3}).*(?<!\d)\d{4}\b")


@lru_cache(maxsize=1 << 12)
def find_date_formats(text: str) -> Sequence[str]:
    """Return the strptime formats that parse `text`. The empty format denotes a date that needs none."""
    if re.match(ISO_DATE_PATTERN, text):
        return [""]
    formats = _match_formats(text, TIME_FORMATS)
    if formats:
        return formats
    day = _split_off_times(pa.array([text]))[0][0].as_py()
    return _match_formats(day, [""]) or ([] if math.isnan(_parse_unambiguous_day(day)) else [""])


def convert_serials(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the Unix seconds of the day counts by which spreadsheets store dates, and NaN for other numbers."""
    is_serial = (numbers >= SERIAL_RANGE[0]) & (numbers <= SERIAL_RANGE[1])
    return np.asarray(np.round((np.where(is_serial, numbers, np.nan) - UNIX_EPOCH_SERIAL) * 86_400, 3))


def get_field_order(date_format: str) -> str:
    """Return "%d" or "%m" for the first field of a numeric date such as 01/02/2020, and "" for any other format."""
    return date_format[:2] if _NUMERIC_DAY_FORMAT.match(date_format) else ""


def parse_exact_timestamps(texts: pa.Array, date_format: str) -> NDArray[np.float64]:
    """Return `parse_timestamps` for the texts that are in `date_format` or in ISO 8601, and NaN for the others."""
    seconds = _apply_format(texts, date_format) if date_format else np.full(len(texts), np.nan)
    if (is_pending := _find_pending(texts, seconds, ISO_DATE_PATTERN)).any():
        seconds[is_pending] = _apply_format(texts.filter(is_pending), "ISO8601")
    return seconds


def parse_timestamps(texts: pa.Array, date_format: str) -> NDArray[np.float64]:
    """Return Unix seconds, in UTC where an offset is given, or NaN."""
    seconds = parse_exact_timestamps(texts, date_format)
    if (is_pending := _find_pending(texts, seconds, DATE_LIKE_PATTERN)).any():
        days, times = _split_off_times(texts.filter(is_pending))
        encoded = days.dictionary_encode()
        seconds[is_pending] = _parse_days(encoded.dictionary, date_format)[np.asarray(encoded.indices)] + times
    return seconds


def _find_pending(texts: pa.Array, seconds: NDArray[np.float64], pattern: str) -> NDArray[np.bool]:
    """Return a mask of the texts that match `pattern` and are not parsed yet."""
    is_pending = np.isnan(seconds)
    is_pending[is_pending.copy()] = np.asarray(pc.match_substring_regex(texts.filter(is_pending), pattern))
    return is_pending


def _match_formats(text: str, time_formats: list[str]) -> list[str]:
    formats = []
    for day_format, time_format in itertools.product(DAY_FORMATS, time_formats):
        with suppress(ValueError):
            datetime.strptime(text, day_format + time_format)
            formats.append(day_format + time_format)
    return formats


def _apply_format(texts: pa.Array, pandas_format: str) -> NDArray[np.float64]:
    import pandas as pd

    dates = pd.to_datetime(texts.to_pandas(), format=pandas_format, errors="coerce", utc=True, cache=False)
    return np.array((dates - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds(), np.float64)


def _split_off_times(texts: pa.Array) -> tuple[pa.Array, NDArray[np.float64]]:
    """Return the texts without their times, and the seconds since midnight UTC. A zone's abbreviation is ignored."""
    for pattern, replacement in _NORMALIZATIONS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    fields = pc.extract_regex(texts, _TIME_PATTERN)

    def get_field(name: str) -> pa.Array:
        return pc.struct_field(fields, name).fill_null("")

    def get_number(name: str) -> NDArray[np.float64]:
        return np.asarray(pc.utf8_lpad(get_field(name), 1, "0").cast(pa.float64()))

    period = np.asarray(pc.utf8_lower(get_field("period")))
    hours = np.where(period == "", get_number("hour"), get_number("hour") % 12 + 12 * (period == "p"))
    offset_minutes = 60 * get_number("zone_hour") + get_number("zone_minute")
    offset_minutes *= np.where(np.asarray(pc.equal(get_field("sign"), "-")), -1, 1)
    days = pc.replace_substring_regex(texts, _TIME_PATTERN, " ", max_replacements=1)
    days = pc.utf8_trim_whitespace(pc.replace_substring_regex(days, _WEEKDAY_PATTERN, ""))
    return days, 60 * (60 * hours + get_number("minute") - offset_minutes) + get_number("second")


def _parse_days(days: pa.Array, date_format: str) -> NDArray[np.float64]:
    seconds = np.array([*map(_parse_unambiguous_day, days.to_pylist())], np.float64)
    day_format = re.split(r"[ T,]*%[HI]", date_format)[0]
    return np.where(np.isnan(seconds), _apply_format(days, day_format), seconds) if day_format else seconds


@lru_cache(maxsize=1 << 16)
def _parse_unambiguous_day(text: str) -> float:
    from dateutil import parser

    if _UNAMBIGUOUS_DAY.match(text):
        with suppress(ValueError, OverflowError):
            if text[:8].isdigit():
                date = parser.isoparse(text)
                return float(date.replace(tzinfo=date.tzinfo or UTC).timestamp())
            # A field that `text` lacks takes the default, so the two results differ.
            defaults = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 2, tzinfo=UTC))
            first, second = (parser.parse(text, default=default, ignoretz=True) for default in defaults)
            if first == second:
                return float(first.timestamp())
    return math.nan
