"""One search from end to end: its examples are excluded, its text is interpreted, and its hits are reordered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from milvus_phh.features.queries import QueryReader
from milvus_phh.search import reordering
from milvus_phh.search.examples import exclude_ids
from milvus_phh.search.hits import Hit, Hits
from milvus_phh.search.query import Query
from milvus_phh.search.service import SearchService
from milvus_phh.search.text.search import TextSearch
from milvus_phh.store import Generation, RecordFilter, Store


@dataclass(frozen=True)
class SearchRequest:
    store: Store
    service: SearchService
    create_reader: Callable[[Generation], QueryReader]
    record_filter: RecordFilter

    def search(self, query: Query) -> Hits:
        if not query.reorders_hits:
            return self._search_in_rank_order(query)
        first_window = self._search_in_rank_order(reordering.select_first_window(query))
        reorder: Callable[[Generation], list[Hit]] = partial(
            reordering.reorder_hits, options=query, first_window=first_window, search=self._search_in_rank_order
        )
        return Hits(self.store.run_on_live_generation(reorder), first_window.parsed)

    def _search_in_rank_order(self, query: Query) -> Hits:
        record_filter = exclude_ids(self.record_filter, query.get_stored_ids() if query.has_examples else ())
        if query.text:
            return TextSearch(self.store, self.service, self.create_reader, record_filter).search(query, query.text)
        return Hits(
            self.store.run_on_live_generation(
                lambda live: self.service.search(live, self.create_reader(live), query, record_filter)
            )
        )
