"""The trained encoder, which maps records to binary codes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh import hashers
from milvus_phh.encoding import encoder_file
from milvus_phh.encoding.distribution import VectorDistribution
from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.encoding.residual import ResidualQuantizer
from milvus_phh.encoding.scalar import ScalarQuantizer
from milvus_phh.errors import InputError, raise_phh_errors
from milvus_phh.features import Featurizer, VisualInput, Vocabulary, perceptual_hashing
from milvus_phh.features.embedder import Embedder, EmbedderClient, EmbedderExtractor, create_client, is_embedder_name
from milvus_phh.features.extractor import Extractor
from milvus_phh.features.queries import build_row_views
from milvus_phh.features.sift import Sift
from milvus_phh.features.vision import VisionModel
from milvus_phh.features.vocabulary import redact_term
from milvus_phh.files import write_atomically
from milvus_phh.matrices import Array, Views, count_rows, get_nonblank_mask, normalize_view, unpack_signs
from milvus_phh.migrations.encoder_files import hashes_redacted_terms, load_legacy_rescorer
from milvus_phh.pipeline import LocalRunner, RowErrorLog, Runner
from milvus_phh.records import Batch, ReadOptions, Records, RowError, Source, read_records
from milvus_phh.records.batch import to_binary_array
from milvus_phh.records.checks import validate_part
from milvus_phh.records.raw import Part
from milvus_phh.records.tags import parse_tags

CODES_SCHEMA = pa.schema({"id": pa.string(), "code": pa.binary(), "blank": pa.bool_()})


RESCORERS: dict[str, type[Rescorer]] = {"scalar": ScalarQuantizer, "residual": ResidualQuantizer}


@dataclass(frozen=True)
class QueryCodes:
    """The encoder's output for a batch of queries. Each array has a row for each query."""

    codes: NDArray[np.uint8]
    activations: Array
    """The hasher's output, whose signs are the bits. An out-of-distribution vector doesn't contribute to it."""
    projected_vectors: Array
    """The visual vector in the rescorer's space; zeros if the query has none."""
    out_of_distribution_mask: NDArray[np.bool_]
    record_codes: NDArray[np.uint8]
    """The code that each query would get as a record. It differs from `codes` only out of distribution."""


