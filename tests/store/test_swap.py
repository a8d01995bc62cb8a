import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pymilvus import MilvusClient, MilvusException
from support import SERVER, TOKEN, assert_index_contains, make_records

from milvus_phh import ImageIndex
from milvus_phh.encoding import trainer
from milvus_phh.errors import InputError, StoreError
from milvus_phh.store import Rebuild
from milvus_phh.store.keys import KeyRange
from milvus_phh.store.milvus import lock


def list_table_types(index, index_options):
    table_names = index._store.backend.list_tables()
    return sorted(
        name.split("__")[1].split("_")[0] for name in table_names if name.startswith(index_options["collection"])
    )


@pytest.mark.milvus
def test_swap_reads_config_and_rollback_keeps_later_writes(index, index_options, records, encoder):
    with pytest.raises(StoreError, match="nothing to go back to"):
        index.swap(rollback=True)
    assert not index.swap().switched
    Path("c.toml").write_text('[hasher]\nname = "phh"\n')
    with ImageIndex(**index_options, config="c.toml") as other:
        Path("c.toml").write_text('[hasher]\nname = "ssh"\nbits = 12\nsparsity = 0.7\n')
        assert other.swap().switched
    assert (index.info().hasher, index.encoder.hasher.sparsity) == ("ssh", 0.7)
    assert_index_contains(index, records)
    assert (index.get("r1").tags, index.get("r1").metadata) == (records[1]["tags"], {"year": 2001})

    later_records = make_records(10, seed=2, start=295)
    index.ingest(later_records)
    index.delete("r0")
    assert index.swap(rollback=True).after == index.encoder.fingerprint == encoder.fingerprint
    assert_index_contains(index, records[1:295] + later_records)

    index.swap(hasher="lsh")
    assert index.info().bits == 64
    assert list_table_types(index, index_options) == ["catalog", "codes", "codes", "vectors"]


@pytest.mark.milvus
def test_delete_removes_record_from_previous_generation(index, index_options):
    index.swap(hasher="lsh", visual="none")
    index.delete("r0")
    store = index._store
    live, previous = map(store.open_generation, store.get_state().generations)
    previous.table.load()
    assert (live.count_rows(), previous.count_rows()) == (299, 299)
    assert len(previous.vector_tables["own"].list_keys(KeyRange("", "~"))) == 299


def test_swap_without_stored_features_requires_records(index_options, records):
    with ImageIndex(**index_options, store_features=False) as index:
        index.ingest(records, bits=16)
        assert list_table_types(index, index_options) == ["catalog", "codes"]
        with pytest.raises(InputError, match="Give `swap` the records"):
            index.swap(bits=24)
        with pytest.raises(StoreError, match="'r0' would be lost"):
            index.swap(records[1:], bits=24)
        index.delete("r0")
        index.swap(records, bits=24)
        assert_index_contains(index, records[1:])
        index.swap(rollback=True)
        index.ingest(records[:1])
        with pytest.raises(StoreError, match="'r0' would be lost"):
            index.swap(rollback=True)
        assert index.info().bits == 16
        assert_index_contains(index, records)


@pytest.mark.parametrize("store_features", [True, False])
@pytest.mark.parametrize("step", ["fit_encoder", "switch_to"])
@pytest.mark.milvus
def test_swap_succeeds_despite_concurrent_writes_and_deletes(index_options, records, monkeypatch, store_features, step):
    changed_records = [*make_records(4, seed=3, start=298), records[5] | {"year": 1}]
    owner = trainer if step == "fit_encoder" else Rebuild
    original_step = getattr(owner, step)

    def write_then_run_step(*arguments):
        with ImageIndex(**index_options) as other:
            other.ingest([*changed_records[:-1], {"id": "r5", "tags": records[5]["tags"], "year": 1}])
            other.delete("r0")
        return original_step(*arguments)

    with ImageIndex(**index_options, store_features=store_features) as index:
        index.ingest(records, bits=16)
        monkeypatch.setattr(owner, step, write_then_run_step)
        assert index.swap(None if store_features else records, bits=24).switched
        assert_index_contains(index, records[1:5] + records[6:298] + changed_records)
        assert index.get("r5").metadata == {"year": 1}
        assert list_table_types(index, index_options) == ["catalog", "codes", "codes", *["vectors"] * store_features]


