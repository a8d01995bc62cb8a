"""A query's tags and words, and how fully a record's tags and title match them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from urllib.parse import unquote

import numpy as np

from milvus_phh.matrices import Array
from milvus_phh.records.conditions import And, Condition, Contains, Or
from milvus_phh.records.tags import normalize_tag
from milvus_phh.records.tokens import VALUE_PREFIX, get_folded_tag_token
from milvus_phh.records.words import fold_text, split_words, stem_word
from milvus_phh.store import SearchResult

MAX_WORDS, MAX_WORDS_PER_TAG = 32, 4
RARE_MATCH_COUNT = 24
"""A clause that fewer candidates match is rare."""
INEXACT_STRENGTH = 0.9
"""The strength of a match with an inflection, or with a word of a title, of metadata or of a longer tag."""

type Variants = dict[str, dict[int, float]]
"""For each string that a record might have: the strength with which it matches each clause, by the clause's index."""


@dataclass(frozen=True)
class LexicalQuery:
    """A weighted list of clauses: the query's tags, and then the words of its text.

    Attributes:
        terms: The normalised tags.
        weights: One for each clause. A tag weighs as much as the whole text, in which a longer word weighs more.
        tag_variants: What matches as a record's whole tag.
        stemmed_tags: The same, by `get_stemmed_tag`.
        word_variants: What matches as one of a record's tokens.
    """

    terms: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    tag_variants: Variants = field(default_factory=dict)
    stemmed_tags: Variants = field(default_factory=dict)
    word_variants: Variants = field(default_factory=dict)

    @classmethod
    def parse(cls, tags: Sequence[str], text: str | None = None) -> LexicalQuery:
        if not (tags or text):
            return NO_CLAUSES
        terms = [term for term in dict.fromkeys(map(normalize_tag, tags)) if term]
        words = split_words(text or "")[:MAX_WORDS] or tuple(filter(None, [normalize_tag(text or "")]))
        query = cls(terms, [1.0] * len(terms) + [len(word) / sum(map(len, words)) for word in words])
        for clause, term in enumerate(terms):
            _add_variant(query.tag_variants, fold_text(term), [clause], INEXACT_STRENGTH)
            _add_variant(query.tag_variants, term, [clause], 1)
            _add_variant(query.word_variants, get_folded_tag_token(term), [clause], INEXACT_STRENGTH)
        for phrase, word_indices in _iterate_phrases(text or "", words):
            clauses = [len(terms) + index for index in word_indices]
            _add_variant(query.tag_variants, phrase, clauses, 1)
            _add_variant(query.stemmed_tags, stems := get_stemmed_tag(phrase), clauses, INEXACT_STRENGTH)
            if len(split_words(phrase)) == 1:
                _add_variant(query.tag_variants, stems, clauses, INEXACT_STRENGTH)
                for token in (stems, VALUE_PREFIX + stems):
                    _add_variant(query.word_variants, token, clauses, INEXACT_STRENGTH)
        return query

    def __bool__(self) -> bool:
        return bool(self.weights)

    def build_condition(self, clauses: Sequence[int]) -> Condition:
        """Return the condition that a record matches any of `clauses`."""
        terms, tokens = (
            tuple(variant for variant, strengths in variants.items() if strengths.keys() & clauses)
            for variants in (self.tag_variants, self.word_variants)
        )
        return Or((Contains("terms", terms), Contains("words", tokens)))

    def match(self, rows: SearchResult, first_tier_mask: Array) -> LexicalMatches:
        terms, tokens = rows.terms_and_words
        tag_variants = {SearchResult.escape_term(term): clauses for term, clauses in self.tag_variants.items()}
        for term in set(chain.from_iterable(terms)) if self.stemmed_tags else ():
            if clauses := self.stemmed_tags.get(get_stemmed_tag(unquote(term))):
                tag_variants[term] = clauses | tag_variants.get(term, {})
        tag_strengths = self._compute_strengths(terms, tag_variants)
        strengths = np.maximum(tag_strengths, self._compute_strengths(tokens, self.word_variants))
        tagged_mask = np.array([bool(row_terms) for row_terms in terms], bool)
        weights = np.array(self.weights) / sum(self.weights)
        return LexicalMatches(tag_strengths, strengths, weights, tagged_mask, first_tier_mask)

    def _compute_strengths(self, rows: list[list[str]], variants: Variants) -> Array:
        strengths = np.zeros((len(rows), len(self.weights)))
        for index, strings in enumerate(rows if variants else ()):
            for variant in variants.keys() & strings:
                for clause, strength in variants[variant].items():
                    strengths[index, clause] = max(strengths[index, clause], strength)
        return strengths


