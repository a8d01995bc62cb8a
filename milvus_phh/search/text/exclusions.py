"""The subjects that a query's text excludes, as in "birds but no water" and "birds -water"."""

import re
from collections.abc import Iterator

from milvus_phh.records.conditions import And, Comparison, Condition, Contains, Not
from milvus_phh.records.words import split_words, stem_word
from milvus_phh.search.lexical import MAX_WORDS, build_phrase_condition
from milvus_phh.search.text.english import ARTICLES, LINK_WORDS, NEGATIONS, STOP_WORDS
from milvus_phh.search.text.lookup import Lookup
from milvus_phh.search.text.sentence import Sentence, Span

MAX_SUBJECT_WORDS = 3
_LEADING_WORDS = ("but", "and", "with", "that", "is", "are")
_HYPHENATED = re.compile(r'(?:(?<=\s-)|(?<=^-))(?:"[^"]+"|[^\s\d,;"-][^\s,;]*)')


def build_condition(subject: str, lookup: Lookup) -> Condition:
    """Return the condition that a record's tags or title mention `subject`, other than directly after a negation."""
    condition = build_phrase_condition(words := split_words(subject))
    has_negation = Contains("words", tuple(map(stem_word, sorted(NEGATIONS))))
    phrases = [(negation, *article, *words) for negation in NEGATIONS for article in ((), ("a",), ("the",))]
    if exempt_ids := lookup.find_phrase_ids(phrases, And((condition, has_negation))):
        return And((condition, Not(Comparison("id", "==", tuple(exempt_ids)))))
    return condition


def find_literal_records(sentence: Sentence, lookup: Lookup) -> Condition | None:
    """Find the whole text in tags and titles; or without a subject, a leading phrase such as "no parking"."""
    words = [word.folded for word in sentence.words[:MAX_WORDS]]
    if words[0] in NEGATIONS and len(words) > 2 and words[1] not in ARTICLES and not sentence.get_subject():
        words = words[:2]
    ids = lookup.find_phrase_ids([words], build_phrase_condition(words)) if NEGATIONS.intersection(words) else []
    return Comparison("id", "==", tuple(ids)) if ids else None


def find_negation_start(sentence: Sentence, position: int) -> int | None:
    """Return the index at which a negation directly before the character index `position` starts, if there is one."""
    if sentence.text[max(position - 2, 0) : position].lstrip() == "-":
        return position - 1
    word = sentence.get_previous_word(position)
    return sentence.extend_start(word.start, _LEADING_WORDS) if word and word.folded in NEGATIONS else None


def _list_negation_indices(sentence: Sentence) -> list[int]:
    """Return the indices of the free words that negate what follows. That in "No. 5" or "no-fly" doesn't."""
    words = sentence.words
    return [
        index
        for index in sentence.list_free_indices()
        if words[index].folded in NEGATIONS
        and index + 1 < len(words)
        and sentence.text[words[index].end : words[index + 1].start] == " "
        and not words[index + 1].folded.isdigit()
    ]


def iter_excluded_subjects(sentence: Sentence) -> Iterator[tuple[Span, str]]:
    for match in _HYPHENATED.finditer(sentence.text):
        if sentence.is_free(*match.span()) and split_words(match[0]):
            yield Span(*match.span()), match[0].strip('"?!.')
    for index in _list_negation_indices(sentence):
        yield from ((span, sentence.text[slice(*span)]) for span in _iter_negated_subjects(sentence, index))


def _iter_negated_subjects(sentence: Sentence, negation_index: int) -> Iterator[Span]:
    """Yield the subject after a negation, and each that "or", "and" or a comma adds to it."""
    words, text, free_indices = sentence.words, sentence.text, set(sentence.list_free_indices())
    index = negation_index + 1

    def is_subject_word(index: int) -> bool:
        return index in free_indices and words[index].folded not in STOP_WORDS | NEGATIONS

    def get_gap(index: int) -> str:
        return text[words[index - 1].end : words[index].start]

    while True:
        while index in free_indices and words[index].folded in LINK_WORDS:
            index += 1
        if not is_subject_word(first := index):
            return
        index += 1
        while index < first + MAX_SUBJECT_WORDS and is_subject_word(index) and get_gap(index) in ("", " ", "-"):
            index += 1
        yield Span(words[first].start, words[index - 1].end)
        following = [word.folded for word in words[index : index + 2]]
        if not following or not (following[0] in ("or", "nor", "and") or "," in get_gap(index)):
            return
        if following[0] not in ("or", "nor") and not (LINK_WORDS - {"and"}).isdisjoint(following):
            return  # as in "no people and a dog"
