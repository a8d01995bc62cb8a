"""Recovery after the client and Milvus Lite are killed at each SQLite commit, and database copies made mid-write."""

import itertools
import multiprocessing
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from support import assert_index_contains, get_stored_records, make_records, strip_vectors, unpack_format_1

from milvus_phh import ImageIndex, PHHError

OLD_RECORDS = make_records(40)
NEW_RECORDS = [row | {"revision": 1} for row in make_records(20, seed=1, start=30)]
RECORD_IDS = [f"r{number}" for number in range(50)]
CRASH_SCRIPT = """
import os, signal, subprocess
from pathlib import Path
from milvus_phh import ImageIndex
from milvus_phh.store.milvus.rpc import RpcClient
from milvus_phh.store.lite import sqlite, term_dictionary
from milvus_phh.store.lite.vector_table import LiteVectorTable

os.chdir(directory)
lite_processes, popen = [], subprocess.Popen
subprocess.Popen = lambda *args, **kwargs: lite_processes.append(popen(*args, **kwargs)) or lite_processes[-1]

def read_commit_count():
    with open("a.db", "rb") as file:
        return int.from_bytes(file.read(28)[24:])

def add_kill_point(function):
    def call_then_kill(*arguments, **options):
        previous_count = read_commit_count()
        result = function(*arguments, **options)
        assert read_commit_count() - previous_count <= 1  # otherwise a commit would have no kill point
        if read_commit_count() == kill_at_count:
            for lite in lite_processes:
                lite.kill(), lite.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return call_then_kill

kill_at_count = read_commit_count() + commit_count
RpcClient.send = add_kill_point(RpcClient.send)
for owner, names in [
    (sqlite, ["create_key_index", "compact", "erase_rows"]),
    (LiteVectorTable, ["create", "put", "delete"]),
    (term_dictionary, ["add_terms"]),
]:
    for name in names:
        setattr(owner, name, add_kill_point(getattr(owner, name)))
with ImageIndex("a.db", collection) as index:
    eval(expression)
"""


def crash_after_each_commit(expression, collection="photos", **variables):
    """Evaluate `expression` in a child process, kill it after its nth commit and yield, for n = 1, 2, ...

    The working directory is restored before each run. Iteration ends when a run completes.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["milvus_phh.index"])
    directory = Path.cwd()
    initial_files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    for commit_count in itertools.count(1):
        for path in (path for path in directory.rglob("*") if path.is_file()):
            path.unlink()
        for path, data in initial_files.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        namespace = {
            "directory": directory,
            "commit_count": commit_count,
            "collection": collection,
            "expression": expression,
            **variables,
        }
        (process := context.Process(target=exec, args=(CRASH_SCRIPT, namespace))).start()
        process.join()
        if process.exitcode == 0:
            assert commit_count > 2
            return
        assert process.exitcode == -signal.SIGKILL
        yield


def count_rows_by_table_type():
    with closing(sqlite3.connect("a.db")) as database:
        table_names = [
            table_name for (table_name,) in database.execute("select name from sqlite_master where type = 'table'")
        ]
        row_counts = [
            (table_name, database.execute(f'select count(*) from "{table_name}"').fetchone()[0])
            for table_name in table_names
        ]
    return sorted(
        (table_name.split("_")[2], row_count)
        for table_name, row_count in row_counts
        if "__" in table_name and "catalog" not in table_name
    )


@pytest.fixture
def database():
    with ImageIndex("a.db") as index:
        index.ingest(OLD_RECORDS, hasher="lsh", bits=32)
        index.swap(seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "expected_records"),
    [("index.ingest(rows)", OLD_RECORDS[:30] + NEW_RECORDS), ("index.delete(ids[30:])", OLD_RECORDS[:30])],
)
def test_killed_write_leaves_all_records_old_or_new(database, expression, expected_records):
    for _ in crash_after_each_commit(expression, rows=NEW_RECORDS, ids=RECORD_IDS):
        with ImageIndex("a.db") as index:
            actual = get_stored_records(index, RECORD_IDS)
            stored_records = [
                row for row in OLD_RECORDS + NEW_RECORDS if strip_vectors([row]).items() <= actual.items()
            ]
            assert actual in (strip_vectors(OLD_RECORDS), strip_vectors(expected_records))
            assert_index_contains(index, stored_records)
            index.swap(seed=2)  # re-encodes each record from its stored vector
            assert_index_contains(index, stored_records)
        assert ("vectors", len(stored_records)) in count_rows_by_table_type()


@pytest.mark.slow
def test_killed_swap_changes_no_record(database):
    for _ in crash_after_each_commit("index.swap(bits=24)"):
        with ImageIndex("a.db") as index:
            assert_index_contains(index, OLD_RECORDS)
            index.swap(rollback=True)
            assert_index_contains(index, OLD_RECORDS)
            assert get_stored_records(index, RECORD_IDS) == strip_vectors(OLD_RECORDS)
        assert count_rows_by_table_type() == [("codes", 40), ("codes", 40), ("vectors", 40)]


@pytest.mark.slow
def test_killed_first_ingest_can_be_rerun():
    with ImageIndex("a.db") as index:
        assert index.milvus_uri
    for _ in crash_after_each_commit("index.ingest(rows, hasher='lsh')", rows=OLD_RECORDS):
        with ImageIndex("a.db") as index:
            index.ingest(OLD_RECORDS, hasher="lsh")
            assert_index_contains(index, OLD_RECORDS)
        assert count_rows_by_table_type() == [("codes", 40), ("vectors", 40)]


@pytest.mark.slow
def test_killed_migration_loses_no_record():
    expected = unpack_format_1("a.db")["collections"]["stored"]
    for _ in crash_after_each_commit("len(index)", "stored"):
        with ImageIndex("a.db", "stored") as index:
            assert_index_contains(index, expected["records"])
            assert index.ingest(expected["records"]).unchanged == len(expected["records"])
            assert index.swap(rollback=True).after == expected["previous"]
            assert_index_contains(index, expected["records"])
        assert "features" not in dict(count_rows_by_table_type())


@pytest.mark.slow
@pytest.mark.parametrize("expression", ["index.ingest([{'id': '0', 'image': new_image}])", "index.delete('0')"])
def test_killed_write_neither_loses_nor_orphans_uploads(image_directory, expression):
    images = [(image_directory / f"{n:03}.jpg").read_bytes() for n in range(7)]
    with ImageIndex("a.db") as index:
        index.ingest([{"id": n, "image": image} for n, image in enumerate(images[:6])], visual="sift", hasher="lsh")
    for _ in crash_after_each_commit(expression, new_image=images[6]):
        with ImageIndex("a.db") as index:
            index.swap()
            referenced_paths = {
                Path(index.get(record_id).file) for record_id in get_stored_records(index, map(str, range(6)))
            }
        assert {path for path in Path("milvus-phh-uploads").resolve().rglob("*.*") if path.suffix} == referenced_paths


def test_writer_crash_with_running_lite_leaves_no_duplicates(database):
    script = """
