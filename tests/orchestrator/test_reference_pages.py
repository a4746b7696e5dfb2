"""The generated pages of the manual, and the docstrings that the API reference is generated from."""

import doctest
import inspect

import numpy as np
import pandas as pd
import pytest

import codebooks
import manyheads
from tests import reference_pages
from tests.reference_pages import API_PATH, SETTINGS_PATH, get_parameters, parse_docstring, parse_entries

PUBLIC_OBJECTS = reference_pages.list_public_objects()
REGENERATE = "run `python -m tests.reference_pages`"


def test_settings_page_is_current():
    assert SETTINGS_PATH.read_text("utf-8") == reference_pages.render_settings_page(), REGENERATE


def test_api_page_is_current():
    assert API_PATH.read_text("utf-8") == reference_pages.render_api_page(), REGENERATE


def test_api_page_has_every_public_name():
    assert PUBLIC_OBJECTS.keys() >= set(manyheads.__all__)


@pytest.mark.parametrize("name", manyheads.__all__)
def test_public_name_has_an_example(name):
    assert ">>> " in parse_docstring(PUBLIC_OBJECTS[name])["Examples"]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_describes_every_parameter(name):
    descriptions = parse_entries(parse_docstring(PUBLIC_OBJECTS[name]).get("Args", ""))
    assert descriptions.keys() == get_parameters(PUBLIC_OBJECTS[name]).keys()


def test_docstrings_describe_every_result():
    functions = {name: item for name, item in PUBLIC_OBJECTS.items() if not inspect.isclass(item)}
    undescribed = {name for name, item in functions.items() if not {"Returns", "Yields"} & parse_docstring(item).keys()}
    assert {name for name in undescribed if inspect.signature(functions[name]).return_annotation is not None} == set()


@pytest.mark.slow
def test_examples_run_in_the_order_of_the_page(blobs):
    pd.read_csv("test.csv").drop(columns="label").to_csv("new.csv", index=False)
    examples = [parse_docstring(item).get("Examples", "") for item in PUBLIC_OBJECTS.values()]
    modules = {"manyheads": manyheads, "codebooks": codebooks, "numpy": np}
    test = doctest.DocTestParser().get_doctest("\n\n".join(examples), modules, "api", None, None)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert results.attempted > len(manyheads.__all__)
    assert results.failed == 0
