"""Approximate indexes on a Milvus server."""

import json
import time

import numpy as np
import pytest
from proxy import Proxy
from pymilvus import MilvusClient
from support import SERVER, TOKEN, compute_hamming_distances, make_records

from milvus_phh import ImageIndex
from milvus_phh.store.backend import IndexDescription
from milvus_phh.store.milvus.server_tables import ServerTable

pytestmark = [pytest.mark.milvus, pytest.mark.skipif(not SERVER, reason="Milvus Lite has only BIN_FLAT")]


@pytest.fixture(autouse=True)
def lower_index_threshold(monkeypatch):
    monkeypatch.setattr("milvus_phh.store.hamming_index.MIN_INDEXED_BYTES", 500_000)


def wait_until_indexed(index):
    client, table_name = MilvusClient(SERVER, token=TOKEN or ""), index.info().milvus_collection
    client.flush(table_name)
    while client.describe_index(table_name, "hamming")["pending_index_rows"]:
        time.sleep(0.2)
    client.release_collection(table_name)
    client.load_collection(table_name)


def test_index_falls_back_to_ivf_when_server_rejects_hnsw(index_options):
    records = make_records(5000, topics=200)
    for record in records[::500]:
        record["tags"].append("rare")
    with Proxy(SERVER, index_options["collection"]) as proxy, ImageIndex(**index_options | {"uri": proxy.uri}) as index:
        index.ingest(records)
        assert proxy.rejected_counts["CreateIndex"] == 1
    with ImageIndex(**index_options, probes=1) as single_probe_index, ImageIndex(**index_options) as index:
        wait_until_indexed(index)
        assert index.info().index == "BIN_IVF_FLAT"
        assert single_probe_index.evaluate(50).exact < 0.97 < index.evaluate(50).exact
        assert len(single_probe_index.search(id="r1", with_tags="rare", k=20)) == 10


def test_hnsw_pages_include_all_equal_and_tagged_records(index_options):
    records = make_records(5000, topics=200)
    repeated = records[0] | {"tags": []}
    records += [repeated | {"id": f"copy{number}"} for number in range(900)]
    np.random.default_rng(0).shuffle(records)
    with ImageIndex(**index_options) as index:
        index.ingest(records)
        wait_until_indexed(index)
        assert index.info().index == "HNSW"

        copies = index.search(embedding=repeated["embedding"], k=901)
        assert {hit.id for hit in copies} >= {f"copy{number}" for number in range(900)}
        tagged_ids = {record["id"] for record in records if "any1" in record["tags"]}
        assert {hit.id for hit in index.search(tags="any1", k=len(tagged_ids))} == tagged_ids
        index.update("r7", metadata={"year": 2017})  # it reads the stored code back
        records_by_id = {record["id"]: record for record in records}
        hits = index.search(id="r7", rerank=False)
        codes = index.encoder.encode([records_by_id[record_id] for record_id in ("r7", *(hit.id for hit in hits))])
        assert [hit.distance for hit in hits] == compute_hamming_distances(codes[0], codes[1:]).tolist()
        for query in ({"embedding": repeated["embedding"]}, {"id": "r7"}, {"id": "r7", "where": {"year": {">": 2009}}}):
            pages = [index.search(**query, k=k, offset=offset) for offset, k in [(0, 10), (10, 20), (30, 170)]]
            assert [hit for page in pages for hit in page] == index.search(**query, k=200)


def test_probe_count_scales_with_list_count_that_server_chose(index_options, records, monkeypatch):
    with Proxy(SERVER, index_options["collection"]) as proxy:
        options = index_options | {"uri": proxy.uri, "index": "BIN_IVF_FLAT"}
        with ImageIndex(**options) as index:
            index.ingest(make_records(7000), hasher="lsh", bits=32)
            index.search(embedding=records[0]["embedding"])
        monkeypatch.setattr(ServerTable, "describe_index", lambda _: IndexDescription("BIN_IVF_FLAT", 1024))
        with ImageIndex(**options) as index:
            index.search(embedding=records[0]["embedding"])
    searches = [request for request in proxy.requests if hasattr(request, "search_params")]
    parameters = [
        json.loads(pair.value) for request in searches for pair in request.search_params if pair.key == "params"
    ]
    assert [parameters[0]["nprobe"], parameters[-1]["nprobe"]] == [64 // 4, 1024 // 4]
