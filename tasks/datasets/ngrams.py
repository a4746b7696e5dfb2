"""Hashed n-gram counts of free text: words, pairs of words and character n-grams, as an `NgramRecipe` selects them.

No vocabulary or stop word list is needed, so any script works. Stored models depend on these exact hash values.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from codebooks.arrays import Floats
from codebooks.jit import compile_kernel
from tasks.datasets.schema import NGRAM_BITS, TEXT_WIDTH, NgramRecipe

MAX_CHARACTER_NGRAM = 5  # without a recipe
PAIR_PREFIX_LENGTH = 5  # the characters of each word in an unordered pair
# The lead boost at each word position. The last entry applies to all later words.
BOOST_DECAY = np.append(np.exp(-np.arange(40) / 7), 0).astype(np.float32)
# NFKC leaves a text unchanged unless it has such a character.
UNSTABLE_PATTERN = r"[^\x00-\x7f\xa9\xab\xae\xb0\xbb\xc0-\x{131}\x{400}-\x{45f}\x{2012}-\x{2014}\x{2018}-\x{2022}]"
SPACE = 32
FIRST_SYMBOL = 0x2100  # From this code point on, a character such as an ideograph or an emoji is also a unigram.
HASH_SEED = np.uint64(0xCBF29CE484222325)
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
HASH_SHIFT = np.uint64(64 - NGRAM_BITS)
CHARACTER_OFFSET = 1 << NGRAM_BITS  # the feature index at which the character n-grams start
SLICE_BYTES = 1 << 19  # of text that is hashed at a time, which bounds the buffers
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]


def count_ngrams(texts: pa.Array, recipe: NgramRecipe | None) -> sparse.csr_array:
    """Return 1 + log(count) + the lead boost as a matrix [texts, TEXT_WIDTH], after NFKC normalization and lowercasing.

    Without a `recipe`, the n-grams are all words, pairs of adjacent words, and character n-grams of length 2 to 5.
    """
    texts = texts.fill_null("").cast(pa.large_string())
    slice_indices = np.cumsum(pc.binary_length(texts)) // SLICE_BYTES
    bounds = [0, *np.flatnonzero(np.diff(slice_indices)) + 1, len(texts)]
    slices = [_count_slice(texts[start:stop], recipe) for start, stop in pairwise(bounds)]
    return sparse.vstack(slices, format="csr")


def count_words(texts: pa.Array, recipe: NgramRecipe | None) -> sparse.csr_array:
    """Return the entries of `count_ngrams` for single words, which a text has wherever in it the word occurs."""
    return count_ngrams(texts, NgramRecipe(stem_length=recipe.stem_length if recipe else 0))


def _count_slice(texts: pa.Array, recipe: NgramRecipe | None) -> sparse.csr_array:
    is_unstable = pc.match_substring_regex(texts, UNSTABLE_PATTERN)  # Normalization is slow, and rarely needed.
    if pc.any(is_unstable).as_py():
        texts = pc.replace_with_mask(texts, is_unstable, pc.utf8_normalize(texts.filter(is_unstable), "NFKC"))
    texts = pc.utf8_lower(texts)
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1].copy()
    utf8 = np.frombuffer(data_buffer or b"", np.uint8).copy()
    *integers, lead_boost = recipe or NgramRecipe()
    limits = np.array(integers, np.int64).clip(min=0)
    # The kernels check no bounds, so the buffers hold the most n-grams that the texts can have.
    lead_words, _, max_characters, pair_distance, _ = limits
    lengths = np.diff(offsets) + 2
    max_counts = (7 + 2 * max_characters) * lengths + pair_distance * np.minimum(lead_words, lengths)
    columns = np.empty(max_counts.sum(), np.int32)
    values = np.empty(len(columns), np.float32)
    row_starts = np.zeros(len(offsets), np.int64)
    row_size = max_counts.max(initial=0)
    buffers = np.empty(row_size, np.int32), np.empty(row_size, np.int32), np.empty(6 * row_size, np.int32)
    _count_rows(utf8, offsets, bool(recipe), limits, lead_boost * BOOST_DECAY, *buffers, columns, values, row_starts)
    csr_arrays = values[: row_starts[-1]].copy(), columns[: row_starts[-1]].copy(), row_starts.astype(np.int32)
    return sparse.csr_array(csr_arrays, (len(texts), TEXT_WIDTH))


@compile_kernel
def _count_rows(
    utf8: NDArray[np.uint8],
    offsets: Int64Array,
    has_recipe: bool,
    limits: Int64Array,
    boosts: Floats,
    code_points: Int32Array,
    hashes: Int32Array,
    slots: Int32Array,
    columns: Int32Array,
    values: Floats,
    row_starts: Int64Array,
) -> None:
    """Fill the last three arrays, a CSR matrix. `limits` has a recipe's integers. `boosts` is by word position."""
    word_ends = np.zeros(len(boosts), np.int32)
    size = 0
    for row in range(len(offsets) - 1):
        text = code_points[: _decode_utf8(utf8[offsets[row] : offsets[row + 1]], code_points)]
        if has_recipe:
            hash_count = _hash_selected_ngrams(text, limits, hashes, word_ends)
        else:
            hash_count = _hash_word_ngrams(text, hashes)
            hash_count += _hash_character_ngrams(text, hashes[hash_count:])
        slot_count = 1  # of an open-addressing hash table of the row's entries
        while slot_count < 3 * hash_count:
            slot_count *= 2
        for slot in range(slot_count):
            slots[slot] = -1
        positions = code_points  # of each entry's first occurrence. The text is no longer needed.
        position = 0
        for index in range(hash_count):
            while position < len(boosts) - 1 and index >= word_ends[position]:
                position += 1
            slot = hashes[index] & (slot_count - 1)
            while slots[slot] >= 0 and columns[slots[slot]] != hashes[index]:
                slot = (slot + 1) & (slot_count - 1)
            if slots[slot] < 0:
                slots[slot] = size
                columns[size] = hashes[index]
                values[size] = 0
                positions[size - row_starts[row]] = position
                size += 1
            values[slots[slot]] += 1
        for entry in range(row_starts[row], size):
            if values[entry] > 1:
                values[entry] = 1 + np.log(values[entry])
            values[entry] += boosts[positions[entry - row_starts[row]]]
        row_starts[row + 1] = size


