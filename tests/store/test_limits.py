"""Quotas, TLS and privileges of current Milvus servers and Zilliz Cloud."""

import base64
import re
import secrets
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from proxy import Proxy
from pymilvus import MilvusClient
from pymilvus.grpc_gen import milvus_pb2, milvus_pb2_grpc
from support import SERVER, TOKEN, get_id_distance_pairs, make_records, search_brute_force

from milvus_phh import ImageIndex
from milvus_phh.errors import StoreError
from milvus_phh.store import Address
from milvus_phh.store.errors import RateLimitError
from milvus_phh.store.milvus.server import ServerClient

pytestmark = [pytest.mark.milvus, pytest.mark.skipif(not SERVER, reason="Milvus Lite has no such limits")]

GRANT_TIMEOUT_SECONDS = 60
METHODS_BY_PRIVILEGE = {"Load": "LoadCollection", "Release": "ReleaseCollection", "IndexDetail": "DescribeIndex"}
"""Every other privilege has the name of the gRPC method that it permits."""


def open_via_proxy(proxy, index_options, **settings):
    return ImageIndex(**index_options | {"uri": proxy.uri}, **settings)


def test_operations_succeed_within_free_plan_limits(index_options):
    records = make_records(17_000, width=64)
    with Proxy(SERVER, index_options["collection"]) as proxy, open_via_proxy(proxy, index_options) as index:
        assert index.ingest(records, bits=32).stored == len(index) == 17_000
        assert proxy.rejected_counts["Insert"]
        assert index.swap(hasher="itq").switched
        assert not proxy.forwarded_counts["Upsert"]
        assert len({hit.id for hit in index.scan()}) == 17_000
        query = {"embedding": records[0]["embedding"]}
        assert get_id_distance_pairs(index.search(**query, k=2500, rerank=False)) == search_brute_force(
            index.encoder, records, query, 2500
        )
        with ImageIndex(**index_options) as direct_index:
            for options in ({}, {"exact": True}):
                assert list(index.search_many(records[:25], **options)) == list(
                    direct_index.search_many(records[:25], **options)
                )
        assert (proxy.rejected_counts["Search"], proxy.rejected_counts["Query"]) == (1, 0)


def test_swap_at_collection_limit_drops_previous_generation(index_options, records):
    with (
        Proxy(SERVER, index_options["collection"], max_collections=4) as proxy,
        open_via_proxy(proxy, index_options) as index,
    ):
        index.ingest(records)
        assert [index.swap(bits=bits).switched for bits in (32, 16)] == [True, True]
        index.swap(rollback=True)
        assert (index.info().bits, len(index)) == (32, 300)
    with Proxy(SERVER, index_options["collection"], max_collections=4) as proxy:
        other = open_via_proxy(proxy, index_options | {"collection": f"{index_options['collection']}_more"})
        with other, pytest.raises(StoreError, match="allows no more collections"):
            other.ingest(records)


def test_info_reports_index_type_chosen_by_server(index_options, records):
    with (
        Proxy(SERVER, index_options["collection"], forced_index_type="BIN_IVF_FLAT") as proxy,
        open_via_proxy(proxy, index_options) as index,
    ):
        index.ingest(records, bits=32)
        assert index.info().index == "BIN_IVF_FLAT"


def test_mutual_tls_with_private_certificate_authority(index_options):
    authority = trustme.CA()
    server_certificate, client_certificate = authority.issue_cert("milvus.test"), authority.issue_cert("client")
    key_pair = server_certificate.private_key_pem.bytes(), server_certificate.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([key_pair], authority.cert_pem.bytes(), require_client_auth=True)
    pem_files = {
        "ca_file": authority.cert_pem,
        "cert_file": client_certificate.cert_chain_pems[0],
        "key_file": client_certificate.private_key_pem,
    }
    for name, pem in pem_files.items():
        pem.write_to_path(name)
    tls = {name: name for name in pem_files} | {"server_name": "milvus.test"}
    with Proxy(SERVER, index_options["collection"], credentials=credentials) as proxy:
        assert len(open_via_proxy(proxy, index_options, tls=tls)) == 0
        assert proxy.forwarded_counts
        for omitted_keys, message in (
            ({"ca_file"}, "TLS"),
            ({"server_name"}, "TLS"),
            ({"cert_file", "key_file"}, "TLS|reach"),
        ):
            with pytest.raises(StoreError, match=message):
                len(open_via_proxy(proxy, index_options, tls={name: tls[name] for name in tls.keys() - omitted_keys}))


