"""The tags of liked and disliked examples, as a tf-idf vector."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from milvus_phh.features import Vocabulary
from milvus_phh.matrices import Array
from milvus_phh.store import SearchResult

DISLIKED_TAG_WEIGHT = 1


@dataclass(frozen=True)
class TagProfile:
    vocabulary: Vocabulary
    weight_by_term: dict[str, float]
    """The terms are escaped, as a search returns them."""

    @classmethod
    def from_examples(
        cls, vocabulary: Vocabulary, liked: Sequence[list[str]], weights: Array, disliked: Sequence[list[str]]
    ) -> TagProfile:
        """Weigh each of the `liked` lists of terms by `weights`. A tag that several share counts quadratically."""
        sums, frequencies = defaultdict[str, float](float), defaultdict[str, float](float)
        for terms, weight in zip(liked, weights.tolist(), strict=True):
            for term, value in _compute_unit_vector(vocabulary, list(map(SearchResult.escape_term, terms))).items():
                sums[term] += weight * value
                frequencies[term] += weight
        norm = math.hypot(*(sums[term] * frequencies[term] for term in sums))
        weight_by_term = {term: sums[term] * frequencies[term] / norm for term in sums}
        for terms in disliked:
            for term, value in _compute_unit_vector(vocabulary, list(map(SearchResult.escape_term, terms))).items():
                weight_by_term[term] = weight_by_term.get(term, 0) - DISLIKED_TAG_WEIGHT * value / len(disliked)
        return cls(vocabulary, weight_by_term)

    def compute_overlaps(self, rows: SearchResult) -> Array:
        """Return the dot product with each row's unit vector of tags, which is at most 1."""
        weights, overlaps = self.weight_by_term, np.zeros(len(rows))
        for index, terms in enumerate(rows.terms_and_words[0] if weights else ()):
            if not weights.keys().isdisjoint(terms):
                values = _compute_unit_vector(self.vocabulary, terms).items()
                overlaps[index] = sum(weights.get(term, 0) * value for term, value in values)
        return overlaps


def _compute_unit_vector(vocabulary: Vocabulary, terms: list[str]) -> dict[str, float]:
    """The vocabulary is in order of frequency, so by Zipf's law the logarithm of a term's rank stands for its idf."""
    values = [math.log(2 + vocabulary.column(term) % (len(vocabulary) + 1)) for term in terms]  # an unknown one is last
    norm = math.hypot(*values)
    return {term: value / norm for term, value in zip(terms, values, strict=True)}
