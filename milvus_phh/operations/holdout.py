"""Hold-out evaluation: scores an encoder on each query type, by real searches of a temporary collection."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.matrices import Array, get_nonblank_mask, take_rows
from milvus_phh.operations.provenance import CALLER
from milvus_phh.operations.source_policy import SourcePolicy
from milvus_phh.operations.upsert import upsert_batch
from milvus_phh.records import Batch
from milvus_phh.records.batch import SCHEMA, VECTOR_FIELDS, get_list_lengths
from milvus_phh.search.query import SearchOptions
from milvus_phh.search.query_encoding import encode_queries
from milvus_phh.search.ranking import Ranker
from milvus_phh.search.recall import Recall, measure_recall
from milvus_phh.store import Address, Generation, Storage, Store

BY_TAGS, BY_IMAGE, BY_BOTH = "by tags", "by photo", "by both"
MIN_QUERIES_PER_TYPE, MAX_QUERIES_PER_TYPE = 3, 200
MAX_RECALL_QUERIES = 100
MAX_HITS_PER_RECORD_QUERY, MAX_HITS_PER_TERM_QUERY = 24, 120
MIN_RECORDS_PER_TERM = 4


@dataclass(frozen=True)
class QuerySet:
    """The queries of one query type, with their ground truth."""

    queries: Batch
    labels: list[set[str]]
    """For each query. A hit is relevant if it has one of the query's labels."""
    hit_counts: list[int]
    """For each query, the number of top hits to judge."""


@dataclass(frozen=True)
class QueryResults:
    score: float
    """The fraction of the judged hits that are relevant, averaged over the queries."""
    hit_indices: list[list[int]]
    """For each query, the database row indices of its hits, in rank order."""


