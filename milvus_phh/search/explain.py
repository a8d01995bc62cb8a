"""What drives each bit, and what two records share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy import sparse

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.matrices import Array, Views, get_nonblank_mask, to_dense
from milvus_phh.pipeline import RowErrorLog
from milvus_phh.records import Batch, Records
from milvus_phh.records.checks import validate_part
from milvus_phh.records.tags import normalize_tag
from milvus_phh.records.words import split_words, stem_word
from milvus_phh.search.hits import fetch_visible_row
from milvus_phh.search.lexical import get_stemmed_tag
from milvus_phh.search.query_encoding import WEAK_TEXT_COSINE, EncodedQuery
from milvus_phh.search.scoring import interpolate_cosine
from milvus_phh.store import Generation, RecordFilter

DRIVER_COUNT = 6
MAX_RELATED_DISTANCE = 0.35
"""A tag is related to a record if the tag's own code differs from the record's in less than this fraction
of the semantic bits."""


@dataclass(frozen=True)
class FeatureContribution:
    view: str
    name: str
    """A tag, or "word 12" or "dimension 12"."""
    weight: float
    """Its share of all that moves the bit. Opposite signs pull opposite ways."""


@dataclass(frozen=True)
class Bit:
    bit: int
    features: int
    """How many features it reads."""
    drivers: list[FeatureContribution]


@dataclass(frozen=True)
class ComparedRecord:
    """One of two records to compare."""

    code: Array
    projected_vector: Array
    """Its visual vector in the rescorer's space."""
    tags: list[str]
    views: Views
    """Its vectors, where they are at hand."""

    @classmethod
    def encode(cls, encoder: Encoder, views: Views, tags: list[str]) -> ComparedRecord:
        return cls((encoded := encoder.compute_query_codes(views)).codes, encoded.projected_vectors[0], tags, views)


@dataclass(frozen=True)
class Explanation:
    distance: int
    bits: int
    shared_tags: list[str]
    related_tags: list[str]
    """The second record's other tags that point to the first."""
    likeness: float | None
    """An estimate of the cosine between their vectors, if both have a photo or vector."""
    shared_bits: dict[str, list[int]]
    """For each feature that both have, the bits that it helps to drive and on which they agree."""
    resemblance: Literal["same", "close", "some"] | None = None
    """That likeness in words, beside what is usual in the collection."""
    shared_words: list[str] = field(default_factory=list)
    """The query's words in the second's title or longer tags."""
    fits_words: bool = False
    """A model finds the query's text in the second's photo."""


def explain_hit(live: Generation, query: EncodedQuery, hit: str, record_filter: RecordFilter) -> Explanation:
    if query.record_id is not None:  # the explanation names its tags
        fetch_visible_row(live, query.record_id, record_filter)
    row = fetch_visible_row(live, hit, record_filter, "code", "tags", "title")
    encoded = live.encoder.decode_as_queries(row)
    tags, lexical = row["tags"][0].as_py(), query.lexical
    inflected_tags = [tag for tag in tags if get_stemmed_tag(tag) in lexical.stemmed_tags]
    query_record = ComparedRecord(
        query.code[None], query.projected_vector, [*query.terms, *lexical.tag_variants, *inflected_tags], {}
    )
    found = compare_pair(
        live.encoder, query_record, ComparedRecord(encoded.codes, encoded.projected_vectors[0], tags, {})
    )
    texts = [row["title"][0].as_py() or "", *(tag for tag in tags if tag not in found.shared_tags)]
    words = dict.fromkeys(
        word for text in texts for word in split_words(text) if stem_word(word) in lexical.word_variants
    )
    fits = query.text_vector is not None and bool(query.text_vector @ encoded.projected_vectors[0] >= WEAK_TEXT_COSINE)
    return replace(found, shared_words=[word for word in words if len(word) > 2 or not word.isascii()], fits_words=fits)


def describe_bits(
    encoder: Encoder, top: int = DRIVER_COUNT, find_existing_terms: Callable[[list[str]], set[str]] = set
) -> list[Bit]:
    """Return the `top` strongest features of each bit. Only tags that `find_existing_terms` returns are named."""
    influence = encoder.hasher.compute_feature_importances()
    if not influence:
        return []
    if "tags" in influence:
        terms = encoder.featurizer.vocabulary.terms
        influence["tags"] = influence["tags"] * np.isin(terms, list(find_existing_terms(terms)))[:, None]
    features = [
        (view, _get_feature_name(encoder, view, row))
        for view, weights in influence.items()
        for row in range(len(weights))
    ]
    bits = []
    for bit, weights in enumerate(np.vstack(list(influence.values())).T):
        shares = weights / max(np.abs(weights).sum(), 1e-30)
        strongest = np.argsort(-np.abs(weights), kind="stable")[:top]
        drivers = [
            FeatureContribution(*features[row], round(float(shares[row]), 4))
            for row in map(int, strongest)
            if shares[row]
        ]
        bits.append(Bit(bit, int(np.count_nonzero(weights)), drivers))
    return bits


