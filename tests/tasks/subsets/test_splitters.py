"""The selection of held-out rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from codebooks import InputError
from orchestrator import load_model
from orchestrator.console import build_result_rows
from tasks.runtime.executor import InProcessExecutor
from tasks.subsets.splitters import (
    StratifiedSplitter,
    assign_stratified_folds,
    sample_grouped_mask,
    sample_stratified_mask,
)
from tests.samples import SINGLE_FIT_SETTINGS, load_dataset, train_small_model

ROW_COUNT = 200


@pytest.fixture
def frame(rng):
    """Rows with random labels, which only a leak can predict."""
    return pd.DataFrame(rng.normal(size=(ROW_COUNT, 20))).add_prefix("f").assign(label=rng.integers(4, size=ROW_COUNT))


def split_dataset(dataset, **options):
    return StratifiedSplitter(0.2, 0, **options).split(dataset, InProcessExecutor())


def find_shared_originals(split):
    """Return the rows of a repeated frame that have copies on both sides."""
    return set(split.training.row_indices % ROW_COUNT) & set(split.held_out["validation"].row_indices % ROW_COUNT)


def read_scored_ids():
    """Return the ids of the validation rows and of the test rows, by `is_test`."""
    return pd.read_parquet("run/scored.parquet").astype({"id": int}).groupby("is_test")["id"].apply(set).to_dict()


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda frame: frame, id="table"),
        pytest.param(lambda frame: frame.assign(kind=["a", "b"] * 300), id="category"),
        pytest.param(lambda frame: (frame.drop(columns="label").to_numpy(), frame.label), id="array"),
        pytest.param(lambda frame: (sparse.csr_array(frame.drop(columns="label")), frame.label), id="sparse"),
    ],
)
def test_duplicate_rows_stay_on_one_side(convert, frame):
    dataset = load_dataset(convert(pd.concat([frame] * 3, ignore_index=True)))
    assert not find_shared_originals(split_dataset(dataset))


def test_duplicate_rows_are_separated_without_group_equal_rows(frame):
    dataset = load_dataset(pd.concat([frame] * 3, ignore_index=True))
    assert find_shared_originals(split_dataset(dataset, group_equal_rows=False))


def test_equal_rows_with_conflicting_labels_are_separated(frame, rng):
    dataset = load_dataset(pd.concat([frame] * 3, ignore_index=True).assign(label=rng.integers(4, size=600)))
    assert find_shared_originals(split_dataset(dataset))


def test_groups_that_share_a_duplicate_row_are_merged(frame):
    dataset = load_dataset(pd.concat([frame, frame[:1]], ignore_index=True))
    groups = np.append(np.arange(ROW_COUNT) // 2, 1)  # The last row is in group 1, and a copy of a row in group 0.
    merged = split_dataset(replace(dataset, groups=groups), folds=2).training.groups
    assert np.flatnonzero(merged == merged[0]).tolist() == [0, 1, 2, 3, ROW_COUNT]


def test_split_without_rows_to_hold_out_is_rejected(frame):
    with pytest.raises(InputError, match="no rows can be held out"):
        split_dataset(load_dataset(frame[:2].assign(label=[0, 1])))


@pytest.mark.parametrize("seed", range(20))
def test_stratified_mask_rounds_up_the_total_and_keeps_a_single_row_class(seed):
    labels = np.repeat([0, 1, 2], [40, 20, 1])
    counts = np.bincount(labels[sample_stratified_mask(labels, 0.2, seed)], minlength=3)
    assert counts.tolist() in ([9, 4, 0], [8, 5, 0])


@pytest.fixture(params=range(20))
def grouped_labels(request):
    """Random labels, of which one occurs once, with random groups and the seed."""
    rng = np.random.default_rng(request.param)
    labels = rng.permutation(np.append(rng.integers(5, size=300), 5))
    return labels, rng.integers(rng.choice([3, 8, 50, 400]), size=301), request.param


def test_grouped_mask_keeps_groups_whole_and_every_class_in_training(grouped_labels):
    labels, groups, seed = grouped_labels
    mask = sample_grouped_mask(labels, groups, 0.2, seed)
    assert 0 < mask.mean() < 0.45
    assert not set(groups[mask]) & set(groups[~mask])
    assert set(labels[~mask]) == set(labels)


def test_folds_keep_groups_whole_and_every_class_in_training(grouped_labels):
    labels, groups, seed = grouped_labels
    folds = assign_stratified_folds(labels, groups, 5, seed)
    assert folds.max() >= 1
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(folds.max() + 1))


@pytest.mark.parametrize(("group_equal_rows", "leaks"), [(True, False), (False, True)])
def test_duplicate_rows_inflate_accuracy_only_without_grouping(group_equal_rows, leaks, frame):
    settings = {"data.group_equal_rows": group_equal_rows}
    metrics = train_small_model(pd.concat([frame] * 3, ignore_index=True), settings=settings, head="kernel")
    assert metrics["accuracy"] > 0.9 if leaks else metrics["accuracy"] < 0.45


@pytest.fixture
def visits(frame, rng):
    """Three noisy copies of each patient's row, on average."""
    visits = frame.assign(patient=range(ROW_COUNT)).sample(600, replace=True, random_state=0, ignore_index=True)
    visits.iloc[:, :20] += rng.normal(0, 0.01, (600, 20))
    return visits


