"""Scores of a query's candidates. These are pure functions: nothing here reads from Milvus."""

from dataclasses import dataclass

import numpy as np

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.features import perceptual_hashing
from milvus_phh.matrices import Array, compute_norms, unpack_signs
from milvus_phh.search.candidates import CandidateSet
from milvus_phh.search.lexical import INEXACT_STRENGTH, RARE_MATCH_COUNT, LexicalMatches
from milvus_phh.search.plan import QueryType
from milvus_phh.search.query_encoding import WEAK_TEXT_COSINE, EncodedQuery
from milvus_phh.store import SearchResult


@dataclass(frozen=True)
class ScoringWeights:
    """A boost moves a score by a fraction of its gap to 1. Each is below 1, so that unequal vectors never tie."""

    semantic_boost: float = 0.97
    """For a query with tags: the boost for full semantic similarity."""
    untagged_semantic_boost: float = 0.7
    """The same for a query without tags, if all records have tags that are relevant to their vectors."""
    untagged_mixed_boost: float = 0.5
    """In its place, for a code without separate semantic bits, whose agreement says less about the tags."""
    shared_tag_fraction: float = 1 / 3
    """The part of semantic similarity that is the overlap of the tags. The rest is the agreement of the codes."""
    typicality_fraction: float = 1 / 3
    """For tags alone: the part of a score that is the vector's cosine with the mean of the best matches."""
    copy_boost: float = 0.9
    """The boost for a photo whose perceptual hash and vector both show that it is a copy."""
    visual_words_exponent: int = 8
    """Visual words identify a copy, but say little about a photo's subject. So only high cosines count."""
    example_tags: float = 0.22
    """For examples: the part of a score that is the overlap with their tags."""
    example_outlier: float = 0.3
    """The penalty for a record's distance from the mean, relative to the usual one."""

    # These three are in standard deviations of a text's cosines.
    feedback: float = 1.5
    """For resembling the records that have a tag of the query."""
    lexical: float = 2.0
    """For tags and a title that match the whole query."""
    missing_tag_penalty: float = 4.0
    """For a tagged record without a tag that similar records always have."""
    feedback_prior_count: int = 5
    """The number of matching records at which feedback has half its weight."""

    # Under an exclusion, a logistic function of a standardized score is the probability that a photo shows a subject.
    match_midpoint: float = 5.0
    match_scale: float = 1.5
    exclusion_midpoint: float = 1.0
    exclusion_exponent: float = 0.3


WEIGHTS = ScoringWeights()
CHANCE_HASH_AGREEMENT, CERTAIN_HASH_AGREEMENT = 0.3, 0.7
"""Unrelated photos' perceptual hashes seldom agree more than the first. From there on, a copy gets more likely."""
WEAK_VECTOR_FRACTION, WEAK_SEMANTIC_SIMILARITY, WEAK_EXAMPLE_SCORE = 0.3, 0.4, 0.2
MAX_PROMOTED_COUNT, MIN_PROMOTED_COVERAGE = 10, 1 / 3
FEEDBACK_ROW_COUNT = 20
PROMOTED_SCORE = 0.5
"""Only the records that lead by their tags or title score higher, in a query with lexical clauses."""


