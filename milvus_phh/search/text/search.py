"""Answers a query that has a text, by interpreting that and then ranking or listing the records."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from milvus_phh.features.queries import QueryReader
from milvus_phh.records.conditions import Not, combine_conditions
from milvus_phh.search.browse import list_newest
from milvus_phh.search.hits import Hit, Hits, ParsedText, QueryPart
from milvus_phh.search.query import Query
from milvus_phh.search.relevance_feedback import encode_excluded_subject
from milvus_phh.search.service import SearchService
from milvus_phh.search.text.lookup import Lookup
from milvus_phh.search.text.parser import Interpretation, parse_text
from milvus_phh.search.text.sentence import Sentence
from milvus_phh.search.text.spelling import find_corrections, list_possible_places
from milvus_phh.store import Generation, RecordFilter, Store


@dataclass(frozen=True)
class TextSearch:
    store: Store
    service: SearchService
    create_reader: Callable[[Generation], QueryReader]
    record_filter: RecordFilter

    def search(self, query: Query, text: str) -> Hits:
        """If even the best hit for `text` is weak, it is interpreted again: leniently, and with typos corrected.

        A misspelled place is corrected in any case, since the other words find good matches without it.
        """
        first = self.store.run_on_live_generation(lambda live: parse_text(text, Lookup(live, self.record_filter)))
        hits = self._answer(first, query)
        # Every page must be based on the same interpretation.
        best_hits = (
            hits if hits and not query.offset else self._answer(first, _select_page(query, 0, 1, min_score=None))
        )
        if (is_weak := all(hit.weak for hit in best_hits[:1])) or list_possible_places(
            Sentence(first.parsed.text or "")
        ):
            second = self.store.run_on_live_generation(lambda live: self._reinterpret(live, Sentence(text), is_weak))
            if second.parsed.parts != first.parsed.parts:
                return Hits(self._answer(second, query), second.parsed)
        return Hits(hits, first.parsed)

    def _reinterpret(self, live: Generation, sentence: Sentence, is_weak: bool) -> Interpretation:
        lookup, text, parts = Lookup(live, self.record_filter), sentence.text, list[QueryPart]()
        for (start, end), word in reversed(find_corrections(sentence, lookup, only_places=not is_weak)):
            head, typed, tail = text[:start], text[start:end], text[end:]
            parts.insert(0, QueryPart("correction", typed, word, False, f'{head}"{typed}"{tail}'))
            text = head + word + tail
        interpretation = parse_text(text, lookup, is_lenient=is_weak)
        parsed = interpretation.parsed
        return replace(interpretation, parsed=ParsedText(parsed.text, parts + parsed.parts))

    def _answer(self, interpretation: Interpretation, query: Query) -> list[Hit]:
        """Some records may lead: those with a literal phrase, or those with a value that is also a description."""
        subject_query = query.model_copy(update={"text": interpretation.parsed.text})
        record_filter = self.record_filter.with_conditions(*interpretation.conditions)
        has_only_text = query.model_copy(update={"text": None}).is_empty()
        if interpretation.literal_condition and has_only_text:
            leading_condition = interpretation.literal_condition
        elif interpretation.is_ambiguous and has_only_text:
            leading_condition = combine_conditions(*interpretation.conditions)
            subject_query, record_filter = query, self.record_filter
        else:
            return self._rank_or_list(subject_query, record_filter, interpretation.excluded_subjects)
        end_rank = query.offset + query.k
        hits = list_newest(self.store, self.record_filter.with_conditions(leading_condition), end_rank, None).records
        if len(hits) == end_rank:
            return hits[query.offset :]
        offset = max(query.offset - len(hits), 0)
        other_hits = self._rank_or_list(
            _select_page(subject_query, offset, end_rank - len(hits) - offset),
            record_filter.with_conditions(Not(leading_condition)),
            interpretation.excluded_subjects,
        )
        if interpretation.literal_condition and subject_query.is_empty():
            other_hits = [replace(hit, weak=True) for hit in other_hits]
        return hits[query.offset :] + other_hits

    def _rank_or_list(self, query: Query, record_filter: RecordFilter, excluded_subjects: list[str]) -> list[Hit]:
        """With nothing to rank the records by, return the newest."""

        def rank_records(live: Generation) -> list[Hit] | None:
            reader = self.create_reader(live)
            subjects = () if query.exact else excluded_subjects
            encoded = (encode_excluded_subject(live, reader, subject, self.record_filter) for subject in subjects)
            if not (vectors := [vector for vector in encoded if vector is not None]) and query.is_empty():
                return None
            return self.service.search(live, reader, query, record_filter, vectors)

        if (hits := self.store.run_on_live_generation(rank_records)) is not None:
            return hits
        return list_newest(self.store, record_filter, query.offset + query.k, None).records[query.offset :]


def _select_page(query: Query, offset: int, k: int, **changes: object) -> Query:
    return query.model_copy(update={"offset": offset, "k": k, **changes})
