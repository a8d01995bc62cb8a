"""A query's text as a list of words, from which the parser takes phrases."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from milvus_phh.records.words import fold_text, iter_word_spans, normalize_text, split_words
from milvus_phh.search.text.english import ARTICLES, CONJUNCTIONS, FILLER_WORDS, LINK_WORDS, PHOTO_WORDS

_QUOTATION = re.compile(r'(?<![-\w])["“„][^"“”„]*["”“]')
_DANGLING_PUNCTUATION = re.compile(r"^[\s,;.!?]+|[\s,;!?]+$|(?<=[,;])[\s,;]*[,;]| (?=[,;])| ?\( ?\)|(?<!\S)['’]s\b ?")
_REWRITES = {r"(?<!\S)[–—−](?=\w)": "-", r"(?i)\bw/o\b": "without", r"(?i)\b(is|are)n['’]t\b": r"\1 not"}


class Word(NamedTuple):
    start: int
    end: int
    folded: str
    is_capitalized: bool


class Span(NamedTuple):
    """A range of character indices."""

    start: int
    end: int


class Sentence:
    def __init__(self, text: str) -> None:
        text = normalize_text(text)
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        self.text = text
        self.words = [
            Word(start, end, fold_text(text[start:end]), text[start].isupper()) for start, end in iter_word_spans(text)
        ]
        self.taken_spans = list[Span]()
        self._quoted_spans = [Span(*match.span()) for match in _QUOTATION.finditer(text)]

    def is_free(self, start: int, end: int) -> bool:
        """Whether these characters may still be interpreted: they are neither quoted nor taken."""
        return not any(span.start < end and start < span.end for span in self.taken_spans + self._quoted_spans)

    def list_free_indices(self) -> list[int]:
        return [index for index, word in enumerate(self.words) if self.is_free(word.start, word.end)]

    def get_previous_word(self, position: int) -> Word | None:
        """Return the word that ends last before the character index `position`, if it is free."""
        word = next((word for word in reversed(self.words) if word.end <= position), None)
        return word if word and self.is_free(word.start, word.end) else None

    def follows_link_word(self, position: int) -> bool:
        """Whether a preposition or conjunction directly precedes the character index `position`."""
        word = self.get_previous_word(position)
        return word is not None and word.folded in LINK_WORDS - ARTICLES

    def extend_start(self, position: int, folded_words: Iterable[str] = LINK_WORDS) -> int:
        """Move `position` back over any of `folded_words`."""
        while (word := self.get_previous_word(position)) and word.folded in folded_words:
            position = word.start
        return position

    def list_other_words(self, span: Span) -> list[Word]:
        """Return the words that would remain without `span`, apart from filler words."""
        spans = [*self.taken_spans, span]
        remaining = (word for word in self.words if not any(other.start <= word.start < other.end for other in spans))
        return [word for word in remaining if word.folded not in FILLER_WORDS]

    def remove_spans(self, spans: Iterable[Span]) -> str:
        """Return the text without `spans`, and without what would then dangle at its start."""
        characters = list(self.text)
        for start, end in spans:
            characters[start:end] = " " * (end - start)
        first_word, _, rest = (text := " ".join("".join(characters).split())).partition(" ")
        return _DANGLING_PUNCTUATION.sub("", rest if first_word.lower() in CONJUNCTIONS else text)

    def get_subject(self) -> str | None:
        """Return the text that hasn't been taken, without a lead-in such as "photos of"."""
        if not self.list_other_words(Span(0, 0)):
            return None
        lead_in = next(word for word in self.words if word.folded not in PHOTO_WORDS | {"of"})
        return self.remove_spans([Span(0, lead_in.start if lead_in is not self.words[0] else 0), *self.taken_spans])

    def get_text_without(self, span: Span) -> str:
        """Return the whole text without `span`; or an empty one, if only filler words would remain."""
        text = self.remove_spans([span])
        return "" if FILLER_WORDS.issuperset(split_words(text)) else text
