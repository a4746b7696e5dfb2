"""The rewriting of settings in error messages."""

import pytest

from codebooks.errors import replace_keys_with_keywords

KEYWORDS = {"data.label": "label", "code.name": "code", "code.width": "width", "baselines": "baselines", "budget": ""}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `data.label` or `budget`", "set `label` or `budget`"),
        ("`code.width=8`", "`width=8`"),
        ("`code.name=one-vs-rest`", "`code='one-vs-rest'`"),
        ("`baselines=true`", "`baselines=True`"),
        ("`budget=0.5`", "`settings={'budget': 0.5}`"),
        ("`head.epochs=5`", "`settings={'head.epochs': 5}`"),
        ("`head.epochs`, `x=1`, `manyheads cache`", "`head.epochs`, `x=1`, `manyheads cache`"),
    ],
)
def test_keys_are_replaced_with_keywords(message, expected):
    assert replace_keys_with_keywords(message, KEYWORDS) == expected
