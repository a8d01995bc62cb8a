"""Groups near-identical images. Codes and perceptual hashes give candidate pairs, which are verified by pixels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from milvus_phh import progress
from milvus_phh.errors import InputError
from milvus_phh.features import perceptual_hashing
from milvus_phh.library.template_matching import ImageSignature, is_same_image, load_signature
from milvus_phh.matrices import Array
from milvus_phh.search.query import MAX_K
from milvus_phh.search.scoring import CHANCE_HASH_AGREEMENT
from milvus_phh.store import Generation, RecordFilter, Searcher
from milvus_phh.threads import map_parallel

logger = logging.getLogger(__name__)

INITIAL_SEARCH_LIMIT = 32
QUERIES_PER_SEARCH = 256
HASH_PERMUTATION_COUNT = 32
HASH_WINDOW_SIZE = 4
"""Perceptual hashes are sorted under each permutation of their bits, and each is paired with this many successors."""
MIN_CANDIDATE_SIMILARITY = 0.5
MIN_CANDIDATE_HASH_AGREEMENT = 0.65
HASH_AGREEMENT_WEIGHT = 0.5
"""The weight with which hash agreement is added to the cosine of two vectors, which cropping may have lowered."""
MIN_VECTOR_MATCH_COSINE = 0.97
"""If an image can't be read, a pair is a duplicate if its centered vectors have at least this cosine."""
MAX_MISMATCHES = 2
"""A row's candidates are compared in descending order of similarity until this many have failed verification."""


class _Candidate(NamedTuple):
    similarity: float
    row: int
    is_vector_match: bool = False


_CandidatesByRow = dict[int, list[_Candidate]]


@dataclass(frozen=True)
class _StoredRows:
    """Columns of all records, sorted by id."""

    ids: list[str]
    files: list[str | None]
    codes: Array
    rerank_data: Array
    perceptual_hashes: Array


