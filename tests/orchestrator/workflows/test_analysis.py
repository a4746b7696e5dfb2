"""The label audit, and the trade-off of code length against error on a user's data."""

import json

import numpy as np
import pytest

from orchestrator import audit
from orchestrator.cli.entry_point import main


def test_audit_lists_the_mislabelled_row_and_the_duplicate(rng):
    labels = np.arange(120) % 3
    x = rng.normal(8 * np.eye(3)[labels])
    labels[4] = 0
    x[10] = x[7]
    mislabelled, duplicate = audit((x, labels), workers=0).to_pylist()
    assert {"id": "4", "label": "0", "suggested": "1"}.items() <= mislabelled.items()
    assert {"id": "10", "duplicate_of": "7", "suggested": None}.items() <= duplicate.items()


def test_audit_does_not_list_rows_that_are_only_hard_to_classify(rng):
    labels = np.arange(600) % 6
    assert len(audit((rng.normal(1.5 * np.eye(6)[labels]), labels), workers=0)) < 0.02 * len(labels)


@pytest.mark.parametrize("class_count", [2, 5])
def test_audit_scores_sum_to_the_number_of_flipped_labels(class_count, rng):
    labels = np.arange(600) % class_count
    x = rng.normal(4 * np.eye(5)[labels])
    labels[:60] = (labels[:60] + rng.integers(1, class_count, 60)) % class_count
    suspects = audit((x, labels), workers=0).to_pylist()
    assert sum(row["score"] for row in suspects if int(row["id"]) < 60) > 0.85 * 60
    assert sum(row["score"] for row in suspects) < 1.1 * 60


def create_tagged_rows(rng, noise_std):
    """Return 1,500 rows, and an indicator matrix of 8 tags that are noisy linear functions of them."""
    x = rng.normal(size=(1500, 8))
    return x, x + rng.normal(0, noise_std, x.shape) > 0.8


def audit_noisy_tags():
    """Return the audit of rows that lost a tenth of their tags and gained others, and the true and observed tags."""
    rng = np.random.default_rng(0)
    x, tags = create_tagged_rows(rng, 0.1)
    observed = tags ^ (rng.random(tags.shape) < np.where(tags, 0.1, 0.03))
    x[11] = x[10]
    return audit((x, observed.astype(int)), workers=0).to_pandas(), tags, observed


@pytest.fixture(scope="module")
def tag_audit():
    return audit_noisy_tags()


@pytest.mark.parametrize(("column", "is_observed"), [("label", True), ("suggested", False)])
class TestTagAudit:
    @pytest.fixture
    def findings(self, tag_audit, column):
        """The scores of one kind of finding, and the index of each (row, tag) pair."""
        rows = tag_audit[0].dropna(subset=column)
        return rows["score"], (rows["id"].astype(int), rows[column].astype(int))

    def test_listed_tags_have_the_stated_observation(self, tag_audit, findings, is_observed):
        assert set(tag_audit[2][findings[1]]) == {is_observed}

    def test_mean_score_is_the_precision(self, tag_audit, findings, is_observed):
        scores, pairs = findings
        assert scores.mean() == pytest.approx((tag_audit[1][pairs] != is_observed).mean(), abs=0.1)

    def test_most_errors_are_listed(self, tag_audit, findings, is_observed):
        _, tags, observed = tag_audit
        assert (tags[findings[1]] != is_observed).sum() > 0.5 * ((observed == is_observed) & (tags != observed)).sum()


def test_audit_of_too_many_tags_lists_only_missing_ones(monkeypatch):
    monkeypatch.setattr("tasks.training.tag_noise.MAX_RANKED_TAGS", 7)
    findings, _, _ = audit_noisy_tags()
    assert findings["label"].isna().all()
    assert findings["suggested"].notna().any()


def test_tag_audit_lists_a_duplicate_once(tag_audit):
    assert tag_audit[0][["id", "duplicate_of"]].dropna().to_numpy().tolist() == [["11", "10"]]


def test_tag_audit_does_not_list_tags_that_are_only_hard_to_predict(rng):
    x, tags = create_tagged_rows(rng, 1)
    assert len(audit((x, tags.astype(int)), workers=0)) < 0.02 * tags.sum()


def test_tag_audit_does_not_judge_rare_tags(rng):
    assert not len(
        audit((rng.normal(size=(30, 3)), np.eye(15, dtype=int)[np.arange(30) % 15] | np.eye(30, 15, 1, int)))
    )


def test_tradeoff_limits_the_code_length(capsys):
    assert main(["tradeoff", "--classes", "8", "--longest", "20", "--json"]) == 0
    code_lengths = [point["columns"] for point in json.loads(capsys.readouterr().out)["points"]]
    assert 7 < max(code_lengths) <= 20


@pytest.mark.slow
def test_tradeoff_on_data_shows_diminishing_returns(rng, capsys):
    labels = rng.integers(0, 12, 2000)
    x = rng.normal(2.5 * np.eye(12)[labels])
    np.savez("data.npz", X_train=x[:1200], y_train=labels[:1200], X_test=x[1200:], y_test=labels[1200:])
    assert main(["tradeoff", "data.npz", "--classes", "4", "8", "--workers", "0", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    errors = {(point["code"], point["columns"]): point["p_ce"] for point in results["points"] if point["classes"] == 8}
    assert errors["exhaustive", 3] > 1.2 * errors["exhaustive", 127]
    assert errors["simplex", 7] == pytest.approx(errors["exhaustive", 127], rel=0.1)
    assert results["elastic"]
