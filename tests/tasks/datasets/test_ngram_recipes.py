"""The choice of each text column's n-grams."""

import json

import numpy as np
import pandas as pd
import pytest

from tasks.datasets.ngram_recipes import (
    FULL_RECIPES,
    LEAD_BOOST,
    LEAD_RECIPES,
    MIN_SPECIFIC_CLASSES,
    STEM_RECIPES,
    TITLE_BOOST,
    TextProfile,
    choose_recipe,
)
from tasks.datasets.schema import TEXT_WIDTH, ColumnType
from tests.table_inputs import open_table_dataset

ROW_COUNT = MIN_SPECIFIC_CLASSES


def generate_texts(word_count, seed=0, row_count=ROW_COUNT):
    numbers = np.random.default_rng(seed).integers(0, 10_000, (row_count, word_count))
    return pd.Series([" ".join(f"w{number}" for number in row) for row in numbers])


def open_texts(class_count=MIN_SPECIFIC_CLASSES, types=(), **columns):
    return open_table_dataset(pd.DataFrame({**columns, "label": np.arange(ROW_COUNT) % class_count}), types=types)


@pytest.fixture(scope="module")
def titles():
    return generate_texts(6, seed=1)


@pytest.fixture(scope="module")
def abstracts(titles):
    return generate_texts(30, seed=2) + " " + titles + " " + generate_texts(30, seed=3)


@pytest.mark.parametrize(
    ("word_count", "row_count", "column_count", "class_count", "expected"),
    [
        (12, 10_000, 1, 77, FULL_RECIPES[0]),
        (13, 45_000, 1, 28, FULL_RECIPES[1]),
        (7, 400_000, 1, 77, FULL_RECIPES[2]),
        (200, 2_000, 1, 20, FULL_RECIPES[2]),
        (200, 30_000, 1, 20, STEM_RECIPES[0]),
        (200, 100_000, 1, 20, STEM_RECIPES[1]),
        (200, 100_000, 1, 30_000, LEAD_RECIPES[0]._replace(lead_boost=LEAD_BOOST)),
        (10, 1_000, 120, 20, STEM_RECIPES[0]),
    ],
)
def test_recipe_fits_the_budget(word_count, row_count, column_count, class_count, expected):
    assert choose_recipe(TextProfile({}, word_count, 5), row_count, column_count, class_count) == expected


def test_long_tokens_keep_character_ngrams_beyond_the_budget():
    assert choose_recipe(TextProfile.from_sample({0: "acgt" * 100}, 400), 10**6, 1, 10) == FULL_RECIPES[2]


def test_each_ideograph_counts_as_a_word():
    assert TextProfile.from_sample({0: "私は東京に住む"}, 42).word_count == pytest.approx(14)


@pytest.mark.parametrize(
    ("has_title", "class_count", "expected"),
    [(True, MIN_SPECIFIC_CLASSES, TITLE_BOOST), (False, MIN_SPECIFIC_CLASSES, LEAD_BOOST), (True, 20, 0)],
)
def test_start_is_boosted_for_many_classes_and_most_for_a_title(titles, abstracts, has_title, class_count, expected):
    [recipe] = open_texts(class_count, text=titles + " " + abstracts if has_title else abstracts).schema.ngram_recipes
    assert recipe.lead_boost == expected


def test_title_column_is_the_start_of_its_abstract(titles, abstracts):
    [actual] = open_texts(author=generate_texts(2), title=titles, abstract=abstracts).iter_batches()
    [expected] = open_texts(author=generate_texts(2), text=titles + " " + abstracts).iter_batches()
    assert (actual.features[:, -TEXT_WIDTH:] != expected.features[:, -TEXT_WIDTH:]).nnz == 0
    assert actual.features[:, -2 * TEXT_WIDTH : -TEXT_WIDTH].nnz == 0


def test_unrelated_short_column_is_no_title(abstracts):
    schema = open_texts(author=generate_texts(2), abstract=abstracts).schema
    assert schema.types["author"].text_part == ""


def test_type_ngrams_has_no_recipe(titles):
    assert open_texts(types=["text=ngrams"], text=titles).schema.types == {"text": ColumnType("text")}


def test_recipe_survives_serialization():
    column_type = ColumnType("text", ngrams=LEAD_RECIPES[0], text_part="body")
    assert ColumnType.from_json(json.loads(json.dumps(column_type.to_json()))) == column_type
