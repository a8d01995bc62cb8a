"""Data stored by a released version must open intact in every later version. Never regenerate these files.

released/0.1.0 has an encoder file, a gzipped Lite database of the demo's first images, and the codes and search results
that they produced in that version. released/0.2.0 has swapped collections of vectors: see store/test_migration.py.
released/format-2 has an encoder, a swapped collection of vectors, and its export.
"""

import gzip
import json
from pathlib import Path

import pytest
from support import get_id_distance_pairs, make_records

from milvus_phh import Encoder, ImageIndex


def test_version_0_1_0_encoder_and_collection_open():
    directory = Path(__file__).parent / "released/0.1.0"
    expected = json.loads((directory / "expected.json").read_text(encoding="utf-8"))
    encoder = Encoder.load(directory / "encoder.safetensors")
    assert encoder.fingerprint == expected["fingerprint"]
    queries = [{"tags": ["boat", "sunset"]}, {"tags": ["flower"], "image": directory / "query.png"}]
    assert [code.hex() for code in encoder.encode_queries(queries)] == expected["codes"]

    Path("photos.db").write_bytes(gzip.decompress((directory / "photos.db.gz").read_bytes()))
    with ImageIndex("photos.db", encoder=encoder) as index:
        for query, expected_hits in zip(queries, expected["answers"], strict=True):
            assert get_id_distance_pairs(index.search(**query, k=5, rerank=False)) == [
                tuple(hit) for hit in expected_hits
            ]
        assert index.search(image=directory / "query.png")[0].id == "001.jpg"
        stored_records = {
            record_id: {"tags": index.get(record_id).tags, **index.get(record_id).metadata}
            for record_id in expected["records"]
        }
        assert stored_records == expected["records"]
        index.swap(hasher="lsh")  # succeeds only if the stored features are intact
        assert (len(index), encoder.header.version, index.encoder.header.version) == (len(stored_records), 1, 3)
        assert index.search(image=directory / "query.png")[0].id == "001.jpg"


@pytest.mark.parametrize("artifact_type", ["collection", "export"])
def test_format_2_data_opens(artifact_type):
    directory = Path(__file__).parent / "released/format-2"
    expected = json.loads((directory / "expected.json").read_text(encoding="utf-8"))
    encoder, queries = Encoder.load(directory / "encoder.safetensors"), expected["queries"]
    assert [code.hex() for code in encoder.encode_queries(queries)] == expected["codes"]
    if artifact_type == "collection":
        Path("photos.db").write_bytes(gzip.decompress((directory / "photos.db.gz").read_bytes()))
    with ImageIndex("photos.db") as index:
        if artifact_type == "export":
            index.ingest(directory / "export.parquet")
        assert index.encoder.fingerprint == encoder.fingerprint == expected["fingerprint"]
        assert {hit.id: [hit.tags, hit.title, hit.metadata] for hit in index.scan()} == expected["records"]
        for query, expected_hits in zip(queries, expected["answers"], strict=True):
            assert get_id_distance_pairs(index.search(**query, k=5, rerank=False)) == [
                tuple(hit) for hit in expected_hits
            ]
        assert [index.search(**queries[1], exact=exact)[0].id for exact in (False, True)] == ["r1", "r1"]
        assert index.search(text="r12")[0].id == "r12"  # by a token that the migration has added
        assert len(index.scoped(user="ann")) == 1
        assert artifact_type == "export" or index.swap(rollback=True).after == expected["previous"]
        assert index.swap(hasher="lsh").switched  # succeeds only if the stored vectors are intact


@pytest.mark.parametrize(("should_swap", "expected_bits"), [(False, 256), (True, 1024)])
def test_default_length_of_format_2_changes_only_in_swap(should_swap, expected_bits):
    """released/format-2/default.db.gz was made by 0.3.0 from make_records(40), with the default settings."""
    Path("photos.db").write_bytes(
        gzip.decompress((Path(__file__).parent / "released/format-2/default.db.gz").read_bytes())
    )
    records = make_records(100)
    with ImageIndex("photos.db") as index:
        index.ingest(records)
    with ImageIndex("photos.db") as index:
        assert index.info().trained_rows == 100
        if should_swap:
            index.swap()
        assert index.info().bits == expected_bits
        assert index.search(embedding=records[7]["embedding"])[0].id == "r7"