@compile_kernel
def _decode_utf8(utf8: NDArray[np.uint8], output: Int32Array) -> int:
    """Write code points to `output`, with one space between words and at each end. Return their count."""
    output[0] = previous = SPACE
    length = 1
    index = 0
    while index < len(utf8):
        code_point = max(SPACE, int(utf8[index]))
        index += 1
        if code_point >= 0xC0:
            trail_count = 1 if code_point < 0xE0 else 2 if code_point < 0xF0 else 3
            code_point &= 0x3F >> trail_count
            for trail_index in range(index, min(index + trail_count, len(utf8))):
                code_point = code_point << 6 | utf8[trail_index] & 0x3F
            index += trail_count
        output[length] = code_point
        length += (code_point != SPACE) | (previous != SPACE)  # A branch would often be mispredicted.
        previous = code_point
    output[length] = SPACE
    return length + int(previous != SPACE)


@compile_kernel
def _is_alphanumeric(code: int) -> bool:
    """Beyond ASCII, accept all but the punctuation and symbol blocks, so that no Unicode table is needed."""
    if code < 0xC0:
        return 97 <= code <= 122 or 48 <= code <= 57
    return not (0x2000 <= code < 0x2C00 or 0x3000 <= code < 0x3040 or 0x1F000 <= code < 0x20000)


@compile_kernel
def _update_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ value) * HASH_FACTOR
    return state ^ state >> np.uint64(29)


@compile_kernel
def _hash_span(text: Int32Array, start: int, stop: int) -> np.uint64:
    state = HASH_SEED
    for index in range(start, stop):
        state = _update_hash(state, np.uint64(text[index]))
    return state


@compile_kernel
def _finalize_hash(state: np.uint64) -> np.int64:
    return np.int64(state * HASH_FACTOR >> HASH_SHIFT)


@compile_kernel
def _is_unspaced(code: int) -> bool:
    """Return whether a character is a word by itself: an emoji, or one of a script such as Thai, Chinese or Korean."""
    if code < 0x2C00:
        return 0xE00 <= code < 0x10A0 or 0x1780 <= code < 0x1800 or code >= 0x2600
    return 0x3040 <= code < 0xD7B0 or 0xFE00 <= code < 0xFE10 or code >= 0x1F000  # 0xFE0F often follows an emoji.


