"""Rescoring of the best candidates with their stored float vectors."""

import numpy as np

from milvus_phh.matrices import Array, get_nonzero_mask
from milvus_phh.search.stored_vectors import fetch_unit_vectors
from milvus_phh.store import NO_DIGEST, UNKNOWN_DIGEST, Generation, SearchResult

EXTRA_ROWS = 10
ERROR_MARGIN = 2
"""Times the largest error of the estimates so far. A candidate further below the last hit can't overtake it."""


def compute_exact_cosines(
    live: Generation, query_vector: Array, rows: SearchResult, estimates: Array, count: int
) -> tuple[Array, bool]:
    """Return the cosines of all `rows` that may be among the best `count`, and whether a vector was missing.

    The other rows get NaN, as do those without a vector. A vector is missing if its record has just been replaced.
    """
    visual = live.encoder.featurizer.visual
    assert visual
    digests = rows.get_vector_digests()
    unread_mask = ~np.isin(digests[f"{visual.kind}_digest"], [NO_DIGEST, UNKNOWN_DIGEST])
    cosines, has_missing_vector = np.full(len(rows), np.nan), False
    threshold = np.sort(estimates[unread_mask])[-(2 * count + EXTRA_ROWS) :].min(initial=np.inf)
    while (mask := unread_mask & (estimates >= threshold)).any():
        vectors = fetch_unit_vectors(live, digests.filter_rows(mask))
        products = np.einsum("ij,j->i", vectors, query_vector, dtype=np.float64)
        cosines[mask] = np.where(get_nonzero_mask(vectors), products, np.nan)
        has_missing_vector |= not get_nonzero_mask(vectors).all()
        unread_mask &= ~mask
        known_mask = ~np.isnan(cosines)
        max_error = np.abs(cosines - estimates)[known_mask].max(initial=0)
        threshold = np.sort(cosines[known_mask])[-count:].min(initial=np.inf) - ERROR_MARGIN * max_error
    return cosines, has_missing_vector
