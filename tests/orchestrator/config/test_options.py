"""The option declarations, and what is generated from them."""

import pytest

from codebooks.decoding.decoder import DECODERS
from codebooks.designs.registry import CODE_NAMES
from orchestrator.config.experiment import build_experiment
from orchestrator.config.options import CODE_LIST, DECODER_LIST, OPTIONS, replace_keys_with_flags
from orchestrator.config.parsing import flatten_tree


def test_every_setting_is_declared():
    experiment = build_experiment(data="train.csv", out="run", head="ridge")
    assert flatten_tree(experiment.to_dict()).keys() == OPTIONS.keys()


def test_keywords_are_unique():
    keywords = [option.keyword for option in OPTIONS.values() if option.flag]
    assert len(set(keywords)) == len(keywords)


def test_help_lists_every_code():
    assert CODE_LIST.split(", ") == list(CODE_NAMES)


def test_help_lists_every_decoder():
    assert DECODER_LIST.split(", ") == list(DECODERS)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `data.id_column` or `out`", "set --id or --out"),
        ("`data.train` is required", "DATA is required"),
        ("`code.width=8`", "--width 8"),
        ("`data.decimal_comma=true`", "--decimal-comma"),
        ("`data.decimal_comma=false`", "--set data.decimal_comma=false"),
        ("`data.types=hire date=%b %d, %Y`", "--type 'hire date=%b %d, %Y'"),
        ("`images.bits=12`", "--set images.bits=12"),
        ("`head.epochs=5`", "--set head.epochs=5"),
        ("`head.epochs`, `size`, `x=1`, `manyheads cache`", "`head.epochs`, `size`, `x=1`, `manyheads cache`"),
    ],
)
def test_keys_are_replaced_with_train_flags(message, expected):
    assert replace_keys_with_flags(message) == expected


def test_keys_are_replaced_with_the_flags_of_another_command():
    assert replace_keys_with_flags("`images.bits=12`", {"images.bits": "--bits"}) == "--bits 12"
