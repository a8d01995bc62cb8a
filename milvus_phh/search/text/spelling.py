"""Correction of typos, to words that the visible records have."""

import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from milvus_phh.records.tokens import PLACE_PREFIX, VALUE_PREFIX
from milvus_phh.records.words import stem_word
from milvus_phh.search.text.english import PLACE_PREPOSITIONS, is_common_word
from milvus_phh.search.text.lookup import Lookup
from milvus_phh.search.text.sentence import Sentence, Span, Word

MIN_TRANSPOSED_LENGTH, MIN_EDITED_LENGTH, MAX_LENGTH = 4, 5, 24
"""A shorter word is one edit away from too many others."""
MAX_CORRECTED_WORDS = 3
_PREFIXES = ("", PLACE_PREFIX, VALUE_PREFIX)


class Correction(NamedTuple):
    span: Span
    word: str


def find_corrections(sentence: Sentence, lookup: Lookup, *, only_places: bool) -> list[Correction]:
    """Return a correction for each uncommon word that no record has, if one is a single edit away."""
    corrections = []
    for word in (list_possible_places if only_places else _list_uncommon_words)(sentence)[:MAX_CORRECTED_WORDS]:
        if _count_words(lookup, [word.folded], _PREFIXES):
            continue
        if counts := _count_words(lookup, _iter_edits(word.folded), [PLACE_PREFIX] if only_places else _PREFIXES):
            best = min(counts, key=lambda other: (-counts[other], other != stem_word(other), len(other), other))
            corrections.append(
                Correction(Span(word.start, word.end), best.capitalize() if word.is_capitalized else best)
            )
    return corrections


def list_possible_places(sentence: Sentence) -> list[Word]:
    """Return the uncommon words that follow "in", "at", "near" or "from"."""
    pairs = ((sentence.get_previous_word(word.start), word) for word in _list_uncommon_words(sentence))
    return [word for previous, word in pairs if previous and previous.folded in PLACE_PREPOSITIONS]


def _list_uncommon_words(sentence: Sentence) -> list[Word]:
    return [
        word
        for word in map(sentence.words.__getitem__, sentence.list_free_indices())
        if MIN_TRANSPOSED_LENGTH <= len(word.folded) <= MAX_LENGTH
        and word.folded.isalpha()
        and not is_common_word(word.folded)
    ]


def _count_words(lookup: Lookup, words: Iterable[str], prefixes: Sequence[str]) -> dict[str, int]:
    """Return those `words` whose stem a record has after any of `prefixes`, with their counts in a sample."""
    stem_by_word = {word: stem_word(word) for word in words}
    stems = set(stem_by_word.values())
    counts = lookup.count_items("words", [prefix + stem for prefix in prefixes for stem in stems])
    counts += lookup.count_items("terms", stems if "" in prefixes else ())
    totals = {word: sum(counts[prefix + stem] for prefix in prefixes) for word, stem in stem_by_word.items()}
    return {word: total for word, total in totals.items() if total}


def _iter_edits(word: str) -> Iterator[str]:
    letters = {*string.ascii_lowercase, *word}
    for head, tail in ((word[:index], word[index:]) for index in range(len(word) + 1)):
        yield head + tail[1:2] + tail[:1] + tail[2:]
        if len(word) >= MIN_EDITED_LENGTH:
            yield head + tail[1:]
            yield from (head + letter + rest for letter in letters for rest in (tail, tail[1:]))