def has_privilege(token, privilege, unused_name):
    """Return whether the server authorizes a request that needs `privilege`.

    The request names only `unused_name`, which must not exist, so it changes nothing even if it is authorized.
    """
    method = METHODS_BY_PRIVILEGE.get(privilege, privilege)
    request_type = getattr(milvus_pb2, f"{method}Request")
    values = {"collection_name": unused_name, "collection_names": [unused_name], "alias": f"{unused_name}_alias"}
    request = request_type(**{name: values[name] for name in values if name in request_type.DESCRIPTOR.fields_by_name})
    headers = [("authorization", base64.b64encode(token.encode()).decode())]
    try:
        with grpc.insecure_channel(urlsplit(SERVER).netloc) as channel:
            getattr(milvus_pb2_grpc.MilvusServiceStub(channel), method)(request, timeout=30, metadata=headers)
    except grpc.RpcError as error:
        if "permission deny" in error.details():
            return False
        raise
    return True


@pytest.mark.skipif(not TOKEN, reason="needs a server with authentication")
def test_documented_privileges_are_sufficient(index, index_options, records, request):
    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
    root_client, user, password = MilvusClient(SERVER, token=TOKEN), f"u{secrets.token_hex(4)}", secrets.token_hex(8)
    user_options = index_options | {"token": f"{user}:{password}"}
    root_client.create_user(user, password)
    root_client.create_role(user)
    request.addfinalizer(lambda: (root_client.drop_role(user), root_client.drop_user(user)))

    def grant_privilege(object_type, privilege):
        """Milvus 2.3 often fails to pass a grant on to its proxy, so repeat it until it is in effect."""
        request.addfinalizer(partial(root_client.revoke_privilege, user, object_type, privilege, "*"))
        deadline = time.monotonic() + GRANT_TIMEOUT_SECONDS
        while not has_privilege(user_options["token"], privilege, f"{index_options['collection']}_unused"):
            assert time.monotonic() < deadline, f"{privilege} is not in effect after {GRANT_TIMEOUT_SECONDS} s"
            root_client.grant_role(user, user)
            root_client.grant_privilege(user, object_type, privilege, "*")
            time.sleep(0.05)

    def grant_manual_row(row_title):
        cells = re.search(rf"\| {row_title} \|(.*)\|(.*)\|", manual).groups()
        for object_type, cell in zip(("Collection", "Global"), cells, strict=True):
            for privilege in re.findall(r"`(\w+)`", cell):
                grant_privilege(object_type, privilege)

    grant_manual_row("Search")
    with ImageIndex(**user_options) as reader:
        assert reader.search(id="r1", exact=True)
        assert reader.info().rows == len(list(reader.scan())) == 300
        with pytest.raises(StoreError, match="lacks a privilege"):
            reader.delete("r1")
    grant_manual_row("Also write")
    with ImageIndex(**user_options) as writer:
        assert (writer.ingest(make_records(10, start=300)).stored, writer.update("r1", tags="x").tags) == (10, ["x"])
        assert writer.delete("r1") == 1
    grant_manual_row("Also create, retrain, swap and drop")
    with ImageIndex(**user_options | {"collection": f"{index_options['collection']}_own"}) as owner:
        owner.ingest(records)
        assert owner.swap(bits=32).switched
        owner.drop()


def test_swap_keeps_replicas_and_moves_user_alias(index_options, records):
    client, alias = MilvusClient(SERVER, token=TOKEN or ""), f"{index_options['collection']}_mine"
    with Proxy(SERVER, index_options["collection"]) as proxy, ImageIndex(**index_options | {"uri": proxy.uri}) as index:
        index.ingest(records, hasher="lsh", bits=32)
        client.create_alias(index.info().milvus_collection, alias)
        proxy.requests.clear()
        index.swap(seed=1)
        table = index.info().milvus_collection
        loads = [request for request in proxy.requests if "__codes" in request.collection_name]
        assert [(load.collection_name, load.replica_number, load.resource_groups) for load in loads] == [
            (table, 1, ["__default_resource_group"])
        ]
        assert client.describe_collection(alias)["collection_id"] == client.describe_collection(table)["collection_id"]
        index.drop()
        assert not client.has_collection(alias)


def test_rate_limited_flush_does_not_shrink_writes(index_options):
    with Proxy(SERVER, index_options["collection"]) as proxy:
        client = ServerClient(Address(proxy.uri, TOKEN or ""))
        max_request_bytes = client.max_request_bytes
        with pytest.raises(RateLimitError):
            client.send("Flush", milvus_pb2.FlushRequest(collection_names=["any"]))
        assert client.max_request_bytes == max_request_bytes
