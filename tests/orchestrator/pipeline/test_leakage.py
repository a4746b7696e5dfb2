"""Held-out rows influence nothing that scores them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from orchestrator import extend
from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.preparation import StageCache, open_inputs, prepare_data
from tasks.metrics.scored_rows import read_scored_rows
from tasks.runtime.executor import InProcessExecutor
from tasks.storage.row_keys import unpack_levels
from tasks.subsets import splitters
from tests.samples import train_small_model

ENTITY_COUNT = 200
REPEAT_COUNT = 4
ROW_COUNT = 360
CLASSES = np.arange(ROW_COUNT) % 12
FOLDS = np.arange(ROW_COUNT) // 12 % 2
HEAD_SETTINGS = {
    "ridge": {"head.units": 0, "head.ridge": 100},  # Without a penalty, the scale of a feature has no effect.
    "linear": {"head.epochs": 3},
    "trees": {"head.rounds": 3},
    "svm": {"head.rescore": False, "head.ridge": 0.5},  # Both would be tuned on the validation rows.
}


def create_noise_frame(rng, column, is_grouped):
    """Return entities with 4 random labels. Each is identified by `column`, and repeats as a group or as copies."""
    words = ["".join(letters) for letters in rng.choice([*"abcdefghijklmnop"], (1000, 6))]
    notes = [" ".join(note) for note in rng.choice(words, (ENTITY_COUNT, 6))]
    values = notes if column == "text" else [f"level{index}" for index in range(ENTITY_COUNT)]
    entities = pd.DataFrame({column: values, "amount": rng.normal(size=ENTITY_COUNT)})
    entities["label"] = rng.choice([*"abcd"], ENTITY_COUNT)
    frame = entities.loc[entities.index.repeat(REPEAT_COUNT)]
    if is_grouped:
        frame = frame.assign(patient=frame.index, amount=rng.normal(size=len(frame)))
    return frame.reset_index(drop=True)


def prepare_frame(frame, **options):
    experiment = build_experiment(data=frame, out="run", label="label", head="ridge", **options)
    experiment, manifest = open_inputs(experiment, StageCache())
    return experiment, prepare_data(experiment, manifest, InProcessExecutor(), StageCache())


@pytest.mark.slow
@pytest.mark.parametrize("group", ["patient", None])
@pytest.mark.parametrize("column", ["text", "category"])
def test_random_labels_score_chance(column, group, rng):
    frame = create_noise_frame(rng, column, bool(group))
    metrics = train_small_model(frame, label="label", group=group, head="ridge", types={column: column})
    assert metrics["validation_accuracy"] < 0.35


@pytest.mark.parametrize("column", ["text", "category"])
def test_rows_of_a_group_share_an_encoding_fold(column, rng):
    _, data = prepare_frame(create_noise_frame(rng, column, True), group="patient", types={column: column})
    training = data.split.training
    [(_, stored)] = training.iter_chunks()
    levels = stored[:, [training.features.schema.level_columns[-1]]]
    folds = unpack_levels(levels.toarray() if column == "text" else levels).folds.reshape(-1, REPEAT_COUNT)
    assert (folds == folds[:, :1]).all()


def create_inputs(kind, labels):
    """Return rows whose features do not depend on `labels`, and of which one column of a table predicts `CLASSES`."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(ROW_COUNT, 8))
    if kind == "array":
        return numbers, labels
    if kind == "sparse":
        return sparse.random_array((ROW_COUNT, 60), density=0.2, format="csr", rng=rng), labels
    is_marked = np.where(FOLDS == 0, CLASSES < 2, rng.random(ROW_COUNT) < 0.1)  # informative only in fold 0
    words = ["".join(letters) for letters in rng.choice([*"abcdefghijklmnop"], (100, 6))]
    columns = {
        "indicator": is_marked.astype(int),
        "rating": np.where(is_marked, 2, rng.integers(2, size=ROW_COUNT)),
        "difference": numbers[:, 0] + np.where(FOLDS == 0, CLASSES, rng.permutation(CLASSES)) / 1000,
        "category": np.where(is_marked, "marked", rng.choice(["red", "green"], ROW_COUNT)),
        "levels": [f"level{index}" for index in 4 * CLASSES + rng.integers(4, size=ROW_COUNT)],
        "text": [" ".join(note) for note in rng.choice(words, (ROW_COUNT, 6))],
    }
    return pd.DataFrame(numbers).add_prefix("f").assign(**{kind: columns[kind]}, label=labels.astype(str))


def rank_held_out_rows(kind, labels, out, fold_count, is_extended, **options):
    """Train, and return the ranked classes of the rows of fold 0. They follow from the margins, not the calibration."""
    data = create_inputs(kind, labels)
    settings = {"data.folds": fold_count, "data.validation": None if fold_count else 0.5, "decoder": "logistic"}
    settings |= {"budget": 0} | HEAD_SETTINGS[options["head"]] | options.pop("settings", {})
    train_small_model(data, out, settings, **options)
    if is_extended:
        extend(out, 3, out := f"{out}-extended", data=data, workers=0)
    table = read_scored_rows(Path(out), "validation", ["id", "predicted", "rivals"])
    return [row for row in table.to_pylist() if FOLDS[int(row["id"])] == 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fold_count", "is_extended", "options"),
    [
        *((kind, 2, False, {}) for kind in ("indicator", "rating", "difference", "category", "levels", "text")),
        *(("array", 2, False, {"head": head}) for head in ("linear", "trees")),
        *(("array", 2, False, {"code": code}) for code in ("tree", "trellis")),
        *(("sparse", 2, False, {"code": code, "head": "svm"}) for code in ("tree", "trellis")),
        *(
            ("array", fold_count, is_extended, {"code": code, "columns": 6})
            for code in ("auto", "learned")
            for fold_count in (0, 2)
            for is_extended in (False, True)
        ),
    ],
    ids=str,
)
def test_held_out_labels_do_not_change_held_out_rankings(kind, fold_count, is_extended, options, rng, monkeypatch):
    monkeypatch.setattr(splitters, "assign_stratified_folds", lambda *_: FOLDS)  # Stratification reads the labels.
    monkeypatch.setattr(splitters, "sample_grouped_mask", lambda *_: FOLDS == 0)
    shuffled = CLASSES.copy()
    shuffled[FOLDS == 0] = rng.permutation(CLASSES[FOLDS == 0])
    options = {"head": "ridge", **options}
    if options.get("code") in ("tree", "trellis"):
        options["settings"] = {"code.width": 3}
    expected = rank_held_out_rows(kind, CLASSES, "first", fold_count, is_extended, **options)
    assert rank_held_out_rows(kind, shuffled, "second", fold_count, is_extended, **options) == expected


def test_one_distinct_row_for_each_class_is_scored():
    frame = pd.DataFrame({"code": [*"wxyz"] * 50, "label": [*"abcd"] * 50})
    _, data = prepare_frame(frame)
    assert len(data.split.held_out["validation"]) == len(frame)