def score_candidates(encoder: Encoder, query_type: QueryType, query: EncodedQuery, candidates: CandidateSet) -> Array:
    """Return each candidate's score, which is at most 1. For an exact query, it is the estimated cosine."""
    rows = candidates.rows
    match query_type:
        case QueryType.HAMMING:
            return _convert_distances(encoder, rows)
        case QueryType.EXACT:
            return _estimate_cosines(encoder, query.projected_vector, rows)
        case QueryType.VECTOR:
            return _score_by_vector(encoder, query, rows)
        case QueryType.CODE:
            return _compute_semantic_similarity(encoder, query, rows)
        case QueryType.EXAMPLES:
            return _score_by_examples(encoder, query, rows)
    matches = query.lexical.match(rows, candidates.first_tier_mask)
    match query_type:
        case QueryType.TAGS:
            scores = _score_by_tags(encoder, query, rows, matches) / 2
        case QueryType.HYBRID:
            scores = _score_by_vector(encoder, query, rows) / 2
        case QueryType.TEXT:
            scores = _score_by_text(encoder, query, rows, matches)
            if query.excluded_vectors and matches.count_matches().min(initial=RARE_MATCH_COUNT) >= RARE_MATCH_COUNT:
                return np.minimum(scores, PROMOTED_SCORE)  # a frequent tag must not outweigh an exclusion
    if query.tag_profile and query_type is not QueryType.TEXT:
        scores = scores + WEIGHTS.example_tags / 2 * query.tag_profile.compute_overlaps(rows)
    return _promote_matches(scores, matches, promotes_all=query_type is QueryType.TAGS)


def get_weak_threshold(encoder: Encoder, query_type: QueryType, query: EncodedQuery) -> float:
    """Return the score below which a hit is more often wrong than right."""
    visual, distribution, vector = encoder.featurizer.visual, encoder.distribution, query.projected_vector
    match query_type:
        case QueryType.HAMMING:
            return -1
        case QueryType.CODE:
            return WEAK_SEMANTIC_SIMILARITY
        case QueryType.EXAMPLES:
            return WEAK_EXAMPLE_SCORE
        case QueryType.TAGS:
            return PROMOTED_SCORE
        case QueryType.TEXT if distribution and query.has_vector:
            return distribution.get_score_mean(vector) / 3 + distribution.get_score_std(vector)
        case QueryType.TEXT:
            return WEAK_TEXT_COSINE
    if visual and visual.view == "bow":
        threshold = WEAK_SEMANTIC_SIMILARITY
    elif query.is_out_of_distribution:
        threshold = WEAK_TEXT_COSINE
    else:
        threshold = interpolate_cosine(encoder, WEAK_VECTOR_FRACTION)
    return threshold / 2 if query_type is QueryType.HYBRID else threshold


def interpolate_cosine(encoder: Encoder, fraction: float) -> float:
    """Return the cosine at `fraction` of the way from the mean cosine, which differs widely between models, to 1."""
    mean_cosine = encoder.rescorer.mean_cosine if encoder.rescorer else 0
    return mean_cosine + fraction * (1 - mean_cosine)


def _convert_distances(encoder: Encoder, rows: SearchResult) -> Array:
    return np.asarray(1 - 2 * rows.distances / encoder.bits)


def _estimate_cosines(encoder: Encoder, projected_vector: Array, rows: SearchResult) -> Array:
    assert encoder.rescorer
    return encoder.rescorer.estimate_cosines(projected_vector, rows.code_prefixes, rows.rerank_data)


def _boost_scores(scores: Array, fractions: Array) -> Array:
    return np.asarray(scores + (1 - scores) * fractions)


def _score_by_vector(encoder: Encoder, query: EncodedQuery, rows: SearchResult) -> Array:
    """Return the cosines, boosted by semantic similarity and by the perceptual hash of a copy."""
    visual, header = encoder.featurizer.visual, encoder.header
    assert visual and encoder.rescorer
    scores = cosines = np.minimum(_estimate_cosines(encoder, query.projected_vector, rows), 1)
    if visual.view == "bow":
        semantic_scores = WEIGHTS.semantic_boost * _compute_semantic_similarity(encoder, query, rows)
        scores = _boost_scores(semantic_scores, np.maximum(cosines, 0) ** WEIGHTS.visual_words_exponent)
    elif query.terms:
        scores = _boost_scores(cosines, WEIGHTS.semantic_boost * _compute_semantic_similarity(encoder, query, rows))
    elif (relevance := header.tag_relevance * header.tagged_share**0.5) and not query.is_out_of_distribution:
        weight = relevance * (
            WEIGHTS.untagged_semantic_boost if encoder.has_detail_bits else WEIGHTS.untagged_mixed_boost
        )
        scores = _boost_scores(cosines, weight * _compute_semantic_similarity(encoder, query, rows))
    if query.perceptual_hash and visual.extractor:
        agreements = perceptual_hashing.compute_hash_agreement(query.perceptual_hash, rows.get_perceptual_hashes())
        hash_evidence = np.interp(agreements, (CHANCE_HASH_AGREEMENT, CERTAIN_HASH_AGREEMENT), (0, 1))
        # Hashes can agree by chance, so the vectors must agree too.
        vector_evidence = np.interp(cosines, (interpolate_cosine(encoder, 0), interpolate_cosine(encoder, 0.5)), (0, 1))
        scores = _boost_scores(scores, WEIGHTS.copy_boost * hash_evidence * vector_evidence**2)
    return np.asarray(scores)