def test_user_vectors_survive_encoders_without_visual_input(index, records):
    index.swap(visual="none")
    later_records = make_records(3, seed=4, start=299)
    index.ingest(later_records)
    index.swap(seed=1)
    index.swap(visual="embedding")
    assert_index_contains(index, records[:299] + later_records, {"embedding": later_records[0]["embedding"]})


@pytest.mark.parametrize("dimension", [1, 17, 384, 1100])
@pytest.mark.milvus
def test_stored_vectors_round_trip_exactly(index_options, dimension):
    vectors = np.random.default_rng(0).standard_normal((200, dimension)).astype(np.float32)
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": n, "embedding": vector} for n, vector in enumerate(vectors)], hasher="lsh", bits=8)
        live = index._store.run_on_live_generation(lambda live: live)
        stored = live.fetch_vectors("own", live.fetch_rows([str(n) for n in range(200)]), np.ones(200, bool))
    assert np.array_equal(stored.to_pylist(), vectors)


@pytest.mark.parametrize("record_state", ["changed", "new"])
def test_rollback_is_rejected_if_later_vectors_were_not_stored(records, record_state):
    two_view_records = [row | {"bow": [1, number % 5]} for number, row in enumerate(records[:40])]
    with ImageIndex() as index:
        index.ingest(two_view_records, bits=8)
        index.swap(two_view_records, visual="bow")
        index.ingest(
            [
                two_view_records[0]
                | {"embedding": records[1]["embedding"], "id": "r0" if record_state == "changed" else "new"}
            ]
        )
        with pytest.raises(StoreError, match="would be lost"):
            index.swap(rollback=True)


def test_swap_to_visual_input_with_missing_vectors_is_rejected(records):
    with ImageIndex() as index:
        index.ingest(records, bits=8, visual="none")
        with pytest.raises(StoreError, match="would be lost"):
            index.swap(records[:200], visual="embedding")


def test_swap_succeeds_when_upload_is_deleted_concurrently(index_options, image_directory, monkeypatch):
    rows = [{"id": n, "image": (image_directory / f"{n:03}.jpg").read_bytes(), "tags": f"t{n % 3}"} for n in range(12)]
    choose_visual = trainer.choose_visual
    with ImageIndex(**index_options) as index:
        index.ingest(rows, visual="none")
        monkeypatch.setattr(
            trainer, "choose_visual", lambda *arguments: index.delete("3") and choose_visual(*arguments)
        )
        index.swap(visual="sift")
        assert (len(index), index.search(image=rows[4]["image"])[0].id) == (11, "4")


def test_swap_to_new_visual_input_decodes_images(index_options, image_directory, decoded_images):
    directory = Path(shutil.copytree(image_directory, "photos"))
    with ImageIndex(**index_options) as index:
        index.ingest(directory, visual="none")
        (directory / "007.jpg").rename("away.jpg")
        with pytest.raises(InputError, match=r"1 are missing.*007\.jpg"):
            index.swap(visual="sift")
        assert not decoded_images
        Path("away.jpg").rename(directory / "007.jpg")
        index.swap(visual="sift")
        assert len(decoded_images) == 60
        shutil.rmtree(directory)
        index.swap(hasher="itq", bits=32)  # the stored BoW vectors are sufficient
        assert index.search(image=image_directory / "007.jpg", k=60, rerank=False)
        assert len(decoded_images) == 61


