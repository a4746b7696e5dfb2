"""Runs with a reranker, on texts that contain the name of their label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from codebooks import InputError
from orchestrator import load_model
from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.preparation import StageCache, open_inputs, prepare_data
from tasks.metrics.scored_rows import read_scored_rows
from tasks.model.table_output import is_predictions_file, write_tables
from tasks.reranking import network
from tasks.runtime.executor import InProcessExecutor
from tasks.subsets import splitters
from tasks.training import reranking
from tests.samples import train_small_model
from tests.tiny_models import write_sentence_model

pytestmark = pytest.mark.slow

CLASS_COUNT = 150
TRAINED_CLASS_COUNT = 140
WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice([*"abcdefghijklmnop"], (CLASS_COUNT + 300, 7))]


def create_frame(labels, seed=0):
    """Return texts with the name of their label among random words."""
    noise = np.random.default_rng(seed).choice(WORDS[CLASS_COUNT:], (len(labels), 8))
    texts = [" ".join([*words, WORDS[label]]) for words, label in zip(noise, labels, strict=True)]
    return pd.DataFrame({"text": texts, "label": [f"c{label}" for label in labels]})


def train_with_names(frame, out="run", names=WORDS[:CLASS_COUNT], settings=(), **options):
    pd.DataFrame({"label": [f"c{label}" for label in range(len(names))], "name": names}).to_csv(
        "names.csv", index=False
    )
    settings = {"data.folds": 0, "data.validation": 0.5, "budget": 0, **dict(settings)}
    return train_small_model(frame, out, settings, head="svm", types=["text=text"], label_names="names.csv", **options)


@pytest.fixture(scope="module", params=[None, "|"], ids=["one label", "tags"])
def run(request, module_directory):
    """Return the metrics and the model of a run, and its test rows."""
    test = create_frame(range(CLASS_COUNT), seed=1)
    training = create_frame(np.arange(4 * TRAINED_CLASS_COUNT) % TRAINED_CLASS_COUNT)
    if request.param:
        training.loc[0, "label"] += "|c1"
    out = Path("tags" if request.param else "single").absolute()
    return train_with_names(training, out, test=test, label_separator=request.param), load_model(out), test


def test_label_without_training_rows_is_predicted(run):
    _, model, test = run
    unseen = test[TRAINED_CLASS_COUNT:]
    assert model.predict(unseen)["label"].to_pylist() == unseen["label"].tolist()


def test_stored_model_reproduces_the_scores_of_the_run(run):
    metrics, model, test = run
    assert model.evaluate(test)["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-4)


def test_predictions_have_the_names_of_their_labels(run):
    _, model, test = run
    [row] = model.predict(test[:1], top_k=2).to_pylist()
    assert row["label_name_2"] == WORDS[int(row["label_2"][1:])]


def test_predictions_with_names_are_recognized(run):
    _, model, test = run
    write_tables(model.predictions(test, top_k=2), Path("predictions.csv"))
    assert is_predictions_file(Path("predictions.csv"))


def test_ranking_of_all_classes_lists_each_once(run):
    _, model, test = run
    [row] = model.predict(test[:1], top_k=CLASS_COUNT).to_pylist()
    assert {row["label"], *(row[f"label_{rank}"] for rank in range(2, CLASS_COUNT + 1))} == set(model.classes)


def test_postings_out_of_range_are_rejected(run):
    run[1].manifest.write_self_contained_copy(Path())
    arrays = load_file("reranker.safetensors")
    arrays["names.0.indices"][0] = CLASS_COUNT
    save_file(arrays, "reranker.safetensors")
    with pytest.raises(InputError, match="damaged"):
        load_model(".")


def test_reranker_that_does_not_gain_is_dropped():
    frame = create_frame(np.arange(200) % 5)
    frame["text"] += frame["text"].str[-8:] * 5  # The heads alone then make no error.
    train_with_names(frame, names=["one", "two", "three", "four", "five"])
    assert load_model("run").reranker is None


def test_labels_of_a_fold_do_not_change_its_probabilities(monkeypatch):
    row_count = 4 * TRAINED_CLASS_COUNT
    monkeypatch.setattr(network, "STEP_COUNT", 100)
    monkeypatch.setattr(splitters, "sample_grouped_mask", lambda *_: np.arange(row_count) >= row_count // 2)
    frame = create_frame(np.arange(row_count) % TRAINED_CLASS_COUNT)
    monkeypatch.setattr(reranking, "assign_cross_fit_folds", lambda rows, count: np.arange(len(rows)) % count)
    probabilities = []
    for out in ("first", "second"):
        train_with_names(frame, out)
        probabilities.append(np.asarray(read_scored_rows(Path(out), "validation", ["probability"])["probability"]))
        frame.loc[row_count // 2 :: reranking.FOLD_COUNT, "label"] = "c0"
    is_equal = (probabilities[0] == probabilities[1]).reshape(-1, reranking.FOLD_COUNT).all(0)
    assert is_equal.tolist() == [True, False, False, False]


@pytest.mark.parametrize(("code", "expected"), [("tree", True), ("one-vs-rest", False)])
def test_only_graph_codes_hold_out_rows_of_small_classes(code, expected):
    frame = create_frame(np.repeat(np.arange(CLASS_COUNT), [2, 8] * (CLASS_COUNT // 2)))
    options = {"head": "svm", "code": code, "types": ["text=text"], "settings": {"data.validation": 0.1}}
    experiment, manifest = open_inputs(build_experiment(data=frame, out="run", **options), StageCache())
    split = prepare_data(experiment, manifest, InProcessExecutor(), StageCache()).split
    sizes = np.array(list(manifest.class_sizes.values()))
    assert (sizes[split.held_out["validation"].labels] == 2).any() == expected


class TestSentenceBackbone:
    """Runs with more classes than sparse heads read embeddings for."""

    @pytest.fixture(autouse=True)
    def set_up_run(self, monkeypatch):
        monkeypatch.setattr("tasks.preprocessing.preprocessor.MAX_EMBEDDING_CLASSES", 100)
        monkeypatch.setattr(network, "STEP_COUNT", 100)
        write_sentence_model()
        self.frame = create_frame(np.arange(4 * TRAINED_CLASS_COUNT) % TRAINED_CLASS_COUNT)

    def test_only_the_reranker_reads_the_embeddings(self):
        test = create_frame(range(CLASS_COUNT), seed=1)
        metrics = train_with_names(self.frame, test=test, backbone="sentences")
        model = load_model("run")
        assert not model.preprocessor.embeddings
        assert model.reranker.mean_embeddings
        assert model.evaluate(test)["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-4)

    def test_warning_names_the_backbone_if_there_is_no_reranker(self, caplog):
        train_with_names(self.frame, settings={"head.rescore": False}, backbone="sentences")
        assert "backbone` has no effect" in caplog.text