class Encoder:
    """A trained featurizer, hasher and rescorer. `train` creates one, and `save` and `load` persist it."""

    def __init__(
        self, header: encoder_file.Header, arrays: Mapping[str, Array], embedder: EmbedderClient | None = None
    ) -> None:
        self.header, self._arrays, self.embedder = header, arrays, embedder
        self.hasher = hashers.create_hasher(header.hasher, **header.settings)
        self.hasher.state = self._get_arrays("hasher/")
        visual = None
        if header.visual and (settings := header.visual.extractor):
            visual = VisualInput.from_extractor(self._load_extractor(settings, header.visual.width))
        elif header.visual:
            visual = VisualInput(header.visual.view, header.visual.width)
        self.featurizer = Featurizer(Vocabulary(header.vocabulary), visual)
        self.rescorer = self._load_rescorer(visual.view) if visual else None

    @classmethod
    def assemble(
        cls, hasher: hashers.Hasher, featurizer: Featurizer, rescorer: Rescorer | None, /, **header_fields: Any
    ) -> Encoder:
        """Build an encoder from trained components. `header_fields` are the fields that can't be derived from them."""
        visual = featurizer.visual
        extractor, visual_arrays = visual.extractor.serialize() if visual and visual.extractor else (None, {})
        arrays_by_component = {
            "hasher": hasher.state,
            "visual": visual_arrays,
            "rescorer": rescorer.arrays if rescorer else {},
        }
        # Use C order, as after loading. With any other, safetensors would misorder values and BLAS round differently.
        arrays = {
            f"{component}/{name}": np.array(array, order="C")
            for component in arrays_by_component
            for name, array in arrays_by_component[component].items()
        }
        rescorer_name = next(
            (name for name, rescorer_type in RESCORERS.items() if type(rescorer) is rescorer_type), None
        )
        header_fields |= {
            "version": encoder_file.FORMAT_VERSION,
            "settings": asdict(hasher),
            "visual": visual and {"view": visual.view, "width": visual.width, "extractor": extractor},
            "vocabulary": featurizer.vocabulary.terms,
            "rescorer": rescorer_name
            and {"kind": rescorer_name, "checksum": encoder_file.compute_rescorer_checksum(rescorer_name, arrays)},
        }
        header = encoder_file.Header.model_validate(header_fields)
        header.fingerprint = encoder_file.compute_fingerprint(header.model_dump(mode="json"), arrays)
        return cls(
            header,
            arrays,
            visual.extractor.client if visual and isinstance(visual.extractor, EmbedderExtractor) else None,
        )

    def with_embedder(self, embedder: EmbedderClient | None) -> Encoder:
        """Return an encoder that embeds images with `embedder`, if this one needs one."""
        visual = self.featurizer.visual
        is_needed = embedder not in (None, self.embedder) and visual and isinstance(visual.extractor, EmbedderExtractor)
        return Encoder(self.header, self._arrays, embedder) if is_needed else self

    @property
    def bits(self) -> int:
        return self.hasher.bits

    @property
    def dim(self) -> int:
        """The `dim` of a Milvus field for these codes: the bits, rounded up to whole bytes."""
        return -(-self.bits // 8) * 8

    @property
    def payload_bytes(self) -> int:
        return self.rescorer.byte_count if self.rescorer else 0

    @property
    def has_detail_bits(self) -> bool:
        """Whether the semantic bits are followed by bits that depend only on the visual vector."""
        return self.hasher.semantic_bits < self.bits

    @property
    def has_coarse_rerank_data(self) -> bool:
        """Whether decoded vectors are too inexact to tell a copy from a very similar photo."""
        return not isinstance(self.rescorer, ScalarQuantizer)

    @property
    def scored_code_bytes(self) -> int:
        """The number of a code's leading bytes that scoring reads."""
        if self.rescorer and not self.rescorer.reads_code:
            return -(-self.hasher.semantic_bits // 8)
        return self.dim // 8

    @property
    def distribution(self) -> VectorDistribution | None:
        return self.rescorer.distribution if self.rescorer else None

    @property
    def search_bytes(self) -> int:
        """The bytes per record that a default search ranks by: the code, the rerank data and the perceptual hash."""
        visual = self.featurizer.visual
        return self.dim // 8 + self.payload_bytes + (perceptual_hashing.BITS // 8 if visual and visual.extractor else 0)

    @property
    def fingerprint(self) -> str:
        return self.header.fingerprint

    @property
    def field(self) -> str:
        """The name of the vector field that holds this encoder's codes."""
        return f"code_{self.fingerprint}"

    def has_same_encoding(self, other: Encoder) -> bool:
        """Return whether both encoders produce the same codes and the same rerank data."""
        return (self.fingerprint, self.header.rescorer) == (other.fingerprint, other.header.rescorer)

    @cached_property
    def blank_code(self) -> NDArray[np.uint8]:
        """The code of any record that has no usable feature."""
        return self.encode([{"id": "blank"}])

    def __repr__(self) -> str:
        return f"<Encoder {self.header.hasher}, {self.bits} bits, {self.fingerprint}>"

    @raise_phh_errors
    def encode(self, records: Source) -> NDArray[np.uint8]:
        """Return the uint8 (rows, dim / 8) codes of `records`, in input order.

        Bit 0 is the most significant bit of byte 0.

        Raises:
            InputError: A row is invalid.
        """
        batches = self.encode_batches(read_records(records), LocalRunner(), RowErrorLog(strict=True), require_ids=False)
        codes = [np.frombuffer(batch["code"].buffers()[2], np.uint8) for batch in batches if len(batch)]
        return np.concatenate([np.empty(0, np.uint8), *codes]).reshape(-1, self.dim // 8)

    def encode_batches(
        self, records: Records, runner: Runner, error_log: RowErrorLog, *, require_ids: bool = True
    ) -> Iterator[pa.RecordBatch]:
        """Yield batches of CODES_SCHEMA: each row's id, code and blank flag. Invalid rows go to `error_log`."""
        parts = records.iter_parts(sharded=runner.is_remote)
        for batch, errors in runner.run(
            (partial(self._encode_part, part, records.read_options, require_ids), []) for part in parts
        ):
            error_log.add(errors)
            yield batch

    def encode_documents(self, documents: Sequence[Mapping[str, Any] | str]) -> list[bytes]:
        """Return codes as the bytes that pymilvus accepts. A document is a record, a vector or a string of tags."""
        rows = [{"tags": parse_tags(item)} if isinstance(item, str) else self._to_row(item) for item in documents]
        return [code.tobytes() for code in self.encode(rows)]

    __call__ = encode_documents

    def encode_queries(self, queries: Sequence[Mapping[str, Any] | str]) -> list[bytes]:
        """Encode like `encode_documents`, but raise InputError for a query that has no usable feature."""
        rows = [{"tags": query} if isinstance(query, str) else self._to_row(query) for query in queries]
        return [self.compute_query_codes(build_row_views(self.featurizer, row)).codes.tobytes() for row in rows]

    def compute_codes(self, views: Views) -> NDArray[np.uint8]:
        return np.packbits(self.hasher.project(views) > 0, axis=1)

    def compute_rerank_data(self, views: Views, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return self.rescorer.encode(self._get_unit_vectors(views), codes) if self.rescorer else codes[:, :0]

    def compute_query_codes(self, views: Views) -> QueryCodes:
        """Encode queries. An out-of-distribution vector, such as a text's, gets the code of its best-matching rows."""
        visual, out_of_distribution_mask = self.featurizer.visual, np.zeros(count_rows(views), bool)
        projected = np.zeros((len(out_of_distribution_mask), 0), np.float32)
        if self.rescorer:
            projected = self.rescorer.project(self._get_unit_vectors(views))
        if self.distribution:
            out_of_distribution_mask = self.distribution.get_out_of_distribution_mask(projected)
        activations = self.hasher.project(views)
        codes = record_codes = np.packbits(activations > 0, axis=1)
        if visual and self.distribution and out_of_distribution_mask.any():
            activations = self.hasher.project(
                views | {visual.view: views[visual.view] * ~out_of_distribution_mask[:, None]}
            )
            codes = record_codes.copy()
            codes[out_of_distribution_mask] = self.distribution.find_best_codes(projected[out_of_distribution_mask])
        return QueryCodes(codes, activations, projected, out_of_distribution_mask, record_codes)

    def decode_as_queries(self, rows: Batch) -> QueryCodes:
        """Convert stored `rows` to queries, using their `code` and `payload` columns."""
        codes, rerank_data = rows.to_byte_matrix("code"), rows.to_byte_matrix("payload")
        vectors = self.rescorer.decode(codes, rerank_data) if self.rescorer else np.zeros((len(codes), 0))
        return QueryCodes(codes, unpack_signs(codes)[:, : self.bits], vectors, np.zeros(len(codes), bool), codes)

    def encode_batch(self, prepared_batch: Batch) -> Batch:
        """Return the batch with the columns `code`, `payload` (the rerank data) and `known` (the feature coverage)."""
        views = self.featurizer.build_views(prepared_batch)
        codes = self.compute_codes(views)
        return prepared_batch.with_columns(
            code=to_binary_array(codes),
            payload=to_binary_array(self.compute_rerank_data(views, codes)),
            known=pa.array(self.featurizer.compute_coverage(prepared_batch, views), pa.int64()),
        )

    @property
    def can_redact_terms(self) -> bool:
        """Whether the fingerprint stays valid if a term of the vocabulary is replaced by its digest."""
        return hashes_redacted_terms(self.header.version)

    def redact_terms(self, terms: set[str]) -> Encoder:
        """Return a copy whose vocabulary has digests in place of `terms`. It requires `can_redact_terms`."""
        vocabulary = [redact_term(term) if term in terms else term for term in self.header.vocabulary]
        return Encoder(self.header.model_copy(update={"vocabulary": vocabulary}), self._arrays, self.embedder)

    @raise_phh_errors
    def save(self, path: str | os.PathLike[str]) -> None:
        with write_atomically(path) as file:
            file.write(self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, embedder: Embedder | None = None) -> Encoder:
        """Read an encoder file. One that was trained with an `embedder` needs that again to encode photos."""
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"The encoder file {path} can't be read: {error.strerror}.") from None
        return cls.from_bytes(data, str(path)).with_embedder(create_client(embedder))

    @classmethod
    def from_bytes(cls, data: bytes, source_name: str) -> Encoder:
        """Load the result of `to_bytes`. `source_name` identifies `data` in error messages."""
        return cls(*encoder_file.unpack_encoder(data, source_name))

    def to_bytes(self) -> bytes:
        return encoder_file.pack_encoder(self.header, self._arrays)

    def _to_row(self, item: Any) -> Mapping[str, Any]:
        return item if isinstance(item, Mapping) else {self.featurizer.visual_view or "embedding": item}

    def _get_arrays(self, prefix: str) -> dict[str, Array]:
        return {key.removeprefix(prefix): array for key, array in self._arrays.items() if key.startswith(prefix)}

    def _load_extractor(self, settings: dict[str, Any], dimension: int) -> Extractor:
        if settings["name"] == Sift.name:
            return Sift(self._arrays["visual/codebook"])
        if is_embedder_name(settings["name"]):
            return EmbedderExtractor(settings["name"], dimension, settings["has_text"], self.embedder)
        return VisionModel(**settings, probe=self._arrays["visual/probe"])

    def _load_rescorer(self, view: str) -> Rescorer:
        if self.header.rescorer:
            return RESCORERS[self.header.rescorer.kind](self._get_arrays(encoder_file.RESCORER_PREFIX))
        return load_legacy_rescorer(self.header.version, view, self._get_arrays)

    def _get_unit_vectors(self, views: Views) -> Array:
        assert self.featurizer.visual
        return np.asarray(normalize_view(self.featurizer.visual.view, views[self.featurizer.visual.view]))

    def _encode_part(
        self, part: Part, read_options: ReadOptions, require_ids: bool
    ) -> tuple[pa.RecordBatch, list[RowError]]:
        batch = self.featurizer.prepare(validate_part(part, read_options, require_ids=require_ids))
        views = self.featurizer.build_views(batch)
        codes = to_binary_array(self.compute_codes(views))
        return pa.record_batch(
            [batch["id"], codes.cast(pa.binary()), ~get_nonblank_mask(views)], CODES_SCHEMA
        ), batch.errors