@pytest.mark.milvus
def test_reads_and_writes_continue_during_swaps(index, index_options, records):
    stop_event, written_records = threading.Event(), []

    def ingest_until_stopped():
        with ImageIndex(**index_options) as writer:
            while not stop_event.wait(0.02):
                row = make_records(1, seed=len(written_records), start=1000 + len(written_records))
                writer.ingest(row)
                written_records.extend(row)

    def search_until_stopped():
        with ImageIndex(**index_options) as reader:
            while not stop_event.wait(0.01):
                # The distance is 0 only if the same encoder produced the record's code and the query's.
                row = (written_records or records)[-1]
                assert row["id"] in [
                    hit.id for hit in reader.search(tags=row["tags"], embedding=row["embedding"], radius=0, k=500)
                ]

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(ingest_until_stopped), pool.submit(search_until_stopped)]
        try:
            for swap_options in ({"hasher": "lsh"}, {"bits": 40}, {"rollback": True}):
                index.swap(**swap_options)
        finally:
            stop_event.set()
    assert [future.result() for future in futures] == [None, None]
    assert len(written_records) > 3
    assert_index_contains(index, records + written_records)


@pytest.mark.milvus
def test_earlier_of_two_concurrent_swaps_aborts(index, index_options, records, monkeypatch):
    fit = trainer.fit_encoder

    def swap_then_fit(*arguments):
        monkeypatch.setattr(trainer, "fit_encoder", fit)
        with ImageIndex(**index_options) as other:
            other.swap(hasher="lsh")
        return fit(*arguments)

    monkeypatch.setattr(trainer, "fit_encoder", swap_then_fit)
    with pytest.raises(StoreError, match="gave up"):
        index.swap(bits=16)
    assert (index.info().hasher, index.info().bits) == ("lsh", 64)
    assert_index_contains(index, records)


CRASH_SCRIPT = """
import os, sys
from milvus_phh import ImageIndex
from milvus_phh.store.milvus.rpc import RpcClient
call, writes = RpcClient.send, []
def call_then_exit(self, method, request):
    reply = call(self, method, request)
    if method in ("Insert", "Upsert"):
        writes.append(request.collection_name + " " + request.fields_data[0].scalars.string_data.data[0])
        if sum(sys.argv[1] in write for write in writes) == int(sys.argv[2]):
            os._exit(9)
    return reply
RpcClient.send = call_then_exit
ImageIndex(**{index_options}).swap(hasher="lsh")
"""


@pytest.mark.parametrize("kill_point", [(" state/", "1"), (" x/", "1"), ("__codes", "1"), (" state/", "2")])
@pytest.mark.slow
@pytest.mark.milvus
def test_killed_swap_loses_no_record_and_can_be_rerun(index, index_options, records, kill_point, monkeypatch):
    assert (
        subprocess.run(
            [sys.executable, "-c", CRASH_SCRIPT.format(index_options=index_options), *kill_point], check=False
        ).returncode
        == 9
    )
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    index._store.get_state("strong")  # otherwise the switch may become visible between a search and its oracle
    assert_index_contains(index, records)
    index.delete("r0")
    index.swap(hasher="lsh")
    assert index.info().hasher == "lsh"
    assert_index_contains(index, records[1:])
    assert list_table_types(index, index_options) == ["catalog", "codes", "codes", "vectors"]


@pytest.mark.skipif(not SERVER, reason="Milvus Lite has no aliases and no BIN_IVF_FLAT")
@pytest.mark.milvus
def test_alias_follows_swap_and_stale_encoder_fails(index, index_options, records, encoder):
    client = MilvusClient(SERVER, token=TOKEN or "")

    def get_nearest_distance(encoder):
        results = client.search(
            index_options["collection"], encoder.encode_documents(records[:1]), anns_field=encoder.field, timeout=5
        )
        return results[0][0]["distance"]

    assert get_nearest_distance(encoder) == 0
    with ImageIndex(**index_options, index="BIN_IVF_FLAT") as other:
        other.swap(hasher="lsh")
    assert client.describe_index(index.info().milvus_collection, "hamming")["index_type"] == "BIN_IVF_FLAT"
    assert get_nearest_distance(index.encoder) == 0
    with pytest.raises(MilvusException):
        get_nearest_distance(encoder)
