import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import SERVER, assert_index_contains, make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import UnavailableError
from milvus_phh.store import RECORD_COLUMNS, Generation
from milvus_phh.store.backend import TableSchema
from milvus_phh.store.errors import TransientError
from milvus_phh.store.keys import compute_record_keys
from milvus_phh.store.milvus import lock
from milvus_phh.store.milvus.rpc import RpcClient

pytestmark = pytest.mark.milvus


def run_concurrently(index_options, *jobs):
    """Call each job in its own thread with its own ImageIndex, and return the results."""

    def run_with_own_index(job):
        with ImageIndex(**index_options) as index:
            return job(index)

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run_with_own_index, jobs))


def test_concurrent_first_ingests_all_succeed(index_options):
    batches = [make_records(30, seed=n, start=30 * n) for n in range(4)]
    summaries = run_concurrently(
        index_options, *(lambda index, rows=rows: index.ingest(rows, bits=16) for rows in batches)
    )
    assert [summary.stored for summary in summaries] == [30] * 4
    with ImageIndex(**index_options) as index:
        assert_index_contains(index, [row for rows in batches for row in rows])


def test_readers_see_every_record_during_replacement(index, index_options, records):
    done_event = threading.Event()

    def replace_records(writer):
        try:
            for seed in range(1, 7):
                writer.ingest(make_records(300, seed=seed))
        finally:
            done_event.set()

    def read_until_done(reader):
        observations = set()
        while not done_event.is_set():
            ids = [hit.id for hit in reader.search(tags="any1", k=400, rerank=False)]
            observations.add((len(reader), len(ids), len(set(ids)), reader.get("r7").id))
        return observations

    assert run_concurrently(index_options, replace_records, read_until_done)[1] == {(300, 300, 300, "r7")}


def test_concurrent_sources_keep_all_fields_of_shared_record(index, index_options, records):
    for n in range(4):
        Path(f"{n}.jsonl").write_text("\n".join(f'{{"id": "r{row}", "tags": null, "f{n}": {n}}}' for row in range(5)))
    run_concurrently(index_options, *(lambda writer, n=n: writer.ingest(f"{n}.jsonl") for n in range(4)))
    assert index.get("r3").metadata == {"year": 2003, "f0": 0, "f1": 1, "f2": 2, "f3": 3}
    index.swap(hasher="lsh")
    assert_index_contains(index, records)


def test_edit_keeps_concurrently_replaced_vector(index, index_options, records, monkeypatch):
    fetch_vectors, replacement = Generation.fetch_vectors, make_records(1, seed=7)[0]

    def replace_then_fetch_vectors(*arguments):
        monkeypatch.setattr(Generation, "fetch_vectors", fetch_vectors)
        run_concurrently(index_options, lambda writer: writer.ingest([replacement]))
        return fetch_vectors(*arguments)

    monkeypatch.setattr(Generation, "fetch_vectors", replace_then_fetch_vectors)
    summary = index.ingest([{"id": "r0", "tags": ["t1-1"]}])
    assert (summary.stored, summary.rejects) == (1, [])
    index.swap(hasher="lsh")
    assert_index_contains(index, [replacement | {"tags": ["t1-1"]}, *records[1:]])


def test_update_that_matches_stale_read_is_written(index, monkeypatch):
    index.update("r0", metadata={"public": False})
    fetch_rows = Generation.fetch_rows
    stale_row = index._store.run_on_live_generation(lambda live: live.fetch_rows(["r0"], RECORD_COLUMNS))
    index.update("r0", metadata={"public": True})

    def fetch_stale_row_once(*_):
        monkeypatch.setattr(Generation, "fetch_rows", fetch_rows)
        return stale_row

    monkeypatch.setattr(Generation, "fetch_rows", fetch_stale_row_once)
    index.update("r0", metadata={"public": False})
    assert index.get("r0").metadata["public"] is False


@pytest.mark.skipif(not SERVER, reason="On Milvus Lite, a lock lasts as long as its process")
def test_stalled_waiter_does_not_remove_live_holder(index, index_options, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.5)
    read_rows, snapshots, resumed_event = lock._read_rows, [], threading.Event()

    def stall_after_repeated_snapshot(table):
        rows = read_rows(table)
        if resumed_event.is_set() or len(snapshots) > 1:
            resumed_event.set()
        elif snapshots:
            time.sleep(2.5)
            rows = snapshots[0]  # as if it had been read before the next heartbeat
        snapshots.append(rows)
        return rows

    with ThreadPoolExecutor(1) as pool:
        with index._store.acquire_lock():
            holder_keys = {key for key in read_rows(index._store.catalog.table) if key.endswith("/keys0")}
            monkeypatch.setattr(lock, "_read_rows", stall_after_repeated_snapshot)
            update = pool.submit(run_concurrently, index_options, lambda other: other.update("r0", title="later"))
            assert resumed_event.wait(60)
            assert len(holder_keys & read_rows(index._store.catalog.table).keys()) == 1
        assert update.result()[0].title == "later"


@pytest.fixture
def expiring_locks(monkeypatch):
    """Make locks expire after one second, with no heartbeat to renew them."""
    if not SERVER:
        pytest.skip("On Milvus Lite, a lock lasts as long as its process")
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 1)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 60)


@pytest.mark.parametrize("stalled_request", ["vector", "row", "retried row"])
def test_writer_that_lost_lock_sends_no_further_write(
    index, index_options, monkeypatch, expiring_locks, stalled_request
):
    send, table_kind = RpcClient.send, "vectors" if stalled_request == "vector" else "codes"

    def stall_then_send(client, method, request):
        if method != "Upsert" or table_kind not in request.collection_name:
            return send(client, method, request)
        monkeypatch.setattr(RpcClient, "send", send)
        time.sleep(0.6)
        run_concurrently(index_options, lambda other: other.update("r0", title="acknowledged"))
        if stalled_request == "retried row":
            raise TransientError("The connection was reset.")
        return send(client, method, request)

    monkeypatch.setattr(RpcClient, "send", stall_then_send)
    with pytest.raises(UnavailableError, match="stalled"):
        index.ingest([make_records(1, seed=7)[0] | {"year": 1}])
    assert len(index) == 300  # a strong read, after which any late write would be visible
    assert (index.get("r0").title, index.get("r0").metadata) == ("acknowledged", {"year": 2000})


@pytest.mark.skipif(not SERVER, reason="Milvus Lite never returns two versions of a row")
@pytest.mark.parametrize("row_count", [2, 300, 17_000])
def test_read_during_replacement_returns_every_row(index, row_count):
    table = index._store.backend.open_record_table(f"{index._store.name}_twice", TableSchema())
    table.create()
    table.load()
    keys = compute_record_keys([str(number) for number in range(row_count)])
    for _ in range(2):  # during an upsert, a server briefly returns both versions of a row
        table.put({"key": keys}, is_new=True)
    assert sorted(table.query('key > ""', ["key"], "strong")["key"]) == sorted(keys)
    assert sorted(table.get(keys, ["key"])["key"]) == sorted(keys)
