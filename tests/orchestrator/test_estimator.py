"""`CodeClassifier`, the scikit-learn interface."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from orchestrator import CodeClassifier

pytestmark = pytest.mark.slow

FEATURES, LABELS = load_digits(return_X_y=True)


def fit_pipeline(classifier_type, **options):
    classifier = classifier_type(LogisticRegression(), code_size=2, random_state=0, **options)
    return make_pipeline(StandardScaler(), classifier).fit(FEATURES[:1000], LABELS[:1000])


@pytest.fixture(scope="module")
def pipeline():
    return fit_pipeline(CodeClassifier)


@parametrize_with_checks([CodeClassifier(), CodeClassifier(LogisticRegression())])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_matches_output_code_classifier(pipeline):
    reference = fit_pipeline(OutputCodeClassifier)
    assert pipeline[-1].code_book_.shape == reference[-1].code_book_.shape
    assert pipeline.score(FEATURES[1000:], LABELS[1000:]) > reference.score(FEATURES[1000:], LABELS[1000:]) - 0.01


def test_n_jobs_does_not_change_probabilities(pipeline):
    parallel_pipeline = fit_pipeline(CodeClassifier, n_jobs=2)
    np.testing.assert_allclose(parallel_pipeline.predict_proba(FEATURES), pipeline.predict_proba(FEATURES), atol=0.02)


def test_grid_search_accepts_a_frame_and_string_labels():
    frame = pd.DataFrame(FEATURES[:400]).add_prefix("pixel")
    labels = np.array(list("jihgfedcba"))[LABELS[:400]]
    search = GridSearchCV(CodeClassifier(head="kernel", random_state=0), {"columns": [4, 20]}, cv=2).fit(frame, labels)
    assert search.best_params_ == {"columns": 20}
    assert search.score(frame, labels) > 0.98


def test_head_parameter_is_stored_in_settings():
    classifier = CodeClassifier().set_params(head__hidden=64)
    assert classifier.settings == {"head.hidden": 64}
    assert classifier.get_params()["head__hidden"] == 64


def test_frame_with_categories_and_missing_values_is_matched_by_column_name():
    indices = np.arange(120)
    frame = pd.DataFrame({"kind": ["a", "b", None] * 40, "x": np.where(indices % 7, indices**0.5, None)})
    classifier = CodeClassifier(random_state=0).fit(frame, indices % 3, sample_weight=indices % 4)
    assert classifier.score(frame, indices % 3) == 1
    assert classifier.predict(pd.DataFrame({"x": [1, None], "kind": ["b", "new"]}))[0] == 1


def test_fit_imports_neither_ray_nor_mlflow_and_leaves_no_file(tmp_path):
    source = (
        "import sys; from orchestrator import CodeClassifier; "
        "CodeClassifier(head='ridge').fit([[0, 1], [1, 0], [0, 2], [2, 0]], [0, 1, 0, 1]).predict([[0, 3]]); "
        "print({'ray', 'mlflow'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert output == b"set()\n"
    assert list(tmp_path.iterdir()) == []
