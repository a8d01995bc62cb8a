"""Failures of Milvus Lite's process and database file, invalid settings and unreachable servers."""

import os
import pwd
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from commands import build_command, run_command
from support import SERVER, make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError, StoreError, UnavailableError

FILE_HOLDER_SCRIPT = """
import sys
from {module} import {client}
holder = {client}("a.db")
{statement}
print("holding", flush=True)
sys.stdin.read()
"""


def start_file_holder(**template_values):
    """Start a process that opens a.db, runs `statement`, and keeps the file open until its stdin is closed."""
    process = subprocess.Popen(
        [sys.executable, "-c", FILE_HOLDER_SCRIPT.format(**template_values)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert process.stdout.readline() == b"holding\n"
    return process


@pytest.fixture
def database(encoder, records):
    with ImageIndex("a.db", encoder=encoder) as index:
        index.ingest(records)


@pytest.mark.parametrize("exit_mode", ["exit", "kill"])
def test_second_process_shares_lite_then_takes_over(database, exit_mode):
    with (
        start_file_holder(module="milvus_phh", client="ImageIndex", statement="len(holder)") as holder,
        ImageIndex("a.db") as index,
    ):
        index.ingest(make_records(5, start=300))
        shared_uri = index.milvus_uri
        assert stat.S_IMODE(Path(shared_uri.removeprefix("unix:")).parent.stat().st_mode) == 0o700
        run_command("swap", "--uri", "a.db", "--hasher", "lsh")
        holder.kill() if exit_mode == "kill" else holder.stdin.close()
        holder.wait()
        index.ingest(make_records(5, start=305))
        assert (len(index), index.info().hasher) == (310, "lsh")
        assert index.milvus_uri != shared_uri


def test_close_releases_file_to_plain_client(database):
    with start_file_holder(module="pymilvus", client="MilvusClient", statement="assert holder.list_collections()"):
        for _ in range(2):
            assert "plain MilvusClient" in run_command("info", "--uri", "a.db", status=1).stderr


def test_plain_client_is_rejected_while_index_is_open(database):
    plain_client_command = [sys.executable, "-c", "import pymilvus; pymilvus.MilvusClient('a.db')"]
    with ImageIndex("a.db") as index:
        assert len(index) == 300
        for _ in range(3):
            assert (
                b"opened by another program"
                in subprocess.run(plain_client_command, capture_output=True, check=False).stderr
            )


def test_lite_leaves_no_temporary_files(database):
    with tempfile.TemporaryDirectory() as directory:
        run_command("search", "--uri", "a.db", "--tags", "any1", TMPDIR=directory)
        assert not list(Path(directory).iterdir())


def test_lite_keeps_files_in_home_directory(database):
    (cached_file := Path.home() / ".cache/milvus/kept").parent.mkdir(parents=True)
    cached_file.touch()
    with ImageIndex("a.db") as index:
        assert len(index) == 300
    assert cached_file.exists()


@pytest.mark.parametrize("home", [None, os.devnull])
def test_lite_runs_without_home_directory(database, monkeypatch, home):
    monkeypatch.setenv("HOME", home) if home else monkeypatch.delenv("HOME")
    with ImageIndex("a.db") as index:
        assert len(index) == 300


def test_ingest_runs_without_home_or_passwd_entry(image_directory, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with ImageIndex("a.db") as index:
        assert index.ingest([{"file": image_directory / "001.jpg"}], visual="sift").stored == 1


@pytest.mark.parametrize("name", ["~draft", os.fsdecode(b"caf\xe9")])
def test_unusual_file_names_are_accepted(name, records):
    Path(f"{name}.toml").write_text("[hasher]\nbits = 16")
    with ImageIndex(f"{name}.db", config=f"{name}.toml") as index:
        index.ingest(records[:5])
        index.export(f"{name}.parquet")
        index.drop()
        assert (index.ingest(f"{name}.parquet").stored, index.encoder.bits) == (5, 16)


def test_ingest_rejects_paths_in_non_unicode_directory(image_directory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(image_directory, os.fsdecode(b"caf\xe9")))
    with ImageIndex() as index:
        rows = [{"file": "001.jpg"}, {"file": image_directory / "001.jpg"}]
        assert [(error.row, "Unicode" in error.reason) for error in index.ingest(rows, visual="sift").rejects] == [
            (1, True)
        ]
        with pytest.raises(InputError, match="Unicode"):
            index.ingest([{"id": "a", "image": Path("001.jpg").read_bytes()}])


def test_config_path_survives_working_directory_change(records, monkeypatch):
    Path("c.toml").write_text("[hasher]\nbits = 16")
    with ImageIndex("a.db", config="c.toml") as index:
        monkeypatch.chdir("..")
        index.ingest(records[:5])
        assert index.encoder.bits == 16


def test_command_runs_with_closed_stderr(database):
    command = ["sh", "-c", '"$@" 2>&-', "sh", *build_command("list", "--uri", "a.db")]
    assert len(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()) == 300


def test_lite_starts_when_tmpdir_is_too_long_for_socket(database, tmp_path):
    (directory := tmp_path / ("x" * 100)).mkdir()
    assert "300" in run_command("info", "--uri", "a.db", TMPDIR=str(directory)).stdout


def test_forked_child_leaves_database_usable(database):
    script = """
import os, sys
from milvus_phh import ImageIndex
with ImageIndex("a.db") as index:
    uri, (read_fd, write_fd) = index.milvus_uri, os.pipe()
    if not os.fork():
        sys.exit()
    os.wait()
    assert index.milvus_uri == uri
    if not os.fork():  # this child outlives the index
        os.close(write_fd), os.read(read_fd, 1), os._exit(0)
with ImageIndex("a.db") as index:
    assert len(index) == 300
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_full_disk_raises_and_keeps_existing_records(encoder):
    small_disk_prefix = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m tmpfs disk && "$@"',
        "sh",
    ]
    Path("disk").mkdir()
    if (
        not shutil.which("unshare")
        or subprocess.run([*small_disk_prefix, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("needs a mount namespace")
    encoder.save("e")
    script = """
import pytest
from milvus_phh import Encoder, ImageIndex, PHHError
with ImageIndex("disk/a.db", encoder=Encoder.load("e")) as index:
    index.ingest([{"id": "first", "tags": "any1"}])
    with pytest.raises(PHHError, match="is full"):
        index.ingest([{"id": n, "tags": "any1", "text": "x" * 50_000} for n in ["first", *range(100)]])
with ImageIndex("disk/a.db") as index:
    assert [hit.id for hit in index.search(tags="any1")] == ["first"]
"""
    subprocess.run([*small_disk_prefix, sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("statements", ["begin immediate", "begin; select * from collection_meta"])
def test_write_blocked_by_sqlite_lock_is_not_acknowledged(database, statements):
    rows = make_records(5, start=300)
    with ImageIndex("a.db") as index:
        assert len(index) == 300
        index.ingest(rows[:1])
        # Simulates a database browser with an open transaction.
        with start_file_holder(module="sqlite3", client="connect", statement=f"holder.executescript('{statements}')"):
            with pytest.raises(StoreError, match="could not write"):
                index.ingest(rows)
            assert len(index) == 301
        assert index.ingest(rows).stored == 4
    with ImageIndex("a.db") as index:
        index.swap(hasher="lsh")
        assert len(index) == 305


def test_ingest_accepts_database_in_wal_mode(database):
    with closing(sqlite3.connect("a.db")) as connection:
        connection.execute("pragma journal_mode = wal")
    with ImageIndex("a.db") as index:
        assert index.ingest(make_records(5, start=300)).stored == 5


def test_non_database_file_is_rejected_and_unmodified(records):
    Path("notes.db").write_text("notes")
    with pytest.raises(InputError, match="not a Milvus Lite"):
        ImageIndex("notes.db").ingest(records)
    assert Path("notes.db").read_text() == "notes"


def test_lite_accepts_any_file_name_but_rejects_collection_case_collision(encoder):
    with ImageIndex("Mes photos d'été.db", "photos", encoder=encoder), pytest.raises(InputError, match="can't tell"):
        ImageIndex("Mes photos d'été.db", "Photos", encoder=encoder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"uri": "localhost:19530"}, "http://"),
        ({"uri": "http://host:port"}, "http://"),
        ({"uri": "missing/a.db"}, "doesn't exist"),
        ({"collection": "my photos"}, "can't name"),
        ({"index": "BIN_IVF_FLAT"}, "Lite has no"),
        ({"tokn": "secret"}, "has no argument 'tokn'"),
    ],
)
def test_invalid_settings_are_rejected(encoder, arguments, message):
    with pytest.raises(InputError, match=message):
        ImageIndex(**arguments, encoder=encoder)


@pytest.mark.parametrize("is_listening", [False, True], ids=["closed", "unresponsive"])
def test_unreachable_server_error_omits_password(is_listening):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        with pytest.raises(UnavailableError, match=r"Milvus at http://127\.0\.0\.1") as error_info:
            ImageIndex(f"http://root:secret@127.0.0.1:{server_socket.getsockname()[1]}", timeout=0.5).info()
    assert "secret" not in str(error_info.value)


@pytest.mark.milvus
@pytest.mark.skipif(not SERVER, reason="Milvus Lite has no tokens")
@pytest.mark.parametrize("token", [None, "root:wrong-secret", "wrong-secret"])
def test_invalid_token_error_omits_token(token):
    with pytest.raises(StoreError, match="refused the token") as error_info:
        ImageIndex(SERVER, token=token).info()
    assert "secret" not in str(error_info.value)