def _compute_semantic_similarity(encoder: Encoder, query: EncodedQuery, rows: SearchResult) -> Array:
    """Return 1 where the tags are the query's and all semantic bits agree. A bit weighs as much as its activation."""
    if bit_count := encoder.hasher.semantic_bits:
        activations = query.activations[:bit_count]
        bits = unpack_signs(rows.code_prefixes[:, : -(-bit_count // 8)])[:, :bit_count]
        agreements = np.einsum("ij,j->i", bits, activations / (np.abs(activations).sum() or 1))
    else:
        agreements = _convert_distances(encoder, rows) * query.activations.any()
    if not (terms := set(map(rows.escape_term, query.terms))):
        return np.asarray(agreements)
    overlaps = [len(terms.intersection(tags)) ** 2 / (len(tags) or 1) for tags in rows.terms_and_words[0]]
    fraction = WEIGHTS.shared_tag_fraction
    return np.asarray((1 - fraction) * agreements + fraction * np.array(overlaps) / len(terms))


def _score_by_examples(encoder: Encoder, query: EncodedQuery, rows: SearchResult) -> Array:
    """Mix the overlap of tags with the cosine of centered embeddings, or else with the agreement of the codes."""
    assert query.tag_profile
    rescorer, distribution = encoder.rescorer, encoder.distribution
    if rescorer and distribution and query.has_vector and encoder.featurizer.visual_view == "embedding":
        deviations = rescorer.decode(rows.code_prefixes, rows.rerank_data) - distribution.mean
        direction, norms = distribution.center(query.projected_vector[None])[0], compute_norms(deviations) + 1e-9
        excess_norms = np.clip(norms / (np.sqrt(distribution.variances.sum()) + 1e-9) - 1, -0.5, 0.5)
        similarities = np.einsum("ij,j->i", deviations, direction) / norms - WEIGHTS.example_outlier * excess_norms
    else:
        similarities = _compute_semantic_similarity(encoder, query, rows)
    overlaps = query.tag_profile.compute_overlaps(rows)
    return np.asarray(np.minimum((1 - WEIGHTS.example_tags) * similarities + WEIGHTS.example_tags * overlaps, 1))


def _score_by_tags(encoder: Encoder, query: EncodedQuery, rows: SearchResult, matches: LexicalMatches) -> Array:
    """Return the semantic similarity, mixed with how much each vector resembles those of the best matches."""
    similarities, visual = _compute_semantic_similarity(encoder, query, rows), encoder.featurizer.visual
    if not (encoder.rescorer and visual and visual.view == "embedding" and len(rows)):
        return similarities
    vectors = encoder.rescorer.decode_centered(rows.code_prefixes, rows.rerank_data)
    indices = np.flatnonzero(matches.first_tier_mask)
    order = np.argsort(-_promote_matches(similarities / 2, matches, promotes_all=True)[indices], kind="stable")
    typicality = np.einsum("ij,j->i", vectors, vectors[indices[order[:FEEDBACK_ROW_COUNT]]].mean(axis=0))
    return np.asarray((1 - WEIGHTS.typicality_fraction) * similarities + WEIGHTS.typicality_fraction * typicality)


def _score_by_text(encoder: Encoder, query: EncodedQuery, rows: SearchResult, matches: LexicalMatches) -> Array:
    """Return about the cosine with the text. Beside a photo, the text counts as much as the photo."""
    text_vector, distribution = query.text_vector, encoder.distribution
    assert text_vector is not None and distribution
    cosines = _estimate_cosines(encoder, text_vector, rows)
    adjustments = WEIGHTS.lexical * matches.compute_coverage() ** 3
    tagged_indices = np.flatnonzero(matches.first_tier_mask & matches.tagged_mask)
    ranked_indices = tagged_indices[np.argsort(-cosines[tagged_indices], kind="stable")]
    for tag_mask, _ in matches.iterate_tags():
        match_count = int(tag_mask[matches.first_tier_mask].sum())
        # Smoothed fraction of the `match_count` most similar tagged candidates that have this tag.
        tagging_rate = tag_mask[ranked_indices[:match_count]].sum() / (match_count + 2)
        adjustments -= WEIGHTS.missing_tag_penalty * tagging_rate**2 * (matches.tagged_mask & ~tag_mask)
    scores = cosines + query.text_std * adjustments
    if query.excluded_vectors:
        mean = distribution.get_score_mean(text_vector)
        scores = mean + query.text_std * _penalize_exclusions(encoder, query, rows, (scores - mean) / query.text_std)
    if not query.has_vector:
        return np.asarray(scores + query.text_offset)
    z_scores = (scores - distribution.get_score_mean(text_vector)) / distribution.get_score_std(text_vector)
    visual_std = distribution.get_score_std(query.projected_vector)
    return np.asarray((_estimate_cosines(encoder, query.projected_vector, rows) + z_scores * visual_std) / 3)


def _penalize_exclusions(encoder: Encoder, query: EncodedQuery, rows: SearchResult, z_scores: Array) -> Array:
    """Lower a text's standardized scores, by multiplying the probabilities of it and of no excluded subject.

    A subtraction would favour the most typical photos of the text, which tend to show the excluded subject too.
    """
    distribution = encoder.distribution
    assert distribution
    log_probabilities = _log_sigmoid((z_scores - WEIGHTS.match_midpoint) / WEIGHTS.match_scale)
    for vector in query.excluded_vectors:
        deviations = _estimate_cosines(encoder, vector, rows) - distribution.get_score_mean(vector)
        logits = WEIGHTS.exclusion_midpoint - deviations / distribution.get_score_std(vector)
        log_probabilities = log_probabilities + WEIGHTS.exclusion_exponent * _log_sigmoid(logits)
    log_odds = log_probabilities - np.log(-np.expm1(log_probabilities))
    return np.asarray(WEIGHTS.match_midpoint + WEIGHTS.match_scale * log_odds)


def _log_sigmoid(logits: Array) -> Array:
    return np.asarray(-np.logaddexp(0, -logits))


def _promote_matches(scores: Array, matches: LexicalMatches, *, promotes_all: bool) -> Array:
    """Raise the best lexical matches above PROMOTED_SCORE: all of them, or at most MAX_PROMOTED_COUNT."""
    scores, coverage = np.minimum(scores, PROMOTED_SCORE), matches.compute_coverage().round(6)
    best_coverage = coverage[matches.first_tier_mask].max(initial=0)
    promoted_scores = PROMOTED_SCORE + (coverage >= best_coverage) / 4 + np.maximum(scores, 0) / 2
    if promotes_all:
        mask = coverage >= max(INEXACT_STRENGTH * best_coverage - 1e-6, MIN_PROMOTED_COVERAGE)
    else:
        mask = matches.first_tier_mask & (coverage >= INEXACT_STRENGTH)
        mask &= promoted_scores >= np.sort(promoted_scores[mask])[-MAX_PROMOTED_COUNT:].min(initial=1)
    return np.where(mask, promoted_scores, scores)
