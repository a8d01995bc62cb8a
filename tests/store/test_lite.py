"""What is particular to a Lite file: erasure, memory, suspended writers and file system errors."""

import errno
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import assert_index_contains, make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import FileSystemError
from milvus_phh.store.lite import sqlite
from milvus_phh.store.lite.record_table import LiteTable
from milvus_phh.store.milvus.rpc import RpcClient


@pytest.mark.parametrize("seed", [2, 7, 11])
def test_delete_erases_every_version_from_file(seed):
    rng = np.random.default_rng(seed)

    def make_version(number, version):
        note = f"secret{number:03}-{version}" * int(rng.choice([1, 30, 3000], p=[0.6, 0.38, 0.02]))
        return {"id": number, "tags": f"tag{number % 7}", "note": note, "is_deleted": bool(number % 3)}

    with ImageIndex("a.db") as index:
        for count in (60, 300):  # the second triggers a retraining, which drops the first table
            index.ingest([make_version(number, 0) for number in range(count)], hasher="lsh")
        for version in (1, 2):
            index.ingest([make_version(number, version) for number in rng.permutation(300)[:100].tolist()])
        # Each delete merges pages, which moves the rows that later ones delete.
        chunks = np.array_split(rng.permutation(300), 8)
        assert sum(index.delete(where={"is_deleted": True, "id": chunk}) for chunk in chunks) == 200
        contents = Path("a.db").read_bytes()
        assert [number for number in range(300) if b"secret%03d" % number in contents] == list(range(0, 300, 3))
    with closing(sqlite3.connect("a.db")) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)


def test_replaced_rows_are_released_from_memory(encoder):
    def get_server_bytes():
        pids = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
        return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * os.sysconf("SC_PAGE_SIZE")

    if not Path("/proc/self/statm").exists():
        pytest.skip("needs Linux")
    with ImageIndex("a.db", encoder=encoder) as index:
        for version in range(36):
            index.ingest([{"id": number, "tags": "any1", "note": f"{version:<50000}"} for number in range(50)])
            if version == 11:
                initial_bytes = get_server_bytes()
        assert get_server_bytes() - initial_bytes < 30e6  # 60 MB have been written since
        assert {hit.metadata["note"].strip() for hit in index.scan()} == {"35"}


@pytest.mark.parametrize("step", ["before insert", "after insert", "after erase"])
def test_suspended_writer_does_not_block_readers(encoder, monkeypatch, step):
    old_records, new_records = make_records(40), make_records(40, seed=1)
    is_suspended, may_resume = threading.Event(), threading.Event()
    send, erase_rows = RpcClient.send, sqlite.erase_rows

    def suspend_at(current_step):
        if current_step == step:
            is_suspended.set()
            may_resume.wait(60)

    def send_and_suspend(client, method, request):
        suspend_at(f"before {method.lower()}")
        reply = send(client, method, request)
        suspend_at(f"after {method.lower()}")
        return reply

    def erase_and_suspend(*arguments, **options):
        byte_count = erase_rows(*arguments, **options)
        suspend_at("after erase")
        return byte_count

    with ImageIndex("a.db", encoder=encoder) as writer, ThreadPoolExecutor(1) as pool:
        writer.ingest(old_records)
        monkeypatch.setattr(RpcClient, "send", send_and_suspend)
        monkeypatch.setattr(sqlite, "erase_rows", erase_and_suspend)
        write = pool.submit(writer.ingest, new_records)
        try:
            assert is_suspended.wait(60)
            with ImageIndex("a.db", timeout=0.5) as reader:
                assert_index_contains(reader, new_records if step == "after erase" else old_records)
                assert len(reader.search(id="r5", exact=True)) == 10
        finally:
            may_resume.set()
        assert write.result().stored == 40
        assert_index_contains(writer, new_records)


@pytest.mark.parametrize(("error_number", "message"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "Read-only")])
def test_file_system_error_is_phh_error(encoder, image_directory, monkeypatch, error_number, message):
    def fail_to_sync(_):
        raise OSError(error_number, os.strerror(error_number))

    with ImageIndex("a.db", encoder=encoder) as index:
        monkeypatch.setattr(os, "fsync", fail_to_sync)
        upload = {"id": "a", "tags": "any1", "image": (image_directory / "000.jpg").read_bytes()}
        for call in (lambda: index.export("a.parquet"), lambda: index.ingest([upload]), lambda: encoder.save("e")):
            with pytest.raises(FileSystemError, match=message) as raised:
                call()
            assert raised.value.errno == error_number


def test_copied_directory_does_not_use_original_server(encoder):
    Path("original").mkdir()
    with ImageIndex("original/a.db", encoder=encoder) as original:
        original.ingest(make_records(20))
        with ImageIndex(Path(shutil.copytree("original", "copy"), "a.db")) as copy:
            assert copy.delete(["r0", "r1"]) == 2
            assert (len(original), len(copy)) == (20, 18)


def test_reads_succeed_while_table_is_reloaded(index):
    database, table, is_done = index._store.backend._database, index.info().milvus_collection, threading.Event()

    def count_until_done():
        return {len(index) for _ in iter(is_done.is_set, True)}

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(count_until_done) for _ in range(3)]
        for _ in range(40):
            with database.lock_writes():
                database.reload_table(table)
        is_done.set()
    assert [reader.result() for reader in readers] == [{300}] * 3


def test_write_repairs_record_that_is_in_both_slots(encoder, monkeypatch):
    records = make_records(20)
    with ImageIndex("a.db", encoder=encoder) as index:
        index.ingest(records)
        with monkeypatch.context() as patch:
            patch.setattr(LiteTable, "_erase", lambda *_, **__: None)
            index.ingest([record | {"year": 1} for record in records])
        assert len(index) == 40
        index.ingest([record | {"year": 2} for record in records])
        assert [hit.metadata["year"] for hit in index.scan()] == [2] * 20


def test_ids_and_keys_are_matched_in_large_table():
    """Beyond 32,768 rows, Lite misreads a list of primary keys that follows another condition."""
    numbers = np.arange(50_000)
    columns = {"id": numbers.astype(str), "tags": [[f"t{number % 7}"] for number in numbers], "a.b": numbers % 10_000}
    ids = {str(number) for number in numbers[::10]}
    with ImageIndex("large.db") as index:
        index.ingest(pa.table(columns), hasher="lsh", bits=16)
        assert {hit.id for hit in index.scan(where={"id": list(ids)})} == ids
        assert {hit.id for hit in index.scan(where={"$not": {"id": list(ids)}})} == set(columns["id"]) - ids
        hits = index.scoped(**{"a.b": 7}).search(tags=[f"t{number}" for number in range(7)])
        assert sorted(int(hit.id) for hit in hits) == list(range(7, 50_000, 10_000))
