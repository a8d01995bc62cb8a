"""Recall, latency and size at several values of `candidate_count`, beside the index of a source collection."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from milvus_phh import progress
from milvus_phh.errors import InputError
from milvus_phh.features.queries import QueryReader
from milvus_phh.matrices import Array
from milvus_phh.pipeline import RowErrorLog
from milvus_phh.records import Records
from milvus_phh.records.checks import validate_part
from milvus_phh.search import recall
from milvus_phh.search.plan import MIN_CANDIDATES, get_base_count
from milvus_phh.search.query import MAX_CANDIDATES, SearchOptions
from milvus_phh.search.recall import TOP_K, Comparison, Measurement, QuerySample, Rankings
from milvus_phh.search.stored_vectors import require_stored_view
from milvus_phh.store import CollectionReader, Generation, SourceSearcher

OWN_INDEX_NAME = "milvus-phh"
CANDIDATE_FACTORS = (0.5, 2, 4, 8)
MAX_QUERIES, TIMED_QUERIES = 1000, 30


@dataclass(frozen=True)
class _Setting:
    index: str
    name: str
    row_bytes: int
    search: Callable[[QuerySample], Rankings]


def compare_searches(
    live: Generation, reader: QueryReader, queries: int | Records, source: Records | None
) -> Comparison:
    """Measure searches by `queries`, or by so many of the records' own vectors.

    The true neighbours are those in the `source` collection by its metric, or else those stored by the cosine.

    Raises:
        InputError: If a query is invalid, or there are no vectors to compare with.
    """
    if source is None:
        require_stored_view(live)
    if not (visual := live.encoder.featurizer.visual):
        raise InputError(f"This compares vectors, and the {live} reads tags alone.")
    iter_vectors = (
        partial(_iter_source_vectors, source, visual.width) if source else partial(recall.iter_stored_vectors, live)
    )
    if isinstance(queries, Records):
        sample = _read_queries(reader, queries)
    elif live.spec.store_features:
        sample = recall.sample_records(live, queries)
    else:
        sample = QuerySample.from_records(iter_vectors(), queries)
    if not len(sample.vectors):
        raise InputError("There are too few vectors to measure a search by.")
    with ExitStack() as stack:
        settings, metric = _list_own_settings(live), "COSINE"
        if source:
            searcher = stack.enter_context(_get_reader(source).open_searcher(source.read_options))
            settings, metric = settings + _list_source_settings(searcher, visual.width), str(searcher.index.metric)
        with progress.track_progress("Searching"):
            results, latencies = [setting.search(sample) for setting in settings], _measure_latencies(settings, sample)
    recalls = recall.compute_recalls(sample, results, iter_vectors(), metric)
    measurements = [
        Measurement(setting.index, setting.name, value, milliseconds, setting.row_bytes)
        for setting, value, milliseconds in zip(settings, recalls, latencies, strict=True)
    ]
    exact = recalls[1] if live.spec.store_features else math.nan
    return Comparison(recalls[0], exact, len(sample.vectors), metric, measurements)


def _list_own_settings(live: Generation) -> list[_Setting]:
    base_count = get_base_count(live.encoder, live.estimate_size())
    counts = {min(max(round(factor * base_count), MIN_CANDIDATES), MAX_CANDIDATES) for factor in CANDIDATE_FACTORS}
    options = {"default": SearchOptions(k=TOP_K)}
    options |= {"exact": SearchOptions(k=TOP_K, exact=True)} if live.spec.store_features else {}
    options |= {f"candidate_count={count}": SearchOptions(k=TOP_K, candidate_count=count) for count in sorted(counts)}
    return [
        _Setting(OWN_INDEX_NAME, name, live.encoder.search_bytes, partial(QuerySample.search, live=live, options=value))
        for name, value in options.items()
    ]


def _list_source_settings(searcher: SourceSearcher, dimension: int) -> list[_Setting]:
    def search(effort: dict[str, int], sample: QuerySample) -> Rankings:
        return [
            [other for other in searcher.search(vector, TOP_K + (record_id is not None), effort) if other != record_id]
            for vector, record_id in zip(sample.vectors, sample.record_ids, strict=True)
        ]

    index = searcher.index
    return [
        _Setting(
            str(index.index_type),
            ", ".join(f"{name}={value}" for name, value in effort.items()) or "default",
            index.estimate_row_bytes(dimension),
            partial(search, effort),
        )
        for effort in index.list_efforts()
    ]


def _measure_latencies(settings: list[_Setting], sample: QuerySample) -> list[float]:
    """Return each setting's median milliseconds. They take turns, so that the machine's noise affects all alike."""
    seconds = np.empty((min(len(sample.vectors), TIMED_QUERIES), len(settings)))
    for row, column in np.ndindex(seconds.shape):
        started_at = time.perf_counter()
        settings[column].search(sample.slice(row, row + 1))
        seconds[row, column] = time.perf_counter() - started_at
    return list((1000 * np.median(seconds, axis=0)).round(2).tolist())


def _read_queries(reader: QueryReader, queries: Records) -> QuerySample:
    matrices, error_log = list[Array](), RowErrorLog(strict=True)
    for part in queries.iter_parts():
        batch = validate_part(part, queries.read_options, require_ids=False)
        batch, views = reader.read_batch(batch.slice(0, MAX_QUERIES), require_vectors=True)
        error_log.add(batch.errors)
        matrices.append(views[str(reader.featurizer.visual_view)])
        if sum(map(len, matrices)) >= MAX_QUERIES:
            break
    if not matrices:
        raise InputError(f"There are no queries in {queries}.")
    return QuerySample.from_vectors(np.vstack(matrices), MAX_QUERIES)


def _get_reader(source: Records) -> CollectionReader:
    if not isinstance(source, Records) or not isinstance(source.source, CollectionReader):
        raise InputError("`source` must be the result of `read_collection`.")
    return replace(source.source, ignore_metric=True)


def _iter_source_vectors(source: Records, dimension: int) -> Iterator[tuple[list[str], Array]]:
    mapping = (reader := _get_reader(source)).read_mapping(source.read_options)
    if mapping.dimension != dimension:
        raise InputError(
            f"The {reader} has vectors of {mapping.dimension} values, but this collection has {dimension}."
        )
    column = mapping.column_by_field[mapping.vector_field]
    for part in reader.iter_parts(source.read_options):
        batch = validate_part(part, source.read_options, require_ids=True)
        batch = batch.filter_rows(batch.get_valid_mask(column))
        yield batch["id"].to_pylist(), batch.to_matrix(column, dimension)
