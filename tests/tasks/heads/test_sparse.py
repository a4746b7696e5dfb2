"""The online rules, the weight format and the runs of sparse heads."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from codebooks import InputError
from codebooks.graph_codes import TreeCodebook
from orchestrator import load_model
from tasks.heads.base import DataShape
from tasks.heads.datatypes import TrainingRequest
from tasks.heads.sparse.definitions import LANE_COUNT, SvmConfig
from tasks.heads.sparse.online import AROW, PERCEPTRON, SVM, run_online_rule
from tasks.heads.sparse.weights import SpanMultiplier, SparseWeights, encode_threshold
from tasks.heads.sparse_sizes import choose_tree_width
from tasks.preprocessing.preprocessor import fit_preprocessor
from tasks.runtime.executor import Device, InProcessExecutor
from tasks.sources.opening import open_source
from tasks.subsets.splitters import Dataset, StratifiedSplitter
from tasks.subsets.subset import DatasetSubset, SparseRowCache, Targets
from tests.samples import train_small_model


def generate_documents(row_count, seed, class_count=150, feature_count=3000):
    """Each class has ten words of its own, and shares ten more with every tenth class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % class_count
    first_words = (10 * labels[:, None], 10 * (class_count + labels[:, None] % 10))
    class_words = [first + rng.integers(0, 10, (row_count, 3)) for first in first_words]
    words = np.hstack([*class_words, rng.integers(0, feature_count, (row_count, 4))])
    coordinates = (np.repeat(np.arange(row_count), 10), words.ravel())
    return sparse.csr_array((np.ones(words.size), coordinates), (row_count, feature_count)), labels


TRAINING = generate_documents(3000, 0)
TEST = generate_documents(600, 1)


def train_on_documents(out="run", settings=(), data=TRAINING, test=TEST, **options):
    return train_small_model(data, out, settings, small_mlp=False, test=test, **options)


class TestOnlineRules:
    @pytest.fixture(autouse=True, params=[False, True], ids=["no bias", "bias"])
    def problem(self, rng, request):
        self.has_bias = request.param
        self.x = (rng.normal(size=(60, 12)) * (rng.random((60, 12)) < 0.4)).astype(np.float32)
        self.x = np.column_stack([self.x, np.full(60, self.has_bias, np.float32)])
        self.signs = rng.choice(np.int8([-1, 0, 1]), (60, LANE_COUNT))
        self.order = np.int32([rng.permutation(60) for _ in range(400)])

    def run_rule(self, rule, epochs, penalty=1):
        """Return the weights [columns, features]."""
        x = sparse.csr_array(self.x[:, :12])
        weights = np.zeros((13, LANE_COUNT), np.float32)
        rows = (x.indptr.astype(np.int64), x.indices, x.data, self.has_bias, np.arange(60))
        run_online_rule(rule, *rows, np.full(60, penalty, np.float32), self.order[:epochs], self.signs, weights)
        return weights.T

    def test_arow_matches_definition(self):
        for actual, y in zip(self.run_rule(AROW, 3), self.signs.T, strict=True):
            weights = np.zeros(13)
            variances = np.ones(13)
            for row in self.order[:3].ravel():
                margin = y[row] * weights @ self.x[row]
                if y[row] and margin <= 1:
                    beta = 1 / (variances @ self.x[row] ** 2 + 1)
                    weights += (1 - margin) * beta * y[row] * variances * self.x[row]
                    variances -= beta * (variances * self.x[row]) ** 2
            np.testing.assert_allclose(actual, weights, atol=1e-4)

    def test_perceptron_matches_definition(self):
        for actual, y in zip(self.run_rule(PERCEPTRON, 3), self.signs.T, strict=True):
            history = [np.zeros(13)]
            for row in self.order[:3].ravel():
                history.append(history[-1] + y[row] * self.x[row] * (y[row] * history[-1] @ self.x[row] <= 0))
            np.testing.assert_allclose(actual, np.mean(history[1:], 0), atol=1e-4)

    def test_svm_matches_liblinear(self):
        for actual, y in zip(self.run_rule(SVM, 400, penalty=0.5), self.signs.T, strict=True):
            expected = LinearSVC(C=1, fit_intercept=False, tol=1e-8).fit(self.x[y != 0], y[y != 0]).coef_[0]
            np.testing.assert_allclose(actual, expected, atol=1e-2)


