"""What the parser may know of a collection: only the records that the caller can see."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import orjson

from milvus_phh.records import Batch
from milvus_phh.records.conditions import Condition, Contains
from milvus_phh.records.tokens import iter_short_texts
from milvus_phh.records.words import split_stems, stem_word
from milvus_phh.search.lexical import get_stemmed_tag
from milvus_phh.store import Generation, RecordFilter

VALUE_SAMPLE_ROWS, MAX_PHRASE_RECORDS = 256, 1000


@dataclass(frozen=True)
class Lookup:
    live: Generation
    record_filter: RecordFilter

    def count_items(self, list_name: Literal["terms", "words"], items: Iterable[str]) -> Counter[str]:
        return self.live.row_reader.count_items(list_name, items, self.record_filter)

    def has_any_token(self, tokens: Iterable[str]) -> bool:
        return bool(len(self._sample_rows(Contains("words", tuple(tokens)), ["id"], 1)))

    def list_values(self, token: str) -> list[tuple[str, str]]:
        """Return the short texts, each with its name, in the metadata of some records that have `token`."""
        texts = self._sample_rows(Contains("words", (token,)), ["metadata"], VALUE_SAMPLE_ROWS)["metadata"].to_pylist()
        return sorted({pair for text in texts for pair in iter_short_texts(orjson.loads(text))})

    def find_phrase_ids(self, phrases: Sequence[Sequence[str]], matching: Condition) -> list[str]:
        """Return the ids of those records that pass `matching` whose title or a tag contains any of `phrases`."""
        rows = self._sample_rows(matching, ["id", "title", "tags"], MAX_PHRASE_RECORDS)
        stem_texts = [f" {' '.join(map(stem_word, words))} " for words in phrases]
        stemmed_tags = {get_stemmed_tag(" ".join(words)) for words in phrases}

        def contains_phrase(text: str) -> bool:
            padded_text = f" {' '.join(split_stems(text))} "
            return get_stemmed_tag(text) in stemmed_tags or any(phrase in padded_text for phrase in stem_texts)

        records = rows.table.select(["id", "title", "terms"]).to_pylist()
        return [row["id"] for row in records if any(map(contains_phrase, [row["title"] or "", *row["terms"]]))]

    def _sample_rows(self, matching: Condition, columns: Sequence[str], limit: int) -> Batch:
        return self.live.sample_rows(replace(self.record_filter, matching=matching), columns, limit)