@dataclass(frozen=True)
class HoldoutEvaluation:
    held_out: Batch
    database: Batch
    database_labels: list[set[str]]
    """For each row of `database`. A row without labels is not judged."""
    query_sets: dict[str, QuerySet]
    """By query type."""

    @classmethod
    def from_labels(
        cls, queries: Batch, query_labels: list[set[str]], database: Batch, database_labels: list[set[str]]
    ) -> HoldoutEvaluation:
        """Create an evaluation that searches with each held-out record's tags, its visual vector, and both."""
        label_counts = Counter(label for labels in database_labels for label in labels)
        hit_counts = [
            min(sum(label_counts[label] for label in labels), MAX_HITS_PER_RECORD_QUERY) for labels in query_labels
        ]
        all_queries = QuerySet(queries, query_labels, hit_counts)
        tagged_mask, visual_mask = get_list_lengths(queries["terms"]) > 0, _get_visual_vector_mask(queries)
        query_sets = {
            BY_TAGS: _select_queries(all_queries, tagged_mask, remove_visual_vectors(queries)),
            BY_IMAGE: _select_queries(all_queries, visual_mask, _remove_text(queries, np.ones(len(queries), bool))),
            BY_BOTH: _select_queries(all_queries, tagged_mask & visual_mask, queries),
        }
        return cls(queries, database, database_labels, query_sets)

    @classmethod
    def from_tags(cls, queries: Batch, database: Batch) -> HoldoutEvaluation:
        """Create an evaluation that uses terms as labels, and the most frequent terms as the tag queries.

        Every second database row loses its text if it has a visual vector, so only that vector can retrieve it.
        """
        database_labels, query_labels = (
            [set(terms) for terms in batch["terms"].to_pylist()] for batch in (database, queries)
        )
        term_counts = Counter(term for terms in database_labels for term in terms)
        query_terms = [term for term, count in sorted(term_counts.items()) if count >= MIN_RECORDS_PER_TERM]
        query_terms = sorted(query_terms, key=term_counts.__getitem__, reverse=True)[
            : min(MAX_QUERIES_PER_TYPE, len(queries))
        ]
        term_lists = pa.array([[term] for term in query_terms], SCHEMA.field("tags").type)
        term_queries = remove_visual_vectors(queries.slice(0, len(query_terms))).with_columns(
            tags=term_lists, terms=term_lists
        )
        query_sets = {
            BY_TAGS: QuerySet(
                term_queries.set_null("title", np.ones(len(term_queries), bool)),
                [{term} for term in query_terms],
                [min(term_counts[term], MAX_HITS_PER_TERM_QUERY) for term in query_terms],
            ),
            BY_IMAGE: cls.from_labels(queries, query_labels, database, database_labels).query_sets[BY_IMAGE],
        }
        hidden_text_mask = (np.arange(len(database)) % 2 == 1) & _get_visual_vector_mask(database)
        return cls(queries, _remove_text(database, hidden_text_mask), database_labels, query_sets)

    @contextmanager
    def open_collection(self, encoder: Encoder) -> Iterator[Generation]:
        """Yield a temporary Milvus Lite collection of `database`. Each record's id is its row index."""
        rows, record_ids = self.database, pa.array(map(str, range(len(self.database))), pa.string())
        flags = {name: pa.repeat(False, len(rows)) for name in ("clears_tags", "clears_title", "listed", "doubted")}
        rows = replace(rows, table=rows.table.select(SCHEMA.names), ids_are_paths=False, errors=[])
        rows = rows.with_columns(id=record_ids, file=record_ids, metadata=pa.repeat("{}", len(rows)), **flags)
        digests = pa.array(np.where(_get_visual_vector_mask(rows), 2, 0))  # 2 is any digest that names a vector
        rows = rows.with_columns(stamp=pa.repeat(1, len(rows)), photo_digest=digests).set_null(
            "image", rows.get_valid_mask("image")
        )
        with tempfile.TemporaryDirectory(prefix="milvus-phh-") as directory:
            store = Store(Address(f"{directory}/trial.db"), "trial")
            try:
                store.create(encoder, Storage())
                for chunk in rows.split(8192):
                    upsert_batch(SourcePolicy(store, CALLER, was_empty=True), chunk)
                yield store.get_generation(store.get_state().live)
            finally:
                store.close()

    def run_queries(self, live: Generation, recall: Recall | None = None) -> dict[str, QueryResults]:
        """Return the results of each query type that has at least `MIN_QUERIES_PER_TYPE` queries.

        If too few image queries have tags or labels, their score is the recall of the nearest float vectors. It is
        taken from `recall`, or measured if that is None.
        """
        query_sets = {
            query_type: query_set
            for query_type, query_set in self.query_sets.items()
            if len(query_set.queries) >= MIN_QUERIES_PER_TYPE
        }
        results = {query_type: self._run_query_set(live, query_set) for query_type, query_set in query_sets.items()}
        if BY_IMAGE not in results and (recall := recall or self.measure_recall(live)):
            results[BY_IMAGE] = QueryResults(recall.default, [])
        return results

    def measure_recall(self, live: Generation) -> Recall | None:
        """Return the recall of searches by the held-out visual vectors, or None if there are none."""
        if not ((visual := live.encoder.featurizer.visual) and self.held_out.get_valid_mask(visual.view).any()):
            return None
        return measure_recall(live, MAX_RECALL_QUERIES, self.held_out.to_matrix(visual.view, visual.width))

    def _run_query_set(self, live: Generation, query_set: QuerySet) -> QueryResults:
        """Search with each query and score its hits. A query with neither features nor terms has no hits."""
        queries = query_set.queries
        views, terms = live.encoder.featurizer.build_views(queries), queries["terms"].to_pylist()
        usable_indices = np.flatnonzero(get_nonblank_mask(views) | (get_list_lengths(queries["terms"]) > 0)).tolist()
        encoded_queries = encode_queries(
            live,
            take_rows(views, np.array(usable_indices, int)),
            [terms[index] for index in usable_indices],
            [0] * len(usable_indices),
            exact=False,
        )
        ranker = Ranker(live, SearchOptions(k=max(query_set.hit_counts)))
        hits_by_query = dict(zip(usable_indices, ranker.search(encoded_queries), strict=True))
        hit_indices = [
            [int(hit.id) for hit in hits_by_query.get(query_index, [])[:hit_count]]
            for query_index, hit_count in enumerate(query_set.hit_counts)
        ]
        precisions = []
        for indices, labels, hit_count in zip(hit_indices, query_set.labels, query_set.hit_counts, strict=True):
            if judged_count := hit_count - sum(not self.database_labels[index] for index in indices):
                precisions.append(sum(bool(labels & self.database_labels[index]) for index in indices) / judged_count)
        return QueryResults(float(np.mean(precisions or [0])), hit_indices)


def _select_queries(query_set: QuerySet, eligible_mask: Array, queries: Batch) -> QuerySet:
    """Select the first `MAX_QUERIES_PER_TYPE` eligible queries that have a relevant record in the database.

    The rows come from `queries`, which is aligned with `query_set.queries` but may have fields removed.
    """
    indices = [index for index in np.flatnonzero(eligible_mask).tolist() if query_set.hit_counts[index]][
        :MAX_QUERIES_PER_TYPE
    ]
    return QuerySet(
        queries.filter_rows(queries.make_mask(indices)),
        [query_set.labels[index] for index in indices],
        [query_set.hit_counts[index] for index in indices],
    )


def _get_visual_vector_mask(rows: Batch) -> Array:
    return np.asarray(np.any([rows.get_valid_mask(view) for view in VECTOR_FIELDS], axis=0))


def remove_visual_vectors(rows: Batch) -> Batch:
    return rows.with_columns(**{view: pa.nulls(len(rows), rows[view].type) for view in VECTOR_FIELDS})


def _remove_text(rows: Batch, row_mask: Array) -> Batch:
    """Return `rows` without tags, terms and title where `row_mask` is True."""
    empty_lists = pa.array([[]] * len(rows), rows["tags"].type)
    untagged_rows = rows.with_columns(tags=empty_lists, terms=empty_lists)
    return rows.replace_values(untagged_rows, row_mask, "tags", "terms").set_null("title", row_mask)
