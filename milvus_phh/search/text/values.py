"""Metadata values in a query's text. An ordinary word counts only if the text shows that it is meant as a name."""

from collections.abc import Iterator
from typing import NamedTuple

from milvus_phh.records.conditions import And, Comparison, Condition, Contains, Not, Or
from milvus_phh.records.tokens import PLACE_PREFIX, VALUE_PREFIX, get_value_prefix
from milvus_phh.records.words import split_words, stem_word
from milvus_phh.search.lexical import MAX_WORDS, build_phrase_condition
from milvus_phh.search.text.dates import ALL_YEARS
from milvus_phh.search.text.english import FILLER_WORDS, PLACE_PREPOSITIONS, is_common_word
from milvus_phh.search.text.lookup import Lookup
from milvus_phh.search.text.sentence import Sentence, Span

MAX_SHORT_QUERY_WORDS, MAX_LOOKUPS, MIN_PARTIAL_BYTES, MAX_KEYWORDS = 5, 8, 4, 3


class ValuePhrase(NamedTuple):
    span: Span
    words: tuple[str, ...]
    name: str
    value: str
    """A stored value that contains `words`."""

    @property
    def is_place(self) -> bool:
        return get_value_prefix(self.name) == PLACE_PREFIX

    @property
    def is_country(self) -> bool:
        return self.name.lower() == "country"

    @property
    def is_whole_value(self) -> bool:
        return self.words == split_words(self.value)

    @property
    def is_ordinary(self) -> bool:
        return len("".join(self.words)) == 1 or all(map(is_common_word, self.words))

    @property
    def is_proper_name(self) -> bool:
        return not self.is_ordinary and (self.is_place or self.name.lower() == "camera")

    def build_condition(self) -> Condition:
        """For a record without the metadata, a proper name may also be in its tags, title or other values."""
        prefix = get_value_prefix(self.name)
        condition = And(tuple(Contains("words", (prefix + stem_word(word),)) for word in self.words))
        if not self.is_proper_name:
            return condition
        is_missing = Not(Comparison(self.name, ">=", ("",)))
        return Or((condition, And((is_missing, build_phrase_condition(self.words, ("", VALUE_PREFIX))))))


def find_value_phrases(sentence: Sentence, lookup: Lookup) -> list[ValuePhrase]:
    """Return the free phrases that are part of a stored value, the longest first. They may overlap."""
    words = sentence.words
    indices = [index for index in sentence.list_free_indices() if words[index].folded not in FILLER_WORDS][:MAX_WORDS]
    if len(indices) > MAX_SHORT_QUERY_WORDS:  # then no other word can be meant as a name
        indices = [i for i in indices if (i and words[i].is_capitalized) or not is_common_word(words[i].folded)]
    pairs = [(prefix + stem_word(words[i].folded), i) for prefix in (PLACE_PREFIX, VALUE_PREFIX) for i in indices]
    existing_tokens = lookup.count_items("words", dict(pairs))
    phrases = {
        phrase
        for token, index in [pair for pair in pairs if pair[0] in existing_tokens][:MAX_LOOKUPS]
        for name, value in lookup.list_values(token)
        for phrase in _iter_shared_phrases(sentence, index, name, value)
    }
    return sorted(phrases, key=lambda item: (-len(item.words), not item.is_place, not item.is_whole_value, item))


def is_meant_as_value(sentence: Sentence, phrase: ValuePhrase, *, is_lenient: bool) -> bool:
    """Decide by the wording. `is_lenient` is for a text that has found nothing as a description."""
    is_standard, joined = phrase.is_place or phrase.name.lower() in ("album", "camera"), "".join(phrase.words)
    is_distinctive = len(joined.encode()) >= MIN_PARTIAL_BYTES or not joined.isalpha()  # unlike "de" or "la"
    if not (phrase.is_whole_value or (is_standard and is_distinctive)) or joined in ALL_YEARS:
        return False
    start, follows_link = phrase.span.start, sentence.follows_link_word(phrase.span.start)
    other_words = [word for word in sentence.list_other_words(phrase.span) if word.folded not in ALL_YEARS]
    is_capitalized, is_last = sentence.text[start].isupper(), all(word.start < start for word in other_words)
    if is_capitalized and follows_link:
        return True
    if len(other_words) > MAX_KEYWORDS or any(word.folded in ("a", "an") for word in sentence.words):
        # In a sentence, only its end after a preposition may be a name without a capital.
        previous, is_name = sentence.get_previous_word(start), phrase.is_proper_name or phrase.is_country
        return is_name and is_last and bool(previous and previous.folded in PLACE_PREPOSITIONS)
    # A capital means nothing at the start of the text, or if the other words have one too.
    if is_capitalized and start and not all(word.is_capitalized for word in other_words):
        return True
    if not phrase.is_ordinary:
        is_full_name = phrase.is_whole_value or len(phrase.words) > 1 or not phrase.is_place
        is_keyword = is_last or len(other_words) == 1 or is_capitalized
        return follows_link or not other_words or (phrase.is_proper_name and is_full_name and is_keyword)
    if other_words:
        return is_standard and follows_link and (is_lenient or (is_last and phrase.is_country))
    return is_standard and (
        is_lenient or is_capitalized or follows_link or len(phrase.words) > 1 or not phrase.is_place
    )


def may_be_description(sentence: Sentence, phrase: ValuePhrase) -> bool:
    """The list of ordinary words is incomplete, so a town in lower case may be one too, as "flamingo" is."""
    start = phrase.span.start
    is_marked = sentence.text[start].isupper() or sentence.follows_link_word(start) or phrase.is_country
    return not (phrase.is_proper_name and is_marked)


def _iter_shared_phrases(sentence: Sentence, index: int, name: str, value: str) -> Iterator[ValuePhrase]:
    """Yield, for each occurrence of the word at `index` in `value`, the longest phrase around it that both have."""
    words, value_words, free_indices = sentence.words, split_words(value), set(sentence.list_free_indices())
    for shift in (position - index for position, word in enumerate(value_words) if word == words[index].folded):
        shared = {
            i for i in free_indices if 0 <= i + shift < len(value_words) and words[i].folded == value_words[i + shift]
        }
        first = last = index
        while first - 1 in shared:
            first -= 1
        while last + 1 in shared:
            last += 1
        span = Span(words[first].start, words[last].end)
        yield ValuePhrase(span, value_words[first + shift : last + shift + 1], name, value)
