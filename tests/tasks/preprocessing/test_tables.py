"""The encoders of numeric, date and categorical columns."""

import numpy as np
import pandas as pd
import pytest

from codebooks import InputError
from tasks.preprocessing.categories import UNINFORMATIVE_WEIGHT, CategoryEncoder
from tasks.preprocessing.numbers import MAX_Z, encode_dates
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.preprocessing.vectors import SquareRoot
from tasks.storage.row_keys import assign_encoding_folds
from tests.samples import load_split

ROW_COUNT = 1000


@pytest.fixture
def frame(rng):
    """Three normal columns, of which the first determines the class."""
    x = rng.normal(size=(ROW_COUNT, 3))
    return pd.DataFrame(x).add_prefix("x").assign(label=np.digitize(x[:, 0], [-0.5, 0.5]))


def fit_encoder(frame, **read_options):
    return load_split(frame, **read_options).training.preprocessor.table


def encode_training_rows(frame):
    training = load_split(frame).training
    return np.concatenate([training.preprocessor.apply(chunk) for _, chunk in training.iter_chunks()])


def compute_max_correlation(x, values):
    """Return the largest absolute correlation of `values` with a column of `x`."""
    return np.abs(np.corrcoef(x, values, rowvar=False)[-1, :-1]).max()


@pytest.mark.parametrize("seed", range(4))
def test_scaling_removes_units_and_offsets(seed, frame):
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], 3)
    converted = (frame.drop(columns="label") + 10 ** rng.uniform(0, 9, 3)) * signs * 10.0 ** rng.uniform(-30, 30, 3)
    actual = encode_training_rows(converted.assign(label=frame.label))
    np.testing.assert_allclose(actual * signs, encode_training_rows(frame), atol=0.01)


@pytest.mark.parametrize("outlier", [1e3, -1e100])
def test_outlier_does_not_change_the_scale_of_other_rows(outlier, frame):
    expected = encode_training_rows(frame)
    frame.loc[load_split(frame).training.row_indices[0], "x1"] = outlier
    np.testing.assert_allclose(encode_training_rows(frame)[1:], expected[1:], atol=0.05)


def test_outlier_is_clipped_and_reported(frame, caplog):
    row_index = load_split(frame).training.row_indices[7]
    frame.loc[row_index, "x1"] = 1e100
    assert encode_training_rows(frame).max() == MAX_Z
    assert f"data row {row_index + 1} (id {row_index})" in caplog.text


@pytest.mark.parametrize("transform", [lambda x: np.exp(3 * x), lambda x: -np.exp(2 * x), lambda x: np.sinh(3 * x)])
def test_asinh_recovers_a_normal_column_from_heavy_tails(transform, frame):
    encoded = encode_training_rows(frame.assign(x1=transform(frame.x1)))
    assert compute_max_correlation(encoded, encode_training_rows(frame)[:, 1]) > 0.98


def test_missing_value_becomes_zero_and_sets_a_flag(frame):
    frame.loc[::5, "x1"] = np.nan
    encoded = fit_encoder(frame).apply(np.array([[0, np.nan, 0], [0, 3, 0]]))
    assert encoded[0, 1] == 0
    assert encoded[:, -1].tolist() == [1, 0]


@pytest.mark.parametrize("impute", [False, True])
def test_apply_unscaled_imputes_only_on_request(impute, frame):
    unscaled = fit_encoder(frame).apply_unscaled(np.array([[1e6, np.nan, 0]]), impute)
    assert unscaled[0, 0] == 1e6
    assert np.isnan(unscaled[0, 1]) != impute


def test_discrete_column_gets_an_indicator_for_each_value(frame, rng):
    encoder = fit_encoder(frame.assign(rating=rng.integers(1, 6, ROW_COUNT)))
    assert encoder.discrete_values.columns.tolist() == [3] * 5


@pytest.mark.parametrize(("span", "as_dates"), [(3600, False), (3600, True), (10**8, False)])
def test_difference_of_close_timestamps_is_a_feature(span, as_dates, rng):
    labels = rng.integers(3, size=ROW_COUNT)
    start = 1_700_000_000 + rng.integers(span, size=ROW_COUNT)
    frame = pd.DataFrame({"start": start, "end": start + 10 + 20 * labels})
    frame = (frame.apply(pd.to_datetime, unit="s") if as_dates else frame).assign(label=labels)
    assert compute_max_correlation(encode_training_rows(frame), load_split(frame).training.labels) > 0.99


