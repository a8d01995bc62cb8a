"""The encoder file: safetensors, with a JSON header and a fingerprint of the contents."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from milvus_phh.errors import InputError
from milvus_phh.features.vocabulary import redact_term
from milvus_phh.matrices import Array
from milvus_phh.migrations.encoder_files import hashes_redacted_terms

FORMAT_VERSION = 3
METADATA_KEY = "milvus-phh"
RESCORER_PREFIX = "rescorer/"


class VisualHeader(BaseModel):
    model_config = ConfigDict(extra="forbid")

    view: Literal["embedding", "bow"]
    width: int
    extractor: dict[str, Any] | None = Field(
        description="The model and its preprocessing; null for the user's vectors."
    )


class RescorerHeader(BaseModel):
    """The rescorer is outside the encoder's fingerprint, so that it can be refitted without changing any code."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["scalar", "residual"]
    checksum: str = Field(description="The start of a SHA-256 of its kind and its arrays.")


class Header(BaseModel):
    """The JSON header of an encoder file."""

    model_config = ConfigDict(extra="forbid")

    version: int = FORMAT_VERSION
    hasher: str
    settings: dict[str, Any] = Field(description="The hasher's bits, seed and options.")
    visual: VisualHeader | None
    vocabulary: list[str]
    max_tags: int
    trained_rows: int
    unfamiliar_rows: int = Field(description="Training rows that were blank, or whose tags were mostly unknown.")
    tagged_share: float = Field(1, description="The fraction of the sample that has a known tag. Not in version 1.")
    tag_relevance: float = Field(
        1, description="From 0 to 1: how well similar vectors predict shared tags. From version 3."
    )
    has_default_bits: bool | None = Field(None, description="No setting chose `bits`. From version 3.")
    rescorer: RescorerHeader | None = Field(None, description="Null if the encoder reads tags alone. From version 3.")
    fingerprint: str = Field("", description="The start of a SHA-256 of all that determines the codes.")


def compute_fingerprint(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    """Hash the header and the arrays, except for the rescorer's."""
    hashed_fields = {key: value for key, value in header.items() if key != "rescorer"} | {"fingerprint": ""}
    if hashes_redacted_terms(header["version"]):
        hashed_fields["vocabulary"] = list(map(redact_term, header["vocabulary"]))
    return _compute_digest(
        hashed_fields, {name: array for name, array in arrays.items() if not name.startswith(RESCORER_PREFIX)}
    )


def compute_rescorer_checksum(rescorer_name: str, arrays: Mapping[str, Array]) -> str:
    return _compute_digest(
        rescorer_name, {name: array for name, array in arrays.items() if name.startswith(RESCORER_PREFIX)}
    )


def _compute_digest(description: object, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def pack_encoder(header: Header, arrays: Mapping[str, Array]) -> bytes:
    """Return the contents of an encoder file.

    A header of an older version is written without the newer fields, which would change its fingerprint.
    """
    return safetensors.numpy.save(dict(arrays), {METADATA_KEY: header.model_dump_json(exclude_unset=True)})


def unpack_encoder(data: bytes, source_name: str) -> tuple[Header, dict[str, Array]]:
    """Parse and verify the contents of an encoder file, and return its header and its arrays.

    Raises:
        InputError: `data` isn't an encoder file, is corrupt, or has a newer format. The message names `source_name`.
    """
    corruption_error = InputError(
        f"{source_name} is damaged: it failed the integrity check. Restore it from a backup, or train again."
    )
    if METADATA_KEY.encode() not in data[:64]:
        raise InputError(f"{source_name} is not a milvus-phh encoder file. Create one with `milvus-phh train`.")
    try:
        safetensors_header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        header = json.loads(safetensors_header["__metadata__"][METADATA_KEY])
        is_newer = header["version"] > FORMAT_VERSION
        arrays = {} if is_newer else safetensors.numpy.load(data)
        is_intact = is_newer or header.get("fingerprint") == compute_fingerprint(header, arrays)
        if not is_newer and (rescorer := header.get("rescorer")):
            is_intact &= rescorer["checksum"] == compute_rescorer_checksum(rescorer["kind"], arrays)
    except ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError:
        raise corruption_error from None
    if is_newer:
        raise InputError(
            f"{source_name} has format version {header['version']}, newer than the supported {FORMAT_VERSION}."
            " Upgrade milvus-phh."
        )
    if not is_intact:
        raise corruption_error
    try:
        return Header.model_validate(header), arrays
    except ValidationError:
        raise corruption_error from None