_describe_bits_cached = lru_cache(maxsize=2)(describe_bits)  # a server compares with one encoder many times


def compare_pair(encoder: Encoder, first: ComparedRecord, second: ComparedRecord) -> Explanation:
    agree = np.unpackbits(np.bitwise_xor(first.code, second.code), count=encoder.bits) == 0
    terms = {normalize_tag(tag) for tag in first.tags}
    shared = [tag for tag in second.tags if normalize_tag(tag) in terms]
    both = {("tags", normalize_tag(tag)) for tag in shared}
    for view in (first.views.keys() & second.views.keys()) - {"tags"}:
        held = np.flatnonzero(to_dense(first.views[view])[0] * to_dense(second.views[view])[0] > 0)
        both |= {(view, _get_feature_name(encoder, view, row)) for row in held.tolist()}
    shared_bits: dict[str, list[int]] = {}
    for bit in _describe_bits_cached(encoder) if both else []:
        for driver in bit.drivers:
            if agree[bit.bit] and (driver.view, driver.name) in both:
                shared_bits.setdefault(driver.name, []).append(bit.bit)

    seen, likeness = (
        first.projected_vector.any() and second.projected_vector.any(),
        float(np.clip(first.projected_vector @ second.projected_vector, -1, 1)),
    )
    return Explanation(
        distance=int((~agree).sum()),
        bits=encoder.bits,
        shared_tags=shared,
        related_tags=_find_related_tags(encoder, first.code, [tag for tag in second.tags if tag not in shared]),
        likeness=round(likeness, 2) if seen else None,
        shared_bits=dict(sorted(shared_bits.items(), key=lambda item: -len(item[1]))),
        resemblance=_get_similarity_level(encoder, likeness) if seen else None,
    )


def compare_records(encoder: Encoder, records: Records, ids: Sequence[str]) -> Explanation:
    """Two of the records, by their ids. Unlike stored ones, these have their vectors at hand."""
    found: dict[str, Batch] = {}
    for part in records.iter_parts():
        batch = validate_part(part, records.read_options, require_ids=True)
        found |= {
            row["id"][0].as_py(): row for row in batch.filter_rows(batch.get_id_mask(list(ids))).split(1) if len(row)
        }
    sides = []
    for name in ids:
        if name not in found:
            raise NotFoundError(f"There is no usable record with the id {name!r} in {records}.")
        row = encoder.featurizer.prepare(replace(found[name], errors=[]))
        RowErrorLog(strict=True).add(row.errors)
        if not get_nonblank_mask(views := encoder.featurizer.build_views(row))[0]:
            raise InputError(f"{name[:80]!r} has no photo or tag that the encoder knows.")
        sides.append(ComparedRecord.encode(encoder, views, row["tags"][0].as_py()))
    return compare_pair(encoder, sides[0], sides[1])


def _get_similarity_level(encoder: Encoder, likeness: float) -> Literal["same", "close", "some"] | None:
    """Visual words tell a copy, and little else."""
    visual = encoder.featurizer.visual
    if likeness >= interpolate_cosine(encoder, 0.85):
        return "same"
    if not visual or visual.view == "bow" or likeness < interpolate_cosine(encoder, 0.15):
        return None
    return "close" if likeness >= interpolate_cosine(encoder, 0.5) else "some"


def _find_related_tags(encoder: Encoder, code: Array, tags: list[str]) -> list[str]:
    vocabulary, visual = encoder.featurizer.vocabulary, encoder.featurizer.visual
    if not (known := [tag for tag in tags if normalize_tag(tag) in vocabulary]):
        return []
    rows = [vocabulary.column(normalize_tag(tag)) for tag in known]
    alone: Views = {visual.view: np.zeros((len(known), visual.width), np.float32)} if visual else {}
    alone["tags"] = sparse.eye_array(len(vocabulary), dtype=np.float32, format="csr")[rows]
    distances = np.unpackbits(encoder.compute_codes(alone) ^ code, axis=1, count=encoder.hasher.semantic_bits).mean(
        axis=1
    )
    # Three standard deviations below the distance of random bits, which matters if there are few.
    threshold = min(MAX_RELATED_DISTANCE, 0.5 - 1.5 / encoder.hasher.semantic_bits**0.5)
    return [known[row] for row in np.argsort(distances, kind="stable") if distances[row] < threshold]


def _get_feature_name(encoder: Encoder, view: str, row: int) -> str:
    if view == "tags":
        return encoder.featurizer.vocabulary.terms[row]
    return f"{'word' if view == 'bow' else 'dimension'} {row}"
