"""`boost`, `collapse_copies` and `group_by`, applied to a search's order.

That order is read in windows of fixed ranks, so the result doesn't depend on the page that is requested.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import orjson

from milvus_phh.errors import InputError
from milvus_phh.matrices import Array
from milvus_phh.search.hits import Hit
from milvus_phh.search.near_copies import MIN_COPY_COSINE, Appearances
from milvus_phh.search.plan import FIRST_WINDOW_RANKS, TIER_GROWTH
from milvus_phh.search.query import MAX_K, SearchOptions
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store import Generation

HITS_PER_COMPARISON = 512
_MONTH = re.compile(r"\d{4}-\d\d")


def select_first_window[T: SearchOptions](options: T) -> T:
    return options.model_copy(update={"offset": 0, "k": FIRST_WINDOW_RANKS})


def reorder_hits[T: SearchOptions](
    live: Generation, options: T, first_window: list[Hit], search: Callable[[T], list[Hit]]
) -> list[Hit]:
    """Return the page that `options` ask for.

    Args:
        live: The live generation.
        options: The search's options.
        first_window: The result of `search` for `select_first_window(options)`.
        search: Returns the hits at `offset` and `k` in the search's own order.
    """
    windows = _iter_windows(options, first_window, search)
    if options.boost:
        _require_numeric_values(first_window, options.boost)
        windows = (boost_hits(window, options.boost) for window in windows)
    hits = _skip_copies(live, windows) if options.collapse_copies else chain.from_iterable(windows)
    if options.group_by:
        hits = limit_groups(hits, options.group_by, options.group_size)
    return list(islice(hits, options.offset, options.offset + options.k))


def boost_hits(hits: list[Hit], weights: Mapping[str, float]) -> list[Hit]:
    """Sort `hits` by a weighted mean of their relevance and of the percentiles of their metadata values.

    A weak hit never overtakes one that isn't, and the new scores stay within the range of the old ones.
    """
    boosted = list[Hit]()
    for _, group in groupby(hits, lambda hit: hit.weak):
        run = list(group)
        scores = np.array([hit.score for hit in run])
        # Scaled scores alone would let one outlier erase the differences between the others.
        relevances = ((scores - scores.min()) / (np.ptp(scores) or 1) + _compute_percentiles(scores)) / 2
        total_weight = sum(map(abs, weights.values()))
        merits = max(1 - total_weight, 0) * relevances
        for name, weight in weights.items():
            percentiles = _compute_percentiles(np.sign(weight) * _get_numbers(run, name))
            merits += abs(weight) / max(total_weight, 1) * percentiles
        new_scores = (scores.min() + merits * np.ptp(scores)).round(6).tolist()
        boosted += [replace(run[index], score=new_scores[index]) for index in np.argsort(-merits, kind="stable")]
    return boosted


def limit_groups(hits: Iterable[Hit], name: str, group_size: int) -> Iterator[Hit]:
    """Yield the first `group_size` hits with each value of the metadata `name`, and every hit without one."""
    counts = Counter[Any]()
    for hit in hits:
        if (value := hit.metadata.get(name)) is not None:
            is_number = type(value) in (int, float)  # 1 and 1.0 are one value, but True is another
            counts[key := value if is_number else orjson.dumps(value, option=orjson.OPT_SORT_KEYS)] += 1
            if counts[key] > group_size:
                continue
        yield hit


def _iter_windows[T: SearchOptions](
    options: T, first_window: list[Hit], search: Callable[[T], list[Hit]]
) -> Iterator[list[Hit]]:
    start, end = 0, FIRST_WINDOW_RANKS
    yield (window := first_window)
    while 2 * len(window) > end - start and end < MAX_K:  # a full window may lack a few hits that were just deleted
        start, end = end, min(TIER_GROWTH * end, MAX_K)
        yield (window := search(options.model_copy(update={"offset": start, "k": end - start})))


def _skip_copies(live: Generation, windows: Iterable[list[Hit]]) -> Iterator[Hit]:
    """Yield each hit that is not a copy of any earlier one."""
    earlier = None
    for hits in (chunk for window in windows for chunk in split_into_chunks(window, HITS_PER_COMPARISON)):
        current = Appearances.fetch(live, [hit.id for hit in hits])
        earlier = earlier.concatenate(current) if earlier else current
        copy_mask = np.tril(current.get_copy_mask(earlier, MIN_COPY_COSINE), len(earlier.vectors) - len(hits) - 1)
        yield from (hit for hit, is_copy in zip(hits, copy_mask.any(axis=1), strict=True) if not is_copy)


def _compute_percentiles(values: Array) -> Array:
    """Return each value's rank from 0 to 1. Equal values share their mean rank, and NaN gets 0."""
    ordered = np.sort(values[~np.isnan(values)])
    ranks = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    return np.where(np.isnan(values), 0, ranks / max(len(ordered), 1))


def _get_numbers(hits: list[Hit], name: str) -> Array:
    """Return the metadata `name` of each hit as a number or timestamp; NaN if it is neither."""
    return np.array([_convert_to_number(hit.metadata.get(name)) for hit in hits])


def _convert_to_number(value: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            date = datetime.fromisoformat(value + "-01" if _MONTH.fullmatch(value) else value)
            return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
    return float(value) if isinstance(value, int | float) else np.nan


def _require_numeric_values(hits: list[Hit], names: Iterable[str]) -> None:
    """Raise InputError if `hits` have values for one of the metadata `names`, but no number or date."""
    for name in names:
        values = [value for hit in hits if (value := hit.metadata.get(name)) is not None]
        if values and all(np.isnan(_convert_to_number(value)) for value in values):
            raise InputError(f"`boost` takes numbers and ISO dates, but {name[:80]!r} holds {values[0]!r:.80}.")
