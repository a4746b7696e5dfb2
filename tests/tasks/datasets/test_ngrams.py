"""Hashed n-gram counts."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from tasks.datasets import ngrams
from tasks.datasets.ngram_recipes import FULL_RECIPES
from tasks.datasets.ngrams import CHARACTER_OFFSET, count_ngrams, count_words
from tasks.datasets.schema import NgramRecipe

WORDS = slice(CHARACTER_OFFSET)
CHARACTERS = slice(CHARACTER_OFFSET, None)
RECIPE = NgramRecipe(lead_words=64, min_characters=2, max_characters=4, pair_distance=1)


def count_text(text, recipe):
    row = count_ngrams(pa.array([text]), recipe)
    return dict(zip(row.indices.tolist(), row.data.tolist(), strict=True))


def count_shared(first, second, recipe):
    return len(count_text(first, recipe).keys() & count_text(second, recipe).keys())


@pytest.mark.parametrize(
    ("recipe", "columns", "options"),
    [
        (None, WORDS, {"token_pattern": r"\w+", "ngram_range": (1, 2)}),
        (None, CHARACTERS, {"analyzer": "char_wb", "ngram_range": (2, 5)}),
        (RECIPE, WORDS, {"token_pattern": r"\w+", "ngram_range": (1, 2)}),
        (RECIPE, CHARACTERS, {"analyzer": "char_wb", "ngram_range": (2, 4)}),
    ],
)
def test_gram_matrix_agrees_with_scikit_learn(recipe, columns, options):
    texts = ["The cat the CAT and the hat", "", "x", "naïve  café\nnaïve", "aaaa aaaa"]
    actual = count_ngrams(pa.array(texts), recipe)[:, columns]
    expected = CountVectorizer(dtype=float, **options).fit_transform(texts)
    expected.data = 1 + np.log(expected.data)
    np.testing.assert_allclose((actual @ actual.T).toarray(), (expected @ expected.T).toarray(), rtol=1e-5)


def test_hashes_match_those_of_stored_models():
    assert sorted(count_text("É", None)) == [3460099, 5620162, 6487339, 6959041]
    assert sum(count_text("Écran noir? 東京都 🙂", FULL_RECIPES[0])) == 171093030


def test_stems_match_words_with_other_endings():
    assert count_shared("Thermodynamik", "thermodynamics", NgramRecipe(stem_length=8)) == 1


def test_unordered_pair_matches_within_its_distance():
    recipe = NgramRecipe(lead_words=9, pair_distance=2)
    assert count_shared("cards lost", "lost my cards", recipe) == 3
    assert count_shared("cards lost", "lost all my cards", recipe) == 2


def test_only_lead_words_have_character_ngrams():
    recipe = RECIPE._replace(lead_words=2)
    long_row, short_row = count_ngrams(pa.array(["one two three!", "one two"]), recipe)[:, CHARACTERS]
    assert (long_row != short_row).nnz == 0


def test_lead_boost_decays_with_the_first_position():
    values = list(count_text("a, b " + "c " * 50 + "a d", NgramRecipe(lead_boost=6)).values())
    assert values == pytest.approx([7 + np.log(2), 1 + 6 * np.exp(-1 / 7), 1 + np.log(50) + 6 * np.exp(-2 / 7), 1])


@pytest.mark.parametrize(
    ("word", "text"), [("東京都", "私は東京都に住む"), ("แมว", "ฉันรักแมวมาก"), ("고양이", "고양이가")]
)
def test_word_of_an_unspaced_script_is_found_in_a_longer_run(word, text):
    assert count_shared(word, text, NgramRecipe(stem_length=8)) == 6  # three characters, two pairs and a triple


@pytest.mark.parametrize("recipe", [None, RECIPE, NgramRecipe(stem_length=4)])
def test_counted_words_occur_anywhere_in_a_text(recipe):
    words = count_words(pa.array(["Solar energy"]), recipe).indices
    assert len(count_text("x " * 300 + "energy, or solar", recipe).keys() & set(words)) == 2


def test_variation_selector_is_not_part_of_the_next_word():
    assert count_shared("love", "\u2764\ufe0flove", NgramRecipe()) == 1


def test_compatibility_forms_are_normalized():
    rows = count_ngrams(pa.array(["plain", "ﬁne \uff23AFE\u0301", "fine café"]), RECIPE)
    assert (rows[[1]] != rows[[2]]).nnz == 0


def test_characters_that_skip_normalization_are_stable():
    characters = pa.array(map(chr, range(0x3000)))
    skipped = characters.filter(pc.invert(pc.match_substring_regex(characters, ngrams.UNSTABLE_PATTERN))).to_pylist()
    assert unicodedata.is_normalized("NFKC", "".join(first + second for first in skipped for second in skipped))


def test_slices_do_not_change_the_result(monkeypatch):
    texts = pa.array(["skipped", "one two three", None, "", "four", "five six"])[1:]
    expected = count_ngrams(texts, RECIPE)
    monkeypatch.setattr(ngrams, "SLICE_BYTES", 5)
    assert (count_ngrams(texts, RECIPE) != expected).nnz == 0
