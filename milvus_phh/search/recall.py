"""The recall of searches, against an exhaustive search of float vectors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap

import numpy as np

from milvus_phh import progress
from milvus_phh.errors import InputError
from milvus_phh.matrices import Array, get_nonzero_mask, l2_normalize
from milvus_phh.search.query import SearchOptions
from milvus_phh.search.query_encoding import encode_queries
from milvus_phh.search.ranking import Ranker
from milvus_phh.search.stored_vectors import fetch_vectors, require_stored_view
from milvus_phh.store import Generation

TOP_K = 10
TIE_TOLERANCE = 1e-6
_COLUMNS = ["id", "version"]

type Rankings = list[list[str]]
"""The ids that one search returned for each query."""


@dataclass(frozen=True)
class Measurement:
    """One index at one setting.

    Attributes:
        index: "milvus-phh", or the type of a source collection's index.
        setting: Such as "default" or "candidate_count=120".
        recall: Of the ten true neighbours, the fraction that it returns.
        milliseconds: The median time of one search.
        row_bytes: What it ranks a row by.
    """

    index: str
    setting: str
    recall: float
    milliseconds: float
    row_bytes: int


@dataclass(frozen=True)
class Recall:
    """Of the ten records whose vectors are nearest a query's, the fraction that a search by that vector returns."""

    default: float
    exact: float
    queries: int


@dataclass(frozen=True)
class Comparison(Recall):
    """`exact` is NaN if the collection stores no vectors."""

    metric: str = "COSINE"
    """By which the true neighbours are the nearest."""
    measurements: list[Measurement] = field(default_factory=list)


@dataclass(frozen=True)
class QuerySample:
    vectors: Array
    record_ids: Sequence[str | None]
    """For each query, the record that it is, if any. That doesn't count as a neighbour."""

    @classmethod
    def from_vectors(cls, vectors: Array, count: int) -> QuerySample:
        vectors = vectors[get_nonzero_mask(vectors)][:count]
        return cls(vectors, [None] * len(vectors))

    @classmethod
    def from_records(cls, chunks: Iterable[tuple[list[str], Array]], count: int) -> QuerySample:
        """Take the first `count` of these ids and vectors."""
        record_ids, matrices = list[str](), list[Array]()
        for ids, vectors in chunks:
            record_ids, matrices = record_ids + ids, [*matrices, vectors]
            if len(record_ids) >= count:
                break
        return cls(np.vstack(matrices)[:count] if matrices else np.empty((0, 1)), record_ids[:count])

    def slice(self, start: int, end: int) -> QuerySample:
        return QuerySample(self.vectors[start:end], self.record_ids[start:end])

    def search(self, live: Generation, options: SearchOptions) -> Rankings:
        """The vectors aren't normalized, since most hashers depend on the length."""
        featurizer, count = live.encoder.featurizer, len(self.vectors)
        views = featurizer.build_visual_views(str(featurizer.visual_view), self.vectors)
        encoded = encode_queries(live, views, [[]] * count, [0] * count, exact=options.exact)
        queries = [replace(query, record_id=id) for query, id in zip(encoded, self.record_ids, strict=True)]
        return [[hit.id for hit in hits] for hits in Ranker(live, options).search(queries)]


def measure_recall(live: Generation, query_count: int, held_out: Array | None = None) -> Recall:
    """Read every stored vector. Without `held_out` vectors, stored records are the queries.

    Raises:
        InputError: If the collection stores no vectors, or too few.
    """
    require_stored_view(live)
    sample = sample_records(live, query_count) if held_out is None else QuerySample.from_vectors(held_out, query_count)
    results = [
        sample.search(live, SearchOptions(k=TOP_K, exact=exact)) for exact in (False, True) if len(sample.vectors)
    ]
    default, exact = compute_recalls(sample, results, iter_stored_vectors(live), "COSINE")
    return Recall(default, exact, len(sample.vectors))


def sample_records(live: Generation, count: int) -> QuerySample:
    """Return the records with the lowest keys. Keys are hashes, so the sample is random."""
    return QuerySample.from_records(iter_stored_vectors(live, count), count)


def iter_stored_vectors(live: Generation, page_size: int = 4096) -> Iterator[tuple[list[str], Array]]:
    """Yield the ids and vectors of the records that have one."""
    for read_page in live.iter_page_tasks(_COLUMNS, page_size):
        mask = get_nonzero_mask(vectors := fetch_vectors(live, rows := read_page()))
        yield rows.filter_rows(mask)["id"].to_pylist(), vectors[mask]


def compute_recalls(
    sample: QuerySample, results: Sequence[Rankings], chunks: Iterable[tuple[list[str], Array]], metric: str
) -> list[float]:
    """Return the recall of each of `results`, from one pass over `chunks`. A hit that ties with a neighbour counts."""
    hit_ids = {record_id for rankings in results for ids in rankings for record_id in ids}
    own_rows = {record_id: row for row, record_id in enumerate(sample.record_ids)}
    top_scores, scores_by_id, row_count = np.empty((len(sample.vectors), 0)), dict[str, Array](), 0
    with progress.track_progress("Searching the floats") as show_progress:
        for ids, vectors in chunks if results else ():
            scores = _compute_scores(sample.vectors, vectors, metric)
            for column, record_id in enumerate(ids):
                if record_id in own_rows:
                    scores[own_rows[record_id], column] = -np.inf
                if record_id in hit_ids:
                    scores_by_id[record_id] = scores[:, column].copy()
            top_scores = np.sort(np.hstack([top_scores, scores]), axis=1)[:, -TOP_K:]
            show_progress(row_count := row_count + len(ids))
    if not (neighbour_counts := np.isfinite(top_scores).sum(axis=1)).any():
        raise InputError("The collection has too few vectors to measure a search by.")
    thresholds = np.where(np.isfinite(top_scores), top_scores, np.inf).min(axis=1)
    thresholds = np.where(thresholds > 0, 1 - TIE_TOLERANCE, 1 + TIE_TOLERANCE) * thresholds

    def count_correct_hits(row: int, ids: list[str]) -> int:
        return sum(id in scores_by_id and bool(scores_by_id[id][row] >= thresholds[row]) for id in ids[:TOP_K])

    correct_counts = [sum(starmap(count_correct_hits, enumerate(rankings))) for rankings in results]
    return [round(count / int(neighbour_counts.sum()), 4) for count in correct_counts]


def _compute_scores(queries: Array, vectors: Array, metric: str) -> Array:
    """Return (queries, vectors) scores, of which the highest are the nearest by the Milvus `metric`."""
    if metric == "COSINE":
        return np.asarray(l2_normalize(queries) @ l2_normalize(vectors).T)
    products = queries.astype(np.float64) @ vectors.T
    return np.asarray(products - np.square(vectors, dtype=np.float64).sum(axis=1) / 2 if metric == "L2" else products)