def find_duplicates(live: Generation, record_filter: RecordFilter) -> list[list[str]]:
    """Return the ids of each group of duplicates that pass the filter. The groups, and the ids within each, are sorted.

    Raises:
        InputError: If the records have neither images nor vectors.
    """
    rows, searcher = _load_rows(live, record_filter), Searcher(live, record_filter)
    if rows.ids and not (live.encoder.rescorer or rows.perceptual_hashes.any()):
        raise InputError(f"The {live} has tags alone. Finding duplicates requires photos or vectors.")
    if missing_image_count := rows.files.count(None):
        logger.warning("%d records have no photo, so only their vectors can be compared.", missing_image_count)
    groups = _DuplicateGroups(rows)
    if live.encoder.rescorer:
        groups.merge_candidates(
            _find_vector_candidates(searcher, rows, list(range(len(rows.ids))), INITIAL_SEARCH_LIMIT)
        )
    groups.merge_candidates(_find_hash_candidates(rows.perceptual_hashes))
    limit = INITIAL_SEARCH_LIMIT
    # A large group's members fill each other's search results, which hides copies at other resolutions. So a sample
    # of the members is searched again with a higher limit.
    while live.encoder.rescorer and limit < MAX_K and (query_rows := groups.sample_large_groups(limit // 2)):
        groups.merge_candidates(_find_vector_candidates(searcher, rows, query_rows, limit := min(4 * limit, MAX_K)))
    return sorted([rows.ids[row] for row in sorted(group)] for group in groups.sets.subsets() if len(group) > 1)


class _DuplicateGroups:
    """A union-find structure over row indices, which merges only verified duplicates."""

    def __init__(self, rows: _StoredRows) -> None:
        self.sets, self._mismatched_pairs = DisjointSet(range(len(rows.ids))), set[frozenset[int]]()
        self._load_signature: Callable[[int], ImageSignature | None] = lru_cache(1024)(
            lambda row: load_signature(rows.files[row])
        )

    def merge_candidates(self, candidates_by_row: _CandidatesByRow) -> None:
        """Verify candidates in rounds, and merge the groups of those that match.

        In each round, every row tries its best candidate outside its group. Only one pair per two groups is compared
        in a round; the other pairs are deferred.
        """
        pending = {row: sorted(candidates) for row, candidates in candidates_by_row.items()}
        mismatch_counts = dict.fromkeys(pending, 0)
        with progress.track_progress("Comparing photos", len(pending)) as report_progress:
            while pending:
                pair_by_groups: dict[frozenset[int], tuple[int, int, bool]] = {}
                for row, candidates in pending.items():
                    while candidates and mismatch_counts[row] < MAX_MISMATCHES:
                        _, other_row, is_vector_match = candidates[-1]
                        if frozenset((row, other_row)) in self._mismatched_pairs:
                            mismatch_counts[row] += 1
                        elif not self.sets.connected(row, other_row):
                            group_roots = frozenset((self.sets[row], self.sets[other_row]))
                            pair_by_groups.setdefault(group_roots, (row, other_row, is_vector_match))
                            break
                        candidates.pop()
                self._verify_pairs(list(pair_by_groups.values()))
                pending = {
                    row: candidates
                    for row, candidates in pending.items()
                    if candidates and mismatch_counts[row] < MAX_MISMATCHES
                }
                report_progress(len(candidates_by_row) - len(pending))

    def sample_large_groups(self, size_threshold: int) -> list[int]:
        """Return about 8 evenly spaced rows from each group that has more than `size_threshold` rows."""
        large_groups = [sorted(group) for group in self.sets.subsets() if len(group) > size_threshold]
        return [row for group in large_groups for row in group[:: len(group) // 8]]

    def _verify_pairs(self, pairs: list[tuple[int, int, bool]]) -> None:
        """Merge the (row, other_row, is_vector_match) pairs that are duplicates, and record the rest as mismatches."""

        def is_duplicate(pair: tuple[int, int, bool]) -> bool:
            row, other_row, is_vector_match = pair
            first, second = self._load_signature(row), self._load_signature(other_row)
            return is_same_image(first, second) if first and second else is_vector_match

        for (row, other_row, _), is_match in zip(pairs, map_parallel(is_duplicate, pairs), strict=True):
            if is_match:
                self.sets.merge(row, other_row)
            else:
                self._mismatched_pairs.add(frozenset((row, other_row)))


def _find_vector_candidates(
    searcher: Searcher, rows: _StoredRows, query_rows: list[int], limit: int
) -> _CandidatesByRow:
    """Search the `limit` nearest codes of each of `query_rows`, and keep the neighbours that are similar enough."""
    rescorer, candidates_by_row = searcher.generation.encoder.rescorer, _CandidatesByRow()
    row_by_id = {record_id: row for row, record_id in enumerate(rows.ids)}
    assert rescorer
    with progress.track_progress("Finding similar photos", len(query_rows)) as report_progress:
        for start in range(0, len(query_rows), QUERIES_PER_SEARCH):
            chunk = query_rows[start : start + QUERIES_PER_SEARCH]
            results = searcher.search(rows.codes[chunk], limit, ["id"], 1)
            # A record inserted since the scan maps to the query's own row, which is excluded below.
            neighbours_per_query = [
                [row_by_id.get(record_id, row) for record_id in result.get_values("id")]
                for row, result in zip(chunk, results, strict=True)
            ]
            unique_rows = np.unique(np.concatenate([chunk, *neighbours_per_query]).astype(np.int64))
            vectors = rescorer.decode_centered(rows.codes[unique_rows], rows.rerank_data[unique_rows])
            for row, neighbours in zip(chunk, neighbours_per_query, strict=True):
                cosines = rescorer.convert_to_cosines(
                    vectors[unique_rows.searchsorted(neighbours)] @ vectors[unique_rows.searchsorted(row)]
                )
                agreements = perceptual_hashing.compute_hash_agreement(
                    rows.perceptual_hashes[row], rows.perceptual_hashes[neighbours]
                )
                agreements[agreements <= CHANCE_HASH_AGREEMENT] = 0
                similarities = cosines + HASH_AGREEMENT_WEIGHT * agreements
                if candidates := [
                    _Candidate(similarity, neighbour, cosine >= MIN_VECTOR_MATCH_COSINE)
                    for similarity, neighbour, cosine in zip(
                        similarities.tolist(), neighbours, cosines.tolist(), strict=True
                    )
                    if similarity >= MIN_CANDIDATE_SIMILARITY and neighbour != row
                ]:
                    candidates_by_row[row] = candidates
            report_progress(start + len(chunk))
    return candidates_by_row


def _find_hash_candidates(perceptual_hashes: Array) -> _CandidatesByRow:
    """Pair rows that have similar perceptual hashes.

    Codes also depend on tags, so a code search can miss two copies that are tagged differently.
    """
    candidates_by_row, rng = defaultdict[int, set[_Candidate]](set), np.random.default_rng(0)
    bits = np.unpackbits(perceptual_hashes.view(np.uint8).reshape(-1, 8), axis=1)
    for _ in range(HASH_PERMUTATION_COUNT):
        sorted_rows = np.argsort(
            np.packbits(bits[:, rng.permutation(perceptual_hashing.BITS)], axis=1).copy().view(">u8")[:, 0],
            kind="stable",
        )
        for offset in range(1, HASH_WINDOW_SIZE + 1):
            left_rows, right_rows = sorted_rows[:-offset], sorted_rows[offset:]
            agreements = perceptual_hashing.compute_hash_agreement(
                perceptual_hashes[left_rows], perceptual_hashes[right_rows]
            )
            for index in np.flatnonzero(agreements >= MIN_CANDIDATE_HASH_AGREEMENT).tolist():
                candidates_by_row[int(left_rows[index])].add(_Candidate(agreements[index], int(right_rows[index])))
                candidates_by_row[int(right_rows[index])].add(_Candidate(agreements[index], int(left_rows[index])))
    return {row: list(candidates) for row, candidates in candidates_by_row.items()}


def _load_rows(live: Generation, record_filter: RecordFilter) -> _StoredRows:
    ids, files, codes, rerank_data, perceptual_hashes = list[str](), list[str | None](), [], [], list[int]()
    with progress.track_progress("Reading photos", live.estimate_row_count(record_filter)) as report_progress:
        for page in live.scan(["id", "file", "payload", "outline"], record_filter):
            ids += page["id"].to_pylist()
            files += (page_files := page["file"].to_pylist())
            codes.append(page.to_byte_matrix("code"))
            rerank_data.append(page.to_byte_matrix("payload"))
            perceptual_hashes += _fill_missing_hashes(page_files, page["outline"].to_pylist())
            report_progress(len(ids))
    order = sorted(range(len(ids)), key=ids.__getitem__)
    arrays = np.vstack(codes), np.vstack(rerank_data), np.array(perceptual_hashes, np.int64)
    return _StoredRows([ids[row] for row in order], [files[row] for row in order], *(array[order] for array in arrays))


def _fill_missing_hashes(files: Sequence[str | None], perceptual_hashes: list[int]) -> list[int]:
    """Replace each 0 in `perceptual_hashes`, in place, with the hash of that row's file, and return the list.

    A record has no stored hash if no extractor has read its image.
    """
    missing = sorted((file, row) for row, file in enumerate(files) if file and not perceptual_hashes[row])
    for (_, row), computed_hash in zip(
        missing, map_parallel(perceptual_hashing.hash_image_file, (file for file, _ in missing)), strict=True
    ):
        perceptual_hashes[row] = computed_hash
    return perceptual_hashes
