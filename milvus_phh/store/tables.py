"""Creating and dropping a generation's tables. Each is named COLLECTION__KIND_EPOCH, with a random suffix."""

import math
import re
import secrets
from collections.abc import Mapping

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.records.tokens import TOKEN_VERSION
from milvus_phh.store import row_codec
from milvus_phh.store.backend import Backend
from milvus_phh.store.catalog import Catalog
from milvus_phh.store.hamming_index import COMPACT_CODE_BYTES, EXACT_INDEX, HammingIndex
from milvus_phh.store.models import GenerationSpec, Storage, VectorKind, VectorSpec


def choose_index(backend: Backend, encoder: Encoder, storage: Storage, row_count: int) -> HammingIndex:
    if not (storage.index or encoder.featurizer.visual):  # codes of tags alone repeat too often for an index
        return EXACT_INDEX
    return backend.choose_index(row_count, encoder.dim // 8, storage.index)


def create_generation_tables(
    catalog: Catalog,
    epoch: int,
    encoder: Encoder,
    storage: Storage,
    hamming_index: HammingIndex,
    inherited_vectors: Mapping[VectorKind, VectorSpec],
    template: str | None = None,
) -> GenerationSpec:
    """Create and load the tables for `encoder`, and store it.

    Args:
        catalog: The collection's.
        epoch: That of the rebuild, or 0 for the first generation.
        encoder: The generation's.
        storage: The user's settings.
        hamming_index: The index to request.
        inherited_vectors: Their tables are shared if the encoder reads them. The user's own are kept in any case.
        template: A loaded table whose replicas and resource groups the new one gets.
    """
    visual, vectors = encoder.featurizer.visual, dict[VectorKind, VectorSpec]()
    if storage.store_features and "own" in inherited_vectors and inherited_vectors["own"].table:
        vectors["own"] = inherited_vectors["own"]
    if visual:
        required, inherited = VectorSpec.from_visual(visual), inherited_vectors.get(visual.kind)
        if not storage.store_features:
            vectors[visual.kind] = required
        elif inherited and inherited.table and inherited.with_table(None) == required:
            vectors[visual.kind] = inherited
        else:
            vectors[visual.kind] = create_vector_table(catalog, epoch, required)
    spec = GenerationSpec(
        codes=_generate_table_name(catalog, "codes", epoch),
        field=encoder.field,
        code_bytes=encoder.dim // 8,
        payload_bytes=encoder.payload_bytes,
        ascii_bytes=encoder.rescorer.ascii_suffix_byte_count if encoder.rescorer else 0,
        # Reading a binary vector back from an HNSW index gives wrong bytes in Milvus 2.3, and can crash it.
        omitted_code_bytes=0 if hamming_index.prefers_graph else encoder.dim // 8 - encoder.scored_code_bytes,
        packs_records=encoder.dim // 8 > COMPACT_CODE_BYTES,
        lists=hamming_index.list_count,
        prefers_graph=hamming_index.prefers_graph,
        vectors=vectors,
        token_version=TOKEN_VERSION,
        **dict(storage),
    )
    table = catalog.backend.open_record_table(spec.codes, row_codec.build_table_schema(spec))
    table.create(hamming_index)
    catalog.save_encoder(spec.codes, encoder)
    table.load(template)
    return spec


def create_vector_table(catalog: Catalog, epoch: int, spec: VectorSpec) -> VectorSpec:
    name = _generate_table_name(catalog, "vectors", epoch)
    catalog.backend.open_vector_table(name, spec.width).create()
    return spec.with_table(name)


def drop_unused_tables(catalog: Catalog, used_names: set[str], max_epoch: float = math.inf) -> None:
    """Drop the collection's other tables, with their encoders. Those of a later epoch are still being built."""
    for name in catalog.backend.list_tables():
        match = re.fullmatch(rf"{catalog.collection}__[a-z]+_(\d{{8}})[0-9a-f]{{8}}", name)
        if match and int(match[1]) <= max_epoch and name not in used_names:
            catalog.delete_encoder(name)
            catalog.backend.drop_table(name)


def _generate_table_name(catalog: Catalog, kind: str, epoch: int) -> str:
    return f"{catalog.collection}__{kind}_{epoch:08}{secrets.token_hex(4)}"
