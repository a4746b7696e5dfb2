"""Chooses the n-grams of a table's text columns from the texts' length and the number of rows and classes."""

import re
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from tasks.datasets.schema import NgramRecipe

# The budget is for the n-grams besides single words, in all text columns. Time and memory are proportional to it.
TABLE_BUDGET = 10_000_000
MIN_ROW_BUDGET = 64
MAX_ROW_BUDGET = 1500
TYPICAL_ROW_LABELS = 4
UNORDERED_PAIR_COST = 2  # They rarely repeat, so they also enlarge the vocabulary and the model.
# Each list is in order of decreasing cost.
FULL_RECIPES = (
    NgramRecipe(lead_words=64, min_characters=3, max_characters=4, pair_distance=16),
    NgramRecipe(lead_words=256, min_characters=3, max_characters=4, pair_distance=1),
    NgramRecipe(lead_words=256, min_characters=4, max_characters=4, pair_distance=1),
)
LEAD_RECIPES = (NgramRecipe(lead_words=12, min_characters=5, max_characters=5, stem_length=8),)
STEM_RECIPES = (NgramRecipe(pair_distance=1, stem_length=8), NgramRecipe(stem_length=8))
MAX_STEMMED_WORD_LENGTH = 16  # on average. Longer tokens, such as DNA sequences, need their character n-grams.

# The start of a text tends to name a specific class. For a few broad classes, emphasizing it lowers the accuracy.
MIN_SPECIFIC_CLASSES = 500
LEAD_BOOST = 1
TITLE_BOOST = 6
MIN_BODY_WORDS = 48
MAX_TITLE_WORDS = 32
MIN_TITLE_RECURRENCE = 0.15  # the fraction of a title column's words that recur in the body column
# A text starts with a title if its first words recur more often than as many later words.
COMPARED_WORDS = 4
LATER_POSITION = 20
MIN_RECURRENCE_RATIO = 1.4

_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\ud7af"  # Each character of these scripts counts as a word.
WORD_PATTERN = re.compile(rf"[{_UNSPACED}]|[^\0-/:-@\[-`{{-\xbf\u2000-\u303f{_UNSPACED}]+")


class TextProfile(NamedTuple):
    """A description of a text column."""

    sample: dict[int, list[str]]  # the words of some texts, by row index
    word_count: float  # in a mean row of the whole table
    word_length: float  # the mean, in characters

    @classmethod
    def from_sample(cls, texts: Mapping[int, str], row_bytes: float) -> "TextProfile":
        """Describe a column from some `texts`, which may be truncated, and the mean UTF-8 size of all its cells."""
        sample = {row: WORD_PATTERN.findall(text.lower()) for row, text in texts.items()}
        lengths = [len(word) for words in sample.values() for word in words]
        words_per_byte = len(lengths) / max(1, sum(len(text.encode()) for text in texts.values()))
        return cls(sample, words_per_byte * row_bytes, fmean(lengths or [0]))


def find_title_and_body(profiles: Mapping[int, TextProfile], class_count: int) -> tuple[int, int] | None:
    """Return the keys of a short column and of the long one that repeats its words, if they should be one text."""
    body = max(profiles, key=lambda column: profiles[column].word_count, default=None)
    if body is None or class_count < MIN_SPECIFIC_CLASSES or profiles[body].word_count < MIN_BODY_WORDS:
        return None
    bodies = profiles[body].sample
    recurrences = {
        column: _measure_recurrence((words, bodies[row]) for row, words in profile.sample.items() if row in bodies)
        for column, profile in profiles.items()
        if profile.word_count <= MAX_TITLE_WORDS
    }
    if max(recurrences.values(), default=0) < MIN_TITLE_RECURRENCE:
        return None
    return max(recurrences, key=recurrences.__getitem__), body


def count_equivalent_rows(row_count: int, label_count: float) -> int:
    """Return the number of typical rows that take as long to train. A row trains a path of a tree for each label."""
    return max(row_count, round(label_count / TYPICAL_ROW_LABELS))


def choose_recipe(profile: TextProfile, row_count: int, column_count: int, class_count: int) -> NgramRecipe:
    """Return the richest recipe that fits the budget of one of `column_count` text columns."""
    budget = min(max(TABLE_BUDGET / row_count, MIN_ROW_BUDGET), MAX_ROW_BUDGET) / column_count
    has_specific_classes = class_count >= MIN_SPECIFIC_CLASSES
    candidates = [*FULL_RECIPES]
    if profile.word_length <= MAX_STEMMED_WORD_LENGTH:
        candidates += [*LEAD_RECIPES, *STEM_RECIPES] if has_specific_classes else STEM_RECIPES
    recipe = next((recipe for recipe in candidates if _estimate_ngrams(recipe, profile) <= budget), candidates[-1])
    if not has_specific_classes:
        return recipe
    return recipe._replace(lead_boost=TITLE_BOOST if _starts_with_title(profile) else LEAD_BOOST)


def _estimate_ngrams(recipe: NgramRecipe, profile: TextProfile) -> float:
    """Return the number of n-grams, besides single words, in a mean row."""
    lead_count = min(profile.word_count, recipe.lead_words)
    lengths = range(recipe.min_characters, recipe.max_characters + 1)
    subword_count = sum(max(0, profile.word_length + 3 - length) for length in lengths)
    unordered_count = UNORDERED_PAIR_COST * min(lead_count / 2, recipe.pair_distance) if recipe.pair_distance > 1 else 0
    return lead_count * (subword_count + unordered_count) + (profile.word_count if recipe.pair_distance else 0)


def _starts_with_title(profile: TextProfile) -> bool:
    long_texts = [words for words in profile.sample.values() if len(words) >= MIN_BODY_WORDS]

    def measure_recurrence_at(start: int) -> float:
        stop = start + COMPARED_WORDS
        return _measure_recurrence((words[start:stop], words[stop : stop + MIN_BODY_WORDS]) for words in long_texts)

    is_long = profile.word_count >= MIN_BODY_WORDS
    return is_long and measure_recurrence_at(0) > MIN_RECURRENCE_RATIO * measure_recurrence_at(LATER_POSITION)


def _measure_recurrence(pairs: Iterable[tuple[list[str], list[str]]]) -> float:
    """Return the fraction of the words of (span, context) pairs that are in their context, but not in the previous."""
    recurring_count = word_count = 0
    previous_context: list[str] = []
    for span, context in pairs:
        recurring_count += len(set(span).intersection(context).difference(previous_context))
        word_count += len(span)
        previous_context = context
    return recurring_count / max(1, word_count)
