"""An encoder's tag vocabulary, and the sparse matrix of affinities between records and tags."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from milvus_phh.matrices import Array, Matrix
from milvus_phh.records.batch import Batch, get_list_lengths

DEFAULT_AFFINITY = 0.8
TITLE_AFFINITY = 1.0  # for a tag that also occurs in the record's title
REDACTED_PREFIX = "#"  # no normalized tag starts with it


class Vocabulary:
    """Maps terms, which are normalized tags, to matrix columns."""

    def __init__(self, terms: Sequence[str]) -> None:
        self.terms = list(terms)
        self._column_by_term = {term: column for column, term in enumerate(terms)}
        self._has_redacted_terms = any(term.startswith(REDACTED_PREFIX) for term in terms)

    @classmethod
    def from_counts(cls, counts: Counter[str], max_size: int) -> Vocabulary:
        """Select the `max_size` most frequent terms, breaking ties alphabetically."""
        return cls(heapq.nsmallest(max_size, counts, key=lambda term: (-counts[term], term)))

    def __len__(self) -> int:
        return len(self.terms)

    def __contains__(self, term: str) -> bool:
        return self.column(term) >= 0

    def column(self, term: str) -> int:
        """Return the column index of `term` or of its redacted form, or -1 if it is out of vocabulary."""
        index = self._column_by_term.get(term, -1)
        return self._column_by_term.get(redact_term(term), -1) if index < 0 and self._has_redacted_terms else index

    def build_row(self, terms: set[str]) -> Matrix:
        """Return the affinity matrix of one record that has `terms` and no title."""
        if not terms:
            return get_empty_matrix(1, len(self))
        columns = np.array(sorted(column for column in map(self.column, terms) if column >= 0), np.int32)
        values, row_offsets = np.full(len(columns), DEFAULT_AFFINITY, np.float32), np.array([0, len(columns)], np.int32)
        return sparse.csr_array((values, columns, row_offsets), (1, len(self)))

    def build_matrix(self, batch: Batch) -> Matrix:
        """Return the affinities as a sparse (rows, terms) matrix. Out-of-vocabulary terms are ignored."""
        terms = batch["terms"].flatten()
        encoded_terms = terms.dictionary_encode()
        dictionary_columns = np.array([self.column(term) for term in encoded_terms.dictionary.to_pylist()], np.int32)
        columns, rows = (
            dictionary_columns[np.asarray(encoded_terms.indices)],
            np.repeat(np.arange(len(batch)), get_list_lengths(batch["terms"])),
        )
        values = np.full(len(terms), DEFAULT_AFFINITY, np.float32)
        if batch["title"].null_count < len(batch):
            padded_titles = _pad_words(batch["title"])[rows]
            padded_terms = _pad_words(encoded_terms.dictionary)[encoded_terms.indices]
            values[np.strings.find(padded_titles, padded_terms) >= 0] = TITLE_AFFINITY
        known_mask = columns >= 0
        row_offsets = np.searchsorted(rows[known_mask], np.arange(len(batch) + 1)).astype(np.int32)
        matrix = sparse.csr_array((values[known_mask], columns[known_mask], row_offsets), (len(batch), len(self)))
        matrix.sort_indices()  # so that floating-point sums, and thus codes, don't depend on the order of a row's tags
        return matrix


@lru_cache(maxsize=128)
def get_empty_matrix(row_count: int, term_count: int) -> Matrix:
    """Return an all-zero affinity matrix. Don't modify it: it is cached, because SciPy is slow to construct one."""
    return sparse.csr_array((row_count, term_count), dtype=np.float32)


def redact_term(term: str) -> str:
    """Return the digest that replaces `term` in an encoder once no record has that tag. This is idempotent."""
    if term.startswith(REDACTED_PREFIX):
        return term
    return REDACTED_PREFIX + hashlib.sha256(term.encode()).hexdigest()[:16]


def count_terms(batch: Batch) -> Counter[str]:
    counts = batch["terms"].flatten().value_counts()
    return Counter(dict(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True)))


def _pad_words(texts: pa.Array) -> Array:
    """Normalize `texts` and surround each word with spaces, so that "cat" doesn't match inside "education"."""
    normalized = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
    padded = pc.binary_join_element_wise(" ", normalized, " ", "")
    words = pc.replace_substring_regex(padded, r"[\pP\pZ\s]+", " ").fill_null("")
    return np.array(words.to_pylist(), np.dtypes.StringDType())