def test_ignored_group_column_leaks(visits):
    assert train_small_model(visits, ignored=["patient"], head="kernel")["accuracy"] > 0.85


@pytest.mark.parametrize("options", [{}, {"folds": 3}, {"settings": SINGLE_FIT_SETTINGS}])
def test_group_column_prevents_the_leak(options, visits):
    assert train_small_model(visits, group="patient", head="kernel", **options)["accuracy"] < 0.45
    assert "patient" not in load_model("run").schema.names


def test_groups_shared_with_test_rows_are_reported(visits, caplog):
    train_small_model(visits[50:], test=visits[:50], group="patient", head="kernel")
    assert "both training and test rows" in caplog.text


def test_results_report_excluded_and_leaked_test_rows(frame):
    test = pd.concat([frame[:5], frame[5:50].assign(label=9)])
    metrics = train_small_model(frame, test=test, head="kernel", settings={"data.validation": 0})
    rows = dict(build_result_rows(metrics))
    assert rows["rows excluded"].startswith("45 (90%)")
    assert rows["also in training"].startswith("5 of the 5")


@pytest.mark.parametrize("name", ["split", "Usage"])
def test_split_column_defines_the_subsets(name, frame):
    frame.assign(**{name: ["Train"] * 150 + ["val"] * 20 + ["TEST"] * 30}).to_csv("table.csv", index=False)
    assert train_small_model("table.csv", head="kernel")["training_rows"] == 150
    assert read_scored_ids() == {False: set(range(150, 170)), True: set(range(170, 200))}
    model = load_model("run")
    assert name not in model.schema.names
    assert model.evaluate("table.csv")["rows"] == 30
    assert len(model.predict("table.csv")) == ROW_COUNT


def test_validation_rows_are_scored_if_test_rows_are_unlabeled(frame):
    frame = frame.assign(split=["train"] * 150 + ["val"] * 20 + ["test"] * 30, label=frame.label[:170])
    assert train_small_model(frame, head="kernel")["rows"] == 20


def test_column_with_other_values_than_split_names_is_a_feature(frame):
    assert "vehicle" in load_dataset(frame.assign(vehicle=["train"] * 199 + ["bus"])).train.schema.names


def test_explicit_split_column_rejects_other_values(frame):
    with pytest.raises(InputError, match="data row 200, column 'vehicle'"):
        load_dataset(frame.assign(vehicle=["train"] * 199 + ["bus"]), split_column="vehicle")


def test_random_rounding_holds_out_rows_of_small_classes():
    labels = np.repeat(np.arange(400), [2, 6] * 200)
    is_small = labels[sample_stratified_mask(labels, 0.1, 0, rounds_randomly=True)] % 2 == 0
    assert is_small.mean() == pytest.approx(0.25, abs=0.08)
