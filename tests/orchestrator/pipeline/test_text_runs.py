"""Complete runs on free text, as n-grams and through a sentence model."""

import numpy as np
import pandas as pd
import pytest

from orchestrator import CodeClassifier, load_model
from tests.samples import train_small_model

pytestmark = pytest.mark.slow

# script -> (one keyword per class, filler words, word separator)
VOCABULARIES = {
    "latin": (["red apple", "blue whale", "green grass"], ["the", "a", "of", "it", "was", "very", "much", "here"], " "),
    "chinese": (["红苹果", "蓝鲸鱼", "绿草地"], [*"的一是不了人我在"], ""),
    "hindi": (["लाल सेब", "नीली व्हेल", "हरी घास"], ["का", "के", "में", "है", "और", "से", "को", "पर"], " "),
}


def generate_texts(rng, row_count, script="latin"):
    keywords, fillers, separator = VOCABULARIES[script]
    labels = np.arange(row_count) % 3
    return [separator.join(rng.permutation([keywords[label], *rng.choice(fillers, 5)])) for label in labels], labels


@pytest.mark.parametrize("script", VOCABULARIES)
def test_text_column_trains_svm_that_predicts_strings(script, rng):
    texts, labels = generate_texts(rng, 90, script)
    test_texts, test_labels = generate_texts(rng, 30, script)
    pd.DataFrame({"note": texts, "label": labels}).to_csv("train.csv", index=False)
    assert train_small_model(small_mlp=False)["head"] == "svm"
    assert load_model("run").predict(test_texts)["label"].to_pylist() == list(map(str, test_labels))


def test_string_lists_serve_as_training_and_test_data(rng):
    assert train_small_model(generate_texts(rng, 90), test=generate_texts(rng, 30), small_mlp=False)["accuracy"] == 1
    assert len(load_model("run").predict(["", "never seen"])) == 2


def test_code_classifier_accepts_strings(rng):
    assert CodeClassifier(random_state=0).fit(*generate_texts(rng, 60)).score(*generate_texts(rng, 30)) == 1


@pytest.mark.parametrize("head", ["ridge", "trees", "svm"])
def test_text_is_combined_with_numeric_columns(head, rng):
    texts, topics = generate_texts(rng, 400)
    is_large = rng.random(400) < 0.5
    frame = pd.DataFrame({"note": texts, "size": 1e9 + rng.normal(8 * is_large), "label": 2 * topics + is_large})
    frame.loc[0, "note"] = None
    assert train_small_model(frame[:300], test=frame[300:], head=head)["accuracy"] > 0.95


def test_uninformative_text_does_not_leak_labels(rng):
    notes = [f"a {rng.integers(10**6)} b {row}" for row in range(600)]
    frame = pd.DataFrame({"note": notes, "x": rng.normal(size=600)})
    frame["label"] = (frame.x + rng.normal(0, 0.5, 600) > 0).astype(int)
    metrics = train_small_model(frame[:400], test=frame[400:], head="trees")
    baseline = train_small_model(frame[:400], "baseline", test=frame[400:], head="trees", ignored=["note"])
    assert metrics["accuracy"] == pytest.approx(baseline["accuracy"], abs=0.05)
    assert metrics["validation_accuracy"] < 0.92


def test_sentence_model_encodes_on_actors_and_generalizes(rng):
    texts, labels = generate_texts(rng, 60)
    pd.DataFrame({"note": texts, "label": labels}).to_csv("train.csv", index=False)
    metrics = train_small_model(backbone="sentence-transformers/all-MiniLM-L6-v2", head="ridge", workers=1)
    assert metrics["images_extracted"] == len(set(texts))
    assert load_model("run").predict(["a crimson fruit", "an ocean mammal"])["label"].to_pylist() == ["0", "1"]
    assert load_model("run").evaluate("train.csv")["accuracy"] > 0.95
