"""Tag completion and spelling hints. An encoder knows tags of records that the caller can't see, but no hint may."""

import difflib
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from milvus_phh.features.vocabulary import count_terms
from milvus_phh.records.tags import normalize_tag
from milvus_phh.records.words import fold_text
from milvus_phh.store import Generation, RecordFilter

MAX_COMPLETIONS, MAX_REPORTED_TAGS = 20, 5
MAX_COUNTED_ROWS = 8192


def complete_tag(live: Generation, prefix: str, record_filter: RecordFilter) -> list[str]:
    """Return the most frequent tags that start with `prefix`, among the records that pass the filter."""
    prefix, completions, terms = fold_text(prefix), list[str](), _get_terms_by_frequency(live, record_filter)
    vocabulary = live.encoder.featurizer.vocabulary.terms if terms is None else terms
    candidates = (term for term in vocabulary if fold_text(term).startswith(prefix))
    if terms is not None:
        return list(islice(candidates, MAX_COMPLETIONS))
    while len(completions) < MAX_COMPLETIONS and (chunk := list(islice(candidates, MAX_COMPLETIONS))):
        completions += sorted(live.row_reader.find_existing_terms(chunk, record_filter), key=chunk.index)
    return completions[:MAX_COMPLETIONS]


def describe_unknown_tags(live: Generation, tags: Sequence[str], record_filter: RecordFilter) -> str:
    """Name the first few of `tags` that no record has, each with the most similar existing tag.

    Only the records that pass the filter count.
    """
    existing_terms = {""} | live.row_reader.find_existing_terms(
        {normalize_tag(tag) for tag in tags} - {""}, record_filter
    )
    if not (unknown_tags := [tag for tag in tags if normalize_tag(tag) not in existing_terms][:MAX_REPORTED_TAGS]):
        return ""
    descriptions, terms = [], _get_terms_by_frequency(live, record_filter) or live.encoder.featurizer.vocabulary.terms
    for tag in unknown_tags:
        typed = normalize_tag(tag)[:100]
        similar_terms = difflib.get_close_matches(typed, [term for term in terms if term[0] == typed[0]], 5, 0.72)
        hint = min(
            live.row_reader.find_existing_terms(similar_terms, record_filter), key=similar_terms.index, default=None
        )
        descriptions.append(repr(tag.strip()[:40]) + (f" (did you mean {hint!r}?)" if hint else ""))
    return ", ".join(descriptions)


def _get_terms_by_frequency(live: Generation, record_filter: RecordFilter) -> list[str] | None:
    """Return the records' tags, even those that the encoder doesn't know; None if there are many records."""
    if not live.scope and live.estimate_row_count(record_filter) > MAX_COUNTED_ROWS:
        return None
    pages = islice(live.iter_page_tasks(["tags"], MAX_COUNTED_ROWS, "eventual", record_filter), 2)
    counts = sum((count_terms(page()) for page in pages), Counter[str]())
    return sorted(counts, key=lambda term: (-counts[term], term))
