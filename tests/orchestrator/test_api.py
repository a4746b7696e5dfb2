"""The keywords of the Python API."""

import inspect
import pydoc
import re

import pytest

import manyheads
from orchestrator.cli.entry_point import main
from tests.samples import train_small_model

RUN_KEYWORDS = {"data", "test", "baselines", "seed", "tracking_uri", "settings"}
COMPUTE_KEYWORDS = {"workers", "columns_per_actor", "device", "cache", "address"}
TRAIN_KEYWORDS = {
    *RUN_KEYWORDS,
    *COMPUTE_KEYWORDS,
    *("label", "label_separator", "id_column", "ignored", "group", "split_column", "types", "image_folder"),
    *("delimiter", "encoding", "decimal_comma", "folds", "out", "code", "columns", "width", "head", "config"),
    *("backbone", "size", "resize", "taps", "flip", "views"),
}
RELEASED_KEYWORDS = {
    manyheads.train: TRAIN_KEYWORDS,
    manyheads.sweep: TRAIN_KEYWORDS | {"grid"},
    manyheads.audit: TRAIN_KEYWORDS - {"out"},
    manyheads.extend: RUN_KEYWORDS | COMPUTE_KEYWORDS | {"run", "columns", "out", "trust"},
}
each_function = pytest.mark.parametrize("function", RELEASED_KEYWORDS)


@each_function
def test_signature_has_every_released_keyword(function):
    assert inspect.signature(function).parameters.keys() >= RELEASED_KEYWORDS[function]


@each_function
def test_every_parameter_is_annotated(function):
    parameters = inspect.signature(function).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.annotation is parameter.empty] == []


@each_function
def test_help_describes_keywords(function):
    assert "workers: Maximum number of concurrent actors" in pydoc.plain(pydoc.render_doc(function))


@each_function
def test_misspelled_keyword_is_rejected(function):
    arguments = ("run", 2, "out") if function is manyheads.extend else ("train.csv",)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'wokers'\. Did you mean 'workers'"):
        function(*arguments, wokers=0)


@pytest.mark.parametrize(
    ("keyword", "suggestion"),
    [("id", "'id_column'"), ("images", "'image_folder'"), ("epoch", "settings={'head.epochs': ...}")],
)
def test_flag_or_setting_as_keyword_gets_a_suggestion(keyword, suggestion):
    with pytest.raises(TypeError, match=re.escape(f"Did you mean {suggestion}?")):
        manyheads.train("train.csv", **{keyword: "x"})


def test_unrelated_keyword_gets_no_suggestion():
    with pytest.raises(TypeError, match=r"'banana'$"):
        manyheads.train("train.csv", banana=1)


@pytest.mark.parametrize(
    ("key", "nearest"), [("head.epoch", "head.epochs"), ("epochs", "head.epochs"), ("code.colums", "code.columns")]
)
def test_unknown_setting_gets_a_suggestion(key, nearest):
    with pytest.raises(manyheads.InputError, match=f"did you mean {nearest}"):
        manyheads.train("train.csv", out="run", settings={key: 1})


def test_error_names_keywords():
    with pytest.raises(manyheads.InputError, match=r"^`workers=0` runs without Ray, .* with `address`$"):
        manyheads.train("train.csv", out="run", workers=0, address="127.0.0.1:1")


def test_failure_in_a_sweep_names_keywords(blobs, caplog):
    grid = {"data.label": ["missing"]}
    manyheads.sweep("train.csv", grid, out="sweep", workers=0, settings={"tracking.enabled": False})
    assert "set `label` to the label column" in caplog.text


def test_failure_in_a_cli_sweep_names_no_keyword(blobs, capsys):
    flags = ["--code", "trellis", "--grid", "code.tries=5", "--workers", "0", "--set", "tracking.enabled=false"]
    main(["sweep", "train.csv", "--out", "sweep", *flags])
    assert "`code.tries` is for the codes" in capsys.readouterr().out


def test_cli_error_names_flags(capsys):
    main(["audit", "train.csv", "--workers", "0", "--address", "127.0.0.1:1"])
    assert "--workers 0 runs without Ray" in capsys.readouterr().err


def test_model_error_names_keywords(blobs):
    train_small_model(head="ridge")
    with pytest.raises(manyheads.InputError, match="`id_column`"):
        manyheads.load_model("run").predict("test.csv", id_column="missing")


def test_misspelled_keyword_of_a_model_gets_a_suggestion(blobs):
    train_small_model(head="ridge")
    with pytest.raises(TypeError, match="Did you mean 'top_k'"):
        manyheads.load_model("run").predict("test.csv", topk=3)


def test_model_repr_is_one_short_line(blobs):
    train_small_model(head="ridge", code="one-vs-rest", settings={"decoder": "hinge"})
    assert repr(manyheads.load_model("run")) == "<Model: 5 classes, 5 ridge heads (one-vs-rest), hinge decoder>"


def test_codebook_repr_omits_the_matrix():
    expected = "<Codebook: 5 classes, 5 columns, minimum distance 2 (one-vs-rest)>"
    assert repr(manyheads.design(5, code="one-vs-rest")) == expected


def test_compare_takes_runs_alone_or_in_lists(blobs):
    for name in ("a", "b", "c"):
        train_small_model(out=name, head="ridge")
    assert sorted(manyheads.compare("a", ["b", "c"], test="test.csv").table["run"].to_pylist()) == ["a", "b", "c"]