@pytest.mark.parametrize(("max_dense_columns", "width"), [(0, 40), (0, 160), (256, 40)], ids=["scan", "both", "dense"])
def test_span_products_of_pruned_weights_match_dense_product(max_dense_columns, width, rng, monkeypatch):
    monkeypatch.setattr("tasks.heads.sparse.weights.MAX_DENSE_COLUMNS", max_dense_columns)
    dense = rng.integers(-9, 10, (30, width)).astype(np.float32)
    parts = [
        SparseWeights.from_dense(dense.take(columns, 1), np.arange(30, dtype=np.int32), columns, 1)
        for columns in np.split(np.arange(width, dtype=np.uint16), [7])
    ]
    multiplier = SpanMultiplier(SparseWeights.concatenate(lambda: parts, 30, encode_threshold(5)))
    x = sparse.random_array((20, 30), density=0.2, format="csr", dtype=np.float32, rng=rng)
    starts = rng.integers(0, 35, (20, 3))
    expected = (x @ (dense * (np.abs(dense) >= 5)))[np.arange(20)[:, None, None], starts[..., None] + np.arange(6)]
    np.testing.assert_allclose(
        multiplier.add_products(x, starts, np.zeros((20, 3, 6), np.float32)), expected, atol=1e-5
    )


class TestTreeBlocks:
    """The tree has 12 nodes below its root, and the last of them has the columns `LAST_NODE`."""

    TREE = TreeCodebook(np.arange(150), 13)
    LAST_NODE = range(149, 162)
    HEAD = SvmConfig.from_shape(DataShape(3000, 3000, class_count=150))

    @pytest.fixture
    def training_subset(self):
        dataset = Dataset(open_source(TRAINING).feature_set, list(map(str, range(150))))
        training_subset = StratifiedSplitter(0.1, 0).split(dataset, InProcessExecutor()).training
        return replace(
            training_subset, preprocessor=fit_preprocessor(training_subset, InProcessExecutor(), as_sparse=True)
        )

    def train_block(self, training_subset, columns, row_cache=None):
        request = TrainingRequest(
            Targets(self.TREE, columns), training_subset, 0, Device("cpu"), Path(), row_cache=row_cache
        )
        return self.HEAD.trainer.train_block(request).weights

    def test_block_on_an_actor_loads_only_the_rows_of_its_nodes(self, training_subset, monkeypatch):
        loaded_labels = set()
        load_rows = DatasetSubset.load_sparse_rows

        def record_labels(subset):
            loaded_labels.update(subset.labels)
            return load_rows(subset)

        monkeypatch.setattr(DatasetSubset, "load_sparse_rows", record_labels)
        self.train_block(training_subset, self.LAST_NODE, pickle.loads(pickle.dumps(SparseRowCache())))
        assert loaded_labels == set(range(137, 150))

    def test_shared_rows_give_the_same_weights(self, training_subset):
        row_cache = SparseRowCache()
        for columns in (self.LAST_NODE, range(162)):
            np.testing.assert_equal(
                self.train_block(training_subset, columns, row_cache), self.train_block(training_subset, columns)
            )

    def test_node_without_rows_has_no_weights(self, training_subset):
        assert not len(
            self.train_block(training_subset.select_rows(training_subset.labels < 137), self.LAST_NODE)["values"]
        )

    def test_root_has_half_of_the_work_of_two_levels(self, training_subset):
        work = self.HEAD.cost_model.compute_column_work(Targets(self.TREE, range(162)), training_subset)
        assert work[:12].sum() == pytest.approx(work.sum() / 2)

    def test_class_means_keep_their_largest_entries(self, training_subset, monkeypatch):
        expected = training_subset.compute_sparse_class_means(150).toarray()
        expected = np.sort(expected)[:, -5:]
        monkeypatch.setattr("tasks.subsets.subset.MEAN_BATCH_ENTRIES", 1000)
        actual = np.sort(training_subset.compute_sparse_class_means(150, max_entries=5).toarray())[:, -5:]
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("row_count", "class_count", "labels_per_row", "expected_width"),
    [
        (15_000, 150, 1, 150),
        (10**6, 100, 20, 100),
        (10**6, 500, 1, 256),
        (90_000, 35_000, 3, 256),
        (3000, 9000, 100, 32),
    ],
)
def test_tree_width_is_limited_by_the_work(row_count, class_count, labels_per_row, expected_width):
    shape = DataShape(row_count, 1000, class_count=class_count)
    assert choose_tree_width(shape, row_count * labels_per_row) == expected_width


