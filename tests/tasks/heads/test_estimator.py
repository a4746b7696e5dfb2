"""scikit-learn classifiers as heads."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from codebooks import InputError, design
from orchestrator import load_model
from orchestrator.cli.entry_point import main
from tasks.heads.base import get_config_class
from tasks.training.synthetic import generate_dataset
from tests.samples import read_csv_rows, train_small_model
from tests.tasks.heads.helpers import create_config, create_request, load_predictor, read_features, train_and_predict

SIGNS = design(3, code="one-vs-one").matrix
ESTIMATORS = [RandomForestClassifier(5), make_pipeline(StandardScaler(), SVC()), KNeighborsClassifier()]


class CustomClassifier(LogisticRegression):
    pass


@pytest.fixture(scope="module")
def subset(module_directory):
    return generate_dataset(module_directory, 60, (12,), 3)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_stored_estimator_classifies_training_rows(estimator, subset):
    margins = train_and_predict(create_config("estimator", subset, estimator=estimator), subset, SIGNS)
    signs = SIGNS[subset.labels]
    assert (np.sign(margins) == signs)[signs != 0].mean() > 0.9


def test_random_estimator_does_not_depend_on_blocks(subset):
    config = create_config("estimator", subset, estimator=RandomForestClassifier(5))
    expected = train_and_predict(config, subset, SIGNS)
    np.testing.assert_array_equal(train_and_predict(config, subset, SIGNS, block_starts=(0, 1)), expected)


def test_one_vs_rest_margins_match_sklearn(subset):
    config = create_config("estimator", subset, estimator=LogisticRegression())
    margins = train_and_predict(config, subset, design(3, code="one-vs-rest").matrix)
    x = read_features(subset).astype(np.float32)
    expected = OneVsRestClassifier(LogisticRegression()).fit(x, subset.labels).decision_function(x)
    np.testing.assert_allclose(margins, expected, atol=1e-3)


def test_untrusted_class_is_rejected(subset):
    config = create_config("estimator", subset, estimator=CustomClassifier())
    result = config.trainer.train_block(create_request(subset, SIGNS))
    with pytest.raises(InputError, match=r"would run .*CustomClassifier"):
        load_predictor(config, subset, result)


@pytest.mark.parametrize("estimator", [LogisticRegression, None])
def test_non_classifier_is_rejected(estimator):
    with pytest.raises(InputError, match="is not a scikit-learn classifier"):
        get_config_class("estimator").validate_settings({"estimator": estimator})


@pytest.mark.slow
def test_cli_predicts_with_trusted_class(blobs):
    train_small_model(head=CustomClassifier(), settings={"data.folds": 0})
    main(["predict", "run", "test.csv", "--out", "out.csv", "--trust", f"{__name__}.CustomClassifier"])
    assert [row["label"] for row in read_csv_rows("out.csv")] == [row["label"] for row in read_csv_rows("test.csv")]


@pytest.mark.slow
def test_run_records_and_reloads_estimator(blobs):
    train_small_model(head=KNeighborsClassifier(), settings={"data.folds": 0})
    assert "KNeighborsClassifier" in Path("run/settings.yaml").read_text()
    assert load_model("run").evaluate("test.csv")["accuracy"] > 0.9