@compile_kernel
def _hash_selected_ngrams(text: Int32Array, limits: Int64Array, output: Int32Array, word_ends: Int32Array) -> int:
    """Hash the n-grams of a recipe word by word, and return their count. `word_ends` gets the count after each word."""
    lead_words, min_characters, max_characters, pair_distance, stem_length = limits
    prefixes = np.empty(lead_words, np.uint64)
    previous_word = HASH_SEED
    count = position = stop = 0
    while stop < len(text):
        start = stop
        stop += 1
        is_lead = position < lead_words
        if _is_unspaced(text[start]):  # The runs of 2 and 3 characters that end here stand in for words.
            first = start - 1
            while first >= start - 2 and _is_unspaced(text[first]):
                output[count] = _finalize_hash(_hash_span(text, first, stop))
                count += 1
                first -= 1
        elif _is_alphanumeric(text[start]):
            # The first test is only a shortcut. The text ends with a space.
            while 97 <= text[stop] <= 122 or (_is_alphanumeric(text[stop]) and not _is_unspaced(text[stop])):
                stop += 1
            if is_lead:
                count += _hash_subwords(text[start:stop], min_characters, max_characters, output[count:])
        else:
            if is_lead and text[start] != SPACE:  # Punctuation counts alone, and with the preceding character.
                output[count] = CHARACTER_OFFSET + _finalize_hash(_hash_span(text, start, stop))
                output[count + 1] = CHARACTER_OFFSET + _finalize_hash(_hash_span(text, start - 1, stop))
                count += 2
            continue
        word = _hash_span(text, start, min(stop, start + stem_length) if stem_length else stop)
        output[count] = _finalize_hash(word)
        count += 1
        if pair_distance and position:
            output[count] = _finalize_hash(_update_hash(previous_word * HASH_FACTOR, word))
            count += 1
        if pair_distance > 1 and is_lead:
            prefixes[position] = _hash_span(text, start, min(stop, start + PAIR_PREFIX_LENGTH))
            for other in range(max(0, position - pair_distance), position):
                output[count] = _finalize_hash(_update_hash(HASH_SEED, prefixes[other] + prefixes[position]))
                count += 1
        if position < len(word_ends):
            word_ends[position] = count
        previous_word = word
        position += 1
    for later_position in range(position, len(word_ends)):
        word_ends[later_position] = count
    return count


@compile_kernel
def _hash_subwords(word: Int32Array, min_length: int, max_length: int, output: Int32Array) -> int:
    """Hash the character n-grams of `word` with a space at each end. Return their count."""
    count = 0
    for start in range(-1, len(word)):
        state = HASH_SEED
        for index in range(start, min(start + max_length, len(word) + 1)):
            state = _update_hash(state, np.uint64(word[index] if 0 <= index < len(word) else SPACE))
            if index + 1 - start >= min_length:
                output[count] = CHARACTER_OFFSET + _finalize_hash(state)
                count += 1
    return count


@compile_kernel
def _hash_word_ngrams(text: Int32Array, output: Int32Array) -> int:
    count = 0
    word = previous_word = HASH_SEED
    for code_point in text:
        if _is_alphanumeric(code_point):
            word = _update_hash(word, np.uint64(code_point))
        elif word != HASH_SEED:
            output[count] = _finalize_hash(word)
            output[count + 1] = _finalize_hash(_update_hash(previous_word * HASH_FACTOR, word))
            count += 1 if previous_word == HASH_SEED else 2
            previous_word = word
            word = HASH_SEED
    return count


@compile_kernel
def _hash_character_ngrams(text: Int32Array, output: Int32Array) -> int:
    """Hash the n-grams within each word and its surrounding spaces. Return their count."""
    count = 0
    for start in range(len(text) - 1):
        state = _update_hash(HASH_SEED, np.uint64(text[start]))
        if text[start] >= FIRST_SYMBOL:
            output[count] = CHARACTER_OFFSET + _finalize_hash(state)
            count += 1
        for code_point in text[start + 1 : start + MAX_CHARACTER_NGRAM]:
            state = _update_hash(state, np.uint64(code_point))
            output[count] = CHARACTER_OFFSET + _finalize_hash(state)
            count += 1
            if code_point == SPACE:
                break
    return count