NO_CLAUSES = LexicalQuery()


@dataclass(frozen=True)
class LexicalMatches:
    """How candidates match a LexicalQuery.

    Attributes:
        tag_strengths: (rows, clauses), by whole tags alone.
        strengths: (rows, clauses), by tags or by words.
        weights: (clauses,), with a sum of 1.
        tagged_mask: The rows that have any tag.
        first_tier_mask: The rows that every page retrieves. Only they count in statistics.
    """

    tag_strengths: Array
    strengths: Array
    weights: Array
    tagged_mask: Array
    first_tier_mask: Array

    def count_matches(self) -> Array:
        """Return the number of first-tier rows that match each clause."""
        return np.asarray((self.strengths[self.first_tier_mask] > 0).sum(axis=0))

    def compute_coverage(self) -> Array:
        """Return the fraction of the query that each row matches. A rare clause weighs more."""
        counts = self.count_matches()
        weights = self.weights * (1 + (counts > 0) * np.log(RARE_MATCH_COUNT / np.clip(counts, 1, RARE_MATCH_COUNT)))
        return np.asarray(np.einsum("ij,j->i", self.strengths, weights / weights.sum()))

    def iterate_tags(self) -> Iterator[tuple[Array, float]]:
        """Yield, for each tag in the query that a first-tier row has, the mask of its rows and its weight.

        A tag may span several clauses, which are recognized by having the same rows.
        """
        tags: dict[bytes, tuple[Array, float]] = {}
        for mask, weight in zip(self.tag_strengths.T > 0, self.weights, strict=True):
            signature = mask[self.first_tier_mask].tobytes()
            tags[signature] = mask, weight + tags.get(signature, (mask, 0))[1]
        return ((mask, weight) for mask, weight in tags.values() if mask[self.first_tier_mask].any())


def _iterate_phrases(text: str, words: Sequence[str]) -> Iterator[tuple[str, range]]:
    """Yield each possible tag with its word indices: the whole text, and each n-gram with and without spaces."""
    if words:
        yield normalize_tag(text), range(len(words))
    for start in range(len(words)):
        for end in range(start + 1, min(start + MAX_WORDS_PER_TAG, len(words)) + 1):
            yield from ((separator.join(words[start:end]), range(start, end)) for separator in (" ", ""))


@lru_cache(maxsize=2**16)
def get_stemmed_tag(term: str) -> str:
    """Return what all spellings and inflections of a tag share."""
    return stem_word("".join(split_words(term)) or term)


def build_phrase_condition(words: Sequence[str], prefixes: Sequence[str] = ("",)) -> Condition:
    """Return the condition that a record has each of `words`, as a tag or a token; or all, run together, as a tag."""

    def build_word_condition(word: str) -> Condition:
        stem = stem_word(word)
        return Or((Contains("terms", (stem,)), Contains("words", tuple(prefix + stem for prefix in prefixes))))

    each_word = And(tuple(map(build_word_condition, words)))
    return each_word if len(words) == 1 else Or((each_word, build_word_condition("".join(words))))


def _add_variant(variants: Variants, variant: str, clauses: list[int], strength: float) -> None:
    strengths = variants.setdefault(variant, {})
    strengths |= {clause: max(strength, strengths.get(clause, 0)) for clause in clauses}
