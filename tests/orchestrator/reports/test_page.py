"""A report shows the text of rows and the scores of labels, and renders in a notebook."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from orchestrator.reports.page import create_report
from tasks.metrics.error_analysis import MAX_LISTED_TAGS, TagAnalysis
from tests.samples import train_small_model

MISLABELED_TEXT = "<i>red</i> red red"


@pytest.fixture
def frame(rng):
    """The table of the run `run`. Its last row is a mislabeled test row."""
    colors = rng.choice(["red", "blue"], 60)
    frame = pd.DataFrame({"text": [f"a {color} thing number {index}" for index, color in enumerate(colors)]})
    frame = frame.assign(label=colors, split=["train"] * 50 + ["test"] * 10)
    frame.loc[59, ["text", "label"]] = MISLABELED_TEXT, "blue"
    frame.to_csv("train.csv", index=False)
    Path("names.csv").write_text("label,name\nblue,<u>Azure\n")
    train_small_model(head="svm", types=["text=text"], folds=0, label_names="names.csv")
    return frame


@pytest.mark.slow
def test_report_shows_text_and_label_names_escaped(frame):
    report = create_report("run")
    assert html.escape(MISLABELED_TEXT) in report.html
    assert html.escape("<u>Azure") in report.html
    assert html.escape(report.html) in report._repr_html_()
    assert not Path("run/report.html").exists()


@pytest.mark.slow
def test_report_shows_no_row_of_a_changed_table_unless_it_gets_the_original(frame):
    frame.assign(text="another row", label="red").to_csv("train.csv", index=False)
    assert "another row" not in create_report("run").html
    assert html.escape(MISLABELED_TEXT) in create_report("run", data=frame).html


def analyze_tags(labels, predicted_labels, training_sizes):
    rows = pa.table({"labels": labels, "predicted_labels": predicted_labels, "is_test": [True] * len(labels)})
    parquet.write_table(rows, "scored.parquet")
    return TagAnalysis.read(Path(), "test", list(map(str, range(len(training_sizes)))), np.array(training_sizes))


def test_tags_have_scores_alone_and_by_frequency():
    tags = analyze_tags([[0, 1], [0], [0, 2]], [[0], [1], [0, 1, 2]], [30, 2, 4])
    assert tags.by_tag == [("0", 30, 3, 1, 2 / 3, 0.8), ("1", 2, 1, 0, 0, 0), ("2", 4, 1, 1, 1, 1)]
    assert tags.by_frequency == [("1 to 4", 2, 2, 1 / 3, 0.5, 0.4), ("20 to 99", 1, 3, 1, 2 / 3, 0.8)]


def test_table_of_many_tags_is_short_and_has_the_tag_with_most_errors():
    labels = [[tag] for tag in range(35_000)]
    tags = analyze_tags(labels, [[*tags, 34_000] for tags in labels[:9]] + labels[9:], [1] * 35_000)
    assert len(tags.by_tag) == MAX_LISTED_TAGS
    assert "34000" in [row.title for row in tags.by_tag]
