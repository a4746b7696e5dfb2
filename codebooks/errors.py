"""The exception for invalid user input, and helpers for its messages."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import override

SETTING_REFERENCE = re.compile(r"`([\w.]+)(?:=([^`]*))?`")  # `key` or `key=value` in a message
_MIN_SIMILARITY = 0.7
_PYTHON_LITERAL = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?|true|false")


class InputError(ValueError):
    """Invalid data or an invalid setting. It is a `ValueError`, whose message names the file or setting and the cause.

    Examples:
        >>> try:
        ...     manyheads.design(100, 3)
        ... except manyheads.InputError as error:
        ...     print(error)
        100 classes need at least 7 columns, not 3
    """

    keyword_message = ""  # set by `name_keywords`. It names settings by keyword, and `args[0]` by their dotted keys.

    @override
    def __str__(self) -> str:
        return self.keyword_message or super().__str__()


@contextmanager
def name_keywords(keywords: Mapping[str, str]) -> Iterator[None]:
    """Apply `replace_keys_with_keywords` to the message of an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        error.keyword_message = replace_keys_with_keywords(error.args[0], keywords)
        raise


def replace_keys_with_keywords(message: str, keywords: Mapping[str, str]) -> str:
    """Rewrite the settings that `message` names in backticks as Python arguments.

    `data.label` becomes `label`, and `code.name=tree` becomes `code='tree'`. A head's setting, or a key that `keywords`
    maps to an empty string, has no keyword: `head.epochs=5` becomes `settings={'head.epochs': 5}`.
    """

    def format_argument(match: re.Match[str]) -> str:
        key, value = match.groups()
        if value is None:
            return f"`{keywords.get(key) or key}`"
        literal = value.capitalize() if _PYTHON_LITERAL.fullmatch(value) else repr(value)
        if keywords.get(key):
            return f"`{keywords[key]}={literal}`"
        return f"`settings={{{key!r}: {literal}}}`" if key in keywords or key.startswith("head.") else match[0]

    return SETTING_REFERENCE.sub(format_argument, message)


def find_nearest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` probably misspells, or None. Dotted names also match by their last part."""
    from difflib import SequenceMatcher

    def compute_similarity(candidate: str) -> tuple[float, float]:
        last_parts = name.rpartition(".")[2], candidate.rpartition(".")[2]
        return SequenceMatcher(None, *last_parts).ratio(), SequenceMatcher(None, name, candidate).ratio()

    nearest = max(candidates, key=compute_similarity, default=None)
    return nearest if nearest and compute_similarity(nearest)[0] >= _MIN_SIMILARITY else None


def create_keyword_error(name: str, arguments: Mapping[str, str]) -> TypeError:
    """Return the error for the unknown keyword `name`. `arguments` maps each known name to its suggestion."""
    nearest = find_nearest_name(name, arguments)
    suggestion = f". Did you mean {arguments[nearest]}?" if nearest else ""
    return TypeError(f"unexpected keyword argument {name!r}{suggestion}")


def format_items(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas, followed by the number of omitted items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def require_choice(description: str, value: str, choices: Collection[str]) -> None:
    """Raise InputError unless `value` is in `choices`. `description` is the kind of value, such as "solver"."""
    if value not in choices:
        raise InputError(f"unknown {description} {value!r}: choose from {', '.join(choices)}")
