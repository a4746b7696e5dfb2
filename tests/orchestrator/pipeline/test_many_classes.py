"""Learned codes, the fitted decoder and embeddings, through `train` and the stored model."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import load_file, save_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import orchestrator
from codebooks import InputError, read_csv
from codebooks.decoding.fitted import METRICS
from orchestrator import extend, load_model
from orchestrator.config.experiment import build_experiment
from orchestrator.pipeline.preparation import StageCache, open_inputs, prepare_data
from tasks.runtime.executor import InProcessExecutor
from tasks.training import closed_form
from tests.samples import SINGLE_FIT_SETTINGS, train_small_model

FITTED = {"decoder": "fitted"}
LINEAR_RIDGE = {"head.units": 0}


def generate_embeddings(class_count, rows_per_class, width=96, seed=0, separation=1.0):
    """Return rows of Gaussian classes whose means lie near 24 dimensions. Every seed draws from the same classes."""
    classes_rng = np.random.default_rng(class_count)
    means = classes_rng.normal(size=(class_count, width)) * np.where(np.arange(width) < 24, 1.2, 0.1) * separation
    mixing = classes_rng.normal(size=(width, width)) / width**0.5 + np.eye(width)
    labels = np.arange(class_count * rows_per_class) % class_count
    return (np.random.default_rng([1, seed]).normal(means[labels]) @ mixing).astype(np.float32), labels


def compute_chance_bound(class_count, row_count):
    """Return the accuracy that random guessing exceeds by 3.5 standard errors."""
    return 1 / class_count + 3.5 * (1 / class_count / row_count) ** 0.5


@pytest.fixture(scope="module")
def run(module_directory):
    """A run with default settings on 400 classes, which is too many for a full-length default code."""
    train = generate_embeddings(400, 15)
    test = generate_embeddings(400, 5, seed=1)
    directory = module_directory / "run"
    metrics = train_small_model(train, directory, test=test, small_mlp=False)
    return SimpleNamespace(metrics=metrics, directory=directory, train=train, test=test)


@pytest.mark.slow
class TestDefaultRun:
    def test_selects_a_short_learned_code_with_closed_form_heads(self, run):
        assert [run.metrics[key] for key in ("code", "head", "decoder")] == ["learned", "ridge", "fitted"]
        assert run.metrics["columns"] <= 96

    def test_is_as_accurate_as_lda(self, run):
        assert run.metrics["accuracy"] > LinearDiscriminantAnalysis().fit(*run.train).score(*run.test) - 0.01

    def test_stored_codebook_has_the_reported_distance(self, run):
        assert read_csv(run.directory / "codebook.csv").min_distance == run.metrics["min_distance"]

    def test_stored_model_reproduces_the_calibrated_probabilities(self, run):
        scores = load_model(run.directory).evaluate(run.test)
        assert scores["log_loss"] == pytest.approx(run.metrics["log_loss"], abs=1e-4)
        assert scores["calibration_error"] < 0.04

    def test_accepted_rows_reach_the_requested_accuracy(self, run):
        x, labels = run.test
        predictions = load_model(run.directory).predict(x, accept=0.95)
        is_accepted = predictions["accepted"].to_numpy()
        assert is_accepted.mean() > 0.3
        assert np.mean(predictions["label"].to_numpy()[is_accepted] == labels[is_accepted]) >= 0.95

    @pytest.mark.parametrize("metric_index", range(len(METRICS)))
    def test_onnx_matches_the_model_for_each_decoder_metric(self, run, metric_index):
        x = run.test[0][:200]
        decoder_path = shutil.copytree(run.directory / "model", Path("model")) / "decoder.safetensors"
        save_file(load_file(decoder_path) | {"metric": np.array([metric_index], np.int32)}, decoder_path)
        orchestrator.export("model", "model.onnx")
        [probabilities] = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"features": x})
        np.testing.assert_allclose(probabilities, load_model("model").probabilities(x), atol=2e-3)

    def test_stored_settings_reproduce_the_run(self, run):
        repeated = orchestrator.train(run.train, test=run.test, config=run.directory / "settings.yaml", out="repeated")
        assert repeated["log_loss"] == pytest.approx(run.metrics["log_loss"], abs=1e-4)

    def test_extension_keeps_the_heads_and_the_accuracy(self, run):
        metrics = extend(run.directory, 4, "extended", data=run.train, test=run.test, workers=0)
        expected = load_model(run.directory).margins(run.test[0])
        np.testing.assert_allclose(load_model("extended").margins(run.test[0])[:, :-4], expected, atol=1e-4)
        assert metrics["accuracy"] > run.metrics["accuracy"] - 0.02


def test_novelty_is_higher_for_unknown_classes():
    x, labels = generate_embeddings(30, 40, separation=2)
    is_training = (labels < 20) & (np.arange(len(x)) < 900)
    settings = FITTED | LINEAR_RIDGE | SINGLE_FIT_SETTINGS
    train_small_model(
        (x[is_training], labels[is_training]), head="ridge", code="learned", columns=16, settings=settings
    )
    novelty = load_model("run").predict(x[900:], novelty=True)["novelty"]
    assert roc_auc_score(labels[900:] >= 20, novelty) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "width", "column_count"),
    [("learned", 150, 8), ("dense", 6, 16)],  # enough features for the code to overfit; fewer features than columns
)
@pytest.mark.parametrize("split", [{}, {"data.folds": 3}, {"data.validation": 0.4}])
@pytest.mark.parametrize("head", ["ridge", "linear"])
def test_random_labels_score_at_chance(head, split, code, width, column_count, rng):
    data = (rng.normal(size=(300, width)), rng.permutation(300) % 20)
    settings = FITTED | split | (LINEAR_RIDGE if head == "ridge" else {"head.epochs": 10})
    settings |= {"code.tries": 10, "code.assignment": "given"} if code == "dense" else {}
    metrics = train_small_model(data, head=head, code=code, columns=column_count, settings=settings)
    assert metrics["accuracy"] < compute_chance_bound(20, metrics["rows"])


@pytest.mark.slow
def test_extended_learned_code_scores_random_labels_at_chance(rng):
    data = (rng.normal(size=(300, 150)), rng.permutation(300) % 30)
    train_small_model(data, head="ridge", code="learned", columns=8, settings=FITTED | LINEAR_RIDGE)
    assert extend("run", 1, "extended", data=data, workers=0)["accuracy"] < compute_chance_bound(30, 300)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ridge", "kernel", "linear", "trees", LogisticRegression()])
def test_every_dense_head_trains_on_a_learned_code(head):
    train = generate_embeddings(6, 40, 30)
    test = generate_embeddings(6, 20, 30, seed=1)
    metrics = train_small_model(train, test=test, head=head, code="learned", columns=4, folds=2, settings=FITTED)
    assert metrics["accuracy"] > 0.8


def test_explicit_code_and_decoder_are_not_replaced():
    data = generate_embeddings(12, 20, 30)
    metrics = train_small_model(data, head="ridge", code="hadamard", columns=8, settings={"decoder": "hamming"})
    assert metrics["code"] == "hadamard"
    assert metrics["decoder"] == "hamming"
    with pytest.raises(InputError, match="decoder=fitted"):
        load_model("run").predict(data[0], decoder="fitted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"code": "learned", "columns": 5}, "at most 4 columns"),
        ({"code": "learned", "head": "svm"}, "dense features"),
        ({"code": "learned", "settings": {"code.assignment": "random"}}, "no option but `columns`"),
        ({"code": "tree", "settings": FITTED}, "a matrix code"),
        ({"test": "test.csv", "settings": {**FITTED, "data.validation": 0}}, "validation rows"),
    ],
)
def test_unsupported_combination_is_rejected(options, message, blobs):
    with pytest.raises(InputError, match=message):
        train_small_model(**options)


@pytest.mark.slow
def test_mlflow_records_the_selected_code_and_decoder():
    from mlflow import MlflowClient

    settings = {"tracking.enabled": True, **SINGLE_FIT_SETTINGS}
    metrics = train_small_model(generate_embeddings(12, 20, 30), head="ridge", columns=6, settings=settings)
    tracked = MlflowClient().get_run(metrics["mlflow_run_id"])
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["code.name"] == metrics["code"]
    assert tracked.data.params["decoder"] == metrics["decoder"]


@pytest.mark.slow
def test_code_size_is_capped_at_the_maximum_learned_length():
    classifier = orchestrator.CodeClassifier(head="ridge", code="learned", code_size=2)
    assert classifier.fit(*generate_embeddings(6, 20, 30)).code_book_.shape == (6, 5)


def is_treated_as_embeddings(data):
    experiment, manifest = open_inputs(build_experiment(data=data, out="run", head="ridge", workers=0), StageCache())
    prepared = prepare_data(experiment, manifest, InProcessExecutor(), StageCache())
    return prepared.split.training.preprocessor.table is None


def test_array_of_embeddings_is_detected():
    assert is_treated_as_embeddings(generate_embeddings(10, 30))


def test_pooled_relu_features_with_nearly_dead_units_are_embeddings():
    x, labels = generate_embeddings(10, 30, 512)
    assert is_treated_as_embeddings(((x - x.min()) * np.where(np.arange(512) < 40, 1e-3, 1), labels))


def test_list_column_is_treated_as_embeddings():
    x, labels = generate_embeddings(10, 30)
    parquet.write_table(pa.table({"vector": list(x), "label": labels}), "table.parquet")
    assert is_treated_as_embeddings(Path("table.parquet"))


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: x * np.where(np.arange(96) == 5, 1e4, 1), id="large unit"),
        pytest.param(lambda x: x * np.where(np.arange(96) == 5, 1e-4, 1), id="small unit"),
        pytest.param(lambda x: x + 1e8, id="offset"),
        pytest.param(lambda x: np.where(x == x.max(), np.nan, x), id="missing value"),
        pytest.param(lambda x: np.where(x == x.max(), 1e6, x), id="outlier"),
        pytest.param(np.round, id="integers"),
        pytest.param(lambda x: np.random.default_rng(0).normal(size=x.shape), id="independent columns"),
    ],
)
def test_other_wide_arrays_are_treated_as_tables(transform):
    x, labels = generate_embeddings(10, 30)
    assert not is_treated_as_embeddings((transform(x.astype(np.float64)), labels))


def test_refit_from_fold_statistics_equals_a_direct_fit(monkeypatch):
    monkeypatch.setattr(closed_form, "MIN_STORED_FLOPS", 0)
    data = generate_embeddings(30, 20, 20)
    options = {"head": "ridge", "code": "hadamard", "columns": 10}
    settings = {"head.ridge": 5, "head.units": 16, "code.assignment": "given"}
    train_small_model(data, "refitted", settings | FITTED, **options)
    train_small_model(data, "direct", settings | {"decoder": "logistic"}, **options)
    np.testing.assert_allclose(
        load_model("refitted").margins(data[0]), load_model("direct").margins(data[0]), atol=1e-3
    )
