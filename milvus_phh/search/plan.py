"""How a query is answered: its type, and how many candidates each range of ranks is chosen from.

A query has one order, whichever page is requested. That order is built in tiers: each tier fills its ranks from its
own nearest candidates, leaving out the rows that earlier tiers took. So the first page needs only a few candidates.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.search.query import MAX_CANDIDATES, MAX_K, SearchOptions
from milvus_phh.search.query_encoding import EncodedQuery

MIN_CANDIDATES, MIN_TIER_RANKS = 20, 10
CANDIDATES_PER_RANK, HAMMING_CANDIDATES_PER_RANK = 5, 2
TIER_GROWTH = 3
MAX_EXPANSIONS = 2
EXACT_BLOCK_ENDS = (10, 50, 250, 1250)
HAMMING_CANDIDATES, EXAMPLE_CANDIDATES = 28, 120
MAX_CANDIDATE_DIVISOR = 4
FIRST_WINDOW_RANKS, WINDOW_CANDIDATES_PER_RANK = 64, 2
"""A search whose hits are reordered afterwards fills this many ranks at once, so it is given enough candidates."""

CANDIDATES_BY_SIZE = ((2_000, 36), (20_000, 48), (200_000, 60), (500_000, 96), (2_000_000, 128), (8_000_000, 192))
"""For a vector and 1,024 bits: the candidates for a collection of up to so many rows."""
LARGEST_SIZE_CANDIDATES = 256
REFERENCE_BITS, COMPACT_BITS, COMPACT_CANDIDATES = 1024, 256, 320
BITS_EXPONENT = 1.25
"""For equal recall, the candidates grow about as this power of the inverse code length."""


class QueryType(Enum):
    HAMMING = auto()
    """No reranking: plain Hamming order."""
    EXACT = auto()
    """One vector, compared with the stored floats."""
    VECTOR = auto()
    """A photo, a vector or a stored record that has one."""
    CODE = auto()
    """A stored record that has tags alone."""
    EXAMPLES = auto()
    """Liked and disliked examples, without words."""
    TAGS = auto()
    """Tags, or words that no model reads."""
    HYBRID = auto()
    """Such tags or words, with a photo or vector."""
    TEXT = auto()
    """Words that a model reads, with or without a photo or vector."""


class Tier(NamedTuple):
    end_rank: int
    candidate_count: int


@dataclass(frozen=True)
class Plan:
    """Queries with equal plans share their requests.

    Attributes:
        candidate_count: That of the first tier.
        effort: `candidate_count` as a multiple of the default for a vector. The index is searched harder with it.
        candidates_per_rank: How many a tier needs for each rank that it fills.
        columns: What scoring reads of each candidate.
        remaining_expansions: How often the candidates may be multiplied, if the best seem not to be among them.
        min_rank_count: Tiers are added until they cover this many ranks, even if the page ends earlier.
    """

    query_type: QueryType
    candidate_count: int
    effort: float
    candidates_per_rank: int
    columns: tuple[str, ...]
    remaining_expansions: int
    min_rank_count: int = 0

    def get_tiers(self, rank_count: int) -> list[Tier]:
        """Return the tiers that fill the first `rank_count` ranks."""
        tiers, count = list[Tier](), self.candidate_count
        while not tiers or tiers[-1].end_rank < max(rank_count, self.min_rank_count):
            end_rank = min(max(count // self.candidates_per_rank, MIN_TIER_RANKS), MAX_K)
            tiers.append(Tier(end_rank, count) if count < MAX_CANDIDATES else Tier(MAX_K, MAX_CANDIDATES))
            count *= TIER_GROWTH
        return tiers

    def get_blocks(self, rank_count: int) -> list[tuple[int, int]]:
        """Return the tier index and the end rank of each block of ranks that is filled in one step.

        A block is a tier. But an exact search reads floats for all ranks of a block, so its first blocks are smaller.
        """
        tiers = self.get_tiers(rank_count)
        blocks = list(enumerate(tier.end_rank for tier in tiers))
        if self.query_type is QueryType.EXACT:
            return [(0, end_rank) for end_rank in EXACT_BLOCK_ENDS if end_rank < tiers[0].end_rank] + blocks
        return blocks

    def expand(self) -> Plan:
        return replace(
            self,
            candidate_count=TIER_GROWTH * self.candidate_count,
            effort=TIER_GROWTH * self.effort,
            remaining_expansions=self.remaining_expansions - 1,
        )


def create_plan(encoder: Encoder, query: EncodedQuery, options: SearchOptions, row_count: int) -> Plan:
    """Plan `query` for a collection of `row_count` rows."""
    query_type, base_count = _get_query_type(query, options), get_base_count(encoder, row_count)
    count = max(options.candidate_count or _get_default_count(encoder, query, query_type, base_count), MIN_CANDIDATES)
    ratio = HAMMING_CANDIDATES_PER_RANK if query_type is QueryType.HAMMING else CANDIDATES_PER_RANK
    if options.reorders_hits and count < ratio * FIRST_WINDOW_RANKS:
        count = max(count, WINDOW_CANDIDATES_PER_RANK * FIRST_WINDOW_RANKS)
        ratio = count // FIRST_WINDOW_RANKS
    is_adaptive = (
        query_type is QueryType.VECTOR and count == base_count < COMPACT_CANDIDATES and not options.candidate_count
    )
    effort = math.inf if query_type is QueryType.HAMMING else count / base_count
    return Plan(query_type, count, effort, ratio, _get_columns(query, query_type), MAX_EXPANSIONS if is_adaptive else 0)


def get_base_count(encoder: Encoder, row_count: int) -> int:
    """Return the default number of candidates for a vector."""
    count = _get_count_for_size(encoder.bits, row_count)
    return count if encoder.has_detail_bits else max(count, COMPACT_CANDIDATES)  # even a long code orders them poorly


def _get_query_type(query: EncodedQuery, options: SearchOptions) -> QueryType:
    if not options.rerank:
        return QueryType.HAMMING
    if options.exact:
        return QueryType.EXACT
    if query.text_vector is not None:
        return QueryType.TEXT
    if query.tag_profile and not query.lexical:
        return QueryType.EXAMPLES
    if not query.lexical:
        return QueryType.VECTOR if query.has_vector else QueryType.CODE
    return QueryType.HYBRID if query.has_vector else QueryType.TAGS


@lru_cache(maxsize=64)
def _get_count_for_size(bits: int, row_count: int) -> int:
    count = next((count for size, count in CANDIDATES_BY_SIZE if row_count <= size), LARGEST_SIZE_CANDIDATES)
    scaled = round(count * (REFERENCE_BITS / max(bits, COMPACT_BITS)) ** BITS_EXPONENT)
    return max(scaled, COMPACT_CANDIDATES) if bits <= COMPACT_BITS else scaled


def _get_default_count(encoder: Encoder, query: EncodedQuery, query_type: QueryType, base_count: int) -> int:
    """The less the Hamming distance says about the final score, the more candidates a query needs."""
    visual, vocabulary = encoder.featurizer.visual, encoder.featurizer.vocabulary
    has_visual_words_alone = visual and visual.view == "bow" and vocabulary and not query.terms  # tags outweigh them
    if query_type is QueryType.HAMMING:
        return HAMMING_CANDIDATES
    if query_type is QueryType.EXACT:
        return max(4 * base_count, 2 * COMPACT_CANDIDATES)
    if query_type is QueryType.EXAMPLES and query.has_vector and visual and visual.view == "embedding":
        return max(2 * base_count, EXAMPLE_CANDIDATES) // min(query.subject_count, MAX_CANDIDATE_DIVISOR)
    if query_type in (QueryType.CODE, QueryType.TAGS, QueryType.EXAMPLES):
        return COMPACT_CANDIDATES
    if query_type is QueryType.TEXT or query.is_out_of_distribution or has_visual_words_alone:
        return max(4 * base_count, COMPACT_CANDIDATES)
    if query.terms or query.perceptual_hash:
        return max(base_count, COMPACT_CANDIDATES)
    return base_count


def _get_columns(query: EncodedQuery, query_type: QueryType) -> tuple[str, ...]:
    """Ids break ties. Between vectors those are so rare that the ids are read only when needed."""
    if query_type is QueryType.HAMMING:
        return ("payload", "id")
    if query_type is QueryType.VECTOR and not (query.terms or query.perceptual_hash):
        return ("payload",)
    if query_type is QueryType.EXAMPLES:
        return ("payload", "tags") if query.tag_profile and query.tag_profile.weight_by_term else ("payload",)
    is_required = {
        "payload": True,
        "id": True,
        "tags": query_type is QueryType.TEXT
        or (query_type is not QueryType.EXACT and bool(query.lexical or query.terms)),
        "outline": query_type is QueryType.EXACT or bool(query.perceptual_hash),
    }
    return tuple(column for column in is_required if is_required[column])
