"""Training on rows with several labels (tags): the targets, the heads, the metrics and the outputs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import make_multilabel_classification

from codebooks import InputError
from codebooks.graph_codes import TreeCodebook
from orchestrator import CodeClassifier, load_model, sweep
from orchestrator.cli.entry_point import main
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter
from tasks.subsets.subset import build_targets
from tests.samples import SINGLE_FIT_SETTINGS, create_striped_image, read_csv_rows, train_small_model

TRAINING_ROWS = 240


@pytest.fixture(scope="module")
def data():
    """Word frequencies [300, 40] and tag indicators [300, 7]. Some rows have no tag."""
    counts, indicators = make_multilabel_classification(300, 40, n_classes=7, length=200, random_state=0)
    return counts / counts.sum(1, keepdims=True), indicators


@pytest.fixture(scope="module")
def tree_problem(data):
    """Return a tree code's targets, the training rows, and the expected signs [rows, nodes]."""
    feature_set = open_source(data).feature_set
    dataset = Dataset(feature_set, [*"0123456"], test=feature_set)
    training = StratifiedSplitter(0, 0).split(dataset, InProcessExecutor()).training
    tree = TreeCodebook(np.random.default_rng(0).permutation(7), 3)
    is_below_node = data[1] @ (tree.matrix > 0) > 0
    is_below_parent = (data[1] @ (tree.matrix != 0) > 0) | (tree.parents == 0)
    return build_targets(tree, training), training, 2 * is_below_node - is_below_parent


def test_tree_node_is_positive_for_any_tag_below_it(tree_problem):
    targets, training, expected_signs = tree_problem
    np.testing.assert_array_equal(targets.get_signs(training.labels), expected_signs)


def test_sibling_nodes_train_on_the_rows_of_their_parent(tree_problem):
    targets, training, expected_signs = tree_problem
    for group in targets.iter_groups(training):
        np.testing.assert_array_equal(group.row_indices, np.flatnonzero(expected_signs[:, group.columns.start]))


def test_row_counts_of_tree_nodes(tree_problem):
    targets, training, expected_signs = tree_problem
    np.testing.assert_array_equal(targets.count_column_rows(training.labels), np.count_nonzero(expected_signs, axis=0))


def test_mean_signs_of_tree_nodes(tree_problem):
    targets, training, expected_signs = tree_problem
    np.testing.assert_allclose(targets.compute_mean_signs(training.labels, np.ones(300)), expected_signs.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ridge", "mlp", "linear", "kernel", "trees", "svm", "arow"])
@pytest.mark.parametrize(("code", "code_length"), [({"code": "one-vs-rest"}, 7), ({"width": 3}, 9)])
def test_head_learns_tags(head, code, code_length, data):
    training = tuple(array[:TRAINING_ROWS] for array in data)
    test = tuple(array[TRAINING_ROWS:] for array in data)
    result = train_small_model(training, test=test, head=head, settings=SINGLE_FIT_SETTINGS, **code)
    assert result["columns"] == code_length
    assert result["precision_at_1"] > 0.85 * test[1].any(1).mean()


@pytest.mark.slow
class TestMetrics:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls):
        """Return the metrics, the model and the test data of a run with more tags than a shortlist holds."""
        x, y = make_multilabel_classification(700, 60, n_classes=140, n_labels=3, allow_unlabeled=False, random_state=0)
        y[:140] |= np.eye(140, dtype=int)
        test = (x[500:], y[500:])
        result = train_small_model((x[:500], y[:500]), test=test, head="ridge", settings={"head.units": 0})
        return result, load_model(Path("run").absolute()), *test

    def test_probabilities_are_zero_outside_the_shortlist(self, run):
        _, model, x, _ = run
        assert 0 < (model.probabilities(x) == 0).mean() < 1

    def test_evaluate_reproduces_the_training_metrics(self, run):
        result, model, x, y = run
        assert model.evaluate((x, y))["macro_f1"] == pytest.approx(result["macro_f1"])

    def test_set_metrics_agree_with_scikit_learn(self, run):
        result, model, x, y = run
        predicted = np.zeros_like(y)
        for row, tags in enumerate(model.predict(x)["labels"].to_pylist()):
            predicted[row, tags] = 1
        occurs = y.any(0)
        expected = {
            "micro_f1": metrics.f1_score(y, predicted, average="micro"),
            "macro_f1": metrics.f1_score(y, predicted, average="macro", labels=np.flatnonzero((y + predicted).any(0))),
            "mean_average_precision": metrics.average_precision_score(y[:, occurs], model.probabilities(x)[:, occurs]),
        }
        assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)

    @pytest.mark.parametrize("k", [1, 3, 5])
    def test_ranking_metrics_agree_with_their_definitions(self, run, k):
        result, model, x, y = run
        probabilities = model.probabilities(x)
        top_k = np.argsort(-probabilities, 1)[:, :k]
        class_sizes = np.array(model.manifest.rule.class_sizes)
        gains = y * (1 + (np.log(500) - 1) * 2.5**0.55 * (class_sizes + 1.5) ** -0.55)  # inverse propensities
        ideal_gain = np.sort(gains)[:, -k:].sum()
        expected = {
            f"precision_at_{k}": np.take_along_axis(y, top_k, 1).mean(),
            f"ndcg_at_{k}": metrics.ndcg_score(y, probabilities, k=k),
            f"propensity_scored_precision_at_{k}": np.take_along_axis(gains, top_k, 1).sum() / ideal_gain,
        }
        assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