import os
from milvus_phh import ImageIndex
from milvus_phh.store.milvus.rpc import RpcClient
os.chdir(directory)
call = RpcClient.send
RpcClient.send = lambda self, method, request: os._exit(9) if method == "Delete" else call(self, method, request)
ImageIndex("a.db").ingest(rows)
"""
    with ImageIndex("a.db") as index:
        assert len(index) == 40
        namespace = {"directory": Path.cwd(), "rows": NEW_RECORDS}
        (process := multiprocessing.get_context("forkserver").Process(target=exec, args=(script, namespace))).start()
        process.join()
        assert process.exitcode == 9
        assert_index_contains(index, OLD_RECORDS[:30] + NEW_RECORDS)


@pytest.mark.slow
def test_database_copied_during_writes_is_complete_or_rejected():
    versions, stop_event = [make_records(1000, seed=seed) for seed in (0, 1)], threading.Event()

    def ingest_until_stopped():
        for rows in itertools.takewhile(lambda _: not stop_event.is_set(), itertools.cycle(versions)):
            index.ingest(rows)

    with ImageIndex("a.db") as index:
        index.ingest(versions[1], hasher="lsh")
        (writer := threading.Thread(target=ingest_until_stopped)).start()
        for number in range(8):
            with Path("a.db").open("rb", 0) as file, Path(f"{number}.db").open("wb") as copy:
                while chunk := file.read(2**16):
                    copy.write(chunk)
                    stop_event.wait(0.0005 * number)
        stop_event.set()
        writer.join()
    shutil.copy("a.db", "8.db")
    opened_numbers = []
    for number in range(9):
        with ImageIndex(f"{number}.db") as copy:
            try:
                assert len(copy) == 1000
            except PHHError as error:
                assert "while it was being written" in str(error)
                continue
            assert copy.swap(seed=1).switched and len(copy) == 1000
            opened_numbers.append(number)
    assert 8 in opened_numbers


@pytest.mark.parametrize("damage", ["table", "table and index"])
def test_database_with_stale_pages_is_rejected(database, damage):
    old_bytes = Path("a.db").read_bytes()
    with ImageIndex("a.db") as index:
        index.ingest(NEW_RECORDS)
    with closing(sqlite3.connect("a.db")) as file:
        root_pages = file.execute("select rootpage from sqlite_master where tbl_name like '%vectors%'").fetchall()
        (page_size,) = file.execute("pragma page_size").fetchone()
    with Path("a.db").open("r+b") as file:
        for (page,) in root_pages[:1] if damage == "table" else root_pages:
            file.seek((page - 1) * page_size)
            file.write(old_bytes[(page - 1) * page_size : page * page_size])
    for _ in range(2):
        with ImageIndex("a.db") as index, pytest.raises(PHHError, match="while it was being written"):
            len(index)