def test_from_arrays_rejects_inconsistent_counts():
    arrays = {"counts": np.uint32([2, 1]), "columns": np.uint16([0, 1]), "values": np.uint16([1, 1])}
    with pytest.raises(ValueError, match="sums to 3"):
        SparseWeights.from_arrays(arrays)


@pytest.mark.slow
class TestSparseRun:
    @pytest.fixture(
        scope="class",
        params=[
            ({"code": "tree", "width": 13}, "tree", 0.95),
            ({}, "tree: width 150", 0.95),
            ({"width": 12}, "trellis", 0.85),
            ({"head": "perceptron", "width": 12}, "trellis", 0.7),
            ({"columns": 30}, "auto", 0.9),
        ],
        ids=["svm tree", "svm flat", "arow trellis", "perceptron trellis", "svm matrix"],
    )
    @staticmethod
    def case(request):
        return dict(zip(("options", "method", "min_accuracy"), request.param, strict=True))

    @pytest.fixture(scope="class")
    @staticmethod
    def run(case, tmp_path_factory):
        directory = tmp_path_factory.mktemp("sparse") / "run"
        metrics = train_on_documents(directory, {"data.folds": 0}, **case["options"])
        return metrics, load_model(directory)

    def test_selects_default_code(self, case, run):
        assert run[0]["method"].startswith(case["method"])

    def test_reaches_accuracy(self, case, run):
        assert run[0]["accuracy"] > case["min_accuracy"]

    def test_predictions_do_not_depend_on_blocks(self, case, run):
        train_on_documents("small", {"data.folds": 0}, columns_per_actor=29, **case["options"])
        assert load_model("small").predict(TEST[0], 3) == run[1].predict(TEST[0], 3)

    def test_stored_model_reproduces_test_metrics(self, run):
        metrics, model = run
        scores = {key: value for key, value in model.evaluate(TEST).items() if key != "unseen_classes"}
        assert scores == pytest.approx({key: metrics[key] for key in scores})

    def test_dense_input_gives_same_predictions(self, run):
        assert run[1].predict(TEST[0].toarray(), 3) == run[1].predict(TEST[0], 3)


@pytest.mark.slow
class TestTrellis:
    SETTINGS = (("decoder", "squared-hinge"), ("data.validation", 0))

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, module_directory):
        return train_on_documents(module_directory / "trellis", cls.SETTINGS, width=4), module_directory / "trellis"

    def test_similarity_assignment_lowers_loss(self, run):
        random = train_on_documents(settings=(*self.SETTINGS, ("code.assignment", "random")), width=4)
        assert run[0]["mean_binary_loss"] < 0.9 * random["mean_binary_loss"]

    def test_training_error_is_within_bound(self, run):
        assert 1 - load_model(run[1]).evaluate(TRAINING)["accuracy"] <= run[0]["training_error_bound"]

    def test_bound_is_total_loss_over_distance(self, run):
        metrics = run[0]
        expected = metrics["columns"] * metrics["mean_binary_loss"] / metrics["min_distance"]
        assert metrics["training_error_bound"] == pytest.approx(expected)

    def test_width_search_selects_lowest_loss(self):
        metrics = train_on_documents(code="trellis")
        losses = {width: trial["mean_binary_loss"] for width, trial in metrics["widths_tried"].items()}
        assert sorted(losses, key=losses.get, reverse=True) == ["2", "5", "10"]
        assert metrics["method"] == "trellis: width 10"
        assert "width: 10" in Path("run/settings.yaml").read_text()

    def test_capacity_error_suggests_feasible_width(self, monkeypatch):
        method = "tasks.heads.sparse.definitions._SparseCostModel.count_stored_values"
        monkeypatch.setattr(method, lambda cost_model, feature_count: 25 * 10**6)
        with pytest.raises(InputError, match=r"`width=\d+") as error:
            train_on_documents(width=140)
        suggested_width = int(str(error.value).rpartition("width=")[2].partition("`")[0])
        assert train_on_documents(width=suggested_width)["accuracy"] > 0.5