def test_dates_a_week_apart_have_the_same_weekly_phase():
    weekly = encode_dates(1.6e9 + 86_400 * np.array([[0], [700], [3]]))[:, [1, 4]]
    assert np.isclose(weekly, weekly[0], atol=1e-4).all(1).tolist() == [True, True, False]


def test_missing_date_is_encoded_as_zeros():
    assert not encode_dates(np.array([[np.nan]])).any()


def test_inlier_weight_is_low_far_outside_the_training_range(frame):
    weights = fit_encoder(frame).compute_inlier_weights(np.array([[0.0, 1, -1], [50, 50, 50]]))
    assert weights == pytest.approx([1, 0], abs=0.01)


@pytest.mark.parametrize("level_count", [20, 230])
def test_uninformative_category_has_almost_no_effect(level_count, frame, rng):
    encoded = encode_training_rows(frame.assign(shop=[f"s{n}" for n in rng.integers(level_count, size=ROW_COUNT)]))
    assert np.abs(encoded[:, 3:]).max(initial=0) <= np.float32(UNINFORMATIVE_WEIGHT)


def test_uninformative_one_hot_columns_have_almost_no_effect(frame, rng):
    encoded = encode_training_rows(frame.join(pd.get_dummies(rng.integers(100, size=ROW_COUNT), prefix="shop")))
    assert np.abs(encoded[:, 3:]).max() == pytest.approx(UNINFORMATIVE_WEIGHT)


def test_identifier_in_copied_rows_is_not_target_encoded(frame):
    frame = frame.assign(name=[f"n{index}" for index in range(ROW_COUNT)])
    [category] = fit_encoder(pd.concat([frame] * 3, ignore_index=True), types=["name=category"]).categories
    assert category.width == 0


def test_table_of_rare_levels_is_rejected(frame):
    with pytest.raises(InputError, match="only rare levels"):
        fit_encoder(frame[["label"]].assign(name=[f"n{index}" for index in range(ROW_COUNT)]), types=["name=category"])


@pytest.fixture
def category():
    """An encoder of 100 levels that determine the class. Level 100 occurs only in fold 1."""
    keys = np.append(np.arange(ROW_COUNT) % 100, 100)
    return CategoryEncoder.fit(keys, np.append(assign_encoding_folds(0, ROW_COUNT), 1), keys % 3)


def encode_level(category, key, fold):
    out = np.zeros((1, category.width), np.float32)
    category.apply(np.array([key]), np.array([fold]), out)
    return out[0]


def test_target_encoding_excludes_the_fold_of_the_row(category):
    assert [encode_level(category, 100, fold).any() for fold in (0, 1, 2)] == [True, False, True]


def test_unseen_level_is_encoded_as_zeros(category):
    assert not encode_level(category, 12345, 0).any()


@pytest.fixture
def mixed_training(frame, rng):
    towns = [f"t{3 * rng.integers(20) + label}" for label in frame.label]
    return load_split(frame.assign(town=towns, x1=np.exp(3 * frame.x1), x2=frame.x2.where(frame.x2 < 1))).training


def test_arrays_have_the_keys_of_the_model_format(mixed_training):
    expected = {
        "differences": "first second slope",
        "numbers": "centre factor bent bends flagged indicators",
        "grades": "columns values weights",
        "reach": "low high limit",
        "category0": "common weights profiled profiles",
    }
    expected_keys = [f"{prefix}.{name}" for prefix, names in expected.items() for name in names.split()]
    assert list(mixed_training.preprocessor.to_arrays()) == expected_keys


def test_from_arrays_inverts_to_arrays(mixed_training):
    preprocessor = mixed_training.preprocessor
    restored = Preprocessor.from_arrays(preprocessor.to_arrays(), mixed_training.features.schema, False)
    [(_, chunk)] = mixed_training.iter_chunks()
    assert np.array_equal(restored.apply(chunk), preprocessor.apply(chunk))


def test_square_root_of_float16_equals_that_of_float32(rng):
    rows = (rng.normal(size=(700, 100)) * np.geomspace(1e-8, 1e4, 100)).astype(np.float16)
    preprocessor = Preprocessor(100, (SquareRoot(),))
    assert np.array_equal(preprocessor.apply(rows), preprocessor.apply(rows.astype(np.float32)))
