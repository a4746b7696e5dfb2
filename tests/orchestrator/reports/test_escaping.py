"""A report is self-contained, and shows class and file names as text."""

import re
from pathlib import Path

import pytest

from orchestrator.cli.entry_point import main
from tests.samples import train_small_model, write_images

pytestmark = pytest.mark.slow

MARKUP_NAME = '<script>alert("x") $x^$ {{7}}'  # HTML, mathtext and template syntax


@pytest.fixture(scope="module")
def metrics():
    write_images("train", 6)
    write_images("test", 3, 4)  # Two images of each class are training images too.
    Path("train/across").rename(Path("train", MARKUP_NAME))
    Path("test/across").rename(Path("test", MARKUP_NAME))
    Path("test/down/6.png").rename(Path("test", MARKUP_NAME, '"><img src=x>.png'))
    options = {"test": "test", "head": "kernel", "backbone": "pixels", "size": 16}
    return train_small_model("train", settings={"data.validation": 0}, **options)


@pytest.fixture(scope="module")
def page(metrics):
    assert main(["report", "run"]) == 0
    return Path("run/report.html").read_text()


def test_test_images_that_are_training_images_are_counted(metrics):
    assert metrics["images_in_training"] == 4


@pytest.mark.parametrize("markup", ["<script", "<img src=x"])
def test_markup_in_names_is_escaped(page, markup):
    assert markup not in page


@pytest.mark.parametrize("text", ["&lt;script&gt;", "{{7}}"])
def test_names_are_shown_as_text(page, text):
    assert text in page


def test_report_references_only_inline_data(page):
    assert set(re.findall(r'(?:src|href)="([^"]{0,15})', page)) == {"data:image/jpeg", "data:image/png;"}