class TestTagsWithSpecialCharacters:
    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, data):
        """Run a sweep, `predict` and `report`, and return their working directory."""
        names = np.array(["=1+1", "a|b", 'say "hi", twice', "<b>", "4", "5", "6"])
        frame = pd.DataFrame(data[0]).add_prefix("f").assign(label=[names[row == 1].tolist() for row in data[1]])
        frame.to_parquet("t.parquet")
        sweep("t.parquet", {"head.name": ["ridge", "svm"]}, out="grid", workers=0, settings={"tracking.enabled": False})
        assert main(["predict", "grid/head=ridge", "t.parquet", "--out", "out.csv"]) == 0
        assert main(["report", "grid"]) == 0
        return Path.cwd()

    def test_csv_contains_tags_as_json(self, directory):
        expected = load_model(directory / "grid/head=ridge").predict(directory / "t.parquet")["labels"].to_pylist()
        assert [json.loads(row["labels"]) for row in read_csv_rows(directory / "out.csv")] == expected

    def test_csv_escapes_formulas(self, directory):
        assert "'=1+1" in {row["label"] for row in read_csv_rows(directory / "out.csv")}

    def test_report_escapes_html(self, directory):
        assert "<td><b>" not in (directory / "grid/report.html").read_text()

    def test_comparison_has_tag_metrics(self, directory):
        assert float(read_csv_rows(directory / "grid/comparison.csv")[0]["macro_f1"]) > 0.7


def test_single_label_test_data_is_rejected(data):
    with pytest.raises(InputError, match=r"one label.*several"):
        train_small_model(data, test=(data[0], data[1].argmax(1)))


def test_error_correcting_code_is_rejected(data):
    with pytest.raises(InputError, match=r"one-vs-rest.*tree"):
        train_small_model(data, code="hadamard")


@pytest.mark.slow
def test_image_list_with_tags():
    names = [f"{index}.png" for index in range(20)]
    for index, name in enumerate(names):
        create_striped_image(index % 2, index).save(name)
    pd.DataFrame({"image": names, "label": ["stripes;across", "stripes;down"] * 10}).to_csv("t.csv", index=False)
    train_small_model("t.csv", label_separator=";", size=32, small_mlp=False)
    assert sorted(load_model("run").predict(["1.png"])["labels"][0].as_py()) == ["down", "stripes"]


@pytest.mark.slow
def test_classifier_keeps_the_indicator_column_of_an_unused_tag(data):
    x = data[0]
    y = np.insert(data[1], 2, 0, axis=1)
    classifier = CodeClassifier(head="ridge", random_state=0).fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
    assert metrics.f1_score(y[TRAINING_ROWS:], classifier.predict(x[TRAINING_ROWS:]), average="micro") > 0.8
    assert classifier.predict_proba(x).shape == y.shape
    assert not classifier.predict(x)[:, 2].any()


@pytest.mark.slow
def test_accepted_sets_reach_the_requested_precision(rng):
    """The first tag is always present, so the top label is right even where the set is wrong."""
    tags = np.column_stack([np.ones(3000, int), rng.integers(2, size=(3000, 3))])
    x = rng.normal(2.5 * tags[:, 1:])
    train_small_model((x[:2000], tags[:2000]), head="ridge")
    predictions = load_model("run").predict(x[2000:], accept=0.85).to_pandas()
    is_exact = [
        set(map(int, row)) == set(np.flatnonzero(truth))
        for row, truth in zip(predictions.labels, tags[2000:], strict=True)
    ]
    assert np.mean(is_exact, where=predictions.accepted.to_numpy()) >= 0.85
