"""The accuracy of heads on tables that are hard to preprocess."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from orchestrator import load_model
from tests.samples import train_small_model

pytestmark = pytest.mark.slow
MLP_OPTIONS = {"head": "mlp", "settings": {"budget": 0, "data.folds": 0}}  # the head most sensitive to scaling


def measure_accuracy(frame, test_row_count=1000, **options):
    training = frame[test_row_count:]
    return train_small_model(training, test=frame[:test_row_count], small_mlp=False, **MLP_OPTIONS | options)[
        "accuracy"
    ]


@pytest.fixture(scope="module")
def clean_frame():
    """Six classes with non-linear boundaries, on eight normal columns."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(5000, 8))
    return pd.DataFrame(x).add_prefix("x").assign(label=np.abs(x @ rng.normal(size=(8, 6)) / 3 + 1).argmax(1))


@pytest.fixture(scope="module")
def clean_accuracy(clean_frame):
    return measure_accuracy(clean_frame, 2000)


def test_clean_table_is_learned(clean_accuracy):
    assert clean_accuracy > 0.85


def test_units_offsets_column_order_and_an_outlier_cost_no_accuracy(clean_frame, clean_accuracy, rng):
    units = rng.choice([-1, 1], 8) * 10.0 ** rng.uniform(-30, 30, 8)
    frame = (clean_frame.drop(columns="label") + 10 ** rng.uniform(0, 9, 8)) * units
    frame.iloc[3000] *= 10 ** rng.uniform(3, 100)
    frame = frame.assign(label=clean_frame.label).sample(frac=1, axis=1, random_state=0)
    assert measure_accuracy(frame, 2000) > clean_accuracy - 0.015


def test_heavy_tails_cost_little_accuracy(clean_frame, clean_accuracy):
    frame = np.exp(3 * clean_frame.drop(columns="label")).assign(label=clean_frame.label)
    assert measure_accuracy(frame, 2000) > clean_accuracy - 0.025


def test_uninformative_category_costs_little_accuracy(clean_frame, clean_accuracy, rng):
    frame = clean_frame.assign(shop=[f"s{level}" for level in rng.integers(230, size=len(clean_frame))])
    assert measure_accuracy(frame, 2000) > clean_accuracy - 0.025


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_thousand_levels_that_determine_the_class_are_learned(is_one_hot, rng):
    levels = rng.integers(1000, size=8000)
    labels = rng.integers(4, size=1000)[levels]
    x = np.eye(1000, dtype=np.float32)[levels] if is_one_hot else np.char.add("s", levels.astype(str))[:, None]
    metrics = train_small_model(
        (x[:6000], labels[:6000]), test=(x[6000:], labels[6000:]), small_mlp=False, **MLP_OPTIONS
    )
    assert metrics["accuracy"] >= 0.99
    assert metrics["log_loss"] < 0.1


def test_interaction_of_a_category_and_a_number_is_learned(rng):
    levels = rng.integers(20, size=4000)
    x = rng.normal(size=4000)
    frame = pd.DataFrame({"shop": [f"s{level}" for level in levels], "x": x, "label": levels % 2 ^ (x > 0)})
    assert measure_accuracy(frame) > 0.97


def test_weekday_and_missingness_generalize_to_new_values(rng):
    days = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3000, size=3000), "D")
    frame = pd.DataFrame({"day": days, "x": rng.normal(size=3000), "kind": rng.choice(["a", "b"], 3000)})
    frame.loc[rng.random(3000) < 0.3, "x"] = np.nan
    assert measure_accuracy(frame.assign(label=2 * (days.day_of_week >= 5) + frame.x.isna())) > 0.99
    new_rows = pd.DataFrame({"kind": ["c", None], "x": [None, 1e200], "day": ["2027-01-02", None]})
    assert load_model("run").predict(new_rows)["label"][0].as_py() == 3


@pytest.mark.parametrize(
    ("head", "supports_nan"), [(HistGradientBoostingClassifier(max_iter=10), True), (LogisticRegression(), False)]
)
def test_estimator_receives_nan_only_if_it_supports_it(head, supports_nan, rng):
    labels = rng.random(600) < 0.5
    x = np.where(labels, np.nan, rng.normal(size=600))
    accuracy = measure_accuracy(pd.DataFrame({"x": x, "noise": rng.normal(size=600), "label": labels}), 200, head=head)
    assert accuracy == 1 if supports_nan else accuracy < 0.7


def test_pixels_in_a_table_are_learned():
    frame = load_digits(as_frame=True).frame.rename(columns={"target": "label"}).sample(frac=1, random_state=0)
    assert measure_accuracy(frame, 600) > 0.965


def test_exponential_of_saturating_values_costs_little_accuracy():
    x, labels = load_digits(return_X_y=True)
    assert train_small_model((2**x, labels), head="ridge")["accuracy"] > 0.975
