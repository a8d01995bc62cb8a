"""Answers queries. Concurrent ones by an image or vector alone are encoded and ranked as one batch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from milvus_phh.features.queries import QueryReader
from milvus_phh.matrices import Array
from milvus_phh.pipeline import RowErrorLog
from milvus_phh.records import Batch
from milvus_phh.search.coalescing import Coalescer
from milvus_phh.search.examples import Examples, interleave_hits
from milvus_phh.search.hits import Hit
from milvus_phh.search.query import Query, QueryInput, SearchOptions
from milvus_phh.search.query_encoding import EncodedQuery, encode_queries, encode_query
from milvus_phh.search.ranking import Ranker
from milvus_phh.search.reordering import reorder_hits, select_first_window
from milvus_phh.store import Generation, RecordFilter
from milvus_phh.threads import limit_blas_threads


class _VisualQuery(NamedTuple):
    vector: Array
    perceptual_hash: int


class SearchService:
    """An index and all its scopes share one."""

    def __init__(self) -> None:
        self._coalescer = Coalescer[_VisualQuery, list[Hit]]()

    def search(
        self,
        live: Generation,
        reader: QueryReader,
        query: Query,
        record_filter: RecordFilter,
        excluded_vectors: Sequence[Array] = (),
    ) -> list[Hit]:
        if query.has_examples:
            return _recommend(live, reader, query, record_filter, excluded_vectors)
        ranker, view = Ranker(live, query, record_filter), live.encoder.featurizer.visual_view
        # Words, tags and ids take requests of their own, so they gain nothing from a batch.
        if view and query.id is None and query.text is None and query.tags is None and not excluded_vectors:
            views, perceptual_hash = reader.read_query(query, ())
            if views[view].any():  # an invalid query must fail alone
                item = _VisualQuery(views[view][0], perceptual_hash)
                return self._coalescer.submit(ranker.get_batch_key(), item, partial(_search_batch, ranker, view))
        encoded = encode_query(live, reader, query, exact=query.exact, excluded_vectors=excluded_vectors)
        return ranker.search([encoded.require_content()])[0]


def search_records(
    live: Generation,
    *,
    create_reader: Callable[[Generation], QueryReader],
    batch: Batch,
    options: SearchOptions,
    record_filter: RecordFilter,
    error_log: RowErrorLog,
) -> list[tuple[str, list[Hit]]]:
    """Return the id and the hits of each record in `batch`. One that can't be a query goes to `error_log`."""
    batch, views = create_reader(live).read_batch(batch, require_vectors=options.exact)
    error_log.add(batch.errors)
    with limit_blas_threads():
        queries = encode_queries(
            live, views, batch["terms"].to_pylist(), batch["outline"].to_pylist(), exact=options.exact
        )
        if not options.reorders_hits:
            return list(zip(batch["id"].to_pylist(), Ranker(live, options, record_filter).search(queries), strict=True))

        def search_window(query: EncodedQuery, window: SearchOptions) -> list[Hit]:
            return Ranker(live, window, record_filter).search([query])[0]

        first_windows = Ranker(live, select_first_window(options), record_filter).search(queries)
        return [
            (query_id, reorder_hits(live, options, hits, partial(search_window, query)))
            for query_id, query, hits in zip(batch["id"].to_pylist(), queries, first_windows, strict=True)
        ]


def _recommend(
    live: Generation, reader: QueryReader, query: Query, record_filter: RecordFilter, excluded_vectors: Sequence[Array]
) -> list[Hit]:
    examples, words = Examples.read(live, reader, query), QueryInput(text=query.text, tags=query.tags)
    base = encode_query(live, reader, words, excluded_vectors=excluded_vectors)
    queries, shares = zip(*examples.build_queries(base), strict=True)
    options = query.model_copy(update={"offset": 0, "k": query.offset + query.k})
    rankings = Ranker(live, options, examples.exclude_identical_records(record_filter)).search(queries)
    return list(islice(interleave_hits(rankings, shares), query.offset, options.k))


def _search_batch(ranker: Ranker, view: str, queries: list[_VisualQuery]) -> list[list[Hit]]:
    views = ranker.live.encoder.featurizer.build_visual_views(view, np.array([query.vector for query in queries]))
    hashes = [query.perceptual_hash for query in queries]
    return ranker.search(encode_queries(ranker.live, views, [[]] * len(queries), hashes, exact=ranker.options.exact))