@pytest.mark.slow
class TestPruning:
    def test_prune_loss_bounds_accuracy_drop(self):
        unpruned = train_on_documents(test=None, width=12)
        pruned = train_on_documents("pruned", {"head.prune_loss": 0.01}, test=None, width=12)
        assert pruned["weights"] < unpruned["weights"] / 2
        assert unpruned["accuracy"] - 0.01 < pruned["accuracy"] < unpruned["accuracy"]

    @pytest.mark.parametrize("options", [{"width": 12}, {}], ids=["trellis", "tree with class means"])
    def test_megabytes_bounds_model_size(self, options):
        assert 0.1e6 < train_on_documents(settings={"head.megabytes": 0.12}, **options)["model_bytes"] <= 0.12e6

    def test_infeasible_megabytes_is_rejected(self):
        with pytest.raises(InputError, match=r"head\.megabytes.*` is too small"):
            train_on_documents(settings={"head.megabytes": 0.01})


@pytest.mark.slow
class TestInputs:
    @pytest.mark.parametrize(("feature_count", "is_sparse"), [(40, False), (3000, True)])
    def test_unseen_libsvm_features_are_ignored(self, feature_count, is_sparse, caplog):
        x, labels = generate_documents(200, 0, class_count=2, feature_count=max(feature_count, 50))
        dump_svmlight_file(x[:, :feature_count].toarray(), labels, "train.svm")
        train_on_documents(data="train.svm", test=None, settings={"budget": 0})
        Path("narrow.svm").write_text("1 11:1 12:1 31:1\n")
        Path("wide.svm").write_text("1 11:1 12:1 31:1 70000:9 2000000000:4\n")
        model = load_model("run")
        assert (model.head == "svm") == is_sparse
        assert model.predict("narrow.svm")["label"].to_pylist() == [1]
        assert model.predict("wide.svm") == model.predict("narrow.svm")
        assert "2 features" in caplog.text

    def test_million_features_train_without_densifying(self):
        x, labels = generate_documents(2000, 0, class_count=20, feature_count=10**6)
        sparse.save_npz("x.npz", x)
        metrics = train_on_documents(data=(x, labels), test=None, baselines=True, settings={"data.folds": 0})
        assert metrics["baselines"]["nearest_class_mean"]["accuracy"] > 0.9
        assert np.mean(load_model("run").predict("x.npz")["label"].to_numpy() == labels) > 0.95

    def test_dense_head_rejects_million_features(self):
        with pytest.raises(InputError, match="svm"):
            train_small_model(generate_documents(2000, 0, class_count=20, feature_count=10**6), head="mlp")

    @pytest.mark.parametrize(
        "options",
        [
            {"code": "trellis", "width": 5},
            {"code": "trellis", "width": 5, "head": LogisticRegression()},
            {"code": "tree", "width": 3},
            {"head": "svm"},
        ],
    )
    def test_graph_codes_and_sparse_heads_accept_dense_data(self, options, blobs):
        train_small_model(settings={"data.folds": 0}, **options)
        assert load_model("run").evaluate("test.csv")["accuracy"] > 0.95
